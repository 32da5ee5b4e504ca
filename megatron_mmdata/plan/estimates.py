"""Estimates what a run will take from each source, and how fair its steps are, without the sources' index."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .. import _native
from .blend import Schedule
from .blocks import Blocks
from .plan import Plan, SourceProgress
from .rows import Amount
from .source import StandIn

TOPICS = 16
TRIALS = 32
"""The distances are means over so many ways to cut the source into topics."""


class SourceSize(NamedTuple):
    """A SourceSize is how much one epoch of a source holds at the first `seq_length`, and how many it may make."""

    epoch_rows: int
    epoch_tokens: int
    max_epochs: float | None = None


def estimate_run(schedule: Schedule, sizes: Mapping[str, SourceSize], rows: int) -> dict[str, SourceProgress]:
    """Returns what the first rows of a stream would take from sources of these sizes, all of which are positive."""
    subsets = [_EstimatedSubset(name, sizes[name], schedule.seq_lengths[0]) for name in sorted(sizes)]
    return Plan(subsets, schedule, schedule.bucket_run).progress(rows)


class _EstimatedSubset(StandIn):
    """An _EstimatedSubset is a source of a given size, whose rows are all equally full."""

    def __init__(self, source: str, size: SourceSize, seq_length: int) -> None:
        super().__init__(source, size.max_epochs)
        self._size = size
        self._tokens_per_slot = Fraction(size.epoch_tokens, size.epoch_rows * seq_length)
        self._seq_lengths = {0: seq_length}
        """Each length, by the first of the source's rows that has it."""

    def change(self, row: int, stream_row: int, seq_length: int | None) -> None:
        if seq_length:
            self._seq_lengths[row] = seq_length

    def epoch_rows(self, stream_row: int = 0) -> int:
        return self._size.epoch_rows

    def tokens_per_row(self, rows: int, stream_row: int) -> Fraction:
        return self._tokens_per_slot * self._seq_lengths[max(self._seq_lengths)]

    def exceeds(self, rows: int, epochs: float) -> bool:
        return self.progress(rows).epochs > epochs

    def progress(self, rows: int) -> Amount:
        slots = 0
        for first, seq_length in reversed(self._seq_lengths.items()):
            slots += max(0, rows - first) * seq_length
            rows = min(rows, first)
        tokens = slots * self._tokens_per_slot
        return Amount(float(tokens / self._size.epoch_tokens), round(tokens))


class Fairness(NamedTuple):
    """A Fairness says how well the steps of a source's first epoch stand for the whole source.

    What the files hold is not known without reading them. The estimate is therefore for the usual bad case, in which
    similar files have similar names: the source is taken to have 16 topics of unequal sizes, each in one run of files.
    A distance is the total variation between a step's mix of those topics and the source's.
    """

    units: int
    blocks: int
    first_block_units: int
    largest_block_units: int
    first_step: float
    once_grown: float
    """This is the mean distance over the second half of the epoch."""
    global_shuffle: float
    """This is the distance that a shuffle of all the source's documents would leave to chance."""


def fairness_of(blocks: Blocks, documents_in_step: float) -> Fairness:
    """Returns how fair the steps are that take so many of a source's documents. It goes by the units' sizes alone."""
    units_by_block = list(blocks.expected(0, 0))
    units = np.concatenate(units_by_block).astype(np.intp)
    block_of_unit = np.repeat(np.arange(len(units_by_block)), [len(block) for block in units_by_block])
    by_name = np.argsort(units)
    block_of_unit = block_of_unit[by_name]
    sizes = np.maximum(1, np.array(blocks.gate.sizes, np.float64)[units[by_name]])
    block_sizes = np.bincount(block_of_unit, sizes, len(units_by_block))
    shares_before = (np.cumsum(sizes) - sizes / 2) / sizes.sum()

    distances = np.zeros(len(units_by_block))
    by_chance = 0.0
    for trial in range(TRIALS):
        topic_ends = np.cumsum(1 + _native.draws(trial, 0, TOPICS, 1000) / 250)  # one may be five times another
        topic_of_unit = np.searchsorted(topic_ends / topic_ends[-1], shares_before)
        mixes = np.bincount(block_of_unit * TOPICS + topic_of_unit, sizes, len(distances) * TOPICS).reshape(-1, TOPICS)
        true_mix = mixes.sum(axis=0) / sizes.sum()
        distances += np.abs(mixes / block_sizes[:, None] - true_mix).sum(axis=1) / 2 / TRIALS
        deviations = np.sqrt(true_mix * np.abs(1 - true_mix) / max(1, documents_in_step))
        by_chance += float(deviations.sum()) * math.sqrt(2 / math.pi) / 2 / TRIALS
    # The two errors are independent and about normal, so their squares add up.
    distances = np.minimum(1, np.hypot(distances, by_chance))
    in_second_half = np.clip(np.cumsum(block_sizes) - sizes.sum() / 2, 0, block_sizes)
    return Fairness(
        units=len(units),
        blocks=len(units_by_block),
        first_block_units=len(units_by_block[0]),
        largest_block_units=max(map(len, units_by_block)),
        first_step=float(distances[0]),
        once_grown=float(np.average(distances, weights=in_second_half)),
        global_shuffle=min(1.0, by_chance),
    )
