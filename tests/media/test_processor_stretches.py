"""A stretch under a processor gives what a file of only that stretch gives."""

import json

import numpy as np
import pytest
from media_support import movie
from support import one_pass, recipe_for

from megatron_mmdata.media.sound import wav_of_array

pytest.importorskip("torchvision")
pytest.importorskip("av")
import families

pytestmark = pytest.mark.processor


def batch_of(folder, model, name, record):
    path = folder / f"{name}.jsonl"
    path.write_text(json.dumps(record | {"text": "Hi"}))
    [batch] = one_pass(recipe_for(path, tokenizer=None, processor=str(model), seq_length=1024, max_bad=0))
    return batch


def test_a_stretch_of_a_sound(tmp_path):
    model, _ = families.saved_family("qwen2_audio", tmp_path)
    samples = np.random.default_rng(0).uniform(-1, 1, 40 * 16_000)  # The processor takes only 30 seconds.
    (tmp_path / "long.wav").write_bytes(wav_of_array(samples, 16_000).read())
    stretch = batch_of(tmp_path, model, "a", {"audio_filepath": "long.wav", "offset": 35, "duration": 1})
    cut = batch_of(
        tmp_path, model, "b", {"audio": {"array": samples[560_000:576_000].tolist(), "sampling_rate": 16_000}}
    )
    assert stretch.input_ids.equal(cut.input_ids) and stretch.media["input_features"].equal(cut.media["input_features"])


def test_a_stretch_of_a_video(tmp_path):
    model, _ = families.saved_family("qwen3_vl", tmp_path)
    (tmp_path / "long.mp4").write_bytes(movie(100))
    (tmp_path / "short.mp4").write_bytes(movie(30))
    stretch = batch_of(tmp_path, model, "a", {"video": "long.mp4", "video_start": 5, "video_end": 8})
    cut = batch_of(tmp_path, model, "b", {"video": "short.mp4"})
    assert stretch.input_ids.equal(cut.input_ids)
    brighter = stretch.media["pixel_values_videos"] - cut.media["pixel_values_videos"]
    assert (brighter * 127.5 - 100).abs().max() < 3  # Each frame is 50 later, and levels go from -1 to 1.
