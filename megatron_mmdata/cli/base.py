"""What the commands share: the types of their arguments, and the printing of their reports as text or as JSON.

All text passes through `printable`, so that data cannot move the cursor or reorder a line.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any

from ..errors import RecipeError

if TYPE_CHECKING:
    from ..recipe.recipe import Recipe
    from ..recipe.topology import Topology

FAILED = 1
"""The exit status after an error, or after `check` has found a fault."""
MAX_ROWS = 2**62
BAR_WIDTH = 30
STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "magenta": "35", "cyan": "36"}

Styled = list[tuple[str, str]]
"""Styled text is a list of stretches, each with the name of one of STYLES or with an empty name."""
Line = str | Styled

INLINE = {"inline": True}
"""The metadata of a report's field whose own fields stand in the JSON in place of it."""


def whole_number(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    """Returns the type of an argument that is a whole number, which may be written as 1,000 or 1e3."""

    def read(text: str) -> int:
        with contextlib.suppress(InvalidOperation):
            number = Decimal(text.replace(",", ""))
            if number > maximum:
                raise argparse.ArgumentTypeError(f"{text!r} is more than the limit of {maximum:,}")
            if number >= minimum and number == int(number):
                return int(number)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {minimum} or more")

    return read


def add_count(parser: argparse._ActionsContainer, flag: str, meaning: str, default: int | None = None) -> None:
    """Adds a flag that takes a whole number above 0."""
    parser.add_argument(flag, type=whole_number(1), metavar="N", default=default, help=meaning)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe file, such as `mmdata init` prints")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")


def add_align(parser: argparse._ActionsContainer, default: str = "1") -> None:
    meaning = f"the run's `align`, if the recipe has auto: 2 * cp under context parallelism (default: {default})"
    add_count(parser, "--align", meaning)


def settled_align(recipe: Recipe, flag: int | None, topology: Topology | None = None) -> int:
    """Returns the `align` that a run would have, given the value of `--align`."""
    from ..recipe.topology import Topology

    if flag:
        if recipe.align not in ("auto", flag):
            raise RecipeError(f"`--align` is {flag}, but the recipe has `align: {recipe.align}`. Remove one.")
        recipe = recipe.with_align(flag)
    return (topology or Topology()).settle_align(recipe)


def stdout_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which to read data. It keeps what a user's `map` function prints out of the report."""
    return contextlib.redirect_stdout(sys.stderr)


def print_report(report: object, lines: Iterable[Line], *, as_json: bool) -> None:
    """Prints a report, which is made of dataclasses, as one JSON object, or else prints its lines of text."""
    if as_json:
        print_lines([json.dumps(report, default=_json_object)])
    else:
        print_lines(lines)


def _json_object(report: Any) -> dict[str, object]:
    """Returns a dataclass's fields as JSON has them. A field whose default is None is left out while it is None."""
    values: dict[str, object] = {}
    for field in dataclasses.fields(report):
        value = getattr(report, field.name)
        if value is None and field.default is None:
            continue
        if field.metadata == INLINE:
            values.update(_json_object(value))
        else:
            values[field.name.removesuffix("_")] = value  # `from_` stands for `from`
    return values


def print_lines(lines: Iterable[Line]) -> None:
    """Prints to stdout, in colour if that is a terminal."""
    in_colour = _wants_colour()
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        stretches = [(line, "")] if isinstance(line, str) else line
        text = ""
        for stretch, style in stretches:
            if in_colour and style and stretch:
                text += f"\x1b[{STYLES[style]}m{printable(stretch)}\x1b[0m"
            else:
                text += printable(stretch)
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def printable(text: str, keep: str = "") -> str:
    """Returns the text with control, bidi and other invisible characters escaped, except for those in `keep`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> Iterator[str]:
    """Yields the indented lines of a table. The first `left` columns are set to the left, and the others right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = ""
        for column, cell in enumerate(row):
            line += "  " + (cell.ljust(widths[column]) if column < left else cell.rjust(widths[column]))
        yield line.rstrip()


def bar(share: float) -> str:
    """Returns one bar of a chart. A share that is above 0 but too small for a mark shows as a dot."""
    marks = "#" * round(share * BAR_WIDTH)
    if share > 0 and not marks:
        marks = "."
    return marks.ljust(BAR_WIDTH)


def counted(count: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 row" or "2,048 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
