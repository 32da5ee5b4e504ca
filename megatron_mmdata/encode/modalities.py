"""The kinds of media that a recipe has, each built in or left to a Transformers processor."""

import json
import logging
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import RecipeError
from ..media.base import WRAPPERS, Modality
from ..recipe.media import KINDS, Audio, Image, Video
from ..recipe.specs import IndexSpec
from ..runtime import process
from ..runtime.user_code import import_function
from ..storage.hub import ModelFiles
from ..tokenize.base import Tokenizer
from .frames import frame_of

if TYPE_CHECKING:
    from ..media.processing import Processing

log = logging.getLogger("megatron_mmdata")

# The streams of train, valid and test share one, which takes a second to probe.
_IN_USE: "weakref.WeakValueDictionary[str, Processing]" = weakref.WeakValueDictionary()


def load_modalities(spec: IndexSpec, tokenizer: Tokenizer) -> list[Modality]:
    """In the order image, video, audio."""
    if not (spec.processor or spec.image or spec.video or spec.audio):
        return []
    found: dict[str, Modality] = {each.name: each for each in _processed(spec, tokenizer)}
    built_in = _BuiltIn(spec, tokenizer, found)
    for kind in KINDS:
        if kind not in found and (section := getattr(spec, kind)):
            found[kind] = getattr(built_in, kind)(section)
    return [found[kind] for kind in KINDS if kind in found]


def _files(spec: IndexSpec, kind: str) -> ModelFiles | None:
    """Video goes with pictures, and so does audio if their processor takes it."""
    keys = dict.fromkeys([kind, "image"] if getattr(spec, kind) else [])
    named = {f"{key}.processor": getattr(getattr(spec, key), "processor", None) for key in keys}
    for key, name in (named | {"processor": spec.processor}).items():
        if name:
            return ModelFiles(key, name, spec.locate(name))
    return None


def _processed(spec: IndexSpec, tokenizer: Tokenizer) -> list[Modality]:
    """Those that a processor makes."""
    by_name: dict[str, tuple[ModelFiles, list[str]]] = {}
    for kind in KINDS:
        if files := _files(spec, kind):
            by_name.setdefault(files.name, (files, []))[1].append(kind)
    if not by_name:
        return []
    from ..media.families import is_built_in, once_was_built_in
    from ..media.processor import Unsupported

    found: list[Modality] = []
    for name, (files, kinds) in by_name.items():
        if name != spec.processor and not spec.processor_kwargs and is_built_in(files, spec, kinds):
            continue
        try:
            found += _processing(spec, tokenizer, files, kinds).modalities
        except Unsupported as fault:
            if name == spec.processor or not once_was_built_in(files, spec):
                raise
            if process.rank() == 0:
                log.warning("%s Only its sizes are used, with plain placeholders that the model may not know.", fault)
    return found


def _processing(spec: IndexSpec, tokenizer: Tokenizer, files: ModelFiles, kinds: list[str]) -> "Processing":
    from ..media.families import open_processing

    saved = sorted(files.folder.glob("*.j*")) if files.folder else []
    sections = [spec.processor_kwargs, spec.image, spec.video, spec.audio, spec.folder, tokenizer.content()]
    key = json.dumps(
        [files.folder, files.name, kinds, sections, [each.stat().st_ctime_ns for each in saved]], default=repr
    )
    if (processing := _IN_USE.get(key)) is None:
        augments = {kind: _augment(spec, kind) for kind in ("image", "video")}
        built_in = _BuiltIn(spec, tokenizer, {})
        processing = open_processing(files, spec, kinds, augments, built_in.image_id)
        _check_tokens(processing, tokenizer)
        _IN_USE[key] = processing
    return processing


def _check_tokens(processing: "Processing", tokenizer: Tokenizer) -> None:
    for token, number in processing.tokens().items():
        if (own := tokenizer.token_id(token)) != number:
            has = "lacks it" if own is None else f"has it as {own}"
            raise RecipeError(
                f"{processing.processor.name} writes {token} as the id {number}, but `tokenizer` {tokenizer.name!r} "
                f"{has}. Leave `tokenizer` out, so that the processor's is used."
            )


def _augment(spec: IndexSpec, kind: str) -> Callable[..., Any] | None:
    name = getattr(getattr(spec, kind), "augment", None)
    return import_function(f"{kind}.augment", name, spec.folder).call if name else None


class _BuiltIn:
    def __init__(self, spec: IndexSpec, tokenizer: Tokenizer, found: dict[str, Modality]) -> None:
        self._spec, self._tokenizer, self._found = spec, tokenizer, found

    def image_id(self) -> int:
        from ..media.images import Images

        return self._token_id(Images, self._spec.image.token_id if self._spec.image else None)

    def image(self, image: Image) -> Modality:
        from ..media.geometry import geometry_of
        from ..media.images import Images

        if not (image.processor or image.size or image.buckets):
            raise RecipeError("The processor takes no pictures. Give `image` a `size` and `tokens`, or remove it.")
        geometry = geometry_of(image, _files(self._spec, "image") if image.processor else None)
        images = Images(geometry, self.image_id(), _augment(self._spec, "image"), image.decode == "fast")
        images.decode_settings |= {"augment": image.augment, "decode": image.decode}
        if (most := max((each.tokens or 0 for each in geometry.buckets), default=0)) > self._spec.seq_length:
            raise RecipeError(f"`image.processor` gives {most} placeholders, more than `seq_length` holds. Raise that.")
        return self._with_wrapper(images)

    def video(self, video: Video) -> Modality:
        from ..media.families import tokens_per_second
        from ..media.geometry import geometry_of
        from ..media.video import Videos

        frames = video.as_image(self._spec.image)
        if not (frames.size or frames.buckets or frames.processor):
            raise RecipeError("The processor takes no video. Give `video` a `size` and `tokens`, or remove it.")
        files = _files(self._spec, "video") if frames.processor else None
        geometry, token_id = geometry_of(frames, files, "video"), self._token_id(Videos, video.token_id)
        rate = tokens_per_second(files) if files else None
        videos = Videos(geometry, token_id, video, _augment(self._spec, "video"), rate)
        videos.decode_settings |= {"augment": video.augment} if video.augment else {}
        videos.frame_rate = video.rate_of_lists()
        return self._with_wrapper(videos)

    def audio(self, audio: Audio) -> Modality:
        from ..media.audio import Sounds
        from ..media.families import whisper_settings

        if audio.processor:
            audio = replace(
                audio,
                **whisper_settings(ModelFiles("audio.processor", audio.processor, self._spec.locate(audio.processor))),
            )
        return Sounds(self._token_id(Sounds, audio.token_id), audio)

    def _with_wrapper(self, modality: Modality) -> Modality:
        for mark, around in WRAPPERS.items() if modality.has_grid else ():
            ids = [number for token in around if (number := self._tokenizer.token_id(token)) is not None]
            if self._tokenizer.token_id(mark) == modality.token_id and len(ids) == 2:
                modality.wrapper = ids[0], ids[1]
        return modality

    def _token_id(self, kind: type[Modality], given: int | None) -> int:
        tokenizer, taken = self._tokenizer, {modality.token_id for modality in self._found.values()}
        if given is None:
            given = next(
                (number for name in kind.usual_tokens if (number := tokenizer.special_id(name)) is not None), None
            )
        if given is None:
            given = min(set(range(tokenizer.vocabulary.size, tokenizer.vocabulary.size + 3)) - taken)
        vocabulary = tokenizer.vocabulary
        if given in {*taken, vocabulary.pad_id, vocabulary.mask_id, *frame_of(self._spec, tokenizer)[:2]}:
            raise RecipeError(f"`{kind.name}.token_id` is {given}, which has another use. Give it an id of its own.")
        return given
