"""Cuts the documents of each block into segments, shuffles those, and packs them into rows, a window at a time.

Every random choice is keyed by the source's key and the epoch, so any window can be made without those before it.
"""

import base64
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from .. import _native
from ..errors import DataError
from ..keys import digest_of
from .blocks import Block, Blocks, epoch_key
from .position import Taken
from .recent import RecentValues

WINDOW_SEGMENTS = 8192
"""A window has at least this many segments, unless its block has fewer. This shapes the stream."""

# Each kind of random choice derives its keys from the source's key and one of these. They must never change.
_SEGMENT_ORDER = 1
_MASKS = 2
_FIM = 3
_CROPS_AND_SIBLINGS = 4

ALL_DRAWS = (0, 2**32)

DocumentRange = tuple[int, int]
"""A DocumentRange is the first of some consecutive documents of a unit, and the document after the last."""


class Selection(NamedTuple):
    """A Selection says which documents of a source belong to a split. The default is all of them."""

    draws: tuple[int, int] = ALL_DRAWS
    """The range that a document's 32-bit draw must lie in."""
    ranges: tuple[DocumentRange, ...] = ()
    """The range that a document must lie in, for each unit of the source or for none."""
    by_content: bool = False
    """Whether a document's draw comes from its content, where the index has that, and not from its position."""
    mark: int | None = None
    """Records name this split by 0 (train), 1 (valid) or 2 (test), which overrules the rest. None ignores that."""

    def ranges_of(self, block: Block) -> list[DocumentRange]:
        """Returns the ranges of a block's units, or none if the split does not go by ranges."""
        return [self.ranges[unit] for unit in block] if self.ranges else []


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
    """SourceRules are all the settings that a source's rows depend on, apart from its units."""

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

    def stored(self) -> dict[str, Any]:
        """Returns the rules as JSON, but for the selection, which no later run may change."""
        stored = {name: value for name, value in vars(self).items() if name != "selection"}
        return {**stored, "fim": list(self.fim) if self.fim else None}

    def restored(self, stored: Mapping[str, Any]) -> "SourceRules":
        """Returns the rules that were `stored`, with the selection of these."""
        fim = FimRule(*stored["fim"]) if stored["fim"] else None
        return replace(self, **{**stored, "fim": fim})


class UnitOpener(Protocol):
    """A UnitOpener gives the plan the lengths and tokens of a source's units."""

    source: str

    def open(self, number: int, rules: SourceRules) -> _native.Shard:
        """Returns a unit, with its documents limited as they are under these rules."""

    def identity(self, number: int) -> object:
        """Returns a JSON value that changes whenever the unit's documents do."""


class Place(NamedTuple):
    """A Place is the address of a window."""

    epoch: int
    block: int
    """The number of the block within the epoch."""
    window: int
    """The number of the window within the block."""


class Windows:
    """Makes the windows of one source under one set of rules, and keeps the latest few. This is not thread-safe.

    The block at the bookmark of `blocks` has only what is left after all that has been `taken` under earlier rules.
    """

    def __init__(self, blocks: Blocks, opener: UnitOpener, rules: SourceRules, taken: Sequence[Taken] = ()) -> None:
        self.blocks = blocks
        self.opener = opener
        self.rules = rules
        self._taken = list(taken)
        self._recent_blocks = RecentValues[tuple[int, int], Block](4)
        self._recent_segments = RecentValues[tuple[Block, int, bool], _native.Block](2)
        self._recent_digests = RecentValues[Block, int](2)
        self._recent_windows = RecentValues[Place, _native.Window](4)
        # A balanced step is read in any order, and may lie in many windows. The Balancer keeps those alive.
        self._live_windows = weakref.WeakValueDictionary[Place, _native.Window]()

    def count(self, epoch: int, block: int) -> int:
        """Returns the number of windows in a block."""
        segments = len(self._segments(epoch, block))
        if segments == 0:
            return 0
        # A window grows with the row, so that its last, partly filled row stays a small share of it.
        segments_per_slot = 2 if self.blocks.shuffle.is_stratified else 1
        return max(1, segments // max(WINDOW_SEGMENTS, segments_per_slot * self.rules.seq_length))

    def pack(self, place: Place) -> _native.Window:
        """Returns the packed rows of a window."""
        return self._recent_windows.get(place, lambda: self._find_or_pack(place))

    def has_documents(self, unit: int) -> bool:
        """Returns whether a unit gives any segment to the split."""
        return len(self._cut((unit,), self.rules, epoch=0, rest=None)) > 0

    def has_earlier_rules(self, epoch: int, block: int) -> bool:
        """Returns whether a part of this block has been read under earlier rules."""
        bookmark = self.blocks.bookmark
        return bool(self._taken) and bookmark is not None and (epoch, block) == (bookmark["epoch"], bookmark["block"])

    def taken_through(self, place: Place, rows: int) -> list[Taken]:
        """Returns all that has been read of a block, once the first rows of this window have."""
        first, end = self._bounds(place)
        bits, cuts = self.pack(place).taken(rows)
        taken = Taken(
            rules=self.rules.stored(),
            units=list(self._units_of(place.epoch, place.block)),
            counts=self._segments(place.epoch, place.block).counts(),
            first=first,
            end=end,
            bits=base64.b64encode(bits).decode(),
            cuts=[list(cut) for cut in cuts.items()],
        )
        return [*self._taken, taken] if self.has_earlier_rules(place.epoch, place.block) else [taken]

    def digest(self) -> str:
        """Returns a digest of all that the windows depend on apart from the units' documents."""
        blocks = self.blocks
        arrangement = [blocks.shuffle, blocks.key, blocks.units, blocks.bookmark, WINDOW_SEGMENTS]
        return digest_of(arrangement, self.rules.stored(), self.rules.selection, self._taken)

    def block_digest(self, epoch: int, block: int) -> int:
        """Returns a 60-bit digest of a block's units and their documents."""
        units = self._units_of(epoch, block)

        def digest() -> int:
            self.blocks.gate.need_indexed(units)
            identities = [self.opener.identity(unit) for unit in units]
            return int(digest_of(units, identities)[:15], 16)

        return self._recent_digests.get(units, digest)

    def _units_of(self, epoch: int, block: int) -> Block:
        return self._recent_blocks.get((epoch, block), lambda: self.blocks.get(epoch, block))

    def _segments(self, epoch: int, block: int) -> _native.Block:
        """Returns the segments of a block, which are not shuffled yet."""
        units = self._units_of(epoch, block)
        # Unless the cuts are drawn at random, all epochs have the segments of the first, and share them in the cache.
        has_random_cuts = self.rules.lengths_vary or self.rules.overlong == "crop"
        epoch_of_cuts = epoch if has_random_cuts else 0
        is_begun = self.has_earlier_rules(epoch, block)

        def cut() -> _native.Block:
            self.blocks.gate.need_ready(units)
            return self._cut(units, self.rules, epoch_of_cuts, self._rest_of(units, epoch) if is_begun else None)

        return self._recent_segments.get((units, epoch_of_cuts, is_begun), cut)

    def _rest_of(self, units: Block, epoch: int) -> _native.Rest | None:
        """Returns what the earlier rules have left of these units. The block's other units are not opened."""
        rest = None
        present = set(units)
        for taken in self._taken:
            rules = self.rules.restored(taken["rules"])
            segments = self._cut(tuple(unit for unit in taken["units"] if unit in present), rules, epoch, rest)
            counts = []
            gaps = []
            first = 0
            for unit, count in zip(taken["units"] * 2, taken["counts"], strict=True):
                if unit in present:
                    counts.append(count)
                elif count:
                    gaps.append((first, first + count))
                first += count
            if segments.counts() != counts:
                raise DataError(
                    f"Source {self.opener.source!r} has other documents than when it was last read, so it cannot go on "
                    "from there. Restore its files, its `where` and the `split`."
                )
            key = _shuffle_key(rules, epoch, taken["units"])
            cuts = {segment: room for segment, room in taken["cuts"]}  # noqa: C416
            rest = segments.rest(rest, gaps, key, taken["first"], taken["end"], base64.b64decode(taken["bits"]), cuts)
        return rest

    def _cut(self, units: Block, rules: SourceRules, epoch: int, rest: _native.Rest | None) -> _native.Block:
        """Cuts the split's documents in these units into segments. With `rest`, it takes only what is still unread."""
        fim = _native.Fim(*rules.fim, epoch_key(rules.key, _FIM, epoch)) if rules.fim else None
        return _native.Block(
            [self.opener.open(unit, rules) for unit in units],
            rules.selection.draws,
            rules.seq_length,
            # Under `auto`, the units' limits have already cut all that must not be split.
            _native.Overlong["split" if rules.overlong == "auto" else rules.overlong],
            rules.is_mlm,
            fim,
            rest,
            epoch_key(rules.key, _CROPS_AND_SIBLINGS, epoch),
            rules.selection.ranges_of(units),
            rules.selection.by_content,
            rules.selection.mark,
        )

    def _bounds(self, place: Place) -> tuple[int, int]:
        """Returns the window's equal share of its block's shuffled segments."""
        segments = len(self._segments(place.epoch, place.block))
        windows = self.count(place.epoch, place.block)
        return place.window * segments // windows, (place.window + 1) * segments // windows

    def _find_or_pack(self, place: Place) -> _native.Window:
        window = self._live_windows.get(place)
        if window is None:
            window = self._shuffle_and_pack(place)
            self._live_windows[place] = window
        return window

    def _shuffle_and_pack(self, place: Place) -> _native.Window:
        rules = self.rules
        first, end = self._bounds(place)
        return self._segments(place.epoch, place.block).window(
            first,
            end - first,
            _native.Packing[rules.packing],
            rules.align,
            _shuffle_key(rules, place.epoch, self._units_of(place.epoch, place.block)),
            epoch_key(rules.key, _MASKS, place.epoch),
            rules.max_documents,
            mixes_lengths=self.blocks.shuffle.is_stratified,
        )


def _shuffle_key(rules: SourceRules, epoch: int, units: Sequence[int]) -> int:
    """Returns the key by which a block's segments are shuffled."""
    return _native.derive(epoch_key(rules.key, _SEGMENT_ORDER, epoch), units[0])
