"""Which processors are read with no Transformers, and how a recipe's keys reach all others."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from ..errors import RecipeError
from ..recipe.media import Image
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..storage.hub import ModelFiles
from .geometry import NotBuiltIn, geometry_of
from .processed import Processed, ProcessedImages, ProcessedSounds, ProcessedVideos
from .processing import Processing
from .processor import GROUPS, SETTINGS_FILES, Processor, Unsupported
from .rope import USUAL_TOKENS_PER_SECOND

log = logging.getLogger("megatron_mmdata")

BUILT_IN = {
    "image": ("", "CLIP", "Siglip", "Llava", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL"),
    "video": ("", "CLIP", "Siglip", "Llava", "Qwen2VL", "Qwen2_5_VL"),
    "audio": ("", "Whisper"),
}
"""By the name of the processor's class."""
KINDS: dict[str, type[Processed]] = {"image": ProcessedImages, "video": ProcessedVideos, "audio": ProcessedSounds}
TAKEN = {
    "image": ("processor", "min_pixels", "max_pixels", "augment"),
    "video": ("processor", "min_pixels", "max_pixels", "augment", "frames", "fps", "max_frames", "frame_rate"),
    "audio": ("processor",),
}
"""The keys that mean something to a processor."""


def family_of(files: ModelFiles) -> str:
    named = (files.settings(name).get("processor_class") for name in (*SETTINGS_FILES, "tokenizer_config.json"))
    return str(next(filter(None, named), "")).removesuffix("Processor")


def is_built_in(files: ModelFiles, spec: IndexSpec, kinds: Sequence[str]) -> bool:
    family, image, video = family_of(files), spec.image, spec.video
    if kinds == ["audio"]:
        return family in BUILT_IN["audio"]
    if not once_was_built_in(files, spec):
        return False
    if image and (image.tokens or image.token_id is not None):  # the recipe says what the placeholders are
        return True
    return family in BUILT_IN["video" if video else "image"]


def once_was_built_in(files: ModelFiles, spec: IndexSpec) -> bool:
    """Whether its settings alone give each picture a size."""
    image, video = spec.image, spec.video
    if not (image and image.processor == files.name) or (video and not (video.frames or video.fps)):
        return False
    try:
        geometry_of(image, files)
        return not video or bool(geometry_of(video.as_image(image), files, "video"))
    except RecipeError as error:
        return not isinstance(error, NotBuiltIn)


def tokens_per_second(files: ModelFiles) -> float | None:
    """Qwen2.5-VL's positions count time."""
    config = files.settings("config.json")
    if config.get("model_type") != "qwen2_5_vl" and family_of(files) != "Qwen2_5_VL":
        return None
    if (found := config.get("vision_config", {}).get("tokens_per_second")) is None and process.rank() == 0:
        message = "`%s` %r has no config.json with `tokens_per_second`, so video's positions take it to be %d."
        log.warning(message, files.key, files.name, USUAL_TOKENS_PER_SECOND)
    return float(found or USUAL_TOKENS_PER_SECOND)


def whisper_settings(files: ModelFiles) -> dict[str, Any]:
    settings = files.settings("processor_config.json").get("feature_extractor")
    settings = settings or files.settings("preprocessor_config.json")
    cuts = settings.get("n_fft", 400), settings.get("hop_length", 160)
    if settings.get("feature_extractor_type") != "WhisperFeatureExtractor" or cuts != (400, 160):
        raise RecipeError(
            f"`audio.processor` {files.name!r} is not Whisper's, and does not say which tokens stand for a sound. "
            "Name the processor of the whole model."
        )
    keys = {"sample_rate": "sampling_rate", "mels": "feature_size", "max_seconds": "chunk_length"}
    return {key: settings[name] for key, name in keys.items() if name in settings}


def open_processing(
    files: ModelFiles,
    spec: IndexSpec,
    kinds: Sequence[str],
    augments: Mapping[str, Callable[..., Any] | None],
    image_id: Callable[[], int],
) -> Processing:
    """Of those `kinds` that it takes. `image_id` gives the placeholder, for a processor that has none."""
    processor, wanted = Processor(files, spec.processor_kwargs), []
    for kind in kinds:
        section = getattr(spec, kind)
        is_bare = kind == "image" and kind in processor.parts and not processor.marks
        if kind not in processor.marks and not is_bare:
            if getattr(section, "processor", None) or (kind == "video" and section and not section.has_size()):
                raise Unsupported(f"{processor.name} has no token for {kind}. Remove `{kind}`, or name another.")
            continue
        if section:
            _check_keys(processor, kind, section, (*TAKEN[kind], *(("tokens", "token_id") if is_bare else ())))
            _pass_on(processor, kind, section)
        wanted.append(modality := KINDS[kind](processor, augments.get(kind)))
        modality.decode_settings |= {"augment": section.augment} if augments.get(kind) else {}
        if kind == "video" and section:
            modality.frame_rate = modality.index_settings["frame_rate"] = section.rate_of_lists()
        if is_bare and isinstance(modality, ProcessedImages):
            if not isinstance(section, Image) or not section.tokens:
                raise RecipeError(
                    f"{processor.name} does not say which tokens stand for a picture. Name the processor of the whole "
                    "model, or add `image.tokens`."
                )
            modality.fix(image_id(), section.tokens)
    if not wanted:
        raise Unsupported(f"{processor.name} has no token for pictures, video or audio. Name another.")
    return Processing(processor, wanted, optional=[kind for kind in kinds if not getattr(spec, kind)])


def _check_keys(processor: Processor, kind: str, section: Any, taken: Sequence[str]) -> None:
    for field in fields(section):
        if field.name not in taken and getattr(section, field.name) != field.default:
            raise RecipeError(
                f"`{kind}.{field.name}` has no effect, since {processor.name} decides that. Remove it. The "
                "processor's own keywords go under `processor_kwargs`."
            )


def _pass_on(processor: Processor, kind: str, section: Any) -> None:
    part, given = processor.parts[kind], dict[str, Any]()
    if kind != "audio" and (section.min_pixels or section.max_pixels):
        if not hasattr(part, "merge_size") or not (part.size.shortest_edge and part.size.longest_edge):
            raise RecipeError(
                f"{processor.name} has no limits on the pixels of its {kind}. Remove `{kind}.min_pixels` and "
                "`max_pixels`, and give its own keywords under `processor_kwargs`."
            )
        least, most = section.min_pixels or part.size.shortest_edge, section.max_pixels or part.size.longest_edge
        given["size"] = {"shortest_edge": least, "longest_edge": most}
    if kind == "video" and (section.frames or section.fps):
        given |= {"do_sample_frames": True, "fps": section.fps} | (
            {"num_frames": section.frames} if section.frames else {}
        )
    if kind == "video" and section.max_frames:
        if "max_frames" not in processor.keywords(kind):
            raise RecipeError(f"{processor.name} has no limit on frames. Use `video.frames` in place of `max_frames`.")
        given["max_frames"] = section.max_frames
    if given:
        processor.options[GROUPS[kind]] = processor.options.get(GROUPS[kind], {}) | given
