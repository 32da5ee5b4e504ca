"""Finds a named file that does not lie loose in the media root: in a usual folder there, or in a tar or a zip.

A name means the member that unpacking would put at that path, into the archive's folder or into one that is named like
the archive. Failing that, it means the member of that name in any archive, with or without the member's first folder.
"""

import functools
import os
import posixpath
import re
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import DataError, RecipeError
from ..formats.base import FileVersion
from ..formats.members import ARCHIVE_SUFFIXES, MEMBER, hash_of_name, member_table, plain_name
from ..formats.records import suffix_of
from ..sources.files import expand_braces, matches_of
from ..storage.files import list_url
from ..storage.urls import is_url, is_web

USUAL_FOLDERS = ("images", "image", "imgs", "videos", "video", "audio", "audios", "wavs", "clips", "media")
MAX_SEARCHED_FOLDERS = 1024
"""If the root has more folders than this, archives are sought only in the usual ones and the shard's own."""
MAX_REMEMBERED_FOLDERS = 4096
MAX_REMEMBERED_SETS = 8
REMOTE_LISTING_SECONDS = 600
PATTERN_START = re.compile(r"[*?\[{]")
NEMO_SEGMENT = re.compile(r"-sub\d+(?=\.\w+$|$)")
"""NeMo's tarred manifests add this to the name of a recording for each of its stretches after the first."""

_building = threading.Lock()


def names_archives(media_root: str) -> bool:
    """Returns whether a source's `media_root` is a tar, a zip or a pattern of them, and not a folder."""
    is_named_so = media_root.lower().endswith(ARCHIVE_SUFFIXES) or PATTERN_START.search(media_root) is not None
    return is_named_so and not os.path.isdir(media_root) and not (is_web(media_root) and "?" in media_root)


def folder_of(media_root: str) -> str:
    """Returns the folder from which names start, for a source's `media_root`."""
    if not names_archives(media_root):
        return media_root
    folder = posixpath.dirname(media_root)
    while PATTERN_START.search(folder) and not os.path.isdir(folder):
        folder = posixpath.dirname(folder)
    return folder


class Member(NamedTuple):
    """A Member is a file within an archive. Its numbers are those of a row of MEMBER."""

    archive: FileVersion
    header: int
    offset: int
    size: int
    deflated_size: int


class _ArchiveSet:
    """An _ArchiveSet has the members of some archives in one sorted table."""

    def __init__(self, root: str, archives: tuple[FileVersion, ...]) -> None:
        self._archives = archives
        self._names = [archive.path.removeprefix(f"{root}/") for archive in archives]
        tables = [member_table(archive) for archive in archives]
        self.damaged = [name for name, table in zip(self._names, tables, strict=True) if table.is_damaged]
        rows = np.concatenate([np.empty(0, MEMBER), *(table.rows for table in tables)])
        order = np.argsort(rows["name"], kind="stable")
        self._rows = rows[order]
        self._hashes = np.ascontiguousarray(self._rows["name"])
        self._owners = np.arange(len(tables)).repeat([len(table.rows) for table in tables])[order]

    def find(self, name: str) -> list[Member]:
        """Returns the members that fit a name best."""
        by_rank: dict[int, list[Member]] = {}
        for cut in (0, *(slash.end() for slash in re.finditer("/", name))):
            folder = name[:cut].rstrip("/")
            wanted = np.uint64(hash_of_name(name[cut:]))
            for row in range(self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")):
                owner = self._owners.item(row)
                _, is_shortened, *place = self._rows.item(row)
                stem = _without_suffix(self._names[owner])
                if folder and folder not in (posixpath.dirname(stem), stem, posixpath.basename(stem)):
                    continue
                is_exact = folder in (posixpath.dirname(stem), stem)
                by_rank.setdefault(2 * is_shortened + (not is_exact), []).append(Member(self._archives[owner], *place))
        return by_rank[min(by_rank)] if by_rank else []


_archive_set = functools.lru_cache(MAX_REMEMBERED_SETS)(_ArchiveSet)


class _Listing(NamedTuple):
    """A _Listing has the names of a folder's folders, and of those of its files that are archives or records."""

    folders: list[str]
    files: list[str]


class MediaRoot:
    """A MediaRoot looks for the files that one batch of records names. It lists nothing until it is asked."""

    def __init__(self, root: str, shard_path: str, given: str | None) -> None:
        """`given` is the source's `media_root`, and `root` the folder from which names start."""
        self._root = root
        self._shard_name = posixpath.basename(shard_path)
        self.shard_stem = _stem_of(self._shard_name)
        self._given = given
        self._sets: dict[tuple[str, ...], _ArchiveSet] = {}

    @functools.cached_property
    def folders(self) -> list[str]:
        """These folders of the root may hold the files, if the source has no `media_root`."""
        if self._given:
            return []
        stem = self.shard_stem
        likely = [stem, *(f"{stem}_{name}" for name in USUAL_FOLDERS), *USUAL_FOLDERS]
        present = set(self._listing(self._root).folders)
        return [name for name in likely if name in present]

    def members(self, name: str) -> list[Member]:
        """Returns the members that a name may mean. The archives that are named like the shard come first."""
        name = plain_name(name)
        own, shared, foreign = self._archives
        top = name.partition("/")[0]
        spelled_out = tuple(each for each in foreign if _without_suffix(each).partition("/")[0] == top)
        for spelling in dict.fromkeys((name, NEMO_SEGMENT.sub("", name))):
            for names in filter(None, (own, shared, spelled_out)):
                found = self._set_of(names).find(spelling)
                if found:
                    return found
        return []

    def damaged(self) -> list[str]:
        """Returns the archives that have been searched, and could not be listed to their end."""
        return [name for archives in self._sets.values() for name in archives.damaged]

    def _set_of(self, names: tuple[str, ...]) -> _ArchiveSet:
        if names not in self._sets:
            paths = tuple(posixpath.join(self._root, name) for name in names)
            versions = _remote_versions(paths, _period()) if is_url(self._root) else tuple(map(FileVersion.of, paths))
            with _building:
                self._sets[names] = _archive_set(self._root, versions)
        return self._sets[names]

    @functools.cached_property
    def _archives(self) -> tuple[tuple[str, ...], ...]:
        """These are the archives that are named like the shard, like no file of records, and like another such file.

        Datasets that share a folder often number their pictures alike, so one never gets those of another.
        """
        if self._given and names_archives(self._given):
            return tuple(self._named_archives(self._given)), (), ()
        top = self._listing(self._root)
        own_stem = self.shard_stem
        folders = top.folders
        if len(folders) > MAX_SEARCHED_FOLDERS:
            folders = [name for name in folders if name in USUAL_FOLDERS or is_named_after(name, own_stem)]
        names = [*top.files, *(f"{each}/{name}" for each in folders for name in self._files_in(each))]
        stems = {own_stem}
        if not self._given:
            stems.update(_stem_of(name) for name in top.files if suffix_of(name) == suffix_of(self._shard_name))
        groups: tuple[list[str], ...] = ([], [], [])
        for name in sorted(name for name in names if name.lower().endswith(ARCHIVE_SUFFIXES)):
            owner = max((stem for stem in stems if is_named_after(name, stem)), key=len, default=None)
            groups[0 if owner == own_stem else 1 if owner is None else 2].append(name)
        return tuple(map(tuple, groups))

    def _files_in(self, folder: str) -> list[str]:
        return self._listing(f"{self._root}/{folder}").files

    def _named_archives(self, pattern: str) -> list[str]:
        paths = _remote_matches(pattern, _period()) if is_url(pattern) else _matches(pattern)
        if not paths:
            raise RecipeError(f"`media_root` {pattern} matches no tar or zip. Check the path.")
        return [path.removeprefix(f"{self._root}/") for path in paths]

    def _listing(self, folder: str) -> _Listing:
        if is_url(folder):
            listings = _remote_listings(self._root, _period())
            return listings.get(folder.removeprefix(self._root).strip("/"), _Listing([], []))
        try:
            return _local_listing(folder, os.stat(folder).st_ctime_ns)
        except OSError:
            return _Listing([], [])


def _matches(pattern: str) -> list[str]:
    paths = []
    for each in expand_braces(pattern):
        paths += [each] if is_url(each) and not PATTERN_START.search(each) else matches_of(each).files
    return sorted({path for path in paths if path.lower().endswith(ARCHIVE_SUFFIXES)})


def _is_worth_listing(name: str) -> bool:
    is_records = suffix_of(name) in (".json", ".jsonl", ".parquet", ".csv", ".tsv")
    return is_records or name.lower().endswith(ARCHIVE_SUFFIXES)


@functools.lru_cache(MAX_REMEMBERED_FOLDERS)
def _local_listing(folder: str, changed_at: int) -> _Listing:
    listing = _Listing([], [])
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                listing.folders.append(entry.name)
            elif _is_worth_listing(entry.name) and entry.is_file():
                listing.files.append(entry.name)
    return listing


def _period() -> int:
    """Returns a number that changes when what was learnt of object storage should be asked again."""
    return int(time.monotonic() / REMOTE_LISTING_SECONDS)


@functools.lru_cache(MAX_REMEMBERED_SETS)
def _remote_listings(root: str, period: int) -> dict[str, _Listing]:
    """Returns the listing of a remote root, under an empty name, and those of its folders."""
    listings = {"": _Listing([], [])}
    try:
        urls: Sequence[str] = [] if is_web(root) else list_url(root, is_pattern=False)
    except DataError:  # Listing takes a right of its own.
        return listings
    for url in urls:
        *folders, name = url.removeprefix(root).strip("/").split("/")
        if folders and folders[0] not in listings:
            listings[""].folders.append(folders[0])
            listings[folders[0]] = _Listing([], [])
        if len(folders) < 2 and _is_worth_listing(name):
            listings["".join(folders)].files.append(name)
    return listings


@functools.lru_cache(MAX_REMEMBERED_SETS)
def _remote_matches(pattern: str, period: int) -> list[str]:
    return _matches(pattern)


@functools.lru_cache(MAX_REMEMBERED_SETS)
def _remote_versions(urls: tuple[str, ...], period: int) -> tuple[FileVersion, ...]:
    return tuple(map(FileVersion.of, urls))


def _without_suffix(archive: str) -> str:
    return re.sub(r"(?i)\.(tar\.gz|tgz|tar|zip)$", "", archive)


def _stem_of(file_name: str) -> str:
    """Returns the name of a file of records without its suffix, and that of a compression."""
    return file_name[: file_name.lower().rfind(suffix_of(file_name))]


def is_named_after(name: str, stem: str) -> bool:
    return name.startswith(stem) and not name[len(stem) : len(stem) + 1].isalnum()
