"""Gives each source's shards to the plan, as one subset or as one for each bucket.

It settles the rules by which a source is cut into rows, and refuses documents that those rules would spoil.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from .. import _native
from ..encode.tokenize import delimiters_of, id_of
from ..errors import DataError, RecipeError
from ..index.ahead import Ahead
from ..index.catalog import Catalog
from ..index.shard import Fit, Shard, kept_lengths, may_be_too_long, media_spans, too_long
from ..index.shards import RowCounts, Shards
from ..keys import key_of
from ..plan.blend import StatedShares
from ..plan.plan import NO_MEDIA_BUCKET
from ..plan.source import OpenSubset, SourcePlan, Subset
from ..plan.windows import Blocks, FimRule, SourceRules, Windows
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from ..tokenize.base import Tokenizer
from .splits import selection_of

log = logging.getLogger("megatron_mmdata")

MAX_COUNTED_RECORDS = 1 << 22
MAX_COUNTED_SHARDS = 64
"""A start does not count the over-long documents of a source with more records or shards than these."""
SLOW_TRANSFORM_ROWS = 256
"""A `transform` may be slow for a document that fills more rows than this."""
FIM_TOKEN_FORMS = ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")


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
    if spec.objective == "causal" and all(_is_running_text(shard) for shard in shards):
        return "split"
    return "truncate"


def _is_running_text(shard: Shard) -> bool:
    return shard.summary.all_trained or shard.summary.is_splittable


def fim_rule(source: Source, catalog: Catalog) -> FimRule | None:
    """Returns a source's `fim` in ids, or None if it has none."""
    fim = source.fim
    if not fim or not fim.rate:
        return None
    tokenizer = catalog.tokenizer
    prefix = _fim_id(source, "prefix", fim.prefix, tokenizer)
    middle = _fim_id(source, "middle", fim.middle, tokenizer)
    suffix = _fim_id(source, "suffix", fim.suffix, tokenizer)
    delimiters = delimiters_of(catalog.spec, tokenizer)
    if len({prefix, middle, suffix} - {delimiters.head, delimiters.tail}) < 3:
        raise RecipeError(
            f"Source {source.name!r}: `fim` has the ids {[prefix, middle, suffix]}. Give its three tokens ids of their "
            "own, which neither begin nor end a document."
        )
    return FimRule(
        rate=round(fim.rate * 2**32),
        spm=round(fim.spm * 2**32),
        prefix=prefix,
        middle=middle,
        suffix=suffix,
        bos=-1 if delimiters.head is None else delimiters.head,
        eos=-1 if delimiters.tail is None else delimiters.tail,
    )


def _fim_id(source: Source, part: str, given: str | int | None, tokenizer: Tokenizer) -> int:
    """Returns the id that marks one part of FIM: the recipe's, or else that of the tokenizer's usual token."""
    if given is not None:
        return id_of(f"fim.{part}", given, tokenizer)
    for form in FIM_TOKEN_FORMS:
        token = form.format(part)
        if tokenizer.token_id(token) is not None:
            return id_of(f"fim.{part}", token, tokenizer)
    raise RecipeError(
        f"Source {source.name!r} has `fim`, but `tokenizer` {tokenizer.name!r} has no token such as "
        f"<fim_{part}>. Give `fim.{part}` a token or an id."
    )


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
    if spec.overlong == "drop":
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

    def __init__(self, shards: Shards, fit: Fit, bucket: int | None) -> None:
        self._shards = shards
        self._fit = fit
        self._bucket = bucket

    def open(self, number: int, seq_length: int) -> _native.Shard:
        return self._shards[number].open(self._fit._replace(seq_length=seq_length), self._bucket)

    def identity(self, number: int) -> object:
        summary = self._shards[number].summary
        return self._shards.names[number], summary.digest, summary.has_cls_sep


def _subsets_of(
    spec: PlanSpec, catalog: Catalog, shards: Shards, shortest_length: int, indexes_ahead: Callable[[], bool]
) -> list[Subset]:
    """Checks a source against the recipe, and returns its subsets. Some of those may have no row."""
    source = shards.source
    known = shards.known()
    fit = Fit(shortest_length, spec.align, overlong_of(spec, known))
    _check_documents(spec, source, known, fit.overlong)
    _report_overlong(source, known, fit, is_whole_source=not shards.missing)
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
        windows = Windows(blocks, _Opener(shards, fit, bucket), rules)
        plan = SourcePlan(windows, lambda counted: RowCounts(shards, counted.digest))
        subsets.append(OpenSubset(source.name, plan, bucket, max_epochs))
    return subsets


class _LaterShardsCheck:
    """Checks the shards that are indexed after the start, when the first ones have stood for the whole source.

    The rows must be those that a complete index would have given.
    """

    def __init__(self, spec: PlanSpec, first_shards: Sequence[Shard], fit: Fit) -> None:
        self._spec = spec
        self._fit = fit
        self._has_pairs = any(shard.summary.paired for shard in first_shards)
        self._has_reported_overlong = any(may_be_too_long(shard, fit) for shard in first_shards)

    def __call__(self, shards: Shards, new: list[Shard]) -> None:
        source = shards.source
        for shard in new:
            if self._fit.overlong == "split" and overlong_of(self._spec, [shard]) != "split":
                raise DataError(
                    f"Source {source.name!r} was plain text so far, which `overlong: auto` splits. But {shard.path} "
                    "has masks or media, and a source with those is truncated. Move that shard to a source of its own, "
                    "or write `overlong: split` and resume."
                )
            if shard.summary.paired and not self._has_pairs:
                raise DataError(
                    f"Source {source.name!r} had no preference pairs so far, but {shard.path} has. Start again, now "
                    "that the index shows them, or move that shard to a source of its own."
                )
        _check_documents(self._spec, source, new, self._fit.overlong)
        if not self._has_reported_overlong:
            _report_overlong(source, new, self._fit, is_whole_source=False)
            self._has_reported_overlong = any(may_be_too_long(shard, self._fit) for shard in new)


def _check_documents(spec: PlanSpec, source: Source, shards: Sequence[Shard], overlong: str) -> None:
    """Raises if the recipe would cut or rearrange documents that must stay as they are."""
    cutting_key = "packing: concat" if spec.packing == "concat" else f"overlong: {overlong}"
    # A causal model's `overlong: split` cuts between media, and never within one.
    cuts_anywhere = spec.packing == "concat" or overlong == "crop" or (overlong == "split" and spec.objective == "mlm")
    if cuts_anywhere and any(shard.summary.media for shard in shards):
        raise RecipeError(
            f"Source {source.name!r} has media, whose placeholders `{cutting_key}` would cut. Use `overlong: auto` and "
            "`packing: best_fit`."
        )
    for shard in shards:
        if source.fim and not shard.summary.all_trained:
            raise RecipeError(
                f"Source {source.name!r} has `fim`, which is for plain text, but {shard.path} has chats, masks or "
                "media. Remove `fim`."
            )
        if source.reverse_complement and (shard.summary.media or not _is_running_text(shard)):
            raise RecipeError(
                f"Source {source.name!r} has `reverse_complement`, which is for plain sequences, but {shard.path} has "
                "chats, masks or media. Remove the key."
            )
    if not any(shard.summary.paired for shard in shards):
        return

    has_pairs = f"Source {source.name!r} has preference pairs"
    if spec.packing == "concat" or overlong in ("split", "crop"):
        raise RecipeError(
            f"{has_pairs}, which `{cutting_key}` would part. Use `overlong: auto` and `packing: best_fit`."
        )
    if spec.max_documents == 1:
        raise RecipeError(f"{has_pairs}, whose two documents share a row. Use `max_documents: 2` or more.")
    if spec.layout != "thd":
        raise RecipeError(
            f"{has_pairs}, which share a row. Under `layout: {spec.layout}` the rejected answer would attend to the "
            "chosen one. Use `layout: thd`; with `packing: none` a row is one pair."
        )


def _report_slow_transform(source: Source, shards: Sequence[Shard], seq_length: int) -> None:
    longest = max((shard.summary.longest for shard in shards), default=0)
    if longest > SLOW_TRANSFORM_ROWS * seq_length and process.rank() == 0:
        log.warning(
            "Source %r: `transform` gets a whole document for each row that has a part of it, and one has %d tokens. "
            "If that is slow, give the source a `chunk_length`.",
            source.name,
            longest,
        )


def _report_overlong(source: Source, shards: Sequence[Shard], fit: Fit, is_whole_source: bool) -> None:
    """Warns of what is lost because it is longer than a row."""
    affected = [shard for shard in shards if may_be_too_long(shard, fit)]
    if not affected or fit.overlong == "crop" or process.rank() != 0:
        return
    if fit.overlong == "split":
        _report_overlong_media(source, affected, fit.seq_length)
        return

    fate = "dropped" if fit.overlong == "drop" else "truncated"
    records = sum(shard.summary.records for shard in affected)
    if not is_whole_source or len(affected) > MAX_COUNTED_SHARDS or records > MAX_COUNTED_RECORDS:
        message = "Source %r: documents longer than `seq_length` (%d) are %s. `mmdata info` counts them."
        log.warning(message, source.name, fit.seq_length, fate)
        return

    overlong = 0
    emptied = 0
    for shard in affected:
        arrays = shard.arrays()
        is_overlong = too_long(shard, arrays, fit)
        overlong += int(is_overlong.sum())
        kept = kept_lengths(shard, arrays, fit) if fit.overlong == "truncate" else None
        if kept is not None:
            emptied += int((kept[is_overlong] == 0).sum())
    if any(shard.summary.paired for shard in affected):
        fate += " (the two of a pair must fit in a row together)"
    if emptied:
        fate += f"; {emptied} of them are dropped, having no token left to train on"
    if overlong:
        message = "Source %r: %d documents are longer than `seq_length` (%d), and are %s."
        log.warning(message, source.name, overlong, fit.seq_length, fate)


def _report_overlong_media(source: Source, shards: Sequence[Shard], seq_length: int) -> None:
    """Warns of media that no row can hold, which is all that splitting loses."""
    with_media = [shard for shard in shards if shard.summary.media]
    overlong = 0
    for shard in with_media[:MAX_COUNTED_SHARDS]:
        lengths = np.diff(media_spans(shard.arrays()))
        overlong += int((lengths > seq_length).sum())
    if overlong:
        message = "Source %r: at least %d of its media take more tokens than `seq_length` (%d), and are left out."
        log.warning(message, source.name, overlong, seq_length)
