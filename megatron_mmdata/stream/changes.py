"""Compares a saved fingerprint with a stream as it is now, and names what has changed in the consumed rows."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..index.lookup import document_id
from ..index.shards import Shards
from ..plan.plan import Plan
from ..plan.rows import SHARD_SHIFT, document_number
from .digests import Digest, FileDigests
from .exclude_lists import ExcludeList
from .exclusions import Exclusions
from .fingerprint import Fingerprint, Settings, SourceFingerprint, StoredList, digests_of

MAX_CHANGES_SHOWN = 12
MAX_COMPARED_UNITS = 4096
"""A resume looks for newly excluded documents in the consumed rows only if those lie in at most so many units."""
KEYS_THAT_MOVE_NOTHING = (
    *("exclude", "transform", "reverse_complement", "image.augment", "video.augment", "mlm."),
    *("pad", "reset_position_ids", "eod_mask_loss", "eod_id"),
)
SETTINGS_OF_DOCUMENTS = ("tokenizer", "objective", "shuffle", "split.valid", "split.test", "split.by")
"""A stage can go on after another only if these are the same."""


@dataclass(frozen=True)
class Change:
    """A Change is one difference between two fingerprints that makes rows differ which have been consumed."""

    key: str
    """The recipe's key that has changed, or "shards"."""
    description: str
    source: str | None = None
    """The source whose key or shards have changed, if the change is within one source."""

    @classmethod
    def of_value(cls, key: str, before: object, after: object, source: str | None = None, more: str = "") -> "Change":
        """Returns the change of a key from one value to another. `more` ends the description."""
        return cls(key, f"`{key}` was {before}, and is {after}{more}", source)

    @property
    def moves_documents(self) -> bool:
        """Returns whether the rows have other documents, and not only other tokens or labels for the same ones."""
        return not self.key.startswith(KEYS_THAT_MOVE_NOTHING)

    def __str__(self) -> str:
        return self.description if self.source is None else f"source {self.source!r}: {self.description}"


def list_changes(changes: Sequence[Change]) -> str:
    """Returns the first few changes for a message, each after a line break."""
    lines = [str(change) for change in changes[:MAX_CHANGES_SHOWN]]
    if len(changes) > MAX_CHANGES_SHOWN:
        lines.append(f"and {len(changes) - MAX_CHANGES_SHOWN} more")
    return "".join(f"\n  {line}" for line in lines)


def outline_changes(saved: Fingerprint, now: Fingerprint, consumed: int) -> list[Change]:
    """Returns the changes that the recipe and the lists of files show, with no index and no plan."""
    changes = [
        *_setting_changes(saved["settings"], now["settings"]),
        *_length_changes(saved, now, consumed),
        *_blend_changes(saved, now, consumed),
    ]
    if "after" in now and "after" not in saved:
        changes.append(Change("start_after", "`start_after` is new. It begins a new run, as `--finetune` does"))
    return changes


def stage_changes(earlier: Fingerprint, now: Fingerprint) -> list[Change]:
    """Returns what the recipe and the lists of files show to keep a new stage from going on after an earlier one."""
    settings = {key: earlier["settings"][key] for key in SETTINGS_OF_DOCUMENTS}
    changes = list(_setting_changes(settings, now["settings"]))
    owners = {
        shard: name
        for name, source in earlier["sources"].items()
        if name not in now["sources"]
        for shard in zip(digests_of(source), source["sizes"], strict=True)
    }
    for name, source in now["sources"].items():
        if name in earlier["sources"]:
            changes += _size_changes(name, earlier["sources"][name], source)
            if (split := earlier["sources"][name]["split"]) != source["split"]:
                changes.append(Change.of_value("split", split, source["split"], name))
        elif owner := owners.get((next(iter(digests_of(source))), source["sizes"][0])):
            changes.append(Change("sources", f"it has the files of {owner!r} (give it `name: {owner}`)", name))
    return changes


def _setting_changes(saved: Settings, now: Settings) -> Iterator[Change]:
    for key, value in now.items():
        if key not in saved or saved[key] == value:
            continue
        if key == "tokenizer":  # its value is a digest, which tells a reader nothing
            yield Change(key, "`tokenizer` has another vocabulary")
        elif key.endswith("_code"):
            yield Change(key, f"the code of `{key.removesuffix('_code')}` has changed")
        else:
            yield Change.of_value(key, saved[key], value)


def _length_changes(saved: Fingerprint, now: Fingerprint, consumed: int) -> Iterator[Change]:
    before = {row: length for row, length in saved.get("seq_lengths", []) if row < consumed}
    after = {row: length for row, length in now.get("seq_lengths", []) if row < consumed}
    for row in sorted(before.keys() | after.keys()):
        old = before.get(row, "unchanged")
        new = after.get(row, "unchanged")
        if old != new:
            yield Change("seq_length", f"`seq_length` from row {row} was {old}, and is {new}")


def _blend_changes(saved: Fingerprint, now: Fingerprint, consumed: int) -> Iterator[Change]:
    """Yields the changes in the phases that have begun, and in the sources that those draw from."""
    before = {phase["from_row"]: phase["weights"] for phase in saved["phases"] if phase["from_row"] < consumed}
    after = {phase["from_row"]: phase["weights"] for phase in now["phases"] if phase["from_row"] < consumed}
    used_before = {name for weights in before.values() for name in weights}
    used_now = {name for weights in after.values() for name in weights}
    for name in sorted(used_before - used_now):
        yield Change("sources", f"source {name!r} is gone (if its path was renamed, give it `name: {name}`)")
    for name in sorted(used_now - used_before):
        yield Change("sources", f"source {name!r} is new")
    for name in sorted(used_before & used_now):
        if name in saved["sources"] and name in now["sources"]:  # a source whose files are gone may have no entry
            yield from _source_changes(name, saved["sources"][name], now["sources"][name], consumed)
    if used_before != used_now:
        return  # the shares of the others differ too then, which would only be noise

    for row in sorted(before.keys() | after.keys()):
        if row not in after:
            yield Change("phases", f"the phase from row {row} is gone")
        elif row not in before:
            yield Change("phases", f"the phase from row {row} is new")
        else:
            for name in sorted(used_now):
                old = before[row].get(name, 0)
                new = after[row].get(name, 0)
                if old != new:
                    yield Change.of_value("weight", old, new, name, f", from row {row}" if row else "")


def _source_changes(name: str, saved: SourceFingerprint, now: SourceFingerprint, consumed: int) -> Iterator[Change]:
    for key in ("split", "overlong", "reverse_complement", "transform"):
        if saved.get(key) != now.get(key):
            yield Change.of_value(key, saved.get(key), now.get(key), name)
    has_same_name = saved.get("transform") == now.get("transform")
    if has_same_name and saved.get("transform_code") not in (None, now.get("transform_code")):
        yield Change("transform", "the code of `transform` has changed", name)
    if saved.get("fim") != now.get("fim"):
        yield Change("fim", "`fim` has changed", name)

    before = _joined_shards(saved, consumed)
    after = _joined_shards(now, consumed)
    for shard in before:
        if shard not in after and shard not in now.get("joins", {}):
            yield Change("shards", f"shard {shard} is gone", name)
    for shard, row in after.items():
        if shard not in before:
            yield Change("shards", f"shard {shard} is new", name)
        elif row != before[shard]:
            yield Change("phases", f"shard {shard} was added at row {before[shard]}, and is at row {row}", name)
    for shard in now.get("joins", {}):
        if shard in before and shard not in after:
            yield Change(
                "phases", f"`add` names shard {shard}, which the source has had since row {before[shard]}", name
            )
    if before.keys() == after.keys() and list(before) != list(after):
        yield Change("shards", "its shards are in another order", name)
    for shard, row in saved.get("leaves", {}).items():
        if row < consumed and shard in after and now.get("leaves", {}).get(shard) != row:
            yield Change("shards", f"`exclude` no longer has shard {shard}, which left at row {row}", name)
    yield from _size_changes(name, saved, now, before)


def _joined_shards(source: SourceFingerprint, consumed: int) -> dict[str, int]:
    """Returns the row at which each shard joins the source, for those that do so within the consumed rows."""
    joins = source.get("joins", {})
    return {shard: joins.get(shard, 0) for shard in digests_of(source) if joins.get(shard, 0) < consumed}


def _size_changes(
    name: str, saved: SourceFingerprint, now: SourceFingerprint, among: Collection[str] | None = None
) -> Iterator[Change]:
    """Yields the shards whose units have moved. A shard of one unit keeps its saved size, whatever its file has."""
    before = _cuts_of(saved)
    for shard, (size, units) in _cuts_of(now).items():
        if shard not in before or (among is not None and shard not in among):
            continue
        old_size, old_units = before[shard]
        if size != old_size:
            yield Change("shards", f"shard {shard} had {old_size:,} bytes, and has {size:,}", name)
        elif units != old_units:
            yield Change("unit_bytes", f"`unit_bytes` cut shard {shard} into {old_units} units, and now {units}", name)


def _cuts_of(source: SourceFingerprint) -> dict[str, tuple[int, int]]:
    """Returns the size and the number of units of each shard, if the fingerprint has them."""
    cuts = zip(source.get("sizes", ()), source.get("units") or itertools.repeat(1), strict=False)
    return dict(zip(digests_of(source), cuts, strict=False))


def document_changes(
    saved: SourceFingerprint, digests: FileDigests, covered: Mapping[int, Sequence[int]], block: Sequence[int] | None
) -> list[Change]:
    """Returns the shards that give other documents, as far as they are indexed here.

    `covered` has the units that each shard's saved digest stands for, and `block` those that were being read.
    """
    shards = digests.shards
    stored = digests_of(saved)
    changed = []
    for number, units in covered.items():
        name = shards.files[number].name
        if digests.sum_of(units) not in (None, Digest.parse(stored[name] or "").value):
            changed.append(f"shard {name} gives other documents")
    if not changed and block and "block" in saved and digests.sum_of(block) not in (None, int(saved["block"], 16)):
        changed.append("a shard that was being read gives other documents")
    cause = _likely_cause(saved.get("tokenizers_major", 0), shards.total.library_major)
    return [Change("shards", f"{what} ({cause})", shards.source.name) for what in changed]


def _likely_cause(old_major: int, new_major: int) -> str:
    """Returns what can make a shard of this source give other documents."""
    cause = (
        "the file, `text`, `map`, `where`, `bos`, `eos` or `tokenizer` changed, "
        "or an upgrade that CHANGELOG.md lists has corrected them"
    )
    if old_major == new_major:
        return cause
    return (
        f"it was indexed with tokenizers {old_major}.x and now with {new_major}.x, which differ on a few rare "
        f"characters: use the earlier index, or make it again after `pip install 'tokenizers=={old_major}.*'`; "
        f"or else {cause}"
    )


def limit_changes(saved: Fingerprint, now: Fingerprint, consumed: int, plan: Plan) -> Iterator[Change]:
    """Yields the changes of `max_epochs` and of groups that have moved a consumed row."""
    limits = {
        name: (saved["sources"][name].get("max_epochs"), now["sources"][name].get("max_epochs"))
        for name in saved["sources"].keys() & now["sources"].keys()
    }
    old_limits = {name: old for name, (old, new) in limits.items() if old or new}
    limited = plan.limited(consumed, old_limits) if old_limits else set()
    for name in sorted(limited):
        old, new = limits[name]
        if old != new:
            yield Change.of_value("max_epochs", old, new, name, ", which changes a row already taken")
    # The sources' shares are the same here. Groups then matter only to shares by size, or once a source is exhausted.
    for before, after in zip(saved["phases"], now["phases"], strict=False):
        has_begun = max(before["from_row"], after["from_row"]) < consumed
        goes_by_size = len(after["weights"]) > 1 and None in after["weights"].values()
        if has_begun and (goes_by_size or limited) and before.get("groups") != after.get("groups"):
            yield Change("sources", f"the groups or their weights have changed, from row {after['from_row']}")


def exclusion_changes(
    saved: Fingerprint, now: Exclusions, consumed: int, plan: Plan, reached: Mapping[str, Collection[int]]
) -> Iterator[Change]:
    """Yields the changes of `exclude`. To exclude a document, or to stop doing so, changes only the rows with it.

    Such a change moves no document, so it is accepted if the `reached` units are many, or are not all indexed here.
    """
    names_by_row = defaultdict(list)
    for name, row in saved["exclude"].items():
        names_by_row[row].append(name)
    before = [ExcludeList.of_names(names, row) for row, names in names_by_row.items() if row < consumed]
    for stored in saved.get("exclude_lists", []):
        if stored["from_row"] >= consumed or not stored["count"]:
            continue
        found = _as_it_was(stored, now.lists)
        if found is None:
            what = f"`exclude`'s file {stored['file']}" if stored["file"] else "`exclude`"
            yield Change("exclude", f"{what} no longer begins with the {stored['count']:,} entries that it had")
            return
        before.append(found)

    after = [each for each in now.lists if each.from_row < consumed]
    old, new = ({(each.field, each.from_row, each.digest): each for each in lists} for lists in (before, after))
    changed = [{**old, **new}[key] for key in old.keys() ^ new.keys()]
    if changed and _can_be_searched(now.sources, reached):
        yield from _changed_documents(
            Exclusions(before, now.sources), Exclusions(after, now.sources), changed, consumed, plan, reached
        )


def _can_be_searched(sources: Mapping[str, Shards], reached: Mapping[str, Collection[int]]) -> bool:
    """Returns whether the consumed rows can be planned again quickly, with no indexing."""
    is_small = sum(map(len, reached.values())) <= MAX_COMPARED_UNITS
    return is_small and not any(sources[name].unknown(units) for name, units in reached.items())


def _as_it_was(stored: StoredList, lists: Sequence[ExcludeList]) -> ExcludeList | None:
    """Returns the list that a state describes, if the recipe still has it in any order, or with more at its end."""
    candidates = [each for each in lists if each.field == stored["field"]]
    for each in itertools.chain(candidates, (each.first(stored["count"]) for each in candidates)):
        if each.digest == stored["digest"]:
            return replace(each, from_row=stored["from_row"])
    return None


def _changed_documents(
    before: Exclusions,
    after: Exclusions,
    changed: Sequence[ExcludeList],
    consumed: int,
    plan: Plan,
    reached: Mapping[str, Collection[int]],
) -> Iterator[Change]:
    """Yields a document that is in the rows between its old and its new start, for each such pair of starts."""
    sources = after.sources
    documents_by_starts: dict[tuple[int, int], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for source, unit in _units_concerned(Exclusions(changed, sources), reached):
        old = before.starts(source, unit)
        new = after.starts(source, unit)
        for document in old.keys() | new.keys():
            starts = (old.get(document, consumed), new.get(document, consumed))
            if starts[0] != starts[1]:
                documents_by_starts[starts][source].append(document_number(unit, document))

    for (old_start, new_start), documents in documents_by_starts.items():
        found = plan.first_among(documents, min(old_start, new_start), max(old_start, new_start))
        if found:
            source, number = found
            unit, document = divmod(number, 1 << SHARD_SHIFT)
            shard = sources[source][unit]
            name = document_id(source, shard, shard.key(shard.held_arrays(), document))
            verb = "masks" if new_start < old_start else "no longer masks"
            yield Change("exclude", f"`exclude` {verb} {name!r} in a row already taken")


def _units_concerned(exclusions: Exclusions, reached: Mapping[str, Collection[int]]) -> Iterator[tuple[str, int]]:
    """Yields the reached units of the files that the lists may match."""
    for source, shards in exclusions.sources.items():
        for number in exclusions.files_concerned(source):
            yield from ((source, unit) for unit in shards.units_of(number) if unit in reached[source])
