"""Reads the documents of some rows, and takes them through the document stages."""

import time
from collections.abc import Callable, Mapping, Sequence

from ..batch.builder import Builder, Compact
from ..errors import DataError
from ..index.catalog import Catalog
from ..index.lookup import document_id
from ..index.shards import Shards
from ..plan.plan import Exclusions, Plan
from ..recipe.recipe import Recipe
from ..storage.files import Range
from ..storage.prefetch import Fetch, Fetcher
from ..tokenize.base import UNTRAINED
from .bad_samples import BadSamples
from .documents import Documents, Segment, Stage, segments_of
from .draws import DrawsStage
from .eod import EodStage
from .loss_inputs import LossInputsStage
from .media import MediaStage, remote_ranges
from .shard_watch import ShardWatch


class Reader:
    """Any thread may use it. Rows that need no stage cost no Python for each document."""

    def __init__(
        self,
        catalog: Catalog,
        shards: Mapping[str, Shards],
        plan: Plan,
        exclusions: Exclusions | None,
        recipe: Recipe,
        *,
        is_training: bool,
    ) -> None:
        self._shards, self._plan, self._vocabulary = shards, plan, catalog.tokenizer.vocabulary
        self.exclusions, self.bad_samples = exclusions, BadSamples(shards, catalog.spec.max_bad)
        self._may_meet_bad = any(
            each.missing or any(shard.summary.in_place or shard.summary.media for shard in each)
            for each in shards.values()
        )
        self._watch, self._known = ShardWatch(), self._growth()
        self.on_growth: list[Callable[[], None]] = []
        """These are called once more shards have been indexed, or a source may have been retired."""
        self._fetcher = Fetcher()
        draws = DrawsStage(catalog, (each.source for each in shards.values() if is_training))
        self._draws: list[Stage] = [draws] if draws.is_needed else []
        self._stages: list[Stage] = []
        if exclusions:
            self._stages.append(self._mask_excluded)
        if exclusions and recipe.links_documents:
            self._stages.append(self._unlink_excluded)
        if recipe.eod_id is not None:
            self._stages.append(EodStage(recipe.eod_id, recipe))
        if (loss_inputs := LossInputsStage(shards)).is_needed:
            self._stages.append(loss_inputs)
        if catalog.modalities:
            self._stages.append(MediaStage(catalog, self.bad_samples, is_training))

    def read(
        self,
        builder: Builder,
        rows: Sequence[int],
        *,
        decode: bool = True,
        readers: int = 1,
        fetch: Fetch | None = None,
    ) -> Compact:
        """Rows past the stream's end become fillers, which come last. Without `decode`, media is not read.
        `fetch` is for a caller that has fetched remote media ahead."""
        located = self._plan.locate(rows)
        if self.on_growth and self._known != (known := self._growth()):
            self._known = known
            for callback in self.on_growth:
                callback()
        if self._plan.length is not None:
            real = [row for each in located for row in range(each.row, each.row + each.range[2])]
            rows = real + [-1] * (len(rows) - len(real))
        compact, invalid = builder.gather([each.range for each in located], rows)
        if time.monotonic() > self._watch.due:
            self._watch.look_at(segment.shard for segment in segments_of(located, self._shards))
        if self._may_meet_bad:
            self.bad_samples.count_read(located)
        if invalid or self._draws or self._stages:

            def fetch_all(segments: Sequence[Segment]) -> Mapping[Range, bytes]:
                return (fetch or self._fetcher.fetch)(remote_ranges(segments))

            documents = Documents(compact, located, self._shards, invalid, decode, readers, fetch_all)
            for stage in (*self._draws, self._mask_invalid, *self._stages):
                stage(documents)
        return compact

    def segments(self, rows: Sequence[int]) -> list[Segment]:
        """What they hold, in order. It reads no token."""
        return list(segments_of(self._plan.locate(rows), self._shards))

    def names(self, rows: Sequence[int]) -> list[str]:
        """Of their documents, as `exclude` takes them."""
        return [
            document_id(source, shard, shard.key(shard.held_arrays(), document))
            for source, shard, document, _, _ in self.segments([row for row in rows if row >= 0])
        ]

    def _growth(self) -> tuple[int, int]:
        return sum(each.missing for each in self._shards.values()), self._plan.latest_change

    def _mask_excluded(self, documents: Documents) -> None:
        for place in self.exclusions.among(documents.located) if self.exclusions else ():
            documents.table.mask_loss(place)

    def _unlink_excluded(self, documents: Documents) -> None:
        """Keep the first token of an excluded document from being the last label of another row."""
        for place in self.exclusions.before_excluded(documents.located) if self.exclusions else ():
            documents.table.set_next(place, UNTRAINED)

    def _mask_invalid(self, documents: Documents) -> None:
        """Only tokens that are used in place have not been checked before."""
        for place in documents.invalid:
            segment = documents.segments[place]
            if not segment.shard.summary.in_place:
                stored = segment.shard.stored_in()
                raise DataError(f"The index file {stored} is damaged. `mmdata index` builds it again.")
            cause = f"it has an id outside the vocabulary (0 to {self._vocabulary.size - 1})"
            self.bad_samples.add(segment, f"document {segment.document}", cause, documents.readers)
            documents.table.mask_loss(place, self._vocabulary.pad_id)
