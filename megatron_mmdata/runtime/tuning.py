"""This module changes settings of the interpreter while a process does nothing but index, and then puts them back."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class _Override(Generic[T]):
    """An _Override keeps a setting changed for as long as any thread is inside one of its `applied` blocks."""

    def __init__(self, read: Callable[[], T], write: Callable[[T], object], change: Callable[[T], T]) -> None:
        self._read = read
        self._write = write
        self._change = change
        self._users = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._usual = self._read()
                self._write(self._change(self._usual))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._write(self._usual)


rare_collections = _Override[int](
    lambda: gc.get_threshold()[0], gc.set_threshold, lambda usual: usual and 200_000
).applied
"""A batch of records is many small containers that live until it is encoded. By default the garbage collector visits
them over and over, which takes a sixth of the time of indexing chats."""

quick_thread_switches = _Override(sys.getswitchinterval, sys.setswitchinterval, lambda usual: min(usual, 5e-4)).applied
"""A helper process is idle until a thread has sent it its next call, and that thread must first get the GIL."""
