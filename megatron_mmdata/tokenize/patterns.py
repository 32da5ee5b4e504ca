"""Compiles a splitting rule's regular expression, in Oniguruma's syntax, into the nodes of csrc/tokenize/regex.h.

Only the structure of an expression is read here. Each part that matches one character, such as `\\p{L}` or `[^\\s\\d]`,
is kept as it is written, and the tokenizer's library is later asked which characters it matches. Whatever is not fully
understood raises Unsupported.
"""

import enum
import itertools
import re
from dataclasses import dataclass

CLASSIFIED = 1 << 63
"""Every character that the engine meets has this trait, so as a set it means any character."""
MAX_SETS = 60
"""The other four bits of a character's traits are flags."""
ANYWHERE = (1 << 64) - 1
"""This is the `first` of a node that can match without taking a character."""
UNLIMITED = (1 << 32) - 1
MAX_NODES = 400


class Unsupported(Exception):
    """The fast engine cannot run this tokenizer. The message is a clause that says why."""


class CharacterSets:
    """CharacterSets gives each set of characters in a tokenizer's rules a bit of the characters' traits.

    A set is named by one literal character, by its regular expression, or by a pre-tokenizer such as "Digits".
    """

    def __init__(self) -> None:
        self.bits: dict[str, int] = {}

    def bit_of(self, name: str) -> int:
        if name not in self.bits and len(self.bits) == MAX_SETS:
            raise Unsupported(f"its rules have more than {MAX_SETS} sets of characters")
        return self.bits.setdefault(name, 1 << len(self.bits))


class Kind(enum.IntEnum):
    """These are the kinds of Node, which csrc/tokenize/regex.h explains."""

    ACCEPT = 0
    RUN = 1
    BRANCH = 2
    ATOMIC = 3
    AHEAD = 4
    NOT_AHEAD = 5
    BEHIND = 6
    NOT_BEHIND = 7


@dataclass(frozen=True)
class Node:
    """A Node is one step of a match. `next` and `other` are the numbers of other nodes."""

    kind: Kind
    next: int = 0
    other: int = 0
    min: int = 0
    max: int = 0
    set: int = 0
    first: int = ANYWHERE
    """A match from this node starts with a character that has one of these traits."""


@dataclass(frozen=True)
class Pattern:
    """A Pattern is a compiled regular expression. Its node 0 accepts."""

    nodes: list[Node]
    start: int
    can_be_empty: bool


def compile_regex(source: str, sets: CharacterSets) -> Pattern:
    """Returns the Pattern of a regular expression, and adds its sets of characters to `sets`."""
    return _Compiler().compile(_Parser(source, sets).parse())


def compile_sequence(names: list[str], sets: CharacterSets) -> Pattern:
    """Returns the Pattern that matches one character of each named set, in turn."""
    return _Compiler().compile(_Sequence([_OneOf(sets.bit_of(name)) for name in names]))


# The tree of an expression


@dataclass(frozen=True)
class _OneOf:
    set: int


@dataclass(frozen=True)
class _Sequence:
    items: "list[_Tree]"


@dataclass(frozen=True)
class _Choice:
    options: "list[_Tree]"


@dataclass(frozen=True)
class _Repeat:
    item: "_Tree"
    min: int
    max: int
    is_lazy: bool = False


@dataclass(frozen=True)
class _Enclosed:
    """An _Enclosed is an atomic group, or a look ahead or behind."""

    kind: Kind
    item: "_Tree"


_Tree = _OneOf | _Sequence | _Choice | _Repeat | _Enclosed


def _can_be_empty(tree: _Tree) -> bool:
    match tree:
        case _OneOf():
            return False
        case _Sequence(items):
            return all(map(_can_be_empty, items))
        case _Choice(options):
            return any(map(_can_be_empty, options))
        case _Repeat():
            return tree.min == 0 or _can_be_empty(tree.item)
        case _Enclosed(kind, item):
            return kind != Kind.ATOMIC or _can_be_empty(item)


class _Parser:
    """A _Parser reads a regular expression into a tree."""

    ESCAPED_SET = re.compile(r"\\([sSdDwWhHtnrfvae]|[pP]\{[^}]+\}|x\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4})")
    ESCAPED_LITERAL = re.compile(r"\\([^\w<>])")
    GROUP = re.compile(r"\((\?(?:[:=!>]|<[=!]|i:))?")
    QUANTIFIER = re.compile(r"([?*+])([?+]?)|\{(\d*)(,?)(\d*)\}(\??)")
    ENCLOSING = {"?>": Kind.ATOMIC, "?=": Kind.AHEAD, "?!": Kind.NOT_AHEAD, "?<=": Kind.BEHIND, "?<!": Kind.NOT_BEHIND}  # noqa: RUF012
    COUNTS = {"?": (0, 1), "*": (0, UNLIMITED), "+": (1, UNLIMITED)}  # noqa: RUF012

    def __init__(self, source: str, sets: CharacterSets) -> None:
        self._source = source
        self._sets = sets
        self._position = 0
        self._ignores_case = False

    def parse(self) -> _Tree:
        tree = self._choice()
        if self._position < len(self._source):
            raise self._unsupported(self._position)
        return tree

    def _unsupported(self, position: int) -> Unsupported:
        part = self._source[position : position + 12]
        return Unsupported(f"the fast engine does not know `{part}` in its split rule")

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        """Moves past the pattern if it comes next."""
        match = re.compile(pattern).match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _choice(self) -> _Tree:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else _Choice(options)

    def _sequence(self) -> _Tree:
        items = []
        while self._position < len(self._source) and self._source[self._position] not in "|)":
            items.append(self._repeated(self._item()))
        return items[0] if len(items) == 1 else _Sequence(items)

    def _repeated(self, item: _Tree) -> _Tree:
        """Returns the item under the quantifiers that follow it. To Oniguruma, `x{1,3}+` is `(?:x{1,3})+`."""
        while match := self._take(self.QUANTIFIER):
            symbol, mode, low, comma, high, lazy = match.groups()
            if symbol:
                least, most = self.COUNTS[symbol]
            else:
                least = int(low or 0)
                most = int(high or UNLIMITED) if comma else least
                if not (low or high) or least > most or (lazy and not comma):
                    raise self._unsupported(match.start())
            is_lazy = mode == "?" or bool(lazy)
            # Oniguruma rewrites a lazy repeat of a repeat, and has rules of its own for repeating nothing.
            nests_lazily = isinstance(item, _Repeat) and (is_lazy or item.is_lazy)
            if nests_lazily or _can_be_empty(item):
                raise self._unsupported(match.start())
            item = _Repeat(item, least, most, is_lazy)
            if mode == "+":
                item = _Enclosed(Kind.ATOMIC, item)
        return item

    def _item(self) -> _Tree:
        start = self._position
        if group := self._take(self.GROUP):
            return self._group(group[1] or "?:", start)
        if anchor := self._take(r"\$|\\[Azb]"):
            return self._anchor(anchor[0])
        if self._source[start] == "[":
            return self._one_of(self._bracketed())
        if self._take(r"\."):
            return self._one_of(r"[^\n]")
        if escaped := self._take(self.ESCAPED_SET):
            return self._one_of(escaped[0])
        if literal := self._take(self.ESCAPED_LITERAL) or self._take(r"([^\\^?*+{])"):
            return self._one_of(literal[1])
        raise self._unsupported(start)

    def _one_of(self, name: str) -> _OneOf:
        if self._ignores_case and any(map(str.isalpha, name)):
            name = f"(?i:{name})"
        return _OneOf(self._sets.bit_of(name))

    def _bracketed(self) -> str:
        """Moves past a class in brackets, which may hold others, and returns it."""
        start = self._position
        depth = 0
        while part := self._take(r"(?s)\[\^?\]?|\\.|."):
            if part[0].startswith("["):
                if part[0].endswith("]"):  # Syntaxes disagree on whether that closes the class.
                    break
                depth += 1
            depth -= part[0] == "]"
            if depth == 0:
                return self._source[start : self._position]
        raise self._unsupported(start)

    def _group(self, opening: str, start: int) -> _Tree:
        ignored_case = self._ignores_case
        self._ignores_case |= opening == "?i:"
        body_start = self._position
        item = self._choice()
        self._ignores_case = ignored_case
        if opening == "?i:" and not _folds_letter_by_letter(self._source[body_start : self._position]):
            raise self._unsupported(start)
        if not self._take(r"\)") or (opening.startswith("?<") and not isinstance(item, _OneOf)):
            raise self._unsupported(start)
        return _Enclosed(self.ENCLOSING[opening], item) if opening in self.ENCLOSING else item

    def _anchor(self, anchor: str) -> _Tree:
        if anchor == "$":  # In Oniguruma that is the end of any line.
            return _Enclosed(Kind.NOT_AHEAD, _OneOf(self._sets.bit_of(r"[^\n]")))
        if anchor == r"\b":
            word = _OneOf(self._sets.bit_of(r"\w"))
            word_end = _Sequence([_Enclosed(Kind.BEHIND, word), _Enclosed(Kind.NOT_AHEAD, word)])
            word_start = _Sequence([_Enclosed(Kind.NOT_BEHIND, word), _Enclosed(Kind.AHEAD, word)])
            return _Choice([word_end, word_start])
        return _Enclosed(Kind.NOT_BEHIND if anchor == r"\A" else Kind.NOT_AHEAD, _OneOf(CLASSIFIED))


def _folds_letter_by_letter(source: str) -> bool:
    """Returns whether ignoring case in this expression cannot make one character match two, as ß matches `ss`."""
    if not re.fullmatch(r"[a-zA-Z'\u2019|()\[\]?:]*", source):
        return False
    return not re.search("s[st]|f[fil]", re.sub("[^a-z|]", "", source.lower()))


class _Compiler:
    """A _Compiler turns a tree into nodes. It works from the end, so that each node knows the one after it."""

    def __init__(self) -> None:
        self._nodes = [Node(Kind.ACCEPT)]

    def compile(self, tree: _Tree) -> Pattern:
        start = self._emit(tree, 0)
        return Pattern(self._nodes, start, _can_be_empty(tree))

    def _add(self, node: Node) -> int:
        if len(self._nodes) == MAX_NODES:
            raise Unsupported("its split rule is too long")
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _branch(self, preferred: int, other: int) -> Node:
        return Node(Kind.BRANCH, preferred, other, first=self._nodes[preferred].first | self._nodes[other].first)

    def _emit(self, tree: _Tree, then: int) -> int:
        """Adds the nodes that match the tree and go on at the node `then`. Returns the first of them."""
        match tree:
            case _OneOf():
                return self._emit(_Repeat(tree, 1, 1), then)
            case _Repeat(_OneOf(characters), least, most, is_lazy=False):
                first = characters if least else characters | self._nodes[then].first
                return self._add(Node(Kind.RUN, then, min=least, max=most, set=characters, first=first))
            case _Repeat():
                return self._emit_repeat(tree, then)
            case _Sequence(items):
                for item in reversed(items):
                    then = self._emit(item, then)
                return then
            case _Choice(options):
                starts = [self._emit(option, then) for option in options]
                # Neighbours that start alike, as contractions do, are passed over with one test.
                alike = itertools.groupby(starts, lambda start: self._nodes[start].first)
                return self._emit_choice([self._emit_choice(list(group)) for _, group in alike])
            case _Enclosed(Kind.BEHIND | Kind.NOT_BEHIND as kind, _OneOf(characters)):
                return self._add(Node(kind, then, set=characters, first=self._nodes[then].first))
            case _Enclosed(kind, item):
                body = self._emit(item, 0)
                return self._add(Node(kind, then, body, first=self._nodes[body if kind == Kind.ATOMIC else then].first))

    def _emit_choice(self, starts: list[int]) -> int:
        rest = starts[-1]
        for start in reversed(starts[:-1]):
            rest = self._add(self._branch(start, rest))
        return rest

    def _emit_repeat(self, repeat: _Repeat, then: int) -> int:
        def again_or_on(again: int) -> Node:
            return self._branch(then, again) if repeat.is_lazy else self._branch(again, then)

        start = then
        if repeat.max == UNLIMITED:
            start = self._add(Node(Kind.BRANCH))
            self._nodes[start] = again_or_on(self._emit(repeat.item, start))
        else:
            for _ in range(repeat.max - repeat.min):
                start = self._add(again_or_on(self._emit(repeat.item, start)))
        for _ in range(repeat.min):
            start = self._emit(repeat.item, start)
        return start
