"""Brings tool definitions and tool calls to the form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

from ..errors import shown
from ..formats.json import parse
from ..formats.records import Bad

Tool = dict[str, Any]


def tools_of(value: Any) -> list[Tool] | None:
    """Each as {type: function, function: {name, description, parameters}}."""
    if isinstance(value, str) and not value.strip():
        return None
    listed = _listed(parsed(value, "its `tools`"))
    return [_tool(parsed(each, "its `tools`")) for each in listed] or None


def calls_of(value: Any) -> list[Tool]:
    """Each as {type: function, function: {name, arguments}}, with its `id` if it has one."""
    return [_call(parsed(each, "a tool call")) for each in _listed(parsed(value, "a tool call"))]


def fit_arguments(call: Tool, tools: list[Tool]) -> None:
    """Undoes what a table does to arguments: it gives each call the others' keys, and one type of number."""
    function = call["function"]
    declared: Tool = next(
        (tool["function"] for tool in tools if tool.get("function", {}).get("name") == function["name"]), {}
    )
    properties = _mapping(declared.get("parameters", {})).get("properties", {})
    if not declared or not isinstance(function["arguments"], dict) or not isinstance(properties, Mapping):
        return
    arguments = {key: value for key, value in function["arguments"].items() if value is not None or key in properties}
    for key, value in arguments.items():
        if isinstance(value, float) and value.is_integer() and _mapping(properties.get(key)).get("type") == "integer":
            arguments[key] = int(value)
    function["arguments"] = arguments


def _listed(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list) else [value]) if each is not None]


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _tool(value: Any) -> Tool:
    if not isinstance(value, Mapping):
        raise Bad(f"its `tools` has {shown(value)}, which is not a tool's schema")
    tool = _without_padding(value)
    if "function" not in tool and ("name" not in tool or tool.get("type", "function") != "function"):
        return tool  # a provider's own tool, such as {type: web_search}
    if "function" not in tool:
        tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    function = parsed(tool["function"], "its `tools`")
    if not isinstance(function, Mapping):
        raise Bad(f"its `tools` has {shown(function)}, which is not a tool's schema")
    function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"] or {}, "a tool's `parameters`")
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


def _without_padding(schema: Any) -> Any:
    """A schema has null only as a default or a constant. Any other was put there by a table."""
    if isinstance(schema, list):
        return list(map(_without_padding, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("default", "const") else _without_padding(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _call(value: Any) -> Tool:
    call = {key: item for key, item in _mapping(value).items() if item is not None}
    if "function" not in call:
        outer = {"id": call.pop("id")} if "id" in call else {}
        call = outer | {"function": {key: item for key, item in call.items() if key != "type"}}
    function = {
        key: item for key, item in _mapping(parsed(call["function"], "a tool call")).items() if item is not None
    }
    if not isinstance(function.get("name"), str):
        raise Bad(f"the tool call {shown(value)} has no name")
    if "arguments" not in function:  # as Llama and Anthropic call them
        function["arguments"] = function.pop("parameters", None) or function.pop("input", {})
    if isinstance(arguments := function["arguments"], str):
        function["arguments"] = parsed(arguments.strip() or "{}", f"the arguments of {shown(function['name'])}")
    return ({} if "type" in call else {"type": "function"}) | call | {"function": function}


def parsed(value: Any, what: str) -> Any:
    """Many sets hold a list or a mapping as a string of JSON, since that fits any column."""
    if isinstance(value, str) and isinstance(value := parse(value), Bad):
        raise Bad(f"{what}: {value.cause}")
    return value
