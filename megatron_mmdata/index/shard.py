"""A shard as the plan and the batch see it."""

import json
import os
import posixpath
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import DataError
from ..keys import key_of
from ..storage.files import Status, read_range
from .file import FILES_OF, MEDIA, Arrays, Summary, map_sections, string_at
from .filters import filter_at
from .kept import read_kept
from .truncation import Fit, limits, uncut

MOST_HELD = 2048
_held: "weakref.WeakKeyDictionary[Shard, Arrays]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    number: int
    name: str
    """Its file name or, under `shard_names: path`, its path in the source. It is numbered if another has it too."""
    path: str
    summary: Summary
    split: str | None = None
    """The split that its folder puts it in."""
    split_name: str = ""
    """What decides which of its documents are held out, if not `name`."""
    filter: str | None = None
    """The file that says which of its records meet the source's `where`."""

    def arrays(self) -> Arrays:
        """The sections that index/file.py lists: at least `tokens` and `offsets`."""
        raise NotImplementedError

    def held_arrays(self) -> Arrays:
        """The same, for each batch. Arrays keep their files mapped, so all streams together hold only so many."""
        if (arrays := _held.get(self)) is None:
            if len(_held) >= MOST_HELD:
                _held.clear()
            arrays = _held[self] = self.arrays()
        return arrays

    def read_media(self, arrays: Arrays, number: int, section: str = "media") -> bytes:
        """The bytes of a MEDIA record or, from `payloads`, of a PAYLOAD record."""
        raise NotImplementedError

    def stored_in(self) -> str:
        return self.path

    def key(self, arrays: Arrays, document: int) -> str:
        record = record_of(arrays, document)
        return string_at(arrays, "keys", record) or f"row {record}"

    def weight(self, arrays: Arrays, document: int) -> float:
        return arrays["weights"].item(record_of(arrays, document)) if self.summary.weighted else 1.0

    def kept(self, arrays: Arrays, document: int, read: Callable[[int], bytes]) -> dict[str, Any]:
        values = read_kept(arrays, record_of(arrays, document), read)
        return dict(zip(self.summary.kept, values, strict=True))

    def bad_samples(self) -> list[tuple[str, str]]:
        """The key and the cause of each."""
        if not self.summary.bad:
            return []
        filtered = set(filter_at(self.filter).bad if self.filter else ())
        return [(key, cause) for key, cause in json.loads(self.arrays()["bad"].tobytes()) if key not in filtered]

    def matching(self, arrays: Arrays) -> NDArray[np.bool_] | None:
        """Which documents meet the source's `where`, unless all do."""
        if not self.filter or not self.summary.filtered:
            return None
        met = filter_at(self.filter).records(self.summary.records)
        return met[arrays["records"]] if "records" in arrays else met

    def open(self, fit: Fit | None = None, bucket: int | None = None) -> _native.Shard:
        """`bucket` keeps only the documents whose first media is in it; -1, those with none."""
        arrays = self.arrays()
        kept = limits(self, arrays, fit) if fit else None
        wanted = self.matching(arrays)
        if bucket is not None:
            media = arrays.get("media", np.empty(0, MEDIA))[::-1]  # so that each document's first is written last
            buckets = np.full(len(arrays["offsets"]) - 1, -1, np.int32)
            # A pair goes by its record, so that it stays together.
            owners = arrays["records"] if self.summary.paired else np.arange(len(buckets))
            buckets[owners[media["document"]]] = media["bucket"]
            wanted = (buckets[owners] == bucket) & (True if wanted is None else wanted)
        if wanted is not None:
            kept = np.where(wanted, np.uint32(2**32 - 1) if kept is None else kept, np.uint32(0))
        # What follows a document in its file goes to other ranks, so reading ahead would fetch it many times over.
        _native.expect_random_reads(arrays["tokens"].view(np.uint8))
        return _native.Shard(
            arrays["tokens"],
            arrays["offsets"],
            number=self.number,
            split_key=key_of("split", self.split_name or self.name),
            framed=self.summary.framed,
            path=self.stored_in().encode(errors="replace").decode(),
            limits=kept,
            records=arrays.get("records"),
            siblings=_native.Siblings["pair" if self.summary.paired else self.summary.siblings or "pack"],
            items=uncut(arrays).ravel() if fit and fit.overlong == "split" and self.summary.media else None,
            media=arrays["media"].view(np.uint32) if self.summary.media else None,
        )


def record_of(arrays: Arrays, document: int) -> int:
    return arrays["records"].item(document) if "records" in arrays else document


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedShard(Shard):
    index: Path
    status: Status
    media_root: str

    def arrays(self) -> Arrays:
        if (sections := map_sections(self.index)) is None:
            raise DataError(f"{self.index}, the index of {self.path}, is gone or damaged. Start again to rebuild it.")
        if self.summary.in_place:
            read_range(self.path, 0, 0, self.status, self.path)  # it must be the file that was indexed
            sections["tokens"] = _native.map_file(os.fsencode(self.path)).view(sections["tokens"].dtype)
        return sections

    def read_media(self, arrays: Arrays, number: int, section: str = "media") -> bytes:
        owner, *_, size, offset = arrays[section][number].item()
        if offset < 0:
            return arrays["blobs"][-1 - offset :][:size].tobytes()
        path, status = self.media_file(arrays, number, section)
        key = self.key(arrays, owner) if section == "media" else string_at(arrays, "keys", owner) or f"row {owner}"
        return read_range(path, offset, size, status, f"{path}, {key}")

    def media_file(self, arrays: Arrays, number: int, section: str = "media") -> tuple[str, Status | None]:
        """Where such a record lies that is not in `blobs`; and, if that is the shard, its status when indexed."""
        other = string_at(arrays, FILES_OF[section], number)
        return (posixpath.join(self.media_root, other), None) if other else (self.path, self.status)

    def stored_in(self) -> str:
        return str(self.index)
