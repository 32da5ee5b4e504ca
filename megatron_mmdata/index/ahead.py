"""This module indexes a source's next block while training reads this one, and warns early if it will be late."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import MMDataError
from ..plan.windows import Blocks
from ..runtime import process
from ..runtime.process import Background, WorkStatus
from .build import build_ahead
from .shards import Shards
from .task import Task

log = logging.getLogger("megatron_mmdata")

CHECK_SECONDS = 0.25
FORECAST_SECONDS = 3.0
"""A forecast needs so much time to measure indexing and training speed. A shorter wait is not worth a warning."""
MAX_BLOCKS_AHEAD = 4
REMEDY = "Run `mmdata index RECIPE` beside the job, on any machine that shares the index folder, or give it more cores."


class _Reading(NamedTuple):
    """A _Reading says when training was first seen in a block, and how far into the block it was then."""

    block: int
    since: float
    first_fraction: float


class Ahead:
    """Ahead supplies a source's shards to the plan, and has the coming blocks indexed in the background.

    It has no thread of its own. Whoever reads rows drives it, and holds the plan's lock meanwhile.
    """

    def __init__(self, shards: Shards, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says whether this process is to work ahead."""
        self.documents = shards.documents
        self.sizes = shards.sizes
        self._shards = shards
        self._name = shards.source.name
        self._is_wanted = is_wanted
        self._pid = os.getpid()
        self._background: Background | None = None
        self._background_began = 0.0
        self._tasks: dict[int, Task] = {}
        self._blocks_ahead = 1
        self._next_check = 0.0
        self._reading: _Reading | None = None
        self._has_failed = False
        self._has_warned = False

    def need(self, numbers: Sequence[int]) -> None:
        """Returns once these shards are indexed, and warns if that keeps training waiting."""
        began = time.monotonic()
        self.close()  # At its low priority, the background could hold a claim for long.
        tasks = self._shards.tasks(numbers)
        is_training = self._reading is not None and self._reading.block >= 0
        is_late = is_training and not all(task.is_done() for task in tasks.values())
        if is_late:
            self._blocks_ahead = min(MAX_BLOCKS_AHEAD, self._blocks_ahead + 1)  # Validation reads in bursts.
            _warn("Source %r: its next block is due, and has no index yet. %s", self._name, REMEDY)
        self._shards.need(numbers)
        waited = time.monotonic() - began
        if is_late and waited > FORECAST_SECONDS:
            _warn("Source %r: its next block took %.0f s more.", self._name, waited)

    def keep_ahead(self, blocks: Blocks, block: int, share: float) -> None:
        """Is told that this share of a block of the first epoch has been read. Block -1 comes before the first."""
        if not self._shards.missing:
            return
        now = time.monotonic()
        reading = self._reading
        if reading is not None and reading.block == block and now < self._next_check:
            return
        self._next_check = now + CHECK_SECONDS
        if self._pid != os.getpid():  # The background work is that of a parent that has forked.
            self._pid = os.getpid()
            self._background = None
        if reading is None or reading.block != block or share < reading.first_fraction:
            reading = _Reading(block, since=now, first_fraction=share)
            self._reading = reading
            self._has_failed = False
            self._has_warned = False
        if self._background and not self._background.has_ended():
            self._warn_if_late(reading, share, self._background.status().fraction_done)
            return
        try:
            if self._background:
                self._collect(self._background.status())
            if not self._has_failed and self._is_wanted():
                self._start(blocks.lacking(0, block + self._blocks_ahead, sparing=False))
        except (MMDataError, OSError) as error:  # The rows before that block are sound, so they go on.
            self._has_failed = True
            self.close()
            _warn(
                "Source %r: a coming block could not be indexed ahead. If that is still so when it is due, the run "
                "stops. %s",
                self._name,
                error,
            )

    def close(self) -> None:
        """Ends the work in the background, until more is read."""
        if self._background:
            self._background.close()
        self._background = None

    def _start(self, numbers: Sequence[int]) -> None:
        self._tasks = self._shards.tasks(numbers)
        if self._are_tasks_done():
            self._shards.learn(self._tasks)
        else:
            self._background_began = time.monotonic()
            self._background = build_ahead(self._tasks.values())

    def _collect(self, status: WorkStatus) -> None:
        """Makes the shards known that the background has indexed, or raises the error with which it has ended."""
        self.close()
        if status.error is not None:
            raise MMDataError(status.error)
        if not self._are_tasks_done():
            raise MMDataError("The process that was indexing it has ended. Check the free memory.")
        self._shards.learn(self._tasks)

    def _are_tasks_done(self) -> bool:
        return all(task.is_done() for task in self._tasks.values())

    def _warn_if_late(self, reading: _Reading, fraction_read: float, fraction_indexed: float) -> None:
        """Warns once for each block if, at their speeds so far, training will reach the next before indexing ends."""
        now = time.monotonic()
        seconds_reading = now - reading.since
        seconds_indexing = now - self._background_began
        newly_read = fraction_read - reading.first_fraction
        if self._has_warned or self._blocks_ahead > 1:  # With more blocks in hand, the work is not all due so soon.
            return
        if newly_read <= 0 or min(seconds_reading, seconds_indexing) < FORECAST_SECONDS:
            return
        due_in = (1 - fraction_read) * seconds_reading / newly_read
        if fraction_indexed:
            ready_in = (1 - fraction_indexed) * seconds_indexing / fraction_indexed
        else:
            ready_in = seconds_indexing
        if ready_in > due_in + FORECAST_SECONDS:
            self._has_warned = True
            _warn(
                "Source %r: its next block is due in about %.0f s, but needs %s %.0f s more to be indexed, so training "
                "will wait. %s",
                self._name,
                due_in,
                "about" if fraction_indexed else "at least",
                ready_in,
                REMEDY,
            )


def _warn(message: str, *values: object) -> None:
    if process.rank() == 0:
        log.warning(message, *values)
