"""Decodes 12 seconds of sound to mono at 16 kHz, beside soundfile with soxr, and measures it from its header."""

import io
from functools import partial

import numpy as np
import soundfile
import soxr
from measure import compare, gil_share, rates, real_data, table

from megatron_mmdata.formats.records import Blob
from megatron_mmdata.media.sound import count_samples, decode_sound

RATE = 16000
SECONDS = 12
KINDS = [("FLAC", 16000, 1), ("FLAC", 44100, 2), ("FLAC", 48000, 1), ("MP3", 44100, 2), ("MP3", 48000, 1)]
MIN_AGREEMENT_DB = 30
"""The two resamplers cut off differently just below 8 kHz."""


def encoded(kind: str, rate: int, channels: int) -> bytes:
    path = real_data("test_audio.flac")
    if path:
        recorded, recorded_rate = soundfile.read(path, dtype="float32")
    else:
        recorded, recorded_rate = np.random.default_rng(0).normal(0, 0.1, 80_000).astype(np.float32), 8000
    mono = np.resize(soxr.resample(recorded, recorded_rate, rate), SECONDS * rate)
    file = io.BytesIO()
    soundfile.write(file, np.stack([mono, 0.7 * np.roll(mono, 50)][:channels], axis=1), rate, format=kind)
    return file.getvalue()


def with_soundfile(data: bytes) -> np.ndarray:
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    if samples.ndim == 2:
        samples = samples.mean(axis=1)
    return samples if rate == RATE else soxr.resample(samples, rate, RATE)


def check_agreement(ours: np.ndarray, theirs: np.ndarray) -> None:
    assert len(ours) == len(theirs), (len(ours), len(theirs))
    below_cutoff = int(0.85 * len(ours) / 2)
    signal, error = (np.abs(np.fft.rfft(each)[:below_cutoff]) ** 2 for each in (theirs, ours - theirs))
    assert error.sum() <= signal.sum() / 10 ** (MIN_AGREEMENT_DB / 10)


def seconds_of(function, *arguments) -> float:
    function(*arguments)
    return SECONDS


def main() -> None:
    rows = []
    for kind, rate, channels in KINDS:
        name = f"{kind} at {rate / 1000:g} kHz, {'mono' if channels == 1 else 'stereo'}"
        data = encoded(kind, rate, channels)
        check_agreement(decode_sound(data, RATE), with_soundfile(data))
        assert count_samples(Blob.of(data), RATE) == SECONDS * RATE
        work = {
            "ours": partial(seconds_of, decode_sound, data, RATE),
            "peer": partial(seconds_of, with_soundfile, data),
            "header": partial(seconds_of, count_samples, Blob.of(data), RATE),
        }
        speeds = rates(work, rounds=5, seconds=0.3)
        compare(f"Decoding {name}", "s of sound/CPU-s", speeds["ours"], "soundfile with soxr", speeds["peer"])
        rows.append([name, f"{gil_share(work['ours'], 1.0):.0%}", f"{1e6 * SECONDS / speeds['header']:.0f}"])
    table("Sound", ["file", "decoding under the GIL", "microseconds to find its length"], rows)


if __name__ == "__main__":
    main()
