"""Which sources a split has, and which of their documents."""

import functools
import logging
from collections.abc import Callable

from ..errors import MMDataError
from ..index.catalog import Catalog
from ..index.scan import list_source
from ..index.shards import FileShards, Shards
from ..index.synthetic import is_synthetic
from ..plan.windows import Selection
from ..recipe.recipe import Recipe
from ..recipe.sections import Source, Split
from ..recipe.specs import PlanSpec
from ..sources.discover import NoFiles, may_have_splits
from ..sources.files import Contents
from ..storage.urls import file_name, is_url
from .ranges import document_ranges

log = logging.getLogger("megatron_mmdata")


def sources_in(recipe: Recipe, split: str, contents_of: Callable[[Source], Contents] | None = None) -> list[Source]:
    """Those that may have documents in it. A folder's own split overrules the recipe's share."""
    by_recipe, read = set(recipe.sources_of(split)), contents_of or functools.partial(list_source, recipe.index_spec())

    def is_in_split(source: Source) -> bool:
        if not (is_synthetic(source) or source.split) and may_have_splits(source):
            try:
                return read(source).has_split(split, recipe.split)
            except MMDataError as error:  # it is raised again if the source is opened, unless it was an outage
                if source.weight != 0 and not isinstance(error, NoFiles) and any(map(is_url, source.path)):
                    raise
        return source in by_recipe

    return list(filter(is_in_split, recipe.sources))


def selection_of(spec: PlanSpec, catalog: Catalog, shards: Shards) -> Selection:
    """Return which of a source's documents are in the split."""
    source = shards.source
    contents = Contents() if is_synthetic(source) else catalog.contents(source)
    shares = contents.shares(spec.held_out)
    if source.split or spec.split in contents.own_splits() or (spec.split == "train" and not shares.holds_out):
        return Selection()
    if shares.by == "range":
        return Selection(ranges=document_ranges(shards, shares.bounds_of(spec.split), spec.objective))
    return Selection(draws=shares.draws_of(spec.split))


def report_splits(asked: Split, catalog: Catalog, shards: Shards, excludes: bool) -> None:
    if not isinstance(shards, FileShards):
        return
    source, files = shards.source, zip((entry.shard for entry in shards.entries), shards.names, strict=True)
    shares = Split() if source.split else catalog.contents(source).shares(asked)
    overruled = " and ".join(f"`split.{key}`" for key in ("valid", "test") if vars(shares)[key] != vars(asked)[key])
    if not source.split and overruled:
        log.warning("Source %r: its folder has splits of its own, in place of %s.", source.name, overruled)
    repeated = next((file for file, name in files if not file.name and name != file_name(file.path)), None)
    if repeated and (excludes or (shares.holds_out and shares.by == "position")):
        log.warning(
            "Source %r has several files of one name, such as %s. If files are added, held-out documents can move "
            "into training, and `exclude` can name others. For a new run, give the source `shard_names: path`.",
            source.name,
            repeated.path,
        )
