"""Tokenizes text that has special tokens and the marks of media in it, and says which tokens are labels."""

import bisect
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats.records import Bad, not_utf8
from ..media.base import Modality
from ..tokenize.base import UNTRAINED, Tokenizer, as_array
from ..tokenize.byte_alignment import ByteAligner
from ..tokenize.engines import Engine
from ..tokenize.offsets import Alignment, Span, any_of
from .attachments import Attachment

HIDDEN = 0xF0000
"""A special string in a user's text has its first character moved here, to a private plane, until it is tokenized."""

MOST_ALIGNED = 1 << 24
"""A conversation whose tokens do not spell it is tokenized whole, at over a hundred bytes for each character."""


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The parts of the text that are trained on, in order."""
    unused: tuple[str, ...] = ()
    """A phrase for each thing that the record held and the template did not render."""


class MarkedText:
    def __init__(self, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        self._text_engine = tokenizer.text_engine()
        special = self._text_engine.special_tokens()
        self.marks = {each.name: each.mark or special.get(each.token_id, f"<{each.name}>") for each in media}
        """The token that stands for each kind of media."""
        self._new_marks = [mark for mark in dict.fromkeys(self.marks.values()) if mark not in special.values()]
        knows_marks = self._engine if self._new_marks else self._text_engine
        self._mark_ids = {knows_marks.token_to_id(self.marks[each.name]): each.token_id for each in media}
        self._any_mark = any_of([*self.marks.values(), *(each.wrapped_mark or "" for each in media)])
        self.strings = {*special.values(), *self.marks.values()}
        self.special = any_of(self.strings)
        self._unhide = {HIDDEN + ord(string[0]) % 0xFFFE: string[0] for string in self.strings}
        self._hidden = any_of(map(chr, self._unhide))
        # To a tokenizer with no bytes in its vocabulary, a hidden character is the unknown token.
        self._unknown = {*self._text_engine.encode(as_array([*map(chr, self._unhide)]))[0].tolist()} & special.keys()
        self._control_ids = special.keys() - self._unknown
        suitable = not self._new_marks and ByteAligner.suitable(self._text_engine)
        self._by_bytes = ByteAligner(tokenizer) if suitable else None

    @functools.cached_property
    def _engine(self) -> Engine:
        return self._text_engine.matching_special(self._new_marks)

    def joined(self, parts: Sequence[str | Attachment], trained_from: int, hides: bool) -> Rendered:
        """The strings from the part `trained_from` on are trained on. If it `hides`, special strings stay text."""
        texts, spans, reached = [], [], 0
        for number, part in enumerate(parts):
            if isinstance(part, str):
                text = hide(part, self.special) if hides else part
                spans += [(reached, reached + len(text))] if text and number >= trained_from else []
            else:
                text = self._written(part)
            texts.append(text)
            reached += len(text)
        try:
            (whole := "".join(texts)).encode()
        except UnicodeEncodeError as error:
            raise not_utf8(error) from None
        return Rendered(whole, spans)

    def with_patterns(self, rendered: Rendered, attached: Sequence[Attachment]) -> Rendered:
        """Puts what a processor writes for each of a conversation's media in the place of what its template wrote."""
        found = list(self._any_mark.finditer(rendered.text)) if any(each.pattern for each in attached) else []
        if not found or len(found) != len(attached):  # which is told once it is tokenized
            return rendered
        texts = list(map(self._written, attached))
        ends = [each.end() for each in found]
        shifts = [0, *itertools.accumulate(len(text) - len(each[0]) for text, each in zip(texts, found, strict=True))]

        def moved(place: int) -> int:
            return place + shifts[bisect.bisect_right(ends, place)]

        written = iter(texts)
        return rendered._replace(
            text=self._any_mark.sub(lambda _: next(written), rendered.text),
            spans=[(moved(start), moved(end)) for start, end in rendered.spans],
        )

    def _written(self, attached: Attachment) -> str:
        mark = list(self.marks.values())[attached.kind]
        return attached.pattern.lead + mark + attached.pattern.trail if attached.pattern else mark

    def encode(self, rendered: Sequence[Rendered]) -> list[NDArray[np.uint32] | Bad]:
        """Media is one untrained placeholder each."""
        texts = [each.text for each in rendered]
        hiding = [not text.isascii() and self._hidden.search(text) is not None for text in texts]
        aligned: dict[int, Alignment] = {}
        if self._by_bytes and (plain := [number for number, hides in enumerate(hiding) if not hides]):
            found = self._by_bytes.align([texts[number] for number in plain])
            aligned = {number: each for number, each in zip(plain, found, strict=True) if each}
        too_long = Bad(f"it is longer than the limit of {MOST_ALIGNED >> 20} Mi characters for this tokenizer")
        if rest := [n for n, text in enumerate(texts) if n not in aligned and len(text) <= MOST_ALIGNED]:
            aligned.update(zip(rest, self._engine.align([texts[number] for number in rest]), strict=True))
        return [
            self._tokens(each, aligned[n], hiding[n]) if n in aligned else too_long for n, each in enumerate(rendered)
        ]

    def _tokens(self, rendered: Rendered, alignment: Alignment, hiding: bool) -> NDArray[np.uint32] | Bad:
        try:
            numbers, trained = alignment.ids, alignment.mask(rendered.spans)
            if hiding:
                numbers, trained = self._revealed(rendered.text, rendered.spans, alignment, trained)
        except Bad as bad:
            return bad
        tokens = np.where(trained, numbers, numbers | UNTRAINED).astype(np.uint32, copy=False)
        for mark, placeholder in self._mark_ids.items():
            if mark != placeholder and placeholder not in self._mark_ids and (numbers == placeholder).any():
                return Bad(f"its text has the id {placeholder}, which is kept for placeholders")
            tokens[numbers == mark] = placeholder | UNTRAINED
        return tokens

    def _revealed(
        self, text: str, spans: list[Span], alignment: Alignment, trained: NDArray[np.bool_]
    ) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """Tokenizes again, as plain text, each stretch between the template's special tokens that hides a string."""
        ids, masks, first, start = [], [], 0, 0
        span_ends = [end for _, end in spans]
        special = [token for token in alignment.special_tokens() if alignment.ids[token.number] not in self._unknown]
        for stop, end, next_start in [*special, (len(trained), len(text), len(text))]:
            if self._hidden.search(text, start, end):
                [plain] = self._text_engine.align([text[start:end].translate(self._unhide)])
                # A Unigram vocabulary can have special tokens among its pieces. Then the unknown token stays.
                if self._control_ids.isdisjoint(plain.ids.tolist()):
                    near = spans[bisect.bisect_right(span_ends, start) : bisect.bisect_right(span_ends, end) + 1]
                    ids.append(plain.ids)
                    masks.append(plain.mask([(left - start, right - start) for left, right in near]))
                    first = stop
            ids.append(alignment.ids[first : stop + 1])
            masks.append(trained[first : stop + 1])
            first, start = stop + 1, next_start
        return np.concatenate(ids), np.concatenate(masks)


def hide(value: Any, special: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return special.sub(lambda found: chr(HIDDEN + ord(found[0][0]) % 0xFFFE) + found[0][1:], value)
    if isinstance(value, dict):
        return {hide(key, special): hide(item, special) for key, item in value.items()}
    return [hide(item, special) for item in value] if isinstance(value, list) else value
