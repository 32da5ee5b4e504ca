"""This module has a source's next block indexed and fetched while training reads this one, and warns if it is late."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..errors import MMDataError
from ..plan.supply import Outlook
from ..runtime import process, timeouts
from ..runtime.threads import ThreadPool
from ..storage.file_cache import LocalFile
from .background import Request
from .shards import Shards
from .task import Task, unfinished

log = logging.getLogger("megatron_mmdata")

CHECK_SECONDS = 0.25
FORECAST_SECONDS = 3.0
"""A forecast needs so much time to measure indexing and training speed. A shorter wait is not worth a warning."""
MAX_BLOCKS_AHEAD = 4
REMEDY = "Run `mmdata index RECIPE` beside the job, on any machine that shares the index, or give the job more cores."


class _Reading(NamedTuple):
    """A _Reading says when training was first seen in a block, and how far into the block it was then."""

    epoch: int
    block: int
    since: float
    first_share: float

    def seconds_left(self, share: float) -> float | None:
        """Returns how long the rest of the block will last, or None until some of it has been read."""
        if share <= self.first_share:
            return None
        return (1 - share) * (time.monotonic() - self.since) / (share - self.first_share)


class _Fetch:
    """A _Fetch brings some units to this node in the background, and keeps them there as long as it lives.

    All sources share one thread, which ends with the last _Fetch.
    """

    _shared_pool: "weakref.ref[ThreadPool] | None" = None

    def __init__(self, shards: Shards, numbers: Sequence[int]) -> None:
        self.numbers = frozenset(numbers)
        self._pool = (_Fetch._shared_pool and _Fetch._shared_pool()) or ThreadPool(1, "mmdata-fetch-ahead")
        _Fetch._shared_pool = weakref.ref(self._pool)
        fetch = timeouts.data_pending()(shards.fetch) if shards.is_remote else shards.fetch
        self.future: Future[dict[str, LocalFile]] = self._pool.submit(fetch, numbers)

    def has(self, numbers: Sequence[int]) -> bool:
        return self.future.done() and not self.future.exception() and self.numbers.issuperset(numbers)


class Ahead:
    """Ahead supplies a source's units to the plan, and has the coming blocks made ready in the background.

    It has no thread of its own. Whoever reads rows drives it, one call at a time.
    """

    def __init__(self, shards: Shards, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` says whether this process is to work ahead."""
        self.documents = shards.documents
        self.sizes = shards.sizes
        self._shards = shards
        self._name = shards.source.name
        self._is_wanted = is_wanted
        self._pid = os.getpid()
        self._request: Request | None = None
        self._tasks: dict[int, Task] = {}
        self._fetch: _Fetch | None = None
        self._needed_files: dict[str, LocalFile] = {}
        """These keep the block that `need` has fetched on the node, until it has been opened."""
        self._blocks_ahead = 1
        self._next_check = 0.0
        self._reading: _Reading | None = None
        self._has_failed = False
        self._has_warned = False

    def is_ready(self, numbers: Sequence[int]) -> bool:
        if self._shards.unknown(numbers):
            return False
        fetch = self._fetch
        return not self._shards.is_remote or (fetch is not None and fetch.has(numbers))

    def index(self, numbers: Sequence[int]) -> None:
        """Returns once these units are indexed, and warns if that keeps training waiting."""
        self._forget_parents_work()
        began = time.monotonic()
        is_late = self._is_training() and bool(unfinished(list(self._shards.tasks(numbers).values())))
        if is_late:
            self._blocks_ahead = min(MAX_BLOCKS_AHEAD, self._blocks_ahead + 1)  # Validation reads in bursts.
            _warn("Source %r: its next block is due, and has no index yet. %s", self._name, REMEDY)
        self._shards.need(numbers)  # The background goes on meanwhile, since it may have nearly finished a large unit.
        if is_late:
            self._withdraw_request()
            if (waited := time.monotonic() - began) > FORECAST_SECONDS:
                _warn("Source %r: its next block took %.0f s more.", self._name, waited)

    def need(self, numbers: Sequence[int]) -> None:
        """Returns once these units are indexed, and are on this node."""
        self.index(numbers)
        if not self._shards.is_remote:
            return
        began = time.monotonic()
        with timeouts.data_pending():
            self._needed_files = self._shards.fetch(numbers)
        waited = time.monotonic() - began
        if self._is_training() and waited > FORECAST_SECONDS:
            _warn("Source %r: training waited %.0f s for a block from %s.", self._name, waited, self._shards.store)

    def prepare(self, outlook: Outlook) -> None:
        """Takes note of where training is, and has what comes after it indexed and fetched."""
        now = time.monotonic()
        reading = self._reading
        is_same_block = reading is not None and (reading.epoch, reading.block) == (outlook.epoch, outlook.block)
        if is_same_block and now < self._next_check:
            return
        self._next_check = now + CHECK_SECONDS
        self._forget_parents_work()
        if reading is None or not is_same_block or outlook.share < reading.first_share:
            reading = _Reading(outlook.epoch, outlook.block, since=now, first_share=outlook.share)
            self._reading = reading
            self._needed_files = {}
            self._has_failed = False
            self._has_warned = False
        if not self._is_wanted():
            return
        if self._shards.missing and not self._has_failed:
            self._index_ahead(outlook, reading)
        self._fetch_ahead(outlook.coming(1))

    def close(self) -> None:
        """Ends the work in the background, until more is read."""
        self._forget_parents_work()
        self._withdraw_request()
        self._drop_fetch()
        self._needed_files = {}

    def _is_training(self) -> bool:
        return self._reading is not None and self._reading.block >= 0

    def _forget_parents_work(self) -> None:
        """Drops the background work of a parent that has forked, whose threads this process does not have."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._request = None
            self._fetch = None

    def _index_ahead(self, outlook: Outlook, reading: _Reading) -> None:
        request = self._request
        if request and not request.has_ended():
            self._follow(request, reading, outlook.share)
            return
        self._request = None
        try:
            if request and request.error:
                raise request.error
            if request:
                self._shards.learn(self._tasks)
            self._tasks = self._shards.tasks(outlook.coming(self._blocks_ahead))
            if self._tasks:
                self._request = Request(list(self._tasks.values()))
        except (MMDataError, OSError) as error:  # The rows before that block are sound, so they go on.
            self._has_failed = True
            _warn(
                "Source %r: a coming block could not be indexed ahead. If that is still so when it is due, the run "
                "stops. %s",
                self._name,
                error,
            )

    def _fetch_ahead(self, numbers: Sequence[int]) -> None:
        """Has a block downloaded and compared with its checksums. If that fails, `need` tries again, and raises."""
        shards = self._shards
        if not shards.is_remote and len(numbers) == len(shards):  # The only block has been checked when it was opened.
            return
        if self._fetch and self._fetch.numbers.issuperset(numbers):
            return
        self._drop_fetch()
        if numbers and not shards.unknown(numbers):
            self._fetch = _Fetch(shards, numbers)

    def _drop_fetch(self) -> None:
        fetch, self._fetch = self._fetch, None
        if fetch:
            fetch.future.cancel()

    def _withdraw_request(self) -> None:
        if self._request:
            self._request.withdraw()
        self._request = None

    def _follow(self, request: Request, reading: _Reading, share: float) -> None:
        """Tells the pool when the block is due, and warns once if it will not be ready, at the speeds so far."""
        now = time.monotonic()
        due_in = reading.seconds_left(share)
        if due_in is None:
            return
        request.due = now + due_in
        if self._has_warned or self._blocks_ahead > 1:  # With more blocks in hand, the work is not all due so soon.
            return
        seconds_indexing = now - request.began
        if min(now - reading.since, seconds_indexing) < FORECAST_SECONDS:
            return
        fraction_done = request.fraction_done()
        ready_in = (1 - fraction_done) * seconds_indexing / fraction_done if fraction_done else seconds_indexing
        if ready_in > due_in + FORECAST_SECONDS:
            self._has_warned = True
            _warn(
                "Source %r: its next block is due in about %.0f s, but needs %s %.0f s more to be indexed, so training "
                "will wait. %s",
                self._name,
                due_in,
                "about" if fraction_done else "at least",
                ready_in,
                REMEDY,
            )


def _warn(message: str, *values: object) -> None:
    if process.rank() == 0:
        log.warning(message, *values)
