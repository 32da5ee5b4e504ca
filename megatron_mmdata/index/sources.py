"""Opens the sources of a recipe: finds their shards, indexes what is new, and judges the result."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .. import launch
from ..encode.encoder import Encoder
from ..encode.tokenizer import Tokenizer
from ..errors import DataError, shown
from ..formats.paths import find_shards
from ..recipe import Recipe, Source
from .build import Job, build_missing
from .file import Summary, read_summary
from .location import index_folders, index_name, writable_folder
from .shard import IndexedShard, Shard
from .synthetic import is_synthetic, synthetic_shard

log = logging.getLogger("megatron_mmdata")

TOLERATED_BAD = 10
"""So many bad samples never stop a run, unless `max_bad` is 0."""


def open_sources(
    recipe: Recipe, sources: Sequence[Source], tokenizer: Tokenizer, *, budgeted: bool = True
) -> dict[str, list[Shard]]:
    """The shards of each source, by its name."""
    found = {source.name: _look_up(recipe, source, tokenizer) for source in sources if not is_synthetic(source)}
    build_missing([job for entries in found.values() for job, summary in entries if not summary], budgeted=budgeted)
    opened = {}
    for source in sources:
        shards = _shards(found[source.name]) if source.name in found else [synthetic_shard(recipe, source, tokenizer)]
        _judge(recipe, source, tokenizer, shards)
        opened[source.name] = shards
    return opened


def _look_up(recipe: Recipe, source: Source, tokenizer: Tokenizer) -> list[tuple[Job, Summary | None]]:
    encoder = Encoder(recipe, source, tokenizer)
    paths = find_shards(recipe, source)
    folders = index_folders(recipe, paths)
    destination: Path | None = None
    entries: list[tuple[Job, Summary | None]] = []
    for path in paths:
        name = index_name(path, encoder.digest)
        for folder in folders:
            if summary := read_summary(folder / name):
                break
        else:
            folder = destination = destination or writable_folder(folders)
        entries.append((Job(path, folder / name, encoder), summary))
    return entries


def _shards(entries: list[tuple[Job, Summary | None]]) -> list[Shard]:
    shards: list[Shard] = []
    seen: Counter[str] = Counter()
    for number, (job, summary) in enumerate(entries):
        if (summary := summary or read_summary(job.target)) is None:
            raise DataError(
                f"{job.target}, the index of {job.shard}, vanished once built. Check who cleans that folder."
            )
        name = os.path.basename(job.shard)
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        shards.append(IndexedShard(number=number, name=name, path=job.shard, summary=summary, index=job.target))
    return shards


def too_many_bad(bad: int, samples: int, max_bad: float) -> bool:
    return bad > (max(TOLERATED_BAD, max_bad * samples) if max_bad else 0)


def _judge(recipe: Recipe, source: Source, tokenizer: Tokenizer, shards: list[Shard]) -> None:
    def total(field: str) -> int:
        return sum(getattr(shard.summary, field) for shard in shards)

    def listing() -> str:
        lines = (f"\n  {shard.path}, {key}: {cause}" for shard in shards for key, cause in shard.bad_samples())
        return "".join(itertools.islice(lines, TOLERATED_BAD)) + ("\n  ..." if bad > TOLERATED_BAD else "")

    where, records, bad, empty = f"Source {source.name!r}", total("records"), total("bad"), total("empty")
    if too_many_bad(bad, records, recipe.max_bad):
        raise DataError(
            f"{where}: {bad} of its {records} samples are bad, more than `max_bad` ({recipe.max_bad:g}) allows. "
            f"Mend them, or raise `max_bad` to leave them out.{listing()}"
        )
    if total("documents") == 0:
        raise DataError(
            f"{where} ({shards[0].path}) has no usable document: of its {records} samples {empty} are empty and "
            f"{bad} bad. Check `path` and `text`.{listing()}"
        )
    if 2 * total("unknown_tokens") > total("text_tokens"):
        worst = max(shards, key=lambda shard: shard.summary.unknown_tokens)
        raise DataError(
            f"{where}: {total('unknown_tokens') / total('text_tokens'):.0%} of its tokens are unknown (UNK) to the "
            f"tokenizer {tokenizer.name!r}, as in {shown(worst.summary.unknown_sample)} of {worst.path}. "
            + tokenizer.advice(worst.summary.unknown_sample)
        )
    if (bad or empty) and launch.rank() == 0:
        log.warning("%s: left out %d empty and %d bad of %d samples.%s", where, empty, bad, records, listing())
