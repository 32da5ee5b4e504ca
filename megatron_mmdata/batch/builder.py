"""Gathers rows into one compact buffer, and expands that to a Batch on the host or on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native
from ..config.specs import BatchSpec
from ..config.topology import Topology
from ..encode.tokenizer import Vocabulary
from ..media.modality import Modality
from ..plan.source import RowRange
from .batch import Batch, to_device
from .compact import Compact
from .fields import BUILT, FIELDS, ITEM, Stages
from .identity import Namer
from .kernels import check_against_host, has_kernels, masking_of, queue_of
from .slicing import slots_of

CPU = torch.device("cpu")
_tensor_of = torch._C._from_dlpack  # all that `torch.from_dlpack` does with a capsule


class Builder:
    """Any thread may use it. The first micro-batch that it builds on a GPU is compared with the host's."""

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
        self._constants: dict[str, Any] = {"layout": spec.layout, "objective": spec.objective, "pad": spec.pad}
        self._constants |= {"cp_rank": self._cp_rank, "cp_size": self._cp_size, "attention_mask": None}
        self._constants |= {"_documents": names or [], "_document_index": None, "_pairs": None}
        self._checked_on_device = False

    def gather(self, ranges: Sequence[RowRange], rows: Sequence[int]) -> tuple[Compact, list[int]]:
        """`rows` has the number of each row of the ranges, then -1 for each filler.

        Also returns the documents that have an id outside the vocabulary.
        """
        words, segments, tokens, slots, width, max_seqlen, has_gaps, fillers, invalid = _native.gather(
            self._layout, ranges, rows.count(-1)
        )
        compact = Compact(_tensor_of(words), segments, tokens, slots, width, max_seqlen, has_gaps, fillers, rows, {})
        return compact, invalid

    def expand(self, compact: Compact, device: torch.device = CPU) -> Batch:
        """Build the micro-batch's tensors on the device."""
        if not has_kernels(device):
            batch = self._batch(compact, self._on_host(compact))
            batch = batch if device == CPU else batch.to(device)
            return self._with_extras(batch, compact) if compact.extras else batch
        batch = self._with_extras(self._batch(compact, self._on_device(compact, device)), compact)
        if not self._checked_on_device:
            check_against_host(batch, self._with_extras(self._batch(compact, self._on_host(compact)), compact))
            self._checked_on_device = True
        return batch

    def _on_host(self, compact: Compact) -> dict[str, Any]:
        words = compact.words if compact.words.is_cpu else compact.words.cpu()
        arrays = self._expander.on_host(
            words.data_ptr(), compact.segments, compact.slots, compact.width, compact.has_tokens
        )
        return {name: _tensor_of(array) for name, array in arrays.items()}

    def _on_device(self, compact: Compact, device: torch.device) -> dict[str, Any]:
        height = compact.slots // compact.width if compact.width else 1
        shapes = {"token": (height, compact.slots // height // self._cp_size), "segment": (compact.segments + 1,)}
        tensors = {
            name: torch.empty(shapes[field.per], dtype=field.dtype, device=device)
            for name, field in BUILT.items()
            if compact.has_tokens or Stages.MIDDLE in field.stages
        }
        words, out = compact.words.to(device, non_blocking=True), {name: t.data_ptr() for name, t in tensors.items()}
        with torch.cuda.device(device):
            self._expander.on_device(
                words.data_ptr(), compact.segments, compact.slots, compact.width, out, queue_of(device)
            )
        return tensors

    def _batch(self, compact: Compact, tensors: dict[str, Any]) -> Batch:
        if not compact.has_tokens:
            positions = tensors["position_ids"]
            for name in BUILT.keys() - tensors.keys():
                tensors[name] = positions.new_empty((len(positions), 0), dtype=BUILT[name].dtype)
        batch = object.__new__(Batch)  # a frozen dataclass's own __init__ is several times as slow
        values = self._constants | tensors
        values["media"], values["rows"], values["max_seqlen"] = {}, tuple(compact.rows), compact.max_seqlen
        values["tokens"], values["slots"], values["pad_between_seqs"] = compact.tokens, compact.slots, compact.has_gaps
        values["fields"], values["_fillers"] = {}, compact.fillers
        object.__setattr__(batch, "__dict__", values)
        if compact.width:
            values.update(attention_mask=batch.token_mask, token_mask=None)
        return batch

    def _with_extras(self, batch: Batch, compact: Compact) -> Batch:
        extras = to_device(compact.extras, batch.position_ids.device)
        vars(batch).update(fields=extras.pop("fields", {}), _pairs=extras.pop("pairs", None))
        if len(weights := extras.pop("loss_weights", ())):
            batch.loss_mask.mul_(weights[batch.document_index])  # the mask is 0 wherever the index is -1
        for modality in self._modalities:
            extras = modality.finish(extras) if modality.values in extras else extras
        for name, value in extras.items():
            field = FIELDS.get(name, ITEM)
            if field.per == "token":
                value = value.unflatten(-1, (len(batch.position_ids), -1))
                value = value if value.is_floating_point() else value.to(field.dtype)  # some positions are times
                if batch.cp_size > 1:
                    batch.media.update({field.whole: value} if field.whole else {})
                    value = value.index_select(-1, slots_of(batch))
                if field.mask:
                    batch.media[field.mask] = value != field.padding
            if name in BUILT:  # a stage has worked it out in the builder's place
                getattr(batch, name).copy_(value)
            else:
                batch.media[name] = value
        return batch
