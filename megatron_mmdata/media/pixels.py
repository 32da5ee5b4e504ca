"""From a picture's bytes to upright RGB, and from there to a given size. Arrays are uint8 [height, width, 3]."""

import io
from typing import Any

import numpy as np
import PIL.Image
import simplejpeg
import torch
from numpy.typing import NDArray

from .. import _native
from ..formats.records import Bad, Blob
from .geometry import Geometry

Pixels = NDArray[np.uint8]

MOST_PIXELS = 178_956_970  # Pillow's own limit
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # not EPS, which Pillow hands to a program


def upright_size(blob: Blob) -> tuple[int, int]:
    """The height and width, from the header alone."""
    for count in (1 << 11, 1 << 17):
        height, width, orientation = _native.image_header(blob.head(count))
        if height and width:
            break
    else:
        picture = _open(blob.read())
        (width, height), orientation = picture.size, _orientation(picture)
    _check_size(height, width)
    return (width, height) if orientation > 4 else (height, width)


def decode(data: bytes, least_side: int | None = None) -> Pixels:
    """With `least_side`, a JPEG may come out as small as that, which is faster and less exact."""
    height, width, orientation = _native.image_header(data)
    _check_size(height, width)
    pixels = None
    if height and data.startswith(b"\xff\xd8"):
        try:
            if simplejpeg.decode_jpeg_header(data)[2] not in ("CMYK", "YCCK"):
                pixels = simplejpeg.decode_jpeg(data, min_height=least_side or 0, min_width=least_side or 0)
        except ValueError as error:  # Pillow forgives more; too much, if anyone has set LOAD_TRUNCATED_IMAGES
            if "premature end" in str(error).lower():
                raise Bad("its picture is cut short") from None
    if pixels is None:
        picture = _open(data)
        _check_size(picture.height, picture.width)
        orientation = orientation if height else _orientation(picture)
        pixels = as_rgb(picture)
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def as_rgb(picture: PIL.Image.Image) -> Pixels:
    try:
        if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip
            grey = (np.asarray(picture).clip(0, 65535).astype(np.uint32) + 128) // 257
            return np.repeat(grey.astype(np.uint8)[..., None], 3, 2)
        if picture.has_transparency_data:
            picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.array(picture.convert("RGB"))
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise Bad(f"its picture cannot be decoded ({error})") from None


def _open(data: bytes) -> PIL.Image.Image:
    PIL.Image.init()
    try:
        return PIL.Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in PIL.Image.OPEN])
    except PIL.Image.DecompressionBombError:
        raise Bad(f"its picture has more than the limit of {MOST_PIXELS:,} pixels") from None
    except Exception:
        raise Bad(f"its picture is in no known format, and starts with {data[:16]!r}") from None


def _orientation(picture: Any) -> int:
    try:
        value = 1 if picture.format == "TIFF" else picture.getexif().get(0x0112, 1)  # Pillow turns a TIFF itself
    except Exception:
        return 1
    return value if value in range(1, 9) else 1


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise Bad(f"its picture is {width}x{height}, more than the limit of {MOST_PIXELS:,} pixels")


def fit(pixels: Pixels, height: int, width: int, geometry: Geometry) -> Pixels:
    old_height, old_width = pixels.shape[:2]
    if geometry.resize == "stretch":
        return _resized(pixels, height, width, geometry.filter)
    box = (geometry.short_side,) * 2 if geometry.short_side else (height, width)
    by_height = (box[0] * old_width >= box[1] * old_height) == (geometry.resize == "crop")
    new_height = box[0] if by_height else max(1, old_height * box[1] // old_width)
    new_width = max(1, old_width * box[0] // old_height) if by_height else box[1]
    top, left = abs(new_height - height) // 2, abs(new_width - width) // 2
    if geometry.resize == "pad":
        canvas = np.empty((height, width, 3), np.uint8)
        canvas[:] = [min(255, max(0, int(255 * value))) for value in geometry.mean]
        canvas[top : top + new_height, left : left + new_width] = _resized(
            pixels, new_height, new_width, geometry.filter
        )
        return canvas
    if new_height * new_width <= 8 * height * width:
        return _resized(pixels, new_height, new_width, geometry.filter)[top : top + height, left : left + width]
    # A strip, which would be huge if it were resized whole.
    down, across = old_height / new_height, old_width / new_width
    region = (
        left * across,
        top * down,
        min(old_width, (left + width) * across),
        min(old_height, (top + height) * down),
    )
    resample = PIL.Image.Resampling[geometry.filter.upper()]
    return np.array(PIL.Image.fromarray(np.ascontiguousarray(pixels)).resize((width, height), resample, region))


def _resized(pixels: Pixels, height: int, width: int, mode: str) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    # On uint8 with the channels last, torch has Pillow's filter in vector instructions.
    planes = torch.from_numpy(pixels if pixels.flags.c_contiguous and min(pixels.strides) > 0 else pixels.copy())
    resized = torch.nn.functional.interpolate(
        planes[None].permute(0, 3, 1, 2), (height, width), mode=mode, antialias=True
    )
    return resized[0].permute(1, 2, 0).numpy()
