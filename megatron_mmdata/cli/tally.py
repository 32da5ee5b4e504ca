"""Counts the lengths, media and bad samples of a source's documents for `mmdata info`, in bounded memory."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..index.format import Sections
from ..index.overlong import Fit, kept_lengths, may_be_too_long, too_long
from ..index.shard import Shard
from ..media.base import Modality
from ..recipe.recipe import Recipe
from ..tokenize.base import UNTRAINED

CHUNK = 1 << 20
"""An array of the index is read so many entries at a time."""
MAX_CAUSES = 20
PARTICULARS = re.compile(r"\d+|b?'.*'|b?\".*\"|\(.*\)")
"""This matches what differs between the messages of two bad samples that have one cause."""


@dataclass(frozen=True, kw_only=True)
class LengthBin:
    """The number of documents whose length is in a range that includes both ends."""

    from_: int
    to: int
    documents: int


@dataclass(frozen=True, kw_only=True)
class LengthSpread:
    """How the lengths of a source's documents are distributed."""

    min: int
    median: int
    p95: int
    max: int
    histogram: list[LengthBin]

    def evenness(self) -> float:
        """Returns how many documents of one length would vary as little as one of these does, in a mix by tokens."""
        documents = np.array([each.documents for each in self.histogram], float)
        lengths = np.array([(each.from_ + each.to) / 2 for each in self.histogram])
        return float((documents @ lengths) ** 2 / max(1.0, (documents @ lengths**2) * documents.sum()))


@dataclass(frozen=True, kw_only=True)
class OverlongCounts:
    """What becomes of the documents that are longer than a row."""

    action: str
    documents: int
    dropped: int
    tokens_lost: int


@dataclass(frozen=True, kw_only=True)
class BucketCount:
    """The number of documents in a bucket, whose size is [height, width] or [frames, height, width]."""

    size: list[int]
    documents: int


@dataclass(frozen=True, kw_only=True)
class BadCause:
    """The number of samples that are bad for one cause, with the first of them."""

    samples: int
    file: str
    key: str
    cause: str


class Tally:
    """A Tally has the running counts of one source. If it is given a sample, each count is multiplied by `scale`."""

    def __init__(self, recipe: Recipe, modalities: Sequence[Modality], fit: Fit, scale: float = 1) -> None:
        self._recipe = recipe
        self._modalities = modalities
        self._scale = scale
        self._fit = fit
        self._untrained_tokens = 0
        self._lengths: Counter[int] = Counter()  # it stays small: n tokens have fewer than sqrt(2 n) different lengths
        self._media_kinds: Counter[int] = Counter()
        self._buckets: Counter[int] = Counter()
        self._causes: Counter[str] = Counter()
        self._first_with_cause: dict[str, tuple[str, str, str]] = {}
        self._overlong_documents = 0
        self._dropped_documents = 0
        self._tokens_lost = 0
        self._has_cut_short = False

    def add(self, shard: Shard) -> None:
        arrays = shard.arrays()
        matches = shard.matching(arrays)  # which documents meet the source's `where`, if it has one
        self._add_lengths(arrays, matches)
        if may_be_too_long(shard.summary, self._fit):
            self._add_overlong(shard, arrays, matches)
        if not shard.summary.all_trained:
            self._add_untrained(arrays, matches)
        if shard.summary.media:
            self._add_media(arrays, matches)
        self._add_bad_samples(shard)

    def _add_lengths(self, arrays: Sections, matches: np.ndarray | None) -> None:
        offsets = arrays["offsets"]
        for start in range(0, len(offsets) - 1, CHUNK):
            chunk = offsets[start : start + CHUNK + 1]
            lengths = chunk[1:] - chunk[:-1]
            if matches is not None:
                lengths = lengths[matches[start : start + CHUNK]]
            _count_values(self._lengths, lengths[lengths > 0])

    def _add_overlong(self, shard: Shard, arrays: Sections, matches: np.ndarray | None) -> None:
        is_too_long = too_long(shard.summary, arrays, self._fit)
        documents = np.flatnonzero(is_too_long if matches is None else is_too_long & matches)
        lengths = np.diff(arrays["offsets"])[documents]
        kept = trained_lengths(shard, arrays, self._fit)[documents]
        self._overlong_documents += len(documents)
        self._dropped_documents += int(np.count_nonzero(kept == 0))
        self._has_cut_short |= bool((kept < lengths).any())
        self._tokens_lost += int((lengths - kept).sum())

    def _add_untrained(self, arrays: Sections, matches: np.ndarray | None) -> None:
        tokens = arrays["tokens"]
        for start in range(0, len(tokens), CHUNK):
            positions = start + np.flatnonzero(tokens[start : start + CHUNK] >= np.uint32(UNTRAINED))
            if matches is not None:
                documents = np.searchsorted(arrays["offsets"], positions, "right") - 1
                positions = positions[matches[documents]]
            self._untrained_tokens += len(positions)

    def _add_media(self, arrays: Sections, matches: np.ndarray | None) -> None:
        media = arrays["media"]
        if matches is not None:
            media = media[matches[media["document"]]]
        last_document = -1
        for start in range(0, len(media), CHUNK):
            chunk = media[start : start + CHUNK]
            _count_values(self._media_kinds, chunk["kind"])
            # A document is in the bucket of its first media item.
            is_first = np.diff(chunk["document"].astype(np.int64), prepend=last_document) > 0
            _count_values(self._buckets, chunk["bucket"][is_first])
            last_document = int(chunk["document"][-1])

    def _add_bad_samples(self, shard: Shard) -> None:
        for key, cause in shard.bad_samples():
            general = PARTICULARS.sub("", cause)
            if general in self._causes or len(self._causes) < MAX_CAUSES:
                self._causes[general] += 1
                self._first_with_cause.setdefault(general, (shard.path, key, cause))

    def scaled(self, count: float) -> int:
        return round(count * self._scale)

    def untrained_tokens(self) -> int:
        return self.scaled(self._untrained_tokens)

    def lengths(self) -> LengthSpread:
        lengths = sorted(self._lengths)
        if not lengths:  # `where` may leave nothing of a sample
            return LengthSpread(min=0, median=0, p95=0, max=0, histogram=[])
        at_most = list(itertools.accumulate(self._lengths[length] for length in lengths))

        def percentile(percent: int) -> int:
            rank = (at_most[-1] * percent + 99) // 100
            return lengths[bisect.bisect_left(at_most, rank)]

        bins: Counter[int] = Counter()
        for length, documents in self._lengths.items():
            bins[(length - 1).bit_length()] += documents  # a bin ends at a power of two, as `seq_length` tends to be
        histogram = [
            LengthBin(from_=2**power // 2 + 1, to=2**power, documents=self.scaled(bins[power]))
            for power in range(min(bins), max(bins) + 1)
        ]
        return LengthSpread(
            min=lengths[0], median=percentile(50), p95=percentile(95), max=lengths[-1], histogram=histogram
        )

    def overlong(self) -> OverlongCounts:
        action = self._fit.overlong
        if action == "auto":
            action = "truncate" if self._has_cut_short else "split"
        return OverlongCounts(
            action=action,
            documents=self.scaled(self._overlong_documents),
            dropped=self.scaled(self._dropped_documents),
            tokens_lost=self.scaled(self._tokens_lost),
        )

    def media(self) -> dict[str, int]:
        return {self._modalities[kind].name: self.scaled(count) for kind, count in sorted(self._media_kinds.items())}

    def buckets(self) -> list[BucketCount]:
        if not self._buckets:
            return []
        counts = []
        for number, bucket in enumerate(self._recipe.buckets):
            size = [bucket.frames, *bucket.size] if bucket.frames else list(bucket.size)
            counts.append(BucketCount(size=size, documents=self.scaled(self._buckets[number])))
        return counts

    def bad_causes(self) -> list[BadCause]:
        causes = []
        for general, samples in self._causes.most_common():
            file, key, cause = self._first_with_cause[general]
            causes.append(BadCause(samples=self.scaled(samples), file=file, key=key, cause=cause))
        return causes


def _count_values(counter: Counter[int], values: np.ndarray) -> None:
    distinct, counts = np.unique(values, return_counts=True)
    counter.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def trained_lengths(shard: Shard, arrays: Sections, fit: Fit) -> np.ndarray:
    """Returns how many tokens of each document one epoch has. It does not apply the source's `where`."""
    limits = kept_lengths(shard.summary, arrays, fit)
    if limits is not None:
        return limits.astype(np.int64)
    lengths = np.diff(arrays["offsets"])
    if fit.overlong in ("truncate", "crop"):
        return np.minimum(lengths, fit.seq_length)
    if fit.overlong == "drop":
        return np.where(lengths > fit.seq_length, 0, lengths)
    return lengths
