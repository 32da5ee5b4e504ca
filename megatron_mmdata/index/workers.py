"""This module has the workers that index units. A worker is a thread, a helper process or a Ray task.

Wherever it runs, a worker does the same thing with each task that it is given, which is `attempt`.
"""

import abc
import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from ..encode.encoder import Encoder
from ..runtime.helpers import Helper, take_seats
from ..runtime.threads import ThreadPool, patience, sleep_or_cancel
from ..storage.atomic import Claim, claim, has_locks
from ..storage.cache import cache_folder
from ..storage.store import Store
from .errands import Errand
from .task import Task

RENEWALS_PER_PATIENCE = 5

T = TypeVar("T")


class Outcome(NamedTuple):
    """An Outcome says how an attempt at a task has ended. The task is not done if another worker has claimed it."""

    is_done: bool
    seconds: float | None = None
    """This is how long the work took, if this worker did it."""


CountWork = Callable[[Task, float, float], None]
"""A CountWork is told how many of a task's bytes a batch has read, and how many seconds that took."""


class Cores(NamedTuple):
    """Cores are what the work on one task may use."""

    threads: Callable[[], int]
    """This returns how many threads may encode for the task just now."""
    run_anywhere: Callable[[Encoder, Callable[[], Any]], Any] = lambda _, call: call()
    """This is `Worker.run_anywhere`."""


def claims_folder(store: Store) -> Path | None:
    """Returns the folder in which all workers of a store claim their tasks. A bucket has none, and takes no locks."""
    if store.is_remote:
        return None
    folder = store.work_folder()
    return folder if has_locks(folder) else None


def attempt(task: Task, cores: Cores, is_ahead: bool, count_work: CountWork | None = None) -> Outcome:
    """Indexes a unit, unless it is done or someone else has claimed it. It never waits for another worker.

    Work that `is_ahead` of training has a low priority, so its claim does not hold up a rank that needs the unit now.
    """
    if task.is_done():
        return Outcome(is_done=True)
    folder = claims_folder(task.store)
    claiming = claim(folder / f"{task.key}.lock", yields=is_ahead) if folder else contextlib.nullcontext(Claim(True))
    with claiming as held:
        if not held:
            return Outcome(is_done=False)
        if folder and task.is_done():  # The last holder may have finished just now.
            return Outcome(is_done=True)
        began = time.monotonic()
        try:
            task.run(_Worker(task, held, cores, count_work))
        except _Overtaken:
            return Outcome(is_done=True)
        return Outcome(is_done=True, seconds=time.monotonic() - began)


class _Overtaken(CancelledError):
    """An _Overtaken ends the work on a task that another worker has finished first."""


class _Worker:
    """A _Worker is what a running task reports to. It keeps the task's claim alive as long as batches come."""

    def __init__(self, task: Task, held: Claim, cores: Cores, count_work: CountWork | None) -> None:
        self._task = task
        self._claim = held
        self._cores = cores
        self._count_work = count_work
        self._last_batch = time.monotonic()
        self._last_renewal = self._last_batch

    def encoding_threads(self) -> int:
        return self._cores.threads()

    def run_anywhere(self, encoder: Encoder, call: Callable[[], T]) -> T:
        return cast(T, self._cores.run_anywhere(encoder, call))

    def count_work(self, bytes_read: float) -> None:
        sleep_or_cancel()
        now = time.monotonic()
        if self._count_work:
            self._count_work(self._task, bytes_read, now - self._last_batch)
        self._last_batch = now
        if now - self._last_renewal > patience() / RENEWALS_PER_PATIENCE:
            self._last_renewal = now
            self._claim.renew()
            if self._task.is_done():
                raise _Overtaken


class Workers(abc.ABC):
    """Workers are some workers of one kind, which this process gives tasks to."""

    is_in_this_process = False

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The most tasks that these workers are given at a time."""
        self._given: list[Future[Outcome]] = []

    def has_room(self) -> bool:
        if len(self._given) >= self.capacity:
            self._given = [future for future in self._given if not future.done()]
        return len(self._given) < self.capacity

    def accepts(self, task: Task) -> bool:
        return True

    def give(self, task: Task) -> Future[Outcome]:
        future = self._submit(task)
        self._given.append(future)
        return future

    def busy(self) -> int:
        return sum(not future.done() for future in self._given)

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the work that is still running."""

    @abc.abstractmethod
    def _submit(self, task: Task) -> Future[Outcome]: ...


class ThreadWorkers(Workers):
    """ThreadWorkers are threads of this process. They start at once, and have the `map` that the program has set up."""

    is_in_this_process = True

    def __init__(self, count: int, cores: int, *, is_ahead: bool, count_work: CountWork | None = None) -> None:
        super().__init__(capacity=count)
        self.task_cores = Cores(self._encoding_threads)
        self.count = count
        self.cores = cores
        self.pool = ThreadPool(count, "mmdata-index")
        self._is_ahead = is_ahead
        self._count_work = count_work

    def close(self) -> None:
        self.pool.close()

    def _submit(self, task: Task) -> Future[Outcome]:
        return self.pool.submit(attempt, task, self.task_cores, self._is_ahead, self._count_work)

    def _encoding_threads(self) -> int:
        """Returns each running task's share of the cores, so that one large unit can use them all."""
        return max(1, self.cores // max(1, min(self.count, self.busy())))


class HelperWorker(Workers):
    """A HelperWorker is one process of the node's pool."""

    def __init__(self, helper: Helper, is_ahead: bool) -> None:
        super().__init__(capacity=1)
        self.helper = helper
        self.is_borrowed = False
        """This is true while it encodes a batch for a thread of this process."""
        self._sent_recipes: set[bytes] = set()
        self._is_ahead = is_ahead

    @classmethod
    def start(cls, cores: Sequence[int], threads: int, *, is_ahead: bool) -> "HelperWorker | None":
        """Starts a helper with up to so many threads, or returns None if the seats of all these cores are taken."""
        seats = take_seats(cache_folder(), cores, threads)
        return cls(Helper(seats, idle=is_ahead), is_ahead) if seats else None

    def has_room(self) -> bool:
        return not self.is_borrowed and super().has_room()

    def accepts(self, task: Task) -> bool:
        return task.encoder.is_portable

    def call(self, function: Callable[[], T], encoder: Encoder) -> Future[T]:
        """Has the process load the encoder if it has not yet, and call a function that may refer to it."""
        return self.helper.submit(pickle.dumps(Errand.of(function, encoder, self._sent_recipes)))

    def close(self) -> None:
        self.capacity = 0
        self.helper.close()

    def _submit(self, task: Task) -> Future[Outcome]:
        return self.call(functools.partial(attempt_in_worker, task, self.helper.threads, self._is_ahead), task.encoder)


def close_all(workers: Sequence[Workers]) -> None:
    """Closes some workers. Their processes end side by side, since each takes a moment."""
    for each in workers:
        if isinstance(each, HelperWorker):
            each.helper.terminate()
    for each in workers:
        each.close()


def attempt_in_worker(task: Task, threads: int, is_ahead: bool) -> Outcome:
    """Is `attempt` for a process that has been started to do nothing else."""
    return attempt(task, Cores(lambda: threads), is_ahead)
