"""This module has a Transformers processor make the tensors of a micro-batch.

Processors differ in how they must be called, and none of them says how. A ProcessorGroup finds that out at the start,
by running its processor on a few blanks, which we call probes.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import torch

from ...errors import DataError, RecipeError
from ...formats.records import Bad
from ...recipe.media import Audio, Image, Video
from ...recipe.specs import IndexSpec
from ...storage.hub import ModelFiles
from ..base import (
    TIED,
    Measure,
    MediaItem,
    Modality,
    ModalityGroup,
    Pattern,
    Tensors,
    TokenLayout,
    decode_or_blank,
    item_ids,
)
from ..decode import Augment
from .fast_paths import find_fast_path
from .modalities import ProcessorImages, ProcessorModality, ProcessorSounds, ProcessorVideos
from .processor import KEYWORD_GROUPS, Features, Keywords, Medium, Output, Processor, Unsupported, quiet
from .rope import find_rope

TEXT_FEATURES = ("input_ids", "attention_mask", "video_metadata")
TYPE_ID_FEATURES = ("token_type_ids", "mm_token_type_ids")
RECIPE_KEYS = {
    "image": ("processor", "min_pixels", "max_pixels", "augment"),
    "video": ("processor", "min_pixels", "max_pixels", "augment", "frames", "fps", "max_frames", "frame_rate"),
    "audio": ("processor",),
}
"""These keys of a recipe's sections have an effect under a processor. It decides all else itself."""
MAX_ITEMS_IN_MESSAGE = 8

AnyModality = ProcessorModality[Any]
Section = Image | Video | Audio


class _Decoded(NamedTuple):
    """A _Decoded is an item of a micro-batch, with what the processor gets for it."""

    item: MediaItem
    medium: Medium


@dataclass
class _TokenTypes:
    """A _TokenTypes has the values that a processor puts in one tensor of type ids."""

    of_text: int
    of_media: dict[int, int] = field(default_factory=dict)
    """The type of each id that occurs in the pattern of an item."""


class ProcessorGroup(ModalityGroup):
    """A ProcessorGroup holds the modalities of one processor, and calls it for their items."""

    def __init__(self, processor: Processor, wanted: Sequence[AnyModality], optional: Sequence[str]) -> None:
        """Probes the processor. A kind of media that is `optional` is left out if the processor fails on it."""
        self.processor = processor
        self.modalities: dict[str, AnyModality] = {}
        self._probes: dict[str, list[Output]] = {}
        self._token_types: dict[str, _TokenTypes] = {}
        self._batched_kinds: set[str] = set()
        """The kinds for which the processor takes samples of different sizes in one call."""

        with quiet():
            self._add_modalities(wanted, optional)
            images = self.modalities.get("image")
            self._images = images if isinstance(images, ProcessorImages) else None
            self._feature_names = {kind: set(_media_features(outputs[0])) for kind, outputs in self._probes.items()}
            self._ties_pictures = self._probe_ties()
            self._mixes_pictures_and_video = self._probe_mixing()
            self._fast_path = None
            if self._images:
                self._fast_path = self._images.fast_path = find_fast_path(processor, self._ties_pictures)

        self._rope = find_rope(processor)
        if self._rope and self._images and self._fast_path and self._fast_path.merge_size:
            self._rope.try_native_positions(self._probes["image"], self._images.token_id, self._fast_path.merge_size)
        videos = self.modalities.get("video")
        if self._rope and isinstance(videos, ProcessorVideos):
            videos.has_positions = self._rope.can_place_video
        self.positions_need_decoding = self._rope is not None
        self.adds_bos = self._probe_bos()

    # Probing

    def _add_modalities(self, wanted: Sequence[AnyModality], optional: Sequence[str]) -> None:
        """Probes each modality and keeps those that work. Raises Unsupported if a required one fails, or all do."""
        faults = []
        for modality in wanted:
            try:
                self._add_modality(modality)
            except Unsupported as fault:
                faults.append(self._refusal(modality, fault))
                if modality.name not in optional:
                    raise faults[0] from None
        if not self.modalities:
            raise faults[0]

    def _refusal(self, modality: AnyModality, fault: Unsupported) -> Unsupported:
        return Unsupported(
            f"{self.processor.name} cannot be used for {modality.name}: {fault}. "
            "The manual lists the processors that work."
        )

    def _add_modality(self, modality: AnyModality) -> None:
        outputs = self._probe_calling_convention(modality)
        if modality.mark:
            self._learn_token_types(modality, outputs)
            if not self._works_without_ids(modality, outputs[0]):
                self.processor.needs_ids = True
        if modality.name != "video":  # Few processors can stack videos of different lengths.
            with contextlib.suppress(Exception):
                self.processor.run([[blank] for blank in modality.probe_blanks()])
                self._batched_kinds.add(modality.name)
        modality.group = self
        self._probes[modality.name] = outputs
        self.modalities[modality.name] = modality

    def _probe_calling_convention(self, modality: AnyModality) -> list[Output]:
        """Returns the outputs for a modality's probes. Pictures are passed in each way in turn, until one works."""
        processor = self.processor
        if modality.name == "image":
            conventions = [(False, True), (False, False), (True, True), (True, False)]
        else:
            conventions = [(processor.needs_pillow, processor.nests_images)]
        for needs_pillow, nests_images in conventions:
            processor.needs_pillow = needs_pillow
            processor.nests_images = nests_images
            try:
                return modality.probe()
            except (Unsupported, MemoryError):
                raise
            except Exception as error:
                cause = f"it raises {type(error).__name__} on a blank ({error})"
        raise Unsupported(cause)

    def _learn_token_types(self, modality: AnyModality, outputs: list[Output]) -> None:
        """Notes the type ids that the processor gives a modality's tokens. Any other tensor per token is refused."""
        for output in outputs:
            ids = output.features["input_ids"][0].tolist()
            ids_of_media = set(modality.pattern_of(output).ids.tolist())
            for name, value in output.features.items():
                if name in TYPE_ID_FEATURES:
                    types = value[0].tolist()
                    known = self._token_types.setdefault(name, _TokenTypes(of_text=int(types[-1])))
                    for token, token_type in zip(ids, types, strict=True):
                        if token in ids_of_media:
                            known.of_media[token] = token_type
                elif name not in TEXT_FEATURES and all(_has_entry_per_token(each, name) for each in outputs):
                    raise Unsupported(f"its `{name}` has an entry for each token, and cannot be packed")

    def _works_without_ids(self, modality: AnyModality, expected: Output) -> bool:
        """Returns whether the first probe gives the same tensors when its text is not really tokenized."""
        try:
            output = self.processor.run([modality.probe_blanks()[:1]])
            torch.testing.assert_close(_media_features(output), _media_features(expected), rtol=0, atol=0)
        except Exception:
            return False
        return True

    def _probe_ties(self) -> bool:
        """Returns whether a picture's tokens depend on the other pictures of its sample, as in LLaVA-OneVision."""
        if not self._images or not self._images.mark:
            return False
        try:
            together = self._images.ask(self._images.probe_shapes[:2]).expansions[0]
        except Exception:  # A record with several pictures will then be bad, with the processor's reason.
            return True
        alone = [output.expansions[0][0] for output in self._probes["image"][:2]]
        return together != alone

    def _probe_mixing(self) -> bool:
        """Returns whether a sample may have both pictures and video. SmolVLM silently drops the pictures."""
        shared = self._feature_names.get("image", set()) & self._feature_names.get("video", set())
        if not shared:
            return True
        kinds = ("image", "video")
        alone = [self._probes[kind][0].features for kind in kinds]
        try:
            both = self.processor.run([[self.modalities[kind].probe_blanks()[0] for kind in kinds]]).features
            return all(both[name].numel() >= sum(features[name].numel() for features in alone) for name in shared)
        except Exception:
            return False

    def _probe_bos(self) -> bool:
        first_probe = next(iter(self._probes.values()))[0]
        ids = first_probe.features.get("input_ids")
        return ids is not None and int(ids[0, 0]) == getattr(self.processor.tokenizer, "bos_token_id", None)

    def written_tokens(self) -> dict[str, int]:
        """Returns the tokens that the processor wrote for the probes, with their ids."""
        ids: set[int] = set()
        for kind, modality in self.modalities.items():
            if modality.mark:
                for output in self._probes[kind]:
                    ids.update(modality.pattern_of(output).ids.tolist())
        return {self.processor.inner.tokenizer.convert_ids_to_tokens(token_id): token_id for token_id in sorted(ids)}

    # Indexing

    def measure_together(
        self, media: Sequence[tuple[Modality, Measure]], *, as_one: bool
    ) -> dict[int, tuple[Measure, Pattern]]:
        pictures = {index: measure for index, (modality, measure) in enumerate(media) if modality.name == "image"}
        has_video = any(modality.name == "video" for modality, _ in media)
        if pictures and has_video and not self._mixes_pictures_and_video:
            raise Bad("it has both pictures and video, which this processor cannot take in one sample")
        if not (self._ties_pictures and as_one and len(pictures) > 1):
            return {}

        images = self.modalities["image"]
        expansions = images.ask([images.shape_of(measure) for measure in pictures.values()]).expansions[0]
        changes = {}
        for (index, measure), expansion in zip(pictures.items(), expansions, strict=True):
            pattern = images.pattern_of_expansion(expansion)
            changes[index] = measure._replace(tokens=len(pattern.ids), bucket=TIED), pattern
        return changes

    # Loading

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        tensors = dict(self._empty_tensors)
        samples = self._samples_of(items)
        kinds = sorted({item.modality.name for item in items})
        if any(self._feature_names[a] & self._feature_names[b] for a, b in itertools.combinations(kinds, 2)):
            # Two kinds share a tensor, whose rows must stay in the order of the samples.
            tensors.update(self._joined([self._run([self._decode(sample)]) for sample in samples]))
            return tensors
        for kind in kinds:
            of_kind = [[item for item in sample if item.modality.name == kind] for sample in samples]
            tensors.update(self._load_kind(kind, [self._decode(sample) for sample in of_kind if sample]))
        return tensors

    def _samples_of(self, items: Sequence[MediaItem]) -> list[list[MediaItem]]:
        """Groups the items into the samples that the processor gets, in the way in which they were measured."""
        samples = []
        for of_document in _by_document(items).values():
            if self._ties_pictures and not any(item.measure.bucket == TIED for item in of_document):
                samples += [[item] for item in of_document]
            else:
                samples.append(of_document)
        return samples

    def _decode(self, sample: Sequence[MediaItem]) -> list[_Decoded]:
        decoded = []
        for item in sample:
            modality = self.modalities[item.modality.name]
            decoded.append(_Decoded(item, decode_or_blank(item, modality.decode, modality.blank)))
        return decoded

    def _load_kind(self, kind: str, samples: list[list[_Decoded]]) -> Features:
        """Returns the tensors of samples that have one kind of media, in as few calls as the processor allows."""
        if kind == "image" and self._fast_path:
            pictures = _media_in(samples)
            if self._fast_path.accepts(pictures):
                return self._fast_path.load(pictures)
        decoded = [each for sample in samples for each in sample]
        if kind in self._batched_kinds or any(each.item.measure.bucket == TIED for each in decoded):
            return self._run(samples)
        return self._joined([self._run([[each]]) for each in decoded])

    def _run(self, samples: list[list[_Decoded]]) -> Features:
        """Calls the processor once, and checks that it makes as many tokens for each item as the index has."""
        items = [each.item for sample in samples for each in sample]
        try:
            output = self.processor.run(_media_in(samples), is_sampled=True)
        except MemoryError:
            raise
        except Exception as error:
            described = "; ".join(item.describe() for item in items[:MAX_ITEMS_IN_MESSAGE])
            raise DataError(
                f"{self.processor.name} raised {type(error).__name__} ({error}) for a micro-batch with "
                f"{described}. Exclude the document that it cannot take."
            ) from error

        # An image processor without a tokenizer gives no expansions.
        for item, expansion in zip(items, itertools.chain(*output.expansions), strict=False):
            tokens = len(self.modalities[item.modality.name].pattern_of_expansion(expansion).ids)
            # A video is exempt, because a blank that takes its place has other timestamps.
            if tokens != item.measure.tokens and item.modality.name != "video":
                raise DataError(
                    f"{item.describe()} has {item.measure.tokens} tokens in the index, but {self.processor.name} now "
                    f"makes {tokens}. Use the Transformers that indexed it, or index it again in a new `index_dir`."
                )
        return _media_features(output)

    def _joined(self, calls: list[Features]) -> Features:
        """Joins the results of several calls into what one call would have given."""
        joined: Features = {}
        for name in dict.fromkeys(itertools.chain(*calls)):
            values = [features[name] for features in calls if name in features]
            are_arrays = all(hasattr(value, "shape") for value in values)
            if are_arrays and len({value.shape[1:] for value in values}) == 1:
                joined[name] = values[0] if len(values) == 1 else torch.cat(values)
            elif are_arrays and name in self._padded_features:
                joined[name] = torch.cat(_padded_alike(values))
            else:
                joined[name] = [row for value in values for row in value]
        return joined

    @functools.cached_property
    def _padded_features(self) -> set[str]:
        """The names of the tensors that the processor itself pads to the size of a call's largest sample."""
        shapes = defaultdict(set)
        for kind in self._batched_kinds:
            for output in self._probes[kind]:
                for name, value in _media_features(output).items():
                    if isinstance(value, torch.Tensor):
                        shapes[name].add(value.shape[1:])
        return {name for name, seen in shapes.items() if len(seen) > 1}

    @functools.cached_property
    def _empty_tensors(self) -> Tensors:
        """The processor's tensors with no rows, so that every micro-batch has the same names."""
        empty = {}
        for outputs in self._probes.values():
            for name, value in _media_features(outputs[0]).items():
                if getattr(value, "ndim", 0):
                    empty[name] = value.new_empty(0, *value.shape[1:])
        return empty

    def token_tensors(self, items: Sequence[MediaItem], layout: TokenLayout, loaded: Tensors) -> Tensors:
        type_ids = {name: _type_ids(types, items, layout) for name, types in self._token_types.items()}
        if self._rope is None:
            return type_ids
        positions = self._rope.positions(_by_document(items), layout, loaded, type_ids)
        return {**type_ids, "mrope_position_ids": positions}


def _by_document(items: Sequence[MediaItem]) -> dict[int, list[MediaItem]]:
    return {document: list(own) for document, own in itertools.groupby(items, lambda item: item.document)}


def _media_in(samples: list[list[_Decoded]]) -> list[list[Medium]]:
    return [[each.medium for each in sample] for sample in samples]


def _media_features(output: Output) -> Features:
    """Returns the features that describe the media, without those that describe the text."""
    return {name: value for name, value in output.features.items() if name not in TEXT_FEATURES + TYPE_ID_FEATURES}


def _has_entry_per_token(output: Output, name: str) -> bool:
    shape = getattr(output.features.get(name), "shape", ())
    return bool(shape[:2] == output.features["input_ids"].shape)


def _padded_alike(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Pads every axis but the first with zeros at its end, to the largest size that any of the tensors has."""
    largest = np.max([tensor.shape[1:] for tensor in tensors], axis=0)
    padded = []
    for tensor in tensors:
        gaps = []
        for gap in (largest - tensor.shape[1:])[::-1]:  # `pad` starts from the last axis.
            gaps += [0, int(gap)]
        padded.append(torch.nn.functional.pad(tensor, gaps))
    return padded


def _type_ids(types: _TokenTypes, items: Sequence[MediaItem], layout: TokenLayout) -> torch.Tensor:
    """Returns one tensor of type ids for a whole micro-batch."""
    values = np.full(layout.slots, types.of_text, np.int8)
    unlike_text = {token: value for token, value in types.of_media.items() if value != types.of_text}
    for item in items:
        ids = item_ids(item, layout)
        start = layout.first_slot(item.document) + item.position
        of_item = values[start : start + len(ids)]
        for token, value in unlike_text.items():
            of_item[ids == token] = value
    return torch.from_numpy(values)


# From the recipe to a ProcessorGroup

MODALITY_TYPES: dict[str, type[AnyModality]] = {
    "image": ProcessorImages,
    "video": ProcessorVideos,
    "audio": ProcessorSounds,
}


def open_group(
    files: ModelFiles,
    spec: IndexSpec,
    kinds: Sequence[str],
    augments: Mapping[str, Augment | None],
    image_token_id: Callable[[], int],
) -> ProcessorGroup:
    """Loads a processor, and returns the group of those `kinds` that it takes.

    `image_token_id` chooses the placeholder. It is called only for an image processor that has no tokenizer.
    """
    processor = Processor(files, spec.processor_kwargs)
    wanted: list[AnyModality] = []
    for kind in kinds:
        section: Section | None = getattr(spec, kind)
        if kind in processor.marks:
            modality = MODALITY_TYPES[kind](processor, augments.get(kind))
            _apply_section(modality, section, RECIPE_KEYS[kind])
            wanted.append(modality)
        elif kind == "image" and kind in processor.parts and not processor.marks:
            wanted.append(_images_without_tokenizer(processor, spec.image, augments.get(kind), image_token_id))
        elif section and _needs_processor(section):
            raise Unsupported(f"{processor.name} has no token for {kind}. Remove `{kind}`, or name another.")
    if not wanted:
        raise Unsupported(f"{processor.name} has no token for pictures, video or audio. Name another.")
    return ProcessorGroup(processor, wanted, optional=[kind for kind in kinds if not getattr(spec, kind)])


def _needs_processor(section: Section) -> bool:
    """Returns whether a section of the recipe relies on the processor, so that no built-in modality can serve it."""
    return bool(section.processor) or (isinstance(section, Video) and not section.has_size())


def _images_without_tokenizer(
    processor: Processor, section: Image | None, augment: Augment | None, token_id: Callable[[], int]
) -> ProcessorImages:
    """Returns the modality of an encoder's own image processor, for which the recipe gives the placeholders."""
    images = ProcessorImages(processor, augment)
    _apply_section(images, section, (*RECIPE_KEYS["image"], "tokens", "token_id"))
    if not section or not section.tokens:
        raise RecipeError(
            f"{processor.name} does not say which tokens stand for a picture. Name the processor of the whole "
            "model, or add `image.tokens`."
        )
    images.use_fixed_placeholders(token_id(), section.tokens)
    return images


def _apply_section(modality: AnyModality, section: Section | None, allowed_keys: Sequence[str]) -> None:
    """Passes the keys of a recipe's section on to the processor, and refuses those that would have no effect."""
    if section is None:
        return
    processor = modality.processor
    for key in fields(section):
        if key.name not in allowed_keys and getattr(section, key.name) != key.default:
            raise RecipeError(
                f"`{modality.name}.{key.name}` has no effect, since {processor.name} decides that. Remove it. The "
                "processor's own keywords go under `processor_kwargs`."
            )
    if isinstance(section, Audio):
        return

    keywords = _pixel_keywords(processor, modality.name, section)
    if isinstance(section, Video):
        keywords.update(_frame_keywords(processor, section))
        modality.frame_rate = section.rate_of_lists()
        modality.index_settings["frame_rate"] = modality.frame_rate
    if section.augment:
        modality.decode_settings["augment"] = section.augment
    if keywords:
        # This changes `options` in place, so the `index_settings` of all the processor's modalities have it.
        group = KEYWORD_GROUPS[modality.name]
        processor.options[group] = {**processor.options.get(group, {}), **keywords}


def _pixel_keywords(processor: Processor, kind: str, section: Image | Video) -> Keywords:
    """Returns the processor's keywords for `min_pixels` and `max_pixels`."""
    if not (section.min_pixels or section.max_pixels):
        return {}
    part = processor.parts[kind]
    if not hasattr(part, "merge_size") or not (part.size.shortest_edge and part.size.longest_edge):
        raise RecipeError(
            f"{processor.name} has no limits on the pixels of its {kind}. Remove `{kind}.min_pixels` and "
            "`max_pixels`, and give its own keywords under `processor_kwargs`."
        )
    # Qwen's processors count pixels under these two names.
    size = {
        "shortest_edge": section.min_pixels or part.size.shortest_edge,
        "longest_edge": section.max_pixels or part.size.longest_edge,
    }
    return {"size": size}


def _frame_keywords(processor: Processor, section: Video) -> Keywords:
    """Returns the processor's keywords for `frames`, `fps` and `max_frames`."""
    keywords: Keywords = {}
    if section.frames or section.fps:
        keywords.update(do_sample_frames=True, fps=section.fps)
    if section.frames:
        keywords["num_frames"] = section.frames
    if section.max_frames:
        if "max_frames" not in processor.keywords("video"):
            raise RecipeError(f"{processor.name} has no limit on frames. Use `video.frames` in place of `max_frames`.")
        keywords["max_frames"] = section.max_frames
    return keywords
