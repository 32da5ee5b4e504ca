"""Finds the shards of a source, whether its paths are files, ranges, globs, folders or URLs."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, RecipeError
from ..formats.records import ShardFile, suffix_of
from ..formats.table import DEFAULT_FORMAT, FORMAT_BY_OPTION, SUFFIXES, format_by_name, is_named_as_prose
from ..formats.text import RECIPE_CUT
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..storage.files import exists
from ..storage.stores import forget_listings
from ..storage.urls import file_name, is_url, is_web, public
from .files import MEDIA_KINDS, Contents, expand_braces, files_below, matches_of, shards_of, summarize_media
from .manifests import described_file, described_folders, drop_outdated
from .splits import looks_held_out, sort_into_splits

FOLDER_SUFFIXES = (".parquet", ".json", ".csv", ".txt", ".mds", ".bin")
"""Spark and others give folders these suffixes. A URL with any other suffix of a format is taken for a file."""
WILDCARD = re.compile(r"[*?\[{]")
NUMBERED_NAME = re.compile(r"(?P<start>.*)-\d{5}-of-(?P<total>\d{5})")


class NoFiles(DataError):
    """A path of a source has no data."""


class Place(NamedTuple):
    """A Place is one path of a source, after its ranges have been written out."""

    path: str
    """A file, a folder or a glob."""
    root: str
    """The recipe's path up to its first wildcard or range."""


def find_shards(spec: IndexSpec, source: Source) -> Contents:
    """Returns what a source's paths hold. The shards are sorted within each path, and each comes once."""
    places = places_of(spec, source)
    if is_url(places[0].path):
        forget_listings(places[0].path)
    found = Contents()
    for place in places:
        contents = _contents_of(place, source)
        if not contents.shards:
            raise NoFiles(f"Source {source.name!r}: {place.path} {_why_empty(place.path, contents)}")
        if source.shard_names == "path":
            contents.shards = [shard._replace(name=_name_below(place.root, shard.path)) for shard in contents.shards]
        if contents.shards[0].path != place.path:  # a file that is named by itself needs no remark
            contents.remarks += _remarks_on(place.root, contents.shards, source)
        found.add(contents)

    distinct = {(shard.path, shard.split): shard for shard in found.shards}
    found.shards = _with_source_options(list(distinct.values()), source)
    found.shards = [_with_default_cut(shard, spec.sample_by) for shard in found.shards]
    used = {path for shard in found.shards for path in shard.all_paths()}
    found.passed_over = {path: reason for path, reason in sorted(found.passed_over.items()) if path not in used}
    summarize_media(found, [kind for kind in MEDIA_KINDS if getattr(spec, kind)])
    return found


def may_have_splits(source: Source) -> bool:
    """Returns whether any path may be a folder. It looks at no file, since a range may name thousands."""
    return any(suffix_of(written) not in SUFFIXES for written in source.path)


def places_of(spec: IndexSpec, source: Source) -> list[Place]:
    """Returns the source's files, folders and globs as absolute paths or URLs, with ranges written out."""

    def locate(name: str) -> str:
        return public(name) if is_url(name) else os.path.normpath(spec.locate(name))

    places = []
    for written in source.path:
        path = locate(written)
        if os.path.lexists(path):  # then its brackets and braces are part of its name
            path = _current_snapshot(path)
            places.append(Place(path, path))
            continue
        root = path
        if wildcard := WILDCARD.search(written):
            folder, slash, _ = written[: wildcard.start()].rpartition("/")
            root = locate(folder + slash or ".")
        places += [Place(locate(name), root.rstrip("/")) for name in expand_braces(written)]
    return places


def _current_snapshot(path: str) -> str:
    """Returns the main revision of a dataset in the Hub's cache, which keeps all that were ever fetched."""
    main = Path(path, "refs", "main")
    if "/datasets--" in path and main.is_file():
        return f"{path}/snapshots/{main.read_text().strip()}"
    return path


# One place


def _contents_of(place: Place, source: Source) -> Contents:
    """Returns what one file, folder or glob holds."""
    path = place.path
    if is_url(path) and not is_web(path):
        path = path.rstrip("/")
    is_glob = ("*" in path or "?" in path) and not is_web(path)
    is_plain_url = is_url(path) and not is_glob
    suffix = suffix_of(path)
    has_data_suffix = suffix in SUFFIXES

    if source.config and not os.path.isdir(path) and (has_data_suffix or not is_plain_url):
        raise RecipeError(f"Source {source.name!r} has `config`, but {path} is no folder. Name the dataset's folder.")
    if is_plain_url and has_data_suffix and suffix not in FOLDER_SUFFIXES:
        return Contents([ShardFile(path)])  # a range may name thousands, and each look would be a request
    described = described_file(path)
    if described is not None:
        return Contents(described)
    if is_web(path) or os.path.isfile(path):
        return Contents(shards_of([path]))

    if is_plain_url or os.path.isdir(path):
        files = files_below(path)
        if files == [path]:  # the URL is an object after all
            return Contents(shards_of(files))
        contents = _folder_contents(path, files, source, by_names=not has_data_suffix)
        drop_outdated(path, contents, is_glob=False)
    else:
        contents = _glob_contents(path, place.root, source)
        drop_outdated(place.root, contents, is_glob=True)

    # Megatron names a pair by what its two files share, and keeps its own cache, with notes, in a folder of that name.
    if all(is_named_as_prose(shard.path) for shard in contents.shards):
        idx_files = _idx_files_of(path, is_glob)
        if idx_files:
            return Contents(shards_of(idx_files))
    return contents


def _idx_files_of(prefix: str, is_glob: bool) -> list[str]:
    path = f"{prefix}.idx"
    if is_glob:
        return matches_of(path).files
    return [path] if exists(path) else []


def _folder_contents(folder: str, files: list[str], source: Source, *, by_names: bool) -> Contents:
    """Reads a folder by its manifests, its dataset card and, with `by_names`, the splits in its files' names."""
    described = described_folders(folder, files)
    if described.is_whole:
        return described.contents
    return sort_into_splits(folder, files, described.other_files, described.contents, source, by_names=by_names)


def _glob_contents(pattern: str, root: str, source: Source) -> Contents:
    """Takes all the files of a glob that names a suffix. Its folders, and other matches, are read as a folder is."""
    files, folders = matches_of(pattern)
    names_suffix = "." in file_name(pattern).rstrip("*.")
    if names_suffix and (not folders or "**" in pattern):
        return Contents(shards_of(files))
    below = set(files)
    for folder in folders:
        below.update(files_below(folder))
    # The card and the names of splits are ignored, since they would undo the choice that the glob makes.
    below.discard(f"{root}/README.md")
    return _folder_contents(root, sorted(below), source, by_names=False)


def _why_empty(path: str, contents: Contents) -> str:
    """Returns the end of the message about a path that has no shards."""
    if not contents.passed_over and not os.path.isdir(path):
        return "matches no file. Check `path`; it is relative to the recipe."
    examples = [f" It has {file}, but {reason}." for file, reason in list(contents.passed_over.items())[:1]]
    return f"holds no data ({', '.join(SUFFIXES)}).{''.join(examples)} Check `path`; it is relative to the recipe."


def _name_below(root: str, path: str) -> str:
    if path.startswith(f"{root}/") and not is_web(path):
        return path[len(root) + 1 :]
    return file_name(path)


def _with_source_options(shards: list[ShardFile], source: Source) -> list[ShardFile]:
    """Gives each of the source's keys for a format to the shards that it can apply to."""
    for key, configured in FORMAT_BY_OPTION.items():
        value = getattr(source, key)
        if value is None:
            continue
        takers = {shard for shard in shards if (format_by_name(shard.path) or DEFAULT_FORMAT).takes_option(key)}
        if not takers:
            raise RecipeError(
                f"Source {source.name!r} has `{key}`, but none of its files is {configured.name}. Remove it."
            )
        shards = [shard.with_options({key: value}) if shard in takers else shard for shard in shards]
    return shards


# Remarks on what the user may not have meant


def _remarks_on(root: str, shards: list[ShardFile], source: Source) -> list[str]:
    """Returns the remarks on the shards of one folder or glob."""
    remarks = []
    trained = [shard.path for shard in shards if shard.split in (None, "train")]
    suspects = [] if source.split else [path for path in trained if looks_held_out(path[len(root) :])]
    if suspects:
        more = f", like {len(suspects) - 1} more" if len(suspects) > 1 else ""
        remarks.append(
            f"{suspects[0]} has the name of a held-out split{more}, but is trained on. Narrow `path`, or give the "
            "source a `split`, which may be train."
        )
    if copies := _first_copies(trained):
        remarks.append(f"{' and '.join(copies)} may be copies of one file, and both are trained on. Narrow `path`.")
    return remarks + _remarks_on_numbering(shards, source)


def _first_copies(paths: list[str]) -> tuple[str, str] | None:
    """Returns two files whose names differ only in their format or their compression, if there are any."""
    path_by_stem: dict[str, str] = {}
    for path in paths:
        suffix = suffix_of(path)
        stem = path[: path.lower().rfind(suffix)] if suffix and "?" not in path else path
        first = path_by_stem.setdefault(stem, path)
        if first != path:
            return first, path
    return None


def _remarks_on_numbering(shards: list[ShardFile], source: Source) -> list[str]:
    """Returns the remarks on files named as `train-00003-of-00008` that are incomplete, or from two saves."""
    totals_by_start = defaultdict(list)
    for path in {shard.path for shard in shards if "-of-" in shard.path}:
        if match := NUMBERED_NAME.match(path):
            totals_by_start[match["start"]].append(int(match["total"]))
    is_glob = re.search(r"[*?\[]", "".join(source.path)) is not None  # which may leave files out on purpose
    remarks = []
    for start, totals in sorted(totals_by_start.items()):
        if len(set(totals)) > 1:
            remarks.append(f"{start}-* are from saves of {min(totals)} and of {max(totals)} files. Remove the older.")
        elif len(totals) < totals[0] and not is_glob:
            remarks.append(f"only {len(totals)} of the {totals[0]} files {start}-* are there.")
    return remarks


def _with_default_cut(shard: ShardFile, sample_by: str) -> ShardFile:
    """Gives the recipe's `sample_by` to a shard that may be plain text, unless its source or its card has one."""
    may_be_text = (format_by_name(shard.path) or DEFAULT_FORMAT).is_prose
    if sample_by == "auto" or not may_be_text or shard.option("sample_by"):
        return shard
    return shard.with_options({RECIPE_CUT: sample_by})
