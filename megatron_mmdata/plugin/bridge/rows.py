"""Turns a Batch of whole rows into the micro-batch that Bridge's forward steps read."""

from typing import Any

import torch
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs

from ...batch.batch import Batch, real_tokens_of
from ...batch.fields import FIELDS, ITEM, PROCESSOR_PREFIX
from ...models.padding import UnmaskedPadding
from .flags import Config

MicroBatch = dict[str, Any]
"""The values are tensors, except for `visual_inputs`."""

NOT_MODEL_INPUTS = ("image_grid_hw", "video_timestamp")
"""No model of Transformers takes these fields."""


class VisualInputs(GenericVisualInputs):
    """Also holds the tensors that Bridge has no field for. Its step leaves out those that the model does not take."""

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor]) -> "VisualInputs":
        inputs = cls()
        for name, value in tensors.items():
            setattr(inputs, name, value)
        return inputs

    def as_model_kwargs(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}


class Converter:
    """Converts a run's batches, which happens in the trainer's thread when a forward step first reads one."""

    def __init__(self, model: Config) -> None:
        self.first_rows: tuple[int, ...] = ()
        """The rows of the first batch that was converted since this was last emptied."""
        self._has_routers = bool(model.num_moe_experts)
        self._balancing = model.moe_router_load_balancing_type
        self._unmasked_padding = UnmaskedPadding()

    def __call__(self, batch: Batch) -> MicroBatch:
        self.first_rows = self.first_rows or batch.rows
        rows = micro_batch_of(batch, with_padding_mask=self._has_routers)
        if self._has_routers and "quantile_balancing" in self._balancing:
            self._unmasked_padding.count(rows.pop("padding_mask"), "Quantile balancing takes no padding mask")
        return rows


def micro_batch_of(batch: Batch, *, with_padding_mask: bool) -> MicroBatch:
    """Returns the batch under Bridge's keys, on the batch's device. Packed rows stay joined, as Bridge's own are."""
    rows: MicroBatch = {"labels": batch.labels, "loss_mask": batch.loss_mask, "position_ids": batch.position_ids}
    if batch.media:
        rows["input_ids"] = batch.input_ids
        rows["visual_inputs"] = VisualInputs.of(_visual_tensors(batch))
    else:
        rows["tokens"] = batch.input_ids
    if batch.layout == "thd":
        # A document's padding counts as part of it, since causal attention never reaches it. Transformer Engine
        # would take a second running sum as a sign of gaps, and choose a slower kernel.
        rows["cu_seqlens_q"] = rows["cu_seqlens_kv"] = batch.cu_seqlens_padded
        # The steps read this on the host, so a copy on the device would make them wait for it.
        rows["max_seqlen_q"] = rows["max_seqlen_kv"] = torch.tensor(batch.max_seqlen, dtype=torch.int32, device="cpu")
    if with_padding_mask:
        rows["padding_mask"] = ~real_tokens_of(batch)
    return rows


def _visual_tensors(batch: Batch) -> dict[str, torch.Tensor]:
    """Returns what the processor gave, under its own names. A kind of media that the batch lacks is left out."""
    tensors = {}
    for name, value in batch.media.items():
        is_of_processor = FIELDS.get(name, ITEM) is ITEM or name == "mm_token_type_ids"
        if is_of_processor and name not in NOT_MODEL_INPUTS and len(value):
            tensors[name.removeprefix(PROCESSOR_PREFIX)] = value
    return tensors
