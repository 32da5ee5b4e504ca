"""What files of bare token ids share: a companion gives the documents' bounds, and the ids are used where they lie."""

import abc
from collections.abc import Iterator
from typing import IO, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..storage.files import open_file, status_of
from ..storage.urls import is_url
from . import zeros
from .arrow import ArrowRecords
from .base import Content, Counts, Format, byte_range
from .records import ChooseColumns, InPlace, Part, Records, ShardFile

SAMPLE_BYTES = 1 << 16
PROBES = 64
"""Indexing searches so many stretches of SAMPLE_BYTES in a file for zeros. `mmdata check` reads all of it."""
IN_PLACE_BATCH_DOCUMENTS = 1 << 18
COPIED_BATCH_DOCUMENTS = 256


class Bounds(Protocol):
    """Bounds say where a file's documents lie. Each starts where the one before it ends."""

    token_bytes: int
    documents: int

    def lengths(self, first: int, count: int) -> NDArray[np.int64]:
        """Returns the number of tokens in each of some consecutive documents."""

    def start_of(self, document: int) -> int:
        """Returns the byte at which a document starts, or at which the last one ends."""

    def documents_before(self, byte: int) -> int:
        """Returns how many documents start before a byte."""


class TokenFile(Format):
    """A TokenFile that is local is used where it lies, and indexing reads only the documents' lengths."""

    has_generic_suffix = True
    datasets_priority = None
    part_scale = 4

    @abc.abstractmethod
    def bounds_of(self, shard: ShardFile, file_bytes: int) -> Bounds:
        """Reads the shard's companion, and raises ValueError if it is damaged or does not fit a file of that size."""

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        bounds, documents, file_bytes = self._documents_in(shard, part)
        dtype = np.dtype(f"u{bounds.token_bytes}")
        in_place = _is_used_in_place(shard, choose)
        batch_documents = IN_PLACE_BATCH_DOCUMENTS if in_place else COPIED_BATCH_DOCUMENTS

        with open_file(shard.path) as file:
            for first in documents[::batch_documents]:
                lengths = bounds.lengths(first, min(batch_documents, documents.stop - first))
                offsets = np.concatenate([[0], lengths.cumsum()])
                start = bounds.start_of(first)
                end = start + offsets.item(-1) * dtype.itemsize
                done = (first + len(lengths) - documents.start) / len(documents)
                if in_place:
                    probes = max(2, PROBES * (end - start) // max(1, file_bytes))
                    _search_for_zeros(file, start, offsets, dtype, probes)
                    yield _InPlaceRecords(InPlace(lengths, dtype.itemsize, _both_ends(file, start, end), start), done)
                else:
                    file.seek(start)
                    ids = np.frombuffer(file.read(end - start), dtype)
                    yield ArrowRecords(pa.record_batch({"ids": pa.LargeListArray.from_arrays(offsets, ids)}), done)

    def has_parts(self, shard: ShardFile) -> bool:
        return True

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        bounds, documents, _ = self._documents_in(shard, part)
        start = bounds.start_of(documents.start)
        end = bounds.start_of(documents.stop)
        in_place = _is_used_in_place(shard, choose)
        yield repr((bounds.token_bytes, start, in_place)).encode()
        for first in documents[::IN_PLACE_BATCH_DOCUMENTS]:
            yield bounds.lengths(first, min(IN_PLACE_BATCH_DOCUMENTS, documents.stop - first)).tobytes()
        with open_file(shard.path) as file:
            if in_place:
                yield _both_ends(file, start, end)
            else:
                yield from byte_range(file, start, end)

    def count(self, shard: ShardFile, part: Part | None = None) -> Counts:
        _, documents, _ = self._documents_in(shard, part)
        return Counts(len(documents))

    def _documents_in(self, shard: ShardFile, part: Part | None) -> tuple[Bounds, range, int]:
        """Returns the file's bounds, the numbers of the documents that start within a part, and the file's size."""
        file_bytes = status_of(shard.path).size
        bounds = self.bounds_of(shard, file_bytes)
        first = bounds.documents_before(part.start) if part else 0
        end = bounds.documents_before(part.end) if part and part.end < file_bytes else bounds.documents
        return bounds, range(first, end), file_bytes


class _InPlaceRecords(Records):
    """_InPlaceRecords are documents that stay in their file."""

    data: InPlace

    @property
    def count(self) -> int:
        return len(self.data.lengths)

    def rows(self, start: int = 0, stop: int | None = None) -> list:
        return []

    def stored_tokens(self) -> InPlace:
        return self.data


def _is_used_in_place(shard: ShardFile, choose: ChooseColumns) -> bool:
    """A URL cannot be mapped, and a `map` function needs rows, so those are copied into the index like any ids."""
    wants_rows = choose(pa.schema({"ids": pa.list_(pa.int64())})) is None
    return not wants_rows and not is_url(shard.path)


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
