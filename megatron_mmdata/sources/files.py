"""Lists the files that a path names, and holds what a source's paths have been found to contain."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import DataError, RecipeError, scrub
from ..formats.records import ShardFile
from ..formats.table import FORMATS
from ..recipe.sections import Split
from ..storage.files import exists, list_url
from ..storage.urls import is_url
from .split_names import has_held_out_word

MAX_EXPANDED_NAMES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 28
BOUNDS_BY_TOKENS_SUFFIX = {known.suffixes[0]: known.companion_suffix for known in FORMATS if known.companion_suffix}


class NoFiles(DataError):
    """A path of a source has no data."""


@dataclass
class Contents:
    """Contents are what a source's paths hold: its shards with their splits, and the files that are not read."""

    shards: list[ShardFile] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """The reason why each other file is not read, by its path."""
    is_divided: bool = False
    """Whether a manifest gives all the splits, so that the recipe holds nothing else out."""
    remarks = ()

    def add(self, other: "Contents") -> None:
        self.shards += other.shards
        self.passed_over.update(other.passed_over)
        self.is_divided = self.is_divided or other.is_divided

    def pass_over(self, paths: Collection[str], reason: str) -> None:
        for path in paths:
            self.passed_over[path] = reason

    def own_splits(self) -> set[str]:
        """Returns the held-out splits that have files of their own."""
        return {shard.split for shard in self.shards if shard.split and shard.split != "train"}

    def shares(self, asked: Split) -> Split:
        """Returns those of the recipe's shares that are held out of the training files."""
        return Split() if self.is_divided else asked.without(self.own_splits())

    def has_split(self, split: str, asked: Split) -> bool:
        """Returns whether the split has files of its own, or a share of the training files."""
        if split in self.own_splits():
            return True
        if not any(shard.split in (None, "train") for shard in self.shards):
            return False
        return split == "train" or getattr(self.shares(asked), split) > 0

    def splits_read(self, split: str) -> tuple[str | None, ...]:
        """Returns the values of `ShardFile.split` that a stream of this split reads."""
        return (split,) if split in self.own_splits() else (None, "train")

    def stored(self) -> list[object]:
        """Returns a list that JSON can store."""
        return [self.shards, self.passed_over, self.is_divided]

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "Contents":
        shards, passed_over, is_divided = stored
        return cls([ShardFile.from_stored(shard) for shard in shards], passed_over, is_divided)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns whatever a malformed manifest or dataset card causes into an error that names it."""
    try:
        yield
    except (RecipeError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{what} does not describe a set of shards ({type(error).__name__}: {error}). Mend it."
        ) from None


# Listing


def expand_braces(pattern: str) -> list[str]:
    """Returns the names that a pattern such as `{000..127}.tar` or `{a,b}.jsonl` stands for."""
    if "{" not in pattern:
        return [pattern]
    from braceexpand import braceexpand

    too_many = DataError(
        f"{scrub(pattern)[:200]} names more than the limit of {MAX_EXPANDED_NAMES:,} files. Check its ranges."
    )
    for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern):
        if abs(int(last) - int(first)) > MAX_EXPANDED_NAMES:
            raise too_many
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_EXPANDED_NAMES + 1))
    except ValueError:  # a brace has no partner
        return [pattern]
    if len(names) > MAX_EXPANDED_NAMES:
        raise too_many
    return names


class Matches(NamedTuple):
    """Matches are the paths that a glob matches."""

    files: list[str]
    folders: list[str]


def matches_of(pattern: str) -> Matches:
    """Returns what a glob matches. The part of it that exists is taken literally, so a folder may have brackets."""
    if is_url(pattern):
        return Matches(list_url(pattern, is_pattern=True), [])
    root = pattern
    while not os.path.lexists(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :].lstrip("/")
    names = [""]
    if rest:
        # Brackets are a character class only if nothing matches them as they stand.
        names = glob.glob(rest.replace("[", "[[]"), root_dir=root, recursive=True)
        if not names:
            names = glob.glob(rest, root_dir=root, recursive=True)
    matches = Matches([], [])
    for name in names:
        path = os.path.join(root, name).rstrip("/")
        if os.path.isdir(path):
            matches.folders.append(path)
        else:
            matches.files.append(path)
    return matches


def files_below(folder: str) -> list[str]:
    """Returns all the files below a folder. A hidden folder is not entered, but is listed with a slash at its end."""
    if is_url(folder):
        below = (path[len(folder) :] for path in list_url(folder, is_pattern=False))
        cut_at_hidden = (re.sub(r"(/\.[^/=]*/).*", r"\1", name) for name in below)
        return [folder + name for name in dict.fromkeys(cut_at_hidden)]

    def fail(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check the path and its permissions.")

    visited = set()
    paths = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # Links may lead to a folder twice, or in a circle. It is listed again only under a name that may hold it out.
        visit = (os.path.realpath(parent), has_held_out_word(parent[len(folder) :]))
        if visit in visited:
            folders.clear()
            continue
        visited.add(visit)
        hidden = {name for name in folders if name.startswith(".") and "=" not in name}  # `=` marks a partition
        folders[:] = sorted(set(folders) - hidden)
        paths += [f"{parent}/{name}" for name in names]
        paths += [f"{parent}/{name}/" for name in hidden]
    return paths


def shards_of(files: list[str]) -> list[ShardFile]:
    """Returns the shards of these files in sorted order, with each token file joined to its bounds."""
    present = set(files)
    shards = {}
    for path in sorted(files):
        shard = _pair_of(path, present) or ShardFile(path)
        shards[shard.path] = shard
    return list(shards.values())


def _pair_of(path: str, present: Collection[str]) -> ShardFile | None:
    """Returns the shard of which a file is one half, if it is the tokens or the bounds of a token file."""
    for tokens_suffix, bounds_suffix in BOUNDS_BY_TOKENS_SUFFIX.items():
        if not path.endswith((tokens_suffix, bounds_suffix)):
            continue
        is_tokens = path.endswith(tokens_suffix)
        stem = path.removesuffix(tokens_suffix if is_tokens else bounds_suffix)
        partner = stem + (bounds_suffix if is_tokens else tokens_suffix)
        needs_partner = is_tokens or bounds_suffix == ".idx"  # a .csv.gz is usually a table of its own
        if partner in present or (needs_partner and exists(partner)):
            return ShardFile(stem + tokens_suffix, ((bounds_suffix.split(".")[1], stem + bounds_suffix),))
        if needs_partner and not is_tokens:
            raise DataError(f"{partner}, the tokens of {path}, is missing. Restore it.")
    return None
