"""This module opens the video or audio stream of a file with PyAV. Any failure of FFmpeg's becomes Bad."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

from ..errors import RecipeError
from ..formats.records import Bad, Blob
from ..storage.files import open_file
from ..storage.retry import retried
from .blobs import WHOLE, MediaData, as_blob, plain_path, stretch_of

Result = TypeVar("Result")

DEMUXERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,ogg,gif,wav,flac,mp3,aac,aiff,w64"
"""Playlists are left out, because a record could use one to make FFmpeg read other files or URLs."""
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
def open_track(data: MediaData, kind: str, *, only_header: bool = False) -> Iterator[Track]:
    """Opens a file's first "video" or "audio" stream. For a stretch or a header, the file is not read whole."""
    require_av(kind)
    import av

    options: dict[str, Any] = {"container_options": {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}}
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"  # Otherwise these versions refuse a title that is not UTF-8.
    with _open_bytes(as_blob(data), is_lazy=only_header or stretch_of(data) != WHOLE) as file:
        try:
            with av.open(file, "r", **options) as container:
                streams = getattr(container.streams, kind)
                if not streams or streams[0].codec_context is None:
                    raise NoTrack(f"its file has no {kind} that can be decoded")
                streams[0].codec_context.thread_count = 1  # The Loader has threads of its own.
                yield Track(container, streams[0])
        except (av.FFmpegError, OSError, ValueError) as error:
            raise Bad(f"its {kind} cannot be decoded ({error})") from None


@contextlib.contextmanager
def _open_bytes(blob: Blob, is_lazy: bool) -> Iterator[Any]:
    path = plain_path(blob)
    if path is None or not is_lazy:
        yield io.BytesIO(blob.read())
        return
    with open_file(path) as file:
        yield _Window(file, path, blob.offset, blob.size)


class _Window:
    """A _Window shows a range of a file to PyAV as a file of its own."""

    def __init__(self, file: IO[bytes], path: str, offset: int, size: int) -> None:
        self._file = file
        self._path = path
        self._offset = offset
        self._size = size
        self._position = 0

    def read(self, count: int) -> bytes:
        def read_once() -> bytes:
            self._file.seek(self._offset + self._position)
            return self._file.read(max(0, min(count, self._size - self._position)))

        data = retried(read_once, self._path)  # A read that fails is no fault of the sample's.
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, base + offset)
        return self._position

    def tell(self) -> int:
        return self._position


class Extent(NamedTuple):
    """An Extent is what a file's header says of one of its streams."""

    seconds: float
    rate: float
    """This counts the frames of a video, or the samples of a sound, in a second."""


def extent_of(data: MediaData, kind: str) -> Extent:
    """Returns the length and the rate of a whole file's video or audio, without decoding it."""
    with open_track(data, kind, only_header=True) as track:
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


def on_this_thread(call: Callable[..., Result], *arguments: object, **options: object) -> Result:
    """Calls a PyAV function, and keeps it from starting threads.

    FFmpeg would start one for each core. They live until a garbage collection, and a collection in a forked DataLoader
    worker would wait for them for ever.
    """
    try:
        return call(*arguments, **options, threads=1)
    except TypeError:  # An older PyAV has no such option.
        return call(*arguments, **options)
