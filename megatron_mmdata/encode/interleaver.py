"""Tokenizes the Examples whose parts make one text, such as chats and pages, and finds their labels and media."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..examples.example import Attachment, Example, Mask, Text
from ..examples.media import marks_of
from ..formats.records import Bad, not_utf8
from ..media.base import Modality
from ..tokenize.base import UNTRAINED, SpecialToken, Tokenizer, as_array, escape_of, escape_special
from ..tokenize.offsets import Alignment, Span, any_of
from .documents import PlacedAttachment
from .tokenized import Tokenized, has_placeholder_id


class _MarkedText(NamedTuple):
    """A _MarkedText is an interleaved Example as one string, with a mark for each attachment."""

    text: str
    trained_spans: list[Span]
    attachments: list[Attachment]


class Interleaver:
    """An Interleaver tokenizes each Example as one text, and finds its labels by the offsets of the tokens.

    Marks and a template's special tokens must become tokens, while the same strings in a user's text must not. So a
    user's are escaped, and each stretch that has an escape is tokenized a second time, as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, modalities: Sequence[Modality]) -> None:
        special = tokenizer.special_tokens()
        self._marks = list(marks_of(tokenizer, modalities).values())
        new_marks = [mark for mark in dict.fromkeys(self._marks) if mark not in special.values()]
        self._plain = tokenizer
        self._matching = tokenizer.matching_special(new_marks)
        self._placeholder_of_mark = {
            self._matching.token_id(mark): modality.token_id
            for mark, modality in zip(self._marks, modalities, strict=True)
        }

        special_strings = {*special.values(), *self._marks}
        self._special_string = any_of(special_strings)
        escapes = {escape_of(string): string[0] for string in special_strings}
        self._escape = any_of(escapes)
        self._unescape = str.maketrans(escapes)
        # To a tokenizer with no bytes in its vocabulary, an escape is the unknown token.
        ids_of_escapes, _ = tokenizer.encode(as_array(list(escapes)))
        self._unknown_ids = special.keys() & ids_of_escapes.tolist()
        self._control_ids = special.keys() - self._unknown_ids

    def tokenize(self, examples: Sequence[Example]) -> Tokenized:
        """Returns the tokens without the marks, and the place of each attachment among them."""
        bad = {}
        texts = {}
        for number, example in enumerate(examples):
            try:
                texts[number] = self._as_text(example)
            except Bad as error:
                bad[number] = error.cause

        sequences = [np.empty(0, np.uint32)] * len(examples)
        media: list[PlacedAttachment] = []
        alignments = self._matching.align([marked.text for marked in texts.values()])
        for (number, marked), alignment in zip(texts.items(), alignments, strict=True):
            if isinstance(alignment, Bad):
                bad[number] = alignment.cause
                continue
            try:
                sequences[number], positions = _without_marks(self._tokens(marked, alignment), marked.attachments)
            except Bad as error:
                bad[number] = error.cause
                continue
            media += map(PlacedAttachment, itertools.repeat(number), positions, marked.attachments)
        return replace(Tokenized.of_masked(sequences), bad=bad, media=media)

    def _as_text(self, example: Example) -> _MarkedText:
        pieces = []
        spans = []
        attachments = []
        length = 0
        for part in example.parts:
            if isinstance(part, Attachment):
                piece = self._marks[part.kind]
                if part.pattern:
                    piece = part.pattern.lead + piece + part.pattern.trail
                attachments.append(part)
            else:
                assert isinstance(part, Text), "ids cannot be tokenized together with a text"
                piece = part.text if example.has_special_tokens else escape_special(part.text, self._special_string)
            if part.trained and piece:
                spans.append((length, length + len(piece)))
            pieces.append(piece)
            length += len(piece)
        text = "".join(pieces)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise not_utf8(error) from None
        return _MarkedText(text, spans, attachments)

    def _tokens(self, marked: _MarkedText, alignment: Alignment) -> NDArray[np.uint32]:
        """Returns the tokens of a text, with one untrained placeholder for each mark."""
        ids = alignment.ids
        is_trained = alignment.mask(marked.trained_spans)
        if not marked.text.isascii() and self._escape.search(marked.text):
            ids, is_trained = self._unescaped(marked, alignment, is_trained)
        tokens = np.where(is_trained, ids, ids | UNTRAINED).astype(np.uint32, copy=False)
        for mark_id, placeholder in self._placeholder_of_mark.items():
            if placeholder not in self._placeholder_of_mark and (ids == placeholder).any():
                raise Bad(has_placeholder_id(placeholder))
            tokens[ids == mark_id] = placeholder | UNTRAINED
        return tokens

    def _unescaped(
        self, marked: _MarkedText, alignment: Alignment, is_trained: Mask
    ) -> tuple[NDArray[np.uint32], Mask]:
        """Tokenizes again, as plain text, each stretch between two special tokens that has an escape."""
        special = [token for token in alignment.special_tokens() if alignment.ids[token.index] not in self._unknown_ids]
        end_of_text = SpecialToken(len(alignment.ids), len(marked.text), len(marked.text))
        span_ends = [end for _, end in marked.trained_spans]
        ids = []
        masks = []
        first_token = 0
        start = 0
        for token in [*special, end_of_text]:
            end = token.start
            plain = self._as_plain_text(marked.text, start, end)
            if plain:
                near = slice(bisect.bisect_right(span_ends, start), bisect.bisect_right(span_ends, end) + 1)
                ids.append(plain.ids)
                masks.append(plain.mask([(left - start, right - start) for left, right in marked.trained_spans[near]]))
                first_token = token.index
            ids.append(alignment.ids[first_token : token.index + 1])
            masks.append(is_trained[first_token : token.index + 1])
            first_token = token.index + 1
            start = token.end
        return np.concatenate(ids), np.concatenate(masks)

    def _as_plain_text(self, text: str, start: int, end: int) -> Alignment | None:
        """Returns the tokens of a stretch with its escapes undone, or None if its first tokens are to stay."""
        if not self._escape.search(text, start, end):
            return None
        [plain] = self._plain.align([text[start:end].translate(self._unescape)])
        if isinstance(plain, Bad):
            raise plain
        # A Unigram vocabulary can have special tokens among its pieces. Then the unknown token stays.
        return plain if self._control_ids.isdisjoint(plain.ids.tolist()) else None


def _without_marks(
    tokens: NDArray[np.uint32], attachments: Sequence[Attachment]
) -> tuple[NDArray[np.uint32], list[int]]:
    """Returns the tokens without the placeholder of each mark, and the positions at which those were."""
    if not attachments:
        return tokens, []
    wanted = [attachment.token_id | UNTRAINED for attachment in attachments]
    places = np.flatnonzero(np.isin(tokens, wanted))
    if tokens[places].tolist() != wanted:
        raise Bad("its text has the token of a placeholder, beside the marks of its media")
    return np.delete(tokens, places), (places - np.arange(len(places))).tolist()
