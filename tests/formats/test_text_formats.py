"""Plain text, CSV, and the compressions."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import textwrap

import pyarrow as pa
import pytest
import yaml
from media_support import write_tar
from support import documents_of, recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.formats.records import ShardFile, all_columns
from megatron_mmdata.formats.table import read_records
from megatron_mmdata.storage.compression import zstd

TEXTS = ["plain", "a, b; c\td", 'he said "é"', "two\nlines", "007", " padded "]


@pytest.mark.parametrize("cut", ["line", "paragraph", "document"])
def test_plain_text_is_cut_as_datasets_cuts_it(tmp_path, cut):
    datasets, rng = pytest.importorskip("datasets"), random.Random(0)
    pieces = ["[1] a", "> b", "é", " ", "\n", "\n", "\r\n", "\x0c", "\u2028"]
    for number in range(20):
        (tmp_path / f"{number}.txt").write_bytes("".join(rng.choices(pieces, k=30)).encode())
    rows = datasets.load_dataset("text", data_files=f"{tmp_path}/*.txt", sample_by=cut, streaming=True)["train"]
    ours = texts_of(recipe_for(tmp_path, source={"sample_by": cut}, seq_length=512))
    assert ours == sorted(row["text"] for row in rows if row["text"])


def test_what_a_document_is_must_be_said_and_init_says_it(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("[Verse 1]\nla la\n\n> chorus\n", "utf-16")
    with pytest.raises(mm.RecipeError, match=r"a\.txt.*`sample_by: file`"):
        mm.Stream(recipe_for(path))
    assert texts_of(recipe_for(path, sample_by="line")) == ["> chorus", "[Verse 1]", "la la"]
    (tmp_path / "b.txt").write_text("more")
    for given, cut in ((path, "paragraph"), (tmp_path, "file"), (tmp_path / "b.txt", "line")):
        assert main(["init", str(given), "--tokenizer", "bytes"]) == 0
        assert yaml.safe_load(capsys.readouterr().out)["sources"][0]["sample_by"] == cut
    (tmp_path / "a.py").write_text('{"a": 1}')
    assert texts_of(recipe_for(tmp_path / "*.py", source={"sample_by": "file"})) == ['{"a": 1}']
    with pytest.raises(mm.RecipeError, match="`sample_by`, but none of its files is plain text"):
        mm.Stream(recipe_for(write_parquet(tmp_path / "a.parquet", ["a"]), source={"sample_by": "file"}))


@pytest.mark.parametrize("content", ['{"text": "ATG"}\n', '[\n {"text": "ATG"}]', ">a\natg\n"])
def test_another_format_that_is_named_as_text(tmp_path, caplog, content):
    (tmp_path / "a.txt").write_text(content)
    assert texts_of(recipe_for(tmp_path / "a.txt")) == ["ATG"] and not caplog.text


def table(rows, start="", **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return start + file.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
TABLES = {
    "a.csv": table(ROWS).encode(),
    "excel.csv": table(
        [[], ["", ""], ["", " Text ", ""], *([*row, ""] for row in ROWS[1:]), ["", ""]], delimiter=";"
    ).encode("utf-8-sig"),
    "typed.csv": ("id, text\n" + "".join(f"1, {table([[text]], quoting=csv.QUOTE_ALL)}" for text in TEXTS)).encode(),
    "told.csv": table(ROWS, "sep=|\r\n", delimiter="|").encode(),
    "quoted.CSV": table(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\n").encode().rstrip(),
    "unicode.csv": table(ROWS, delimiter="\t").encode("utf-16"),
    "one column.csv": table([row[1:] for row in ROWS]).encode(),
    "a.tsv.gz": gzip.compress(table(ROWS, delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    assert texts_of(recipe_for(tmp_path, max_bad=0)) == sorted(TEXTS)


RAW_TEXTS = [
    ['"Hello," he said', "next"],
    ['"never closed', "next"],
    ['"It opens here', "goes on", 'and ends here."', "next"],
    ['"A whole quotation"', 'and one "within"'],
    [*["x" * 1000] * 1100, '"It opens late', "goes on", 'and ends here."'],
]


@pytest.mark.parametrize("texts", RAW_TEXTS)
@pytest.mark.parametrize("row", ["{number}\t{text}\n", "{text}\t{number}\r\n"])
def test_a_tsv_that_quotes_nothing(tmp_path, texts, row):
    rows = [row.format(number=number or "id", text=text) for number, text in enumerate(["text", *texts])]
    (tmp_path / "a.tsv").write_bytes("".join(rows).encode())
    assert texts_in(tmp_path / "a.tsv") == texts


def texts_in(path, **options):
    batches = read_records(ShardFile(str(path)).with_options(options), all_columns)
    return [row["text"] if isinstance(row, dict) else "bad" for batch in batches for row in batch.rows()]


def test_any_tsv_that_a_program_has_quoted(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        texts = ["a" + "".join(rng.choices('ab "\n,', k=rng.randint(0, 5))) for _ in range(rng.randint(1, 4))]
        (tmp_path / "a.tsv").write_bytes(table([["id", "text"], *enumerate(texts)], delimiter="\t").encode())
        assert texts_in(tmp_path / "a.tsv") == texts


def test_a_tsv_that_can_be_read_both_ways(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\n"One\ntwo"\n')
    with pytest.raises(mm.RecipeError, match=r"line 2 may be text.*`quoted: false`"):
        mm.Stream(recipe_for(path))
    assert texts_of(recipe_for(path, source={"quoted": False})) == ['"One', 'two"']
    assert texts_of(recipe_for(path, source={"quoted": True})) == ["One\ntwo"]


def test_a_stray_quotation_mark_spoils_only_its_own_row(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"stray\n2,b\n3,"c, d"\n4,e\n')
    assert texts_in(tmp_path / "a.csv") == ["bad", "b", "c, d", "e"]


@pytest.mark.parametrize(
    "head",
    [
        "# Exported, in 2024\n\n#by;me\nid,text\n",
        "# notes\n#id,text\n",
        "# id,text\n",
        "#,text\n",
        '"# a, b",\nn,text\n',
    ],
)
def test_comments_above_the_header(tmp_path, head):
    (tmp_path / "a.csv").write_text(f"{head}1,one\n#2,two\n")
    assert texts_in(tmp_path / "a.csv") == ["one", "two"]


BOOK = "It was late, and the house was dark. She went down to the door, where nobody had knocked for years. " * 9
WORDS = textwrap.fill(" ".join(random.Random(0).choices(re.findall("[a-z]+", BOOK), k=200)), 72)


@pytest.mark.parametrize(
    ("text", "cut"),
    [
        (textwrap.fill(BOOK, 72), "file"),
        ("CHAPTER I\n\n" + "\n\n".join([textwrap.fill(BOOK, 60)] * 3), "file"),
        (textwrap.fill("\u6708\u5149\u7167\u5728\u6cb3\u4e0a\u3002" * 99, 38), "file"),
        (BOOK.replace(". ", ".\n") + "\n\n", "line"),
        ("".join(f"this is the document with the number {number} of the set\n" for number in range(200)), "line"),
        ("".join(f"one sentence here. and then number {number} which is the last.\n" for number in range(99)), "line"),
        ("\n\n".join([BOOK] * 3), None),
        (WORDS, None),
        (f"{WORDS}\n\n{WORDS}", "file"),
    ],
    ids=range(9),
)
def test_what_a_document_of_plain_text_is_by_default(tmp_path, text, cut):
    (path := tmp_path / "a.txt").write_text(text)
    if cut:
        assert texts_in(path) == ([text] if cut == "file" else text.strip().splitlines())
    else:
        with pytest.raises(mm.RecipeError, match="`sample_by: file`"):
            texts_in(path)
    assert texts_in(path.rename(tmp_path / "a.md")) == [text]


def test_lists_in_a_table(tmp_path):
    (tmp_path / "a.csv").write_text(table([["input_ids"], [[5, 6]], [[7]]]))
    assert documents_of(recipe_for(tmp_path / "a.csv", {"vocab_size": 9})) == [[5, 6], [7]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("My data,\nid,text\n1,a\n", "line 1.*does not name its columns"),
        ("it was a dark and stormy night in town\nand so on\n", "does not name its columns"),
        ("1,first\n2,second\n", "line 1 does not name its columns"),
        ("text,text\na,b\n", "two columns called 'text'"),
        ('text\na\n"cut sho', "cut short.*line 3"),
        ("id,text\n1,a,b\n", "line 2: it has 3 columns, and the first row has 2"),
        ("id,text\n1,a\n2", "line 3: it has 1 columns"),
    ],
)
def test_a_table_that_is_not_understood(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(mm.DataError, match=f"(?s)a.csv.*{cause}"):
        mm.Stream(recipe_for(tmp_path / "a.csv", max_bad=0))


def long_window(data):
    """As a stream, whose frame then asks for the whole window."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


CODECS = {
    "gz": gzip.compress,
    "padded.gz": lambda data: gzip.compress(data) + bytes(700),
    "xz": lambda data: lzma.compress(data) + bytes(8),
    "bz2": bz2.compress,
    "zst": long_window,
    "skipping.zst": lambda data: b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstd.compress(data),
}


@pytest.mark.parametrize("codec", CODECS)
def test_streams_one_after_another(tmp_path, codec):
    pack, rng = CODECS[codec], random.Random(0)
    texts = [rng.randbytes(20).hex() for _ in range(6000)]
    data = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    first, rest = pack(data[: 53 * 3000]), pack(b"") + pack(data[53 * 3000 :])
    (path := tmp_path / f"a.jsonl.{codec.rpartition('.')[2]}").write_bytes(first + rest)
    assert texts_of(recipe_for(tmp_path, max_bad=0)) == sorted(texts)
    for damaged in (first + b"?" + rest[1:], first + rest[:999], first + bytes(20_000) + rest):
        path.write_bytes(damaged)
        with pytest.raises(mm.DataError, match="is damaged"):
            mm.Stream(recipe_for(path))
    tar = write_tar(tmp_path / "b.tar", [(f"a.txt{path.suffix}", pack(b"within"))])
    path.write_bytes(pack(tar.read_bytes()))
    assert texts_of(recipe_for(path)) == ["within"]


def test_a_column_of_a_fixed_size(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", sequence=pa.array([b"ATGC", b"AT\0\0", None], pa.binary(4)))
    assert texts_of(recipe_for(path)) == ["AT", "ATGC"]
