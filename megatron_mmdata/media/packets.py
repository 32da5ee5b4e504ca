"""This module finds the Timeline of a video file from its packets, without decoding them.

An MP4 or a MOV lists its packets in its headers, so only those are read. Any other container has to be read through,
since the count and the rate in its header are guesses. Times are in units of the stream's time base.
"""

import bisect
import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..formats.records import Bad
from .blob_file import BlobFile
from .blobs import WHOLE, Stretch
from .timeline import KEYFRAME, Timeline
from .tracks import WITHOUT_PROBING, Track, read_track

TIME_SLACK = 0.001
"""Times that differ by fewer seconds count as one, since Matroska rounds them to milliseconds."""
MAX_EVEN_RATE = 60
MAX_EVEN_FRAMES = 1 << 18
"""A video of variable rate is given no faster rate and no more frames than these, unless it has them on average."""
COMPARED_PACKETS = 2
"""An MP4's headers are trusted if so many of its first packets are as they say."""
HEADER_OPTIONS = {"fflags": "+noparse", **WITHOUT_PROBING}
"""These options keep FFmpeg from looking into the packets."""
CODECS_WITH_LISTED_DURATIONS = ("h264", "hevc", "libdav1d")
"""For other codecs, FFmpeg may ignore the durations in an MP4's headers, and give every packet the usual one."""
CONTAINERS_WITHOUT_TIMES = ("avi", "mpeg")
"""These do not store when each frame is shown, so FFmpeg guesses."""
SELF_DESCRIBING_CODECS = ("h264", "hevc", "vp9", "libdav1d")
"""In an MP4 or a Matroska file, the header and a keyframe say all that their decoders need."""
BOX_HEADER = struct.Struct(">I4sQ")
"""An MP4 is a row of boxes. Each starts with its size and its type, and with a larger size if the first is 1."""


class _Packets(NamedTuple):
    """_Packets describe a run of a video's packets."""

    frame_times: list[int]
    """These are sorted."""
    keyframes: NDArray[np.void]
    """These are as a Timeline has them."""
    last_duration: int
    reorder_depth: int

    @property
    def first_keyframe_time(self) -> int:
        return int(self.keyframes["time"][0])

    @property
    def end_time(self) -> int:
        return int(self.keyframes["time"][-1])


def read_timeline(track: Track, file: BlobFile, stretch: Stretch) -> Timeline:
    """Returns the Timeline of a file that has just been opened, without the size and the display of its frames."""
    container, stream = track
    tick = float(stream.time_base)
    bounds = None if stretch == WHOLE else [(track.origin() + seconds) / tick for seconds in stretch]
    demuxed = container.demux(stream)
    first = list(itertools.islice(demuxed, COMPARED_PACKETS))
    packets = _listed_in_headers(track, file, first, bounds) if "mp4" in container.format.name else None
    packets = packets or _read_packets(track, itertools.chain(first, demuxed), bounds, track.origin())
    if packets is None:
        raise Bad("its video has no frames")

    times = np.array(packets.frame_times, np.int64)
    if bounds:
        start, end = bounds[0], min(bounds[1], packets.end_time)
        if end <= start:
            raise Bad(f"its video has no frames from second {stretch.start:g} on")
        with_slack = times + TIME_SLACK / tick
        within = times[(start <= with_slack) & (with_slack < end)]
    else:
        # A video that was trimmed without encoding it again starts before time 0, and shows fewer frames than it has.
        is_trimmed = packets.first_keyframe_time < 0
        if len(times) < 0.5 * stream.frames and not is_trimmed:
            raise Bad(f"its video is cut short, at {len(times)} of {stream.frames} frames")
        start, end = float(times[0]), float(packets.end_time)
        within = times

    rate = float(stream.average_rate or stream.guessed_rate or 1)
    has_even_rate = _is_even(within, end - start, interval=1 / (rate * tick))
    if not has_even_rate:
        seconds = (end - start) * tick
        rate = _evened_rate(np.diff(within) * tick, len(within) / seconds, rate, seconds)
        instants = start + np.arange(max(1, round(seconds * rate))) / (rate * tick)
        within = times[(np.searchsorted(times, instants + TIME_SLACK / tick, "right") - 1).clip(0)]
    codec = stream.codec_context
    stores_times = packets.reorder_depth > 0 and container.format.name not in CONTAINERS_WITHOUT_TIMES
    has_true_times = stores_times or not codec.has_b_frames
    has_full_header = "mp4" in container.format.name or "matroska" in container.format.name
    is_self_describing = codec.name in SELF_DESCRIBING_CODECS and not depends_on_first_packet(codec)
    return Timeline(
        rate=rate,
        frame_times=within,
        time_base=stream.time_base,
        has_even_rate=has_even_rate,
        has_true_times=has_true_times,
        needs_probing=not (has_true_times and has_full_header and is_self_describing),
        reorder_depth=packets.reorder_depth,
        keyframes=packets.keyframes,
    )


def depends_on_first_packet(codec: Any) -> bool:
    """Returns whether a video may have the fault of an old x264, which FFmpeg undoes if it has seen that version."""
    return codec.name == "h264" and "444" in (codec.pix_fmt or "")


def _is_even(times: NDArray[np.int64], duration: float, interval: float) -> bool:
    """Returns whether frames fill a duration at equal intervals."""
    if not len(times) or abs(len(times) * interval - duration) > 1.5 * interval:
        return False
    return bool(np.abs(times - np.linspace(times[0], times[-1], len(times))).max() <= interval / 2)


def _evened_rate(gaps: NDArray[np.float64], average_rate: float, header_rate: float, seconds: float) -> float:
    """Returns the rate of a video's faster passages, at which the frames that last longer are repeated."""
    fast_rate = 1 / max(float(np.quantile(gaps, 0.1)), TIME_SLACK) if len(gaps) else header_rate
    rate = max(min(float(math.ceil(fast_rate - 0.5)), MAX_EVEN_RATE, MAX_EVEN_FRAMES / seconds), average_rate)
    return rate or 1 / seconds


def _read_packets(track: Track, demuxed: Iterator[Any], bounds: list[float] | None, origin: float) -> _Packets | None:
    """Returns all the `demuxed` packets or, given the bounds of a stretch, those from the keyframe before it."""
    if not bounds:
        return _summarize(demuxed)
    start, end = bounds
    lead_in = 0.0
    while True:
        seconds = start * float(track.stream.time_base) - lead_in
        is_from_beginning = seconds <= origin
        track.seek(min(0.0, origin) if is_from_beginning else seconds)
        packets = _summarize(track.container.demux(track.stream), end)
        if is_from_beginning or (packets and packets.first_keyframe_time <= start):
            return packets
        lead_in = max(1.0, 4 * lead_in)


def _summarize(demuxed: Iterable[Any], end: float = math.inf) -> _Packets | None:
    """Reads the packets that are shown up to a time. Returns None if they have no frame, or no keyframe."""
    times = []
    keyframes = []
    last_time, last_duration = -math.inf, 0
    last_packet = None
    for packet in demuxed:
        time = packet.dts if packet.pts is None else packet.pts
        if not packet.size or time is None:
            continue
        last_packet = packet
        if not packet.is_discard:
            times.append(time)
            if time > last_time:
                last_time, last_duration = time, packet.duration or 0
        if packet.is_keyframe:
            keyframes.append((time, _position_of(packet), packet.size))
        if packet.dts is not None and packet.dts > end:  # No later packet can be shown before it.
            break
    if not times or not keyframes or last_packet is None:
        return None
    shown = sorted(times)
    gap_before = shown[-1] - shown[-2] if len(shown) > 1 else 1
    after_last = (shown[-1] + (last_duration or gap_before), _position_of(last_packet) + last_packet.size, 0)
    reorder_depth = int((np.argsort(times, kind="stable") - np.arange(len(times))).max())
    return _Packets(shown, np.array([*sorted(keyframes), after_last], KEYFRAME), last_duration, reorder_depth)


def _position_of(packet: Any) -> int:
    return -1 if packet.pos is None else int(packet.pos)


def _listed_in_headers(track: Track, file: BlobFile, first: list[Any], bounds: list[float] | None) -> _Packets | None:
    """Returns the packets of an MP4 as its headers list them, or None if reading the packets might give others.

    FFmpeg is shown the file with zeros in the place of its media. So edit lists and fragments mean what they will mean
    when the frames are decoded.
    """
    try:
        with read_track(_WithoutMedia(file.reopen()), "video", HEADER_OPTIONS) as listed:
            demuxed = listed.container.demux(listed.stream)
            listed_first = list(itertools.islice(demuxed, COMPARED_PACKETS))
            if list(map(_facts_of, listed_first)) != list(map(_facts_of, first)):
                return None
            packets = _read_packets(listed, itertools.chain(listed_first, demuxed), bounds, track.origin())
    except Bad:
        return None
    if not packets or not packets.last_duration:
        return None
    has_listed_durations = track.stream.codec_context.name in CODECS_WITH_LISTED_DURATIONS
    return packets if has_listed_durations or packets.last_duration == first[0].duration else None


def _facts_of(packet: Any) -> tuple[object, ...]:
    return packet.pts, packet.dts, packet.duration, packet.size, packet.is_keyframe, packet.is_discard


class _WithoutMedia:
    """_WithoutMedia is an MP4 whose `mdat` boxes, which hold the packets, read as zeros and are not fetched."""

    def __init__(self, file: BlobFile) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self._edges: list[int] = []
        """These are the start and the end of the content of each `mdat`, in turn."""
        position = 0
        while position + 8 <= file.size:
            file.seek(position)
            size, kind, large_size = BOX_HEADER.unpack(file.read(BOX_HEADER.size).ljust(BOX_HEADER.size, b"\0"))
            content = position + (BOX_HEADER.size if size == 1 else 8)
            size = large_size if size == 1 else size or file.size - position
            if position + size < content:
                break
            position = min(position + size, file.size)
            if kind == b"mdat":
                self._edges += [min(content, position), position]
        file.seek(0)

    def read1(self, count: int) -> bytes:
        position = self._file.tell()
        edges_passed = bisect.bisect_right(self._edges, position)
        if edges_passed < len(self._edges):
            count = min(count, self._edges[edges_passed] - position)
        if edges_passed % 2 == 0:
            return self._file.read1(count)
        self._file.seek(position + count)
        return bytes(count)
