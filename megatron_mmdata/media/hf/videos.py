"""This module has the modality for videos that go to a Transformers processor.

The processor is asked about a blank of each video's size, length and rate, all of which the index has. Its answer says
which frames to decode, and how a fast path is to resize them.
"""

import bisect
import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...formats.records import Blob
from ..base import Measure, MediaItem, Pattern, Previews, Tensors
from ..blobs import MediaData
from ..budget import KEYWORD_GROUPS
from ..clips import augment_frames, decode_frames, decode_together, timeline_of
from ..decode import Augment, Pixels, Size
from ..sound import Samples, count_samples_of_video, fitted_to_index, sound_of_video
from ..tiler import stretched
from ..timeline import Timeline, Timing
from .fast_paths import FastPath
from .modalities import ProcessorModality
from .probes import Behaviour, Company
from .processor import Features, Medium, Processor, Unsupported
from .sounds import ProcessorSounds
from .video_paths import VIDEO_TILES, Resizing, VideoPath, find_video_path, without_pixels
from .views import shown_in, size_of_grid, whole_view

MAX_CACHED_TIMINGS = 256
PROBE_FRAMES = 12
SHORT_PROBES = (Timing(171, 233, 3, 2.0), Timing(45, 40, 2, 2.0))
"""A fast path must match on these too. They differ in length, and the first one's last frame has no partner."""
MIN_HEARD_SECONDS = 0.1


class Footage(NamedTuple):
    """A Footage is the shape of a video."""

    timing: Timing
    samples: int = 0
    """The length of the sound that the model hears with it."""
    frame_numbers: tuple[int, ...] = ()
    """The frames that are taken, unless the processor is still to choose them."""


class _Sampling(NamedTuple):
    """A _Sampling has the frames that are taken from a video, and what the processor makes of them."""

    frame_numbers: tuple[int, ...]
    pattern: Pattern
    features: Features
    """The outline, or all the tensors if a fast path will fill them. That of the pixels then has only a shape."""
    resizing: Resizing | None
    """How the fast path gets the processor's pixels, if it can."""


class ProcessorVideos(ProcessorModality[Footage]):
    """ProcessorVideos is the modality for a processor's videos. Only the frames that it chooses are decoded."""

    name = "video"
    values = VIDEO_TILES

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
        self.corrections = {**self.corrections, "video": "the index has timelines"}
        self.fast_path: VideoPath | None = None
        self.decode_settings["decode"] = "exact"
        self._sampling_of = functools.lru_cache(MAX_CACHED_TIMINGS)(self._find_sampling)
        self._sounds: ProcessorSounds | None = None
        """The modality for the sound of videos, if the model hears that."""
        if processor.keyword_table.hearing_keyword():
            self._sample_at_assumed_rate()

        # Processors refuse a video that has fewer frames than they are to take.
        frames = max(PROBE_FRAMES, self._setting("num_frames") or 0)
        rate = float(max(3, self._setting("fps") or 0))
        self.probe_shapes = (Footage(Timing(120, 160, frames, rate)), Footage(Timing(98, 64, frames + 6, rate)))

    def _sample_at_assumed_rate(self) -> None:
        """Has an omni model's processor take frames at the rate that it assumes they have.

        By default it takes every frame, and still gives them the positions of one or two in a second.
        """
        options = self.processor.call_options[KEYWORD_GROUPS[self.name]]
        if "do_sample_frames" in options and (options.get("fps") or options.get("num_frames")):
            return
        with contextlib.suppress(Exception):  # The probes will say why the processor takes no video.
            blank = self.blank_of_shape(Footage(Timing(64, 64, 4, 2.0)), "cpu")
            seconds = self.processor.run([[blank]], is_sampled=True).features["video_second_per_grid"][0]
            options.setdefault("do_sample_frames", True)
            options["fps"] = self._setting("temporal_patch_size") / float(seconds)

    def hear_with(self, sounds: ProcessorSounds) -> None:
        """Gives the processor the sound of each video that has any."""
        self._sounds = sounds
        self.carries = (sounds.name,)

    def take_keyframes(self) -> None:
        """Has the nearest keyframe replace each frame that the processor chooses. The processor is told its time."""
        self.index_settings["decode"] = self.decode_settings["decode"] = "keyframes"

    def find_fast_path(self, behaviour: Behaviour, pictures: FastPath | None) -> None:
        """Uses a fast path if one gives what the processor has made of the probes, and makes of two short videos."""
        if self._blank_device != "meta" or behaviour.company is Company.TIED:
            return
        probes = [([video], output) for video, output in zip(behaviour.probes, behaviour.outputs, strict=True)]
        short = self.noise_of_shapes([Footage(timing) for timing in SHORT_PROBES])
        for sample in (short, short[:1]):
            with contextlib.suppress(Exception):  # Some take only videos of one length, or of the one that they choose.
                probes.append((sample, self.processor.run([sample], is_sampled=True)))
                break
        self.fast_path = find_video_path(self.processor, probes, behaviour.joints, pictures)

    def extreme_shapes(self) -> Sequence[Footage]:
        frames = max(32, self.probe_shapes[0].timing.frame_count)
        return [Footage(Timing(240, 320, frames, 2.0 * (self._setting("fps") or 1)))]

    # Blanks

    def blank_of_shape(self, shape: Footage, device: str) -> Medium:
        timing = shape.timing
        numbers = shape.frame_numbers or range(timing.frame_count)
        black = torch.zeros((), dtype=torch.uint8, device=device)
        frames = black.expand(len(numbers), 3, timing.height, timing.width)
        silence = np.zeros(shape.samples, np.float32) if shape.samples else None
        return Medium(self.name, frames, _video_metadata(timing, numbers), silence)

    def blank_for(self, measure: Measure, blob: Blob) -> Medium:
        return self.blank_of_shape(self._footage_of(timeline_of(blob), self._count_heard(blob)), self._blank_device)

    def blank(self, item: MediaItem) -> Medium:
        footage = self._footage_of(item.timeline())
        if self._sounds:
            footage = footage._replace(samples=self._samples_heard_in(footage, item.measure.tokens, self._sounds))
        return self.blank_of_shape(footage, "cpu")._replace(is_stand_in=True)

    def _samples_heard_in(self, footage: Footage, tokens: int, sounds: ProcessorSounds) -> int:
        """Returns a length of sound that gives a video as many tokens as the index has, or 0 if it is silent."""

        def count_tokens(samples: int) -> int:
            return len(self._find_sampling(footage._replace(samples=samples)).pattern.ids)

        longest = 0
        while count_tokens(longest) < tokens:
            longest = 2 * longest or sounds.rate
        step = sounds.rate // 100
        lengths = range(step, longest + 1, step)
        return lengths[bisect.bisect_left(lengths, tokens, key=count_tokens)] if longest else 0

    # Asking the processor

    def _footage_of(self, timeline: Timeline, samples: int = 0) -> Footage:
        """Returns the shape of a video, with the frames that are taken from it."""
        return Footage(timeline.timing(), samples, self._sampling_for(timeline, samples).frame_numbers)

    def _sampling_for(self, timeline: Timeline, samples: int = 0) -> _Sampling:
        footage = Footage(timeline.timing(), samples)
        sampling = self._sampling_of(footage)
        if self.decode_settings["decode"] == "exact":
            return sampling
        keyframes = timeline.nearest_keyframes(sampling.frame_numbers)
        return self._sampling_of(footage._replace(frame_numbers=tuple(keyframes)))

    def _find_sampling(self, footage: Footage) -> _Sampling:
        """Asks the processor about a blank video. It notes the frames that it chooses in the video's metadata."""
        blank = self.blank_of_shape(footage, self._blank_device)
        output = self.ask_about([blank], is_sampled=bool(footage.frame_numbers))
        numbers = tuple(int(number) for number in blank.metadata.frames_indices)
        resizing = self.fast_path.resizing(_size_of(footage.timing), len(numbers), output) if self.fast_path else None
        features = output.media_features() if resizing and not footage.samples else self._outline_in(output.features)
        return _Sampling(numbers, self.pattern_of(output), features, resizing)

    # Indexing

    def _examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        timeline = timeline_of(blob)
        sampling = self._sampling_for(timeline, self._count_heard(blob))
        measure = Measure(len(sampling.pattern.ids), *_size_of(timeline.timing()), len(sampling.frame_numbers))
        return measure, sampling.pattern

    def _count_heard(self, data: MediaData) -> int:
        """Returns the length of the sound that the model hears with a video. One too short for a token has none."""
        if not self._sounds:
            return 0
        samples = count_samples_of_video(data, self._sounds.rate)
        if samples < self._sounds.rate * MIN_HEARD_SECONDS:
            return 0
        self._sounds.check_length(samples)
        return samples

    # Positions

    def has_sound(self, ids: NDArray[np.uint32]) -> bool:
        return self._sounds is not None and self._sounds.token_id in ids

    def outline(self, item: MediaItem) -> Features:
        return self._outline_in(self._sampling_for(item.timeline()).features)

    def sound_lengths(self, ids: NDArray[np.uint32]) -> Features:
        return self._sounds.sound_lengths(ids) if self._sounds and self.has_sound(ids) else {}

    # Loading

    def decode(self, data: MediaData, measure: Measure, seed: int | None, paints: bool = False) -> Medium:
        """Decodes the frames that are taken. With `paints`, the fast path resizes each as soon as it is decoded."""
        if self.refusal:
            raise Unsupported(self.refusal)
        timeline = timeline_of(data)
        sampling = self._sampling_for(timeline)
        size = _size_of(timeline.timing())

        def fit(frame: Pixels) -> Pixels:
            """Gives a frame the size that the index has, since the pictures of a list may differ."""
            return stretched(frame, size)

        def paint(frame: Pixels) -> Pixels:
            assert self.fast_path and sampling.resizing
            return self.fast_path.paint(sampling.resizing, fit(frame))

        sound = self._sound_of(data)
        convert = paint if paints else fit
        if self._augment and seed is not None:
            plain = np.stack(decode_frames(data, sampling.frame_numbers, fit))
            frames = [convert(frame) for frame in augment_frames(self._augment, plain, seed)]
        else:
            frames = decode_frames(data, sampling.frame_numbers, convert)
        blank = self.blank_of_shape(Footage(timeline.timing(), 0, sampling.frame_numbers), "meta")
        if paints:
            return blank._replace(sound=sound, tiles=frames)
        return blank._replace(sound=sound, value=torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2))

    def decode_all(self, items: Sequence[MediaItem], paints: bool) -> list[Medium]:
        decode = functools.partial(self.decode, paints=paints)
        videos: list[Medium | None] = decode_together(items, decode, lambda measure: None)
        blank = self._painted_blank if paints else self.blank
        return [video or blank(item) for item, video in zip(items, videos, strict=True)]

    def check(self, items: Sequence[MediaItem]) -> None:
        def decode_and_drop(data: MediaData, measure: Measure, seed: int | None) -> None:
            self._sound_of(data)
            decode_frames(data, self._sampling_for(timeline_of(data)).frame_numbers, lambda frame: None)

        decode_together(items, decode_and_drop, lambda measure: None)

    def _sound_of(self, data: MediaData) -> Samples | None:
        """Returns the sound that the model hears with a video, at the length that indexing has found."""
        samples = self._count_heard(data)
        if not self._sounds or not samples:
            return None
        sound = sound_of_video(data, self._sounds.rate)
        return None if sound is None else fitted_to_index(sound, samples, self._sounds.rate)

    def can_paint(self, item: MediaItem) -> bool:
        """Returns whether the fast path gives the processor's pixels for a video."""
        return self.fast_path is not None and self._sampling_for(item.timeline()).resizing is not None

    def _painted_blank(self, item: MediaItem) -> Medium:
        """Returns `blank` in the form that `decode` gives with `paints`."""
        blank = self.blank(item)
        resizing = self._sampling_for(item.timeline()).resizing
        assert resizing
        black = np.zeros(3 * resizing.size.area, np.uint8)
        return without_pixels(blank)._replace(tiles=[black] * len(blank.value))

    def answer_for(self, item: MediaItem) -> tuple[Features, Pattern]:
        """Returns what the processor makes of a video without pixels or sound, when it gets that alone."""
        sampling = self._sampling_for(item.timeline())
        return sampling.features, sampling.pattern

    def finish(self, tensors: Tensors) -> Tensors:
        assert self.fast_path  # Only a fast path makes compact tiles.
        return self.fast_path.finish(tensors)

    def _preview(self, medium: Medium, measure: Measure) -> Previews:
        footage = Footage(Timing(measure.height, measure.width, measure.frames, rate=2.0))
        blank = self.blank_of_shape(footage, self._blank_device)
        grids = self.ask_about([blank], is_sampled=True).features.get("video_grid_thw")
        size = size_of_grid({"image_grid_thw": grids}, self._setting("patch_size"))
        view = whole_view(size or Size(measure.height, measure.width))
        return [shown_in(view, frame) for frame in medium.pixels()]


def _size_of(timing: Timing) -> Size:
    return Size(timing.height, timing.width)


def _video_metadata(timing: Timing, frame_numbers: Sequence[int]) -> object:
    return _shared_metadata_type()(
        timing.frame_count,
        fps=timing.rate,
        width=timing.width,
        height=timing.height,
        duration=timing.frame_count / timing.rate,
        frames_indices=list(frame_numbers),
    )


@functools.cache
def _shared_metadata_type() -> type:
    """Returns a `VideoMetadata` that is never copied.

    A processor copies its arguments, so some would note their chosen frames where we cannot see them.
    """
    from transformers.video_utils import VideoMetadata

    return type("VideoMetadata", (VideoMetadata,), {"__deepcopy__": lambda self, memo: self})
