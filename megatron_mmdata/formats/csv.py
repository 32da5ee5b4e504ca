"""CSV and TSV. The first row names the fields, and a value is a string unless its column holds lists as JSON."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from ..errors import DataError, RecipeError, shown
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
USUAL_NAMES = {"text", "content", "sequence", "caption", "input_ids", "messages", "prompt", "id"}
QUOTED = "quoted"
"""This option is `true` or `false`, if the source says whether quotation marks enclose fields."""
QUOTED_FIELD = r'"[^"]*(?:""[^"]*)*"'
MIN_CONVINCING_FIELDS = 3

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
            declared = _take_declared_delimiter(head)
            given = shard.option("delimiter") or declared
            _blank_comments(head, shard.path, given)
            header = _header_line(head)
            delimiter = given or _likeliest_delimiter(shard.path, header)
            cells = _cells_of(shard, itertools.chain(head, lines), header, delimiter)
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


def _take_declared_delimiter(head: list[str]) -> str | None:
    """Returns the delimiter of Excel's line `sep=;`, and blanks that line, which keeps the others' numbers."""
    declared = EXCEL_DELIMITER_LINE.fullmatch(_header_line(head))
    if declared is None:
        return None
    head[head.index(declared[0])] = "\n"
    return declared[1]


def _likeliest_delimiter(path: str, header: str) -> str:
    usual = "\t" if suffix_of(path) == ".tsv" else ","
    unquoted = re.sub(r'"[^"]*"', "", header)
    return max(usual + DELIMITERS, key=unquoted.count)  # the first wins a tie


def _blank_comments(head: list[str], path: str, delimiter: str | None) -> None:
    """Blanks the lines above the header that start with `#`. The last of them may be the header, as in `#id,text`."""
    filled = (number for number, line in enumerate(head) if line.strip(f"{DELIMITERS} \r\n"))
    comments = list(itertools.takewhile(lambda number: head[number].lstrip('" ').startswith("#"), filled))
    if not comments:
        return

    def names_in(line: str) -> list[str]:
        cells = line.strip().split(delimiter or _likeliest_delimiter(path, line))
        return [cell.strip('#" ').lower() for cell in cells]

    names = names_in(head[comments[-1]])
    below = names_in(_header_line(head[comments[-1] + 1 :]))
    looks_like_names = 1 < len(names) <= len(below) and all(" " not in name for name in names)
    is_header = not USUAL_NAMES.intersection(below) and (looks_like_names or bool(USUAL_NAMES.intersection(names)))
    for number in comments:
        is_kept = is_header and number == comments[-1]
        head[number] = head[number].removeprefix("# ") if is_kept else "\n"


def _is_quoted_tsv(lines: list[str], tabs: int) -> bool | None:
    """Returns whether quotation marks enclose the fields of these lines, or None if they can be read both ways.

    Spreadsheets and pandas quote a TSV's fields. Other programs write them as they are, quotation marks and all.
    """
    text = "".join(lines)
    quoted = re.compile(f"(?<![^\t\r\n]){QUOTED_FIELD}(?![^\t\r\n])")
    fields = quoted.findall(text)
    rest = quoted.sub("", text)
    if len(text) >= BATCH_BYTES:  # the lines may end inside a field
        rest = re.sub(r'(?<![^\t\r\n])"[^"]*(?:""[^"]*)*\Z', "", rest)
    has_whole_rows = tabs > 0 and all(line.count("\t") == tabs for line in lines if line.strip())
    long_fields = [field for field in fields if "\n" in field or "\r" in field]
    has_doubled_marks = any('""' in field[1:-1] for field in fields)

    if has_whole_rows:  # then no field has a tab or a line's end
        return '"' not in rest and not long_fields and bool(fields)
    if '"' in rest:  # a program that quotes leaves no mark outside a quoted field, but a person may have
        return tabs > 0 and bool(long_fields) and has_doubled_marks
    if tabs == 0 and 0 < len(long_fields) < MIN_CONVINCING_FIELDS and not has_doubled_marks:
        return None
    return True


# Rows


def _cells_of(shard: ShardFile, lines: Iterator[str], header: str, delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Yields each row that is not blank, with the number of its first line.

    Whether a TSV quotes its fields is decided from its first quotation mark on, wherever that is.
    """
    given = shard.option(QUOTED)
    if given or delimiter != "\t" or header.startswith('"'):
        is_spaced = delimiter != " " and 0 < header.count(delimiter) == header.count(f"{delimiter} ")  # id, text
        yield from _numbered_cells(lines, delimiter, is_quoted=given != "false", is_spaced=is_spaced)
        return

    number = 1
    for line in lines:
        if '"' in line:
            break
        if line.strip():
            yield number, line.rstrip("\r\n").split("\t")
        number += 1
    else:
        return

    def two_readings(line_number: int) -> RecipeError:
        return RecipeError(
            f"{shard.path}: the quotation mark on line {line_number} may be text, or may open a field of several "
            "lines. Give the source `quoted: false` for the first, or `quoted: true` for the second."
        )

    head = _first_lines(itertools.chain([line], lines))
    tabs = header.count("\t")
    is_quoted = _is_quoted_tsv(head, tabs)
    if is_quoted is None:
        raise two_readings(number)
    for first_line, cells in _numbered_cells(itertools.chain(head, lines), delimiter, is_quoted, number):
        if is_quoted and tabs and not isinstance(cells, Bad):
            own_lines = "\t".join(cells).split("\n")
            if len(own_lines) > 1 and all(each.count("\t") == tabs for each in own_lines):
                raise two_readings(first_line)
        yield first_line, cells


class _Lines:
    """_Lines feed a `csv.reader`, and keep those of its present row, so that it can read them again."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._given_back: collections.deque[str] = collections.deque()
        self.of_row: list[str] = []
        self.has_ended = False

    def __iter__(self) -> Iterator[str]:
        while line := self._given_back.popleft() if self._given_back else next(self._lines, ""):
            self.of_row.append(line)
            yield line
        self.has_ended = True

    def give_back_all_but_first(self) -> None:
        self._given_back.extendleft(reversed(self.of_row[1:]))
        del self.of_row[1:]


def _numbered_cells(
    lines: Iterable[str], delimiter: str, is_quoted: bool, first_line: int = 1, is_spaced: bool = False
) -> Iterator[tuple[int, Cells]]:
    source = _Lines(lines)
    reader = csv.reader(
        source,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_spaced,
        strict=True,
    )
    while True:
        first_line += len(source.of_row)
        source.of_row.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if source.has_ended:
                raise ValueError(
                    f"it ends inside the quotation marks that open on line {first_line}; if they are text, give the "
                    "source `quoted: false`"
                ) from None
            check_length(sum(map(len, source.of_row)), f"a field on line {first_line}")
            source.give_back_all_but_first()  # a stray quotation mark must not take the rows below with it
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
    is_numbered_row = bool(given) and names[0].isdigit() and not all(map(str.isdigit, given))
    if not given or is_title or is_prose or is_numbered_row:
        raise DataError(
            f"{path}: line {line} does not name its columns. Make the first row their names, give the `delimiter`, or "
            "read it as plain text with `sample_by`."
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
