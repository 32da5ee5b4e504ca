"""A folder gives all its data, or the start stops."""

import gzip
import json
import zipfile

import pytest
from sources.test_folders import files_of, with_card, write
from support import recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

NUMBERED = [f"part-{number:05}-of-00004.jsonl" for number in range(4)]


def test_data_of_every_format_is_read_and_notes_are_not(tmp_path):
    names = ["a.jsonl", "b.csv", "c.json", "cache-money.jsonl", "d.parquet", "e.jsonl.1", "f.jsonl.gz", "shard_0001"]
    folder = write(tmp_path, *names[:-1], "notes.txt", "a.jsonl.bak")
    (folder / "shard_0001").write_text('{"text": "shard_0001 0"}\n')
    (folder / "sizes.csv").write_text("file,rows,tokens\na.jsonl,2,20\nb.csv,2,20\n")
    (folder / "stats.json").write_text(json.dumps({"made by": "a script", "files": [{"name": "a.jsonl", "rows": 2}]}))
    (folder / "look.ipynb").write_text('{"cells": [], "nbformat": 4}')
    assert files_of(recipe_for(folder)) == names


@pytest.mark.parametrize("names", [["a.txt", "license_agreements.txt"], ["a.json"], ["a.csv"]])
def test_statistics_do_not_push_the_data_out(tmp_path, names):
    (write(tmp_path, *names, "LICENSE-MIT.txt") / "stats.json").write_text('{"books": 2}')
    assert files_of(recipe_for(tmp_path)) == names


def test_data_that_is_zipped_or_nameless_or_behind_a_broken_link(tmp_path):
    with zipfile.ZipFile(write(tmp_path, "a.txt") / "more.zip", "w") as archive:
        archive.writestr("b.jsonl", "{}")
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    write(tmp_path, "wiki_00")
    for name in ("more.zip", "unmounted", "wiki_00"):
        with pytest.raises((mm.DataError, mm.RecipeError), match=name):
            mm.Stream(recipe_for(tmp_path))
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("book.txt", "Once upon a time.", "may be data"),
        ("more.csv", "question,answer\nWhy?,Because.\nHow?,So.\n", "may be data"),
        ("more.json", '{"data": [{"text": "in a list"}]}', "may be data"),
        ("more.json", '[{"text": "cut sho', "may be data"),
        ("_more/b.jsonl", '{"text": "b"}', "may be data"),
        ("b.jsonl.lz4", "", "seems to be data"),
        ("b.jsonl.gz.ab", "", "may be data"),
        ("b.orc", "", "seems to be data"),
        ("_temporary/0/b.jsonl", "", "did not finish"),
        ("b.jsonl.part", "", "did not finish"),
        ("b.parquet.incomplete", "", "did not finish"),
        ("b.tar.3fa90c1e", "", "did not finish"),
        ("a.jsonl.aria2", "", "did not finish"),
        ("Unconfirmed 7.crdownload", "", "did not finish"),
        (".cache/huggingface/download/x.incomplete", "", "did not finish"),
        ("b.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("b.jsonl", "Entry not found", "download failed"),
        ("b.csv", "<!DOCTYPE html>\n<title>Log in</title>", "may be data"),
    ],
)
def test_a_file_that_may_be_lost_stops_the_start(tmp_path, name, content, cause):
    (path := write(tmp_path, "a.jsonl") / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    with pytest.raises((mm.DataError, mm.RecipeError), match=cause) as refusal:
        mm.Stream(recipe_for(tmp_path))
    assert name in str(refusal.value)


def test_an_unfinished_download_stops_a_glob_too_unless_it_was_finished_later(tmp_path):
    write(tmp_path, "a.jsonl", "b.jsonl.part")
    with pytest.raises(mm.DataError, match=r"b\.jsonl\.part is a download"):
        mm.Stream(recipe_for(tmp_path / "*.jsonl"))
    assert files_of(recipe_for(write(tmp_path, "b.jsonl"))) == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize("missing", [0, 2, 3])
def test_a_numbered_file_may_be_missing_only_if_the_recipe_leaves_it_out(tmp_path, missing):
    present = [name for name in NUMBERED if name != NUMBERED[missing]]
    folder = write(tmp_path / "d", *present)
    for path in (folder, folder / "*.jsonl", folder / "part-*", tmp_path / "*"):
        with pytest.raises(mm.DataError, match=f"Only 3 of the 4 files .* and {NUMBERED[missing]} is not"):
            mm.Stream(recipe_for(path))
    assert files_of(recipe_for(folder / f"part-0000[!{missing}]-*")) == present


def test_numbered_files_from_one_or_in_several_folders_or_from_two_saves(tmp_path):
    names = ["a/x-00000-of-00002.jsonl", "b/x-00001-of-00002.jsonl", "y_1_of_2.jsonl", "y_2_of_2.jsonl"]
    assert files_of(recipe_for(write(tmp_path, *names))) == names
    with pytest.raises(mm.DataError, match="two saves, of 1 and of 2 files"):
        mm.Stream(recipe_for(write(tmp_path, "a/x-00000-of-00001.jsonl")))


def test_an_excluded_shard_may_be_gone_from_a_series_a_range_or_a_list(tmp_path):
    folder = write(tmp_path / "d", *NUMBERED[:3])
    (tmp_path / "names.txt").write_text(f"web/{NUMBERED[0]}:line 1\nweb/{NUMBERED[3]}\n")
    for path in (folder, folder / "part-{00000..00003}-of-00004.jsonl"):
        for entry in (f"web/{NUMBERED[3]}", {"file": str(tmp_path / "names.txt")}):
            recipe = recipe_for(path, source={"name": "web"}, exclude=[entry])
            assert files_of(recipe) == NUMBERED[:3]


def test_a_card_that_lists_what_is_not_there(tmp_path):
    folder = with_card(write(tmp_path, "a/0.jsonl"), {"config_name": "default", "data_files": ["a/*", "b/*"]})
    with pytest.raises(mm.DataError, match=r"lacks b/\*"):
        mm.Stream(recipe_for(folder))


def test_the_index_stands_in_for_files_of_which_only_the_card_or_the_manifest_is_left(tmp_path):
    with_card(write(tmp_path / "hub", "en/a.jsonl"), {"config_name": "en", "data_files": "en/*"})
    (write(tmp_path / "table", "b.parquet") / "_delta_log").mkdir()
    (tmp_path / "table" / "_delta_log" / f"{0:020}.json").write_text('{"add": {"path": "b.parquet"}}')
    (path := tmp_path / "r.yaml").write_text(
        "{seq_length: 64, tokenizer: bytes, sources: [{path: hub, config: en}, table]}"
    )
    assert main(["index", str(path)]) == 0
    (tmp_path / "table" / "b.parquet").unlink()
    for name in ("hub/en/a.jsonl", "hub/README.md"):
        (tmp_path / name).unlink()
        assert files_of(mm.Recipe.load(path)) == ["b.parquet", "en/a.jsonl"]


def test_a_copy_in_another_form_is_not_trained_on_twice(tmp_path):
    texts = texts_of(recipe_for(write(tmp_path, "a.jsonl")))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    assert texts_of(recipe_for(tmp_path)) == texts_of(recipe_for(tmp_path / "a.*")) == texts
    write_parquet(tmp_path / "a.parquet", ["something else"])
    assert texts_of(recipe_for(tmp_path)) == [*texts, "something else"]
    write_parquet(tmp_path / "a.parquet", texts)
    with pytest.raises(mm.RecipeError, match="begin with the same records"):
        mm.Stream(recipe_for(tmp_path))
