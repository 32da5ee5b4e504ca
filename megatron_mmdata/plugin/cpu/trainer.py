"""What `megatron.training.pretrain` needs besides, for a dry run with the flags of a real one."""

import functools
import inspect
import os
import types
from collections.abc import Callable
from typing import Any

import torch

from ...compat import Patch, wrap
from ..megatron import training
from .backends import GPUS
from .cuda import Overlay, replace_in, returns, stand_in_for_cuda

NO_GPU = {
    "transformer_impl": "local",
    "distributed_backend": "gloo",
    "use_cpu_initialization": True,
    "no_persist_layer_norm": True,
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "masked_softmax_fusion": False,
}
"""The flags that choose a kernel or a device. None of them changes what a model reads."""


def stand_in_for_trainer(gpu: str) -> None:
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
    replace_in("megatron.training.initialize", torch=Overlay(torch, cuda=cuda))
    replace_in("megatron.core.models.bert.bert_layer_specs", bert_layer_with_transformer_engine_spec=None)
    wrap(Patch.DRY_RUN_FLAGS, functools.partial(_without_gpu, gpu))


def _without_gpu(gpu: str, parse_args: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    args = parse_args(*call.args, **call.kwargs)
    # A run that asks for Megatron's own attention gets it, and with it the refusal of packed rows and cp.
    if args.transformer_impl != "local":
        from .engine import stand_in_for_transformer_engine

        stand_in_for_transformer_engine(gpu)
    args.mmdata_real_flags = {name: getattr(args, name) for name in NO_GPU}
    vars(args).update(NO_GPU)
    return args
