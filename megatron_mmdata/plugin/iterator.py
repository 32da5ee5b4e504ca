"""The stream as an iterator of micro-batches, for `--dataloader-type external`."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..batch.batch import Batch
from ..errors import RecipeError
from ..loader.loader import Loader, State
from ..stream.stream import Stream
from .rows import Convert
from .steps import next_length_change


class SharedLoader:
    """A SharedLoader serves all virtual pipeline stages of a rank, which read the same batches a little apart."""

    def __init__(self, open_loader: Callable[..., Loader], max_lag: int, **start: object) -> None:
        """Opens the Loader at `start`, which is its `consumed` or its `state`."""
        self.open_loader = open_loader
        self.loader = open_loader(**start)
        self.start = self.loader.consumed
        self.stride = self.loader.topology.dp_size * self.loader.micro_batch_size
        """The rows of one micro-batch on all dp ranks."""
        self._kept: deque[Batch] = deque(maxlen=max_lag)
        self._read = 0

    def get(self, number: int) -> Batch | None:
        """Returns a micro-batch by its number, or None if it is no longer kept. No stage may skip a number."""
        if number < self._read:
            behind = self._read - number
            return self._kept[-behind] if behind <= len(self._kept) else None
        if self.loader.stream.once and self.loader.consumed == len(self.loader.stream):
            self.loader.close()
            self.loader = self.open_loader(consumed=0)
        batch = next(self.loader)
        self._kept.append(batch)
        self._read += 1
        return batch


class BatchIterator:
    """A BatchIterator takes one virtual stage through a SharedLoader."""

    def __init__(self, shared: SharedLoader, convert: Convert | None) -> None:
        self._convert = convert
        self._read_from(shared)

    def _read_from(self, shared: SharedLoader) -> None:
        self._shared = shared
        self._taken = 0
        stream = self.loader.stream
        self._length_change = None if stream.once else next_length_change(stream.recipe, shared.start)

    @property
    def loader(self) -> Loader:
        return self._shared.loader

    @property
    def stream(self) -> Stream:
        return self.loader.stream

    @property
    def waited(self) -> float:
        return self.loader.waited

    def found_bad(self) -> dict[str, int]:
        """Returns the number of bad samples that this rank has found in each source."""
        return self.stream.reader.bad_samples.counts()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = self._shared.get(self._taken)
        if batch is None:  # further behind than any of Megatron's schedules: go on alone
            self._restart(self.save_state())
            return next(self)
        if self._length_change is not None and self.consumed() + self._shared.stride > self._length_change:
            raise RecipeError(
                f"`seq_length` changes at row {self._length_change:,}. Stop there, and resume with the new length."
            )
        self._taken += 1
        return self._convert(batch) if self._convert else batch

    def save_state(self) -> dict[str, Any]:
        return self.loader.state_at(self.consumed())

    def restore_state(self, state: State) -> None:
        if state != self.save_state():
            self._restart(state)

    def consumed(self) -> int:
        """Returns the rows that all dp ranks have taken."""
        return self._shared.start + self._taken * self._shared.stride

    def _restart(self, state: State) -> None:
        self._read_from(SharedLoader(self._shared.open_loader, 0, state=state))


class PassIterator(BatchIterator):
    """A PassIterator serves `--full-validation`, which wants a length, and a new pass from each `iter`."""

    def __len__(self) -> int:
        return -(-len(self.loader.stream) // self._shared.stride)

    def __iter__(self) -> Iterator[Any]:
        left = len(self) - self._taken % len(self)
        return itertools.islice(iter(self.__next__, None), left)

    def consumed(self) -> int:
        return super().consumed() % (len(self) * self._shared.stride)
