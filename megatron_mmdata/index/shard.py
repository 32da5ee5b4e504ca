"""This module reads the documents of one indexed unit, for the plan and the batch."""

import abc
import functools
import json
import os
import posixpath
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import DataError
from ..examples.extras import tensor_of
from ..formats.megatron_bin import check_stored_tokens
from ..formats.records import Blob, ShardFile
from ..formats.zeros import MIN_DATA_RUN_BYTES
from ..keys import key_of
from ..media.base import Modality
from ..media.blobs import WHOLE, MediaData, as_media_blob, inflated
from ..storage.files import Fetch, Status, range_reader, read_range, read_ranges
from ..storage.urls import is_url
from .format import (
    ARRAY_NOTE,
    COMPANION_MARK,
    FILE_SECTIONS,
    MEDIA,
    NO_DETAILS,
    BadSample,
    Details,
    Sections,
    Summary,
    details_of,
    flip_blob_offset,
    key_of_record,
    listed_bad_samples,
    payloads_of,
    record_of,
    string_at,
    timeline_at,
)
from .manifest import Entry, SourceFile
from .overlong import Fit, kept_lengths, media_spans
from .units import Start, Units
from .values import Hashes

MAX_HELD_SHARDS = 2048
"""Sections keep their file mapped, so all the streams of a process together hold those of only so many shards."""
NO_LIMIT = np.uint32(2**32 - 1)
LINE_KEY = re.compile(r"line ([1-9]\d*)")
MAX_BYTES_COUNTED_FOR_MESSAGE = 1 << 27
"""A list of bad samples does not read more than this of a file to find the numbers of their lines."""
MAX_SEARCHED_BYTES = 1 << 30
"""Tokens that are read in place are searched for zeros at their first use, unless the unit is larger than this."""
SEARCHED_TOKENS_AT_ONCE = 1 << 20

_held_sections: "weakref.WeakKeyDictionary[Shard, Sections]" = weakref.WeakKeyDictionary()


class FileBytes(NamedTuple):
    """FileBytes say where a media item or a kept array lies in one of the user's files."""

    path: str
    offset: int
    size: int
    status: Status | None
    """If the file is the shard itself, this is its status when it was indexed."""
    details: Details = NO_DETAILS


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(abc.ABC):
    """A Shard gives the documents of one unit of a source, which is a range of a file or all of it.

    Methods that run for each document take the shard's sections from their caller, who maps them once.
    """

    number: int
    name: str
    """This is its file's name or, under `shard_names: path`, its path in the source. A repeated name is numbered."""
    file: ShardFile
    summary: Summary

    @property
    def index(self) -> Path | None:
        """This is its index file, if it has one in a folder."""
        return None

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def split(self) -> str | None:
        """This is the split that its folder puts it in."""
        return self.file.split

    @property
    def holds_ids(self) -> bool:
        """Returns whether the shard stores token ids with no mask, so that nothing was tokenized or added."""
        return False

    @abc.abstractmethod
    def arrays(self) -> Sections:
        """Returns the sections that index/format.py lists. There are always `tokens` and `offsets`."""

    def held_arrays(self) -> Sections:
        """Returns the same as `arrays`, and keeps them for the next batch."""
        sections = _held_sections.get(self)
        if sections is None:
            if len(_held_sections) >= MAX_HELD_SHARDS:
                _held_sections.clear()
            sections = self.arrays()
            _held_sections[self] = sections
        return sections

    def stored_in(self) -> str:
        """Returns what messages call the place of its documents."""
        return self.path

    def start(self) -> Start:
        """Returns what comes before the unit in its file. That may have to be counted in the file, once."""
        return Start()

    def field_hashes(self, field: str) -> Hashes | None:
        """Returns the `hash_values` of a field of each raw record, or None if no record has that field."""
        return None

    def discard_index(self) -> None:  # noqa: B027
        """Removes the unit's index, so that the next start builds it again."""

    def has_changed(self) -> bool:
        """Returns whether its file is known to have changed or gone since it was indexed."""
        return False

    def find_bytes(self, sections: Sections, number: int, section: str = "media") -> FileBytes | None:
        """Returns where a MEDIA or PAYLOAD entry's bytes lie, or None if they are in none of the user's files."""
        return None

    def modalities(self) -> Sequence[Modality] | None:
        """Returns the modalities with its source's own settings, or None if it has those of the recipe."""
        return None

    def read_media(
        self, sections: Sections, number: int, fetched: bytes | None = None, fetch: Fetch = read_ranges
    ) -> MediaData:
        """Returns what is decoded for a MEDIA entry. `fetched` is its stored bytes, if the caller has them.

        Of a video or a stretch nothing is read yet, since not all of it will be needed. `fetch` then gets the ranges.
        """
        stretch, _, deflated_size = details_of(sections, number)
        timeline = timeline_at(sections, number)
        is_needed_in_part = stretch != WHOLE or bool(timeline)
        place = self.find_bytes(sections, number) if is_needed_in_part and not deflated_size else None
        if place and fetched is None:
            reader = range_reader(place.path, place.offset, place.status, fetch)
            blob = Blob.by_ranges(place.size, reader, place.path, place.offset)
        else:
            data = self.read_bytes(sections, number) if fetched is None else fetched
            if deflated_size:
                data = inflated(data, sections["media"]["size"].item(number))
            if not is_needed_in_part:
                return data
            blob = Blob.of(data)
        return replace(as_media_blob(blob), stretch=stretch, timeline=timeline)

    def read_bytes(self, sections: Sections, number: int, section: str = "media") -> bytes:
        """Returns the stored bytes of a MEDIA entry or, if the section is `payloads`, of a PAYLOAD entry."""
        entry = sections[section][number]
        start = flip_blob_offset(int(entry["offset"]))
        return sections["blobs"][start : start + int(entry["size"])].tobytes()

    def matching(self, sections: Sections) -> NDArray[np.bool_] | None:
        """Returns which documents meet the source's `where`, or None if all do."""
        return None

    def bad_samples(self) -> list[BadSample]:
        return []

    def key(self, sections: Sections, document: int) -> str:
        """Returns the key of a document's record, in which lines and rows are numbered as in the whole file."""
        return self._key_in_file(sections, key_of_record(sections, record_of(sections, document)))

    def is_key_at_hand(self, sections: Sections, document: int) -> bool:
        """Returns whether `key` can answer without counting records in the file, which may take minutes."""
        return True

    def _key_in_file(self, sections: Sections, key: str) -> str:
        """Returns a key that counts from the unit's start as one that counts from the file's."""
        if "keys" not in sections:
            return f"row {self.start().records + int(key.removeprefix('row '))}"
        line = LINE_KEY.fullmatch(key)
        return f"line {self.start().lines + int(line[1])}" if line else key

    def _plain_name(self) -> str:
        return self.name

    def _first_drawn(self) -> int:
        """Returns the number by which the unit's first document draws its split by position."""
        return 0

    def weight(self, sections: Sections, document: int) -> float:
        if not self.summary.weighted:
            return 1.0
        return sections["weights"].item(record_of(sections, document))

    def kept(self, sections: Sections, document: int, read_payload: Callable[[int], bytes] | None) -> dict[str, Any]:
        """Returns a document's `keep` fields.

        `read_payload` gives the bytes of the PAYLOAD entry of that number. Without it, each array has only zeros.
        """
        record = record_of(sections, document)
        payload_numbers = iter(payloads_of(sections, record))

        def restore_array(value: dict[str, Any]) -> object:
            if ARRAY_NOTE not in value:
                return value
            return tensor_of(read_payload(next(payload_numbers)) if read_payload else None, *value[ARRAY_NOTE])

        values = json.loads(string_at(sections, "kept", record) or "[]", object_hook=restore_array)
        return dict(zip(self.summary.kept, values, strict=True))

    def open(
        self, fit: Fit | None = None, bucket: int | None = None, by_position: bool = False, plain_key: bool = False
    ) -> _native.Shard:
        """Returns the shard as the native plan reads it.

        A `bucket` leaves only the documents whose first media item is in it. Bucket -1 leaves those with no media.
        With `by_position`, the shard can be split by the numbers of the records in their file. With `plain_key`,
        that split ignores the number in a repeated name.
        """
        _held_sections.clear()  # A block begins, and those of earlier blocks must not keep their files on the node.
        sections = self.arrays()
        limits = kept_lengths(self.summary, sections, fit) if fit else None
        is_wanted = self.matching(sections)
        if bucket is not None:
            is_in_bucket = self._buckets(sections) == bucket
            is_wanted = is_in_bucket if is_wanted is None else is_wanted & is_in_bucket
        if is_wanted is not None:
            limits = np.where(is_wanted, NO_LIMIT if limits is None else limits, np.uint32(0))
        splits_around_media = fit is not None and fit.splits_around_media(self.summary)
        siblings = "pair" if self.summary.paired else self.summary.siblings or "pack"
        # What follows a document in its file goes to other ranks, so reading ahead would fetch it many times over.
        _native.expect_random_reads(sections.get("whole_file", sections["tokens"]).view(np.uint8))
        return _native.Shard(
            sections["tokens"],
            sections["offsets"],
            number=self.number,
            # The number in a repeated name changes when files are added, so a split goes by the path if it can.
            split_key=key_of("split", self.file.name or (self._plain_name() if plain_key else self.name)),
            has_cls_sep=self.summary.has_cls_sep,
            path=self.stored_in().encode(errors="replace").decode(),
            limits=limits,
            records=sections.get("records"),
            siblings=_native.Siblings[siblings],
            items=media_spans(sections).ravel() if splits_around_media else None,
            media=sections["media"].view(np.uint32) if self.summary.media else None,
            draws=sections.get("draws"),
            first_drawn=self._first_drawn() if by_position else 0,
        )

    def _buckets(self, sections: Sections) -> NDArray[np.int32]:
        """Returns the bucket of each document's first media item, or -1 if it has none."""
        count = len(sections["offsets"]) - 1
        # A pair goes by its record, so that it stays together.
        owners = sections["records"] if self.summary.paired else np.arange(count)
        # In reverse, an owner's first item is the last to be written.
        media = sections.get("media", np.empty(0, MEDIA))[::-1]
        bucket_of_owner = np.full(count, -1, np.int32)
        bucket_of_owner[owners[media["document"]]] = media["bucket"]
        return bucket_of_owner[owners]


@dataclass(frozen=True, kw_only=True, eq=False)
class MemoryShard(Shard):
    """A MemoryShard holds documents that were encoded just now, and are never stored."""

    sections: Sections
    name: str = ""
    file: ShardFile = ShardFile("")

    def arrays(self) -> Sections:
        return self.sections


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedShard(Shard):
    """An IndexedShard reads its documents from an index file, and its media from the user's files."""

    entry: Entry
    units: Units

    @property
    def index(self) -> Path | None:
        store = self.units.store
        local = None if store.is_remote else store.fetch(self.entry.index_name)
        return local.path if local else None

    @property
    def status(self) -> Status:
        """This is the status of the shard's file at the start."""
        return self._source_file.status

    @functools.cached_property
    def media_root(self) -> str:
        return self.units.encoder.media_root(self.path)

    @functools.cached_property
    def _source_file(self) -> SourceFile:
        return self.units.file_of(self.number)

    @property
    def holds_ids(self) -> bool:
        return self.summary.all_trained and not self.summary.text_tokens

    def arrays(self) -> Sections:
        index = self.units.open_index(self.number, self.entry)
        sections = index.file.map_sections()
        if self.summary.in_place:
            read_range(self.path, 0, 0, self.status, self.path)  # This raises unless it is the file that was indexed.
            dtype = sections["tokens"].dtype
            start = index.file.footer.token_start
            sections["whole_file"] = _native.map_file(os.fsencode(self.path))
            end = start + sections["offsets"].item(-1) * dtype.itemsize
            sections["tokens"] = sections["whole_file"][start:end].view(dtype)
            if self.number not in self.units.searched:
                _search_for_zeros(self.path, start, dtype, sections["offsets"])
                self.units.searched.add(self.number)
        return sections

    def stored_in(self) -> str:
        return self.units.store.where(self.entry.index_name)

    def start(self) -> Start:
        return self.units.start(self.number)

    def is_key_at_hand(self, sections: Sections, document: int) -> bool:
        key = key_of_record(sections, record_of(sections, document))
        has_own_key = "keys" in sections and not LINE_KEY.fullmatch(key)
        return has_own_key or not self.units.bytes_to_count(self.number)

    def field_hashes(self, field: str) -> Hashes | None:
        hashes = self.units.field_hashes(self.number, field)
        return hashes if len(hashes) else None

    def discard_index(self) -> None:
        self.units.discard(self.number, self.entry)

    def _plain_name(self) -> str:
        return self._source_file.plain_name()

    def _first_drawn(self) -> int:
        if self.units.encoder.source.chunk_length:
            return self.units.documents_before(self.number)
        return self.start().records

    def has_changed(self) -> bool:
        if self._source_file.is_gone or is_url(self.path):  # Asking would cost a request.
            return False
        try:
            stat = os.stat(self.path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return Status(stat.st_size, stat.st_mtime_ns) != self.status

    def find_bytes(self, sections: Sections, number: int, section: str = "media") -> FileBytes | None:
        # Both kinds of entry end with these two columns, and one `item` costs less than two look-ups by name.
        *_, size, offset = sections[section].item(number)
        if offset < 0:
            return None
        name = string_at(sections, FILE_SECTIONS[section], number)
        details = details_of(sections, number) if section == "media" else NO_DETAILS
        if not name:
            return FileBytes(self.path, offset, size, self.status, details)
        if name.startswith(COMPANION_MARK):
            path = dict(self.file.companions)[name.removeprefix(COMPANION_MARK)]
        else:
            path = posixpath.join(self.media_root, name)
        return FileBytes(path, offset, details.deflated_size or size, None, details)

    def modalities(self) -> Sequence[Modality]:
        return self.units.encoder.modalities

    def read_bytes(self, sections: Sections, number: int, section: str = "media") -> bytes:
        place = self.find_bytes(sections, number, section)
        if place is None:
            return super().read_bytes(sections, number, section)
        try:
            return read_range(place.path, place.offset, place.size, place.status, place.path)
        except DataError as error:  # The key is worked out only now, since that may take counting lines.
            entry = sections[section][number]
            record = record_of(sections, int(entry["document"])) if section == "media" else int(entry["record"])
            key = self._key_in_file(sections, key_of_record(sections, record))
            raise type(error)(f"{place.path}, {key}{str(error).removeprefix(place.path)}") from None

    def matching(self, sections: Sections) -> NDArray[np.bool_] | None:
        if not self.summary.filtered:
            return None
        record_matches = self.units.read_filter(self.number, self.entry).matching_records(self.summary.records)
        return record_matches[sections["records"]] if "records" in sections else record_matches

    def bad_samples(self) -> list[BadSample]:
        if not self.summary.bad:
            return []
        sections = self.arrays()
        listed = listed_bad_samples(sections)
        if self.summary.filtered:
            filtered_out = set(self.units.read_filter(self.number, self.entry).bad_keys)
            listed = [sample for sample in listed if sample.key not in filtered_out]
        return [BadSample(self._key_for_message(sections, key), cause) for key, cause in listed]

    def _key_for_message(self, sections: Sections, key: str) -> str:
        if key.startswith("line ") and self.units.bytes_to_count(self.number) > MAX_BYTES_COUNTED_FOR_MESSAGE:
            return f"{key} of those that start at or after byte {self.units.task(self.number).part().start:,}"
        return self._key_in_file(sections, key)


def _search_for_zeros(path: str, start: int, dtype: np.dtype, offsets: NDArray[np.int64]) -> None:
    """Raises if the tokens of a unit that is read in place have a stretch of zeros, as a broken copy leaves them.

    They have no checksum, since indexing does not read them. A file that starts with zeros is a mock for a trial run.
    """
    tokens = offsets.item(-1)
    if tokens * dtype.itemsize > MAX_SEARCHED_BYTES:
        return
    step = max(1, MIN_DATA_RUN_BYTES // dtype.itemsize // 2)
    for first in range(0, tokens, SEARCHED_TOKENS_AT_ONCE):
        count = min(SEARCHED_TOKENS_AT_ONCE, tokens - first)
        ids = np.fromfile(path, dtype, count, offset=start + first * dtype.itemsize)
        is_zero = ids[::step] == 0
        if not (is_zero[1:] & is_zero[:-1]).any():
            continue
        if not ids.any() and not np.fromfile(path, dtype, SEARCHED_TOKENS_AT_ONCE).any():
            return
        check_stored_tokens(path, ids, offsets, first)
