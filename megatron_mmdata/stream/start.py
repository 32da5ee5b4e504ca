"""This module indexes what a start or a resume needs before its first row.

That is usually the first block of each source. index/ahead.py has each later block indexed while training reads the
one before.
"""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..index.room import check_room_for_run, check_room_on_node, check_room_to_index
from ..index.shards import Shards, index_now
from ..plan.blend import StatedShares
from ..plan.blocks import Blocks, may_span_blocks
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .digests import FileDigests
from .fingerprint import Fingerprint, digests_of
from .subsets import first_blocks

log = logging.getLogger("megatron_mmdata")


MAX_SUSPECTS = 64
MAX_RESIZED_SUSPECTS = 4
"""A resume indexes at most so many consumed units to compare them, or so many if the index was left behind."""


def index_for_start(
    spec: PlanSpec,
    sources: Mapping[str, Shards],
    blends: StatedShares | None,
    in_use: Mapping[str, Sequence[int]],
    *,
    is_resumed: bool,
    indexing: str,
) -> None:
    """Indexes what the first row depends on, or all if `indexing` says so. If `blends` is None, the stream is one pass.

    `in_use` has the block of each source that goes on from a saved position. If the stream `is_resumed` from one, that
    also tells the sizes by which its sources are blended.
    """
    everything = indexing == "all"
    required: dict[str, Collection[int]] = {}
    blocks = {}
    for name, shards in sources.items():
        reason = _why_all_are_needed(shards.source, spec, blends, is_resumed)
        needs_all = everything or reason
        required[name] = _readable(shards, range(len(shards)) if needs_all else in_use.get(name, ()))
        if reason and not everything and may_span_blocks(shards.missing):
            message = "Source %r: %d units must be indexed before the first row, since %s `mmdata index` does it too."
            _warn(message, name, shards.missing, reason)
        if name not in in_use:
            # A shard that seems damaged is looked at first, and not after the wait for all the others.
            index_now([(shards, shards.seeming_damaged()[:1])], budgeted=True)
            # The first block of a held-out split is not due yet, but a small one is checked at the start.
            if spec.split == "train" or not may_span_blocks(len(shards)):
                blocks[name] = first_blocks(spec, shards)

    # What has been indexed can show that more is needed, as when a block turns out to have few documents.
    while True:
        wanted = [
            (shards, _next_to_index(shards, required[name], blocks.get(name))) for name, shards in sources.items()
        ]
        if not any(numbers for _, numbers in wanted):
            break
        check_room_to_index(wanted)
        index_now(wanted, budgeted=True)

    if spec.split == "train" and indexing != "on_demand":
        check_room_for_run(sources.values(), None)
        check_room_on_node(sources.values(), lambda shards: first_blocks(spec, shards).largest_bytes())
    for name, shards in sources.items():
        if spec.split == "train" and shards.missing and not shards.is_portable:
            _warn(
                "Source %r: this program has imported the module of its `map`, so later blocks are indexed in a "
                "thread, which can slow the steps. Give the function a module of its own, or run `mmdata index` first.",
                name,
            )


def _why_all_are_needed(source: Source, spec: PlanSpec, blends: StatedShares | None, is_resumed: bool) -> str | None:
    """Returns why the first row depends on all of a source's shards, with any remedy, or None if it does not."""
    if blends is None:
        return "one pass needs to know its length."
    if spec.buckets:
        return "the share of each bucket goes by all its pictures."
    if spec.held_out.by == "range" and spec.held_out.holds_out and not source.split:
        return (
            "`--split` and `split: {by: range}` hold out the last of all its documents. A recipe with "
            "`split: {by: position}` starts after the first block."
        )
    if spec.split == "train" and spec.shuffle == "shards" and source.max_epochs and source.max_epochs < 1:
        return "a `max_epochs` below 1 is a share of all its documents."
    for shares in () if is_resumed else blends.values():
        if len(shares) > 1 and source.name in shares and shares[source.name] is None:
            return "sources with no `weight` are blended by their sizes. Give each one, to start after the first block."
    return None


def _next_to_index(shards: Shards, required: Collection[int], blocks: Blocks | None) -> list[int]:
    """Returns the shards of a source that a start should index next, or none if it has all that it needs."""
    numbers = set(shards.unknown(required))
    if blocks is not None:
        numbers.update(blocks.lacking(0, 0))
    if not numbers:
        numbers.update(shards.unlike_known())
    if not numbers and not any(shards.documents):  # Only all the shards can show that a source has no document.
        numbers.update(shards.unknown(_readable(shards, range(len(shards)))))
    return sorted(numbers)


def index_suspects(
    saved: Fingerprint,
    digests: Mapping[str, FileDigests],
    reached: Mapping[str, Collection[int]],
    in_use: Mapping[str, Collection[int]] | None,
) -> None:
    """Indexes the units that a saved state has digests for, and that have probably changed since.

    If a few units have lost their index while most have kept it, their files have been written to. If many have, the
    index was left behind. `in_use` has the blocks that were being read, if the state tells those.
    """
    wanted = []
    for name, each in digests.items():
        shards = each.shards
        covered = each.covered_by(digests_of(saved["sources"][name]), reached.get(name, ()))
        units = _readable(shards, [unit for units in covered.values() for unit in units])
        lacking = shards.unknown(units)
        kept = len(set(units) - set(lacking) - set((in_use or {}).get(name, ())))
        if len(lacking) <= MAX_SUSPECTS and (in_use is None or len(lacking) <= kept):
            wanted.append((shards, lacking))
            continue
        files = (shards.files[shards.file_numbers[unit]] for unit in lacking)
        resized = [unit for unit, file in zip(lacking, files, strict=True) if file.size != file.status.size]
        wanted.append((shards, resized[:MAX_RESIZED_SUSPECTS]))
    index_now(wanted, budgeted=True)


def _readable(shards: Shards, units: Iterable[int]) -> list[int]:
    """Returns those of the units whose files are not excluded at any row, and so cannot have been deleted."""
    return [unit for unit in units if shards.files[shards.file_numbers[unit]].leaves is None]


def _warn(message: str, *values: object) -> None:
    if process.rank() == 0:
        log.warning(message, *values)
