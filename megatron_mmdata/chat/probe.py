"""Learns the habits of a chat template by rendering a few tiny chats, the probes.

`ProbedTemplate` learns which form of messages the template takes, and what it leaves out. No template is known by name.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from ..formats.records import Bad
from .holes import TracedTemplate
from .messages import REASONING_KEYS, Mark, Message, Tool, ToolCall, Turn, end_of_inline_reasoning
from .template import Template, TemplateOutput, to_json
from .tools import calls_as_text, with_results_as_text, with_tools_as_text

_USUAL_REASONING_KEYS = ("reasoning_content", "thinking")
"""Transformers fills these two."""

HIDDEN_THINK_END = "</think\U0010fff1"
"""This stands for </think> while a template runs that would cut the reasoning off there. It is as long."""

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

QUESTION_TURN = Turn("user", [QUESTION])
ANSWER_TURN = Turn("assistant", [ANSWER])
FOLLOW_UP_TURN = Turn("user", [FOLLOW_UP])
SYSTEM_TURN = Turn("system", [SYSTEM])
REASONING_TURN = Turn("assistant", [ANSWER], {"reasoning_content": REASONING})
_THINK_BLOCK_TURN = Turn("assistant", [f"<think>{REASONING}</think>{ANSWER}"])
RESULT_TURN = Turn("tool", [RESULT], {"name": TOOL, "tool_call_id": f"call0{TOOL}"})
_OTHER_RESULT = {"name": OTHER_TOOL, "tool_call_id": f"call0{OTHER_TOOL}"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "De5cribed", "parameters": _PARAMETERS}}]


def call_turn(*names: str, text: str = "", **extras: str) -> Turn:
    """Returns a turn in which the assistant calls the tools of these names."""
    calls = [
        {"type": "function", "id": f"call0{name}", "function": {"name": name, "arguments": {"key": ARGUMENT + name}}}
        for name in names
    ]
    return Turn("assistant", [text], {"tool_calls": calls, **extras})


# These are the things that a template may leave out, as the user is told of them.
_ANSWERS = "its answers"
_FIRST_SYSTEM_TURN = "the system turn"
_LATER_SYSTEM_TURN = "a later system turn"
_TEXT_BESIDE_CALL = "the text beside a tool call"
_CALL_BESIDE_TEXT = "a tool call that follows text"
_LATER_CALLS = "a turn's tool calls after its first"
_REASONING = "an answer's reasoning"
_REASONING_BESIDE_CALL = "the reasoning before a tool call"
_THINK_BLOCK = "an answer's <think> block"
_ONLY_IN_EXTRAS = {_TEXT_BESIDE_CALL, _CALL_BESIDE_TEXT, _LATER_CALLS, _REASONING, _REASONING_BESIDE_CALL}
"""Turns that are only words hold none of these."""


class _OmissionProbe(NamedTuple):
    """An _OmissionProbe shows that a template leaves out `thing`, if `word` is missing from the rendered `turns`."""

    thing: str
    word: str
    turns: list[Turn]


_OMISSION_PROBES = (
    _OmissionProbe(_ANSWERS, ANSWER, [QUESTION_TURN, ANSWER_TURN]),
    _OmissionProbe(_FIRST_SYSTEM_TURN, SYSTEM, [SYSTEM_TURN, QUESTION_TURN, ANSWER_TURN]),
    _OmissionProbe(_LATER_SYSTEM_TURN, SYSTEM, [QUESTION_TURN, ANSWER_TURN, SYSTEM_TURN, FOLLOW_UP_TURN, ANSWER_TURN]),
    _OmissionProbe(_TEXT_BESIDE_CALL, ANSWER, [QUESTION_TURN, call_turn(TOOL, text=ANSWER), RESULT_TURN]),
    _OmissionProbe(_CALL_BESIDE_TEXT, ARGUMENT, [QUESTION_TURN, call_turn(TOOL, text=ANSWER)]),
    _OmissionProbe(_LATER_CALLS, ARGUMENT + OTHER_TOOL, [QUESTION_TURN, call_turn(TOOL, OTHER_TOOL)]),
    _OmissionProbe(_REASONING, REASONING, [QUESTION_TURN, REASONING_TURN]),
    _OmissionProbe(_REASONING_BESIDE_CALL, REASONING, [QUESTION_TURN, call_turn(TOOL, reasoning_content=REASONING)]),
    _OmissionProbe(_THINK_BLOCK, REASONING, [QUESTION_TURN, _THINK_BLOCK_TURN]),
)

_traced_template = lru_cache(maxsize=16)(TracedTemplate)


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
        self._think_opening = ""
        self._needs_reasoning = False
        self._learn_content_form()
        self._learn_reasoning_form()
        self._learn_call_form()
        self._learn_tool_form()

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

    def _learn_reasoning_form(self) -> None:
        """Learns under which keys the template reads reasoning, or else whether its model writes a <think> block."""
        self._reasoning_keys: Sequence[str] = _USUAL_REASONING_KEYS
        if REASONING not in self.probe(QUESTION_TURN, REASONING_TURN):
            self._reasoning_keys = REASONING_KEYS
        if REASONING in self.probe(QUESTION_TURN, REASONING_TURN):
            self._needs_reasoning = not self.probe(QUESTION_TURN, ANSWER_TURN)
            return

        # DeepSeek-R1's prompt opens a block, though its template renders the reasoning of no answer.
        self._cuts_think_block = REASONING not in self.probe(QUESTION_TURN, _THINK_BLOCK_TURN)
        prompt = self.probe(QUESTION_TURN, prompt=True)
        opening = re.search(r"<think>\s*$", prompt)
        if opening:
            self._think_opening = opening[0]
            if not self.probe(QUESTION_TURN, self._with_think_block(REASONING_TURN)).startswith(prompt + REASONING):
                self._think_opening = ""

    def _with_think_block(self, answer: Turn) -> Turn:
        """Returns an answer with its reasoning in its words, as the model writes it after the prompt."""
        reasoning = str(answer.reasoning or "").strip()
        if reasoning:
            block = f"{self._think_opening}{reasoning}\n{HIDDEN_THINK_END}\n\n"
            extras = {key: value for key, value in answer.extras.items() if key not in REASONING_KEYS}
            return replace(answer, parts=[block, *answer.parts], extras=extras)
        if self._cuts_think_block and "</think>" in answer.text and Mark not in map(type, answer.parts):
            words = answer.text.lstrip().removeprefix("<think>").lstrip()
            return replace(answer, parts=[self._think_opening + words.replace("</think>", HIDDEN_THINK_END)])
        return answer

    def _learn_call_form(self) -> None:
        """Learns whether the template renders `tool_calls`, and whether it needs their arguments as a string."""
        self._takes_calls = True
        self._arguments_as_json = False
        turns = (QUESTION_TURN, call_turn(OTHER_TOOL))
        if OTHER_TOOL not in self.probe(*turns):
            self._arguments_as_json = True  # Some templates add them to a string.
            self._takes_calls = OTHER_TOOL in self.probe(*turns)

    def _learn_tool_form(self) -> None:
        """Learns whether the template renders tools and their results, and where."""
        one_round = (QUESTION_TURN, call_turn(OTHER_TOOL), replace(RESULT_TURN, extras=_OTHER_RESULT), ANSWER_TURN)
        self._takes_results = RESULT in self.probe(*one_round)
        with_system = self.probe(SYSTEM_TURN, QUESTION_TURN, ANSWER_TURN)
        self._takes_system = SYSTEM in with_system
        self._lists_tools = TOOL in self.probe(QUESTION_TURN, ANSWER_TURN)
        self._lists_tools_with_system = TOOL in with_system
        first_round = self.probe(*one_round, FOLLOW_UP_TURN, ANSWER_TURN).partition(ANSWER)[0]
        self.moves_tools = self._lists_tools and bool(first_round) and TOOL not in first_round
        """This says whether the tools stand before the last question, and so after the calls of earlier rounds."""

        speaking = (QUESTION_TURN, call_turn(OTHER_TOOL, text=REASONING))
        answered = self.probe(*speaking, *one_round[2:])
        self._text_beside_call_is_reasoning = REASONING in self.probe(*speaking) and REASONING not in (
            answered or REASONING
        )

    def traced(self) -> "ProbedTemplate":
        """Returns a copy for chats of holes, which reports to the current Trace."""
        other = copy.copy(self)
        other._template = _traced_template(self._template.source)
        return other

    def adapted(self, turns: Sequence[Turn], tools: list[Tool] | None) -> Sequence[Turn]:
        """Returns the turns with their tools, results and last reasoning as text, if the template needs that."""
        if self._think_opening and turns and turns[-1].role == "assistant":
            turns = [*turns[:-1], self._with_think_block(turns[-1])]
        if not self._takes_results:
            turns = with_results_as_text(turns)
        if tools and turns and not (self._lists_tools_with_system if turns[0].role == "system" else self._lists_tools):
            role = "system" if self._takes_system else "user"
            turns = with_tools_as_text(turns, tools, role, explains_calls=not self._takes_calls)
        return turns

    def renders_reasoning_of(self, answer: Turn) -> bool:
        """Returns whether an answer has reasoning that the template renders, at least if it is the last turn."""
        kind = _kind_of_reasoning(answer)
        if kind is None:  # To gpt-oss, the words before a call are reasoning.
            return self._text_beside_call_is_reasoning and "tool_calls" in answer.extras and bool(answer.text.strip())
        return kind not in self._omissions

    def render(self, messages: Sequence[Message], tools: list[Tool] | None, prompt: bool = False) -> TemplateOutput:
        """Returns what the template writes for the messages. `prompt` is its `add_generation_prompt`."""
        variables = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        output = self._template.render(variables)
        if self._think_opening:
            return output._replace(text=output.text.replace(HIDDEN_THINK_END, "</think>"))
        return output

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
        if self._needs_reasoning and turn.role == "assistant" and turn.reasoning is None:
            turn = replace(turn, extras={**turn.extras, "reasoning_content": ""})
        if not turn.extras:
            if len(parts) == 1 and isinstance(parts[0], str) and not self._takes_parts:
                return {"role": turn.role, "content": parts[0]}
            return {"role": turn.role, "content": self._content(parts, turn.role == "tool")}
        extras = dict(turn.extras)
        reasoning = turn.reasoning
        if reasoning is not None:
            extras.update(dict.fromkeys(self._reasoning_keys, reasoning))
        if "tool_calls" in extras:
            if not self._takes_calls:  # They are written as text, or else they would be lost.
                calls = extras.pop("tool_calls")
                separator = "\n" if self._probe_tools and turn.text.strip() else ""
                parts = [*parts, separator + (turn.call or calls_as_text(calls))]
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

    def unused(self, turns: Sequence[Turn], is_trained: Sequence[bool]) -> list[str]:
        """Returns a phrase for each thing that the turns hold, and the template does not render."""
        if not self._omissions:
            return []
        if self._omissions.keys() <= _ONLY_IN_EXTRAS and not any(turn.extras for turn in turns):
            return []
        held = set(_things_in(turns, is_trained))
        return [phrase for thing, phrase in self._omissions.items() if thing in held]

    @cached_property
    def _omissions(self) -> dict[str, str]:
        """Returns the phrase for each thing that the template leaves out."""
        phrases = {}
        for thing, word, turns in _OMISSION_PROBES:
            messages = [self.message(turn) for turn in self.adapted(turns, None)]
            text = self._try_render(messages)
            is_kept_as_reasoning = thing == _TEXT_BESIDE_CALL and self._text_beside_call_is_reasoning
            if text and word not in text and not is_kept_as_reasoning:
                phrases[thing] = f"{thing}, which the chat template does not render"
                if thing in (_REASONING, _THINK_BLOCK) and self._switch_for_reasoning:
                    phrases[thing] += f" (add `chat_template_kwargs: {{{self._switch_for_reasoning}: true}}`)"
        return phrases

    @cached_property
    def _switch_for_reasoning(self) -> str | None:
        """Returns the unset variable with which the template would render an answer's reasoning, if it has one."""
        for name in ("enable_thinking", "thinking"):
            if name in self._template.variables and name not in self._variables:
                variables = {**self._variables, name: True}
                switched = ProbedTemplate(self._template, variables, self._marks, self._probe_tools is not None)
                if REASONING in switched.probe(*switched.adapted([QUESTION_TURN, REASONING_TURN], None)):
                    return name
        return None


def _things_in(turns: Sequence[Turn], is_trained: Sequence[bool]) -> Iterator[str | None]:
    """Yields each thing in the turns that some template leaves out."""
    for index, turn in enumerate(turns):
        if turn.role == "system" and any(turn.parts):
            yield _LATER_SYSTEM_TURN if index else _FIRST_SYSTEM_TURN
        elif turn.role == "assistant":
            yield _ANSWERS
            calls = turn.extras.get("tool_calls", ())
            if calls and any(str(part).strip() for part in turn.parts):
                yield from (_TEXT_BESIDE_CALL, _CALL_BESIDE_TEXT)
            if len(calls) > 1:
                yield _LATER_CALLS
            if is_trained[index]:
                yield _kind_of_reasoning(turn)


def _kind_of_reasoning(answer: Turn) -> str | None:
    """Returns how an answer holds its reasoning, or None if it has none."""
    if answer.extras and str(answer.reasoning or "").strip():
        return _REASONING_BESIDE_CALL if "tool_calls" in answer.extras else _REASONING
    return _THINK_BLOCK if end_of_inline_reasoning(answer.text) else None


def _with_json_arguments(call: ToolCall) -> ToolCall:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        return call
    return {**call, "function": {**call["function"], "arguments": to_json(arguments)}}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
