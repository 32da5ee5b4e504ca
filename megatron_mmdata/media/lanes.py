"""This module spreads the decoding of one micro-batch over those of the rank's cores that no other decoding uses.

The Loader's threads each make a micro-batch, which keeps the cores busy only while many are wanted at once. A long
video takes seconds, so its parts are worth decoding side by side.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ..runtime import process
from ..runtime.threads import ThreadPool, sleep_or_cancel

Item = TypeVar("Item")
Result = TypeVar("Result")

_lanes: set[object] = set()
"""This has an entry for each thread of the process that is decoding, or is about to."""


class _ThreadState(threading.local):
    lane: object = None


_this_thread = _ThreadState()


def map_on_spare_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Returns what a function makes of each item, or raises the error of the first item that fails.

    The calling thread works through the items. Whenever it takes one, it starts a thread for each core that is spare,
    and these take items too. They have ended when this returns. The function may itself call `map_on_spare_cores`.
    """
    cores = _cores_of_process() if len(items) > 1 else 1
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    helpers: list[tuple[ThreadPool, Future[None], object]] = []

    def work(before_item: Callable[[], None] = lambda: None) -> None:
        while not errors:
            sleep_or_cancel()
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            before_item()
            try:
                results[number] = function(item)
            except Exception as error:
                errors[number] = error

    def help_out(lane: object) -> None:
        _this_thread.lane = lane
        try:
            work()
        finally:
            _lanes.discard(lane)

    def start_helpers() -> None:
        for _ in range(min(len(waiting), cores - len(_lanes))):
            lane = object()
            _lanes.add(lane)
            pool = ThreadPool(1, "mmdata-decode")
            helpers.append((pool, pool.submit(help_out, lane), lane))

    outer_lane = _this_thread.lane
    own_lane = _this_thread.lane = outer_lane or object()
    try:
        _lanes.add(own_lane)
        work(start_helpers)
        _lanes.discard(own_lane)  # While this thread waits, its core is spare.
        for pool, future, _ in helpers:
            pool.wait([future])
    finally:
        for pool, _, lane in helpers:
            pool.close()
            _lanes.discard(lane)
        _lanes.discard(own_lane)
        if outer_lane:
            _lanes.add(outer_lane)
        _this_thread.lane = outer_lane
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]


def _cores_of_process() -> int:
    """Returns the rank's cores or, in a worker of a DataLoader, that worker's share of them."""
    torch = sys.modules.get("torch")
    worker = torch.utils.data.get_worker_info() if torch else None
    return process.cores() // worker.num_workers if worker else process.cores()


os.register_at_fork(after_in_child=_lanes.clear)
