"""Finds the rows of one source under one set of rules, as an endless sequence that depends on no other source."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .. import _native
from ..errors import DataError
from .blocks import Blocks
from .counts import Counts, CountStore, WindowSpan
from .position import Standing, UnitRanges
from .recent import RecentValues
from .supply import Outlook
from .windows import Place, Windows

SHARD_SHIFT = 32
REPORT_SECONDS = 0.02
"""The supply hears this often where a source is being read, and at each new window."""

RowRange = tuple[_native.Window, int, int]
"""A RowRange is consecutive rows of one window, as the extension takes them: (window, first row, count).

It is a plain tuple because a blend makes one for each row, and a named one slows a micro-batch by several percent.
"""


def document_number(shard: int, document: int) -> int:
    """Returns the number by which the plan knows a unit's document among all those of its source."""
    return shard << SHARD_SHIFT | document


class Amount(NamedTuple):
    """An Amount is how much of a source some rows hold."""

    epochs: float
    tokens: int
    """Padding is not counted."""


class Terms(NamedTuple):
    """Terms are what a phase can change about a source's rows."""

    seq_length: int
    units: UnitRanges


class _OpenWindow(NamedTuple):
    """An _OpenWindow is the window that rows were last read from."""

    window: _native.Window
    span: WindowSpan
    windows_in_block: int


class _PartialEpoch(NamedTuple):
    """A _PartialEpoch is the rest of an epoch that has been begun, with which a SourcePlan starts."""

    counts: Counts
    epoch: int
    share_before_plan: float
    """The share of its first block that was read under earlier rules."""
    first_row: int = 0
    first_token: int = 0
    """The counts begin with this row and token of the plan."""


class SourcePlan:
    """Finds the rows of one source under one set of rules and Terms. This is not thread-safe.

    A new plan starts with the first epoch. `following` and `resumed` give plans that start where a Standing says.
    """

    def __init__(
        self,
        windows: Windows,
        open_store: Callable[[Windows], CountStore],
        partial: _PartialEpoch | None = None,
        resumed_at: tuple[Standing, Blocks] | None = None,
    ) -> None:
        self._windows = windows
        self._blocks = windows.blocks
        self._open_store = open_store
        self._partial = partial
        self._resumed_at = resumed_at
        """The rows that end here are described without opening their block, some of whose units may be gone."""
        self._first_whole_epoch = partial.epoch + 1 if partial else 0
        self._epochs_in_use = RecentValues[int, Counts](2)
        """If all epochs have the same number of rows, only the first and those in use are counted.

        Around the end of an epoch, rows are read from the next while the losses of this one are still being counted.
        """
        self._open_window: _OpenWindow | None = None
        self._next_report = 0.0
        self.next_units: UnitRanges | None = None
        """A phase will give the source these units, so those that are new are made ready too."""

    @property
    def terms(self) -> Terms:
        return Terms(self._windows.rules.seq_length, self._blocks.units)

    def starting_with(self, terms: Terms) -> "SourcePlan":
        """Returns the plan of the same source that starts with the first epoch, on other terms."""
        return SourcePlan(self._windows_on(terms), self._open_store)

    def following(self, standing: Standing, terms: Terms) -> "SourcePlan":
        """Returns the plan whose row 0 comes after the rows of another. It packs what is left of their block anew."""
        whole = self._windows_on(terms)
        blocks, share_read = whole.blocks.going_on_from(standing["bookmark"], standing["share_of_block"])
        begun = Windows(blocks, whole.opener, whole.rules, standing["taken"])
        start = Place(standing["bookmark"]["epoch"], standing["bookmark"]["block"], 0)
        partial = _PartialEpoch(Counts(begun, start, self._open_store(begun)), standing["epoch"], share_read)
        return SourcePlan(whole, self._open_store, partial)

    def resumed(self, standing: Standing, terms: Terms) -> "SourcePlan":
        """Returns the plan that a Standing came from. It has only the rows from that Standing's window on."""
        whole = self._windows_on(terms)
        bookmark = standing["bookmark"]
        begun = Windows(whole.blocks.with_bookmark(bookmark), whole.opener, whole.rules, standing["taken"][:-1])
        partial = _PartialEpoch(
            Counts(begun, Place(bookmark["epoch"], bookmark["block"], standing["window"]), store=None),
            standing["epoch"],
            standing["share_before_plan"],
            standing["rows_before_window"],
            standing["tokens_before_window"],
        )
        return SourcePlan(whole, self._open_store, partial, (standing, begun.blocks))

    def has_rules_of(self, standing: Standing) -> bool:
        """Returns whether a Standing came from a plan with the rules of this one."""
        return standing["taken"][-1]["rules"] == self._windows.rules.stored()

    def ranges(self, row: int, count: int) -> list[RowRange]:
        """Returns where `count` consecutive rows lie, as one range for each window."""
        ranges = []
        while count > 0:
            current = self._open_window
            if current is None or not current.span.first_row <= row < current.span.end_row:
                current = self._open_window = self._open_window_of(row)
                self._report(current, row)
            elif time.monotonic() > self._next_report:
                self._report(current, row)
            span = current.span
            taken = min(count, span.end_row - row)
            ranges.append((current.window, row - span.first_row, taken))
            row += taken
            count -= taken
        return ranges

    def is_empty(self) -> bool:
        """Returns whether the source has no row at all."""
        gate = self._blocks.gate
        if not self._blocks.is_indexed():
            # Any unit with a document in the split settles it, with no wait for the first block's index.
            for first, end in self._blocks.units:
                for unit in range(first, end):
                    if gate.documents[unit] and gate.is_ready([unit]) and self._windows.has_documents(unit):
                        return False
        return not self._whole_epochs.reach(0, max_epochs=1)

    def epoch_rows(self) -> int:
        """Returns the number of rows in the first epoch. This packs all of its windows, unless counts are stored."""
        self._whole_epochs.reach(math.inf, max_epochs=1)
        return self._whole_epochs.size_of_first_epoch().rows

    def end_of_window(self, row: int) -> int:
        """Returns the first row after the window that holds this one."""
        return self._find(row).end_row

    def standing(self, rows: int) -> Standing:
        """Returns where the first rows stop. There must be at least one."""
        if self._resumed_at and rows == self._resumed_at[0]["rows"]:
            return self._resumed_at[0]
        span = self._find(rows - 1)
        epoch, block, window = span.place
        return Standing(
            rows=rows,
            tokens=self._tokens_in(span, rows),
            epoch=span.epoch,
            bookmark=span.windows.blocks.mark(epoch, block),
            window=window,
            rows_before_window=span.first_row,
            tokens_before_window=span.first_token,
            share_of_block=self._share_of_block(span, rows),
            share_before_plan=self._share_before_plan(span),
            taken=span.windows.taken_through(span.place, rows - span.first_row),
        )

    def progress(self, rows: int) -> Amount:
        """Returns how much of the source its first rows hold. Tokens count from the plan's start, but epochs do not."""
        if rows == 0:
            return Amount(0.0, 0)
        if self._resumed_at and rows == self._resumed_at[0]["rows"]:
            standing, blocks = self._resumed_at
            bookmark = standing["bookmark"]
            share = blocks.share_of_epoch(bookmark["epoch"], bookmark["block"], standing["share_of_block"])
            return Amount(standing["epoch"] + share, standing["tokens"])
        span = self._find(rows - 1)
        return Amount(self._epochs_in(span, rows), self._tokens_in(span, rows))

    def exceeds(self, rows: int, epochs: float) -> bool:
        """Returns whether the first rows, of which there is at least one, go on past so many epochs."""
        if self._resumed_at and rows == self._resumed_at[0]["rows"]:
            epoch = self._resumed_at[0]["epoch"]
            return epoch >= epochs or (epoch == int(epochs) and self.progress(rows).epochs > epochs)
        span = self._find(rows - 1)
        if span.epoch >= epochs:
            return True
        return span.epoch == int(epochs) and self._epochs_in(span, rows, exact=True) > epochs

    def tokens_per_row(self, rows: int) -> Fraction:
        """Returns the mean tokens in a row, over the windows that the first rows lie in, or else over the first."""
        span = self._find(max(0, rows - 1))
        return Fraction(span.end_token, span.end_row)

    def units_in(self, rows: int) -> list[int]:
        """Returns the units of the blocks that the first rows lie in, and of all the blocks before those."""
        if rows == 0:
            return []
        if self._resumed_at and rows == self._resumed_at[0]["rows"]:
            standing, blocks = self._resumed_at
            return blocks.reached(standing["epoch"], standing["bookmark"])
        span = self._find(rows - 1)
        blocks = span.windows.blocks
        return blocks.reached(span.epoch, blocks.mark(span.place.epoch, span.place.block))

    def first_among(self, documents: Collection[int], row: int, end: int) -> int | None:
        """Returns the first of these `document_number`s that is in the rows from `row` to `end`, if any is."""
        if not documents:
            return None
        wanted = np.array(sorted(documents), np.uint64)
        units = {document >> SHARD_SHIFT for document in documents}
        last_epoch = math.inf
        while row < end:
            span = self._find(row)
            if span.epoch > last_epoch:
                break
            last_epoch = min(last_epoch, span.epoch + 1)  # a document that one whole epoch lacks is in no other
            if not units.isdisjoint(span.windows.blocks.get(span.place.epoch, span.place.block)):
                window = span.windows.pack(span.place)
                hits = window.find(wanted, row - span.first_row, min(end, span.end_row) - row)
                if hits:
                    _, _, document = hits[0]
                    return document
            row = span.end_row
        return None

    def start_indexing(self) -> None:
        """Has the plan's first block made ready in the background."""
        counts = self._partial.counts if self._partial else self._whole_epochs
        epoch, block, _ = counts.start
        coming = functools.partial(self._coming, counts.windows.blocks, epoch, block - 1)
        self._blocks.gate.prepare(Outlook(epoch, -1, 0.0, coming))

    def stop_indexing(self) -> None:
        """Stops the work in the background, until more rows are read."""
        self._blocks.gate.close()

    def save(self) -> None:
        """Stores the counts of rows for the next job."""
        partial = self._partial.counts if self._partial else None
        for counts in (partial, vars(self).get("_whole_epochs"), *self._epochs_in_use.values()):
            if counts:
                counts.save()

    @functools.cached_property
    def _store(self) -> CountStore:
        return self._open_store(self._windows)

    @functools.cached_property
    def _whole_epochs(self) -> Counts:
        first_epoch = self._first_whole_epoch if self._windows.rules.reshuffles else 0
        return Counts(self._windows, Place(first_epoch, 0, 0), self._store)

    def _windows_on(self, terms: Terms) -> Windows:
        blocks = Blocks(self._blocks.gate, self._blocks.shuffle, self._blocks.key, terms.units)
        return Windows(blocks, self._windows.opener, replace(self._windows.rules, seq_length=terms.seq_length))

    def _open_window_of(self, row: int) -> _OpenWindow:
        span = self._find(row)
        window = span.windows.pack(span.place)
        return _OpenWindow(window, span, span.windows.count(span.place.epoch, span.place.block))

    def _report(self, current: _OpenWindow, row: int) -> None:
        """Tells the supply that a row of the open window is being read."""
        self._next_report = time.monotonic() + REPORT_SECONDS
        span = current.span
        epoch, block, window = span.place
        share = (window + span.share_before(row)) / current.windows_in_block
        coming = functools.partial(self._coming, span.windows.blocks, epoch, block)
        self._blocks.gate.prepare(Outlook(epoch, block, share, coming))

    def _coming(self, blocks: Blocks, epoch: int, block: int, count: int) -> list[int]:
        """Returns the units of so many blocks after one, and those that the next phase would add to it."""
        next_epoch = epoch + 1 if self._windows.rules.reshuffles else 0
        following = itertools.chain(blocks.expected(epoch, block + 1), self._blocks.expected(next_epoch, 0))
        units = [unit for coming in itertools.islice(following, count) for unit in coming]
        if self.next_units is not None and blocks.is_settled(epoch, block):
            units += blocks.first_to_join(self.next_units, epoch, block)
        return list(dict.fromkeys(units))

    def _find(self, row: int) -> WindowSpan:
        """Returns the window that holds a row."""
        partial = self._partial
        if partial is None:
            return self._find_in_whole_epochs(row)
        row -= partial.first_row
        if partial.counts.reach(row, max_epochs=1):
            span = partial.counts.find(row)._replace(epoch=partial.epoch)
        else:
            size = partial.counts.size_of_first_epoch()
            span = self._find_in_whole_epochs(row - size.rows).shifted(size.rows, size.tokens)
        return span.shifted(partial.first_row, partial.first_token)

    def _find_in_whole_epochs(self, row: int) -> WindowSpan:
        """Returns the window that holds a row, which is numbered from the start of the first whole epoch."""
        counts = self._whole_epochs
        if counts.reach(row, max_epochs=1):
            return counts.find(row)._replace(epoch=self._first_whole_epoch)
        size = counts.size_of_first_epoch()
        if size.rows == 0:
            raise DataError(
                f"Source {self._windows.opener.source!r} has no document left, now that shards of it are excluded. "
                "Give it the weight 0 in that phase."
            )
        if not self._epochs_have_equal_rows():
            counts.reach(row)
            return counts.find(row)

        # A division finds the epoch, so the epochs in between are never packed.
        skipped_epochs, row_in_epoch = divmod(row, size.rows)
        epoch = self._first_whole_epoch + skipped_epochs
        if self._windows.rules.reshuffles:
            counts = self._epochs_in_use.get(epoch, lambda: Counts(self._windows, Place(epoch, 0, 0), self._store))
        counts.reach(row_in_epoch)
        span = counts.find(row_in_epoch)._replace(epoch=epoch)
        return span.shifted(skipped_epochs * size.rows, skipped_epochs * size.tokens)

    def _epochs_have_equal_rows(self) -> bool:
        """Returns whether every epoch is sure to have as many rows as the first, which must have been counted."""
        rules = self._windows.rules
        if not rules.reshuffles:
            return True
        if rules.lengths_vary:
            return False
        if rules.packing == "none":
            return True
        # A window's number of rows depends on its lengths and not on their order, unless `concat` ends rows early.
        if rules.packing == "concat" and rules.max_documents:
            return False
        return self._whole_epochs.size_of_first_epoch().windows == 1 and self._blocks.is_always_one_block()

    def _tokens_in(self, span: WindowSpan, rows: int) -> int:
        """Returns the tokens in the first rows, the last of which lies in `span`."""
        return span.first_token + span.windows.pack(span.place).tokens(rows - span.first_row)

    def _epochs_in(self, span: WindowSpan, rows: int, exact: bool = False) -> float:
        """Returns the epochs in the first rows, the last of which lies in `span`."""
        epoch, block, _ = span.place
        share_of_block = self._share_of_block(span, rows)
        return span.epoch + span.windows.blocks.share_of_epoch(epoch, block, share_of_block, exact=exact)

    def _share_of_block(self, span: WindowSpan, rows: int) -> float:
        """Returns how much of its block has been read after the first rows, the last of which lies in `span`."""
        epoch, block, window = span.place
        share = (window + span.share_before(rows)) / span.windows.count(epoch, block)
        before = self._share_before_plan(span)
        return before + (1 - before) * share

    def _share_before_plan(self, span: WindowSpan) -> float:
        if self._partial and span.windows.has_earlier_rules(span.place.epoch, span.place.block):
            return self._partial.share_before_plan
        return 0.0
