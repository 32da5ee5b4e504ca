"""Runs a function of 0, 1, 2, ... ahead of its consumer, in threads."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from ..storage.workers import Workers

T = TypeVar("T")

CHEAP_SECONDS = 1e-3


def _timed(make: Callable[[int], T], number: int) -> tuple[T, float]:
    began = time.perf_counter()
    return make(number), time.perf_counter() - began


class Prefetcher(Generic[T]):
    """Threads start on the first `get`, and end on `close` or when this is collected.

    With `may_help`, a consumer that comes back sooner than a cheap item can be made makes it itself. It would wait
    anyway, and waking a thread and fetching from its cache would cost more than the item.
    """

    def __init__(self, make: Callable[[int], T], workers: int, end: int | None, *, may_help: bool) -> None:
        self._make, self._depth, self._end, self._may_help = make, 2 * workers, 2**63 if end is None else end, may_help
        self._pool = Workers(workers, "mmdata-load") if workers else None
        self._pending: deque[Future[tuple[T, float]]] = deque()
        self._expected = 0
        self._cost = self._returned = 0.0
        """The seconds that an item has lately taken, and when `get` last returned."""

    def get(self, number: int) -> T:
        """If it raises, asking for the same number again tries afresh."""
        if self._pool is None:
            return self._make(number)
        if number != self._expected:
            self._drop()
        if not (self._may_help and time.perf_counter() - self._returned < self._cost < CHEAP_SECONDS):
            for ahead in range(number + len(self._pending), min(self._end, number + self._depth + 1)):
                self._pending.append(self._pool.submit(_timed, self._make, ahead))
        self._expected = number + 1
        if self._pending:
            self._pool.wait([future := self._pending.popleft()])
            item, seconds = future.result()
        else:
            item, seconds = _timed(self._make, number)
        self._cost += (seconds - self._cost) / 16
        self._returned = time.perf_counter()
        return item

    def close(self) -> None:
        self._drop()
        if self._pool:
            self._pool.close()

    def _drop(self) -> None:
        while self._pending:
            self._pending.pop().cancel()
