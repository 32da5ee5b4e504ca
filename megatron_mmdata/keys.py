"""Hashes that are the same in every process. `key_of` shapes the stream and must never change."""

import hashlib
import json
from typing import Any


def digest_of(*parts: Any) -> str:
    """128 bits, in hex, of values that JSON can hold."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def key_of(*parts: str | int) -> int:
    """A 64-bit key for the native random numbers."""
    return int(digest_of(*parts)[:16], 16)
