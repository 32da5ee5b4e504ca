"""This module lends a rank's idle helper processes to the threads that index its units."""

import functools
import pickle
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar, cast

from ..encode.encoder import Encoder
from ..runtime.threads import TICK_SECONDS, patience, sleep_or_cancel
from .errands import pickled_result
from .workers import HelperWorker

OVERDUE_FACTOR = 10
"""A helper is given up on when it has taken so many times as long as any call before."""

T = TypeVar("T")


class Lender:
    """A Lender runs each call that holds the GIL in an idle helper, or else on one of the cores that have no helper."""

    def __init__(self, cores: int) -> None:
        self.changed = threading.Condition()
        """Whoever gives a helper work, or changes `helpers`, holds this and notifies it."""
        self.helpers: list[HelperWorker] = []
        self.has_units_for_helpers = False
        """Helpers are not lent while this is true, since a whole unit costs this process nothing."""
        self.is_wanted = False
        """This says whether any thread has had a call to lend."""
        self._cores = cores
        self._local_calls = 0
        self._longest_seconds = 0.0

    def run(self, encoder: Encoder, call: Callable[[], T]) -> T:
        self.is_wanted = True
        helper = self._wait_for_a_core(may_lend=bool(self.helpers) and encoder.is_portable)
        began = time.monotonic()
        if helper:
            try:
                return cast(T, self._run_in(helper, encoder, call))
            except futures.CancelledError:
                raise
            except Exception:  # A fault in the data comes again here, in full. Any other has only cost time.
                with self.changed:
                    self._local_calls += 1
        try:
            return call()
        finally:
            self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
            with self.changed:
                self._local_calls -= 1
                self.changed.notify()

    def _wait_for_a_core(self, may_lend: bool) -> HelperWorker | None:
        """Returns a helper that is now borrowed, or None if the call is to run in this thread."""
        with self.changed:
            while True:
                if may_lend and not self.has_units_for_helpers:
                    for helper in self.helpers:
                        if helper.has_room():
                            helper.is_borrowed = True
                            return helper
                if not may_lend or self._local_calls < self._cores - len(self.helpers):
                    self._local_calls += 1
                    return None
                self.changed.wait(TICK_SECONDS)
                sleep_or_cancel()

    def _run_in(self, helper: HelperWorker, encoder: Encoder, call: Callable[[], object]) -> object:
        def give_back(_: object) -> None:
            with self.changed:
                helper.is_borrowed = False
                self.changed.notify()

        try:
            future = helper.call(functools.partial(pickled_result, call), encoder)
        except BaseException:
            give_back(None)
            raise
        future.add_done_callback(give_back)
        deadline = time.monotonic() + patience() + OVERDUE_FACTOR * self._longest_seconds
        while not futures.wait([future], TICK_SECONDS).done and time.monotonic() < deadline:
            sleep_or_cancel()
        return pickle.loads(future.result(timeout=0))
