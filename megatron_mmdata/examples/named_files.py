"""Opens the files that records name, such as pictures, and keeps a dataset from elsewhere within its own folder."""

import base64
import contextlib
import functools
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
from ..formats.base import is_compressed
from ..formats.members import UNREADABLE, ZIP_HEADER, gzip_reader, is_zip, zip_data_start
from ..formats.records import MAX_MEDIA_BYTES, Bad, Blob
from ..media.blobs import MediaBlob, files_behind, inflated
from ..storage.files import open_file, open_if_exists, range_reader
from ..storage.retry import is_transient, retried
from ..storage.urls import is_url
from .media_root import MediaRoot, Member, is_named_after

HEAD_BYTES = 1 << 11
"""So much of a named file is read at once. It holds the header from which a picture's or a sound's length follows."""
FIRST_REQUEST_BYTES = 1 << 17
WHOLE_FILE = MAX_MEDIA_BYTES
URL_TOP = re.compile(r"hf://(datasets/|spaces/|buckets/)?[^/]+/[^/]+|[^/]+//[^/]*")
"""This matches a repository on the Hub, or else a bucket or a host."""
RANGE_MARK = "\0"
"""In `NamedFiles.seen`, this parts the name of an archive from the offset of the bytes that were checked."""
SHARD_MARK = "\0shard"
"""In `seen`, this stands for the shard's name at the start of a place. Equal records of another name have their own."""
MAX_DEFLATE_OVERHEAD = 1 << 12
"""The first bytes of a compressed member take at most twice their number and these, for the code tables."""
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


def read_start(path: str, count: int, offset: int = 0) -> tuple[FileState, bytes]:
    """Returns a file's state and `count` bytes from `offset` on. Anything but a plain file is ABSENT."""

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
            if offset:
                file.seek(offset)
            return found.st_size, file.read(min(count, found.st_size))

    def read_remote() -> tuple[int, bytes] | None:
        file = open_if_exists(path, 1 if offset else min(count, FIRST_REQUEST_BYTES))
        if file is None:
            return None
        with file:
            file.seek(offset)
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

    def __init__(self, root: str | None, bounds: str | None = None, elsewhere: MediaRoot | None = None) -> None:
        """Names start from the folder `root`, and may not lead out of the folder `bounds`, if there is one.

        An archive has no `root`, since it may name nothing outside itself. `elsewhere` finds the files that do not lie
        loose in the root.
        """
        self.root = root
        self._bounds = bounds
        self._elsewhere = elsewhere
        self._is_gzip = functools.cache(is_compressed)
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
        if self._elsewhere and name.startswith(SHARD_MARK):
            name = self._elsewhere.shard_stem + name.removeprefix(SHARD_MARK)
        name, _, offset = name.partition(RANGE_MARK)
        path = self._path_of(name)
        if path is None:
            return OUT_OF_BOUNDS
        state, _ = read_start(path, checked_bytes, int(offset or 0))
        if state == ABSENT and not offset:
            with contextlib.suppress(Bad):
                blob = self._find_elsewhere(name, "file", checked_bytes)
                return FileState(blob.size) if blob else ABSENT
        return state

    def _open(self, name: str, what: str, checked_bytes: int) -> Blob:
        path = self._path_of(name)
        if path is None:
            self.seen[name, checked_bytes] = OUT_OF_BOUNDS
            raise Bad(
                f"its {what} {shown(name)} lies outside its dataset, which came from the Hub or a URL "
                "(set `media_root` to a folder that holds the file)"
            )
        blob = self._loose_file(name, path, checked_bytes)
        if blob:
            return blob
        self.seen[name, checked_bytes] = ABSENT
        blob = self._find_elsewhere(name, what, checked_bytes)
        if blob is None:
            damaged = self._elsewhere.damaged() if self._elsewhere else []
            remedy = f"{shown(damaged[0])} is damaged or cut short" if damaged else "see `media_root`"
            raise MissingFile(f"its {what} {shown(name)} is missing ({remedy})")
        del self.seen[name, checked_bytes]
        return blob

    def _find_elsewhere(self, name: str, what: str, checked_bytes: int) -> Blob | None:
        """Returns the file of that name in a usual folder or in an archive, or None if there is none."""
        if self._elsewhere is None:
            return None
        found: list[Blob] = []
        for folder in () if name.startswith("/") else self._elsewhere.folders:
            path = self._path_of(f"{folder}/{name}")
            blob = self._loose_file(self._marked(f"{folder}/{name}"), path, checked_bytes) if path else None
            if blob:
                found.append(blob)
        if not found:
            found = [self._member(each, what, checked_bytes) for each in self._elsewhere.members(name)]
        if len(found) > 1 and len({(blob.size, blob.head(HEAD_BYTES)) for blob in found}) > 1:
            places = [files_behind(blob)[0].removeprefix(f"{self.root}/") for blob in found[:2]]
            raise MissingFile(
                f"its {what} {shown(name)} may be that of {shown(places[0])} or of {shown(places[1])} "
                "(name the right folder or archives as `media_root`)"
            )
        return found[0] if found else None

    def _member(self, member: Member, what: str, checked_bytes: int) -> Blob:
        """Returns a member of an archive. The index will depend on the archive's size, and the member's first bytes."""
        archive, header, offset, size, deflated_size = member
        path = archive.path
        if self._is_gzip(path):
            return self._member_of_gzip(member)
        if deflated_size == UNREADABLE:
            raise Bad(f"its {what} lies in a zip with a password or an unusual compression (unpack that)")
        stored_size = deflated_size or size
        if is_zip(path):
            data_start = zip_data_start(read_start(path, ZIP_HEADER.size, header)[1])
            if data_start is None or header + data_start + stored_size > archive.size:
                raise Bad(f"its {what} lies in a damaged part of a zip")
            offset = header + data_start
        start = self._check_range(path, header, offset - header + min(checked_bytes, stored_size))
        kept_start = start[offset - header :][:HEAD_BYTES]

        def stored(count: int) -> bytes:
            count = min(count, stored_size)
            return kept_start[:count] if count <= len(kept_start) else read_start(path, count, offset)[1]

        def unpacked(count: int) -> bytes:
            return inflated(stored(2 * count + MAX_DEFLATE_OVERHEAD), min(count, size))

        if deflated_size:
            return MediaBlob(size, unpacked, path, offset, archive_size=archive.size, deflated_size=deflated_size)
        return MediaBlob(size, stored, path, offset, archive_size=archive.size, read_ranges=range_reader(path, offset))

    def _member_of_gzip(self, member: Member) -> Blob:
        """Returns a member of a tar.gz. No range of the file holds it, so it will be copied into the index."""
        archive = member.archive
        self._check_range(archive.path, max(0, archive.size - HEAD_BYTES), HEAD_BYTES)  # It ends with a checksum.

        def head(count: int) -> bytes:
            wanted = min(count, member.size)
            with contextlib.suppress(zlib.error):
                data = gzip_reader(archive).read(member.offset, wanted)
                if len(data) == wanted:
                    return data
            raise Bad("its file lies in a damaged part of a tar.gz")

        if member.size > MAX_MEDIA_BYTES:
            raise Bad(f"its file in a tar.gz is larger than {MAX_MEDIA_BYTES >> 20} MiB (run `gunzip` on the archive)")
        return MediaBlob(member.size, head, copied_from=(archive.path,))

    def _check_range(self, archive: str, offset: int, count: int) -> bytes:
        """Reads a range of an archive, and notes that the index depends on it."""
        state, data = read_start(archive, count, offset)
        name = self._marked(archive.removeprefix(f"{self.root}/"))
        self.seen[f"{name}{RANGE_MARK}{offset}", count] = state
        return data

    def _marked(self, name: str) -> str:
        stem = self._elsewhere.shard_stem if self._elsewhere else ""
        return SHARD_MARK + name.removeprefix(stem) if stem and is_named_after(name, stem) else name

    def _loose_file(self, name: str, path: str, checked_bytes: int) -> Blob | None:
        state, start = read_start(path, checked_bytes)
        if state == ABSENT:
            return None
        self.seen[name, checked_bytes] = state
        kept_start = start[:HEAD_BYTES]

        def head(count: int) -> bytes:
            if min(count, state.size) <= len(kept_start):
                return kept_start[:count]
            with open_file(path) as file:
                return file.read(min(count, state.size))

        return Blob(state.size, head, path, read_ranges=range_reader(path))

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
