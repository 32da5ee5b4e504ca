"""The training stream as a function: row g of a recipe's split."""

import functools
import itertools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ..batch.batch import Batch, Namer
from ..batch.builder import Builder
from ..errors import DataError, RecipeError, check_count, shown
from ..index.catalog import Catalog
from ..index.lookup import find_documents
from ..plan.balance import Balancer, BalanceSpec
from ..plan.blend import Schedule, stated_by_row
from ..plan.plan import Plan
from ..plan.source import document_number
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology
from ..runtime import process
from .changes import changes_between
from .exclusions import excluded_names, find_exclusions
from .fim import fim_rule
from .fingerprint import fingerprint_of, with_retired
from .frames import report_frames
from .migrations import migrate_fingerprint
from .reader import Reader
from .sources import open_sources
from .splits import report_splits
from .start import index_for_resume, index_for_start
from .subsets import open_subsets

log = logging.getLogger("megatron_mmdata")

INDEXING = ("ahead", "on_demand", "all")
Watcher = Callable[[dict[str, Any]], None]


class Stream:
    """`stream[g]` is row g, as a Batch of one row. It depends on nothing but the recipe, the data and g.

    The stream is endless. With `once` it is every document once, whatever the weights, and has a length.
    `align` is the run's, for a recipe that says `auto`. Any thread may read a Stream, and it can be pickled.

    `source` names a source or a group, and gives its held-out rows alone.

    Opening it indexes the first block of each source. `indexing` says when the others are: `ahead` of the rows that
    are read, in the background; `on_demand`, when a row needs them; or `all` at once.

    The `catalog` gives the shards, the `plan` says which documents a row holds, and the `reader` reads them.
    """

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
        if not isinstance(recipe, Recipe):
            raise RecipeError(f"{shown(recipe)} is not a Recipe. Make one with Recipe.load or Recipe.from_dict.")
        if split not in SPLITS:
            raise RecipeError(f"`split` is {shown(split)}. Use one of: {', '.join(SPLITS)}.")
        if indexing not in INDEXING:
            raise RecipeError(f"`indexing` is {shown(indexing)}. Use one of: {', '.join(INDEXING)}.")
        if align is not None and recipe.align not in ("auto", check_count("align", align, 1)):
            raise RecipeError(f"`align` is {align} here, but {recipe.align} in the recipe. Give it in one place.")
        self.recipe, self.split, self.once, self._indexing = recipe, split, once, indexing
        self.align = Topology().settle_align(recipe, align)
        self.catalog = Catalog(recipe.index_spec())
        self.tokenizer, self.modalities = self.catalog.tokenizer, self.catalog.modalities

        self.source = source
        self.shards, blends, self._gone = open_sources(recipe, split, self.catalog, once, source)
        spec, shares = recipe.plan_spec(split, self.align, once), None if once else stated_by_row(blends)
        for shards in self.shards.values():
            fim_rule(shards.source, self.catalog)  # a fault in it is told before the wait for the index
        index_for_start(spec, self.shards, shares, excluded_names(recipe, split, self.shards), indexing == "all")
        self._growing = [name for name, shards in self.shards.items() if shards.missing]
        excludes = bool(recipe.exclude) or any(phase.exclude for phase in recipe.phases)
        for shards in self.shards.values():
            self.catalog.check(shards, split)
            if split == "train" and process.rank() == 0:
                report_splits(recipe.split, self.catalog, shards, excludes)
        if split == "train" and process.rank() == 0:
            report_frames(self.catalog, self.shards)
        works_ahead = _is_first_reader if indexing == "ahead" else lambda: False
        subsets = [*open_subsets(spec, self.catalog, self.shards, shares, works_ahead), *self._gone]
        schedule = None if once else Schedule(blends, spec.seq_lengths, spec.weights_in == "tokens", spec.bucket_run)
        # By their sources' names, so that the order in the recipe does not matter.
        self.plan = Plan(sorted(subsets, key=lambda subset: subset.source), schedule, recipe.bucket_run)
        if not self._gone:
            self.plan.retired(1)  # any counting of epochs comes now
        exclusions, excluded = find_exclusions(recipe, split, self.shards)
        self.reader = Reader(
            self.catalog, self.shards, self.plan, exclusions if excluded else None, recipe, is_training=split == "train"
        )
        self._builder = self.builder(Topology())
        self._recalled: dict[str, Any] = {"sources": {}, "retired": {}}
        """What a saved state says of the sources that are gone."""
        described = functools.partial(fingerprint_of, recipe, spec, once, self.catalog, self.shards, blends, excluded)
        self._fingerprint = functools.partial(with_retired, described, self.plan, self._recalled)
        self._watchers: list[Watcher] = []

    def __getitem__(self, row: int) -> Batch:
        row = operator.index(row)
        if row < 0 or (self.once and row >= len(self)):
            raise IndexError(f"the stream has no row {row}")
        return self._builder.expand(self.reader.read(self._builder, range(row, row + 1)))

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)) if self.once else itertools.count())

    def __len__(self) -> int:
        if self.plan.length is None:
            raise TypeError("an endless stream has no length; one made with once=True has")
        return self.plan.length

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {"align": self.align, "once": self.once, "indexing": self._indexing}
        opened = functools.partial(Stream, source=self.source, **options)
        return opened, (self.recipe, self.split), (self._watchers, self._recalled)

    def __setstate__(self, state: tuple[list[Watcher], dict[str, Any]]) -> None:
        self._recall(state[1])
        for watcher in state[0]:
            self.watch(watcher)

    def builder(self, topology: Topology, *, whole_rows: bool = False) -> Builder:
        spec, vocabulary = self.recipe.batch_spec(self.align), self.tokenizer.vocabulary
        return Builder(
            spec, vocabulary, topology, self.modalities, whole_rows=whole_rows, names=Namer(self.reader.names)
        )

    def dealer(self, dealing: BalanceSpec) -> Balancer:
        return Balancer(self.plan, self.recipe.batch_spec(self.align), dealing)

    @property
    def fingerprint(self) -> dict[str, Any]:
        """It grows as shards are indexed."""
        return self._fingerprint()

    def fingerprint_at(self, consumed: int, sources: Collection[str] | None = None) -> dict[str, Any]:
        """Of the `sources` it has only the shards that so many rows have reached, however far this rank has indexed.
        They are by default those that lacked an index at the start."""
        growing = self._growing if sources is None else sources
        least = int(self.split == "train")  # whose first blocks every start indexes
        return self._fingerprint(self.plan.shards_in(consumed, growing, least) if growing else {}, consumed)

    def watch(self, watcher: Watcher) -> None:
        """It gets the fingerprint whenever that has grown, in whichever process reads rows. It is pickled with us."""
        fingerprint = self._fingerprint
        self._watchers.append(watcher)
        self.reader.on_growth.append(lambda: watcher(fingerprint()))

    def changes_since(self, saved: Mapping[str, Any], consumed: int) -> list[str]:
        """Why the first `consumed` rows are not those of the stream whose fingerprint is `saved`."""
        saved = migrate_fingerprint(saved)
        self._recall(saved)
        for _ in index_for_resume(saved, self.shards, functools.partial(self.fingerprint_at, consumed)):
            if changes := changes_between(saved, self.fingerprint, consumed, self._first_among, self.plan.is_limited):
                return changes
        return []

    def check_start(self, consumed: int) -> None:
        """That no row from this one on is from a source that is gone."""
        retired = self.plan.retired(consumed) if self._gone else {}
        for subset in self._gone:
            if subset.source not in retired:
                raise DataError(f"{subset.cause} It still has rows to give after row {consumed:,}.")
            if retired[subset.source] is None and process.rank() == 0:
                log.warning("The statistics lack the tokens of source %r, as no state has counted them.", subset.source)

    def check_resume(self, saved: Mapping[str, Any], consumed: int, remedy: str) -> None:
        changes = self.changes_since(saved, consumed)
        if listing := "".join(f"\n  {change}" for change in changes):
            raise RecipeError(
                f"The stream has changed since it was saved, so data would repeat or be lost:{listing}\n{remedy} "
                f"Weights, sources, `seq_length` and `exclude` may change under `phases`, "
                f"from row {max(1, consumed)} on."
            )

    def _recall(self, saved: Mapping[str, Any]) -> None:
        for subset in self._gone:
            for part, found in self._recalled.items():
                found |= {name: each for name, each in saved.get(part, {}).items() if name == subset.source}
            subset.recall(self._recalled["retired"].get(subset.source, {}))

    def _first_among(self, names: list[str], first: int, end: int) -> str | None:
        named: dict[str, dict[int, str]] = defaultdict(dict)
        gone = tuple(f"{subset.source}/" for subset in self._gone)
        for name, source, shard, document in find_documents(self.shards, [n for n in names if not n.startswith(gone)]):
            named[source][document_number(shard.number, document)] = name
        found = self.plan.first_among(named, first, end)
        return found and named[found[0]][found[1]]


def _is_first_reader() -> bool:
    """One of a DataLoader's workers indexes ahead for all."""
    return not (worker := torch.utils.data.get_worker_info()) or worker.id == 0
