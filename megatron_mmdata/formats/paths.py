"""Finds the files that a source's paths name."""

import glob
import os
import re
from collections.abc import Iterator

from ..errors import DataError
from ..recipe import Recipe, Source
from .table import SUFFIXES


def find_shards(recipe: Recipe, source: Source) -> list[str]:
    """Absolute paths: sorted within each pattern, and each file once."""
    found: dict[str, None] = {}
    for written in source.path:
        for pattern in _expand_braces(recipe, written):
            files = sorted(_files(recipe.locate(pattern)))
            if not files:
                place = recipe.locate(pattern)
                cause = f"holds no {', '.join(SUFFIXES)} file" if os.path.isdir(place) else "matches no file"
                raise DataError(f"Source {source.name!r}: {place} {cause}. Check `path`; it is relative to the recipe.")
            found.update(dict.fromkeys(map(os.path.normpath, files)))
    return list(found)


def _expand_braces(recipe: Recipe, pattern: str) -> list[str]:
    if "{" not in pattern or os.path.lexists(recipe.locate(pattern)):
        return [pattern]
    from braceexpand import braceexpand

    try:
        return list(braceexpand(pattern, escape=False))
    except ValueError:  # a brace with no partner
        return [pattern]


def _files(pattern: str) -> Iterator[str]:
    # The part that exists is taken literally, so a folder may have brackets in its name.
    root = pattern
    while not os.path.lexists(root):
        root = os.path.dirname(root)
    if root == pattern:
        yield from _below(root) if os.path.isdir(root) else [root]
        return
    rest = pattern[len(root) :].lstrip("/")
    # Brackets are a character class only if nothing matches them as they stand.
    literal = re.sub(r"\[", "[[]", rest)
    matches = glob.glob(literal, root_dir=root, recursive=True) or glob.glob(rest, root_dir=root, recursive=True)
    names_a_suffix = "." in os.path.basename(rest).rstrip("*.")
    for match in matches:
        path = os.path.join(root, match)
        if os.path.isdir(path):
            yield from [] if names_a_suffix and "**" in rest else _below(path)
        elif names_a_suffix or not _is_litter(os.path.basename(path)):
            yield path


def _is_litter(name: str) -> bool:
    """What Spark, Git and the Hub leave beside data."""
    return name.startswith((".", "_")) or name.lower().endswith((".crc", ".md"))


def _below(folder: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # a link that leads in a circle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name) or "=" in name)
        for name in names:
            if name.lower().endswith(SUFFIXES) and not _is_litter(name):
                yield os.path.join(parent, name)
