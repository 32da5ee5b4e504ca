"""Reads settings from YAML, and checks them against frozen dataclasses.

Such a dataclass derives from `Settings`, and names the reader of each field with `setting`. A reader takes a value and
its key. It returns the value in its one canonical form, which it must also accept, or it raises RecipeError.
"""

import dataclasses
import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml

from ..errors import RecipeError, shown
from ..storage.urls import is_url, public

T = TypeVar("T")
Reader = Callable[[object, str], T]

MAX_BYTES = 1 << 24
MAX_ALIASES = 10_000
MAX_DEPTH = 32
MAX_NODES = 1_000_000
SWITCHES = {"true": True, "yes": True, "false": False, "no": False}
TYPED_KEYS = ("chat_template_kwargs", "processor_kwargs", "map_args", "where")
"""No reader knows the types of the values under these keys, so the file's own spelling decides."""
SCALAR_SPELLINGS = {
    "bool": r"(?i:true|false)",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?",
}


def setting(read: Reader[object], default: object = dataclasses.MISSING) -> Any:
    """Declares a field that a recipe can set. A field with no default is required."""
    return dataclasses.field(default=default, metadata={"read": read})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of a dataclass of settings. Its constructor and `replace` check the fields as reading a file does."""

    _prefix: ClassVar[str] = ""
    """A message writes this before a field's name."""

    def __post_init__(self) -> None:
        for name, field in _settings_of(type(self)).items():
            value = getattr(self, name)
            if value is not field.default:
                object.__setattr__(self, name, _read(field, value, self._prefix + name))


SettingsT = TypeVar("SettingsT", bound=Settings)


def _settings_of(kind: type[Settings]) -> dict[str, dataclasses.Field[object]]:
    return {field.name: field for field in dataclasses.fields(kind) if "read" in field.metadata}


def _read(field: dataclasses.Field[object], value: object, key: str) -> object:
    if value is not None:
        return field.metadata["read"](value, key)
    if field.default is dataclasses.MISSING:
        raise RecipeError(f"`{key}` is missing. Add it: it has no default.")
    return field.default


def read_field(kind: type[Settings], name: str, value: object, prefix: str = "") -> Any:
    """Returns a value as the field `name` of `kind` would hold it. None gives the default."""
    return _read(_settings_of(kind)[name], value, prefix + name)


def read_fields(kind: type[SettingsT], values: object, key: str, **fixed: object) -> SettingsT:
    """Builds `kind` from a mapping, whose own key is empty at the top. `fixed` has the fields that are no settings."""
    if isinstance(values, kind):
        return values
    fields = _settings_of(kind)
    known = ", ".join(fields)
    if not isinstance(values, Mapping):
        raise refuse(key or "recipe", values, f"Use a mapping with the keys {known}.")

    prefix = f"{key}." if key else ""
    given = {}
    for written, value in values.items():
        name = normalise(written)
        if name not in fields:
            raise RecipeError(f"Unknown key {shown(prefix + str(written))}.{suggestion(name, fields)} Known: {known}.")
        if name in given:
            raise RecipeError(f"`{prefix}{name}` is given twice. Keep one.")
        if value is not None:
            given[name] = _read(fields[name], value, prefix + name)
    defaults = {name: _read(field, None, prefix + name) for name, field in fields.items() if name not in given}
    return kind(**given, **defaults, **fixed)


def normalise(word: object) -> str:
    """Returns a key or a keyword in the form in which it is compared: in lower case, with no space around it."""
    return str(word).strip().lower()


def refuse(key: str, value: object, remedy: str) -> RecipeError:
    """Returns the error for a key that has a wrong value."""
    return RecipeError(f"`{key}` is {shown(value)}. {remedy}")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean ...?" for a message if a known word is near this one, and otherwise an empty string."""
    options = list(known)
    near = difflib.get_close_matches(word, options, n=1, cutoff=cutoff)
    if len(word) > 2:
        near += [option for option in options if option.startswith(word)]
    return f" Did you mean `{near[0]}`?" if near else ""


def section(kind: type[SettingsT]) -> Reader[SettingsT]:
    """Returns the reader of a mapping that has the settings of `kind`."""
    return lambda values, key: read_fields(kind, values, key)


def _as_decimal(value: object) -> Decimal | None:
    """Returns a number or its text exactly, or None if it is no number of a usable size."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = Decimal(str(value).strip())
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 100 else None


def integer(minimum: int, maximum: int = 2**31 - 1) -> Reader[int]:
    """Returns the reader of a whole number in a range that includes both ends."""

    def read(value: object, key: str) -> int:
        number = _as_decimal(value)
        if number is None or number != int(number) or not minimum <= number <= maximum:
            raise refuse(key, value, f"Use a whole number from {minimum} to {maximum}, with no separators.")
        return int(number)

    return read


def real(minimum: float, maximum: float = math.inf) -> Reader[float]:
    """Returns the reader of a number in a range that includes both ends. It may be written as a percentage."""

    def read(value: object, key: str) -> float:
        if isinstance(value, str) and value.strip().endswith("%"):
            percent = _as_decimal(value.strip()[:-1])
            number = None if percent is None else percent / 100
        else:
            number = _as_decimal(value)
        if number is None or not minimum <= float(number) <= maximum:
            bounds = f"{minimum:g} or more" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
            raise refuse(key, value, f"Use a number, {bounds}, with a point for decimals.")
        return float(number)

    return read


class _UrlWithCredentials(str):
    """This string leaves its credentials out of its repr, and so out of the repr of the recipe that holds it."""

    def __repr__(self) -> str:
        return repr(public(str(self)))


def text(value: object, key: str) -> str:
    """Reads a string or a path that is not empty."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise refuse(key, value, "Use a string that is not empty.")
    if is_url(value) and public(value) != value:
        return _UrlWithCredentials(value)
    return value


def token(value: object, key: str) -> str | int:
    """Reads a token's string, or its id."""
    if isinstance(value, str) and value and not re.fullmatch(r"\s*-?\d+\s*", value):
        return value
    if _as_decimal(value) is None:
        raise refuse(key, value, "Use a token, such as <s>, or its id.")
    return integer(0)(value, key)


def switch(value: object, key: str) -> bool:
    """Reads true or false."""
    if normalise(value) not in SWITCHES:
        raise refuse(key, value, "Use true or false.")
    return SWITCHES[normalise(value)]


def switch_or(read_other: Reader[T]) -> Reader[bool | T]:
    """Returns the reader of true, false, or whatever `read_other` accepts."""

    def read(value: object, key: str) -> bool | T:
        if normalise(value) in SWITCHES:
            return switch(value, key)
        return read_other(value, key)

    return read


def auto_or(read_other: Reader[T]) -> Reader[T | None]:
    """Returns the reader of whatever `read_other` accepts, or of `auto`, which is the same as leaving the key out."""

    def read(value: object, key: str) -> T | None:
        return None if normalise(value) == "auto" else read_other(value, key)

    return read


def function_name(value: object, key: str) -> str:
    """Reads the name of a user's function."""
    name = text(value, key).strip()
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise refuse(key, value, "Name a function as package.module:function.")
    return name


def choice(*options: str) -> Reader[str]:
    """Returns the reader of one of these words."""

    def read(value: object, key: str) -> str:
        word = normalise(value) if isinstance(value, str) else ""
        if word not in options:
            raise refuse(key, value, f"Use one of: {', '.join(options)}.{suggestion(word, options)}")
        return word

    return read


def several(read_one: Reader[T], *, may_be_empty: bool = False) -> Reader[tuple[T, ...]]:
    """Returns the reader of a list. One item may stand in place of a list of it."""

    def read(values: object, key: str) -> tuple[T, ...]:
        if not isinstance(values, list | tuple | set | frozenset | range):
            return (read_one(values, key),)
        if not values and not may_be_empty:
            raise refuse(key, values, "List at least one.")
        return tuple(read_one(value, f"{key}[{number}]") for number, value in enumerate(values))

    return read


@dataclasses.dataclass(frozen=True)
class Keywords(Mapping[str, Any]):
    """Keywords are handed on to someone else's code. They are kept as JSON, so that a recipe stays hashable."""

    as_json: str = "{}"

    def __getitem__(self, name: str) -> Any:
        return json.loads(self.as_json)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self.as_json))

    def __len__(self) -> int:
        return len(json.loads(self.as_json))

    def __repr__(self) -> str:
        return f"Keywords({', '.join(f'{name}=...' for name in self)})"  # a value may be a password


def keywords(values: object, key: str) -> Keywords:
    """Reads a mapping from names to values that JSON can hold."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise refuse(key, values, "Use a mapping of names to values.")
    try:
        return Keywords(json.dumps(dict(sorted(values.items())), allow_nan=False))
    except (TypeError, ValueError):
        raise refuse(key, values, "Use strings, numbers, true, false, null, and lists and mappings of them.") from None


def load_yaml(path: Path) -> object:
    """Returns what a YAML or JSON file holds. An error calls the file "It", so the caller must name it."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"It cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MAX_BYTES:
        raise RecipeError(f"It is larger than the limit of {MAX_BYTES >> 20} MiB. Name files by globs or ranges.")
    return parse_yaml(raw)


def parse_yaml(raw: bytes) -> Any:
    """Returns what a YAML text holds. Its scalars stay strings, except for null and those under TYPED_KEYS."""
    try:
        source = raw.decode(json.detect_encoding(raw))
        # Text that is pasted from a web page has no-break spaces, and tabs at the ends of its lines.
        source = source.replace("\xa0", " ").removesuffix("\x1a")
        source = re.sub(r"(?m)[ \t]+(?=\r?$)", "", source)
        return yaml.load(source, _YamlLoader)
    except UnicodeDecodeError as error:
        raise RecipeError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, and any credential in it
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '.{5,}'", "", str(error.problem))  # a word of the file, such as an unknown alias
        raise RecipeError(
            f"It is not valid YAML{line}: {problem}. Indent with spaces, and quote paths with * or {{."
        ) from None
    except yaml.YAMLError as error:
        raise RecipeError(f"It is not valid YAML: {error}. Remove that character.") from None


class _YamlLoader(yaml.SafeLoader):
    """A loader that limits a file's size, refuses repeated keys, and leaves the meaning of scalars to the readers.

    YAML 1.1 would take `no` for false, `010` for 8 and `1e-3` for text.
    """

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._aliases = 0
        self._depth = 0
        self._expanded_sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            self._aliases += 1
        self._depth += 1
        if self._aliases > MAX_ALIASES or self._depth > MAX_DEPTH:
            raise RecipeError(
                f"It passes the limit of {MAX_ALIASES} aliases or {MAX_DEPTH} levels. Write it out plainly."
            )
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1

        # An alias can double a node at no cost in text, so count what each node stands for. A child that has no size
        # yet is an alias of a node around it, which stands for endlessly many.
        if node not in self._expanded_sizes:
            sizes = [self._expanded_sizes.get(child, MAX_NODES) for child in _children_of(node)]
            self._expanded_sizes[node] = 1 + sum(sizes)
        if self._expanded_sizes[node] > MAX_NODES:
            raise RecipeError(
                f"Its aliases stand for more than the limit of {MAX_NODES:,} values. Write it out plainly."
            )
        return node

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        # JSON escapes a character above U+FFFF as two surrogates, which YAML would leave apart.
        text = str(super().construct_scalar(node))
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RecipeError(f"{shown(key.value)} is given twice (line {key.start_mark.line + 1}). Keep one.")
                seen.add(key.value)
        node.value = [
            (key, _with_types(value) if normalise(key.value) in TYPED_KEYS else value) for key, value in node.value
        ]
        return super().construct_mapping(node, deep)


_YamlLoader.yaml_implicit_resolvers = {
    first_letter: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first_letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _children_of(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return []


def _with_types(node: yaml.Node) -> yaml.Node:
    """Returns a copy of a node in which true, false and JSON's numbers have their types, unless they are quoted."""
    if isinstance(node, yaml.MappingNode):
        return yaml.MappingNode(node.tag, [(key, _with_types(value)) for key, value in node.value])
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_with_types(item) for item in node.value])
    if isinstance(node, yaml.ScalarNode) and not node.style and node.tag.endswith(":str"):
        if node.value.lower() in ("yes", "no", "on", "off"):  # as a string, each would count as true
            line = node.start_mark.line + 1
            raise RecipeError(f"{shown(node.value)} (line {line}) is ambiguous. Write true or false, or quote it.")
        for kind, pattern in SCALAR_SPELLINGS.items():
            if re.fullmatch(pattern, node.value):
                return yaml.ScalarNode(f"tag:yaml.org,2002:{kind}", node.value)
    return node
