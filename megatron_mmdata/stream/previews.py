"""This module turns a batch's media into pictures again, so that a person can see what the model gets."""

import functools

from ..batch.batch import Batch
from ..media.base import Modality, Previews, StoredItem
from .media import kept_records
from .stream import Stream


def pictures_of(batch: Batch, stream: Stream) -> list[Previews]:
    """Returns, for each item of a batch in order, its picture, its video's frames or its sound's spectrogram."""
    modalities = []
    items_by_modality: dict[Modality, list[StoredItem]] = {}
    for segment in stream.reader.segments(batch.rows):
        arrays = segment.shard.held_arrays()
        own_modalities = segment.shard.modalities() or stream.modalities  # a source may have its own budget
        for record in kept_records(segment, arrays):
            modality = own_modalities[record.kind]
            read = functools.partial(segment.shard.read_media, arrays, record.number)
            items_by_modality.setdefault(modality, []).append(StoredItem(record.measure, read))
            modalities.append(modality)

    previews = {modality: iter(modality.previews(batch.media, items)) for modality, items in items_by_modality.items()}
    return [next(previews[modality]) for modality in modalities]
