"""Any ranges that cover a file give each of its records once, and equal content has an equal hash."""

import gzip
import io
import json
import random
import shutil
import tarfile
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from media_support import write_tar
from support import write_bin

from megatron_mmdata.formats import parquet, tar
from megatron_mmdata.formats.base import Counts
from megatron_mmdata.formats.records import Blob, Part, ShardFile, all_columns
from megatron_mmdata.formats.table import content_hash, count_part, count_parts, read_records
from megatron_mmdata.sources.files import shards_of

TEXTS = [f"{number}é " * (number % 7 * 9 + 1) for number in range(120)]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record) + "\n" * (1 + number % 2) for number, record in enumerate(RECORDS))
IDS = [list(range(20, 20 + number % 9)) for number in range(120)] + [[]]
TABLE = pa.table({"text": TEXTS, "kind": pa.array(["a", None, "b"] * 40).dictionary_encode(), "tags": [["x"], []] * 60})


def write_stream(path):
    with pa.ipc.new_stream(path, TABLE.schema) as writer:
        writer.write_table(TABLE, 7)


def write_nested_tar(path):
    """Each sample holds an archive with no end marker, whose last header leads straight to the outer one's next."""
    inner = io.BytesIO()
    with tarfile.open(fileobj=inner, mode="w") as archive:
        for number in range(3):
            archive.addfile(tarfile.TarInfo(f"inner{number}.txt"))
    members = [("folder", None)]
    for number, text in enumerate(TEXTS[:40]):
        key = f"{'long' * 40 * (number % 2)}{number}"
        members += [(f"{key}.txt", text), (f"._{key}.txt", "litter"), (f"{key}.tar", inner.getvalue()[: 3 * 512])]
    write_tar(path, members)


def write_joined_tars(path):
    groups = [[(f"{number}.txt", TEXTS[number]) for number in range(first, first + 7)] for first in (0, 7, 14)]
    path.write_bytes(b"".join(write_tar(path, members).read_bytes() for members in groups))


def write_mds(path):
    header = json.dumps({"column_names": ["text"], "column_encodings": ["str"], "column_sizes": [None]}).encode()
    samples = [np.uint32(len(text.encode())).tobytes() + text.encode() for text in TEXTS]
    offsets = np.cumsum([4 * (len(samples) + 2) + len(header), *map(len, samples)])
    path.write_bytes(np.array([len(samples), *offsets], "<u4").tobytes() + header + b"".join(samples))


def write_dolma(path):
    np.array([token for document in IDS for token in document], np.uint32).tofile(path)
    bounds = pairwise(np.cumsum([0, *map(len, IDS)]))
    rows = "".join(f'{start},{end},"an,\nid",s3://b/a.json.gz,1\r\n' for start, end in bounds)
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(rows.encode()))


def sliced_parquet(**options):
    return lambda path: pq.write_table(
        TABLE, path, row_group_size=100, data_page_size=99, write_batch_size=3, dictionary_pagesize_limit=99, **options
    )


# Each file has its writer, its number of records, and whether it can be divided.
FILES = {
    "a.jsonl": (lambda path: path.write_text(LINES), 120, True),
    "windows.jsonl": (lambda path: path.write_text(LINES, "utf-8-sig", newline="\r\n"), 120, True),
    "utf16.jsonl": (lambda path: path.write_text(LINES, "utf-16"), 120, False),
    "packed.jsonl": (lambda path: path.write_bytes(gzip.compress(LINES.encode())), 120, False),
    "array.json": (lambda path: path.write_text(json.dumps(RECORDS, indent=1)), 120, False),
    "a.csv": (lambda path: path.write_text("text\n" + "".join(f'"{text}\n"\n' for text in TEXTS)), 120, False),
    "lines.txt": (lambda path: path.write_text("\n".join(TEXTS)), 120, True),
    "paragraphs.txt": (
        lambda path: path.write_text("".join(f"{n}\nb" + "\n" * (2 + n % 4) for n in range(120)), newline="\r\n"),
        121,
        True,
    ),
    "a.fa": (lambda path: path.write_text("".join(f">s{n} a>b\nATG\n{'C' * n}\n" for n in range(120))), 120, True),
    "groups.parquet": (lambda path: pq.write_table(TABLE, path, row_group_size=9), 120, True),
    "sliced.parquet": (sliced_parquet(), 120, True),
    "sliced2.parquet": (sliced_parquet(data_page_version="2.0", write_page_checksum=True), 120, True),
    "a.arrow": (write_stream, 120, True),
    "a.feather": (lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=7), 120, True),
    "nested.tar": (write_nested_tar, 40, True),
    "joined.tar": (write_joined_tars, 21, True),
    "a.mds": (write_mds, 120, True),
    "a.bin": (lambda path: write_bin(path.with_suffix(""), IDS, np.uint16), 121, True),
    "a.npy": (write_dolma, 121, True),
}


def shard_at(path):
    [shard] = shards_of([str(path)])
    return shard.with_options({"sample_by": "paragraph"} if "paragraphs" in path.name else {})


def keyed_rows(shard, part=None):
    def plain(value):
        return value.read() if isinstance(value, Blob) else value.tolist() if isinstance(value, np.ndarray) else value

    return [
        (batch.keys[number] if batch.keys else None, {name: plain(value) for name, value in row.items()})
        for batch in read_records(shard, all_columns, part)
        for number, row in enumerate(batch.rows())
    ]


@pytest.mark.parametrize("name", FILES)
def test_any_ranges_in_any_order_give_each_record_once(tmp_path, monkeypatch, name):
    if name.startswith("sliced"):
        monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_BYTES", 99)
        monkeypatch.setattr(parquet, "MIN_SLICE_BYTES", 99)
    monkeypatch.setattr(tar, "MIN_PLACE_DISTANCE", 4096)
    write, count, is_divisible = FILES[name]
    write(path := tmp_path / name)
    shard, size, rng = shard_at(path), path.stat().st_size, random.Random(0)
    whole = keyed_rows(shard)
    assert len(whole) == count and keyed_rows(shard, Part(0, size)) == whole

    close_together = range(size // 2, size // 2 + 40)
    cuts = sorted({0, size, 1, size - 1, *close_together, *rng.sample(range(size), 20)})
    found = {}
    for start, end in rng.sample(list(pairwise(cuts)), len(cuts) - 1):
        before = count_part(shard, Part(0, start)) if start else Counts(0)
        found[start] = before.records, keyed_rows(shard, Part(start, end, lines_before=before.lines))
    rows = []
    for _, (records_before, own) in sorted(found.items()):
        assert records_before == len(rows)
        rows += own
    assert rows == whole
    assert (sum(bool(own) for _, own in found.values()) > 3) == is_divisible


@pytest.mark.parametrize("name", FILES)
def test_a_hash_follows_the_content_and_not_the_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parquet, "MAX_WHOLE_GROUP_BYTES", 99)
    monkeypatch.setattr(parquet, "MIN_SLICE_BYTES", 99)
    (tmp_path / "one").mkdir()
    FILES[name][0](path := tmp_path / "one" / name)
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two") / name
    size = path.stat().st_size
    parts = [Part(size * number // 4, size * (number + 1) // 4) for number in range(4)]
    hashes = [content_hash(shard_at(path), part) for part in parts]
    assert [content_hash(shard_at(copy), part) for part in parts] == hashes
    filled = [hashed for hashed, part in zip(hashes, parts, strict=True) if keyed_rows(shard_at(path), part)]
    assert len(set(filled)) == len(filled)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_an_edit_changes_only_the_hash_of_its_own_part(tmp_path, name):
    def hashes(last_letter):
        texts = [f"{number:03} " * 200 for number in range(39)] + ["x" * 799 + last_letter]
        (path := tmp_path / last_letter / name).parent.mkdir()
        if name == "a.jsonl":
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        elif name == "a.tar":
            write_tar(path, [(f"{number}.txt", text) for number, text in enumerate(texts)])
        else:
            pq.write_table(pa.table({"text": texts}), path, row_group_size=4, compression="none")
        size = path.stat().st_size
        return [content_hash(ShardFile(str(path)), part) for part in (Part(0, size // 2), Part(size // 2, size))]

    (first, second), (same, other) = hashes("a"), hashes("b")
    assert first == same and second != other


def test_parts_follow_from_the_name_and_the_size_alone():
    names = {"a.jsonl": 32, "a.parquet": 32, "a.bin": 8, "a.tar": 2, "a.jsonl.gz": 1, "a.tgz": 1, "a.csv": 1}
    assert {name: count_parts(ShardFile(f"/nowhere/{name}"), 3210, 100) for name in names} == names
    assert count_parts(ShardFile("/nowhere/a.jsonl"), 0, 100) == 1
