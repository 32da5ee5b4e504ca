"""Opens the sources of a recipe: finds their shards, indexes what is new, and judges the result."""

import contextlib
import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .. import launch
from ..encode.attachments import MISSING_FILE
from ..encode.encoder import Encoder
from ..encode.tokenizer import Tokenizer
from ..errors import DataError, shown
from ..formats.paths import declared_splits, find_shards
from ..formats.records import ShardFile
from ..media.modality import Modality
from ..recipe import Recipe, Source
from ..storage.files import status_of
from ..storage.urls import file_name, is_url
from .build import Job, build_missing
from .file import Summary, is_intact, read_summary
from .location import index_folders, index_name, writable_folder
from .shard import IndexedShard, Shard
from .synthetic import is_synthetic, synthetic_shard

log = logging.getLogger("megatron_mmdata")

TOLERATED_BAD = 10
"""So many bad samples never stop a run, unless `max_bad` is 0."""


CHECKED_BYTES = 1 << 26
"""So much of a source's index is checked against its checksums at each start. `mmdata index` checks all."""


def sources_in(recipe: Recipe, split: str) -> list[Source]:
    """The sources that may have documents in a split."""
    by_recipe, found = recipe.sources_of(split), []
    for source in recipe.sources:
        declared = set() if is_synthetic(source) or source.split else declared_splits(recipe, source)
        found += [source] if (split in declared if declared else source in by_recipe) else []
    return found


def open_sources(
    recipe: Recipe,
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    media: Sequence[Modality],
    *,
    split: str | None = None,
) -> dict[str, list[Shard]]:
    """The shards of each source, by its name. With no `split` it is not a training job: it indexes everything,
    however long that takes, and checks it all."""
    files = [source for source in sources if not is_synthetic(source)]
    found = {
        source.name: _look_up(recipe, source, Encoder(recipe, source, tokenizer, media), split) for source in files
    }
    build_missing([job for entries in found.values() for job, summary in entries if not summary], budgeted=bool(split))
    opened = {}
    for source in sources:
        name = source.name
        opened[name] = _shards(found[name]) if name in found else [synthetic_shard(recipe, source, tokenizer, media)]
        _judge(recipe, source, tokenizer, opened[name])
    return opened


def _look_up(recipe: Recipe, source: Source, encoder: Encoder, split: str | None) -> list[tuple[Job, Summary | None]]:
    shards = find_shards(recipe, source)
    folders = index_folders(recipe, [shard.path for shard in shards])
    if wanted := source.split or split:
        shards = [shard for shard in shards if shard.split in (None, wanted)]
    if not shards:
        raise DataError(f"Source {source.name!r}: its folder has no {wanted} split. Remove its `split`.")
    checked = CHECKED_BYTES / len(shards) if split else float("inf")
    destination = functools.cache(lambda: writable_folder(folders))

    def look_up(shard: ShardFile) -> tuple[Job, Summary | None]:
        status, suspect = status_of(shard.path), False
        name = index_name(shard, status, encoder.digest)
        for folder in folders:
            if summary := read_summary(folder / name):
                if is_intact(folder / name, checked):
                    return Job(shard, status, folder / name, encoder), summary
                suspect = True
        return Job(shard, status, destination() / name, encoder, suspect), None

    if not is_url(shards[0].path):
        return list(map(look_up, shards))
    with ThreadPoolExecutor(16, "mmdata-look-up") as pool:  # each takes a round trip
        return list(pool.map(look_up, shards))


def _shards(entries: list[tuple[Job, Summary | None]]) -> list[Shard]:
    shards: list[Shard] = []
    seen: Counter[str] = Counter()
    for number, (job, summary) in enumerate(entries):
        path, name = job.shard.path, file_name(job.shard.path)
        if (summary := summary or read_summary(job.target)) is None:
            raise DataError(f"{job.target}, the index of {path}, vanished once built. Check who cleans that folder.")
        seen[name] += 1
        shards.append(
            IndexedShard(
                number=number,
                name=f"{name}#{seen[name]}" if seen[name] > 1 else name,
                path=path,
                summary=summary,
                split=job.shard.split,
                index=job.target,
                status=job.status,
                media_root=job.encoder.media_root(path),
            )
        )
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
    if too_many_bad(bad, records, recipe.max_bad) or total("documents") == 0:
        message = (
            f"{where}: {bad} of its {records} samples are bad, more than `max_bad` ({recipe.max_bad:g}) allows. "
            "Mend them, or raise `max_bad` to leave them out."
            if too_many_bad(bad, records, recipe.max_bad)
            else f"{where} ({shards[0].path}) has no usable document: of its {records} samples {empty} are empty "
            f"and {bad} bad. Check `path` and `text`."
        ) + listing()
        for shard in shards:  # restoring a picture does not change the shard that names it, so look again next time
            if any(MISSING_FILE in cause for _, cause in shard.bad_samples()):
                with contextlib.suppress(OSError):
                    os.unlink(shard.stored_in())
        raise DataError(message)
    if 2 * total("unknown_tokens") > total("text_tokens"):
        worst = max(shards, key=lambda shard: shard.summary.unknown_tokens)
        raise DataError(
            f"{where}: {total('unknown_tokens') / total('text_tokens'):.0%} of its tokens are unknown (UNK) to the "
            f"tokenizer {tokenizer.name!r}, as in {shown(worst.summary.unknown_sample)} of {worst.path}. "
            + tokenizer.advice(worst.summary.unknown_sample)
        )
    if (bad or empty) and launch.rank() == 0:
        log.warning("%s: left out %d empty and %d bad of %d samples.%s", where, empty, bad, records, listing())
