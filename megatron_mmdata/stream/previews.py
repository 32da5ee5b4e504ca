"""This module turns a batch's media into pictures again, so that a person can see what the model gets."""

import functools

from ..batch.batch import Batch
from ..media.base import Previews, StoredItem
from .media import kept_records
from .stream import Stream


def pictures_of(batch: Batch, stream: Stream) -> list[Previews]:
    """Returns, for each item of a batch in order, its picture, its video's frames or its sound's spectrogram."""
    kinds = []
    items_by_kind: list[list[StoredItem]] = [[] for _ in stream.modalities]
    for segment in stream.reader.segments(batch.rows):
        arrays = segment.shard.held_arrays()
        for record in kept_records(segment, arrays):
            read = functools.partial(segment.shard.read_media, arrays, record.number)
            items_by_kind[record.kind].append(StoredItem(record.measure, read))
            kinds.append(record.kind)

    previews_by_kind = [
        iter(modality.previews(batch.media, items))
        for modality, items in zip(stream.modalities, items_by_kind, strict=True)
    ]
    return [next(previews_by_kind[kind]) for kind in kinds]
