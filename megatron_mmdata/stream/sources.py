"""Which sources a stream reads, and how they are blended."""

import logging
from dataclasses import replace
from typing import NamedTuple

from ..errors import DataError, RecipeError, shown
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..index.synthetic import is_synthetic
from ..plan.blend import Blends, blends_of
from ..plan.source import GoneSubset
from ..recipe.recipe import Recipe
from ..recipe.schema import suggestion
from ..recipe.sections import Source
from ..runtime import process
from ..sources.discover import NoFiles
from .splits import sources_in

log = logging.getLogger("megatron_mmdata")


class Sources(NamedTuple):
    shards: dict[str, Shards]
    blends: Blends
    gone: list[GoneSubset]


def open_sources(recipe: Recipe, split: str, catalog: Catalog, once: bool, only: str | None) -> Sources:
    """`only` names a source or a group. It indexes nothing."""
    sources = sources_in(recipe, split, catalog.contents)
    if only is not None:
        sources = _within(only, sources, split, once)
    if once:
        sources = [replace(source, weight=None, groups=()) for source in sources]
    blends = recipe.blends("test" if once else split, sources) if sources else []  # only training has phases
    sources = [source for source in sources if any(source.name in weights for _, weights in blends)]
    if not sources:
        share = "" if split == "train" else f"set `split: {{{split}: 0.01}}`, or "
        raise RecipeError(f"The recipe has no {split} split. To get one, {share}add a source with `split: {split}`.")

    listed = {source.name: source for source in recipe.sources}
    gone = {} if once and split == "train" else gone_sources(recipe, catalog, [listed[each.name] for each in sources])
    if len(gone) == len(sources):
        raise next(iter(gone.values()))
    if gone and split != "train":
        blends = recipe.blends(split, [source for source in sources if source.name not in gone])
    for name in gone if process.rank() == 0 else ():
        fate = (
            "It must be retired before the first row that is read"
            if split == "train"
            else f"The {split} split lacks it"
        )
        log.warning("Source %r is no longer on disk. %s.", name, fate)
    parents: dict[str, str | None] = {}
    for names in ([each.name for each in source.lineage()] for source in sources):
        parents |= zip(names, [None, *names], strict=False)
    return Sources(
        {each.name: catalog.find(listed[each.name], split) for each in sources if each.name not in gone},
        blends_of(blends, parents),
        [GoneSubset(name, listed[name].max_epochs, str(error)) for name, error in gone.items() if split == "train"],
    )


def gone_sources(recipe: Recipe, catalog: Catalog, sources: list[Source]) -> dict[str, DataError]:
    """Those that the recipe retires, and whose files are not there."""
    gone = {}
    for source in sources:
        if recipe.retires(source) and not is_synthetic(source):
            try:
                catalog.contents(source)
            except NoFiles as error:
                gone[source.name] = error
    return dict(gone)


def validation_sets(recipe: Recipe) -> list[str]:
    """The names of the entries of `sources` that may have a valid split. A group is one."""
    return list({source.lineage()[0].name: None for source in sources_in(recipe, "valid")})


def _within(name: str, sources: list[Source], split: str, once: bool) -> list[Source]:
    """As if the recipe listed nothing else."""
    if split == "train" and not once:
        raise RecipeError("`source` is for a held-out split, or for one pass. To train on one source, list it alone.")
    found, known = [], list({each.name: None for source in sources for each in source.lineage()})
    for source in sources:
        names = [each.name for each in source.lineage()]
        if name == source.name:
            found.append(replace(source, weight=None, groups=()))
        elif name in names:
            found.append(replace(source, groups=source.groups[names.index(name) + 1 :]))
    if not found:
        raise RecipeError(
            f"{shown(name)} is no source or group with a {split} split.{suggestion(str(name), known)} "
            f"Known: {', '.join(known)}."
        )
    return found
