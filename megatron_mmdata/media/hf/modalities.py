"""This module has what all media that go to a Transformers processor share, and the modality for pictures.

Indexing must know what stands for each item without processing it. So the processor is asked about a blank of the
item's shape, and its answers are remembered.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...formats.records import Bad, Blob
from ...recipe.sections import Source
from ..base import TIED, Measure, MediaItem, Modality, Pattern, Previews, StoredItem, Tensors, View, decode_or_blank
from ..blobs import MediaData
from ..budget import KEYWORD_GROUPS
from ..decode import (
    Augment,
    Size,
    augment_picture,
    decode_picture,
    size_of,
    upright_size,
)
from ..tiler import stretched
from .fast_paths import MIN_SIDE, TILES, FastPath
from .keywords import Keywords
from .processor import Features, Medium, Output, Processor, Unsupported
from .views import Fit, find_fit, fitted_view, only_picture, shown_in, size_of_grid, whole_view

MAX_CACHED_PATTERNS = 4096
MAX_CACHED_SIZES = 16384

Shape = TypeVar("Shape")
"""The Size of a picture, the Footage of a video, or the number of samples of a sound."""


class OwnGroup(Protocol):
    """An OwnGroup is what a modality needs of its ProcessorGroup."""

    modalities: dict[str, "AnyModality"]

    def for_keywords(self, keywords: Keywords) -> "OwnGroup":
        """Returns the group for a source whose own `processor_kwargs` are these."""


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
        self.outline_names: set[str] = set()
        """The tensors that the model's positions depend on."""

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
        return self.noise_of_shapes(self.probe_shapes)

    def noise_of_shapes(self, shapes: Sequence[Shape]) -> list[Medium]:
        rng = np.random.default_rng(0)
        media = []
        for shape in shapes:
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

    def put_in_outline(self, names: set[str]) -> None:
        """Has `outline` give the tensors of these names, which the model's positions depend on."""
        self.outline_names = names
        values = self._outline_in(self.ask(self.probe_shapes[:1]).features).values()
        if any(getattr(value, "is_meta", False) for value in values):
            self._blank_device = "cpu"

    def outline(self, item: MediaItem) -> Features:
        """Returns the tensors of a picture or video that the model's positions depend on, from the index alone."""
        return {}

    def sound_lengths(self, ids: NDArray[np.uint32]) -> Features:
        """Returns what the model's positions need to know of the sound, if any, of an item that has these ids."""
        return {}

    def _outline_in(self, features: Features) -> Features:
        return {name: features[name] for name in self.outline_names}

    def has_sound(self, ids: NDArray[np.uint32]) -> bool:
        """Returns whether the item that has these ids is a video with its sound."""
        return False

    def blank_of_shape(self, shape: Shape, device: str) -> Medium:
        """Returns a black picture, a black video or silence."""
        raise NotImplementedError

    def shape_of(self, measure: Measure) -> Shape:
        """Returns the shape of a blank that gets as many placeholders as an item with this measure."""
        raise NotImplementedError

    def blank(self, item: MediaItem) -> Medium:
        """Returns what takes the place of an item that cannot be decoded."""
        return self.blank_of_shape(self.shape_of(item.measure), "cpu")

    def blank_for(self, measure: Measure, blob: Blob) -> Medium:
        """Returns the cheapest blank for which the processor writes the same text as for an item. It is sampled."""
        return self.blank_of_shape(self.shape_of(measure), self._blank_device)

    def ask(self, shapes: Sequence[Shape], processor: Processor | None = None) -> Output:
        """Returns what the processor makes of one sample with blanks of these shapes. Raises Bad if it refuses them."""
        return self.ask_about([self.blank_of_shape(shape, self._blank_device) for shape in shapes], processor)

    def ask_about(
        self, blanks: Sequence[Medium], processor: Processor | None = None, is_sampled: bool = False
    ) -> Output:
        """Does the same as `ask` for blanks that have been made already."""
        processor = processor or self.processor
        try:
            return processor.run([blanks], is_sampled=is_sampled, is_silent=self._blank_device == "meta")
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

    def decode_item(self, item: MediaItem, data: MediaData | None = None) -> Medium:
        """Decodes an item, or else marks it as bad and returns a blank. `data` is its bytes, if they have been read."""
        return decode_or_blank(item, self.decode, lambda measure: self.blank(item), data)

    def decode_all(self, items: Sequence[MediaItem], paints: bool) -> list[Medium]:
        """Does as `decode_item` for each of some items. With `paints`, videos become a fast path's tiles at once."""
        return [self.decode_item(item) for item in items]

    def check(self, items: Sequence[MediaItem]) -> None:
        """Marks as bad the items that cannot be decoded."""
        for item in items:
            self.decode_item(item)

    def is_augmented(self, item: MediaItem) -> bool:
        return self._augment is not None and item.seed is not None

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


def own_modality(modality: Modality) -> AnyModality:
    """Returns the modality of an item that is known to be a processor's."""
    assert isinstance(modality, ProcessorModality)
    return modality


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
        self._outline_of_sizes = functools.lru_cache(MAX_CACHED_SIZES)(self._find_outline)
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

    def outline(self, item: MediaItem) -> Features:
        return self.outline_together([item])

    def outline_together(self, items: Sequence[MediaItem]) -> Features:
        """Returns the outline of pictures that the processor gets as one sample."""
        return self._outline_of_sizes(*(self.shape_of(item.measure) for item in items))

    def _find_outline(self, *sizes: Size) -> Features:
        if not self.outline_names:
            return {}
        if self.fast_path and len(sizes) == 1 and self.fast_path.accepts([sizes]):
            return self._outline_in(self.fast_path.outline(sizes[0]))
        return self._outline_in(self.ask(sizes).features)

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


def outlines_of(items: Sequence[MediaItem]) -> list[Features]:
    """Returns the outline of each item of one document. The first of its tied pictures has that of them all."""
    tied = [item for item in items if item.modality.name == "image" and item.measure.bucket == TIED]
    outlines = []
    for item in items:
        modality = own_modality(item.modality)
        if tied and isinstance(modality, ProcessorImages):
            outlines.append(modality.outline_together(tied) if item is tied[0] else {})
        else:
            outlines.append(modality.outline(item))
    return outlines


def _is_same_pattern(one: Pattern, other: Pattern) -> bool:
    return np.array_equal(one.ids, other.ids) and one.lead == other.lead and one.trail == other.trail
