"""This module turns a recipe's keys into the keywords with which a processor is called.

Processors ignore some keywords in silence, unless another one is given too. The functions here add those others.
"""

from collections.abc import Mapping
from typing import Any, get_args

from ...errors import RecipeError
from ...recipe.schema import suggestion
from ..budget import KEYWORD_GROUPS

Keywords = dict[str, Any]
"""The keyword arguments of a call into Transformers."""

HEARING_KEYWORDS = ("load_audio_from_video", "use_audio_in_video")
"""An omni model's processor interleaves a video with its sound under the first name, or formerly under the second."""
RESERVED_KEYWORDS = {"text_kwargs", "return_tensors", "video_metadata", "return_text_replacement_offsets"}
FRAME_CHOICES = ("fps", "num_frames")
FRAME_LIMITS = ("min_frames", "max_frames")
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
"""Qwen's processors, and those that copy them, count pixels under these two names of their `size`."""


class KeywordTable:
    """A KeywordTable knows which keywords a processor takes, and for which kinds of media."""

    def __init__(self, processor: Any, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        declared = _annotations_of(_keyword_type(processor))
        self.general = set(declared) - RESERVED_KEYWORDS
        """The keywords that belong to no single kind."""
        self.of_kind: dict[str, set[str]] = {}
        for kind, part in parts.items():
            of_part = _annotations_of(getattr(part, "valid_kwargs", None))
            self.of_kind[kind] = {*of_part, *_annotations_of(declared.get(KEYWORD_GROUPS[kind]))} - RESERVED_KEYWORDS

    def hearing_keyword(self) -> str | None:
        """Returns the keyword that has the processor interleave a video with its sound, if it can."""
        known = self.general | self.of_kind.get("video", set())
        return next((name for name in HEARING_KEYWORDS if name in known), None)

    def check(self, options: Keywords, processor_name: str) -> None:
        """Refuses a key of `processor_kwargs` that the processor does not know. Transformers would only log it."""
        at_top_level = self.general.union(*self.of_kind.values())
        given = [(name, at_top_level) for name in options]
        for kind, group in KEYWORD_GROUPS.items():
            if not isinstance(options.get(group, {}), Mapping):
                raise RecipeError(f"`processor_kwargs.{group}` is no mapping. Give keywords with their values.")
            given += [(name, self.of_kind.get(kind, set())) for name in options.get(group, ())]
        for name, valid in given:
            if name not in valid:
                raise RecipeError(
                    f"`processor_kwargs` has `{name}`, which {processor_name} does not take for media."
                    f"{suggestion(name, valid)} Remove it."
                )

    def grouped(self, options: Keywords) -> Keywords:
        """Returns the same keywords, each in the group of every kind that takes it. A group's own value wins."""
        result: Keywords = {KEYWORD_GROUPS[kind]: {} for kind in self.of_kind}
        for name, value in options.items():
            kinds = [kind for kind, valid in self.of_kind.items() if name in valid and name not in self.general]
            for kind in kinds:
                result[KEYWORD_GROUPS[kind]][name] = value
            if not kinds and name not in result:
                result[name] = value
        for kind in self.of_kind:
            result[KEYWORD_GROUPS[kind]].update(options.get(KEYWORD_GROUPS[kind], {}))
        return result

    def overridden(self, options: Keywords, by: Keywords) -> Keywords:
        """Returns a recipe's keywords with a source's in the place of those that say the same thing."""
        result = self.grouped(options)
        for name, value in self.grouped(by).items():
            if name not in KEYWORD_GROUPS.values():
                result[name] = value
                continue
            replaced = {*value}
            if replaced & {*FRAME_CHOICES}:
                replaced |= {*FRAME_CHOICES}
            if "size" in replaced:
                replaced |= PIXEL_LIMITS.keys()
            result[name] = {key: old for key, old in result[name].items() if key not in replaced} | value
        return result

    def for_calls(self, options: Keywords) -> Keywords:
        """Returns the keywords to call with, so that each of `options` takes effect. Those for hearing are left out."""
        result = self.grouped(options)
        for kind, part in self._parts.items():
            group = result[KEYWORD_GROUPS[kind]]
            if counts_pixels(part) and group.keys() & PIXEL_LIMITS.keys():
                size = {edge: part.size[edge] for edge in PIXEL_LIMITS.values()} | group.get("size", {})
                group["size"] = size | {edge: group.pop(key) for key, edge in PIXEL_LIMITS.items() if key in group}

        of_video = result.get(KEYWORD_GROUPS["video"], {})
        has_own_choice = any(getattr(self._parts.get("video"), name, None) for name in FRAME_CHOICES)
        if any(of_video.get(name) for name in (*FRAME_CHOICES, *(FRAME_LIMITS if has_own_choice else ()))):
            of_video.setdefault("do_sample_frames", True)
        if of_video.get("num_frames"):
            of_video.setdefault("fps", None)  # The processor's own rate would contradict it.
        for name in HEARING_KEYWORDS:
            result.pop(name, None)
            of_video.pop(name, None)
        return result


def turns_hearing_off(options: Keywords) -> bool:
    """Returns whether `processor_kwargs` asks for videos without their sound."""
    given = {**options, **options.get(KEYWORD_GROUPS["video"], {})}
    return any(name in given and not given[name] for name in HEARING_KEYWORDS)


def counts_pixels(part: Any) -> bool:
    """Returns whether the `size` of an image or video processor is a range of pixel counts."""
    size = getattr(part, "size", None) or {}
    return hasattr(part, "merge_size") and all(size.get(edge) for edge in PIXEL_LIMITS.values())


def _keyword_type(processor: Any) -> object:
    """Returns the TypedDict of a processor's keywords. Early versions name it only in the signature of the call."""
    in_signature = get_args(_annotations_of(type(processor).__call__).get("kwargs"))
    declared = getattr(processor, "valid_processor_kwargs", None)
    if in_signature and getattr(declared, "__name__", "ProcessingKwargs") == "ProcessingKwargs":
        return in_signature[0]
    return declared


def _annotations_of(owner: object) -> Mapping[str, object]:
    return getattr(owner, "__annotations__", {})
