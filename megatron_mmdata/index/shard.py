"""A shard as the plan and the batch see it."""

import bisect
import json
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.tokenizer import UNTRAINED
from ..errors import DataError
from ..keys import key_of
from ..storage.files import Status, read_range
from .file import MEDIA, Summary, map_sections, string_at

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard:
    number: int
    name: str
    """Its file name, numbered if its source has several of that name. It decides the splits."""
    path: str
    summary: Summary
    split: str | None = None
    """The split that its folder puts it in."""

    def arrays(self) -> Arrays:
        """The sections that index/file.py lists: at least `tokens` and `offsets`."""
        raise NotImplementedError

    def read_media(self, arrays: Arrays, number: int) -> bytes:
        """The bytes of a MEDIA record."""
        raise NotImplementedError

    def stored_in(self) -> str:
        return self.path

    def key(self, arrays: Arrays, document: int) -> str:
        return string_at(arrays, "keys", document) or f"row {document}"

    def bad_samples(self) -> list[tuple[str, str]]:
        """The key and the cause of each."""
        return [tuple(entry) for entry in json.loads(self.arrays()["bad"].tobytes())] if self.summary.bad else []

    def open(self, seq_length: int | None = None, bucket: int | None = None) -> _native.Shard:
        """With `seq_length`, conversations and media are truncated to it. `bucket` keeps only the documents whose
        first media is in it; -1, those with none."""
        arrays = self.arrays()
        limits = self.limits(arrays, seq_length) if seq_length else None
        if bucket is not None:
            buckets = np.full(self.summary.records, -1, np.int32)
            media = arrays.get("media", np.empty(0, MEDIA))[::-1]  # so that each document's first is written last
            buckets[media["document"]] = media["bucket"]
            limits = np.where(buckets == bucket, np.uint32(2**32 - 1) if limits is None else limits, np.uint32(0))
        # What follows a document in its file goes to other ranks, so reading ahead would fetch it many times over.
        _native.expect_random_reads(arrays["tokens"].view(np.uint8))
        origin, split_key = self.stored_in().encode(errors="replace").decode(), key_of("split", self.name)
        return _native.Shard(
            arrays["tokens"], arrays["offsets"], self.number, split_key, self.summary.framed, origin, limits
        )

    def limits(self, arrays: Arrays, seq_length: int) -> NDArray[np.uint32] | None:
        """How much of each document to keep: never part of a picture, and nothing if no label would be left."""
        if self.summary.plain or self.summary.longest <= seq_length:
            return None
        lengths, closing = np.diff(arrays["offsets"]), int(self.summary.framed)  # SEP takes the last slot
        limits = lengths.astype(np.uint32)
        for document in np.flatnonzero(lengths > seq_length).tolist():
            cut = seq_length - closing
            for record in arrays.get("media", np.empty(0, MEDIA))[media_range(arrays, document)]:
                cut = (
                    int(record["position"]) if record["position"] < cut < record["position"] + record["tokens"] else cut
                )
            kept = arrays["tokens"][arrays["offsets"][document] :][1:cut]
            limits[document] = cut + closing if (kept.astype(np.uint32) < UNTRAINED).any() else 0
        return limits


def media_range(arrays: Arrays, document: int) -> slice:
    """Which MEDIA records are a document's."""
    if "media" not in arrays:
        return slice(0, 0)
    documents = arrays["media"]["document"]  # numpy's own search would copy this strided column
    return slice(bisect.bisect_left(documents, document), bisect.bisect_right(documents, document))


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

    def read_media(self, arrays: Arrays, number: int) -> bytes:
        document, *_, size, offset = arrays["media"][number].item()
        if offset < 0:
            return arrays["blobs"][-1 - offset :][:size].tobytes()
        path, status = self.media_file(arrays, number)
        return read_range(path, offset, size, status, f"{path}, {self.key(arrays, document)}")

    def media_file(self, arrays: Arrays, number: int) -> tuple[str, Status | None]:
        """Where a MEDIA record lies that is not in `blobs`; and, if that is the shard, its status when indexed."""
        other = string_at(arrays, "files", number)
        return (posixpath.join(self.media_root, other), None) if other else (self.path, self.status)

    def stored_in(self) -> str:
        return str(self.index)
