"""This module makes the modalities that a recipe asks for, each either built in or left to a Transformers processor.

The modules of `media` that import torch are imported only where they are needed. A process that indexes text must not
wait seconds for them.
"""

import copy
import json
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import RecipeError
from ..media.base import WRAPPERS, BuiltInGroup, BuiltInModality, Modality
from ..media.budget import KEYWORD_GROUPS, no_effect
from ..recipe.media import KINDS, Audio, Image, Video
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime.user_code import import_function
from ..storage.hub import ModelFiles
from ..tokenize.base import Tokenizer
from .tokenize import delimiters_of

if TYPE_CHECKING:
    from ..media.decode import Augment
    from ..media.hf.group import ProcessorGroup
    from ..media.images import Geometry

BUILT_IN_FAMILIES = {
    "image": ("", "CLIP", "Siglip", "Llava", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL"),
    "video": ("", "CLIP", "Siglip", "Llava", "Qwen2VL", "Qwen2_5_VL"),
    "audio": ("", "Whisper"),
}
"""Only the settings files of these processors are read. A family is the name of the class without "Processor", and is
empty if the files name no class."""

# The streams of train, valid and test share one group, since probing a processor takes a second.
_GROUPS_IN_USE: "weakref.WeakValueDictionary[str, ProcessorGroup]" = weakref.WeakValueDictionary()


def load_modalities(spec: IndexSpec, tokenizer: Tokenizer) -> list[Modality]:
    """Returns the recipe's modalities, in the order image, video, audio."""
    found: dict[str, Modality] = {}
    for files, kinds in _named_processors(spec):
        if not _is_built_in(files, spec, kinds):
            found.update(_processor_group(spec, tokenizer, files, kinds).modalities)

    factory = _BuiltInFactory(spec, tokenizer, taken_ids=[modality.token_id for modality in found.values()])
    built_in = []
    if spec.image and "image" not in found:
        built_in.append(factory.images(spec.image))
    if spec.video and "video" not in found:
        built_in.append(factory.videos(spec.video))
    if spec.audio and "audio" not in found:
        built_in.append(factory.sounds(spec.audio))
    for modality in BuiltInGroup(built_in).modalities:
        found[modality.name] = modality
    return [found[kind] for kind in KINDS if kind in found]


def modalities_for(source: Source, modalities: Sequence[Modality]) -> Sequence[Modality]:
    """Returns the recipe's modalities as they measure a source's items."""
    if source.processor_kwargs:
        modalities = _with_budget_of(source, modalities)
    if source.sound_length == "decoded":
        modalities = [_distrusting_headers(each) if each.name == "audio" else each for each in modalities]
    return modalities


def _distrusting_headers(modality: Modality) -> Modality:
    changed = copy.copy(modality)
    changed.trusts_headers = False
    return changed


def _with_budget_of(source: Source, modalities: Sequence[Modality]) -> list[Modality]:
    """Returns the modalities with a source's own budget of pixels and frames."""
    built_in = [modality for modality in modalities if isinstance(modality, BuiltInModality)]
    if len(built_in) == len(modalities):  # Otherwise the processor judges the keywords.
        known = tuple(dict.fromkeys(keyword for modality in built_in for keyword in modality.budget_keywords))
        for keyword in source.processor_kwargs:
            if keyword not in (*known, *(KEYWORD_GROUPS[modality.name] for modality in built_in)):
                raise no_effect(source, keyword, known)
    return [modality.for_source(source) for modality in modalities]


def picture_family(spec: IndexSpec) -> str:
    """Returns the family of the processor that prepares pictures, or an empty string if there is none."""
    files = _processor_files(spec, "image")
    return _family_of(files) if files else ""


def _processor_files(spec: IndexSpec, kind: str) -> ModelFiles | None:
    """Returns the files of the processor that is offered one kind of media.

    A section's own processor comes first. Video and audio then try that of the pictures, and last the recipe's.
    """
    candidates = {}
    section = getattr(spec, kind)
    if section:
        candidates[f"{kind}.processor"] = section.processor
        if spec.image:
            candidates["image.processor"] = spec.image.processor
    candidates["processor"] = spec.processor
    for key, name in candidates.items():
        if name:
            return ModelFiles(key, name, spec.locate(name))
    return None


def _named_processors(spec: IndexSpec) -> list[tuple[ModelFiles, list[str]]]:
    """Returns each processor that the recipe names, with the kinds of media that it is offered."""
    by_name: dict[str, tuple[ModelFiles, list[str]]] = {}
    for kind in KINDS:
        files = _processor_files(spec, kind)
        if files:
            _, kinds = by_name.setdefault(files.name, (files, []))
            kinds.append(kind)
    return list(by_name.values())


def _is_built_in(files: ModelFiles, spec: IndexSpec, kinds: list[str]) -> bool:
    """Returns whether the built-in modalities do a processor's work, so that Transformers is not needed."""
    if files.name == spec.processor or spec.processor_kwargs:
        return False
    if kinds == ["audio"]:
        return _family_of(files) in BUILT_IN_FAMILIES["audio"]
    if spec.image is None or spec.image.processor != files.name:
        return False
    if not _settings_give_sizes(files, spec.image, spec.video):
        return False
    if spec.image.tokens or spec.image.token_id is not None:  # The recipe itself says what the placeholders are.
        return True
    return _family_of(files) in BUILT_IN_FAMILIES["video" if spec.video else "image"]


def _family_of(files: ModelFiles) -> str:
    from ..media.hf.processor import SETTINGS_FILES

    for name in (*SETTINGS_FILES, "tokenizer_config.json"):
        class_name = files.settings(name).get("processor_class")
        if class_name:
            return str(class_name).removesuffix("Processor")
    return ""


def _settings_give_sizes(files: ModelFiles, image: Image, video: Video | None) -> bool:
    """Returns whether a processor's settings and the recipe are enough to size every picture and video."""
    from ..media.images import NotBuiltIn, geometry_of

    if video and not (video.frames or video.fps):
        return False
    try:
        geometry_of(image, files)
        if video:
            geometry_of(video.as_image(image), files, "video")
    except NotBuiltIn:
        return False
    except RecipeError:  # The recipe lacks a key, which is reported when the modality is made.
        return True
    return True


def _processor_group(spec: IndexSpec, tokenizer: Tokenizer, files: ModelFiles, kinds: list[str]) -> "ProcessorGroup":
    """Returns the group of a processor, which is shared with any other stream that uses it in the same way."""
    from ..media.hf.opening import open_group

    saved_files = sorted(files.folder.glob("*.j*")) if files.folder else []
    changed_at = [path.stat().st_ctime_ns for path in saved_files]
    recipe = [spec.processor_kwargs, spec.image, spec.video, spec.audio, spec.folder, tokenizer.content()]
    key = json.dumps([files.folder, files.name, kinds, recipe, changed_at], default=repr)
    group = _GROUPS_IN_USE.get(key)
    if group is None:
        augments = {"image": _augment(spec, "image"), "video": _augment(spec, "video")}
        group = open_group(files, spec, kinds, augments, _BuiltInFactory(spec, tokenizer).image_token_id)
        _check_same_ids(group, tokenizer)
        _GROUPS_IN_USE[key] = group
    return group


def _check_same_ids(group: "ProcessorGroup", tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer that gives the processor's special tokens other ids."""
    for token, token_id in group.written_tokens().items():
        own_id = tokenizer.token_id(token)
        if own_id != token_id:
            difference = "lacks it" if own_id is None else f"has it as {own_id}"
            raise RecipeError(
                f"{group.processor.name} writes {token} as the id {token_id}, but `tokenizer` {tokenizer.name!r} "
                f"{difference}. Leave `tokenizer` out, so that the processor's is used."
            )


def _augment(spec: IndexSpec, kind: str) -> "Augment | None":
    """Returns the user's function for `image.augment` or `video.augment`, if the recipe names one."""
    section = getattr(spec, kind)
    if not section or not section.augment:
        return None
    return import_function(f"{kind}.augment", section.augment, spec.folder).call


def _tokens_per_second(files: ModelFiles) -> float | None:
    """Returns how far a second of video advances the positions of Qwen2.5-VL, and None for any other model."""
    config = files.settings("config.json")
    if config.get("model_type") != "qwen2_5_vl" and _family_of(files) != "Qwen2_5_VL":
        return None
    saved = config.get("vision_config", {}).get("tokens_per_second")
    if not saved:
        raise RecipeError(
            f"`{files.key}` {files.name!r} has no config.json with `vision_config.tokens_per_second`, on which the "
            "positions of a video depend. Put the model's config.json beside it."
        )
    return float(saved)


def _refuse_idle_keys(kind: str, section: Image | Video, geometry: "Geometry") -> None:
    """Refuses a key that the rest of its section would leave without an effect."""
    reasons = {}
    if geometry.patches:
        reasons["tokens"] = "the processor gives each size its own number"
    else:
        reasons["min_pixels"] = reasons["max_pixels"] = "the size is fixed"
    if not section.buckets:
        reasons["bucket_run"] = "there are no `buckets`"
    if isinstance(section, Video) and section.max_frames:
        fixed = max([section.frames or 0, *(bucket.frames or 0 for bucket in section.buckets)])
        if fixed > section.max_frames:
            reasons["max_frames"] = f"`frames` is {fixed}"
    defaults = type(section)()
    for key, reason in reasons.items():
        if getattr(section, key) != getattr(defaults, key):
            raise RecipeError(f"`{kind}.{key}` has no effect, since {reason}. Remove it.")


class _BuiltInFactory:
    """A _BuiltInFactory makes the built-in modalities, and gives each a placeholder that nothing else uses."""

    def __init__(self, spec: IndexSpec, tokenizer: Tokenizer, taken_ids: Sequence[int] = ()) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._taken_ids = set(taken_ids)

    def images(self, section: Image) -> BuiltInModality:
        """Returns the modality for the recipe's `image` section."""
        from ..media.images import Images, geometry_of

        if not (section.processor or section.size or section.buckets):
            raise RecipeError("The processor takes no pictures. Give `image` a `size` and `tokens`, or remove it.")
        geometry = geometry_of(section, _processor_files(self._spec, "image") if section.processor else None)
        if not self._spec.allows_idle_keys:
            _refuse_idle_keys("image", section, geometry)
        images = Images(geometry, self.image_token_id(), section, _augment(self._spec, "image"))
        max_tokens = max((bucket.tokens or 0 for bucket in geometry.buckets), default=0)
        if max_tokens > self._spec.seq_length:
            raise RecipeError(
                f"`image.processor` gives {max_tokens} placeholders, more than `seq_length` holds. Raise that."
            )
        images.wrapper = self._wrapper_for(images)
        return images

    def videos(self, section: Video) -> BuiltInModality:
        """Returns the modality for the recipe's `video` section."""
        from ..media.images import geometry_of
        from ..media.video import Videos

        frame = section.as_image(self._spec.image)
        if not (frame.size or frame.buckets or frame.processor):
            raise RecipeError("The processor takes no video. Give `video` a `size` and `tokens`, or remove it.")
        files = _processor_files(self._spec, "video") if frame.processor else None
        geometry = geometry_of(frame, files, "video")
        if not self._spec.allows_idle_keys:
            _refuse_idle_keys("video", section, geometry)
        token_id = self._claim_token_id(Videos, section.token_id)
        tokens_per_second = _tokens_per_second(files) if files else None
        videos = Videos(geometry, token_id, section, _augment(self._spec, "video"), tokens_per_second)
        videos.wrapper = self._wrapper_for(videos)
        return videos

    def sounds(self, section: Audio) -> BuiltInModality:
        """Returns the modality for the recipe's `audio` section."""
        from ..media.audio import Sounds, with_whisper_settings

        if section.processor:
            files = ModelFiles("audio.processor", section.processor, self._spec.locate(section.processor))
            given, section = section, with_whisper_settings(section, files)
            for key in ("sample_rate", "mels", "max_seconds"):
                is_overruled = getattr(given, key) not in (getattr(section, key), getattr(Audio(), key))
                if is_overruled and not self._spec.allows_idle_keys:
                    raise RecipeError(f"`audio.{key}` has no effect, since `audio.processor` decides that. Remove it.")
        return Sounds(self._claim_token_id(Sounds, section.token_id), section)

    def image_token_id(self) -> int:
        """Chooses the placeholder for pictures."""
        from ..media.images import Images

        return self._claim_token_id(Images, self._spec.image.token_id if self._spec.image else None)

    def _claim_token_id(self, modality_type: type[Modality], given: int | None) -> int:
        """Returns the recipe's placeholder or else the default one, and refuses an id that has another use."""
        token_id = self._default_token_id(modality_type) if given is None else given
        vocabulary = self._tokenizer.vocabulary
        delimiters = delimiters_of(self._spec, self._tokenizer)[:2]
        if token_id in {*self._taken_ids, vocabulary.pad_id, vocabulary.mask_id, *delimiters}:
            raise RecipeError(
                f"`{modality_type.name}.token_id` is {token_id}, which has another use. Give it an id of its own."
            )
        self._taken_ids.add(token_id)
        return token_id

    def _default_token_id(self, modality_type: type[Modality]) -> int:
        """Returns the tokenizer's own placeholder for a kind of media, or the first free id after its vocabulary."""
        for token in modality_type.usual_tokens:
            special_id = self._tokenizer.special_id(token)
            if special_id is not None:
                return special_id
        token_id = self._tokenizer.vocabulary.size
        while token_id in self._taken_ids:
            token_id += 1
        return token_id

    def _wrapper_for(self, modality: BuiltInModality) -> tuple[int, int] | None:
        """Returns the ids that Qwen expects around a grid of its placeholders, if the tokenizer has them."""
        if not modality.has_grid:
            return None
        for mark, (start, end) in WRAPPERS.items():
            if self._tokenizer.token_id(mark) == modality.token_id:
                start_id = self._tokenizer.token_id(start)
                end_id = self._tokenizer.token_id(end)
                if start_id is not None and end_id is not None:
                    return start_id, end_id
        return None
