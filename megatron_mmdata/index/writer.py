"""This module writes a unit's index file in bounded memory, and makes its side files for `where` and `exclude`."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..encode.documents import Documents, MediaTable
from ..encode.where import field_values, matches
from ..errors import DataError
from ..examples.extras import Payload
from ..formats.records import Blob, Part, Records, ShardFile
from ..keys import digest_of
from ..media.blobs import WHOLE, MediaBlob, files_behind, plain_path
from ..recipe.sections import Source
from ..runtime.threads import sleep_or_cancel
from ..storage.files import pieces
from ..storage.permissions import PUBLIC, permissions_of
from .format import (
    ARRAY_NOTE,
    COMPANION_MARK,
    DETAILS,
    MEDIA,
    PAYLOAD,
    BadSample,
    Filter,
    FilterCounts,
    Footer,
    IndexFile,
    Summary,
    flip_blob_offset,
    listed_bad_samples,
)
from .values import Hashes, hash_values

MAX_LISTED_BAD = 10_000
"""A unit's bad samples past this many are counted, but not listed."""
MIN_BYTES_BY_RANGE = 256
"""A smaller array is copied into the index, which spares a read in training."""
MAX_BYTES_SKIPPED = 1 << 16
"""A small array that starts further into its file is not copied, since all before it would have to be read."""
MAX_SPOOL_MEMORY = 1 << 22
COPY_BYTES = 1 << 20


class _Spool(NamedTuple):
    """A _Spool holds a section until the tokens, which come first in the file, are complete."""

    file: IO[bytes]
    dtype: np.dtype


class Writer:
    """A Writer is given a unit's documents in order, a batch at a time.

    The tokens go straight to the file, and the other sections wait in spools. The digest of the documents is made on
    the way. Saved states hold that digest, so what is hashed, and in which order, must never change.
    """

    def __init__(self, file: IO[bytes], shard: ShardFile, media_root: str, library_major: int) -> None:
        self._file = file
        self._folder = os.path.dirname(file.name)
        self._media_root = media_root
        self._stored_names = {path: COMPANION_MARK + field for field, path in shard.companions}
        self._stored_names[shard.path] = ""
        self._summary = Summary(library_major=library_major)
        self._bad: list[BadSample] = []
        self._token_start: int | None = None
        self._reads_files = False
        self._checksum = xxhash.xxh3_64()
        self._draws_hash = xxhash.xxh3_64()
        self._token_type: np.dtype | None = None
        self._spools: dict[str, _Spool] = {}
        self._cleanup = contextlib.ExitStack()
        self._hashes = {name: hashlib.sha256() for name in ("lengths", "tokens", "media", "records", "weights")}
        self._hashes["stretches"] = hashlib.sha256()
        self._has_stretches = False
        self.permissions = PUBLIC
        """These suit the files besides the shard whose content has been copied into the index."""
        self._append("offsets", np.zeros(1, np.int64))

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def is_text_only(self) -> bool:
        return self._summary.is_text_only

    def size(self) -> int:
        """Returns the bytes that the sections have so far."""
        return self._file.tell() + sum(spool.file.tell() for spool in self._spools.values())

    def add(self, documents: Documents, source_records: Records) -> None:
        """Adds the documents that were made of the unit's next records."""
        keys = source_records.keys
        in_place = source_records.stored_tokens()
        if in_place and self._token_start is None:
            self._token_start = in_place.start
            self._reads_files = True
        lengths, records, media = documents.split_at_breaks()
        batch = summary_of(documents, lengths)
        self._add_lengths(lengths)
        if documents.in_place is not None:
            self._token_type = documents.tokens.dtype
            self._hashes["tokens"].update(documents.in_place)
        elif len(documents.tokens):
            self._add_tokens(documents.tokens)
        if media:
            self._add_media(media)
        self._add_records(records, has_breaks=batch.breaks > 0)
        if documents.draws is not None:
            draws = np.where(lengths > 0, documents.draws, np.uint32(0))  # That of an empty document means nothing.
            self._append("draws", draws)
            self._draws_hash.update(draws.tobytes())
        if documents.inputs:
            self._append("inputs", np.frombuffer(documents.inputs, np.uint8))
        if documents.weights is not None:
            self._append_hashed("weights", np.array(documents.weights, np.float32))
        if documents.kept:
            self._add_kept(documents.kept, documents.lengths)
        if keys:
            self._add_strings("keys", keys)
        for record, cause in sorted(documents.bad.items()):
            self._list_bad(keys[record] if keys else f"row {self._summary.records + record}", cause)
        self._summary = self._summary.followed_by(batch)

    def finish(self, name: str, lines: int) -> None:
        """Writes the spooled sections and the footer, which has the file's name and the unit's count of lines."""
        summary = self._summary._replace(
            lines=lines,
            reads_files=self._reads_files,
            digest=self._digest(),
            draws_digest=self._draws_hash.hexdigest(),
        )
        self._append("bad", np.frombuffer(json.dumps(self._bad).encode(), np.uint8))
        sections = {"tokens": (np.dtype(self._token_type or np.uint8).str, 0, self._file.tell())}
        for section, spool in self._spools.items():
            self._write(bytes(-self._file.tell() % 8))  # Each section is aligned, so that it can be read in place.
            sections[section] = (spool.dtype.str, self._file.tell(), spool.file.tell())
            spool.file.seek(0)
            for piece in pieces(spool.file, COPY_BYTES):
                self._write(piece)
        footer = Footer(name, summary, sections, self._file.tell(), self._checksum.intdigest(), self._token_start or 0)
        self._file.write(footer.to_bytes())
        self._file.flush()

    def _digest(self) -> str:
        """Returns the digest of the documents. The `keep` fields change no row, and are left out of it."""
        hashed = [self._hashes[name].digest() for name in ("lengths", "tokens", "media")]
        for name in ("records", "weights"):
            if name in self._spools:
                hashed.append(name.encode() + self._hashes[name].digest())
        if self._has_stretches:
            hashed.append(b"stretches" + self._hashes["stretches"].digest())
        hashed.append(b"paired" if self._summary.paired else self._summary.siblings.encode())
        return hashlib.sha256(b"".join(hashed)).hexdigest()[:16]

    def _add_lengths(self, lengths: NDArray[np.int64]) -> None:
        self._append("offsets", self._summary.tokens + np.cumsum(lengths))
        self._hashes["lengths"].update(lengths.astype(np.int64).tobytes())

    def _add_tokens(self, tokens: np.ndarray) -> None:
        if self._token_type is None:
            self._token_type = tokens.dtype
        elif tokens.itemsize > self._token_type.itemsize:
            self._widen_tokens(tokens.dtype)
        data = np.ascontiguousarray(tokens, self._token_type).view(np.uint8).data
        self._write(data)
        self._hashes["tokens"].update(data)

    def _widen_tokens(self, wide_type: np.dtype) -> None:
        """Rewrites the tokens so far in a wider type, since plain text came first and now a token needs its top bit."""
        narrow_type = self._token_type
        self._token_type = wide_type
        self._file.flush()
        with open(self._file.name, "rb") as written, tempfile.TemporaryFile(dir=self._folder) as narrow:
            narrow.writelines(pieces(written, COPY_BYTES))
            narrow.seek(0)
            self._file.seek(0)
            self._checksum.reset()
            self._hashes["tokens"] = hashlib.sha256()
            for piece in pieces(narrow, COPY_BYTES):
                self._add_tokens(np.frombuffer(piece, narrow_type))

    def _add_records(self, records: np.ndarray, has_breaks: bool) -> None:
        """Stores the record of each document, from the first record that holds several documents on."""
        first_record = self._summary.records
        if has_breaks and not self._summary.breaks:  # So far, each document was a record.
            self._append_hashed("records", np.arange(first_record, dtype=np.uint32))
        if has_breaks or self._summary.breaks:
            self._append_hashed("records", (first_record + records).astype(np.uint32))

    def _list_bad(self, key: str, cause: str) -> None:
        if len(self._bad) < MAX_LISTED_BAD:
            self._bad.append(BadSample(key, cause))

    def _add_media(self, media: MediaTable) -> None:
        table = np.empty(len(media), MEDIA)
        for column in MEDIA.names or ():
            table[column] = media.rows[column]
        files = [""] * len(media)
        for number, blob in enumerate(media.blobs or ()):
            if blob.path is None:
                table["offset"][number] = self._add_blob(blob.read())
                self._note_copy(blob)
            else:
                files[number] = self._stored_name(blob.path)
            if isinstance(blob, MediaBlob):
                self._add_details(self._summary.media + number, blob)
        table["document"] += self._summary.records + self._summary.breaks
        self._append_table("media", table)
        self._add_strings("files", files)
        table["offset"] = 0  # Where the bytes lie does not change the stream.
        self._hashes["media"].update(table.tobytes())

    def _add_details(self, number: int, blob: MediaBlob) -> None:
        if blob.stretch != WHOLE or blob.archive_size:
            entry = (number, *blob.stretch, blob.archive_size, blob.deflated_size)
            self._append("media_details", np.array([entry], DETAILS))
        if blob.timeline:
            start = self._append("timelines", np.frombuffer(blob.timeline, np.uint8))
            self._append("timelines_ends", np.array([start + len(blob.timeline)], np.int64))
            self._append("video_numbers", np.array([number], np.int64))
        if blob.stretch != WHOLE:
            self._has_stretches = True
            self._hashes["stretches"].update(np.array([number, *blob.stretch], "<f8").tobytes())

    def _note_copy(self, blob: Blob) -> None:
        named = [path for path in files_behind(blob) if path not in self._stored_names]
        if named:
            self.permissions = self.permissions.within(permissions_of(named))

    def _add_kept(self, kept: Mapping[str, Sequence[object]], record_lengths: NDArray[np.int64]) -> None:
        texts: list[str] = []
        entries: list[tuple[int, int, int]] = []
        files: list[str] = []
        for record, values in enumerate(zip(*kept.values(), strict=True)):
            if not record_lengths[record]:  # The record is left out, so its fields are never read.
                values = (None,) * len(values)
            payloads: list[Payload] = []
            texts.append(json.dumps(_with_array_notes(list(values), payloads)))
            for payload in payloads:
                file, offset = self._place_payload(payload.blob, payload.start, payload.size)
                entries.append((self._summary.records + record, payload.size, offset))
                files.append(file)
        self._add_strings("kept", texts)
        if entries:
            self._append_table("payloads", np.array(entries, PAYLOAD))
            self._add_strings("payload_files", files)

    def _place_payload(self, blob: Blob, start: int, size: int) -> tuple[str, int]:
        """Returns the file's name and the offset to store for an array, which may first be copied into the index."""
        is_cheap_to_copy = size < MIN_BYTES_BY_RANGE and start < MAX_BYTES_SKIPPED
        path = plain_path(blob)
        if path is None or is_cheap_to_copy:
            self._note_copy(blob)
            return "", self._add_blob(memoryview(blob.head(start + size))[start:])
        return self._stored_name(path), blob.offset + start

    def _append_table(self, name: str, table: np.ndarray) -> None:
        """Appends MEDIA or PAYLOAD entries."""
        self._append(name, table)
        self._reads_files |= bool((table["offset"] >= 0).any())

    def _add_blob(self, data: bytes | memoryview) -> int:
        """Copies bytes into the index, and returns the offset that a MEDIA or PAYLOAD entry holds for them."""
        return flip_blob_offset(self._append("blobs", np.frombuffer(data, np.uint8)))

    def _stored_name(self, path: str) -> str:
        """Returns a name for a file that stays right when the data is moved."""
        if path in self._stored_names:
            return self._stored_names[path]
        return path.removeprefix(f"{self._media_root}/")

    def _add_strings(self, name: str, strings: Sequence[str]) -> None:
        joined = "".join(strings)
        if joined.isascii():
            sizes = map(len, strings)
        else:
            sizes = map(len, [string.encode(errors="surrogateescape") for string in strings])
        ends = np.fromiter(sizes, np.int64, len(strings)).cumsum()
        start = self._append(name, np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8))
        self._append(f"{name}_ends", start + ends)

    def _append_hashed(self, name: str, values: np.ndarray) -> None:
        self._append(name, values)
        self._hashes[name].update(values.tobytes())

    def _append(self, name: str, values: np.ndarray) -> int:
        """Appends values to a spooled section, and returns the byte of the section at which they start."""
        if name not in self._spools:
            file = tempfile.SpooledTemporaryFile(MAX_SPOOL_MEMORY, dir=self._folder)  # noqa: SIM115
            self._spools[name] = _Spool(self._cleanup.enter_context(file), values.dtype)
        spool = self._spools[name].file
        start = spool.tell()
        spool.write(values.tobytes())
        return start

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._checksum.update(data)


def summary_of(documents: Documents, split_lengths: NDArray[np.int64]) -> Summary:
    """Returns the summary of a batch of records, whose documents have these lengths once split at their breaks."""
    statistics = documents.statistics
    breaks = len(split_lengths) - len(documents.lengths)
    # The two documents of a pair share a row, so it is their sum that has to fit.
    row_lengths = documents.lengths if documents.paired else split_lengths
    return Summary(
        records=len(documents.lengths),
        documents=int(np.count_nonzero(documents.lengths)),
        breaks=breaks,
        bad=len(documents.bad),
        missing_media=statistics.missing_media,
        dropped=statistics.dropped,
        marked_valid=statistics.marked_valid,
        marked_test=statistics.marked_test,
        tokens=int(documents.lengths.sum()),
        longest=int(row_lengths.max(initial=0)),
        media=len(documents.media),
        text_tokens=statistics.text_tokens,
        has_cls_sep=documents.has_cls_sep,
        all_trained=documents.all_trained,
        is_splittable=documents.is_splittable,
        paired=documents.paired and breaks > 0,
        siblings=documents.siblings if breaks else "",
        in_place=documents.in_place is not None,
        has_inputs=bool(documents.inputs),
        is_text_only=documents.is_text_only,
        has_split_field=statistics.has_split_field,
        weighted=documents.weights is not None,
        kept=list(documents.kept),
        guessed=statistics.guessed,
    )


def _with_array_notes(value: object, payloads: list[Payload]) -> object:
    """Returns a kept value with a note in the place of each array, and appends the arrays to `payloads` in order."""
    if isinstance(value, Payload):
        payloads.append(value)
        return {ARRAY_NOTE: [value.dtype, value.shape, value.is_transposed]}
    if isinstance(value, dict):
        return {key: _with_array_notes(item, payloads) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_array_notes(item, payloads) for item in value]
    return value


def make_filter(source: Source, shard: ShardFile, part: Part, index: IndexFile) -> Filter:
    """Reads a unit's records again, and returns which of those in its index meet the source's `where`."""
    summary = index.footer.summary
    sections = index.map_sections()
    bad_keys = {bad.key for bad in listed_bad_samples(sections)}
    record_matches, filtered_bad = _match_records(source, shard, part, bad_keys)
    if len(record_matches) != summary.records:
        raise DataError(f"{shard.path} has changed since it was indexed. Restore it, or start again to index it anew.")

    lengths = np.diff(sections["offsets"])
    records = sections.get("records", np.arange(len(lengths)))
    is_left = record_matches[records] & (lengths > 0)
    starts_a_record = np.diff(records[is_left].astype(np.int64), prepend=-1) != 0
    records_left = int(starts_a_record.sum())
    matching = int(record_matches.sum())
    bits = np.packbits(record_matches).tobytes()
    marks = sections.get("draws", np.zeros(len(lengths), np.uint32))[is_left][starts_a_record] & 3
    counts = FilterCounts(
        filtered=summary.records - matching,
        documents=records_left,
        breaks=int(is_left.sum()) - records_left,
        tokens=int(lengths[is_left].sum()),
        # Past those that the index lists, bad records cannot be told from empty ones.
        bad=min(summary.bad - len(filtered_bad), matching - records_left),
        marked_valid=int((marks == 1).sum()),
        marked_test=int((marks == 2).sum()),
        digest=summary.digest if matching == summary.records else digest_of(summary.digest, bits.hex())[:16],
    )
    return Filter(counts, filtered_bad, bits)


def _match_records(
    source: Source, shard: ShardFile, part: Part, bad_keys: set[str]
) -> tuple[NDArray[np.bool_], list[str]]:
    """Returns whether each record meets `where`, and those of the `bad_keys` whose records do not."""
    batches = [np.empty(0, bool)]
    filtered_bad = []
    first_record = 0
    for batch_matches, records in matches(source, shard, part):
        sleep_or_cancel()
        if bad_keys:
            for number in np.flatnonzero(~batch_matches).tolist():
                key = records.keys[number] if records.keys else f"row {first_record + number}"
                if key in bad_keys:
                    filtered_bad.append(key)
        batches.append(batch_matches)
        first_record += len(batch_matches)
    return np.concatenate(batches), filtered_bad


def hash_field(shard: ShardFile, part: Part, field: str) -> Hashes:
    """Reads a unit's records again, and returns the hash of each one's value of a field, or nothing if none has it."""
    batches = [np.empty(0, np.uint64)]
    for columns in field_values(shard, [field], part):
        sleep_or_cancel()
        batches.append(hash_values(columns[field]))
    hashes = np.concatenate(batches)
    return hashes if hashes.any() else hashes[:0]
