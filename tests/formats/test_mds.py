"""Shards that Mosaic's own writer has made."""

import importlib
import os
import sys
import types

import numpy as np
import pytest
from media_support import captioned, image_recipe, write_tar
from PIL import Image
from support import assert_same, documents_of, one_pass, recipe_for, texts_of

import megatron_mmdata as mm

TEXTS = [f"text é {number}" for number in range(200)]


@pytest.fixture
def write(monkeypatch):
    """Only the writer is imported: the whole package needs every cloud's client."""
    if not (folder := os.environ.get("MOSAIC_STREAMING")):
        pytest.skip("MOSAIC_STREAMING, a folder with that package and its compressors, is not set")
    monkeypatch.syspath_prepend(folder)
    for name in ("streaming", "streaming.base"):
        monkeypatch.setitem(sys.modules, name, package := types.ModuleType(name))
        package.__path__ = [os.path.join(folder, *name.split("."))]
    writer = importlib.import_module("streaming.base.format.mds.writer").MDSWriter

    def write(path, columns, rows, **options):
        with writer(out=str(path), columns=columns, size_limit=2000, **options) as shards:
            for row in rows:
                shards.write(row)
        return path

    return write


@pytest.mark.parametrize("compression", [None, "zstd", "gz", "bz2"])
def test_text_in_folders_of_splits(tmp_path, caplog, write, compression):
    columns = {"text": "str", "n": "int", "meta": "json", "score": "float32", "any": "pkl", "big": "str_int"}
    rows = [{"text": text, "n": 1, "meta": {"a": [1]}, "score": 0.5, "any": {1}, "big": 10**30} for text in TEXTS]
    train = write(tmp_path / "train", columns, rows[:150], compression=compression)
    write(tmp_path / "val", columns, rows[150:], compression=compression)
    recipe = recipe_for(tmp_path)
    assert texts_of(recipe) == sorted(TEXTS[:150]) and texts_of(recipe, "valid") == TEXTS[150:] and not caplog.text
    first = min(train.glob("shard.*"))
    (train / first.name.replace("00000", "00099")).write_bytes(first.read_bytes())
    assert texts_of(recipe_for(train)) == sorted(TEXTS[:150])
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(mm.DataError, match=r"shard\.00000.* is damaged"):
        mm.Stream(recipe)


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:int32", "ndarray:int32:3"])
def test_ids(tmp_path, write, encoding):
    documents = [[n, n + 1, 70_000] for n in range(1, 99)]
    write(tmp_path / "a", {"tokens": encoding}, [{"tokens": np.array(ids, np.int32)} for ids in documents])
    assert documents_of(recipe_for(tmp_path / "a", {"vocab_size": 70_001})) == documents


def test_what_cannot_be_read_is_refused(tmp_path, write):
    write(tmp_path / "a", {"tokens": "bytes"}, [{"tokens": np.arange(9).tobytes()}])
    with pytest.raises(mm.RecipeError, match=r"ids as bytes.*np\.frombuffer"):
        mm.Stream(recipe_for(tmp_path / "a"))
    write(tmp_path / "b", {"text": "str"}, [{"text": "a"}], compression="br")
    with pytest.raises(mm.DataError, match="compressed with zstd"):
        mm.Stream(recipe_for(tmp_path / "b"))


@pytest.mark.parametrize("encoding", ["png", "pil", "list[png]"])
def test_pictures_give_the_rows_of_a_tar(tmp_path, write, encoding):
    members = captioned(range(0, 50, 10))
    (tmp_path / "a.png").write_bytes(b"")
    rows = []
    for (_, picture), (_, text) in zip(members[::2], members[1::2], strict=True):
        (tmp_path / "a.png").write_bytes(picture)
        image = Image.open(tmp_path / "a.png").copy()
        rows.append({"image": [image] if "list" in encoding else image, "text": text})
    sets = write(tmp_path / "a", {"image": encoding, "text": "str"}, rows), write_tar(tmp_path / "a.tar", members)
    for ours, theirs in zip(*(one_pass(image_recipe(path, source={"name": "s"})) for path in sets), strict=True):
        assert_same(ours, theirs)
