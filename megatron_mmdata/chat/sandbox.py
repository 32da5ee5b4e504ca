"""Runs a chat template's Jinja as Transformers does, and notes where its {% generation %} blocks come to lie."""

import itertools
import json
from collections.abc import Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Namespace

from ..errors import RecipeError
from ..formats.records import Bad
from ..tokenize.offsets import Span

TODAY = datetime(2024, 7, 26)
"""Some templates write the date, and the stream must not depend on the clock. This is Llama 3's own default."""

_OUTPUT = "the output"  # no template can spell this name
_EDGE = "\U0010fff0"  # a private-use character
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(["first", "last", "index", "index0", "length", "previtem", "nextitem"])
_STRING_METHODS = frozenset(["strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace"])


class Program:
    def __init__(self, source: str) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        environment.filters |= {"tojson": to_json, "generation": _note_block}
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        try:
            tree = environment.parse(source)
            self.has_blocks = any(node.name == "generation" for node in tree.find_all(nodes.Filter))
            self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            self._template = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise RecipeError(f"The chat template is not valid Jinja ({error}). Mend `chat_template`.") from None
        self._globals = dict(environment.globals)

    def run(self, variables: Mapping[str, Any]) -> tuple[str, list[Span]]:
        """The text, and its generation blocks."""
        output = self._output(variables, marking=False)
        text = "".join(output.pieces)
        if not output.blocks:
            return text, []
        ends = [0, *itertools.accumulate(map(len, output.pieces))]
        if all(output.pieces[number : number + 1] == [block] for number, block in output.blocks):
            return text, [(ends[number], ends[number + 1]) for number, _ in output.blocks]
        # A block in a macro is written later, among the rest of the macro's text.
        pieces = "".join(self._output(variables, marking=True).pieces).split(_EDGE)
        if "".join(pieces) != text or len(pieces) % 2 == 0:
            raise Bad("the chat template changes the text of a {% generation %} block after it ends")
        ends = list(itertools.accumulate(map(len, pieces)))
        return text, list(zip(ends[::2], ends[1::2], strict=False))

    def _output(self, variables: Mapping[str, Any], marking: bool) -> "_Output":
        output = _Output(marking)
        context = self._template.new_context({**self._globals, **variables, _OUTPUT: output}, shared=True)
        try:
            for piece in self._template.root_render_func(context):
                output.pieces.append(piece)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and fails in any way
            raise Bad(f"the chat template refuses it ({error})") from None
        return output


class _Output:
    def __init__(self, marking: bool) -> None:
        self.marking = marking
        self.pieces: list[str] = []
        self.blocks: list[tuple[int, str]] = []
        """How many pieces were written before each, and its text."""


@jinja2.pass_context
def _note_block(context: Context, block: str) -> str:
    if not block:
        return block
    output = context[_OUTPUT]
    output.blocks.append((len(output.pieces), block))
    return f"{_EDGE}{block}{_EDGE}" if output.marking else block


class _Generation(jinja2.ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, "generation", [], [], None, None)).set_lineno(line)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The sandbox's checks take most of a rendering's time. The commonest steps, which it always allows, skip them."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute in ("get", "items"):
                return getattr(obj, attribute)
        elif (kind is LoopContext and attribute in _LOOP_ATTRIBUTES) or (kind is str and attribute in _STRING_METHODS):
            return getattr(obj, attribute)
        elif kind is Namespace and attribute[0] != "_" and type(value := getattr(obj, attribute, None)) in (bool, int):
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


_ENCODER = json.JSONEncoder(ensure_ascii=False)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _ENCODER.encode(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
