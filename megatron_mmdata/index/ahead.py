"""Indexes a source's next block while training reads this one, and says early if it will be late."""

import functools
import logging
import os
import time
from collections.abc import Callable, Sequence

from ..errors import MMDataError
from ..plan.windows import Blocks
from ..runtime import process
from ..runtime.process import Background, BackgroundThread, WorkStatus
from .build import place_for
from .helper import start_helper, work_on
from .shards import Shards
from .task import Task

log = logging.getLogger("megatron_mmdata")

EVERY_SECONDS = 0.25
FORECAST_SECONDS = 3.0
"""A forecast rests on so much of both paces, and a shorter wait than this is not worth a warning."""
MOST_LEAD = 4
REMEDY = "Run `mmdata index RECIPE` beside the job, on any machine that shares the index folder, or give it more cores."


class Ahead:
    """The plan's `Supply`. It has no thread: whoever reads rows drives it, and holds the plan's lock meanwhile."""

    def __init__(self, shards: Shards, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says whether this process is to work ahead."""
        self._shards, self._is_wanted, self.documents, self.sizes = shards, is_wanted, shards.documents, shards.sizes
        self._worker: Background | None = None
        self._tasks: dict[int, Task] = {}
        self._pid, self._due, self._lead = os.getpid(), 0.0, 1
        self._block: int | None = None
        self._first: tuple[float, float] | None = None
        """The time and the share at which this block was first read."""
        self._began, self._has_failed, self._has_warned = 0.0, False, False

    def need(self, numbers: Sequence[int]) -> None:
        began, is_late = time.monotonic(), self._block not in (None, -1)
        self.close()  # at its priority, it could hold a claim for long
        tasks = self._shards.tasks(numbers)
        if is_late := is_late and not all(task.is_done() for task in tasks.values()):
            self._lead = min(MOST_LEAD, self._lead + 1)  # validation reads in bursts
            _warn("Source %r: its next block is due, and has no index yet. %s", self._shards.source.name, REMEDY)
        self._shards.need(numbers)
        if is_late and (waited := time.monotonic() - began) > FORECAST_SECONDS:
            _warn("Source %r: its next block took %.0f s more.", self._shards.source.name, waited)

    def keep_ahead(self, blocks: Blocks, block: int, share: float) -> None:
        """Block -1 is before the first."""
        if not self._shards.missing or ((now := time.monotonic()) < self._due and block == self._block):
            return
        self._due = now + EVERY_SECONDS
        if self._pid != os.getpid():
            self._pid, self._worker = os.getpid(), None
        if block != self._block or not self._first or share < self._first[1]:
            self._block, self._first, self._has_failed, self._has_warned = block, (now, share), False, False
        if self._worker and not self._worker.has_ended():
            return self._forecast(self._worker.status().fraction_done, share)
        try:
            if self._worker:
                self._finish(self._worker.status())
            if not self._has_failed and self._is_wanted():
                self._start(blocks.lacking(0, block + self._lead, sparing=False))
        except (MMDataError, OSError) as error:  # the rows before that block are sound, and go on
            self._has_failed = True
            self.close()
            message = "Source %r: a coming block could not be indexed ahead. If that is still so when it is due, "
            _warn(message + "the run stops. %s", self._shards.source.name, error)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _start(self, numbers: list[int]) -> None:
        self._tasks, self._began = self._shards.tasks(numbers), time.monotonic()
        tasks = list({task.key: task for task in self._tasks.values()}.values())
        if tasks and all(task.is_done() for task in tasks):
            self._shards.learn(self._tasks)
        elif tasks and tasks[0].encoder.is_portable:
            self._worker = start_helper(tasks, place_for(tasks, max(1, process.cores() - 1)), ahead=True)
        elif tasks:
            self._worker = BackgroundThread(
                functools.partial(work_on, tasks, place_for(tasks, 1), True), "mmdata-ahead"
            )

    def _finish(self, news: WorkStatus) -> None:
        self.close()
        if news.error or not all(task.is_done() for task in self._tasks.values()):
            raise MMDataError(news.error or "The process that was indexing it has ended. Check the free memory.")
        self._shards.learn(self._tasks)

    def _forecast(self, done: float, share: float) -> None:
        assert self._first
        now, (since, first_share) = time.monotonic(), self._first
        if self._has_warned or share <= first_share or now - max(since, self._began) < FORECAST_SECONDS:
            return
        due = (1 - share) * (now - since) / (share - first_share)
        ready = (1 - done) * (now - self._began) / done if done else now - self._began
        if self._lead == 1 and ready > due + FORECAST_SECONDS:
            self._has_warned = True
            message = "Source %r: its next block is due in about %.0f s, but needs %s %.0f s more to be indexed, "
            about = "about" if done else "at least"
            _warn(message + "so training will wait. %s", self._shards.source.name, due, about, ready, REMEDY)


def _warn(message: str, *values: object) -> None:
    if process.rank() == 0:
        log.warning(message, *values)
