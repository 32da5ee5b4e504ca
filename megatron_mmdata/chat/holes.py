"""Runs a chat template on holes, which are characters that stand for any words, and notes what it asks about them.

A template is a program, and what it writes for one chat may depend on the words in any way. Here every operation that
could look into a string is checked. Joining, trimming and writing JSON are followed. A search for some string is
answered with no, and that answer is noted as a condition for the real words. Anything else ends the attempt.
"""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from .limits import LOOP_FILTER, VALUE_FILTER, filtered
from .sandbox import ChatSandbox
from .template import Template, TemplateOutput

# A hole's character has the number of its value, and these flags for what the template has done to it.
LEFT_STRIPPED = 1
RIGHT_STRIPPED = 2
AS_JSON = 4
FORMS = 8
MAX_HOLES = 1024
_FIRST_HOLE = 0x100000
HOLE = re.compile(f"[{chr(_FIRST_HOLE)}-{chr(_FIRST_HOLE + FORMS * MAX_HOLES - 1)}]")
OBJECT_KEY = "\U0010fff2"
"""A dict that has this key stands for a JSON object with any other keys, such as the arguments of a call."""

_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "true", "false"}
_PASSING_FILTERS = {"default", "d", "generation", VALUE_FILTER}
_CONTAINER_FILTERS = {
    *("length", "count", "list", "first", "last", "reverse", "items", LOOP_FILTER),
    *("select", "reject", "selectattr", "rejectattr", "map"),
}
"""These look at the items of a list or a dict only through the sandbox, or through other filters and tests."""
_SEARCHING_METHODS = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace"}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "in": lambda item, container: item in container,
    "notin": lambda item, container: item not in container,
}
_COMPARISON_OF_TEST = {"eq": "eq", "equalto": "eq", "==": "eq", "ne": "ne", "!=": "ne", "in": "in"}


def hole(number: int) -> str:
    return chr(_FIRST_HOLE + FORMS * number)


def number_and_form(character: str) -> tuple[int, int]:
    return divmod(ord(character) - _FIRST_HOLE, FORMS)


@dataclass
class Trace:
    """A Trace is what a template has done with some holes. It applies to the thread that is inside its `with` block."""

    is_followed: bool = True
    """This is false once the template has done something that may depend on the words in an unknown way."""
    absent: set[str] = field(default_factory=set)
    not_first: set[str] = field(default_factory=set)
    not_last: set[str] = field(default_factory=set)
    """The template writes the same for any words that do not hold, start with or end with these strings."""
    with_forms: dict[str, str] = field(default_factory=dict)
    """This has each text that was rendered, with the flags in its holes."""

    def __enter__(self) -> "Trace":
        self._token = _TRACE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _TRACE.reset(self._token)


_TRACE: ContextVar[Trace] = ContextVar("trace")


class TracedTemplate(Template):
    """A TracedTemplate reports to the current Trace. The holes in the text that it returns have no flags."""

    def __init__(self, source: str) -> None:
        super().__init__(source, _TracingSandbox())

    def render(self, variables: Mapping[str, object]) -> TemplateOutput:
        output = super().render(variables)
        text = HOLE.sub(lambda match: hole(number_and_form(match[0])[0]), output.text)
        _TRACE.get().with_forms[text] = output.text
        return output._replace(text=text)


class _TracingSandbox(ChatSandbox):
    """A _TracingSandbox checks each filter, test, call, comparison and subscript."""

    intercepted_binops = ChatSandbox.intercepted_binops | {"%"}

    def compiled(self, tree: nodes.Template) -> jinja2.Template:
        for name in self.filters.keys() - _PASSING_FILTERS:
            self.filters[name] = _checked(self.filters[name], functools.partial(_run_filter, name))
        for name in self.tests.keys() - _TYPE_TESTS:
            self.tests[name] = _checked(self.tests[name], functools.partial(_run_test, name))
        self.filters.update(compare=_compare_filter, uncut=_uncut_filter, printed=_printed_filter)
        return super().compiled(_CheckingTransformer().visit(tree).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        _give_up_if(_is_object(obj) and attribute not in obj)
        # The sandbox wraps these two methods, so `call` would not see whose they are.
        _give_up_if(_is_holed_string(obj) and attribute in ("format", "format_map"))
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        is_unknown_key = _is_object(obj) and not (isinstance(argument, str) and argument in obj)
        _give_up_if(is_unknown_key or _is_holed_string(obj) or _has_holes(argument))
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _give_up_if(_has_holes([left, right]))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        keywords = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        owner = getattr(function, "__self__", None)
        if isinstance(function, Macro) or function is Namespace:
            pass
        elif _is_holed_string(owner) and not _has_holes([args, keywords]):
            if function.__name__ in ("strip", "lstrip", "rstrip"):
                return _stripped(str(owner), function.__name__, *args)
            _give_up_if(function.__name__ not in _SEARCHING_METHODS or not args)
            _give_up_if(function.__name__ in ("startswith", "endswith") and len(args) > 1)  # Those are positions.
            for sought in args[0] if args and isinstance(args[0], tuple) else args[:1]:
                _search(str(owner), sought)
        elif isinstance(owner, dict):  # Its methods, such as `get`, look only at its keys.
            _give_up_if(_is_object(owner) or _has_holes(args[:1]))
        else:
            _give_up_if(_has_holes([owner, args, keywords]))
        return super().call(context, function, *args, **kwargs)


class _CheckingTransformer(NodeTransformer):
    """A _CheckingTransformer turns into filters what Jinja would compile to plain Python."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        if len(node.ops) == 1 and node.ops[0].op in _COMPARISONS:
            comparison = filtered(node.expr, "compare")
            comparison.args = [nodes.Const(node.ops[0].op), node.ops[0].expr]
            return comparison
        node.expr = filtered(node.expr, "compare")
        for operand in node.ops:
            operand.expr = filtered(operand.expr, "compare")
        return node

    def visit_Concat(self, node: nodes.Concat | nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        fixed = (nodes.Const, nodes.TemplateData)
        node.nodes = [each if isinstance(each, fixed) else filtered(each, "printed") for each in node.nodes]
        return node

    visit_Output = visit_Concat

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = filtered(node.key, "compare")  # A dict compares its keys.
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = filtered(node.node, "uncut")
        return node


def _checked(function: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a filter or a test that has `run` take its place for any value with holes."""
    passed = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja gives such a one its context first.

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not _has_holes([args[passed:], kwargs]):
            return function(*args, **kwargs)
        return run(functools.partial(function, *args[:passed]), *args[passed:], **kwargs)

    return checked


def _run_filter(name: str, function: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a filter of which some argument has holes."""
    _give_up_if(_has_holes([args, kwargs]))
    if name == "tojson":
        _give_up_if(any(args) or any(option for key, option in kwargs.items() if key != "indent"))
        return HOLE.sub(lambda match: _with_flag(match[0], AS_JSON), function(value, *args, **kwargs))
    if not isinstance(value, str):
        _give_up_if(name not in _CONTAINER_FILTERS or _is_object(value))
    elif name == "trim":
        return _stripped(value, "strip", *args, **kwargs)
    elif name == "replace" and args:
        _search(value, args[0])
    else:
        _give_up_if(name != "string")
    return function(value, *args, **kwargs)


def _run_test(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if name in _COMPARISON_OF_TEST and len(args) == 2:
        return _compare(args[0], _COMPARISON_OF_TEST[name], args[1])
    _give_up_if(True)
    return function(*args, **kwargs)


@jinja2.pass_context
def _compare_filter(_: Context, left: Any, comparison: str | None = None, right: Any = None) -> Any:
    """Makes a comparison. With none, `left` is an operand of one that is not followed, such as `<`."""
    if comparison is None:
        _give_up_if(_has_holes(left))
        return left
    return _compare(left, comparison, right)


@jinja2.pass_context
def _uncut_filter(_: Context, value: Any) -> Any:
    """Checks a value that is about to be sliced."""
    _give_up_if(_is_holed_string(value))
    return value


@jinja2.pass_context
def _printed_filter(_: Context, value: Any) -> Any:
    """Checks a value that is about to be written, or joined with `~`."""
    _give_up_if(not isinstance(value, str) and _has_holes(value))  # Python would write its holes as escapes.
    return value


def _compare(left: Any, comparison: str, right: Any) -> Any:
    """Returns the result of a comparison, and notes for which words it is the same."""
    holed, other = (left, right) if _has_holes(left) else (right, left)
    is_equality = comparison in ("eq", "ne")
    if _has_holes(other):
        _give_up_if(True)
    elif _is_holed_string(holed) and (is_equality or holed is right):  # words == "a", or "a" in words
        if isinstance(other, str):
            _search(holed, other)
    elif _is_holed_string(holed) and isinstance(other, list | tuple | dict):  # words in ["a", "b"]
        for item in other:
            _search(holed, item)
    elif is_equality:  # A container with holes differs from anything empty, and from any string.
        _give_up_if(_has_holes(holed) and bool(other) and not isinstance(other, str))
    else:  # "role" in message
        is_key_test = holed is right and isinstance(right, dict) and not _is_object(right)
        _give_up_if(_has_holes(holed) and not is_key_test)
    return _COMPARISONS[comparison](left, right)


def _search(text: str, sought: object) -> None:
    """Notes that the words must not hold a string, so that a search for it finds in them what it finds in a hole."""
    if not isinstance(sought, str) or OBJECT_KEY in text:
        _give_up_if(True)
    elif sought:
        for match in HOLE.finditer(text):  # It must not be able to lie partly in the words either.
            neighbours = text[max(0, match.start() - 1) : match.start()] + text[match.end() : match.end() + 1]
            _give_up_if(any(each in sought or HOLE.match(each) for each in neighbours))
            _give_up_if(bool(number_and_form(match[0])[1] & AS_JSON))
        _TRACE.get().absent.add(sought)


def _stripped(text: str, method: str, chars: str | None = None) -> str:
    """Returns what `strip`, `lstrip` or `rstrip` makes of a text. No hole stands for words that are blank."""
    trace = _TRACE.get()
    text = getattr(text, method)(chars)
    for is_stripped, position, flag, edges in (
        (method != "rstrip", 0, LEFT_STRIPPED, trace.not_first),
        (method != "lstrip", len(text) - 1, RIGHT_STRIPPED, trace.not_last),
    ):
        if is_stripped and HOLE.match(text, position):
            _give_up_if(bool(number_and_form(text[position])[1] & AS_JSON))
            if chars is None:
                text = text[:position] + _with_flag(text[position], flag) + text[position + 1 :]
            else:
                edges.update(chars)
    return text


def _with_flag(character: str, flag: int) -> str:
    _give_up_if(bool(number_and_form(character)[1] & AS_JSON))
    return chr(ord(character) | flag)


def _give_up_if(condition: bool) -> None:
    """Marks the Trace as useless. The template runs on, since an exception would pass for its refusal of a chat."""
    if condition:
        _TRACE.get().is_followed = False


def _is_object(value: object) -> bool:
    return isinstance(value, dict) and OBJECT_KEY in value


def _is_holed_string(value: object) -> bool:
    return isinstance(value, str) and HOLE.search(value) is not None


def _has_holes(value: object) -> bool:
    """Returns whether a value may have holes in it. Any may that is not plain data, such as a filter's generator."""
    if isinstance(value, str):
        return _is_holed_string(value)
    if isinstance(value, dict):
        return _has_holes(list(value.items()))
    if isinstance(value, range) or not isinstance(value, Sequence):
        return not isinstance(value, int | float | range | datetime | jinja2.Undefined | None)
    return any(map(_has_holes, value))
