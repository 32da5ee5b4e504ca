"""This module keeps a job's collectives from timing out while one of its ranks waits for data.

A rank that waits for an index leaves the others in a collective, whose time-out is fixed when it begins. So they must
hear of the wait beforehand, even if they never read a row. Each rank that has indexing or downloads outstanding counts
up a key of the job's store. Each rank that has opened a Stream watches that key, and extends the time-outs of its
process groups while the key moves. At other times a hung job ends as soon as it otherwise would.
"""

import atexit
import contextlib
import fcntl
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import IO, Any, NamedTuple

from .threads import GRACE_SECONDS

EXTENSION = timedelta(hours=6)
TICK_SECONDS = 0.25
RANKS_PER_TICK = 128
"""The tick grows once for so many ranks, so that the store's load does not grow with the job."""
CALM_TICKS = 120
"""The time-outs are put back once no rank has had data outstanding for so long."""


class _Outstanding:
    """_Outstanding counts the work on data that this rank has begun and not finished.

    A DataLoader's forked workers cannot use the store. They show their work by a shared lock on a file that they have
    inherited, which the kernel drops if they are killed.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self.forget()

    def forget(self) -> None:
        self._count = 0
        self._lock = threading.RLock()

    def include_forks(self) -> None:
        if self._file is None:
            with contextlib.suppress(OSError):
                self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, change: int) -> None:
        with self._lock:
            self._count = max(0, self._count + change)
            if self._file is not None:
                with contextlib.suppress(OSError):
                    fcntl.lockf(self._file, fcntl.LOCK_SH if self._count else fcntl.LOCK_UN)

    def any(self) -> bool:
        with self._lock:
            if self._count or self._file is None:
                return self._count > 0
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.lockf(self._file, fcntl.LOCK_UN)
            except OSError as error:
                return isinstance(error, BlockingIOError | PermissionError)  # The others mean that there are no locks.
            return False


class _Timeout(NamedTuple):
    """A _Timeout is the present time-out of one backend of a process group, or of the store."""

    name: str
    value: timedelta
    set: Callable[[timedelta], None]


class _Watcher:
    """A _Watcher follows the job's store for one rank, and extends and restores that rank's time-outs."""

    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._store = c10d._get_default_store()
        self._ranks = c10d.get_world_size()
        self._prefix = f"mmdata/waits/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"  # The store may be reused.
        self._tick = TICK_SECONDS * (1 + self._ranks // RANKS_PER_TICK)
        self._streams_opened = 0
        self._job_may_wait = False
        self._signs = 0
        self._last_sign = time.monotonic()
        self._extended: dict[str, timedelta] = {}
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def is_current(self) -> bool:
        """Returns whether the process group that this was made for still exists."""
        return bool(self._c10d.is_initialized()) and self._c10d._get_default_store() is self._store

    def expect_waits(self) -> None:
        with self._lock:
            if not self._job_may_wait:
                self._job_may_wait = self._count("lazy", 1) > 0

    def note_opened(self) -> None:
        """Tells the others that this rank has opened a Stream, and extends the time-outs if they need it."""
        with self._lock:
            self._streams_opened += 1
            self._count(f"opened/{self._streams_opened}", 1)
            self._last_sign = time.monotonic()
            self._update()

    def start(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="mmdata-timeouts", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        thread = self._thread
        if thread is not None:
            thread.join(GRACE_SECONDS)

    def _watch(self) -> None:
        while not self._stop.wait(self._tick):
            with self._lock:
                try:
                    is_needed = self.is_current() and self._update()
                except (RuntimeError, ValueError):  # The store or the groups are gone, so the job is ending.
                    is_needed = False
                if not is_needed:
                    self._thread = None
                    return

    def _update(self) -> bool:
        """Extends or restores the time-outs, and returns whether that may have to be done again."""
        is_outstanding = _outstanding.any()
        signs = self._count("signs", int(is_outstanding))
        if signs != self._signs:
            self._signs = signs
            self._last_sign = time.monotonic()
        self._job_may_wait = self._job_may_wait or self._count("lazy") > 0
        may_wait = self._job_may_wait or is_outstanding or self._count(f"opened/{self._streams_opened}") % self._ranks
        if may_wait and time.monotonic() - self._last_sign < CALM_TICKS * self._tick:
            self._extend()
            return True
        self._restore()
        return self._job_may_wait

    def _count(self, key: str, change: int = 0) -> int:
        return int(self._store.add(f"{self._prefix}/{key}", change))

    def _extend(self) -> None:
        for timeout in self._timeouts():
            if self._extended.get(timeout.name) != timeout.value:  # The group is new, or the trainer has set another.
                self._extended[timeout.name] = timeout.value + EXTENSION
                timeout.set(timeout.value + EXTENSION)

    def _restore(self) -> None:
        if self._extended:
            for timeout in self._timeouts():
                if self._extended.get(timeout.name) == timeout.value:
                    timeout.set(timeout.value - EXTENSION)
            self._extended.clear()

    def _timeouts(self) -> Iterator[_Timeout]:
        """Yields this rank's time-outs. NCCL waits in the store when a group is first used, so that has one too."""
        yield _Timeout("store", self._store.timeout, self._store.set_timeout)
        for group, name in self._c10d._world.pg_names.copy().items():
            for device in group._device_types:
                backend = group._get_backend(device)
                # Only NCCL and gloo can do this. Older versions of torch have the private name alone.
                set_timeout = getattr(backend, "_set_default_timeout", None) or getattr(backend, "set_timeout", None)
                if set_timeout and hasattr(backend, "options") and backend.name() in ("nccl", "gloo"):
                    yield _Timeout(f"{name}/{backend.name()}", backend.options._timeout, set_timeout)


_outstanding = _Outstanding()
_watcher: _Watcher | None = None
_is_fork_of_rank = False


@contextlib.contextmanager
def data_pending() -> Iterator[None]:
    """Marks work on data that some rank may come to wait for. It may be used in any thread, and in a forked worker."""
    _outstanding.add(1)
    try:
        yield
    finally:
        _outstanding.add(-1)


@contextlib.contextmanager
def opening_stream() -> Iterator[None]:
    """Marks the opening of a Stream, which may take some ranks far longer than others. It waits for none of them."""
    watcher = _current_watcher()
    with data_pending():
        if watcher:
            watcher.start()
        yield
    if watcher:
        watcher.note_opened()
        watcher.start()


def expect_waits() -> None:
    """Tells all ranks that the Stream which is being opened leaves data to be indexed or downloaded during training."""
    watcher = _current_watcher()
    if watcher:
        watcher.expect_waits()


def _current_watcher() -> _Watcher | None:
    global _watcher
    c10d = _c10d_of_job()
    if c10d is None or _is_fork_of_rank:
        return None
    if _watcher is None or not _watcher.is_current():
        _outstanding.include_forks()
        _watcher = _Watcher(c10d)
    return _watcher


def _c10d_of_job() -> Any:
    """Returns torch's module of process groups, if this process is one of several ranks that have joined one."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if c10d is not None and c10d.is_initialized() and c10d.get_world_size() > 1 else None


def _after_fork() -> None:
    global _watcher, _is_fork_of_rank
    _outstanding.forget()
    _is_fork_of_rank = _c10d_of_job() is not None  # It shares the parent's connection to the store.
    _watcher = None


@atexit.register
def _stop_watching() -> None:
    """Ends the thread, which would abort the process if Python shut down while it was inside torch."""
    if _watcher:
        _watcher.stop()


os.register_at_fork(after_in_child=_after_fork)
