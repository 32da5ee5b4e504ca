"""What each kind of model takes. A new style is one function and one line in STYLES."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..batch.batch import packed_seq_params
from .fields import Fields, default_positions
from .mimo import modality_inputs, packing_arguments

Names = Mapping[str, str] | None

HF_INPUTS = (
    *("input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "text_position_ids"),
    *("router_attention_mask", "mm_token_type_ids", "pixel_values", "pixel_values_videos", "input_features"),
    *("audio_features", "audio_attention_mask", "audio_feature_lengths", "image_mask", "video_mask", "audio_mask"),
    *("image_grid_hw", "image_grid_thw", "video_grid_thw", "video_timestamp"),
)
LOSS_INPUTS = ("labels", "loss_mask", "stream_loss_mask")


def megatron(fields: Fields, names: Names = None) -> dict[str, Any]:
    """The arguments of `GPTModel.forward`."""
    # Causal attention never reaches padding on the right, and would take a mask of real tokens for one of hidden ones.
    mask = fields.get("attention_mask")
    if mask is not None and mask.dim() == 2 and fields.get("objective", "causal") == "causal":
        mask = None
    inputs = {name: fields[name] for name in ("input_ids", "labels", "loss_mask")}
    inputs["position_ids"] = fields["position_ids"] if "position_ids" in fields else default_positions(fields)
    inputs["position_ids"] = fields.get("mrope_position_ids", inputs["position_ids"])
    inputs["attention_mask"] = mask
    if "cu_seqlens" in fields:
        inputs["packed_seq_params"] = packed_seq_params(
            fields["cu_seqlens"], fields["cu_seqlens_padded"], fields["max_seqlen"], fields["pad_between_seqs"]
        )
    return inputs


def mimo(fields: Fields, names: Names = None) -> dict[str, Any]:
    """The arguments of `MimoModel.forward`."""
    inputs = megatron(fields) | {"modality_inputs": modality_inputs(fields, names)}
    params = inputs.pop("packed_seq_params", None)
    return inputs | packing_arguments(fields, params) if params else inputs


def hf(fields: Fields, names: Names = None) -> dict[str, Any]:
    """The arguments of a Transformers model."""
    inputs = {name: fields[name] for name in HF_INPUTS if name in fields}
    if "cu_seqlens" in fields:
        starts, longest = fields["cu_seqlens_padded"], fields["max_seqlen"]  # flash attention knows no gaps
        inputs["cu_seq_lens"] = inputs["cu_seq_lens_q"] = starts
        inputs["cu_seq_lens_k"] = fields.get("cu_seq_lens_k", starts)
        inputs["max_length_q"], inputs["max_length_k"] = longest, fields.get("max_length_k", longest)
        if "position_ids" not in inputs:  # without flash attention, these alone keep the sequences apart
            inputs["position_ids"] = default_positions(fields)
    if fields.get("objective") == "causal":  # from our Loader or Collator
        inputs["use_cache"] = False  # with a cache, Transformers lets packed documents attend to each other
        if "shift_labels" not in fields and fields["labels"] is not None:
            inputs["labels"], inputs["shift_labels"] = _unshifted(fields), fields["labels"]
    if "rows" in fields:  # from a Batch, whose media may be none: a vision tower cannot take that
        inputs = {name: value for name, value in inputs.items() if not isinstance(value, torch.Tensor) or len(value)}
    if "mrope_position_ids" in fields:  # with the plain positions first, they keep packed documents apart
        inputs["position_ids"] = torch.cat([fields["position_ids"][None], fields["mrope_position_ids"]])
        if "image_mask" in fields:
            inputs["mm_token_type_ids"] = fields["image_mask"].int() + 2 * fields.get("video_mask", 0)
    return inputs


def _unshifted(fields: Fields) -> torch.Tensor:
    """Labels as Transformers has them: a token's own id, if the slot before it is trained to predict it."""
    ids, positions = fields["input_ids"], fields["position_ids"]
    labels = torch.full_like(ids, -100)
    predicted = (fields["labels"][:, :-1] == ids[:, 1:]) & (positions[:, 1:] > 0)
    labels[:, 1:] = torch.where(predicted, ids[:, 1:], -100)
    return labels


STYLES: dict[str, Callable[[Fields, Names], dict[str, Any]]] = {"megatron": megatron, "mimo": mimo, "hf": hf}
