"""Checks the labels of chats as a person would: it turns them back into text, and sees who said what is trained on."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..chat.messages import Turn
from ..errors import DataError, shown
from ..media.base import Modality
from ..tokenize.base import UNTRAINED, Tokenizer, as_array
from .documents import Documents

FIRST_REVIEWED = 48
MAX_FIRST_TOKENS = 1 << 16
"""The first chats are all reviewed, until there have been so many of them or of their tokens."""
LATER_ONE_IN = 256
"""Reviewing a chat costs far more than encoding it. A faulty template is faulty in many, so a sample finds it."""
REMEDY = "Mend the chat template, or name another as `chat_template`."
PHRASES_AT_EACH_END = 3
"""A turn is judged by so many phrases from its start and its end, so that the work grows only as the text does."""
MIN_REASONING_PHRASE = 16
"""A template may drop a turn's reasoning, and a shorter phrase of it is then likely to be found in another turn."""
PHRASE = re.compile(r"\w(?:[\w ]{0,78}\w)?")
"""No template escapes or trims anything inside such a phrase."""
TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
INLINE_REASONING = re.compile(r"(?s).*(</(\w+:)?think(ing)?>|\[/THINK\]|<channel\|>)")


@dataclass(frozen=True)
class Stretch:
    """A stretch of a sequence's text, of which all tokens are trained on or none."""

    text: str
    trained: bool


class LabelReview:
    """A LabelReview stops the indexing of a source whose chat template gives wrong labels."""

    def __init__(self, tokenizer: Tokenizer, modalities: Sequence[Modality], train_on: str) -> None:
        self._tokenizer = tokenizer
        self._modalities = modalities
        self._train_on = train_on
        self._chat_numbers = itertools.count()
        self._reviewed_tokens = 0

    def check(self, documents: Documents, path: str) -> None:
        """Reviews a sample of a batch's chats, and raises at the first wrong label."""
        if not documents.statistics.turns:
            return
        records = np.flatnonzero(documents.lengths).tolist()
        sample = []
        for record, number in zip(records, self._chat_numbers, strict=False):
            if number % LATER_ONE_IN == 0 or (number < FIRST_REVIEWED and self._reviewed_tokens < MAX_FIRST_TOKENS):
                sample.append(record)
                self._reviewed_tokens += int(documents.lengths[record])
        for record, sequences in sequences_of(documents, sample):
            cause = self.fault_of(sequences, documents.statistics.turns.get(record, []))
            if cause:
                raise DataError(f"A chat of {path} would get wrong labels: {cause}. {REMEDY}")

    def fault_of(self, sequences: Sequence[np.ndarray], conversations: Sequence[Sequence[Turn]]) -> str | None:
        """Returns the first fault in the labels of a record, each of whose sequences has its conversation."""
        for tokens, turns in zip(sequences, conversations, strict=False):
            stretches = stretches_of(tokens, self._tokenizer, self._modalities)
            cause = _find_wrong_label(stretches, turns, self._train_on, self._is_legible)
            if cause:
                return cause
        return None

    def _is_legible(self, phrase: str) -> bool:
        """Returns whether the tokenizer gives a phrase back. It may lack some characters, or have no decoder."""
        ids, _ = self._tokenizer.encode(as_array([phrase]))
        return _normalise(self._tokenizer.decode(ids.tolist())) == _normalise(phrase)


def stretches_of(tokens: np.ndarray, tokenizer: Tokenizer, modalities: Sequence[Modality]) -> list[Stretch]:
    """Returns a sequence's text, cut where its labels start and stop. Placeholders are written as `<image>`."""
    names = {modality.token_id: f"<{modality.name}>" for modality in modalities}
    ids = plain_ids(tokens)
    trained = tokens.astype(np.int64) < UNTRAINED
    placeholders = np.where(np.isin(ids, list(names)), ids, -1)
    stretches = []
    for start, end in itertools.pairwise([0, *_ends_of_runs(placeholders)]):
        if placeholders[start] >= 0:
            stretches.append(Stretch(names[int(placeholders[start])], trained=False))
            continue
        stops = _ends_of_runs(trained[start:end])
        texts = tokenizer.decode_pieces(ids[start:end].tolist(), stops)
        for text, stop in zip(texts, stops, strict=True):
            stretches.append(Stretch(text, bool(trained[start + stop - 1])))
    return stretches


def sequences_of(documents: Documents, records: Sequence[int] | None = None) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yields the number of each of these records, or of all that have tokens, with the tokens of its sequences."""
    breaks: dict[int, list[int]] = {}
    for record, position in documents.breaks:
        breaks.setdefault(record, []).append(position)
    ends = documents.lengths.cumsum()
    for record in np.flatnonzero(documents.lengths).tolist() if records is None else records:
        tokens = documents.tokens[ends[record] - documents.lengths[record] : ends[record]]
        yield record, np.split(tokens, breaks.get(record, []))


def plain_ids(tokens: np.ndarray) -> np.ndarray:
    """Returns stored tokens without the bit that marks those that are no label."""
    return tokens.astype(np.int64) & (UNTRAINED - 1)


def _ends_of_runs(values: np.ndarray) -> list[int]:
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return [*changes.tolist(), len(values)]


def _find_wrong_label(
    stretches: Sequence[Stretch], turns: Sequence[Turn], train_on: str, is_legible: Callable[[str], bool]
) -> str | None:
    """Returns the first fault in a chat's labels.

    This is independent of the code that made the labels: it looks for each turn's words in the decoded text.
    """
    text = _LabelledText(stretches)
    for number, turn in enumerate(turns):
        wanted = _should_be_trained(turns, number, train_on)
        if wanted and turn.untrained:  # only parts of it are trained on
            continue
        answer, reasoning = _phrases_of(turn)
        if not wanted and not all(text.has(phrase) for phrase in answer):
            continue  # the template has dropped the turn, and any of its words that remain are an answer's
        name = f"turn {number}, by the {turn.role},"
        for phrase in (*answer, *reasoning):
            if phrase in reasoning and len(phrase) < MIN_REASONING_PHRASE:
                continue
            if not text.is_mislabelled(phrase, wanted) or not is_legible(phrase):
                continue
            if wanted or not _is_repeated(phrase, turns, train_on):
                return f"{name} is {'not ' if wanted else ''}trained on: {shown(phrase)}"
        if wanted and not any(map(text.has, answer)) and any(map(is_legible, answer)):
            return f"{name} is missing from what the template makes: {shown(answer[0])}"
    return None


def _is_repeated(phrase: str, turns: Sequence[Turn], train_on: str) -> bool:
    """Returns whether a trained turn has this phrase of an untrained one, which the sequence may not have at all."""
    trained = [other for number, other in enumerate(turns) if _should_be_trained(turns, number, train_on)]
    return any(_normalise(phrase) in _normalise(f"{other.text} {other.extras}") for other in trained)


def _should_be_trained(turns: Sequence[Turn], number: int, train_on: str) -> bool:
    turn = turns[number]
    if turn.trained is not None:
        return turn.trained
    if train_on == "all":
        return True
    if turn.role != "assistant":
        return False
    if train_on == "last":
        return not any(turns[later].role == "assistant" for later in range(number + 1, len(turns)))
    return True


def _phrases_of(turn: Turn) -> tuple[list[str], list[str]]:
    """Returns phrases of a turn's words and calls, and phrases of its reasoning, which templates may drop."""
    text = "\n".join(part for part in turn.parts if isinstance(part, str))
    reasoning = [turn.extras.get("reasoning_content"), turn.extras.get("thinking")]
    inline = INLINE_REASONING.match(text) if turn.role == "assistant" else None
    if inline:
        reasoning.insert(0, inline[0])
        text = text[inline.end() :]
    called = [call["function"]["name"] for call in turn.extras.get("tool_calls", ())]
    return _outer_phrases([text, *called]), _outer_phrases(part for part in reasoning if isinstance(part, str))


def _outer_phrases(texts: Iterable[str]) -> list[str]:
    """Returns the first and the last few phrases of each text."""
    outer = []
    for text in texts:
        phrases = PHRASE.findall(TAG.sub("\n", text))
        outer += phrases[:PHRASES_AT_EACH_END]
        outer += phrases[PHRASES_AT_EACH_END:][-PHRASES_AT_EACH_END:]
    return outer


class _LabelledText:
    """A sequence's normalised text, which knows of each character whether it is trained on."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        texts = [_normalise(stretch.text) for stretch in stretches]
        self._text = "".join(texts)
        self._trained = np.repeat([stretch.trained for stretch in stretches], [len(text) for text in texts])

    def has(self, phrase: str) -> bool:
        return _normalise(phrase) in self._text

    def is_mislabelled(self, phrase: str, wanted: bool) -> bool:
        """Returns whether the phrase occurs, but nowhere with the wanted label. The same words may be said twice."""
        phrase = _normalise(phrase)
        if not phrase or phrase not in self._text:
            return False
        start = self._text.find(phrase)
        while start >= 0:
            # A token may reach into the phrase from beside it, so most of its characters decide.
            is_trained = np.count_nonzero(self._trained[start : start + len(phrase)]) > len(phrase) / 2
            if is_trained == wanted:
                return False
            start = self._text.find(phrase, start + 1)
        return True


def _normalise(text: str) -> str:
    """Returns the text without what a tokenizer may change: case, accents and white space."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(text.casefold().split())
