"""The stages `external` and `single`: train a small GPT with that loader type, save it half way, and resume it."""

import importlib.util
import json
import os
import random
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import megatron_mmdata as mm

from . import ROOT, is_rehearsal, leave_incomplete

SEQ_LENGTH, MICRO_BATCH, GLOBAL_BATCH = 256, 2, 4
STEPS, SAVED_STEP = 8, 4
LOSS_TOLERANCE = 0.01
"""A GPU sums gradients in no fixed order, and the weights are bf16. A step lowers the loss by 0.1 or more."""
NOTES = "seen.jsonl"
FLAGS = f"""
    --num-layers 2 --hidden-size 128 --num-attention-heads 2 --position-embedding-type rope
    --hidden-dropout 0 --attention-dropout 0 --bf16 --no-gradient-accumulation-fusion
    --micro-batch-size {MICRO_BATCH} --global-batch-size {GLOBAL_BATCH} --train-iters {STEPS}
    --lr 0.001 --lr-decay-style constant --log-interval 1 --eval-interval {STEPS} --eval-iters 1
"""
"""The fusion of gradient accumulation needs Apex, which a machine with Transformer Engine may lack."""

Row = list[list[float]]
"""A row's ids, labels, loss mask and positions."""


class Seen(NamedTuple):
    """What watched_gpt.py notes of one micro-batch."""

    rows: list[Row]
    loss: float
    device: str
    from_kernels: bool
    attention: str


class WrongRun(Exception):
    pass


def rows_of(ids: torch.Tensor, labels: torch.Tensor, loss_mask: torch.Tensor, positions: torch.Tensor) -> list[Row]:
    trained_labels = labels.masked_fill(loss_mask == 0, 0)
    tensors = [tensor.reshape(-1, SEQ_LENGTH).float() for tensor in (ids, trained_labels, loss_mask, positions)]
    return torch.stack(tensors, dim=1).tolist()


def write_recipe(folder: Path) -> Path:
    """Writes documents of many lengths, from so few words that the loss falls at once."""
    rng = random.Random(0)
    words = ["pack", "mask", "slice", "shuffle", "resume", "token", "row"]
    texts = [" ".join(rng.choices(words, k=rng.randint(2, 60))) for _ in range(500)]
    pq.write_table(pa.table({"text": texts}), folder / "text.parquet")
    recipe = {"seq_length": SEQ_LENGTH, "tokenizer": "bytes", "sources": "text.parquet", "split": {"valid": 0.1}}
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(recipe))
    return path


def train(*flags: str) -> list[list[Seen]]:
    """Runs one rank, and returns the micro-batches of each step."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    one_rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    # Compiling Megatron's fused activations would take most of the time, and has nothing to do with the data.
    environment = os.environ | one_rank | {"TORCHDYNAMO_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    runner = [sys.executable, "-m", "megatron_mmdata.run", *(["--cpu"] if is_rehearsal() else [])]
    command = [*runner, str(ROOT / "gpu_check" / "watched_gpt.py"), *FLAGS.split(), *flags]
    Path(NOTES).write_text("")
    if status := subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        raise WrongRun(f"The trainer has ended with status {status}.")
    seen = [Seen(**json.loads(line)) for line in Path(NOTES).read_text().splitlines()]
    per_step = GLOBAL_BATCH // MICRO_BATCH
    return [seen[first : first + per_step] for first in range(0, len(seen), per_step)]


def check_batches(steps: list[list[Seen]], first_step: int, stream: mm.Stream, device: str) -> None:
    """Holds what the model was given against the host's rows. Within a step they may come in any order."""
    if len(steps) != STEPS - first_step:
        raise WrongRun(f"The model has trained for {len(steps)} steps, and not {STEPS - first_step}.")
    for step, micro_batches in enumerate(steps, first_step):
        if not all(seen.from_kernels and seen.device == device for seen in micro_batches):
            raise WrongRun(f"The kernels on {device} did not build the batches of step {step + 1}.")
        expected = []
        for number in range(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH):
            row = stream[number]
            expected += rows_of(row.input_ids, row.labels, row.loss_mask, row.position_ids)
        if sorted(row for seen in micro_batches for row in seen.rows) != sorted(expected):
            raise WrongRun(f"The rows of step {step + 1} are not the host's.")


def losses_of(steps: list[list[Seen]]) -> list[float]:
    return [statistics.fmean(seen.loss for seen in micro_batches) for micro_batches in steps]


def check_losses(whole: list[float], resumed: list[float]) -> None:
    """The comparisons are written so that NaN fails them."""
    if not whole[-1] < whole[0] - 0.5:
        raise WrongRun("The loss has not fallen.")
    if not all(abs(one - other) <= LOSS_TOLERANCE for one, other in zip(whole[SAVED_STEP:], resumed, strict=True)):
        raise WrongRun(f"The resumed run's losses are more than {LOSS_TOLERANCE} from those of the whole run.")


def train_and_resume(loader_type: str) -> None:
    recipe = write_recipe(Path.cwd())
    flags = ["--mmdata-recipe", str(recipe), "--dataloader-type", loader_type]
    device = "cpu" if is_rehearsal() else "cuda"

    whole = train(*flags, "--save", "checkpoints", "--save-interval", str(SAVED_STEP))
    stream = mm.Stream(mm.Recipe.load(recipe))
    print(f"Losses of steps 1 to {STEPS}:", *(f"{loss:.5f}" for loss in losses_of(whole)))
    check_batches(whole, 0, stream, device)
    print(f"The attention is {whole[0][0].attention}.")

    resumed = train(*flags, "--load", "checkpoints", "--ckpt-step", str(SAVED_STEP))
    print(f"Resumed after step {SAVED_STEP}:", *(f"{loss:.5f}" for loss in losses_of(resumed)))
    check_batches(resumed, SAVED_STEP, stream, device)
    check_losses(losses_of(whole), losses_of(resumed))
    print(f"In both runs, the kernels' path on {device} built every batch, and each equals the host's.")


def main() -> None:
    if not importlib.util.find_spec("megatron") or not importlib.util.find_spec("megatron.training"):
        leave_incomplete("This needs megatron-core 0.19 or later, on Python 3.12. `make gpu-wheels` gathers it.")
    try:
        train_and_resume(sys.argv[1])
    except WrongRun as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
