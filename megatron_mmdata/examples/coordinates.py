"""Knows how models write boxes and points: the unit and the notation of each family, and how to find them in a text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..tokenize.base import Tokenizer

Unit = int | str
"""A Unit is PIXELS, FRACTION, or the number that stands for a whole side of the picture."""
PIXELS = "pixels"
FRACTION = "fraction"
PERCENT = 100
USUAL_UNIT = 1000
"""All families that enclose their boxes in markers count up to this, except those that count pixels."""


class Notation(NamedTuple):
    """A Notation has the format strings in which a model writes a box, a point, and the name of an object."""

    box: str
    point: str
    name: str = "{}"


PLAIN = Notation("[({},{}),({},{})]", "[({},{})]")
"""This is what ms-swift writes for a model that has no notation of its own."""
JSON = Notation("[{}, {}, {}, {}]", "[{}, {}]")
QWEN = Notation(
    "<|box_start|>({},{}),({},{})<|box_end|>",
    "<|box_start|>({},{})<|box_end|>",
    "<|object_ref_start|>{}<|object_ref_end|>",
)
INTERNVL = Notation("<box>[[{}, {}, {}, {}]]</box>", "<box>[[{}, {}]]</box>", "<ref>{}</ref>")
GLM = Notation("<|begin_of_box|>[[{},{},{},{}]]<|end_of_box|>", "<|begin_of_box|>[[{},{}]]<|end_of_box|>")
MINICPM = Notation("<box>{} {} {} {}</box>", "<point>{} {}</point>", "<ref>{}</ref>")


class Convention(NamedTuple):
    """A Convention is how a model has learnt to write places. The unit is None if that is not known."""

    unit: Unit | None
    notation: Notation


CONVENTIONS = {
    "Qwen2VL": Convention(1000, QWEN),
    "Qwen2_5_VL": Convention(PIXELS, QWEN),
    "Qwen2_5Omni": Convention(PIXELS, QWEN),
    "Qwen3VL": Convention(1000, QWEN),
    "Qwen3OmniMoe": Convention(1000, QWEN),
    "InternVL": Convention(1000, INTERNVL),
    "Glm4v": Convention(1000, GLM),
    "Glm46V": Convention(1000, GLM),
    "MiniCPMV4_6": Convention(1000, MINICPM),
    "MiniCPMV4_7": Convention(1000, MINICPM),
}
"""These are keyed by the name of a processor's class, without "Processor"."""
NOTATION_BY_TOKEN = {"<box>": INTERNVL, "<|begin_of_box|>": GLM, "<|box_start|>": QWEN}
"""InternVL's tokenizer has Qwen's tokens as well as its own, so the order matters."""


def convention_of(family: str, tokenizer: Tokenizer) -> Convention:
    """Returns the convention of a family of processors. For any other model, the tokenizer tells the notation."""
    if family in CONVENTIONS:
        return CONVENTIONS[family]
    for token, notation in NOTATION_BY_TOKEN.items():
        if tokenizer.reads_special_strings and tokenizer.token_id(token) is not None:
            return Convention(None, notation)
    return Convention(None, PLAIN)


def sides_in(unit: Unit, width: int, height: int) -> tuple[int, int]:
    """Returns the width and the height of a picture in a unit."""
    if unit == PIXELS:
        return width, height
    side = 1 if unit == FRACTION else int(unit)
    return side, side


class Figure(NamedTuple):
    """A Figure is a point, a box or a polygon that a text spells out."""

    numbers: Sequence[re.Match[str]]
    """These are x and y in turn."""
    own_unit: Unit | None
    """This is the unit that the way in which the numbers are written gives away, if it does."""

    @property
    def values(self) -> list[float]:
        return [float(number[0]) for number in self.numbers]


_N = r"-?[0-9]+(?:\.[0-9]+)?"
_PAIR = rf"\s*{_N}\s*,\s*{_N}\s*"
_LIST = r"[-0-9.,()\[\]\s]+"
_MARKED = (
    rf"<\|(?:box|point|quad)_start\|>(?P<qwen>{_LIST})<\|",
    rf"<\|?(?:b?box|point|quad|det)\|?>(?P<tagged>{_LIST})<\|?/",
    # GLM puts any final answer between these, and only a place in two pairs of brackets.
    rf"<\|begin_of_box\|>\s*(?P<glm>\[\[{_LIST})<\|",
    rf"""<points?(?P<attributes>(?:\s+[xy][0-9]*="{_N}")+)""",
    rf"""(?:bbox|point)_2d\\?["']?\s*:\s*(?P<keyed>\[{_LIST})""",
)
_BARE = (
    rf"(?P<corners>\({_PAIR}\),\({_PAIR}\))",
    rf"(?<![\w\])])(?P<bracketed>\[{_PAIR}(?:,{_PAIR})?\])",
    rf"(?P<parenthesized>\({_PAIR}(?:,{_PAIR})?\))",
    rf"""\b(?P<named>x["']?\s*[=:]\s*{_N}\s*,\s*["']?y["']?\s*[=:]\s*{_N})""",
)
_MARKED_PLACES = re.compile("|".join(_MARKED))
_OPENING_TAG = re.compile(r"<\|?(?:b?box|point|quad|det|begin_of_box)")
_ALL_PLACES = re.compile("|".join(_MARKED + _BARE))
_NUMBER = re.compile(_N)
_ATTRIBUTE_VALUE = re.compile(rf'(?<="){_N}(?=")')
_INNERMOST_LIST = re.compile(r"\[[^\[\]]*\]")
_RANGES = ([0, 1], [0, 100], [0, 999], [0, 1000])
"""A prompt that has one of these pairs says in which range it wants the coordinates."""


def may_mark_figures(text: str) -> bool:
    """Returns False for nearly all texts that mark no figure, far sooner than `figures_in` would find none."""
    return "_2d" in text or _OPENING_TAG.search(text) is not None


def figures_in(text: str, *, bare: bool) -> list[Figure]:
    """Returns the figures that a text marks as such. With `bare`, any two or four numbers in brackets count."""
    if not bare and not may_mark_figures(text):
        return []
    figures = []
    for match in (_ALL_PLACES if bare else _MARKED_PLACES).finditer(text):
        kind = str(match.lastgroup)
        start, end = match.span(kind)
        if kind == "attributes":
            numbers = list(_ATTRIBUTE_VALUE.finditer(text, start, end))
            # Molmo writes percent with one decimal, and Qwen2.5-VL whole pixels.
            unit = PERCENT if _have_decimals(numbers) else None
            figures += [Figure(pair, unit) for pair in zip(numbers[::2], numbers[1::2], strict=False)]
            continue
        lists = [inner.span() for inner in _INNERMOST_LIST.finditer(text, start, end)]
        for span in lists or [(start, end)]:
            numbers = list(_NUMBER.finditer(text, *span))
            values = [float(number[0]) for number in numbers]
            if not values or len(values) % 2 or (kind in ("bracketed", "parenthesized") and values in _RANGES):
                continue
            are_fractions = max(values) <= 1 and any("." in number[0] for number in numbers)
            figures.append(Figure(numbers, FRACTION if are_fractions else None))
    return figures


def _have_decimals(numbers: Sequence[re.Match[str]]) -> bool:
    return all("." in number[0] and float(number[0]) <= PERCENT for number in numbers)
