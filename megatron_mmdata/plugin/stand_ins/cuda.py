"""Sends what Megatron asks of CUDA to the CPU."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...compat import Patch, replace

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


class _Idle:
    """A stream or an event with nothing to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: _Idle()


def returns(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> object:
        options.pop("pin_memory", None)
        if _is_cuda(options.get("device")):
            options["device"] = "cpu"
        return function(*("cpu" if _is_cuda(argument) else argument for argument in arguments), **options)

    return call


@functools.cache
def stand_in_for_cuda() -> None:
    """Lets Megatron-Core's models and schedules run on the CPU. Call it before anything has used CUDA."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a page of advice to install Transformer Engine and Apex
        importlib.import_module("megatron.core.models.gpt")
    vars(torch.cuda).update(
        current_device=returns(CPU),
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        manual_seed=torch.default_generator.manual_seed,
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
        is_current_stream_capturing=returns(False),
        stream=lambda _: contextlib.nullcontext(),
        current_stream=_Idle,
        default_stream=_Idle,
        Stream=_Idle,
        Event=_Idle,
        **dict.fromkeys(("synchronize", "set_device", "empty_cache"), returns(None)),
    )
    importlib.import_module("torch.utils._device")._device_constructors()  # so that `torch.device("meta")` still works
    for name in FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *arguments, device_ids=None, **options: barrier(*arguments, **options)
    torch.Tensor.to = _on_cpu(torch.Tensor.to)  # type: ignore[method-assign]
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self  # type: ignore[method-assign, assignment]
    replace(Patch.CPU_GET_RANDOM_STATE, torch.cuda.get_rng_state)
    replace(Patch.CPU_SET_RANDOM_STATE, torch.cuda.set_rng_state)
    replace(Patch.CPU_ROTARY_DEVICE, Overlay(torch, device=returns(CPU)))


class Overlay:
    """An Overlay is a module with some of its names replaced, for one importer of that module alone."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
