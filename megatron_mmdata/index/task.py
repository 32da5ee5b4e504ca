"""This module divides the indexing of one shard into units of work, and does them.

    NAME.index              the result
    NAMES.MAJOR.parts/      meanwhile, for a large shard: an index file for each part, which the last unit joins

A unit needs nothing from any other worker but the files that it leaves, so any thread, process, rank or job may take
it, and a killed job keeps its finished parts. Where the parts lie follows from the shard alone, so the result is the
same bytes however the work was shared.
"""

import contextlib
import functools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from ..encode.documents import Documents
from ..encode.encoder import Encoder, Unencoded
from ..errors import DataError
from ..examples.shapes import Fields
from ..formats.records import Part, Records
from ..formats.table import parts_of
from ..runtime.threads import run_in_order, sleep_or_cancel
from ..storage.atomic import claim, publish
from ..storage.files import status_of
from ..storage.urls import is_url
from .format import is_intact_index, open_index
from .locate import (
    Entry,
    Receipt,
    adopt_index,
    filter_name,
    find_index,
    find_index_and_filter,
    find_originals,
    index_names,
    write_receipt,
)
from .writer import Writer, make_filter

PART_BYTES = 1 << 24
REMOTE_PART_BYTES = 1 << 27
MAX_PARTS = 1024
MAX_ENCODING_THREADS = 16


class Worker(Protocol):
    """A Worker is what a unit needs of whoever runs it."""

    def encoding_threads(self) -> int:
        """Returns how many threads may encode for one unit just now."""

    def count_work(self, task: "Task", fraction_read: float, bytes_written: int, seconds: float) -> None:
        """Is told of each batch, and of the fraction of the task's shard that it was."""


class Unit(NamedTuple):
    """A Unit is the work that one worker claims: a part of a shard or, if `part` is None, the shard's own index."""

    task: "Task"
    part: Part | None

    def run(self, worker: Worker) -> None:
        """Does the work, unless it is done or someone else has claimed it. It never waits for another worker."""
        if self.part is None:
            self.task.finish(worker)
        else:
            self.task.write_part(self.part, worker)


class _DamagedPart(Exception):
    """A _DamagedPart ends a join, so that its file is not published."""


class Task:
    """A Task is a shard that lacks its index or its filter. Any number of workers may run its units at once."""

    def __init__(self, entry: Entry, folders: list[Path], folder: Path, encoder: Encoder) -> None:
        """The index goes to `folder`. If the shard is a copy, the original's index may lie in any of `folders`."""
        self.entry = entry
        self.folders = folders
        self.folder = folder
        self.encoder = encoder
        self.shard_bytes = entry.status.size
        self._where = encoder.source.where
        self._target = folder / entry.names.while_unfinished()
        self.key = (self._target, self._where)
        """Tasks with the same key make the same files."""
        # An index that lacks only its filter may lie in a folder that cannot be written.
        searched = [folder, *folders] if entry.lacks_only_filter else [folder]
        self._searched = [str(each) for each in dict.fromkeys(searched)]
        part_bytes = REMOTE_PART_BYTES if is_url(entry.shard.path) else PART_BYTES
        self._part_bytes = max(part_bytes, self.shard_bytes // MAX_PARTS)
        self._listing: set[str] = set()
        self._has_met_claim = False

    def max_workers(self) -> int:
        """Returns how many workers the shard can keep busy, as far as its size tells."""
        return max(1, self.shard_bytes // self._part_bytes)

    @functools.cached_property
    def parts(self) -> list[Part]:
        """These are the shard's parts. There are none if it is small, or must be read in order."""
        if self.max_workers() == 1:
            return []
        parts = parts_of(self.entry.shard, self._part_bytes)
        return parts if len(parts) > 1 else []

    def is_done(self) -> bool:
        if not self._has_index():
            return False
        return not self._where or self._find_index_and_filter().found is not None

    def fraction_done(self) -> float:
        """Returns the fraction that all workers had done when this process last listed the parts."""
        written = sum(name.endswith(".part") for name in self._listing)
        return written / len(self.parts) if written else 0.0

    def result(self) -> Entry:
        """Returns the shard's entry with its index, once the task is done."""
        entry = self._find_index_and_filter()
        if entry.found is None:
            raise DataError(
                f"The index of {entry.shard.path} vanished from {self.folder} once built. Check who cleans that folder."
            )
        return entry

    def units(self, start: float) -> Iterator[Unit]:
        """Yields the units that may be left, from the fraction `start` of the shard on. Run each before the next."""
        last_unit = Unit(self, None)
        if self._where and self._has_index():
            yield last_unit
            return
        if self._originals:  # A copy needs no parts, so that is tried first.
            yield last_unit
            is_claimed_by_another = bool(self._originals)
            if is_claimed_by_another or self._has_index():
                return
        if self.parts:
            self._has_met_claim = False
            self._list_parts()
        first = int(start * len(self.parts))
        for part in self.parts[first:] + self.parts[:first]:
            if self._seems_taken(part):
                continue
            if self._has_index():
                break
            yield Unit(self, part)
        yield last_unit

    def write_part(self, part: Part, worker: Worker) -> None:
        """Writes the index of one part. It does not wait for the disk, since the join checks the file."""
        path = self._path_of(part)
        with self._explaining_write_errors(self._has_index):
            self._parts_folder.mkdir(exist_ok=True)
            with claim(path) as is_mine:
                if not is_mine:
                    self._has_met_claim = True
                elif not path.exists():
                    batches = self.encoder.read(self.entry.shard, part, self._fields)
                    with publish(path) as file, self._writer(file) as writer:
                        self._encode_into(writer, batches, worker, fraction_of_shard=1 / len(self.parts))
                        self._check_unchanged()
                        writer.finish(part.lines)
                    self._list_parts()

    def finish(self, worker: Worker) -> None:
        """Makes the shard's index unless a part is missing, and then its filter."""
        with self._explaining_write_errors(self._has_index):
            self._make_index(worker)
        if self._where:
            with self._explaining_write_errors(self.is_done):
                self._make_filter()

    def _make_index(self, worker: Worker) -> None:
        if not self._originals and self._lacks_a_part():
            return
        with claim(self._target) as is_mine:
            if not is_mine or self._has_index():
                return
            if self._originals:
                self._adopt_original()
                return
            if self.parts:
                self._join_parts()
            else:
                with self._publishing() as writer:
                    self._encode_into(writer, self.encoder.read(self.entry.shard), worker, fraction_of_shard=1.0)
            write_receipt(self._find_index(), self.encoder)

    def _adopt_original(self) -> None:
        for original in self._originals:
            if adopt_index(self.entry, original, self.folder):
                write_receipt(self._find_index(), self.encoder, original.content_hash)
                break
        self._originals.clear()

    def _join_parts(self) -> None:
        with contextlib.suppress(_DamagedPart):
            with self._publishing() as writer:
                for part in self.parts:
                    sleep_or_cancel()
                    index = open_index(self._path_of(part))
                    if index is None or not index.is_intact():
                        self._path_of(part).unlink(missing_ok=True)  # A crash left it so, and it is made again.
                        raise _DamagedPart
                    writer.add_part(index)
            shutil.rmtree(self._parts_folder, ignore_errors=True)

    def _make_filter(self) -> None:
        found = self._find_index().found
        index = open_index(found.path) if found else None
        if index is None:
            return
        path = self.folder / filter_name(index.path.name, index.footer.summary, self._where)
        with claim(path) as is_mine:
            if is_mine and not self.is_done():
                record_filter = make_filter(self.encoder.source, self.entry.shard, index)
                self._check_unchanged()
                with publish(path) as file:
                    file.write(record_filter.to_bytes())

    def _encode_into(
        self, writer: Writer, batches: Iterator[Unencoded], worker: Worker, fraction_of_shard: float
    ) -> None:
        """Encodes the batches and writes them in order. Threads help to encode if the worker has cores to spare."""
        is_serial = False

        def encode(batch: Unencoded) -> tuple[Documents, Records]:
            return self.encoder.encode(self.entry.shard, batch), batch.records

        def calls() -> Iterator[Callable[[], tuple[Documents, Records]]]:
            nonlocal is_serial
            for batch in batches:
                is_serial = batch.is_serial
                yield functools.partial(encode, batch)

        def threads_now() -> int:
            return 1 if is_serial else worker.encoding_threads()

        last_done = 0.0
        last_size = writer.size()
        last_time = time.monotonic()
        with contextlib.closing(run_in_order(calls(), threads_now, MAX_ENCODING_THREADS, "mmdata-encode")) as encoded:
            for documents, records in encoded:
                sleep_or_cancel()
                writer.add(documents, records.keys)
                size = writer.size()
                now = time.monotonic()
                fraction_read = (records.done - last_done) * fraction_of_shard
                worker.count_work(self, fraction_read, size - last_size, now - last_time)
                last_done = records.done
                last_size = size
                last_time = now

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[Writer]:
        """Gives a writer whose file becomes the shard's index when the block ends with no error."""

        def final_name() -> Path:
            # A worker that could not see our claim gives the same name, so the shard still has only one index.
            return self.folder / (self.entry.names.text_only if writer.is_text_only else self.entry.names.full)

        with publish(self._target, final_name, is_intact_index) as file, self._writer(file) as writer:
            yield writer
            writer.finish()
            os.fsync(file.fileno())
            self._check_unchanged()

    def _writer(self, file: IO[bytes]) -> Writer:
        shard = self.entry.shard
        return Writer(file, shard, self.encoder.media_root(shard.path), self._library_major)

    @contextlib.contextmanager
    def _explaining_write_errors(self, is_done: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_done():  # Otherwise another worker has finished, and has removed the parts from under this one.
                raise DataError(
                    f"The index of {self.entry.shard.path} could not be written to {self.folder} "
                    f"({error.strerror or error}). Free some space there, or set `index_dir` to another folder."
                ) from error

    def _check_unchanged(self) -> None:
        shard = self.entry.shard
        if index_names(shard, status_of(shard.path), self.encoder) != self.entry.names:
            raise DataError(
                f"{shard.path} changed while it was being indexed, or since the job began. "
                "Start again once it is complete."
            )

    def _has_index(self) -> bool:
        # Only reading an index whole tells the new one from a damaged one of the same name.
        max_checked_bytes = math.inf if self.entry.has_damaged_index else 0
        return self._find_index(max_checked_bytes).found is not None

    def _find_index(self, max_checked_bytes: float = 0) -> Entry:
        return find_index(self.entry, self._searched, max_checked_bytes)

    def _find_index_and_filter(self) -> Entry:
        return find_index_and_filter(self.entry, self._searched, 0, self._where)

    @property
    def _library_major(self) -> int:
        return self.encoder.tokenizer.library_major or 0

    @functools.cached_property
    def _originals(self) -> list[Receipt]:
        """These are the shards of which this one may be a copy, until this process has compared it with them."""
        return find_originals(self.entry, self.folders, self.encoder)

    @functools.cached_property
    def _fields(self) -> Fields | None:
        """Every part is read with the fields that the shard's first records have."""
        return self.encoder.fields_of(self.entry.shard)

    @functools.cached_property
    def _parts_folder(self) -> Path:
        """Returns the folder for the shard's parts. Each major version of `tokenizers` has its own, so none mix."""
        return self._target.with_suffix(f".{self._library_major}.parts")

    def _path_of(self, part: Part) -> Path:
        return self._parts_folder / f"{part.start}-{part.end}.part"

    def _list_parts(self) -> None:
        """Lists the parts' folder. One listing stands for many questions to a shared file system."""
        with self._explaining_write_errors(self._has_index):
            try:
                self._listing = set(os.listdir(self._parts_folder))
            except FileNotFoundError:
                self._listing = set()

    def _seems_taken(self, part: Part) -> bool:
        """Returns whether the last listing shows the part as written, or as claimed."""
        path = self._path_of(part)
        if path.name in self._listing:
            return True
        # A lock file may be a killed job's, so such parts are tried until one turns out to be held.
        return self._has_met_claim and path.with_suffix(".lock").name in self._listing

    def _lacks_a_part(self) -> bool:
        if not self.parts:
            return False
        self._list_parts()
        listing = self._listing
        return any(self._path_of(part).name not in listing for part in self.parts)
