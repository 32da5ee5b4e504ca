"""This module finds a source's store, its files as they now are, and the manifest that stands in for them if gone."""

import contextlib
import functools
import json
import math
import os
import re
import stat
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ..encode.encoder import Encoder
from ..errors import DataError, Unreachable
from ..formats.records import ShardFile
from ..keys import digest_of
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..runtime.threads import ThreadPool, sleep_or_cancel
from ..sources.discover import NoFiles, find_shards, holds_out_the_same, listing_key, places_of
from ..sources.files import Contents
from ..storage.atomic import claim, sealed, unsealed
from ..storage.cache import cache_folder
from ..storage.files import Status, status_of
from ..storage.permissions import PUBLIC, Permissions, permissions_of
from ..storage.retry import impatient, retried
from ..storage.store import Store
from ..storage.urls import is_url, is_web, object_name, public
from .format import VERSION
from .manifest import Manifest, SourceFile, parse_manifest

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_UNIT_BYTES = 1 << 21
UNIT_DOUBLINGS = (1 << 36, 1 << 40)
"""The unit size doubles for a source past each of these sizes. It grows slowly, since a start waits for 96 units."""
MAX_UNITS = 1 << 18
"""The unit size also doubles whenever a source would have more units than this."""

LOOK_UP_THREADS = 16
MAX_SERIAL_WAIT_SECONDS = 0.25
"""Once looking up files one by one has waited this long for the file system, threads look up the rest."""
MANY_FILES = 64
"""The number of files from which one rank lists a source for its whole job."""
LISTING_TRUSTED_SECONDS = 600
POLL_SECONDS = 0.25

WHEN_AN_INDEX_STANDS_IN = (
    "Its index can be used in its place only if `mmdata index` has made it with the same tokenizer and keys, and if "
    "training reads no tokens or media from the files."
)


def unit_bytes_of(spec: IndexSpec, source: Source, files: Sequence[SourceFile]) -> int | None:
    """Returns the size of a source's units, or None if each is a whole file."""
    if spec.shuffle == "shards":
        return None
    if source.unit_bytes:
        return source.unit_bytes
    total = sum(file.status.size for file in files)
    unit_bytes = MIN_UNIT_BYTES << sum(total > size for size in UNIT_DOUBLINGS)
    while total > unit_bytes * MAX_UNITS:
        unit_bytes *= 2
    return unit_bytes


def store_of(spec: IndexSpec, source: Source | None, permissions: Permissions = PUBLIC) -> Store:
    """Returns the store of a source's index. It follows from the recipe alone, since the files may be gone."""
    named = spec.locate(spec.index_dir) if spec.index_dir else os.environ.get("MMDATA_INDEX_DIR")
    if named:
        return Store([named], permissions)
    if source is None or any(map(is_url, source.path)):
        return Store([cache_folder()], permissions)
    return Store([_folder_beside(spec, source), cache_folder()], permissions)


def _folder_beside(spec: IndexSpec, source: Source) -> str:
    """Returns the index folder in the source's first path, which counts up to its first wildcard or range."""
    path = os.path.normpath(spec.locate(source.path[0]))
    if not os.path.isdir(path):
        path = os.path.dirname(path)
    while re.search(r"[*?\[{]", path) and not os.path.isdir(path):
        path = os.path.dirname(path)
    return os.path.join(path, ".mmdata")


def look_up_each(items: Sequence[Item], look_up: Callable[[Item], Result], is_remote: bool) -> list[Result]:
    """Looks up the items in order. Threads pay only where the time goes to round trips, as with URLs and NFS."""
    results: list[Result] = []
    began = time.monotonic()
    cpu_began = time.thread_time()
    for item in items:
        elapsed = time.monotonic() - began
        cpu_seconds = time.thread_time() - cpu_began
        # The first is always looked up here, so that a store that cannot be reached is asked only once.
        if results and (is_remote or elapsed > MAX_SERIAL_WAIT_SECONDS + 2 * cpu_seconds):
            break
        results.append(look_up(item))
    if len(results) == len(items):
        return results

    def look_up_run(run: Sequence[Item]) -> list[Result]:
        found = []
        for item in run:
            sleep_or_cancel()
            found.append(look_up(item))
        return found

    rest = items[len(results) :]
    step = math.ceil(len(rest) / (4 * LOOK_UP_THREADS))  # A future for each would cost more than a local look-up.
    with contextlib.closing(ThreadPool(min(LOOK_UP_THREADS, len(rest)), "mmdata-look-up")) as pool:
        pending = [pool.submit(look_up_run, rest[first : first + step]) for first in range(0, len(rest), step)]
        pool.wait(pending)
        return results + [result for future in pending for result in future.result()]


def made_by_one_rank(store: Store, name: str, load: Callable[[], Result | None], make: Callable[[], Result]) -> Result:
    """Returns a value that one rank of the job `make`s and stores, and that the others wait for and `load`."""
    if process.world_size() == 1 or not store.is_writable():
        return make()
    path = store.work_folder() / name
    while (value := load()) is None:
        with claim(path) as is_mine:
            if is_mine:
                return load() or make()  # The last holder may have stored it just now.
        is_free = False
        while not is_free:
            sleep_or_cancel(POLL_SECONDS)
            with claim(path) as is_mine:
                is_free = bool(is_mine)
    return value


# The files as they are


@dataclass(frozen=True)
class Listing:
    """A Listing is what some paths of a source hold."""

    source: Source
    contents: Contents
    files: list[SourceFile]
    """There is one for each of the contents' shards."""
    permissions: Permissions
    """Whatever is made of these files gets these, so that nobody can read it who cannot read them."""
    stand_in: Manifest | None = None
    why_gone: str = ""
    """If the files are gone, these are the manifest that lists them, and the message of the search for them."""


def list_files(spec: IndexSpec, source: Source, encoder: Callable[[], Encoder] | None = None) -> Listing:
    """Returns a source's files or, if all are gone or out of reach, those that `mmdata index` has indexed.

    With an `encoder`, only an index of that encoding will do.
    """
    try:
        with impatient():
            return _list_for_job(spec, source)
    except (NoFiles, Unreachable) as error:
        manifest = _find_stand_in(spec, source, encoder)
        if manifest:
            files = manifest.listed_files()
            return Listing(source, manifest.contents, files, manifest.permissions, manifest, str(error))
        if isinstance(error, NoFiles):
            if _manifests_of(spec, source, store_of(spec, source)):
                raise NoFiles(f"{error} {WHEN_AN_INDEX_STANDS_IN}") from None
            raise
    return _list_for_job(spec, source)  # This waits for the end of an outage.


def _list_for_job(spec: IndexSpec, source: Source) -> Listing:
    """Lists a source. If it has many files, one rank does so and leaves the result for the others of its job."""
    find = functools.cache(lambda: find_shards(spec, source))
    if process.world_size() == 1:
        return _look_at_files(source, find())
    name = listing_name(spec, source)
    store = store_of(spec, source)
    if store.is_remote:  # A bucket has no locks, so each node has a listing of its own.
        store = Store([store.work_folder()] if store.is_writable() else [cache_folder()])
    if not store.exists(name):
        if len(find().shards) < MANY_FILES:
            return _look_at_files(source, find())
        store = Store(store.places, permissions_of([find().shards[0].path]))

    def load() -> Listing | None:
        made_at, _, stored = (unsealed(store.read(name) or b"") or b"0").partition(b"\n")
        now = time.time()
        if not max(process.started(), now - LISTING_TRUSTED_SECONDS) <= float(made_at) <= now + LISTING_TRUSTED_SECONDS:
            return None
        contents, files, permissions = json.loads(stored)
        files = [SourceFile.from_stored(file) for file in files]
        return Listing(source, Contents.from_stored(contents), files, Permissions(*permissions))

    def make() -> Listing:
        began = time.time()
        listing = _look_at_files(source, find())
        stored = json.dumps([listing.contents.stored(), [file.stored() for file in listing.files], listing.permissions])
        with contextlib.suppress(DataError):
            store.write(name, sealed(f"{began!r}\n{stored}".encode()), listing.permissions)
        return listing

    return made_by_one_rank(store, name, load, make)


def listing_name(spec: IndexSpec, source: Source) -> str:
    return f"{digest_of(listing_key(spec, source), repr(spec.exclude))}.listing"


class _Look(NamedTuple):
    """A _Look is what the file system or the server says of one file."""

    status: Status
    identity: object
    rights: object
    """Files for which this is equal can be read by the same users."""


def _look_at(path: str) -> _Look:
    if is_url(path):
        status = status_of(path)
        return _Look(status, [object_name(path), *status], path if is_web(path) else "bucket")
    found = retried(lambda: os.lstat(path), path)
    rights: object = (os.path.dirname(path), found.st_mode, found.st_gid)
    if stat.S_ISLNK(found.st_mode):
        found = retried(lambda: os.stat(path), path)
        rights = path
    # Unlike the time of the last write, the time of the last change cannot be set back.
    identity = [path, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return _Look(Status(found.st_size, found.st_mtime_ns), identity, rights)


def _source_file(shard: ShardFile, looks: Sequence[_Look]) -> SourceFile:
    stamp = digest_of([look.identity for look in looks], shard.companions, shard.excluded, shard.options)
    return SourceFile(shard, looks[0].status, stamp, looks[0].status.size)


def as_it_is(shard: ShardFile) -> SourceFile:
    """Returns a file with the status and the stamp that it has now."""
    return _source_file(shard, [_look_at(path) for path in shard.all_paths()])


def _look_at_files(source: Source, contents: Contents) -> Listing:
    paths = list(dict.fromkeys(path for shard in contents.shards for path in shard.all_paths()))
    looks = dict(zip(paths, look_up_each(paths, _look_at, any(map(is_url, source.path))), strict=True))
    files = [_source_file(shard, [looks[path] for path in shard.all_paths()]) for shard in contents.shards]
    one_path_for_each_right = {look.rights: path for path, look in looks.items()}
    return Listing(source, contents, files, permissions_of(one_path_for_each_right.values()))


# Manifests


class ManifestNames(NamedTuple):
    """ManifestNames are the two that a source's manifest may have, in the order in which they are looked for."""

    full: str
    text_only: str
    """This name leaves out the settings for media and chats, and is for a source that is plain text throughout."""


def manifest_names(source: Source, encoder: Encoder, unit_bytes: int | None) -> ManifestNames:
    """Returns names of the form WRITTEN-PLACE-ENCODING.manifest.

    The first hash is of the paths as the recipe has them, and the second of where those lead on this machine.
    """
    spec = encoder.spec
    settings = [VERSION, _reader_keys(spec, source), source.where, unit_bytes]
    prefix = _place_prefix(spec, source)
    return ManifestNames(*(f"{prefix}{digest_of(settings, digest)[:16]}.manifest" for digest in encoder.digests))


def _written_prefix(source: Source) -> str:
    paths = [object_name(public(path)) if is_url(path) else os.path.normpath(path) for path in source.path]
    return digest_of(paths, source.split, source.config, source.shard_names) + "-"


def _place_prefix(spec: IndexSpec, source: Source) -> str:
    local_paths = [os.path.normpath(spec.locate(path)) for path in source.path if not is_url(path)]
    return f"{_written_prefix(source)}{digest_of(local_paths)[:16]}-"


def _reader_keys(spec: IndexSpec, source: Source) -> list[str | None]:
    return [source.sample_by or spec.sample_by, source.delimiter, source.records]


def _find_stand_in(spec: IndexSpec, source: Source, encoder: Callable[[], Encoder] | None) -> Manifest | None:
    """Returns the manifest that can stand in for a source's files, if it has none left."""
    store = store_of(spec, source)
    found = []
    for name in _manifests_of(spec, source, store):
        manifest = parse_manifest(store.read(name))
        if manifest and (encoder is None or _is_of_encoding(name, manifest, source, encoder())):
            found.append(manifest)
    # A job's own manifest will do for the Hub, which users expect to work offline once they have read it.
    is_hub = all(path.startswith("hf://") for path in source.path)
    # Of one encoding only the newest counts. If a job has written it, the files changed after `mmdata index` saw them.
    found = [manifest for manifest in (found[:1] if encoder else found) if manifest.stands_alone or is_hub]
    if not found or _has_any_file(spec, source):
        return None
    manifest = found[0]
    if manifest.entries.total().reads_files or not all(map(_is_unchanged_or_gone, manifest.listed_files())):
        return None
    return manifest if holds_out_the_same(spec, source, manifest.contents) else None


def _manifests_of(spec: IndexSpec, source: Source, store: Store) -> list[str]:
    """Returns the names of the manifests of a source's paths, with the newest first.

    A recipe that has moved with its index finds those of its former place, if there was only one. That does not hold in
    a store that the recipe has not chosen, where `data/` may be that of any project.
    """
    names = _list_manifests(source, store)
    if not names:  # A web server lists nothing, and in a bucket that takes a right of its own.
        names = json.loads(unsealed(store.read(directory_name(source)) or b"") or b"[]")
    of_this_place = [name for name in names if name.startswith(_place_prefix(spec, source))]
    if of_this_place:
        return of_this_place
    if not spec.index_dir:
        names = _list_manifests(source, Store([_folder_beside(spec, source)])) if len(store.places) > 1 else []
    former_places = {name.split("-")[1] for name in names}
    return names if len(former_places) == 1 else []


def _list_manifests(source: Source, store: Store) -> list[str]:
    try:
        files = store.files(_written_prefix(source))
    except DataError:
        return []
    return [file.name for file in sorted(files, key=lambda file: -file.modified) if file.name.endswith(".manifest")]


def directory_name(source: Source) -> str:
    """Returns the name of the file that lists the manifests of a source's paths, for those who cannot list a store."""
    return f"{_written_prefix(source)}all.names"


def write_directory(source: Source, store: Store, name: str, permissions: Permissions) -> None:
    """Lists the manifests of a source's paths in a file, with the one of this name first."""
    data = sealed(json.dumps(list(dict.fromkeys([name, *_list_manifests(source, store)]))).encode())
    if store.read(directory_name(source)) != data:
        store.write(directory_name(source), data, permissions)


def _is_of_encoding(name: str, manifest: Manifest, source: Source, encoder: Encoder) -> bool:
    if unit_bytes_of(encoder.spec, source, manifest.listed_files()) != manifest.unit_bytes:
        return False
    encodings = [each.split("-")[2] for each in manifest_names(source, encoder, manifest.unit_bytes)]
    return name.split("-")[2] in encodings


def _has_any_file(spec: IndexSpec, source: Source) -> bool:
    """Returns whether any of the paths has a data file. The source then consists of the files that are there."""

    def has_file(path: str) -> bool:
        try:
            with impatient():
                as_it_is(find_shards(spec, replace(source, path=(path,))).shards[0])
        except (NoFiles, Unreachable):
            return False
        return True

    try:
        with impatient():
            paths = [place.path for place in places_of(spec, source)]
    except Unreachable:
        return False
    # Of a range of URLs, only the ends are asked for, since each attempt may have to time out.
    urls = [path for path in paths if is_url(path)]
    return any(map(has_file, [*(path for path in paths if not is_url(path)), *dict.fromkeys(urls[:1] + urls[-1:])]))


def _is_unchanged_or_gone(file: SourceFile) -> bool:
    path = file.file.path
    return is_url(path) or not os.path.exists(path) or status_of(path) == file.status
