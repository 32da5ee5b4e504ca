"""Opens the files that records name, such as pictures, and keeps a dataset from elsewhere within its own folder."""

import base64
import os
import posixpath
import re
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import shown
from ..formats.records import MAX_MEDIA_BYTES, Bad, Blob
from ..storage.files import open_file, open_if_exists
from ..storage.retry import is_transient, retried
from ..storage.urls import is_url

HEAD_BYTES = 1 << 11
"""So much of a named file is read at once. It holds the header from which a picture's or a sound's length follows."""
FIRST_REQUEST_BYTES = 1 << 17
WHOLE_FILE = MAX_MEDIA_BYTES
URL_TOP = re.compile(r"hf://(datasets/|spaces/|buckets/)?[^/]+/[^/]+|[^/]+//[^/]*")
"""This matches a repository on the Hub, or else a bucket or a host."""
CELL_KEYS = ("bytes", "path", "file", "file_name", "audio_filepath", "audio", "video", "image", "url")
HUB_SNAPSHOT = re.compile(r".*/datasets--[^/]+/snapshots/[^/]+")


class MissingFile(Bad):
    """A MissingFile is the fault of a record that names a file which is not there, but may come later."""


class FileState(NamedTuple):
    """A FileState tells one content of a file from another. It is the same on every machine."""

    size: int
    checksum: int = 0
    """This covers as much of the file's start as the index depends on."""


ABSENT = FileState(-1)
OUT_OF_BOUNDS = FileState(-2)


def read_start(path: str, count: int) -> tuple[FileState, bytes]:
    """Returns a file's state and its first `count` bytes. Anything but a plain file is ABSENT."""

    def read_local() -> tuple[int, bytes] | None:
        try:
            found = os.stat(path)
        except (OSError, ValueError) as error:
            if is_transient(error) or isinstance(error, PermissionError):  # the file may well be there
                raise
            return None
        if not stat.S_ISREG(found.st_mode):
            return None
        with open(path, "rb") as file:
            return found.st_size, file.read(min(count, found.st_size))

    def read_remote() -> tuple[int, bytes] | None:
        file = open_if_exists(path, min(count, FIRST_REQUEST_BYTES))
        if file is None:
            return None
        with file:
            start = file.read(count)
            return file.seek(0, os.SEEK_END), start

    found = read_remote() if is_url(path) else retried(read_local, path)
    if found is None:
        return ABSENT, b""
    size, start = found
    return FileState(size, zlib.crc32(start)), start


def foreign_top(shard_path: str) -> str | None:
    """Returns the top folder of a shard's dataset if that came from the Hub or a URL, and None if it is the user's."""
    found = (URL_TOP if is_url(shard_path) else HUB_SNAPSHOT).match(shard_path)
    if found:
        return found[0]
    # `hf download --local-dir` keeps a note on each file that it has fetched.
    shard = Path(shard_path)
    for folder in shard.parents:
        if os.path.exists(f"{folder}/.cache/huggingface/download/{shard.relative_to(folder)}.metadata"):
            return str(folder)
    return None


class NamedFiles:
    """NamedFiles turns the values of one batch of records into Blobs, and notes each file that it looks for."""

    def __init__(self, root: str | None, bounds: str | None = None) -> None:
        """Names start from the folder `root`, and may not lead out of the folder `bounds`, if there is one.

        An archive has no `root`, since it may name nothing outside itself.
        """
        self.root = root
        self._bounds = bounds
        self.seen: dict[tuple[str, int], FileState] = {}
        """This has the state of each file, by its name in the record and the number of bytes that were checked."""

    def blob_of(self, value: object, what: str, checked_bytes: int = HEAD_BYTES) -> Blob:
        """Returns the bytes that a value stands for: itself, a `data:` URL, or a file.

        The index will depend on the file's size and its first `checked_bytes`.
        """
        if isinstance(value, bytes):  # this is the usual case, and quicker to tell than a cell
            return Blob.of(value)
        value = content_of_cell(value)
        if isinstance(value, Blob):
            return value
        if isinstance(value, bytes | bytearray | memoryview):
            return Blob.of(bytes(value))
        if not isinstance(value, str) or "\0" in value:
            raise Bad(f"its {what} is {shown(value)}, which is neither bytes nor a file name")
        if value.startswith("data:"):
            try:
                return Blob.of(base64.b64decode(value.partition(",")[2]))
            except ValueError:
                raise Bad(f"its {what} is not valid base64") from None

        name = value.strip().replace("\\", "/")
        if name.startswith("file:///"):
            name = unquote(name.removeprefix("file://"))
        if self.root is None or is_url(name):  # data does not choose which hosts we ask
            remedy = "download it, and give its file's name with `map`" if is_url(name) else "see `media_root`"
            raise Bad(f"its {what} is a name outside its shard, and is not fetched ({remedy})")
        return self._open(name, what, checked_bytes)

    def state_of(self, name: str, checked_bytes: int) -> FileState:
        """Returns the state that `blob_of` would note for a file now."""
        path = self._path_of(name)
        return OUT_OF_BOUNDS if path is None else read_start(path, checked_bytes)[0]

    def _open(self, name: str, what: str, checked_bytes: int) -> Blob:
        path = self._path_of(name)
        if path is None:
            self.seen[name, checked_bytes] = OUT_OF_BOUNDS
            raise Bad(
                f"its {what} {shown(name)} lies outside its dataset, which came from the Hub or a URL "
                "(set `media_root` to a folder that holds the file)"
            )
        state, start = read_start(path, checked_bytes)
        self.seen[name, checked_bytes] = state
        if state == ABSENT:
            raise MissingFile(f"its {what} {shown(name)} is missing (see `media_root`)")
        kept_start = start[:HEAD_BYTES]

        def head(count: int) -> bytes:
            if min(count, state.size) <= len(kept_start):
                return kept_start[:count]
            with open_file(path) as file:
                return file.read(min(count, state.size))

        return Blob(state.size, head, path)

    def _path_of(self, name: str) -> str | None:
        """Returns where a name leads, or None if that is out of bounds."""
        if self.root is None:
            return None
        path = posixpath.join(self.root, name)
        if self._bounds is None:
            return path
        if "::" in name:  # fsspec would chain to another file system
            return None
        if not is_url(path):
            # The system would follow a link before it took `..`, so the path that is opened is the one that is judged.
            path = posixpath.normpath(path)
        is_inside = posixpath.normpath(path).startswith(posixpath.normpath(self._bounds).rstrip("/") + "/")
        return path if is_inside and is_url(path) == is_url(self._bounds) else None


def content_of_cell(value: object) -> object:
    """Returns the bytes or the path in a media cell of the `datasets` library, and any other value as it is."""
    if isinstance(value, Mapping):
        return next((value[key] for key in CELL_KEYS if value.get(key)), None)
    return value
