"""`megatron.training.pretrain` on a CPU: the scripts in launch/, and Megatron-LM's own."""

import importlib
import json
import math
import random
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from support import ROOT, take, write_parquet
from trainer_support import (
    GPT,
    ON_ANY_TP,
    OURS,
    QUICKLY,
    TINY,
    assert_records_megatrons_loss,
    assert_same_record,
    logged_in,
    losses_in,
    needs_trainer,
    saving,
    set_losses_in,
    train,
    write_recipe,
)

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

pytestmark = [pytest.mark.launch, pytest.mark.megatron]


def check_resumes(folder, script, flags, layouts, steps=(4, 6, "valid")):
    """Saves at dp 2 after step 3, then resumes under each layout. Step 5 may be logged averaged with step 4."""
    straight = losses_in(train(2, script, *flags, "--save", folder / "saved", "--save-interval", "3"))
    assert straight[6] < straight[1] - 0.3
    assert_records_megatrons_loss(folder / "saved", straight, steps=(1, 3, 4, 5, 6))
    for ranks, *layout in layouts:
        resumed = losses_in(train(ranks, script, *flags, "--load", folder / "saved", "--ckpt-step", "3", *layout))
        assert [resumed[step] for step in steps] == pytest.approx([straight[step] for step in steps], abs=1e-5), layout
        assert 3 not in resumed
        if "--save" in layout:
            assert_same_record(layout[layout.index("--save") + 1], folder / "saved")


@needs_trainer
def test_pretrain_resumes_on_other_layouts(tmp_path):
    script, flags = ROOT / "launch" / "pretrain_gpt.py", [*GPT, *write_recipe(tmp_path), "--mmdata-align", "4"]
    layouts = [
        (1, "--dataloader-type", "single", "--tensorboard-dir", tmp_path / "single"),
        (
            2,
            "--pipeline-model-parallel-size",
            "2",
            "--num-layers-per-virtual-pipeline-stage",
            "1",
            "--mmdata-broadcast",
            "pp",
            *saving(tmp_path / "virtual"),
        ),
        (2, "--context-parallel-size", "2", "--tensorboard-dir", tmp_path / "external"),
    ]
    check_resumes(tmp_path, script, flags, layouts)
    rows = take(mm.Recipe.load(tmp_path / "r.yaml").with_align(4), 48)
    tokens = {step: sum(int((row.input_ids != 257).sum()) for row in rows[: 8 * step]) for step in (4, 5, 6)}
    single, external = logged_in(tmp_path / "single"), logged_in(tmp_path / "external")
    assert single["tokens"] == external["tokens"] == external["a.parquet/tokens"] == tokens
    assert single["fill"][6] == pytest.approx(tokens[6] / 48 / 64) and external["wait_seconds"][6] > 0


@needs_trainer
def test_a_source_that_is_indexed_as_it_is_trained_on_resumes_in_a_new_index_folder(tmp_path):
    """A block is 512 of these shards, and step 5 is the first of the second block."""
    rng, script = random.Random(0), ROOT / "launch" / "pretrain_gpt.py"
    (tmp_path / "data").mkdir()
    for shard in range(2100):
        text = "".join(rng.choices("abcd", k=5)) + f"{shard:04}"  # Equal shards would share an index file.
        (tmp_path / "data" / f"{shard:04}.jsonl").write_text(f'{{"text": "{text}"}}\n')

    def losses(ranks, index, *flags):
        keys = {"sources": "data", "split": None, "packing": "none", "seq_length": 16, "index_dir": index}
        sizes = ["--num-layers", "1", "--micro-batch-size", "32", "--global-batch-size", "128", "--eval-iters", "0"]
        return losses_in(train(ranks, script, *GPT, *write_recipe(tmp_path, **keys), *sizes, *flags))

    straight = losses(2, "first", "--mmdata-workers", "0", "--save", tmp_path / "saved", "--save-interval", "3")
    assert 1024 <= len(list(tmp_path.glob("first/*.index"))) < 2100
    history = (tmp_path / "saved" / "iter_0000006" / "mmdata_stream.json").read_text()
    assert 1024 <= len(re.findall(r'\.jsonl",\s*"[0-9a-f]{16}"', history)) < 2100
    flags = ["--load", tmp_path / "saved", "--ckpt-step", "3", "--dataloader-type", "single", "--num-workers", "2"]
    resumed = losses(1, "second", *flags)
    assert [resumed[4], resumed[6]] == pytest.approx([straight[4], straight[6]], abs=1e-5)


@needs_trainer
def test_full_validation_of_five_samples_at_dp_4_equals_one_rank(tmp_path):
    write_parquet(tmp_path / "five.parquet", ["a", "bb" * 9, "abc" * 20, "dd", "cab"])
    sources = ["a.parquet", {"path": "five.parquet", "split": "valid"}]
    flags = [*GPT, *write_recipe(tmp_path, sources=sources, split=None, packing="none"), "--full-validation"]
    flags += ["--train-iters", "1", "--micro-batch-size", "1"]
    one = losses_in(train(1, ROOT / "launch" / "pretrain_gpt.py", *flags))
    four = losses_in(train(4, ROOT / "launch" / "pretrain_gpt.py", *flags, "--dataloader-type", "single"))
    assert four["valid"] == pytest.approx(one["valid"], abs=1e-5)


@needs_trainer
def test_a_validation_set_has_its_sources_loss_alone_also_under_virtual_stages(tmp_path):
    write_parquet(tmp_path / "five.parquet", ["a", "bb" * 9, "abc" * 20, "dd", "cab"])
    five, script = {"path": "five.parquet", "split": "valid"}, ROOT / "launch" / "pretrain_gpt.py"
    flags = [*GPT, "--full-validation", "--train-iters", "1", "--micro-batch-size", "1", "--global-batch-size", "2"]
    alone = write_recipe(tmp_path, "alone", sources=["a.parquet", five], split=None)
    expected = set_losses_in(train(1, script, *flags, *alone, "--save", tmp_path / "saved", "--save-interval", "1"))[
        "0"
    ]
    flags += [*write_recipe(tmp_path, sources=["a.parquet", five]), "--load", tmp_path / "saved", "--skip-train"]
    layout = ["--pipeline-model-parallel-size", "2", "--num-layers-per-virtual-pipeline-stage", "1"]
    found = set_losses_in(train(2, script, *flags, *layout, "--multiple-validation-sets"))
    assert found["1"] == pytest.approx(expected, abs=1e-5) != found["0"]


@needs_trainer
def test_the_dpo_job_starts_at_its_reference_and_is_the_same_under_cp(tmp_path):
    shutil.copy(ROOT / "launch" / "recipes" / "sums.jsonl", tmp_path)
    recipe = write_recipe(tmp_path, sources="sums.jsonl", seq_length=128, align=4)
    flags = [*GPT, *recipe, "--num-layers", "1", "--lr", "0.001", "--global-batch-size", "4", "--train-iters", "3"]
    script = ROOT / "launch" / "train_dpo.py"
    train(1, script, *flags, "--save", tmp_path / "first", "--save-interval", "1", "--exit-interval", "1")
    flags += ["--load", tmp_path / "first"]
    assert "A resume has lost the reference model" in train(1, script, *flags, check=False)
    one, two = (losses_in(train(cp, script, *flags, "--finetune", "--context-parallel-size", cp)) for cp in (1, 2))
    assert one[1] == pytest.approx(math.log(2), abs=1e-5) and one["valid"] < one[3] < 0.6
    assert two == pytest.approx(one, abs=1e-5)


@needs_trainer
def test_the_model_is_megatrons_and_a_skipped_step_is_skipped_on_every_rank(tmp_path):
    script, flags = (
        ROOT / "launch" / "pretrain_gpt.py",
        [*GPT, *write_recipe(tmp_path), "--lr", "0", "--eval-iters", "0"],
    )
    flags += [*ON_ANY_TP, "--mtp-num-layers", "1", "--qk-layernorm", "--train-iters", "3", "--save", tmp_path / "saved"]
    output = train(1, script, *flags, "--save-interval", "1", "--train-iters", "3")
    assert "mtp_1 loss" in output and b"q_layernorm" in (tmp_path / "saved" / "iter_0000001" / ".metadata").read_bytes()
    layout = ["--tensor-model-parallel-size", "2", "--sequence-parallel", "--no-load-optim", "--no-load-rng"]
    resumed = train(
        2, script, *flags[:-2], *layout, "--load", tmp_path / "saved", "--ckpt-step", "1", "--iterations-to-skip", "2"
    )
    assert losses_in(resumed) == pytest.approx({3: losses_in(output)[3]}, abs=1e-5)


@needs_trainer
def test_a_dry_run_refuses_what_a_real_one_refuses(tmp_path):
    flags = [*GPT, *write_recipe(tmp_path, objective="mlm", align=4), "--bf16"]
    script = ROOT / "launch" / "pretrain_mlm.py"
    assert "the a100 has no backend" in train(1, "--gpu", "a100", script, *flags, check=False)
    assert "Packed sequence is not supported" in train(1, script, *flags, "--transformer-impl", "local", check=False)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_megatrons_gpt_script_unmodified(tmp_path, checkout, layout):
    layouts = [
        (4, "--tensor-model-parallel-size", "2", "--pipeline-model-parallel-size", "2"),
        (2, "--context-parallel-size", "2", "--dataloader-type", "single", *saving(tmp_path / "cp")),
    ]
    flags = [*GPT, *ON_ANY_TP, *write_recipe(tmp_path, layout=layout, align=4), "--num-workers", "1"]
    if layout == "thd":  # cp needs --sft, under which Megatron's validation loss is a mean of the slices' means
        check_resumes(tmp_path, checkout / "pretrain_gpt.py", [*flags, "--sft"], layouts, steps=(4, 6))
    else:
        check_resumes(tmp_path, checkout / "pretrain_gpt.py", flags, layouts)


def test_the_guide_to_a_whole_run_in_megatrons_gpt_script(tmp_path, checkout, monkeypatch):
    """Its three jobs have the losses of a run that stays on one rank."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/guides/full-run.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})
    Path("recipe.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    script, flags = checkout / "pretrain_gpt.py", re.search(r'FLAGS="([^"]*)"', page)[1].split()
    jobs = re.findall(r"per-node (\d) -m megatron_mmdata.run --cpu \$MEGATRON_LM/pretrain_gpt.py \$FLAGS (.*)", page)
    found = "".join(train(ranks, script, *flags, *own.split()) for ranks, own in jobs)
    shutil.rmtree("checkpoints")
    straight = "".join(train(1, script, *flags, *own.split()) for _, own in jobs[1:])
    assert list(losses_in(found)) == [1, 2, 3, 4, 5, 6, "valid"] and list(set_losses_in(found)) == ["web", "code"]
    expected = losses_in(straight) | set_losses_in(straight)
    expected[4] = (expected[3] + expected[4]) / 2  # Megatron logs a job's second step averaged with its first
    assert losses_in(found) | set_losses_in(found) == pytest.approx(expected, abs=1e-5)


def test_the_readmes_recipe_on_real_text_in_megatrons_gpt_script(tmp_path, checkout, real_data):
    """With shorter rows, since GPT-2's logits are most of the work on a CPU."""
    [recipe] = re.findall(r"(?ms)^```yaml\n(.*?)^```", (ROOT / "README.md").read_text())
    (tmp_path / "r.yaml").write_text(recipe.replace("4096", "64"))
    for name in ("web", "code"):
        (tmp_path / name).mkdir()
    shutil.copy(real_data / "web_text.parquet", tmp_path / "web")
    with pa.output_stream(tmp_path / "code" / "c4.jsonl.zst") as file:
        file.write((real_data / "c4.jsonl").read_bytes())
    flags = [*GPT, "--mmdata-recipe", tmp_path / "r.yaml", "--num-layers", "1"]
    check_resumes(tmp_path, checkout / "pretrain_gpt.py", flags, [(1,)])


def test_megatrons_gpt_script_with_its_own_data_flags(tmp_path, checkout):
    write_recipe(tmp_path)
    tokenizer = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "openai-community/gpt2"]
    data = [
        "--data-path",
        "1",
        tmp_path / "a.parquet",
        "--split",
        "80,10,10",
        "--seq-length",
        "32",
        "--full-validation",
    ]
    packed = ["--dataloader-inter-document-masking", "--micro-batch-size", "1"]
    losses = losses_in(train(2, checkout / "pretrain_gpt.py", *GPT, *OURS, *tokenizer, *data, *packed))
    assert max(losses[6], losses["valid"]) < losses[1] - 0.3


def test_megatrons_bert_script_unmodified(tmp_path, checkout):
    flags = [*TINY, *write_recipe(tmp_path, objective="mlm", layout="bshd"), "--spec", "local", "--bf16"]
    flags += saving(tmp_path / "saved") + QUICKLY
    losses = losses_in(train(2, checkout / "pretrain_bert.py", *flags, "--tensor-model-parallel-size", "2"))
    assert losses[6] < losses[1] - 0.3
    assert_records_megatrons_loss(tmp_path / "saved", losses, steps=(1, 3, 4, 5, 6))


@needs_trainer
def test_dealt_steps_under_a_ramp_up_and_both_schedulers_have_the_plain_loss(tmp_path, capsys):
    if not hasattr(importlib.import_module("megatron.core.datasets.data_schedule"), "wrap_data_iterator"):
        pytest.skip("this megatron-core has no packing scheduler")
    script, flags = ROOT / "launch" / "pretrain_gpt.py", [*GPT, *ON_ANY_TP, *write_recipe(tmp_path, align=2)]
    del flags[(at := flags.index("--global-batch-size")) : at + 2]
    flags += ["--step-batch-size-schedule", f"0:8 {20 * 64}:16", "--num-layers", "2"]
    flags += ["--eval-global-batch-size", "8"]  # or it would depend on the dp size
    output = train(2, script, *flags, "--tensorboard-dir", tmp_path / "board")
    dealt, logged = losses_in(output), logged_in(tmp_path / "board")
    assert sum(logged["imbalance"].values()) < sum(logged["imbalance_undealt"].values()) and "by cost" in output
    # Given `--save`, the trainer stops where the size changes.
    plain = losses_in(train(1, script, *flags, "--save", tmp_path / "saved", "--save-interval", "3"))
    assert (
        main(["show", str(tmp_path / "r.yaml"), "--step", "5", "--checkpoint", str(tmp_path / "saved"), "--json"]) == 0
    )
    assert [row["row"] for row in json.loads(capsys.readouterr().out)["rows"]] == list(range(40, 56))
    flags += ["--load", tmp_path / "saved", "--max-seqlen-per-dp-cp-rank"]
    for layout in (
        ["32", "--dynamic-context-parallel", "--num-workers", "1"],
        ["64", "--sequence-packing-scheduler=dp_balanced", "--tensor-model-parallel-size=2", "--sequence-parallel"],
    ):
        assert plain | losses_in(train(2, script, *flags, *layout)) == pytest.approx(dealt, abs=1e-5), layout


@needs_trainer
@pytest.mark.every_megatron
def test_the_schedulers_of_each_version_have_the_plain_loss(tmp_path):
    schedules = importlib.import_module("megatron.core.datasets.data_schedule")
    script, flags = ROOT / "launch" / "pretrain_gpt.py", [*GPT, *write_recipe(tmp_path), "--num-layers", "2"]
    flags += ["--num-workers", "0"]
    hybrid_cp = ("--max-seqlen-per-dp-cp-rank", "32", "--hybrid-context-parallel")
    dp_balanced = ("--max-seqlen-per-dp-cp-rank", "64", "--sequence-packing-scheduler=dp_balanced")
    is_019 = not hasattr(schedules, "wrap_data_iterator")
    check_resumes(tmp_path, script, flags, [(2, *(hybrid_cp if is_019 else dp_balanced), *saving(tmp_path / "b"))])
    if not is_019 and hasattr(schedules, "HybridCPDataLoaderWrapper"):  # 0.20
        assert "cannot train with `--hybrid-context-parallel`" in train(2, script, *flags, *hybrid_cp, check=False)


def test_hybrid_cp_in_megatrons_gpt_script_has_the_plain_loss(tmp_path, checkout):
    flags = [*GPT, *write_recipe(tmp_path), "--num-workers", "0", "--load", tmp_path / "saved", "--num-layers", "2"]
    plain = losses_in(
        train(1, checkout / "pretrain_gpt.py", *flags, "--save", tmp_path / "saved", "--save-interval", "3")
    )
    flags += ["--ckpt-step", "3", "--hybrid-context-parallel", "--max-seqlen-per-dp-cp-rank", "24"]
    resumed = losses_in(train(4, checkout / "pretrain_gpt.py", *flags, "--context-parallel-size", "2"))
    assert [resumed[step] for step in (4, 6, "valid")] == pytest.approx([plain[n] for n in (4, 6, "valid")], abs=1e-5)
