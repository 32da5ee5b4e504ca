"""Reads single fields of a shard's records, and has pyarrow judge which records meet a source's `where`."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ..errors import RecipeError, shown
from ..examples.example import Mask
from ..examples.fields import MISSING, Record, look_up
from ..formats.arrow import has_json
from ..formats.records import Bad, Part, Records, ShardFile
from ..formats.table import has_only_strings, read_records
from ..recipe.schema import suggestion
from ..recipe.sections import Condition, Source
from ..storage.files import Status, status_of
from ..tokenize.base import string_buffers

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
TIME_ZONE = re.compile(r"(Z|:\d\d[-+][\d:]+)$")
MAX_LISTED_FIELDS = 32


def matches(source: Source, shard: ShardFile, part: Part | None = None) -> Iterator[tuple[Mask, Records]]:
    """Yields each batch of a shard or of its `part`, with whether each record meets the conditions.

    It reads only the columns that they name. A record that cannot be read passes, and so counts as a bad one.
    """
    return _Filter(source, shard).matches(part)


def all_matches(source: Source, shard: ShardFile) -> Mask | None:
    """Returns whether each record of a shard meets the conditions, or None if the source has none."""
    if not source.where:
        return None
    return np.concatenate([np.empty(0, bool), *(is_met for is_met, _ in matches(source, shard))])


def field_values(shard: ShardFile, fields: Collection[str], part: Part | None = None) -> Iterator[dict[str, pa.Array]]:
    """Yields the values of some fields for each batch of a shard or of its `part`, as `where` would see them.

    A record that lacks a field or cannot be read has a null, as has each document of a .bin.
    """
    for batch in _FieldReader(shard, fields).batches(part):
        yield batch.columns


class _Batch(NamedTuple):
    """A _Batch is some records, with a column for each of the fields that were asked for."""

    records: Records
    columns: dict[str, pa.Array]
    is_unreadable: Mask


class _FieldReader:
    """A _FieldReader reads a few fields of one shard's records as columns, whatever the format."""

    def __init__(self, shard: ShardFile, fields: Collection[str]) -> None:
        self._shard = shard
        self._has_only_strings = has_only_strings(shard)
        self._fields = set(fields)
        self._partitions = _partitions_of(shard.path)
        self.unseen_fields = self._fields - self._partitions.keys()
        """No record so far has had these."""
        self.seen_fields: dict[str, None] = {}
        """These are some of the fields that the records do have, for a message."""

    def batches(self, part: Part | None) -> Iterator[_Batch]:
        for records in read_records(self._shard, self._choose_columns, part):
            if records.stored_tokens() is None:
                yield _Batch(records, *self._read_columns(records))
            else:
                nulls = dict.fromkeys(self._fields, pa.nulls(records.count))
                yield _Batch(records, nulls, np.zeros(records.count, bool))

    def _choose_columns(self, schema: pa.Schema) -> list[str]:
        self.seen_fields = dict.fromkeys(schema.names)
        wanted = [column for column in schema.names if any(_reaches(field, column) for field in self._fields)]
        return wanted or schema.names[:1]  # one column is needed to count the records

    def _read_columns(self, records: Records) -> tuple[dict[str, pa.Array], Mask]:
        """Returns a column for each field, and which records could not be read."""
        columns = {}
        table = records.table()
        for field in self._fields:
            if table is None:
                found = None if field in self._partitions else records.string_column(field)
                # The column does not tell a null from an empty string.
                if found is not None and np.diff(string_buffers(found.strings)[1]).all():
                    columns[field] = found.strings
            elif field in table.schema.names and not has_json(table.schema.field(field)):
                columns[field] = table[field]
        self.unseen_fields -= columns.keys()

        is_unreadable = np.zeros(records.count, bool)
        values: dict[str, list[object]] = {field: [None] * records.count for field in self._fields - columns.keys()}
        if not values:
            return columns, is_unreadable
        for number, row in enumerate(records.rows()):
            if not isinstance(row, Mapping):
                is_unreadable[number] = True
                continue
            try:
                for field, column in values.items():
                    column[number] = self._value(row, field)
            except Bad:
                is_unreadable[number] = True
        for field, column in values.items():
            columns[field] = _array_of(column)
        return columns, is_unreadable

    def _value(self, record: Record, field: str) -> object:
        if self.unseen_fields and len(self.seen_fields) < MAX_LISTED_FIELDS:
            self.seen_fields.update(dict.fromkeys(record))
        value = look_up(record, field)
        if value is MISSING:
            return self._partitions.get(field)
        self.unseen_fields.discard(field)
        # A member of a tar ends with a newline, and people put spaces after commas.
        if isinstance(value, str) and (self._has_only_strings or "__key__" in record):
            return value.strip()
        return value


class _Filter:
    """A _Filter judges the records of one shard, and refuses a condition on a field that none of them has."""

    def __init__(self, source: Source, shard: ShardFile) -> None:
        self._shard = shard
        self._alternatives = source.where
        self._message_start = f"Source {source.name!r}: {shard.path}"
        self._reader = _FieldReader(shard, {condition.field for conditions in source.where for condition in conditions})

    def matches(self, part: Part | None) -> Iterator[tuple[Mask, Records]]:
        for records, columns, is_unreadable in self._reader.batches(part):
            if records.stored_tokens() is not None:
                raise RecipeError(f"{self._message_start} is a .bin, which has no fields. Remove `where`.")
            if records.table() is not None:  # a table's schema tells at once
                for field in sorted(self._reader.unseen_fields):
                    if not any(_reaches(field, column) for column in self._reader.seen_fields):
                        raise self._missing_field(field)
            yield self._judge(columns) | is_unreadable, records
        if not self._reader.seen_fields:
            return
        for field in sorted(self._reader.unseen_fields):
            if part is None or not _has_field(self._shard, field, status_of(self._shard.path)):
                raise self._missing_field(field)

    def _judge(self, columns: Mapping[str, pa.Array]) -> Mask:
        from pyarrow.dataset import dataset

        # Each condition gets a column of its own, since two may read one field as different types.
        table: dict[str, pa.Array] = {}
        filters = []
        for conditions in self._alternatives:
            own_filters = []
            for condition in conditions:
                name = str(len(table))
                table[name], value = self._comparable(columns[condition.field], condition)
                own_filters.append((name, condition.operator, value))
            filters.append(own_filters)
        expression = pq.filters_to_expression(filters)
        judged = dataset(pa.table(table)).to_table(columns={"is_met": expression}, use_threads=False)
        return np.asarray(judged["is_met"].fill_null(False))

    def _comparable(self, column: pa.Array, condition: Condition) -> tuple[pa.Array, object]:
        try:
            return _in_one_type(column, condition.value)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise RecipeError(
                f"{self._message_start}: `where` cannot compare {condition.field!r} with {shown(condition.value)} "
                f"({error}). Change the condition, or mend the field."
            ) from None

    def _missing_field(self, field: str) -> RecipeError:
        present = list(map(str, self._reader.seen_fields))
        return RecipeError(
            f"{self._message_start} has no field {field!r}, which `where` names.{suggestion(field, present)} "
            f"Its fields are {', '.join(map(shown, present[:MAX_LISTED_FIELDS]))}. "
            "`where` sees a record as it is stored, before any `map`."
        )


@functools.lru_cache(maxsize=64)
def _has_field(shard: ShardFile, field: str, status: Status) -> bool:
    """Returns whether any record of a file has a field, which a whole part of it may lack."""
    reader = _FieldReader(shard, [field])
    return any(not reader.unseen_fields for _ in reader.batches(None))


def _partitions_of(path: str) -> dict[str, str | None]:
    """Returns the fields that Hive's folders, such as `lang=en/`, give to every record below them."""
    found = PARTITION.findall(path.partition("?")[0])
    return {unquote(name): None if value == NULL_PARTITION else unquote(value) for name, value in found}


def _reaches(field: str, column: str) -> bool:
    """Returns whether a condition's field is this column, or lies within it."""
    column = column.strip().lower()
    return any(option == column or option.startswith(f"{column}.") for option in field.strip().lower().split(";"))


def _array_of(values: Sequence[object]) -> pa.Array:
    """Returns the values as a column. Those of several types become strings, to be read as the condition needs."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        strings = [None if value is None else str(value).encode(errors="replace") for value in values]
        return pa.array(strings, pa.string())


def _in_one_type(column: pa.Array, value: object) -> tuple[pa.Array, object]:
    """Returns a column and a condition's value in types that can be compared.

    The value's type says how strings are read, since in CSV and in a tar everything is one.
    """
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_nested(column.type):
        raise TypeError(f"it holds a {column.type}")
    first_value = value[0] if isinstance(value, tuple) else value
    if isinstance(first_value, str):
        if pa.types.is_temporal(column.type):
            return column, _as_times(value, column.type)
        return column.cast(pa.large_string()), value

    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if not is_number and not pa.types.is_boolean(column.type):
        column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        null_spellings = pa.array(pyarrow.csv.ConvertOptions().null_values, column.type)
        column = pc.if_else(pc.is_in(column, null_spellings), None, column)
    if isinstance(first_value, bool):
        return column.cast(pa.bool_()), value
    if pa.types.is_integer(column.type) or column.type == pa.float32():  # these are compared as they are stored
        return column, value
    return column.cast(pa.float64()), value


def _as_times(value: object, time_type: pa.DataType) -> object:
    """Returns a string, or a tuple of them, as times. One that names no zone is in the column's."""
    times = pa.array(value if isinstance(value, tuple) else [value])
    zone = getattr(time_type, "tz", None)
    if zone and not TIME_ZONE.search(times[0].as_py()):
        times = pc.assume_timezone(times.cast(pa.timestamp(time_type.unit)), zone)
    times = times.cast(time_type)
    return times if isinstance(value, tuple) else times[0]
