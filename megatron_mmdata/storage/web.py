"""Reads ranges of an object on a web server, from whatever RFC 9110 allows the server to answer."""

import collections
import contextlib
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterator

import xxhash
from urllib3 import BaseHTTPResponse

from ..keys import digest_of
from .client import Client, RequestError, Status, replaced
from .file_cache import LocalFile, file_cache
from .http import RANGE_NOT_SATISFIABLE, get
from .retry import unwatched
from .urls import object_name, real

log = logging.getLogger("megatron_mmdata")

PARTIAL_CONTENT = 206
CONTENT_RANGE = re.compile(r"bytes[ =](?:(?P<first>\d+)-(?P<last>\d+)|\*)/(?:(?P<size>\d+)|\*)", re.IGNORECASE)
PIECE_BYTES = 1 << 20
HASHED_BYTES = 1 << 16
"""If a server names no version of an object, a hash of so many of its first bytes stands for one."""
HASH_MARK = "starts with "
MAX_HELD_COPIES = 4

_served_only_whole: set[str] = set()
"""These are the names of the objects whose server has ignored a Range header."""
_held_copies: collections.deque[LocalFile] = collections.deque(maxlen=MAX_HELD_COPIES)
"""The latest copies stay on the node even if they are larger than its cache."""


class HttpClient(Client):
    """HttpClient sends nothing but GETs, since a presigned URL does not allow HEAD."""

    def open(self, url: str, max_bytes: int) -> tuple[Status, bytes]:
        return WebObject(real(url), name=object_name(url)).open(max_bytes)

    def fetch(self, url: str, offset: int, size: int, expected: Status) -> bytes:
        return WebObject(real(url), name=object_name(url)).fetch(offset, size, expected)


class WebObject:
    """A WebObject is one object on a web server. Its methods are those of a Client."""

    def __init__(self, url: str, *, name: str, token: str | None = None, is_immutable: bool = False) -> None:
        """Makes no request.

        Args:
            url: The URL with its credentials.
            name: What tells the object from others, however it is signed.
            token: The bearer token for its host.
            is_immutable: Whether the URL always stands for the same bytes. Its version is then not compared, and its
                redirects are followed only once.
        """
        self._url = url
        self._name = name
        self._token = token
        self._is_immutable = is_immutable
        self._location: str | None = None
        self._locating = threading.Lock()

    def open(self, max_bytes: int) -> tuple[Status, bytes]:
        with self._get(_range_header(0, max_bytes)) as response:
            size = _object_size(response)
            version = _version(response)
            if response.status == RANGE_NOT_SATISFIABLE:  # The object is empty, or shorter than the range.
                size, head = size or 0, b""
            else:
                head = _read_body(response, 0, max_bytes)
        if size and not head and max_bytes > size:
            return self.open(size)
        if not version and size != 0:
            if max_bytes != HASHED_BYTES:
                return self.open(HASHED_BYTES)
            version = HASH_MARK + xxhash.xxh3_64_hexdigest(head)
        if size is None:
            size = self._copy(version, None).path.stat().st_size
        return Status(size, version), head

    def fetch(self, offset: int, size: int, expected: Status) -> bytes:
        if self._name not in _served_only_whole:
            with self._get(_range_header(offset, size)) as response:
                self._check(response, expected.version, expected.size)
                if response.status == PARTIAL_CONTENT or offset == 0:
                    return _read_body(response, offset, size)
        with open(self._copy(expected.version, expected.size).path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def _check(self, response: BaseHTTPResponse, version: int | str, size: int | None) -> None:
        """Raises unless a reply is of the expected object, so that the bytes of two versions are never joined."""
        is_compared = not self._is_immutable and not str(version).startswith(HASH_MARK)
        has_other_size = size is not None and _object_size(response) not in (None, size)
        has_shrunk = response.status == RANGE_NOT_SATISFIABLE
        if has_shrunk or has_other_size or (is_compared and _version(response) != version):
            raise replaced(self._name)

    def _copy(self, version: int | str, size: int | None) -> LocalFile:
        """Returns a copy of the whole object, which one rank of the node downloads."""
        cache = file_cache()
        key = digest_of(self._name, version, size)

        def download() -> Iterator[bytes]:
            if size and size > shutil.disk_usage(cache.folder).free:
                cause = f"its server sends it only whole, and MMDATA_CACHE_DIR ({cache.folder}) has no room for it"
                raise RequestError(cause, self._name)
            if not _served_only_whole:
                log.warning("The server of %s sends no ranges, so whole files are downloaded.", self._name)
            _served_only_whole.add(self._name)
            received = 0
            with self._get({}) as response, unwatched():
                self._check(response, version, size)
                while piece := response.read(PIECE_BYTES):
                    received += len(piece)
                    yield piece
            if size not in (None, received):
                raise RequestError(f"the reply was cut short, at {received} of {size} bytes", retryable=True)

        # A server that tells no size had the object downloaded, and so measured, when it was opened.
        copy = cache.get(digest_of(self._name, version, None)) or cache.get_or_download(key, download)
        assert copy is not None
        _served_only_whole.add(self._name)
        if copy not in _held_copies.copy():
            _held_copies.append(copy)
        return copy

    @contextlib.contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[BaseHTTPResponse]:
        with contextlib.ExitStack() as stack:
            yield self._request(headers, stack)

    def _request(self, headers: dict[str, str], stack: contextlib.ExitStack) -> BaseHTTPResponse:
        def request(location: str | None) -> BaseHTTPResponse:
            reply = stack.enter_context(get(self._url, headers, token=self._token, known_location=location))
            if self._is_immutable:
                self._location = reply.location
            return reply.response

        known = self._location
        if known:
            try:
                return request(known)
            except RequestError as error:
                if error.retryable and error.status is not None:
                    raise
        with self._locating:  # The location is new, or its signature has ended. One thread asks for all.
            if self._location == known:
                return request(None)
        return request(self._location)


def _range_header(offset: int, size: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + size - 1}"}


def _read_body(response: BaseHTTPResponse, offset: int, size: int) -> bytes:
    """Returns as much of the wanted range as a reply has, from its start. The reply may start earlier or end sooner."""
    sent = CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    if response.status != PARTIAL_CONTENT:
        first = 0
    elif sent and sent["first"]:
        first = int(sent["first"])
        size = min(size, int(sent["last"]) + 1 - offset)
    elif response.length_remaining == size:
        first = offset
    else:
        return b""
    if first > offset or size <= 0:
        return b""
    while first < offset:
        skipped = response.read(min(offset - first, PIECE_BYTES))
        if not skipped:
            return b""
        first += len(skipped)
    if response.length_remaining is not None and response.length_remaining <= size:
        return response.read()  # this copies less
    return response.read(size)


def _object_size(response: BaseHTTPResponse) -> int | None:
    """Returns the size of the whole object, if the reply tells it."""
    if response.status in (PARTIAL_CONTENT, RANGE_NOT_SATISFIABLE):
        sent = CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        return int(sent["size"]) if sent and sent["size"] else None
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _version(response: BaseHTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
