"""Reads samples that are already in memory, as the Collator gets them, with the Encoder that reads files."""

import array
import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, RecipeError, shown
from ..formats.records import Records, ShardFile
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..tokenize.load import load_tokenizer
from .encoder import Encoder, Unencoded
from .fields import FIELD_KEYS, Fields
from .kinds import USUAL_TEXT_FIELDS, kind_of_value, kinds_in_rows
from .text import Documents

log = logging.getLogger("megatron_mmdata")

IN_MEMORY = ShardFile("the batch")

Schema = tuple[tuple[str, str | None], ...] | str | None
"""The name and the kind of each field of a record, or the kind of a sample that is a bare value."""


class EncodedSamples(NamedTuple):
    """The samples of a batch that have the same fields."""

    numbers: list[int]
    """Each record's place in the batch."""
    documents: Documents


class SampleEncoder:
    """A file's shape is decided by its first records. A batch is no file, so here each schema has a shape of its own,
    and how a sample is read never depends on its neighbours."""

    def __init__(self, spec: IndexSpec, source: Source) -> None:
        self.tokenizer = load_tokenizer(spec)
        self._encoder = Encoder(spec, source, self.tokenizer, ())
        self._guesses_fields = not any(getattr(source, key) for key in FIELD_KEYS)
        self._fields: dict[Schema, Fields] = {}
        self._reported: set[str] = set()

    def encode(self, samples: Sequence[Any]) -> list[EncodedSamples]:
        """Return the documents of each schema's samples, or raise DataError for a sample that is unusable."""
        rows = [self._as_row(sample) for sample in samples]
        numbers_by_schema: dict[Schema, list[int]] = {}
        for number, row in enumerate(rows):
            schema = tuple(kinds_in_rows([row]).items()) if isinstance(row, Mapping) else kind_of_value(row)
            numbers_by_schema.setdefault(schema, []).append(number)

        groups = []
        for schema, numbers in numbers_by_schema.items():
            own_rows = [rows[number] for number in numbers]
            fields = self._fields_of(schema, own_rows, numbers[0]) if isinstance(schema, tuple) else None
            documents = self._encoder.encode(IN_MEMORY, Unencoded(Records(own_rows, done=1.0), fields, own_rows))
            causes = dict(documents.bad)
            if fields is None or fields.shape.is_plain:  # a chat or an answer may be left out by its own marks
                causes = dict.fromkeys(np.flatnonzero(documents.lengths == 0).tolist(), "it is empty") | causes
            if causes:
                first = min(causes)
                raise DataError(f"Sample {numbers[first]} of the batch is unusable: {causes[first]}. Filter it out.")
            for unused in documents.unused.keys() - self._reported:
                log.warning("The Collator does not use %s.", unused)
                self._reported.add(unused)
            groups.append(EncodedSamples(numbers, documents))
        return groups

    def _as_row(self, sample: Any) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        row = {name: _as_stored(value) for name, value in sample.items()}
        if self._guesses_fields and row.get("input_ids") is not None:
            # `datasets` keeps a text beside the ids that `map` made of it.
            return {name: value for name, value in row.items() if name == "input_ids" or name not in USUAL_TEXT_FIELDS}
        return row

    def _fields_of(self, schema: Schema, rows: list[Mapping[str, Any]], first: int) -> Fields:
        if schema not in self._fields:
            try:
                # A file of one record may be a wrapper around others. A lone sample is not, so it is shown twice.
                fields = self._encoder.fields_in_rows(IN_MEMORY, rows * 2)
            except RecipeError as error:
                raise DataError(
                    f"Sample {first} of the batch, with the fields {shown(list(rows[0]))}, cannot be read. Put its "
                    f"text in `text` or its ids in `input_ids`, or give the Collator the keys that it needs. {error}"
                ) from None
            assert fields is not None
            self._fields[schema] = fields
        return self._fields[schema]


def _as_stored(value: Any) -> Any:
    """Return a field's value in a form that the Encoder reads: a tensor becomes a number, a list or a NumPy array."""
    if isinstance(value, list) and value and type(value[0]) is int:
        # Unlike a list, an array is known for ids without a look at each item.
        with contextlib.suppress(TypeError, OverflowError):
            return np.asarray(array.array("q", value))
    if not hasattr(value, "__array__"):
        return value
    values = np.asarray(value)
    return values if values.ndim == 1 and values.dtype.kind in "biuf" else values.tolist()
