"""Reads a recipe's `exclude` entries into lists that can hold millions of names or ids, and looks at no data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import DataError, RecipeError
from ..formats.text import open_text
from ..index.values import Hashes, are_among, hash_strings, hash_values
from ..recipe.recipe import Recipe
from ..recipe.sections import ExcludeFile
from ..storage.files import Status, exists, status_of
from ..storage.urls import public

MAX_LIST_CHARACTERS = 1 << 30
MAX_EXAMPLES = 1000


@dataclass(frozen=True, kw_only=True, eq=False)
class ExcludeList:
    """An ExcludeList is the names that one `exclude` has itself, or the lines of one of its files."""

    file: str | None = None
    field: str | None = None
    """If this is set, the entries are values of that field of the records, and not names."""
    from_row: int = 0
    names: tuple[str, ...] = ()
    """The names, unless they are in a file."""
    in_order: Hashes
    """The hash of each entry, as they are listed."""
    hashes: Hashes
    """The distinct hashes, sorted."""
    heads: Hashes
    """The distinct hashes of the `head_of` each name, sorted. They tell which shards the list names."""
    examples: tuple[str, ...]
    """A few names with distinct heads, for checks and messages."""

    @classmethod
    def of_names(cls, names: Sequence[str], from_row: int) -> "ExcludeList":
        """Returns the list of names that a recipe or a state has itself."""
        return replace(_list_of(_as_strings(names), has_names=True), from_row=from_row, names=tuple(names))

    @property
    def label(self) -> str:
        """Returns what messages call the list."""
        return f"`exclude`'s file {self.file}" if self.file else "`exclude`"

    @property
    def digest(self) -> str:
        """Returns a digest of the entries, which depends neither on their order nor on repetitions."""
        return f"{int(self.hashes.sum()):016x}"

    def first(self, count: int) -> "ExcludeList":
        """Returns the list as it was before more entries were added at its end."""
        return replace(self, in_order=self.in_order[:count], hashes=_distinct(self.in_order[:count]))

    def holds(self, names: Sequence[str]) -> NDArray[np.bool_]:
        """Returns whether the list has each of these names."""
        if self.field:
            return np.zeros(len(names), bool)
        return are_among(hash_values(names), self.hashes)


def head_of(name: str) -> str:
    """Returns a name up to its first colon. A shard's name and those of its documents have the same head."""
    return name.partition(":")[0]


def exclude_lists(recipe: Recipe, split: str) -> list[ExcludeList]:
    """Returns the lists that apply to a split, by their rows. Only training has phases."""
    entries_by_row = {0: recipe.exclude}
    if split == "train":
        entries_by_row.update((phase.from_row, phase.exclude) for phase in recipe.phases)
    lists = []
    for row, entries in entries_by_row.items():
        names = [entry for entry in entries if isinstance(entry, str)]
        if names:
            lists.append(ExcludeList.of_names(names, row))
        for entry in entries:
            if isinstance(entry, ExcludeFile):
                path = recipe.index_spec().locate(entry.file)
                if not exists(path):
                    raise RecipeError(f"`exclude` names the file {path}, which does not exist. Check the path.")
                read = _read_list(path, status_of(path), has_names=entry.field is None)
                lists.append(replace(read, file=public(entry.file), field=entry.field, from_row=row))
    return lists


@functools.lru_cache(maxsize=16)
def _read_list(path: str, _status: Status, *, has_names: bool) -> ExcludeList:
    """Reads a file of one entry on each line. A job's streams share the result, until the file's status changes."""
    try:
        with open_text(path) as (file, _):
            text = file.read(MAX_LIST_CHARACTERS + 1)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"`exclude`'s file {path} cannot be read ({error}). Save it as plain text.") from None
    if len(text) > MAX_LIST_CHARACTERS:
        raise RecipeError(
            f"`exclude`'s file {path} is larger than the limit of {MAX_LIST_CHARACTERS >> 30} GiB. Exclude whole "
            "shards, or leave the records out with `where`."
        )
    lines = pc.split_pattern(_as_strings([text]), "\n").values
    trimmed = pc.ascii_trim_whitespace(lines)
    return _list_of(trimmed.filter(pc.greater(pc.binary_length(trimmed), 0)), has_names)


def _list_of(entries: pa.Array, has_names: bool) -> ExcludeList:
    in_order = hash_strings(entries)
    names = entries if has_names else entries[:0]
    heads = pc.list_element(pc.split_pattern(names, ":", max_splits=1), 0).dictionary_encode()
    # The heads are numbered in the order in which they first come.
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(heads.indices.to_numpy()), prepend=-1))
    examples = names.take(firsts[:MAX_EXAMPLES]).view(pa.large_binary()).to_pylist()
    return ExcludeList(
        in_order=in_order,
        hashes=_distinct(in_order),
        heads=_distinct(hash_strings(heads.dictionary)),
        examples=tuple(example.decode(errors="surrogateescape") for example in examples),
    )


def _as_strings(texts: Sequence[str]) -> pa.Array:
    """Returns the texts as an Arrow array, even if they are not UTF-8, as the name of a file need not be."""
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    return pa.array(encoded, pa.large_binary()).view(pa.large_string())


def _distinct(hashes: Hashes) -> Hashes:
    """Returns the distinct hashes, sorted. `np.unique` takes far longer."""
    ordered = np.sort(hashes)
    distinct: Hashes = ordered[np.diff(ordered, prepend=~ordered[:1]) != 0]
    return distinct
