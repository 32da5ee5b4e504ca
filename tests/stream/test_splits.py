"""Held-out documents stay held out, whatever happens to the files."""

import json
import random

import pytest
from support import texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.stream.splits import sources_in

TEXTS = [f"document {number}" for number in range(600)]
SPLITS = ("train", "valid", "test")


def lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each if isinstance(each, dict) else {"text": each}) + "\n" for each in records))


def recipe_in(folder, *sources, **keys):
    return mm.Recipe.from_dict({"seq_length": 512, "tokenizer": "bytes", "sources": sources, **keys}, folder=folder)


def splits_of(recipe):
    return {split: set(texts_of(recipe, split)) for split in SPLITS if sources_in(recipe, split)}


def test_a_split_survives_any_change_to_the_files(tmp_path):
    shares = {"valid": 0.1, "test": 0.2}
    lines(tmp_path / "first/2024/000.jsonl", TEXTS)
    before = splits_of(recipe_in(tmp_path, "first", split=shares))
    assert sum(map(len, before.values())) == 600 and 35 < len(before["valid"]) < 85 and 85 < len(before["test"]) < 155

    shuffled = random.Random(0).sample(TEXTS[1:], 599)
    lines(tmp_path / "d/en/2023/000.jsonl", [{"text": text, "url": "new"} for text in shuffled[:200]])
    lines(tmp_path / "d/en/2024/000.jsonl", shuffled[100:400] * 2)
    write_parquet(tmp_path / "d/de/rest.parquet", shuffled[400:])
    sources = [{"path": "d", "unit_bytes": 2000}, "d/en"]
    after = splits_of(recipe_in(tmp_path, *sources, split=shares, seed=7))
    assert after == {split: texts - {TEXTS[0]} for split, texts in before.items()}


@pytest.mark.parametrize("by", ["position", "range"])
def test_no_split_depends_on_the_size_of_a_unit(tmp_path, by):
    lines(tmp_path / "d/a.jsonl", [*TEXTS[:100], "", *TEXTS[100:400]])
    lines(tmp_path / "d/b.jsonl", TEXTS[400:])
    split = {"valid": 0.4, "test": 0.1, "by": by}
    whole = splits_of(recipe_in(tmp_path, "d", split=split, shuffle="shards"))
    assert splits_of(recipe_in(tmp_path, {"path": "d", "unit_bytes": 1500}, split=split)) == whole
    if by == "range":
        assert whole["valid"] == set(TEXTS[300:540])


@pytest.fixture
def marked(tmp_path):
    """The held-out records come last, as they do in a file that is sorted by split."""
    texts = {"train": TEXTS[:500], "valid": TEXTS[500:550], "test": TEXTS[550:]}
    lines(tmp_path / "a.jsonl", [{"text": text, "split": split} for split in texts for text in texts[split]])
    return {split: set(own) for split, own in texts.items()}


@pytest.mark.parametrize("unit_bytes", [None, 600])
def test_records_serve_as_the_split_that_they_name(tmp_path, marked, unit_bytes):
    assert splits_of(recipe_in(tmp_path, {"path": "a.jsonl", "unit_bytes": unit_bytes})) == marked


@pytest.mark.parametrize("by", ["content", "position", "range"])
def test_shares_are_drawn_from_the_other_records(tmp_path, marked, by):
    found = splits_of(recipe_in(tmp_path, "a.jsonl", split={"valid": 0.3, "by": by}))
    assert found["test"] == marked["test"] and found["valid"] > marked["valid"]
    assert found["train"] == marked["train"] - found["valid"]


def test_the_recipe_may_say_otherwise(tmp_path, marked):
    def splits(**source):
        return splits_of(recipe_in(tmp_path, {"path": "a.jsonl", **source}))

    assert splits(split="train") == {"train": set(TEXTS)}
    assert splits(where=["split", "in", ["train", "valid"]]) == {"train": marked["train"] | marked["valid"]}
    assert splits(where=["split", "==", "train"]) == {"train": marked["train"]}
    assert splits(where=["split", "!=", "test"]) == {"train": marked["train"], "valid": marked["valid"]}


def test_a_source_that_is_all_held_out_says_how_to_train_on_it(tmp_path):
    lines(tmp_path / "a.jsonl", [{"text": text, "split": "test"} for text in TEXTS[:9]])
    with pytest.raises(mm.MMDataError, match=r"all of its 9 documents.*`split: train`"):
        mm.Stream(recipe_in(tmp_path, "a.jsonl"))
