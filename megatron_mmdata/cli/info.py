"""`mmdata info` counts what a recipe's sources hold, exactly and in bounded memory."""

from __future__ import annotations

import bisect
import itertools
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import RecipeError
from .base import (
    INLINE,
    MAX_ROWS,
    Line,
    add_align,
    add_count,
    add_json,
    add_recipe,
    bar,
    counted,
    print_report,
    settled_align,
    stdout_to_stderr,
    table,
    whole_number,
)
from .index import Totals, open_streams, plan_first_epochs, sources_on_disk

if TYPE_CHECKING:
    import numpy as np

    from ..index.format import Sections
    from ..index.shard import Fit, Shard
    from ..plan.windows import Selection
    from ..recipe.sections import Source
    from ..stream.stream import Stream

SUMMARY = "count each source's documents, tokens, rows and epochs"
EXAMPLES = """
    mmdata info recipe.yaml
    mmdata info recipe.yaml --train-iters 10000 --global-batch-size 512
"""
CHUNK = 1 << 20
"""An array of the index is read so many entries at a time."""
MAX_CAUSES = 20
PARTICULARS = re.compile(r"\d+|b?'.*'|b?\".*\"|\(.*\)")
"""This matches what differs between the messages of two bad samples that have one cause."""
OVERLONG_IN_WORDS = {"split": "split", "truncate": "truncated", "crop": "cropped", "drop": "dropped"}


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


@dataclass(frozen=True, kw_only=True)
class PassedOverFile:
    """A file that a source's `path` matches, but that is not read."""

    file: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class EpochCounts:
    """A source's first epoch in one split."""

    documents: int
    rows: int
    tokens: int
    fill: float | None


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    """All that is counted of one source."""

    name: str
    weight: float | None
    groups: list[str]
    totals: Totals = field(metadata=INLINE)
    untrained_tokens: int
    lengths: LengthSpread
    overlong: OverlongCounts
    media: dict[str, int]
    buckets: list[BucketCount]
    bad_causes: list[BadCause]
    splits: dict[str, EpochCounts]
    passed_over: list[PassedOverFile]


@dataclass(frozen=True, kw_only=True)
class RunShare:
    """What a source or a group gives to a run. A group has no `epochs`."""

    name: str
    rows: int
    tokens: int
    token_share: float
    epochs: float | None = None


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a run of a given length trains on."""

    rows: int
    tokens: int
    sources: list[RunShare]
    groups: list[RunShare]


@dataclass(frozen=True, kw_only=True)
class LaterLength:
    """A change of `seq_length` in a later phase."""

    from_row: int
    seq_length: int


@dataclass(frozen=True, kw_only=True)
class InfoReport:
    """What `mmdata info` prints."""

    seq_length: int
    later_lengths: list[LaterLength]
    objective: str
    layout: str
    packing: str
    align: int
    tokenizer: str
    vocab_size: int
    sources: list[SourceInfo]
    unused_sources: list[str]
    run: RunInfo | None


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--train-samples", type=whole_number(1, MAX_ROWS), metavar="N", help="a run's length in rows")
    add_count(length, "--train-iters", "a run's length in steps")
    add_count(parser, "--global-batch-size", "rows in a step")
    add_align(parser)


def run(options: Namespace) -> int:
    if options.train_iters and not options.global_batch_size:
        options.parser.error("--train-iters needs --global-batch-size")
    with stdout_to_stderr():
        report = _count(options)
    print_report(report, _lines(report), as_json=options.json)
    return 0


def _count(options: Namespace) -> InfoReport:
    from ..recipe.recipe import Recipe

    recipe = Recipe.load(options.recipe)
    align = settled_align(recipe, options.align)
    run_rows = options.train_iters * options.global_batch_size if options.train_iters else options.train_samples
    streams = open_streams(recipe, align)
    if run_rows and "train" not in streams:
        raise RecipeError(f"Recipe {options.recipe} has no train split, so it makes no run. Add a source for training.")
    plan_first_epochs(streams)

    first = next(iter(streams.values()))
    sources = _count_sources(streams)
    on_disk = {source.name for source in sources_on_disk(recipe, first.catalog)}
    return InfoReport(
        seq_length=recipe.seq_length,
        later_lengths=[LaterLength(from_row=row, seq_length=n) for row, n in recipe.seq_lengths.items() if row > 0],
        objective=recipe.objective,
        layout=recipe.layout,
        packing=recipe.settled_packing,
        align=align,
        tokenizer=first.tokenizer.name,
        vocab_size=first.tokenizer.vocabulary.size,
        sources=sources,
        unused_sources=sorted(on_disk - {source.name for source in sources}),
        run=_count_run(streams["train"], run_rows) if run_rows else None,
    )


def _count_sources(streams: dict[str, Stream]) -> list[SourceInfo]:
    """Counts each source that is in one of the streams. A shard that is in several splits is counted once."""
    from ..index.checks import passed_over
    from ..index.shard import Fit
    from ..runtime.progress import Progress
    from ..stream.subsets import overlong_of

    shards_by_path: dict[str, dict[str, Shard]] = {}
    for stream in streams.values():
        for name, own in stream.shards.items():
            shards_by_path.setdefault(name, {}).update((shard.path, shard) for shard in own)

    first = next(iter(streams.values()))
    recipe = first.recipe
    infos = []
    with Progress("counting", sum(map(len, shards_by_path.values())), " shards") as progress:
        for source in recipe.sources:
            if source.name not in shards_by_path:
                continue
            shards = list(shards_by_path[source.name].values())
            overlong = overlong_of(recipe.plan_spec("train", first.align), shards)
            tally = _Tally(first, Fit(recipe.seq_length, first.align, overlong))
            for shard in shards:
                tally.add(shard)
                progress.update()

            splits = {
                split: _count_epoch(stream, source) for split, stream in streams.items() if source.name in stream.shards
            }
            unread = passed_over(first.catalog.contents(source), shards)
            info = SourceInfo(
                name=source.name,
                weight=source.weight,
                groups=[group.name for group in source.groups],
                totals=Totals.of(shards),
                untrained_tokens=tally.untrained_tokens,
                lengths=tally.lengths(),
                overlong=tally.overlong(),
                media=tally.media(),
                buckets=tally.buckets(),
                bad_causes=tally.bad_causes(),
                splits=splits,
                passed_over=[PassedOverFile(file=path, cause=cause) for path, cause in unread.items()],
            )
            infos.append(info)
    return infos


def _count_epoch(stream: Stream, source: Source) -> EpochCounts:
    from ..plan.windows import Selection
    from ..stream.splits import selection_of

    shards = stream.shards[source.name]
    plans = [subset.plan for subset in stream.plan.subsets if subset.source == source.name]
    rows = sum(plan.epoch_rows() for plan in plans)
    tokens = sum(plan.progress(plan.epoch_rows())[1] for plan in plans)
    selection = selection_of(stream.recipe.plan_spec(stream.split, stream.align), stream.catalog, shards)
    if selection == Selection():
        documents = Totals.of(shards).documents
    else:
        documents = sum(_count_selected(shard, selection) for shard in shards)
    fill = tokens / (rows * stream.recipe.seq_length) if rows else None
    return EpochCounts(documents=documents, rows=rows, tokens=tokens, fill=fill)


def _count_selected(shard: Shard, selection: Selection) -> int:
    """Returns how many of a shard's documents fall in a split."""
    from .. import _native

    ranges = selection.ranges_of((shard.number,))
    # Once it is truncated, each document or pair is one segment.
    block = _native.Block([shard.open()], selection.draws, 1, _native.Overlong.truncate, False, documents=ranges)
    return 2 * len(block) if shard.summary.paired else len(block)


def _count_run(stream: Stream, rows: int) -> RunInfo:
    """Returns what each source and each group gives to a run of so many rows."""
    from ..runtime.progress import Progress
    from ..stream.stream import progress_of

    with Progress("planning the run", rows, " rows") as progress:
        for percent in range(1, 101):  # each call plans on from where the last one stopped
            reached = rows * percent // 100
            used = progress_of(stream, reached)
            progress.update(reached - progress.n)
    stream.plan.save()
    total = sum(own["tokens"] for own in used.values())

    def share(name: str, rows: int, tokens: int, epochs: float | None = None) -> RunShare:
        return RunShare(name=name, rows=rows, tokens=tokens, token_share=tokens / max(1, total), epochs=epochs)

    group_rows: Counter[str] = Counter()
    group_tokens: Counter[str] = Counter()
    for source in stream.recipe.sources:
        if source.name in used:
            for group in source.groups:
                group_rows[group.name] += used[source.name]["rows"]
                group_tokens[group.name] += used[source.name]["tokens"]
    return RunInfo(
        rows=rows,
        tokens=total,
        sources=[share(name, own["rows"], own["tokens"], own["epochs"]) for name, own in used.items()],
        groups=[share(name, group_rows[name], group_tokens[name]) for name in group_rows],
    )


class _Tally:
    """The running counts of one source, to which its shards are added one at a time."""

    def __init__(self, stream: Stream, fit: Fit) -> None:
        self._stream = stream
        self._fit = fit
        self.untrained_tokens = 0
        self._lengths: Counter[int] = Counter()  # it stays small: n tokens have fewer than sqrt(2 n) different lengths
        self._media_kinds: Counter[int] = Counter()
        self._buckets: Counter[int] = Counter()
        self._causes: Counter[str] = Counter()
        self._first_with_cause: dict[str, tuple[str, str, str]] = {}
        self._overlong_documents = 0
        self._dropped_documents = 0
        self._tokens_lost = 0

    def add(self, shard: Shard) -> None:
        from ..index.shard import may_be_too_long

        arrays = shard.arrays()
        matches = shard.matching(arrays)  # which documents meet the source's `where`, if it has one
        self._add_lengths(arrays, matches)
        if may_be_too_long(shard, self._fit):
            self._add_overlong(shard, arrays)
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

    def _add_overlong(self, shard: Shard, arrays: Sections) -> None:
        import numpy as np

        from ..index.shard import kept_lengths, too_long

        documents = np.flatnonzero(too_long(shard, arrays, self._fit))
        lengths = arrays["offsets"][documents + 1] - arrays["offsets"][documents]
        own_limits = kept_lengths(shard, arrays, self._fit)
        if own_limits is not None:
            kept = own_limits[documents]
        elif self._fit.overlong == "split":
            kept = lengths
        elif self._fit.overlong in ("truncate", "crop"):  # a crop keeps so much in one epoch
            kept = np.full(len(documents), self._fit.seq_length)
        else:
            kept = np.zeros_like(lengths)
        self._overlong_documents += len(documents)
        self._dropped_documents += int(np.count_nonzero(kept == 0))
        self._tokens_lost += int((lengths - kept).sum())

    def _add_untrained(self, arrays: Sections, matches: np.ndarray | None) -> None:
        import numpy as np

        from ..tokenize.base import UNTRAINED

        tokens = arrays["tokens"]
        for start in range(0, len(tokens), CHUNK):
            positions = start + np.flatnonzero(tokens[start : start + CHUNK] >= np.uint32(UNTRAINED))
            if matches is not None:
                documents = np.searchsorted(arrays["offsets"], positions, "right") - 1
                positions = positions[matches[documents]]
            self.untrained_tokens += len(positions)

    def _add_media(self, arrays: Sections, matches: np.ndarray | None) -> None:
        import numpy as np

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

    def lengths(self) -> LengthSpread:
        lengths = sorted(self._lengths)
        at_most = list(itertools.accumulate(self._lengths[length] for length in lengths))

        def percentile(percent: int) -> int:
            rank = (at_most[-1] * percent + 99) // 100
            return lengths[bisect.bisect_left(at_most, rank)]

        bins: Counter[int] = Counter()
        for length, documents in self._lengths.items():
            bins[(length - 1).bit_length()] += documents  # a bin ends at a power of two, as `seq_length` tends to be
        histogram = [
            LengthBin(from_=2**power // 2 + 1, to=2**power, documents=bins[power])
            for power in range(min(bins), max(bins) + 1)
        ]
        return LengthSpread(
            min=lengths[0], median=percentile(50), p95=percentile(95), max=lengths[-1], histogram=histogram
        )

    def overlong(self) -> OverlongCounts:
        return OverlongCounts(
            action=self._fit.overlong,
            documents=self._overlong_documents,
            dropped=self._dropped_documents,
            tokens_lost=self._tokens_lost,
        )

    def media(self) -> dict[str, int]:
        return {self._stream.modalities[kind].name: count for kind, count in sorted(self._media_kinds.items())}

    def buckets(self) -> list[BucketCount]:
        if not self._buckets:
            return []
        counts = []
        for number, bucket in enumerate(self._stream.recipe.buckets):
            size = [bucket.frames, *bucket.size] if bucket.frames else list(bucket.size)
            counts.append(BucketCount(size=size, documents=self._buckets[number]))
        return counts

    def bad_causes(self) -> list[BadCause]:
        causes = []
        for general, samples in self._causes.most_common():
            file, key, cause = self._first_with_cause[general]
            causes.append(BadCause(samples=samples, file=file, key=key, cause=cause))
        return causes


def _count_values(counter: Counter[int], values: np.ndarray) -> None:
    import numpy as np

    distinct, counts = np.unique(values, return_counts=True)
    counter.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def _lines(report: InfoReport) -> Iterator[Line]:
    yield (
        f"Rows of {report.seq_length:,} slots: {report.objective}, {report.layout}, packing {report.packing}, "
        f"align {report.align}."
    )
    for later in report.later_lengths:
        yield f"From row {later.from_row:,} they have {later.seq_length:,}."
    yield f"Tokenizer {report.tokenizer}, with {report.vocab_size:,} ids."

    for source in report.sources:
        weight = "" if source.weight is None else f", weight {source.weight:g}"
        groups = "".join(f" in {group}" for group in reversed(source.groups))
        yield ""
        yield [(source.name, "bold"), (weight + groups, "")]
        yield from _content_lines(source)
        yield from _overlong_lines(source, report.seq_length)
        yield from _left_out_lines(source)
        yield ""
        yield from _length_lines(source.lengths)
        yield ""
        yield from _epoch_table(source)
    if report.unused_sources:
        yield ""
        yield f"Not read, having no weight: {', '.join(report.unused_sources)}"
    if report.run:
        yield ""
        yield from _run_lines(report.run)


def _content_lines(source: SourceInfo) -> Iterator[Line]:
    counts = [source.totals.in_words()]
    for kind, count in source.media.items():
        counts.append(counted(count, "sound" if kind == "audio" else kind))
    yield f"  {', '.join(counts)}"
    if source.untrained_tokens:
        share = source.untrained_tokens / source.totals.tokens
        yield f"  {source.untrained_tokens:,} tokens ({share:.1%}) are never labels, such as prompts"
    for bucket in source.buckets:
        yield f"  bucket {bucket.size}: {counted(bucket.documents, 'document')}"


def _overlong_lines(source: SourceInfo, seq_length: int) -> Iterator[Line]:
    overlong = source.overlong
    if not overlong.documents:
        return
    action = OVERLONG_IN_WORDS[overlong.action]
    line = f"  longer than {seq_length:,}, and {action}: {counted(overlong.documents, 'document')}"
    if overlong.action == "truncate" and overlong.dropped:
        line += f", of which {overlong.dropped:,} dropped with no label left"
    if not overlong.tokens_lost:
        yield line
        return
    share = overlong.tokens_lost / source.totals.tokens
    fate = "left out of each epoch" if overlong.action == "crop" else "lost"
    yield [(f"{line}; {counted(overlong.tokens_lost, 'token')} ({share:.1%}) {fate}", "yellow")]


def _left_out_lines(source: SourceInfo) -> Iterator[Line]:
    totals = source.totals
    if totals.filtered:
        yield f"  filtered out by `where`: {totals.filtered:,} of {totals.samples:,} samples"
    if totals.empty or totals.bad:
        yield [(f"  left out: {totals.empty:,} empty and {totals.bad:,} bad of {totals.samples:,} samples", "yellow")]
    for bad in source.bad_causes:
        yield f"    {bad.samples:,} like {bad.file}, {bad.key}: {bad.cause}"
    if source.passed_over:
        yield [(f"  passed over: {counted(len(source.passed_over), 'file')}", "yellow")]
        for unread in source.passed_over:
            yield f"    {unread.file}: {unread.cause}"


def _length_lines(lengths: LengthSpread) -> Iterator[Line]:
    yield (
        f"  lengths: shortest {lengths.min:,}, median {lengths.median:,}, 95th percentile {lengths.p95:,}, "
        f"longest {lengths.max:,}"
    )
    fullest = max(each.documents for each in lengths.histogram)
    yield from table(
        [("", each.from_, "to", each.to, each.documents, bar(each.documents / fullest)) for each in lengths.histogram]
    )


def _epoch_table(source: SourceInfo) -> Iterator[Line]:
    rows: list[tuple[object, ...]] = [("one epoch", "documents", "rows", "tokens", "fill")]
    for split, epoch in source.splits.items():
        fill = "-" if epoch.fill is None else f"{epoch.fill:.2%}"
        rows.append((split, epoch.documents, epoch.rows, epoch.tokens, fill))
    return table(rows)


def _run_lines(run: RunInfo) -> Iterator[Line]:
    def cells(share: RunShare) -> tuple[object, ...]:
        return share.rows, f"{share.rows / run.rows:.1%}", share.tokens, f"{share.token_share:.1%}"

    yield [(f"A run of {counted(run.rows, 'row')} has {counted(run.tokens, 'token')}", "bold")]
    rows: list[tuple[object, ...]] = [("source", "rows", "share", "tokens", "share", "epochs")]
    rows += [(f"{group.name} (group)", *cells(group), "") for group in run.groups]
    rows += [(source.name, *cells(source), f"{source.epochs:,.3f}") for source in run.sources]
    yield from table(rows)
