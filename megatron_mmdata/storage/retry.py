"""Tries a read again for as long as an outage may last, and tells transient errors from lasting ones."""

import contextlib
import errno
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..errors import Unreachable, scrub
from ..runtime.threads import env_number, read_timeout, sleep_or_cancel, watch_of_read, watched
from .client import RequestError

log = logging.getLogger("megatron_mmdata")
T = TypeVar("T")

RETRY_VARIABLE = "MMDATA_RETRY_SECONDS"
LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
LASTING_ERRNOS = (errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)
TRANSIENT_ERRNOS = (
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT),
    *(errno.EMFILE, errno.ENFILE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH),
)
TRANSIENT_NAMES = re.compile("Connect|Timeout|NetworkError|RateLimit|Throttl|Unavailable|MemoryError|gaierror")
"""This matches the names of classes, since each library that a user's code may call has its own for these faults."""
MAX_CAUSES = 8
MAX_DOUBLINGS = 6
MAX_QUOTA_WAITS = 12
MAX_QUOTA_SECONDS = 600
"""The end of a rate limit's window is waited for, however little time is left for retries. The Hub's last 300 s."""

_jitter = random.SystemRandom()  # a training script seeds `random` alike on every rank


class _ThreadState(threading.local):
    is_impatient = False


_this_thread = _ThreadState()


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """Makes this thread give up after two tries, for a caller that can do without the file."""
    before = _this_thread.is_impatient
    _this_thread.is_impatient = True
    try:
        yield
    finally:
        _this_thread.is_impatient = before


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Keeps a long transfer from being reported as a stalled read. Each of its requests has a time-out."""
    return watched(lambda: None)


def retried(read: Callable[[], T], what: str, may_warn: Callable[[], bool] = lambda: True, verb: str = "read") -> T:
    """Returns what `read` returns, after as many tries as its OSErrors deserve, or else raises Unreachable.

    `what` names the file, and the sample if there is one. `verb` says in messages what cannot be done to it.
    """
    began = time.monotonic()
    attempts = 0
    quota_waits = 0
    while True:
        try:
            with watched(watch_of_read(what)):
                return read()
        except OSError as error:
            failure = f"{what} cannot be {verb}"
            if quota_waits < MAX_QUOTA_WAITS and (wait := _wait_for_quota(error, failure, may_warn)):
                quota_waits += 1
                began += wait
            else:
                attempts += 1
                wait = _wait_or_give_up(error, failure, attempts, time.monotonic() - began, may_warn)
        sleep_or_cancel(wait)


def _wait_for_quota(error: OSError, failure: str, may_warn: Callable[[], bool]) -> float:
    """Returns the seconds until a rate limit allows the request, or 0 if that is not worth waiting for."""
    if not isinstance(error, RequestError) or not error.is_over_quota or error.retry_after > MAX_QUOTA_SECONDS:
        return 0.0
    wait = error.retry_after + _jitter.uniform(0.1, 1)  # The server rounds to whole seconds.
    if may_warn():
        log.warning("%s (%s). Trying again in %.0f s.", failure, error, wait)
    return wait


def _wait_or_give_up(error: OSError, failure: str, attempts: int, spent: float, may_warn: Callable[[], bool]) -> float:
    """Returns the seconds until the next try, or raises Unreachable.

    That error hides its cause, whose text may quote a credential.
    """
    cause = scrub(error.strerror or error) or type(error).__name__
    first_backoff = min(read_timeout(), 30) / 120
    backoff = first_backoff * 2 ** min(attempts - 1, MAX_DOUBLINGS)
    asked = error.retry_after if isinstance(error, RequestError) else 0.0
    if not is_retryable(error) or (_this_thread.is_impatient and not asked):
        if attempts > 1:  # it gets a second try, since a network file system gives even such errors for a moment
            raise Unreachable(f"{failure} ({cause}). Check the path and the rights.") from None
        return backoff

    left = env_number(RETRY_VARIABLE, 10 * read_timeout()) - spent
    if left <= 0 or asked > left:
        if asked:
            cause += f", and the server asks for a wait of {asked:.0f} s"
        raise Unreachable(
            f"{failure} ({cause}; {attempts} attempts in {spent:.0f} s). Check the storage, or raise "
            f"{RETRY_VARIABLE} to wait longer."
        ) from None
    wait = min(left, asked + backoff * _jitter.uniform(0.5, 1))
    if may_warn():
        log.warning("%s (%s). Trying again in %.1f s, for up to %.0f s more.", failure, cause, wait, left)
    return wait


def is_retryable(error: OSError) -> bool:
    """Returns whether a failed read may succeed later. In doubt, it may."""
    if isinstance(error, RequestError):
        return error.retryable
    return not isinstance(error, LASTING_ERRORS) and error.errno not in LASTING_ERRNOS


def is_transient(error: BaseException) -> bool:
    """Returns whether any error is known to come from the machine or the network, and not from the sample at hand."""
    for cause in causes_of(error):
        if isinstance(cause, RequestError) and cause.retryable:
            return True
        if getattr(cause, "errno", None) in TRANSIENT_ERRNOS:
            return True
        status = http_status(cause)
        if status in (408, 429) or status >= 500:
            return True
        if any(TRANSIENT_NAMES.search(kind.__name__) for kind in type(cause).__mro__):
            return True
    return False


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yields an error, and then the errors that led to it."""
    cause: BaseException | None = error
    for _ in range(MAX_CAUSES):  # a chain may lead in a circle
        if cause is None:
            return
        yield cause
        cause = cause.__cause__ or cause.__context__


def http_status(error: BaseException) -> int:
    """Returns the HTTP status that an error of urllib, requests, httpx or aiohttp carries, or 0."""
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else 0
