"""What `open_file` gives for a URL, and what that costs in requests and bytes."""

import gzip
import io
import json
import random

import pyarrow.parquet as pq
import pytest
from media_support import write_tar
from support import recipe_for, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.storage.files import open_file, read_file

MB = 1_000_000


def texts(count, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(5000).hex() for _ in range(count)]


@pytest.mark.parametrize("size", [0, 1, 1 << 16, 3 * MB])
def test_it_reads_as_a_file_in_memory_does(server, size):
    draw = random.Random(size)
    (server.folder / "a").write_bytes(data := draw.randbytes(size))
    assert read_file(f"{server.url}/a", 1 << 33) == data
    with open_file(f"{server.url}/a") as ours, io.BytesIO(data) as theirs:
        for _ in range(300):
            count, place = int(4 ** draw.uniform(0, 9)) - 1, draw.randrange(size + 9)
            steps = [("read", count), ("read", count), ("readline",), ("tell",), ("seek", place), ("seek", count, 1)]
            name, *arguments = draw.choice([*steps, ("seek", -min(size, count), 2)])
            assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments)
        assert ours.read() == theirs.read()


def test_a_head_a_footer_and_a_range_cost_little_more_than_themselves(server):
    write_parquet(server.folder / "a.parquet", texts(600))
    with open_file(f"{server.url}/a.parquet") as file:
        assert file.read(4096)[:4] == b"PAR1" and server.sent == [1 << 16]
        assert pq.read_metadata(file).num_rows == 600 and server.sent == [1 << 16] * 2
        file.seek(MB)
        assert len(file.read(2 * MB)) == 2 * MB and file.read(100)
    assert server.sent[2] == 2 * MB and sum(server.sent[3:]) < MB / 2


def test_100_mb_in_small_reads_take_a_dozen_requests(server):
    with open(server.folder / "a", "wb") as file:
        file.truncate(100 * MB)
    with open_file(f"{server.url}/a") as file:
        assert sum(map(len, iter(lambda: file.read(8192), b""))) == sum(server.sent) == 100 * MB
    assert len(server.requests) <= 12 and max(server.sent) <= 1 << 24


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "b.tar"])
def test_indexing_takes_few_requests(server, name):
    path, values = server.folder / name, texts(800)
    if name == "a.parquet":
        write_parquet(path, id=range(len(values)), text=values, options={"row_group_size": 10})
    elif name == "b.tar":
        write_tar(path, [(f"{number}.txt", text) for number, text in enumerate(values)])
    else:
        lines = "".join(json.dumps({"text": text}) + "\n" for text in values).encode()
        path.write_bytes(gzip.compress(lines, 1) if name.endswith("gz") else lines)
    stream = mm.Stream(recipe_for(f"{server.url}/{name}"))
    [units] = stream.shards.values()
    assert stream[0].tokens and len(server.requests) <= 16 + 6 * len(units)
    assert sum(server.sent) < path.stat().st_size + 4 * MB  # Each worker reads the first MB too.


def test_a_column_that_is_not_read_is_mostly_not_fetched(server):
    values, other = [text[:500] for text in texts(800)], texts(800, 1)
    path = write_parquet(server.folder / "a.parquet", text=values, other=other, options={"row_group_size": 100})
    with open_file(f"{server.url}/a.parquet") as file:
        assert pq.ParquetFile(file, pre_buffer=False).read(["text"], use_threads=False)["text"].to_pylist() == values
    assert sum(server.sent) < path.stat().st_size / 8


def test_a_file_that_is_replaced_while_it_is_read_is_named(server):
    (server.folder / "a").write_bytes(bytes(MB))
    with open_file(f"{server.url}/a") as file, pytest.raises(mm.DataError, match=r"/a cannot be read.*replaced"):
        (server.folder / "a").write_bytes(bytes(MB + 1))
        file.read()
