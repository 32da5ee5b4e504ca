"""Finds every bad sample of a source, also those that would show only during training."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..encode.attachments import MISSING_FILE, Media
from ..encode.encoder import Encoder
from ..encode.where import all_matches
from ..errors import DataError
from ..formats import zeros
from ..formats.records import Bad, ShardFile
from ..formats.table import MEGATRON, faults_of
from ..index.catalog import Catalog
from ..index.checks import too_many_bad
from ..index.shard import Shard
from ..media.base import Measure, Modality
from ..recipe.sections import Source
from ..runtime.progress import Progress
from ..runtime.threads import ThreadPool
from ..storage.files import read_range
from . import Report
from .counts import pieces_of
from .review import Reviewer

AT_ONCE = 512
"""So many media wait for a thread."""


class _Medium(NamedTuple):
    key: str
    kind: Modality
    measure: Measure
    read: Callable[[], bytes]

    def fault(self) -> Bad | DataError | None:
        try:
            self.kind.decode(self.read(), self.measure, None)
        except (Bad, DataError) as error:
            return error.with_traceback(None)  # which would hold its bytes
        return None


@dataclass(kw_only=True)
class Checker:
    """Of one source. With no `workers` nothing is decoded."""

    catalog: Catalog
    source: Source
    workers: ThreadPool | None
    _samples: int = 0
    _decoded: int = 0
    _bad: list[Report] = field(default_factory=list)
    _errors: list[str] = field(default_factory=list)

    def report(self) -> Report:
        """`errors` are what would stop a run."""
        name, most = self.source.name, self.catalog.spec.max_bad
        shards: list[Shard] = []
        try:
            shards = list(self.catalog.open([self.source])[name])
        except DataError as refusal:  # it names only the first faults
            self._check_files()
            if not self._errors and not too_many_bad(len(self._bad), self._samples, most):
                self._errors.append(str(refusal).partition("\n")[0])
        else:
            self._check_index(shards)
        if too_many_bad(len(self._bad), self._samples, most):
            self._errors.append(
                f"Source {name!r}: {len(self._bad):,} of its {self._samples:,} samples are bad, more than `max_bad` "
                f"({most:g}) allows. Mend them, or raise `max_bad` to leave them out."
            )
        reviewer = Reviewer(catalog=self.catalog, source=self.source, thorough=self.workers is not None)
        try:
            review = reviewer.report(shards)
        except DataError as error:  # a shard has changed since it was indexed
            review = reviewer.report([])
            self._errors.append(str(error))
        return {
            "name": name,
            "samples": self._samples,
            "decoded": self._decoded,
            "bad": self._bad,
            "errors": self._errors,
            **review,
        }

    def _check_index(self, shards: list[Shard]) -> None:
        files = functools.cache(lambda: {file.path: file for file in self.catalog.contents(self.source).shards})
        with Progress("checking", sum(shard.summary.records for shard in shards), " samples") as bar:
            for shard in shards:
                listed, done = shard.bad_samples(), bar.n + shard.summary.records
                # An index lists only so many, and a missing picture may have come back since.
                if len(listed) < shard.summary.bad or any(MISSING_FILE in cause for _, cause in listed):
                    self._check_again(shard, files()[shard.path], bar.update)
                else:
                    self._samples += shard.summary.records - shard.summary.filtered
                    self._note(shard.path, listed)
                    if self.workers and shard.summary.media:
                        self._decode(shard.path, self._indexed_media(shard, bar.update))
                    if self.workers and shard.summary.in_place:
                        self._note(shard.path, self._foreign_ids(shard))
                        self._check_zeros(shard)
                bar.update(done - bar.n)

    def _check_again(self, shard: Shard, file: ShardFile, advance: Callable[[int], object]) -> None:
        before = len(self._bad)
        self._check_file(file, advance)
        still = {entry["key"] for entry in self._bad[before:]}
        cause = f"its media was missing when it was indexed; delete {shard.stored_in()}, which changes the stream"
        self._note(shard.path, [(key, cause) for key, _ in shard.bad_samples() if key not in still])

    def _check_files(self) -> None:
        try:
            files = self.catalog.contents(self.source).shards
        except DataError:  # as the refusal says
            return
        with Progress("checking", len(files), " shards") as bar:
            for file in files:
                self._check_file(file, lambda _: None)
                bar.update()

    def _check_file(self, file: ShardFile, advance: Callable[[int], object]) -> None:
        """With no index."""
        first, met = 0, None
        try:
            met = all_matches(self.source, file)
            for documents, records in self._encoder.documents(file):
                count = len(documents.lengths)
                keys = records.keys or [f"row {first + number}" for number in range(count)]
                filtered = {key for number, key in enumerate(keys, first) if met is not None and not met[number]}
                bad = [(keys[number], cause) for number, cause in sorted(documents.bad.items())]
                self._note(file.path, [each for each in bad if each[0] not in filtered])
                media = self._attached_media(file.path, documents.media, keys)
                self._decode(file.path, (medium for medium in media if medium.key not in filtered))
                first += count
                advance(count)
        except DataError as error:
            self._errors.append(str(error))
        self._samples += first if met is None else int(met[:first].sum())

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self.catalog.encoder(self.source)

    def _attached_media(self, path: str, media: Media, keys: Sequence[str]) -> Iterator[_Medium]:
        for number, (document, _, kind, *measure, size, offset) in enumerate(media.table.tolist()):
            ranged = functools.partial(read_range, path, offset, size, None, path)
            read = media.blobs[number].read if media.blobs else ranged
            yield _Medium(keys[document], self.catalog.modalities[kind], Measure(*measure), read)

    def _indexed_media(self, shard: Shard, advance: Callable[[int], object]) -> Iterator[_Medium]:
        arrays, reached = shard.arrays(), 0
        met = shard.matching(arrays)
        for number, record in enumerate(arrays["media"]):
            document, measure = int(record["document"]), Measure(*(int(record[name]) for name in Measure._fields))
            read = functools.partial(shard.read_media, arrays, number)
            if met is None or met[document]:
                yield _Medium(shard.key(arrays, document), self.catalog.modalities[record["kind"]], measure, read)
            advance((done := int(arrays["records"][document]) if shard.summary.breaks else document) - reached)
            reached = done

    def _decode(self, path: str, media: Iterator[_Medium]) -> None:
        faults: dict[str, tuple[str, str]] = {}
        while self.workers and (some := list(itertools.islice(media, AT_ONCE))):
            self.workers.wait(pending := [self.workers.submit(medium.fault) for medium in some])
            self._decoded += len(some)
            for medium, future in zip(some, pending, strict=True):
                if fault := future.result():
                    faults.setdefault(medium.key, (medium.key, str(fault)))
                if isinstance(fault, DataError) and not self._errors:  # training never skips a failed read
                    self._errors.append(str(fault))
        self._note(path, faults.values())

    def _foreign_ids(self, shard: Shard) -> Iterable[tuple[str, str]]:
        arrays, size = shard.arrays(), self.catalog.tokenizer.vocabulary.size
        offsets, faults = arrays["offsets"], dict[int, tuple[str, str]]()
        for start, ids in pieces_of(arrays["tokens"][: offsets[-1]]):
            if int(ids.max()) >= size:
                places = np.flatnonzero(ids >= size)
                documents, firsts = np.unique(np.searchsorted(offsets, start + places, "right") - 1, return_index=True)
                for document, token in zip(documents.tolist(), ids[places[firsts]].tolist(), strict=True):
                    cause = f"id {token} is outside the vocabulary (0 to {size - 1})"
                    faults.setdefault(document, (shard.key(arrays, document), cause))
        return faults.values()

    def _check_zeros(self, shard: Shard) -> None:
        arrays = shard.arrays()
        try:
            with faults_of(shard.path, MEGATRON.name):
                for start, ids in pieces_of(arrays["tokens"][: arrays["offsets"][-1]]):
                    zeros.check_documents(ids, arrays["offsets"], start, may_be_blank=False)
        except DataError as error:
            self._errors.append(str(error))

    def _note(self, path: str, faults: Iterable[tuple[str, str]]) -> None:
        self._bad += [{"file": path, "key": key, "cause": cause} for key, cause in faults]
