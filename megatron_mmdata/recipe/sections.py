"""The sections of a recipe: its sources with their groups and filters, its phases, its split, and the smaller ones.

The sections for pictures, video and audio are in `media`.
"""

import datetime
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import NamedTuple, TypeVar

from ..errors import RecipeError, shown
from ..storage.urls import is_url, is_web, public
from .schema import (
    Keywords,
    Reader,
    Settings,
    auto_or,
    choice,
    function_name,
    integer,
    keywords,
    normalise,
    read_field,
    read_fields,
    real,
    refuse,
    section,
    setting,
    several,
    switch,
    switch_or,
    text,
    token,
)

T = TypeVar("T")

MAX_SEQ_LENGTH = 2**24
SPLITS = ("train", "valid", "test")
OVERLONG = ("auto", "split", "truncate", "crop", "drop")
NO_MASK = "none"
"""As a source's `mask`, this says that the masks in its records are not wanted."""
NO_TEXT = "none"
"""As a source's `text`, this says that the text in its records is not wanted."""
NO_MEDIA = ("none",)
"""As a source's `image`, `video` or `audio`, this says that such media in its records is not wanted."""
ROUNDING = 1e-9
"""Shares may miss their sum by so much."""
EXCLUSIVE_KEYS = {
    "text": ("prompt", "completion", "chosen", "rejected"),
    "mask": ("messages", "prompt", "completion", "chosen", "rejected"),
    "messages": ("prompt",),
    "completion": ("chosen", "rejected"),
    "one_of": ("text", "messages", "prompt", "completion", "chosen", "rejected", "mask", "chunk_length"),
    "caption_prompt": ("messages", "prompt", "completion", "chosen", "rejected", "mask"),
    "fim": ("reverse_complement", "transform"),
}
"""This maps a key of a source to the keys that cannot go with it."""


@dataclass(frozen=True, kw_only=True)
class Mlm(Settings):
    """The `mlm` section has the share of tokens to predict, and the shares of those that become MASK or random."""

    _prefix = "mlm."
    probability: float = setting(real(0, 1), 0.15)
    mask: float = setting(real(0, 1), 0.8)
    random: float = setting(real(0, 1), 0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask + self.random > 1 + ROUNDING:
            raise RecipeError(
                f"`mlm.mask` ({self.mask}) and `mlm.random` ({self.random}) exceed 1 together. Lower one."
            )


@dataclass(frozen=True, kw_only=True)
class Split(Settings):
    """The `split` section has the shares of documents that are held out, and what decides which those are."""

    _prefix = "split."
    valid: float = setting(real(0, 1), 0.0)
    test: float = setting(real(0, 1), 0.0)
    train: float | None = setting(real(0, 1), None)
    """This is the rest, unless it is given. Its last bit can decide which way Megatron rounds the end of a range."""
    by: str | None = setting(choice("content", "position", "range"), None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.valid + self.test > 1 + ROUNDING:
            raise RecipeError(
                f"`split.valid` ({self.valid}) and `split.test` ({self.test}) exceed 1 together. Lower one."
            )
        if self.train is not None and abs(self.train + self.valid + self.test - 1) > ROUNDING:
            raise refuse("split.train", self.train, "Remove it, or make the three shares add up to 1.")

    @property
    def settled_by(self) -> str:
        return self.by or "content"

    @property
    def holds_out(self) -> bool:
        return bool(self.valid or self.test)

    @property
    def train_share(self) -> float:
        if self.train is not None:
            return self.train
        # In decimals, so that `valid: 0.07` leaves the same 0.93 as `--split 93,7`.
        return max(0.0, float(1 - Decimal(str(self.valid)) - Decimal(str(self.test))))

    def without(self, splits: Collection[str]) -> "Split":
        """Returns a copy in which these splits have no share, and training has the rest."""
        if not splits:
            return self
        valid = 0.0 if "valid" in splits else self.valid
        test = 0.0 if "test" in splits else self.test
        return Split(valid=valid, test=test, by=self.by)

    def bounds_of(self, split: str) -> tuple[float, float]:
        """Returns where a split begins and ends under `by: range`, as shares that are summed as Megatron sums them."""
        train_end = self.train_share
        valid_end = train_end + self.valid
        bounds = {"train": (0.0, train_end), "valid": (train_end, valid_end), "test": (valid_end, 1.0)}
        return bounds[split]

    def draws_of(self, split: str) -> tuple[int, int]:
        """Returns the range of the documents' 32-bit draws that falls in a split."""
        # Valid and test grow from opposite ends, so that changing one moves no document of the other.
        low = round(self.valid * 2**32)
        high = max(low, 2**32 - round(self.test * 2**32))
        return {"valid": (0, low), "train": (low, high), "test": (high, 2**32)}[split]


@dataclass(frozen=True, kw_only=True)
class Ids(Settings):
    """An Ids stands in for the tokenizer of data that is already tokenized, and describes its vocabulary."""

    _prefix = "tokenizer."
    vocab_size: int = setting(integer(1))
    pad_id: int | None = setting(integer(0), None)
    """Rows are padded with 0 if this is not given, but then no id in the data counts as padding."""
    mask_id: int | None = setting(integer(0), None)
    special_ids: tuple[int, ...] = setting(several(integer(0), may_be_empty=True), ())

    def __post_init__(self) -> None:
        super().__post_init__()
        largest = {"pad_id": self.pad_id, "mask_id": self.mask_id, "special_ids": max(self.special_ids, default=None)}
        for key, value in largest.items():
            if value is not None and value >= self.vocab_size:
                raise RecipeError(f"`tokenizer.{key}` has {value}. Use ids below `vocab_size` ({self.vocab_size}).")


def _name(value: object, key: str) -> str:
    """Reads the name of a source, a field or a folder, which may be a number."""
    return text(str(value) if isinstance(value, int) else value, key)


def _stripped_name(value: object, key: str) -> str:
    return _name(value, key).strip()


@dataclass(frozen=True, kw_only=True)
class ExcludeFile(Settings):
    """An ExcludeFile is an entry of `exclude` that names a file, with one value on each line.

    The values are names of documents or shards or, with `field`, values of that field of the records.
    """

    _prefix = "exclude[]."
    file: str = setting(text)
    field: str | None = setting(_name, None)


def _exclusion(value: object, key: str) -> str | ExcludeFile:
    if isinstance(value, Mapping | ExcludeFile):
        return read_fields(ExcludeFile, value, key)
    return _stripped_name(value, key)


read_exclusions = several(_exclusion, may_be_empty=True)


def _field_or_number(value: object, key: str) -> str | float:
    if isinstance(value, str) and not re.fullmatch(r"\s*[-+]?[\d.]+(e[-+]?\d+|%)?\s*", value, re.IGNORECASE):
        return text(value, key)
    return real(0)(value, key)


def _keep_per(values: object, key: str) -> Keywords:
    """Reads a mapping from the names of kept fields to what each has a value for."""
    read_kind = choice("token", "label", "document")
    return keywords({name: read_kind(kind, f"{key}.{name}") for name, kind in keywords(values, key).items()}, key)


def _mask(value: object, key: str) -> str:
    return NO_MASK if normalise(value) in (NO_MASK, "false") else _name(value, key)


def read_sample_by(value: object, key: str) -> str:
    if value == "document":  # this is the word that `datasets` has for it
        return "file"
    return choice("line", "paragraph", "file")(value, key)


def _delimiter(value: object, key: str) -> str:
    if value in ("tab", "\\t"):
        return "\t"
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n':
        raise refuse(key, value, 'Use one character, such as ";", or tab.')
    return value


def _share_of_documents(value: object, key: str) -> float:
    if value is True:
        raise refuse(key, value, "Give the share of documents, such as 0.5.")
    return real(0, 1)(value or 0, key)


def _coordinates(value: object, key: str) -> int | str:
    if normalise(value) in ("pixels", "fraction"):
        return normalise(value)
    if not normalise(value).isdecimal():
        raise refuse(key, value, "Use pixels, fraction, or the number that stands for a whole side, such as 1000.")
    return integer(2)(value, key)


def _epochs(value: object, key: str) -> float:
    epochs = real(0)(value, key)
    if epochs == 0:
        raise refuse(key, value, "Use a number above 0. To leave a source out, give it `weight: 0`.")
    return epochs


@dataclass(frozen=True, kw_only=True)
class Fim(Settings):
    """A source's `fim` has the share of documents to rearrange, and the share of those whose suffix comes first."""

    _prefix = "fim."
    rate: float = setting(real(0, 1), 0.5)
    spm: float = setting(real(0, 1), 0.5)
    prefix: str | int | None = setting(token, None)
    middle: str | int | None = setting(token, None)
    suffix: str | int | None = setting(token, None)
    cut: str | None = setting(choice("characters", "tokens"), None)


def _fim(value: object, key: str) -> Fim | None:
    fim = switch_or(section(Fim))(value, key)
    if isinstance(fim, Fim):
        return fim
    return Fim() if fim else None


Value = str | bool | int | float
OPERATORS = ("==", "=", "!=", "<", "<=", ">", ">=", "in", "not in")
HOW_TO_WRITE_WHERE = 'Write each condition as [field, operator, value], such as [[score, ">=", 3]].'


class Condition(NamedTuple):
    """A Condition compares a field of a record with a value or, under `in` and `not in`, with a list of values."""

    field: str
    operator: str
    value: Value | tuple[Value, ...]


Where = tuple[tuple[Condition, ...], ...]
"""A Where is a list of alternatives. A record is used if it meets all the conditions of any one of them."""


def read_where(values: object, key: str) -> Where:
    """Reads a source's `where` in the forms of pyarrow's filters: a condition, a list of them, or a list of lists."""
    if not isinstance(values, list | tuple):
        raise refuse(key, values, HOW_TO_WRITE_WHERE)
    if not values:
        return ()
    first = values[0]
    if isinstance(first, str):
        return (_conditions([values], key),)
    has_alternatives = isinstance(first, list | tuple) and len(first) > 0 and not isinstance(first[0], str)
    if has_alternatives:
        return tuple(_conditions(alternative, f"{key}[{number}]") for number, alternative in enumerate(values))
    return (_conditions(values, key),)


def _both(outer: Where, inner: Where) -> Where:
    """Returns the filter that keeps the records that both of these keep."""
    if not outer:
        return inner
    if not inner:
        return outer
    return tuple(left + right for left in outer for right in inner)


def _conditions(values: object, key: str) -> tuple[Condition, ...]:
    if not isinstance(values, list | tuple) or not values:
        raise refuse(key, values, HOW_TO_WRITE_WHERE)
    return tuple(_condition(value, f"{key}[{number}]") for number, value in enumerate(values))


def _condition(values: object, key: str) -> Condition:
    if not isinstance(values, list | tuple) or len(values) != 3:
        raise refuse(key, values, HOW_TO_WRITE_WHERE)
    field = text(values[0], f"{key}[0]")
    operator = choice(*OPERATORS)(values[1], f"{key}[1]")
    if operator == "=":
        operator = "=="
    value = values[2]
    value_key = f"{key}[2]"
    if operator not in ("in", "not in"):
        return Condition(field, operator, _compared_value(value, value_key))

    if not isinstance(value, list | tuple | set | frozenset) or not value:
        raise refuse(value_key, value, f"`{operator}` takes a list of values.")
    listed = [_compared_value(item, value_key) for item in value]
    is_uniform = any(all(isinstance(item, kind) for item in listed) for kind in (str, bool))
    if not is_uniform and any(isinstance(item, str | bool) for item in listed):
        raise refuse(value_key, value, "Use only strings, or only numbers. A number in quotes is a string.")
    return Condition(field, operator, tuple(sorted(set(listed))))


def _compared_value(value: object, key: str) -> Value:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real) and not math.isnan(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise refuse(key, value, "Use a string, a number, true or false. A list goes with `in` or `not in`.")


class Group(NamedTuple):
    """A Group is an entry of `sources` that has `sources` of its own, which share its weight."""

    name: str
    weight: float | None


@dataclass(frozen=True, kw_only=True)
class Source(Settings):
    """A Source is a set of files whose documents are shuffled and packed together."""

    _prefix = "sources[]."
    path: tuple[str, ...] = setting(several(text))
    name: str = setting(_name, "")
    weight: float | None = setting(real(0), None)
    split: str | None = setting(choice(*SPLITS), None)
    config: tuple[str, ...] = setting(several(_name, may_be_empty=True), ())
    shard_names: str = setting(choice("file", "path"), "file")
    sample_by: str | None = setting(read_sample_by, None)
    delimiter: str | None = setting(_delimiter, None)
    quoted: bool | None = setting(switch, None)
    records: str | None = setting(_name, None)
    text: str | None = setting(_name, None)
    messages: str | None = setting(_name, None)
    prompt: str | None = setting(_name, None)
    completion: str | None = setting(_name, None)
    chosen: str | None = setting(_name, None)
    rejected: str | None = setting(_name, None)
    coordinates: int | str | None = setting(_coordinates, None)
    processor_kwargs: Keywords = setting(keywords, Keywords())
    caption_prompt: str | None = setting(_name, None)
    prompt_format: str | None = setting(choice("text", "chat"), None)
    mask: str | None = setting(_mask, None)
    loss_weight: str | float | None = setting(_field_or_number, None)
    keep: tuple[str, ...] = setting(several(_name, may_be_empty=True), ())
    keep_per: Keywords = setting(_keep_per, Keywords())
    unused_fields: str | None = setting(choice("stop", "ignore"), None)
    special_strings: str | None = setting(auto_or(choice("text", "tokens")), None)
    image: tuple[str, ...] = setting(several(_name), ())
    video: tuple[str, ...] = setting(several(_name), ())
    audio: tuple[str, ...] = setting(several(_name), ())
    sound_length: str | None = setting(choice("header", "decoded"), None)
    media_root: str | None = setting(_name, None)
    map: str | None = setting(function_name, None)
    map_args: Keywords = setting(keywords, Keywords())
    where: Where = setting(read_where, ())
    max_epochs: float | None = setting(_epochs, None)
    overlong: str | None = setting(choice(*OVERLONG), None)
    """This takes the place of the recipe's `overlong`."""
    unit_bytes: int | None = setting(auto_or(integer(1, 2**62)), None)
    fim: Fim | None = setting(_fim, None)
    one_of: str | None = setting(_name, None)
    reverse_complement: float = setting(_share_of_documents, 0.0)
    transform: str | None = setting(function_name, None)
    untrained: tuple[str, ...] = setting(several(choice("lowercase", "n"), may_be_empty=True), ())
    chunk_length: int | None = setting(integer(3, 2**31 - 1), None)
    groups: tuple[Group, ...] = ()
    """These are the groups that the source is listed in, the outermost first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map_args and not self.map:
            raise RecipeError(f"The source {shown(self.path[0])} has `map_args`, but no `map`. Name the function.")
        if self.text and self.prompt_format and not self.caption_prompt:
            raise RecipeError(
                f"The source {shown(self.path[0])} has `text` and `prompt_format`, but no `caption_prompt`. Add one, "
                "or remove `prompt_format`."
            )
        for name in self.keep_per:
            if not any(name == kept or name.startswith(f"{kept}.") for kept in self.keep):
                raise RecipeError(
                    f"The source {shown(self.path[0])} has {shown(name)} in `keep_per`, but not in `keep`. Add it."
                )
        for key, others in EXCLUSIVE_KEYS.items():
            for other in others:
                if getattr(self, key) and getattr(self, other):
                    raise RecipeError(f"The source {shown(self.path[0])} has both `{key}` and `{other}`. Remove one.")

    def lineage(self) -> tuple[Group, ...]:
        """Returns the name and the weight of each of the source's groups, and then its own."""
        return (*self.groups, Group(self.name, self.weight))

    def extra_fields(self) -> tuple[str, ...]:
        """Returns the fields of a record that go to the loss function with its document."""
        if isinstance(self.loss_weight, str):
            return (*self.keep, self.loss_weight)
        return self.keep

    def default_name(self) -> str:
        """Returns the last part of the source's first path that has no wildcard."""
        path = self.path[0]
        if is_url(path):
            path = public(path)
        if is_web(path):
            path = path.partition("?")[0]
        for part in reversed(path.split("/")):
            if part not in ("", ".", "..", "~") and not re.search(r"[*?{}]", part):
                return part
        return "data"


def parents_of(sources: Iterable[Source]) -> dict[str, str | None]:
    """Returns the group that each source and group is in, or None for those at the top level."""
    parents: dict[str, str | None] = {}
    for source in sources:
        parent = None
        for entry in source.lineage():
            parents[entry.name] = parent
            parent = entry.name
    return parents


def _by_name(read_value: Reader[T], remedy: str) -> Reader[tuple[tuple[str, T], ...]]:
    """Returns the reader of a mapping from the names of sources or groups to values. It gives pairs, which hash."""

    def read(values: object, key: str) -> tuple[tuple[str, T], ...]:
        if isinstance(values, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in values):
            values = dict(values)  # they have been read before
        if not isinstance(values, Mapping):
            raise refuse(key, values, remedy)
        return tuple((_stripped_name(name, key), read_value(value, f"{key}.{name}")) for name, value in values.items())

    return read


_weights = _by_name(real(0), "Use a mapping from the names of sources or groups to their weights.")
_added_paths = _by_name(
    several(text), 'Use a mapping from the names of sources to paths, such as {web: "new/*.jsonl"}.'
)


@dataclass(frozen=True, kw_only=True)
class Phase(Settings):
    """A Phase says what changes in the training stream from one row on."""

    _prefix = "phases[]."
    from_row: int = setting(integer(1, 2**63 - 1))
    weights: tuple[tuple[str, float], ...] = setting(_weights, ())
    add: tuple[tuple[str, tuple[str, ...]], ...] = setting(_added_paths, ())
    """These are the names of sources, each with the paths of the files that join it."""
    exclude: tuple[str | ExcludeFile, ...] = setting(read_exclusions, ())
    seq_length: int | None = setting(integer(1, MAX_SEQ_LENGTH), None)


def read_sources(values: object, key: str) -> tuple[Source, ...]:
    """Reads a recipe's `sources`, whose groups nest, as one list in which each source has a name and its groups."""
    tree = _SourceTree()
    tree.read(values, key, within=(), shared={})
    # A source that has been read before brings its groups along.
    brought = {group.name for source in tree.sources for group in source.groups} - set(tree.group_names)
    group_names = [*tree.group_names, *brought]

    names = Counter([*group_names, *(source.name for source in tree.sources if source.name)])
    for name, count in names.items():
        if count > 1:
            what = "sources or groups" if name in group_names else "sources"
            raise RecipeError(f"{count} {what} have the `name` {name!r}. Give each its own.")

    taken = set(names)
    named = []
    for source in tree.sources:
        if not source.name:
            source = replace(source, name=_unused_name(source.default_name(), taken))
            taken.add(source.name)
        named.append(source)
    return tuple(named)


def _unused_name(stem: str, taken: Collection[str]) -> str:
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


class _SourceTree:
    """Collects the sources and the names of the groups in a nested list of them."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.group_names: list[str] = []

    def read(self, values: object, key: str, within: tuple[Group, ...], shared: Mapping[str, object]) -> None:
        """Reads the members of the groups `within`, which give them the keys in `shared`."""
        several(lambda entry, entry_key: self._read_entry(entry, entry_key, within, shared))(values, key)

    def _read_entry(self, entry: object, key: str, within: tuple[Group, ...], shared: Mapping[str, object]) -> None:
        if isinstance(entry, str | os.PathLike):
            entry = {"path": entry}
        elif isinstance(entry, Source) and within:
            entry = _keys_that_are_set(entry)
        if isinstance(entry, Mapping):
            merged = _with_shared_keys(entry, shared, key)
            if "sources" in merged:
                self._read_group(merged, key, within)
                return
            if within:
                entry = merged
        self.sources.append(read_fields(Source, entry, key, groups=within))

    def _read_group(self, keys: dict[str, object], key: str, within: tuple[Group, ...]) -> None:
        if "path" in keys:
            raise RecipeError(f"`{key}` has both `path` and `sources`. A group has no files: list them as a source.")
        name = read_field(Source, "name", keys.pop("name", None), f"{key}.") or f"group-{len(self.group_names) + 1}"
        weight = read_field(Source, "weight", keys.pop("weight", None), f"{key}.")
        members = keys.pop("sources")
        self.group_names.append(name)
        self.read(members, f"{key}.sources", within=(*within, Group(name, weight)), shared=keys)


def _keys_that_are_set(source: Source) -> dict[str, object]:
    values = {field: getattr(source, field.name) for field in fields(source)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _with_shared_keys(entry: Mapping[object, object], shared: Mapping[str, object], key: str) -> dict[str, object]:
    """Returns an entry's keys over those of its groups. Its `where` narrows theirs, and does not replace it."""
    own = {normalise(name): value for name, value in entry.items() if value is not None}
    if "where" in own:
        own["where"] = _both(read_where(shared.get("where", ()), key), read_where(own["where"], f"{key}.where"))
    return {**shared, **own}
