"""Runs an unmodified pretrain script with the provider that its flags name."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from typing import Any

from .. import launch
from .arguments import add_arguments, resolve_provider
from .checks import needed_flags
from .flag_recipe import recipe_of
from .megatron import Flags, training, wrap
from .provider import provider


def run_script(script: str, arguments: list[str]) -> None:
    """The script's folder is on `sys.path` already: a Megatron-LM checkout brings its own `megatron`."""
    sys.argv = [script, *arguments]
    wrap(training().pretrain, _with_provider)
    parsing = importlib.import_module("megatron.training.arguments")
    wrap(parsing.parse_args, _with_our_flags)
    wrap(parsing.validate_args, _with_needed_flags)
    runpy.run_path(script, run_name="__main__")


def _with_our_flags(parse_args: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    theirs = call.arguments.get("extra_args_provider") or (lambda parser: parser)
    call.arguments["extra_args_provider"] = lambda parser: add_arguments(theirs(parser))
    return parse_args(*call.args, **call.kwargs)


def _with_needed_flags(validate_args: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    flags = Flags(call.args[0])
    if resolve_provider(flags.args, default=validate_args) is not provider:
        return validate_args(*call.args, **call.kwargs)
    for name, value in call.arguments.get("defaults", {}).items():  # as it is about to: the recipe may need them
        if getattr(flags, name) is None:
            setattr(flags.args, name, value)
    needed = needed_flags(flags, recipe_of(flags, provisional=True))
    needed.pop("eval_iters", None)  # validation may yet give `--split` a default
    vars(flags.args).update(needed)
    validated = validate_args(*call.args, **call.kwargs)
    needed |= needed_flags(flags, recipe_of(flags, provisional=True))  # it also resets `variable_seq_lengths`
    vars(flags.args).update(needed)
    if needed and launch.rank() == 0:
        listing = ", ".join(f"{name}={value}" for name, value in needed.items())
        print(f"megatron-mmdata: set {listing}, as these rows need", flush=True)
    return validated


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
