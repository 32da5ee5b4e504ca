"""Joins the blend and the sources' own rows, to say which documents are in each row of a stream."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError
from .blend import OnePassOrder, RowOrder, Schedule, round_up
from .position import Position
from .source import RetiredSource, RowRange, Subset
from .stages import PhasedOrder
from .supply import PlanLock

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
        self._lock = PlanLock()
        self._order: RowOrder = PhasedOrder(subsets, schedule) if schedule else OnePassOrder(subsets, bucket_run)
        self._resumed_order = self._order
        self._resumed_row = 0
        """From this row on, `_resumed_order` gives the same rows as `_order`, without planning the earlier ones."""
        self._reached = range(0)
        """A stream that is cut at any of these rows has been planned to its end."""
        self.length = self._order.length
        self._has_several_buckets = len(_media_buckets(subsets)) > 1

    @property
    def latest_change(self) -> int:
        """Returns the row at which the blend last changes, as far as that has been worked out, or a later one."""
        return max(self._resumed_order.latest_change(), self._resumed_row - 1)

    @property
    def has_buckets(self) -> bool:
        """Returns whether the rows come in runs, each of which has one bucket."""
        return self._bucket_run > 1

    def position(self, rows: int) -> Position | None:
        """Returns where the stream stands after its first rows, or None if it is one pass."""
        order = self._order_at(rows)
        return self._lock.run(lambda: order.position(rows)) if isinstance(order, PhasedOrder) else None

    def resume(self, position: Position) -> None:
        """Plans the rows from a position on without those before it. It must be that of a stream with the same past."""

        def resume() -> None:
            if isinstance(self._order, PhasedOrder) and position["row"] not in (0, self._resumed_row):
                self._resumed_order = self._order.resumed(position)
                self._resumed_row = position["row"]

        self._lock.run(resume)

    def locate(self, rows: Sequence[int]) -> list[Located]:
        """Returns where the rows of a micro-batch lie, in their order. Fillers are left out."""
        return self._lock.run(lambda: self._locate(rows))

    def reach(self, rows: int) -> None:
        """Plans every source as far as the first rows take it, so that `position` need not wait for its index."""

        def reach() -> None:
            order = self._order_at(rows)
            counts = order.counts(rows)
            retired = order.retired(rows)
            spare_rows = []
            for number, (subset, count) in enumerate(zip(order.subsets, counts, strict=True)):
                planned = subset.reach(self._without_fillers(subset, count))
                if number not in retired:
                    spare_rows.append(planned - count)
            self._reached = range(rows, min(rows + min(spare_rows, default=0), order.next_change(rows)) + 1)

        if rows not in self._reached:
            self._lock.run(reach)

    def survey(self, rows: range) -> Survey:
        """Returns where many rows lie, subset by subset, with no Python for each row. None may be past the end.

        The windows are not packed again for as long as the answer is kept.
        """
        return self._lock.run(lambda: self._survey(rows))

    def check_micro_batches(self, first: int, size: int) -> None:
        """Raises if micro-batches of this size, from row `first` on, would not each lie within one run of a bucket."""
        if self.has_buckets and (self._bucket_run % size or first % size):
            raise RecipeError(
                f"Micro-batches of {size} rows from row {first} would mix buckets. The micro-batch size must "
                f"divide both `image.bucket_run` ({self._bucket_run}) and `consumed`."
            )

    def progress(self, rows: int) -> dict[str, SourceProgress]:
        """Returns what each source gives to the first rows of the stream."""

        def add_up() -> dict[str, SourceProgress]:
            progress = {subset.source: SourceProgress(rows=0, tokens=0, epochs=0.0) for subset in self.subsets}
            last_row = max(0, rows - 1)
            counted = self._counts(rows)
            rows_of_buckets: Counter[str] = Counter()
            for subset, _ in counted:
                if subset.bucket is not None:
                    rows_of_buckets[subset.source] += subset.epoch_rows(last_row)
            for subset, count in counted:
                real_rows = self._without_fillers(subset, count)
                epochs, tokens = subset.progress(real_rows)
                if subset.bucket is not None:
                    epochs *= subset.epoch_rows(last_row) / rows_of_buckets[subset.source]
                total = progress[subset.source]
                total["rows"] += real_rows
                total["tokens"] += tokens
                total["epochs"] += epochs
            return progress

        return self._lock.run(add_up)

    def first_among(self, documents: Mapping[str, Collection[int]], first: int, end: int) -> tuple[str, int] | None:
        """Returns the source and number of one of these documents that is in the rows from `first` to `end`."""

        def search() -> tuple[str, int] | None:
            order = self._order_at(first)
            for subset, own_first, own_end in zip(order.subsets, order.counts(first), order.counts(end), strict=True):
                document = subset.first_among(documents.get(subset.source, ()), own_first, own_end)
                if document is not None:
                    return subset.source, document
            return None

        return self._lock.run(search)

    def shards_in(self, rows: int, sources: Collection[str], min_rows_each: int) -> dict[str, set[int]]:
        """Returns, for these sources, the units of the blocks that the first rows lie in, and of all before those."""

        def collect() -> dict[str, set[int]]:
            units: dict[str, set[int]] = {source: set() for source in sources}
            for subset, count in self._counts(rows):
                if subset.source in units:
                    units[subset.source].update(subset.units_in(count) or subset.units_in(min_rows_each))
            return units

        return self._lock.run(collect)

    def limited(self, rows: int, limits: Mapping[str, float | None]) -> set[str]:
        """Returns those of these sources on whose `max_epochs` the first rows depend, or would on the given limit."""

        def collect() -> set[str]:
            order = self._order_at(rows)
            whole_runs = round_up(rows, self._bucket_run)
            exhausted = order.exhausted(whole_runs)
            found = set()
            for number, (subset, count) in enumerate(zip(order.subsets, order.counts(whole_runs), strict=True)):
                if subset.source not in limits:
                    continue
                both = (limits[subset.source], subset.max_epochs)
                if number in exhausted or any(limit and subset.exceeds(count, limit) for limit in both):
                    found.add(subset.source)
            return found

        return self._lock.run(collect)

    def retired(self, rows: int) -> dict[str, RetiredSource | None]:
        """Returns the sources that give no row after the first rows, each with its record if one can be made."""

        def collect() -> dict[str, RetiredSource | None]:
            retired = self._order_at(rows).retired(rows)
            if not retired:
                return {}
            live = {subset.source for number, subset in enumerate(self.subsets) if number not in retired}
            return {
                subset.source: subset.retirement_record(count)
                for subset, count in self._counts(rows)
                if subset.source not in live
            }

        return self._lock.run(collect)

    def prepare(self) -> None:
        """Has the first block of each source made ready in the background."""

        def prepare() -> None:
            for subset in self._resumed_order.subsets:
                subset.start_indexing()

        self._lock.run(prepare)

    def save(self) -> None:
        """Stores what has been planned, for the next job."""

        def save() -> None:
            for subset in {*self.subsets, *self._resumed_order.subsets}:
                subset.save()

        self._lock.run_unless_stuck(save)

    def close(self) -> None:
        """Stores what has been planned, and stops the work in the background until more rows are read."""

        def stop() -> None:
            for subset in self.subsets:
                subset.stop_indexing()

        self.save()
        self._lock.run_unless_stuck(stop)

    def _order_at(self, row: int) -> RowOrder:
        """Returns the order that knows this row, and the stream's state just before it."""
        return self._resumed_order if row >= self._resumed_row else self._order

    def _counts(self, rows: int) -> list[tuple[Subset, int]]:
        """Returns each subset, with how many of the first rows it gives."""
        order = self._order_at(rows)
        return list(zip(order.subsets, order.counts(rows), strict=True))

    def _locate(self, rows: Sequence[int]) -> list[Located]:
        located = []
        subsets_read = []
        for run in self._consecutive_runs(rows):
            order = self._resumed_order if run.start >= self._resumed_row else self._order
            next_row = run.start
            for number, own_row, count in order.ranges(run.start, len(run)):
                subset = order.subsets[number]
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

    def _survey(self, rows: range) -> Survey:
        order = self._order_at(rows.start)
        subset_of_row = order.sources(rows.start, len(rows))
        if len(self.subsets) < 2**15:
            subset_of_row = subset_of_row.astype(np.int16)  # NumPy sorts these in linear time
        places = np.argsort(subset_of_row, kind="stable")
        survey = []
        subset_offset = 0
        for subset, first, end in zip(order.subsets, order.counts(rows.start), order.counts(rows.stop), strict=True):
            offset = subset_offset
            subset_offset += end - first
            for found in subset.ranges(first, self._without_fillers(subset, end) - first):
                _, _, taken = found
                survey.append(Surveyed(places[offset : offset + taken], subset.bucket, found))
                offset += taken
        return survey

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
