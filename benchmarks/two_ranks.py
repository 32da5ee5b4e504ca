"""Megatron-Core's GPT on two CPU ranks, with each step dealt by cost and not. The two runs take turns, step by step."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from measure import table

SEQ_LENGTH, STEPS = 4096, 16
SHAPE = {"hidden_size": 64, "num_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
"""That of the demo's model."""


def one_rank(recipe: str) -> None:
    import torch

    import megatron_mmdata as mm
    from megatron_mmdata.demo.train import Trainer
    from megatron_mmdata.plugin.stand_ins.cuda import stand_in_for_cuda

    stand_in_for_cuda()
    from megatron.core import parallel_state

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    results = []
    for rows in (2, 4):
        trainers = []
        for flags in (["--mmdata-no-balance"], []):
            args = mm.add_arguments(argparse.ArgumentParser()).parse_args(["--mmdata-recipe", recipe, *flags])
            vars(args).update(SHAPE, mmdata_style="batch", dataloader_type="external", load=None, steps=STEPS + 1)
            vars(args).update(global_batch_size=2 * rows, micro_batch_size=1)
            parallel_state.destroy_model_parallel()
            trainers.append(Trainer(args))
        seconds, losses = np.zeros((STEPS + 1, 2)), np.zeros((STEPS + 1, 2))
        for step in range(STEPS + 1):
            for number in (0, 1) if step % 2 else (1, 0):
                began = time.perf_counter()
                losses[step, number] = trainers[number].step()
                seconds[step, number] = time.perf_counter() - began
        (plain, dealt), apart = seconds[1:].sum(0), np.abs(np.diff(losses)).max()
        assert apart < 1e-4, f"the losses differ: {losses}"
        results.append([str(rows), f"{plain:.1f} s", f"{dealt:.1f} s", f"{plain / dealt:.2f}x", f"{apart:.0e}"])
    if torch.distributed.get_rank() == 0:
        header = ["rows a rank", "as rows come", "dealt", "times as fast", "largest difference of the losses"]
        table(f"{STEPS} steps of a small GPT on two CPU ranks, with rows of {SEQ_LENGTH:,}", header, results)


def main() -> None:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6.0, 1.2, 2000).astype(int) + 1
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        pq.write_table(pa.table({"ids": [rng.integers(1, 255, length) for length in lengths]}), f"{folder}/a.parquet")
        recipe = {"seq_length": SEQ_LENGTH, "tokenizer": {"vocab_size": 255}, "sources": "a.parquet"}
        Path(folder, "r.yaml").write_text(yaml.safe_dump(recipe))
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        probe.close()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, __file__]
        subprocess.run([*command, f"{folder}/r.yaml"], check=True, timeout=900)


if __name__ == "__main__":
    one_rank(sys.argv[1]) if "RANK" in os.environ else main()
