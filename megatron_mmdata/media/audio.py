"""This module has the built-in modality for sound, which gives Whisper's log-mel features.

A sound travels as its samples, and the features are computed on the device.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import PIL.Image
import torch

from ..errors import RecipeError
from ..formats.records import Bad, Blob
from ..recipe.media import Audio
from ..storage.hub import ModelFiles
from .base import BuiltInModality, Measure, MediaItem, Previews, StoredItem, Tensors, decode_or_blank
from .blobs import MediaData
from .decode import ceil_div
from .sound import Samples, count_samples, decode_sound, fitted_to_index
from .tracks import require_av

WINDOW = 400
"""Whisper's Fourier transform spans this many samples."""
HOP = 160
"""This is the number of audio samples between the starts of two frames of features."""
ENCODER_STRIDE = 2
"""Whisper's encoder makes one token of this many frames."""


def with_whisper_settings(audio: Audio, files: ModelFiles) -> Audio:
    """Returns the recipe's `audio` section with the rate, mels and length that a Whisper processor has saved."""
    settings = files.settings("processor_config.json").get("feature_extractor")
    if not settings:
        settings = files.settings("preprocessor_config.json")
    is_whisper = (
        settings.get("feature_extractor_type") == "WhisperFeatureExtractor"
        and settings.get("n_fft", WINDOW) == WINDOW
        and settings.get("hop_length", HOP) == HOP
    )
    if not is_whisper:
        raise RecipeError(
            f"`audio.processor` {files.name!r} is not Whisper's, and does not say which tokens stand for a sound. "
            "Name the processor of the whole model."
        )
    return replace(
        audio,
        sample_rate=settings.get("sampling_rate", audio.sample_rate),
        mels=settings.get("feature_size", audio.mels),
        max_seconds=settings.get("chunk_length", audio.max_seconds),
    )


class Sounds(BuiltInModality):
    """Sounds is the built-in modality for audio. Every sound is padded to `audio.max_seconds`."""

    name = "audio"
    values = "input_features"
    usual_tokens = ("<|AUDIO|>", "<|audio_pad|>", "<audio>")
    has_one_shape = True

    def __init__(self, token_id: int, settings: Audio) -> None:
        require_av("audio")
        self.token_id = token_id
        self.index_settings = {
            "sample_rate": settings.sample_rate,
            "mels": settings.mels,
            "max_seconds": settings.max_seconds,
            "pool": settings.pool,
            "token_id": token_id,
        }
        self.decode_settings = {}
        self._settings = settings
        self._max_frames = round(settings.max_seconds * settings.sample_rate) // HOP
        self._max_samples = self._max_frames * HOP

    def measure(self, blob: Blob) -> Measure:
        count = count_samples(blob, self._settings.sample_rate, self._max_samples, trusts_header=self.trusts_headers)
        if count > self._max_samples:
            # If it were cut, it would no longer say what its text says.
            raise Bad(f"its audio is longer than `audio.max_seconds` ({self._settings.max_seconds:g})")
        frames = ceil_div(count, HOP)
        tokens = ceil_div(frames, ENCODER_STRIDE) // self._settings.pool
        if tokens == 0:
            raise Bad("its audio is too short for one token")
        return Measure(tokens, frames=frames)

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> Samples:
        rate = self._settings.sample_rate
        return fitted_to_index(decode_sound(data, rate, self._max_samples + rate), measure.frames * HOP, rate)

    def _blank(self, measure: Measure) -> Samples:
        return np.zeros(0, np.float32)

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        waves = np.zeros((len(items), self._max_samples), np.float32)
        for wave, item in zip(waves, items, strict=True):
            samples = decode_or_blank(item, self.decode, self._blank)
            wave[: len(samples)] = samples
        lengths = torch.tensor([item.measure.frames for item in items], dtype=torch.int64)
        return {self.values: torch.from_numpy(waves), "audio_feature_lengths": lengths}

    def finish(self, tensors: Tensors) -> Tensors:
        waves = tensors[self.values]
        if len(waves):
            features = _log_mel(waves, self._settings.sample_rate, self._settings.mels)
        else:  # The Fourier transform refuses an empty batch.
            features = waves.new_empty(0, self._settings.mels, self._max_frames)
        is_real = torch.arange(self._max_frames, device=waves.device) < tensors["audio_feature_lengths"][:, None]
        return {**tensors, self.values: features, "audio_attention_mask": is_real}

    def previews(self, tensors: Tensors, items: Sequence[StoredItem]) -> list[Previews]:
        """Returns the spectrogram of each sound, with its low frequencies at the bottom."""
        previews = []
        for features, item in zip(tensors[self.values], items, strict=True):
            levels = features[:, : item.measure.frames].flip(0)
            brightness = (levels - levels.min()) / (levels.max() - levels.min()).clamp(min=1e-6)
            grey = (brightness * 255).round().clamp(0, 255).byte().contiguous().numpy()
            previews.append([PIL.Image.fromarray(grey).convert("RGB")])
        return previews


def _log_mel(waves: torch.Tensor, rate: int, mels: int) -> torch.Tensor:
    """Returns [sounds, mels, frames] in float32, whatever precision the caller has chosen for its model."""
    window, filters = _transform(rate, mels, waves.device)
    spectrum = torch.stft(waves, WINDOW, HOP, window=window, return_complex=True)[..., :-1]
    power = spectrum.real.square() + spectrum.imag.square()  # On a GPU, a complex `abs` is compiled at its first use.
    # Autocast and TF32 would both round a float32 product. They leave float64 alone, and the switch for TF32
    # belongs to the whole process, so it cannot be turned off here while another thread trains.
    energies = (filters @ power.double()).float()
    levels = energies.clamp_(min=1e-10).log10_()
    floor = levels.amax((1, 2), keepdim=True) - 8
    return (torch.maximum(levels, floor) + 4) / 4


@functools.lru_cache(maxsize=8)
def _transform(rate: int, mels: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the Hann window and the mel filters, on a device."""
    # The window is computed on the CPU, so that every device has the same bits.
    window = torch.hann_window(WINDOW, dtype=torch.float32, device="cpu")
    return window.to(device), _mel_filters(rate, mels).to(device)


def _mel_filters(rate: int, mels: int) -> torch.Tensor:
    """Returns triangles of equal area on Slaney's scale, which is linear up to 1 kHz (15 mels) and then logarithmic."""
    log_step = np.log(6.4) / 27
    highest = 15 + np.log(min(rate / 2, 8000) / 1000) / log_step
    in_mels = np.linspace(0, highest, mels + 2)
    edges = np.where(in_mels < 15, in_mels * 200 / 3, 1000 * np.exp(log_step * (in_mels - 15)))[:, None]
    lower, peak, upper = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, rate / 2, WINDOW // 2 + 1)
    rising = (hertz - lower) / (peak - lower)
    falling = (upper - hertz) / (upper - peak)
    return torch.from_numpy(np.minimum(rising, falling).clip(0) * 2 / (upper - lower))
