"""Keeps the documents of a packed row apart in a Transformers model, or stops a model that would mix them.

Attention keeps them apart by `position_ids` or `cu_seq_lens_q`. A mixer does not: that is a layer which mixes tokens
by a causal convolution, a state-space scan or linear attention. Its torch code ignores or refuses `seq_idx`, and so do
some of its kernels. All of them keep the rows of a batch apart, though, so a mixer is given each document as a row.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..errors import RecipeError
from .inputs import Arguments

BOUNDARIES = "cu_seq_lens"
"""The input that marks a call as packed by `get_batch`. Transformers passes it on to the layers, and never reads it."""
GROUPS = 4
"""A mixer is called this many times for each micro-batch, each time with documents of like length. The number is fixed
because ranks that gather sharded weights for each call would hang if they made different numbers of calls."""
PROBE_LENGTH = 6
REMEDY = "Use `layout: bshd` with `packing: none`, which gives each document a row of its own."


def packing_inputs(starts: torch.Tensor, longest: int, seq_idx: torch.Tensor) -> Arguments:
    """Returns the inputs that tell a model's layers where each sequence starts."""
    return {
        BOUNDARIES: starts,
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": seq_idx,
    }


PACKING_INPUTS = tuple(packing_inputs(torch.empty(0), 0, torch.empty(0)))


def is_prepared(model: Any) -> bool:
    """Returns whether `prepare` has passed this model with the attention implementation that it has now."""
    return getattr(model, "_mmdata_prepared_for", "") == model.config._attn_implementation


@torch.compiler.disable
def prepare(model: Any, inputs: Arguments) -> None:
    """Gives the model's mixers one document at a time, and refuses the model if it mixes documents all the same."""
    if "input_ids" not in inspect.signature(model.forward).parameters:  # an encoder of pictures or sound
        model._mmdata_prepared_for = model.config._attn_implementation
        return
    decoder = model.get_decoder()
    mixers = list(_mixers_in(decoder))
    for mixer in mixers:
        _wrap_forward(mixer, _forward_by_document)
    for layer in _layers_in(decoder):
        if own_mixers := [mixer for mixer in _mixers_in(layer) if mixer is not layer]:
            vars(layer)["_mmdata_mixers"] = own_mixers
            _wrap_forward(layer, _forward_of_layer)

    for module in model.modules():
        if getattr(getattr(module, "embeddings", None), "token_dropout", False):
            _wrap_forward(module, _forward_with_token_dropout)

    # The probe calls the model, which must not start another probe.
    parts = [module for module in model.modules() if hasattr(module, "get_decoder") and hasattr(module, "config")]
    for part in parts:
        part._mmdata_prepared_for = part.config._attn_implementation
    try:
        if _can_probe(inputs):
            _check_documents_stay_apart(model, mixers, inputs)
    except BaseException:
        for part in parts:
            del part._mmdata_prepared_for
        raise


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    if getattr(module.forward, "func", None) is not wrapper:
        module.forward = functools.partial(wrapper, module, module.forward)


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList):
        yield from module
    else:
        for child in module.children():
            yield from _layers_in(child)


def _mixers_in(module: nn.Module) -> Iterator[nn.Module]:
    has_causal_convolution = any(map(_is_causal_convolution, module.children()))
    if has_causal_convolution or type(module).__name__.endswith("LightningAttention"):  # MiniMax has no convolution
        yield module
    else:
        for child in module.children():
            yield from _mixers_in(child)


def _is_causal_convolution(module: nn.Module) -> bool:
    if not isinstance(module, nn.Conv1d) or isinstance(module.padding, str):
        return False
    is_centred = 2 * module.padding[0] == module.dilation[0] * (module.kernel_size[0] - 1)
    return not is_centred


# Running a mixer on each document.


class Unpacking(NamedTuple):
    """How the tokens of a packed micro-batch are laid out as padded rows, and put back."""

    groups: list[torch.Tensor]
    """Each is [documents, longest], and has the packed slot of each token. Padding repeats a document's last token."""
    places: torch.Tensor
    """Each packed slot's place among the flattened groups."""


def _forward_of_layer(layer: nn.Module, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Tells the layer's mixers of the boundaries, since some layers, such as Jamba's, pass them no keywords."""
    boundaries = kwargs.get(BOUNDARIES)

    def tell_mixers(_gradient: torch.Tensor | None = None) -> None:
        for mixer in vars(layer)["_mmdata_mixers"]:
            mixer._mmdata_boundaries = boundaries

    tell_mixers()
    output = forward(*args, **kwargs)
    # Activation checkpointing runs the mixers again in the backward pass, perhaps after another micro-batch.
    hidden_states = output[0] if isinstance(output, tuple) else output
    if hidden_states.requires_grad:
        hidden_states.register_hook(tell_mixers)
    return output


def _boundaries_for(mixer: nn.Module, kwargs: Arguments) -> torch.Tensor | None:
    return kwargs.get(BOUNDARIES, getattr(mixer, "_mmdata_boundaries", None))


def _forward_by_document(mixer: nn.Module, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    boundaries = _boundaries_for(mixer, kwargs)
    if boundaries is None:
        return forward(*args, **kwargs)
    hidden_states = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    shape = hidden_states.shape[:2]
    groups, places = _unpacking(boundaries, shape.numel(), hidden_states.device)

    def unpacked(value: Any, slots: torch.Tensor) -> Any:
        return value.flatten(0, 1)[slots.to(value.device)] if _is_per_token(value, shape) else value

    def packed(parts: Sequence[Any]) -> Any:
        if not all(_is_per_token(part, slots.shape) for part, slots in zip(parts, groups, strict=True)):
            return None  # a final state, which only generation reads
        tokens = torch.cat([part.flatten(0, 1) for part in parts])
        return tokens[places.to(tokens.device)].unflatten(0, shape)

    results = []
    for slots in groups:
        positional = [unpacked(value, slots) for value in args]
        named = {name: unpacked(value, slots) for name, value in kwargs.items() if name not in PACKING_INPUTS}
        results.append(forward(*positional, **named))
    if isinstance(results[0], tuple):
        return tuple(packed(parts) for parts in zip(*results, strict=True))
    return packed(results)


def _is_per_token(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == shape


@torch.compiler.disable
@functools.lru_cache(maxsize=1)  # a tensor is hashed by its identity, so all layers share one read from the GPU
@torch.inference_mode(False)
def _unpacking(boundaries: torch.Tensor, slots: int, device: torch.device) -> Unpacking:
    edges = np.unique([*boundaries.tolist(), slots])
    if edges[-1] > slots:
        raise RecipeError(
            f"A convolutional or linear-attention layer got {slots} of the row's {edges[-1]} tokens, as under context "
            "parallelism, but needs whole documents. Train this model without cp."
        )
    starts, lengths = edges[:-1], np.diff(edges)
    by_length = np.argsort(-lengths, kind="stable")
    groups, places, offset = [], np.empty(slots, np.int64), 0
    for first, end in pairwise(_group_edges(lengths[by_length])):
        documents = by_length[first:end]
        steps = np.arange(lengths[documents[0]])
        group = starts[documents, None] + np.minimum(steps, lengths[documents, None] - 1)
        is_token = steps < lengths[documents, None]
        places[group[is_token]] = offset + np.flatnonzero(is_token)
        groups.append(group)
        offset += group.size
    groups += [np.zeros((1, 1), np.int64)] * (GROUPS - len(groups))  # their output is computed, and never used
    return Unpacking([torch.from_numpy(group).to(device) for group in groups], torch.from_numpy(places).to(device))


def _group_edges(lengths: np.ndarray) -> list[int]:
    """Cuts falling `lengths` into at most GROUPS runs. Each cut is made where it saves the most padding."""
    edges = [0, len(lengths)]
    for _ in range(GROUPS - 1):
        saved = np.zeros(len(lengths), np.int64)
        for first, end in pairwise(edges):
            saved[first:end] = (lengths[first] - lengths[first:end]) * np.arange(end - first, 0, -1)
        if saved.any():
            edges = sorted([*edges, int(saved.argmax())])
    return edges


def _forward_with_token_dropout(encoder: Any, forward: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
    """Makes ESM scale its embeddings by the share of masked tokens in each document, and not in the whole row."""
    if BOUNDARIES not in kwargs:
        return forward(*args, **kwargs)
    embeddings = encoder.embeddings

    def scale(_: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        ids = inputs[0].flatten()
        documents = torch.bucketize(torch.arange(len(ids), device=ids.device), kwargs[BOUNDARIES], right=True)
        zeros = torch.zeros(len(kwargs[BOUNDARIES]) + 1, device=ids.device)
        is_real = ids != embeddings.padding_idx
        is_unmasked = is_real & (ids != embeddings.mask_token_id)
        real = zeros.index_add(0, documents, is_real.float())
        unmasked = zeros.index_add(0, documents, is_unmasked.float())
        # ESM divides by the unmasked share of a whole row, so what is passed on to it makes up for that.
        row_share = (ids != embeddings.mask_token_id).float().mean()
        factors = (row_share * real / unmasked.clamp(min=1))[documents]
        return output * factors.view(*output.shape[:2], 1).to(output.dtype)

    with embeddings.word_embeddings.register_forward_hook(scale):
        return forward(*args, **kwargs)


# Finding out whether a model keeps documents apart.


def _can_probe(inputs: Arguments) -> bool:
    """Returns False if the caller has taken attention in hand, with a mask of their own or with context parallelism."""
    mask = inputs.get("attention_mask")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
        return False
    return "seq_idx" not in inputs or int(inputs[BOUNDARIES][-1]) <= inputs["seq_idx"].numel()


def _check_documents_stay_apart(model: Any, mixers: list[nn.Module], inputs: Arguments) -> None:
    """Changes one document, and compares the effect on the next with the effect that it has when the two are one."""
    name = type(model).__name__

    def require_boundaries(mixer: nn.Module, _: Any, kwargs: Arguments) -> None:
        if _boundaries_for(mixer, kwargs) is None:
            raise RecipeError(
                f"{name} does not tell its {type(mixer).__name__} where packed documents start, so each would see "
                f"those before it. {REMEDY}"
            )

    hooks = [mixer.register_forward_pre_hook(require_boundaries, with_kwargs=True) for mixer in mixers]
    was_training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            when_packed = _effect_of_first_half(model, inputs, documents=2)
            when_joined = _effect_of_first_half(model, inputs, documents=1)
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"{name} failed on a packed row of two short texts ({error!r}). {REMEDY}") from error
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in was_training.items():
            module.training = training
        torch.clear_autocast_cache()  # or the real call would reuse these casts of the weights, which have no gradient

    # Rounding alone has some effect, since an expert's matrix product depends on how many tokens it gets.
    is_exact = model.dtype.itemsize >= 4 and not torch.is_autocast_enabled(inputs[BOUNDARIES].device.type)
    if when_packed > (0.01 if is_exact else 0.1) * when_joined:
        raise RecipeError(
            f"{name}, with the attention implementation {model.config._attn_implementation!r}, lets packed documents "
            f"see each other. {REMEDY}"
        )


def _effect_of_first_half(model: Any, inputs: Arguments, documents: int) -> float:
    """Returns how much the output for the second half of a short row changes with the tokens of the first."""
    device, length = inputs[BOUNDARIES].device, 2 * PROBE_LENGTH // documents
    slots = torch.arange(2 * PROBE_LENGTH, device=device)[None]
    starts = torch.arange(documents + 1, dtype=torch.int32, device=device) * length
    packing = packing_inputs(starts, length, (slots // length).int())
    probe = {name: value for name, value in packing.items() if name in inputs}
    if (positions := inputs.get("position_ids")) is not None:
        probe["position_ids"] = (slots % length).expand(*positions.shape[:-2], 1, -1)
    if inputs.get("attention_mask") is not None:
        probe["attention_mask"] = torch.ones_like(slots)
    if "use_cache" in inputs:
        probe["use_cache"] = inputs["use_cache"]

    vocab_size = model.config.get_text_config().vocab_size
    ids = slots + 5  # the lowest ids tend to be special
    other_ids = torch.where(slots < PROBE_LENGTH, ids + 2 * PROBE_LENGTH + 1, ids)
    one, other = (model(input_ids=each % vocab_size, **probe)[0].float() for each in (ids, other_ids))
    return float((one - other)[:, PROBE_LENGTH:].norm())
