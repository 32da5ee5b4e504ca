"""Looks at the first records of a shard: which fields they have, and what kind of thing those hold."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..encode.content import is_plain
from ..encode.conversations import FOR_TEMPLATES, holds_turns
from ..encode.fields import FIELD_KEYS, Fields
from ..encode.kinds import USUAL_TEXT_FIELDS, Kinds, kind_of_value, kinds_in_rows, kinds_in_schema
from ..encode.shapes import Shape, masks_beside, other_masks_beside, usual_shape
from ..encode.values import MISSING, Siblings, last_part, look_up
from ..errors import RecipeError
from ..formats.arrow import restored_rows
from ..formats.records import Bad, Records, ShardFile
from ..formats.table import read_records
from ..media.base import SUFFIXES, is_named_like
from ..recipe.sections import Source

MOST_ROWS = 128
MOST_IDS = 1 << 22
"""Of a shard, in the search for its largest."""
QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "input", "inputs")
ANSWERS = ("completion", "response", "output", "solution", "answer", "target", "targets")
"""Names that a recipe does not guess at, but that a person would."""


class Sample(NamedTuple):
    fields: list[str]
    shape: Shape
    keys: dict[str, str]
    """Those of a source that name its fields."""
    texts: list[str]
    """The strings of each record's sample, joined."""
    kind: str
    """text, chat, ids, dna, codon, codon-rna or protein."""
    media: dict[str, list[tuple[str, ...]]]
    """For each kind of media, the different sets of fields in which a record has it."""


def sample_of(source: Source, shard: ShardFile) -> Sample | None:
    """None if it has no record."""
    for records in read_records(shard, lambda _: None):  # a tar's members can be read only within this loop
        rows = _rows(records, MOST_ROWS)
        if not rows:
            continue
        kinds = kinds_in_rows(rows)
        media = {kind: found for kind in SUFFIXES if (found := _media_fields(kind, rows))}
        taken = {name for found in media.values() for names in found for name in names}
        others = {
            name: kind for name, kind in kinds.items() if name not in taken and name.partition(".")[0] not in taken
        }
        shape = _shape(source, shard, others, rows)
        needs_template = _needs_template(shape, rows) and source.prompt_format != "text"
        kind = "chat" if needs_template else _kind_of(_values(rows, shape.answers[0]))
        names = sorted(name for name in kinds if name.rpartition(".")[0] not in kinds)
        texts = ["".join(filter(_is_string, _values_of([row], shape.names))) for row in rows]
        return Sample(names, shape, _keys(shape, kinds, needs_template), texts, kind, media)
    return None


def largest_id(shard: ShardFile, field: str) -> tuple[int, bool]:
    """And whether all of the shard was read."""
    largest = count = 0
    for records in read_records(shard, lambda _: None):
        if count > MOST_IDS:
            return largest, False
        data = records.data
        if isinstance(data, pa.RecordBatch) and kinds_in_schema(data.schema).get(field) == "ids" and "." not in field:
            lists = [pc.list_flatten(data[field]).drop_null().to_numpy()] if data[field].null_count < len(data) else []
        else:
            lists = _values(_rows(records), field)
        for ids in lists:
            if kind_of_value(ids) == "ids":
                largest, count = max(largest, int(np.max(ids, initial=0))), count + len(ids)
    return largest, True


def _rows(records: Records, most: int | None = None) -> list[Mapping[str, Any]]:
    """Those that can be read."""
    data: Any = records.data
    rows = restored_rows(data[:most]) if isinstance(data, pa.RecordBatch) else data
    return list(itertools.islice((row for row in rows if isinstance(row, Mapping)), most))


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _values_of(rows: Sequence[Mapping[str, Any]], fields: Sequence[str]) -> list[Any]:
    values = []
    for row, field in itertools.product(rows, fields):
        with contextlib.suppress(Bad):
            values.append(look_up(row, field))
    return [value for value in values if value is not MISSING]


def _values(rows: Sequence[Mapping[str, Any]], field: str) -> list[Any]:
    """Its strings and lists of ids."""
    return [value for value in _values_of(rows, [field]) if kind_of_value(value) and len(value)]


def _media_fields(kind: str, rows: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    found = (
        tuple(name for name, value in row.items() if is_named_like(kind, str(name)) and _is_set(value)) for row in rows
    )
    return [names for names in dict.fromkeys(found) if names]


def _is_set(value: Any) -> bool:
    return bool(value.size if isinstance(value, np.ndarray) else value)


def _shape(source: Source, shard: ShardFile, kinds: Kinds, rows: Sequence[Mapping[str, Any]]) -> Shape:
    """As a recipe would guess it, unless that would leave a mask or a prompt unused. Where a recipe would refuse to
    choose, it is a question with its answer, or else the longest field that is plainly text."""

    def with_keys(**keys: Any) -> Shape:
        return Fields(replace(source, **keys), shard.path, kinds, lambda _: rows, True, ()).shape

    def first(*usual: str) -> str | None:
        return next((name for key in usual for name in kinds if last_part(name) == key and kinds[name]), None)

    if any(getattr(source, key) for key in FIELD_KEYS):
        return with_keys()
    if (ids := first("input_ids")) and masks_beside(ids, kinds):
        return with_keys(text=ids)
    question, answer = first(*QUESTIONS), first(*ANSWERS)
    try:
        shape = with_keys()
    except RecipeError:
        chats, texts = ([name for name in kinds if kinds[name] in wanted] for wanted in (["chat"], ["text", "ids"]))
        if question and answer:
            return with_keys(prompt=question, completion=answer)
        lengths = {name: sum(map(len, _values(rows, name))) for name in texts}
        texts = [name for name in texts if kinds[name] == "ids" or _is_text(name, _values(rows, name))]
        # A file that is one JSON object may hold its records in any shape.
        is_whole_file = len(rows) == 1 and any(isinstance(value, list | dict) for value in rows[0].values())
        if not (chats or texts) or first("completions") or (is_whole_file and not chats):
            raise
        if chats:
            return with_keys(messages=chats[0])
        return with_keys(text=max(texts, key=lengths.__getitem__))
    if question and answer and shape.messages in (question, answer):
        return with_keys(prompt=question, completion=answer)
    return (shape.unused and usual_shape(source, kinds)) or shape


def _is_text(name: str, values: list[Any]) -> bool:
    return last_part(name) in USUAL_TEXT_FIELDS or is_plain(name, values)


def _needs_template(shape: Shape, rows: Sequence[Mapping[str, Any]]) -> bool:
    if shape.text or shape.segments:
        return False
    if shape.messages or shape.is_chat or any(map(holds_turns, _values_of(rows, shape.names))):
        return True
    return any(Siblings(row, shape.answers[0], shape.prompt).first(*FOR_TEMPLATES) is not None for row in rows)


def _keys(shape: Shape, kinds: Kinds, needs_template: bool) -> dict[str, str]:
    keys = {key: name for key in FIELD_KEYS if (name := getattr(shape, key, None))}
    if needs_template and not shape.messages and all(kinds.get(name) == "text" for name in shape.names):
        keys["prompt_format"] = "chat"
    if shape.text and kinds.get(shape.text) == "ids":
        masks = masks_beside(shape.text, kinds) or other_masks_beside(shape.text, kinds)
        keys |= {"mask": masks[0]} if len(masks) == 1 else {}
    return keys


def _kind_of(values: list[Any]) -> str:
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    texts = [text for text in texts if isinstance(text, str)]
    if 2 * len(texts) < len(values):
        return "ids"
    letters = ["".join(text.split()) for text in texts]

    def most(tests: Iterator[object]) -> bool:
        return sum(map(bool, tests)) >= 0.9 * len(texts) > 0

    def share(text: str, of: str) -> float:
        return sum(map(text.count, of + of.lower())) / max(1, len(text))

    if most(len(text) >= 6 and share(text, "ACGTUN") > 0.9 for text in letters):
        if not most(len(text) % 3 == 0 for text in letters):
            return "dna"
        return "codon-rna" if sum(share(text, "U") - share(text, "T") for text in letters) > 0 else "codon"
    # Capitals with no spaces, or with a space after each.
    is_protein = most(re.fullmatch(r"[A-Z*.\-\r\n]{8,}|([A-Z] ){7,}[A-Z]", text.strip()) for text in texts)
    return "protein" if is_protein else "text"
