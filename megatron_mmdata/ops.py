"""This module offers the native kernels as functions of tensors, which also work under torch.compile.

On a GPU they run on the current stream, and do not synchronise.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from . import _native
from .batch.kernels import has_kernels, masking_of, queue_of
from .errors import RecipeError, check_count, shown
from .keys import key_of
from .recipe.schema import read_fields
from .recipe.sections import Ids, Mlm
from .tokenize.base import Vocabulary

__all__ = ["cu_seq_lens", "mlm_mask"]


def cu_seq_lens(lengths: torch.Tensor | Sequence[int]) -> torch.Tensor:
    """Returns 0 and the running sums of 1-D integer `lengths`, as int32 on their device.

    A negative length or a total past 2^31 - 1 is an error on the CPU. On a GPU it would take a
    synchronisation to tell, so they are not checked.
    """
    if not isinstance(lengths, torch.Tensor):
        # Torch would make an empty list a tensor of floats.
        lengths = torch.as_tensor(lengths, dtype=None if len(lengths) else torch.int64)
    _check_integers("lengths", lengths)
    if lengths.dim() != 1:
        raise RecipeError(f"`lengths` has the shape {tuple(lengths.shape)}. Pass one length for each sequence.")
    run = _cu_seq_lens_op if torch.compiler.is_compiling() else _cu_seq_lens
    return run(lengths)


def mlm_mask(
    input_ids: torch.Tensor,
    *,
    vocab_size: int,
    mask_id: int,
    seed: int,
    special_ids: Iterable[int] = (),
    probability: float = 0.15,
    mask: float = 0.8,
    random: float = 0.1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the masked ids and the labels (-100 where not chosen), both int64 and of the same shape.

    Neither `mask_id` nor any of `special_ids`, which should include the pad id, is ever masked or drawn as a random id.
    The draws depend only on `seed` and on each token's flat index, so pass another seed for each step and dp rank.
    """
    _check_integers("input_ids", input_ids)
    run = _mlm_mask_op if torch.compiler.is_compiling() else _mlm_mask
    return run(input_ids, vocab_size, mask_id, seed, list(special_ids), probability, mask, random)


def _check_integers(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise RecipeError(f"`{name}` is {shown(tensor)}. Pass a tensor of integers.")
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype == torch.bool:
        raise RecipeError(f"`{name}` has the type {tensor.dtype}. Pass integers.")


def _call(kernel: Callable[..., None], device: torch.device, *arguments: object) -> None:
    """Runs a native kernel on the CPU, or queues it on a GPU's current stream."""
    if device.type == "cpu":
        kernel(*arguments, None)
    else:
        with torch.cuda.device(device):
            kernel(*arguments, queue_of(device))


def _where_kernels_run(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a tensor in the form that a kernel takes. It is moved to the CPU if its device has no kernels."""
    device = tensor.device if has_kernels(tensor.device) else "cpu"
    return tensor.to(device, dtype).contiguous()


def _cu_seq_lens(lengths: torch.Tensor) -> torch.Tensor:
    is_int64 = lengths.dtype != torch.int32
    values = _where_kernels_run(lengths, torch.int64 if is_int64 else torch.int32)
    sums = values.new_empty(len(values) + 1, dtype=torch.int32)
    try:
        _call(_native.running_sum, values.device, values.data_ptr(), is_int64, len(values), sums.data_ptr())
    except ValueError as error:
        raise RecipeError(f"{error} Pass the lengths of one micro-batch's sequences.") from None
    return sums.to(lengths.device)


def _mlm_mask(
    input_ids: torch.Tensor,
    vocab_size: int,
    mask_id: int,
    seed: int,
    special_ids: Sequence[int],
    probability: float,
    mask: float,
    random: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    if input_ids.numel() > 2**32:
        raise RecipeError("`input_ids` has more than 2^32 tokens. Mask it in parts, each with its own seed.")
    masking = _masking(vocab_size, mask_id, tuple(special_ids), probability, mask, random)
    key = key_of("mlm_mask", check_count("seed", seed, 0))
    ids = _where_kernels_run(input_ids, torch.int64)
    masked = torch.empty_like(ids)
    labels = torch.empty_like(ids)
    _call(_native.mask_ids, ids.device, masking, key, ids.data_ptr(), ids.numel(), masked.data_ptr(), labels.data_ptr())
    return masked.to(input_ids.device), labels.to(input_ids.device)


@functools.lru_cache(maxsize=16)
def _masking(
    vocab_size: int, mask_id: int, special_ids: tuple[int, ...], probability: float, mask: float, random: float
) -> _native.Masking:
    """Checks the arguments as a recipe's keys are checked, and returns them as native settings."""
    ids = read_fields(Ids, {"vocab_size": vocab_size, "mask_id": mask_id, "special_ids": special_ids}, "")
    mlm = read_fields(Mlm, {"probability": probability, "mask": mask, "random": random}, "")
    special = tuple(sorted({int(mask_id), *ids.special_ids}))
    return masking_of(mlm, Vocabulary(size=ids.vocab_size, pad_id=0, mask_id=ids.mask_id, special_ids=special))


# A custom operator costs tens of microseconds a call, so only torch.compile uses these.
_cu_seq_lens_op = torch.library.custom_op("mmdata::cu_seq_lens", _cu_seq_lens, mutates_args=())
_mlm_mask_op = torch.library.custom_op(
    "mmdata::mlm_mask",
    _mlm_mask,
    mutates_args=(),
    schema="(Tensor ids, SymInt vocab_size, SymInt mask_id, SymInt seed, SymInt[] special_ids, float probability, "
    "float mask, float random) -> (Tensor, Tensor)",  # Torch 2.6 cannot infer the schema.
)
_cu_seq_lens_op.register_fake(lambda lengths: lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32))
_mlm_mask_op.register_fake(lambda ids, *_: tuple(ids.new_empty(ids.shape, dtype=torch.int64) for _ in range(2)))
