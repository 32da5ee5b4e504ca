"""Sends nested tensors from a DataLoader's worker to the trainer's process, in one buffer.

Torch would put each tensor into new shared memory. That costs a connection for each tensor and a page fault for each
4 KB, which together take longer than decoding the pictures. So a small buffer goes through the DataLoader's pipe, and
a large one through shared memory that the worker uses again once the trainer has dropped it.
"""

import os
import weakref
from typing import Any

import torch

from ..batch.batch import map_tensors

MAX_PIPED_BYTES = 1 << 20
MAX_KEPT_BLOCKS = 8
ALIGN = 64

FREE, IN_USE = 0, 1
"""The values of a block's first byte. The worker sets it to IN_USE, and only the receiver sets it back."""

_kept_blocks: list[torch.Tensor] = []
"""The blocks of shared memory that this process has sent. Only the thread that pickles its results uses the list."""

os.register_at_fork(after_in_child=_kept_blocks.clear)


def packed(value: Any) -> Any:
    """Returns a stand-in for `value`, which may be pickled once by `multiprocessing` and is unpickled as `value`."""
    sizes: list[int] = []
    map_tensors(value, lambda tensor: sizes.append(_padded(tensor.nbytes)))
    parcel = _Parcel(sum(sizes))
    return map_tensors(value, parcel.add)


class _Call:
    """A call that the receiving process makes when it unpickles this object. Its result takes the object's place."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Parcel:
    """A buffer that is being filled with tensors."""

    def __init__(self, size: int) -> None:
        self._used = 0
        block = _take_block(ALIGN + size) if size > MAX_PIPED_BYTES else None
        if block is None:
            data = bytearray(max(size, ALIGN))
            self._buffer, self._received = _from_pipe(data), _Call(_from_pipe, data)
        else:
            self._buffer, self._received = block[ALIGN:], _Call(_from_block, block)

    def add(self, tensor: torch.Tensor) -> _Call:
        place = self._used, tensor.nbytes, tensor.dtype, tuple(tensor.shape)
        _view(self._buffer, *place).copy_(tensor)
        self._used += _padded(tensor.nbytes)
        return _Call(_view, self._received, *place)


def _take_block(size: int) -> torch.Tensor | None:
    """Returns a block of at least `size` bytes that no one reads, or None if the shared memory is full."""
    for block in _kept_blocks:
        if block[0] == FREE and len(block) >= size:
            block[0] = IN_USE
            return block
    # Any free block is too small, and the new one replaces it. The receiver keeps a block alive while it needs it.
    _kept_blocks[:] = [block for block in _kept_blocks if block[0] == IN_USE][1 - MAX_KEPT_BLOCKS :]
    try:
        block = torch.empty(size + size // 4, dtype=torch.uint8).share_memory_()  # the next batch may be larger
    except RuntimeError:  # the DataLoader drops an error from pickling, and the trainer would wait for ever
        return None
    block[0] = IN_USE
    _kept_blocks.append(block)
    return block


def _from_pipe(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _from_block(block: torch.Tensor) -> torch.Tensor:
    """Returns the block's contents, without a copy. The block becomes free when their last view is dropped."""
    contents = block.numpy()[ALIGN:]
    release = weakref.finalize(contents, _release, block, os.getpid())
    release.atexit = False
    return torch.from_numpy(contents)


def _release(block: torch.Tensor, receiver: int) -> None:
    if os.getpid() == receiver:  # a forked child may drop its copy of a batch that the trainer still reads
        block.numpy()[0] = FREE


def _view(buffer: torch.Tensor, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return buffer[offset : offset + size].view(dtype).view(shape)


def _padded(size: int) -> int:
    return -(-size // ALIGN) * ALIGN
