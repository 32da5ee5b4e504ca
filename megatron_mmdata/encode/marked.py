"""Tokenizes text that has special tokens and the marks of media in it, and says which tokens are labels."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats.records import Bad, not_utf8
from ..media.base import Modality
from ..tokenize.base import UNTRAINED, Tokenizer, as_array, escape_of, escape_special
from ..tokenize.offsets import Alignment, Span, any_of
from .attachments import Attachment


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The parts of the text that are trained on, in order."""
    unused: tuple[str, ...] = ()
    """A phrase for each thing that the record held and the template did not render."""


class MarkedText:
    def __init__(self, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        self._plain = tokenizer
        special = tokenizer.special_tokens()
        self.marks = {each.name: each.mark or special.get(each.token_id, f"<{each.name}>") for each in media}
        """The token that stands for each kind of media."""
        self._new_marks = [mark for mark in dict.fromkeys(self.marks.values()) if mark not in special.values()]
        self._matching = tokenizer.for_indexing().matching_special(self._new_marks)
        self._mark_ids = {self._matching.token_id(self.marks[each.name]): each.token_id for each in media}
        self._any_mark = any_of([*self.marks.values(), *(each.wrapped_mark or "" for each in media)])
        self.strings = {*special.values(), *self.marks.values()}
        self.special = any_of(self.strings)
        self._unhide = {ord(escape_of(string)): string[0] for string in self.strings}
        self._hidden = any_of(map(chr, self._unhide))
        # To a tokenizer with no bytes in its vocabulary, a hidden character is the unknown token.
        self._unknown = {*tokenizer.encode(as_array([*map(chr, self._unhide)]))[0].tolist()} & special.keys()
        self._control_ids = special.keys() - self._unknown

    def joined(self, parts: Sequence[str | Attachment], trained_from: int, hides: bool) -> Rendered:
        """The strings from the part `trained_from` on are trained on. If it `hides`, special strings stay text."""
        texts, spans, reached = [], [], 0
        for number, part in enumerate(parts):
            if isinstance(part, str):
                text = escape_special(part, self.special) if hides else part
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
        aligned = self._matching.align(texts)
        return [
            alignment if isinstance(alignment, Bad) else self._tokens(each, alignment, hides)
            for each, alignment, hides in zip(rendered, aligned, hiding, strict=True)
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
        found = alignment.special_tokens()
        special = [
            (each.index, each.start, each.end) for each in found if alignment.ids[each.index] not in self._unknown
        ]
        for stop, end, next_start in [*special, (len(trained), len(text), len(text))]:
            if self._hidden.search(text, start, end):
                [plain] = self._plain.align([text[start:end].translate(self._unhide)])
                if isinstance(plain, Bad):
                    raise plain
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
