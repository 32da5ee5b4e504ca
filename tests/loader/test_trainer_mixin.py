"""Transformers' Trainer and TRL's SFTTrainer on a recipe, against plain torch on each document alone."""

import json
import os
import random
import sys
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from record_support import write
from safetensors.torch import load_file
from support import TESTS, X, one_pass, segments, take, torchrun
from torch.nn.functional import cross_entropy

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main
from megatron_mmdata.loader.loss_record import read_losses
from megatron_mmdata.stream.reader import Reader

transformers = pytest.importorskip("transformers")
from ranks.trainers import RATE, STEPS, tiny, trainer_for  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
needs_trl = pytest.mark.skipif(not os.environ.get("TRL"), reason="TRL, a folder with the trl package, is not set")
KINDS = ["plain", pytest.param("sft", marks=needs_trl)]
WEIGHTS = {"long": 1.0, "answers": 3.0}


@pytest.fixture(autouse=True)
def with_trl(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, os.environ.get("TRL", "")])
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the trainers set variables


def write_recipe(folder, **keys):
    """One source has documents that are split across rows, and the other has masks and a weight."""
    rng = random.Random(0)
    long = [{"input_ids": rng.choices(range(5, 99), k=rng.randint(2, 40))} for _ in range(40)]
    answers = [rng.choices(range(5, 99), k=rng.randint(4, 9)) for _ in range(80)]
    records = {"long": long, "answers": [{"input_ids": ids, "labels": [X, X, *ids[2:]]} for ids in answers]}
    sources = [
        {"path": str(write(folder / name, records[name])), "name": name, "loss_weight": weight}
        for name, weight in WEIGHTS.items()
    ]
    settings = {"seq_length": 16, "tokenizer": {"vocab_size": 99, "pad_id": 0, "mask_id": 4}, "sources": sources}
    settings |= {"split": {"valid": 0.2}, "index_dir": str(folder / "index")}
    (folder / "recipe.json").write_text(json.dumps(settings | keys))
    return mm.Recipe.load(folder / "recipe.json")


def reference_loss(model, batches):
    """Returns the weighted mean over all the batches' labels, and each source's mean."""
    sums = defaultdict(lambda: torch.zeros(2))
    for batch in batches:
        for name, ids, labels in zip(batch.documents, segments(batch), segments(batch, "labels"), strict=True):
            logits, labels = model(torch.tensor([ids])).logits[0], torch.tensor(labels)
            source = name.partition("/")[0]
            total = cross_entropy(logits, labels, reduction="sum")
            sums[source] = sums[source] + WEIGHTS[source] * torch.stack([total, (labels != X).sum()])
    total, weight = sum(sums.values())
    return total / weight, {f"loss/{name}": (own[0] / own[1]).item() for name, own in sums.items()}


def reference_run(model, recipe, rows_per_step):
    """Trains the model, and returns what should be logged at each step."""
    rows = take(recipe, STEPS * rows_per_step)
    logs = []
    for start in range(0, len(rows), rows_per_step):
        loss, by_source = reference_loss(model, rows[start : start + rows_per_step])
        logs.append({"loss": loss.item(), **by_source})
        loss.backward()
        torch.optim.SGD(model.parameters(), RATE).step()
        model.zero_grad()
    return logs


def assert_logged(history, expected):
    logged = [{key: log[key] for key in log if key.startswith("loss")} for log in history if "loss" in log]
    assert logged == [pytest.approx(log, rel=1e-4) for log in expected]


def assert_weights(found, model):
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    recipe = write_recipe(folder)
    kinds = ["plain", "sft"] if os.environ.get("TRL") else ["plain"]
    path = os.pathsep.join([str(TESTS), *sys.path[1:], os.environ.get("TRL", "")])
    torchrun(2, TESTS / "ranks/trainers.py", folder, *kinds, fork=True, timeout=400, env={"PYTHONPATH": path})
    model = tiny()
    return folder, recipe, model, reference_run(model, recipe, 12)


@pytest.mark.launch
@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_with_gradient_accumulation(two_ranks, kind):
    folder, recipe, model, logs = two_ranks
    stream = mm.Stream(recipe)
    with torch.no_grad():
        eval_loss, _ = reference_loss(model, one_pass(recipe, split="valid"))
    for rank in range(2):
        found = json.loads((folder / f"{kind}{rank}.json").read_text())
        rows = [stream[row].input_ids[0].tolist() for row in range(12 * STEPS)]
        assert found["seen"] == [rows[first] + rows[first + 1] for first in range(2 * rank, len(rows), 4)]
        assert_logged(found["log"], logs)
        assert [log["eval_loss"] for log in found["log"] if "eval_loss" in log][1] == pytest.approx(eval_loss.item())
    assert_weights(load_file(folder / kind / f"checkpoint-{STEPS}/model.safetensors"), model)


@pytest.mark.launch
@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_resumes_and_reads_no_earlier_row(two_ranks, kind, tmp_path, monkeypatch):
    folder, recipe, model, logs = two_ranks
    read = []
    original = Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args, **keys: read.extend(args[2]) or original(*args, **keys))
    trainer = trainer_for(kind, recipe, tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=4)
    trainer.train(str(folder / kind / "checkpoint-2"))
    assert min(read) == 24 and len(read) == len(set(read))
    assert trainer.seen == [b.input_ids[0].tolist() for b in take(recipe, 8, consumed=24, micro_batch_size=3)]
    assert_logged(trainer.state.log_history, logs)
    assert_weights(trainer.model.state_dict(), model)
    for run in (folder / kind, tmp_path):
        assert [step.loss for step in read_losses(run).steps] == pytest.approx([log["loss"] for log in logs], rel=1e-4)


@pytest.mark.launch
def test_a_checkpoint_serves_show_and_start_after(two_ranks, capsys):
    folder, recipe, _, _ = two_ranks
    checkpoint = str(folder / "plain/checkpoint-2")
    assert main(["show", "--step", "2", "--checkpoint", checkpoint]) == 0
    shown = capsys.readouterr().out
    assert any(name in shown for batch in take(recipe, 12, consumed=12) for name in batch.documents)
    trained = {name for batch in take(recipe, 24) for name in batch.documents if name.startswith("answers/")}
    later = {name for batch in take(replace(recipe, start_after=checkpoint), 8) for name in batch.documents}
    assert trained and any(name.startswith("answers/") for name in later) and not trained & later


@pytest.mark.parametrize(
    ("kind", "model_of", "keys"),
    [
        ("plain", tiny, {"layout": "bshd", "packing": "none", "pad": "tight"}),
        # This model's loss is a mean, whatever `num_items_in_batch` says.
        (
            "plain",
            lambda: tiny(
                "bert", transformers.AutoModelForMaskedLM, hidden_dropout_prob=0, attention_probs_dropout_prob=0
            ),
            {"objective": "mlm", "layout": "bshd", "packing": "none"},
        ),
        pytest.param("sft", tiny, {"layout": "bshd", "packing": "none"}, marks=needs_trl),
    ],
)
def test_padded_rows_of_which_some_have_no_label(tmp_path, kind, model_of, keys):
    recipe = write_recipe(tmp_path, **keys)
    recipe = write_recipe(tmp_path, **keys, exclude=take(recipe, 2)[1].documents)
    model = model_of()
    rows = take(recipe, 4 * STEPS)
    assert not rows[1].loss_mask.any()
    for start in range(0, len(rows), 4):
        reference_loss(model, [row for row in rows[start : start + 4] if row.loss_mask.any()])[0].backward()
        torch.optim.SGD(model.parameters(), RATE).step()
        model.zero_grad()
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "save_strategy": "no"}
    trainer = trainer_for(kind, recipe, tmp_path / "out", model_of(), **arguments)
    trainer.train()
    assert_weights(trainer.model.state_dict(), model)


def test_epochs_go_on_through_the_stream_and_resume_within_one(tmp_path):
    recipe = write_recipe(tmp_path)
    steps = -(-len(mm.Stream(recipe, once=True)) // 20)
    arguments = {"per_device_train_batch_size": 10, "gradient_accumulation_steps": 2, "max_steps": -1}
    arguments |= {"num_train_epochs": 2, "save_steps": steps + 1, "eval_strategy": "epoch"}
    trainer = trainer_for("plain", recipe, tmp_path / "out", **arguments)
    trainer.train()
    assert trainer.seen == [batch.input_ids[0].tolist() for batch in take(recipe, 4 * steps, micro_batch_size=10)]
    assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [steps, 2 * steps]

    checkpoint = tmp_path / f"out/checkpoint-{steps + 1}"
    (tmp_path / f"out/checkpoint-{2 * steps}").rename(tmp_path / "last")
    resumed = trainer_for("plain", recipe, tmp_path / "out", **arguments)
    resumed.train(True)
    assert resumed.seen == trainer.seen[2 * (steps + 1) :] and resumed.state.epoch == 2
    assert_weights(resumed.model.state_dict(), trainer.model)

    with pytest.raises(mm.RecipeError, match="`seed` was"):
        trainer_for("plain", write_recipe(tmp_path, seed=1), tmp_path / "out", **arguments).train(str(checkpoint))
    (checkpoint / "mmdata_state.json").unlink()
    with pytest.raises(mm.RecipeError, match="ignore_data_skip=True"):
        resumed.train(str(checkpoint))


def test_a_checkpoint_from_within_a_step_has_that_steps_rows_still_to_come(tmp_path):
    class SavesOnSignal(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)

    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer = trainer_for(
        "plain", write_recipe(tmp_path), tmp_path, options={"callbacks": [SavesOnSignal]}, **arguments
    )
    trainer.train()
    states = [json.loads((tmp_path / f"checkpoint-{step}/mmdata_state.json").read_text()) for step in (1, 2)]
    assert [state["consumed"] for state in states] == [2, 4]


def test_what_would_train_wrongly_is_refused(tmp_path):
    pairs = write(tmp_path / "pairs", [{"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}])
    for keys, arguments, message in [
        ({"sources": str(pairs), "split": {"valid": 0}}, {}, "rejected answers"),
        ({}, {"label_smoothing_factor": 0.1}, "would ignore the recipe's `loss_weight`"),
        ({"split": {"valid": 0}}, {"eval_strategy": "steps", "eval_steps": 100}, "valid"),
        ({}, {"options": {"train_dataset": [{}]}}, "both `recipe` and `train_dataset`"),
    ]:
        with pytest.raises(mm.MMDataError, match=message):
            trainer_for("plain", write_recipe(tmp_path, **keys), tmp_path / "out", **arguments).train()
