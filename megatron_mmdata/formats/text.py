"""Plain text, and the opening of text files that JSON, CSV and FASTA share."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import IO, TextIO

from ..errors import PastLimit
from ..storage.compression import MAGIC_BYTES, codec_of, unpacked
from ..storage.files import open_file, status_of
from . import zeros
from .base import Format
from .records import BATCH_BYTES, MAX_RECORD_BYTES, ChooseColumns, Part, Records, ShardFile, byte_parts, in_batches

READ_BYTES = 1 << 16


class PlainText(Format):
    """PlainText is cut into lines, paragraphs or whole files, as `datasets` cuts it. A record has the field `text`."""

    name = "plain text"
    suffixes = (".txt", ".text", ".md")
    may_be_empty = True
    is_free_text = True
    is_prose = True
    option = "sample_by"

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        cutters = {"line": _cut_lines, "paragraph": _cut_paragraphs, "file": _whole_file}
        cut = cutters[shard.option("sample_by") or "line"]
        with open_text(shard.path) as (text, done):
            rows = ((key, {"text": document}, len(document)) for key, document in cut(text) if document)
            yield from in_batches(rows, done)

    def takes_option(self, key: str) -> bool:
        return True  # a .txt may hold any text format

    def rank(self, path: str, as_datasets: bool) -> int:
        return 3


def _cut_lines(text: TextIO) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line.rstrip("\n")) for number, line in numbered_lines(text))


def _cut_paragraphs(text: TextIO) -> Iterator[tuple[str, str]]:
    """Yields each paragraph with its key. Two line ends in a row end a paragraph."""
    lines: list[str] = []
    length = 0
    first_line = 1
    for number, line in numbered_lines(text):
        if line == "\n" and lines:
            yield f"line {first_line}", "".join(lines)[:-1]
            lines = []
            length = 0
            first_line = number + 1
        else:
            lines.append(line)
            length += len(line)
            check_length(length, f"the paragraph at line {first_line}")
    yield f"line {first_line}", "".join(lines)


def _whole_file(text: TextIO) -> Iterator[tuple[str, str]]:
    yield "line 1", _read_all(text)  # no variable here keeps the long text alive


def _read_all(text: TextIO) -> str:
    pieces = []
    length = 0
    while piece := text.read(BATCH_BYTES):
        pieces.append(piece)
        length += len(piece)
        check_length(length, "the file")
    return "".join(pieces)


@contextlib.contextmanager
def open_text(
    path: str, newline: str | None = None, part: Part | None = None
) -> Iterator[tuple[io.TextIOWrapper, Callable[[], float]]]:
    """Opens a text file, compressed or not, in the encoding that it was saved in.

    It gives the text, and a function that returns the fraction that has been read. Bytes that are not UTF-8 become lone
    surrogates, so that they spoil one sample and not the whole file.
    """
    extent = part or Part(0, max(1, status_of(path).size))
    with open_file(path) as file:
        content = _LinesOfPart(file, part) if part else unpacked(file)
        stream = io.BufferedReader(zeros.CheckedText(content), READ_BYTES)
        encoding = "utf-8" if extent.start else json.detect_encoding(stream.peek(4))
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
        text._CHUNK_SIZE = READ_BYTES  # type: ignore[attr-defined]  # each read runs Python, so they should be few

        def done() -> float:
            return min(1.0, (file.tell() - extent.start) / (extent.end - extent.start))

        yield text, done


def parts_of_text(path: str, part_bytes: int) -> list[Part]:
    """Returns the parts of a file of lines.

    It has none if it is compressed, or in UTF-16 or UTF-32, since no line can be found from the middle of those.
    """
    with open_file(path) as file:
        head = file.read(MAGIC_BYTES)
        file_bytes = file.seek(0, io.SEEK_END)
    if codec_of(head) or not json.detect_encoding(head).startswith("utf-8"):
        return []
    return byte_parts(file_bytes, part_bytes)


class _LinesOfPart(io.RawIOBase):
    """A _LinesOfPart reads the bytes of the lines that start within a part."""

    def __init__(self, file: IO[bytes], part: Part) -> None:
        file.seek(max(0, part.start - 1))
        if part.start:
            _skip_line(file, part.end)  # it started in an earlier part
        self._file = file
        self._bytes_left = part.end - file.tell()
        self._is_inside_line = False

    def read(self, size: int = -1) -> bytes:
        if self._bytes_left > 0:
            data = self._file.read(min(size, self._bytes_left))
        elif self._is_inside_line:
            data = self._file.readline(size)
        else:
            data = b""
        self._bytes_left -= len(data)
        self._is_inside_line = bool(data) and not data.endswith(b"\n")
        return data


def _skip_line(file: IO[bytes], limit: int) -> None:
    """Reads to the end of the present line, or until the offset `limit` is passed."""
    while file.tell() < limit:
        piece = file.readline(READ_BYTES)
        if not piece or piece.endswith(b"\n"):
            return


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str]]:
    """Returns an iterator of each line with its number. Unlike a generator, it keeps no long line alive."""

    def checked(number: int, line: str) -> tuple[int, str]:
        check_length(len(line), f"line {number}")
        return number, line

    lines = iter(lambda: text.readline(MAX_RECORD_BYTES + 1), "")
    return map(checked, itertools.count(1), lines)


def check_length(characters: int, what: str) -> None:
    """Raises PastLimit if a piece of text is too long to hold."""
    if characters > MAX_RECORD_BYTES:
        raise PastLimit(f"{what} is longer than the limit of {MAX_RECORD_BYTES >> 20} Mi characters")
