"""Cuts each epoch of a source into blocks of shards, and each block into windows of packed rows.

Every random choice is keyed by the source's key and the epoch, so any window can be made without those before it.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from .. import _native
from ..keys import digest_of

# These constants shape the stream, and must never change.
BLOCK_SHARDS = 32
"""A block has at least this many shards, unless the source has fewer."""
BLOCK_DOCUMENTS = 1_000_000
"""A block takes further shards until it has this many documents."""
ENOUGH_SHARDS = 512
"""This many shards end a block however small they are, since a rank opens all of a block's shards at once."""
WINDOW_SEGMENTS = 8192
"""A window has at least this many segments, unless its block has fewer."""

# Each kind of random choice derives its keys from the source's key and one of these. They must never change either.
_SHARD_ORDER = 0
_SEGMENT_ORDER = 1
_MASKS = 2
_FIM = 3
_CROPS_AND_SIBLINGS = 4

ALL_DRAWS = (0, 2**32)

Block = tuple[int, ...]
"""A Block is the sorted numbers of the shards whose documents are shuffled together."""
DocumentRange = tuple[int, int]
"""A DocumentRange is the first of some consecutive documents of a shard, and the document after the last."""

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


def _epoch_key(source_key: int, purpose: int, epoch: int) -> int:
    """Returns the key of one kind of random choice in one epoch."""
    return _native.derive(_native.derive(source_key, purpose), epoch)


class _RecentValues(Generic[Key, Value]):
    """Keeps the few values that were used last.

    `functools.lru_cache` on a method would make a reference cycle, and files would stay mapped until the next garbage
    collection.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        """Returns the value that is kept for the key, or else makes and keeps one."""
        if key in self._values:
            self._values.move_to_end(key)
            return self._values[key]
        value = make()
        self._values[key] = value
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return value


class Supply(Protocol):
    """A Supply tells the plan how large a source's shards are, and has them indexed when the plan needs them."""

    @property
    def documents(self) -> Sequence[int | None]:
        """Returns each shard's number of documents, which is None until the shard has been indexed."""

    @property
    def sizes(self) -> Sequence[int]:
        """Returns the size of each shard's file."""

    def need(self, numbers: Sequence[int]) -> None:
        """Waits until these shards have been indexed."""

    def keep_ahead(self, blocks: "Blocks", block: int, share: float) -> None:
        """Takes note that this share of a block of the first epoch has been read. Block -1 is before the first."""

    def close(self) -> None:
        """Stops any indexing in the background, until more rows are read."""


class _Epoch(NamedTuple):
    """An _Epoch is one order of a source's shards, with the boundaries between blocks that are known so far."""

    order: list[int]
    boundaries: list[int]
    """Block b is `order[boundaries[b] : boundaries[b + 1]]`. The list grows as shards are indexed."""


class Blocks:
    """Shuffles a source's shards for each epoch, and cuts that order into blocks.

    Where a block ends depends on no later shard, so training can start before those have been indexed.
    """

    def __init__(self, supply: Supply, key: int) -> None:
        self.supply = supply
        self.shard_count = len(supply.documents)
        self._key = key
        self._epochs = _RecentValues[int, _Epoch](2)

    def get(self, epoch: int, block: int) -> Block:
        """Returns the shards of a block. It waits until they, and those of the earlier blocks, are indexed."""
        while missing := self.lacking(epoch, block):
            self.supply.need(missing)
        order, boundaries = self._epoch(epoch)
        # A block is shuffled whole anyway. Sorting lets a source of one block open it once for all epochs.
        return tuple(sorted(order[boundaries[block] : boundaries[block + 1]]))

    def has(self, epoch: int, block: int) -> bool:
        """Returns whether the epoch has such a block. Only the earlier blocks need an index for that."""
        if block > 0:
            self.get(epoch, block - 1)
        order, boundaries = self._epoch(epoch)
        return boundaries[block] < len(order)

    def lacking(self, epoch: int, block: int, *, sparing: bool = True) -> list[int]:
        """Returns the shards to index next on the way to a block, or none once the block is known. It never waits.

        How many shards a block takes is a guess until they have been indexed. With `sparing`, the guess errs towards
        too few, so that no one waits for a shard that the block turns out not to have.
        """
        order, boundaries = self._epoch(epoch)
        documents = self.supply.documents
        while len(boundaries) <= block + 1 and boundaries[-1] < len(order):
            start = boundaries[-1]
            end = self._end_of_block(order, start, sparing)
            missing = [shard for shard in order[start:end] if documents[shard] is None]
            if missing:
                return missing
            boundaries.append(end)
        return []

    def shards_through(self, block: int) -> list[int]:
        """Returns the shards of a block of the first epoch, and of all the blocks before it."""
        self.get(0, block)
        order, boundaries = self._epoch(0)
        return order[: boundaries[block + 1]]

    def share_of_epoch(self, epoch: int, block: int, share_of_block: float) -> float:
        """Returns the share of an epoch's documents that has been read, once a share of this block has."""
        in_block = self._documents_in(self.get(epoch, block))
        order, boundaries = self._epoch(epoch)
        before_block = self._documents_in(order[: boundaries[block]])
        total: float
        if self.is_indexed():
            total = self._documents_in(order)
        else:  # the sizes of the files tell how many documents are still to come
            sizes = self.supply.sizes
            bytes_reached = sum(sizes[shard] for shard in order[: boundaries[block + 1]])
            total = (before_block + in_block) * sum(sizes) / max(1, bytes_reached)
        return (before_block + share_of_block * in_block) / total

    def is_indexed(self) -> bool:
        """Returns whether every shard of the source has been indexed."""
        return None not in self.supply.documents

    def is_always_one_block(self) -> bool:
        """Returns whether every epoch is a single block. All shards must have been indexed."""
        documents = self._documents_in(range(self.shard_count))
        return not _is_full(self.shard_count - BLOCK_SHARDS, documents)

    def _epoch(self, epoch: int) -> _Epoch:
        def shuffle() -> _Epoch:
            order = _native.shuffled(self.shard_count, _epoch_key(self._key, _SHARD_ORDER, epoch))
            return _Epoch(order, boundaries=[0])

        return self._epochs.get(epoch, shuffle)

    def _end_of_block(self, order: list[int], start: int, sparing: bool) -> int:
        """Returns where in `order` the block ends that begins at `start`. The last block takes a short remainder."""
        documents = self.supply.documents
        guess = None
        total = 0.0
        for end in range(start, len(order)):
            if _is_full(end - start, total) and len(order) - end >= BLOCK_SHARDS:
                return end
            count = documents[order[end]]
            if count is not None:
                total += count
                continue
            if guess is None:
                guess = self._mean_documents() * (1.1 if sparing else 1)
            total += guess
        return len(order)

    def _mean_documents(self) -> float:
        known = [count for count in self.supply.documents if count is not None]
        return sum(known) / len(known) if known else BLOCK_DOCUMENTS

    def _documents_in(self, shards: Sequence[int]) -> int:
        documents = self.supply.documents
        return sum(documents[shard] or 0 for shard in shards)


def may_span_blocks(shards: int) -> bool:
    """Returns whether an epoch of so many shards can have more than one block."""
    return shards >= 2 * BLOCK_SHARDS


def _is_full(shards: int, documents: float) -> bool:
    """Returns whether so many shards, with so many documents, are enough for a block."""
    return shards >= BLOCK_SHARDS and (documents >= BLOCK_DOCUMENTS or shards >= ENOUGH_SHARDS)


class Selection(NamedTuple):
    """A Selection says which documents of a source belong to a split. The default is all of them."""

    draws: tuple[int, int] = ALL_DRAWS
    """The range that a document's 32-bit draw must lie in."""
    ranges: tuple[DocumentRange, ...] = ()
    """The range that a document must lie in, for each shard of the source or for none."""
    by_content: bool = False
    """Whether a document's draw comes from its content, where the index has that, and not from its position."""
    mark: int | None = None
    """Records name this split by 0 (train), 1 (valid) or 2 (test), which overrules the rest. None ignores that."""

    def ranges_of(self, block: Block) -> list[DocumentRange]:
        """Returns the ranges of a block's shards, or none if the split does not go by ranges."""
        return [self.ranges[shard] for shard in block] if self.ranges else []


class FimRule(NamedTuple):
    """A FimRule says how often a segment is rearranged for fill-in-the-middle, and with which ids."""

    rate: int
    """The chance that a segment is rearranged, out of 2 ** 32."""
    spm: int
    """The chance that a rearranged segment has its suffix first, out of 2 ** 32."""
    prefix: int
    middle: int
    suffix: int
    bos: int
    """The id that stays at the start of a document, or -1."""
    eos: int
    """The id that stays at the end of a document, or -1."""
    cuts_characters: bool = False
    """Whether a cut may lie inside a token."""
    spare: int = 0
    """The slots that are reserved for the further tokens that such cuts give."""


@dataclass(frozen=True, kw_only=True)
class SourceRules:
    """SourceRules are all the settings that a source's rows depend on, apart from its shards."""

    seq_length: int
    align: int
    packing: str
    overlong: str
    is_mlm: bool
    selection: Selection
    key: int
    """All of the source's random choices are derived from this."""
    reshuffles: bool
    """Whether each epoch has an order and masks of its own."""
    max_documents: int | None = None
    fim: FimRule | None = None
    one_of: bool = False

    @property
    def lengths_vary(self) -> bool:
        """Returns whether the segments' lengths differ from epoch to epoch."""
        return self.fim is not None or self.one_of

    def stored(self) -> dict[str, object]:
        """Returns the rules in the form whose digest names the files of row counts. Every rule must be in it.

        A rule that is switched off is left out, so that adding a rule renames no file.
        """
        stored: dict[str, object] = {
            "seq_length": self.seq_length,
            "align": self.align,
            "packing": self.packing,
            "overlong": self.overlong,
            "mlm": self.is_mlm,
            "split": self.selection,
            "key": self.key,
            "reshuffle": self.reshuffles,
        }
        optional = {
            "most_documents": self.max_documents,
            "fim": self.fim,
            "one_of": self.one_of,
        }
        stored.update((name, value) for name, value in optional.items() if value)
        return stored


class ShardOpener(Protocol):
    """A ShardOpener gives the plan the lengths and tokens of a source's shards."""

    def open(self, number: int, seq_length: int) -> _native.Shard:
        """Returns a shard, with its documents limited as they are in rows of this length."""

    def identity(self, number: int) -> object:
        """Returns a JSON value that changes whenever the shard's documents do."""


class Place(NamedTuple):
    """A Place is the address of a window."""

    epoch: int
    block: int
    """The number of the block within the epoch."""
    window: int
    """The number of the window within the block."""


class Handover(NamedTuple):
    """A Handover says where the rows of one `seq_length` stopped, so that those of the next can go on from there."""

    earlier: "Windows"
    place: Place
    """The last window that was read at the earlier length."""
    rows: int
    """The rows that were taken from that window."""
    share_of_block: float
    """The share of that window's block that had been read."""

    def is_in(self, epoch: int, block: int) -> bool:
        """Returns whether the earlier rows stopped in this block."""
        return (epoch, block) == (self.place.epoch, self.place.block)

    def is_after(self, epoch: int, block: int) -> bool:
        """Returns whether the earlier rows have used up this block."""
        return (epoch, block) < (self.place.epoch, self.place.block)


class Windows:
    """Makes the windows of one source at one `seq_length`, and keeps the latest few.

    With a `handover`, the first block is what the earlier length has left of its last one. This is not thread-safe.
    """

    def __init__(
        self, blocks: Blocks, shards: ShardOpener, rules: SourceRules, handover: Handover | None = None
    ) -> None:
        self.blocks = blocks
        self.rules = rules
        self.handover = handover
        self._shards = shards
        self._recent_blocks = _RecentValues[tuple[int, int], Block](4)
        self._recent_segments = _RecentValues[tuple[Block, int, bool], _native.Block](2)
        self._recent_digests = _RecentValues[Block, int](2)
        self._recent_windows = _RecentValues[Place, _native.Window](4)
        # A balanced step is read in any order, and may lie in many windows. The Balancer keeps those alive.
        self._live_windows = weakref.WeakValueDictionary[Place, _native.Window]()

    def count(self, epoch: int, block: int) -> int:
        """Returns the number of windows in a block."""
        if self.handover and self.handover.is_after(epoch, block):
            return 0
        segments = len(self._segments(epoch, block))
        if segments == 0:
            return 0
        # A window grows with the row, so that its last, partly filled row stays a small share of it.
        window_segments = max(WINDOW_SEGMENTS, self.rules.seq_length)
        return max(1, segments // window_segments)

    def pack(self, place: Place) -> _native.Window:
        """Returns the packed rows of a window."""
        return self._recent_windows.get(place, lambda: self._find_or_pack(place))

    def has_documents(self, shard: int) -> bool:
        """Returns whether a shard gives any segment to the split."""
        return len(self._cut((shard,), epoch=0, rest=None)) > 0

    def resized(self, seq_length: int, handover: Handover | None) -> "Windows":
        """Returns the windows of the same source at another length."""
        return Windows(self.blocks, self._shards, replace(self.rules, seq_length=seq_length), handover)

    def digest(self, *more: object) -> str:
        """Returns a digest of all that the windows depend on apart from the shards, and of `more`."""
        parts: list[object] = [BLOCK_SHARDS, BLOCK_DOCUMENTS, ENOUGH_SHARDS, WINDOW_SEGMENTS, self.rules.stored()]
        if self.handover:
            parts += [self.handover.earlier.digest(), self.handover.place, self.handover.rows]
        return digest_of(*parts, *more)

    def block_digest(self, epoch: int, block: int) -> int:
        """Returns a 60-bit digest of a block's shards and their documents."""
        shards = self._shards_of(epoch, block)

        def digest() -> int:
            identities = [self._shards.identity(shard) for shard in shards]
            return int(digest_of(shards, identities)[:15], 16)

        return self._recent_digests.get(shards, digest)

    def _shards_of(self, epoch: int, block: int) -> Block:
        return self._recent_blocks.get((epoch, block), lambda: self.blocks.get(epoch, block))

    def _segments(self, epoch: int, block: int) -> _native.Block:
        """Returns the segments of a block, which are not shuffled yet."""
        shards = self._shards_of(epoch, block)
        # Unless the cuts are drawn at random, all epochs have the segments of the first, and share them in the cache.
        has_random_cuts = self.rules.lengths_vary or self.rules.overlong == "crop"
        epoch_of_cuts = epoch if has_random_cuts else 0
        handover = self.handover if self.handover and self.handover.is_in(epoch, block) else None

        def cut() -> _native.Block:
            return self._cut(shards, epoch_of_cuts, self._rest(epoch, block))

        return self._recent_segments.get((shards, epoch_of_cuts, handover is not None), cut)

    def _rest(self, epoch: int, block: int) -> _native.Rest | None:
        if not self.handover or not self.handover.is_in(epoch, block):
            return None
        earlier, place, rows, _ = self.handover
        segments = earlier._segments(epoch, block)
        windows = earlier.count(epoch, block)
        first = place.window * len(segments) // windows
        end = (place.window + 1) * len(segments) // windows
        key = _native.derive(_epoch_key(self.rules.key, _SEGMENT_ORDER, epoch), self._shards_of(epoch, block)[0])
        return segments.rest(earlier._rest(epoch, block), [], key, first, end, *earlier.pack(place).taken(rows))

    def _cut(self, block: Block, epoch: int, rest: _native.Rest | None) -> _native.Block:
        """Cuts the split's documents in these shards into segments. With `rest`, it takes only what is still unread."""
        rules = self.rules
        fim = _native.Fim(*rules.fim, _epoch_key(rules.key, _FIM, epoch)) if rules.fim else None
        return _native.Block(
            [self._shards.open(shard, rules.seq_length) for shard in block],
            rules.selection.draws,
            rules.seq_length,
            _native.Overlong["split" if rules.overlong == "auto" else rules.overlong],
            rules.is_mlm,
            fim,
            rest,
            _epoch_key(rules.key, _CROPS_AND_SIBLINGS, epoch),
            rules.selection.ranges_of(block),
            rules.selection.by_content,
            rules.selection.mark,
        )

    def _find_or_pack(self, place: Place) -> _native.Window:
        window = self._live_windows.get(place)
        if window is None:
            window = self._shuffle_and_pack(place)
            self._live_windows[place] = window
        return window

    def _shuffle_and_pack(self, place: Place) -> _native.Window:
        """Takes the window's equal share of its block's shuffled segments, and packs them into rows."""
        rules = self.rules
        segments = self._segments(place.epoch, place.block)
        windows = self.count(place.epoch, place.block)
        first = place.window * len(segments) // windows
        end = (place.window + 1) * len(segments) // windows

        first_shard = self._shards_of(place.epoch, place.block)[0]
        shuffle_key = _native.derive(_epoch_key(rules.key, _SEGMENT_ORDER, place.epoch), first_shard)
        mask_key = _epoch_key(rules.key, _MASKS, place.epoch)
        packing = _native.Packing[rules.packing]
        return segments.window(first, end - first, packing, rules.align, shuffle_key, mask_key, rules.max_documents)
