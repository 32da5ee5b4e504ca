"""Gives a conversation the marks that say where its media goes, if its dataset has left them out or spells them oddly.

{"images": [a], "texts": [{"user": "Why?", ...}]}      FineVision has no marks.      <image>Why?
{"video": a, "conversations": ["<image>\\nWhy?", ...]}  LLaVA-Video has another's.    <video>\\nWhy?
{"messages": ["<img>a.jpg</img>Why?", ...]}            Qwen-VL has the file's name.  <image>Why?
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..chat.messages import Mark, Turn, split_at_marks
from ..formats.records import suffix_of
from ..media.base import SUFFIXES

OTHER_MARKS = {"video": ("image",), "audio": ("sound", "speech")}
"""Some datasets write these marks for a kind of media."""
IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")


def with_marks(turns: list[Turn], counts: Mapping[str, int]) -> list[Turn]:
    """Returns the turns with a mark for each item of media. `counts` says how many of each kind the fields hold.

    A kind that has no mark at all goes before the first question. One that has too few is left as it is, since nothing
    says which of its items they stand for.
    """
    if not counts.get("image") and _may_have_image_tag(turns):
        turns = [_with_image_tags_as_marks(turn) for turn in turns]
    missing: list[str | Mark] = []
    for kind, count in counts.items():
        if not count or _has_mark(turns, kind):
            continue
        names = [kind, *(name for name in OTHER_MARKS.get(kind, ()) if not counts.get(name))]
        turns = [_with_marks_renamed(turn, names, kind) for turn in turns]
        # A mark in an answer stays text. Its media is what the model should make, and no part of the question.
        if not _has_mark(turns, kind) and not any(f"<{kind}>" in turn.text for turn in turns):
            missing += [Mark(kind)] * count
    if not missing:
        return turns
    for number, turn in enumerate(turns):
        if turn.role == "user":
            return [*turns[:number], replace(turn, parts=[*missing, *turn.parts]), *turns[number + 1 :]]
    return turns


def _may_have_image_tag(turns: Sequence[Turn]) -> bool:
    for turn in turns:
        text = turn.text
        if "<" in text and "<img>" in text:  # One character is found many times faster.
            return True
    return False


def _has_mark(turns: Sequence[Turn], kind: str) -> bool:
    return any(isinstance(part, Mark) and part.kind == kind for turn in turns for part in turn.parts)


def _with_marks_renamed(turn: Turn, names: Sequence[str], kind: str) -> Turn:
    if turn.role == "assistant":
        return turn
    parts: list[str | Mark] = []
    for given in turn.parts:
        for part in split_at_marks(given, names) if isinstance(given, str) else [given]:
            is_other_mark = isinstance(part, Mark) and part.kind in names and part.inline is None
            parts.append(Mark(kind) if is_other_mark else part)
    return replace(turn, parts=parts)


def _with_image_tags_as_marks(turn: Turn) -> Turn:
    if turn.role == "assistant":
        return turn
    parts: list[str | Mark] = []
    for part in turn.parts:
        if isinstance(part, Mark):
            parts.append(part)
            continue
        start = 0
        for tag in IMAGE_TAG.finditer(part):
            if suffix_of(tag[1].strip())[1:] in SUFFIXES["image"]:  # otherwise it is talk about HTML
                parts += [part[start : tag.start()], Mark("image", tag[1].strip())]
                start = tag.end()
        parts.append(part[start:])
    return replace(turn, parts=[part for part in parts if part] or turn.parts)
