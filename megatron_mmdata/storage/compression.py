"""Decompresses gzip, zstd, xz and bz2. A damaged stream raises OSError, EOFError or ValueError."""

import bz2
import functools
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Protocol

from ..errors import PastLimit
from .urls import file_name

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

SUFFIXES = (".gz", ".gzip", ".bgz", ".zst", ".zstd", ".xz", ".bz2")
ARCHIVE_SUFFIXES = (".tgz", ".tzst", ".txz", ".tbz2")
MAGIC_BYTES = 10
"""So many of a file's first bytes tell its compression."""
TAIL_BYTES = 64
READ_BYTES = 1 << 16
MAX_PADDING_BYTES = 10240
"""So many zeros may follow a stream: xz allows some, and tar fills its last record with them."""
MAX_EXPANSION = 256
FREE_EXPANSION_BYTES = 5 << 28
"""Past this much content, which has room for the largest record, a stream may expand only MAX_EXPANSION times."""


class Decompressor(Protocol):
    """A Decompressor reads one stream, with the interface that lzma, bz2 and zstd share."""

    @property
    def needs_input(self) -> bool: ...
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _GzipDecompressor:
    """A _GzipDecompressor gives zlib the interface of a Decompressor."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._zlib.decompress(data or self._zlib.unconsumed_tail, max_length)
        self.needs_input = len(output) < max_length
        self.eof = self._zlib.eof
        self.unused_data = self._zlib.unused_data
        return output


Codec = Callable[[], Decompressor]

_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long=31` needs it
CODEC_BY_MAGIC: dict[bytes, Codec] = {
    rb"\x1f\x8b": _GzipDecompressor,
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": functools.partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS),
    rb"\xfd7zXZ\0": lzma.LZMADecompressor,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
}


def codec_of(head: bytes) -> Codec | None:
    """Returns the codec of a file with these first bytes, or None if it is not compressed."""
    for magic, codec in CODEC_BY_MAGIC.items():
        if re.match(magic, head):
            return codec
    return None


def has_compressed_name(path: str) -> bool:
    """Returns whether a file's name says that it is compressed."""
    return file_name(path).lower().endswith((*SUFFIXES, *ARCHIVE_SUFFIXES))


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """Returns the file itself or, if it is compressed, a stream of its content that cannot seek."""
    codec = codec_of(file.read(MAGIC_BYTES))
    file.seek(0)
    if codec is None:
        return file
    return io.BufferedReader(_ConcatenatedStreams(file, codec), READ_BYTES)


def tail_of(file: IO[bytes]) -> bytes:
    """Returns the last bytes of a file that was just opened, and rewinds it. A compressed file gives none."""
    tail = b""
    if codec_of(file.read(MAGIC_BYTES)) is None:
        file_bytes = file.seek(0, io.SEEK_END)
        file.seek(max(0, file_bytes - TAIL_BYTES))
        tail = file.read()
    file.seek(0)
    return tail


class _ConcatenatedStreams(io.RawIOBase):
    """_ConcatenatedStreams reads one compressed stream after another.

    `lzma.open` and `bz2.open` are not used, since they end in silence at a later stream that is damaged.
    """

    def __init__(self, file: IO[bytes], codec: Codec) -> None:
        self._file = file
        self._codec = codec
        self._decompressor: Decompressor | None = codec()
        self._unused = b""  # what has been read of the file beyond the last stream
        self._content_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        output = b""
        while not output:
            if self._decompressor is None:
                self._decompressor = self._start_next_stream()
            if self._decompressor is None:
                return 0
            output = self._decompress(self._decompressor, len(view))
        self._content_bytes += len(output)
        if self._content_bytes > FREE_EXPANSION_BYTES and self._content_bytes > MAX_EXPANSION * self._file.tell():
            raise PastLimit(
                f"it unpacks to more than the limit of {MAX_EXPANSION} times its size",
                "Check that it is data. If so, unpack it.",
            )
        view[: len(output)] = output
        return len(output)

    def _decompress(self, decompressor: Decompressor, max_bytes: int) -> bytes:
        """Takes one step in the present stream, which may give no output."""
        data = self._unused
        self._unused = b""
        if not data and decompressor.needs_input:
            data = self._file.read(READ_BYTES)
            if not data:
                raise EOFError("it ends in the middle of a compressed stream")
        try:
            output = decompressor.decompress(data, max_bytes)
        except (zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise ValueError(error) from None
        if decompressor.eof:
            self._unused = decompressor.unused_data
            self._decompressor = None
        return output

    def _start_next_stream(self) -> Decompressor | None:
        """Skips the padding after a stream, and returns a decompressor unless the file ends there."""
        if len(self._unused) <= MAX_PADDING_BYTES:
            self._unused += self._file.read(READ_BYTES)
        if self._unused.startswith(bytes(MAX_PADDING_BYTES + 1)):
            raise ValueError("a compressed stream is followed by a stretch of zero bytes")
        self._unused = self._unused.lstrip(b"\0")
        return self._codec() if self._unused else None
