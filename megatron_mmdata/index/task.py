"""This module indexes one unit of a shard.

A task first hashes the unit's content. With all that shapes its tokens, that gives the name of its index file, so the
same content is tokenized only once, wherever it lies. The task then writes the unit's entry, which marks it as done.
It needs nothing from any other worker, so any thread, process or machine may run it, and any number of times.
"""

import contextlib
import functools
import os
import stat
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..encode.encoder import Encoder
from ..errors import DataError
from ..examples.shapes import Fields
from ..formats.records import BATCH_BYTES, Part, all_columns, nth_part
from ..formats.table import content_hash, count_part
from ..keys import digest_of
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import sealed
from ..storage.file_cache import LocalFile
from ..storage.files import remembering_reads
from ..storage.permissions import Permissions
from ..storage.store import Draft, Store
from .format import VERSION, IndexFile, is_intact_index, open_index
from .locate import as_it_is, look_up_each
from .manifest import Entry, SourceFile, parse_entry
from .spread import Spread, Worker
from .values import Hashes
from .writer import Writer, hash_field, make_filter

PATH_MARK = "\0path"
"""In a task's refusal, this stands for the path of its file."""
MAX_REMEMBERED_FILES = 256
MAX_CHECKED_FILES = 1 << 16
MIN_TASKS_TO_LIST = 4096
"""To find which of so many tasks are done, one listing of the store costs less than asking for each."""

_checked_files: set[tuple[int, ...]] = set()
"""This process has found these index files to match their checksums. A write to one gives it another identity."""


class CheckedIndex(NamedTuple):
    """A CheckedIndex is an index file that matches its checksum. It stays on this node while this object lives."""

    file: IndexFile
    local: LocalFile


def fetch_checked(store: Store, name: str) -> CheckedIndex | None:
    """Returns an index file, or None if it is missing or damaged. A process reads each file whole only once."""
    for _ in range(2 if store.is_remote else 1):
        local = store.fetch(name)
        if local is None:
            return None
        index = open_index(local.path)
        if index and index.footer.name == name and _is_intact(index, store.is_remote):
            return CheckedIndex(index, local)
        del local
        store.forget(name)  # It may be only the node's copy that is damaged.
    return None


def _is_intact(index: IndexFile, is_cached: bool) -> bool:
    try:
        status = index.path.stat()
    except OSError:
        return False
    changed = 0 if is_cached else status.st_ctime_ns  # In the node's cache, each rank's link to the file sets it.
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)
    if identity not in _checked_files:
        if not index.is_intact():
            return False
        if len(_checked_files) >= MAX_CHECKED_FILES:
            _checked_files.clear()
        _checked_files.add(identity)
    return True


@dataclass
class _Head:
    """A _Head is what all units of a file take from its first records, so that they are read alike."""

    content_hash: str | None = None
    fields: Fields | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    """The lock lets one thread read the first records for all, since they may be very large."""


_heads: "weakref.WeakKeyDictionary[Encoder, dict[str, _Head]]" = weakref.WeakKeyDictionary()


@dataclass(kw_only=True, eq=False)
class Task:
    """A Task is a unit that has no entry yet. It can be pickled, apart from its encoder."""

    number: int
    """This is the unit's number in its source."""
    file: SourceFile
    part_number: int
    encoder: Encoder
    store: Store
    permissions: Permissions
    units_in_source: int
    refusal: str = ""
    """If there is one, the task may only find an index, and raises this message in place of tokenizing."""
    is_thorough: bool = False
    """An index that exists is compared with all the files that its records name, and not with a sample."""
    entry: Entry | None = field(default=None, init=False)
    """This is the result, once `is_done` has seen it or `run` has made it."""

    @functools.cached_property
    def key(self) -> str:
        """The key is the same for all tasks that make the same entry. No data is read for it."""
        encoding = digest_of(self.encoder.digests.full, self.encoder.source.where)
        return f"{self.file.unit_key(self.part_number)}-{encoding[:16]}"

    @property
    def entry_name(self) -> str:
        return f"{self.key}.entry"

    @property
    def path(self) -> str:
        return self.file.file.path

    @property
    def size(self) -> int:
        part = self.part()
        return part.end - part.start

    def part(self) -> Part:
        return nth_part(self.file.status.size, self.file.parts, self.part_number)

    def filter_name(self, index_hash: str) -> str:
        """Returns the name of the filter that the source's `where` has for this index of the unit."""
        return f"{self.file.unit_key(self.part_number)}-{digest_of(index_hash, self.encoder.source.where)[:16]}.filter"

    def ids_name(self, field: str) -> str:
        """Returns the name of the file with the hashes of a field, by whose values `exclude` names records."""
        return f"{self.file.unit_key(self.part_number)}-{digest_of(field)[:16]}.ids"

    def make_ids(self, field: str) -> Hashes:
        """Returns the hashes of a field, and stores them if the store can be written."""
        before = self._check_unchanged()
        hashes = hash_field(self.file.file, self.part(), field)
        self._check_unchanged(before)
        if self.store.is_writable():
            self.store.write(self.ids_name(field), sealed(hashes.tobytes()), self.permissions)
        return hashes

    def is_done(self) -> bool:
        """Returns whether anyone, anywhere, has done this task."""
        if self.entry is None:
            entry = parse_entry(self.store.read(self.entry_name))
            if entry and self._is_current(entry):
                self.entry = entry
        return self.entry is not None

    def run(self, worker: Worker) -> None:
        """Finds or makes the unit's index and its filter, and writes its entry."""
        before = self._check_unchanged()
        try:
            with remembering_reads(self.part().end):
                entry = self._make_entry(worker, before)
                for id_field in self.encoder.spec.id_fields:
                    self.make_ids(id_field)
        except DataError:
            self._check_unchanged(before)  # That would explain the error better.
            raise
        self._check_unchanged(before)
        if self.store.is_writable():
            self.store.write(self.entry_name, entry.to_bytes(), self.permissions)
        self.entry = entry

    def changed_input(self, index: IndexFile) -> str:
        """Returns a digest of the other files that an index depends on if they have changed, or else nothing."""
        if not index.footer.summary.has_inputs or self.file.is_gone:
            return ""
        inputs = index.map_sections()["inputs"].tobytes()
        return self.encoder.changed_input(self.file.file, inputs, self.units_in_source, thorough=self.is_thorough)

    def _is_current(self, entry: Entry) -> bool:
        if not entry.summary.has_inputs:
            return self.store.exists(entry.index_name)
        index = fetch_checked(self.store, entry.index_name)
        return index is not None and index.file.footer.checksum == entry.checksum and not self.changed_input(index.file)

    def _make_entry(self, worker: Worker, before: SourceFile) -> Entry:
        content = self._content_hash(worker)
        free_hashes = []
        for digest in self.encoder.digests:
            index_hash, index = self._find_index(digest_of(VERSION, content, digest))
            if index and (digest == self.encoder.digests.full or index.file.footer.summary.is_text_only):
                if not self.store.is_remote:  # It may have been made of a more public copy.
                    narrow_permissions(index.file.path, self.permissions)
                worker.count_work(self.size)
                return self._entry_of(index_hash, index)
            free_hashes.append(index_hash)
        if self.refusal:
            raise DataError(self.refusal.replace(PATH_MARK, self.path))

        full_hash, text_only_hash = free_hashes
        # Only encoding tells which name the file gets. Its draft has both, so that it can be swept once either exists.
        with self.store.publishing(f"{full_hash}.{text_only_hash}", self.permissions, keep=is_intact_index) as draft:
            with self._explaining_write_errors():
                index_hash = self._write_index(draft, full_hash, text_only_hash, worker)
            self._check_unchanged(before)
        index = fetch_checked(self.store, draft.name)
        if index is None:
            raise DataError(
                f"The index of {self.path} vanished from {self.store} once built, or was damaged. Check that storage."
            )
        return self._entry_of(index_hash, index)

    def _find_index(self, index_hash: str) -> tuple[str, CheckedIndex | None]:
        """Returns the hash that names the unit's index, with that file if it exists.

        Equal records may name other pictures in another folder. A file that is stale for that reason, or damaged in a
        folder that cannot be written, is left alone, and the next name follows from its own.
        """
        while True:
            name = f"{index_hash}.index"
            index = fetch_checked(self.store, name)
            change = self.changed_input(index.file) if index else ""
            if index is None and self._cannot_be_replaced(name):
                change = "damaged"
            if not change:
                return index_hash, index
            index_hash = digest_of(index_hash, change)

    def _cannot_be_replaced(self, name: str) -> bool:
        if self.store.is_remote or not self.store.is_writable():
            return False
        local = self.store.fetch(name)
        return local is not None and local.path.parent != self.store.work_folder()

    def _entry_of(self, index_hash: str, index: CheckedIndex) -> Entry:
        """Returns the entry for an index of the unit, and makes the filter if the source needs one."""
        footer = index.file.footer
        summary = footer.summary
        if self.encoder.source.where:
            record_filter = make_filter(self.encoder.source, self.file.file, self.part(), index.file)
            self.store.write(self.filter_name(index_hash), record_filter.to_bytes(), self.permissions)
            summary = record_filter.apply_to(summary)
        return Entry(index_hash, footer.checksum, index.file.path.stat().st_size, summary)

    def _content_hash(self, worker: Worker) -> str:
        """Returns a hash of the unit's records. Where a file has several units, it also covers the file's first."""
        shard = self.file.file

        def choose_columns(schema: pa.Schema) -> list[str] | None:
            fields = self._fields()
            return fields.columns(self.encoder.source, schema) if fields else None

        def hash_of(part: Part) -> str:
            choose = all_columns if self.encoder.source.map else choose_columns
            return content_hash(shard, part, choose, on_piece=lambda: worker.count_work(0))

        if self.file.parts == 1:
            return hash_of(self.part())
        head = self._head()
        if head.content_hash is None:
            head.content_hash = hash_of(Part(0, min(BATCH_BYTES, self.file.status.size)))
        return digest_of(head.content_hash, hash_of(self.part()))

    def _head(self) -> _Head:
        heads = _heads.setdefault(self.encoder, {})
        if len(heads) > MAX_REMEMBERED_FILES:
            heads.clear()
        return heads.setdefault(self.file.stamp, _Head())

    def _fields(self) -> Fields | None:
        head = self._head()
        with head.lock:
            if head.fields is None:
                head.fields = self.encoder.fields_of(self.file.file)
        return head.fields

    def _write_index(self, draft: Draft, full_hash: str, text_only_hash: str, worker: Worker) -> str:
        """Encodes the unit into a draft, names that by one of the two hashes, and returns which."""
        part = self.part()
        fields = self._fields() if self.file.parts > 1 else None
        library_major = self.encoder.tokenizer.library_major or 0
        with Writer(draft.file, self.file.file, self.encoder.media_root(self.path), library_major) as writer:
            try:
                with contextlib.closing(
                    Spread(self.encoder, self.file.file, part, worker).documents(fields)
                ) as batches:
                    for documents, records in batches:
                        sleep_or_cancel()
                        writer.add(documents, records)
            except DataError:
                self._raise_with_true_line(fields)
                raise
            index_hash = text_only_hash if writer.is_text_only else full_hash
            draft.name = f"{index_hash}.index"
            draft.permissions = draft.permissions.within(writer.permissions)  # It may hold copies of named files.
            writer.finish(draft.name, part.lines)
        return index_hash

    def _raise_with_true_line(self, fields: Fields | None) -> None:
        """Reads a later unit again with its lines numbered as in the file, which takes counting all before it."""
        part = self.part()
        if not part.start:
            return
        _, lines = count_part(self.file.file, Part(0, part.start))
        if lines:
            for _ in self.encoder.read(self.file.file, replace(part, lines_before=lines), fields):
                sleep_or_cancel()

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"The index of {self.path} could not be written to {self.store.work_folder()} "
                f"({error.strerror or error}). Free some space there, or set `index_dir` to another folder."
            ) from error

    def _check_unchanged(self, before: SourceFile | None = None) -> SourceFile:
        """Returns the file as it is, and raises if it has changed. Only stamps from one machine can be compared."""
        now = as_it_is(self.file.file)
        if now.status != self.file.status or (before and now.stamp != before.stamp):
            raise DataError(
                f"{self.path} changed while it was being indexed, or since the job began. "
                "Start again once it is complete."
            )
        return now


def narrow_permissions(path: Path, permissions: Permissions) -> None:
    """Gives a file the permissions if it has wider ones, and if it is this user's."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        is_other_groups = permissions.group not in (None, status.st_gid) and status.st_mode & stat.S_IRGRP
        if is_other_groups or status.st_mode & ~permissions.mode & (stat.S_IRGRP | stat.S_IROTH):
            permissions.apply_to(file.fileno())


def unfinished(tasks: Sequence[Task]) -> list[Task]:
    """Returns the tasks that nobody has done yet."""
    candidates = [task for task in tasks if task.entry is None]
    if len(candidates) >= MIN_TASKS_TO_LIST:
        with contextlib.suppress(DataError):  # Listing takes a right of its own.
            stored = {file.name for store in {task.store for task in candidates} for file in store.files()}
            candidates = [task for task in candidates if task.entry_name in stored]
    look_up_each(candidates, Task.is_done, any(task.store.is_remote for task in candidates))
    return [task for task in tasks if task.entry is None]


def sweep(store: Store) -> None:
    """Removes the locks and drafts that killed workers have left of files that now exist."""
    if store.is_remote or not store.is_writable():
        return
    folder = store.work_folder()
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith((".lock", ".partial")):
            finished = [stem + suffix for stem in name.split(".")[:2] for suffix in (".index", ".entry", ".manifest")]
            if not names.isdisjoint(finished):
                with contextlib.suppress(OSError):
                    (folder / name).unlink()
