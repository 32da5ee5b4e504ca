"""This module defines and reads the index file of one unit, and the filter file beside it.

    sections | footer (JSON) | footer's length (8 bytes) | footer's CRC-32 (4) | MAGIC (8)

Each section is a flat little-endian array that is read in place. The footer says where they lie. A section of strings
has a second one, NAME_ends, which says where each string ends.

    tokens, offsets           the documents
    draws                     what decides each document's split, unless the shard is a .bin
    records                   the record of each document, if some record holds several, such as a pair
    weights                   each record's `loss_weight`, if the source has one
    kept (strings)            each record's `keep` fields as JSON, with an ARRAY_NOTE in the place of each array
    media                     a MEDIA entry for each picture, video or sound, in the documents' order
    media_details             a DETAILS entry for each MEDIA entry that is a stretch, or a member of a named archive
    timelines, video_numbers  the stored Timeline of each video (strings), and the number of its MEDIA entry
    payloads                  a PAYLOAD entry for each array in the `keep` fields
    files, payload_files      the file of each MEDIA and each PAYLOAD entry (strings)
    blobs                     media and arrays that cannot be read from the user's files by a byte range
    keys (strings)            the key of each record, if records are not known by their numbers
    bad                       JSON: the key and the cause of each bad sample
    inputs                    the other files on which the documents depend, such as the pictures that records name

No file is stored by its absolute path if it moves with the data. An empty name is the shard itself, COMPANION_MARK and
a field's name is that companion of the shard, and any other name starts from the source's media root. Lines
and records are numbered from the start of the unit. So the file's bytes follow from the unit's content alone.
"""

import bisect
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from .. import _native
from ..media.blobs import WHOLE, Stretch
from ..storage.atomic import sealed, unsealed

VERSION = 3
"""The version is part of every file's name. An index may be the only copy of a corpus, so tests/golden pins it."""
MAGIC = b"MMDATAIX"
TRAILER = struct.Struct("<QI8s")
MAX_FOOTER_BYTES = 1 << 20
CHECKED_PIECE_BYTES = 1 << 18

MEDIA = np.dtype(
    [
        ("document", "<u4"),
        ("position", "<u4"),  # Where in the document its placeholders start.
        ("kind", "<u4"),  # Its modality's place in the recipe's list.
        ("tokens", "<u4"),
        ("height", "<u4"),
        ("width", "<u4"),
        ("frames", "<u4"),
        ("bucket", "<u4"),
        ("size", "<i8"),
        ("offset", "<i8"),  # Where its bytes start in its file. If it is negative, see `flip_blob_offset`.
    ]
)
DETAILS = np.dtype(
    [
        ("number", "<i8"),  # The number of its MEDIA entry.
        ("start", "<f8"),  # These four are those of a MediaBlob.
        ("end", "<f8"),
        ("archive_size", "<i8"),
        ("deflated_size", "<i8"),
    ]
)
PAYLOAD = np.dtype([("record", "<i8"), ("size", "<i8"), ("offset", "<i8")])
TABLE_TYPES = {"media": MEDIA, "media_details": DETAILS, "payloads": PAYLOAD}
FILE_SECTIONS = {"media": "files", "payloads": "payload_files"}
COMPANION_MARK = "\0"
"""No file's name can have this character."""
ARRAY_NOTE = "\0array"
"""This key's value is an array's type, its shape, and whether it is stored transposed."""

Sections = dict[str, np.ndarray]


class Summary(NamedTuple):
    """A Summary is what is known of a unit, or of any other run of records, without reading the documents."""

    records: int = 0
    documents: int = 0
    """This counts the records that are not empty, bad or filtered out."""
    breaks: int = 0
    """This counts the documents that are not the first of their record."""
    bad: int = 0
    missing_media: int = 0
    """This counts the bad records that may not be their own fault, such as those whose media file was not there."""
    dropped: int = 0
    """This counts the records that are left out on purpose, by `map` or by their own labels."""
    marked_valid: int = 0
    marked_test: int = 0
    """These two count the documents whose records name that split for themselves."""
    lines: int = 0
    """This counts the lines of a unit of a text file, blank or not."""
    filtered: int = 0
    """This counts the records that do not meet the source's `where`. Only a Filter sets it."""
    tokens: int = 0
    longest: int = 0
    """This is the length of the longest document, or pair."""
    media: int = 0
    text_tokens: int = 0
    has_cls_sep: bool = True
    all_trained: bool = True
    """This says whether the unit is text in which every token is trained on."""
    is_splittable: bool = False
    """This says whether the unit has running text, which may be split across rows though it has masks or media."""
    paired: bool = False
    siblings: str = ""
    """This is `one_of` or `chunks`, if that is what a record's documents are to each other."""
    in_place: bool = False
    """The tokens are read from the shard itself."""
    reads_files: bool = False
    """Training reads tokens, media or arrays from the user's files, so the index cannot do without those."""
    has_inputs: bool = False
    """The documents depend on files besides the shard, which the `inputs` section lists."""
    is_text_only: bool = True
    """The documents are text that no media section changes, so recipes that differ only in those share the file."""
    has_split_field: bool = False
    weighted: bool = False
    kept: Sequence[str] = ()
    """These are the names of the `keep` fields."""
    guessed: str = ""
    """This names the field with the text, if nothing but its content says so."""
    library_major: int = 0
    """This is the major version of the `tokenizers` library that made the ids."""
    digest: str = ""
    """The digest covers the documents alone, however the shard was saved. Saved states hold it, so it never changes."""
    draws_digest: str = ""

    @property
    def empty(self) -> int:
        return max(0, self.records - self.documents - self.bad - self.filtered - self.dropped)

    def followed_by(self, later: "Summary") -> "Summary":
        """Returns the summary of these records and the later ones together, with no digests."""
        values = {name: getattr(self, name) or getattr(later, name) for name in Summary._fields}
        values.update({name: getattr(self, name) + getattr(later, name) for name in SUMMED_FIELDS})
        values.update({name: getattr(self, name) and getattr(later, name) for name in UNANIMOUS_FIELDS})
        values.update(longest=max(self.longest, later.longest), digest="", draws_digest="")
        return Summary(**values)


SUMMED_FIELDS = tuple(
    name
    for name, default in Summary._field_defaults.items()
    if type(default) is int and name not in ("longest", "library_major")
)
UNANIMOUS_FIELDS = tuple(name for name, default in Summary._field_defaults.items() if default is True)
"""These hold for some records only if they hold for all. Any other flag holds if it does for one."""


class BadSample(NamedTuple):
    """A BadSample is a record that was left out, as the `bad` section lists it."""

    key: str
    cause: str


class Footer(NamedTuple):
    """A Footer describes the sections that come before it."""

    name: str
    """This is the file's own name, so that a sound file cannot pass for another."""
    summary: Summary
    sections: Mapping[str, tuple[str, int, int]]
    """Each section has its NumPy type, its offset and its size in bytes."""
    section_bytes: int
    checksum: int
    """This is the 64-bit XXH3 of all that precedes the footer."""
    token_start: int
    """If the tokens are read in place, they start at this byte of the shard."""

    def to_bytes(self) -> bytes:
        """Returns the end of the file, with the trailer."""
        values = {"version": VERSION, **self._asdict(), "summary": self.summary._asdict()}
        encoded = json.dumps(values, sort_keys=True).encode()
        return encoded + TRAILER.pack(len(encoded), zlib.crc32(encoded), MAGIC)


class IndexFile(NamedTuple):
    """An IndexFile is a complete index of this version, of which only the footer has been read."""

    path: Path
    footer: Footer

    def map_sections(self) -> Sections:
        data = _native.map_file(os.fsencode(self.path))
        return {
            name: data[offset : offset + size].view(TABLE_TYPES.get(name, dtype))
            for name, (dtype, offset, size) in self.footer.sections.items()
        }

    def is_intact(self) -> bool:
        """Reads all the sections, and returns whether they match their checksum."""
        checksum = xxhash.xxh3_64()
        buffer = memoryview(bytearray(CHECKED_PIECE_BYTES))
        bytes_left = self.footer.section_bytes
        try:
            with open(self.path, "rb", buffering=0) as file:
                while bytes_left and (count := file.readinto(buffer[:bytes_left])):
                    checksum.update(buffer[:count])
                    bytes_left -= count
        except OSError:
            return False
        return checksum.intdigest() == self.footer.checksum


def open_index(path: Path) -> IndexFile | None:
    """Reads a file's footer. Returns None if the file is missing, cut short, or no index of this version."""
    try:
        with open(path, "rb", buffering=0) as file:
            footer_end = file.seek(-TRAILER.size, os.SEEK_END)
            length, checksum, magic = TRAILER.unpack(file.read(TRAILER.size))
            if magic != MAGIC or length > min(footer_end, MAX_FOOTER_BYTES):
                return None
            footer_start = file.seek(footer_end - length)
            encoded = file.read(length)
    except OSError:
        return None
    if zlib.crc32(encoded) != checksum:
        return None
    values = json.loads(encoded)
    if values.pop("version") != VERSION or values["section_bytes"] != footer_start:
        return None
    values["summary"] = Summary(**values["summary"])
    return IndexFile(path, Footer(**values))


def is_intact_index(path: Path) -> bool:
    index = open_index(path)
    return index is not None and index.footer.name == path.name and index.is_intact()


def flip_blob_offset(offset: int) -> int:
    """Turns an offset in `blobs` into the negative number that a MEDIA or PAYLOAD entry holds, or the reverse."""
    return -1 - offset


def string_at(sections: Sections, name: str, number: int) -> str:
    """Returns one string of a section of strings, or an empty one if there is no such section."""
    ends = sections.get(f"{name}_ends")
    if ends is None:
        return ""
    start = ends[number - 1] if number else 0
    return sections[name][start : ends[number]].tobytes().decode(errors="surrogateescape")


def record_of(sections: Sections, document: int) -> int:
    return sections["records"].item(document) if "records" in sections else document


def key_of_record(sections: Sections, record: int) -> str:
    return string_at(sections, "keys", record) or f"row {record}"


def media_range(sections: Sections, document: int) -> slice:
    """Returns which MEDIA entries are a document's."""
    if "media" not in sections:
        return slice(0, 0)
    documents = sections["media"]["document"]  # NumPy's own search would copy this strided column.
    return slice(bisect.bisect_left(documents, document), bisect.bisect_right(documents, document))


class Details(NamedTuple):
    """Details are what a MEDIA entry does not say of its item."""

    stretch: Stretch = WHOLE
    archive_size: int = 0
    deflated_size: int = 0


NO_DETAILS = Details()


def details_of(sections: Sections, number: int) -> Details:
    """Returns the details of the MEDIA entry of that number."""
    table = sections.get("media_details")
    if table is None:
        return NO_DETAILS
    row = bisect.bisect_left(table["number"], number)
    if row == len(table) or table["number"][row] != number:
        return NO_DETAILS
    _, start, end, archive_size, deflated_size = table.item(row)
    return Details(Stretch(start, end), archive_size, deflated_size)


def timeline_at(sections: Sections, number: int) -> bytes:
    """Returns the stored Timeline of the MEDIA entry of that number, or nothing if that is no video."""
    numbers = sections.get("video_numbers")
    if numbers is None:
        return b""
    row = int(numbers.searchsorted(number))
    if row == len(numbers) or numbers[row] != number:
        return b""
    ends = sections["timelines_ends"]
    return sections["timelines"][ends[row - 1] if row else 0 : ends[row]].tobytes()


def payloads_of(sections: Sections, record: int) -> range:
    """Returns which PAYLOAD entries are a record's."""
    if "payloads" not in sections:
        return range(0)
    records = sections["payloads"]["record"]
    return range(bisect.bisect_left(records, record), bisect.bisect_right(records, record))


def listed_bad_samples(sections: Sections) -> list[BadSample]:
    return [BadSample(key, cause) for key, cause in json.loads(sections["bad"].tobytes())]


class FilterCounts(NamedTuple):
    """FilterCounts are the fields of a unit's Summary that a `where` changes."""

    filtered: int
    documents: int
    breaks: int
    tokens: int
    bad: int
    marked_valid: int
    marked_test: int
    digest: str


class Filter(NamedTuple):
    """A Filter says which of a unit's records meet a source's `where`.

    The index has all the records, so a new `where` tokenizes nothing. The filter's file is a line of JSON, and then a
    bit for each record.
    """

    counts: FilterCounts
    bad_keys: list[str]
    """These bad samples are filtered out, and so do not count as bad."""
    bits: bytes

    def apply_to(self, summary: Summary) -> Summary:
        return summary._replace(**self.counts._asdict())

    def matching_records(self, record_count: int) -> NDArray[np.bool_]:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8), count=record_count).view(bool)

    def to_bytes(self) -> bytes:
        return sealed(json.dumps([self.counts, self.bad_keys]).encode() + b"\n" + self.bits)


def parse_filter(stored: bytes | None) -> Filter | None:
    """Returns the filter that a file holds, or None if the file is missing or damaged."""
    data = unsealed(stored) if stored else None
    if not data:
        return None
    line, _, bits = data.partition(b"\n")
    counts, bad_keys = json.loads(line)
    return Filter(FilterCounts(*counts), bad_keys, bits)
