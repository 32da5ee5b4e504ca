"""One micro-batch, as tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .identity import Names, document_index, names_of
from .packed_seq import packed_seq_params


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Per-token tensors are [1, T] under `thd` and [rows, length] under `bshd`, and hold this cp rank's slice.

    On a middle pipeline stage that asked for no more than it uses, the first three have no columns.
    """

    input_ids: torch.Tensor
    labels: torch.Tensor
    """Causal: the next token of the same document. MLM: the original id where chosen. Else -100."""
    loss_mask: torch.Tensor
    position_ids: torch.Tensor
    cu_seqlens: torch.Tensor
    """The running sum of the segments' real lengths, before cp slicing."""
    cu_seqlens_padded: torch.Tensor
    """Where the segments start, before cp slicing."""
    max_seqlen: int
    attention_mask: torch.Tensor | None = None
    """`bshd` only: true on real tokens."""
    token_mask: torch.Tensor | None = None
    """`thd` only: true on real tokens."""
    rows: tuple[int, ...] = ()
    """The rows' numbers in the stream; -1 for a filler."""
    tokens: int = 0
    slots: int = 0
    """Of the whole micro-batch: the slots that are not padding, and all of them."""
    media: dict[str, torch.Tensor] = field(default_factory=dict)
    layout: str = "thd"
    objective: str = "causal"
    pad: str = "fixed"
    pad_between_seqs: bool = False
    """Whether some segment is followed by padding of its own, so that the two running sums differ."""
    cp_rank: int = 0
    cp_size: int = 1
    """What it has been sliced for."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Each `keep` field, with an entry for each document: a tensor if they stack, else a list."""
    _documents: Names = field(default_factory=list, repr=False)
    _fillers: Sequence[int] = field(default=(), repr=False)
    _document_index: torch.Tensor | None = field(default=None, repr=False)
    _pairs: torch.Tensor | None = field(default=None, repr=False)

    @property
    def documents(self) -> list[str]:
        """The names of its documents, in order, as `exclude` takes them."""
        names = vars(self)["_documents"] = names_of(self._documents, self.rows)
        return names

    @property
    def document_index(self) -> torch.Tensor:
        """Like `input_ids`: each slot's place in `documents`, or -1 for padding."""
        if (index := self._document_index) is None:
            is_token = self.token_mask if self.layout == "thd" else self.attention_mask
            assert is_token is not None
            index = vars(self)["_document_index"] = document_index(
                self.cu_seqlens_padded,
                self._fillers,
                is_token,
                packed=self.layout == "thd",
                cp_rank=self.cp_rank,
                cp_size=self.cp_size,
            )
        return index

    @property
    def pairs(self) -> torch.Tensor:
        """[pairs, 2]: the places in `documents` of each chosen document and its rejected one."""
        return self.position_ids.new_empty((0, 2)) if self._pairs is None else self._pairs

    def __copy__(self) -> "Batch":
        """Leave the documents' names unbuilt, as Megatron copies every micro-batch for its reruns."""
        return Batch(**vars(self))

    def __getstate__(self) -> dict[str, Any]:
        """Build the documents' names, since another process may not have the stream that gives them."""
        return vars(self) | {"_documents": self.documents}

    def to(self, device: torch.device | str) -> "Batch":
        """Copies without blocking, where the memory allows it."""
        return Batch(**to_device(vars(self), torch.device(device)))

    def pin_memory(self) -> "Batch":
        """A DataLoader calls this."""
        return Batch(**map_tensors(vars(self), torch.Tensor.pin_memory))

    def packed_seq_params(self) -> Any:
        """Megatron's `PackedSeqParams`; None under `bshd`."""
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


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {name: map_tensors(item, change) for name, item in value.items()}
    return [map_tensors(item, change) for item in value] if isinstance(value, list) else value


def to_device(value: Any, device: torch.device) -> Any:
    lazily = device.type != "cpu"  # a copy to the host must be done when it is read
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=lazily))
