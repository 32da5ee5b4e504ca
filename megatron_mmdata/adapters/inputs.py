"""A batch from any loader under one set of names, and its slice for a cp rank."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from ..batch.batch import Batch
from ..batch.fields import FIELDS, PER_TOKEN
from ..batch.slicing import cp_slots
from ..errors import RecipeError, shown

Fields = dict[str, Any]

ALIASES = {name: field.aliases for name, field in FIELDS.items() if field.aliases}
ALIASES["max_seqlen"] = ("max_length", "max_length_q")
OURS = {*FIELDS, *ALIASES, *(name for others in ALIASES.values() for name in others)}
UNLISTED = {"token_mask", "segment_starts", "layout", "rows", "cp_rank", "cp_size"}
UNLISTED |= {"fields", "_documents", "_fillers", "_pairs"}
"""The fields of a Batch that a Collator's result has no key for."""
OF_MEDIA = re.compile("pixel|image|video|audio|feature|patch|grid|aspect_ratio|spatial|cross_attention")
"""What Transformers' processors call their tensors."""


class Collated(dict[str, Any]):
    """A Collator's result. Its keys are for a model, and its attributes tell `get_batch` what a Batch would."""

    padded_for_cp: int | None = None
    unlisted: Mapping[str, Any] = MappingProxyType({})
    """These defaults are for a copy that a library makes from the keys alone, as `type(batch)(mapping)`."""

    @classmethod
    def of(cls, batch: Batch, cp_size: int) -> "Collated":
        names = ("input_ids", "labels", "loss_mask", "position_ids", "objective")
        collated = cls((name, getattr(batch, name)) for name in names)
        if batch.objective == "causal":
            collated["shift_labels"] = batch.labels  # or Transformers would shift them again
        if batch.layout == "bshd":
            collated["attention_mask"] = batch.attention_mask
        else:
            collated["cu_seq_lens"] = batch.cu_seqlens
            collated["cu_seq_lens_padded"] = batch.cu_seqlens_padded
            collated["max_length"] = batch.max_seqlen
            collated["pad_between_seqs"] = batch.pad_between_seqs
        if batch._pairs is not None:
            collated["pairs"] = batch.pairs
            collated["document_index"] = batch.document_index
        collated.padded_for_cp = cp_size
        collated.unlisted = {name: value for name, value in _of_batch(batch).items() if name in UNLISTED}
        return collated


def fields_of(batch: Any) -> Fields:
    """If it is packed, all of `cu_seqlens`, `cu_seqlens_padded`, `max_seqlen` and `pad_between_seqs` are there."""
    if isinstance(batch, Batch):
        return _of_batch(batch)
    if not isinstance(batch, Mapping):
        raise RecipeError(f"The batch is {shown(batch)}. Pass a Batch, or a mapping with `input_ids` and `labels`.")
    fields = {
        name: torch.as_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in batch.items()
        if value is not None
    }
    is_processed = type(batch).__name__ == "BatchFeature"
    fields["_processed"] = [
        name
        for name, value in fields.items()
        if name not in OURS and (is_processed or (isinstance(value, torch.Tensor) and OF_MEDIA.search(str(name))))
    ]
    for name, others in ALIASES.items():
        if name not in fields and (other := next((other for other in others if other in fields), None)):
            fields[name] = fields[other]
    for name in ("input_ids", "labels"):
        if name not in fields:
            raise RecipeError(f"The batch has no `{name}`, only {shown(sorted(batch))}. Add it.")
        fields[name] = torch.as_tensor(fields[name])
    if "loss_mask" not in fields:
        fields["loss_mask"] = (fields["labels"] >= 0).float()
    if "cu_seqlens" in fields:
        _complete_packing(fields)
    return {**batch.unlisted, **fields} if isinstance(batch, Collated) else fields


def _of_batch(batch: Batch) -> Fields:
    fields = {name: value for name, value in vars(batch).items() if value is not None} | batch.media
    del fields["media"]
    fields.pop("_document_index", None)
    fields["_processed"] = [name for name in batch.media if name not in FIELDS]
    fields["segment_starts"] = batch.cu_seqlens_padded
    if batch.layout != "thd":
        fields["token_mask"] = batch.attention_mask
        for name in ("cu_seqlens", "cu_seqlens_padded", "max_seqlen"):
            del fields[name]
    if not batch.input_ids.numel():
        fields |= dict.fromkeys(("input_ids", "labels", "loss_mask"))
    return fields


def _complete_packing(fields: Fields) -> None:
    """Runs before the copy to the device, where reading these numbers costs no synchronisation."""
    real = torch.as_tensor(fields["cu_seqlens"]).int()
    padded = torch.as_tensor(fields.get("cu_seqlens_padded", real)).int()
    if real.dim() == 2:  # the rows of Megatron's scripts: boundaries for each row, filled up with its length
        real, padded = _join_rows(real, padded)
        for name in PER_TOKEN:
            if name in fields and fields[name].dim() == 2:
                fields[name] = fields[name].reshape(1, -1)
    longest = fields.get("max_seqlen")
    if longest is None or "cu_seqlens_padded" in fields:
        longest = padded.diff()
    fields["max_seqlen"] = int(torch.as_tensor(longest).max())
    fields.setdefault("pad_between_seqs", "cu_seqlens_padded" in fields and not torch.equal(real, padded))
    fields["cu_seqlens"], fields["cu_seqlens_padded"] = real, padded


def _join_rows(real: torch.Tensor, padded: torch.Tensor) -> list[torch.Tensor]:
    kept = padded.diff() > 0
    return [torch.nn.functional.pad(rows.diff()[kept].cumsum(0, dtype=torch.int32), (1, 0)) for rows in (real, padded)]


def length_of(fields: Fields) -> int:
    return int(fields["position_ids" if fields["input_ids"] is None else "input_ids"].shape[-1])


def default_positions(fields: Fields) -> torch.Tensor:
    ids = fields["input_ids"]
    slots = torch.arange(ids.shape[-1], device=ids.device)
    if "cu_seqlens" in fields:
        starts = fields["cu_seqlens_padded"].to(ids.device).long()
        slots = slots - starts[torch.searchsorted(starts, slots, right=True) - 1]
    return slots.expand(ids.shape)


def check_sliceable(fields: Fields, cp_size: int) -> None:
    """A batch from another loader may not be padded for cp."""
    length, chunks = length_of(fields), 2 * cp_size
    lengths = fields["cu_seqlens_padded"].diff().tolist() if "cu_seqlens" in fields else [length]
    if sum(lengths) != length:
        raise RecipeError(
            f"The batch has {length} slots, but its sequences cover {sum(lengths)}. Add one for the rest."
        )
    if odd := next((size for size in lengths if size % chunks), None):
        raise RecipeError(
            f"cp {cp_size} cuts each sequence into {chunks} chunks, but one takes {odd} slots. Pad each to a "
            f"multiple of {chunks}: a Loader or Collator does so when it is given the Topology."
        )


def slice_for_cp(fields: Fields, cp_rank: int, cp_size: int) -> Fields:
    length = length_of(fields)
    if "position_ids" not in fields:  # a model would count from 0 in the slice
        fields = fields | {"position_ids": default_positions(fields)}
    slots = cp_slots(fields.get("cu_seqlens_padded"), length, cp_rank, cp_size, fields["position_ids"].device)
    sliced = dict(fields, cp_rank=cp_rank, cp_size=cp_size)
    for name in PER_TOKEN:
        if isinstance(value := fields.get(name), torch.Tensor):
            square = name == "attention_mask" and value.dim() == 4  # keys stay whole, as in Megatron
            axis = 2 if square else -1 if value.shape[-1] == length else 1
            sliced[name] = value.index_select(axis, slots)
            if whole := FIELDS[name].whole:
                sliced[whole] = value
    return sliced
