"""mmdata bench"""

from argparse import Namespace
from collections.abc import Iterator

from ..recipe.recipe import Recipe
from ..reports import Report
from ..reports.speed import measure, workers_for
from ..reports.streams import settled_align
from .terminal import Line, bar, counted, table

STAGES = {
    "plan": "shuffle, pack and blend",
    "read": "read tokens from the index",
    "decode": "read, decode and resize media",
    "expand": "make tensors (a GPU does this, if there is one)",
}


def report(options: Namespace) -> Report:
    recipe, size = Recipe.load(options.recipe), options.micro_batch_size
    found = measure(recipe, settled_align(recipe, options.align), size, options.workers, options.seconds)
    if not options.step_time:
        return found | {"need": None}
    rows = options.global_batch_size / options.dp if options.global_batch_size else size
    step = {"step_time": options.step_time, "rows_per_step": rows}
    return found | {"need": step | workers_for(found["trials"], rows / options.step_time)}


def lines(report: Report) -> Iterator[Line]:
    size = f"{counted(report['micro_batch_size'], 'row')} of {report['seq_length']:,}"
    yield f"One rank on {counted(report['cores'], 'core')}, with micro-batches of {size}."
    yield f"Opening the data and reading the first took {report['start_seconds']:.2f} s."
    yield ""
    rates = [
        (each["workers"], _rate(each["rows_per_second"]), _rate(each["tokens_per_second"])) for each in report["trials"]
    ]
    yield from table([("workers", "rows/s", "tokens/s"), *rates], left=0)
    yield ""
    stages = report["seconds_per_row"]
    total = sum(stages.values())
    yield [(f"Where a row's {total * 1e3:.3g} ms go, in one thread", "bold")]
    yield from table([(STAGES[name], f"{spent / total:.0%}", bar(spent / total)) for name, spent in stages.items()])
    if need := report["need"]:
        yield ""
        yield (
            f"A rank that takes {need['rows_per_step']:g} rows in a step of {need['step_time']:g} s "
            f"needs {_rate(need['rows_per_second'])} rows/s."
        )
        if need["measured"]:
            yield [(f"That was reached with {counted(need['workers'], 'worker')}.", "green")]
        else:
            estimate = f"It takes at least {counted(need['workers'], 'worker')}, each with a core of its own"
            yield [(f"No trial with workers reached that. {estimate}; this is an estimate.", "yellow")]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
