"""Opens a stream as a saved run, or an earlier stage, has left it, and checks that the rows before have not changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import RecipeError
from ..plan.plan import Plan
from ..plan.position import Position, units_in_use
from ..recipe.recipe import Recipe
from .changes import (
    Change,
    document_changes,
    exclusion_changes,
    limit_changes,
    list_changes,
    outline_changes,
    stage_changes,
)
from .defaults import as_resumed
from .digests import FileDigests
from .earlier_stage import after_earlier_stage, has_earlier_stage, read_earlier_stage
from .exclusions import Exclusions
from .files import KnownFile, Past
from .fingerprint import After, Describer, Fingerprint, SourceFingerprint, digests_of
from .held_out import resumed_defaults
from .start import index_suspects


class Resume(NamedTuple):
    """A Resume has a Stream go on with a saved run, whose first `consumed` rows must not have changed."""

    fingerprint: Fingerprint
    consumed: int
    remedy: str | None = None
    """What the error advises if they have. Without a remedy, the Stream opens all the same, and lists the changes."""

    def refuse(self, changes: Sequence[Change]) -> None:
        """Raises if there are changes, and those are not allowed."""
        if changes and self.remedy:
            raise RecipeError(
                f"The stream has changed since it was saved, so data would repeat or be lost:{list_changes(changes)}\n"
                f"{self.remedy} Weights, sources, files, `seq_length` and `exclude` may change under `phases`, "
                f"from row {max(1, self.consumed)} on."
            )


@dataclass(frozen=True)
class Origin:
    """An Origin is what a stream takes over from a saved run or from an earlier stage. A new run takes nothing."""

    recipe: Recipe
    """The recipe, with the unset keys as they have been."""
    pasts: Mapping[str, Past] = field(default_factory=dict)
    after: After | None = None
    earlier: Fingerprint | None = None
    """The earlier stage, if this is the first job after it."""


def origin_of(recipe: Recipe, resume: Resume | None, *, goes_on: bool) -> Origin:
    """Returns the origin of a stream. One that `goes_on` after an earlier stage is an endless one, for training."""
    saved = resume.fingerprint if resume else None
    if resume and saved and ("after" in saved or not recipe.start_after or not goes_on):
        after = saved.get("after")
        inherited = after["files"] if after else {}
        # `mmdata show` asks about rows before the one at which the fingerprint was made.
        row = max(resume.consumed, saved["position"]["row"] if "position" in saved else 0)
        pasts = {
            name: Past(_known_files(source, row), row, inherited.get(name, 0))
            for name, source in saved["sources"].items()
        }
        return Origin(as_resumed(recipe, saved["defaults"]), pasts, after)
    if not goes_on and (defaults := resumed_defaults(recipe)):
        return Origin(as_resumed(recipe, defaults))
    # Any other stream takes only defaults from the earlier stage, and can do without if its split is certain.
    has_certain_split = recipe.split.by is not None or not recipe.split.holds_out
    if not recipe.start_after or (not goes_on and has_certain_split and not has_earlier_stage(recipe)):
        return Origin(recipe)

    earlier = read_earlier_stage(recipe)
    recipe = after_earlier_stage(recipe, earlier)
    if not goes_on:
        return Origin(recipe)
    position = earlier["position"]
    pasts = {}
    for source in recipe.sources_of("train"):
        if source.name in earlier["sources"]:
            files = _inherited_files(earlier["sources"][source.name], position["row"])
            pasts[source.name] = Past(files, 0, len(files), is_new_stage=True)
    if not pasts:
        raise RecipeError(
            f"`start_after` names a run with the sources {', '.join(earlier['sources'])}, and this recipe has none of "
            "those names. Give each source that goes on its earlier `name`, or remove `start_after`."
        )
    after = After(position=position, files={name: past.inherited for name, past in pasts.items()})
    return Origin(recipe, pasts, after, earlier)


def _known_files(source: SourceFingerprint, consumed: int) -> dict[str, KnownFile]:
    """Returns the files that had joined a source within the consumed rows."""
    files = {}
    for number, name in enumerate(digests_of(source)):
        joins = source.get("joins", {}).get(name, 0)
        if joins < max(1, consumed):
            size = source["sizes"][number] if "sizes" in source else None
            units = source["units"][number] if "units" in source else 1
            files[name] = KnownFile(size, units, joins, source.get("leaves", {}).get(name))
    return files


def _inherited_files(source: SourceFingerprint, consumed: int) -> dict[str, KnownFile]:
    """Returns a source's files as the next stage has them from its first row. What has been excluded stays so."""
    return {
        name: file._replace(joins=0, leaves=0 if file.leaves is not None and file.leaves <= consumed else None)
        for name, file in _known_files(source, consumed).items()
    }


def check_stage_outline(earlier: Fingerprint, now: Fingerprint) -> None:
    """Raises if the recipe or the lists of files show that a new stage cannot go on after the earlier one."""
    _refuse_stage(stage_changes(earlier, now))


def check_stage_documents(earlier: Fingerprint, digests: Mapping[str, FileDigests]) -> None:
    """Raises if a source gives other documents than in the earlier stage, as far as they are indexed here."""
    _refuse_stage(_document_changes(earlier, digests, earlier["position"], reached={}))


def _refuse_stage(changes: Sequence[Change]) -> None:
    if changes:
        raise RecipeError(
            "The sources cannot go on where they stood in the run that `start_after` names, since data would repeat "
            f"or be lost:{list_changes(changes)}\nUndo the change. To read a source from its start, rename it."
        )


def changes_in_outline(saved: Fingerprint, consumed: int, describer: Describer) -> list[Change]:
    """Returns the changes that need no plan. If a source's files have changed, it looks into those that are left."""
    changes = outline_changes(saved, describer.outline(), max(1, consumed))
    with_other_files = {change.source for change in changes if change.key == "shards"}
    digests = {name: each for name, each in describer.digests.items() if name in with_other_files}
    index_suspects(saved, digests, {}, None)
    return changes + _document_changes(saved, digests, None, reached={})


def changes_in_rows(
    saved: Fingerprint, consumed: int, describer: Describer, plan: Plan, exclusions: Exclusions
) -> list[Change]:
    """Returns the changes that only the index and the plan show. If no document has moved, the saved digests are kept.

    No change of the outline may have moved one. What needs the least waiting is compared first.
    """
    position = usable_position(saved, consumed)
    consumed = max(1, consumed)
    used = {name for phase in saved["phases"] if phase["from_row"] < consumed for name in phase["weights"]}
    digests = {name: each for name, each in describer.digests.items() if name in used}

    reached = describer.reached(plan, position["row"]) if position else {}
    index_suspects(saved, digests, reached, units_in_use(position) if position else None)
    changes = _document_changes(saved, digests, position, reached)
    changes = changes or list(limit_changes(saved, describer.outline(), consumed, plan))
    if changes:
        return changes

    reached_now = describer.reached(plan, consumed)  # without a position, this indexes all that was consumed
    changes = [] if position else _document_changes(saved, digests, position, reached)
    if changes:
        return changes
    for name, each in digests.items():
        stored = digests_of(saved["sources"][name])
        each.recall(stored, each.covered_by(stored, reached.get(name, ())))
    return list(exclusion_changes(saved, exclusions, consumed, plan, reached_now))


def usable_position(saved: Fingerprint, consumed: int) -> Position | None:
    """Returns the saved position, unless it lies after the rows that are compared."""
    position = saved.get("position")
    return position if position and position["row"] <= consumed else None


def _document_changes(
    saved: Fingerprint, digests: Mapping[str, FileDigests], position: Position | None, reached: Mapping[str, set[int]]
) -> list[Change]:
    in_use = units_in_use(position) if position else {}
    changes = []
    for name, each in digests.items():
        if source := saved["sources"].get(name):
            covered = each.covered_by(digests_of(source), reached.get(name, ()))
            changes += document_changes(source, each, covered, in_use.get(name))
    return changes
