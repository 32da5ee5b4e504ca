"""Arrow IPC: the streams that `datasets` saves, and Feather files."""

from collections.abc import Iterator

import pyarrow as pa

from ..storage.files import open_file, status_of
from .records import BATCH_BYTES, ChooseColumns, Records, ShardFile

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read(shard: ShardFile, choose: ChooseColumns) -> Iterator[Records]:
    size = status_of(shard.path).size
    with open_file(shard.path) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(max(0, size - 8))
        if is_stream and file.read(8) != END_OF_STREAM:  # cut between two batches, it would seem whole
            raise pa.ArrowInvalid("it has no end marker")
        file.seek(0)
        reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            if batch.num_rows == 0:
                continue
            batch = batch.select(choose(batch.schema) or batch.schema.names)
            batch.validate(
                full=not any("string" in str(kind) for kind in batch.schema.types)
            )  # the encoder checks text
            rows = max(1, BATCH_BYTES * batch.num_rows // max(1, batch.nbytes))
            for first in range(0, batch.num_rows, rows):
                yield Records(batch.slice(first, rows), file.tell() / size)
