"""This module decodes a sound, or a stretch of one, to mono float32. It raises Bad for what it cannot decode."""

import contextlib
import ctypes
import functools
import gc
import itertools
import math
import os
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad, Blob
from .blobs import WHOLE, MediaData, Stretch, as_blob, as_bytes, stretch_of
from .sound_headers import SoundLength, length_in_header
from .tracks import DEMUXERS, NoTrack, Track, open_track, require_av

Samples = NDArray[np.float32]
Filter = tuple[str, dict[str, str]]
"""A Filter is the name of one of FFmpeg's filters, with its options."""

MAX_SAMPLES = 1 << 30
MAX_RATE = 1 << 20
BLOCK_SAMPLES = 1 << 16
"""FFmpeg hands over so many samples at a time. A codec's own frames are so short that Python would dominate."""
LEAD_IN_SECONDS = 0.5
"""Decoding starts so much before a stretch, since a frame of a lossy codec depends on those before it."""
MAX_MISSING_SECONDS = 0.1
"""Versions of FFmpeg differ by less than this in what they drop at the ends of a lossy sound."""
MAX_AAC_PADDING = 4096
"""An AAC encoder adds fewer samples than this before and after a sound."""
FLOAT_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
FRAME_LIST_MAGIC = b"MMFRAMES"
"""A video that a record gives as a list of pictures starts with this, and has no sound."""


def decode_sound(data: MediaData, rate: int, max_samples: int = MAX_SAMPLES) -> Samples:
    """Returns a sound as mono at the given rate. It stops decoding as soon as it has more than `max_samples`."""
    stretch = stretch_of(data)
    if stretch == WHOLE:
        return _decode_whole(as_bytes(data), rate, max_samples)
    with open_track(data, "audio") as track:
        return _decode_stretch(track, stretch, rate, max_samples)


def sound_of_video(data: MediaData, rate: int) -> Samples | None:
    """Returns the sound that goes with a video's frames, from the first frame's time on, or None if it has none."""
    if as_blob(data).head(len(FRAME_LIST_MAGIC)) == FRAME_LIST_MAGIC:
        return None
    try:
        with open_track(data, "audio") as track:
            silence, stretch = _beside_frames(track, stretch_of(data), rate)
            return np.concatenate([np.zeros(silence, np.float32), _decode_stretch(track, stretch, rate, MAX_SAMPLES)])
    except NoTrack:
        return None


def count_samples(blob: Blob, rate: int, max_samples: int = MAX_SAMPLES, *, trusts_header: bool = True) -> int:
    """Returns the length of a sound at the given rate, or any number above `max_samples` if it is longer than that.

    It decodes the sound only if the header is not exact.
    """
    length = length_in_header(blob) if trusts_header else None
    if length is None and trusts_header and blob.head(8).endswith(b"ftyp"):
        with open_track(blob, "audio") as track:
            length = _length_of_mp4_track(track)
    if length is None or length.rate > MAX_RATE:
        count = len(decode_sound(blob, rate, max_samples))
    else:
        count = _resampled_length(length, stretch_of(blob), rate)
    if count > MAX_SAMPLES:
        raise Bad(f"its audio has more than the limit of {MAX_SAMPLES:,} samples")
    return count


def count_samples_of_video(data: MediaData, rate: int) -> int:
    """Returns the length of `sound_of_video`, or 0 if there is none. It decodes the sound only if it must."""
    if as_blob(data).head(len(FRAME_LIST_MAGIC)) == FRAME_LIST_MAGIC:
        return 0
    try:
        with open_track(data, "audio") as track:
            silence, stretch = _beside_frames(track, stretch_of(data), rate)
            length = _length_of_mp4_track(track)
            if length is None:
                return silence + len(_decode_stretch(track, stretch, rate, MAX_SAMPLES))
            return silence + _resampled_length(length, stretch, rate)
    except NoTrack:
        return 0


def _beside_frames(track: Track, of_video: Stretch, rate: int) -> tuple[int, Stretch]:
    """Returns the samples of silence before a video's sound begins, and the stretch of the sound that follows."""
    start, end = of_video
    videos = track.container.streams.video
    video_lead = track.origin() - Track(track.container, videos[0]).origin() if videos else 0.0
    silence = min(MAX_SAMPLES, max(0, round((min(video_lead, end) - start) * rate)))
    return silence, Stretch(max(0.0, start - video_lead), end - video_lead)


def _length_of_mp4_track(track: Track) -> SoundLength | None:
    """Returns the length of AAC in an MP4, or None, with nothing read, if its times may not count its samples.

    The last packets are decoded, since versions of FFmpeg differ in whether they drop the padding at the end.
    """
    container, stream = track
    codec = stream.codec_context
    is_timed_in_samples = codec.sample_rate and stream.time_base == Fraction(1, codec.sample_rate)
    if "mp4" not in container.format.name or codec.name != "aac" or not is_timed_in_samples or not stream.duration:
        return None
    padding = stream.frames * codec.frame_size - stream.duration
    if not 0 <= padding <= MAX_AAC_PADDING:  # The recording has gaps, or an edit list leaves out a part.
        return None
    frames, position = _decode_from(track, stream.duration / codec.sample_rate)
    return SoundLength(position + sum(frame.samples for frame in frames), codec.sample_rate)


def fitted_to_index(samples: Samples, indexed: int, rate: int) -> Samples:
    """Returns a decoded sound with the length that the index has for it. Raises Bad if the two are far apart."""
    if abs(len(samples) - indexed) > MAX_MISSING_SECONDS * rate:
        raise Bad(f"its audio has {len(samples) / rate:.2f} seconds, where its header gave {indexed / rate:.2f}")
    return samples[:indexed] if len(samples) >= indexed else np.pad(samples, (0, indexed - len(samples)))


def _decode_whole(data: bytes, rate: int, max_samples: int) -> Samples:
    """Has FFmpeg read, decode and resample a file by itself, so that the GIL is needed only once for each block."""
    require_av("audio")
    import av

    with _file_in_memory(data) as descriptor:
        options = f"fd={descriptor}:protocol_whitelist=fd:format_whitelist={DEMUXERS}"
        if data.startswith(b"RIFF"):
            options += ":max_probe_packets=1"  # The search for another codec in a WAV costs more than all the rest.
        reader = {"filename": "fd:", "streams": "a:0", "dec_threads": "1", "format_opts": options}
        if data.startswith(b"fLaC"):
            reader["format_name"] = "flac"  # This spares asking every other demuxer.
        joined = ("asetnsamples", {"n": str(BLOCK_SAMPLES // 4), "p": "0"})  # The resampler is faster on long frames.
        try:
            with _resampler(("amovie", reader), rate, joined) as graph:
                return _mono_output(graph, (), max_samples)
        except (av.FFmpegError, ValueError) as error:
            with open_track(data, "audio"):  # A filter does not say why it cannot open a file, and this does.
                raise Bad(f"its audio cannot be decoded ({error})") from None


@contextlib.contextmanager
def _file_in_memory(data: bytes) -> Iterator[int]:
    """Yields the descriptor of a file that has these bytes and lies on no disk."""
    close_on_exec = 1
    descriptor = _libc().memfd_create(b"sound", close_on_exec)  # conda's Python has no os.memfd_create.
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb") as file:
        file.write(data)
        file.seek(0)
        yield descriptor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _decode_stretch(track: Track, stretch: Stretch, rate: int, max_samples: int) -> Samples:
    """Decodes a stretch from the packets that it needs. It is cut before it is resampled, as NeMo does."""
    frames, position = _decode_from(track, stretch.start)
    first_frame = next(frames, None)
    if first_frame is None:
        return np.zeros(0, np.float32)
    first, stop = _bounds_of(stretch, first_frame.sample_rate)
    blocks = _in_blocks(itertools.chain([first_frame], frames), stop - position)
    cut = ("atrim", {"start_sample": str(first - position), "end_sample": str(max(0, stop - position))})
    source = _source_of_frames(first_frame.sample_rate, first_frame.format.name, first_frame.layout.name)
    with _resampler(source, rate, cut) as graph:
        return _mono_output(graph, blocks, max_samples)


def _bounds_of(stretch: Stretch, rate: int) -> tuple[int, int]:
    """Returns the number of a stretch's first sample, and of the one after its last."""
    first = round(stretch.start * rate)
    return first, first + round(min((stretch.end - stretch.start) * rate, 2**48))


def _in_blocks(frames: Iterator[Any], count: int) -> Iterator[Any]:
    """Joins a codec's frames into blocks, until they hold `count` samples."""
    import av

    fifo = av.AudioFifo()
    for frame in frames:
        frame.pts = None  # The FIFO would refuse times that a container has rounded.
        fifo.write(frame)
        if fifo.samples_written >= count:
            break
        if fifo.samples >= BLOCK_SAMPLES:
            yield fifo.read()
    if fifo.samples:
        yield fifo.read()


def _source_of_frames(rate: int, sample_format: str, layout: str) -> Filter:
    options = {"sample_rate": str(rate), "time_base": f"1/{rate}", "sample_fmt": sample_format}
    return "abuffer", {**options, "channel_layout": layout}


@contextlib.contextmanager
def _resampler(source: Filter, rate: int, *filters: Filter) -> Iterator[Any]:
    """Yields a filter graph that gives blocks of float32 at this rate, with a plane for each channel."""
    import av

    graph = av.filter.Graph()
    with contextlib.suppress(AttributeError):  # An older PyAV has no such option.
        graph.threads = 1
    chain = [
        source,
        *filters,
        ("aformat", {"sample_fmts": "fltp", "sample_rates": str(rate)}),
        ("asetnsamples", {"n": str(BLOCK_SAMPLES), "p": "0"}),
        ("abuffersink", {}),
    ]
    try:
        graph.link_nodes(*(graph.add(name, **options) for name, options in chain)).configure()
        yield graph
    finally:
        # A graph and its filters refer to each other, so it would keep its file open until a garbage collection, which
        # Megatron's --manual-gc may never run.
        for held in gc.get_referents(graph):
            if isinstance(held, dict | list):
                held.clear()


def _mono_output(graph: Any, inputs: Iterable[Any], max_samples: int) -> Samples:
    """Returns the mean of the channels that a graph gives. A graph that does not read a file takes `inputs`."""
    import av

    inputs = iter(inputs)
    blocks = []
    count = 0
    while count <= max_samples:
        try:
            blocks.append(graph.pull())
            count += blocks[-1].samples
        except av.BlockingIOError:
            graph.push(next(inputs, None))  # None ends the input.
        except av.EOFError:
            break
    samples = np.empty(count, np.float32)
    start = 0
    for block in blocks:
        mono = samples[start : start + block.samples]
        first, *others = (np.frombuffer(plane, np.float32, block.samples) for plane in block.planes)
        mono[:] = first
        for channel in others:
            mono += channel
        if others:
            mono /= 1 + len(others)
        start += block.samples
    return samples


def _resampled_length(whole: SoundLength, stretch: Stretch, rate: int) -> int:
    """Returns the number of samples that resampling gives for a stretch of a sound.

    How the resampler rounds depends on its filter, and repeats with each period in which both rates have a whole number
    of samples. So it is asked about a short sound that ends at the same place in a period.
    """
    first, stop = _bounds_of(stretch, whole.rate)
    length = SoundLength(max(0, min(stop, whole.samples) - first), whole.rate)
    if length.rate == rate or not length.samples:
        return length.samples
    common = math.gcd(length.rate, rate)
    period, resampled_period = length.rate // common, rate // common
    periods = max(0, length.samples - length.rate // 10) // period
    rest = SoundLength(length.samples - periods * period, length.rate)
    return periods * resampled_period + _resampled_length_of_silence(rest, rate)


@functools.lru_cache(maxsize=4096)
def _resampled_length_of_silence(length: SoundLength, rate: int) -> int:
    import av

    silence = av.AudioFrame.from_ndarray(np.zeros((1, length.samples), np.float32), "fltp", "mono")
    silence.sample_rate = length.rate
    with _resampler(_source_of_frames(length.rate, "fltp", "mono"), rate) as graph:
        return len(_mono_output(graph, [silence], MAX_SAMPLES))


def _decode_from(track: Track, seconds: float) -> tuple[Iterator[Any], int]:
    """Returns the decoded frames from a little before a time on, and the number of their first sample."""
    lead_in = LEAD_IN_SECONDS
    if seconds <= lead_in:
        return track.container.decode(track.stream), 0
    while True:
        track.seek(track.origin() + max(0.0, seconds - lead_in))
        frames = (frame for frame in track.container.decode(track.stream) if frame.pts is not None)
        # After a seek, Vorbis gives its first frame the time of the packet before.
        first = list(itertools.islice(frames, 1, 2))
        landed = first[0].time - track.origin() if first else math.inf
        if landed <= seconds:
            return itertools.chain(first, frames), round(landed * first[0].sample_rate)
        if lead_in >= seconds:
            raise Bad(f"its audio cannot be decoded from second {seconds:g} on")
        lead_in *= 4


def wav_of_array(array: object, rate: object) -> Blob:
    """Returns a sound that a record holds as numbers as a mono WAV file, which the index can store.

    The numbers lie between -1 and 1, or are the integers of 16-bit PCM. Of two axes, the shorter is the channels.
    """
    if not isinstance(rate, int | float | np.integer) or not 1 <= rate <= MAX_RATE:
        raise Bad(f"its audio is an array with the `sampling_rate` {shown(rate)}, which is not a rate")
    try:
        given = np.asarray(array)
        samples = given.astype("<f4")
    except (TypeError, ValueError, OverflowError):
        raise Bad(f"its audio is {shown(array)}, which is not an array of numbers") from None
    if samples.ndim not in (1, 2) or not 0 < samples.size < MAX_SAMPLES // 4 or not np.isfinite(samples).all():
        raise Bad(f"its audio is {shown(array)}, which is not an array of samples")
    if given.dtype.kind in "iu" and np.abs(samples).max() > 1:
        if np.abs(samples).max() > 1 << 15:
            raise Bad("its audio is an array of integers that have more than 16 bits (scale them with `map`)")
        samples /= 1 << 15
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    ieee_float, channels, width = 3, 1, samples.itemsize
    layout = (ieee_float, channels, int(rate), int(rate) * width, width, 8 * width)
    size = FLOAT_WAV_HEADER.size - 8 + samples.nbytes
    header = FLOAT_WAV_HEADER.pack(b"RIFF", size, b"WAVEfmt ", 16, *layout, b"data", samples.nbytes)
    return Blob.of(header + samples.tobytes())
