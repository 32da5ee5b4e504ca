"""Turns the fingerprint of an older saved state into today's form, by filling in the values that applied then."""

from collections.abc import Mapping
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


def migrated(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the fingerprint in today's form. A fingerprint that has that form is returned unchanged."""
    return {**fingerprint, "settings": SETTINGS_BEFORE_RECORDED | fingerprint["settings"]}
