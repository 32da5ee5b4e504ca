"""This module names documents, and gives the hashes by which a list of names finds them.

A document's id is SOURCE/SHARD:KEY. A recipe may also write SHARD:KEY or, unless that is only a number, a bare
KEY. A key is a record's, and so names all of that record's documents. A record with no key of its own is numbered in
its file, as "17" or as "line 18".
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .format import Sections, key_of_record
from .shard import Shard
from .values import Hashes, hash_strings

ROW = "row "
LINE = "line "


def document_id(source: str, shard: Shard, key: str) -> str:
    """Returns SOURCE/SHARD:KEY."""
    return f"{source}/{shard.name}:{key.removeprefix(ROW)}"


def numbering_of(shard: Shard) -> str | None:
    """Returns ROW or LINE if a unit's records are numbered in that way, or None if they have keys of their own."""
    first_key = key_of_record(shard.held_arrays(), 0)
    for word in (ROW, LINE):
        if first_key.startswith(word) and first_key.removeprefix(word).isdecimal():
            return word
    return None


def name_hashes(shard: Shard, prefixes: Sequence[str]) -> list[Hashes]:
    """Returns the hashes of the keys of a unit's records, with one array for each prefix that a name may give them."""
    if not prefixes:  # this spares counting the records before the unit
        return []
    keys = _keys_in_file(shard, numbering_of(shard))
    return [hash_strings(_with_prefix(prefix, keys)) for prefix in prefixes]


def _keys_in_file(shard: Shard, numbering: str | None) -> pa.Array:
    """Returns the key of each of a unit's records, as a name has it."""
    sections = shard.held_arrays()
    if "keys" not in sections:
        return _as_text(np.arange(shard.summary.records) + shard.start().records)
    keys = _stored_keys(sections)
    if numbering == ROW:
        return pc.replace_substring(keys, ROW, "", max_replacements=1)
    if numbering == LINE and (lines_before := shard.start().lines):
        lines = pc.binary_replace_slice(keys, 0, len(LINE), b"").cast(pa.int64()).to_numpy()
        return _with_prefix(LINE, _as_text(lines + lines_before))
    return keys


def _as_text(numbers: NDArray[np.int64]) -> pa.Array:
    return pa.array(numbers).cast(pa.large_string()).cast(pa.large_binary())


def _stored_keys(sections: Sections) -> pa.Array:
    offsets = np.append(0, sections["keys_ends"].astype(np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(sections["keys"])]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _with_prefix(prefix: str, keys: pa.Array) -> pa.Array:
    return pc.binary_replace_slice(keys, 0, 0, prefix.encode(errors="surrogateescape"))
