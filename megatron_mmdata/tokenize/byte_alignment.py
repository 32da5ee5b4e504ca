"""Tokenizes chats with a byte-level tokenizer, and aligns the tokens by their lengths, since offsets are slow to get.

Such a tokenizer treats the stretches between added tokens apart, and with the usual splitting rules also the words.
So each distinct word is encoded once.
"""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .base import Tokenizer, Tokens, as_array, string_buffers
from .engines import Engine
from .fastokens import has_usual_rules
from .offsets import Alignment, Span, any_of, steps

MOST_WORDS, LONGEST_WORD = 1 << 17, 48
"""Of those whose ids are remembered."""
RUN = 256
LONG_TEXT = 1 << 20
_PLAIN_WORD = re.compile(" [!-~]+")
"""Any two of these can follow each other and keep their ids."""


class ByteAligner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Its engine must be `suitable`."""
        self._plain, self._engine = tokenizer.for_indexing(), (engine := tokenizer.text_engine())
        added = engine.added_tokens()
        self._composes = engine.settings["normalizer"] is not None
        self._by_words = has_usual_rules(engine.settings["pre_tokenizer"]) and not any(
            re.search(r"\S ", token.content) for token in added.values()
        )
        self._added = {token.content: np.uint32(number).tobytes() for number, token in added.items()}
        self._known = dict(self._added)
        self._split = re.compile(f"({any_of(self._added).pattern})").split
        self._bytes = np.zeros(tokenizer.vocabulary.size, np.int64)
        """Each token's length, from when it is first met: listing a large vocabulary takes half a second."""
        for number, token in added.items():
            self._bytes[number] = len(token.content.encode())

    @staticmethod
    def suitable(engine: Engine) -> bool:
        """Whether its tokens spell a text byte for byte, and an added string is a token wherever it stands."""
        settings, added = engine.settings, engine.added_tokens().values()
        cutting = list(steps(settings["pre_tokenizer"]))
        kinds = {step["type"] for step in cutting if "type" in step}
        # The library looks for those that are `normalized` in a second pass, which matters only if two can overlap.
        first, second = ([token.content for token in added if token.normalized == flag] for flag in (False, True))
        return (
            settings["normalizer"] in (None, {"type": "NFC"})
            and "ByteLevel" in kinds
            and kinds <= {"Sequence", "ByteLevel", "Split", "Digits"}
            and not any(step.get("add_prefix_space") for step in cutting)
            and not any(step.get("trim_offsets") for step in steps(settings["post_processor"]))
            and not any(token.lstrip or token.rstrip or token.single_word for token in added)
            and (settings["normalizer"] is None or all(unicodedata.is_normalized("NFC", text) for text in second))
            and not _run_into(second, first)
        )

    def align(self, texts: Sequence[str]) -> list[Alignment | None]:
        """None for a text that its tokens do not spell, such as one that the tokenizer normalises."""
        if any(len(text) > LONG_TEXT for text in texts):
            return [self._align_long(text) if len(text) > LONG_TEXT else self.align([text])[0] for text in texts]
        stretches, counts = list[str](), [0]
        for text in texts:
            stretches += [*self._split(text), ""]  # every second one is an added token
            counts.append(len(stretches))
        data, offsets = string_buffers(pa.array(stretches, pa.large_string()))
        starts = np.zeros(len(data) + 1, bool)
        if self._by_words:
            starts[1:-1] = _word_starts(data)
            starts[_ranges(offsets[1::2], np.diff(offsets)[1::2])] = False
        starts[offsets] = True
        cuts = np.flatnonzero(starts)
        words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
        coded = words.dictionary_encode()
        distinct_ids, sizes = self._encode(coded.dictionary.to_pylist())
        chosen = np.frombuffer(coded.indices.buffers()[1] or b"", np.int32, len(words))
        lengths, firsts = sizes[chosen], (np.cumsum(sizes) - sizes)[chosen]
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        ids = distinct_ids[_ranges(firsts, lengths)]
        text_bounds = offsets[counts]
        each = np.split(ids, bounds[cuts.searchsorted(text_bounds[1:-1])])
        return list(map(self._one, texts, each, np.diff(text_bounds).tolist()))

    def _align_long(self, text: str) -> Alignment | None:
        """Word by word would take fifty bytes for each of its own."""
        stretches, size = self._split(text), len(text.encode())
        ids, lengths = self._encode_texts(stretches[::2])
        added = np.frombuffer(b"".join(map(self._added.__getitem__, stretches[1::2])), np.uint32)
        return self._one(text, np.insert(ids, lengths.cumsum()[:-1], added), size)

    def _encode(self, words: list[str]) -> Tokens:
        if len(self._known) > MOST_WORDS:
            self._known = dict(self._added)
        known = self._known
        found = list(map(known.get, words, itertools.repeat(b"")))
        new = [word for word, ids in zip(words, found, strict=True) if not ids]
        fresh = self._encode_in_runs([word for word in new if self._by_words and _PLAIN_WORD.fullmatch(word)])
        others = [word for word in new if word not in fresh]
        fresh |= _by_word(others, *self._encode_texts(others))
        known.update(pair for pair in fresh.items() if len(pair[0]) <= LONGEST_WORD)
        found = [ids or fresh[word] for word, ids in zip(words, found, strict=True)]
        return np.frombuffer(b"".join(found), np.uint32), np.fromiter(map(len, found), np.int64, len(found)) // 4

    def _encode_in_runs(self, words: list[str]) -> dict[str, bytes]:
        """Each text costs the library as much as several words. Empty if the tokens do not spell the words."""
        ids, _ = self._encode_texts(["".join(words[start : start + RUN]) for start in range(0, len(words), RUN)])
        token_ends, word_ends = self._bytes[ids].cumsum(), np.fromiter(map(len, words), np.int64).cumsum()
        if token_ends[-1:].tolist() != word_ends[-1:].tolist():
            return {}
        return _by_word(words, ids, np.diff(token_ends.searchsorted(word_ends, "right"), prepend=0))

    def _encode_texts(self, texts: list[str]) -> Tokens:
        ids, lengths = self._plain.encode(as_array(texts))
        for token in np.unique(ids[(self._bytes == 0)[ids]]).tolist():
            self._bytes[token] = len(self._engine.id_to_token(token) or "")
        return ids.astype(np.uint32, copy=False), lengths

    def _one(self, text: str, ids: NDArray[np.uint32], size: int) -> Alignment | None:
        ends = self._bytes[ids].cumsum()
        if not len(ids) or ends[-1] != size or (self._composes and not unicodedata.is_normalized("NFC", text)):
            return None
        return _ByBytes(text, ids, ends)


def _by_word(words: list[str], ids: NDArray[np.uint32], lengths: NDArray[np.int64]) -> dict[str, bytes]:
    data, cuts = ids.astype(np.uint32, copy=False).tobytes(), [0, *(4 * lengths.cumsum()).tolist()]
    return {word: data[start:end] for word, (start, end) in zip(words, itertools.pairwise(cuts), strict=True)}


def _word_starts(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Which bytes, from the second on, no usual rule joins to the byte before. Only ASCII is taken as known."""
    before, after = data[:-1], data[1:]
    is_letter = (data | 0x20) - ord("a") < 26  # it wraps around
    ends_letters = is_letter[:-1] & ~is_letter[1:] & (after < 0x80) & (after != ord("'"))
    return ends_letters | ((after == ord(" ")) & (before > ord(" ")) & (before < 0x7F))


def _ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The numbers of each range, one range after another."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def _run_into(strings: list[str], others: list[str]) -> bool:
    """Whether one of `others` can start within one of `strings`."""
    starts = {other[:end] for other in others for end in range(1, len(other) + 1)}
    within = any_of(others).search
    return any(within(text) or any(text[cut:] in starts for cut in range(len(text))) for text in strings)


class _ByBytes(Alignment):
    def __init__(self, text: str, ids: NDArray[np.uint32], ends: NDArray[np.int64]) -> None:
        self.ids, self._text, self._ends = ids, text, ends

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        """The spans must lie within the text, and none may be empty."""
        places, at, size = [], 0, 0
        for start, end in spans:
            size += len(self._text[at:start].encode())
            places.append(size)
            size, at = size + len(self._text[start:end].encode()), end
            places.append(size - 1)
        tokens = self._ends.searchsorted(places, "right").tolist()
        mask = np.zeros(len(self.ids), bool)
        for first, last in zip(tokens[::2], tokens[1::2], strict=True):
            mask[first : last + 1] = True
        return mask
