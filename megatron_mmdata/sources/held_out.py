"""Takes the files that are held out from among a source's training files, however the paths to them are spelled."""

import itertools
import math
import operator
import os
from collections import defaultdict
from typing import NamedTuple

from ..errors import RecipeError
from ..formats.base import byte_range
from ..formats.records import ShardFile
from ..recipe.sections import Condition, Source, Value, Where
from ..storage.files import open_file, status_of
from ..storage.urls import file_name, is_url, object_name
from .files import Contents, NoFiles

HELD_OUT_BY = "it is held out by the source "
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class HeldOutFile(NamedTuple):
    """A HeldOutFile is a shard of a valid or a test split."""

    shard: ShardFile
    source: Source


class HeldOutFiles:
    """HeldOutFiles know a held-out file by another path to it, by a link, or by a copy."""

    def __init__(self, files: list[HeldOutFile]) -> None:
        self._files = files
        self._by_name = defaultdict(list)
        self._by_size = defaultdict(list)
        for file in files:
            self._by_name[file_name(file.shard.path)].append(file)
            if size := _local_size(file.shard.path):
                self._by_size[size].append(file)

    def like(self, shard: ShardFile) -> list[HeldOutFile]:
        """Returns the held-out files that have this shard's records. A URL is compared with those of its name."""
        candidates = [*self._by_name.get(file_name(shard.path), ())]
        if self._by_size:
            candidates += self._by_size.get(_local_size(shard.path), ())
        return [
            file
            for file in dict.fromkeys(candidates)
            if file.shard.option("records") == shard.option("records") and _have_same_bytes(file.shard.path, shard.path)
        ]


def remove_held_out(contents: Contents, source: Source, of_other_sources: list[HeldOutFile]) -> None:
    """Passes over the training files that another source, or the source's own folder, holds out."""
    own = [HeldOutFile(shard, source) for shard in contents.shards if not _is_trained(shard)]
    if source.split in ("valid", "test") or not (own or of_other_sources):
        return
    held_out = HeldOutFiles([*own, *of_other_sources])
    kept = []
    removed: list[HeldOutFile] = []
    for shard in contents.shards:
        same = held_out.like(shard) if _is_trained(shard) else []
        leaks = [file for file in same if _takes_whole_file(file, source, shard)]
        if leaks:
            removed.append(leaks[0])
            contents.passed_over[shard.path] = why_held_out(leaks[0].source)
        else:
            kept.append(shard)
    if removed and not any(map(_is_trained, kept)):
        raise NoFiles(
            f"Source {source.name!r} has nothing left to train on, since the source {removed[0].source.name!r} holds "
            f"out all its files, such as {removed[0].shard.path}. To hold out a share of them instead, write "
            "`split: {valid: 0.01}` in the recipe."
        )
    contents.shards = kept


def why_held_out(source: Source) -> str:
    return f"{HELD_OUT_BY}{source.name!r}"


def _is_trained(shard: ShardFile) -> bool:
    return shard.split in (None, "train")


def _takes_whole_file(file: HeldOutFile, source: Source, shard: ShardFile) -> bool:
    """Returns whether a held-out source has all of a file. It raises if the two sources may share only some records."""
    where = file.source.where
    if not where or file.source is source:
        return True
    is_marked_by_records = all(any(condition.field == "split" for condition in conditions) for conditions in where)
    if is_marked_by_records or _are_disjoint(where, source.where):
        return False
    raise RecipeError(
        f"The sources {source.name!r} and {file.source.name!r} both read {shard.path}, and the records that the second "
        "holds out may be trained on. Give the first a `where` that leaves them out."
    )


def _are_disjoint(one: Where, other: Where) -> bool:
    """Returns whether no record can meet both filters."""
    return bool(other) and all(_contradict((*left, *right)) for left, right in itertools.product(one, other))


def _contradict(conditions: tuple[Condition, ...]) -> bool:
    """Returns whether no value of some field meets all the conditions on it. Only values at their bounds can."""
    for field in {condition.field for condition in conditions}:
        own = [condition for condition in conditions if condition.field == field]
        bounds = [value for each in own for value in (each.value if isinstance(each.value, tuple) else [each.value])]
        tried = [value for bound in bounds for value in _values_around(bound)]
        if not any(all(_meets(value, condition) for condition in own) for value in tried):
            return True
    return False


def _values_around(bound: Value) -> list[Value]:
    if isinstance(bound, bool):
        return [False, True]
    if isinstance(bound, str):
        return ["", bound, f"{bound}\0"]
    return [math.nextafter(bound, -math.inf), bound, math.nextafter(bound, math.inf)]


def _meets(value: Value, condition: Condition) -> bool:
    if isinstance(condition.value, tuple):
        return (value in condition.value) == (condition.operator == "in")
    if isinstance(value, str) != isinstance(condition.value, str):
        return True  # a table of strings compares them as numbers, so nothing is known
    return bool(COMPARISONS[condition.operator](value, condition.value))


def _local_size(path: str) -> int:
    """Returns a file's size, or 0 for a URL or a file that is not there."""
    return 0 if is_url(path) or not os.path.exists(path) else os.path.getsize(path)


def _have_same_bytes(one: str, other: str) -> bool:
    if object_name(one) == object_name(other):
        return True
    if not is_url(one) and not is_url(other) and os.path.samefile(one, other):
        return True
    size = status_of(one).size
    if not size or status_of(other).size != size:
        return False
    with open_file(one) as left, open_file(other) as right:
        return all(map(operator.eq, byte_range(left, 0, size), byte_range(right, 0, size)))
