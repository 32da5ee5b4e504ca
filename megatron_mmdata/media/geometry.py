"""The size that a picture or frame is given, from the recipe or from a Hugging Face processor's settings."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from .. import _native
from ..errors import RecipeError
from ..formats.records import Bad
from ..recipe.media import Bucket, Image
from ..storage.hub import ModelFiles
from .base import Measure

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class NotBuiltIn(RecipeError):
    """Only the processor itself can say what it does."""


@dataclass(frozen=True)
class Patches:
    """Qwen2-VL's native resolution."""

    size: int
    merge: int
    frames: int
    least_pixels: int
    most_pixels: int

    def stored(self) -> dict[str, int]:
        """The names of index files and saved states depend on these keys."""
        return {
            "size": self.size,
            "merge": self.merge,
            "frames": self.frames,
            "least_pixels": self.least_pixels,
            "most_pixels": self.most_pixels,
        }


@dataclass(frozen=True, kw_only=True)
class Geometry:
    buckets: tuple[Bucket, ...] = ()
    """One, if the recipe has none; none under native resolution."""
    patches: Patches | None = None
    resize: str = "stretch"
    short_side: int | None = None
    """What to resize to before cropping, if that is more than the crop."""
    filter: str = "bicubic"
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @functools.cached_property
    def fitting(self) -> _native.Fitting:
        padding = [min(255, max(0, int(255 * value))) for value in self.mean]
        return _native.Fitting(_native.Resize[self.resize], self.short_side or 0, _native.Filter[self.filter], padding)

    def measure(self, height: int, width: int) -> Measure:
        if self.patches:
            return _native_measure(self.patches, height, width)
        shapes = [bucket.size for bucket in self.buckets]
        best = min(range(len(shapes)), key=lambda n: abs(math.log(shapes[n][0] * width / (shapes[n][1] * height))))
        return Measure(self.buckets[best].tokens or 0, *shapes[best], bucket=best)


def _native_measure(patches: Patches, height: int, width: int) -> Measure:
    if max(height, width) > 200 * min(height, width):
        raise Bad(f"it is {width}x{height}, and this processor takes ratios up to 200")
    unit, sides = patches.size * patches.merge, (height, width)
    cells = [round(side / unit) for side in sides]
    if cells[0] * cells[1] * unit**2 > patches.most_pixels:
        shrink = math.sqrt(height * width / patches.most_pixels)
        cells = [max(1, math.floor(side / shrink / unit)) for side in sides]
    elif cells[0] * cells[1] * unit**2 < patches.least_pixels:
        grow = math.sqrt(patches.least_pixels / (height * width))
        cells = [math.ceil(side * grow / unit) for side in sides]
    return Measure(cells[0] * cells[1], cells[0] * unit, cells[1] * unit)


def geometry_of(image: Image, files: ModelFiles | None, part: str = "image") -> Geometry:
    """`part` is `image` or `video`: a processor may have settings for each."""
    if files is None:
        buckets = image.buckets or (Bucket(size=image.size or (0, 0)),)
        return Geometry(
            buckets=tuple(replace(bucket, tokens=bucket.tokens or image.tokens) for bucket in buckets),
            resize=image.resize or "crop",
            mean=image.mean or CLIP_MEAN,
            std=image.std or CLIP_STD,
        )
    whole = files.settings("processor_config.json")
    settings = whole.get("image_processor") or files.settings("preprocessor_config.json")
    if part == "video":
        settings = whole.get("video_processor") or files.settings("video_preprocessor_config.json") or settings
    kind = str(settings.get("image_processor_type") or settings.get("video_processor_type") or "")
    kind = kind or str(settings.get("feature_extractor_type", ""))
    readers = {"Qwen2VL": _qwen, "CLIP": _clip, "Siglip": _siglip}
    read = next((read for name, read in readers.items() if kind.startswith(name) and "Siglip2" not in kind), None)
    if read is None or settings.get("resample", 3) not in FILTERS or settings.get("do_pad"):
        raise NotBuiltIn(
            f"`image.processor` {files.name!r} is {kind or 'no image processor'}, with settings that are not "
            "built in. Name it as the recipe's `processor`."
        )
    shape = read(settings, image)
    if "size" in shape:
        size = shape.pop("size")
        shape["buckets"] = (Bucket(size=size, tokens=image.tokens or _patch_tokens(files, whole, size)),)
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    usual = ((0.5,) * 3,) * 2 if read is _siglip else (CLIP_MEAN, CLIP_STD)
    mean, std = settings.get("image_mean") or usual[0], settings.get("image_std") or usual[1]
    if not settings.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    return Geometry(
        **shape,
        filter=FILTERS[settings.get("resample", 3)],
        mean=image.mean or tuple(value / scale for value in mean),
        std=image.std or tuple(value / scale for value in std),
    )


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _clip(settings: dict[str, Any], _: Image) -> dict[str, Any]:
    size = settings.get("size", 224)
    if isinstance(size, dict) and not size.get("shortest_edge"):
        return {"size": _pair(size)}
    short = size if isinstance(size, int) else size["shortest_edge"]
    crop = _pair(settings.get("crop_size", 224))
    if not settings.get("do_center_crop", True) or max(crop) > short:
        raise NotBuiltIn("`image.processor` gives pictures of many shapes. Give `image.size` and `image.tokens`.")
    return {"size": crop, "resize": "crop", "short_side": short}


def _siglip(settings: dict[str, Any], _: Image) -> dict[str, Any]:
    return {"size": _pair(settings.get("size", 224))}


def _qwen(settings: dict[str, Any], image: Image) -> dict[str, Any]:
    size = settings.get("size") or {}
    least = image.min_pixels or settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = image.max_pixels or settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    cuts = settings.get("patch_size", 14), settings.get("merge_size", 2), settings.get("temporal_patch_size", 2)
    return {"patches": Patches(*cuts, least or 56 * 56, most or 28 * 28 * 1280)}


def _patch_tokens(files: ModelFiles, processor: dict[str, Any], size: tuple[int, int]) -> int:
    patch = processor.get("patch_size") or files.settings("config.json").get("vision_config", {}).get("patch_size")
    if not patch:
        raise RecipeError(f"`image.processor` {files.name!r} does not give its patch size. Add `image.tokens`.")
    without_class_token = processor.get("vision_feature_select_strategy") == "default"
    return (
        (size[0] // patch) * (size[1] // patch) + processor.get("num_additional_image_tokens", 0) - without_class_token
    )
