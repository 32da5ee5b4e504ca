"""What the native kernels need from Python: a place to run, and the settings of masking."""

import functools
import os
import warnings

import torch

from .. import _native
from ..errors import MMDataError, RecipeError
from ..recipe.sections import Mlm
from ..tokenize.base import Vocabulary
from .batch import Batch

SWITCH = "MMDATA_CUDA_KERNELS"
ROUNDING = 1e-5
"""This allows for the last bits of a float32. One grey level of a normalised pixel is 1 / 255 or more."""
FEATURE_TOLERANCE = 5e-3
"""Log-mel features get this much more. A float32 FFT errs by up to 1e-6 of the largest amplitude, and the features go
down to 1e-4 of it. That is 2% of the power there, or 2.2e-3 after log10 and the division by 4, on each device."""


def resolve_device(device: torch.device | str | int) -> torch.device:
    """Returns the device, with `cuda` pinned to the caller's current GPU, which other threads would not know."""
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise RecipeError(f"`device` is {device!r}. Use cpu, cuda or cuda:N.") from error
    if resolved.type != "cuda":
        return torch.device("cpu") if resolved.type == "cpu" else resolved
    if not torch.cuda.is_available():
        raise RecipeError(f"`device` is {device!r}, but torch sees no GPU. Use device='cpu'.")
    return torch.device("cuda", torch.cuda.current_device()) if resolved.index is None else resolved


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Returns whether our CUDA kernels run on `device`. Warns, once, if it is a GPU and they do not."""
    if device.type != "cuda" or os.environ.get(SWITCH) == "0":
        return False
    with torch.cuda.device(device):
        obstacle = _native.cuda_obstacle(device.index)
    if obstacle:
        warnings.warn(
            f"megatron-mmdata's CUDA kernels cannot run on {device}: {obstacle}. The same results are made on the "
            "host and copied. To use the kernels, reinstall with MMDATA_CUDA=on and an nvcc that suits the driver.",
            stacklevel=3,
        )
    return not obstacle


def check_against_host(built: Batch, expected: Batch) -> None:
    """Raises if a batch that was built on a GPU differs from the host's. It waits for the device.

    A kernel that is wrong on some GPU or driver must not train for a week.
    """
    on_device = vars(built) | built.media
    for name, value in (vars(expected) | expected.media).items():
        if not isinstance(value, torch.Tensor):
            continue
        if name in expected.media and value.is_floating_point():
            agrees = _is_close(on_device[name].cpu(), value, FEATURE_TOLERANCE if name == "input_features" else 0.0)
        else:
            agrees = torch.equal(on_device[name].cpu(), value)
        if not agrees:
            raise MMDataError(
                f"The CUDA kernels on {on_device[name].device} give another `{name}` than the host, for the rows "
                f"{built.rows}. Set {SWITCH}=0 to build batches on the host, and please report the GPU and the driver."
            )


def _is_close(built: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Compares floats that torch has computed, which need not be rounded in the same way on two devices."""
    if built.shape != expected.shape or built.dtype != expected.dtype:
        return False
    return torch.allclose(built, expected, rtol=ROUNDING, atol=ROUNDING + tolerance, equal_nan=True)


def queue_of(device: torch.device) -> tuple[int, int]:
    """Returns the GPU's number and the handle of the caller's current CUDA stream."""
    return device.index, torch.cuda.current_stream(device).cuda_stream


def masking_of(mlm: Mlm, vocabulary: Vocabulary) -> _native.Masking:
    """Returns MLM's settings for the kernels, which compare each token's 31-bit random draw with three thresholds."""
    assert vocabulary.mask_id is not None
    shares = (mlm.mask, min(1.0, mlm.mask + mlm.random), 1.0)  # masked, then replaced, then left as they are
    thresholds = [round(mlm.probability * share * 2**31) for share in shares]
    unknown = -1 if vocabulary.unknown_id is None else vocabulary.unknown_id
    try:
        return _native.Masking(thresholds, vocabulary.mask_id, unknown, vocabulary.size, vocabulary.special_ids)
    except ValueError as error:
        raise RecipeError(f"Tokens cannot be masked: {error}. Name fewer `special_ids`.") from None
