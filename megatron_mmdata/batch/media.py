"""Reads and decodes the media of a micro-batch's documents."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import _native
from ..formats.records import Bad
from ..index.shard import Arrays, IndexedShard, Shard, media_range
from ..media.modality import FileRange, Measure, Modality, Tensors
from ..storage.urls import is_url
from .casualties import Casualties
from .placed import Placed
from .spans import SpanTable


@dataclass(slots=True)
class _Piece:
    measure: Measure
    seed: int | None
    placed: Placed
    arrays: Arrays
    record: int
    segment: int
    spans: SpanTable
    casualties: Casualties

    def read(self) -> bytes:
        return self.placed.shard.read_media(self.arrays, self.record)

    def local_range(self) -> FileRange | None:
        shard, (*_, size, offset) = self.placed.shard, self.arrays["media"].item(self.record)
        if offset < 0 or not isinstance(shard, IndexedShard):
            return None
        path, status = shard.media_file(self.arrays, self.record)
        return None if is_url(path) else FileRange(os.fsencode(path), offset, size, status)

    def describe(self) -> str:
        found = self.local_range()
        return f"{os.fsdecode(found.path) if found else self.placed.shard.path}, {self._key()}"

    def condemn(self, bad: Bad) -> None:
        self.casualties.add(self.placed, self._key(), bad.cause)
        self.spans.silence(self.segment)

    def _key(self) -> str:
        return self.placed.shard.key(self.arrays, self.placed.document)


class MediaReader:
    def __init__(
        self,
        modalities: Sequence[Modality],
        arrays_of: Callable[[Shard], Arrays],
        casualties: Casualties,
        augment: bool,
    ) -> None:
        self._modalities, self._arrays_of, self._casualties, self._augment = modalities, arrays_of, casualties, augment

    def read(self, segments: Sequence[Placed], spans: SpanTable, decode: bool) -> Tensors:
        """The compact form of the media, and the fields that it adds for each slot. Silences what fails to decode."""
        pieces: list[list[_Piece]] = [[] for _ in self._modalities]
        runs: list[list[tuple[int, int]]] = [[] for _ in self._modalities]
        grids = []
        for number, placed in enumerate(segments):
            if not placed.shard.summary.media:
                continue
            arrays, start = self._arrays_of(placed.shard), spans.first_slot(number)
            records = media_range(arrays, placed.document)
            for order, record in enumerate(range(records.start, records.stop)):
                _, position, kind, *sizes, _, _ = arrays["media"].item(record)
                modality, measure = self._modalities[kind], Measure(*sizes)
                if position + measure.tokens > placed.length:  # truncated away
                    break
                seed = _native.derive(spans.key(number), order) if self._augment else None
                pieces[kind].append(_Piece(measure, seed, placed, arrays, record, number, spans, self._casualties))
                runs[kind].append((start + position, measure.tokens))
                if grid := modality.grid(measure):
                    grids.append((start + position, *grid))

        media: Tensors = {}
        for kind, modality in enumerate(self._modalities):
            media |= modality.load(pieces[kind]) if decode else {}
            numbers = _native.number_placeholders(runs[kind], spans.ends[-1])
            media[f"{modality.name}_token_index"] = torch.from_numpy(numbers)
        if any(modality.has_grid for modality in self._modalities):
            media["mrope_position_ids"] = torch.from_numpy(_native.grid_positions(spans.ends, grids))
        return media
