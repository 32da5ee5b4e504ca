"""Reaches a record's values by their fields' names."""

import json
from collections.abc import Mapping
from typing import Any

from ..formats import zeros
from ..formats.json import parse
from ..formats.records import MAX_RECORD_BYTES, Bad, Blob

TEXT_SUFFIXES = ("txt", "text", "caption", "cls")
MISSING: Any = object()


def last_part(name: str) -> str:
    return name.rpartition(".")[2].strip().lower()


def opened(name: str, value: Any) -> Any:
    """A member of a tar as text or JSON, if its name says that it is. Media stays a Blob."""
    if not isinstance(value, Blob) or last_part(name) not in (*TEXT_SUFFIXES, "json"):
        return value
    data = value.read(MAX_RECORD_BYTES)
    zeros.check_text(data, f"a member's {name}")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise Bad(f"its {name} is not valid {error.encoding.upper()} ({error.reason})") from None
    if isinstance(content := parse(text) if last_part(name) == "json" else text, Bad):
        raise content
    return content


def look_up(row: Mapping[str, Any], name: str) -> Any:
    """`a;b` is the first of two that is there. `json.caption` reaches into a field."""
    if name in row:
        return opened(name, row[name])
    for option in name.split(";"):
        for key, value in row.items():
            folded, wanted = str(key).strip().lower(), option.strip().lower()
            if wanted in (folded, folded.partition(".")[0]):  # the second for sets with one tar for each field
                return opened(key, value)
            prefix = next(
                (start for start in (folded, folded.partition(".")[0]) if wanted.startswith(f"{start}.")), None
            )
            inner = opened(key, value) if prefix else None
            if (
                prefix
                and isinstance(inner, Mapping)
                and (found := look_up(inner, wanted[len(prefix) + 1 :])) is not MISSING
            ):
                return found
    return MISSING


def required(row: Mapping[str, Any], name: str) -> Any:
    if (value := look_up(row, name)) is MISSING:
        raise Bad(f"it has no field {name!r}{neighbours_hint(row)}")
    return value


def neighbours_hint(row: Mapping[str, Any]) -> str:
    return ", and the members of a sample must be neighbours in their tar" if "__key__" in row else ""


def is_empty(value: Any) -> bool:
    return value is None or value is MISSING or (hasattr(value, "__len__") and len(value) == 0)


def parsed(value: Any, what: str) -> Any:
    """Many sets hold a list or a mapping as a string of JSON, since that fits any column."""
    if isinstance(value, str) and isinstance(value := parse(value), Bad):
        raise Bad(f"{what}: {value.cause}")
    return value


class Siblings:
    """The fields that lie beside one field: in the record itself, or in the same member of a tar.

    Those beside a `prompt` that lies within another field count too.
    """

    def __init__(self, row: Mapping[str, Any], name: str, prompt: str | None = None) -> None:
        self._values = _parent_of(row, name)
        if prompt and prompt.rpartition(".")[0] not in ("", name.rpartition(".")[0]):
            self._values = {**_parent_of(row, prompt), **self._values}
        self._keys = {str(key).strip().lower().removesuffix(".json"): key for key in self._values}

    def get(self, name: str) -> Any:
        """None if it is missing or empty."""
        if (key := self._keys.get(name)) is None:
            return None
        value = opened(str(key), self._values[key])
        return None if is_empty(value) else value

    def first(self, *names: str) -> Any:
        return next((value for name in names if (value := self.get(name)) is not None), None)


def _parent_of(row: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    parent = row if name in row else look_up(row, name.rpartition(".")[0])
    return parent if isinstance(parent, Mapping) else row
