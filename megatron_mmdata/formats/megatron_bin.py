"""Megatron's .bin/.idx pairs. The .bin is the shard, and its one companion is the .idx."""

import bisect
import os
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..storage.files import open_file, read_file, read_range, status_of
from ..storage.urls import is_url
from . import zeros
from .arrow import ArrowRecords
from .base import Format, faults_of
from .records import ChooseColumns, InPlace, Part, Records, ShardFile

SAMPLE_BYTES = 1 << 16
PROBES = 64
"""Indexing searches so many stretches of SAMPLE_BYTES for zeros. `mmdata check` reads the whole file."""
IN_PLACE_BATCH_DOCUMENTS = 1 << 18
COPIED_BATCH_DOCUMENTS = 256
MAX_REMOTE_IDX_BYTES = 1 << 33

IDX_HEADER = struct.Struct("<18xQQ")
"""The header of an .idx ends with the number of its sequences, and that of its documents' boundaries."""
IDX_SEQUENCE_BYTES = 12
IDX_BOUNDARY = struct.Struct("<q")


class MegatronBin(Format):
    """MegatronBin uses a local .bin where it lies, and reads only the documents' lengths."""

    name = "a Megatron .bin/.idx pair"
    suffixes = (".bin",)
    companion_suffixes = (".idx",)
    has_generic_suffix = True
    datasets_priority = None

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        if not shard.companions:
            raise ValueError("it has no .idx beside it")
        file_bytes = status_of(shard.path).size
        index = _open_idx(shard, file_bytes)
        dtype = np.dtype(f"u{index.token_bytes}")
        # A URL cannot be mapped, and a `map` function needs rows, so those are copied into the index like any ids.
        wants_rows = choose(pa.schema({"ids": pa.list_(pa.int64())})) is None
        in_place = not wants_rows and not is_url(_idx_path(shard))
        batch_documents = IN_PLACE_BATCH_DOCUMENTS if in_place else COPIED_BATCH_DOCUMENTS

        with open_file(shard.path) as file:
            start = 0
            for first in range(0, index.documents, batch_documents):
                lengths = index.lengths(first, min(batch_documents, index.documents - first))
                offsets = np.concatenate([[0], lengths.cumsum()])
                end = start + offsets.item(-1) * dtype.itemsize
                done = end / max(1, file_bytes)
                if in_place:
                    probes = max(2, PROBES * (end - start) // max(1, file_bytes))
                    _search_for_zeros(file, start, offsets, dtype, probes)
                    yield _InPlaceRecords(InPlace(lengths, dtype.itemsize, _both_ends(file, start, end)), done)
                else:
                    file.seek(start)
                    ids = np.frombuffer(file.read(end - start), dtype)
                    yield ArrowRecords(pa.record_batch({"ids": pa.LargeListArray.from_arrays(offsets, ids)}), done)
                start = end

    def probe(self, shard: ShardFile) -> str | None:
        """Checks a local .idx against the size of its .bin. All pairs hold the same kind of record."""
        if not shard.companions:
            return None
        if not is_url(shard.path):
            _open_idx(shard, status_of(shard.path).size)
        return "ids"


class _InPlaceRecords(Records):
    """_InPlaceRecords are documents that stay in the .bin."""

    data: InPlace

    @property
    def count(self) -> int:
        return len(self.data.lengths)

    def rows(self, start: int = 0, stop: int | None = None) -> list:
        return []

    def stored_tokens(self) -> InPlace:
        return self.data


def has_idx(shard: ShardFile) -> bool:
    """Returns whether the shard is the .bin of a pair."""
    return any(path.lower().partition("?")[0].endswith(".idx") for _, path in shard.companions)


def _idx_path(shard: ShardFile) -> str:
    _, path = shard.companions[0]
    return path


def _open_idx(shard: ShardFile, bin_bytes: int) -> _native.MegatronIndex:
    """Returns the shard's index, or raises ValueError if it is damaged or does not fit a .bin of that size."""
    path = _idx_path(shard)
    if is_url(path):
        content = np.frombuffer(read_file(path, MAX_REMOTE_IDX_BYTES), np.uint8)
    else:
        content = _native.map_file(os.fsencode(path))
    return _native.MegatronIndex(content, bin_bytes)


def _both_ends(file: IO[bytes], start: int, end: int) -> bytes:
    """Returns the first and the last SAMPLE_BYTES of a range, for the fingerprint."""
    size = min(SAMPLE_BYTES, end - start)
    file.seek(start)
    head = file.read(size)
    file.seek(end - size)
    return head + file.read(size)


def _search_for_zeros(file: IO[bytes], start: int, offsets: NDArray[np.int64], dtype: np.dtype, probes: int) -> None:
    """Checks evenly spread stretches of the documents that begin at byte `start`.

    A file of nothing but zeros passes, since it stands in for data in a trial run.
    """
    tokens = offsets.item(-1)
    probe_tokens = SAMPLE_BYTES // dtype.itemsize
    if tokens <= probes * probe_tokens:
        firsts = list(range(0, tokens, probe_tokens))
    else:
        firsts = np.linspace(0, tokens - probe_tokens, probes, dtype=np.int64).tolist()
    stretches = []
    for first in firsts:
        file.seek(start + first * dtype.itemsize)
        stretches.append(np.frombuffer(file.read(min(probe_tokens, tokens - first) * dtype.itemsize), dtype))
    if any(ids.any() for ids in stretches):
        for first, ids in zip(firsts, stretches, strict=True):
            zeros.check_documents(ids, offsets, first, may_be_blank=False)


def check_stored_tokens(path: str, ids: NDArray[np.integer], offsets: NDArray[np.integer], first: int) -> None:
    """Raises DataError if these tokens of a .bin, which start at its token `first`, are damaged by zeros."""
    with faults_of(path, MegatronBin.name):
        zeros.check_documents(ids, offsets, first, may_be_blank=False)


class Sequences:
    """Sequences tell which document of a .bin holds a sequence, from a few words of the .idx, which may be remote."""

    def __init__(self, shard: ShardFile) -> None:
        self._path = _idx_path(shard)
        self.count, self._boundary_count = self._read(IDX_HEADER, 0)

    def document_of(self, sequence: int) -> int:
        """Returns the number of the document that holds this sequence."""
        ended_documents = self._boundary_count - 1
        first_unended = self._first_sequence(ended_documents)
        if sequence >= first_unended:  # each sequence after the last boundary is a document of its own
            return ended_documents + sequence - first_unended
        return bisect.bisect_right(range(ended_documents), sequence, key=self._first_sequence) - 1

    def _first_sequence(self, document: int) -> int:
        boundaries_start = IDX_HEADER.size + IDX_SEQUENCE_BYTES * self.count
        return self._read(IDX_BOUNDARY, boundaries_start + IDX_BOUNDARY.size * document)[0]

    def _read(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack(read_range(self._path, offset, layout.size, None, self._path))
