"""Learns the habits of a chat template by rendering a few tiny chats, the probes.

`ProbedTemplate` learns which form of messages the template takes, and what it leaves out. `TurnDelimiters` learns what
it writes before and after the assistant's words. No template is known by name.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ..formats.records import Bad
from ..tokenize.base import Span, any_of
from .messages import Mark, Message, Tool, ToolCall, Turn
from .template import Template, TemplateOutput, to_json

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_USUAL_REASONING_KEYS = ("reasoning_content", "thinking")
"""Transformers fills these two."""

# No template writes the words of the probes by itself.
QUESTION = "Qu3stion"
ANSWER = "An5wer"
FOLLOW_UP = "F0llowup"
SYSTEM = "Sy5tem"
REASONING = "Rea5on"
RESULT = "Re5ult"
ARGUMENT = "Va1ue"
TOOL = "fun1"
OTHER_TOOL = "fun2"

_QUESTION_TURN = Turn("user", [QUESTION])
_ANSWER_TURN = Turn("assistant", [ANSWER])
_FOLLOW_UP_TURN = Turn("user", [FOLLOW_UP])
_SYSTEM_TURN = Turn("system", [SYSTEM])
_REASONING_TURN = Turn("assistant", [ANSWER], {"reasoning_content": REASONING})
_RESULT_TURN = Turn("tool", [RESULT], {"name": TOOL, "tool_call_id": f"call0{TOOL}"})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "De5cribed", "parameters": _PARAMETERS}}]


def _call_turn(*names: str, text: str = "") -> Turn:
    """Returns a turn in which the assistant calls the tools of these names."""
    calls = [
        {"type": "function", "id": f"call0{name}", "function": {"name": name, "arguments": {"key": ARGUMENT + name}}}
        for name in names
    ]
    return Turn("assistant", [text], {"tool_calls": calls})


# These are the things that a template may leave out, as the user is told of them.
_THE_TOOLS = "`tools`"
_FIRST_SYSTEM_TURN = "the system turn"
_LATER_SYSTEM_TURN = "a later system turn"
_TOOL_CALLS = "tool calls"
_TOOL_RESULTS = "tool results"
_TEXT_BESIDE_CALL = "the text beside a tool call"
_LATER_CALLS = "a turn's tool calls after its first"
_LAST_REASONING = "the last turn's reasoning"
_LAST_THINK_BLOCK = "the last turn's <think> block"


class _OmissionProbe(NamedTuple):
    """An _OmissionProbe shows that a template leaves out `thing`, if `word` is missing from the rendered `turns`."""

    thing: str
    word: str
    turns: list[Turn]


_OMISSION_PROBES = (
    _OmissionProbe(_THE_TOOLS, TOOL, [_QUESTION_TURN, _ANSWER_TURN]),
    _OmissionProbe(_FIRST_SYSTEM_TURN, SYSTEM, [_SYSTEM_TURN, _QUESTION_TURN, _ANSWER_TURN]),
    _OmissionProbe(
        _LATER_SYSTEM_TURN, SYSTEM, [_QUESTION_TURN, _ANSWER_TURN, _SYSTEM_TURN, _FOLLOW_UP_TURN, _ANSWER_TURN]
    ),
    _OmissionProbe(_TOOL_RESULTS, RESULT, [_QUESTION_TURN, _call_turn(TOOL), _RESULT_TURN, _ANSWER_TURN]),
    _OmissionProbe(_TEXT_BESIDE_CALL, ANSWER, [_QUESTION_TURN, _call_turn(TOOL, text=ANSWER), _RESULT_TURN]),
    _OmissionProbe(_LATER_CALLS, ARGUMENT + OTHER_TOOL, [_QUESTION_TURN, _call_turn(TOOL, OTHER_TOOL)]),
    _OmissionProbe(_LAST_REASONING, REASONING, [_QUESTION_TURN, _REASONING_TURN]),
    _OmissionProbe(
        _LAST_THINK_BLOCK, REASONING, [_QUESTION_TURN, Turn("assistant", [f"<think>{REASONING}</think>{ANSWER}"])]
    ),
)


class ProbedTemplate:
    """A ProbedTemplate is a Template with its variables set, which can put a Turn into the form that it takes."""

    def __init__(
        self, template: Template, variables: Mapping[str, object], marks: Mapping[str, str], has_tools: bool
    ) -> None:
        """`marks` has the token for each kind of media. `has_tools` says whether the chats come with tools."""
        self.has_blocks = template.has_blocks
        self._template = template
        self._variables = {"documents": None, **variables}
        self._marks = marks
        self._probe_tools = _TOOLS if has_tools else None
        # Each step may render probes, which use what the steps before it have learned.
        self._learn_content_form()
        self._learn_reasoning_keys()
        self._learn_call_form()

    def _learn_content_form(self) -> None:
        """Learns whether `content` is a string or a list of parts, and which media the template places itself."""
        self._placed_media: set[str] = set()
        self._media_followed_by_newline: set[str] = set()
        for kind, mark in self._marks.items():
            text = self._try_render([{"role": "user", "content": [{"type": kind}, _text_part("Q?")]}])
            prints_the_list = "'type'" in text
            if mark in text and "Q?" in text and not prints_the_list:
                self._placed_media.add(kind)
                if f"{mark}\n" in text:
                    self._media_followed_by_newline.add(kind)
        self._takes_parts = bool(self._placed_media) or "Q?" not in self._try_render(
            [{"role": "user", "content": "Q?"}]
        )

    def _learn_reasoning_keys(self) -> None:
        self._reasoning_keys: Sequence[str] = _USUAL_REASONING_KEYS
        if REASONING not in self.probe(_QUESTION_TURN, _REASONING_TURN):
            self._reasoning_keys = REASONING_KEYS

    def _learn_call_form(self) -> None:
        """Learns whether the template renders `tool_calls`, and whether it needs their arguments as a string."""
        self._takes_calls = True
        self._arguments_as_json = False
        turns = (_QUESTION_TURN, _call_turn(OTHER_TOOL))
        if OTHER_TOOL not in self.probe(*turns):
            self._arguments_as_json = True  # Some templates add them to a string.
            self._takes_calls = OTHER_TOOL in self.probe(*turns)

    def render(self, messages: Sequence[Message], tools: list[Tool] | None, prompt: bool = False) -> TemplateOutput:
        """Returns what the template writes for the messages. `prompt` is its `add_generation_prompt`."""
        chat = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return self._template.render({**self._variables, **chat})

    def probe(self, *turns: Turn, prompt: bool = False) -> str:
        """Returns the text of a probe, which is empty if the template refuses it."""
        return self._try_render([self.message(turn) for turn in turns], prompt)

    def _try_render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        try:
            return self.render(messages, self._probe_tools, prompt).text
        except Bad:
            return ""

    def message(self, turn: Turn) -> Message:
        """Returns a turn in the form that this template takes."""
        parts = turn.parts
        extras = dict(turn.extras)
        reasoning = _reasoning_of(extras)
        if reasoning is not None:
            extras.update(dict.fromkeys(self._reasoning_keys, reasoning))
        if "tool_calls" in extras:
            if not self._takes_calls:  # They are written as text, or else they would be lost.
                calls = extras.pop("tool_calls")
                parts = [*parts, turn.call or _calls_as_text(calls)]
            elif self._arguments_as_json:
                extras["tool_calls"] = list(map(_with_json_arguments, extras["tool_calls"]))
        uses_tools = "tool_calls" in extras or turn.role == "tool"
        return {"role": turn.role, "content": self._content(parts, uses_tools), **extras}

    def _content(self, parts: Sequence[str | Mark], uses_tools: bool) -> str | list[dict[str, str]]:
        """Returns a message's `content`. `uses_tools` says whether the message has tool calls or is a tool's result."""
        if not self._takes_parts:
            return "".join([part if isinstance(part, str) else self._marks[part.kind] for part in parts])

        content: list[dict[str, str]] = []
        for part in parts:
            if isinstance(part, Mark) and part.kind in self._placed_media:
                content.append({"type": part.kind})
                continue
            text = self._marks[part.kind] if isinstance(part, Mark) else part
            if content and content[-1]["type"] in self._media_followed_by_newline:
                text = text.removeprefix("\n")  # LLaVA's data has that newline already.
            content.append(_text_part(text))

        if uses_tools and all("text" in part for part in content):
            # Templates that know tools take the content of these messages as a string.
            text = "".join(part["text"] for part in content)
            return text if self._takes_calls else [_text_part(text)]
        return content

    def unused(self, turns: Sequence[Turn]) -> list[str]:
        """Returns a phrase for each thing that the turns and their tools hold, and the template does not render."""
        if not self._omissions:
            return []
        held = set(_things_in(turns))
        if self._probe_tools:
            held.add(_THE_TOOLS)
        return [phrase for thing, phrase in self._omissions.items() if thing in held]

    @cached_property
    def _omissions(self) -> dict[str, str]:
        """Returns the phrase for each thing that the template leaves out."""
        phrases = {}
        for probe in _OMISSION_PROBES:
            text = self.probe(*probe.turns)
            if text and probe.word not in text:
                phrases[probe.thing] = f"{probe.thing}, which the chat template does not render"
        if not self._takes_calls:
            phrases[_TOOL_CALLS] = "tool calls, which the chat template does not render, so they are written as text"
        return phrases


def _things_in(turns: Sequence[Turn]) -> Iterator[str]:
    """Yields each thing in the turns that some template leaves out."""
    last_answer = None
    for index, turn in enumerate(turns):
        if turn.role == "system" and any(turn.parts):
            yield _LATER_SYSTEM_TURN if index else _FIRST_SYSTEM_TURN
        elif turn.role == "tool":
            yield _TOOL_RESULTS
        elif turn.role == "assistant":
            last_answer = turn
            calls = turn.extras.get("tool_calls", ())
            if calls:
                yield _TOOL_CALLS
            if calls and any(str(part).strip() for part in turn.parts):
                yield _TEXT_BESIDE_CALL
            if len(calls) > 1:
                yield _LATER_CALLS
    if last_answer is None:
        return
    if _reasoning_of(last_answer.extras):
        yield _LAST_REASONING
    if any(re.match(r"\s*<think>\s*(?!</think>)\S", str(part)) for part in last_answer.parts):
        yield _LAST_THINK_BLOCK


def _reasoning_of(extras: Message) -> object:
    for key in REASONING_KEYS:
        if key in extras:
            return extras[key]
    return None


def _calls_as_text(calls: list[ToolCall]) -> str:
    return "\n".join(json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls)


def _with_json_arguments(call: ToolCall) -> ToolCall:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        return call
    return {**call, "function": {**call["function"], "arguments": to_json(arguments)}}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


MAX_STOP_CHARACTERS = 64
_TAG = r"<[^<>\s]+>"


class _Prompt(NamedTuple):
    """A _Prompt is what a template writes after the words of a turn when the assistant is to answer it."""

    header: str
    """Every answer has this part."""
    prefill: list[str]
    """Only some answers have these pieces, such as <think>."""
    header_suffixes: list[str]
    """These are the header and ever shorter ends of it, for where its start depends on the turn before."""


class TurnDelimiters:
    """TurnDelimiters finds the prompt before an answer and the stop token after it, in the text of one template."""

    def __init__(self, template: ProbedTemplate, special: str) -> None:
        """`special` is a regular expression for the tokenizer's special tokens."""
        self._probe = template.probe
        self._token = re.compile(f"{special}|{_TAG}")
        self._split_into_pieces = re.compile(rf"{special}|{_TAG}|\[[^\[\]\s]+\]|\w+|.", re.DOTALL).findall

        self.missing_text_stop = ""
        """The template leaves this off a last turn, because for it the next role's token ends a turn."""
        self.missing_call_stop = ""
        """This is the same for a last turn that ends in a tool call."""
        self.before_result = ""
        """This text shows that a tool call is over, in a template that has no stop token."""
        self._tail = ""
        """This ends the whole text, after the last stop token."""

        self._prompts = self._learn_prompts()
        text_stops = self._learn_text_stops()
        call_stops = self._learn_call_stops(text_stops)
        self._stop_after_text = any_of(text_stops)
        self._stop_after_call = any_of(text_stops | call_stops)
        stop_tokens = [stop for stop in text_stops | call_stops if re.search(special, stop)]
        self._stop_token = re.compile(rf"\s*(?:{any_of(stop_tokens).pattern})")

    def find_prompt(self, text: str, previous_role: str, start: int, limit: int) -> Span | None:
        """Returns the span of the prompt between `start`, where the previous turn's words end, and `limit`."""
        prompt = self._prompts.get(previous_role) or self._prompts["user"]
        header = _find_header(prompt, text, start, limit)
        if header is None:
            return None
        header_start, end = header
        for piece in prompt.prefill:
            if not text.startswith(piece, end, limit):
                break
            end += len(piece)
        return header_start, end

    def find_stop_end(self, text: str, start: int, limit: int, after_call: bool) -> int | None:
        """Returns the end of the first stop token between `start` and `limit`."""
        stop = self._stop_after_call if after_call else self._stop_after_text
        match = stop.search(text, start, limit)
        return match.end() if match else None

    def end_with_stop(self, text: str, start: int, end: int) -> int:
        """Returns the end of a generation block, moved past the stop token that follows it unless it has its own.

        A model that is not trained on that token never learns to stop.
        """
        following = self._stop_token.match(text, end)
        if following is None or self._stop_token.search(text, max(start, end - MAX_STOP_CHARACTERS), end):
            return end
        return following.end()

    def _learn_prompts(self) -> dict[str, _Prompt]:
        """Returns the prompt that follows each role, for those roles that the template lets the assistant answer."""
        asked = self._probe(_QUESTION_TURN)
        answered = self._probe(_QUESTION_TURN, _ANSWER_TURN)
        before_answer = _between(answered, QUESTION, ANSWER).removeprefix(_after(asked, QUESTION))
        # For a template that ignores `add_generation_prompt`, the prompt is whatever it puts before an answer.
        ignores_flag = asked == self._probe(_QUESTION_TURN, prompt=True) and bool(before_answer.strip())

        histories = (
            ("user", QUESTION, [_QUESTION_TURN]),
            ("tool", RESULT, [_QUESTION_TURN, _call_turn(TOOL), _RESULT_TURN]),
            ("system", SYSTEM, [_QUESTION_TURN, _ANSWER_TURN, _SYSTEM_TURN]),
        )
        prompts = {}
        for role, last_word, history in histories:
            continuations = self._continuations(history, last_word)
            prompted = self._probe(*history, prompt=True)
            is_answered = last_word in prompted and bool(continuations) and ANSWER in continuations[0]
            if role != "user" and not is_answered:
                continue
            if ignores_flag and continuations:
                prompt_text = continuations[0].partition(ANSWER)[0]
            else:
                prompt_text = _after(prompted, last_word)
            prompts[role] = self._split_prompt(prompt_text, continuations)
        return prompts

    def _continuations(self, history: list[Turn], last_word: str) -> list[str]:
        """Returns the text that follows the history's last word, for each of several kinds of answer."""
        answers = (
            [_ANSWER_TURN],
            [_ANSWER_TURN, _FOLLOW_UP_TURN, _ANSWER_TURN],
            [_REASONING_TURN],
            [_call_turn(OTHER_TOOL)],
        )
        texts = [self._probe(*history, *answer) for answer in answers]
        return [_after(text, last_word) for text in texts if last_word in text]

    def _split_prompt(self, prompt_text: str, continuations: list[str]) -> _Prompt:
        """Returns the prompt, split into the header that all continuations start with and the rest."""
        header = self._shared_pieces([prompt_text, *continuations])
        suffixes = ["".join(header[first:]) for first in range(len(header))]
        return _Prompt(
            header="".join(header),
            prefill=self._split_into_pieces(prompt_text)[len(header) :],
            header_suffixes=[suffix for suffix in suffixes if re.search(r"\w", suffix)],
        )

    def _learn_text_stops(self) -> set[str]:
        """Returns the strings that end an answer in words. It also sets `missing_text_stop` and `_tail`."""
        after_last = _after(self._probe(_QUESTION_TURN, _ANSWER_TURN), ANSWER)
        two_rounds = self._probe(_QUESTION_TURN, _ANSWER_TURN, _FOLLOW_UP_TURN, Turn("assistant", ["."]))
        after_earlier = _between(two_rounds, ANSWER, FOLLOW_UP)

        if not after_last.strip():  # The next role's token ends a turn, if anything does.
            before_system = _between(self._probe(_QUESTION_TURN, _ANSWER_TURN, _SYSTEM_TURN), ANSWER, SYSTEM)
            self.missing_text_stop = self._leading_token(after_earlier).removeprefix(after_last)
            return {self._leading_token(after_earlier).strip(), self._leading_token(before_system).strip()}

        shared = "".join(self._shared_pieces([after_last, after_earlier])).rstrip()
        header = self._prompts["user"].header
        always_prompts = shared != after_last.rstrip() and bool(header.strip()) and header in after_last
        if shared and not always_prompts:
            last_stop = shared
            earlier_stop = shared
        else:
            last_stop = self._leading_token(after_last) or after_last.rstrip()
            earlier_stop = self._leading_token(after_earlier)
        self._tail = after_last.removeprefix(last_stop)
        return {last_stop.strip(), earlier_stop.strip()}

    def _learn_call_stops(self, text_stops: set[str]) -> set[str]:
        """Returns the other strings that end a tool call. It also sets `missing_call_stop` and `before_result`."""
        stops = set()
        for names in ([TOOL], [TOOL, OTHER_TOOL]):
            turns = [_QUESTION_TURN, _call_turn(*names)]
            # The list of tools, which comes before the question, has the name too.
            as_last = _after(self._probe(*turns), QUESTION)
            with_result = _after(self._probe(*turns, _RESULT_TURN), QUESTION)
            after_last = _after(as_last, names[-1]).removesuffix(self._tail).rstrip()
            after_earlier = _between(with_result, names[-1], RESULT)
            if not after_last or any(stop and after_last.endswith(stop) for stop in text_stops):
                continue

            shared = "".join(self._shared_pieces([after_last, after_earlier]))
            before_result = after_earlier[len(shared) :]
            tokens = self._token.findall(after_last)
            if self.missing_text_stop:
                self.missing_call_stop = self._leading_token(before_result) or self.missing_text_stop
                stops.add(self.missing_call_stop.strip())
            elif any(text_stops) and tokens:
                stops.add(tokens[-1])
            else:
                self.before_result = before_result
        return stops

    def _leading_token(self, text: str) -> str:
        """Returns the special token or the tag that the text starts with, including the white space before it."""
        match = self._token.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def _shared_pieces(self, texts: list[str]) -> list[str]:
        """Returns the pieces that all the texts start with. A tag is one piece, so <think> and <tool> share none."""
        shared = []
        for pieces in zip(*map(self._split_into_pieces, texts), strict=False):
            if len(set(pieces)) > 1:
                break
            shared.append(pieces[0])
        return shared


def _find_header(prompt: _Prompt, text: str, start: int, limit: int) -> Span | None:
    """Returns the span of the prompt's header at `start`, or else that of the longest end of it before `limit`."""
    if text.startswith(prompt.header, start, limit):
        return start, start + len(prompt.header)
    for suffix in prompt.header_suffixes:
        position = text.find(suffix, start, limit)
        if position >= 0:
            return position, position + len(suffix)
    return None


def _after(text: str, word: str) -> str:
    """Returns the text after the word, which is empty if the word is not there."""
    return text.partition(word)[2]


def _between(text: str, word: str, next_word: str) -> str:
    return _after(text, word).partition(next_word)[0]
