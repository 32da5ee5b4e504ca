"""Says which sources a split has, and which of their documents."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import MMDataError, RecipeError
from ..examples.split_fields import Mark, chooses_by_split_field
from ..formats.megatron_bin import Sequences, has_idx
from ..index.catalog import Catalog, list_source
from ..index.format import Summary
from ..index.overlong import Fit
from ..index.shard import Shard
from ..index.shards import Shards, index_now
from ..plan.windows import ALL_DRAWS, DocumentRange, Selection
from ..recipe.recipe import Recipe
from ..recipe.sections import Source, Split
from ..recipe.specs import PlanSpec
from ..sources.discover import NoFiles, may_have_splits
from ..storage.urls import is_url

log = logging.getLogger("megatron_mmdata")

AFTER_ALL_DOCUMENTS = 2**32 - 1
NO_DRAWS = (0, 0)
SMALL_SOURCE_UNITS = 32
"""A start indexes all the units of such a source anyway."""
UNITS_SEARCHED_FOR_A_FIELD = 3
UNITS_SEARCHED_FOR_MARKS = 64


def sources_in(recipe: Recipe, split: str, catalog: Catalog | None = None) -> list[Source]:
    """Returns the sources that may have documents in a split.

    A folder's own splits overrule the recipe's shares. A source that has a held-out split by neither may have records
    that name it, so a few of its units are indexed.
    """
    by_recipe = set(recipe.sources_of(split))
    list_contents = catalog.contents if catalog else functools.partial(list_source, recipe.index_spec())

    def has_files_or_share(source: Source) -> bool:
        if not source.split and may_have_splits(source):
            with _leaving_errors_for_later(source):
                contents = list_contents(source)
                if contents.shards:  # A synthetic source has no files, and goes by the recipe.
                    return contents.has_split(split, recipe.split)
        return source in by_recipe

    found = set(filter(has_files_or_share, recipe.sources))
    others = [source for source in recipe.sources if source not in found and _follows_marks(source)]
    if split != "train" and others:
        catalog = catalog or Catalog(recipe.index_spec())
        for source in others:
            with _leaving_errors_for_later(source):
                if source.weight != 0 and _has_marked_records(catalog.find(source, "train"), split):
                    found.add(source)
    return [source for source in recipe.sources if source in found]


@contextlib.contextmanager
def _leaving_errors_for_later(source: Source) -> Iterator[None]:
    """Hides an error that comes again when the source is opened. An outage may not, and would then change a split."""
    try:
        yield
    except MMDataError as error:
        is_lasting = isinstance(error, NoFiles | RecipeError) or not any(is_url(path) for path in source.path)
        if not is_lasting and source.weight != 0:
            raise


def _follows_marks(source: Source) -> bool:
    """Returns whether the split that a record names holds. The recipe may say otherwise, by `split` or by `where`."""
    return not source.split and not chooses_by_split_field(source)


def _has_marked_records(shards: Shards, split: str) -> bool:
    """Returns whether some records name this split.

    The units that are searched follow from the source alone, so that every rank finds the same, whatever is indexed.
    """

    def summaries_of(count: int) -> list[Summary]:
        numbers = np.unique(np.linspace(0, len(shards) - 1, count).round().astype(int)).tolist()
        index_now([(shards, numbers)], budgeted=False)
        return [shards[number].summary for number in numbers]

    is_large = len(shards) > SMALL_SOURCE_UNITS
    if is_large and not any(summary.has_split_field for summary in summaries_of(UNITS_SEARCHED_FOR_A_FIELD)):
        return False
    summaries = summaries_of(UNITS_SEARCHED_FOR_MARKS)
    return any(summary.marked_valid if split == "valid" else summary.marked_test for summary in summaries)


def selection_of(spec: PlanSpec, catalog: Catalog, shards: Shards) -> Selection:
    """Returns which of a source's documents are in the split."""
    source = shards.source
    contents = catalog.contents(source)
    if source.split or spec.split in contents.own_splits():
        return Selection()
    mark = Mark[spec.split].value if _follows_marks(source) else None
    if mark == Mark.train:
        _refuse_all_held_out(shards)
    shares = contents.shares(spec.held_out)
    if spec.split == "train" and not shares.holds_out:
        return Selection(mark=mark)
    if spec.split != "train" and not getattr(shares, spec.split):
        return Selection(draws=NO_DRAWS, mark=mark)
    if shares.by == "range":
        return Selection(ranges=_document_ranges(shards, shares.bounds_of(spec.split), spec.objective), mark=mark)
    return Selection(draws=shares.draws_of(spec.split), by_content=shares.by == "content", mark=mark)


def _refuse_all_held_out(shards: Shards) -> None:
    total = shards.total
    if not shards.missing and 0 < total.documents == total.marked_valid + total.marked_test:
        raise RecipeError(
            f"Source {shards.source.name!r}: a field such as `split` holds out all of its {total.documents} documents. "
            f"Give the source `split: {'test' if total.marked_test else 'valid'}`, or `split: train` to train on them."
        )


def split_reads_draws(selection: Selection, summary: Summary) -> bool:
    """Returns whether the draws in a unit's index bear on which of its documents are in the split."""
    has_marks = selection.mark is not None and bool(summary.marked_valid or summary.marked_test)
    return has_marks or (selection.by_content and not summary.in_place)


def open_for(selection: Selection, shard: Shard, fit: Fit | None = None, bucket: int | None = None) -> _native.Shard:
    """Opens a unit so that the plan can select from it. A .bin has no draws, and goes by position in any case."""
    has_share = selection.draws not in (ALL_DRAWS, NO_DRAWS)
    by_position = has_share and (shard.summary.in_place or not selection.by_content)
    return shard.open(fit, bucket, by_position=by_position, plain_key=selection.by_content)


def in_split(shard: Shard, selection: Selection) -> NDArray[np.bool_]:
    """Returns which of a unit's documents the plan would take for the split, whether or not they have tokens."""
    documents = selection.ranges[shard.number] if selection.ranges else None
    opened = open_for(selection, shard)
    return _native.in_split(opened, selection.draws, documents, selection.by_content, selection.mark).view(bool)


def report_splits(asked: Split, catalog: Catalog, shards: Shards, has_exclusions: bool) -> None:
    """Says where a training source's split differs from the recipe's, or if new files would move its documents."""
    source = shards.source
    shares = Split()
    if not source.split:
        shares = catalog.contents(source).shares(asked)
        overruled = [f"`split.{key}`" for key in ("valid", "test") if getattr(shares, key) != getattr(asked, key)]
        if overruled:
            message = "Source %r: its folder has splits of its own, in place of %s."
            log.info(message, source.name, " and ".join(overruled))
    total = shards.total
    if _follows_marks(source) and (total.marked_valid or total.marked_test):
        message = "Source %r: of %d indexed documents, their own records hold out %d as valid and %d as test."
        log.info(message, source.name, total.documents, total.marked_valid, total.marked_test)

    goes_by_names = has_exclusions or (shares.holds_out and shares.by == "position")
    repeated = shards.repeated_file()
    if repeated and goes_by_names:
        log.warning(
            "Source %r has several files of one name, such as %s. If files are added, held-out documents can move "
            "into training, and `exclude` can name others. For a new run, give the source `shard_names: path`.",
            source.name,
            repeated,
        )


class _Cut(NamedTuple):
    """A _Cut lies before one document of a source."""

    unit: int
    document: int


class _Elements(Protocol):
    """_Elements are the things in a unit or a file that Megatron would count, to give each split a range of them."""

    count: int

    def cut_at(self, element: int) -> _Cut:
        """Returns the cut before the record that holds this element."""


def _document_ranges(shards: Shards, bounds: tuple[float, float], objective: str) -> tuple[DocumentRange, ...]:
    """Returns each unit's documents that lie between two shares of the source, as Megatron's `--split` finds them.

    A source of several files is counted as one dataset, with its files in order. Every unit is indexed first.
    """
    units = list(shards)
    stretches: list[_Elements] = []
    for file in range(len(shards.files)):
        stretches += _elements_of([units[number] for number in shards.units_of(file)], objective)
    total = sum(elements.count for elements in stretches)
    first, end = (_cut_before(stretches, round(bound * total), len(units)) for bound in bounds)
    return tuple((_document_after(first, unit), _document_after(end, unit)) for unit in range(len(units)))


def _cut_before(stretches: Sequence[_Elements], element: int, unit_count: int) -> _Cut:
    for elements in stretches:
        if element < elements.count:
            return elements.cut_at(element)
        element -= elements.count
    return _Cut(unit_count, 0)


def _document_after(cut: _Cut, unit: int) -> int:
    """Returns a unit's first document after a cut, which may lie in another unit."""
    if unit == cut.unit:
        return cut.document
    return AFTER_ALL_DOCUMENTS if unit < cut.unit else 0


def _elements_of(units: Sequence[Shard], objective: str) -> list[_Elements]:
    """Returns what is counted in one file's units by the dataset of Megatron's that would read the file."""
    has_chunks = any(unit.summary.siblings == "chunks" for unit in units)
    if objective == "mlm" and not has_chunks:  # BERT's dataset counts documents, empty or not
        return [_Records(unit) for unit in units]
    if has_idx(units[0].file):
        return [_Sequences(units)]
    if has_chunks or all(unit.summary.all_trained for unit in units):
        return [_Texts(unit) for unit in units]
    return [_Records(unit) for unit in units]


class _Records:
    """Counts every record, as `SFTDataset` counts the lines of its file."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.count = shard.summary.records

    def cut_at(self, element: int) -> _Cut:
        arrays = self._shard.arrays()
        document = int(np.searchsorted(arrays["records"], element)) if "records" in arrays else element
        return _Cut(self._shard.number, document)


class _Sequences:
    """Counts the sequences of a .bin, as `GPTDataset` does.

    A document that a cut would divide goes after the cut, so that no held-out sequence is trained on.
    """

    def __init__(self, units: Sequence[Shard]) -> None:
        self._units = units
        self._sequences = Sequences(units[0].file)
        self.count = self._sequences.count

    def cut_at(self, element: int) -> _Cut:
        records = [_Records(unit) for unit in self._units]
        return _cut_before(records, self._sequences.document_of(element), self._units[-1].number + 1)


class _Texts:
    """Counts the texts that have tokens, since `preprocess_data.py` writes no sequence for an empty one.

    A chunk of a long sequence is a text of its own. Texts that `where` leaves out count too, so that a new filter moves
    no document.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        summary = shard.summary
        self.count = len(self._first_documents()) if summary.filtered or summary.breaks else summary.documents

    def cut_at(self, element: int) -> _Cut:
        return _Cut(self._shard.number, int(self._first_documents()[element]))

    def _first_documents(self) -> NDArray[np.intp]:
        """Returns the first document of each text."""
        arrays = self._shard.arrays()
        documents = np.flatnonzero(np.diff(arrays["offsets"]))
        if "records" not in arrays or self._shard.summary.siblings == "chunks":
            return documents
        _, firsts = np.unique(arrays["records"][documents], return_index=True)
        return documents[firsts]
