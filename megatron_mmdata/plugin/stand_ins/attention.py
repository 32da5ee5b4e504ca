"""Stands in for Transformer Engine's attention, in plain torch.

It reads masks and `cu_seqlens` exactly as Transformer Engine does, so that a batch that would be wrong there is wrong
here too.
"""

import contextlib
import warnings
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed.nn.functional as collectives
from megatron.core import parallel_state
from megatron.core.transformer import utils
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ...errors import RecipeError
from .backends import GPUS, usable_backends

ENGINE_ONLY: dict[str, object] = {
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "attention_cp_layout": "zigzag",
    "qk_clip": False,
    "layernorm_zero_centered_gamma": False,
    "fp8": None,
    "fp4": None,
}
"""The stand-ins compute as if each of these settings of a TransformerConfig had this value."""


class _Sequences(NamedTuple):
    """The stretches of a row within which tokens attend to each other."""

    starts: list[int]
    """The first slot of each sequence before cp slicing, and then the row's end."""
    lengths: torch.Tensor
    """The number of real tokens in each sequence, with the shape [sequences, rows]."""


class Attention(torch.nn.Module):
    """A `core_attention` module. It suits small models only, since every cp rank gathers all keys and values."""

    gpu: ClassVar[str] = "h100"

    def __init__(self, config: Any, layer_number: int, attn_mask_type: Any, *_: Any, **options: Any) -> None:
        super().__init__()
        if torch.cuda.is_available():  # a dry run only checks the data, but this model may be meant to be kept
            _refuse_another_model(config)
        self.config = config
        self._mask_type = attn_mask_type
        self._scale = options.get("softmax_scale")
        windowed = utils.is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self._window = config.window_size if windowed else (-1, -1)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        attn_mask_type: Any = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> torch.Tensor:
        """Attends. The inputs are [slots, heads, size] if packed, and else [slots, rows, heads, size]."""
        mask_type = (attn_mask_type or self._mask_type).name
        packed = packed_seq_params is not None
        cp = self._cp_group(packed_seq_params)
        cp_rank = cp.rank() if cp else 0
        cp_size = cp.size() if cp else 1
        _require(query.dtype == key.dtype == value.dtype, "queries, keys and values must have one type")
        _require(query.dim() == (3 if packed else 4), "packed queries must have 3 dimensions, and others 4")
        _require(attention_bias is None, "this stand-in has no attention bias")
        has_gaps = packed and _is_told_of_gaps(packed_seq_params)
        self._check_backend(query.dtype, packed=packed, has_gaps=has_gaps, cp=cp_size > 1, mask_type=mask_type)
        if packed:
            query, key, value = query[:, None], key[:, None], value[:, None]
            sequences = _packed_sequences(packed_seq_params, has_gaps, len(query) * cp_size, cp_size)
        else:
            sequences = _padded_sequences(attention_mask, mask_type, query, cp_size)

        slots = cp_slots(sequences.starts, cp_rank, cp_size).to(query.device)
        if cp:
            key = _gather(key, slots, cp)
            value = _gather(value, slots, cp)
        outputs = []
        for (start, end), lengths in zip(pairwise(sequences.starts), sequences.lengths, strict=True):
            own = slice(start // cp_size, end // cp_size)
            allowed = self._allowed(slots[own] - start, end - start, lengths.to(query.device), "causal" in mask_type)
            if mask_type == "arbitrary" and attention_mask is not None:
                allowed = allowed & ~attention_mask
            q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (query[own], key[start:end], value[start:end]))
            dropout = self.config.attention_dropout if self.training else 0.0
            # On a GPU, cuDNN would build a new kernel for each length of document.
            with sdpa_kernel(SDPBackend.MATH) if query.is_cuda else contextlib.nullcontext():
                output = scaled_dot_product_attention(q, k, v, allowed, dropout, scale=self._scale, enable_gqa=True)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(1 if packed else 2)

    def _cp_group(self, packed_seq_params: Any) -> Any:
        """Returns the process group that shares this micro-batch, or None if this rank has all of it."""
        dynamic_cp_size = getattr(packed_seq_params, "local_cp_size", None)
        if dynamic_cp_size:
            return packed_seq_params.cp_group if dynamic_cp_size > 1 else None
        if self.config.context_parallel_size > 1:
            return parallel_state.get_context_parallel_group()
        return None

    def _allowed(self, queries: torch.Tensor, keys: int, lengths: torch.Tensor, causal: bool) -> torch.Tensor:
        """Returns which keys each query sees, as [rows, 1, queries, keys]. Padding sees none, and gives zeros."""
        key = torch.arange(keys, device=queries.device)
        lengths = lengths[:, None, None, None]
        behind = queries[:, None] - key
        left, right = (keys if reach < 0 else reach for reach in self._window)
        near = (behind <= left) & (behind >= (0 if causal else -right))
        return near & (key < lengths) & (queries[:, None] < lengths)

    def _check_backend(self, dtype: torch.dtype, **batch: Any) -> None:
        """Raises if Transformer Engine would find no backend for such a batch on the GPU that we imitate."""
        usable = usable_backends(GPUS[self.gpu], **batch)
        asked = self.config.attention_backend.name
        if asked != "auto":
            usable = usable & {asked}
        _require(bool(usable), f"the {self.gpu} has no backend for {batch} with `--attention-backend {asked}`")
        if dtype == torch.float32 and "unfused" not in usable:  # only a warning, so that losses can be compared exactly
            warnings.warn("On a GPU, attention over these rows needs `--bf16` or `--fp16`.", stacklevel=1)


def _refuse_another_model(config: Any) -> None:
    for name, plain in ENGINE_ONLY.items():
        value = getattr(config, name, plain)
        if value != plain:
            raise RecipeError(
                f"The model has `{name}={value}`, which the stand-ins for Transformer Engine do not compute. "
                "Install Transformer Engine, or remove that setting."
            )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"Transformer Engine would fail here: {message}.")


def _is_told_of_gaps(params: Any) -> bool:
    """Returns whether Transformer Engine would expect padding between the sequences."""
    told = getattr(params, "pad_between_seqs", None)
    if told is not None:
        return bool(told)
    return params.cu_seqlens_q_padded is not None and params.cu_seqlens_q_padded is not params.cu_seqlens_q


def _packed_sequences(params: Any, has_gaps: bool, slots: int, cp_size: int) -> _Sequences:
    """Returns the sequences of a packed row. Where we refuse their sizes, the real kernels give wrong results."""
    real = params.cu_seqlens_q
    _require(real.dim() == 1 and real.dtype == torch.int32, "`cu_seqlens` must be int32, with one dimension")
    starts = params.cu_seqlens_q_padded if has_gaps else real
    _require(int(starts[-1]) == slots, f"`cu_seqlens` covers {int(starts[-1])} of {slots} slots")
    _require(params.max_seqlen_q >= int(starts.diff().max()), "`max_seqlen` is less than a sequence's length")
    _require(cp_size == 1 or not (starts.diff() % (2 * cp_size)).any(), "cp cannot cut every sequence evenly")
    return _Sequences(starts.tolist(), real.diff()[:, None])


def _padded_sequences(mask: torch.Tensor | None, mask_type: str, query: torch.Tensor, cp_size: int) -> _Sequences:
    """Returns one sequence for each row. Transformer Engine reads only each row's count from a padding mask."""
    length = len(query) * cp_size
    rows = query.shape[1]
    if "padding" not in mask_type:
        return _Sequences([0, length], torch.full((1, rows), length))
    _require(cp_size == 1, "it takes no padding mask under cp")
    _require(mask is not None and mask.shape == (rows, 1, 1, length), "a padding mask must be [rows, 1, 1, length]")
    assert mask is not None
    return _Sequences([0, length], mask.logical_not().flatten(1).sum(1)[None])


def _gather(share: torch.Tensor, slots: torch.Tensor, cp: Any) -> torch.Tensor:
    """Returns all cp ranks' shares, in the order of the row."""
    # This is a sum, because the gradient of torch's all-gather fails on a gloo subgroup.
    whole = share.new_zeros(len(share) * cp.size(), *share.shape[1:]).index_copy(0, slots, share)
    return collectives.all_reduce(whole, group=cp)


def cp_slots(starts: list[int], cp_rank: int, cp_size: int) -> torch.Tensor:
    """Returns a cp rank's slots. It does not call the loader's function, since it is there to check the loader."""
    if cp_size == 1:
        return torch.arange(starts[-1])
    chunks = [torch.arange(start, end).view(2 * cp_size, -1) for start, end in pairwise(starts) if start < end]
    return torch.cat([pieces[[cp_rank, -1 - cp_rank]].flatten() for pieces in chunks])


def thd_get_partitioned_indices(cu_seqlens: torch.Tensor, total: int, cp_size: int, cp_rank: int) -> torch.Tensor:
    """Stands in for Transformer Engine's function of this name."""
    _require(
        cu_seqlens.dim() == 1 and cu_seqlens.dtype == torch.int32, "`cu_seqlens` must be int32, with one dimension"
    )
    _require(int(cu_seqlens[-1]) == total, f"`cu_seqlens` covers {int(cu_seqlens[-1])} of {total} slots")
    return cp_slots(cu_seqlens.tolist(), cp_rank, cp_size).to(cu_seqlens.device)
