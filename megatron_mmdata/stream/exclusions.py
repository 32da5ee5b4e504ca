"""Finds the documents that a recipe's `exclude` lists name."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ..errors import RecipeError, shown
from ..index.lookup import document_id, find_documents
from ..index.shards import Shards
from ..plan.plan import Exclusions
from ..plan.source import document_number
from ..recipe.recipe import Recipe


def excluded_names(recipe: Recipe, split: str, sources: Collection[str]) -> dict[str, int]:
    """The row from which each is excluded. Those of sources that this stream does not read are left out."""
    lists = [(0, recipe.exclude), *((phase.from_row, phase.exclude) for phase in recipe.phases if split == "train")]
    others = tuple(f"{source.name}/" for source in recipe.sources if source.name not in sources)
    starts = {name: start for start, names in reversed(lists) for name in names}
    return {name: start for name, start in starts.items() if not name.startswith(others)}


def find_exclusions(recipe: Recipe, split: str, sources: Mapping[str, Shards]) -> tuple[Exclusions, dict[str, int]]:
    """And the row from which each is excluded, by its full name."""
    starts = excluded_names(recipe, split, sources)
    by_name: dict[str, int] = {}
    by_source: dict[str, dict[int, int]] = defaultdict(dict)
    unknown = set(starts)
    for name, source, shard, document in sorted(find_documents(sources, starts), key=lambda hit: starts[hit[0]]):
        by_source[source].setdefault(document_number(shard.number, document), starts[name])
        by_name.setdefault(document_id(source, shard, shard.key(shard.held_arrays(), document)), starts[name])
        unknown.discard(name)

    if split == "train" and unknown:
        more = f", and {len(unknown) - 1} more such" if len(unknown) > 1 else ""
        raise RecipeError(
            f"`exclude` has {shown(min(unknown))}, which names no sample that is trained on{more}. "
            "Write SOURCE/SHARD:KEY, as `mmdata show` prints it."
        )
    return Exclusions(by_source), by_name
