"""Parquet, read a few pages at a time however large its row groups are."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.files import open_file
from .records import BATCH_BYTES, BATCH_ROWS, ChooseColumns, Records, ShardFile


def read(shard: ShardFile, choose: ChooseColumns) -> Iterator[Records]:
    with open_file(shard.path) as handle:
        # By default pyarrow holds a whole row group.
        file = pq.ParquetFile(handle, pre_buffer=False, buffer_size=BATCH_BYTES, page_checksum_verification=True)
        total, done = file.metadata.num_rows, 0
        if total == 0:
            return
        columns = choose(file.schema_arrow)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(rows, [number], columns, use_threads=False):
                done += batch.num_rows
                yield Records(batch, done / total)
        if done != total:
            raise pa.ArrowInvalid(f"its footer counts {total} rows, but it holds {done}")
