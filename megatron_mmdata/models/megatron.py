"""The arguments of Megatron's GPTModel, HybridModel and MimoModel. Versions are told apart by their features.

What a language model does with `padding_mask` and with three-axis positions depends on its settings and its pipeline
stage, which `get_batch` cannot know. So its `forward` is wrapped, and the inputs are fitted to it as they arrive.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..batch.batch import cp_slots, packed_seq_params
from ..compat import Patch, replace, trainer_args, trainer_config, wrap, wrap_if_imported
from ..errors import RecipeError
from .inputs import Arguments, Inputs, Target
from .padding import UnmaskedPadding

Model = Any
"""A Model is one of Megatron's, such as GPTModel. It is `Any` because Megatron has no type information."""

ENCODER_ARGUMENTS = {
    "pixel_values": "images.clip_encoder.x",
    "pixel_values_videos": "videos.clip_encoder.x",
    "input_features": "audios.whisper_encoder.input_features",
}
"""Where each field goes in MimoModel's `modality_inputs` by default, as modality.encoder.argument."""
POSITIONS = ("whole_mrope_position_ids", "mrope_position_ids", "position_ids")
"""The fields that can serve as a model's positions, the best first."""

_padding: torch.Tensor | None = None
_unmasked_padding: "weakref.WeakKeyDictionary[Model, UnmaskedPadding]" = weakref.WeakKeyDictionary()


def gpt_arguments(inputs: Inputs, target: Target) -> Arguments:
    """Returns the arguments of `GPTModel.forward` and `HybridModel.forward`."""
    arguments = _language_arguments(inputs, target)
    if inputs.cp_size == target.cp_size:  # a model that slices for itself would not slice this
        if "padding_mask" in inputs.values:
            arguments["padding_mask"] = inputs.values["padding_mask"]
        elif "token_mask" in inputs.values:
            arguments["padding_mask"] = ~inputs.values["token_mask"]
    return arguments


def _language_arguments(inputs: Inputs, target: Target) -> Arguments:
    _prepare_models()
    values = inputs.values
    arguments = {name: values[name] for name in ("input_ids", "labels", "loss_mask")}
    positions = [values[name] for name in POSITIONS if name in values]
    arguments["position_ids"] = positions[0] if positions else inputs.default_positions()
    arguments["attention_mask"] = _attention_mask(inputs, target)
    if inputs.packing:
        slots = inputs.length * inputs.cp_size
        # The MoE router's loss for each sequence cuts a rank's tokens into rows, so the rank must have them all.
        tokens_per_sample = None
        origin = inputs.origin
        if origin and origin.rows and origin.pad == "fixed" and target.tp_size == target.cp_size == 1:
            tokens_per_sample = slots // len(origin.rows)
        arguments["packed_seq_params"] = packed_seq_params(
            inputs.packing.cu_seqlens,
            inputs.packing.cu_seqlens_padded,
            inputs.packing.max_seqlen,
            slots=slots,
            has_gaps=inputs.packing.has_gaps,
            causal=inputs.objective == "causal",
            tokens_per_sample=tokens_per_sample,
        )
    return arguments


def _attention_mask(inputs: Inputs, target: Target) -> torch.Tensor | None:
    """Returns Megatron's mask, which is 4-D and true where attention is forbidden. A 2-D mask is true on tokens."""
    mask = inputs.values.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return mask
    if inputs.objective in ("causal", None):  # causal attention never reaches padding on the right
        return None
    if target.cp_size > 1:
        raise RecipeError(
            "Transformer Engine takes no padding mask under cp, so MLM would see padding. Use `layout: thd`, or no cp."
        )
    return mask.logical_not()[:, None, None]


# MimoModel.


def mimo_arguments(inputs: Inputs, target: Target) -> Arguments:
    """Returns the arguments of `MimoModel.forward`, which takes its packing in another way in each version."""
    if inputs.objective == "mlm" and not inputs.packing:
        raise RecipeError("MimoModel passes on no attention mask, so MLM would see padding. Use `layout: thd`.")
    arguments = _language_arguments(inputs, target)
    arguments["modality_inputs"] = modality_inputs(inputs.values, target.encoder_arguments, target.dtype)

    takes_cu_seqlens = _mimo_takes_cu_seqlens()
    if takes_cu_seqlens and target.cp_size > 1 and "mrope_position_ids" in inputs.values:
        raise RecipeError(
            "Under cp, this MimoModel slices three-axis positions, and its language model slices them again. "
            "Use no cp, or merge the embeddings yourself and use the style `megatron`."
        )
    if not inputs.packing:
        return arguments
    params = arguments.pop("packed_seq_params")
    if not takes_cu_seqlens:
        arguments["packing_kwargs"] = {name: value for name, value in vars(params).items() if value is not None}
        return arguments
    if params.pad_between_seqs and inputs.objective == "mlm":
        raise RecipeError("This MimoModel takes padding for tokens, so MLM would see it. Use `align: 1` and no cp.")
    device = inputs.packing.cu_seqlens.device
    arguments["cu_seqlens"] = inputs.packing.cu_seqlens[None]
    arguments["cu_seqlens_padded"] = inputs.packing.cu_seqlens_padded[None]
    arguments["max_seqlen"] = torch.full((1,), inputs.packing.max_seqlen, dtype=torch.int32, device=device)
    return arguments


def modality_inputs(
    values: Arguments, encoder_arguments: Mapping[str, str] | None, dtype: torch.dtype | None
) -> Arguments | None:
    """Returns MimoModel's `modality_inputs`, or None if there is no media, since its encoders cannot take none.

    Pixels and features are cast to `dtype`, because Megatron's `Float16Module` casts only positional arguments.
    """
    if "modality_inputs" in values:
        return dict(values["modality_inputs"])
    nested: Arguments = {}
    for name, path in (ENCODER_ARGUMENTS if encoder_arguments is None else encoder_arguments).items():
        if path.count(".") != 2:
            raise RecipeError(f"`names` sends {name} to {path!r}. Use modality.encoder.argument.")
        if name in values and len(values[name]):
            modality, encoder, argument = path.split(".")
            value = values[name].to(dtype) if dtype and values[name].is_floating_point() else values[name]
            nested.setdefault(modality, {}).setdefault(encoder, {})[argument] = value
    return nested or None


@functools.cache
def mimo_slices_for_cp() -> bool:
    """Returns whether MimoModel takes whole rows under cp, as it does from 0.19 on."""
    from megatron.core.models.mimo.model import base

    return hasattr(base, "PartitionAdapter")


@functools.cache
def _mimo_takes_cu_seqlens() -> bool:
    """Returns whether MimoModel takes `cu_seqlens`, as in 0.21. Any other takes `packing_kwargs` after this call."""
    from megatron.core.models.mimo import MimoModel

    parameters = inspect.signature(MimoModel.forward).parameters
    if "cu_seqlens" not in parameters and "packing_kwargs" not in parameters:
        replace(Patch.MIMO_PACKING, _with_packing_kwargs(MimoModel.forward))
    return "cu_seqlens" in parameters


def _with_packing_kwargs(forward: Callable[..., object]) -> Callable[..., object]:
    """Returns 0.16's `forward` with 0.19's argument for packing, which it hands straight to the language model."""
    from megatron.core.packed_seq_params import PackedSeqParams

    def packed_forward(self: Model, *args: object, packing_kwargs: Arguments | None = None, **kwargs: object) -> object:
        packing = {"packed_seq_params": PackedSeqParams(**packing_kwargs)} if packing_kwargs else {}

        def add_packing(_: Model, positional: object, named: Arguments) -> tuple[object, Arguments]:
            return positional, {**named, **packing}

        with self.language_model.register_forward_pre_hook(add_packing, with_kwargs=True):
            return forward(self, *args, **kwargs)

    return packed_forward


# The trainer's schedulers, which pack each step's documents anew, and may choose a cp size for each.


def has_scheduler() -> bool:
    args = trainer_args()
    return bool(getattr(args, "sequence_packing_scheduler", None) or getattr(args, "hybrid_context_parallel", None))


def scheduled_arguments(data_iterator: Any, model: Model) -> Arguments:
    """Returns the arguments of `GPTModel.forward` from a scheduler's iterator, which only tp rank 0 has."""
    _prepare_models()
    if getattr(trainer_args(), "sequence_packing_scheduler", None):
        return _repacked_arguments(data_iterator, model)
    return _hybrid_cp_arguments(data_iterator)


def _repacked_arguments(data_iterator: Any, model: Model) -> Arguments:
    from megatron.core.datasets.data_schedule import get_batch_on_this_rank_for_sequence_packing as get_packed
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.utils import get_attr_wrapped_model

    args = trainer_args()
    options = {"vpp_size": args.virtual_pipeline_model_parallel_size}
    if model is not None:
        model = get_attr_wrapped_model(model, "vp_stage", return_model_obj=True)
        config = model.config
        options.update(pg_collection=model.pg_collection, vp_stage=model.vp_stage, mtp_on_this_rank=model.mtp_process)
    elif args.virtual_pipeline_model_parallel_size or args.mtp_num_layers:
        raise RecipeError("Under Megatron's scheduler, virtual stages and MTP need `get_batch(..., model=model)`.")
    else:
        config = trainer_config().model.transformer
        options.update(pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    if "dynamic_cp" in inspect.signature(get_packed).parameters:  # from 0.21 on
        options["dynamic_cp"] = config.dynamic_context_parallel

    tokens, labels, loss_mask, attention_mask, positions, params, padding = get_packed(
        data_iterator, config=config, **options
    )
    # As for our own causal batches, a document's padding passes for part of it, so that any attention backend works.
    params.cu_seqlens_q = params.cu_seqlens_kv = params.cu_seqlens_q_padded
    params.pad_between_seqs = False
    return {
        "input_ids": tokens,
        "labels": labels,
        "loss_mask": loss_mask,
        "attention_mask": attention_mask,
        "position_ids": positions,
        "packed_seq_params": params,
        "padding_mask": padding,
    }


def _hybrid_cp_arguments(data_iterator: Any) -> Arguments:
    """Returns the arguments for the next document, which hybrid cp runs alone and on a cp group of its own."""
    from megatron.core import parallel_state, utils

    tp = parallel_state.get_tensor_model_parallel_group()
    sample = {}
    if tp.rank() == 0:
        sample = {name: value.cuda(non_blocking=True) for name, value in next(data_iterator).items()}
        sample.setdefault("attention_mask", None)
        sample.setdefault("cu_seqlens_padded", None)
    sample = utils.get_batch_on_this_tp_rank(
        sample,
        has_cu_seqlens=True,
        is_hybrid_cp=True,
        create_attention_mask_in_dataloader=False,
        broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
        broadcast_group=tp,
        cp_size=1,
        tp_rank=tp.rank(),
        micro_batch_size=1,
        seq_length=0,
        mtp_on_this_rank=False,
    )
    slots = sample["tokens"].shape[1]
    starts = sample["cu_seqlens"][0]
    groups = parallel_state.get_hybrid_data_context_parallel_groups
    sample = utils.get_batch_on_this_cp_rank(sample, is_hybrid_cp=True, hybrid_cp_group_func=groups)
    params = packed_seq_params(starts, starts, slots, slots=slots, has_gaps=False, causal=True)
    params.local_cp_size = int(sample["local_cp_size"])
    params.cp_group = sample.get("hybrid_cp_group")
    arguments = {name: sample[name] for name in ("labels", "loss_mask", "position_ids", "attention_mask")}
    return {**arguments, "input_ids": sample["tokens"], "packed_seq_params": params}


# Fitting the inputs to a language model as they arrive.


def _prepare_models() -> None:
    """Wraps the language models that have been imported. Inputs that are right already reach them unchanged."""
    wrap_if_imported(Patch.FIT_MODEL_INPUTS, _fit_inputs)


@contextlib.contextmanager
def padding_for_models(padding: torch.Tensor) -> Iterator[None]:
    """Gives `padding` to any language model that is called without a mask. It has whole rows, as [rows, length]."""
    global _padding
    _prepare_models()
    _padding = padding
    try:
        yield
    finally:
        _padding = None


def _fit_inputs(forward: Callable[..., object], call: inspect.BoundArguments) -> object:
    inputs = call.arguments
    model = inputs["self"]
    if _padding is not None and inputs.get("padding_mask") is None:
        inputs["padding_mask"] = _slice_like_inputs(model, inputs, _padding)
    if inputs.get("padding_mask") is not None:
        inputs["padding_mask"] = _padding_mask_for(model, inputs["padding_mask"], inputs.get("decoder_input"))
    if model.position_embedding_type == "mrope" and inputs.get("packed_seq_params"):
        inputs["position_ids"] = _packed_positions_for(model, inputs["position_ids"])
    return forward(*call.args, **call.kwargs)


def _slice_like_inputs(model: Model, inputs: Arguments, padding: torch.Tensor) -> torch.Tensor:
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


def _hidden_states(model: Model, decoder_input: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the [slots, rows, hidden] that the model's layers start from, or None if it embeds its tokens itself."""
    return decoder_input if model.pre_process else model.decoder.input_tensor


def _padding_mask_for(model: Model, mask: torch.Tensor, decoder_input: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the mask as this model's MoE router needs it, or None if the model cannot use one."""
    config = model.config
    if not config.num_moe_experts:
        return None
    if "quantile_balancing" in config.moe_router_load_balancing_type:
        _do_without_mask(model, mask, "quantile balancing")
        return None
    if config.moe_router_enable_expert_bias:
        wrap(Patch.EXPERT_BIAS_MASK, _with_mask_as_column)
    if not config.sequence_parallel:
        return mask
    if getattr(model, "mtp_process", False) and config.context_parallel_size > 1 and not _mtp_gathers_the_mask():
        _do_without_mask(model, mask, "MTP under both sequence and context parallelism")
        return None
    hidden = _hidden_states(model, decoder_input)
    scatters_it = hidden is None and hasattr(model, "_preprocess")  # GPTModel does, along with its embeddings
    if scatters_it or (hidden is not None and len(hidden) == mask.shape[1]):
        return mask
    return mask.chunk(config.tensor_model_parallel_size, 1)[model.pg_collection.tp.rank()].contiguous()


def _do_without_mask(model: Model, mask: torch.Tensor, feature: str) -> None:
    """Raises if the model's routers, which cannot be given the mask, would count much padding."""
    padding = _unmasked_padding.setdefault(model, UnmaskedPadding())
    padding.count(mask, f"This Megatron takes no padding mask with {feature}")


def _with_mask_as_column(apply_expert_bias: Callable[..., None], call: inspect.BoundArguments) -> None:
    """Gives the router its padding mask as [tokens, 1], which every version takes."""
    if call.arguments.get("padding_mask") is not None:
        call.arguments["padding_mask"] = call.arguments["padding_mask"].reshape(-1, 1)
    apply_expert_bias(*call.args, **call.kwargs)


@functools.cache
def _mtp_gathers_the_mask() -> bool:
    """Returns False for a Megatron whose MTP shifts a rank's share of the mask by the boundaries of the whole."""
    from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer

    return "gather_from_sequence_parallel_region" in MultiTokenPredictionLayer._get_embeddings.__code__.co_names


def _packed_positions_for(model: Model, positions: torch.Tensor) -> torch.Tensor:
    """Returns the whole micro-batch's three-axis positions in the form from which this model gets them right."""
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
