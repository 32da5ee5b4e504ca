"""Gathers rows into one compact buffer, and expands that to a Batch on the host or on a GPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _native
from ..media.base import Modality
from ..plan.source import RowRange
from ..recipe.specs import BatchSpec
from ..recipe.topology import Topology
from ..tokenize.base import Vocabulary
from .batch import Batch, Namer, map_tensors, map_token_fields, slots_of, to_device
from .fields import BUILT, FIELDS, ITEM, Field, Stages
from .kernels import check_against_host, has_kernels, masking_of, queue_of

CPU = torch.device("cpu")
_tensor_of = torch._C._from_dlpack  # all that `torch.from_dlpack` does with a capsule

Tensors = dict[str, torch.Tensor]


class Compact(NamedTuple):
    """A Compact is a micro-batch that has been read but not expanded: whole rows, before MLM's masking.

    It is all that is broadcast, sent from a DataLoader's worker, or copied to a GPU.
    """

    words: torch.Tensor
    """The table of segments and then the tokens, as csrc/batch/compact.h lays them out."""
    segments: int
    tokens: int
    slots: int
    width: int
    """The length of a row under `bshd`. It is 0 under `thd`."""
    max_seqlen: int
    has_gaps: bool
    fillers: Sequence[int]
    """The segments that only cover unused slots."""
    rows: Sequence[int]
    extras: dict[str, Any]
    """The fields that the document stages have added. A per-token field is flat."""
    has_tokens: bool = True

    def for_stages(self, stages: Stages) -> "Compact":
        """Returns a copy without the fields that these pipeline stages do not read."""
        extras = {name: value for name, value in self.extras.items() if FIELDS.get(name, ITEM).stages & stages}
        if FIELDS["input_ids"].stages & stages:
            return self._replace(extras=extras)
        segment_table = self.words[: self.segments * _native.SPAN_WORDS]
        return self._replace(words=segment_table, has_tokens=False, extras=extras)


class Builder:
    """A Builder makes the Batches of one rank. Any thread may use it.

    The first micro-batch that it expands on a GPU is expanded on the host too, and the two are compared.
    """

    def __init__(
        self,
        spec: BatchSpec,
        vocabulary: Vocabulary,
        topology: Topology,
        modalities: Sequence[Modality] = (),
        *,
        whole_rows: bool = False,
        names: Namer | None = None,
    ) -> None:
        self._spec, self._modalities = spec, modalities
        self._layout = _native.Layout(
            seq_length=spec.seq_length,
            align=spec.align,
            multiple=topology.tight_multiple,
            flat=spec.layout == "thd",
            tight=spec.pad == "tight",
            id_limit=max([vocabulary.size, *(modality.token_id + 1 for modality in modalities)]),
            closers=vocabulary.special_ids,
            links_documents=spec.links_documents,
        )
        self._cp_rank, self._cp_size = (0, 1) if whole_rows else (topology.cp_rank, topology.cp_size)
        masking = masking_of(spec.mlm, vocabulary) if spec.objective == "mlm" else None
        objective = _native.Objective[spec.objective]
        self._expander = _native.Expander(
            objective, masking, vocabulary.pad_id, self._cp_rank, self._cp_size, spec.positions_by_row
        )
        self._constant_fields: dict[str, object] = {
            "layout": spec.layout,
            "objective": spec.objective,
            "pad": spec.pad,
            "cp_rank": self._cp_rank,
            "cp_size": self._cp_size,
            "attention_mask": None,
            "_documents": names or [],
            "_document_index": None,
            "_pairs": None,
        }
        self._is_checked_on_device = False

    def gather(
        self,
        ranges: Sequence[RowRange],
        rows: Sequence[int],
        speller: _native.Speller | None = None,
        pad_rule: _native.PadRule | None = None,
    ) -> tuple[Compact, list[int]]:
        """Copies the rows' tokens into a Compact. Also returns the documents that have an id outside the vocabulary.

        `rows` has the number of each row of the ranges, and then -1 for each filler row. The `speller` lets
        fill-in-the-middle cut between characters, and the `pad_rule` finds the padding in a .bin.
        """
        words, segments, tokens, slots, width, max_seqlen, has_gaps, fillers, invalid = _native.gather(
            self._layout, ranges, rows.count(-1), speller, pad_rule
        )
        compact = Compact(_tensor_of(words), segments, tokens, slots, width, max_seqlen, has_gaps, fillers, rows, {})
        return compact, invalid

    def expand(self, compact: Compact, device: torch.device = CPU) -> Batch:
        """Returns the Batch on `device`."""
        if not has_kernels(device):
            return self._expand_on_host(compact, device)
        batch = self._assemble(compact, self._run_kernels(compact, device))
        self._add_extras(batch, compact)
        if not self._is_checked_on_device:
            check_against_host(batch, self._expand_on_host(compact, CPU))
            self._is_checked_on_device = True
        return batch

    def _expand_on_host(self, compact: Compact, device: torch.device) -> Batch:
        words = compact.words if compact.words.is_cpu else compact.words.cpu()
        arrays = self._expander.on_host(
            words.data_ptr(), compact.segments, compact.slots, compact.width, compact.has_tokens
        )
        batch = self._assemble(compact, {name: _tensor_of(array) for name, array in arrays.items()})
        if device != CPU:
            batch = batch.to(device)
        if compact.extras:
            self._add_extras(batch, compact)
        return batch

    def _run_kernels(self, compact: Compact, device: torch.device) -> Tensors:
        """Queues the copy and the kernels on the caller's CUDA stream, and returns the tensors that they will fill."""
        height = compact.slots // compact.width if compact.width else 1
        shapes = {"token": (height, compact.slots // height // self._cp_size), "segment": (compact.segments + 1,)}
        tensors = {
            name: torch.empty(shapes[field.per], dtype=field.dtype, device=device)
            for name, field in BUILT.items()
            if compact.has_tokens or Stages.MIDDLE in field.stages
        }
        words = compact.words.to(device, non_blocking=True)
        out = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        with torch.cuda.device(device):
            self._expander.on_device(
                words.data_ptr(), compact.segments, compact.slots, compact.width, out, queue_of(device)
            )
        return tensors

    def _assemble(self, compact: Compact, tensors: Tensors) -> Batch:
        if not compact.has_tokens:
            positions = tensors["position_ids"]
            for name in BUILT.keys() - tensors.keys():
                tensors[name] = positions.new_empty((len(positions), 0), dtype=BUILT[name].dtype)
        values = {
            **self._constant_fields,
            **tensors,
            "media": {},
            "fields": {},
            "field_masks": {},
            "rows": tuple(compact.rows),
            "max_seqlen": compact.max_seqlen,
            "tokens": compact.tokens,
            "slots": compact.slots,
            "pad_between_seqs": compact.has_gaps,
            "_fillers": compact.fillers,
        }
        if compact.width:  # under `bshd` the mask has Transformers' name
            values["attention_mask"] = values["token_mask"]
            values["token_mask"] = None
        batch = object.__new__(Batch)  # a frozen dataclass's own __init__ is several times as slow
        object.__setattr__(batch, "__dict__", values)
        return batch

    def _add_extras(self, batch: Batch, compact: Compact) -> None:
        """Puts what the document stages have added into a new Batch, on the Batch's device."""
        extras = to_device(compact.extras, batch.position_ids.device)
        fields, masks = extras.pop("fields", {}), extras.pop("field_masks", {})
        if masks:
            shape = partial(_shape_kept_like_tokens, batch, slots_of(batch) if batch.cp_size > 1 else None)
            fields, masks = map_token_fields(fields, masks, shape), map_tensors(masks, shape)
        vars(batch).update(fields=fields, field_masks=masks, _pairs=extras.pop("pairs", None))
        weights = extras.pop("loss_weights", ())
        if len(weights):
            batch.loss_mask.mul_(weights[batch.document_index])  # the mask is 0 wherever the index is -1
        for modality in self._modalities:
            extras = modality.finish(extras) if modality.values in extras else extras
        for name, value in extras.items():
            field = FIELDS.get(name, ITEM)
            if field.per == "token":
                value = _shape_like_tokens(batch, field, value)
            if name in BUILT:  # a stage has worked it out in the builder's place
                getattr(batch, name).copy_(value)
            else:
                batch.media[name] = value


def _shape_kept_like_tokens(batch: Batch, cp_slots: torch.Tensor | None, flat: torch.Tensor) -> torch.Tensor:
    """Returns the values of a `keep` field with the Batch's tokens as their first two axes."""
    value = flat.unflatten(0, (len(batch.position_ids), -1))
    return value if cp_slots is None else value.index_select(1, cp_slots)


def _shape_like_tokens(batch: Batch, field: Field, flat: torch.Tensor) -> torch.Tensor:
    """Returns a per-token field in the shape of the Batch's tokens, and adds the fields that derive from it."""
    value = flat.unflatten(-1, (len(batch.position_ids), -1))
    if not value.is_floating_point():  # some positions are times, and stay floats
        value = value.to(field.dtype)
    if batch.cp_size > 1:
        if field.whole:
            batch.media[field.whole] = value
        value = value.index_select(-1, slots_of(batch))
    if field.mask:
        batch.media[field.mask] = value != field.padding
    return value
