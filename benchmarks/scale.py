"""Time and private memory at 1, 10 and 100 million documents, in 20,000 shards and in one, and with 250,000 units."""

import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from corpus import VOCAB_SIZE, web_lengths, write_pair
from measure import in_new_process, table

import megatron_mmdata as mm

CASES = [(10**6, 20_000), (10**7, 20_000), (10**8, 20_000), (10**8, 1), (10**8, 20_000, 1 << 17)]
"""Each has the documents and the shards. The last has small units, and so as many as a source of 2 TB."""
ROWS = 8


def private_bytes() -> int:
    """Mapped files are shared by a node's ranks, and the kernel can drop them."""
    return next(
        int(line.split()[1]) * 1024 for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line
    )


def prepare(recipe: mm.Recipe) -> tuple[float, float, int, int]:
    began = time.perf_counter()
    stream = mm.Stream(recipe, indexing="all")
    indexed = time.perf_counter()
    rows = stream.plan.subsets[0].plan.epoch_rows()
    return indexed - began, time.perf_counter() - indexed, rows, sum(map(len, stream.shards.values()))


def start(recipe: mm.Recipe, consumed: int, job_began: float) -> tuple[float, int, int]:
    """One rank of 4,096: the seconds to its first batch, its peak of private memory, and the shards that it touched."""
    os.environ |= {"WORLD_SIZE": "4096", "RANK": "1"}
    open_loader, touched, done = mm.Loader, set(), threading.Event()
    # Real ranks start together, and these start in turn.
    sys.modules["megatron_mmdata.runtime.process"].started = lambda: job_began
    sizes, stat, lstat = [private_bytes()], os.stat, os.lstat

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(private_bytes())

    def note(path: Any) -> None:
        if not done.is_set() and str(path).endswith(".bin"):
            touched.add(str(path))

    os.stat = lambda path, **options: note(path) or stat(path, **options)
    os.lstat = lambda path, **options: note(path) or lstat(path, **options)
    sys.addaudithook(lambda event, arguments: event == "open" and note(arguments[0]))
    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    with open_loader(recipe, micro_batch_size=ROWS, consumed=consumed, workers=0, topology=mm.Topology()) as loader:
        next(loader)
        seconds, shards = time.perf_counter() - began, len(touched)
        for _ in range(5000):
            next(loader)
        json.dumps(loader.state_dict())
    done.set()
    return seconds, max(sizes) - sizes[0], shards


def measure(documents: int, shards: int, unit_bytes: int | None = None) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        for shard in range(shards):
            write_pair(Path(folder, f"{shard:05}"), web_lengths(documents // shards, shard), hollow=True)
        source = {"path": "*.bin", "unit_bytes": unit_bytes or "auto"}
        settings = {"seq_length": 4096, "tokenizer": {"vocab_size": VOCAB_SIZE}, "sources": [source]}
        recipe = mm.Recipe.from_dict(settings, folder=folder)
        indexing, planning, rows, units = in_new_process(prepare, recipe)
        job_began = time.time()
        first, other = (in_new_process(start, recipe, rows * 3 // 4, job_began) for _ in range(2))
    times = [f"{seconds:.2f} s" for seconds in (indexing, planning, first[0], other[0])]
    counts = [f"{count:,}" for count in (documents, shards, units)]
    return [*counts, *times, f"{other[2]:,}", f"{max(first[1], other[1]) / 1e6:.0f} MB"]


def main() -> None:
    header = [
        "documents",
        "shards",
        "units",
        "indexing",
        "planning an epoch",
        "warm start, first rank",
        "any other rank",
    ]
    table("Scale", [*header, "shards that it touches", "private memory"], [measure(*case) for case in CASES])


if __name__ == "__main__":
    main()
