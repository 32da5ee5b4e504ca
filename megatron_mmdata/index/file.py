"""The index file of one shard.

    sections | footer (JSON) | footer's length (8 bytes) | footer's CRC-32 (4) | MAGIC (8)

Each section is a flat little-endian array that the native code reads in place. The footer says where they lie.
"""

import contextlib
import hashlib
import json
import os
import shutil
import struct
import tempfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.text import Documents

VERSION = 1
MAGIC = b"MMDATAIX"
TRAILER = struct.Struct("<QI8s")
MOST_LISTED = 10_000
"""Bad samples of one shard past this many are counted, but not listed."""


@dataclass(kw_only=True)
class Summary:
    """What is known of a shard without reading its documents."""

    records: int = 0
    documents: int = 0
    """The records that are neither empty nor bad."""
    bad: int = 0
    tokens: int = 0
    longest: int = 0
    framed: bool = True
    text_tokens: int = 0
    unknown_tokens: int = 0
    unknown_sample: str = ""
    digest: str = ""
    """Of the documents alone: the same however the shard was saved."""

    @property
    def empty(self) -> int:
        return self.records - self.documents - self.bad


class Writer:
    """Writes in bounded memory: tokens go straight to the file, and the other sections wait in spools."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any]) -> None:
        self._file, self._dtype = file, dtype
        self._summary = Summary()
        self._bad: list[tuple[str, str]] = []
        self._cleanup = contextlib.ExitStack()
        self._spools: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
        self._hashes: dict[str, Any] = {}
        self._append("offsets", np.zeros(1, np.int64))

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add(self, documents: Documents) -> None:
        summary = self._summary
        self._append("offsets", summary.tokens + np.cumsum(documents.lengths))
        self._append("tokens", documents.tokens.astype(self._dtype, copy=False))
        listed = [(f"row {summary.records + number}", cause) for number, cause in sorted(documents.bad.items())]
        self._bad += listed[: MOST_LISTED - len(self._bad)]
        summary.records += len(documents.lengths)
        summary.documents += int(np.count_nonzero(documents.lengths))
        summary.bad += len(documents.bad)
        summary.tokens += len(documents.tokens)
        summary.longest = max(summary.longest, int(documents.lengths.max(initial=0)))
        summary.framed &= documents.framed
        summary.text_tokens += documents.text_tokens
        summary.unknown_tokens += documents.unknown_tokens
        summary.unknown_sample = summary.unknown_sample or documents.unknown_sample

    def finish(self) -> None:
        digests = b"".join(self._hashes[name].digest() for name in sorted(self._hashes))
        self._summary.digest = hashlib.sha256(digests).hexdigest()[:16]
        self._append("bad", np.frombuffer(json.dumps(self._bad).encode(), np.uint8))
        sections = {"tokens": (self._dtype.str, 0, self._file.tell())}
        for name, (spool, dtype) in self._spools.items():
            self._file.write(bytes(-self._file.tell() % 8))
            sections[name] = (dtype.str, self._file.tell(), spool.tell())
            spool.seek(0)
            shutil.copyfileobj(spool, self._file)
        footer = {
            "version": VERSION,
            "start": self._file.tell(),
            "sections": sections,
            "summary": asdict(self._summary),
        }
        encoded = json.dumps(footer).encode()
        self._file.write(encoded + TRAILER.pack(len(encoded), zlib.crc32(encoded), MAGIC))
        self._file.flush()
        os.fsync(self._file.fileno())

    def _append(self, name: str, values: NDArray[Any]) -> None:
        if name != "tokens" and name not in self._spools:
            spool = tempfile.SpooledTemporaryFile(1 << 22, dir=os.path.dirname(self._file.name))  # noqa: SIM115
            self._spools[name] = (self._cleanup.enter_context(spool), values.dtype)
        data = np.ascontiguousarray(values).view(np.uint8).data
        (self._file if name == "tokens" else self._spools[name][0]).write(data)
        self._hashes.setdefault(name, hashlib.sha256()).update(data)


def _read_footer(path: Path) -> dict[str, Any] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            end = file.seek(-TRAILER.size, os.SEEK_END)
            length, checksum, magic = TRAILER.unpack(file.read(TRAILER.size))
            if magic != MAGIC or length > min(end, 1 << 20):
                return None
            file.seek(end - length)
            encoded = file.read(length)
    except OSError:
        return None
    footer = json.loads(encoded) if zlib.crc32(encoded) == checksum else None
    return footer if footer and (footer["version"], footer["start"]) == (VERSION, end - length) else None


def read_summary(path: Path) -> Summary | None:
    """None unless `path` is a whole index of this version."""
    footer = _read_footer(path)
    return Summary(**footer["summary"]) if footer else None


def map_sections(path: Path) -> dict[str, NDArray[Any]] | None:
    if (footer := _read_footer(path)) is None:
        return None
    data = _native.map_file(os.fsencode(path))
    return {name: data[start : start + size].view(dtype) for name, (dtype, start, size) in footer["sections"].items()}
