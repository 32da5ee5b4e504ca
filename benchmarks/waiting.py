"""What a training job waits for: a resume against a start at row 0, and `next(loader)` beside a step."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from corpus import VOCAB_SIZE, web_lengths, write_pair
from measure import busy, compare, table

import megatron_mmdata as mm

ROWS = 8


def first_batch(recipe: mm.Recipe, consumed: int) -> float:
    began = time.perf_counter()
    with mm.Loader(recipe, micro_batch_size=ROWS, consumed=consumed, workers=2) as loader:
        next(loader)
        return time.perf_counter() - began


def resume(recipe: mm.Recipe) -> None:
    epoch = len(mm.Stream(recipe, once=True))
    rows = [0, epoch // 2, epoch - ROWS // 2, 3 * epoch + epoch // 3]
    mm.Stream(recipe)[rows[-1] + 100 * ROWS]  # as the earlier run has planned it
    times = [[first_batch(recipe, row) for row in rows] for _ in range(7)]
    start, *resumes = map(statistics.median, zip(*times, strict=True))
    compare("The slowest resume at a planned row, 4 million documents", "s", max(resumes), "a start at row 0", start)


def share_of_step(recipe: mm.Recipe, step: Callable[[float], None], seconds: float) -> list[str]:
    """The time in `next`, and all that a step is longer for the loader: its threads take turns at the GIL too."""
    with mm.Loader(recipe, micro_batch_size=ROWS, workers=2) as loader:
        for _ in range(5):
            batch = next(loader)
            step(seconds)
        steps, waited, began, others = (
            int(4 / seconds),
            0.0,
            time.perf_counter(),
            time.process_time() - time.thread_time(),
        )
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(loader)  # noqa: F841
            waited += time.perf_counter() - asked
            step(seconds)
        total, others = time.perf_counter() - began, time.process_time() - time.thread_time() - others
    return [f"{waited / steps * 1e6:.0f} µs", f"{waited / total:.2%}", f"{others / steps * 1e6:.0f} µs"]


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(128):
            write_pair(Path(folder, f"{shard:03}"), web_lengths(31_250, shard), hollow=True)
        settings = {"seq_length": 4096, "tokenizer": {"vocab_size": VOCAB_SIZE}, "sources": "*.bin"}
        resume(mm.Recipe.from_dict(settings, folder=folder))

    codons = {"seq_length": 4096, "tokenizer": "codon", "objective": "mlm", "sources": "synthetic:codon"}
    rows = [
        [f"{seconds * 1000:.0f} ms, {name}", *share_of_step(mm.Recipe.from_dict(codons), step, seconds)]
        for seconds in (0.1, 0.02, 0.005)
        for name, step in {"asleep": time.sleep, "busy in Python": busy}.items()
    ]
    header = ["step", "in `next`", "share of the step", "CPU time of the loader's threads"]
    table("`next(loader)` beside a step, 32,768 tokens a micro-batch", header, rows)


if __name__ == "__main__":
    main()
