"""The stream as a map-style dataset, for `--dataloader-type single`."""

import functools
import operator
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from ..batch.batch import Batch, map_tensors
from ..batch.builder import CPU
from ..errors import RecipeError
from ..loader.batcher import Batcher
from ..models.inputs import Arguments
from ..plan.dealer import Dealing
from ..recipe.topology import Topology
from ..stream.stream import Stream
from .deferred import Finisher, Pending
from .megatron import split_tag
from .rows import Convert

MAX_WORKERS = 256


class RowDataset(torch.utils.data.Dataset[Any]):
    """Item g is row g or, where steps are dealt, the row of that step which goes to g's rank and micro-batch.

    A DataLoader reads a whole micro-batch at once and stacks nothing. Its workers pass on the compact form, which the
    trainer expands on its device (see deferred.py). `dataset[g]` is expanded at once, on the host.
    """

    def __init__(
        self,
        stream: Stream,
        length: int,
        topology: Topology,
        stock: Convert | None,
        whole_rows: bool,
        stage_only: bool,
        dealing: Dealing | None = None,
        found: torch.Tensor | None = None,
        key: str | None = None,
    ) -> None:
        """`stock` makes a dict or a scheduler's documents of each Batch. `found` and `key` are for pickled copies."""
        if found is None:
            # A DataLoader's workers are other processes. Each keeps its count of bad samples in a line of this.
            found = torch.zeros(MAX_WORKERS, len(stream.shards), dtype=torch.int64).share_memory_()
        key = key or uuid.uuid4().hex
        self._arguments = (stream, length, topology, stock, whole_rows, stage_only, dealing, found, key)
        self.stream, self._length, self._dp_size, self._found = stream, length, topology.dp_size, found
        self._dealer = dealing and stream.dealer(dealing)
        self._batcher = Batcher(stream, topology, device=CPU, whole_rows=whole_rows, stage_only=stage_only)
        self._finisher = Finisher.shared(key, self._batcher, stock)
        self.collate_fn = _unchanged if self._finisher.gives_documents else torch.utils.data.default_collate
        """Bridge asks the dataset for this. Megatron chooses the same by itself."""

    @property
    def split(self) -> Any:
        return split_tag(self.stream.split)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        micro_batch = self._read([operator.index(row)])
        return dict(_Row(micro_batch, 0)) if self._gives_rows() else micro_batch.on_host

    def __getitems__(self, rows: Sequence[int]) -> Any:
        micro_batch = self._read(rows)
        if self._gives_rows():
            return [_Row(micro_batch, number) for number in range(len(rows))]
        if self._finisher.gives_batches:
            return [micro_batch.collated()]
        return micro_batch.collated()  # a scheduler's documents, which are not stacked

    def __reduce__(self) -> tuple[Any, ...]:
        return RowDataset, self._arguments

    def found_bad(self) -> dict[str, int]:
        """Return the number of bad samples that all workers have found in each source."""
        return dict(zip(self.stream.shards, self._found.sum(0).tolist(), strict=True))

    def _gives_rows(self) -> bool:
        return not (self._finisher.gives_batches or self._finisher.gives_documents)

    def _read(self, rows: Sequence[int]) -> "_MicroBatch":
        if outside := [row for row in rows if not 0 <= row < self._length]:
            raise IndexError(f"the dataset has no row {outside[0]}")
        worker = torch.utils.data.get_worker_info()
        self._batcher.readers = self._dp_size * (worker.num_workers if worker else 1)
        compact = self._batcher.compact(self._dealer.rows(rows) if self._dealer else rows)
        counts = list(self.stream.reader.bad_samples.counts().values())
        if any(counts):
            self._found[worker.id % MAX_WORKERS if worker else 0] = torch.tensor(counts)
        # A dataset that wraps this one may have opened it in the worker, and then the trainer cannot finish its rows.
        may_defer = worker is None or worker.dataset is self
        return _MicroBatch(Pending(self._finisher, compact), len(rows), may_defer)


class _MicroBatch:
    """The rows of one read, between the dataset and the `collate_fn`."""

    def __init__(self, pending: Pending, count: int, may_defer: bool) -> None:
        self._pending, self.count, self._may_defer = pending, count, may_defer

    @functools.cached_property
    def on_host(self) -> Any:
        self._may_defer = False  # whoever reads these tensors may change them
        return self._pending.finish_on_host()

    def collated(self) -> Any:
        return self._pending.for_dataloader() if self._may_defer else self.on_host


class _Row(Mapping[str, Any]):
    """One row of a micro-batch. The default `collate_fn` never reads it, but takes the micro-batch whole."""

    def __init__(self, micro_batch: _MicroBatch, number: int) -> None:
        self.micro_batch, self.number = micro_batch, number

    def __getitem__(self, key: str) -> Any:
        return map_tensors(self.micro_batch.on_host[key], self._own_part)

    def __iter__(self) -> Iterator[str]:
        return iter(self.micro_batch.on_host)

    def __len__(self) -> int:
        return len(self.micro_batch.on_host)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (self.micro_batch.count,):
            raise RecipeError(
                "Packed rows for MIMO or Bridge, and rows with unequal numbers of pictures, cannot be stacked. "
                "Read them through a DataLoader."
            )
        return tensor[self.number]


def _unchanged(documents: Any) -> Any:
    return documents


def _collate_rows(rows: Sequence[_Row], **_: Any) -> Arguments:
    micro_batch = rows[0].micro_batch
    in_order = all(row.micro_batch is micro_batch and row.number == place for place, row in enumerate(rows))
    collated: Arguments
    if in_order and len(rows) == micro_batch.count:
        collated = micro_batch.collated()
    else:
        collated = torch.utils.data.default_collate([dict(row) for row in rows])
    return collated


def _collate_batches(batches: Sequence[Batch], **_: Any) -> Batch:
    if len(batches) > 1:
        raise RecipeError("Batches cannot be stacked. Give the DataLoader this dataset itself, with a batch sampler.")
    return batches[0]


# Torch documents this table as the way to teach `default_collate` a type.
default_collate_fn_map[_Row] = _collate_rows
default_collate_fn_map[Batch] = _collate_batches
