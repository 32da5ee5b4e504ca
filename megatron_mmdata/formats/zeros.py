"""Finds runs of zero bytes, which an unfinished download or a crash leaves where data should be."""

import io
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..runtime.threads import env_number

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

ALLOW_VARIABLE = "MMDATA_ALLOW_ZEROS"
MIN_TEXT_RUN_BYTES = 64
"""No text file has so many zero bytes in a row, whatever its encoding."""
MIN_DATA_RUN_BYTES = 512
MIN_RUN_VALUES = 256
MIN_INNER_RUN_BYTES = 4096
"""A run that lies wholly inside one document counts as damage only from this length."""


class Zeros(ValueError):
    """A file has a run of zeros where data should be."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}; if they are data, set {ALLOW_VARIABLE}=1"


def refuse(cause: str) -> None:
    """Raises Zeros, unless the user has said that zeros are data."""
    if not env_number(ALLOW_VARIABLE, 0):
        raise Zeros(cause)


class WatchedFile(io.RawIOBase):
    """A WatchedFile reads another file, and notes in `found` the offsets at which it has met a run of zeros."""

    def __init__(self, file: IO[bytes] | io.RawIOBase, min_run_bytes: int, position: int = 0) -> None:
        self.found: list[int] = []
        self._file = file
        self._run = bytes(min_run_bytes)
        self._tail = b""  # the end of the last read, since a run may span two reads
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._file.seek(offset, whence)
        self._tail = b""
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        run_bytes = len(self._run)
        if self._run in self._tail + data[:run_bytes]:
            self.found.append(self._position)
        if 0 in data:  # a single byte is much faster to look for
            offset = data.find(self._run)
            while offset >= 0:
                self.found.append(self._position + offset)
                offset = data.find(self._run, offset + run_bytes)
        self._position += len(data)
        self._tail = (self._tail + data[-run_bytes:])[-run_bytes:]
        return data

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


class CheckedText(WatchedFile):
    """A CheckedText reads the bytes of a text file, and raises Zeros at the first run."""

    def __init__(self, file: IO[bytes] | io.RawIOBase, position: int = 0) -> None:
        super().__init__(file, MIN_TEXT_RUN_BYTES, position)

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        if self.found:
            refuse(f"it has a stretch of zero bytes at byte {self.found[0]:,}")
            self.found.clear()
        return data


def check_text(data: bytes, where: str) -> None:
    """Raises Zeros if these bytes of text have a run of zeros. `where` names them in the message."""
    if bytes(MIN_TEXT_RUN_BYTES) in data:
        refuse(f"{where} has a stretch of zero bytes")


def check_documents(
    values: NDArray[np.integer], offsets: NDArray[np.integer], first: int = 0, *, may_be_blank: bool = True
) -> None:
    """Raises Zeros if these ids or bytes have a run of zeros that is not padding at one end of one document.

    `offsets` are where the documents start and end, and `values` may be only the stretch from position `first` on.
    With `may_be_blank`, values that are all zeros pass.
    """
    zero_count = len(values) - np.count_nonzero(values)
    if zero_count < MIN_DATA_RUN_BYTES // values.itemsize:
        return
    if may_be_blank and zero_count == len(values):
        return
    for start, end in _runs_of_zeros(values, first):
        run_bytes = (end - start) * values.itemsize
        # A document may start or end with one id of 0, so a run must go further than that past a boundary.
        crosses_boundary = np.searchsorted(offsets, start + 2) < np.searchsorted(offsets, end - 2, "right")
        touches_boundary = np.searchsorted(offsets, start) < np.searchsorted(offsets, end, "right")
        is_inside = not touches_boundary and start > first and end < first + len(values)
        if crosses_boundary or (is_inside and run_bytes >= MIN_INNER_RUN_BYTES):
            refuse(f"its documents have a stretch of {run_bytes:,} zero bytes")


def _runs_of_zeros(values: NDArray[np.integer], first: int) -> list[list[int]]:
    """Returns the start and end of each long run, counted as if `values` began at position `first`."""
    edges = np.flatnonzero(np.diff(values == 0, prepend=False, append=False))
    runs = first + edges.reshape(-1, 2)
    starts, ends = runs.T
    min_length = max(MIN_RUN_VALUES, MIN_DATA_RUN_BYTES // values.itemsize)
    return runs[ends - starts >= min_length].tolist()
