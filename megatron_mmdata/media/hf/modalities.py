"""This module has the modalities for pictures, video and sound that go to a Transformers processor.

Indexing must know what stands for each item without processing it. So the processor is asked about a blank of the
item's shape, and its answers are remembered.
"""

import bisect
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import PIL.Image
import torch

from ...errors import RecipeError
from ...formats.records import Bad, Blob
from ..base import Measure, Modality, Pattern, Previews, StoredItem, Tensors
from ..decode import (
    Augment,
    Pixels,
    Size,
    Timing,
    augment_frames,
    augment_picture,
    count_samples,
    decode_picture,
    decode_sound,
    open_clip,
    size_of,
    upright_size,
)
from ..tiler import stretched
from .fast_paths import MIN_SIDE, TILES, FastPath
from .processor import Medium, Output, Processor, Unsupported

MAX_CACHED_PATTERNS = 4096
MAX_CACHED_SIZES = 16384
MAX_CACHED_TIMINGS = 256

Shape = TypeVar("Shape")
"""The Size of a picture, the Timing of a video, or the number of samples of a sound."""


class _SkipInPlaceArithmetic(torch.overrides.TorchFunctionMode):
    """This mode skips in-place arithmetic on the device `meta`. It changes no shape, and torch runs it in Python."""

    IN_PLACE = ("clamp_", "round_", "add_", "sub_", "mul_", "div_")

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if getattr(function, "__name__", "") in self.IN_PLACE and args[0].is_meta:
            return args[0]
        return function(*args, **(kwargs or {}))


class ProcessorModality(Modality, Generic[Shape]):
    """A ProcessorModality is a kind of media whose placeholders and tensors a Transformers processor decides."""

    values = ""  # The processor's tensors are already the model's, so nothing is finished.
    has_plain_placeholders = False
    probe_shapes: Sequence[Shape]
    """The shapes of the blanks from which we learn what the processor does."""

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        self.processor = processor
        self.mark = processor.marks.get(self.name)
        self.wrapped_mark = processor.wrapped_marks.get(self.name)
        self.index_settings = {"processor": processor.digest, "processor_kwargs": processor.options}
        self.decode_settings = {}
        self.pattern_of_expansion = functools.lru_cache(MAX_CACHED_PATTERNS)(processor.pattern)
        self._augment = augment
        # A tensor on the device `meta` has a shape and no values, so it costs nothing to resize.
        self._blank_device = "meta"

    def probe(self) -> list[Output]:
        """Runs the processor on the probes and returns its outputs. Raises whatever the processor raises."""
        outputs = [self.processor.run([[blank]], with_ids=True) for blank in self.probe_blanks()]
        if self.mark:
            counts = collections.Counter(self.pattern_of(outputs[0]).ids.tolist())
            self.token_id = counts.most_common(1)[0][0]
            if not self._works_on_meta(outputs[0]):
                self._blank_device = "cpu"
        return outputs

    def _works_on_meta(self, expected: Output) -> bool:
        try:
            return self.ask(self.probe_shapes[:1]).expansions == expected.expansions
        except Bad:
            return False

    def probe_blanks(self) -> list[Medium]:
        """Returns a blank with real values for each of the probes' shapes."""
        return [self.blank_of_shape(shape, "cpu") for shape in self.probe_shapes]

    def blank_of_shape(self, shape: Shape, device: str) -> Medium:
        """Returns a black picture, a black video or silence."""
        raise NotImplementedError

    def shape_of(self, measure: Measure) -> Shape:
        """Returns the shape of a blank that gets as many placeholders as an item with this measure."""
        raise NotImplementedError

    def blank(self, measure: Measure) -> Medium:
        """Returns what takes the place of an item that cannot be decoded."""
        return self.blank_of_shape(self.shape_of(measure), "cpu")

    def ask(self, shapes: Sequence[Shape]) -> Output:
        """Returns what the processor makes of one sample with blanks of these shapes. Raises Bad if it refuses them."""
        return self._ask_about([self.blank_of_shape(shape, self._blank_device) for shape in shapes])

    def _ask_about(self, blanks: Sequence[Medium]) -> Output:
        mode = _SkipInPlaceArithmetic() if self._blank_device == "meta" else contextlib.nullcontext()
        try:
            with mode:
                return self.processor.run([blanks])
        except (MemoryError, Unsupported):
            raise
        except Exception as error:  # Each processor has errors of its own.
            raise Bad(f"the processor refuses its {self.name} ({type(error).__name__}: {error})") from None

    def pattern_of(self, output: Output) -> Pattern:
        """Returns the pattern of the first item in an output."""
        return self.pattern_of_expansion(output.expansions[0][0])

    def measure(self, blob: Blob) -> Measure:
        return self.examine(blob)[0]

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        raise NotImplementedError

    def previews(self, tensors: Tensors, items: Sequence[StoredItem]) -> list[Previews]:
        """Returns each item as the processor gets it, because each processor lays out its tensors in its own way."""
        return [self._preview(item) for item in items]

    def _preview(self, item: StoredItem) -> Previews:
        try:
            pixels = self.decode(item.read(), item.measure, None).pixels()
        except Bad:
            return []
        return [PIL.Image.fromarray(frame) for frame in pixels.reshape(-1, *pixels.shape[-3:])]


class ProcessorImages(ProcessorModality[Size]):
    """ProcessorImages is the modality for a processor's pictures. Its measures have a picture's original size."""

    name = "image"
    values = TILES
    probe_shapes = (Size(300, 517), Size(641, 233), Size(61, 61))
    EXTREME_SIZES = (Size(2000, 3001), Size(2900, 300), Size(199, 1100))
    """A processor's own count of placeholders is trusted only if it is right for these sizes too."""

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
        self.fast_path: FastPath | None = None
        self._pattern_of_size = functools.lru_cache(MAX_CACHED_SIZES)(self._find_pattern)
        self._patterns_by_key: dict[Hashable, Pattern] = {}
        self._pattern_of_count: Callable[[int], Pattern] | None = None
        self._fixed_pattern: Pattern | None = None

    def use_fixed_placeholders(self, token_id: int, tokens: int) -> None:
        """Gives every picture the same placeholders, for an image processor that has no tokenizer to ask."""
        self.token_id = token_id
        self._fixed_pattern = Pattern(np.full(tokens, token_id, np.uint32))
        self.index_settings.update(token_id=token_id, tokens=tokens)

    def probe(self) -> list[Output]:
        outputs = super().probe()
        if self.mark:
            # A processor that cannot count its placeholders, in whatever way it fails, is asked about blanks instead.
            with contextlib.suppress(Exception):
                self._learn_to_count([self.pattern_of(output) for output in outputs])
        return outputs

    def _learn_to_count(self, probe_patterns: list[Pattern]) -> None:
        """Finds out whether the processor's count of placeholders is enough to give a picture's pattern.

        Nearly all processors write one run of placeholders, and count it far faster than they process a blank.
        """
        model = probe_patterns[0]
        run = np.flatnonzero(model.ids == self.token_id)
        before = model.ids[: run[0]]
        after = model.ids[run[-1] + 1 :]
        # Some counts include the tokens around the run.
        surplus = self._count_tokens(self.probe_shapes[0]) - len(run)

        @functools.lru_cache(MAX_CACHED_PATTERNS)
        def pattern_of_count(count: int) -> Pattern:
            placeholders = np.full(count - surplus, self.token_id, np.uint32)
            return model._replace(ids=np.concatenate([before, placeholders, after]))

        guesses = [pattern_of_count(self._count_tokens(size)) for size in (*self.probe_shapes, *self.EXTREME_SIZES)]
        truths = probe_patterns + [self.pattern_of(self.ask([size])) for size in self.EXTREME_SIZES]
        if all(_is_same_pattern(guess, truth) for guess, truth in zip(guesses, truths, strict=True)):
            self._pattern_of_count = pattern_of_count

    def _count_tokens(self, size: Size) -> int:
        counts = self.processor.inner._get_num_multimodal_tokens([list(size)], **self.processor.options)
        return int(counts.num_image_tokens[0])

    def blank_of_shape(self, shape: Size, device: str) -> Medium:
        return Medium(self.name, torch.zeros((3, *shape), dtype=torch.uint8, device=device))

    def shape_of(self, measure: Measure) -> Size:
        return Size(measure.height, measure.width)

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        size = upright_size(blob)
        pattern = self._pattern_of_size(size)
        return Measure(len(pattern.ids), size.height, size.width), pattern

    def _find_pattern(self, size: Size) -> Pattern:
        """Returns the pattern for a picture of this size, in the cheapest way that is known to be right."""
        if self._fixed_pattern:
            return self._fixed_pattern
        if min(size) < MIN_SIDE:
            return self.pattern_of(self.ask([size]))
        key = self.fast_path.pattern_key(size) if self.fast_path else None
        if key in self._patterns_by_key:
            return self._patterns_by_key[key]
        pattern = self._counted_pattern(size) or self.pattern_of(self.ask([size]))
        if key is not None and len(self._patterns_by_key) < MAX_CACHED_PATTERNS:
            self._patterns_by_key[key] = pattern
        return pattern

    def _counted_pattern(self, size: Size) -> Pattern | None:
        if self._pattern_of_count is None:
            return None
        try:
            return self._pattern_of_count(self._count_tokens(size))
        except Exception:  # Asking about a blank will show why.
            return None

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        size = self.shape_of(measure)
        pixels = decode_picture(data)
        if size_of(pixels) != size:
            raise Bad("its picture is not of the size that its header gave")
        if self._augment and seed is not None:
            # The placeholders in the index are for the original size.
            pixels = stretched(augment_picture(self._augment, pixels, seed), size)
        return Medium.of_picture(pixels)

    def finish(self, tensors: Tensors) -> Tensors:
        assert self.fast_path  # Only a fast path makes compact tiles.
        return self.fast_path.finish(tensors)


def _is_same_pattern(one: Pattern, other: Pattern) -> bool:
    return np.array_equal(one.ids, other.ids) and one.lead == other.lead and one.trail == other.trail


class _Sampling(NamedTuple):
    """A _Sampling has the frames that the processor chooses from a video, and the pattern that it writes for them."""

    frame_numbers: list[int]
    pattern: Pattern


class ProcessorVideos(ProcessorModality[Timing]):
    """ProcessorVideos is the modality for a processor's videos. Only the frames that it chooses are decoded."""

    name = "video"
    probe_shapes = (Timing(height=120, width=160, frame_count=40, rate=10.0),)

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
        self._sampling_of = functools.lru_cache(MAX_CACHED_TIMINGS)(self._find_sampling)
        self.has_positions = True
        """This is false if the positions would be a guess. The processor may still be used for pictures."""

    def _require_positions(self) -> None:
        if not self.has_positions:
            raise RecipeError(
                f"{self.processor.name} has no config.json, on which the positions of a video depend. "
                "Put the model's config.json beside it."
            )

    def blank_of_shape(self, shape: Timing, device: str) -> Medium:
        black = torch.zeros((), dtype=torch.uint8, device=device)
        frames = black.expand(shape.frame_count, 3, shape.height, shape.width)
        return Medium(self.name, frames, _video_metadata(shape, range(shape.frame_count)))

    def shape_of(self, measure: Measure) -> Timing:
        return Timing(measure.height, measure.width, measure.frames, rate=2.0)

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        self._require_positions()
        with open_clip(blob) as clip:
            timing = clip.timing()
        sampling = self._sampling_of(timing)
        return _measure_of_video(timing, sampling), sampling.pattern

    def _find_sampling(self, timing: Timing) -> _Sampling:
        """Asks the processor about a blank video. It notes the frames that it chooses in the video's metadata."""
        blank = self.blank_of_shape(timing, self._blank_device)
        output = self._ask_about([blank])
        return _Sampling([int(number) for number in blank.metadata.frames_indices], self.pattern_of(output))

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        self._require_positions()
        with open_clip(Blob.of(data)) as clip:
            timing = clip.timing()
            sampling = self._sampling_of(timing)
            if _measure_of_video(timing, sampling) != measure._replace(bucket=0):
                raise Bad("its video is not the one that was indexed")
            size = Size(timing.height, timing.width)
            frames: Pixels = np.stack([stretched(frame, size) for frame in clip.frames(sampling.frame_numbers)])
        if self._augment and seed is not None:
            frames = np.stack([stretched(frame, size) for frame in augment_frames(self._augment, frames, seed)])
        metadata = _video_metadata(timing, sampling.frame_numbers)
        return Medium(self.name, torch.from_numpy(frames).permute(0, 3, 1, 2), metadata)


def _measure_of_video(timing: Timing, sampling: _Sampling) -> Measure:
    return Measure(len(sampling.pattern.ids), timing.height, timing.width, len(sampling.frame_numbers))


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


class _KnownLength(NamedTuple):
    """A _KnownLength is a length of sound that the processor has been asked about, with its answer."""

    samples: int
    expansion: str


class ProcessorSounds(ProcessorModality[int]):
    """ProcessorSounds is the modality for a processor's audio. Its measures count samples as their `frames`."""

    name = "audio"
    probe_shapes = (19_997, 50_001)

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
        extractor = processor.parts[self.name]
        self._rate = int(extractor.sampling_rate)
        self._window: int | None = getattr(extractor, "n_samples", None)
        self._known: list[_KnownLength] = []  # This is kept in order.
        self._lock = threading.Lock()

    def blank_of_shape(self, shape: int, device: str) -> Medium:
        return Medium(self.name, np.zeros(shape, np.float32))

    def shape_of(self, measure: Measure) -> int:
        return measure.frames

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        samples = count_samples(blob, self._rate)
        window = self._window
        if window and samples > window and self._expansion_for(2 * window) == self._expansion_for(window):
            raise Bad(f"its audio is longer than the {window / self._rate:g} seconds at which the processor cuts")
        expansion = self._expansion_for(samples)
        try:
            pattern = self.pattern_of_expansion(expansion)
        except Unsupported:  # The mark has expanded to no special token at all.
            pattern = None
        if pattern is None or self.token_id not in pattern.ids:
            raise Bad("its audio is too short for one token")
        return Measure(len(pattern.ids), frames=samples), pattern

    def _expansion_for(self, samples: int) -> str:
        """Returns what the mark of a sound of this length becomes.

        A longer sound never has fewer tokens. So if the known lengths on both sides agree, the processor is not asked.
        """
        with self._lock:
            index = bisect.bisect_left(self._known, (samples, ""))
            shorter = self._known[index - 1] if index > 0 else None
            longer = self._known[index] if index < len(self._known) else None
        if longer and longer.samples == samples:
            return longer.expansion
        if shorter and longer and shorter.expansion == longer.expansion:
            return longer.expansion

        expansion = self.ask([samples]).expansions[0][0]
        for neighbour in (shorter, longer):
            if neighbour and neighbour.expansion == expansion:
                expansion = neighbour.expansion  # Expansions are long, so equal ones share one string.
        with self._lock:
            if len(self._known) < MAX_CACHED_SIZES:
                bisect.insort(self._known, _KnownLength(samples, expansion))
        return expansion

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        samples = decode_sound(data, self._rate)
        if len(samples) != measure.frames:
            raise Bad("its audio is not as long as its header gave")
        return Medium(self.name, samples)

    def _preview(self, item: StoredItem) -> Previews:
        return []
