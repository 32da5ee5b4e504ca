"""No file that a source, a name or a manifest holds out is trained on."""

import json
import os
import shutil

import pytest
from media_support import write_tar
from sources.test_folders import files_of, with_card, write
from support import recipe_for, texts_of

import megatron_mmdata as mm
from megatron_mmdata.formats.records import ShardFile
from megatron_mmdata.recipe.sections import Source
from megatron_mmdata.sources import discover
from megatron_mmdata.sources.discover import places_of
from megatron_mmdata.sources.split_names import with_named_splits

TOPICS = ["biology", "cooking", "dog-training", "history", "law", "web-dev"]


def recipe_in(folder, *sources):
    return mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", "sources": list(sources)}, folder=folder)


def held_out_among(names, **keys):
    shards = [ShardFile(f"/d/{name}.jsonl") for name in names.split()]
    found = with_named_splits("/d", shards, Source(path=("/d",), name="d", **keys))
    return {shard.path[3:-6]: shard.split for shard in found if shard.split in ("valid", "test")}


@pytest.mark.parametrize(
    ("others", "name", "split"),
    [
        ("data", "test", "test"),
        ("data", "Validation_Set", "valid"),
        ("data", "dev", "valid"),
        ("a b c", "testData", "test"),
        ("a b c", "held-out/0", "valid"),
        ("split=all/0", "split=test/part-0", "test"),
        ("wiki", "wiki_val", "valid"),
        ("books", "wiki.test", "test"),
        ("train2014/a", "val2014/a", "valid"),
        ("c4-train.00000-of-00001", "c4-validation.00000-of-00001", "valid"),
        ("web-train", "web-dev", "valid"),
        ("train", "test-00000-of-00001-a09b74b3ef9c3b56", "test"),
        ("train", "test_hard", "test"),
        ("train_test_split/train", "train_test_split/test", "test"),
        ("books/a wiki/train", "wiki/eval", "test"),
    ],
)
def test_a_name_that_marks_a_split(others, name, split):
    assert held_out_among(f"{others} {name}") == {name: split}


@pytest.mark.parametrize(
    "names",
    [
        " ".join(TOPICS),
        "contest latest interval medieval devices validators",
        "c dev-ops software-testing",
        "b train",
        "train/unit-test train/web-dev",
        "steam-train web",
    ],
)
def test_a_topic_is_no_split(names):
    assert held_out_among(names) == {}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("biology blood-test", "blood-test.jsonl may be held-out"),
        ("art dev law music", "dev.jsonl may be held-out"),
        ("web web-dev", "web-dev.jsonl may be held-out"),
        ("a train/test", "test.jsonl may be held-out"),
        ("test", "only held-out files"),
        ("all test train", "all.jsonl lies beside a training split"),
    ],
)
def test_a_doubtful_name_stops_the_start_until_the_source_settles_it(names, cause):
    with pytest.raises(mm.RecipeError, match=f"{cause}.*`split: train`"):
        held_out_among(names)
    assert held_out_among(names, split="train") == ({"test": "test"} if "all" in names else {})


def test_a_marked_file_is_trained_on_only_if_the_recipe_says_so(tmp_path):
    folder = write(tmp_path / "d", "data.jsonl", "test.jsonl")
    for path in (folder, folder / "*.jsonl", folder / "*", tmp_path / "**" / "*.jsonl"):
        assert (files_of(recipe_for(path)), files_of(recipe_for(path), "test")) == (["data.jsonl"], ["test.jsonl"])
    for source in ({"path": "d", "split": "train"}, "d/{data,test}.jsonl", {"path": ["d", "d/test.jsonl"]}):
        assert files_of(recipe_in(tmp_path, source)) == ["data.jsonl", "test.jsonl"]
    assert files_of(recipe_for(folder / "test*")) == ["test.jsonl"]
    assert files_of(recipe_for(with_card(folder))) == ["data.jsonl"]
    table = write(tmp_path / "out.parquet", "split=train/0.parquet", "split=test/0.parquet")
    assert files_of(recipe_for(table)) == files_of(recipe_for(table / "*" / "*.parquet")) == ["split=train/0.parquet"]


def test_a_glob_overrules_only_the_names_that_it_spells_out(tmp_path):
    write(tmp_path, "a/eval/x.jsonl", "a/eval/test.jsonl")
    assert files_of(recipe_for(tmp_path / "*" / "eval" / "*.jsonl")) == ["a/eval/x.jsonl"]


@pytest.mark.parametrize(("real", "link"), [("test", "b"), ("b", "test"), ("test", "z")])
def test_a_link_to_a_held_out_folder_is_held_out(tmp_path, real, link):
    (write(tmp_path, "a/0.jsonl", f"{real}/0.jsonl") / link).symlink_to(tmp_path / real)
    assert files_of(recipe_for(tmp_path)) == ["a/0.jsonl"]


def test_topics_are_all_trained_on_even_beside_a_card(tmp_path):
    names = [f"{topic}.jsonl" for topic in TOPICS]
    assert files_of(recipe_for(write(tmp_path, *names))) == files_of(recipe_for(with_card(tmp_path))) == names


def test_a_folder_of_tests_in_source_code_is_no_split(tmp_path):
    recipe = recipe_for(write(tmp_path, "a.py", "test/b.py") / "**" / "*.py", source={"sample_by": "line"})
    assert files_of(recipe) == ["a.py", "test/b.py"]


@pytest.mark.parametrize("spelling", ["d/b.jsonl", "./d/../d/b.*", "linked/b.jsonl", "soft", "hard", "copied"])
def test_a_held_out_sources_file_leaves_training_however_it_is_spelled(tmp_path, spelling):
    file = write(tmp_path / "d", "a.jsonl", "b.jsonl") / "b.jsonl"
    (tmp_path / "linked").symlink_to(tmp_path / "d")
    for name, make in (("soft", os.symlink), ("hard", os.link), ("copied", shutil.copy)):
        make(file, tmp_path / name)
    for path in ("d/*.jsonl", "d", ["d/a.jsonl", "linked/b.jsonl"]):
        recipe = recipe_in(tmp_path, {"path": path}, {"path": spelling, "split": "valid"})
        assert (files_of(recipe), files_of(recipe, "valid")) == (["a.jsonl"], ["b.jsonl"])


def test_the_held_out_sources_are_listed_once_for_all_the_others(tmp_path, monkeypatch):
    write(tmp_path, *(f"{letter}{number}.jsonl" for letter in "ab" for number in range(5)))
    held_out = [{"path": f"b{number}.jsonl", "split": "valid"} for number in range(5)]
    recipe = recipe_in(tmp_path, *(f"?{number}.jsonl" for number in range(5)), *held_out)
    listed = []
    monkeypatch.setattr(discover, "places_of", lambda spec, source: listed.append(source) or places_of(spec, source))
    spec = recipe.index_spec()
    assert [len(discover.find_shards(spec, source).shards) for source in recipe.sources[:5]] == [1] * 5
    assert len(listed) == 10


def test_a_source_whose_files_are_all_held_out_is_refused(tmp_path):
    write(tmp_path, "a.jsonl")
    with pytest.raises(mm.DataError, match="nothing left to train on"):
        mm.Stream(recipe_in(tmp_path, "a.jsonl", {"path": "a.jsonl", "split": "test"}))


def test_filters_may_share_a_file_only_if_they_share_no_record(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": str(n), "year": n}) + "\n" for n in range(4)))

    def recipe(*where):
        held_out = {"path": "a.jsonl", "split": "valid", "where": ["year", ">=", 3]}
        return recipe_in(tmp_path, {"path": "a.jsonl", "where": list(where)}, held_out)

    assert texts_of(recipe("year", "<", 3)) == texts_of(recipe("year", "in", [0, 1, 2])) == ["0", "1", "2"]
    for where in ((), ("year", "<=", 3), ("text", "!=", "0")):
        with pytest.raises(mm.RecipeError, match="Give the first a `where`"):
            mm.Stream(recipe(*where))


def test_a_file_that_a_card_lists_for_both_splits_is_held_out(tmp_path):
    files = [{"split": "train", "path": "*.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    folder = with_card(write(tmp_path, "a.jsonl", "b.jsonl"), {"config_name": "default", "data_files": files})
    assert (files_of(recipe_for(folder)), files_of(recipe_for(folder), "test")) == (["a.jsonl"], ["b.jsonl"])


def test_energons_validation_tars_stay_out_of_a_glob(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", [("a.txt", str(number))])
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta" / "split.yaml").write_text("split_parts: {train: [0.tar], val: [1.tar]}")
    assert texts_of(recipe_for(tmp_path / "*.tar")) == ["0", "2"]
    assert texts_of(recipe_for(tmp_path / "[01].tar", source={"split": "train"})) == ["0"]
