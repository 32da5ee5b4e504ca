"""Takes the files that are held out from among a source's training files, however the paths to them are spelled."""

import functools
import itertools
import math
import operator
import os
from collections import defaultdict
from typing import NamedTuple

import xxhash

from ..errors import RecipeError
from ..formats.base import byte_range
from ..formats.records import ShardFile
from ..recipe.sections import Condition, Source, Value, Where
from ..storage.files import exists, open_file, status_of
from ..storage.urls import file_name, is_url, object_name
from .files import Contents, NoFiles

HEAD_BYTES = 1 << 14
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

    def __init__(self, files: list[HeldOutFile], *, compares_urls: bool = True) -> None:
        """Each look at a URL is a request. With `compares_urls`, one is compared with the files of its own name."""
        self._by_object: dict[str, list[HeldOutFile]] = defaultdict(list)
        self._by_size: dict[int, list[HeldOutFile]] = defaultdict(list)
        self._by_name: dict[str, list[HeldOutFile]] = defaultdict(list)
        self._size_of = functools.cache(_size_of)
        self._head_of = functools.cache(_head_of)
        for file in files:
            path = file.shard.path
            self._by_object[object_name(path)].append(file)
            if not is_url(path):
                self._by_size[self._size_of(path)].append(file)
            if compares_urls:
                self._by_name[file_name(path)].append(file)

    def like(self, shard: ShardFile) -> list[HeldOutFile]:
        """Returns the held-out files that have this shard's records."""
        if not self._by_object:
            return []
        path = shard.path
        candidates = self._by_name.get(file_name(path), [])
        if self._by_size and not is_url(path):
            candidates = [*candidates, *self._by_size.get(self._size_of(path), ())]
        same = self._by_object.get(object_name(path), [])
        copies = [
            file for file in dict.fromkeys(candidates) if file not in same and self._is_copy(file.shard.path, path)
        ]
        return [file for file in (*same, *copies) if file.shard.option("records") == shard.option("records")]

    def _is_copy(self, one: str, other: str) -> bool:
        size = self._size_of(one)
        if not size or self._size_of(other) != size or self._head_of(one) != self._head_of(other):
            return False
        if not is_url(one) and not is_url(other) and os.path.samefile(one, other):
            return True
        with open_file(one) as left, open_file(other) as right:
            return all(map(operator.eq, byte_range(left, 0, size), byte_range(right, 0, size)))


def _size_of(path: str) -> int:
    """Returns a file's size, or 0 if it is not there. That is reported when it is read."""
    is_there = exists(path) if is_url(path) else os.path.exists(path)
    return status_of(path).size if is_there else 0


def _head_of(path: str) -> int:
    with open_file(path) as file:
        return xxhash.xxh3_64_intdigest(file.read(HEAD_BYTES))


def remove_held_out(contents: Contents, source: Source, of_other_sources: HeldOutFiles) -> None:
    """Passes over the training files that another source, or the source's own folder, holds out."""
    own_files = [HeldOutFile(shard, source) for shard in contents.shards if not _is_trained(shard)]
    own = HeldOutFiles(own_files, compares_urls=False)
    kept = []
    removed: list[HeldOutFile] = []
    for shard in contents.shards:
        same = [*own.like(shard), *of_other_sources.like(shard)] if _is_trained(shard) else []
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
