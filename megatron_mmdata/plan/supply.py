"""Says how the plan asks for the index of a source's units, and keeps it from waiting while it holds its lock.

A checkpoint needs the plan's lock. A thread that prefetches may need a block that is minutes from being indexed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ..runtime.threads import sleep_or_cancel

Result = TypeVar("Result")


class Outlook(NamedTuple):
    """An Outlook says where a source is being read, and which units will be read next."""

    epoch: int
    block: int
    """This is -1 before the first block."""
    share: float
    """The share of the block that has been read."""
    coming: Callable[[int], list[int]]
    """This returns the units of so many blocks after this one, the nearest first. It never waits."""


class Supply(Protocol):
    """A Supply tells the plan how large a source's units are, and makes them ready when the plan needs them."""

    @property
    def documents(self) -> Sequence[int | None]:
        """Returns each unit's number of documents, which is None until the unit has been indexed."""

    @property
    def sizes(self) -> Sequence[int]:
        """Returns the bytes that each unit takes in its file."""

    def is_ready(self, numbers: Sequence[int]) -> bool:
        """Returns whether these units can be opened without a wait."""

    def index(self, numbers: Sequence[int]) -> None:
        """Waits until these units have been indexed. It fetches none of them."""

    def need(self, numbers: Sequence[int]) -> None:
        """Waits until these units have been indexed, and are on this node."""

    def prepare(self, outlook: Outlook) -> None:
        """Has the coming units made ready in the background."""

    def close(self) -> None:
        """Stops any work in the background, until more rows are read."""


class _MustWait(Exception):
    """_MustWait takes a thread out of the plan's lock, so that it waits for some units outside."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self.wait = wait


class _ThreadState(threading.local):
    holds_plan_lock = False
    looks_back = False


_thread = _ThreadState()


@contextlib.contextmanager
def looking_back() -> Iterator[None]:
    """Lets this thread locate rows that have been read already, without a Supply preparing what comes after them."""
    _thread.looks_back = True
    try:
        yield
    finally:
        _thread.looks_back = False


class Gate:
    """A Gate passes the plan's calls on to a Supply, one at a time."""

    def __init__(self, supply: Supply) -> None:
        self.documents = supply.documents
        self.sizes = supply.sizes
        self._supply = supply
        self._lock = threading.Lock()
        self._last_needed: Sequence[int] = ()

    def is_ready(self, numbers: Sequence[int]) -> bool:
        """Returns whether these units can be opened without a wait."""
        return self._supply.is_ready(numbers)

    def need_indexed(self, numbers: Sequence[int]) -> None:
        """Returns once the documents of these units have been counted."""
        unknown = [number for number in numbers if self.documents[number] is None]
        if unknown:
            self._wait_for(lambda: self._supply.index(unknown))

    def need_ready(self, numbers: Sequence[int]) -> None:
        """Returns once these units can be opened."""

        def need() -> None:
            self._supply.need(numbers)
            self._last_needed = numbers

        if numbers != self._last_needed and not self.is_ready(numbers):
            self._wait_for(need)

    def prepare(self, outlook: Outlook) -> None:
        """Has the coming units made ready, unless another thread is waiting for some already."""
        if not _thread.looks_back and self._lock.acquire(blocking=False):
            try:
                self._supply.prepare(outlook)
            finally:
                self._lock.release()

    def close(self) -> None:
        """Stops any work in the background, unless another thread is waiting for it."""
        if self._lock.acquire(timeout=1):
            try:
                self._supply.close()
            finally:
                self._lock.release()

    def _wait_for(self, call: Callable[[], None]) -> None:
        if _thread.holds_plan_lock:
            raise _MustWait(lambda: self._wait_for(call))
        while not self._lock.acquire(timeout=0.1):
            sleep_or_cancel()
        try:
            call()
        finally:
            self._lock.release()


class PlanLock:
    """A PlanLock lets one thread at a time work on a plan."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def run(self, work: Callable[[], Result]) -> Result:
        """Returns the result of `work`. If that needs units that are not ready, it waits unlocked and starts again."""
        while True:
            with self._lock:
                _thread.holds_plan_lock = True
                try:
                    return work()
                except _MustWait as interruption:
                    wait = interruption.wait
                finally:
                    _thread.holds_plan_lock = False
            wait()

    def run_unless_stuck(self, work: Callable[[], None]) -> None:
        """Runs `work`, unless another thread keeps the lock, as one on a dead mount would.

        Such a thread must not hold up a checkpoint or the exit.
        """
        if self._lock.acquire(timeout=1):
            try:
                work()
            finally:
                self._lock.release()
