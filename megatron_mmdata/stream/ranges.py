"""Finds the documents of a split under `split: {by: range}`, which are those that Megatron's `--split` gives it.

Megatron counts the elements of a dataset, and gives each split a range of them. A source of several files is counted
as one dataset, with its files in order.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..formats.megatron_bin import Sequences, has_idx
from ..index.shard import Shard
from ..index.shards import FileShards, Shards
from ..plan.windows import DocumentRange

AFTER_ALL_DOCUMENTS = 2**32 - 1


class Elements(Protocol):
    """The things that Megatron would count in one shard."""

    count: int

    def document_at(self, element: int) -> int:
        """Return the first document of the record that holds this element."""


def document_ranges(shards: Shards, bounds: tuple[float, float], objective: str) -> tuple[DocumentRange, ...]:
    """Return each shard's documents that lie between two shares of the source. Every shard is indexed first."""
    elements = [_elements_of(shards, shard, objective) for shard in shards]
    total = sum(each.count for each in elements)
    first, end = (round(share * total) for share in bounds)
    ranges = []
    before = 0
    for each in elements:
        ranges.append((_cut(each, first - before), _cut(each, end - before)))
        before += each.count
    return tuple(ranges)


def _cut(elements: Elements, element: int) -> int:
    """Return the first document after a cut before this element, which may lie in another shard."""
    if element >= elements.count:
        return AFTER_ALL_DOCUMENTS
    return elements.document_at(element) if element > 0 else 0


def _elements_of(shards: Shards, shard: Shard, objective: str) -> Elements:
    if objective == "mlm" and shard.summary.siblings != "chunks":  # BERT's dataset counts documents, empty or not
        return _Records(shard)
    if isinstance(shards, FileShards) and has_idx(file := shards.entries[shard.number].shard):
        return _Sequences(shard, Sequences(file))
    if shard.summary.plain or shard.summary.siblings == "chunks":
        return _Texts(shard)
    return _Records(shard)


class _Records:
    """Counts every record, as `SFTDataset` counts the lines of its file."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.count = shard.summary.records

    def document_at(self, element: int) -> int:
        arrays = self._shard.arrays()
        return int(np.searchsorted(arrays["records"], element)) if "records" in arrays else element


class _Sequences:
    """Counts the sequences of a .bin, as `GPTDataset` does. A document that a cut would part goes after the cut, so
    no held-out sequence is trained on."""

    def __init__(self, shard: Shard, sequences: Sequences) -> None:
        self._records = _Records(shard)
        self._sequences = sequences
        self.count = sequences.count

    def document_at(self, element: int) -> int:
        return self._records.document_at(self._sequences.document_of(element))


class _Texts:
    """Counts the texts that have tokens, since `preprocess_data.py` writes no sequence for an empty one. A chunk of a
    long sequence is a text of its own. Texts that `where` leaves out count too, so a new filter moves no document."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        summary = shard.summary
        self.count = len(self._first_documents()) if summary.filtered or summary.breaks else summary.documents

    def document_at(self, element: int) -> int:
        return int(self._first_documents()[element])

    def _first_documents(self) -> NDArray[np.intp]:
        arrays = self._shard.arrays()
        documents = np.flatnonzero(np.diff(arrays["offsets"]))
        if "records" not in arrays or self._shard.summary.siblings == "chunks":
            return documents
        _, firsts = np.unique(arrays["records"][documents], return_index=True)
        return documents[firsts]
