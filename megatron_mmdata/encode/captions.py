"""Encodes the usual samples of a tar, a text or a text and one picture, by columns: no Python runs for each sample.

The documents are those that plain.py makes row by row. Whatever is unusual is left to it.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..formats.records import Bad, Samples
from ..media.base import Measure, Modality
from ..tokenize.base import string_buffers
from .attachments import Media
from .fields import Fields
from .placeholders import insert_placeholders
from .text import Documents, TextEncoder
from .values import TEXT_SUFFIXES, last_part, look_up

MOST_REMEMBERED = 1 << 16


class CaptionEncoder:
    def __init__(self, text: TextEncoder, media: Sequence[Modality]) -> None:
        self._text, self._media = text, media
        self._measures: dict[int, Measure] = {}

    def encode(self, samples: Samples, fields: Fields) -> Documents | None:
        """None if any sample is unusual."""
        media = fields.media_in(["__key__", *samples.fields])
        if not fields.shape.text or fields.shape.is_page or not self._text.tokenizer.reads_text:
            return None
        if len(media) > 1 or (fields.media and not media):
            return None
        caption = _field_called(fields.shape.text, samples)
        if caption is None or last_part(caption) not in TEXT_SUFFIXES:
            return None
        try:
            if (captions := _plain_text(samples.contents(samples.members(caption)))) is None:
                return None
            if not media:
                return self._text.encode_column(captions)
            [(images, name)] = media
            picture = _field_called(name, samples)
            if images.name != "image" or images.processing:
                return None
            if picture is None or last_part(picture) in (*TEXT_SUFFIXES, "json"):
                return None
            pictures = samples.members(picture)
            measures = self._measure(images, samples, pictures)
        except Bad:
            return None
        return self._with_pictures(self._text.encode_column(captions), images, samples, pictures, measures)

    def _measure(self, images: Modality, samples: Samples, pictures: NDArray[np.int64]) -> NDArray[np.int64]:
        """A Measure for each. Pictures with the same header are measured once."""
        height, width, orientation = samples.image_headers(pictures).astype(np.int64).T
        told = (np.minimum(height, width) > 0) & (np.maximum(height, width) < 1 << 24)
        headers = np.where(told, height << 28 | width << 4 | orientation, ~pictures)  # negative ones are all different
        distinct, firsts, which = np.unique(headers, return_index=True, return_inverse=True)
        measures = []
        for header, member in zip(distinct.tolist(), pictures[firsts].tolist(), strict=True):
            measures.append(self._measures.get(header) or images.measure(samples.blob(member)))
            if header > 0 and len(self._measures) < MOST_REMEMBERED:
                self._measures[header] = measures[-1]
        return np.fromiter(itertools.chain.from_iterable(measures), np.int64).reshape(len(measures), -1)[which]

    def _with_pictures(
        self,
        documents: Documents,
        images: Modality,
        samples: Samples,
        pictures: NDArray[np.int64],
        measures: NDArray[np.int64],
    ) -> Documents:
        """A caption follows its placeholders, which follow CLS if there is one."""
        kept = np.flatnonzero(documents.lengths)
        pictures = pictures[kept]
        places = np.broadcast_arrays(kept, int(documents.opened), self._media.index(images))
        table = np.column_stack([*places, measures[kept], samples.sizes[pictures], samples.offsets[pictures]])
        blobs = None if samples.path else list(map(samples.blob, pictures.tolist()))
        patterns = list(map(functools.cache(images.wrapped), table[:, 3].tolist())) if images.wrapper else []
        table[:, 3] += 2 * bool(images.wrapper)
        return insert_placeholders(documents, Media(table, blobs, patterns), self._media)


def _field_called(name: str, samples: Samples) -> str | None:
    if name in samples.fields:
        return name
    if "." in name:  # it may reach into a field, and then each sample's content decides
        return None
    found = look_up({field: field for field in ("__key__", *samples.fields)}, name)
    return found if found in samples.fields else None


def _plain_text(contents: pa.LargeBinaryArray) -> pa.LargeStringArray | None:
    """None unless all are UTF-8 with no byte order mark, and some are not empty."""
    try:
        strings = contents.cast(pa.large_string())
    except pa.ArrowInvalid:
        return None
    text, offsets = string_buffers(strings)
    starts = offsets[:-1][np.diff(offsets) > 0]
    marked = starts[text[starts] == 0xEF]
    has_mark = ((text[marked + 1] == 0xBB) & (text[marked + 2] == 0xBF)).any()
    return strings if len(text) and text.all() and not has_mark else None  # zeros may be UTF-16's
