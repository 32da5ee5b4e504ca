"""Runs the script that LOSSES_OF names, and writes down the label and the loss of each token that it trains on."""

import functools
import json
import os
import runpy
import sys

import torch
from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.rerun_state_machine import RerunMode, get_rerun_state_machine
from megatron.training import training

script, compute, training_log = (
    os.environ["LOSSES_OF"],
    LanguageModule.compute_language_model_loss,
    training.training_log,
)
tokens = []


def noting_compute(model, labels, *arguments, **options):
    losses = compute(model, labels, *arguments, **options)
    if model.training and parallel_state.get_tensor_model_parallel_rank() == 0:
        tokens.extend(zip(labels.flatten().tolist(), losses.flatten().tolist(), strict=True))
    return losses


@functools.wraps(training_log)
def writing_log(*arguments, **options):
    with open(f"{os.environ['LOSSES_TO']}/{torch.distributed.get_rank()}.jsonl", "a") as file:
        print(json.dumps(tokens), file=file)
    tokens.clear()
    if os.environ.get("RERUNS"):  # in this mode, which no flag can set, each step is run twice
        get_rerun_state_machine().set_mode(RerunMode.REPORT_DETERMINISM_STATS)
    return training_log(*arguments, **options)


LanguageModule.compute_language_model_loss, training.training_log = noting_compute, writing_log
sys.argv[0] = script
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
