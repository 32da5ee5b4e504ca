"""Puts stand-ins for Transformer Engine's attention and norms into Megatron's local layers."""

from typing import Any

import torch
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.utils import is_te_min_version

from ...compat import Patch, replace, replace_where_present
from . import attention


def stand_in_for_transformer_engine(gpu: str = "h100") -> None:
    """Lets the local layers take packed rows, cp and sequence parallelism, on a CPU or on a GPU."""
    attention.Attention.gpu = gpu
    replace(Patch.ENGINE_ATTENTION, attention.Attention)
    replace_where_present(Patch.ENGINE_CP_INDICES, attention)
    replace(Patch.ENGINE_FOR_SCHEDULERS, _has_packing)
    replace_where_present(Patch.ENGINE_FOR_MIMO, True)
    replace_where_present(Patch.ENGINE_VERSION_FOR_MIMO, lambda _: True)
    replace(Patch.ENGINE_ROUTER_PRODUCT, None)
    replace(Patch.ENGINE_MTP_LAYERS, lambda _: False)
    replace(Patch.ENGINE_NORM, Norm.__new__)
    defaults = CLIPViTModel.__init__.__defaults__
    replace(Patch.ENGINE_VISION_NORM, tuple(Norm if each is torch.nn.LayerNorm else each for each in defaults))


def _has_packing(version: str, *arguments: object, **options: object) -> bool:
    """Answers yes to the packing scheduler's question for Transformer Engine, as it needs nothing but attention."""
    return version == "2.9.0" or is_te_min_version(version, *arguments, **options)


class Norm:
    """Makes a norm that takes sequence parallelism. Megatron's own refuses it, though weights need only be marked."""

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5, **_: object) -> Any:
        is_rms = config.normalization == "RMSNorm"
        norm = torch.nn.RMSNorm(hidden_size, eps) if is_rms else torch.nn.LayerNorm(hidden_size, eps)
        if is_rms:
            vars(norm.weight)["is_rmsnorm_weight"] = True  # Megatron's optimizer chooses their weight decay by this
        for parameter in norm.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return norm
