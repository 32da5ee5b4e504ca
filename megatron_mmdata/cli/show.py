"""`mmdata show` prints the documents, text and labels of some rows, or writes them as a page.

This module finds which rows are meant. `rows` describes them, `losses` describes a step's worst documents, and `page`
makes the HTML.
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
    counted,
    print_report,
    settled_align,
    stdout_to_stderr,
    whole_number,
)

if TYPE_CHECKING:
    from ..loader.loss_record import LossRecord
    from ..plugin.checkpoint import JobStart, Record
    from ..stream.fingerprint import Fingerprint
    from ..stream.stream import Stream
    from .losses import ShownLosses
    from .page import Page
    from .rows import ShownDocument, ShownRow

log = logging.getLogger("megatron_mmdata")

SUMMARY = "show the documents, text and labels of a row or a step, and a step's worst documents"
EXAMPLES = """
    mmdata show recipe.yaml --row 7
    mmdata show --step 81204 --checkpoint checkpoints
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
    first_row: int | None
    row_count: int
    rows: list[ShownRow]
    """The text of a step whose `losses` are known has no rows, so they are not read for it."""
    losses: ShownLosses | None
    spikes: list[int] | None
    """These are the steps at which the run's loss has a spike, if it has recorded its losses."""
    remarks_on_losses: list[str]

    def title(self) -> str:
        first = self.first_row
        if first is None:
            return f"Step {self.step}"
        rows = f"row {first}" if self.row_count == 1 else f"rows {first} to {first + self.row_count - 1}"
        return f"Step {self.step}: {rows}" if self.step else f"The {self.split} split, {rows}"

    def remarks(self) -> Iterator[str]:
        """Yields the assumptions under which these are the rows that were asked for."""
        if self.step and self.row_count:
            sizes = "" if self.ranks_from == "checkpoint" else ", at a constant global batch size"
            yield f"Steps count as in Megatron's log, where iteration 1 is the first{sizes}."
        if self.ranks_from == "flag":
            yield "Ranks are as a Loader deals with its default cost. For a run of Megatron's, pass only --checkpoint."
        yield f"align {self.align}, {ALIGN_ORIGINS[self.align_from]}."
        yield from self.remarks_on_losses


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", metavar="RECIPE", nargs="?", help="a recipe file (default: that of --checkpoint's run)"
    )
    add_json(parser)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--row", type=whole_number(0, MAX_ROWS), metavar="G", help="counted from 0 (default: 0)")
    add_count(place, "--step", "counted as in Megatron's log: iteration 1 is the first")
    add_count(parser, "--count", "how many rows, from --row on (default: 1)")
    add_count(parser, "--global-batch-size", "rows in a step")
    add_count(parser, "--dp", "say which of so many ranks gets each row from a Loader that deals steps")
    add_count(parser, "--micro-batch-size", "of that Loader (default: 1)")
    parser.add_argument("--split", choices=("train", "valid", "test"), default="train", help="default: train")
    parser.add_argument(
        "--checkpoint",
        metavar="DIR",
        help="the run's --save folder: gives the losses, `align`, steps and ranks, and checks the recipe",
    )
    add_align(parser)
    parser.add_argument(
        "--max-tokens",
        type=whole_number(0),
        metavar="N",
        help="of each document's text (default: all, or 200 of the worst)",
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
    if not options.recipe and not options.checkpoint:
        refuse("the following arguments are required: RECIPE")
    if options.step and not options.global_batch_size and not options.checkpoint:
        refuse("--step needs --global-batch-size")
    if options.step and (options.count or options.split != "train"):
        refuse("--step is a whole step of the train split, so --count and --split go only with --row")
    wants_ranks = options.dp or options.micro_batch_size
    if wants_ranks and not (options.dp and options.global_batch_size and options.split == "train"):
        refuse("ranks are shown for the train split, with --dp and --global-batch-size or with --checkpoint")


def _show(options: Namespace) -> ShowReport:
    from ..recipe.recipe import Recipe
    from ..stream.defaults import as_resumed
    from ..stream.resume import Resume
    from ..stream.stream import Stream
    from .losses import describe_losses
    from .page import Page

    record, loss_record = _read_checkpoint(options) if options.checkpoint else (None, None)
    recipe_file = options.recipe or _recipe_of_run(options.checkpoint, loss_record)
    step_losses = loss_record.step(options.step) if loss_record and options.step else None
    starts, ranks_from = _job_starts(options, record)
    numbers = _row_numbers(options, starts, may_be_unknown=step_losses is not None)

    recipe = replace(Recipe.load(recipe_file), max_bad=1.0)  # a bad sample is shown as one, and stops nothing
    saved = _saved_streams(options, record, numbers) if record and numbers else []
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
    elif loss_record and loss_record.align:
        recipe = recipe.with_align(loss_record.align)
        align_from = "checkpoint"
    else:
        align_from = "assumed" if recipe.align == "auto" else "recipe"
    align = settled_align(recipe, options.align)
    stream = Stream(recipe, options.split, align=align, indexing="on_demand", resume=resume)

    warning = None
    longest = recipe.seq_length
    if options.split == "train":
        warning = _warn_of_changes(stream, saved, numbers)
        longest = max((recipe.seq_length_at(number) for number in numbers), default=longest)

    def open_unblanked() -> Stream:
        return Stream(replace(recipe, exclude_keeps_inputs=True), align=align, indexing="on_demand", resume=resume)

    losses = describe_losses(step_losses, stream, open_unblanked, options.max_tokens) if step_losses else None
    page = Page(longest) if options.html else None
    if page and loss_record:
        page.add_plots(loss_record, options.step)
    if page and losses:
        page.add_worst(losses)
    needs_rows = losses is None or options.json or options.html
    rows = _read_rows(stream, starts, numbers, options.max_tokens, page) if needs_rows else []

    report = ShowReport(
        recipe=recipe_file,
        step=options.step,
        split=options.split,
        objective=recipe.objective,
        seq_length=recipe.seq_length,
        align=stream.align,
        align_from=align_from,
        warning=warning,
        ranks_from=ranks_from,
        html=options.html,
        first_row=numbers.start if numbers else None,
        row_count=len(numbers),
        rows=rows,
        losses=losses,
        spikes=[spike.step for spike in loss_record.spikes()] if loss_record else None,
        remarks_on_losses=list(_remarks_on_losses(loss_record, options.step)),
    )
    if page:
        _write_page(page, report, options.html)
    return report


def _read_rows(
    stream: Stream, starts: Sequence[JobStart], numbers: range, max_tokens: int | None, page: Page | None
) -> list[ShownRow]:
    """Describes some rows, and adds them to the page if there is one."""
    from ..runtime.progress import Progress
    from ..stream.previews import pictures_of
    from .drawing import OutlineFinder
    from .rows import RowReader, placements_of

    reader = RowReader(stream, max_tokens)
    finder = OutlineFinder(stream)
    rows = []
    with Progress("reading", len(numbers), " rows") as progress:
        for number, placement in zip(numbers, placements_of(stream, starts, numbers), strict=True):
            batch = stream[number]
            row = reader.describe(batch, placement)
            rows.append(row)
            if page:
                found = map(finder.outlines, row.documents, stream.reader.segments([number]))
                page.add(row, pictures_of(batch, stream), [in_item for in_document in found for in_item in in_document])
            progress.update()
    return rows


def _read_checkpoint(options: Namespace) -> tuple[Record | None, LossRecord | None]:
    """Returns the records of the stream and of the losses, from a run's folder or from one checkpoint in it.

    A loop of one's own keeps only the second.
    """
    from ..loader.loss_record import read_losses
    from ..plugin.checkpoint import FILE, read_record

    folder = Path(options.checkpoint)
    run_folder = folder.parent if folder.name.startswith(("iter_", "checkpoint-")) else folder
    record = read_record(folder) or read_record(run_folder)
    losses = read_losses(run_folder)
    if losses is not None and not losses.steps:
        losses = None
    if record is None and losses is None:
        raise RecipeError(
            f"{options.checkpoint} has no {FILE} and no record of losses. Give `--checkpoint` the run's `--save` "
            "folder or a LossMeter's `save`, or use `--align`."
        )
    if record and options.align:
        options.parser.error("argument --align: not allowed with argument --checkpoint, which records it")
    return record, losses


def _recipe_of_run(checkpoint: str, losses: LossRecord | None) -> str:
    if losses is None or losses.recipe is None or not Path(losses.recipe).is_file():
        raise RecipeError(
            f"{checkpoint} names no recipe file that exists. Give it: mmdata show RECIPE --checkpoint ..."
        )
    return losses.recipe


def _remarks_on_losses(record: LossRecord | None, step: int | None) -> Iterator[str]:
    from .losses import spikes_remark

    if record is None:
        return
    yield spikes_remark(record)
    last = record.steps[-1].step
    if step and step > last:
        yield f"The record of losses ends at step {last}, so this step's documents are not ranked."
    elif step and record.step(step) is None:
        yield "This step's documents are not ranked. The record keeps the latest steps and the spikes among the others."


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


def _row_numbers(options: Namespace, starts: Sequence[JobStart], *, may_be_unknown: bool) -> range:
    """Returns the rows that `--row` and `--count` or `--step` ask for, or none if unknown. Steps count from 1."""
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
    if not size and may_be_unknown:
        return range(0)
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
    if report.losses:
        yield from _worst_lines(report.losses)
        if report.row_count:
            yield ""
            yield f"For all of the step's documents, pass --row {report.first_row} --count {report.row_count}."
    for row in report.rows:
        yield ""
        yield [(f"Row {row.row}", "bold"), (f": {row.caption()}", "")]
        for document in row.documents:
            yield ""
            yield from _document_lines(document)


def _worst_lines(losses: ShownLosses) -> Iterator[Line]:
    yield ""
    yield f"{losses.caption()} These were its worst documents."
    for rank, ranked in enumerate(losses.worst, 1):
        yield ""
        yield [(f"{rank}.", "bold"), (f" {losses.caption_of(ranked)}", "")]
        if ranked.document:
            yield from _document_lines(ranked.document)
        else:
            yield [(f"  {ranked.id}", "cyan"), ("  is no longer in this row, so its text is not shown", "red")]
    yield ""
    yield "To exclude those at fault, add their lines to the recipe, and resume from a checkpoint before this step."
    yield ""
    yield from losses.exclude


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
