"""What each kind of model takes. A new style is one function and one line in STYLES."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..batch.packed_seq import packed_seq_params
from ..config.topology import Topology
from ..errors import RecipeError
from .hf import hf_inputs
from .inputs import Fields, default_positions, length_of
from .language_models import prepare_models
from .mimo import modality_inputs, packing_arguments


class Target(NamedTuple):
    """What is known of the model."""

    topology: Topology
    names: Mapping[str, str] | None
    dtype: torch.dtype | None


POSITIONS = ("whole_mrope_position_ids", "mrope_position_ids", "position_ids")


def megatron(fields: Fields, target: Target) -> dict[str, Any]:
    """The arguments of `GPTModel.forward` and `HybridModel.forward`."""
    inputs = _language_inputs(fields, target)
    if fields.get("cp_size", 1) == target.topology.cp_size:  # a model that slices for itself would not slice this
        if "padding_mask" in fields:
            inputs["padding_mask"] = fields["padding_mask"]
        elif "token_mask" in fields:
            inputs["padding_mask"] = ~fields["token_mask"]
    return inputs


def mimo(fields: Fields, target: Target) -> dict[str, Any]:
    """The arguments of `MimoModel.forward`."""
    if fields.get("objective") == "mlm" and "cu_seqlens" not in fields:
        raise RecipeError("MimoModel passes on no attention mask, so MLM would see padding. Use `layout: thd`.")
    inputs = _language_inputs(fields, target)
    inputs["modality_inputs"] = modality_inputs(fields, target.names, target.dtype)
    return inputs | packing_arguments(fields, inputs.pop("packed_seq_params", None), target.topology.cp_size)


def _language_inputs(fields: Fields, target: Target) -> dict[str, Any]:
    prepare_models()
    inputs = {name: fields[name] for name in ("input_ids", "labels", "loss_mask")}
    positions = next((name for name in POSITIONS if name in fields), None)
    inputs["position_ids"] = fields[positions] if positions else default_positions(fields)
    inputs["attention_mask"] = _attention_mask(fields, target.topology)
    if "cu_seqlens" in fields:
        slots = length_of(fields) * fields.get("cp_size", 1)
        # The MoE router's loss for each sequence. It cuts a rank's tokens by this, so the rank must have them all.
        whole = fields.get("pad") == "fixed" and target.topology.tp_size == target.topology.cp_size == 1
        inputs["packed_seq_params"] = packed_seq_params(
            fields["cu_seqlens"],
            fields["cu_seqlens_padded"],
            fields["max_seqlen"],
            slots=slots,
            has_gaps=fields["pad_between_seqs"],
            causal=fields.get("objective") == "causal",
            tokens_per_sample=slots // len(fields["rows"]) if whole and fields["rows"] else None,
        )
    return inputs


def _attention_mask(fields: Fields, topology: Topology) -> torch.Tensor | None:
    """Megatron's is 4-D and true where attention is forbidden. A 2-D one is Transformers', true on tokens."""
    mask = fields.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return mask
    if fields.get("objective", "causal") == "causal":  # which never reaches padding on the right
        return None
    if topology.cp_size > 1:
        raise RecipeError(
            "Transformer Engine takes no padding mask under cp, so MLM would see padding. Use `layout: thd`, or no cp."
        )
    return mask.logical_not()[:, None, None]


def hf(fields: Fields, target: Target) -> dict[str, Any]:
    """The arguments of a Transformers model."""
    return hf_inputs(fields)


STYLES: dict[str, Callable[[Fields, Target], dict[str, Any]]] = {"megatron": megatron, "mimo": mimo, "hf": hf}
