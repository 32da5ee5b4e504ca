"""The sections of a recipe, but for those of media."""

import datetime
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any, NamedTuple

from ..errors import RecipeError, shown
from ..storage.urls import is_url, is_web, public
from .schema import (
    Keywords,
    Settings,
    choice,
    function_name,
    integer,
    keywords,
    read_field,
    read_fields,
    real,
    refuse,
    section,
    setting,
    several,
    switch_or,
    text,
    token,
)

MAX_SEQ_LENGTH = 2**24
SPLITS = ("train", "valid", "test")
NO_MASK = NO_TEXT = "none"
"""As a source's `mask` or `text`, it says that its records' are not wanted."""
EXCLUSIVE_KEYS = {
    "text": ("prompt", "completion", "chosen", "rejected", "prompt_format"),
    "mask": ("messages", "prompt", "completion", "chosen", "rejected"),
    "messages": ("prompt",),
    "completion": ("chosen", "rejected"),
    "one_of": ("text", "messages", "prompt", "completion", "chosen", "rejected", "mask", "chunk_length"),
    "caption_prompt": ("messages", "prompt", "completion", "chosen", "rejected", "mask"),
    "fim": ("reverse_complement", "transform"),
}
"""Each key of a source, and those that cannot go with it."""


@dataclass(frozen=True, kw_only=True)
class Mlm(Settings):
    """The share of tokens to predict, and the shares of those that become MASK and a random id."""

    _prefix = "mlm."
    probability: float = setting(real(0, 1), 0.15)
    mask: float = setting(real(0, 1), 0.8)
    random: float = setting(real(0, 1), 0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask + self.random > 1 + 1e-9:
            raise RecipeError(
                f"`mlm.mask` ({self.mask}) and `mlm.random` ({self.random}) exceed 1 together. Lower one."
            )


@dataclass(frozen=True, kw_only=True)
class Split(Settings):
    """The shares of documents that are held out, and what decides which those are."""

    _prefix = "split."
    valid: float = setting(real(0, 1), 0.0)
    test: float = setting(real(0, 1), 0.0)
    train: float | None = setting(real(0, 1), None)
    """The rest, unless it is given. Its last bit can decide which way Megatron rounds the end of a range."""
    by: str = setting(choice("position", "range"), "position")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.valid + self.test > 1 + 1e-9:
            raise RecipeError(
                f"`split.valid` ({self.valid}) and `split.test` ({self.test}) exceed 1 together. Lower one."
            )
        if self.train is not None and abs(self.train + self.valid + self.test - 1) > 1e-9:
            raise refuse("split.train", self.train, "Remove it, or make the three shares add up to 1.")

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
        """Return a copy in which these splits have no share, and training has the rest."""
        if not splits:
            return self
        valid = 0.0 if "valid" in splits else self.valid
        test = 0.0 if "test" in splits else self.test
        return Split(valid=valid, test=test, by=self.by)

    def bounds_of(self, split: str) -> tuple[float, float]:
        """Return where a split begins and ends under `by: range`, as shares of a source that are summed as Megatron
        sums them."""
        train_end = self.train_share
        valid_end = train_end + self.valid
        bounds = {"train": (0.0, train_end), "valid": (train_end, valid_end), "test": (valid_end, 1.0)}
        return bounds[split]

    def draws_of(self, split: str) -> tuple[int, int]:
        """Return the range of the documents' 32-bit draws that falls in a split. Valid and test grow from opposite
        ends."""
        low = round(self.valid * 2**32)
        high = max(low, 2**32 - round(self.test * 2**32))
        return {"valid": (0, low), "train": (low, high), "test": (high, 2**32)}[split]


@dataclass(frozen=True, kw_only=True)
class Ids(Settings):
    """The vocabulary of data that is already tokenized."""

    _prefix = "tokenizer."
    vocab_size: int = setting(integer(1))
    pad_id: int = setting(integer(0), 0)
    mask_id: int | None = setting(integer(0), None)
    special_ids: tuple[int, ...] = setting(several(integer(0), may_be_empty=True), ())

    def __post_init__(self) -> None:
        super().__post_init__()
        largest = {"pad_id": self.pad_id, "mask_id": self.mask_id or 0, "special_ids": max(self.special_ids, default=0)}
        for key, value in largest.items():
            if value >= self.vocab_size:
                raise RecipeError(f"`tokenizer.{key}` has {value}. Use ids below `vocab_size` ({self.vocab_size}).")


def _name(value: Any, key: str) -> str:
    return text(str(value) if isinstance(value, int) else value, key)


def _field_or_number(value: Any, key: str) -> str | float:
    if isinstance(value, str) and not re.fullmatch(r"\s*[-+]?[\d.]+(e[-+]?\d+|%)?\s*", value, re.IGNORECASE):
        return text(value, key)
    return float(real(0)(value, key))


def _mask(value: Any, key: str) -> str:
    return NO_MASK if str(value).strip().lower() in (NO_MASK, "false") else _name(value, key)


def _sample_by(value: Any, key: str) -> str:
    return choice("line", "paragraph", "file")("file" if value == "document" else value, key)  # as `datasets` has it


def _delimiter(value: Any, key: str) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n':
        raise refuse(key, value, 'Use one character, such as ";", or tab.')
    return value


def _chance(value: Any, key: str) -> float:
    if value is True:
        raise refuse(key, value, "Give the share of documents, such as 0.5.")
    return float(real(0, 1)(value or 0, key))


def _epochs(value: Any, key: str) -> float:
    if not (epochs := float(real(0)(value, key))):
        raise refuse(key, value, "Use a number above 0. To leave a source out, give it `weight: 0`.")
    return epochs


@dataclass(frozen=True, kw_only=True)
class Fim(Settings):
    """Fill-in-the-middle: the share of documents that are rearranged, and the share of those whose suffix is first."""

    _prefix = "fim."
    rate: float = setting(real(0, 1), 0.5)
    spm: float = setting(real(0, 1), 0.5)
    prefix: str | int | None = setting(token, None)
    middle: str | int | None = setting(token, None)
    suffix: str | int | None = setting(token, None)


def _fim(value: Any, key: str) -> Fim | None:
    found = switch_or(section(Fim))(value, key)
    return Fim() if found is True else found or None


Value = str | bool | int | float
OPERATORS = ("==", "=", "!=", "<", "<=", ">", ">=", "in", "not in")
FORM = 'Write each condition as [field, operator, value], such as [[score, ">=", 3]].'


class Condition(NamedTuple):
    field: str
    operator: str
    value: Value | tuple[Value, ...]


Where = tuple[tuple[Condition, ...], ...]
"""A record is used if it meets all the conditions of any one of these."""


def read_where(values: Any, key: str) -> Where:
    if not isinstance(values, list | tuple):
        raise refuse(key, values, FORM)
    if not values:
        return ()
    values = [values] if isinstance(values[0], str) else values
    if not isinstance(values[0], list | tuple) or not values[0] or isinstance(values[0][0], str):
        return (_conditions(values, key),)
    return tuple(_conditions(each, f"{key}[{number}]") for number, each in enumerate(values))


def both(one: Where, other: Where) -> Where:
    return tuple(left + right for left in one for right in other) or one or other


def _conditions(values: Any, key: str) -> tuple[Condition, ...]:
    if not isinstance(values, list | tuple) or not values:
        raise refuse(key, values, FORM)
    return tuple(_condition(value, f"{key}[{number}]") for number, value in enumerate(values))


def _condition(values: Any, key: str) -> Condition:
    if not isinstance(values, list | tuple) or len(values) != 3:
        raise refuse(key, values, FORM)
    field, operator, value = text(values[0], f"{key}[0]"), choice(*OPERATORS)(values[1], f"{key}[1]"), values[2]
    if not operator.endswith("in"):
        return Condition(field, "==" if operator == "=" else operator, _value(value, f"{key}[2]"))
    if not isinstance(value, list | tuple | set | frozenset) or not value:
        raise refuse(f"{key}[2]", value, f"`{operator}` takes a list of values.")
    listed = [_value(each, f"{key}[2]") for each in value]
    if len({(isinstance(each, str), isinstance(each, bool)) for each in listed}) > 1:
        raise refuse(f"{key}[2]", value, "Use only strings, or only numbers. A number in quotes is a string.")
    return Condition(field, operator, tuple(sorted(set(listed))))


def _value(value: Any, key: str) -> Value:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real) and not math.isnan(value):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise refuse(key, value, "Use a string, a number, true or false. A list goes with `in` or `not in`.")


class Group(NamedTuple):
    name: str
    weight: float | None


@dataclass(frozen=True, kw_only=True)
class Source(Settings):
    """Files that are shuffled and packed together."""

    _prefix = "sources[]."
    path: tuple[str, ...] = setting(several(text))
    name: str = setting(_name, "")
    weight: float | None = setting(real(0), None)
    split: str | None = setting(choice(*SPLITS), None)
    config: tuple[str, ...] = setting(several(_name, may_be_empty=True), ())
    shard_names: str = setting(choice("file", "path"), "file")
    sample_by: str | None = setting(_sample_by, None)
    delimiter: str | None = setting(_delimiter, None)
    records: str | None = setting(_name, None)
    text: str | None = setting(_name, None)
    messages: str | None = setting(_name, None)
    prompt: str | None = setting(_name, None)
    completion: str | None = setting(_name, None)
    chosen: str | None = setting(_name, None)
    rejected: str | None = setting(_name, None)
    caption_prompt: str | None = setting(_name, None)
    prompt_format: str | None = setting(choice("text", "chat"), None)
    mask: str | None = setting(_mask, None)
    loss_weight: str | float | None = setting(_field_or_number, None)
    keep: tuple[str, ...] = setting(several(_name, may_be_empty=True), ())
    special_strings: str | None = setting(choice("text", "tokens"), None)
    image: tuple[str, ...] = setting(several(_name), ())
    video: tuple[str, ...] = setting(several(_name), ())
    audio: tuple[str, ...] = setting(several(_name), ())
    media_root: str | None = setting(_name, None)
    map: str | None = setting(function_name, None)
    map_args: Keywords = setting(keywords, Keywords())
    where: Where = setting(read_where, ())
    max_epochs: float | None = setting(_epochs, None)
    fim: Fim | None = setting(_fim, None)
    one_of: str | None = setting(_name, None)
    reverse_complement: float = setting(_chance, 0.0)
    transform: str | None = setting(function_name, None)
    untrained: tuple[str, ...] = setting(several(choice("lowercase", "n"), may_be_empty=True), ())
    chunk_length: int | None = setting(integer(3, 2**31 - 1), None)
    groups: tuple[Group, ...] = ()
    """Those that it is listed in, the outermost first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.map_args and not self.map:
            raise RecipeError(f"The source {shown(self.path[0])} has `map_args`, but no `map`. Name the function.")
        for key, others in EXCLUSIVE_KEYS.items():
            for other in others:
                if getattr(self, key) and getattr(self, other):
                    raise RecipeError(f"The source {shown(self.path[0])} has both `{key}` and `{other}`. Remove one.")

    def lineage(self) -> tuple[Group, ...]:
        """The name and the weight of each of its groups, and then its own."""
        return (*self.groups, Group(self.name, self.weight))

    def extra_fields(self) -> tuple[str, ...]:
        """Those that go to the loss function with a document."""
        return (*self.keep, self.loss_weight) if isinstance(self.loss_weight, str) else self.keep

    def default_name(self) -> str:
        first = public(self.path[0]) if is_url(self.path[0]) else self.path[0]
        first = first.partition("?")[0] if is_web(first) else first
        parts = [part for part in first.split("/") if part not in ("", ".", "..", "~")]
        return next((part for part in reversed(parts) if not re.search(r"[*?{}]", part)), "data")


def _weights(values: Any, key: str) -> tuple[tuple[str, float], ...]:
    if isinstance(values, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in values):
        values = dict(values)
    if not isinstance(values, Mapping):
        raise refuse(key, values, "Use a mapping from the names of sources or groups to their weights.")
    return tuple((_name(name, key).strip(), real(0)(weight, f"{key}.{name}")) for name, weight in values.items())


read_names = several(lambda value, key: _name(value, key).strip(), may_be_empty=True)


@dataclass(frozen=True, kw_only=True)
class Phase(Settings):
    """What changes in the training stream from one row on."""

    _prefix = "phases[]."
    from_row: int = setting(integer(1, 2**63 - 1))
    weights: tuple[tuple[str, float], ...] = setting(_weights, ())
    exclude: tuple[str, ...] = setting(read_names, ())
    seq_length: int | None = setting(integer(1, MAX_SEQ_LENGTH), None)


def read_sources(values: Any, key: str) -> tuple[Source, ...]:
    groups: list[str] = []
    sources = list(_sources(values, key, (), {}, groups))
    # Sources that have been read before bring their groups along.
    groups += {group.name for source in sources for group in source.groups} - {*groups}
    taken = Counter([*groups, *(source.name for source in sources if source.name)])
    for name, count in taken.items():
        if count > 1:
            what = "sources or groups" if name in groups else "sources"
            raise RecipeError(f"{count} {what} have the `name` {name!r}. Give each its own.")
    named = []
    for source in sources:
        name, number = source.name or source.default_name(), 1
        while not source.name and name in taken:
            number += 1
            name = f"{source.default_name()}-{number}"
        taken[name] = 1
        named.append(source if source.name else replace(source, name=name))
    return tuple(named)


def _sources(
    values: Any, key: str, within: tuple[Group, ...], shared: Mapping[str, Any], groups: list[str]
) -> Iterator[Source]:
    """`shared` are the keys that the groups give their members. `groups` collects the names of all."""
    for value, place in several(lambda *pair: pair)(values, key):
        value = {"path": value} if isinstance(value, str | os.PathLike) else value
        if isinstance(value, Source) and not within:
            yield value
            continue
        if isinstance(value, Source):
            value = {each.name: got for each in fields(Source) if (got := getattr(value, each.name)) != each.default}
        own = _with_shared(value, shared, place) if isinstance(value, Mapping) else None
        if own is None or "sources" not in own:
            yield read_fields(Source, own if within and own else value, place, groups=within)
            continue
        if "path" in own:
            raise RecipeError(f"`{place}` has both `path` and `sources`. A group has no files: list them as a source.")
        name = read_field(Source, "name", own.pop("name", None), f"{place}.") or f"group-{len(groups) + 1}"
        group = Group(name, read_field(Source, "weight", own.pop("weight", None), f"{place}."))
        groups.append(name)
        yield from _sources(own.pop("sources"), f"{place}.sources", (*within, group), own, groups)


def _with_shared(values: Mapping[Any, Any], shared: Mapping[str, Any], place: str) -> dict[str, Any]:
    own = {str(name).strip().lower(): value for name, value in values.items() if value is not None}
    if "where" in own:
        own["where"] = both(shared.get("where", ()), read_where(own["where"], f"{place}.where"))
    return {**shared, **own}
