"""The rows of `shuffle: corpus`, and the form of a position. Saved runs rest on these digests, which never change."""

import hashlib
import json

from support import take

import megatron_mmdata as mm


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def test_the_rows_of_the_default_shuffle_never_change(tmp_path):
    for folder, numbers in {"web": range(9), "new": range(9, 11), "code": range(11, 12)}.items():
        (tmp_path / folder).mkdir()
        for number in numbers:
            texts = [f"{number}/{line} " + "text " * (line * line % 19) for line in range(60 + 9 * number)]
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
            (tmp_path / folder / f"{number:02}.jsonl").write_text(lines)
    settings = {
        "seq_length": 128,
        "tokenizer": "bytes",
        "split": {"valid": 0.1},
        "sources": [{"path": "web", "weight": 4, "unit_bytes": 200}, {"path": "code", "weight": 1}],
        "phases": [
            {"from_row": 50, "add": {"web": "new"}},
            {"from_row": 90, "exclude": ["web/03.jsonl"]},
            {"from_row": 300, "seq_length": 256},
        ],
    }
    recipe = mm.Recipe.from_dict(settings, folder=tmp_path)
    stream = mm.Stream(recipe, indexing="all")
    positions = [stream.plan.position(rows) for rows in (40, 100, 310, 500)]
    places = [position["subsets"][1]["standing"]["bookmark"] for position in positions]
    assert [(place["epoch"], place["block"]) for place in places] == [(0, 0), (0, 0), (0, 1), (1, 0)]
    found = {
        "train": digest([stream[row].input_ids.tolist() for row in range(500)]),
        "valid": digest([batch.input_ids.tolist() for batch in take(recipe, 80, split="valid")]),
        "positions": digest(positions),
    }
    assert found == {"train": "c2d60cfc", "valid": "f5645dbb", "positions": "fcc1b0d5"}
