"""Makes the page of `mmdata show --html`, which is one file that has no script and fetches nothing."""

import base64
import html
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from PIL.Image import Image
from PIL.ImageOps import contain

from ..batch.fields import NO_LABEL
from ..loader.loss_record import LossRecord
from . import plots
from .base import counted, printable
from .drawing import Outline, draw
from .losses import ShownLosses
from .rows import ShownDocument, ShownMedia, ShownPiece, ShownRow

MAX_SIDE = 448
MAX_FRAMES = 16
EAGER_ROWS = 16
"""The browser lays out later rows only when they come into view."""
HUES = (212, 28, 165, 275, 340, 50, 110, 190)
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
LEGENDS = {
    "causal": '<span class="trained">trained on</span> <span class="context">not trained on</span> '
    '<span class="next">a label whose token is in another row or document</span>',
    "mlm": '<span class="masked">masked</span> <span class="replaced"><del>random input</del>label</span> '
    '<span class="trained">trained on as it is</span> <span class="context">not trained on</span>',
}
STYLE = """
:root { color-scheme: light dark; --paper: #fff; --panel: #f6f7f9; --ink: #1b1f24; --faint: #5d6671; --rule: #d9dde3;
  --trained: #e6f7e9; --line: #86c798; --masked: #5b3fc4; --replaced: #ffe9b3; --alarm: #b42318 }
@media (prefers-color-scheme: dark) { :root { --paper: #14171b; --panel: #1c2026; --ink: #e4e7eb; --faint: #9aa4b0;
  --rule: #343b44; --trained: #17351f; --line: #3a7d4d; --masked: #7a61dd; --replaced: #57430f; --alarm: #ff8a80 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem;
  margin: 2rem auto; padding: 0 1.25rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem } p { margin: .2rem 0 }
h3 { font: 600 13px/1.6 ui-monospace, monospace; margin: 0 .75rem 0 0; display: inline }
small, .faint, figcaption { color: var(--faint); font-size: 13px; font-weight: 400 } h2 small { margin-left: .5rem }
a { color: inherit; text-decoration: none } .alarm { color: var(--alarm); font-weight: 600; white-space: pre-wrap }
nav { display: grid; grid-template-columns: max-content 1fr max-content; gap: 4px .75rem; align-items: center;
  font-variant-numeric: tabular-nums; font-size: 13px; margin-top: .5rem } nav small { text-align: right }
.packing { position: relative; height: 24px; border-radius: 3px; overflow: hidden;
  background: repeating-linear-gradient(135deg, var(--rule) 0 2px, var(--panel) 2px 6px) }
.packing a { position: absolute; height: 100%; background: hsl(var(--hue) 55% 74%);
  box-shadow: inset -2px 0 var(--paper) }
.packing a:hover { filter: brightness(1.12) } .packing a.excluded { background: #e5484d }
.packing i { position: absolute; bottom: 0; height: 7px; background: hsl(var(--hue) 65% 33%) }
.packing b { position: absolute; height: 100%; background: radial-gradient(#0007 1px, #0000 1.3px) 0 0 / 4px 4px }
.key { display: inline-block; width: 26px; height: 14px; vertical-align: -2px; margin-right: .35rem }
.key * { inset: 0 } .key i { top: auto }
.legend > span { margin-right: 1rem; display: inline-block } .legend { font-size: 13px }
section.late { content-visibility: auto; contain-intrinsic-size: auto 40rem }
article { border: 1px solid var(--rule); border-left: 4px solid hsl(var(--hue) 55% 58%); border-radius: 4px;
  margin: .6rem 0; scroll-margin-top: 1rem } article:target { outline: 2px solid hsl(var(--hue) 55% 58%) }
article header { background: var(--panel); padding: .35rem .75rem }
.body { display: flex; flex-wrap: wrap; gap: .75rem; padding: .6rem .75rem; align-items: flex-start }
.text { flex: 1 1 24rem; min-width: 0; font: 13px/1.65 ui-monospace, monospace; white-space: pre-wrap }
.text > span { unicode-bidi: isolate }
figure { margin: 0 } img { height: 168px; max-width: 100%; object-fit: contain; margin-right: 2px; vertical-align: top }
figure.outlined img { height: auto }
figure.video img { height: 112px } figure.audio img { height: 80px }
.context { color: var(--faint) } .mlm .context { color: var(--ink) }
.trained, .next, .replaced { background: var(--trained); border-bottom: 1px solid var(--line) }
.next { border: 1px dashed var(--line) } .replaced { background: var(--replaced) }
.masked { background: var(--masked); color: #fff; font-weight: 700; border-radius: 2px }
del { color: var(--faint); margin-right: .2em } .masked, .replaced { padding: 0 1px }
pre { background: var(--panel); padding: .6rem .75rem; font-size: 13px; white-space: pre-wrap }
.chip { border: 1px solid var(--faint); border-radius: 1em; padding: 0 .5em; color: var(--faint); margin: 0 .2em }
"""


class Page:
    """A Page has the run's losses if they are known, a chart of how the rows are packed, and each row's documents.

    It takes one row at a time, so that only compressed pictures are kept.
    """

    def __init__(self, seq_length: int) -> None:
        self._seq_length = seq_length
        self._hues: dict[str, int] = {}
        self._losses: list[str] = []
        self._chart: list[str] = []
        self._sections: list[str] = []
        self._has_media = False
        self._has_alarms = False

    def add_plots(self, record: LossRecord, step: int | None) -> None:
        """Adds the plots of the loss over the run."""
        hues = {name: self._hue_of(name) for name in plots.sources_in(record)}
        line = f", and the dashed line is step {step}" if step else ""
        self._losses.append(
            f"<h2>Loss by step <small>Rings mark the spikes{line}.</small></h2>{plots.loss_plots(record, hues, step)}"
        )

    def add_worst(self, losses: ShownLosses) -> None:
        """Adds a step's worst documents, and the lines that exclude them."""
        self._losses.append(f"<h2>The worst documents <small>{losses.caption()}</small></h2>")
        for rank, ranked in enumerate(losses.worst, 1):
            heading = f"<p><b>{rank}.</b> <small>{losses.caption_of(ranked)}</small></p>"
            if ranked.document:
                article = _article(ranked.document, f"worst-{rank}", self._hue_of(ranked.source), figures="")
            else:
                article = f'<p><bdi>{_escape(ranked.id)}</bdi> <span class="alarm">is no longer in this row</span></p>'
            self._losses.append(heading + article)
        lines = _escape("\n".join(losses.exclude), keep_lines=True)
        self._losses.append(f"<p>To exclude those at fault, add their lines to the recipe.</p><pre>{lines}</pre>")

    def add(self, row: ShownRow, pictures: Sequence[Sequence[Image]], outlines: Sequence[Sequence[Outline]]) -> None:
        """Adds a row. `pictures` has the frames of each of its media items in order, and `outlines` what is in them."""
        row_anchor = f"row-{row.row}"
        remaining = zip(pictures, outlines, strict=True)
        blocks = []
        articles = []
        for number, document in enumerate(row.documents):
            anchor = f"{row_anchor}-{number}"
            hue = self._hue_of(document.source)
            figures = "".join(_figure(item, *next(remaining)) for item in document.media)
            blocks.append(self._block(document, anchor, hue))
            articles.append(_article(document, anchor, hue, figures))
            if document.media:
                self._has_media = True
            if document.alarm():
                self._has_alarms = True

        self._chart.append(
            f'<a href="#{row_anchor}">Row {row.row}</a><div class="packing">{"".join(blocks)}</div>'
            f"<small>{row.tokens / row.slots:.1%} full</small>"
        )
        css_class = "late" if len(self._sections) >= EAGER_ROWS else ""
        self._sections.append(
            f'<section id="{row_anchor}" class="{css_class}">'
            f"<h2>Row {row.row} <small>{row.caption()}</small></h2>{''.join(articles)}</section>"
        )

    def html(self, *, title: str, remarks: Iterable[str], warning: str | None, objective: str) -> str:
        """Returns the whole page."""
        title = _escape(title)
        preamble = "".join(f'<p class="faint">{_escape(remark)}</p>' for remark in remarks)
        if warning:
            preamble += f'<p class="alarm">{_escape(warning, keep_lines=True)}</p>'
        return (
            f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
            f'<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<style>{STYLE}{plots.STYLE}</style></head>\n"
            f'<body class="{objective}"><h1>{title}</h1>{preamble}'
            f"{''.join(self._losses)}{self._rows(objective) if self._sections else ''}\n</body></html>\n"
        )

    def _hue_of(self, source: str) -> int:
        return self._hues.setdefault(source, HUES[len(self._hues) % len(HUES)])

    def _rows(self, objective: str) -> str:
        sections = "\n".join(self._sections)
        return (
            f"<h2>Packing <small>{self._seq_length:,} slots a row</small></h2>"
            f'<p class="legend">{self._chart_legend()}</p>'
            f"<nav>{''.join(self._chart)}</nav>"
            f'<h2>Tokens</h2><p class="legend">{LEGENDS[objective]}</p>\n{sections}'
        )

    def _chart_legend(self) -> str:
        entries = [(_escape(source), f'<a style="--hue:{hue}"></a>') for source, hue in self._hues.items()]
        entries.append(("trained on", f'<a style="--hue:{HUES[0]}"><i></i></a>'))
        if self._has_media:
            entries.append(("placeholders", f'<a style="--hue:{HUES[0]}"><b></b></a>'))
        if self._has_alarms:
            entries.append(("excluded or bad", '<a class="excluded"></a>'))
        entries.append(("padding", ""))
        return "".join(f'<span><span class="packing key">{key}</span><bdi>{name}</bdi></span>' for name, key in entries)

    def _block(self, document: ShownDocument, anchor: str, hue: int) -> str:
        """Draws a document's place in its row, and marks the slots in it that have a placeholder or a label."""
        marks = [f'<b style="{_extent(item.position, item.tokens, document.tokens)}"></b>' for item in document.media]
        start = 0
        for has_label, slots in itertools.groupby(label != NO_LABEL for label in document.labels):
            count = len(list(slots))
            if has_label:
                marks.append(f'<i style="{_extent(start, count, document.tokens)}"></i>')
            start += count
        hint = _escape(f"{document.id}: {document.caption()}")
        css_class = "excluded" if document.alarm() else ""
        return (
            f'<a href="#{anchor}" title="{hint}" class="{css_class}" '
            f'style="--hue:{hue};{_extent(document.slot, document.tokens, self._seq_length)}">{"".join(marks)}</a>'
        )


def _escape(text: str, keep_lines: bool = False) -> str:
    return html.escape(printable(text, keep="\n\t" if keep_lines else ""))


def _extent(start: int, count: int, whole: int) -> str:
    """Returns the style of a box that covers `count` slots from `start`, in a box of `whole` slots."""
    return f"left:{start / whole:.3%};width:{count / whole:.3%}"


def _article(document: ShownDocument, anchor: str, hue: int, figures: str) -> str:
    text = "".join(_span(piece) for piece in document.pieces)
    return (
        f'<article id="{anchor}" style="--hue:{hue}"><header><h3><bdi>{_escape(document.id)}</bdi></h3>'
        f'<small>{document.caption()}</small> <span class="alarm">{_escape(document.alarm())}</span>'
        f'<p class="faint"><bdi>{_escape(document.file)}</bdi>, <bdi>{_escape(document.key)}</bdi></p></header>'
        f'<div class="body">{figures}<div class="text">{text}</div></div></article>'
    )


def _figure(item: ShownMedia, frames: Sequence[Image], outlines: Sequence[Outline]) -> str:
    """Returns a picture, some frames of a video or a spectrogram. An item that cannot be decoded has no frames."""
    if frames and item.kind != "audio":  # Under a processor, the item has the size at which it is stored.
        item = replace(item, width=frames[0].width, height=frames[0].height)
    caption = item.caption()
    if outlines:
        caption += f", {counted(len(outlines), 'place')} marked"
    if not all(outline.is_certain for outline in outlines):
        caption += ", which may be meant for another picture"
    max_width = 4 * MAX_SIDE if item.kind == "audio" else MAX_SIDE
    stride = max(1, math.ceil(len(frames) / MAX_FRAMES))
    tags = []
    for frame in frames[::stride]:
        if outlines:  # A small picture is enlarged first, so that the lines do not cover it.
            frame = contain(frame, (MAX_SIDE, MAX_SIDE))
            draw(frame, outlines, (item.width, item.height))
        frame.thumbnail((max_width, MAX_SIDE))
        jpeg = io.BytesIO()
        frame.save(jpeg, "JPEG", quality=88, subsampling="4:4:4" if outlines else "4:2:0")
        tags.append(f'<img alt="{caption}" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">')
    css_class = f"{item.kind} outlined" if outlines else item.kind
    return f'<figure class="{css_class}">{"".join(tags)}<figcaption>{caption}</figcaption></figure>'


def _span(piece: ShownPiece) -> str:
    if piece.text is None:
        noun = "more token" if piece.kind == "omitted" else f"{piece.kind} placeholder"
        return f'<span class="chip">{counted(piece.tokens, noun)}</span>'
    space, text = piece.split_leading_space()
    content = _escape(text, keep_lines=True)
    if not content and piece.kind != "context":
        content = "·"  # the token has only the first bytes of a character, which is shown in the next piece
    if piece.kind == "replaced":
        content = f"<del>{_escape(piece.input or '')}</del>{content}"
    return f'{space}<span class="{piece.kind}">{content}</span>'
