"""Turns a Batch of whole rows into the micro-batch that Bridge's forward steps read."""

from typing import Any

import torch
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs, Qwen2AudioInputs

from ...batch.batch import Batch, real_tokens_of
from ...models.padding import UnmaskedPadding
from ..rows import Rows
from .flags import Config
from .model import Model, Tensors
from .steps import ForwardStep

MicroBatch = dict[str, Any]
"""The values are tensors, except for `visual_inputs` and `audio_inputs`."""

NEMOTRON_OMNI_KEYS = ("imgs_sizes", "num_frames", "sound_clips", "sound_length")
"""The keys that `nemotron_omni_step` reads beside `visual_inputs`, and not within it."""


class VisualInputs(GenericVisualInputs):
    """Also holds the tensors that Bridge has no field for. Its step leaves out those that the model does not take."""

    @classmethod
    def of(cls, tensors: Tensors) -> "VisualInputs":
        inputs = cls()
        for name, value in tensors.items():
            setattr(inputs, name, value)
        return inputs

    def as_model_kwargs(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Converter:
    """Converts a run's batches, which happens in the trainer's thread when a forward step first reads one."""

    def __init__(self, config: Config, model: Model, step: ForwardStep) -> None:
        self.first_rows: tuple[int, ...] = ()
        """The rows of the first batch that was converted since this was last emptied."""
        self._model = model
        self._step = step
        self._has_routers = bool(config.num_moe_experts)
        self._balancing = config.moe_router_load_balancing_type
        self._unmasked_padding = UnmaskedPadding()

    def __call__(self, batch: Batch) -> MicroBatch:
        self.first_rows = self.first_rows or batch.rows
        rows = micro_batch_of(batch, with_padding_mask=self._has_routers)
        if batch.layout == "thd" and self._step.packs_for_itself:
            rows.update(_row_for_each_segment(batch))
        if batch.media:
            rows["input_ids"] = rows.pop("tokens")
            rows.update(_media_keys(self._model.media_of(batch, self._step)))
        if self._has_routers and "quantile_balancing" in self._balancing:
            self._unmasked_padding.count(rows.pop("padding_mask"), "Quantile balancing takes no padding mask")
        return Rows.made_from(batch, rows)


def micro_batch_of(batch: Batch, *, with_padding_mask: bool) -> MicroBatch:
    """Returns the batch's text under Bridge's keys, on its device. Packed rows stay joined, as Bridge's own are."""
    rows: MicroBatch = {
        "tokens": batch.input_ids,
        "labels": batch.labels,
        "loss_mask": batch.loss_mask,
        "position_ids": batch.position_ids,
    }
    if batch.layout == "thd":
        # A document's padding counts as part of it, since causal attention never reaches it. Transformer Engine
        # would take a second running sum as a sign of gaps, and choose a slower kernel.
        rows["cu_seqlens_q"] = rows["cu_seqlens_kv"] = batch.cu_seqlens_padded
        # The steps read this on the host, so a copy on the device would make them wait for it.
        rows["max_seqlen_q"] = rows["max_seqlen_kv"] = torch.tensor(batch.max_seqlen, dtype=torch.int32, device="cpu")
    if with_padding_mask:
        rows["padding_mask"] = ~real_tokens_of(batch)
    return rows


def _row_for_each_segment(batch: Batch) -> MicroBatch:
    """Returns padded rows from which a step that packs for itself makes this packed batch again."""
    starts = batch.cu_seqlens_padded.long()
    slots = starts[:-1, None] + torch.arange(batch.max_seqlen, device=starts.device)
    is_in_segment = slots < starts[1:, None]
    slots = slots * is_in_segment
    return {
        "tokens": batch.input_ids[0, slots],
        "labels": batch.labels[0, slots],
        "loss_mask": batch.loss_mask[0, slots],
        "position_ids": batch.position_ids[0, slots],
        "attention_mask": is_in_segment,
    }


def _media_keys(media: Tensors) -> MicroBatch:
    """Returns the media under each key where one of Bridge's steps looks for them."""
    keys: MicroBatch = {"visual_inputs": VisualInputs.of(media)}
    if "input_features" in media:
        keys["audio_inputs"] = Qwen2AudioInputs(media["input_features"], media.get("feature_attention_mask"))
    return keys | {name: media[name] for name in NEMOTRON_OMNI_KEYS if name in media}
