"""`mmdata info` counts what a recipe's sources hold or, if they are large, estimates it from a sample."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..errors import MMDataError, RecipeError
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
from .documents import documents_in_split
from .index import Totals, open_streams, plan_first_epochs

if TYPE_CHECKING:
    from ..index.catalog import Catalog
    from ..index.overlong import Fit
    from ..index.shard import Shard
    from ..index.shards import Shards
    from ..plan.plan import SourceProgress
    from ..recipe.recipe import Recipe
    from ..recipe.sections import Source
    from ..stream.stream import Stream
    from .tally import BadCause, BucketCount, LengthSpread, OverlongCounts, Tally

SUMMARY = "count each source's documents, tokens, rows and epochs"
EXAMPLES = """
    mmdata info recipe.yaml
    mmdata info recipe.yaml --train-iters 10000 --global-batch-size 512
"""
MAX_EXACT_BYTES = 1 << 26
MAX_EXACT_DOCUMENTS = 20_000_000
"""The most unindexed bytes, and the most documents, that `info` counts exactly without `--exact`."""
USUAL_STEP_ROWS = 512
SAMPLE_TOKENS = 4_000_000
"""The samples of all sources together have about so many."""
OVERLONG_IN_WORDS = {"split": "split", "truncate": "truncated", "crop": "cropped", "drop": "dropped"}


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
    fairness: dict[str, float] | None = None
    """This has the fields of a `plan.estimates.Fairness`."""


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

    estimated: bool
    """The counts are worked out from a sample."""
    step_rows: int
    """The sources' fairness is that of steps of so many rows."""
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
    parser.add_argument(
        "--exact", action="store_true", help="index and count all of a large corpus, and estimate nothing"
    )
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
    from ..index.catalog import Catalog
    from ..recipe.recipe import Recipe
    from ..stream.earlier_stage import settled
    from ..stream.sources import find_whole

    recipe = Recipe.load(options.recipe)
    align = settled_align(recipe, options.align)
    run_rows = options.train_iters * options.global_batch_size if options.train_iters else options.train_samples
    if run_rows and not recipe.sources_of("train"):
        raise RecipeError(f"Recipe {options.recipe} has no train split, so it makes no run. Add a source for training.")
    catalog = Catalog(settled(recipe).index_spec())
    on_disk = find_whole(settled(recipe), catalog)

    is_estimated = not options.exact and _is_large(on_disk)
    counter = _Estimator(recipe, catalog, align, on_disk) if is_estimated else _ExactCounter(recipe, align)
    step_rows = options.global_batch_size or USUAL_STEP_ROWS
    sources = _with_fairness(settled(recipe), catalog, counter.sources(), align, step_rows)
    return InfoReport(
        estimated=is_estimated,
        step_rows=step_rows,
        seq_length=recipe.seq_length,
        later_lengths=[LaterLength(from_row=row, seq_length=n) for row, n in recipe.seq_lengths.items() if row > 0],
        objective=recipe.objective,
        layout=recipe.layout,
        packing=recipe.settled_packing,
        align=align,
        tokenizer=catalog.tokenizer.name,
        vocab_size=catalog.tokenizer.vocabulary.size,
        sources=sources,
        unused_sources=sorted({shards.source.name for shards in on_disk} - {source.name for source in sources}),
        run=_describe_run(recipe, run_rows, counter.progress(run_rows)) if run_rows else None,
    )


def _is_large(sources: Sequence[Shards]) -> bool:
    """Returns whether indexing and planning these sources would take more than some seconds."""
    unindexed_bytes = sum(sum(shards.sizes) - shards.known_bytes() for shards in sources)
    return unindexed_bytes > MAX_EXACT_BYTES or sum(shards.total.documents for shards in sources) > MAX_EXACT_DOCUMENTS


def _estimate_run(recipe: Recipe, sources: Sequence[SourceInfo], rows: int) -> dict[str, SourceProgress]:
    """Returns about what each source gives to the first rows, from the sizes of their epochs alone."""
    from ..plan.blend import Schedule, blends_of
    from ..plan.estimates import SourceSize, estimate_run
    from ..recipe.sections import parents_of

    max_epochs = {source.name: source.max_epochs for source in recipe.sources}
    epochs = {source.name: source.splits["train"] for source in sources if "train" in source.splits}
    sizes = {
        name: SourceSize(max(1, each.rows), max(1, each.tokens), max_epochs[name]) for name, each in epochs.items()
    }
    trained = [source for source in recipe.sources if source.name in sizes]
    blends = blends_of(recipe.blends("train", trained), parents_of(trained))
    return estimate_run(Schedule(blends, recipe.seq_lengths, recipe.weights_in == "tokens", 1), sizes, rows)


def _with_fairness(
    recipe: Recipe, catalog: Catalog, sources: list[SourceInfo], align: int, step_rows: int
) -> list[SourceInfo]:
    """Adds how fair its steps are to each source that is trained on."""
    from ..plan.estimates import fairness_of
    from ..stream.subsets import first_blocks

    trained = [source for source in sources if "train" in source.splits and source.splits["train"].rows]
    if not trained:
        return sources
    try:
        in_step = _estimate_run(recipe, trained, step_rows)
    except MMDataError:  # `max_epochs` ends the stream within one step
        return sources
    as_written = {source.name: source for source in recipe.sources}
    fairness = {}
    for source in trained:
        epoch = source.splits["train"]
        rows = in_step[source.name]["rows"] or step_rows / len(trained)
        documents = rows * epoch.documents / epoch.rows * source.lengths.evenness()
        blocks = first_blocks(recipe.plan_spec("train", align), catalog.find(as_written[source.name], "train"))
        fairness[source.name] = fairness_of(blocks, max(1.0, documents))._asdict()
    return [replace(source, fairness=fairness.get(source.name)) for source in sources]


def _describe_source(
    source: Source, tally: Tally, totals: Totals, splits: dict[str, EpochCounts], unread: dict[str, str]
) -> SourceInfo:
    return SourceInfo(
        name=source.name,
        weight=source.weight,
        groups=[group.name for group in source.groups],
        totals=totals,
        untrained_tokens=tally.untrained_tokens(),
        lengths=tally.lengths(),
        overlong=tally.overlong(),
        media=tally.media(),
        buckets=tally.buckets(),
        bad_causes=tally.bad_causes(),
        splits=splits,
        passed_over=[PassedOverFile(file=path, cause=cause) for path, cause in unread.items()],
    )


def _totals_of(units: Sequence[Shard], files: int, tally: Tally) -> Totals:
    """Returns the totals of a source of so many files, of which the tally has had these units."""
    summaries = [unit.summary for unit in units]
    return Totals(
        shards=files,
        samples=tally.scaled(sum(each.records for each in summaries)),
        documents=tally.scaled(sum(each.documents + each.breaks for each in summaries)),
        empty=tally.scaled(sum(each.empty for each in summaries)),
        bad=tally.scaled(sum(each.bad for each in summaries)),
        filtered=tally.scaled(sum(each.filtered for each in summaries)),
        tokens=tally.scaled(sum(each.tokens for each in summaries)),
    )


def _fit_of(recipe: Recipe, source: Source, catalog: Catalog, align: int) -> Fit:
    from ..stream.overlong import fit_of

    return fit_of(recipe.plan_spec("train", align), source, catalog.tokenizer, recipe.seq_length)


class _ExactCounter:
    """An _ExactCounter indexes everything, and plans the first epoch of each split."""

    def __init__(self, recipe: Recipe, align: int) -> None:
        self._recipe = recipe
        self._streams = open_streams(recipe, align)
        plan_first_epochs(self._streams)

    def sources(self) -> list[SourceInfo]:
        """Counts each source that is in one of the streams."""
        return [self._source(source) for source in self._recipe.sources if self._streams_with(source)]

    def progress(self, rows: int) -> dict[str, SourceProgress]:
        """Returns what each source gives to a run of so many rows."""
        from ..runtime.progress import Progress
        from ..stream.stream import progress_of

        stream = self._streams["train"]
        with Progress("planning the run", rows, " rows") as progress:
            for percent in range(1, 101):  # each call plans on from where the last one stopped
                reached = rows * percent // 100
                used = progress_of(stream, reached)
                progress.update(reached - progress.n)
        stream.plan.save()
        return used

    def _streams_with(self, source: Source) -> list[Stream]:
        return [stream for stream in self._streams.values() if source.name in stream.shards]

    def _source(self, source: Source) -> SourceInfo:
        from ..index.checks import passed_over
        from ..runtime.progress import Progress
        from .tally import Tally

        streams = self._streams_with(source)
        units_by_file = {}  # a file that is in several splits is counted once
        for stream in streams:
            own = stream.shards[source.name]
            for number, file in enumerate(own.files):
                if file.leaves != 0:
                    units_by_file[file.file.path] = [own[unit] for unit in own.units_of(number)]
        units = [unit for of_file in units_by_file.values() for unit in of_file]

        catalog = streams[0].catalog
        tally = Tally(self._recipe, catalog.modalities, _fit_of(self._recipe, source, catalog, streams[0].align))
        with Progress(f"counting {source.name}", len(units), " units") as progress:
            for unit in units:
                tally.add(unit)
                progress.update()
        totals = _totals_of(units, len(units_by_file), tally)
        splits = {stream.split: self._epoch(stream, source) for stream in streams}
        return _describe_source(source, tally, totals, splits, passed_over(catalog.contents(source), units))

    def _epoch(self, stream: Stream, source: Source) -> EpochCounts:
        plans = [subset.plan for subset in stream.plan.subsets if subset.source == source.name]
        rows = sum(plan.epoch_rows() for plan in plans)
        tokens = sum(plan.progress(plan.epoch_rows())[1] for plan in plans)
        documents = sum(int(is_in.sum()) for _, is_in in documents_in_split(stream, source.name))
        fill = tokens / (rows * stream.recipe.seq_length) if rows else None
        return EpochCounts(documents=documents, rows=rows, tokens=tokens, fill=fill)


class _Estimator:
    """An _Estimator reads a sample of each source, and takes the rest to be like it."""

    def __init__(self, recipe: Recipe, catalog: Catalog, align: int, sources: Sequence[Shards]) -> None:
        self._recipe = recipe
        self._catalog = catalog
        self._align = align
        trained = {name for blend in recipe.blends("train") for name in blend.weights}
        used = [each for each in sources if each.source.name in trained or each.source.split in ("valid", "test")]
        self._sources = [self._source(shards, SAMPLE_TOKENS // len(used)) for shards in used]

    def sources(self) -> list[SourceInfo]:
        return self._sources

    def progress(self, rows: int) -> dict[str, SourceProgress]:
        """Returns about what each source gives to a run of so many rows."""
        return _estimate_run(self._recipe, self._sources, rows)

    def _source(self, shards: Shards, sample_tokens: int) -> SourceInfo:
        from .sample import estimate_packing, sample_of
        from .tally import Tally

        source = shards.source
        sample = sample_of(shards, self._catalog.encoder(source), sample_tokens)
        fit = _fit_of(self._recipe, source, self._catalog, self._align)
        tally = Tally(self._recipe, self._catalog.modalities, fit, sample.scale)
        for shard in sample.shards:
            tally.add(shard)
        totals = _totals_of(sample.shards, len(shards.files), tally)

        packed = estimate_packing(sample, self._recipe, fit)
        fill = packed.tokens / (packed.rows * fit.seq_length) if packed.rows else None
        splits = {
            split: EpochCounts(
                documents=round(share * totals.documents),
                rows=round(share * packed.rows),
                tokens=round(share * packed.tokens),
                fill=fill,
            )
            for split, share in self._shares_of_splits(shards, sample.shards).items()
            if share
        }
        return _describe_source(source, tally, totals, splits, self._catalog.contents(source).passed_over)

    def _shares_of_splits(self, shards: Shards, sample: Sequence[Shard]) -> dict[str, float]:
        """Returns the share of a source in each split, by the sizes of its files, its records' marks and the recipe."""
        if shards.source.split:
            return {shards.source.split: 1.0}
        sizes: Counter[str] = Counter()
        for file in shards.files:
            sizes[file.file.split or "train"] += file.size
        shares = {split: sizes[split] / max(1, sizes.total()) for split in ("train", "valid", "test")}

        records = max(1, sum(shard.summary.records for shard in sample))
        marked_valid = sum(shard.summary.marked_valid for shard in sample) / records
        marked_test = sum(shard.summary.marked_test for shard in sample) / records
        drawn = self._catalog.contents(shards.source).shares(self._recipe.split)
        unmarked = 1 - marked_valid - marked_test
        shares["valid"] += shares["train"] * (marked_valid + unmarked * drawn.valid)
        shares["test"] += shares["train"] * (marked_test + unmarked * drawn.test)
        shares["train"] *= unmarked * drawn.train_share
        return shares


def _describe_run(recipe: Recipe, rows: int, used: dict[str, SourceProgress]) -> RunInfo:
    """Returns what each source and each group gives to a run of so many rows."""
    total = sum(own["tokens"] for own in used.values())

    def share(name: str, rows: int, tokens: int, epochs: float | None = None) -> RunShare:
        return RunShare(name=name, rows=rows, tokens=tokens, token_share=tokens / max(1, total), epochs=epochs)

    group_rows: Counter[str] = Counter()
    group_tokens: Counter[str] = Counter()
    for source in recipe.sources:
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


def _lines(report: InfoReport) -> Iterator[Line]:
    if report.estimated:
        yield [("These counts are estimates, from a sample of each source. `--exact` counts everything.", "yellow")]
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
        yield [(source.name, "bold"), (weight + groups, ""), (" (estimated)" if report.estimated else "", "yellow")]
        yield from _content_lines(source)
        yield from _overlong_lines(source, report.seq_length)
        yield from _left_out_lines(source)
        yield ""
        yield from _length_lines(source.lengths)
        yield ""
        yield from _epoch_table(source)
        if source.fairness:
            yield from _fairness_lines(source.fairness, report.step_rows)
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
        line += f", of which {overlong.dropped:,} left out"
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
    fullest = max((each.documents for each in lengths.histogram), default=0)
    yield from table(
        [("", each.from_, "to", each.to, each.documents, bar(each.documents / fullest)) for each in lengths.histogram]
    )


def _epoch_table(source: SourceInfo) -> Iterator[Line]:
    rows: list[tuple[object, ...]] = [("one epoch", "documents", "rows", "tokens", "fill")]
    for split, epoch in source.splits.items():
        fill = "-" if epoch.fill is None else f"{epoch.fill:.2%}"
        rows.append((split, epoch.documents, epoch.rows, epoch.tokens, fill))
    return table(rows)


def _fairness_lines(fairness: dict[str, float], step_rows: int) -> Iterator[Line]:
    yield ""
    if fairness["blocks"] == 1:
        yield "  fairness: all its documents are shuffled together"
        return
    yield (
        f"  fairness: {fairness['units']:,} units, shuffled in {fairness['blocks']:,} blocks of "
        f"{fairness['first_block_units']:,} to {fairness['largest_block_units']:,}"
    )
    yield (
        f"  if topics lie in runs of files, a step of {step_rows:,} rows is {fairness['first_step']:.3f} from their "
        f"true mix at first, and {fairness['once_grown']:.3f} later; a global shuffle gives "
        f"{fairness['global_shuffle']:.3f}"
    )


def _run_lines(run: RunInfo) -> Iterator[Line]:
    def cells(share: RunShare) -> tuple[object, ...]:
        return share.rows, f"{share.rows / run.rows:.1%}", share.tokens, f"{share.token_share:.1%}"

    yield [(f"A run of {counted(run.rows, 'row')} has {counted(run.tokens, 'token')}", "bold")]
    rows: list[tuple[object, ...]] = [("source", "rows", "share", "tokens", "share", "epochs")]
    rows += [(f"{group.name} (group)", *cells(group), "") for group in run.groups]
    rows += [(source.name, *cells(source), f"{source.epochs:,.3f}") for source in run.sources]
    yield from table(rows)
