"""Finds which `keep` fields have a value for each token, and to which of a record's tokens those values belong.

A record's values were seldom made for exactly the tokens that we train on. They may lack the BOS and EOS that we add,
cover the padding that we remove, or cover only the answer. The lengths in a sample of a source's records show which.
"""

import enum
import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..encode.kept import PADDING_NOTE
from ..encode.tokenize import Delimiters
from ..encode.tokenized import ID_BITS
from ..errors import RecipeError
from ..examples.example import IdArray
from ..index.format import Summary
from ..recipe.sections import Source

Path = tuple[str, ...]
"""A Path is the name of a `keep` field and, if that is a mapping, the keys that lead to one of its members."""
Values = torch.Tensor | list[Any]
Places = NDArray[np.int64]
"""Places give each token the number of its value, or NO_VALUE."""

NO_VALUE = -1
TOKEN_NAME = re.compile("logit|logp|log_prob|advantage|teacher|top_?k|per_token|token_level", re.IGNORECASE)
"""A field with such a name is expected to have a value for each token, unless it has one size in every record."""
DOCUMENT_NAME = re.compile("embed|latent|vector|pooled|t5", re.IGNORECASE)
"""A field with such a name and one size in every record is expected to describe the whole document."""
MAX_SHORT_LENGTH = 16
"""A list of up to this length may fit its tokens by chance, since there are many Covers. A longer matrix does not."""
WIDER_TYPES = {
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.bfloat16,
    torch.float8_e5m2: torch.bfloat16,
}
"""Torch can store the first of each two types, but can hardly compute with it."""


class Cover(enum.Enum):
    """A Cover says which tokens have values. If several fit a record, the first applies."""

    ALL = enum.auto()
    STORED = enum.auto()
    """The values are those of the stored ids, whose padding we have removed."""
    TEXT = enum.auto()
    """The BOS and the EOS that we have added have none."""
    ALL_BUT_EOS = enum.auto()
    PREDICTIONS = enum.auto()
    """The values are shifted already: each token but the last has one for its label."""
    TRAINED = enum.auto()
    TRAINED_BUT_EOS = enum.auto()


class Reading(NamedTuple):
    """A Reading is one way of giving a field's values to a record's tokens."""

    cover: Cover
    answer: int | None
    """This is 0 for the chosen document of a pair, 1 for the rejected one, and None for all of a record's."""


class KeptRecord:
    """A KeptRecord has a record's `keep` fields, and the tokens of its documents one after another."""

    def __init__(
        self, kept: Mapping[str, Any], tokens: IdArray, starts: Sequence[int], summary: Summary, delimiters: Delimiters
    ) -> None:
        self.values = dict(kept)
        self.tokens = tokens
        self.starts = starts
        """These are the places in `tokens` at which the documents start, and then their end."""
        self.has_cls_sep = summary.has_cls_sep
        self._summary = summary
        self._delimiters = delimiters
        self._stretches: list[int] | None = None
        for name, value in kept.items():
            if isinstance(value, dict) and PADDING_NOTE in value:
                self._stretches, self.values[name] = value[PADDING_NOTE]

    @property
    def has_text(self) -> bool:
        """A record that has only media or `keep` fields has no token that is trained on."""
        return bool((self.tokens.astype(np.uint32) <= ID_BITS).any())

    def leaves(self) -> Iterator[tuple[Path, object]]:
        """Yields each value that is no mapping, unless it is null or has nothing in it."""
        return _leaves_of(self.values, ())

    def places(self, reading: Reading, count: int) -> Places | None:
        """Returns where so many values belong, or None if the reading is of another number."""
        if reading.cover is Cover.STORED:
            stretches = self._stretches
            if stretches is None:
                return self.places(reading._replace(cover=Cover.ALL), count)
            is_token = np.arange(len(stretches)).repeat(stretches) % 2
            return np.flatnonzero(is_token) if len(is_token) == count and reading.answer is None else None
        is_covered = self._covered(reading)
        if is_covered is None or np.count_nonzero(is_covered) != count:
            return None
        return np.where(is_covered, is_covered.cumsum() - 1, NO_VALUE)

    def _covered(self, reading: Reading) -> NDArray[np.bool_] | None:
        """Returns which tokens have values, or None if the reading does not apply to this record."""
        cover, answer = reading
        start, end = 0, len(self.tokens)
        if answer is not None:
            if not self._summary.paired:
                return None
            start, end = self.starts[answer], self.starts[answer + 1]
        is_covered = np.zeros(len(self.tokens), bool)
        is_covered[start:end] = True
        if self._summary.siblings == "chunks" and self.has_cls_sep:  # each chunk has got its own
            for cut in self.starts[1:-1]:
                is_covered[cut - 1 : cut + 1] = False

        delimiters = self._delimiters
        is_tokenized_text = self._summary.text_tokens > 0
        if cover is Cover.TEXT and is_tokenized_text and int(self.tokens[start]) & ID_BITS == delimiters.head:
            is_covered[start : start + delimiters.head_length] = False
        if cover in (Cover.TEXT, Cover.ALL_BUT_EOS, Cover.TRAINED_BUT_EOS) and is_tokenized_text:
            is_covered[end - 1] = int(self.tokens[end - 1]) & ID_BITS not in (delimiters.tail, delimiters.answer_tail)
        if cover is Cover.PREDICTIONS:
            is_covered[end - 1] = False
        if cover in (Cover.TRAINED, Cover.TRAINED_BUT_EOS):
            is_covered &= self.tokens.astype(np.uint32) <= ID_BITS
            is_covered[self.starts[:-1]] = False  # a first token is never a label
        return is_covered


def _leaves_of(value: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves_of(member, (*path, key))
    elif isinstance(value, torch.Tensor):
        if value.numel():
            yield path, value
    elif any(item is not None for item in (value if isinstance(value, list) else [value])):
        yield path, value


class ValueType(NamedTuple):
    """A ValueType describes the value of one token."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Layout(NamedTuple):
    """A Layout says how one source's records hold a field that has a value for each token."""

    readings: Sequence[Reading]
    """A record has the first of these that fits it."""
    has_batch_axis: bool
    """The values were saved as a model gave them, with a first axis of 1."""
    goes_with_labels: bool
    """Each value moves to the slot before its token, which has that token as its label."""

    def line_up(self, record: KeptRecord, count: int) -> tuple[Places, bool] | None:
        """Returns the places of so many values and whether to shift those, or None if they do not fit the record."""
        for reading in self.readings:
            places = record.places(reading, count)
            if places is not None:
                return places, self.goes_with_labels and reading.cover is not Cover.PREDICTIONS
        return None


def values_in(value: object, has_batch_axis: bool) -> Values | None:
    """Returns a list or an array without its batch axis, and None for anything else."""
    if not (isinstance(value, list) or (isinstance(value, torch.Tensor) and value.dim())):
        return None
    if has_batch_axis:
        return values_in(value[0], False) if len(value) == 1 else None
    return value


def as_numbers(values: Values) -> tuple[torch.Tensor, NDArray[np.bool_]] | None:
    """Returns the values that are not null as a tensor, and which those are, or None unless they are such numbers."""
    if isinstance(values, torch.Tensor):
        return values.to(WIDER_TYPES.get(values.dtype, values.dtype)), np.ones(len(values), bool)
    try:
        array = np.asarray([item for item in values if item is not None])
    except (ValueError, TypeError):  # their shapes differ
        return None
    if array.dtype.kind not in "biuf":
        return None
    numbers = torch.from_numpy(array)
    return numbers.to(WIDER_TYPES.get(numbers.dtype, numbers.dtype)), np.array([item is not None for item in values])


def common_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Returns a type that holds all of these. Torch's own choice for int64 and float16 would round the integers."""
    if len({dtype.is_floating_point for dtype in dtypes}) > 1:
        return torch.float64
    return functools.reduce(torch.promote_types, dtypes)


def declared_kind(source: Source, path: Path) -> str | None:
    """Returns what the source's `keep_per` says of a field, or else of the mapping that it is a member of."""
    declared = dict(source.keep_per)
    names = [".".join(path[:end]) for end in range(len(path), 0, -1)]
    return next((str(declared[name]) for name in names if name in declared), None)


def any_layout(source: Source, path: Path, has_batch_axis: bool = False) -> Layout:
    """Returns the Layout that has every reading which the field's name allows."""
    name = ".".join(path).lower()
    answers = [1] if "reject" in name else [0] if "chosen" in name else [0, 1]
    readings = [Reading(cover, answer) for cover in Cover for answer in (None, *answers)]
    return Layout(readings, has_batch_axis, declared_kind(source, path) == "label")


class _Entry(NamedTuple):
    """An _Entry is one record of a sample, with its values of one field."""

    record: KeptRecord
    values: Values


def find_layout(
    source: Source, where: str, path: Path, sample: Sequence[tuple[KeptRecord, object]]
) -> tuple[Layout, ValueType] | None:
    """Returns how a field has a value for each token, or None if it has one for each document.

    It goes by a `sample` of records with their values, and raises if that cannot tell. `where` starts the message.
    """
    declared = declared_kind(source, path)
    if declared == "document":
        return None
    has_batch_axis = all(values_in(value, True) is not None for _, value in sample)
    layout = any_layout(source, path, has_batch_axis)
    entries = [
        _Entry(record, values)
        for record, value in sample
        if (values := values_in(value, has_batch_axis)) is not None and (declared or record.has_text)
    ]
    if not entries:
        return None

    fitting = {
        reading: [entry for entry in entries if entry.record.places(reading, len(entry.values)) is not None]
        for reading in layout.readings
    }
    best = max(fitting.values(), key=len)
    field = f"{where}: the `keep` field {'.'.join(path)!r}"
    if not (declared and best) and not _is_per_token(field, path, entries, best, declared):
        return None

    readings = [reading for reading, fits in fitting.items() if len(fits) == len(best)]
    if {0, 1} <= {reading.answer for reading in readings}:
        raise RecipeError(f"{field} fits both answers of a pair. Put `chosen` or `rejected` into its name.")
    numbers = [found[0] for entry in best if (found := as_numbers(entry.values))]
    if len(numbers) <= len(best) / 2:
        raise RecipeError(
            f"{field} has an entry for each token, but those are not numbers of one shape. Make them so with `map`, "
            f"or write {keep_per(path, 'document')} to get each record's whole list."
        )
    [(shape, _)] = Counter(tuple(each.shape[1:]) for each in numbers).most_common(1)
    return layout._replace(readings=readings), ValueType(common_dtype([each.dtype for each in numbers]), shape)


def _is_per_token(
    field: str, path: Path, entries: Sequence[_Entry], fitting: Sequence[_Entry], declared: str | None
) -> bool:
    """Returns whether it is more than chance that some entries fit their records, and raises if that is unclear."""
    name = ".".join(path)
    has_token_name = bool(TOKEN_NAME.search(name))
    has_one_size = len({len(entry.values) for entry in entries}) == 1
    if len(fitting) <= len(entries) / 2:
        if declared or (has_token_name and not has_one_size and as_numbers(entries[0].values)):
            fitting_ids = {id(entry) for entry in fitting}
            record, values = next(entry for entry in entries if id(entry) not in fitting_ids)
            raise RecipeError(
                f"{field} does not line up with the tokens: a record has {len(values):,} values and "
                f"{len(record.tokens):,} tokens. Store the ids that the values were made for, or write "
                f"{keep_per(path, 'document')} if they belong to no tokens."
            )
        return False

    if has_one_size and DOCUMENT_NAME.search(name):
        return False
    if len({len(entry.values) for entry in fitting}) > 1 or has_token_name:
        return True
    if has_one_size and len(fitting) < len(entries):  # it keeps its size where a document has another
        return False
    record, values = fitting[0]  # all that fit have this length, so only its size can tell
    if len(values) <= MAX_SHORT_LENGTH and len(values) != len(record.tokens):
        return False
    if len(values) > MAX_SHORT_LENGTH and values_in(values[0], False) is not None:
        return True
    raise RecipeError(
        f"{field} has {len(values):,} values, and its documents have as many tokens, which may be chance. Write "
        f"{keep_per(path, 'token')} or {keep_per(path, 'document')}."
    )


def keep_per(path: Path, kind: str) -> str:
    """Returns the line of a source that says what a field has a value for."""
    return f"`keep_per: {{{'.'.join(path)}: {kind}}}`"
