"""Brings a micro-batch from any loader under one set of names, and slices it for a cp rank."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..batch.batch import Batch, Names, cp_slots, map_tensors, map_token_fields, real_tokens_of, to_device
from ..batch.fields import FIELDS, PER_TOKEN
from ..errors import RecipeError, shown

Arguments = dict[str, Any]
"""The keyword arguments of a model's `forward`, or the keys that a script reads."""

ALIASES = {name: field.aliases for name, field in FIELDS.items() if field.aliases}
ALIASES["max_seqlen"] = ("max_length", "max_length_q")
KNOWN_NAMES = {*FIELDS, *ALIASES, *(alias for aliases in ALIASES.values() for alias in aliases)}
MEDIA_NAME = re.compile("pixel|image|video|audio|feature|patch|grid|aspect_ratio|spatial|cross_attention")
"""This matches the names that Transformers' processors give their tensors."""


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The boundaries of the sequences in a packed micro-batch, before cp slicing."""

    cu_seqlens: torch.Tensor
    cu_seqlens_padded: torch.Tensor
    max_seqlen: int
    has_gaps: bool
    """Whether some sequence is followed by padding of its own, so that the two running sums differ."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What our own Loader or Collator knows of a micro-batch's documents."""

    rows: Sequence[int]
    names: Names
    segment_starts: torch.Tensor
    fillers: Sequence[int]
    pairs: torch.Tensor | None
    kept_fields: dict[str, Any]
    field_masks: dict[str, Any]
    pad: str

    @classmethod
    def of(cls, batch: Batch) -> "Origin":
        return cls(
            rows=batch.rows,
            names=batch._documents,
            segment_starts=batch.cu_seqlens_padded,
            fillers=batch._fillers,
            pairs=batch._pairs,
            kept_fields=batch.fields,
            field_masks=batch.field_masks,
            pad=batch.pad,
        )

    def at_slots(self, slots: torch.Tensor) -> "Origin":
        """Returns a copy in which the `keep` fields with a value for each token have only these slots of each row."""
        take = partial(torch.index_select, dim=1, index=slots)
        fields = map_token_fields(self.kept_fields, self.field_masks, take)
        return replace(self, kept_fields=fields, field_masks=map_tensors(self.field_masks, take))


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Inputs are a micro-batch from any loader, in the form that the styles read."""

    values: Arguments
    """The tensors under our names for them, and whatever else another loader has put beside them. On a middle
    pipeline stage, `input_ids`, `labels` and `loss_mask` may be None."""
    processor_names: Sequence[str]
    """The values that a Transformers processor has made, and that our table of fields lacks."""
    packing: Packing | None
    """This is None unless the micro-batch is packed."""
    objective: str | None
    origin: Origin | None = None
    """These two are None for a micro-batch from another loader."""
    cp_rank: int = 0
    cp_size: int = 1

    @property
    def length(self) -> int:
        """The number of slots in a row on this cp rank."""
        tokens = self.values["input_ids"]
        return int((self.values["position_ids"] if tokens is None else tokens).shape[-1])

    def default_positions(self) -> torch.Tensor:
        """Returns positions that count from 0 in each sequence, for a loader that gives none."""
        ids = self.values["input_ids"]
        slots = torch.arange(ids.shape[-1], device=ids.device)
        if self.packing:
            starts = self.packing.cu_seqlens_padded.to(ids.device).long()
            slots = slots - starts[torch.searchsorted(starts, slots, right=True) - 1]
        return slots.expand(ids.shape)

    def to_plain(self) -> dict[str, Any]:
        """Returns the same as nested dicts, which can be broadcast or moved to a device."""
        return {
            **vars(self),
            "packing": self.packing and vars(self.packing),
            "origin": self.origin and vars(self.origin),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Inputs":
        packing = Packing(**plain["packing"]) if plain["packing"] else None
        origin = Origin(**plain["origin"]) if plain["origin"] else None
        return cls(**{**plain, "packing": packing, "origin": origin})

    def to(self, device: torch.device) -> "Inputs":
        return self.from_plain(to_device(self.to_plain(), device))

    def check_sliceable(self, cp_size: int) -> None:
        """Raises unless cp can cut every sequence evenly, which another loader may not have seen to."""
        chunks = 2 * cp_size
        lengths = self.packing.cu_seqlens_padded.diff().tolist() if self.packing else [self.length]
        if sum(lengths) != self.length:
            raise RecipeError(
                f"The batch has {self.length} slots, but its sequences cover {sum(lengths)}. Add one for the rest."
            )
        for length in lengths:
            if length % chunks:
                raise RecipeError(
                    f"cp {cp_size} cuts each sequence into {chunks} chunks, but one takes {length} slots. Pad each to "
                    f"a multiple of {chunks}: a Loader or Collator does so when it is given the Topology."
                )

    def sliced_for_cp(self, cp_rank: int, cp_size: int) -> "Inputs":
        """Returns a cp rank's slice of whole rows."""
        values = dict(self.values)
        if "position_ids" not in values:  # a model would count from 0 in the slice
            values["position_ids"] = self.default_positions()
        starts = self.packing.cu_seqlens_padded if self.packing else None
        slots = cp_slots(starts, self.length, cp_rank, cp_size, values["position_ids"].device)
        for name in PER_TOKEN:
            whole = values.get(name)
            if not isinstance(whole, torch.Tensor):
                continue
            if name == "attention_mask" and whole.dim() == 4:
                axis = 2  # the queries are sliced and the keys stay whole, as in Megatron
            elif whole.shape[-1] == self.length:
                axis = -1
            else:
                axis = 1
            values[name] = whole.index_select(axis, slots)
            if name_when_whole := FIELDS[name].whole:
                values[name_when_whole] = whole
        origin = self.origin.at_slots(slots) if self.origin else None
        return replace(self, values=values, origin=origin, cp_rank=cp_rank, cp_size=cp_size)


class Collated(dict[str, Any]):
    """A Collator's result. Its keys are for a model, and its attributes tell `get_batch` what a Batch would.

    The attributes are None in a copy that a library makes from the keys alone, as `type(batch)(mapping)`.
    """

    padded_for_cp: int | None = None
    origin: Origin | None = None
    token_mask: torch.Tensor | None = None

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
        if batch.fields:
            collated["fields"] = batch.fields
            collated["field_masks"] = batch.field_masks
        collated.padded_for_cp = cp_size
        collated.origin = Origin.of(batch)
        collated.token_mask = real_tokens_of(batch)
        return collated


def inputs_of(batch: object) -> Inputs:
    """Returns the Inputs of a Batch, or of any mapping that has `input_ids` and `labels`."""
    if isinstance(batch, Batch):
        return _from_batch(batch)
    if not isinstance(batch, Mapping):
        raise RecipeError(f"The batch is {shown(batch)}. Pass a Batch, or a mapping with `input_ids` and `labels`.")
    inputs = _from_mapping(batch)
    if isinstance(batch, Collated) and batch.origin:
        return replace(inputs, values={"token_mask": batch.token_mask, **inputs.values}, origin=batch.origin)
    return inputs


def _from_batch(batch: Batch) -> Inputs:
    has_tokens = batch.input_ids.numel() > 0
    values: Arguments = {
        "input_ids": batch.input_ids if has_tokens else None,
        "labels": batch.labels if has_tokens else None,
        "loss_mask": batch.loss_mask if has_tokens else None,
        "position_ids": batch.position_ids,
        "token_mask": real_tokens_of(batch),
    }
    packing = None
    if batch.layout == "thd":
        packing = Packing(
            cu_seqlens=batch.cu_seqlens,
            cu_seqlens_padded=batch.cu_seqlens_padded,
            max_seqlen=batch.max_seqlen,
            has_gaps=batch.pad_between_seqs,
        )
    else:
        values["attention_mask"] = batch.attention_mask
    values.update(batch.media)
    return Inputs(
        values=values,
        processor_names=[name for name in batch.media if name not in FIELDS],
        packing=packing,
        objective=batch.objective,
        origin=Origin.of(batch),
        cp_rank=batch.cp_rank,
        cp_size=batch.cp_size,
    )


def _from_mapping(batch: Mapping[str, Any]) -> Inputs:
    values: Arguments = {
        name: torch.as_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in batch.items()
        if value is not None
    }
    is_processors_output = type(batch).__name__ == "BatchFeature"
    processor_names = []
    for name, value in values.items():
        looks_like_media = isinstance(value, torch.Tensor) and MEDIA_NAME.search(str(name))
        if name not in KNOWN_NAMES and (is_processors_output or looks_like_media):
            processor_names.append(name)

    for name, aliases in ALIASES.items():
        for alias in aliases:
            if alias in values:
                values.setdefault(name, values[alias])
    for name in ("input_ids", "labels"):
        if name not in values:
            raise RecipeError(f"The batch has no `{name}`, only {shown(sorted(batch))}. Add it.")
        values[name] = torch.as_tensor(values[name])
    if "loss_mask" not in values:
        values["loss_mask"] = (values["labels"] >= 0).float()

    packing = _take_packing(values) if "cu_seqlens" in values else None
    return Inputs(
        values=values,
        processor_names=processor_names,
        packing=packing,
        objective=values.get("objective"),
        cp_rank=values.get("cp_rank", 0),
        cp_size=values.get("cp_size", 1),
    )


def _take_packing(values: Arguments) -> Packing:
    """Removes the boundaries from another loader's values, and completes them.

    This runs before the copy to the device, where reading the numbers costs no synchronisation.
    """
    has_padded_sums = "cu_seqlens_padded" in values
    real = torch.as_tensor(values.pop("cu_seqlens")).int()
    padded = torch.as_tensor(values.pop("cu_seqlens_padded", real)).int()
    if real.dim() == 2:  # the rows of Megatron's scripts have boundaries of their own, filled up with their length
        is_sequence = padded.diff() > 0
        real = _running_sum(real.diff()[is_sequence])
        padded = _running_sum(padded.diff()[is_sequence])
        for name in PER_TOKEN:
            if name in values and values[name].dim() == 2:
                values[name] = values[name].reshape(1, -1)

    longest = values.pop("max_seqlen", None)
    if longest is None or has_padded_sums:
        longest = padded.diff()
    has_gaps = values.get("pad_between_seqs")
    if has_gaps is None:
        has_gaps = has_padded_sums and not torch.equal(real, padded)
    return Packing(
        cu_seqlens=real, cu_seqlens_padded=padded, max_seqlen=int(torch.as_tensor(longest).max()), has_gaps=has_gaps
    )


def _running_sum(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


@dataclass(frozen=True, kw_only=True)
class Target:
    """A Target is what a style knows of the model or the script that it serves."""

    tp_size: int = 1
    cp_size: int = 1
    dtype: torch.dtype | None = None
    """The type of the weights of the model's media encoders."""
    encoder_arguments: Mapping[str, str] | None = None
    """Where each field goes in MimoModel's `modality_inputs`, as modality.encoder.argument."""
    model_provider: str | None = None
    """The `--model-provider` of Megatron's MIMO script."""
    square_mask: bool = False
    """Whether the script wants a [query, key] attention mask."""
    mask_documents: bool = False
    """Whether that mask keeps documents apart."""
    eod_id: int | None = None
    """The id that ends a document for that purpose. If it is None, the real boundaries are used."""
