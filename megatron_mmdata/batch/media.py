"""Reads and decodes the media of a micro-batch's documents, and keeps count of what fails."""

import logging
import os
import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import _native
from ..errors import DataError
from ..formats.records import Bad
from ..index.file import string_at
from ..index.shard import Arrays, IndexedShard, Shard, media_range
from ..index.sources import too_many_bad
from ..media.modality import FileRange, Measure, Modality, Tensors
from ..storage.urls import is_url
from .placed import Placed
from .spans import SpanTable

log = logging.getLogger("megatron_mmdata")


class Casualties:
    """The samples that this process has found to be bad while training."""

    def __init__(self, sources: dict[str, list[Shard]], max_bad: float) -> None:
        self.found: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self._sources, self._max_bad, self._lock = sources, max_bad, threading.Lock()

    def add(self, placed: Placed, key: str, cause: str) -> None:
        with self._lock:
            found, line = self.found[placed.source], f"{placed.shard.path}, {key}: {cause}"
            if found.setdefault((placed.shard.number, placed.document), line) is line:
                log.warning("Source %r: not training on %s", placed.source, line)
            summaries = [shard.summary for shard in self._sources[placed.source]]
            bad, samples = len(found) + sum(each.bad for each in summaries), sum(each.records for each in summaries)
        if too_many_bad(bad, samples, self._max_bad):
            raise DataError(
                f"Source {placed.source!r}: {bad} of its {samples} samples are bad, more than `max_bad` "
                f"({self._max_bad:g}) allows. Mend them, or raise `max_bad`. The last is {line}"
            )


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
        other = string_at(self.arrays, "files", self.record)
        path = posixpath.join(shard.media_root, other) if other else shard.path
        return None if is_url(path) else FileRange(os.fsencode(path), offset, size, None if other else shard.status)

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
