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
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...formats.records import Bad, Blob
from ...recipe.sections import Source
from ..base import Measure, Modality, Pattern, Previews, StoredItem, Tensors, View
from ..blobs import MediaData
from ..budget import KEYWORD_GROUPS
from ..clips import Timing, augment_frames, open_clip
from ..decode import (
    Augment,
    Pixels,
    Size,
    augment_picture,
    decode_picture,
    size_of,
    upright_size,
)
from ..sound import Samples, count_samples, decode_sound, fitted_to_index, sound_of_video
from ..tiler import stretched
from .fast_paths import MIN_SIDE, TILES, FastPath
from .keywords import Keywords
from .processor import Medium, Output, Processor, Unsupported
from .views import Fit, find_fit, fitted_view, only_picture, shown_in, size_of_grid, whole_view

MAX_CACHED_PATTERNS = 4096
MAX_CACHED_SIZES = 16384
MAX_CACHED_TIMINGS = 256
PROBE_FRAMES = 12
MIN_HEARD_SECONDS = 0.1

Shape = TypeVar("Shape")
"""The Size of a picture, the Footage of a video, or the number of samples of a sound."""


class _SkipInPlaceArithmetic(torch.overrides.TorchFunctionMode):
    """This mode skips in-place arithmetic on the device `meta`. It changes no shape, and torch runs it in Python."""

    IN_PLACE = ("clamp_", "round_", "add_", "sub_", "mul_", "div_")

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if getattr(function, "__name__", "") in self.IN_PLACE and args[0].is_meta:
            return args[0]
        return function(*args, **(kwargs or {}))


class OwnGroup(Protocol):
    """An OwnGroup is what a modality needs of its ProcessorGroup."""

    modalities: dict[str, "AnyModality"]

    def for_keywords(self, keywords: Keywords) -> "OwnGroup":
        """Returns the group for a source whose own `processor_kwargs` are these."""

    def ignores_company(self, kind: str) -> bool:
        """Returns whether an item of this kind has the same tokens whatever else its sample has."""


class ProcessorModality(Modality, Generic[Shape]):
    """A ProcessorModality is a kind of media whose placeholders and tensors a Transformers processor decides."""

    values = ""  # The processor's tensors are already the model's, so nothing is finished.
    has_plain_placeholders = False
    probe_shapes: Sequence[Shape]
    """The shapes of the items from which we learn what the processor does."""
    own_group: OwnGroup
    """The group that has the same keywords. For a source with keywords of its own, `group` is the recipe's."""

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        self.processor = processor
        self.mark = processor.marks.get(self.name)
        self.wrapped_mark = processor.wrapped_marks.get(self.name)
        self.index_settings = {"processor": processor.digest, "processor_kwargs": processor.options}
        self.decode_settings = {}
        self.corrections = {"processor": "items are numbered, videos are heard, and limits on frames hold"}
        self.pattern_of_expansion = functools.lru_cache(MAX_CACHED_PATTERNS)(processor.pattern)
        self._augment = augment
        # A tensor on the device `meta` has a shape and no values, so it costs nothing to resize.
        self._blank_device = "meta"
        self.refusal: str | None = None
        """The reason why no item of this kind can be used. The processor may still serve for other kinds."""
        self.count_rows = functools.lru_cache(MAX_CACHED_SIZES)(self._count_rows)

    def for_source(self, source: Source) -> Modality:
        if not source.processor_kwargs:
            return self
        return self.own_group.for_keywords(dict(source.processor_kwargs)).modalities[self.name]

    def refuse(self, reason: str) -> bool:
        """Has every item stop the run with this reason. Returns False if no text can even have the mark."""
        self.refusal = reason
        self.index_settings = {}  # No document depends on them.
        token_id = self.processor.tokenizer.get_added_vocab().get(self.mark) if self.mark else None
        self.token_id = token_id or 0
        return token_id is not None

    def probe_media(self) -> list[Medium]:
        """Returns an item of noise for each of the probes' shapes."""
        rng = np.random.default_rng(0)
        media = []
        for shape in self.probe_shapes:
            blank = self.blank_of_shape(shape, "cpu")
            noise = rng.integers(0, 256, blank.value.shape, np.uint8)
            value = torch.from_numpy(noise) if self.name != "audio" else noise.astype(np.float32) / 256 - 0.5
            media.append(blank._replace(value=value))
        return media

    def extreme_shapes(self) -> Sequence[Shape]:
        """Returns shapes on which any budget has an effect."""
        return self.probe_shapes

    def learn_from(self, probes: Sequence[Output]) -> None:
        """Finds the placeholder, and the cheapest blanks that stand for the probes. Raises Unsupported if none do."""
        counts = collections.Counter(self.pattern_of(probes[0]).ids.tolist())
        special_ids = set(self.processor.tokenizer.get_added_vocab().values())
        # The words among a small video's placeholders may outnumber them.
        self.token_id = max(counts, key=lambda token: (token in special_ids, counts[token]))
        with contextlib.suppress(Bad):
            if self.ask(self.probe_shapes[:1]).expansions == probes[0].expansions:
                return
        self._blank_device = "cpu"
        try:
            if self.ask(self.probe_shapes[:1]).expansions == probes[0].expansions:
                return
        except Bad as bad:
            raise Unsupported(f"for a blank, {bad.cause}") from None
        switches = [name for name in self.processor.keyword_table.of_kind[self.name] if "use_token_compression" in name]
        remedy = "".join(f". Add `processor_kwargs: {{{name}: false}}`" for name in switches)
        raise Unsupported(f"the number of its tokens depends on the content, which indexing does not decode{remedy}")

    def count_placeholders(self, expansion: str) -> int:
        """Returns the number of placeholders in what a mark has become."""
        return int((self.pattern_of_expansion(expansion).ids == self.token_id).sum())

    def _count_rows(self, measure: Measure) -> dict[str, int]:
        """Returns the number of rows that an item with this measure has in each of the processor's tensors."""
        blank = self.blank_of_shape(self.shape_of(measure), self._blank_device)
        features = self.ask_about([blank], is_sampled=True).media_features()
        return {name: len(value) for name, value in features.items() if getattr(value, "ndim", 0)}

    def has_sound(self, ids: NDArray[np.uint32]) -> bool:
        """Returns whether the item that has these ids is a video with its sound."""
        return False

    def blank_of_shape(self, shape: Shape, device: str) -> Medium:
        """Returns a black picture, a black video or silence."""
        raise NotImplementedError

    def shape_of(self, measure: Measure) -> Shape:
        """Returns the shape of a blank that gets as many placeholders as an item with this measure."""
        raise NotImplementedError

    def blank(self, measure: Measure) -> Medium:
        """Returns what takes the place of an item that cannot be decoded."""
        return self.blank_of_shape(self.shape_of(measure), "cpu")

    def blank_for(self, measure: Measure, blob: Blob) -> Medium:
        """Returns the cheapest blank for which the processor writes the same text as for an item."""
        return self.blank_of_shape(self.shape_of(measure), self._blank_device)

    def ask(self, shapes: Sequence[Shape], processor: Processor | None = None) -> Output:
        """Returns what the processor makes of one sample with blanks of these shapes. Raises Bad if it refuses them."""
        return self.ask_about([self.blank_of_shape(shape, self._blank_device) for shape in shapes], processor)

    def ask_about(
        self, blanks: Sequence[Medium], processor: Processor | None = None, is_sampled: bool = False
    ) -> Output:
        """Does the same as `ask` for blanks that have been made already."""
        mode = _SkipInPlaceArithmetic() if self._blank_device == "meta" else contextlib.nullcontext()
        try:
            with mode:
                return (processor or self.processor).run([blanks], is_sampled=is_sampled)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:  # Each processor has errors of its own.
            raise Bad(f"the processor refuses its {self.name} ({type(error).__name__}: {error})") from None

    def pattern_of(self, output: Output) -> Pattern:
        """Returns the pattern of the first item in an output."""
        return self.pattern_of_expansion(output.expansions[0][0])

    def measure(self, blob: Blob) -> Measure:
        return self.examine(blob)[0]

    def examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        if self.refusal:
            raise Unsupported(self.refusal)
        return self._examine(blob)

    def _examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        raise NotImplementedError

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Medium:
        raise NotImplementedError

    def previews(self, tensors: Tensors, items: Sequence[StoredItem]) -> list[Previews]:
        """Decodes each item again, because each processor lays out its tensors in its own way."""
        previews: list[Previews] = []
        for item in items:
            try:
                previews.append(self._preview(self.decode(item.read(), item.measure, None), item.measure))
            except Bad:
                previews.append([])
        return previews

    def _preview(self, medium: Medium, measure: Measure) -> Previews:
        raise NotImplementedError

    def _setting(self, name: str) -> Any:
        """Returns the value that one of the processor's keywords has in our calls."""
        options = self.processor.call_options[KEYWORD_GROUPS[self.name]]
        return options.get(name, getattr(self.processor.parts[self.name], name, None))


AnyModality = ProcessorModality[Any]


class ProcessorImages(ProcessorModality[Size]):
    """ProcessorImages is the modality for a processor's pictures. Its measures have a picture's original size."""

    name = "image"
    values = TILES
    probe_shapes = (Size(300, 517), Size(1100, 620), Size(61, 61))  # Some processors tile only a large picture.
    EXTREME_SIZES = (Size(2000, 3001), Size(2900, 300), Size(199, 1100))
    """A processor's own count of placeholders is trusted only if it is right for these sizes too."""

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
        self.fast_path: FastPath | None = None
        self._pattern_of_size = functools.lru_cache(MAX_CACHED_SIZES)(self._find_pattern)
        self._view_of_size = functools.lru_cache(MAX_CACHED_SIZES)(self._find_view)
        self._patterns_by_key: dict[Hashable, Pattern] = {}
        self._pattern_of_count: Callable[[int], Pattern] | None = None
        self._fixed_pattern: Pattern | None = None

    def use_fixed_placeholders(self, token_id: int, tokens: int) -> None:
        """Gives every picture the same placeholders, for an image processor that has no tokenizer to ask."""
        self.token_id = token_id
        self._fixed_pattern = Pattern(np.full(tokens, token_id, np.uint32))
        self.index_settings.update(token_id=token_id, tokens=tokens)

    def extreme_shapes(self) -> Sequence[Size]:
        return (*self.probe_shapes, *self.EXTREME_SIZES[:2])

    def learn_from(self, probes: Sequence[Output]) -> None:
        super().learn_from(probes)
        # A processor that cannot count its placeholders, in whatever way it fails, is asked about blanks instead.
        with contextlib.suppress(Exception):
            self._learn_to_count([self.pattern_of(output) for output in probes])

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
        # Transformers documents this method for serving engines. Without it, the results are the same but come later.
        inner = self.processor.inner
        group = KEYWORD_GROUPS[self.name]
        options = self.processor.call_options[group]
        if options and not hasattr(inner, group):
            raise NotImplementedError("early versions would keep these keywords as the defaults of their class")
        counts = inner._get_num_multimodal_tokens([list(size)], **({group: dict(options)} if options else {}))
        return int(counts.num_image_tokens[0])

    def blank_of_shape(self, shape: Size, device: str) -> Medium:
        return Medium(self.name, torch.zeros((3, *shape), dtype=torch.uint8, device=device))

    def shape_of(self, measure: Measure) -> Size:
        return Size(measure.height, measure.width)

    def _examine(self, blob: Blob) -> tuple[Measure, Pattern]:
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

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Medium:
        size = self.shape_of(measure)
        pixels = decode_picture(data)
        if size_of(pixels) != size:
            raise Bad("its picture is not of the size that its header gave")
        if self._augment and seed is not None:
            # The placeholders in the index are for the original size.
            pixels = stretched(augment_picture(self._augment, pixels, seed), size)
        return Medium.of_picture(pixels)

    def view(self, size: tuple[int, int], measure: Measure) -> View:
        return self._view_of_size(Size(*size))

    def _find_view(self, size: Size) -> View:
        """Returns the view of a picture. That of a picture which is cut into tiles is the whole of it."""
        if self.fast_path and min(size) >= MIN_SIDE:
            return self.fast_path.view(size)
        features = self.ask([size]).features
        grid = size_of_grid(features, self._setting("patch_size"))
        if grid:
            return whole_view(grid)
        picture = only_picture(features)
        return whole_view(size) if picture is None else fitted_view(size, Size(*picture.shape[1:]), self._fit)

    @functools.cached_property
    def _fit(self) -> Fit:
        return find_fit(self.processor)

    def _preview(self, medium: Medium, measure: Measure) -> Previews:
        return [shown_in(self._view_of_size(self.shape_of(measure)), medium.pixels())]

    def finish(self, tensors: Tensors) -> Tensors:
        assert self.fast_path  # Only a fast path makes compact tiles.
        return self.fast_path.finish(tensors)


def _is_same_pattern(one: Pattern, other: Pattern) -> bool:
    return np.array_equal(one.ids, other.ids) and one.lead == other.lead and one.trail == other.trail


class _Sampling(NamedTuple):
    """A _Sampling has the frames that the processor chooses from a video, and the pattern that it writes for them."""

    frame_numbers: list[int]
    pattern: Pattern


class Footage(NamedTuple):
    """A Footage is the shape of a video."""

    timing: Timing
    samples: int = 0
    """The length of the sound that the model hears with it."""


class ProcessorVideos(ProcessorModality[Footage]):
    """ProcessorVideos is the modality for a processor's videos. Only the frames that it chooses are decoded."""

    name = "video"

    def __init__(self, processor: Processor, augment: Augment | None) -> None:
        super().__init__(processor, augment)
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

    def hear_with(self, sounds: "ProcessorSounds") -> None:
        """Gives the processor the sound of each video that has any."""
        self._sounds = sounds
        self.carries = (sounds.name,)

    def has_sound(self, ids: NDArray[np.uint32]) -> bool:
        return self._sounds is not None and self._sounds.token_id in ids

    def extreme_shapes(self) -> Sequence[Footage]:
        frames = max(32, self.probe_shapes[0].timing.frame_count)
        return [Footage(Timing(240, 320, frames, 2.0 * (self._setting("fps") or 1)))]

    def blank_of_shape(self, shape: Footage, device: str) -> Medium:
        timing = shape.timing
        black = torch.zeros((), dtype=torch.uint8, device=device)
        frames = black.expand(timing.frame_count, 3, timing.height, timing.width)
        silence = np.zeros(shape.samples, np.float32) if shape.samples else None
        return Medium(self.name, frames, _video_metadata(timing, range(timing.frame_count)), silence)

    def shape_of(self, measure: Measure) -> Footage:
        return Footage(Timing(measure.height, measure.width, measure.frames, rate=2.0))

    def blank(self, measure: Measure) -> Medium:
        footage = self.shape_of(measure)
        if self._sounds:
            footage = footage._replace(samples=self._samples_heard_in(measure, self._sounds))
        return self.blank_of_shape(footage, "cpu")._replace(is_stand_in=True)

    def _samples_heard_in(self, measure: Measure, sounds: "ProcessorSounds") -> int:
        """Returns a length of sound that gives a video as many tokens as the index has, or 0 if it is silent."""

        def count_tokens(samples: int) -> int:
            blank = self.blank_of_shape(self.shape_of(measure)._replace(samples=samples), self._blank_device)
            return len(self.pattern_of(self.ask_about([blank], is_sampled=True)).ids)

        longest = 0
        while count_tokens(longest) < measure.tokens:
            longest = 2 * longest or sounds.rate
        step = sounds.rate // 100
        lengths = range(step, longest + 1, step)
        return lengths[bisect.bisect_left(lengths, measure.tokens, key=count_tokens)] if longest else 0

    def blank_for(self, measure: Measure, blob: Blob) -> Medium:
        return self.blank_of_shape(self._footage_of(blob), self._blank_device)

    def _footage_of(self, blob: Blob) -> Footage:
        with open_clip(blob) as clip:
            timing = clip.timing()
        sound = self._sound_of(blob)
        return Footage(timing, 0 if sound is None else len(sound))

    def _sound_of(self, data: MediaData) -> Samples | None:
        """Returns the sound that the model hears with a video. One that is too short for a token counts as none."""
        if not self._sounds:
            return None
        sound = sound_of_video(data, self._sounds.rate)
        if sound is None or len(sound) < self._sounds.rate * MIN_HEARD_SECONDS:
            return None
        self._sounds.check_length(len(sound))
        return sound

    def _examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        footage = self._footage_of(blob)
        sampling = self._sampling_of(footage)
        return _measure_of_video(footage.timing, sampling), sampling.pattern

    def _find_sampling(self, footage: Footage) -> _Sampling:
        """Asks the processor about a blank video. It notes the frames that it chooses in the video's metadata."""
        blank = self.blank_of_shape(footage, self._blank_device)
        output = self.ask_about([blank])
        return _Sampling([int(number) for number in blank.metadata.frames_indices], self.pattern_of(output))

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Medium:
        if self.refusal:
            raise Unsupported(self.refusal)
        sound = self._sound_of(data)
        with open_clip(data) as clip:
            timing = clip.timing()
            sampling = self._sampling_of(Footage(timing, 0 if sound is None else len(sound)))
            found = _measure_of_video(timing, sampling)
            is_alone = self.own_group.ignores_company(self.name)
            if found != measure._replace(bucket=0, tokens=measure.tokens if is_alone else found.tokens):
                raise Bad("its video is not the one that was indexed")
            size = Size(timing.height, timing.width)
            numbers = sorted(set(sampling.frame_numbers))  # MiniCPM-V does not take its frames in order.
            decoded = dict(zip(numbers, (stretched(frame, size) for frame in clip.frames(numbers)), strict=True))
        frames: Pixels = np.stack([decoded[number] for number in sampling.frame_numbers])
        if self._augment and seed is not None:
            frames = np.stack([stretched(frame, size) for frame in augment_frames(self._augment, frames, seed)])
        metadata = _video_metadata(timing, sampling.frame_numbers)
        return Medium(self.name, torch.from_numpy(frames).permute(0, 3, 1, 2), metadata, sound)

    def _preview(self, medium: Medium, measure: Measure) -> Previews:
        blank = self.blank_of_shape(self.shape_of(measure), self._blank_device)
        grids = self.ask_about([blank], is_sampled=True).features.get("video_grid_thw")
        size = size_of_grid({"image_grid_thw": grids}, self._setting("patch_size"))
        view = whole_view(size or Size(measure.height, measure.width))
        return [shown_in(view, frame) for frame in medium.pixels()]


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
        self.rate = int(extractor.sampling_rate)
        self._window: int | None = getattr(extractor, "n_samples", None)
        self._known: list[_KnownLength] = []  # This is kept in order.
        self._lock = threading.Lock()

    def blank_of_shape(self, shape: int, device: str) -> Medium:
        return Medium(self.name, np.zeros(shape, np.float32))

    def shape_of(self, measure: Measure) -> int:
        return measure.frames

    def check_length(self, samples: int) -> None:
        """Raises Bad if the processor would cut a sound of this length."""
        window = self._window
        if window and samples > window and self._expansion_for(2 * window) == self._expansion_for(window):
            raise Bad(f"its audio is longer than the {window / self.rate:g} seconds at which the processor cuts")

    def _examine(self, blob: Blob) -> tuple[Measure, Pattern]:
        samples = count_samples(blob, self.rate, trusts_header=self.trusts_headers)
        self.check_length(samples)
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

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Medium:
        return Medium(self.name, fitted_to_index(decode_sound(data, self.rate), measure.frames, self.rate))

    def _preview(self, medium: Medium, measure: Measure) -> Previews:
        return []
