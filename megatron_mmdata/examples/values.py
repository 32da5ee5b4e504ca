"""Reaches a record's values by the names of their fields."""

import json
from collections.abc import Mapping
from typing import Any

from ..formats import zeros
from ..formats.json import parse
from ..formats.records import MAX_RECORD_BYTES, Bad, Blob

Record = Mapping[str, Any]
"""A Record is a row that is neither empty nor bad. Its values are whatever the user's file holds."""

TEXT_SUFFIXES = ("txt", "text", "caption", "cls")
MISSING = object()
"""This stands for a field that a record lacks, as opposed to one that is null."""


def last_part(name: str) -> str:
    """Returns what follows the last dot of a field's name, in lower case."""
    return name.rpartition(".")[2].strip().lower()


def opened(name: str, value: object) -> object:
    """Returns a tar member as text or JSON if its name says that it is one, and any other value as it is."""
    if not isinstance(value, Blob) or last_part(name) not in (*TEXT_SUFFIXES, "json"):
        return value
    data = value.read(MAX_RECORD_BYTES)
    zeros.check_text(data, f"a member's {name}")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise Bad(f"its {name} is not valid {error.encoding.upper()} ({error.reason})") from None
    if last_part(name) != "json":
        return text
    content = parse(text)
    if isinstance(content, Bad):
        raise content
    return content


def look_up(record: Record, name: str) -> object:
    """Returns the value of a field, or MISSING.

    Case does not matter. The name `a;b` means the first of the two that is there, and `json.caption` reaches into
    the field `json`.
    """
    if name in record:
        return opened(name, record[name])
    for option in name.split(";"):
        value = _look_up_loosely(record, option.strip().lower())
        if value is not MISSING:
            return value
    return MISSING


def _look_up_loosely(record: Record, wanted: str) -> object:
    for key, value in record.items():
        full_name = str(key).strip().lower()
        # In a set with one tar for each field, `caption` means the member `caption.txt`.
        stem = full_name.partition(".")[0]
        if wanted in (full_name, stem):
            return opened(key, value)
        if not wanted.startswith(f"{stem}."):
            continue
        inner = opened(key, value)
        if isinstance(inner, Mapping):
            prefix = full_name if wanted.startswith(f"{full_name}.") else stem
            found = look_up(inner, wanted.removeprefix(f"{prefix}."))
            if found is not MISSING:
                return found
    return MISSING


def required(record: Record, name: str) -> object:
    """Returns the value of a field, and raises Bad if the record lacks it."""
    value = look_up(record, name)
    if value is MISSING:
        raise Bad(f"it has no field {name!r}{neighbours_hint(record)}")
    return value


def neighbours_hint(record: Record) -> str:
    """Returns the usual cause of a missing field in a tar, to be added to a message."""
    return ", and the members of a sample must be neighbours in their tar" if "__key__" in record else ""


def is_empty(value: object) -> bool:
    return value is None or value is MISSING or (hasattr(value, "__len__") and len(value) == 0)


class FieldsBeside:
    """FieldsBeside gives the fields that lie beside one field: in the record itself, or in the same tar member.

    If a `prompt` lies within another field, those beside the prompt count too.
    """

    def __init__(self, record: Record, name: str, prompt: str | None = None) -> None:
        self._values = _parent_of(record, name)
        if prompt and prompt.rpartition(".")[0] not in ("", name.rpartition(".")[0]):
            self._values = {**_parent_of(record, prompt), **self._values}
        self._keys = {str(key).strip().lower().removesuffix(".json"): key for key in self._values}

    def get(self, name: str) -> object:
        """Returns the field's value, or None if it is missing or empty."""
        key = self._keys.get(name)
        if key is None:
            return None
        value = opened(str(key), self._values[key])
        return None if is_empty(value) else value

    def first(self, *names: str) -> object:
        """Returns the value of the first of these fields that has one, or None."""
        for name in names:
            value = self.get(name)
            if value is not None:
                return value
        return None


def _parent_of(record: Record, name: str) -> Record:
    if name in record:
        return record
    parent = look_up(record, name.rpartition(".")[0])
    return parent if isinstance(parent, Mapping) else record
