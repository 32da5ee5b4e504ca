"""Gathers rows into one compact buffer, and expands that to a Batch on the host or on a GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from ..encode.tokenizer import Vocabulary
from ..plan.source import Run
from ..recipe import Recipe
from ..topology import Topology
from .batch import Batch
from .kernels import has_kernels, masking_of, queue_of

CPU = torch.device("cpu")


class Compact(NamedTuple):
    """A whole micro-batch, before masking and cp slicing. csrc/batch/compact.h describes `words`."""

    words: torch.Tensor
    spans: int
    tokens: int
    slots: int
    width: int
    """Of a row under `bshd`; 0 under `thd`."""
    max_seqlen: int
    has_gaps: bool
    rows: Sequence[int]
    has_tokens: bool = True

    def without_tokens(self) -> "Compact":
        return self._replace(words=self.words[: self.spans * _native.SPAN_WORDS], has_tokens=False)


class Builder:
    """Holds no state, so any thread may use it."""

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary, align: int, topology: Topology) -> None:
        self._layout = _native.Layout(
            recipe.seq_length,
            align,
            topology.length_multiple,
            recipe.layout == "thd",
            recipe.pad == "tight",
            vocabulary.size,
            vocabulary.special_ids,
        )
        self._recipe = recipe
        self._objective = _native.Objective[recipe.objective]
        self._masking = masking_of(recipe.mlm, vocabulary) if recipe.objective == "mlm" else None
        self._pad_id = vocabulary.pad_id

    def gather(self, runs: Sequence[Run], rows: tuple[int, ...]) -> Compact:
        """`rows` has the number of each row of the runs, then -1 for each filler."""
        words, spans, tokens, slots, width, longest, has_gaps = _native.gather(self._layout, runs, rows.count(-1))
        return Compact(torch.from_numpy(words), spans, tokens, slots, width, longest, has_gaps, rows)

    def expand(
        self, compact: Compact, cp: tuple[int, int] = (0, 1), device: torch.device = CPU, *, labelled: bool = False
    ) -> Batch:
        """`cp` is the rank and the size to slice for. If `labelled`, a label for each token follows the tokens."""
        height = compact.slots // compact.width if compact.width else 1
        shape = (height, compact.slots // height // cp[1])
        settings = (compact[1:5], _native.Objective.given if labelled else self._objective, self._masking, self._pad_id)
        on_gpu = has_kernels(device)
        if on_gpu:
            words = compact.words.to(device, non_blocking=True)
            out = _device_outputs(compact, shape, device)
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in out]
            with torch.cuda.device(device):
                _native.expand(words.data_ptr(), *settings, cp, addresses, queue_of(device))
        else:
            words = compact.words.cpu()
            out, addresses = _native.host_outputs(compact.spans + 1, *shape, compact.width > 0, compact.has_tokens)
            _native.expand(words.data_ptr(), *settings, cp, addresses, None)
            out = [None if array is None else torch.from_numpy(array) for array in out]
        if not compact.has_tokens:
            out[4:] = [
                out[2].new_empty((height, 0), dtype=dtype) for dtype in (torch.int64, torch.int64, torch.float32)
            ]
        batch = Batch(
            cu_seqlens=out[0],
            cu_seqlens_padded=out[1],
            position_ids=out[2],
            attention_mask=out[3],
            input_ids=out[4],
            labels=out[5],
            loss_mask=out[6],
            max_seqlen=compact.max_seqlen,
            rows=tuple(compact.rows),
            tokens=compact.tokens,
            layout=self._recipe.layout,
            objective=self._recipe.objective,
            pad_between_seqs=compact.has_gaps,
            cp_rank=cp[0],
            cp_size=cp[1],
        )
        return batch if on_gpu or device.type == "cpu" else batch.to(device)


def _device_outputs(compact: Compact, shape: tuple[int, int], device: torch.device) -> list[Any]:
    """As `_native.host_outputs` gives them on the host."""

    def new(dtype: torch.dtype, size: tuple[int, ...] = shape, wanted: bool = True) -> torch.Tensor | None:
        return torch.empty(size, dtype=dtype, device=device) if wanted else None

    return [
        *(new(torch.int32, (compact.spans + 1,)) for _ in range(2)),
        new(torch.int64),
        new(torch.bool, wanted=compact.width > 0),
        *(new(dtype, wanted=compact.has_tokens) for dtype in (torch.int64, torch.int64, torch.float32)),
    ]
