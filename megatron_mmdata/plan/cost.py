"""Estimates what a row costs a model, from the lengths of its documents and the shape of the model."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import RecipeError, check_count, shown
from ..recipe.specs import BatchSpec

UNLIMITED_WINDOW = 2**31
ENCODER_MULTIPLICATIONS = 2e9
"""What an encoder spends on a placeholder. In billions: CLIP ViT-L 0.3, InternVL 1.2, Qwen2-VL 2.5, Gemma 3 6.6."""

# These are the letters of `--hybrid-layer-pattern`, and one of ours for attention in a sliding window.
ATTENTION = "*"
LATENT_ATTENTION = "+"
WINDOW_ATTENTION = "w"
LINEAR_ATTENTION = "G"
MAMBA = "M"
MLP = "-"
EXPERTS = "E"

RowCost = Callable[[list[int], int], float]
"""A RowCost takes the lengths of a row's documents, and how many of their tokens stand for media."""


class Work(NamedTuple):
    """Work is what some rows ask of a model. Each field has one entry for each row."""

    seq_length: NDArray[np.int64]
    slots: NDArray[np.int64]
    """The slots that the row's documents take, with their own padding."""
    pairs: NDArray[np.int64]
    """The pairs of a query and a key in causal attention within the documents."""
    near_pairs: NDArray[np.int64]
    """The pairs that lie within the sliding window."""
    media_tokens: NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Cost:
    """A Cost says what attention and media cost a model, in units of one token in its matrix products.

    The defaults are those of Llama 3 8B, with an encoder that spends 2 billion multiplications on each of its tokens.
    """

    pair: float = 2 / 57_000
    """What a pair of a query and a key costs, summed over the layers with full attention."""
    window_pair: float = 0.0
    """What such a pair costs, summed over the layers with a sliding window."""
    window: int = UNLIMITED_WINDOW
    """The number of keys in the sliding window."""
    media_token: float = 0.27
    """What an encoder spends on one placeholder."""

    def __post_init__(self) -> None:
        check_count("`window`", self.window, 1)
        check_cost("`pair` is", self.pair)
        check_cost("`window_pair` is", self.window_pair)
        check_cost("`media_token` is", self.media_token)

    @classmethod
    def of_model(cls, config: object = None, /, **shape: object) -> "Cost":
        """Returns a model's Cost, from Megatron's parsed flags, a `TransformerConfig` or a mapping.

        Keywords with the same names take precedence.
        """
        settings: dict[str, object] = {}
        if isinstance(config, Mapping):
            settings.update(config)
        elif config is not None:
            settings.update(vars(config))
        settings.update(shape)
        counted = multiplications(settings)
        return cls(
            pair=counted.pair / counted.token,
            window_pair=counted.window_pair / counted.token,
            window=counted.window,
            media_token=ENCODER_MULTIPLICATIONS / counted.token,
        )

    def of(self, work: Work, spec: BatchSpec) -> NDArray[np.float64]:
        """Returns [rows, 2]: each row's cost in the language model and in the encoders.

        Padding is computed like text, so it counts.
        """
        slots = work.seq_length if spec.pad == "fixed" else work.slots
        if spec.layout == "thd":  # the unused slots are one more sequence
            pairs, near_pairs = self._pairs_in(slots - work.slots)
            pairs += work.pairs
            near_pairs += work.near_pairs
        else:  # the whole row is one sequence
            pairs, near_pairs = self._pairs_in(slots)
        attention = pairs * self.pair + near_pairs * self.window_pair
        if spec.objective == "mlm":  # attention looks both ways
            attention *= 2
        return np.column_stack([slots + attention, work.media_tokens * self.media_token])

    def _pairs_in(self, lengths: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns all the causal pairs in sequences of these lengths, and those within the sliding window."""
        window = np.minimum(lengths, min(self.window, UNLIMITED_WINDOW))
        pairs = lengths * (lengths + 1) // 2
        near_pairs = window * (window + 1) // 2 + (lengths - window) * window
        return pairs, near_pairs


def check_cost(what: str, cost: object) -> float:
    """Returns a user's cost as a float, or raises an error that begins with `what`."""
    if not isinstance(cost, numbers.Real) or not 0 <= float(cost) < math.inf:
        raise RecipeError(f"{what} {shown(cost)}. A cost is a finite number, 0 or more.")
    return float(cost)


class Multiplications(NamedTuple):
    """Multiplications are those of a language model's forward pass, summed over its layers."""

    token: float
    """The multiplications for each token, in the matrix products."""
    pair: float
    """The multiplications for each pair of a query and a key, in the layers with full attention."""
    window_pair: float
    """The multiplications for each such pair, in the layers with a sliding window."""
    window: int


class _Shape:
    """Gives a model's settings as attributes, by the names of Megatron's flags and configs. A missing one is 0."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self.settings = settings

    def __getattr__(self, name: str) -> Any:
        return self.settings.get(name) or 0


class _Attention(NamedTuple):
    """An _Attention is the multiplications of one attention layer."""

    projections: int
    pair: int


def multiplications(settings: Mapping[str, object]) -> Multiplications:
    """Counts a language model's multiplications from its shape.

    Norms and other small parts are left out. Linear and sparse attention count as their projections.
    """
    shape = _Shape(settings)
    if not (shape.hidden_size and shape.num_attention_heads and (shape.num_layers or shape.hybrid_layer_pattern)):
        raise RecipeError("A model's cost needs its `hidden_size`, `num_attention_heads` and `num_layers`. Give them.")
    hidden = shape.hidden_size
    attention = _latent_attention(shape) if shape.multi_latent_attention else _attention(shape)

    matrices = 3 if shape.swiglu or shape.gated_linear_unit else 2
    ffn_size = shape.ffn_hidden_size or 4 * hidden
    one_expert = (shape.moe_ffn_hidden_size or ffn_size) * (shape.moe_latent_size or hidden)
    routed_experts = (shape.moe_router_topk or 2) * one_expert
    shared_experts = hidden * shape.moe_shared_expert_intermediate_size
    per_token = {
        MLP: matrices * hidden * ffn_size,
        EXPERTS: matrices * (routed_experts + shared_experts),
        MAMBA: 6 * hidden * hidden,
    }

    layers = _layers(shape)
    in_layers = sum(per_token.get(layer, attention.projections) for layer in layers)
    in_heads = hidden * (shape.padded_vocab_size or shape.vocab_size) * (1 + shape.mtp_num_layers)
    full_layers = layers.count(ATTENTION) + layers.count(LATENT_ATTENTION)
    window_layers = layers.count(WINDOW_ATTENTION)
    return Multiplications(
        token=in_layers + in_heads,
        pair=attention.pair * full_layers,
        window_pair=attention.pair * window_layers,
        window=_window(shape) if window_layers else UNLIMITED_WINDOW,
    )


def _attention(shape: _Shape) -> _Attention:
    heads = shape.num_attention_heads
    head_size = shape.kv_channels or shape.hidden_size // heads
    groups = shape.num_query_groups or heads
    if shape.settings.get("group_query_attention") is False:  # the flags have a number of groups even then
        groups = heads
    return _Attention(projections=2 * shape.hidden_size * head_size * (heads + groups), pair=2 * heads * head_size)


def _latent_attention(shape: _Shape) -> _Attention:
    hidden = shape.hidden_size
    heads = shape.num_attention_heads
    key_size = shape.qk_head_dim + shape.qk_pos_emb_head_dim
    value_size = shape.v_head_dim
    queries = shape.q_lora_rank * (hidden + heads * key_size) if shape.q_lora_rank else hidden * heads * key_size
    keys_and_values = shape.kv_lora_rank * (hidden + heads * (shape.qk_head_dim + value_size))
    output = heads * value_size * hidden
    return _Attention(projections=queries + keys_and_values + output, pair=heads * (key_size + value_size))


def _layers(shape: _Shape) -> str:
    """Returns a letter for each of the model's layers, where a transformer layer is two: attention, and an MLP."""
    if shape.hybrid_layer_pattern:
        # "/" is followed by the layers of multi-token prediction, and "|" separates pipeline stages.
        letters = shape.hybrid_layer_pattern.partition("/")[0].replace("|", "")
        return "".join(
            _softmax_attention(shape, number) if letter == ATTENTION else letter
            for number, letter in enumerate(letters)
        )
    layers = []
    for number in range(shape.num_layers):
        is_linear = shape.experimental_attention_variant and _is_marked(shape.linear_attention_freq, number)
        attention = LINEAR_ATTENTION if is_linear else _softmax_attention(shape, number)
        layers.append(attention + (EXPERTS if _has_experts(shape, number) else MLP))
    layers += layers[-1:] * shape.mtp_num_layers
    return "".join(layers)


def _softmax_attention(shape: _Shape, layer: int) -> str:
    """Returns the letter of a layer's attention, which is full or in a sliding window."""
    # Megatron-Bridge's Gemma has `interleaved_attn_pattern` in place of Megatron's frequency.
    frequency = shape.window_attn_skip_freq or sum(shape.interleaved_attn_pattern or ())
    return WINDOW_ATTENTION if _window(shape) and _is_marked(frequency, layer) else ATTENTION


def _has_experts(shape: _Shape, layer: int) -> bool:
    if not (shape.num_experts or shape.num_moe_experts):
        return False
    frequency = shape.moe_layer_freq or 1
    if isinstance(frequency, list):
        return bool(frequency[layer])
    return bool(layer % frequency == 0)


def _window(shape: _Shape) -> int:
    """Returns the number of keys in the sliding window, or 0 if there is none."""
    if isinstance(shape.window_size, int):
        return shape.window_size
    return int(shape.window_size[0]) + 1  # Megatron gives the keys before and after the query


def _is_marked(frequency: int | list[int], layer: int) -> bool:
    """Returns whether a frequency marks a layer. A list marks its own, N marks all but each N-th, and 0 marks all."""
    if isinstance(frequency, list):
        return bool(frequency[layer])
    return frequency == 0 or (layer + 1) % frequency != 0
