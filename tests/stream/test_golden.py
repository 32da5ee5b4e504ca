"""The stream is a stored format: checkpoints resume on it. A digest here may never change."""

import hashlib
import json

import pytest
from support import TESTS, assert_same, take, write_parquet

import megatron_mmdata as mm

WEB, DNA = {"path": "web"}, {"path": "dna.parquet"}
CASES = {
    "packed": ({"sources": [WEB]}, {}),
    "concat at cp 2": ({"sources": [WEB], "packing": "concat"}, {"topology": mm.Topology(cp_rank=1, cp_size=2)}),
    "padded": ({"sources": [WEB], "layout": "bshd", "overlong": "truncate", "seed": 7}, {}),
    "tight": ({"sources": [WEB], "packing": "none", "pad": "tight", "overlong": "drop"}, {}),
    "weighted": (
        {"sources": [WEB | {"weight": 0.7}, DNA | {"weight": 0.2}, {"path": "synthetic:text", "weight": 0.1}]},
        {},
    ),
    "phases": (
        {
            "sources": [WEB, DNA | {"weight": 0}],
            "exclude": [f"web/1.parquet:{number}" for number in range(0, 200, 2)],
            "phases": [
                {"from_row": 10_003, "weights": {"web": 1, "dna.parquet": 2}},
                {"from_row": 500_010, "weights": {"web": 0}, "exclude": [f"dna.parquet:{n}" for n in range(99)]},
            ],
        },
        {},
    ),
    "by rows": ({"sources": [WEB, DNA], "split": {"valid": 0.1, "test": 0.1}}, {}),
    "valid": ({"sources": [WEB, DNA], "split": {"valid": 0.1}, "objective": "mlm"}, {"split": "valid"}),
    "codon mlm": ({"sources": [DNA], "tokenizer": "codon", "objective": "mlm", "overlong": "split"}, {}),
    "protein mlm": ({"sources": [DNA], "tokenizer": "protein", "objective": "mlm"}, {}),
    "many windows": ({"sources": ["synthetic:codon"], "tokenizer": "codon", "objective": "mlm", "seq_length": 512}, {}),
    "many shards": ({"sources": ["tiny"], "seq_length": 16}, {}),
    "many blocks": ({"sources": ["blocks"], "tokenizer": {"vocab_size": 256}, "seq_length": 8}, {}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Data made of hashes, so that it does not depend on any library's random numbers."""
    import numpy as np
    import pyarrow as pa

    folder = tmp_path_factory.mktemp("golden")

    def noise(*key, size):
        return hashlib.shake_128(repr(key).encode()).digest(size)

    def text(letters, *key):
        return "".join(letters[byte % len(letters)] for byte in noise(*key, size=3 + noise(*key, size=1)[0]))

    for shard in range(3):
        write_parquet(folder / "web" / f"{shard}.parquet", [text("abcdé ", shard, n) for n in range(200)])
    write_parquet(folder / "dna.parquet", [text("ACGT" * 9 + "N", n) for n in range(300)])
    (folder / "tiny").mkdir()
    for shard in range(550):
        (folder / "tiny" / f"{shard:03}.jsonl").write_text(json.dumps({"text": text("abc", shard) * 9}))
    for shard in range(70):
        lengths = np.frombuffer(noise("lengths", shard, size=31000), np.uint8) % 4 + 1
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype(np.int32)
        ids = np.frombuffer(noise("ids", shard, size=int(offsets[-1])), np.uint8)
        write_parquet(folder / "blocks" / f"{shard:02}.parquet", ids=pa.ListArray.from_arrays(offsets, ids))
    return folder


def recipe_of(name, folder):
    return mm.Recipe.from_dict({"seq_length": 64, "tokenizer": "bytes", **CASES[name][0]}, folder=folder)


def as_released(name, folder):
    """Returns the recipe with the keys that CHANGELOG.md lists for repeating an earlier run."""
    settings = {"seq_length": 64, "tokenizer": "bytes", **CASES[name][0]}
    settings |= {"shuffle": "shards", "exclude_keeps_inputs": True}
    settings["split"] = {**settings.get("split", {}), "by": "position"}
    if settings.get("objective") == "mlm":
        settings.setdefault("overlong", "truncate")
    elif settings["tokenizer"] == "bytes":
        settings |= {"bos": False, "eos": True}
    return mm.Recipe.from_dict(settings, folder=folder)


def observe(name, folder):
    recipe, options, digest = as_released(name, folder), CASES[name][1], hashlib.sha256()
    for consumed in (0, 30_000, 500_000, 900_000):
        for batch in take(recipe, 4, micro_batch_size=8, consumed=consumed, **options):
            for field in ("input_ids", "labels", "position_ids", "cu_seqlens", "cu_seqlens_padded"):
                digest.update(getattr(batch, field).numpy().tobytes())
    return digest.hexdigest()[:24]


GOLDEN = json.loads((TESTS / "golden" / "streams.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_the_stream_is_unchanged(name, folder):
    assert observe(name, folder) == GOLDEN[name]


def test_a_stored_state_resumes(folder):
    state = json.loads((TESTS / "golden" / "state_v1.json").read_text())
    [resumed] = take(recipe_of("phases", folder), 1, state=state, micro_batch_size=64)
    [expected] = take(as_released("phases", folder), 1, consumed=12345, micro_batch_size=64)
    assert_same(resumed, expected)
