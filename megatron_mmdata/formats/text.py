"""Plain text, and the opening of text files that JSON, CSV and FASTA share."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, TextIO

from ..errors import PastLimit, RecipeError
from ..storage.compression import MAGIC_BYTES, codec_of, unpacked
from ..storage.files import open_file, status_of
from . import prose, zeros
from .base import Content, Format, check_record_count
from .records import BATCH_BYTES, MAX_RECORD_BYTES, ChooseColumns, Part, Records, ShardFile, in_batches, suffix_of

READ_BYTES = 1 << 16
LINE_START = re.compile(rb"\n")
PARAGRAPH_START = re.compile(rb"[^\r\n]\r?\n\r?\n")
"""A record starts where a match of such a pattern ends."""
MAX_PATTERN_BYTES = 5

RECIPE_CUT = "default_sample_by"
"""This option holds the recipe's `sample_by`. Unlike a source's, it does not make a file count as plain text."""
SAMPLE_CHARACTERS = 1 << 15


class PlainText(Format):
    """PlainText is cut into lines, paragraphs or whole files, as `datasets` cuts it. A record has the field `text`."""

    name = "plain text"
    suffixes = (".txt", ".text", ".md")
    may_be_empty = True
    is_free_text = True
    is_prose = True
    option = "sample_by"

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        cut = _cut_of(shard)
        with open_text(shard.path, part=part, record_start=_record_start(cut)) as (text, done):
            if cut == "file":
                documents = _whole_file(text)
            else:
                lines = numbered_lines(text, part)
                documents = _cut_lines(lines) if cut == "line" else _cut_paragraphs(lines)
            rows = ((key, {"text": document}, len(document)) for key, document in documents if document)
            yield from in_batches(rows, done)

    def has_parts(self, shard: ShardFile) -> bool:
        return _given_cut(shard) != "file"

    def is_divisible(self, shard: ShardFile) -> bool:
        return is_plain_utf8(shard.path) and _cut_of(shard) != "file"

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        cut = _cut_of(shard)
        yield cut.encode()
        yield from bytes_of_records(shard.path, part, _record_start(cut))

    def probe(self, shard: ShardFile) -> str | None:
        """Returns how the file is cut, so that a start finds any file of which that is unclear."""
        return _given_cut(shard) or _evident_cut(shard.path)

    def takes_option(self, key: str) -> bool:
        return True  # a .txt may hold any text format

    def rank(self, path: str) -> int:
        return 3


# What a document is


def _given_cut(shard: ShardFile) -> str | None:
    return shard.option("sample_by") or shard.option(RECIPE_CUT)


def _cut_of(shard: ShardFile) -> str:
    cut = _given_cut(shard) or _evident_cut(shard.path)
    if cut is None:
        raise RecipeError(
            f"{shard.path} is plain text, and does not show where its documents end. Give the source `sample_by: file` "
            "if the file is one document, `paragraph` if blank lines part them, or `line` if each line is one."
        )
    return cut


def _record_start(cut: str) -> re.Pattern[bytes]:
    return PARAGRAPH_START if cut == "paragraph" else LINE_START


def _evident_cut(path: str) -> str | None:
    if suffix_of(path) == ".md":
        return "file"
    with open_text(path) as (text, _):
        return prose.evident_cut(text.read(SAMPLE_CHARACTERS))


def _cut_lines(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[str, str]]:
    return ((f"line {number}", line.rstrip("\n")) for number, line in numbered)


def _cut_paragraphs(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[str, str]]:
    """Yields each paragraph with its key. Two line ends in a row end a paragraph."""
    lines: list[str] = []
    length = 0
    first_line = 0
    for number, line in numbered:
        first_line = first_line or number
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
        check_length(length, "the file", "Cut it up with `sample_by: paragraph`.")
    return "".join(pieces)


# Opening any file of text


@contextlib.contextmanager
def open_text(
    path: str, newline: str | None = None, part: Part | None = None, record_start: re.Pattern[bytes] = LINE_START
) -> Iterator[tuple[io.TextIOWrapper, Callable[[], float]]]:
    """Opens a text file, compressed or not, in the encoding that it was saved in, or only the records of a part.

    It gives the text, and a function that returns the fraction that has been read. Bytes that are not UTF-8 become lone
    surrogates, so that they spoil one sample and not the whole file.
    """
    extent = part or Part(0, status_of(path).size)
    with open_file(path) as file:
        content = _RecordsOfPart(file, part, record_start) if part else _whole_content(file)
        stream = io.BufferedReader(zeros.CheckedText(content, extent.start), READ_BYTES)
        encoding = "utf-8" if extent.start else json.detect_encoding(stream.peek(4))
        text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
        text._CHUNK_SIZE = READ_BYTES  # type: ignore[attr-defined]  # each read runs Python, so they should be few

        def done() -> float:
            return min(1.0, (file.tell() - extent.start) / max(1, extent.end - extent.start))

        yield text, done


def is_plain_utf8(path: str) -> bool:
    """Returns whether a line can be found from the middle of a file, as it cannot if that is compressed or UTF-16."""
    with open_file(path) as file:
        head = file.read(MAGIC_BYTES)
    return not codec_of(head) and json.detect_encoding(head).startswith("utf-8")


def bytes_of_records(path: str, part: Part | None, record_start: re.Pattern[bytes] = LINE_START) -> Iterator[bytes]:
    """Yields the bytes of the records that start within a part, or those of the whole file."""
    with open_file(path) as file:
        content = _RecordsOfPart(file, part, record_start) if part else file
        while piece := content.read(BATCH_BYTES):
            yield piece


def _whole_content(file: IO[bytes]) -> IO[bytes] | io.RawIOBase:
    content = unpacked(file)
    return file if content is file else _LimitedLines(content, file)


class _RecordsOfPart(io.RawIOBase):
    """A _RecordsOfPart reads the bytes of the records that start within a part. Its reads must have a size."""

    def __init__(self, file: IO[bytes], part: Part, record_start: re.Pattern[bytes]) -> None:
        self._file = file
        self._record_start = record_start
        self._end = part.end
        self._before = b""  # the last bytes that were read, since a match may span two reads
        self._has_ended = False
        self._unread = b""
        if part.start:
            file.seek(max(0, part.start - MAX_PATTERN_BYTES))
            self._skip_to_record(part.start)
        self._position = file.tell() - len(self._unread)
        self._has_ended = self._has_ended or self._position >= part.end

    def read(self, size: int = -1) -> bytes:
        if self._has_ended:
            return b""
        data = self._unread[:size] or self._file.read(min(size, max(READ_BYTES, self._end - self._position)))
        self._unread = self._unread[size:]
        cut = self._find_record(data, self._position, self._end)
        self._position += len(data)
        self._has_ended = cut is not None
        return data[:cut]

    def _skip_to_record(self, start: int) -> None:
        """Reads up to the first record at or after `start`, and gives up at the end of the part."""
        while (position := self._file.tell()) < self._end and (data := self._file.read(READ_BYTES)):
            cut = self._find_record(data, position, start)
            if cut is not None:
                self._unread = data[cut:]
                self._before = b""
                return
        self._has_ended = True

    def _find_record(self, data: bytes, position: int, earliest: int) -> int | None:
        """Returns the index in `data`, which lies at `position`, of the first record at or after byte `earliest`."""
        before = self._before
        self._before = (before + data[-MAX_PATTERN_BYTES:])[-MAX_PATTERN_BYTES:]
        if position + len(data) < earliest:
            return None
        first = max(0, earliest - position) + len(before)
        for match in self._record_start.finditer(before + data, max(0, first - MAX_PATTERN_BYTES)):
            if match.end() >= first:
                return match.end() - len(before)
        return None


class _LimitedLines(io.RawIOBase):
    """A _LimitedLines reads a compressed file's content, and refuses one that is nearly all line ends."""

    def __init__(self, content: IO[bytes], file: IO[bytes]) -> None:
        self._content = content
        self._file = file
        self._lines = 0

    def read(self, size: int = -1) -> bytes:
        data = self._content.read(size)
        self._lines += data.count(b"\n") or data.count(b"\r")
        check_record_count(self._lines, self._file.tell())
        return data


def numbered_lines(text: TextIO, part: Part | None = None) -> Iterator[tuple[int, str]]:
    """Returns an iterator of each line with its number, and counts them in the part.

    Unlike a generator, it keeps no long line alive.
    """
    counted = part or Part(0, 0)

    def checked(number: int, line: str) -> tuple[int, str]:
        if len(line) > MAX_RECORD_BYTES:
            check_length(len(line), f"line {number}")
        counted.lines = number - counted.lines_before
        return number, line

    lines = iter(lambda: text.readline(MAX_RECORD_BYTES + 1), "")
    return map(checked, itertools.count(counted.lines_before + 1), lines)


def check_length(characters: int, what: str, remedy: str = "") -> None:
    """Raises PastLimit if a piece of text is too long to hold."""
    if characters > MAX_RECORD_BYTES:
        raise PastLimit(f"{what} is longer than the limit of {MAX_RECORD_BYTES >> 20} Mi characters", remedy)
