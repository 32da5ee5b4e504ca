"""Gives each file of a source a digest of the documents that a run has reached in it.

A file's digest is the sum of its units' digests. A resumed run can therefore add to the sums that it was given, and
needs no index of the units that earlier jobs have read.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..index.catalog import Catalog
from ..index.shards import Shards
from ..recipe.specs import PlanSpec
from .splits import selection_of, split_reads_draws


class Digest(NamedTuple):
    """A Digest covers all of a file, or so many of its `units`."""

    value: int
    units: int | None

    @classmethod
    def parse(cls, text: str) -> "Digest":
        value, _, units = text.partition("/")
        return cls(int(value, 16), int(units) if units else None)

    def __str__(self) -> str:
        return f"{self.value:016x}" if self.units is None else f"{self.value:016x}/{self.units}"


class _Recalled(NamedTuple):
    """A _Recalled is the sum that a saved state had for some units of a file."""

    value: int
    units: Collection[int]


class FileDigests:
    """FileDigests are those of one source's files. Nothing here waits for an index."""

    def __init__(self, shards: Shards, digest_of_unit: Callable[[int], int]) -> None:
        """`digest_of_unit` is asked only about units that are known."""
        self.shards = shards
        self._digest_of_unit = digest_of_unit
        self._unit_digests: dict[int, int] = {}
        self._recalled: dict[int, _Recalled] = {}

    def sum_of(self, units: Collection[int]) -> int | None:
        """Returns the sum of these units' digests, or None unless all are known."""
        if self.shards.unknown(units):
            return None
        for unit in units:
            if unit not in self._unit_digests:
                self._unit_digests[unit] = self._digest_of_unit(unit)
        return sum(map(self._unit_digests.__getitem__, units)) % 2**64

    def of_reached(self, reached: Iterable[int]) -> dict[int, Digest]:
        """Returns the digests of the files that have one once these units have been reached, by the files' numbers."""
        by_file = self._by_file(reached)
        digests = {}
        for number in by_file.keys() | self._recalled.keys():
            units = by_file.get(number, [])
            value = self.sum_of(units) if units else None
            recalled = self._recalled.get(number)
            if value is None and recalled:
                later = [unit for unit in units if unit not in recalled.units]
                of_later = self.sum_of(later)
                value = None if of_later is None else (recalled.value + of_later) % 2**64
                units = [*recalled.units, *later]
            if value is not None:
                digests[number] = Digest(value, None if len(units) == self.shards.files[number].parts else len(units))
        return digests

    def of_whole_files(self) -> dict[int, Digest]:
        """Returns the digests of the files whose units are all known."""
        sums = {number: self.sum_of(self.shards.units_of(number)) for number in range(len(self.shards.files))}
        return {number: Digest(value, None) for number, value in sums.items() if value is not None}

    def covered_by(self, saved: Mapping[str, str | None], reached: Iterable[int]) -> dict[int, Sequence[int]]:
        """Returns the units that each of a state's digests covers. `reached` are those that its run had reached."""
        by_file = self._by_file(reached)
        covered: dict[int, Sequence[int]] = {}
        for number, file in enumerate(self.shards.files):
            if text := saved.get(file.name):
                count = Digest.parse(text).units
                if count is None:
                    covered[number] = self.shards.units_of(number)
                elif count == len(by_file.get(number, ())):
                    covered[number] = by_file[number]
        return covered

    def recall(self, saved: Mapping[str, str | None], covered: Mapping[int, Sequence[int]]) -> None:
        """Keeps a state's digests, to stand in for the units that this job never has to index."""
        for number, units in covered.items():
            value = Digest.parse(saved[self.shards.files[number].name] or "").value
            self._recalled[number] = _Recalled(value, units if isinstance(units, range) else frozenset(units))

    def _by_file(self, units: Iterable[int]) -> dict[int, list[int]]:
        by_file = defaultdict(list)
        for unit in units:
            by_file[self.shards.file_numbers[unit]].append(unit)
        return by_file


def file_digests(spec: PlanSpec, catalog: Catalog, shards: Shards) -> FileDigests:
    """Returns the digests of a source's files in one split. They also cover what draws the split."""
    selection = functools.cache(lambda: selection_of(spec, catalog, shards))  # it may need the index

    def digest_of_unit(unit: int) -> int:
        summary = shards.summary(unit)
        draws = int(summary.draws_digest or "0", 16) if split_reads_draws(selection(), summary) else 0
        return int(summary.digest, 16) + draws

    return FileDigests(shards, digest_of_unit)
