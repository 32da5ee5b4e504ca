"""Where Megatron's language models need help with their inputs. It detects features, not version numbers.

What they do with `padding_mask` and three-axis positions depends on their settings and their pipeline stage, which
`get_batch` cannot know. So their `forward` is wrapped, and the inputs are fitted to the model as they arrive.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..batch.slicing import cp_slots
from ..compat import Patch, wrap, wrap_if_imported
from ..errors import RecipeError

_padding: torch.Tensor | None = None


def prepare_models() -> None:
    """Wraps the language models that have been imported. Inputs that are right already reach them unchanged."""
    wrap_if_imported(Patch.FIT_MODEL_INPUTS, _fit_inputs)


@contextlib.contextmanager
def padding_for_models(padding: torch.Tensor) -> Iterator[None]:
    """Gives `padding` to any language model that is called without a mask. It has whole rows, as [rows, length]."""
    global _padding
    prepare_models()
    _padding = padding
    try:
        yield
    finally:
        _padding = None


def _fit_inputs(forward: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    inputs = call.arguments
    model = inputs["self"]
    if _padding is not None and inputs.get("padding_mask") is None:
        inputs["padding_mask"] = _slice_like_inputs(model, inputs, _padding)
    if inputs.get("padding_mask") is not None:
        inputs["padding_mask"] = _padding_mask_for(model, inputs["padding_mask"], inputs.get("decoder_input"))
    if model.position_embedding_type == "mrope" and inputs.get("packed_seq_params"):
        inputs["position_ids"] = _packed_positions_for(model, inputs["position_ids"])
    return forward(*call.args, **call.kwargs)


def _slice_like_inputs(model: Any, inputs: dict[str, Any], padding: torch.Tensor) -> torch.Tensor:
    """Returns the padding of whole rows in the shape that the model's tokens have on this cp rank."""
    hidden = _hidden_states(model, inputs.get("decoder_input"))
    height = len(inputs["input_ids"]) if hidden is None else hidden.shape[1]  # 1 if the rows are packed
    device = (inputs["input_ids"] if hidden is None else hidden).device
    padding, cp_size = padding.to(device, non_blocking=True).view(height, -1), model.config.context_parallel_size
    if cp_size == 1:
        return padding
    params, starts = inputs.get("packed_seq_params"), None
    if params is not None and params.qkv_format == "thd":
        starts = params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
    return padding.index_select(1, cp_slots(starts, padding.shape[1], model.pg_collection.cp.rank(), cp_size, device))


def _hidden_states(model: Any, decoder_input: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the [slots, rows, hidden] that the model's layers start from, or None if it embeds its tokens itself."""
    return decoder_input if model.pre_process else model.decoder.input_tensor


def _padding_mask_for(model: Any, mask: torch.Tensor, decoder_input: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the mask as this model's MoE router needs it, or None if the model cannot use one."""
    config = model.config
    if not config.num_moe_experts:
        return None
    if "quantile_balancing" in config.moe_router_load_balancing_type:
        _warn_of_padding("quantile balancing")
        return None
    if config.moe_router_enable_expert_bias:
        wrap(Patch.EXPERT_BIAS_MASK, _with_mask_as_column)
    if not config.sequence_parallel:
        return mask
    if getattr(model, "mtp_process", False) and config.context_parallel_size > 1 and not _mtp_gathers_the_mask():
        _warn_of_padding("MTP under both sequence and context parallelism")
        return None
    hidden = _hidden_states(model, decoder_input)
    scatters_it = hidden is None and hasattr(model, "_preprocess")  # GPTModel does, along with its embeddings
    if scatters_it or (hidden is not None and len(hidden) == mask.shape[1]):
        return mask
    return mask.chunk(config.tensor_model_parallel_size, 1)[model.pg_collection.tp.rank()].contiguous()


def _warn_of_padding(feature: str) -> None:
    warnings.warn(f"This Megatron takes no padding mask with {feature}, so its MoE losses count padding.", stacklevel=1)


def _with_mask_as_column(apply_expert_bias: Callable[..., None], call: inspect.BoundArguments) -> None:
    """Gives the router its padding mask as [tokens, 1], which every version takes."""
    if call.arguments.get("padding_mask") is not None:
        call.arguments["padding_mask"] = call.arguments["padding_mask"].reshape(-1, 1)
    apply_expert_bias(*call.args, **call.kwargs)


@functools.cache
def _mtp_gathers_the_mask() -> bool:
    """Else it shifts a rank's share of the mask by the boundaries of the whole."""
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

    return "gather_from_sequence_parallel_region" in MultiTokenPredictionLayer._get_embeddings.__code__.co_names


def _packed_positions_for(model: Any, positions: torch.Tensor) -> torch.Tensor:
    """From the three-axis positions of the whole micro-batch, which packed attention slices by documents."""
    if "packed_seq" in inspect.signature(model.rotary_pos_emb.forward).parameters:
        return positions
    if model.config.apply_rope_fusion:
        raise RecipeError(
            "In this Megatron, fused RoPE gives every packed document the three-axis positions of the first. "
            "Pass `--no-rope-fusion`, or use megatron-core 0.21 or later."
        )
    # Up to 0.19 the embedding first slices them as one row, into chunks r and 2 * cp - 1 - r. With each half repeated
    # cp times, that leaves every rank with the whole.
    cp_size = model.config.context_parallel_size
    return torch.cat([half for half in positions.chunk(2, -1) for _ in range(cp_size)], -1)
