"""Reads PixMo's records, which have a label and the points at which a picture shows it, as a chat about the picture."""

import numbers
from collections.abc import Mapping

import numpy as np

from ..errors import shown
from ..formats.records import Bad
from .fields import Record, Schema, required

QUESTION = "Point to <ref-object>."
NO_POINTS = "There are none."
FULL_SIDE = 100
"""PixMo-Points gives each coordinate as a percentage of the picture's side."""


def has_points(schema: Schema) -> bool:
    """Returns whether the records have a `label`, and `points` that each have an x and a y."""
    if "label" not in schema.kinds or "points" not in schema.kinds:
        return False
    for value in schema.first_values("points"):
        while isinstance(value, list) and value:
            value = next(filter(None, value), None) if isinstance(value[0], list) else value[0]
        if isinstance(value, Mapping) and value.keys() == {"x", "y"}:
            return True
    return False


def pointing_chat(record: Record) -> tuple[list[dict[str, str]], dict[str, object]]:
    """Returns a record's exchanges, and the `objects` that their marks stand for, both in the form of ms-swift.

    Molmo's download script groups the labels of one picture, and then each is an exchange.
    """
    labels = required(record, "label")
    groups = required(record, "points")
    if not isinstance(labels, list):
        labels, groups = [labels], [groups]
    if not isinstance(groups, list) or len(groups) != len(labels) or not all(isinstance(each, str) for each in labels):
        raise Bad(f"its `label` {shown(labels)} is not a string for each list of points")

    # PixMo-Count has a list of each coordinate, and those are in pixels.
    are_pixels = any(isinstance(group, Mapping) for group in groups)
    points = [_pixels(group) if are_pixels else _fractions(group) for group in groups]
    exchanges = [{"user": QUESTION, "assistant": "<bbox>" * len(own) or NO_POINTS} for own in points]
    boxes = [point for own in points for point in own]
    return exchanges, {"ref": labels, "bbox": boxes, "bbox_type": "real" if are_pixels else "norm1"}


def _fractions(points: object) -> list[list[float]]:
    if isinstance(points, list) and all(isinstance(point, Mapping) for point in points):
        pairs = [[point.get("x"), point.get("y")] for point in points]
        if all(
            isinstance(number, numbers.Real) and 0 <= float(number) <= FULL_SIDE for pair in pairs for number in pair
        ):
            return [[x / FULL_SIDE, y / FULL_SIDE] for x, y in pairs]
    raise Bad(f"its `points` {shown(points)} do not each have an `x` and a `y` from 0 to {FULL_SIDE}")


def _pixels(points: object) -> list[list[float]]:
    xs, ys = (points.get("x"), points.get("y")) if isinstance(points, Mapping) else (None, None)
    if isinstance(xs, list | np.ndarray) and isinstance(ys, list | np.ndarray) and len(xs) == len(ys):
        return [[x, y] for x, y in zip(xs, ys, strict=True)]
    raise Bad(f"its `points` {shown(points)} are not two lists `x` and `y` of one length")
