"""Runs a source's `map` function, and tells the faults of a record from those of the machine."""

import functools
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import DataError, RecipeError, scrub, shown
from ..examples.fields import Record, opened
from ..examples.named_files import MissingFile
from ..examples.split_fields import Mark, Marks, mark_of_record, split_fields_within
from ..formats.records import Bad, Records
from ..runtime import user_files
from ..runtime.threads import sleep_or_cancel
from ..runtime.user_code import import_function
from ..storage.retry import causes_of, is_transient
from .map_copy import MapCopier, MapCopy

log = logging.getLogger("megatron_mmdata")

RETRY_SECONDS = (0.1, 0.5, 2)
"""A function that meets a fault of the machine is tried again after each of these waits."""
LASTING_FAULTS = (ImportError, MemoryError, PermissionError)
"""These are no faults of a record, and a second try would not mend them."""
MAX_SHARED_FILES = 256


class TransientError(Exception):
    """A TransientError is a fault of the machine or the network, which an index must not store as a record's."""


class MapFailure(MissingFile):
    """A MapFailure is an exception in the user's function. Like a missing file, it may not come again."""


class Mapped(NamedTuple):
    """Mapped is what the function made of a batch of records."""

    rows: list[object]
    marks: Marks | None
    """This is None if no record has a split field, before or after."""
    dropped: int
    """The function returned None for so many records."""
    files: set[str]
    """The rows depend on these files."""

    @classmethod
    def joined(cls, slices: Sequence["Mapped"]) -> "Mapped":
        """Returns what the function made of a batch, from what it made of the batch's slices."""
        marks = None
        if any(each.marks is not None for each in slices):
            marks = np.concatenate(
                [np.full(len(each.rows), Mark.train, np.uint8) if each.marks is None else each.marks for each in slices]
            )
        return cls(
            rows=[row for each in slices for row in each.rows],
            marks=marks,
            dropped=sum(each.dropped for each in slices),
            files=set().union(*(each.files for each in slices)),
        )


class RecordMap:
    """A RecordMap is a source's `map` function. Threads may apply it side by side."""

    def __init__(
        self, name: str, folder: str, keywords: Mapping[str, object] | None, copy: MapCopy | None = None
    ) -> None:
        """A `copy` from another process takes the place of the function that the name would import."""
        self._name = name
        self._folder = folder
        self._function = copy.load() if copy else import_function("map", name, folder, keywords)
        self.digest = self._function.digest
        self.copier = None if copy or self._function.is_portable else MapCopier(self._function)
        """A function that only this process can import reaches the others through its copier."""
        self._run = self.copier.call if self.copier else self._function.call
        self._is_copy = copy is not None
        self.seconds_per_record: float | None = None
        """This is how long the last call of `apply` took."""
        if copy:
            copy.check(self._function, lambda record: self._call(record, dict(record), user_files.Opened(folder)))

    def apply(self, records: Records) -> Mapped:
        began = time.monotonic()
        marks: list[Mark | None] = []
        dropped = 0
        files = user_files.Opened(self._folder)

        def apply_to(row: object) -> object:
            nonlocal dropped
            marks.append(None)
            if not isinstance(row, Mapping):
                return row
            try:
                marks[-1], mapped = self._on_record(row, files)
            except Bad as bad:
                return bad
            dropped += mapped is None
            return mapped

        rows = records.mapped_rows(apply_to)
        self.seconds_per_record = (time.monotonic() - began) / max(1, len(rows))
        for path in files.written:
            self._function.shared_files.pop(path, None)
        has_marks = any(mark is not None for mark in marks)
        return Mapped(
            rows=rows,
            marks=np.array([mark or Mark.train for mark in marks], np.uint8) if has_marks else None,
            dropped=dropped,
            files={*files.read, *self._function.shared_files} - files.written - self._function.followed_files,
        )

    def iter_rows(self, records: Records) -> Iterator[object]:
        """Yields the mapped rows, and maps only a few more than the caller takes."""
        step = 16
        for start in range(0, records.count, step):
            yield from self.apply(slice_of(records, start, start + step)).rows

    def _on_record(self, stored: Record, files: user_files.Opened) -> tuple[Mark | None, object]:
        """Returns a record's split and what the function makes of it, and raises Bad only if the record is to blame.

        The split holds though the function leaves its field out, unless the function names another.
        """
        sleep_or_cancel()  # With a slow function, one batch of records takes minutes.
        waits = list(RETRY_SECONDS)
        while True:
            # Each attempt gets a fresh copy, since the function may have changed the last one.
            record = {name: opened(name, value) for name, value in stored.items()}
            mark = _mark_of(record)
            try:
                mapped = self._call(record, stored, files)
                break
            except (Bad, DataError):
                raise
            except Exception as error:
                self._raise_unless_worth_a_retry(error, files, may_wait=bool(waits))
            sleep_or_cancel(waits.pop(0))

        if mapped is None:
            return mark, None
        if not isinstance(mapped, Mapping):
            raise RecipeError(f"`map` {self._name} returned {shown(mapped)}. Return a dict, or None to skip.")
        new_mark = _mark_of(mapped)
        return mark if new_mark is None else new_mark, mapped

    def _call(self, record: Record, stored: Record, files: user_files.Opened) -> object:
        """Calls the function, and notes the files that it reads."""
        files.on_first_read = functools.partial(self._share_file, stored)
        user_files.watch(files)
        try:
            return self._run(record)
        finally:
            user_files.watch(None)

    def _share_file(self, record: Record, path: str) -> None:
        """Remembers a file that is not one record's own. A function may read a list once, and use it for all.

        This happens as the file is opened, since another thread may use its content before this call has returned.
        """
        shared = self._function.shared_files
        if path in shared or len(shared) >= MAX_SHARED_FILES:
            return
        if os.path.basename(path) not in repr([value for value in record.values() if not isinstance(value, bytes)]):
            shared[path] = user_files.version_of(path)

    def _raise_unless_worth_a_retry(self, error: Exception, files: user_files.Opened, may_wait: bool) -> None:
        text = scrub(error).replace(os.path.join(self._folder, ""), "")  # an index holds no path of one machine
        cause = f"`map` raised {type(error).__name__}: {text}"
        causes = list(causes_of(error))
        is_lasting = any(isinstance(each, LASTING_FAULTS) for each in causes)
        if is_transient(error) and may_wait and not is_lasting:
            log.warning("%s. Trying again.", cause)
            return
        # A copy may fail only for want of what the program has set up in a library, so the program must try it too.
        if is_lasting or is_transient(error) or self._is_copy:
            raise TransientError(cause) from error
        for each in causes:
            if isinstance(each, FileNotFoundError):
                # The index can store this failure only if it can see the file arrive.
                path = os.path.abspath(os.fsdecode(each.filename)) if each.filename else None
                if path is None or user_files.is_installed(path):
                    raise TransientError(cause) from error
                files.read.setdefault(path, None)
        raise MapFailure(cause) from None


def slice_of(records: Records, start: int, stop: int) -> Records:
    """Returns some of a batch's records, in a form that serves `RecordMap.apply` alone."""
    return replace(records, data=records.data[start:stop], keys=None)  # type: ignore[arg-type]


def _mark_of(record: Record) -> Mark | None:
    fields = split_fields_within(record)
    return mark_of_record(record, fields) if fields else None
