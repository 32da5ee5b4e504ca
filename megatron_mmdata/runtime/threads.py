"""This module has a thread pool whose work can be cancelled, and which notices a read that has stalled.

A read from a hung mount never times out by itself, and cannot be interrupted. So the pool's threads are daemons that
can be left behind, and the thread that waits for them reports the stall. `ThreadPoolExecutor` would join such a
thread at exit, and so keep the process alive.
"""

import collections
import contextlib
import ctypes
import functools
import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from ..errors import DataError, RecipeError

log = logging.getLogger("megatron_mmdata")

T = TypeVar("T")
GRACE_SECONDS = 2.0
"""Closing a pool, or forking the process, waits this long for running calls."""
TICK_SECONDS = 0.25
"""A thread that waits for a pool wakes this often, to see whether it has been cancelled."""
MAX_STALL_TIMEOUTS = 10
"""A read that has been silent for this many time-outs stops the run."""

Watch = Callable[[], tuple[str, float] | None]
"""A Watch returns what a thread is reading now and for how many seconds it has been, or None between reads."""


class _Call(NamedTuple):
    """A _Call is a function that waits in a pool's queue, with the future for its result."""

    function: Callable[[], object]
    future: futures.Future[Any]


class _ThreadState(threading.local):
    """A _ThreadState holds what this module knows of the current thread."""

    stop: threading.Event | None = None
    is_in_pool = False


_this_thread = _ThreadState()
_watches: dict[int, Watch] = {}
_unfinished: set[futures.Future[Any]] = set()


def cancel_on(stop: threading.Event) -> None:
    """Makes `sleep_or_cancel` raise in this thread once `stop` is set."""
    _this_thread.stop = stop


def sleep_or_cancel(seconds: float = 0) -> None:
    """Sleeps, and raises CancelledError if this thread's work has been cancelled. Long loops call it with no time."""
    stop = _this_thread.stop
    if stop is None:
        if seconds:
            time.sleep(seconds)
        return
    if seconds:
        stop.wait(seconds)
    if stop.is_set():
        raise futures.CancelledError


def env_number(name: str, default: float) -> float:
    """Returns the number in an environment variable, or the default if the variable is unset or empty."""
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise RecipeError(f"{name} is {os.environ[name]!r}. Use a number, such as {default:g}.") from None


def read_timeout() -> float:
    """Returns the seconds of silence after which a read counts as stalled."""
    return env_number("MMDATA_READ_TIMEOUT", 30)


def patience() -> float:
    """Returns the seconds for which another worker may show no progress before its work is taken over."""
    return read_timeout() / 3


def watch_of_read(what: str) -> Watch:
    """Returns the Watch of one read that begins now."""
    began = time.monotonic()
    return lambda: (what, time.monotonic() - began)


@contextlib.contextmanager
def watched(watch: Watch) -> Iterator[None]:
    """Lets `report_stall` ask `watch` about this thread until the block ends."""
    _watches[threading.get_ident()] = watch
    try:
        yield
    finally:
        _watches.pop(threading.get_ident(), None)


def report_stall(threads: Sequence[threading.Thread], waited: float) -> None:
    """Warns of each of these threads whose read has stalled, and raises if one has stalled for too long.

    The caller has been waiting for the threads for `waited` seconds.
    """
    for thread in threads:
        watch = _watches.get(thread.ident or 0)
        reading = watch() if watch else None
        if reading is None:
            continue
        what, seconds = reading
        if seconds > MAX_STALL_TIMEOUTS * read_timeout():
            raise DataError(f"Reading {what} has not ended after {seconds:.0f} s. Check the storage.")
        if seconds > read_timeout() / 2:
            log.warning("Reading %s has stalled; waited %.0f s so far.", what, waited)


class ThreadPool:
    """A ThreadPool runs calls on a fixed number of daemon threads.

    The threads start with the first call, and again with a forked child's first. They end when the pool is closed or
    collected, or at exit. Closing cancels the running calls at their next `sleep_or_cancel`.
    """

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._name = name
        self._threads: list[threading.Thread] = []
        self._pid: int | None = None
        self._last_report = 0.0

    @property
    def forked(self) -> bool:
        """This is true from a fork until the child's first `submit`. Earlier futures may then never finish."""
        return self._pid not in (None, os.getpid())

    def submit(self, function: Callable[..., T], *arguments: object) -> futures.Future[T]:
        if self._pid != os.getpid():
            self._start()
        future: futures.Future[T] = futures.Future()
        _unfinished.add(future)
        self._calls.put(_Call(functools.partial(function, *arguments), future))
        return future

    def close(self) -> None:
        if self._threads:
            self._finalizer()

    def wait(self, pending: list[futures.Future[T]]) -> None:
        """Waits until all are done, one fails, or the caller is cancelled, and reports reads that stall."""
        began = time.monotonic()
        while not all(future.done() for future in pending):
            tick = min(TICK_SECONDS, read_timeout() / 2)
            for future in futures.wait(pending, tick, futures.FIRST_EXCEPTION).done:
                future.result()
            sleep_or_cancel()
            self.report_stalls(began)

    def report_stalls(self, waiting_since: float) -> None:
        """Reports the reads of this pool that have stalled. Whoever waits for the pool calls it often."""
        now = time.monotonic()
        if now - max(waiting_since, self._last_report) >= read_timeout() / 2:
            self._last_report = now
            report_stall(self._threads, now - waiting_since)

    def _start(self) -> None:
        self._pid = os.getpid()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        stop = threading.Event()
        self._threads = [
            threading.Thread(target=_run_calls, name=self._name, args=(self._calls, stop), daemon=True)
            for _ in range(self._count)
        ]
        self._finalizer = weakref.finalize(self, _stop_threads, self._pid, self._calls, stop, self._threads)
        for thread in self._threads:
            thread.start()


def run_in_order(
    calls: Iterable[Callable[[], T]], threads_now: Callable[[], int], max_threads: int, name: str
) -> Generator[T, None, None]:
    """Yields the results of the calls in order, and runs as many side by side as `threads_now` allows at the time.

    While it allows only one, the caller's own thread runs each call before the next is taken from `calls`.
    """
    pool = ThreadPool(max_threads, name)
    pending: collections.deque[futures.Future[T]] = collections.deque()

    def results_until(max_pending: int) -> Iterator[T]:
        while len(pending) > max_pending:
            pool.wait([pending[0]])
            yield pending.popleft().result()

    try:
        for call in calls:
            threads = threads_now()
            if threads > 1:
                pending.append(pool.submit(call))
                yield from results_until(threads)
            else:
                yield from results_until(0)
                yield call()
        yield from results_until(0)
    finally:
        pool.close()


def _run_calls(calls: queue.SimpleQueue[_Call | None], stop: threading.Event) -> None:
    """Runs a pool's calls in this thread, until it takes None from the queue."""
    _this_thread.is_in_pool = True
    cancel_on(stop)
    _keep_torch_to_this_thread()
    for call in iter(calls.get, None):
        if not stop.is_set() and call.future.set_running_or_notify_cancel():
            try:
                call.future.set_result(call.function())
            except BaseException as error:
                call.future.set_exception(error)
        _unfinished.discard(call.future)
        del call  # An idle thread must not keep a batch alive, or the Loader's files open.


def _keep_torch_to_this_thread() -> None:
    """Stops torch from starting a team of threads for each worker, which would spin beside the training.

    `torch.set_num_threads` would change other threads too. OpenMP's own setting applies to this thread alone.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return
    torch.get_num_threads()  # The first call in a thread would otherwise undo the setting below.
    set_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
    if set_openmp_threads:
        set_openmp_threads(1)


def _stop_threads(
    pid: int, calls: queue.SimpleQueue[_Call | None], stop: threading.Event, threads: list[threading.Thread]
) -> None:
    """Cancels a pool's calls, and waits a moment for its threads. A thread that is stuck is left behind."""
    if pid != os.getpid():  # The threads are those of a parent that has forked.
        return
    stop.set()
    deadline = time.monotonic() + GRACE_SECONDS
    for _ in threads:
        calls.put(None)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def _wait_before_fork() -> None:
    """Lets running calls finish, since a lock that is held at a fork stays locked in the child for ever."""
    if not _this_thread.is_in_pool:  # A call that forks would wait for itself.
        futures.wait(_unfinished.copy(), GRACE_SECONDS)


os.register_at_fork(before=_wait_before_fork, after_in_child=_unfinished.clear)
