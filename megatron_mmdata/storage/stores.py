"""The clients for object stores: S3, Google Cloud Storage, Azure and the Hub's buckets, through fsspec."""

import contextlib
import functools
import logging
import math
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..errors import MMDataError, RecipeError, scrub
from ..runtime.threads import read_timeout
from .client import FORBIDDEN, Client, RequestError, Status, refusal, replaced
from .retry import causes_of, http_status, is_retryable, unwatched
from .urls import file_name, real, scheme_of
from .web import WebObject

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

log = logging.getLogger("megatron_mmdata")
T = TypeVar("T")

EXTRA_BY_SCHEME = {"s3": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure", "hf": None}
"""These are the schemes that fsspec serves, each with the extra of this package that it needs."""
VERSION_KEYS = ("ETag", "etag", "xet_hash", "LastModified", "mtime")
TIME_KEYS = ("LastModified", "last_modified", "mtime")
TRANSIENT_S3_CODES = (
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "ExpiredToken",
    "OperationAborted",
    "InternalError",
)
"""S3 sends these with a status that otherwise means that trying again is useless."""
UPLOAD_PART_BYTES = 1 << 24
MAX_UPLOAD_PARTS = 9000
"""S3 takes up to 10,000."""
SIGNATURE_USED_SECONDS = 300
"""A signed URL is used for so long. botocore renews temporary keys ten minutes before they end, at the latest."""
SIGNATURE_VALID_SECONDS = 3600


class FsspecClient(Client):
    """FsspecClient checks an object's status after each fetch, since fsspec does not say which version it read."""

    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        return _status(url), b""

    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        files = _filesystem(url)
        check = _status_checks.setdefault(url, _StatusCheck(url))
        # Left to itself, the Hub's file system reads megabytes ahead.
        options = {"cache_type": "none"} if scheme_of(url) == "hf" else {}
        try:
            with _as_request_error(url):
                return bytes(files.cat_file(url, start=offset, end=offset + size, **options))
        finally:
            if check.status_now() != expected:
                raise replaced(url)


class S3Client(FsspecClient):
    """S3Client has botocore sign a URL for each object, and fetches from that by plain HTTP.

    botocore takes more CPU time for a request than a picture takes to decode, and s3fs needs a second request for the
    version. A bucket that refuses signed URLs is read by s3fs all the same.
    """

    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        return _signed_or_not(url, _sign, lambda signed: signed.open(max_bytes), lambda: (_s3_status(url), b""))

    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        by_s3fs = functools.partial(super().fetch, url, offset, size, expected)
        return _signed_or_not(url, _sign_once, lambda signed: signed.fetch(offset, size, expected), by_s3fs)


def _s3_status(url: str) -> Status:
    """Returns an object's status by s3fs. S3 tells only those who may list a bucket that an object is missing."""
    try:
        return _status(url)
    except RequestError as error:
        if error.status != FORBIDDEN:
            raise
        # The reply to HEAD has no body, so only a GET tells wrong keys from a refusal.
        with _as_request_error(url):
            _filesystem(url).cat_file(url, start=0, end=1)
        raise


# Signed URLs

_takes_signed: dict[str, bool] = {}
"""Whether each bucket can be read by signed URLs, once that is known."""
_signing_lock = threading.Lock()


def _signed_or_not(
    url: str, sign: Callable[[str], str], by_signed_url: Callable[[WebObject], T], by_s3fs: Callable[[], T]
) -> T:
    """Makes a request by a signed URL, or by s3fs if the bucket refuses that."""
    bucket = url.split("/")[2]
    if _takes_signed.get(bucket) is False:
        return by_s3fs()
    try:
        result = by_signed_url(WebObject(sign(url), name=url))
    except RequestError as error:
        if not _may_be_due_to_signing(error, bucket):
            raise
        _signed_urls.cache_clear()
        result = by_s3fs()
        _give_up_signing(bucket, error)
        return result
    _takes_signed[bucket] = True
    return result


def _sign_once(url: str) -> str:
    """Returns a signed URL that serves many ranges of an object."""
    with _signing_lock:  # or else all threads would sign a shard that is new
        return _signed_urls(url, time.monotonic() // SIGNATURE_USED_SECONDS)


@functools.lru_cache(maxsize=4096)
def _signed_urls(url: str, period: float) -> str:
    """Keeps signed URLs. `period` only makes it forget them in time."""
    return _sign(url)


def _sign(url: str) -> str:
    """Returns a presigned HTTP URL."""
    with _as_request_error(url):
        files = _filesystem(url, for_signing=True)
        if files.config_kwargs.get("proxies"):
            raise RequestError("its client has proxies of its own", url)
        return str(files.sign(url, expiration=SIGNATURE_VALID_SECONDS))


def _may_be_due_to_signing(error: RequestError, bucket: str) -> bool:
    """Returns whether s3fs might succeed where a signed URL has failed."""
    if error.retryable and error.status is not None:  # the server itself has said that it is unavailable
        return False
    if error.is_not_found:
        return False
    return bucket not in _takes_signed or not error.retryable  # the keys that signed it may have ended


def _give_up_signing(bucket: str, error: RequestError) -> None:
    """Leaves a bucket to s3fs from now on, unless a signed URL has worked for it before."""
    with _signing_lock:
        if bucket not in _takes_signed:
            _takes_signed[bucket] = False
            message = "s3://%s cannot be read by signed URLs (%s), so s3fs reads it, which takes more CPU time."
            log.warning(message, bucket, scrub(error))


# Status and listing


def _status(url: str) -> Status:
    with _as_request_error(url):
        info = _filesystem(url).info(url)
    if info["type"] == "directory":
        raise RequestError("it is a folder", url, status=404)
    versions = [info[key] for key in VERSION_KEYS if info.get(key)]
    return Status(int(info["size"]), str(versions[0]) if versions else "")


class _StatusCheck:
    """A _StatusCheck asks for one object's status. A request that began after several fetches ended serves them all."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._last_began = -math.inf
        self._last_result: Status | RequestError = Status(0, "")

    def status_now(self) -> Status:
        asked = time.monotonic()
        with self._lock:
            if self._last_began <= asked:
                began = time.monotonic()
                try:
                    self._last_result = _status(self._url)
                except RequestError as error:  # it is shared too, or each thread in turn would wait out a time-out
                    self._last_result = error
                self._last_began = began
            if isinstance(self._last_result, RequestError):
                raise self._last_result
            return self._last_result


_status_checks: "weakref.WeakValueDictionary[str, _StatusCheck]" = weakref.WeakValueDictionary()


def list_objects(url: str, *, is_pattern: bool) -> list[str]:
    """Makes one attempt to list the objects that match a pattern, or lie below a folder. fsspec follows the pages."""
    if not is_pattern and "." in file_name(url) and _is_object(url):
        return [url]
    try:
        with _as_request_error(url):
            files = _filesystem(url)
            found = files.glob(url, detail=True) if is_pattern else files.find(url, detail=True)
    except RequestError as error:
        if error.status == FORBIDDEN and not is_pattern and _is_object(url):
            return [url]
        raise
    if isinstance(found, dict):  # for a single file, adlfs gives a list of names whatever it is asked
        found = [name for name, info in found.items() if info["type"] == "file"]
    scheme = scheme_of(url)
    urls = [f"{scheme}://{name}" for name in found]
    # Azure lists a container without its account.
    if match := re.match(r"(?P<container>\w+://[^/@]*)@[^/]*", url):
        return [match[0] + listed.removeprefix(match["container"]) for listed in urls]
    return urls


def _is_object(url: str) -> bool:
    """Returns whether a URL names an object and no folder. Asking so needs no right to list the bucket."""
    if url.count("/") < 3:  # It is a whole bucket.
        return False
    try:
        (S3Client() if scheme_of(url) == "s3" else FsspecClient()).open(url, 1)
    except RequestError as error:
        if error.may_be_missing:
            return False
        raise
    return True


class Listed(NamedTuple):
    """Listed is what a listing tells of one file."""

    size: int
    modified: float


def list_folder(url: str, prefix: str) -> dict[str, Listed]:
    """Makes one attempt to list the objects below a folder whose paths from there start with `prefix`."""
    with _as_request_error(url):
        files = _filesystem(url)
        folder = files._strip_protocol(url).rstrip("/") + "/"
        found = files.find(url, detail=True, **({"prefix": prefix} if scheme_of(url) == "s3" else {}))
    return {
        name.removeprefix(folder): Listed(int(info["size"]), _time_of(info))
        for name, info in found.items()
        if info["type"] == "file" and name.startswith(folder + prefix)
    }


def _time_of(info: dict[str, object]) -> float:
    """Returns when an object was written, or the present time if its store does not say."""
    times = [value for key in TIME_KEYS if isinstance(value := info.get(key), datetime)]
    return times[0].timestamp() if times else time.time()


def upload(path: Path, url: str) -> None:
    """Makes one attempt to upload a file. A large one goes in parts, and the object appears only when it is whole."""
    # Left to itself, s3fs holds ten parts of 50 MB in memory, and a node has dozens of workers.
    options = {"chunksize": max(UPLOAD_PART_BYTES, path.stat().st_size // MAX_UPLOAD_PARTS), "max_concurrency": 4}
    with _as_request_error(url), unwatched():
        _filesystem(url).put_file(str(path), url, **(options if scheme_of(url) == "s3" else {}))


def delete(url: str) -> None:
    """Makes one attempt to delete an object, if it exists."""
    with _as_request_error(url), contextlib.suppress(FileNotFoundError):
        _filesystem(url).rm_file(url)


# fsspec


def _filesystem(url: str, *, for_signing: bool = False) -> "AbstractFileSystem":
    """Returns fsspec's file system for a URL, with our time-outs and without retries of its own."""
    scheme = scheme_of(url)
    if scheme not in EXTRA_BY_SCHEME:
        raise RecipeError(
            f"{url}: {scheme}:// is not supported. Use a path, or s3://, gs://, az://, abfss://, hf:// or https://."
        )
    if real(url) != url:  # These libraries would take the credentials for a part of the name, and print them.
        raise RecipeError(
            f"{url} was written with credentials, which {scheme}:// cannot take from a URL. Give them in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AZURE_STORAGE_SAS_TOKEN."
        )
    import fsspec

    options = _filesystem_options(scheme, for_signing)
    try:
        files, _ = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
    except ImportError:
        raise RecipeError(
            f"{url} needs another package. Run: pip install 'megatron-mmdata[{EXTRA_BY_SCHEME[scheme]}]'"
        ) from None
    except ValueError as error:
        raise RecipeError(f"{url} cannot be opened ({scrub(error)}). Check the URL and the credentials.") from None
    files.retries = 1  # ours have the back-off and the reports
    if scheme == "hf":
        files.invalidate_cache()  # It keeps listings whatever it is told.
    return files


def _filesystem_options(scheme: str, for_signing: bool) -> dict[str, object]:
    import fsspec

    if scheme == "gs":
        return {"requests_timeout": read_timeout()}
    if EXTRA_BY_SCHEME[scheme] == "azure":
        return {"connection_timeout": read_timeout(), "read_timeout": read_timeout()}
    if scheme != "s3":
        return {}
    config: dict[str, object] = {
        "connect_timeout": read_timeout(),
        "read_timeout": read_timeout(),
        "retries": {"max_attempts": 0},
        "max_pool_connections": 64,
    }
    options: dict[str, object] = {"config_kwargs": config}
    if for_signing:
        config["signature_version"] = "s3v4"
        options["cache_regions"] = True  # a signature must name the bucket's own region
    config.update(fsspec.config.conf.get("s3", {}).get("config_kwargs", {}))  # the user's settings win
    return options


@contextlib.contextmanager
def _as_request_error(url: str) -> Iterator[None]:
    """Turns the errors of a store's library, each of which has classes of its own, into a RequestError."""
    try:
        yield
    except (MMDataError, RequestError):
        raise
    except Exception as error:
        raise _translate(error, url) from None


def _translate(error: Exception, url: str) -> RequestError:
    for cause in causes_of(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict) and "Error" in response:
            return _translate_botocore(response, url)
        status = http_status(cause)
        if status >= 400:
            reply = getattr(cause, "response", cause)
            return refusal(url, status, getattr(reply, "headers", None) or {})
    kind = type(error).__name__
    if isinstance(error, OSError):
        return RequestError(
            error.strerror or str(error) or kind,
            url,
            status=404 if isinstance(error, FileNotFoundError) else None,
            retryable=is_retryable(error),
        )
    lacks_credentials = "Credential" in kind or "Authentication" in kind
    return RequestError(f"{kind}: {error}", url, retryable=not lacks_credentials)


def _translate_botocore(response: dict[str, Any], url: str) -> RequestError:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 500
    code = response["Error"].get("Code", "")
    cause = f"HTTP {status}, {code}: {response['Error'].get('Message', '')}".rstrip(".: ")
    retryable = refusal(url, status, {}).retryable or code in TRANSIENT_S3_CODES
    error = RequestError(cause, url, status=status, retryable=retryable)
    error.may_be_missing |= code == "AccessDenied"
    return error


def _reset_in_child() -> None:
    """Drops the locks that a thread of the parent may have held at the fork."""
    global _signing_lock
    _signing_lock = threading.Lock()
    _status_checks.clear()


os.register_at_fork(after_in_child=_reset_in_child)
