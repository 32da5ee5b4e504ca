"""Finds a source's shards and their index files.

For many shards, one rank does so and shares the result through manifests. The next job's scan only asks for the
status of what a manifest lists as unchanged.
"""

import contextlib
import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..encode.encoder import Encoder
from ..formats.records import ShardFile
from ..formats.table import outline_of
from ..keys import digest_of
from ..recipe.media import KINDS
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime.threads import ThreadPool
from ..sources.discover import find_shards, places_of
from ..sources.files import Contents
from ..storage.files import Status, status_of
from ..storage.retry import retried
from ..storage.urls import is_url
from .file import VERSION, Summary, is_intact, read_summary
from .filters import filter_name, find_filter
from .location import index_folders, index_names
from .manifest import MANIFEST_VERSION, MANY_SHARDS, Manifest

CHECKED_BYTES = 1 << 26
"""So much of a source's index is checked against its checksums at each start. `mmdata index` checks all."""
LOOK_UP_THREADS, WAITED_SECONDS = 16, 0.25
SUMMARY_KEYS = list(Summary().stored())
"""A manifest holds the values alone, in this order. Its own name has these keys."""


class Entry(NamedTuple):
    shard: ShardFile
    status: Status
    name: str
    """Of its index file."""
    folder: str = ""
    """Where that is, if it is whole."""
    summary: Summary | None = None
    suspect: bool = False
    """Whether a file of that name is damaged."""
    stamp: str = ""
    index_stamp: str = ""
    """These two change with any write to the shard and to its index."""
    text_name: str = ""
    """Until the index is found: its name if it turns out to be text that no media section changes."""
    outline: str | None = None
    """Its `outline_of`, if a scan of many shards found it without an index."""
    filter: str | None = None
    """The path of its filter, if the source has `where`. It is empty if that is all that it lacks."""

    def stored(self) -> list[Any]:
        summary = self.summary and list(self.summary.stored().values())
        return [self.shard, self.status, self.name, self.folder, summary, *self[5:]]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> "Entry":
        shard, status, name, folder, values, *rest = stored
        summary = values and Summary.from_stored(dict(zip(SUMMARY_KEYS, values, strict=True)))
        return cls(ShardFile.from_stored(shard), Status(*status), name, folder, summary, *rest)


def list_source(spec: IndexSpec, source: Source) -> Contents:
    find = functools.cache(lambda: find_shards(spec, source))
    folders, digest = _manifest_place(spec, source)
    manifest = Manifest(folders, f"{digest}.files", Contents.stored, Contents.from_stored)
    return manifest.share(find) if manifest.earlier or len(find().shards) >= MANY_SHARDS else find()


def scan(
    shards: list[ShardFile],
    encoder: Encoder,
    *,
    thorough: bool,
    wanted: Callable[[Entry], bool] | None = None,
) -> list[Entry]:
    """`thorough` believes no manifest, and reads every index whole. The `wanted` have just been indexed."""
    spec, source = encoder.spec, encoder.source

    def look(earlier: list[Entry] | None) -> list[Entry]:
        folders = index_folders(spec, [shard.path for shard in shards])
        return look_up_all(shards, folders, encoder, None if thorough else earlier or [])

    def will_do(entries: list[Entry]) -> bool:
        # It may be from a node whose index is on a disk of its own.
        one_of_each = {entry.folder: entry.name for entry in entries if entry.summary}
        here = all(os.path.exists(os.path.join(*place)) for place in one_of_each.items())
        lacking = wanted and any(wanted(entry) and not entry.summary for entry in entries)
        return here and not thorough and not lacking and [entry.shard for entry in entries] == shards

    if len(shards) < MANY_SHARDS:
        return look(None)
    manifest: Manifest[list[Entry]] = Manifest(
        _manifest_place(spec, source)[0],
        manifest_names(encoder)[1],
        lambda entries: list(map(Entry.stored, entries)),
        lambda stored: list(map(Entry.from_stored, stored)),
    )
    return manifest.share(lambda: look(manifest.earlier), will_do)


def manifest_names(encoder: Encoder) -> tuple[str, str]:
    """Of the source's files, and of their index files."""
    digest = _manifest_place(encoder.spec, encoder.source)[1]
    keys = [*encoder.digests, *encoder.source.where]
    return f"{digest}.files", f"{digest_of(digest, VERSION, SUMMARY_KEYS, *keys)}.shards"


def _manifest_place(spec: IndexSpec, source: Source) -> tuple[list[Path], str]:
    """The folders, and a digest of all that says which files the source has."""
    places = places_of(spec, source)
    start = re.split(r"[*?\[]", places[0].path)[0]
    keys = [source.split, source.config, source.shard_names, source.sample_by, source.delimiter, source.records]
    digest = digest_of(MANIFEST_VERSION, places, keys, [bool(spec.processor or getattr(spec, kind)) for kind in KINDS])
    return index_folders(spec, [os.path.join(start, "") if os.path.isdir(start) else start]), digest


def look_up_all(
    shards: list[ShardFile], index_places: list[Path], encoder: Encoder, earlier: list[Entry] | None
) -> list[Entry]:
    """What is unchanged since an `earlier` scan is not read again. With None, every index is read whole."""
    folders, known = list(map(str, index_places)), {entry.shard: entry for entry in earlier or ()}
    checked = float("inf") if earlier is None else CHECKED_BYTES / len(shards)

    def look_up(shard: ShardFile) -> Entry:
        status, stamp = _stamped(shard.path)
        stamp += "".join(_stamped(path)[1] for _, path in shard.companions)
        if (old := known.get(shard)) and old.stamp == stamp:
            has_filter = not old.filter or os.path.exists(old.filter)
            if old.folder in folders and _index_stamp(old.folder, old.name) == old.index_stamp and has_filter:
                return old
            if not old.summary and old.outline != "":  # which may have been an outage
                return find_shard(old, folders, checked, encoder)
        name, text_name = index_names(shard, status, encoder.digests)
        entry = find_shard(Entry(shard, status, name, stamp=stamp, text_name=text_name), folders, checked, encoder)
        needs_outline = not entry.summary and earlier is not None and len(shards) >= MANY_SHARDS
        return entry._replace(outline=outline_of(shard)) if needs_outline else entry

    return _each(look_up, shards)


def _each(look_up: Callable[[ShardFile], Entry], shards: list[ShardFile]) -> list[Entry]:
    """Threads pay only where the time goes to round trips, as with URLs and network file systems."""
    found: list[Entry] = []
    began, spent = time.monotonic(), time.thread_time()
    for shard in shards:
        if is_url(shard.path) or time.monotonic() - began > WAITED_SECONDS + 2 * (time.thread_time() - spent):
            break
        found.append(look_up(shard))
    with contextlib.closing(ThreadPool(min(LOOK_UP_THREADS, len(shards)), "mmdata-look-up")) as pool:
        pool.wait(pending := [pool.submit(look_up, shard) for shard in shards[len(found) :]])
        return found + [future.result() for future in pending]


def find_shard(missing: Entry, folders: Sequence[str], checked: float, encoder: Encoder) -> Entry:
    """With its index and, if the source has `where`, its filter; or else with no summary."""
    found = find_index(missing, folders, checked, encoder)
    if not (where := encoder.source.where) or not found.summary:
        return found
    if not (made := find_filter(filter_name(found.name, found.summary, where), folders)):
        return missing._replace(filter="", suspect=False)
    return found._replace(filter=made[0], summary=made[1].applied(found.summary))


def find_index(missing: Entry, folders: Sequence[str], checked: float, encoder: Encoder) -> Entry:
    """`missing` with its index, if one of the folders has it whole. One of up to `checked` bytes is read to be sure."""
    suspect, own = False, (missing.name,)
    for name, folder in itertools.product(dict.fromkeys((*own, missing.text_name)), folders):
        index_stamp = _index_stamp(folder, name)
        if index_stamp and (summary := read_summary(path := Path(folder, name), text_only=name not in own)):
            if is_intact(path, checked):
                found = Entry(missing.shard, missing.status, name, folder, summary, False, missing.stamp, index_stamp)
                return found._replace(outline=missing.outline)
            suspect = True
    return missing._replace(suspect=suspect)


def _stamp(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino};"


def _stamped(path: str) -> tuple[Status, str]:
    if is_url(path):
        return (status := status_of(path)), f"{status.size} {status.version};"
    found = retried(lambda: os.stat(path), path)
    return Status(found.st_size, found.st_mtime_ns), _stamp(found)


def _index_stamp(folder: str, name: str) -> str:
    try:
        return _stamp(os.stat(f"{folder}/{name}"))
    except OSError:
        return ""
