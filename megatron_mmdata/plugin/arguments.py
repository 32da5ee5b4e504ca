"""The flags that a pretrain script gains."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from ..errors import RecipeError
from ..models.styles import STYLES
from ..runtime.user_code import import_function
from .flags import unclassified
from .trainer import let_the_wheel_start

OUR_PROVIDER = "megatron_mmdata:provider"


def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds our flags to a parser. Pass this as Megatron's `extra_args_provider`, or call it from yours."""
    known = {flag: action for action in parser._actions for flag in action.option_strings}
    if "--mmdata-recipe" in known:
        return parser
    let_the_wheel_start()
    parser.set_defaults(mmdata_unclassified=unclassified(parser))
    group = parser.add_argument_group("megatron-mmdata")
    if "--dataset-provider" in known:
        known["--dataset-provider"].choices = None  # MIMO's script has this flag, as a closed list
    else:
        group.add_argument("--dataset-provider", metavar="MODULE:ATTR", help=f"Such as {OUR_PROVIDER}.")
    group.add_argument(
        "--mmdata-recipe",
        metavar="FILE",
        help="What to train on. Without it: --data-path, --split, --seq-length, --seed and the tokenizer's flags.",
    )
    group.add_argument(
        "--mmdata-style",
        choices=["auto", *(name for name, style in STYLES.items() if style.for_script), "batch"],
        default="auto",
        help="What the script reads: the rows of Megatron's GPT, BERT, MIMO or LLaVA script (auto: by the recipe), "
        "or `batch` if it calls megatron_mmdata.get_batch.",
    )
    group.add_argument(
        "--mmdata-image-input",
        metavar="MODALITY.ENCODER.ARGUMENT",
        help="Where the rows for MIMO's script have their pixels in `modality_inputs` (by default, by its model).",
    )
    group.add_argument(
        "--mmdata-align",
        type=int,
        metavar="N",
        help="Pad each document to a multiple of N slots, so that the run can resume at any cp up to N/2.",
    )
    group.add_argument(
        "--mmdata-workers",
        type=int,
        metavar="N",
        help="Threads that read ahead, with external loading. By default their number follows this rank's cores.",
    )
    group.add_argument(
        "--mmdata-broadcast",
        choices=("tp-cp", "pp"),
        help="One rank reads for its tp and cp ranks; with `pp`, for later pipeline stages too.",
    )
    group.add_argument(
        "--mmdata-allow-changed-stream",
        action="store_true",
        help="Resume even if the recipe or the data has changed since the checkpoint, or it has no record of them.",
    )
    group.add_argument(
        "--mmdata-mean-loss",
        action="store_true",
        help="Keep Megatron's mean over each micro-batch, under which a token counts for more where there are few.",
    )
    group.add_argument(
        "--mmdata-no-balance",
        action="store_true",
        help="Give rows to the data-parallel ranks in order. By default each step's are dealt by cost.",
    )
    group.add_argument(
        "--mmdata-media-cost",
        type=float,
        metavar="X",
        help="For that: what the encoder spends on a placeholder, over what the language model spends on a token.",
    )
    return parser


def resolve_provider(args: argparse.Namespace | str | None, default: Any = None) -> Callable[..., Any]:
    """Returns the provider that `--dataset-provider` names, given the parsed flags or the name itself.

    If none is named, that is ours when there is a `--mmdata-recipe` or no `default`, and otherwise `default`.
    """
    name = args if isinstance(args, str) else getattr(args, "dataset_provider", None)
    if default is not None and ":" not in (name or ""):  # a short name is one that the script resolves itself
        if not getattr(args, "mmdata_recipe", None):
            return default
        name = OUR_PROVIDER
    name = name or OUR_PROVIDER
    if not all(name.partition(":")):
        raise RecipeError(f"`--dataset-provider` is {name!r}. Name a function as module:attr, such as {OUR_PROVIDER}.")
    return import_function("--dataset-provider", name, os.getcwd()).call
