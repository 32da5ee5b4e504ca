"""mmdata index"""

import os
from argparse import Namespace
from collections.abc import Iterator

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.prune import bytes_freed, remove, unused_files
from ..index.shard import IndexedShard
from ..index.shards import Shards
from ..recipe.recipe import Recipe
from ..reports import Report
from ..reports.counts import totals_of
from ..reports.streams import open_streams, plan_first_epochs, settled_align, sources_on_disk
from ..runtime import process
from .terminal import Line, counted


def report(options: Namespace) -> Report:
    recipes, part = list(map(Recipe.load, [options.recipe, *options.others])), _array_part()
    if options.dry_run and not options.prune:
        raise RecipeError("`--dry-run` lists what `--prune` would remove. Give both.")
    if options.prune and part:
        raise RecipeError("`--prune` needs the whole index. Run it once, outside the Slurm array.")
    aligns = [settled_align(recipe, options.align) for recipe in recipes]
    if part:
        for recipe in recipes:
            catalog = Catalog(recipe.index_spec())
            catalog.build_part(sources_on_disk(recipe, catalog), *part)
        return {"part": {"number": part[0], "count": part[1]}, "align": aligns[0], "sources": []}
    sources, used = [], list[Shards]()
    for recipe, align in zip(recipes, aligns, strict=True):
        catalog = Catalog(recipe.index_spec())
        opened = catalog.open(sources_on_disk(recipe, catalog))
        sources += [_described(shards) | {"align": align} for shards in opened.values()]
        if process.rank() == 0:  # no other rank would keep its counts
            plan_first_epochs(streams := open_streams(recipe, align))
            used += [*opened.values(), *(shards for stream in streams.values() for shards in stream.shards.values())]
    found: Report = {"part": None, "align": aligns[0], "sources": sources}
    if options.prune:
        unused = unused_files(used)
        found["pruned"] = {"files": list(map(str, unused)), "bytes": bytes_freed(unused), "dry_run": options.dry_run}
        remove([] if options.dry_run else unused)
    return found


def _described(shards: Shards) -> Report:
    files = [shard.index for shard in shards if isinstance(shard, IndexedShard)]
    folders, size = sorted({str(file.parent) for file in files}), sum(file.stat().st_size for file in files)
    return {"name": shards.source.name, **totals_of(shards), "index_dirs": folders, "index_bytes": size}


def lines(report: Report) -> Iterator[Line]:
    if part := report["part"]:
        yield f"Part {part['number'] + 1} of {part['count']} is done."
        yield "When all are, run `mmdata index` once outside the array, to check the whole and plan the first epoch."
        return
    for source in report["sources"]:
        counts = ", ".join(counted(source[f"{noun}s"], noun) for noun in ("shard", "document", "token"))
        yield f"{source['name']}: {counts}" + (f"; {source['filtered']:,} filtered out" if source["filtered"] else "")
        if source["index_dirs"]:
            yield f"  {source['index_bytes'] / 1e6:,.1f} MB of index in {' and '.join(source['index_dirs'])}"
    aligns = dict.fromkeys(str(source["align"]) for source in report["sources"])
    yield f"The first epoch is planned for align {' and '.join(aligns)}."
    if pruned := report.get("pruned"):
        yield from (f"  {file}" for file in pruned["files"] if pruned["dry_run"])
        verb = "Would remove" if pruned["dry_run"] else "Removed"
        yield f"{verb} {counted(len(pruned['files']), 'unused file')}, of {pruned['bytes'] / 1e6:,.1f} MB."


def _array_part() -> tuple[int, int] | None:
    """This task's place in a Slurm array of several, from 0, and their number."""
    prefix = "SLURM_ARRAY_TASK_"
    given = {
        name: os.environ[prefix + name] for name in ("ID", "COUNT", "MIN", "MAX", "STEP") if prefix + name in os.environ
    }
    if "ID" not in given or given.get("COUNT") == "1":
        return None
    if "COUNT" in given and all(value.isdecimal() for value in given.values()):
        first, step, count = int(given.get("MIN", 0)), max(1, int(given.get("STEP", 1))), int(given["COUNT"])
        tasks = range(first, first + count * step, step)
        if int(given["ID"]) in tasks and int(given.get("MAX", tasks[-1])) == tasks[-1]:
            return tasks.index(int(given["ID"])), count
    settings = ", ".join(f"{prefix}{name}={value}" for name, value in given.items())
    raise RecipeError(
        f"The Slurm array's tasks are not evenly spaced ({settings}). Use a range, such as `--array 0-63`."
    )
