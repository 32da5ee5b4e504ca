"""This module has the document stage that reads and decodes media, and finds where the bytes of media lie."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from ..batch.fields import FIELDS, ITEM, PROCESSOR_PREFIX
from ..errors import DataError
from ..formats.records import Bad
from ..index.catalog import Catalog
from ..index.format import Sections, media_range, payloads_of, record_of, timeline_at
from ..index.shard import FileBytes
from ..media.base import FileRange, Measure, MediaItem, Modality, ModalityGroup, Tensors
from ..media.blobs import WHOLE, MediaData
from ..media.timeline import Timeline
from ..storage.files import Fetch, Range
from ..storage.prefetch import Fetcher
from ..storage.urls import is_url
from ..tokenize.base import UNTRAINED
from .documents import BadSamples, Documents, Segment
from .timesheet import Activity, Entry, Timesheet

MAX_FETCHED_AHEAD = 1 << 22
"""A remote file of up to so many bytes is fetched whole and ahead of time, even if only a stretch of its sound is used.

So is a video of which nearly all is needed. Asking for its header and then for its frames would only add waiting.
"""
MIN_VIDEO_BY_RANGES = 1 << 18
"""The header and one frame of a smaller video would take about all of its bytes."""


class MediaRecord(NamedTuple):
    """A MediaRecord is the index's entry for an item that lies within a segment."""

    number: int
    """The entry's number in its shard's table of media."""
    position: int
    """The index of the item's first token within the segment."""
    kind: int
    """The index of the item's modality among the recipe's."""
    measure: Measure


def kept_records(segment: Segment, arrays: Sections) -> Iterator[MediaRecord]:
    """Yields the items of a document that lie wholly within one of its segments."""
    numbers = media_range(arrays, segment.document)
    for number in range(numbers.start, numbers.stop):
        _document, position, kind, *sizes, _size, _offset = arrays["media"].item(number)
        measure = Measure(*sizes)
        if position + measure.tokens > segment.start + segment.length:
            break
        if position >= segment.start:
            yield MediaRecord(number, position - segment.start, kind, measure)


def source_of(segment: Segment, arrays: Sections, number: int, section: str = "media") -> FileRange | Range | None:
    """Returns where the bytes of an entry of "media" or "payloads" lie, or None if only the shard can read them."""
    place = segment.shard.find_bytes(arrays, number, section)
    return _source_at(segment, arrays, place, number if section == "media" else None)


def _source_at(
    segment: Segment, arrays: Sections, place: FileBytes | None, media_number: int | None
) -> FileRange | Range | None:
    if place is None or not place.size:
        return None
    path, offset, size, status, details = place
    if not is_url(path):
        return None if details.deflated_size else FileRange(os.fsencode(path), offset, size, status)
    if media_number is not None and _is_read_by_ranges(segment, arrays, place, media_number):
        return None
    return Range(path, offset, size, status, f"{path}, {segment.shard.key(arrays, segment.document)}")


def _is_read_by_ranges(segment: Segment, arrays: Sections, place: FileBytes, number: int) -> bool:
    """Returns whether a remote item is fetched in parts as it is decoded, and not whole and ahead of time."""
    if place.size < MIN_VIDEO_BY_RANGES or place.details.deflated_size:
        return False
    timeline = timeline_at(arrays, number)
    if not timeline:
        return place.details.stretch != WHOLE and place.size > MAX_FETCHED_AHEAD
    entry = arrays["media"][number]
    modalities = segment.shard.modalities()
    assert modalities  # A shard that names files has an encoder.
    if place.size > MAX_FETCHED_AHEAD or modalities[entry["kind"]].decode_settings.get("decode") == "keyframes":
        return True
    return not Timeline.from_bytes(timeline).needs_most_of(place.size, int(entry["frames"]))


def _check_named_file(segment: Segment, place: FileBytes) -> None:
    """Raises if a file that a record names has been replaced. A start checks only a sample of a large source's."""
    is_whole_named_file = place.status is None and place.offset == 0
    expected_size = place.size if is_whole_named_file else place.details.archive_size
    if not expected_size or is_url(place.path):
        return
    try:
        has_changed = os.stat(place.path).st_size != expected_size
    except OSError:  # The read will try again, and say what is wrong.
        return
    if has_changed:
        segment.shard.discard_index()
        raise DataError(f"{place.path} has changed since it was indexed. Restore it, or start again to index it anew.")


def remote_ranges(segments: Iterable[Segment], decode: bool = True) -> list[Range]:
    """Returns all that the stages will need from object storage for these segments, so it can be fetched at once.

    Without `decode`, that is only the arrays among their `keep` fields.
    """
    sources = []
    for segment in segments:
        summary = segment.shard.summary
        if not (summary.media or summary.kept):
            continue
        arrays = segment.shard.held_arrays()
        for record in kept_records(segment, arrays) if decode else ():
            sources.append(source_of(segment, arrays, record.number))
        for number in payloads_of(arrays, record_of(arrays, segment.document)):
            sources.append(source_of(segment, arrays, number, "payloads"))
    return [source for source in sources if isinstance(source, Range)]


@dataclass(slots=True, kw_only=True)
class _Item:
    """An _Item is the `MediaItem` of one entry in the index."""

    modality: Modality
    measure: Measure
    seed: int | None
    document: int
    position: int

    number: int
    source: FileRange | Range | None
    segment: Segment
    arrays: Sections
    documents: Documents
    bad_samples: BadSamples
    fetch: Fetch
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    range_seconds: float = 0.0
    """So much of `decode_seconds` was spent waiting for remote ranges."""

    def read(self) -> MediaData:
        began = time.perf_counter()
        fetched = self.documents.fetched(self.source) if isinstance(self.source, Range) else None
        data = self.segment.shard.read_media(self.arrays, self.number, fetched, self._fetch_ranges)
        self.read_seconds += time.perf_counter() - began
        return data

    def timeline(self) -> Timeline:
        return Timeline.from_bytes(timeline_at(self.arrays, self.number))

    def local_range(self) -> FileRange | None:
        return self.source if isinstance(self.source, FileRange) else None

    def describe(self) -> str:
        local = self.local_range()
        path = os.fsdecode(local.path) if local else self.segment.shard.path
        return f"{path}, {self._key()}"

    def mark_bad(self, bad: Bad) -> None:
        self.bad_samples.add(self.segment, self._key(), bad.cause, self.documents.readers)
        self.documents.mask_loss(self.document)

    def _fetch_ranges(self, ranges: Sequence[Range]) -> Mapping[Range, bytes]:
        began = time.perf_counter()
        fetched = self.fetch(ranges)
        self.range_seconds += time.perf_counter() - began
        return fetched

    def _key(self) -> str:
        return self.segment.shard.key(self.arrays, self.segment.document)


class _Layout:
    """A _Layout is the `TokenLayout` of a micro-batch's documents."""

    def __init__(self, documents: Documents) -> None:
        self.slots = documents.compact.slots
        self._table = documents.table
        self._ids: dict[int, NDArray[np.uint32]] = {}

    def segment_ends(self) -> Sequence[int]:
        return self._table.ends()

    def first_slot(self, document: int) -> int:
        return self._table.first_slot(document)

    def ids(self, document: int) -> NDArray[np.uint32]:
        if document not in self._ids:
            self._ids[document] = self._table.tokens(document) & np.uint32(UNTRAINED - 1)  # This clears the flag.
        return self._ids[document]


class MediaStage:
    """The MediaStage adds a micro-batch's media, and the tensors that say what they mean for each slot.

    If an item cannot be decoded, a blank takes its place and the loss of its document is masked.
    """

    def __init__(self, catalog: Catalog, bad_samples: BadSamples, augment: bool) -> None:
        self._modalities = catalog.modalities
        self._groups = list(dict.fromkeys(modality.group for modality in self._modalities))
        self._bad_samples = bad_samples
        self._augment = augment
        self._fetcher = Fetcher()

    def __call__(self, documents: Documents) -> None:
        extras = documents.compact.extras
        layout = _Layout(documents)
        items: list[_Item] = []
        for document in range(len(documents.segments)):
            items += self._items_in(documents, document)

        for modality in self._modalities:
            spans = [
                (item.document, item.position, item.measure.tokens)
                for item in items
                if item.modality.name == modality.name or modality.name in item.modality.carries
            ]
            numbers = documents.table.number_placeholders(spans, modality.token_id)
            extras[f"{modality.name}_token_index"] = torch.from_numpy(numbers)

        for group in self._groups:
            of_group = [item for item in items if item.modality.group is group]
            began = time.perf_counter()
            for name, tensor in _tensors_of(group, of_group, documents).items():
                extras[_field_name(name)] = tensor
            _enter_time(documents.timesheet, of_group, time.perf_counter() - began)
            extras.update(group.token_tensors(of_group, layout))

    def _items_in(self, documents: Documents, document: int) -> Iterator[_Item]:
        """Yields the items of one document of the micro-batch."""
        segment = documents.segments[document]
        if not segment.shard.summary.media or document in documents.blanked:
            return
        arrays = segment.shard.held_arrays()
        records = list(kept_records(segment, arrays))
        if not records:
            return
        # An item's seed comes from its document's key and its number within the whole document. A pair uses the key
        # of its first answer, so that both answers see the same picture.
        key = documents.table.key(documents.together(document)[0])
        first_number = media_range(arrays, segment.document).start if segment.start else records[0].number
        modalities = segment.shard.modalities() or self._modalities
        for record in records:
            place = segment.shard.find_bytes(arrays, record.number) if documents.decode else None
            if place:
                _check_named_file(segment, place)
            yield _Item(
                modality=modalities[record.kind],
                measure=record.measure,
                seed=_native.derive(key, record.number - first_number) if self._augment else None,
                document=document,
                position=record.position,
                number=record.number,
                source=_source_at(segment, arrays, place, record.number),
                segment=segment,
                arrays=arrays,
                documents=documents,
                bad_samples=self._bad_samples,
                fetch=self._fetcher.fetch,
            )


def _tensors_of(group: ModalityGroup, items: Sequence[MediaItem], documents: Documents) -> Tensors:
    """Returns the tensors of a group's items, as far as this pipeline stage has a use for them."""
    is_wanted = bool(documents.stages & ITEM.stages)
    if not documents.decode:
        return group.outline(items) if is_wanted else {}
    if is_wanted:
        return group.load(items)
    group.check(items)
    return {}


def _enter_time(timesheet: Timesheet, items: Sequence[_Item], seconds: float) -> None:
    """Enters the time of loading some items. Those that were decoded in one call share the rest by their sizes."""
    weights = []
    untimed_weights = []
    for item in items:
        entry = Entry(Activity[item.modality.name.upper()], item.segment.source)
        weights.append((entry, item.source.size if item.source else 1))
        if item.read_seconds:
            timesheet.add(Activity.FETCH, entry.source, item.read_seconds + item.range_seconds)
        if item.decode_seconds:
            timesheet.add(*entry, item.decode_seconds - item.range_seconds)
        else:
            untimed_weights.append(weights[-1])
        seconds -= item.read_seconds + item.decode_seconds
    timesheet.divide(seconds, untimed_weights or weights)


def _field_name(name: str) -> str:
    """Returns the name in a batch of a media tensor. A processor's gets a prefix if one of our fields has its name."""
    is_reserved = name in FIELDS and FIELDS[name] != ITEM
    return PROCESSOR_PREFIX + name if is_reserved else name
