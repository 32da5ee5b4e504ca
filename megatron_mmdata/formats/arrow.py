"""Arrow IPC files, and the handling of Arrow batches that Parquet shares: regrouping them, and making rows of them."""

import datetime
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import PastLimit
from ..storage.compression import FREE_EXPANSION_BYTES
from ..storage.files import open_file
from . import zeros
from .arrow_messages import Message, has_end_marker, is_feather, read_messages
from .base import Content, Counts, FileVersion, Format, byte_range, check_record_count
from .class_labels import class_names_content
from .json import parse
from .records import (
    BATCH_BYTES,
    BATCH_ROWS,
    MAX_RECORD_BYTES,
    Bad,
    ChooseColumns,
    Part,
    Record,
    Records,
    Row,
    ShardFile,
    not_utf8,
)

ID_COLUMNS = ("input_ids", "tokens", "token_ids", "ids")
"""Only these lists of integers are searched for zeros, which are usual in a mask."""
MAX_DECODED_ROWS = 256
"""So many rows are decoded at once at most, since their size is not known beforehand."""
MAX_EXPANSION = 64
"""What is decompressed in one piece may be larger than a record only if it has grown at most so many times."""
MAX_REPETITION = 4096
MAX_REMEMBERED_FILES = 16


class Arrow(Format):
    """Arrow reads the streams that `datasets` saves, and Feather files."""

    name = "Arrow"
    suffixes = (".arrow", ".feather")
    signature = rb"ARROW1|\xff{4}"

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        version = FileVersion.of(shard.path)
        messages = _messages_of(version)
        numbers = _batches_in(messages, part)
        rows = sum(messages[number].rows for number in numbers)
        done_rows = 0
        with open_file(shard.path) as file:
            for batch in regrouped(_chosen_columns(_read_batches(file, messages, numbers), choose), version.size):
                done_rows += batch.num_rows
                yield ArrowRecords(batch, done_rows / rows)

    def has_parts(self, shard: ShardFile) -> bool:
        return True

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        """Yields the schema, and the dictionaries and batches as they are stored."""
        messages = _messages_of(FileVersion.of(shard.path))
        numbers = _batches_in(messages, part)
        if not numbers:
            return
        with open_file(shard.path) as file:
            schema = _schema_of(file)
            yield schema.remove_metadata().serialize().to_pybytes()
            yield from class_names_content(schema)
            for message in _needed_messages(messages, numbers):
                if message.rows:
                    yield from byte_range(file, message.start, message.end)

    def count(self, shard: ShardFile, part: Part | None = None) -> Counts:
        messages = _messages_of(FileVersion.of(shard.path))
        return Counts(sum(messages[number].rows for number in _batches_in(messages, part)))

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the schema."""
        with open_file(shard.path) as file:
            if not is_feather(file) and not has_end_marker(file):
                return None
            return str(_schema_of(file).remove_metadata())


class ArrowRecords(Records):
    """ArrowRecords are a batch of any columnar format."""

    data: pa.RecordBatch

    def rows(self, start: int = 0, stop: int | None = None) -> list[Row]:
        return restored_rows(self.data[start:stop])

    def mapped_rows(self, function: Callable[[Row], Any]) -> list[Any]:
        """The function sees each row as `datasets` would give it. The columns that it passes on are restored."""
        restorer = Restorer(self.data.schema)
        rows = []
        for stored in stored_rows(self.data):
            row = function(stored)
            if isinstance(stored, dict) and isinstance(row, Mapping):
                row = restorer.restore_unchanged(row, stored)
            rows.append(row)
        return rows

    def table(self) -> pa.RecordBatch:
        return self.data


# Reading IPC files


@functools.lru_cache(MAX_REMEMBERED_FILES)
def _messages_of(version: FileVersion) -> list[Message]:
    with open_file(version.path) as file:
        messages = read_messages(file)
    check_record_count(sum(message.rows for message in messages if message.is_batch), version.size)
    return messages


def _batches_in(messages: list[Message], part: Part | None) -> list[int]:
    """Returns the numbers of the messages that are batches and start within a part."""
    return [
        number
        for number, message in enumerate(messages)
        if message.is_batch and (part is None or part.start <= message.start < part.end)
    ]


def _needed_messages(messages: list[Message], numbers: list[int]) -> list[Message]:
    """Returns these batches, and the schema and the dictionaries that precede them."""
    wanted = set(numbers)
    up_to_last = enumerate(messages[: numbers[-1] + 1])
    return [message for number, message in up_to_last if number in wanted or not message.is_batch]


def _schema_of(file: IO[bytes]) -> pa.Schema:
    open_reader = pa.ipc.open_file if is_feather(file) else pa.ipc.open_stream
    file.seek(0)
    return open_reader(file).schema


def _read_batches(file: IO[bytes], messages: list[Message], numbers: list[int]) -> Iterator[pa.RecordBatch]:
    """Yields the batches of these numbers, of a stream or of a Feather file."""
    if not numbers:
        return
    needed = _needed_messages(messages, numbers)
    for message in needed:
        check_expansion("a batch of its records", message.end - message.start, message.decompressed_bytes(file))
    if is_feather(file):
        dictionaries = sum(not message.is_batch for message in messages)
        reader = pa.ipc.open_file(file)
        yield from (reader.get_batch(number - dictionaries) for number in numbers)
    else:
        yield from pa.ipc.open_stream(_SomeMessages(file, needed))


class _SomeMessages(io.RawIOBase):
    """_SomeMessages read as a stream that has only some of a file's messages. No read may span two of them."""

    def __init__(self, file: IO[bytes], messages: list[Message]) -> None:
        self._file = file
        self._messages = iter(messages)
        self._bytes_left = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size and not self._bytes_left and (message := next(self._messages, None)):
            self._file.seek(message.start)
            self._bytes_left = message.end - message.start
        data = self._file.read(min(size, self._bytes_left))
        self._bytes_left -= len(data)
        return data


def check_expansion(what: str, stored_bytes: int, decoded_bytes: int) -> None:
    """Raises PastLimit if a few bytes of a file would take more memory than any record may."""
    if decoded_bytes > max(MAX_RECORD_BYTES, MAX_EXPANSION * stored_bytes):
        raise PastLimit(
            f"{what} unpacks from {stored_bytes:,} to {decoded_bytes:,} bytes, more than the limit of "
            f"{MAX_RECORD_BYTES >> 20} MiB"
        )


def _chosen_columns(batches: Iterable[pa.RecordBatch], choose: ChooseColumns) -> Iterator[pa.RecordBatch]:
    """Yields the wanted columns of each batch, validated and with their dictionaries decoded."""
    for batch in batches:
        if batch.num_rows:
            chosen = batch.select(choose(batch.schema) or batch.schema.names)
            _validate(chosen)
            yield from decoded(chosen)


def _validate(batch: pa.RecordBatch) -> None:
    """Raises if the batch is damaged. Invalid UTF-8 passes, since it spoils only its own row."""
    batch.validate()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        strings = string_bytes(column)
        if strings is not None:
            if (strings.offsets[1:] < strings.offsets[:-1]).any():
                raise ValueError("its offsets are out of order")
            zeros.check_documents(strings.data, strings.offsets)
            continue
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            column.view(_without_utf8(column.type)).validate(full=True)
        if name in ID_COLUMNS and _is_list(column.type) and pa.types.is_integer(column.type.value_type):
            offsets = column.offsets.to_numpy()
            zeros.check_documents(column.flatten().to_numpy(zero_copy_only=False), offsets - offsets[0])


def _without_utf8(kind: pa.DataType) -> pa.DataType:
    """Returns the type of the same layout that has bytes in place of strings, at any depth."""

    def converted(field: pa.Field) -> pa.Field:
        return field.with_type(_without_utf8(field.type))

    if isinstance(kind, pa.BaseExtensionType):
        return _without_utf8(kind.storage_type)
    if pa.types.is_string(kind):
        return pa.binary()
    if pa.types.is_large_string(kind):
        return pa.large_binary()
    if str(kind) == "string_view":  # older versions of pyarrow have no test for it
        return pa.binary_view()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_utf8(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([converted(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(converted(kind.key_field), converted(kind.item_field))
    if pa.types.is_list(kind):
        return pa.list_(converted(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(converted(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(converted(kind.value_field), kind.list_size)
    return kind


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


class StringBytes(NamedTuple):
    """StringBytes are the bytes of a column of strings, and the offsets at which the strings start and end."""

    data: NDArray[np.uint8]
    offsets: NDArray[np.integer]


def string_bytes(column: pa.Array) -> StringBytes | None:
    """Returns the bytes of a column of strings without copying them, or None for any other column."""
    is_large = pa.types.is_large_string(column.type)
    if not is_large and not pa.types.is_string(column.type):
        return None
    offset_type = np.dtype(np.int64 if is_large else np.int32)
    _, offset_buffer, data_buffer = column.buffers()
    offsets = np.frombuffer(offset_buffer, offset_type, len(column) + 1, offset_type.itemsize * column.offset)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return StringBytes(data[offsets[0] : offsets[-1]], offsets - offsets[0])


# Regrouping batches by the size of their decoded values, of which a file's own sizes say little


def rows_to_decode(last_rows: int, last_bytes: int) -> int:
    """Returns how many rows to decode next, given how many were decoded last and how large they were."""
    rows_in_batch = BATCH_BYTES * last_rows // max(1, last_bytes)
    return max(1, min(MAX_DECODED_ROWS, 8 * last_rows, rows_in_batch))


def decoded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yields a batch's rows with dictionary columns written out, a few rows at a time."""
    if not any(map(pa.types.is_dictionary, batch.schema.types)):
        yield batch
        return
    metadata = batch.schema.metadata
    batch = pa.RecordBatch.from_arrays(list(map(_without_views, batch.columns)), batch.schema.names)
    first = 0
    count = 1
    while first < batch.num_rows:
        columns = [
            column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for column in batch.slice(first, count).columns
        ]
        piece = pa.RecordBatch.from_arrays(columns, batch.schema.names, metadata=metadata)
        yield piece
        first += count
        count = rows_to_decode(piece.num_rows, piece.nbytes)


def _without_views(column: pa.Array) -> pa.Array:
    """Returns a column that pyarrow can decode. It cannot do so with a dictionary of views, which Polars writes."""
    if not pa.types.is_dictionary(column.type) or str(column.type.value_type) != "string_view":
        return column
    return pa.DictionaryArray.from_arrays(column.indices, column.dictionary.cast(pa.large_string()))


def regrouped(batches: Iterable[pa.RecordBatch], file_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yields the same rows in batches of about BATCH_BYTES, and refuses rows that are far larger than their file."""
    bytes_left = max(FREE_EXPANSION_BYTES, MAX_REPETITION * file_bytes)
    group: list[pa.RecordBatch] = []
    group_bytes = 0
    group_rows = 0
    for batch in batches:
        batch_bytes = batch.get_total_buffer_size()
        if batch_bytes > BATCH_BYTES:
            batch_bytes = batch.nbytes  # this is exact for a slice too, but slow
        if batch_bytes > MAX_RECORD_BYTES:
            _check_string_lengths(batch)
        bytes_left -= batch_bytes
        if bytes_left < 0:
            raise PastLimit(
                f"its rows are more than the limit of {MAX_REPETITION} times its size, so they repeat a long value",
                "Check that it is data. If so, write it with no dictionary and no compression.",
            )
        step = max(1, BATCH_BYTES * batch.num_rows // max(1, batch_bytes))
        for first in range(0, batch.num_rows, step):
            piece = batch if step >= batch.num_rows else batch.slice(first, step)
            group.append(piece)
            group_bytes += batch_bytes * piece.num_rows // batch.num_rows
            group_rows += piece.num_rows
            if 2 * group_bytes >= BATCH_BYTES or group_rows >= BATCH_ROWS:
                yield from _concatenated(group)
                group = []
                group_bytes = 0
                group_rows = 0
    yield from _concatenated(group)


def _check_string_lengths(batch: pa.RecordBatch) -> None:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        strings = string_bytes(column)
        if strings is not None and np.diff(strings.offsets).max() > MAX_RECORD_BYTES:
            raise PastLimit(f"a value of its column {name!r} is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB")


def _concatenated(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    if len(batches) <= 1:
        return batches
    return list(pa.Table.from_batches(batches).combine_chunks().to_batches())


# Turning columns back into the records that they were made of

Restore = Callable[[Any], Any]
"""A Restore turns one value, as pyarrow gives it, into the value that the original record had."""


def has_json(field: pa.Field) -> bool:
    """Returns whether a column holds values of the type `arrow.json`, at any depth."""
    children = (field.type.field(number) for number in range(field.type.num_fields))
    return _is_json(field) or any(map(has_json, children))


def stored_rows(batch: pa.RecordBatch) -> list[Row]:
    """Returns the rows as pyarrow gives them, with a Bad for each that is not UTF-8."""
    try:
        return list(batch.to_pylist())
    except UnicodeDecodeError as error:
        if batch.num_rows == 1:
            return [not_utf8(error)]
        return [row for number in range(batch.num_rows) for row in stored_rows(batch.slice(number, 1))]


def restored_rows(batch: pa.RecordBatch) -> list[Row]:
    """Returns the rows as JSON would give them, except that a list of integers or booleans may be a NumPy array."""
    arrays = {}
    other_names = []
    for name in batch.schema.names:
        cells = _numpy_cells(batch[name])
        if cells is None:
            other_names.append(name)
        else:
            arrays[name] = cells
    rows: list[Row] = stored_rows(batch.select(other_names)) if other_names else [{} for _ in range(batch.num_rows)]
    restorer = Restorer(batch.schema)
    for number, row in enumerate(rows):
        if isinstance(row, dict):
            for name, cells in arrays.items():
                row[name] = cells[number]
            rows[number] = restorer.restore(row)
    return rows


def _numpy_cells(column: pa.Array) -> list[np.ndarray] | None:
    """Returns an array for each row of a column of integer or boolean lists, or None for any other column."""
    if not _is_list(column.type) or column.null_count or column.values.null_count:
        return None
    item_type = column.type.value_type
    if not (pa.types.is_integer(item_type) or pa.types.is_boolean(item_type)):
        return None
    values = column.flatten().to_numpy(zero_copy_only=False)
    offsets = column.offsets.to_numpy()
    return np.split(values, offsets[1:-1] - offsets[0])


class Restorer:
    """A Restorer undoes what storing records in one schema did to them.

    A struct has the keys of all its rows, so a list's items come back with nulls that they never had. Where items
    differ too much for a struct, `datasets` stores them as strings of the type `arrow.json`.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._by_column: dict[str, Restore] = {}
        for field in schema:
            restore = _restore_function(field, in_list=False)
            if restore is not None:
                self._by_column[field.name] = restore

    def restore(self, stored: Record) -> Row:
        """Returns the record that a stored row was made of."""
        record = dict(stored)
        try:
            for name, restore in self._by_column.items():
                if name in stored:
                    record[name] = _apply(restore, stored[name])
        except Bad as bad:
            return bad
        return record

    def restore_unchanged(self, mapped: Mapping[str, object], stored: Record) -> Row:
        """Restores those values of a `map` function's result that it passed on from the stored row, under any name."""
        record = dict(mapped)
        try:
            for name, value in mapped.items():
                for column, restore in self._by_column.items():
                    if value is stored[column]:
                        record[name] = _apply(restore, value)
        except Bad as bad:
            return bad
        return record


def _is_json(field: pa.Field) -> bool:
    if getattr(field.type, "extension_name", None):
        return bool(field.type.extension_name == "arrow.json")
    # Before version 19, pyarrow knows the type only by the field's metadata.
    return (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.json"


def _restore_function(field: pa.Field, in_list: bool) -> Restore | None:
    """Returns the function for a field's values, or None if they are right as they are.

    The functions check the types of their values, since a `map` function may have changed those in place.
    """
    kind = field.type
    if _is_json(field):
        return _restore_json
    if pa.types.is_map(kind):
        return functools.partial(_restore_map, _restore_function(kind.item_field, in_list))
    if hasattr(kind, "value_field"):  # any kind of list
        restore_item = _restore_function(kind.value_field, in_list=True)
        return None if restore_item is None else functools.partial(_restore_list, restore_item)
    if pa.types.is_struct(kind):
        by_member = {member.name: _restore_function(member, in_list) for member in kind}
        if not in_list and not any(by_member.values()):
            return None
        return functools.partial(_restore_struct, by_member, in_list)
    if in_list and pa.types.is_timestamp(kind):
        return _restore_date_string
    return None


def _apply(restore: Restore | None, value: object) -> object:
    return value if restore is None or value is None else restore(value)


def _restore_json(text: object) -> object:
    value = parse(text) if isinstance(text, str) else text
    if isinstance(value, Bad):
        raise value
    return value


def _restore_map(restore_item: Restore | None, pairs: Iterable[tuple[object, object]]) -> dict[object, object]:
    return {key: _apply(restore_item, value) for key, value in pairs}


def _restore_list(restore_item: Restore, items: Iterable[object]) -> list[object]:
    return [_apply(restore_item, item) for item in items]


def _restore_struct(by_member: Mapping[str, Restore | None], drop_nulls: bool, struct: object) -> object:
    if not isinstance(struct, dict):
        return struct
    return {
        key: _apply(by_member.get(key), value) for key, value in struct.items() if value is not None or not drop_nulls
    }


def _restore_date_string(moment: object) -> object:
    """Writes a time as text again, since Arrow's reader of JSON takes a string such as "2024-07-26" for a time."""
    if not isinstance(moment, datetime.datetime):
        return moment
    return moment.isoformat().removesuffix("T00:00:00")
