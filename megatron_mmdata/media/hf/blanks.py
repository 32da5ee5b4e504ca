"""This module lets a processor take blanks without computing on them.

A blank is a black picture, a black video or silence. The processor's text and the shapes of its tensors follow from
the blank's shape, so the values are not needed. probes.py checks that the text is then the same.
"""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..decode import Size

IN_PLACE = ("clamp_", "round_", "add_", "sub_", "mul_", "div_")


class ShapesOnly(torch.overrides.TorchFunctionMode):
    """ShapesOnly skips costly operations on the device `meta`, which torch runs in Python, and notes each resize."""

    def __init__(self) -> None:
        self.resizes: list[Size] = []

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") in IN_PLACE:
            return args[0]
        if function is torch.Tensor.cpu and args[0].is_floating_point():  # Some make an array only to read its shape.
            return torch.zeros((), dtype=args[0].dtype).expand(args[0].shape)
        size = kwargs.get("size")
        if function is torch.nn.functional.interpolate and isinstance(size, list | tuple) and len(size) == 2:
            self.resizes.append(Size(*map(int, size)))
            return args[0].new_empty(*args[0].shape[:-2], *self.resizes[-1])
        return function(*args, **kwargs)


def without_spectrogram(processor: Any) -> Any:
    """Returns a copy of a processor whose Whisper extractor gives zeros, or the processor itself if it has another.

    Whisper's extractor pads every sound to half a minute or more, so a blank would cost as much as a real sound.
    """
    from transformers import WhisperFeatureExtractor

    extractor: Any = getattr(processor, "feature_extractor", None)
    if type(extractor) is not WhisperFeatureExtractor:
        return processor

    def zeros(waveforms: NDArray[np.float32], *_: object) -> NDArray[np.float32]:
        frames = waveforms.shape[-1] // extractor.hop_length
        return np.zeros((*waveforms.shape[:-1], extractor.feature_size, frames), np.float32)

    other = copy.copy(processor)
    other.feature_extractor = copy.copy(extractor)
    other.feature_extractor._torch_extract_fbank_features = zeros
    return other
