"""This module has fast paths that do the work of the common image processors in native code.

A fast path takes its sizes from the processor's own functions, and leaves resizing and normalising to the Tiler. It is
used only if it gives the processor's tensors to the bit for some probes. To add one, subclass FastPath and name the
class in FAST_PATHS. video_paths.py has those for video.
"""

import functools
import itertools
import logging
import sys
from collections.abc import Callable, Hashable, Sequence, Sized
from typing import NamedTuple

import numpy as np
import torch

from ... import _native
from ..base import MediaItem, Tensors, View
from ..decode import Pixels, Size, ceil_div, size_of
from ..tiler import PILLOW_FILTERS, WHOLE, Canvas, Layout, Normalization, Tiler, Tiling
from .keywords import Keywords
from .processor import Features, Medium, Processor, Sample

log = logging.getLogger("megatron_mmdata")

PROBE_SIZES = (Size(301, 518), Size(655, 233), Size(40, 45))
MIN_SIDE = 8
"""Processors treat very thin pictures in ways of their own, so those with a shorter side are left to them."""

TILES = "tiles"
"""The compact uint8 tiles, of shape [tiles, pixels, 3], travel under this name."""
TILE_GROUPS = "tile_groups"
"""If the tiles are padded to the same number for each picture or sample, their real numbers travel under this name."""
UNMASKED_TILES = "unmasked_tiles"
"""If a mask goes with them, the number of tiles for which it is true in each group travels under this name."""

LeftOver = dict[int, bytes | None]
"""The indices of the pictures that native code has not decoded, each with its bytes if they were read."""


class UnsuitableSettings(Exception):
    """UnsuitableSettings says that a fast path cannot imitate a processor with the settings that it has."""


class PictureLayout(NamedTuple):
    """A PictureLayout has the original size of a picture, and the number of tiles that it fills."""

    size: Size
    tiles: int


class CompactPath:
    """A CompactPath makes uint8 tiles in the place of one of a processor's tensors, and finishes them on the device."""

    compact_name: str
    name: str
    """The tiles travel under the first of these names, and become the processor's tensor of the second."""

    def __init__(self, settings: Keywords) -> None:
        """Reads the keywords with which the image or video processor is called. Raises UnsuitableSettings."""
        if not (settings["do_resize"] and settings["do_rescale"] and settings["do_normalize"]):
            raise UnsuitableSettings("it skips a step")
        self.settings = settings
        resample = _native.Filter[PILLOW_FILTERS[int(settings["resample"])]]
        self.fitting = _native.Fitting(_native.Resize.pad, 0, resample, (0, 0, 0), _native.Like.torch)
        self.normalization = Normalization(self._in_levels("image_mean"), self._in_levels("image_std"), divide=True)

    def _in_levels(self, setting: str) -> tuple[float, ...]:
        """Returns the mean or the std for levels from 0 to 255, rounded to float32 just as Transformers rounds it."""
        values = torch.tensor(self.settings[setting], dtype=torch.float32).expand(3)
        return tuple((values * (1 / self.settings["rescale_factor"])).tolist())

    def finish_key(self) -> Hashable:
        """Returns a key that two paths share if each can finish the other's tiles, whatever their other settings."""
        raise NotImplementedError

    def finish(self, tensors: Tensors) -> Tensors:
        """Replaces the compact tiles with the processor's normalised tensors."""
        raise NotImplementedError


class FastPath(CompactPath):
    """A FastPath imitates an image processor. This base class imitates those that give every picture one size."""

    compact_name = TILES
    name = "pixel_values"
    repeats = 1
    """The number of frames that a picture fills in each of its tiles."""

    def __init__(self, processor: Processor, ties_pictures: bool) -> None:
        """Reads the processor's settings. `ties_pictures` says that a picture's tokens depend on those beside it."""
        super().__init__(processor.settings_for(Medium.of_picture(np.zeros((64, 64, 3), np.uint8))))
        self.module = sys.modules[type(processor.parts["image"]).__module__]
        """The Transformers module that defines the image processor, and the functions that choose its sizes."""
        self._ties_pictures = ties_pictures
        self.canvases = functools.lru_cache(1024)(self._canvases)
        tiling = self._tiling()
        self.tile_size = Size(tiling.side, tiling.side) if tiling.side else self._canvases(Size(100, 100))[0].size
        self.tiler = Tiler(self.fitting, tiling)

    def _tiling(self) -> Tiling:
        """Returns how a canvas is cut into tiles. Raises UnsuitableSettings."""
        if self.settings.get("do_pan_and_scan") or self.settings.get("do_pad"):
            raise UnsuitableSettings("it crops or pads")
        return WHOLE

    def _canvases(self, size: Size) -> list[Canvas]:
        """Returns the canvases of a picture of this size, in the order of their tiles."""
        wanted = self.settings["size"]
        crop = None
        if self.settings.get("do_center_crop") and self.settings["crop_size"]:
            crop = Size(self.settings["crop_size"].height, self.settings["crop_size"].width)
        if wanted.height:
            resized = Size(wanted.height, wanted.width)
        elif crop and not wanted.longest_edge and max(crop) <= wanted.shortest_edge:
            short = wanted.shortest_edge
            long = int(short * max(size) / min(size))
            resized = Size(long, short) if size.width <= size.height else Size(short, long)
        else:
            raise UnsuitableSettings("its pictures have many shapes")
        return [Canvas(resized, crop or resized)]

    def view(self, size: Size) -> View:
        """Returns where a picture of this size lies in what the model sees of it."""
        canvas = self.canvases(size)[0]
        return View.centred(canvas.resized, canvas.size)

    def pattern_key(self, size: Size) -> Hashable | None:
        """Returns a key that all pictures with the same placeholders share, or None if the processor must be asked."""
        try:
            return tuple(canvas.size for canvas in self.canvases(size))
        except ValueError:  # The processor refuses this size, and will say why.
            return None

    def accepts(self, samples: Sequence[Sequence[Size]]) -> bool:
        """Returns whether it gives the processor's tensors for samples whose pictures have these sizes."""
        if self._ties_pictures and any(len(sample) > 1 for sample in samples):
            return False
        return all(min(size) >= MIN_SIDE for sample in samples for size in sample)

    def load(self, samples: Sequence[Sample]) -> Features:
        """Returns the compact tiles of the samples' pictures, with the processor's other tensors."""
        pictures = [picture.pixels() for sample in samples for picture in sample]
        features, parts = self._unpainted([size_of(picture) for picture in pictures], samples)
        for picture, out in zip(pictures, parts, strict=True):
            self._paint(picture, out)
        return features

    def load_items(
        self, samples: Sequence[Sequence[MediaItem]], decode: Callable[[MediaItem, bytes | None], Medium]
    ) -> Features:
        """Does as `load` for pictures that are still to be read. `decode` gets those that native code leaves over."""
        items = [item for sample in samples for item in sample]
        sizes = [Size(item.measure.height, item.measure.width) for item in items]
        features, parts = self._unpainted(sizes, samples)
        for index, data in self._paint_natively(items, sizes, features[TILES].numpy().reshape(-1)).items():
            self._paint(decode(items[index], data).pixels(), parts[index])
        return features

    def _unpainted(self, sizes: Sequence[Size], samples: Sequence[Sized]) -> tuple[Features, list[Pixels]]:
        """Returns the features of pictures of these sizes, and the part of their tiles that each is to fill."""
        layouts = [self._layout_of(size) for size in sizes]
        area = self.tile_size.area
        offsets = [0, *itertools.accumulate(3 * area * layout.tiles for layout in layouts)]
        tiles = _native.recycled_bytes(offsets[-1])
        others = self._other_features(layouts, [len(sample) for sample in samples])
        features = {TILES: torch.from_numpy(tiles.reshape(-1, area, 3)), **others}
        return features, [tiles[start:end] for start, end in itertools.pairwise(offsets)]

    def _paint_natively(self, items: Sequence[MediaItem], sizes: Sequence[Size], out: Pixels) -> LeftOver:
        return self.tiler.paint_items(items, [Layout(size, self.canvases(size)) for size in sizes], out)

    def _layout_of(self, size: Size) -> PictureLayout:
        pixels = sum(canvas.size.area for canvas in self.canvases(size))
        return PictureLayout(size, pixels // self.tile_size.area)

    def _paint(self, picture: Pixels, out: Pixels) -> None:
        """Writes all the tiles of one picture to `out`."""
        start = 0
        for canvas in self.canvases(size_of(picture)):
            end = start + 3 * canvas.size.area
            self.tiler.paint(picture, canvas.resized, canvas.size, out[start:end])
            start = end

    def _other_features(self, pictures: list[PictureLayout], pictures_per_sample: list[int]) -> Features:
        """Returns what travels beside the tiles."""
        return {}

    def outline(self, size: Size) -> Features:
        """Returns what travels beside the tiles of one picture of this size."""
        return self._other_features([self._layout_of(size)], [1])

    def finish_key(self) -> Hashable:
        return self.normalization, self.tile_size, self.repeats

    def finish(self, tensors: Tensors) -> Tensors:
        finished = dict(tensors)
        tiles = finished.pop(TILES)
        groups = [int(count) for count in finished.pop(TILE_GROUPS, ())]
        values = self.normalization.apply(tiles, self.repeats, groups)
        finished.update(self._shaped(values, groups))
        return finished

    def _shaped(self, values: torch.Tensor, groups: list[int]) -> Tensors:
        """Gives the normalised tiles the processor's shape."""
        if groups:
            return {"pixel_values": values.view(len(groups), -1, 3, *self.tile_size)}
        return {"pixel_values": values.view(-1, 3, *self.tile_size)}


class InternVLPath(FastPath):
    """InternVLPath stretches a picture over a grid of tiles, and adds a thumbnail if there are several."""

    def _tiling(self) -> Tiling:
        return Tiling(self.settings["size"].height)

    def _canvases(self, size: Size) -> list[Canvas]:
        tile = self.tile_size
        whole = tile
        if self.settings["crop_to_patches"]:
            limits = self.settings["min_patches"], self.settings["max_patches"]
            columns, rows = self.module.get_optimal_tiled_canvas(size, tile, *limits)
            whole = Size(rows * tile.height, columns * tile.width)
        if whole == tile:
            return [Canvas(tile, tile)]
        return [Canvas(whole, whole), Canvas(tile, tile)]


class AnyResPath(FastPath):
    """AnyResPath imitates LLaVA-NeXT and LLaVA-OneVision: a thumbnail, then the picture padded to the best grid."""

    def _tiling(self) -> Tiling:
        return Tiling(self.settings["size"].height or self.settings["size"].shortest_edge)

    def _canvases(self, size: Size) -> list[Canvas]:
        best = Size(*self.module.select_best_resolution(size, self.settings["image_grid_pinpoints"]))
        blank = np.broadcast_to(np.uint8(0), (3, *size))
        resized = Size(*self.module.get_patch_output_size(blank, best, self.module.ChannelDimension.FIRST))
        return [Canvas(self.tile_size, self.tile_size), Canvas(resized, best)]

    def view(self, size: Size) -> View:
        """Returns the resized picture without its padding, which the model drops."""
        resized = self.canvases(size)[1].resized
        return View(*resized, *resized)

    def pattern_key(self, size: Size) -> None:
        """Returns None. The padding gets no tokens, so their number depends on the picture's exact ratio."""

    def _other_features(self, pictures: list[PictureLayout], pictures_per_sample: list[int]) -> Features:
        features = {
            TILE_GROUPS: [picture.tiles for picture in pictures],
            "image_sizes": torch.tensor([picture.size for picture in pictures]),
        }
        if self._ties_pictures:  # Only LLaVA-OneVision does, and its model needs this.
            features["batch_num_images"] = torch.tensor(pictures_per_sample)
        return features


class Idefics3Path(FastPath):
    """Idefics3Path imitates Idefics3 and SmolVLM: a picture is resized twice and split, and a thumbnail follows."""

    def _tiling(self) -> Tiling:
        if not self.settings["do_image_splitting"]:
            raise UnsuitableSettings("it does not split")
        return Tiling(self.settings["max_image_size"]["longest_edge"])

    def _canvases(self, size: Size) -> list[Canvas]:
        """Returns the canvases. The first is not cropped or padded to its size, but resized a second time."""
        blank = torch.empty(()).expand(3, *size)
        first = Size(*self.module.get_resize_output_image_size(blank, self.settings["size"].longest_edge))
        ratio = first.width / first.height
        long = self._in_whole_tiles(max(first))
        if ratio >= 1:
            whole = Size(self._in_whole_tiles(int(long / ratio)), long)
        else:
            whole = Size(long, self._in_whole_tiles(int(long * ratio)))
        if whole == self.tile_size:
            return [Canvas(first, whole)]
        return [Canvas(first, whole), Canvas(self.tile_size, self.tile_size)]

    def view(self, size: Size) -> View:
        whole = self.canvases(size)[0].size
        return View(*whole, *whole)

    def _in_whole_tiles(self, length: int) -> int:
        side = self.tile_size.height
        return ceil_div(length, side) * side

    def _paint(self, picture: Pixels, out: Pixels) -> None:
        first, whole = self.canvases(size_of(picture))[0]
        picture = self._resized(picture, first)
        if whole != first:
            picture = self._resized(picture, whole)
        # The thumbnail is made from this picture too, so it is resized whole and only then cut into tiles.
        side = self.tile_size.height
        tiles = picture.reshape(whole.height // side, side, -1, 3 * side).swapaxes(1, 2)
        out[: picture.size].reshape(tiles.shape)[:] = tiles
        if whole != self.tile_size:
            self.tiler.paint(picture, self.tile_size, self.tile_size, out[picture.size :])

    def _paint_natively(self, items: Sequence[MediaItem], sizes: Sequence[Size], out: Pixels) -> LeftOver:
        """Leaves every picture to `_paint`, since the native batch resizes only once."""
        return dict.fromkeys(range(len(items)))

    def _resized(self, picture: Pixels, size: Size) -> Pixels:
        resized = _native.recycled_bytes(3 * size.area)
        Tiler(self.fitting, WHOLE).paint(picture, size, size, resized)
        return resized.reshape(*size, 3)

    def _other_features(self, pictures: list[PictureLayout], pictures_per_sample: list[int]) -> Features:
        bounds = [0, *itertools.accumulate(pictures_per_sample)]
        tiles = [picture.tiles for picture in pictures]
        groups = [sum(tiles[start:end]) for start, end in itertools.pairwise(bounds)]
        return {TILE_GROUPS: groups, UNMASKED_TILES: groups}

    def finish(self, tensors: Tensors) -> Tensors:
        finished = super().finish(tensors)
        counts = [int(count) for count in finished.pop(UNMASKED_TILES)]
        is_real = (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).long().to(finished[self.name].device)
        # The mask stays a view. Written out, it would take two thirds as much memory as the pixels.
        finished["pixel_attention_mask"] = is_real[..., None, None].expand(-1, -1, *self.tile_size)
        return finished


class QwenPath(FastPath):
    """QwenPath imitates Qwen2-VL and its successors, under which a picture keeps about its size."""

    def __init__(self, processor: Processor, ties_pictures: bool) -> None:
        super().__init__(processor, ties_pictures)
        self.repeats = self.settings["temporal_patch_size"]

    def _tiling(self) -> Tiling:
        return Tiling(self.settings["patch_size"], self.settings["merge_size"])

    def _canvases(self, size: Size) -> list[Canvas]:
        token_side = self.settings["patch_size"] * self.settings["merge_size"]
        limits = self.settings["size"]
        resized = Size(*self.module.smart_resize(*size, token_side, limits.shortest_edge, limits.longest_edge))
        return [Canvas(resized, resized)]

    def _other_features(self, pictures: list[PictureLayout], pictures_per_sample: list[int]) -> Features:
        side = self.tile_size.height
        sizes = [self.canvases(picture.size)[0].size for picture in pictures]
        return {"image_grid_thw": torch.tensor([(1, size.height // side, size.width // side) for size in sizes])}

    def _shaped(self, values: torch.Tensor, groups: list[int]) -> Tensors:
        return {"pixel_values": values.flatten(1)}


FAST_PATHS: dict[str, type[FastPath]] = {
    "BitImageProcessor": FastPath,
    "CLIPImageProcessor": FastPath,
    "Gemma3ImageProcessor": FastPath,
    "LlavaImageProcessor": FastPath,
    "SiglipImageProcessor": FastPath,
    "ViTImageProcessor": FastPath,
    "GotOcr2ImageProcessor": InternVLPath,
    "LlavaNextImageProcessor": AnyResPath,
    "LlavaOnevisionImageProcessor": AnyResPath,
    "Idefics3ImageProcessor": Idefics3Path,
    "SmolVLMImageProcessor": Idefics3Path,
    "Qwen2VLImageProcessor": QwenPath,
}


def find_fast_path(processor: Processor, ties_pictures: bool) -> FastPath | None:
    """Returns the fast path for a processor's pictures, or None unless there is one that matches it to the bit."""
    path_type = FAST_PATHS.get(type(processor.parts["image"]).__name__)
    if path_type is None:
        return None
    try:
        fast_path = path_type(processor, ties_pictures)
        _assert_matches(fast_path, processor)
    except Exception as error:  # A fast path relies on Transformers' inner workings, which any version may change.
        log.info("%s resizes its pictures itself: %s: %s", processor.name, type(error).__name__, error)
        return None
    return fast_path


def _assert_matches(fast_path: FastPath, processor: Processor) -> None:
    """Raises AssertionError unless the fast path gives all of the processor's tensors for some pictures of noise."""
    rng = np.random.default_rng(0)
    samples = [[Medium.of_picture(rng.integers(0, 256, (*size, 3), np.uint8))] for size in PROBE_SIZES]
    theirs = processor.run(samples).features
    ours = fast_path.finish(fast_path.load(samples))
    expected = {
        name: value for name, value in theirs.items() if name in ours or not name.endswith(("_ids", "attention_mask"))
    }
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
