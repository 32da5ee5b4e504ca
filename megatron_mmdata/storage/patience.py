"""How long a read may take, how it is tried again, and how it is called off."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TypeVar

from ..errors import DataError, RecipeError
from .urls import scrub

log = logging.getLogger("megatron_mmdata")
T = TypeVar("T")

ATTEMPTS = 6
FINAL = (FileNotFoundError, PermissionError, IsADirectoryError)
"""Tried once more only: a network file system gives these in passing."""

_thread = threading.local()
Watch = Callable[[], tuple[str, float] | None]
"""What a thread is reading now, if anything, and for how many seconds it has been."""
_watches: dict[int, Watch] = {}


def setting(name: str, default: float) -> float:
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise RecipeError(f"{name} is {os.environ[name]!r}. Use a number, such as {default:g}.") from None


def timeout() -> float:
    """Seconds of silence after which a read counts as stalled."""
    return setting("MMDATA_READ_TIMEOUT", 30)


def obey(stop: threading.Event) -> None:
    """From now on, this thread's waits end when `stop` is set."""
    _thread.stop = stop


def pause(seconds: float = 0) -> None:
    stop = getattr(_thread, "stop", None)
    if stop is None:
        if seconds:
            time.sleep(seconds)
    elif stop.wait(seconds) if seconds else stop.is_set():
        raise CancelledError


def retried(read: Callable[[], T], what: str) -> T:
    """`what` names the file, and the sample if there is one."""
    attempt = 0
    while True:
        try:
            with watched(_timed(what)):
                return read()
        except OSError as error:
            attempt += 1
            cause = scrub(error.strerror or error) or type(error).__name__
            if attempt >= (2 if isinstance(error, FINAL) else ATTEMPTS):
                remedy = "Check the path and the rights." if isinstance(error, FINAL) else "Check the storage."
                # No chain: the first error may quote a credential.
                raise DataError(f"{what} cannot be read ({cause}; {attempt} attempts). {remedy}") from None
            if not isinstance(error, FINAL):
                log.warning("Reading %s failed (%s). Trying again.", what, cause)
        pause(min(timeout(), 30) / 120 * 2 ** (attempt - 1))


def _timed(what: str) -> Watch:
    since = time.monotonic()
    return lambda: (what, time.monotonic() - since)


@contextlib.contextmanager
def watched(watch: Watch) -> Iterator[None]:
    """Meanwhile, other threads may call `watch`."""
    _watches[threading.get_ident()] = watch
    try:
        yield
    finally:
        _watches.pop(threading.get_ident(), None)


def report_stall(threads: list[threading.Thread], waited: float) -> None:
    """For one who waits on `threads`. A read of a hung mount never times out by itself."""
    watches = filter(None, (_watches.get(thread.ident or 0) for thread in threads))
    for what, seconds in filter(None, (watch() for watch in watches)):
        if seconds > 10 * timeout():
            raise DataError(f"Reading {what} has not ended after {seconds:.0f} s. Check the storage.")
        if seconds > timeout() / 2:
            log.warning("Reading %s has stalled; waited %.0f s so far.", what, waited)
