"""Says which source gives each row of a stream, and which of its own rows that is.

A Blend is the weights that a recipe states. A Mixture interleaves rows in fixed shares, with a closed form for any row.
A RowOrder is the order of a whole stream: a PhasedOrder for training and evaluation, or a OnePassOrder.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError
from .source import Subset

# These two constants shape the stream, and must never change.
WEIGHT_BITS = 60
FIRST_ESTIMATE_ROWS = 4096
"""For weights in tokens, the tokens per row are estimated again this far into a phase, and at each double of that."""

MIN_STRIDE = 1024
"""The rows that are checked against `max_epochs` at a time, at the start of a stage."""


class Share(NamedTuple):
    """A Share is the weight of one source or group."""

    name: str
    share: Fraction | None
    """Its share among its siblings. It is None if that goes by their sizes, or if it has no sibling."""
    members: "Blend" = ()
    """A group has members, and a source has none."""


Blend = tuple[Share, ...]
"""A Blend is the shares of the sources and groups at one level, in the order of their names."""
Blends = list[tuple[int, Blend]]
"""Blends are the first row and the blend of each phase."""
StatedShares = dict[int, dict[str, Fraction | None]]
"""StatedShares are the `stated_shares` of each phase, by its first row."""


def normalize(weights: Sequence[float | Fraction]) -> list[Fraction]:
    """Returns exact shares. A weight counts as the decimal that was written, so 0.7 : 0.3 and 7 : 3 are one blend."""
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


def blends_of(phases: Sequence[tuple[int, Mapping[str, float | None]]], parents: Mapping[str, str | None]) -> Blends:
    """Returns the blend of each phase, given its first row and weights. `parents` has each name's group, if any.

    A phase that restates the blend before it is left out, so that it moves no row.
    """
    blends: Blends = []
    for row, weights in phases:
        blend = _members_of(None, weights, parents)
        if not blends or blend != blends[-1][1]:
            blends.append((row, blend))
    return blends


def _members_of(group: str | None, weights: Mapping[str, float | None], parents: Mapping[str, str | None]) -> Blend:
    """Returns the blend within a group, or that of the top level if `group` is None."""
    names = sorted(name for name in weights if parents[name] == group)
    given = [weight for name in names if (weight := weights[name]) is not None]
    shares: Sequence[Fraction | None] = [None] * len(names)
    if len(names) > 1 and len(given) == len(names):
        shares = normalize(given)
    groups = set(parents.values())
    return tuple(
        Share(name, share, _members_of(name, weights, parents) if name in groups else ())
        for name, share in zip(names, shares, strict=True)
    )


def sources_of(blend: Blend) -> Iterator[str]:
    """Yields the names of a blend's sources, including those within its groups."""
    for entry in blend:
        if entry.members:
            yield from sources_of(entry.members)
        else:
            yield entry.name


def stated_shares(blend: Blend) -> dict[str, Fraction | None]:
    """Returns each source's share of the whole. It is None if it depends on sizes, or if there is no other source."""
    shares: dict[str, Fraction | None] = {}

    def divide(whole: Fraction | None, siblings: Blend) -> None:
        for entry in siblings:
            if len(siblings) == 1:
                own = whole
            elif whole is None or entry.share is None:
                own = None
            else:
                own = whole * entry.share
            if entry.members:
                divide(own, entry.members)
            else:
                shares[entry.name] = own

    divide(Fraction(1), blend)
    return shares if len(shares) > 1 else dict.fromkeys(shares)


def stated_by_row(blends: Blends) -> StatedShares:
    """Returns the `stated_shares` of each phase, by its first row."""
    return {row: stated_shares(blend) for row, blend in blends}


def _live_shares(blend: Blend, live: Collection[str], size_of: Callable[[str], Fraction]) -> dict[str, Fraction]:
    """Returns the shares of the sources that still give rows.

    The share of any other source goes to the rest of its group or, if none of those is live, to the group's siblings.
    """
    siblings = [entry for entry in blend if any(name in live for name in sources_of((entry,)))]

    def weight_of(entry: Share) -> Fraction:
        if len(siblings) == 1:
            return Fraction(1)
        if entry.share:
            return entry.share
        return sum((size_of(name) for name in sources_of((entry,)) if name in live), Fraction())

    weights = [weight_of(entry) for entry in siblings]
    total = sum(weights)
    shares = {}
    for entry, weight in zip(siblings, weights, strict=True):
        within = _live_shares(entry.members, live, size_of) if entry.members else {entry.name: Fraction(1)}
        for source, share in within.items():
            shares[source] = share * weight / total
    return shares


SourceRun = tuple[int, int, int]
"""A SourceRun is consecutive rows from one source, as the extension returns them: (source, its first row, count)."""


class Mixture(Protocol):
    """A Mixture interleaves the rows of some numbered sources. Each source's rows stay in their own order."""

    def ranges(self, first: int, count: int) -> list[SourceRun]:
        """Returns where `count` consecutive rows come from."""

    def sources(self, first: int, count: int) -> NDArray[np.int32]:
        """Returns the source of each of `count` consecutive rows, none of which may be past the end."""

    def counts(self, rows: int) -> list[int]:
        """Returns how many of the first rows each source gives."""


def weighted_mixture(weights: Sequence[float | Fraction]) -> Mixture:
    """Returns the mixture in every prefix of which each source is within two rows of its share."""
    return _native.Blend([max(1, round(share * 2**WEIGHT_BITS)) for share in normalize(weights)])


def round_up(rows: int, multiple: int) -> int:
    """Returns the least multiple that is not below `rows`."""
    return (rows + multiple - 1) // multiple * multiple


class _RunMixture:
    """Interleaves runs of rows as another mixture interleaves single rows, so that a micro-batch has one bucket."""

    def __init__(self, mixture: Mixture, run_length: int) -> None:
        self._mixture = mixture
        self._run_length = run_length

    def ranges(self, first: int, count: int) -> list[SourceRun]:
        """Returns where some rows come from. They must lie within one run."""
        run, offset = divmod(first, self._run_length)
        [(source, own_run, _)] = self._mixture.ranges(run, 1)
        return [(source, own_run * self._run_length + offset, count)]

    def sources(self, first: int, count: int) -> NDArray[np.int32]:
        first_run, offset = divmod(first, self._run_length)
        runs = round_up(offset + count, self._run_length) // self._run_length
        source_of_run = self._mixture.sources(first_run, runs)
        return source_of_run[np.arange(offset, offset + count) // self._run_length]

    def counts(self, rows: int) -> list[int]:
        whole_runs, remainder = divmod(rows, self._run_length)
        before = self._mixture.counts(whole_runs)
        after = self._mixture.counts(whole_runs + 1)  # this differs only for the source of the partial run
        return [old * self._run_length + (new - old) * remainder for old, new in zip(before, after, strict=True)]


class RowOrder(Mixture, Protocol):
    """A RowOrder is the Mixture of a whole stream. Its sources are the positions in the plan's list of subsets."""

    length: int | None
    """The number of rows in the stream, or None if it is endless."""

    def latest_change(self) -> int:
        """Returns the row at which the shares last change, as far as that has been worked out."""

    def exhausted(self, rows: int) -> frozenset[int]:
        """Returns the subsets whose `max_epochs` has changed the first rows."""

    def retired(self, rows: int) -> frozenset[int]:
        """Returns the subsets that the blend takes no row from after the first rows."""


class OnePassOrder:
    """Gives one epoch of each subset, one subset after another.

    Each subset takes whole runs of `bucket_run` rows. The rows by which its last run exceeds its epoch are fillers.
    """

    def __init__(self, subsets: Sequence[Subset], bucket_run: int) -> None:
        sizes = [round_up(subset.epoch_rows(), bucket_run) for subset in subsets]
        self._starts = [0, *itertools.accumulate(sizes)]
        self.length: int | None = self._starts[-1]

    def ranges(self, first: int, count: int) -> list[SourceRun]:
        """Returns where some rows come from. Those past the end are left out."""
        runs = []
        end = min(first + count, self._starts[-1])
        while first < end:
            subset = bisect.bisect_right(self._starts, first) - 1
            taken = min(end, self._starts[subset + 1]) - first
            runs.append((subset, first - self._starts[subset], taken))
            first += taken
        return runs

    def sources(self, first: int, count: int) -> NDArray[np.int32]:
        return np.searchsorted(self._starts, np.arange(first, first + count), "right").astype(np.int32) - 1

    def counts(self, rows: int) -> list[int]:
        return [max(0, min(rows, end) - start) for start, end in itertools.pairwise(self._starts)]

    def latest_change(self) -> int:
        return 0

    def exhausted(self, rows: int) -> frozenset[int]:
        return frozenset()

    def retired(self, rows: int) -> frozenset[int]:
        return frozenset()


class Schedule(NamedTuple):
    """A Schedule is what a recipe says about the blend and the length of the rows over a whole run."""

    blends: Blends
    seq_lengths: Mapping[int, int]
    """Each `seq_length`, by the row from which it holds."""
    weights_in_tokens: bool
    bucket_run: int

    def blend_at(self, row: int) -> Blend:
        """Returns the blend of the phase that a row lies in."""
        begun = [blend for start, blend in self.blends if start <= row]
        return begun[-1]


class _Stage(NamedTuple):
    """A _Stage is a stretch of the stream in which the shares are fixed."""

    start: int
    mixture: Mixture
    subsets: Sequence[int]
    """The subset that each of the mixture's sources stands for."""
    rows_before: list[int]
    """The rows that each subset of the plan has given before the stage."""
    exhausted: frozenset[int]
    """The subsets that have made their `max_epochs`."""

    def counts(self, rows: int) -> list[int]:
        """Returns how many of the stream's first rows each subset gives, if the stage lasts that long."""
        counts = list(self.rows_before)
        for subset, count in zip(self.subsets, self.mixture.counts(rows - self.start), strict=True):
            counts[subset] += count
        return counts


class PhasedOrder:
    """Blends the subsets endlessly, in stages. In each stage, a subset goes on from where it stood.

    A stage begins at each of a recipe's phases, where a source has made its `max_epochs`, and where weights in tokens
    are turned into weights in rows again. The last two depend on the rows before them, so stages are worked out only as
    far as rows are asked for.
    """

    length: int | None = None

    def __init__(self, subsets: Sequence[Subset], schedule: Schedule) -> None:
        self._subsets = subsets
        self._schedule = schedule
        self._phase_starts = sorted({*dict(schedule.blends), *schedule.seq_lengths})
        self._stages: list[_Stage] = []
        self._stage_starts: list[int] = []
        self._settled_rows: float = 0
        """The stages of this many rows are known."""
        self._scheduled_end: float = 0
        """The last stage ends at this row, unless a subset is exhausted before."""

    def ranges(self, first: int, count: int) -> list[SourceRun]:
        end = first + count
        if end > self._settled_rows:
            self._settle(end)
        runs = []
        while first < end:
            following = bisect.bisect_right(self._stage_starts, first)
            stop = min(end, self._stage_starts[following]) if following < len(self._stage_starts) else end
            start, mixture, subsets, rows_before, _ = self._stages[following - 1]
            for source, row_in_stage, rows in mixture.ranges(first - start, stop - first):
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
        return self._stage_of(rows - 1).counts(rows) if rows else [0] * len(self._subsets)

    def latest_change(self) -> int:
        return self._stage_starts[-1] if self._stage_starts else 0

    def exhausted(self, rows: int) -> frozenset[int]:
        return self._stage_of(rows - 1).exhausted if rows else frozenset()

    def retired(self, rows: int) -> frozenset[int]:
        still_used = set(sources_of(self._schedule.blend_at(rows)))
        for start, blend in self._schedule.blends:
            if start > rows:
                still_used.update(sources_of(blend))
        unused = {number for number, subset in enumerate(self._subsets) if subset.source not in still_used}
        return self.exhausted(rows) | unused

    def _stage_of(self, row: int) -> _Stage:
        self._settle(row + 1)
        return self._stages[bisect.bisect_right(self._stage_starts, row) - 1]

    def _settle(self, rows: int) -> None:
        """Works out the stages of the first rows."""
        while self._settled_rows < rows:
            if self._settled_rows == self._scheduled_end:
                self._begin_stage(int(self._settled_rows), newly_exhausted=frozenset())
            if any(self._subsets[number].max_epochs for number in self._stages[-1].subsets):
                self._settle_one_stride(rows)
            else:
                self._settled_rows = self._scheduled_end

    def _settle_one_stride(self, rows: int) -> None:
        """Settles some more of the first rows, and begins a new stage if a subset makes its `max_epochs` in them.

        Going straight to a far row would plan a small source for thousands of epochs that it never makes.
        """
        run = self._schedule.bucket_run
        settled = int(self._settled_rows)
        stride = max(MIN_STRIDE, settled - self._stages[-1].start)
        end = int(min(self._scheduled_end, round_up(min(rows, settled + stride), run)))
        if not self._over_limit(end):
            self._settled_rows = end
            return
        # Find the fewest rows that take a subset past its limit. The run with the last of them opens the new stage.
        too_many = bisect.bisect_left(range(end), True, lo=settled, key=lambda count: bool(self._over_limit(count)))
        self._begin_stage((too_many - 1) // run * run, self._over_limit(too_many))

    def _over_limit(self, rows: int) -> frozenset[int]:
        """Returns the subsets that would exceed their `max_epochs` in the first rows, if the last stage went on."""
        stage = self._stages[-1]
        counts = stage.counts(rows)
        over = set()
        for number in stage.subsets:
            subset = self._subsets[number]
            if subset.max_epochs and subset.exceeds(counts[number], subset.max_epochs):
                over.add(number)
        return frozenset(over)

    def _begin_stage(self, row: int, newly_exhausted: frozenset[int]) -> None:
        """Appends the stage that begins at a row."""
        schedule = self._schedule
        if self._stages:
            rows_before = self._stages[-1].counts(row)
            exhausted = self._stages[-1].exhausted | newly_exhausted
        else:
            rows_before = [0] * len(self._subsets)
            exhausted = newly_exhausted

        blend = schedule.blend_at(row)
        sources = set(sources_of(blend))
        in_blend = [number for number, subset in enumerate(self._subsets) if subset.source in sources]
        live = [number for number in in_blend if number not in exhausted]
        if not live:
            raise RecipeError(
                f"The stream ends after {row:,} rows, when every source has made its `max_epochs`. Train for no more "
                "rows than that, or raise one."
            )
        if row > 0 and row in schedule.seq_lengths:
            for subset, count in zip(self._subsets, rows_before, strict=True):
                subset.resize(count, schedule.seq_lengths[row])

        in_tokens = schedule.weights_in_tokens and len(live) > 1 and any(stated_shares(blend).values())
        if in_tokens:
            units_per_row = {number: self._subsets[number].tokens_per_row(rows_before[number]) for number in live}
        else:
            units_per_row = dict.fromkeys(live, Fraction(1))
        weights = self._weights_in_rows(blend, units_per_row)
        mixture = weighted_mixture([weights[number] for number in live])
        if schedule.bucket_run > 1:
            mixture = _RunMixture(mixture, schedule.bucket_run)

        self._stages.append(_Stage(row, mixture, live, rows_before, exhausted))
        self._stage_starts.append(row)
        self._scheduled_end = self._end_of_stage(row, in_tokens)
        self._settled_rows = row

    def _weights_in_rows(self, blend: Blend, units_per_row: Mapping[int, Fraction]) -> dict[int, Fraction]:
        """Returns the weight in rows of each live subset.

        `units_per_row` says, for each of them, what one of its rows counts for in the unit of the recipe's weights.
        """
        subsets_of: dict[str, list[int]] = {}
        for number in units_per_row:
            subsets_of.setdefault(self._subsets[number].source, []).append(number)

        @functools.cache  # counting rows plans a whole epoch, so it is done only where a share depends on it
        def size_of(source: str) -> Fraction:
            sizes = (self._subsets[number].epoch_rows() * units_per_row[number] for number in subsets_of[source])
            return sum(sizes, Fraction())

        weights = {}
        for source, share in _live_shares(blend, subsets_of, size_of).items():
            for number in subsets_of[source]:
                if len(subsets_of[source]) > 1:  # the buckets of a source divide its share by their sizes
                    weights[number] = share * self._subsets[number].epoch_rows() / size_of(source)
                else:
                    weights[number] = share / units_per_row[number]
        return weights

    def _end_of_stage(self, row: int, in_tokens: bool) -> float:
        """Returns the row of the next phase after this one, or that of the next estimate of tokens if it is earlier."""
        next_phase = bisect.bisect_right(self._phase_starts, row)
        end = self._phase_starts[next_phase] if next_phase < len(self._phase_starts) else math.inf
        if not in_tokens:
            return end
        phase_start = self._phase_starts[next_phase - 1]
        distance = FIRST_ESTIMATE_ROWS * self._schedule.bucket_run
        while phase_start + distance <= row:
            distance *= 2
        return min(end, phase_start + distance)
