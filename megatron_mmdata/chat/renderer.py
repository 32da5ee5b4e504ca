"""Renders a recipe's conversations: turns go in, and text with its trained spans comes out.

Nothing here tokenizes, or adds BOS or EOS.
"""

import functools
import json
import marshal
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import RecipeError, shown
from ..formats.records import not_utf8
from ..recipe.schema import suggestion
from ..recipe.specs import IndexSpec
from ..tokenize.base import Span, Tokenizer, any_of, escape_special
from ..tokenize.load import load_tokenizer
from .delimiters import TurnDelimiters
from .labels import render_with_labels, trained_turns, without_untrained_spans
from .messages import Mark, Tool, Turn
from .probe import ProbedTemplate
from .sequences import Conversation, RenderedChat, Share, divide_answers
from .stencils import Stencils
from .template import Template
from .tools import calls_unlisted_tool, undefined_tools

MAX_PROBED_TEMPLATES = 256
RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
"""`chat_template_kwargs` cannot set these variables of a template."""
_THINK_TAG = re.compile(r"\W+(\w+:)?think\W+", re.IGNORECASE)


class _Probed(NamedTuple):
    """A _Probed is all that has been learned of the template with one set of variables."""

    template: ProbedTemplate
    delimiters: TurnDelimiters
    stencils: Stencils


def check_utf8(text: str) -> None:
    """Raises Bad if a text has half of a surrogate pair, which no tokenizer takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise not_utf8(error) from None


def template_source(spec: IndexSpec, tokenizer: Tokenizer) -> str | None:
    """Returns the Jinja of the recipe's chat template, or else that of the tokenizer's."""
    if spec.chat_template is None:
        return tokenizer.chat_template()
    if "{" in spec.chat_template:
        return spec.chat_template
    try:
        with open(spec.locate(spec.chat_template), encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise RecipeError(f"`chat_template` cannot be read ({error}). Give a file, or the Jinja itself.") from None


def _tool_template_source(spec: IndexSpec, tokenizer: Tokenizer) -> str | None:
    return tokenizer.tool_template() if spec.chat_template is None else None


def chat_settings(spec: IndexSpec) -> dict[str, object]:
    """Returns what shapes conversations besides the tokenizer.json and the template, for an index's digest.

    Settings at their defaults are left out, so the result is usually empty.
    """
    tokenizer = load_tokenizer(spec)
    settings = {
        "train_on": None if spec.train_on == "assistant" else spec.train_on,
        "chat_template_kwargs": spec.chat_template_kwargs.as_json if spec.chat_template_kwargs else None,
        "tool_use": _tool_template_source(spec, tokenizer),
        "added_tokens": tokenizer.declared_tokens(),
    }
    return {name: value for name, value in settings.items() if value}


class ChatRenderer:
    """A ChatRenderer renders conversations with a recipe's chat template, and finds what is trained on."""

    def __init__(
        self, spec: IndexSpec, tokenizer: Tokenizer, marks: Mapping[str, str], markers: Collection[str] = ()
    ) -> None:
        """`marks` has the token that stands for each kind of media, such as {"image": "<image>"}.

        `markers` are the special strings, such as <|box_start|>, that are tokens in a turn's words too.
        """
        source = _usable_template_source(spec, tokenizer, has_media=bool(marks))
        tool_source = _tool_template_source(spec, tokenizer)
        self._template = Template(source)
        self._tool_template = Template(tool_source) if tool_source else self._template
        self._marks = marks
        self._tokenizer = tokenizer
        self._train_on = spec.train_on
        self._probed: dict[tuple[str, bool], _Probed] = {}

        self._settable = (self._template.variables | self._tool_template.variables) - RESERVED_VARIABLES
        unread = sorted(spec.chat_template_kwargs.keys() - self._settable)
        if unread:
            raise RecipeError(
                f"`chat_template_kwargs` has `{unread[0]}`, which is no variable of the chat template that can be set."
                f"{suggestion(unread[0], self._settable)} Remove it, or use a template that reads it."
            )
        self._variables = {**tokenizer.named_tokens(), **spec.chat_template_kwargs}

        special_strings = {*tokenizer.special_tokens().values(), *marks.values()} - set(markers)
        self._special_strings = special_strings
        self._special = any_of(special_strings)
        self._special_in_bytes = re.compile(self._special.pattern.encode())
        self._special_starts = {string[0].encode()[:1] for string in special_strings if string}
        # An answer may hold its reasoning inline, and the template must see the tags around it.
        self._special_in_answers = any_of(string for string in special_strings if not _THINK_TAG.fullmatch(string))
        self._possible_stops = any_of(special_strings - set(marks.values())).pattern

    def sequences(
        self,
        turns: list[Turn],
        tools: list[Tool] | None,
        template_kwargs: Mapping[str, object] | None,
        unused: set[str],
        in_pair: str | None = None,
        needs_tools: bool = True,
    ) -> list[RenderedChat]:
        """Returns the sequences of one conversation, the longest first, or raises Bad. Most conversations have one.

        A record's own `template_kwargs` win over the recipe's. A phrase is added to `unused` for each thing that the
        answers need and would be trained without. `in_pair` is "chosen" or "rejected" for the
        conversations of a pair, each of which must be one sequence. Unless it `needs_tools`, a template that renders
        none is not given them as text.
        """
        template, delimiters, stencils = self._probed_template(template_kwargs, has_tools=tools is not None)
        for name in template_kwargs or ():
            if name not in self._settable:
                unused.add(f"`chat_template_kwargs.{name}`, which the chat template does not read")
        conversation = Conversation(turns, tools, in_pair is not None, needs_tools)
        # To call a tool that does not exist is a fault that a pair may show.
        if in_pair != "rejected" and calls_unlisted_tool(turns, tools):
            for name in self._undefined_tools(template, conversation):
                unused.add(f"a definition of the tool {shown(name)}, which it calls (add it to `tools`)")
        return stencils.fill(conversation) or self._render(template, delimiters, conversation, unused)

    def _undefined_tools(self, template: ProbedTemplate, conversation: Conversation) -> list[str]:
        def text_before(end: int) -> str:
            escaped = self._escaped(conversation)
            return _text_of(template, escaped, escaped.turns[:end]) if end else ""

        turns = conversation.turns
        return undefined_tools(turns, trained_turns(turns, self._train_on), conversation.tools, text_before)

    def _render(
        self, template: ProbedTemplate, delimiters: TurnDelimiters, conversation: Conversation, unused: set[str]
    ) -> list[RenderedChat]:
        """Runs the template on a conversation, and finds its labels."""
        turns, _, in_pair, needs_tools = conversation
        is_trained = trained_turns(turns, self._train_on)
        unused.update(template.unused(turns, is_trained))
        escaped_conversation = self._escaped(conversation)
        escaped, escaped_tools, _, _ = escaped_conversation
        listed_tools = escaped_tools if needs_tools else None

        def labelled(own: list[Turn], own_escaped: list[Turn], train_on: str) -> tuple[str, list[Span]]:
            adapted = template.adapted(own_escaped, listed_tools)
            text, spans = render_with_labels(template, delimiters, adapted, escaped_tools, train_on)
            check_utf8(text)
            return text, without_untrained_spans(text, spans, own)

        shares = divide_answers(
            template, escaped, is_trained, functools.partial(_text_of, template, escaped_conversation)
        )
        if shares and in_pair:
            unused.add("the reasoning or the tools of a pair's earlier answers, which the chat template drops")
        if not shares or in_pair:
            return [RenderedChat(*labelled(turns, escaped, self._train_on), turns)]

        sequences = []
        for share in shares:
            own = _marked(turns, is_trained, share)
            if any(turn.trained for turn in own):
                cut = own[: share.length]
                train_on = self._train_on if share.length == len(turns) else "assistant"
                text, spans = labelled(cut, _marked(escaped, is_trained, share)[: share.length], train_on)
                media_count = sum(isinstance(part, Mark) for turn in cut for part in turn.parts)
                sequences.append(RenderedChat(text, spans, own, media_count))
        return sequences

    def _probed_template(self, template_kwargs: Mapping[str, object] | None, has_tools: bool) -> _Probed:
        """Returns the template as probed for one record. Variables and tools can change what it writes around turns."""
        variables_json = "{}"
        if template_kwargs:
            variables = {name: value for name, value in template_kwargs.items() if name in self._settable}
            variables_json = json.dumps(escape_special(variables, self._special), default=str)

        key = (variables_json, has_tools)
        probed = self._probed.get(key)
        if probed is None:
            compiled = self._tool_template if has_tools else self._template
            template = ProbedTemplate(
                compiled, {**self._variables, **json.loads(variables_json)}, self._marks, has_tools
            )
            eos = self._tokenizer.named_tokens()["eos_token"]
            delimiters = TurnDelimiters(template, self._possible_stops, self._is_token, eos)
            probed = _Probed(template, delimiters, Stencils(template, delimiters, self._special_strings, self._render))
            if len(self._probed) >= MAX_PROBED_TEMPLATES:
                self._probed.clear()
            self._probed[key] = probed
        return probed

    def _is_token(self, string: str) -> bool:
        return bool(string) and (bool(self._special.fullmatch(string)) or self._tokenizer.token_id(string) is not None)

    def _may_hold_special_string(self, turns: Sequence[Turn], tools: list[Tool] | None) -> bool:
        """Returns False if no string in the conversation has a special string in it, as is true of nearly all.

        `marshal` writes strings as plain UTF-8, and searching its output is far quicker than visiting each value.
        """
        values = [(turn.parts, turn.extras, turn.call) for turn in turns]
        if self._marks:
            values = [
                ([part for part in parts if isinstance(part, str)], extras, call) for parts, extras, call in values
            ]
        try:
            written = marshal.dumps((values, tools), 2)
        except ValueError:  # Some value is of a type that `marshal` does not know.
            return True
        # The search goes byte by byte, and so begins only where a special string could.
        starts = [start for start in map(written.find, self._special_starts) if start >= 0]
        return bool(starts) and self._special_in_bytes.search(written, min(starts)) is not None

    def _escaped(self, conversation: Conversation) -> Conversation:
        if not self._may_hold_special_string(conversation.turns, conversation.tools):
            return conversation
        turns = list(map(self._escaped_turn, conversation.turns))
        return conversation._replace(turns=turns, tools=escape_special(conversation.tools, self._special))

    def _escaped_turn(self, turn: Turn) -> Turn:
        in_parts = self._special_in_answers if turn.role == "assistant" else self._special
        return replace(
            turn,
            parts=escape_special(turn.parts, in_parts),
            extras=escape_special(turn.extras, self._special),
            call=escape_special(turn.call, self._special),
        )


def _text_of(template: ProbedTemplate, conversation: Conversation, turns: Sequence[Turn]) -> str:
    """Returns the text of some turns, with the tools of their conversation."""
    adapted = template.adapted(turns, conversation.tools if conversation.needs_tools else None)
    return template.render([template.message(turn) for turn in adapted], conversation.tools).text


def _marked(turns: Sequence[Turn], is_trained: Sequence[bool], share: Share) -> list[Turn]:
    """Returns the turns, each marked with whether one sequence trains it. The whole one trains the other roles."""
    is_whole = share.length == len(turns)
    return [
        turn.with_trained(index in share.answers if turn.role == "assistant" else is_whole and is_trained[index])
        for index, turn in enumerate(turns)
    ]


def _usable_template_source(spec: IndexSpec, tokenizer: Tokenizer, has_media: bool) -> str:
    """Returns the template's Jinja, after checking that the recipe can train on conversations at all."""
    source = template_source(spec, tokenizer)
    if spec.objective != "causal" or not tokenizer.reads_special_strings:
        raise RecipeError("Conversations need `objective: causal` and a `tokenizer` for text. Change the recipe.")
    if source is None:
        raise RecipeError(f"`tokenizer` {tokenizer.name!r} has no chat template. Add `chat_template` to the recipe.")
    if not tokenizer.special_tokens() and not has_media:
        raise RecipeError(
            f"`tokenizer` {tokenizer.name!r} declares no special token, so a chat template cannot end a turn. "
            "Use a tokenizer.json that lists them under `added_tokens`."
        )
    return source
