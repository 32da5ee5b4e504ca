"""Opens and plans the streams that a training job would."""

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS, Source
from ..recipe.topology import Topology
from ..runtime.progress import Progress
from ..stream.sources import gone_sources
from ..stream.splits import sources_in
from ..stream.stream import Stream

QUICK_DOCUMENTS = 100_000
"""So many are planned too soon for anyone to watch."""


def settled_align(recipe: Recipe, given: int | None, topology: Topology | None = None) -> int:
    """`given` is `--align`."""
    if given and recipe.align not in ("auto", given):
        raise RecipeError(f"`--align` is {given}, but the recipe has `align: {recipe.align}`. Remove one.")
    return (topology or Topology()).settle_align(recipe.with_align(given) if given else recipe)


def sources_on_disk(recipe: Recipe, catalog: Catalog) -> list[Source]:
    """A retired source may be gone."""
    gone = gone_sources(recipe, catalog, list(recipe.sources))
    return [source for source in recipe.sources if source.name not in gone] or list(recipe.sources)


def open_streams(recipe: Recipe, align: int) -> dict[str, Stream]:
    """By split."""
    return {split: Stream(recipe, split, align=align, indexing="all") for split in SPLITS if sources_in(recipe, split)}


def plan_first_epochs(streams: dict[str, Stream]) -> None:
    """The counts of rows stay beside the index, where a job finds them."""
    subsets = [
        (subset, stream.shards[subset.source])
        for stream in streams.values()
        for subset in stream.plan.subsets
        if subset.source in stream.shards and not subset.plan.is_empty()
    ]
    sizes = [sum(shard.summary.documents for shard in shards) for _, shards in subsets]
    with Progress("planning", sum(sizes), " documents") as bar:
        for (subset, _), size in zip(subsets, sizes, strict=True):
            rows, before = 1, bar.n
            while size > QUICK_DOCUMENTS and (done := subset.plan.progress(rows)[0]) < 0.98:
                bar.update(before + int(done * size) - bar.n)
                rows += 1 + int(0.01 * rows / done)  # about a hundredth of the epoch
            subset.plan.epoch_rows()
            bar.update(before + size - bar.n)
    for stream in streams.values():
        stream.plan.save()
