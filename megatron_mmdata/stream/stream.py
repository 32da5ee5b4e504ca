"""The training stream as a function: row g of a recipe's split."""

import functools
import itertools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypedDict

import torch

from ..batch.batch import Batch, Namer
from ..batch.builder import Builder
from ..errors import DataError, RecipeError, check_count, shown
from ..index.catalog import Catalog
from ..index.lookup import find_documents
from ..plan.balance import Balancer, BalanceSpec
from ..plan.blend import Blends, Schedule, StatedShares, stated_by_row
from ..plan.plan import Plan, SourceProgress
from ..plan.source import document_number
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..recipe.specs import PlanSpec
from ..recipe.topology import Topology
from ..runtime import process, timeouts
from .defaults import Defaults, as_resumed, defaults_of
from .fim import fim_rule
from .fingerprint import Change, Describer, Fingerprint, Recalled, changes_between, in_current_form, list_changes
from .reader import Reader
from .sources import excluded_names, find_exclusions, open_sources
from .splits import report_splits
from .start import index_for_resume, index_for_start
from .subsets import open_subsets

log = logging.getLogger("megatron_mmdata")

INDEXING = ("ahead", "on_demand", "all")

Watcher = Callable[[Fingerprint], None]


class _Pickled(NamedTuple):
    """A _Pickled is what a copy of a Stream needs besides the arguments that open it."""

    watchers: list[Watcher]
    recalled: Recalled


class Stream:
    """A Stream gives row g as `stream[g]`, a Batch of one row. That depends on nothing but the recipe, the data and g.

    The stream is endless. With `once` it has every document once, whatever the weights, and has a length.
    `align` is the run's, for a recipe that says `auto`. `source` names a source or a group, and gives its held-out rows
    alone. Any thread may read a Stream, and it can be pickled.

    Opening it indexes the first block of each source. `indexing` says when the others are indexed: `ahead` of the rows
    that are read, in the background; `on_demand`, when a row needs them; or `all` at once.

    The `catalog` gives the shards, the `plan` says which documents a row holds, and the `reader` reads them.
    """

    @timeouts.opening_stream()
    def __init__(
        self,
        recipe: Recipe,
        split: str = "train",
        *,
        align: int | None = None,
        once: bool = False,
        indexing: str = "ahead",
        source: str | None = None,
    ) -> None:
        _check_arguments(recipe, split, align, indexing)
        self.recipe = recipe
        self.split = split
        self.once = once
        self.source = source
        self._indexing = indexing
        self.align = Topology().settle_align(recipe, align)
        self.catalog = Catalog(recipe.index_spec())
        self.tokenizer = self.catalog.tokenizer
        self.modalities = self.catalog.modalities

        sources = open_sources(recipe, split, self.catalog, once, source)
        self.shards = sources.shards
        self._gone = sources.gone
        spec = recipe.plan_spec(split, self.align, once)
        shares = None if once else stated_by_row(sources.blends)
        self._index_and_check(spec, shares)
        self._partly_indexed = [name for name, shards in self.shards.items() if shards.missing]
        self.plan = self._make_plan(spec, sources.blends, shares)

        excluded = find_exclusions(recipe, split, self.shards)
        exclusions = excluded.exclusions if excluded.starts else None
        self.reader = Reader(self.catalog, self.shards, self.plan, exclusions, recipe, is_training=split == "train")
        self._builder = self.builder(Topology())
        self._describer = Describer(
            recipe=recipe,
            spec=spec,
            once=once,
            catalog=self.catalog,
            shards=self.shards,
            blends=sources.blends,
            excluded=excluded.starts,
            plan=self.plan,
            recalled=Recalled(sources={}, retired={}),
        )
        self._watchers: list[Watcher] = []
        if any(shards.missing for shards in self.shards.values()):
            timeouts.expect_waits()

    def _index_and_check(self, spec: PlanSpec, shares: StatedShares | None) -> None:
        """Indexes what the first row needs, raises if that cannot be used, and warns of what may surprise the user."""
        recipe = self.recipe
        for shards in self.shards.values():
            fim_rule(shards.source, self.catalog)  # a fault in it is reported before the wait for the index
        excluded = excluded_names(recipe, self.split, self.shards)
        index_for_start(spec, self.shards, shares, excluded, self._indexing == "all")

        should_warn = self.split == "train" and process.rank() == 0
        has_exclusions = bool(recipe.exclude) or any(phase.exclude for phase in recipe.phases)
        for shards in self.shards.values():
            self.catalog.check(shards, self.split)
            if should_warn:
                report_splits(recipe.split, self.catalog, shards, has_exclusions)

    def _make_plan(self, spec: PlanSpec, blends: Blends, shares: StatedShares | None) -> Plan:
        indexes_ahead = _is_first_reader if self._indexing == "ahead" else _never
        subsets = [*open_subsets(spec, self.catalog, self.shards, shares, indexes_ahead), *self._gone]
        subsets.sort(key=lambda subset: subset.source)  # so that the sources' order in the recipe does not matter
        schedule = None
        if not self.once:
            schedule = Schedule(blends, spec.seq_lengths, spec.weights_in == "tokens", spec.bucket_run)
        plan = Plan(subsets, schedule, self.recipe.bucket_run)
        # A blend by size counts the rows of whole epochs. That should happen now and not at the first batch, unless it
        # has to wait for what a saved state says of a source that is gone.
        if not self._gone:
            plan.retired(1)
        return plan

    def __getitem__(self, row: int) -> Batch:
        row = operator.index(row)
        if row < 0 or (self.once and row >= len(self)):
            raise IndexError(f"the stream has no row {row}")
        return self._builder.expand(self.reader.read(self._builder, range(row, row + 1)))

    def __iter__(self) -> Iterator[Batch]:
        rows = range(len(self)) if self.once else itertools.count()
        return map(self.__getitem__, rows)

    def __len__(self) -> int:
        if self.plan.length is None:
            raise TypeError("an endless stream has no length; one made with once=True has")
        return self.plan.length

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length

    def __reduce__(self) -> tuple[object, ...]:
        reopen = functools.partial(
            Stream, align=self.align, once=self.once, indexing=self._indexing, source=self.source
        )
        return reopen, (self.recipe, self.split), _Pickled(self._watchers, self._describer.recalled)

    def __setstate__(self, state: _Pickled) -> None:
        self._recall(state.recalled)
        for watcher in state.watchers:
            self.watch(watcher)

    def with_defaults(self, defaults: Defaults) -> "Stream":
        """Returns this stream or, if a saved run has had other values for its unset keys, the stream with those."""
        recipe = as_resumed(self.recipe, defaults)
        if recipe == as_resumed(self.recipe, defaults_of(self.recipe, self.catalog, self.shards)):
            return self
        return Stream(recipe, self.split, align=self.align, once=self.once, indexing=self._indexing, source=self.source)

    def builder(self, topology: Topology, *, whole_rows: bool = False) -> Builder:
        """Returns a Builder that turns this stream's rows into the batches of one rank."""
        return Builder(
            self.recipe.batch_spec(self.align),
            self.tokenizer.vocabulary,
            topology,
            self.modalities,
            whole_rows=whole_rows,
            names=Namer(self.reader.names),
        )

    def balancer(self, spec: BalanceSpec) -> Balancer:
        """Returns a Balancer that assigns the rows of this stream's steps to the ranks."""
        return Balancer(self.plan, self.recipe.batch_spec(self.align), spec)

    @property
    def fingerprint(self) -> Fingerprint:
        """Returns the stream's description. It grows as shards are indexed."""
        return self._describer.as_far_as_known()

    def fingerprint_at(self, consumed: int, sources: Collection[str] | None = None) -> Fingerprint:
        """Returns the description after so many rows, which is the same however far this rank has indexed.

        The `sources` have digests only for the shards that those rows have reached. By default they are the sources
        that were not wholly indexed at the start.
        """
        if sources is None:
            sources = self._partly_indexed
        min_rows_each = 1 if self.split == "train" else 0  # every start indexes the first blocks of this split
        reached = self.plan.shards_in(consumed, sources, min_rows_each) if sources else {}
        return self._describer.after(consumed, reached)

    def watch(self, watcher: Watcher) -> None:
        """Has `watcher` called with the fingerprint whenever that grows, in whichever process reads the rows.

        The watcher is pickled with the stream.
        """
        describer = self._describer  # the reader must not refer back to the stream, or its files would stay open
        self._watchers.append(watcher)
        self.reader.on_growth.append(lambda: watcher(describer.as_far_as_known()))

    def changes_since(self, saved: Mapping[str, object], consumed: int) -> list[Change]:
        """Returns why the first `consumed` rows are not those of the stream whose fingerprint is `saved`.

        What needs no more of the index is compared first, so that a plain mistake is reported without a wait.
        """
        before = in_current_form(saved)
        self._recall(Recalled(before["sources"], before.get("retired", {})))
        for _ in index_for_resume(before, self.shards, functools.partial(self.fingerprint_at, consumed)):
            changes = changes_between(before, self.fingerprint, consumed, self.plan, self._find_in_rows)
            if changes:
                return changes
        return []

    def check_resume(self, saved: Mapping[str, object], consumed: int, remedy: str) -> None:
        """Raises, with the caller's `remedy`, if the first `consumed` rows have changed since `saved` was made."""
        changes = self.changes_since(saved, consumed)
        if changes:
            raise RecipeError(
                f"The stream has changed since it was saved, so data would repeat or be lost:{list_changes(changes)}\n"
                f"{remedy} Weights, sources, `seq_length` and `exclude` may change under `phases`, "
                f"from row {max(1, consumed)} on."
            )

    def check_start(self, consumed: int) -> None:
        """Raises if any row from `consumed` on would come from a source whose files are gone."""
        if not self._gone:
            return
        retired = self.plan.retired(consumed)
        for subset in self._gone:
            if subset.source not in retired:
                raise DataError(f"{subset.cause} It still has rows to give after row {consumed:,}.")
            if retired[subset.source] is None and process.rank() == 0:
                log.warning("The statistics lack the tokens of source %r, as no state has counted them.", subset.source)

    def _recall(self, saved: Recalled) -> None:
        """Keeps what a saved state says of the sources that are gone."""
        recalled = self._describer.recalled
        for subset in self._gone:
            name = subset.source
            if name in saved.sources:
                recalled.sources[name] = saved.sources[name]
            if name in saved.retired:
                recalled.retired[name] = saved.retired[name]
                subset.recall(saved.retired[name])

    def _find_in_rows(self, names: list[str], first: int, end: int) -> str | None:
        """Returns the name of one of these documents that is in the rows from `first` to `end`, if any is."""
        gone_prefixes = tuple(f"{subset.source}/" for subset in self._gone)
        present = [name for name in names if not name.startswith(gone_prefixes)]
        name_of: dict[str, dict[int, str]] = defaultdict(dict)
        for name, source, shard, document in find_documents(self.shards, present):
            name_of[source][document_number(shard.number, document)] = name
        found = self.plan.first_among(name_of, first, end)
        if found is None:
            return None
        source, number = found
        return name_of[source][number]


def _check_arguments(recipe: Recipe, split: str, align: int | None, indexing: str) -> None:
    if not isinstance(recipe, Recipe):
        raise RecipeError(f"{shown(recipe)} is not a Recipe. Make one with Recipe.load or Recipe.from_dict.")
    if split not in SPLITS:
        raise RecipeError(f"`split` is {shown(split)}. Use one of: {', '.join(SPLITS)}.")
    if indexing not in INDEXING:
        raise RecipeError(f"`indexing` is {shown(indexing)}. Use one of: {', '.join(INDEXING)}.")
    if align is not None and recipe.align not in ("auto", check_count("align", align, 1)):
        raise RecipeError(f"`align` is {align} here, but {recipe.align} in the recipe. Give it in one place.")


def _is_first_reader() -> bool:
    """Returns whether this process indexes ahead. The first of a DataLoader's workers does so for all of them."""
    worker = torch.utils.data.get_worker_info()
    return worker is None or worker.id == 0


def _never() -> bool:
    return False


class _OptionalStats(TypedDict, total=False):
    filtered: int
    """The records that `where` leaves out, if the source has that key."""


class SourceStats(SourceProgress, _OptionalStats):
    """SourceStats say what a run has taken from one source, and how many of its samples are known to be bad."""

    bad: int


class Stats(TypedDict):
    """Stats say what all ranks together have trained on."""

    consumed: int
    tokens: int
    bad: int
    sources: dict[str, SourceStats]


def progress_of(stream: Stream, rows: int) -> dict[str, SourceProgress]:
    """Returns what each source gives to a stream's first rows."""
    # A small source may have nothing in a held-out split, and is then not in the plan.
    progress = {name: SourceProgress(rows=0, tokens=0, epochs=0.0) for name in stream.shards}
    progress.update(stream.plan.progress(rows))
    return progress


def stats_of(stream: Stream, consumed: int, found_bad: Mapping[str, int]) -> Stats:
    """Returns the statistics of a stream's first rows. `found_bad` adds to the bad samples that the index knows.

    They follow from the plan, so they need no communication and go on after a resume.
    """
    sources = {}
    for name, progress in progress_of(stream, consumed).items():
        known = stream.shards[name].known() if name in stream.shards else []  # a retired source may be gone
        bad = sum(shard.summary.bad for shard in known) + found_bad.get(name, 0)
        sources[name] = SourceStats(**progress, bad=bad)
        if any(shard.filter for shard in known):
            sources[name]["filtered"] = sum(shard.summary.filtered for shard in known)
    return {
        "consumed": consumed,
        "tokens": sum(source["tokens"] for source in sources.values()),
        "bad": sum(source["bad"] for source in sources.values()),
        "sources": sources,
    }
