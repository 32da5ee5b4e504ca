"""Tokenizes the sequences of post-training records: conversations, and prompts that are joined to their answers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..chat.messages import as_number
from ..errors import shown
from ..formats.records import Bad
from ..media.base import Modality
from ..tokenize.base import UNTRAINED
from .attachments import Attachment
from .marked import MarkedText
from .text import TextEncoder

Ids = NDArray[Any]


class Tokenized(NamedTuple):
    """One sequence, without its placeholders."""

    tokens: NDArray[np.uint32]
    media: list[tuple[int, Attachment]]
    """Each with its place in `tokens`."""


class Joined(NamedTuple):
    """A prompt with one answer or two. All are strings, or all are ids."""

    prompt: Any
    answers: Sequence[Any]

    @classmethod
    def of(cls, prompt: Any, answers: Sequence[Any]) -> "Joined":
        """Without a `prompt`, it is what two answers start with, as in TRL."""
        if prompt is None and len(answers) == 2:
            shared = shared_start(list(answers[0]), list(answers[1]))
            if isinstance(answers[0], str) and answers[0][:shared].endswith(" "):
                shared -= 1
            return cls(answers[0][:shared], [answer[shared:] for answer in answers])
        return cls(answers[0][:0] if prompt is None else prompt, answers)

    def pieces(self) -> list[Any]:
        """What is tokenized. A token may reach across the joint, so a text is not cut there."""
        if isinstance(self.prompt, str):
            return [self.prompt, *(self.prompt + answer for answer in self.answers)]
        return [self.prompt, *([*self.prompt, *answer] for answer in self.answers)]

    def tokens(self, ids: Sequence[Ids], text: TextEncoder) -> Iterator[NDArray[np.uint32]]:
        """`ids` are those of the pieces. Each answer starts where a sequence first differs from the prompt alone."""
        prompt, *wholes = ids
        context = min(shared_start(prompt, whole) for whole in wholes)
        is_text = isinstance(self.prompt, str)
        for whole in wholes:
            head = [text.head] if is_text and text.head is not None and not text.has_start(whole) else []
            tail = [text.tail] if is_text and text.tail is not None and not text.has_end(whole[context:]) else []
            tokens = np.concatenate([head, whole, tail]).astype(np.uint32)
            tokens[: len(head) + context] |= UNTRAINED
            yield tokens


class Segments(NamedTuple):
    """Axolotl's template-free form: texts that are tokenized one by one, with nothing added."""

    texts: list[str]
    trained: list[bool]

    @classmethod
    def of(cls, value: Any) -> "Segments":
        try:
            texts, labels = [each["text"] for each in value], [as_number(each["label"]) for each in value]
        except (KeyError, TypeError):
            texts, labels = [], [None]
        if not set(labels) <= {0, 1} or not all(isinstance(text, str) for text in texts):
            raise Bad(f"its segments {shown(value)} do not each have a `text`, and a `label` that is true or false")
        return cls(texts, list(map(bool, labels)))

    def pieces(self) -> list[Any]:
        return self.texts

    def tokens(self, ids: Sequence[Ids], _: TextEncoder) -> Iterator[NDArray[np.uint32]]:
        flags = np.repeat(np.where(self.trained, 0, UNTRAINED), list(map(len, ids)))
        yield (np.concatenate(ids) | flags).astype(np.uint32)


def shared_start(one: Any, other: Any) -> int:
    count = min(len(one), len(other))
    differing = np.flatnonzero(np.asarray(one[:count]) != np.asarray(other[:count]))
    return int(differing[0]) if len(differing) else count


def without_marks(tokens: NDArray[np.uint32], attached: Sequence[Attachment]) -> Tokenized:
    """The chat template has put one mark where each of a conversation's media goes."""
    if not attached:
        return Tokenized(tokens, [])
    wanted = [each.token_id | UNTRAINED for each in attached]
    marks = np.flatnonzero(np.isin(tokens, wanted))
    if tokens[marks].tolist() != wanted:
        raise Bad("the chat template does not place each of its media once, and in order")
    return Tokenized(np.delete(tokens, marks), [(int(marks[n]) - n, each) for n, each in enumerate(attached)])


def needs_context(attached: Sequence[Attachment], media: Sequence[Modality]) -> bool:
    """A processor tokenizes a text together with its marks, and many tokenizers treat the start of a text apart."""
    return any(media[each.kind].mark for each in attached)


def tokenize_parts(
    marked: MarkedText, records: Sequence[tuple[Sequence[str | Attachment], int]], hides: bool
) -> list[Tokenized | Bad]:
    """Each record is its parts, and the first of them that is trained on."""
    results: dict[int, Tokenized | Bad] = {}
    rendered = {}
    for number, (parts, trained_from) in enumerate(records):
        try:
            rendered[number] = marked.joined(parts, trained_from, hides)
        except Bad as bad:
            results[number] = bad
    for number, ids in zip(rendered, marked.encode(list(rendered.values())), strict=True):
        try:
            attached = [part for part in records[number][0] if not isinstance(part, str)]
            results[number] = ids if isinstance(ids, Bad) else without_marks(ids, attached)
        except Bad:
            results[number] = Bad("its text has the token of a placeholder, beside the marks of its media")
    return [results[number] for number in range(len(records))]
