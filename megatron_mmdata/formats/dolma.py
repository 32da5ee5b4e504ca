"""The token files of Dolma and OLMo.

A `.npy` holds bare ids, with no header in spite of its name. The `.csv.gz` beside it has a row for each document, which
begins with the positions of its first token and of the one after its last.
"""

import functools
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..storage.compression import unpacked
from ..storage.files import open_file
from .base import FileVersion, check_record_count
from .records import ShardFile
from .token_files import SAMPLE_BYTES, Bounds, TokenFile

BOUNDS_SUFFIX = ".csv.gz"
NUMPY_MAGIC = b"\x93NUMPY"
TOKEN_BYTES = (8, 4, 2)
MAX_HIGH_HALF = 15
"""The upper 16 bits of an id are at most this, in any vocabulary of up to a million."""
MAX_REMEMBERED_FILES = 8


class DolmaTokens(TokenFile):
    """DolmaTokens have no stored type. The width of an id follows from the file's size and the number of tokens."""

    name = "a Dolma token file"
    suffixes = (".npy",)
    companion_suffix = BOUNDS_SUFFIX

    def bounds_of(self, shard: ShardFile, file_bytes: int) -> Bounds:
        if not shard.companions:
            raise ValueError(f"it has no {BOUNDS_SUFFIX} beside it, with the bounds of its documents")
        _, path = shard.companions[0]
        offsets, has_only_bounds = _read_offsets(FileVersion.of(path))
        tokens = offsets.item(-1)
        if not tokens:  # Dolma leaves a file that it never wrote to at its full size
            return _Offsets(offsets, token_bytes=2)

        with open_file(shard.path) as file:
            head = file.read(SAMPLE_BYTES)
        if head.startswith(NUMPY_MAGIC):
            raise ValueError("it has NumPy's header; write the bare ids with `tofile`")
        token_bytes = next((width for width in TOKEN_BYTES if width * tokens <= file_bytes), 0)
        # OLMo finds bounds by the end token, and so leaves out whatever follows the last one.
        fits = token_bytes * tokens == file_bytes or (has_only_bounds and token_bytes and not file_bytes % token_bytes)
        if not fits or (token_bytes == 2 and _has_wide_ids(head)):
            raise ValueError(f"its {file_bytes:,} bytes are not the {tokens:,} tokens that its {BOUNDS_SUFFIX} counts")
        if token_bytes * tokens < file_bytes:
            offsets = np.append(offsets, file_bytes // token_bytes)
        return _Offsets(offsets, token_bytes)


class _Offsets:
    """_Offsets are Bounds that are held as the positions at which the documents start and end."""

    def __init__(self, offsets: NDArray[np.int64], token_bytes: int) -> None:
        self.token_bytes = token_bytes
        self.documents = len(offsets) - 1
        self._offsets = offsets

    def lengths(self, first: int, count: int) -> NDArray[np.int64]:
        return np.diff(self._offsets[first : first + count + 1])

    def start_of(self, document: int) -> int:
        return self._offsets.item(document) * self.token_bytes

    def documents_before(self, byte: int) -> int:
        return int(np.searchsorted(self._offsets[:-1], -(-byte // self.token_bytes)))


@functools.lru_cache(MAX_REMEMBERED_FILES)
def _read_offsets(version: FileVersion) -> tuple[NDArray[np.int64], bool]:
    """Returns the positions at which the documents start and end, and whether the rows have nothing else."""
    with open_file(version.path) as file:
        if not (first_row := unpacked(file).readline(SAMPLE_BYTES)):
            return np.zeros(1, np.int64), False
        file.seek(0)
        try:
            starts, ends = _read_two_columns(file, version.size)
        except (pa.ArrowInvalid, KeyError):
            raise ValueError(f"the rows of its {BOUNDS_SUFFIX} do not all begin with two numbers") from None
    offsets = np.concatenate([[0], ends])
    lengths = np.diff(offsets)
    if (starts != offsets[:-1]).any() or lengths.min() < 0 or lengths.max() >= 2**31:
        raise ValueError(f"the documents in its {BOUNDS_SUFFIX} do not follow one another")
    return offsets, first_row.count(b",") == 1


def _read_two_columns(file: IO[bytes], file_bytes: int) -> NDArray[np.int64]:
    from pyarrow import csv

    types = {"f0": pa.int64(), "f1": pa.int64()}
    reader = csv.open_csv(
        unpacked(file),
        csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
    )
    batches = []
    rows = 0
    with reader:
        for batch in reader:
            batches.append(np.stack([column.to_numpy() for column in batch.columns]))
            rows += batch.num_rows
            check_record_count(rows, file_bytes)
    return np.concatenate(batches, axis=1)


def _has_wide_ids(head: bytes) -> bool:
    """Returns whether these are ids of 32 bits, as they are in such a file that was cut to the size of one of 16."""
    low, high = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2).T
    return len(low) >= 16 and bool(high.max() <= MAX_HIGH_HALF < np.median(low))
