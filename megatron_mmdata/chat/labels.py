"""Which parts of a rendered conversation are trained on."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

from ..tokenize.offsets import Span
from .messages import Turn
from .probe import Framing
from .template import Template
from .turn_spans import TurnSpan, find_turns


def label(
    template: Template, framing: Framing, turns: Sequence[Turn], tools: Any, train_on: str
) -> tuple[str, list[Span]]:
    """The text, and the spans that have labels, in order."""
    messages = list(map(template.message, turns))
    text, blocks = template.render(messages, tools)
    answers = [turn.role == "assistant" for turn in turns]
    trained = _trained(turns, answers, train_on)
    if template.has_blocks and train_on != "all" and trained == answers:
        return text, blocks

    others = any(wanted != (train_on == "all") for wanted, answer in zip(trained, answers, strict=True) if not answer)
    stopped, found = find_turns(template, framing, messages, tools, text, others)
    if not template.has_blocks:
        text = stopped
    if train_on == "all":
        cuts = [0, *(cut for span in found if not trained[span.turn] for cut in span[1:]), len(text)]
        return text, _in_order(zip(cuts[::2], cuts[1::2], strict=True))
    if template.has_blocks:
        said = _share_blocks(blocks, [span for span in found if answers[span.turn]])
        found = sorted([*said, *(span for span in found if not answers[span.turn])], key=lambda span: span.start)
    return text, _in_order((start, end) for turn, start, end in found if trained[turn])


def _trained(turns: Sequence[Turn], answers: list[bool], train_on: str) -> list[bool]:
    """What the data says of a turn wins."""
    usual = answers
    if train_on == "all":
        usual = [True] * len(turns)
    elif train_on == "last":
        last = max((number for number, answer in enumerate(answers) if answer), default=None)
        usual = [number == last for number in range(len(turns))]
    return [each if turn.trained is None else turn.trained for turn, each in zip(turns, usual, strict=True)]


def _share_blocks(blocks: list[Span], answers: list[TurnSpan]) -> list[TurnSpan]:
    """A block goes to the answers that it overlaps, or else to the one before it."""
    if not answers:
        return []
    starts, ends, shared = [span.start for span in answers], [span.end for span in answers], []
    for start, end in blocks:
        last = max(0, bisect.bisect_left(starts, end) - 1)
        first = min(bisect.bisect_right(ends, start), last)
        cuts = [start, *ends[first:last], end]
        shared += [TurnSpan(answers[first + n].turn, cuts[n], cuts[n + 1]) for n in range(last - first + 1)]
    return shared


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """None is empty, and none overlaps the one before."""
    result, at = [], 0
    for start, end in spans:
        if end > max(start, at):
            result.append((max(start, at), end))
            at = end
    return result
