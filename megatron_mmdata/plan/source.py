"""The rows of one source, as an endless sequence that depends on no other source and on no weight.

A SourcePlan has those rows at one `seq_length`. A Subset numbers them on through a run's changes of `seq_length`, and
is what the blend draws from.
"""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from ..errors import DataError
from .counts import Counts, CountStore, WindowSpan
from .windows import Handover, Windows

SHARD_SHIFT = 32

RowRange = tuple[_native.Window, int, int]
"""A RowRange is consecutive rows of one window, as the extension takes them: (window, first row, count).

It is a plain tuple because a blend makes one for each row, and a named one slows a micro-batch by several percent.
"""

RetiredSource = dict[str, Any]
"""A RetiredSource is what the rest of a stream needs to know of a source that gives no more rows, as JSON.

It has the `rows` that the source gave and their `progress`, as [epochs, tokens]. It also has the answer to each
question that the blend has asked about the source's size: `epoch_rows`, and `tokens_a_row ROWS SEQ_LENGTH`.
"""


def document_number(shard: int, document: int) -> int:
    """Returns the number by which the plan knows a shard's document among all those of its source."""
    return shard << SHARD_SHIFT | document


class Amount(NamedTuple):
    """An Amount is how much of a source some rows hold."""

    epochs: float
    tokens: int
    """Padding is not counted."""


class _OpenWindow(NamedTuple):
    """An _OpenWindow is the window that rows were last read from."""

    window: _native.Window
    span: WindowSpan
    windows_in_block: int | None
    """This paces the indexing of the next block. It is None if the whole source is indexed."""


class SourcePlan:
    """Finds the rows of one source at one `seq_length`. This is not thread-safe."""

    def __init__(self, windows: Windows, open_store: Callable[[Windows], CountStore]) -> None:
        self._windows = windows
        self._blocks = windows.blocks
        self._open_store = open_store
        self._store = open_store(windows)
        self._open_window: _OpenWindow | None = None

        # After a change of length, the rows begin with the rest of the epoch that the earlier length has begun.
        self._partial_epoch: Counts | None = None
        first_whole_epoch = 0
        if windows.handover:
            self._partial_epoch = Counts(windows, windows.handover.place.epoch, self._store)
            first_whole_epoch = windows.handover.place.epoch + 1
        self._whole_epochs = Counts(windows, first_whole_epoch, self._store)
        # If all epochs have the same number of rows, only the first and the one in use are counted.
        self._current_epoch = self._whole_epochs

    def ranges(self, row: int, count: int) -> list[RowRange]:
        """Returns where `count` consecutive rows lie, as one range for each window."""
        ranges = []
        while count:
            current = self._open_window
            if current is None or not current.span.first_row <= row < current.span.end_row:
                current = self._open_window = self._open_window_of(row)
            span = current.span
            if current.windows_in_block is not None:
                share_of_block = (span.place.window + span.share_before(row)) / current.windows_in_block
                self._blocks.supply.keep_ahead(self._blocks, span.place.block, share_of_block)
            taken = min(count, span.end_row - row)
            ranges.append((current.window, row - span.first_row, taken))
            row += taken
            count -= taken
        return ranges

    def is_empty(self) -> bool:
        """Returns whether the source has no row at all."""
        if not self._blocks.is_indexed():
            # Any shard with a document in the split settles it, with no wait for the first block's index.
            for shard, documents in enumerate(self._blocks.supply.documents):
                if documents and self._windows.has_documents(shard):
                    return False
        return not self._whole_epochs.reach(0, max_epochs=1)

    def resized(self, seq_length: int, rows: int) -> "SourcePlan":
        """Returns the plan that goes on at another length after this one's first rows.

        `rows` may be 0 only for a plan that follows no other.
        """
        handover = None
        if rows:
            span = self._find(rows - 1)
            handover = Handover(self._windows, span.place, rows - span.first_row, self._share_of_block(span, rows))
        return SourcePlan(self._windows.resized(seq_length, handover), self._open_store)

    def epoch_rows(self) -> int:
        """Returns the number of rows in the first epoch. This packs all of its windows, unless counts are stored."""
        self._whole_epochs.reach(math.inf, max_epochs=1)
        return self._whole_epochs.size_of_first_epoch().rows

    def progress(self, rows: int) -> Amount:
        """Returns how much of the source its first rows hold."""
        if rows == 0:
            return Amount(0.0, 0)
        span = self._find(rows - 1)
        epochs = self._epochs_in(span, rows)
        tokens_in_window = self._windows.pack(span.place).tokens(rows - span.first_row)
        return Amount(epochs, span.first_token + tokens_in_window)

    def exceeds(self, rows: int, epochs: float) -> bool:
        """Returns whether the first rows, of which there is at least one, go on past so many epochs."""
        span = self._find(rows - 1)
        if span.epoch >= epochs:
            return True
        return span.epoch == int(epochs) and self._epochs_in(span, rows) > epochs

    def tokens_per_row(self, rows: int) -> Fraction:
        """Returns the mean tokens in a row, over the windows that the first rows lie in, or else over the first."""
        span = self._find(max(0, rows - 1))
        return Fraction(span.end_token, span.end_row)

    def shards_in(self, rows: int) -> list[int]:
        """Returns the shards of the blocks that the first rows lie in."""
        if rows == 0:
            return []
        span = self._find(rows - 1)
        if span.epoch > 0:
            return list(range(self._blocks.shard_count))
        return self._blocks.shards_through(span.place.block)

    def first_among(self, documents: Collection[int], row: int, end: int) -> int | None:
        """Returns the first of these `document_number`s that is in the rows from `row` to `end`, if any is."""
        if not documents:
            return None
        wanted = np.array(sorted(documents), np.uint64)
        shards = {document >> SHARD_SHIFT for document in documents}
        last_epoch = math.inf
        while row < end:
            span = self._find(row)
            if span.epoch > last_epoch:
                break
            last_epoch = min(last_epoch, span.epoch + 1)  # a document that one whole epoch lacks is in no other
            if not shards.isdisjoint(self._blocks.get(span.place.epoch, span.place.block)):
                window = self._windows.pack(span.place)
                hits = window.find(wanted, row - span.first_row, min(end, span.end_row) - row)
                if hits:
                    _, _, document = hits[0]
                    return document
            row = span.end_row
        return None

    def start_indexing(self) -> None:
        """Has the first block indexed in the background."""
        self._blocks.supply.keep_ahead(self._blocks, -1, 0.0)

    def stop_indexing(self) -> None:
        """Stops indexing in the background, until more rows are read."""
        self._blocks.supply.close()

    def save(self) -> None:
        """Stores the counts of rows for the next job."""
        if self._partial_epoch:
            self._partial_epoch.save()
        self._whole_epochs.save()
        self._current_epoch.save()

    def _open_window_of(self, row: int) -> _OpenWindow:
        span = self._find(row)
        window = self._windows.pack(span.place)
        if self._blocks.is_indexed():
            return _OpenWindow(window, span, None)
        return _OpenWindow(window, span, self._windows.count(span.place.epoch, span.place.block))

    def _find(self, row: int) -> WindowSpan:
        """Returns the window that holds a row."""
        if self._partial_epoch is None:
            return self._find_in_whole_epochs(row)
        if self._partial_epoch.reach(row, max_epochs=1):
            return self._partial_epoch.find(row)
        partial = self._partial_epoch.size_of_first_epoch()
        return self._find_in_whole_epochs(row - partial.rows).shifted(partial.rows, partial.tokens)

    def _find_in_whole_epochs(self, row: int) -> WindowSpan:
        """Returns the window that holds a row, which is numbered from the start of the first whole epoch."""
        counts = self._whole_epochs
        if counts.reach(row, max_epochs=1) or not self._epochs_have_equal_rows():
            counts.reach(row)
            return counts.find(row)

        # A division finds the epoch, so the epochs in between are never packed.
        size = counts.size_of_first_epoch()
        skipped_epochs, row_in_epoch = divmod(row, size.rows)
        epoch = counts.first_epoch + skipped_epochs
        if self._windows.rules.reshuffles:
            if self._current_epoch.first_epoch != epoch:
                self._current_epoch = Counts(self._windows, epoch, self._store)
            counts = self._current_epoch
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

    def _epochs_in(self, span: WindowSpan, rows: int) -> float:
        """Returns the epochs in the first rows, the last of which lies in `span`."""
        share_of_block = self._share_of_block(span, rows)
        return span.epoch + self._blocks.share_of_epoch(span.place.epoch, span.place.block, share_of_block)

    def _share_of_block(self, span: WindowSpan, rows: int) -> float:
        """Returns how much of its block has been read after the first rows, the last of which lies in `span`."""
        epoch, block, window = span.place
        share = (window + span.share_before(rows)) / self._windows.count(epoch, block)
        handover = self._windows.handover
        if handover and handover.is_in(epoch, block):
            return handover.share_of_block + (1 - handover.share_of_block) * share
        return share


class Subset(ABC):
    """A Subset is what is shuffled and packed on its own: a source or, with buckets, one bucket of a source.

    Its rows are numbered on through any changes of `seq_length`. This is not thread-safe.
    """

    def __init__(self, source: str, bucket: int | None, max_epochs: float | None) -> None:
        self.source = source
        self.bucket = bucket
        self.max_epochs = max_epochs

    @property
    @abstractmethod
    def plan(self) -> SourcePlan:
        """Returns the subset's plan at the recipe's first `seq_length`."""

    @abstractmethod
    def resize(self, row: int, seq_length: int) -> None:
        """Gives the rows from this one on another length. None of them may have been asked for yet."""

    @abstractmethod
    def ranges(self, row: int, count: int) -> list[RowRange]:
        """Returns where `count` consecutive rows lie. They must all have one `seq_length`."""

    @abstractmethod
    def ranges_of_any_length(self, first: int, end: int) -> list[RowRange]:
        """Returns where the rows from `first` to `end` lie, among which `seq_length` may change."""

    @abstractmethod
    def epoch_rows(self) -> int:
        """Returns the number of rows in the first epoch, at the first `seq_length`."""

    @abstractmethod
    def tokens_per_row(self, rows: int) -> Fraction:
        """Returns the mean tokens in a row at the latest length, as far as the first rows' windows show it."""

    @abstractmethod
    def exceeds(self, rows: int, epochs: float) -> bool:
        """Returns whether the first rows go on past so many epochs."""

    @abstractmethod
    def progress(self, rows: int) -> Amount:
        """Returns how much of the subset its first rows hold."""

    @abstractmethod
    def shards_in(self, rows: int) -> list[int]:
        """Returns the shards of the blocks that the first rows lie in."""

    @abstractmethod
    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        """Returns the first of these `document_number`s that is in the rows from `first` to `end`, if any is."""

    @abstractmethod
    def retirement_record(self, rows: int) -> RetiredSource | None:
        """Returns what can stand in for the source once it has given so many rows and will give no more."""

    @abstractmethod
    def start_indexing(self) -> None:
        """Has the first block indexed in the background."""

    @abstractmethod
    def stop_indexing(self) -> None:
        """Stops indexing in the background, until more rows are read."""

    @abstractmethod
    def save(self) -> None:
        """Stores the counts of rows for the next job."""


class _Stretch(NamedTuple):
    """A _Stretch is some rows of a subset that have one `seq_length`, in the numbering of that length's plan."""

    plan: SourcePlan
    first: int
    end: int


class OpenSubset(Subset):
    """An OpenSubset is a Subset whose files are there. It has a SourcePlan for each stretch of one `seq_length`."""

    def __init__(self, source: str, plan: SourcePlan, bucket: int | None, max_epochs: float | None) -> None:
        super().__init__(source, bucket, max_epochs)
        self._first_plan = plan
        self._stretch_starts = [0]
        self._stretch_lengths = [0]
        """The first stretch has a length of 0 for as long as it is read with the first plan."""
        self._stretch_plans = {0: plan}
        """A stretch gets its plan when it is first read."""
        self._answers: RetiredSource = {}
        """What the blend has asked about the size, for the retirement record."""

    @property
    def plan(self) -> SourcePlan:
        return self._first_plan

    def resize(self, row: int, seq_length: int) -> None:
        if self._stretch_starts[-1] < row:
            self._stretch_starts.append(row)
            self._stretch_lengths.append(seq_length)
        elif self._stretch_lengths[-1] != seq_length:  # the last stretch has given no row
            self._stretch_lengths[-1] = seq_length
            self._stretch_plans.pop(len(self._stretch_starts) - 1, None)

    def ranges(self, row: int, count: int) -> list[RowRange]:
        stretch = bisect.bisect_right(self._stretch_starts, row) - 1
        return self._plan_of(stretch).ranges(row - self._stretch_starts[stretch], count)

    def ranges_of_any_length(self, first: int, end: int) -> list[RowRange]:
        ranges = []
        for stretch in self._stretches(first, end):
            ranges += stretch.plan.ranges(stretch.first, stretch.end - stretch.first)
        return ranges

    def epoch_rows(self) -> int:
        rows = self._first_plan.epoch_rows()
        self._answers["epoch_rows"] = rows
        return rows

    def tokens_per_row(self, rows: int) -> Fraction:
        last = len(self._stretch_starts) - 1
        tokens = self._plan_of(last).tokens_per_row(rows - self._stretch_starts[last])
        self._answers[_tokens_per_row_key(rows, self._stretch_lengths[last])] = str(tokens)
        return tokens

    def exceeds(self, rows: int, epochs: float) -> bool:
        if rows == 0:
            return False
        plan, start = self._plan_and_start(rows - 1)
        return plan.exceeds(rows - start, epochs)

    def progress(self, rows: int) -> Amount:
        epochs = 0.0
        tokens = 0
        for stretch in self._stretches(0, rows):
            amount = stretch.plan.progress(stretch.end)
            epochs = amount.epochs  # a plan counts epochs from the source's start, but tokens from its own
            tokens += amount.tokens
        return Amount(epochs, tokens)

    def shards_in(self, rows: int) -> list[int]:
        plan, start = self._plan_and_start(max(0, rows - 1))
        return plan.shards_in(rows - start)

    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        for stretch in self._stretches(first, end):
            document = stretch.plan.first_among(documents, stretch.first, stretch.end)
            if document is not None:
                return document
        return None

    def retirement_record(self, rows: int) -> RetiredSource | None:
        if self.bucket is not None:  # a GoneSubset stands for a whole source, and cannot answer for each bucket
            return None
        return {**self._answers, "rows": rows, "progress": list(self.progress(rows))}

    def start_indexing(self) -> None:
        self._first_plan.start_indexing()

    def stop_indexing(self) -> None:
        self._first_plan.stop_indexing()

    def save(self) -> None:
        for plan in {self._first_plan, *self._stretch_plans.values()}:
            plan.save()

    def _plan_and_start(self, row: int) -> tuple[SourcePlan, int]:
        """Returns the plan that has a row, and the subset's row at which that plan begins."""
        stretch = bisect.bisect_right(self._stretch_starts, row) - 1
        return self._plan_of(stretch), self._stretch_starts[stretch]

    def _plan_of(self, stretch: int) -> SourcePlan:
        if stretch not in self._stretch_plans:
            seq_length = self._stretch_lengths[stretch]
            if stretch == 0:
                self._stretch_plans[stretch] = self._first_plan.resized(seq_length, 0)
            else:
                earlier_rows = self._stretch_starts[stretch] - self._stretch_starts[stretch - 1]
                self._stretch_plans[stretch] = self._plan_of(stretch - 1).resized(seq_length, earlier_rows)
        return self._stretch_plans[stretch]

    def _stretches(self, first: int, end: int) -> Iterator[_Stretch]:
        """Yields the rows from `first` to `end`, cut wherever the length changes."""
        for stretch, (start, stop) in enumerate(itertools.pairwise([*self._stretch_starts, end])):
            own_first = max(first, start) - start
            own_end = min(end, stop) - start
            if own_first < own_end:
                yield _Stretch(self._plan_of(stretch), own_first, own_end)


class GoneSubset(Subset):
    """A GoneSubset stands in for a retired source whose files have been removed.

    Where the other sources stand depends on how many rows this one gave. Plain weights tell that. If the blend went by
    the source's size, the answers come from the retirement record in a saved state.
    """

    def __init__(self, source: str, max_epochs: float | None, cause: str) -> None:
        """`cause` is the sentence that says which files were not found."""
        super().__init__(source, None, max_epochs)
        self.cause = cause
        self._record: RetiredSource = {}
        self._seq_length = 0

    def recall(self, record: RetiredSource) -> None:
        """Takes the source's retirement record from a saved state."""
        self._record = dict(record)

    @property
    def plan(self) -> SourcePlan:
        raise DataError(f"{self.cause} Its files are needed up to the row at which it is retired.")

    def resize(self, row: int, seq_length: int) -> None:
        self._seq_length = seq_length

    def ranges(self, row: int, count: int) -> list[RowRange]:
        return self.plan.ranges(row, count)

    def ranges_of_any_length(self, first: int, end: int) -> list[RowRange]:
        return self.plan.ranges(first, end - first)

    def epoch_rows(self) -> int:
        return int(self._recalled("epoch_rows"))

    def tokens_per_row(self, rows: int) -> Fraction:
        return Fraction(self._recalled(_tokens_per_row_key(rows, self._seq_length)))

    def exceeds(self, rows: int, epochs: float) -> bool:
        return rows > 0 and rows > int(self._recalled("rows"))

    def progress(self, rows: int) -> Amount:
        if rows == self._record.get("rows"):
            return Amount(*self._record["progress"])
        return Amount(0.0, 0)

    def shards_in(self, rows: int) -> list[int]:
        return []

    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        return None

    def retirement_record(self, rows: int) -> RetiredSource | None:
        return self._record or None

    def start_indexing(self) -> None:
        pass

    def stop_indexing(self) -> None:
        pass

    def save(self) -> None:
        pass

    def _recalled(self, key: str) -> int | str:
        if key not in self._record:
            raise DataError(
                f"{self.cause} The blend has depended on its size, so its files may go only once a state has been "
                "saved after its last row. Resume from such a state, or restore them."
            )
        answer: int | str = self._record[key]
        return answer


def _tokens_per_row_key(rows: int, seq_length: int) -> str:
    """Returns the key under which a retirement record stores an answer of `tokens_per_row`."""
    return f"tokens_a_row {rows} {seq_length}"
