"""Web pages with pictures among their text, as OBELICS and MMC4 store them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..chat.messages import Mark
from ..errors import shown
from ..formats.records import Bad
from .kinds import Kinds
from .values import MISSING, is_empty, last_part, look_up, parsed

PICTURES_OF = {"texts": "images", "text_list": "image_info"}
"""The usual name of a page's texts, and that of its pictures."""


def pictures_beside(texts: str) -> str:
    return texts[: -len(last_part(texts))] + PICTURES_OF[last_part(texts)]


def page_field(kinds: Kinds, first: Callable[[list[str]], Sequence[Mapping[str, Any]]]) -> str | None:
    """The field with the texts, if the records are such pages."""
    for name in (name for name in kinds if last_part(name) in PICTURES_OF and pictures_beside(name) in kinds):
        values = [value for row in first([name]) if isinstance(value := look_up(row, name), list)]
        if values and all(each is None or isinstance(each, str) for value in values for each in value):
            return name
    return None


def parts_of_page(row: Mapping[str, Any], name: str) -> list[str | Mark]:
    texts, pictures = (look_up(row, each) for each in (name, pictures_beside(name)))
    if is_empty(texts):
        return []
    if not isinstance(texts, list) or not all(each is None or isinstance(each, str) for each in texts):
        raise Bad(f"its {name!r} is {shown(texts)}, which is not a list of texts")
    pictures = [] if pictures is None or pictures is MISSING else parsed(pictures, f"its {pictures_beside(name)!r}")
    if not isinstance(pictures, list):
        raise Bad(f"its {pictures_beside(name)!r} is {shown(pictures)}, which is not a list")
    return _side_by_side(texts, pictures) if last_part(name) == "texts" else _matched(texts, pictures)


def _side_by_side(texts: list[Any], pictures: list[Any]) -> list[str | Mark]:
    """Each place has a text or a picture. Texts that follow each other are paragraphs."""
    if len(pictures) != len(texts):
        raise Bad(f"it has {len(texts)} places in `texts` and {len(pictures)} in `images`, so they do not line up")
    parts: list[str | Mark] = []
    for text, picture in zip(texts, pictures, strict=True):
        parts += [] if is_empty(picture) else [Mark("image", picture)]
        if text:
            parts.append(f"\n\n{text}" if parts and isinstance(parts[-1], str) else text)
    return parts


def _matched(sentences: list[Any], pictures: list[Any]) -> list[str | Mark]:
    """A picture comes before the sentence that it is matched with."""
    before: dict[int, list[Mark]] = {}
    for info in pictures:
        place = info.get("matched_text_index") if isinstance(info, Mapping) else None
        if not isinstance(place, int) or not 0 <= place < len(sentences):
            raise Bad(f"one of its pictures has the `matched_text_index` {shown(place)}, which is no sentence's")
        stored = info.get("image_base64")
        before.setdefault(place, []).append(Mark("image", f"data:,{stored}" if stored else info.get("image_name")))
    parts: list[str | Mark] = []
    for place, sentence in enumerate(sentences):
        parts += [*([" "] if place else []), *before.get(place, ()), sentence or ""]
    return parts
