"""This module resizes pictures into tiles of uint8, and normalises those into the floats that a model takes.

A tile is a whole picture, one square of a larger picture, or one of Qwen's patches. Tiles travel to the device as
uint8, which is a quarter of their final size, and are normalised there. The built-in modalities and the fast paths for
Transformers' processors both use this code. They differ only in the resampler, which gives either Pillow's pixels or
torchvision's, and in how they choose sizes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _native
from ..runtime.threads import sleep_or_cancel, watched
from .base import FileRange, MediaItem
from .blobs import as_bytes
from .decode import UPRIGHT, Header, Pixels, Size, decoders, size_of

CANCEL_CHECK_SECONDS = 0.5
"""Native code works for this long before it returns to see whether the Loader has been closed."""

PILLOW_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
"""These are the native filters, by the numbers that Pillow and a processor's `resample` give them."""


class Tiling(NamedTuple):
    """A Tiling is the order in which the pixels of a resized picture are stored."""

    side: int = 0
    """The side of the square tiles into which the picture is cut, or 0 if it is stored whole, row after row."""
    merge: int = 1
    """The tiles of each square of `merge` by `merge` tiles are stored together, as Qwen merges them into one token."""


WHOLE = Tiling()


class Canvas(NamedTuple):
    """A Canvas is one resized copy of a picture, which fills one tile or is cut into several."""

    resized: Size
    size: Size
    """The size to which the resized picture is cropped or padded."""


class Layout(NamedTuple):
    """A Layout has the canvases that the caller has chosen for an upright picture of some size."""

    size: Size
    canvases: Sequence[Canvas]


UNSPECIFIED = Size(0, 0)


class Normalization(NamedTuple):
    """A Normalization subtracts `centre` from each channel, and then multiplies or divides it by `scale`.

    The two operations round differently. The fast paths divide, because they must match Transformers to the bit.
    """

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    divide: bool = False

    def apply(self, tiles: torch.Tensor, repeats: int = 1, groups: Sequence[int] = ()) -> torch.Tensor:
        """Turns uint8 [tiles, pixels, 3] into float32 [tiles, 3, repeats, pixels], on the device that has the tiles.

        `repeats` is for Qwen, whose patches span several frames, so that a picture fills each of them. `groups` has
        the sizes of consecutive groups of tiles, each of which is padded with zeros to the size of the largest.
        """
        if not tiles.is_cpu:
            return self.apply_with_torch(tiles, repeats, groups)
        # On the CPU, torch would start threads of its own, and give up the GIL at each step.
        planes = _native.normalise(tiles.numpy(), repeats, self.centre, self.scale, self.divide, groups)
        return torch.from_numpy(planes)

    def apply_with_torch(self, tiles: torch.Tensor, repeats: int = 1, groups: Sequence[int] = ()) -> torch.Tensor:
        """Computes `apply` on any device, with the same bits as the native code."""
        centre, scale = _constants_on(tiles.device, self)
        planes = tiles.movedim(2, 1)[:, :, None].expand(-1, -1, repeats, -1)
        # The layout changes before the type does, so that a quarter as many bytes are moved.
        values = planes.contiguous().float().sub_(centre)
        values = values.div_(scale) if self.divide else values.mul_(scale)
        if not groups:
            return values
        padded = torch.nn.utils.rnn.pad_sequence(list(torch.split(values, list(groups))), batch_first=True)
        return padded.flatten(0, 1)

    def undo(self, values: torch.Tensor) -> Pixels:
        """Turns normalised [frames, 3, height, width] on the CPU back into uint8 [frames, height, width, 3]."""
        centre, scale = _constants_on(values.device, self)
        levels = values * scale if self.divide else values / scale
        return (levels + centre).round().clamp(0, 255).byte().movedim(1, -1).contiguous().numpy()


@functools.lru_cache(maxsize=16)
def _constants_on(device: torch.device, normalization: Normalization) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the centre and the scale as tensors. They are cached, because a copy to a GPU waits for its stream."""
    # The type is given because a script may have changed torch's default.
    both = torch.tensor([normalization.centre, normalization.scale], dtype=torch.float32, device=device)
    return both[0].view(3, 1, 1), both[1].view(3, 1, 1)


class Tiler:
    """A Tiler resizes pictures in native code, and writes them straight into the order in which they travel."""

    def __init__(self, fitting: _native.Fitting, tiling: Tiling = WHOLE) -> None:
        self.fitting = fitting
        self.tiling = tiling

    def paint(self, pixels: Pixels, resized: Size, size: Size, out: Pixels) -> None:
        """Resizes a picture to `resized`, crops or pads its centre to `size`, and writes the tiles to `out`."""
        self.fitting.paint(pixels, resized, size, self.tiling, out)

    def fit(self, pixels: Pixels, size: Size, stored: Header | None = None, shrink: int = 1) -> Pixels:
        """Returns the tiles of a picture that is given `size` by the fitting's own rule, as one flat array.

        A JPEG that was shrunk while it was decoded needs its `stored` header, because its last row and column of
        pixels may stand for only part of a block. A Tiler that cuts tiles must have a fitting that stretches.
        """
        if self.tiling == WHOLE or shrink > 1:
            pixels = self.fitting.fit(pixels, stored or Header(*size_of(pixels), UPRIGHT), shrink, size)
        if self.tiling == WHOLE:
            return pixels.reshape(-1)
        out = _native.recycled_bytes(3 * size.area)
        self.paint(pixels, size, size, out)
        return out

    def fit_items(self, items: Sequence[MediaItem], out: Pixels, *, fast: bool) -> dict[int, bytes | None]:
        """Does as `paint_items`, but gives each picture the size of its measure by the fitting's own rule.

        With `fast`, JPEGs are shrunk while they are decoded.
        """
        layouts = [_fitted_to(item.measure.height, item.measure.width) for item in items]
        return self._run_batch(items, layouts, out, fast)

    def paint_items(
        self, items: Sequence[MediaItem], layouts: Sequence[Layout], out: Pixels
    ) -> dict[int, bytes | None]:
        """Reads and decodes the ordinary JPEGs, PNGs and WebPs among the items, and paints their canvases into `out`.

        A thread that gives up the GIL can wait 5 ms to get it back, so this gives it up once for the whole
        micro-batch. Returns the indices of the items that it left to the caller, each with its bytes if they were read.
        """
        return self._run_batch(items, layouts, out, fast=False)

    def _run_batch(
        self, items: Sequence[MediaItem], layouts: Sequence[Layout], out: Pixels, fast: bool
    ) -> dict[int, bytes | None]:
        sources = tuple(_range_or_bytes(item) for item in items)
        batch = _native.PictureBatch(decoders(), self.fitting, fast, sources, layouts, self.tiling, out)

        def current_read() -> tuple[str, float] | None:
            reading = batch.reading()
            if reading is None:
                return None
            index, seconds = reading
            return items[index].describe(), seconds

        with watched(current_read):
            while items and not batch.work(CANCEL_CHECK_SECONDS):
                sleep_or_cancel()

        left_over: dict[int, bytes | None] = {}
        for index in batch.left_over:
            source = sources[index]
            left_over[index] = source if isinstance(source, bytes) else None
        return left_over


@functools.lru_cache(maxsize=1024)
def _fitted_to(height: int, width: int) -> Layout:
    """Returns the layout that takes a picture of any size, and leaves the resizing to the fitting's own rule."""
    return Layout(UNSPECIFIED, [Canvas(UNSPECIFIED, Size(height, width))])


def _range_or_bytes(item: MediaItem) -> FileRange | bytes:
    """Returns where native code can read an item, or else the item's bytes."""
    sleep_or_cancel()
    return item.local_range() or as_bytes(item.read())


def stretched(pixels: Pixels, size: Size) -> Pixels:
    """Returns a picture stretched to a size with Pillow's bicubic filter, or the picture itself if it has that size."""
    if size_of(pixels) == size:
        return pixels
    fitting = _native.Fitting(_native.Resize.stretch, 0, _native.Filter.bicubic, (0, 0, 0))
    return Tiler(fitting).fit(pixels, size).reshape(*size, 3)
