"""Finds the bytes that a media field stands for, and measures them."""

import base64
import os
import posixpath
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad, Blob
from ..media.base import Measure, Modality, Pattern, is_named_like
from ..storage.files import exists, open_file, status_of
from ..storage.retry import is_transient, retried
from ..storage.urls import is_url

MISSING_FILE = "is missing (see `media_root`)"


class Attachment(NamedTuple):
    kind: int
    """Its modality's place in the recipe's list."""
    token_id: int
    measure: Measure
    blob: Blob
    pattern: Pattern | None = None


class Frames(list[Any]):
    """The pictures of one video."""


@dataclass(frozen=True)
class Media:
    """The attachments of some documents, in their order."""

    table: NDArray[np.int64]
    """A row for each: its record, the place of its first placeholder, its kind, its Measure, its size and offset."""
    blobs: Sequence[Blob] | None
    """None if all can be read from the shard by their ranges."""
    patterns: Sequence[Pattern | None] = ()
    """Until they are in their documents. One that has none is a run of placeholders."""

    @classmethod
    def of(cls, attached: Sequence[tuple[int, int, Attachment]] = ()) -> "Media":
        """Each comes after its record and its place."""
        rows = [
            (record, place, kind, *measure, blob.size, blob.offset)
            for record, place, (kind, _, measure, blob, _) in attached
        ]
        return cls(
            np.array(rows, np.int64), [each.blob for *_, each in attached], [each.pattern for *_, each in attached]
        )

    def __len__(self) -> int:
        return len(self.table)


def attach(value: Any, modality: Modality, kind: int, root: str | None) -> Attachment:
    """`root` is the folder that file names start from; None in an archive, which may name nothing outside it."""
    if isinstance(value, Frames):
        from ..media.decode import frame_list

        blob = frame_list([blob_of(each, "frame", root) for each in value], modality.frame_rate)
    else:
        blob = blob_of(value, modality.name, root)
    measure, pattern = modality.examine(blob)
    return Attachment(kind, modality.token_id, measure, blob, pattern)


def is_picture(value: Any) -> bool:
    """By its name, or by how it starts. A GIF may be a whole video."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        return not value.lower().endswith(".gif") and (value.startswith("data:image/") or is_named_like("image", value))
    start = value.head(12) if isinstance(value, Blob) else value if isinstance(value, bytes) else b""
    return start.startswith((b"\xff\xd8", b"\x89PNG")) or start[8:12] == b"WEBP"


def blob_of(value: Any, kind: str, root: str | None) -> Blob:
    if isinstance(value, Mapping):  # a cell of `datasets`
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Blob):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return Blob.of(bytes(value))
    if not isinstance(value, str) or "\0" in value:
        raise Bad(f"its {kind} is {shown(value)}, which is neither bytes nor a file name")
    if value.startswith("data:"):
        try:
            return Blob.of(base64.b64decode(value.partition(",")[2]))
        except ValueError:
            raise Bad(f"its {kind} is not valid base64") from None
    if root is None or is_url(value):  # data does not choose which hosts we ask
        remedy = "download it, and give its file's name with `map`" if is_url(value) else "see `media_root`"
        raise Bad(f"its {kind} is a name outside its shard, and is not fetched ({remedy})")
    path = posixpath.join(root, value.strip().replace("\\", "/"))
    if not (exists(path) if is_url(path) else retried(lambda: _is_file(path), path)):
        raise Bad(f"its {kind} {shown(path)} {MISSING_FILE}")

    def head(count: int) -> bytes:
        with open_file(path) as file:
            return file.read(count)

    return Blob(status_of(path).size, head, path)


def _is_file(path: str) -> bool:
    """`os.path.isfile` would take a failing mount for a missing file."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        if is_transient(error):
            raise
        return False
