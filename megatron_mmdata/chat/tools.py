"""Makes sure that a model sees the tools that it is trained to call.

Many templates know nothing of tools. What such a template leaves out is written as text, as llama.cpp and
LLaMA-Factory do it: the tools in the system turn, a call in the assistant's turn, and a result in the user's.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from .messages import Mark, Tool, ToolCall, Turn
from .template import to_json

TOOLS_HEADING = "You can call these tools:"
HOW_TO_CALL = 'To call a tool, answer with {"name": <its name>, "arguments": <its arguments>}.'


def calls_as_text(calls: list[ToolCall]) -> str:
    """Returns the calls as JSON, one on each line."""
    return "\n".join(json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls)


def with_tools_as_text(turns: Sequence[Turn], tools: list[Tool], role: str, explains_calls: bool) -> list[Turn]:
    """Returns the turns with the tools at the end of the system turn or, if `role` is user, before the question."""
    lines = [TOOLS_HEADING, *(to_json(tool.get("function", tool)) for tool in tools)]
    if explains_calls:
        lines.append(HOW_TO_CALL)
    listing = "\n".join(lines)

    result = list(turns)
    place = 1 if role == "user" and len(turns) > 1 and turns[0].role == "system" else 0
    turn = turns[place]
    if turn.role != role:
        result.insert(place, Turn(role, [listing], trained=False if turn.trained is False else None))
    elif role == "system":
        result[place] = replace(turn, parts=[*turn.parts, f"\n\n{listing}" if turn.text else listing])
    else:
        result[place] = replace(turn, parts=[f"{listing}\n\n", *turn.parts])
    return result


def with_results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Returns the turns with each run of tool results as one turn of the user's."""
    if "tool" not in [turn.role for turn in turns]:
        return list(turns)
    result: list[Turn] = []
    previous_role = ""
    for turn in turns:
        if turn.role == "tool":
            parts: list[str | Mark] = ["<tool_response>\n", *turn.parts, "\n</tool_response>"]
            if previous_role == "tool":
                result[-1].parts += ["\n", *parts]
            else:
                result.append(Turn("user", parts, trained=turn.trained))
        else:
            result.append(turn)
        previous_role = turn.role
    return result


def calls_unlisted_tool(turns: Sequence[Turn], tools: list[Tool] | None) -> bool:
    """Returns whether some turn calls a name that `tools` lacks, and so whether there may be `undefined_tools`."""
    for turn in turns:
        if turn.extras:
            for call in turn.extras.get("tool_calls", ()):
                if call["function"]["name"] not in map(_name_of, tools or ()):
                    return True
    return False


def undefined_tools(
    turns: Sequence[Turn], is_trained: Sequence[bool], tools: list[Tool] | None, context_of: Callable[[int], str]
) -> list[str]:
    """Returns the names that trained turns call, though neither `tools` nor the text before the call has them.

    `context_of` renders the turns before the one with this index. A system turn may describe tools in words, and a
    template may have tools of its own.
    """
    judged = {_name_of(tool) for tool in tools or ()}
    undefined = []
    for index, turn in enumerate(turns):
        for call in turn.extras.get("tool_calls", ()) if is_trained[index] else ():
            name = call["function"]["name"]
            if name not in judged:
                judged.add(name)
                if not _mentions(context_of(index), name):
                    undefined.append(name)
    return undefined


def _name_of(tool: Tool) -> str:
    """Returns a tool's name. A provider's own tool, such as {type: web_search}, may have only its type."""
    return str(tool.get("function", tool).get("name") or tool.get("type"))


def _mentions(text: str, name: str) -> bool:
    """Returns whether the text has each part of a name, such as browser.search, as a word."""
    return all(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text) for part in name.split("."))
