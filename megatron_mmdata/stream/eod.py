"""The document stage for a recipe with `eod_id`, whose positions and loss go by that id as `GPTDataset`'s do."""

import torch

from ..recipe.recipe import Recipe
from .documents import Documents


class EodStage:
    """Restarts positions after each token with the id, and takes that token's label. It must be the last stage to
    change tokens."""

    def __init__(self, eod_id: int, recipe: Recipe) -> None:
        self._eod_id = eod_id
        self._masks_loss = recipe.eod_mask_loss
        # Under `thd`, positions follow `cu_seqlens`, as with Megatron's `--dataloader-inter-document-masking`.
        self._resets_positions = recipe.reset_position_ids and recipe.layout == "bshd"

    def __call__(self, documents: Documents) -> None:
        if self._masks_loss:
            documents.table.mask_loss_after(self._eod_id)
        if self._resets_positions:
            positions = documents.table.positions_after(self._eod_id, documents.compact.width)
            documents.compact.extras["position_ids"] = torch.from_numpy(positions)
