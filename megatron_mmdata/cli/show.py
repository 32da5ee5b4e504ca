"""`mmdata show` prints the documents, text and labels of some rows, or writes them as a page.

This module finds which rows are meant. `rows` describes them, and `page` makes the HTML.
"""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import MMDataError, RecipeError
from .base import (
    MAX_ROWS,
    Line,
    Styled,
    add_align,
    add_count,
    add_json,
    add_recipe,
    counted,
    print_report,
    settled_align,
    stdout_to_stderr,
    whole_number,
)

if TYPE_CHECKING:
    from ..plugin.checkpoint import JobStart, Record
    from ..stream.fingerprint import Fingerprint
    from ..stream.stream import Stream
    from .page import Page
    from .rows import ShownDocument, ShownRow

log = logging.getLogger("megatron_mmdata")

SUMMARY = "show the documents, text and labels of a row or a step"
EXAMPLES = """
    mmdata show recipe.yaml --row 7
    mmdata show recipe.yaml --step 81204 --checkpoint checkpoints --max-tokens 40
    mmdata show recipe.yaml --step 3 --global-batch-size 512 --dp 64 --micro-batch-size 2
    mmdata show pictures.yaml --count 4 --html rows.html
"""
OPEN = "⟦"
CLOSE = "⟧"
ARROW = "→"
ESCAPE_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}
"""A text that has the marks itself must not seem trained on."""
LEGENDS = {
    "causal": "⟦These tokens⟧ are trained on. ⟦→This⟧ is a label whose token is in another row or document.",
    "mlm": "⟦input→label⟧ is a masked or replaced token, and ⟦label⟧ one that is trained on as it is.",
}
COLOURS = {"trained": "green", "next": "green", "masked": "magenta", "replaced": "yellow"}
ALIGN_ORIGINS = {
    "checkpoint": "as in the checkpoint",
    "recipe": "as in the recipe",
    "flag": "as given",
    "assumed": "assumed, as without context parallelism. For another run, pass --checkpoint or --align",
}


@dataclass(frozen=True, kw_only=True)
class ShowReport:
    """What `mmdata show` prints."""

    recipe: str
    step: int | None
    split: str
    objective: str
    seq_length: int
    align: int
    align_from: str
    """This is a key of ALIGN_ORIGINS."""
    warning: str | None
    ranks_from: str | None
    """This is "flag" or "checkpoint" if the rows' ranks are known."""
    html: str | None
    rows: list[ShownRow]

    def title(self) -> str:
        first = self.rows[0].row
        last = self.rows[-1].row
        rows = f"row {first}" if first == last else f"rows {first} to {last}"
        return f"Step {self.step}: {rows}" if self.step else f"The {self.split} split, {rows}"

    def remarks(self) -> Iterator[str]:
        """Yields the assumptions under which these are the rows that were asked for."""
        if self.step:
            sizes = "" if self.ranks_from == "checkpoint" else ", at a constant global batch size"
            yield f"Steps count as in Megatron's log, where iteration 1 is the first{sizes}."
        if self.ranks_from == "flag":
            yield "Ranks are as a Loader deals with its default cost. For a run of Megatron's, pass only --checkpoint."
        yield f"align {self.align}, {ALIGN_ORIGINS[self.align_from]}."


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--row", type=whole_number(0, MAX_ROWS), metavar="G", help="counted from 0 (default: 0)")
    add_count(place, "--step", "counted as in Megatron's log: iteration 1 is the first")
    add_count(parser, "--count", "how many rows, from --row on (default: 1)")
    add_count(parser, "--global-batch-size", "rows in a step")
    add_count(parser, "--dp", "say which of so many ranks gets each row from a Loader that deals steps")
    add_count(parser, "--micro-batch-size", "of that Loader (default: 1)")
    parser.add_argument("--split", choices=("train", "valid", "test"), default="train", help="default: train")
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument(
        "--checkpoint",
        metavar="DIR",
        help="the run's --save folder: gives `align`, steps and ranks, and checks the recipe",
    )
    add_align(origin)
    parser.add_argument(
        "--max-tokens", type=whole_number(0), metavar="N", help="of each document's text (default: all)"
    )
    parser.add_argument("--html", metavar="FILE", help="write one page, with the pictures and the packing drawn")


def run(options: Namespace) -> int:
    _check_flags(options)
    with stdout_to_stderr():
        report = _show(options)
    print_report(report, _lines(report), as_json=options.json)
    return 0


def _check_flags(options: Namespace) -> None:
    refuse = options.parser.error
    if options.step and not options.global_batch_size and not options.checkpoint:
        refuse("--step needs --global-batch-size")
    if options.step and (options.count or options.split != "train"):
        refuse("--step is a whole step of the train split, so --count and --split go only with --row")
    wants_ranks = options.dp or options.micro_batch_size
    if wants_ranks and not (options.dp and options.global_batch_size and options.split == "train"):
        refuse("ranks are shown for the train split, with --dp and --global-batch-size or with --checkpoint")


def _show(options: Namespace) -> ShowReport:
    from ..recipe.recipe import Recipe
    from ..runtime.progress import Progress
    from ..stream.defaults import as_resumed
    from ..stream.previews import pictures_of
    from ..stream.resume import Resume
    from ..stream.stream import Stream
    from .drawing import OutlineFinder
    from .page import Page
    from .rows import RowReader, placements_of

    record = _read_checkpoint(options.checkpoint) if options.checkpoint else None
    starts, ranks_from = _job_starts(options, record)
    numbers = _row_numbers(options, starts)

    recipe = replace(Recipe.load(options.recipe), max_bad=1.0)  # a bad sample is shown as one, and stops nothing
    saved = _saved_streams(options, record, numbers) if record else []
    resume = None
    if saved:
        recipe = recipe.with_align(saved[0]["settings"]["align"])
        if options.split == "train":
            resume = Resume(saved[0], numbers.start)
        else:
            recipe = replace(as_resumed(recipe, saved[0]["defaults"]), start_after=None)
        align_from = "checkpoint"
    elif options.align:
        align_from = "flag"
    else:
        align_from = "assumed" if recipe.align == "auto" else "recipe"
    align = settled_align(recipe, options.align)
    stream = Stream(recipe, options.split, align=align, indexing="on_demand", resume=resume)

    warning = None
    longest = recipe.seq_length
    if options.split == "train":
        warning = _warn_of_changes(stream, saved, numbers)
        longest = max(recipe.seq_length_at(number) for number in numbers)

    reader = RowReader(stream, options.max_tokens)
    page = Page(longest)
    finder = OutlineFinder(stream)
    rows = []
    with Progress("reading", len(numbers), " rows") as progress:
        for number, placement in zip(numbers, placements_of(stream, starts, numbers), strict=True):
            batch = stream[number]
            row = reader.describe(batch, placement)
            rows.append(row)
            if options.html:
                found = map(finder.outlines, row.documents, stream.reader.segments([number]))
                page.add(row, pictures_of(batch, stream), [in_item for in_document in found for in_item in in_document])
            progress.update()

    report = ShowReport(
        recipe=options.recipe,
        step=options.step,
        split=options.split,
        objective=recipe.objective,
        seq_length=recipe.seq_length,
        align=stream.align,
        align_from=align_from,
        warning=warning,
        ranks_from=ranks_from,
        html=options.html,
        rows=rows,
    )
    if options.html:
        _write_page(page, report, options.html)
    return report


def _read_checkpoint(folder: str) -> Record:
    """Returns the record of a run's folder, or of one checkpoint in it."""
    from ..plugin.checkpoint import FILE, read_record

    record = read_record(Path(folder))
    if record is None and Path(folder).name.startswith("iter_"):
        record = read_record(Path(folder).parent)
    if record is None:
        raise RecipeError(f"{folder} has no {FILE}. Give `--checkpoint` the run's `--save` folder, or use `--align`.")
    return record


def _job_starts(options: Namespace, record: Record | None) -> tuple[list[JobStart], str | None]:
    """Returns how each of the run's jobs dealt rows to its ranks, and where that is known from."""
    from ..plan.balance import BalanceSpec, Steps, check_batch_sizes
    from ..plugin.checkpoint import JobStart

    if options.dp:
        micro_batch_size = options.micro_batch_size or 1
        steps = Steps(0, check_batch_sizes(options.global_batch_size, options.dp * micro_batch_size, 0))
        dealing = BalanceSpec(steps=steps, dp_size=options.dp, micro_batch_size=micro_batch_size)
        return [JobStart(0, dealing, None)], "flag"
    if record and record.jobs and options.split == "train":
        return list(record.jobs), "checkpoint"
    return [], None


def _row_numbers(options: Namespace, starts: Sequence[JobStart]) -> range:
    """Returns the rows that `--row` and `--count` or `--step` ask for. Steps count from 1."""
    step = options.step
    if not step:
        first = options.row or 0
        return range(first, first + (options.count or 1))

    size = options.global_batch_size
    earlier = [start for start in starts if start.iteration < step]
    if earlier:
        start = earlier[-1]
        rows: range = start.dealing.steps[step - 1 - start.iteration]
        if size not in (None, len(rows)):
            log.warning("Step %d of that run had %d rows, so `--global-batch-size` is not used.", step, len(rows))
        return rows
    if not size:
        raise RecipeError(f"{options.checkpoint} has no record of step {step}. Pass `--global-batch-size`.")
    return range((step - 1) * size, step * size)


def _saved_streams(options: Namespace, record: Record, rows: range) -> list[Fingerprint]:
    """Returns the fingerprints of the streams that the run took `rows` from. A held-out split takes the latest."""
    from ..plugin.checkpoint import FILE

    if options.split != "train":
        return [record.streams[-1].fingerprint]
    first = record.stream_at(rows.start)
    if first is None:
        raise RecipeError(
            f"{FILE} in {options.checkpoint} begins after row {rows.start:,}. Give `--checkpoint` the earlier run's "
            "folder, or use `--align`."
        )
    later = [start.fingerprint for start in record.streams if rows.start < start.consumed < rows.stop]
    return [first, *later]


def _warn_of_changes(stream: Stream, saved: Sequence[Fingerprint], rows: range) -> str | None:
    """Logs and returns a warning if the recipe or the data differ from those that the run had for these rows."""
    from ..stream.changes import list_changes

    for fingerprint in saved:
        changes = stream.changes_since(fingerprint, rows.stop)
        if changes:
            warning = f"These may not be the rows that the run trained on. Since then:{list_changes(changes)}"
            log.warning("%s", warning)
            return warning
    return None


def _write_page(page: Page, report: ShowReport, path: str) -> None:
    remarks = [report.recipe, *report.remarks()]
    text = page.html(title=report.title(), remarks=remarks, warning=report.warning, objective=report.objective)
    try:
        Path(path).expanduser().write_text(text, "utf-8")
    except OSError as error:
        raise MMDataError(f"{path} cannot be written ({error.strerror}). Give `--html` another file.") from None


def _lines(report: ShowReport) -> Iterator[Line]:
    yield [(report.title(), "bold")]
    yield from report.remarks()
    if report.html:
        yield f"Wrote {report.html}."
        return
    yield LEGENDS[report.objective]
    for row in report.rows:
        yield ""
        yield [(f"Row {row.row}", "bold"), (f": {row.caption()}", "")]
        for document in row.documents:
            yield ""
            yield from _document_lines(document)


def _document_lines(document: ShownDocument) -> Iterator[Line]:
    heading = [(f"  {document.id}", "cyan"), (f"  {document.caption()}", "")]
    if document.alarm():
        heading.append((f"  {document.alarm()}", "red"))
    yield heading
    yield [(f"  {document.file}, {document.key}", "dim")]

    margin = ("  │ ", "dim")
    line: Styled = [margin]
    for text, style in _mark_labels(document):
        first, *others = text.split("\n")
        line.append((first, style))
        for other in others:
            yield line
            line = [margin, (other, style)]
    yield line


def _mark_labels(document: ShownDocument) -> Styled:
    """Returns a document's text, with marks around what is trained on."""
    media = iter(document.media)
    styled = []
    for piece in document.pieces:
        if piece.kind == "omitted":
            styled.append((f" … {counted(piece.tokens, 'more token')}", "dim"))
        elif piece.text is None:
            styled.append((f"<{next(media).caption()}, {counted(piece.tokens, 'placeholder')}>", "cyan"))
        elif piece.kind == "context":
            styled.append((piece.text.translate(ESCAPE_MARKS), ""))
        else:
            space, text = piece.split_leading_space()
            if piece.kind != "trained":
                text = f"{piece.input or ''}{ARROW}{text}"
            styled.append((f"{space}{OPEN}{text.translate(ESCAPE_MARKS)}{CLOSE}", COLOURS[piece.kind]))
    return styled
