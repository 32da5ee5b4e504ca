"""The style `hf`: the arguments of a Transformers model, and the checks that need to see the model itself."""

import functools
import importlib.util
from typing import Any

import torch

from .. import compat
from ..batch.fields import FIELDS, NO_LABEL, OF_PROCESSOR
from ..batch.slicing import cp_slots
from ..errors import RecipeError
from . import hf_packing
from .gemma import prepare_gemma
from .hf_loss import WeightedLabels, check_weights_applied, has_weights, weighted_labels
from .inputs import Fields, default_positions, length_of

HF_INPUTS = [name for name, field in FIELDS.items() if field.hf]
COUNTS_FROM_ZERO = "_mmdata_counts_from_zero"
"""The attribute that marks the `position_ids` of our MLM batches."""
VISIBLE_PADDING = "align_padding"
"""The input that is true on padding which the boundaries do not hide from a bidirectional model."""


def hf_inputs(fields: Fields) -> dict[str, Any]:
    """Return the arguments of a Transformers model. Only a batch from our Loader or Collator has an `objective`."""
    inputs = {name: fields[name] for name in HF_INPUTS if name in fields}
    inputs |= {name.removeprefix(OF_PROCESSOR): fields[name] for name in fields.get("_processed", ())}
    objective = fields.get("objective")
    if "cu_seqlens" in fields:
        prepare_gemma()
        inputs |= _packing(fields)
    if objective == "causal" or (objective is None and "cu_seqlens" in fields):
        inputs["use_cache"] = False  # with a cache, Transformers lets packed documents attend to each other
    if objective and fields["labels"] is not None:
        if objective == "causal":
            inputs["labels"], inputs["shift_labels"] = _unshifted(fields), fields["labels"]
        if has_weights(fields["labels"], fields["loss_mask"]):
            inputs |= weighted_labels(inputs, fields["loss_mask"])
    if objective == "mlm" and "position_ids" in inputs:
        vars(inputs["position_ids"])[COUNTS_FROM_ZERO] = True
    if "rows" in fields and "audio_attention_mask" in fields:
        inputs["feature_attention_mask"] = fields["audio_attention_mask"].int()
    if "rows" in fields:  # from a Batch, whose media may be none: a vision tower cannot take that
        inputs = {name: value for name, value in inputs.items() if not isinstance(value, torch.Tensor) or len(value)}
    if "mrope_position_ids" in fields:  # with the plain positions first, they keep packed documents apart
        inputs["position_ids"] = torch.cat([inputs["position_ids"][None], fields["mrope_position_ids"]])
        if "image_mask" in fields and "mm_token_type_ids" not in fields:
            inputs["mm_token_type_ids"] = fields["image_mask"].int() + 2 * fields.get("video_mask", 0)
    if "cu_seqlens" in fields or objective == "mlm" or isinstance(inputs.get("labels"), WeightedLabels):
        _watch_model_calls()
    return inputs


def _packing(fields: Fields) -> dict[str, Any]:
    """Return the inputs that keep the documents of a packed batch apart."""
    # Flash attention knows no gaps. A causal token never sees the padding after its document, so that can pass for
    # part of the document. For a bidirectional model, each stretch of padding becomes a sequence of its own.
    starts = fields["cu_seqlens_padded"]
    cp_size = fields.get("cp_size", 1)
    ends = starts[:-1] + fields["cu_seqlens"].diff()
    would_see_padding = fields.get("objective") == "mlm" and fields["pad_between_seqs"]
    splits_padding = would_see_padding and cp_size == 1  # cp needs sequences that it can cut evenly
    if splits_padding:
        starts = torch.cat([starts, ends]).unique()

    if cp_size > 1:
        slots = cp_slots(starts, length_of(fields) * cp_size, fields["cp_rank"], cp_size, starts.device)
    else:
        tokens = fields["position_ids" if fields["input_ids"] is None else "input_ids"]
        slots = torch.arange(tokens.numel(), device=starts.device)
    seq_idx = torch.searchsorted(starts[1:].long(), slots, right=True, out_int32=True).view(-1, length_of(fields))

    inputs = hf_packing.packing_inputs(starts, fields["max_seqlen"], seq_idx)
    inputs |= {name: fields[name] for name in ("cu_seq_lens_k", "max_length_k") if name in fields}
    if would_see_padding and not splits_padding:
        inputs[VISIBLE_PADDING] = slots >= ends[seq_idx]
    # Without flash attention, only the positions keep the sequences apart.
    if splits_padding:
        inputs["position_ids"] = slots - starts[seq_idx]
    elif "position_ids" not in fields:
        inputs["position_ids"] = default_positions(fields)
    return inputs


def _unshifted(fields: Fields) -> torch.Tensor:
    """Return labels as Transformers has them: a token's own id, if the slot before it is trained to predict it."""
    ids, positions = fields["input_ids"], fields["position_ids"]
    labels = torch.full_like(ids, NO_LABEL)
    predicted = (fields["labels"][:, :-1] == ids[:, 1:]) & (positions[:, 1:] > 0)
    labels[:, 1:] = torch.where(predicted, ids[:, 1:], NO_LABEL)
    return labels


@functools.cache
def _watch_model_calls() -> None:
    """`get_batch` is not given the model, so it is met when it is called. The style also serves other libraries."""
    if importlib.util.find_spec("transformers"):
        compat.replace(compat.Patch.HF_MODEL_CALL, _call_model)


def _call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a Transformers model. A call whose inputs are not from `get_batch` is left as it is."""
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


def _first_position(model: Any) -> int:
    """Return the position of a text's first token. RoBERTa and ESM-1b keep the lowest positions for padding."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1
