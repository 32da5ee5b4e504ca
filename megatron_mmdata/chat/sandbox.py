"""Defines the Jinja environment of chat templates, which is Transformers' sandbox with shortcuts for the usual cases.

Jinja's sandbox decides anew for each attribute and each call whether it is safe, which takes most of the time of a
template like Qwen3's. A shortcut here applies only to values of one exact type, for which the sandbox's answer is
always the same. All else goes to the sandbox itself.
"""

import types
from typing import Any, ClassVar

import jinja2.compiler
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context, Macro
from jinja2.utils import Namespace

from .limits import LimitedSandbox, charge_call

_DICT_ATTRIBUTES = frozenset(dir(dict))
_FORMAT_METHODS = frozenset({"format", "format_map"})
"""The sandbox replaces these methods of a string, which could otherwise reach any attribute."""
_STRING_METHODS = frozenset(name for name in dir(str) if not name.startswith("_")) - _FORMAT_METHODS
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0", "revindex", "length", "previtem", "nextitem"})


class _GenerationTag(jinja2.ext.Extension):
    """This extension turns {% generation %} ... {% endgeneration %} into a block with the `generation` filter."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, "generation", [], [], None, None)).set_lineno(line)


class _CodeGenerator(jinja2.compiler.CodeGenerator):
    """A _CodeGenerator compiles `message.role`, `content.strip` and `loop.last` to plain Python behind a type test."""

    def visit_Getattr(self, node: nodes.Getattr, frame: jinja2.compiler.Frame) -> None:
        name = node.attr
        slow = f"environment.getattr(_value, {name!r})"
        if name in _STRING_METHODS and name not in _LOOP_ATTRIBUTES:
            self._write_shortcut(node.node, frame, f"_value.{name}", "is str", slow)
        elif name in _LOOP_ATTRIBUTES:
            self._write_shortcut(node.node, frame, f"_value.{name}", "is LoopContext", slow)
        elif name not in _DICT_ATTRIBUTES:
            self._write_shortcut(node.node, frame, f"_value[{name!r}]", f"is dict and {name!r} in _value", slow)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: jinja2.compiler.Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            key = repr(node.arg.value)
            slow = f"environment.getitem(_value, {key})"
            self._write_shortcut(node.node, frame, f"_value[{key}]", f"is dict and {key} in _value", slow)
        else:
            super().visit_Getitem(node, frame)

    def _write_shortcut(self, value: nodes.Expr, frame: jinja2.compiler.Frame, fast: str, test: str, slow: str) -> None:
        """Writes an expression of `_value`. No template's variable has that name, since Jinja gives those a prefix."""
        self.write(f"({fast} if type(_value := ")
        self.visit(value, frame)
        self.write(f") {test} else {slow})")


class ChatSandbox(LimitedSandbox):
    """A ChatSandbox runs templates as Transformers does, within the current Budget."""

    code_generator_class = _CodeGenerator

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self._safe_attributes: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (type(obj), attribute) in self._safe_attributes:
            try:
                return getattr(obj, attribute)
            except AttributeError:  # Each namespace has attributes of its own.
                pass
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        """Remembers what is safe, which Jinja decides by an object's type and the attribute's name alone."""
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and attr not in _FORMAT_METHODS:
            self._safe_attributes.add((type(obj), attr))
        return is_safe

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        kind = type(function)
        if kind is Macro:
            args = (context.eval_ctx, *args)
        elif function is not Namespace and (
            kind is not types.BuiltinMethodType or function.__name__ in _FORMAT_METHODS
        ):
            return super().call(context, function, *args, **kwargs)
        charge_call()
        if kwargs:  # Jinja adds these for functions that take the context.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)
