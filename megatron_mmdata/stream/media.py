"""The document stage that reads and decodes media."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from ..batch.fields import FIELDS, ITEM, PROCESSOR_PREFIX
from ..formats.records import Bad
from ..index.catalog import Catalog
from ..index.file import Arrays, media_range
from ..media.base import FileRange, Measure, Modality, Tensors
from ..storage.files import Range
from ..tokenize.base import UNTRAINED
from .bad_samples import BadSamples
from .documents import Documents, Segment
from .remote import kept_records, source_of

if TYPE_CHECKING:
    from ..media.processing import Processing
    from ..media.rope import Rope


@dataclass(slots=True)
class _Item:
    """A `MediaItem`."""

    modality: Modality
    measure: Measure
    seed: int | None
    segment: Segment
    arrays: Arrays
    record: int
    documents: Documents
    place: int
    position: int
    bad_samples: BadSamples
    source: FileRange | Range | None

    def read(self) -> bytes:
        if isinstance(self.source, Range):
            return self.documents.fetched(self.source)
        return self.segment.shard.read_media(self.arrays, self.record)

    def local_range(self) -> FileRange | None:
        return self.source if isinstance(self.source, FileRange) else None

    def describe(self) -> str:
        found = self.local_range()
        return f"{os.fsdecode(found.path) if found else self.segment.shard.path}, {self._key()}"

    def mark_bad(self, bad: Bad) -> None:
        self.bad_samples.add(self.segment, self._key(), bad.cause, self.documents.readers)
        self.documents.mask_loss(self.place)

    def _key(self) -> str:
        return self.segment.shard.key(self.arrays, self.segment.document)


class MediaStage:
    """Adds the media, and what they mean for each slot. It masks the loss of a document whose media fails to decode."""

    def __init__(self, catalog: Catalog, bad_samples: BadSamples, augment: bool) -> None:
        self._modalities = catalog.modalities
        self._bad_samples, self._augment = bad_samples, augment
        self._processings = list(dict.fromkeys(each.processing for each in self._modalities if each.processing))
        # Every pipeline stage needs the positions.
        self._always_decodes = any(each.rope for each in self._processings)
        self._always_decodes |= any(each.tokens_per_second for each in self._modalities)

    def __call__(self, documents: Documents) -> None:
        decode, table, extras = documents.decode or self._always_decodes, documents.table, documents.compact.extras
        items = [item for place in range(len(documents.segments)) for item in self._items(documents, place, decode)]
        grids: list[tuple[int, int, int, int, float]] = []
        for modality in self._modalities:
            own = [item for item in items if item.modality is modality]
            if decode and not modality.processing:
                extras |= modality.load(own)
            stretches = [(item.place, item.position, item.measure.tokens) for item in own]
            numbers = table.number_placeholders(stretches, modality.token_id)
            extras[f"{modality.name}_token_index"] = torch.from_numpy(numbers)
            grids += _grids(modality, own, extras) if modality.has_grid else []
        if any(modality.has_grid for modality in self._modalities):
            extras["mrope_position_ids"] = torch.from_numpy(_native.grid_positions(table.ends(), sorted(grids)))
        for processing in self._processings:
            _process(processing, [item for item in items if item.modality.processing is processing], documents, decode)

    def _items(self, documents: Documents, place: int, decode: bool) -> Iterator[_Item]:
        if not (segment := documents.segments[place]).shard.summary.media:
            return
        arrays = segment.shard.held_arrays()
        first = media_range(arrays, segment.document).start if segment.start else None
        key = documents.table.key(documents.together(place)[0])  # both answers of a pair see the same picture
        for record, position, kind, measure in kept_records(segment, arrays):
            first = record if first is None else first
            seed = _native.derive(key, record - first) if self._augment else None
            source = source_of(segment, arrays, record) if decode else None
            modality = self._modalities[kind]
            yield _Item(
                modality, measure, seed, segment, arrays, record, documents, place, position, self._bad_samples, source
            )


def _grids(modality: Modality, items: list[_Item], loaded: Tensors) -> Iterator[tuple[int, int, int, int, float]]:
    rate = modality.tokens_per_second
    steps = (rate * loaded["second_per_grid_ts"]).tolist() if rate else [1.0] * len(items)
    for item, step in zip(items, steps, strict=True):
        if grid := modality.grid(item.measure):
            wrapper = (item.measure.tokens - math.prod(grid)) // 2
            yield item.documents.table.first_slot(item.place) + item.position + wrapper, *grid, step


def _process(processing: "Processing", items: list[_Item], documents: Documents, decode: bool) -> None:
    table, extras = documents.table, documents.compact.extras
    by_place = {place: list(own) for place, own in itertools.groupby(items, lambda item: item.place)}
    ids = {place: table.tokens(place) & (UNTRAINED - 1) for place in by_place}
    if decode:
        loaded = processing.load([[(item.modality, item) for item in own] for own in by_place.values()])
        extras |= {PROCESSOR_PREFIX * (FIELDS.get(name, ITEM) != ITEM) + name: value for name, value in loaded.items()}
    media = [
        (table.first_slot(item.place) + item.position, ids[item.place][item.position :][: item.measure.tokens])
        for item in items
    ]
    extras |= (types := processing.type_ids(documents.compact.slots, media))
    if processing.rope:
        extras["mrope_position_ids"] = _positions(processing.rope, by_place, ids, types, documents)


def _positions(
    rope: "Rope", by_place: dict[int, list[_Item]], ids: dict[int, NDArray[Any]], types: Tensors, documents: Documents
) -> torch.Tensor:
    table, extras = documents.table, documents.compact.extras
    sides, before = rope.grids(extras), Counter[str]()
    grids, asked = list[tuple[int, int, int, int, float]](), dict[int, dict[str, slice]]()
    for place, own in by_place.items():
        counts = Counter(item.modality.name for item in own)
        rows = {kind: slice(before[kind], before[kind] + count) for kind, count in counts.items()}
        before += counts
        if sides and rows.keys() == {"image"}:
            for item, grid in zip(own, sides[rows["image"]], strict=True):
                wrapper = int((ids[place][item.position :] == item.modality.token_id).argmax())
                grids.append((table.first_slot(place) + item.position + wrapper, *grid, 1.0))
        else:
            asked[place] = rows
    positions = torch.from_numpy(_native.grid_positions(table.ends(), grids))
    for place, rows in asked.items():
        slots = slice(first := table.first_slot(place), first + len(ids[place]))
        tensors = extras | {name: value[slots] for name, value in types.items()}
        found = rope.positions(torch.from_numpy(ids[place].astype(np.int64)), tensors, rows)
        positions = positions.to(found.dtype) if found.is_floating_point() else positions
        positions[:, slots] = found
    return positions
