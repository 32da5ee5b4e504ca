"""This module hashes names and the values of fields, so that a long list of them can be searched in little memory.

Index files and saved states hold these hashes, so they must never change.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..tokenize.base import string_buffers

Hashes = NDArray[np.uint64]

STRINGS_AT_ONCE = 1 << 13
"""The arrays for so many strings stay in the processor's cache."""
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def hash_values(values: pa.Array | pa.ChunkedArray | Sequence[object]) -> Hashes:
    """Returns a 64-bit hash of each value's text, with no white space around it. A null or an empty text gives 0.

    The text is what a user would write on a line, so the number 7 and the string "7" are one value.
    """
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.Array):
        is_plain = pa.types.is_integer(values.type) or values.type in (pa.string(), pa.large_string())
        if is_plain:
            texts = pc.ascii_trim_whitespace(values.cast(pa.large_string())).fill_null("")
            return hash_strings(texts)
        values = values.to_pylist()
    return hash_strings(pa.array([_text_of(value).strip() for value in values], pa.large_binary()))


def hash_strings(strings: pa.Array) -> Hashes:
    """Returns a 64-bit hash of each string as it is. An empty one gives 0."""
    hashes = np.empty(len(strings), np.uint64)
    text, offsets = string_buffers(strings.cast(pa.large_binary()))
    for first in range(0, len(strings), STRINGS_AT_ONCE):
        bounds = offsets[first : first + STRINGS_AT_ONCE + 1]
        hashes[first : first + STRINGS_AT_ONCE] = _hash_between(text[bounds[0] : bounds[-1]], bounds - bounds[0])
    return hashes


def are_among(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    """Returns whether each hash is one of the sorted ones."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    order = np.argsort(hashes)  # a search in order stays in the cache, and is several times as fast
    in_order = hashes[order]
    places = np.minimum(np.searchsorted(sorted_hashes, in_order), len(sorted_hashes) - 1)
    found = np.empty(len(hashes), bool)
    found[order] = sorted_hashes[places] == in_order
    return found


def _text_of(value: object) -> bytes:
    if value is None:
        return b""
    if isinstance(value, bytes):
        return value
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of a column of numbers that has a null
        value = int(value)
    return str(value).encode(errors="surrogateescape")


def _hash_between(text: NDArray[np.uint8], offsets: NDArray[np.int64]) -> Hashes:
    """Hashes each string as a sum over its words of eight bytes, each mixed with its distance to the end."""
    lengths = np.diff(offsets)
    word_counts = np.maximum(1, (lengths + 7) // 8)
    first_words = np.cumsum(word_counts) - word_counts
    starts = np.repeat(offsets[:-1] - 8 * first_words, word_counts) + 8 * np.arange(word_counts.sum())
    bytes_left = (np.repeat(offsets[1:], word_counts) - starts).astype(np.uint64)

    padded = np.concatenate([text, np.zeros(8, np.uint8)])
    word_at_each_byte = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))
    # The shift drops the bytes of the next string from a last word.
    words = word_at_each_byte[starts] << (8 - np.minimum(bytes_left, 8)) * np.uint64(8)
    sums = np.add.reduceat(_mix(words ^ _mix(bytes_left * GOLDEN_RATIO)), first_words)
    return np.where(lengths > 0, _mix(sums), np.uint64(0))


def _mix(words: Hashes) -> Hashes:
    """Returns the finalizer of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Hashes = words ^ (words >> np.uint64(31))
    return mixed
