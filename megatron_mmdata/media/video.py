"""Video: a few frames, evenly spaced."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..formats.records import Bad, Blob
from ..recipe.media import Video
from .base import Measure, Tensors
from .clips import Timing, augmented, open_clip
from .geometry import Geometry
from .images import Visual
from .pixels import Pixels, fit

USUAL_MAX_FRAMES = 64


class Clip(NamedTuple):
    frames: Pixels
    seconds: list[float]
    """At which each is shown."""
    rate: float
    """Of these frames, had they been taken evenly."""


class Videos(Visual):
    name, values = "video", "pixel_values_videos"
    usual_tokens = ("<|video_pad|>", "<video>")

    def __init__(
        self,
        geometry: Geometry,
        token_id: int,
        settings: Video,
        augment: Callable[..., Any] | None = None,
        tokens_per_second: float | None = None,
    ) -> None:
        """With `tokens_per_second`, positions count time and not frames, as Qwen2.5-VL's do."""
        super().__init__(geometry, token_id)
        self._settings, self._depth = settings, geometry.patches.frames if geometry.patches else 1
        self._augment, self.tokens_per_second = augment, tokens_per_second
        self._most = settings.max_frames or USUAL_MAX_FRAMES
        self.index_settings |= {"frames": settings.frames, "fps": settings.fps, "max_frames": self._most}
        if settings.buckets:
            self.index_settings["bucket_frames"] = [bucket.frames for bucket in settings.buckets]

    def measure(self, blob: Blob) -> Measure:
        with open_clip(blob) as clip:
            timing = clip.timing()
        if self._settings.buckets:
            return self._in_bucket(timing)
        frames = max(1, (self._settings.frames or self._available(timing, self._most)) // self._depth) * self._depth
        each = self.geometry.measure(timing.height, timing.width)
        return each._replace(tokens=each.tokens * frames // self._depth, frames=frames)

    def _available(self, timing: Timing, most: int) -> int:
        fps = self._settings.fps
        return min(int(timing.count / timing.rate * fps) if fps else timing.count, most, timing.count)

    def _in_bucket(self, timing: Timing) -> Measure:
        """Of the nearest ratio, the longest that it fills."""
        buckets, size = self.geometry.buckets, self.geometry.measure(timing.height, timing.width)[1:3]
        lengths = {n: each.frames or self._settings.frames or 0 for n, each in enumerate(buckets) if each.size == size}
        available = self._available(timing, timing.count)
        if not (filled := [n for n, frames in lengths.items() if frames <= available or not buckets[n].frames]):
            raise Bad(f"its video gives {available} frames, and its shortest bucket has {min(lengths.values())}")
        best = max(filled, key=lengths.__getitem__)
        return Measure((buckets[best].tokens or 0) * lengths[best], *size, lengths[best], best)

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Clip:
        with open_clip(Blob.of(data)) as clip:
            span = clip.count
            if self._settings.buckets and self._settings.fps:  # a bucket's frames keep that rate, from the start
                span = min(span, max(measure.frames, round(measure.frames * clip.rate / self._settings.fps)))
            numbers = [number * span // measure.frames for number in range(measure.frames)]
            frames: Any = clip.frames(numbers)
            if self._augment and seed is not None:
                frames = list(frames)
                if any(frame.shape != frames[0].shape for frame in frames):
                    raise Bad("its frames differ in size, so `video.augment` cannot take them as one array")
                frames = augmented(self._augment, np.stack(frames), seed)
            fitted = np.stack([fit(frame, measure.height, measure.width, self.geometry) for frame in frames])
            return Clip(fitted, list(map(clip.seconds, numbers)), measure.frames / span * clip.rate)

    def blank(self, measure: Measure) -> Clip:
        return Clip(np.zeros((measure.frames, measure.height, measure.width, 3), np.uint8), [0.0] * measure.frames, 2)

    def join(self, decoded: Sequence[Clip], measures: Sequence[Measure]) -> Tensors:
        clips = [self.laid_out(clip.frames, self._depth) for clip in decoded]
        joined = self.compact(np.concatenate([np.empty(0, np.uint8), *clips]), measures, self._depth)
        if not self.has_grid:
            joined["video_grid_thw"] = torch.tensor([(m.frames, 1, 1) for m in measures], dtype=torch.int64).view(-1, 3)
        if self.tokens_per_second:
            joined["second_per_grid_ts"] = torch.tensor([self._depth / clip.rate for clip in decoded])
        return joined | {"video_timestamp": torch.tensor([time for clip in decoded for time in clip.seconds])}

    def finish(self, joined: Tensors) -> Tensors:
        finished = super().finish(joined)
        if (self._settings.frames or self._settings.buckets) and not self.has_grid:
            videos, values = len(joined["video_grid_thw"]), finished[self.values]
            frames = len(values) // videos if videos else self._settings.frames or 0
            finished[self.values] = values.unflatten(0, (videos, frames))
        return finished
