"""How fast this machine makes a stream's rows, and where the time goes."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..loader.loader import Loader
from ..recipe.recipe import Recipe
from ..recipe.topology import Topology
from ..runtime import process
from ..runtime.progress import Progress
from ..stream.stream import Stream
from . import Report


def measure(recipe: Recipe, align: int | None, size: int, workers: Sequence[int] | None, seconds: float) -> Report:
    """`size` is the micro-batch size. Each trial takes `seconds`, and rows that no other has brought into a cache."""
    cores = process.cores()
    counts = sorted(set(workers or [0, *(count for count in (1, 2, 4, 8, 16, 32) if count <= max(2, cores))]))
    stream, opening = _timed(Stream, recipe, align=align)
    with _one_torch_thread(), Progress("measuring", len(counts) + 1, " trials") as bar:
        _, first = _timed(stream.reader.read, stream.builder(Topology()), range(size))
        stages, row = _stages(stream, size, size, seconds)
        bar.update()
        trials = []
        for count in counts:
            trial, row = _trial(stream, row, size, count, seconds)
            trials.append(trial)
            bar.update()
    return {
        "cores": cores,
        "micro_batch_size": size,
        "seq_length": recipe.seq_length,
        "start_seconds": opening + first,
        "seconds_per_row": stages,
        "trials": trials,
    }


def workers_for(trials: Sequence[Report], rows_per_second: float) -> Report:
    """The fewest that were seen to keep up. If none did, as many as would if each added what the best one does."""
    threaded = [trial for trial in trials if trial["workers"]]
    enough = [trial["workers"] for trial in threaded if trial["rows_per_second"] >= rows_per_second]
    each = max(trial["rows_per_second"] / max(1, trial["workers"]) for trial in threaded or trials)
    more = max(math.ceil(rows_per_second / each), trials[-1]["workers"] + 1)
    return {"rows_per_second": rows_per_second, "workers": min(enough, default=more), "measured": bool(enough)}


def _trial(stream: Stream, row: int, size: int, workers: int, seconds: float) -> tuple[Report, int]:
    with Loader(stream, micro_batch_size=size, topology=Topology(), consumed=row, workers=workers) as loader:
        for _ in range(2 * workers + 1):  # what the threads make while they start would flatter them
            next(loader)
        began, batches, tokens = time.perf_counter(), 0, 0
        while True:
            # Threads finish at about the same time, so only whole rounds are timed.
            for batch in itertools.islice(loader, max(1, workers)):
                batches, tokens = batches + 1, tokens + batch.tokens
            if (spent := time.perf_counter() - began) >= seconds:
                break
    rates = {"rows_per_second": batches * size / spent, "tokens_per_second": tokens / spent}
    return {"workers": workers, **rates}, loader.consumed + (2 * workers + 1) * size  # past what was read ahead


def _stages(stream: Stream, first: int, size: int, seconds: float) -> tuple[dict[str, float], int]:
    """In one thread."""
    builder, row, deadline = stream.builder(Topology()), first, time.perf_counter() + seconds
    reader = stream.reader
    spent = dict.fromkeys(
        ["plan", "read", "decode", "expand"] if stream.modalities else ["plan", "read", "expand"], 0.0
    )
    while row == first or time.perf_counter() < deadline:
        rows = range(row, row + size)
        # The first call packs a window if one is due, so the second is the cost of asking alone.
        spent["plan"] += _timed(stream.plan.locate, rows)[1] - _timed(stream.plan.locate, rows)[1]
        compact, reading = _timed(reader.read, builder, rows, decode=False)
        spent["read"] += reading
        if stream.modalities:
            compact, decoding = _timed(reader.read, builder, rows)
            spent["decode"] += decoding - _timed(reader.read, builder, rows, decode=False)[1]
        spent["expand"] += _timed(builder.expand, compact)[1]
        row += size
    return {stage: max(0.0, total) / (row - first) for stage, total in spent.items()}, row


def _timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - began


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """As under torchrun. With more, one worker would use several cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
