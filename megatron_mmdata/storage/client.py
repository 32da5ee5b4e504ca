"""The interface of a client for one kind of URL, and the error that it raises."""

import abc
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from .urls import scrub

RETRYABLE_CLIENT_STATUSES = (408, 425, 429)
"""These HTTP statuses ask for another try, as do all from 500 on."""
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
    """

    def __init__(
        self, cause: str, url: str = "", *, status: int | None = None, retryable: bool = False, retry_after: float = 0.0
    ) -> None:
        super().__init__(cause)
        self.url = scrub(url)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after

    @property
    def is_not_found(self) -> bool:
        return self.status in NOT_FOUND_STATUSES


def refusal(url: str, status: int, headers: Mapping[str, str]) -> RequestError:
    """Returns the error for a reply with this HTTP status."""
    retryable = status >= 500 or status in RETRYABLE_CLIENT_STATUSES
    retry_after = _seconds_to_wait(str(headers.get("Retry-After") or "").strip()) if retryable else 0.0
    return RequestError(f"HTTP {status}", url, status=status, retryable=retryable, retry_after=retry_after)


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
