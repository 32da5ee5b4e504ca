"""This module shows an item's bytes to a decoding library as a file, of which only the parts in use are read."""

import bisect
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..formats.records import Blob
from ..runtime.threads import watch_of_read, watched
from .blobs import MediaData, as_blob

MIN_PIECE_BYTES = 1 << 16
MAX_PIECE_BYTES = 1 << 22
MAX_BYTES_AT_ONCE = 1 << 24
"""The expected pieces are fetched side by side, up to so many bytes at a time."""
MAX_HELD_BYTES = 1 << 26


@contextlib.contextmanager
def open_blob(data: MediaData) -> Iterator["BlobFile"]:
    """Opens an item as a file. If a read fails, the file seems to end, and the failure is raised after the block.

    A decoding library would hide the error of a read, or report damaged data. So the failure replaces whatever the
    block has returned or raised, and a sample never counts as bad because its storage is down.
    """
    pieces = _Pieces(as_blob(data))
    try:
        yield BlobFile(pieces)
    finally:
        failure = pieces.close()
        if failure:
            raise failure from None


class _Piece(NamedTuple):
    """A _Piece is the result of one read."""

    start: int
    data: bytes

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class _Pieces:
    """_Pieces are the parts of a blob that have been read. Several threads may ask for them."""

    def __init__(self, blob: Blob) -> None:
        self.size = blob.size
        self._read_ranges = blob.read_ranges
        self._name = blob.path or "the index"
        self._held = [] if blob.read_ranges else [_Piece(0, blob.read())]  # The oldest comes first.
        self._expected: list[range] = []
        self._failure: BaseException | None = None
        self._lock = threading.Lock()

    def expect(self, ranges: Iterable[range]) -> None:
        """Notes ranges that will be read. The caller gives them in the order of their starts."""
        joined: list[range] = []
        for each in ranges:
            if joined and each.start - joined[-1].stop < MIN_PIECE_BYTES // 4:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, each.stop))
            else:
                joined.append(each)
        self._expected = [
            range(start, min(start + MAX_PIECE_BYTES, each.stop, self.size))
            for each in joined
            for start in range(each.start, min(each.stop, self.size), MAX_PIECE_BYTES)
        ]

    def holding(self, position: int, size: int) -> _Piece | None:
        """Returns a piece that has this byte, or None after a failure. If it was not expected, it gets this size."""
        piece = self._find(position)
        if piece:
            return piece
        with watched(watch_of_read(self._name)), self._lock:
            if not self._failure and not self._find(position):
                try:
                    self._read(self._ranges_from(position, size))
                except BaseException as error:
                    self._failure = error
            return self._find(position)

    def close(self) -> BaseException | None:
        """Frees the pieces, which a library's reference cycles would keep, and returns the failure of a read."""
        self._held = []
        return self._failure

    def _find(self, position: int) -> _Piece | None:
        return next((piece for piece in reversed(self._held) if piece.start <= position < piece.end), None)

    def _ranges_from(self, position: int, size: int) -> list[range]:
        """Returns what to read for a missing byte: its expected range and the next ones, or else `size` bytes."""
        first = bisect.bisect_right(self._expected, position, key=lambda each: each.stop)
        if first == len(self._expected) or position not in self._expected[first]:
            later = [piece.start for piece in self._held if piece.start > position]
            later += [each.start for each in self._expected[first : first + 1]]
            return [range(position, min(position + size, self.size, *later))]
        ranges: list[range] = []
        total = 0
        while first < len(self._expected) and total < MAX_BYTES_AT_ONCE:
            wanted = self._expected.pop(first)
            start = wanted.start
            while start < wanted.stop and (held := self._find(start)):
                start = held.end
            if start < wanted.stop:
                ranges.append(range(start, wanted.stop))
                total += wanted.stop - start
        return ranges

    def _read(self, ranges: list[range]) -> None:
        assert self._read_ranges
        read = [_Piece(each.start, data) for each, data in zip(ranges, self._read_ranges(ranges), strict=True)]
        held = self._held + read  # This is a new list, since other threads may be searching the old one.
        total = sum(len(piece.data) for piece in held)
        while total > MAX_HELD_BYTES:
            total -= len(held.pop(0).data)
        self._held = held


class BlobFile:
    """A BlobFile is a blob as a file that can seek. A first read fetches little, and reading on fetches ever more."""

    def __init__(self, pieces: _Pieces) -> None:
        self.size = pieces.size
        self._pieces = pieces
        self._position = 0
        self._piece = _Piece(0, b"")
        self._bytes_in_order = 0
        """So many bytes have been read since the last jump to bytes that were not held."""

    def reopen(self) -> "BlobFile":
        """Returns a file with a position of its own, for another thread. The two share what has been read."""
        return BlobFile(self._pieces)

    def expect(self, ranges: Iterable[range]) -> None:
        """Announces the ranges that will be read, in order, so that they take few requests, and those side by side."""
        self._pieces.expect(ranges)
        self._bytes_in_order = 0

    def read1(self, count: int) -> bytes:
        """Returns at least one byte and at most `count`, unless the file has ended."""
        if self._position >= self.size:
            return b""
        if not self._piece.start <= self._position < self._piece.end:
            if self._position != self._piece.end:
                self._bytes_in_order = 0
            size = min(max(MIN_PIECE_BYTES, self._bytes_in_order // 2), MAX_PIECE_BYTES)
            piece = self._pieces.holding(self._position, size)
            if piece is None:
                return b""
            self._piece = piece
            self._bytes_in_order += min(size, piece.end - self._position)
        offset = self._position - self._piece.start
        data = self._piece.data[offset : offset + count]
        self._position += len(data)
        return data

    def read(self, count: int = -1) -> bytes:
        left = self.size if count < 0 else count
        parts = []
        while left and (part := self.read1(left)):
            parts.append(part)
            left -= len(part)
        return b"".join(parts)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        self._position = max(0, base + offset)
        return self._position

    def tell(self) -> int:
        return self._position
