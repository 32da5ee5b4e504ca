"""The stream as a map-style dataset, for `--dataloader-type single`.

A micro-batch stays compact on its way through the DataLoader, and is expanded where it is first used. Only the
trainer's thread may launch kernels: a forked worker has no CUDA, and the pin-memory thread does not know the trainer's
stream. A DataLoader calls nothing of ours in that thread, so `next` gives a dict or a Batch that fills itself in.

    worker               pipe or shared memory      pin-memory thread      trainer's thread
    Batcher.compact  ->  parcel.packed          ->  pin_memory         ->  Batcher.finish, then the Convert
"""

import functools
import operator
import pickle
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

from ..batch.batch import Batch, map_tensors
from ..batch.builder import CPU, Compact
from ..batch.kernels import resolve_device
from ..errors import RecipeError
from ..loader.batcher import Batcher, StageOnly, pinned
from ..loader.bottleneck import BottleneckWatch
from ..loader.parcel import packed
from ..models.inputs import Arguments
from ..plan.balance import BalanceSpec
from ..recipe.topology import Topology
from ..stream.stream import Stream
from .rows import Convert, Rows, register_as_dict
from .schedulers import ScheduledRows
from .trainer import split_tag

MAX_WORKERS = 256


class RowDataset(torch.utils.data.Dataset[Any]):
    """Item g is row g or, where steps are dealt, the row of that step which goes to g's rank and micro-batch.

    A DataLoader reads a whole micro-batch at once and stacks nothing. Its workers pass on the compact form, which the
    trainer expands on its device. `dataset[g]` is expanded at once, on the host.
    """

    waited = None
    """A DataLoader does not tell its dataset how long the trainer waits."""

    def __init__(
        self,
        stream: Stream,
        length: int,
        topology: Topology,
        convert: Convert | None,
        whole_rows: bool,
        stage_only: StageOnly,
        dealing: BalanceSpec | None = None,
        found: torch.Tensor | None = None,
        key: str | None = None,
    ) -> None:
        """`convert` makes a dict or a scheduler's documents of each Batch. `found` and `key` are for pickled copies."""
        if found is None:
            # A DataLoader's workers are other processes. Each keeps its count of bad samples in a line of this.
            found = torch.zeros(MAX_WORKERS, len(stream.shards), dtype=torch.int64).share_memory_()
        key = key or uuid.uuid4().hex
        self._arguments = (stream, length, topology, convert, whole_rows, stage_only, dealing, found, key)
        self.stream, self._length, self._dp_size, self._found = stream, length, topology.dp_size, found
        self._topology = topology
        self._watches: dict[int, BottleneckWatch] = {}
        self._balancer = dealing and stream.balancer(dealing)
        self._batcher = Batcher(stream, topology, device=CPU, whole_rows=whole_rows, stage_only=stage_only)
        self._finisher = Finisher.shared(key, self._batcher, convert)
        self.collate_fn = _unchanged if self._finisher.gives_documents else torch.utils.data.default_collate
        """Bridge asks the dataset for this. Megatron chooses the same by itself."""

    @property
    def split(self) -> object:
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

    def __reduce__(self) -> tuple[object, ...]:
        return RowDataset, self._arguments

    def found_bad(self) -> dict[str, int]:
        """Returns the number of bad samples that all workers have found in each source."""
        return dict(zip(self.stream.shards, self._found.sum(0).tolist(), strict=True))

    def _watch_for(self, workers: int) -> BottleneckWatch:
        """Returns the watch of a process that reads as one of so many workers. A forked worker starts its own."""
        if workers not in self._watches:
            self._watches[workers] = BottleneckWatch(self.stream, self._topology, workers, is_in_worker=workers > 0)
        return self._watches[workers]

    def _gives_rows(self) -> bool:
        return not (self._finisher.gives_batches or self._finisher.gives_documents)

    def _read(self, rows: Sequence[int]) -> "_MicroBatch":
        if outside := [row for row in rows if not 0 <= row < self._length]:
            raise IndexError(f"the dataset has no row {outside[0]}")
        worker = torch.utils.data.get_worker_info()
        self._batcher.readers = self._dp_size * (worker.num_workers if worker else 1)
        began = time.perf_counter()
        compact = self._batcher.compact(self._balancer.rows(rows) if self._balancer else rows)
        if worker is None or worker.id == 0:
            self._watch_for(worker.num_workers if worker else 0).note(began, time.perf_counter())
        counts = list(self.stream.reader.bad_samples.counts().values())
        if any(counts):
            self._found[worker.id % MAX_WORKERS if worker else 0] = torch.tensor(counts)
        # A dataset that wraps this one may have opened it in the worker, and then the trainer cannot finish its rows.
        may_defer = worker is None or worker.dataset is self
        return _MicroBatch(Pending(self._finisher, compact), len(rows), may_defer)


class _MicroBatch:
    """The rows of one read, between the dataset and the `collate_fn`."""

    def __init__(self, pending: "Pending", count: int, may_defer: bool) -> None:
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

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (self.micro_batch.count,):
            raise RecipeError(
                "Packed rows for MIMO or Bridge, and rows with unequal numbers of pictures, cannot be stacked. "
                "Read them through a DataLoader."
            )
        return tensor[self.number]


def _unchanged(documents: object) -> object:
    return documents


def _collate_rows(rows: Sequence[_Row], **_: object) -> Arguments:
    micro_batch = rows[0].micro_batch
    in_order = all(row.micro_batch is micro_batch and row.number == place for place, row in enumerate(rows))
    collated: Arguments
    if in_order and len(rows) == micro_batch.count:
        collated = micro_batch.collated()
    else:
        collated = torch.utils.data.default_collate([dict(row) for row in rows])
    return collated


def _collate_batches(batches: Sequence[Batch], **_: object) -> Batch:
    if len(batches) > 1:
        raise RecipeError("Batches cannot be stacked. Give the DataLoader this dataset itself, with a batch sampler.")
    return batches[0]


# Torch documents this table as the way to teach `default_collate` a type.
default_collate_fn_map[_Row] = _collate_rows
default_collate_fn_map[Batch] = _collate_batches


# Deferring the expansion.


class Finisher:
    """Turns a dataset's compact micro-batches into what the script reads."""

    _by_key: ClassVar["weakref.WeakValueDictionary[str, Finisher]"] = weakref.WeakValueDictionary()

    def __init__(self, key: str, batcher: Batcher, convert: Convert | None) -> None:
        self.key, self._batcher, self._convert = key, batcher, convert
        self.gives_batches = convert is None
        self.gives_documents = isinstance(convert, ScheduledRows)

    @classmethod
    def shared(cls, key: str, batcher: Batcher, convert: Convert | None) -> "Finisher":
        """Returns the one Finisher of all copies of a dataset in this process. Their workers name it by `key`."""
        return cls._by_key.setdefault(key, cls(key, batcher, convert))

    @classmethod
    def named(cls, key: str) -> "Finisher":
        return cls._by_key[key]

    @functools.cached_property
    def device(self) -> torch.device:
        """The trainer's device. It is looked up at the first batch, since a worker must not start CUDA."""
        return trainer_device()

    def finish(self, compact: Compact, device: torch.device) -> Any:
        batch = self._batcher.finish(compact, device)
        return self._convert(batch) if self._convert else batch


class Pending(NamedTuple):
    """A micro-batch that has been read, and not yet expanded."""

    finisher: Finisher
    compact: Compact

    def finish(self) -> Any:
        """Expands it on the trainer's device, in the caller's stream. Each call gives new tensors."""
        in_worker = torch.utils.data.get_worker_info() is not None
        return self.finisher.finish(self.compact, CPU if in_worker else self.finisher.device)

    def finish_on_host(self) -> Any:
        return self.finisher.finish(self.compact, CPU)

    def pinned(self) -> "Pending":
        return Pending(self.finisher, pinned(self.compact))

    def for_dataloader(self) -> Any:
        """Returns the object that stands for this micro-batch in a DataLoader, in a worker or in the trainer."""
        in_trainer = torch.utils.data.get_worker_info() is None
        if self.finisher.gives_batches:
            return DeferredBatch(self)
        if self.finisher.gives_documents:
            # A scheduler reads the length of each document, and on a GPU it would wait for each.
            return self.finish_on_host() if in_trainer else _WorkerDocuments(self)
        if in_trainer and not torch_lets_dicts_pin_themselves():
            return self.finish_on_host()
        return DeferredDict.of(self)


def trainer_device() -> torch.device:
    return resolve_device("cuda") if torch.cuda.is_available() else CPU


class DeferredDict(Rows):
    """A script's dict of tensors, which is filled in before any of its methods runs."""

    _pending: Pending | None = None

    @classmethod
    def of(cls, pending: Pending) -> "DeferredDict":
        rows = cls()
        rows._pending = pending
        return rows

    def _fill(self) -> None:
        if self._pending is not None:
            rows = self._pending.finish()
            dict.update(self, rows)
            self._pending = None
            if isinstance(rows, Rows):
                self.layout = rows.layout

    def pin_memory(self) -> Arguments:
        if self._pending is not None:
            return self.of(self._pending.pinned())
        return dict(map_tensors(self, _pinned_if_on_host))

    def __copy__(self) -> Arguments:
        """Megatron keeps a copy of each micro-batch of a step for reruns. A compact one takes no memory on the GPU."""
        return super().__copy__() if self._pending is None else self.of(self._pending)


def _after_filling(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(self: DeferredDict, /, *arguments: object, **named: object) -> object:
        self._fill()
        return method(self, *arguments, **named)

    return call


# Python takes its shortcut for `dict(rows)` and `**rows` only if a subclass has left `__iter__` alone.
for _name in (
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__iter__", "__reversed__", "__len__", "__repr__"),
    *("__eq__", "__ne__", "__or__", "__ror__", "__ior__"),
    *("get", "keys", "values", "items", "pop", "popitem", "setdefault", "update", "clear", "copy"),
):
    setattr(DeferredDict, _name, _after_filling(getattr(dict, _name)))

register_as_dict(DeferredDict)


class DeferredBatch(Batch):
    """A Batch that is expanded when any of its attributes is first read, and then is an ordinary Batch."""

    _pending: Pending

    def __init__(self, pending: Pending) -> None:
        object.__setattr__(self, "_pending", pending)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_pending", "__class__", "__copy__", "pin_memory"):  # all that torch and Megatron need on the way
            return object.__getattribute__(self, name)
        object.__setattr__(self, "__dict__", vars(self._pending.finish()))
        object.__setattr__(self, "__class__", Batch)
        return getattr(self, name)

    def pin_memory(self) -> Batch:
        return DeferredBatch(self._pending.pinned())

    def __copy__(self) -> Batch:
        return DeferredBatch(self._pending)


class _WorkerDocuments(Sequence[Any]):
    """A scheduler's documents in a worker. They arrive as a list, and are made here only if a `collate_fn` looks."""

    def __init__(self, pending: Pending) -> None:
        self._pending: Pending | None = pending
        self._documents: list[Any] = []

    def _filled(self) -> list[Any]:
        if self._pending is not None:
            self._documents, self._pending = self._pending.finish_on_host(), None
        return self._documents

    def __getitem__(self, index: Any) -> Any:
        return self._filled()[index]

    def __len__(self) -> int:
        return len(self._filled())

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self._filled(),)


def _send(deferred: DeferredDict | DeferredBatch | _WorkerDocuments) -> Any:
    """Reduces a worker's result to its compact form. Any other process is sent the finished tensors."""
    pending = deferred._pending
    if pending is None or torch.utils.data.get_worker_info() is None:
        return deferred.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return _receive, (pending.finisher.key, packed(pending.compact._asdict()))


def _receive(key: str, compact: Arguments) -> Any:
    return Pending(Finisher.named(key), Compact(**compact)).for_dataloader()


for _kind in (DeferredDict, DeferredBatch, _WorkerDocuments):
    ForkingPickler.register(_kind, _send)


def _pinned_if_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


@functools.cache
def torch_lets_dicts_pin_themselves() -> bool:
    """Older versions ignore a dict's `pin_memory` method and read its values, which would expand it in their thread."""

    class Probe(Arguments):
        def pin_memory(self) -> bool:
            return True

    return pin_memory(Probe()) is True
