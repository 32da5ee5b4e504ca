"""What the kernels do for `thd` rows, in plain torch operations on any device, with no synchronisation.

It masks with torch's own random numbers, as anyone would. To be compared bit for bit, it is given the stream's.
"""

from collections.abc import Mapping

import numpy as np
import torch

import megatron_mmdata as mm
from megatron_mmdata import _native
from megatron_mmdata.batch.builder import Compact

NO_LABEL = -100
FIELDS = ("input_ids", "labels", "loss_mask", "position_ids", "cu_seqlens", "cu_seqlens_padded")

Draws = tuple[torch.Tensor, torch.Tensor]
"""For each slot, its lot of 31 bits, and which of the ordinary ids would replace it."""


class Baseline:
    def __init__(self, stream: mm.Stream, device: torch.device) -> None:
        self._recipe, self._vocabulary = stream.recipe, stream.tokenizer.vocabulary
        special, ids = self._vocabulary.special_ids, np.arange(self._vocabulary.size)
        self.never_chosen = [number for number in special if number != self._vocabulary.unknown_id]
        self._may_be_chosen = torch.from_numpy(~np.isin(ids, self.never_chosen)).to(device)
        self._ordinary = torch.from_numpy(np.setdiff1d(ids, special)).to(device)

    def expand(self, compact: Compact, draws: Draws | None = None) -> dict[str, torch.Tensor]:
        """On the device of `compact.words`. csrc/batch/compact.h describes them."""
        spans, tokens = compact.words.tensor_split([compact.segments * _native.SPAN_WORDS])
        spans = spans.view(compact.segments, -1)
        sums = torch.nn.functional.pad(spans[:, :2].T.cumsum(1, dtype=torch.int32), (1, 0))
        slots = torch.arange(compact.slots, dtype=torch.int32, device=spans.device)
        which = torch.searchsorted(sums[1, 1:], slots, right=True)
        length, _, offset, following = spans[which, :4].unbind(1)
        positions = (slots - sums[1][which]).long()
        real = (offset >= 0) & (positions < length)
        at = torch.where(real, offset + positions, 0)
        ids = torch.where(real, tokens[at], self._vocabulary.pad_id).long()
        if self._recipe.objective == "mlm":
            ids, labels = self.mask(ids, draws)
        else:
            labels = torch.where(positions + 1 < length, tokens.roll(-1)[at], following)
            labels = torch.where(real & (labels >= 0), labels, NO_LABEL).long()
        return dict(
            zip(FIELDS, [ids[None], labels[None], (labels >= 0).float()[None], positions[None], *sums], strict=True)
        )

    def mask(self, ids: torch.Tensor, draws: Draws | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        lots, picks = draws or (torch.randint_like(ids, 2**31), torch.randint_like(ids, len(self._ordinary)))
        mlm = self._recipe.mlm
        masked, replaced, chosen = (round(mlm.probability * s * 2**31) for s in (mlm.mask, mlm.mask + mlm.random, 1))
        lots = torch.where(self._may_be_chosen[ids], lots, 2**31)
        changed = torch.where(lots < masked, self._vocabulary.mask_id, self._ordinary[picks])
        return torch.where(lots < replaced, changed, ids), torch.where(lots < chosen, ids, NO_LABEL)

    def draws_of_the_stream(self, compact: Compact) -> Draws:
        spans = compact.words[: compact.segments * _native.SPAN_WORDS].cpu().numpy().view(np.uint32)
        lots, picks = [], []
        for _, slots, _, _, position, low, high in spans.reshape(compact.segments, -1).tolist():
            lots.append(_native.draws(high << 32 | low, position, slots, 2**31))
            picks.append(_native.draws(_mix64(high << 32 | low), position, slots, len(self._ordinary)))
        both = torch.from_numpy(np.array([np.concatenate(lots), np.concatenate(picks)], np.int64))
        return both[0].to(compact.words.device), both[1].to(compact.words.device)


def _mix64(value: int) -> int:
    """As in csrc/random.h."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


def assert_same(tensors: Mapping[str, torch.Tensor], batch: mm.Batch) -> None:
    for name in FIELDS:
        torch.testing.assert_close(tensors[name], getattr(batch, name), rtol=0, atol=0, msg=f"{name} differs")


def assert_baseline_agrees(stream: mm.Stream, rows: int, device: torch.device) -> None:
    baseline, builder = Baseline(stream, device), stream.builder(mm.Topology())
    with mm.Loader(stream, micro_batch_size=rows, workers=0, device=device) as loader:
        for first in range(0, 4 * rows, rows):
            compact = stream.reader.read(builder, range(first, first + rows))
            compact = compact._replace(words=compact.words.to(device))
            assert_same(baseline.expand(compact, baseline.draws_of_the_stream(compact)), next(loader))
