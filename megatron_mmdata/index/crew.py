"""This module indexes units while the caller waits. index/background.py indexes them beside training."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent import futures

from ..errors import MMDataError
from ..runtime import process, timeouts
from ..runtime.helpers import HelperError
from ..runtime.progress import Progress
from ..runtime.threads import sleep_or_cancel
from .task import Task
from .workers import HelperWorker, ThreadWorkers, Workers
from .worklist import POLL_SECONDS, Share, Worklist

MAX_WORKERS = 64
MAX_THREADS = 16

WORK_SECONDS_PER_HELPER = 10.0
"""A helper process is started for so many seconds of work. It takes about one to start."""
CPU_SAMPLE_SECONDS = 2.0
BUSY_FRACTION = 0.8
"""Threads that use so much of their cores are not held up by the GIL, and would gain nothing from being processes."""

BUDGET_SWITCH = "MMDATA_INDEX_ANYWAY"
MAX_IDLE_SECONDS = 1800.0
BUDGET_SAMPLE_SECONDS = 10.0
"""The estimate of the time rests on so much work. With less, warming up would be mistaken for the speed."""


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
    is_budgeted = budgeted and os.environ.get(BUDGET_SWITCH, "0").lower() in ("", "0", "false", "no")
    with timeouts.data_pending(), contextlib.closing(_RankCrew(worklist, share, is_budgeted)) as crew:
        work_through(worklist, crew)


class Crew:
    """A Crew is the workers that one process has for a Worklist."""

    def __init__(self, workers: list[Workers]) -> None:
        self.workers = workers

    def supervise(self) -> None:
        """Is called several times a second, and may change the workers or raise."""

    def bytes_under_way(self) -> float:
        """Returns how much has been read of the units that are not done yet, as far as that is known."""
        return 0

    def recover(self, error: HelperError) -> None:
        """Lets the work go on after a worker in another process has failed, or raises."""
        raise error

    def close(self) -> None:
        for workers in self.workers:
            workers.close()


def work_through(worklist: Worklist, crew: Crew) -> None:
    """Keeps a crew busy until every task is done. Each way of running `mmdata index`, and each start, comes here."""
    with Progress("indexing", worklist.total_bytes, "B") as bar:
        while worklist.left:
            for workers in crew.workers:
                worklist.deal(workers)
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
        self._lock = threading.Lock()

    def count(self, task: Task, bytes_read: float, seconds: float) -> None:
        with self._lock:
            self.bytes_read += bytes_read
            self.seconds += seconds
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

    Each is a thread at first. If the GIL holds the threads up, helper processes take the place of all but one.
    """

    def __init__(self, worklist: Worklist, share: Share, is_budgeted: bool) -> None:
        self._worklist = worklist
        self._ranks = share.of
        self._is_budgeted = is_budgeted
        self._cores = process.cores()
        self._size = min(self._cores, MAX_WORKERS, len(worklist.left))
        self._speed = _Speed()
        self._threads = self._start_threads()
        self._cpu = _CpuMeter()
        self._began = time.monotonic()
        self._may_start_helpers = self._size > 1 and all(task.encoder.is_portable for task in worklist.left.values())
        super().__init__([self._threads])

    def supervise(self) -> None:
        self._threads.pool.report_stalls(self._began)
        if self._is_budgeted and self._speed.seconds >= BUDGET_SAMPLE_SECONDS and self._speed.bytes_read:
            self._is_budgeted = False
            self._check_budget(list(self._worklist.left.values()))
        if not self._speed.bytes_read:  # The tokenizer is still loading.
            self._cpu = _CpuMeter()
        if self._may_start_helpers and self._cpu.seconds() > CPU_SAMPLE_SECONDS:
            if self._worklist.has_ready_tasks() and self._cpu.busy_cores() < BUSY_FRACTION * self._size:
                self._start_helpers()
            self._cpu = _CpuMeter()

    def bytes_under_way(self) -> float:
        begun = {each.task.key: each.task for each in self._worklist.running.values()}
        return sum(
            min(task.size, self._speed.bytes_of_task[key]) for key, task in begun.items() if key in self._worklist.left
        )

    def recover(self, error: HelperError) -> None:
        """Goes on with the threads alone. If the fault is in the data, they meet it too, and raise it in full."""
        for helper in self.workers[1:]:
            helper.close()
        self.workers = [self._threads]
        self._threads.capacity = self._threads.count
        self._threads.cores = self._cores

    def _start_threads(self) -> ThreadWorkers:
        return ThreadWorkers(min(self._size, MAX_THREADS), self._cores, is_ahead=False, count_work=self._speed.count)

    def _check_budget(self, tasks: Sequence[Task]) -> None:
        """Raises if the rest would keep the GPUs idle for long, judging by the first seconds of the real work."""
        bytes_each = sum(task.size for task in tasks) / (self._ranks * self._size)
        idle_seconds = self._speed.seconds_for(max([bytes_each, *(task.size for task in tasks)]))
        if idle_seconds > MAX_IDLE_SECONDS:
            raise MMDataError(
                f"Indexing would take about {idle_seconds / 60:.0f} minutes, with the job's GPUs idle. Build the index "
                f"ahead of time with `mmdata index RECIPE`, or set {BUDGET_SWITCH}=1 to go on anyway."
            )

    def _start_helpers(self) -> None:
        """Starts as many helpers as the work that is left is worth, and as the node has seats for."""
        own_bytes_left = (self._worklist.total_bytes - self._worklist.done_bytes) / self._ranks
        count = min(self._size - 1, int(self._speed.seconds_for(own_bytes_left) / WORK_SECONDS_PER_HELPER))
        threads_each = self._cores // self._size
        cores = process.node_cores()
        with contextlib.suppress(OSError):
            for _ in range(count):
                if helper := HelperWorker.start(cores, threads_each, is_ahead=False):
                    self.workers.append(helper)
        helpers = len(self.workers) - 1
        if helpers:
            self._may_start_helpers = False
            self._threads.capacity = min(self._threads.count, self._size - helpers)
            self._threads.cores = self._cores - helpers * threads_each
