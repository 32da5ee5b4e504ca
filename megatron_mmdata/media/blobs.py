"""This module has the types for an item's encoded bytes, which may be a stretch of a file or a member of an archive."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..formats.records import Bad, Blob

MediaData = bytes | Blob
"""A picture or a whole sound is read as bytes. A video or a stretch is a MediaBlob, which is read only as needed."""


class Stretch(NamedTuple):
    """A Stretch is a part of a sound or a video, in seconds from its start. It does not include its end."""

    start: float = 0.0
    end: float = math.inf


WHOLE = Stretch()


@dataclass(slots=True)
class MediaBlob(Blob):
    """A MediaBlob is a Blob of which the index must know more than its place. Its bytes are the whole file's."""

    stretch: Stretch = WHOLE
    archive_size: int = 0
    """If it is a member of a tar or a zip that records name, this is the size of that archive."""
    deflated_size: int = 0
    """If a zip has compressed it, it takes so many bytes at `offset`."""
    copied_from: tuple[str, ...] = ()
    """If it has no `path`, these are the named files whose content it holds."""
    timeline: bytes = b""
    """If it is a video that has been examined, this is its stored Timeline."""


def as_blob(data: MediaData) -> Blob:
    return data if isinstance(data, Blob) else Blob.of(data)


def as_bytes(data: MediaData) -> bytes:
    return data.read() if isinstance(data, Blob) else data


def as_media_blob(blob: Blob) -> MediaBlob:
    if isinstance(blob, MediaBlob):
        return blob
    return MediaBlob(blob.size, blob.head, blob.path, blob.offset, read_ranges=blob.read_ranges)


def data_of(blob: Blob) -> MediaData:
    """Returns what is decoded for a blob."""
    is_needed_in_part = isinstance(blob, MediaBlob) and (blob.stretch != WHOLE or blob.timeline)
    return blob if is_needed_in_part else blob.read()


def stretch_of(data: MediaData) -> Stretch:
    return data.stretch if isinstance(data, MediaBlob) else WHOLE


def with_stretch(blob: Blob, stretch: Stretch) -> MediaBlob:
    return replace(as_media_blob(blob), stretch=stretch, timeline=b"")


def plain_path(blob: Blob) -> str | None:
    """Returns the file that has a blob's bytes as they are, at its `offset`, or None if no file does."""
    return None if isinstance(blob, MediaBlob) and blob.deflated_size else blob.path


def files_behind(blob: Blob) -> tuple[str, ...]:
    """Returns the files whose content a copy of a blob would hold."""
    if blob.path:
        return (blob.path,)
    return blob.copied_from if isinstance(blob, MediaBlob) else ()


def inflated(deflated: bytes, count: int) -> bytes:
    """Returns the first `count` bytes of a zip's compressed member, or fewer if `deflated` is only its start."""
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, count) if count else b""
    except zlib.error as error:
        raise Bad(f"its member of a zip cannot be unpacked ({error})") from None
