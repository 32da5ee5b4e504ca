"""mmdata show"""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import MMDataError, RecipeError
from ..plan.balance import BalanceSpec, Steps, check_batch_sizes
from ..plugin.checkpoint import FILE, Fingerprint, JobStart, Record, read_record
from ..recipe.recipe import Recipe
from ..reports import Report
from ..reports.ranks import ranks_of, rows_of_step
from ..reports.rows import RowReader
from ..reports.streams import settled_align
from ..runtime.progress import Progress
from ..stream.previews import pictures_of
from ..stream.stream import Stream
from . import captions
from .page import Page
from .terminal import Line, Styled, counted

log = logging.getLogger("megatron_mmdata")

OPEN, CLOSE, ARROW = "⟦⟧→"
LEGENDS = {
    "causal": "⟦These tokens⟧ are trained on. ⟦→This⟧ is a label whose token is in another row.",
    "mlm": "⟦input→label⟧ is a masked or replaced token, and ⟦label⟧ one that is trained on as it is.",
}
NOT_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}
"""A text that has the marks itself must not seem trained on."""
COLOURS = {"trained": "green", "next": "green", "masked": "magenta", "replaced": "yellow"}


def report(options: Namespace) -> Report:
    starts = _starts(options)
    numbers = _rows(options, starts)
    stream, settings = _open(options, numbers)
    settings["ranks_from"] = "flag" if options.dp else "checkpoint" if starts else None
    lengths = map(stream.recipe.seq_length_at, numbers if options.split == "train" else [0])
    reader, page, rows = RowReader(stream, options.max_tokens), Page(max(lengths)), []
    with Progress("reading", len(numbers), " rows") as bar:
        for number, place in zip(numbers, ranks_of(stream, starts, numbers), strict=True):
            rows.append(row := reader.describe(batch := stream[number]) | place)
            if options.html:
                media = [medium for document in row["documents"] for medium in document["media"]]
                page.add(row, pictures_of(batch, stream, media))
            bar.update()
    found = {"recipe": options.recipe, "step": options.step, **settings, "html": options.html, "rows": rows}
    if options.html:
        try:
            Path(options.html).expanduser().write_text(page.finish(found), "utf-8")
        except OSError as error:
            raise MMDataError(
                f"{options.html} cannot be written ({error.strerror}). Give `--html` another file."
            ) from None
    return found


def _starts(options: Namespace) -> list[JobStart]:
    if options.dp:
        size = options.micro_batch_size or 1
        steps = Steps(0, check_batch_sizes(options.global_batch_size, options.dp * size, 0))
        return [JobStart(0, BalanceSpec(steps=steps, dp_size=options.dp, micro_batch_size=size), None)]
    return list(_record_in(options.checkpoint).jobs) if options.checkpoint and options.split == "train" else []


def _rows(options: Namespace, starts: list[JobStart]) -> range:
    if not options.step:
        return range(options.row or 0, (options.row or 0) + (options.count or 1))
    size = options.global_batch_size
    if rows := rows_of_step(starts, options.step):
        if size not in (None, len(rows)):
            log.warning(
                "Step %d of that run had %d rows, so `--global-batch-size` is not used.", options.step, len(rows)
            )
        return rows
    if not size:
        raise RecipeError(f"{options.checkpoint} has no record of step {options.step}. Pass `--global-batch-size`.")
    return range((options.step - 1) * size, options.step * size)


def _record_in(folder: str) -> Record:
    """Returns the record of a run's folder, or of one checkpoint in it."""
    record = read_record(Path(folder))
    if record is None and Path(folder).name.startswith("iter_"):
        record = read_record(Path(folder).parent)
    if record is None:
        raise RecipeError(f"{folder} has no {FILE}. Give `--checkpoint` the run's `--save` folder, or use `--align`.")
    return record


def _open(options: Namespace, rows: range) -> tuple[Stream, Report]:
    recipe = replace(Recipe.load(options.recipe), max_bad=1.0)  # a bad sample is shown as one, and stops nothing
    saved = _saved_streams(options.checkpoint, rows if options.split == "train" else None) if options.checkpoint else []
    if saved:
        recipe, origin = recipe.with_align(saved[0]["settings"]["align"]), "checkpoint"
    else:
        origin = "flag" if options.align else "assumed" if recipe.align == "auto" else "recipe"
    align = settled_align(recipe, options.align)
    stream, changes = Stream(recipe, options.split, align=align, indexing="on_demand"), None
    since = [stream.changes_since(fingerprint, rows.stop) for fingerprint in saved if options.split == "train"]
    if listing := "".join(f"\n  {change}" for change in next(filter(None, since), [])):
        changes = f"These may not be the rows that the run trained on. Since then:{listing}"
        log.warning("%s", changes)
    shape = {"split": options.split, "objective": recipe.objective, "seq_length": recipe.seq_length}
    return stream, shape | {"align": stream.align, "align_from": origin, "warning": changes}


def _saved_streams(folder: str, rows: range | None) -> list[Fingerprint]:
    """Returns the fingerprints of the streams that the run took `rows` from or, with no rows, of its latest."""
    record = _record_in(folder)
    if rows is None:
        return [record.streams[-1].fingerprint]
    first = record.stream_at(rows.start)
    if first is None:
        raise RecipeError(
            f"{FILE} in {folder} begins after row {rows.start:,}. Give `--checkpoint` the earlier run's folder, "
            "or use `--align`."
        )
    return [first, *(start.fingerprint for start in record.streams if start.consumed in rows[1:])]


def lines(report: Report) -> Iterator[Line]:
    yield [(captions.title(report), "bold")]
    yield from captions.remarks(report)
    if report["html"]:
        yield f"Wrote {report['html']}."
        return
    yield LEGENDS[report["objective"]]
    for row in report["rows"]:
        yield ""
        yield [(f"Row {row['row']}", "bold"), (f": {captions.of_row(row)}", "")]
        for document in row["documents"]:
            yield ""
            alarm = captions.alarm(document)
            yield [
                (f"  {document['id']}", "cyan"),
                (f"  {captions.of_document(document)}", ""),
                (alarm and f"  {alarm}", "red"),
            ]
            yield [(f"  {document['file']}, {document['key']}", "dim")]
            yield from _text(document)


def _text(document: Report) -> Iterator[Line]:
    margin = ("  │ ", "dim")
    line: Styled = [margin]
    for text, style in _marked(document):
        first, *others = text.split("\n")
        line.append((first, style))
        for other in others:
            yield line
            line = [margin, (other, style)]
    yield line


def _marked(document: Report) -> Iterator[tuple[str, str]]:
    media = iter(document["media"])
    for piece in document["pieces"]:
        kind = piece["kind"]
        if kind == "omitted":
            yield f" … {counted(piece['tokens'], 'more token')}", "dim"
        elif "text" not in piece:
            yield f"<{captions.of_medium(next(media))}, {counted(piece['tokens'], 'placeholder')}>", "cyan"
        elif kind == "context":
            yield piece["text"].translate(NOT_MARKS), ""
        else:
            gap, text = captions.split_gap(piece)
            before = "" if kind == "trained" else f"{piece.get('input', '')}{ARROW}"
            yield f"{gap}{OPEN}{(before + text).translate(NOT_MARKS)}{CLOSE}", COLOURS[kind]
