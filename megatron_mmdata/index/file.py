"""The index file of one shard.

    sections | footer (JSON) | footer's length (8 bytes) | footer's CRC-32 (4) | MAGIC (8)

Each section is a flat little-endian array that is read in place. The footer says where they lie.

    tokens, offsets                   the documents
    records                           the record of each document, if some record holds several, such as a pair
    weights, kept (with _ends)        each record's `loss_weight`, and its `keep` fields as JSON, if there are any
    media                             a MEDIA record for each picture, video or sound, in the documents' order
    payloads, payload_files (_ends)   a PAYLOAD record for each array in the `keep` fields, and its file
    blobs                             media and arrays that cannot be read from the user's files by a byte range
    files, keys (each with _ends)     the file of each MEDIA record, and the key of each record, where there is one
    bad                               JSON: the key and the cause of each bad sample
"""

import bisect
import json
import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native

VERSION = 2
MAGIC = b"MMDATAIX"
TRAILER = struct.Struct("<QI8s")
MEDIA = np.dtype(
    [
        *((name, "<u4") for name in ("document", "position", "kind", "tokens", "height", "width", "frames", "bucket")),
        ("size", "<i8"),
        ("offset", "<i8"),  # in its file; or, as -1 - offset, in `blobs`
    ]
)
PAYLOAD = np.dtype([("record", "<i8"), ("size", "<i8"), ("offset", "<i8")])
TABLES = {"media": MEDIA, "payloads": PAYLOAD}
FILES_OF = {"media": "files", "payloads": "payload_files"}

Arrays = dict[str, NDArray[Any]]


@dataclass
class Summary:
    """What is known of a shard without reading its documents."""

    records: int = 0
    documents: int = 0
    """The records that are not empty, bad or filtered out."""
    bad: int = 0
    tokens: int = 0
    longest: int = 0
    """The tokens of a document, or of a pair."""
    media: int = 0
    framed: bool = True
    plain: bool = True
    """Whether it is text in which every token is trained on."""
    in_place: bool = False
    """Whether the shard itself is the tokens."""
    text_tokens: int = 0
    unknown_tokens: int = 0
    unknown_sample: str = ""
    digest: str = ""
    """Of the documents alone: the same however the shard was saved."""
    library_major: int = 0
    """Of the `tokenizers` that made it."""
    breaks: int = 0
    """The documents that are not the first of their record."""
    paired: bool = False
    siblings: str = ""
    """`one_of` or `chunks`, if a record's documents are that."""
    divisible: bool = False
    """Whether it is running text, which may be split though it has masks or media."""
    weighted: bool = False
    kept: list[str] = field(default_factory=list)
    """The names of the `keep` fields."""
    unused: dict[str, int] = field(default_factory=dict)
    """What the records hold that is not used, and in how many."""
    guessed: str = ""
    """The field with the text, if nothing but its content says so."""
    filtered: int = 0
    """The records that do not meet the source's `where`. An index file counts none."""

    @property
    def empty(self) -> int:
        return self.records - self.documents - self.bad - self.filtered

    def stored(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Summary":
        return cls(**stored)


class Footer(NamedTuple):
    summary: Summary
    text_only: bool
    """Whether it is of text that no media section changes."""
    lines: int
    """If it is the index of a part of a text file, how many that has."""


def _read_footer(path: Path) -> dict[str, Any] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            end = file.seek(-TRAILER.size, os.SEEK_END)
            length, checksum, magic = TRAILER.unpack(file.read(TRAILER.size))
            if magic != MAGIC or length > min(end, 1 << 20):
                return None
            file.seek(end - length)
            encoded = file.read(length)
            footer = json.loads(encoded) if zlib.crc32(encoded) == checksum else None
            if not footer or (footer["version"], footer["start"]) != (VERSION, end - length):
                return None
    except OSError:
        return None
    return dict(footer)


def read_footer(path: Path) -> Footer | None:
    """None unless `path` is a whole index of this version."""
    if (footer := _read_footer(path)) is None:
        return None
    return Footer(Summary.from_stored(footer["summary"]), footer["text_only"], footer["lines"])


def read_summary(path: Path, *, text_only: bool = False) -> Summary | None:
    footer = read_footer(path)
    return footer.summary if footer and (footer.text_only or not text_only) else None


def map_sections(path: Path) -> Arrays | None:
    if (footer := _read_footer(path)) is None:
        return None
    data = _native.map_file(os.fsencode(path))
    return {
        name: data[start : start + size].view(TABLES.get(name, dtype))
        for name, (dtype, start, size) in footer["sections"].items()
    }


def is_intact(path: Path, most_bytes: float = float("inf")) -> bool:
    """Whether its sections have their checksum. One larger than `most_bytes` is not read, and passes."""
    if (footer := _read_footer(path)) is None:
        return False
    return (
        footer["start"] > most_bytes
        or zlib.crc32(_native.map_file(os.fsencode(path))[: footer["start"]].data) == footer["crc"]
    )


def media_range(arrays: Arrays, document: int) -> slice:
    """Which MEDIA records are a document's."""
    if "media" not in arrays:
        return slice(0, 0)
    documents = arrays["media"]["document"]  # numpy's own search would copy this strided column
    return slice(bisect.bisect_left(documents, document), bisect.bisect_right(documents, document))


def string_at(sections: Arrays, name: str, number: int) -> str:
    if (ends := sections.get(f"{name}_ends")) is None:
        return ""
    return sections[name][ends[number - 1] if number else 0 : ends[number]].tobytes().decode(errors="surrogateescape")
