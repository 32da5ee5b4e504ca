"""Reads the documents of some rows, and takes them through the document stages."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .. import _native
from ..batch.builder import Builder, Compact
from ..batch.fields import Stages
from ..encode.padding import Padding
from ..encode.tokenize import delimiters_of
from ..index.catalog import Catalog
from ..index.checks import ShardWatch
from ..index.shards import Shards
from ..plan.plan import Located, Plan
from ..recipe.recipe import Recipe
from ..recipe.sections import NO_MASK, Source
from ..storage.files import Fetch, Range
from ..storage.prefetch import Fetcher
from .documents import BadSamples, Documents, Segment, Stage, segments_of
from .exclusions import Exclusions, ExclusionStage
from .fim import speller_for
from .kept import KeptStage
from .media import MediaStage, remote_ranges
from .stages import AugmentStage, EodStage, InvalidIdsStage, LossInputsStage
from .timesheet import Activity, Entry, Timesheet

FILLER = -1
"""This stands in place of a row's number where a micro-batch goes past the end of a stream."""


class _Growth(NamedTuple):
    """A _Growth differs from an earlier one whenever the stream's fingerprint may have grown."""

    missing_shards: int
    latest_change: int


class Reader:
    """A Reader gathers rows into a Compact. Any thread may use it.

    Rows that need no stage cost no Python for each document.
    """

    def __init__(
        self,
        catalog: Catalog,
        shards: Mapping[str, Shards],
        plan: Plan,
        exclusions: Exclusions,
        recipe: Recipe,
        *,
        is_training: bool,
    ) -> None:
        self.exclusions = exclusions
        self.bad_samples = BadSamples(shards, catalog.spec.max_bad)
        self.timesheet = Timesheet()
        self.on_growth: list[Callable[[], None]] = []
        """These are called once more shards have been indexed, or a source may have been retired."""
        self._shards = shards
        self._plan = plan
        self._may_meet_bad_samples = any(_may_have_bad_samples(source) for source in shards.values())
        self._shard_watch = ShardWatch()
        self._reported_growth = self._growth()
        self._fetcher = Fetcher()
        sources = [each.source for each in shards.values()]
        self._speller = speller_for(sources, catalog)
        self._pad_rule = _pad_rule(sources, catalog)
        self._stages = self._make_stages(catalog, recipe, is_training)
        # The stage for invalid ids is always there, and has nothing to do unless a micro-batch has any.
        self._always_runs_stages = len(self._stages) > 1

    def _make_stages(self, catalog: Catalog, recipe: Recipe, is_training: bool) -> list[Stage]:
        """Returns the stages that the recipe needs, in the order in which they run."""
        stages: list[Stage] = []
        sources = [shards.source for shards in self._shards.values()]
        augmented = [source for source in sources if source.reverse_complement or source.transform]
        if augmented and is_training:
            stages.append(AugmentStage(catalog, augmented))
        vocabulary = catalog.tokenizer.vocabulary
        if self.exclusions:
            stages.append(ExclusionStage(self.exclusions, recipe, vocabulary.pad_id))
        stages.append(InvalidIdsStage(vocabulary, self.bad_samples))
        if recipe.eod_id is not None:
            stages.append(EodStage(recipe.eod_id, recipe))
        loss_inputs = LossInputsStage(self._shards)
        if loss_inputs.is_needed:
            stages.append(loss_inputs)
        if any(source.keep for source in sources):
            stages.append(KeptStage(catalog, self._shards, self.bad_samples))
        if catalog.modalities:
            stages.append(MediaStage(catalog, self.bad_samples, is_training))
        return stages

    def read(
        self,
        builder: Builder,
        rows: Sequence[int],
        *,
        decode: bool = True,
        stages: Stages = Stages.ALL,
        readers: int = 1,
        fetch: Fetch | None = None,
    ) -> Compact:
        """Returns the rows of one micro-batch. Rows past the stream's end become fillers, which come last.

        Without `decode`, media is not read. A field that none of the pipeline `stages` reads may be left out. `readers`
        is the number of processes that share the stream's rows. `fetch` is for a caller that has fetched remote media
        ahead.
        """
        began = time.perf_counter()
        located = self._plan.locate(rows)
        planned = time.perf_counter()
        if self.on_growth:
            self._report_growth()
        if self._plan.length is not None:
            rows = _with_fillers(located, len(rows))
        compact, invalid = builder.gather([part.range for part in located], rows, self._speller, self._pad_rule)
        gathered = time.perf_counter()
        if gathered - began > self.timesheet.min_seconds:
            self.timesheet.divide(planned - began, _by_rows(Activity.PLAN, located))
            self.timesheet.divide(gathered - planned, _by_rows(Activity.TOKENS, located))
        if time.monotonic() > self._shard_watch.due:
            self._shard_watch.look_at(segment.shard for segment in segments_of(located, self._shards))
        if self._may_meet_bad_samples:
            self.bad_samples.count_read(located)
        if invalid or self._always_runs_stages:
            fetch_segments = functools.partial(_fetch_segments, fetch or self._fetcher.fetch, decode)
            documents = Documents(
                compact, located, self._shards, invalid, decode, stages, readers, fetch_segments, self.timesheet
            )
            for stage in self._stages:
                stage(documents)
        return compact

    def segments(self, rows: Sequence[int]) -> list[Segment]:
        """Returns the segments of some rows, in order. It reads no token."""
        return list(segments_of(self._plan.locate(rows), self._shards))

    def names(self, rows: Sequence[int]) -> list[str]:
        """Returns the names of the documents in some rows, as `exclude` takes them."""
        real_rows = [row for row in rows if row != FILLER]
        return [segment.name() for segment in self.segments(real_rows)]

    def _growth(self) -> _Growth:
        return _Growth(sum(shards.missing for shards in self._shards.values()), self._plan.latest_change)

    def _report_growth(self) -> None:
        growth = self._growth()
        if growth != self._reported_growth:
            self._reported_growth = growth
            for callback in self.on_growth:
                callback()


def _pad_rule(sources: Sequence[Source], catalog: Catalog) -> _native.PadRule | None:
    """Returns how padding is found in ids that are read in place, which indexing has not seen."""
    if not catalog.tokenizer.declares_pad or all(source.mask == NO_MASK for source in sources):
        return None
    delimiters = delimiters_of(catalog.spec, catalog.tokenizer)
    padding = Padding(catalog.tokenizer, delimiters.head, delimiters.tail)
    return _native.PadRule(padding.pad_id, padding.is_never_a_token, padding.may_be_delimiter)


def _may_have_bad_samples(shards: Shards) -> bool:
    """Returns whether a source may have what indexing does not check: tokens read in place, media or `keep`."""
    return bool(shards.missing) or shards.total.in_place or shards.total.media > 0 or bool(shards.source.keep)


def _by_rows(activity: Activity, located: Sequence[Located]) -> list[tuple[Entry, int]]:
    return [(Entry(activity, source), count) for source, _, (_, _, count) in located]


def _with_fillers(located: Sequence[Located], size: int) -> list[int]:
    """Returns the numbers of the real rows, followed by as many fillers as a micro-batch of this size needs."""
    rows = [row for _, first, (_, _, count) in located for row in range(first, first + count)]
    return rows + [FILLER] * (size - len(rows))


def _fetch_segments(fetch: Fetch, decode: bool, segments: Sequence[Segment]) -> Mapping[Range, bytes]:
    return fetch(remote_ranges(segments, decode))
