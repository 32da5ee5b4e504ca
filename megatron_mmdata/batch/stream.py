"""The training stream as a function: row g of a recipe's split."""

import itertools
import logging
import operator
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from .. import launch
from ..encode.table import load_tokenizer
from ..errors import DataError, RecipeError, check_count, shown
from ..index.shard import Shard
from ..index.sources import open_sources
from ..keys import key_of
from ..plan.mixture import Chain, Mixture, blend
from ..plan.source import Run, SourcePlan
from ..plan.windows import Rules, Windows
from ..recipe import SPLITS, Recipe, Source
from ..topology import Topology
from .batch import Batch
from .builder import Builder, Compact
from .fingerprint import fingerprint_of

log = logging.getLogger("megatron_mmdata")


class Stream:
    """`stream[g]` is row g, as a Batch of one row. It depends on nothing but the recipe, the data and g.

    The stream is endless. With `once` it is every document once, whatever the weights, and has a length.
    `align` is the run's, for a recipe that says `auto`. Any thread may read a Stream, and it can be pickled.
    """

    def __init__(self, recipe: Recipe, split: str = "train", *, align: int | None = None, once: bool = False) -> None:
        if not isinstance(recipe, Recipe):
            raise RecipeError(f"{shown(recipe)} is not a Recipe. Make one with Recipe.load or Recipe.from_dict.")
        if split not in SPLITS:
            raise RecipeError(f"`split` is {shown(split)}. Use one of: {', '.join(SPLITS)}.")
        if align is not None and recipe.align not in ("auto", check_count("align", align, 1)):
            raise RecipeError(f"`align` is {align} here, but {recipe.align} in the recipe. Give it in one place.")
        self.recipe, self.split, self.once = recipe, split, once
        self.align = Topology().settle_align(recipe, align)
        self.tokenizer = load_tokenizer(recipe)

        # By name, so that their order in the recipe does not matter.
        sources = sorted((s for s in recipe.sources_of(split) if once or s.weight != 0), key=lambda s: s.name)
        if not sources:
            share = "" if split == "train" else f"set `split: {{{split}: 0.01}}`, or "
            raise RecipeError(
                f"The recipe has no {split} split. To get one, {share}add a source with `split: {split}`."
            )
        self.shards = open_sources(recipe, sources, self.tokenizer)
        planned = [(source, self._plan(source, self.shards[source.name])) for source in sources]
        self._sources, self._plans = zip(*self._without_empty(planned), strict=True)
        self._mixture = self._mix()
        self._builder = Builder(recipe, self.tokenizer.vocabulary, self.align, Topology())
        self._lock = threading.Lock()

    def __getitem__(self, row: int) -> Batch:
        row = operator.index(row)
        if row < 0 or (self.once and row >= len(self)):
            raise IndexError(f"the stream has no row {row}")
        return self._builder.expand(self.gather(self._builder, row, 1))

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)) if self.once else itertools.count())

    def __len__(self) -> int:
        if not self.once:
            raise TypeError("an endless stream has no length; one made with once=True has")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.recipe, self.split, self.align, self.once)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.recipe, self.split, self.once, self.align, self.tokenizer, self.shards)

    def gather(self, builder: Builder, first: int, count: int) -> Compact:
        """Rows past the end are fillers."""
        real = max(0, min(count, self._length - first)) if self.once else count
        runs: list[Run] = []
        with self._lock:
            for source, row, rows in self._mixture.runs(first, real):
                runs += self._plans[source].runs(row, rows)
        return builder.gather(runs, (*range(first, first + real), *[-1] * (count - real)))

    def _plan(self, source: Source, shards: list[Shard]) -> SourcePlan:
        recipe = self.recipe
        rules = Rules(
            seq_length=recipe.seq_length,
            align=self.align,
            packing=recipe.settled_packing,
            overlong=recipe.settled_overlong,
            mlm=recipe.objective == "mlm",
            split=(0, 2**32) if source.split else recipe.split.range_of(self.split),
            key=key_of("source", recipe.seed, source.name, self.split),
            reshuffle=self.split == "train",
        )
        if rules.overlong != "split" and launch.rank() == 0:
            _report_overlong(source, shards, rules)
        documents = [shard.summary.documents for shard in shards]
        return SourcePlan(Windows(documents, lambda number: shards[number].open(), rules))

    def _without_empty(self, planned: list[tuple[Source, SourcePlan]]) -> list[tuple[Source, SourcePlan]]:
        """A small source may have nothing held out. One that has nothing to train on is a mistake."""
        empty = [source.name for source, plan in planned if plan.is_empty()]
        if empty and (self.split == "train" or len(empty) == len(planned)):
            dropped = ", or all are longer than `seq_length` and `overlong` is drop" * (self.recipe.overlong == "drop")
            raise DataError(
                f"Source {empty[0]!r} has no document in the {self.split} split: none falls in that share{dropped}. "
                "Change `split`, or add data."
            )
        return [(source, plan) for source, plan in planned if source.name not in empty]

    def _mix(self) -> Mixture:
        if self.once:
            rows = [plan.epoch_rows() for plan in self._plans]
            self._length = sum(rows)
            return Chain(rows)
        weights = [source.weight for source in self._sources if source.weight is not None]
        if len(weights) < len(self._plans):
            weights = [plan.epoch_rows() for plan in self._plans] if len(self._plans) > 1 else [1]
        return blend(weights)


def _reopen(recipe: Recipe, split: str, align: int, once: bool) -> Stream:
    return Stream(recipe, split, align=align, once=once)


def _report_overlong(source: Source, shards: list[Shard], rules: Rules) -> None:
    long = (shard for shard in shards if shard.summary.longest > rules.seq_length)
    count = sum(int(np.count_nonzero(np.diff(shard.arrays()["offsets"]) > rules.seq_length)) for shard in long)
    if count:
        fate = "dropped" if rules.overlong == "drop" else "truncated"
        message = "Source %r: %d documents are longer than `seq_length` (%d), and are %s. See `overlong`."
        log.warning(message, source.name, count, rules.seq_length, fate)
