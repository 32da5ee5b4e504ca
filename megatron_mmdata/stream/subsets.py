"""Gives each source's shards to the plan, as one subset or as one for each bucket.

It settles the rules by which a source is cut into rows, and refuses documents that those rules would spoil.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from .. import _native
from ..errors import DataError
from ..index import shard as shard_module
from ..index.ahead import Ahead
from ..index.catalog import Catalog
from ..index.overlong import Fit
from ..index.shard import Shard
from ..index.shards import RowCounts, Shards
from ..keys import key_of
from ..plan.blend import StatedShares
from ..plan.plan import NO_MEDIA_BUCKET
from ..plan.source import OpenSubset, SourcePlan, Subset
from ..plan.windows import Blocks, SourceRules, Windows
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .fim import fim_rule
from .overlong import OverlongCheck, check_cuts, fit_of
from .splits import selection_of

log = logging.getLogger("megatron_mmdata")

SLOW_TRANSFORM_ROWS = 256
"""A `transform` may be slow for a document that fills more rows than this."""


class EmptySplit(DataError):
    """A source has no document in a split that is needed."""


def key_of_source(spec: PlanSpec, name: str, bucket: int | None = None) -> int:
    """Returns the key from which all random choices of a source, or of one of its buckets, are derived."""
    if bucket is None:
        return key_of("source", spec.seed, name, spec.split)
    return key_of("source", spec.seed, name, spec.split, bucket)


def overlong_of(spec: PlanSpec, shards: Iterable[Shard]) -> str:
    """Returns what becomes of these shards' over-long documents. `auto` splits running text, and truncates the rest."""
    if spec.overlong != "auto":
        return spec.overlong
    if spec.objective == "causal" and all(s.summary.all_trained or s.summary.is_splittable for s in shards):
        return "split"
    return "truncate"


def open_subsets(
    spec: PlanSpec,
    catalog: Catalog,
    sources: Mapping[str, Shards],
    shares: StatedShares | None,
    indexes_ahead: Callable[[], bool],
) -> list[Subset]:
    """Returns the subsets that have rows, or raises if a source that is needed has none.

    Without `shares` the stream is one pass. `indexes_ahead` says whether the process that calls it is to do that.
    """
    subsets: list[Subset] = []
    empty: dict[str, int | None] = {}  # the length at which each of these has no row, or None for every length
    for name in sorted(sources):
        lengths = _lengths_of(name, spec, shares) if shares else sorted(set(spec.seq_lengths.values()))
        has_rows = False
        for subset in _subsets_of(spec, catalog, sources[name], lengths[0], indexes_ahead):
            empty_at = [length for length in lengths if _is_empty_at(subset, length, spec)]
            if not empty_at:
                subsets.append(subset)
                has_rows = True
            elif len(empty_at) < len(lengths):
                empty[name] = empty_at[0]
        if not has_rows:
            empty.setdefault(name, None)
    # A small source may have nothing held out. One that has nothing to train on is a mistake.
    if empty and (spec.split == "train" or not subsets):
        name = min(empty)
        raise _empty_split_error(spec, sources[name], empty[name])
    return subsets


def _lengths_of(name: str, spec: PlanSpec, shares: StatedShares) -> list[int]:
    """Returns the sequence lengths at which a source is read. A source that is blended by size needs the first too."""
    lengths = set()
    length = spec.seq_length
    current = shares[0]
    for row in sorted({*spec.seq_lengths, *shares}):
        length = spec.seq_lengths.get(row, length)
        current = shares.get(row, current)
        if name in current:
            lengths.add(length)
            if current[name] is None and len(current) > 1:
                lengths.add(spec.seq_length)
    return sorted(lengths)


def _is_empty_at(subset: Subset, seq_length: int, spec: PlanSpec) -> bool:
    plan = subset.plan if seq_length == spec.seq_length else subset.plan.resized(seq_length, 0)
    return plan.is_empty()


def _empty_split_error(spec: PlanSpec, shards: Shards, seq_length: int | None) -> EmptySplit:
    when = "" if seq_length is None else f" at `seq_length` {seq_length}"
    cause = "none falls in that share"
    if (shards.source.overlong or spec.overlong) == "drop":
        cause += ", or all are longer than `seq_length` and `overlong` is drop"
    elif any(not shard.summary.all_trained for shard in shards):
        cause += ", or `seq_length` leaves none a token to train on"
    remedy = "Change the recipe, or add data."
    if spec.split != "train" and any(shard.summary.longest > 4 * spec.seq_length for shard in shards):
        remedy = "To hold out parts of a long sequence, such as a chromosome, give the source a `chunk_length`."
    name = shards.source.name
    return EmptySplit(f"Source {name!r} has no document in the {spec.split} split{when}: {cause}. {remedy}")


class _Opener:
    """Opens a source's shards for the plan. With a bucket, they have only that bucket's documents."""

    def __init__(self, shards: Shards, fit: Fit, check: OverlongCheck, bucket: int | None) -> None:
        self._check = check
        self._shards = shards
        self._fit = fit
        self._bucket = bucket

    def open(self, number: int, seq_length: int) -> _native.Shard:
        shard = self._shards[number]
        self._check.add(shard, seq_length)
        return shard.open(self._fit._replace(seq_length=seq_length), self._bucket)

    def identity(self, number: int) -> object:
        summary = self._shards[number].summary
        return self._shards.names[number], summary.digest, summary.has_cls_sep


def _subsets_of(
    spec: PlanSpec, catalog: Catalog, shards: Shards, shortest_length: int, indexes_ahead: Callable[[], bool]
) -> list[Subset]:
    """Checks a source against the recipe, and returns its subsets. Some of those may have no row."""
    source = shards.source
    known = shards.known()
    fit = fit_of(spec, source, catalog.tokenizer, shortest_length)
    if fit.overlong == "auto" and hasattr(shard_module, "_share_a_row"):  # until Shard.open takes `auto`
        fit = fit._replace(overlong=overlong_of(spec, known))
    for shard in known:
        check_cuts(spec, source, shard, fit)
    check = OverlongCheck(shards, fit, catalog.spec.max_bad)
    if source.transform and spec.split == "train":
        _report_slow_transform(source, known, fit.seq_length)
    shards.checks.append(_LaterShardsCheck(spec, known, fit))

    buckets: Sequence[int | None] = [None]
    if spec.buckets and any(shard.summary.media for shard in known):
        buckets = [NO_MEDIA_BUCKET, *range(spec.buckets)]
    selection = selection_of(spec, catalog, shards)
    max_epochs = source.max_epochs if spec.split == "train" else None
    subsets: list[Subset] = []
    for bucket in buckets:
        rules = SourceRules(
            seq_length=spec.seq_length,
            align=spec.align,
            packing=spec.packing,
            overlong=fit.overlong,
            is_mlm=spec.objective == "mlm",
            selection=selection,
            key=key_of_source(spec, source.name, bucket),
            reshuffles=spec.split == "train",
            max_documents=spec.max_documents,
            fim=fim_rule(source, catalog),
            one_of=bool(source.one_of),
        )
        blocks = Blocks(Ahead(shards, indexes_ahead), rules.key)
        windows = Windows(blocks, _Opener(shards, fit, check, bucket), rules)
        plan = SourcePlan(windows, lambda counted: RowCounts(shards, counted.digest))
        subsets.append(OpenSubset(source.name, plan, bucket, max_epochs))
    return subsets


class _LaterShardsCheck:
    """Checks the shards that are indexed after the start, when the first ones have stood for the whole source."""

    def __init__(self, spec: PlanSpec, first_shards: Sequence[Shard], fit: Fit) -> None:
        self._spec = spec
        self._fit = fit
        self._has_pairs = any(shard.summary.paired for shard in first_shards)

    def __call__(self, shards: Shards, new: list[Shard]) -> None:
        for shard in new:
            if shard.summary.paired and not self._has_pairs:
                raise DataError(
                    f"Source {shards.source.name!r} had no preference pairs so far, but {shard.path} has. Start again, "
                    "now that the index shows them, or move that shard to a source of its own."
                )
            check_cuts(self._spec, shards.source, shard, self._fit)


def _report_slow_transform(source: Source, shards: Sequence[Shard], seq_length: int) -> None:
    longest = max((shard.summary.longest for shard in shards), default=0)
    if longest > SLOW_TRANSFORM_ROWS * seq_length and process.rank() == 0:
        log.warning(
            "Source %r: `transform` gets a whole document for each row that has a part of it, and one has %d tokens. "
            "If that is slow, give the source a `chunk_length`.",
            source.name,
            longest,
        )
