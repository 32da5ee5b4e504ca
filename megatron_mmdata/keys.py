"""Hashes that are the same in every process. They shape the stream and name stored files, and must never change."""

import hashlib
import json


def digest_of(*parts: object) -> str:
    """Returns a 128-bit hash, in hex, of values that JSON can hold."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def key_of(*parts: str | int) -> int:
    """Returns a 64-bit key for the extension's random numbers."""
    return int(digest_of(*parts)[:16], 16)
