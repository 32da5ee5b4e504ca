"""Tokenizes in pieces, with the ids of the whole, since a library takes many bytes for each byte of a text.

No rule of any tokenizer is assumed. A text is cut only where tokenizing it shows that the cut changes no id.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .base import Tokens, string_buffers

BATCH_BYTES = 1 << 20
CONTEXT_BYTES = 1 << 10
"""A piece is tokenized behind so much of the text before it, whose ids are then dropped."""
MORE_CONTEXT = (0, 1, 2, 3, 7)
"""In a long run of one character, Unigram's first tokens depend on how long the run is."""
SAME_IDS = 8
MOST_TRIES = 48
_PLACES = (re.compile(rb"(?<=\S) |(?<=\w)\n"), re.compile(rb"[^\x80-\xbf]"))
"""Where a cut is tried: at the end of a word, and then before any character."""

Encode = Callable[[pa.LargeStringArray], Tokens]


def encode_in_pieces(encode: Encode, strings: pa.LargeStringArray, long_bytes: int, dtype: np.dtype[Any]) -> Tokens:
    text, offsets = string_buffers(strings)
    is_long = np.diff(offsets) > long_bytes
    if len(text) <= 2 * BATCH_BYTES and not is_long.any():
        return encode(strings)
    starts = np.flatnonzero(is_long[1:] | is_long[:-1] | (np.diff(offsets[:-1] // BATCH_BYTES) > 0)) + 1
    ids, lengths = [], []
    for first, end in itertools.pairwise([0, *starts.tolist(), len(strings)]):
        if is_long[first]:
            pieces = _pieces(encode, text[offsets[first] : offsets[end]].data, long_bytes // 4)
            parts = [part.astype(dtype) for part in pieces]
            ids += parts
            lengths.append(np.array([sum(map(len, parts))]))
        else:
            found, counts = encode(strings.slice(first, end - first))
            ids.append(found.astype(dtype))
            lengths.append(counts)
    return np.concatenate(ids), np.concatenate(lengths)


def _pieces(encode: Encode, text: memoryview, piece_bytes: int) -> Iterator[NDArray[Any]]:
    def at_character(place: int) -> int:
        place = max(0, min(place, len(text)))
        while place < len(text) and text[place] & 0xC0 == 0x80:
            place -= 1
        return place

    def ids(start: int, end: int) -> NDArray[Any]:
        piece = text[at_character(start) : at_character(end)]
        buffers = [None, pa.py_buffer(np.array([0, len(piece)], np.int64)), pa.py_buffer(piece)]
        return encode(pa.Array.from_buffers(pa.large_string(), 1, buffers))[0]

    start, skipped, goal = 0, 0, piece_bytes
    while goal + piece_bytes < len(text):
        near = (pattern.finditer(text, goal, goal + piece_bytes // 2) for pattern in _PLACES)
        for cut in (found.start() for each in near for found in itertools.islice(each, MOST_TRIES)):
            before = ids(cut - CONTEXT_BYTES, cut)
            # What follows the cut must leave the ids before it alone, and so must what lies before the context.
            mores = MORE_CONTEXT[:1] if _PLACES[0].match(text, cut) else MORE_CONTEXT
            across = (ids(cut - CONTEXT_BYTES, cut + CONTEXT_BYTES + more)[: len(before)] for more in mores)
            if len(before) and all(np.array_equal(each, before) for each in across):
                piece, same = ids(start - CONTEXT_BYTES, cut), min(SAME_IDS, (len(before) + 1) // 2)
                if np.array_equal(piece[-same:], before[-same:]):
                    yield piece[skipped:]
                    start, skipped = cut, len(before)
                    break
        goal = max(goal, start) + max(piece_bytes, goal - start)
    yield ids(start - CONTEXT_BYTES, len(text))[skipped:]
