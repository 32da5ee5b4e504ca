"""This module indexes units beside training, with one pool of workers for all the sources and splits of a process.

The workers are helper processes of the lowest priority. They hold seats of the node, which leave a core for each rank.
A thread gives them the units of whichever request is due first, and ends with them when no request is left.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from ..runtime import process, timeouts
from ..runtime.helpers import HelperError
from ..runtime.threads import GRACE_SECONDS
from .task import Task
from .workers import HelperWorker, ThreadWorkers, Workers, close_all
from .worklist import POLL_SECONDS, Share, Worklist

MAX_HELPERS = 32
"""A rank divides its spare cores among at most so many helpers, each of which loads a tokenizer."""
SECONDS_PER_HELPER = 5.0
"""A further helper is started for so many seconds of work that are left."""
SEAT_RETRY_SECONDS = 1.0


class Request:
    """A Request has some tasks of one source done in the background. It is withdrawn when it is collected."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.worklist = Worklist(tasks, Share.of_rank(), is_urgent=False)
        self.encoder = tasks[0].encoder
        self.began = time.monotonic()
        self.due = self.began
        """Training is expected to need the units at this time. Whoever made the request keeps it up to date."""
        self.error: Exception | None = None
        self.is_withdrawn = False
        self._ended = threading.Event()
        _pool.add(self)

    @property
    def is_portable(self) -> bool:
        return self.encoder.is_portable

    def own_seconds_left(self) -> float:
        """Returns how long one worker would take for this rank's share of the rest.

        Until a unit is done, each is taken to need as long as the first has had.
        """
        worklist = self.worklist
        seconds_per_byte = worklist.seconds_per_byte()
        if seconds_per_byte is None:
            seconds = len(worklist.left) * max(0, time.monotonic() - self.began - SECONDS_PER_HELPER)
        else:
            seconds = (worklist.total_bytes - worklist.done_bytes) * seconds_per_byte
        return seconds / process.world_size()

    def has_ended(self) -> bool:
        """Returns whether all tasks are done, by whomever, or there is an `error`."""
        return self._ended.is_set()

    def fraction_done(self) -> float:
        return self.worklist.done_bytes / max(1, self.worklist.total_bytes)

    def withdraw(self) -> None:
        """Ends the work, and waits a moment for the processes that were doing it to end."""
        self.is_withdrawn = True
        _pool.wake()
        self._ended.wait(GRACE_SECONDS)

    def end(self) -> None:
        self._ended.set()


class _Pool:
    """A _Pool is a process's background workers, with the requests that they serve."""

    def __init__(self) -> None:
        self.stepping = threading.RLock()
        """The pool's thread holds this whenever it may hold any other lock."""
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        self._requests_lock = threading.Lock()
        self._is_running = False
        self._woken: futures.Future[Any] = futures.Future()
        """The pool's thread waits for this together with the attempts."""
        self._helpers: list[HelperWorker] = []
        self._thread_worker: ThreadWorkers | None = None
        self._next_try_for_seats = 0.0

    def add(self, request: Request) -> None:
        with self._requests_lock:
            self._requests.add(request)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="mmdata-ahead", daemon=True).start()
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(futures.InvalidStateError):  # It has been woken already.
            self._woken.set_result(None)

    def _run(self) -> None:
        with timeouts.data_pending():
            while True:
                self._woken = futures.Future()
                with self.stepping:
                    running = self._step()
                with self._requests_lock:
                    if not self._requests and not self._helpers and not self._thread_worker:
                        self._is_running = False
                        return
                futures.wait([self._woken, *running], POLL_SECONDS, futures.FIRST_COMPLETED)

    def _step(self) -> list[futures.Future[Any]]:
        """Serves each request once, ends those that are over, and returns the attempts that are running."""
        with self._requests_lock:
            requests = sorted(self._requests, key=lambda request: request.due)
        ended = [request for request in requests if not self._serve(request)]
        going_on = [request for request in requests if request not in ended]
        self._close_spare_workers(going_on)
        with self._requests_lock:
            self._requests.difference_update(ended)
        for request in ended:
            request.end()
        return [future for request in going_on for future in request.worklist.running]

    def _serve(self, request: Request) -> bool:
        """Gives a request's tasks to the workers that have room, and returns whether it goes on."""
        if request.is_withdrawn:
            return False
        worklist = request.worklist
        try:
            worklist.update()
            if not worklist.running:  # Other ranks may have the node's seats, or have done the work already.
                worklist.look_at_store()
            if worklist.left and worklist.has_ready_tasks():
                for workers in self._workers_for(request):
                    worklist.deal(workers)
        except HelperError as error:
            copier = request.encoder.record_map and request.encoder.record_map.copier
            if copier:  # The fault may be the copy's, and a thread has the function itself.
                copier.failure = str(error)
                return True
            request.error = error
            return False
        except Exception as error:  # Whoever made the request reports it, and the other requests go on.
            request.error = error
            return False
        return bool(worklist.left)

    def _workers_for(self, request: Request) -> Sequence[Workers]:
        if not request.is_portable:  # Only this process has the source's `map` as the program has set it up.
            self._thread_worker = self._thread_worker or ThreadWorkers(1, cores=1, is_ahead=True)
            return [self._thread_worker]
        self._close_helpers([each for each in self._helpers if each.helper.has_ended()])
        needs_another = len(self._helpers) <= request.own_seconds_left() / SECONDS_PER_HELPER
        are_all_busy = not any(each.has_room() for each in self._helpers)
        if needs_another and are_all_busy and time.monotonic() >= self._next_try_for_seats:
            self._start_helper(own_units=math.ceil(len(request.worklist.left) / process.world_size()))
        return self._helpers

    def _start_helper(self, own_units: int) -> None:
        """Starts one more helper, if this rank has a core to spare and the node has a seat."""
        spare_cores = max(1, process.cores() - 1)
        max_helpers = min(MAX_HELPERS, spare_cores)
        cores = process.node_cores()
        # A container's quota counts idle processes too, so their priority alone would not protect the ranks.
        cores = cores[: max(1, len(cores) - process.ranks_on_node())]
        helper = None
        if len(self._helpers) < max_helpers:
            helper = HelperWorker.start(cores, spare_cores // min(max_helpers, own_units), is_ahead=True)
        if helper:
            self._helpers.append(helper)
        else:
            self._next_try_for_seats = time.monotonic() + SEAT_RETRY_SECONDS

    def _close_spare_workers(self, requests: Sequence[Request]) -> None:
        """Closes the workers that no request can use, and any helper that is still on a unit that nobody wants."""
        in_use = {each.workers for request in requests for each in request.worklist.running.values()}
        if any(request.is_portable for request in requests) or in_use.intersection(self._helpers):
            self._close_helpers([each for each in self._helpers if each.busy() and each not in in_use])
        else:
            self._close_helpers(self._helpers)
        needs_thread = self._thread_worker in in_use or not all(request.is_portable for request in requests)
        if self._thread_worker and not needs_thread:
            self._thread_worker.close()
            self._thread_worker = None

    def _close_helpers(self, helpers: Sequence[HelperWorker]) -> None:
        close_all(helpers)
        self._helpers = [helper for helper in self._helpers if helper not in helpers]


_pool = _Pool()
_paused_for_fork = threading.local()


def _before_fork() -> None:
    """Lets the pool's thread finish its step, since a lock that is held at a fork stays locked in the child."""
    _paused_for_fork.value = _pool.stepping.acquire(timeout=GRACE_SECONDS)


def _after_fork_in_parent() -> None:
    if _paused_for_fork.value:
        _pool.stepping.release()


def _after_fork_in_child() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
