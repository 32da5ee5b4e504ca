"""Runs a chat template's Jinja as Transformers does, and notes where its {% generation %} blocks lie in the text."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from json.encoder import encode_basestring
from typing import NamedTuple

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context

from ..errors import RecipeError
from ..formats.records import Bad
from ..tokenize.base import Span
from .limits import Budget, OverBudget
from .sandbox import ChatSandbox

TODAY = datetime(2024, 7, 26)
"""Some templates write the date, and the stream must not depend on the clock. This is Llama 3's own default."""

_OUTPUT_VARIABLE = "the output"
"""The `generation` filter finds the current _Output under this name, which no template can spell."""
BLOCK_EDGE = "\U0010fff0"
"""This private-use character marks the start and the end of a block, where nothing else shows them."""


_PIECES_AT_ONCE = 32
"""The size of the output is checked after so many of its pieces."""


class TemplateOutput(NamedTuple):
    """A TemplateOutput is the text that a template wrote, and the spans of its generation blocks."""

    text: str
    blocks: list[Span]


class Template:
    """A Template is the compiled Jinja of a chat template. Like Transformers, it runs in Jinja's sandbox."""

    def __init__(self, source: str, environment: ChatSandbox | None = None) -> None:
        self.source = source
        environment = environment or ChatSandbox()
        environment.filters.update(tojson=to_json, generation=_note_block)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=TODAY.strftime)
        try:
            tree = environment.parse(source)
            self.has_blocks = any(node.name == "generation" for node in tree.find_all(nodes.Filter))
            self.variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
            """These are the names that the template reads."""
            self._compiled = environment.compiled(tree)
        except jinja2.TemplateError as error:
            raise RecipeError(f"The chat template is not valid Jinja ({error}). Mend `chat_template`.") from None
        self._globals = dict(environment.globals)

    def render(self, variables: Mapping[str, object]) -> TemplateOutput:
        """Returns what the template writes with these variables. Raises Bad if it fails, or RecipeError if it loops."""
        output = self._run(variables, marks_edges=False)
        text = "".join(output.pieces)
        if not output.blocks:
            return TemplateOutput(text, [])
        if output.blocks_are_pieces():
            bounds = [0, *itertools.accumulate(map(len, output.pieces))]
            return TemplateOutput(text, [(bounds[index], bounds[index + 1]) for index, _ in output.blocks])

        # A block in a macro is written later, among the rest of the macro's text. A second run marks its edges.
        marked = "".join(self._run(variables, marks_edges=True).pieces)
        pieces = marked.split(BLOCK_EDGE)
        if "".join(pieces) != text or len(pieces) % 2 == 0:
            raise Bad("the chat template changes the text of a {% generation %} block after it ends")
        edges = list(itertools.accumulate(map(len, pieces[:-1])))
        return TemplateOutput(text, list(zip(edges[::2], edges[1::2], strict=True)))

    def _run(self, variables: Mapping[str, object], marks_edges: bool) -> "_Output":
        output = _Output(marks_edges)
        budget = Budget(variables)
        names = {**self._globals, **variables, _OUTPUT_VARIABLE: output}
        context = Context(self._compiled.environment, names, None, self._compiled.blocks)
        pieces = output.pieces
        written = 0
        try:
            with budget:
                unwritten = self._compiled.root_render_func(context)
                count = _PIECES_AT_ONCE
                while count == _PIECES_AT_ONCE:
                    start = len(pieces)
                    # This adds each piece as it is written, so the `generation` filter can count those before it.
                    pieces.extend(itertools.islice(unwritten, _PIECES_AT_ONCE))
                    count = len(pieces) - start
                    written += sum(map(len, pieces[start:]))
                    if written > budget.max_size:
                        budget.check_size(written)
        except OverBudget as error:
            raise budget.refusal(error) from None
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Bad(f"the chat template refuses it ({error})") from None
        return output


class _Block(NamedTuple):
    """A _Block is the text of a generation block, and how many pieces the template had written before it."""

    piece_index: int
    text: str


@dataclass
class _Output:
    """An _Output collects what one run of a template writes."""

    marks_edges: bool
    pieces: list[str] = field(default_factory=list)
    blocks: list[_Block] = field(default_factory=list)

    def blocks_are_pieces(self) -> bool:
        """Returns whether each block was written at once, as a piece of its own."""
        return all(index < len(self.pieces) and self.pieces[index] == text for index, text in self.blocks)


@jinja2.pass_context
def _note_block(context: Context, text: str) -> str:
    """Records a generation block in the current _Output, and returns the text to write for it."""
    if not text:
        return text
    output = context[_OUTPUT_VARIABLE]
    output.blocks.append(_Block(len(output.pieces), text))
    return f"{BLOCK_EDGE}{text}{BLOCK_EDGE}" if output.marks_edges else text


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


_DEFAULT_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Returns the value as JSON. It is Transformers' `tojson` filter, which unlike Jinja's does not escape HTML."""
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _DEFAULT_JSON_ENCODER.encode(value)  # `json.dumps` would make a new encoder for each call.
    if not ensure_ascii and type(indent) is int and separators is None and not sort_keys:
        with contextlib.suppress(TypeError):  # Some key is not a string.
            return _indented(value, "\n", " " * indent)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _indented(value: object, newline: str, indent: str) -> str:
    """Returns what `json.dumps` does with an indent, for which it has only slow code. Llama's tools are written so."""
    inner = newline + indent
    if isinstance(value, dict) and value:
        brackets = "{}"
        items = [
            encode_basestring(key)
            + ": "
            + (encode_basestring(item) if type(item) is str else _indented(item, inner, indent))
            for key, item in value.items()
        ]
    elif isinstance(value, list | tuple) and value:
        brackets = "[]"
        items = [encode_basestring(item) if type(item) is str else _indented(item, inner, indent) for item in value]
    else:
        return _DEFAULT_JSON_ENCODER.encode(value)
    return f"{brackets[0]}{inner}{f',{inner}'.join(items)}{newline}{brackets[1]}"
