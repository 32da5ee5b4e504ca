"""A micro-batch's documents, between reading and building. A document stage works on these."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .. import _native
from ..batch.builder import Compact
from ..index.shard import Shard
from ..plan.plan import Located
from ..storage.files import Range


class Segment(NamedTuple):
    """A document, or the part of one that lies in a row."""

    source: str
    shard: Shard
    document: int
    """Its number in the shard."""
    start: int
    """In the document's tokens."""
    length: int


def segments_of(located: Sequence[Located], shards: Mapping[str, Sequence[Shard]]) -> Iterator[Segment]:
    for source, _, (window, first, count) in located:
        for row in range(first, first + count):
            for shard, document, start, length in window.segments(row):
                yield Segment(source, shards[source][shard], document, start, length)


@dataclass
class Documents:
    """A stage changes their tokens through `table`, or adds fields to `compact.extras`. Both number them in order."""

    compact: Compact
    located: Sequence[Located]
    shards: Mapping[str, Sequence[Shard]]
    invalid: Sequence[int]
    """Those that have an id outside the vocabulary."""
    decode: bool
    """Whether media is wanted."""
    readers: int
    """How many processes share the reading of the stream."""
    fetch: Callable[[Sequence[Segment]], Mapping[Range, bytes]]
    """Gives all that some segments have in object storage."""
    _fetched: Mapping[Range, bytes] | None = None

    def fetched(self, wanted: Range) -> bytes:
        if self._fetched is None:
            self._fetched = self.fetch(self.segments)
        return self._fetched[wanted]

    @cached_property
    def segments(self) -> list[Segment]:
        return list(segments_of(self.located, self.shards))

    @cached_property
    def table(self) -> _native.SegmentTable:
        return _native.SegmentTable(self.compact.words.numpy(), self.compact.segments)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The places of each chosen document and its rejected one, which follows it."""
        places = [place for place, segment in enumerate(self.segments) if segment.shard.summary.paired]
        return list(zip(places[::2], places[1::2], strict=True))

    def together(self, place: int) -> tuple[int, ...]:
        """The document's pair, or it alone."""
        if not self.segments[place].shard.summary.paired:
            return (place,)
        return self.pairs[bisect.bisect_right(self.pairs, (place + 1,)) - 1]

    def mask_loss(self, place: int) -> None:
        """One answer of a pair means nothing without the other."""
        for each in self.together(place):
            self.table.mask_loss(each)


Stage = Callable[[Documents], None]
