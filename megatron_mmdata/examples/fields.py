"""Reaches a record's values by the names of their fields, and tells what kind of thing each field of a shard holds."""

import contextlib
import dataclasses
import enum
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..chat.messages import is_exchange, is_message
from ..errors import RecipeError, shown
from ..formats import zeros
from ..formats.class_labels import ClassNames
from ..formats.json import parse
from ..formats.records import MAX_RECORD_BYTES, Bad, Blob
from ..recipe.schema import suggestion
from ..recipe.sections import Source

Record = Mapping[str, Any]
"""A Record is a row that is neither empty nor bad. Its values are whatever the user's file holds."""

TEXT_SUFFIXES = ("txt", "text", "caption", "cls")
MISSING = object()
"""This stands for a field that a record lacks, as opposed to one that is null."""

USUAL_TEXT_FIELDS = ("text", "content", "sequence", "seq", "input_ids", "tokens", "token_ids", "ids", "txt", "caption")
USUAL_CHAT_FIELDS = ("messages", "conversations", "conversation")
LIKELY_TEXT_FIELDS = (
    *("body", "document", "doc", "article", "page", "passage", "paragraph", "sentence", "story", "markdown", "code"),
    *("raw_content", "raw_text", "full_text", "contents", "protein", "dna", "rna", "cds", "smiles", "selfies", "cls"),
)
"""Unlike the usual names, these do not win over another field of text."""
FIELD_KEYS = ("text", "one_of", "messages", "prompt", "completion", "chosen", "rejected", "mask")
"""These keys of a source name the fields to train on."""

MAX_JUDGED_CHARACTERS = 1000
ADDRESS = re.compile(r"\S*(://|\S@\S)\S*|^[^\n]{0,200}\.[a-z]\w{1,6}$|\b\d{4}-\d\d-\d\d\S*")
"""This matches a URL, a file's name or a date."""
WORD = re.compile(r"[^\W\d_]+")
UNSPACED_LETTER = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
"""In these scripts a few letters are several words."""
BIOLOGICAL_SEQUENCE = re.compile(r"[ACGTUNacgtun\s]{6,}|[A-Z*.\-\s]{10,}")


# The values of one record.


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
    the field `json`. A number reaches into a list, as in `json.0.value`.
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
        if isinstance(inner, list):
            inner = {str(number): item for number, item in enumerate(inner)}
        if isinstance(inner, Mapping):
            prefix = full_name if wanted.startswith(f"{full_name}.") else stem
            found = look_up(inner, wanted.removeprefix(f"{prefix}."))
            if found is not MISSING:
                return found
    return MISSING


def present(record: Record, name: str) -> object:
    """Returns the value of a field, which may be null, and raises Bad if the record lacks it."""
    value = look_up(record, name)
    if value is MISSING:
        raise Bad(f"it has no field {name!r}{neighbours_hint(record)}")
    return value


def is_null(name: str) -> Bad:
    """Returns the fault of a record that has null in the field to train on. Its data may well be in another field."""
    return Bad(f"its {name!r} is null")


def required(record: Record, name: str) -> object:
    """Returns the value of a field, and raises Bad if it is missing or null."""
    value = present(record, name)
    if value is None:
        raise is_null(name)
    return value


def neighbours_hint(record: Record) -> str:
    """Returns the usual cause of a missing field in a tar, to be added to a message."""
    return ", and the members of a sample must be neighbours in their tar" if "__key__" in record else ""


def is_empty(value: object) -> bool:
    return value is None or value is MISSING or (hasattr(value, "__len__") and len(value) == 0)


def is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


class FieldsBeside:
    """FieldsBeside gives the fields that lie beside one field: in the record itself, or in the same tar member.

    If a `prompt` lies within another field, those beside the prompt count too.
    """

    def __init__(self, record: Record, name: str, prompt: str | None = None) -> None:
        self._values = _parent_of(record, name)
        if prompt and prompt.rpartition(".")[0] not in ("", name.rpartition(".")[0]):
            self._values = {**_parent_of(record, prompt), **self._values}
        self._keys = _keys_by_name(tuple(self._values))

    def has_any(self, names: Iterable[str]) -> bool:
        """Returns whether any of these fields is there, even if it is empty."""
        return not self._keys.keys().isdisjoint(names)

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
            if name in self._keys and (value := self.get(name)) is not None:
                return value
        return None


@functools.lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {str(key).strip().lower().removesuffix(".json"): key for key in keys}


def _parent_of(record: Record, name: str) -> Record:
    if name in record:
        return record
    parent = look_up(record, name.rpartition(".")[0])
    return parent if isinstance(parent, Mapping) else record


# The kinds of a shard's fields.


class Kind(enum.Enum):
    """A Kind is what a field holds. A field that holds anything else has the kind None."""

    TEXT = enum.auto()
    IDS = enum.auto()
    CHAT = enum.auto()
    TURN = enum.auto()
    """The field holds one message."""
    SEGMENTS = enum.auto()
    """The field holds a list of texts, each with a label."""


Kinds = Mapping[str, Kind | None]
"""A field within another is called `outer.inner`."""


def kind_of_type(arrow_type: pa.DataType) -> Kind | None:
    """Returns TEXT, IDS, or None if a column of this type is neither."""
    name = str(arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type)
    if re.fullmatch(r"(large_)?(string|binary)(_view)?|fixed_size_binary.*", name):
        return Kind.TEXT
    if hasattr(arrow_type, "value_field") and pa.types.is_integer(arrow_type.value_type):
        return Kind.IDS
    return None


def kind_of_value(value: object) -> Kind | None:
    """Returns TEXT, IDS, or None if the value is neither."""
    if isinstance(value, str | bytes):
        return Kind.TEXT
    if isinstance(value, list | tuple):
        item_types = set(map(type, value))
        are_integers = bool not in item_types and all(issubclass(each, int | np.integer) for each in item_types)
        return Kind.IDS if are_integers else None
    if hasattr(value, "__array__") and getattr(value, "ndim", None) == 1:
        return Kind.IDS if np.asarray(value).dtype.kind in "iu" else None
    return None


def kinds_in_schema(schema: pa.Schema) -> dict[str, Kind | None]:
    """Returns the kind of each column, and of each field within a struct."""
    kinds: dict[str, Kind | None] = {}
    for column in schema:
        item_type = getattr(column.type, "value_type", None)
        if item_type is not None and pa.types.is_struct(item_type):
            kinds[column.name] = _kind_of_list(column.name, [member.name for member in item_type])
        elif pa.types.is_struct(column.type):
            kinds[column.name] = Kind.TURN if is_message([member.name for member in column.type]) else None
            for name, kind in kinds_in_schema(pa.schema(column.type)).items():
                kinds[f"{column.name}.{name}"] = kind
        elif pa.types.is_null(column.type) and last_part(column.name) in USUAL_TEXT_FIELDS:
            kinds[column.name] = Kind.IDS  # a shard in which every row is empty has no type to go by
        else:
            kinds[column.name] = kind_of_type(column.type)
    return kinds


def kinds_in_records(records: Iterable[Record], prefix: str = "") -> dict[str, Kind | None]:
    """Returns the kind of each field, and of each field one level down, by the first record that shows it."""
    kinds: dict[str, Kind | None] = {}
    for record in records:
        for key, stored in record.items():
            if key == "__key__":
                continue
            try:
                value = opened(str(key), stored)
            except Bad:
                value = None
            name = f"{prefix}{key}"
            known = kinds.get(name)
            if known is None:
                kinds[name] = _kind_of_field(name, value)
            elif known is Kind.IDS and _kind_of_field(name, value) is Kind.CHAT:
                kinds[name] = Kind.CHAT  # it was an empty list, which passes for ids
            if isinstance(value, Mapping) and not prefix:
                kinds = {**kinds_in_records([value], f"{key}."), **kinds}
    return kinds


def _kind_of_field(name: str, value: object) -> Kind | None:
    if isinstance(value, Mapping):
        return Kind.TURN if is_message(value) else None
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return _kind_of_list(name, list(value[0]))
    return kind_of_value(value)


def _kind_of_list(name: str, item_keys: Collection[str]) -> Kind | None:
    # FineVision and the Cauldron keep their exchanges in `texts`.
    if is_message(item_keys) or (last_part(name) in (*USUAL_CHAT_FIELDS, "texts") and is_exchange(item_keys)):
        return Kind.CHAT
    if last_part(name) == "segments" and "label" in item_keys and "text" in item_keys:
        return Kind.SEGMENTS
    return None


@dataclass(frozen=True, kw_only=True)
class Schema:
    """A Schema is all that is known of a shard when the shape of its records is sought."""

    source: Source
    path: str
    all_kinds: Kinds
    media_fields: Collection[str] = ()
    """These fields are read as media."""
    unread_media: Collection[str] = ()
    """These fields hold media that the recipe does not read. They are no text either."""
    class_names: ClassNames = dataclasses.field(default_factory=dict)
    """These are the names that the integers of some fields stand for."""
    reads_text: bool
    """This is false if the tokenizer only describes ids."""
    first_records: Callable[[list[str]], Sequence[Record]]
    """This returns the shard's first records, with at least the given fields."""

    @cached_property
    def kinds(self) -> Kinds:
        """Returns the kinds of the fields that are not media, and not within media."""
        media = {*self.media_fields, *self.unread_media}
        return {name: kind for name, kind in self.all_kinds.items() if media.isdisjoint((name, name.partition(".")[0]))}

    @property
    def has_media(self) -> bool:
        return bool(self.media_fields or self.unread_media)

    @property
    def names_fields(self) -> bool:
        """Returns whether the source names any field to train on."""
        return any(getattr(self.source, key) for key in FIELD_KEYS)

    @property
    def where(self) -> str:
        """Returns the start of an error message."""
        return f"Source {self.source.name!r}: {self.path}"

    @property
    def listed(self) -> str:
        """Returns the sentence of an error message that lists the fields."""
        return f"Its fields are {', '.join(map(shown, self.all_kinds))}."

    def with_keys(self, **keys: str) -> "Schema":
        """Returns the schema as it would be if the source had these keys too."""
        return replace(self, source=replace(self.source, **keys))  # type: ignore[arg-type]

    def first_values(self, name: str) -> list[object]:
        """Returns a field's values in the first records, without those that are missing, null or unreadable."""
        values = []
        for record in self.first_records([name]):
            with contextlib.suppress(Bad):
                values.append(look_up(record, name))
        return [value for value in values if value is not MISSING and value is not None]

    def parent_of(self, name: str) -> str:
        """Returns the field within which this one lies, or an empty string if it lies in the record itself."""
        parent = name.rpartition(".")[0]
        return parent if parent in self.kinds else ""

    def fields_within(self, parent: str, any_kind: bool = False) -> dict[str, str]:
        """Returns the full names of a parent's fields that have a kind, by their own names in lower case.

        A tar's `prompt.txt` is a caption, but its `prompt.json` is `prompt`.
        """
        found = {}
        for name, kind in self.kinds.items():
            if (kind or any_kind) and self.parent_of(name) == parent:
                found[name.removeprefix(f"{parent}.").strip().lower().removesuffix(".json")] = name
        return found

    def fields_beside(self, name: str) -> dict[str, str]:
        """Returns the fields of any kind that have the same parent as this one, as `fields_within` does."""
        return self.fields_within(self.parent_of(name), any_kind=True)

    def require(self, name: str, among: Kinds) -> None:
        """Raises RecipeError unless a field that the source names is among these."""
        if not any(may_reach(name, field) for field in among):
            raise RecipeError(f"{self.where} has no field {name!r}.{suggestion(name, among)} {self.listed} Name one.")

    def holds_plain_text(self, name: str) -> bool:
        """Returns whether a field has a likely name for text, or at least half of its values are prose or sequences."""
        if last_part(name) in LIKELY_TEXT_FIELDS:
            return True
        starts = [
            as_string(value[:MAX_JUDGED_CHARACTERS])
            for value in self.first_values(name)
            if isinstance(value, str | bytes) and value.strip()
        ]
        plain = [start for start in starts if _is_prose(start.strip()) or BIOLOGICAL_SEQUENCE.fullmatch(start)]
        return bool(starts) and 2 * len(plain) >= len(starts)


def as_string(value: str | bytes) -> str:
    """Returns a value as a string that is good enough to guess from."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _is_prose(text: str) -> bool:
    if "\ufffd" in text[:8]:  # it is binary
        return False
    text = ADDRESS.sub(" ", text)
    words = [piece for piece in text.split() if WORD.search(piece)]
    return len(words) >= 3 or len(UNSPACED_LETTER.findall(text)) >= 5


def several_fields(where: str, listed: str, candidates: Sequence[str], role: str, remedy: str) -> RecipeError:
    """Returns the error for a shard in which more than one field could play a role."""
    names = ", ".join(map(shown, candidates))
    return RecipeError(f"{where} has several fields that could be {role} ({names}). {listed} Name one with {remedy}.")


def may_reach(name: str, field: str) -> bool:
    """Returns whether a name in a recipe may mean this field, or something within or beside it in one column."""
    column = field.strip().lower().partition(".")[0]
    return any(option.partition(".")[0] == column for option in _options(name))


def is_called(field: str, name: str) -> bool:
    """Returns whether a name in a recipe means exactly this field."""
    return field.strip().lower() in _options(name)


def _options(name: str) -> list[str]:
    return [option.strip().lower() for option in (name, *name.split(";"))]
