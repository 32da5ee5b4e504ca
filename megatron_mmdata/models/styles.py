"""The table of styles. A style is the form in which one kind of model, or one pretrain script, takes a micro-batch.

To add one, write its function and give it a row. `get_batch(style=...)` and `--mmdata-style` both read this table.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..batch.batch import Batch
from . import hf, megatron, scripts
from .inputs import Arguments, Inputs, Target


class Style(NamedTuple):
    """A Style has one of these two functions, or both."""

    for_model: Callable[[Inputs, Target], Arguments] | None = None
    """This returns the arguments of the model's `forward`, for `get_batch`."""
    for_script: Callable[[Batch, Target], Arguments] | None = None
    """This returns what a script's own `get_batch` reads from its iterator, given whole rows, for the provider."""
    model_slices_for_cp: Callable[[], bool] = lambda: False
    """This returns whether the model takes whole rows under cp."""


STYLES = {
    "megatron": Style(for_model=megatron.gpt_arguments),
    "mimo": Style(megatron.mimo_arguments, scripts.mimo_rows, megatron.mimo_slices_for_cp),
    "hf": Style(for_model=hf.hf_arguments),
    "gpt": Style(for_script=scripts.gpt_rows),
    "bert": Style(for_script=scripts.bert_rows),
    "llava": Style(for_script=scripts.llava_rows),
}
