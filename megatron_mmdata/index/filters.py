"""Which of a shard's records meet a source's `where`, in a small file beside its index.

The index has all records, so a new `where` tokenizes nothing. The file is a line of JSON with the counts of what is
left, and a bit for each record.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..encode.where import matches
from ..errors import DataError
from ..formats.records import ShardFile
from ..keys import digest_of
from ..recipe.sections import Source, Where
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import sealed, unsealed
from .file import Arrays, Summary


class Filter(NamedTuple):
    counts: dict[str, Any]
    """What differs in the shard's summary."""
    bad: list[str]
    """The keys of the bad samples that are filtered out."""
    bits: bytes

    def applied(self, summary: Summary) -> Summary:
        return replace(summary, **self.counts)

    def records(self, count: int) -> NDArray[np.bool_]:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=count).view(bool)


def filter_name(index: str, summary: Summary, where: Where) -> str:
    return f"{digest_of(index, summary.digest, where)}.filter"


def read_filter(path: str | Path) -> Filter | None:
    with contextlib.suppress(OSError):
        if data := unsealed(Path(path).read_bytes()):
            line, _, bits = data.partition(b"\n")
            counts, bad = json.loads(line)
            return Filter(counts, bad, bits)
    return None


def find_filter(name: str, folders: Sequence[str]) -> tuple[str, Filter] | None:
    return next(((path, found) for folder in folders if (found := read_filter(path := f"{folder}/{name}"))), None)


def filter_at(path: str) -> Filter:
    if (found := read_filter(path)) is None:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise DataError(f"{path}, which says what meets `where`, is gone or damaged. Start again to make it anew.")
    return found


def make_filter(source: Source, shard: ShardFile, summary: Summary, arrays: Arrays) -> bytes:
    """The file's content, for a shard with this index."""
    listed, passed_bad = {key for key, _ in json.loads(arrays["bad"].tobytes())}, list[str]()
    batches, first = [np.empty(0, bool)], 0
    for met, records in matches(source, shard):
        sleep_or_cancel()
        for number in np.flatnonzero(~met).tolist() if listed else ():
            passed_bad += {records.keys[number] if records.keys else f"row {first + number}"} & listed
        batches.append(met)
        first += len(met)
    if len(met := np.concatenate(batches)) != summary.records:
        raise DataError(f"{shard.path} has changed since it was indexed. Restore it, or start again to index it anew.")
    bits, lengths = np.packbits(met).tobytes(), np.diff(arrays["offsets"])
    owners = arrays.get("records", np.arange(len(lengths)))
    kept = met[owners] & (lengths > 0)
    documents = int(np.count_nonzero(np.diff(owners[kept].astype(np.int64), prepend=-1)))
    counts = {
        "filtered": int((~met).sum()),
        "documents": documents,
        "breaks": int(kept.sum()) - documents,
        "tokens": int(lengths[kept].sum()),
        # Past those that the index lists, bad records cannot be told from empty ones.
        "bad": min(summary.bad - len(passed_bad), int(met.sum()) - documents),
        "digest": summary.digest if met.all() else digest_of(summary.digest, bits.hex())[:16],
    }
    return sealed(json.dumps([counts, passed_bad]).encode() + b"\n" + bits)
