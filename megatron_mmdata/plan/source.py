"""The rows of one source: an endless sequence that depends on no other source and on no weight."""

import bisect
from typing import NamedTuple, Protocol

from .. import _native
from .windows import Windows

Run = tuple[_native.Window, int, int]
"""Consecutive rows of a window: the window, the first row and how many."""


SAVE_EVERY = 32
"""Windows. Fewer are quicker to pack again than to keep."""


class CountStore(Protocol):
    def load(self, epoch: int) -> tuple[list[int], list[int]] | None: ...
    def save(self, epoch: int, counts: tuple[list[int], list[int]]) -> None: ...


class _Found(NamedTuple):
    window: _native.Window
    start: int
    end: int


class _Epoch:
    """Counts the rows of its windows in order, as far as anyone asks. A counted row is a bisection away."""

    def __init__(self, windows: Windows, number: int, store: CountStore | None) -> None:
        self._windows, self.number, self._store = windows, number, store
        self._blocks = windows.blocks(number)
        # How many windows there are before each block, and how many rows before each window.
        self._block_ends, self.ends = (store and store.load(number)) or ([0], [0])
        self._saved = len(self.ends)

    def reaches(self, row: float) -> bool:
        """Counts up to `row`. If it is false, the epoch is counted to its end."""
        while self.ends[-1] <= row:
            window, block = len(self.ends) - 1, len(self._block_ends) - 2
            if window < self._block_ends[-1]:
                rows = self._windows.rows(self.number, self._blocks[block], window - self._block_ends[block])
                self.ends.append(self.ends[-1] + rows)
            elif block + 1 < len(self._blocks):
                self._block_ends.append(window + self._windows.count(self._blocks[block + 1]))
            else:
                break
        reached = self.ends[-1] > row
        if (
            self._store
            and len(self.ends) > SAVE_EVERY
            and len(self.ends) - self._saved >= (SAVE_EVERY if reached else 1)
        ):
            self._store.save(self.number, (self._block_ends, self.ends))
            self._saved = len(self.ends)
        return reached

    def find(self, row: int, base: int) -> _Found:
        """`row` has been reached. `base` is the source's row at which this epoch starts."""
        number = bisect.bisect_right(self.ends, row - base) - 1
        block = bisect.bisect_right(self._block_ends, number) - 1
        window = self._windows.window(self.number, self._blocks[block], number - self._block_ends[block])
        return _Found(window, base + self.ends[number], base + self.ends[number + 1])


class SourcePlan:
    """Not thread-safe."""

    def __init__(self, windows: Windows, store: CountStore | None = None) -> None:
        self._windows, self._store = windows, store
        self._epochs = [_Epoch(windows, 0, store)]
        self._starts = [0]
        self._passing = self._epochs[0]
        """Where all epochs are of one length, the only later one that is kept."""
        self._latest: _Found | None = None

    def is_empty(self) -> bool:
        return not self._epochs[0].reaches(0)

    def epoch_rows(self) -> int:
        """The rows of the first epoch."""
        self._epochs[0].reaches(float("inf"))
        return self._epochs[0].ends[-1]

    def runs(self, row: int, count: int) -> list[Run]:
        found = []
        while count:
            if self._latest is None or not self._latest.start <= row < self._latest.end:
                self._latest = self._find(row)
            window, start, end = self._latest
            taken = min(count, end - row)
            found.append((window, row - start, taken))
            row, count = row + taken, count - taken
        return found

    def _find(self, row: int) -> _Found:
        if not self._epochs[0].reaches(row) and self._epochs_are_of_one_length():
            number, within = divmod(row, self.epoch_rows())
            if self._windows.rules.reshuffle and self._passing.number != number:
                self._passing = _Epoch(self._windows, number, self._store)
            self._passing.reaches(within)
            return self._passing.find(row, row - within)
        number = bisect.bisect_right(self._starts, row) - 1
        while not self._epochs[number].reaches(row - self._starts[number]):
            self._starts.append(self._starts[-1] + self._epochs[-1].ends[-1])
            self._epochs.append(_Epoch(self._windows, number := number + 1, self._store))
        return self._epochs[number].find(row, self._starts[number])

    def _epochs_are_of_one_length(self) -> bool:
        # A window's number of rows depends on its lengths, not on their order.
        one_window = len(self._epochs[0].ends) == 2 and self._windows.always_one_block
        return one_window or self._windows.rules.packing == "none" or not self._windows.rules.reshuffle
