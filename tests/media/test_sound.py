"""Sounds are compared with a plain loop over PyAV's frames, and the lengths in their headers with what that gives."""

import gc
import io
import os

import numpy as np
import pytest

from megatron_mmdata.formats.records import Bad, Blob
from megatron_mmdata.media.blobs import Stretch, with_stretch
from megatron_mmdata.media.sound import count_samples, count_samples_of_video, decode_sound, sound_of_video
from megatron_mmdata.media.sound_headers import length_in_header

av = pytest.importorskip("av")

EXACT = [
    ("wav", "pcm_s16le", 44100, "stereo"),
    ("wav", "pcm_s24le", 48000, "5.1"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("flac", "flac", 16000, "mono"),
    ("flac", "flac", 44100, "stereo"),
    ("mp3", "libmp3lame", 44100, "stereo"),
    ("mp3", "libmp3lame", 48000, "mono"),
    ("mp3", "libmp3lame", 22050, "stereo"),
    ("mp3", "libmp3lame", 8000, "mono"),
    ("ogg", "libopus", 48000, "stereo"),
    ("ogg", "flac", 11025, "mono"),
]
GUESSED = [("ipod", "aac", 44100, "stereo"), ("adts", "aac", 32000, "mono"), ("webm", "libopus", 48000, "mono")]


class Pipe:
    """A muxer cannot go back in a Pipe to write the length."""

    def __init__(self, file):
        self.write = file.write


def encoded(container_format, codec, rate, layout, count, *, through_pipe=False, **options):
    file = io.BytesIO()
    channels = len(av.AudioLayout(layout).channels)
    noise = np.random.default_rng(count).integers(-6000, 6000, (1, count * channels), np.int16)
    with av.open(Pipe(file) if through_pipe else file, "w", format=container_format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(noise, "s16", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def frame_by_frame(data, rate):
    resampler = av.AudioResampler("fltp", rate=rate)
    with av.open(io.BytesIO(data)) as container:
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray().mean(0) for frame in frames])


@pytest.mark.parametrize("kind", EXACT + GUESSED, ids=lambda kind: "-".join(map(str, kind)))
def test_a_sound_and_its_length_are_those_of_a_plain_decode(kind):
    for count in np.random.default_rng(0).integers(2000, 12000, 3).tolist():
        data = encoded(*kind, count)
        expected = frame_by_frame(data, 16000)
        assert np.array_equal(decode_sound(data, 16000), expected)
        assert (length_in_header(Blob.of(data)) is not None) == (kind in EXACT)
        assert count_samples(Blob.of(data), 16000) == len(expected)


def test_a_sound_of_several_blocks_is_whole_and_a_long_one_is_given_up():
    data = encoded("flac", "flac", 22050, "stereo", 330_001)
    assert np.array_equal(decode_sound(data, 16000), frame_by_frame(data, 16000))
    assert 1000 < len(decode_sound(data, 16000, max_samples=1000)) < 100_000


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000])
def test_a_stretch_has_the_length_that_its_header_promises(rate):
    data = encoded("wav", "pcm_s16le", rate, "mono", 2 * rate)
    for start, seconds in np.random.default_rng(rate).uniform(0.05, 1.5, (4, 2)).tolist():
        blob = with_stretch(Blob.of(data), Stretch(start, start + seconds))
        assert count_samples(blob, 16000) == len(decode_sound(blob, 16000))


def test_the_sound_of_an_mp4_is_counted_without_decoding_it_all(real_data, monkeypatch):
    files = [encoded("ipod", "aac", rate, "mono", 2 * rate + 123) for rate in (16000, 44100)]
    files.append((real_data / "sync_test.mp4").read_bytes())
    blobs = [with_stretch(Blob.of(data), stretch) for data in files for stretch in (Stretch(), Stretch(0.7, 9))]
    expected = [(len(decode_sound(blob, 16000)), len(sound_of_video(blob, 16000))) for blob in blobs]
    monkeypatch.delattr("megatron_mmdata.media.sound._decode_whole")
    monkeypatch.delattr("megatron_mmdata.media.sound._decode_stretch")
    assert [(count_samples(blob, 16000), count_samples_of_video(blob, 16000)) for blob in blobs] == expected


def odd_files():
    mp3 = encoded("mp3", "libmp3lame", 44100, "mono", 30000)
    opus = encoded("ogg", "libopus", 48000, "mono", 150_000)
    wav = encoded("wav", "pcm_s16le", 22050, "stereo", 9000)
    return {
        "an MP3 with no tag": encoded("mp3", "libmp3lame", 44100, "mono", 30000, write_xing="0"),
        "an MP3 with ID3v1": mp3 + b"TAG".ljust(128, b"\0"),
        "a cut MP3": mp3[: len(mp3) // 2],
        "a cut Ogg": opus[: len(opus) * 3 // 4],
        "a cut WAV": wav[:-4000],
        "a WAV from a pipe": encoded("wav", "pcm_s16le", 22050, "stereo", 9000, through_pipe=True),
        "a FLAC from a pipe": encoded("flac", "flac", 22050, "stereo", 9000, through_pipe=True),
    }


def test_a_header_that_does_not_describe_its_file_is_not_believed():
    for name, data in odd_files().items():
        assert count_samples(Blob.of(data), 16000) == len(frame_by_frame(data, 16000)), name
    opus = [encoded("ogg", "libopus", 48000, "mono", count) for count in (9000, 20000)]
    assert length_in_header(Blob.of(opus[0] + opus[1])) is None
    mp3 = encoded("mp3", "libmp3lame", 44100, "mono", 30000)
    assert length_in_header(Blob.of(mp3 + mp3)) is None


@pytest.mark.parametrize("data", [b"", b"RIFF", b"fLaC", b"OggS", b"ID3", b"no sound at all" * 20])
def test_what_is_no_sound_is_bad(data):
    with pytest.raises(Bad, match=r"cannot be decoded|no audio"):
        count_samples(Blob.of(data), 16000)


def test_a_playlist_cannot_make_ffmpeg_read_another_file(tmp_path):
    (tmp_path / "other.wav").write_bytes(encoded("wav", "pcm_s16le", 16000, "mono", 4000))
    with pytest.raises(Bad, match="cannot be decoded"):
        decode_sound(f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode(), 16000)


def test_no_file_stays_open_without_a_garbage_collection():
    data = encoded("flac", "flac", 22050, "mono", 3000)
    decode_sound(data, 16000)
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(5):
            decode_sound(data, 16000)
        assert len(os.listdir("/proc/self/fd")) <= before
    finally:
        gc.enable()
