"""JSON Lines, JSON arrays, and JSON objects that merely follow one another, all read a few records at a time."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO, overload

import pyarrow as pa

from .. import _native
from ..errors import PastLimit, RecipeError, shown
from ..storage.compression import tail_of
from ..storage.files import open_file
from . import records
from .base import Content, Format
from .records import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    Bad,
    ChooseColumns,
    KeyedRow,
    Part,
    Records,
    Row,
    ShardFile,
    StringColumn,
    in_batches,
)
from .text import bytes_of_records, check_length, is_plain_utf8, numbered_lines, open_text

DECODER = json.JSONDecoder(strict=False)  # people do leave tabs in strings
BLANK_CHARACTERS = " \t\n\r\x0c\xa0\ufeff\x1a"  # `cat` leaves byte order marks between files
BLANK = re.compile(f"[{BLANK_CHARACTERS}]*")
LINE_END = re.compile(f"[{BLANK_CHARACTERS}]*(,[{BLANK_CHARACTERS}]*)?")
MAX_NESTING = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING}"
PROBE_CHARACTERS = 1 << 12
MAX_TOKEN_CHARACTERS = 16
"""A syntax error so near the end of a buffer may only be a keyword, a number or an escape that was cut."""


class Json(Format):
    """Json reads any JSON file. With the option `records`, the records are the list in that field of each value."""

    name = "JSON"
    suffixes = (".jsonl", ".ndjson", ".json")
    signature = rb"\s*[\[{]"
    strict_signature = rb'\s*(\[\s*)*\{\s*"|\s*\[\s*("|\d+\s*,)'
    may_be_empty = True
    option = "records"
    datasets_priority = 1

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        if part:
            with open_text(shard.path, part=part) as (text, done):
                yield from _line_batches(text, done, part)
            return
        is_json_lines = _is_json_lines(shard.path)
        field = shard.option("records")
        with open_text(shard.path) as (text, done):
            if field:
                rows = _line_rows(text) if is_json_lines else _ValueStream(text).rows()
                yield from in_batches(_rows_in_field(rows, field, shard.path), done)
            elif is_json_lines:
                yield from _line_batches(text, done)
            else:
                yield from in_batches(_ValueStream(text).rows(), done)

    def has_parts(self, shard: ShardFile) -> bool:
        return not shard.option("records")

    def is_divisible(self, shard: ShardFile) -> bool:
        return self.has_parts(shard) and is_plain_utf8(shard.path) and _is_json_lines(shard.path)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        return bytes_of_records(shard.path, part)

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the names and types of the first record's fields."""
        with open_file(shard.path) as file:
            tail = tail_of(file)
        if tail and not tail.rstrip(b" \t\0\x1a").endswith((b"\n", b"\r", b"}", b"]", b'"')):
            return None
        with open_text(shard.path) as (text, _):
            head = ""
            while len(head) < BATCH_BYTES:
                more = text.read(max(PROBE_CHARACTERS, 3 * len(head)))
                if not more:
                    break
                head += more
                try:
                    first, _ = DECODER.raw_decode(head.lstrip(BLANK_CHARACTERS + "["))
                except (ValueError, RecursionError):
                    continue
                fields = first.items() if isinstance(first, dict) else [("", first)]
                return str(sorted((name, _type_name(value)) for name, value in fields if value is not None))
        return f"unknown, as of {shard.path}"

    def rank(self, path: str) -> int:
        return 1 if path.lower().endswith(".json") else 0  # statistics and settings come as .json


def _type_name(value: object) -> str:
    if isinstance(value, list):
        return f"list of {type(value[0]).__name__}" if value else "list"
    if isinstance(value, int | float):
        return "number"
    return type(value).__name__


def _is_json_lines(path: str) -> bool:
    """Returns whether each line of the file is a value of its own."""
    with open_text(path) as (text, _):
        head = text.readline(BATCH_BYTES)
        if head.startswith("{") and not isinstance(parse(head), Bad):
            return True  # the usual file is spared the long read below, which each of its parts would repeat
        head = (head + text.read(BATCH_BYTES - len(head))).lstrip(BLANK_CHARACTERS)
    first_line, newline, rest = head.partition("\n")
    if head.startswith("["):  # it is one array, unless each line is one
        has_more_lines = bool(rest.strip(BLANK_CHARACTERS))
        return has_more_lines and not isinstance(parse(first_line), Bad)
    if not newline or not isinstance(parse(first_line), Bad):
        return True
    if rest.partition("\n")[0].strip() in ("[", "{") and first_line.startswith(("//", "/*", "#", "`")):
        raise ValueError("its first line is a comment, which JSON does not have")
    # The first line is either a bad record, or the start of an object that goes on below.
    try:
        _, end = DECODER.raw_decode(head)
    except (ValueError, RecursionError):
        return first_line.strip() != "{"
    return "\n" not in head[:end]


# Single values


class InvalidJson(Bad):
    """An InvalidJson stands for a record with a syntax error."""


def parse(text: str, allowed_rest: re.Pattern[str] = BLANK) -> Any:
    """Returns the value of a JSON text, or a Bad. Only `allowed_rest` may follow it. A long text is not copied."""
    try:
        value, end = DECODER.raw_decode(text, BLANK.match(text).end())  # type: ignore[union-attr]
        if not allowed_rest.fullmatch(text, end):
            raise json.JSONDecodeError("Extra data", text, end)
    except RecursionError:
        return Bad(f"it is {TOO_DEEP}")
    except ValueError as error:
        return InvalidJson(f"it is not valid JSON ({error})")
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        return Bad(f"it is {TOO_DEEP}")
    return value


def _is_too_deep(value: object) -> bool:
    """Returns whether a value is nested beyond MAX_NESTING. Callers count its brackets first, which is faster."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list):
                below.extend(item)
        if not below:
            return False
        level = below
    return True


def _as_row(value: object) -> Row:
    """Makes a record of any value: a list of objects is a chat, and anything else is text or ids."""
    if value is None or isinstance(value, dict | Bad):
        return value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    return {"text": value}


def _rows_in_field(rows: Iterator[KeyedRow], field: str, path: str) -> Iterator[KeyedRow]:
    """Yields the records that each row has in a list. `field` is a name, or a path of names with dots."""
    numbers = itertools.count()
    for key, row, size in rows:
        if isinstance(row, Bad):
            raise ValueError(f"{key}: {row.cause}")
        record = row or {}
        names = [field] if field in record else field.split(".")
        items: object = record
        for name in names:
            items = items.get(name) if isinstance(items, dict) else None
        if not isinstance(items, list):
            fields = ", ".join(map(shown, itertools.islice(record, 20)))
            raise RecipeError(f"{path}, {key} has no list {field!r}. Its fields are {fields}. Change `records`.")
        for item in items:
            yield f"item {next(numbers)}", _as_row(item), size // len(items)


# JSON Lines


class Lines(Sequence[Row]):
    """Lines are consecutive lines of JSON that are not blank. They are parsed only on demand."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def __len__(self) -> int:
        return len(self._lines)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return list(map(_parse_line, self._lines[index]))
        return _parse_line(self._lines[index])

    def __iter__(self) -> Iterator[Row]:
        return map(_parse_line, self._lines)

    def strings(self, field: str) -> StringColumn | None:
        """Extracts a text field natively. It returns None if any line is unusual, or if all the texts are empty."""
        try:
            found = _native.json_strings("".join(self._lines).encode(), field.encode())
        except UnicodeError:
            return None
        if found is None:
            return None
        text, offsets, names = found
        if not len(text):
            return None
        strings = pa.LargeStringArray.from_buffers(len(self), pa.py_buffer(offsets), pa.py_buffer(text))
        return StringColumn(strings, names)


class _LineRecords(Records):
    """_LineRecords are a batch whose lines are not parsed yet."""

    data: Lines

    def string_column(self, field: str) -> StringColumn | None:
        return self.data.strings(field)


def _parse_line(line: str) -> Row:
    return _as_row(parse(line, LINE_END))


def _line_rows(text: TextIO) -> Iterator[KeyedRow]:
    """Yields the row of each line that is not blank."""
    for number, line in numbered_lines(text):
        if BLANK.fullmatch(line):
            continue
        key = f"line {number}"
        size = len(line)
        row = _parse_last_line(line, key)
        del line  # it may be long
        yield key, row, size


def _line_batches(text: TextIO, done: Callable[[], float], part: Part | None = None) -> Iterator[Records]:
    """Yields the same batches as `in_batches(_line_rows(text))`, but unparsed.

    This loop is all the Python that runs for a usual line.
    """
    lines: list[str] = []
    keys: list[str] = []
    batch_bytes = 0
    number = part.lines_before if part else 0
    for line in iter(functools.partial(text.readline, MAX_RECORD_BYTES + 1), ""):
        number += 1
        if line[0] != "{" and BLANK.fullmatch(line):
            check_length(len(line), f"line {number}")
            continue
        lines.append(line)
        keys.append(f"line {number}")
        batch_bytes += len(line)
        if batch_bytes >= records.BATCH_BYTES or len(lines) >= records.BATCH_ROWS:
            del line  # it may be long
            yield _batch_of_lines(lines, keys, done())
            lines = []
            keys = []
            batch_bytes = 0
    if lines:
        yield _batch_of_lines(lines, keys, done())
    if part:
        part.lines = number - part.lines_before


def _batch_of_lines(lines: list[str], keys: list[str], done: float) -> Records:
    """Returns a batch of lines, of which only the last can be long or cut short."""
    if lines[-1].endswith("\n") and len(lines[-1]) < BATCH_BYTES:
        check_length(len(lines[-1]), keys[-1])
        return _LineRecords(Lines(lines), done, keys)
    last_row = _parse_last_line(lines.pop(), keys[-1])  # popped, so that a long line is not held beside its row
    return Records([*Lines(lines), last_row], done, keys)


def _parse_last_line(line: str, key: str) -> Row:
    """Parses a line that may be too long, or the last one of a file that was cut short."""
    check_length(len(line), key)
    row = _parse_line(line)
    if isinstance(row, InvalidJson) and not line.endswith("\n"):
        raise ValueError(f"it ends in the middle of {key}")
    return row


# Arrays, and objects that span lines


class _ValueStream:
    """A _ValueStream reads the items of JSON arrays, or values that follow one another, without holding them all."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0

    def rows(self) -> Iterator[KeyedRow]:
        number = 0
        in_array = False
        while character := self._next_character():
            if character == ",":
                self._position += 1
            elif character == ("]" if in_array else "["):
                in_array = not in_array
                self._position += 1
            else:
                value, size = self._take_value(number)
                yield f"item {number}", _as_row(value), size
                number += 1
        if in_array:
            raise ValueError(f"its array is not closed, after item {number - 1}")

    def _next_character(self) -> str:
        """Skips blanks, and returns the character after them without taking it. It is empty at the end of the file."""
        while True:
            self._position = BLANK.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def _take_value(self, number: int) -> tuple[object, int]:
        """Returns the next value and its length, after reading on until the buffer holds all of it."""
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise PastLimit(f"item {number} is {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                if self._may_be_cut_at(error.pos) and self._read_more():
                    continue
                raise ValueError(f"item {number}: {error.msg}") from None
            if end < len(self._buffer) or not self._read_more():  # a number may go on past the buffer
                break
        start = self._position
        self._position = end
        brackets = self._buffer.count("[", start, end) + self._buffer.count("{", start, end)
        if brackets > MAX_NESTING and _is_too_deep(value):
            value = Bad(f"it is {TOO_DEEP}")
        return value, end - start

    def _may_be_cut_at(self, position: int) -> bool:
        """Returns whether a syntax error at this position may only mean that the buffer ends too soon."""
        if position > len(self._buffer) - MAX_TOKEN_CHARACTERS:
            return True
        if self._buffer[position] != '"':
            return False
        try:
            DECODER.raw_decode(self._buffer, position)
        except json.JSONDecodeError as error:
            return error.pos == position  # the decoder points at the start of a string that has no end
        return False

    def _read_more(self) -> bool:
        """Doubles what is left in the buffer, or adds a batch's worth. It returns False at the end of the file."""
        left = len(self._buffer) - self._position
        check_length(left, "a record")
        more = self._text.read(max(BATCH_BYTES, min(left, MAX_RECORD_BYTES + 1 - left)))
        if not more:
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True
