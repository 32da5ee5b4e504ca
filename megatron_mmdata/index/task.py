"""Makes the index of one shard. A large one is made in parts, which workers share and a killed job keeps.

    NAME.index              the result
    NAME.KEY.parts/         meanwhile: an index file for each part, which the last step joins

Where the parts lie follows from the shard alone, so the result is the same bytes however the work was shared.
"""

import contextlib
import functools
import math
import os
import shutil
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, Protocol

from ..encode.documents import Documents
from ..encode.encoder import Encoder, Unencoded
from ..errors import DataError
from ..examples.shapes import Fields
from ..formats.records import InPlace, Part, Records
from ..formats.table import parts_of
from ..runtime.threads import run_in_order, sleep_or_cancel
from ..storage.atomic import claim, publish
from ..storage.files import status_of
from ..storage.urls import is_url
from .copies import adopt, originals, write_receipt
from .file import is_intact, map_sections, read_footer, read_summary
from .filters import filter_name, make_filter
from .location import index_names
from .scan import Entry, find_index, find_shard
from .writer import Writer

PART_BYTES = 1 << 24
"""Of the shard or, if it must be read in order, of its index."""
REMOTE_PART_BYTES = 1 << 27
MOST_PARTS = 1024
MOST_ENCODERS = 16
Encoded = tuple[Documents, Records]


class Observer(Protocol):
    def encoders(self) -> int:
        """How many threads may encode for one reader now."""

    def worked(self, task: "Task", read: float, written: int, seconds: float) -> None:
        """`read` is a share of the shard."""


class Task:
    """A shard that has no index yet. Any number of threads and processes may `work` on it."""

    def __init__(self, entry: Entry, folders: list[Path], folder: Path, encoder: Encoder) -> None:
        """The index goes to `folder`. That of a file of which this one is a copy may lie in any of `folders`."""
        self.entry, self.folders, self.folder, self.encoder = entry, folders, folder, encoder
        self.target = folder / entry.name
        # An index that lacks only its filter may lie in a folder that cannot be written.
        self._places = list(dict.fromkeys(map(str, [folder, *(folders if entry.filter == "" else ())])))
        self.key = (self.target, encoder.source.where)
        """Tasks that have the same are one."""
        self._part_bytes = max(
            REMOTE_PART_BYTES if is_url(entry.shard.path) else PART_BYTES, entry.status.size // MOST_PARTS
        )

    def most_workers(self) -> int:
        """As far as its size tells."""
        return max(1, self.entry.status.size // self._part_bytes)

    def is_done(self) -> bool:
        return self._has_index() and (not self.encoder.source.where or self._whole().summary is not None)

    def built(self) -> Entry:
        if not (entry := self._whole()).summary:
            raise DataError(
                f"The index of {entry.shard.path} vanished from {self.folder} once built. Check who cleans that folder."
            )
        return entry

    def share_done(self) -> float:
        """By all workers, as far as the parts show. It is 0 until this process has begun."""
        parts = vars(self).get("parts")
        return sum(name.endswith(".part") for name in self._listing()) / len(parts) if parts else 0.0

    def work(self, start: float, observer: Observer, goes_on: Callable[[], bool]) -> bool:
        """Does what no one else is at, from the share `start` of the shard on. Returns whether all is done."""
        return self._index(start, observer, goes_on) and (not self.encoder.source.where or self._filter())

    def _filter(self) -> bool:
        if self._whole().summary:
            return True
        entry, source = self._find(0), self.encoder.source
        if not entry.summary or not (arrays := map_sections(Path(entry.folder, entry.name))):
            return False
        target = self.folder / filter_name(entry.name, entry.summary, source.where)
        with self._writing(self.is_done), claim(target) as mine:
            if mine and not self.is_done():
                content = make_filter(source, entry.shard, entry.summary, arrays)
                self._check_unchanged()
                with publish(target) as file:
                    file.write(content)
        return self.is_done()

    def _index(self, start: float, observer: Observer, goes_on: Callable[[], bool]) -> bool:
        if self._has_index():
            return True
        with self._writing(self._has_index):
            if self._originals:
                with claim(self.target) as mine:
                    if not mine:
                        return False
                    for original, content in self._originals:
                        if not self._has_index():
                            adopt(self.entry, original, content, self.folder)
                            write_receipt(self._find(0), self.encoder, content)
                    self._originals.clear()
                if self._has_index():
                    return True
            if self.parts and not self._write_parts(start, observer, goes_on):
                return self._has_index()
            with claim(self.target) as mine:
                if mine and not self._has_index():
                    self._join(map(self._file_of, self.parts)) if self.parts else self._write_in_order(observer)
                    write_receipt(self._find(0), self.encoder)
        if done := self._has_index():
            shutil.rmtree(self._parts_folder, ignore_errors=True)
        return done

    @contextlib.contextmanager
    def _writing(self, is_done: Callable[[], bool]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not is_done():  # else another has finished, and removed the parts
                raise DataError(
                    f"The index of {self.entry.shard.path} could not be written to {self.folder} "
                    f"({error.strerror or error}). Free some space there, or set `index_dir` to another folder."
                ) from error

    @functools.cached_property
    def parts(self) -> list[Part]:
        found = parts_of(self.entry.shard, self._part_bytes) if self.most_workers() > 1 else []
        return found if found[1:] else []

    @property
    def _major(self) -> int:
        return self.encoder.tokenizer.library_major or 0

    @functools.cached_property
    def _originals(self) -> list[tuple[Path, str]]:
        return list(originals(self.entry, self.folders, self.encoder))

    @functools.cached_property
    def _fields(self) -> Fields | None:
        return self.encoder.fields_of(self.entry.shard)

    @functools.cached_property
    def _parts_folder(self) -> Path:
        return self.target.with_suffix(f".{self._major}.parts")

    def _file_of(self, part: Part) -> Path:
        return self._parts_folder / f"{part.start}-{part.end}.part"

    def _listing(self) -> set[str]:
        try:
            return set(os.listdir(self._parts_folder))
        except FileNotFoundError:
            return set()

    def _write_parts(self, start: float, observer: Observer, goes_on: Callable[[], bool]) -> bool:
        """Returns whether all are there. One listing stands for many questions to a shared file system."""
        first, listing, is_crowded = int(start * len(self.parts)), self._listing(), False
        for part in self.parts[first:] + self.parts[:first]:
            file = self._file_of(part)
            # A lock file may be a killed job's, so they are tried until one turns out to be held.
            if file.name in listing or (is_crowded and file.with_suffix(".lock").name in listing):
                continue
            if not goes_on() or self._has_index():
                return False
            self._parts_folder.mkdir(exist_ok=True)
            with claim(file) as mine:
                is_crowded |= not mine
                if mine and not file.exists():
                    batches = self.encoder.read(self.entry.shard, part, self._fields)
                    with publish(file) as output, self._writer(output) as writer:
                        self._fill(writer, self._encoded(batches, observer), observer, 1 / len(self.parts))
                        self._check_unchanged()
                        writer.finish(part.lines)
                    listing = self._listing()
        return {self._file_of(part).name for part in self.parts} <= self._listing()

    def _write_in_order(self, observer: Observer) -> None:
        """One reader feeds the encoders. What is written becomes a part now and then, named by its first record."""
        files, records = list[Path](), 0
        while is_intact(file := self._parts_folder / f"{records}.part") and (kept := read_summary(file)):
            if not kept.records:  # the last, of a shard that ended with the part before
                break
            files.append(file)
            records += kept.records
        batches = self._encoded(_after(records, self.encoder.read(self.entry.shard), self._parts_folder), observer)
        with contextlib.closing(batches):
            read: float | None = 0.0
            while read is not None:
                file = self._parts_folder / f"{records}.part"
                with self._publish(lambda: file if files else None) as writer:  # noqa: B023
                    read = self._fill(writer, batches, observer, 1.0, read, self._part_bytes)
                    if files or read is not None:
                        self._parts_folder.mkdir(exist_ok=True)
                        files.append(file)
                    writer.finish(0 if files else None)
                records += writer.records
        if files:
            self._join(files)

    def _join(self, files: Iterable[Path]) -> None:
        with contextlib.suppress(_Damaged), self._publish() as writer:
            for file in files:
                if not (is_intact(file) and (footer := read_footer(file)) and (sections := map_sections(file))):
                    file.unlink(missing_ok=True)  # a crash left it so, and it is made again
                    raise _Damaged
                sleep_or_cancel()
                writer.add_part(footer, sections)
            writer.finish()

    def _encoded(self, batches: Iterator[Unencoded], observer: Observer) -> Generator[Encoded, None, None]:
        is_serial = False

        def calls() -> Iterator[Callable[[], Encoded]]:
            nonlocal is_serial
            for batch in batches:
                # An archive's members are read from the file, which must still be open. A template holds the GIL.
                shape = batch.fields and batch.fields.shape
                is_serial = batch.records.archived or bool(shape and (shape.messages or shape.is_chat))
                yield lambda batch=batch: (self.encoder.encode(self.entry.shard, batch), batch.records)  # type: ignore[misc]

        return run_in_order(calls(), lambda: 1 if is_serial else observer.encoders(), MOST_ENCODERS, "mmdata-encode")

    def _fill(
        self,
        writer: Writer,
        batches: Iterator[Encoded],
        observer: Observer,
        share: float,
        read: float = 0.0,
        most: float = math.inf,
    ) -> float | None:
        """Returns how far it has read if it stops at `most` bytes, and None at the end."""
        written, clock = writer.size(), time.monotonic()
        for documents, records in batches:
            sleep_or_cancel()
            writer.add(documents, records.keys)
            now = time.monotonic()
            observer.worked(self, (records.done - read) * share, writer.size() - written, now - clock)
            read, written, clock = records.done, writer.size(), now
            if written >= most and not isinstance(records.data, InPlace):
                return read
        return None

    @contextlib.contextmanager
    def _publish(self, as_part: Callable[[], Path | None] = lambda: None) -> Iterator[Writer]:
        def final_name() -> Path:
            shared = self.folder / self.entry.text_name
            return shared if writer.text_only and not shared.exists() else self.target

        with publish(self.target, lambda: as_part() or final_name(), is_intact) as file, self._writer(file) as writer:
            yield writer
            self._check_unchanged()

    def _writer(self, file: IO[bytes]) -> Writer:
        path = self.entry.shard.path
        return Writer(file, path, self.encoder.media_root(path), self._major)

    def _check_unchanged(self) -> None:
        shard = self.entry.shard
        if index_names(shard, status_of(shard.path), self.encoder.digests)[0] != self.entry.name:
            raise DataError(
                f"{shard.path} changed while it was being indexed, or since the job began. "
                "Start again once it is complete."
            )

    def _find(self, checked: float) -> Entry:
        return find_index(self.entry, self._places, checked, self.encoder)

    def _has_index(self) -> bool:
        return self._find(math.inf if self.entry.suspect else 0).summary is not None

    def _whole(self) -> Entry:
        return find_shard(self.entry, self._places, 0, self.encoder)


class _Damaged(Exception):
    """A part is."""


def _after(records: int, batches: Iterator[Unencoded], folder: Path) -> Iterator[Unencoded]:
    """Passes over the batches that the parts in `folder` hold."""
    while records > 0 and (batch := next(batches, None)):
        records -= len(batch.records.data)
    if records:
        shutil.rmtree(folder, ignore_errors=True)
        raise DataError(f"The unfinished index in {folder} did not fit its shard, and is removed. Start again.")
    yield from batches
