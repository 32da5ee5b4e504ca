"""CSV and TSV. The first row names the fields, and a value is a string unless its column holds lists as JSON."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from ..errors import DataError, shown
from .base import Content, Format
from .json import parse
from .records import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    Bad,
    ChooseColumns,
    KeyedRow,
    Part,
    Record,
    Records,
    Row,
    ShardFile,
    in_batches,
    suffix_of,
)
from .text import check_length, numbered_lines, open_text

DELIMITERS = ",;\t|"
EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*')
LIST_START = re.compile(r"\[\s*(-?\d+\s*[,\]]|\{\s*\")")
MAX_NAME_CHARACTERS = 80
MAX_NAME_SPACES = 5
SAMPLED_ROWS = 64
PROBE_CHARACTERS = 1 << 12

Cells = list[str] | Bad


class Csv(Format):
    """Csv finds the delimiter by itself, unless the option `delimiter` gives it."""

    name = "CSV"
    suffixes = (".csv", ".tsv")
    may_be_empty = True
    is_free_text = True
    has_only_strings = True
    option = "delimiter"
    datasets_priority = 0

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # the whole process shares this limit
        with open_text(shard.path, newline="") as (text, done):
            lines = (line for _, line in numbered_lines(text))
            head = _first_lines(lines)
            header = _header_line(head)
            delimiter = _delimiter(shard, header)
            if EXCEL_DELIMITER_LINE.fullmatch(header):
                head[head.index(header)] = "\n"  # a blank line keeps the others' numbers
            is_quoted = _is_quoted(head, header, delimiter)
            cells = _numbered_cells(itertools.chain(head, lines), delimiter, is_quoted)
            yield from in_batches(_rows(shard.path, cells), done)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        yield suffix_of(shard.path).encode()  # it decides the usual delimiter
        yield from super().content(shard, choose)

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the first line."""
        with open_text(shard.path) as (text, _):
            return "columns " + text.readline(PROBE_CHARACTERS)

    def takes_option(self, key: str) -> bool:
        return key in ("delimiter", "sample_by")  # the second reads it as plain text

    def rank(self, path: str) -> int:
        return 2


# The dialect


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Takes about a batch's worth of lines, from which the dialect is guessed."""
    head = []
    length = 0
    for line in lines:
        head.append(line)
        length += len(line)
        if length >= BATCH_BYTES:
            break
    return head


def _header_line(head: list[str]) -> str:
    """Returns the first line that has more than delimiters and spaces."""
    for line in head:
        if line.strip(f"{DELIMITERS} \r\n"):
            return line
    return ""


def _delimiter(shard: ShardFile, header: str) -> str:
    """Returns the delimiter that the source or the file names, or else the most frequent one in the header."""
    if given := shard.option("delimiter"):
        return given
    if declared := EXCEL_DELIMITER_LINE.fullmatch(header):
        return declared[1]
    usual = "\t" if suffix_of(shard.path) == ".tsv" else ","
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max(usual + DELIMITERS, key=unquoted.count)  # the first wins a tie


def _is_quoted(head: list[str], header: str, delimiter: str) -> bool:
    """Returns whether quotation marks enclose fields.

    Spreadsheets and pandas quote a TSV's fields. Other programs write them as they are, quotation marks and all.
    """
    if delimiter != "\t" or header.startswith('"'):
        return True
    lines = _CountedLines(head)
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error:
        # The head may just end inside a quoted field. The lines of such a field lack the tabs of a row.
        return lines.has_ended and not _all_have_as_many_tabs(head, header)
    return True


def _all_have_as_many_tabs(lines: list[str], header: str) -> bool:
    tabs = header.count("\t")
    return tabs > 0 and all(line.count("\t") == tabs for line in lines if line.strip())


# Rows


class _CountedLines:
    """_CountedLines feed a `csv.reader`, and note what tells its errors apart, since they all have one type."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.characters = 0
        self.has_ended = False

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.characters += len(line)
            yield line
        self.has_ended = True


def _numbered_cells(lines: Iterable[str], delimiter: str, is_quoted: bool) -> Iterator[tuple[int, Cells]]:
    """Yields each row that is not blank, with the number of its first line."""
    counted = _CountedLines(lines)
    reader = csv.reader(
        counted, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE, strict=True
    )
    while True:
        first_line = reader.line_num + 1
        counted.characters = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if counted.has_ended:
                raise ValueError(f"it ends inside the quotation marks that open on line {first_line}") from None
            check_length(counted.characters, f"a field on line {first_line}")
            yield first_line, Bad(f"it is not valid CSV ({error})")
            continue
        if any(map(str.strip, cells)):
            yield first_line, cells


def _rows(path: str, numbered_cells: Iterator[tuple[int, Cells]]) -> Iterator[KeyedRow]:
    """Yields a record for each row below the header. The first rows decide which columns hold lists."""
    header = next(numbered_cells, None)
    if header is None:
        return
    sample = _first_rows(numbered_cells)
    sound_rows = [cells for _, cells in sample if not isinstance(cells, Bad)]
    header_line, header_cells = header
    names = _column_names(path, header_line, header_cells, sound_rows)
    list_columns = _list_columns(names, sound_rows)
    for line, cells in itertools.chain(sample, numbered_cells):
        if isinstance(cells, Bad):
            yield f"line {line}", cells, 0
        else:
            yield f"line {line}", _record(names, cells, list_columns), sum(map(len, cells))


def _first_rows(numbered_cells: Iterator[tuple[int, Cells]]) -> list[tuple[int, Cells]]:
    """Takes SAMPLED_ROWS rows, or fewer if they are long."""
    sample = []
    length = 0
    for line, cells in itertools.islice(numbered_cells, SAMPLED_ROWS):
        sample.append((line, cells))
        if not isinstance(cells, Bad):
            length += sum(map(len, cells))
        if length >= BATCH_BYTES:
            break
    return sample


def _column_names(path: str, line: int, header: Cells, rows: list[list[str]]) -> list[str]:
    """Returns the header's names, or raises if it is no header. An empty name is a table's index or a margin."""
    names = [] if isinstance(header, Bad) else [cell.strip() for cell in header]
    given = [name for name in names if name]
    has_only_first_cell = given == names[:1]
    is_title = has_only_first_cell and bool(rows) and all(len(row) - row.count("") > 1 for row in rows)
    is_prose = any(len(name) > MAX_NAME_CHARACTERS or name.count(" ") > MAX_NAME_SPACES for name in given)
    if not given or is_title or is_prose:
        raise DataError(
            f"{path}: line {line}, {shown(header if given else 'which is not CSV')}, does not name its columns. Make "
            "the first row their names, give the `delimiter`, or read it as plain text with `sample_by`."
        )
    if len(set(given)) < len(given):
        raise DataError(f"{path} has two columns called {shown(max(given, key=given.count))}. Rename one.")
    return names


def _list_columns(names: list[str], rows: list[list[str]]) -> list[str]:
    """Returns the names of the columns in which every value is a JSON list of ids or of objects."""
    list_columns = []
    for name, column in zip(names, itertools.zip_longest(*rows, fillvalue=""), strict=False):
        values = [value for value in column if value]
        if name and values and all(map(_is_list, values)):
            list_columns.append(name)
    return list_columns


def _is_list(value: str) -> bool:
    if value == "[]":
        return True
    return LIST_START.match(value) is not None and isinstance(parse(value), list)


def _record(names: list[str], cells: list[str], list_columns: list[str]) -> Row:
    """Returns the record of one row. Empty cells at its end may be missing or spare."""
    if any(cells[len(names) :]) or any(names[len(cells) :]):
        return Bad(f"it has {len(cells)} columns, and the first row has {len(names)}")
    record: Record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    for name in list_columns:
        value = parse(record[name]) if record[name] else None
        if isinstance(value, Bad):
            return value
        record[name] = value
    return record
