"""Turns what an earlier release has saved into today's form, by filling in the values that applied then.

No other module knows that there was an earlier release.
"""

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
    """Returns a copy of a stored fingerprint in today's form. One that has that form already stays as it is."""
    migrated = dict(fingerprint)
    migrated.pop("revision", None)  # it numbered the corrections, which the shards' digests show anyway
    migrated["settings"] = {**SETTINGS_BEFORE_RECORDED, **fingerprint["settings"]}
    return migrated


def migrate_record(stored: Mapping[str, object], jobs: Sequence[object]) -> dict[str, Any]:
    """Returns a run's record of version 1 in today's form.

    That version kept its `jobs` in a second file, and recorded neither a checkpoint's row nor the kind of loss.
    """
    return {"version": 1, "consumed": None, "per_token_loss": None, "starts": stored["starts"], "jobs": jobs}
