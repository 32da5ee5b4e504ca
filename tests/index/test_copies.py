"""An index survives a copy of its data, and `mmdata index --prune` removes what nothing uses."""

import json
import os
import shutil

import pytest
from media_support import captioned, image_recipe, write_tar
from support import assert_same, take, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.encode.encoder import Encoder
from megatron_mmdata.plan import windows

TEXTS = [f"{number:05}" + "x" * 50 for number in range(5000)]


@pytest.fixture
def encoded(monkeypatch):
    """The names of the shards that are tokenized."""
    names, encode = set(), Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: names.add(os.path.basename(given[1].path)) or encode(*given))
    return names


def save_recipe(path, **keys):
    path.write_text(json.dumps({"seq_length": 64, "tokenizer": "bytes", "sources": ["data"], **keys}))
    return str(path)


@pytest.fixture
def original(tmp_path):
    write_parquet(tmp_path / "one" / "data" / "a.parquet", TEXTS[:9])
    (tmp_path / "one" / "data" / "b.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS[9:]))
    assert main(["index", save_recipe(tmp_path / "one" / "r.json")]) == 0
    return tmp_path / "one"


def copied(folder, name="two"):
    """With new times, as `cp -r` leaves them."""
    copy = shutil.copytree(folder, folder.with_name(name), copy_function=shutil.copyfile)
    for file in (copy / "data").glob("*.*"):
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))
    return copy


@pytest.mark.parametrize("read_only", [False, True])
def test_a_copy_and_its_copy_are_not_tokenized_and_resume(original, encoded, read_only):
    with mm.Loader(mm.Recipe.load(original / "r.json"), workers=0, consumed=7) as loader:
        state, expected = loader.state_dict(), next(loader)
    for name in ("two", "three"):
        original = copied(original, name)
        if read_only:
            (original / "data" / ".mmdata").chmod(0o555)
        assert_same(take(mm.Recipe.load(original / "r.json"), 1, state=state)[0], expected)
    assert not encoded


def test_a_copy_that_differs_in_one_byte_is_tokenized(original, encoded):
    file = (copy := copied(original)) / "data" / "b.jsonl"
    file.write_bytes(file.read_bytes().replace(b"02500x", b"02500y"))
    assert texts_of(mm.Recipe.load(copy / "r.json")) == [text.replace("02500x", "02500y") for text in TEXTS]
    assert encoded == {"b.jsonl"}


def test_a_damaged_index_is_not_adopted(original, encoded):
    for index in (copy := copied(original)).rglob("*.index"):
        index.write_bytes(b"?" + index.read_bytes()[1:])
    assert texts_of(mm.Recipe.load(copy / "r.json")) == TEXTS and len(encoded) == 2


def test_pictures_are_read_from_the_copy(tmp_path, encoded):
    (tmp_path / "one" / "data").mkdir(parents=True)
    expected = take(image_recipe(write_tar(tmp_path / "one" / "data" / "a.tar", captioned(range(9)))), 1)[0]
    copy = copied(tmp_path / "one")
    shutil.rmtree(tmp_path / "one")
    encoded.clear()
    assert_same(take(image_recipe(copy / "data" / "a.tar"), 1)[0], expected)
    assert not encoded


def test_pruning_keeps_what_any_of_the_recipes_uses(original, encoded, capsys, monkeypatch, packed_windows):
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", 100)
    copy = copied(original)
    folder = copy / "data" / ".mmdata"
    recipes = [str(copy / "r.json"), save_recipe(copy / "mlm.json", objective="mlm")]
    assert main(["index", *recipes, save_recipe(copy / "old.json", sources=[{"path": "data", "text": "text"}])]) == 0
    strangers = [folder / "notes.index", folder / f"{'a' * 32}.{'b' * 32}.partial", folder / f"{'c' * 32}.lock"]
    for path in strangers:
        path.touch()
    os.utime(strangers[2], (0, 0))
    before = set(folder.iterdir())

    def prune(*flags):
        capsys.readouterr()
        assert main(["index", "--prune", "--json", *flags, *recipes]) == 0
        return json.loads(capsys.readouterr().out)["pruned"]

    listed = prune("--dry-run")
    assert set(folder.iterdir()) == before
    assert prune() == listed | {"dry_run": False} and listed["bytes"] > sum(map(len, TEXTS))
    assert {str(path) for path in before - set(folder.iterdir())} == set(listed["files"])
    assert sorted(path.suffix for path in folder.iterdir()) == sorted(
        [*[".index"] * 4, *[".manifest", ".rows"] * 2, ".names", ".index", ".partial"]
    )
    encoded.clear(), packed_windows.clear()
    for name in recipes:
        take(mm.Recipe.load(name), 1, consumed=4000)
    assert not encoded and len(packed_windows) == 2 and not prune()["files"]
