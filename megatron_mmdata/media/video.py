"""This module has the built-in modality for video, which takes a few evenly spaced frames of each."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch

from ..formats.records import Bad, Blob
from ..recipe.media import Video
from .base import Measure, MediaItem, Tensors, TokenGrid, TokenLayout
from .blobs import MediaData
from .budget import FRAME_KEYWORDS, Budget
from .clips import augment_frames, decode_frames, decode_together, timeline_of
from .decode import Augment, Pixels, Size
from .images import Geometry, Visual
from .timeline import Timeline, Timing

DEFAULT_MAX_FRAMES = 64


class SampledFrames(NamedTuple):
    """SampledFrames has the frames that were taken from one video."""

    tiles: Pixels
    """The resized frames as one flat array, in the order in which they travel."""
    seconds: list[float]
    """The time at which each frame is shown."""


class Videos(Visual):
    """Videos is the built-in modality for video."""

    name = "video"
    values = "pixel_values_videos"
    usual_tokens = ("<|video_pad|>", "<video>")
    corrections = MappingProxyType({"video": "the index has timelines"})

    def __init__(
        self,
        geometry: Geometry,
        token_id: int,
        settings: Video,
        augment: Augment | None,
        tokens_per_second: float | None,
    ) -> None:
        """Makes the modality. If `tokens_per_second` is given, positions count time, as Qwen2.5-VL's do."""
        super().__init__(geometry, token_id, augment)
        self.depth = geometry.patches.frames if geometry.patches else 1
        self.frame_rate = settings.rate_of_lists()
        self._tokens_per_second = tokens_per_second
        self._settings = settings
        self._max_frames = settings.max_frames or DEFAULT_MAX_FRAMES
        self.index_settings.update(frames=settings.frames, fps=settings.fps, max_frames=self._max_frames)
        if settings.buckets:
            self.index_settings["bucket_frames"] = [bucket.frames for bucket in settings.buckets]
        if settings.augment:
            self.decode_settings["augment"] = settings.augment
        self.decode_settings["decode"] = settings.decode
        # Without patches, the videos of a micro-batch that have `frames` or a bucket stack, and so have one length.
        if not settings.buckets and (self.has_grid or not settings.frames):
            self.budget_keywords += FRAME_KEYWORDS

    def with_budget(self, budget: Budget) -> "Videos":
        sibling = super().with_budget(budget)
        assert isinstance(sibling, Videos)
        frames, fps = self._settings.frames, self._settings.fps
        if budget.num_frames or budget.fps:
            frames, fps = budget.num_frames, budget.fps
        if frames and budget.max_frames:
            frames = min(frames, budget.max_frames)
        sibling._settings = replace(self._settings, frames=frames, fps=fps, max_frames=None)
        sibling._max_frames = budget.max_frames or self._max_frames
        sibling.index_settings.update(frames=frames, fps=fps, max_frames=sibling._max_frames)
        return sibling

    def measure(self, blob: Blob) -> Measure:
        timing = timeline_of(blob).timing()
        one_frame = self._geometry.measure(timing.height, timing.width)
        if self._settings.buckets:
            return self._measure_in_bucket(timing, Size(one_frame.height, one_frame.width))
        wanted = self._settings.frames or min(self._available_frames(timing), self._max_frames)
        steps = max(1, wanted // self.depth)
        return one_frame._replace(tokens=one_frame.tokens * steps, frames=self.depth * steps)

    def _available_frames(self, timing: Timing) -> int:
        """Returns the number of frames that a video has at `video.fps`. No frame counts twice."""
        if not self._settings.fps:
            return timing.frame_count
        return min(int(timing.frame_count / timing.rate * self._settings.fps), timing.frame_count)

    def _measure_in_bucket(self, timing: Timing, size: Size) -> Measure:
        """Returns the measure of the longest bucket of this size that the video fills."""
        lengths = {
            index: bucket.frames or self._settings.frames or 0
            for index, bucket in enumerate(self.buckets)
            if bucket.size == size
        }
        available = self._available_frames(timing)
        # A bucket with no length of its own takes any video, and repeats frames if it must.
        filled = [index for index, length in lengths.items() if length <= available or not self.buckets[index].frames]
        if not filled:
            raise Bad(f"its video gives {available} frames, and its shortest bucket has {min(lengths.values())}")
        best = max(filled, key=lambda index: lengths[index])
        tokens = (self.buckets[best].tokens or 0) * lengths[best]
        return Measure(tokens, size.height, size.width, frames=lengths[best], bucket=best)

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> SampledFrames:
        size = Size(measure.height, measure.width)
        timeline = timeline_of(data)
        span = self._sampled_span(timeline, measure.frames)
        numbers = [index * span // measure.frames for index in range(measure.frames)]
        if self._settings.decode == "keyframes":
            numbers = timeline.nearest_keyframes(numbers)

        def fit(frame: Pixels) -> Pixels:
            return self._tiler.fit(frame, size)

        if self._augment and seed is not None:
            frames = augment_frames(self._augment, _stacked(decode_frames(data, numbers)), seed)
            tiles = [fit(frame) for frame in frames]
        else:
            tiles = decode_frames(data, numbers, fit)
        return SampledFrames(self._joined(tiles), [timeline.seconds(number) for number in numbers])

    def _sampled_span(self, timeline: Timeline, frames: int) -> int:
        """Returns the number of the video's frames, from its start, over which the sampled ones are spread."""
        if self._settings.buckets and self._settings.fps:  # A bucket's frames keep that rate, and may end early.
            return min(timeline.frame_count, max(frames, round(frames * timeline.rate / self._settings.fps)))
        return timeline.frame_count

    def _seconds_per_step(self, items: Sequence[MediaItem]) -> torch.Tensor:
        """Returns the time between each video's patches, if its frames were spaced exactly evenly."""
        seconds = []
        for item in items:
            timeline = item.timeline()
            rate = item.measure.frames / self._sampled_span(timeline, item.measure.frames) * timeline.rate
            seconds.append(self.depth / rate)
        return torch.tensor(seconds)

    def _joined(self, frames: list[Pixels]) -> Pixels:
        """Joins the tiles of a video's frames. The tiles at one place of `depth` consecutive frames make one patch."""
        tiles = np.stack(frames)
        if self.depth > 1:
            tile_bytes = 3 * self._tiler.tiling.side**2
            tiles = tiles.reshape(len(frames) // self.depth, self.depth, -1, tile_bytes).swapaxes(1, 2)
        return tiles.reshape(-1)

    def _blank(self, measure: Measure) -> SampledFrames:
        tiles = np.zeros(3 * measure.frames * measure.height * measure.width, np.uint8)
        return SampledFrames(tiles, [0.0] * measure.frames)

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        videos = decode_together(items, self.decode, self._blank)
        tiles = np.concatenate([video.tiles for video in videos]) if videos else np.empty(0, np.uint8)
        tensors = self._compact(tiles, items)
        if not self.has_grid:
            grids = [(item.measure.frames, 1, 1) for item in items]
            tensors["video_grid_thw"] = torch.tensor(grids, dtype=torch.int64).view(-1, 3)
        tensors["video_timestamp"] = torch.tensor([time for video in videos for time in video.seconds])
        return tensors

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        tensors = super().outline(items)
        if self._tokens_per_second:
            tensors["second_per_grid_ts"] = self._seconds_per_step(items)
        return tensors

    def finish(self, tensors: Tensors) -> Tensors:
        finished = super().finish(tensors)
        has_one_length = self._settings.frames or self._settings.buckets
        if has_one_length and not self.has_grid:  # The videos of a micro-batch then stack, with an axis for time.
            values = finished[self.values]
            videos = len(tensors["video_grid_thw"])
            frames = len(values) // videos if videos else self._settings.frames or 0
            finished[self.values] = values.unflatten(0, (videos, frames))
        return finished

    def token_grids(self, items: Sequence[MediaItem], layout: TokenLayout) -> list[TokenGrid]:
        grids = super().token_grids(items, layout)
        if not self._tokens_per_second:
            return grids
        steps = (self._tokens_per_second * self._seconds_per_step(items)).tolist()
        return [grid._replace(time_step=step) for grid, step in zip(grids, steps, strict=True)]


def _stacked(frames: list[Pixels]) -> Pixels:
    if any(frame.shape != frames[0].shape for frame in frames):
        raise Bad("its frames differ in size, so `video.augment` cannot take them as one array")
    return np.stack(frames)
