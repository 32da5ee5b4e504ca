"""Renders and tokenizes conversations, and marks the tokens that are no labels."""

import json
import marshal
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..chat.labels import label
from ..chat.messages import Turn
from ..chat.probe import Framing
from ..chat.sandbox import Program
from ..chat.template import Template
from ..errors import RecipeError
from ..formats.records import Bad, not_utf8
from ..media.base import Modality
from ..recipe.schema import suggestion
from ..recipe.specs import IndexSpec
from ..tokenize.base import UNTRAINED, Tokenizer
from ..tokenize.load import load_tokenizer
from ..tokenize.offsets import any_of
from .marked import MarkedText, Rendered, hide

MOST_PROBED = 256
RESERVED = ("messages", "tools", "add_generation_prompt")
"""The template's variables that `chat_template_kwargs` cannot set."""


def chat_settings(spec: IndexSpec) -> dict[str, Any]:
    """What shapes conversations beside the tokenizer.json and the template, for an index's digest. Usually nothing."""
    tokenizer = load_tokenizer(spec)
    settings = {
        "train_on": None if spec.train_on == "assistant" else spec.train_on,
        "chat_template_kwargs": spec.chat_template_kwargs.as_json if spec.chat_template_kwargs else None,
        "tool_use": _tool_template(spec, tokenizer),
        "added_tokens": tokenizer.declared_tokens(),
    }
    return {name: value for name, value in settings.items() if value}


def _tool_template(spec: IndexSpec, tokenizer: Tokenizer) -> str | None:
    return tokenizer.tool_template() if spec.chat_template is None else None


def template_source(spec: IndexSpec, tokenizer: Tokenizer) -> str | None:
    """The recipe's, else the tokenizer's."""
    if (given := spec.chat_template) is None or "{" in given:
        return given or tokenizer.chat_template()
    try:
        with open(spec.locate(given), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"`chat_template` cannot be read ({error}). Give a file, or the Jinja itself.") from None


class ChatEncoder:
    def __init__(self, spec: IndexSpec, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        source = template_source(spec, tokenizer)
        if spec.objective != "causal" or not tokenizer.reads_text or tokenizer.always_framed:
            raise RecipeError("Conversations need `objective: causal` and a `tokenizer` for text. Change the recipe.")
        if source is None:
            raise RecipeError(
                f"`tokenizer` {tokenizer.name!r} has no chat template. Add `chat_template` to the recipe."
            )
        if not tokenizer.text_engine().special_tokens() and not media:
            raise RecipeError(
                f"`tokenizer` {tokenizer.name!r} declares no special token, so a chat template cannot end a turn. "
                "Use a tokenizer.json that lists them under `added_tokens`."
            )
        self.marked = MarkedText(tokenizer, media)
        marks, strings, self._special = self.marked.marks, self.marked.strings, self.marked.special
        self._special_bytes = re.compile(self._special.pattern.encode())
        # An answer may hold its reasoning inline, and the template must see the tags around it.
        self._in_answers = any_of([string for string in strings if not re.fullmatch(r"(?i)\W+think\W+", string)])
        self._stops = any_of([string for string in strings if string not in marks.values()]).pattern
        self._bos = tokenizer.bos_id() if spec.processor_adds_bos else None

        for_tools = _tool_template(spec, tokenizer)
        self._programs = {False: (plain := Program(source)), True: Program(for_tools) if for_tools else plain}
        self._settable = (plain.variables | self._programs[True].variables) - {*RESERVED}
        if unread := sorted(spec.chat_template_kwargs.keys() - self._settable):
            raise RecipeError(
                f"`chat_template_kwargs` has `{unread[0]}`, which is no variable of the chat template that can be set."
                f"{suggestion(unread[0], self._settable)} Remove it, or use a template that reads it."
            )
        self._variables = {**tokenizer.named_tokens(), **spec.chat_template_kwargs}
        self._marks, self._train_on = marks, spec.train_on
        self._probed: dict[tuple[str, bool], tuple[Template, Framing]] = {}

    def _template(self, kwargs: str, tools: bool) -> tuple[Template, Framing]:
        """Both `kwargs`, which is JSON, and tools can change what a template writes around a turn."""
        if (found := self._probed.get((kwargs, tools))) is None:
            template = Template(self._programs[tools], self._variables | json.loads(kwargs), self._marks, tools)
            if len(self._probed) >= MOST_PROBED:
                self._probed.clear()
            found = self._probed[kwargs, tools] = template, Framing(template, self._stops)
        return found

    def render(self, turns: Sequence[Turn], tools: Any, template_kwargs: Mapping[str, Any] | None = None) -> Rendered:
        """A record's own `template_kwargs` win over the recipe's."""
        kwargs, unread = "{}", []
        if template_kwargs:
            unread = [name for name in template_kwargs if name not in self._settable]
            read = {name: value for name, value in template_kwargs.items() if name in self._settable}
            kwargs = json.dumps(hide(read, self._special), default=str)
        template, framing = self._template(kwargs, tools is not None)
        unused = template.unused(turns)
        unused += tuple(f"`chat_template_kwargs.{name}`, which the chat template does not read" for name in unread)
        if self._may_have_special_string(turns, tools):
            turns, tools = list(map(self._hidden_turn, turns)), hide(tools, self._special)
        text, spans = label(template, framing, turns, tools, self._train_on)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise not_utf8(error) from None
        return Rendered(text, spans, unused)

    def _may_have_special_string(self, turns: Sequence[Turn], tools: Any) -> bool:
        """Few have one, and this is far quicker than walking through them. `marshal` writes strings as plain UTF-8."""
        values = [([part for part in turn.parts if isinstance(part, str)], turn.extras, turn.call) for turn in turns]
        try:
            return self._special_bytes.search(marshal.dumps((values, tools), 2)) is not None
        except ValueError:
            return True

    def _hidden_turn(self, turn: Turn) -> Turn:
        parts = hide(turn.parts, self._in_answers if turn.role == "assistant" else self._special)
        return replace(turn, parts=parts, extras=hide(turn.extras, self._special), call=hide(turn.call, self._special))

    def encode(self, rendered: Sequence[Rendered]) -> list[NDArray[np.uint32] | Bad]:
        """Media is one untrained placeholder each."""
        return [each if isinstance(each, Bad) else self._checked(each) for each in self.marked.encode(rendered)]

    def _checked(self, tokens: NDArray[np.uint32]) -> NDArray[np.uint32] | Bad:
        if self._bos is not None and len(tokens) and tokens[0] & (UNTRAINED - 1) != self._bos:
            tokens = np.insert(tokens, 0, self._bos | UNTRAINED)
        return tokens if (tokens[1:] < UNTRAINED).any() else Bad("it has no turn by the assistant to train on")
