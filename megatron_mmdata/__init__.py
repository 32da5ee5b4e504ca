"""Packed, masked and exactly resumable batches for Megatron-Core."""

import importlib.util
from typing import TYPE_CHECKING, Any

from .errors import DataError, MMDataError, RecipeError

if importlib.util.find_spec("._native", __name__) is None:
    raise ImportError(
        f"{__path__[0]} has no built extension. If that is a checkout which hides the installed package, start in "
        "another folder or set PYTHONSAFEPATH=1. Else run `pip install .` in the checkout."
    )

if TYPE_CHECKING:
    from . import ops
    from .batch.batch import Batch
    from .loader.collator import Collator
    from .loader.distributor import ShardDistributor
    from .loader.loader import Loader
    from .loader.loss_meter import LossMeter
    from .loader.trainer_mixin import TrainerMixin
    from .models.get_batch import get_batch
    from .plan.cost import Cost
    from .plugin.arguments import add_arguments, resolve_provider
    from .plugin.bridge import bridge_dataset
    from .plugin.provider import provider, train_valid_test_datasets_provider
    from .recipe.recipe import Recipe
    from .recipe.topology import Topology
    from .stream.stream import Stream

# Imported on first use: torch takes seconds, which `mmdata --help` should not.
_MODULES = {
    "Recipe": "recipe.recipe",
    "Topology": "recipe.topology",
    "Batch": "batch.batch",
    "Loader": "loader.loader",
    "LossMeter": "loader.loss_meter",
    "Cost": "plan.cost",
    "Stream": "stream.stream",
    "Collator": "loader.collator",
    "ShardDistributor": "loader.distributor",
    "TrainerMixin": "loader.trainer_mixin",
    "get_batch": "models.get_batch",
    "add_arguments": "plugin.arguments",
    "resolve_provider": "plugin.arguments",
    "bridge_dataset": "plugin.bridge",
    "provider": "plugin.provider",
    "train_valid_test_datasets_provider": "plugin.provider",
}

__all__ = [
    "Batch",
    "Collator",
    "Cost",
    "DataError",
    "Loader",
    "LossMeter",
    "MMDataError",
    "Recipe",
    "RecipeError",
    "ShardDistributor",
    "Stream",
    "Topology",
    "TrainerMixin",
    "add_arguments",
    "bridge_dataset",
    "get_batch",
    "ops",
    "provider",
    "resolve_provider",
    "train_valid_test_datasets_provider",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return __all__
