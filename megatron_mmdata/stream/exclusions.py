"""Finds the documents that a recipe's `exclude` names, one unit at a time as they are read, and blanks them.

An excluded document keeps its slots, so no other document moves. `files.py` takes whole shards out of a source.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..index.lookup import LINE, name_hashes, numbering_of
from ..index.shard import Shard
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
        self._prefixes = {name: _prefixes_by_file(name, shards, lists) for name, shards in sources.items()}
        self._has_bare_lines = any(name.startswith(LINE) for each in lists for name in each.names or each.examples)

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
        prefixes = self._prefixes[source].get(shards.file_numbers[unit], [])
        if not shards[unit].summary.records:
            return []
        return name_hashes(shards[unit], [*prefixes, ""] if self._takes_bare_keys(shards[unit]) else prefixes)

    def files_concerned(self, source: str) -> Sequence[int]:
        """Returns the numbers of a source's files in which the lists may match a document. It opens few units."""
        if any(each.field for each in self.lists) or self.may_match_bare_keys(source):
            return range(len(self.sources[source].files))
        return sorted(self._prefixes[source])

    def may_match_bare_keys(self, source: str) -> bool:
        """Returns whether the lists have names with no shard, and the source has keys of the kind that those may be."""
        return any(shard.summary.records and self._takes_bare_keys(shard) for shard in self.sources[source].examples())

    def _takes_bare_keys(self, shard: Shard) -> bool:
        if not self._has_bare_keys:
            return False
        numbering = numbering_of(shard)
        return numbering is None or (numbering == LINE and self._has_bare_lines)

    def heads_of_file(self, source: str, number: int) -> tuple[str, str]:
        """Returns the two heads that the names of a file's documents can have."""
        name = self.sources[source].files[number].name
        return head_of(name), head_of(f"{source}/{name}")

    @functools.cached_property
    def placed_heads(self) -> set[str]:
        """The heads of the files that the lists name."""
        named = ((source, number) for source, numbers in self._prefixes.items() for number in numbers)
        return {head for source, number in named for head in self.heads_of_file(source, number)}

    @functools.cached_property
    def _has_bare_keys(self) -> bool:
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


def _prefixes_by_file(source: str, shards: Shards, lists: Sequence[ExcludeList]) -> dict[int, list[str]]:
    """Returns the ways in which the lists' names may begin for each file that they name, by the file's number."""
    prefixes = defaultdict(list)
    for qualifier in (f"{source}/", "") if lists else ():
        spellings = [qualifier + file.name for file in shards.files]
        heads = hash_values([head_of(spelling) for spelling in spellings])
        is_named = np.any([are_among(heads, each.heads) for each in lists], axis=0)
        for number in np.flatnonzero(is_named).tolist():
            prefixes[number].append(f"{spellings[number]}:")
    return dict(prefixes)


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
