"""Renders a conversation by filling its words into a stencil, which takes a tenth of the time of running the template.

Most conversations of a dataset have one of a few outlines: the same roles, calls and number of tools, with other words.
An outline that keeps coming is rendered and labelled once in the usual way, with a hole for each of its values:

    <|im_start|>user\\n{0}<|im_end|>\\n<|im_start|>assistant\\n[{1}<|im_end|>]\\n

chat/holes.py says for which words that holds. A conversation with other words, or with an outline that has no stencil,
is rendered in the usual way, which gives the same text and labels.
"""

import bisect
import copy
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..formats.records import Bad
from ..tokenize.base import Span, any_of
from . import holes
from .delimiters import MAX_STOP_CHARACTERS, TurnDelimiters
from .holes import HOLE, OBJECT_KEY, Trace
from .labels import TRACER_START
from .messages import END_OF_REASONING, Tool, Turn
from .probe import HIDDEN_THINK_END, ProbedTemplate
from .sequences import Conversation, RenderedChat
from .template import BLOCK_EDGE, to_json

SIGHTINGS_PER_STENCIL = 8
"""Making a stencil costs about as much as rendering so many conversations, so it waits until they have come."""
MAX_OUTLINES = 4096
MAX_TURNS = 64
MAX_CHARACTERS = 1 << 18
"""A longer conversation gains little, and is left to the template, which has limits on what it may write."""
INDENTS = (None, 2, 4)
"""A stencil can write a tool, or the arguments of a call, as JSON with these indents."""
_PLAIN_NAME = re.compile(r"[\w.:/-]+")
"""Such a name is the same in JSON."""
_NAME_KEYS = ("name", "id", "tool_call_id")
_TRIAL_SPACES = ("\u2003", "\t", " ", "\n")
"""The em space goes outermost. No template names it, so it passes any condition on how words start or end."""
_TRIAL_PIECES = ("Tr1al", *"\"'<>&\\ é", "\n\n", "w" * MAX_STOP_CHARACTERS)
"""These change if they are escaped, and are longer than any search behind an answer's end."""

_CALL_TEXT = "the text of its calls"
"""In an outline, `Turn.call` counts as one more of the turn's extras, under this key."""

Render = Callable[[ProbedTemplate, TurnDelimiters, Conversation, set[str]], list[RenderedChat]]
"""A Render is the usual way. It adds a phrase to its last argument for each thing that is not used."""


class _NoOutline(Exception):
    """_NoOutline says that a conversation has something that no stencil has a hole for."""


class _Values(NamedTuple):
    """_Values are all in which the conversations of one outline differ."""

    words: list[str]
    objects: list[dict[str, Any]]
    """These are the arguments of the calls, and then the functions of the tools."""


def _outline_of(conversation: Conversation) -> tuple[Hashable, _Values]:
    """Returns all of a conversation but its values, and those values. It may raise _NoOutline."""
    turns, tools, in_pair, needs_tools = conversation
    outline: list[Hashable] = [in_pair, needs_tools, len(tools) if tools is not None else None]
    values = _Values([], [])
    for turn in turns:
        parts = turn.parts
        words = parts[0] if parts else ""
        if len(parts) > 1 or type(words) is not str or words.isspace() or turn.untrained:
            raise _NoOutline
        if words:
            values.words.append(words)
        if turn.extras or turn.call or not words:
            extras = {**turn.extras, _CALL_TEXT: turn.call} if turn.call else turn.extras
            outline += (_outline_of_fields(extras, values), len(parts), bool(words))
        outline += (turn.role, turn.trained)
    for tool in tools or ():
        function = tool.get("function")
        if tuple(tool) != ("type", "function") or tool["type"] != "function" or type(function) is not dict:
            raise _NoOutline
        _add_name(function.get("name"), values)
        values.objects.append(function)
    return tuple(outline), values


def _outline_of_fields(fields: dict[str, Any], values: _Values) -> Hashable:
    """Returns the outline of a turn's extras, of a call or of its function."""
    outline: list[Hashable] = []
    for key, value in fields.items():
        outline.append(key)
        if key in _NAME_KEYS:
            _add_name(value, values)
        elif key == _CALL_TEXT:
            values.words.append(value)
        elif key == "tool_calls":
            outline += [_outline_of_fields(call, values) for call in value]
        elif key == "function" and type(value) is dict:
            outline.append(_outline_of_fields(value, values))
        elif key == "arguments" and type(value) is dict:
            outline.append(bool(value))
            if value:
                values.objects.append(value)
        elif (key, value) != ("type", "function"):
            raise _NoOutline
    return tuple(outline)


def _add_name(name: object, values: _Values) -> None:
    if type(name) is not str or not _PLAIN_NAME.fullmatch(name):
        raise _NoOutline
    values.words.append(name)


class _Filler:
    """A _Filler copies a conversation with other values. It takes them in the order in which `_outline_of` does."""

    def __init__(self, words_of: Callable[[int], str], name_of: Callable[[int], str], word_count: int) -> None:
        """The two functions get the number of a value. The objects are numbered after the words."""
        self.words_of_turns: list[str] = []
        self.objects: dict[int, dict[str, str]] = {}
        self.word_count = word_count
        self._numbers = itertools.count()
        self._words_of = words_of
        self._name_of = name_of

    def conversation(self, given: Conversation) -> Conversation:
        turns = list(map(self._turn, given.turns))
        return given._replace(turns=turns, tools=given.tools and [self._tool() for _ in given.tools])

    def _turn(self, turn: Turn) -> Turn:
        parts = list(turn.parts)
        if turn.text:
            self.words_of_turns.append(self._words_of(next(self._numbers)))
            parts = [self.words_of_turns[-1]]
        extras = self._fields(turn.extras)
        return Turn(turn.role, parts, extras, turn.call and self._words_of(next(self._numbers)), turn.trained)

    def _tool(self) -> Tool:
        return _as_tool(self._object(name=self._name_of(next(self._numbers))))

    def _object(self, **known: str) -> dict[str, str]:
        number = self.word_count + len(self.objects)
        self.objects[number] = {**known, OBJECT_KEY: self._name_of(number)}
        return self.objects[number]

    def _fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        filled = dict(fields)
        for key, value in fields.items():
            if key in _NAME_KEYS:
                filled[key] = self._name_of(next(self._numbers))
            elif key == "tool_calls":
                filled[key] = list(map(self._fields, value))
            elif key == "function":
                filled[key] = self._fields(value)
            elif key == "arguments" and value:
                filled[key] = self._object()
        return filled


class _Absent:
    """_Absent are strings that a text must not hold, besides reasoning. Looking for a few marks clears most texts."""

    def __init__(self, strings: Iterable[str]) -> None:
        strings_by_mark = defaultdict(list)
        for string in filter(None, strings):
            marks = [character for character in string if not character.isalnum() and not character.isspace()]
            strings_by_mark[(marks or string)[0]].append(string)
        self._searches = [(mark, any_of(own).search) for mark, own in strings_by_mark.items()]
        self._searches += [(mark, END_OF_REASONING.search) for mark in ">]"]

    def are_absent_from(self, text: str) -> bool:
        for mark, search in self._searches:  # noqa: SIM110 (a generator takes twice as long)
            if mark in text and search(text):
                return False
        return True


class _Slot(NamedTuple):
    """A _Slot is a hole in a text: the number of its value, and how that is written."""

    value: int
    write: Callable[[Any], str]


class _Place(NamedTuple):
    """A _Place is a position within one of a text's fixed pieces."""

    piece: int
    offset: int


class _Sequence(NamedTuple):
    """A _Sequence is the stencil of one RenderedChat. Every second one of its pieces is to be filled."""

    pieces: list[str]
    slots: list[_Slot]
    spans: list[tuple[_Place, _Place]]
    trained: list[bool | None] | None
    """If the conversation has several sequences, this is `Turn.trained` for each turn in this one."""


class _Stencil(NamedTuple):
    """A _Stencil is what all conversations of an outline become, if their values meet its conditions."""

    sequences: list[_Sequence]
    absent: _Absent
    not_first: tuple[str, ...]
    not_last: tuple[str, ...]

    def fill(self, turns: list[Turn], values: _Values) -> list[RenderedChat] | None:
        """Returns the sequences of a conversation, or None if the stencil may not hold for its values."""
        words, objects = values
        if self.not_first or self.not_last:
            for each in words:
                core = each.strip()
                if each.startswith(self.not_first) or each.endswith(self.not_last):
                    return None
                if core is not each and (core.startswith(self.not_first) or core.endswith(self.not_last)):
                    return None

        listed: Sequence[Any] = [*words, *objects] if objects else words
        chats = []
        for sequence in self.sequences:
            try:
                filled = [write(listed[value]) for value, write in sequence.slots]
                checked = "\0".join([*words, *filled] if objects else words)
                checked.encode()
            except (TypeError, RecursionError, UnicodeEncodeError):  # Some value is no JSON, or has half a character.
                return None
            if len(checked) > MAX_CHARACTERS or not self.absent.are_absent_from(checked):
                return None
            pieces = sequence.pieces.copy()
            pieces[1::2] = filled
            starts = [0, *itertools.accumulate(map(len, pieces))]
            spans = [(starts[first] + start, starts[last] + end) for (first, start), (last, end) in sequence.spans]
            own = turns if sequence.trained is None else list(map(Turn.with_trained, turns, sequence.trained))
            chats.append(RenderedChat("".join(pieces), spans, own))
        return chats


class Stencils:
    """Stencils holds the stencil of each usual outline, for one template and its variables."""

    def __init__(
        self, template: ProbedTemplate, delimiters: TurnDelimiters, special_strings: Collection[str], render: Render
    ) -> None:
        self._template = template
        self._delimiters = delimiters
        self._render = render
        # The usual way escapes these, or looks for them outside the template.
        always = {*special_strings, *(to_json(each)[1:-1] for each in special_strings), *delimiters.stops}
        always |= {TRACER_START, BLOCK_EDGE, HIDDEN_THINK_END}
        self._absent = functools.cache(lambda more: _Absent(always | more))
        self._stencils: dict[Hashable, _Stencil | None] = {}
        self._sightings: dict[Hashable, int] = {}

    def fill(self, conversation: Conversation) -> list[RenderedChat] | None:
        """Returns the sequences of a conversation of which all is used, or None if no stencil is known to give them."""
        if len(conversation.turns) > MAX_TURNS:
            return None
        try:
            outline, values = _outline_of(conversation)
        except _NoOutline:
            return None
        stencil = self._stencils.get(outline)
        if stencil is None and outline not in self._stencils and self._keeps_coming(outline):
            stencil = self._stencils[outline] = self._make(conversation, values)
        return stencil.fill(conversation.turns, values) if stencil else None

    def _keeps_coming(self, outline: Hashable) -> bool:
        if len(self._sightings) >= MAX_OUTLINES:
            self._sightings.clear()
        sightings = self._sightings[outline] = self._sightings.get(outline, 0) + 1
        return sightings >= SIGHTINGS_PER_STENCIL and len(self._stencils) < MAX_OUTLINES

    def _make(self, conversation: Conversation, values: _Values) -> _Stencil | None:
        """Returns the stencil of a conversation's outline, after trying it on that one and on others with odd words."""
        word_count = len(values.words)
        if word_count + len(values.objects) > holes.MAX_HOLES:
            return None
        try:
            stencil = self._traced(conversation, _Filler(holes.hole, holes.hole, word_count))
            if stencil is None:
                return None
            for words_of in _odd_words(stencil.absent):
                trial = _Filler(words_of, "name{}".format, word_count).conversation(conversation)
                chats = stencil.fill(trial.turns, _outline_of(trial)[1])
                if chats is None or not self._is_usual_result(chats, trial):
                    return None
            chats = stencil.fill(conversation.turns, values)
            return stencil if chats is None or self._is_usual_result(chats, conversation) else None
        except Bad:
            return None

    def _is_usual_result(self, chats: list[RenderedChat], conversation: Conversation) -> bool:
        """Returns whether running the template gives these texts, spans and turns, and leaves nothing unused."""
        unused: set[str] = set()
        expected = self._render(self._template, self._delimiters, conversation, unused)
        return not unused and [chat[:3] for chat in chats] == [chat[:3] for chat in expected]

    def _traced(self, conversation: Conversation, filler: _Filler) -> _Stencil | None:
        """Renders a conversation with the holes that the filler gives it, and returns what that shows."""
        of_holes = filler.conversation(conversation)
        unused: set[str] = set()
        with Trace() as trace:
            chats = self._render(self._template.traced(), _traced_delimiters(self._delimiters, trace), of_holes, unused)
        if unused or not trace.is_followed:
            return None
        sequences = []
        for chat in chats:
            # The words of a turn that is dropped or moved could be found in another place by chance.
            found = [each for each in HOLE.findall(chat.text) if each in filler.words_of_turns]
            expected = filler.words_of_turns if chat is chats[0] else filler.words_of_turns[: len(found)]
            sequence = _sequence_of(chat, trace.with_forms.get(chat.text), filler) if found == expected else None
            if sequence is None:
                return None
            sequences.append(sequence._replace(trained=None) if chat.turns is of_holes.turns else sequence)
        return _Stencil(sequences, self._absent(frozenset(trace.absent)), tuple(trace.not_first), tuple(trace.not_last))


def _odd_words(absent: _Absent) -> list[Callable[[int], str]]:
    """Returns two makers of numbered words for a trial, with white space at the start and at the end.

    The Trace does not see how the labels depend on such words, so only these trials can. They leave out what the
    stencil would refuse, since a refused trial would show nothing.
    """
    spaces = "".join(filter(absent.are_absent_from, _TRIAL_SPACES))
    words = "".join(filter(absent.are_absent_from, _TRIAL_PIECES))
    return [lambda number: f"{spaces}{words}{number}x", lambda number: f"{words}{number}x{spaces[::-1]}"]


def _traced_delimiters(delimiters: TurnDelimiters, trace: Trace) -> TurnDelimiters:
    """Returns delimiters that tell the trace for which words the search for a prompt would end in the same place."""

    def find_prompt(text: str, previous_role: str, start: int, limit: int) -> Span | None:
        prompt = delimiters.prompt_after(previous_role)
        # Only a whole header right after the turn before is found before the search can reach the answer's words.
        if not prompt.header_suffixes or not text.startswith(prompt.header, start, limit):
            trace.is_followed = False
        span = delimiters.find_prompt(text, previous_role, start, limit)
        if span and HOLE.match(text, span[1]):
            trace.not_first.update(prompt.prefill)
        return span

    traced = copy.copy(delimiters)
    traced.find_prompt = find_prompt  # type: ignore[method-assign]
    return traced


def _sequence_of(chat: RenderedChat, with_forms: str | None, filler: _Filler) -> _Sequence | None:
    """Returns the stencil of a sequence of holes, or None if something in it cannot be filled."""
    if with_forms is None:  # Stop tokens have been added to what the template wrote.
        return None
    slot_of_json = {}
    for (number, value), indent in itertools.product(filler.objects.items(), INDENTS):
        write = functools.partial(to_json, indent=indent)
        slot_of_json[write(value)] = _Slot(number, write)
        slot_of_json[write(_as_tool(value))] = _Slot(number, functools.partial(_tool_as_json, indent))

    pieces = []
    slots = []
    starts = [0]
    for match in re.finditer(f"{any_of(slot_of_json).pattern}|{HOLE.pattern}", chat.text):
        if match[0] in slot_of_json:
            slots.append(slot_of_json[match[0]])
        else:
            number, form = holes.number_and_form(with_forms[match.start()])
            if number >= filler.word_count:  # It is a part of an object, or the template's own character.
                return None
            slots.append(_Slot(number, _writer_of(form)))
        pieces += [chat.text[starts[-1] : match.start()], ""]
        starts += match.span()
    pieces.append(chat.text[starts[-1] :])

    places = {}
    for position in itertools.chain(*chat.spans):
        piece = 2 * (bisect.bisect_right(starts[::2], position) - 1)
        places[position] = _Place(piece, position - starts[piece])
    if any(offset > len(pieces[piece]) for piece, offset in places.values()) or OBJECT_KEY in "".join(pieces):
        return None
    spans = [(places[start], places[end]) for start, end in chat.spans]
    return _Sequence(pieces, slots, spans, [turn.trained for turn in chat.turns])


def _writer_of(form: int) -> Callable[[str], str]:
    """Returns what does to words what the template has done to a hole of this form."""
    strips: dict[int, Callable[[str], str]] = {
        0: str,
        holes.LEFT_STRIPPED: str.lstrip,
        holes.RIGHT_STRIPPED: str.rstrip,
        holes.LEFT_STRIPPED | holes.RIGHT_STRIPPED: str.strip,
    }
    strip = strips[form & ~holes.AS_JSON]
    return (lambda words: to_json(strip(words))[1:-1]) if form & holes.AS_JSON else strip


def _as_tool(function: dict[str, Any]) -> Tool:
    return {"type": "function", "function": function}


def _tool_as_json(indent: int | None, function: dict[str, Any]) -> str:
    return to_json(_as_tool(function), indent=indent)
