"""WebDataset: a tar in which neighbouring members that share a key are one sample. It is never extracted."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import xxhash

from .. import _native
from ..errors import PastLimit
from ..storage.compression import ARCHIVE_SUFFIXES, tail_of, unpacked
from ..storage.files import RemoteFile, open_file, status_of
from ..storage.urls import is_url
from .base import Content, FileVersion, Format, is_compressed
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
    all_columns,
    in_batches,
    suffix_of,
)

HEAD_BYTES = 1024
"""So much of each member is read with its header. It holds most captions, and the size of most pictures.

A picture's split is drawn from its size and its head, which must reach past the 623 bytes of a JPEG's usual tables.
"""
MIN_READ_BYTES = 1 << 13
MAX_READ_BYTES = 1 << 18
PICTURE_FIELDS = ("jpg", "jpeg", "png", "webp")
"""A hash covers only the size and the head of such a member, since indexing reads no more of most pictures."""
CLIP_SUFFIXES = ("mp4", "mov", "mkv", "webm", "avi", "m4v", "flac", "wav", "mp3", "ogg", "opus", "m4a", "aac")
"""The same holds for a video or a sound. Nor does the scan of a remote archive fetch the rest of a large one."""
MIN_SKIPPED_BYTES = 1 << 18
"""Fetching fewer bytes than these costs less than the request that would skip them."""
MIN_PLACE_DISTANCE = 1 << 20
MAX_REMEMBERED_ARCHIVES = 256

Place = tuple[int, int]
"""A Place is where a scan can begin: the offsets of a sample's first header, and of the archive that it is in."""


class Tar(Format):
    """Tar reads one archive or, if the shard has companions, one archive for each field."""

    name = "a tar archive"
    suffixes = (".tar", *ARCHIVE_SUFFIXES)
    signature = rb".{257}ustar"
    part_scale = 16

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        extent = part or Part(0, status_of(shard.path).size)
        excluded = set(shard.excluded)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open_file(shard.path))

            def done() -> float:
                return min(1.0, max(0, file.tell() - extent.start) / (extent.end - extent.start))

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
            for samples in _batches(shard.path, file, BATCH_ROWS, part):
                if samples.fields and excluded.isdisjoint(samples.keys):
                    yield _UniformRecords(samples, done(), samples.keys, archived=True)
                else:  # once they are decompressed, they may be too large for one batch
                    yield from as_rows(zip(samples.keys, samples, strict=True))

    def has_parts(self, shard: ShardFile) -> bool:
        return not shard.companions

    def is_divisible(self, shard: ShardFile) -> bool:
        return self.has_parts(shard) and not is_compressed(shard.path)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        for path in dict.fromkeys(shard.all_paths()):
            if is_compressed(path):
                yield from super().content(ShardFile(path), choose)
                continue
            with open_file(path) as file:
                yield from _content_of(_batches(path, file, BATCH_ROWS, part), whole_media=choose is all_columns)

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


def _content_of(batches: Iterator[Samples], whole_media: bool) -> Iterator[Content]:
    """Yields hashes of the samples' names, places and bytes. They do not depend on where the batches end."""
    keys, fields, places, heads, bodies = (xxhash.xxh3_128() for _ in range(5))
    for samples in batches:
        member_fields = samples.member_fields()
        keys.update("\0".join([*samples.keys, ""]).encode())
        fields.update("\0".join([*member_fields, ""]).encode())
        places.update(np.column_stack([samples.offsets, samples.sizes, samples.first_offsets()]).tobytes())
        kept, starts = samples.heads()
        if (np.diff(starts) <= HEAD_BYTES).all():
            heads.update(kept.data)
        else:  # most members of a remote archive are kept whole
            for member in range(len(member_fields)):
                heads.update(samples.blob(member).head(HEAD_BYTES))
        for member in np.flatnonzero(samples.sizes > HEAD_BYTES).tolist():
            field = member_fields[member]
            if whole_media or not (field.endswith(PICTURE_FIELDS) or field.rpartition(".")[2] in CLIP_SUFFIXES):
                bodies.update(samples.blob(member).head(MAX_MEDIA_BYTES))
        yield b""  # the caller sees that the work goes on
    for hashed in (keys, fields, places, heads, bodies):
        yield hashed.digest()


# Scanning one archive


def _keyed_samples(path: str, file: IO[bytes]) -> Iterator[tuple[str, Row]]:
    for samples in _batches(path, file, BATCH_ROWS):
        yield from zip(samples.keys, samples, strict=True)


def _batches(path: str, file: IO[bytes], batch_rows: int, part: Part | None = None) -> Iterator[Samples]:
    """Yields the samples of an archive, or those whose first header lies in a part, in batches that are not empty."""
    stream = unpacked(file)
    is_local = stream is file and not is_url(path)
    scanner = _native.SampleScanner(HEAD_BYTES if is_local else MAX_MEDIA_BYTES + 1, BATCH_BYTES, batch_rows)
    if isinstance(stream, RemoteFile):
        scanner.skip_bodies(CLIP_SUFFIXES, MIN_SKIPPED_BYTES, HEAD_BYTES)
    read_at = file.read_at if isinstance(file, RemoteFile) else functools.partial(_read_at, file)
    places = _known_places(FileVersion.of(path)) if part else _Places()
    if part:
        scanner.select(part.start, part.end, places.last_before(part.start))
    for batches in _scan_headers(file, scanner) if is_local else _scan_in_order(stream, scanner):
        places.add(scanner.place, is_wanted=scanner.is_past_end)
        for columns in map(SampleColumns._make, batches):
            if columns.keys:
                yield Samples(columns, path if stream is file else None, read_at)


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    data = os.pread(file.fileno(), size, offset)
    if len(data) < size:
        raise ValueError("it shrank while it was being read")
    return data


class _Places:
    """_Places are some of the places in one archive at which a sample is known to begin.

    Only a walk over the headers from the start of the file can tell a header from data that looks like one, such as a
    tar within the tar. A process remembers what its walks have found, so that it walks each stretch about once.
    """

    def __init__(self) -> None:
        self._places: list[Place] = [(0, 0)]

    def last_before(self, offset: int) -> Place:
        places = self._places
        return places[bisect.bisect_left(places, (offset + 1, 0)) - 1]

    def add(self, place: Place, is_wanted: bool) -> None:
        """Remembers a place if it `is_wanted`, or if no other is near."""
        header, _ = place
        earlier_header, _ = self.last_before(header)
        if header - earlier_header >= (1 if is_wanted else MIN_PLACE_DISTANCE):
            self._places = sorted([*self._places, place])  # a new list, since other threads may be reading this one


@functools.lru_cache(MAX_REMEMBERED_ARCHIVES)
def _known_places(version: FileVersion) -> _Places:
    return _Places()


def _scan_headers(file: IO[bytes], scanner: _native.SampleScanner) -> Iterator[Sequence[tuple]]:
    """Reads a local archive's headers and the head of each member, and yields the batches as they are completed."""
    file_bytes = os.fstat(file.fileno()).st_size
    while not scanner.is_past_end and scanner.position + scanner.wanted <= file_bytes:
        batches = scanner.scan_file(file.fileno(), file_bytes, MIN_PLACE_DISTANCE, MIN_READ_BYTES, MAX_READ_BYTES)
        file.seek(min(scanner.position, file_bytes))  # for the progress bar
        yield batches
    file.seek(file_bytes)
    yield [_last_batch(scanner, file_bytes)]


def _scan_in_order(stream: IO[bytes], scanner: _native.SampleScanner) -> Iterator[Sequence[tuple]]:
    """Reads an archive in order, skips only what the scanner does, and yields the batches that each read completes."""
    piece = b""
    piece_end = 0
    read_bytes = MIN_READ_BYTES
    while not scanner.is_past_end:
        if scanner.position > piece_end and (not piece_end or isinstance(stream, RemoteFile)):
            if isinstance(stream, RemoteFile) and scanner.position > stream.size:
                piece_end = stream.seek(stream.size)
                break
            is_near = scanner.position - piece_end < MIN_READ_BYTES
            read_bytes = read_bytes if is_near else MIN_READ_BYTES
            piece_end = stream.seek(scanner.position)
        more = stream.read(max(read_bytes, scanner.wanted - len(piece)))
        if not more:
            break
        read_bytes = min(2 * read_bytes, MAX_READ_BYTES)
        piece_end += len(more)
        piece = _rest_from(scanner.position, piece + more, piece_end)
        del more  # it may be a gigabyte
        batches = scanner.scan(piece)
        piece = _rest_from(scanner.position, piece, piece_end)
        yield batches
        if scanner.wanted > MAX_MEDIA_BYTES:
            name, _, _ = scanner.last
            raise PastLimit(f"{name!r} is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
    yield [_last_batch(scanner, piece_end)]


def _rest_from(position: int, piece: bytes, piece_end: int) -> bytes:
    """Returns the bytes from `position` of the archive on, out of a piece that ends at `piece_end`."""
    piece_start = piece_end - len(piece)
    return piece[position - piece_start :]


def _last_batch(scanner: _native.SampleScanner, archive_bytes: int) -> tuple:
    """Returns the samples that the scanner still holds. If it has come to the archive's end, that must be whole."""
    if not scanner.is_past_end:
        name, offset, size = scanner.last
        if offset + size > archive_bytes:
            raise ValueError(f"it ends inside {name!r}")
        if not scanner.ended:  # an archive that was cut between two members would seem whole
            raise ValueError("it has no end marker")
        scanner.finish()
    return scanner.take()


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
