"""Lets a state go on that was saved before labels were corrected, if no id and no length has changed."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..config.specs import PlanSpec
from ..index.catalog import Catalog
from ..index.file import REVISION, Summary, is_intact
from ..index.shard import IndexedShard, Shard
from ..index.shards import Shards
from ..index.truncation import Fit, limits
from ..tokenize.base import UNTRAINED

PIECE = 1 << 22
CORRECTED = "chats, prompts, pairs, masks and the tokens around media have since been corrected (see docs/upgrading.md)"


def is_from_before(saved: Mapping[str, Any]) -> bool:
    return bool(saved.get("revision", 0) < REVISION)


def carry_over(
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    catalog: Catalog,
    sources: Mapping[str, Shards],
    spec: PlanSpec,
) -> tuple[Mapping[str, Any], list[str]]:
    """The fingerprint as it would have been saved with today's labels, and the sources whose labels those change.

    A fingerprint cannot tell ids from labels, so this needs the earlier index files, which are never replaced.
    """
    carried, relabelled = copy.deepcopy(saved), []
    for name in sorted(saved["sources"].keys() & sources.keys()):
        then, overlong = carried["sources"][name], now["sources"][name]["overlong"]
        digests, known = dict(then["shards"]), sources[name].known()
        changed = [each for each in known if digests.get(each.name) not in (None, each.summary.digest)]
        earlier = catalog.earlier_indexes(sources[name]) if changed else {}
        fit = Fit(spec.seq_length, spec.align, overlong)
        if not changed or not all(_same_rows(shard, earlier.get(digests[shard.name]), fit) for shard in changed):
            continue
        relabelled.append(name)
        digests |= {shard.name: shard.summary.digest for shard in changed}
        then["shards"] = [list(each) for each in digests.items()]
        # A mask makes `overlong: auto` truncate, which matters only if something is too long.
        if all(shard.summary.longest <= spec.seq_length for shard in known):
            then["overlong"] = overlong
    return carried, relabelled


def _same_rows(shard: Shard, earlier: tuple[Path, Summary] | None, fit: Fit) -> bool:
    if earlier is None or not isinstance(shard, IndexedShard) or not is_intact(earlier[0]):
        return False
    old = shard.with_index(*earlier)
    now, then = shard.arrays(), old.arrays()
    if "records" in now or shard.summary.media != old.summary.media:
        return False
    if not np.array_equal(now["offsets"], then["offsets"]):
        return False
    # Labels decide whether a truncated document is kept.
    whole = np.minimum(np.diff(now["offsets"]), fit.seq_length)
    kept, was_kept = [whole if found is None else found for found in (limits(shard, now, fit), limits(old, then, fit))]

    def ids(arrays: Mapping[str, Any], start: int) -> Any:
        return arrays["tokens"][start : start + PIECE].astype(np.uint32) & np.uint32(UNTRAINED - 1)

    starts = range(0, shard.summary.tokens, PIECE)
    return np.array_equal(kept, was_kept) and all(np.array_equal(ids(now, start), ids(then, start)) for start in starts)
