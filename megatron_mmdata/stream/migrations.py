"""Turns what an earlier release has saved into today's form, by filling in the values that applied then."""

from collections.abc import Mapping, Sequence
from typing import Any

SETTINGS_BEFORE_RECORDED = {
    "weights_in": "rows",
    "max_documents": None,
    "split.by": "position",
    "reset_position_ids": True,
    "eod_mask_loss": True,
    "eod_id": None,
}
"""These values applied to every stream whose fingerprint lacks the key. They are not today's defaults, and stay as
they are when a default changes."""


def migrate_fingerprint(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the fingerprint in today's form. A fingerprint that has that form is returned unchanged."""
    migrated = dict(fingerprint)
    migrated.pop("revision", None)  # it numbered the corrections, which the shards' digests show anyway
    migrated["settings"] = {**SETTINGS_BEFORE_RECORDED, **fingerprint["settings"]}
    return migrated


def migrate_record(stored: Mapping[str, Any], jobs: Sequence[Any]) -> dict[str, Any]:
    """Return a run's record of version 1 in today's form. That version kept its `jobs` in a second file, and recorded
    neither a checkpoint's row nor the kind of loss."""
    return {"version": 1, "consumed": None, "per_token_loss": None, "starts": stored["starts"], "jobs": jobs}
