"""This module has fast paths that do the work of video processors in native code.

No family is known by its name. The processor is called as ever, but on frames without pixels. That gives its text, its
small tensors, the sizes to which it resizes, and the shape of its pixels. A VideoPath only has to fill that shape. It
is used if it gives the processor's tensors to the bit for some probes. To add one, subclass VideoPath and list the
class in VIDEO_PATHS.
"""

import functools
import itertools
import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ... import _native
from ..base import Tensors
from ..decode import Pixels, Size, ceil_div, size_of
from ..tiler import WHOLE, Tiler, Tiling
from .fast_paths import MIN_SIDE, TILE_GROUPS, TILES, UNMASKED_TILES, CompactPath, FastPath, UnsuitableSettings
from .joining import Joint, Joints, joined
from .keywords import Keywords
from .processor import Features, Medium, Output, Processor, Sample, are_equal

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

    def __init__(self, settings: Keywords, features: Features, joints: Joints, pictures: FastPath | None) -> None:
        """`features` are those of a video without pixels. `joints` say how the processor joins several videos."""
        super().__init__(settings)
        self._joints = joints
        self._pictures = pictures
        self._learn_layout({name: value.shape for name, value in features.items() if _lacks_values(value)})

    def _learn_layout(self, shapes: dict[str, torch.Size]) -> None:
        """Reads the shapes of the tensors that the processor makes of pixels. Raises UnsuitableSettings."""
        if len(shapes) != 1:
            raise UnsuitableSettings(f"it makes {len(shapes)} tensors of the pixels")
        [self.name] = shapes
        if self._joints.get(self.name, Joint()) != Joint():
            raise UnsuitableSettings("it does not join videos by their rows")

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

    def with_tiles(self, calls: Sequence[Features], videos: Sequence[Sequence[Pixels]]) -> Features:
        """Joins the features of calls on videos without pixels, and adds the tiles of those videos' frames."""
        features = joined(calls, self._joints)
        shape = self._compact_shape(features.pop(self.name).shape)
        return {**features, VIDEO_TILES: self._gathered(videos).view(shape)}

    def _gathered(self, videos: Sequence[Sequence[Pixels]]) -> torch.Tensor:
        """Returns the videos' tiles as one flat tensor. Those at one place of `depth` frames lie together."""
        padded = [frame for frames in videos for frame in (*frames, *[frames[-1]] * (-len(frames) % self.depth))]
        tiles = _native.recycled_bytes(sum(map(len, padded)))
        start = 0
        for first in range(0, len(padded), self.depth):
            tile_bytes = 3 * self.tiling.side**2 or len(padded[first])
            frames = [frame.reshape(-1, tile_bytes) for frame in padded[first : first + self.depth]]
            end = start + self.depth * frames[0].size
            np.concatenate(frames, 1, out=tiles[start:end].reshape(len(frames[0]), -1))
            start = end
        return torch.from_numpy(tiles)

    def finish_key(self) -> Hashable:
        return type(self).__name__, self.normalization, self.tiling, self.depth

    def finish(self, tensors: Tensors) -> Tensors:
        finished = dict(tensors)
        finished[self.name] = self._finished(finished.pop(VIDEO_TILES))
        return finished


class PatchedVideoPath(VideoPath):
    """PatchedVideoPath imitates Qwen2-VL and its successors, which give a row to each patch of a few frames."""

    def _learn_layout(self, shapes: dict[str, torch.Size]) -> None:
        super()._learn_layout(shapes)
        self.tiling = Tiling(self.settings["patch_size"], self.settings["merge_size"])
        self._row_shape = shapes[self.name][1:]
        self.depth = self._row_shape.numel() // (3 * self.tiling.side**2)

    def _size_in(self, features: Features) -> Size:
        _, rows, columns = features["video_grid_thw"][0].tolist()
        return Size(rows * self.tiling.side, columns * self.tiling.side)

    def _compact_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], self.depth * self.tiling.side**2, 3

    def _finished(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.normalization.apply(tiles).view(-1, *self._row_shape)


class UnmergedVideoPath(PatchedVideoPath):
    """UnmergedVideoPath imitates those that store the patches row after row, whichever make one token."""

    def _learn_layout(self, shapes: dict[str, torch.Size]) -> None:
        super()._learn_layout(shapes)
        self.tiling = Tiling(self.tiling.side)


class FramesAsPicturesPath(VideoPath):
    """FramesAsPicturesPath imitates InternVL and SmolVLM, whose frames lie among the tiles of pictures.

    The pictures' fast path finishes them, so a micro-batch that has both kinds stays compact.
    """

    compact_name = TILES
    _pictures: FastPath

    def _learn_layout(self, shapes: dict[str, torch.Size]) -> None:
        if not self._pictures or shapes.get(self._pictures.name, ())[-2:] != self._pictures.tile_size:
            raise UnsuitableSettings("its frames are not like the tiles of its pictures")
        self.name = self._pictures.name
        self._is_padded = len(shapes[self.name]) == 5  # It then has a row for each video.

    def with_tiles(self, calls: Sequence[Features], videos: Sequence[Sequence[Pixels]]) -> Features:
        others = [{name: value for name, value in each.items() if not _lacks_values(value)} for each in calls]
        features = joined(others, self._joints)
        features[TILES] = self._gathered(videos).view(-1, self._pictures.tile_size.area, 3)
        if self._is_padded:
            features[TILE_GROUPS] = [len(frames) for frames in videos]
            features[UNMASKED_TILES] = [max(map(len, videos))] * len(videos)  # SmolVLM does not mask padded frames.
        return features

    def resizing(self, original: Size, frames: int, output: Output) -> Resizing | None:
        resizing = super().resizing(original, frames, output)
        return resizing if resizing and resizing.size == self._pictures.tile_size else None

    def finish(self, tensors: Tensors) -> Tensors:
        return self._pictures.finish(tensors)


VIDEO_PATHS = (PatchedVideoPath, UnmergedVideoPath, FramesAsPicturesPath, VideoPath)


def find_video_path(
    processor: Processor, probes: Sequence[tuple[Sample, Output]], joints: Joints, pictures: FastPath | None
) -> VideoPath | None:
    """Returns the first fast path that gives the processor's output for each sample of sampled videos, if any does."""
    reasons = []
    answers = functools.cache(
        lambda number: [processor.run([[without_pixels(video)]], is_sampled=True) for video in probes[number][0]]
    )
    for path_type in VIDEO_PATHS:
        try:
            settings = processor.settings_for(without_pixels(probes[0][0][0]))
            path = path_type(settings, answers(0)[0].media_features(), joints, pictures)
            for number, (videos, theirs) in enumerate(probes):
                if not are_equal(_imitated(path, videos, answers(number)), theirs.media_features()):
                    raise UnsuitableSettings("its tensors have other values")
        except Exception as error:  # A fast path relies on Transformers' inner workings, which any version may change.
            reasons.append(f"{path_type.__name__}: {type(error).__name__}: {error}")
        else:
            return path
    log.info("%s resizes its videos itself: %s", processor.name, "; ".join(reasons))
    return None


def without_pixels(video: Medium) -> Medium:
    return video._replace(value=torch.empty(video.value.shape, dtype=torch.uint8, device="meta"))


def _lacks_values(feature: object) -> bool:
    return isinstance(feature, torch.Tensor) and feature.is_meta


def _imitated(path: VideoPath, videos: Sample, answers: Sequence[Output]) -> Features:
    """Returns what a fast path makes of some videos, given the processor's answer for each without its pixels."""
    tiles = []
    for video, answer in zip(videos, answers, strict=True):
        frames = video.pixels()
        resizing = path.resizing(size_of(frames[0]), len(frames), answer)
        if resizing is None:
            raise UnsuitableSettings("its tensor has another shape than the resized frames")
        tiles.append([path.paint(resizing, frame) for frame in frames])
    return path.finish(path.with_tiles([answer.media_features() for answer in answers], tiles))
