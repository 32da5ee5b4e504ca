"""Counts what a recipe's sources hold, exactly and a bounded piece at a time."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..index.checks import passed_over
from ..index.file import Arrays
from ..index.shard import Shard
from ..index.synthetic import is_synthetic
from ..index.truncation import Fit, limits, may_be_too_long, too_long
from ..plan.windows import Selection
from ..recipe.recipe import Recipe
from ..recipe.sections import Source
from ..runtime.progress import Progress
from ..sources.files import Contents
from ..stream.splits import selection_of
from ..stream.stats import progress_of
from ..stream.stream import Stream
from ..stream.subsets import overlong_of
from ..tokenize.base import UNTRAINED
from . import Report

PIECE = 1 << 20
MOST_CAUSES = 20
PARTICULARS = re.compile(r"\d+|b?'.*'|b?\".*\"|\(.*\)")
"""What differs between two bad samples of one cause."""


def totals_of(shards: Sequence[Shard]) -> Report:
    fields = {"samples": "records", **{name: name for name in ("documents", "empty", "bad", "filtered", "tokens")}}
    sums = {key: sum(getattr(shard.summary, field) for shard in shards) for key, field in fields.items()}
    sums["documents"] += sum(shard.summary.breaks for shard in shards)
    return {"shards": len(shards), **sums}


def pieces_of(values: NDArray[Any], overlap: int = 0) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each with where it starts."""
    return ((start, values[start : start + PIECE + overlap]) for start in range(0, len(values) - overlap, PIECE))


def source_counts(recipe: Recipe, streams: dict[str, Stream]) -> list[Report]:
    """Of each source that is in one of the `streams`."""
    used: dict[str, dict[str, Shard]] = {}
    for stream in streams.values():
        for name, own in stream.shards.items():
            used.setdefault(name, {}).update((shard.path, shard) for shard in own)
    first, found = next(iter(streams.values())), []
    kinds = [kind.name for kind in first.modalities]
    with Progress("counting", sum(map(len, used.values())), " shards") as bar:
        for source in (source for source in recipe.sources if source.name in used):
            shards = list(used[source.name].values())
            overlong = overlong_of(recipe.plan_spec("train", first.align), shards)
            tally = _Tally(recipe, kinds, Fit(recipe.seq_length, first.align, overlong))
            for shard in shards:
                tally.add(shard)
                bar.update()
            splits = {
                split: _split(stream, source) for split, stream in streams.items() if source.name in stream.shards
            }
            described = {"name": source.name, "weight": source.weight, "groups": [each.name for each in source.groups]}
            described |= totals_of(shards) | tally.report()
            contents = Contents() if is_synthetic(source) else first.catalog.contents(source)
            files = [{"file": path, "cause": why} for path, why in passed_over(contents, shards).items()]
            found.append(described | {"splits": splits, "passed_over": files})
    return found


def usage_of(stream: Stream, rows: int) -> Report:
    """What each source gives to a run of so many rows."""
    with Progress("planning the run", rows, " rows") as bar:
        for share in range(1, 101):  # each goes on where the last one stopped
            sources = progress_of(stream, reached := rows * share // 100)
            bar.update(reached - bar.n)
    stream.plan.save()
    tokens, groups = sum(each["tokens"] for each in sources.values()), defaultdict[str, Counter[str]](Counter)
    for source in (source for source in stream.recipe.sources if source.name in sources):
        for group in source.groups:
            groups[group.name].update({key: sources[source.name][key] for key in ("rows", "tokens")})

    def listed(found: Mapping[str, Mapping[str, Any]]) -> list[Report]:
        return [{"name": name, **own, "token_share": own["tokens"] / max(1, tokens)} for name, own in found.items()]

    return {"rows": rows, "tokens": tokens, "sources": listed(sources), "groups": listed(groups)}


def _split(stream: Stream, source: Source) -> Report:
    """A source's first epoch in one split."""
    recipe, shards = stream.recipe, stream.shards[source.name]
    plans = [subset.plan for subset in stream.plan.subsets if subset.source == source.name]
    rows = sum(plan.epoch_rows() for plan in plans)
    tokens = sum(plan.progress(plan.epoch_rows())[1] for plan in plans)
    selection = selection_of(recipe.plan_spec(stream.split, stream.align), stream.catalog, shards)
    if selection == Selection():
        documents = totals_of(shards)["documents"]
    else:
        documents = sum(_count_selected(shard, selection) for shard in shards)
    fill = tokens / (rows * recipe.seq_length) if rows else None
    return {"documents": documents, "rows": rows, "tokens": tokens, "fill": fill}


def _count_selected(shard: Shard, selection: Selection) -> int:
    ranges = selection.ranges_of((shard.number,))
    # Once it is truncated, each document or pair is one segment.
    block = _native.Block([shard.open()], selection.draws, 1, _native.Overlong.truncate, False, documents=ranges)
    return len(block) * (2 if shard.summary.paired else 1)


class _Tally:
    def __init__(self, recipe: Recipe, kinds: list[str], fit: Fit) -> None:
        self._kinds, self._fit = kinds, fit
        self._sizes = [[*filter(None, [bucket.frames]), *bucket.size] for bucket in recipe.buckets]
        self._lengths = Counter[int]()  # n tokens have fewer than sqrt(2 n) different lengths
        self._media, self._buckets = Counter[int](), Counter[int]()
        self._causes: dict[str, Report] = {}
        self._untrained = self._long = self._dropped = self._lost = 0

    def add(self, shard: Shard) -> None:
        arrays = shard.arrays()
        met = shard.matching(arrays)
        for start, offsets in pieces_of(arrays["offsets"], overlap=1):
            lengths = np.diff(offsets) if met is None else np.diff(offsets) * met[start : start + PIECE]
            _count(self._lengths, lengths[lengths > 0])
        if may_be_too_long(shard, self._fit):
            self._add_overlong(shard, arrays)
        if not shard.summary.plain:
            for start, ids in pieces_of(arrays["tokens"]):
                places = start + np.flatnonzero(ids >= np.uint32(UNTRAINED))
                owners = None if met is None else met[np.searchsorted(arrays["offsets"], places, "right") - 1]
                self._untrained += len(places) if owners is None else int(owners.sum())
        if shard.summary.media:
            self._add_media(arrays["media"] if met is None else arrays["media"][met[arrays["media"]["document"]]])
        for key, cause in shard.bad_samples():
            if (kind := PARTICULARS.sub("", cause)) in self._causes or len(self._causes) < MOST_CAUSES:
                first = {"samples": 0, "file": shard.path, "key": key, "cause": cause}
                self._causes.setdefault(kind, first)["samples"] += 1

    def _add_overlong(self, shard: Shard, arrays: Arrays) -> None:
        long, offsets = np.flatnonzero(too_long(shard, arrays, self._fit)), arrays["offsets"]
        lengths = offsets[long + 1] - offsets[long]
        if (found := limits(shard, arrays, self._fit)) is not None:
            kept = found[long]
        elif self._fit.overlong == "split":
            kept = lengths
        elif self._fit.overlong == "crop":  # in one epoch
            kept = np.full(len(long), self._fit.seq_length)
        else:
            kept = np.full(len(long), self._fit.seq_length if self._fit.overlong == "truncate" else 0)
        self._long += len(long)
        self._dropped += int((kept == 0).sum())
        self._lost += int((lengths - kept).sum())

    def _add_media(self, table: NDArray[Any]) -> None:
        previous = -1
        for _, media in pieces_of(table):
            _count(self._media, media["kind"])
            _count(self._buckets, media["bucket"][np.diff(media["document"].astype(np.int64), prepend=previous) > 0])
            previous = int(media["document"][-1])

    def report(self) -> Report:
        buckets = [{"size": size, "documents": self._buckets[number]} for number, size in enumerate(self._sizes)]
        return {
            "untrained_tokens": self._untrained,
            "lengths": self._spread(),
            "overlong": {
                "action": self._fit.overlong,
                "documents": self._long,
                "dropped": self._dropped,
                "tokens_lost": self._lost,
            },
            "media": {self._kinds[kind]: count for kind, count in sorted(self._media.items())},
            "buckets": buckets if self._buckets else [],
            "bad_causes": sorted(self._causes.values(), key=lambda entry: -entry["samples"]),
        }

    def _spread(self) -> Report:
        lengths = sorted(self._lengths)
        so_far = list(itertools.accumulate(self._lengths[length] for length in lengths))
        ranks = {"min": 0, "median": 50, "p95": 95, "max": 100}
        spread = {
            name: lengths[bisect.bisect_left(so_far, -(-so_far[-1] * rank // 100))] for name, rank in ranks.items()
        }
        bins = Counter[int]()
        for length, count in self._lengths.items():
            bins[(length - 1).bit_length()] += count  # up to a power of two, as `seq_length` tends to be
        histogram = [
            {"from": 2**bits // 2 + 1, "to": 2**bits, "documents": bins[bits]}
            for bits in range(min(bins), max(bins) + 1)
        ]
        return spread | {"histogram": histogram}


def _count(counter: Counter[int], values: NDArray[Any]) -> None:
    counter.update(dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True)))
