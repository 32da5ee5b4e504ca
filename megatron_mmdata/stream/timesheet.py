"""Keeps count of where the time of reading micro-batches goes, by activity and by source."""

import contextlib
import enum
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MIN_SECONDS = 1e-3
"""Work that takes less than this cannot keep a step waiting, so no time is spent on entering it."""


class Activity(enum.Enum):
    """An Activity is a stage of loading. Its value says in a message what the time went to."""

    PLAN = "waiting for the index and the order"
    TOKENS = "reading the tokens"
    TRANSFORM = "running the `transform` or `reverse_complement`"
    KEEP = "reading the `keep` fields"
    FETCH = "reading the media files"
    IMAGE = "decoding and resizing the pictures"
    VIDEO = "decoding and resizing the video"
    AUDIO = "decoding the sound"
    EXPAND = "building the tensors on the CPU"


class Entry(NamedTuple):
    activity: Activity
    source: str | None
    """This is None for work that cannot be divided among the sources."""


class Timesheet:
    """A Timesheet adds up the wall-clock seconds of all the threads of a process. Any thread may use it."""

    def __init__(self) -> None:
        self.min_seconds = MIN_SECONDS
        self._seconds: defaultdict[Entry, float] = defaultdict(float)

    def add(self, activity: Activity, source: str | None, seconds: float) -> None:
        self._seconds[Entry(activity, source)] += seconds  # A race loses one term, which a diagnosis can bear.

    def divide(self, seconds: float, weights: Iterable[tuple[Entry, float]]) -> None:
        """Enters work that was done for several entries at once, in proportion to their weights."""
        if seconds < self.min_seconds:
            return
        weights = list(weights)
        total = sum(weight for _, weight in weights)
        for entry, weight in weights:
            if weight:
                self.add(*entry, seconds * weight / total)

    @contextlib.contextmanager
    def timing(self, activity: Activity, sources: Sequence[str | None]) -> Iterator[None]:
        """Enters the time of a block, in equal parts for the sources. A source may be given several times."""
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        for source in sources:
            self.add(activity, source, seconds / len(sources))

    @contextlib.contextmanager
    def entering_all(self) -> Iterator[dict[Entry, float]]:
        """Enters even the shortest work during a block. The dict that it yields is filled at the end."""
        entries: dict[Entry, float] = {}
        self.take()
        self.min_seconds = 0.0
        try:
            yield entries
        finally:
            self.min_seconds = MIN_SECONDS
        entries.update(self.take())

    def take(self) -> dict[Entry, float]:
        """Returns the seconds since the last call."""
        taken, self._seconds = self._seconds, defaultdict(float)
        return taken.copy()
