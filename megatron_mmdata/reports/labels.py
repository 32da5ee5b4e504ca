"""Reads a source's documents as a person would: decodes them, and holds what is trained against who said it."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..chat.messages import Turn
from ..encode.text import Documents
from ..errors import shown
from ..tokenize.base import UNTRAINED, Tokenizer
from .detokenize import Detokenizer

PHRASES_AT_EACH_END = 3
"""A turn is judged by so many phrases from its start and its end, so that the work grows only as the text does."""
PHRASE = re.compile(r"\w(?:[\w ]{0,78}\w)?")
"""No template escapes or trims anything inside one."""
TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
THOUGHT = re.compile(r"(?s).*(</think>|\[/THINK\])")


class Stretch(NamedTuple):
    text: str
    trained: bool


def sequences_of(documents: Documents) -> Iterator[tuple[int, list[NDArray[Any]]]]:
    """Each record that has tokens, with those of each of its sequences."""
    breaks: dict[int, list[int]] = {}
    for record, place in documents.breaks:
        breaks.setdefault(record, []).append(place)
    for record, end in enumerate(documents.lengths.cumsum().tolist()):
        if length := int(documents.lengths[record]):
            yield record, np.split(documents.tokens[end - length : end], breaks.get(record, []))


def stretches_of(tokens: NDArray[Any], detokenizer: Detokenizer, names: dict[int, str]) -> list[Stretch]:
    """A sequence's text, cut where its labels start and stop. A run of placeholders is written as one of `names`."""
    ids, trained = tokens.astype(np.int64) & (UNTRAINED - 1), tokens.astype(np.int64) < UNTRAINED
    stretches, media = [], np.where(np.isin(ids, list(names)), ids, -1)
    for start, end in itertools.pairwise([0, *_ends(media)]):
        if media[start] >= 0:
            stretches.append(Stretch(names[int(media[start])], False))
            continue
        ends = _ends(trained[start:end])
        texts = detokenizer.stretches(ids[start:end].tolist(), ends)
        stretches += [Stretch(text, bool(trained[start + stop - 1])) for text, stop in zip(texts, ends, strict=True)]
    return stretches


def wrong_labels(stretches: Sequence[Stretch], turns: Sequence[Turn], train_on: str) -> str | None:
    """The first fault. It asks nothing of the code that made the labels: it looks for each turn's words in the text."""
    texts = [_folded(stretch.text) for stretch in stretches]
    whole = "".join(texts)
    trained = np.repeat([stretch.trained for stretch in stretches], list(map(len, texts)))
    last = max((number for number, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    for number, turn in enumerate(turns):
        usual = {"all": True, "last": number == last}.get(train_on, turn.role == "assistant")
        wanted = usual if turn.trained is None else turn.trained
        if wanted and turn.untrained:
            continue
        answer, thought = _phrases(turn)
        if not wanted and not all(_folded(phrase) in whole for phrase in answer):
            continue  # the template has dropped it, and any of its words that remain are an answer's
        for phrase in (*answer, *thought):
            found = _trained_shares(_folded(phrase), whole, trained)
            first = next(found, None)
            # A token may reach into a phrase from beside it, and the same words may be said twice.
            if first is not None and not any((share > 0.5) == wanted for share in itertools.chain([first], found)):
                if phrase in thought and len(phrase) < 16:  # the template may have dropped it, and these are others'
                    continue
                return f"turn {number}, by the {turn.role}, is {'not ' if wanted else ''}trained on: {shown(phrase)}"
        if wanted and answer and not any(_folded(phrase) in whole for phrase in answer):
            return f"turn {number}, by the {turn.role}, is missing from what the template makes: {shown(answer[0])}"
    return None


def looks_rendered(tokenizer: Tokenizer, texts: Sequence[str]) -> bool:
    """Whether most texts spell out special tokens, as those do that a chat template has rendered."""
    try:
        special = tokenizer.text_engine().special_tokens()
    except TypeError:  # it has no such strings
        return False
    strings = [string for number, string in special.items() if number != tokenizer.vocabulary.unknown_id]
    starts = {string[:2] for string in strings}
    suspects = [text for text in texts if any(start in text for start in starts)]
    return 2 * sum(any(string in text for string in strings) for text in suspects) > len(texts)


def _ends(values: NDArray[Any]) -> list[int]:
    """Of the runs of equal values."""
    return [*(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]


def _folded(text: str) -> str:
    """Without what a tokenizer may change: case, accents and white space."""
    if not text.isascii():
        text = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return "".join(text.casefold().split())


def _phrases(turn: Turn) -> tuple[list[str], list[str]]:
    """Those of its words and calls, and those of its reasoning, which templates drop from earlier turns."""

    def ends_of(text: str) -> list[str]:
        found = PHRASE.findall(TAG.sub("\n", text))
        return found[:PHRASES_AT_EACH_END] + found[PHRASES_AT_EACH_END:][-PHRASES_AT_EACH_END:]

    text = "\n".join(part for part in turn.parts if isinstance(part, str))
    inline = THOUGHT.match(text) if turn.role == "assistant" else None
    thoughts = [inline and inline[0], turn.extras.get("reasoning_content"), turn.extras.get("thinking")]
    answer = ends_of(text[inline.end() :] if inline else text)
    for call in turn.extras.get("tool_calls", ()):
        answer += ends_of(call["function"]["name"])
    return answer, [phrase for each in thoughts if isinstance(each, str) for phrase in ends_of(each)]


def _trained_shares(phrase: str, whole: str, trained: NDArray[np.bool_]) -> Iterator[float]:
    """For each place where it stands."""
    place = whole.find(phrase) if phrase else -1
    while place >= 0:
        yield np.count_nonzero(trained[place : place + len(phrase)]) / len(phrase)
        place = whole.find(phrase, place + 1)
