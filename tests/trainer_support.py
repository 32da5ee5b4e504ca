"""Running `megatron.training.pretrain` on a CPU, and reading its losses."""

import argparse
import importlib.util
import random
import re
import shutil

import pytest
import yaml
from support import ROOT, ids_settings, numbered, random_lengths, torchrun, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.loader.loss_record import read_losses

needs_trainer = pytest.mark.skipif(
    not importlib.util.find_spec("megatron") or not importlib.util.find_spec("megatron.training"),
    reason="this megatron-core has no megatron.training",
)

TINY = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --hidden-dropout 0 --attention-dropout 0
--init-method-std 0.2 --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 0.01 --log-interval 1
--eval-interval 100 --eval-iters 1""".split()  # noqa: SIM905
GPT = [*TINY, "--position-embedding-type", "rope"]
ON_ANY_TP = ["--vocab-size", "512"]  # Megatron pads a smaller one by tp, and the padding takes part in the softmax
QUICKLY = ["--ckpt-format", "torch"]
OURS = ["--dataset-provider", "megatron_mmdata:provider"]


def write_recipe(folder, name="r", **keys):
    rng = random.Random(0)
    if not (folder / "a.parquet").exists():
        write_parquet(folder / "a.parquet", ["".join(rng.choices("abcd ", k=rng.randint(20, 70))) for _ in range(99)])
    recipe = {"seq_length": 64, "tokenizer": "bytes", "sources": "a.parquet", "split": {"valid": 0.1}, **keys}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    return ["--mmdata-recipe", folder / f"{name}.yaml"]


def flags_for(folder, keys=None, **flags):
    settings = ids_settings(folder, numbered(random_lengths(40, 14)), split={"valid": 0.3}) | (keys or {})
    (folder / "r.yaml").write_text(yaml.safe_dump(settings))
    args = mm.add_arguments(argparse.ArgumentParser()).parse_args(["--mmdata-recipe", str(folder / "r.yaml")])
    usual = {
        "micro_batch_size": 2,
        "dataloader_type": "single",
        "sft": False,
        "create_attention_mask_in_dataloader": False,
    }
    usual["dataloader_inter_document_masking"] = settings.get("layout", "thd") == "thd"
    vars(args).update(usual | flags)
    return args


def start_run(recipe, folder, consumed=0, **flags):
    """Starts a job of a loop of one's own, which leaves its record in `folder`. Returns its dataset."""
    usual = {"mmdata_recipe": str(recipe), "mmdata_style": "batch", "mmdata_allow_changed_stream": True}
    args = argparse.Namespace(**usual, **flags, save=str(folder), load=str(folder), consumed_train_samples=consumed)
    return mm.provider((1000, 0, 0), args=args)[0]


def edited_script(folder, old, new):
    """A copy of our GPT script with one change."""
    shutil.copy(ROOT / "launch" / "common.py", folder)
    text = (ROOT / "launch" / "pretrain_gpt.py").read_text()
    assert old in text
    (folder / "edited.py").write_text(text.replace(old, new))
    return folder / "edited.py"


def losses_in(output):
    losses = {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*(?:lm|dpo) loss: (\S+)", output)}
    if final := re.findall(r"validation set \| (?:lm|dpo) loss value: (\S+)", output):
        losses["valid"] = float(final[-1])
    return losses


def set_losses_in(output):
    return {name: float(loss) for name, loss in re.findall(r"validation-(\w+) loss .* lm loss value: (\S+)", output)}


def logged_in(folder):
    """Our scalars in a TensorBoard folder, by name and step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    names = [name for name in events.Tags()["scalars"] if name.startswith("mmdata/")]
    return {name.removeprefix("mmdata/"): {each.step: each.value for each in events.Scalars(name)} for name in names}


def recorded_in(folder):
    """Returns the losses and tokens in a run's record, by step and by source or by a worst document's row and name."""
    found = {}
    for step in read_losses(folder).steps:
        for name, each in [*step.sources.items(), *(((each.row, each.name), each) for each in step.worst)]:
            found[step.step, name, "loss"], found[step.step, name, "tokens"] = each.loss, each.tokens
    return found


def saving(folder):
    """Returns the flags for a record of losses, with only one checkpoint. A job that loads none can save `QUICKLY`."""
    return ["--save", folder, "--save-interval", "100"]


def assert_same_record(folder, expected):
    assert recorded_in(folder) == pytest.approx(recorded_in(expected), abs=1e-4)


def assert_records_megatrons_loss(folder, losses, steps=None):
    recorded = {step.step: step.loss for step in read_losses(folder).steps if not steps or step.step in steps}
    assert recorded == pytest.approx({step: losses[step] for step in steps or set(losses) - {"valid"}}, abs=2e-5)


def train(ranks, script, *flags, **options):
    return torchrun(ranks, "-m", "megatron_mmdata.run", "--cpu", script, *flags, fork=True, **options)
