"""Finds the documents that a recipe's `exclude` names, one unit at a time as they are read, and blanks them.

An excluded document keeps its slots, so no other document moves. `files.py` takes whole shards out of a source.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..index.lookup import name_hashes, numbering_of
from ..index.shards import Shards
from ..index.values import Hashes, are_among, hash_values
from ..plan.rows import SHARD_SHIFT
from ..recipe.recipe import Recipe
from ..tokenize.base import UNTRAINED
from .documents import Documents
from .exclude_lists import ExcludeList, head_of

Starts = dict[int, int]
"""Starts map a unit's excluded documents to the rows from which they are excluded."""


class Exclusions:
    """Exclusions say which documents are not trained on, and from which row. Any thread may use them."""

    def __init__(self, lists: Sequence[ExcludeList], sources: Mapping[str, Shards]) -> None:
        self.lists = sorted(lists, key=lambda each: each.from_row)
        self.sources = sources
        self._starts: dict[tuple[str, int], Starts] = {}
        self._named_files = {name: _named_files(name, shards, lists) for name, shards in sources.items()}

    def __bool__(self) -> bool:
        return bool(self.lists)

    def starts(self, source: str, unit: int) -> Starts:
        """Returns the excluded documents of a unit. It waits for the unit's index."""
        starts = self._starts.get((source, unit))
        if starts is None:
            starts = self._starts[source, unit] = self._find(source, unit)
        return starts

    def holds(self, source: str, document: int, row: int) -> bool:
        """Returns whether the document with this `document_number` is excluded in a row."""
        unit, in_unit = divmod(document, 1 << SHARD_SHIFT)
        return self.starts(source, unit).get(in_unit, math.inf) <= row

    def name_hashes(self, source: str, unit: int) -> list[Hashes]:
        """Returns the hashes of those names of a unit's records that may be in a list."""
        shards = self.sources[source]
        if not shards[unit].summary.records:
            return []
        return name_hashes(source, shards[unit], shards.file_numbers[unit] in self._named_files[source])

    def files_concerned(self, source: str) -> Sequence[int]:
        """Returns the numbers of a source's files in which the lists may match a document. It opens few units."""
        shards = self.sources[source]
        if any(each.field for each in self.lists) or (self.has_bare_keys and has_own_keys(shards)):
            return range(len(shards.files))
        return sorted(self._named_files[source])

    def heads_of_file(self, source: str, number: int) -> tuple[str, str]:
        """Returns the two heads that the names of a file's documents can have."""
        name = self.sources[source].files[number].name
        return head_of(name), head_of(f"{source}/{name}")

    @functools.cached_property
    def placed_heads(self) -> set[str]:
        """The heads of the files that the lists name."""
        named = ((source, number) for source, numbers in self._named_files.items() for number in numbers)
        return {head for source, number in named for head in self.heads_of_file(source, number)}

    @functools.cached_property
    def has_bare_keys(self) -> bool:
        """Whether any name begins with no shard's name."""
        placed = np.sort(hash_values(list(self.placed_heads)))
        return not all(are_among(each.heads, placed).all() for each in self.lists)

    def _find(self, source: str, unit: int) -> Starts:
        shard = self.sources[source][unit]
        names = self.name_hashes(source, unit) if any(not each.field for each in self.lists) else []
        record_of_document = shard.held_arrays().get("records")
        starts: Starts = {}
        for each in reversed(self.lists):  # a document's earliest row wins
            for hashes in [shard.field_hashes(each.field)] if each.field else names:
                if hashes is None:  # these records lack the field
                    continue
                matches = are_among(hashes, each.hashes)
                if record_of_document is not None:
                    matches = matches[record_of_document]
                starts.update(dict.fromkeys(np.flatnonzero(matches).tolist(), each.from_row))
        return starts


def _named_files(source: str, shards: Shards, lists: Sequence[ExcludeList]) -> set[int]:
    """Returns the numbers of the files with whose names a name in the lists may begin."""
    named: set[int] = set()
    if lists:
        names = [file.name for file in shards.files]
        for spellings in (names, [f"{source}/{name}" for name in names]):
            for each in lists:
                named.update(np.flatnonzero(each.mentions(spellings)).tolist())
    return named


def has_own_keys(shards: Shards) -> bool:
    """Returns whether records of a source are known to have keys, as the samples of a tar do, and not numbers."""
    return any(shard.summary.records and numbering_of(shard) is None for shard in shards.examples())


class ExclusionStage:
    """Replaces the excluded documents by padding that has no label."""

    def __init__(self, exclusions: Exclusions, recipe: Recipe, pad_id: int) -> None:
        self._exclusions = exclusions
        self._links_documents = recipe.links_documents
        self._pad_id = pad_id
        self._blanked = exclusions
        if recipe.exclude_keeps_inputs:
            self._blanked = Exclusions([each for each in exclusions.lists if each.file], exclusions.sources)

    def __call__(self, documents: Documents) -> None:
        position = 0
        for source, first_row, (window, first, count) in documents.located:
            for row, own_row in enumerate(range(first, first + count), first_row):
                for unit, document, _, _ in window.segments(own_row):
                    if self._exclusions.starts(source, unit).get(document, math.inf) <= row:
                        if self._blanked.starts(source, unit).get(document, math.inf) <= row:
                            documents.blank(position, self._pad_id)
                        else:
                            documents.mask_loss(position)
                    position += 1
                # The first token of an excluded document would otherwise be the last label of the row before it.
                successor = window.successor(own_row) if self._links_documents else None
                if successor is not None and self._exclusions.holds(source, successor, row):
                    documents.table.set_next(position - 1, UNTRAINED)
