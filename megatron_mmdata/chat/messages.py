"""Messages as OpenAI, Anthropic, ShareGPT, LLaVA and the fine-tuning tools write them, brought to OpenAI's form."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import shown
from ..formats.records import Bad
from .tools import calls_of, parsed
from .turn_labels import pop_trained, pop_untrained_parts

CALLERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *CALLERS), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("function", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
EXCHANGE_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "input"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "output"), "assistant"),
}
"""The keys of an item that holds a question and its answer, in the order of their turns."""
PART_KINDS = {
    "image_url": "image",
    "input_image": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}
KINDS = ("image", "video", "audio")


class Mark(NamedTuple):
    """Where media stands in a turn."""

    kind: str
    inline: Any = None
    """The media, if the turn holds it and not a field beside it."""


@dataclass
class Turn:
    role: str
    parts: list[str | Mark]
    extras: dict[str, Any] = field(default_factory=dict)
    """What else a template may use, such as `tool_calls`."""
    call: str | None = None
    """ShareGPT's text of `tool_calls`."""
    trained: bool | None = None
    """What the data says of this turn. None leaves it to `train_on`."""
    untrained: list[tuple[int, int]] = field(default_factory=list, compare=False)
    """The stretches of its `text` that the data leaves out of the loss, if it is trained."""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def is_message(keys: Collection[str]) -> bool:
    return "role" in keys or "from" in keys


def is_exchange(keys: Collection[str]) -> bool:
    return {"user", "assistant"} <= {EXCHANGE_ROLES.get(key) for key in keys}


def turns_of(messages: Any, kinds: Collection[str], unused: set[str]) -> list[Turn]:
    """`kinds` are the media whose marks, such as <image>, count in a turn that is one string. Phrases for what cannot
    be used are added to `unused`."""
    messages = parsed(messages, "its conversation")
    if isinstance(messages, list):
        messages = [parsed(each, "a turn") for each in messages]
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise Bad(f"{shown(messages)} is not a list of messages")
    turns: list[Turn] = []
    for speaker, message in _spoken(messages):
        turn = _turn(speaker, message, kinds, unused)
        last = turns[-1] if turns else None
        # ms-swift gives each call a message of its own, after the text that leads up to them.
        if speaker == "tool_call" and last and last.role == "assistant" and last.trained == turn.trained:
            last.extras["tool_calls"] = [*last.extras.get("tool_calls", ()), *turn.extras["tool_calls"]]
            last.call = None
        else:
            turns.append(turn)
    return turns


def _spoken(messages: list[Mapping[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each speaker with the rest of its message, which has `content` and no nulls."""
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        if not is_message(message) and (keys := [key for key in EXCHANGE_ROLES if key in message]):
            others = {key: value for key, value in message.items() if key not in keys}
            for key in keys:
                if message[key] or key != "system":
                    role = EXCHANGE_ROLES[key]
                    yield role, (others if role == "assistant" else {}) | {"content": message[key]}
            continue
        speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower().replace("-", "_")
        if not speaker:
            raise Bad("a turn has no `role` or `from`")
        if speaker not in ROLES:
            raise Bad(f"a turn is by {shown(speaker)}, which is not system, user, assistant or tool")
        content = message.pop("content", message.pop("value", None))
        if ROLES[speaker] == "user" and _are_parts(content) and any(_type(part) == "tool_result" for part in content):
            for part in content:  # Anthropic's results are parts of the user's turn
                if _type(part) == "tool_result":
                    named = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
                    yield "tool", {"content": part.get("content") or "", **named}
            if not (content := [part for part in content if _type(part) != "tool_result"]):
                continue
        yield speaker, message | {"content": content}


def _turn(speaker: str, message: dict[str, Any], kinds: Collection[str], unused: set[str]) -> Turn:
    role, content = ROLES[speaker], message.pop("content")
    turn = Turn(role, [], message, trained=pop_trained(message, role, unused))
    content = content or message.pop("refusal", content)
    calls = calls_of(message.pop("tool_calls", None) or message.pop("function_call", None) or None)
    if isinstance(message.get("reasoning"), str) and "reasoning_content" not in message:
        message["reasoning_content"] = message.pop("reasoning")
    if speaker == "tool_call" or (speaker == "function_call" and not isinstance(content, str)):
        calls += calls_of(content)
        turn.call, content = content if isinstance(content, str) else None, None
    elif speaker == "function_call":
        with contextlib.suppress(Bad):  # in some sets it is the model's own syntax, and so stays text
            calls += calls_of(content)
            turn.call, content = content, None
    if _are_parts(content):
        content = _without_calls_and_reasoning(content, calls, message)
        turn.parts = list(map(_part, content))
    elif content is not None:
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        turn.parts = [text] if role == "assistant" else split_at_marks(text, kinds)
    elif not calls:
        raise Bad("a turn has no `content` or `value`")
    if calls:
        message["tool_calls"] = calls
    if not isinstance(reasoning := message.get("reasoning_content", ""), str):
        raise Bad(f"a turn's reasoning is {shown(reasoning)}, which is not a string")
    said = content if _are_parts(content) else turn.parts
    lengths = [len(part) if isinstance(part, str) else 0 for part in turn.parts]
    if (untrained := pop_untrained_parts(message, said, lengths)) is not None and turn.trained is not False:
        turn.trained, turn.untrained = sum(end - start for start, end in untrained) < sum(lengths), untrained
    return turn


def split_at_marks(text: str, kinds: Collection[str]) -> list[str | Mark]:
    pieces = re.split(f"<({'|'.join(kinds)})>", text) if kinds else [text]
    return [Mark(piece) if n % 2 else piece for n, piece in enumerate(pieces) if piece or len(pieces) == 1]


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, str) or _type(part) for part in content)


def _type(part: Any) -> Any:
    return _mapping(part).get("type")


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _without_calls_and_reasoning(parts: list[Any], calls: list[Any], extras: dict[str, Any]) -> list[Any]:
    """Anthropic and LLaMA-Factory write them as parts. They are moved to `calls` and `extras`."""
    rest = []
    for part in parts:
        if _type(part) in ("tool_use", "tool_call"):
            calls += calls_of(part.get("value") or part)
        elif _type(part) in ("thinking", "reasoning"):
            extras["reasoning_content"] = extras.get("reasoning_content", "") + _words(part)
        else:
            rest.append(part)
    return rest


def _words(part: Mapping[str, Any]) -> str:
    for key in ("text", "value", "content", "thinking", "reasoning", "refusal"):
        if isinstance(words := part.get(key), str):
            return words
    raise Bad(f"a turn has a part of the type {shown(part['type'])} with no text")


def _part(part: Any) -> str | Mark:
    if isinstance(part, str):
        return part
    name = str(part["type"])
    if name.endswith(("text", "refusal")):
        return _words(part)
    if (kind := PART_KINDS.get(name, name)) not in KINDS:
        raise Bad(f"a turn has a part of the type {shown(name)}")
    inline = next((part[key] for key in (name, kind, "url", "path", "value", "source") if part.get(key)), None)
    if data := _mapping(inline).get("data") or part.get("base64"):
        inline = f"data:;base64,{data}"
    return Mark(kind, _mapping(inline).get("url") or inline)
