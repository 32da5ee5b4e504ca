"""Reads and decodes the media of a micro-batch's documents, and keeps count of what fails."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from ..errors import DataError
from ..formats.records import Bad
from ..index.shard import Arrays, Shard, media_range
from ..index.sources import too_many_bad
from ..media.modality import Measure, Modality, Tensors
from ..storage.patience import pause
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
        measures: list[list[Measure]] = [[] for _ in self._modalities]
        decoded: list[list[Any]] = [[] for _ in self._modalities]
        numbering = np.full((len(self._modalities), spans.slots), -1, np.int32)
        counts = [0] * len(self._modalities)
        positions = spans.positions()[None].repeat(3, 0) if any(kind.has_grid for kind in self._modalities) else None

        for number, placed in enumerate(segments):
            if not placed.shard.summary.media:
                continue
            arrays, (start, end) = self._arrays_of(placed.shard), spans.slots_of(number)
            records = media_range(arrays, placed.document)
            for order, record in enumerate(range(records.start, records.stop)):
                _, position, kind, *sizes, _, _ = arrays["media"][record].item()
                modality, measure, first = self._modalities[kind], Measure(*sizes), start + position
                if position + measure.tokens > placed.length:  # truncated away
                    break
                measures[kind].append(measure)
                numbering[kind, first : first + measure.tokens] = counts[kind] + np.arange(measure.tokens)
                counts[kind] += measure.tokens
                if positions is not None and (grid := modality.grid(measure)):
                    _place_grid(positions[:, first:end], grid)
                if decode:
                    seed = _native.derive(spans.key(number), order) if self._augment else None
                    decoded[kind].append(self._decode(placed, arrays, record, modality, measure, seed))
                    if decoded[kind][-1] is None:
                        decoded[kind][-1] = modality.blank(measure)
                        spans.silence(number)

        media: Tensors = {}
        for kind, modality in enumerate(self._modalities):
            media |= modality.join(decoded[kind], measures[kind]) if decode else {}
            media[f"{modality.name}_token_index"] = torch.from_numpy(numbering[kind])
        return media if positions is None else media | {"mrope_position_ids": torch.from_numpy(positions)}

    def _decode(
        self, placed: Placed, arrays: Arrays, record: int, kind: Modality, measure: Measure, seed: int | None
    ) -> Any:
        pause()  # the Loader may have been closed
        try:
            return kind.decode(placed.shard.read_media(arrays, record), measure, seed)
        except Bad as bad:
            self._casualties.add(placed, placed.shard.key(arrays, placed.document), bad.cause)
            return None


def _place_grid(positions: NDArray[np.int32], grid: tuple[int, int, int]) -> None:
    """`positions` run from a picture's first placeholder to its segment's end. Text goes on after its longest axis."""
    count = grid[0] * grid[1] * grid[2]
    positions[:, :count] = positions[0, 0] + np.indices(grid).reshape(3, -1)
    positions[:, count:] -= count - max(grid)
