"""Finds the sources that a stream reads, their blend, and the documents of theirs that the recipe excludes."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..encode.tokenize import delimiters_of
from ..errors import DataError, RecipeError, shown
from ..index.catalog import Catalog
from ..index.lookup import document_id, find_documents
from ..index.shard import Shard
from ..index.shards import Shards
from ..plan.blend import Blends, blends_of
from ..plan.plan import Exclusions
from ..plan.source import GoneSubset, document_number
from ..recipe.recipe import Recipe
from ..recipe.schema import suggestion
from ..recipe.sections import Source
from ..runtime import process
from ..sources.discover import NoFiles
from .splits import sources_in

log = logging.getLogger("megatron_mmdata")

SAMPLE_DOCUMENTS = 64
"""The first and last ids of this many documents show how a source of stored ids delimits them."""
MIN_SAMPLE_DOCUMENTS = 9
"""Fewer documents than this may begin or end alike by chance."""


class Sources(NamedTuple):
    """Sources are what one stream draws from."""

    shards: dict[str, Shards]
    """The shards of each source whose files are there."""
    blends: Blends
    gone: list[GoneSubset]
    """A stand-in for each retired source of the training stream whose files are not."""


def open_sources(recipe: Recipe, split: str, catalog: Catalog, once: bool, only: str | None) -> Sources:
    """Finds the sources of a stream, or `only` one source or group of them. It indexes nothing."""
    sources = sources_in(recipe, split, catalog.contents)
    if only is not None:
        if split == "train" and not once:
            raise RecipeError(
                "`source` is for a held-out split, or for one pass. To train on one source, list it alone."
            )
        sources = _select(only, sources, split)
    if once:
        sources = [replace(source, weight=None, groups=()) for source in sources]
    # One pass has no phases, just as a held-out split has none.
    phases = recipe.blends("test" if once else split, sources) if sources else []
    sources = [source for source in sources if any(source.name in weights for _, weights in phases)]
    if not sources:
        by_share = "" if split == "train" else f"set `split: {{{split}: 0.01}}`, or "
        raise RecipeError(f"The recipe has no {split} split. To get one, {by_share}add a source with `split: {split}`.")

    # The lines above may have taken weights and groups from a source. The index goes by the source as it was written.
    as_written = {source.name: source for source in recipe.sources}
    gone = {}
    if not (once and split == "train"):  # one pass over the training data needs every source
        gone = gone_sources(recipe, catalog, [as_written[source.name] for source in sources])
    present = [source for source in sources if source.name not in gone]
    if not present:
        raise gone[sources[0].name]
    _report_gone(gone, split)

    stand_ins = []
    if split == "train":
        stand_ins = [GoneSubset(name, as_written[name].max_epochs, str(error)) for name, error in gone.items()]
    elif gone:
        phases = recipe.blends(split, present)
    shards = {source.name: catalog.find(as_written[source.name], split) for source in present}
    return Sources(shards, blends_of(phases, _parents_of(sources)), stand_ins)


def gone_sources(recipe: Recipe, catalog: Catalog, sources: Sequence[Source]) -> dict[str, DataError]:
    """Returns the sources that the recipe retires and whose files are not there, each with the error that says so."""
    gone: dict[str, DataError] = {}
    for source in sources:
        if recipe.retires(source):
            try:
                catalog.contents(source)
            except NoFiles as error:
                gone[source.name] = error
    return gone


def validation_sets(recipe: Recipe) -> list[str]:
    """Returns the names of the entries of `sources` that may have a valid split. A group is one entry."""
    names = [source.lineage()[0].name for source in sources_in(recipe, "valid")]
    return list(dict.fromkeys(names))


def _select(name: str, sources: Sequence[Source], split: str) -> list[Source]:
    """Returns the source or the group's members of this name, as they would be if the recipe listed nothing else."""
    selected = []
    known = []
    for source in sources:
        lineage = [entry.name for entry in source.lineage()]
        known += lineage
        if name == source.name:
            selected.append(replace(source, weight=None, groups=()))
        elif name in lineage:
            inner_groups = source.groups[lineage.index(name) + 1 :]
            selected.append(replace(source, groups=inner_groups))
    if not selected:
        known = list(dict.fromkeys(known))
        raise RecipeError(
            f"{shown(name)} is no source or group with a {split} split.{suggestion(str(name), known)} "
            f"Known: {', '.join(known)}."
        )
    return selected


def _parents_of(sources: Sequence[Source]) -> dict[str, str | None]:
    """Returns the group that each source and group is in, or None for those at the top level."""
    parents: dict[str, str | None] = {}
    for source in sources:
        parent = None
        for entry in source.lineage():
            parents[entry.name] = parent
            parent = entry.name
    return parents


def _report_gone(names: Collection[str], split: str) -> None:
    if process.rank() != 0:
        return
    fate = "It must be retired before the first row that is read" if split == "train" else f"The {split} split lacks it"
    for name in names:
        log.warning("Source %r is no longer on disk. %s.", name, fate)


class Excluded(NamedTuple):
    """Excluded are the documents that a recipe's `exclude` lists name, in the two forms that a stream needs."""

    exclusions: Exclusions
    starts: dict[str, int]
    """The row from which each document is excluded, by its full name."""


def excluded_names(recipe: Recipe, split: str, sources: Collection[str]) -> dict[str, int]:
    """Returns the row from which each name is excluded. Names in sources other than these are left out."""
    starts = {}
    if split == "train":
        for phase in reversed(recipe.phases):  # a name's earliest row wins
            starts.update(dict.fromkeys(phase.exclude, phase.from_row))
    starts.update(dict.fromkeys(recipe.exclude, 0))
    other_sources = tuple(f"{source.name}/" for source in recipe.sources if source.name not in sources)
    return {name: start for name, start in starts.items() if not name.startswith(other_sources)}


def find_exclusions(recipe: Recipe, split: str, sources: Mapping[str, Shards]) -> Excluded:
    """Looks up the documents that the recipe excludes. For training, it raises if a name matches none."""
    starts = excluded_names(recipe, split, sources)
    by_full_name: dict[str, int] = {}
    by_source: dict[str, dict[int, int]] = defaultdict(dict)
    unmatched = set(starts)
    # Several names may match one document, and then the earliest row wins.
    matches = sorted(find_documents(sources, starts), key=lambda match: starts[match[0]])
    for name, source, shard, document in matches:
        full_name = document_id(source, shard, shard.key(shard.held_arrays(), document))
        by_full_name.setdefault(full_name, starts[name])
        by_source[source].setdefault(document_number(shard.number, document), starts[name])
        unmatched.discard(name)

    if split == "train" and unmatched:
        more = f", and {len(unmatched) - 1} more such" if len(unmatched) > 1 else ""
        raise RecipeError(
            f"`exclude` has {shown(min(unmatched))}, which names no sample that is trained on{more}. "
            "Write SOURCE/SHARD:KEY, as `mmdata show` prints it."
        )
    return Excluded(Exclusions(by_source), by_full_name)


def report_delimiters(catalog: Catalog, sources: Mapping[str, Shards]) -> None:
    """Warns if the documents of a causal model may not begin and end as the user expects."""
    if catalog.spec.objective != "causal":
        return
    has_text = False
    for shards in sources.values():
        with_documents = [shard for shard in shards.known() if shard.summary.documents]
        if not with_documents:
            continue
        shard = with_documents[0]
        if shard.summary.text_tokens:
            has_text = True
        elif shard.holds_ids:
            _report_delimiters_of_ids(catalog, shards.source, shard)
    if has_text:
        _report_delimiters_of_text(catalog)


def _report_delimiters_of_text(catalog: Catalog) -> None:
    spec = catalog.spec
    tokenizer = catalog.tokenizer
    if spec.bos is None and not spec.processor_adds_bos and (bos := tokenizer.added_bos()) is not None:
        log.warning(
            "`tokenizer` %r puts a BOS (id %d) before every text, in Transformers and in preprocess_data.py. "
            "These documents get none. Write `bos: true` to add it or, to go on as before, `bos: false`.",
            tokenizer.name,
            bos,
        )
    if spec.eos is None and (end_of_text := tokenizer.end_of_text()):
        log.warning(
            'Plain text ends in %s, which ends a turn of a chat for `tokenizer` %r. Write `eos: "%s"` to end it as '
            "a document or, to go on as before, `eos: true`.",
            tokenizer.named_tokens()["eos_token"],
            tokenizer.name,
            end_of_text,
        )


def _report_delimiters_of_ids(catalog: Catalog, source: Source, shard: Shard) -> None:
    """Warns about stored ids. Nothing is added to those: `bos` and `eos` only say what `fim` leaves in its place."""
    spec = catalog.spec
    if spec.bos is None and spec.eos is None and not source.fim:
        return
    delimiters = delimiters_of(spec, catalog.tokenizer)
    special_ids = catalog.tokenizer.vocabulary.special_ids
    arrays = shard.arrays()
    offsets = np.unique(arrays["offsets"][: SAMPLE_DOCUMENTS + 1])  # this skips the empty documents

    def report(key: str, is_given: bool, expected: int | None, ids: NDArray[np.integer]) -> None:
        """Warns about one end of the documents, which have these `ids` there."""
        if is_given:
            if expected is not None and len(ids) and expected not in ids:
                message = "Source %r is ids already, so `%s` adds nothing to it, and its documents lack the id %d."
                log.warning(message, source.name, key, expected)
        elif source.fim and len(ids) >= MIN_SAMPLE_DOCUMENTS:
            is_delimiter = (ids == ids[0]).all()
            if is_delimiter and ids[0] not in (expected, *special_ids):
                message = "Source %r: each document has the id %d at one end, and `fim` moves it. Write `%s: %d`."
                log.warning(message, source.name, ids[0], key, ids[0])

    report("bos", spec.bos is not None, delimiters.head, arrays["tokens"][offsets[:-1]])
    report("eos", spec.eos is not None, delimiters.tail, arrays["tokens"][offsets[1:] - 1])
