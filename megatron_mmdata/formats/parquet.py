"""Parquet, which is read a few rows at a time however large its row groups are."""

import bisect
import functools
import io
import itertools
import json
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import PastLimit
from ..storage.files import open_file
from . import zeros
from .arrow import ArrowRecords, check_expansion, decoded, regrouped, rows_to_decode, string_bytes
from .base import Content, Counts, FileVersion, Format, byte_range, check_record_count
from .class_labels import class_names_content
from .parquet_pages import Page, Pages, WithoutPages, chunk_range, stored_schema
from .records import BATCH_BYTES, MAX_RECORD_BYTES, ChooseColumns, Part, Records, ShardFile

MAX_WHOLE_GROUP_BYTES = 1 << 23
"""A larger row group is shared among parts, in slices of at least MIN_SLICE_BYTES."""
MIN_SLICE_BYTES = 1 << 20
SAMPLED_PAGES = 3
LIST_ITEM_BYTES = 4
"""Each item of a list takes at least so much once it is decoded, however few bits the file has for it."""
TEXT_TYPES = ("STRING", "JSON")
MAX_REMEMBERED_FOOTERS = 4
NAMES_BY_ID = "names_by_id"
"""This option is a JSON object with the names that a table has given its columns since the file was written."""


class Parquet(Format):
    """Parquet reads only the chosen columns. A part has whole row groups, or a slice of a large one."""

    name = "Parquet"
    suffixes = (".parquet", ".parq", ".pq")
    signature = rb"PAR1"
    datasets_priority = 3

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        layout = _layout_of(FileVersion.of(shard.path))
        with open_file(shard.path) as file:
            slices = layout.slices_in(file, part)
            expected_rows = sum(rows.end - rows.first for rows in slices)
            if expected_rows == 0:
                return
            columns = layout.chosen(shard, choose)
            batches = (batch for rows in slices for batch in _read_slice(file, layout, rows, list(columns)))
            done_rows = 0
            for batch in regrouped(batches, layout.file_bytes):
                done_rows += batch.num_rows
                if shard.option(NAMES_BY_ID):
                    fields = [field.with_name(columns[field.name]) for field in batch.schema]
                    batch = pa.RecordBatch.from_arrays(batch.columns, schema=pa.schema(fields))
                yield ArrowRecords(batch.replace_schema_metadata(layout.schema.metadata), done_rows / expected_rows)
            if done_rows != expected_rows:
                raise pa.ArrowInvalid(f"its footer counts {expected_rows} rows, but it holds {done_rows}")

    def has_parts(self, shard: ShardFile) -> bool:
        return True

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        """Yields the schema and the chosen columns' pages, as they are stored."""
        layout = _layout_of(FileVersion.of(shard.path))
        with open_file(shard.path) as file:
            slices = layout.slices_in(file, part)
            if not slices:
                return
            leaves = layout.leaves_of(list(layout.chosen(shard, choose)))
            yield layout.schema.remove_metadata().serialize().to_pybytes()
            yield from class_names_content(layout.schema)
            for rows, leaf in itertools.product(slices, leaves):
                chunk = layout.footer.row_group(rows.group).column(leaf)
                ranges = [chunk_range(chunk)]
                skipped = rows.first
                if not layout.is_whole(rows) and layout.is_flat(leaf):
                    pages, skipped = layout.pages(rows.group, leaf).holding(file, rows.first, rows.end)
                    ranges = [(page.start, page.end) for page in pages]
                yield repr((leaf, chunk.physical_type, chunk.compression, skipped, rows.end - rows.first)).encode()
                for start, end in ranges:
                    yield from byte_range(file, start, end)

    def count(self, shard: ShardFile, part: Part | None = None) -> Counts:
        layout = _layout_of(FileVersion.of(shard.path))
        with open_file(shard.path) as file:
            return Counts(sum(rows.end - rows.first for rows in layout.slices_in(file, part)))

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the schema as it is stored. The rest of a footer may have megabytes."""
        with open_file(shard.path) as file:
            return stored_schema(file).hex()


class _Slice(NamedTuple):
    """A _Slice is consecutive rows of one row group."""

    group: int
    first: int
    end: int


class _Layout:
    """A _Layout is what a file's footer says, and which rows count as starting in which of its bytes.

    The row groups are spread over the file in proportion to their sizes. Their true offsets need not be in order, and
    parts must keep the order of the rows. A leaf is one of the columns that Parquet stores a nested column as.
    """

    def __init__(self, file: IO[bytes]) -> None:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        self.footer: pq.FileMetaData = parquet.metadata
        self.schema: pa.Schema = parquet.schema_arrow
        self._columns_of_leaves: list[str] = [path[0] for path in parquet.reader.column_paths]
        self.file_bytes = file.seek(0, io.SEEK_END)
        self._pages: dict[tuple[int, int], Pages] = {}

        groups = [self.footer.row_group(group) for group in range(self.footer.num_row_groups)]
        self._first_rows = [0, *itertools.accumulate(group.num_rows for group in groups)]
        if self._first_rows[-1] != self.footer.num_rows:
            raise ValueError(f"its footer counts {self.footer.num_rows} rows, but it holds {self._first_rows[-1]}")
        check_record_count(self.footer.num_rows, self.file_bytes)
        sizes_before = [0, *itertools.accumulate(max(1, group.total_byte_size) for group in groups)]
        self._starts = [self.file_bytes * before // max(1, sizes_before[-1]) for before in sizes_before]

    def chosen(self, shard: ShardFile, choose: ChooseColumns) -> dict[str, str]:
        """Returns the names that the columns to read have in the file, each with the name that it has now."""
        names_by_id = json.loads(shard.option(NAMES_BY_ID) or "{}")
        fields = []
        stored_names = {}
        for field in self.schema:
            number = (field.metadata or {}).get(b"PARQUET:field_id")
            name = names_by_id.get(number.decode()) if names_by_id and number else field.name
            if name is not None:  # otherwise the table has dropped the column
                fields.append(field.with_name(name))
                stored_names[name] = field.name
        names = choose(pa.schema(fields, self.schema.metadata)) or stored_names
        return {stored_names[name]: name for name in names if name in stored_names}

    def leaves_of(self, columns: list[str]) -> list[int]:
        return [leaf for leaf, column in enumerate(self._columns_of_leaves) if column in columns]

    def is_flat(self, leaf: int) -> bool:
        """Returns whether a leaf is a whole column with one value in each row, so that its pages count rows."""
        is_alone = self._columns_of_leaves.count(self._columns_of_leaves[leaf]) == 1
        return is_alone and self.footer.schema.column(leaf).max_repetition_level == 0

    def is_whole(self, rows: _Slice) -> bool:
        return rows.end - rows.first == self.footer.row_group(rows.group).num_rows

    def pages(self, group: int, leaf: int) -> Pages:
        if (group, leaf) not in self._pages:
            self._pages[group, leaf] = Pages(self.footer.row_group(group).column(leaf))
        return self._pages[group, leaf]

    def slices_in(self, file: IO[bytes], part: Part | None) -> list[_Slice]:
        """Returns the rows that start within a part."""
        first = self.rows_before(file, part.start) if part else 0
        end = self.rows_before(file, part.end) if part else self.footer.num_rows
        slices = []
        for group in range(bisect.bisect_right(self._first_rows, first) - 1, bisect.bisect_left(self._first_rows, end)):
            before, after = self._first_rows[group : group + 2]
            slices.append(_Slice(group, max(first, before) - before, min(end, after) - before))
        return [rows for rows in slices if rows.first < rows.end]

    def rows_before(self, file: IO[bytes], offset: int) -> int:
        if offset >= self.file_bytes or not self.footer.num_rows:
            return self.footer.num_rows
        group = bisect.bisect_left(self._starts, offset) - 1  # the last one that starts before the offset
        if group < 0:
            return 0
        group_bytes = self._starts[group + 1] - self._starts[group]
        count = self._count_slices(file, group, group_bytes)
        begun = -(-(offset - self._starts[group]) * count // group_bytes)
        return self._first_rows[group] + self.footer.row_group(group).num_rows * begun // count

    def _count_slices(self, file: IO[bytes], group: int, group_bytes: int) -> int:
        """Returns into how many slices a row group is cut. Each is larger than what reading it decodes in vain.

        That is a page at each end of a flat column, and all that precedes the slice in any other.
        """
        if group_bytes <= MAX_WHOLE_GROUP_BYTES:
            return 1
        metadata = self.footer.row_group(group)
        sizes = [metadata.column(leaf).total_compressed_size for leaf in range(metadata.num_columns)]
        nested_bytes = sum(size for leaf, size in enumerate(sizes) if not self.is_flat(leaf))
        first_pages = itertools.islice(self.pages(group, sizes.index(max(sizes))).walk(file), SAMPLED_PAGES)
        page_bytes = max((page.end - page.start for page in first_pages), default=0)
        return max(1, group_bytes // max(MIN_SLICE_BYTES, 2 * page_bytes, 2 * nested_bytes))


@functools.lru_cache(MAX_REMEMBERED_FOOTERS)
def _layout_of(version: FileVersion) -> _Layout:
    with open_file(version.path) as file:
        return _Layout(file)


def _read_slice(file: IO[bytes], layout: _Layout, rows: _Slice, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Returns an iterator of a slice's rows in small batches."""
    watched = zeros.WatchedFile(file, zeros.MIN_DATA_RUN_BYTES)
    if layout.is_whole(rows):
        _check_chunks(file, layout, rows.group, layout.leaves_of(columns))
        return _batches(watched, layout, rows, columns, watched.found)

    # Each column's pages begin at rows of their own, so each is read by itself.
    readers = []
    for column in columns:
        leaves = layout.leaves_of([column])
        if not layout.is_flat(leaves[0]):
            _check_chunks(file, layout, rows.group, leaves)
            readers.append(_batches(watched, layout, rows, [column], watched.found))
            continue
        all_pages = layout.pages(rows.group, leaves[0])
        pages, skipped = all_pages.holding(file, rows.first, rows.end)
        for page in pages:
            _check_page(layout, leaves[0], page)
        first_start = next(page.start for page in all_pages.walk(file) if page.is_data)
        needed_start = next(page.start for page in pages if page.is_data)
        shifted = _Slice(rows.group, skipped, skipped + rows.end - rows.first)
        source = WithoutPages(watched, first_start, needed_start)
        readers.append(_batches(source, layout, shifted, [column], watched.found))
    return _side_by_side(readers)


def _side_by_side(readers: list[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Joins the columns of readers that give the same rows in batches of different sizes."""
    batches = [next(reader, None) for reader in readers]
    while present := [batch for batch in batches if batch is not None]:
        if len(present) < len(readers):
            raise ValueError("its columns differ in length")
        rows = min(batch.num_rows for batch in present)
        schema = pa.schema([batch.schema.field(0) for batch in present])
        yield pa.RecordBatch.from_arrays([batch.column(0).slice(0, rows) for batch in present], schema=schema)
        batches = [
            batch.slice(rows) if batch.num_rows > rows else next(reader, None)
            for batch, reader in zip(present, readers, strict=True)
        ]


def _batches(
    source: io.RawIOBase, layout: _Layout, rows: _Slice, columns: list[str], zero_offsets: list[int]
) -> Iterator[pa.RecordBatch]:
    """Yields these rows in small batches, and checks the runs of zeros that reading adds to the list.

    The batch size follows the rows just read. The footer gives only the size of the encoded values, and with a
    dictionary the decoded ones may be any multiple of that.
    """
    # By default pyarrow holds a whole row group.
    parquet = pq.ParquetFile(
        source, metadata=layout.footer, pre_buffer=False, buffer_size=BATCH_BYTES, page_checksum_verification=True
    )
    position = 0
    strings_may_have_zeros = False
    for batch in parquet.iter_batches(1, [rows.group], columns, use_threads=False):
        while zero_offsets:
            if _check_zeros_at(parquet, rows.group, zero_offsets.pop()):
                strings_may_have_zeros = True
        for piece in decoded(batch):
            if strings_may_have_zeros:
                _check_strings(piece)
            if position + piece.num_rows > rows.first:
                yield piece if position >= rows.first else piece.slice(rows.first - position)
            position += piece.num_rows
        if position >= rows.end:
            return
        piece_bytes = batch.get_total_buffer_size() if piece is batch else piece.nbytes
        parquet.reader.set_batch_size(min(rows_to_decode(piece.num_rows, piece_bytes), rows.end - position))


def _check_chunks(file: IO[bytes], layout: _Layout, group: int, leaves: list[int]) -> None:
    """Checks the pages of those leaves whose totals leave room for a page that is too large."""
    for leaf in leaves:
        chunk = layout.footer.row_group(group).column(leaf)
        if max(chunk.total_uncompressed_size, LIST_ITEM_BYTES * chunk.num_values) > MAX_RECORD_BYTES:
            for page in layout.pages(group, leaf).walk(file):
                _check_page(layout, leaf, page)


def _check_page(layout: _Layout, leaf: int, page: Page) -> None:
    """Raises PastLimit for a page that is too large to decompress, since pyarrow would hold all of it."""
    column = layout.footer.schema.column(leaf)
    is_text = column.logical_type.type in TEXT_TYPES
    if is_text and page.decoded_bytes > MAX_RECORD_BYTES * max(1, page.values):
        raise PastLimit(
            f"a value of its column {column.path!r} is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB"
        )
    item_bytes = LIST_ITEM_BYTES * page.values if column.max_repetition_level else 0
    check_expansion(f"a page of its column {column.path!r}", page.end - page.start, max(page.decoded_bytes, item_bytes))


def _check_zeros_at(parquet: pq.ParquetFile, group: int, offset: int) -> bool:
    """Raises Zeros if the run at this offset is damage, and returns whether only the decoded strings can tell.

    A compressor leaves no run of zeros, except in media that it cannot shrink. In uncompressed text, zeros may be the
    lengths of empty strings.
    """
    for number in range(parquet.metadata.num_columns):
        chunk = parquet.metadata.row_group(group).column(number)
        if offset not in range(*chunk_range(chunk)):
            continue
        is_text = parquet.schema.column(number).logical_type.type in TEXT_TYPES
        if chunk.compression == "UNCOMPRESSED":
            statistics = chunk.statistics
            has_no_empty_string = bool(is_text and statistics and statistics.has_min_max and statistics.min)
            is_damage = has_no_empty_string
        else:
            is_damage = is_text or chunk.physical_type in ("INT32", "INT64")
        if is_damage:
            zeros.refuse(f"its column {chunk.path_in_schema!r} has a stretch of zero bytes at byte {offset:,}")
        return is_text
    return False


def _check_strings(batch: pa.RecordBatch) -> None:
    """Raises Zeros if any string of the batch has a zero byte."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        strings = string_bytes(column)
        if strings is not None and not strings.data.all():
            zeros.refuse(f"its column {name!r} has a stretch of zero bytes")
