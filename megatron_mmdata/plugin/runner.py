"""Runs an unmodified pretrain script with the provider that its flags name."""

import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from typing import Any

from .. import launch
from .arguments import add_arguments, resolve_provider
from .checks import set_needed_flags
from .flag_recipe import recipe_of
from .megatron import Flags, training
from .provider import provider


def run_script(script: str, arguments: list[str]) -> None:
    """The script's folder is on `sys.path` already: a Megatron-LM checkout brings its own `megatron`."""
    sys.argv = [script, *arguments]
    _wrap(training().pretrain, _with_provider)
    _wrap(importlib.import_module("megatron.training.arguments").parse_args, _with_our_flags)
    runpy.run_path(script, run_name="__main__")


def _wrap(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Replaces `function` wherever Megatron has imported it by name."""

    @functools.wraps(function)
    def wrapped(*positional: Any, **named: Any) -> Any:
        return wrapper(function, inspect.signature(function).bind(*positional, **named))

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.training") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, wrapped)


def _with_our_flags(parse_args: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    theirs = call.arguments.get("extra_args_provider") or (lambda parser: parser)
    call.arguments["extra_args_provider"] = lambda parser: add_arguments(theirs(parser))
    args = parse_args(*call.args, **call.kwargs)
    if resolve_provider(args, default=parse_args) is provider:
        flags = Flags(args)
        changed = set_needed_flags(flags, recipe_of(flags))
        if changed and launch.rank() == 0:
            print(f"megatron-mmdata: set {', '.join(changed)}, as these rows need", flush=True)
    return args


def _with_provider(pretrain: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    own = call.arguments["train_valid_test_dataset_provider"]
    call.arguments["train_valid_test_dataset_provider"] = _Chosen(own)
    return pretrain(*call.args, **call.kwargs)


class _Chosen:
    """Resolved when it is used: older scripts parse their flags only inside `pretrain`."""

    def __init__(self, own: Callable[..., Any]) -> None:
        self._own = own

    @property
    def is_distributed(self) -> bool:
        return bool(getattr(self._resolve(), "is_distributed", False))

    def __call__(self, counts: Any, vp_stage: int | None = None) -> Any:
        return self._resolve()(counts, **({} if vp_stage is None else {"vp_stage": vp_stage}))

    def _resolve(self) -> Callable[..., Any]:
        return resolve_provider(training().get_args(), default=self._own)
