"""Puts the `keep` fields of a micro-batch's records into the form that a Batch has them in."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from ..errors import RecipeError
from ..recipe.sections import Source
from .token_values import (
    NO_VALUE,
    KeptRecord,
    Layout,
    Path,
    Places,
    ValueType,
    any_layout,
    as_numbers,
    common_dtype,
    find_layout,
    keep_per,
    values_in,
)


class KeptSegment(NamedTuple):
    """A KeptSegment is a document of a micro-batch, or the part of one that lies in a row, with its record."""

    source: Source
    record: KeptRecord | None
    """This is None if the source keeps nothing."""
    document: int
    """The document's number within its record."""
    start: int
    length: int
    flags: int
    """These are the plan's CONTINUED, OPENED and CLOSED."""
    first_slot: int
    is_blank: bool = False
    """Nothing of a blank segment may reach the model."""


class Assembled(NamedTuple):
    """Assembled has a micro-batch's `keep` fields. Those with a value for each token have an entry for each slot."""

    fields: dict[str, Any]
    masks: dict[str, Any]
    """This has the same keys as `fields`, but only where those have a value for each token."""
    faults: dict[int, str]
    """This has the cause for each segment whose record's values do not fit its tokens."""


class _Misfit(Exception):
    """A _Misfit says why a record's values cannot go with its tokens."""


class _LinedUp(NamedTuple):
    """A _LinedUp is one field of a record, with the place of each token's value."""

    numbers: torch.Tensor
    places: Places
    is_shifted: bool


class KeptFields:
    """KeptFields gives every micro-batch the same fields, whichever sources its rows are from.

    A field with a value for each token becomes one tensor, which has zeros wherever a slot has no value.
    """

    def __init__(self, names: Iterable[str], special_ids: Collection[int]) -> None:
        self.types: dict[Path, ValueType] = {}
        """This has the fields that have a value for each token."""
        self._names = sorted(names)
        self._special_ids = special_ids
        self._layouts: dict[Path, dict[str, Layout | None]] = defaultdict(dict)
        """Each field has an entry for the sources in which it has been seen, which is None if it is per document."""

    def learn(self, source: Source, where: str, records: Sequence[KeptRecord]) -> list[Path]:
        """Settles the fields that some records of a source are the first to have. Returns those with token values."""
        samples = defaultdict(list)
        for record in records:
            for path, value in record.leaves():
                if source.name not in self._layouts.get(path, ()):
                    samples[path].append((record, value))

        for path, sample in samples.items():
            layout, own_type = find_layout(source, where, path, sample) or (None, None)
            self._check_agrees(source, path, own_type)
            self._layouts[path][source.name] = layout
            if own_type:
                dtype = common_dtype([own_type.dtype, self.types.get(path, own_type).dtype])
                self.types[path] = own_type._replace(dtype=dtype)
        return [path for path in samples if path in self.types]

    def _check_agrees(self, source: Source, path: Path, own_type: ValueType | None) -> None:
        """Raises if another source has the same name for something that cannot be in one tensor with this field."""
        for other_path, layouts in self._layouts.items():
            shared = min(len(path), len(other_path))
            other_type = self.types.get(other_path)
            if path[:shared] != other_path[:shared] or not (own_type or other_type):
                continue
            if path != other_path or not own_type or not other_type or own_type.shape != other_type.shape:
                raise RecipeError(
                    f"Source {source.name!r} has {_described(path, own_type)}, but source {next(iter(layouts))!r} has "
                    f"{_described(other_path, other_type)}. Rename one with `map`, or write "
                    f"{keep_per(path[:shared], 'document')} in both."
                )

    def assemble(self, segments: Sequence[KeptSegment], slots: int) -> Assembled:
        """Returns the fields of a micro-batch that has these segments, and so many slots."""
        flat = {path: torch.zeros((slots, *shape), dtype=dtype) for path, (dtype, shape) in self.types.items()}
        has_value = {path: torch.zeros(slots, dtype=torch.bool) for path in self.types}
        faults = {}
        lined_up: dict[KeptRecord, dict[Path, _LinedUp]] = {}
        for position, segment in enumerate(segments if self.types else ()):
            record = segment.record
            if record is None or segment.is_blank:
                continue
            try:
                if record not in lined_up:
                    lined_up[record] = self._line_up(segment.source, record)
            except _Misfit as misfit:
                faults[position] = str(misfit)
                continue
            for path, field in lined_up[record].items():
                places = self._places_in(segment, record, field)
                filled = np.flatnonzero(places != NO_VALUE)
                own_slots = torch.from_numpy(segment.first_slot + filled)
                flat[path][own_slots] = field.numbers[torch.from_numpy(places[filled])]
                has_value[path][own_slots] = True

        records = [segment.record.values if segment.record else {} for segment in segments]
        blanks = [position for position, segment in enumerate(segments) if segment.is_blank]
        fields = {
            name: self._field((name,), [record.get(name) for record in records], blanks, flat) for name in self._names
        }
        return Assembled(fields, _nested(has_value), faults)

    def _line_up(self, source: Source, record: KeptRecord) -> dict[Path, _LinedUp]:
        fields = {}
        for path, value in record.leaves():
            if path not in self.types:
                continue
            field = f"its `keep` field {'.'.join(path)!r}"
            layout = self._layouts[path].get(source.name) or any_layout(source, path)
            values = values_in(value, layout.has_batch_axis)
            if values is None:
                raise _Misfit(f"{field} does not have a value for each token, as it has in other records")
            lined_up = layout.line_up(record, len(values))
            if lined_up is None:
                raise _Misfit(f"{field} has {len(values):,} values, which do not fit its {len(record.tokens):,} tokens")
            places, is_shifted = lined_up

            dtype, shape = self.types[path]
            found = as_numbers(values)
            if found is None or found[0].shape[1:] != shape:
                raise _Misfit(f"{field} does not have numbers of the shape {list(shape)} for each token, as others do")
            numbers, is_present = found
            converted = numbers.to(dtype)
            if not dtype.is_floating_point and not torch.equal(converted.to(numbers.dtype), numbers):
                raise _Misfit(f"{field} has values that do not fit {dtype}, which is the type in the other records")
            # The last entry is for the places that are NO_VALUE.
            without_nulls = np.append(np.where(is_present, is_present.cumsum() - 1, NO_VALUE), NO_VALUE)
            fields[path] = _LinedUp(converted, without_nulls[places], is_shifted)
        return fields

    def _places_in(self, segment: KeptSegment, record: KeptRecord, field: _LinedUp) -> Places:
        """Returns the number of the value of each of a segment's slots. It follows csrc/batch/gather.h."""
        document = slice(record.starts[segment.document], record.starts[segment.document + 1])
        tokens, of_document = record.tokens[document], field.places[document]
        end = segment.start + segment.length
        last_label = of_document[end] if segment.flags & _native.CONTINUED else NO_VALUE
        places = np.append(of_document[segment.start : end], last_label)
        if segment.flags & _native.OPENED and (record.has_cls_sep or int(tokens[0]) in self._special_ids):
            places[0] = of_document[0]
        if segment.flags & _native.CLOSED and int(tokens[-1]) in self._special_ids:
            places[-2] = of_document[-1]
        return places[1:] if field.is_shifted else places[:-1]

    def _field(self, path: Path, values: list[Any], blanks: Sequence[int], flat: dict[Path, torch.Tensor]) -> object:
        """Returns a field or one of its members, given each document's value."""
        if path in flat:
            return flat[path]
        depth = len(path)
        if any(other[:depth] == path for other in flat):
            mappings = [value if isinstance(value, dict) else {} for value in values]
            keys = {other[depth] for other in self._layouts if other[:depth] == path}.union(*mappings)
            return {
                key: self._field((*path, key), [mapping.get(key) for mapping in mappings], blanks, flat)
                for key in sorted(keys)
            }
        for position in blanks:
            values[position] = _blank_like(values[position])
        return _stack(values)


def _described(path: Path, value_type: ValueType | None) -> str:
    per = f"the shape {list(value_type.shape)} for each token" if value_type else "a value for each document"
    return f"the `keep` field {'.'.join(path)!r} with {per}"


def _nested(by_path: dict[Path, torch.Tensor]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for (*parents, key), tensor in by_path.items():
        mapping = nested
        for parent in parents:
            mapping = mapping.setdefault(parent, {})
        mapping[key] = tensor
    return nested


def _blank_like(value: object) -> object:
    """Returns a kept value with zeros and empty strings in place of its content, so that it stacks as before."""
    if isinstance(value, torch.Tensor):
        return torch.zeros_like(value)
    if isinstance(value, dict):
        return {key: _blank_like(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_blank_like(item) for item in value]
    return type(value)()


def _stack(values: list[object]) -> torch.Tensor | list[object]:
    """Returns one field of all documents as a tensor, or as the list that it is if a tensor would lose anything."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if tensors:
        are_alike = len(tensors) == len(values) and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1
        return torch.stack(tensors) if are_alike else values
    if any(isinstance(value, dict) for value in values):
        return values
    try:
        array = np.asarray(values)
    except ValueError:  # their shapes differ
        return values
    # NumPy makes floats of whole numbers that no one integer type holds, and so would round a 64-bit hash.
    is_rounded = array.dtype.kind == "f" and any(isinstance(value, int) and value >= 2**63 for value in values)
    is_numeric = array.dtype.kind in "bif"
    return torch.from_numpy(array) if is_numeric and not is_rounded else values
