"""This module decodes some frames of a video file, and reads and decodes as few others as give the same pixels."""

import contextlib
import itertools
import re
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ..formats.records import Bad
from ..runtime.threads import sleep_or_cancel
from .blob_file import BlobFile
from .decode import MAX_PIXELS, Pixels
from .lanes import map_on_spare_cores
from .packets import depends_on_first_packet
from .timeline import Display, Timeline
from .tracks import WITHOUT_PROBING, Track, read_track

Result = TypeVar("Result")

CONTAINER_BYTES = 1 << 12
CONTAINER_SHARE = 1 / 16
"""A container's own bytes around a packet are expected to be no more than these, and this share of the packet."""
SPARE_SHARE = 0.05
"""The place of a frame between two keyframes is estimated, and so much more of their distance is fetched."""
MAX_REORDER_DEPTH = 16
HEVC_WITH_ONE_LAYER = re.compile(rb"\x40\x01.[\x00\x01]\xff\xff", re.DOTALL)
"""This matches the start of a video parameter set that declares one layer, and one temporal sub-layer."""


class Run(NamedTuple):
    """A Run is the wanted frames that are decoded from one keyframe."""

    keyframe: int
    """The keyframe's row in the Timeline."""
    times: list[int]
    """These are in order, and none is repeated."""


def runs_of(timeline: Timeline, times: Sequence[int]) -> list[Run]:
    """Groups the times of frames by the keyframe before them."""
    distinct = sorted(set(times))
    keyframes = (timeline.keyframes["time"][:-1].searchsorted(distinct, "right") - 1).clip(0).tolist()
    groups = itertools.groupby(zip(keyframes, distinct, strict=True), key=lambda pair: pair[0])
    return [Run(keyframe, [time for _, time in pairs]) for keyframe, pairs in groups]


def decode_at(
    file: BlobFile, timeline: Timeline, times: Sequence[int], convert: Callable[[Pixels], Result]
) -> dict[int, Result]:
    """Returns what `convert` makes of the frame at each time. The runs are spread over the spare cores."""
    runs = runs_of(timeline, times)
    file.expect(filter(None, (_bytes_of(run, timeline) for run in runs)))
    options = None if timeline.needs_probing else WITHOUT_PROBING
    idle: list[tuple[Decoder, contextlib.ExitStack]] = []

    def decode(run: Run) -> list[Result]:
        # A decoder is closed only by the thread that has it, since a cancelled caller does not wait for the others.
        with contextlib.ExitStack() as closing:
            decoder, opened = _pop(idle) or (None, contextlib.ExitStack())
            closing.enter_context(opened)
            decoder = decoder or Decoder(closing.enter_context(read_track(file.reopen(), "video", options)), timeline)
            results = [convert(pixels) for pixels in decoder.pixels(run)]
            idle.append((decoder, closing.pop_all()))
        return results

    try:
        decoded = map_on_spare_cores(decode, runs)
    finally:
        while unused := _pop(idle):
            unused[1].close()
    return {
        time: result
        for run, results in zip(runs, decoded, strict=True)
        for time, result in zip(run.times, results, strict=True)
    }


def _pop(shared: list[Result]) -> Result | None:
    """Takes an item from a list that other threads may empty at any moment."""
    try:
        return shared.pop()
    except IndexError:
        return None


def _bytes_of(run: Run, timeline: Timeline) -> range | None:
    """Estimates which bytes of the file a run needs. Any that the estimate misses are read when they are due."""
    time, position, size = timeline.keyframes.item(run.keyframe)
    next_time, next_position, _ = timeline.keyframes.item(run.keyframe + 1)
    if position < 0:
        return None
    end = position + size
    if run.times[-1] > time:
        share = (run.times[-1] - time) / max(1, next_time - time) + SPARE_SHARE
        end += int(max(0, next_position - end) * min(1, share))
    return range(max(0, position - CONTAINER_BYTES), end + int(CONTAINER_SHARE * size) + CONTAINER_BYTES)


def with_size(timeline: Timeline, track: Track) -> Timeline:
    """Adds the size and the display of the first frame. Only a decoded frame says which way is up."""
    [first] = runs_of(timeline, [timeline.frame_times.item(0)])
    decoder = Decoder(track, timeline)
    [frame] = decoder.frames(first)
    # FFmpeg's display matrix takes the pixel (x, y) to (a * x + c * y, b * x + d * y).
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    pixel_width = float(track.stream.sample_aspect_ratio or 1)
    if abs(b) > abs(a):
        display = Display(pixel_width, is_transposed=True, flips_rows=b < 0, flips_columns=c < 0)
    else:
        display = Display(pixel_width, is_transposed=False, flips_rows=d < 0, flips_columns=a < 0)
    height, width, _ = decoder.displayed(frame, display).shape
    return replace(timeline, height=height, width=width, display=display)


class Decoder:
    """A Decoder decodes the runs of an open track, in any order. One thread uses it at a time."""

    def __init__(self, track: Track, timeline: Timeline) -> None:
        from av.video.reformatter import VideoReformatter

        self._container, self._stream = track
        self._codec = self._stream.codec_context
        self._timeline = timeline
        self._reformatter: Any = VideoReformatter()
        # In HEVC, a higher sub-layer may refer to a frame that is marked as no reference. The packets of other codecs
        # may hold several frames, or their decoders cannot be told to skip one packet and not the next.
        is_plain_hevc = self._codec.name == "hevc" and HEVC_WITH_ONE_LAYER.search(self._codec.extradata or b"")
        self._may_skip = self._codec.name == "h264" or bool(is_plain_hevc)
        if self._codec.name == "h264" and not timeline.needs_probing:  # A stream need not declare this.
            self._codec.options = {"has_b_frames": str(min(timeline.reorder_depth, MAX_REORDER_DEPTH))}
        if depends_on_first_packet(self._codec):
            track.seek(min(0.0, track.origin()))
            next(self._container.decode(self._stream), None)

    def pixels(self, run: Run) -> Iterator[Pixels]:
        return (self.displayed(frame, self._timeline.display) for frame in self.frames(run))

    def frames(self, run: Run) -> Iterator[Any]:
        """Yields a run's frames: with as little decoding as their times allow, and in full where that misses one."""
        done = 0
        if self._timeline.has_true_times:
            with contextlib.closing(self._decode_little(run)) as frames:
                for frame in frames:
                    if frame.pts < run.times[done]:
                        continue
                    # The second field of an interlaced frame may have been skipped, as a packet of its own.
                    if frame.pts > run.times[done] or (self._may_skip and frame.interlaced_frame):
                        break
                    yield frame
                    done += 1
                    if done == len(run.times):
                        return
        yield from self._decode_all(run._replace(times=run.times[done:]))

    def displayed(self, frame: Any, display: Display) -> Pixels:
        """Returns a frame as a player would show it."""
        width = max(1, round(frame.width * display.pixel_width))
        if width * frame.height > MAX_PIXELS:
            raise Bad(f"its frames are shown as {width}x{frame.height}, more than the limit of {MAX_PIXELS:,} pixels")
        scaling = {} if width == frame.width else {"width": width, "height": frame.height, "interpolation": "BICUBIC"}
        # FFmpeg would start a thread for each core. They live until a garbage collection, and a collection in a forked
        # DataLoader worker would wait for them for ever.
        try:
            converted = self._reformatter.reformat(frame, format="rgb24", threads=1, **scaling)
        except TypeError:  # An older PyAV has no such option.
            converted = self._reformatter.reformat(frame, format="rgb24", **scaling)
        pixels: Pixels = converted.to_ndarray()
        if display.is_transposed:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: -1 if display.flips_rows else 1, :: -1 if display.flips_columns else 1]

    def _decode_little(self, run: Run) -> Generator[Any, None, None]:
        """Yields the wanted frames among those that they may depend on, and reads no packet after the last of them."""
        unread = set(run.times)
        try:
            for packet in self._packets_from(run.keyframe):
                sleep_or_cancel()
                if not packet.size or packet.pts is None:
                    return
                if self._may_skip:
                    self._codec.skip_frame = "DEFAULT" if packet.pts in unread else "NONREF"
                if not packet.is_discard:
                    unread.discard(packet.pts)
                frames = self._codec.decode(packet)
                if not unread:
                    frames += self._codec.decode(None)  # The decoder gives up the frames that it is holding back.
                yield from (frame for frame in frames if frame.pts is not None)
                if not unread:
                    return
        finally:
            self._codec.skip_frame = "DEFAULT"

    def _packets_from(self, keyframe: int) -> Iterator[Any]:
        """Returns the packets from a keyframe on, or none if it is not found."""
        time, position, _ = self._timeline.keyframes.item(keyframe)
        # MPEG-TS has no index, so a seek by time would search all over the file.
        is_by_bytes = self._container.format.name == "mpegts" and position >= 0
        for start in [position] if is_by_bytes else self._seek_times(keyframe):
            self._container.seek(start, stream=self._stream, unsupported_byte_offset=is_by_bytes)
            packets = self._container.demux(self._stream)
            for packet in packets:
                if packet.is_keyframe and packet.pts == time:
                    return itertools.chain([packet], packets)
                if packet.is_keyframe and (packet.pts is None or packet.pts > time):
                    break
        return iter(())

    def _decode_all(self, run: Run) -> Iterator[Any]:
        """Decodes every frame from the keyframe on, and yields for each time the first that is not shown before it."""
        starts = self._seek_times(run.keyframe)
        frame, following = self._decode_from(starts, run.times[0])
        may_go_back = self._timeline.has_true_times and len(starts) > 1
        for time in run.times:
            frame = _advance(frame, following, time)
            # In an open GOP, a decoder may withhold a frame unless it has started from the keyframe before.
            if may_go_back and (frame is None or frame.pts > time):
                may_go_back = False
                frame, following = self._decode_from(starts[1:], time)
                frame = _advance(frame, following, time)
            if frame is None:
                raise Bad("its video ends before its last frame")
            yield frame

    def _decode_from(self, starts: list[int], time: int) -> tuple[Any, Iterator[Any]]:
        """Returns a frame and those after it, from the first of the starts that gives one at or before a time."""
        for start in starts:
            self._container.seek(start, stream=self._stream)
            packets = self._container.demux(self._stream)
            if start != starts[-1]:  # Some decoders would make frames of packets whose references they have not seen.
                packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)
            following = (frame for packet in packets for frame in packet.decode() if frame.pts is not None)
            frame = next(following, None)
            if frame is not None and frame.pts <= time:
                break
        return frame, following

    def _seek_times(self, keyframe: int) -> list[int]:
        """Returns the times to try for a keyframe: its own, an earlier one and the start, as a seek may land late."""
        times = self._timeline.keyframes["time"]
        start = min(0, times.item(0))
        second_before = times.item(0) - round(1 / self._timeline.time_base)
        earlier = times.item(keyframe - 1) if keyframe else max(start, second_before)
        return list(dict.fromkeys([times.item(keyframe), earlier, start]))


def _advance(frame: Any, following: Iterator[Any], time: int) -> Any:
    """Returns the first frame, from this one on, that is not shown before a time. It is None if the video ends."""
    while frame is not None and frame.pts < time:
        sleep_or_cancel()
        frame = next(following, None)
    return frame
