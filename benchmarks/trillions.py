"""A simulation of what 1,024 GPUs wait for, on 15 trillion tokens in 20,000 shards that have no index.

The costs of one core are measured in this run, on real files. The blocks are the plan's own. The cluster is assumed:
see the constants. Each worker walks the shards and their parts as `index/build.py` does, and takes what is still free.
"""

import contextlib
import heapq
import io
import itertools
import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import web_text
from corpus import VOCAB_SIZE, web_lengths, write_pair
from first_epoch import recipe_of
from measure import in_new_process, table

import megatron_mmdata as mm
from megatron_mmdata.index import task
from megatron_mmdata.index.catalog import Catalog
from megatron_mmdata.index.scan import LOOK_UP_THREADS
from megatron_mmdata.plan.windows import BLOCK_SHARDS, Blocks

TOKENS, SHARDS, GPUS = 15 * 10**12, 20_000, 1024
CORES, SPARE_CORES = 8, 1
"""For each GPU: before the first step, and during training."""
TRAINED = 10_000
"""Tokens a second for each GPU, about the pace of a model with 8 billion parameters."""
BANDWIDTH, CALLS_A_SECOND, CALL_SECONDS = 50e9, 100_000, 0.001
"""Of the shared file system: bytes and metadata calls a second for all its clients, and the latency of one call."""
CALLS_TO_LOOK, CALLS_TO_VISIT, CALLS_A_PART = 10, 12, 20
"""To look at a shard at the start, to find that it has no free part, and to claim and write a part."""


class Costs(NamedTuple):
    look: float
    """Seconds for each shard."""
    encode: float
    join: float
    """These two in seconds for each token. Joining includes the hash for the receipt."""
    plan: float
    """Seconds to the first row of a block."""
    read: float
    written: float
    documents: float
    """These three for each token."""


def measure_indexing(folder: Path) -> dict[str, float]:
    web_text.write_shard(
        path := folder / "a.parquet", [*itertools.islice(web_text.endless(web_text.sample()[0]), 60_000)]
    )
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    join, joined, recipe = task.Task._join, [], recipe_of({path: 1})
    task.Task._join = lambda *arguments: joined.append(time.perf_counter()) or join(*arguments)
    catalog, began = Catalog(recipe.index_spec()), time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        [[shard]] = catalog.open(recipe.sources).values()
    totals = {"encode": joined[0] - began, "join": time.perf_counter() - joined[0]}
    totals |= {"read": path.stat().st_size, "written": shard.index.stat().st_size, "documents": shard.summary.documents}
    return {name: total / shard.summary.tokens for name, total in totals.items()}


def measure_looking(folder: Path) -> float:
    (many := folder / "many").mkdir()
    for number in range(SHARDS):
        os.link(folder / "a.parquet", many / f"{number:05}.parquet")
    recipe = recipe_of({many: 1})
    catalog, began = Catalog(recipe.index_spec()), time.perf_counter()
    assert catalog.find(recipe.sources[0], "train").missing == SHARDS
    return (time.perf_counter() - began) / SHARDS


def measure_planning(folder: Path, documents: int) -> float:
    for number in range(BLOCK_SHARDS):
        write_pair(folder / f"{number:02}", web_lengths(documents, number), hollow=True)
    settings = {"seq_length": 8192, "tokenizer": {"vocab_size": VOCAB_SIZE}, "sources": "*.bin"}
    mm.Stream(recipe := mm.Recipe.from_dict(settings, folder=folder))
    began = time.perf_counter()
    mm.Stream(recipe)[0]
    return time.perf_counter() - began


def first_block(sizes: np.ndarray, costs: Costs, key: int) -> list[int]:
    supply = SimpleNamespace(documents=(sizes * costs.documents).astype(int).tolist())
    return sizes[list(Blocks(supply, key).get(0, 0))].tolist()


def indexing_seconds(shards: list[int], cores: int, costs: Costs, in_parts: bool) -> float:
    """Of shards with so many tokens, when each rank has so many cores."""
    parts = [
        min(task.MOST_PARTS, max(1, int(size * costs.read / task.PART_BYTES))) if in_parts else 1 for size in shards
    ]
    own = min(cores, -(-sum(parts) // GPUS))
    workers, encoders = GPUS * own, 1 if in_parts else min(task.MOST_ENCODERS, cores // own)
    call = max(CALL_SECONDS, workers / CALLS_A_SECOND)
    free, unfinished, done = list(parts), list(parts), 0.0
    taken = [set[int]() for _ in range(GPUS)]  # the shards in which a rank has found nothing left to claim
    # An event has the time, the worker, how many shards that has passed, and whether it has just finished a part.
    events = [(0.0, worker, 0, False) for worker in range(workers)]
    while events:
        now, worker, passed, has_worked = heapq.heappop(events)
        first, seen = worker * len(shards) // workers, taken[worker // own]
        unfinished[shard := (first + passed) % len(shards)] -= has_worked
        if has_worked and not unfinished[shard]:
            moved = shards[shard] * (costs.read + 2 * costs.written)
            now += max(shards[shard] * costs.join, moved * min(workers, len(shards)) / BANDWIDTH)
        if free[shard]:
            free[shard], tokens = free[shard] - 1, shards[shard] / parts[shard]
            moving = tokens * (costs.read + costs.written) * min(workers, sum(parts)) / BANDWIDTH
            now += max(tokens * costs.encode / encoders, moving) + CALLS_A_PART * call
            heapq.heappush(events, (now, worker, passed, True))
            continue
        seen.add(shard)
        while passed < len(shards) and (first + passed) % len(shards) in seen:
            passed += 1
        if passed < len(shards):
            if not free[shard := (first + passed) % len(shards)]:
                seen.add(shard)
            heapq.heappush(events, (now + CALLS_TO_VISIT * call, worker, passed, False))
        done = max(done, now)
    return done


def shown(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def scenario(sources: int, in_parts: bool, costs: Costs) -> list[str]:
    sizes = np.random.default_rng(0).uniform(0.5, 1.5, SHARDS) * TOKENS / SHARDS
    firsts = [size for key, own in enumerate(np.split(sizes, sources)) for size in first_block(own, costs, key)]
    look = SHARDS * (costs.look + CALLS_TO_LOOK * CALL_SECONDS / LOOK_UP_THREADS)
    index, ahead = (indexing_seconds(firsts, cores, costs, in_parts) for cores in (CORES, SPARE_CORES))
    times = look, index, look + index + sources * costs.plan, ahead, sum(firsts) / (GPUS * TRAINED)
    return [f"{sources}", "in parts" if in_parts else "by one reader", *map(shown, times)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        measured = in_new_process(measure_indexing, folder := Path(name))
        look = in_new_process(measure_looking, folder)
        plan = in_new_process(measure_planning, folder, int(measured["documents"] * TOKENS / SHARDS))
    costs = Costs(look=look, plan=plan, **measured)
    rates = [f"{1e-6 / costs.encode:.1f}", f"{1e-6 / costs.join:.0f}", f"{look * 1e3:.2f} ms", f"{plan:.2f} s"]
    header = ["tokenizing, M tokens/s", "joining parts, M tokens/s", "looking at a shard", "planning a block"]
    table("What one core does, for the simulation", header, [rates])
    header = ["sources", "a shard is read", "looking at all shards", "indexing the first blocks", "first batch"]
    header += ["indexing the next blocks", "training on them"]
    rows = [scenario(sources, in_parts, costs) for in_parts in (True, False) for sources in (1, 10)]
    table("A simulation of 15 trillion tokens in 20,000 shards on 1,024 GPUs", header, rows)


if __name__ == "__main__":
    main()
