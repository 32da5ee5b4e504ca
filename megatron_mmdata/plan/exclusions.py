"""The documents that are not trained on from some row on. They keep their slots, so no other row moves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .plan import Located


def document_number(shard: int, document: int) -> int:
    """Among all of its source's."""
    return shard << 32 | document


class Exclusions:
    def __init__(self, starts: Mapping[str, Mapping[int, int]]) -> None:
        """For each source, the row from which each document, by its `document_number`, is excluded."""
        self._starts = starts
        self._sorted = {source: np.array(sorted(found), np.uint64) for source, found in starts.items()}

    def holds(self, source: str, document: int, row: int) -> bool:
        return self._starts.get(source, {}).get(document, math.inf) <= row

    def among(self, located: Sequence[Located]) -> list[int]:
        """The places of the excluded documents among all of these rows'."""
        places, before = [], 0
        for source, row, (window, first, count) in located:
            if source in self._sorted:
                hits, starts = window.find(self._sorted[source], first, count), self._starts[source]
                places += [before + place for offset, place, document in hits if starts[document] <= row + offset]
            before += window.segment_count(first, count)
        return places

    def before_excluded(self, located: Sequence[Located]) -> list[int]:
        """Return the places of the documents that end a row, and whose successor in another row is excluded."""
        places, before = [], 0
        for source, row, (window, first, count) in located:
            for offset in range(count):
                before += window.segment_count(first + offset, 1)
                successor = window.successor(first + offset)
                if successor is not None and self.holds(source, successor, row + offset):
                    places.append(before - 1)
        return places
