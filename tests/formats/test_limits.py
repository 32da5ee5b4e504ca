"""A small file that stands for a huge one is refused before it fills the memory or the day."""

import gzip

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import megatron_mmdata as mm
from megatron_mmdata.formats import arrow, base, parquet
from megatron_mmdata.formats.records import ShardFile, all_columns
from megatron_mmdata.formats.table import read_records
from megatron_mmdata.storage import compression

LIMIT = 1 << 20
LONG = "a" * (LIMIT + 9)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for module in (arrow, parquet):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", LIMIT)
    monkeypatch.setattr(base, "FREE_RECORDS", 1000)
    for module in (arrow, compression):
        monkeypatch.setattr(module, "FREE_EXPANSION_BYTES", 4 * LIMIT)


def count(path):
    return sum(batch.count for batch in read_records(ShardFile(str(path)), all_columns))


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        ([LONG], {}, "a value of its column 'text' is longer"),
        (["a", LONG, *"bcd"], {"use_dictionary": False}, "a page of its column 'text' unpacks"),
        ([[{"content": LONG}], [{"content": "a"}]], {}, "its column 'text.list.element.content'"),
        ([[0] * LIMIT], {}, "a page of its column 'text.list.element' unpacks"),
        (pa.nulls(10**5, pa.string()), {}, "lines or rows for each of its bytes"),
    ],
    ids=range(5),
)
def test_parquet_is_refused_before_anything_is_decoded(tmp_path, monkeypatch, values, options, cause):
    pq.write_table(pa.table({"text": values}), tmp_path / "a.parquet", compression="zstd", **options)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(mm.DataError, match=rf"a\.parquet: .*{cause}"):
        count(tmp_path / "a.parquet")


def test_a_long_value_in_any_table_and_many_short_ones(tmp_path):
    for compression_name, cause in (("zstd", "a batch of its records unpacks"), ("uncompressed", "a value of its")):
        pyarrow.feather.write_feather(pa.table({"text": ["a", LONG]}), tmp_path / "a.feather", compression_name)
        with pytest.raises(mm.DataError, match=cause):
            count(tmp_path / "a.feather")
    pq.write_table(pa.table({"text": [LONG[:99_000]] * 99}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(mm.DataError, match="they repeat a long value"):
        count(tmp_path / "a.parquet")
    texts = [f"{number} {hash((number, 1))} " * 20 for number in range(9000)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", compression="zstd")
    assert count(tmp_path / "a.parquet") == 9000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", b"\n" * LIMIT, "lines or rows"),
        ("a.jsonl.gz", b"{}\r\n" * LIMIT, "lines or rows"),
        ("a.txt.gz", b"\r" * LIMIT, "lines or rows"),
        ("a.csv.gz", b"text\n" + b",\n" * LIMIT, "lines or rows"),
        ("a.fa.gz", b">\n" * LIMIT, "lines or rows"),
        ("a.json.gz", b"[" + b" " * 5 * LIMIT + b"]", "256 times its size"),
    ],
    ids=range(6),
)
def test_compressed_text_with_nothing_in_it(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(gzip.compress(content))
    with pytest.raises(mm.DataError, match=f"{name}: .*{cause}.*Check that it is data"):
        count(tmp_path / name)
