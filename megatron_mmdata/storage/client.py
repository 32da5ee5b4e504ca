"""The interface of a client for one kind of URL, and the error that it raises."""

import abc
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from ..errors import scrub

RETRYABLE_CLIENT_STATUSES = (408, 425, 429)
"""These HTTP statuses ask for another try, as do all from 500 on."""
TOO_MANY_REQUESTS = 429
FORBIDDEN = 403
NOT_FOUND_STATUSES = (404, 410)


class Status(NamedTuple):
    """A Status tells whether a file or an object is still the one that was indexed."""

    size: int
    version: int | str
    """The time of a file's last change, or an object's ETag."""


class Client(abc.ABC):
    """A Client makes one attempt at one request, and raises RequestError if that fails. Its caller retries.

    It is given URLs in their public form.
    """

    @abc.abstractmethod
    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        """Returns an object's status, and as many of its first bytes as come with that at no cost."""

    @abc.abstractmethod
    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        """Returns a range of an object that still has the expected status. The reply may be short."""


class RequestError(OSError):
    """One request to a server has failed.

    Attributes:
        url: The object's URL, without credentials.
        status: The HTTP status of the reply, or None if there was none.
        retryable: Whether the same request may succeed later.
        retry_after: The seconds that the server asks us to wait.
        is_over_quota: Whether that wait is for the next window of a rate limit, and not for the end of an outage.
        may_be_missing: Whether the server would refuse in the same way if there were no such object.
    """

    def __init__(
        self, cause: str, url: str = "", *, status: int | None = None, retryable: bool = False, retry_after: float = 0.0
    ) -> None:
        super().__init__(cause)
        self.url = scrub(url)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.is_over_quota = False
        self.may_be_missing = self.is_not_found

    @property
    def is_not_found(self) -> bool:
        return self.status in NOT_FOUND_STATUSES


def refusal(url: str, status: int, headers: Mapping[str, str]) -> RequestError:
    """Returns the error for a reply with this HTTP status."""
    retryable = status >= 500 or status in RETRYABLE_CLIENT_STATUSES
    retry_after = _seconds_to_wait(str(headers.get("Retry-After") or "").strip()) if retryable else 0.0
    if status == TOO_MANY_REQUESTS and (reset := seconds_to_reset(headers)) is not None:
        return over_quota(url, max(reset, retry_after))
    return RequestError(f"HTTP {status}", url, status=status, retryable=retryable, retry_after=retry_after)


def over_quota(url: str, seconds: float) -> RequestError:
    """Returns the error for a request that a rate limit allows only after so many seconds."""
    cause = "HTTP 429, the server's rate limit is used up"
    error = RequestError(cause, url, status=TOO_MANY_REQUESTS, retryable=True, retry_after=seconds)
    error.is_over_quota = True
    return error


def seconds_to_reset(headers: Mapping[str, str]) -> float | None:
    """Returns how long it is until requests are allowed again, if a RateLimit header says that none remain.

    The header has an item such as `"api";r=0;t=55` for each quota.
    """
    waits = []
    for quota in (headers.get("RateLimit") or "").split(","):
        numbers = dict(re.findall(r";\s*([rt])\s*=\s*(\d{1,9})", quota))
        if numbers.get("r") == "0" and "t" in numbers:
            waits.append(float(numbers["t"]))
    return max(waits, default=None)


def replaced(url: str) -> RequestError:
    """Returns the error for an object that no longer has the expected status."""
    return RequestError("it has been replaced since this run started", url)


def _seconds_to_wait(retry_after: str) -> float:
    """Reads a Retry-After header, which has either seconds or a date."""
    try:
        if retry_after[:1].isdigit():
            return float(retry_after)
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return 0.0
