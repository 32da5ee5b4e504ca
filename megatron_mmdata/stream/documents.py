"""A micro-batch's documents between reading and building, as the document stages see them, and the bad ones among them.

In a micro-batch, "document" means a segment: a whole document, or the part of one that lies in a row. They are numbered
in their order, and that number is a document's position.
"""

import bisect
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .. import _native
from ..batch.builder import Compact
from ..batch.fields import Stages
from ..errors import DataError
from ..index.checks import TOLERATED_BAD, allowed_bad, too_many_bad
from ..index.lookup import document_id
from ..index.shard import Shard
from ..index.shards import Shards
from ..plan.plan import Located
from ..storage.files import Range
from .timesheet import Timesheet

log = logging.getLogger("megatron_mmdata")

MAX_CHANCE = 1e-9
"""A number of bad samples that chance gives less often than this proves that a source has too many."""


class Segment(NamedTuple):
    """A Segment is a document, or the part of one that lies in a row."""

    source: str
    shard: Shard
    document: int
    """The document's number in the shard."""
    start: int
    """The segment's first token within the document."""
    length: int

    def name(self) -> str:
        """Returns the document's name, as `exclude` takes it."""
        return document_id(self.source, self.shard, self.shard.key(self.shard.held_arrays(), self.document))


def segments_of(located: Sequence[Located], shards: Mapping[str, Shards]) -> Iterator[Segment]:
    """Yields the segments of some rows, in order."""
    for source, _, (window, first, count) in located:
        source_shards = shards[source]
        for row in range(first, first + count):
            for shard, document, start, length in window.segments(row):
                yield Segment(source, source_shards[shard], document, start, length)


class Pair(NamedTuple):
    """A Pair is the positions of the two answers to one prompt. The rejected one follows the chosen one."""

    chosen: int
    rejected: int


@dataclass
class Documents:
    """Documents are those of one micro-batch. A stage edits their tokens through `table`, or adds `compact.extras`."""

    compact: Compact
    located: Sequence[Located]
    shards: Mapping[str, Shards]
    invalid: Sequence[int]
    """The positions of the documents that have an id outside the vocabulary."""
    decode: bool
    """Whether the media is read. A middle pipeline stage does without it."""
    stages: Stages
    """The pipeline stages whose fields are wanted."""
    readers: int
    """The number of processes that share the reading of the stream."""
    fetch: Callable[[Sequence[Segment]], Mapping[Range, bytes]]
    """This gets all the bytes that some segments have in object storage."""
    timesheet: Timesheet
    """A stage that may be slow enters its time here."""
    blanked: set[int] = field(default_factory=set)
    """The positions of the documents of which nothing may reach the model. Later stages skip their media and fields."""

    @cached_property
    def segments(self) -> list[Segment]:
        """Returns the segment at each position."""
        return list(segments_of(self.located, self.shards))

    @cached_property
    def flags(self) -> list[int]:
        """Returns the flags CONTINUED, OPENED and CLOSED of the segment at each position."""
        return [flags for _, _, (window, first, count) in self.located for flags in window.flags(first, count)]

    @cached_property
    def table(self) -> _native.SegmentTable:
        """Returns the view through which the gathered tokens are read and edited in place."""
        return _native.SegmentTable(self.compact.words.numpy(), self.compact.segments)

    @cached_property
    def pairs(self) -> list[Pair]:
        """Returns the preference pairs, in order."""
        paired = [position for position, segment in enumerate(self.segments) if segment.shard.summary.paired]
        return [Pair(chosen, rejected) for chosen, rejected in zip(paired[::2], paired[1::2], strict=True)]

    @cached_property
    def _remote_bytes(self) -> Mapping[Range, bytes]:
        return self.fetch([each for position, each in enumerate(self.segments) if position not in self.blanked])

    def fetched(self, wanted: Range) -> bytes:
        """Returns some bytes from object storage. The first call fetches those of the whole micro-batch together."""
        return self._remote_bytes[wanted]

    def together(self, position: int) -> tuple[int, ...]:
        """Returns the positions of the pair that a document is in, or else its own position alone."""
        if not self.segments[position].shard.summary.paired:
            return (position,)
        return self.pairs[bisect.bisect_left(self.pairs, position, key=lambda pair: pair.rejected)]

    def mask_loss(self, position: int) -> None:
        """Takes all labels from a document, and from the other of its pair, which means nothing alone."""
        for member in self.together(position):
            self.table.mask_loss(member)

    def blank(self, position: int, pad_id: int) -> None:
        """Replaces a document, and the other of its pair, by padding that has no label."""
        for member in self.together(position):
            self.table.mask_loss(member, pad_id)
            self.blanked.add(member)


Stage = Callable[[Documents], None]
"""A Stage changes a micro-batch's documents between reading and building."""


class BadSamples:
    """Keeps the samples that this process finds to be bad while training, and stops the run once they are too many."""

    def __init__(self, sources: Mapping[str, Shards], max_bad: float) -> None:
        self._sources = sources
        self._max_bad = max_bad
        self._lock = threading.Lock()
        self._causes: dict[str, dict[tuple[int, int], str]] = {name: {} for name in sources}
        """Each source's causes, by shard and document."""
        self._samples: dict[str, set[tuple[int, str]]] = {name: set() for name in sources}
        """Each source's bad samples, by shard and key. The two documents of a pair are one sample."""
        self._documents_read: Counter[str] = Counter()

    def counts(self) -> dict[str, int]:
        """Returns the number of bad samples that have been found in each source."""
        return {name: len(samples) for name, samples in self._samples.items()}

    def cause_of(self, segment: Segment) -> str | None:
        """Returns why a document is bad, if it has been found to be."""
        return self._causes[segment.source].get((segment.shard.number, segment.document))

    def count_read(self, located: Sequence[Located]) -> None:
        """Counts the documents of some rows as read."""
        for source, _, (window, first, count) in located:
            self._documents_read[source] += window.segment_count(first, count)

    def add(self, segment: Segment, key: str, cause: str, readers: int) -> None:
        """Notes a bad sample and warns of it once, or raises if its source has too many.

        This process is one of so many `readers`, and sees only its own share of what is bad.
        """
        source = segment.source
        description = f"{segment.shard.path}, {key}: {cause}"
        sample = (segment.shard.number, key)
        with self._lock:
            self._causes[source].setdefault((segment.shard.number, segment.document), cause)
            if sample not in self._samples[source]:
                self._samples[source].add(sample)
                log.warning("Source %r: not training on %s", source, description)
            found = len(self._samples[source])
            read = self._documents_read[source]
        excess = self._describe_excess(self._sources[source], found, read, readers)
        if excess:
            raise DataError(
                f"Source {source!r}: {excess}, more than `max_bad` ({self._max_bad:g}) allows. Mend them, or raise "
                f"`max_bad`. The last is {description}"
            )

    def _describe_excess(self, shards: Shards, found: int, read: int, readers: int) -> str | None:
        """Returns how many samples are bad, for a message, if `found` among `read` shows that they are too many."""
        known = shards.total.bad
        samples = shards.expected_records()
        if too_many_bad(found + known, samples, self._max_bad):
            return f"{found + known} of its {samples} samples are bad"

        # No process sees all the bad samples, so each also judges the source by its own share.
        allowed_in_source = allowed_bad(samples, self._max_bad) - known
        own_share = min(1.0, max(1 / readers, read / samples))
        # Rows are a fair sample, so a process need not wait until it has found its share of a huge source.
        allowed_among_read = max(0.1, 4 * self._max_bad) * read
        allowed = min(allowed_in_source * own_share, allowed_among_read)
        if found > TOLERATED_BAD and _is_beyond_chance(found, allowed):
            return f"{found} of the {read} samples that this process has read are bad, so of all its {samples}"
        return None


def _is_beyond_chance(found: int, expected: float) -> bool:
    """Returns whether Chernoff's bound rules out that chance gives so many, where fewer are expected."""
    if found <= expected:
        return False
    if expected <= 0:
        return True
    log_chance = found - expected - found * math.log(found / expected)
    return log_chance < math.log(MAX_CHANCE)
