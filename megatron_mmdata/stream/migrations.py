"""Turns what an earlier release has saved into today's form, by filling in the values that applied then.

No other module knows that there was an earlier release. The values here stay as they are when a default changes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

SETTINGS_BEFORE_RECORDED = {
    "weights_in": "rows",
    "max_documents": None,
    "shuffle": "shards",
    "split.by": "position",
    "reset_position_ids": True,
    "eod_mask_loss": True,
    "eod_id": None,
}
"""These values applied to every stream whose fingerprint lacks the key."""

DEFAULTS_BEFORE_RECORDED = {"bos": False, "eos": True, "sample_by": "line"}
SOURCE_DEFAULTS_BEFORE_RECORDED = {
    "fim.cut": "tokens",
    "special_strings": "text",
    "unused_fields": "ignore",
    "sound_length": "decoded",
}
"""Unset keys had these values in every stream whose fingerprint has no `defaults`."""


def migrate_fingerprint(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a stored fingerprint in today's form. One that has that form already stays as it is."""
    migrated = dict(fingerprint)
    migrated["version"] = 2  # it has only gained keys, and digests of parts of files
    migrated.pop("revision", None)  # it numbered the corrections, which the shards' digests show anyway
    migrated["settings"] = {**SETTINGS_BEFORE_RECORDED, **fingerprint["settings"]}
    if "defaults" not in migrated:
        migrated["defaults"] = _defaults_before_recorded(migrated)
    return migrated


def _defaults_before_recorded(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    recipe = {
        **DEFAULTS_BEFORE_RECORDED,
        "shuffle": fingerprint["settings"]["shuffle"],
        "split.by": fingerprint["settings"]["split.by"],
        # More samples count as bad now, and a small source could have any share of them. A run that has begun stops
        # only if nearly all are bad, as when its media have gone.
        "max_bad": 0.9,
        # A run that has excluded nothing has no such rows to keep.
        "exclude_keeps_inputs": bool(fingerprint["exclude"]),
    }
    sources = {
        name: {**SOURCE_DEFAULTS_BEFORE_RECORDED, "overlong": source["overlong"]}
        for name, source in fingerprint["sources"].items()
    }
    # The `overlong` of a held-out source was not recorded. It went by the kind of data, which is that of training.
    held_out: dict[str, str] = dict(SOURCE_DEFAULTS_BEFORE_RECORDED)
    if all(source["overlong"] == "truncate" for source in sources.values()):
        held_out["overlong"] = "truncate"
    return {"recipe": recipe, "sources": sources, "held_out": held_out}


def migrate_record(stored: Mapping[str, object], jobs: Sequence[object]) -> dict[str, Any]:
    """Returns a run's record of version 1 in today's form.

    That version kept its `jobs` in a second file, and recorded neither a checkpoint's row nor the kind of loss.
    """
    return {"version": 1, "consumed": None, "per_token_loss": None, "starts": stored["starts"], "jobs": jobs}
