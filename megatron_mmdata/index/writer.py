"""Writes an index file in bounded memory: tokens go straight to the file, and the other sections wait in spools."""

import contextlib
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..encode.documents import Documents, MediaTable
from ..examples.extras import Payload
from ..formats.records import Blob
from ..storage.files import pieces
from ..tokenize.base import as_array, string_buffers
from .file import FILES_OF, MAGIC, MEDIA, PAYLOAD, TRAILER, VERSION, Arrays, Footer, Summary
from .kept import stored_kept

MOST_LISTED = 10_000
"""Bad samples of one shard past this many are counted, but not listed."""
MOST_UNUSED = 64
PIECE = 1 << 18
LEAST_BY_RANGE = 256
"""A smaller array is copied into the index, which spares a read."""


class Writer:
    def __init__(self, file: IO[bytes], shard: str, root: str, library_major: int) -> None:
        """The names of media files are stored relative to `root`, so that the data can move."""
        self._file, self._shard, self._root = file, shard, root
        self._summary = Summary(library_major=library_major)
        self._bad: list[tuple[str, str]] = []
        self._cleanup = contextlib.ExitStack()
        self._spools: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
        self._dtype: np.dtype[Any] | None = None
        self._hashes = [hashlib.sha256() for _ in range(3)]
        self._extra_hashes = {name: hashlib.sha256() for name in ("records", "weights")}
        """These enter the digest only if there are such sections. `keep` fields change no row, and do not."""
        self._crc = self._lines = 0
        self.text_only = True
        self._append("offsets", np.zeros(1, np.int64))

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def records(self) -> int:
        return self._summary.records

    def size(self) -> int:
        return self._file.tell() + sum(spool.tell() for spool, _ in self._spools.values())

    def add(self, documents: Documents, keys: Sequence[str] | None) -> None:
        summary, count = self._summary, len(documents.lengths)
        lengths, records, media = split_at_breaks(documents)
        self._add_lengths(lengths)
        if documents.in_place is not None:
            self._dtype, summary.in_place = documents.tokens.dtype, True
            self._hashes[1].update(documents.in_place)
        elif len(documents.tokens):
            self._add_tokens(documents.tokens)
        if media:
            self._add_media(media)
        self._add_records(records, len(lengths) > count)
        self._add_extras(documents)
        if keys:
            self._add_strings("keys", keys)
        listed = [
            (keys[n] if keys else f"row {summary.records + n}", cause) for n, cause in sorted(documents.bad.items())
        ]
        self._bad += listed[: MOST_LISTED - len(self._bad)]
        self._count(
            Summary(
                records=count,
                documents=int(np.count_nonzero(documents.lengths)),
                bad=len(documents.bad),
                tokens=int(documents.lengths.sum()),
                longest=int((documents.lengths if documents.paired else lengths).max(initial=0)),
                media=len(documents.media),
                framed=documents.framed,
                plain=documents.plain,
                text_tokens=documents.text_tokens,
                unknown_tokens=documents.unknown_tokens,
                unknown_sample=documents.unknown_sample,
                breaks=len(lengths) - count,
                paired=documents.paired and len(lengths) > count,
                siblings=documents.siblings if len(lengths) > count else "",
                divisible=documents.divisible,
                unused=documents.unused,
                guessed=documents.guessed,
            ),
            documents.text_only,
        )

    def add_part(self, footer: Footer, sections: Arrays) -> None:
        """The index of the shard's next records. The sections come out as from `add`."""
        part, lengths = footer.summary, np.diff(sections["offsets"])
        self._add_lengths(lengths)
        for first in range(0, len(sections["tokens"]), PIECE):
            self._add_tokens(sections["tokens"][first : first + PIECE])
        blobs_before = self._append("blobs", sections["blobs"]) if "blobs" in sections else 0
        for name, files in FILES_OF.items():
            if name in sections:
                table = sections[name].copy()
                table["offset"][table["offset"] < 0] -= blobs_before
                (self._add_media_table if name == "media" else self._add_payload_table)(table)
                self._add_joined(files, sections[files], sections[f"{files}_ends"])
        self._add_records(sections.get("records", np.arange(len(lengths))).astype(np.int64), part.breaks > 0)
        if part.weighted:
            self._summary.weighted = True
            self._add_hashed("weights", sections["weights"])
        if part.kept:
            self._summary.kept = part.kept
            self._add_joined("kept", sections["kept"], sections["kept_ends"])
        if "keys" in sections:
            self._add_joined("keys", *_lines_moved(sections["keys"], sections["keys_ends"], self._lines))
        bad, before = (
            json.loads(sections["bad"].tobytes()),
            self._lines if "keys" in sections else self._summary.records,
        )
        for key, cause in bad[: MOST_LISTED - len(self._bad)]:
            word, _, number = key.partition(" ")
            self._bad.append((f"{word} {int(number) + before}" if before else key, cause))
        self._lines += footer.lines
        self._count(part, footer.text_only)

    def finish(self, part_lines: int | None = None) -> None:
        """A part is given its `Part.lines`. It does not wait for the disk, since it is checked before it is used."""
        parts = [each.digest() for each in self._hashes]
        parts += [name.encode() + each.digest() for name, each in self._extra_hashes.items() if name in self._spools]
        parts.append(b"paired" if self._summary.paired else self._summary.siblings.encode())
        self._summary.digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
        self._append("bad", np.frombuffer(json.dumps(self._bad).encode(), np.uint8))
        sections = {"tokens": (np.dtype(self._dtype or np.uint8).str, 0, self._file.tell())}
        for name, (spool, dtype) in self._spools.items():
            self._write(bytes(-self._file.tell() % 8))
            sections[name] = (dtype.str, self._file.tell(), spool.tell())
            spool.seek(0)
            for piece in pieces(spool, 1 << 20):
                self._write(piece)
        footer = {"version": VERSION, "start": self._file.tell(), "crc": self._crc, "sections": sections}
        footer["lines"] = part_lines or 0
        encoded = json.dumps(footer | {"summary": self._summary.stored(), "text_only": self.text_only}).encode()
        self._file.write(encoded + TRAILER.pack(len(encoded), zlib.crc32(encoded), MAGIC))
        self._file.flush()
        if part_lines is None:
            os.fsync(self._file.fileno())

    def _count(self, more: Summary, text_only: bool) -> None:
        summary = self._summary
        for name in ("records", "documents", "bad", "tokens", "media", "breaks", "text_tokens", "unknown_tokens"):
            setattr(summary, name, getattr(summary, name) + getattr(more, name))
        for what, found in more.unused.items():
            if what in summary.unused or len(summary.unused) < MOST_UNUSED:
                summary.unused[what] = summary.unused.get(what, 0) + found
        summary.longest = max(summary.longest, more.longest)
        summary.paired |= more.paired
        summary.siblings = summary.siblings or more.siblings
        summary.divisible |= more.divisible
        summary.framed &= more.framed
        summary.plain &= more.plain
        summary.guessed = summary.guessed or more.guessed
        summary.unknown_sample = summary.unknown_sample or more.unknown_sample
        self.text_only &= text_only

    def _add_lengths(self, lengths: NDArray[np.int64]) -> None:
        self._append("offsets", self._summary.tokens + np.cumsum(lengths))
        self._hashes[0].update(lengths.astype(np.int64).tobytes())

    def _add_tokens(self, tokens: NDArray[Any]) -> None:
        if self._dtype is not None and tokens.itemsize > self._dtype.itemsize:
            self._widen(tokens.dtype)
        self._dtype = self._dtype or tokens.dtype
        self._write(data := np.ascontiguousarray(tokens, self._dtype).view(np.uint8).data)
        self._hashes[1].update(data)

    def _widen(self, dtype: np.dtype[Any]) -> None:
        """Plain text came first, and now a token needs its top bit."""
        self._file.flush()
        with (
            open(self._file.name, "rb") as written,
            tempfile.TemporaryFile(dir=os.path.dirname(self._file.name)) as narrow,
        ):
            narrow.writelines(pieces(written, 1 << 20))
            narrow.seek(0)
            self._file.seek(0)
            self._crc, self._hashes[1] = 0, hashlib.sha256()
            for piece in pieces(narrow, 1 << 20):
                self._write(data := np.frombuffer(piece, self._dtype).astype(dtype).tobytes())
                self._hashes[1].update(data)
        self._dtype = dtype

    def _add_records(self, records: NDArray[Any], has_breaks: bool) -> None:
        before = self._summary.records
        if self._summary.breaks:
            self._add_hashed("records", (before + records).astype(np.uint32))
        elif has_breaks:  # the first: so far each document was a record
            self._add_hashed("records", np.concatenate([np.arange(before), before + records]).astype(np.uint32))

    def _add_extras(self, documents: Documents) -> None:
        if documents.weights is not None:
            self._summary.weighted = True
            self._add_hashed("weights", np.array(documents.weights, np.float32))
        if documents.kept:
            self._summary.kept = list(documents.kept)
            texts, payloads, records = [], list[Payload](), list[int]()
            for record, values in enumerate(zip(*documents.kept.values(), strict=True)):
                texts.append(stored_kept(values if documents.lengths[record] else [None] * len(values), payloads))
                records += [record] * (len(payloads) - len(records))
            self._add_strings("kept", texts)
            if payloads:
                self._add_payloads(records, payloads)

    def _add_payloads(self, records: list[int], payloads: list[Payload]) -> None:
        rows, files = [], []
        for record, payload in zip(records, payloads, strict=True):
            blob, size = payload.blob, payload.size
            if blob.path is None or (size < LEAST_BY_RANGE and payload.start < 1 << 16):
                data = np.frombuffer(blob.head(payload.start + size), np.uint8)[payload.start :]
                rows.append((record, size, -1 - self._append("blobs", data)))
            else:
                rows.append((record, size, blob.offset + payload.start))
            files.append(self._file_of(blob) if rows[-1][-1] >= 0 else "")
        self._add_payload_table(np.array(rows, PAYLOAD))
        self._add_strings("payload_files", files)

    def _add_payload_table(self, table: NDArray[Any]) -> None:
        table["record"] += self._summary.records
        self._append("payloads", table)

    def _file_of(self, blob: Blob) -> str:
        return blob.path.removeprefix(f"{self._root}/") if blob.path and blob.path != self._shard else ""

    def _add_hashed(self, name: str, values: NDArray[Any]) -> None:
        self._append(name, values)
        self._extra_hashes[name].update(values.tobytes())

    def _add_media(self, media: MediaTable) -> None:
        table, files = np.empty(len(media), MEDIA), [""] * len(media)
        for name, column in zip(MEDIA.names or (), media.table.T, strict=True):
            table[name] = column
        for number, blob in enumerate(media.blobs or ()):
            if blob.path is None:
                table["offset"][number] = -1 - self._append("blobs", np.frombuffer(blob.read(), np.uint8))
            files[number] = self._file_of(blob)
        self._add_media_table(table)
        self._add_strings("files", files)

    def _add_media_table(self, table: NDArray[Any]) -> None:
        table["document"] += self._summary.records + self._summary.breaks
        self._append("media", table)
        table["offset"] = 0  # where it lies is no part of the stream
        self._hashes[2].update(table.tobytes())

    def _add_strings(self, name: str, strings: Sequence[str]) -> None:
        joined = "".join(strings)
        parts = strings if joined.isascii() else [string.encode(errors="surrogateescape") for string in strings]
        ends = np.fromiter(map(len, parts), np.int64, len(parts)).cumsum()
        self._add_joined(name, np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8), ends)

    def _add_joined(self, name: str, text: NDArray[np.uint8], ends: NDArray[np.int64]) -> None:
        self._append(f"{name}_ends", self._append(name, text) + ends)

    def _append(self, name: str, values: NDArray[Any]) -> int:
        """Returns where in its section it starts."""
        if name not in self._spools:
            spool = tempfile.SpooledTemporaryFile(1 << 22, dir=os.path.dirname(self._file.name))  # noqa: SIM115
            self._spools[name] = (self._cleanup.enter_context(spool), values.dtype)
        start = self._spools[name][0].tell()
        self._spools[name][0].write(values.tobytes())
        return start

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._crc = zlib.crc32(data, self._crc)


def _lines_moved(text: NDArray[np.uint8], ends: NDArray[np.int64], lines: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The keys `line N`, so many lines further on."""
    if not lines:
        return text, ends

    def array(kind: pa.DataType, *buffers: NDArray[Any]) -> pa.Array:  # `pa.array` would import pandas
        return pa.Array.from_buffers(kind, len(ends), [None, *map(pa.py_buffer, buffers)])

    keys, (word, nothing) = array(pa.large_string(), np.append(0, ends), text), as_array(["line ", ""])
    numbers = pc.utf8_slice_codeunits(keys, len("line ")).cast(pa.int64())
    moved = array(pa.int64(), np.frombuffer(numbers.buffers()[1], np.int64, len(ends)) + lines)
    text, offsets = string_buffers(pc.binary_join_element_wise(word, moved.cast(pa.large_string()), nothing))
    return text, offsets[1:]


def split_at_breaks(documents: Documents) -> tuple[NDArray[np.int64], NDArray[Any], MediaTable]:
    """Each sequence of a record becomes a document. Gives their lengths, their records, and their media."""
    lengths, media, records = documents.lengths, documents.media, np.arange(len(documents.lengths))
    breaks = np.array([each for each in documents.breaks if each[1] < lengths[each[0]]], np.int64)
    if not len(breaks):
        return lengths, records, media
    record_starts = lengths.cumsum() - lengths
    starts = np.insert(record_starts, breaks[:, 0] + 1, record_starts[breaks[:, 0]] + breaks[:, 1])
    if media:
        media = MediaTable(media.table.copy(), media.blobs)
        places = record_starts[media.table[:, 0]] + media.table[:, 1]
        media.table[:, 0] = np.searchsorted(starts, places, "right") - 1
        media.table[:, 1] = places - starts[media.table[:, 0]]
    return np.diff(starts, append=lengths.sum()), np.insert(records, breaks[:, 0] + 1, breaks[:, 0]), media
