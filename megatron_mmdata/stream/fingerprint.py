"""Describes what a stream is made of, item by item, so that a resume can tell what has changed.

A fingerprint is plain JSON. It holds no folder names or file times, and describes a shard by its documents, not by its
bytes. It has an entry for each file and none for a unit. What it says after some row depends only on the stream, and
not on how far a rank has indexed.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypedDict, cast

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..keys import digest_of
from ..plan.blend import Blend, Blends, stated_shares
from ..plan.plan import Plan
from ..plan.position import Position, units_in_use
from ..plan.source import RetiredSource
from ..recipe.recipe import Recipe
from ..recipe.specs import PlanSpec
from ..runtime.user_code import import_function
from ..storage.urls import file_name
from .defaults import Defaults, defaults_of
from .digests import Digest, FileDigests
from .exclude_lists import ExcludeList
from .fim import cut_of, fim_rule
from .migrations import migrate_fingerprint

VERSION = 2
MAX_STORED_NAMES = 1000
"""An `exclude` with more names than this is stored as a digest, as a file of names is."""

Settings = dict[str, Any]
"""Settings are the JSON values of the recipe's keys that shape the rows, by dotted key, with `auto` resolved."""


class _OptionalOfSource(TypedDict, total=False):
    fim: list[int]
    max_epochs: float
    reverse_complement: float
    transform: str
    transform_code: str
    sizes: list[int]
    """The size by which the plan knows each shard."""
    units: list[int]
    """The number of each shard's units, if any has several."""
    joins: dict[str, int]
    leaves: dict[str, int]
    """These two have the rows at which shards are added and excluded."""
    block: str
    """The digest of the units of the block that is being read."""
    tokenizers_major: int
    """The version that indexed the source. It only explains a change: most text has the same ids under any."""


class SourceFingerprint(_OptionalOfSource):
    """A SourceFingerprint describes one source. A feature that the source does not use has no key."""

    split: str | None
    overlong: str
    shards: list[list[str | None]]
    """The [name, digest] of each shard, in order. The digest is null until the run has reached the shard."""


class _OptionalOfPhase(TypedDict, total=False):
    groups: dict[str, object]
    """The [share, members] of each name at the top level, if any of those is a group."""


class PhaseFingerprint(_OptionalOfPhase):
    """A PhaseFingerprint describes the blend from one row on."""

    from_row: int
    weights: dict[str, float | None]
    """Each source's share of the whole. It is null if it goes by size, or if there is no other source."""


class StoredList(TypedDict):
    """A StoredList stands for a file of `exclude`, or for many names in the recipe."""

    file: str | None
    field: str | None
    from_row: int
    count: int
    digest: str


class After(TypedDict):
    """An After is what a run keeps of the stage that its `start_after` names."""

    position: Position
    files: dict[str, int]
    """So many of each source's first files were in that stage."""


class _OptionalOfStream(TypedDict, total=False):
    position: Position
    """Where the plan stands, which lets a resume do without the blocks that have been read."""
    after: After
    commits: dict[str, str]
    """The commit at which each dataset of the Hub is read. It is not compared."""
    exclude_lists: list[StoredList]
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
    """The row from which each document is excluded, by the name that the recipe has for it."""


@dataclass(frozen=True, kw_only=True)
class Describer:
    """A Describer makes the fingerprints of one stream."""

    recipe: Recipe
    spec: PlanSpec
    once: bool
    catalog: Catalog
    digests: Mapping[str, FileDigests]
    """These are of the sources whose files are there."""
    blends: Blends
    lists: Sequence[ExcludeList]
    after: After | None
    commits: dict[str, str]
    gone: dict[str, SourceFingerprint] = field(default_factory=dict)
    """What a saved state has said of the other sources."""
    _code: dict[tuple[str, str], str] = field(default_factory=dict)

    def outline(self) -> Fingerprint:
        """Returns all that the recipe and the lists of files tell."""
        opened = {name: digests.shards for name, digests in self.digests.items()}
        sources = {
            source.name: self._source(opened[source.name]) for source in self.recipe.sources if source.name in opened
        }
        fingerprint = Fingerprint(
            version=VERSION,
            settings=self._settings(),
            defaults=defaults_of(self.recipe, self.catalog, opened),
            sources={**sources, **self.gone},
            phases=[_phase(row, blend) for row, blend in self.blends],
            exclude={},
        )
        for each in reversed(self.lists):  # a name's earliest row wins
            if each.file is None and len(each.names) <= MAX_STORED_NAMES:
                fingerprint["exclude"].update(dict.fromkeys(each.names, each.from_row))
            else:
                fingerprint.setdefault("exclude_lists", []).insert(0, _stored_list(each))
        later_lengths = [[row, length] for row, length in self.spec.seq_lengths.items()][1:]
        if later_lengths:
            fingerprint["seq_lengths"] = later_lengths
        if self.commits:
            fingerprint["commits"] = self.commits
        if self.after:
            fingerprint["after"] = self.after
        return fingerprint

    def as_far_as_known(self, plan: Plan) -> Fingerprint:
        """Returns the fingerprint with every shard that has been indexed, and every retirement that is planned."""
        fingerprint = self.outline()
        for name, digests in self.digests.items():
            _add_digests(fingerprint["sources"][name], digests.shards, digests.of_whole_files())
        _add_retired(fingerprint, plan, plan.latest_change + 1 if plan.latest_change else 0)
        return fingerprint

    def reached(self, plan: Plan, rows: int) -> dict[str, set[int]]:
        """Returns each source's units in the blocks that the first rows lie in. It waits until the plan is there."""
        min_rows_each = 1 if self.spec.split == "train" else 0  # every start indexes the first blocks of this split
        return plan.shards_in(rows, self.digests, min_rows_each)

    def after_rows(self, plan: Plan, rows: int) -> Fingerprint:
        """Returns the fingerprint after so many rows. It waits for nothing if the plan has reached them."""
        if self.once:  # all is indexed then
            return self.as_far_as_known(plan)
        fingerprint = self.outline()
        reached = self.reached(plan, rows)
        position = plan.position(rows)
        in_use = units_in_use(position) if position else {}
        for name, digests in self.digests.items():
            source = fingerprint["sources"][name]
            files = digests.shards.files
            # The index of a shard that has left may be gone, on some nodes and not on others.
            left = {number for number, file in enumerate(files) if file.leaves is not None and file.leaves <= rows}
            of_files = digests.of_reached(reached[name])
            _add_digests(source, digests.shards, {number: of_files[number] for number in of_files.keys() - left})
            block = in_use.get(name, [])
            if block and not any(digests.shards.file_numbers[unit] in left for unit in block):
                source["block"] = f"{digests.sum_of(block) or 0:016x}"
        _add_retired(fingerprint, plan, rows)
        if position:
            fingerprint["position"] = position
        return fingerprint

    def _code_of(self, key: str, function: str) -> str:
        """Returns a digest of the user's function, as it was when the stream first described it."""
        if (key, function) not in self._code:
            self._code[key, function] = import_function(key, function, self.catalog.spec.folder).digest[:16]
        return self._code[key, function]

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
        for kind, section in (("image", recipe.image), ("video", recipe.video)):
            if section and section.augment and self.spec.split == "train":
                settings[f"{kind}.augment_code"] = self._code_of(f"{kind}.augment", section.augment)
        settings["image.bucket_run"] = recipe.bucket_run
        # Tuples become lists here, so that the settings are equal to those that are read back from a file.
        as_stored: Settings = json.loads(json.dumps(settings))
        return as_stored

    def _source(self, shards: Shards) -> SourceFingerprint:
        source = shards.source
        files = shards.files
        described = SourceFingerprint(
            split=source.split,
            overlong=source.overlong or self.recipe.overlong,
            shards=[[file.name, None] for file in files],
            sizes=[file.size for file in files],
        )
        if len(shards) > len(files):
            described["units"] = [file.parts for file in files]
        if joins := {file.name: file.joins for file in files if file.joins}:
            described["joins"] = joins
        if leaves := {file.name: file.leaves for file in files if file.leaves is not None}:
            described["leaves"] = leaves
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
                described["transform_code"] = self._code_of("transform", source.transform)
        return described


def _add_digests(source: SourceFingerprint, shards: Shards, digests: Mapping[int, Digest]) -> None:
    for number, digest in digests.items():
        source["shards"][number][1] = str(digest)
    if digests and shards.total.library_major:
        source["tokenizers_major"] = shards.total.library_major


def _add_retired(fingerprint: Fingerprint, plan: Plan, rows: int) -> None:
    retired = {name: record for name, record in plan.retired(rows).items() if record}
    if retired:
        fingerprint["retired"] = retired


def _stored_list(each: ExcludeList) -> StoredList:
    file = each.file and file_name(each.file)
    return StoredList(file=file, field=each.field, from_row=each.from_row, count=len(each.in_order), digest=each.digest)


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
    if isinstance(saved, str):  # a Loader's state has it as text, and a checkpoint's record as a mapping
        with contextlib.suppress(ValueError):
            saved = json.loads(saved)
    if isinstance(saved, Mapping) and saved.get("version", VERSION) not in range(VERSION + 1):
        raise RecipeError(f"The saved state has version {saved['version']}, from a later megatron-mmdata. Upgrade.")
    if not isinstance(saved, Mapping) or not saved.keys() >= {"settings", "sources", "phases", "exclude"}:
        raise RecipeError("The saved state is not a loader's. Pass what `Loader.state_dict()` returned.")
    return in_current_form(saved)


def merge_fingerprints(earlier: Fingerprint, later: Fingerprint) -> Fingerprint | None:
    """Returns the later fingerprint with all else that the earlier knows, or None if it is of another stream."""
    if _without_progress(earlier) != _without_progress(later):
        return None
    merged = later.copy()
    merged["sources"] = {}
    for name, source in later["sources"].items():
        shards = []
        for (shard, old), (_, new) in zip(earlier["sources"][name]["shards"], source["shards"], strict=True):
            if old and new and old != new and Digest.parse(old).units == Digest.parse(new).units:
                return None
            shards.append([shard, new or old])
        merged["sources"][name] = source.copy()
        merged["sources"][name]["shards"] = shards
    retired = {**earlier.get("retired", {}), **later.get("retired", {})}
    if retired:
        merged["retired"] = retired
    return merged


def _without_progress(fingerprint: Fingerprint) -> dict[str, object]:
    """Returns what stays the same in all the fingerprints of one stream."""
    kept = {key: value for key, value in fingerprint.items() if key not in ("position", "retired")}
    kept["sources"] = {
        name: {**source, "shards": list(digests_of(source)), "block": None, "tokenizers_major": None}
        for name, source in fingerprint["sources"].items()
    }
    return kept
