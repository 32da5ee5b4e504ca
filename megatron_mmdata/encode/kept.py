"""Notes where a record's documents lay among its stored ids, so that values for each of those ids can follow them."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..examples.example import IdArray
from ..examples.extras import Payload
from ..examples.fields import FieldsBeside, Kind, kind_of_value, look_up
from .documents import Documents, starts_of
from .tokenized import ID_BITS

PADDING_NOTE = "\0padding"
"""A kept value of a record that has lost its padding is stored as {PADDING_NOTE: [lengths, value]}. The lengths are
those of the stretches of the stored ids, which are padding and tokens in turn."""


def with_padding_noted(documents: Documents, rows: Sequence[object], ids_field: str | None) -> Documents:
    """Returns the documents, with a PADDING_NOTE around the kept lists and arrays of records that had padding."""
    if not documents.kept or ids_field is None:
        return documents
    kept = {name: list(values) for name, values in documents.kept.items()}
    breaks = defaultdict(list)
    for record, position in documents.breaks:
        breaks[record].append(position)

    for record, (row, start) in enumerate(zip(rows, starts_of(documents.lengths).tolist(), strict=True)):
        length = int(documents.lengths[record])
        names = [name for name, values in kept.items() if isinstance(values[record], list | dict | Payload)]
        if not names or not length or not isinstance(row, Mapping):
            continue
        stored = look_up(row, ids_field)
        if kind_of_value(stored) is not Kind.IDS or len(ids := np.asarray(stored)) <= length:
            continue
        tokens = documents.tokens[start : start + length].astype(np.uint32) & np.uint32(ID_BITS)
        attention_mask = FieldsBeside(row, ids_field).get("attention_mask")
        lengths = _stretches(ids, attention_mask, np.split(tokens, breaks[record]))
        for name in names if lengths else ():
            kept[name][record] = {PADDING_NOTE: [lengths, kept[name][record]]}
    return replace(documents, kept=kept)


def _stretches(ids: IdArray, attention_mask: object, sequences: Sequence[IdArray]) -> list[int] | None:
    """Returns the lengths for a PADDING_NOTE, or None if the sequences are more than the ids without their padding."""
    attended = np.arange(len(ids)) if attention_mask is None else np.flatnonzero(np.asarray(attention_mask))
    searched = ids[attended].astype(np.uint32).tobytes()
    is_token = np.zeros(len(ids), bool)
    end = 0
    for sequence in sequences:
        start = searched.find(sequence.tobytes(), end)
        while start > 0 and start % sequence.itemsize:
            start = searched.find(sequence.tobytes(), start + 1)
        if start < 0:
            return None
        end = start + sequence.nbytes
        is_token[attended[start // sequence.itemsize : end // sequence.itemsize]] = True
    changes = np.flatnonzero(np.diff(is_token, prepend=False)).tolist()
    return [later - earlier for earlier, later in itertools.pairwise([0, *changes, len(ids)])]
