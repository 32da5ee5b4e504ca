"""This module indexes what a start or a resume needs before its first row.

That is usually the first block of each source. index/ahead.py has each later block indexed while training reads the
one before.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping

from ..index.ahead import Ahead
from ..index.lookup import shards_named
from ..index.shards import Shards, index_now
from ..plan.blend import StatedShares
from ..plan.windows import Blocks, may_span_blocks
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .fingerprint import Fingerprint, digests_of
from .subsets import key_of_source

log = logging.getLogger("megatron_mmdata")


def index_for_start(
    spec: PlanSpec,
    sources: Mapping[str, Shards],
    blends: StatedShares | None,
    excluded: Collection[str],
    everything: bool,
) -> None:
    """Indexes what the first row depends on, or `everything`. If `blends` is None, the stream is one pass."""
    with_exclusions = shards_named(sources, excluded)
    required: dict[str, Collection[int]] = {}
    for name, shards in sources.items():
        reason = _why_all_are_needed(shards.source, spec, blends)
        required[name] = with_exclusions[name]
        if everything or reason or not may_span_blocks(len(shards)):
            required[name] = range(len(shards))
        elif len(required[name]) == len(shards):
            reason = (
                "`exclude` has a bare key, which may be in any. Write SOURCE/SHARD:KEY, as `mmdata show` prints it."
            )
        if reason and not everything and may_span_blocks(shards.missing):
            message = "Source %r: %d shards must be indexed before the first row, since %s `mmdata index` does it too."
            _warn(message, name, shards.missing, reason)
        # A shard that seems damaged is looked at first, and not after the wait for all the others.
        index_now([(shards, shards.seeming_damaged()[:1])], budgeted=True)

    is_training = spec.split == "train"
    first_blocks = {}
    if is_training:  # The first block of a held-out split is not due yet.
        for name, shards in sources.items():
            first_blocks[name] = Blocks(Ahead(shards, lambda: False), key_of_source(spec, name))
    # What has been indexed can show that more is needed, as when a block turns out to have few documents.
    while True:
        wanted = [
            (shards, _next_to_index(shards, required[name], first_blocks.get(name))) for name, shards in sources.items()
        ]
        if not any(numbers for _, numbers in wanted):
            break
        index_now(wanted, budgeted=True)

    for name, shards in sources.items():
        if is_training and shards.missing and not shards.is_portable:
            _warn(
                "Source %r: this program has imported the module of its `map`, so later blocks are indexed in a "
                "thread, which can slow the steps. Give the function a module of its own, or run `mmdata index` first.",
                name,
            )


def _why_all_are_needed(source: Source, spec: PlanSpec, blends: StatedShares | None) -> str | None:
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
    if spec.split == "train" and source.max_epochs and source.max_epochs < 1:
        return "a `max_epochs` below 1 is a share of all its documents."
    for shares in blends.values():
        if len(shares) > 1 and source.name in shares and shares[source.name] is None:
            return "sources with no `weight` are blended by their sizes. Give each one, to start after the first block."
    return None


def _next_to_index(shards: Shards, required: Collection[int], first_blocks: Blocks | None) -> list[int]:
    """Returns the shards of a source that a start should index next, or none if it has all that it needs."""
    numbers = set(shards.unknown(required))
    if first_blocks is not None:
        numbers.update(first_blocks.lacking(0, 0))
    if not numbers:
        numbers.update(shards.unlike_known())
    if not numbers and not any(shards.documents):  # Only all the shards can show that a source has no document.
        numbers.update(shards.unknown(range(len(shards))))
    return sorted(numbers)


def index_for_resume(
    saved: Fingerprint, sources: Mapping[str, Shards], reach_row: Callable[[], object]
) -> Iterator[None]:
    """Indexes what a comparison with the `saved` fingerprint needs, in steps, so that a change is found early.

    It yields at once, and again whenever more can be compared. `reach_row` plans the stream up to the saved row.
    """
    yield
    lacking: dict[str, list[int]] = {}
    for name, shards in sources.items():
        if shards.missing and name in saved["sources"]:
            digests = digests_of(saved["sources"][name])
            lacking[name] = shards.unknown(number for number, shard in enumerate(shards.names) if digests.get(shard))
    # If a few shards have lost their index, they have probably changed. If many have, the index was left behind, or the
    # data was copied.
    few = [
        (sources[name], numbers) for name, numbers in lacking.items() if numbers and not may_span_blocks(len(numbers))
    ]
    if few:
        index_now(few, budgeted=True)
        yield
    for name, numbers in lacking.items():
        if may_span_blocks(len(numbers)):
            _warn(
                "Source %r: %d shards of the saved state have no index here yet. Those that the run has reached get "
                "one now, and are checked. The others have given no row, and are taken as they come.",
                name,
                len(numbers),
            )
    if any(shards.missing for shards in sources.values()):
        reach_row()
        yield


def _warn(message: str, *values: object) -> None:
    if process.rank() == 0:
        log.warning(message, *values)
