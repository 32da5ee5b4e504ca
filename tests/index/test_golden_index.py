"""A stored index may be the only copy of a corpus, so every later version must open it and give the same rows.

golden_index.tar.xz has the index of some files that are not in it, two states, and their rows. Never make it
again: a new format gets a second archive, which `python tests/index/test_golden_index.py FILE` writes.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import take, texts_of, unpack, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

ARCHIVE = Path(__file__).with_name("golden_index.tar.xz")
PAGES = [f"page {number} " + "é" * (number % 50) for number in range(120)]
NOTES = [f"note {number}" for number in range(150)]
RECIPE = {
    "seq_length": 128,
    "tokenizer": "bytes",
    "index_dir": "index",
    "split": {"valid": 0.1},
    "sources": [
        {"path": "pages/*.parquet", "name": "pages", "weight": 3},
        {"path": "notes", "weight": 1, "unit_bytes": 2000, "where": ["n", ">=", 10], "keep": ["n"]},
    ],
}


def first_rows(folder):
    recipe = mm.Recipe.load(folder / "recipe.json")
    states = json.loads((folder / "states.json").read_text())  # These keep the rows if a default changes.
    return {
        split: [
            [batch.input_ids.flatten().tolist(), batch.documents]
            for batch in take(recipe, 12, split=split, state=state)
        ]
        for split, state in states.items()
    }


def test_the_stored_index_opens_without_its_files_and_gives_its_rows(tmp_path):
    unpack(ARCHIVE, tmp_path)
    assert first_rows(tmp_path) == json.loads((tmp_path / "rows.json").read_text())
    recipe = mm.Recipe.load(tmp_path / "recipe.json")
    assert sorted(texts_of(recipe) + texts_of(recipe, "valid")) == sorted(PAGES + NOTES[10:])


def write_archive(path):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(2):
            write_parquet(folder / "pages" / f"{number}.parquet", PAGES[number::2])
        (folder / "notes").mkdir()
        lines = [json.dumps({"text": text, "n": number}) + "\n" for number, text in enumerate(NOTES)]
        (folder / "notes" / "a.jsonl").write_text("".join(lines))
        (folder / "recipe.json").write_text(json.dumps(RECIPE))
        assert main(["index", "--prune", str(folder / "recipe.json")]) == 0
        recipe = mm.Recipe.load(folder / "recipe.json")
        states = {split: mm.Loader(recipe, split=split, workers=0).state_dict() for split in ("train", "valid")}
        (folder / "states.json").write_text(json.dumps(states))
        (folder / "rows.json").write_text(json.dumps(first_rows(folder)))
        with tarfile.open(path, "w:xz") as archive:
            for file in [*sorted(folder.glob("*.json")), *sorted((folder / "index").iterdir())]:
                archive.add(file, str(file.relative_to(folder)))


if __name__ == "__main__":
    write_archive(sys.argv[1])
