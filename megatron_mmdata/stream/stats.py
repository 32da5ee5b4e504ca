"""What a run has trained on so far."""

from collections.abc import Mapping
from typing import Any

from .stream import Stream


def progress_of(stream: Stream, rows: int) -> dict[str, Any]:
    """A small source may have nothing in a held-out split, and so no plan."""
    return {name: {"rows": 0, "tokens": 0, "epochs": 0.0} for name in stream.shards} | stream.plan.progress(rows)


def stats_of(stream: Stream, consumed: int, found: Mapping[str, int]) -> dict[str, Any]:
    """Of the stream's first rows, on all ranks. It follows from the plan, so it needs no communication and goes on
    after a resume. `found` adds to the bad samples that the index knows."""
    sources = progress_of(stream, consumed)
    for name, counts in sources.items():
        known = stream.shards[name].known() if name in stream.shards else []  # a retired source may be gone
        counts["bad"] = sum(shard.summary.bad for shard in known) + found.get(name, 0)
        if any(shard.filter for shard in known):
            counts["filtered"] = sum(shard.summary.filtered for shard in known)
    tokens, bad = (sum(source[key] for source in sources.values()) for key in ("tokens", "bad"))
    return {"consumed": consumed, "tokens": tokens, "bad": bad, "sources": sources}
