"""Stops a run whose MoE routers would count much padding, where Megatron gives them no mask for it."""

import torch

from ..errors import RecipeError

MAX_PADDING_SHARE = 0.02
"""Packed rows have far less than this, and so little does not move a router's losses."""
COUNTED_MICRO_BATCHES = 32
"""Counting waits for the device, so it ends after so many."""


class UnmaskedPadding:
    """UnmaskedPadding counts the padding of the first micro-batches that a router sees without a mask."""

    def __init__(self) -> None:
        self._micro_batches = 0
        self._slots = 0
        self._padding = 0
        self._most_in_one = 0

    def count(self, mask: torch.Tensor, cause: str) -> None:
        """Takes a mask that is true on padding, and raises if there has been too much. `cause` says why it is lost."""
        if self._micro_batches >= COUNTED_MICRO_BATCHES or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        padding = int(mask.sum())
        self._micro_batches += 1
        self._slots += mask.numel()
        self._padding += padding
        self._most_in_one = max(self._most_in_one, padding)
        # One micro-batch is forgiven, since even well-packed data has a nearly empty row now and then.
        usual_padding = self._padding - self._most_in_one
        if usual_padding > MAX_PADDING_SHARE * max(self._slots, COUNTED_MICRO_BATCHES * mask.numel()):
            raise RecipeError(
                f"{cause}, so the MoE losses would count the {self._padding / self._slots:.0%} of these rows that is "
                "padding. Use `packing: best_fit`, `packing: concat` or `pad: tight`, or do without that feature."
            )
