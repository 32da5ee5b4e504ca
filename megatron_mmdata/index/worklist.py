"""This module decides which worker indexes which unit, with no coordinator and no messages between processes.

Every rank, or task of a Slurm array, has the same list of tasks. It gives its own share to its workers, and then goes
on to whatever the store still lacks. In a folder, claims keep two workers from doing the same unit. A bucket has no
claims, so a process leaves the others' units alone until they are overdue. Either way a unit that is done twice only
costs time, since it has the same bytes whoever makes it.
"""

import functools
import random
import time
import zlib
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from ..runtime import process
from ..runtime.threads import patience
from .task import Task, unfinished
from .workers import Outcome, Workers, claims_folder

POLL_SECONDS = 0.2
RANKS_PER_POLL = 256
"""The pause between two looks at the store grows once for so many ranks."""
MAX_POLL_SECONDS = 30.0
LARGE_BYTES = 1 << 26
"""Units of this size or more are begun first, so that none of them is left to run alone at the end."""
ASSUMED_BYTES_PER_SECOND = 1e6


class Share(NamedTuple):
    """A Share is one of so many parts of every list of tasks. It does not depend on which of them are done by now."""

    number: int
    of: int

    @classmethod
    def of_rank(cls) -> "Share":
        return cls(process.rank() % process.world_size(), process.world_size())

    def holds(self, task: Task) -> bool:
        first = zlib.crc32(task.encoder.source.name.encode())  # Small sources do not all fall to the first share.
        return (first + task.number) % self.of == self.number

    def following(self) -> "Share":
        return Share((self.number + 1) % self.of, self.of)


EVERYTHING = Share(0, of=1)


class _Attempt(NamedTuple):
    """An _Attempt is a task that this process has given to some of its workers."""

    task: Task
    workers: Workers


class Worklist:
    """A Worklist is one process's view of some tasks. One thread calls `update` and `deal` until none is `left`."""

    def __init__(self, tasks: Iterable[Task], share: Share, *, is_urgent: bool = True) -> None:
        """A list that is not urgent looks at the store less and less often, since that takes the trainer's GIL."""
        self.left = {task.key: task for task in tasks}  # Two sources may have a file in common.
        self.total_bytes = sum(task.size for task in self.left.values())
        self.done_bytes = 0
        self.running: dict[Future[Outcome], _Attempt] = {}
        self._share = share
        self._is_urgent = is_urgent
        self._began = time.monotonic()
        self._has_claims = functools.cache(lambda store: claims_folder(store) is not None)
        own = [task for task in self.left.values() if share.holds(task)]
        self._ready = _in_order(own, shuffled=any(task.store.is_remote for task in own))
        self._waiting_since: float | None = None
        self._next_look = 0.0
        self._last_given: dict[str, float] = {}
        self._takeovers: Counter[str] = Counter()
        self._timed_bytes = 0
        self._timed_seconds = 0.0

    def has_ready_tasks(self) -> bool:
        return bool(self._ready)

    def seconds_per_byte(self) -> float | None:
        """Returns how long one worker has taken for a byte, once this process has had a unit done."""
        return self._timed_seconds / self._timed_bytes if self._timed_bytes else None

    def next_task_for(self, workers: Workers) -> Task | None:
        return next(filter(workers.accepts, self._ready), None)

    def deal(self, workers: Workers) -> None:
        """Gives the workers as many tasks as they have room for."""
        while self._ready and workers.has_room():
            task = self.next_task_for(workers)
            if task is None:
                return
            self._ready.remove(task)
            if task.key in self.left:
                self._last_given[task.key] = time.monotonic()
                self.running[workers.give(task)] = _Attempt(task, workers)

    def update(self) -> None:
        """Takes note of what has been done, here or elsewhere. It raises a worker's error, and keeps that task."""
        for future in [future for future in self.running if future.done()]:
            task = self.running.pop(future).task
            if task.key not in self.left:
                continue
            if future.exception():
                self._ready.appendleft(task)
            outcome = future.result()
            if outcome.seconds is not None:
                self._timed_bytes += task.size
                self._timed_seconds += outcome.seconds
            if outcome.is_done:
                self._finish(task.key)
        if not self._ready:
            self.look_at_store()

    def look_at_store(self) -> None:
        """Finds out what the others have done, unless it has just looked. With nothing ready, it tries their tasks."""
        began = time.monotonic()
        if not self.left or began < self._next_look:
            return
        lacking = unfinished(list(self.left.values()))
        for key in self.left.keys() - {task.key for task in lacking}:
            self._finish(key)
        if not self._ready:
            self._ready = _in_order(self._to_take_over(lacking, began), shuffled=True)

        now = time.monotonic()
        pause = POLL_SECONDS * (1 + self._share.of / RANKS_PER_POLL)
        if not self._is_urgent:
            pause = max(pause, min(MAX_POLL_SECONDS, (now - self._began) / 4))
        self._next_look = now + max(pause, 4 * (now - began))

    def _finish(self, key: str) -> None:
        self.done_bytes += self.left.pop(key).size
        self._last_given.pop(key, None)

    def _to_take_over(self, lacking: list[Task], now: float) -> list[Task]:
        """Returns the tasks that this process may try, now that it has given out its own share."""
        if self._waiting_since is None:
            self._waiting_since = now
        in_this_process = {each.task.key for each in self.running.values() if each.workers.is_in_this_process}
        given_out = {each.task.key for each in self.running.values()}
        ready = []
        for task in lacking:
            if task.key in in_this_process:  # A thread that stalls is reported, and another would stall too.
                continue
            if task.key not in given_out and self._has_claims(task.store):
                ready.append(task)
            elif now - self._last_given.get(task.key, self._waiting_since) > self._seconds_allowed(task):
                self._takeovers[task.key] += 1
                ready.append(task)
        return ready

    def _seconds_allowed(self, task: Task) -> float:
        """Returns how long a worker whose progress cannot be seen gets for a task. It doubles with each takeover."""
        expected = task.size * (self.seconds_per_byte() or 1 / ASSUMED_BYTES_PER_SECOND)
        return (patience() + 2 * expected) * 2.0 ** self._takeovers[task.key]


def _in_order(tasks: list[Task], *, shuffled: bool) -> deque[Task]:
    """Returns the tasks with the large ones first. Processes that shuffle them rarely meet at the same one."""
    if shuffled:
        random.Random().shuffle(tasks)  # The global generator is the trainer's.
    return deque(sorted(tasks, key=lambda task: -(task.size // LARGE_BYTES)))
