"""Saving and resuming under Megatron's trainer, with no flag of ours but the recipe."""

import json
import os
import shutil

import pytest
from support import ROOT
from trainer_support import TINY, edited_script, flags_for, losses_in, needs_trainer, train, write_recipe

import megatron_mmdata as mm

SCRIPT = ROOT / "launch" / "pretrain_gpt.py"
FLAGS = [*TINY, "--num-layers", "1", "--lr-decay-style", "constant"]
SWITCH = "`--mmdata-allow-changed-stream`"


@needs_trainer
@pytest.mark.launch
@pytest.mark.every_megatron
def test_a_checkpoint_that_is_copied_alone_resumes_and_is_checked(tmp_path):
    flags, copy = [*FLAGS, *write_recipe(tmp_path)], tmp_path / "copy"
    output = train(2, SCRIPT, *flags, "--save", tmp_path / "saved", "--save-interval", "3")
    assert "dataloader_type=external" in output and "calculate_per_token_loss=True" in output
    assert "has not been tested" not in output
    straight = losses_in(output)
    shutil.copytree(tmp_path / "saved" / "iter_0000003", copy / "iter_0000003")
    (copy / "latest_checkpointed_iteration.txt").write_text("3")
    resumed = losses_in(train(1, SCRIPT, *flags, "--load", copy))
    assert [resumed[n] for n in (4, 6, "valid")] == pytest.approx([straight[n] for n in (4, 6, "valid")], abs=1e-5)
    other = [*FLAGS, *write_recipe(tmp_path, seed=5), "--load", copy, "--dataloader-type", "single"]
    assert "`seed` was 1234, and is 5" in train(1, SCRIPT, *other, check=False)


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_a_finetuned_stage_goes_on_in_the_data_and_resumes_without_the_earlier_one(tmp_path):
    """With a learning rate of 0, a step's loss tells its rows."""
    first, second = tmp_path / "first", tmp_path / "second"
    flags = [*FLAGS, "--lr", "0", "--no-save-optim", "--no-load-optim", "--override-opt-param-scheduler"]
    straight = losses_in(train(1, SCRIPT, *flags, *write_recipe(tmp_path), "--save", first, "--save-interval", "2"))
    assert len({straight[step] for step in range(1, 7)}) == 6

    (first / "latest_checkpointed_iteration.txt").write_text("2")
    flags += [*write_recipe(tmp_path, "stage", start_after="first"), "--save", second, "--save-interval", "2"]
    stage = losses_in(train(1, SCRIPT, *flags, "--load", first, "--finetune", "--train-iters", "2"))
    shutil.rmtree(first)
    stage |= losses_in(train(1, SCRIPT, *flags, "--load", second, "--train-iters", "4", "--dataloader-type", "single"))
    # Megatron logs a job's second step as the mean of its first two.
    assert [stage[1], stage[3]] == pytest.approx([straight[3], straight[5]], abs=1e-5)


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_a_branch_that_never_saved_leaves_the_checkpoints_as_they_were(tmp_path):
    """The run has Megatron's mean, and keeps it when the flag is left out."""
    saved = tmp_path / "saved"
    flags = [*FLAGS, "--save", saved, "--load", saved, "--save-interval", "2", "--train-iters", "4"]
    flags += ["--override-opt-param-scheduler"]
    own, other = write_recipe(tmp_path), write_recipe(tmp_path, "other", seed=5)
    train(1, SCRIPT, *flags, *own, "--mmdata-mean-loss")
    killed = edited_script(
        tmp_path, "    inputs = model_inputs", "    raise SystemExit('killed')\n    inputs = model_inputs"
    )
    assert "killed" in train(
        1, killed, *flags, *other, "--ckpt-step", "2", "--mmdata-allow-changed-stream", check=False
    )
    flags += ["--train-iters", "5"]
    assert "`seed` was 1234, and is 5" in train(1, SCRIPT, *flags, *other, check=False)
    output = train(1, SCRIPT, *flags, *own)
    assert list(losses_in(output)) == [5, "valid"] and "mmdata_mean_loss=True" in output

    (saved / "iter_0000005" / "mmdata_stream.json").unlink()
    output = train(1, SCRIPT, *flags, *own, "--train-iters", "6", check=False)
    assert "has no record of its stream" in output and SWITCH in output and not losses_in(output)


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_a_job_stops_when_the_trainer_counts_other_rows_than_it_took(tmp_path):
    greedy = edited_script(tmp_path, "    inputs = model_inputs", "    next(data_iterator)\n    inputs = model_inputs")
    output = train(1, greedy, *FLAGS, *write_recipe(tmp_path), check=False)
    assert "The trainer counts 8 consumed samples, but the stream is at row 16" in output
    assert list(losses_in(output)) == [1]


@needs_trainer
@pytest.mark.launch
@pytest.mark.megatron
def test_records_go_where_megatron_saves(tmp_path):
    """Checkpoints lie behind a URL, and the latest is a non-persistent one in a folder of its own."""
    (tmp_path / "store").mkdir()
    (tmp_path / "here").mkdir()
    profile = {"storage_provider": {"type": "file", "options": {"base_path": str(tmp_path / "store")}}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"store": profile}}))
    options = {"env": {"MSC_CONFIG": str(tmp_path / "msc.json")}, "cwd": tmp_path / "here"}
    flags = [*FLAGS, "--save", "msc://store/run", "--load", "msc://store/run", "--save-interval", "2", "--enable-msc"]
    flags += ["--non-persistent-ckpt-type", "global", "--non-persistent-global-ckpt-dir", tmp_path / "recent"]
    flags += ["--non-persistent-save-interval", "1", "--exit-interval", "3", *write_recipe(tmp_path)]
    train(1, SCRIPT, *flags, **options)
    for folder, consumed in (("store/run/iter_0000002", 16), ("recent/iter_0000001", 8), ("recent/iter_0000003", 24)):
        assert json.loads((tmp_path / folder / "mmdata_stream.json").read_text())["consumed"] == consumed
    assert list(losses_in(train(1, SCRIPT, *flags, **options))) == [4, 5, 6]
    assert os.listdir(tmp_path / "here") == []


@pytest.mark.every_megatron
def test_a_loop_of_ones_own_is_checked_against_the_record_in_its_folder(tmp_path):
    def start(consumed, keys=None, **flags):
        saved = str(tmp_path / "checkpoints")
        args = flags_for(tmp_path, keys, **{"save": saved, "load": saved} | flags, consumed_train_samples=consumed)
        return mm.provider((40, 8, 0), args=args)[0].stream

    with pytest.raises(mm.RecipeError, match=f"(?s)has no record of its stream.*{SWITCH}"):
        start(10)
    start(0, mmdata_align=8)
    assert start(10).align == 8
    with pytest.raises(mm.RecipeError, match=f"(?s)`seed` was 1234.*{SWITCH}"):
        start(10, {"seed": 1})
    start(10, {"seed": 1}, mmdata_allow_changed_stream=True)
    assert start(20, {"seed": 1}).align == 8
    start(10)  # the checkpoint at row 10 was trained on the first stream
    with pytest.raises(mm.RecipeError, match="`seed` was 1234"):
        start(20, {"seed": 1})

    record = tmp_path / "checkpoints" / "mmdata_stream.json"
    for text, cause in (
        (record.read_text()[:99], "cannot be read"),
        ('{"version": 3}', "from a later megatron-mmdata"),
    ):
        record.write_text(text)
        with pytest.raises(mm.DataError, match=cause):
            start(10)
    with pytest.raises(mm.RecipeError, match="pass `--enable-msc`"):
        start(0, save="msc://store/run")
