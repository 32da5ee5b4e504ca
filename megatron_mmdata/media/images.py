"""Pictures."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import PIL.Image
import torch

from ..errors import RecipeError, shown
from ..formats.records import Blob
from . import pixels
from .geometry import Geometry, Patches
from .modality import Measure, Modality, Tensors
from .pixels import Pixels


class Visual(Modality):
    """What pictures and video share: frames travel as uint8, and are normalised on the device."""

    def __init__(self, geometry: Geometry, token_id: int) -> None:
        self.geometry, self.token_id = geometry, token_id
        described = asdict(geometry)
        self.shaping = {"token_id": token_id, **{key: described.pop(key) for key in ("buckets", "patches")}}
        self.rendering = described

    @property
    def has_grid(self) -> bool:
        return self.geometry.patches is not None

    def grid(self, measure: Measure) -> tuple[int, int, int] | None:
        if (patches := self.geometry.patches) is None:
            return None
        unit = patches.size * patches.merge
        return -(-measure.frames // patches.frames), measure.height // unit, measure.width // unit

    def join_frames(self, clips: Sequence[Pixels], measures: Sequence[Measure], depth: int) -> Tensors:
        """A clip is [frames, height, width, 3]. `depth` is how many frames make a patch."""
        if (patches := self.geometry.patches) is None:
            empty = np.empty((0, *self.geometry.buckets[0].size, 3), np.uint8)
            return {self.values: torch.from_numpy(np.concatenate(clips) if clips else empty)}
        cut = [_cut(clip, patches, depth) for clip in clips] or [np.empty((0, depth, *[patches.size] * 2, 3), np.uint8)]
        grids = [(m.frames // depth, m.height // patches.size, m.width // patches.size) for m in measures]
        return {
            self.values: torch.from_numpy(np.concatenate(cut)),
            f"{self.name}_grid_thw": torch.tensor(grids, dtype=torch.int64).view(-1, 3),
        }

    def finish(self, joined: Tensors) -> Tensors:
        values = joined[self.values].movedim(-1, 1)
        if patches := self.geometry.patches:  # a picture stands for each frame of its patch
            values = values.expand(-1, -1, patches.frames, -1, -1)
        scale, shift = _normalising(self.geometry.mean, self.geometry.std, values.dim(), values.device)
        # Still as bytes, a change of layout moves a quarter as much.
        normalised = values.contiguous().float().mul_(scale).add_(shift)
        return joined | {self.values: normalised.flatten(1) if patches else normalised}


class Images(Visual):
    name, values = "image", "pixel_values"
    usual_tokens = ("<|image_pad|>", "<image>")

    def __init__(self, geometry: Geometry, token_id: int, augment: Callable[..., Any] | None, fast: bool) -> None:
        super().__init__(geometry, token_id)
        self._augment, self._fast = augment, fast

    def measure(self, blob: Blob) -> Measure:
        return self.geometry.measure(*pixels.upright_size(blob))

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Pixels:
        least_side = max(measure.height, measure.width, self.geometry.short_side or 0) if self._fast else None
        decoded = pixels.decode(data, least_side)
        if self._augment and seed is not None:
            changed = self._augment(PIL.Image.fromarray(np.ascontiguousarray(decoded)), np.random.default_rng(seed))
            if isinstance(changed, np.ndarray) and changed.dtype == np.uint8:
                changed = PIL.Image.fromarray(changed)
            if not isinstance(changed, PIL.Image.Image):
                raise RecipeError(f"`image.augment` returned {shown(changed)}. Return a Pillow image or a uint8 array.")
            decoded = pixels.as_rgb(changed)
        return pixels.fit(decoded, measure.height, measure.width, self.geometry)

    def blank(self, measure: Measure) -> Pixels:
        return np.zeros((measure.height, measure.width, 3), np.uint8)

    def join(self, decoded: Sequence[Pixels], measures: Sequence[Measure]) -> Tensors:
        return self.join_frames([picture[None] for picture in decoded], measures, 1)


def _cut(clip: Pixels, patches: Patches, depth: int) -> Pixels:
    """[patches, depth, size, size, 3], with the patches that merge into one token side by side."""
    frames, height = clip.shape[:2]
    size, merge = patches.size, patches.merge
    cells = clip.reshape(frames // depth, depth, height // size // merge, merge, size, -1, merge, size * 3)
    return cells.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, depth, size, size, 3)


@functools.lru_cache(maxsize=16)
def _normalising(
    mean: tuple[float, ...], std: tuple[float, ...], dimensions: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    scale, shift = [1 / 255 / value for value in std], [-m / s for m, s in zip(mean, std, strict=True)]
    return tuple(torch.tensor(values, device=device).view(3, *[1] * (dimensions - 2)) for values in (scale, shift))
