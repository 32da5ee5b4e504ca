"""`mmdata bench` measures how fast this machine makes a stream's rows, and where the time goes."""

from __future__ import annotations

import contextlib
import math
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from .base import (
    Line,
    add_align,
    add_count,
    add_json,
    add_recipe,
    bar,
    counted,
    print_report,
    settled_align,
    stdout_to_stderr,
    table,
    whole_number,
)

if TYPE_CHECKING:
    from ..stream.stream import Stream

T = TypeVar("T")

SUMMARY = "measure rows a second on this machine, and where the time goes"
EXAMPLES = """
    mmdata bench recipe.yaml
    mmdata bench pictures.yaml --micro-batch-size 2 --step-time 1.5 --global-batch-size 512 --dp 64
"""
USUAL_WORKERS = (0, 1, 2, 4, 8, 16, 32)
STAGES = {
    "plan": "shuffle, pack and blend",
    "read": "read tokens from the index",
    "transform": "run `transform` and `reverse_complement`",
    "keep": "read the `keep` fields",
    "decode": "read, decode and resize media",
    "expand": "make tensors (a GPU does this, if there is one)",
}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The speed of a Loader that has so many workers."""

    workers: int
    rows_per_second: float
    tokens_per_second: float


@dataclass(frozen=True, kw_only=True)
class WorkersNeeded:
    """How many workers keep up with a job. Unless that was `measured`, it is an estimate."""

    step_time: float
    rows_per_step: float
    rows_per_second: float
    workers: int
    measured: bool


@dataclass(frozen=True, kw_only=True)
class BenchReport:
    """What `mmdata bench` prints."""

    cores: int
    micro_batch_size: int
    seq_length: int
    start_seconds: float
    seconds_per_row: dict[str, float]
    """The keys are those of STAGES."""
    trials: list[Trial]
    need: WorkersNeeded | None


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)
    add_count(parser, "--micro-batch-size", "default: 1", default=1)
    parser.add_argument(
        "--workers", type=whole_number(0, 1024), nargs="+", metavar="N", help="default: 0, 1, 2, 4 and so on"
    )
    parser.add_argument("--seconds", type=_seconds, default=2.0, metavar="S", help="of each trial (default: 2)")
    add_align(parser)
    job = parser.add_argument_group("how many workers a job needs")
    job.add_argument("--step-time", type=_seconds, metavar="S", help="the seconds that a training step takes")
    add_count(job, "--global-batch-size", "rows in a step (default: one micro-batch for each rank)")
    add_count(job, "--dp", "the data-parallel size (default: 1)", default=1)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-9 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def run(options: Namespace) -> int:
    with stdout_to_stderr():
        report = _measure(options)
    print_report(report, _lines(report), as_json=options.json)
    return 0


def _measure(options: Namespace) -> BenchReport:
    from ..recipe.recipe import Recipe
    from ..runtime import process
    from ..runtime.progress import Progress
    from ..stream.stream import Stream

    recipe = Recipe.load(options.recipe)
    align = settled_align(recipe, options.align)
    cores = process.cores()
    if options.workers:
        worker_counts = sorted(set(options.workers))
    else:
        worker_counts = [count for count in USUAL_WORKERS if count <= max(2, cores)]

    with _one_torch_thread(), Progress("measuring", len(worker_counts) + 1, " trials") as progress:
        stream, open_seconds = _timed(lambda: Stream(recipe, align=align))
        timer = _Timer(stream, options.micro_batch_size, options.seconds)
        first_read_seconds = timer.first_read()
        seconds_per_row = timer.stages()
        progress.update()
        trials = []
        for workers in worker_counts:
            trials.append(timer.trial(workers))
            progress.update()

    need = None
    if options.step_time:
        rows = options.global_batch_size / options.dp if options.global_batch_size else options.micro_batch_size
        need = workers_needed(trials, rows, options.step_time)
    return BenchReport(
        cores=cores,
        micro_batch_size=options.micro_batch_size,
        seq_length=recipe.seq_length,
        start_seconds=open_seconds + first_read_seconds,
        seconds_per_row=seconds_per_row,
        trials=trials,
        need=need,
    )


def workers_needed(trials: Sequence[Trial], rows_per_step: float, step_time: float) -> WorkersNeeded:
    """Returns the fewest workers that were seen to keep up with one rank's steps.

    If no trial did, it estimates that each further worker adds as much as a worker did in the best trial.
    """
    rows_per_second = rows_per_step / step_time
    with_workers = [trial for trial in trials if trial.workers > 0]
    enough = [trial.workers for trial in with_workers if trial.rows_per_second >= rows_per_second]
    if enough:
        workers = min(enough)
    else:
        per_worker = max(trial.rows_per_second / max(1, trial.workers) for trial in with_workers or trials)
        workers = max(math.ceil(rows_per_second / per_worker), trials[-1].workers + 1)
    return WorkersNeeded(
        step_time=step_time,
        rows_per_step=rows_per_step,
        rows_per_second=rows_per_second,
        workers=workers,
        measured=bool(enough),
    )


class _Timer:
    """Times the reading of a stream. Each measurement takes rows that no earlier one has brought into a cache."""

    def __init__(self, stream: Stream, micro_batch_size: int, seconds: float) -> None:
        from ..recipe.topology import Topology

        self._stream = stream
        self._topology = Topology()
        self._builder = stream.builder(self._topology)
        self._size = micro_batch_size
        self._seconds = seconds
        self._next_row = 0

    def first_read(self) -> float:
        """Returns the seconds that reading the first micro-batch takes."""
        rows = self._take_rows()
        _, seconds = _timed(lambda: self._stream.reader.read(self._builder, rows))
        return seconds

    def stages(self) -> dict[str, float]:
        """Returns the seconds that a row spends in each of the STAGES that it has, in one thread."""
        spent: defaultdict[str, float] = defaultdict(float)
        first_row = self._next_row
        deadline = time.perf_counter() + self._seconds
        while self._next_row == first_row or time.perf_counter() < deadline:
            self._time_stages(self._take_rows(), spent)
        return {stage: max(0.0, spent[stage]) / (self._next_row - first_row) for stage in STAGES if stage in spent}

    def _time_stages(self, rows: range, spent: defaultdict[str, float]) -> None:
        from ..stream.timesheet import Activity

        stage_of_activity = {
            Activity.PLAN: "plan",
            Activity.TOKENS: "read",
            Activity.TRANSFORM: "transform",
            Activity.KEEP: "keep",
            **dict.fromkeys((Activity.FETCH, Activity.IMAGE, Activity.VIDEO, Activity.AUDIO), "decode"),
        }
        reader = self._stream.reader
        with reader.timesheet.entering_all() as entries:
            compact, unentered = _timed(lambda: reader.read(self._builder, rows))
        for entry, seconds in entries.items():
            spent[stage_of_activity[entry.activity]] += seconds
            unentered -= seconds
        spent["read"] += max(0.0, unentered)  # Clips that are decoded side by side may enter more.

        _, seconds = _timed(lambda: self._builder.expand(compact))
        spent["expand"] += seconds

    def trial(self, workers: int) -> Trial:
        """Returns the speed of a Loader that is read as fast as it can give."""
        from ..loader.loader import Loader

        read_ahead = 2 * workers + 1  # in micro-batches
        batches = 0
        tokens = 0
        with Loader(
            self._stream, micro_batch_size=self._size, topology=self._topology, consumed=self._next_row, workers=workers
        ) as loader:
            for _ in range(read_ahead):  # what the threads make while they start would flatter them
                next(loader)
            began = time.perf_counter()
            seconds = 0.0
            while seconds < self._seconds:
                # The threads finish at about the same time, so only whole rounds are timed.
                for _ in range(max(1, workers)):
                    tokens += next(loader).tokens
                    batches += 1
                seconds = time.perf_counter() - began
        self._next_row = loader.consumed + read_ahead * self._size
        rows = batches * self._size
        return Trial(workers=workers, rows_per_second=rows / seconds, tokens_per_second=tokens / seconds)

    def _take_rows(self) -> range:
        rows = range(self._next_row, self._next_row + self._size)
        self._next_row = rows.stop
        return rows


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    """Returns what `work` returns, and the seconds that it took."""
    began = time.perf_counter()
    result = work()
    return result, time.perf_counter() - began


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Limits torch to one thread, as torchrun does. With more, one worker would use several cores."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _lines(report: BenchReport) -> Iterator[Line]:
    size = f"{counted(report.micro_batch_size, 'row')} of {report.seq_length:,}"
    yield f"One rank on {counted(report.cores, 'core')}, with micro-batches of {size}."
    yield f"Opening the data and reading the first took {report.start_seconds:.2f} s."
    yield ""
    rates = [(trial.workers, _rate(trial.rows_per_second), _rate(trial.tokens_per_second)) for trial in report.trials]
    yield from table([("workers", "rows/s", "tokens/s"), *rates], left=0)
    yield ""
    total = sum(report.seconds_per_row.values())
    shares = {stage: seconds / total for stage, seconds in report.seconds_per_row.items()}
    yield [(f"Where a row's {total * 1e3:.3g} ms go, in one thread", "bold")]
    yield from table([(STAGES[stage], f"{share:.0%}", bar(share)) for stage, share in shares.items()])
    if report.need:
        yield ""
        yield from _need_lines(report.need)


def _need_lines(need: WorkersNeeded) -> Iterator[Line]:
    yield (
        f"A rank that takes {need.rows_per_step:g} rows in a step of {need.step_time:g} s "
        f"needs {_rate(need.rows_per_second)} rows/s."
    )
    workers = counted(need.workers, "worker")
    if need.measured:
        yield [(f"That was reached with {workers}.", "green")]
    else:
        estimate = f"It takes at least {workers}, each with a core of its own; this is an estimate."
        yield [(f"No trial with workers reached that. {estimate}", "yellow")]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
