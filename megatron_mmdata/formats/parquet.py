"""Parquet, which is read a few rows at a time however large its row groups are."""

import bisect
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.files import open_file
from . import zeros
from .arrow import ArrowRecords, decoded, regrouped, rows_to_decode, string_bytes
from .base import Format
from .records import BATCH_BYTES, ChooseColumns, Part, Records, ShardFile


class Parquet(Format):
    """Parquet reads only the chosen columns. A part has whole row groups."""

    name = "Parquet"
    suffixes = (".parquet", ".parq", ".pq")
    signature = rb"PAR1"
    datasets_priority = 3

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        with open_file(shard.path) as file:
            watched = zeros.WatchedFile(file, zeros.MIN_DATA_RUN_BYTES)
            # By default pyarrow holds a whole row group.
            parquet = pq.ParquetFile(
                watched, pre_buffer=False, buffer_size=BATCH_BYTES, page_checksum_verification=True
            )
            footer = parquet.metadata
            if part:
                starts = _row_group_starts(footer, watched.seek(0, io.SEEK_END))
                groups = range(bisect.bisect_left(starts, part.start), bisect.bisect_left(starts, part.end))
                expected_rows = _count_rows(footer, groups)
            else:
                groups = range(footer.num_row_groups)
                expected_rows = footer.num_rows
            if expected_rows == 0:
                return

            watched.found.clear()  # the footer was read with whatever lies before it
            rows = 0
            for batch in regrouped(_batches(parquet, groups, choose(parquet.schema_arrow), watched.found)):
                rows += batch.num_rows
                yield ArrowRecords(batch, rows / expected_rows)
            if rows != expected_rows:
                raise pa.ArrowInvalid(f"its footer counts {expected_rows} rows, but it holds {rows}")

    def parts(self, shard: ShardFile, part_bytes: int) -> list[Part]:
        """Cuts the file between row groups, so that each part has about `part_bytes` once it is decompressed."""
        with open_file(shard.path) as file:
            footer = pq.read_metadata(file)
            file_bytes = file.seek(0, io.SEEK_END)
        if _count_rows(footer, range(footer.num_row_groups)) != footer.num_rows:
            return []  # reading it whole reports the damage

        parts = []
        part_start = 0
        size = 0
        for group, group_start in enumerate(_row_group_starts(footer, file_bytes)):
            if size >= part_bytes and group_start > part_start:
                parts.append(Part(part_start, group_start))
                part_start = group_start
                size = 0
            size += footer.row_group(group).total_byte_size
        parts.append(Part(part_start, file_bytes))
        return parts

    def probe(self, shard: ShardFile) -> str | None:
        """Returns the schema."""
        with open_file(shard.path) as file:
            return str(pq.ParquetFile(file, pre_buffer=False).schema_arrow.remove_metadata())


def _count_rows(footer: pq.FileMetaData, groups: range) -> int:
    return sum(footer.row_group(group).num_rows for group in groups)


def _row_group_starts(footer: pq.FileMetaData, file_bytes: int) -> list[int]:
    """Returns the byte at which each row group counts as starting, which decides the part that it belongs to.

    The groups are spread over the file in proportion to their sizes. Their true offsets need not be in order, and
    parts must keep the order of the rows.
    """
    sizes = [max(1, footer.row_group(group).total_byte_size) for group in range(footer.num_row_groups)]
    total = sum(sizes)
    starts = []
    before = 0
    for size in sizes:
        starts.append(file_bytes * before // total)
        before += size
    return starts


def _batches(
    parquet: pq.ParquetFile, groups: range, columns: list[str] | None, zero_offsets: list[int]
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of these groups in small batches, and checks the runs of zeros that reading adds to the list.

    The batch size follows the rows just read. The footer gives only the size of the encoded values, and with a
    dictionary the decoded ones may be any multiple of that.
    """
    batch_rows = 1
    for group in groups:
        strings_may_have_zeros = False
        for batch in parquet.iter_batches(batch_rows, [group], columns, use_threads=False):
            while zero_offsets:
                if _check_zeros_at(parquet, group, zero_offsets.pop()):
                    strings_may_have_zeros = True
            for piece in decoded(batch):
                if strings_may_have_zeros:
                    _check_strings(piece)
                yield piece
                piece_bytes = batch.get_total_buffer_size() if piece is batch else piece.nbytes
                next_rows = rows_to_decode(piece.num_rows, piece_bytes)
                if next_rows != batch_rows:
                    batch_rows = next_rows
                    parquet.reader.set_batch_size(batch_rows)


def _check_zeros_at(parquet: pq.ParquetFile, group: int, offset: int) -> bool:
    """Raises Zeros if the run at this offset is damage, and returns whether only the decoded strings can tell.

    A compressor leaves no run of zeros, except in media that it cannot shrink. In uncompressed text, zeros may be the
    lengths of empty strings.
    """
    for number in range(parquet.metadata.num_columns):
        chunk = parquet.metadata.row_group(group).column(number)
        chunk_start = chunk.dictionary_page_offset or chunk.data_page_offset
        if not chunk_start <= offset < chunk_start + chunk.total_compressed_size:
            continue
        is_text = parquet.schema.column(number).logical_type.type in ("STRING", "JSON")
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
