"""Puts the tokens that stand for media into documents."""

from collections.abc import Sequence

import numpy as np

from ..media.base import Modality
from ..tokenize.base import UNTRAINED
from .attachments import Media
from .text import Documents


def insert_placeholders(documents: Documents, media: Media, modalities: Sequence[Modality]) -> Documents:
    """In `media`, positions count a document's text alone. Those of the result count the placeholders too."""
    documents.tokens, documents.plain = documents.tokens.astype(np.uint32), False
    if not media:
        return documents
    text, table = documents.tokens, media.table.copy()
    document, position, kind, count = table[:, :4].T
    places = (documents.lengths.cumsum() - documents.lengths)[document] + position
    # The result is stretches of text and of placeholders in turn.
    sizes = np.empty(2 * len(table) + 1, np.int64)
    sizes[::2], sizes[1::2] = np.diff(places, prepend=0, append=len(text)), count
    is_text = (np.arange(len(sizes)) % 2 == 0).repeat(sizes)
    documents.tokens = np.empty(len(is_text), np.uint32)
    documents.tokens[is_text] = text
    ids = np.array([modality.token_id for modality in modalities], np.uint32)[kind].repeat(count)
    for pattern, end in zip(media.patterns, count.cumsum().tolist(), strict=False):
        if pattern:
            ids[end - len(pattern.ids) : end] = pattern.ids
    documents.tokens[~is_text] = ids | UNTRAINED

    np.add.at(documents.lengths, document, count)
    position[:] = places + count.cumsum() - count - (documents.lengths.cumsum() - documents.lengths)[document]
    documents.media = Media(table, media.blobs)
    return documents
