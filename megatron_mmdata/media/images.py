"""This module has the built-in modality for pictures, and the geometry that pictures and video frames share.

The geometry comes from the recipe, or from the settings files of a processor that is simple enough to do without
Transformers. The pixels are those of Pillow's resampler.
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image
import torch

from .. import _native
from ..errors import RecipeError
from ..formats.records import Bad, Blob
from ..recipe.media import Bucket, Image
from ..storage.hub import ModelFiles
from .base import (
    BuiltInModality,
    Measure,
    MediaItem,
    Previews,
    StoredItem,
    Tensors,
    TokenGrid,
    TokenLayout,
    View,
    decode_or_blank,
    first_placeholder_slot,
)
from .blobs import MediaData, as_bytes
from .budget import PIXEL_KEYWORDS, Budget
from .decode import Augment, Pixels, Size, augment_picture, ceil_div, decode_picture, jpeg_header, upright_size
from .tiler import PILLOW_FILTERS, WHOLE, Normalization, Tiler, Tiling

SettingsFile = Mapping[str, Any]
"""The JSON of one of a processor's settings files."""

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
SIGLIP_MEAN = SIGLIP_STD = (0.5, 0.5, 0.5)
MAX_ASPECT_RATIO = 200
"""Qwen2-VL's processor refuses a picture whose sides are further apart than this."""


class NotBuiltIn(RecipeError):
    """NotBuiltIn says that a processor's settings alone do not tell what it does."""


@dataclass(frozen=True)
class Patches:
    """Patches describes Qwen2-VL's native resolution, under which a picture keeps about the size that it has."""

    size: int
    """The side of a patch, in pixels."""
    merge: int
    """A square of `merge` by `merge` patches becomes one token."""
    frames: int
    """The number of frames that one patch spans."""
    min_pixels: int
    max_pixels: int

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.size * self.merge

    def stored(self) -> dict[str, int]:
        """Returns the settings under their stored keys, on which the names of index files and saved states depend."""
        return {
            "size": self.size,
            "merge": self.merge,
            "frames": self.frames,
            "least_pixels": self.min_pixels,
            "most_pixels": self.max_pixels,
        }

    def measure(self, height: int, width: int) -> Measure:
        """Returns the nearest size of whole tokens within the limits, as Qwen2-VL's `smart_resize` does."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise Bad(f"it is {width}x{height}, and this processor takes ratios up to {MAX_ASPECT_RATIO}")
        side = self.token_side
        rows = round(height / side)
        columns = round(width / side)
        pixels = rows * columns * side**2
        if pixels > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows = max(1, math.floor(height / shrink / side))
            columns = max(1, math.floor(width / shrink / side))
        elif pixels < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows = math.ceil(height * grow / side)
            columns = math.ceil(width * grow / side)
        return Measure(rows * columns, rows * side, columns * side)


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """A Geometry says which size a picture or a frame is given, how it is resized, and how it is normalised."""

    buckets: tuple[Bucket, ...] = ()
    """The sizes to choose from. A recipe with one size has one bucket, and native resolution has none."""
    patches: Patches | None = None
    resize: str = "stretch"
    short_side: int | None = None
    """The length to which the short side is resized before a crop, if that is not simply the crop's."""
    filter: str = "bicubic"
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD

    def measure(self, height: int, width: int) -> Measure:
        """Returns the measure of a picture of this size: its native resolution, or the bucket of the nearest ratio."""
        if self.patches:
            return self.patches.measure(height, width)
        distances = [abs(math.log(bucket.size[0] * width / (bucket.size[1] * height))) for bucket in self.buckets]
        nearest = distances.index(min(distances))
        bucket = self.buckets[nearest]
        return Measure(bucket.tokens or 0, *bucket.size, bucket=nearest)

    def tiler(self) -> Tiler:
        """Returns the Tiler that resizes in this way. It pads with the mean, which normalises to about zero."""
        padding = [min(255, max(0, int(255 * value))) for value in self.mean]
        resize = _native.Resize[self.resize]
        fitting = _native.Fitting(resize, self.short_side or 0, _native.Filter[self.filter], padding)
        return Tiler(fitting, Tiling(self.patches.size, self.patches.merge) if self.patches else WHOLE)

    def normalization(self) -> Normalization:
        """Returns the Normalization that takes levels from 0 to 255 to the model's range."""
        centre = tuple(255 * mean for mean in self.mean)
        scale = tuple(1 / 255 / std for std in self.std)
        return Normalization(centre, scale)


def geometry_of(image: Image, files: ModelFiles | None, kind: str = "image") -> Geometry:
    """Returns the geometry that a recipe's section asks for, reading the settings of its processor if it has one.

    `kind` is "image" or "video", since a processor may have settings for each. Raises NotBuiltIn.
    """
    if files is None:
        buckets = image.buckets or (Bucket(size=image.size or (0, 0)),)
        return Geometry(
            buckets=tuple(replace(bucket, tokens=bucket.tokens or image.tokens) for bucket in buckets),
            resize=image.resize or "crop",
            mean=image.mean or CLIP_MEAN,
            std=image.std or CLIP_STD,
        )

    settings = _settings_for(kind, files)
    class_name = _class_name_in(settings)
    resample = PILLOW_FILTERS.get(settings.get("resample", 3))
    is_known = class_name.startswith(("Qwen2VL", "CLIP", "Siglip")) and "Siglip2" not in class_name
    if not is_known or resample not in ("bilinear", "bicubic") or settings.get("do_pad"):
        raise NotBuiltIn(
            f"`image.processor` {files.name!r} is {class_name or 'no image processor'}, with settings that are not "
            "built in. Name it as the recipe's `processor`."
        )
    if class_name.startswith("Qwen2VL"):
        usual = _qwen_geometry(settings, image)
    elif class_name.startswith("CLIP"):
        usual = _clip_geometry(settings, image, files)
    else:
        bucket = _bucket_of(settings.get("size", 224), image, files)
        usual = Geometry(buckets=(bucket,), mean=SIGLIP_MEAN, std=SIGLIP_STD)

    mean = settings.get("image_mean") or usual.mean
    std = settings.get("image_std") or usual.std
    if not settings.get("do_normalize", True):
        mean = (0.0, 0.0, 0.0)
        std = (1.0, 1.0, 1.0)
    # A Geometry's mean and std are for levels from 0 to 1, and the processor's are for levels from 0 to this.
    white = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    return replace(
        usual,
        filter=resample,
        mean=image.mean or tuple(value / white for value in mean),
        std=image.std or tuple(value / white for value in std),
    )


def _settings_for(kind: str, files: ModelFiles) -> SettingsFile:
    """Returns a processor's settings for pictures or for video. Video falls back on those for pictures."""
    whole = files.settings("processor_config.json")
    settings: SettingsFile = whole.get("image_processor") or files.settings("preprocessor_config.json")
    if kind == "video":
        settings = whole.get("video_processor") or files.settings("video_preprocessor_config.json") or settings
    return settings


def _class_name_in(settings: SettingsFile) -> str:
    for key in ("image_processor_type", "video_processor_type", "feature_extractor_type"):
        if settings.get(key):
            return str(settings[key])
    return ""


def _qwen_geometry(settings: SettingsFile, image: Image) -> Geometry:
    """Returns Qwen2-VL's geometry. Its limits have been saved under three different keys."""
    size = settings.get("size") or {}
    min_pixels = image.min_pixels or settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    max_pixels = image.max_pixels or settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    patches = Patches(
        size=settings.get("patch_size", 14),
        merge=settings.get("merge_size", 2),
        frames=settings.get("temporal_patch_size", 2),
        min_pixels=min_pixels or 56 * 56,
        max_pixels=max_pixels or 28 * 28 * 1280,
    )
    return Geometry(patches=patches)


def _clip_geometry(settings: SettingsFile, image: Image, files: ModelFiles) -> Geometry:
    """Returns CLIP's geometry, which stretches to one size, or resizes the short side and crops the centre."""
    size = settings.get("size", 224)
    if isinstance(size, dict) and not size.get("shortest_edge"):
        return Geometry(buckets=(_bucket_of(size, image, files),))
    short_side = size if isinstance(size, int) else size["shortest_edge"]
    crop = settings.get("crop_size", 224)
    if not settings.get("do_center_crop", True) or max(_height_and_width(crop)) > short_side:
        raise NotBuiltIn("`image.processor` gives pictures of many shapes. Give `image.size` and `image.tokens`.")
    return Geometry(buckets=(_bucket_of(crop, image, files),), resize="crop", short_side=short_side)


def _height_and_width(size: int | Mapping[str, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["height"], size["width"])


def _bucket_of(size: int | Mapping[str, int], image: Image, files: ModelFiles) -> Bucket:
    """Returns the only bucket of a processor that gives every picture one size."""
    height, width = _height_and_width(size)
    return Bucket(size=(height, width), tokens=image.tokens or _encoder_tokens(files, height, width))


def _encoder_tokens(files: ModelFiles, height: int, width: int) -> int:
    """Returns the number of tokens that a ViT gives a picture, as LLaVA's processor counts them."""
    processor = files.settings("processor_config.json")
    patch = processor.get("patch_size") or files.settings("config.json").get("vision_config", {}).get("patch_size")
    if not patch:
        raise RecipeError(f"`image.processor` {files.name!r} does not give its patch size. Add `image.tokens`.")
    tokens: int = (height // patch) * (width // patch) + processor.get("num_additional_image_tokens", 0)
    if processor.get("vision_feature_select_strategy") == "default":
        tokens -= 1  # The class token is dropped.
    return tokens


class Visual(BuiltInModality):
    """Visual has what pictures and video share: frames travel as uint8 tiles, and are normalised on the device."""

    depth = 1
    """The number of consecutive frames that travel together in one patch."""

    def __init__(self, geometry: Geometry, token_id: int, augment: Augment | None) -> None:
        self.token_id = token_id
        self.buckets = geometry.buckets
        self.has_one_shape = len(geometry.buckets) == 1
        self.has_grid = geometry.patches is not None
        self.index_settings = {
            "token_id": token_id,
            "buckets": [{"size": bucket.size, "tokens": bucket.tokens} for bucket in geometry.buckets],
            "patches": geometry.patches.stored() if geometry.patches else None,
        }
        self.decode_settings = {
            "resize": geometry.resize,
            "short_side": geometry.short_side,
            "filter": geometry.filter,
            "mean": geometry.mean,
            "std": geometry.std,
        }
        self._geometry = geometry
        self._augment = augment
        self._tiler = geometry.tiler()
        self._normalization = geometry.normalization()
        self.budget_keywords = PIXEL_KEYWORDS if geometry.patches else ()

    def with_budget(self, budget: Budget) -> "Visual":
        sibling = copy.copy(self)
        sibling.index_settings = dict(self.index_settings)
        patches = self._geometry.patches
        if patches:
            max_pixels = budget.max_pixels or patches.max_pixels
            patches = replace(patches, min_pixels=budget.min_pixels or patches.min_pixels, max_pixels=max_pixels)
            sibling._geometry = replace(self._geometry, patches=patches)
            sibling.index_settings["patches"] = patches.stored()
        return sibling

    def _compact(self, tiles: Pixels, items: Sequence[MediaItem]) -> Tensors:
        """Gives the items' tiles, which lie in one flat array, their shape. Patches also get their grids."""
        measures = [item.measure for item in items]
        patches = self._geometry.patches
        if patches is None:
            size = (measures[0].height, measures[0].width) if measures else self.buckets[0].size
            return {self.values: torch.from_numpy(tiles.reshape(-1, *size, 3))}
        side = patches.size
        return {self.values: torch.from_numpy(tiles.reshape(-1, self.depth, side, side, 3)), **self.outline(items)}

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        if not self._geometry.patches:
            return {}
        side = self._geometry.patches.size
        measures = [item.measure for item in items]
        grids = [(measure.frames // self.depth, measure.height // side, measure.width // side) for measure in measures]
        return {f"{self.name}_grid_thw": torch.from_numpy(np.array(grids, np.int64).reshape(-1, 3))}

    def finish(self, tensors: Tensors) -> Tensors:
        tiles = tensors[self.values]
        count = tiles.shape[0]
        pixels = tiles.shape[1:-1].numel()
        patches = self._geometry.patches
        repeats = patches.frames // self.depth if patches else 1  # A picture fills every frame of its patches.
        values = self._normalization.apply(tiles.reshape(count, pixels, 3), repeats)
        shape = (count, 3 * repeats * pixels) if patches else (count, 3, *tiles.shape[1:3])
        return {**tensors, self.values: values.view(shape)}

    def token_grids(self, items: Sequence[MediaItem], layout: TokenLayout) -> list[TokenGrid]:
        patches = self._geometry.patches
        assert patches
        return [
            TokenGrid(
                first_slot=first_placeholder_slot(item, layout),
                frames=ceil_div(item.measure.frames, patches.frames),
                height=item.measure.height // patches.token_side,
                width=item.measure.width // patches.token_side,
            )
            for item in items
        ]

    def previews(self, tensors: Tensors, items: Sequence[StoredItem]) -> list[Previews]:
        """Returns the frames of each item as the model gets them, after cropping and augmentation."""
        patches = self._geometry.patches
        remaining = tensors[self.values] if patches else tensors[self.values].flatten(0, -4)
        previews = []
        for measure, _ in items:
            if patches:
                patches_per_frame = measure.height * measure.width // patches.size**2
                count = ceil_div(measure.frames, patches.frames) * patches_per_frame
                frames = _frames_of_patches(remaining[:count], patches, measure)
            else:
                count = measure.frames
                frames = remaining[:count]
            remaining = remaining[count:]
            previews.append([PIL.Image.fromarray(frame) for frame in self._normalization.undo(frames)])
        return previews


def _frames_of_patches(values: torch.Tensor, patches: Patches, measure: Measure) -> torch.Tensor:
    """Puts an item's finished patches together again, as [frames, 3, height, width]."""
    rows = measure.height // patches.token_side
    columns = measure.width // patches.token_side
    cells = values.view(-1, rows, columns, patches.merge, patches.merge, 3, patches.frames, patches.size, patches.size)
    frames = cells.permute(0, 6, 5, 1, 3, 7, 2, 4, 8).reshape(-1, 3, measure.height, measure.width)
    return frames[: measure.frames]


class Images(Visual):
    """Images is the built-in modality for pictures."""

    name = "image"
    values = "pixel_values"
    usual_tokens = ("<|image_pad|>", "<image>")

    def __init__(self, geometry: Geometry, token_id: int, settings: Image, augment: Augment | None) -> None:
        super().__init__(geometry, token_id, augment)
        self.decode_settings.update(augment=settings.augment, decode=settings.decode)
        self._shrinks_jpegs = settings.decode == "fast"

    def measure(self, blob: Blob) -> Measure:
        return self._geometry.measure(*upright_size(blob))

    def view(self, size: tuple[int, int], measure: Measure) -> View:
        geometry = self._geometry
        height, width = (geometry.short_side,) * 2 if geometry.short_side else (measure.height, measure.width)
        if geometry.resize != "stretch":
            if (height * size[1] >= width * size[0]) == (geometry.resize == "crop"):
                width = max(1, size[1] * height // size[0])
            else:
                height = max(1, size[0] * width // size[1])
        return View.centred((height, width), (measure.height, measure.width))

    def synthetic_measures(self) -> list[Measure]:
        sizes = [bucket.size for bucket in self.buckets] or [(224, 224)]
        return [self._geometry.measure(*size) for size in sizes]

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        offsets = [0, *itertools.accumulate(3 * item.measure.height * item.measure.width for item in items)]
        tiles = _native.recycled_bytes(offsets[-1])
        if self._augment and any(item.seed is not None for item in items):
            left_over: dict[int, bytes | None] = dict.fromkeys(range(len(items)))
        else:
            left_over = self._tiler.fit_items(items, tiles, fast=self._shrinks_jpegs)
        for index, data in left_over.items():
            tiles[offsets[index] : offsets[index + 1]] = decode_or_blank(items[index], self.decode, self._blank, data)
        return self._compact(tiles, items)

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Pixels:
        """Returns the tiles of one picture, as a flat array."""
        data = as_bytes(data)
        size = Size(measure.height, measure.width)
        stored = jpeg_header(data) if self._shrinks_jpegs else None
        shrink = self._tiler.fitting.max_shrink(stored, size) if stored else 1
        try:
            pixels = decode_picture(data, shrink)
        except Bad:
            if shrink == 1:
                raise
            shrink = 1  # A lossless JPEG cannot be shrunk.
            pixels = decode_picture(data)
        if self._augment and seed is not None:
            return self._tiler.fit(augment_picture(self._augment, pixels, seed), size)
        return self._tiler.fit(pixels, size, stored, shrink)

    def _blank(self, measure: Measure) -> Pixels:
        return np.zeros(3 * measure.height * measure.width, np.uint8)
