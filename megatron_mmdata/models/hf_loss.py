"""Makes the loss of a Transformers model weigh each token by the recipe's `loss_weight`.

A model takes no weights, and many pass no keyword on to their loss. But all pass on their labels, and end in torch's
`cross_entropy`. So the labels carry the weights, through torch's `__torch_function__` protocol.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from ..errors import RecipeError
from .inputs import Arguments

MOVES = frozenset(
    {"__getitem__", "pad", "roll", "view", "reshape", "flatten", "squeeze", "unsqueeze"}
    | {"contiguous", "clone", "detach", "long", "to", "cpu", "cuda", "pin_memory"}
)
"""The functions with which labels are shifted, flattened and copied. Any other gives a plain tensor."""


@dataclass
class Weights:
    """The weights of one micro-batch, which its `labels` and `shift_labels` share."""

    of_slots: torch.Tensor
    """The flattened `loss_mask`."""
    were_applied: bool = False


class WeightedLabels(torch.Tensor):
    """Labels for which `cross_entropy` gives the weighted sum, or that sum over the sum of the weights."""

    weights: Weights
    slots: torch.Tensor
    """Each label's place in `weights.of_slots`. Whatever moves the labels moves these in the same way."""

    @classmethod
    def of(cls, labels: torch.Tensor, slots: torch.Tensor, weights: Weights) -> "WeightedLabels":
        weighted = labels.as_subclass(cls)
        weighted.slots, weighted.weights = slots, weights
        return weighted

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            # Whoever asks for each token's loss weighs it themselves, with `loss_mask`.
            if function is cross_entropy and isinstance(args[1], cls) and kwargs["reduction"] != "none":
                return _weighted_cross_entropy(args[0], args[1], kwargs)
            result = function(*args, **kwargs)
            is_move = function.__name__ in MOVES and args and isinstance(args[0], cls)
            if is_move and result is not args[0] and result.dtype == torch.int64:
                return cls.of(result, function(args[0].slots, *args[1:], **kwargs), args[0].weights)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()


def _weighted_cross_entropy(logits: torch.Tensor, labels: WeightedLabels, options: Arguments) -> torch.Tensor:
    unreduced: Arguments = options | {"reduction": "none"}
    losses = cross_entropy(logits, labels, **unreduced)
    weights = labels.weights.of_slots.to(losses.device)[labels.slots.clamp(min=0)]  # padding has the slot -100
    weights = weights * (labels != options["ignore_index"])
    labels.weights.were_applied = True
    total = (losses * weights).sum()
    if options["reduction"] == "sum":
        return total
    weight = weights.sum()
    return total / torch.where(weight > 0, weight, 1.0)


def has_weights(labels: torch.Tensor, loss_mask: torch.Tensor) -> bool:
    """Returns whether some label's weight is not 1. On a GPU this synchronises, as Transformers' own masks do."""
    return bool(((loss_mask != 1) & (labels >= 0)).any())


def weighted_labels(inputs: Arguments, loss_mask: torch.Tensor) -> dict[str, WeightedLabels]:
    """Returns the labels among a model's inputs, with their weights. `loss_mask` lines up with the logits."""
    weights = Weights(loss_mask.flatten())
    slots = torch.arange(loss_mask.numel(), device=loss_mask.device).view(loss_mask.shape)
    if "shift_labels" not in inputs:
        return {"labels": WeightedLabels.of(inputs["labels"], slots, weights)}
    return {
        "labels": WeightedLabels.of(inputs["labels"], slots - 1, weights),  # the slot before a token predicts it
        "shift_labels": WeightedLabels.of(inputs["shift_labels"], slots, weights),
    }


def check_weights_applied(model: torch.nn.Module, labels: WeightedLabels, output: Any) -> None:
    """Refuses a loss that was computed from `labels` without their weights, as a fused kernel would."""
    if getattr(output, "loss", None) is not None and not labels.weights.were_applied:
        raise RecipeError(
            f"The batch has a `loss_weight`, but {type(model).__name__} computes its loss without torch's "
            "`cross_entropy`, and so without the weights. Turn its fused loss off, or remove `labels` from its inputs "
            "and compute the loss from the logits and `loss_inputs['loss_mask']`."
        )
