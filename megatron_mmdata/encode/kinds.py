"""What kind of thing each field of a shard holds, by its schema or by its first records."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..chat.messages import is_exchange, is_message
from ..formats.records import Bad
from .values import is_empty, last_part, opened

USUAL_TEXT_FIELDS = ("text", "content", "sequence", "seq", "input_ids", "tokens", "token_ids", "ids", "txt", "caption")
USUAL_CHAT_FIELDS = ("messages", "conversations", "conversation")

Kinds = Mapping[str, str | None]
"""By field: `text`, `ids`, `chat`, `turn` (one message), `segments` (texts with labels), or None for all else."""


def kind_of_type(kind: pa.DataType) -> str | None:
    """`text`, `ids`, or None if a column of this type is neither."""
    name = str(kind.value_type if pa.types.is_dictionary(kind) else kind)
    if re.fullmatch(r"(large_)?(string|binary)(_view)?|fixed_size_binary.*", name):
        return "text"
    return "ids" if hasattr(kind, "value_field") and pa.types.is_integer(kind.value_type) else None


def kind_of_value(value: Any) -> str | None:
    if isinstance(value, str | bytes):
        return "text"
    if isinstance(value, list | tuple):
        return (
            "ids" if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in value) else None
        )
    if hasattr(value, "__array__") and getattr(value, "ndim", None) == 1:
        return "ids" if np.asarray(value).dtype.kind in "iu" else None
    return None


def kinds_in_schema(schema: pa.Schema) -> dict[str, str | None]:
    kinds: dict[str, str | None] = {}
    for column in schema:
        inner = getattr(column.type, "value_type", None)
        if inner is not None and pa.types.is_struct(inner):
            kinds[column.name] = _kind_of_list(column.name, [each.name for each in inner])
        elif pa.types.is_struct(column.type):
            kinds[column.name] = "turn" if is_message([each.name for each in column.type]) else None
            kinds |= {f"{column.name}.{name}": kind for name, kind in kinds_in_schema(pa.schema(column.type)).items()}
        elif pa.types.is_null(column.type) and last_part(column.name) in USUAL_TEXT_FIELDS:
            kinds[column.name] = "ids"  # a shard in which every row is empty has no type to go by
        else:
            kinds[column.name] = kind_of_type(column.type)
    return kinds


def kinds_in_rows(rows: Iterable[Mapping[str, Any]], prefix: str = "") -> dict[str, str | None]:
    kinds: dict[str, str | None] = {}
    for row in rows:
        for key, value in row.items():
            try:
                value = opened(str(key), value)
            except Bad:
                value = None
            name = f"{prefix}{key}"
            # An empty list passes for ids, until a later record shows that it is a conversation.
            if key != "__key__" and (not kinds.get(name) or (kinds[name] == "ids" and _kind(name, value) == "chat")):
                kinds[name] = _kind(name, value)
            if isinstance(value, Mapping) and not prefix:
                kinds = kinds_in_rows([value], f"{key}.") | kinds
    return kinds


def _kind(name: str, value: Any) -> str | None:
    if isinstance(value, Mapping):
        return "turn" if is_message(value) else None
    if isinstance(value, list) and not is_empty(value) and isinstance(value[0], Mapping):
        return _kind_of_list(name, list(value[0]))
    return kind_of_value(value)


def _kind_of_list(name: str, keys: list[str]) -> str | None:
    """`keys` are those of its items."""
    if is_message(keys) or (last_part(name) in USUAL_CHAT_FIELDS and is_exchange(keys)):
        return "chat"
    return "segments" if last_part(name) == "segments" and {"label", "text"} <= set(keys) else None
