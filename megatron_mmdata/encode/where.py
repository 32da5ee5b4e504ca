"""Which of a shard's records meet a source's `where`. pyarrow judges that, whatever the format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..errors import RecipeError, shown
from ..formats.arrow import has_json, restored_rows
from ..formats.records import Bad, InPlace, Records, ShardFile
from ..formats.table import has_only_strings, read_records
from ..recipe.schema import suggestion
from ..recipe.sections import Condition, Source
from .values import MISSING, look_up

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MOST_NAMED = 32


def matches(source: Source, shard: ShardFile) -> Iterator[tuple[NDArray[np.bool_], Records]]:
    """Of a table it reads only those columns. A record that cannot be read passes, and so counts as a bad one."""
    return _Filter(source, shard).matches()


def all_matches(source: Source, shard: ShardFile) -> NDArray[np.bool_] | None:
    return np.concatenate([np.empty(0, bool), *(each for each, _ in matches(source, shard))]) if source.where else None


class _Filter:
    def __init__(self, source: Source, shard: ShardFile) -> None:
        self._shard, self._where, self._is_csv = shard, source.where, has_only_strings(shard)
        self._place = f"Source {source.name!r}: {shard.path}"
        self._fields = {condition.field for each in source.where for condition in each}
        self._partitions = {
            unquote(name): None if value == NULL_PARTITION else unquote(value)
            for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", shard.path.partition("?")[0])
        }
        self._unseen, self._present = self._fields - self._partitions.keys(), dict[str, None]()

    def matches(self) -> Iterator[tuple[NDArray[np.bool_], Records]]:
        for records in read_records(self._shard, self._columns):
            if isinstance(data := records.data, InPlace):
                raise RecipeError(f"{self._place} is a .bin, which has no fields. Remove `where`.")
            columns, unreadable = self._read(data)
            yield self._judged(columns) | unreadable, records
        if self._present:
            self._refuse_unseen()

    def _columns(self, schema: pa.Schema) -> list[str]:
        self._present = dict.fromkeys(schema.names)
        owners = {field: [name for name in schema.names if _reaches(field, name)] for field in self._fields}
        if not all(owners[field] for field in self._unseen):
            self._unseen = {field for field in self._unseen if not owners[field]}
            self._refuse_unseen()
        return [name for name in schema.names if any(name in own for own in owners.values())] or schema.names[:1]

    def _read(self, data: Any) -> tuple[dict[str, pa.Array], NDArray[np.bool_]]:
        columns, unreadable = {}, np.zeros(len(data), bool)
        if is_table := isinstance(data, pa.RecordBatch):
            plain = (field for field in self._fields & {*data.schema.names} if not has_json(data.schema.field(field)))
            columns = {field: data[field] for field in plain}
            self._unseen -= columns.keys()
        values: dict[str, list[Any]] = {field: [None] * len(data) for field in self._fields - columns.keys()}
        for number, row in enumerate((restored_rows(data) if is_table else data) if values else ()):
            try:
                if not isinstance(row, Mapping):
                    raise Bad("it is empty or bad")
                for field, column in values.items():
                    column[number] = self._value(row, field)
            except Bad:
                unreadable[number] = True
        return columns | {field: _array_of(column) for field, column in values.items()}, unreadable

    def _value(self, row: Mapping[str, Any], field: str) -> Any:
        if self._unseen and len(self._present) < MOST_NAMED:
            self._present |= dict.fromkeys(row)
        if (value := look_up(row, field)) is MISSING:
            return self._partitions.get(field)
        self._unseen.discard(field)
        # A member of a tar ends with a newline, and people put spaces after commas.
        return value.strip() if isinstance(value, str) and (self._is_csv or "__key__" in row) else value

    def _judged(self, columns: Mapping[str, pa.Array]) -> NDArray[np.bool_]:
        from pyarrow.dataset import dataset

        table: dict[str, pa.Array] = {}

        def comparable(condition: Condition) -> tuple[str, str, Any]:
            try:
                table[name := f"{len(table)}"], value = _comparable(columns[condition.field], condition.value)
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise RecipeError(
                    f"{self._place}: `where` cannot compare {condition.field!r} with {shown(condition.value)} "
                    f"({error}). Change the condition, or mend the field."
                ) from None
            return name, condition.operator, value

        expression = pq.filters_to_expression([list(map(comparable, each)) for each in self._where])
        judged = dataset(pa.table(table)).to_table(columns={"is": expression}, use_threads=False)
        return np.asarray(judged["is"].fill_null(False))

    def _refuse_unseen(self) -> None:
        if self._unseen:
            field, present = min(self._unseen), list(map(str, self._present))
            raise RecipeError(
                f"{self._place} has no field {field!r}, which `where` names.{suggestion(field, present)} Its fields "
                f"are {', '.join(map(shown, present[:MOST_NAMED]))}. "
                "`where` sees a record as it is stored, before any `map`."
            )


def _reaches(field: str, column: str) -> bool:
    field, column = field.strip().lower(), column.strip().lower()
    return any(option == column or option.startswith(f"{column}.") for option in field.split(";"))


def _array_of(values: Sequence[Any]) -> pa.Array:
    """Values of several types become strings, which are then read as the condition needs."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([None if each is None else str(each).encode(errors="replace") for each in values], pa.string())


def _comparable(column: pa.Array, value: Any) -> tuple[pa.Array, Any]:
    """The value's type says how strings are read, since in CSV and in a tar everything is one."""
    types, first = pa.types, value[0] if isinstance(value, tuple) else value
    column = column.dictionary_decode() if types.is_dictionary(column.type) else column
    if types.is_nested(column.type):
        raise TypeError(f"it holds a {column.type}")
    if isinstance(first, str):
        if types.is_temporal(column.type):
            return column, _as_times(value, column.type)
        return column.cast(pa.large_string()), value
    if not (types.is_integer(column.type) or types.is_floating(column.type) or types.is_boolean(column.type)):
        column = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        column = pc.if_else(
            pc.is_in(column, pa.array(pyarrow.csv.ConvertOptions().null_values, column.type)), None, column
        )
    if isinstance(first, bool):
        return column.cast(pa.bool_()), value
    is_exact = types.is_integer(column.type) or column.type == pa.float32()
    return column if is_exact else column.cast(pa.float64()), value


def _as_times(value: Any, kind: pa.DataType) -> Any:
    times = pa.array(value if isinstance(value, tuple) else [value])
    if getattr(kind, "tz", None) and not re.search(r"(Z|:\d\d[-+][\d:]+)$", times[0].as_py()):
        times = pc.assume_timezone(times.cast(pa.timestamp(kind.unit)), kind.tz)
    return times.cast(kind) if isinstance(value, tuple) else times.cast(kind)[0]
