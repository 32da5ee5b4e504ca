"""Lists the members of a tar or a zip of media files, and says where the bytes of each lie.

Listing a tar takes a read for each member. So an archive's table is built once, kept in the user's cache folder, and
shared by all units, workers and later runs.
"""

import bisect
import contextlib
import functools
import os
import posixpath
import struct
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..keys import digest_of
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import claim, publish, sealed, unsealed
from ..storage.cache import cache_folder
from ..storage.files import open_file
from ..storage.retry import is_transient
from .base import FileVersion, is_compressed

ARCHIVE_SUFFIXES = (".tar", ".zip", ".tar.gz", ".tgz")
MEMBER = np.dtype(
    [
        ("name", "<u8"),  # The `hash_of_name`.
        ("is_shortened", "<i8"),  # The name is the member's without its first folder.
        ("header", "<i8"),  # Where its header starts. In a tar.gz, this and `offset` count decompressed bytes.
        ("offset", "<i8"),  # Where its bytes start. In a zip this is 0, since only the member's own header tells.
        ("size", "<i8"),
        ("deflated_size", "<i8"),  # This is 0 if it is stored as it is, and UNREADABLE if it is neither.
    ]
)
UNREADABLE = -1
ZIP_HEADER = struct.Struct("<4s22xHH")
ZIP_ENCRYPTED = 0x1
ZIP_UTF8 = 0x800
WAIT_SECONDS = 0.05
GZIP_READ_BYTES = 1 << 16
GZIP_PIECE_BYTES = 1 << 18
MAX_GZIP_PLACES = 256
MAX_OPEN_GZIPS = 64


class MemberTable(NamedTuple):
    """A MemberTable has a MEMBER row for each name by which a file of one archive may be known."""

    rows: NDArray[np.void]
    is_damaged: bool = False
    """If this is true, the rows are those before the damage."""


def hash_of_name(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


def plain_name(name: str) -> str:
    """Returns a member's name in the form in which it is looked up."""
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def member_table(archive: FileVersion) -> MemberTable:
    """Returns an archive's table from the cache. If it is not there, one process builds it while the others wait."""
    target = cache_folder() / "members" / f"{digest_of(archive, MEMBER.descr)}.table"
    while True:
        with contextlib.suppress(OSError):
            stored = unsealed(target.read_bytes())
            if stored is not None:
                return MemberTable(np.frombuffer(stored, MEMBER))
        with contextlib.ExitStack() as stack:
            is_mine = True
            with contextlib.suppress(OSError):  # Without a cache, each process lists the archive once.
                target.parent.mkdir(0o700, parents=True, exist_ok=True)
                is_mine = bool(stack.enter_context(claim(target)))
            if is_mine:
                table = _list_members(archive)
                if not table.is_damaged:
                    with contextlib.suppress(OSError), publish(target, mode=0o600) as file:
                        file.write(sealed(table.rows.tobytes()))
                return table
        sleep_or_cancel(WAIT_SECONDS)


_Listed = tuple[str, int, int, int, int]
"""A member is listed with its name, and the last four columns of MEMBER."""


def _list_members(archive: FileVersion) -> MemberTable:
    places = {}
    is_damaged = False
    try:
        for name, *place in _zip_members(archive) if is_zip(archive.path) else _tar_members(archive):
            places[plain_name(name)] = place  # A later member replaces one of the same name, as in unpacking.
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError) as error:
        if is_transient(error):
            raise
        is_damaged = True
    rows = []
    for name, place in places.items():
        rows.append((hash_of_name(name), False, *place))
        if "/" in name:
            rows.append((hash_of_name(name.partition("/")[2]), True, *place))
    return MemberTable(np.array(rows, MEMBER), is_damaged)


def is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _zip_members(archive: FileVersion) -> Iterator[_Listed]:
    with open_file(archive.path) as file, zipfile.ZipFile(file) as opened:
        for info in opened.infolist():
            if info.is_dir():
                continue
            name = info.filename
            if not info.flag_bits & ZIP_UTF8:  # The `zip` of Linux and macOS writes UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            sizes = {zipfile.ZIP_STORED: 0, zipfile.ZIP_DEFLATED: info.compress_size}
            deflated_size = UNREADABLE if info.flag_bits & ZIP_ENCRYPTED else sizes.get(info.compress_type, UNREADABLE)
            yield name, info.header_offset, 0, info.file_size, deflated_size


def zip_data_start(header: bytes) -> int | None:
    """Returns how far a zip's member starts from its header, or None if these bytes are no header."""
    if len(header) < ZIP_HEADER.size:
        return None
    magic, name_bytes, extra_bytes = ZIP_HEADER.unpack_from(header)
    return int(ZIP_HEADER.size + name_bytes + extra_bytes) if magic == b"PK\3\4" else None


def _tar_members(archive: FileVersion) -> Iterator[_Listed]:
    with contextlib.ExitStack() as stack:
        is_gzip = is_compressed(archive.path)
        file = (
            cast(IO[bytes], _GzipFile(gzip_reader(archive)))
            if is_gzip
            else stack.enter_context(open_file(archive.path))
        )
        opened = stack.enter_context(tarfile.open(fileobj=file, mode="r:", encoding="utf-8"))
        places: dict[str, tuple[int, int, int, int]] = {}
        while member := opened.next():
            sleep_or_cancel()
            cast(Any, opened).members.clear()  # It would keep an object for each.
            if member.islnk() and member.linkname in places:  # `tar` stores the second name of a file like this.
                yield member.name, *places[member.linkname]
            elif member.isreg() and not member.issparse():
                if not is_gzip and member.offset_data + member.size > archive.size:
                    raise EOFError
                places[member.name] = (member.offset, member.offset_data, member.size, 0)
                yield member.name, *places[member.name]


class _GzipPlace(NamedTuple):
    """A _GzipPlace is a state of decompression from which reading can go on."""

    position: int
    file_position: int
    state: Any


class GzipReader:
    """A GzipReader reads any range of a gzip file's content. It remembers places on the way, to go back to."""

    def __init__(self, archive: FileVersion) -> None:
        self._path = archive.path
        self._spacing = max(GZIP_PIECE_BYTES, archive.size // MAX_GZIP_PLACES)
        self._places = [_GzipPlace(0, 0, zlib.decompressobj(zlib.MAX_WBITS | 16))]
        self._latest = self._places[0]
        """This is where the last read began, since a member is read more than once and the next often follows it."""
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        """Returns a range of the content, or less at its end. It raises zlib.error if the file is damaged."""
        with self._lock, open_file(self._path) as file:
            place = self._places[bisect.bisect_right(self._places, offset, key=lambda each: each.position) - 1]
            if place.position < self._latest.position <= offset:
                place = self._latest
            position, file_position, state = place.position, place.file_position, place.state.copy()
            parts = []
            while position < offset + size:
                sleep_or_cancel()
                if position == offset:
                    self._latest = _GzipPlace(position, file_position, state.copy())
                elif file_position >= self._places[-1].file_position + self._spacing:
                    self._places.append(_GzipPlace(position, file_position, state.copy()))
                file.seek(file_position)
                data = file.read(GZIP_READ_BYTES)
                if state.eof:  # pigz and bgzip may write several streams, and tar may add zeros.
                    if not data.strip(b"\0"):
                        break
                    state = zlib.decompressobj(zlib.MAX_WBITS | 16)
                wanted = (offset if position < offset else offset + size) - position
                piece = state.decompress(data, min(wanted, GZIP_PIECE_BYTES))
                if not data and not piece:
                    break
                file_position += len(data) - len(state.unused_data if state.eof else state.unconsumed_tail)
                if position >= offset:
                    parts.append(piece)
                position += len(piece)
            return b"".join(parts)


gzip_reader = functools.lru_cache(MAX_OPEN_GZIPS)(GzipReader)


class _GzipFile:
    """A _GzipFile shows a gzip file's content to `tarfile` as a file that can seek."""

    def __init__(self, reader: GzipReader) -> None:
        self._reader = reader
        self._position = 0

    def read(self, size: int) -> bytes:
        data = self._reader.read(self._position, size)
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        self._position = position
        return position

    def tell(self) -> int:
        return self._position
