"""Runs a function of 0, 1, 2, ... ahead of its consumer, in threads."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Threads start on the first `get`, and end on `close` or when this is collected."""

    def __init__(self, make: Callable[[int], T], workers: int, end: int | None) -> None:
        self._make, self._end, self._depth = make, end, 2 * workers
        self._pool = ThreadPoolExecutor(workers, "mmdata-load") if workers else None
        self._pending: deque[Future[T]] = deque()
        self._first = 0

    def get(self, number: int) -> T:
        """If it raises, asking for the same number again tries afresh."""
        if self._pool is None:
            return self._make(number)
        if number != self._first:
            self._drop()
        self._first = number + 1
        stop = number + self._depth + 1 if self._end is None else min(self._end, number + self._depth + 1)
        for ahead in range(number + len(self._pending), stop):
            self._pending.append(self._pool.submit(self._make, ahead))
        return self._pending.popleft().result()

    def close(self) -> None:
        self._drop()
        if self._pool:
            self._pool.shutdown()

    def _drop(self) -> None:
        while self._pending:
            self._pending.pop().cancel()
