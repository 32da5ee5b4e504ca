"""Megatron's .bin/.idx pairs. A local .bin is used where it lies."""

import bisect
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..storage.files import open_file, read_file, read_range, status_of
from ..storage.urls import is_url
from . import zeros
from .records import ChooseColumns, InPlace, Records, ShardFile

SAMPLE_BYTES = 1 << 16
PROBES = 64
"""Of SAMPLE_BYTES each, in which a .bin is searched for zeros. `mmdata check` reads it all."""
IDX_HEADER = struct.Struct("<18xQQ")
"""The header of an .idx ends with the numbers of its sequences and of its documents' boundaries."""
SEQUENCE_BYTES = 12
BOUNDARY = struct.Struct("<q")


class Sequences:
    """Tells which document of a .bin holds a sequence. It reads only a few words of the .idx, which may be remote."""

    def __init__(self, shard: ShardFile) -> None:
        self._path = shard.companions[0][1]
        self.count, self._boundaries = self._read(IDX_HEADER, 0)

    def document_of(self, sequence: int) -> int:
        last = self._boundaries - 1
        if sequence >= (unended := self._first_sequence(last)):  # each of these is a document of its own
            return last + sequence - unended
        return bisect.bisect_right(range(last), sequence, key=self._first_sequence) - 1

    def _first_sequence(self, document: int) -> int:
        return self._read(BOUNDARY, IDX_HEADER.size + SEQUENCE_BYTES * self.count + BOUNDARY.size * document)[0]

    def _read(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack(read_range(self._path, offset, layout.size, None, self._path))


def has_idx(shard: ShardFile) -> bool:
    """Return whether the shard is the .bin of such a pair."""
    return any(path.lower().partition("?")[0].endswith(".idx") for _, path in shard.companions)


def read(shard: ShardFile, choose: ChooseColumns) -> Iterator[Records]:
    if not shard.companions:
        raise ValueError("it has no .idx beside it")
    idx_path, size = shard.companions[0][1], status_of(shard.path).size
    remote = is_url(idx_path)
    idx = np.frombuffer(read_file(idx_path, 1 << 33), np.uint8) if remote else _native.map_file(os.fsencode(idx_path))
    index = _native.MegatronIndex(idx, size)
    dtype = np.dtype(f"u{index.token_bytes}")
    # A URL cannot be mapped, and a `map` function needs rows, so those are copied into the index like any ids.
    in_place = choose(pa.schema({"ids": pa.list_(pa.int64())})) is not None and not remote
    step, offset = 1 << 18 if in_place else 256, 0
    with open_file(shard.path) as file:
        for first in range(0, index.documents, step):
            lengths = index.lengths(first, min(step, index.documents - first))
            start, offset = offset, offset + int(lengths.sum()) * dtype.itemsize
            file.seek(start)
            if in_place:
                _probe(file, start, lengths, dtype, max(2, PROBES * (offset - start) // max(1, size)))
                file.seek(start)
                sample = file.read(min(SAMPLE_BYTES, offset - start))
                file.seek(max(start, offset - SAMPLE_BYTES))
                sample += file.read(offset - file.tell())
                yield Records(InPlace(lengths, dtype.itemsize, sample), offset / max(1, size))
            else:
                ids = np.frombuffer(file.read(offset - start), dtype)
                column = pa.LargeListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]), ids)
                yield Records(pa.record_batch({"ids": column}), offset / max(1, size))


def _probe(file: IO[bytes], start: int, lengths: NDArray[np.int64], dtype: np.dtype[Any], probes: int) -> None:
    """A file of nothing but zeros passes: it stands in for data in a trial run."""
    offsets, step = np.concatenate([[0], lengths.cumsum()]), SAMPLE_BYTES // dtype.itemsize
    total = offsets.item(-1)
    firsts = range(0, total, step) if total <= probes * step else np.linspace(0, total - step, probes, dtype=np.int64)
    found = []
    for first in map(int, firsts):
        file.seek(start + first * dtype.itemsize)
        found.append((first, np.frombuffer(file.read(min(step, total - first) * dtype.itemsize), dtype)))
    if any(ids.any() for _, ids in found):
        for first, ids in found:
            zeros.check_documents(ids, offsets, first, may_be_blank=False)
