"""Tells from the look of plain text whether each line is a document, or the lines belong together."""

import itertools
import re

WRAP_WIDTHS = range(30, 161)
WIDE_STOPS = "\u3002\uff01\uff1f"  # Chinese and Japanese put no space after these
CLOSING_MARKS = "\"')\u2019\u201d"
LINE_ENDS_SENTENCE = re.compile(f"[.!?:;{WIDE_STOPS}][{CLOSING_MARKS}]*$")
SENTENCE_ENDS_IN_LINE = re.compile(f"[.!?][{CLOSING_MARKS}]* +[^ ]|[{WIDE_STOPS}].")
MAX_STRAY_BLANK_SHARE = 0.02


def evident_cut(head: str) -> str | None:
    """Returns the `sample_by` for a text that starts so: `file` for wrapped prose, `line` for a list, or else None."""
    lines = [line.strip() for line in head.strip().split("\n")]
    filled = [line for line in lines if line]
    if len(filled) <= 1:
        return "line"
    neighbours = [(line, below) for line, below in itertools.pairwise(lines) if line and below]
    gaps = len(filled) - 1 - len(neighbours)
    has_paragraphs = gaps > MAX_STRAY_BLANK_SHARE * len(filled)
    breaks_as_if_wrapped = _breaks_as_if_wrapped(filled, neighbours)
    if _is_wrapped_prose(filled, neighbours) or (has_paragraphs and breaks_as_if_wrapped):
        return "file"
    return None if has_paragraphs or breaks_as_if_wrapped else "line"


def _is_wrapped_prose(lines: list[str], neighbours: list[tuple[str, str]]) -> bool:
    """Returns whether most lines run up to one margin, and sentences end within lines more often than with them."""
    width = sorted(map(len, lines))[len(lines) * 9 // 10]
    running_on = [line for line, below in neighbours if _is_full(line, below, 0.9 * width) and not below[0].isupper()]
    if width not in WRAP_WIDTHS or len(running_on) < max(3, len(neighbours) / 2):
        return False
    ends_within = sum(SENTENCE_ENDS_IN_LINE.search(line) is not None for line, _ in neighbours)
    ends_with = sum(LINE_ENDS_SENTENCE.search(line) is not None for line, _ in neighbours)
    return ends_within > max(ends_with, len(neighbours) / 10)


def _breaks_as_if_wrapped(lines: list[str], neighbours: list[tuple[str, str]]) -> bool:
    """Returns whether the lines break just where a program would wrap them, though no sentences show it."""
    width = max(map(len, lines))
    running_on = [below for line, below in neighbours if _is_full(line, below, width) and " " in line]
    first_words = {below.split()[0] for below in running_on if below[0].islower()}
    are_all_alike = len({len(line) for line in lines[:-1]}) <= 3 or len(first_words) < 3  # as a template's lines are
    return width in WRAP_WIDTHS and len(running_on) >= max(10, 0.9 * len(neighbours)) and not are_all_alike


def _is_full(line: str, below: str, width: float) -> bool:
    """Returns whether the next word would not have fitted on the line."""
    return len(line) + 1 + len(below.split(None, 1)[0]) > width
