"""mmdata check"""

from argparse import Namespace
from collections.abc import Iterator

from ..errors import MMDataError, RecipeError
from ..index.catalog import Catalog
from ..plugin.checks import shapes_vary_between_stages
from ..plugin.job import Job
from ..recipe.recipe import Recipe, nearest_multiples
from ..recipe.topology import Topology
from ..reports import Report
from ..reports.faults import Checker
from ..reports.streams import open_streams, settled_align, sources_on_disk
from ..runtime import process
from ..runtime.threads import ThreadPool
from .terminal import Line, Styled, counted

JOB = ("tp", "cp", "pp", "dp", "sequence_parallel", "micro_batch_size", "global_batch_size")
MOST_CHARACTERS, MOST_STRETCHES = 160, 12
"""Of a stretch of a sample, and of a sample. The middle of a longer one is left out."""


def report(options: Namespace) -> Report:
    recipe = Recipe.load(options.recipe)
    job = _job(recipe, options)
    catalog = Catalog(recipe.index_spec())
    workers = None if options.no_decode else ThreadPool(options.workers or process.cores(), "mmdata-check")
    try:
        sources = [
            Checker(catalog=catalog, source=source, workers=workers).report()
            for source in sources_on_disk(recipe, catalog)
        ]
    finally:
        if workers:
            workers.close()
    errors = [error for source in sources for error in source.pop("errors")]
    try:
        if not errors:  # some faults show only when rows are planned
            open_streams(recipe, job["align"] or settled_align(recipe, None))
    except MMDataError as error:
        errors.append(str(error))
    ok = not (errors or job["errors"] or any(source["bad"] or _is_misread(source) for source in sources))
    return {"ok": ok, "objective": recipe.objective, "sources": sources, "errors": errors, "job": job}


def _job(recipe: Recipe, options: Namespace) -> Report:
    """Whether the recipe suits the parallel layout and the batch sizes."""
    sizes = {f"{axis}_size": getattr(options, axis) for axis in ("tp", "cp", "pp", "dp")}
    align, errors, notes = None, [], []
    try:
        align = settled_align(recipe, options.align, Topology(**sizes, sequence_parallel=options.sequence_parallel))
    except RecipeError as error:
        errors.append(str(error))
    micro, whole = options.micro_batch_size, options.global_batch_size
    if whole and whole % (stride := micro * options.dp):
        errors.append(
            f"A step of {whole} rows is not whole micro-batches of {micro} on each of {options.dp} dp ranks. "
            f"Use `--global-batch-size` {nearest_multiples(whole, stride)}."
        )
    for row in (row for row in recipe.seq_lengths if whole and row % whole):
        notes.append(f"`seq_length` changes at row {row:,}, inside a step. Megatron can change it only between two.")
    if recipe.buckets:
        if (run := recipe.bucket_run) % micro:
            errors.append(
                f"Micro-batches of {micro} rows would mix buckets, since `image.bucket_run` is {run}. "
                f"Use `image.bucket_run` {nearest_multiples(run, micro)}."
            )
        elif whole and run % whole:
            notes.append(f"A step can mix buckets, since its {whole} rows do not divide `image.bucket_run` ({run}).")
    if shapes_vary_between_stages(Job(pipeline_model_parallel_size=options.pp, micro_batch_size=micro), recipe):
        notes.append(
            "The pipeline stages need `variable_seq_lengths`. The runner sets it; a script of your own must too."
        )
    return {name: getattr(options, name) for name in JOB} | {"align": align, "errors": errors, "notes": notes}


def _is_misread(source: Report) -> bool:
    return bool(source["wrong_labels"] or source["unused"] or source["spells_tokens"])


def _source_lines(source: Report, objective: str) -> Iterator[Line]:
    decoded = f", {source['decoded']:,} media decoded" if source["decoded"] else ""
    yield [
        (source["name"], "bold"),
        (f": {counted(source['samples'], 'sample')}{decoded}, {len(source['bad']):,} bad", ""),
    ]
    yield from ("  {file}, {key}: {cause}".format_map(sample) for sample in source["bad"])
    if source["shown"]:
        marked = "what may be masked and predicted" if objective == "mlm" else "what is trained on"
        yield f"  Its first samples, with {marked} in [[ ]]:"
    for sample in source["shown"]:
        for number, stretches in enumerate(sample["text"]):
            part = f", sequence {number + 1} of {sample['sequences']}" if sample["sequences"] > 1 else ""
            part = (", chosen", ", rejected")[number] if sample["paired"] else part
            yield [(f"    {sample['key']}{part}: ", "dim"), *_marked(stretches)]
    if source["wrong_labels"]:
        remedy = "Mend the chat template, or name another as `chat_template`."
        yield [(f"  Wrong labels in {counted(source['wrong_labels'], 'sample')}. {remedy}", "red")]
        yield from ("    {file}, {key}: {cause}".format_map(sample) for sample in source["wrong"])
    for phrase, count in source["unused"].items():
        yield [(f"  Not used in {counted(count, 'sample')}: {phrase}.", "red")]
    if source["spells_tokens"]:
        remedy = "Add `special_strings: tokens` if a template has rendered them, or else `special_strings: text`."
        yield [(f"  Most of its samples spell out special tokens, which are trained on as letters. {remedy}", "red")]


def _marked(stretches: list[Report]) -> Styled:
    styled = []
    for stretch in stretches:
        text, half = stretch["text"], MOST_CHARACTERS // 2
        text = text if len(text) <= MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
        styled.append((f"[[{text}]]", "green") if stretch["trained"] else (text, ""))
    half = MOST_STRETCHES // 2
    return styled if len(styled) <= MOST_STRETCHES else [*styled[:half], (" ... ", "dim"), *styled[-half:]]


def lines(report: Report) -> Iterator[Line]:
    for source in report["sources"]:
        yield from _source_lines(source, report["objective"])
    job = report["job"]
    layout = "tp {tp}, cp {cp}, pp {pp}, dp {dp}".format_map(job)
    if job["sequence_parallel"]:
        layout += ", sequence parallelism"
    layout += f" and micro-batches of {job['micro_batch_size']}"
    yield (
        f"The recipe does not suit {layout}."
        if job["errors"]
        else f"The recipe suits {layout}, with align {job['align']}."
    )
    yield from (f"  {note}" for note in job["notes"])
    yield from ([(f"  {error}", "red")] for error in job["errors"])
    yield from ([(f"A run would stop. {error}", "red")] for error in report["errors"])
    if report["ok"]:
        yield [("No fault was found.", "green")]
    elif not report["errors"] and not job["errors"]:
        if any(source["bad"] for source in report["sources"]):
            yield [("A run would go on without the bad samples: `max_bad` allows so many.", "yellow")]
        if any(map(_is_misread, report["sources"])):
            yield [("A run would go on, but would not train on what the data says.", "red")]
