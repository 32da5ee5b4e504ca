"""This module has the Timeline, which is what the index stores about a video, so that training need not search it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KEYFRAME = np.dtype([("time", "<i8"), ("position", "<i8"), ("size", "<i8")])
"""A keyframe's position is the byte of the file at which its packet starts, or -1 if the container does not say."""
HEADER = struct.Struct("<IIdqq???Id???qqqBq")
"""A stored Timeline has this header, then its keyframes, and then the gaps between its frames unless all are equal."""
LARGE_SHARE = 3 / 4


class Timing(NamedTuple):
    """A Timing has the size of a video's upright frames, their number, and how many are shown in a second."""

    height: int
    width: int
    frame_count: int
    rate: float


class Display(NamedTuple):
    """A Display says what a player does to a video's stored frames, in the order of these fields."""

    pixel_width: float = 1.0
    """This is the width of a stored pixel over its height."""
    is_transposed: bool = False
    flips_rows: bool = False
    flips_columns: bool = False


AS_STORED = Display()


@dataclass(frozen=True, kw_only=True, eq=False)
class Timeline:
    """A Timeline lists the frames of a video file, of a stretch of one, or of a list of pictures.

    Its rate is constant, so frames that are evenly spaced by number are evenly spaced in time. If the file's rate
    varies, frame `n` is whichever is on the screen at `n / rate` seconds.
    """

    height: int = 0
    width: int = 0
    rate: float
    frame_times: NDArray[np.int64]
    """Each frame's time in the file, in units of `time_base`. The times of a list of pictures are their numbers."""
    time_base: Fraction = Fraction(1)
    has_even_rate: bool = False
    """Whether the file's own frames have the `rate`, so that none is repeated or left out."""
    has_true_times: bool = False
    """Whether each packet has the time at which its frame is shown. Some files store only the order of decoding."""
    needs_probing: bool = True
    """Whether FFmpeg has to decode the first frames when it opens the file, to learn how to decode any."""
    reorder_depth: int = 0
    """The most frames that a decoder has to hold back, to give them in the order in which they are shown."""
    display: Display = AS_STORED
    keyframes: NDArray[np.void] = field(default_factory=lambda: np.empty(0, KEYFRAME))
    """A KEYFRAME for each frame at which decoding can start, and a last one that says where the packets end."""

    @property
    def frame_count(self) -> int:
        return len(self.frame_times)

    def timing(self) -> Timing:
        return Timing(self.height, self.width, self.frame_count, self.rate)

    def seconds(self, number: int) -> float:
        """Returns the time at which a frame is shown, counted from the first frame."""
        if not self.has_even_rate:
            return number / self.rate
        return float((self.frame_times.item(number) - self.frame_times.item(0)) * self.time_base)

    def nearest_keyframes(self, numbers: Sequence[int]) -> list[int]:
        """Returns the number of the keyframe that is nearest to each of these frames, and the earlier one at a tie.

        A list of pictures, and a stretch that lies between two keyframes, keep their numbers.
        """
        _, candidates, _ = np.intersect1d(self.frame_times, self.keyframes["time"][:-1], return_indices=True)
        if not len(candidates):
            return list(numbers)
        midpoints = (candidates[:-1] + candidates[1:]) / 2
        return [int(number) for number in candidates[midpoints.searchsorted(numbers)]]

    def needs_most_of(self, file_bytes: int, frames: int) -> bool:
        """Returns whether so many evenly spaced frames are likely to depend on nearly all the bytes of the file."""
        positions = self.keyframes["position"]
        # Of n frames between two keyframes, the last lies on average about n / (n + 1) of the way.
        share_of_packets = frames / (frames + len(positions) - 1)
        return bool(share_of_packets * (positions[-1] - positions[0]) >= LARGE_SHARE * file_bytes)

    def to_bytes(self) -> bytes:
        gaps = np.diff(self.frame_times)
        max_gap = int(gaps.max(initial=0))
        gap_bytes = 0 if (gaps == max_gap).all() else np.min_scalar_type(max_gap).itemsize
        header = HEADER.pack(
            *(self.height, self.width, self.rate, self.time_base.numerator, self.time_base.denominator),
            *(self.has_even_rate, self.has_true_times, self.needs_probing, self.reorder_depth, *self.display),
            *(self.frame_count, self.frame_times.item(0), max_gap, gap_bytes, len(self.keyframes)),
        )
        return header + self.keyframes.tobytes() + (gaps.astype(f"<u{gap_bytes}").tobytes() if gap_bytes else b"")

    @classmethod
    def from_bytes(cls, data: bytes) -> "Timeline":
        height, width, rate, numerator, denominator, has_even_rate, has_true_times, *rest = HEADER.unpack_from(data)
        needs_probing, reorder_depth, *display, frame_count, first_time, max_gap, gap_bytes, keyframe_count = rest
        keyframes = np.frombuffer(data, KEYFRAME, keyframe_count, HEADER.size)
        gaps = np.full(frame_count - 1, max_gap)
        if gap_bytes:
            gaps = np.frombuffer(data, f"<u{gap_bytes}", offset=HEADER.size + keyframes.nbytes)
        return cls(
            height=height,
            width=width,
            rate=rate,
            frame_times=first_time + np.append(0, gaps.cumsum(dtype=np.int64)),
            time_base=Fraction(numerator, denominator),
            has_even_rate=has_even_rate,
            has_true_times=has_true_times,
            needs_probing=needs_probing,
            reorder_depth=reorder_depth,
            display=Display(*display),
            keyframes=keyframes,
        )
