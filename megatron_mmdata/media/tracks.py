"""This module opens the video or audio stream of a file with PyAV. Any failure of FFmpeg's becomes Bad."""

import contextlib
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from ..errors import RecipeError
from ..formats.records import Bad
from .blob_file import open_blob
from .blobs import MediaData

DEMUXERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,gif,wav,flac,mp3,aac,aiff,w64"
"""Playlists are left out, because a record could use one to make FFmpeg read other files or URLs."""
WITHOUT_PROBING = {"probesize": "32", "codec_whitelist": "none"}
"""With these options, FFmpeg decodes nothing when it opens a file, and reads no more than one packet."""
MICROSECONDS = 1_000_000


class NoTrack(Bad):
    """A NoTrack is the fault of a file that lacks the video or the audio that is wanted of it."""


class Track(NamedTuple):
    """A Track is an open PyAV container, with the video or audio stream that is read from it."""

    container: Any
    stream: Any

    def origin(self) -> float:
        """Returns the time in seconds at which the stream starts, on the clock that all of the file's streams share."""
        return float((self.stream.start_time or 0) * self.stream.time_base)

    def seek(self, seconds: float) -> None:
        """Goes to a keyframe at or before a time on that clock. Some containers land a little later."""
        self.container.seek(int(seconds / self.stream.time_base), stream=self.stream)


def require_av(key: str) -> None:
    """Raises RecipeError unless PyAV, which the recipe's `key` needs, is installed."""
    try:
        import av  # noqa: F401
    except ImportError:
        raise RecipeError(f"`{key}` needs PyAV. Run: pip install 'megatron-mmdata[av]'") from None


@contextlib.contextmanager
def open_track(data: MediaData, kind: str) -> Iterator[Track]:
    """Opens an item's first "video" or "audio" stream. Only the parts of the file that FFmpeg asks for are read."""
    with open_blob(data) as file:
        head = file.read(12)
        file.seek(0)
        # FFmpeg would search the samples of a WAV for DTS, which takes longer than decoding them.
        is_wav = head.startswith(b"RIFF") and head.endswith(b"WAVE")
        with read_track(file, kind, {"max_probe_packets": "1"} if is_wav else {}) as track:
            yield track


class SeekableFile(Protocol):
    """A SeekableFile is what FFmpeg reads from."""

    def read1(self, count: int) -> bytes: ...

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int: ...

    def tell(self) -> int: ...


@contextlib.contextmanager
def read_track(file: SeekableFile, kind: str, options: Mapping[str, str] | None = None) -> Iterator[Track]:
    """Does the same as `open_track` for a file that is open and at its start. The `options` are FFmpeg's."""
    require_av(kind)
    import av

    container_options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", **(options or {})}
    keywords: dict[str, Any] = {"container_options": container_options}
    if int(av.__version__.partition(".")[0]) < 19:
        keywords["metadata_errors"] = "ignore"  # Otherwise these versions refuse a title that is not UTF-8.
    # FFmpeg asks for enough to fill its buffer, which may be megabytes, and is content with what is at hand.
    reader: Any = types.SimpleNamespace(read=file.read1, seek=file.seek, tell=file.tell)
    try:
        with av.open(reader, "r", **keywords) as container:
            streams = getattr(container.streams, kind)
            if not streams or streams[0].codec_context is None:
                raise NoTrack(f"its file has no {kind} that can be decoded")
            streams[0].codec_context.thread_count = 1  # The Loader has threads of its own.
            if kind == "video" and hasattr(av.stream, "Discard"):  # An older PyAV reads the other streams too.
                for other in container.streams:
                    if other.index != streams[0].index:
                        other.discard = av.stream.Discard.all
            yield Track(container, streams[0])
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Bad(f"its {kind} cannot be decoded ({error})") from None


class Extent(NamedTuple):
    """An Extent is what a file's header says of one of its streams."""

    seconds: float
    rate: float
    """This counts the frames of a video, or the samples of a sound, in a second."""


def extent_of(data: MediaData, kind: str) -> Extent:
    """Returns the length and the rate of a whole file's video or audio, without decoding it."""
    with open_track(data, kind) as track:
        container, stream = track
        if stream.duration:
            seconds = float(stream.duration * stream.time_base)
        elif container.duration:
            seconds = container.duration / MICROSECONDS
        else:  # A file that was written to a pipe has no length in its header.
            ends = [packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None]
            seconds = float(max(ends, default=0) * stream.time_base) - track.origin()
        rate = stream.codec_context.sample_rate if kind == "audio" else stream.average_rate or stream.guessed_rate
        return Extent(seconds, float(rate or 1))
