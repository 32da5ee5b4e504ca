"""Checkpoint folders that Megatron-LM's pretrain_gpt.py saved under 2cef7ee, and how those runs went on.

Later code must never write checkpoints.tar.xz or checkpoints.json. To record them, put a clean checkout of 2cef7ee,
megatron-core 0.19 and this `tests` folder on PYTHONPATH, and run this from another folder:

    python -m golden.checkpoints MEGATRON_LM
"""

import contextlib
import hashlib
import io
import json
import shutil
import sys
import tempfile
from argparse import ArgumentParser
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from golden.first_cases import TEMPLATE
from golden.release import HERE, SECOND, check_that_the_code_is, pack, set_times, write_entries
from support import unpack
from trainer_support import losses_in, train

import megatron_mmdata as mm
from megatron_mmdata.cli.main import main

ARCHIVE = HERE / "checkpoints.tar.xz"
PINS = HERE / "checkpoints.json"

# Neither run has --calculate-per-token-loss, or any of Megatron's flags for positions and masks.
MODEL = """--num-layers 1 --hidden-size 8 --num-attention-heads 2 --position-embedding-type rope --hidden-dropout 0
--attention-dropout 0 --init-method-std 0.3 --make-vocab-size-divisible-by 8 --micro-batch-size 2 --global-batch-size 8
--train-iters 8 --lr 0.05 --log-interval 1 --eval-interval 2 --eval-iters 1 --load saved --save saved"""
CHATS = f"{MODEL} --mmdata-recipe chats.yaml"
RESHUFFLED_CHATS = f"{MODEL} --mmdata-recipe reshuffled.yaml"
DATA_FLAGS = f"""{MODEL} --dataset-provider megatron_mmdata:provider --data-path corpus --split 90,10,0 --seq-length 32
--tokenizer-type NullTokenizer --vocab-size 64"""
END_OF_DOCUMENT = 63


class Job(NamedTuple):
    run: str
    """The run's folder in the archive holds its data, its index and the folder `saved`."""
    flags: str


SAVING_JOBS = (
    Job("chats", CHATS),
    Job("chats", f"{RESHUFFLED_CHATS} --mmdata-allow-changed-stream"),
    Job("flags", DATA_FLAGS),
)
"""Each of these trains for two steps and saves, so `chats` has iterations 2 and 4, and `flags` has iteration 2."""
RESUMES = {
    "chats before the change of stream": Job("chats", f"{CHATS} --ckpt-step 2"),
    "chats after the change of stream": Job("chats", RESHUFFLED_CHATS),
    "data flags": Job("flags", DATA_FLAGS),
}
SHOWN = ("chats.yaml --step 2", "reshuffled.yaml --step 2", "reshuffled.yaml --step 3")
"""The second asks about a step that was trained on another stream."""


def run_job(job, folder, script, *more_flags):
    """Runs a job in its run's folder, with relative paths alone, and returns its losses by step."""
    output = train(1, script, *job.flags.split(), *more_flags, cwd=folder / job.run)
    return {str(step): loss for step, loss in losses_in(output).items()}


def resume(name, folder, script):
    return run_job(RESUMES[name], folder, script, "--save-interval", "100")


def shown_step(arguments):
    """Returns what `mmdata show` says of a step of the run `chats`, which is in the current folder."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["show", *arguments.split(), "--checkpoint", "saved", "--json"])
    shown = json.loads(output.getvalue())
    rows = [
        [row["row"], row["dp_rank"], row["micro_batch"], [document["id"] for document in row["documents"]]]
        for row in shown["rows"]
    ]
    return {"warns": bool(shown["warning"]), "ranks_from": shown["ranks_from"], "rows": rows}


def provided_rows(dataloader_type):
    """Returns digests of the rows that the provider gives when the run `flags` resumes in the current folder."""
    args = mm.add_arguments(ArgumentParser()).parse_args(["--dataset-provider", "megatron_mmdata:provider"])
    vars(args).update(
        data_path=["corpus"],
        split="90,10,0",
        seq_length=32,
        seed=1234,
        tokenizer_type="NullTokenizer",
        vocab_size=64,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask_in_dataloader=False,
        sft=False,
        dataloader_inter_document_masking=False,
        dataloader_type=dataloader_type,
        micro_batch_size=2,
        global_batch_size=8,
        load="saved",
        iteration=2,
        consumed_train_samples=16,
        consumed_valid_samples=8,
    )
    train_data, valid_data, _ = mm.provider([200, 200, 0], args=args)
    digests = {}
    for split, data, consumed in (("train", train_data, 16), ("valid", valid_data, 8)):
        if dataloader_type == "single":
            data = torch.utils.data.DataLoader(data, batch_size=2, sampler=range(consumed, 200))
        batches = list(islice(data, 80))  # more than an epoch
        for key in ("tokens", "labels", "loss_mask", "position_ids"):
            values = torch.cat([batch[key] for batch in batches]).numpy()
            digests[f"{split} {key}"] = hashlib.sha256(values.tobytes()).hexdigest()[:12]
    return digests


def make_data(folder):
    from golden.make_data import chat, noise, write_bin, write_lines

    (folder / "chats").mkdir()
    write_lines(folder / "chats" / "chats.jsonl", map(chat, range(60)))
    recipe = {"seq_length": 128, "tokenizer": "bytes", "sources": "chats.jsonl", "chat_template": TEMPLATE}
    recipe["split"] = {"valid": 0.2}
    (folder / "chats" / "chats.yaml").write_text(json.dumps(recipe))
    (folder / "chats" / "reshuffled.yaml").write_text(json.dumps(recipe | {"seed": 5}))
    (folder / "flags").mkdir()
    sizes = noise("sizes", size=100) % 40 + 2
    documents = [noise("ids", number, size=size) % END_OF_DOCUMENT for number, size in enumerate(sizes.tolist())]
    write_bin(folder / "flags" / "corpus", [[*ids.tolist(), END_OF_DOCUMENT] for ids in documents])
    set_times(folder)


def record(megatron_lm, scratch):
    check_that_the_code_is(SECOND.commit)
    # The scripts are copied without the checkout's own `megatron`, so that they run on the installed one.
    (scratch / "scripts").mkdir()
    for file in megatron_lm.glob("*.py"):
        shutil.copy(file, scratch / "scripts")
    script = scratch / "scripts" / "pretrain_gpt.py"
    runs = scratch / "runs"
    runs.mkdir()
    make_data(runs)
    for job in SAVING_JOBS:
        run_job(job, runs, script, "--save-interval", "2", "--exit-interval", "2")
    pack(runs, ARCHIVE)
    pins = {name: resume(name, unpack(ARCHIVE, scratch / name), script) for name in RESUMES}
    with contextlib.chdir(runs / "flags"):
        pins |= {kind: provided_rows(kind) for kind in ("single", "external")}
    with contextlib.chdir(runs / "chats"):
        pins |= {arguments: shown_step(arguments) for arguments in SHOWN}
    write_entries(PINS, pins)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(sys.argv[1]), Path(temporary))
