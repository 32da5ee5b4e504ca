"""Where the bytes of a micro-batch's media and arrays lie, so that those in object storage are fetched together."""

import os
from collections.abc import Iterable, Iterator

from ..index.file import Arrays, media_range
from ..index.kept import payloads_of
from ..index.shard import IndexedShard, record_of
from ..media.base import FileRange, Measure
from ..storage.files import Range
from ..storage.urls import is_url
from .documents import Segment


def kept_records(segment: Segment, arrays: Arrays) -> Iterator[tuple[int, int, int, Measure]]:
    """The number, position in the segment, kind and measure of each MEDIA record that lies in it."""
    records = media_range(arrays, segment.document)
    for record in range(records.start, records.stop):
        _, position, kind, *sizes, _, _ = arrays["media"].item(record)
        measure = Measure(*sizes)
        if position + measure.tokens > segment.start + segment.length:
            break
        if position >= segment.start:
            yield record, position - segment.start, kind, measure


def source_of(segment: Segment, arrays: Arrays, number: int, section: str = "media") -> FileRange | Range | None:
    """Where the bytes of a MEDIA or PAYLOAD record lie, unless that is the index."""
    shard, (*_, size, offset) = segment.shard, arrays[section].item(number)
    if offset < 0 or not size or not isinstance(shard, IndexedShard):
        return None
    path, status = shard.media_file(arrays, number, section)
    if is_url(path):
        return Range(path, offset, size, status, f"{path}, {shard.key(arrays, segment.document)}")
    return FileRange(os.fsencode(path), offset, size, status)


def remote_ranges(segments: Iterable[Segment]) -> list[Range]:
    """What the stages will fetch for them."""
    sources = []
    for segment in (each for each in segments if each.shard.summary.media or each.shard.summary.kept):
        arrays = segment.shard.held_arrays()
        sources += [source_of(segment, arrays, record) for record, *_ in kept_records(segment, arrays)]
        payloads = payloads_of(arrays, record_of(arrays, segment.document))
        sources += [source_of(segment, arrays, number, "payloads") for number in payloads]
    return [source for source in sources if isinstance(source, Range)]
