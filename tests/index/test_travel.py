"""The same content is tokenized once, an index stands in for text that is gone, and never for text that has changed."""

import builtins
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
from media_support import IMAGE, captioned, flat, levels_in, write_tar
from support import assert_same, one_pass, take, texts_of, write_bin, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.encode.encoder import Encoder
from megatron_mmdata.formats import token_files
from megatron_mmdata.index import units
from megatron_mmdata.storage import stores

TEXTS = [f"{number:04} " + "x" * 40 for number in range(400)]


@pytest.fixture
def encoded(monkeypatch):
    """The name of the file of each batch that is tokenized."""
    names, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda *given: names.append(os.path.basename(given[1].path)) or encode(*given)
    )
    return names


def write_lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def saved(folder, source=None, name="r.json", **keys):
    """Saves a recipe for `data/`, whose files have several units, and returns its path."""
    folder.mkdir(exist_ok=True)
    sources = [{"path": "data", "unit_bytes": 4000, **(source or {})}]
    (folder / name).write_text(json.dumps({"seq_length": 64, "tokenizer": "bytes", "sources": sources, **keys}))
    return folder / name


def indexed(folder, source=None, **keys):
    write_parquet(folder / "data" / "a.parquet", TEXTS[:100])
    write_lines(folder / "data" / "b.jsonl", TEXTS[100:])
    path = saved(folder, source, **keys)
    assert main(["index", str(path)]) == 0
    return path


def texts(path, split="train"):
    return texts_of(mm.Recipe.load(path), split)


def remove_text(folder):
    for path in (folder / "data").glob("*.*"):
        if path.is_file():
            path.unlink()


def test_content_under_other_names_in_another_folder_is_not_tokenized(tmp_path, encoded):
    index_dir = str(tmp_path / "index")
    indexed(tmp_path / "one", index_dir=index_dir)
    write_parquet(tmp_path / "two" / "data" / "x.pq", text=TEXTS[:100])
    write_lines(tmp_path / "two" / "data" / "deep" / "y.ndjson", TEXTS[100:])
    encoded.clear()
    assert texts(saved(tmp_path / "two", index_dir=index_dir)) == TEXTS and not encoded


def test_a_store_that_cannot_be_written_serves_a_copy(tmp_path, encoded):
    indexed(tmp_path / "one", index_dir=str(tmp_path / "index"))
    (tmp_path / "index").chmod(0o555)
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    encoded.clear()
    assert texts(copy / "r.json") == TEXTS and not encoded


def test_a_warm_start_opens_no_data_file(tmp_path, monkeypatch):
    path, opened, real = indexed(tmp_path, {"path": "data/*.*"}), [], builtins.open
    monkeypatch.setattr(
        builtins, "open", lambda name, *more, **keys: opened.append(str(name)) or real(name, *more, **keys)
    )
    take(mm.Recipe.load(path), 3)
    assert [name for name in opened if name.endswith(".index")]
    assert not [name for name in opened if name.endswith((".parquet", ".jsonl"))]


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ({}, {}),
        ({"path": "data/*.*"}, {"index_dir": "index"}),
        ({"path": ["data/a.parquet", "data/b.jsonl"], "where": ["text", ">", "0007"]}, {"shuffle": "shards"}),
        ({"path": "data/{a.parquet,b.jsonl}"}, {"split": {"valid": 0.2, "by": "position"}}),
    ],
)
def test_text_trains_and_resumes_without_its_files_also_after_a_move(tmp_path, source, keys):
    recipe = mm.Recipe.load(indexed(tmp_path / "one", source, **keys))
    with mm.Loader(recipe, workers=0, consumed=7) as loader:
        state, expected = loader.state_dict(), next(loader)
    names = expected.documents
    remove_text(tmp_path / "one")
    assert_same(take(recipe, 1, state=state)[0], expected)
    (tmp_path / "one").rename(tmp_path / "two")
    [batch] = take(mm.Recipe.load(tmp_path / "two" / "r.json"), 1, state=state)
    assert_same(batch, expected)
    assert batch.documents == names and main(["index", "--prune", str(tmp_path / "two" / "r.json")]) == 0
    assert_same(take(mm.Recipe.load(tmp_path / "two" / "r.json"), 1, state=state)[0], expected)


def test_files_that_are_there_decide(tmp_path):
    path = indexed(tmp_path)
    (tmp_path / "data" / "a.parquet").unlink()
    with pytest.raises(mm.DataError, match=r"a\.parquet went after `mmdata index`, but other files are there"):
        texts(path)
    assert main(["index", str(path)]) == 0 and texts(path) == TEXTS[100:]
    write_lines(tmp_path / "data" / "b.jsonl", TEXTS[:300])
    assert texts(path) == TEXTS[:300]
    remove_text(tmp_path)  # What `mmdata index` saw is now out of date.
    with pytest.raises(mm.DataError, match="holds no data"):
        texts(path)


def test_files_that_go_one_by_one_lose_nothing(tmp_path):
    path = indexed(tmp_path)
    (tmp_path / "data" / "a.parquet").unlink()
    assert main(["check", str(path)]) == 1
    remove_text(tmp_path)
    assert texts(path) == TEXTS


def test_a_shard_that_is_excluded_and_deleted_keeps_its_index_for_a_resume(tmp_path):
    write_parquet(tmp_path / "data" / "c.parquet", ["more"])
    path = indexed(tmp_path, split={"valid": 0.1})
    state = mm.Loader(mm.Recipe.load(path), workers=0, consumed=7).state_dict()
    saved(tmp_path, split={"valid": 0.1}, phases=[{"from_row": 7, "exclude": ["data/a.parquet"]}])
    expected = take(mm.Recipe.load(path), 9, state=state)
    (tmp_path / "data" / "a.parquet").unlink()
    assert texts(path, "valid") and main(["index", "--prune", str(path)]) == 0
    for batch, other in zip(take(mm.Recipe.load(path), 9, state=state), expected, strict=True):
        assert_same(batch, other)


def test_no_index_stands_in_while_one_named_file_is_there(tmp_path):
    path = indexed(tmp_path, {"path": ["data/a.parquet", "data/b.jsonl"]})
    (tmp_path / "data" / "a.parquet").unlink()
    with pytest.raises(mm.DataError, match=r"a\.parquet matches no file"):
        texts(path)


@pytest.mark.parametrize(
    ("source", "keys"),
    [({"path": "dta"}, {}), ({"text": "body"}, {}), ({}, {"eos": False}), ({"where": ["a", "==", 1]}, {})],
)
def test_no_index_stands_in_for_another_path_or_other_tokens(tmp_path, source, keys):
    indexed(tmp_path, index_dir="index")
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(mm.DataError, match="matches no file"):
        texts(saved(tmp_path, source, index_dir="index", **keys))


def test_no_index_stands_in_for_the_same_path_of_another_project(tmp_path, monkeypatch):
    monkeypatch.setenv("MMDATA_INDEX_DIR", str(tmp_path / "index"))
    indexed(tmp_path / "one")
    with pytest.raises(mm.DataError, match="matches no file"):
        texts(saved(tmp_path / "two"))


def test_no_index_stands_in_for_files_that_training_reads(tmp_path):
    write_tar(tmp_path / "data" / "a.tar", captioned(range(3)))
    path = saved(tmp_path, image=IMAGE)
    assert main(["index", str(path)]) == 0
    remove_text(tmp_path)
    with pytest.raises(mm.DataError, match="holds no data"):
        mm.Stream(mm.Recipe.load(path))


def test_pruning_keeps_the_only_copy_of_a_corpus_that_it_was_not_told_of(tmp_path):
    index_dir = str(tmp_path / "index")
    only_copy = indexed(tmp_path / "one", {"where": ["text", ">", "0007"]}, index_dir=index_dir)
    shutil.rmtree(tmp_path / "one" / "data")
    write_lines(tmp_path / "two" / "data" / "c.jsonl", ["other"])
    assert main(["index", "--prune", str(saved(tmp_path / "two", index_dir=index_dir))]) == 0
    assert texts(only_copy) == TEXTS[7:]


def test_a_second_bucket_is_not_tokenized_and_a_new_node_needs_neither(tmp_path, seaweed, bucket, encoded, monkeypatch):
    write_lines(tmp_path / "a.jsonl", TEXTS)
    first, second = (f"{seaweed.new_folder()}/{name}.jsonl" for name in "ab")
    for url in (first, second):
        seaweed.put(url, (tmp_path / "a.jsonl").read_bytes())
        encoded.clear()
        path = saved(tmp_path, {"path": url}, index_dir=bucket)
        assert main(["index", str(path)]) == 0 and bool(encoded) == (url == first)
        stores.delete(url)
    monkeypatch.setenv("MMDATA_CACHE_DIR", str(tmp_path / "new-node"))
    assert texts(path) == TEXTS and not encoded


# Damage


def overwrite(path, offset, data):
    """Changes a file as a failing disk would, which leaves its time."""
    times = path.stat()
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset % times.st_size)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("suffix", ["index", "filter", "manifest", "entry"])
@pytest.mark.parametrize("offset", [3, 90, -40])
def test_a_damaged_file_is_made_again(tmp_path, suffix, offset):
    path = indexed(tmp_path, {"where": ["text", ">", "0007"]})
    for file in sorted(tmp_path.rglob(f"*.{suffix}")):
        overwrite(file, offset, b"\xff\x01")
    assert texts(path) == TEXTS[7:]


def test_only_the_damaged_unit_is_built_again_even_past_a_folder_that_cannot_be_written(tmp_path, encoded):
    path = indexed(tmp_path)
    first, second, *_ = sorted(tmp_path.rglob("*.index"))
    shutil.copyfile(second, first)  # It is sound in itself, but another unit's.
    overwrite(second, 50, bytes(8))
    first.parent.chmod(0o555)
    encoded.clear()
    assert texts(path) == TEXTS and len(encoded) == 2


def test_damage_stops_a_run_whose_files_are_gone(tmp_path):
    path = indexed(tmp_path)
    remove_text(tmp_path)
    overwrite(min(tmp_path.rglob("*.index")), 50, bytes(8))
    with pytest.raises(mm.DataError, match=r"\.index in .* is missing or damaged\. That file is gone too"):
        texts(path)


def test_zeros_in_a_bin_that_indexing_has_not_seen_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "PROBES", 2)
    (tmp_path / "data").mkdir()
    write_bin(tmp_path / "data" / "a", [[7] * 50] * 8000, np.uint16)
    path = saved(tmp_path, {"unit_bytes": 10**6}, tokenizer={"vocab_size": 9})
    assert main(["index", str(path)]) == 0
    overwrite(tmp_path / "data" / "a.bin", 400_000, bytes(4096))
    with pytest.raises(mm.DataError, match=r"a\.bin is damaged.*zero bytes"):
        take(mm.Recipe.load(path), 1)


@pytest.mark.parametrize("is_sampled", [True, False])
def test_an_index_follows_the_pictures_that_its_records_name(tmp_path, monkeypatch, is_sampled):
    def levels(folder):
        return sorted(level for batch in one_pass(mm.Recipe.load(folder / "r.json")) for level in levels_in(batch))

    for folder, names in (("one", "ab"), ("two", "b")):
        (data := tmp_path / folder / "data").mkdir(parents=True)
        (data / "a.jsonl").write_text("".join(json.dumps({"text": "a", "image": f"{n}.png"}) + "\n" for n in "ab" * 20))
        for name in names:
            (data / f"{name}.png").write_bytes(flat(ord(name)))
        saved(tmp_path / folder, {"unit_bytes": 400}, image=IMAGE, index_dir=str(tmp_path / "index"), max_bad=1)
    assert levels(tmp_path / "one") == [97] * 20 + [98] * 20 and levels(tmp_path / "two") == [98] * 20
    (tmp_path / "two" / "data" / "a.png").write_bytes(flat(5))
    if not is_sampled:
        monkeypatch.setattr(units, "SAMPLED_UNITS", 0)
        with pytest.raises(mm.DataError, match="no longer gives the documents that were indexed"):
            levels(tmp_path / "two")
    assert levels(tmp_path / "two") == [5] * 20 + [98] * 20 and levels(tmp_path / "one") == [97] * 20 + [98] * 20


# Who may read it


@pytest.fixture
def public_folder():
    """A folder that anyone can reach, unlike those of pytest."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    folder.chmod(0o755)
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)
    shutil.rmtree(folder)


def modes_in(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("path", "mode", "expected"),
    [
        ("data/b.jsonl", 0o644, 0o644),
        ("data/b.jsonl", 0o640, 0o640),
        ("data/b.jsonl", 0o600, 0o600),
        ("data", 0o750, 0o640),
        ("data", 0o700, 0o600),
    ],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_an_index_is_no_more_readable_than_its_source(public_folder, path, mode, expected, is_late):
    write_lines(public_folder / "data" / "b.jsonl", TEXTS)
    recipe = saved(public_folder, {"where": ["text", ">", "0007"]}, index_dir="index")
    if is_late:
        texts(recipe)
    (public_folder / path).chmod(mode)
    assert texts(recipe) == TEXTS[7:] and modes_in(public_folder / "index") == {expected}
    assert is_late or (public_folder / "index").stat().st_mode & 0o044 == expected & 0o044
