"""Runs a function of 0, 1, 2, ... ahead of its consumer, in threads."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from ..storage.patience import pause
from ..storage.workers import Workers

T = TypeVar("T")

CHEAP_SECONDS = 1e-3
CHEAP_GROUP = 8
"""Waking a thread can cost more than a batch of tokens, so cheap items are made in groups, by one thread at a time."""


class _Maker(Generic[T]):
    """All that the threads hold."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self.make = make
        self.cheap = False
        self._turn = threading.Lock()

    def run(self, numbers: range) -> list[T | Exception]:
        made: list[T | Exception] = []
        with self._turn if len(numbers) > 1 else contextlib.nullcontext():
            began, clock = time.thread_time(), time.monotonic()
            try:
                for number in numbers:
                    pause()
                    made.append(self.make(number))
            except Exception as error:
                made.append(error)
            # One that mostly waits, as for a URL, is better spread over the threads.
            spent = max(time.thread_time() - began, (time.monotonic() - clock) / 20)
            self.cheap = spent < CHEAP_SECONDS * len(numbers)
        return made


class Prefetcher(Generic[T]):
    """Threads start on the first `get`, and end on `close` or when this is collected."""

    def __init__(self, make: Callable[[int], T], workers: int, end: int | None) -> None:
        self._maker, self._workers, self._end = _Maker(make), workers, 2**63 if end is None else end
        self._pool = Workers(workers, "mmdata-load") if workers else None
        self._pending: deque[Future[list[T | Exception]]] = deque()
        self._ready: deque[T | Exception] = deque()
        self._expected = self._asked = 0

    def get(self, number: int) -> T:
        """If it raises, asking for the same number again tries afresh."""
        if self._pool is None:
            return self._maker.make(number)
        if number != self._expected:
            self._drop()
            self._asked = self._expected = number
        if not self._ready:
            size, depth = (CHEAP_GROUP, 1) if self._maker.cheap else (1, 2 * self._workers)
            while len(self._pending) <= depth and self._asked < self._end:
                numbers = range(self._asked, min(self._asked + size, self._end))
                self._pending.append(self._pool.submit(self._maker.run, numbers))
                self._asked = numbers.stop
            self._pool.wait([self._pending[0]])
            self._ready.extend(self._pending.popleft().result())
        self._expected = number + 1
        if isinstance(item := self._ready.popleft(), Exception):
            raise item
        return item

    def close(self) -> None:
        self._drop()
        if self._pool:
            self._pool.close()

    def _drop(self) -> None:
        self._ready.clear()
        while self._pending:
            self._pending.pop().cancel()
