"""Tells text that a template has rendered already from text that merely mentions a special token.

A template writes special tokens at the very start or end of a text, and a web page has them among its words. Each text
is judged alone, so its tokens do not depend on its neighbours.
"""

import re
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..examples.example import Example, Mask, Text
from ..tokenize.base import Tokenizer, string_buffers

EDGE_BYTES = 256
"""Only so much of each end of a text is looked at."""
MAX_BLANKS = 8
"""So much white space may come before the first special string, or after the last."""

_CLOSING_NAME = re.compile(r"(?<![a-z])(end|eo[stmd]|return\b|stop\b|sep\b)|^</s>$", re.IGNORECASE)
_BLANKS = b" \t\r\n"
_AFTER_A_MENTION = b" ,.:;?!)'"
_WORDS_BEFORE_A_MENTION = re.compile(rb"[^\n:\[]*[^\n:\[.!?]:? ")
"""This is one unfinished line with no label of a role, such as "A text ends with " before the token."""
_STRUCK_OUT = re.compile(rb"<s>[^\n\[]*?</s>[ ,.]* ?\w")
"""In HTML, `<s>` strikes words out, and the sentence goes on after them."""


def closing_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the special tokens that end a text or a turn of a chat, by id."""
    vocabulary = tokenizer.vocabulary
    return {
        token_id: string
        for token_id, string in tokenizer.special_tokens().items()
        if token_id in (vocabulary.eod_id, vocabulary.sep_id) or _CLOSING_NAME.search(string)
    }


class RenderedText:
    """RenderedText recognises the texts that spell out the special tokens of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, inline_ids: Collection[int]) -> None:
        """`inline_ids` are the placeholders, and any other special tokens that stand among a text's words."""
        vocabulary = tokenizer.vocabulary
        # These stand for words or media, and so may begin any text.
        stand_ins = {vocabulary.unknown_id, vocabulary.mask_id, *inline_ids}
        special = {key: string.encode() for key, string in tokenizer.special_tokens().items() if key not in stand_ins}
        self._special = tuple(sorted(special.values(), key=len, reverse=True))
        self._closing = tuple(sorted(map(str.encode, closing_tokens(tokenizer).values()), key=len, reverse=True))
        self._bos = None if (bos := tokenizer.added_bos()) is None else special.get(bos)
        self._may_be_first = _byte_set(string[0] for string in self._special)
        self._may_be_last = _byte_set(string[-1] for string in self._closing)
        self._is_blank = _byte_set(_BLANKS)

    def among(self, strings: pa.LargeStringArray) -> Mask:
        """Returns whether each string is rendered. Python runs only for those whose first or last byte allows it."""
        text, offsets = string_buffers(strings)
        is_rendered = np.zeros(len(strings), bool)
        if not len(text):
            return is_rendered
        may_open = self._has_at_edge(self._may_be_first, text, offsets[:-1], step=1)
        may_close = self._has_at_edge(self._may_be_last, text, offsets[1:] - 1, step=-1)
        for number in np.flatnonzero(may_open | may_close).tolist():
            own = text[offsets[number] : offsets[number + 1]]
            is_rendered[number] = self._matches(own[:EDGE_BYTES].tobytes(), own[-EDGE_BYTES:].tobytes())
        return is_rendered

    def _has_at_edge(self, is_wanted: Mask, text: NDArray[np.uint8], edges: NDArray[np.int64], step: int) -> Mask:
        """Returns whether a wanted byte is the first that is not blank, going on from each edge.

        An empty or blank string gets the answer of its neighbour, which only costs a closer look.
        """
        found = text.take(edges, mode="clip")
        blank = np.flatnonzero(self._is_blank.take(found))
        for distance in range(1, MAX_BLANKS + 1):
            found[blank] = text.take(edges[blank] + step * distance, mode="clip")
            blank = blank[self._is_blank.take(found[blank])]
        return is_wanted.take(found)

    def is_text_of(self, example: Example) -> bool:
        """Returns whether the texts of an Example, taken together, are rendered."""
        texts = [part.text for part in example.parts if isinstance(part, Text) and part.text]
        if not texts:
            return False
        start = texts[0][:EDGE_BYTES].encode(errors="replace")[:EDGE_BYTES]
        return self._matches(start, texts[-1][-EDGE_BYTES:].encode(errors="replace"))

    def _matches(self, start: bytes, end: bytes) -> bool:
        start = start[:MAX_BLANKS].lstrip(_BLANKS) + start[MAX_BLANKS:]
        end = end[:-MAX_BLANKS] + end[-MAX_BLANKS:].rstrip(_BLANKS)
        if end.endswith(self._closing):
            closing = next(string for string in self._closing if end.endswith(string))
            if not _WORDS_BEFORE_A_MENTION.fullmatch(end.removesuffix(closing)):
                return True
        if not start or not self._may_be_first[start[0]] or not start.startswith(self._special):
            return False
        if _STRUCK_OUT.match(start):
            return False
        opening = next(string for string in self._special if start.startswith(string))
        rest = start[len(opening) :]
        # A sentence about a token goes on with a space or a comma, and a template with a role or a new line.
        is_sentence = rest[:1] in _AFTER_A_MENTION
        return opening == self._bos or not is_sentence or (bool(rest) and end.endswith(self._special))


def _byte_set(values: Iterable[int]) -> Mask:
    """Returns a table that says for each byte whether it is one of these."""
    table = np.zeros(256, bool)
    table[list(values)] = True
    return table
