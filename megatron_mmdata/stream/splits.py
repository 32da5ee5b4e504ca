"""Says which sources a split has, and which of their documents."""

import functools
import logging
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import MMDataError
from ..formats.megatron_bin import Sequences, has_idx
from ..index.catalog import Catalog, list_source
from ..index.shard import Shard
from ..index.shards import Shards
from ..plan.windows import DocumentRange, Selection
from ..recipe.recipe import Recipe
from ..recipe.sections import Source, Split
from ..recipe.specs import PlanSpec
from ..sources.discover import NoFiles, may_have_splits
from ..sources.files import Contents
from ..storage.urls import is_url

log = logging.getLogger("megatron_mmdata")

AFTER_ALL_DOCUMENTS = 2**32 - 1


def sources_in(recipe: Recipe, split: str, contents_of: Callable[[Source], Contents] | None = None) -> list[Source]:
    """Returns the sources that may have documents in a split. A folder's own splits overrule the recipe's shares."""
    by_recipe = set(recipe.sources_of(split))
    list_contents = contents_of or functools.partial(list_source, recipe.index_spec())

    def is_in_split(source: Source) -> bool:
        if source.split or not may_have_splits(source):
            return source in by_recipe
        try:
            contents = list_contents(source)
            # A synthetic source has no files, and goes by the recipe.
            return contents.has_split(split, recipe.split) if contents.shards else source in by_recipe
        except MMDataError as error:
            # The error comes again when the source is opened. An outage may not, and would then change the split.
            may_be_outage = not isinstance(error, NoFiles) and any(is_url(path) for path in source.path)
            if may_be_outage and source.weight != 0:
                raise
            return source in by_recipe

    return [source for source in recipe.sources if is_in_split(source)]


def selection_of(spec: PlanSpec, catalog: Catalog, shards: Shards) -> Selection:
    """Returns which of a source's documents are in the split."""
    source = shards.source
    contents = catalog.contents(source)
    shares = contents.shares(spec.held_out)
    has_own_files = source.split or spec.split in contents.own_splits()
    if has_own_files or (spec.split == "train" and not shares.holds_out):
        return Selection()
    if shares.by == "range":
        return Selection(ranges=_document_ranges(shards, shares.bounds_of(spec.split), spec.objective))
    return Selection(draws=shares.draws_of(spec.split))


def report_splits(asked: Split, catalog: Catalog, shards: Shards, has_exclusions: bool) -> None:
    """Warns if a source is not split as the recipe asks, or if adding files to it would move its documents."""
    source = shards.source
    shares = Split()
    if not source.split:
        shares = catalog.contents(source).shares(asked)
        overruled = [f"`split.{key}`" for key in ("valid", "test") if getattr(shares, key) != getattr(asked, key)]
        if overruled:
            message = "Source %r: its folder has splits of its own, in place of %s."
            log.warning(message, source.name, " and ".join(overruled))

    goes_by_names = has_exclusions or (shares.holds_out and shares.by == "position")
    repeated = shards.repeated_file()
    if repeated and goes_by_names:
        log.warning(
            "Source %r has several files of one name, such as %s. If files are added, held-out documents can move "
            "into training, and `exclude` can name others. For a new run, give the source `shard_names: path`.",
            source.name,
            repeated,
        )


class _Elements(Protocol):
    """_Elements are the things in one shard that Megatron would count, to give each split a range of them."""

    count: int

    def document_at(self, element: int) -> int:
        """Returns the first document of the record that holds this element."""


def _document_ranges(shards: Shards, bounds: tuple[float, float], objective: str) -> tuple[DocumentRange, ...]:
    """Returns each shard's documents that lie between two shares of the source, as Megatron's `--split` finds them.

    A source of several files is counted as one dataset, with its files in order. Every shard is indexed first.
    """
    elements_by_shard = [_elements_of(shard, objective) for shard in shards]
    total = sum(elements.count for elements in elements_by_shard)
    first = round(bounds[0] * total)
    end = round(bounds[1] * total)
    ranges = []
    before = 0
    for elements in elements_by_shard:
        ranges.append((_document_after_cut(elements, first - before), _document_after_cut(elements, end - before)))
        before += elements.count
    return tuple(ranges)


def _document_after_cut(elements: _Elements, element: int) -> int:
    """Returns a shard's first document after a cut before this element, which may lie in another shard."""
    if element >= elements.count:
        return AFTER_ALL_DOCUMENTS
    return elements.document_at(element) if element > 0 else 0


def _elements_of(shard: Shard, objective: str) -> _Elements:
    """Returns what is counted in a shard by the dataset of Megatron's that would read it."""
    has_chunks = shard.summary.siblings == "chunks"
    if objective == "mlm" and not has_chunks:  # BERT's dataset counts documents, empty or not
        return _Records(shard)
    if has_idx(shard.file):
        return _Sequences(shard, Sequences(shard.file))
    if shard.summary.all_trained or has_chunks:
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
    """Counts the sequences of a .bin, as `GPTDataset` does.

    A document that a cut would divide goes after the cut, so that no held-out sequence is trained on.
    """

    def __init__(self, shard: Shard, sequences: Sequences) -> None:
        self._records = _Records(shard)
        self._sequences = sequences
        self.count = sequences.count

    def document_at(self, element: int) -> int:
        return self._records.document_at(self._sequences.document_of(element))


class _Texts:
    """Counts the texts that have tokens, since `preprocess_data.py` writes no sequence for an empty one.

    A chunk of a long sequence is a text of its own. Texts that `where` leaves out count too, so that a new filter moves
    no document.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        summary = shard.summary
        self.count = len(self._first_documents()) if summary.filtered or summary.breaks else summary.documents

    def document_at(self, element: int) -> int:
        return int(self._first_documents()[element])

    def _first_documents(self) -> NDArray[np.intp]:
        """Returns the first document of each text."""
        arrays = self._shard.arrays()
        documents = np.flatnonzero(np.diff(arrays["offsets"]))
        if "records" not in arrays or self._shard.summary.siblings == "chunks":
            return documents
        _, firsts = np.unique(arrays["records"][documents], return_index=True)
        return documents[firsts]
