"""Pictures, video and sound as a Transformers processor wants them. It is asked about blanks of their size."""

import bisect
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
import PIL.Image
import torch

from ..formats.records import Bad, Blob
from . import pixels
from .audio import count_samples, samples_of
from .base import Measure, Modality, Pattern, Tensors
from .clips import Timing, augmented, open_clip
from .processor import Medium, Output, Processor, Unsupported
from .twins import LEAST_SIDE, Twin

MOST_REMEMBERED = 4096


class _ShapesOnly(torch.overrides.TorchFunctionMode):
    """On the device `meta`, torch works out arithmetic in Python. That in place changes no shape, so it is skipped."""

    IN_PLACE = ("clamp_", "round_", "add_", "sub_", "mul_", "div_")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in self.IN_PLACE and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs or {})


class Processed(Modality):
    values = ""
    has_plain_placeholders = False
    probes: ClassVar[tuple[Any, ...]]
    """The shapes of the blanks from which we learn what the processor does."""

    def __init__(self, processor: Processor, augment: Callable[..., Any] | None) -> None:
        self.processor, self._augment = processor, augment
        self.mark, self.wrapped_mark = processor.marks.get(self.name), processor.wrapped.get(self.name)
        self.index_settings = {"processor": processor.digest, "processor_kwargs": processor.options}
        self.decode_settings = {}
        self.pattern_of_text = functools.lru_cache(MOST_REMEMBERED)(processor.pattern)
        self._device = "meta"

    def learn(self) -> list[Output]:
        """Raises whatever the processor does if it cannot take this kind of media."""
        outputs = [self.processor.run([[self.stub(shape, "cpu")]], ids=True) for shape in self.probes]
        if self.mark:
            self.token_id = collections.Counter(self.pattern_of(outputs[0]).ids.tolist()).most_common(1)[0][0]
            try:  # a tensor on the device `meta` has a shape and no values, and so costs nothing to resize
                if self.ask([self.probes[0]]).texts != outputs[0].texts:
                    self._device = "cpu"
            except Bad:
                self._device = "cpu"
        return outputs

    def stub(self, shape: Any, device: str) -> Medium:
        raise NotImplementedError

    def shape_of(self, measure: Measure) -> Any:
        """Enough of it for a `stub` that has as many placeholders."""
        raise NotImplementedError

    def ask(self, shapes: Sequence[Any]) -> Output:
        """About a sample with media of these shapes."""
        return self._ask([self.stub(shape, self._device) for shape in shapes])

    def _ask(self, stubs: Sequence[Medium]) -> Output:
        try:
            with _ShapesOnly() if self._device == "meta" else contextlib.nullcontext():
                return self.processor.run([stubs])
        except (MemoryError, Unsupported):
            raise
        except Exception as error:  # each processor has errors of its own
            raise Bad(f"the processor refuses its {self.name} ({type(error).__name__}: {error})") from None

    def pattern_of(self, output: Output) -> Pattern:
        return self.pattern_of_text(output.texts[0][0])

    def blank(self, measure: Measure) -> Medium:
        return self.stub(self.shape_of(measure), "cpu")

    def preview(self, medium: Medium) -> list[PIL.Image.Image]:
        """For a person to look at."""
        frames = medium.value.reshape(-1, *medium.value.shape[-3:]) if self.name != "audio" else []
        return [PIL.Image.fromarray(frame.permute(1, 2, 0).contiguous().numpy()) for frame in frames]


class ProcessedImages(Processed):
    name, values = "image", "tiles"
    probes = ((300, 517), (641, 233), (61, 61))
    twin: Twin | None = None

    def __init__(self, processor: Processor, augment: Callable[..., Any] | None) -> None:
        super().__init__(processor, augment)
        self.pattern_of_size = functools.lru_cache(MOST_REMEMBERED * 4)(self._pattern_of_size)
        self._by_layout: dict[Hashable, Pattern] = {}
        self._by_count: Callable[[int], Pattern] | None = None
        self._fixed: Pattern | None = None

    def fix(self, token_id: int, tokens: int) -> None:
        """For a bare image processor, which says nothing of tokens."""
        self.token_id, self._fixed = token_id, Pattern(np.full(tokens, token_id, np.uint32))
        self.index_settings |= {"token_id": token_id, "tokens": tokens}

    def learn(self) -> list[Output]:
        outputs = super().learn()
        if self.mark:
            self._learn_counts([self.pattern_of(each) for each in outputs])
        return outputs

    def _learn_counts(self, patterns: list[Pattern]) -> None:
        """Most write one run of placeholders, and can work out its length far faster than they can take a blank."""
        ids, run = patterns[0].ids, np.flatnonzero(patterns[0].ids == self.token_id)
        try:
            counts = [self._counted(shape) for shape in self.probes]
        except Exception:  # it cannot
            return

        @functools.lru_cache(MOST_REMEMBERED)
        def by_count(count: int) -> Pattern:
            middle = np.full(len(run) + count - counts[0], self.token_id, np.uint32)
            return patterns[0]._replace(ids=np.concatenate([ids[: run[0]], middle, ids[run[-1] + 1 :]]))

        shapes = [(2000, 3001), (2900, 300), (199, 1100)]
        try:
            patterns += [self.pattern_of(self.ask([shape])) for shape in shapes]
            counts += map(self._counted, shapes)
            guesses = list(map(by_count, counts))
        except Exception:
            return
        if all(np.array_equal(a.ids, b.ids) and a[1:] == b[1:] for a, b in zip(guesses, patterns, strict=True)):
            self._by_count = by_count

    def _counted(self, size: tuple[int, int]) -> int:
        options = self.processor.options
        return int(self.processor.inner._get_num_multimodal_tokens([list(size)], **options).num_image_tokens[0])

    def stub(self, shape: tuple[int, int], device: str) -> Medium:
        return Medium(self.name, torch.zeros((3, *shape), dtype=torch.uint8, device=device))

    def shape_of(self, measure: Measure) -> tuple[int, int]:
        return measure.height, measure.width

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        pattern = self.pattern_of_size(size := pixels.upright_size(blob))
        return Measure(len(pattern.ids), *size), pattern

    def _pattern_of_size(self, size: tuple[int, int]) -> Pattern:
        if self._fixed:
            return self._fixed
        layout = self.twin.layout(size) if self.twin and min(size) >= LEAST_SIDE else None
        if layout is not None and (known := self._by_layout.get(layout)):
            return known
        try:
            pattern = self._by_count(self._counted(size)) if self._by_count and min(size) >= LEAST_SIDE else None
        except Exception:  # a blank shows why
            pattern = None
        pattern = pattern or self.pattern_of(self.ask([size]))
        if layout is not None and len(self._by_layout) < MOST_REMEMBERED:
            self._by_layout[layout] = pattern
        return pattern

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        decoded = pixels.decode(data)
        if decoded.shape[:2] != self.shape_of(measure):
            raise Bad("its picture is not of the size that its header gave")
        if self._augment and seed is not None:
            decoded = pixels.stretched(pixels.augmented(self._augment, decoded, seed), self.shape_of(measure))
        return Medium(self.name, torch.from_numpy(np.ascontiguousarray(decoded)).permute(2, 0, 1))

    def finish(self, joined: Tensors) -> Tensors:
        assert self.twin
        return self.twin.finish(joined)


class ProcessedVideos(Processed):
    name = "video"
    probes = (Timing(120, 160, 40, 10.0),)

    def __init__(self, processor: Processor, augment: Callable[..., Any] | None) -> None:
        super().__init__(processor, augment)
        self._asked = functools.lru_cache(MOST_REMEMBERED // 16)(self._frames_and_pattern)

    def stub(self, shape: Timing, device: str) -> Medium:
        frames = torch.zeros((), dtype=torch.uint8, device=device).expand(shape.count, 3, shape.height, shape.width)
        return Medium(self.name, frames, _metadata(shape, list(range(shape.count))))

    def shape_of(self, measure: Measure) -> Timing:
        return Timing(measure.height, measure.width, measure.frames, 2.0)

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        with open_clip(blob) as clip:
            timing = clip.timing()
        frames, pattern = self._asked(timing)
        return Measure(len(pattern.ids), timing.height, timing.width, len(frames)), pattern

    def _frames_and_pattern(self, timing: Timing) -> tuple[list[int], Pattern]:
        """The processor picks its frames itself, and notes them in the metadata."""
        output = self._ask([stub := self.stub(timing, self._device)])
        return list(map(int, stub.metadata.frames_indices)), self.pattern_of(output)

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        with open_clip(Blob.of(data)) as clip:
            timing = clip.timing()
            numbers, pattern = self._asked(timing)
            if (len(pattern.ids), timing.height, timing.width, len(numbers)) != measure[:4]:
                raise Bad("its video is not the one that was indexed")
            frames = np.stack([pixels.stretched(each, timing[:2]) for each in clip.frames(numbers)])
        if self._augment and seed is not None:
            frames = np.stack([pixels.stretched(each, timing[:2]) for each in augmented(self._augment, frames, seed)])
        return Medium(self.name, torch.from_numpy(frames).permute(0, 3, 1, 2), _metadata(timing, list(numbers)))


def _metadata(timing: Timing, frames: list[int]) -> Any:
    height, width, count, rate = timing
    return _shared_metadata()(count, fps=rate, width=width, height=height, duration=count / rate, frames_indices=frames)


@functools.cache
def _shared_metadata() -> Any:
    """A processor copies its arguments, and some keep from us what they note in them."""
    from transformers.video_utils import VideoMetadata

    return type("VideoMetadata", (VideoMetadata,), {"__deepcopy__": lambda self, _: self})


class ProcessedSounds(Processed):
    name = "audio"
    probes = (19_997, 50_001)

    def __init__(self, processor: Processor, augment: Callable[..., Any] | None) -> None:
        super().__init__(processor, augment)
        part = processor.parts[self.name]
        self._rate, self._window = int(part.sampling_rate), getattr(part, "n_samples", None)
        self._known: list[tuple[int, str]] = []
        self._lock = threading.Lock()

    def stub(self, shape: int, device: str) -> Medium:
        return Medium(self.name, np.zeros(shape, np.float32))

    def shape_of(self, measure: Measure) -> int:
        return measure.frames

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        count = count_samples(blob, self._rate)
        if self._window and count > self._window and self._text(2 * self._window) == self._text(self._window):
            raise Bad(f"its audio is longer than the {self._window / self._rate:g} seconds at which the processor cuts")
        if not (text := self._text(count)) or self.token_id not in (pattern := self._pattern_or_none(text)).ids:
            raise Bad("its audio is too short for one token")
        return Measure(len(pattern.ids), frames=count), pattern

    def _pattern_or_none(self, text: str) -> Pattern:
        try:
            return self.pattern_of_text(text)
        except Unsupported:
            return Pattern(np.empty(0, np.uint32))

    def _text(self, count: int) -> str:
        """A longer sound never has fewer tokens, so one between two that are alike is like them."""
        with self._lock:
            place = bisect.bisect_left(self._known, (count, ""))
            near = self._known[max(0, place - 1) : place + 1]
        if near and (near[-1][0] == count or (near[0][0] < count < near[-1][0] and near[0][1] == near[-1][1])):
            return near[-1][1]
        text = self.ask([count]).texts[0][0]
        with self._lock:
            if len(self._known) < 4 * MOST_REMEMBERED:
                bisect.insort(self._known, (count, next((each for _, each in near if each == text), text)))
        return text

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Medium:
        if len(samples := samples_of(data, self._rate)) != measure.frames:
            raise Bad("its audio is not as long as its header gave")
        return Medium(self.name, samples)
