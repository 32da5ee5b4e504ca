"""The wait for the first batch as a corpus grows tenfold, beside Zephon, and what indexing ahead costs a step."""

import contextlib
import io
import itertools
import json
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import web_text
from first_epoch import ROWS, recipe_of, zephon_first_batch
from measure import in_new_process, table

from megatron_mmdata import Loader

SHARD_DOCUMENTS = 32_000
FEW, MANY = 96, 960
ROUNDS = 3
STEP_SECONDS = 0.1


def write_shards(folder: Path, suffix: str, count: int, characters: int) -> None:
    """Each has its own draw of pieces of web text."""
    pages = web_text.endless(web_text.sample()[0])
    pieces = (page[start : start + characters] for page in pages for start in range(0, len(page), characters))
    texts = list(itertools.islice(pieces, 8 * SHARD_DOCUMENTS))
    column, lines = pa.array(texts), np.array([json.dumps({"text": text}) + "\n" for text in texts], object)
    folder.mkdir(parents=True)
    for number in range(count):
        drawn, path = np.random.default_rng(number).integers(len(texts), size=SHARD_DOCUMENTS), f"{number:03}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.table({"text": column.take(drawn)}), folder / path)
        else:
            (folder / path).write_text("".join(lines[drawn]))


def first_batch(folder: Path) -> float:
    with tempfile.TemporaryDirectory() as index, contextlib.redirect_stderr(io.StringIO()):
        began = time.perf_counter()
        with Loader(recipe_of({folder: 1}, index_dir=index), micro_batch_size=ROWS, workers=2) as loader:
            assert next(loader).tokens
            return time.perf_counter() - began


def first_batches(suffix: str) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(many := Path(scratch, "many"), suffix, MANY, 100)
        (few := Path(scratch, "few")).mkdir()
        for path in sorted(many.iterdir())[:FEW]:
            os.link(path, few / path.name)
        os.sync()
        ours: dict[Path, list[float]] = {few: [], many: []}
        for folder in [few, many] * ROUNDS:
            ours[folder].append(in_new_process(first_batch, folder))
        seconds = {
            "ours": [statistics.median(each) for each in ours.values()],
            "Zephon": [in_new_process(zephon_first_batch, {folder: 1}) for folder in ours],
        }
    return [[suffix, name, f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.2f}x"] for name, (a, b) in seconds.items()]


def steps(folder: Path) -> tuple[list[float], list[float]]:
    """The times of steps with the indexing process paused, and with it running. They take turns, as the machine drifts.

    A step is many small torch operations, as launching kernels is. So it needs a core and, over and over, the GIL.
    """
    torch.set_num_threads(1)
    values, times = torch.ones(256), ([], [])

    def step(operations: int) -> float:
        began = time.perf_counter()
        next(loader)
        for _ in range(operations):
            values.mul(1.0)
        return time.perf_counter() - began

    with (
        tempfile.TemporaryDirectory() as index,
        contextlib.redirect_stderr(io.StringIO()),
        Loader(recipe_of({folder: 1}, index_dir=index), workers=2) as loader,
    ):
        step(1)
        [shards] = loader.stream.shards.values()
        operations = int(20_000 * STEP_SECONDS / min(step(20_000) for _ in range(3)))
        while not (helpers := psutil.Process().children()):
            step(operations)
        for is_running in itertools.cycle([False, True]):
            if len(list(Path(index).glob("*.entry"))) == len(shards):
                break
            for helper in helpers:
                helper.send_signal(signal.SIGCONT if is_running else signal.SIGSTOP)
            times[is_running].append(step(operations))
        for helper in helpers:
            helper.send_signal(signal.SIGCONT)
    return times


def main() -> None:
    header = ["", "", f"{FEW} shards", f"{MANY} shards", "ratio"]
    rows = [row for suffix in ("parquet", "jsonl") for row in first_batches(suffix)]
    table(f"The first batch, from shards of {SHARD_DOCUMENTS:,} short texts and no index", header, rows)
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(folder := Path(scratch, "data"), "jsonl", 25, 400)  # These are two blocks.
        paused, running = in_new_process(steps, folder)
    means = [statistics.mean(paused), statistics.mean(running)]
    row = [str(len(running)), *(f"{mean * 1e3:.1f} ms" for mean in means), f"{means[1] / means[0] - 1:+.1%}"]
    table("A step while the next block is indexed", ["steps", "indexing paused", "indexing", "change"], [row])


if __name__ == "__main__":
    main()
