"""Gives each document the 32-bit draw that decides its split, from a hash of what its record holds.

The hash covers what is trained on, as the record has it: the text, the words of the turns, the prompt with the chosen
answer, and the size and start of each picture, video or sound. It covers no name, position or metadata, and nothing
that a tokenizer or a template adds. So equal records are in the same split, wherever they lie and however they are
read. Saved runs rest on these rules, so they must never change.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import _native
from ..examples.example import Attachment, Example, ExampleBatch, Extras, Form, Ids, Mask, Text
from ..examples.extras import Payload
from ..examples.fields import Kind, kind_of_type
from ..examples.split_fields import Marks
from ..formats.records import Blob, Samples
from ..tokenize.base import string_buffers
from .documents import Documents

Hashes = NDArray[np.uint32]

MARK_BITS = 0b11
"""These bits of a draw hold the Mark of its record."""
MEDIA_HEAD_BYTES = 1024
"""So much of a picture, a video or a sound is hashed. The index of a tar reads no more than that."""
MAX_LABEL_CHARACTERS = 32
"""A text that is no longer than this may be a label that many records share, so their kept arrays count too."""
SPACE = " \t\n\r\f\v\0"
"""The native hash ignores these at the ends of a text. `str.strip` alone would take more."""
MAX_ARRAY_START = 1 << 16
MAX_HASHED_ITEMS = 64


class Content(NamedTuple):
    """Content is what the splits of a batch of records are drawn from, with an entry for each record."""

    hashes: Hashes
    """These cover the texts and the media."""
    has_ids: Mask
    """A record of stored ids is hashed from its documents, which have lost their padding."""


class Encoded(NamedTuple):
    """An Encoded is a batch of documents that have no draws yet."""

    documents: Documents
    content: Callable[[], Content] | None
    """This is called only for an index, since the Collator has no splits. A .bin has no content to go by."""


def content_of_column(column: pa.Array) -> Content:
    """Returns the content of records that hold only this text, or these ids."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    count = len(column)
    if kind_of_type(column.type) is Kind.IDS:
        return Content(np.full(count, _hashes_of([b""])[0]), np.ones(count, bool))
    return Content(_native.hash_texts(*string_buffers(column.cast(pa.large_binary()))), np.zeros(count, bool))


def content_of_captions(captions: pa.Array, samples: Samples, pictures: NDArray[np.int64]) -> Content:
    """Returns the content of samples that each have a caption, and a picture in the member of that number."""
    content = content_of_column(captions)
    heads = _native.hash_texts(*samples.heads(), max_bytes=MEDIA_HEAD_BYTES)[pictures]
    return content._replace(hashes=content.hashes + _with_sizes(heads, samples.sizes[pictures]))


def content_of_rows(texts: pa.Array, extras: Extras) -> Content:
    """Returns the content of records that hold a text and `keep` fields."""
    content = content_of_column(texts)
    if extras.kept:
        _, offsets = string_buffers(texts)
        # No character has more than four bytes.
        for record in np.flatnonzero(np.diff(offsets) <= 4 * MAX_LABEL_CHARACTERS).tolist():
            content.hashes[record : record + 1] += _hash_of_kept(extras, record, texts[record].as_py().strip(SPACE))
    return content


def content_of_examples(batch: ExampleBatch) -> Content:
    """Returns the content of any records. The first Example of a record stands for it."""
    texts = [b""] * batch.record_count
    has_ids = np.zeros(batch.record_count, bool)
    hashes = np.zeros(batch.record_count, np.uint32)
    owners = []
    blobs: list[Blob] = []
    previous = -1
    for record, example in zip(batch.records, batch.examples, strict=True):
        if record == previous:
            continue
        previous = record
        text = _text_of(example)
        texts[record] = text.encode(errors="replace")
        media_before = len(blobs)
        for part in example.parts:
            if isinstance(part, Attachment):
                owners.append(record)
                blobs.append(part.blob)
            elif isinstance(part, Ids):
                has_ids[record] = True
        if batch.extras.kept and len(blobs) == media_before and not has_ids[record]:
            hashes[record] = _hash_of_kept(batch.extras, record, text)
    if blobs:
        heads = _hashes_of([blob.head(MEDIA_HEAD_BYTES) for blob in blobs])
        np.add.at(hashes, owners, _with_sizes(heads, np.array([blob.size for blob in blobs])))
    return Content(hashes + _hashes_of(texts), has_ids)


def draws_of(documents: Documents, content: Content, marks: Marks | None) -> Hashes:
    """Returns the draw of each of the documents' sequences.

    The two of a pair share a draw, as do the members of `one_of`. A sequence of a pack and a chunk of a long sequence
    have their own, from their tokens, so that a genome of a few records can be split.
    """
    sequences = documents.split_at_breaks()
    records = sequences.records
    draws = content.hashes[records]
    goes_by_tokens = content.has_ids[records]
    if documents.siblings == "chunks":
        is_chunk = np.bincount(records)[records] > 1
        draws[is_chunk] = 0
        goes_by_tokens |= is_chunk
    if goes_by_tokens.any():
        of_tokens = _native.hash_ids(np.ascontiguousarray(documents.tokens), np.append(0, sequences.lengths.cumsum()))
        draws[goes_by_tokens] += of_tokens[goes_by_tokens]
    if documents.paired or documents.siblings == "one_of":
        draws = draws[np.searchsorted(records, records)]
    draws &= ~np.uint32(MARK_BITS)
    if marks is not None:
        draws |= marks[records]
    draws[sequences.lengths == 0] = 0
    return draws


def _text_of(example: Example) -> str:
    """Returns an Example's words, which are the same whether a prompt and its answer are strings or turns.

    A system turn is left out, since one conversation is often stored with several.
    """
    if example.grounded:
        return "".join([text.strip(SPACE) for text in example.grounded.recorded_texts])
    if example.turns is None:
        has_own_prompt = example.form is not Form.DOCUMENT  # a caption's is the recipe's `caption_prompt`
        texts = [part.text for part in example.parts if isinstance(part, Text) and (part.trained or has_own_prompt)]
        return "".join([text.strip(SPACE) for text in texts])
    words = []
    for turn in example.turns:
        for part in turn.parts if turn.role != "system" else ():
            if isinstance(part, str):
                words.append(part.strip(SPACE))
    return "".join(words)


def _hashes_of(texts: Sequence[bytes]) -> Hashes:
    offsets = np.fromiter(itertools.accumulate(map(len, texts), initial=0), np.int64, len(texts) + 1)
    return _native.hash_texts(np.frombuffer(b"".join(texts), np.uint8), offsets)


def _with_sizes(heads: Hashes, sizes: NDArray[np.int64]) -> Hashes:
    """Returns the hashes of some media. Pictures from one camera have the same head, and differ in their sizes."""
    return heads + _native.hash_ids(sizes.astype(np.uint32), np.arange(len(sizes) + 1))


def _hash_of_kept(extras: Extras, record: int, text: str) -> np.uint32:
    """Returns what a record's `keep` fields add to its hash. They are metadata, unless its text cannot identify it."""
    if len(text) > MAX_LABEL_CHARACTERS:
        return np.uint32(0)
    values = [values[record] for values in extras.kept.values()]
    pieces = list(_array_heads(values))
    if not pieces and not text:
        pieces = [repr(value).encode() for value in values]
    # In an array, a zero or the byte of a space counts as much as any other.
    data = np.frombuffer(b"".join(pieces), np.uint8)
    hashed: np.uint32 = _native.hash_ids(data, np.array([0, len(data)]))[0]
    return hashed


def _array_heads(values: Sequence[object]) -> Iterator[bytes]:
    """Yields the start of each array among some kept values. A list of numbers is an array too."""
    for value in values:
        if isinstance(value, Payload):
            end = value.start + min(value.size, MEDIA_HEAD_BYTES)
            yield value.blob.head(end)[value.start :] if value.start < MAX_ARRAY_START else b"%d" % value.size
        elif isinstance(value, dict):
            yield from _array_heads(list(value.values()))
        elif isinstance(value, list) and value and isinstance(value[0], int | float):
            yield repr(value[:MAX_HASHED_ITEMS]).encode()
        elif isinstance(value, list):
            yield from _array_heads(value[:MAX_HASHED_ITEMS])
