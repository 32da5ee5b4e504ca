"""The ordinary JPEGs of a micro-batch, from their files to their size in native code.

A thread that gives up the GIL can wait 5 ms to get it back, so it does so once for all of them.
"""

import functools
import logging
import os
from collections.abc import Sequence

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from .. import _native
from ..runtime.threads import sleep_or_cancel, watched
from .base import FileRange, MediaItem
from .geometry import Geometry

log = logging.getLogger("megatron_mmdata")

CANCEL_CHECK_SECONDS = 0.5
"""How long native code works before it looks whether the Loader has been closed."""


@functools.cache
def libjpeg() -> _native.Libjpeg | None:
    """Pillow's own."""
    library = _native.find_libjpeg(os.fsencode(getattr(PIL.Image.core, "__file__", "")))
    if library is None:
        log.warning("This Pillow does not link to libjpeg-turbo, so JPEGs load more slowly. Its wheel on PyPI does.")
    return library


def fit_jpegs(
    items: Sequence[MediaItem], geometry: Geometry, fast: bool, out: NDArray[np.uint8]
) -> dict[int, bytes | None]:
    """Writes them to `out`, one after another. Returns the numbers of those left over, with any bytes already read."""
    if (library := libjpeg()) is None:
        return dict.fromkeys(range(len(items)))
    sources = tuple(map(_source, items))
    sizes = [(item.measure.height, item.measure.width) for item in items]
    patches = (geometry.patches.size, geometry.patches.merge) if geometry.patches else (0, 1)
    batch = _native.JpegBatch(library, geometry.fitting, fast, sources, sizes, patches, out)

    def watch() -> tuple[str, float] | None:
        reading = batch.reading()
        return reading and (items[reading[0]].describe(), reading[1])

    with watched(watch):
        while items and not batch.work(CANCEL_CHECK_SECONDS):
            sleep_or_cancel()
    return {number: source if isinstance(source := sources[number], bytes) else None for number in batch.left_over}


def _source(item: MediaItem) -> FileRange | bytes:
    sleep_or_cancel()
    return item.local_range() or item.read()
