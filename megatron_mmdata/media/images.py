"""Pictures."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import _native
from ..formats.records import Bad, Blob
from . import pixels
from .base import Measure, MediaItem, Modality, Tensors
from .geometry import Geometry, Patches
from .jpeg import fit_jpegs
from .pixels import Pixels

Levels = tuple[tuple[float, ...], tuple[float, ...]]
"""What to take from each channel, and what to multiply it by then."""


class Visual(Modality):
    """What pictures and video share: frames travel as uint8, and are normalised on the device."""

    def __init__(self, geometry: Geometry, token_id: int) -> None:
        self.geometry, self.token_id = geometry, token_id
        self.buckets, self.has_one_shape = geometry.buckets, len(geometry.buckets) == 1
        self.index_settings = {
            "token_id": token_id,
            "buckets": [{"size": bucket.size, "tokens": bucket.tokens} for bucket in geometry.buckets],
            "patches": geometry.patches and geometry.patches.stored(),
        }
        self.decode_settings = {
            "resize": geometry.resize,
            "short_side": geometry.short_side,
            "filter": geometry.filter,
            "mean": geometry.mean,
            "std": geometry.std,
        }
        self._levels = tuple(255 * mean for mean in geometry.mean), tuple(1 / 255 / std for std in geometry.std)

    @property
    def has_grid(self) -> bool:
        return self.geometry.patches is not None

    def grid(self, measure: Measure) -> tuple[int, int, int] | None:
        if (patches := self.geometry.patches) is None:
            return None
        unit = patches.size * patches.merge
        return -(-measure.frames // patches.frames), measure.height // unit, measure.width // unit

    def laid_out(self, clip: Pixels, depth: int) -> Pixels:
        """The bytes of [frames, height, width, 3] in the order in which they travel. `depth` frames make a patch."""
        return (_cut(clip, self.geometry.patches, depth) if self.geometry.patches else clip).reshape(-1)

    def compact(self, laid_out: Pixels, measures: Sequence[Measure], depth: int) -> Tensors:
        if (patches := self.geometry.patches) is None:
            size = (measures[0].height, measures[0].width) if measures else self.geometry.buckets[0].size
            return {self.values: torch.from_numpy(laid_out.reshape(-1, *size, 3))}
        grids = [(m.frames // depth, m.height // patches.size, m.width // patches.size) for m in measures]
        return {
            self.values: torch.from_numpy(laid_out.reshape(-1, depth, patches.size, patches.size, 3)),
            f"{self.name}_grid_thw": torch.from_numpy(np.array(grids, np.int64).reshape(-1, 3)),
        }

    def finish(self, joined: Tensors) -> Tensors:
        values, patches = joined[self.values], self.geometry.patches
        repeats = patches.frames // values.shape[1] if patches else 1  # a picture stands for each frame of its patch
        count, area = values.shape[0], values.shape[1:-1].numel()
        shape = (count, 3 * repeats * area) if patches else (count, 3, *values.shape[1:3])
        if values.device.type == "cpu":  # torch would start threads of its own, and give up the GIL at each step
            planes = _native.normalise(values.numpy().reshape(count, area, 3), repeats, *self._levels)
            return joined | {self.values: torch.from_numpy(planes.reshape(shape))}
        return joined | {self.values: _normalised(values.view(count, area, 3), repeats, self._levels).view(shape)}


class Images(Visual):
    name, values = "image", "pixel_values"
    usual_tokens = ("<|image_pad|>", "<image>")

    def __init__(self, geometry: Geometry, token_id: int, augment: Callable[..., Any] | None, fast: bool) -> None:
        super().__init__(geometry, token_id)
        self._augment, self._fast = augment, fast

    def measure(self, blob: Blob) -> Measure:
        return self.geometry.measure(*pixels.upright_size(blob))

    def synthetic_measures(self) -> list[Measure]:
        sizes = [bucket.size for bucket in self.buckets] or [(224, 224)]
        return [self.geometry.measure(*size) for size in sizes]

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        measures = [item.measure for item in items]
        ends = [0, *itertools.accumulate(3 * measure.height * measure.width for measure in measures)]
        laid_out = _native.recycled_bytes(ends[-1])
        left_over: dict[int, bytes | None] = dict.fromkeys(range(len(items)))
        if not self._augment or all(item.seed is None for item in items):
            left_over = fit_jpegs(items, self.geometry, self._fast, laid_out)
        for number, data in left_over.items():
            picture = self.decode_or_blank(items[number], data)
            laid_out[ends[number] : ends[number + 1]] = self.laid_out(picture[None], 1)
        return self.compact(laid_out, measures, 1)

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Pixels:
        size, fitting = (measure.height, measure.width), self.geometry.fitting
        stored = pixels.jpeg_header(data) if self._fast else None
        shrink = fitting.most_shrink(stored, size) if stored else 1
        try:
            decoded = pixels.decode(data, shrink)
        except Bad:
            if shrink == 1:
                raise
            decoded, shrink = pixels.decode(data), 1  # a lossless JPEG cannot be shrunk
        if self._augment and seed is not None:
            return pixels.fit(pixels.augmented(self._augment, decoded, seed), *size, self.geometry)
        return fitting.fit(decoded, stored, shrink, size) if stored else pixels.fit(decoded, *size, self.geometry)

    def blank(self, measure: Measure) -> Pixels:
        return np.zeros((measure.height, measure.width, 3), np.uint8)


def _cut(clip: Pixels, patches: Patches, depth: int) -> Pixels:
    """Patch after patch, with those that merge into one token side by side."""
    frames, height = clip.shape[:2]
    size, merge = patches.size, patches.merge
    cells = clip.reshape(frames // depth, depth, height // size // merge, merge, size, -1, merge, size * 3)
    return cells.transpose(0, 2, 5, 3, 6, 1, 4, 7)


def _normalised(rgb: torch.Tensor, repeats: int, levels: Levels) -> torch.Tensor:
    """`_native.normalise` for any device, to the bit."""
    centre, scale = _on_device(levels, rgb.device)
    planes = rgb.movedim(2, 1)[:, :, None].expand(-1, -1, repeats, -1)
    # Still as bytes, a change of layout moves a quarter as much.
    return planes.contiguous().float().sub_(centre).mul_(scale)


@functools.lru_cache(maxsize=16)
def _on_device(levels: Levels, device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(values, dtype=torch.float32, device=device).view(3, 1, 1) for values in levels)
