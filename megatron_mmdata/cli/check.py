"""`mmdata check` lists the faults of a recipe's data, and tries the recipe against a job's parallel layout.

The reading and decoding are in `checker`.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import DataError, MMDataError, RecipeError, scrub
from .base import (
    FAILED,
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
from .index import open_streams

if TYPE_CHECKING:
    from ..encode.review import Stretch
    from ..recipe.recipe import Recipe
    from .checker import ShownSample, SourceCheck

SUMMARY = "decode everything, show what is trained, list the faults, and try a parallel layout"
EXAMPLES = """
    mmdata check pictures.yaml
    mmdata check recipe.yaml --no-decode --tp 4 --cp 2 --sequence-parallel
"""
PARALLELISMS = {"tp": "tensor", "cp": "context", "pp": "pipeline", "dp": "data"}
# The middle of a longer stretch of text, and of a sample with more stretches, is not printed.
MAX_CHARACTERS = 160
MAX_STRETCHES = 12


@dataclass(frozen=True, kw_only=True)
class JobCheck:
    """A job's layout and batch sizes, with the `errors` that would stop it on this recipe."""

    tp: int
    cp: int
    pp: int
    dp: int
    sequence_parallel: bool
    micro_batch_size: int
    global_batch_size: int | None
    align: int | None
    errors: list[str]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """What `mmdata check` prints. The `errors` are the faults of the data that would stop a run."""

    ok: bool
    objective: str
    sources: list[SourceCheck]
    errors: list[str]
    job: JobCheck


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)
    parser.add_argument(
        "--no-decode", action="store_true", help="decode no media, no ids of a .bin, and only the first chats"
    )
    parser.add_argument(
        "--workers", type=whole_number(1, 1024), metavar="N", help="threads (default: one for each core)"
    )
    job = parser.add_argument_group("the job that the recipe must suit")
    for axis, name in PARALLELISMS.items():
        add_count(job, f"--{axis}", f"the {name}-parallel size", default=1)
    job.add_argument("--sequence-parallel", action="store_true", help="as in Megatron")
    add_count(job, "--micro-batch-size", "rows in a micro-batch", default=1)
    add_count(job, "--global-batch-size", "rows in a step")
    add_align(job, "as --cp needs")


def run(options: Namespace) -> int:
    with stdout_to_stderr():
        report = _check(options)
    print_report(report, _lines(report), as_json=options.json)
    return 0 if report.ok else FAILED


def _check(options: Namespace) -> CheckReport:
    from ..index.catalog import Catalog
    from ..recipe.recipe import Recipe
    from ..runtime import process
    from ..runtime.threads import ThreadPool
    from ..stream.earlier_stage import settled
    from ..stream.sources import find_whole
    from .checker import SourceChecker

    recipe = Recipe.load(options.recipe)
    job = _check_job(recipe, options)
    recipe_of_run = settled(recipe)
    catalog = Catalog(recipe_of_run.index_spec())
    decoders = None if options.no_decode else ThreadPool(options.workers or process.cores(), "mmdata-check")
    sources = []
    errors: list[str] = []
    try:
        for source in recipe_of_run.sources:
            try:
                found = find_whole(recipe_of_run, catalog, [source])  # a retired source may be gone
            except DataError as error:
                errors.append(str(error))
                continue
            for shards in found:
                checker = SourceChecker(catalog, shards, decoders)
                sources.append(checker.check())
                errors += checker.errors
    finally:
        if decoders:
            decoders.close()

    if not errors:
        errors = _try_batches(recipe, job)
    has_faults = any(source.bad or source.review.wrong_labels for source in sources)
    ok = not (errors or job.errors or has_faults)
    return CheckReport(ok=ok, objective=recipe.objective, sources=sources, errors=errors, job=job)


def _try_batches(recipe: Recipe, job: JobCheck) -> list[str]:
    """Starts each split as a job would, builds a micro-batch from each of its sources, and returns what went wrong."""
    from ..recipe.topology import Topology
    from ..stream.stream import Stream

    align = job.align or settled_align(recipe, None)
    try:
        streams = open_streams(recipe, align)
    except MMDataError as error:
        return [str(error)]

    topology = Topology() if job.errors else Topology(cp_size=job.cp)
    errors = []
    for split, stream in streams.items():
        sources_with_rows = {subset.source for subset in stream.plan.subsets}
        for name in sorted(sources_with_rows & stream.shards.keys()):
            try:
                alone = Stream(recipe, split, align=align, once=True, source=name)
                builder = alone.builder(topology)
                builder.expand(alone.reader.read(builder, range(1 if recipe.buckets else job.micro_batch_size)))
            except MMDataError as error:
                errors.append(str(error))
            except Exception as error:  # a processor or a `transform` may raise anything
                errors.append(f"Source {name!r}: no batch can be built ({type(error).__name__}: {scrub(error)}).")
    return list(dict.fromkeys(errors))


def _check_job(recipe: Recipe, options: Namespace) -> JobCheck:
    """Checks whether the recipe suits the parallel layout and the batch sizes."""
    from ..plugin.checks import shapes_vary_between_stages
    from ..plugin.job import Job
    from ..recipe.recipe import nearest_multiples
    from ..recipe.topology import Topology

    errors = []
    notes = []
    align = None
    topology = Topology(
        tp_size=options.tp,
        cp_size=options.cp,
        pp_size=options.pp,
        dp_size=options.dp,
        sequence_parallel=options.sequence_parallel,
    )
    try:
        align = settled_align(recipe, options.align, topology)
    except RecipeError as error:
        errors.append(str(error))

    micro_batch = options.micro_batch_size
    step = options.global_batch_size
    if step:
        if step % (micro_batch * options.dp):
            errors.append(
                f"A step of {step} rows is not whole micro-batches of {micro_batch} on each of {options.dp} dp ranks. "
                f"Use `--global-batch-size` {nearest_multiples(step, micro_batch * options.dp)}."
            )
        for row in recipe.seq_lengths:
            if row % step:
                notes.append(
                    f"`seq_length` changes at row {row:,}, inside a step. Megatron can change it only between two."
                )

    if recipe.buckets:
        bucket_run = recipe.bucket_run
        if bucket_run % micro_batch:
            errors.append(
                f"Micro-batches of {micro_batch} rows would mix buckets, since `image.bucket_run` is {bucket_run}. "
                f"Use `image.bucket_run` {nearest_multiples(bucket_run, micro_batch)}."
            )
        elif step and bucket_run % step:
            notes.append(
                f"A step can mix buckets, since its {step} rows do not divide `image.bucket_run` ({bucket_run})."
            )

    if shapes_vary_between_stages(Job(pipeline_model_parallel_size=options.pp, micro_batch_size=micro_batch), recipe):
        notes.append(
            "The pipeline stages need `variable_seq_lengths`. The runner sets it; a script of your own must too."
        )
    return JobCheck(
        tp=options.tp,
        cp=options.cp,
        pp=options.pp,
        dp=options.dp,
        sequence_parallel=options.sequence_parallel,
        micro_batch_size=micro_batch,
        global_batch_size=step,
        align=align,
        errors=errors,
        notes=notes,
    )


def _lines(report: CheckReport) -> Iterator[Line]:
    for source in report.sources:
        yield from _source_lines(source, report.objective)
    yield from _job_lines(report.job)
    for error in report.errors:
        yield [(f"A run would stop. {error}", "red")]

    if report.ok:
        yield [("No fault was found.", "green")]
    elif not report.errors and not report.job.errors:
        if any(source.review.wrong_labels for source in report.sources):
            yield [("A start reviews only a sample of the chats, and would train on these wrong labels.", "red")]
        else:
            yield [("A run would go on without the bad samples: `max_bad` allows so many.", "yellow")]


def _job_lines(job: JobCheck) -> Iterator[Line]:
    layout = f"tp {job.tp}, cp {job.cp}, pp {job.pp}, dp {job.dp}"
    if job.sequence_parallel:
        layout += ", sequence parallelism"
    layout += f" and micro-batches of {job.micro_batch_size}"
    if job.errors:
        yield f"The recipe does not suit {layout}."
    else:
        yield f"The recipe suits {layout}, with align {job.align}."
    for note in job.notes:
        yield f"  {note}"
    for error in job.errors:
        yield [(f"  {error}", "red")]


def _source_lines(source: SourceCheck, objective: str) -> Iterator[Line]:
    from ..encode.review import REMEDY

    decoded = f", {source.decoded:,} media decoded" if source.decoded else ""
    yield [(source.name, "bold"), (f": {counted(source.samples, 'sample')}{decoded}, {len(source.bad):,} bad", "")]
    for fault in source.bad:
        yield f"  {fault}"

    review = source.review
    if review.shown:
        marked = "what may be masked and predicted" if objective == "mlm" else "what is trained on"
        yield f"  Its first samples, with {marked} in [[ ]]:"
    for sample in review.shown:
        yield from _sample_lines(sample)
    if review.wrong_labels:
        yield [(f"  Wrong labels in {counted(review.wrong_labels, 'sample')}. {REMEDY}", "red")]
        for fault in review.wrong:
            yield f"    {fault}"


def _sample_lines(sample: ShownSample) -> Iterator[Line]:
    for number, stretches in enumerate(sample.text):
        name = sample.key
        if sample.paired:
            name += ", chosen" if number == 0 else ", rejected"
        elif sample.sequences > 1:
            name += f", sequence {number + 1} of {sample.sequences}"
        yield [(f"    {name}: ", "dim"), *_mark_trained(stretches)]


def _mark_trained(stretches: list[Stretch]) -> Styled:
    """Returns a sequence's text, shortened, with [[ ]] around what is trained on."""
    styled = []
    for stretch in stretches:
        text = stretch.text
        if len(text) > MAX_CHARACTERS:
            half = MAX_CHARACTERS // 2
            text = f"{text[:half]} ... {text[-half:]}"
        styled.append((f"[[{text}]]", "green") if stretch.trained else (text, ""))
    if len(styled) <= MAX_STRETCHES:
        return styled
    half = MAX_STRETCHES // 2
    return [*styled[:half], (" ... ", "dim"), *styled[-half:]]
