"""Tests Megatron-Bridge's own `pretrain`, forward steps and models, on a CPU.

Importing Bridge takes longer than a tiny run, so all runs share two launches. A scenario is a generator. It yields
its runs for the launch on two ranks and gets back what each printed, and may then do the same on four ranks.
"""

import ast
import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from media_support import noise, saved, write_tar
from support import ROOT, torchrun, write_parquet
from trainer_support import assert_records_megatrons_loss, assert_same_record, logged_in, losses_in, write_recipe

import megatron_mmdata as mm

pytestmark = [pytest.mark.megatron, pytest.mark.launch]
TP, PP, CP = (f"model.{name}_parallel_size" for name in ("tensor_model", "pipeline_model", "context"))
MICRO_BATCH = "train.micro_batch_size"
PADDED = {"layout": "bshd", "packing": "none"}
USE_PADDED_ROWS = "`layout: bshd` with `packing: none`"
DYNAMIC_CP = {"model.dynamic_context_parallel": True, "model.max_seqlen_per_dp_cp_rank": 32, MICRO_BATCH: 1}
SHORT = {"train.train_iters": 2, "model.num_layers": 1}
END_OF_DOCUMENT = 256
RECORD = "mmdata_stream.json"
SAVED_DATASET = {
    "_target_": "megatron_mmdata.plugin.bridge.dataset.RecipeDataset",
    "align": None,
    "allow_changed_stream": False,
    "balance": True,
    "media_cost": None,
    "dataloader_type": "single",
    "num_workers": 0,
    "persistent_workers": False,
    "pin_memory": True,
    "data_sharding": True,
    "drop_last": True,
}
"""This is how a checkpoint's run_config.yaml from an earlier release describes the dataset."""


class Data:
    """Writes recipes. A step is an epoch of the few documents, whether two share a row or each has its own."""

    def __init__(self, folder):
        from families import saved_family

        rng = random.Random(0)
        self.folder = folder
        self.texts = ["".join(rng.choices("abcd", k=rng.randint(4, 14))) for _ in range(16)]
        write_parquet(folder / "few.parquet", self.texts)
        pictures = [saved(noise(rng.randint(40, 120), rng.randint(40, 120), seed)) for seed in range(16)]
        kinds = {"png": pictures, "txt": self.texts}
        write_tar(folder / "few.tar", [(f"{n}.{kind}", kinds[kind][n]) for n in range(16) for kind in kinds])
        self.qwen = saved_family("qwen2_5_vl", folder)[0]

    def recipe(self, name, **keys):
        return {"recipe": write_recipe(self.folder, name, **{"align": 4} | keys)[1]}

    def packed(self, name="packed", **keys):
        return self.recipe(name, **{"sources": "few.parquet", "split": None, "max_documents": 2} | keys)

    def padded(self, name="padded", **keys):
        recipe = self.recipe(name, **{"sources": "few.parquet", "split": None} | PADDED | keys)
        return recipe | {"train.global_batch_size": 16}

    def with_pictures(self, rows, name):
        recipe = rows(name, sources="few.tar", processor=str(self.qwen), tokenizer=None)
        return recipe | {"family": "qwen2_5_vl", "folder": self.qwen}

    def saving(self, name, interval=3):
        return {"checkpoint.save": self.folder / name, "checkpoint.save_interval": interval}

    def loading(self, name, step=3):
        return {"checkpoint.load": self.folder / name, "checkpoint.ckpt_step": step}


def refusal_in(output):
    assert "refused: " in output, output
    return output.partition("refused: ")[2]


def gradient_norms_in(output):
    norms = [float(norm) for norm in re.findall(r"grad norm: (\S+)", output)]
    assert norms, output
    return norms


def assert_same_losses(output, expected):
    assert expected and losses_in(output) == pytest.approx(expected, abs=2e-5), output


def resumes_on_other_layouts(data):
    text = data.recipe("text")
    tight = data.packed("tight", pad="tight")
    vision = data.with_pictures(data.packed, "vision")
    board = {"logger.tensorboard_dir": data.folder / "board", "logger.tensorboard_log_interval": 1}
    printed = yield {
        "text": text | data.saving("text") | board,
        "undealt": text | {"dataset.balance": False, "dataset.num_workers": 1},
        "tight": tight | data.saving("tight"),
        "padded": data.padded() | data.saving("padded"),
        "vision": vision | data.saving("vision"),
        "vision padded": data.with_pictures(data.padded, "vision_padded"),
        "changed": data.recipe("changed", seed=5) | data.loading("text"),
        "longer": text | {"model.seq_length": 128},
    }
    losses = {name: losses_in(output) for name, output in printed.items()}
    assert losses["text"]["valid"] < losses["text"][1] - 1 and losses["vision"][6] < losses["vision"][1] - 1
    for one, other in (("text", "undealt"), ("tight", "padded"), ("vision", "vision padded")):
        assert_same_losses(printed[one], losses[other])
    logged = logged_in(data.folder / "board")
    assert sum(logged["imbalance"].values()) < sum(logged["imbalance_undealt"].values())
    assert list(logged["tokens"]) == [1, 2, 3, 4, 5, 6] and 0 < logged["tokens"][1] <= 8 * 64
    assert logged["a.parquet/loss"] == pytest.approx({step: losses["text"][step] for step in range(1, 7)}, abs=2e-5)
    for name in ("text", "tight", "padded", "vision"):
        assert_records_megatrons_loss(data.folder / name, losses[name])
    assert re.search("`seed` was 1234, and is 5.*set `dataset.allow_changed_stream`", printed["changed"], re.DOTALL)
    assert "`model.seq_length` is 128" in refusal_in(printed["longer"])

    resumed = text | data.loading("text")
    runs = {
        "text dp": resumed,
        "text pp": resumed | {PP: 4},
        "text virtual": resumed | {PP: 2, "model.virtual_pipeline_model_parallel_size": 2, MICRO_BATCH: 1},
        "text tp cp": resumed | {TP: 2, CP: 2, "model.sequence_parallel": True},
        "text dynamic": resumed | DYNAMIC_CP,
        "tight pp": tight | data.loading("tight") | {PP: 4, MICRO_BATCH: 1},
        "padded pp cp": data.padded() | data.loading("padded") | {PP: 2, CP: 2},
        "vision pp": vision | data.loading("vision") | {PP: 2},
    }
    recorded = ("text virtual", "text tp cp", "text dynamic", "padded pp cp")
    printed = yield runs | {name: runs[name] | data.saving(name, interval=100) for name in recorded}
    for name in recorded:
        assert_same_record(data.folder / name, data.folder / name.split()[0])
    for name, output in printed.items():
        expected = {step: loss for step, loss in losses[name.split()[0]].items() if step not in (1, 2, 3)}
        assert_same_losses(output, expected)


def steps_of_bridge():
    """Finds the forward steps in Bridge's source, so that those of a new version are tested too."""
    root = Path(os.environ["MEGATRON_BRIDGE"], "megatron/bridge")
    for path in sorted(root.rglob("*_step.py")):
        for node in ast.parse(path.read_text()).body:
            if re.fullmatch(r"forward_step\w*|[A-Z]\w*Step", getattr(node, "name", "")):
                yield ".".join([*path.relative_to(root).with_suffix("").parts, node.name])


def every_step_keeps_documents_apart_or_is_refused(data):
    from megatron_mmdata.plugin.bridge.steps import STEPS

    steps = list(steps_of_bridge())
    listed = [name for name, takes in STEPS.items() if takes.packed or takes.packed_by]
    assert set(listed) < set(STEPS) < set(steps)
    runs = {"padded": data.padded() | SHORT}
    for name in steps:
        runs[f"{name} 1"] = data.packed() | SHORT | {"step": name, MICRO_BATCH: 1}
        if "nemotron" in name:  # it always passes pictures, which a GPT does not take
            runs[f"{name} 1"]["drop"] = "images"
        runs[f"{name} 2"] = runs[f"{name} 1"] | {MICRO_BATCH: 2}
    runs["omni padded"] = data.padded() | SHORT | {"step": "models.qwen_omni.qwen3_omni_step.forward_step"}
    printed = yield runs
    expected = losses_in(printed["padded"])
    assert_same_losses(printed["omni padded"], expected)
    for name in steps:
        for output in (printed[f"{name} 1"], printed[f"{name} 2"]):
            if name in listed:
                assert_same_losses(output, expected)
            else:
                assert "Use `gpt_step.forward_step`" in refusal_in(output)
                assert name not in STEPS or USE_PADDED_ROWS in output


def own_steps_and_models_are_checked_at_their_attention(data):
    packed = data.packed() | SHORT
    vision = data.with_pictures(data.packed, "vision") | SHORT
    printed = yield {
        "listed": packed,
        "own": packed | {"step": "calls_gpt_step"},
        "no boundaries": packed | {"step": "ignores_boundaries"},
        "trusted": packed | {"step": "ignores_boundaries", "dataset.trust_step": True},
        "other boundaries": packed | {"step": "calls_ernie_step"},
        "model": packed | {"drop": "packed_seq_params"},
        "cp": vision | {CP: 2},
        "pictures": vision | {"step": "partial_of_gpt_step"},
        "scheduler": packed | {"step": "vlm"} | DYNAMIC_CP,
    }
    assert_same_losses(printed["own"], losses_in(printed["listed"]))
    assert abs(losses_in(printed["trusted"])[1] - losses_in(printed["listed"])[1]) > 1e-3  # which the check prevents
    for name in ("no boundaries", "other boundaries", "model"):
        assert "does not get the boundaries" in refusal_in(printed[name]) and USE_PADDED_ROWS in printed[name]
        assert not losses_in(printed[name])
    assert re.search("Qwen25VLModel.*`model.context_parallel_size=1`", refusal_in(printed["cp"]))
    assert "Use `vlm_step.forward_step`" in refusal_in(printed["pictures"])
    assert "packing scheduler" in refusal_in(printed["scheduler"])


def padding_stays_out_of_moe_losses(data):
    def moe_figures(output):
        figures = re.findall(r"(?:lm loss|load_balancing_loss|grad norm): (\S+)", output)
        assert len(figures) == 6, output
        return [float(figure) for figure in figures]

    moe = SHORT | {"model.num_moe_experts": 4, "model.moe_aux_loss_coeff": 1.0, "model.add_bias_linear": False}
    moe |= {"model.moe_token_dispatcher_type": "alltoall", MICRO_BATCH: 1}
    printed = yield {
        "no padding": data.packed("unpadded", max_documents=1, align=1, pad="tight")
        | moe
        | {"train.global_batch_size": 16},
        "gpt": data.padded() | moe,
        "vlm": data.padded() | moe | {"step": "vlm"},  # which drops the mask
    }
    for name in ("gpt", "vlm"):
        assert moe_figures(printed[name]) == pytest.approx(moe_figures(printed["no padding"]), rel=3e-4)

    sliced = moe | {TP: 2, CP: 2, "model.sequence_parallel": True}
    staged = moe | {TP: 2, PP: 2, "model.sequence_parallel": True, "model.num_layers": 2}
    layouts = {"packed": data.packed(align=8, name="eights") | sliced, "padded": data.padded() | sliced}
    layouts["staged"] = data.packed() | staged
    printed = yield layouts | {f"{name} dropped": run | {"drop": "padding_mask"} for name, run in layouts.items()}
    for name in layouts:
        assert moe_figures(printed[f"{name} dropped"]) == pytest.approx(moe_figures(printed[name]), rel=3e-4)


def every_token_gets_its_weight(data):
    weights = [(0.3, 1.0, 2.5, 0.25)[number % 4] for number in range(16)]
    write_parquet(data.folder / "weighted.parquet", text=data.texts, importance=weights)
    weighted = data.packed("weighted", sources=[{"path": "weighted.parquet", "loss_weight": "importance"}])
    documents = [([*text.encode(), END_OF_DOCUMENT], weight) for text, weight in zip(data.texts, weights, strict=True)]
    compared = weighted | SHORT | {"documents": documents, "train.train_iters": 1, "optimizer.clip_grad": 0.0}
    padded = data.padded("weighted_padded", sources=[{"path": "weighted.parquet", "loss_weight": "importance"}])
    printed = yield {
        "default": compared | {MICRO_BATCH: 1, "ddp.average_in_collective": True},
        "cp": compared | {CP: 2, "documents": None},
        "mean": compared | {MICRO_BATCH: 1, "dataset.mean_loss": True},
        "both": compared | {"dataset.mean_loss": True, "model.calculate_per_token_loss": True},
        "ernie": padded | SHORT | {"step": "models.ernie.ernie55_step.forward_step"},
    }
    errors = {name: re.search(r"gradient error (\d\.\d{8})", output) for name, output in printed.items()}
    assert float(errors["default"][1]) < 1e-5 and float(errors["mean"][1]) > 0.1
    assert gradient_norms_in(printed["cp"]) == pytest.approx(gradient_norms_in(printed["default"]), abs=2e-3)
    assert "`model.calculate_per_token_loss` and `dataset.mean_loss`" in refusal_in(printed["both"])
    assert "takes a mask of 0 and 1" in refusal_in(printed["ernie"])


def each_checkpoint_has_its_own_record(data):
    def after(step, output):
        return {number: loss for number, loss in losses_in(output).items() if number > step}

    common = {"train.train_iters": 4, "model.num_layers": 1, MICRO_BATCH: 1, "validation.eval_iters": 0}
    common["scheduler.override_opt_param_scheduler"] = True  # some runs are shorter
    first, other = data.recipe("first") | common, data.recipe("other", seed=5) | common
    switch = {"dataset.allow_changed_stream": True}
    branch = {"train.train_iters": 2}
    remote = {"checkpoint.save": "msc://store/run", "checkpoint.load": "msc://store/run", "checkpoint.save_interval": 2}
    recent = {"checkpoint.non_persistent_ckpt_type": "global", "checkpoint.non_persistent_save_interval": 3}
    recent |= data.saving("recent", 2)
    printed = yield {
        "trunk": first | data.saving("tree", 1),
        "branch": other | data.loading("tree", 1) | data.saving("tree", 1) | switch | branch,
        "trunk again": first | data.loading("tree", 3),
        "trunk as branch": other | data.loading("tree", 3),
        "branch as trunk": first | {"checkpoint.load": data.folder / "tree/iter_0000002"},
        "remote": first | remote | branch,
        "remote again": first | remote,
        "recent": first | recent,
        "mean": first | data.saving("mean", 2) | {"dataset.mean_loss": True},
        "mean again": first | data.loading("mean", 2),
        "reads twice": first | {"step": "reads_twice"},
    }
    trunk, mean = printed["trunk"], printed["mean"]
    assert_same_losses(printed["trunk again"], after(3, trunk))
    assert "`seed` was 1234, and is 5" in refusal_in(printed["trunk as branch"])
    assert "`seed` was 5, and is 1234" in refusal_in(printed["branch as trunk"])
    assert_same_losses(printed["remote again"], after(2, trunk))
    assert json.loads((data.folder / "store/run/iter_0000002" / RECORD).read_text())["consumed"] == 16
    assert_records_megatrons_loss(data.folder / "store/run", losses_in(trunk))
    assert_records_megatrons_loss(data.folder / "tree", {1: losses_in(trunk)[1]} | losses_in(printed["branch"]))
    assert abs(losses_in(mean)[4] - losses_in(trunk)[4]) > 1e-3
    assert_same_losses(printed["mean again"], after(2, mean))
    assert "Bridge counts step 2 as the rows 8 to 15" in refusal_in(printed["reads twice"])

    # The job died after its non-persistent save at step 3.
    shutil.rmtree(data.folder / "recent/iter_0000004")
    shutil.copy(data.folder / "recent/iter_0000002/train_state.pt", data.folder / "recent/latest_train_state.pt")
    (data.folder / "recent/latest_checkpointed_iteration.txt").write_text("2")
    # Earlier releases left Megatron's mean on, and kept one record for all checkpoints.
    starts = json.loads((data.folder / "mean/iter_0000004" / RECORD).read_text())["starts"]
    for path in [*data.folder.glob(f"mean/*/{RECORD}"), data.folder / "tree/iter_0000003" / RECORD]:
        path.unlink()
    (data.folder / "mean" / RECORD).write_text(json.dumps({"starts": starts}))
    printed = yield {
        "recent": first | recent,
        "older changed": other | data.loading("mean", 2),
        "older": first | data.loading("mean", 2) | data.saving("mean", 4) | {"saved_dataset": SAVED_DATASET},
        "no record": first | data.loading("tree", 3),
        "switch": first | data.loading("tree", 3) | switch,
    }
    assert_same_losses(printed["recent"], after(3, trunk))
    assert "`seed` was 1234, and is 5" in refusal_in(printed["older changed"])
    assert_same_losses(printed["older"], after(2, mean))
    assert (data.folder / "mean/iter_0000002" / RECORD).exists()
    assert re.search("no record.*set `dataset.allow_changed_stream`", refusal_in(printed["no record"]))
    assert_same_losses(printed["switch"], after(3, trunk))
    assert gradient_norms_in(printed["switch"]) == pytest.approx(gradient_norms_in(trunk)[3:], abs=2e-3)


def middle_stages_pass_over_skipped_steps(data):
    skipping = data.recipe("text") | {"train.train_iters": 2, "train.iterations_to_skip": [1], "step": "vlm"}
    yield {}
    printed = yield {"vlm": skipping | {PP: 4}, "gpt": skipping | {PP: 4, "step": "gpt", "dataset.trust_step": True}}
    assert_same_losses(printed["vlm"], losses_in(printed["gpt"]))


SCENARIOS = [
    resumes_on_other_layouts,
    every_step_keeps_documents_apart_or_is_refused,
    own_steps_and_models_are_checked_at_their_attention,
    padding_stays_out_of_moe_losses,
    every_token_gets_its_weight,
    each_checkpoint_has_its_own_record,
    middle_stages_pass_over_skipped_steps,
]


def pretrain(folder, ranks, runs):
    """Returns what each run printed."""
    (folder / "runs.json").write_text(json.dumps(runs, default=str))
    (folder / "store").mkdir(exist_ok=True)
    profile = {"storage_provider": {"type": "file", "options": {"base_path": str(folder / "store")}}}
    (folder / "msc.json").write_text(json.dumps({"profiles": {"store": profile}}))
    env = {"PYTHONPATH": os.environ["MEGATRON_BRIDGE"], "PYTHONSAFEPATH": "1", "MSC_CONFIG": str(folder / "msc.json")}
    output = torchrun(ranks, ROOT / "tests/ranks/bridge.py", folder / "runs.json", env=env, fork=True)
    (folder / f"{ranks}.log").write_text(output)
    return dict(part.split("\n", 1) for part in output.split("\n=== ")[1:])


@pytest.mark.processor
@pytest.mark.skipif(not os.environ.get("MEGATRON_BRIDGE"), reason="MEGATRON_BRIDGE, a folder with Bridge, is not set")
@pytest.mark.timeout(1200)  # about a hundred runs share two launches
def test_scenarios_under_bridges_pretrain(tmp_path):
    data = Data(tmp_path)
    scenarios = [scenario(data) for scenario in SCENARIOS]
    waiting = {scenario: next(scenario) for scenario in scenarios}
    for ranks in (2, 4):
        asked, waiting = waiting, {}
        runs = {f"{scenario.__name__}: {name}": run for scenario in asked for name, run in asked[scenario].items()}
        printed = pretrain(tmp_path, ranks, runs)
        for scenario, names in asked.items():
            with contextlib.suppress(StopIteration):
                waiting[scenario] = scenario.send({name: printed[f"{scenario.__name__}: {name}"] for name in names})
    assert not waiting


def test_bridge_is_imported_only_when_it_is_asked_for():
    program = "import sys; from megatron_mmdata import *; sys.exit('megatron.bridge' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    with pytest.raises(mm.RecipeError, match="a recipe's file"):
        mm.bridge_dataset({"seq_length": 8})
