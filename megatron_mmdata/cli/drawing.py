"""Draws a document's boxes and points on its pictures, for `mmdata show --html`.

They are read back from the tokens that the model gets, and drawn on the picture that it gets. So a box that misses its
object on the page also misses it in training.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import PIL.Image
import PIL.ImageDraw

from ..batch.fields import NO_LABEL
from ..examples.coordinates import Unit, figures_in, sides_in
from ..stream.documents import Segment
from ..stream.stream import Stream
from .rows import ShownDocument

COLOURS = ((255, 0, 0), (0, 200, 0), (0, 90, 255), (255, 160, 0), (230, 0, 230), (0, 210, 210))
LINE_WIDTH = 2
POINT_RADIUS = 5


class Outline(NamedTuple):
    """An Outline is a point, a box or a polygon to draw."""

    values: Sequence[float]
    """These are x and y in turn."""
    unit: Unit
    is_certain: bool
    """This is false if several pictures come before it, and the text does not say in which it lies."""


class OutlineFinder:
    """An OutlineFinder reads the outlines in the documents of a stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._encoder_of = functools.cache(lambda name: stream.catalog.encoder(stream.shards[name].source))
        self._units_of_objects: dict[str, Unit | None] = {}

    def outlines(self, document: ShownDocument, segment: Segment) -> list[list[Outline]]:
        """Returns the outlines in each of a document's media. They go to the latest pictures before them."""
        outlines: list[list[Outline]] = [[] for _ in document.media]
        pictures = [number for number, item in enumerate(document.media) if item.kind == "image"]
        if not pictures:
            return outlines
        grounding = self._encoder_of(document.source).grounding
        ends = [*(item.position for item in document.media), document.tokens]
        starts = [0, *(item.position + item.tokens for item in document.media)]
        meant = pictures[:1]
        awaits_more = False
        for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if number - 1 in pictures:
                meant = [*meant, number - 1] if awaits_more else [number - 1]
                awaits_more = True
            text = self._stream.tokenizer.decode(document.input_ids[start:end])
            figures = figures_in(text, bare=bool(grounding.source.coordinates))
            for figure in figures:
                unit = self._unit_of_objects(segment) or grounding.units_of(figure)[1]
                for picture in meant:
                    outlines[picture].append(Outline(figure.values, unit, is_certain=len(meant) == 1))
            if figures or any(label != NO_LABEL for label in document.labels[start:end]):
                awaits_more = False
        return outlines

    def _unit_of_objects(self, segment: Segment) -> Unit | None:
        """Returns the unit in which a source has written `objects`, if that is not the unit of its other figures."""
        if segment.source not in self._units_of_objects:
            encoder = self._encoder_of(segment.source)
            given = encoder.source.coordinates
            unit = None
            if given and encoder.grounding.convention.unit not in (None, given):
                documents, _ = next(encoder.documents(segment.shard.file))
                unit = documents.statistics.unit_of_objects
            self._units_of_objects[segment.source] = unit
        return self._units_of_objects[segment.source]


def draw(picture: PIL.Image.Image, outlines: Sequence[Outline], model_size: tuple[int, int]) -> None:
    """Draws on a picture, which the model gets with this width and height."""
    pen = PIL.ImageDraw.Draw(picture)
    for number, outline in enumerate(outlines):
        colour = COLOURS[number % len(COLOURS)]
        width, height = sides_in(outline.unit, *model_size)
        # Pillow cannot draw at any distance, and what lies far outside the picture is not seen anyway.
        xs = [min(2.0, max(-1.0, x / width)) * (picture.width - 1) for x in outline.values[::2]]
        ys = [min(2.0, max(-1.0, y / height)) * (picture.height - 1) for y in outline.values[1::2]]
        if len(xs) == 1:
            around = (xs[0] - POINT_RADIUS, ys[0] - POINT_RADIUS, xs[0] + POINT_RADIUS, ys[0] + POINT_RADIUS)
            pen.ellipse(around, fill=colour, outline="white")
        elif len(xs) == 2:
            pen.rectangle((min(xs), min(ys), max(xs), max(ys)), outline=colour, width=LINE_WIDTH)
        else:
            pen.line([*zip(xs, ys, strict=True), (xs[0], ys[0])], fill=colour, width=LINE_WIDTH)
