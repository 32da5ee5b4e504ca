"""The built-in audio features are the same whatever precision the caller has chosen for its model."""

import contextlib

import numpy as np
import pytest
import torch
from media_support import tone, write_tar
from support import recipe_for

import megatron_mmdata as mm
from megatron_mmdata.batch.kernels import FEATURE_TOLERANCE
from megatron_mmdata.media import audio

pytest.importorskip("av")


@contextlib.contextmanager
def setting(get, change, value):
    before = get()
    change(value)
    try:
        yield
    finally:
        change(before)


PRECISIONS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "products": lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "default dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
}


def features_of(folder, data):
    path = write_tar(folder / "a.tar", [("a.wav", data), ("a.txt", "hi")])
    audio._transform.cache_clear()  # so that the window and the filters are made under the caller's settings too
    return mm.Stream(recipe_for(path, audio={"max_seconds": 1}, max_bad=0))[0].media["input_features"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_features_do_not_follow_the_callers_precision(tmp_path, precision):
    data, _ = tone(16000, 0.9)
    expected = features_of(tmp_path, data)
    with PRECISIONS[precision]():
        features = features_of(tmp_path, data)
    assert features.dtype == torch.float32
    assert torch.equal(features, expected)


def test_float32_keeps_well_within_the_tolerance_of_the_first_batch(tmp_path):
    """A pure tone is the worst case, since most of its features lie far below the loudest."""
    transformers = pytest.importorskip("transformers")
    data, samples = tone(16000, 1)
    filters = transformers.WhisperFeatureExtractor().mel_filters
    window = transformers.audio_utils.window_function(400, "hann")
    levels = transformers.audio_utils.spectrogram(
        samples, window, 400, 160, power=2.0, mel_filters=filters, log_mel="log10", dtype=np.float64
    )[:, :-1]
    in_float64 = (np.maximum(levels, levels.max() - 8) + 4) / 4
    assert np.abs(features_of(tmp_path, data)[0].numpy() - in_float64).max() < FEATURE_TOLERANCE / 10
