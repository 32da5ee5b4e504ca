"""Describes what a stream is made of, item by item, so that a resume can tell what has changed.

A fingerprint is plain JSON. It holds no folder names or file times, and describes a shard by its documents, not by its
bytes. A shard that has not been indexed yet has its name, and null in place of its digest.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypedDict, cast

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..keys import digest_of
from ..plan.blend import Blend, Blends, stated_shares
from ..plan.plan import Plan
from ..plan.source import RetiredSource
from ..recipe.recipe import Recipe
from ..recipe.specs import PlanSpec
from .defaults import Defaults, defaults_of
from .fim import cut_of, fim_rule
from .migrations import migrate_fingerprint

VERSION = 1
MAX_CHANGES_SHOWN = 12

Settings = dict[str, Any]
"""Settings are the JSON values of the recipe's keys that shape the rows, by dotted key, with `auto` resolved."""


class _OptionalOfSource(TypedDict, total=False):
    fim: list[int]
    max_epochs: float
    reverse_complement: float
    transform: str
    tokenizers_major: int
    """The version that indexed the source. It only explains a change: most text has the same ids under any."""


class SourceFingerprint(_OptionalOfSource):
    """A SourceFingerprint describes one source. A feature that the source does not use has no key."""

    split: str | None
    overlong: str
    shards: list[list[str | None]]
    """The [name, digest] of each shard, in order."""


class _OptionalOfPhase(TypedDict, total=False):
    groups: dict[str, object]
    """The [share, members] of each name at the top level, if any of those is a group."""


class PhaseFingerprint(_OptionalOfPhase):
    """A PhaseFingerprint describes the blend from one row on."""

    from_row: int
    weights: dict[str, float | None]
    """Each source's share of the whole. It is null if it goes by size, or if there is no other source."""


class _OptionalOfStream(TypedDict, total=False):
    seq_lengths: list[list[int]]
    """The [first row, length] of each `seq_length` after the first."""
    retired: dict[str, RetiredSource]
    """What lets a resume do without the files of the sources that give no more rows."""


class Fingerprint(_OptionalOfStream):
    """A Fingerprint describes a stream, as `Stream.fingerprint` gives it and a saved state holds it."""

    version: int
    settings: Settings
    defaults: Defaults
    sources: dict[str, SourceFingerprint]
    phases: list[PhaseFingerprint]
    exclude: dict[str, int]
    """The row from which each document is excluded, by the document's full name."""


class Recalled(NamedTuple):
    """Recalled is what saved states have said of the sources whose files are gone."""

    sources: dict[str, SourceFingerprint]
    retired: dict[str, RetiredSource]


@dataclass(frozen=True, kw_only=True)
class Describer:
    """A Describer makes the fingerprints of one stream."""

    recipe: Recipe
    spec: PlanSpec
    once: bool
    catalog: Catalog
    shards: Mapping[str, Shards]
    blends: Blends
    excluded: Mapping[str, int]
    plan: Plan
    recalled: Recalled

    def as_far_as_known(self) -> Fingerprint:
        """Returns the fingerprint with every shard that has been indexed, and every retirement that is planned."""
        latest_change = self.plan.latest_change
        return self.after(latest_change + 1 if latest_change else 0, reached={})

    def after(self, rows: int, reached: Mapping[str, Collection[int]]) -> Fingerprint:
        """Returns the fingerprint after so many rows. A source in `reached` has digests only for those shards."""
        sources = {
            source.name: self._source(self.shards[source.name], reached.get(source.name))
            for source in self.recipe.sources
            if source.name in self.shards
        }
        sources.update(self.recalled.sources)
        fingerprint = Fingerprint(
            version=VERSION,
            settings=self._settings(),
            defaults=defaults_of(self.recipe, self.catalog, self.shards),
            sources=sources,
            phases=[_phase(row, blend) for row, blend in self.blends],
            exclude=dict(self.excluded),
        )
        later_lengths = [[row, length] for row, length in self.spec.seq_lengths.items()][1:]
        if later_lengths:
            fingerprint["seq_lengths"] = later_lengths
        retired = {name: record for name, record in self.plan.retired(rows).items() if record}
        if retired:
            fingerprint["retired"] = retired
        return fingerprint

    def _settings(self) -> Settings:
        recipe = self.recipe
        settings: Settings = {
            "stream": f"{self.spec.split}, once" if self.once else self.spec.split,
            "seq_length": recipe.seq_length,
            "tokenizer": digest_of(self.catalog.tokenizer.vocabulary.stored())[:16],
            "seed": recipe.seed,
            "objective": recipe.objective,
            "layout": recipe.layout,
            "packing": recipe.settled_packing,
            "pad": recipe.pad,
            "align": self.spec.align,
            "split.valid": recipe.split.valid,
            "split.test": recipe.split.test,
            "split.by": recipe.split.settled_by,
            "shuffle": recipe.settled_shuffle,
            "weights_in": recipe.weights_in,
            "max_documents": recipe.max_documents,
            "reset_position_ids": recipe.reset_position_ids,
            "eod_mask_loss": recipe.eod_mask_loss,
            "eod_id": recipe.eod_id,
        }
        if recipe.split.by == "range":
            settings["split.train"] = recipe.split.train_share
        if recipe.objective == "mlm":
            settings["mlm.probability"] = recipe.mlm.probability
            settings["mlm.mask"] = recipe.mlm.mask
            settings["mlm.random"] = recipe.mlm.random
        for modality in self.catalog.modalities:
            for key, value in {**modality.index_settings, **modality.decode_settings}.items():
                settings[f"{modality.name}.{key}"] = value
        settings["image.bucket_run"] = recipe.bucket_run
        # Tuples become lists here, so that the settings are equal to those that are read back from a file.
        as_stored: Settings = json.loads(json.dumps(settings))
        return as_stored

    def _source(self, shards: Shards, reached: Collection[int] | None) -> SourceFingerprint:
        source = shards.source
        known = shards.known()
        digests = {shard.number: shard.summary.digest for shard in known if reached is None or shard.number in reached}
        described = SourceFingerprint(
            split=source.split,
            overlong=source.overlong or self.recipe.overlong,
            shards=[[name, digests.get(number)] for number, name in enumerate(shards.names)],
        )
        fim = fim_rule(source, self.catalog)
        if fim:
            described["fim"] = list(fim if cut_of(source, self.catalog.tokenizer) == "characters" else fim[:7])
        if self.spec.split == "train":  # these keys do nothing in a held-out split
            if source.max_epochs:
                described["max_epochs"] = source.max_epochs
            if source.reverse_complement:
                described["reverse_complement"] = source.reverse_complement
            if source.transform:
                described["transform"] = source.transform
        major = max(shard.summary.library_major for shard in known)
        if major:
            described["tokenizers_major"] = major
        return described


def _phase(row: int, blend: Blend) -> PhaseFingerprint:
    weights = {name: _stored_share(share) for name, share in stated_shares(blend).items()}
    phase = PhaseFingerprint(from_row=row, weights=weights)
    if any(entry.members for entry in blend):
        phase["groups"] = _stored_groups(blend)
    return phase


def _stored_groups(blend: Blend) -> dict[str, object]:
    return {entry.name: [_stored_share(entry.share), _stored_groups(entry.members)] for entry in blend}


def _stored_share(share: Fraction | None) -> float | None:
    return None if share is None else float(share)


def digests_of(source: SourceFingerprint) -> dict[str, str | None]:
    """Returns the digest of each of a source's shards by its name, in their order."""
    return {str(name): digest for name, digest in source["shards"]}


def in_current_form(stored: Mapping[str, object]) -> Fingerprint:
    """Returns a fingerprint that this or an earlier release has stored, in today's form."""
    return cast(Fingerprint, migrate_fingerprint(stored))


def saved_fingerprint(state: object) -> Fingerprint:
    """Returns the fingerprint of a saved state in today's form, or raises if this version cannot read it."""
    saved = None
    if isinstance(state, Mapping) and "consumed" in state:
        saved = state.get("fingerprint")
    if isinstance(saved, Mapping) and saved.get("version", VERSION) != VERSION:
        raise RecipeError(f"The saved state has version {saved['version']}, from a later megatron-mmdata. Upgrade.")
    if not isinstance(saved, Mapping) or not saved.keys() >= {"settings", "sources", "phases", "exclude"}:
        raise RecipeError("The saved state is not a loader's. Pass what `Loader.state_dict()` returned.")
    return in_current_form(saved)


def merge_fingerprints(one: Fingerprint, other: Fingerprint) -> Fingerprint | None:
    """Returns a fingerprint with all that two know of one stream, or None if they describe different streams.

    Two fingerprints of one stream differ only in which shards have digests, and which sources are known as retired.
    """
    merged = _filled_in(one, other)
    return merged if merged == _filled_in(other, one) else None


def _filled_in(own: Fingerprint, other: Fingerprint) -> Fingerprint:
    """Returns a copy of `own`, with the digests and retirement records that only `other` has."""
    filled = own.copy()
    filled["sources"] = {}
    for name, source in own["sources"].items():
        other_digests = digests_of(other["sources"][name]) if name in other["sources"] else {}
        filled["sources"][name] = source.copy()
        filled["sources"][name]["shards"] = [
            [shard, digest or other_digests.get(shard)] for shard, digest in digests_of(source).items()
        ]
    retired = {**other.get("retired", {}), **own.get("retired", {})}
    if retired:
        filled["retired"] = retired
    return filled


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

    def __str__(self) -> str:
        return self.description if self.source is None else f"source {self.source!r}: {self.description}"


def list_changes(changes: Sequence[Change]) -> str:
    """Returns the first few changes for a message, each after a line break."""
    lines = [str(change) for change in changes[:MAX_CHANGES_SHOWN]]
    if len(changes) > MAX_CHANGES_SHOWN:
        lines.append(f"and {len(changes) - MAX_CHANGES_SHOWN} more")
    return "".join(f"\n  {line}" for line in lines)


FindInRows = Callable[[list[str], int, int], str | None]
"""A FindInRows takes documents' names and two rows, and returns a name that is in the stream between those rows."""


def changes_between(
    saved: Fingerprint, now: Fingerprint, consumed: int, plan: Plan, find_in_rows: FindInRows
) -> list[Change]:
    """Returns what makes the first `consumed` rows of two streams differ. `plan` is that of the stream as it is now."""
    consumed = max(1, consumed)
    changes = [
        *_setting_changes(saved["settings"], now["settings"]),
        *_length_changes(saved, now, consumed),
        *_blend_changes(saved, now, consumed),
    ]
    # The other two comparisons ask the plan about the consumed rows, which tells nothing if those have moved.
    if not changes:
        changes = list(_limit_changes(saved, now, consumed, plan))
    if not changes:
        changes = list(_exclusion_changes(saved["exclude"], now["exclude"], consumed, find_in_rows))
    return changes


def _setting_changes(saved: Settings, now: Settings) -> Iterator[Change]:
    for key, value in now.items():
        if key not in saved or saved[key] == value:
            continue
        if key == "tokenizer":  # its value is a digest, which tells a reader nothing
            yield Change(key, "`tokenizer` has another vocabulary")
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
            yield from _source_changes(name, saved["sources"][name], now["sources"][name])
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


def _source_changes(name: str, saved: SourceFingerprint, now: SourceFingerprint) -> Iterator[Change]:
    for key in ("split", "overlong", "reverse_complement", "transform"):
        if saved.get(key) != now.get(key):
            yield Change.of_value(key, saved.get(key), now.get(key), name)
    if saved.get("fim") != now.get("fim"):
        yield Change("fim", "`fim` has changed", name)

    before = digests_of(saved)
    after = digests_of(now)
    for shard in before:
        if shard not in after:
            yield Change("shards", f"shard {shard} is gone", name)
    for shard, digest in after.items():
        if shard not in before:
            yield Change("shards", f"shard {shard} is new", name)
        elif digest and before[shard] and digest != before[shard]:
            yield Change("shards", f"shard {shard} gives other documents ({_likely_cause(saved, now)})", name)
    if before.keys() == after.keys() and list(before) != list(after):
        yield Change("shards", "its shards are in another order", name)


def _likely_cause(saved: SourceFingerprint, now: SourceFingerprint) -> str:
    """Returns what can make a shard of this source give other documents."""
    cause = (
        "the file, `text`, `map`, `where`, `bos`, `eos` or `tokenizer` changed, "
        "or an upgrade that CHANGELOG.md lists has corrected them"
    )
    old_major = saved.get("tokenizers_major", 0)
    new_major = now.get("tokenizers_major", 0)
    if old_major == new_major:
        return cause
    return (
        f"it was indexed with tokenizers {old_major}.x and now with {new_major}.x, which differ on a few rare "
        f"characters: use the earlier index, or make it again after `pip install 'tokenizers=={old_major}.*'`; "
        f"or else {cause}"
    )


def _limit_changes(saved: Fingerprint, now: Fingerprint, consumed: int, plan: Plan) -> Iterator[Change]:
    """Yields the changes of `max_epochs` and of groups that have moved a consumed row."""
    has_reached_limit = False
    for name in sorted(saved["sources"].keys() & now["sources"].keys()):
        old = saved["sources"][name].get("max_epochs")
        new = now["sources"][name].get("max_epochs")
        if (old or new) and plan.is_limited(name, consumed, old):
            has_reached_limit = True
            if old != new:
                yield Change.of_value("max_epochs", old, new, name, ", which changes a row already taken")
    # The sources' shares are the same here. Groups then matter only to shares by size, or once a source is exhausted.
    for before, after in zip(saved["phases"], now["phases"], strict=False):
        has_begun = max(before["from_row"], after["from_row"]) < consumed
        goes_by_size = len(after["weights"]) > 1 and None in after["weights"].values()
        if has_begun and (goes_by_size or has_reached_limit) and before.get("groups") != after.get("groups"):
            yield Change("sources", f"the groups or their weights have changed, from row {after['from_row']}")


def _exclusion_changes(
    saved: Mapping[str, int], now: Mapping[str, int], consumed: int, find_in_rows: FindInRows
) -> Iterator[Change]:
    """Yields the changes of `exclude`. To exclude a document, or to stop doing so, changes only the rows with it."""
    names_by_starts: dict[tuple[int, int], list[str]] = {}
    for name in sorted(saved.keys() | now.keys()):
        old_start = min(consumed, saved.get(name, consumed))
        new_start = min(consumed, now.get(name, consumed))
        if old_start != new_start:
            names_by_starts.setdefault((old_start, new_start), []).append(name)
    for (old_start, new_start), names in names_by_starts.items():
        found = find_in_rows(names, min(old_start, new_start), max(old_start, new_start))
        if found:
            verb = "masks" if new_start < old_start else "no longer masks"
            yield Change("exclude", f"`exclude` {verb} {found!r} in a row already taken")
