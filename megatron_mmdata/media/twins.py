"""Native twins of the common image processors. One is used only if it gives its processor's tensors to the bit.

The sizes come from the processor's own functions. Pictures are resized straight into uint8 tiles, which travel, and
are normalised on the device.
"""

import functools
import logging
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from .base import Tensors
from .pixels import Pixels
from .processor import Medium, Processor

log = logging.getLogger("megatron_mmdata")

Size = tuple[int, int]
FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
PROBES = ((301, 518), (655, 233), (40, 45))
LEAST_SIDE = 8
"""Processors have ways of their own with slivers, so those are left to them."""


class Canvas(NamedTuple):
    resized: Size
    size: Size
    """To which that is cropped or padded."""


class Twin:
    """As it stands, of a processor that gives each picture one size."""

    repeats = 1

    def __init__(self, processor: Processor, ties: bool) -> None:
        self.part, self.settings, self._ties = processor.parts["image"], processor.settings("image"), ties
        self.module, settings = sys.modules[type(self.part).__module__], self.settings
        if not (settings["do_resize"] and settings["do_rescale"] and settings["do_normalize"]):
            raise LookupError("it skips a step")
        resample = _native.Filter[FILTERS[int(settings["resample"])]]
        self._fitting = _native.Fitting(_native.Resize.pad, 0, resample, (0, 0, 0), _native.Like.torch)
        self._levels = [
            (torch.tensor(settings[name], dtype=torch.float32).expand(3) * (1 / settings["rescale_factor"])).tolist()
            for name in ("image_mean", "image_std")
        ]
        self.canvases = functools.lru_cache(1024)(self._canvases)
        self.tile, self.patches = self._tiling()

    def _tiling(self) -> tuple[Size, Size]:
        """The size of a tile; and its side with how many are grouped along a side, or 0 if a canvas is one tile."""
        if self.settings.get("do_pan_and_scan") or self.settings.get("do_pad"):
            raise LookupError("it crops or pads")
        return self._canvases((100, 100))[0].size, (0, 1)

    def _canvases(self, size: Size) -> list[Canvas]:
        wanted, crop = self.settings["size"], self.settings.get("do_center_crop") and self.settings["crop_size"]
        resized = wanted.height, wanted.width
        if not wanted.height:
            if not crop or wanted.longest_edge or max(crop.height, crop.width) > wanted.shortest_edge:
                raise LookupError("its pictures have many shapes")
            short, long = wanted.shortest_edge, int(wanted.shortest_edge * max(size) / min(size))
            resized = (long, short) if size[1] <= size[0] else (short, long)
        return [Canvas(resized, (crop.height, crop.width) if crop else resized)]

    def layout(self, size: Size) -> Hashable | None:
        """What a picture's tokens depend on, if that is less than its size."""
        try:
            return tuple(canvas.size for canvas in self.canvases(size))
        except ValueError:
            return None

    def takes(self, samples: Sequence[Sequence[Medium]]) -> bool:
        is_sliver = any(min(each.value.shape[1:]) < LEAST_SIDE for sample in samples for each in sample)
        return not is_sliver and not (self._ties and any(len(sample) > 1 for sample in samples))

    def load(self, samples: Sequence[Sequence[Medium]]) -> Tensors:
        pictures = [each.value.permute(1, 2, 0).contiguous().numpy() for sample in samples for each in sample]
        sizes, area = [picture.shape[:2] for picture in pictures], self.tile[0] * self.tile[1]
        counts = [sum(each.size[0] * each.size[1] for each in self.canvases(size)) // area for size in sizes]
        tiles = _native.recycled_bytes(3 * area * sum(counts))
        for picture, out in zip(pictures, np.split(tiles, 3 * area * np.cumsum(counts)[:-1]), strict=True):
            self.paint(picture, out)
        beside = self.beside(sizes, counts, list(map(len, samples)))
        return {"tiles": torch.from_numpy(tiles.reshape(-1, area, 3)), **beside}

    def paint(self, picture: Pixels, out: Pixels) -> None:
        for resized, size in self.canvases(picture.shape[:2]):
            self._fitting.paint(picture, resized, size, self.patches, out[: 3 * size[0] * size[1]])
            out = out[3 * size[0] * size[1] :]

    def beside(self, sizes: list[Size], counts: list[int], samples: list[int]) -> dict[str, Any]:
        """The other tensors. `counts` has the tiles of each picture, and `samples` the pictures of each sample.
        With `tile_groups`, the tiles are padded to as many for each group."""
        return {}

    def finish(self, joined: Tensors) -> Tensors:
        joined = dict(joined)
        tiles, groups = joined.pop("tiles"), list[int](joined.pop("tile_groups", ()))
        if tiles.is_cpu:
            centre, scale = self._levels
            values = torch.from_numpy(_native.normalise(tiles.numpy(), self.repeats, centre, scale, True, groups))
        else:
            values = self.normalised(tiles, groups)
        return joined | self.shaped(values, groups)

    def normalised(self, tiles: torch.Tensor, groups: list[int]) -> torch.Tensor:
        """`_native.normalise` for any device."""
        levels = torch.tensor(self._levels, dtype=torch.float32)  # a script may have changed the default type
        centre, scale = levels.to(tiles.device, non_blocking=True).view(2, 3, 1, 1)
        values = tiles.movedim(2, 1)[:, :, None].expand(-1, -1, self.repeats, -1).contiguous().float()
        values = values.sub_(centre).div_(scale)
        return torch.nn.utils.rnn.pad_sequence(list(values.split(groups)), True).flatten(0, 1) if groups else values

    def shaped(self, values: torch.Tensor, groups: list[int]) -> Tensors:
        return {"pixel_values": values.view(*([len(groups)] if groups else []), -1, 3, *self.tile)}


class Grid(Twin):
    """InternVL's: the picture is stretched over a grid of tiles, and a thumbnail follows."""

    def _tiling(self) -> tuple[Size, Size]:
        side = self.settings["size"].height
        return (side, side), (side, 1)

    def _canvases(self, size: Size) -> list[Canvas]:
        limits = self.settings["min_patches"], self.settings["max_patches"]
        across = down = 1
        if self.settings["crop_to_patches"]:
            across, down = self.module.get_optimal_tiled_canvas(size, self.tile, *limits)
        whole = down * self.tile[0], across * self.tile[1]
        return [Canvas(each, each) for each in dict.fromkeys([whole, self.tile])]


class AnyResolution(Twin):
    """LLaVA-NeXT's and LLaVA-OneVision's: a thumbnail, and then the picture padded to the best of some grids."""

    def _tiling(self) -> tuple[Size, Size]:
        side = self.settings["size"].height or self.settings["size"].shortest_edge
        return (side, side), (side, 1)

    def _canvases(self, size: Size) -> list[Canvas]:
        best = tuple(self.module.select_best_resolution(size, self.settings["image_grid_pinpoints"]))
        blank = np.broadcast_to(np.uint8(0), (3, *size))
        resized = self.module.get_patch_output_size(blank, best, self.module.ChannelDimension.FIRST)
        return [Canvas(self.tile, self.tile), Canvas(resized, best)]

    def layout(self, size: Size) -> None:
        """The padding gets no tokens, so they depend on the picture's own ratio."""

    def beside(self, sizes: list[Size], counts: list[int], samples: list[int]) -> dict[str, Any]:
        of_onevision = {"batch_num_images": torch.tensor(samples)} if self._ties else {}
        return {"tile_groups": counts, "image_sizes": torch.tensor(sizes), **of_onevision}


class Split(Twin):
    """SmolVLM's and Idefics3's: the picture is resized twice and split, and a thumbnail of that follows."""

    def _tiling(self) -> tuple[Size, Size]:
        if not self.settings["do_image_splitting"]:
            raise LookupError("it does not split")
        side = self.settings["max_image_size"]["longest_edge"]
        return (side, side), (side, 1)

    def _canvases(self, size: Size) -> list[Canvas]:
        blank, side = torch.empty(()).expand(3, *size), self.tile[0]
        first = tuple(self.module.get_resize_output_image_size(blank, self.settings["size"].longest_edge))
        ratio, long = first[1] / first[0], -(-max(first) // side) * side
        short = -(-int(long / ratio if ratio >= 1 else long * ratio) // side) * side
        whole = (short, long) if ratio >= 1 else (long, short)
        return [Canvas(first, whole), *([Canvas(self.tile, self.tile)] if whole != self.tile else [])]

    def paint(self, picture: Pixels, out: Pixels) -> None:
        (first, whole), *thumbnail = self.canvases(picture.shape[:2])
        for size in dict.fromkeys([first, whole]):
            self._fitting.paint(picture, size, size, (0, 1), between := _native.recycled_bytes(3 * size[0] * size[1]))
            picture = between.reshape(*size, 3)
        side = self.tile[0]
        cells = picture.reshape(whole[0] // side, side, -1, 3 * side).swapaxes(1, 2)
        out[: picture.size].reshape(cells.shape)[:] = cells
        if thumbnail:
            self._fitting.paint(picture, self.tile, self.tile, (0, 1), out[picture.size :])

    def beside(self, sizes: list[Size], counts: list[int], samples: list[int]) -> dict[str, Any]:
        return {"tile_groups": [int(each.sum()) for each in np.split(np.array(counts), np.cumsum(samples)[:-1])]}

    def shaped(self, values: torch.Tensor, groups: list[int]) -> Tensors:
        is_real = (torch.arange(max(groups)) < torch.tensor(groups)[:, None]).long().to(values.device)
        mask = is_real[..., None, None].expand(-1, -1, *self.tile)  # whole, it would be 2/3 of the pixels' size
        return super().shaped(values, groups) | {"pixel_attention_mask": mask}


class Patches(Twin):
    """Qwen2-VL's and its successors': the picture keeps about its size."""

    def _tiling(self) -> tuple[Size, Size]:
        self.repeats, side = self.settings["temporal_patch_size"], self.settings["patch_size"]
        return (side, side), (side, self.settings["merge_size"])

    def _canvases(self, size: Size) -> list[Canvas]:
        limits = self.settings["size"].shortest_edge, self.settings["size"].longest_edge
        resized = self.module.smart_resize(*size, self.patches[0] * self.patches[1], *limits)
        return [Canvas(resized, resized)]

    def beside(self, sizes: list[Size], counts: list[int], samples: list[int]) -> dict[str, Any]:
        grids = [(1, *(side // self.tile[0] for side in self.canvases(size)[0].size)) for size in sizes]
        return {"image_grid_thw": torch.tensor(grids)}

    def shaped(self, values: torch.Tensor, groups: list[int]) -> Tensors:
        return {"pixel_values": values.flatten(1)}


TWINS: dict[str, type[Twin]] = {
    **dict.fromkeys(("CLIP", "Siglip", "Gemma3", "Llava", "ViT", "Bit"), Twin),
    **dict.fromkeys(("LlavaNext", "LlavaOnevision"), AnyResolution),
    **dict.fromkeys(("SmolVLM", "Idefics3"), Split),
    "GotOcr2": Grid,
    "Qwen2VL": Patches,
}


def twin_of(processor: Processor, ties: bool) -> Twin | None:
    if not (kind := TWINS.get(type(processor.parts["image"]).__name__.removesuffix("ImageProcessor"))):
        return None
    rng = np.random.default_rng(0)
    pictures = [torch.from_numpy(rng.integers(0, 256, (*size, 3), np.uint8)).permute(2, 0, 1) for size in PROBES]
    samples = [[Medium("image", picture)] for picture in pictures]
    try:
        twin, theirs = kind(processor, ties), processor.run(samples).tensors
        ours = twin.finish(twin.load(samples))
        made = {name: value for name, value in theirs.items() if not name.endswith(("_ids", "attention_mask"))}
        torch.testing.assert_close(ours, made | {name: theirs[name] for name in ours}, rtol=0, atol=0)
    except Exception as error:  # these are Transformers' inner workings, which any version may change
        log.info("%s resizes its pictures itself: %s: %s", processor.name, type(error).__name__, error)
        return None
    return twin
