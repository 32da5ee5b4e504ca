"""A micro-batch as tensors, and what can be derived from them: its documents, its cp slice and `PackedSeqParams`."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Nested = TypeVar("Nested")


class Namer:
    """A Namer looks up the names of the documents in some rows of a stream, once a Batch is asked for them."""

    def __init__(self, names_in: Callable[[Sequence[int]], list[str]]) -> None:
        self.names_in = names_in

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return list, ()  # a pickled copy leaves the stream behind, and so has no names


Names = list[str] | Namer


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """A Batch is one micro-batch of one rank.

    Its per-token tensors are [1, T] under `thd` and [rows, length] under `bshd`, and hold this cp rank's slice. On a
    middle pipeline stage that asked only for what it uses, `input_ids`, `labels` and `loss_mask` have no columns.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    """A causal label is the document's next token, and an MLM label a chosen token's original id. Others are -100."""
    loss_mask: torch.Tensor
    position_ids: torch.Tensor
    cu_seqlens: torch.Tensor
    """The running sum of the segments' real lengths, before cp slicing."""
    cu_seqlens_padded: torch.Tensor
    """The slots at which the segments start, before cp slicing."""
    max_seqlen: int
    attention_mask: torch.Tensor | None = None
    """Under `bshd`, this is true on real tokens."""
    token_mask: torch.Tensor | None = None
    """Under `thd`, this is true on real tokens."""
    rows: tuple[int, ...] = ()
    """The rows' numbers in the stream. A filler row has -1."""
    tokens: int = 0
    """The number of real tokens, before cp slicing."""
    slots: int = 0
    """The number of tokens and padding together, before cp slicing."""
    media: dict[str, torch.Tensor] = field(default_factory=dict)
    layout: str = "thd"
    objective: str = "causal"
    pad: str = "fixed"
    pad_between_seqs: bool = False
    """Whether some segment is followed by padding of its own, so that the two running sums differ."""
    cp_rank: int = 0
    cp_size: int = 1
    """A Batch of whole rows has a `cp_size` of 1."""
    fields: dict[str, Any] = field(default_factory=dict)
    """A `keep` field with a value for each token has the shape of `input_ids`, followed by that of one value. Any other
    has an entry for each document, and is a tensor if the entries stack, and otherwise a list."""
    field_masks: dict[str, Any] = field(default_factory=dict)
    """Each field with a value for each token has a mask here, which is true on the slots that have one."""
    _documents: Names = field(default_factory=list, repr=False)
    _fillers: Sequence[int] = field(default=(), repr=False)
    _document_index: torch.Tensor | None = field(default=None, repr=False)
    _pairs: torch.Tensor | None = field(default=None, repr=False)

    @property
    def documents(self) -> list[str]:
        """The names of the batch's documents, in order, as `exclude` takes them."""
        names = names_of(self._documents, self.rows)
        object.__setattr__(self, "_documents", names)
        return names

    @property
    def document_index(self) -> torch.Tensor:
        """Each slot's place in `documents`, or -1 for padding. It has the shape of `input_ids`."""
        index = self._document_index
        if index is None:
            index = document_index(
                self.cu_seqlens_padded,
                self._fillers,
                real_tokens_of(self),
                packed=self.layout == "thd",
                cp_rank=self.cp_rank,
                cp_size=self.cp_size,
            )
            object.__setattr__(self, "_document_index", index)
        return index

    @property
    def pairs(self) -> torch.Tensor:
        """The places in `documents` of each chosen document and its rejected one, as [pairs, 2]."""
        return self.position_ids.new_empty((0, 2)) if self._pairs is None else self._pairs

    def __copy__(self) -> "Batch":
        """Leaves the documents' names unbuilt, since Megatron copies every micro-batch for its reruns."""
        return Batch(**vars(self))

    def __getstate__(self) -> dict[str, object]:
        """Builds the documents' names, since another process may not have the stream that gives them."""
        return vars(self) | {"_documents": self.documents}

    def to(self, device: torch.device | str) -> "Batch":
        """Returns a copy on `device`. It does not block, where the memory allows that."""
        return Batch(**to_device(vars(self), torch.device(device)))

    def pin_memory(self) -> "Batch":
        """Returns a copy in pinned memory. A DataLoader calls this."""
        return Batch(**map_tensors(vars(self), torch.Tensor.pin_memory))

    def packed_seq_params(self) -> Any:
        """Returns Megatron's `PackedSeqParams`, or None under `bshd`."""
        if self.layout != "thd":
            return None
        return packed_seq_params(
            self.cu_seqlens,
            self.cu_seqlens_padded,
            self.max_seqlen,
            slots=self.position_ids.shape[1] * self.cp_size,
            has_gaps=self.pad_between_seqs,
            causal=self.objective == "causal",
        )


def real_tokens_of(batch: Batch) -> torch.Tensor:
    """Returns the mask that is true on a Batch's real tokens, under either layout."""
    mask = batch.token_mask if batch.layout == "thd" else batch.attention_mask
    assert mask is not None
    return mask


def map_tensors(value: Any, change: Callable[[torch.Tensor], object]) -> Any:
    """Returns a copy of nested mappings and lists in which `change` has replaced each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {name: map_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(item, change) for item in value]
    return value


def map_token_fields(fields: Any, masks: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns a copy of some `keep` fields in which `change` has replaced those that have one of the `masks`."""
    if isinstance(masks, torch.Tensor):
        return change(fields)
    return fields | {name: map_token_fields(fields[name], mask, change) for name, mask in masks.items()}


def to_device(value: Nested, device: torch.device) -> Nested:
    non_blocking = device.type != "cpu"  # a copy to the host must be complete when it is read
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def names_of(names: Names, rows: Sequence[int]) -> list[str]:
    return names.names_in(rows) if isinstance(names, Namer) else names


def document_index(
    starts: torch.Tensor, fillers: Sequence[int], is_token: torch.Tensor, *, packed: bool, cp_rank: int, cp_size: int
) -> torch.Tensor:
    """Returns the number of each slot's document, or -1 for padding, without synchronising with the GPU.

    `starts` has the segments' first slots before cp slicing, and `is_token` is sliced. `fillers` are the segments
    that only cover unused slots.
    """
    height, width = is_token.shape
    device = is_token.device
    is_document = torch.ones(len(starts) - 1, dtype=torch.int64)
    is_document[list(fillers)] = 0
    document_of_segment = (is_document.cumsum(0) - 1).to(device, non_blocking=True)

    whole_width = width * cp_size
    if cp_size == 1:
        slots_in_row = torch.arange(width, device=device)
    else:
        slots_in_row = cp_slots(starts if packed else None, whole_width, cp_rank, cp_size, device)
    slots = slots_in_row + torch.arange(height, device=device)[:, None] * whole_width
    segments = torch.searchsorted(starts.long(), slots, right=True) - 1
    return document_of_segment[segments].masked_fill_(~is_token, -1)


def cp_slots(
    starts: torch.Tensor | None, length: int, cp_rank: int, cp_size: int, device: torch.device
) -> torch.Tensor:
    """Returns the slots of a row that fall to a cp rank, without synchronising with the GPU.

    Each segment is cut into 2 * cp chunks, of which rank r gets chunks r and 2 * cp - 1 - r. If `starts` is None, the
    whole row is one segment.
    """
    starts = torch.arange(2, device=device) * length if starts is None else starts.long()
    local_slots = torch.arange(length // cp_size, device=device)
    segments = torch.searchsorted(starts, local_slots * cp_size, right=True) - 1
    segment_starts = starts[segments]
    chunk_lengths = starts.diff()[segments] // (2 * cp_size)
    offsets = local_slots - segment_starts // cp_size  # within this rank's two chunks of the segment
    chunks_skipped = torch.where(offsets < chunk_lengths, cp_rank, 2 * cp_size - 2 - cp_rank)
    return segment_starts + offsets + chunk_lengths * chunks_skipped


def slots_of(batch: Batch) -> torch.Tensor:
    """Returns the slots of a whole row that a Batch holds which is sliced for cp."""
    starts = batch.cu_seqlens_padded if batch.layout == "thd" else None
    length = batch.position_ids.shape[1] * batch.cp_size
    return cp_slots(starts, length, batch.cp_rank, batch.cp_size, batch.position_ids.device)


def packed_seq_params(
    real: torch.Tensor,
    padded: torch.Tensor,
    max_seqlen: int,
    *,
    slots: int,
    has_gaps: bool,
    causal: bool,
    tokens_per_sample: int | None = None,
) -> Any:
    """Returns Megatron's `PackedSeqParams`, filled in so that every layer which reads it finds the same segments.

    `real` and `padded` are the two running sums, which differ if the batch `has_gaps`. `slots` is its unsliced length.
    """
    from megatron.core.packed_seq_params import PackedSeqParams

    known = _fields_of(PackedSeqParams)
    # A causal token never sees the padding after its document, so that can pass for part of the document. Told of
    # gaps, Transformer Engine would rule out flash-attn 2, and MTP would take `cu_seqlens_q` for slot offsets.
    if causal or not has_gaps:
        real, has_gaps = padded, False  # one and the same tensor says "no gaps" to any version
    elif "pad_between_seqs" not in known and _has_transformer_engine():
        # Left to find out, its older versions compare all but the last entries, and so miss padding that follows
        # only the last sequence. An empty sequence at the end makes them see it.
        real, padded = torch.cat([real, real[-1:]]), torch.cat([padded, padded[-1:]])
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=max_seqlen,
        max_seqlen_kv=max_seqlen,
    )
    # Set afterwards: given `total_tokens`, the constructor would wait for the GPU to make `seq_idx`.
    newer = {"pad_between_seqs": has_gaps, "total_tokens": slots, "tokens_per_sample": tokens_per_sample}
    for name in known.intersection(newer):
        setattr(params, name, newer[name])
    if "seq_idx" in known:  # Mamba uses it to drop its state at each document's start
        slot = torch.arange(slots, dtype=padded.dtype, device=padded.device)
        params.seq_idx = torch.searchsorted(padded[1:], slot, right=True, out_int32=True)[None]
    return params


@functools.cache
def _fields_of(kind: type) -> set[str]:
    return {each.name for each in dataclasses.fields(kind)}


@functools.cache
def _has_transformer_engine() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None
