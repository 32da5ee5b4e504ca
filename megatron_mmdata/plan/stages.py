"""Works out the stages of a blend, in each of which the sources' shares are fixed."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError
from .blend import (
    Blend,
    Mixture,
    RunMixture,
    Schedule,
    SourceRun,
    integer_weights,
    live_shares,
    round_up,
    sources_of,
    stated_shares,
)
from .position import Entry, Position, StagePosition
from .source import Subset

FIRST_ESTIMATE_ROWS = 4096
"""For weights in tokens, the tokens per row are estimated again this far into a phase, and at each double of that.
This shapes the stream, and must never change."""
MIN_STRIDE = 1024
"""The rows that are checked against `max_epochs` at a time, at the start of a stage."""
NO_LIMIT = np.iinfo(np.int64).max


class _Stage(NamedTuple):
    """A _Stage is a stretch of the stream in which the shares are fixed."""

    start: int
    mixture: Mixture
    subsets: Sequence[int]
    """The subset that each of the mixture's sources stands for."""
    weights: Sequence[int]
    rows_before: list[int]
    """The rows that each subset of the plan has given before the stage."""
    exhausted: frozenset[int]
    """The subsets that have made their `max_epochs`."""
    is_in_tokens: bool
    goes_by_size: bool

    def counts(self, rows: int) -> list[int]:
        """Returns how many of the stream's first rows each subset gives, if the stage lasts that long."""
        counts = list(self.rows_before)
        for subset, count in zip(self.subsets, self.mixture.counts(rows - self.start), strict=True):
            counts[subset] += count
        return counts


class _Limits:
    """Finds which subsets go on past their `max_epochs`. It remembers enough to ask each of them only a few times."""

    def __init__(self, subsets: Sequence[Subset], rows: Sequence[int]) -> None:
        self._subsets = subsets
        self._allowed = np.zeros(len(subsets), np.int64)
        """Each subset is known to stay within its limit for so many rows."""
        self._refused = np.zeros(len(subsets), np.int64)
        """Each subset is known to exceed it with so many."""
        for number, count in enumerate(rows):
            self.forget_after(number, count)

    def forget_after(self, number: int, rows: int) -> None:
        """Forgets what is known of a subset's rows after the first, which a phase has changed."""
        self._allowed[number] = rows if self._subsets[number].max_epochs else NO_LIMIT
        self._refused[number] = NO_LIMIT

    def exceeded_by(self, rows: NDArray[np.int64]) -> frozenset[int]:
        """Returns the subsets that exceed their limits, if each gives so many rows."""
        for number in np.flatnonzero((self._allowed < rows) & (rows < self._refused)).tolist():
            self._ask(number, int(rows[number]))
        return frozenset(np.flatnonzero(rows >= self._refused).tolist())

    def _ask(self, number: int, rows: int) -> None:
        """Finds how many rows a subset may give, up to the end of the window in which its first rows end."""
        subset = self._subsets[number]
        limit = subset.max_epochs or math.inf
        end = subset.reach(rows)
        if subset.exceeds(end, limit):
            first = int(self._allowed[number]) + 1
            refused = bisect.bisect_left(range(end), True, lo=first, key=lambda count: subset.exceeds(count, limit))
            self._refused[number] = refused
            end = refused - 1
        self._allowed[number] = end


class PhasedOrder:
    """Blends the subsets endlessly, in stages. In each stage, a subset goes on from where it stood.

    A stage begins at each phase that sets weights or a length, where a source has made its `max_epochs`, and where
    weights in tokens are turned into weights in rows again. The last two depend on the rows before them, so stages are
    worked out only as far as rows are asked for. A phase that changes a source's files begins a stage only if the
    shares go by sizes.
    """

    length: int | None = None

    def __init__(self, subsets: Sequence[Subset], schedule: Schedule) -> None:
        self.subsets = subsets
        self._schedule = schedule
        self._phase_starts = sorted({*dict(schedule.blends), *schedule.seq_lengths})
        self._changed_at: dict[int, list[int]] = defaultdict(list)
        """The subsets whose units change, by the row of the stream."""
        for number, subset in enumerate(subsets):
            for row in subset.unit_changes:
                self._changed_at[row].append(number)
        self._change_rows = sorted(self._changed_at)
        self._limits = _Limits(subsets, [0] * len(subsets))
        self._stages: list[_Stage] = []
        self._stage_starts: list[int] = []
        self._settled_rows: float = 0
        """The stages of this many rows are known."""
        self._next_event: float = 0
        """Nothing changes before this row, unless a subset is exhausted."""

    def position(self, rows: int) -> Position:
        """Returns where the stream stands after its first rows."""
        stage = self._stage_of(rows - 1) if rows else None
        weights = dict(zip(stage.subsets, stage.weights, strict=True)) if stage else {}
        entries = []
        for number, (subset, count) in enumerate(zip(self.subsets, self.counts(rows), strict=True)):
            own = subset.position(count, rows)
            entries.append(
                Entry(
                    source=subset.source,
                    bucket=subset.bucket,
                    weight=weights.get(number, 0),
                    is_exhausted=stage is not None and number in stage.exhausted,
                    rows=own["rows"],
                    tokens=own["tokens"],
                    standing=own["standing"],
                    is_changed=own["is_changed"],
                    answers=own["answers"],
                )
            )
        if stage is None:
            return Position(row=rows, stage=None, subsets=entries)
        described = StagePosition(start=stage.start, is_in_tokens=stage.is_in_tokens, goes_by_size=stage.goes_by_size)
        return Position(row=rows, stage=described, subsets=entries)

    def resumed(self, position: Position) -> "PhasedOrder":
        """Returns an order with subsets of its own, which starts at a position after row 0. It has no earlier rows."""
        row = position["row"]
        described = position["stage"]
        assert described
        entries = self._entries_of(position)
        lengths = [length for start, length in sorted(self._schedule.seq_lengths.items()) if 0 < start < row]
        subsets = [
            subset.resumed(entry, row, lengths[-1] if lengths else None)
            for subset, entry in zip(self.subsets, entries, strict=True)
        ]
        weights = {number: entry["weight"] for number, entry in enumerate(entries) if entry and entry["weight"]}
        mixture = self._mixture_of(list(weights.values()))
        counts = [entry["rows"] if entry else 0 for entry in entries]
        rows_before = list(counts)
        for number, count in zip(weights, mixture.counts(row - described["start"]), strict=True):
            rows_before[number] -= count
        stage = _Stage(
            start=described["start"],
            mixture=mixture,
            subsets=list(weights),
            weights=list(weights.values()),
            rows_before=rows_before,
            exhausted=frozenset(number for number, entry in enumerate(entries) if entry and entry["is_exhausted"]),
            is_in_tokens=described["is_in_tokens"],
            goes_by_size=described["goes_by_size"],
        )
        order = PhasedOrder(subsets, self._schedule)
        order._limits = _Limits(subsets, counts)
        order._append(stage, settled_rows=row)
        order._next_event = order._event_after(row - 1)
        return order

    def ranges(self, first: int, count: int) -> list[SourceRun]:
        end = first + count
        if end > self._settled_rows:
            self._settle(end)
        runs = []
        while first < end:
            following = bisect.bisect_right(self._stage_starts, first)
            stop = min(end, self._stage_starts[following]) if following < len(self._stage_starts) else end
            stage = self._stages[following - 1]
            subsets = stage.subsets
            rows_before = stage.rows_before
            for source, row_in_stage, rows in stage.mixture.ranges(first - stage.start, stop - first):
                subset = subsets[source]
                runs.append((subset, rows_before[subset] + row_in_stage, rows))
            first = stop
        return runs

    def sources(self, first: int, count: int) -> NDArray[np.int32]:
        end = first + count
        self._settle(end)
        cuts = {first, end, *(row for row in self._stage_starts if first < row < end)}
        parts = []
        for row, stop in itertools.pairwise(sorted(cuts)):
            stage = self._stage_of(row)
            sources = stage.mixture.sources(row - stage.start, stop - row)
            parts.append(np.array(stage.subsets, np.int32)[sources])
        return np.concatenate(parts)

    def counts(self, rows: int) -> list[int]:
        return self._stage_of(rows - 1).counts(rows) if rows else [0] * len(self.subsets)

    def latest_change(self) -> int:
        return self._stage_starts[-1] if self._stage_starts else 0

    def next_change(self, rows: int) -> int:
        starts = (self._phase_starts, self._change_rows)
        return min(
            (each[at] for each in starts if (at := bisect.bisect_left(each, rows)) < len(each)), default=NO_LIMIT
        )

    def exhausted(self, rows: int) -> frozenset[int]:
        return self._stage_of(rows - 1).exhausted if rows else frozenset()

    def retired(self, rows: int) -> frozenset[int]:
        still_used = set(sources_of(self._schedule.blend_at(rows)))
        for start, blend in self._schedule.blends:
            if start > rows:
                still_used.update(sources_of(blend))
        unused = {number for number, subset in enumerate(self.subsets) if subset.source not in still_used}
        return self.exhausted(rows) | unused

    def _entries_of(self, position: Position) -> list[Entry | None]:
        """Returns each subset's entry in a position, or None for one that is new."""
        by_name = {(entry["source"], entry["bucket"]): entry for entry in position["subsets"]}
        entries = [by_name.pop((subset.source, subset.bucket), None) for subset in self.subsets]
        for entry in by_name.values():
            if entry["weight"]:
                raise RecipeError(
                    f"Source {entry['source']!r} was being read when the state was saved, and has no rows now. Restore "
                    "it, and give it the weight 0 in a phase."
                )
        return entries

    def _stage_of(self, row: int) -> _Stage:
        self._settle(row + 1)
        return self._stages[bisect.bisect_right(self._stage_starts, row) - 1]

    def _settle(self, rows: int) -> None:
        """Works out the stages of the first rows."""
        while self._settled_rows < rows:
            if self._settled_rows == self._next_event:
                self._pass_event(int(self._settled_rows))
            if any(self.subsets[number].max_epochs for number in self._stages[-1].subsets):
                self._settle_one_stride(rows)
            else:
                self._settled_rows = self._next_event

    def _pass_event(self, row: int) -> None:
        """Makes the changes that are due at a row, and begins a stage there if they bear on the shares."""
        if row == 0:
            self._begin_stage(row, newly_exhausted=frozenset())
        else:
            stage = self._stages[-1]
            seq_length = self._schedule.seq_lengths.get(row)
            counts = stage.counts(row)
            for number in range(len(self.subsets)) if seq_length else self._changed_at.get(row, ()):
                self.subsets[number].change(counts[number], row, seq_length)
                self._limits.forget_after(number, counts[number])
            # A stage must not begin inside the run of a bucket, where a shard may have been taken down.
            sizes_are_new = stage.goes_by_size and row % self._schedule.bucket_run == 0
            if sizes_are_new or row == self._end_of_stage(row - 1):
                self._begin_stage(row, newly_exhausted=frozenset())
        self._next_event = self._event_after(row)

    def _settle_one_stride(self, rows: int) -> None:
        """Settles some more of the first rows, and begins a new stage if a subset makes its `max_epochs` in them.

        Going straight to a far row would plan a small source for thousands of epochs that it never makes.
        """
        stage = self._stages[-1]
        rows_before = np.array(stage.rows_before)
        live = np.array(stage.subsets)

        def over_limit(stream_rows: int) -> frozenset[int]:
            counts = np.zeros(len(rows_before), np.int64)
            counts[live] = rows_before[live] + stage.mixture.counts(stream_rows - stage.start)
            return self._limits.exceeded_by(counts)

        run = self._schedule.bucket_run
        settled = int(self._settled_rows)
        stride = max(MIN_STRIDE, settled - stage.start)
        end = int(min(self._next_event, round_up(min(rows, settled + stride), run)))
        if not over_limit(end):
            self._settled_rows = end
            return
        # Find the fewest rows that take a subset past its limit. The run with the last of them opens the new stage.
        too_many = bisect.bisect_left(range(end), True, lo=settled, key=lambda count: bool(over_limit(count)))
        start = (too_many - 1) // run * run
        self._begin_stage(start, over_limit(too_many))
        self._next_event = self._event_after(start)

    def _begin_stage(self, row: int, newly_exhausted: frozenset[int]) -> None:
        """Appends the stage that begins at a row."""
        schedule = self._schedule
        if self._stages:
            rows_before = self._stages[-1].counts(row)
            exhausted = self._stages[-1].exhausted | newly_exhausted
        else:
            rows_before = [0] * len(self.subsets)
            exhausted = newly_exhausted

        blend = schedule.blend_at(row)
        sources = set(sources_of(blend))
        in_blend = [number for number, subset in enumerate(self.subsets) if subset.source in sources]
        live = [number for number in in_blend if number not in exhausted]
        if not live:
            raise RecipeError(
                f"The stream ends after {row:,} rows, when every source has made its `max_epochs`. Train for no more "
                "rows than that, or raise one."
            )
        is_in_tokens = schedule.weights_in_tokens and len(live) > 1 and any(stated_shares(blend).values())
        if is_in_tokens:
            units_per_row = {number: self.subsets[number].tokens_per_row(rows_before[number], row) for number in live}
        else:
            units_per_row = dict.fromkeys(live, Fraction(1))
        shares, goes_by_size = self._weights_in_rows(row, blend, units_per_row)
        weights = integer_weights([shares[number] for number in live])
        mixture = self._mixture_of(weights)
        self._append(_Stage(row, mixture, live, weights, rows_before, exhausted, is_in_tokens, goes_by_size), row)

    def _append(self, stage: _Stage, settled_rows: int) -> None:
        self._stages.append(stage)
        self._stage_starts.append(stage.start)
        self._settled_rows = settled_rows

    def _mixture_of(self, weights: Sequence[int]) -> Mixture:
        mixture = _native.Blend(weights)
        return RunMixture(mixture, self._schedule.bucket_run) if self._schedule.bucket_run > 1 else mixture

    def _weights_in_rows(
        self, row: int, blend: Blend, units_per_row: Mapping[int, Fraction]
    ) -> tuple[dict[int, Fraction], bool]:
        """Returns the weight in rows of each live subset from a row on, and whether any goes by a size.

        `units_per_row` says, for each of them, what one of its rows counts for in the unit of the recipe's weights.
        """
        subsets_of: dict[str, list[int]] = {}
        for number in units_per_row:
            subsets_of.setdefault(self.subsets[number].source, []).append(number)

        @functools.cache  # counting rows plans a whole epoch, so it is done only where a share depends on it
        def size_of(source: str) -> Fraction:
            sizes = (self.subsets[number].size_for_blend(row) * units_per_row[number] for number in subsets_of[source])
            return sum(sizes, Fraction())

        weights = {}
        for source, share in live_shares(blend, subsets_of, size_of).items():
            for number in subsets_of[source]:
                if len(subsets_of[source]) > 1:  # the buckets of a source divide its share by their sizes
                    weights[number] = share * self.subsets[number].size_for_blend(row) / size_of(source)
                else:
                    weights[number] = share / units_per_row[number]
        return weights, size_of.cache_info().currsize > 0

    def _event_after(self, row: int) -> float:
        """Returns the first row after this one at which the last stage ends, or units join or leave."""
        following = bisect.bisect_right(self._change_rows, row)
        next_change = self._change_rows[following] if following < len(self._change_rows) else math.inf
        return min(next_change, self._end_of_stage(row))

    def _end_of_stage(self, row: int) -> float:
        """Returns the row of the next phase after this one, or that of the next estimate of tokens if it is earlier."""
        next_phase = bisect.bisect_right(self._phase_starts, row)
        end = self._phase_starts[next_phase] if next_phase < len(self._phase_starts) else math.inf
        if not self._stages[-1].is_in_tokens:
            return end
        phase_start = self._phase_starts[next_phase - 1]
        distance = FIRST_ESTIMATE_ROWS * self._schedule.bucket_run
        while phase_start + distance <= row:
            distance *= 2
        return min(end, phase_start + distance)
