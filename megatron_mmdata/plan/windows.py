"""Cuts an epoch of one source into blocks, and blocks into windows of packed rows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .. import _native
from .._native import derive
from ..keys import digest_of

# These shape the stream, and must never change.
BLOCK_SHARDS = 32
BLOCK_DOCUMENTS = 1_000_000
WINDOW_SEGMENTS = 8192


@dataclass(frozen=True, kw_only=True)
class Rules:
    seq_length: int
    align: int
    packing: str
    overlong: str
    mlm: bool
    split: tuple[int, int]
    """The range of the documents' 32-bit draws that belongs to the split."""
    key: int
    reshuffle: bool
    """Whether each epoch has an order and masks of its own."""


Block = tuple[int, ...]
"""The numbers of the shards that are shuffled together."""


class Windows:
    """Keeps the latest few blocks and windows."""

    def __init__(self, documents: Sequence[int], open_shard: Callable[[int], _native.Shard], rules: Rules) -> None:
        """`documents` is each shard's count."""
        self.rules = rules
        self.always_one_block = len(documents) < 2 * BLOCK_SHARDS or sum(documents) < BLOCK_DOCUMENTS
        self._documents = documents
        packing, overlong = _native.Packing[rules.packing], _native.Overlong[rules.overlong]

        # Closures, not methods: a cache that held `self` would keep files mapped until a garbage collection.
        @functools.lru_cache(maxsize=2)
        def open_block(block: Block) -> _native.Block:
            shards = [open_shard(number) for number in block]
            return _native.Block(shards, rules.split, rules.seq_length, overlong, rules.mlm)

        @functools.lru_cache(maxsize=4)
        def pack(epoch: int, block: Block, first: int, count: int) -> _native.Window:
            key = derive(derive(derive(rules.key, 1), epoch), block[0])
            mask_key = derive(derive(rules.key, 2), epoch)
            return open_block(block).window(first, count, packing, rules.align, key, mask_key)

        self._open_block, self._pack = open_block, pack

    def digest(self, shards: Any) -> str:
        """Of all that the windows depend on, given what describes the shards."""
        return digest_of(BLOCK_SHARDS, BLOCK_DOCUMENTS, WINDOW_SEGMENTS, asdict(self.rules), shards)

    def blocks(self, epoch: int) -> list[Block]:
        order = _native.shuffled(len(self._documents), derive(derive(self.rules.key, 0), epoch))
        blocks, start, documents = [], 0, 0
        for end, shard in enumerate(order, 1):
            documents += self._documents[shard]
            if min(end - start, len(order) - end) >= BLOCK_SHARDS and documents >= BLOCK_DOCUMENTS:
                blocks.append(order[start:end])
                start, documents = end, 0
        # Sorted, since a block is shuffled whole anyway: a source of one block then opens it once for all epochs.
        return [tuple(sorted(block)) for block in [*blocks, order[start:]]]

    def count(self, block: Block) -> int:
        """A window grows with the row, so that its last, partly filled row stays a small share of it."""
        segments = len(self._open_block(block))
        return max(1, segments // max(WINDOW_SEGMENTS, self.rules.seq_length)) if segments else 0

    def window(self, epoch: int, block: Block, number: int) -> _native.Window:
        return self._pack(epoch, block, *self._stretch(block, number))

    def rows(self, epoch: int, block: Block, number: int) -> int:
        if self.rules.packing == "none":
            return self._stretch(block, number)[1]
        return len(self.window(epoch, block, number))

    def _stretch(self, block: Block, number: int) -> tuple[int, int]:
        segments, windows = len(self._open_block(block)), self.count(block)
        first = number * segments // windows
        return first, (number + 1) * segments // windows - first
