"""Runs `megatron.training.pretrain` with the flags of a real run, where CUDA or Transformer Engine is missing."""

import functools
import importlib.util
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from ...compat import Patch, replace, wrap
from ...runtime import process
from ..trainer import training
from .backends import GPUS
from .cuda import Overlay, returns, stand_in_for_cuda

WITHOUT_ENGINE: dict[str, object] = {
    "transformer_impl": "local",
    "no_persist_layer_norm": True,
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "masked_softmax_fusion": False,
}
"""These flags choose kernels of Transformer Engine or Apex. None of them changes what a model reads."""
WITHOUT_CUDA: dict[str, object] = {"distributed_backend": "gloo", "use_cpu_initialization": True}


def stand_in_for_trainer(gpu: str) -> None:
    """Prepares a dry run, which has neither CUDA nor Transformer Engine. `gpu` is the kind whose limits it keeps to."""
    _stand_in_for_device(gpu)
    _stand_in_for_engine(gpu, is_dry_run=True)


def stand_in_for_missing_engine(gpu: str) -> None:
    """Lets packed rows train on a GPU that has no Transformer Engine. An installed one is used, even if it fails."""
    if not importlib.util.find_spec("transformer_engine") and torch.cuda.is_available():
        _stand_in_for_engine(gpu, is_dry_run=False)


def _stand_in_for_device(gpu: str) -> None:
    stand_in_for_cuda()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    torch.distributed.init_process_group("gloo")  # Megatron's own start would choose a GPU
    training()
    real_type = torch.Tensor.type

    def type_name(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = real_type(self, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = type_name  # type: ignore[method-assign, assignment]
    major, minor = GPUS[gpu]
    vars(torch.cuda).update(
        get_device_properties=returns(types.SimpleNamespace(major=major, minor=minor, total_memory=1, name="cpu")),
        get_device_capability=returns((major, minor)),
        memory_stats=returns({}),
    )
    # Only the start-up is told that there is a GPU: everything else should take its CPU path.
    cuda = types.SimpleNamespace(**vars(torch.cuda) | {"is_available": returns(True), "device_count": returns(1)})
    replace(Patch.CPU_START, Overlay(torch, cuda=cuda))


def _stand_in_for_engine(gpu: str, *, is_dry_run: bool) -> None:
    training()
    replace(Patch.ENGINE_BERT_SPEC, None)
    wrap(Patch.DRY_RUN_FLAGS, functools.partial(_parse_with_stand_ins, gpu, is_dry_run))


def _parse_with_stand_ins(
    gpu: str, is_dry_run: bool, parse_args: Callable[..., Any], call: inspect.BoundArguments
) -> Any:
    args = parse_args(*call.args, **call.kwargs)
    # A run that asks for Megatron's own attention gets it, and with it the refusal of packed rows and cp.
    wants_engine = args.transformer_impl != "local"
    if not wants_engine and not is_dry_run:
        return args
    if wants_engine:
        from .engine import stand_in_for_transformer_engine

        stand_in_for_transformer_engine(gpu)
    if not is_dry_run:
        _say_that_it_is_slow()
    flags = WITHOUT_ENGINE | WITHOUT_CUDA if is_dry_run else WITHOUT_ENGINE
    args.mmdata_real_flags = {name: getattr(args, name) for name in flags}
    vars(args).update(flags)
    return args


@functools.cache  # some versions parse their flags twice
def _say_that_it_is_slow() -> None:
    if process.rank() == 0:
        print(
            "megatron-mmdata: Transformer Engine is not installed, so attention and norms run in plain torch. That is "
            "slow, and its memory grows with the square of a document's length. Install Transformer Engine for real "
            "training.",
            flush=True,
        )
