"""Finds the sources that a stream reads, and their blend."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import DataError, RecipeError, shown
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..plan.blend import Blends, blends_of
from ..plan.source import GoneSubset
from ..recipe.recipe import Recipe
from ..recipe.schema import suggestion
from ..recipe.sections import Source, parents_of
from ..runtime import process
from ..sources.discover import NoFiles
from .exclude_lists import ExcludeList, exclude_lists
from .files import Past, open_files
from .splits import sources_in

log = logging.getLogger("megatron_mmdata")


class Sources(NamedTuple):
    """Sources are what one stream draws from."""

    shards: dict[str, Shards]
    """The shards of each source whose files are there."""
    blends: Blends
    gone: list[GoneSubset]
    """A stand-in for each retired source of the training stream whose files are not."""
    left_out: set[str]
    absent: dict[str, int]
    """These two are the entries of `exclude` that name whole shards, as `Opened` has them."""


def open_sources(
    recipe: Recipe,
    split: str,
    catalog: Catalog,
    once: bool,
    only: str | None,
    lists: Sequence[ExcludeList],
    pasts: Mapping[str, Past],
) -> Sources:
    """Finds the sources of a stream, or `only` one source or group of them. It indexes nothing."""
    sources = sources_in(recipe, split, catalog)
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
    found = Sources({}, blends_of(phases, parents_of(sources)), stand_ins, set(), {})
    for source in present:
        past = pasts.get(source.name, Past())
        opened = open_files(recipe, catalog, as_written[source.name], split, lists, past, once=once)
        found.shards[source.name] = opened.shards
        found.left_out.update(opened.left_out)
        found.absent.update(opened.absent)
    return found


def find_whole(recipe: Recipe, catalog: Catalog, sources: Sequence[Source] | None = None) -> list[Shards]:
    """Returns the units that any split or phase reads, of those `sources` that are on disk. It indexes nothing."""
    sources = recipe.sources if sources is None else sources
    gone = gone_sources(recipe, catalog, sources)
    lists = exclude_lists(recipe, "train")
    present = [source for source in sources if source.name not in gone]
    return [open_files(recipe, catalog, source, None, lists, Past()).shards for source in present]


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


def _report_gone(names: Collection[str], split: str) -> None:
    if process.rank() != 0:
        return
    fate = "It must be retired before the first row that is read" if split == "train" else f"The {split} split lacks it"
    for name in names:
        log.warning("Source %r is no longer on disk. %s.", name, fate)
