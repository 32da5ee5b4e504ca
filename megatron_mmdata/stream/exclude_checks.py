"""Stops a start whose `exclude` can be seen to match nothing, since the documents that were meant would be trained on.

The checks index nothing and open only a few units, so a wrong key in a shard that the run has not reached passes.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..errors import RecipeError, shown
from ..index.lookup import LINE, numbering_of
from ..index.values import Hashes, are_among, hash_values
from ..recipe.recipe import Recipe
from ..runtime import process
from .exclude_lists import ExcludeList, head_of
from .exclusions import Exclusions

log = logging.getLogger("megatron_mmdata")

MAX_OPENED_UNITS = 256
HOW_TO_NAME = "Write SOURCE/SHARD:KEY, as `mmdata show` prints it, or SOURCE/SHARD."


class _Survey(NamedTuple):
    """A _Survey is what the indexed units show of the names that some lists may have."""

    names: Hashes
    """The sorted hashes of the names in the files that were looked at."""
    unseen_heads: set[str]
    """The heads of the files that were not."""
    may_have_unseen_keys: bool
    """Whether a bare key may be in one of those."""


def check_exclusions(exclusions: Exclusions, recipe: Recipe, accepted: Collection[str]) -> None:
    """Raises if an entry matches nothing. The `accepted` names are whole shards, or passed an earlier start."""
    sources = exclusions.sources
    for each in exclusions.lists:
        if each.field:
            _check_field(each, exclusions)
        elif each.file and len(each.hashes):
            _check_file(Exclusions([each], sources), recipe, accepted)

    other_sources = tuple(f"{source.name}/" for source in recipe.sources if source.name not in sources)
    names = [
        name
        for each in exclusions.lists
        for name in each.names
        if name not in accepted and head_of(name) not in accepted and not name.startswith(other_sources)
    ]
    if names:
        _check_names(names, Exclusions([ExcludeList.of_names(names, 0)], sources))


def _check_names(names: list[str], exclusions: Exclusions) -> None:
    survey = _survey(exclusions)
    unmatched = []
    for name, is_found in zip(names, are_among(hash_values(names), survey.names), strict=True):
        head = head_of(name)
        is_bare = head not in exclusions.placed_heads
        if not (is_found or head in survey.unseen_heads or (is_bare and survey.may_have_unseen_keys)):
            unmatched.append(name)
    if unmatched:
        more = f", and {len(unmatched) - 1} more such" if len(unmatched) > 1 else ""
        raise RecipeError(
            f"`exclude` has {shown(min(unmatched))}, which names no sample that is trained on{more}. {HOW_TO_NAME}"
        )
    _check_numbering(exclusions)


def _check_file(exclusions: Exclusions, recipe: Recipe, accepted: Collection[str]) -> None:
    """Checks the form of a file's names. Some may match nothing, as when one list serves several corpora."""
    [names] = exclusions.lists
    _check_numbering(exclusions)
    own_prefixes = tuple(f"{source.name}/" for source in recipe.sources)
    known_heads = {*exclusions.placed_heads, *accepted}
    strays = [name for name in names.examples if head_of(name) not in known_heads]
    if not strays:
        return
    if len(strays) < len(names.examples) or any(name.startswith(own_prefixes) for name in strays):
        if process.rank() == 0 and not any(map(exclusions.may_match_bare_keys, exclusions.sources)):
            log.warning("%s has names such as %s, whose shards are not in this stream.", names.label, shown(strays[0]))
        return
    survey = _survey(exclusions)
    if not (exclusions.placed_heads or survey.may_have_unseen_keys or are_among(survey.names, names.hashes).any()):
        raise RecipeError(
            f"No line of {names.label} names a sample or a shard. If it lists the values of a field of the records, "
            f"give it that `field`. {HOW_TO_NAME}"
        )


def _check_field(values: ExcludeList, exclusions: Exclusions) -> None:
    assert values.field
    for shards in exclusions.sources.values():
        for shard in shards.examples():
            hashes = shard.field_hashes(values.field)
            if hashes is not None and hashes.any():
                return
    raise RecipeError(
        f"{values.label} lists values of the field {values.field!r}, which no source's records have. "
        "Give `field` the name that it has in the files."
    )


def _check_numbering(exclusions: Exclusions) -> None:
    """Raises if a name has a line's number where the records have rows' numbers, or the other way round."""
    examples = {head_of(name): name for each in exclusions.lists for name in each.examples}
    for source, shards in exclusions.sources.items():
        for shard in shards.examples():
            numbering = numbering_of(shard) if shard.summary.records else None
            suffix = shard.name.rpartition(".")[2]
            for number in exclusions.files_concerned(source) if numbering else ():
                if not shards.files[number].name.endswith(f".{suffix}"):
                    continue
                name = examples.get(exclusions.heads_of_file(source, number)[1], "")
                key = name.removeprefix(f"{source}/{shards.files[number].name}:")
                if key.isdecimal() if numbering == LINE else key.startswith(LINE):
                    right = f"{LINE}1" if numbering == LINE else "0"
                    raise RecipeError(
                        f"`exclude` has {shown(name)}, which names no sample: the key of that file's first record is "
                        f"{right!r}. {HOW_TO_NAME}"
                    )


def _survey(exclusions: Exclusions) -> _Survey:
    """Looks at the files that the lists concern, if they are indexed, until MAX_OPENED_UNITS have been opened."""
    names = [np.empty(0, np.uint64)]
    unseen_heads: set[str] = set()
    may_have_unseen_keys = False
    units_left = MAX_OPENED_UNITS
    for source, shards in exclusions.sources.items():
        has_unseen_files = False
        for number in exclusions.files_concerned(source):
            units = shards.units_of(number)
            if len(units) > units_left or shards.files[number].is_gone or shards.unknown(units):
                unseen_heads.update(exclusions.heads_of_file(source, number))
                has_unseen_files = True
                continue
            units_left -= len(units)
            for unit in units:
                names += exclusions.name_hashes(source, unit)
        may_have_unseen_keys |= has_unseen_files and exclusions.may_match_bare_keys(source)
    return _Survey(np.sort(np.concatenate(names)), unseen_heads, may_have_unseen_keys)
