"""A chat template with its variables. Small probes show which form of messages it takes, and what it leaves out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ..formats.records import Bad
from ..tokenize.offsets import Span
from .messages import Mark, Turn
from .sandbox import Program, to_json

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# The probes' words are ones that no template writes by itself.
QUESTION, ANSWER, RESULT = Turn("user", ["Qu3stion"]), Turn("assistant", ["An5wer"]), "Re5ult"
SYSTEM, FOLLOW_UP = Turn("system", ["Sy5tem"]), Turn("user", ["F0llowup"])
REASONED = Turn("assistant", ANSWER.parts, {"reasoning_content": "Rea5on"})
TOOL_RESULT = Turn("tool", [RESULT], {"name": "fun1", "tool_call_id": "call0fun1"})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "fun1", "description": "De5cribed", "parameters": _PARAMETERS}}]


def calling(*names: str, text: str = "") -> Turn:
    calls = [
        {"type": "function", "id": f"call0{name}", "function": {"name": name, "arguments": {"key": f"Va1ue{name}"}}}
        for name in names
    ]
    return Turn("assistant", [text], {"tool_calls": calls})


class Template:
    def __init__(self, program: Program, variables: Mapping[str, Any], marks: Mapping[str, str], tools: bool) -> None:
        """`marks` is each kind of media's token. `tools` is whether the chats come with tools."""
        self.has_blocks = program.has_blocks
        self._program, self._variables, self._marks = program, {"documents": None, **variables}, marks
        self._probe_tools = _TOOLS if tools else None

        question, words = {"role": "user", "content": "Q?"}, {"type": "text", "text": "Q?"}
        as_parts = {kind: self._try([question | {"content": [{"type": kind}, words]}]) for kind in marks}
        rendered = [
            kind for kind, text in as_parts.items() if marks[kind] in text and "Q?" in text and "'type'" not in text
        ]
        self._takes_parts = bool(rendered) or "Q?" not in self._try([question])
        self._renders = {kind: f"{marks[kind]}\n" in as_parts[kind] for kind in rendered}
        """The media that it places itself, and whether it starts a new line after one."""

        self._reasoning_keys: Sequence[str] = REASONING_KEYS[:2]  # Transformers fills these two
        if "Rea5on" not in self.probe(QUESTION, REASONED):
            self._reasoning_keys = REASONING_KEYS

        self._takes_calls = True
        self._arguments_as_json = False
        if not self._shows_call():
            self._arguments_as_json = True  # some add them to a string
            self._takes_calls = self._shows_call()

    def _shows_call(self) -> bool:
        return "fun2" in self.probe(QUESTION, calling("fun2"))

    def render(self, messages: Sequence[Message], tools: Any, prompt: bool = False) -> tuple[str, list[Span]]:
        """The text, and its generation blocks."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        return self._program.run(self._variables | given)

    def probe(self, *turns: Turn, prompt: bool = False) -> str:
        """Empty if the template refuses them."""
        return self._try([self.message(turn) for turn in turns], prompt)

    def _try(self, messages: Sequence[Message], prompt: bool = False) -> str:
        try:
            return self.render(messages, self._probe_tools, prompt)[0]
        except Bad:
            return ""

    def message(self, turn: Turn) -> Message:
        parts, extras = turn.parts, turn.extras
        if extras and (reasoning := reasoning_of(extras)) is not None:
            extras = extras | dict.fromkeys(self._reasoning_keys, reasoning)
        if "tool_calls" in extras:
            if not self._takes_calls:  # or the call would be lost
                extras = dict(extras)
                calls = map(function_of, extras.pop("tool_calls"))
                parts = [*parts, turn.call or "\n".join(json.dumps(c, ensure_ascii=False, default=str) for c in calls)]
            elif self._arguments_as_json:
                extras = extras | {"tool_calls": list(map(_with_json_arguments, extras["tool_calls"]))}
        if not self._takes_parts:
            content = "".join([part if isinstance(part, str) else self._marks[part.kind] for part in parts])
            return {"role": turn.role, "content": content, **extras}
        listed = self._listed(parts)
        if ("tool_calls" in extras or turn.role == "tool") and all("text" in part for part in listed):
            text = "".join(part["text"] for part in listed)  # templates that know tools take these as strings
            return {"role": turn.role, "content": text if self._takes_calls else [_text_part(text)], **extras}
        return {"role": turn.role, "content": listed, **extras}

    def _listed(self, parts: Sequence[str | Mark]) -> list[dict[str, str]]:
        listed: list[dict[str, str]] = []
        for part in parts:
            if isinstance(part, Mark) and part.kind in self._renders:
                listed.append({"type": part.kind})
                continue
            words = self._marks[part.kind] if isinstance(part, Mark) else part
            if listed and self._renders.get(listed[-1]["type"]):  # LLaVA's data has that new line already
                words = words.removeprefix("\n")
            listed.append(_text_part(words))
        return listed

    def unused(self, turns: Sequence[Turn]) -> tuple[str, ...]:
        """What the turns and their tools hold that the template does not render."""
        if not self._left_out:
            return ()
        held = {*_contents(turns), *(["`tools`"] if self._probe_tools else [])}
        return tuple(phrase for thing, phrase in self._left_out.items() if thing in held)

    @cached_property
    def _left_out(self) -> dict[str, str]:
        probes = {
            "`tools`": ("fun1", [QUESTION, ANSWER]),
            "the system turn": ("Sy5tem", [SYSTEM, QUESTION, ANSWER]),
            "a later system turn": ("Sy5tem", [QUESTION, ANSWER, SYSTEM, FOLLOW_UP, ANSWER]),
            "tool results": (RESULT, [QUESTION, calling("fun1"), TOOL_RESULT, ANSWER]),
            "the text beside a tool call": ("An5wer", [QUESTION, calling("fun1", text="An5wer"), TOOL_RESULT]),
            "a turn's tool calls after its first": ("Va1uefun2", [QUESTION, calling("fun1", "fun2")]),
            "the last turn's reasoning": ("Rea5on", [QUESTION, REASONED]),
            "the last turn's <think> block": ("Rea5on", [QUESTION, Turn("assistant", ["<think>Rea5on</think>An5wer"])]),
        }
        texts = {thing: self.probe(*turns) for thing, (_, turns) in probes.items()}
        lost = [thing for thing, (word, _) in probes.items() if texts[thing] and word not in texts[thing]]
        phrases = {thing: f"{thing}, which the chat template does not render" for thing in lost}
        if not self._takes_calls:
            phrases["tool calls"] = "tool calls, which the chat template does not render, so they are written as text"
        return phrases


def _contents(turns: Sequence[Turn]) -> Iterator[str]:
    """What `Template._left_out` calls the things in these turns."""
    last = None
    for number, turn in enumerate(turns):
        if turn.role == "system" and any(turn.parts):
            yield "a later system turn" if number else "the system turn"
        elif turn.role == "tool":
            yield "tool results"
        elif turn.role == "assistant":
            last, calls = turn, turn.extras.get("tool_calls", ())
            if calls:
                yield "tool calls"
            if calls and any(str(part).strip() for part in turn.parts):
                yield "the text beside a tool call"
            if len(calls) > 1:
                yield "a turn's tool calls after its first"
    if last and reasoning_of(last.extras):
        yield "the last turn's reasoning"
    if last and any(re.match(r"\s*<think>\s*(?!</think>)\S", str(part)) for part in last.parts):
        yield "the last turn's <think> block"


def reasoning_of(message: Mapping[str, Any]) -> Any:
    for key in REASONING_KEYS:
        if key in message:
            return message[key]
    return None


def function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes} if "function" in call else call | changes


def _with_json_arguments(call: Any) -> Any:
    function = function_of(call)
    if not isinstance(function, dict) or isinstance(function.get("arguments"), str):
        return call
    return with_function(call, arguments=to_json(function.get("arguments", {})))


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
