"""Cuts the blocks of one source into windows of packed rows."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .. import _native
from .._native import derive
from ..keys import digest_of
from .blocks import Block, Blocks, limits

# This shapes the stream, and must never change.
WINDOW_SEGMENTS = 8192

ALL_DRAWS = (0, 2**32)

DocumentRange = tuple[int, int]
"""The first of some consecutive documents of a shard, and the one after them."""


class Selection(NamedTuple):
    """Says which documents of a source belong to a split. The default is all of them."""

    draws: tuple[int, int] = ALL_DRAWS
    """The range that a document's 32-bit draw must lie in."""
    ranges: tuple[DocumentRange, ...] = ()
    """The range that a document must lie in, for each shard of the source or for none."""

    def ranges_of(self, block: Block) -> list[DocumentRange]:
        return [self.ranges[number] for number in block] if self.ranges else []


class FimRule(NamedTuple):
    rate: int
    spm: int
    """These two are out of 2 ** 32."""
    prefix: int
    middle: int
    suffix: int
    bos: int
    eos: int
    """These two are -1 if there is none."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    seq_length: int
    align: int
    packing: str
    overlong: str
    mlm: bool
    split: Selection
    key: int
    reshuffle: bool
    """Whether each epoch has an order and masks of its own."""
    most_documents: int | None = None
    fim: FimRule | None = None
    one_of: bool = False

    @property
    def lengths_vary(self) -> bool:
        """From epoch to epoch."""
        return bool(self.fim or self.one_of)

    def stored(self) -> dict[str, Any]:
        """The names of the files of row counts depend on these keys. Every rule must be among them."""
        later: dict[str, Any] = {"most_documents": self.most_documents, "fim": self.fim, "one_of": self.one_of}
        later["ranges"] = self.split.ranges
        return {key: value for key, value in later.items() if value} | {
            "seq_length": self.seq_length,
            "align": self.align,
            "packing": self.packing,
            "overlong": self.overlong,
            "mlm": self.mlm,
            "split": self.split.draws,
            "key": self.key,
            "reshuffle": self.reshuffle,
        }


class Place(NamedTuple):
    epoch: int
    block: int
    window: int


class Origin(NamedTuple):
    """Where the windows of an earlier `seq_length` were left."""

    earlier: "Windows"
    place: Place
    rows: int
    """Those that were taken of that window."""
    done: float
    """The share of its block."""


class Windows:
    """Keeps the latest few blocks and windows. With an `origin` they begin there, with the rest of its block."""

    def __init__(
        self,
        blocks: Blocks,
        open_shard: Callable[[int, int], _native.Shard],
        describe: Callable[[int], Any],
        rules: Rules,
        origin: Origin | None = None,
    ) -> None:
        """`open_shard` takes a shard's number and `seq_length`. `describe` gives what differs whenever a shard's
        documents do."""
        self.rules, self.blocks, self.origin, self._open_shard, self._describe = (
            rules,
            blocks,
            origin,
            open_shard,
            describe,
        )
        packing, overlong = _native.Packing[rules.packing], _native.Overlong[rules.overlong]
        begin = origin.place[:2] if origin else ()

        # Closures, not methods: a cache that held `self` would keep files mapped until a garbage collection.
        shards_of = functools.lru_cache(maxsize=4)(blocks.get)

        @functools.lru_cache(maxsize=2)
        def open_block(block: Block, epoch: int = 0, is_rest: bool = False) -> _native.Block:
            shards = [open_shard(number, rules.seq_length) for number in block]
            fim = _native.Fim(*rules.fim, derive(derive(rules.key, 3), epoch)) if rules.fim else None
            rest = origin.earlier.pack(origin.place).rest(origin.rows) if origin and is_rest else None
            key = derive(derive(rules.key, 4), epoch)
            draws, ranges = rules.split.draws, rules.split.ranges_of(block)
            return _native.Block(shards, draws, rules.seq_length, overlong, rules.mlm, fim, rest, key, ranges)

        def block_at(epoch: int, block: int) -> _native.Block:
            is_drawn = rules.lengths_vary or rules.overlong == "crop"
            return open_block(shards_of(epoch, block), epoch if is_drawn else 0, (epoch, block) == begin)

        @functools.lru_cache(maxsize=2)
        def digest_of_block(block: Block) -> int:
            return int(digest_of(block, list(map(describe, block)))[:15], 16)

        def count(epoch: int, block: int) -> int:
            # A window grows with the row, so that its last, partly filled row stays a small share of it.
            segments = 0 if (epoch, block) < begin else len(block_at(epoch, block))
            return max(1, segments // max(WINDOW_SEGMENTS, rules.seq_length)) if segments else 0

        # A step that is dealt is read in any order, and may lie in many windows. Its dealer holds them.
        held = weakref.WeakValueDictionary[Place, _native.Window]()

        @functools.lru_cache(maxsize=4)
        def pack(place: Place) -> _native.Window:
            if (window := held.get(place)) is None:
                window = held[place] = pack_anew(place)
            return window

        def pack_anew(place: Place) -> _native.Window:
            block, windows = block_at(place.epoch, place.block), count(place.epoch, place.block)
            first, end = (number * len(block) // windows for number in (place.window, place.window + 1))
            key = derive(derive(derive(rules.key, 1), place.epoch), shards_of(place.epoch, place.block)[0])
            mask_key = derive(derive(rules.key, 2), place.epoch)
            return block.window(first, end - first, packing, rules.align, key, mask_key, rules.most_documents)

        self.count, self.pack = count, pack
        self.block_digest = lambda epoch, block: digest_of_block(shards_of(epoch, block))
        self.has_documents = lambda shard: len(open_block.__wrapped__((shard,))) > 0

    def resized(self, seq_length: int, origin: Origin | None) -> "Windows":
        return Windows(
            self.blocks, self._open_shard, self._describe, replace(self.rules, seq_length=seq_length), origin
        )

    def digest(self, *more: Any) -> str:
        """Of all that the windows depend on, the shards aside."""
        begin = [self.origin.earlier.digest(), self.origin.place, self.origin.rows] if self.origin else []
        return digest_of(*limits(), WINDOW_SEGMENTS, self.rules.stored(), *begin, *more)
