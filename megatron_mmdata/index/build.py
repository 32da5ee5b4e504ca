"""Shares the making of index files among threads, and with any other processes, ranks and jobs that need them."""

import contextlib
import functools
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..runtime import process
from ..runtime.process import BackgroundProcess as Process
from ..runtime.progress import Progress
from ..runtime.threads import ThreadPool, sleep_or_cancel
from ..storage.atomic import sweep
from .budget import Budget
from .task import Task

MOST_WORKERS = 64
MOST_THREADS = 16
POLL_SECONDS = 0.2
WORTH_A_PROCESS = 10.0
"""Seconds of work. A process takes about one to start, and then has a GIL of its own."""
SETTLING_SECONDS = 2.0
BUSY_SHARE = 0.8
"""Threads that use so much of their cores are not held up by the GIL, and gain nothing from being processes."""


class Place(NamedTuple):
    """Of a process's workers among those of all ranks, which start apart and so rarely collide."""

    first: int
    own: int
    total: int
    cores: int
    """That its own have between them."""


StartHelper = Callable[[list[Task], Place], Process]


def place_for(tasks: list[Task], cores: int) -> Place:
    ranks = process.world_size()
    count = min(cores, MOST_WORKERS, -(-sum(task.most_workers() for task in tasks) // ranks))
    return Place(process.rank() * count, count, ranks * count, cores)


def build_missing(tasks: list[Task], start_helper: StartHelper, *, budgeted: bool) -> None:
    """Returns when every index exists, whoever made it."""
    if tasks := list({task.key: task for task in tasks}.values()):
        place = place_for(tasks, process.cores())
        total = sum(task.entry.status.size for task in tasks)
        budget = Budget(total, place.total, tasks[0].folder) if budgeted else None
        with Progress("indexing", total, "B") as bar:
            Build(tasks, place, lambda done: bar.update(done - bar.n), budget).complete(start_helper)


class Build:
    def __init__(
        self, tasks: list[Task], place: Place, report: Callable[[int], None], budget: Budget | None = None
    ) -> None:
        """`report` is given the bytes that are done."""
        self._tasks, self._place, self._report, self._budget = tasks, place, report, budget
        self._left = dict.fromkeys(tasks, 0.0)
        """The share that is done of each task that is not."""
        self._taken: set[Task] = set()
        """Those that had nothing left to claim. One thread's asking spares the file system that of the others."""
        self._total, self._done = sum(task.entry.status.size for task in tasks), 0.0
        self._threads = self._busy = min(place.own, MOST_THREADS)
        self._helpers: list[Process] = []
        self._read = self._seconds = 0.0
        self._lock = threading.Lock()

    def complete(self, start_helper: StartHelper | None = None, *, waits: bool = True) -> None:
        """Unless it `waits`, it returns once others are at all that is left."""
        pool, began, spent = ThreadPool(self._threads, "mmdata-index"), time.monotonic(), time.process_time()

        def meanwhile() -> None:
            nonlocal began, spent
            if not self._read:  # the tokenizer is still loading
                began, spent = time.monotonic(), time.process_time()
            if start_helper and not self._helpers and (seconds := time.monotonic() - began) > SETTLING_SECONDS:
                if time.process_time() - spent < BUSY_SHARE * seconds * self._place.own:
                    self._start_helpers(start_helper)
                began, spent = time.monotonic(), time.process_time()

        try:
            for round_ in (self._pass_once, self._wait)[: 1 + waits]:
                pending = [pool.submit(round_, number) for number in range(self._threads)]
                pool.wait(pending, meanwhile)
                for future in pending:
                    future.result()
        finally:
            pool.close()
            for helper in self._helpers:
                helper.close()
        for folder in {task.folder for task in self._tasks}:
            sweep(folder)

    def encoders(self) -> int:
        helping = sum(not helper.has_ended() for helper in self._helpers)
        return max(1, self._place.cores // max(1, self._busy + helping))

    def worked(self, task: Task, read: float, written: int, seconds: float) -> None:
        size = task.entry.status.size
        with self._lock:
            self._read, self._seconds = self._read + read * size, self._seconds + seconds
        self._advance(task, self._left.get(task, 1.0) + read)
        if self._budget:
            self._budget.spend(read * size, written, seconds, 0 if task.parts else size)

    def _pass_once(self, number: int) -> None:
        place = self._place
        first, start = divmod((place.first + number) * len(self._tasks) / place.total, 1)
        goes_on = functools.partial(self._is_needed, number)
        try:
            for task in self._tasks[int(first) :] + self._tasks[: int(first)]:
                if task in self._left and task not in self._taken and goes_on():
                    self._work(task, start, goes_on)
                    if goes_on():
                        self._taken.add(task)
        finally:
            with self._lock:
                self._busy -= 1

    def _wait(self, number: int) -> None:
        """Asking again also takes over from a worker that has died. In a large job, each rank asks rarely."""
        queue, rng = deque(list(self._left) if number == 0 else ()), random.Random()
        queue.rotate(-len(queue) * self._place.first // self._place.total)
        while queue:
            if not self._work(task := queue.popleft(), rng.random(), lambda: True):
                queue.append(task)
                sleep_or_cancel(POLL_SECONDS * (1 + process.world_size() / 256))

    def _work(self, task: Task, start: float, goes_on: Callable[[], bool]) -> bool:
        if done := task.work(start, self, goes_on):
            self._advance(task, 1.0)
            self._left.pop(task, None)
        else:
            self._advance(task, task.share_done())
        return done

    def _is_needed(self, thread: int) -> bool:
        """Each helper takes the place of a thread."""
        return thread < max(1, self._place.own - len(self._helpers))

    def _advance(self, task: Task, share: float) -> None:
        with self._lock:
            if (before := self._left.get(task, 1.0)) < (share := min(1.0, share)):
                self._left[task] = share
                self._done += (share - before) * task.entry.status.size
                self._report(round(self._done))

    def _start_helpers(self, start_helper: StartHelper) -> None:
        """They are a short cut. What one fails at is met again here, where the error can be raised."""
        tasks, place = [task for task in list(self._left) if task.encoder.is_portable], self._place
        left = sum((1 - self._left.get(task, 1.0)) * task.entry.status.size for task in tasks)
        seconds = left * self._seconds / max(1.0, self._read) * place.own / place.total
        if self._busy < self._threads or len(tasks) < len(self._left):  # the threads are not short of work
            return
        with contextlib.suppress(OSError):
            for number in range(place.own - 1, 0, -1)[: int(seconds / WORTH_A_PROCESS)]:
                own = Place(place.first + number, 1, place.total, max(1, place.cores // place.own))
                self._helpers.append(start_helper(tasks, own))
