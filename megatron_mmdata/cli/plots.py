"""Plots the loss of a run, and of each of its sources, as SVG for the page of `mmdata show`."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..loader.loss_record import LossRecord, Stretch, mean_of
from .base import printable

LEFT, RIGHT, TOP, BOTTOM = 46, 18, 12, 22
"""These are the margins around a plot's frame, in pixels."""
WIDE = (1100, 220)
SMALL = (356, 150)
MAX_SPIKES = 100
STYLE = """
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: .5rem 1rem }
.plots .all { grid-column: 1 / -1 } .plots figcaption { color: var(--ink); font-weight: 600 }
.plots svg { width: 100%; display: block; font-size: 12px; fill: var(--faint) }
.plots .rule { stroke: var(--rule) } .plots .shown { stroke: var(--ink); stroke-dasharray: 3 3 }
.plots polyline { fill: none; stroke: hsl(var(--hue) 60% 48%); stroke-width: 1.5; stroke-linejoin: round;
  stroke-linecap: round }
.plots .all polyline { stroke: var(--ink) } .plots .spike { fill: none; stroke: var(--alarm); stroke-width: 2 }
"""


class Point(NamedTuple):
    step: float
    loss: float


class Axis(NamedTuple):
    """An Axis maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def pixel(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if math.isfinite(value) else 1.0
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, count: int, min_distance: float = 0.0) -> list[float]:
        """Returns at most about `count` round values on the axis."""
        rough = max(min_distance, (self.high - self.low) / count)
        unit = 10 ** math.floor(math.log10(rough))
        distance = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
        return [n * distance for n in range(math.ceil(self.low / distance), math.floor(self.high / distance) + 1)]


def sources_in(record: LossRecord) -> list[str]:
    return list(dict.fromkeys(name for stretch in record.curve() for name in stretch.sources))


def loss_plots(record: LossRecord, hues: dict[str, int], shown_step: int | None) -> str:
    """Returns a plot of the whole loss and one for each source, with rings on the spikes and a line at `shown_step`."""
    highest = sorted(record.spikes(), key=lambda step: step.rise, reverse=True)[:MAX_SPIKES]
    spikes = [Stretch(step.step, step.step, step.sources) for step in highest]
    # The curve of an old part of the run is a mean over many steps, in which a spike would vanish.
    curve = sorted([*record.curve(), *spikes], key=lambda stretch: stretch.first + stretch.last)
    steps = (min(stretch.first for stretch in curve), max(stretch.last for stretch in curve))

    whole = _plot(_points(curve, None), _points(spikes, None), steps, shown_step, WIDE)
    figures = [f'<figure class="all"><figcaption>All sources</figcaption>{whole}</figure>']
    for name in sources_in(record):
        plot = _plot(_points(curve, name), _points(spikes, name), steps, shown_step, SMALL)
        caption = f"<figcaption><bdi>{html.escape(printable(name))}</bdi></figcaption>"
        figures.append(f'<figure style="--hue:{hues[name]}">{caption}{plot}</figure>')
    return f'<div class="plots">{"".join(figures)}</div>'


def _points(stretches: Sequence[Stretch], source: str | None) -> list[Point]:
    """Returns the loss of one source, or with None of all, in the middle of each stretch that has it."""
    points = []
    for first, last, sources in stretches:
        if source is None or source in sources:
            mean = mean_of(sources.values()) if source is None else sources[source]
            points.append(Point((first + last) / 2, mean.loss))
    return points


def _plot(
    points: Sequence[Point],
    spikes: Sequence[Point],
    steps: tuple[int, int],
    shown_step: int | None,
    size: tuple[int, int],
) -> str:
    width, height = size
    losses = [point.loss for point in points if math.isfinite(point.loss)] or [0.0]
    margin = max(0.05 * (max(losses) - min(losses)), 0.001 * abs(max(losses)), 0.001)
    across = Axis(steps[0], max(steps[1], steps[0] + 1), LEFT, width - RIGHT)
    up = Axis(min(losses) - margin, max(losses) + margin, height - BOTTOM, TOP)

    parts = []
    for loss in up.ticks(4):
        y = up.pixel(loss)
        parts.append(f'<line class="rule" x1="{across.start}" x2="{across.end}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{loss:g}</text>')
    for step in across.ticks(width // 90, min_distance=1):
        parts.append(f'<text x="{across.pixel(step)}" y="{height - 5}" text-anchor="middle">{step:,.0f}</text>')
    if shown_step is not None and across.low <= shown_step <= across.high:
        x = across.pixel(shown_step)
        parts.append(f'<line class="shown" x1="{x}" x2="{x}" y1="{up.start}" y2="{up.end}"/>')
    line = [f"{across.pixel(step)},{up.pixel(loss)}" for step, loss in _thinned(points, across)]
    parts.append(f'<polyline points="{" ".join([*line, line[-1]])}"/>')  # A line needs two points, even to be a dot.
    for step, loss in spikes:
        hint = f"<title>Step {step:.0f}: loss {loss:.3f}</title>"
        parts.append(
            f'<circle class="spike" cx="{across.pixel(step)}" cy="{up.pixel(loss)}" r="4" pointer-events="all">'
            f"{hint}</circle>"
        )
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="Loss by step">{"".join(parts)}</svg>'


def _thinned(points: Sequence[Point], across: Axis) -> Iterator[Point]:
    """Yields the lowest and the highest point of each column of pixels, which draw the same line as all would."""
    for _, in_column in itertools.groupby(points, lambda point: int(across.pixel(point.step))):
        by_loss = sorted(in_column, key=lambda point: point.loss if math.isfinite(point.loss) else math.inf)
        yield from sorted({by_loss[0], by_loss[-1]})
