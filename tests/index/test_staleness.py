"""An index follows the user's code, the files that the code reads, and the files that records name."""

import json
import os
import shutil

import numpy as np
import pytest
from media_support import IMAGE, flat, tone
from support import one_pass, recipe_for, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.encode import inputs
from megatron_mmdata.runtime.user_code import import_function

HERE = "import functools, importlib, pathlib\nHERE = pathlib.Path(__file__).parent\n"
USES = "def f(record): return {'text': record['text'] + word()}\n"
LAYOUTS = {
    "a sibling": {"prep.py": "from words import WORD\ndef word(): return WORD", "words.py": "WORD = '@'"},
    "an import inside a function": {
        "prep.py": "def word():\n  from lib import words\n  return words.WORD",
        "lib/words.py": "from .deep.er import WORD",
        "lib/deep/er.py": "WORD = '@'",
    },
    "a package's own code": {
        "prep.py": "import lib.empty\ndef word(): return lib.WORD",
        "lib/__init__.py": "WORD = '@'",
        "lib/empty.py": "",
    },
    "a computed import": {
        "prep.py": "def word(): return importlib.import_module('late' + '_words').WORD",
        "late_words.py": "WORD = '@'",
    },
    "a file that is read at import": {
        "prep.py": "from words import WORD\ndef word(): return WORD",
        "words.py": HERE + "WORD = (HERE / 'lists' / 'word.txt').read_text()",
        "lists/word.txt": "@",
    },
    "a file that is read once": {
        "prep.py": "@functools.cache\ndef word(): return (HERE / 'word.txt').read_text()",
        "word.txt": "@",
    },
}


def write(folder, files, word=""):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = text.replace("'@'", repr(word)) if text != "@" else word
        (folder / name).write_text(f"{HERE}{text}\n{USES}" if name == "prep.py" else text)


def mapped(folder, path="data", **keys):
    source = {"path": path, "map": "prep:f"}
    return mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", "sources": [source], **keys}, folder=folder)


def indexes_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.index")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_to_anything_that_a_map_loads_makes_a_new_index(tmp_path, layout):
    for name in "ab":
        write_parquet(tmp_path / f"data/{name}.parquet", [name])
    write(tmp_path, LAYOUTS[layout], "1")
    assert texts_of(mapped(tmp_path)) == ["a1", "b1"]
    before = indexes_in(tmp_path)
    assert texts_of(mapped(tmp_path)) == ["a1", "b1"] and indexes_in(tmp_path) == before
    write(tmp_path, {name: text for name, text in LAYOUTS[layout].items() if name != "prep.py"}, "2")
    assert texts_of(mapped(tmp_path)) == ["a2", "b2"]


def test_the_digest_holds_no_path_and_no_unrelated_file(tmp_path):
    write(tmp_path / "one", LAYOUTS["a file that is read at import"], "1")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    (tmp_path / "two/train.py").write_text("import prep")
    assert len({import_function("map", "prep:f", str(tmp_path / name)).digest for name in ("one", "two")}) == 1


def test_a_file_that_a_map_writes_is_no_input(tmp_path):
    write_parquet(tmp_path / "data/a.parquet", ["a"])
    count = "def word():\n  with open(HERE / 'log', 'a') as log: log.write('.')\n  return (HERE / 'log').read_text()"
    write(tmp_path, {"prep.py": count})
    assert texts_of(mapped(tmp_path)) == texts_of(mapped(tmp_path)) == ["a."]


@pytest.mark.parametrize("missing", [1, 20])
def test_a_map_that_missed_a_file_runs_again_once_it_is_there(tmp_path, missing):
    names = [f"{number}.note" for number in range(20)]
    write_parquet(tmp_path / "data/a.parquet", names)
    (tmp_path / "prep.py").write_text(HERE + "def f(record): return {'text': (HERE / record['text']).read_text()}")
    write(tmp_path, dict.fromkeys(names[missing:], "x"))
    if missing == 1:
        assert len(texts_of(mapped(tmp_path))) == 19
    else:
        with pytest.raises(mm.DataError, match="FileNotFoundError"):
            mm.Stream(mapped(tmp_path))
    write(tmp_path, dict.fromkeys(names[:missing], "x"))
    assert len(texts_of(mapped(tmp_path))) == 20


def test_failures_that_stopped_a_start_are_not_kept(tmp_path, monkeypatch):
    write_parquet(tmp_path / "data/a.parquet", ["a", "b"])
    write(tmp_path, {"prep.py": "import os\ndef word(): return os.environ['SOME_WORD']"})
    with pytest.raises(mm.DataError, match="KeyError"):
        mm.Stream(mapped(tmp_path))
    monkeypatch.setenv("SOME_WORD", "!")
    assert texts_of(mapped(tmp_path)) == ["a!", "b!"]


def captions(folder, names, field="image"):
    folder.mkdir(exist_ok=True)
    (path := folder / "a.jsonl").write_text("".join(json.dumps({field: name, "text": name}) + "\n" for name in names))
    return path


def placeholders(path, **keys):
    image = IMAGE | {"size": None, "buckets": [[8, 8], {"size": [8, 32], "tokens": 7}], "bucket_run": 1}
    batches = one_pass(recipe_for(path, image=image, **keys))
    return sum(int((batch.input_ids == IMAGE["token_id"]).sum()) for batch in batches)


def test_an_index_follows_the_pictures_that_records_name(tmp_path):
    path = captions(tmp_path, ["a.bmp", "b.bmp", "c.bmp"])
    (tmp_path / "a.bmp").write_bytes(flat(1, (16, 16), "BMP"))
    (tmp_path / "b.bmp").write_bytes(b"not yet a picture")
    assert placeholders(path, max_bad=1) == 3
    (tmp_path / "b.bmp").write_bytes(flat(1, (16, 16), "BMP"))
    assert placeholders(path) == 3 + 3
    (tmp_path / "c.bmp").write_bytes(flat(1, (16, 16), "BMP"))
    assert placeholders(path) == 3 + 3 + 3

    before = (tmp_path / "a.bmp").stat()
    (tmp_path / "a.bmp").write_bytes(flat(1, (32, 8), "BMP"))
    os.utime(tmp_path / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tmp_path / "a.bmp").stat().st_size == before.st_size and placeholders(path) == 7 + 3 + 3


def test_two_datasets_with_the_same_records_keep_their_own_pictures(tmp_path):
    for name, size in {"square": (16, 16), "wide": (64, 16)}.items():
        captions(tmp_path / name, ["a.png"])
        (tmp_path / name / "a.png").write_bytes(flat(1, size))
    found = [
        placeholders(tmp_path / name / "a.jsonl", index_dir=str(tmp_path / "i")) for name in ("square", "wide") * 2
    ]
    assert found == [3, 7, 3, 7]


def test_an_index_follows_a_small_array_that_it_has_copied(tmp_path):
    recipe = recipe_for(captions(tmp_path, ["a.npy"], "latent"), source={"keep": "latent"})
    for value in (1, 2):
        np.save(tmp_path / "a.npy", np.full(3, value))
        assert one_pass(recipe)[0].fields["latent"].tolist() == [[value] * 3]


def test_training_stops_at_a_replaced_file_that_the_start_did_not_look_at(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.setattr(inputs, "SAMPLE_OF_SOURCE", 1)
    monkeypatch.setattr(inputs, "MIN_SAMPLE", 1)
    recipe = recipe_for(captions(tmp_path, ["a.wav", "b.wav"], "audio"), audio={}, seq_length=4096)
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).write_bytes(tone(16000, 0.2)[0])
    before = len(one_pass(recipe)[0].media["audio_token_index"].ge(0).nonzero())
    (tmp_path / "b.wav").write_bytes(tone(16000, 0.6)[0])
    with pytest.raises(mm.DataError, match=r"b\.wav has changed since it was indexed"):
        one_pass(recipe)
    assert len(one_pass(recipe)[0].media["audio_token_index"].ge(0).nonzero()) == 2 * before
