"""This module lists and decodes the frames of a clip, which is a video file, a stretch of one, or a list of pictures.

A frame comes out as a player would show it, as uint8 RGB of shape [height, width, 3]. What cannot be decoded raises
Bad.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np

from ..errors import RecipeError, shown
from ..formats.records import Bad, Blob
from .base import Measure, MediaItem, timed_decode
from .blob_file import open_blob
from .blobs import WHOLE, MediaBlob, MediaData, as_blob, as_media_blob, files_behind, stretch_of
from .decode import MAX_PIXELS, Augment, Pixels, decode_picture, upright_size
from .frames import decode_at, with_size
from .lanes import map_on_spare_cores
from .packets import read_timeline
from .sound import FRAME_LIST_MAGIC
from .timeline import Timeline
from .tracks import read_track

Result = TypeVar("Result")

FRAME_LIST_HEADER = struct.Struct("<8sdI")
"""A list of frames starts with the magic, its rate and its count. The frames' sizes (uint32) and bytes follow."""


def timeline_of(data: MediaData) -> Timeline:
    """Returns a clip's Timeline. That reads nothing if the clip comes from the index, or from `with_timeline`."""
    blob = as_blob(data)
    if isinstance(blob, MediaBlob) and blob.timeline:
        return Timeline.from_bytes(blob.timeline)
    if blob.head(len(FRAME_LIST_MAGIC)) == FRAME_LIST_MAGIC:
        return _FrameList(blob.read()).timeline()
    if stretch_of(blob) == WHOLE:
        blob.check_size()
    with open_blob(blob) as file, read_track(file, "video") as track:
        codec = track.stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise Bad(f"its frames are {codec.width}x{codec.height}, more than the limit of {MAX_PIXELS:,} pixels")
        return with_size(read_timeline(track, file, stretch_of(blob)), track)


def with_timeline(blob: Blob) -> MediaBlob:
    """Returns a clip that carries its Timeline, which the index then stores."""
    return replace(as_media_blob(blob), timeline=timeline_of(blob).to_bytes())


@overload
def decode_frames(data: MediaData, numbers: Sequence[int]) -> list[Pixels]: ...
@overload
def decode_frames(data: MediaData, numbers: Sequence[int], convert: Callable[[Pixels], Result]) -> list[Result]: ...
def decode_frames(
    data: MediaData, numbers: Sequence[int], convert: Callable[[Pixels], Any] = lambda pixels: pixels
) -> list[Any]:
    """Returns the frames with these numbers, which may come in any order and more than once.

    With `convert`, it returns what that makes of each. It is called once for each frame, by several threads, and as
    soon as the frame is decoded. So a function that shrinks frames saves both time and memory.
    """
    timeline = timeline_of(data)
    times = [timeline.frame_times.item(number) for number in numbers]
    if len(timeline.keyframes):
        with open_blob(data) as file:
            decoded = decode_at(file, timeline, times, convert)
    else:
        pictures = _FrameList(as_blob(data).read())
        distinct = sorted(set(times))
        results = map_on_spare_cores(lambda number: convert(decode_picture(pictures.bytes_of(number))), distinct)
        decoded = dict(zip(distinct, results, strict=True))
    return [decoded[time] for time in times]


def decode_together(
    items: Sequence[MediaItem],
    decode: Callable[[MediaData, Measure, int | None], Result],
    blank: Callable[[Measure], Result],
) -> list[Result]:
    """Does the same as `decode_or_blank` for each of a micro-batch's clips, and spreads them over the spare cores."""
    # The first read fetches all the micro-batch's small remote files, which only one thread should do.
    sources = [_or_bad(item.read) for item in items]

    def decode_item(index: int) -> Result | Bad:
        data, item = sources[index], items[index]
        return data if isinstance(data, Bad) else _or_bad(lambda: timed_decode(item, decode, data))

    results = []
    for item, decoded in zip(items, map_on_spare_cores(decode_item, range(len(items))), strict=True):
        if isinstance(decoded, Bad):
            item.mark_bad(decoded)
        results.append(blank(item.measure) if isinstance(decoded, Bad) else decoded)
    return results


def _or_bad(call: Callable[[], Result]) -> Result | Bad:
    try:
        return call()
    except Bad as bad:
        return Bad(bad.cause)  # The traceback would hold the decoder's frames.


def frame_list(frames: Sequence[Blob], rate: float) -> Blob:
    """Packs the pictures that a record gives as a video's frames into one blob, which the index can store."""
    header = FRAME_LIST_HEADER.pack(FRAME_LIST_MAGIC, rate, len(frames))
    sizes = np.array([frame.size for frame in frames], "<u4").tobytes()
    packed = Blob.of(b"".join([header, sizes, *(frame.read() for frame in frames)]))
    return MediaBlob(
        packed.size, packed.head, copied_from=tuple(path for each in frames for path in files_behind(each))
    )


class _FrameList:
    """A _FrameList reads a blob that `frame_list` has made."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        _, self._rate, self._count = FRAME_LIST_HEADER.unpack_from(data)
        sizes = np.frombuffer(data, "<u4", self._count, FRAME_LIST_HEADER.size)
        self._offsets = FRAME_LIST_HEADER.size + sizes.nbytes + np.append(0, sizes.cumsum(dtype=np.int64))

    def timeline(self) -> Timeline:
        size = upright_size(Blob.of(self.bytes_of(0)))
        return Timeline(height=size.height, width=size.width, rate=self._rate, frame_times=np.arange(self._count))

    def bytes_of(self, number: int) -> bytes:
        return self._data[self._offsets[number] : self._offsets[number + 1]]


def augment_frames(augment: Augment, frames: Pixels, seed: int) -> Pixels:
    """Calls `video.augment`, and checks what it returns. It gets all frames at once, so it can treat them alike."""
    changed = augment(frames, np.random.default_rng(seed))
    if isinstance(changed, np.ndarray) and changed.dtype == np.uint8 and changed.ndim == 4:
        count, height, width, channels = changed.shape
        if count == len(frames) and channels == 3 and height and width:
            return np.ascontiguousarray(changed)
    raise RecipeError(
        f"`video.augment` returned {shown(changed)}. Return uint8, of shape [{len(frames)}, height, width, 3]."
    )
