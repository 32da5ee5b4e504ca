"""The document stage that adds what a loss function needs of each document: pairs, weights and `keep` fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..index.shards import Shards
from ..storage.files import Range
from .documents import Documents, Segment
from .media import source_of


class LossInputsStage:
    """Every micro-batch of a stream gets the same fields, whichever sources its rows are from."""

    def __init__(self, sources: Mapping[str, Shards]) -> None:
        summaries = [shard.summary for shards in sources.values() for shard in shards.known()]
        self._paired = any(summary.paired for summary in summaries)
        self._weighted = any(summary.weighted for summary in summaries)
        self._kept = sorted({name for summary in summaries for name in summary.kept})
        self.is_needed = self._paired or self._weighted or bool(self._kept)

    def __call__(self, documents: Documents) -> None:
        extras = documents.compact.extras
        found = [(each.shard, each.shard.held_arrays(), each.document) for each in documents.segments]
        if self._paired:
            extras["pairs"] = torch.tensor(documents.pairs, dtype=torch.int64).view(-1, 2)
        if self._weighted:
            weights = [shard.weight(arrays, document) for shard, arrays, document in found]
            extras["loss_weights"] = torch.tensor(weights, dtype=torch.float32)
        if self._kept and documents.decode:
            values = [_kept(documents, segment) for segment in documents.segments]
            extras["fields"] = {name: _stacked([each.get(name) for each in values]) for name in self._kept}


def _kept(documents: Documents, segment: Segment) -> dict[str, Any]:
    shard, arrays = segment.shard, segment.shard.held_arrays()

    def read(number: int) -> bytes:
        if isinstance(source := source_of(segment, arrays, number, "payloads"), Range):
            return documents.fetched(source)
        return shard.read_media(arrays, number, "payloads")

    return shard.kept(arrays, segment.document, read)


def _stacked(values: list[Any]) -> torch.Tensor | list[Any]:
    if any(isinstance(value, torch.Tensor) for value in values):
        is_even = all(isinstance(value, torch.Tensor) for value in values)
        return torch.stack(values) if is_even and len({(each.shape, each.dtype) for each in values}) == 1 else values
    if any(isinstance(value, dict) for value in values):
        return values
    try:
        array = np.asarray(values)
    except ValueError:  # their shapes differ
        return values
    # NumPy makes floats of whole numbers that no one integer type holds, and so would round a 64-bit hash.
    is_rounded = array.dtype.kind == "f" and any(isinstance(value, int) and value >= 2**63 for value in values)
    return torch.from_numpy(array) if array.dtype.kind in "bif" and not is_rounded else values
