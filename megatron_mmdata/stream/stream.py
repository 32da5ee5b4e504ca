"""The training stream as a function: row g of a recipe's split."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

import torch

from ..batch.batch import Batch, Namer
from ..batch.builder import Builder
from ..errors import DataError, RecipeError, check_count, shown
from ..index.catalog import Catalog
from ..plan.balance import Balancer, BalanceSpec
from ..plan.blend import Schedule, StatedShares, stated_by_row
from ..plan.plan import Plan, SourceProgress
from ..plan.position import Position, units_in_use
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology
from ..runtime import process, timeouts
from ..storage import hub_data
from .changes import Change
from .delimiters import check_stored_delimiters
from .digests import file_digests
from .exclude_checks import check_exclusions
from .exclude_lists import exclude_lists
from .exclusions import Exclusions
from .files import report_absent
from .fingerprint import Describer, Fingerprint, in_current_form
from .held_out import note_held_out, note_training
from .reader import Reader
from .resume import (
    Origin,
    Resume,
    changes_in_outline,
    changes_in_rows,
    check_stage_documents,
    check_stage_outline,
    origin_of,
    usable_position,
)
from .sources import open_sources
from .splits import report_splits
from .start import index_for_start
from .subsets import open_subsets

log = logging.getLogger("megatron_mmdata")

INDEXING = ("ahead", "on_demand", "all")

Watcher = Callable[[Fingerprint], None]


class Stream:
    """A Stream gives row g as `stream[g]`, a Batch of one row. That depends on nothing but the recipe, the data and g.

    The stream is endless. With `once` it has every document once, whatever the weights, and has a length.
    `align` is the run's, for a recipe that says `auto`. `source` names a source or a group, and gives its held-out rows
    alone. Any thread may read a Stream, and it can be pickled.

    Opening it indexes the first block of each source. `indexing` says when the others are indexed: `ahead` of the rows
    that are read, in the background; `on_demand`, when a row needs them; or `all` at once.

    A Loader and the provider pass `resume`, to go on with a saved run.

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
        resume: Resume | None = None,
    ) -> None:
        _check_arguments(recipe, split, align, indexing)
        self.split = split
        self.once = once
        self.source = source
        self._indexing = indexing
        self._resume = resume
        self._watchers: list[Watcher] = []
        self.changes: list[Change] = []
        """What has changed in the rows that a resumed run has consumed, if `resume` allows that."""
        is_for_training = split == "train" and not once
        with hub_data.pinned(resume.fingerprint.get("commits", {}) if resume else {}):
            self._open(origin_of(recipe, resume, goes_on=is_for_training), align)
        if is_for_training:
            note_training(recipe, resume.fingerprint["defaults"] if resume else None)
        elif split != "train":
            note_held_out(self, recipe, self.recipe.split.settled_by)
        if any(shards.missing or shards.is_remote for shards in self.shards.values()):
            timeouts.expect_waits()

    def _open(self, origin: Origin, align: int | None) -> None:
        """Lists the files, indexes what the first row needs and plans it, and compares each result with the origin."""
        self.recipe = recipe = origin.recipe
        self.align = Topology().settle_align(recipe, align)
        self.catalog = Catalog(recipe.index_spec())
        self.tokenizer = self.catalog.tokenizer
        self.modalities = self.catalog.modalities
        lists = exclude_lists(recipe, self.split)
        self._sources = open_sources(recipe, self.split, self.catalog, self.once, self.source, lists, origin.pasts)
        self.shards = self._sources.shards
        self.exclusions = Exclusions(lists, self.shards)
        self._describer = self._make_describer(origin)

        resume = self._resume
        position = None
        if origin.earlier:
            check_stage_outline(origin.earlier, self._describer.outline())
        if resume:
            self.changes = changes_in_outline(resume.fingerprint, resume.consumed, self._describer)
            resume.refuse(self.changes)
            position = None if self._has_moved() else usable_position(resume.fingerprint, resume.consumed)

        self._index_and_check(position)
        if origin.earlier:
            check_stage_documents(origin.earlier, self._describer.digests)
        self.plan = self._make_plan(position)
        if resume and not self._has_moved():
            self.changes += self._changes_in_rows(resume.fingerprint, resume.consumed)
            resume.refuse(self.changes)
            if position and self._has_moved():  # it is that of other rows
                self.plan = self._make_plan(None)

        is_training = self.split == "train"
        if is_training:
            self._check_exclusions()
        self.reader = Reader(self.catalog, self.shards, self.plan, self.exclusions, recipe, is_training=is_training)
        self._builder = self.builder(Topology())

    def _has_moved(self) -> bool:
        return any(change.moves_documents for change in self.changes)

    def _make_describer(self, origin: Origin) -> Describer:
        recipe = self.recipe
        spec = recipe.plan_spec(self.split, self.align, self.once)
        saved = self._resume.fingerprint if self._resume else None
        gone = {}
        for subset in self._sources.gone:
            if saved and subset.source in saved["sources"]:
                gone[subset.source] = saved["sources"][subset.source]
                subset.recall(saved.get("retired", {}).get(subset.source, {}))
        paths = [path for source in recipe.sources for path in source.path]
        paths += [path for phase in recipe.phases for _, added in phase.add for path in added]
        return Describer(
            recipe=recipe,
            spec=spec,
            once=self.once,
            catalog=self.catalog,
            digests={name: file_digests(spec, self.catalog, shards) for name, shards in self.shards.items()},
            blends=self._sources.blends,
            lists=self.exclusions.lists,
            after=origin.after,
            commits=hub_data.commits_of(paths) or (saved.get("commits", {}) if saved else {}),
            gone=gone,
        )

    @property
    def _shares(self) -> StatedShares | None:
        return None if self.once else stated_by_row(self._sources.blends)

    def _index_and_check(self, position: Position | None) -> None:
        """Indexes what the first row needs, raises if that cannot be used, and warns of what may surprise the user."""
        after = self._describer.after
        in_use = units_in_use(after["position"]) if after else {}
        in_use.update(units_in_use(position) if position else {})
        index_for_start(
            self._describer.spec,
            self.shards,
            self._shares,
            in_use,
            is_resumed=bool(position and position["row"]),
            indexing=self._indexing,
        )
        for shards in self.shards.values():
            self.catalog.check(shards, self.split)
            if self.split == "train" and process.rank() == 0:
                report_splits(self.recipe.split, self.catalog, shards, bool(self.exclusions))
        check_stored_delimiters(self.catalog, self.shards)

    def _make_plan(self, position: Position | None) -> Plan:
        spec = self._describer.spec
        after = self._describer.after
        indexes_ahead = _is_first_reader if self._indexing == "ahead" else _never
        subsets = open_subsets(
            spec, self.catalog, self.shards, self._shares, indexes_ahead, position, after["position"] if after else None
        )
        subsets += self._sources.gone
        subsets.sort(key=lambda subset: subset.source)  # so that the sources' order in the recipe does not matter
        schedule = None
        if not self.once:
            schedule = Schedule(self._sources.blends, spec.seq_lengths, spec.weights_in == "tokens", spec.bucket_run)
        plan = Plan(subsets, schedule, self.recipe.bucket_run)
        if position:
            plan.resume(position)
        elif not self._sources.gone:
            plan.retired(1)  # a blend by size counts the rows of whole epochs now, and not at the first batch
        return plan

    def _check_exclusions(self) -> None:
        accepted = set(self._sources.left_out)
        if self._resume and self._resume.consumed:
            saved = self._resume.fingerprint
            accepted.update(saved["exclude"])
            if any(stored["file"] is None for stored in saved.get("exclude_lists", ())):  # too many names to store
                accepted.update(self._sources.absent)
        else:
            accepted.update(self._sources.absent)
            report_absent(self._sources.absent)
        check_exclusions(self.exclusions, self.recipe, accepted)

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
        resume = self._resume
        if resume is None and self._describer.after:  # the earlier stage's folder may have moved on by now
            resume = Resume(self.fingerprint_at(0), 0)
        return functools.partial(self._opener(), resume=resume), (), self._watchers

    def __setstate__(self, watchers: list[Watcher]) -> None:
        for watcher in watchers:
            self.watch(watcher)

    def resumed(self, resume: Resume) -> "Stream":
        """Opens this stream again, as that of a saved run."""
        return self._opener()(resume=resume)

    def _opener(self) -> Callable[..., "Stream"]:
        return functools.partial(
            Stream,
            self.recipe,
            self.split,
            align=self.align,
            once=self.once,
            indexing=self._indexing,
            source=self.source,
        )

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
        return self._describer.as_far_as_known(self.plan)

    def fingerprint_at(self, consumed: int) -> Fingerprint:
        """Returns the description after so many rows, which is the same however far this rank has indexed."""
        return self._describer.after_rows(self.plan, consumed)

    def reach(self, rows: int) -> None:
        """Indexes and plans all that `fingerprint_at` needs for so many rows, so that it will not have to wait."""
        if not self.once:
            self._describer.reached(self.plan, rows)

    def watch(self, watcher: Watcher) -> None:
        """Has `watcher` called with the fingerprint whenever that grows, in whichever process reads the rows.

        The watcher is pickled with the stream.
        """
        # The reader must not refer back to the stream, or its files would stay open.
        describer, plan = self._describer, self.plan
        self._watchers.append(watcher)
        self.reader.on_growth.append(lambda: watcher(describer.as_far_as_known(plan)))

    def changes_since(self, saved: Mapping[str, object], consumed: int) -> list[Change]:
        """Returns why the first `consumed` rows are not those of the stream whose fingerprint is `saved`."""
        before = in_current_form(saved)
        changes = changes_in_outline(before, consumed, self._describer)
        return changes or self._changes_in_rows(before, consumed)

    def _changes_in_rows(self, saved: Fingerprint, consumed: int) -> list[Change]:
        return changes_in_rows(saved, consumed, self._describer, self.plan, self.exclusions)

    def check_start(self, consumed: int) -> None:
        """Raises if the rows from `consumed` on depend on files that are gone."""
        for name, row in self._sources.absent.items():
            if row and consumed and not self._resume:
                raise DataError(
                    f"{name} is gone, and a phase excludes it only from row {row:,}. The later rows depend on where it "
                    "lay in the shuffle, which only a saved state tells. Resume from one, or restore the file."
                )
        retired = self.plan.retired(consumed) if self._sources.gone else {}
        for subset in self._sources.gone:
            if subset.source not in retired:
                raise DataError(f"{subset.cause} It still has rows to give after row {consumed:,}.")
            if retired[subset.source] is None and process.rank() == 0:
                log.warning("The statistics lack the tokens of source %r, as no state has counted them.", subset.source)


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
        shards = stream.shards.get(name)  # a retired source may be gone
        sources[name] = SourceStats(**progress, bad=found_bad.get(name, 0))
        if shards is not None:
            sources[name]["bad"] += shards.total.bad
            if shards.source.where:
                sources[name]["filtered"] = shards.total.filtered
    return {
        "consumed": consumed,
        "tokens": sum(source["tokens"] for source in sources.values()),
        "bad": sum(source["bad"] for source in sources.values()),
        "sources": sources,
    }
