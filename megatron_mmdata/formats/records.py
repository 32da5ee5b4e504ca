"""The types that formats take and give: a shard, its parts, and its records in batches of bounded size."""

import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..errors import shown
from ..storage import compression
from ..storage.compression import MAGIC_BYTES, codec_of, unpacked
from ..storage.files import ReadRanges, pieces
from ..storage.urls import file_name

BATCH_BYTES = 1 << 20
"""A batch of records ends at about this size, which bounds how much of a shard is in memory."""
BATCH_ROWS = 2048
MAX_RECORD_BYTES = 1 << 28
"""This limits a line of text, and anything that is decompressed into memory."""
MAX_MEDIA_BYTES = 1 << 30
COMPRESSED_MEMBER_SUFFIXES = (".gz", ".zst", ".xz", ".bz2")
FIELD_OPTION = "field:"
"""An option whose name starts so is a key of a source that names a field."""


class ShardFile(NamedTuple):
    """A ShardFile is one data file of a source, with all that is needed to read it."""

    path: str
    companions: tuple[tuple[str, str], ...] = ()
    """Other files that hold the same samples, as pairs of a field's name and a path."""
    excluded: tuple[str, ...] = ()
    """The keys of the samples to leave out."""
    split: str | None = None
    """The split that the shard's folder puts it in."""
    options: tuple[tuple[str, str], ...] = ()
    """Settings for the reader, such as `delimiter`, as sorted pairs of a key and a value."""
    name: str = ""
    """The path below the source's own, if the source has `shard_names: path`."""

    def option(self, key: str) -> str | None:
        return dict(self.options).get(key)

    def with_options(self, options: Mapping[str, str]) -> "ShardFile":
        """Returns a copy in which these options are added or replaced."""
        if not options:
            return self
        merged = {**dict(self.options), **options}
        return self._replace(options=tuple(sorted(merged.items())))

    def field_keys(self) -> dict[str, str]:
        """Returns the keys of a source, such as `text`, that the shard's manifest supplies."""
        return {key.removeprefix(FIELD_OPTION): value for key, value in self.options if key.startswith(FIELD_OPTION)}

    def all_paths(self) -> list[str]:
        """Returns the shard's own path and those of its companions."""
        return [self.path, *(path for _, path in self.companions)]

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "ShardFile":
        """Rebuilds a shard from the list that JSON makes of it."""
        path, companions, excluded, split, options, name = stored
        return cls(path, tuple(map(tuple, companions)), tuple(excluded), split, tuple(map(tuple, options)), name)


def suffix_of(path: str) -> str:
    """Returns a file's suffix in lower case, ignoring that of a compression: `a.JSONL.gz` gives `.jsonl`."""
    name = (file_name(path) if "://" in path else path.rpartition("/")[2]).lower()
    if name.endswith(compression.SUFFIXES):
        name = name.rpartition(".")[0]
    _, dot, suffix = name.rpartition(".")
    return dot + suffix if dot else ""


@dataclass
class Part:
    """A Part is a range of a shard's bytes that can be read on its own.

    Each record belongs to the one part in which it starts, so any ranges that cover the file give each record once.
    """

    start: int
    end: int
    lines: int = 0
    """A reader of text sets this count. A part numbers its lines from 1, and the index shifts them by these counts."""
    lines_before: int = 0
    """If the caller knows this count and gives it, lines are numbered as in the file."""


def nth_part(file_bytes: int, count: int, number: int) -> Part:
    """Returns one of so many parts of equal size that cover a file."""
    return Part(file_bytes * number // count, file_bytes * (number + 1) // count)


class Bad(Exception):
    """A Bad says why one sample is unusable. It is raised, or stands in the sample's place."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


def not_utf8(error: UnicodeDecodeError | UnicodeEncodeError) -> Bad:
    """Returns the Bad for text that is not UTF-8, which quotes the text around the fault."""
    near = error.object[max(0, error.start - 12) : error.start + 12]
    return Bad(f"it is not valid UTF-8, near {shown(near)} (save the file as UTF-8)")


@dataclass(slots=True)
class Blob:
    """A Blob is the bytes of a file or of an archive's member, which are read only on demand."""

    size: int
    head: Callable[[int], bytes]
    """A function that returns the first so many bytes."""
    path: str | None = None
    """The file that holds the bytes at `offset`. If there is none, they must be copied into the index."""
    offset: int = 0
    read_ranges: ReadRanges | None = field(default=None, kw_only=True)
    """A function that returns any ranges of the bytes. A Blob that is in memory, or is compressed, has none."""

    @classmethod
    def by_ranges(cls, size: int, read_ranges: ReadRanges, path: str | None = None, offset: int = 0) -> "Blob":
        """Returns a Blob of which any part can be read alone."""

        def head(count: int) -> bytes:
            return read_ranges([range(min(count, size))])[0] if count and size else b""

        return cls(size, head, path, offset, read_ranges=read_ranges)

    @classmethod
    def of(cls, data: bytes, path: str | None = None, offset: int = 0) -> "Blob":
        """Returns a Blob of bytes that are in memory already."""
        return cls(len(data), lambda count: data[:count], path, offset)

    def read(self, max_bytes: int = MAX_MEDIA_BYTES) -> bytes:
        """Returns all the bytes, or raises Bad if there are too many."""
        self.check_size(max_bytes)
        return self.head(self.size)

    def check_size(self, max_bytes: int = MAX_MEDIA_BYTES) -> None:
        """Raises Bad if there are too many bytes."""
        if self.size > max_bytes:
            raise Bad(f"one of its fields has {self.size:,} bytes, more than the limit of {max_bytes >> 20} MiB")

    def decompressed(self) -> "Blob":
        """Returns the decompressed content, or the Blob itself if it is not compressed."""
        if not codec_of(self.head(MAGIC_BYTES)):
            return self
        try:
            size = self._decompressed_size()
            return Blob.of(unpacked(io.BytesIO(self.read())).read(size))
        except (OSError, EOFError, ValueError) as error:
            raise Bad(f"one of its fields cannot be unpacked ({error})") from None

    def _decompressed_size(self) -> int:
        """Measures the content without holding it, so that a huge one is refused in bounded memory."""
        size = 0
        with unpacked(io.BytesIO(self.read())) as stream:
            for piece in pieces(stream, 1 << 20):
                size += len(piece)
                if size > MAX_RECORD_BYTES:
                    raise Bad(f"one of its fields unpacks to more than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        return size


Record = dict[str, Any]
"""A Record is the user's data, by the names of its fields."""
Row = Record | Bad | None
"""A Row is what a file has in the place of one record. None stands for an empty one."""
KeyedRow = tuple[str, Row, int]
"""A reader's loop yields each row between its key, such as "line 7", and the bytes that it takes in memory."""
ChooseColumns = Callable[[pa.Schema], list[str] | None]
"""A columnar format calls this to learn which columns to read. None means all of them."""


def all_columns(schema: pa.Schema) -> None:
    """This is the ChooseColumns of a caller that wants whole records."""


class InPlace(NamedTuple):
    """An InPlace describes consecutive documents whose tokens can be used where they lie in the shard."""

    lengths: NDArray[np.int64]
    token_bytes: int
    sample: bytes
    """Some of the documents' bytes, for the fingerprint."""
    start: int
    """The byte of the shard at which the first of the documents starts. The others follow it with no gaps."""


class StringColumn(NamedTuple):
    """A StringColumn is one text field of all the records of a batch."""

    strings: pa.LargeStringArray
    fields: list[str]
    """The names of all the fields of the records in which that text is not empty."""


class SampleColumns(NamedTuple):
    """SampleColumns are a batch of `_native.SampleScanner`, which csrc/parse/samples.h describes."""

    keys: list[str]
    first_members: NDArray[np.int64]
    field_names: list[str]
    members: NDArray[np.int64]
    heads: NDArray[np.uint8]
    head_starts: NDArray[np.int64]


class Samples(Sequence[Row]):
    """Samples are consecutive samples of an archive. They are held as columns, and become rows only on demand.

    A row has a Blob for each member, and its key in `__key__`. Members are numbered through all the samples. A member's
    head is its first bytes, which were read with its header.
    """

    def __init__(self, columns: SampleColumns, path: str | None, read_at: Callable[[int, int], bytes]) -> None:
        """`path` becomes that of the Blobs. `read_at` takes an offset and a size, and reads what the heads lack."""
        self.keys = columns.keys
        self.path = path
        self._field_numbers, self.offsets, self.sizes = columns.members.reshape(-1, 3).T
        self._first_members = columns.first_members
        self._field_names = [name.lower() for name in columns.field_names]
        self._heads = columns.heads
        self._head_starts = columns.head_starts
        self._read_at = read_at

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        numbers = range(len(self))
        if isinstance(index, slice):
            return [self._row(number) for number in numbers[index]]
        return self._row(numbers[index])

    @functools.cached_property
    def fields(self) -> list[str]:
        """The fields, if every sample has the same ones once each, uncompressed and in one order. Else it is empty."""
        names = self._field_names
        if "__key__" in names or len(set(names)) < len(names):
            return []
        if any(name.endswith(COMPRESSED_MEMBER_SUFFIXES) for name in names):
            return []
        if (np.diff(self._first_members) != len(names)).any():
            return []
        if (self._field_numbers.reshape(len(self), -1) != np.arange(len(names))).any():
            return []
        return names

    def members(self, field: str) -> NDArray[np.int64]:
        """Returns the number of each sample's member for one of `fields`."""
        return self._first_members[:-1] + self.fields.index(field)

    def member_fields(self) -> list[str]:
        """Returns the field of each member."""
        return [self._field_names[number] for number in self._field_numbers.tolist()]

    def first_offsets(self) -> NDArray[np.int64]:
        """Returns, for each member, the offset of its sample's first member."""
        return np.repeat(self.offsets[self._first_members[:-1]], np.diff(self._first_members))

    def heads(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Returns the heads of all the members, one after another, and the offsets at which they start and end."""
        return self._heads, self._head_starts

    def blob(self, member: int) -> Blob:
        """Returns a member's bytes, which come from its head if that holds them all."""
        offset = self.offsets.item(member)
        size = self.sizes.item(member)
        head_start = self._head_starts.item(member)
        head_end = self._head_starts.item(member + 1)
        head = self._heads.data[head_start:head_end]
        if len(head) == size:
            return Blob(size, lambda count: bytes(head[:count]), self.path, offset)
        read_at = self._read_at

        def read(wanted: range) -> bytes:
            if wanted.stop <= len(head):
                return bytes(head[wanted.start : wanted.stop])
            return read_at(offset + wanted.start, len(wanted))

        return Blob.by_ranges(size, lambda ranges: [read(wanted) for wanted in ranges], self.path, offset)

    def contents(self, members: NDArray[np.int64]) -> pa.LargeBinaryArray:
        """Returns the bytes of these members, or raises Bad if one is too large."""
        head_sizes = np.diff(self._head_starts)
        if (head_sizes[members] < self.sizes[members]).any():
            contents = [self.blob(member).read(MAX_RECORD_BYTES) for member in members.tolist()]
            return pa.array(contents, pa.large_binary())
        buffers = [None, pa.py_buffer(self._head_starts), pa.py_buffer(self._heads)]
        return taken(pa.Array.from_buffers(pa.large_binary(), len(self.sizes), buffers), members)

    def image_headers(self, members: NDArray[np.int64]) -> NDArray[np.uint32]:
        """Returns what `_native.image_header` finds in each member's head: height, width and orientation."""
        return _native.image_headers(self._heads, self._head_starts).reshape(-1, 3)[members]

    def _row(self, number: int) -> Row:
        row: Record = {"__key__": self.keys[number]}
        for member in range(self._first_members.item(number), self._first_members.item(number + 1)):
            field = self._field_names[self._field_numbers.item(member)]
            blob = self.blob(member)
            if field.endswith(COMPRESSED_MEMBER_SUFFIXES):
                field = field.rpartition(".")[0]
                try:
                    blob = blob.decompressed()
                except Bad as bad:
                    return bad
            if field in row:
                return Bad(f"it has the field {field!r} twice")
            row[field] = blob
        return row


@dataclass(frozen=True)
class Records:
    """Records are a batch of consecutive records of one shard.

    This class holds a sequence of rows, which is all that a format needs. A format that has its records in another
    form subclasses it, and offers that form through one of the last four methods, so that the encoder can work with no
    Python for each record. Each of those returns None where the batch cannot give that form.
    """

    data: pa.RecordBatch | Sequence[Row] | InPlace
    done: float
    """The fraction of the shard, or of the part, that has been read."""
    keys: Sequence[str] | None = None
    """What messages call the records, if not by their numbers."""
    archived: bool = False
    """Whether the records are from an archive, and so may not name files outside it."""

    @property
    def count(self) -> int:
        return len(self.data)

    def rows(self, start: int = 0, stop: int | None = None) -> list[Row]:
        """Returns the records from `start` up to `stop` as Python objects."""
        return list(self.data[start:stop])  # type: ignore[arg-type]

    def iter_rows(self) -> Iterator[Row]:
        """Yields the records, and converts only a few more than the caller takes."""
        step = 16
        for start in range(0, self.count, step):
            yield from self.rows(start, start + step)

    def mapped_rows(self, function: Callable[[Row], Any]) -> list[Any]:
        """Returns what a source's `map` function makes of each row."""
        return [function(row) for row in self.iter_rows()]

    def table(self) -> pa.RecordBatch | None:
        """Returns the batch as Arrow columns."""
        return None

    def string_column(self, field: str) -> StringColumn | None:
        """Returns one text field of a batch that is not held as columns."""
        return None

    def samples(self) -> Samples | None:
        """Returns the members of an archive's samples, if all the samples have the same fields."""
        return None

    def stored_tokens(self) -> InPlace | None:
        """Returns the documents of a shard that is used in place. Such a batch has no rows."""
        return None


def in_batches(rows: Iterable[KeyedRow], done: Callable[[], float], archived: bool = False) -> Iterator[Records]:
    """Groups a reader's rows into batches. `done` returns the fraction of the shard that has been read."""
    keys: list[str] = []
    batch: list[Row] = []
    batch_bytes = 0
    for key, row, size in rows:
        keys.append(key)
        batch.append(row)
        batch_bytes += size
        if batch_bytes >= BATCH_BYTES or len(batch) >= BATCH_ROWS:
            yield Records(batch, done(), keys, archived)
            keys = []
            batch = []
            batch_bytes = 0
    if batch:
        yield Records(batch, done(), keys, archived)


def taken(array: pa.Array, numbers: NDArray[np.int64]) -> pa.Array:
    """Returns `array.take(numbers)`.

    Given a NumPy array, `take` would import pandas, which takes as long as indexing 100,000 samples.
    """
    return array.take(pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)]))
