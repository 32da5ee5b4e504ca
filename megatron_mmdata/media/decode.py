"""This module decodes pictures from their bytes. It raises Bad for anything that it cannot decode.

A picture comes out upright, as uint8 RGB of shape [height, width, 3].
"""

import functools
import importlib.util
import io
import itertools
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageSequence
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError, shown
from ..formats.records import Bad, Blob
from .blobs import MediaData, as_bytes

log = logging.getLogger("megatron_mmdata")

Pixels = NDArray[np.uint8]
Augment = Callable[..., object]
"""The user's `image.augment` or `video.augment`."""

MAX_PIXELS = _native.MAX_PIXELS

PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""EPS is left out, because Pillow would hand it to another program."""

HEADER_BYTES = (1 << 11, 1 << 17)
"""The first read is enough for nearly all pictures. The second gets past a thumbnail or a colour profile."""
JPEG_MAGIC = b"\xff\xd8"
RIFF_MAGIC = b"RIFF"
EXIF_ORIENTATION = 0x0112
UPRIGHT = 1
# EXIF's orientations, by what must be done to turn the stored picture upright. The transposition comes first.
TRANSPOSED = (5, 6, 7, 8)
FLIPPED_VERTICALLY = (3, 4, 7, 8)
FLIPPED_HORIZONTALLY = (2, 3, 6, 7)

TIFF_SUBFILE_TYPE = 254
TIFF_REDUCED_OR_MASK = 0b101
MAX_TIFF_IMAGES = 64


class Size(NamedTuple):
    """A Size is the height and width of a picture, in pixels."""

    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width


class Header(NamedTuple):
    """A Header has the size of a picture as it is stored, and its EXIF orientation. The size is 0 if it is unknown."""

    height: int
    width: int
    orientation: int


def size_of(pixels: Pixels) -> Size:
    """Returns the size of a decoded picture."""
    return Size(pixels.shape[0], pixels.shape[1])


@functools.cache
def decoders() -> _native.Decoders:
    """Returns the libraries with which native code decodes. Those for JPEG and WebP are the ones that Pillow uses."""
    found = _native.Decoders(
        jpeg=_file_of("PIL._imaging"), png=_file_of("deflate._deflate"), webp=_file_of("PIL._webp")
    )
    if not found.has_jpeg:
        log.warning("This Pillow does not link to libjpeg-turbo, so JPEGs load more slowly. Its wheel on PyPI does.")
    if not found.has_png:
        log.warning("This `deflate` does not expose libdeflate, so PNGs load more slowly. Its wheel on PyPI does.")
    if not found.has_webp:
        log.warning("This Pillow does not link to libwebp, so WebPs load more slowly or not at all. Its wheel does.")
    return found


def _file_of(module: str) -> bytes:
    """Returns the path of an extension module, or nothing if its package was built without it."""
    spec = importlib.util.find_spec(module)
    return os.fsencode(spec.origin or "") if spec else b""


def upright_size(blob: Blob) -> Size:
    """Returns the size of a picture once it is upright, without decoding it."""
    height, width, orientation = _read_header(blob)
    _check_size(height, width)
    return Size(width, height) if orientation in TRANSPOSED else Size(height, width)


def _read_header(blob: Blob) -> tuple[int, int, int]:
    """Returns a picture's height, width and orientation. Pillow reads the formats that native code does not know."""
    for count in HEADER_BYTES:
        head = blob.head(count)
        if head.startswith(RIFF_MAGIC):
            height, width, orientation = decoders().webp_header(head, blob.size)
        else:
            height, width, orientation = _native.image_header(head)
        if height and width:
            return height, width, orientation
    picture = _open_picture(blob.read())
    if picture.format == "TIFF" and _has_second_page(picture):
        raise Bad("its TIFF has several pages, of which only one would be seen (list each as a picture, with `map`)")
    return picture.height, picture.width, _orientation_of(picture)


def _has_second_page(tiff: PIL.Image.Image) -> bool:
    """Returns whether a TIFF has a later image that is no thumbnail, level of a pyramid or mask of the first."""
    try:
        for page in itertools.islice(PIL.ImageSequence.Iterator(tiff), 1, MAX_TIFF_IMAGES):
            if not getattr(page, "tag_v2", {}).get(TIFF_SUBFILE_TYPE, 0) & TIFF_REDUCED_OR_MASK:
                return True
        tiff.seek(0)
    except Exception as error:  # Pillow has many errors for a damaged directory.
        raise Bad(f"its picture cannot be decoded ({error})") from None
    return False


def jpeg_header(data: bytes) -> Header | None:
    """Returns the header of a JPEG, or None if the picture is no JPEG or its header does not give its size."""
    if not data.startswith(JPEG_MAGIC):
        return None
    header = Header(*_native.image_header(data))
    return header if all(header) else None


def decode_picture(data: MediaData, shrink: int = 1) -> Pixels:
    """Returns a picture's upright pixels.

    A JPEG, and no other format, can be shrunk by 2, 4 or 8 while it is decoded. That is faster and less exact.
    """
    data = as_bytes(data)
    header = Header(*_native.image_header(data))
    _check_size(header.height, header.width)
    try:
        return _turned_upright(*decoders().decode(data, shrink))
    except ValueError as error:
        # Only the text tells libjpeg's errors apart, since their codes depend on how it was built.
        if "premature end" in str(error).lower():
            # Pillow would fill in the missing rows if anything in the process has set LOAD_TRUNCATED_IMAGES.
            raise Bad("its picture is cut short") from None

    # Pillow knows more formats than native code does, and forgives more.
    picture = _open_picture(data)
    _check_size(picture.height, picture.width)
    orientation = header.orientation if header.height else _orientation_of(picture)
    if shrink > 1:
        picture.draft(None, (header.width // shrink, header.height // shrink))
        if picture.size != (ceil_div(header.width, shrink), ceil_div(header.height, shrink)):
            raise Bad("its picture is not of the size that its header gives")
    return _turned_upright(_as_rgb(picture), orientation)


def ceil_div(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)


def _open_picture(data: bytes) -> PIL.Image.Image:
    PIL.Image.init()
    formats = [name for name in PICTURE_FORMATS if name in PIL.Image.OPEN]
    try:
        return PIL.Image.open(io.BytesIO(data), formats=formats)
    except PIL.Image.DecompressionBombError:
        raise Bad(f"its picture has more than the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception:
        raise Bad("its picture is in no known format") from None


def _orientation_of(picture: PIL.Image.Image) -> int:
    """Returns the EXIF orientation that is still to be applied to a picture."""
    if picture.format == "TIFF":  # Pillow turns a TIFF upright by itself.
        return UPRIGHT
    try:
        orientation: int = picture.getexif().get(EXIF_ORIENTATION, UPRIGHT)
    except Exception:  # Damaged metadata is no reason to lose the picture.
        return UPRIGHT
    return orientation if orientation in range(1, 9) else UPRIGHT


def _turned_upright(pixels: Pixels, orientation: int) -> Pixels:
    """Returns an upright view of the pixels. Nothing is copied."""
    if orientation in TRANSPOSED:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in FLIPPED_VERTICALLY:
        pixels = pixels[::-1]
    if orientation in FLIPPED_HORIZONTALLY:
        pixels = pixels[:, ::-1]
    return pixels


def _as_rgb(picture: PIL.Image.Image) -> Pixels:
    """Decodes a Pillow image of any mode to 8-bit RGB. Transparent parts become white."""
    try:
        if picture.mode.startswith("I"):  # It has 16 bits, which `convert` would clip and not scale.
            levels = np.asarray(picture).clip(0, 65535).astype(np.uint32)
            grey = ((levels + 128) // 257).astype(np.uint8)
            return np.repeat(grey[..., None], 3, axis=2)
        if picture.has_transparency_data:
            background = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(background, picture.convert("RGBA"))
        return _pixels_of(picture if picture.mode == "RGB" else picture.convert("RGB"))
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise Bad(f"its picture cannot be decoded ({error})") from None


def _pixels_of(picture: PIL.Image.Image) -> Pixels:
    """Returns the pixels of an RGB image. `np.array` would do the same, but it holds the GIL while it packs them."""
    picture.load()
    width, height = picture.size
    padded = _native.recycled_bytes(4 * height * width)  # Pillow keeps RGB in four bytes.
    mapped = PIL.Image.frombuffer("RGBX", picture.size, padded, "raw", "RGBX", 0, 1)
    mapped.im.paste(picture.im, (0, 0, width, height))  # `mapped.paste` would write to a copy.
    return _native.packed(padded.reshape(height, width, 4)[..., :3])


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Bad(f"its picture is {width}x{height}, more than the limit of {MAX_PIXELS:,} pixels")


def augment_picture(augment: Augment, pixels: Pixels, seed: int) -> Pixels:
    """Calls `image.augment` on a picture, and checks what it returns."""
    picture = PIL.Image.fromarray(np.ascontiguousarray(pixels))
    changed = augment(picture, np.random.default_rng(seed))
    if isinstance(changed, np.ndarray) and changed.dtype == np.uint8:
        changed = PIL.Image.fromarray(changed)
    if not isinstance(changed, PIL.Image.Image):
        raise RecipeError(f"`image.augment` returned {shown(changed)}. Return a Pillow image or a uint8 array.")
    if 0 in changed.size:
        raise RecipeError(f"`image.augment` returned a picture of {changed.width}x{changed.height}. Keep some pixels.")
    return _as_rgb(changed)
