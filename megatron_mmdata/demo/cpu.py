"""Stand-ins that let real Megatron run on a CPU, for the demo and for dry runs. Nothing else turns them on."""

import contextlib
import functools
import importlib
import os
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")
FACTORIES = (
    "tensor",
    "empty",
    "zeros",
    "ones",
    "full",
    "arange",
    "rand",
    "randn",
    "randint",
    "zeros_like",
    "as_tensor",
)
TRAINER_FLAGS = (
    "--transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-persist-layer-norm "
    "--no-gradient-accumulation-fusion --no-rope-fusion --no-masked-softmax-fusion"
)


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: _Idle()


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        options.pop("pin_memory", None)
        if _is_cuda(options.get("device")):
            options["device"] = "cpu"
        return function(*("cpu" if _is_cuda(argument) else argument for argument in arguments), **options)

    return call


def _replace(module_name: str, **values: Any) -> None:
    """Each Megatron version has some of these modules."""
    with contextlib.suppress(ModuleNotFoundError):
        vars(importlib.import_module(module_name)).update(values)


@functools.cache
def stand_in_for_cuda() -> None:
    """Enough for Megatron-Core's models and schedules. Call it before anything has used CUDA."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a page of advice to install Transformer Engine and Apex
        importlib.import_module("megatron.core.models.gpt")
    from . import attention

    vars(torch.cuda).update(
        current_device=_returns(CPU),
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        manual_seed=torch.default_generator.manual_seed,
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
        is_current_stream_capturing=_returns(False),
        stream=lambda _: contextlib.nullcontext(),
        current_stream=_Idle,
        default_stream=_Idle,
        Stream=_Idle,
        Event=_Idle,
        **dict.fromkeys(("synchronize", "set_device", "empty_cache"), _returns(None)),
    )
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)  # type: ignore[method-assign]
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self  # type: ignore[method-assign, assignment]
    _replace(
        "megatron.core.tensor_parallel.random",
        _get_cuda_rng_state=torch.cuda.get_rng_state,
        _set_cuda_rng_state=torch.cuda.set_rng_state,
    )
    _replace("megatron.core.models.backends", DotProductAttention=attention.PackedAttention)
    _replace("megatron.core.utils", tex=attention)
    _replace(
        "megatron.core.models.mimo.partition.utils", tex=attention, _HAVE_TEX=True, is_te_min_version=_returns(True)
    )
    _replace("megatron.core.models.common.embeddings.rotary_pos_embedding", torch=_Overlay(torch, device=_returns(CPU)))


def stand_in_for_trainer() -> list[str]:
    """What `megatron.training.pretrain` needs besides. Returns the flags that it must be given."""
    from ..plugin.megatron import training

    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    torch.distributed.init_process_group("gloo")  # Megatron's own start would choose a GPU
    training()
    real_type = torch.Tensor.type

    def type_name(self: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = real_type(self, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = type_name  # type: ignore[method-assign, assignment]
    vars(torch.cuda).update(
        get_device_properties=_returns(types.SimpleNamespace(major=9, minor=0, total_memory=1, name="cpu")),
        get_device_capability=_returns((9, 0)),
        memory_stats=_returns({}),
    )
    # Only the start-up is told that there is a GPU: everything else should take its CPU path.
    cuda = types.SimpleNamespace(**vars(torch.cuda) | {"is_available": _returns(True), "device_count": _returns(1)})
    _replace(
        "megatron.training.initialize",
        torch=_Overlay(torch, cuda=cuda),
        _compile_dependencies=_returns(None),
        _warmup_jit_function=_returns(None),
    )
    _replace("megatron.training.training", warmup_training_kernels=_returns(None))
    _replace("megatron.core.models.bert.bert_layer_specs", bert_layer_with_transformer_engine_spec=None)
    return TRAINER_FLAGS.split()


class _Overlay:
    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
