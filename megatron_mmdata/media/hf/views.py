"""This module finds out where a picture lies in what a processor makes of it, for coordinates and previews."""

from typing import Literal

import numpy as np
import PIL.Image
import torch

from ..base import View
from ..decode import Pixels, Size
from .processor import Features, Medium, Processor

Fit = Literal["stretch", "crop", "pad", "pad_at_end"]
WIDE = Size(200, 400)
SQUARE_SIDE = 100
TOLERANCE = 0.04


def whole_view(size: Size) -> View:
    """Returns the view of a picture that is neither cropped nor padded."""
    return View(*size, *size)


def size_of_grid(features: Features, patch_size: object) -> Size | None:
    """Returns the size of a picture that has become one grid of patches, and otherwise None."""
    grids = features.get("image_grid_thw", features.get("image_grid_hw"))
    if grids is None or len(grids) != 1 or not isinstance(patch_size, int):
        return None
    rows, columns = grids[0, -2:].tolist()
    return Size(rows * patch_size, columns * patch_size)


def only_picture(features: Features) -> torch.Tensor | None:
    """Returns the pixels as [3, height, width] if the processor has made one picture, and no tiles or patches."""
    values = features.get("pixel_values", features.get("pixel_values_images"))
    if not isinstance(values, torch.Tensor) or values.ndim < 4 or values.shape[-3] != 3 or "target_sizes" in features:
        return None
    return values.reshape(values.shape[-3:]) if values.shape[:-3].numel() == 1 else None


def find_fit(processor: Processor) -> Fit:
    """Returns how a processor fits a picture, by what becomes of a white square in the middle of a wide black one."""
    pictures = [np.zeros((*WIDE, 3), np.uint8) for _ in range(2)]
    top, left = ((side - SQUARE_SIDE) // 2 for side in WIDE)
    pictures[1][top : top + SQUARE_SIDE, left : left + SQUARE_SIDE] = 255
    black, marked = (only_picture(processor.run([[Medium.of_picture(each)]]).features) for each in pictures)
    if black is None or marked is None:
        return "stretch"
    change = (marked - black)[0].abs()
    is_white = change > change.max() / 2
    rows, columns = is_white.any(1).float(), is_white.any(0).float()
    height_share = rows.mean() * WIDE.height / SQUARE_SIDE
    width_share = columns.mean() * WIDE.width / SQUARE_SIDE
    if max(height_share, width_share) > 1 + TOLERANCE:
        return "crop"
    if min(height_share, width_share) > 1 - TOLERANCE:
        return "stretch"
    middle = rows.nonzero().float().mean() / len(rows)
    return "pad" if abs(middle - 0.5) < TOLERANCE else "pad_at_end"


def fitted_view(size: Size, room: Size, fit: Fit) -> View:
    """Returns the view of a picture that is fitted into `room`."""
    if fit == "stretch":
        return whole_view(room)
    scale = (max if fit == "crop" else min)(room.height / size.height, room.width / size.width)
    resized = Size(max(1, round(size.height * scale)), max(1, round(size.width * scale)))
    return View(*room, *resized) if fit == "pad_at_end" else View.centred(resized, room)


def shown_in(view: View, pixels: Pixels) -> PIL.Image.Image:
    """Returns a picture as it lies in its view. Any padding is black."""
    resized = PIL.Image.fromarray(pixels).resize((view.resized_width, view.resized_height))
    return resized.crop((-view.left, -view.top, view.width - view.left, view.height - view.top))
