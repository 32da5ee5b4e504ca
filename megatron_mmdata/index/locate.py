"""This module names index files, and finds a source's shards and their indexes.

An index is named after its shard's name, size, time and ends, and after all that shapes its documents. Two kinds of
small files beside the indexes only save work, and may be missing, stale or damaged:

- A manifest holds what one rank has found out about a source of many shards. The other ranks of its job read that
  instead, and the next job reads again only what has changed.
- A receipt lets a copy of a shard use the index of the original, since reading a file costs far less than tokenizing
  it. A copy has another time, so the receipt is named without one. It holds the index's name and a hash of the shard.
"""

import contextlib
import functools
import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import xxhash

from ..encode.encoder import Encoder
from ..errors import DataError
from ..formats.records import ShardFile
from ..formats.table import outline_of
from ..keys import digest_of
from ..recipe.media import KINDS
from ..recipe.sections import Source, Where
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..runtime.threads import ThreadPool, sleep_or_cancel
from ..sources.discover import find_shards, places_of
from ..sources.files import Contents
from ..storage.atomic import claim, publish, sealed, unsealed
from ..storage.cache import cache_folder
from ..storage.files import Status, open_file, pieces, read_range, status_of
from ..storage.retry import retried
from ..storage.urls import file_name, is_url, object_name
from .format import VERSION, IndexFile, Summary, is_intact_index, open_index, read_filter

T = TypeVar("T")

SAMPLE_BYTES = 1 << 16
"""An index's name covers so many bytes at each end of its shard. Reading it all would cost as much as indexing."""
CHECKED_BYTES = 1 << 26
"""A start checks this much of a source's index against its checksums. `mmdata index` checks all of it."""
LOOK_UP_THREADS = 16
MAX_SERIAL_WAIT_SECONDS = 0.25
"""Once looking up shards one by one has waited this long for the file system, threads look up the rest."""

MANY_SHARDS = 64
"""A source with so many shards has manifests."""
MANIFEST_VERSION = 6
MANIFEST_TRUSTED_SECONDS = 600
MANIFEST_POLL_SECONDS = 0.25

ALWAYS_HASHED_BYTES = 1 << 26
MAX_HASHED_PER_INDEX_BYTE = 64
"""A larger shard is mostly pictures, and gets no receipt, since it is indexed sooner than it is read."""


def index_folders(spec: IndexSpec, shard_paths: Sequence[str]) -> list[Path]:
    """Returns the folders in which a source's index is looked for. A new file goes to the first that can be written."""
    if spec.index_dir:
        return [Path(spec.locate(spec.index_dir))]
    from_environment = os.environ.get("MMDATA_INDEX_DIR")
    if from_environment:
        return [Path(from_environment).expanduser().absolute()]
    if not shard_paths or any(map(is_url, shard_paths)):
        return [cache_folder()]
    shard_folders = {os.path.dirname(path) for path in shard_paths}
    common = os.path.commonpath(list(shard_folders))
    # The index belongs beside data. What shards far apart have in common may be any folder, unless it is the root of
    # partitions such as year=2024.
    is_data_folder = common in shard_folders or all("=" in path[len(common) :] for path in shard_paths)
    data_folder = common if is_data_folder else os.path.dirname(shard_paths[0])
    return [Path(data_folder, ".mmdata"), cache_folder()]


def writable_folder(folders: Sequence[Path]) -> Path:
    """Returns the first of the folders that can be written, and creates it if need be."""
    cause = ""
    for folder in folders:
        existing = folder
        while not os.path.exists(existing):
            existing = existing.parent
        # Root may write anywhere, but a folder with no write bit is meant to stay as it is.
        if not os.access(existing, os.W_OK) or not existing.stat().st_mode & 0o222:
            cause = "it is read-only"
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        except OSError as error:
            cause = str(error.strerror)
    raise DataError(f"The index cannot be written to {folders[-1]} ({cause}). Set `index_dir` to a writable folder.")


class Names(NamedTuple):
    """Names are the two that a shard's index, or its receipt, may have. Only encoding the shard tells which it gets."""

    full: str
    text_only: str
    """This name leaves out the settings for media and chats, and is for a shard that turns out to be plain text."""

    def for_index(self, index: IndexFile) -> str:
        return self.text_only if index.footer.is_text_only else self.full

    def while_unfinished(self) -> str:
        """Returns the name that an index's lock, parts and partial file start from. It holds both, for `sweep`."""
        return f"{Path(self.full).stem}.{self.text_only}"


def index_names(shard: ShardFile, status: Status, encoder: Encoder) -> Names:
    """Returns the names of a shard's index, which change when the shard is replaced, but not when it is moved."""
    return _names_of(shard, status, encoder, ".index", with_time=True)


def filter_name(index_name: str, summary: Summary, where: Where) -> str:
    return f"{digest_of(index_name, summary.digest, where)}.filter"


def _receipt_names(shard: ShardFile, status: Status, encoder: Encoder) -> Names:
    return _names_of(shard, status, encoder, ".receipt", with_time=False)


def _names_of(shard: ShardFile, status: Status, encoder: Encoder, suffix: str, with_time: bool) -> Names:
    own = _identity_of(shard.path, status, with_time)
    companions = [(field, _identity_of(path, status_of(path), with_time)) for field, path in shard.companions]
    identity = [VERSION, own, companions, shard.excluded, shard.options]
    return Names(
        full=digest_of(identity, encoder.digests.full) + suffix,
        text_only=digest_of(identity, encoder.digests.text_only) + suffix,
    )


def _identity_of(path: str, status: Status, with_time: bool) -> list[str | int]:
    if is_url(path):
        return [object_name(path), status.size, status.version]
    size = min(SAMPLE_BYTES, status.size)
    ends = hashlib.sha256(read_range(path, 0, size, status, path))
    if status.size > size:
        ends.update(read_range(path, status.size - size, size, status, path))
    return [file_name(path), status.size, status.version if with_time else 0, ends.hexdigest()]


def sweep(folder: Path) -> None:
    """Removes the locks, parts and partial files that killed workers have left of files that now exist."""
    for leftover in (*folder.glob("*.*.part*"), *folder.glob("*.lock")):
        stems = leftover.name.split(".")[:2]
        if not any((folder / (stem + suffix)).exists() for stem in stems for suffix in (".index", ".receipt")):
            continue
        with contextlib.suppress(OSError):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


class FoundIndex(NamedTuple):
    """A FoundIndex is the complete index of a shard."""

    folder: str
    name: str
    stamp: str
    """The stamp changes with any write to the index file."""
    summary: Summary
    """The summary counts only the records that the filter leaves."""
    filter: str | None = None
    """This is the path of its filter, if the source has `where`."""

    @property
    def path(self) -> Path:
        return Path(self.folder, self.name)


class Entry(NamedTuple):
    """An Entry is what a scan has found out about one shard."""

    shard: ShardFile
    status: Status
    stamp: str
    """The stamp changes with any write to the shard or to a companion."""
    names: Names
    found: FoundIndex | None = None
    """This is None as long as the shard lacks its index, or the filter that its source needs."""
    lacks_only_filter: bool = False
    has_damaged_index: bool = False
    outline: str | None = None
    """A scan of many shards notes the `outline_of` each that has no index. It is empty if the shard seems damaged."""


def _entry_from_json(values: list[Any]) -> Entry:
    shard, status, stamp, names, index, *flags = values
    if index is not None:
        folder, name, index_stamp, summary, filter_path = index
        index = FoundIndex(folder, name, index_stamp, Summary(*summary), filter_path)
    return Entry(ShardFile.from_stored(shard), Status(*status), stamp, Names(*names), index, *flags)


def find_index(entry: Entry, folders: Sequence[str], max_checked_bytes: float) -> Entry:
    """Returns the entry with the index that one of the folders has for it, if any, and with no filter.

    An index of up to `max_checked_bytes` is read whole, to compare it with its checksum.
    """
    has_damaged_index = False
    for name in dict.fromkeys(entry.names):
        for folder in folders:
            stamp = _index_stamp(folder, name)
            index = open_index(Path(folder, name)) if stamp else None
            if index is None or name not in (entry.names.full, entry.names.for_index(index)):
                continue
            if index.footer.section_bytes > max_checked_bytes or index.is_intact():
                found = FoundIndex(folder, name, stamp, index.footer.summary)
                return Entry(entry.shard, entry.status, entry.stamp, entry.names, found, outline=entry.outline)
            has_damaged_index = True
    return entry._replace(found=None, lacks_only_filter=False, has_damaged_index=has_damaged_index)


def find_index_and_filter(entry: Entry, folders: Sequence[str], max_checked_bytes: float, where: Where) -> Entry:
    """Returns the entry with its index, if the folders have that and any filter that `where` needs."""
    entry = find_index(entry, folders, max_checked_bytes)
    index = entry.found
    if index is None or not where:
        return entry
    name = filter_name(index.name, index.summary, where)
    for folder in folders:
        path = f"{folder}/{name}"
        record_filter = read_filter(path)
        if record_filter is not None:
            return entry._replace(found=index._replace(summary=record_filter.apply_to(index.summary), filter=path))
    return entry._replace(found=None, lacks_only_filter=True)


def _stamp_of(stat: os.stat_result) -> str:
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino};"


def _status_and_stamp(path: str) -> tuple[Status, str]:
    if is_url(path):
        status = status_of(path)
        return status, f"{status.size} {status.version};"
    stat = retried(lambda: os.stat(path), path)
    return Status(stat.st_size, stat.st_mtime_ns), _stamp_of(stat)


def _index_stamp(folder: str, name: str) -> str:
    """Returns the stamp of an index file, or an empty one if there is no such file."""
    try:
        return _stamp_of(os.stat(f"{folder}/{name}"))
    except OSError:
        return ""


def list_files(spec: IndexSpec, source: Source) -> Contents:
    """Returns the files of a source. If they are many, one rank lists them for its whole job."""
    find = functools.cache(lambda: find_shards(spec, source))
    folders, digest = _manifest_place(spec, source)
    manifest = Manifest(folders, f"{digest}.files", Contents.stored, Contents.from_stored)
    if manifest.latest or len(find().shards) >= MANY_SHARDS:
        return manifest.share(find)
    return find()


def scan(
    shards: list[ShardFile],
    encoder: Encoder,
    *,
    thorough: bool,
    is_indexed: Callable[[ShardFile], bool] | None = None,
) -> list[Entry]:
    """Returns an entry for each of a source's shards. If they are many, one rank looks them up for its whole job.

    A `thorough` scan believes no manifest, and reads every index whole. A manifest is out of date if it has no index
    for a shard of which the caller knows that it `is_indexed`.
    """

    def look_up(earlier: Sequence[Entry] | None) -> list[Entry]:
        folders = index_folders(encoder.spec, [shard.path for shard in shards])
        return look_up_shards(shards, folders, encoder, None if thorough else earlier or [])

    def is_usable(entries: list[Entry]) -> bool:
        if thorough or [entry.shard for entry in entries] != shards:
            return False
        if is_indexed and any(entry.found is None and is_indexed(entry.shard) for entry in entries):
            return False
        # The manifest may be from a node whose index is on a disk of its own.
        one_in_each_folder = {entry.found.folder: entry.found for entry in entries if entry.found}
        return all(os.path.exists(index.path) for index in one_in_each_folder.values())

    if len(shards) < MANY_SHARDS:
        return look_up(None)
    folders, digest = _manifest_place(encoder.spec, encoder.source)
    manifest: Manifest[list[Entry]] = Manifest(
        folders,
        _entries_manifest_name(digest, encoder),
        to_json=lambda entries: entries,  # JSON holds named tuples as lists.
        from_json=lambda stored: [_entry_from_json(values) for values in stored],
    )
    return manifest.share(lambda: look_up(manifest.latest), is_usable)


def look_up_shards(
    shards: Sequence[ShardFile], index_places: Sequence[Path], encoder: Encoder, earlier: Sequence[Entry] | None
) -> list[Entry]:
    """Returns an entry for each shard, and does not read again what is unchanged since an `earlier` scan.

    If `earlier` is None, every index is read whole.
    """
    folders = [str(folder) for folder in index_places]
    where = encoder.source.where
    earlier_entries = {entry.shard: entry for entry in earlier or ()}
    max_checked_bytes = math.inf if earlier is None else CHECKED_BYTES / len(shards)
    notes_outlines = earlier is not None and len(shards) >= MANY_SHARDS

    def look_up(shard: ShardFile) -> Entry:
        status, stamp = _status_and_stamp(shard.path)
        for _, companion in shard.companions:
            stamp += _status_and_stamp(companion)[1]
        old = earlier_entries.get(shard)
        if old is not None and old.stamp == stamp:
            if old.found is not None and _is_unchanged(old.found, folders):
                return old
            if old.found is None and old.outline != "":  # What seemed to be damage may have been an outage.
                return find_index_and_filter(old, folders, max_checked_bytes, where)
        entry = Entry(shard, status, stamp, index_names(shard, status, encoder))
        entry = find_index_and_filter(entry, folders, max_checked_bytes, where)
        if entry.found is None and notes_outlines:
            return entry._replace(outline=outline_of(shard))
        return entry

    return _look_up_each(shards, look_up)


def _is_unchanged(index: FoundIndex, folders: Sequence[str]) -> bool:
    if index.folder not in folders or _index_stamp(index.folder, index.name) != index.stamp:
        return False
    return index.filter is None or os.path.exists(index.filter)


def _look_up_each(shards: Sequence[ShardFile], look_up: Callable[[ShardFile], Entry]) -> list[Entry]:
    """Looks up the shards in order. Threads pay only where the time goes to round trips, as with URLs and NFS."""
    entries = []
    began = time.monotonic()
    cpu_began = time.thread_time()
    for shard in shards:
        elapsed = time.monotonic() - began
        cpu_seconds = time.thread_time() - cpu_began
        if is_url(shard.path) or elapsed > MAX_SERIAL_WAIT_SECONDS + 2 * cpu_seconds:
            break
        entries.append(look_up(shard))
    with contextlib.closing(ThreadPool(min(LOOK_UP_THREADS, len(shards)), "mmdata-look-up")) as pool:
        pending = [pool.submit(look_up, shard) for shard in shards[len(entries) :]]
        pool.wait(pending)
        return entries + [future.result() for future in pending]


def manifest_names(encoder: Encoder) -> list[str]:
    """Returns the names of the manifest of a source's files, and of the manifest of their entries."""
    _, digest = _manifest_place(encoder.spec, encoder.source)
    return [f"{digest}.files", _entries_manifest_name(digest, encoder)]


def _entries_manifest_name(files_digest: str, encoder: Encoder) -> str:
    layout = [VERSION, Entry._fields, FoundIndex._fields, Summary._fields]  # The file holds values with no names.
    return f"{digest_of(files_digest, layout, encoder.digests, encoder.source.where)}.shards"


def _manifest_place(spec: IndexSpec, source: Source) -> tuple[list[Path], str]:
    """Returns the folders of a source's manifests, and a digest of all that decides which files the source has."""
    places = places_of(spec, source)
    keys = [source.split, source.config, source.shard_names, source.sample_by, source.delimiter, source.records]
    reads_media = [bool(spec.processor or getattr(spec, kind)) for kind in KINDS]
    # The shards are not known yet, so the first path stands for them, up to its first wildcard.
    start = re.split(r"[*?\[]", places[0].path)[0]
    if os.path.isdir(start):
        start = os.path.join(start, "")
    return index_folders(spec, [start]), digest_of(MANIFEST_VERSION, places, keys, reads_media)


class Manifest(Generic[T]):
    """A Manifest shares a value that is costly to make among the ranks of a job.

    Its file has a line with the time at which the making began, and then the value as JSON.
    """

    def __init__(
        self, folders: list[Path], name: str, to_json: Callable[[T], object], from_json: Callable[[Any], T]
    ) -> None:
        self.latest: T | None = None
        """This is the newest value that any job has written."""
        self._latest_time = -math.inf
        self._folders = folders
        self._name = name
        self._to_json = to_json
        self._from_json = from_json
        for folder in folders:
            self._read(folder / name)

    def share(self, make: Callable[[], T], is_usable: Callable[[T], bool] = lambda _: True) -> T:
        """Returns the value that another rank of this job has made or is making, if it is usable. Else it makes one."""
        with contextlib.ExitStack() as claims:
            claimed_path = None
            with contextlib.suppress(OSError, DataError):  # With no folder to write to, each rank makes its own.
                claimed_path = self._wait_for_value_or_claim(claims, is_usable)
            shared = self._from_this_job(is_usable)
            if shared is not None:
                return shared
            began = time.time()
            value = make()
            # Other ranks wait for a file that is newer than their start, even if it says the same as the last.
            if claimed_path and (process.world_size() > 1 or value != self.latest):
                self._write(claimed_path, value, began)
            return value

    def _wait_for_value_or_claim(self, claims: contextlib.ExitStack, is_usable: Callable[[T], bool]) -> Path | None:
        """Waits until another rank has written the value, or returns the path if this one has got the claim on it."""
        while self._from_this_job(is_usable) is None:
            path = writable_folder(self._folders) / self._name
            if claims.enter_context(claim(path)):
                self._read(path)  # The last holder may have written it just now.
                return path
            claims.close()
            if process.world_size() == 1:  # The holder is of another job, so its value would not be trusted.
                break
            sleep_or_cancel(MANIFEST_POLL_SECONDS)
            self._read(path)
        return None

    def _from_this_job(self, is_usable: Callable[[T], bool]) -> T | None:
        """Returns the latest value if it is usable, and was made since this process started and not long ago."""
        if self.latest is None or process.world_size() == 1:
            return None
        now = time.time()
        earliest = max(process.started(), now - MANIFEST_TRUSTED_SECONDS)
        is_fresh = earliest <= self._latest_time <= now + MANIFEST_TRUSTED_SECONDS
        return self.latest if is_fresh and is_usable(self.latest) else None

    def _read(self, path: Path) -> None:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            made_at = float(file.readline(64))
            if made_at <= self._latest_time:
                return
            data = unsealed(file.read())
            if data:
                self.latest = self._from_json(json.loads(data))
                self._latest_time = made_at

    def _write(self, path: Path, value: T, made_at: float) -> None:
        data = json.dumps(self._to_json(value), separators=(",", ":")).encode()
        with contextlib.suppress(OSError), publish(path) as file:
            file.write(b"%r\n" % made_at + sealed(data))


class Receipt(NamedTuple):
    """A Receipt says that an index was made from a shard with this content."""

    index_path: Path
    content_hash: str


def read_receipt(path: Path) -> Receipt | None:
    """Returns the receipt in a file, or None if the file is missing or damaged."""
    try:
        index_name, content_hash = json.loads(unsealed(path.read_bytes()) or b"")
    except (OSError, ValueError):
        return None
    return Receipt(path.with_name(index_name), content_hash)


def write_receipt(entry: Entry, encoder: Encoder, content_hash: str | None = None) -> None:
    """Writes the receipt of an entry's index, where one would save work. It hashes the shard unless given the hash."""
    shard = entry.shard
    if entry.found is None or is_url(shard.path) or entry.found.summary.in_place:
        return
    index = open_index(entry.found.path)
    if index is None:
        return
    with contextlib.suppress(OSError):
        if entry.status.size > max(ALWAYS_HASHED_BYTES, MAX_HASHED_PER_INDEX_BYTE * index.footer.section_bytes):
            return
        path = index.path.with_name(_receipt_names(shard, entry.status, encoder).for_index(index))
        existing = read_receipt(path)
        if (existing and existing.index_path == index.path) or not os.access(path.parent, os.W_OK):
            return
        content_hash = content_hash or _hash_content(shard)
        if status_of(shard.path) == entry.status:
            with publish(path) as file:
                file.write(sealed(json.dumps([index.path.name, content_hash]).encode()))


def find_originals(entry: Entry, folders: Sequence[Path], encoder: Encoder) -> list[Receipt]:
    """Returns the receipts of the indexed shards of which this one may be a copy."""
    if is_url(entry.shard.path):
        return []
    names = _receipt_names(entry.shard, entry.status, encoder)
    originals = []
    for name in dict.fromkeys(names):
        for folder in folders:
            receipt = read_receipt(folder / name)
            if receipt is None:
                continue
            index = open_index(receipt.index_path)
            if index is not None and name in (names.full, names.for_index(index)):
                originals.append(receipt)
    return originals


def adopt_index(entry: Entry, original: Receipt, folder: Path) -> bool:
    """Gives an original's index the name that this shard looks for, and returns True, if the shard is a true copy."""
    if _hash_content(entry.shard) != original.content_hash or status_of(entry.shard.path) != entry.status:
        return False
    index = open_index(original.index_path)
    if index is None or not index.is_intact():
        return False
    target = folder / entry.names.for_index(index)
    try:
        os.link(index.path, target)  # It is not renamed, since the original may be in use.
    except OSError:
        with publish(target, keep=is_intact_index) as copy, open(index.path, "rb") as file:
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())
    return True


def _hash_content(shard: ShardFile) -> str:
    content = xxhash.xxh3_128()
    companions = [path for _, path in shard.companions if path != shard.path]
    for path in [shard.path, *companions]:
        with open_file(path) as file:
            for piece in pieces(file, 1 << 20):
                sleep_or_cancel()
                content.update(piece)
    return content.hexdigest()
