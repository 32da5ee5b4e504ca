"""This module decodes pictures, video and sound from their bytes. It raises Bad for anything that it cannot decode.

A picture or a frame comes out upright, as uint8 RGB of shape [height, width, 3]. A sound comes out as mono float32.
"""

import bisect
import contextlib
import functools
import io
import itertools
import logging
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from .. import _native
from ..errors import RecipeError, shown
from ..formats.records import Bad, Blob

log = logging.getLogger("megatron_mmdata")

Pixels = NDArray[np.uint8]
Samples = NDArray[np.float32]
Augment = Callable[..., object]
"""The user's `image.augment` or `video.augment`."""
Result = TypeVar("Result")

MAX_PIXELS = _native.MAX_PIXELS
MAX_SAMPLES = 1 << 30

PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""EPS is left out, because Pillow would hand it to another program."""
DEMUXERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,gif,wav,flac,mp3,aac,aiff,w64"
"""Playlists are left out, because a record could use one to make FFmpeg read other files or URLs."""

HEADER_BYTES = (1 << 11, 1 << 17)
"""The first read is enough for nearly all pictures. The second gets past a thumbnail or a colour profile."""
JPEG_MAGIC = b"\xff\xd8"
EXIF_ORIENTATION = 0x0112
UPRIGHT = 1
# EXIF's orientations, by what must be done to turn the stored picture upright. The transposition comes first.
TRANSPOSED = (5, 6, 7, 8)
FLIPPED_VERTICALLY = (3, 4, 7, 8)
FLIPPED_HORIZONTALLY = (2, 3, 6, 7)

FRAME_LIST_MAGIC = b"MMFRAMES"
FRAME_LIST_HEADER = struct.Struct("<8sdI")
"""A list of frames starts with the magic, its rate and its count. The frames' sizes (uint32) and bytes follow."""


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


# Pictures


@functools.cache
def libjpeg() -> _native.Libjpeg | None:
    """Returns the libjpeg-turbo that Pillow links to, so that native code decodes the same pixels as Pillow."""
    library = _native.find_libjpeg(os.fsencode(getattr(PIL.Image.core, "__file__", "")))
    if library is None:
        log.warning("This Pillow does not link to libjpeg-turbo, so JPEGs load more slowly. Its wheel on PyPI does.")
    return library


def upright_size(blob: Blob) -> Size:
    """Returns the size of a picture once it is upright, without decoding it."""
    height, width, orientation = _read_header(blob)
    _check_size(height, width)
    return Size(width, height) if orientation in TRANSPOSED else Size(height, width)


def _read_header(blob: Blob) -> tuple[int, int, int]:
    """Returns a picture's height, width and orientation. Pillow reads the formats that native code does not know."""
    for count in HEADER_BYTES:
        height, width, orientation = _native.image_header(blob.head(count))
        if height and width:
            return height, width, orientation
    picture = _open_picture(blob.read())
    return picture.height, picture.width, _orientation_of(picture)


def jpeg_header(data: bytes) -> Header | None:
    """Returns the header of a JPEG, or None if the picture is no JPEG or its header does not give its size."""
    if not data.startswith(JPEG_MAGIC):
        return None
    header = Header(*_native.image_header(data))
    return header if all(header) else None


def decode_picture(data: bytes, shrink: int = 1) -> Pixels:
    """Returns a picture's upright pixels.

    A JPEG, and no other format, can be shrunk by 2, 4 or 8 while it is decoded. That is faster and less exact.
    """
    header = Header(*_native.image_header(data))
    _check_size(header.height, header.width)
    pixels = _decode_with_libjpeg(data, shrink)
    if pixels is not None:
        return _turned_upright(pixels, header.orientation)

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


def _decode_with_libjpeg(data: bytes, shrink: int) -> Pixels | None:
    """Returns the pixels of a JPEG as they are stored, or None if Pillow has to decode the picture."""
    header = jpeg_header(data)
    if header is None:
        return None
    library = libjpeg()
    if library is None:
        return None
    try:
        return library.decode(data, header, shrink)
    except ValueError as error:
        # Only the text tells libjpeg's errors apart, since their codes depend on how it was built.
        if "premature end" in str(error).lower():
            # Pillow would fill in the missing rows if anything in the process has set LOAD_TRUNCATED_IMAGES.
            raise Bad("its picture is cut short") from None
        return None  # Pillow forgives more than we do.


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
        return np.array(picture.convert("RGB"))
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise Bad(f"its picture cannot be decoded ({error})") from None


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
    return _as_rgb(changed)


# The containers of video and sound


class _Track(NamedTuple):
    """A _Track is an open PyAV container, with the video or audio stream that is read from it."""

    container: Any
    stream: Any


def require_av(key: str) -> None:
    """Raises RecipeError unless PyAV, which the recipe's `key` needs, is installed."""
    try:
        import av  # noqa: F401
    except ImportError:
        raise RecipeError(f"`{key}` needs PyAV. Run: pip install 'megatron-mmdata[av]'") from None


@contextlib.contextmanager
def _open_track(data: bytes, kind: str) -> Iterator[_Track]:
    """Opens a file's first "video" or "audio" stream. Any failure of FFmpeg's within the block becomes Bad."""
    require_av(kind)
    import av

    options: dict[str, Any] = {"container_options": {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}}
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"  # Otherwise these versions refuse a title that is not UTF-8.
    try:
        with av.open(io.BytesIO(data), "r", **options) as container:
            streams = getattr(container.streams, kind)
            if not streams or streams[0].codec_context is None:
                raise Bad(f"its file has no {kind} that can be decoded")
            streams[0].codec_context.thread_count = 1  # The Loader has threads of its own.
            yield _Track(container, streams[0])
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Bad(f"its {kind} cannot be decoded ({error})") from None


def _on_this_thread(call: Callable[..., Result], *arguments: object, **options: object) -> Result:
    """Calls a PyAV function, and keeps it from starting threads.

    FFmpeg would start one for each core. They live until a garbage collection, and a collection in a forked DataLoader
    worker would wait for them for ever.
    """
    try:
        return call(*arguments, **options, threads=1)
    except TypeError:  # An older PyAV has no such option.
        return call(*arguments, **options)


# Video


class Timing(NamedTuple):
    """A Timing has the size of a video's upright frames, their number, and how many are shown in a second."""

    height: int
    width: int
    frame_count: int
    rate: float


class Clip(Protocol):
    """A Clip is an open video, which is either a video file or a list of pictures."""

    frame_count: int
    rate: float

    def timing(self) -> Timing:
        """Returns the clip's size, length and rate."""

    def seconds(self, number: int) -> float:
        """Returns the time at which a frame is shown, counted from the first frame."""

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        """Decodes the frames with these numbers, which must not decrease."""


@contextlib.contextmanager
def open_clip(blob: Blob) -> Iterator[Clip]:
    """Opens a video file, or what `frame_list` has made."""
    data = blob.read()
    if data.startswith(FRAME_LIST_MAGIC):
        yield _FrameList(data)
    else:
        with _open_track(data, "video") as track:
            yield _VideoFile(track)


def frame_list(frames: Sequence[Blob], rate: float) -> Blob:
    """Packs the pictures that a record gives as a video's frames into one blob, which the index can store."""
    header = FRAME_LIST_HEADER.pack(FRAME_LIST_MAGIC, rate, len(frames))
    sizes = np.array([frame.size for frame in frames], "<u4").tobytes()
    return Blob.of(b"".join([header, sizes, *(frame.read() for frame in frames)]))


class _FrameList:
    """A _FrameList is the Clip of a blob that `frame_list` has made."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        _, self.rate, self.frame_count = FRAME_LIST_HEADER.unpack_from(data)
        sizes = np.frombuffer(data, "<u4", self.frame_count, FRAME_LIST_HEADER.size)
        self._offsets = FRAME_LIST_HEADER.size + sizes.nbytes + np.append(0, sizes.cumsum(dtype=np.int64))

    def timing(self) -> Timing:
        size = upright_size(Blob.of(self._bytes_of(0)))
        return Timing(size.height, size.width, self.frame_count, self.rate)

    def seconds(self, number: int) -> float:
        return float(number / self.rate)

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        return (decode_picture(self._bytes_of(number)) for number in numbers)

    def _bytes_of(self, number: int) -> bytes:
        return self._data[self._offsets[number] : self._offsets[number + 1]]


class _VideoFile:
    """A _VideoFile is the Clip of a file that FFmpeg decodes. Its times are in units of the stream's time base."""

    def __init__(self, track: _Track) -> None:
        self._container, self._stream = track
        codec = self._stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise Bad(f"its frames are {codec.width}x{codec.height}, more than the limit of {MAX_PIXELS:,} pixels")
        self._frame_times, self._keyframe_times = self._read_times()
        self.frame_count = len(self._frame_times)
        self.rate = float(self._stream.average_rate or self._stream.guessed_rate or 1)

    def _read_times(self) -> tuple[list[int], list[int]]:
        """Returns when each frame and each keyframe is shown.

        It reads the packets without decoding them. Unlike the count in the header, the result is exact.
        """
        frame_times = []
        keyframe_times = []
        for packet in self._container.demux(self._stream):
            time = packet.dts if packet.pts is None else packet.pts
            if not packet.size or time is None:
                continue
            if not packet.is_discard:
                frame_times.append(time)
            if packet.is_keyframe:
                keyframe_times.append(time)
        if not frame_times or not keyframe_times:
            raise Bad("its video has no frames")
        # A video that was trimmed without encoding it again starts before time 0, and shows fewer frames than it has.
        is_trimmed = min(keyframe_times) < 0
        if len(frame_times) < 0.5 * self._stream.frames and not is_trimmed:
            raise Bad(f"its video is cut short, at {len(frame_times)} of {self._stream.frames} frames")
        return sorted(frame_times), sorted(keyframe_times)

    def timing(self) -> Timing:
        size = size_of(next(self.frames([0])))  # Only a decoded frame says which way is up.
        return Timing(size.height, size.width, self.frame_count, self.rate)

    def seconds(self, number: int) -> float:
        return float((self._frame_times[number] - self._frame_times[0]) * self._stream.time_base)

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        frame = None
        following: Iterator[Any] = iter(())
        for number in numbers:
            time = self._frame_times[number]
            keyframe = max(0, bisect.bisect_right(self._keyframe_times, time) - 1)
            # Decoding goes on from the last frame, unless a keyframe lies nearer to the one that is wanted.
            if frame is None or frame.pts < self._keyframe_times[keyframe]:
                following = self._seek(keyframe, time)
                frame = next(following, None)
            while frame is not None and frame.pts < time:
                frame = next(following, None)
            if frame is None:
                raise Bad("its video ends before its last frame")
            quarter_turns = round(getattr(frame, "rotation", 0) / 90)
            yield np.rot90(_on_this_thread(frame.to_ndarray, format="rgb24"), quarter_turns)

    def _seek(self, keyframe: int, time: int) -> Iterator[Any]:
        """Returns the decoded frames from a keyframe on, beginning at or before `time` if that is possible."""
        # Some containers seek by decoding time and land too late. Then the previous keyframe is tried, and the start.
        times = self._keyframe_times
        for start in (times[keyframe], times[max(0, keyframe - 1)], min(0, times[0])):
            self._container.seek(start, stream=self._stream)
            frames = (frame for frame in self._container.decode(self._stream) if frame.pts is not None)
            first = list(itertools.islice(frames, 1))
            if first and first[0].pts <= time:
                break
        return itertools.chain(first, frames)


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


# Sound


def decode_sound(data: bytes, rate: int, max_samples: int = MAX_SAMPLES) -> Samples:
    """Returns a sound as mono at the given rate. It stops decoding as soon as it has more than `max_samples`."""
    parts = [np.zeros(0, np.float32)]
    count = 0
    with _open_track(data, "audio") as (container, stream):
        import av

        resampler = _on_this_thread(av.AudioResampler, "fltp", rate=rate)
        for frame in itertools.chain(container.decode(stream), [None]):  # None flushes the resampler.
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray().mean(0))
                count += len(parts[-1])
            if count > max_samples:
                break
    return np.concatenate(parts)


def count_samples(blob: Blob, rate: int) -> int:
    """Returns the length of a sound at the given rate. It decodes the sound unless the header is exact."""
    data = blob.read()
    count = _count_in_header(data, rate) or len(decode_sound(data, rate))
    if count > MAX_SAMPLES:
        raise Bad(f"its audio has more than the limit of {MAX_SAMPLES:,} samples")
    return count


def _count_in_header(data: bytes, rate: int) -> int:
    """Returns the length of a WAV or FLAC that has this rate, and 0 for any other file, whose header is a guess."""
    with _open_track(data, "audio") as (container, stream):
        codec = stream.codec_context
        is_exact = codec.name.startswith(("pcm_", "flac")) and container.format.name in ("wav", "flac")
        if is_exact and codec.sample_rate == rate and stream.duration:
            return int(stream.duration * stream.time_base * rate)
    return 0
