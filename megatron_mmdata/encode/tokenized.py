"""Defines Tokenized, the form that sequences have between the tokenizer and Documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ..examples.example import IdArray, Mask
from ..tokenize.base import UNTRAINED
from .documents import Lengths, PlacedAttachment, Statistics, starts_of

ID_BITS = UNTRAINED - 1


@dataclass(frozen=True)
class Tokenized:
    """Tokenized holds some sequences, one after another, that have no placeholders yet."""

    tokens: IdArray
    lengths: Lengths
    has_masks: bool = False
    """If this is true, the tokens are uint32, and may have the bit UNTRAINED."""
    bad: Mapping[int, str] = field(default_factory=dict)
    media: Sequence[PlacedAttachment] = ()
    statistics: Statistics = field(default_factory=Statistics)
    has_inner_padding: bool = False
    """This says whether the only masks are those of padding inside stored ids, which are running text all the same."""

    @classmethod
    def of_masked(cls, sequences: Sequence[NDArray[np.uint32]]) -> "Tokenized":
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return cls(np.concatenate(sequences), lengths, has_masks=True)

    def split(self) -> list[IdArray]:
        return np.split(self.tokens, self.lengths.cumsum()[:-1]) if len(self.lengths) else []

    def first_ids(self) -> Lengths:
        """Returns the first id of each sequence without the bit UNTRAINED, or -1 if the sequence is empty."""
        is_filled = self.lengths > 0
        first_ids = np.full(len(self.lengths), -1, np.int64)
        first_ids[is_filled] = self.tokens[starts_of(self.lengths)[is_filled]].astype(np.int64) & ID_BITS
        return first_ids

    def last_tokens(self, skipped: Lengths) -> Lengths:
        """Returns each sequence's last token but for `skipped` ones, as it is stored, or -1 if it has none."""
        is_filled = self.lengths > skipped
        last_tokens = np.full(len(self.lengths), -1, np.int64)
        last_tokens[is_filled] = self.tokens[(self.lengths.cumsum() - skipped)[is_filled] - 1]
        return last_tokens

    def with_bad(self, causes: Mapping[int, str]) -> "Tokenized":
        """Returns the same with more bad sequences. One that was bad already keeps its first cause."""
        return replace(self, bad={**causes, **self.bad}) if causes else self

    def without(self, is_dropped: Mask) -> "Tokenized":
        """Returns the same with some sequences emptied."""
        if not is_dropped.any():
            return self
        return replace(
            self,
            tokens=self.tokens[~is_dropped.repeat(self.lengths)],
            lengths=np.where(is_dropped, 0, self.lengths),
            media=[placed for placed in self.media if not is_dropped[placed.document]],
        )


def has_placeholder_id(token: int) -> str:
    """Returns the cause for a record whose text has this id."""
    return f"its text has the id {token}, which is kept for placeholders"
