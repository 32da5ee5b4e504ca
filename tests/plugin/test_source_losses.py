"""The losses that a trainer logs and records, against the labels and losses that its model has seen."""

import importlib
import json
from collections import defaultdict

import pytest
from support import ROOT, TESTS, numbered, random_lengths, write_parquet
from trainer_support import GPT, QUICKLY, logged_in, needs_trainer, saving, train, write_recipe

from megatron_mmdata.loader.loss_record import read_losses

pytestmark = [pytest.mark.launch, pytest.mark.megatron, needs_trainer]

WEIGHTS = {"web": 1.0, "c": 0.3, "go": 2.5}
MEMBERS = {"web": ["web"], "c": ["c"], "go": ["go"], "code": ["c", "go"]}
DOCUMENTS = {
    name: numbered([3 + length for length in random_lengths(90, 20, seed)], first=10 + 1500 * seed)
    for seed, name in enumerate(WEIGHTS)
}
"""No id comes twice, so a label says which document it is from."""
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}


def trained(folder, ranks, script, *flags, env=None):
    """Returns the loss of each token, by step and then by source and document."""
    for name, documents in DOCUMENTS.items():
        write_parquet(folder / f"{name}.parquet", input_ids=documents)
    web, c, go = ({"name": name, "path": f"{name}.parquet", "loss_weight": WEIGHTS[name]} for name in WEIGHTS)
    keys = {"sources": [web, {"name": "code", "sources": [c, go]}], "tokenizer": {"vocab_size": 4500, "pad_id": 0}}
    flags = [*GPT, *write_recipe(folder, **keys, align=4), "--num-layers", "2", "--train-iters", "4", *flags]
    flags += ["--eval-interval", "1", "--tensorboard-dir", folder / "board", *saving(folder / "saved"), *QUICKLY]
    (folder / "seen").mkdir()
    env = {"LOSSES_OF": str(script), "LOSSES_TO": str(folder / "seen"), **(env or {})}
    train(ranks, TESTS / "ranks/token_losses.py", *flags, env=env)

    owners = {each: (name, n) for name in DOCUMENTS for n, ids in enumerate(DOCUMENTS[name]) for each in ids}
    steps = defaultdict(lambda: defaultdict(dict))
    for file in (folder / "seen").iterdir():
        for step, line in enumerate(file.read_text().splitlines(), 1):
            for label, loss in json.loads(line):
                if label in owners:
                    steps[step][owners[label]][label] = loss  # a rerun replaces it
    return steps


def mean_of(steps, sources):
    weighted = [
        (loss, WEIGHTS[source])
        for step in steps
        for (source, _), losses in step.items()
        for loss in losses.values()
        if source in sources
    ]
    tokens = sum(weight for _, weight in weighted)
    return {"loss": sum(loss * weight for loss, weight in weighted) / tokens, "loss_tokens": tokens} if tokens else {}


def assert_logged(logged, seen, interval):
    expected = {
        (f"{name}/{key}", last): value
        for last in range(interval, 5, interval)
        for name, sources in MEMBERS.items()
        for key, value in mean_of([seen[last - back] for back in range(interval)], sources).items()
    }
    found = {(tag, step): value for tag in logged for step, value in logged[tag].items() if "/loss" in tag}
    assert len(expected) >= 12 and found == pytest.approx(expected, rel=1e-5)


def assert_recorded(folder, seen):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    record = read_losses(folder / "saved")
    megatrons = {each.step: each.value for each in EventAccumulator(str(folder / "board")).Reload().Scalars("lm loss")}
    assert {step.step: step.loss for step in record.steps} == pytest.approx(megatrons, rel=1e-5)
    assert record.recipe == str(folder / "r.yaml") and len(megatrons) == 4
    for step in record.steps:
        assert len(step.worst) == 10
        for each in step.worst:
            number = int(each.name.removeprefix(f"{each.source}/{each.source}.parquet:"))
            document = {(each.source, number): seen[step.step][each.source, number]}
            assert {"loss": each.loss, "loss_tokens": each.tokens} == pytest.approx(mean_of([document], WEIGHTS))


def logged_to_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    logged = defaultdict(dict)
    for data in records_in(file.read_bytes()):
        history = Record.FromString(data).history
        for item in history.item:
            name = item.key or "/".join(item.nested_key)
            if name.startswith("mmdata/"):
                logged[name.removeprefix("mmdata/")][history.step.num] = json.loads(item.value_json)
    return logged


def records_in(data):
    """Reads LevelDB's log format: blocks of 32 KB, in which each piece of a record has a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield record
            record = b""


def test_megatrons_gpt_script_under_tp_and_cp_with_reruns_logs_to_tensorboard_and_wandb(tmp_path, checkout):
    pytest.importorskip("wandb")
    flags = ["--tensor-model-parallel-size", "2", "--context-parallel-size", "2", "--log-interval", "2"]
    flags += ["--wandb-project", "p", "--wandb-exp-name", "n"]
    env = OFFLINE | {f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "CONFIG", "DATA")}
    seen = trained(
        tmp_path, 4, checkout / "pretrain_gpt.py", *flags, "--wandb-save-dir", tmp_path, env=env | {"RERUNS": "1"}
    )
    lines = (tmp_path / "seen/0.jsonl").read_text().splitlines()
    assert len(json.loads(lines[1])) == 2 * len(json.loads(lines[0]))
    assert_logged(logged_in(tmp_path / "board"), seen, interval=2)
    assert_logged(logged_to_wandb(tmp_path), seen, interval=2)
    assert_recorded(tmp_path, seen)


def test_dynamic_cp_whose_scheduler_pads_the_documents_anew(tmp_path):
    if not hasattr(importlib.import_module("megatron.core.datasets.data_schedule"), "wrap_data_iterator"):
        pytest.skip("this megatron-core has no packing scheduler")
    flags = ["--dynamic-context-parallel", "--max-seqlen-per-dp-cp-rank", "32", "--pad-packed-seq-alignment", "8"]
    seen = trained(tmp_path, 2, ROOT / "launch/pretrain_gpt.py", *flags, "--num-workers", "0")
    assert_logged(logged_in(tmp_path / "board"), seen, interval=1)
    assert_recorded(tmp_path, seen)
