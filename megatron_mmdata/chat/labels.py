"""Finds the spans of a rendered conversation that are trained on.

A template's own {% generation %} blocks say where the answers are, and get any stop token that they leave out. Most
templates have none, so each turn's words are looked for in the text. If that leaves any doubt, the conversation is
rendered again with a numbered tracer in each turn's words. That shows where the words went, however the template
rewrites, merges or reorders turns. An answer then reaches from the end of the prompt that follows the words before it,
through the first stop token after its own words. An answer that has no stop token gets the tokenizer's EOS.
"""

import bisect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..formats.records import Bad
from ..tokenize.base import Span
from .delimiters import TurnDelimiters
from .messages import REASONING_KEYS, Message, Tool, ToolCall, Turn
from .probe import ProbedTemplate
from .template import to_json


class _TurnSpan(NamedTuple):
    """A _TurnSpan is the part of the rendered text that belongs to the turn with this index."""

    turn: int
    start: int
    end: int
    lacks_stop: bool = False
    """This says whether it ends an answer, and the template has written no stop token there."""


def render_with_labels(
    template: ProbedTemplate, delimiters: TurnDelimiters, turns: Sequence[Turn], tools: list[Tool] | None, train_on: str
) -> tuple[str, list[Span]]:
    """Returns the text of a conversation, and its trained spans in order."""
    messages = [template.message(turn) for turn in turns]
    text, blocks = template.render(messages, tools)
    if messages and not text:
        raise Bad("the chat template writes nothing for it")
    if blocks:
        blocks = [(start, delimiters.end_with_stop(text, start, end)) for start, end in blocks]
    is_answer = [turn.role == "assistant" for turn in turns]
    is_trained = trained_turns(turns, train_on)
    trains_all = train_on == "all"
    trains_answers = not trains_all and is_trained == is_answer
    if template.has_blocks and delimiters.has_stop and trains_answers:
        return text, _in_order(blocks)

    # The turns of other roles are harder to find, and matter only if the data makes an exception of one.
    all_roles = not trains_answers and any(
        trained != trains_all for trained, answer in zip(is_trained, is_answer, strict=True) if not answer
    )
    finder = _TurnFinder(template, delimiters, messages, tools, text)
    spans = finder.find(all_roles)
    if not template.has_blocks:
        text = finder.text
    elif trains_all:
        spans = [span._replace(lacks_stop=span.lacks_stop and not delimiters.has_stop) for span in spans]
    else:
        answers = _assign_blocks(blocks, [span for span in spans if is_answer[span.turn]])
        if not delimiters.has_stop:
            last_blocks = {block.turn: number for number, block in enumerate(answers)}
            for number in last_blocks.values():
                answers[number] = answers[number]._replace(lacks_stop=True)
        others = [span for span in spans if not is_answer[span.turn]]
        spans = sorted([*answers, *others], key=lambda span: span.start)
    if True in [span.lacks_stop for span in spans]:
        text, spans = _with_stops(text, spans, delimiters.eos)

    if trains_all:
        return text, _in_order(_outside([span for span in spans if not is_trained[span.turn]], len(text)))
    return text, _in_order([(span.start, span.end) for span in spans if is_trained[span.turn]])


def trained_turns(turns: Sequence[Turn], train_on: str) -> list[bool]:
    """Returns whether each turn is trained. What the data says of a turn wins over `train_on`."""
    if train_on == "assistant":
        return [turn.role == "assistant" if turn.trained is None else turn.trained for turn in turns]
    last_answer = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    return [
        train_on == "all" or index == last_answer if turn.trained is None else turn.trained
        for index, turn in enumerate(turns)
    ]


def _with_stops(text: str, spans: list[_TurnSpan], stop: str) -> tuple[str, list[_TurnSpan]]:
    """Returns the text and its spans, with a stop token at the end of each span that lacks one."""
    pieces = []
    moved = []
    copied = 0
    shift = 0
    for span in spans:
        start = span.start + shift
        if span.lacks_stop:
            pieces += [text[copied : span.end], stop]
            copied = span.end
            shift += len(stop)
        moved.append(_TurnSpan(span.turn, start, span.end + shift))
    return "".join([*pieces, text[copied:]]), moved


def _outside(spans: list[_TurnSpan], length: int) -> list[Span]:
    """Returns the spans before, between and after the given ones, in a text of this length."""
    result = []
    position = 0
    for span in spans:
        result.append((position, span.start))
        position = span.end
    result.append((position, length))
    return result


def _assign_blocks(blocks: list[Span], answers: list[_TurnSpan]) -> list[_TurnSpan]:
    """Divides each generation block among the answers that it overlaps, or gives it to the answer before it."""
    if not answers:
        return []
    starts = [answer.start for answer in answers]
    ends = [answer.end for answer in answers]
    assigned = []
    for start, end in blocks:
        last = max(0, bisect.bisect_left(starts, end) - 1)
        first = min(bisect.bisect_right(ends, start), last)
        for answer in answers[first:last]:
            assigned.append(_TurnSpan(answer.turn, start, answer.end))
            start = answer.end
        assigned.append(_TurnSpan(answers[last].turn, start, end))
    return assigned


def _in_order(spans: Iterable[Span]) -> list[Span]:
    """Returns the spans, cut so that none overlaps the one before it, and without the empty ones."""
    result = []
    position = 0
    for start, end in spans:
        if start < position:
            start = position
        if end > start:
            result.append((start, end))
            position = end
    return result


def without_untrained_spans(text: str, spans: list[Span], turns: Sequence[Turn]) -> list[Span]:
    """Returns the spans without what the data leaves out of partly trained turns, which is `Turn.untrained`."""
    if not [turn for turn in turns if turn.untrained and turn.trained]:
        return spans
    result = spans
    position = 0
    for turn in turns:
        words = turn.text.strip()
        if not (turn.trained and turn.untrained):
            # Passing over the other turns keeps the same words in one of them from being taken for a later turn's.
            words_start = text.find(words, position)
            if words_start >= 0:
                position = words_start + len(words)
            continue
        words_start = _find_within(spans, text, words, position)
        position = words_start + len(words)
        turn_start = words_start - turn.text.index(words)
        for start, end in turn.untrained:
            result = _subtract(result, max(words_start, turn_start + start), min(position, turn_start + end))
    return result


def _find_within(spans: list[Span], text: str, words: str, position: int) -> int:
    """Returns where the words first stand within one of the spans, from `position` on."""
    for start, end in spans:
        words_start = text.find(words, max(position, start), end)
        if words_start >= 0:
            return words_start
    raise Bad("only a part of a turn is trained, and the chat template rewrites that turn")


def _subtract(spans: list[Span], hole_start: int, hole_end: int) -> list[Span]:
    if hole_start >= hole_end:
        return spans
    pieces = []
    for start, end in spans:
        pieces.append((start, min(end, hole_start)))
        pieces.append((max(start, hole_end), end))
    return [(start, end) for start, end in pieces if start < end]


# Tracing the words of each turn

TRACER_START = "^~@"
TRACER = re.compile(r"\^~@(\d+)@~\^")
"""A tracer is ASCII, so that no filter escapes it."""
_TRAILING_COMMANDS = re.compile(r"(?:\s*(?:<[^<>]*>|/\w+))*\s*$")
"""Templates look for these at the end of a turn, such as </tool_response> or /nothink."""
_MAX_COMMAND_CHARACTERS = 100


def tracer_of(number: int) -> str:
    return f"{TRACER_START}{number}@~^"


@dataclass(slots=True)
class _Tracer:
    """A _Tracer records where one numbered tracer was put: in which turn, and between which words."""

    turn: int
    before: str
    after: str
    is_tool_name: bool


class _TracerWriter:
    """A _TracerWriter copies messages with a tracer at the end of their text, reasoning and tools' names."""

    def __init__(self, careful: bool) -> None:
        """If `careful`, tracers keep away from what templates test: a turn's end, its emptiness, and tools' names."""
        self._careful = careful
        self.tracers: list[_Tracer] = []

    def message(self, turn: int, message: Message) -> Message:
        """Returns a copy of the message of this turn, with tracers."""
        traced = dict(message)
        content = message["content"]
        calls = message.get("tool_calls")
        if not isinstance(content, str):
            traced["content"] = self._parts(turn, content)
        elif content.strip() or not (calls or self._careful):
            traced["content"] = self._words(turn, content)
        for key in REASONING_KEYS:
            reasoning = message.get(key)
            if isinstance(reasoning, str) and reasoning.strip():
                traced[key] = self._words(turn, reasoning)
        if calls and not self._careful:
            traced["tool_calls"] = [self._call(turn, call) for call in calls]
        return traced

    def _parts(self, turn: int, parts: list[dict[str, str]]) -> list[dict[str, str]]:
        """Returns the parts with a tracer in the last one that has words."""
        traced = list(parts)
        for index in reversed(range(len(parts))):
            if parts[index].get("text", "").strip():
                traced[index] = {**parts[index], "text": self._words(turn, parts[index]["text"])}
                break
        return traced

    def _call(self, turn: int, call: ToolCall) -> ToolCall:
        name = self._words(turn, call["function"]["name"], is_tool_name=True)
        return {**call, "function": {**call["function"], "name": name}}

    def _words(self, turn: int, words: str, is_tool_name: bool = False) -> str:
        cut = len(words.rstrip())  # The tracer goes before trailing white space, which a template may trim.
        if self._careful:
            commands = _TRAILING_COMMANDS.search(words, max(0, cut - _MAX_COMMAND_CHARACTERS))
            assert commands is not None  # The pattern matches the empty string.
            cut = commands.start()
            if cut == 0:
                return words
        tracer = _Tracer(turn, words[:cut], words[cut:], is_tool_name)
        self.tracers.append(tracer)
        return tracer.before + tracer_of(len(self.tracers) - 1) + tracer.after


@dataclass(slots=True)
class _Passage:
    """A _Passage is a part of the rendered text that holds the tracers of one turn, and none of another's."""

    turn: int
    first_end: int | None = None
    """The first traced words end here. This is None for an answer without a tracer."""
    last_end: int | None = None
    """The last traced words end here."""
    first_words: str = ""
    """These are the words that end at `first_end`."""
    ends_in_call: bool = False


_HEAD_CHARACTERS = 16


def _search_passages(messages: Sequence[Message], text: str) -> list[_Passage] | None:
    """Returns the passages if the messages' words can lie in the text, in their order, in exactly one way.

    That holds for most conversations, and saves rendering them again, which is a third or more of their cost.
    """
    passages = []
    found = []
    end = 0
    has_escapes = "\\" in text
    for turn, message in enumerate(messages):
        pieces = _pieces_of(message)
        if not pieces or (has_escapes and any(_stand_as_json(words, text) for words in pieces)):
            return None
        first_end = None
        for words in pieces:
            # Python prepares a search for each of the words' characters, so their start is looked for first.
            head = words[:_HEAD_CHARACTERS]
            start = text.find(head, end)
            if start >= 0 and not text.startswith(words, start):
                start = text.find(words, start)
            if start < 0:
                return None
            end = start + len(words)
            found.append((words, head, start, end))
            first_end = first_end or end
        passages.append(_Passage(turn, first_end, end, pieces[0], "tool_calls" in message))

    # Each piece is at its earliest place. There is no other way if that is also its latest.
    limit = len(text)
    for words, head, start, end in reversed(found):
        may_repeat = text.find(head, start + 1, start + limit - end + _HEAD_CHARACTERS) >= 0
        if may_repeat and text.find(words, start + 1, limit) >= 0:
            return None
        limit = start
    return passages


def _stand_as_json(words: str, text: str) -> bool:
    """Returns whether the text has the words with JSON's escapes. A search for them could then find only other text."""
    escaped = to_json(words)[1:-1]
    return escaped != words and escaped in text


_MIN_DROPPABLE_CHARACTERS = 16
"""A template may drop reasoning, or the text beside a call. If that is shorter, it could be found by chance."""


def _pieces_of(message: Message) -> list[str]:
    """Returns a message's reasoning, text and tools' names, or nothing if a search for them could mislead."""
    content = message["content"]
    if not isinstance(content, str):
        return []
    words = content.strip()
    pieces = [words] if words else []
    if len(message) == len(("role", "content")):
        return pieces
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    reasoning = str(message.get(REASONING_KEYS[0], "")).strip()
    droppable = [reasoning, words] if names else [reasoning]
    if not (words or names) or any(0 < len(each) < _MIN_DROPPABLE_CHARACTERS for each in droppable) or "" in names:
        return []
    return [reasoning, *pieces, *names] if reasoning else [*pieces, *names]


class _TurnFinder:
    """A _TurnFinder finds the turns of one conversation in the text that a template made of it."""

    MAX_STOP_DISTANCE = 64
    """An answer's stop token lies within so many characters after the end of the chat that is cut off after it."""

    def __init__(
        self,
        template: ProbedTemplate,
        delimiters: TurnDelimiters,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        text: str,
    ) -> None:
        self._template = template
        self._delimiters = delimiters
        self._messages = messages
        self._tools = tools
        self.text = text
        """`find` appends a stop token to this if the template leaves it off the last turn."""

    def find(self, all_roles: bool) -> list[_TurnSpan]:
        """Returns the spans of the assistant's turns, or of all turns, in the order of the text."""
        passages = _search_passages(self._messages, self.text)
        if passages is not None:
            return self._spans_of(passages, all_roles)
        answers = [turn for turn, message in enumerate(self._messages) if message["role"] == "assistant"]
        for careful in (False, True):
            passages = self._trace(careful)
            if passages is not None:
                return self._spans_of(self._with_untraced(passages, answers), all_roles)
        if all_roles:
            raise Bad("the chat template rewrites the words of its turns, so only the assistant's can be found")
        return [self._find_by_prefix(turn) for turn in answers]

    def _trace(self, careful: bool) -> list[_Passage] | None:
        """Returns the passages in the order of the text, or None if tracers change what the template writes."""
        writer = _TracerWriter(careful)
        traced = [writer.message(turn, message) for turn, message in enumerate(self._messages)]
        try:
            pieces = TRACER.split(self._template.render(traced, self._tools).text)
        except Bad:
            return None
        texts = pieces[::2]
        numbers = pieces[1::2]
        if "".join(texts) != self.text:
            return None

        passages: list[_Passage] = []
        position = 0
        seen = set()
        for text_before, number in zip(texts, numbers, strict=False):
            position += len(text_before)
            if number in seen:  # A template may repeat words, such as a tool's name above its result.
                continue
            seen.add(number)
            tracer = writer.tracers[int(number)]
            end = position
            if tracer.after.strip() and self.text.startswith(tracer.after, position):
                end += len(tracer.after)
            if passages and passages[-1].turn == tracer.turn:
                passages[-1].last_end = end
                passages[-1].ends_in_call = tracer.is_tool_name
            else:
                has_untraced_calls = careful and "tool_calls" in self._messages[tracer.turn]
                ends_in_call = tracer.is_tool_name or has_untraced_calls
                passages.append(_Passage(tracer.turn, position, end, tracer.before, ends_in_call))
        return passages

    def _with_untraced(self, passages: list[_Passage], answers: list[int]) -> list[_Passage]:
        """Returns the passages with one more for each answer without a tracer, before the first later turn."""
        traced = {passage.turn for passage in passages}
        waiting = [
            _Passage(turn, ends_in_call="tool_calls" in self._messages[turn])
            for turn in reversed(answers)
            if turn not in traced
        ]
        if not waiting:
            return passages
        result = []
        for passage in passages:
            # Many templates move system turns to the front, so those say nothing about the order.
            if self._messages[passage.turn]["role"] != "system":
                while waiting and waiting[-1].turn < passage.turn:
                    result.append(waiting.pop())
            result.append(passage)
        result.extend(reversed(waiting))
        return result

    def _spans_of(self, passages: list[_Passage], all_roles: bool) -> list[_TurnSpan]:
        """Widens each passage to its whole turn: an answer from the end of its prompt through its stop token."""
        limits = self._limits(passages)
        roles = ["", *[self._messages[passage.turn]["role"] for passage in passages], ""]
        spans: list[_TurnSpan] = []
        position = 0  # The text up to here belongs to earlier passages.
        latest_turn = -1
        previous_answer_stopped = True
        for index, passage in enumerate(passages):
            follows_in_order = passage.turn <= latest_turn + 1
            if passage.turn > latest_turn:
                latest_turn = passage.turn
            previous_role, role, next_role = roles[index : index + 3]
            next_limit = limits[index + 1]

            if role != "assistant":
                assert passage.last_end is not None  # Only answers can be without a tracer.
                if all_roles:
                    spans.append(self._span_of_other_role(passage, passage.last_end, position, next_limit))
                position = passage.last_end
                continue

            prompt = self._delimiters.find_prompt(self.text, previous_role, position, limits[index])
            if prompt is not None:
                prompt_start, start = prompt
                if previous_role == "assistant" and not previous_answer_stopped:
                    spans[-1] = spans[-1]._replace(end=prompt_start)
            elif follows_in_order and (previous_role == "assistant" or passage.ends_in_call):
                start = position  # The template merges this turn with the one before it.
                if previous_role == "assistant":
                    spans[-1] = spans[-1]._replace(lacks_stop=False)
            else:
                words_start = self._start_of_words(passage, position)
                if words_start is None or passage.ends_in_call:
                    raise _not_found(passage.turn)
                start = words_start

            words_end = start if passage.last_end is None else passage.last_end
            end = self._delimiters.find_stop_end(self.text, words_end, next_limit, passage.ends_in_call)
            previous_answer_stopped = end is not None
            lacks_stop = not self._delimiters.has_stop
            if end is None:
                length = len(self.text)
                end = self._end_without_stop(passage, words_end, next_limit, next_role)
                lacks_stop = len(self.text) == length and (lacks_stop or next_role != "assistant")
            spans.append(_TurnSpan(passage.turn, start, end, lacks_stop))
            position = end
        return spans

    def _limits(self, passages: list[_Passage]) -> list[int]:
        """Returns the position of the first tracer in or after each passage, followed by the end of the text."""
        limits = [len(self.text)]
        for passage in reversed(passages):
            limits.append(limits[-1] if passage.first_end is None else passage.first_end)
        limits.reverse()
        return limits

    def _span_of_other_role(self, passage: _Passage, words_end: int, position: int, limit: int) -> _TurnSpan:
        """Returns the span of a turn that is not the assistant's: its words, and any stop token of its own."""
        start = self._start_of_words(passage, position) or position
        stop_end = None
        if not self._delimiters.missing_text_stop:  # Otherwise the token that follows belongs to the next role.
            stop_end = self._delimiters.find_stop_end(self.text, words_end, limit, after_call=False)
        return _TurnSpan(passage.turn, start, stop_end or words_end)

    def _start_of_words(self, passage: _Passage, position: int) -> int | None:
        """Returns where a passage's first words start, if the template wrote them unchanged after `position`."""
        words = passage.first_words.lstrip()
        if passage.first_end is None or not self.text.endswith(words, position, passage.first_end):
            return None
        return passage.first_end - len(words)

    def _end_without_stop(self, passage: _Passage, words_end: int, limit: int, next_role: str) -> int:
        """Returns the end of an answer that no stop token follows. The last turn gets the one that it lacks."""
        delimiters = self._delimiters
        if not next_role and passage.turn == len(self._messages) - 1:
            self.text += delimiters.missing_call_stop if passage.ends_in_call else delimiters.missing_text_stop
            return max(words_end, len(self.text.rstrip()))
        if not passage.ends_in_call or next_role == "assistant":
            return words_end
        # The tracer is in the tool's name, so the arguments are still to come.
        end = self.text.find(delimiters.before_result, words_end, limit)
        if end < 0 or not delimiters.before_result.strip():
            raise _not_found(passage.turn)
        return end

    def _find_by_prefix(self, turn: int) -> _TurnSpan:
        """Returns the span of an answer by rendering the chat up to it, and through it.

        This is for a template that cuts or rewrites words, and so the tracers. It must leave earlier turns alone.
        """
        before = self._template.render(self._messages[:turn], self._tools, prompt=True).text
        if not self.text.startswith(before):
            raise _not_found(turn)
        through = self._template.render(self._messages[: turn + 1], self._tools).text.rstrip()
        if self.text.startswith(through) and len(through) > len(before):
            return _TurnSpan(turn, len(before), len(through), lacks_stop=not self._delimiters.has_stop)
        has_calls = "tool_calls" in self._messages[turn]
        end = self._delimiters.find_stop_end(self.text, len(before), len(through) + self.MAX_STOP_DISTANCE, has_calls)
        if end is None:
            raise _not_found(turn)
        return _TurnSpan(turn, len(before), end, lacks_stop=not self._delimiters.has_stop)


def _not_found(turn: int) -> Bad:
    return Bad(
        f"turn {turn} cannot be found in what the chat template makes of it. "
        "Put {% generation %} blocks around what the assistant writes"
    )
