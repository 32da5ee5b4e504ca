"""Fetches the remote media of micro-batches in threads: many ranges at once, and ahead of their use."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures

from ..errors import check_count
from ..runtime.threads import ThreadPool, env_number, read_timeout, report_stall, sleep_or_cancel
from .files import Range, group_neighbours, read_ranges

THREADS_VARIABLE = "MMDATA_FETCH_THREADS"
DEFAULT_THREADS = 64
CANCEL_CHECK_SECONDS = 0.1
SECONDS_BETWEEN_WARNINGS = 5

MAX_RANGES_AHEAD = 256
MAX_BYTES_AHEAD = 1 << 28
MAX_MICRO_BATCHES_AHEAD = 256
REFILL_SHARE = 3 / 4
"""More ranges are started once no more than this share of the target is ahead."""


class Request:
    """A Request is the fetching of neighbouring ranges of one object, by a thread of the pool."""

    def __init__(self, pool: ThreadPool, ranges: list[Range], may_warn: Callable[[], bool]) -> None:
        self.threads: list[threading.Thread] = []
        """This gets the thread that takes the request up, for the report of a stall."""
        self.future = pool.submit(_read_in_thread, ranges, self.threads, may_warn)

    def has_failed(self) -> bool:
        if not self.future.done():
            return False
        return self.future.cancelled() or self.future.exception() is not None


def _read_in_thread(
    ranges: list[Range], threads: list[threading.Thread], may_warn: Callable[[], bool]
) -> dict[Range, bytes]:
    threads.append(threading.current_thread())
    return read_ranges(ranges, may_warn)


class _WarningLimit:
    """A _WarningLimit allows a warning every few seconds, since in an outage all the threads fail alike."""

    def __init__(self) -> None:
        self._next_allowed = 0.0

    def may_warn(self) -> bool:
        now = time.monotonic()
        if now < self._next_allowed:
            return False
        self._next_allowed = now + SECONDS_BETWEEN_WARNINGS
        return True


class Fetcher:
    """A Fetcher fetches many ranges at once, in threads that do nothing else.

    Any thread may use it. Its own threads start with the first request, and end on `close` or when it is collected.
    """

    def __init__(self) -> None:
        threads = check_count(THREADS_VARIABLE, int(env_number(THREADS_VARIABLE, DEFAULT_THREADS)), 1)
        self._pool = ThreadPool(threads, "mmdata-fetch")
        self._lock = threading.Lock()
        self._closed = False
        self._warning_limit = _WarningLimit()

    @property
    def forked(self) -> bool:
        """Whether the requests so far are those of a parent process, and will never end."""
        return self._pool.forked

    def fetch(self, ranges: Sequence[Range]) -> dict[Range, bytes]:
        """Returns the bytes of these ranges. A single one is read by the calling thread."""
        if len(ranges) == 1:
            return read_ranges(ranges)
        return self.wait(self.start(ranges))

    def start(self, ranges: Iterable[Range]) -> dict[Range, Request]:
        """Starts fetching, and returns the request that will bring each range."""
        requests = {}
        with self._lock:  # the pool's first task starts its threads
            if self._closed:
                raise futures.CancelledError
            for group in group_neighbours(ranges):
                request = Request(self._pool, group, self._warning_limit.may_warn)
                for wanted in group:
                    requests[wanted] = request
        return requests

    def wait(self, requests: Mapping[Range, Request]) -> dict[Range, bytes]:
        """Returns the bytes of started ranges. It raises as soon as any has failed, and reports one that stalls."""
        began = time.monotonic()
        last_report = began
        # The last request is likely to end last, so this thread wakes once and not for each.
        for request in reversed(list(requests.values())):
            while not request.future.done():
                if futures.wait([request.future], CANCEL_CHECK_SECONDS).done:
                    break
                self._raise_if_hopeless(requests.values())
                now = time.monotonic()
                if now > last_report + read_timeout() / 2:
                    report_stall(request.threads, now - began)
                    last_report = now
        return {wanted: request.future.result()[wanted] for wanted, request in requests.items()}

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pool.close()

    def _raise_if_hopeless(self, requests: Iterable[Request]) -> None:
        """Raises if the caller was cancelled, the Fetcher was closed, or one of the requests has failed."""
        sleep_or_cancel()
        if self._closed:
            raise futures.CancelledError
        for request in requests:
            if request.has_failed():
                request.future.result()


class FetchAhead:
    """A FetchAhead fetches the media of coming micro-batches while the present one is decoded.

    It looks further ahead each time that a micro-batch has to wait, and so fetches no more than the latency calls for.
    `ranges_of` returns the remote ranges of a micro-batch by its number, and is never called if nothing is remote.
    `end` is the number of micro-batches, if that is limited.
    """

    def __init__(self, ranges_of: Callable[[int], Sequence[Range]], end: int | None) -> None:
        self._ranges_of = ranges_of
        self._end = math.inf if end is None else end
        self._fetcher = Fetcher()
        self._lock = threading.Lock()
        self._started: dict[int, dict[Range, Request]] = {}
        self._next_number = 0  # the first micro-batch that has not been looked at
        self._target_ranges = 0
        self._ranges_ahead = 0
        self._bytes_ahead = 0

    def fetch(self, number: int, ranges: Sequence[Range]) -> dict[Range, bytes]:
        """Returns the bytes of a micro-batch's ranges. Any thread may call it, for any number and more than once."""
        with self._lock:
            if self._fetcher.forked:
                self._forget_started()
            requests = self._take_started(number, ranges)
            requests.update(self._fetcher.start([wanted for wanted in ranges if wanted not in requests]))
            self._next_number = max(self._next_number, number + 1)
            # Many ranges are started at a time, since only those that start together can share a request.
            if self._ranges_ahead <= REFILL_SHARE * self._target_ranges:
                self._start_more(min(self._end, number + 1 + MAX_MICRO_BATCHES_AHEAD))
            if not all(request.future.done() for request in requests.values()):
                self._target_ranges = min(MAX_RANGES_AHEAD, 2 * self._target_ranges + len(ranges))
        return self._fetcher.wait(requests)

    def close(self) -> None:
        self._fetcher.close()
        self._started = {}

    def _forget_started(self) -> None:
        self._started.clear()
        self._next_number = 0
        self._ranges_ahead = 0
        self._bytes_ahead = 0

    def _take_started(self, number: int, ranges: Sequence[Range]) -> dict[Range, Request]:
        """Returns the requests that were started early for these ranges.

        Those that have failed are left out, since an outage that is over must not stop the run.
        """
        started = self._started.pop(number, {})
        self._ranges_ahead -= len(started)
        self._bytes_ahead -= sum(wanted.size for wanted in started)
        return {wanted: started[wanted] for wanted in ranges if wanted in started and not started[wanted].has_failed()}

    def _start_more(self, end: float) -> None:
        """Starts the ranges of the next micro-batches before `end`, until the target or a limit is reached."""
        coming: dict[int, list[Range]] = {}
        while (
            self._next_number < end and self._ranges_ahead < self._target_ranges and self._bytes_ahead < MAX_BYTES_AHEAD
        ):
            try:
                ranges = list(dict.fromkeys(self._ranges_of(self._next_number)))
            except Exception:  # it is raised again when that micro-batch is due
                break
            if ranges:
                coming[self._next_number] = ranges
            self._next_number += 1
            self._ranges_ahead += len(ranges)
            self._bytes_ahead += sum(wanted.size for wanted in ranges)
        requests = self._fetcher.start(wanted for ranges in coming.values() for wanted in ranges)
        for number, ranges in coming.items():
            self._started[number] = {wanted: requests[wanted] for wanted in ranges}
