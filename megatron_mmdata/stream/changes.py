"""Compares two fingerprints, and says what makes the rows that have been consumed differ."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .fingerprint import DRAWS

MOST_SHOWN = 12
OTHER_DOCUMENTS = "gives other documents"
OTHER_VOCABULARY = "`tokenizer` has another vocabulary"

FirstAmong = Callable[[list[str], int, int], str | None]
"""One of these documents that is in the stream between two rows."""
IsLimited = Callable[[str, int, float | None], bool]
"""Whether so many rows depend on a source's `max_epochs`, or would on this other one."""


def changes_between(
    saved: Mapping[str, Any], now: Mapping[str, Any], consumed: int, first_among: FirstAmong, is_limited: IsLimited
) -> list[str]:
    """What makes their first `consumed` rows differ, a dozen things at most."""
    consumed = max(1, consumed)
    changes = (
        list(_changes(saved, now, consumed))
        or list(_limit_changes(saved, now, consumed, is_limited))
        or list(_exclusion_changes(saved, now, consumed, first_among))
    )
    if len(changes) > MOST_SHOWN:
        changes[MOST_SHOWN:] = [f"and {len(changes) - MOST_SHOWN} more"]
    return changes


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any], consumed: int) -> Iterator[str]:
    for key, value in now["settings"].items():
        if (before := saved["settings"].get(key, value)) != value:
            yield (OTHER_VOCABULARY if key == "tokenizer" else f"`{key}` was {before}, and is {value}")
    lengths = [{row: length for row, length in each.get("seq_lengths", ()) if row < consumed} for each in (saved, now)]
    for row in sorted(lengths[0].keys() | lengths[1].keys()):
        if (old := lengths[0].get(row, "unchanged")) != (new := lengths[1].get(row, "unchanged")):
            yield f"`seq_length` from row {row} was {old}, and is {new}"
    then, since = (
        {phase["from_row"]: phase["weights"] for phase in each["phases"] if phase["from_row"] < consumed}
        for each in (saved, now)
    )
    used, using = ({name for weights in phases.values() for name in weights} for phases in (then, since))
    for name in sorted(used - using):
        yield f"source {name!r} is gone (if its path was renamed, give it `name: {name}`)"
    yield from (f"source {name!r} is new" for name in sorted(using - used))
    for name in sorted(used & using & saved["sources"].keys() & now["sources"].keys()):  # unless it is off the disk
        yield from (f"source {name!r}: {c}" for c in _source_changes(saved["sources"][name], now["sources"][name]))
    for row in sorted(then.keys() | since.keys()) if used == using else ():
        if row not in then or row not in since:
            yield f"the phase from row {row} is {'gone' if row in then else 'new'}"
            continue
        for name in sorted(used):
            if (was := then[row].get(name, 0)) != (weight := since[row].get(name, 0)):
                when = f", from row {row}" if row else ""
                yield f"source {name!r}: `weight` was {was}, and is {weight}{when}"


def _limit_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], consumed: int, is_limited: IsLimited
) -> Iterator[str]:
    """Where the shares are the same, groups matter only to shares by size, and once a source is exhausted."""
    has_ended = False
    for name in sorted(saved["sources"].keys() & now["sources"].keys()):
        was, most = (each["sources"][name].get("max_epochs") for each in (saved, now))
        if (was or most) and is_limited(name, consumed, was):
            has_ended = True
            if was != most:
                yield f"source {name!r}: `max_epochs` was {was}, and is {most}, which changes a row already taken"
    for then, since in zip(saved["phases"], now["phases"], strict=False):
        is_by_size = len(since["weights"]) > 1 and None in since["weights"].values()
        matters = max(then["from_row"], since["from_row"]) < consumed and (has_ended or is_by_size)
        if matters and then.get("groups") != since.get("groups"):
            yield f"the groups or their weights have changed, from row {since['from_row']}"


def _exclusion_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], consumed: int, first_among: FirstAmong
) -> Iterator[str]:
    """To exclude a document, or to stop doing so, changes only the rows that hold it."""
    by_starts: dict[tuple[int, int], list[str]] = {}
    for name in sorted(saved["exclude"].keys() | now["exclude"].keys()):
        before, after = (min(consumed, each["exclude"].get(name, consumed)) for each in (saved, now))
        if before != after:
            by_starts.setdefault((before, after), []).append(name)
    for (before, after), ids in by_starts.items():
        if name := first_among(ids, *sorted((before, after))):
            yield f"`exclude` {'masks' if after < before else 'no longer masks'} {name!r} in a row already taken"


def _source_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in ("split", "overlong", *DRAWS):
        if saved.get(key) != now.get(key):
            yield f"`{key}` was {saved.get(key)}, and is {now.get(key)}"
    if saved.get("fim") != now.get("fim"):
        yield "`fim` has changed"
    cause = "the file, `text`, `map`, `where`, `bos`, `eos` or `tokenizer` changed"
    if (then := saved.get("tokenizers_major", 0)) != (major := now.get("tokenizers_major", 0)):
        cause = (
            f"it was indexed with tokenizers {then}.x and now with {major}.x, which differ on a few rare characters: "
            f"use the earlier index, or make it again after `pip install 'tokenizers=={then}.*'`; or else {cause}"
        )
    before, after = dict(saved["shards"]), dict(now["shards"])
    yield from (f"shard {name} is gone" for name in before if name not in after)
    for name, digest in after.items():
        if name not in before:
            yield f"shard {name} is new"
        elif before[name] != digest and before[name] and digest:
            yield f"shard {name} {OTHER_DOCUMENTS} ({cause})"
    if before.keys() == after.keys() and list(before) != list(after):
        yield "its shards are in another order"
