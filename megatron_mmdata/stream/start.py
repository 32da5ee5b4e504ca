"""Indexes what a start or a resume needs before its first row. That is usually the first block of each source."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ..index.ahead import Ahead
from ..index.lookup import shards_named
from ..index.shards import FileShards, Shards, index_now
from ..index.unlike import unlike
from ..plan.blend import StatedShares
from ..plan.windows import Blocks, may_span_blocks
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .subsets import key_of_source

log = logging.getLogger("megatron_mmdata")


def why_whole(source: Source, spec: PlanSpec, blends: StatedShares | None) -> str:
    """Why the first row depends on all of this source's shards, if it does, and the remedy."""
    if blends is None:
        return "one pass needs to know its length."
    if spec.buckets:
        return "the share of each bucket goes by all its pictures."
    if spec.held_out.by == "range" and spec.held_out.holds_out and not source.split:
        return (
            "`--split` and `split: {by: range}` hold out the last of all its documents. A recipe with "
            "`split: {by: position}` starts after the first block."
        )
    if spec.split == "train" and (source.max_epochs or 1) < 1:
        return "a `max_epochs` below 1 is a share of all its documents."
    if any(len(shares) > 1 and shares.get(source.name, 0) is None for shares in blends.values()):
        return "sources with no `weight` are blended by their sizes. Give each one, to start after the first block."
    return ""


def index_for_start(
    spec: PlanSpec,
    sources: Mapping[str, Shards],
    blends: StatedShares | None,
    excluded: Collection[str],
    everything: bool,
) -> None:
    """With no `blends` the stream is one pass."""
    wanted = {name: set(numbers) for name, numbers in shards_named(sources, excluded).items()}
    for name, shards in sources.items():
        why = why_whole(shards.source, spec, blends)
        if everything or why or not may_span_blocks(len(shards)):
            wanted[name] = set(range(len(shards)))
        elif len(wanted[name]) == len(shards):
            why = "`exclude` has a bare key, which may be in any. Write SOURCE/SHARD:KEY, as `mmdata show` prints it."
        if why and not everything and may_span_blocks(shards.missing) and process.rank() == 0:
            message = "Source %r: %d shards must be indexed before the first row, since %s `mmdata index` does it too."
            log.warning(message, name, shards.missing, why)
        # A shard that seems damaged is looked at first, and not after the wait for all the others.
        index_now([(shards, _doubtful(shards))], budgeted=True)

    firsts = {
        name: Blocks(Ahead(shards, lambda: False), key_of_source(spec, name))
        for name, shards in sources.items()
        if spec.split == "train"  # a held-out split is not due yet
    }
    while True:
        for name, shards in sources.items():
            lacking = shards.unknown(sorted(wanted[name])) + (firsts[name].lacking(0, 0) if firsts else [])
            wanted[name] = set(lacking or unlike(shards))
            if not wanted[name] and not any(shards.documents):
                wanted[name] = set(shards.unknown(range(len(shards))))
        if not any(wanted.values()):
            break
        index_now([(shards, sorted(wanted[name])) for name, shards in sources.items()], budgeted=True)
    for name, shards in sources.items() if spec.split == "train" and process.rank() == 0 else ():
        if shards.missing and isinstance(shards, FileShards) and not shards.encoder.is_portable:
            log.warning(
                "Source %r: this program has imported the module of its `map`, so later blocks are indexed in a "
                "thread, which can slow the steps. Give the function a module of its own, or run `mmdata index` first.",
                name,
            )


def index_for_resume(
    saved: Mapping[str, Any], sources: Mapping[str, Shards], reach_row: Callable[[], object]
) -> Iterator[None]:
    """Yields at once, and whenever more can be compared with the `saved` fingerprint."""
    yield
    lost = {}
    for name, shards in sources.items():
        digests = dict(saved["sources"][name]["shards"]) if shards.missing and name in saved["sources"] else {}
        lost[name] = shards.unknown(number for number, shard in enumerate(shards.names) if digests.get(shard))
    # A few have probably changed. Many mean that the index was left behind, or that the data was copied.
    if few := [(sources[name], each) for name, each in lost.items() if each and not may_span_blocks(len(each))]:
        index_now(few, budgeted=True)
        yield
    for name, numbers in lost.items() if process.rank() == 0 else ():
        if may_span_blocks(len(numbers)):
            log.warning(
                "Source %r: %d shards of the saved state have no index here yet. Those that the run has reached get "
                "one now, and are checked. The others have given no row, and are taken as they come.",
                name,
                len(numbers),
            )
    if any(shards.missing for shards in sources.values()):
        reach_row()
        yield


def _doubtful(shards: Shards) -> list[int]:
    entries = shards.entries if isinstance(shards, FileShards) else []
    return [number for number, entry in enumerate(entries) if entry.outline == "" and not entry.summary][:1]
