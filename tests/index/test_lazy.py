"""A source of many shards is indexed just ahead of training, and gives the rows of a complete index."""

import json
import os
import pickle
import random
import shutil
import threading
import time
from dataclasses import replace

import pytest
from plan_support import shrink_blocks
from support import assert_same, recipe_for, write_parquet
from trainer_support import start_run

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.index import locate
from megatron_mmdata.plan import blocks, windows

SHARDS = 160


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Of 32 shards, if each has four documents."""
    monkeypatch.setattr(blocks, "BLOCK_DOCUMENTS", 128)
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 16)


def write(folder, count=SHARDS, documents=lambda: 4):
    folder.mkdir(exist_ok=True)
    for shard in range(count):
        lines = (json.dumps({"text": f"{shard:03} {row:03} of a text"}) + "\n" for row in range(documents()))
        (folder / f"{shard:03}.jsonl").write_text("".join(lines))
    return folder


@pytest.fixture
def recipe(tmp_path):
    """A row is one document, and so a block is 128 rows."""
    return recipe_for(write(tmp_path / "data"), seq_length=24, shuffle="shards", index_dir=str(tmp_path / "index"))


def indexes(recipe):
    return len([name for name in os.listdir(recipe.index_dir) if name.endswith(".index")])


def on_demand(recipe, split="train"):
    return mm.Stream(recipe, split, indexing="on_demand")


def complete(recipe, split="train"):
    return mm.Stream(replace(recipe, index_dir=recipe.index_dir + "-all"), split, indexing="all")


def file_of_row(recipe, row):
    [document] = complete(recipe)[row].documents
    return os.path.join(recipe.sources[0].path[0], document.partition("/")[2].partition(":")[0])


def test_a_row_needs_its_block_and_those_before_it(recipe):
    stream = on_demand(recipe)
    assert indexes(recipe) == 32
    for row, expected in ((127, 32), (128, 64), (0, 64), (400, 128), (640, 160)):
        assert_same(stream[row], complete(recipe)[row])
        assert indexes(recipe) == expected


@pytest.mark.parametrize(("seed", "shuffle"), [(0, "shards"), (1, "corpus")])
def test_any_blend_of_uneven_shards_in_any_order(tmp_path, monkeypatch, seed, shuffle):
    if shuffle == "corpus":
        shrink_blocks(monkeypatch, first_units=8)
    rng = random.Random(seed)
    sources = [
        {"path": str(write(tmp_path / name, count, lambda: rng.choice([0, 1, 1, 2, 3, 12]))), "weight": weight}
        for name, count, weight in (("a", 190, 3), ("b", 70, 1), ("c", 5, 0.1))
    ]
    keys = {"seq_length": rng.choice([10, 48]), "seed": seed, "split": {"valid": 0.2}, "sources": sources}
    recipe = recipe_for("", shuffle=shuffle, index_dir=str(tmp_path / "index"), **keys)
    for split in ("valid", "train"):
        lazy, expected = on_demand(recipe, split), complete(recipe, split)
        assert lazy.shards["a"].missing
        for row in sorted(rng.sample(range(3000), 60), key=lambda row: row * rng.random()):
            assert_same(lazy[row], expected[row])
        assert lazy.fingerprint == expected.fingerprint and lazy.plan.progress(999) == expected.plan.progress(999)
        shutil.rmtree(recipe.index_dir)


def test_validation_waits_for_nothing_at_the_start(recipe):
    recipe = recipe_for(recipe.sources[0].path[0], shuffle="shards", index_dir=recipe.index_dir, split={"valid": 0.5})
    on_demand(recipe)
    valid = on_demand(recipe, "valid")
    assert indexes(recipe) == 32
    assert_same(valid[0], complete(recipe, "valid")[0])
    assert 32 < indexes(recipe) <= 64


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b'{"text": "a"}\n{"text": "cut sho', "middle of line 2"),
        (b"PAR1 and no footer", "not Parquet"),
        (b'{"body": 5}\n', "no field"),
        (b'{"story": "Once upon a time there was a text of many words, and then there was another."}\n', "usual name"),
    ],
)
def test_a_start_looks_at_every_shard(recipe, content, message):
    with open(path := file_of_row(recipe, 600), "wb") as file:
        file.write(content)
    with pytest.raises(mm.MMDataError, match=message) as refusal:
        mm.Stream(recipe)
    assert path in str(refusal.value) and indexes(recipe) <= 33


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_masks_in_a_late_shard_change_no_row(tmp_path, suffix):
    (tmp_path / "data").mkdir()
    for number in range(SHARDS):
        columns = {"input_ids": [number + 1] * 12} | ({"loss_mask": [0, 0] + [1] * 10} if number == 77 else {})
        path = tmp_path / "data" / f"{number:03}.{suffix}"
        if suffix == "parquet":
            write_parquet(path, **{key: [ids] * 4 for key, ids in columns.items()})
        else:
            path.write_text((json.dumps(columns) + "\n") * 4)
    keys = {"seq_length": 8, "shuffle": "shards", "index_dir": str(tmp_path / "index")}
    recipe = recipe_for(tmp_path / "data", {"vocab_size": 999}, **keys)
    stream, expected = on_demand(recipe), complete(recipe)
    assert indexes(recipe) <= 33
    for row in range(0, 1000, 35):
        assert_same(stream[row], expected[row])


def test_bad_samples_are_judged_against_the_whole_source(tmp_path, recipe, caplog):
    with open(file_of_row(recipe, 0), "a") as file:
        file.write("{oops\n" * 20)
    on_demand(replace(recipe, max_bad=0.05))  # which the first block alone is over
    assert "20 bad of 148 samples in 32 of its 160 units" in caplog.text
    for path in (tmp_path / "data").glob("*.jsonl"):
        path.write_text(path.read_text() + "{oops\n" * 2)
    with pytest.raises(mm.DataError, match="samples that have been indexed are bad"):
        on_demand(replace(recipe, max_bad=0.09))


def test_the_state_grows_with_the_rows_taken_and_a_resume_indexes_nothing(recipe):
    def known(state):
        return sum(digest is not None for _, digest in json.loads(state["fingerprint"])["sources"]["data"]["shards"])

    one, other = (mm.Loader(on_demand(recipe), workers=0, micro_batch_size=100) for _ in range(2))
    assert known(one.state_dict()) == 32
    next(one), next(one), next(other), next(other), other.stream[300]
    state = one.state_dict()
    assert state == other.state_dict() and known(state) == 64
    resumed = mm.Loader(on_demand(recipe), workers=0, state=json.loads(json.dumps(state)))
    assert_same(next(resumed), complete(recipe)[200])
    assert indexes(recipe) == 96
    shutil.rmtree(recipe.index_dir)
    assert_same(next(mm.Loader(on_demand(recipe), workers=0, state=state)), complete(recipe)[200])
    assert indexes(recipe) == 64


@pytest.mark.parametrize("keeps_index", [True, False])
def test_a_resume_notices_a_change_to_what_was_trained_on_and_allows_one_to_what_was_not(recipe, keeps_index):
    with mm.Loader(on_demand(recipe), workers=0, consumed=200) as loader:
        state = loader.state_dict()
    for row in (600, 150):
        with open(path := file_of_row(recipe, row), "w") as file:
            file.write('{"text": "another text here"}\n' * 4)
        if not keeps_index:
            shutil.rmtree(recipe.index_dir)
        if row == 600:
            mm.Loader(on_demand(recipe), workers=0, state=state)
    with pytest.raises(mm.RecipeError, match=f"shard {os.path.basename(path)} gives other documents"):
        mm.Loader(on_demand(recipe), workers=0, state=state)


def test_stored_row_counts_serve_a_partial_index_and_no_changed_block(recipe, packed_windows):
    def resume():
        packed_windows.clear()
        with mm.Loader(on_demand(recipe), workers=0, consumed=380) as loader:
            return next(loader), {place.block for place in packed_windows}

    assert resume()[1] == {0, 1, 2} and resume()[1] == {2}
    with open(file_of_row(recipe, 130), "r+") as file:  # of the same size, with a document fewer and one more
        size = len(file.read())
        file.seek(0)
        file.write(('{"text": "a"}\n' * 5).ljust(size - 1) + "\n")
    batch, planned = resume()
    assert min(planned) == 1 and resume()[1] == {max(planned)}
    assert_same(batch, complete(recipe)[380])


def test_megatrons_history_grows_in_whichever_process_reads(tmp_path, recipe):
    settings = {"seq_length": recipe.seq_length, "tokenizer": "bytes", "sources": "data", "index_dir": "new"}
    settings["shuffle"] = "shards"
    (tmp_path / "r.yaml").write_text(json.dumps(settings))
    dataset = start_run(tmp_path / "r.yaml", tmp_path / "run")
    pickle.loads(pickle.dumps(dataset))[300]
    [start] = json.loads((tmp_path / "run" / "mmdata_stream.json").read_text())["starts"]
    assert 96 <= sum(bool(digest) for _, digest in start["fingerprint"]["sources"]["data"]["shards"]) < SHARDS


@pytest.mark.parametrize(
    ("keys", "why", "count"),
    [
        ({"sources": ["data", "more"]}, "no `weight` are blended by their sizes", SHARDS + 1),
        ({"sources": [{"path": "data", "weight": 1}, {"path": "more", "weight": 1}]}, None, 33),
    ],
)
def test_a_recipe_that_needs_totals_says_so(tmp_path, recipe, caplog, keys, why, count):
    (write(tmp_path / "more", 0) / "x.jsonl").write_text('{"text": "more"}')
    settings = {"seq_length": 24, "tokenizer": "bytes", "sources": ["data"], "index_dir": recipe.index_dir}
    settings["shuffle"] = "shards"
    on_demand(mm.Recipe.from_dict(settings | keys, folder=tmp_path))
    assert indexes(recipe) == count and (why in caplog.text if why else not caplog.text)


def test_an_exclusion_and_show_index_only_the_first_block(tmp_path, recipe, capsys):
    [name] = complete(recipe)[600].documents
    settings = {"seq_length": 24, "tokenizer": "bytes", "sources": ["data"], "index_dir": recipe.index_dir}
    settings["shuffle"] = "shards"
    (tmp_path / "r.json").write_text(json.dumps(settings | {"exclude": [name]}))
    assert main(["show", str(tmp_path / "r.json"), "--row", "0"]) == 0 and indexes(recipe) == 32
    assert not on_demand(mm.Recipe.load(tmp_path / "r.json"))[600].loss_mask.any()


def test_a_slow_file_system_is_asked_about_many_shards_at_once(recipe, monkeypatch):
    stamped, threads = locate._look_at, set()

    def slowly(path):
        threads.add(threading.get_ident())
        time.sleep(0.03)
        return stamped(path)

    expected = complete(recipe)[0]
    monkeypatch.setattr(locate, "_look_at", slowly)
    assert_same(on_demand(recipe)[0], expected)
    assert len(threads) > 8
