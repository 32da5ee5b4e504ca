"""Tokenizes the Examples whose parts make one text, such as chats and pages, and finds their labels and media."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..chat.renderer import check_utf8
from ..chat.sequences import RenderedChat
from ..examples.example import Attachment, Example, Mask, Text
from ..examples.media import marks_of
from ..formats.records import Bad
from ..media.base import Modality
from ..tokenize.base import UNTRAINED, SpecialToken, Tokenizer, as_array, escape_of, escape_special, string_buffers
from ..tokenize.offsets import Alignment, Span, any_of
from .documents import PlacedAttachment
from .tokenized import ID_BITS, Tokenized, has_placeholder_id

ESCAPE_FIRST_BYTE = escape_of(" ").encode()[0]
"""The UTF-8 of every escape starts with this byte."""


class _MarkedText(NamedTuple):
    """A _MarkedText is an interleaved Example as one string, with a mark for each attachment."""

    text: str
    trained_spans: list[Span]
    attachments: list[Attachment]


class _Batch(NamedTuple):
    """A _Batch is some texts that have been tokenized at once."""

    ids: NDArray[np.integer]
    counts: NDArray[np.int64]
    is_trained: Mask
    is_done: Mask
    """A text for which this is false must be aligned by itself, and its entries above mean nothing."""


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
        self._media_ids = [each for pair in self._placeholder_of_mark.items() for each in pair if each is not None]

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
        texts = []
        for number, example in enumerate(examples):
            try:
                texts.append(self._as_text(example))
            except Bad as error:
                bad[number] = error.cause
                texts.append(_MarkedText("", [], []))

        ids, counts, is_trained, is_done = self._tokenize_together(texts)
        tokens = _with_labels(ids, is_trained)
        has_marks = np.isin(ids, self._media_ids).any() if self._media_ids else False
        if is_done.all() and not has_marks and not any(marked.attachments for marked in texts):
            return Tokenized(tokens, counts, has_masks=True, bad=bad)

        sequences = np.split(tokens, counts.cumsum()[:-1])
        undone = np.flatnonzero(~is_done).tolist()
        alignments = dict(zip(undone, self._matching.align([texts[number].text for number in undone]), strict=True))
        media: list[PlacedAttachment] = []
        for number, marked in enumerate(texts):
            try:
                own = self._aligned_tokens(marked, alignments[number]) if number in alignments else sequences[number]
                sequences[number], positions = _without_marks(self._with_placeholders(own), marked.attachments)
            except Bad as error:
                bad[number] = error.cause
                sequences[number] = np.empty(0, np.uint32)
                continue
            media += map(PlacedAttachment, itertools.repeat(number), positions, marked.attachments)
        return replace(Tokenized.of_masked(sequences), bad=bad, media=media)

    def _tokenize_together(self, texts: Sequence[_MarkedText]) -> _Batch:
        aligner = self._matching.batch_aligner()
        if aligner is None:
            is_empty = np.array([not marked.text for marked in texts], bool)
            return _Batch(np.empty(0, np.uint32), np.zeros(len(texts), np.int64), np.empty(0, bool), is_empty)
        strings = [marked.text for marked in texts]
        array = as_array(strings)
        data, offsets = string_buffers(array)
        ids, counts = self._matching.encode(array)
        spans = [marked.trained_spans for marked in texts]
        is_trained, is_done = aligner.mask_all(strings, spans, np.diff(offsets), (ids, counts))
        for number in set(offsets.searchsorted(np.flatnonzero(data == ESCAPE_FIRST_BYTE), "right").tolist()):
            is_done[number - 1] &= not self._escape.search(strings[number - 1])
        return _Batch(ids, counts, is_trained, is_done)

    def _as_text(self, example: Example) -> _MarkedText:
        if example.parts and isinstance(chat := example.parts[0], RenderedChat):
            check_utf8(chat.text)
            return _MarkedText(chat.text, chat.spans, [])
        pieces = []
        spans = []
        attachments = []
        length = 0
        for part in example.parts:
            if isinstance(part, Text):
                piece = part.text if example.has_special_tokens else escape_special(part.text, self._special_string)
            else:
                assert isinstance(part, Attachment), "ids cannot be tokenized together with a text"
                piece = self._marks[part.kind]
                if part.pattern:
                    piece = part.pattern.lead + piece + part.pattern.trail
                attachments.append(part)
            start = length
            length += len(piece)
            if part.trained and piece:
                spans.append((start, length))
            pieces.append(piece)
        text = "".join(pieces)
        check_utf8(text)
        return _MarkedText(text, spans, attachments)

    def _aligned_tokens(self, marked: _MarkedText, alignment: Alignment | Bad) -> NDArray[np.uint32]:
        """Returns the tokens of one text, with its escapes undone."""
        if isinstance(alignment, Bad):
            raise alignment
        ids = alignment.ids
        is_trained = alignment.mask(marked.trained_spans)
        if not marked.text.isascii() and self._escape.search(marked.text):
            ids, is_trained = self._unescaped(marked, alignment, is_trained)
        return _with_labels(ids, is_trained)

    def _with_placeholders(self, tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Puts one untrained placeholder in the place of each mark."""
        if not self._placeholder_of_mark:
            return tokens
        ids = tokens & np.uint32(ID_BITS)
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


def _with_labels(ids: NDArray[np.integer], is_trained: Mask) -> NDArray[np.uint32]:
    tokens = (~is_trained) * np.uint32(UNTRAINED)
    tokens |= ids.astype(np.uint32, copy=False)
    return tokens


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
