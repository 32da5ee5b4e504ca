"""A field is guessed only by a known name, or by content that is plainly prose or a sequence."""

import json

import pytest
import yaml
from support import recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main


def write(path, *records):
    if path.suffix == ".parquet":
        return write_parquet(path, **{key: [each[key] for each in records] for key in records[0]})
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "value", ["It was a dark night.", "今天天气很好。", "def f(x):\n  return x.y", "acgtacgt", "MKVLAAGIVG"]
)
def test_plain_content_is_taken(tmp_path, suffix, value):
    assert texts_of(recipe_for(write(tmp_path / f"a.{suffix}", {"n": 1, "stuff": value}))) == [value]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "value",
    [
        "https://a.example/b?c",
        "a.jsonl",
        "my nice cat photo.jpg",
        "1.0",
        "en",
        "9f2c1be47a0d4c55",
        "2024-01-02 10:00 UTC",
    ],
)
def test_other_content_must_be_named(tmp_path, capsys, suffix, value):
    path = write(tmp_path / f"a.{suffix}", {"n": 1, "stuff": value})
    with pytest.raises(mm.RecipeError, match=r"'stuff'.*not plainly prose.*`text`"):
        mm.Stream(recipe_for(path))
    assert main(["init", str(path)]) == 1 and not capsys.readouterr().out
    assert texts_of(recipe_for(path, source={"text": "stuff"})) == [value]


def test_shards_may_differ_only_among_known_names(tmp_path):
    write(tmp_path / "a.jsonl", {"text": "a"})
    write(tmp_path / "b.parquet", {"content": "b"})
    assert texts_of(recipe_for(tmp_path)) == ["a", "b"]
    for record in ({"file": "a.jsonl", "rows": 1}, {"note": "made from the crawl of May"}):
        write(tmp_path / "manifest.jsonl", record)
        with pytest.raises(mm.RecipeError, match=r"manifest\.jsonl has no field with a usual name"):
            mm.Stream(recipe_for(tmp_path))
    assert len(texts_of(recipe_for(tmp_path, source={"text": "text;content;note"}))) == 3


@pytest.mark.parametrize("about", ["1.0", "A set of two short texts."])
def test_records_inside_one_object(tmp_path, capsys, about):
    path = write(tmp_path / "a.json", {"about": about, "all": {"data": [{"text": "ONE"}, {"text": "TWO"}]}})
    with pytest.raises(mm.RecipeError, match=r"list of 2 others.*`records: all\.data`"):
        mm.Stream(recipe_for(path))
    assert main(["init", str(path)]) == 1 and "records: all.data" in capsys.readouterr().err
    assert main(["init", str(path), "--records", "all.data", "--tokenizer", "bytes"]) == 0
    assert texts_of(mm.Recipe.from_dict(yaml.safe_load(capsys.readouterr().out))) == ["ONE", "TWO"]
    with pytest.raises(mm.RecipeError, match=r"no list 'data'.*Change `records`"):
        mm.Stream(recipe_for(path, source={"records": "data"}))


def test_a_table_that_pandas_saved_by_columns_is_refused_with_the_way_to_save_it(tmp_path):
    table = pytest.importorskip("pandas").DataFrame({"text": ["ONE", "TWO"], "score": [1, 2]})
    table.to_json(path := tmp_path / "a.json")
    with pytest.raises(mm.RecipeError, match='orient="records", lines=True'):
        mm.Stream(recipe_for(path))
    table.to_json(path, orient="records", lines=True)
    assert texts_of(recipe_for(path)) == ["ONE", "TWO"]


PROSE = "one of several documents"


@pytest.mark.parametrize(
    "whole",
    [
        {"text": {"0": PROSE, "1": PROSE}},
        {"about": PROSE, "text": [PROSE, PROSE]},
        {"a": {"text": PROSE}, "b": {"text": PROSE}},
        {"about": PROSE, "columns": ["text"], "data": [[PROSE], [PROSE]]},
    ],
)
def test_a_json_file_of_another_shape_is_refused(tmp_path, capsys, whole):
    path = write(tmp_path / "a.json", whole)
    assert main(["init", str(path), "--tokenizer", "bytes"]) == 1 and not capsys.readouterr().out
    with pytest.raises(mm.RecipeError):
        mm.Stream(recipe_for(path))


def test_init_says_what_it_left(tmp_path, capsys):
    write(tmp_path / "train.jsonl", *[{"url": "https://a.example/" + "b" * 99, "blurb": PROSE, "n": 1}] * 2)
    write(tmp_path / "test.jsonl", *[{"url": "https://a.example/", "blurb": PROSE, "n": 1}] * 2)
    (tmp_path / "a\nb: c.orc").touch()
    assert main(["init", str(tmp_path), "--tokenizer", "bytes"]) == 0
    assert yaml.safe_load(printed := capsys.readouterr().out)["sources"][0]["text"] == "blurb"
    assert 'left out: "n", url' in printed and "test (1), train (1)" in printed and "c.orc" in printed
