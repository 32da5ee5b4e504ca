"""Settles what becomes of a source's over-long documents, and stops a run that would lose too many of them."""

import logging
import threading
from typing import NamedTuple

import numpy as np

from ..errors import DataError, RecipeError
from ..index.checks import too_many_bad
from ..index.overlong import (
    Fit,
    depends_on_tokens,
    kept_lengths,
    may_be_too_long,
    media_spans,
    needed_lengths,
)
from ..index.shard import Shard
from ..index.shards import Shards
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from ..tokenize.base import Tokenizer
from .fim import check_room

log = logging.getLogger("megatron_mmdata")

SAMPLE_SHARDS = 32
"""A start counts the over-long documents of so many shards. Those of the others are counted when they are read."""
MAX_SHARE_CUT_SHORT = 0.2
"""Under `auto`, a start stops if more of a source's samples than this lose their ends, unless `max_bad` is larger."""


def fit_of(spec: PlanSpec, source: Source, tokenizer: Tokenizer, seq_length: int) -> Fit:
    """Returns how a source's documents are made to fit rows of this length."""
    check_room(source, tokenizer, seq_length)
    overlong = source.overlong or spec.overlong
    is_causal = spec.objective == "causal"
    if overlong == "auto" and tokenizer.reads_proteins and not is_causal:
        overlong = "crop"  # A protein folds as a whole, so ESM-2 shows a new part of it in each epoch.
    return Fit(seq_length, spec.align, overlong, is_causal)


def check_cuts(spec: PlanSpec, source: Source, shard: Shard, fit: Fit) -> None:
    """Raises if the recipe would cut or rearrange documents of this shard that must stay as they are."""
    summary = shard.summary
    cutting_key = "packing: concat" if spec.packing == "concat" else f"overlong: {fit.overlong}"
    remedy = "Use `overlong: auto` and `packing: best_fit`."
    # A causal model's `overlong: split` cuts between media, and never within one.
    cuts_anywhere = (
        spec.packing == "concat" or fit.overlong == "crop" or (fit.overlong == "split" and not fit.is_causal)
    )
    if cuts_anywhere and summary.media:
        raise RecipeError(f"Source {source.name!r} has media, whose placeholders `{cutting_key}` would cut. {remedy}")
    has_prompts = fit.is_causal and not (summary.all_trained or summary.is_splittable or summary.paired)
    if spec.packing == "concat" and fit.overlong == "auto" and has_prompts:
        raise RecipeError(
            f"Source {source.name!r} has chats or prompts, which `packing: concat` would part from their answers where "
            "a row ends. Use `packing: best_fit` or `none`, or allow that with `overlong: split`."
        )
    if source.fim and not summary.all_trained:
        raise RecipeError(
            f"Source {source.name!r} has `fim`, which is for plain text, but {shard.path} has chats, masks or "
            "media. Remove `fim`."
        )
    if source.reverse_complement and (summary.media or not (summary.all_trained or summary.is_splittable)):
        raise RecipeError(
            f"Source {source.name!r} has `reverse_complement`, which is for plain sequences, but {shard.path} has "
            "chats, masks or media. Remove the key."
        )
    if not summary.paired:
        return

    has_pairs = f"Source {source.name!r} has preference pairs"
    if spec.packing == "concat" or fit.overlong in ("split", "crop"):
        raise RecipeError(f"{has_pairs}, which `{cutting_key}` would part. {remedy}")
    if spec.max_documents == 1:
        raise RecipeError(f"{has_pairs}, whose two documents share a row. Use `max_documents: 2` or more.")
    if spec.layout != "thd":
        raise RecipeError(
            f"{has_pairs}, which share a row. Under `layout: {spec.layout}` the rejected answer would attend to the "
            "chosen one. Use `layout: thd`; with `packing: none` a row is one pair."
        )


class Losses(NamedTuple):
    """Losses count what some shards lose because it is longer than a row."""

    samples: int = 0
    """This counts all the records that meet the source's `where`."""
    cut_short: int = 0
    left_out: int = 0
    media_left_out: int = 0
    longest: int = 0
    """This is the length of the row that would hold any of the documents that are cut short or left out."""

    def plus(self, other: "Losses") -> "Losses":
        return Losses(
            samples=self.samples + other.samples,
            cut_short=self.cut_short + other.cut_short,
            left_out=self.left_out + other.left_out,
            media_left_out=self.media_left_out + other.media_left_out,
            longest=max(self.longest, other.longest),
        )


def losses_of(shard: Shard, fit: Fit) -> Losses:
    """Returns what one shard loses. It reads the shard's index only if there may be anything."""
    summary = shard.summary
    samples = summary.records - summary.filtered
    if fit.overlong == "auto":
        may_lose = depends_on_tokens(summary, fit)
    else:
        may_lose = may_be_too_long(summary, fit) and (fit.overlong in ("truncate", "drop") or summary.media > 0)
    if not may_lose:
        return Losses(samples)

    sections = shard.arrays()
    if fit.overlong == "split":
        return Losses(samples, media_left_out=int((np.diff(media_spans(sections)) > fit.seq_length).sum()))
    lengths = np.diff(sections["offsets"])
    kept = kept_lengths(summary, sections, fit)
    if kept is None:
        kept = np.where(lengths <= fit.seq_length, lengths, fit.seq_length if fit.overlong == "truncate" else 0)
    is_wanted = shard.matching(sections)
    loses = kept < lengths if is_wanted is None else (kept < lengths) & is_wanted
    records = sections.get("records", np.arange(len(lengths)))
    return Losses(
        samples=samples,
        cut_short=len(np.unique(records[loses & (kept > 0)])),
        left_out=len(np.unique(records[loses & (kept == 0)])),
        longest=int(needed_lengths(summary, sections, fit.align)[loses].max(initial=0)),
    )


class OverlongCheck:
    """An OverlongCheck counts the losses of one source, and reports them once. Any thread may use it.

    Under `overlong: auto`, a document that is left out is a bad sample. The other values ask for their losses.
    """

    def __init__(self, shards: Shards, fit: Fit, max_bad: float) -> None:
        """Counts an even sample of the shards that have been indexed. `fit` has the shortest `seq_length`."""
        self._shards = shards
        self._fit = fit
        self._max_bad = max_bad
        self._lock = threading.Lock()
        self._counted: set[int] = set()
        self._losses = Losses()
        self._other_bad = 0
        self._has_reported = process.rank() != 0
        known = [number for number, documents in enumerate(shards.documents) if documents is not None]
        for number in known[:: max(1, -(-len(known) // SAMPLE_SHARDS))]:
            self._count(shards[number])
        self._judge()

    def add(self, shard: Shard, seq_length: int) -> None:
        """Counts a shard that is about to be read at this length, and raises if the source has too many bad samples."""
        with self._lock:
            if seq_length == self._fit.seq_length and shard.number not in self._counted:
                self._count(shard)
                self._judge()

    def _count(self, shard: Shard) -> None:
        self._counted.add(shard.number)
        if self._fit.overlong == "auto" or not self._has_reported:
            self._losses = self._losses.plus(losses_of(shard, self._fit))
            self._other_bad += shard.summary.bad

    def _judge(self) -> None:
        losses = self._losses
        if self._fit.overlong == "auto":
            if losses.left_out and self._is_too_many(losses.left_out + self._other_bad, self._max_bad):
                others = f", beside {self._other_bad} that are bad for other causes" if self._other_bad else ""
                excess = f"That is more than `max_bad` ({self._max_bad:g}) allows{others}."
                raise self._refusal(losses.left_out, f"would lose their meaning if they were cut. {excess}")
            if self._is_too_many(losses.cut_short, max(MAX_SHARE_CUT_SHORT, self._max_bad)):
                raise self._refusal(losses.cut_short, "would lose their ends.")
        if not self._has_reported and (losses.cut_short or losses.left_out or losses.media_left_out):
            self._has_reported = True
            counts = {
                "cut short": losses.cut_short,
                "left out": losses.left_out,
                "pictures, videos or sounds left out": losses.media_left_out,
            }
            log.warning(
                "Source %r: some of %s are longer than `seq_length` (%d): %s.",
                self._shards.source.name,
                self._name_samples(),
                self._fit.seq_length,
                ", ".join(f"{count} {fate}" for fate, count in counts.items() if count),
            )

    def _is_too_many(self, count: int, max_share: float) -> bool:
        """Returns whether so many of the samples that have been counted show that the source exceeds a share."""
        samples = self._losses.samples
        if len(self._counted) == len(self._shards):
            return too_many_bad(count, samples, max_share)
        # A few shards may hold all that is too long, so a sample must be well over the limit to condemn the rest.
        if 2 * len(self._counted) >= SAMPLE_SHARDS and too_many_bad(count, samples, 2 * max_share):
            return True
        return too_many_bad(count, max(samples, self._shards.expected_records()), max_share)

    def _refusal(self, count: int, consequence: str) -> DataError:
        return DataError(
            f"Source {self._shards.source.name!r}: {count} of {self._name_samples()} do not fit `seq_length` "
            f"({self._fit.seq_length}), and {consequence} Raise `seq_length` ({self._losses.longest} holds them), or "
            "give the source `overlong: drop` to leave them out or `overlong: truncate` to cut them."
        )

    def _name_samples(self) -> str:
        if len(self._counted) == len(self._shards):
            return f"its {self._losses.samples} samples"
        return f"{self._losses.samples} samples that have been counted"
