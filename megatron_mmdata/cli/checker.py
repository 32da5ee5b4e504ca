"""Reads one source for `mmdata check`.

It finds every bad sample, also those that would show only during training. Then it reads documents as a person would:
it turns them back into text, and compares what is trained on with who said it.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..chat.messages import Turn
from ..encode.documents import Documents, MediaTable
from ..encode.encoder import Encoder
from ..encode.where import all_matches
from ..errors import DataError, shown
from ..formats.megatron_bin import check_stored_tokens
from ..formats.records import Bad, ShardFile
from ..index.catalog import Catalog
from ..index.checks import too_many_bad, unused_in
from ..index.shard import Shard
from ..media.base import Measure, Modality
from ..recipe.sections import Source
from ..runtime.progress import Progress
from ..runtime.threads import ThreadPool
from ..storage.files import read_range
from ..tokenize.base import UNTRAINED, Tokenizer
from .base import INLINE

CHUNK = 1 << 20
"""The ids of a .bin are checked so many at a time."""
MAX_WAITING_MEDIA = 512
MAX_SHOWN = 3
"""So many samples of a source are shown, and as many sequences of each."""
MAX_SHOWN_TOKENS = 1 << 13
"""A text is cut to this length, unless its labels are to be checked."""
MAX_SEARCHED_TEXTS = 64
"""So many texts are searched for spelled-out special tokens."""
MAX_LISTED_WRONG = 20
PHRASES_AT_EACH_END = 3
"""A turn is judged by so many phrases from its start and its end, so that the work grows only as the text does."""
MIN_REASONING_PHRASE = 16
"""A template may drop a turn's reasoning, and a shorter phrase of it is then likely to be found in another turn."""
PHRASE = re.compile(r"\w(?:[\w ]{0,78}\w)?")
"""No template escapes or trims anything inside such a phrase."""
TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
INLINE_REASONING = re.compile(r"(?s).*(</think>|\[/THINK\])")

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


@dataclass(frozen=True)
class Stretch:
    """A stretch of a sequence's text, of which all tokens are trained on or none."""

    text: str
    trained: bool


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
    unused: dict[str, int]
    """This counts the samples that hold each thing which training ignores, by a phrase that names the thing."""
    spells_tokens: bool

    @property
    def is_misread(self) -> bool:
        """Whether a run would train on something other than what the data says."""
        return bool(self.wrong_labels or self.unused or self.spells_tokens)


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
    read: Callable[[], bytes]

    def try_decoding(self) -> Bad | DataError | None:
        """Returns the error that decoding gives, if any."""
        try:
            self.modality.decode(self.read(), self.measure, None)
        except (Bad, DataError) as error:
            return error.with_traceback(None)  # the traceback would keep the item's bytes alive
        return None


class SourceChecker:
    """Checks one source. With no `decoders`, it decodes no media and reads only the first records again."""

    def __init__(self, catalog: Catalog, source: Source, decoders: ThreadPool | None) -> None:
        self._catalog = catalog
        self._source = source
        self._decoders = decoders
        self._samples = 0
        self._decoded = 0
        self._bad: list[Fault] = []
        self.errors: list[str] = []
        """After `check`, these are the faults that would stop a run."""

    def check(self) -> SourceCheck:
        name = self._source.name
        shards: list[Shard] = []
        try:
            shards = list(self._catalog.open([self._source])[name])
        except DataError as refusal:  # it names only the first faults, so look for the others
            self._check_without_index()
            if not self.errors and not self._has_too_many_bad():
                self.errors.append(str(refusal).partition("\n")[0])
        else:
            self._check_with_index(shards)
        if self._has_too_many_bad():
            self.errors.append(
                f"Source {name!r}: {len(self._bad):,} of its {self._samples:,} samples are bad, more than `max_bad` "
                f"({self._catalog.spec.max_bad:g}) allows. Mend them, or raise `max_bad` to leave them out."
            )

        reviewer = _Reviewer(self._catalog, self._source, reads_all_chats=self._decoders is not None)
        try:
            reviewer.read(shards)
        except DataError as error:  # a shard has changed since it was indexed
            self.errors.append(str(error))
        review = reviewer.review(shards)
        return SourceCheck(name=name, samples=self._samples, decoded=self._decoded, bad=self._bad, review=review)

    def _has_too_many_bad(self) -> bool:
        return too_many_bad(len(self._bad), self._samples, self._catalog.spec.max_bad)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self._catalog.encoder(self._source)

    def _check_with_index(self, shards: list[Shard]) -> None:
        with Progress("checking", sum(shard.summary.records for shard in shards), " samples") as progress:
            for shard in shards:
                end = progress.n + shard.summary.records
                self._check_shard(shard, progress.update)
                progress.update(end - progress.n)

    def _check_shard(self, shard: Shard, advance: Advance) -> None:
        listed = shard.bad_samples()
        # An index lists only so many bad samples, and a missing picture may have come back since.
        if len(listed) < shard.summary.bad or shard.summary.missing_media:
            self._check_file_again(shard, advance)
            return
        self._samples += shard.summary.records - shard.summary.filtered
        self._bad += [Fault(shard.path, key, cause) for key, cause in listed]
        if self._decoders and shard.summary.media:
            self._decode(shard.path, self._indexed_media(shard, advance))
        if self._decoders and shard.summary.in_place:
            self._check_vocabulary(shard)
            self._check_zeros(shard)

    def _check_file_again(self, shard: Shard, advance: Advance) -> None:
        """Checks a shard's file, and reports the samples that are sound now but bad in its index."""
        bad_before = len(self._bad)
        self._check_file(shard.file, advance)
        still_bad = {fault.key for fault in self._bad[bad_before:]}
        cause = f"its media was missing when it was indexed; delete {shard.stored_in()}, which changes the stream"
        self._bad += [Fault(shard.path, key, cause) for key, _ in shard.bad_samples() if key not in still_bad]

    def _check_without_index(self) -> None:
        try:
            files = self._catalog.contents(self._source).shards
        except DataError:  # opening the source has failed for the same cause, which is reported
            return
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
            read: Callable[[], bytes]
            if media.blobs:
                read = media.blobs[number].read
            else:
                read = functools.partial(read_range, path, int(entry["offset"]), int(entry["size"]), None, path)
            yield self._media_item(keys[record], entry, read)

    def _media_item(self, key: str, entry: np.void, read: Callable[[], bytes]) -> _MediaItem:
        measure = Measure(*(int(entry[name]) for name in Measure._fields))
        return _MediaItem(key, self._catalog.modalities[int(entry["kind"])], measure, read)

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

    def __init__(self, catalog: Catalog, source: Source, *, reads_all_chats: bool) -> None:
        self._catalog = catalog
        self._source = source
        self._reads_all_chats = reads_all_chats
        self._shown: list[ShownSample] = []
        self._wrong: list[Fault] = []
        self._wrong_count = 0
        self._spells_tokens = False

    def read(self, shards: Sequence[Shard]) -> None:
        encoded = [shard for shard in shards if shard.summary.documents and not shard.summary.in_place]
        paths = {shard.path for shard in encoded[:1]}
        if self._reads_all_chats:  # plain text has no labels to get wrong
            paths.update(shard.path for shard in encoded if not shard.summary.all_trained)
        if not paths:
            return
        files = [file for file in self._catalog.contents(self._source).shards if file.path in paths]
        with Progress("reading labels", len(files), " shards") as progress:
            for file in files:
                self._read_file(file)
                progress.update()

    def review(self, shards: Sequence[Shard]) -> Review:
        return Review(
            shown=self._shown,
            wrong_labels=self._wrong_count,
            wrong=self._wrong,
            unused=dict(unused_in(shards)),
            spells_tokens=self._spells_tokens,
        )

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self._catalog.encoder(self._source)

    def _read_file(self, file: ShardFile) -> None:
        for documents, keys, matches in _encode(self._encoder, self._source, file):
            if not self._shown and not documents.statistics.turns and self._source.special_strings is None:
                self._spells_tokens = self._spells_special_tokens(documents)
            for record, sequences in _sequences_of(documents):
                if matches[record]:
                    conversations = documents.statistics.turns.get(record, [])
                    self._read_sample(file.path, keys[record], sequences, conversations, documents.paired)
            has_more_to_check = self._reads_all_chats and documents.statistics.turns
            if documents.lengths[matches].any() and not has_more_to_check:
                return

    def _read_sample(
        self, path: str, key: str, sequences: list[np.ndarray], conversations: Sequence[Sequence[Turn]], paired: bool
    ) -> None:
        is_shown = len(self._shown) < MAX_SHOWN
        if not is_shown and not conversations:
            return
        limit = None if conversations else MAX_SHOWN_TOKENS
        text = [self._stretches_of(tokens[:limit]) for tokens in sequences[:MAX_SHOWN]]
        if is_shown:
            self._shown.append(ShownSample(file=path, key=key, paired=paired, sequences=len(sequences), text=text))
        for stretches, turns in zip(text, conversations, strict=False):
            cause = _find_wrong_label(stretches, turns, self._catalog.spec.train_on)
            if cause:
                self._wrong_count += 1
                if len(self._wrong) < MAX_LISTED_WRONG:
                    self._wrong.append(Fault(path, key, cause))
                return

    def _stretches_of(self, tokens: np.ndarray) -> list[Stretch]:
        """Returns a sequence's text, cut where its labels start and stop. Placeholders are written as `<image>`."""
        names = {modality.token_id: f"<{modality.name}>" for modality in self._catalog.modalities}
        ids = _plain_ids(tokens)
        trained = tokens.astype(np.int64) < UNTRAINED
        placeholders = np.where(np.isin(ids, list(names)), ids, -1)
        stretches = []
        for start, end in itertools.pairwise([0, *_ends_of_runs(placeholders)]):
            if placeholders[start] >= 0:
                stretches.append(Stretch(names[int(placeholders[start])], trained=False))
                continue
            stops = _ends_of_runs(trained[start:end])
            texts = self._catalog.tokenizer.decode_pieces(ids[start:end].tolist(), stops)
            for text, stop in zip(texts, stops, strict=True):
                stretches.append(Stretch(text, bool(trained[start + stop - 1])))
        return stretches

    def _spells_special_tokens(self, documents: Documents) -> bool:
        tokenizer = self._catalog.tokenizer
        if not tokenizer.reads_text:
            return False
        texts = []
        for _, sequences in itertools.islice(_sequences_of(documents), MAX_SEARCHED_TEXTS):
            ids = _plain_ids(sequences[0][:MAX_SHOWN_TOKENS])
            is_ordinary = (ids < tokenizer.vocabulary.size) & ~np.isin(ids, tokenizer.vocabulary.special_ids)
            texts.append(tokenizer.decode(ids[is_ordinary].tolist()))
        return looks_rendered(tokenizer, texts)


def looks_rendered(tokenizer: Tokenizer, texts: Sequence[str]) -> bool:
    """Returns whether most texts spell out special tokens, as those do that a chat template has rendered."""
    unknown_id = tokenizer.vocabulary.unknown_id
    strings = [string for token, string in tokenizer.special_tokens().items() if token != unknown_id]
    # There may be thousands of strings, so first set aside the texts in which none can start.
    starts = {string[:2] for string in strings}
    suspects = [text for text in texts if any(start in text for start in starts)]
    spelling = [text for text in suspects if any(string in text for string in strings)]
    return 2 * len(spelling) > len(texts)


def _sequences_of(documents: Documents) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yields the number of each record that has tokens, with the tokens of each of its sequences."""
    breaks: dict[int, list[int]] = {}
    for record, position in documents.breaks:
        breaks.setdefault(record, []).append(position)
    start = 0
    for record, length in enumerate(documents.lengths.tolist()):
        if length:
            yield record, np.split(documents.tokens[start : start + length], breaks.get(record, []))
        start += length


def _plain_ids(tokens: np.ndarray) -> np.ndarray:
    """Returns stored tokens without the bit that marks those that are no label."""
    return tokens.astype(np.int64) & (UNTRAINED - 1)


def _ends_of_runs(values: np.ndarray) -> list[int]:
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return [*changes.tolist(), len(values)]


def _find_wrong_label(stretches: Sequence[Stretch], turns: Sequence[Turn], train_on: str) -> str | None:
    """Returns the first fault in a chat's labels.

    This is independent of the code that made the labels: it looks for each turn's words in the decoded text.
    """
    text = _LabelledText(stretches)
    for number, turn in enumerate(turns):
        wanted = _should_be_trained(turns, number, train_on)
        if wanted and turn.untrained:  # only parts of it are trained on
            continue
        answer, reasoning = _phrases_of(turn)
        if not wanted and not all(text.has(phrase) for phrase in answer):
            continue  # the template has dropped the turn, and any of its words that remain are an answer's
        name = f"turn {number}, by the {turn.role},"
        for phrase in (*answer, *reasoning):
            if phrase in reasoning and len(phrase) < MIN_REASONING_PHRASE:
                continue
            if text.is_mislabelled(phrase, wanted):
                return f"{name} is {'not ' if wanted else ''}trained on: {shown(phrase)}"
        if wanted and answer and not any(text.has(phrase) for phrase in answer):
            return f"{name} is missing from what the template makes: {shown(answer[0])}"
    return None


def _should_be_trained(turns: Sequence[Turn], number: int, train_on: str) -> bool:
    turn = turns[number]
    if turn.trained is not None:
        return turn.trained
    if train_on == "all":
        return True
    if turn.role != "assistant":
        return False
    if train_on == "last":
        return not any(turns[later].role == "assistant" for later in range(number + 1, len(turns)))
    return True


def _phrases_of(turn: Turn) -> tuple[list[str], list[str]]:
    """Returns phrases of a turn's words and calls, and phrases of its reasoning, which templates may drop."""
    text = "\n".join(part for part in turn.parts if isinstance(part, str))
    reasoning = [turn.extras.get("reasoning_content"), turn.extras.get("thinking")]
    inline = INLINE_REASONING.match(text) if turn.role == "assistant" else None
    if inline:
        reasoning.insert(0, inline[0])
        text = text[inline.end() :]
    called = [call["function"]["name"] for call in turn.extras.get("tool_calls", ())]
    return _outer_phrases([text, *called]), _outer_phrases(part for part in reasoning if isinstance(part, str))


def _outer_phrases(texts: Iterable[str]) -> list[str]:
    """Returns the first and the last few phrases of each text."""
    outer = []
    for text in texts:
        phrases = PHRASE.findall(TAG.sub("\n", text))
        outer += phrases[:PHRASES_AT_EACH_END]
        outer += phrases[PHRASES_AT_EACH_END:][-PHRASES_AT_EACH_END:]
    return outer


class _LabelledText:
    """A sequence's normalised text, which knows of each character whether it is trained on."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        texts = [_normalise(stretch.text) for stretch in stretches]
        self._text = "".join(texts)
        self._trained = np.repeat([stretch.trained for stretch in stretches], [len(text) for text in texts])

    def has(self, phrase: str) -> bool:
        return _normalise(phrase) in self._text

    def is_mislabelled(self, phrase: str, wanted: bool) -> bool:
        """Returns whether the phrase occurs, but nowhere with the wanted label. The same words may be said twice."""
        phrase = _normalise(phrase)
        if not phrase or phrase not in self._text:
            return False
        start = self._text.find(phrase)
        while start >= 0:
            # A token may reach into the phrase from beside it, so most of its characters decide.
            is_trained = np.count_nonzero(self._trained[start : start + len(phrase)]) > len(phrase) / 2
            if is_trained == wanted:
                return False
            start = self._text.find(phrase, start + 1)
        return True


def _normalise(text: str) -> str:
    """Returns the text without what a tokenizer may change: case, accents and white space."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(text.casefold().split())
