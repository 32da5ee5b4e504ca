"""This module names documents, and finds them by their names.

A document's id is SOURCE/SHARD:KEY. A recipe may also write SHARD:KEY, or a bare KEY. A key is a record's, and so
names all of that record's documents.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .format import Sections
from .shard import Shard
from .shards import Shards

KEYS_AT_ONCE = 1 << 18
MAX_RECORD_DIGITS = 19


class Match(NamedTuple):
    """A Match is a document that a name stands for."""

    name: str
    source: str
    shard: Shard
    document: int


class _ShardId(NamedTuple):
    source: str
    number: int


class _ParsedNames(NamedTuple):
    """_ParsedNames are names, sorted by where they have to be looked for."""

    by_shard: dict[_ShardId, dict[str, list[str]]]
    """Each shard has its keys, and each key has the names that were written for it."""
    bare_keys: set[str]
    """These name no shard, and may be in any."""


def document_id(source: str, shard: Shard, key: str) -> str:
    """Returns SOURCE/SHARD:KEY, in which a record with no key of its own has its number."""
    return f"{source}/{shard.name}:{key.removeprefix('row ')}"


def shards_named(sources: Mapping[str, Shards], names: Collection[str]) -> dict[str, Collection[int]]:
    """Returns the shards of each source in which `find_documents` would look for these names."""
    parsed = _parse_names(sources, names)
    if parsed.bare_keys:
        return {source: range(len(shards)) for source, shards in sources.items()}
    return {source: [shard.number for shard in parsed.by_shard if shard.source == source] for source in sources}


def find_documents(sources: Mapping[str, Shards], names: Collection[str]) -> Iterator[Match]:
    """Yields each document that one of the names stands for."""
    parsed = _parse_names(sources, names)
    for (source, number), names_by_key in parsed.by_shard.items():
        shard = sources[source][number]
        for key, document in _find_keys(shard, names_by_key, allows_numbers=True):
            for name in names_by_key[key]:
                yield Match(name, source, shard, document)
    if not parsed.bare_keys:
        return
    for source, shards in sources.items():
        for shard in shards:
            # A bare number would name a record in every shard.
            for key, document in _find_keys(shard, parsed.bare_keys, allows_numbers=False):
                yield Match(key, source, shard, document)


def _parse_names(sources: Mapping[str, Shards], names: Collection[str]) -> _ParsedNames:
    parsed = _ParsedNames(defaultdict(lambda: defaultdict(list)), set())
    if not names:
        return parsed
    shards_by_prefix: dict[str, list[_ShardId]] = defaultdict(list)
    for source, shards in sources.items():
        for number, shard_name in enumerate(shards.names):
            shards_by_prefix[shard_name].append(_ShardId(source, number))
            shards_by_prefix[f"{source}/{shard_name}"].append(_ShardId(source, number))
    for name in names:
        # Shards and keys may have colons too, so the last colon that follows a shard's name divides the two.
        colon = name.rfind(":")
        while colon >= 0 and name[:colon] not in shards_by_prefix:
            colon = name.rfind(":", 0, colon)
        if colon < 0:
            parsed.bare_keys.add(name)
            continue
        for shard in shards_by_prefix[name[:colon]]:
            parsed.by_shard[shard][name[colon + 1 :]].append(name)
    return parsed


def _find_keys(shard: Shard, keys: Collection[str], allows_numbers: bool) -> Iterator[tuple[str, int]]:
    """Yields each of the keys that the shard has, with each document of its record."""
    sections = shard.arrays()
    if "keys" in sections:
        records = _find_stored_keys(sections, keys, allows_numbers)
    elif allows_numbers:
        numbers = [key for key in keys if key.isdecimal() and len(key) <= MAX_RECORD_DIGITS]
        records = [(key, int(key)) for key in numbers if int(key) < shard.summary.records]
    else:
        records = []
    for key, record in records:
        if "records" not in sections:
            yield key, record
            continue
        first, end = np.searchsorted(sections["records"], np.array([record, record + 1], np.uint32))
        for document in range(first, end):
            yield key, document


def _find_stored_keys(sections: Sections, keys: Collection[str], allows_numbers: bool) -> list[tuple[str, int]]:
    """Returns each of the keys that the `keys` section has, with its record.

    It runs no Python for each record: NumPy compares all the stored keys of one length at once.
    """
    wanted_by_length: dict[int, dict[bytes, str]] = defaultdict(dict)
    for key in keys:
        spellings = [key, f"row {key}"] if allows_numbers else [key]
        for spelling in spellings:
            encoded = spelling.encode(errors="surrogateescape")
            wanted_by_length[len(encoded)][encoded] = key
    wanted_by_length.pop(0, None)

    found = []
    all_ends = sections["keys_ends"]
    for first in range(0, len(all_ends), KEYS_AT_ONCE):
        ends = all_ends[first : first + KEYS_AT_ONCE]
        lengths = np.diff(ends, prepend=all_ends[first - 1] if first else 0)
        for length, wanted in wanted_by_length.items():
            candidates = np.flatnonzero(lengths == length)
            if not len(candidates):
                continue
            stored = sliding_window_view(sections["keys"], length)[ends[candidates] - length].view(f"S{length}")
            for hit in np.flatnonzero(np.isin(stored, list(wanted))):
                found.append((wanted[stored[hit].tobytes()], first + int(candidates[hit])))
    return found
