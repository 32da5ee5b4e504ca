"""Which tokens of a text lie in given spans of its characters."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]
"""A first character and an end."""


class SpecialToken(NamedTuple):
    number: int
    """Its place among the ids."""
    start: int
    end: int


class Alignment:
    """The ids of a text, and where in it they lie. Its methods raise Bad where that cannot be told."""

    ids: NDArray[np.uint32]

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        """Whether each token has a character in some span. They are in order, and may reach past the text."""
        raise NotImplementedError

    def special_tokens(self) -> list[SpecialToken]:
        """Each with any white space that it takes in."""
        raise NotImplementedError


class Offsets(Alignment):
    """From the first character and the end of each token."""

    def __init__(self, ids: Sequence[int], offsets: Sequence[Span], special_ids: Sequence[int]) -> None:
        self.ids, self._offsets = np.array(ids, np.uint32), np.array(offsets, np.int64).reshape(-1, 2)
        self._special_ids = special_ids

    def mask(self, spans: Sequence[Span]) -> NDArray[np.bool_]:
        return overlapping(self._offsets[:, 0], self._offsets[:, 1], spans)

    def special_tokens(self) -> list[SpecialToken]:
        numbers = np.flatnonzero(np.isin(self.ids, self._special_ids)).tolist()
        return [SpecialToken(number, *self._offsets[number].tolist()) for number in numbers]


def overlapping(starts: NDArray[Any], ends: NDArray[Any], spans: Sequence[tuple[float, float]]) -> NDArray[np.bool_]:
    """The spans must be in order."""
    bounds = np.array([*spans, (np.inf, np.inf)], np.float64)
    span_starts = bounds[bounds[:, 1].searchsorted(starts, "right"), 0]  # of the first that ends after a token starts
    return (ends > span_starts) | (starts >= span_starts)  # some tokenizers give a space no width


def steps(value: Any) -> Iterator[dict[str, Any]]:
    """The parts of a tokenizer.json's component, which may be a sequence of others."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from steps(item)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """It finds the longest of them that starts at a place."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, strings), key=len, reverse=True))) or "(?!)")
