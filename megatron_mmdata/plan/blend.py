"""Says which source gives each row of a stream, and which of its own rows that is.

A Blend is the weights that a recipe states. A Mixture interleaves rows in fixed shares, with a closed form for any row.
A RowOrder is the order of a whole stream: a OnePassOrder, or the PhasedOrder of `stages.py`.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .source import Subset

WEIGHT_BITS = 60
"""Shares are rounded to so many bits. This shapes the stream, and must never change."""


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


def live_shares(blend: Blend, live: Collection[str], size_of: Callable[[str], Fraction]) -> dict[str, Fraction]:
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
        within = live_shares(entry.members, live, size_of) if entry.members else {entry.name: Fraction(1)}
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


def integer_weights(weights: Sequence[Fraction]) -> list[int]:
    """Returns the weights as a `_native.Blend` takes them, which keeps each source within two rows of its share."""
    total = sum(weights)
    rounded = {weight: max(1, round(weight * 2**WEIGHT_BITS / total)) for weight in set(weights)}
    return [rounded[weight] for weight in weights]


def round_up(rows: int, multiple: int) -> int:
    """Returns the least multiple that is not below `rows`."""
    return (rows + multiple - 1) // multiple * multiple


class RunMixture:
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

    subsets: Sequence[Subset]
    length: int | None
    """The number of rows in the stream, or None if it is endless."""

    def latest_change(self) -> int:
        """Returns the row at which the shares last change, as far as that has been worked out."""

    def next_change(self, rows: int) -> int:
        """Returns the row at which the first phase after the first rows begins, or a row that is never reached."""

    def exhausted(self, rows: int) -> frozenset[int]:
        """Returns the subsets whose `max_epochs` has changed the first rows."""

    def retired(self, rows: int) -> frozenset[int]:
        """Returns the subsets that the blend takes no row from after the first rows."""


class OnePassOrder:
    """Gives one epoch of each subset, one subset after another.

    Each subset takes whole runs of `bucket_run` rows. The rows by which its last run exceeds its epoch are fillers.
    """

    def __init__(self, subsets: Sequence[Subset], bucket_run: int) -> None:
        self.subsets = subsets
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

    def next_change(self, rows: int) -> int:
        return self._starts[-1]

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
        _, blend = self.blends[bisect.bisect_right(self.blends, row, key=lambda phase: phase[0]) - 1]
        return blend
