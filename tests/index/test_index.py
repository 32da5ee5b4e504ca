import os
import shutil
import sys

import numpy as np
import pytest
import torch
from media_support import IMAGE, captioned, flat, levels_in, write_tar
from support import TESTS, assert_same, one_pass, recipe_for, run, take, texts_of, torchrun, write_parquet

import megatron_mmdata as mm
from megatron_mmdata import _native


def index_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.index")}


def test_the_index_is_built_once_beside_the_data(tmp_path, capsys):
    path = write_parquet(tmp_path / "a.parquet", ["abc", "de"])
    before = path.read_bytes(), path.stat().st_mtime_ns
    mm.Stream(recipe_for(path))
    assert not capsys.readouterr().err
    built = index_files(tmp_path / ".mmdata")
    mm.Stream(recipe_for(path, seq_length=8, seed=5, packing="concat", source={"weight": 3}))
    assert len(built) == 1 and index_files(tmp_path) == built and not capsys.readouterr().err
    mm.Stream(recipe_for(path, objective="mlm"))
    assert len(index_files(tmp_path)) == 2
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before


def test_where_the_index_goes(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "data" / "a.parquet", ["abc"])
    path.parent.chmod(0o555)
    mm.Stream(recipe_for(path))
    assert os.listdir(path.parent) == ["a.parquet"] and index_files(tmp_path / ".cache")
    monkeypatch.setenv("MMDATA_INDEX_DIR", str(tmp_path / "env"))
    mm.Stream(recipe_for(path, index_dir=str(tmp_path / "key")))
    assert index_files(tmp_path / "key") and not (tmp_path / "env").exists()
    mm.Stream(recipe_for(path))
    assert index_files(tmp_path / "env")
    with pytest.raises(mm.DataError, match=r"read-only.*index_dir"):
        mm.Stream(recipe_for(path, index_dir=str(path.parent / "index")))


def test_a_replaced_shard_is_indexed_again(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", ["old"])
    assert texts_of(recipe_for(path)) == ["old"]
    times = path.stat()
    write_parquet(path, ["new"])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert texts_of(recipe_for(path)) == ["new"]


def test_copied_data_gives_the_same_stream(tmp_path):
    for number in range(3):
        write_parquet(tmp_path / "here" / "web" / f"{number}.parquet", [f"{number} {n}" for n in range(40)])
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    here, there = (recipe_for(tmp_path / place / "web/*.parquet", objective="mlm") for place in ("here", "there"))
    for one, other in zip(take(here, 40), take(there, 40), strict=True):
        assert_same(one, other)
    assert mm.Loader(here).state_dict() == mm.Loader(there).state_dict()


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[8:], lambda data: b""])
def test_a_half_written_index_is_built_again(tmp_path, spoil):
    recipe = recipe_for(write_parquet(tmp_path / "a.parquet", ["abc"]))
    mm.Stream(recipe)
    [file] = index_files(tmp_path)
    file.write_bytes(spoil(file.read_bytes()))
    assert texts_of(recipe) == ["abc"]


def test_an_edited_map_makes_a_new_index(tmp_path):
    write_parquet(tmp_path / "a.parquet", ["abc"])
    (tmp_path / "r.yaml").write_text("{seq_length: 8, tokenizer: bytes, sources: [{path: a.parquet, map: 'prep:f'}]}")
    for repeats, tokens in (("1", 4), ("1 + 1", 7)):
        (tmp_path / "prep.py").write_text(f"def f(record): return {{'text': record['text'] * ({repeats})}}")
        assert f"{tokens} tokens" in run([sys.executable, "-m", "megatron_mmdata", "index", tmp_path / "r.yaml"])


def test_a_source_of_more_than_2_to_the_31_tokens(tmp_path):
    offsets = np.array([0, 2**31 - 1, 2**32 - 2, 2**32 + 7, 2**32 + 10])
    tokens = np.memmap(tmp_path / "sparse", np.uint16, "w+", shape=(offsets[-1],))
    tokens[-12:] = range(1, 13)
    block = _native.Block([_native.Shard(tokens, offsets)], (0, 2**32), 2**20, _native.Overlong.split, False)
    window = block.in_order(0)
    assert len(window) == 2 * 2048 + 2 and window.segments(2047) == [(0, 0, 2**31 - 2**20, 2**20 - 1)]
    words, spans, *_ = _native.gather(_native.Layout(2**20, 1, 1, True, True, 99, []), [(window, 4096, 2)], 0)
    assert torch.from_dlpack(words)[spans * _native.SPAN_WORDS :].tolist() == list(range(1, 13))


@pytest.mark.launch
def test_indexing_outlasts_the_process_groups_time_out(tmp_path):
    for number in range(3):
        write_parquet(tmp_path / "data" / f"{number}.parquet", [f"shard {number}"])
    torchrun(2, TESTS / "ranks" / "slow_index.py", tmp_path)
    assert sorted((tmp_path / "mapped").read_text().splitlines()) == ["shard 0", "shard 1", "shard 2"]
    assert_same(*(torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)))


@pytest.mark.parametrize("first", [None, IMAGE | {"size": 4}])
def test_a_media_section_does_not_tokenize_plain_text_again(tmp_path, first):
    write_parquet(tmp_path / "a.parquet", ["plain", "text"])
    write_tar(tmp_path / "b.tar", captioned([7]))
    (tmp_path / "a.png").write_bytes(flat(9))
    (tmp_path / "c.jsonl").write_text('{"text": "no picture"}\n' * 2000 + '{"text": "late", "image": "a.png"}')
    settings = {"seq_length": 16, "tokenizer": "bytes", "sources": ["a.parquet", "b.tar", "c.jsonl"]}
    before = mm.Stream(mm.Recipe.from_dict(settings | {"image": first}, folder=tmp_path)).shards
    files = {file: file.stat().st_ino for file in tmp_path.rglob("*.index")}
    recipe = mm.Recipe.from_dict(settings | {"image": IMAGE}, folder=tmp_path)
    after = mm.Stream(recipe).shards
    assert [name for name in after if after[name][0].index == before[name][0].index] == ["a.parquet"]
    assert len(list(tmp_path.rglob("*.index"))) == 5 and all(file.stat().st_ino == files[file] for file in files)
    assert sorted(level for batch in one_pass(recipe) for level in levels_in(batch)) == [7, 9]
