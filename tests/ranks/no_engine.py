"""Starts the runner as on a GPU that has no Transformer Engine: with no `--cpu`, and the stand-ins for CUDA alone."""

import sys
import types

import torch

from megatron_mmdata import run
from megatron_mmdata.plugin.stand_ins import trainer
from megatron_mmdata.plugin.stand_ins.cuda import Overlay

trainer._stand_in_for_device("h100")

from megatron_mmdata.plugin.stand_ins import attention  # noqa: E402

trainer.torch = attention.torch = Overlay(torch, cuda=types.SimpleNamespace(is_available=lambda: True))
sys.argv += ["--distributed-backend", "gloo", "--use-cpu-initialization"]
run.main()
