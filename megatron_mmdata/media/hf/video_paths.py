"""This module has fast paths that do the work of video processors in native code.

No family is known by its name. The processor is called as ever, but on frames without pixels. That gives its text, its
small tensors, the sizes to which it resizes, and the shape of its pixels. A VideoPath only has to fill that shape. It
is used if it gives the processor's tensors to the bit for some probes. To add one, subclass VideoPath and list the
class in VIDEO_PATHS.
"""

import functools
import itertools
import logging
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ... import _native
from ..base import Tensors
from ..decode import Pixels, Size, ceil_div
from ..tiler import WHOLE, Tiler, Tiling
from .fast_paths import MIN_SIDE, CompactPath, UnsuitableSettings
from .processor import Features, Medium, Output, Processor, are_equal

log = logging.getLogger("megatron_mmdata")

VIDEO_TILES = "video_tiles"
"""The compact uint8 tiles of videos travel under this name. They have the rows of the tensor that they stand for."""


class Resizing(NamedTuple):
    """A Resizing is what becomes of each frame of one video."""

    steps: tuple[Size, ...]
    """The sizes that the frame is given in turn."""
    size: Size
    """The size to which the last of them is cropped."""


class VideoPath(CompactPath):
    """A VideoPath imitates a video processor. This base class imitates those that keep each frame whole."""

    compact_name = VIDEO_TILES
    tiling = WHOLE
    depth = 1
    """The number of consecutive frames that share a tile."""

    def __init__(self, processor: Processor, blank: Medium) -> None:
        """Reads how the processor treats a video without pixels. Raises UnsuitableSettings."""
        super().__init__(processor.settings_for(blank))
        features = processor.run([[blank]], is_sampled=True).media_features()
        names = [name for name, value in features.items() if getattr(value, "is_meta", False)]
        if len(names) != 1:
            raise UnsuitableSettings(f"it makes {len(names)} tensors of the pixels")
        self.name = names[0]
        self._learn_layout(features[self.name].shape)

    def _learn_layout(self, shape: torch.Size) -> None:
        """Notes what the shape of the processor's pixels says about their order."""

    def _size_in(self, features: Features) -> Size:
        """Returns the size that the model sees of one video's frames."""
        return Size(*features[self.name].shape[-2:])

    def _compact_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the tiles that stand for a tensor."""
        return (*shape[:-3], *shape[-2:], 3)

    def _finished(self, tiles: torch.Tensor) -> torch.Tensor:
        height, width = tiles.shape[-3:-1]
        return self.normalization.apply(tiles.view(-1, height * width, 3)).view(*tiles.shape[:-3], 3, height, width)

    def resizing(self, original: Size, frames: int, output: Output) -> Resizing | None:
        """Returns how to get what the processor has made of one video without pixels, or None if there is no way."""
        size = self._size_in(output.features)
        steps = tuple(step for step, _ in itertools.groupby(output.resizes)) or (original,)
        is_cropped = bool(self.settings.get("do_center_crop")) and min(np.subtract(steps[-1], size)) >= 0
        values = 3 * size.area * self.depth * ceil_div(frames, self.depth)
        fills_shape = (steps[-1] == size or is_cropped) and values == output.features[self.name].numel()
        return Resizing(steps, size) if fills_shape and min(original) >= MIN_SIDE else None

    def paint(self, resizing: Resizing, frame: Pixels) -> Pixels:
        """Returns the tiles of one frame, as a flat array."""
        for step in resizing.steps[:-1]:
            frame = self._painted(frame, step, step, WHOLE).reshape(*step, 3)
        return self._painted(frame, resizing.steps[-1], resizing.size, self.tiling)

    def _painted(self, frame: Pixels, resized: Size, size: Size, tiling: Tiling) -> Pixels:
        tiles = _native.recycled_bytes(3 * size.area)
        Tiler(self.fitting, tiling).paint(frame, resized, size, tiles)
        return tiles

    def with_tiles(self, features: Features, videos: Sequence[Sequence[Pixels]]) -> Features:
        """Returns a call's features with the tiles of its videos' frames in the place of the pixels that they lack."""
        shape = self._compact_shape(features[self.name].shape)
        tiles = _native.recycled_bytes(math.prod(shape))
        start = 0
        for frames in videos:
            padded = [*frames, *[frames[-1]] * (-len(frames) % self.depth)]
            tile_bytes = 3 * self.tiling.side**2 or len(frames[0])
            end = start + len(padded) * len(frames[0])
            # The tiles at one place of `depth` consecutive frames lie together.
            places = tiles[start:end].reshape(len(padded) // self.depth, -1, self.depth, tile_bytes)
            for number, frame in enumerate(padded):
                places[number // self.depth, :, number % self.depth] = frame.reshape(-1, tile_bytes)
            start = end
        assert start == len(tiles), "the processor has resized the videos of a call otherwise than each alone"
        others = {name: value for name, value in features.items() if name != self.name}
        return {**others, VIDEO_TILES: torch.from_numpy(tiles.reshape(shape))}

    def finish_key(self) -> Hashable:
        return type(self), self.normalization, self.tiling, self.depth

    def finish(self, tensors: Tensors) -> Tensors:
        finished = dict(tensors)
        finished[self.name] = self._finished(finished.pop(VIDEO_TILES))
        return finished


class PatchedVideoPath(VideoPath):
    """PatchedVideoPath imitates Qwen2-VL and its successors, which give a row to each patch of a few frames."""

    def _learn_layout(self, shape: torch.Size) -> None:
        self.tiling = Tiling(self.settings["patch_size"], self.settings["merge_size"])
        self._row_shape = shape[1:]
        self.depth = self._row_shape.numel() // (3 * self.tiling.side**2)

    def _size_in(self, features: Features) -> Size:
        _, rows, columns = features["video_grid_thw"][0].tolist()
        return Size(rows * self.tiling.side, columns * self.tiling.side)

    def _compact_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], self.depth * self.tiling.side**2, 3

    def _finished(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.normalization.apply(tiles).view(-1, *self._row_shape)


VIDEO_PATHS = (PatchedVideoPath, VideoPath)


def find_video_path(processor: Processor, probes: Sequence[tuple[Medium, Output]]) -> VideoPath | None:
    """Returns the first fast path that gives the processor's output for each sampled probe, or None if none does."""
    reasons = []
    for path_type in VIDEO_PATHS:
        try:
            path = path_type(processor, without_pixels(probes[0][0]))
            for video, output in probes:
                _assert_matches(path, processor, video, output)
        except Exception as error:  # A fast path relies on Transformers' inner workings, which any version may change.
            reasons.append(f"{path_type.__name__}: {type(error).__name__}: {error}")
        else:
            return path
    log.info("%s resizes its videos itself: %s", processor.name, "; ".join(reasons))
    return None


def without_pixels(video: Medium) -> Medium:
    return video._replace(value=torch.empty(video.value.shape, dtype=torch.uint8, device="meta"))


def _assert_matches(path: VideoPath, processor: Processor, video: Medium, theirs: Output) -> None:
    """Raises unless the fast path gives all of the processor's tensors for a video."""
    frames = video.pixels()
    output = processor.run([[without_pixels(video)]], is_sampled=True)
    resizing = path.resizing(Size(*frames.shape[1:3]), len(frames), output)
    if resizing is None:
        raise UnsuitableSettings("its tensor has another shape than the resized frames")
    tiles = list(map(functools.partial(path.paint, resizing), frames))
    ours = path.finish(path.with_tiles(output.media_features(), [tiles]))
    if not are_equal(ours, theirs.media_features()):
        raise UnsuitableSettings("its tensors have other values")
