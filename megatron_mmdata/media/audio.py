"""Audio: mono at one rate, as Whisper's log-mel features."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..formats.records import Bad, Blob
from ..recipe.media import Audio
from .base import Measure, Modality, Tensors
from .containers import on_this_thread, open_stream, require_av

WINDOW, HOP = 400, 160
MOST_SAMPLES = 1 << 30
Samples = NDArray[np.float32]


class Sounds(Modality):
    name, values = "audio", "input_features"
    has_one_shape = True
    usual_tokens = ("<|AUDIO|>", "<|audio_pad|>", "<audio>")

    def __init__(self, token_id: int, settings: Audio) -> None:
        require_av("audio")
        self.token_id, self._settings = token_id, settings
        self._frames = round(settings.max_seconds * settings.sample_rate) // HOP
        self.index_settings = {
            "sample_rate": settings.sample_rate,
            "mels": settings.mels,
            "max_seconds": settings.max_seconds,
            "pool": settings.pool,
            "token_id": token_id,
        }
        self.decode_settings = {}

    def measure(self, blob: Blob) -> Measure:
        """It decodes: the length in the header of an MP3 or Ogg is a guess."""
        frames = -(-len(self._samples(blob.read())) // HOP)
        tokens = (frames + 1) // 2 // self._settings.pool  # Whisper's encoder has a stride of 2
        if tokens == 0:
            raise Bad("its audio is too short for one token")
        return Measure(tokens, frames=frames)

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Samples:
        return self._samples(data)

    def blank(self, measure: Measure) -> Samples:
        return np.zeros(0, np.float32)

    def join(self, decoded: Sequence[Samples], measures: Sequence[Measure]) -> Tensors:
        waves = np.zeros((len(decoded), self._frames * HOP), np.float32)
        for wave, samples in zip(waves, decoded, strict=True):
            wave[: len(samples)] = samples
        lengths = torch.tensor([measure.frames for measure in measures], dtype=torch.int64)
        return {"input_features": torch.from_numpy(waves), "audio_feature_lengths": lengths}

    def finish(self, joined: Tensors) -> Tensors:
        waves = joined["input_features"]
        window, filters = _transform(self._settings.sample_rate, self._settings.mels, waves.device)
        features = _log_mel(waves, window, filters) if len(waves) else waves.new_empty(0, len(filters), self._frames)
        real = torch.arange(self._frames, device=waves.device) < joined["audio_feature_lengths"][:, None]
        return joined | {"input_features": features, "audio_attention_mask": real}

    def _samples(self, data: bytes) -> Samples:
        most = self._frames * HOP
        if len(samples := samples_of(data, self._settings.sample_rate, most)) > most:
            # Cut, it would no longer say what its text says.
            raise Bad(f"its audio is longer than `audio.max_seconds` ({self._settings.max_seconds:g})")
        return samples


def samples_of(data: bytes, rate: int, most: int = MOST_SAMPLES) -> Samples:
    """It stops once it has more than `most`."""
    require_av("audio")
    import av

    resampler = on_this_thread(av.AudioResampler, "fltp", rate=rate)
    parts, count = [np.zeros(0, np.float32)], 0
    with open_stream(data, "audio") as (container, stream):
        frames = container.decode(stream)
        for frame in iter(lambda: next(frames, None), 0):  # None, at the end, flushes the resampler
            for resampled in resampler.resample(frame):
                parts.append(resampled.to_ndarray().mean(0))
                count += len(parts[-1])
            if frame is None or count > most:
                break
    return np.concatenate(parts)


def count_samples(blob: Blob, rate: int) -> int:
    """From the header of a WAV or FLAC at that rate. Any other's is a guess, so it is decoded."""
    require_av("audio")
    data, count = blob.read(), 0
    with open_stream(data, "audio") as (container, stream):
        is_exact = stream.codec_context.name.startswith(("pcm_", "flac")) and container.format.name in ("wav", "flac")
        if is_exact and stream.codec_context.sample_rate == rate and stream.duration:
            count = int(stream.duration * stream.time_base * rate)
    if (count := count or len(samples_of(data, rate))) > MOST_SAMPLES:
        raise Bad(f"its audio has more than the limit of {MOST_SAMPLES:,} samples")
    return count


def _log_mel(waves: torch.Tensor, window: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """Returns [sounds, mels, frames] in float32, whatever precision the caller has chosen for its model."""
    spectrum = torch.stft(waves, WINDOW, HOP, window=window, return_complex=True)[..., :-1]
    power = spectrum.real.square() + spectrum.imag.square()  # on a GPU, a complex `abs` is compiled at its first use
    # Autocast and TF32 would both round a float32 product. They leave float64 alone, and the switch for TF32
    # belongs to the whole process, so it cannot be turned off here while another thread trains.
    energies = (filters @ power.double()).float()
    levels = energies.clamp_(min=1e-10).log10_()
    floor = levels.amax((1, 2), keepdim=True) - 8
    return (torch.maximum(levels, floor) + 4) / 4


@functools.lru_cache(maxsize=8)
def _transform(rate: int, mels: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The window, and triangles of equal area on Slaney's scale: linear up to 1 kHz, then logarithmic."""
    step = np.log(6.4) / 27
    edges = np.linspace(0, 15 + np.log(min(rate / 2, 8000) / 1000) / step, mels + 2)
    edges = np.where(edges < 15, edges * 200 / 3, 1000 * np.exp(step * (edges - 15)))[:, None]
    hertz = np.linspace(0, rate / 2, WINDOW // 2 + 1)
    rising, falling = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2]), (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    filters = np.minimum(rising, falling).clip(0) * 2 / (edges[2:] - edges[:-2])
    window = torch.hann_window(WINDOW, dtype=torch.float32, device="cpu")  # so that every device has the same bits
    return window.to(device), torch.from_numpy(filters).to(device)
