"""This module decodes the frames of a video, or of a stretch of one. It raises Bad for what it cannot decode.

A frame comes out as a player would show it, as uint8 RGB of shape [height, width, 3].
"""

import bisect
import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import RecipeError, shown
from ..formats.records import Bad, Blob
from .blobs import WHOLE, MediaBlob, MediaData, Stretch, as_blob, files_behind, stretch_of
from .decode import MAX_PIXELS, Augment, Pixels, decode_picture, size_of, upright_size
from .sound import FRAME_LIST_MAGIC
from .tracks import Track, on_this_thread, open_track

FRAME_LIST_HEADER = struct.Struct("<8sdI")
"""A list of frames starts with the magic, its rate and its count. The frames' sizes (uint32) and bytes follow."""
TIME_SLACK = 0.001
"""Times that differ by fewer seconds count as one, since Matroska rounds them to milliseconds."""
MAX_EVEN_RATE = 60
MAX_EVEN_FRAMES = 1 << 18
"""A video of variable rate is given no faster rate and no more frames than these, unless it has them on average."""


class Timing(NamedTuple):
    """A Timing has the size of a video's upright frames, their number, and how many are shown in a second."""

    height: int
    width: int
    frame_count: int
    rate: float


class Clip(Protocol):
    """A Clip is an open video, which is a video file, a stretch of one, or a list of pictures.

    Its rate is constant, so frames that are evenly spaced by number are evenly spaced in time. If the file's rate
    varies, frame `n` is whichever is on the screen at `n / rate` seconds.
    """

    frame_count: int
    rate: float

    def timing(self) -> Timing:
        """Returns the clip's size, length and rate."""

    def seconds(self, number: int) -> float:
        """Returns the time at which a frame is shown, counted from the first frame."""

    def frames(self, numbers: Sequence[int]) -> Iterator[Pixels]:
        """Decodes the frames with these numbers, which must not decrease."""


@contextlib.contextmanager
def open_clip(data: MediaData) -> Iterator[Clip]:
    """Opens a video file, or what `frame_list` has made."""
    blob = as_blob(data)
    if blob.head(len(FRAME_LIST_MAGIC)) == FRAME_LIST_MAGIC:
        yield _FrameList(blob.read())
    else:
        with open_track(blob, "video") as track:
            yield _VideoFile(track, stretch_of(blob))


def frame_list(frames: Sequence[Blob], rate: float) -> Blob:
    """Packs the pictures that a record gives as a video's frames into one blob, which the index can store."""
    header = FRAME_LIST_HEADER.pack(FRAME_LIST_MAGIC, rate, len(frames))
    sizes = np.array([frame.size for frame in frames], "<u4").tobytes()
    packed = Blob.of(b"".join([header, sizes, *(frame.read() for frame in frames)]))
    return MediaBlob(
        packed.size, packed.head, copied_from=tuple(path for each in frames for path in files_behind(each))
    )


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


class _Packets(NamedTuple):
    """_Packets say when each frame and each keyframe is shown, and when the last frame ends."""

    frame_times: list[int]
    keyframe_times: list[int]
    end_time: int


class _VideoFile:
    """A _VideoFile is the Clip of a file that FFmpeg decodes. Its times are in units of the stream's time base."""

    def __init__(self, track: Track, stretch: Stretch) -> None:
        self._track = track
        self._container, self._stream = track
        codec = self._stream.codec_context
        if codec.width * codec.height > MAX_PIXELS:
            raise Bad(f"its frames are {codec.width}x{codec.height}, more than the limit of {MAX_PIXELS:,} pixels")
        self._tick = float(self._stream.time_base)
        self._slack = TIME_SLACK / self._tick
        if stretch == WHOLE:
            packets = self._read_all_packets()
            start, end = float(packets.frame_times[0]), float(packets.end_time)
        else:
            start, end = ((track.origin() + seconds) / self._tick for seconds in stretch)
            packets = self._read_packets_around(start, end)
            end = min(end, packets.end_time)
            if end <= start:
                raise Bad(f"its video has no frames from second {stretch.start:g} on")
        self._keyframe_times = packets.keyframe_times
        self._display: _Display | None = None

        self.rate = float(self._stream.average_rate or self._stream.guessed_rate or 1)
        self._frame_times = packets.frame_times
        if stretch != WHOLE:
            self._frame_times = [time for time in packets.frame_times if start <= time + self._slack < end]
        self._has_even_rate = self._is_even(start, end)
        if not self._has_even_rate:
            self._even_out(packets.frame_times, start, end)
        self.frame_count = len(self._frame_times)

    def _read_packets(self, end: float = math.inf) -> _Packets:
        """Reads packets up to a time without decoding them. Unlike the count in the header, the result is exact."""
        frame_times = []
        keyframe_times = []
        last_time, last_duration = -math.inf, 0
        for packet in self._container.demux(self._stream):
            time = packet.dts if packet.pts is None else packet.pts
            if not packet.size or time is None:
                continue
            if not packet.is_discard:
                frame_times.append(time)
                if time > last_time:
                    last_time, last_duration = time, packet.duration or 0
            if packet.is_keyframe:
                keyframe_times.append(time)
            if packet.dts is not None and packet.dts > end:  # No later packet can be shown before it.
                break
        if not frame_times or not keyframe_times:
            return _Packets([], [], 0)
        frame_times.sort()
        gap_before = frame_times[-1] - frame_times[-2] if len(frame_times) > 1 else 1
        return _Packets(frame_times, sorted(keyframe_times), frame_times[-1] + (last_duration or gap_before))

    def _read_all_packets(self) -> _Packets:
        packets = self._read_packets()
        count = len(packets.frame_times)
        if not count:
            raise Bad("its video has no frames")
        # A video that was trimmed without encoding it again starts before time 0, and shows fewer frames than it has.
        is_trimmed = packets.keyframe_times[0] < 0
        if count < 0.5 * self._stream.frames and not is_trimmed:
            raise Bad(f"its video is cut short, at {count} of {self._stream.frames} frames")
        return packets

    def _read_packets_around(self, start: float, end: float) -> _Packets:
        """Reads the packets of a stretch, from the keyframe before it."""
        lead_in = 0.0
        while True:
            seconds = start * self._tick - lead_in
            is_from_beginning = seconds <= self._track.origin()
            self._track.seek(min(0.0, self._track.origin()) if is_from_beginning else seconds)
            packets = self._read_packets(end)
            if packets.frame_times and (is_from_beginning or packets.keyframe_times[0] <= start):
                return packets
            if is_from_beginning:
                raise Bad("its video has no frames")
            lead_in = max(1.0, 4 * lead_in)

    def _is_even(self, start: float, end: float) -> bool:
        """Returns whether the frames fill the time between two others at the rate that the header gives."""
        times = np.array(self._frame_times, np.float64)
        interval = 1 / (self.rate * self._tick)
        if not len(times) or abs(len(times) * interval - (end - start)) > 1.5 * interval:
            return False
        return bool(np.abs(times - np.linspace(times[0], times[-1], len(times))).max() <= interval / 2)

    def _even_out(self, times: list[int], start: float, end: float) -> None:
        """Gives the video the constant rate of its faster passages, by repeating the frames that last longer."""
        seconds = (end - start) * self._tick
        gaps = np.diff(self._frame_times) * self._tick
        fast_rate = 1 / max(float(np.quantile(gaps, 0.1)), TIME_SLACK) if len(gaps) else self.rate
        average_rate = len(self._frame_times) / seconds
        self.rate = max(min(float(math.ceil(fast_rate - 0.5)), MAX_EVEN_RATE, MAX_EVEN_FRAMES / seconds), average_rate)
        self.rate = self.rate or 1 / seconds
        instants = start + np.arange(max(1, round(seconds * self.rate))) / (self.rate * self._tick)
        shown_then = np.searchsorted(times, instants + self._slack, "right") - 1
        self._frame_times = np.array(times)[shown_then.clip(0)].tolist()

    def timing(self) -> Timing:
        size = size_of(next(self.frames([0])))  # Only a decoded frame says which way is up.
        return Timing(size.height, size.width, self.frame_count, self.rate)

    def seconds(self, number: int) -> float:
        if not self._has_even_rate:
            return number / self.rate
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
            self._display = self._display or _Display.of(self._stream, frame)
            yield self._display.pixels_of(frame)

    def _seek(self, keyframe: int, time: int) -> Iterator[Any]:
        """Returns the decoded frames from a keyframe on, beginning at or before `time` if that is possible."""
        # Some containers seek by decoding time and land too late. Then the previous keyframe is tried, and the start.
        times = self._keyframe_times
        earlier = times[keyframe - 1] if keyframe else max(min(0, times[0]), times[0] - round(1 / self._tick))
        for start in (times[keyframe], earlier, min(0, times[0])):
            self._container.seek(start, stream=self._stream)
            frames = (frame for frame in self._container.decode(self._stream) if frame.pts is not None)
            first = list(itertools.islice(frames, 1))
            if first and first[0].pts <= time:
                break
        return itertools.chain(first, frames)


class _Display(NamedTuple):
    """A _Display says what a player does to a video's stored frames, in the order of these fields."""

    pixel_width: float
    """This is the width of a stored pixel over its height."""
    is_transposed: bool
    flips_rows: bool
    flips_columns: bool

    @classmethod
    def of(cls, stream: Any, frame: Any) -> "_Display":
        # FFmpeg's display matrix takes the pixel (x, y) to (a * x + c * y, b * x + d * y).
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        pixel_width = float(stream.sample_aspect_ratio or 1)
        if abs(b) > abs(a):
            return cls(pixel_width, is_transposed=True, flips_rows=b < 0, flips_columns=c < 0)
        return cls(pixel_width, is_transposed=False, flips_rows=d < 0, flips_columns=a < 0)

    def pixels_of(self, frame: Any) -> Pixels:
        width = max(1, round(frame.width * self.pixel_width))
        if width * frame.height > MAX_PIXELS:
            raise Bad(f"its frames are shown as {width}x{frame.height}, more than the limit of {MAX_PIXELS:,} pixels")
        scaling = {} if width == frame.width else {"width": width, "height": frame.height, "interpolation": "BICUBIC"}
        pixels: Pixels = on_this_thread(frame.to_ndarray, format="rgb24", **scaling)
        if self.is_transposed:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: -1 if self.flips_rows else 1, :: -1 if self.flips_columns else 1]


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
