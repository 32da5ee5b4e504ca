import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import documents_of, ids_recipe, recipe_for, texts_of, write_parquet

import megatron_mmdata as mm

TEXTS = ["a", "bb", "héllo"]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())], ids=str
)
def test_text_columns(tmp_path, kind, caplog):
    path = write_parquet(tmp_path / "a.parquet", pa.array([None, *TEXTS, ""]).cast(kind))
    assert texts_of(recipe_for(path)) == TEXTS
    assert "left out 1 empty and 1 bad of 5" in caplog.text


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.int32()), pa.large_list(pa.uint64()), pa.list_(pa.int64(), 2), pa.list_(pa.uint8())], ids=str
)
def test_id_columns(tmp_path, kind):
    path = write_parquet(tmp_path / "a.parquet", input_ids=pa.array([[5, 6], [255, 8]], kind))
    assert documents_of(recipe_for(path, {"vocab_size": 300})) == [[5, 6], [255, 8]]


def test_ids_past_16_bits_survive_and_those_outside_the_vocabulary_are_bad(tmp_path, caplog):
    documents = [[65535, 65536, 2**20 - 1], [5, 2**20], None, [-1], [7, None], [2**40 + 9], [9]]
    assert documents_of(ids_recipe(tmp_path, documents, max_bad=1)) == [[9], [65535, 65536, 2**20 - 1]]
    assert "0000.parquet, row 1: id 1048576 is outside the vocabulary" in caplog.text
    assert "row 4: one of its ids is null" in caplog.text and "0 empty and 5 bad" in caplog.text


def test_bytes_that_are_not_utf8_are_one_bad_sample(tmp_path, caplog):
    assert texts_of(recipe_for(write_parquet(tmp_path / "a.parquet", [b"ok", b"\xff\xfe"]))) == ["ok"]
    assert "row 1: it is not valid UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("bad", "good", "max_bad", "stops"),
    [(10, 1, 0.01, True), (11, 1089, 0.01, False), (11, 1088, 0.01, True), (1, 5000, 0, True), (50, 1, 1, False)],
)
def test_max_bad(tmp_path, bad, good, max_bad, stops):
    recipe = ids_recipe(tmp_path, [[-5]] * bad + [[7]] * good, max_bad=max_bad)
    if not stops:
        assert len(documents_of(recipe)) == good
        return
    for _ in ("indexing", "from the index"):
        with pytest.raises(mm.DataError, match=r"(?s)max_bad.*0000.parquet, row 0"):
            mm.Stream(recipe)


def test_a_folder_as_spark_leaves_it(tmp_path):
    folder = tmp_path / "my data [v2] é"
    write_parquet(folder / "lang=en" / "part-0.parquet", id=["x"], text=["a"])
    write_parquet(folder / "lang=fr" / "part-0.PARQUET", content=pa.array(["b"], pa.large_string()), n=[1])
    write_parquet(folder / "lang=de" / "part-0.parquet", text=pa.array([], pa.string()))
    write_parquet(folder / "lang=it" / "part-0.parquet", ["", ""])
    write_parquet(folder / "_temporary" / "part-9.parquet", ["unfinished"])
    for litter in ("_SUCCESS", "lang=en/.part-0.parquet.crc", "README.md"):
        (folder / litter).write_text("")
    for pattern in ("", "lang=*", "lang={en,fr}/part-0.*", "l*/*"):
        assert texts_of(recipe_for(folder / pattern)) == ["a", "b"]


def test_paths_are_relative_to_the_recipe(tmp_path, monkeypatch):
    for number in range(4):
        write_parquet(tmp_path / "r" / f"s-{number:02}.parquet", [str(number)])
    (tmp_path / "r" / "r.yaml").write_text(
        "seq_length: 8\ntokenizer: bytes\nsources:\n- path: ['s-{00..01}.parquet', 's-0[13].parquet']"
    )
    monkeypatch.chdir(tmp_path)
    recipe = mm.Recipe.load("r/r.yaml")
    monkeypatch.chdir("/")
    assert texts_of(recipe) == ["0", "1", "3"]


def test_a_missing_shard_of_a_range_is_named(tmp_path):
    write_parquet(tmp_path / "s-0.parquet", ["a"])
    with pytest.raises(mm.DataError, match=r"s-1\.parquet matches no file"):
        mm.Stream(recipe_for(tmp_path / "s-{0..1}.parquet"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-20], "damaged, cut short"),
        (lambda data: data[:8] + bytes(60) + data[68:], "damaged, cut short"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda data: b"<html>Forbidden</html>", "not Parquet"),
    ],
)
def test_a_damaged_shard_stops_the_run(tmp_path, spoil, message):
    write_parquet(tmp_path / "good.parquet", ["a"])
    path = write_parquet(tmp_path / "bad.parquet", [f"text {number}" for number in range(99)])
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(mm.DataError, match=f"(?s)bad.parquet.*{message}"):
        mm.Stream(recipe_for(tmp_path, max_bad=1))


def test_fields_are_guessed_only_when_obvious(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", title=["t"], body=["b"], year=[1])
    for source, message in [
        ({}, "several fields.*'title', 'body', 'year'"),
        ({"text": "bodi"}, "Did you mean `body`"),
        ({"text": "year"}, "'year' is not a string"),
    ]:
        with pytest.raises(mm.RecipeError, match=f"a.parquet.*{message}"):
            mm.Stream(recipe_for(path, source=source))
    assert texts_of(recipe_for(path, source={"text": "body"})) == ["b"]


def test_map_reshapes_skips_and_fails_by_the_record(tmp_path, caplog):
    write_parquet(tmp_path / "a.parquet", q=["x", "y", "z"], n=[2, 1, 0])
    (tmp_path / "prep_rows.py").write_text(
        "def join(r):\n  return None if r['n'] == 1 else {'t': r['q'] * (4 // r['n'])}"
    )
    settings = {"seq_length": 8, "tokenizer": "bytes", "sources": [{"path": "a.parquet", "map": "prep_rows:join"}]}
    with caplog.at_level(logging.WARNING):
        assert texts_of(mm.Recipe.from_dict(settings, folder=tmp_path)) == ["xx"]
    assert "row 2: `map` raised ZeroDivisionError" in caplog.text
    settings["sources"][0]["map"] = "prep_rows:gone"
    with pytest.raises(mm.RecipeError, match="prep_rows:gone, which cannot be imported"):
        mm.Stream(mm.Recipe.from_dict(settings, folder=tmp_path))


def test_real_web_text(real_data):
    texts = pq.read_table(real_data / "web_text.parquet")["text"].to_pylist()
    assert texts_of(recipe_for(real_data / "web_text.parquet", seq_length=2**18)) == sorted(texts)
