"""Reads settings from YAML and checks them against frozen dataclasses.

A dataclass names the reader of each field with `setting`. A reader takes the value and its key, and
returns the value in its one canonical form or raises RecipeError. It must accept that form too.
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

T = TypeVar("T")
Reader = Callable[[Any, str], Any]

MOST_BYTES, MOST_ALIASES, MOST_DEPTH, MOST_NODES = 1 << 24, 10_000, 32, 1_000_000


def setting(read: Reader, default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"read": read})


class Settings:
    """The base of such a dataclass. It reads its fields, so the constructor and `replace` check them as a file does."""

    _prefix: ClassVar[str] = ""
    """What comes before a field's name in a message."""

    def __post_init__(self) -> None:
        for name, field in _fields(self).items():
            if (value := getattr(self, name)) is not field.default:
                object.__setattr__(self, name, _read(field, value, self._prefix + name))


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind) if "read" in field.metadata}


def _read(field: dataclasses.Field[Any], value: Any, key: str) -> Any:
    if value is not None:
        return field.metadata["read"](value, key)
    if field.default is dataclasses.MISSING:
        raise RecipeError(f"`{key}` is missing. Add it: it has no default.")
    return field.default


def read_field(kind: type, name: str, value: Any, prefix: str = "") -> Any:
    return _read(_fields(kind)[name], value, prefix + name)


def refuse(key: str, value: Any, remedy: str) -> RecipeError:
    return RecipeError(f"`{key}` is {shown(value)}. {remedy}")


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    options = list(known)
    near = difflib.get_close_matches(word, options, n=1, cutoff=cutoff)
    near += [option for option in options if len(word) > 2 and option.startswith(word)]
    return f" Did you mean `{near[0]}`?" if near else ""


def read_fields(kind: type[T], values: Any, where: str, **fixed: Any) -> T:
    """Builds `kind` from a mapping. `where` is its own key, empty at the top."""
    if isinstance(values, kind):
        return values
    fields = _fields(kind)
    known = ", ".join(fields)
    if not isinstance(values, Mapping):
        raise refuse(where or "recipe", values, f"Use a mapping with the keys {known}.")
    prefix = f"{where}." if where else ""
    read = {}
    for written, value in values.items():
        name = str(written).strip().lower()
        if name not in fields:
            raise RecipeError(f"Unknown key {shown(prefix + str(written))}.{suggestion(name, fields)} Known: {known}.")
        if name in read:
            raise RecipeError(f"`{prefix}{name}` is given twice. Keep one.")
        if value is not None:
            read[name] = _read(fields[name], value, prefix + name)
    defaults = {name: _read(field, None, prefix + name) for name, field in fields.items() if name not in read}
    return kind(**read, **defaults, **fixed)


def section(kind: type) -> Reader:
    return lambda values, key: read_fields(kind, values, key)


def _decimal(value: Any) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = Decimal(str(value).strip())
    except InvalidOperation:
        return None
    return number if number.is_finite() and abs(number.adjusted()) < 100 else None


def integer(least: int, most: int = 2**31 - 1) -> Reader:
    def read(value: Any, key: str) -> int:
        number = _decimal(value)
        if number is None or number != int(number) or not least <= number <= most:
            raise refuse(key, value, f"Use a whole number from {least} to {most}, with no separators.")
        return int(number)

    return read


def real(least: float, most: float = math.inf) -> Reader:
    def read(value: Any, key: str) -> float:
        percent = isinstance(value, str) and value.strip().endswith("%")
        number = _decimal(value.strip()[:-1] if percent else value)
        if number is not None and percent:
            number /= 100
        if number is None or not least <= float(number) <= most:
            bounds = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
            raise refuse(key, value, f"Use a number, {bounds}, with a point for decimals.")
        return float(number)

    return read


def text(value: Any, key: str) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise refuse(key, value, "Use a string that is not empty.")
    return value


def token(value: Any, key: str) -> str | int:
    """A token's string, or its id."""
    if isinstance(value, str) and not re.fullmatch(r"\s*-?\d+\s*", value) and value:
        return value
    if _decimal(value) is None:
        raise refuse(key, value, "Use a token, such as <s>, or its id.")
    return int(integer(0)(value, key))


def switch_or(read: Reader) -> Reader:
    words = {"true": True, "yes": True, "false": False, "no": False}
    return lambda value, key: words[word] if (word := str(value).strip().lower()) in words else read(value, key)


def function_name(value: Any, key: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name := text(value, key).strip()):
        raise refuse(key, value, "Name a function as package.module:function.")
    return name


def choice(*options: str) -> Reader:
    def read(value: Any, key: str) -> str:
        word = str(value).strip().lower() if isinstance(value, str) else ""
        if word not in options:
            raise refuse(key, value, f"Use one of: {', '.join(options)}.{suggestion(word, options)}")
        return word

    return read


def several(read_one: Reader, *, may_be_empty: bool = False) -> Reader:
    """A list, or one item in place of a list of it."""

    def read(values: Any, key: str) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple | set | frozenset | range):
            return (read_one(values, key),)
        if not values and not may_be_empty:
            raise refuse(key, values, "List at least one.")
        return tuple(read_one(value, f"{key}[{number}]") for number, value in enumerate(values))

    return read


@dataclasses.dataclass(frozen=True)
class Keywords(Mapping[str, Any]):
    """Values that are handed on to someone else's code. They are kept as JSON, so that a recipe stays hashable."""

    as_json: str = "{}"

    def __getitem__(self, name: str) -> Any:
        return json.loads(self.as_json)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self.as_json))

    def __len__(self) -> int:
        return len(json.loads(self.as_json))


def keywords(values: Any, key: str) -> Keywords:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise refuse(key, values, "Use a mapping of names to values.")
    try:
        return Keywords(json.dumps(dict(sorted(values.items())), allow_nan=False))
    except (TypeError, ValueError):
        raise refuse(key, values, "Use strings, numbers, true, false, null, and lists and mappings of them.") from None


TYPED_KEYS = ("chat_template_kwargs", "processor_kwargs", "map_args", "where")
"""No reader knows the types of the values under these keys, so the file's own spelling decides."""


def _typed(node: yaml.Node) -> yaml.Node:
    """A copy in which true, false and JSON's numbers are such, unless they are quoted."""
    if isinstance(node, yaml.MappingNode):
        return yaml.MappingNode(node.tag, [(key, _typed(value)) for key, value in node.value])
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, list(map(_typed, node.value)))
    if isinstance(node, yaml.ScalarNode) and not node.style and node.tag.endswith(":str"):
        if node.value.lower() in ("yes", "no", "on", "off"):  # as a string, each would count as true
            line = node.start_mark.line + 1
            raise RecipeError(f"{shown(node.value)} (line {line}) is ambiguous. Write true or false, or quote it.")
        kinds = {"bool": "(?i:true|false)", "int": r"-?(0|[1-9]\d*)", "float": r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?"}
        for kind, pattern in kinds.items():
            if re.fullmatch(pattern, node.value):
                return yaml.ScalarNode(f"tag:yaml.org,2002:{kind}", node.value)
    return node


class _Loader(yaml.SafeLoader):
    """Leaves scalars to the readers, since YAML 1.1 takes `no` for false, `010` for 8 and `1e-3` for text."""

    aliases = depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        self.depth += 1
        if self.aliases > MOST_ALIASES or self.depth > MOST_DEPTH:
            raise RecipeError(
                f"It passes the limit of {MOST_ALIASES} aliases or {MOST_DEPTH} levels. Write it out plainly."
            )
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        # An alias can double a node at no cost in text, so count what each stands for.
        if not hasattr(node, "weight"):
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = [part for child in children for part in (child if isinstance(child, tuple) else [child])]
            node.weight = 1 + sum(getattr(child, "weight", MOST_NODES) for child in children)
        if node.weight > MOST_NODES:
            raise RecipeError(
                f"Its aliases stand for more than the limit of {MOST_NODES:,} values. Write it out plainly."
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise RecipeError(f"{shown(key.value)} is given twice (line {key.start_mark.line + 1}). Keep one.")
                seen.add(key.value)
        node.value = [
            (key, _typed(value) if str(key.value).strip().lower() in TYPED_KEYS else value) for key, value in node.value
        ]
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load_yaml(path: Path) -> Any:
    try:
        with open(path, "rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"It cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > MOST_BYTES:
        raise RecipeError(f"It is larger than the limit of {MOST_BYTES >> 20} MiB. Name files by globs or ranges.")
    return parse_yaml(raw)


def parse_yaml(raw: bytes) -> Any:
    try:
        source = raw.decode(json.detect_encoding(raw))
        source = source.replace("\xa0", " ").removesuffix("\x1a")  # as pasted from a web page
        return yaml.load(re.sub(r"(?m)[ \t]+(?=\r?$)", "", source), _Loader)
    except UnicodeDecodeError as error:
        raise RecipeError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:  # its own message would quote the line, and any credential in it
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(
            f"It is not valid YAML{line}: {error.problem}. Indent with spaces, and quote paths with * or {{."
        ) from None
    except yaml.YAMLError as error:
        raise RecipeError(f"It is not valid YAML: {error}. Remove that character.") from None
