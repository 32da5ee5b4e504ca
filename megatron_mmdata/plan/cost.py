"""What a row costs a model, from its lengths."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError, check_count, shown
from ..recipe.specs import BatchSpec
from .model_shape import ENCODER, multiplications

Counts = NDArray[np.int64]
RowCost = Callable[[list[int], int], float]
"""Takes the lengths of a row's documents, and how many of their tokens stand for media."""


class Work(NamedTuple):
    """Each has an entry for each of some rows."""

    seq_length: Counts
    slots: Counts
    """Those that its documents take, with their own padding."""
    pairs: Counts
    near_pairs: Counts
    """Of a query and a key in causal attention: all, and those within the sliding window."""
    media_tokens: Counts


@dataclass(frozen=True, kw_only=True)
class Cost:
    """In units of what one token costs in the language model's matrix products. The defaults are those of Llama 3 8B,
    with an encoder that spends 2 billion multiplications on each of its tokens."""

    pair: float = 2 / 57_000
    """Of a query and a key, in all layers with full attention."""
    window_pair: float = 0.0
    """The same in all layers with a sliding window, of `window` keys."""
    window: int = 2**31
    media_token: float = 0.27
    """What an encoder spends on one placeholder."""

    def __post_init__(self) -> None:
        check_count("`window`", self.window, 1)
        for name in ("pair", "window_pair", "media_token"):
            checked(f"`{name}` is", getattr(self, name))

    @classmethod
    def of_model(cls, config: Any = None, /, **shape: Any) -> "Cost":
        """From Megatron's parsed flags, a `TransformerConfig` or a mapping, and from keywords with the same names."""
        settings = config if isinstance(config, Mapping) else {} if config is None else vars(config)
        token, pair, window_pair, window = multiplications({**settings, **shape})
        return cls(pair=pair / token, window_pair=window_pair / token, window=window, media_token=ENCODER / token)

    def of(self, work: Work, spec: BatchSpec) -> NDArray[np.float64]:
        """[rows, 2]: the language model's and the encoder's. Padding is computed like text, so it counts."""
        slots = work.seq_length if spec.pad == "fixed" else work.slots
        # Unused slots are a sequence of their own under `thd`. Under `bshd`, the whole row is one.
        rest, pairs, near_pairs = (slots - work.slots, *work[2:4]) if spec.layout == "thd" else (slots, 0, 0)
        near = np.minimum(rest, min(self.window, 2**31))
        pairs, near_pairs = pairs + rest * (rest + 1) // 2, near_pairs + near * (near + 1) // 2 + (rest - near) * near
        attention = (pairs * self.pair + near_pairs * self.window_pair) * (2 if spec.objective == "mlm" else 1)
        return np.column_stack([slots + attention, work.media_tokens * self.media_token])


def checked(what: str, cost: object) -> float:
    if not isinstance(cost, numbers.Real) or not 0 <= float(cost) < math.inf:
        raise RecipeError(f"{what} {shown(cost)}. A cost is a finite number, 0 or more.")
    return float(cost)
