"""Gives each source's shards to the plan, as one subset or as one for each bucket."""

import logging
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .. import _native
from ..errors import DataError, RecipeError
from ..index.ahead import Ahead
from ..index.catalog import Catalog
from ..index.row_counts import RowCounts
from ..index.shard import Shard
from ..index.shards import Check, Shards
from ..index.truncation import Fit, limits, may_be_too_long, too_long, uncut
from ..keys import key_of
from ..plan.blend import StatedShares
from ..plan.source import OpenSubset, SourcePlan, Subset
from ..plan.windows import Blocks, SourceRules, Windows
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .fim import fim_rule
from .splits import selection_of

log = logging.getLogger("megatron_mmdata")

MOST_COUNTED = 1 << 22
"""Of a source with more documents or shards, a start does not count the over-long ones."""
MOST_COUNTED_SHARDS = 64
SLOW_TRANSFORM = 256
"""In rows."""


class EmptySplit(DataError):
    """A source has no document in a split that is needed."""


class _Opener:
    """Opens a source's shards for the plan, with only the documents of one bucket if that is given."""

    def __init__(self, shards: Shards, fit: Fit, bucket: int | None) -> None:
        self._shards = shards
        self._fit = fit
        self._bucket = bucket

    def open(self, number: int, seq_length: int) -> _native.Shard:
        return self._shards[number].open(self._fit._replace(seq_length=seq_length), self._bucket)

    def identity(self, number: int) -> object:
        summary = self._shards[number].summary
        return self._shards.names[number], summary.digest, summary.framed


def key_of_source(spec: PlanSpec, name: str, bucket: int | None = None) -> int:
    return key_of("source", spec.seed, name, spec.split, *[] if bucket is None else [bucket])


def overlong_of(spec: PlanSpec, shards: Iterable[Shard]) -> str:
    if spec.overlong != "auto":
        return spec.overlong
    is_running_text = all(shard.summary.plain or shard.summary.divisible for shard in shards)
    return "split" if spec.objective == "causal" and is_running_text else "truncate"


def open_subsets(
    spec: PlanSpec,
    catalog: Catalog,
    shards: Mapping[str, Shards],
    blends: StatedShares | None,
    works_ahead: Callable[[], bool],
) -> list[Subset]:
    """With no `blends` the stream is one pass."""
    subsets: list[Subset] = []
    empty = {}
    for name in sorted(shards):
        lengths, before = _lengths_of(name, spec, blends or {0: {name: None}}), len(subsets)
        for subset in _subsets_of(spec, catalog, shards[name], lengths, works_ahead):
            plans = {each: subset.plan if each == spec.seq_length else subset.plan.resized(each, 0) for each in lengths}
            if not (too_short := [length for length, plan in plans.items() if plan.is_empty()]):
                subsets.append(subset)
            elif len(too_short) < len(lengths):
                empty[name] = f" at `seq_length` {too_short[0]}"
        if len(subsets) == before:
            empty.setdefault(name, "")
    # A small source may have nothing held out. One that has nothing to train on is a mistake.
    for name, when in empty.items() if spec.split == "train" or not subsets else ():
        cause = "none falls in that share"
        if spec.overlong == "drop":
            cause += ", or all are longer than `seq_length` and `overlong` is drop"
        elif any(not shard.summary.plain for shard in shards[name]):
            cause += ", or `seq_length` leaves none a token to train on"
        remedy = "Change the recipe, or add data."
        if any(shard.summary.longest > 4 * spec.seq_length for shard in shards[name]) and spec.split != "train":
            remedy = "To hold out parts of a long sequence, such as a chromosome, give the source a `chunk_length`."
        raise EmptySplit(f"Source {name!r} has no document in the {spec.split} split{when}: {cause}. {remedy}")
    return subsets


def _lengths_of(name: str, spec: PlanSpec, blends: StatedShares) -> list[int]:
    """Those at which a source gives rows. One that is counted by its size is counted at the first."""
    found, length, shares = set[int](), spec.seq_length, blends[0]
    for row in sorted({*spec.seq_lengths, *blends}):
        length, shares = spec.seq_lengths.get(row, length), blends.get(row, shares)
        if name in shares:
            found |= {length, spec.seq_length} if shares[name] is None and len(shares) > 1 else {length}
    return sorted(found)


def _subsets_of(
    spec: PlanSpec, catalog: Catalog, shards: Shards, lengths: list[int], works_ahead: Callable[[], bool]
) -> list[Subset]:
    source, known = shards.source, shards.known()
    fit = Fit(lengths[0], spec.align, overlong_of(spec, known))
    _check_cuts(spec, source, known, fit.overlong)
    _report_overlong(source, known, fit, is_whole=not shards.missing)
    longest = max((shard.summary.longest for shard in known), default=0)
    if source.transform and spec.split == "train" and longest > SLOW_TRANSFORM * fit.seq_length and not process.rank():
        message = (
            "Source %r: `transform` gets a whole document for each row that has a part of it, and one has %d tokens. "
            "If that is slow, give the source a `chunk_length`."
        )
        log.warning(message, source.name, longest)
    shards.checks.append(_check_of_later_shards(spec, known, fit))
    selection = selection_of(spec, catalog, shards)

    def subset(bucket: int | None) -> Subset:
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
        windows = Windows(Blocks(Ahead(shards, works_ahead), rules.key), _Opener(shards, fit, bucket), rules)
        plan = SourcePlan(windows, lambda each: RowCounts(shards, each.digest))
        return OpenSubset(source.name, plan, bucket, source.max_epochs if spec.split == "train" else None)

    # Bucket -1 has the documents with no media.
    has_buckets = spec.buckets and any(shard.summary.media for shard in known)
    return [subset(bucket) for bucket in range(-1, spec.buckets)] if has_buckets else [subset(None)]


def _check_of_later_shards(spec: PlanSpec, first: list[Shard], fit: Fit) -> Check:
    """The `first` stood for the whole source. The rows must be those that a complete index would have given."""
    has_pairs = any(shard.summary.paired for shard in first)
    is_told = any(may_be_too_long(shard, fit) for shard in first)

    def check(shards: Shards, new: list[Shard]) -> None:
        nonlocal is_told
        where = f"Source {shards.source.name!r}"
        for shard in new:
            if fit.overlong == "split" and overlong_of(spec, [shard]) != "split":
                raise DataError(
                    f"{where} was plain text so far, which `overlong: auto` splits. But {shard.path} has masks or "
                    "media, and a source with those is truncated. Move that shard to a source of its own, or write "
                    "`overlong: split` and resume."
                )
            if shard.summary.paired and not has_pairs:
                raise DataError(
                    f"{where} had no preference pairs so far, but {shard.path} has. Start again, now that the index "
                    "shows them, or move that shard to a source of its own."
                )
        _check_cuts(spec, shards.source, new, fit.overlong)
        if not is_told:
            _report_overlong(shards.source, new, fit, is_whole=False)
            is_told = any(may_be_too_long(shard, fit) for shard in new)

    return check


def _check_cuts(spec: PlanSpec, source: Source, shards: list[Shard], overlong: str) -> None:
    is_cut = overlong == "crop" or (overlong == "split" and spec.objective == "mlm")
    if any(shard.summary.media for shard in shards) and (is_cut or spec.packing == "concat"):
        key = "packing: concat" if spec.packing == "concat" else f"overlong: {overlong}"
        raise RecipeError(
            f"Source {source.name!r} has media, whose placeholders `{key}` would cut. Use `overlong: auto` and "
            "`packing: best_fit`."
        )
    if source.fim and (odd := next((shard for shard in shards if not shard.summary.plain), None)):
        raise RecipeError(
            f"Source {source.name!r} has `fim`, which is for plain text, but {odd.path} has chats, masks or media. "
            "Remove `fim`."
        )
    odd = next(
        (each for each in shards if not (each.summary.plain or each.summary.divisible) or each.summary.media), None
    )
    if source.reverse_complement and odd:
        raise RecipeError(
            f"Source {source.name!r} has `reverse_complement`, which is for plain sequences, but {odd.path} has chats, "
            "masks or media. Remove the key."
        )
    if any(shard.summary.paired for shard in shards):
        _check_pairs(spec, source, overlong)


def _check_pairs(spec: PlanSpec, source: Source, overlong: str) -> None:
    where = f"Source {source.name!r} has preference pairs"
    if overlong in ("split", "crop") or spec.packing == "concat":
        key = "packing: concat" if spec.packing == "concat" else f"overlong: {overlong}"
        raise RecipeError(f"{where}, which `{key}` would part. Use `overlong: auto` and `packing: best_fit`.")
    if spec.max_documents == 1:
        raise RecipeError(f"{where}, whose two documents share a row. Use `max_documents: 2` or more.")
    if spec.layout != "thd":
        raise RecipeError(
            f"{where}, which share a row. Under `layout: {spec.layout}` the rejected answer would attend to the chosen "
            "one. Use `layout: thd`; with `packing: none` a row is one pair."
        )


def _report_overlong(source: Source, shards: list[Shard], fit: Fit, is_whole: bool) -> None:
    (seq_length, _, overlong), long, emptied = fit, 0, 0
    shards = [shard for shard in shards if may_be_too_long(shard, fit)]
    fate = "dropped" if overlong == "drop" else "truncated"
    if overlong == "crop" or process.rank() or not shards:
        return None
    if overlong == "split":
        with_media = [shard for shard in shards if shard.summary.media][:MOST_COUNTED_SHARDS]
        if long := sum(int((np.diff(uncut(shard.arrays())) > seq_length).sum()) for shard in with_media):
            message = "Source %r: at least %d of its media take more tokens than `seq_length` (%d), and are left out."
            log.warning(message, source.name, long, seq_length)
        return None
    if not is_whole or len(shards) > MOST_COUNTED_SHARDS or sum(each.summary.records for each in shards) > MOST_COUNTED:
        message = "Source %r: documents longer than `seq_length` (%d) are %s. `mmdata info` counts them."
        return log.warning(message, source.name, seq_length, fate)
    for shard in shards:
        arrays = shard.arrays()
        is_long = too_long(shard, arrays, fit)
        long += int(is_long.sum())
        if overlong == "truncate" and (kept := limits(shard, arrays, fit)) is not None:
            emptied += int((kept[is_long] == 0).sum())
    if any(shard.summary.paired for shard in shards):
        fate += " (the two of a pair must fit in a row together)"
    if emptied:
        fate += f"; {emptied} of them are dropped, having no token left to train on"
    if long:
        message = "Source %r: %d documents are longer than `seq_length` (%d), and are %s."
        log.warning(message, source.name, long, seq_length, fate)
