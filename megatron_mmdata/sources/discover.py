"""Finds the shards of a source, whether its paths are files, ranges, globs, folders or URLs."""

import fnmatch
import os
import re
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, RecipeError
from ..formats.csv import QUOTED
from ..formats.dolma import BOUNDS_SUFFIX
from ..formats.records import FIELD_OPTION, ShardFile, suffix_of
from ..formats.table import DEFAULT_FORMAT, FORMAT_BY_OPTION, SUFFIXES, format_by_name, is_named_as_prose
from ..formats.text import RECIPE_CUT
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..storage.files import exists
from ..storage.urls import file_name, is_url, is_web, public
from .downloads import ExcludedShards, check_finished, check_hub_download, check_numbering
from .files import Contents, expand_braces, files_below, matches_of, shards_of
from .files import NoFiles as NoFiles
from .held_out import HELD_OUT_BY, HeldOutFile, HeldOutFiles, remove_held_out, why_held_out
from .manifests import UNKNOWN_FIELDS, described_file, described_folders, follow_manifest_above
from .media_files import files_beside_records, refuse_loose_caption
from .selection import MEDIA_KINDS, drop_copies, summarize_media
from .split_names import has_held_out_word, with_named_splits
from .splits import sort_into_splits

FOLDER_SUFFIXES = (".parquet", ".json", ".csv", ".txt", ".mds", ".bin")
"""Spark and others give folders these suffixes. A URL with any other suffix of a format is taken for a file."""
WILDCARD = re.compile(r"[*?\[{]")
TEXT_KEYS = ("text", "one_of", "messages", "prompt", "completion", "chosen", "rejected", "caption_prompt", "map")
"""A source that has one of these keys chooses the fields to train on by itself, whatever a manifest says."""

_held_out_by_spec: dict[int, HeldOutFiles] = {}


class Place(NamedTuple):
    """A Place is one path of a source, after its ranges have been written out."""

    path: str
    """A file, a folder or a glob."""
    root: str
    """The recipe's path up to its first wildcard or range."""


def find_shards(spec: IndexSpec, source: Source) -> Contents:
    """Returns what a source's paths hold. The shards are sorted within each path, and each comes once."""
    found = _list_source(spec, source)
    if source.split not in ("valid", "test"):
        remove_held_out(found, source, _held_out_files(spec))
    used = {path for shard in found.shards for path in shard.all_paths()}
    found.passed_over = {path: reason for path, reason in sorted(found.passed_over.items()) if path not in used}
    summarize_media(found, _media_kinds(spec))
    if found.shards and not source.map and is_named_as_prose(found.shards[0].path):
        kinds = [kind for kind in _media_kinds(spec) if not getattr(source, kind)]
        refuse_loose_caption(found.shards[0].path, kinds, "give the source `{}: none`")
    return found


def listing_key(spec: IndexSpec, source: Source) -> list[object]:
    """Returns all of a recipe that decides what `find_shards` gives. It looks at no file."""

    def keys_of(each: Source) -> list[object]:
        paths = [spec.locate(path) for path in each.path]
        return [
            paths,
            each.split,
            each.config,
            each.sample_by,
            each.delimiter,
            each.quoted,
            each.records,
            each.media_root,
        ]

    held_out = [[*keys_of(other), other.where] for other in _held_out_sources(spec, source)]
    own_filter = source.where if any(other.where for other in _held_out_sources(spec, source)) else ()
    named_fields = [bool(getattr(source, key)) for key in (*TEXT_KEYS, *MEDIA_KINDS)]
    return [keys_of(source), source.shard_names, named_fields, own_filter, held_out, spec.sample_by, _media_kinds(spec)]


def holds_out_the_same(spec: IndexSpec, source: Source, earlier: Contents) -> bool:
    """Returns whether an earlier listing of files that are gone still fits the held-out sources, by their paths."""
    others = _held_out_sources(spec, source)
    reasons = {reason for reason in earlier.passed_over.values() if reason.startswith(HELD_OUT_BY)}
    if not reasons <= {why_held_out(each) for each in (source, *others)}:
        return False
    sharers = [other for other in others if not other.where and other.records == source.records]
    patterns = [place.path for other in sharers for place in places_of(spec, other)]
    trained = [shard.path for shard in earlier.shards if shard.split in (None, "train")]
    # A source that names a folder of splits holds out only those files that are not for training.
    if earlier.own_splits():
        patterns = [pattern for pattern in patterns if pattern not in {each.path for each in places_of(spec, source)}]
    return not any(_matching(trained, pattern) for pattern in patterns)


def _matching(paths: list[str], pattern: str) -> list[str]:
    """Returns the paths that a file's name, a glob or a folder takes in. It looks at no file."""
    anywhere = pattern.replace("**/", "*")
    return [*fnmatch.filter(paths, anywhere), *fnmatch.filter(paths, f"{anywhere}/*")]


def may_have_splits(source: Source) -> bool:
    """Returns whether any path may be a folder or a glob. It looks at no file, since a range may name thousands."""

    def may_be_folder(path: str) -> bool:
        suffix = suffix_of(path)
        return suffix not in SUFFIXES or (suffix in FOLDER_SUFFIXES and "{" not in path and not is_web(path))

    return any(_is_glob(written) or "[" in written or may_be_folder(written) for written in source.path)


def _list_source(spec: IndexSpec, source: Source, may_be_empty: bool = False) -> Contents:
    """Returns what the source's paths hold, whatever other sources there are."""
    gone = ExcludedShards(spec, source)
    media_root = spec.locate(source.media_root).rstrip("/") if source.media_root else None
    found = Contents()
    places = places_of(spec, source)
    for place in places:
        lister = _Lister(place, source, media_root, gone)
        if lister.is_deleted_file():
            continue
        contents = lister.contents()
        if not contents.shards and not may_be_empty:
            raise NoFiles(f"Source {source.name!r}: {place.path} {_why_empty(place.path, contents)}")
        if source.shard_names == "path":
            contents.shards = [shard._replace(name=_name_below(place.root, shard.path)) for shard in contents.shards]
        found.add(contents)

    if not found.shards and not may_be_empty:
        raise NoFiles(f"Source {source.name!r}: all its files are excluded and gone. Remove the source.")

    # A file that `path` names by itself is read as the source says, whatever its folder makes of it.
    named = {place.path for place in places}
    shards = [shard for shard in found.shards if shard.path not in named or shard.split in (None, "train")]
    distinct = list({(shard.path, shard.split): shard for shard in shards}.values())
    shards = _with_source_options(distinct, source) if distinct else []
    found.shards = [_with_field_keys(_with_default_cut(shard, spec.sample_by), spec, source) for shard in shards]
    return found


def _held_out_sources(spec: IndexSpec, source: Source) -> tuple[Source, ...]:
    return () if source.split in ("valid", "test") else spec.held_out_sources


def _held_out_files(spec: IndexSpec) -> HeldOutFiles:
    """Returns the files of the held-out sources. One that has none is reported when its own split is opened.

    They are listed once for each spec, which a start uses for all its sources, so that the work is not quadratic.
    """
    if id(spec) not in _held_out_by_spec:
        files = [
            HeldOutFile(shard, source)
            for source in spec.held_out_sources
            for shard in _list_source(spec, source, may_be_empty=True).shards
            if shard.split in (None, source.split)
        ]
        _held_out_by_spec[id(spec)] = HeldOutFiles(files)
        weakref.finalize(spec, _held_out_by_spec.pop, id(spec), None)
    return _held_out_by_spec[id(spec)]


def _media_kinds(spec: IndexSpec) -> list[str]:
    return [kind for kind in MEDIA_KINDS if spec.processor or getattr(spec, kind)]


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
        revision = main.read_text(errors="replace").strip()
        if not re.fullmatch(r"\w+", revision):
            raise DataError(f"{main} does not name a revision. Name one of the folders in {path}/snapshots as `path`.")
        return f"{path}/snapshots/{revision}"
    return path


# One place


def _is_glob(path: str) -> bool:
    return ("*" in path or "?" in path) and "?#" not in path and not is_web(path)


class _Lister:
    """A _Lister finds what one file, folder or glob holds."""

    def __init__(self, place: Place, source: Source, media_root: str | None, gone: Collection[str]) -> None:
        self._path = place.path.rstrip("/") if is_url(place.path) and not is_web(place.path) else place.path
        self._root = place.root
        self._source = source
        self._media_root = media_root
        self._gone = gone

    def is_deleted_file(self) -> bool:
        """Returns whether the place is a single shard that the recipe excludes, and that is no longer there."""
        path = self._path
        return not os.path.lexists(path) and not _is_glob(path) and self.is_gone(path) and not exists(path)

    def is_gone(self, path: str) -> bool:
        return file_name(path) in self._gone or _name_below(self._root, path) in self._gone

    def contents(self) -> Contents:
        path = self._path
        is_plain_url = is_url(path) and not _is_glob(path)
        suffix = suffix_of(path)
        has_data_suffix = suffix in SUFFIXES

        names_files = has_data_suffix or _is_glob(path) or os.path.isfile(path)
        if self._source.config and names_files and not os.path.isdir(path):
            raise RecipeError(
                f"Source {self._source.name!r} has `config`, but {path} is no folder. Name the dataset's folder."
            )
        if is_plain_url and has_data_suffix and suffix not in FOLDER_SUFFIXES:
            # A range may name thousands, and each look would be a request.
            bounds = [path.removesuffix(".npy") + BOUNDS_SUFFIX] if path.endswith(".npy") else []
            return Contents(shards_of([path, *bounds]) if bounds else [ShardFile(path)])
        described = described_file(path, self._media_root, self.is_gone)
        if described is not None:
            return Contents(described)
        if is_web(path) or os.path.isfile(path):
            check_finished([f"{path}.aria2"] if os.path.exists(f"{path}.aria2") else [])
            return Contents(shards_of([path]))

        if is_plain_url or os.path.isdir(path):
            files = files_below(path)
            if files == [path]:  # the URL is an object after all
                return Contents(shards_of(files))
            contents = self._folder(path, files, may_be_from_hub=not has_data_suffix)
            self._settle(contents, path, is_glob=False)
        else:
            contents = self._glob(path)
            self._settle(contents, self._root, is_glob=True)

        # Megatron names a pair by what its two files share, and keeps its cache, with notes, in a folder of that name.
        if all(is_named_as_prose(shard.path) for shard in contents.shards):
            idx_files = self._idx_files()
            if idx_files:
                contents = Contents(shards_of(idx_files))
                if _is_glob(path):
                    self._settle(contents, self._root, is_glob=True)
        return contents

    def _idx_files(self) -> list[str]:
        path = f"{self._path}.idx"
        if _is_glob(path):
            return matches_of(path).files
        return [path] if exists(path) else []

    def _folder(self, folder: str, files: list[str], *, may_be_from_hub: bool) -> Contents:
        """Reads a folder by its manifests and its dataset card, or else takes all its data."""
        if all(path.endswith("/.mmdata/") for path in files):
            return Contents()
        check_finished(files)
        if may_be_from_hub and not is_url(folder):
            check_hub_download(folder)
        beside = files_beside_records(folder, files)
        files = [path for path in files if path not in beside]
        described = described_folders(folder, files, self.is_gone)
        described.contents.passed_over.update({path: reason for path, reason in beside.items() if reason})
        if described.is_whole:
            return described.contents
        return sort_into_splits(
            folder,
            files,
            described.other_files,
            described.contents,
            self._source,
            may_be_from_hub=may_be_from_hub,
            gone=self._gone,
        )

    def _glob(self, pattern: str) -> Contents:
        """Takes all the files of a glob that names a suffix. Its folders, and other matches, are read as a folder."""
        files, folders = matches_of(pattern)
        names_suffix = "." in file_name(pattern).rstrip("*.")
        if names_suffix and (not folders or "**" in pattern):
            check_finished([*files, *([] if is_url(pattern) else matches_of(f"{pattern}?*").files)])
            return Contents(shards_of(files))
        below = set(files)
        for folder in folders:
            below.update(files_below(folder))
        below.discard(f"{self._root}/README.md")  # the card would undo the choice that the glob makes
        return self._folder(self._root, sorted(below), may_be_from_hub=False)

    def _settle(self, contents: Contents, root: str, *, is_glob: bool) -> None:
        """Drops the copies among the shards of a folder or a glob, checks that none is missing, and finds splits."""
        pattern = self._path[len(root) :] if is_glob else ""
        follow_manifest_above(root, contents, is_glob=is_glob)
        has_wanted_split = any(shard.split == (self._source.split or "train") for shard in contents.shards)
        if is_glob and not has_wanted_split and (has_held_out_word(pattern) or self._source.split):
            contents.shards = [shard._replace(split=None) for shard in contents.shards]
        drop_copies(contents)

        def is_wanted(path: str) -> bool:
            return not is_glob or bool(_matching([path], self._path))

        check_numbering([shard.path for shard in contents.shards], is_wanted, self._gone)
        contents.shards = with_named_splits(root, contents.shards, self._source, pattern)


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
        takers = {shard for shard in shards if _takes(shard, key)}
        if not takers:
            raise RecipeError(
                f"Source {source.name!r} has `{key}`, but none of its files is {configured.name}. Remove it."
            )
        shards = [shard.with_options({key: value}) if shard in takers else shard for shard in shards]
    if source.quoted is not None:
        option = {QUOTED: str(source.quoted).lower()}
        shards = [shard.with_options(option) if _takes(shard, "delimiter") else shard for shard in shards]
    return shards


def _takes(shard: ShardFile, key: str) -> bool:
    return (format_by_name(shard.path) or DEFAULT_FORMAT).takes_option(key)


def _with_field_keys(shard: ShardFile, spec: IndexSpec, source: Source) -> ShardFile:
    """Keeps those fields from a shard's manifest that the source does not choose itself, and that the recipe reads."""
    if not shard.options:
        return shard
    chooses_text = any(getattr(source, key) for key in TEXT_KEYS)
    options = dict(shard.options)
    unknown = options.pop(UNKNOWN_FIELDS, None)
    if unknown and not chooses_text:
        raise RecipeError(
            f"Source {source.name!r}: {unknown} cannot be followed. Name the fields to train on, as in "
            "`text: json.caption`, or give the source a `map`."
        )
    for key in shard.field_keys():
        if key in MEDIA_KINDS:
            applies = key in _media_kinds(spec) and not getattr(source, key) and not source.map
        else:
            applies = not chooses_text
        if not applies:
            del options[FIELD_OPTION + key]
    return shard._replace(options=tuple(options.items()))


def _with_default_cut(shard: ShardFile, sample_by: str) -> ShardFile:
    """Gives the recipe's `sample_by` to a shard that may be plain text, unless its source or its card has one."""
    may_be_text = (format_by_name(shard.path) or DEFAULT_FORMAT).is_prose
    if sample_by == "auto" or not may_be_text or shard.option("sample_by"):
        return shard
    return shard.with_options({RECIPE_CUT: sample_by})
