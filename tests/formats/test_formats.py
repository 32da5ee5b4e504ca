"""Each format gives what a clean copy gives."""

import gzip
import json
import random
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
from fuzz.seeds import SEEDS
from media_support import write_tar
from support import (
    X,
    assert_same,
    documents_of,
    numbered,
    one_pass,
    random_lengths,
    recipe_for,
    take,
    texts_of,
    write_bin,
    write_parquet,
)

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.formats import json as json_records
from megatron_mmdata.formats.base import Format
from megatron_mmdata.formats.records import ShardFile, in_batches
from megatron_mmdata.formats.table import FORMAT_BY_SUFFIX, read_records
from megatron_mmdata.formats.text import open_text

TEXTS = ["plain", "line\u2028break é", 'a "quote" ] }', "x" * 70]
LINES = "".join(json.dumps({"id": str(n), "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2)
IDS = {"vocab_size": 30000, "mask_id": 4}


def assert_same_rows(path, clean, tokenizer="bytes"):
    ours, theirs = (recipe_for(each, tokenizer, {"name": "s"}, objective="mlm", max_bad=0) for each in (path, clean))
    for one, other in zip(take(ours, 12), take(theirs, 12), strict=True):
        assert_same(one, other)


JSON_FILES = {
    "a.jsonl": LINES.encode(),
    "windows.JSONL": ("\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip()).encode(),
    **{f"{name}.jsonl": LINES.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le")},
    "a.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "a.json.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "array.json": ARRAY.encode("utf-8-sig"),
    "no suffix": json.dumps(TEXTS).encode(),
    "pretty.json": "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS).encode(),
}


@pytest.mark.parametrize("name", JSON_FILES)
def test_json(tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_records, "BATCH_BYTES", 41)  # so that records straddle reads
    (tmp_path / name).write_bytes(JSON_FILES[name])
    assert_same_rows(tmp_path / name, write_parquet(tmp_path / "clean.parquet", TEXTS))


def test_a_bad_line_is_one_bad_sample(tmp_path, caplog):
    lines = [
        b"{oops}",
        b'{"text": "\xe9"}',
        b'{"text": 5}',
        b'{"txet": "a"}',
        b"[" * 5000,
        b'{"text": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}",
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([b'{"text": "good"}', *lines, b""]))
    assert texts_of(recipe_for(tmp_path / "a.jsonl", max_bad=1)) == ["good"]
    for number, cause in enumerate(["not valid JSON", "UTF-8", "neither", "no field 'text'", "nested", "nested"], 2):
        assert any(f"line {number}:" in line and cause in line for line in caplog.text.splitlines())


@pytest.mark.parametrize(
    "data",
    [LINES[:-9].encode(), ARRAY[:-1].encode(), ARRAY[:-30].encode(), gzip.compress(LINES.encode())[:-9]],
    ids=["line", "bracket", "item", "gzip"],
)
def test_json_that_is_cut_short_stops_the_run(tmp_path, data):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(mm.DataError, match=r"a\.json is damaged, cut short"):
        mm.Stream(recipe_for(tmp_path / "a.json", max_bad=1))


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))]
)
def test_fasta(tmp_path, encode):
    (tmp_path / "a.fa.gz").write_bytes(encode("\n>a one\natg\nGC C \n\nTAA\n;note\n>b\nNNNATG>c\nATG"))
    assert_same_rows(
        tmp_path / "a.fa.gz", write_parquet(tmp_path / "clean.parquet", ["ATGGCCTAA", "NNNATG", "ATG"]), "codon"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_captions_in_any_encoding(tmp_path, encoding):
    captions = ["7", "é", "ab", "a一", "a cat"]
    path = write_tar(tmp_path / "a.tar", [(f"{n}.txt", text.encode(encoding)) for n, text in enumerate(captions)])
    assert_same_rows(path, write_parquet(tmp_path / "clean.parquet", captions))


@pytest.mark.parametrize("caption", ["abc".encode("utf-16")[:-1], bytes(7)])
def test_a_caption_that_cannot_be_decoded_is_a_bad_sample(tmp_path, caption):
    path = write_tar(tmp_path / "a.tar", [("0.txt", "fine"), ("1.txt", caption)])
    assert texts_of(recipe_for(path, max_bad=0.5)) == ["fine"]
    with pytest.raises(mm.DataError, match="its txt is not valid UTF-"):
        texts_of(recipe_for(path, max_bad=0))


@pytest.mark.every_megatron
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_megatrons_pairs_are_read_in_place(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    (tmp_path / "data").mkdir()
    prefix, documents = tmp_path / "data" / "web.v1_text_document", numbered(random_lengths(50, 900))
    write_bin(prefix, documents, dtype)
    theirs = IndexedDataset(str(prefix))
    read = [
        np.concatenate(theirs[int(a) : int(b)]).tolist()
        for a, b in zip(theirs.document_indices, theirs.document_indices[1:], strict=False)
    ]
    write_parquet(prefix / "cache" / "GPTDataset_indices" / "index.npy", ["where Megatron keeps its own cache"])
    for path in (prefix, f"{prefix}.bin", f"{prefix}.idx", prefix.parent):
        assert documents_of(recipe_for(path, IDS, seq_length=900)) == sorted(read)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.index")) < 3000
    assert_same_rows(prefix, write_parquet(tmp_path / "clean.parquet", ids=documents), IDS)


def test_a_pairs_bad_ids_and_damage(tmp_path, caplog):
    write_bin(tmp_path / "a", [[5, 6, 7, 8], [9, 30000], [-1, 9]], np.int32)
    [batch] = one_pass(recipe_for(tmp_path / "a", IDS, max_bad=1))
    assert (
        batch.labels[batch.labels != X].tolist() == [6, 7, 8]
        and 0 <= batch.input_ids.min() <= batch.input_ids.max() < 30000
    )
    assert "a.bin, document 1: it has an id outside" in caplog.text
    (tmp_path / "a.bin").write_bytes(bytes(28))
    with pytest.raises(mm.DataError, match=r"a\.bin is damaged.*not of the size"):
        mm.Stream(recipe_for(tmp_path / "a", IDS))
    (tmp_path / "a.bin").unlink()
    with pytest.raises(mm.DataError, match=r"a\.bin, the tokens of.*is missing"):
        mm.Stream(recipe_for(tmp_path / "a", IDS))


def test_arrow_as_datasets_saves_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    parts = {
        "train": datasets.Dataset.from_dict({"text": TEXTS}),
        "validation": datasets.Dataset.from_dict({"text": ["held"]}),
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    pyarrow.feather.write_feather(pa.table({"text": TEXTS}), tmp_path / "a.feather")
    for path in ("saved", "saved/train", "a.feather"):
        assert_same_rows(tmp_path / path, write_parquet(tmp_path / "clean.parquet", TEXTS))
    assert texts_of(recipe_for(tmp_path / "saved"), "valid") == ["held"]
    [file] = (tmp_path / "saved" / "train").glob("*.arrow")
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(mm.DataError, match="no end marker"):
        mm.Stream(recipe_for(file))


def test_a_categorical_column_as_polars_saves_it(tmp_path):
    column = pa.DictionaryArray.from_arrays([1, 0, 1], pa.array(["a", "b"], pa.string_view()))
    pyarrow.feather.write_feather(pa.table({"text": column}), tmp_path / "a.feather")
    assert texts_of(recipe_for(tmp_path / "a.feather")) == ["a", "b", "b"]


def test_real_files(real_data):
    pages = [json.loads(line)["text"] for line in (real_data / "c4.jsonl").read_bytes().splitlines()]
    assert texts_of(recipe_for(real_data / "c4.jsonl", seq_length=2**16)) == sorted(pages) and len(pages) == 300
    records = [
        "".join(record.splitlines()[1:]).upper()
        for record in (real_data / "metagenome.fasta").read_text().split(">")[1:]
    ]
    assert (
        texts_of(recipe_for(real_data / "metagenome.fasta", seq_length=2**18)) == sorted(records)
        and len(records) == 100
    )
    with tarfile.open(real_data / "gz_members.tar") as archive:
        texts = [gzip.decompress(archive.extractfile(member).read()).decode() for member in archive if member.isfile()]
    assert texts_of(recipe_for(real_data / "gz_members.tar")) == sorted(texts) and len(texts) == 3


def parse_idx(data):
    index = _native.MegatronIndex(np.frombuffer(data[2:], np.uint8), 12)
    return sum(index.lengths(0, index.documents)) * index.token_bytes == 12


def parse_tar(data):
    scanner = _native.SampleScanner(2, 99, 1)
    members = [row for batch in [*scanner.scan(data[1:]), scanner.take()] for row in batch[3].reshape(-1, 3)]
    return all(size >= 0 and offset % 512 == 0 for _, offset, size in members)


PARSERS = {
    "tar": parse_tar,
    "image": lambda data: 1 <= _native.image_header(data)[2] <= 8,
    "idx": parse_idx,
    "fasta": lambda data: all(b"\n" not in sequence for _, sequence in _native.FastaScanner(999).scan(data)),
}


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_input_is_read_sanely_or_refused(parser):
    rng = random.Random(0)
    for seed in SEEDS[parser]:
        assert PARSERS[parser](seed)
        for _ in range(2000):
            data = bytearray(seed[: rng.choice([len(seed), rng.randrange(3, len(seed))])])
            for _ in range(rng.randint(0, 3)):
                data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
            try:
                assert PARSERS[parser](bytes(data))
            except ValueError as refusal:
                assert str(refusal)


def test_a_nested_string_that_is_not_utf8_spoils_only_its_row_of_an_arrow_file(tmp_path):
    table = pa.table({"text": ["a", "b", "c"], "notes": [[{"by": "x"}], [{"by": "spoilt"}], []]})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    (tmp_path / "a.arrow").write_bytes(sink.getvalue().to_pybytes().replace(b"spoilt", b"spo\xfflt"))
    [batch] = read_records(ShardFile(str(tmp_path / "a.arrow")), lambda _: None)
    first, spoilt, last = batch.rows()
    assert (first, last) == ({"text": "a", "notes": [{"by": "x"}]}, {"text": "c", "notes": []})
    assert "not valid UTF-8" in spoilt.cause


def test_a_new_format_is_one_class_and_is_known_by_its_suffix(tmp_path, monkeypatch):
    class Verses(Format):
        name = "a file of verses"
        suffixes = (".verses",)

        def read(self, shard, choose, part=None):
            with open_text(shard.path) as (text, done):
                yield from in_batches(((line, {"text": line.strip()}, len(line)) for line in text), done)

    monkeypatch.setitem(FORMAT_BY_SUFFIX, ".verses", Verses())
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.verses").write_text("[it starts like JSON]\nbut is not\n")
    assert texts_of(recipe_for(tmp_path / "set")) == ["[it starts like JSON]", "but is not"]
