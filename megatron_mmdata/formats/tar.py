"""WebDataset: a tar in which neighbouring members that share a key are one sample. It is never extracted."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import IO

from .. import _native
from ..errors import PastLimit
from ..storage.compression import tail_of, unpacked
from ..storage.files import open_file, status_of
from ..storage.urls import is_url
from .base import Format
from .parquet import Parquet
from .records import (
    BATCH_BYTES,
    BATCH_ROWS,
    MAX_MEDIA_BYTES,
    Bad,
    Blob,
    ChooseColumns,
    Part,
    Record,
    Records,
    Row,
    SampleColumns,
    Samples,
    ShardFile,
    in_batches,
    suffix_of,
)

HEAD_BYTES = 512
"""So much of each member is read with its header. It holds most captions, and the size of most pictures."""
MIN_READ_BYTES = 1 << 13
MAX_READ_BYTES = 1 << 18


class Tar(Format):
    """Tar reads one archive or, if the shard has companions, one archive for each field."""

    name = "a tar archive"
    suffixes = (".tar", ".tgz", ".tzst", ".txz", ".tbz2")
    signature = rb".{257}ustar"

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        file_bytes = status_of(shard.path).size
        excluded = set(shard.excluded)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open_file(shard.path))

            def done() -> float:
                return min(1.0, file.tell() / file_bytes)

            def as_rows(samples: Iterator[tuple[str, Row]]) -> Iterator[Records]:
                rows = (
                    (key, None if key in excluded else row, _bytes_in_memory(row, shard.path)) for key, row in samples
                )
                return in_batches(rows, done, archived=True)

            if shard.companions:
                own_field, _ = shard.companions[0]  # the first companion is this tar itself
                others = [
                    _FieldTar(field, _keyed_samples(path, stack.enter_context(open_file(path))))
                    for field, path in shard.companions[1:]
                ]
                yield from as_rows(_joined_by_key(own_field, _keyed_samples(shard.path, file), others))
                return
            for samples in _batches(shard.path, file, BATCH_ROWS):
                if samples.fields and excluded.isdisjoint(samples.keys):
                    yield _UniformRecords(samples, done(), samples.keys, archived=True)
                else:  # once they are decompressed, they may be too large for one batch
                    yield from as_rows(zip(samples.keys, samples, strict=True))

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the fields of the first sample."""
        with open_file(shard.path) as file:
            if tail_of(file).strip(b"\0"):  # a whole tar ends with zeros
                return None
            for samples in _batches(shard.path, file, batch_rows=1):
                first = samples[0]
                return str(sorted(first) if isinstance(first, dict) else [])
        return str([])

    def side_files(self, shards: Sequence[str], others: Sequence[str]) -> dict[str, str | None]:
        """Energon has an .idx beside each tar, and img2dataset has statistics and a list of what it fetched."""
        stems = {path.rpartition(".t")[0] for path in shards}
        side_files: dict[str, str | None] = {}
        tables = []
        for path in others:
            if suffix_of(path) == ".idx" or path.removesuffix("_stats.json") in stems:
                side_files[path] = None
            elif suffix_of(path) in Parquet.suffixes:
                tables.append(path)
        lists = {path for path in tables if path.rpartition(".")[0] in stems}
        if lists:
            for path in tables:
                side_files[path] = None if path in lists else "it lies beside the tars of img2dataset"
        return side_files


class _UniformRecords(Records):
    """_UniformRecords are a batch of samples that all have the same fields."""

    data: Samples

    def samples(self) -> Samples:
        return self.data


def _bytes_in_memory(row: Row, path: str) -> int:
    """Returns what a sample holds in memory: only the heads of its members, if they can be read again cheaply."""
    if not isinstance(row, dict):
        return 0
    total = 0
    for value in row.values():
        if isinstance(value, Blob):
            is_held_whole = value.path is None or is_url(path)
            total += value.size if is_held_whole else min(value.size, HEAD_BYTES)
    return total


# Scanning one archive


def _keyed_samples(path: str, file: IO[bytes]) -> Iterator[tuple[str, Row]]:
    for samples in _batches(path, file, BATCH_ROWS):
        yield from zip(samples.keys, samples, strict=True)


def _batches(path: str, file: IO[bytes], batch_rows: int) -> Iterator[Samples]:
    """Yields the samples of an archive in batches, none of which is empty."""
    stream = unpacked(file)
    is_compressed = stream is not file
    if is_compressed or is_url(path):
        batches = _scan_in_order(stream, batch_rows)
        descriptor = None
    else:
        batches = _scan_headers(file, batch_rows)
        descriptor = file.fileno()
    for columns in batches:
        if columns.keys:
            yield Samples(columns, None if is_compressed else path, descriptor)


def _scan_headers(file: IO[bytes], batch_rows: int) -> Iterator[SampleColumns]:
    """Reads a local archive's headers and the head of each member, and seeks over the rest."""
    scanner = _native.SampleScanner(HEAD_BYTES, BATCH_BYTES, batch_rows)
    file_bytes = os.fstat(file.fileno()).st_size
    read_bytes = MIN_READ_BYTES
    while scanner.position + scanner.wanted <= file_bytes:
        start = scanner.position
        piece = os.pread(file.fileno(), max(read_bytes, scanner.wanted), start)
        if len(piece) < scanner.wanted:
            raise ValueError("it shrank while it was being read")
        for columns in scanner.scan(piece):
            file.seek(start)  # for the progress bar
            yield SampleColumns(*columns)
        # Where members are small, long reads cost less than seeking.
        skipped = scanner.position - start - len(piece)
        read_bytes = min(2 * read_bytes, MAX_READ_BYTES) if skipped < MIN_READ_BYTES else MIN_READ_BYTES
    file.seek(file_bytes)
    yield _last_batch(scanner, file_bytes)


def _scan_in_order(stream: IO[bytes], batch_rows: int) -> Iterator[SampleColumns]:
    """Reads all of an archive once, in order, and keeps each member whole."""
    scanner = _native.SampleScanner(MAX_MEDIA_BYTES + 1, BATCH_BYTES, batch_rows)
    piece = b""
    piece_end = 0
    while more := stream.read(max(MAX_READ_BYTES, scanner.wanted - len(piece))):
        piece_end += len(more)
        piece = _rest_from(scanner.position, piece + more, piece_end)
        del more  # it may be a gigabyte
        batches = scanner.scan(piece)
        piece = _rest_from(scanner.position, piece, piece_end)
        for columns in batches:
            yield SampleColumns(*columns)
        if scanner.wanted > MAX_MEDIA_BYTES:
            name, _, _ = scanner.last
            raise PastLimit(f"{name!r} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
    yield _last_batch(scanner, piece_end)


def _rest_from(position: int, piece: bytes, piece_end: int) -> bytes:
    """Returns the bytes from `position` of the archive on, out of a piece that ends at `piece_end`."""
    piece_start = piece_end - len(piece)
    return piece[position - piece_start :]


def _last_batch(scanner: _native.SampleScanner, archive_bytes: int) -> SampleColumns:
    """Returns the samples that the scanner still holds, after checking that the archive is whole."""
    name, offset, size = scanner.last
    if offset + size > archive_bytes:
        raise ValueError(f"it ends inside {name!r}")
    if not scanner.ended:  # an archive that was cut between two members would seem whole
        raise ValueError("it has no end marker")
    scanner.finish()
    return SampleColumns(*scanner.take())


# Joining one archive for each field


class _FieldTar:
    """A _FieldTar gives one field's samples by key. The archives usually share one order, so few samples wait."""

    def __init__(self, field: str, samples: Iterator[tuple[str, Row]]) -> None:
        self.field = field
        self._samples = samples
        self._waiting: dict[str, Row] = {}

    def take(self, key: str) -> Row:
        if key in self._waiting:
            return self._waiting.pop(key)
        for other_key, sample in self._samples:
            if other_key == key:
                return sample
            self._waiting[other_key] = sample
        return Bad(f"the tar of {self.field!r} has no such key")

    def keys_left(self) -> list[str]:
        """Returns the keys that were never taken."""
        return [*self._waiting, *(key for key, _ in self._samples)]


def _joined_by_key(
    own_field: str, samples: Iterator[tuple[str, Row]], others: list[_FieldTar]
) -> Iterator[tuple[str, Row]]:
    """Yields each sample with its fields from the other archives, and then a Bad for each key that only those have."""
    for key, sample in samples:
        by_field = {own_field: sample}
        for other in others:
            by_field[other.field] = other.take(key)
        yield key, _merged(key, by_field)
    for other in others:
        for key in other.keys_left():
            yield key, Bad(f"the tar of {own_field!r} has no such key")


def _merged(key: str, by_field: dict[str, Row]) -> Row:
    """Returns one record whose fields are named `field.suffix`, or the first Bad among the samples."""
    record: Record = {"__key__": key}
    for field, sample in by_field.items():
        if isinstance(sample, Bad):
            return sample
        for suffix, blob in (sample or {}).items():
            if suffix != "__key__":
                record[f"{field}.{suffix}"] = blob
    return record
