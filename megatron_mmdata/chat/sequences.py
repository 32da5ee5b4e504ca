"""Divides a conversation's answers among sequences, so that each is trained in the context that it has at inference.

Many templates drop the reasoning of earlier answers, and some write the tools only before the last question. An answer
that would lose its reasoning, or the tools that it calls, is trained in a sequence that ends with it:

    question, reasoning + answer, question, reasoning + answer
    ->  question, answer, question, [reasoning + answer]
        question, [reasoning + answer]
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..tokenize.base import Span
from .labels import TRACER, tracer_of
from .messages import REASONING_KEYS, Tool, Turn, end_of_inline_reasoning
from .probe import ProbedTemplate


class Conversation(NamedTuple):
    """A Conversation is all that decides what a template with its variables makes of a record."""

    turns: list[Turn]
    tools: list[Tool] | None
    in_pair: bool
    """Each conversation of a pair must be one sequence."""
    needs_tools: bool
    """If this is false, a template that renders no tools is not given them as text."""


class RenderedChat(NamedTuple):
    """A RenderedChat is one sequence of a conversation. Special strings in the record's own words are escaped in it."""

    text: str
    spans: list[Span]
    """These spans of the text are trained on. They are in order, and none is empty."""
    turns: list[Turn]
    """This is the whole conversation. The answers that its other sequences train are marked as not trained."""
    media_count: int | None = None
    """The text has only so many of the conversation's media, if it ends before the conversation does."""


class Share(NamedTuple):
    """A Share is the answers that one sequence trains. The sequence has the first `length` turns."""

    length: int
    answers: set[int]


def divide_answers(
    template: ProbedTemplate,
    turns: Sequence[Turn],
    is_trained: Sequence[bool],
    text_of: Callable[[Sequence[Turn]], str],
) -> list[Share]:
    """Returns a Share for each sequence, or none if one sequence will do. The first is the whole conversation's.

    `text_of` renders some turns with the conversation's tools.
    """
    waiting = [index for index, turn in enumerate(turns) if is_trained[index] and turn.role == "assistant"]
    has_reasoning = [
        index for index in waiting if index < len(turns) - 1 and template.renders_reasoning_of(turns[index])
    ]
    if not has_reasoning and not (template.moves_tools and _misplaced(turns, None, set(), moves_tools=True)):
        return []

    reasoners = {
        index for index, turn in enumerate(turns) if turn.role == "assistant" and template.renders_reasoning_of(turn)
    }
    traced = [_traced(turn, index) if index in reasoners else turn for index, turn in enumerate(turns)]
    shares: list[Share] = []
    loses_reasoning = False
    length = len(turns)
    while True:
        dropped = {index for index in reasoners if index < length - 1}
        if dropped:
            dropped -= set(map(int, TRACER.findall(text_of(traced[:length]))))
        loses_reasoning = loses_reasoning or not dropped.isdisjoint(waiting)
        misplaced = _misplaced(turns[:length], dropped if loses_reasoning else None, reasoners, template.moves_tools)
        shares.append(Share(length, set(waiting) - misplaced))
        waiting = [index for index in waiting if index in misplaced]
        if not waiting:
            return shares if len(shares) > 1 else []
        length = waiting[-1] + 1


def _misplaced(turns: Sequence[Turn], dropped: set[int] | None, reasoners: set[int], moves_tools: bool) -> set[int]:
    """Returns the answers that this sequence shows otherwise than one that ends with them.

    `dropped` are the answers whose reasoning it lacks. That is None if the conversation loses no trained reasoning.
    """
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    misplaced = set()
    follows_dropped = False
    for index, turn in enumerate(turns[:-1]):
        if turn.role == "user":
            follows_dropped = False
        if turn.role != "assistant":
            continue
        is_earlier_round = index < last_question
        if moves_tools and is_earlier_round and "tool_calls" in turn.extras:
            misplaced.add(index)
        if dropped is None:
            continue
        follows_dropped = follows_dropped or index in dropped
        # An earlier round's answer without reasoning lacks the empty block that the model must write for it.
        if follows_dropped or (is_earlier_round and index not in reasoners):
            misplaced.add(index)
    return misplaced


def _traced(turn: Turn, number: int) -> Turn:
    """Returns an answer with a tracer at the end of its reasoning."""
    tracer = tracer_of(number)
    keys = [key for key in REASONING_KEYS if isinstance(turn.extras.get(key), str) and turn.extras[key].strip()]
    if keys:
        return replace(turn, extras={**turn.extras, **{key: turn.extras[key] + tracer for key in keys}})
    text = turn.text
    end = end_of_inline_reasoning(text) or len(text)
    return replace(turn, parts=[text[:end] + tracer + text[end:]])
