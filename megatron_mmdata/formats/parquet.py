"""Parquet, read a few pages at a time however large its row groups are."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import DataError
from .records import BATCH_BYTES, ChooseColumns, Records

MOST_ROWS = 2048  # a dictionary hides how large rows are


def read(path: str, choose: ChooseColumns) -> Iterator[Records]:
    try:
        # By default pyarrow holds a whole row group. A file object keeps it from taking the path for a URI.
        with pa.OSFile(path) as handle:
            file = pq.ParquetFile(handle, pre_buffer=False, buffer_size=BATCH_BYTES, page_checksum_verification=True)
            total, done = file.metadata.num_rows, 0
            if total == 0:
                return
            columns = choose(file.schema_arrow)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = max(1, min(MOST_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
                for batch in file.iter_batches(rows, [number], columns, use_threads=False):
                    done += batch.num_rows
                    yield Records(batch, done / total)
            if done != total:
                raise pa.ArrowInvalid(f"its footer counts {total} rows, but it holds {done}")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"{path} is damaged, cut short or not Parquet ({str(error).strip()}). Copy it again, or leave it out."
        ) from error
