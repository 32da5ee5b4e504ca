"""Writes a record's boxes and points for the picture as the model sees it, after any resize, crop or padding.

They come in two forms. ms-swift's has `<bbox>` and `<ref-object>` in the text, and their values in the field `objects`.
Other records spell the numbers out, and those are replaced where they stand.
"""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..chat.messages import Mark, Turn, parsed
from ..errors import RecipeError, shown
from ..formats.records import Bad
from ..media.base import Modality, View
from ..recipe.sections import Source
from .coordinates import (
    FRACTION,
    JSON,
    PIXELS,
    USUAL_UNIT,
    Convention,
    Figure,
    Unit,
    figures_in,
    may_mark_figures,
    sides_in,
)
from .example import Attachment, Example, Form, Grounded, Text
from .fields import Record

OBJECTS = "objects"
BOX_SLOT = "<bbox>"
NAME_SLOT = "<ref-object>"
UNIT_OF_BBOX_TYPE: dict[str, Unit] = {"real": PIXELS, "norm1": FRACTION, "norm_1": FRACTION, "norm_1000": 1000}
MAX_OVERSHOOT = 0.05
"""Annotations often reach a little past the edge. One that is further out, as a share of the side, has another unit."""
FRACTION_DECIMALS = 3
MARKED_KEYS = ("bbox_2d", "point_2d")
BARE_KEYS = ("coordinate", "coordinate2", "coordinates", "bbox", "box", "point")
"""The arguments of a tool call may hold a place as a list of numbers under one of these keys."""

_SLOT = re.compile(f"({BOX_SLOT}|{NAME_SLOT})")
_SLOT_AS_JSON_VALUE = re.compile(rf'"\s*:\s*\[?\s*{BOX_SLOT}')


class Grounding:
    """A Grounding rewrites the boxes and points of one source. Threads may use it side by side."""

    def __init__(self, source: Source, convention: Convention, modalities: Sequence[Modality]) -> None:
        self.source = source
        self.convention = convention
        self.modalities = modalities

    def settings(self) -> list[object]:
        """Returns what shapes the coordinates besides the source's keys and the media's index settings."""
        return [
            (self.convention, modality.decode_settings.get("resize"), modality.decode_settings.get("short_side"))
            for modality in self.modalities
            if modality.name == "image"
        ]

    def unit_for_objects(self) -> Unit:
        """Returns the unit in which the values of `objects` are written."""
        unit = self.source.coordinates or self.convention.unit
        if unit is None:
            raise RecipeError(
                f"Source {self.source.name!r} has boxes or points, and the unit in which this model writes them is not "
                "known. Give the source `coordinates: 1000`, `pixels` or `fraction`."
            )
        return unit

    def units_of(self, figure: Figure) -> tuple[Unit, Unit]:
        """Returns the unit in which a record has spelled a figure out, and the unit in which it is trained on."""
        given = self.source.coordinates
        if given:
            return given, self.convention.unit or given
        unit = figure.own_unit or self.convention.unit or USUAL_UNIT
        return unit, unit

    def conversation(
        self, record: Record, turns: list[Turn], media: Sequence[Attachment]
    ) -> tuple[list[Turn], Grounded | None]:
        """Returns the turns as they are trained on, and None beside them if they are the record's. Raises Bad."""
        if not media and record.get(OBJECTS) is None:
            return turns, None
        texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
        texts += [str(turn.extras) for turn in turns if turn.extras]
        if not self._may_have_places(record, texts):
            return turns, None
        writer = _Writer(self, record, media, texts)
        written = [writer.turn(turn) for turn in turns]
        writer.check_all_used()
        if written == turns:
            return turns, None
        spoken = [part for turn in turns if turn.role != "system" for part in turn.parts if isinstance(part, str)]
        return written, Grounded(spoken, writer.unit_of_objects)

    def example(self, record: Record, example: Example) -> Example:
        """Returns an Example that is no conversation as it is trained on. Raises Bad."""
        if example.is_splittable and not self.source.coordinates:  # a web page may have tags such as <point>
            return example
        texts = [part.text for part in example.parts if isinstance(part, Text)]
        if not self._may_have_places(record, texts):
            return example
        media = [part for part in example.parts if isinstance(part, Attachment)]
        writer = _Writer(self, record, media, texts)
        parts = list(example.parts)
        for number, part in enumerate(parts):
            if isinstance(part, Text):
                parts[number] = part._replace(text=writer.text(part.text))
            elif isinstance(part, Attachment):
                writer.pass_media(self.modalities[part.kind].name)
        writer.check_all_used()
        if [part.text for part in parts if isinstance(part, Text)] == texts:
            return example
        if example.form is Form.DOCUMENT:  # a caption's prompt is the recipe's
            texts = [part.text for part in example.parts if isinstance(part, Text) and part.trained]
        return example._replace(parts=parts, grounded=Grounded(texts, writer.unit_of_objects))

    def _may_have_places(self, record: Record, texts: Sequence[str]) -> bool:
        if self.source.coordinates or record.get(OBJECTS) is not None:
            return True
        return any(map(may_mark_figures, texts))


class _Box(NamedTuple):
    """A _Box is a box or a point of `objects`, in the picture that has this number."""

    values: Sequence[float]
    unit: Unit
    picture: int


class _Objects(NamedTuple):
    """_Objects are the values for a record's slots, each list in the order of its slots."""

    names: list[str]
    boxes: list[_Box]


def _read_objects(value: object) -> _Objects:
    """Reads ms-swift's `objects`, which has a list under each key. Before version 3, it was a list of objects."""
    given = parsed(value, "its `objects`")
    try:
        if isinstance(given, Mapping):
            names = list(given.get("ref") or ())
            places = given.get("bbox") or ()
            pictures = list(given.get("image_id") or ())
            pictures += [0] * (len(places) - len(pictures))
            boxes = [_box(*pair, given.get("bbox_type")) for pair in zip(places, pictures, strict=True)]
        else:
            names = [each["caption"] for each in given if each.get("caption") is not None]
            boxes = [_box(each["bbox"], each.get("image") or 0, each.get("bbox_type")) for each in given]
        if all(isinstance(name, str) for name in names):
            return _Objects(names, boxes)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise Bad(f"its `objects` {shown(given)} do not have names as `ref`, and lists of two or four numbers as `bbox`")


def _box(values: Sequence[float], picture: int, bbox_type: str | None) -> _Box:
    if not _is_place(values):
        raise ValueError
    unit = UNIT_OF_BBOX_TYPE.get(bbox_type or "real")
    if unit is None:
        raise Bad(f"its `bbox_type` is {shown(bbox_type)}, and not real or norm1")
    return _Box(values, unit, int(picture))


def _is_place(value: object) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) in (2, 4)
    return is_list and all(isinstance(item, numbers.Real) for item in value)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Picture:
    """A _Picture has the upright size of a stored picture, and what the model sees of it."""

    height: int
    width: int
    view: View

    @property
    def is_whole(self) -> bool:
        """Whether the picture fills the view exactly, with no crop and no padding."""
        return (self.view.resized_height, self.view.resized_width) == (self.view.height, self.view.width)

    def keeps(self, unit: Unit) -> bool:
        """Returns whether coordinates in this unit are the same in the stored picture and in the view."""
        return self.is_whole and (unit != PIXELS or (self.height, self.width) == (self.view.height, self.view.width))

    def has(self, values: Sequence[float], unit: Unit) -> bool:
        """Returns whether a figure lies in the stored picture."""
        sides = sides_in(unit, self.width, self.height)
        shares = [value / sides[number % 2] for number, value in enumerate(values)]
        return all(-MAX_OVERSHOOT <= share <= 1 + MAX_OVERSHOOT for share in shares)

    def moved(self, values: Sequence[float], unit: Unit, new_unit: Unit) -> list[float]:
        """Returns a figure of the stored picture as a figure of the view. A box that a crop cuts through shrinks."""
        view = self.view
        width, height = sides_in(unit, self.width, self.height)
        xs = [_within_side(x / width) for x in values[::2]]
        ys = [_within_side(y / height) for y in values[1::2]]
        if not self.is_whole:
            xs = [(x * view.resized_width + view.left) / view.width for x in xs]
            ys = [(y * view.resized_height + view.top) / view.height for y in ys]
            if any(max(shares) < 0 or min(shares) > 1 for shares in (xs, ys)):
                raise Bad(
                    f"the crop of its picture cuts off the object at {_listed(values)}. "
                    "Resize with no crop, as `image.resize: pad` does"
                )
        new_width, new_height = sides_in(new_unit, view.width, view.height)
        pairs = [(_within_side(x) * new_width, _within_side(y) * new_height) for x, y in zip(xs, ys, strict=True)]
        return [value for pair in pairs for value in pair]


def _within_side(share: float) -> float:
    return min(1.0, max(0.0, share))


def _listed(values: Sequence[float]) -> str:
    return shown([int(value) if float(value).is_integer() else value for value in values])


def _spelled(value: float, unit: Unit, decimals: int = 0) -> str:
    return f"{value:.{max(decimals, FRACTION_DECIMALS) if unit == FRACTION else decimals}f}"


class _Writer:
    """A _Writer rewrites the texts of one sequence, which it is given in order."""

    def __init__(self, grounding: Grounding, record: Record, media: Sequence[Attachment], texts: Sequence[str]) -> None:
        self._grounding = grounding
        self._attachments = [each for each in media if grounding.modalities[each.kind].name == "image"]
        self._has_video = any(grounding.modalities[each.kind].name == "video" for each in media)
        self._pictures: dict[int, _Picture] = {}
        self._passed = 0
        self._meant: list[int] = []
        """A figure is in one of the pictures with these numbers: the latest that came with no answer between them."""
        self._awaits_more = True

        # A column `objects` may be a detection set's, which no text refers to.
        has_slots = record.get(OBJECTS) is not None and any(map(_SLOT.search, texts))
        self._objects = _read_objects(record[OBJECTS]) if has_slots else None
        self._used = {NAME_SLOT: 0, BOX_SLOT: 0}
        is_json = has_slots and any(map(_SLOT_AS_JSON_VALUE.search, texts))
        self._notation = JSON if is_json else grounding.convention.notation
        self.unit_of_objects = grounding.unit_for_objects() if self._objects and self._objects.boxes else None

    def pass_media(self, kind: str) -> None:
        """Notes that the sequence goes on with a picture, a video or a sound."""
        if kind == "image":
            self._meant = [*self._meant, self._passed] if self._awaits_more else [self._passed]
            self._awaits_more = True
            self._passed += 1

    def turn(self, turn: Turn) -> Turn:
        """Rewrites a turn in the order in which a model writes it: the reasoning, the words, and then the calls."""
        extras = {key: self._value(value) for key, value in turn.extras.items() if key != "tool_calls"}
        parts: list[str | Mark] = []
        for part in turn.parts:
            if isinstance(part, Mark):
                self.pass_media(part.kind)
            parts.append(self.text(part) if isinstance(part, str) else part)
        if turn.untrained and parts != turn.parts:
            raise Bad("only a part of a turn is trained, and its coordinates must be rewritten")

        used_before_calls = dict(self._used)
        call = turn.call and self.text(turn.call)
        if "tool_calls" in turn.extras:
            self._used = used_before_calls  # `call` has the same calls, as text
            extras["tool_calls"] = self._value(turn.extras["tool_calls"])
        if turn.role == "assistant":
            self._awaits_more = False
        return replace(turn, parts=parts, extras={key: extras[key] for key in turn.extras}, call=call)

    def text(self, text: str) -> str:
        """Returns a text with its slots filled, and its figures rewritten."""
        if self._objects is None:
            return self._with_figures(text)
        pieces = _SLOT.split(text)
        return "".join(self._filled(piece) if piece in self._used else self._with_figures(piece) for piece in pieces)

    def check_all_used(self) -> None:
        """Raises Bad unless the texts have had one slot for each value of `objects`."""
        if self._objects is None:
            return
        for slot, key, values in ((NAME_SLOT, "ref", self._objects.names), (BOX_SLOT, "bbox", self._objects.boxes)):
            # The names may be given only to say what the boxes are.
            if self._used[slot] != len(values) and (self._used[slot] or slot == BOX_SLOT):
                raise Bad(f"it has {self._used[slot]} {slot}, but {len(values)} values in `objects.{key}`")

    def _value(self, value: Any, key: str = "") -> Any:
        """Rewrites a value of JSON, such as the arguments of a call."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            if self._grounding.source.coordinates and _is_place([value.get("x"), value.get("y")]):
                x, y = self._value([value["x"], value["y"]], "point")
                return {**value, "x": x, "y": y}
            return {name: self._value(item, name) for name, item in value.items()}
        if not isinstance(value, list):
            return value
        if _is_place(value) and (key in MARKED_KEYS or (key in BARE_KEYS and self._grounding.source.coordinates)):
            return parsed(self._with_figures(f"bbox_2d:{value}").partition(":")[2], "a place")
        return [self._value(item, key) for item in value]

    def _filled(self, slot: str) -> str:
        assert self._objects
        number = self._used[slot]
        self._used[slot] += 1
        if number >= len(self._objects.names if slot == NAME_SLOT else self._objects.boxes):
            return slot  # `check_all_used` reports it, once all the slots are counted
        if slot == NAME_SLOT:
            return self._notation.name.format(self._objects.names[number])

        assert self.unit_of_objects
        box = self._objects.boxes[number]
        if not 0 <= box.picture < len(self._attachments):
            raise Bad(
                f"a box of its `objects` is in picture {box.picture}, but it has {len(self._attachments)} pictures"
            )
        picture = self._picture(box.picture)
        if not picture.has(box.values, box.unit):
            raise Bad(
                f"{_listed(box.values)} of its `objects` lies outside its {picture.width}x{picture.height} picture. "
                "Give pixels, or fractions with `bbox_type: norm1`"
            )
        moved = picture.moved(box.values, box.unit, self.unit_of_objects)
        form = self._notation.point if len(moved) == 2 else self._notation.box
        return form.format(*(_spelled(value, self.unit_of_objects) for value in moved))

    def _with_figures(self, text: str) -> str:
        if not self._attachments and not self._has_video:
            return text
        pieces = []
        position = 0
        for figure in figures_in(text, bare=bool(self._grounding.source.coordinates) and self._objects is None):
            for number, new in zip(figure.numbers, self._rewritten(figure), strict=True):
                pieces += [text[position : number.start()], new]
                position = number.end()
            self._awaits_more = False
        return "".join([*pieces, text[position:]])

    def _rewritten(self, figure: Figure) -> Sequence[str]:
        unit, new_unit = self._grounding.units_of(figure)
        if not self._attachments:
            if unit != new_unit or unit == PIXELS:
                raise Bad("its coordinates would have to be converted, which is done for pictures and not for video")
            return [number[0] for number in figure.numbers]
        candidates = {self._picture(number) for number in self._meant or [0]}
        fitting = [picture for picture in candidates if picture.has(figure.values, unit)]
        if not fitting:
            picture = self._picture(self._meant[-1] if self._meant else 0)
            raise Bad(
                f"{_listed(figure.values)} lies outside its {picture.width}x{picture.height} picture if the unit is "
                f"{unit}. Give the source's unit as `coordinates`: 1000, pixels or fraction"
            )
        results = {_rewritten_in(picture, figure, unit, new_unit) for picture in fitting}
        if len(results) > 1:
            raise Bad(
                f"it does not say in which of its pictures {_listed(figure.values)} lies. "
                "Give the box in `objects`, with an `image_id`"
            )
        return results.pop()

    def _picture(self, number: int) -> _Picture:
        from ..media.decode import upright_size

        if number not in self._pictures:
            attachment = self._attachments[number]
            size = upright_size(attachment.blob)
            view = self._grounding.modalities[attachment.kind].view(size, attachment.measure)
            self._pictures[number] = _Picture(*size, view)
        return self._pictures[number]


def _rewritten_in(picture: _Picture, figure: Figure, unit: Unit, new_unit: Unit) -> tuple[str, ...]:
    """Returns the numbers of a figure in a picture. If they keep their unit, they also keep their decimals."""
    spellings = tuple(number[0] for number in figure.numbers)
    if unit == new_unit and picture.keeps(unit):
        return spellings
    decimals = max(len(spelling.partition(".")[2]) for spelling in spellings) if unit == new_unit else 0
    return tuple(_spelled(value, new_unit, decimals) for value in picture.moved(figure.values, unit, new_unit))
