"""What the LossMeter adds to a training step, with its record and a report after every step.

The model is a small GPT on one CPU core. The meter's time does not depend on the model, so it is also given by itself,
for a step as large as a whole job's.
"""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from measure import table

import megatron_mmdata as mm
from megatron_mmdata.loader.loss_record import read_losses

VOCABULARY, SOURCES = 8192, 30
WARM_UP = 2


def write_recipe(folder: Path, seq_length: int) -> mm.Recipe:
    rng = np.random.default_rng(0)
    for source in range(SOURCES):
        lengths = rng.lognormal(6, 1, 1000).astype(int) + 2  # 660 tokens on average, as in web text
        ids = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(1, VOCABULARY, lengths.sum(), "i2"))
        if not (folder / f"{source}.parquet").exists():
            pq.write_table(pa.table({"input_ids": ids}), folder / f"{source}.parquet")
    sources = [f"{source}.parquet" for source in range(SOURCES)]
    tokenizer = {"vocab_size": VOCABULARY, "pad_id": 0}
    return mm.Recipe.from_dict({"seq_length": seq_length, "tokenizer": tokenizer, "sources": sources}, folder=folder)


def measure(folder: Path, seq_length: int, rows: int, steps: int, model: torch.nn.Module | None) -> tuple[float, float]:
    """Returns the CPU-seconds of the meter in a step, and those of the rest."""
    in_meter = in_all = 0.0
    with mm.Loader(write_recipe(folder, seq_length), workers=0) as loader:
        meter = mm.LossMeter(loader, folder)
        for step in range(1, WARM_UP + steps + 1):
            if step == WARM_UP + 1:
                in_meter = 0.0
                in_all = -time.thread_time()
            total = tokens = 0.0
            for batch in itertools.islice(loader, rows):
                losses = train(model, batch) if model else batch.input_ids / VOCABULARY
                total += (losses * batch.loss_mask).sum().item()
                tokens += batch.loss_mask.sum().item()
                in_meter -= time.thread_time()
                meter.add(batch, losses)
                in_meter += time.thread_time()
            in_meter -= time.thread_time()
            meter.end_step(step)
            meter.by_source()
            in_meter += time.thread_time()
        in_all += time.thread_time()
    assert abs(read_losses(folder).steps[-1].loss - total / tokens) < 1e-4
    return in_meter / steps, (in_all - in_meter) / steps


def train(model: torch.nn.Module, batch: mm.Batch) -> torch.Tensor:
    logits = model(**mm.get_batch(external_batch=batch, style="hf", device="cpu")[0] | {"labels": None}).logits
    losses = torch.nn.functional.cross_entropy(logits[0], batch.labels[0], reduction="none")
    losses.sum().backward()
    return losses.detach()


def main() -> None:
    torch.set_num_threads(1)
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **shape))
    with tempfile.TemporaryDirectory() as name:
        meter, rest = measure(Path(name), seq_length=1024, rows=4, steps=6, model=model)
        of_rank, _ = measure(Path(name), seq_length=4096, rows=8, steps=50, model=None)
        of_job, _ = measure(Path(name), seq_length=4096, rows=1024, steps=2, model=None)
    rows = [
        ["4 rows of 1,024, with a GPT of 2 layers on a CPU", f"{meter * 1e3:.1f} ms", f"{meter / rest:.2%}"],
        ["8 rows of 4,096", f"{of_rank * 1e3:.1f} ms", ""],
        ["1,024 rows of 4,096", f"{of_job * 1e3:.1f} ms", ""],
    ]
    table(f"The LossMeter on one rank, with {SOURCES} sources", ["step", "CPU time", "share of the step"], rows)


if __name__ == "__main__":
    main()
