"""This module has the modality for sounds that go to a Transformers processor."""

import bisect
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.records import Bad, Blob
from ..base import Measure, Pattern, Previews
from ..blobs import MediaData
from ..decode import Augment
from ..sound import MAX_SAMPLES, count_samples, decode_sound, fitted_to_index
from .modalities import MAX_CACHED_SIZES, ProcessorModality
from .processor import Features, Medium, Output, Processor, Unsupported

MAX_SEARCH_STEPS = 100
ESTIMATED_STEPS = 8
"""After so many steps by its estimate, the search for a length halves its interval."""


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
        self._samples_per_placeholder = 1.0
        self._lengths_for = functools.lru_cache(MAX_CACHED_SIZES)(self._find_lengths)

    def learn_from(self, probes: Sequence[Output]) -> None:
        super().learn_from(probes)
        self._samples_per_placeholder = self.probe_shapes[-1] / self.count_placeholders(probes[-1].expansions[0][0])

    def blank_of_shape(self, shape: int, device: str) -> Medium:
        return Medium(self.name, np.zeros(shape, np.float32))

    def shape_of(self, measure: Measure) -> int:
        return measure.frames

    def sound_lengths(self, ids: NDArray[np.uint32]) -> Features:
        """Returns those of a sound with as many placeholders as `ids` have, which may be a video's.

        A model reads a sound's length only to count its tokens. Unlike the length, that count is in the index for
        every sound, whatever video it belongs to and whatever other sounds it was padded with.
        """
        return self._lengths_for(int((ids == self.token_id).sum()))

    def _find_lengths(self, placeholders: int) -> Features:
        samples = round(placeholders * self._samples_per_placeholder)
        too_few, too_many = 0, MAX_SAMPLES
        for step in range(MAX_SEARCH_STEPS):
            missing = placeholders - self.count_placeholders(self._expansion_for(samples))
            if not missing:
                # A mask has an entry for each frame of the padded sound. The model reads only its sum.
                masks = self._outline_in(self.ask([samples]).features)
                return {name: mask.sum(-1, keepdim=True) for name, mask in masks.items()}
            if missing > 0:
                too_few = samples
            else:
                too_many = samples
            # Near the goal the steps are single frames, since tokens need not be of one length.
            samples += missing * (self.rate // 100 if abs(missing) == 1 else round(self._samples_per_placeholder))
            # The estimate is far too large if the processor has cut the probe, as under a small `max_length`.
            if not too_few < samples < too_many or (step >= ESTIMATED_STEPS and too_many < MAX_SAMPLES):
                samples = (too_few + too_many) // 2
        raise Unsupported(f"{self.processor.name} gives no sound the {placeholders} placeholders that the index has.")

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
