"""Normalizes a record's messages, tools and tool calls to OpenAI's form, which chat templates expect.

It reads them as OpenAI, Anthropic, ShareGPT, LLaVA and the fine-tuning tools write them, together with the ways in
which those say that a turn, or a part of one, is not to be trained on.
"""

import contextlib
import json
import numbers
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import shown
from ..formats.json import parse
from ..formats.records import Bad
from ..tokenize.base import Span

Message = dict[str, Any]
"""A Message is a JSON object with a turn's role and content, and any other keys that a template may read."""

Tool = dict[str, Any]
"""A Tool is the JSON schema of a tool: {type: function, function: {name, description, parameters}}."""

ToolCall = dict[str, Any]
"""A ToolCall is {type: function, function: {name, arguments}}, with an `id` if the data has one."""

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "observation": "tool",
    "observations": "tool",
    "ipython": "tool",
    "function": "tool",
    "function_response": "tool",
}
"""This maps each name that data gives a speaker to its role."""

_CALLERS = ("tool_call", "function_call")
"""The content of these speakers is a tool call."""
_PLAIN_ROLES = {speaker: role for speaker, role in ROLES.items() if speaker not in _CALLERS}

EXCHANGE_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "input": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
    "output": "assistant",
}
"""An exchange is one item with a question and its answer. These are its keys, in the order of their turns."""

MEDIA_PART_KINDS = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
"""This maps the `type` of a content part to its kind of media."""


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
END_OF_REASONING = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>")
_EMPTY_REASONING = re.compile(r"\s*(?:<[^<>]*>|\[THINK\])?\s*")


class Mark(NamedTuple):
    """A Mark stands where a picture, a video or a sound goes in a turn."""

    kind: str
    inline: Any = None
    """This is the media itself, if the turn holds it and not a field beside the conversation."""
    part: Mapping[str, object] | None = None
    """This is the content part that the mark was made of, if it says more than its media, such as a stretch of it."""


@dataclass(slots=True)
class Turn:
    """A Turn is one normalized message."""

    role: str
    parts: list[str | Mark]
    extras: Message = field(default_factory=dict)
    """These are the other keys that a template may read, such as `tool_calls`."""
    call: str | None = None
    """This is the text of `tool_calls` as ShareGPT data has it, for a template that does not render calls."""
    trained: bool | None = None
    """This is what the data says of the turn. None leaves the choice to `train_on`."""
    untrained: Sequence[Span] = field(default=(), compare=False)
    """The data leaves these spans of `text` out of the loss, even though the turn is trained."""

    def with_trained(self, trained: bool | None) -> "Turn":
        """Returns what `dataclasses.replace` would, in a fifth of the time."""
        return Turn(self.role, self.parts, self.extras, self.call, trained, self.untrained)

    @property
    def text(self) -> str:
        """Returns the turn's words, without its media."""
        if len(self.parts) == 1 and isinstance(self.parts[0], str):
            return self.parts[0]
        return "".join([part for part in self.parts if isinstance(part, str)])

    @property
    def reasoning(self) -> object:
        """Returns the reasoning that the turn holds beside its words, or None."""
        for key in REASONING_KEYS:
            if key in self.extras:
                return self.extras[key]
        return None


def end_of_inline_reasoning(text: str) -> int:
    """Returns where the tag stands that closes the reasoning in an answer's words, or 0 if they have none."""
    if ">" not in text and "]" not in text:  # This is far quicker than the search.
        return 0
    tag = END_OF_REASONING.search(text)
    return 0 if tag is None or _EMPTY_REASONING.fullmatch(text, 0, tag.start()) else tag.start()


def parsed(value: object, what: str) -> Any:
    """Returns the value, parsed if it is a string. Many sets hold a list or a mapping as JSON, which fits any column.

    `what` names the value in the error.
    """
    if not isinstance(value, str):
        return value
    result = parse(value)
    if isinstance(result, Bad):
        raise Bad(f"{what}: {result.cause}")
    return result


_MAPPINGS = (dict, Mapping)
"""`isinstance` is several times quicker for a dict, which nearly all mappings are, if that comes first."""
_ONLY_DICT = frozenset({dict})


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, _MAPPINGS) else {}


def _without_nulls(value: Mapping[str, object]) -> Message:
    """Returns a copy without the nulls, which a table puts in for the keys that only other rows have."""
    return {key: item for key, item in value.items() if item is not None}


# Messages


def is_message(keys: Collection[str]) -> bool:
    """Returns whether an item with these keys is one message."""
    return "role" in keys or "from" in keys


def is_exchange(keys: Collection[str]) -> bool:
    """Returns whether an item with these keys holds both a question and its answer."""
    roles = {EXCHANGE_ROLES.get(key) for key in keys}
    return "user" in roles and "assistant" in roles


def turns_of(messages: object, kinds: Collection[str], unused: set[str]) -> list[Turn]:
    """Returns the turns of a list of messages, or of its JSON.

    `kinds` are the media whose marks, such as <image>, count in a turn that is one string. A phrase for each thing
    that cannot be used is added to `unused`.
    """
    is_list_of_dicts = type(messages) is list and _ONLY_DICT.issuperset(map(type, messages))
    items: Any = messages if is_list_of_dicts else _list_of_messages(messages)
    turns: list[Turn] = []
    for item in items:
        plain = _plain_turn(item, kinds)
        if plain:
            turns.append(plain)
            continue
        for speaker, message in _split_item(_without_nulls(item)):
            turn = _turn(speaker, message, kinds, unused)
            # ms-swift gives each call a message of its own, after the text that leads up to them.
            if speaker == "tool_call" and turns and turns[-1].role == "assistant" and turns[-1].trained == turn.trained:
                previous = turns[-1]
                previous.extras["tool_calls"] = [*previous.extras.get("tool_calls", ()), *turn.extras["tool_calls"]]
                previous.call = None
            else:
                turns.append(turn)
    return turns


def _list_of_messages(messages: object) -> list[Mapping[str, Any]]:
    items = parsed(messages, "its conversation")
    if isinstance(items, list):
        items = [parsed(item, "a turn") if isinstance(item, str) else item for item in items]
    if not isinstance(items, list) or not all(isinstance(item, _MAPPINGS) for item in items):
        raise Bad(f"{shown(items)} is not a list of messages")
    return items


def _plain_turn(item: Mapping[str, Any], kinds: Collection[str]) -> Turn | None:
    """Returns the Turn of an item that has only a speaker and words, as most have, or else None."""
    if len(item) != len(("role", "content")):
        return None
    speaker, words = (item["role"], item.get("content")) if "role" in item else (item.get("from"), item.get("value"))
    role = _PLAIN_ROLES.get(speaker) if isinstance(speaker, str) else None
    if role is None or not isinstance(words, str):
        return None
    return Turn(role, split_at_marks(words, kinds) if kinds and role != "assistant" else [words], {})


def _split_item(item: Message) -> Iterator[tuple[str, Message]]:
    """Yields the speaker and the rest of each message that one item of the list holds. The rest has `content`."""
    if not is_message(item) and any(key in item for key in EXCHANGE_ROLES):
        yield from _split_exchange(item)
        return
    given_speaker = item.pop("role", None) or item.pop("from", "")
    speaker = str(given_speaker).strip().lower().replace("-", "_")
    if not speaker:
        raise Bad("a turn has no `role` or `from`")
    if speaker not in ROLES:
        raise Bad(f"a turn is by {shown(speaker)}, which is not system, user, assistant or tool")
    value = item.pop("value", None)
    content = item.pop("content", value)

    # Anthropic's tool results are parts of the user's turn.
    if ROLES[speaker] == "user" and _is_list_of_parts(content):
        results = [part for part in content if _type_of(part) == "tool_result"]
        for result in results:
            message = {"content": result.get("content") or ""}
            if result.get("tool_use_id"):
                message["tool_call_id"] = result["tool_use_id"]
            yield "tool", message
        content = [part for part in content if _type_of(part) != "tool_result"]
        if results and not content:
            return
    item["content"] = content
    yield speaker, item


def _split_exchange(item: Message) -> Iterator[tuple[str, Message]]:
    """Yields the role and the message of each turn of an exchange. The item's other keys belong to the answer."""
    others = {key: value for key, value in item.items() if key not in EXCHANGE_ROLES}
    for key, role in EXCHANGE_ROLES.items():
        if key not in item or (role == "system" and not item[key]):
            continue
        extras = others if role == "assistant" else {}
        yield role, {**extras, "content": item[key]}


def _turn(speaker: str, message: Message, kinds: Collection[str], unused: set[str]) -> Turn:
    """Returns the Turn of one message. It pops the keys that it knows, and what remains becomes the `extras`."""
    role = ROLES[speaker]
    content = message.pop("content")
    turn = Turn(role, [], message, trained=_pop_trained(message, role, unused))
    if not content:
        content = message.pop("refusal", content)
    if isinstance(message.get("reasoning"), str) and "reasoning_content" not in message:
        message["reasoning_content"] = message.pop("reasoning")

    calls = _calls_of(message.pop("tool_calls", None) or message.pop("function_call", None) or None)
    if speaker in _CALLERS:
        calls_in_content = _calls_in_content(speaker, content)
        if calls_in_content is not None:
            calls += calls_in_content
            turn.call = content if isinstance(content, str) else None
            content = None

    given_parts: Sequence[object]
    if _is_list_of_parts(content):
        given_parts = _take_calls_and_reasoning(content, calls, message)
        turn.parts = list(map(_part, given_parts))
    else:
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
            turn.parts = [text] if role == "assistant" else split_at_marks(text, kinds)
        elif not calls:
            raise Bad("a turn has no `content` or `value`")
        given_parts = turn.parts
    if calls:
        message["tool_calls"] = calls

    reasoning = message.get("reasoning_content", "")
    if not isinstance(reasoning, str):
        raise Bad(f"a turn's reasoning is {shown(reasoning)}, which is not a string")
    if given_parts is not turn.parts or not message.keys().isdisjoint(DETAIL_KEYS):
        _read_untrained_spans(turn, given_parts)
    return turn


def _calls_in_content(speaker: str, content: object) -> list[ToolCall] | None:
    """Returns the calls of a message whose speaker is `tool_call` or `function_call`, or None if it stays text."""
    if speaker == "tool_call" or not isinstance(content, str):
        return _calls_of(content)
    # In some sets a `function_call` is in the model's own syntax.
    with contextlib.suppress(Bad):
        return _calls_of(content)
    return None


def split_at_marks(text: str, kinds: Collection[str]) -> list[str | Mark]:
    """Returns the text as parts, with a Mark in place of each <image> and the like."""
    if not kinds or not text:
        return [text]
    parts: list[str | Mark] = []
    # Every second piece is the name in a mark.
    for index, piece in enumerate(re.split(f"<({'|'.join(kinds)})>", text)):
        if index % 2 == 1:
            parts.append(Mark(piece))
        elif piece:
            parts.append(piece)
    return parts


def _is_list_of_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, str) or _type_of(part) for part in content)


def _type_of(part: object) -> object:
    """Returns a part's `type`. A part that has none may show it by its only key, as in {"image": "a.png"}."""
    keys = _as_mapping(part)
    if keys.get("type") is not None:
        return keys["type"]
    filled = [key for key, value in keys.items() if value is not None]
    return filled[0] if len(filled) == 1 and filled[0] in ("text", "image", "video", "audio") else None


def _take_calls_and_reasoning(parts: list[object], calls: list[ToolCall], extras: Message) -> list[object]:
    """Moves the parts that are calls or reasoning to `calls` and `extras`, and returns the others.

    Anthropic and LLaMA-Factory write those as parts.
    """
    others = []
    for part in parts:
        if _type_of(part) in ("tool_use", "tool_call"):
            calls += _calls_of(_as_mapping(part).get("value") or part)
        elif _type_of(part) in ("thinking", "reasoning"):
            extras["reasoning_content"] = extras.get("reasoning_content", "") + _text_of(_as_mapping(part))
        else:
            others.append(part)
    return others


def _part(given: object) -> str | Mark:
    """Returns the text or the Mark of one part of a message's content."""
    if isinstance(given, str):
        return given
    part = _as_mapping(given)
    part_type = str(_type_of(part))
    if part_type.endswith(("text", "refusal")):
        return _text_of(part)
    if part_type not in MEDIA_PART_KINDS:
        raise Bad(f"a turn has a part of the type {shown(part_type)}")
    kind = MEDIA_PART_KINDS[part_type]

    inline = None
    for key in (part_type, kind, "url", "path", "value", "source"):
        if part.get(key):
            inline = part[key]
            break
    says_more = any(value is not None and value is not inline for key, value in part.items() if key != "type")
    details = part if says_more or isinstance(inline, Mapping) else None
    base64 = _as_mapping(inline).get("data") or part.get("base64")
    if base64:
        return Mark(kind, f"data:;base64,{base64}", details)
    return Mark(kind, _as_mapping(inline).get("url") or inline, details)


def _text_of(part: Mapping[str, object]) -> str:
    for key in ("text", "value", "content", "thinking", "reasoning", "refusal"):
        text = part.get(key)
        if isinstance(text, str):
            return text
    raise Bad(f"a turn has a part of the type {shown(_type_of(part))} with no text")


# What the data says about training

WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
"""OpenAI, ms-swift, LLaMA-Factory and others use these keys. They can only take an assistant's turn out."""
SWITCH_KEYS = ("train", "training")
"""Axolotl uses these keys, which can also put the turn of another role in."""
DETAIL_KEYS = ("train_detail", "training_detail")
"""Axolotl lists the trained spans of a turn under these keys."""
_LIKE_A_TRAINING_KEY = re.compile("train|learn|loss|mask|label|weight|ignore|skip|exclude|supervis", re.IGNORECASE)
_USUAL_KEYS = frozenset({"tool_calls", "tool_call_id", "name", *REASONING_KEYS})
"""These keys of a message say nothing about training."""
_NUMBER_OF_STRING = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}


def as_number(value: object) -> float | None:
    """Returns a number, a boolean or a string that spells a boolean as a float, and None for anything else."""
    if isinstance(value, str):
        return _NUMBER_OF_STRING.get(value.strip().lower())
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    return None


def _pop_trained(message: Message, role: str, unused: set[str]) -> bool | None:
    """Pops the keys that say whether a turn is trained, and returns what they say. If they disagree, it is not."""
    if message.keys() <= _USUAL_KEYS:
        return None
    votes = []
    for key in (*WEIGHT_KEYS, *SWITCH_KEYS, "masked"):
        if key not in message:
            continue
        value = message.pop(key)
        number = as_number(value)
        if number is None or not number >= 0:  # The second test refuses NaN too.
            raise Bad(f"a turn's `{key}` is {shown(value)}, which is not true, false, 0 or 1")
        if number not in (0, 1):
            unused.add(f"a turn's `{key}` other than 0 and 1, which counts as 1 (`loss_weight` weights a whole record)")
        if role == "assistant" or key in SWITCH_KEYS:
            votes.append(number == 0 if key == "masked" else number != 0)
    for key, value in message.items():
        if _LIKE_A_TRAINING_KEY.search(str(key)) and as_number(value) is not None:
            unused.add(f"a turn's `{key}`, which may say whether it is trained (say it as `train` with `map`)")
    return all(votes) if votes else None


def _read_untrained_spans(turn: Turn, given_parts: Sequence[object]) -> None:
    """Sets `turn.untrained` if the data trains only some of the turn's text, in either of Axolotl's two ways."""
    details = [turn.extras.pop(key) for key in DETAIL_KEYS if key in turn.extras]
    details = [each for each in details if each]
    if details:
        spans: list[Span] | None = _outside_details(details[0], len(turn.text))
    else:
        spans = _untrained_parts(given_parts, turn.parts)
    if spans is not None and turn.trained is not False:
        turn.untrained = spans
        turn.trained = sum(end - start for start, end in spans) < len(turn.text)


def _untrained_parts(given_parts: Sequence[object], parts: Sequence[str | Mark]) -> list[Span] | None:
    """Returns the spans of the parts whose own `train` or `weight` is false, or None if no part has such a key."""
    spans = []
    has_keys = False
    start = 0
    for given, part in zip(given_parts, parts, strict=True):
        end = start + len(part) if isinstance(part, str) else start
        if isinstance(given, Mapping):
            values = [given[key] for key in ("train", "weight") if given.get(key) is not None]
            if values:
                has_keys = True
                if not as_number(values[0]):
                    spans.append((start, end))
        start = end
    return spans if has_keys else None


def _outside_details(details: list[Message], length: int) -> list[Span]:
    """Returns the spans of a text that lie outside the trained ones of a `train_detail`, whose ends are inclusive."""
    try:
        trained = sorted((int(each["begin_offset"]), int(each["end_offset"]) + 1) for each in details if each["train"])
    except (KeyError, TypeError, ValueError):
        raise Bad(f"{shown(details)} is not a list of `begin_offset`, `end_offset` and `train`") from None
    untrained = []
    position = 0
    for start, end in [*trained, (length, length)]:
        start = min(start, length)
        if start > position:
            untrained.append((position, start))
        position = max(position, end)
    return untrained


# Tools and their calls


def tools_of(value: object) -> list[Tool] | None:
    """Returns the tools in a record's `tools` field, or None if it has none."""
    if isinstance(value, str) and not value.strip():
        return None
    items = _as_list(parsed(value, "its `tools`"))
    return [_tool(parsed(item, "its `tools`")) for item in items] or None


def _calls_of(value: object) -> list[ToolCall]:
    """Returns the calls in a value that is one call, a list of calls, the JSON of either, or None."""
    if value is None:
        return []
    items = _as_list(parsed(value, "a tool call"))
    return [_call(parsed(item, "a tool call")) for item in items]


def _as_list(value: object) -> list[object]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None]


def _tool(value: object) -> Tool:
    """Returns one tool in OpenAI's form. It keeps the order of the keys, since templates write them out."""
    if not isinstance(value, _MAPPINGS):
        raise Bad(f"its `tools` has {shown(value)}, which is not a tool's schema")
    tool = _schema_without_nulls(value)
    if "function" not in tool:
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool  # It is a provider's own tool, such as {type: web_search}.
        tool.pop("type", None)
        tool = {"type": "function", "function": tool}

    given = parsed(tool["function"], "its `tools`")
    if not isinstance(given, _MAPPINGS):
        raise Bad(f"its `tools` has {shown(given)}, which is not a tool's schema")
    # Anthropic calls the parameters `input_schema`.
    function = dict(given)
    if "input_schema" in given:
        function = {"parameters" if key == "input_schema" else key: item for key, item in given.items()}
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"] or {}, "a tool's `parameters`")
    tool["function"] = function
    return _with_type(tool)


def _schema_without_nulls(schema: object) -> Any:
    """Returns a copy without the nulls that a table put in. A schema has null only as a default or a constant."""
    if isinstance(schema, list):
        return [item if isinstance(item, str) else _schema_without_nulls(item) for item in schema]
    if not isinstance(schema, _MAPPINGS):
        return schema
    result = {}
    for key, value in schema.items():
        if isinstance(value, str) or key in ("default", "const"):
            result[key] = value
        elif value is not None:
            result[key] = _schema_without_nulls(value)
    return result


def _call(value: object) -> ToolCall:
    """Returns one call in OpenAI's form, with its arguments parsed."""
    call = _without_nulls(_as_mapping(value))
    if "function" not in call:
        bare = call
        bare.pop("type", None)
        call = {"id": bare.pop("id")} if "id" in bare else {}
        call["function"] = bare

    function = _without_nulls(_as_mapping(parsed(call["function"], "a tool call")))
    if not isinstance(function.get("name"), str):
        raise Bad(f"the tool call {shown(value)} has no name")
    if "arguments" not in function:  # Llama calls them `parameters`, and Anthropic `input`.
        function["arguments"] = function.pop("parameters", None) or function.pop("input", {})
    if isinstance(function["arguments"], str):
        what = f"the arguments of {shown(function['name'])}"
        function["arguments"] = parsed(function["arguments"].strip() or "{}", what)
    call["function"] = function
    return _with_type(call)


def _with_type(tool_or_call: Tool) -> Tool:
    return tool_or_call if "type" in tool_or_call else {"type": "function", **tool_or_call}


def fit_arguments(call: ToolCall, tools: list[Tool]) -> None:
    """Undoes what a table does to a call's arguments: it adds the keys of other calls, and makes integers floats."""
    function = call["function"]
    declared = [tool["function"] for tool in tools if tool.get("function", {}).get("name") == function["name"]]
    if not declared or not isinstance(function["arguments"], dict):
        return
    properties = _as_mapping(declared[0].get("parameters")).get("properties", {})
    if not isinstance(properties, _MAPPINGS):
        return
    arguments = {}
    for key, value in function["arguments"].items():
        if value is None and key not in properties:
            continue
        is_whole_float = isinstance(value, float) and value.is_integer()
        if is_whole_float and _as_mapping(properties.get(key)).get("type") == "integer":
            value = int(value)
        arguments[key] = value
    function["arguments"] = arguments
