"""Encodes the usual samples of a tar by columns."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..examples.fields import TEXT_SUFFIXES, last_part, look_up
from ..examples.media_fields import MediaFields
from ..formats.records import Bad, Samples
from ..media.base import Measure, Modality
from ..tokenize.base import string_buffers
from .documents import MEDIA_ROW, MediaTable
from .draws import Encoded, content_of_captions, content_of_column
from .tokenize import ExampleTokenizer

MAX_REMEMBERED_MEASURES = 1 << 16
MAX_PICTURE_SIDE = 1 << 24
"""A picture with a longer side is measured on its own, since its header does not fit in one key."""


class CaptionEncoder:
    """A CaptionEncoder is the fast path for the usual samples of a tar: a text, or a text and one picture.

    It works by columns, so no Python runs for each sample. It gives the documents that the general path gives, and
    leaves a batch to that path if any sample is unusual.
    """

    def __init__(self, tokenizer: ExampleTokenizer, modalities: Sequence[Modality]) -> None:
        self._tokenizer = tokenizer
        self._modalities = modalities
        self._measures: dict[int, Measure] = {}

    def encode(self, samples: Samples, text_name: str, media: MediaFields) -> Encoded | None:
        """Returns the documents, or None if any sample is unusual."""
        media_fields = media.guesser.among(["__key__", *samples.fields])
        if len(media_fields) > 1 or (media.expected and not media_fields):
            return None
        caption_field = _field_called(text_name, samples)
        if caption_field is None or last_part(caption_field) not in TEXT_SUFFIXES:
            return None
        try:
            captions = _as_plain_text(samples.contents(samples.members(caption_field)))
            if captions is None:
                return None
            if not media_fields:
                return Encoded(self._tokenizer.tokenize_column(captions), lambda: content_of_column(captions))
            if self._tokenizer.may_be_grounded(captions):
                return None
            [(images, picture_name)] = media_fields
            return self._encode_with_pictures(samples, captions, images, picture_name)
        except Bad:
            return None

    def _encode_with_pictures(
        self, samples: Samples, captions: pa.LargeStringArray, images: Modality, picture_name: str
    ) -> Encoded | None:
        if images.name != "image" or not images.has_plain_placeholders:
            return None
        picture_field = _field_called(picture_name, samples)
        if picture_field is None or last_part(picture_field) in (*TEXT_SUFFIXES, "json"):
            return None
        members = samples.members(picture_field)
        measures = self._measure(images, samples, members)
        documents = self._tokenizer.tokenize_column(captions)
        content = functools.partial(content_of_captions, captions, samples, members)

        numbers = np.flatnonzero(documents.lengths)  # a sample whose caption is empty or bad loses its picture
        members = members[numbers]
        rows = np.empty(len(numbers), MEDIA_ROW)
        rows["document"] = numbers
        rows["position"] = self._tokenizer.delimiters.head_length
        rows["kind"] = self._modalities.index(images)
        for name, column in zip(Measure._fields, measures[numbers].T, strict=True):
            rows[name] = column
        rows["size"] = samples.sizes[members]
        rows["offset"] = samples.offsets[members]

        patterns = []
        if images.wrapper:
            patterns = list(map(functools.cache(images.wrapped), rows["tokens"].tolist()))
            rows["tokens"] += 2  # start and end markers
        blobs = None if samples.path else [samples.blob(member) for member in members.tolist()]
        return Encoded(documents.with_placeholders(MediaTable(rows, blobs), patterns, self._modalities), content)

    def _measure(self, images: Modality, samples: Samples, members: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a row of Measure's fields for each picture. Pictures with the same header are measured once."""
        height, width, orientation = samples.image_headers(members).astype(np.int64).T
        has_header = (np.minimum(height, width) > 0) & (np.maximum(height, width) < MAX_PICTURE_SIDE)
        # A picture whose header does not tell its size gets a negative key of its own.
        keys = np.where(has_header, height << 28 | width << 4 | orientation, -1 - members)
        distinct_keys, firsts, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
        measures = []
        for key, member in zip(distinct_keys.tolist(), members[firsts].tolist(), strict=True):
            measure = self._measures.get(key) or images.measure(samples.blob(member))
            if key > 0 and len(self._measures) < MAX_REMEMBERED_MEASURES:
                self._measures[key] = measure
            measures.append(measure)
        table = np.fromiter(itertools.chain.from_iterable(measures), np.int64).reshape(len(measures), -1)
        return table[key_numbers]


def _field_called(name: str, samples: Samples) -> str | None:
    """Returns the field of these samples that a name means, or None if only each sample's content can tell."""
    if name in samples.fields:
        return name
    if "." in name:  # it may reach into a field
        return None
    found = look_up({field: field for field in ("__key__", *samples.fields)}, name)
    return str(found) if found in samples.fields else None


def _as_plain_text(contents: pa.LargeBinaryArray) -> pa.LargeStringArray | None:
    """Returns the contents as strings, or None unless all are UTF-8 with no byte order mark and some are not empty."""
    try:
        strings = contents.cast(pa.large_string())
    except pa.ArrowInvalid:
        return None
    text, offsets = string_buffers(strings)
    if not len(text) or not text.all():  # zeros may be UTF-16's
        return None
    starts = offsets[:-1][np.diff(offsets) > 0]
    suspects = starts[text[starts] == 0xEF]
    has_byte_order_mark = ((text[suspects + 1] == 0xBB) & (text[suspects + 2] == 0xBF)).any()
    return None if has_byte_order_mark else strings
