"""mmdata info"""

from argparse import Namespace
from collections.abc import Iterator

from ..errors import RecipeError
from ..recipe.recipe import Recipe
from ..reports import Report
from ..reports.counts import source_counts, usage_of
from ..reports.streams import open_streams, plan_first_epochs, settled_align, sources_on_disk
from .terminal import Line, bar, counted, table

FATES = {"split": "split", "truncate": "truncated", "crop": "cropped", "drop": "dropped"}


def report(options: Namespace) -> Report:
    recipe = Recipe.load(options.recipe)
    align = settled_align(recipe, options.align)
    rows = options.train_iters * options.global_batch_size if options.train_iters else options.train_samples
    streams = open_streams(recipe, align)
    if rows and "train" not in streams:
        raise RecipeError(f"Recipe {options.recipe} has no train split, so it makes no run. Add a source for training.")
    plan_first_epochs(streams)
    sources, tokenizer = source_counts(recipe, streams), next(iter(streams.values())).tokenizer
    on_disk = sources_on_disk(recipe, next(iter(streams.values())).catalog)
    return {
        "seq_length": recipe.seq_length,
        "later_lengths": [{"from_row": row, "seq_length": length} for row, length in recipe.seq_lengths.items() if row],
        "objective": recipe.objective,
        "layout": recipe.layout,
        "packing": recipe.settled_packing,
        "align": align,
        "tokenizer": tokenizer.name,
        "vocab_size": tokenizer.vocabulary.size,
        "sources": sources,
        "unused_sources": sorted({each.name for each in on_disk} - {each["name"] for each in sources}),
        "run": usage_of(streams["train"], rows) if rows else None,
    }


def lines(report: Report) -> Iterator[Line]:
    yield "Rows of {seq_length:,} slots: {objective}, {layout}, packing {packing}, align {align}.".format_map(report)
    yield from ("From row {from_row:,} they have {seq_length:,}.".format_map(each) for each in report["later_lengths"])
    yield "Tokenizer {tokenizer}, with {vocab_size:,} ids.".format_map(report)
    for source in report["sources"]:
        yield ""
        weight = "" if source["weight"] is None else f", weight {source['weight']:g}"
        yield [(source["name"], "bold"), (weight + "".join(f" in {group}" for group in source["groups"][::-1]), "")]
        yield from _contents(source)
        yield from _losses(source, report["seq_length"])
        yield ""
        yield from _lengths(source)
        yield ""
        splits = [
            (split, each["documents"], each["rows"], each["tokens"], f"{each['fill']:.2%}" if each["rows"] else "-")
            for split, each in source["splits"].items()
        ]
        yield from table([("one epoch", "documents", "rows", "tokens", "fill"), *splits])
    if report["unused_sources"]:
        yield ""
        yield f"Not read, having no weight: {', '.join(report['unused_sources'])}"
    if run := report["run"]:
        yield ""
        yield [(f"A run of {counted(run['rows'], 'row')} has {counted(run['tokens'], 'token')}", "bold")]
        shares = [
            (
                each["name"] + ("" if "epochs" in each else " (group)"),
                *(each["rows"], f"{each['rows'] / run['rows']:.1%}", each["tokens"], f"{each['token_share']:.1%}"),
                f"{each['epochs']:,.3f}" if "epochs" in each else "",
            )
            for each in (*run["groups"], *run["sources"])
        ]
        yield from table([("source", "rows", "share", "tokens", "share", "epochs"), *shares])


def _contents(source: Report) -> Iterator[str]:
    counts = [counted(source[f"{noun}s"], noun) for noun in ("shard", "document", "token")]
    counts += [counted(count, "sound" if kind == "audio" else kind) for kind, count in source["media"].items()]
    yield f"  {', '.join(counts)}"
    if untrained := source["untrained_tokens"]:
        yield f"  {untrained:,} tokens ({untrained / source['tokens']:.1%}) are never labels, such as prompts"
    for bucket in source["buckets"]:
        yield f"  bucket {bucket['size']}: {counted(bucket['documents'], 'document')}"


def _losses(source: Report, seq_length: int) -> Iterator[Line]:
    if (long := source["overlong"])["documents"]:
        fate = f"  longer than {seq_length:,}, and {FATES[long['action']]}: {counted(long['documents'], 'document')}"
        if long["action"] == "truncate" and long["dropped"]:
            fate += f", of which {long['dropped']:,} dropped with no label left"
        lost, gone = long["tokens_lost"], "left out of each epoch" if long["action"] == "crop" else "lost"
        yield [(f"{fate}; {counted(lost, 'token')} ({lost / source['tokens']:.1%}) {gone}", "yellow")] if lost else fate
    if source["filtered"]:
        yield "  filtered out by `where`: {filtered:,} of {samples:,} samples".format_map(source)
    if source["empty"] or source["bad"]:
        yield [("  left out: {empty:,} empty and {bad:,} bad of {samples:,} samples".format_map(source), "yellow")]
    for cause in source["bad_causes"]:
        yield "    {samples:,} like {file}, {key}: {cause}".format_map(cause)
    if source["passed_over"]:
        yield [(f"  passed over: {counted(len(source['passed_over']), 'file')}", "yellow")]
        yield from map("    {file}: {cause}".format_map, source["passed_over"])


def _lengths(source: Report) -> Iterator[str]:
    yield "  lengths: shortest {min:,}, median {median:,}, 95th percentile {p95:,}, longest {max:,}".format_map(
        source["lengths"]
    )
    bins = source["lengths"]["histogram"]
    most = max(each["documents"] for each in bins)
    rows = [("", each["from"], "to", each["to"], each["documents"], bar(each["documents"] / most)) for each in bins]
    yield from table(rows)
