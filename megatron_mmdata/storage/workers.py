"""A pool of threads that can be left behind: one that is stuck on a hung mount must not keep the process alive."""

import ctypes
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from .patience import obey, report_stall, timeout

T = TypeVar("T")
CLOSING_SECONDS = 2.0


class Workers:
    """The threads start with the first task, and end on `close`, on collection or at exit."""

    def __init__(self, count: int, name: str) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        stop = threading.Event()
        self._threads = [threading.Thread(None, _serve, name, (self._tasks, stop), daemon=True) for _ in range(count)]
        self.close = weakref.finalize(self, _close, self._tasks, stop, self._threads)

    def submit(self, function: Callable[..., T], *arguments: Any) -> futures.Future[T]:
        if self._threads[0].ident is None:
            for thread in self._threads:
                thread.start()
        future: futures.Future[T] = futures.Future()
        self._tasks.put((future, function, arguments))
        return future

    def wait(self, pending: list[futures.Future[T]]) -> None:
        """Until all are done, or one fails. Meanwhile it reports reads that have stalled."""
        began = time.monotonic()
        while not all(future.done() for future in pending):
            for future in futures.wait(pending, timeout() / 2, futures.FIRST_EXCEPTION).done:
                future.result()
            report_stall(self._threads, time.monotonic() - began)


def _keep_torch_to_this_thread() -> None:
    """Else a large operation starts a team of threads for each worker, which spin beside the training.

    `torch.set_num_threads` would change other threads too. OpenMP's own setting is this thread's alone.
    """
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # its first call in a thread sets what is changed below
        if limit := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
            limit(1)


def _serve(tasks: queue.SimpleQueue[Any], stop: threading.Event) -> None:
    obey(stop)
    _keep_torch_to_this_thread()
    while task := tasks.get():
        future, function, arguments = task
        if not stop.is_set() and future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
        del task, future, function, arguments  # an idle thread must not hold a batch, or the Loader's files


def _close(tasks: queue.SimpleQueue[Any], stop: threading.Event, threads: list[threading.Thread]) -> None:
    stop.set()
    deadline = time.monotonic() + CLOSING_SECONDS
    for _ in threads:
        tasks.put(None)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
