"""MimoModel's arguments, which differ in each version of Megatron."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from ..compat import Patch, replace
from ..errors import RecipeError
from .inputs import Fields

NAMES = {
    "pixel_values": "images.clip_encoder.x",
    "pixel_values_videos": "videos.clip_encoder.x",
    "input_features": "audios.whisper_encoder.input_features",
}
"""Where each field goes in `modality_inputs`: modality, encoder, argument."""


def modality_inputs(
    fields: Mapping[str, Any], names: Mapping[str, str] | None, dtype: torch.dtype | None
) -> dict[str, Any] | None:
    """None if there is no media: Megatron's encoders cannot take none.

    Pixels and features get `dtype`, since Megatron's `Float16Module` casts only positional arguments.
    """
    if "modality_inputs" in fields:
        return dict(fields["modality_inputs"])
    found: dict[str, Any] = {}
    for field, path in (NAMES if names is None else names).items():
        if len(parts := path.split(".")) != 3:
            raise RecipeError(f"`names` sends {field} to {path!r}. Use modality.encoder.argument.")
        if field in fields and len(fields[field]):
            value = fields[field].to(dtype) if dtype and fields[field].is_floating_point() else fields[field]
            found.setdefault(parts[0], {}).setdefault(parts[1], {})[parts[2]] = value
    return found or None


def packing_arguments(fields: Fields, params: Any, cp_size: int) -> dict[str, Any]:
    builds_its_own = "cu_seqlens" in _forward_parameters()  # 0.21
    if builds_its_own and cp_size > 1 and "mrope_position_ids" in fields:
        raise RecipeError(
            "Under cp, this MimoModel slices three-axis positions, and its language model slices them again. "
            "Use no cp, or merge the embeddings yourself and use the style `megatron`."
        )
    if params is None:
        return {}
    if builds_its_own:
        if params.pad_between_seqs and fields.get("objective") == "mlm":
            raise RecipeError("This MimoModel takes padding for tokens, so MLM would see it. Use `align: 1` and no cp.")
        real, padded = fields["cu_seqlens"][None], fields["cu_seqlens_padded"][None]
        longest = torch.full((1,), fields["max_seqlen"], dtype=torch.int32, device=real.device)
        return {"cu_seqlens": real, "cu_seqlens_padded": padded, "max_seqlen": longest}
    return {"packing_kwargs": {name: value for name, value in vars(params).items() if value is not None}}


@functools.cache
def slices_for_itself() -> bool:
    """From 0.19 on, MimoModel takes whole rows under cp."""
    from megatron.core.models.mimo.model import base

    return hasattr(base, "PartitionAdapter")


@functools.cache
def _forward_parameters() -> set[str]:
    from megatron.core.models.mimo import MimoModel

    parameters = set(inspect.signature(MimoModel.forward).parameters)
    if not parameters & {"cu_seqlens", "packing_kwargs"}:
        replace(Patch.MIMO_PACKING, _with_packing(MimoModel.forward))
    return parameters


def _with_packing(forward: Any) -> Any:
    """0.16's takes no packing, and would let documents attend to each other. This gives it 0.19's argument."""
    from megatron.core.packed_seq_params import PackedSeqParams

    def packed_forward(self: Any, *arguments: Any, packing_kwargs: Any = None, **options: Any) -> Any:
        told = {"packed_seq_params": PackedSeqParams(**packing_kwargs)} if packing_kwargs else {}
        with self.language_model.register_forward_pre_hook(lambda _, a, named: (a, named | told), with_kwargs=True):
            return forward(self, *arguments, **options)

    return packed_forward
