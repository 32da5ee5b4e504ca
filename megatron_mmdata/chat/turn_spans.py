"""Finds each turn of a conversation in what a chat template makes of it.

The conversation is rendered again with a numbered mark in each turn's words. That shows where the words went, however
the template rewrites, merges or reorders turns. An answer then reaches from the end of the prompt that follows the
words before it, through the first stop token after its own.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..formats.records import Bad
from .probe import Framing
from .template import REASONING_KEYS, Message, Template, function_of, with_function

_MARK = re.compile(r"\^~@(\d+)@~\^")  # ASCII, so that no filter escapes it
_COMMANDS = re.compile(r"(?:\s*(?:<[^<>]*>|/\w+))*\s*$")
"""What templates look for at the end of a turn, such as </tool_response> or /nothink."""


class TurnSpan(NamedTuple):
    turn: int
    start: int
    end: int


@dataclass(slots=True)
class _Words:
    """A stretch of the text that holds one turn's marks and no other's."""

    turn: int
    first: int | None = None
    last: int | None = None
    """Where its first and last marked words end. None if the turn has no mark."""
    said: str = ""
    """The words that end at `first`."""
    calls: bool = False
    """Whether the last is a tool's name."""


def find_turns(
    template: Template, framing: Framing, messages: Sequence[Message], tools: Any, text: str, others: bool
) -> tuple[str, list[TurnSpan]]:
    """The text with any stop token that its last turn lacks, and the assistant's turns in it; with `others`, all."""
    for careful in (False, True):
        if (found := _marked_words(template, messages, tools, text, careful)) is not None:
            return _spans(framing, messages, text, _with_unmarked(found, messages), others)
    if others:
        raise Bad("the chat template rewrites the words of its turns, so only the assistant's can be found")
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    return text, [_by_prefix(template, framing, messages, number, tools, text) for number in answers]


class _Marker:
    def __init__(self, careful: bool) -> None:
        """If `careful`, the marks keep away from what templates test: a turn's end, emptiness, and tools' names."""
        self._careful = careful
        self.marks: list[tuple[int, str, str, bool]] = []
        """Of each: its turn, the words before and after it, and whether they are a tool's name."""

    def message(self, turn: int, message: Message) -> Message:
        marked, content, calls = dict(message), message["content"], message.get("tool_calls")
        if isinstance(content, str):
            if content.strip() or not (calls or self._careful):
                marked["content"] = self._words(turn, content)
        elif content and (texts := [n for n, part in enumerate(content) if part.get("text", "").strip()]):
            marked["content"] = parts = list(content)
            parts[texts[-1]] = parts[texts[-1]] | {"text": self._words(turn, parts[texts[-1]]["text"])}
        if len(message) > 2:
            for key in REASONING_KEYS:
                if isinstance(message.get(key), str) and message[key].strip():
                    marked[key] = self._words(turn, message[key])
            if calls and not self._careful:
                marked["tool_calls"] = [self._call(turn, call) for call in calls]
        return marked

    def _call(self, turn: int, call: Any) -> Any:
        function = function_of(call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return call
        return with_function(call, name=self._words(turn, function["name"], name=True))

    def _words(self, turn: int, words: str, name: bool = False) -> str:
        cut = len(words.rstrip())  # inside white space, which a template may trim
        if self._careful and (commands := _COMMANDS.search(words, max(0, cut - 100))):
            cut = commands.start()
            if cut == 0:
                return words
        said, rest = words[:cut], words[cut:]
        self.marks.append((turn, said, rest, name))
        return f"{said}^~@{len(self.marks) - 1}@~^{rest}"


def _marked_words(
    template: Template, messages: Sequence[Message], tools: Any, text: str, careful: bool
) -> list[_Words] | None:
    """In the order of the text. None if the marks change what the template writes."""
    marker = _Marker(careful)
    try:
        pieces = _MARK.split(template.render([marker.message(*each) for each in enumerate(messages)], tools)[0])
    except Bad:
        return None
    if "".join(pieces[::2]) != text:
        return None
    found: list[_Words] = []
    at, seen = 0, set()
    for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(before)
        if mark in seen:  # such as a tool's name above its result
            continue
        seen.add(mark)
        turn, said, rest, name = marker.marks[int(mark)]
        end = at + len(rest) if rest and text.startswith(rest, at) and rest.strip() else at
        if found and found[-1].turn == turn:
            found[-1].last, found[-1].calls = end, name
        else:
            found.append(_Words(turn, at, end, said, name or (careful and "tool_calls" in messages[turn])))
    return found


def _with_unmarked(found: list[_Words], messages: Sequence[Message]) -> list[_Words]:
    """An answer with no mark lies before the first later turn."""
    marked = {words.turn for words in found}
    unmarked = [n for n in reversed(range(len(messages))) if n not in marked and messages[n]["role"] == "assistant"]
    if not unmarked:
        return found
    result = []
    for words in [*found, _Words(len(messages))]:
        moved = words.turn < len(messages) and messages[words.turn]["role"] == "system"  # many go to the front
        while unmarked and unmarked[-1] < words.turn and not moved:
            result.append(_Words(turn := unmarked.pop(), calls="tool_calls" in messages[turn]))
        result.append(words)
    return result[:-1]


def _spans(
    framing: Framing, messages: Sequence[Message], text: str, found: list[_Words], others: bool
) -> tuple[str, list[TurnSpan]]:
    limits = [len(text)]
    for words in reversed(found):
        limits.append(limits[-1] if words.first is None else words.first)
    limits.reverse()
    roles = [*(messages[words.turn]["role"] for words in found), ""]
    spans: list[TurnSpan] = []
    at, latest, stopped = 0, -1, True
    for number, words in enumerate(found):
        turn, limit, before = words.turn, limits[number + 1], roles[number - 1]
        if roles[number] != "assistant":
            assert words.last is not None
            if others:
                end = None if framing.missing_stops[False] else framing.stop(text, words.last, limit, False)
                spans.append(TurnSpan(turn, _own_start(text, words, at) or at, end or words.last))
            at, latest = words.last, max(latest, turn)
            continue

        if prompt := framing.answer_start(text, before, at, limits[number]):
            start = prompt[1]
            if before == "assistant" and not stopped:
                spans[-1] = spans[-1]._replace(end=prompt[0])
        elif (before == "assistant" or words.calls) and turn <= latest + 1:  # the template merges the two
            start = at
        elif (own := _own_start(text, words, at)) is not None and not words.calls:
            start = own
        else:
            raise _lost(turn)

        last = start if words.last is None else words.last
        end = framing.stop(text, last, limit, words.calls)
        stopped = end is not None
        if end is None and not roles[number + 1] and turn == len(messages) - 1:
            text += framing.missing_stops[words.calls]
            end = max(last, len(text.rstrip()))
        elif end is None and words.calls and roles[number + 1] != "assistant":
            end = text.find(framing.before_result, last, limit) if framing.before_result.strip() else -1
            if end < 0:
                raise _lost(turn)
        at, latest = last if end is None else end, max(latest, turn)
        spans.append(TurnSpan(turn, start, at))
    return text, spans


def _own_start(text: str, words: _Words, least: int) -> int | None:
    """Where the turn's first words start, if the template wrote them as they are."""
    said = words.said.lstrip()
    return words.first - len(said) if words.first is not None and text.endswith(said, least, words.first) else None


def _by_prefix(
    template: Template, framing: Framing, messages: Sequence[Message], turn: int, tools: Any, text: str
) -> TurnSpan:
    """For a template that cuts or rewrites words, and so the marks. It must leave earlier turns as they were."""
    before = template.render(messages[:turn], tools, prompt=True)[0]
    if text.startswith(before):
        through = template.render(messages[: turn + 1], tools)[0].rstrip()
        if text.startswith(through) and len(through) > len(before):
            return TurnSpan(turn, len(before), len(through))
        if end := framing.stop(text, len(before), len(through) + 64, "tool_calls" in messages[turn]):
            return TurnSpan(turn, len(before), end)
    raise _lost(turn)


def _lost(turn: int) -> Bad:
    return Bad(
        f"turn {turn} cannot be found in what the chat template makes of it. "
        "Put {% generation %} blocks around what the assistant writes"
    )
