"""Says which files a source has from which row: those of its `path`, those that phases add, and not the excluded ones.

A file that has been in the run keeps its place, even once it is excluded and deleted, so that no other document moves.
"""

import logging
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.manifest import SourceFile
from ..index.shards import Shards
from ..recipe.recipe import Recipe
from ..recipe.sections import Source
from ..runtime import process
from .exclude_lists import ExcludeList

log = logging.getLogger("megatron_mmdata")


class KnownFile(NamedTuple):
    """A KnownFile is a file as a saved run has had it."""

    size: int | None
    units: int
    joins: int
    leaves: int | None


@dataclass(frozen=True)
class Past:
    """A Past is what a run has had of one source so far."""

    files: Mapping[str, KnownFile] = field(default_factory=dict)
    """The files that had joined by then, in the plan's order."""
    row: int = 0
    """The row up to which the run is known."""
    inherited: int = 0
    """So many of the first files are those of the stage that `start_after` names."""
    is_new_stage: bool = False


class Opened(NamedTuple):
    """Opened is a source's units, with the entries of `exclude` that name its whole shards."""

    shards: Shards
    left_out: list[str]
    """The names of the shards that are excluded, in both spellings."""
    absent: dict[str, int]
    """The entries that name no known file, and so a deleted one, each with its row."""


def open_files(
    recipe: Recipe,
    catalog: Catalog,
    source: Source,
    split: str | None,
    lists: Sequence[ExcludeList],
    past: Past,
    *,
    once: bool = False,
) -> Opened:
    """Returns a source's units in one split. One pass, `once`, has the files that the run has in its last phase."""
    left_out: list[str] = []
    absent: dict[str, int] = {}

    def arrange(listed: list[SourceFile]) -> list[SourceFile]:
        names = {*(file.name for file in listed), *past.files}
        rows = _rows_of_exclusion(source.name, sorted(names), lists)
        left_out.extend(spelling for name in rows for spelling in (name, f"{source.name}/{name}"))
        absent.update(_absent_shards(source.name, names, lists))
        _check_repeated_names(source, rows.keys() - past.files.keys(), names)
        if split in ("valid", "test"):  # its loss stays comparable
            listed = [file for file in listed if not file.joins]
        if once:
            listed = [file._replace(joins=0) for file in listed]
            rows = dict.fromkeys(rows, 0)
        files = _arranged(listed, rows, past)
        _check_files(recipe, source, files, past)
        return files

    added = [(phase.from_row, paths) for phase in recipe.phases for name, paths in phase.add if name == source.name]
    return Opened(catalog.find(source, split, added, arrange), left_out, absent)


def _rows_of_exclusion(source: str, names: Sequence[str], lists: Sequence[ExcludeList]) -> dict[str, int]:
    """Returns the earliest row from which each of these shards is excluded, for those that are."""
    rows: dict[str, int] = {}
    for each in lists:
        is_excluded = each.holds(names) | each.holds([f"{source}/{name}" for name in names])
        for number in np.flatnonzero(is_excluded).tolist():
            rows[names[number]] = min(each.from_row, rows.get(names[number], each.from_row))
    return rows


def _arranged(listed: Sequence[SourceFile], excluded: Mapping[str, int], past: Past) -> list[SourceFile]:
    """Returns the files in the plan's order, each with the row at which it leaves."""
    files = []
    for file in listed:
        row = excluded.get(file.name)
        if file.name in past.files:
            files.append(_as_known(file, past.files[file.name], row, past.row))
        elif row is None or row > file.joins:
            files.append(file._replace(leaves=row))

    places = {name: place for place, name in enumerate(past.files)}
    if past.inherited:  # those come first, in their earlier order
        files.sort(key=lambda file: min(past.inherited, places.get(file.name, past.inherited)))

    present = {file.name for file in listed}
    for name, known in past.files.items():
        row = 0 if past.is_new_stage else excluded.get(name)
        if name not in present and (row is not None or known.leaves == 0):
            gone = SourceFile.gone(name, known.size or 0, known.units)._replace(joins=known.joins)
            files.insert(places[name], _as_known(gone, known, row, past.row))
    return files


def _as_known(file: SourceFile, known: KnownFile, excluded_from: int | None, resumed_row: int) -> SourceFile:
    """Returns a file that has been in the run. The rows that it has given stay, whichever row `exclude` names."""
    has_left = known.leaves is not None and known.leaves <= resumed_row
    leaves = None
    if known.leaves == 0 or (has_left and excluded_from is not None and excluded_from <= resumed_row):
        leaves = known.leaves
    elif excluded_from is not None:
        leaves = max(excluded_from, resumed_row)
    if known.size is not None and known.units == 1:  # it may have been written again, with the same documents
        file = file._replace(size=known.size, parts=1)
    return file._replace(leaves=leaves)


def _check_files(recipe: Recipe, source: Source, files: Sequence[SourceFile], past: Past) -> None:
    if not any(file.joins == 0 and file.leaves != 0 for file in files):
        raise RecipeError(
            f"Source {source.name!r} has no file at row 0, since `exclude` or a phase's `add` names all that its "
            "`path` has. Let `add` name only the new files. To leave a source out, give it `weight: 0`."
        )
    has_ranges = recipe.split.by == "range" and recipe.split.holds_out and not source.split
    has_grown = past.is_new_stage and len(files) > past.inherited
    if has_ranges and (has_grown or any(file.joins or file.leaves is not None for file in files)):
        raise RecipeError(
            f"The files of source {source.name!r} change during the run, which under `split: {{by: range}}` would move "
            "held-out documents into training. Add files as a new source, and exclude documents by name or by id."
        )


def _check_repeated_names(source: Source, newly_excluded: Collection[str], names: Collection[str]) -> None:
    """Raises if deleting an excluded shard would give its name to another, and so exclude that one too."""
    for name in newly_excluded:
        stem, mark, number = name.rpartition("#")
        if f"{name}#2" in names or (mark and number.isdecimal() and f"{stem}#{int(number) + 1}" in names):
            raise RecipeError(
                f"`exclude` has the shard {name}, but source {source.name!r} has several files of that name. Give the "
                "source `shard_names: path`, and exclude the shard by its path in the source."
            )


def _absent_shards(source: str, names: Collection[str], lists: Sequence[ExcludeList]) -> dict[str, int]:
    """Returns the recipe's own entries that have the form of a shard of this source, but name none of its files.

    It raises if one looks like a slip in the name of a file that is there.
    """
    entries: dict[str, int] = {}
    for each in reversed(lists):
        shards = (name.removeprefix(f"{source}/") for name in each.names if name.startswith(f"{source}/"))
        entries.update((shard, each.from_row) for shard in shards if ":" not in shard and shard not in names)
    if not entries:
        return {}
    by_essence = {_essence(name): name for name in names}
    has_folders = any("/" in name for name in names)
    for shard in entries:
        meant = by_essence.get(_essence(shard if has_folders else posixpath.basename(shard)))
        meant = meant or next((name for name in names if name.endswith(f"/{shard}")), None)
        if meant:
            raise RecipeError(f"`exclude` has {source}/{shard}, which is no shard's name. Write {source}/{meant}.")
    return {f"{source}/{shard}": row for shard, row in entries.items() if posixpath.splitext(shard)[1]}


def _essence(name: str) -> str:
    """Returns a shard's name without what is easily got wrong: case, leading zeros, separators and suffixes."""
    stem = re.sub(r"(\.[a-z][a-z0-9]*){1,2}$", "", name.casefold())
    return " ".join(word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", stem))


def report_absent(absent: Collection[str]) -> None:
    """Warns of excluded shards that are not there. Only a saved state could tell a deleted one from a wrong name."""
    if absent and process.rank() == 0:
        log.warning("`exclude` has %s, which no source has. It is taken to have been deleted.", ", ".join(absent))
