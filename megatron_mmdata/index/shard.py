"""This module reads an indexed shard for the plan and the batch, and says what is kept of its over-long documents."""

import abc
import contextlib
import json
import os
import posixpath
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import DataError
from ..examples.extras import TORCH_ITEM_BYTES
from ..formats.records import ShardFile
from ..keys import key_of
from ..media.base import TIED
from ..storage.files import Status, read_range
from ..storage.urls import is_url
from ..tokenize.base import UNTRAINED
from .format import (
    ARRAY_NOTE,
    COMPANION_MARK,
    FILE_SECTIONS,
    MEDIA,
    BadSample,
    Filter,
    Sections,
    Summary,
    flip_blob_offset,
    key_of_record,
    listed_bad_samples,
    media_range,
    open_index,
    payloads_of,
    read_filter,
    record_of,
    string_at,
)

if TYPE_CHECKING:
    import torch

MAX_HELD_SHARDS = 2048
"""Sections keep their file mapped, so all the streams of a process together hold those of only so many shards."""
NO_LIMIT = np.uint32(2**32 - 1)

_held_sections: "weakref.WeakKeyDictionary[Shard, Sections]" = weakref.WeakKeyDictionary()


class Fit(NamedTuple):
    """A Fit says how documents are made to fit a row."""

    seq_length: int
    align: int
    overlong: str


class FileBytes(NamedTuple):
    """FileBytes say where a media item or a kept array lies in one of the user's files."""

    path: str
    offset: int
    size: int
    status: Status | None
    """If the file is the shard itself, this is its status when it was indexed."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Shard(abc.ABC):
    """A Shard gives the documents of one file of a source.

    Methods that run for each document take the shard's sections from their caller, who maps them once.
    """

    number: int
    name: str
    """This is its file's name or, under `shard_names: path`, its path in the source. A repeated name is numbered."""
    file: ShardFile
    summary: Summary
    index: Path | None = None
    """This is its index file, if it has one."""
    filter: str | None = None
    """This is the path of its Filter, if the source has `where`."""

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
        return str(self.index or self.path)

    def has_changed(self) -> bool:
        """Returns whether its file is known to have changed or gone since it was indexed."""
        return False

    def find_bytes(self, sections: Sections, number: int, section: str = "media") -> FileBytes | None:
        """Returns where a MEDIA or PAYLOAD entry's bytes lie, or None if they are in none of the user's files."""
        return None

    def read_media(self, sections: Sections, number: int, section: str = "media") -> bytes:
        """Returns the bytes of a MEDIA entry or, if the section is `payloads`, of a PAYLOAD entry."""
        entry = sections[section][number]
        start = flip_blob_offset(int(entry["offset"]))
        return sections["blobs"][start : start + int(entry["size"])].tobytes()

    def matching(self, sections: Sections) -> NDArray[np.bool_] | None:
        """Returns which documents meet the source's `where`, or None if all do."""
        return None

    def bad_samples(self) -> list[BadSample]:
        return listed_bad_samples(self.arrays()) if self.summary.bad else []

    def key(self, sections: Sections, document: int) -> str:
        return key_of_record(sections, record_of(sections, document))

    def weight(self, sections: Sections, document: int) -> float:
        if not self.summary.weighted:
            return 1.0
        return sections["weights"].item(record_of(sections, document))

    def kept(self, sections: Sections, document: int, read_payload: Callable[[int], bytes]) -> dict[str, Any]:
        """Returns a document's `keep` fields. `read_payload` gives the bytes of the PAYLOAD entry of that number."""
        record = record_of(sections, document)
        payload_numbers = iter(payloads_of(sections, record))

        def restore_array(value: dict[str, Any]) -> object:
            if ARRAY_NOTE not in value:
                return value
            return _tensor_of(read_payload(next(payload_numbers)), *value[ARRAY_NOTE])

        values = json.loads(string_at(sections, "kept", record) or "[]", object_hook=restore_array)
        return dict(zip(self.summary.kept, values, strict=True))

    def open(self, fit: Fit | None = None, bucket: int | None = None) -> _native.Shard:
        """Returns the shard as the native plan reads it.

        A `bucket` leaves only the documents whose first media item is in it. Bucket -1 leaves those with no media.
        """
        sections = self.arrays()
        limits = kept_lengths(self, sections, fit) if fit else None
        is_wanted = self.matching(sections)
        if bucket is not None:
            is_in_bucket = self._buckets(sections) == bucket
            is_wanted = is_in_bucket if is_wanted is None else is_wanted & is_in_bucket
        if is_wanted is not None:
            limits = np.where(is_wanted, NO_LIMIT if limits is None else limits, np.uint32(0))
        splits_around_media = fit is not None and fit.overlong == "split" and self.summary.media > 0
        siblings = "pair" if self.summary.paired else self.summary.siblings or "pack"
        # What follows a document in its file goes to other ranks, so reading ahead would fetch it many times over.
        _native.expect_random_reads(sections["tokens"].view(np.uint8))
        return _native.Shard(
            sections["tokens"],
            sections["offsets"],
            number=self.number,
            # The number in a repeated name changes when files are added, so a split goes by the path if it can.
            split_key=key_of("split", self.file.name or self.name),
            has_cls_sep=self.summary.has_cls_sep,
            path=self.stored_in().encode(errors="replace").decode(),
            limits=limits,
            records=sections.get("records"),
            siblings=_native.Siblings[siblings],
            items=media_spans(sections).ravel() if splits_around_media else None,
            media=sections["media"].view(np.uint32) if self.summary.media else None,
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

    index: Path
    status: Status
    """This is the status of the shard's file when it was indexed."""
    media_root: str

    @property
    def holds_ids(self) -> bool:
        return self.summary.all_trained and not self.summary.text_tokens

    def arrays(self) -> Sections:
        index = open_index(self.index)
        if index is None:
            raise DataError(f"{self.index}, the index of {self.path}, is gone or damaged. Start again to rebuild it.")
        sections = index.map_sections()
        if self.summary.in_place:
            read_range(self.path, 0, 0, self.status, self.path)  # This raises unless it is the file that was indexed.
            sections["tokens"] = _native.map_file(os.fsencode(self.path)).view(sections["tokens"].dtype)
        return sections

    def has_changed(self) -> bool:
        if is_url(self.path):  # Asking would cost a request.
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
        if not name:
            return FileBytes(self.path, offset, size, self.status)
        if name.startswith(COMPANION_MARK):
            path = dict(self.file.companions)[name.removeprefix(COMPANION_MARK)]
        else:
            path = posixpath.join(self.media_root, name)
        return FileBytes(path, offset, size, None)

    def read_media(self, sections: Sections, number: int, section: str = "media") -> bytes:
        place = self.find_bytes(sections, number, section)
        if place is None:
            return super().read_media(sections, number, section)
        if section == "media":
            key = self.key(sections, sections["media"]["document"].item(number))
        else:
            key = key_of_record(sections, sections["payloads"]["record"].item(number))
        return read_range(place.path, place.offset, place.size, place.status, f"{place.path}, {key}")

    def matching(self, sections: Sections) -> NDArray[np.bool_] | None:
        if not self.filter or not self.summary.filtered:
            return None
        record_matches = _read_filter_or_stop(self.filter).matching_records(self.summary.records)
        return record_matches[sections["records"]] if "records" in sections else record_matches

    def bad_samples(self) -> list[BadSample]:
        listed = super().bad_samples()
        if not listed or not self.filter:
            return listed
        filtered_out = set(_read_filter_or_stop(self.filter).bad_keys)
        return [sample for sample in listed if sample.key not in filtered_out]


def _read_filter_or_stop(path: str) -> Filter:
    record_filter = read_filter(path)
    if record_filter is None:
        with contextlib.suppress(OSError):
            os.unlink(path)  # A manifest would otherwise go on listing a damaged file.
        raise DataError(f"{path}, which says what meets `where`, is gone or damaged. Start again to make it anew.")
    return record_filter


def _tensor_of(data: bytes, dtype: str, shape: list[int], is_transposed: bool) -> "torch.Tensor":
    """Returns a kept array as a tensor. A type that only torch has is read as integers of the same size."""
    import torch

    is_torch_type = dtype in TORCH_ITEM_BYTES
    stored_type = np.dtype(f"<i{TORCH_ITEM_BYTES[dtype]}" if is_torch_type else dtype)
    array = np.frombuffer(data, stored_type).reshape(shape, order="F" if is_transposed else "C")
    tensor = torch.from_numpy(array.astype(stored_type.newbyteorder("="), order="C"))
    return tensor.view(getattr(torch, dtype)) if is_torch_type else tensor


def may_be_too_long(shard: Shard, fit: Fit) -> bool:
    """Returns whether any document or pair may be longer than a row, as far as the summary tells."""
    max_padding = 2 * (fit.align - 1) if shard.summary.paired else 0
    return shard.summary.longest + max_padding > fit.seq_length


def too_long(shard: Shard, sections: Sections, fit: Fit) -> NDArray[np.bool_]:
    """Returns whether each document is longer than a row. The two of a pair share a row, and so the answer."""
    lengths = np.diff(sections["offsets"])
    if shard.summary.paired:
        pairs = _pairs_of(lengths)
        lengths[pairs] = _round_up(lengths[pairs], fit.align).sum(axis=1, keepdims=True)
    is_too_long = lengths > fit.seq_length
    is_wanted = shard.matching(sections)
    return is_too_long if is_wanted is None else is_too_long & is_wanted


def kept_lengths(shard: Shard, sections: Sections, fit: Fit) -> NDArray[np.uint32] | None:
    """Returns how many tokens to keep of each document, or None if the plan can tell from the lengths alone.

    A cut never falls inside a media item, and a document that would have no label left is dropped.
    """
    summary = shard.summary
    truncates = fit.overlong == "truncate"
    depends_on_tokens = summary.paired or (truncates and not summary.all_trained)
    if not depends_on_tokens or not may_be_too_long(shard, fit):
        return None
    lengths = np.diff(sections["offsets"])
    kept = np.minimum(lengths, fit.seq_length)
    if summary.paired:
        pairs = _pairs_of(lengths)
        kept[pairs] = _share_a_row(lengths[pairs], fit)
    for document in np.flatnonzero(kept < lengths).tolist():
        room = int(kept[document])
        kept[document] = _truncated_length(sections, document, room, summary.has_cls_sep) if truncates else 0
    if summary.paired:
        has_lost_one = (kept[pairs] == 0).any(axis=1)
        kept[pairs[has_lost_one]] = 0
    return kept.astype(np.uint32)


def media_spans(sections: Sections, entries: slice = slice(None)) -> NDArray[np.int64]:
    """Returns the start and the end, in the shard's tokens, of each span that stands for media and is never cut.

    Each MEDIA entry has a span, except that the entries of a document with a TIED one have a single span together.
    """
    media = sections.get("media", np.empty(0, MEDIA))[entries]
    starts = sections["offsets"][media["document"]] + media["position"]
    ends = starts + media["tokens"]
    tied_documents = np.unique(media["document"][media["bucket"] == TIED])
    if len(tied_documents):
        has_same_document = np.diff(media["document"].astype(np.int64), prepend=-1) == 0
        joins_previous = has_same_document & np.isin(media["document"], tied_documents)
        joins_next = np.roll(joins_previous, -1)
        starts = starts[~joins_previous]
        ends = ends[~joins_next]
    return np.column_stack([starts, ends])


def _pairs_of(lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the numbers of each chosen document and its rejected one. A record that is left out has no tokens."""
    return np.flatnonzero(lengths).reshape(-1, 2)


def _round_up(lengths: NDArray[np.int64], align: int) -> NDArray[np.int64]:
    return (lengths + align - 1) // align * align


def _share_a_row(pair_lengths: NDArray[np.int64], fit: Fit) -> NDArray[np.int64]:
    """Returns the room of each document of each pair. It may take half of the row, or all that the other leaves."""
    half = fit.seq_length // fit.align // 2 * fit.align
    left_by_other = fit.seq_length - _round_up(pair_lengths[:, ::-1], fit.align)
    return np.minimum(pair_lengths, np.maximum(half, left_by_other))


def _truncated_length(sections: Sections, document: int, room: int, has_cls_sep: bool) -> int:
    """Returns the length to which a document is cut to fit its room, or 0 if that leaves nothing to train on."""
    sep_slots = 1 if has_cls_sep else 0
    document_start = sections["offsets"][document]
    cut = room - sep_slots
    for start, end in media_spans(sections, media_range(sections, document)) - document_start:
        if start < cut < end:
            cut = int(start)
    labels = sections["tokens"][document_start:][1:cut]  # The first token is never a label.
    has_label = (labels.astype(np.uint32) < UNTRAINED).any()
    return cut + sep_slots if has_label else 0
