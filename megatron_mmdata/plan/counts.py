"""Counts the rows of a source's windows in order, as far as anyone asks. A counted row is a bisection away."""

import bisect
import math
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Protocol

from ..runtime.progress import Progress
from ..runtime.threads import sleep_or_cancel
from .windows import Place, Windows

SAVE_EVERY = 32
"""Windows. A job that is killed packs no more than about so many again."""
SAVE_SECONDS = 5
SHOW_SECONDS = 0.1
WORTH_SAVING = 4


class CountStore(Protocol):
    def load(self, epoch: int) -> "list[array[int]] | None": ...
    def save(self, epoch: int, columns: "Sequence[array[int]]", is_outdated: bool) -> None: ...


class Counts:
    """From the start of `epoch` on. What is stored is believed block by block, as each is seen to be unchanged."""

    def __init__(self, windows: Windows, epoch: int, store: CountStore | None) -> None:
        self._windows, self.epoch, self._store = windows, epoch, store
        self._columns = [*(array("q", [0]) for _ in range(4)), array("q")]
        # The rows and the tokens before each window, the windows before each block, the blocks before each epoch.
        # And the digest of each block.
        self._rows, self._tokens, self._blocks, self._epochs, self._digests = self._columns
        self._stored, self._is_outdated = (store and store.load(epoch)) or None, False
        self._saved = len(self._stored[0]) if self._stored else 1

    def reach(self, row: float, epochs: float = math.inf) -> bool:
        """Counts until `row` is found or so many epochs are done. Returns whether it is in them."""
        if self._rows[-1] <= row and self._end_of(epochs) is None:
            self._count_to(row, epochs)
        end = self._end_of(epochs)
        # A long file is rewritten less often.
        self.save(max(SAVE_EVERY, len(self._rows) >> 10) if self._rows[-1] > row else 1)
        return row < self._rows[-1 if end is None else end]

    def find(self, row: int) -> tuple[Place, int, int, int, int]:
        """The window of a row that has been reached, its first row and its end, and the tokens before each of those."""
        window = bisect.bisect_right(self._rows, row) - 1
        return (
            self._place(window),
            self._rows[window],
            self._rows[window + 1],
            self._tokens[window],
            self._tokens[window + 1],
        )

    def first_epoch(self) -> tuple[int, int, int]:
        """Its windows, rows and tokens, once it is counted."""
        end = self._blocks[self._epochs[1]]
        return end, self._rows[end], self._tokens[end]

    def save(self, least: int = 1) -> None:
        if self._store and len(self._rows) - self._saved >= least and len(self._rows) > WORTH_SAVING:
            self._store.save(self.epoch, self._columns, self._is_outdated)
            self._saved, self._is_outdated = len(self._rows), False

    def _end_of(self, epochs: float) -> int | None:
        """The windows of so many epochs, if all are counted."""
        return self._blocks[self._epochs[int(epochs)]] if epochs < len(self._epochs) else None

    def _count_to(self, row: float, epochs: float) -> None:
        """A resume far into a run may take minutes here. What is counted by then is kept if it is interrupted."""
        first, saved = self._rows[-1], (shown := time.monotonic())
        with Progress("planning" if row == math.inf else f"planning to row {row:,} of a source", 1000, "") as bar:
            while self._rows[-1] <= row and self._end_of(epochs) is None:
                try:
                    sleep_or_cancel()
                    self._count_on()
                except CancelledError:
                    self.save()
                    raise
                done = (self._rows[-1] - first) / (row + 1 - first)
                if time.monotonic() - shown > SHOW_SECONDS:
                    done = max(done, self._share_of_first_epoch()) if epochs == 1 else done
                    bar.update(min(1000, int(1000 * done)) - bar.n)
                    shown = time.monotonic()
                if time.monotonic() - saved > SAVE_SECONDS:
                    self.save()
                    saved = time.monotonic()

    def _share_of_first_epoch(self) -> float:
        if len(self._epochs) > 1 or len(self._rows) < 2:
            return float(len(self._epochs) > 1)
        of_block = (len(self._rows) - 1 - self._blocks[-2]) / max(1, self._blocks[-1] - self._blocks[-2])
        return self._windows.blocks.share_done(self.epoch, len(self._blocks) - 2, of_block)

    def _count_on(self) -> None:
        window, block, epoch = len(self._rows) - 1, len(self._blocks) - 1, self.epoch + len(self._epochs) - 1
        if window < self._blocks[-1]:
            packed = self._windows.pack(self._place(window))
            self._tokens.append(self._tokens[-1] + packed.tokens(len(packed)))
            self._rows.append(self._rows[-1] + len(packed))
        elif self._windows.blocks.has(epoch, block - self._epochs[-1]):
            self._begin_block(epoch, block)
        elif self._stored and self._stored[4:] and len(self._stored[3]) > len(self._epochs):
            # A whole epoch has shown all the shards to be unchanged.
            for column, stored in zip(self._columns, self._stored, strict=True):
                column[:] = stored
            self._stored = None
        else:
            self._epochs.append(block)

    def _begin_block(self, epoch: int, block: int) -> None:
        digest, window = self._windows.block_digest(epoch, block - self._epochs[-1]), self._blocks[-1]
        rows, tokens, blocks, _, *digests = self._stored or [array("q")] * 4
        if (is_stored := block + 1 < len(blocks)) and all(column[block] == digest for column in digests):
            end = blocks[block + 1]
            self._rows += rows[window + 1 : end + 1]
            self._tokens += tokens[window + 1 : end + 1]
        else:
            end = window + self._windows.count(epoch, block - self._epochs[-1])
            if is_stored:
                self._saved, self._is_outdated = 1, True
            self._stored = None
        self._blocks.append(end)
        self._digests.append(digest)

    def _place(self, window: int) -> Place:
        block = bisect.bisect_right(self._blocks, window) - 1
        epoch = bisect.bisect_right(self._epochs, block) - 1
        return Place(self.epoch + epoch, block - self._epochs[epoch], window - self._blocks[block])
