"""Reads the headers of a Parquet column's pages, which pyarrow does not show.

They tell how large a page is before it is decompressed, and where to begin for rows in the middle of a row group.
"""

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow.parquet as pq

# These are the numbers of the fields of `PageHeader` in parquet.thrift. Each kind's own header starts with its count.
DECODED_BYTES_FIELD = 2
STORED_BYTES_FIELD = 3
DATA_HEADER_FIELDS = (5, 8)
DICTIONARY_HEADER_FIELD = 7
VALUES_FIELD = 1

# These are the types of Thrift's compact protocol that a page's header and a schema have.
BOOLEAN_TYPES = (1, 2)
BYTE_TYPE = 3
INTEGER_TYPES = (4, 5, 6)
BINARY_TYPE = 8
STRUCT_TYPE = 12
MAX_DEPTH = 6


class Page(NamedTuple):
    """A Page is the piece of a column that is compressed as one."""

    start: int
    """The offset of its header in the file."""
    end: int
    decoded_bytes: int
    values: int
    is_data: bool
    """Otherwise it is the dictionary, which comes first."""


def chunk_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Returns the offsets at which one column of a row group starts and ends."""
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


class Pages:
    """Pages are those of one column of a row group. Each header is read once, when it is first needed."""

    def __init__(self, chunk: pq.ColumnChunkMetaData) -> None:
        self._start, self._end = chunk_range(chunk)
        self._by_start: dict[int, Page] = {}

    def walk(self, file: IO[bytes]) -> Iterator[Page]:
        start = self._start
        while start < self._end:
            if start not in self._by_start:
                self._by_start[start] = _read_page(file, start)
            page = self._by_start[start]
            yield page
            start = page.end

    def holding(self, file: IO[bytes], first: int, end: int) -> tuple[list[Page], int]:
        """Returns the pages that a range of values needs, and the number of values in them that precede it."""
        needed = []
        skipped = 0
        before = 0
        for page in self.walk(file):
            if page.is_data:
                before += page.values
                if before <= first:
                    skipped = before
                    continue
            needed.append(page)
            if before >= end:
                return needed, first - skipped
        raise ValueError("a column has fewer values than its footer counts")


def stored_schema(file: IO[bytes]) -> bytes:
    """Returns the start of the footer, which has the format's version and then the list of the schema's elements."""
    footer_end = file.seek(-8, io.SEEK_END)
    footer_bytes = int.from_bytes(file.read(4), "little")
    if file.read(4) != b"PAR1" or footer_bytes > footer_end:
        raise ValueError("it has no footer")
    start = file.seek(footer_end - footer_bytes)
    _read_byte(file), _read_varint(file), _read_byte(file)  # the version with its tag, and the list's tag
    count, kind = divmod(_read_byte(file), 16)
    if kind != STRUCT_TYPE:
        raise ValueError("its footer has no schema")
    for _ in range(_read_varint(file) if count == 15 else count):
        _read_struct(file, depth=0)
    size = file.tell() - start
    file.seek(start)
    return file.read(min(size, footer_bytes))


def _read_page(file: IO[bytes], start: int) -> Page:
    file.seek(start)
    header = _read_struct(file, depth=0)
    own_headers = [header[field] for field in (*DATA_HEADER_FIELDS, DICTIONARY_HEADER_FIELD) if field in header]
    values = own_headers[0].get(VALUES_FIELD) if own_headers and isinstance(own_headers[0], dict) else 0
    numbers = [header.get(STORED_BYTES_FIELD), header.get(DECODED_BYTES_FIELD), values]
    sound = [number for number in numbers if isinstance(number, int) and number >= 0]
    if len(sound) < len(numbers):
        raise ValueError(f"it has no page's header at byte {start:,}")
    stored_bytes, decoded_bytes, count = sound
    is_data = any(field in header for field in DATA_HEADER_FIELDS)
    return Page(start, file.tell() + stored_bytes, decoded_bytes, count, is_data)


def _read_struct(file: IO[bytes], depth: int) -> dict[int, object]:
    """Returns the integers and the structs in a Thrift struct, by the numbers of their fields."""
    fields: dict[int, object] = {}
    number = 0
    while tag := _read_byte(file):
        step, kind = divmod(tag, 16)
        number = number + step if step else _signed(_read_varint(file))
        if kind in INTEGER_TYPES:
            fields[number] = _signed(_read_varint(file))
        elif kind == BYTE_TYPE:
            _read_byte(file)
        elif kind == BINARY_TYPE:
            file.seek(_read_varint(file), io.SEEK_CUR)
        elif kind == STRUCT_TYPE and depth < MAX_DEPTH:
            fields[number] = _read_struct(file, depth + 1)
        elif kind not in BOOLEAN_TYPES:
            raise ValueError(f"a header is wrong at byte {file.tell():,}")
    return fields


def _read_byte(file: IO[bytes]) -> int:
    byte = file.read(1)
    if not byte:
        raise ValueError("it ends in a header")
    return byte[0]


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 64, 7):
        byte = _read_byte(file)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value & (2**62 - 1)


def _signed(zigzag: int) -> int:
    return (zigzag >> 1) ^ -(zigzag & 1)


class WithoutPages(io.RawIOBase):
    """A WithoutPages is a file in which some pages are left out, so that pyarrow begins a column at a later one."""

    def __init__(self, file: io.RawIOBase, start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._left_out = end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:  # the size stays, since pyarrow checks the footer's offsets against it
            offset += self._file.seek(0, io.SEEK_END)
        self._position = offset + self._position if whence == io.SEEK_CUR else offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        size_before = min(size, max(0, self._start - self._position))
        data = b""
        if size_before:
            self._file.seek(self._position)
            data = self._file.read(size_before)
        if size > size_before:
            self._file.seek(self._position + size_before + self._left_out)
            data += self._file.read(size - size_before)
        self._position += len(data)
        return data
