"""Defines Documents, the tokenized records that an index stores, and the steps that rearrange their tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..chat.messages import Turn
from ..examples.example import Attachment, IdArray
from ..formats.records import Blob
from ..media.base import Measure, Modality, Pattern
from ..tokenize.base import UNTRAINED

Lengths = NDArray[np.int64]

MEDIA_ROW = np.dtype(
    [(name, np.int64) for name in ("document", "position", "kind", *Measure._fields, "size", "offset")]
)
"""`position` is that of the first placeholder in the document. `size` and `offset` are those of the media's bytes."""


class PlacedAttachment(NamedTuple):
    """A PlacedAttachment goes before the token at `position` of a document that has no placeholders yet."""

    document: int
    position: int
    attachment: Attachment


@dataclass(frozen=True)
class MediaTable:
    """A MediaTable lists the pictures, videos and sounds of some documents, in their order."""

    rows: NDArray[np.void] = field(default_factory=lambda: np.empty(0, MEDIA_ROW))
    blobs: Sequence[Blob] | None = None
    """This is None if all can be read from the shard by their `offset` and `size`."""

    @classmethod
    def of(cls, placed: Sequence[PlacedAttachment]) -> "MediaTable":
        rows = [
            (document, position, attachment.kind, *attachment.measure, attachment.blob.size, attachment.blob.offset)
            for document, position, attachment in placed
        ]
        return cls(np.array(rows, MEDIA_ROW), [each.attachment.blob for each in placed])

    def __len__(self) -> int:
        return len(self.rows)

    def moved(self, documents: IdArray, positions: IdArray) -> "MediaTable":
        """Returns the same media at other places."""
        rows = self.rows.copy()
        rows["document"] = documents
        rows["position"] = positions
        return MediaTable(rows, self.blobs)


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Statistics are what was noticed while some documents were made. They feed checks, and change no row."""

    text_tokens: int = 0
    """This counts the tokens of the texts to which `bos` and `eos` apply."""
    missing_media: int = 0
    """So many of the bad records name a file that is missing, or failed in `map`. They may be good another time."""
    dropped: int = 0
    """So many records are left out on purpose, by `map` or by their own labels."""
    has_split_field: bool = False
    marked_valid: int = 0
    marked_test: int = 0
    """These two count the documents whose records name that split for themselves."""
    guessed: str = ""
    """This names the field with the text, if nothing but its content says so."""
    unit_of_objects: int | str | None = None
    """The boxes of the records' `objects` have been written in this unit. `mmdata show` draws them by it."""
    turns: Mapping[int, Sequence[list[Turn]]] = field(default_factory=dict)
    """This has the conversation of each of a record's sequences. `mmdata check` holds the labels against it."""


class Sequences(NamedTuple):
    """Sequences are what an index stores as documents: the records' tokens, cut at their breaks."""

    lengths: Lengths
    records: IdArray
    """This has the number of each sequence's record."""
    media: MediaTable


@dataclass(frozen=True, kw_only=True)
class Documents:
    """Documents holds one document for each record of a batch. That of an empty or bad record has no tokens."""

    tokens: IdArray
    """The documents lie here one after another. A token that is never a label has the bit UNTRAINED."""
    lengths: Lengths
    bad: Mapping[int, str] = field(default_factory=dict)
    """This has the cause of each bad record, by the record's number."""
    media: MediaTable = field(default_factory=MediaTable)
    in_place: bytes | None = None
    """If the tokens stay in the shard, this is a sample of them, and `tokens` only gives their type."""

    breaks: Sequence[tuple[int, int]] = ()
    """Each is a record and a position in its tokens at which another sequence starts. They are in order."""
    paired: bool = False
    """This says whether each record is a chosen sequence and, after its one break, a rejected one."""
    siblings: str = ""
    """This is `one_of` or `chunks`, if a record's sequences are that."""

    has_cls_sep: bool = False
    """This says whether every document starts with CLS and ends with SEP, which it keeps if it is cut."""
    all_trained: bool = True
    """This says whether the documents are plain text, with no masks and no media."""
    is_splittable: bool = False
    """This says whether some are running text, which may be split across rows though it has masks or media."""
    is_text_only: bool = False
    """This says whether they were made of strings, and would be the same with any media section in the recipe."""

    kept: Mapping[str, Sequence[object]] = field(default_factory=dict)
    weights: Sequence[float] | None = None
    """These two are the records' Extras."""
    statistics: Statistics = field(default_factory=Statistics)

    draws: NDArray[np.uint32] | None = None
    """This decides the split of each sequence, as encode/draws.py describes. A .bin and the Collator have none."""
    inputs: bytes = b""
    """This lists the files that were looked at besides the shard, as encode/inputs.py describes."""

    def split_at_breaks(self) -> Sequences:
        """Returns each sequence as a document of its own."""
        records = np.arange(len(self.lengths))
        breaks = [(record, position) for record, position in self.breaks if position < self.lengths[record]]
        if not breaks:
            return Sequences(self.lengths, records, self.media)

        broken_records, positions = np.array(breaks, np.int64).T
        record_starts = starts_of(self.lengths)
        starts = np.insert(record_starts, broken_records + 1, record_starts[broken_records] + positions)
        media_starts = record_starts[self.media.rows["document"]] + self.media.rows["position"]
        media_sequences = np.searchsorted(starts, media_starts, "right") - 1
        return Sequences(
            lengths=np.diff(starts, append=self.lengths.sum()),
            records=np.insert(records, broken_records + 1, broken_records),
            media=self.media.moved(media_sequences, media_starts - starts[media_sequences]),
        )

    def with_placeholders(
        self, media: MediaTable, patterns: Sequence[Pattern | None], modalities: Sequence[Modality]
    ) -> "Documents":
        """Returns the documents with the untrained tokens that stand for their media.

        The positions in `media` count a document's text alone, and those of the result count the placeholders too.
        `patterns` has one entry for each of the media, or none at all if they are all plain runs of placeholders.
        """
        documents = media.rows["document"]
        counts = media.rows["tokens"]
        placeholders = np.array([each.token_id for each in modalities], np.uint32)[media.rows["kind"]].repeat(counts)
        for pattern, end in zip(patterns, counts.cumsum().tolist(), strict=False):
            if pattern:
                placeholders[end - len(pattern.ids) : end] = pattern.ids

        # The result is stretches of text and of placeholders in turn.
        text_before = starts_of(self.lengths)[documents] + media.rows["position"]
        stretch_lengths = np.empty(2 * len(media) + 1, np.int64)
        stretch_lengths[0::2] = np.diff(text_before, prepend=0, append=len(self.tokens))
        stretch_lengths[1::2] = counts
        is_text = (np.arange(len(stretch_lengths)) % 2 == 0).repeat(stretch_lengths)
        tokens = np.empty(len(is_text), np.uint32)
        tokens[is_text] = self.tokens
        tokens[~is_text] = placeholders | UNTRAINED

        lengths = self.lengths.copy()
        np.add.at(lengths, documents, counts)
        positions = text_before + starts_of(counts) - starts_of(lengths)[documents]
        return replace(self, tokens=tokens, lengths=lengths, media=media.moved(documents, positions), all_trained=False)

    def joined_by_record(self, records: IdArray, record_count: int) -> "Documents":
        """Joins the documents that have the same number in `records`, with a break before each but the first."""
        lengths = np.bincount(records, self.lengths, record_count).astype(np.int64)
        positions = starts_of(self.lengths) - starts_of(lengths)[records]
        is_later = (self.lengths > 0) & (positions > 0)
        breaks = list(zip(records[is_later].tolist(), positions[is_later].tolist(), strict=True))
        owners = self.media.rows["document"]
        media = self.media.moved(records[owners], positions[owners] + self.media.rows["position"])
        return replace(self, lengths=lengths, breaks=breaks, media=media)

    def in_chunks(self, chunk_length: int) -> "Documents":
        """Returns the documents with a break after every `chunk_length` tokens.

        If they have CLS and SEP, each chunk gets its own, which count towards its length.
        """
        delimiter_count = 2 if self.has_cls_sep else 0
        text_per_chunk = chunk_length - delimiter_count
        starts = starts_of(self.lengths)
        lengths = self.lengths.copy()
        breaks = []
        insert_before = []
        inserted = []
        for record in np.flatnonzero(self.lengths > chunk_length).tolist():
            start = starts[record]
            text_cuts = np.arange(text_per_chunk, self.lengths[record] - delimiter_count, text_per_chunk)
            breaks += [(record, chunk_length * number) for number in range(1, len(text_cuts) + 1)]
            if self.has_cls_sep:
                sep_and_cls = self.tokens[[start + self.lengths[record] - 1, start]]
                insert_before.append((start + 1 + text_cuts).repeat(2))
                inserted.append(np.tile(sep_and_cls, len(text_cuts)))
                lengths[record] += delimiter_count * len(text_cuts)
        tokens = self.tokens
        if inserted:
            tokens = np.insert(tokens, np.concatenate(insert_before), np.concatenate(inserted))
        return replace(self, tokens=tokens, lengths=lengths, breaks=breaks, siblings="chunks")


def starts_of(lengths: Lengths) -> Lengths:
    """Returns where each of some consecutive stretches starts."""
    return lengths.cumsum() - lengths
