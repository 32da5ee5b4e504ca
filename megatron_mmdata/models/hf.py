"""The style `hf`: the arguments of a Transformers model, and the checks that need to see the model itself."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import compat
from ..batch.batch import cp_slots
from ..batch.fields import FIELDS, NO_LABEL, PROCESSOR_PREFIX
from ..errors import RecipeError
from . import hf_packing
from .hf_loss import WeightedLabels, check_weights_applied, has_weights, weighted_labels
from .inputs import Arguments, Inputs, Packing, Target

HF_INPUTS = [name for name, field in FIELDS.items() if field.hf]
COUNTS_FROM_ZERO = "_mmdata_counts_from_zero"
"""The attribute that marks the `position_ids` of our own batches."""
VISIBLE_PADDING = "align_padding"
"""The input that is true on padding which the boundaries do not hide from a bidirectional model."""


def hf_arguments(inputs: Inputs, target: Target) -> Arguments:
    """Returns the arguments of a Transformers model."""
    values = inputs.values
    arguments = {name: values[name] for name in HF_INPUTS if name in values}
    for name in inputs.processor_names:
        arguments[name.removeprefix(PROCESSOR_PREFIX)] = values[name]
    if inputs.packing:
        compat.wrap_if_imported(compat.Patch.GEMMA_PACKED_PICTURES, _mask_gemma_by_slots)
        arguments.update(_packing_arguments(inputs, inputs.packing))
    if inputs.objective == "causal" or (inputs.objective is None and inputs.packing):
        arguments["use_cache"] = False  # with a cache, Transformers lets packed documents attend to each other

    if inputs.objective and values["labels"] is not None:  # another loader's labels are passed on as they are
        if inputs.objective == "causal":
            arguments["labels"] = _unshifted_labels(values)
            arguments["shift_labels"] = values["labels"]
        if has_weights(values["labels"], values["loss_mask"]):
            arguments.update(weighted_labels(arguments, values["loss_mask"]))
    if inputs.objective and "position_ids" in arguments:
        vars(arguments["position_ids"])[COUNTS_FROM_ZERO] = True

    if inputs.origin:
        if "audio_attention_mask" in values:
            arguments["feature_attention_mask"] = values["audio_attention_mask"].int()
        # A micro-batch of ours may have no picture, and a vision tower cannot take an empty tensor.
        arguments = {name: value for name, value in arguments.items() if not torch.is_tensor(value) or len(value)}
    if "mrope_position_ids" in values:  # with the plain positions first, they keep packed documents apart
        arguments["position_ids"] = torch.cat([arguments["position_ids"][None], values["mrope_position_ids"]])
        if "image_mask" in values and "mm_token_type_ids" not in values:  # 0 is text, 1 a picture and 2 a video
            arguments["mm_token_type_ids"] = values["image_mask"].int() + 2 * values.get("video_mask", 0)

    if inputs.packing or inputs.objective:
        _watch_model_calls()
    return arguments


def _packing_arguments(inputs: Inputs, packing: Packing) -> Arguments:
    """Returns the arguments that keep the documents of a packed batch apart."""
    # Flash attention knows no gaps. A causal token never sees the padding after its document, so that can pass for
    # part of the document. For a bidirectional model, each stretch of padding becomes a sequence of its own.
    values = inputs.values
    starts = packing.cu_seqlens_padded
    ends = starts[:-1] + packing.cu_seqlens.diff()
    would_see_padding = inputs.objective == "mlm" and packing.has_gaps
    splits_padding = would_see_padding and inputs.cp_size == 1  # cp needs sequences that it can cut evenly
    if splits_padding:
        starts = torch.cat([starts, ends]).unique()

    if inputs.cp_size > 1:
        slots = cp_slots(starts, inputs.length * inputs.cp_size, inputs.cp_rank, inputs.cp_size, starts.device)
    else:
        tokens = values["position_ids" if values["input_ids"] is None else "input_ids"]
        slots = torch.arange(tokens.numel(), device=starts.device)
    seq_idx = torch.searchsorted(starts[1:].long(), slots, right=True, out_int32=True).view(-1, inputs.length)

    arguments = hf_packing.packing_inputs(starts, packing.max_seqlen, seq_idx)
    arguments.update({name: values[name] for name in ("cu_seq_lens_k", "max_length_k") if name in values})
    if would_see_padding and not splits_padding:
        arguments[VISIBLE_PADDING] = slots >= ends[seq_idx]
    # Without flash attention, only the positions keep the sequences apart.
    if splits_padding:
        arguments["position_ids"] = slots - starts[seq_idx]
    elif "position_ids" not in values:
        arguments["position_ids"] = inputs.default_positions()
    return arguments


def _unshifted_labels(values: Arguments) -> torch.Tensor:
    """Returns labels as Transformers has them: a token's own id, if the slot before it is trained to predict it."""
    ids = values["input_ids"]
    is_predicted = (values["labels"][:, :-1] == ids[:, 1:]) & (values["position_ids"][:, 1:] > 0)
    labels = torch.full_like(ids, NO_LABEL)
    labels[:, 1:] = torch.where(is_predicted, ids[:, 1:], NO_LABEL)
    return labels


def _mask_gemma_by_slots(create_causal_mask: Callable[..., object], call: inspect.BoundArguments) -> object:
    """Corrects Gemma's mask, in which a picture's tokens attend to each other in both directions.

    In packed rows, Transformers 5.27 looks a slot up by its position in its document. So in sliding layers each
    document gets the first one's pictures, and text sees its future. A mask that was right stays the same.
    """
    from transformers import masking_utils as masks

    given = call.arguments
    has_fault = hasattr(masks, "remap_positions_for_packed_sequence")
    is_whole = all(given.get(name) is None for name in ("attention_mask", "cache", "past_key_values"))
    positions = given.get("position_ids")
    if has_fault and is_whole and given.get("or_mask_function") and positions is not None:
        documents = masks.find_packed_sequence_indices(positions.expand(len(given["inputs_embeds"]), -1))
        if documents is not None:
            limits = filter(None, [given.get("and_mask_function"), masks.packed_sequence_mask_function(documents)])
            given["position_ids"] = None
            given["and_mask_function"] = masks.and_masks(*limits)
    return create_causal_mask(*call.args, **call.kwargs)


@functools.cache
def _watch_model_calls() -> None:
    """Has every Transformers model go through `_call_model`, since `get_batch` is not given the model."""
    if importlib.util.find_spec("transformers"):  # the style also serves other libraries
        compat.replace(compat.Patch.HF_MODEL_CALL, _call_model)


def _call_model(model: torch.nn.Module, *args: object, **kwargs: Any) -> object:
    """Calls a Transformers model. A call whose inputs are not from `get_batch` is left as it is."""
    if VISIBLE_PADDING in kwargs:
        raise RecipeError(
            f"Under cp, {type(model).__name__} cannot be told of the padding after each packed document, so MLM would "
            "attend to it. Use `layout: bshd` with `packing: none`, or no cp. If an attention of your own hides the "
            f"slots that `{VISIBLE_PADDING}` marks, take that out of the model's inputs."
        )
    if hf_packing.BOUNDARIES in kwargs and not hf_packing.is_prepared(model):
        hf_packing.prepare(model, kwargs)
    if getattr(kwargs.get("position_ids"), COUNTS_FROM_ZERO, False) and (first := _first_position(model)):
        kwargs["position_ids"] = kwargs["position_ids"] + first
    output = torch.nn.Module.__call__(model, *args, **kwargs)
    if isinstance(labels := kwargs.get("labels"), WeightedLabels):
        check_weights_applied(model, labels, output)
    return output


def _first_position(model: torch.nn.Module) -> int:
    """Returns the position of a text's first token. RoBERTa and ESM-1b keep the lowest positions for padding."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
