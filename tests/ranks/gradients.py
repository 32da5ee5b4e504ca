"""Runs the pretrain script that GRADIENTS_OF names, and saves each rank's weights and gradients at its first step."""

import os
import re
import runpy
import sys

import torch
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from megatron.training import training

script, train_step, set_up = os.environ["GRADIENTS_OF"], training.train_step, training.setup_model_and_optimizer


def seeded_set_up(*arguments, **options):
    torch.manual_seed(0)  # Megatron's warm-up has drawn as many numbers as a micro-batch is large
    return set_up(*arguments, **options)


def saving_train_step(forward_step, data, chunks, optimizer, *arguments, **options):
    [model], step = unwrap_model(chunks), optimizer.step

    def whole_models_name(name):
        layers = model.decoder.layers if name.startswith("decoder.") else None
        if not layers:
            return name
        return re.sub(r"(?<=layers\.)\d+", lambda number: str(layers[int(number[0])].layer_number - 1), name, count=1)

    def save_and_step():
        found = {
            whole_models_name(name): {
                "weight": each.detach().clone(),
                "gradient": each.main_grad.clone(),
                "split": each.partition_dim if getattr(each, "tensor_model_parallel", False) else None,
            }
            for name, each in model.named_parameters()
        }
        if parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0:
            torch.save(found, f"{os.environ['GRADIENTS_TO']}/{torch.distributed.get_rank()}.pt")
        return step()

    optimizer.step = save_and_step
    return train_step(forward_step, data, chunks, optimizer, *arguments, **options)


training.train_step, training.setup_model_and_optimizer = saving_train_step, seeded_set_up
sys.argv[0] = script
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
