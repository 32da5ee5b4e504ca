"""Micro-batches that stay compact on their way through a DataLoader, and are expanded where they are first used.

A DataLoader calls nothing of ours in the thread that calls `next`, and only that thread may launch kernels: a forked
worker has no CUDA, and the pin-memory thread does not know the trainer's stream. So `next` gives a dict or a Batch that
fills itself in when it is first read.

    worker               pipe or shared memory      pin-memory thread      trainer's thread
    Batcher.compact  ->  parcel.packed          ->  pin_memory         ->  Batcher.finish, then the Convert
"""

import functools
import pickle
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils._pytree import register_pytree_node
from torch.utils.data._utils.pin_memory import pin_memory

from ..batch.batch import Batch, map_tensors
from ..batch.builder import CPU, Compact
from ..batch.kernels import resolve_device
from ..loader.batcher import Batcher, pinned
from ..loader.parcel import packed
from .rows import Convert
from .schedulers import ScheduledRows


class Finisher:
    """Turns a dataset's compact micro-batches into what the script reads."""

    _by_key: ClassVar["weakref.WeakValueDictionary[str, Finisher]"] = weakref.WeakValueDictionary()

    def __init__(self, key: str, batcher: Batcher, convert: Convert | None) -> None:
        self.key, self._batcher, self._convert = key, batcher, convert
        self.gives_batches = convert is None
        self.gives_documents = isinstance(convert, ScheduledRows)

    @classmethod
    def shared(cls, key: str, batcher: Batcher, convert: Convert | None) -> "Finisher":
        """Return the one Finisher of all copies of a dataset in this process. Their workers name it by `key`."""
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
        """Expand it on the trainer's device, in the caller's stream. Each call gives new tensors."""
        in_worker = torch.utils.data.get_worker_info() is not None
        return self.finisher.finish(self.compact, CPU if in_worker else self.finisher.device)

    def finish_on_host(self) -> Any:
        return self.finisher.finish(self.compact, CPU)

    def pinned(self) -> "Pending":
        return Pending(self.finisher, pinned(self.compact))

    def for_dataloader(self) -> Any:
        """Return the object that stands for this micro-batch in a DataLoader, in a worker or in the trainer."""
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


class DeferredDict(dict[str, Any]):
    """A script's dict of tensors, which is filled in before any of its methods runs."""

    _pending: Pending | None = None

    @classmethod
    def of(cls, pending: Pending) -> "DeferredDict":
        rows = cls()
        rows._pending = pending
        return rows

    def _fill(self) -> None:
        if self._pending is not None:
            dict.update(self, self._pending.finish())
            self._pending = None

    def pin_memory(self) -> dict[str, Any]:
        if self._pending is not None:
            return self.of(self._pending.pinned())
        return dict(map_tensors(self, _pinned_if_on_host))

    def __copy__(self) -> dict[str, Any]:
        """Megatron keeps a copy of each micro-batch of a step for reruns. A compact one takes no memory on the GPU."""
        return dict(self) if self._pending is None else self.of(self._pending)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: DeferredDict, /, *arguments: Any, **named: Any) -> Any:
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

# `tree_map` knows a container by its exact type, and would pass over this one in silence.
register_pytree_node(
    DeferredDict,
    lambda rows: (list(rows.values()), list(rows)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)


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

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._filled(),)


def _send(deferred: DeferredDict | DeferredBatch | _WorkerDocuments) -> Any:
    """Reduce a worker's result to its compact form. Any other process is sent the finished tensors."""
    pending = deferred._pending
    if pending is None or torch.utils.data.get_worker_info() is None:
        return deferred.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return _receive, (pending.finisher.key, packed(pending.compact._asdict()))


def _receive(key: str, compact: dict[str, Any]) -> Any:
    return Pending(Finisher.named(key), Compact(**compact)).for_dataloader()


for _kind in (DeferredDict, DeferredBatch, _WorkerDocuments):
    ForkingPickler.register(_kind, _send)


def _pinned_if_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor


@functools.cache
def torch_lets_dicts_pin_themselves() -> bool:
    """Older versions ignore a dict's `pin_memory` method and read its values, which would expand it in their thread."""

    class Probe(dict[str, Any]):
        def pin_memory(self) -> bool:
            return True

    return pin_memory(Probe()) is True
