"""Looks at the first records of a shard for `mmdata init`: their shape, their media and their kind of content."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ..chat.messages import Mark, turns_of
from ..errors import DataError
from ..examples.answers import holds_turns
from ..examples.fields import (
    Kind,
    Record,
    Schema,
    as_string,
    is_empty,
    kind_of_type,
    kind_of_value,
    kinds_in_records,
    last_part,
    look_up,
)
from ..examples.guess import CAPTION_FIELDS
from ..examples.marks import with_marks
from ..examples.media_fields import media_fields_in
from ..examples.shapes import Points, Shape, suggest_shape
from ..formats.class_labels import ClassNames, class_names
from ..formats.prose import evident_cut
from ..formats.records import Bad, Records, ShardFile, suffix_of
from ..formats.table import read_records
from ..formats.text import open_text
from ..media.base import SUFFIXES
from ..recipe.sections import Source

MAX_RECORDS = 128
MAX_IDS = 1 << 22
"""So many ids of a shard are read in the search for the largest."""
SHORT_FILE_CHARACTERS = 1 << 20
MAX_CAPTION_CHARACTERS = 500
URL_FIELD = re.compile(r"(image|video|audio)_urls?", re.IGNORECASE)
PROTEIN = re.compile(r"[A-Z*.\-\r\n]{8,}|([A-Z] ){7,}[A-Z]")
"""This matches capitals with no spaces, or with a space after each."""


class ShardSample(NamedTuple):
    """A ShardSample is what the first records of one shard show."""

    shard: ShardFile
    fields: list[str]
    shape: Shape
    keys: dict[str, str]
    """These keys of a source name the shape's fields."""
    content: str
    """This is text, chat, ids, dna, codon, codon-rna or protein."""
    media: dict[str, list[tuple[str, ...]]]
    """Each kind of media has the different sets of fields in which a record holds it. It has none if the turns of a
    conversation hold it."""
    has_objects: bool
    """This says whether the records have boxes or points, to be written in the model's convention."""


def guess_sample_by(shards: Sequence[ShardFile]) -> str:
    """Guesses what a document is in plain text: a book, each of many short files, or else any paragraphs."""
    with open_text(shards[0].path) as (text, _):
        head = text.read(SHORT_FILE_CHARACTERS + 1)
    if evident_cut(head) == "file":
        return "file"
    if len(shards) > 1 and len(head) <= SHORT_FILE_CHARACTERS:
        return "file"
    return "paragraph" if "\n\n" in head.strip() else "line"


def sample_of(source: Source, shard: ShardFile) -> ShardSample | None:
    """Returns what a shard's first records show, or None if it has no record that can be read."""
    suffix = suffix_of(shard.path)
    for kind, suffixes in SUFFIXES.items():
        if suffix[1:] in suffixes:
            example = f'{{"{kind}": "a{suffix}", "text": "its caption"}}'
            raise DataError(
                f"{shard.path} is one {kind} file, with no text to train on. Put such files in a tar, each beside a "
                f".txt of its name, or list them in a .jsonl file, as {example}. Then give that file."
            )
    for batch in read_records(shard, lambda _: None):  # a tar's members can be read only within this loop
        records = list(itertools.islice(_readable(batch), MAX_RECORDS))
        if records:
            table = batch.table()
            return _describe(source, shard, records, {} if table is None else class_names(table.schema))
    return None


def _readable(batch: Records) -> Iterator[Record]:
    return (row for row in batch.iter_rows() if isinstance(row, Mapping))


def _describe(source: Source, shard: ShardFile, records: Sequence[Record], classes: ClassNames) -> ShardSample:
    kinds = kinds_in_records(records)
    schema = Schema(
        source=source,
        path=shard.path,
        all_kinds=kinds,
        class_names=classes,
        reads_text=True,
        first_records=lambda _: records,
    )
    kind_by_field = media_fields_in(schema)
    media = {}
    for kind in SUFFIXES:
        names = [name for name, own_kind in kind_by_field.items() if own_kind == kind]
        field_sets = dict.fromkeys(_filled_fields(names, record) for record in records)
        if any(field_sets):
            media[kind] = [names for names in field_sets if names]
    schema = replace(schema, media_fields=list(kind_by_field))
    shape = suggest_shape(schema)
    for kind in _media_in_turns(_values_of(records, shape.names)):
        media.setdefault(kind, [])
    if not media and _are_captions_or_answers(schema, shape):  # the recipe then says that a URL is not fetched
        media = {
            found[1].lower(): [] for name in kinds if (found := URL_FIELD.fullmatch(name)) and schema.first_values(name)
        }
    has_objects = isinstance(shape, Points) or any(_has_boxes(record) for record in records)
    if source.prompt_format != "text" and shape.needs_template(schema):
        content = "chat"
    else:
        content = _content_of(schema.first_values(shape.names[0]))
    outermost = sorted(name for name in kinds if name.rpartition(".")[0] not in kinds)
    return ShardSample(shard, outermost, shape, shape.source_keys(schema), content, media, has_objects)


def _are_captions_or_answers(schema: Schema, shape: Shape) -> bool:
    """Returns whether the records need their media. An article does not need the picture that it has a link to."""
    if not shape.is_plain or last_part(shape.names[0]) in ("caption", *CAPTION_FIELDS):
        return True
    lengths = [len(value) for value in schema.first_values(shape.names[0]) if isinstance(value, str)]
    return sum(lengths) < MAX_CAPTION_CHARACTERS * len(lengths)


def _filled_fields(names: Sequence[str], record: Record) -> tuple[str, ...]:
    return tuple(name for name in names if not all(map(is_empty, _values_of([record], [name]))))


def _media_in_turns(values: Iterable[object]) -> set[str]:
    """Returns the kinds of media that some conversations hold or name within their turns."""
    kinds: set[str] = set()
    for value in filter(holds_turns, values):
        with contextlib.suppress(Bad):
            for turn in with_marks(turns_of([value] if isinstance(value, Mapping) else value, (), set()), {}):
                kinds.update(part.kind for part in turn.parts if isinstance(part, Mark))
    return kinds


def _has_boxes(record: Record) -> bool:
    return "bbox" in str(record.get("objects"))


def _values_of(records: Iterable[Record], names: Sequence[str]) -> Iterator[object]:
    """Yields the values of some fields, without those that cannot be read."""
    for record, name in itertools.product(records, names):
        try:
            yield look_up(record, name)
        except Bad:
            continue


def _content_of(values: Sequence[object]) -> str:
    """Returns what nine in ten of a field's values look like: ids, dna, codon, codon-rna, protein, or else text."""
    texts = [as_string(value) for value in values if isinstance(value, str | bytes) and value]
    id_lists = [value for value in values if kind_of_value(value) is Kind.IDS and np.asarray(value).size]
    if len(id_lists) > len(texts):
        return "ids"

    letters = ["".join(text.split()) for text in texts]
    if _nearly_all([len(text) >= 6 and _share(text, "ACGTUN") > 0.9 for text in letters]):
        if not _nearly_all([len(text) % 3 == 0 for text in letters]):
            return "dna"
        is_rna = sum(_share(text, "U") - _share(text, "T") for text in letters) > 0
        return "codon-rna" if is_rna else "codon"
    if _nearly_all([PROTEIN.fullmatch(text.strip()) is not None for text in texts]):
        return "protein"
    return "text"


def _nearly_all(results: Sequence[bool]) -> bool:
    return bool(results) and results.count(True) >= 0.9 * len(results)


def _share(text: str, letters: str) -> float:
    """Returns the share of a text that is these letters, in either case."""
    return sum(text.count(letter) for letter in letters + letters.lower()) / max(1, len(text))


def common_content(contents: set[str]) -> str:
    """Returns the kind of content that covers what several shards hold."""
    if len(contents) == 1:
        return min(contents)
    if "chat" in contents:
        return "chat"
    return "dna" if contents <= {"dna", "codon", "codon-rna"} else "text"


class LargestId(NamedTuple):
    value: int
    is_exact: bool
    """This says whether all of the shard was read."""


def largest_id(shard: ShardFile, field: str) -> LargestId:
    largest = 0
    count = 0
    for batch in read_records(shard, lambda _: None):
        if count > MAX_IDS:
            return LargestId(largest, is_exact=False)
        table = batch.table()
        if table is not None and field in table.schema.names and kind_of_type(table[field].type) is Kind.IDS:
            values = [pc.list_flatten(table[field]).drop_null().to_numpy()]
        else:
            values = list(_values_of(_readable(batch), [field]))
        for value in values:
            if kind_of_value(value) is Kind.IDS:
                ids = np.asarray(value)
                largest = max(largest, int(ids.max(initial=0)))
                count += len(ids)
    return LargestId(largest, is_exact=True)
