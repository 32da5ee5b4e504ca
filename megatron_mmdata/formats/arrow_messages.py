"""Finds the messages of an Arrow IPC file from their headers, which pyarrow reads only together with their bodies.

The headers are FlatBuffers, whose fields are numbered here as in Arrow's Message.fbs and File.fbs.
"""

import io
import struct
from typing import IO, NamedTuple

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
END_OF_STREAM = CONTINUATION + bytes(4)
MAX_HEADER_BYTES = 1 << 26

MESSAGE_KIND, MESSAGE_HEADER, MESSAGE_BODY_BYTES = 1, 2, 3
DICTIONARY_KIND, BATCH_KIND = 2, 3
DICTIONARY_BATCH = 1
BATCH_ROWS, BATCH_BUFFERS, BATCH_COMPRESSION = 0, 2, 3
FOOTER_DICTIONARIES, FOOTER_BATCHES = 2, 3
BLOCK = struct.Struct("<q16x")
BUFFER = struct.Struct("<qq")


class Message(NamedTuple):
    """A Message is the schema, a dictionary or a batch of records."""

    start: int
    end: int
    is_batch: bool
    rows: int = 0
    compressed_buffers: tuple[int, ...] = ()
    """The offset in the file of each compressed buffer, which starts with its decompressed size."""

    def decompressed_bytes(self, file: IO[bytes]) -> int:
        total = 0
        for offset in self.compressed_buffers:
            file.seek(offset)
            total += max(0, int.from_bytes(file.read(8), "little", signed=True))
        return total


def is_feather(file: IO[bytes]) -> bool:
    """Returns whether the file has a footer that lists its messages. Otherwise it is a stream."""
    file.seek(0)
    return file.read(len(FILE_MAGIC)) == FILE_MAGIC


def has_end_marker(file: IO[bytes]) -> bool:
    """Returns whether a stream is whole. One that was cut between two batches shows it in no other way."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - len(END_OF_STREAM)))
    return file.read(len(END_OF_STREAM)) == END_OF_STREAM


def read_messages(file: IO[bytes]) -> list[Message]:
    """Returns the messages of a stream, or the dictionaries and batches of a Feather file."""
    try:
        return _listed_messages(file) if is_feather(file) else _stream_messages(file)
    except struct.error:
        raise ValueError("a message's header is cut short") from None


def _listed_messages(file: IO[bytes]) -> list[Message]:
    footer_end = file.seek(-4 - len(FILE_MAGIC), io.SEEK_END)
    size = int.from_bytes(file.read(4), "little")
    if file.read(len(FILE_MAGIC)) != FILE_MAGIC or size > footer_end:
        raise ValueError("it has no footer")
    file.seek(footer_end - size)
    footer = _Table.root_of(_read_header(file, size))
    blocks = [*footer.structs(FOOTER_DICTIONARIES, BLOCK), *footer.structs(FOOTER_BATCHES, BLOCK)]
    return [_read_message(file, start) for (start,) in blocks]


def _stream_messages(file: IO[bytes]) -> list[Message]:
    if not has_end_marker(file):
        raise ValueError("it has no end marker")
    end = file.tell() - len(END_OF_STREAM)
    messages = []
    start = 0
    while start < end:
        messages.append(_read_message(file, start))
        start = messages[-1].end
    if start != end:
        raise ValueError("its last message runs past its end")
    return messages


def _read_message(file: IO[bytes], start: int) -> Message:
    file.seek(start)
    word = file.read(4)
    size = int.from_bytes(file.read(4) if word == CONTINUATION else word, "little")  # old writers have no marker
    if not size:
        raise ValueError(f"it has an end marker or zeros before its end, at byte {start:,}")
    message = _Table.root_of(_read_header(file, size))
    body_start = file.tell()
    end = body_start + message.number(MESSAGE_BODY_BYTES, "<Q")
    kind = message.number(MESSAGE_KIND, "<B")
    if kind not in (DICTIONARY_KIND, BATCH_KIND):
        return Message(start, end, is_batch=False)
    batch = message.table(MESSAGE_HEADER)
    if kind == DICTIONARY_KIND:
        batch = batch.table(DICTIONARY_BATCH)
    buffers = batch.structs(BATCH_BUFFERS, BUFFER) if batch.has(BATCH_COMPRESSION) else []
    offsets = tuple(body_start + offset for offset, length in buffers if length)
    return Message(start, end, kind == BATCH_KIND, batch.number(BATCH_ROWS, "<Q"), offsets)


def _read_header(file: IO[bytes], size: int) -> bytes:
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"a message's header claims {size:,} bytes")
    return file.read(size)


class _Table(NamedTuple):
    """A _Table is a table of a FlatBuffer. Its methods raise struct.error if it points outside the buffer."""

    data: bytes
    offset: int

    @classmethod
    def root_of(cls, data: bytes) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return self._offset_of(field) is not None

    def number(self, field: int, layout: str) -> int:
        offset = self._offset_of(field)
        return 0 if offset is None else self._read(layout, offset)

    def table(self, field: int) -> "_Table":
        offset = self._offset_of(field)
        if offset is None:
            raise struct.error("a table is missing")
        return _Table(self.data, offset + self._read("<I", offset))

    def structs(self, field: int, layout: struct.Struct) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        vector = self.table(field).offset
        count = self._read("<I", vector)
        return [layout.unpack_from(self.data, vector + 4 + number * layout.size) for number in range(count)]

    def _offset_of(self, field: int) -> int | None:
        """Looks a field up in the table's list of offsets, which has two words of its own first."""
        offsets = self.offset - self._read("<i", self.offset)
        entry = 4 + 2 * field
        relative = self._read("<H", offsets + entry) if entry < self._read("<H", offsets) else 0
        return self.offset + relative if relative else None

    def _read(self, layout: str, offset: int) -> int:
        return int(struct.unpack_from(layout, self.data, offset)[0])
