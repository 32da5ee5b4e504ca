"""Puts a source's units into an order for each epoch, and cuts that order into blocks.

Where a block ends depends on no later unit's index, so training can start before those have been indexed.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .position import Bookmark, Revision, UnitRanges, units_of
from .recent import RecentValues
from .supply import Gate

# These constants shape the stream, and must never change.
FIRST_BLOCK_UNITS = 96
GROWN_BLOCK_UNITS = 576
"""Under `shuffle: corpus`, blocks double from the first of these numbers of units to the second."""
BLOCK_SHARDS = 32
BLOCK_DOCUMENTS = 1_000_000
"""Under `shuffle: shards`, a block has so many shards, and takes further ones until it has so many documents."""
ENOUGH_UNITS = 512
"""So many units are enough for a block, however little they hold, since a rank opens all of them at once."""
MAX_UNITS = 4096
"""So many units end a block, even if a few large ones still outweigh the rest."""
GROWN_BLOCK_BYTES = 32 << 30
"""A block does not grow past this size, so that a node can keep the ones in use."""
TYPICAL_QUANTILE = 0.9
"""A block's size is counted in typical units. This share of the source's bytes lies in units that are no larger."""

_UNIT_ORDER = 0
_ADDED_UNIT_ORDER = 5

Block = tuple[int, ...]
"""A Block is the sorted numbers of the units whose documents are shuffled together."""


def epoch_key(source_key: int, purpose: int, epoch: int) -> int:
    """Returns the key of one kind of random choice in one epoch."""
    return _native.derive(_native.derive(source_key, purpose), epoch)


class Shuffle(NamedTuple):
    """A Shuffle has the parameters that the recipe's `shuffle` stands for."""

    is_stratified: bool
    """If this is set, every block is a stratified sample of the source's bytes, and every row has a mix of lengths.

    If not, all units count alike and are drawn plainly, and the amount of data in them is counted in documents.
    """
    first_units: int
    grown_units: int
    min_amount: int
    """The first block takes further units until it has so many bytes or documents. That grows as the blocks do."""

    @classmethod
    def of_corpus(cls, unit_bytes: int) -> "Shuffle":
        return cls(True, FIRST_BLOCK_UNITS, GROWN_BLOCK_UNITS, min_amount=FIRST_BLOCK_UNITS * unit_bytes // 3)

    @classmethod
    def of_shards(cls) -> "Shuffle":
        return cls(False, BLOCK_SHARDS, BLOCK_SHARDS, min_amount=BLOCK_DOCUMENTS)


class _Epoch(NamedTuple):
    """An _Epoch is one order of a source's units, with the boundaries between blocks that are known so far."""

    order: list[int]
    first_block: int
    boundaries: list[int]
    """The n-th block from `first_block` on is `order[boundaries[n] : boundaries[n + 1]]`. The list grows."""
    amount_before: int
    """The amount in the blocks before `first_block`."""
    bytes_before: NDArray[np.int64]
    """The bytes before each place in the order, and then all of them."""

    def bounds(self, block: int) -> tuple[int, int]:
        return self.boundaries[block - self.first_block], self.boundaries[block - self.first_block + 1]


class Blocks:
    """Blocks are those of a source with one set of `units`, in every epoch.

    With a `bookmark`, its epoch has the order that it describes, and begins at its block.
    """

    def __init__(
        self, gate: Gate, shuffle: Shuffle, key: int, units: UnitRanges, bookmark: Bookmark | None = None
    ) -> None:
        self.gate = gate
        self.shuffle = shuffle
        self.key = key
        self.units = units
        self.bookmark = bookmark
        self._epochs = RecentValues[int, _Epoch](2)
        self._joining = RecentValues[tuple[int, int], list[int]](1)
        self._is_indexed = False

    def get(self, epoch: int, block: int) -> Block:
        """Returns the units of a block. If its end depends on their documents, it waits until they are indexed."""
        while unknown := self._settle(epoch, block, sparing=True):
            self.gate.need_indexed(unknown)
        known = self._epoch(epoch)
        start, end = known.bounds(block)
        # A block is shuffled whole anyway. Sorting lets a source of one block open it once for all epochs.
        return tuple(sorted(known.order[start:end]))

    def has(self, epoch: int, block: int) -> bool:
        """Returns whether the epoch has such a block. That depends only on the earlier blocks."""
        known = self._epoch(epoch)
        if block == known.first_block:
            return True
        self.get(epoch, block - 1)
        return known.bounds(block - 1)[1] < len(known.order)

    def lacking(self, epoch: int, block: int, *, sparing: bool = True) -> list[int]:
        """Returns the units to index next on the way to a block, or none once it is indexed. It never waits.

        Under `shuffle: shards`, how many units a block takes is a guess until they have been indexed. With `sparing`,
        the guess errs towards too few, so that no one waits for a unit that the block turns out not to have.
        """
        unknown = self._settle(epoch, block, sparing)
        known = self._epoch(epoch)
        if unknown or not self.is_settled(epoch, block):
            return unknown
        start, end = known.bounds(block)
        return [unit for unit in known.order[start:end] if self.gate.documents[unit] is None]

    def expected(self, epoch: int, first_block: int) -> Iterator[list[int]]:
        """Yields the units of an epoch's blocks from one on. It never waits, and guesses what needs an index."""
        known = self._epoch(epoch)
        start = known.boundaries[0]
        for block in itertools.count(known.first_block):
            if self.is_settled(epoch, block):
                start, end = known.bounds(block)
            elif start < len(known.order):
                end = self._end_of_block(known.order, start, self._growth(epoch, block), sparing=False)
            else:
                return
            if block >= first_block:
                yield known.order[start:end]
            start = end

    def largest_bytes(self) -> int:
        """Returns about how many bytes of the source's files the largest block stands for."""
        sizes = self.gate.sizes
        return max((sum(sizes[unit] for unit in block) for block in self.expected(0, 0)), default=0)

    def is_settled(self, epoch: int, block: int) -> bool:
        """Returns whether the epoch has such a block, and its end has been found."""
        known = self._epoch(epoch)
        return 0 <= block - known.first_block < len(known.boundaries) - 1

    def reached(self, epochs_done: int, bookmark: Bookmark) -> list[int]:
        """Returns the units of a marked block, of the blocks before it, and of any earlier epoch."""
        units = self._epoch(bookmark["epoch"]).order[: bookmark["end"]]
        return sorted({*units, *units_of(bookmark["units"])}) if epochs_done else units

    def mark(self, epoch: int, block: int) -> Bookmark:
        """Returns the bookmark of a block."""
        self.get(epoch, block)
        known = self._epoch(epoch)
        start, end = known.bounds(block)
        own = self.bookmark if self.bookmark and self.bookmark["epoch"] == epoch else None
        return Bookmark(
            epoch=epoch,
            key=own["key"] if own else self.key,
            units=own["units"] if own else self.units,
            revisions=own["revisions"] if own else [],
            block=block,
            start=start,
            end=end,
            amount_before=known.amount_before + self._amount_between(known, known.boundaries[0], start),
        )

    def going_on_from(self, bookmark: Bookmark, share_read: float) -> tuple["Blocks", float]:
        """Returns these blocks with a bookmark, which may be that of other units, and the share of its block that has
        then been read.

        Units that have left are dropped. Units that have joined are spread evenly over what is left of the epoch,
        including the marked block.
        """
        if units_marked(bookmark) != self.units:
            revision = Revision(start=bookmark["start"], end=bookmark["end"], unread=1 - share_read, units=self.units)
            earlier_order = self._order_of(bookmark)
            order, start, end = self._revise(earlier_order, revision, bookmark["key"])
            carried = set(earlier_order[bookmark["start"] : bookmark["end"]]).intersection(order[start:end])
            share_read *= self._weight_of(sorted(carried)) / max(1, self._weight_of(order[start:end]))
            bookmark = bookmark.copy()
            bookmark["revisions"] = [*bookmark["revisions"], revision]
            bookmark["start"] = start
            bookmark["end"] = end
        return self.with_bookmark(bookmark), share_read

    def with_bookmark(self, bookmark: Bookmark) -> "Blocks":
        return Blocks(self.gate, self.shuffle, self.key, self.units, bookmark)

    def first_to_join(self, units: UnitRanges, epoch: int, block: int) -> list[int]:
        """Returns the units that would join a block, if the source were changed to these at the block's start."""

        def find() -> list[int]:
            bookmark = self.mark(epoch, block)
            earlier_order = self._epoch(epoch).order
            revision = Revision(start=bookmark["start"], end=bookmark["end"], unread=1, units=units)
            order, start, end = self._revise(earlier_order, revision, bookmark["key"])
            return sorted(set(order[start:end]).difference(earlier_order))

        return self._joining.get((epoch, block), find)

    def share_of_epoch(self, epoch: int, block: int, share_of_block: float, *, exact: bool = False) -> float:
        """Returns the share of an epoch that has been read, once a share of this block has.

        A share of the documents is an estimate while some units have no index, unless `exact` has them indexed.
        """
        self.get(epoch, block)
        known = self._epoch(epoch)
        start, end = known.bounds(block)
        if exact and not self.shuffle.is_stratified:
            self.gate.need_indexed(known.order[start:])
        before = known.amount_before + self._amount_between(known, known.boundaries[0], start)
        in_block = self._amount_between(known, start, end)
        total: float
        if self.shuffle.is_stratified or all(self.gate.documents[unit] is not None for unit in known.order[end:]):
            total = before + in_block + self._amount_between(known, end, len(known.order))
        else:  # the sizes of the files tell how many documents are still to come
            total = (before + in_block) * int(known.bytes_before[-1]) / max(1, int(known.bytes_before[end]))
        return (before + share_of_block * in_block) / max(1, total)

    def is_indexed(self) -> bool:
        """Returns whether all the units have been indexed."""
        if not self._is_indexed:
            self._is_indexed = not any(None in self.gate.documents[first:end] for first, end in self.units)
        return self._is_indexed

    def is_always_one_block(self) -> bool:
        """Returns whether every epoch is sure to be a single block. All units must have been indexed."""
        shuffle = self.shuffle
        known = self._epoch(0)
        units = len(known.order)
        # A second block needs a first that is balanced and has enough, and must itself be no short remainder.
        has_weight_for_two = self._weight_of(known.order) >= 2 * shuffle.first_units * self._typical_weight
        has_enough = self._amount_between(known, 0, units) >= shuffle.min_amount or units > ENOUGH_UNITS
        return units <= MAX_UNITS and not (has_weight_for_two and has_enough)

    def _epoch(self, epoch: int) -> _Epoch:
        def bytes_before(order: list[int]) -> NDArray[np.int64]:
            sizes = self.gate.sizes
            return np.cumsum([0, *(sizes[unit] for unit in order)], dtype=np.int64)

        def arrange() -> _Epoch:
            bookmark = self.bookmark
            if bookmark and bookmark["epoch"] == epoch:
                order = self._order_of(bookmark)
                boundaries = [bookmark["start"], bookmark["end"]]
                return _Epoch(order, bookmark["block"], boundaries, bookmark["amount_before"], bytes_before(order))
            order = self._shuffled(units_of(self.units), epoch_key(self.key, _UNIT_ORDER, epoch))
            return _Epoch(order, 0, [0] if order else [0, 0], 0, bytes_before(order))

        return self._epochs.get(epoch, arrange)

    def _shuffled(self, units: list[int], key: int) -> list[int]:
        if self.shuffle.is_stratified:
            return [units[place] for place in _native.stratified(self._weights(units), key)]
        return [units[place] for place in _native.shuffled(len(units), key)]

    def _order_of(self, bookmark: Bookmark) -> list[int]:
        order = self._shuffled(units_of(bookmark["units"]), epoch_key(bookmark["key"], _UNIT_ORDER, bookmark["epoch"]))
        for revision in bookmark["revisions"]:
            order, _, _ = self._revise(order, revision, bookmark["key"])
        return order

    def _revise(self, order: list[int], revision: Revision, key: int) -> tuple[list[int], int, int]:
        """Returns an epoch's order after a revision, and where the block in use then starts and ends."""
        members = set(units_of(revision["units"]))
        block = order[revision["start"] : revision["end"]]
        # A unit that leaves after it has been begun stays among those that are done, so that it cannot come again.
        done = order[: revision["start"]] + [unit for unit in block if unit not in members]
        carried = [unit for unit in block if unit in members]
        coming = [unit for unit in order[revision["end"] :] if unit in members]
        added = sorted(members.difference(order))
        if not added:
            return done + carried + coming, len(done), len(done) + len(carried)

        added_key = epoch_key(key, _ADDED_UNIT_ORDER, added[0])
        added = self._shuffled(added, added_key)
        # The block takes as large a share of the new units as it has of the old ones that are left.
        unread = math.ceil(revision["unread"] * self._weight_of(carried))
        due = self._weight_of(added) * unread // max(1, unread + self._weight_of(coming))
        midpoints = np.cumsum(weights := np.array(self._weights(added))) - weights / 2
        joining = min(int(np.searchsorted(midpoints, due)), 2 * GROWN_BLOCK_UNITS)
        rest = coming + added[joining:]
        merged = [rest[place] for place in _native.interleaved(self._weights(rest), len(coming), added_key)]
        return done + carried + added[:joining] + merged, len(done), len(done) + len(carried) + joining

    def _settle(self, epoch: int, block: int, sparing: bool) -> list[int]:
        """Finds the boundaries up to a block's end, or returns the units whose documents must be counted first."""
        known = self._epoch(epoch)
        order = known.order
        boundaries = known.boundaries
        while len(boundaries) <= block - known.first_block + 1 and boundaries[-1] < len(order):
            start = boundaries[-1]
            growth = self._growth(epoch, known.first_block + len(boundaries) - 1)
            end = self._end_of_block(order, start, growth, sparing)
            if not self.shuffle.is_stratified:
                unknown = [unit for unit in order[start:end] if self.gate.documents[unit] is None]
                if unknown:
                    return unknown
            boundaries.append(end)
        return []

    def _growth(self, epoch: int, block: int) -> int:
        """Returns how many times the size of the first block this one has. Only the first epoch starts small."""
        most = self.shuffle.grown_units // self.shuffle.first_units
        return most if epoch > 0 else min(most, 2 ** min(block, most))

    def _end_of_block(self, order: list[int], start: int, growth: int, sparing: bool) -> int:
        """Returns where in `order` the block ends that begins at `start`. The last block takes a short remainder."""
        shuffle = self.shuffle
        amounts = self.gate.sizes if shuffle.is_stratified else self.gate.documents
        guess = None
        amount = 0.0
        weight = 0
        squares = 0
        for end in range(start, len(order)):
            units = end - start
            # A unit that is much larger than the typical one needs many others to balance it.
            balanced_units = weight / max(self._typical_weight, squares / max(1, weight))
            is_balanced = balanced_units >= shuffle.first_units * (1 if weight >= GROWN_BLOCK_BYTES else growth)
            has_enough = amount >= shuffle.min_amount * growth or units >= ENOUGH_UNITS
            if (is_balanced and has_enough) or units >= MAX_UNITS:
                least_remainder = weight if shuffle.is_stratified else shuffle.first_units
                is_last = len(order) - end < MAX_UNITS and self._weight_of(order[end:]) < least_remainder
                return len(order) if is_last else end

            unit_amount = amounts[order[end]]
            if unit_amount is None and guess is None:
                guess = self._mean_documents() * (1.1 if sparing else 1)
            amount += (guess or 0) if unit_amount is None else unit_amount
            unit_weight = max(1, unit_amount or 0) if shuffle.is_stratified else 1
            weight += unit_weight
            squares += unit_weight**2
        return len(order)

    @functools.cached_property
    def _typical_weight(self) -> int:
        weights = np.sort(self._weights(units_of(self.units)))
        if len(weights) == 0:
            return 1
        below = np.cumsum(weights)
        return int(weights[np.searchsorted(below, int(TYPICAL_QUANTILE * int(below[-1])))])

    def _weights(self, units: Sequence[int]) -> list[int]:
        """Returns what each unit counts for in the order."""
        sizes = self.gate.sizes
        return [sizes[unit] or 1 for unit in units] if self.shuffle.is_stratified else [1] * len(units)

    def _weight_of(self, units: Sequence[int]) -> int:
        return sum(self._weights(units))

    def _amount_between(self, known: _Epoch, start: int, end: int) -> int:
        """Returns the bytes or the documents between two places of an epoch's order."""
        if self.shuffle.is_stratified:
            return int(known.bytes_before[end] - known.bytes_before[start])
        documents = self.gate.documents
        return sum(documents[unit] or 0 for unit in known.order[start:end])

    def _mean_documents(self) -> float:
        known = [count for count in self.gate.documents if count is not None]
        return sum(known) / len(known) if known else self.shuffle.min_amount


def units_marked(bookmark: Bookmark) -> UnitRanges:
    """Returns the units that the source had when the bookmark was made."""
    return bookmark["revisions"][-1]["units"] if bookmark["revisions"] else bookmark["units"]


def may_span_blocks(units: int) -> bool:
    """Returns whether an epoch of so many units can have more than one block."""
    return units >= 2 * BLOCK_SHARDS
