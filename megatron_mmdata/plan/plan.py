"""Joins the blend and the sources' own rows, to say which documents are in each row of a stream."""

import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError
from .blend import OnePassOrder, PhasedOrder, RowOrder, Schedule, round_up
from .source import RetiredSource, RowRange, Subset

NO_MEDIA_BUCKET = -1
"""In a source with buckets, this bucket has the documents without media. Its rows go with those of any bucket."""


class Located(NamedTuple):
    """A Located is some consecutive rows of the stream that lie in one window."""

    source: str
    row: int
    """The number of the first of them in the stream."""
    range: RowRange


class Surveyed(NamedTuple):
    """A Surveyed is some consecutive rows of one window, which may lie apart in the stream."""

    places: NDArray[np.intp]
    """The position of each among the rows that were surveyed."""
    bucket: int | None
    range: RowRange


Survey = list[Surveyed]


class SourceProgress(TypedDict):
    """A SourceProgress is what one source has given to the first rows of a stream. Padding is not among its tokens."""

    rows: int
    tokens: int
    epochs: float


class Plan:
    """A Plan maps each row of a stream to a row of one of its subsets' windows. Any thread may use it.

    Without a `schedule`, the stream is one epoch of each subset and has a `length`. With one, it is endless.
    """

    def __init__(self, subsets: Sequence[Subset], schedule: Schedule | None, bucket_run: int) -> None:
        self.subsets = subsets
        self._bucket_run = bucket_run
        self._lock = threading.Lock()
        self._order: RowOrder = PhasedOrder(subsets, schedule) if schedule else OnePassOrder(subsets, bucket_run)
        self.length = self._order.length
        self._has_several_buckets = len(_media_buckets(subsets)) > 1

    @property
    def latest_change(self) -> int:
        """Returns the row at which the blend last changes, as far as that has been worked out."""
        return self._order.latest_change()

    @property
    def has_buckets(self) -> bool:
        """Returns whether the rows come in runs, each of which has one bucket."""
        return self._bucket_run > 1

    def locate(self, rows: Sequence[int]) -> list[Located]:
        """Returns where the rows of a micro-batch lie, in their order. Fillers are left out."""
        located = []
        subsets_read = []
        with self._lock:
            for run in self._consecutive_runs(rows):
                next_row = run.start
                for number, own_row, count in self._order.ranges(run.start, len(run)):
                    subset = self.subsets[number]
                    subsets_read.append(subset)
                    row = next_row
                    next_row += count
                    if self.length is not None:
                        count = max(0, min(count, subset.epoch_rows() - own_row))
                    for found in subset.ranges(own_row, count):
                        located.append(Located(subset.source, row, found))
                        _, _, taken = found
                        row += taken
        if self._has_several_buckets and len(_media_buckets(subsets_read)) > 1:
            raise RecipeError(f"The rows {list(rows)} lie in several buckets. Keep to runs of `image.bucket_run`.")
        return located

    def survey(self, rows: range) -> Survey:
        """Returns where many rows lie, subset by subset, with no Python for each row. None may be past the end.

        The windows are not packed again for as long as the answer is kept.
        """
        survey = []
        with self._lock:
            subset_of_row = self._order.sources(rows.start, len(rows))
            if len(self.subsets) < 2**15:
                subset_of_row = subset_of_row.astype(np.int16)  # NumPy sorts these in linear time
            places = np.argsort(subset_of_row, kind="stable")
            firsts = self._order.counts(rows.start)
            ends = self._order.counts(rows.stop)
            subset_offset = 0
            for subset, first, end in zip(self.subsets, firsts, ends, strict=True):
                offset = subset_offset
                subset_offset += end - first
                real_end = self._without_fillers(subset, end)
                if first >= real_end:
                    continue
                for found in subset.ranges_of_any_length(first, real_end):
                    _, _, taken = found
                    survey.append(Surveyed(places[offset : offset + taken], subset.bucket, found))
                    offset += taken
        return survey

    def check_micro_batches(self, first: int, size: int) -> None:
        """Raises if micro-batches of this size, from row `first` on, would not each lie within one run of a bucket."""
        if self.has_buckets and (self._bucket_run % size or first % size):
            raise RecipeError(
                f"Micro-batches of {size} rows from row {first} would mix buckets. The micro-batch size must "
                f"divide both `image.bucket_run` ({self._bucket_run}) and `consumed`."
            )

    def progress(self, rows: int) -> dict[str, SourceProgress]:
        """Returns what each source gives to the first rows of the stream."""
        progress = {subset.source: SourceProgress(rows=0, tokens=0, epochs=0.0) for subset in self.subsets}
        with self._lock:
            for subset, count in zip(self.subsets, self._order.counts(rows), strict=True):
                real_rows = self._without_fillers(subset, count)
                epochs, tokens = subset.progress(real_rows)
                if subset.bucket is not None:
                    source_rows = sum(other.epoch_rows() for other in self.subsets if other.source == subset.source)
                    epochs *= subset.epoch_rows() / source_rows
                total = progress[subset.source]
                total["rows"] += real_rows
                total["tokens"] += tokens
                total["epochs"] += epochs
        return progress

    def first_among(self, documents: Mapping[str, Collection[int]], first: int, end: int) -> tuple[str, int] | None:
        """Returns the source and number of one of these documents that is in the rows from `first` to `end`."""
        with self._lock:
            firsts = self._order.counts(first)
            ends = self._order.counts(end)
            for subset, own_first, own_end in zip(self.subsets, firsts, ends, strict=True):
                document = subset.first_among(documents.get(subset.source, ()), own_first, own_end)
                if document is not None:
                    return subset.source, document
        return None

    def shards_in(self, rows: int, sources: Collection[str], min_rows_each: int) -> dict[str, set[int]]:
        """Returns, for these sources, the shards of the blocks that the first rows lie in. It has them indexed."""
        shards: dict[str, set[int]] = {source: set() for source in sources}
        with self._lock:
            for subset, count in zip(self.subsets, self._order.counts(rows), strict=True):
                if subset.source in shards:
                    shards[subset.source].update(subset.shards_in(max(count, min_rows_each)))
        return shards

    def is_limited(self, source: str, rows: int, epochs: float | None) -> bool:
        """Returns whether the first rows depend on the source's `max_epochs`, or would on a limit of `epochs`."""
        rows = round_up(rows, self._bucket_run)
        with self._lock:
            counts = self._order.counts(rows)
            exhausted = self._order.exhausted(rows)
            for number, subset in enumerate(self.subsets):
                if subset.source != source:
                    continue
                if number in exhausted or (epochs and subset.exceeds(counts[number], epochs)):
                    return True
        return False

    def retired(self, rows: int) -> dict[str, RetiredSource | None]:
        """Returns the sources that give no row after the first rows, each with its record if one can be made."""
        with self._lock:
            retired = self._order.retired(rows)
            if not retired:
                return {}
            live = {subset.source for number, subset in enumerate(self.subsets) if number not in retired}
            return {
                subset.source: subset.retirement_record(count)
                for subset, count in zip(self.subsets, self._order.counts(rows), strict=True)
                if subset.source not in live
            }

    def prepare(self) -> None:
        """Has the first block of each source indexed in the background."""
        with self._lock:
            for subset in self.subsets:
                subset.start_indexing()

    def save(self) -> None:
        """Stores what has been planned, for the next job."""
        self._unless_stuck(lambda subset: subset.save())

    def close(self) -> None:
        """Stores what has been planned, and stops indexing ahead until more rows are read."""

        def close_subset(subset: Subset) -> None:
            subset.save()
            subset.stop_indexing()

        self._unless_stuck(close_subset)

    def _unless_stuck(self, action: Callable[[Subset], None]) -> None:
        """Applies an action to each subset, unless another thread keeps the lock, as one on a dead mount would.

        Such a thread must not hold up a checkpoint or the exit.
        """
        if not self._lock.acquire(timeout=1):
            return
        try:
            for subset in self.subsets:
                action(subset)
        finally:
            self._lock.release()

    def _without_fillers(self, subset: Subset, rows: int) -> int:
        """Returns how many of a subset's first rows are real. One pass ends each subset's last run with fillers."""
        return rows if self.length is None else min(rows, subset.epoch_rows())

    def _consecutive_runs(self, rows: Sequence[int]) -> list[range]:
        """Cuts the rows wherever they are not consecutive, and wherever a run of one bucket ends."""
        has_buckets = self._bucket_run > 1
        if isinstance(rows, range) and rows.step == 1 and not has_buckets:
            return [rows]
        runs: list[range] = []
        for row in rows:
            begins_bucket = has_buckets and row % self._bucket_run == 0
            if runs and runs[-1].stop == row and not begins_bucket:
                runs[-1] = range(runs[-1].start, row + 1)
            else:
                runs.append(range(row, row + 1))
        return runs


def _media_buckets(subsets: Sequence[Subset]) -> set[int | None]:
    return {subset.bucket for subset in subsets} - {None, NO_MEDIA_BUCKET}


class Exclusions:
    """Exclusions are the documents that are not trained on from some row on. They keep their slots, so no row moves."""

    def __init__(self, starts: Mapping[str, Mapping[int, int]]) -> None:
        """`starts` has, for each source and `document_number`, the row from which that document is excluded."""
        self._starts = starts
        self._sorted_documents = {source: np.array(sorted(found), np.uint64) for source, found in starts.items()}

    def holds(self, source: str, document: int, row: int) -> bool:
        """Returns whether a document is excluded in this row."""
        return self._starts.get(source, {}).get(document, math.inf) <= row

    def among(self, located: Sequence[Located]) -> list[int]:
        """Returns the positions of the excluded segments among all the segments of these rows."""
        positions = []
        segments_before = 0
        for source, row, (window, first, count) in located:
            if source in self._sorted_documents:
                for row_offset, position, document in window.find(self._sorted_documents[source], first, count):
                    if self._starts[source][document] <= row + row_offset:
                        positions.append(segments_before + position)
            segments_before += window.segment_count(first, count)
        return positions

    def before_excluded(self, located: Sequence[Located]) -> list[int]:
        """Returns the positions of the segments that end a row, and whose successor in another row is excluded."""
        positions = []
        segments_so_far = 0
        for source, row, (window, first, count) in located:
            for row_offset in range(count):
                segments_so_far += window.segment_count(first + row_offset, 1)
                successor = window.successor(first + row_offset)
                if successor is not None and self.holds(source, successor, row + row_offset):
                    positions.append(segments_so_far - 1)
        return positions
