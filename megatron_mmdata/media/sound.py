"""This module decodes a sound, or a stretch of one, to mono float32. It raises Bad for what it cannot decode."""

import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import shown
from ..formats.records import Bad, Blob
from .blobs import WHOLE, MediaData, Stretch, as_blob, data_of, stretch_of
from .tracks import NoTrack, Track, on_this_thread, open_track

Samples = NDArray[np.float32]

MAX_SAMPLES = 1 << 30
MAX_RATE = 1 << 20
LEAD_IN_SECONDS = 0.5
"""Decoding starts so much before a stretch, since a frame of a lossy codec depends on those before it."""
FLOAT_WAV_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
FRAME_LIST_MAGIC = b"MMFRAMES"
"""A video that a record gives as a list of pictures starts with this, and has no sound."""


def decode_sound(data: MediaData, rate: int, max_samples: int = MAX_SAMPLES) -> Samples:
    """Returns a sound as mono at the given rate. It stops decoding as soon as it has more than `max_samples`."""
    stretch = stretch_of(data)
    with open_track(data, "audio") as track:
        frames = track.container.decode(track.stream) if stretch == WHOLE else _frames_of(track, stretch)
        return _resampled(frames, rate, max_samples)


def sound_of_video(data: MediaData, rate: int) -> Samples | None:
    """Returns the sound that goes with a video's frames, from the first frame's time on, or None if it has none."""
    if as_blob(data).head(len(FRAME_LIST_MAGIC)) == FRAME_LIST_MAGIC:
        return None
    start, end = stretch_of(data)
    try:
        with open_track(data, "audio") as track:
            videos = track.container.streams.video
            video_lead = track.origin() - Track(track.container, videos[0]).origin() if videos else 0.0
            silence = np.zeros(min(MAX_SAMPLES, max(0, round((min(video_lead, end) - start) * rate))), np.float32)
            frames = _frames_of(track, Stretch(max(0.0, start - video_lead), end - video_lead))
            return np.concatenate([silence, _resampled(frames, rate, MAX_SAMPLES)])
    except NoTrack:
        return None


def _resampled(frames: Iterator[Any], rate: int, max_samples: int) -> Samples:
    import av

    parts = [np.zeros(0, np.float32)]
    count = 0
    resampler = on_this_thread(av.AudioResampler, "fltp", rate=rate)
    for frame in itertools.chain(frames, [None]):  # None flushes the resampler.
        for resampled in resampler.resample(frame):
            parts.append(resampled.to_ndarray().mean(0))
            count += len(parts[-1])
        if count > max_samples:
            break
    return np.concatenate(parts)


def _frames_of(track: Track, stretch: Stretch) -> Iterator[Any]:
    """Yields a stretch as mono frames at the file's own rate. It is cut before it is resampled, as NeMo does."""
    import av

    frames, position = _decode_from(track, stretch.start)
    converter = on_this_thread(av.AudioResampler, "fltp")
    for frame in itertools.chain.from_iterable(map(converter.resample, frames)):
        first = round(stretch.start * frame.sample_rate)
        wanted = (stretch.end - stretch.start) * frame.sample_rate
        stop = first + round(wanted) if math.isfinite(wanted) else position + frame.samples
        if position >= stop:
            return
        kept = frame.to_ndarray()[:, max(0, first - position) : stop - position]
        position += frame.samples
        if kept.size:
            mono = av.AudioFrame.from_ndarray(kept.mean(0, keepdims=True), "fltp", "mono")
            mono.sample_rate = frame.sample_rate
            yield mono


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


def count_samples(data: MediaData, rate: int) -> int:
    """Returns the length of a sound at the given rate. It decodes the sound unless the header is exact."""
    data = data_of(as_blob(data))
    count = (_count_in_header(data, rate) if isinstance(data, bytes) else 0) or len(decode_sound(data, rate))
    if count > MAX_SAMPLES:
        raise Bad(f"its audio has more than the limit of {MAX_SAMPLES:,} samples")
    return count


def _count_in_header(data: bytes, rate: int) -> int:
    """Returns the length of a WAV or FLAC that has this rate, and 0 for any other file, whose header is a guess."""
    with open_track(data, "audio") as (container, stream):
        codec = stream.codec_context
        is_exact = codec.name.startswith(("pcm_", "flac")) and container.format.name in ("wav", "flac")
        if is_exact and codec.sample_rate == rate and stream.duration:
            return int(stream.duration * stream.time_base * rate)
    return 0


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
