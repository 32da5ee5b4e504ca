"""Reads the split that a record names for itself, as in `{"text": ..., "split": "test"}`."""

import contextlib
import enum
import functools
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..formats.class_labels import class_names
from ..formats.records import Bad, Blob
from ..recipe.sections import Source
from ..sources.split_names import plain_split
from .fields import Record, as_string, look_up

Marks = NDArray[np.uint8]
"""Marks have the Mark of each record of a batch."""

MAX_NAME_CHARACTERS = 64
"""A longer value is no name of a split."""
SPLIT_FIELD = re.compile(r"(\w+_)?splits?(_(name|type|label|tag))?|(data_?)?(split|set|subset|partition)|fold|usage")
TRAIN_WORDS = {"train", "training", "trainval", "restval"}
VALID_WORDS = {"valid", "validation", "validate", "val", "dev", "devel", "development", "minival"}
TEST_WORDS = {"test", "testing", "testdev", "devtest", "eval", "evaluation", "holdout", "heldout"}
WORD = re.compile(r"[Hh][eo]ld[-_ ]?[Oo]ut|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Mark(enum.IntEnum):
    """A Mark is the split that a record names. Indexes store these numbers."""

    train = 0
    """A record that names no split has this mark too. The recipe's shares are drawn from such records."""
    valid = 1
    test = 2


MARK_OF_FLAG = {
    **dict.fromkeys([("is_test", True), ("is_holdout", True), ("is_heldout", True), ("is_eval", True)], Mark.test),
    **dict.fromkeys([("is_train", False), ("is_training", False)], Mark.test),
    # `is_valid` is not here, since it usually says that a record is well-formed.
    **dict.fromkeys([("is_val", True), ("is_validation", True)], Mark.valid),
}
FLAG_FIELDS = {name for name, _ in MARK_OF_FLAG}
FLAG_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _words_of(name: str) -> list[str]:
    """Returns the words of a name in lower case, whether it is `test_sft`, `val2014`, `PublicTest` or `held-out`."""
    return [re.sub("[-_ ]", "", word).lower() for word in WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def _own_name(field: str) -> str:
    """Returns a field's name without its parent's, in snake case. A tar's member `split.txt` is `split`."""
    return "_".join(_words_of(re.sub(r"(?i)\.(txt|text|cls|json)$", "", field).rpartition(".")[2]))


@functools.lru_cache(maxsize=4096)
def is_split_field(field: str) -> bool:
    name = _own_name(field)
    return name in FLAG_FIELDS or SPLIT_FIELD.fullmatch(name) is not None


def split_fields(names: Iterable[object]) -> list[str]:
    """Returns those of a record's fields that may name its split."""
    return [name for name in names if isinstance(name, str) and is_split_field(name)]


@functools.lru_cache(maxsize=4096)
def _mark_of_name(field: str, value: str) -> Mark | None:
    name = _own_name(field)
    if name in FLAG_FIELDS:
        flag = FLAG_VALUES.get(value.strip().lower())
        return None if flag is None else MARK_OF_FLAG.get((name, flag), Mark.train)
    words = _words_of(value)
    # A field such as `subset` may hold topics, and `web-dev` or `unit tests` is no split.
    if "split" not in name and len(words) > 1 and words[0] not in ("public", "private"):
        return None
    for mark, own_words in ((Mark.train, TRAIN_WORDS), (Mark.test, TEST_WORDS), (Mark.valid, VALID_WORDS)):
        if own_words.intersection(words):
            return mark
    return None


def mark_of_value(field: str, value: object) -> Mark | None:
    """Returns the split that a value of a split field names, or None if it names none."""
    if isinstance(value, Blob):
        value = value.head(MAX_NAME_CHARACTERS + 1)
    if isinstance(value, list):  # a record that is in several splits is held out if any of them is
        return max((mark for item in value if (mark := mark_of_value(field, item)) is not None), default=None)
    if isinstance(value, int | np.bool_):
        value = str(value)
    if not isinstance(value, str | bytes) or len(value) > MAX_NAME_CHARACTERS:
        return None
    return _mark_of_name(field, as_string(value))


def mark_of_record(record: Record, fields: Iterable[str]) -> Mark | None:
    """Returns the split that these fields of a record name. If they disagree, the record is held out."""
    marks = []
    for field in fields:
        with contextlib.suppress(Bad):
            marks.append(mark_of_value(field, look_up(record, field)))
    return max((mark for mark in marks if mark is not None), default=None)


def split_fields_within(record: Record) -> tuple[str, ...]:
    """Returns the split fields of a record, with those one level down, such as `meta.split`."""
    found = _split_fields_among(tuple(record))
    for name, value in record.items():
        if type(value) is dict:
            found += tuple(f"{name}.{inner}" for inner in _split_fields_among(tuple(value)))
    return found


@functools.lru_cache(maxsize=256)
def _split_fields_among(names: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(split_fields(names))


def marks_of_rows(rows: Sequence[object], known_fields: Iterable[str]) -> Marks | None:
    """Returns the marks of some rows, or None if they have no split field. Inner fields count only if known."""
    records = {number: row for number, row in enumerate(rows) if type(row) is dict or isinstance(row, Mapping)}
    fields = {*known_fields, *split_fields(set().union(*records.values()))}
    if not fields:
        return None
    marks = np.zeros(len(rows), np.uint8)
    for number, record in records.items():
        marks[number] = mark_of_record(record, fields) or Mark.train
    return marks


def marks_of_column(field: str, column: pa.Array) -> Marks:
    """Returns the marks in a column of plain values. It runs Python only for each distinct value."""
    encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    distinct = encoded.dictionary
    if pa.types.is_string(distinct.type) or pa.types.is_large_string(distinct.type):
        distinct = distinct.cast(pa.large_binary())  # it may not be UTF-8
    of_value = [mark_of_value(field, value) or Mark.train for value in distinct.to_pylist()]
    indices = encoded.indices.cast(pa.int64())
    if indices.null_count:
        indices = indices.fill_null(len(of_value))
    numbers = np.frombuffer(indices.buffers()[1], np.int64, len(indices), 8 * indices.offset)
    return np.array([*of_value, Mark.train], np.uint8)[numbers]


def marks_of_classes(table: pa.RecordBatch) -> Marks | None:
    """Returns the marks in those split fields of a table whose integers stand for names, or None if it has none."""
    found = []
    for field, names in class_names(table.schema).items():
        column = field.partition(".")[0]
        if not is_split_field(field) or column not in table.schema.names:
            continue
        mark_of_class = {number: mark_of_value(field, name) or Mark.train for number, name in enumerate(names)}
        marks = np.zeros(table.num_rows, np.uint8)
        for row, record in enumerate(table.select([column]).to_pylist()):
            value = look_up(record, field)
            classes = value if isinstance(value, list) else [value]
            marks[row] = max((mark_of_class.get(each, 0) for each in classes if isinstance(each, int)), default=0)
        found.append(marks)
    return np.maximum.reduce(found) if found else None


def marks_of_keys(keys: Sequence[str]) -> Marks | None:
    """Returns the marks of an archive's samples by their folders, as in `test/0001`, or None if none names a split."""
    if "/" not in "".join(keys):
        return None
    folders = [key.rpartition("/")[0] for key in keys]
    splits = {folder: split for folder in set(folders) if (split := plain_split(f"{folder}/x"))}
    if not splits:
        return None
    return np.array([Mark[splits.get(folder, "train")] for folder in folders], np.uint8)


def chooses_by_split_field(source: Source) -> bool:
    """Returns whether a source's `where` asks for a held-out split by name, as `[split, in, [train, val]]` does."""
    for conditions in source.where:
        for field, operator, value in conditions:
            values = list(value) if isinstance(value, tuple) else value
            if operator in ("==", "in") and is_split_field(field) and mark_of_value(field, values):
                return True
    return False
