"""This module spreads the work on one unit over several cores, which a source of one small or compressed file needs.

One thread reads the unit and writes its index. Other threads encode the batches, and hand those that are Python for
each record to idle helper processes. A slow `map` is spread in slices of a batch. Neither changes the batches, so the
index has the same bytes however its work was spread.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Protocol, TypeVar

from ..encode.documents import Documents
from ..encode.encoder import Encoder, Unencoded
from ..encode.record_map import Mapped, RecordMap, slice_of
from ..examples.shapes import Fields
from ..formats.records import Part, Records, ShardFile
from ..runtime.threads import run_in_order

MAX_ENCODING_THREADS = 32
FIRST_SLICE_RECORDS = 8
SLICE_SECONDS = 0.04
SLOW_BATCH_SECONDS = 0.3
"""A batch that would keep `map` busy for longer is cut into slices."""

T = TypeVar("T")


class Worker(Protocol):
    """A Worker is what a task needs of whoever runs it."""

    def encoding_threads(self) -> int:
        """Returns how many threads may encode for one task just now."""

    def run_anywhere(self, encoder: Encoder, call: Callable[[], T]) -> T:
        """Returns the result of a call that holds the GIL. It may be pickled, and run in another process."""

    def count_work(self, bytes_read: float) -> None:
        """Is told of each batch that the task has done."""


class LoneWorker:
    """A LoneWorker runs a task in the calling thread, and reports to nobody."""

    def encoding_threads(self) -> int:
        return 1

    def run_anywhere(self, encoder: Encoder, call: Callable[[], T]) -> T:
        return call()

    def count_work(self, bytes_read: float) -> None:
        pass


class Spread:
    """A Spread encodes one unit with as many cores as its worker has to spare."""

    def __init__(self, encoder: Encoder, shard: ShardFile, part: Part, worker: Worker) -> None:
        self._encoder = encoder
        self._shard = shard
        self._part = part
        self._worker = worker
        self._is_archive = False
        self._fraction_read = 0.0
        self._fraction_counted = 0.0

    def documents(self, fields: Fields | None) -> Generator[tuple[Documents, Records], None, None]:
        """Yields the unit's documents in order, each batch with the records that it was made of."""
        with contextlib.closing(self._in_order(self._encoding_calls(fields))) as encoded:
            for documents, records in encoded:
                yield documents, records
                self._count_work(records.done)

    def _in_order(self, calls: Iterator[Callable[[], T]]) -> Generator[T, None, None]:
        def threads_now() -> int:
            # An archive's members are read from the file, which is open only while its reader is at them.
            return 1 if self._is_archive else self._worker.encoding_threads()

        return run_in_order(calls, threads_now, MAX_ENCODING_THREADS, "mmdata-encode")

    def _encoding_calls(self, fields: Fields | None) -> Iterator[Callable[[], tuple[Documents, Records]]]:
        record_map = self._encoder.record_map
        for batch in self._encoder.read(self._shard, self._part, fields, self._map):
            self._is_archive = batch.records.archived
            if record_map and batch.mapped is None and _is_slow(record_map, batch.records.count):
                batch = batch._replace(mapped=self._map(batch.records))
            self._fraction_read = batch.records.done
            yield functools.partial(self._encode, batch)

    def _encode(self, batch: Unencoded) -> tuple[Documents, Records]:
        encoder = self._encoder
        if batch.records.archived or not encoder.holds_gil(batch):
            return encoder.encode(self._shard, batch), batch.records
        # Other threads change what the fields remember, perhaps while they are being pickled.
        own = batch._replace(fields=batch.fields and batch.fields.for_another_part())
        return self._worker.run_anywhere(encoder, functools.partial(encoder.encode, self._shard, own)), batch.records

    def _map(self, records: Records) -> Mapped:
        """Returns what `map` makes of a batch. The first slice shows whether the rest is worth cutting."""
        encoder = self._encoder
        record_map = encoder.record_map
        assert record_map is not None
        if records.archived or not _is_slow(record_map, records.count):
            return encoder.map_records(self._shard, records)

        def map_slice(start: int, stop: int) -> Mapped:
            call = functools.partial(encoder.map_records, self._shard, slice_of(records, start, stop))
            return self._worker.run_anywhere(encoder, call)

        slices = [encoder.map_records(self._shard, slice_of(records, 0, FIRST_SLICE_RECORDS))]
        size = records.count
        if record_map.seconds_per_record and _is_slow(record_map, records.count):
            size = max(1, int(SLICE_SECONDS / record_map.seconds_per_record))
        starts = range(FIRST_SLICE_RECORDS, records.count, size)
        calls = (functools.partial(map_slice, start, start + size) for start in starts)
        with contextlib.closing(self._in_order(calls)) as mapped_slices:
            for start, mapped in zip(starts, mapped_slices, strict=True):
                slices.append(mapped)
                self._count_work(self._fraction_read + (records.done - self._fraction_read) * start / records.count)
        return Mapped.joined(slices)

    def _count_work(self, fraction_done: float) -> None:
        new_fraction = max(0, fraction_done - self._fraction_counted)
        self._fraction_counted += new_fraction
        self._worker.count_work(new_fraction * (self._part.end - self._part.start))


def _is_slow(record_map: RecordMap, count: int) -> bool:
    """Returns whether so many records may take long, as any may until the function has been timed."""
    seconds = record_map.seconds_per_record
    return count > FIRST_SLICE_RECORDS and (seconds is None or seconds * count > SLOW_BATCH_SECONDS)
