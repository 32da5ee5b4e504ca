"""The stream as an iterator of micro-batches, for `--dataloader-type external`."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..batch.batch import Batch
from ..errors import RecipeError
from ..loader.loader import REST, Loader, end_of_step
from ..stream.fingerprint import saved_fingerprint
from .lengths import next_change
from .rows import Convert


class SharedLoader:
    """One Loader for all virtual pipeline stages of a rank, which read the same batches a few steps apart."""

    def __init__(self, open_loader: Callable[..., Loader], most_lag: int, **start: Any) -> None:
        """`start` is the Loader's `consumed` or `state`."""
        self.open_loader, self.loader = open_loader, open_loader(**start)
        self.start = self.loader.consumed
        self.stride = self.loader.topology.dp_size * self.loader.micro_batch_size
        self._kept: deque[Batch] = deque(maxlen=most_lag)
        self._read = 0

    def get(self, number: int) -> Batch | None:
        """None if it has been let go. No stage skips a number."""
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
    """One virtual stage's way through a SharedLoader."""

    def __init__(self, shared: SharedLoader, stock: Convert | None) -> None:
        self._shared, self._stock, self._taken = shared, stock, 0
        self._change = None if self.loader.stream.once else next_change(self.loader.stream.recipe, shared.start)

    @property
    def loader(self) -> Loader:
        return self._shared.loader

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        batch = self._shared.get(self._taken)
        if batch is None:  # further behind than any of Megatron's schedules: go on alone
            self._restart(self.save_state())
            return next(self)
        if self._change is not None and self.consumed() + self._shared.stride > self._change:
            raise RecipeError(
                f"`seq_length` changes at row {self._change:,}. Stop there, and resume with the new length."
            )
        self._taken += 1
        return self._stock(batch) if self._stock else batch

    def save_state(self) -> dict[str, Any]:
        return self.loader.state_at(self.consumed())

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self.loader.stream.check_resume(
            saved_fingerprint(state), end_of_step(state), "Undo the change, or restore no state."
        )
        if state["consumed"] != self.consumed() or state.get(REST) != self.save_state().get(REST):
            self._restart(state)

    def consumed(self) -> int:
        """Returns the rows that all dp ranks have taken."""
        return self._shared.start + self._taken * self._shared.stride

    def _restart(self, state: Mapping[str, Any]) -> None:
        BatchIterator.__init__(self, SharedLoader(self._shared.open_loader, 0, state=state), self._stock)


class PassIterator(BatchIterator):
    """For `--full-validation`, which wants a length, and a new pass from each `iter`."""

    def __len__(self) -> int:
        return -(-len(self.loader.stream) // self._shared.stride)

    def __iter__(self) -> Iterator[Any]:
        left = len(self) - self._taken % len(self)
        return itertools.islice(iter(self.__next__, None), left)

    def consumed(self) -> int:
        return super().consumed() % (len(self) * self._shared.stride)
