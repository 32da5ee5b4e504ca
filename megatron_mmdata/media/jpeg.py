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
from ..storage.patience import pause, watched
from .geometry import Geometry
from .modality import FileRange, Piece

log = logging.getLogger("megatron_mmdata")

STINT_SECONDS = 0.5
"""How long native code works before it looks whether the Loader has been closed."""


@functools.cache
def libjpeg() -> _native.Libjpeg | None:
    """Pillow's own."""
    library = _native.find_libjpeg(os.fsencode(getattr(PIL.Image.core, "__file__", "")))
    if library is None:
        log.warning("This Pillow does not link to libjpeg-turbo, so JPEGs load more slowly. Its wheel on PyPI does.")
    return library


def fit_jpegs(
    pieces: Sequence[Piece], geometry: Geometry, fast: bool, out: NDArray[np.uint8]
) -> dict[int, bytes | None]:
    """Writes them to `out`, one after another. Returns the numbers of those left over, with any bytes already read."""
    if (library := libjpeg()) is None:
        return dict.fromkeys(range(len(pieces)))
    sources = tuple(map(_source, pieces))
    sizes = [(piece.measure.height, piece.measure.width) for piece in pieces]
    patches = (geometry.patches.size, geometry.patches.merge) if geometry.patches else (0, 1)
    batch = _native.JpegBatch(library, geometry.fitting, fast, sources, sizes, patches, out)

    def watch() -> tuple[str, float] | None:
        reading = batch.reading()
        return reading and (pieces[reading[0]].describe(), reading[1])

    with watched(watch):
        while pieces and not batch.work(STINT_SECONDS):
            pause()
    return {number: source if isinstance(source := sources[number], bytes) else None for number in batch.left_over}


def _source(piece: Piece) -> FileRange | bytes:
    pause()
    return piece.local_range() or piece.read()
