"""Connects a recipe to Megatron-Bridge. Only the modules within this one import Bridge."""

import importlib.util
import os
from typing import Any

from ...errors import RecipeError, shown


def bridge_dataset(recipe: str | os.PathLike[str], **options: Any) -> Any:
    """Returns the `dataset` of a Bridge configuration, for a recipe's file.

    The options are `align`, `balance`, `media_cost`, `mean_loss`, `allow_changed_stream` and `trust_step`, and those of
    Bridge's DataLoader.
    """
    if not isinstance(recipe, str | os.PathLike):
        raise RecipeError(f"Bridge saves its configuration, so give it a recipe's file, and not {shown(recipe)}.")
    if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.bridge")):
        raise RecipeError("Megatron-Bridge is not installed. Use NVIDIA's NeMo container, or install megatron-bridge.")
    from .dataset import RecipeDataset

    return RecipeDataset(recipe=os.fspath(recipe), **options)
