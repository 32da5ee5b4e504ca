"""Renders a conversation with a chat template, and finds what the assistant says in the result."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.sandbox

from ..errors import RecipeError
from ..formats.records import Bad
from .messages import Mark, Turn

OPEN, CLOSE = "\U0010fff0", "\U0010fff1"  # private-use characters
TODAY = datetime(2024, 7, 26)
"""Some templates write the date, and the stream must not depend on the clock. This is Llama 3's own default."""


class _Generation(jinja2.ext.Extension):
    """Transformers' {% generation %} block, which renders as its content."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


class Template:
    def __init__(
        self, source: str, names: Mapping[str, str], marks: Mapping[str, str], special: re.Pattern[str]
    ) -> None:
        """`names` are such as eos_token. `marks` is each kind of media's token. `special` matches any special token."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime, **names}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise RecipeError(f"The chat template is not valid Jinja ({error}). Mend `chat_template`.") from None
        self._marks = marks
        self._turn_end = re.compile(rf"\s*(?:{special.pattern})")

        # What does it understand?
        question, words = {"role": "user", "content": "Q?"}, {"type": "text", "text": "Q?"}
        as_parts = {kind: self._probe([question | {"content": [{"type": kind}, words]}]) for kind in marks}
        placed = [
            kind for kind, text in as_parts.items() if marks[kind] in text and "Q?" in text and "'type'" not in text
        ]
        self._takes_parts = bool(placed) or "Q?" not in self._probe([question])
        self._placed = {kind: f"{marks[kind]}\n" in as_parts[kind] for kind in placed}
        """The media that it places itself, and whether it starts a new line after one."""
        call = {"type": "function", "function": {"name": "probed", "arguments": {}}}
        asking = [self._message(Turn("user", ["Q?"]))]
        calling = {"role": "assistant", "content": "", "tool_calls": [call | {"id": "123456789"}]}
        self._takes_calls = "probed" in self._probe([*asking, calling])
        answered = self._probe([*asking, self._message(Turn("assistant", ["A!"]))])
        ending = self._turn_end.match(answered.partition("A!")[2])
        self._end_token = ending[0].strip() if ending else None

    def render(self, turns: Sequence[Turn], tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where in it each of the assistant's turns lies, with its end-of-turn token."""
        messages = [self._message(turn) for turn in turns]
        text = self._render(messages, tools)
        spoken = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
        # Marks put around the turns find them all in one more rendering, whatever the template does to earlier turns.
        plain = [number for number in spoken if "tool_calls" not in messages[number]]
        marked = self._render([_bracketed(m) if n in plain else m for n, m in enumerate(messages)], tools)
        pieces = re.split(f"[{OPEN}{CLOSE}]", marked)
        if "".join(pieces) != text or "".join(re.findall(f"[{OPEN}{CLOSE}]", marked)) != (OPEN + CLOSE) * len(plain):
            plain, pieces = [], []
        spans, at = [], 0
        for before, said in zip(pieces[::2], pieces[1::2], strict=False):
            start, at = at + len(before), at + len(before) + len(said)
            ending = self._turn_end.match(text, at)
            spans.append((start, ending.end() if ending else at))
        return text, spans + [
            self._by_prefix(messages, number, tools, text) for number in spoken if number not in plain
        ]

    def _by_prefix(self, messages: list[dict[str, Any]], number: int, tools: Any, text: str) -> tuple[int, int]:
        before = self._render(messages[:number], tools, prompt=True)
        if text.startswith(before):
            through = self._render(messages[: number + 1], tools).rstrip()
            if text.startswith(through) and len(through) > len(before):
                return len(before), len(through)
            if self._end_token and (end := text.find(self._end_token, len(before))) >= 0:
                return len(before), end + len(self._end_token)
        raise Bad(f"turn {number} cannot be found in what the chat template makes of it")

    def _message(self, turn: Turn) -> dict[str, Any]:
        parts, extras = list(turn.parts), dict(turn.extras)
        if "tool_calls" in extras and not self._takes_calls:  # or the call would be lost
            calls = [
                call.get("function", call) if isinstance(call, dict) else call for call in extras.pop("tool_calls")
            ]
            parts.append(turn.call or "\n".join(_to_json(call, default=str) for call in calls))
        if not self._takes_parts:
            content = "".join(self._marks[part.kind] if isinstance(part, Mark) else part for part in parts)
            return {"role": turn.role, "content": content, **extras}
        listed: list[dict[str, str]] = []
        for part in parts:
            if isinstance(part, Mark) and part.kind in self._placed:
                listed.append({"type": part.kind})
                continue
            words = self._marks[part.kind] if isinstance(part, Mark) else part
            if listed and self._placed.get(listed[-1]["type"]):  # LLaVA's data has that new line already
                words = words.removeprefix("\n")
            listed.append({"type": "text", "text": words})
        if "tool_calls" in extras or turn.role == "tool":  # templates take these as strings
            listed = listed if any("text" not in part for part in listed) else "".join(part["text"] for part in listed)  # type: ignore[assignment]
            listed = listed if self._takes_calls or not isinstance(listed, str) else [{"type": "text", "text": listed}]
        return {"role": turn.role, "content": listed, **extras}

    def _render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and fails in any way
            raise Bad(f"the chat template refuses it ({error})") from None

    def _probe(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._render(messages)
        except Bad:
            return ""


def _bracketed(message: dict[str, Any]) -> dict[str, Any]:
    """Inside any white space, which a template may trim."""
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else [dict(part) for part in content]
    if texts := [part for part in parts if "text" in part]:
        texts[0]["text"] = re.sub(r"^\s*", lambda space: space[0] + OPEN, texts[0]["text"])
        said = texts[-1]["text"].rstrip()
        texts[-1]["text"] = said + CLOSE + texts[-1]["text"][len(said) :]
    return message | {"content": parts[0]["text"] if isinstance(content, str) else parts}
