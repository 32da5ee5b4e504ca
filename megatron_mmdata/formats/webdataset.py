"""WebDataset: a tar in which neighbouring members that share a key are one sample.

A sample's fields are Blobs, and its key is in `__key__`. The archive is never extracted.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from .. import _native
from ..storage.files import open_file, status_of, unpacked
from ..storage.urls import is_url
from .records import MOST_MEDIA_BYTES, Bad, Blob, ChooseColumns, Records, Row, ShardFile, in_batches

METADATA = re.compile(r"__[^/]*__($|/)")
PACKED_SUFFIXES = (".gz", ".zst")


def read(shard: ShardFile, _: ChooseColumns) -> Iterator[Records]:
    size, excluded = status_of(shard.path).size, set(shard.excluded)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_file(shard.path))
        samples = _samples(_members(shard.path, file))
        if shard.companions:  # the first names this tar's own field
            others = [(field, path, stack.enter_context(open_file(path))) for field, path in shard.companions[1:]]
            samples = _joined(shard.companions[0][0], samples, others)
        rows = ((key, None if key in excluded else row, _held(row, shard.path)) for key, row in samples)
        yield from in_batches(rows, lambda: min(1.0, file.tell() / size), archived=True)


def _held(row: Row, path: str) -> int:
    blobs = [value for value in row.values() if isinstance(value, Blob)] if isinstance(row, dict) else []
    return sum(blob.size if blob.path is None or is_url(path) else min(blob.size, 512) for blob in blobs)


def _members(path: str, file: IO[bytes]) -> Iterator[tuple[str, Blob]]:
    stream = unpacked(file)
    if stream is file and not is_url(path):
        return _hopping(path, file)
    return _streaming(path if stream is file else None, stream)


def _hopping(path: str, file: IO[bytes]) -> Iterator[tuple[str, Blob]]:
    """Reads the headers alone."""
    scanner, descriptor, end = _native.TarScanner(), file.fileno(), os.fstat(file.fileno()).st_size
    ahead = 1 << 16
    while scanner.position + scanner.wanted <= end:
        members = scanner.scan(os.pread(descriptor, max(ahead, scanner.wanted), scanner.position))
        ahead = 1 << 18 if len(members) > ahead >> 14 else 1 << 13  # read on where members are small
        file.seek(min(scanner.position, end))  # for the progress bar
        for name, offset, size in members:
            if offset + size > end:
                raise ValueError(f"it ends inside {name!r}")
            yield name, Blob(size, functools.partial(_pread, descriptor, offset, size), path, offset)
    _check_end(scanner)


def _pread(descriptor: int, offset: int, size: int, count: int) -> bytes:
    return os.pread(descriptor, min(size, count), offset)


def _streaming(path: str | None, stream: IO[bytes]) -> Iterator[tuple[str, Blob]]:
    """Reads everything once, in order."""
    scanner, piece, position = _native.TarScanner(), b"", 0
    while True:
        piece += stream.read(scanner.wanted - len(piece))
        if len(piece) < scanner.wanted:
            return _check_end(scanner)
        start = scanner.position
        members = scanner.scan(piece)
        if scanner.position == start:  # it wants more of the same header
            continue
        position, piece = start + len(piece), b""
        for name, offset, size in members:
            if size > MOST_MEDIA_BYTES:
                raise ValueError(f"{name!r} is larger than the limit of {MOST_MEDIA_BYTES >> 20} MiB")
            if len(data := stream.read(size)) < size:
                raise ValueError(f"it ends inside {name!r}")
            position += size
            yield name, Blob.of(data, path, offset)
        while position < scanner.position and (skipped := stream.read(min(scanner.position - position, 1 << 20))):
            position += len(skipped)


def _check_end(scanner: _native.TarScanner) -> None:
    if not scanner.ended:  # cut between two members, it would seem whole
        raise ValueError("it has no end marker")


def _samples(members: Iterable[tuple[str, Blob]]) -> Iterator[tuple[str, Row]]:
    key: str | None = None
    sample: Any = None
    for name, blob in members:
        folder, slash, file_name = name.removeprefix("./").rpartition("/")
        stem, _, field = file_name.partition(".")
        if not stem or not field or METADATA.match(folder or file_name):  # also ._x.jpg and .DS_Store
            continue
        if folder + slash + stem != key:
            if key is not None:
                yield key, sample
            key = folder + slash + stem
            sample = {"__key__": key}
        if isinstance(sample, Bad):
            continue
        try:
            field = field.lower()
            if field.endswith(PACKED_SUFFIXES):
                field, blob = field.rpartition(".")[0], blob.decompressed()
            if field in sample:
                raise Bad(f"it has the field {field!r} twice")
            sample[field] = blob
        except Bad as bad:
            sample = bad
    if key is not None:
        yield key, sample


def _joined(
    own_field: str, samples: Iterator[tuple[str, Row]], others: list[tuple[str, str, IO[bytes]]]
) -> Iterator[tuple[str, Row]]:
    """One tar for each field. They are usually in one order, so little waits for its key."""
    readers = [(field, _samples(_members(path, file)), dict[str, Row]()) for field, path, file in others]
    for key, sample in samples:
        parts = {own_field: sample}
        for field, reader, waiting in readers:
            while key not in waiting and (found := next(reader, None)):
                waiting[found[0]] = found[1]
            parts[field] = waiting.pop(key, Bad(f"the tar of {field!r} has no such key"))
        row: dict[str, Any] = {"__key__": key}
        for field, part in parts.items():
            if isinstance(part, dict):
                row |= {f"{field}.{suffix}": blob for suffix, blob in part.items() if suffix != "__key__"}
        yield key, next((part for part in parts.values() if isinstance(part, Bad)), row)
    for _, reader, waiting in readers:
        for key in [*waiting, *(key for key, _ in reader)]:
            yield key, Bad(f"the tar of {own_field!r} has no such key")
