"""Real Megatron-Core models under torchrun."""

import importlib.util
import json
import random

import pytest
import yaml
from media_support import IMAGE, captioned, write_tar
from record_support import write
from support import TESTS, torchrun, write_parquet

RECIPES = {
    "packed": {},
    "padded": {"layout": "bshd"},
    "packed mlm": {"objective": "mlm"},
    "padded mlm": {"objective": "mlm", "layout": "bshd"},
    "tight": {"packing": "none", "pad": "tight"},
}


def losses_of(folder, ranks, layouts, script="layouts.py"):
    torchrun(ranks, TESTS / "ranks" / script, folder, *layouts, fork=True)
    return {layout: json.loads((folder / f"{layout}.json").read_text()) for layout in layouts}


@pytest.mark.launch
@pytest.mark.megatron
def test_every_layout_gives_the_loss_of_one_rank(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefgh ", k=rng.choice([1, 2, 9, 20, 45, 90]))) for _ in range(99)]
    write_parquet(tmp_path / "train.parquet", texts)
    write_parquet(tmp_path / "five.parquet", ["a", *(text * 50 for text in ("b", "cd", "efg", "h"))])
    sources = [{"path": "train.parquet"}, {"path": "five.parquet", "split": "valid"}]
    for name, keys in RECIPES.items():
        recipe = {"seq_length": 64, "tokenizer": "bytes", "align": 4, "overlong": "truncate", "sources": sources}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(recipe | keys))

    one = losses_of(tmp_path, 1, ["one"])["one"]
    assert len({round(one[name], 3) for name in ("packed", "padded", "packed mlm")}) == 3
    for name in RECIPES:
        assert one[name] == pytest.approx(one[f"{name} by document"], abs=1e-5), name
    others = losses_of(tmp_path, 2, ["tp2", "tp2-sp", "pp2", "pp2-vp2", "cp2", "cp2-whole", "dp2", "ep2"])
    on_eight = ["tp2-pp2-cp2-sp-shared", "tp2-pp2-cp2", "pp4-cp2-shared", "pp2-dp4-reordered"]
    # These are the slowest of all tests, so the oldest Megatron, which has no trainer, gets only the first.
    others |= losses_of(tmp_path, 8, on_eight if importlib.util.find_spec("megatron.training") else on_eight[:1])
    for layout, losses in others.items():
        assert losses == pytest.approx({name: one[name] for name in losses}, abs=1e-5), layout
    print("largest difference:", max(abs(loss - one[name]) for run in others.values() for name, loss in run.items()))


@pytest.mark.launch
@pytest.mark.every_megatron
def test_moe_mtp_and_mrope_read_their_inputs_rightly_in_every_layout(tmp_path):
    rng = random.Random(0)
    write_parquet(tmp_path / "a.parquet", ["".join(rng.choices("abcdefgh ", k=rng.randint(2, 30))) for _ in range(99)])
    write_tar(tmp_path / "a.tar", captioned(range(0, 256, 7), (12, 8)))
    sizes = {"patch_size": 2, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 16, "max_pixels": 999}
    (tmp_path / "qwen").mkdir()
    (tmp_path / "qwen" / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "Qwen2VLImageProcessor", **sizes})
    )
    recipe = {"seq_length": 64, "tokenizer": "bytes", "align": 8}
    (tmp_path / "text.yaml").write_text(yaml.safe_dump(recipe | {"sources": "a.parquet"}))
    pictures = {"sources": "a.tar", "image": {"processor": "qwen", "token_id": 261}}
    (tmp_path / "pictures.yaml").write_text(yaml.safe_dump(recipe | pictures))

    one = losses_of(tmp_path, 1, ["one"], "layers.py")["one"]
    assert one["mtp"] == pytest.approx(one["mtp by document"], rel=1e-5)
    assert one["mrope thd False"] == pytest.approx(one["mrope by document"], rel=1e-5)
    others = losses_of(tmp_path, 2, ["cp2"], "layers.py")
    others |= losses_of(tmp_path, 4, ["tp2-pp2-sp", "tp2-cp2-sp"], "layers.py")
    for layout, losses in others.items():
        assert losses == pytest.approx({name: one[name] for name in losses}, rel=1e-5), layout


@pytest.mark.launch
def test_a_readers_error_and_end_reach_its_group(tmp_path):
    assert torchrun(4, TESTS / "ranks" / "faults.py", tmp_path).count("passed") == 4


@pytest.mark.launch
@pytest.mark.every_megatron
def test_mimo_gives_the_loss_of_each_sample_alone_in_every_layout(tmp_path):
    write_tar(tmp_path / "a.tar", captioned(range(0, 256, 7)))
    write_parquet(tmp_path / "b.parquet", ["text only", "and more of it"])
    sources = [{"path": name, "weight": 1} for name in ("a.tar", "b.parquet")]
    recipe = {"seq_length": 64, "tokenizer": "bytes", "align": 4, "sources": sources, "image": IMAGE}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe))
    losses = {}
    for ranks, layouts in ((1, ["one"]), (2, ["tp2", "cp2", "pp2", "dp2"])):
        torchrun(ranks, TESTS / "ranks" / "mimo.py", tmp_path, *layouts, fork=True)
        losses |= json.loads((tmp_path / f"{layouts[0]}.json").read_text())
    assert losses.keys() >= {"one", "by sample", "tp2", "dp2"}
    assert losses == pytest.approx(dict.fromkeys(losses, losses["by sample"]), abs=1e-5)
    print(losses)


@pytest.mark.launch
@pytest.mark.megatron
def test_dpo_on_packed_pairs_gives_the_loss_and_gradient_of_each_sequence_alone(tmp_path):
    rng = random.Random(0)
    records = [
        {name: "".join(rng.choices("abcdefgh", k=rng.randint(1, 9))) for name in ("prompt", "chosen", "rejected")}
        | {"ref_chosen_logps": -30 * rng.random(), "ref_rejected_logps": -30 * rng.random(), "w": rng.choice([0.5, 2])}
        for _ in range(24)
    ]
    source = {"path": str(write(tmp_path, records)), "name": "s", "loss_weight": "w"}
    source["keep"] = ["ref_chosen_logps", "ref_rejected_logps"]
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"seq_length": 64, "tokenizer": "bytes", "sources": [source]}))
    runs = losses_of(tmp_path, 1, ["one"], "pairs.py") | losses_of(tmp_path, 2, ["cp2", "cp2-from-one"], "pairs.py")
    runs |= losses_of(tmp_path, 4, ["pp2-cp2-shared"], "pairs.py")
    assert min(map(abs, runs["one"]["alone"])) > 1e-3
    for layout, run in runs.items():
        assert run["packed"] == pytest.approx(runs["one"]["alone"], rel=1e-5, abs=1e-5), layout
