"""`mmdata index` builds the index and plans the first epoch. `info` and `check` open a recipe's data as it does."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..errors import RecipeError
from .base import INLINE, Line, add_align, add_json, add_recipe, counted, print_report, settled_align, stdout_to_stderr
from .cluster import ArrayTask, building, do_own_share, find_array_task

if TYPE_CHECKING:
    from ..index.shards import Shards
    from ..recipe.recipe import Recipe
    from ..stream.stream import Stream

SUMMARY = "build the index and plan the first epoch, ahead of a job"
EXAMPLES = """
    mmdata index recipe.yaml
    mmdata index --prune web.yaml chat.yaml
    torchrun --nproc-per-node 8 --no-python mmdata index recipe.yaml
    sbatch --array 0-63 --wait --wrap 'mmdata index recipe.yaml' && mmdata index recipe.yaml
    mmdata index recipe.yaml --ray ray-head:6379
"""
QUICK_DOCUMENTS = 100_000
"""A source of so few documents is planned too soon for anyone to watch the progress."""


@dataclass(frozen=True, kw_only=True)
class Totals:
    """What the known units of a source hold together."""

    shards: int
    samples: int
    documents: int
    empty: int
    bad: int
    filtered: int
    tokens: int

    @classmethod
    def of(cls, shards: Shards) -> Totals:
        total = shards.total
        return cls(
            shards=len(shards.files),
            samples=total.records,
            documents=total.documents + total.breaks,
            empty=total.empty,
            bad=total.bad,
            filtered=total.filtered,
            tokens=total.tokens,
        )

    def in_words(self) -> str:
        return (
            f"{counted(self.shards, 'shard')}, {counted(self.documents, 'document')}, {counted(self.tokens, 'token')}"
        )


@dataclass(frozen=True, kw_only=True)
class IndexedSource:
    """A source's size, and the place and size of its index."""

    name: str
    totals: Totals = field(metadata=INLINE)
    index_dirs: list[str]
    index_bytes: int
    align: int


@dataclass(frozen=True, kw_only=True)
class Pruned:
    """The files that `--prune` has removed, or would remove."""

    files: list[str]
    bytes: int
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class IndexReport:
    """What `mmdata index` prints. A task of an array has a `part`, and `sources` only if it was the last to end."""

    part: ArrayTask | None
    align: int
    sources: list[IndexedSource]
    pruned: Pruned | None = None


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    add_json(parser)
    parser.add_argument("others", nargs="*", metavar="RECIPE", help="more recipes")
    add_align(parser)
    parser.add_argument(
        "--checkpoint", metavar="PATH", help="index for the run that resumes from this checkpoint or state"
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="index on a Ray cluster, by default the one that is running",
    )
    parser.add_argument(
        "--prune", action="store_true", help="then remove from their index folders all that none of them uses"
    )
    parser.add_argument("--dry-run", action="store_true", help="with --prune: list that, and remove nothing")


def run(options: Namespace) -> int:
    from ..runtime import process

    with stdout_to_stderr():
        report = _index(options)
    if process.rank() == 0:
        print_report(report, _lines(report), as_json=options.json)
    return 0


def _index(options: Namespace) -> IndexReport:
    from ..index.catalog import Catalog, let_stand_alone
    from ..recipe.recipe import Recipe
    from ..runtime import process
    from ..stream.earlier_stage import settled
    from ..stream.sources import find_whole

    recipes = [settled(Recipe.load(path), options.checkpoint) for path in (options.recipe, *options.others)]
    array_task = find_array_task()
    _check_options(options, array_task)
    aligns = [settled_align(recipe, options.align) for recipe in recipes]

    sources = []
    in_use: list[Shards] = []
    with building(options.ray) as build:
        for recipe, align in zip(recipes, aligns, strict=True):
            catalog = Catalog(recipe.index_spec())
            found = find_whole(recipe, catalog)
            if not do_own_share(found, array_task):
                continue
            catalog.complete(found, build)
            let_stand_alone(found)
            sources += [_describe(shards, align) for shards in found]
            if process.rank() == 0:  # no other rank would save its counts of rows
                streams = open_streams(recipe, align)
                plan_first_epochs(streams)
                in_use += found
                for stream in streams.values():
                    in_use += stream.shards.values()
    pruned = _prune(in_use, options.dry_run) if options.prune else None
    return IndexReport(part=array_task, align=aligns[0], sources=sources, pruned=pruned)


def _check_options(options: Namespace, array_task: ArrayTask | None) -> None:
    if options.dry_run and not options.prune:
        raise RecipeError("`--dry-run` lists what `--prune` would remove. Give both.")
    if options.prune and array_task:
        raise RecipeError("`--prune` needs the whole index. Run it once, outside the Slurm array.")


def _describe(shards: Shards, align: int) -> IndexedSource:
    return IndexedSource(
        name=shards.source.name,
        totals=Totals.of(shards),
        index_dirs=_places_of(shards),
        index_bytes=shards.index_bytes,
        align=align,
    )


def _places_of(shards: Shards) -> list[str]:
    """Returns the URL or the folders in which a source's index lies."""
    if shards.is_remote:
        return list(shards.store.places) if shards.index_bytes else []
    return sorted({str(shard.index.parent) for shard in shards.examples() if shard.index})


def _prune(in_use: list[Shards], dry_run: bool) -> Pruned:
    from ..index.prune import unused_files

    unused = unused_files(in_use)
    files = [store.where(file.name) for store, file in unused]
    pruned = Pruned(files=files, bytes=sum(file.size for _, file in unused), dry_run=dry_run)
    if not dry_run:
        for store, file in unused:
            store.delete(file)
    return pruned


def open_streams(recipe: Recipe, align: int) -> dict[str, Stream]:
    """Returns the fully indexed stream of each split that has sources."""
    from ..recipe.sections import SPLITS
    from ..stream.splits import sources_in
    from ..stream.stream import Stream

    return {split: Stream(recipe, split, align=align, indexing="all") for split in SPLITS if sources_in(recipe, split)}


def plan_first_epochs(streams: dict[str, Stream]) -> None:
    """Plans each source's first epoch, and saves the counts of rows beside the index, where a job finds them."""
    from ..runtime.progress import Progress

    plans = []
    sizes = []
    for stream in streams.values():
        for subset in stream.plan.subsets:
            if subset.source in stream.shards and not subset.plan.is_empty():
                plans.append(subset.plan)
                sizes.append(stream.shards[subset.source].total.documents)

    with Progress("planning", sum(sizes), " documents") as progress:
        for plan, documents in zip(plans, sizes, strict=True):
            before = progress.n
            rows = 1
            while documents > QUICK_DOCUMENTS:  # it is planned a little at a time, only to move the bar
                share_done = plan.progress(rows)[0]
                if share_done >= 0.98:
                    break
                progress.update(before + int(share_done * documents) - progress.n)
                rows += 1 + int(0.01 * rows / share_done)  # about a hundredth of the epoch
            plan.epoch_rows()
            progress.update(before + documents - progress.n)
    for stream in streams.values():
        stream.plan.save()


def _lines(report: IndexReport) -> Iterator[Line]:
    if report.part:
        yield f"Part {report.part.number + 1} of {report.part.count} is done."
    if not report.sources:
        yield "The last part to end completes the index. If one has failed, run `mmdata index` once outside the array."
        return
    for source in report.sources:
        filtered = f"; {source.totals.filtered:,} filtered out" if source.totals.filtered else ""
        yield f"{source.name}: {source.totals.in_words()}{filtered}"
        if source.index_dirs:
            yield f"  {source.index_bytes / 1e6:,.1f} MB of index in {' and '.join(source.index_dirs)}"
    aligns = dict.fromkeys(str(source.align) for source in report.sources)
    yield f"The first epoch is planned for align {' and '.join(aligns)}."

    pruned = report.pruned
    if pruned:
        if pruned.dry_run:
            for file in pruned.files:
                yield f"  {file}"
        verb = "Would remove" if pruned.dry_run else "Removed"
        yield f"{verb} {counted(len(pruned.files), 'unused file')}, of {pruned.bytes / 1e6:,.1f} MB."
