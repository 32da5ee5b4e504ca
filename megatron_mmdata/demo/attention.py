"""Attention in plain torch that takes packed rows and cp, which Megatron's own does only with Transformer Engine."""

from itertools import pairwise
from typing import Any

import torch
import torch.distributed.nn.functional as collectives
from megatron.core import parallel_state
from torch.nn.functional import scaled_dot_product_attention


class _Alone:
    """The cp group of a module that is not sliced, such as a vision encoder."""

    rank, size = staticmethod(lambda: 0), staticmethod(lambda: 1)


class PackedAttention(torch.nn.Module):
    """A `core_attention` for small models: under cp, every rank gathers all keys and values."""

    def __init__(self, config: Any, layer_number: int, attn_mask_type: Any, *_: Any, **options: Any) -> None:
        super().__init__()
        self.config = config
        self._causal = "causal" in attn_mask_type.name
        self._scale = options.get("softmax_scale")

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *_: Any,
        packed_seq_params: Any = None,
        **__: Any,
    ) -> torch.Tensor:
        """[slots, heads, size] if packed, else [slots, rows, heads, size]. A 2-D mask is true on real tokens."""
        cp: Any = parallel_state.get_context_parallel_group() if self.config.context_parallel_size > 1 else _Alone
        if packed_seq_params is None:
            starts = [0, len(query) * cp.size()]
            lengths = starts[1:]
        else:
            query, key, value = query[:, None], key[:, None], value[:, None]
            padded = packed_seq_params.cu_seqlens_q_padded
            starts = (packed_seq_params.cu_seqlens_q if padded is None else padded).tolist()
            lengths = packed_seq_params.cu_seqlens_q.diff().tolist()

        slots = _slots(starts, cp.rank(), cp.size()).to(query.device)
        real = attention_mask if attention_mask is not None and attention_mask.dim() == 2 else None
        if cp.size() > 1:
            key, value = _whole(torch.stack([key, value], 1), slots, cp).unbind(1)
            real = None if real is None else _whole(real.T.float(), slots, cp).T.bool()

        outputs = []
        for start, end, length in zip(starts, starts[1:], lengths, strict=False):
            if start == end:
                continue
            own, keys = slice(start // cp.size(), end // cp.size()), slice(start, start + length)
            allowed = None
            if self._causal:
                allowed = slots[own, None] >= torch.arange(keys.start, keys.stop, device=query.device)
                if attention_mask is not None and attention_mask.dim() == 4:
                    allowed = allowed & ~attention_mask
            elif real is not None:
                allowed = (real | ~real.any(1, keepdim=True))[:, None, None]  # a filler row has no real token
            q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (query[own], key[keys], value[keys]))
            output = scaled_dot_product_attention(q, k, v, allowed, scale=self._scale, enable_gqa=True)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs).flatten(2)


def _whole(share: torch.Tensor, slots: torch.Tensor, cp: Any) -> torch.Tensor:
    """All ranks' shares in order. A sum, because the gradient of torch's all-gather fails on a gloo subgroup."""
    whole = share.new_zeros(len(share) * cp.size(), *share.shape[1:]).index_copy(0, slots, share)
    return collectives.all_reduce(whole, group=cp)


def _slots(starts: list[int], cp_rank: int, cp_size: int) -> torch.Tensor:
    if cp_size == 1:
        return torch.arange(starts[-1])
    chunks = [torch.arange(start, end).view(2 * cp_size, -1) for start, end in pairwise(starts)]
    return torch.cat([pieces[[cp_rank, -1 - cp_rank]].flatten() for pieces in chunks])


def thd_get_partitioned_indices(cu_seqlens: torch.Tensor, total: int, cp_size: int, cp_rank: int) -> torch.Tensor:
    """Stands in for Transformer Engine's function of this name."""
    return _slots(cu_seqlens.tolist(), cp_rank, cp_size)
