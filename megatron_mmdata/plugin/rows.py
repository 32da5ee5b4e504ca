"""Gives one of Megatron's own scripts its rows, and its MoE layers the padding mask that the script leaves out.

The scripts read a micro-batch on tp rank 0 alone, on some pipeline stages only, and drop the keys that they do not
know. Every rank has our iterator, though. So where the model has experts, each rank takes the micro-batch before the
script's forward step begins, and the language model is given its mask when the script calls it.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import register_pytree_node

from ..batch.batch import Batch, real_tokens_of
from ..compat import Patch, wrap
from ..loader.loss_meter import Layout
from ..models.inputs import Arguments, Target, inputs_of
from ..models.megatron import padding_for_models
from ..models.styles import STYLES
from ..recipe.recipe import Recipe
from .job import Job

PADDING_KEY = "padding_mask"

Convert = Callable[[Batch], Any]
"""A Convert makes what a script reads. It is pickled with a dataset."""


class Rows(Arguments):
    """Rows are the dict that a script reads. The LossMeter's `layout` is no key, since a key might reach a model."""

    layout: Layout | None = None

    @classmethod
    def made_from(cls, batch: Batch, values: Arguments) -> "Rows":
        rows = cls(values)
        rows.layout = Layout.of(inputs_of(batch))
        return rows

    def __copy__(self) -> Arguments:
        rows = Rows(self)
        rows.layout = self.layout
        return rows

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def register_as_dict(kind: type[Rows]) -> None:
    """Teaches `tree_map` a class. It knows a container by its exact type, and would pass over this one in silence."""
    register_pytree_node(
        kind, lambda rows: (list(rows.values()), list(rows)), lambda values, keys: dict(zip(keys, values, strict=True))
    )


register_as_dict(Rows)


class ScriptRows:
    """Turns a Batch of whole rows into the rows of one of Megatron's own scripts."""

    def __init__(self, style: str, job: Job, recipe: Recipe) -> None:
        to_rows = STYLES[style].for_script
        assert to_rows is not None
        self._to_rows = to_rows
        self._adds_padding = needs_padding_mask(job, recipe, style)
        self._target = Target(
            dtype=job.params_dtype,
            encoder_arguments={"pixel_values": job.mmdata_image_input} if job.mmdata_image_input else None,
            model_provider=job.model_provider,
            square_mask=job.create_attention_mask_in_dataloader,
            mask_documents=job.reset_attention_mask,
            eod_id=recipe.eod_id,
        )

    def __call__(self, batch: Batch) -> Arguments:
        rows = self._to_rows(batch, self._target)
        if self._adds_padding:
            rows[PADDING_KEY] = padding_of(batch)
        return Rows.made_from(batch, rows)


def needs_padding_mask(job: Job, recipe: Recipe, style: str) -> bool:
    """Returns whether the job has MoE layers that would otherwise be told nothing of its rows' padding."""
    if not job.num_experts or job.scheduler:  # a scheduler makes a mask of its own
        return False
    if style == "batch":
        return recipe.has_media  # `get_batch` gives the mask to any model but MimoModel
    return style in ("gpt", "mimo")  # the scripts for BERT and LLaVA cannot build MoE layers


def padding_of(batch: Batch) -> torch.Tensor:
    """Returns [rows, length], true on the padding of a Batch of whole rows."""
    is_joined = batch.layout == "thd" and batch.pad == "tight"  # its rows differ in length
    return ~real_tokens_of(batch).view(1 if is_joined else len(batch.rows), -1)


def give_models_the_padding() -> None:
    wrap(Patch.READ_PADDING_FIRST, _forward_with_padding)


def _forward_with_padding(forward_step: Callable[..., object], call: inspect.BoundArguments) -> object:
    iterator = call.arguments["data_iterator"]
    micro_batch = next(iterator)
    if isinstance(micro_batch, Batch):
        padding = padding_of(micro_batch)
    else:
        micro_batch = copy.copy(micro_batch)  # a rerun reads the same object again
        padding = micro_batch.pop(PADDING_KEY)
    call.arguments["data_iterator"] = _StartingWith(micro_batch, iterator)
    with padding_for_models(padding):
        return forward_step(*call.args, **call.kwargs)


class Tap:
    """An iterator that shows each micro-batch to `note` on its way to the forward step."""

    def __init__(self, iterator: Iterator[Any], note: Callable[[Any], None]) -> None:
        self._iterator = iterator
        self._note = note

    def __iter__(self) -> "Tap":
        return self

    def __next__(self) -> Any:
        micro_batch = next(self._iterator)
        self._note(micro_batch)
        return micro_batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class _StartingWith:
    """An iterator that gives back a micro-batch that was taken early, and then goes on with the rest."""

    def __init__(self, first: object, rest: Iterator[object]) -> None:
        self._first = [first]
        self._rest = rest

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        return self._first.pop() if self._first else next(self._rest)
