"""This module has the workers that index units. A worker is a thread, a helper process or a Ray task.

Wherever it runs, a worker does the same thing with each task that it is given, which is `attempt`.
"""

import abc
import contextlib
import functools
import io
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import NamedTuple

from ..encode.encoder import Encoder
from ..encode.modalities import load_modalities
from ..errors import MMDataError
from ..media.base import Modality
from ..runtime.helpers import Helper, take_seats
from ..runtime.threads import ThreadPool, patience, sleep_or_cancel
from ..storage.access import Access, access, grant
from ..storage.atomic import Claim, claim, has_locks
from ..storage.cache import cache_folder
from ..storage.store import Store
from ..tokenize.base import Tokenizer
from ..tokenize.load import load_tokenizer
from .task import Task

RENEWALS_PER_PATIENCE = 5


class Outcome(NamedTuple):
    """An Outcome says how an attempt at a task has ended. The task is not done if another worker has claimed it."""

    is_done: bool
    seconds: float | None = None
    """This is how long the work took, if this worker did it."""


CountWork = Callable[[Task, float, float], None]
"""A CountWork is told how many of a task's bytes a batch has read, and how many seconds that took."""


def claims_folder(store: Store) -> Path | None:
    """Returns the folder in which all workers of a store claim their tasks. A bucket has none, and takes no locks."""
    if store.is_remote:
        return None
    folder = store.work_folder()
    return folder if has_locks(folder) else None


def attempt(task: Task, threads: Callable[[], int], is_ahead: bool, count_work: CountWork | None = None) -> Outcome:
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
            task.run(_Worker(task, held, threads, count_work))
        except _Overtaken:
            return Outcome(is_done=True)
        return Outcome(is_done=True, seconds=time.monotonic() - began)


class _Overtaken(CancelledError):
    """An _Overtaken ends the work on a task that another worker has finished first."""


class _Worker:
    """A _Worker is what a running task reports to. It keeps the task's claim alive as long as batches come."""

    def __init__(self, task: Task, held: Claim, threads: Callable[[], int], count_work: CountWork | None) -> None:
        self._task = task
        self._claim = held
        self._threads = threads
        self._count_work = count_work
        self._last_batch = time.monotonic()
        self._last_renewal = self._last_batch

    def encoding_threads(self) -> int:
        return self._threads()

    def count_work(self, bytes_read: float, bytes_written: int) -> None:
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
        super().__init__(capacity=2 * count)  # Each has its next task waiting.
        self.count = count
        self.cores = cores
        self.pool = ThreadPool(count, "mmdata-index")
        self._is_ahead = is_ahead
        self._count_work = count_work

    def close(self) -> None:
        self.pool.close()

    def _submit(self, task: Task) -> Future[Outcome]:
        return self.pool.submit(attempt, task, self._encoding_threads, self._is_ahead, self._count_work)

    def _encoding_threads(self) -> int:
        """Returns each running task's share of the cores, so that one large unit can use them all."""
        return max(1, self.cores // max(1, min(self.count, self.busy())))


class HelperWorker(Workers):
    """A HelperWorker is one process of the node's pool."""

    def __init__(self, helper: Helper, is_ahead: bool) -> None:
        super().__init__(capacity=1)
        self.helper = helper
        self._is_ahead = is_ahead

    @classmethod
    def start(cls, cores: Sequence[int], threads: int, *, is_ahead: bool) -> "HelperWorker | None":
        """Starts a helper with up to so many threads, or returns None if the seats of all these cores are taken."""
        seats = take_seats(cache_folder(), cores, threads)
        return cls(Helper(seats, idle=is_ahead), is_ahead) if seats else None

    def close(self) -> None:
        self.capacity = 0
        self.helper.close()

    def _submit(self, task: Task) -> Future[Outcome]:
        return self.helper.submit(pickle.dumps(Errand.of(task, self.helper.threads, self._is_ahead)))


class Errand(NamedTuple):
    """An Errand is a call of `attempt` for a process that has nothing else, on this machine or on another."""

    pickled_task: bytes
    granted: Access
    threads: int
    is_ahead: bool

    @classmethod
    def of(cls, task: Task, threads: int, is_ahead: bool) -> "Errand":
        pickled = io.BytesIO()
        _TaskPickler(pickled).dump(task)
        return cls(pickled.getvalue(), access(), threads, is_ahead)

    def __call__(self) -> Outcome:
        grant(self.granted)
        task = _TaskUnpickler(io.BytesIO(self.pickled_task)).load()
        return attempt(task, lambda: self.threads, self.is_ahead)


class _EncoderRecipe(NamedTuple):
    """An _EncoderRecipe stands for an Encoder in a pickle. Its parts are bytes, so that they can be keys of caches."""

    spec: bytes
    source: bytes
    encoding: str


_recipes: "weakref.WeakKeyDictionary[Encoder, _EncoderRecipe]" = weakref.WeakKeyDictionary()


class _TaskPickler(pickle.Pickler):
    """A _TaskPickler leaves out a task's Encoder, which each process loads once for all of its tasks."""

    def persistent_id(self, value: object) -> _EncoderRecipe | None:
        if not isinstance(value, Encoder):
            return None
        if value not in _recipes:
            recipe = _EncoderRecipe(pickle.dumps(value.spec), pickle.dumps(value.source), _encoding_of(value))
            _recipes[value] = recipe
        return _recipes[value]


class _TaskUnpickler(pickle.Unpickler):
    def persistent_load(self, recipe: _EncoderRecipe) -> Encoder:
        return _load_encoder(recipe)


def _encoding_of(encoder: Encoder) -> str:
    """Returns what is equal in two processes only if they make the same documents of a source."""
    return f"{encoder.digests} {encoder.tokenizer.library_major}"


@functools.cache
def _load_encoder(recipe: _EncoderRecipe) -> Encoder:
    encoder = Encoder(pickle.loads(recipe.spec), pickle.loads(recipe.source), *_load_tokenizer(recipe.spec))
    if _encoding_of(encoder) != recipe.encoding:
        raise MMDataError(
            "A worker has another tokenizer, chat template or module of `map` than the program had at its start. Give "
            "every machine the same files and packages, and do not edit them meanwhile."
        )
    return encoder


@functools.cache
def _load_tokenizer(pickled_spec: bytes) -> tuple[Tokenizer, Sequence[Modality]]:
    spec = pickle.loads(pickled_spec)
    tokenizer = load_tokenizer(spec)
    return tokenizer, load_modalities(spec, tokenizer)
