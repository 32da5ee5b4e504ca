"""Reads one source for `mmdata check`.

It finds every bad sample, also those that would show only during training. Then it turns the first documents back into
text, and reviews the labels of every chat, where indexing reviews only a sample.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..chat.messages import Turn
from ..encode.documents import Documents, MediaTable
from ..encode.encoder import Encoder
from ..encode.review import LabelReview, Stretch, sequences_of, stretches_of
from ..encode.where import all_matches
from ..errors import DataError
from ..formats.megatron_bin import check_stored_tokens
from ..formats.records import Bad, ShardFile
from ..index.catalog import Catalog
from ..index.checks import too_many_bad
from ..index.shard import Shard
from ..index.shards import Shards
from ..media.base import Measure, Modality
from ..media.blobs import MediaData, data_of
from ..recipe.sections import Source
from ..runtime.progress import Progress
from ..runtime.threads import ThreadPool
from ..storage.files import read_range
from .base import INLINE

CHUNK = 1 << 20
"""The ids of a .bin are checked so many at a time."""
MAX_WAITING_MEDIA = 512
MAX_SHOWN = 3
"""So many samples of a source are shown, and as many sequences of each."""
MAX_SHOWN_TOKENS = 1 << 13
"""A sample that is shown is cut to this length."""
MAX_LISTED_WRONG = 20

Advance = Callable[[int], object]
"""Such a function moves a progress bar on by a number of records."""


@dataclass(frozen=True)
class Fault:
    """What is wrong with one sample."""

    file: str
    key: str
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, {self.key}: {self.cause}"


@dataclass(frozen=True, kw_only=True)
class ShownSample:
    """A sample as the model will see it. `text` has the stretches of each of its first sequences."""

    file: str
    key: str
    paired: bool
    sequences: int
    text: list[list[Stretch]]


@dataclass(frozen=True, kw_only=True)
class Review:
    """What reading a source's documents as text has shown."""

    shown: list[ShownSample]
    wrong_labels: int
    """The number of samples with wrong labels, of which `wrong` lists the first."""
    wrong: list[Fault]


@dataclass(frozen=True, kw_only=True)
class SourceCheck:
    """All that was found of one source."""

    name: str
    samples: int
    decoded: int
    bad: list[Fault]
    review: Review = field(metadata=INLINE)


@dataclass(frozen=True)
class _MediaItem:
    """A picture, video or sound of the sample `key`, which has not been read yet."""

    key: str
    modality: Modality
    measure: Measure
    read: Callable[[], MediaData]

    def try_decoding(self) -> Bad | DataError | None:
        """Returns the error that decoding gives, if any."""
        try:
            self.modality.decode(self.read(), self.measure, None)
        except (Bad, DataError) as error:
            return error.with_traceback(None)  # the traceback would keep the item's bytes alive
        return None


class SourceChecker:
    """Checks one source. With no `decoders`, it decodes no media and reads only the first records again."""

    def __init__(self, catalog: Catalog, shards: Shards, decoders: ThreadPool | None) -> None:
        self._catalog = catalog
        self._shards = shards
        self._source = shards.source
        self._decoders = decoders
        self._samples = 0
        self._decoded = 0
        self._bad: list[Fault] = []
        self.errors: list[str] = []
        """After `check`, these are the faults that would stop a run."""

    def check(self) -> SourceCheck:
        name = self._source.name
        reviewer = _Reviewer(self._catalog, self._source, self._encoder, reads_all_chats=self._decoders is not None)
        try:
            self._catalog.complete([self._shards])
        except DataError as refusal:  # it names only the first faults, so look for the others
            files = [file.file for file in self._shards.files if not file.is_gone]
            self._check_without_index(files)
            if not self.errors and not self._has_too_many_bad():
                self.errors.append(str(refusal).partition("\n")[0])
        else:
            self._check_with_index(self._shards)
            files = _files_to_review(self._shards)
        if self._has_too_many_bad():
            self.errors.append(
                f"Source {name!r}: {len(self._bad):,} of its {self._samples:,} samples are bad, more than `max_bad` "
                f"({self._catalog.spec.max_bad:g}) allows. Mend them, or raise `max_bad` to leave them out."
            )

        try:
            reviewer.read(files)
        except DataError as error:  # the file is unreadable, or has changed since it was indexed
            if str(error) not in self.errors:
                self.errors.append(str(error))
        review = reviewer.review()
        return SourceCheck(name=name, samples=self._samples, decoded=self._decoded, bad=self._bad, review=review)

    def _has_too_many_bad(self) -> bool:
        return too_many_bad(len(self._bad), self._samples, self._catalog.spec.max_bad)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        encoder = self._catalog.encoder(self._source)
        encoder.label_review = None  # it would stop at the first wrong label, and the _Reviewer lists them all
        return encoder

    def _check_with_index(self, shards: Shards) -> None:
        with Progress("checking", shards.total.records, " samples") as progress:
            for number, file in enumerate(shards.files):
                if file.is_gone and shards.unknown(shards.units_of(number)):  # it was excluded, and never indexed
                    continue
                units = [shards[unit] for unit in shards.units_of(number)]
                end = progress.n + sum(unit.summary.records for unit in units)
                lists_all_bad = all(len(unit.bad_samples()) == unit.summary.bad for unit in units)
                if lists_all_bad or file.is_gone:
                    for unit in units:
                        self._check_unit(unit, progress.update)
                else:  # an index lists only so many bad samples
                    self._check_file(file.file, progress.update)
                progress.update(end - progress.n)

    def _check_unit(self, shard: Shard, advance: Advance) -> None:
        self._samples += shard.summary.records - shard.summary.filtered
        self._bad += [Fault(shard.path, key, cause) for key, cause in shard.bad_samples()]
        if self._decoders and shard.summary.media:
            self._decode(shard.path, self._indexed_media(shard, advance))
        if self._decoders and shard.summary.in_place:
            self._check_vocabulary(shard)
            self._check_zeros(shard)

    def _check_without_index(self, files: Sequence[ShardFile]) -> None:
        with Progress("checking", len(files), " shards") as progress:
            for file in files:
                self._check_file(file, advance=lambda records: None)
                progress.update()

    def _check_file(self, file: ShardFile, advance: Advance) -> None:
        """Encodes a file as indexing does, and decodes its media."""
        try:
            for documents, keys, matches in _encode(self._encoder, self._source, file):
                self._samples += int(matches.sum())
                for record, cause in sorted(documents.bad.items()):
                    if matches[record]:
                        self._bad.append(Fault(file.path, keys[record], cause))
                self._decode(file.path, self._attached_media(file.path, documents.media, keys, matches))
                advance(len(matches))
        except DataError as error:
            self.errors.append(str(error))

    def _attached_media(
        self, path: str, media: MediaTable, keys: Sequence[str], matches: np.ndarray
    ) -> Iterator[_MediaItem]:
        for number, entry in enumerate(media.rows):
            record = int(entry["document"])
            if not matches[record]:
                continue
            read: Callable[[], MediaData]
            if media.blobs:
                read = functools.partial(data_of, media.blobs[number])
            else:
                read = functools.partial(read_range, path, int(entry["offset"]), int(entry["size"]), None, path)
            yield self._media_item(keys[record], entry, read)

    def _media_item(self, key: str, entry: np.void, read: Callable[[], MediaData]) -> _MediaItem:
        measure = Measure(*(int(entry[name]) for name in Measure._fields))
        return _MediaItem(key, self._encoder.modalities[int(entry["kind"])], measure, read)

    def _indexed_media(self, shard: Shard, advance: Advance) -> Iterator[_MediaItem]:
        arrays = shard.arrays()
        matches = shard.matching(arrays)
        last_record = 0
        for number, entry in enumerate(arrays["media"]):
            document = int(entry["document"])
            if matches is None or matches[document]:
                read = functools.partial(shard.read_media, arrays, number)
                yield self._media_item(shard.key(arrays, document), entry, read)
            record = int(arrays["records"][document]) if shard.summary.breaks else document
            advance(record - last_record)
            last_record = record

    def _decode(self, path: str, media: Iterator[_MediaItem]) -> None:
        """Decodes the media of one file, and notes the first fault of each sample."""
        if self._decoders is None:
            return
        causes: dict[str, str] = {}
        while items := list(itertools.islice(media, MAX_WAITING_MEDIA)):
            futures = [self._decoders.submit(item.try_decoding) for item in items]
            self._decoders.wait(futures)
            self._decoded += len(items)
            for item, future in zip(items, futures, strict=True):
                error = future.result()
                if error:
                    causes.setdefault(item.key, str(error))
                if isinstance(error, DataError) and not self.errors:  # training never skips a failed read
                    self.errors.append(str(error))
        self._bad += [Fault(path, key, cause) for key, cause in causes.items()]

    def _check_vocabulary(self, shard: Shard) -> None:
        """Notes each document of a .bin that has an id outside the vocabulary."""
        arrays = shard.arrays()
        size = self._catalog.tokenizer.vocabulary.size
        first_foreign_id: dict[int, int] = {}
        for start, ids in _chunks_of_ids(shard):
            if int(ids.max()) < size:
                continue
            positions = np.flatnonzero(ids >= size)
            owners = np.searchsorted(arrays["offsets"], start + positions, "right") - 1
            documents, firsts = np.unique(owners, return_index=True)
            for document, token in zip(documents.tolist(), ids[positions[firsts]].tolist(), strict=True):
                first_foreign_id.setdefault(document, token)
        for document, token in first_foreign_id.items():
            cause = f"id {token} is outside the vocabulary (0 to {size - 1})"
            self._bad.append(Fault(shard.path, shard.key(arrays, document), cause))

    def _check_zeros(self, shard: Shard) -> None:
        """Looks through a .bin for the runs of zeros that an unfinished copy leaves."""
        offsets = shard.arrays()["offsets"]
        try:
            for start, ids in _chunks_of_ids(shard):
                check_stored_tokens(shard.path, ids, offsets, start)
        except DataError as error:
            self.errors.append(str(error))


def _files_to_review(shards: Shards) -> list[ShardFile]:
    """Returns the first file with documents, and each that is not plain text, which has no labels to get wrong."""
    files: dict[ShardFile, None] = {}
    for shard in shards.having("documents"):
        is_gone = shards.files[shards.file_numbers[shard.number]].is_gone
        if not is_gone and not (files and shard.summary.all_trained):
            files[shard.file] = None
    return list(files)


def _chunks_of_ids(shard: Shard) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a shard's ids a chunk at a time, each with the position at which it starts."""
    arrays = shard.arrays()
    ids = arrays["tokens"][: arrays["offsets"][-1]]
    for start in range(0, len(ids), CHUNK):
        yield start, ids[start : start + CHUNK]


def _encode(encoder: Encoder, source: Source, file: ShardFile) -> Iterator[tuple[Documents, Sequence[str], np.ndarray]]:
    """Yields a file's documents a batch at a time, with each record's key and whether it meets the source's `where`."""
    matches = all_matches(source, file)
    first = 0
    for documents, records in encoder.documents(file):
        count = len(documents.lengths)
        keys = records.keys or [f"row {first + number}" for number in range(count)]
        yield documents, keys, np.ones(count, bool) if matches is None else matches[first : first + count]
        first += count


class _Reviewer:
    """Reads a source's files again, to show its first samples and to check the labels of its chats."""

    def __init__(self, catalog: Catalog, source: Source, encoder: Encoder, *, reads_all_chats: bool) -> None:
        self._encoder = encoder
        self._catalog = catalog
        self._source = source
        self._reads_all_chats = reads_all_chats
        self._labels = LabelReview(catalog.tokenizer, catalog.modalities, catalog.spec.train_on)
        self._shown: list[ShownSample] = []
        self._wrong: list[Fault] = []
        self._wrong_count = 0

    def read(self, files: Sequence[ShardFile]) -> None:
        if not self._reads_all_chats:
            files = files[:1]
        with Progress("reading labels", len(files), " shards") as progress:
            for file in files:
                self._read_file(file)
                progress.update()

    def review(self) -> Review:
        return Review(shown=self._shown, wrong_labels=self._wrong_count, wrong=self._wrong)

    def _read_file(self, file: ShardFile) -> None:
        for documents, keys, matches in _encode(self._encoder, self._source, file):
            if documents.in_place is not None:
                return
            for record, sequences in sequences_of(documents):
                if matches[record]:
                    conversations = documents.statistics.turns.get(record, [])
                    self._read_sample(file.path, keys[record], sequences, conversations, documents.paired)
            has_more_to_check = self._reads_all_chats and documents.statistics.turns
            if documents.lengths[matches].any() and not has_more_to_check:
                return

    def _read_sample(
        self, path: str, key: str, sequences: list[np.ndarray], conversations: Sequence[Sequence[Turn]], paired: bool
    ) -> None:
        if len(self._shown) < MAX_SHOWN:
            catalog = self._catalog
            shown_tokens = [tokens[:MAX_SHOWN_TOKENS] for tokens in sequences[:MAX_SHOWN]]
            text = [stretches_of(tokens, catalog.tokenizer, catalog.modalities) for tokens in shown_tokens]
            self._shown.append(ShownSample(file=path, key=key, paired=paired, sequences=len(sequences), text=text))
        cause = self._labels.fault_of(sequences, conversations)
        if cause:
            self._wrong_count += 1
            if len(self._wrong) < MAX_LISTED_WRONG:
                self._wrong.append(Fault(path, key, cause))
