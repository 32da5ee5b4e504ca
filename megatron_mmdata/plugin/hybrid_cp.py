"""Joins up the parts of `--hybrid-context-parallel`, with which the trainer of 0.19 cannot make a step.

Its wrapper gives documents in a form that its scripts cannot read, is no iterator that reruns take, and is not put
around validation. And its attention rotates positions for the fixed cp group, whichever group a document has.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..compat import Patch, replace, wrap
from .schedulers import Document


class _Samples(dict[int, Document]):
    """Each look-up makes a sample anew: a script slices it in place, and a rerun reads it again."""

    def __getitem__(self, number: int) -> Document:
        sample = {key: value[None] for key, value in super().__getitem__(number).items()}
        starts = torch.tensor([[0, sample["tokens"].shape[1]]], dtype=torch.int32)
        return sample | {"cu_seqlens": starts, "max_seqlen": starts[0, 1:]}


class _Steps:
    def __init__(self, data_iterator: Any, config: Any) -> None:
        from megatron.core.datasets.data_schedule import HybridCPDataLoaderWrapper

        # A rerun's iterator keeps what it has given until it is told to go on, and only the outer one is told.
        self._wrapper = HybridCPDataLoaderWrapper(getattr(data_iterator, "iterable", data_iterator), config)

    def __iter__(self) -> Iterator[Any]:
        from megatron.core.rerun_state_machine import RerunDataIterator

        return RerunDataIterator((_Samples(samples or {}), groups) for samples, groups in self._wrapper)


class _Alone:
    """The cp group of a document that one rank has to itself."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def let_hybrid_cp_train() -> None:
    from megatron.core.extensions import transformer_engine

    replace(Patch.HYBRID_CP_SAMPLES, _Steps)
    wrap(Patch.HYBRID_CP_VALIDATION, _with_steps)
    wrap(Patch.HYBRID_CP_ROTARY_GROUP, _attend_in_the_documents_group)
    if transformer_engine.HAVE_TE and transformer_engine.TEDotProductAttention.cp_stream is None:
        replace(Patch.HYBRID_CP_STREAM, torch.cuda.Stream())


def _attend_in_the_documents_group(forward: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    attention, params = call.arguments["self"], call.arguments.get("packed_seq_params")
    fixed_groups = attention.pg_collection
    if params is not None and params.local_cp_size:
        attention.pg_collection = copy.copy(fixed_groups)
        attention.pg_collection.cp = params.cp_group or _Alone()
    try:
        return forward(*call.args, **call.kwargs)
    finally:
        attention.pg_collection = fixed_groups


def _with_steps(evaluate: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    call.arguments["data_iterator"] = iter(_Steps(call.arguments["data_iterator"], call.arguments["config"]))
    return evaluate(*call.args, **call.kwargs)
