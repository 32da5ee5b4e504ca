"""All that differs between Megatron's versions. It detects features, not version numbers."""

import functools
import importlib
import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..errors import RecipeError


class Flags:
    """Megatron's parsed flags. One that this version lacks reads as None."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.args, name, None)

    def exists(self, name: str) -> bool:
        return hasattr(self.args, name)


def training() -> Any:
    try:
        return importlib.import_module("megatron.training")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        raise RecipeError(
            "This Megatron has no `megatron.training`. Use megatron-core 0.19 or later (Python 3.12), put a "
            "Megatron-LM checkout on PYTHONPATH, or call the provider with `args=`."
        ) from None


def wrap(function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Replaces `function` wherever Megatron has imported it by name."""

    @functools.wraps(function)
    def wrapped(*positional: Any, **named: Any) -> Any:
        return wrapper(function, inspect.signature(function).bind(*positional, **named))

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.training") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, wrapped)


def current_flags() -> Flags:
    return Flags(training().get_args())


def consumed_samples(flags: Flags, split: str) -> int:
    """Restored from the checkpoint before the provider is called."""
    name = f"consumed_{split}_samples"
    get_state = getattr(sys.modules.get("megatron.training"), "get_train_state", None)
    state = get_state() if get_state else None
    return int(getattr(state or flags, name, 0) or 0)


def tokenizer_size(flags: Flags) -> int | None:
    """Whether the NullTokenizer adds an id to `--vocab-size` depends on the version, so ask it once it is built."""
    try:
        return int(sys.modules["megatron.training"].get_tokenizer().vocab_size)
    except (KeyError, AttributeError, AssertionError):
        return flags.vocab_size


def model_vocab_size(flags: Flags) -> int | None:
    try:
        return flags.padded_vocab_size or sys.modules["megatron.training"].get_run_config().tokenizer.padded_vocab_size
    except (KeyError, AttributeError, AssertionError):
        return None


def split_tag(split: str) -> Any:
    """By this, Megatron gives a dataset the sampler and the batch size of evaluation."""
    from megatron.core.datasets.utils import Split

    return Split[split]


def script_name() -> str:
    return os.path.basename(sys.argv[0])


def packing_flag(flags: Flags) -> str:
    """The flag that makes the stock GPT script take packed rows rightly."""
    # The other slices by rows under cp, while THD attention and RoPE assume slices by documents.
    if (flags.context_parallel_size or 1) == 1 and flags.exists("dataloader_inter_document_masking"):
        return "dataloader_inter_document_masking"
    return "sft"
