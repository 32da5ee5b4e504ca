"""Keeps running totals of the rows in a source's windows, so that a row's window can be found by bisection.

Only packing a window shows how many rows it has. The windows are therefore counted in order, as far as anyone asks,
and the totals are stored so that a resume need not pack them all again.
"""

import bisect
import math
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple, Protocol

from ..runtime.progress import Progress
from ..runtime.threads import sleep_or_cancel
from .windows import Place, Windows

SAVE_EVERY_WINDOWS = 32
"""A job that is killed has to pack about this many windows again, at most."""
SAVE_EVERY_SECONDS = 5
MIN_WINDOWS_TO_SAVE = 4
SHOW_EVERY_SECONDS = 0.1
PROGRESS_STEPS = 1000


class Totals(NamedTuple):
    """Totals are the columns that are counted and stored. Windows and blocks are numbered on through all epochs.

    Each column but the last begins with 0, and ends with the total so far.
    """

    rows_before_window: "array[int]"
    tokens_before_window: "array[int]"
    windows_before_block: "array[int]"
    blocks_before_epoch: "array[int]"
    block_digests: "array[int]"

    @classmethod
    def empty(cls) -> "Totals":
        return cls(array("q", [0]), array("q", [0]), array("q", [0]), array("q", [0]), array("q"))

    @property
    def rows(self) -> int:
        """Returns the rows of all the windows that have been counted."""
        return self.rows_before_window[-1]

    @property
    def windows(self) -> int:
        """Returns how many windows have been counted."""
        return len(self.rows_before_window) - 1

    @property
    def blocks(self) -> int:
        """Returns how many blocks have been begun. The last may have windows that are not counted yet."""
        return len(self.windows_before_block) - 1

    @property
    def epochs(self) -> int:
        """Returns how many epochs have been counted to their end."""
        return len(self.blocks_before_epoch) - 1

    def windows_before_epoch(self, epoch: int) -> int:
        return self.windows_before_block[self.blocks_before_epoch[epoch]]


class CountStore(Protocol):
    """A CountStore keeps the columns of Totals between jobs, under the epoch from which they count."""

    def load(self, epoch: int) -> "list[array[int]] | None":
        """Returns the columns that were saved, if any."""

    def save(self, epoch: int, columns: "Sequence[array[int]]", is_outdated: bool) -> None:
        """Saves the columns. With `is_outdated`, they replace the stored ones even if those are longer."""


class WindowSpan(NamedTuple):
    """A WindowSpan says which of a source's rows and tokens lie in one window."""

    windows: Windows
    place: Place
    epoch: int
    """The epoch that these rows belong to. It is not the place's if every epoch repeats the first."""
    first_row: int
    end_row: int
    first_token: int
    end_token: int

    def shifted(self, rows: int, tokens: int) -> "WindowSpan":
        """Returns the span as it is when so many rows and tokens come before the first that was counted."""
        return self._replace(
            first_row=self.first_row + rows,
            end_row=self.end_row + rows,
            first_token=self.first_token + tokens,
            end_token=self.end_token + tokens,
        )

    def share_before(self, row: int) -> float:
        """Returns the share of the window's rows that come before a row of the source."""
        return (row - self.first_row) / (self.end_row - self.first_row)


class EpochSize(NamedTuple):
    """An EpochSize is how much one epoch of a source holds."""

    windows: int
    rows: int
    tokens: int


class Counts:
    """Counts a source's rows from the window at `start` on, where its row 0 is.

    Stored totals are adopted block by block, as each block's digest shows that its units are unchanged.
    """

    def __init__(self, windows: Windows, start: Place, store: CountStore | None) -> None:
        self.start = start
        self.windows = windows
        self._store = store
        self._totals = Totals.empty()
        columns = store.load(start.epoch) if store else None
        self._stored = Totals(*columns) if columns else None
        self._saved_windows = self._stored.windows if self._stored else 0
        self._store_is_outdated = False

    def reach(self, row: float, max_epochs: float = math.inf) -> bool:
        """Counts on until `row` is found or `max_epochs` are complete. Returns whether the row is in those epochs."""
        if self._must_count_on(row, max_epochs):
            self._count_to(row, max_epochs)
        totals = self._totals
        if row < totals.rows:
            self.save(min_new_windows=max(SAVE_EVERY_WINDOWS, totals.windows // 1024))  # a long file costs more
        else:
            self.save()
        if totals.epochs < max_epochs:
            return row < totals.rows
        return row < totals.rows_before_window[totals.windows_before_epoch(int(max_epochs))]

    def find(self, row: int) -> WindowSpan:
        """Returns the window that holds a row. The row must have been reached."""
        rows = self._totals.rows_before_window
        tokens = self._totals.tokens_before_window
        window = bisect.bisect_right(rows, row) - 1
        place = self._place_of(window)
        return WindowSpan(self.windows, place, place.epoch, *rows[window : window + 2], *tokens[window : window + 2])

    def size_of_first_epoch(self) -> EpochSize:
        """Returns the size of the first epoch, which must have been counted to its end."""
        totals = self._totals
        windows = totals.windows_before_epoch(1)
        return EpochSize(windows, totals.rows_before_window[windows], totals.tokens_before_window[windows])

    def save(self, min_new_windows: int = 1) -> None:
        """Stores the totals, if so many windows have been counted since they were last stored."""
        windows = self._totals.windows
        if self._store and windows >= MIN_WINDOWS_TO_SAVE and windows - self._saved_windows >= min_new_windows:
            self._store.save(self.start.epoch, self._totals, self._store_is_outdated)
            self._saved_windows = windows
            self._store_is_outdated = False

    def _must_count_on(self, row: float, max_epochs: float) -> bool:
        return self._totals.rows <= row and self._totals.epochs < max_epochs

    def _count_to(self, row: float, max_epochs: float) -> None:
        """Counts with a progress bar, since a resume far into a run may take minutes. An interruption loses nothing."""
        first_row = self._totals.rows
        shown_at = saved_at = time.monotonic()
        title = "planning" if row == math.inf else f"planning to row {row:,} of a source"
        with Progress(title, PROGRESS_STEPS, "") as bar:
            while self._must_count_on(row, max_epochs):
                try:
                    sleep_or_cancel()
                    self._advance()
                except CancelledError:
                    self.save()
                    raise
                if time.monotonic() - shown_at > SHOW_EVERY_SECONDS:
                    done = (self._totals.rows - first_row) / (row + 1 - first_row)
                    if max_epochs == 1:
                        done = max(done, self._counted_share_of_first_epoch())
                    bar.update(min(PROGRESS_STEPS, int(PROGRESS_STEPS * done)) - bar.n)
                    shown_at = time.monotonic()
                if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    self.save()
                    saved_at = time.monotonic()

    def _counted_share_of_first_epoch(self) -> float:
        totals = self._totals
        if totals.epochs > 0:
            return 1.0
        if totals.windows == 0:
            return 0.0
        first, end = totals.windows_before_block[-2:]
        share_of_block = (totals.windows - first) / max(1, end - first)
        return self.windows.blocks.share_of_epoch(
            self.start.epoch, self.start.block + totals.blocks - 1, share_of_block
        )

    def _advance(self) -> None:
        """Counts the block's next window, or else begins the epoch's next block, or else ends the epoch."""
        totals = self._totals
        if totals.windows < totals.windows_before_block[-1]:
            window = self.windows.pack(self._place_of(totals.windows))
            totals.tokens_before_window.append(totals.tokens_before_window[-1] + window.tokens(len(window)))
            totals.rows_before_window.append(totals.rows + len(window))
            return
        epoch = self.start.epoch + totals.epochs
        block_in_epoch = (
            totals.blocks - totals.blocks_before_epoch[-1] + (self.start.block if totals.epochs == 0 else 0)
        )
        if self.windows.blocks.has(epoch, block_in_epoch):
            self._begin_block(epoch, block_in_epoch)
        elif self._stored and self._stored.epochs > totals.epochs:
            # A whole epoch has shown all the units to be unchanged, so the later epochs need no check.
            self._totals = self._stored
            self._stored = None
        else:
            totals.blocks_before_epoch.append(totals.blocks)

    def _begin_block(self, epoch: int, block_in_epoch: int) -> None:
        """Adds a block to the totals, with the stored counts of its windows if those are for the same units."""
        totals = self._totals
        stored = self._stored
        block = totals.blocks
        first_window = totals.windows_before_block[-1]
        digest = self.windows.block_digest(epoch, block_in_epoch)
        if stored and block < stored.blocks and stored.block_digests[block] == digest:
            end_window = stored.windows_before_block[block + 1]
            totals.rows_before_window.extend(stored.rows_before_window[first_window + 1 : end_window + 1])
            totals.tokens_before_window.extend(stored.tokens_before_window[first_window + 1 : end_window + 1])
        else:
            end_window = (
                first_window + self.windows.count(epoch, block_in_epoch) - (self.start.window if block == 0 else 0)
            )
            if stored and block < stored.blocks:
                self._saved_windows = 0
                self._store_is_outdated = True
            self._stored = None
        totals.windows_before_block.append(end_window)
        totals.block_digests.append(digest)

    def _place_of(self, window: int) -> Place:
        """Returns the address of the window that has this number in the totals."""
        windows_before_block = self._totals.windows_before_block
        blocks_before_epoch = self._totals.blocks_before_epoch
        block = bisect.bisect_right(windows_before_block, window) - 1
        epoch = bisect.bisect_right(blocks_before_epoch, block) - 1
        return Place(
            self.start.epoch + epoch,
            block - blocks_before_epoch[epoch] + (self.start.block if epoch == 0 else 0),
            window - windows_before_block[block] + (self.start.window if block == 0 else 0),
        )
