"""Reads a file by its path or its URL, with retries."""

import contextlib
import errno
import functools
import io
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

from ..errors import DataError
from .cache import cached, node_folder
from .client import FORBIDDEN, Client, RequestError, Status
from .hub_data import HubClient, is_in_repository, list_repository
from .retry import retried
from .stores import FsspecClient, S3Client, list_objects
from .urls import is_url, object_name, scheme_of
from .web import HttpClient

CLIENT_BY_SCHEME: dict[str, Client] = {"http": HttpClient(), "https": HttpClient(), "s3": S3Client()}
HUB_CLIENT = HubClient()
DEFAULT_CLIENT = FsspecClient()

MAX_JOINED_BYTES = 1 << 22
MAX_GAP_SHARE = 1 / 8
"""This share of a range's size may be fetched in vain to join it to the one before. A tar has headers between them."""

MIN_FETCH_BYTES = 1 << 16
MAX_FETCH_BYTES = 1 << 24
FETCH_GROWTH = 4
MAX_REMEMBERED_FILES = 8
MAX_BUFFERS = 4
"""A RemoteFile keeps several buffers, since Parquet reads its columns side by side, each in order."""


def status_of(path: str) -> Status:
    """Returns the size and the version of a file."""
    if is_url(path):
        remembered = (_this_thread.remembered or {}).get(path)
        return remembered.status if remembered else retried(lambda: _request_status(path), path)
    found = retried(lambda: os.stat(path), path)
    return Status(found.st_size, found.st_mtime_ns)


def exists(path: str) -> bool:
    """Returns whether there is a file, a folder or a link of this name."""
    if not is_url(path):
        return os.path.lexists(path)
    return open_if_exists(path, 1) is not None


def open_if_exists(
    url: str, first_bytes: int = MIN_FETCH_BYTES, *, forbidden_is_missing: bool = False
) -> IO[bytes] | None:
    """Opens a remote object, of which the first request asks for so many bytes. Returns None if there is none."""

    def ask() -> IO[bytes] | None:
        try:
            return cast(IO[bytes], RemoteFile(url, *_client_of(url).open(url, first_bytes)))
        except RequestError as error:
            if error.may_be_missing or (forbidden_is_missing and error.status == FORBIDDEN):
                return None
            raise

    return retried(ask, url)


def list_url(url: str, *, is_pattern: bool) -> list[str]:
    """Returns the URLs of the objects that match a pattern, or that lie below a folder."""
    list_once = list_repository if is_in_repository(url) else list_objects
    return retried(lambda: list_once(url, is_pattern=is_pattern), url, verb="listed")


def open_file(path: str) -> IO[bytes]:
    """Opens a file for indexing. It can seek, even if it is remote."""
    if is_url(path):
        return cast(IO[bytes], _open_remote(path))
    return retried(lambda: open(path, "rb"), path)


def read_file(path: str, max_bytes: int) -> bytes:
    """Returns all of a file that should be small."""
    with open_file(path) as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise DataError(
            f"{path} is larger than {max_bytes >> 20} MiB, the limit for such a file. Check that it is one."
        )
    return data


def pieces(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Returns an iterator over the rest of a stream, in pieces of this size."""
    return iter(lambda: stream.read(size), b"")


# Single requests


def _client_of(url: str) -> Client:
    if is_in_repository(url):
        return HUB_CLIENT
    return CLIENT_BY_SCHEME.get(scheme_of(url), DEFAULT_CLIENT)


def _request_status(url: str) -> Status:
    status, _ = _client_of(url).open(url, 1)
    return status


def _fetch_range(
    url: str, offset: int, size: int, expected: Status, what: str, may_warn: Callable[[], bool] = lambda: True
) -> bytes:
    """Returns a range of an object. A server may send less than it is asked for, and is then asked for the rest."""
    end = offset + size

    def request() -> bytes:
        data = _client_of(url).fetch(url, offset, end - offset, expected)
        if not 0 < len(data) <= end - offset:
            raise RequestError("the reply is not the range that was asked for", url, retryable=True)
        return data

    parts = []
    while offset < end:
        parts.append(retried(request, what, may_warn))
        offset += len(parts[-1])
    return b"".join(parts)


# The ranges of samples, which are read during training


class Range(NamedTuple):
    """A Range is the bytes of one picture, sound or array within a remote object."""

    url: str
    offset: int
    size: int
    status: Status | None
    """The object's status when it was indexed."""
    what: str
    """The names of its file and its sample, for a message."""

    @property
    def end(self) -> int:
        return self.offset + self.size


def read_range(path: str, offset: int, size: int, expected: Status | None, what: str) -> bytes:
    """Returns one range of a file that still has the `expected` status, and holds no file open afterwards."""
    if is_url(path):
        wanted = Range(path, offset, size, expected, what)
        return read_ranges([wanted])[wanted]

    def read() -> tuple[bytes, os.stat_result]:
        descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
        try:
            return os.pread(descriptor, size, offset), os.fstat(descriptor)
        finally:
            os.close(descriptor)

    data, found = retried(read, what)
    has_changed = expected is not None and expected != (found.st_size, found.st_mtime_ns)
    if has_changed or len(data) != size:
        raise DataError(f"{what} has changed since it was indexed. Restore it, or start again to index it anew.")
    return data


def read_ranges(ranges: Sequence[Range], may_warn: Callable[[], bool] = lambda: True) -> dict[Range, bytes]:
    """Returns ranges of one object, through the node's cache. Neighbours that are not cached share a request."""
    url = ranges[0].url
    status = ranges[0].status or retried(lambda: _request_status(url), ranges[0].what, may_warn)
    object_key = f"{object_name(url)} {status.size} {status.version}"
    keys = {wanted: f"{object_key} {wanted.offset} {wanted.size}" for wanted in ranges}

    def fetch(missing_keys: list[str]) -> dict[str, bytes]:
        fetched = {}
        for group in group_neighbours(wanted for wanted in ranges if keys[wanted] in missing_keys):
            start = group[0].offset
            end = max(wanted.end for wanted in group)
            data = _fetch_range(url, start, end - start, status, group[0].what, may_warn)
            for wanted in group:
                fetched[keys[wanted]] = data[wanted.offset - start : wanted.end - start]
        return fetched

    found = cached({key: wanted.size for wanted, key in keys.items()}, fetch)
    return {wanted: found[key] for wanted, key in keys.items()}


Fetch = Callable[[Sequence[Range]], Mapping[Range, bytes]]
"""A Fetch returns the bytes of some ranges."""
ReadRanges = Callable[[Sequence[range]], list[bytes]]
"""A ReadRanges returns some ranges of one item, which count from its first byte."""


def range_reader(path: str, offset: int = 0, expected: Status | None = None, fetch: Fetch = read_ranges) -> ReadRanges:
    """Returns the reader of an item that starts at an offset of a file. `fetch` gets the ranges of a remote one."""
    # All the ranges must come from one version of the object.
    remote_status = functools.cache(lambda: expected or status_of(path))

    def read(ranges: Sequence[range]) -> list[bytes]:
        if not is_url(path):
            return [read_range(path, offset + each.start, len(each), expected, path) for each in ranges]
        wanted = [Range(path, offset + each.start, len(each), remote_status(), path) for each in ranges]
        fetched = fetch(wanted)
        return [fetched[each] for each in wanted]

    return read


def group_neighbours(ranges: Iterable[Range]) -> list[list[Range]]:
    """Returns each range once, in groups that one request should fetch.

    Shuffled samples are rarely neighbours, but the pictures and arrays of one sample are. A group is sorted by offset,
    and the groups keep the order in which their first ranges were asked for.
    """
    order = {wanted: number for number, wanted in enumerate(dict.fromkeys(ranges))}
    if len(order) == 1:
        return [list(order)]
    groups: list[list[Range]] = []
    for wanted in sorted(order, key=lambda wanted: (wanted.url, wanted.offset, wanted.size)):
        if groups and _may_join(groups[-1], wanted):
            groups[-1].append(wanted)
        else:
            groups.append([wanted])
    return sorted(groups, key=lambda group: min(order[wanted] for wanted in group))


def _may_join(group: list[Range], wanted: Range) -> bool:
    first = group[0]
    return (
        wanted.url == first.url
        and wanted.status == first.status
        and wanted.offset - group[-1].end <= MAX_GAP_SHARE * wanted.size
        and wanted.end - first.offset <= MAX_JOINED_BYTES
    )


# A remote object as a file, which is read during indexing


@dataclass(eq=False)
class _Buffer:
    """A _Buffer is the result of one request of a RemoteFile."""

    start: int
    data: bytes
    used: int = 0
    """How much of it has been read, which decides the size of the request that follows it."""

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def at(self, position: int, size: int) -> bytes:
        offset = position - self.start
        return self.data[offset : offset + size]


class _Remembered:
    """_Remembered holds what has been fetched of one object, in a sparse temporary file."""

    def __init__(self, status: Status, head: bytes, end: float) -> None:
        self.status = status
        self.head = head
        self.end = end
        """The reader is expected to stop near this byte."""
        self._file: IO[bytes] | None = None
        self._spans: list[range] = []

    def read(self, start: int, max_size: int) -> bytes | None:
        """Returns some of the bytes from `start` on, if they have been fetched."""
        for span in self._spans:
            if self._file and start in span:
                return os.pread(self._file.fileno(), min(max_size, span.stop - start), start)
        return None

    def add(self, start: int, data: bytes) -> None:
        with contextlib.suppress(OSError):  # With no room on the disk, the bytes are fetched twice.
            self._file = self._file or tempfile.TemporaryFile(dir=node_folder())  # noqa: SIM115
            self._spans.append(range(start, start + os.pwrite(self._file.fileno(), data, start)))

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


class _ThreadState(threading.local):
    remembered: dict[str, _Remembered] | None = None
    end = math.inf


_this_thread = _ThreadState()


@contextlib.contextmanager
def remembering_reads(end: float = math.inf) -> Iterator[None]:
    """Keeps what is fetched of the URLs that this thread opens until the block ends, so that reading twice is free.

    If the reader will stop near the byte `end`, little is fetched ahead past that.
    """
    before = _this_thread.remembered, _this_thread.end
    remembered: dict[str, _Remembered] = {}
    _this_thread.remembered, _this_thread.end = remembered, end
    try:
        yield
    finally:
        _this_thread.remembered, _this_thread.end = before
        for each in remembered.values():
            each.close()


def _open_remote(url: str) -> "RemoteFile":
    def request() -> tuple[Status, bytes]:
        return retried(lambda: _client_of(url).open(url, MIN_FETCH_BYTES), url)

    remembered = _this_thread.remembered
    # A unit has a few files of its own. Any more are media that its records name, and are read only once.
    if remembered is None or (url not in remembered and len(remembered) >= MAX_REMEMBERED_FILES):
        return RemoteFile(url, *request())
    if url not in remembered:
        remembered[url] = _Remembered(*request(), _this_thread.end)
    return RemoteFile(url, remembered[url].status, remembered[url].head, remembered[url])


class RemoteFile(io.BufferedIOBase):
    """A RemoteFile is a URL as a file that can seek. A small read fetches little, and reading on fetches ever more."""

    def __init__(self, url: str, status: Status, head: bytes, remembered: _Remembered | None = None) -> None:
        self._status = status
        self._remembered = remembered
        self._url = url
        self._position = 0
        self._buffers = [_Buffer(0, head)]  # the one that was used last comes first

    @property
    def size(self) -> int:
        return self._status.size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._status.size
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        left = self._status.size if size is None or size < 0 else size
        parts = []
        while part := self.read1(left):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def read1(self, size: int = -1) -> bytes:
        if self.closed:
            raise ValueError("read of closed file")
        if size < 0:
            size = MIN_FETCH_BYTES
        size = min(size, self._status.size - self._position)
        if size <= 0:
            return b""
        buffer = self._find_buffer()
        if buffer:
            data = buffer.at(self._position, size)
            buffer.used += len(data)
        else:
            buffer = self._fetch_buffer(size)
            data = buffer.at(self._position, size)
            buffer.used += min(len(data), MIN_FETCH_BYTES)  # one large read says nothing of what will be read next
        self._position += len(data)
        return data

    def read_at(self, start: int, size: int) -> bytes:
        """Returns a range, and fetches nothing beyond it. The position stays as it is."""
        parts = []
        end = start + size
        while start < end:
            held = [buffer.at(start, end - start) for buffer in self._buffers if buffer.start <= start < buffer.end]
            parts.append(held[0] if held else self._fetch(start, end - start))
            start += len(parts[-1])
        return b"".join(parts)

    def peek(self, size: int = 0) -> bytes:
        """Returns some of the coming bytes. Without this, `readline` would read a byte at a time."""
        if self._position >= self._status.size:
            return b""
        buffer = self._find_buffer() or self._fetch_buffer(1)
        return buffer.at(self._position, max(size, io.DEFAULT_BUFFER_SIZE))

    def close(self) -> None:
        self._buffers = []
        super().close()

    def _find_buffer(self) -> _Buffer | None:
        """Returns the buffer that holds the present position, and moves it to the front."""
        for number, buffer in enumerate(self._buffers):
            if buffer.start <= self._position < buffer.end:
                self._buffers.insert(0, self._buffers.pop(number))
                return buffer
        return None

    def _fetch_buffer(self, wanted_bytes: int) -> _Buffer:
        """Fetches from the present position: the wanted bytes, and more if the reader is going on in order."""
        start = self._position
        size = wanted_bytes + FETCH_GROWTH * self._drop_previous_buffer()
        if self._remembered:
            end = self._remembered.end
            # Past the end, each request at most doubles the overshoot.
            size = int(min(size, max(wanted_bytes, end + MIN_FETCH_BYTES - start, start - end)))
        size = min(max(size, MIN_FETCH_BYTES), MAX_FETCH_BYTES, self._status.size - start)
        del self._buffers[MAX_BUFFERS - 1 :]
        buffer = _Buffer(start, self._fetch(start, size))
        self._buffers.insert(0, buffer)
        return buffer

    def _fetch(self, start: int, size: int) -> bytes:
        """Returns a range, or as much of its start as has been remembered."""
        data = self._remembered.read(start, size) if self._remembered else None
        if not data:
            data = _fetch_range(self._url, start, size, self._status, self._url)
            if self._remembered:
                self._remembered.add(start, data)
        return data

    def _drop_previous_buffer(self) -> int:
        """Frees the buffer that the reader has just left behind, and returns how much of it was used, or 0."""
        for buffer in self._buffers:
            skipped = self._position - buffer.end
            if 0 <= skipped <= buffer.used:  # a reader that skips less than it has read is still reading in order
                self._buffers.remove(buffer)
                return buffer.used
        return 0
