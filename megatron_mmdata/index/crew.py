"""This module indexes units while the caller waits. index/background.py indexes them beside training."""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent import futures

from ..errors import MMDataError
from ..runtime import process, timeouts
from ..runtime.helpers import HelperError
from ..runtime.progress import Progress
from ..runtime.threads import sleep_or_cancel
from ..runtime.tuning import quick_thread_switches, rare_collections
from ..tokenize.base import Tokenizer
from .lending import Lender
from .task import Task
from .workers import HelperWorker, ThreadWorkers, Workers, close_all
from .worklist import POLL_SECONDS, Share, Worklist

log = logging.getLogger("megatron_mmdata")

MAX_WORKERS = 64
MAX_THREADS = 16

MIN_SECONDS_LEFT = 2.0
"""Helper processes take about a second to start, and are started only for work that would last longer than this."""
HELPERS_PER_SECOND_LEFT = 2
CPU_SAMPLE_SECONDS = 0.3
BUSY_FRACTION = 0.9
"""Threads that use so much of their cores are not held up by the GIL, and would gain nothing from being processes."""

BUDGET_SWITCH = "MMDATA_INDEX_ANYWAY"
MAX_IDLE_SECONDS = 1800.0
BUDGET_SAMPLE_SECONDS = 10.0
"""The estimate of the time rests on so much work. With less, warming up would be mistaken for the speed."""

_slow_tokenizers: "weakref.WeakSet[Tokenizer]" = weakref.WeakSet()


def build_missing(tasks: Iterable[Task], *, budgeted: bool = False, share: Share | None = None) -> None:
    """Works on the tasks with this rank's cores, and returns when every one is done, by whomever.

    It begins with its `share`, which by default is this rank's. If it is `budgeted`, it stops early when the work would
    keep a job's GPUs idle for long.
    """
    share = share or Share.of_rank()
    worklist = Worklist(tasks, share)
    worklist.look_at_store()
    if not worklist.left:
        return
    warn_of_slow_tokenizers(worklist)
    is_budgeted = budgeted and os.environ.get(BUDGET_SWITCH, "0").lower() in ("", "0", "false", "no")
    crew = _RankCrew(worklist, share, is_budgeted)
    with timeouts.data_pending(), rare_collections(), contextlib.closing(crew):
        work_through(worklist, crew)


def warn_of_slow_tokenizers(worklist: Worklist) -> None:
    """Says once for each tokenizer if it will be slow. Asking also stores its tables, which every helper then loads."""
    text_bytes: Counter[Tokenizer] = Counter()
    for task in worklist.left.values():
        text_bytes[task.encoder.tokenizer] += task.size
    for tokenizer, size in text_bytes.items():
        if tokenizer not in _slow_tokenizers and (cause := tokenizer.slow_path(size)):
            _slow_tokenizers.add(tokenizer)
            if process.rank() == 0:
                log.warning("%s", cause)


class Crew:
    """A Crew is the workers that one process has for a Worklist."""

    def __init__(self, workers: list[Workers]) -> None:
        self.workers = workers

    def deal(self, worklist: Worklist) -> None:
        for workers in self.workers:
            worklist.deal(workers)

    def supervise(self) -> None:
        """Is called several times a second, and may change the workers or raise."""

    def bytes_under_way(self) -> float:
        """Returns how much has been read of the units that are not done yet, as far as that is known."""
        return 0

    def recover(self, error: HelperError) -> None:
        """Lets the work go on after a worker in another process has failed, or raises."""
        raise error

    def close(self) -> None:
        close_all(self.workers)


def work_through(worklist: Worklist, crew: Crew) -> None:
    """Keeps a crew busy until every task is done. Each way of running `mmdata index`, and each start, comes here."""
    with Progress("indexing", worklist.total_bytes, "B") as bar:
        while worklist.left:
            crew.deal(worklist)
            if worklist.running:
                futures.wait(worklist.running, POLL_SECONDS, futures.FIRST_COMPLETED)
            sleep_or_cancel(0 if worklist.running else POLL_SECONDS / 4)
            try:
                worklist.update()
            except HelperError as error:
                crew.recover(error)
            crew.supervise()
            bar.update(max(0, round(worklist.done_bytes + crew.bytes_under_way()) - bar.n))


class _Speed:
    """A _Speed adds up what this process's threads have read, and how long that took them."""

    def __init__(self) -> None:
        self.bytes_read = 0.0
        self.seconds = 0.0
        self.bytes_of_task: Counter[str] = Counter()
        self.share_of_core = 1.0
        """Each thread gets this much of a core, and would take so much less time if it had a whole one."""
        self._lock = threading.Lock()

    def count(self, task: Task, bytes_read: float, seconds: float) -> None:
        with self._lock:
            self.bytes_read += bytes_read
            self.seconds += seconds * self.share_of_core
            self.bytes_of_task[task.key] += round(bytes_read)

    def seconds_for(self, size: float) -> float:
        """Returns how long one worker takes for so many bytes."""
        return size * self.seconds / max(1.0, self.bytes_read)


class _CpuMeter:
    """A _CpuMeter measures how many cores this process has kept busy since the meter was made."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._cpu_began = time.process_time()

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def busy_cores(self) -> float:
        return (time.process_time() - self._cpu_began) / self.seconds()


class _RankCrew(Crew):
    """A _RankCrew has a worker for each of a rank's cores.

    Each is a thread at first. If the GIL holds the threads up, helper processes take the place of all but one. A helper
    takes whole units while there are any, and then batches of the units that the threads are reading.
    """

    def __init__(self, worklist: Worklist, share: Share, is_budgeted: bool) -> None:
        self._worklist = worklist
        self._ranks = share.of
        self._is_budgeted = is_budgeted
        self._cores = process.cores()
        self._size = min(self._cores, MAX_WORKERS, len(worklist.left))
        self._encoders = list(dict.fromkeys(task.encoder for task in worklist.left.values()))
        self._speed = _Speed()
        self._lender = Lender(self._cores)
        count = min(self._size, MAX_THREADS)
        self._threads = ThreadWorkers(count, self._cores, is_ahead=False, count_work=self._speed.count)
        self._threads.task_cores = self._threads.task_cores._replace(run_anywhere=self._lender.run)
        self._may_start_helpers = self._cores > 1
        self._starting: dict[futures.Future[int], HelperWorker] = {}
        """These helpers are loading the tokenizer, and get no work until they have."""
        self._cpu = _CpuMeter()
        self._began = time.monotonic()
        self._done_at_start = worklist.done_bytes
        self._tuning = contextlib.ExitStack()
        super().__init__([self._threads])

    def deal(self, worklist: Worklist) -> None:
        with self._lender.changed:
            for workers in reversed(self.workers):  # The helpers come first.
                worklist.deal(workers)
            helpers = self._lender.helpers
            self._lender.has_units_for_helpers = bool(helpers and worklist.next_task_for(helpers[0]))
            self._lender.changed.notify_all()

    def supervise(self) -> None:
        self._threads.pool.report_stalls(self._began)
        is_budget_due = self._is_budgeted and self._speed.seconds >= BUDGET_SAMPLE_SECONDS and self._speed.bytes_read
        if self._may_start_helpers and (is_budget_due or self._cpu.seconds() > CPU_SAMPLE_SECONDS):
            if self._cpu.busy_cores() < BUSY_FRACTION * self._cores:
                self._start_helpers()
            self._cpu = _CpuMeter()
        if is_budget_due and not self._starting:  # Otherwise the speed is about to change.
            self._is_budgeted = False
            self._check_budget(list(self._worklist.left.values()))
        for loaded in [future for future in self._starting if future.done()]:
            self._take_on(self._starting.pop(loaded), loaded.exception())

        helpers_at_units = sum(helper.busy() for helper in self._lender.helpers)
        self._speed.share_of_core = min(1, (self._cores - helpers_at_units) / max(1, self._threads.busy()))

    def bytes_under_way(self) -> float:
        begun = {each.task.key: each.task for each in self._worklist.running.values()}
        return sum(
            min(task.size, self._speed.bytes_of_task[key]) for key, task in begun.items() if key in self._worklist.left
        )

    def recover(self, error: HelperError) -> None:
        """Goes on with the threads alone. If the fault is in the data, they meet it too, and raise it in full."""
        helpers = self._lender.helpers
        self._set_helpers([])
        close_all(helpers)

    def close(self) -> None:
        self._tuning.close()
        close_all([*reversed(self.workers), *self._starting.values()])

    def _check_budget(self, tasks: Sequence[Task]) -> None:
        """Raises if the rest would keep the GPUs idle for long, judging by the first seconds of the real work."""
        bytes_each = sum(task.size for task in tasks) / (self._ranks * self._size)
        idle_seconds = self._speed.seconds_for(max([bytes_each, *(task.size for task in tasks)]))
        if idle_seconds > MAX_IDLE_SECONDS:
            raise MMDataError(
                f"Indexing would take about {idle_seconds / 60:.0f} minutes, with the job's GPUs idle. Build the index "
                f"ahead of time with `mmdata index RECIPE`, or set {BUDGET_SWITCH}=1 to go on anyway."
            )

    def _seconds_left(self) -> float:
        """Returns how long the rest will take at the pace so far. Until there is a pace, it is the time so far."""
        seconds = time.monotonic() - self._began
        done_bytes = self._worklist.done_bytes + self.bytes_under_way()
        if done_bytes <= self._done_at_start:
            return seconds
        return seconds * (self._worklist.total_bytes - done_bytes) / (done_bytes - self._done_at_start)

    def _start_helpers(self) -> None:
        """Starts as many helpers as the work that is left is worth, and as the node has seats for."""
        seconds_left = self._seconds_left()
        if seconds_left < MIN_SECONDS_LEFT or not (self._worklist.has_ready_tasks() or self._lender.is_wanted):
            return
        encoder = next((each for each in self._encoders if each.is_portable), None)
        if encoder is None:
            self._may_start_helpers = not all(each.map_obstacle() for each in self._encoders)
        else:
            workers = min(self._cores, MAX_WORKERS)
            cores = process.node_cores()
            with contextlib.suppress(OSError):
                for _ in range(min(workers - 1, int(HELPERS_PER_SECOND_LEFT * seconds_left))):
                    if helper := HelperWorker.start(cores, self._cores // workers, is_ahead=False):
                        self._starting[helper.call(os.getpid, encoder)] = helper
            self._may_start_helpers = not self._starting
        if not self._may_start_helpers:
            for each in self._encoders:
                _warn_if_bound(each.source.name, each.map_obstacle())

    def _take_on(self, helper: HelperWorker, failure: BaseException | None) -> None:
        """Gives work to a helper that has loaded the tokenizer, and closes one that could not."""
        if failure is None:
            self._tuning.enter_context(quick_thread_switches())
            self._set_helpers([*self._lender.helpers, helper])
            return
        helper.close()
        if not self._starting and not self._lender.helpers and process.rank() == 0:
            log.warning(
                "Indexing goes on in threads, which is slower, since no helper process could start: %s", failure
            )

    def _set_helpers(self, helpers: list[HelperWorker]) -> None:
        with self._lender.changed:
            self._lender.helpers = helpers
            self._lender.changed.notify_all()
        self.workers = [self._threads, *helpers]
        self._threads.capacity = max(1, min(self._threads.count, self._cores - len(helpers)))
        # Batches are written in order, so each core needs a second one to go on with while an earlier one is late.
        self._threads.cores = 2 * self._cores if helpers else self._cores
        self._speed.bytes_read = self._speed.seconds = 0.0


def _warn_if_bound(source_name: str, obstacle: str) -> None:
    if obstacle and process.rank() == 0:
        log.warning(
            "Source %r: its `map` cannot be copied to other processes (%s), so it runs under one GIL. Give the "
            "function a module of its own, which this program does not import.",
            source_name,
            obstacle,
        )
