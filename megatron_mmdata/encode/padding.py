"""Finds the padding in stored ids, which is never trained on."""

from typing import NamedTuple

import numpy as np

from ..examples.example import IdArray, Mask
from ..tokenize.base import Tokenizer
from .documents import Lengths

MIN_INNER_RUN = 3
"""Inside a sequence, an id that may have another use is padding only in a run of this length."""
MIN_SHARE_PADDED = 0.25
"""A pad id that is only a default is padding if this share of the sequences has a run of it at an end."""


class FoundPadding(NamedTuple):
    """FoundPadding says of each token whether it is padding at an end of its sequence, or padding inside it."""

    is_outer: Mask
    is_inner: Mask


class _Runs(NamedTuple):
    """_Runs are the runs of the pad id in some sequences that lie one after another."""

    starts: Lengths
    ends: Lengths
    is_leading: Mask
    is_trailing: Mask

    @classmethod
    def of(cls, places: Lengths, lengths: Lengths) -> "_Runs":
        sequence_ends = lengths.cumsum()
        sequences = np.searchsorted(sequence_ends, places, side="right")
        starts_run = (np.diff(places, prepend=-2) != 1) | (np.diff(sequences, prepend=-1) != 0)
        starts = places[starts_run]
        ends = places[np.roll(starts_run, -1)] + 1
        owners = sequences[starts_run]
        return cls(starts, ends, starts == (sequence_ends - lengths)[owners], ends == sequence_ends[owners])


class Padding:
    """Padding knows a tokenizer's pad id, and whether that id also begins or ends a document."""

    def __init__(self, tokenizer: Tokenizer, bos: int | None, eos: int | None) -> None:
        vocabulary = tokenizer.vocabulary
        self.pad_id = vocabulary.pad_id
        if tokenizer.reads_text:
            ends = {eos, vocabulary.eod_id, vocabulary.sep_id, tokenizer.document_end_id()}
        else:  # Any special id may be the end token.
            ends = {eos, *(set(vocabulary.special_ids) - {self.pad_id})}
        self._other_ends = [token for token in ends if token not in (None, self.pad_id)]
        self._is_bos = self.pad_id == bos
        self.may_be_delimiter = self._is_bos or self.pad_id in ends or not tokenizer.declares_pad
        """This says whether a single pad id at an end of a document may be a real token."""
        self.is_never_a_token = tokenizer.reads_text and not self.may_be_delimiter
        """This says whether the tokenizer keeps the id for padding alone."""
        self._goes_by_data = not tokenizer.reads_text and eos is None
        self._is_declared = tokenizer.declares_pad

    def find(self, ids: IdArray, lengths: Lengths) -> FoundPadding | None:
        """Returns the padding of some sequences that lie one after another, or None if they have none."""
        places = np.flatnonzero(ids == self.pad_id)
        if not len(places):
            return None
        runs = _Runs.of(places, lengths)
        sizes = runs.ends - runs.starts
        is_whole = runs.is_leading & runs.is_trailing
        is_leading = runs.is_leading & ~is_whole
        is_trailing = runs.is_trailing & ~is_whole
        is_inner = ~runs.is_leading & ~runs.is_trailing
        padded = np.count_nonzero((is_leading | is_trailing) & (sizes > 1))
        if not self._is_declared and padded < MIN_SHARE_PADDED * np.count_nonzero(lengths):
            return None

        # Where the id has another use, the first of a run stays: as the BOS, or as the end token.
        keeps_first = np.zeros(len(sizes), bool)
        if self.may_be_delimiter or self._delimits(sizes[is_leading], lengths):
            keeps_first |= is_leading & ((sizes == 1) | self._is_bos)
        follows_end = np.isin(ids[runs.starts - 1], self._other_ends)
        if self.may_be_delimiter:
            keeps_first |= (is_trailing | is_inner) & ((sizes == 1) | ~follows_end)
        elif self._delimits(sizes[is_trailing & ~follows_end], lengths):
            keeps_first |= is_trailing

        is_padding_run = ~is_inner | self.is_never_a_token | (self._is_declared & (sizes >= MIN_INNER_RUN))
        is_padding = is_padding_run.repeat(sizes)
        is_padding[(sizes.cumsum() - sizes)[keeps_first]] = False
        if not is_padding.any():
            return None
        found = FoundPadding(np.zeros(len(ids), bool), np.zeros(len(ids), bool))
        found.is_outer[places] = is_padding & ~is_inner.repeat(sizes)
        found.is_inner[places] = is_padding & is_inner.repeat(sizes)
        return found

    def _delimits(self, run_sizes: Lengths, lengths: Lengths) -> bool:
        """Returns whether the data shows the id to be a delimiter: most sequences have one at that end, and none more.

        It is asked only where nothing says which id ends a document. Padding would come in runs of many lengths.
        """
        is_usual = 2 * len(run_sizes) > np.count_nonzero(lengths)
        return bool(self._goes_by_data and is_usual and (run_sizes == 1).all())
