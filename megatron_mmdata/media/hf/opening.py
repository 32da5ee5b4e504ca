"""This module makes the ProcessorGroup that a recipe asks for, and passes the keys of its sections on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields

from ...errors import RecipeError
from ...recipe.media import Audio, Image, Video
from ...recipe.specs import IndexSpec
from ...storage.hub import ModelFiles
from ..budget import KEYWORD_GROUPS
from ..decode import Augment
from .group import ProcessorGroup
from .keywords import Keywords, counts_pixels
from .modalities import AnyModality, ProcessorImages
from .processor import Processor, Unsupported
from .sounds import ProcessorSounds
from .videos import ProcessorVideos

Section = Image | Video | Audio

RECIPE_KEYS = {
    "image": ("processor", "min_pixels", "max_pixels", "augment"),
    "video": (
        "processor",
        "min_pixels",
        "max_pixels",
        "augment",
        "frames",
        "fps",
        "max_frames",
        "frame_rate",
        "decode",
    ),
    "audio": ("processor",),
}
"""These keys of a recipe's sections have an effect under a processor. It decides all else itself."""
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
    loaded = Processor(files)
    options = dict(spec.processor_kwargs)
    if loaded.marks:
        loaded.keyword_table.check(options, loaded.name)
    taken = []
    for kind in kinds:
        section: Section | None = getattr(spec, kind)
        if kind in loaded.marks or (kind == "image" and kind in loaded.parts and not loaded.marks):
            taken.append(kind)
            keywords = _section_keywords(loaded, kind, section)
            if keywords:
                options[KEYWORD_GROUPS[kind]] = {**options.get(KEYWORD_GROUPS[kind], {}), **keywords}
        elif section and _needs_processor(section):
            raise Unsupported(f"{loaded.name} has no token for {kind}. Remove `{kind}`, or name another.")
    if not taken:
        raise Unsupported(f"{loaded.name} has no token for pictures, video or audio. Name another.")

    def group_with(group_options: Keywords) -> ProcessorGroup:
        processor = loaded.with_options(group_options)
        wanted = [_modality(processor, kind, getattr(spec, kind), augments.get(kind)) for kind in taken]
        if not processor.marks:
            _give_placeholders(wanted[0], spec.image, placeholder)
        return ProcessorGroup(processor, wanted, [kind for kind in kinds if not getattr(spec, kind)], group_with)

    placeholder = functools.cache(image_token_id)
    group = group_with(options)
    group.check_budget(options)
    return group


def _needs_processor(section: Section) -> bool:
    """Returns whether a section of the recipe relies on the processor, so that no built-in modality can serve it."""
    return bool(section.processor) or (isinstance(section, Video) and not section.has_size())


def _modality(processor: Processor, kind: str, section: Section | None, augment: Augment | None) -> AnyModality:
    modality = MODALITY_TYPES[kind](processor, augment)
    if isinstance(section, Video):
        modality.frame_rate = section.rate_of_lists()
        modality.index_settings["frame_rate"] = modality.frame_rate
        if section.decode == "keyframes" and isinstance(modality, ProcessorVideos):
            modality.take_keyframes()
    if isinstance(section, Image | Video) and section.augment:
        modality.decode_settings["augment"] = section.augment
    return modality


def _give_placeholders(images: AnyModality, section: Image | None, token_id: Callable[[], int]) -> None:
    """Gives the recipe's placeholders to the modality of an encoder's own image processor, which has no tokenizer."""
    assert isinstance(images, ProcessorImages)
    if not section or not section.tokens:
        raise RecipeError(
            f"{images.processor.name} does not say which tokens stand for a picture. Name the processor of the whole "
            "model, or add `image.tokens`."
        )
    images.use_fixed_placeholders(token_id(), section.tokens)


def _section_keywords(processor: Processor, kind: str, section: Section | None) -> Keywords:
    """Returns the processor's keywords for a recipe's section, and refuses the keys that would have no effect."""
    if section is None:
        return {}
    allowed_keys = RECIPE_KEYS[kind] if processor.marks else (*RECIPE_KEYS[kind], "tokens", "token_id")
    for key in fields(section):
        if key.name not in allowed_keys and getattr(section, key.name) != key.default:
            raise RecipeError(
                f"`{kind}.{key.name}` has no effect, since {processor.name} decides that. Remove it. The "
                "processor's own keywords go under `processor_kwargs`."
            )
    if isinstance(section, Audio):
        return {}
    keywords = _pixel_keywords(processor, kind, section)
    if isinstance(section, Video):
        keywords.update(_frame_keywords(processor, section))
    return keywords


def _pixel_keywords(processor: Processor, kind: str, section: Image | Video) -> Keywords:
    """Returns the processor's keywords for `min_pixels` and `max_pixels`."""
    if not (section.min_pixels or section.max_pixels):
        return {}
    part = processor.parts[kind]
    if not counts_pixels(part):
        raise RecipeError(
            f"{processor.name} has no limits on the pixels of its {kind}. Remove `{kind}.min_pixels` and "
            "`max_pixels`, and give its own keywords under `processor_kwargs`."
        )
    # Qwen's processors count pixels under these two names.
    size = {
        "shortest_edge": section.min_pixels or part.size["shortest_edge"],
        "longest_edge": section.max_pixels or part.size["longest_edge"],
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
        if "max_frames" not in processor.keyword_table.of_kind["video"]:
            raise RecipeError(f"{processor.name} has no limit on frames. Use `video.frames` in place of `max_frames`.")
        keywords["max_frames"] = section.max_frames
    return keywords
