import gc
import io
import json
import os

import numpy as np
import pytest
import torch
from media_support import IMAGE, decibels, movie, tone, write_tar
from PIL import Image
from support import X, one_pass, recipe_for

import megatron_mmdata as mm

av = pytest.importorskip("av")


def batch_of(folder, name, data, **keys):
    path = write_tar(folder / "a.tar", [(name, data), ("a.txt", "hi")])
    return one_pass(recipe_for(path, **{"seq_length": 2048, "image": IMAGE, "max_bad": 0, **keys}))[0]


@pytest.mark.parametrize(("kind", "suffix"), [("mp4", "mp4"), ("matroska", "mkv")])
def test_frames_by_count_or_rate(tmp_path, kind, suffix):
    batch = batch_of(tmp_path, f"a.{suffix}", movie(100, kind), video={"frames": 4, "token_id": 301})
    assert batch.input_ids[0, :14].tolist() == [301] * 12 + [104, 105] and 301 not in batch.labels
    assert (batch.media["pixel_values_videos"].mean((2, 3, 4)) * 255).tolist()[0] == pytest.approx(
        [0, 50, 100, 150], abs=1.6
    )
    assert batch.media["video_timestamp"].tolist() == [0, 2.5, 5, 7.5] and batch.media["video_mask"].sum() == 12
    batch = batch_of(tmp_path, f"a.{suffix}", movie(100, kind), video={"fps": 0.5})
    assert batch.media["video_timestamp"].tolist() == [0, 2, 4, 6, 8] and batch.media["video_grid_thw"].tolist() == [
        [5, 1, 1]
    ]


def test_a_real_video_by_seeking_equals_decoding_all(tmp_path, real_data):
    data = (real_data / "sync_test.mp4").read_bytes()
    batch = batch_of(tmp_path, "a.mp4", data, video={"frames": 7}, image=IMAGE | {"size": 64, "resize": "stretch"})
    with av.open(io.BytesIO(data)) as container:
        total = container.streams.video[0].frames
        wanted = torch.arange(0, total, total / 7).int().tolist()  # as Transformers samples
        frames = [frame.to_image() for number, frame in enumerate(container.decode(video=0)) if number in wanted]
    for ours, theirs in zip(batch.media["pixel_values_videos"][0], frames, strict=True):
        assert decibels(ours, theirs.resize((64, 64), Image.Resampling.BICUBIC)) > 50


def test_qwens_patches(tmp_path):
    """Its image processor patches each frame; a video's patch is two frames in place of one frame twice."""
    processor = pytest.importorskip("transformers").Qwen2VLImageProcessorPil()
    processor.save_pretrained(tmp_path)
    data = movie(40, size=(120, 64))
    batch = batch_of(tmp_path, "a.mp4", data, video={"frames": 4}, image={"processor": str(tmp_path)})
    with av.open(io.BytesIO(data)) as container:
        theirs = processor([frame.to_image() for frame in container.decode(video=0)][::10], return_tensors="pt")
    assert batch.media["video_grid_thw"].tolist() == [[2, *theirs["image_grid_thw"][0, 1:].tolist()]]
    expected = theirs["pixel_values"].view(2, 2, -1, 3, 2, 196)[..., 0, :].permute(0, 2, 3, 1, 4).reshape(-1, 1176)
    assert torch.allclose(batch.media["pixel_values_videos"], expected, atol=0.02)
    assert batch.media["mrope_position_ids"][:, 0, 15:17].tolist() == [[1, 4], [1, 4], [3, 4]]


@pytest.mark.processor
def test_qwens_video_processor_agrees(tmp_path, real_data):
    pytest.importorskip("torchvision", reason="the video processors of Transformers need torchvision")
    processor = pytest.importorskip("transformers").Qwen2VLVideoProcessor()
    processor.save_pretrained(tmp_path)
    pytest.importorskip("transformers").Qwen2VLImageProcessorPil().save_pretrained(tmp_path)
    data = (real_data / "sync_test.mp4").read_bytes()
    batch = batch_of(tmp_path, "a.mp4", data, video={"frames": 4}, image={"processor": str(tmp_path)})
    with av.open(io.BytesIO(data)) as container:
        total = container.streams.video[0].frames
        wanted = [number * total // 4 for number in range(4)]
        frames = [frame.to_ndarray(format="rgb24") for n, frame in enumerate(container.decode(video=0)) if n in wanted]
    theirs = processor(videos=[np.stack(frames)], do_sample_frames=False, return_tensors="pt")
    assert torch.equal(batch.media["video_grid_thw"], theirs["video_grid_thw"])
    assert torch.allclose(batch.media["pixel_values_videos"], theirs["pixel_values_videos"], atol=0.04)


def whisper(samples, **options):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(**options)
    return extractor(samples, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")


@pytest.mark.parametrize("mels", [80, 128])
def test_features_equal_whispers(tmp_path, mels):
    data, samples = tone(16000, 1.234)
    batch, theirs = (
        batch_of(tmp_path, "a.wav", data, audio={"mels": mels, "token_id": 302}),
        whisper(samples, feature_size=mels),
    )
    assert torch.allclose(batch.media["input_features"], theirs["input_features"], atol=1e-3)
    assert torch.equal(batch.media["audio_attention_mask"], theirs["attention_mask"].bool())
    assert batch.media["audio_feature_lengths"].tolist() == [124] and (batch.input_ids == 302).sum() == 62


def test_audio_is_resampled_and_mixed_down(tmp_path):
    batch = batch_of(tmp_path, "a.wav", tone(44100, 1, channels=2)[0], audio={"pool": 2})
    assert (batch.media["input_features"] - whisper(tone(16000, 1)[1])["input_features"])[..., 3:97].abs().max() < 0.02
    assert batch.media["audio_mask"].sum() == 25


def test_real_audio_and_a_videos_sound(tmp_path, real_data):
    for name in ("test_audio.flac", "sync_test.mp4"):
        with av.open(str(real_data / name)) as container:
            seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
        (tmp_path / "a.jsonl").write_text(json.dumps({"audio": str(real_data / name), "text": "hi"}))
        [batch] = one_pass(recipe_for(tmp_path / "a.jsonl", audio={"max_seconds": 90}, seq_length=8192, max_bad=0))
        assert batch.media["audio_feature_lengths"].item() == pytest.approx(100 * seconds, abs=1.1)
        assert batch.labels[batch.labels != X].tolist() == [104, 105, 256] and batch.media["input_features"].std() > 0.1


def test_bad_media(tmp_path):
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"
    for name, data, cause in [
        ("a.mp4", playlist, "cannot be decoded"),
        ("a.mp4", movie(30)[:900], "video"),
        ("a.wav", tone(8000, 3)[0], "max_seconds"),
    ]:
        with pytest.raises(mm.DataError, match=cause):
            batch_of(tmp_path, name, data, video={"frames": 2}, audio={"max_seconds": 2})


@pytest.mark.skipif(not hasattr(av.AudioResampler, "threads"), reason="this PyAV cannot be kept to one thread")
def test_decoding_leaves_no_threads_for_a_forked_worker_to_wait_for(tmp_path):
    members = [("a.mp4", movie(9)), ("a.wav", tone(44100, 1)[0]), ("a.txt", "hi")]
    keys = {"seq_length": 2048, "image": IMAGE, "video": {"frames": 2}, "audio": {"max_seconds": 2}}
    stream = mm.Stream(recipe_for(write_tar(tmp_path / "a.tar", members), **keys))
    assert stream[0].media["audio_mask"].any() and stream[0].media["video_mask"].any()
    gc.collect()
    gc.disable()
    try:
        before = set(os.listdir("/proc/self/task"))
        assert stream[1].tokens and set(os.listdir("/proc/self/task")) <= before
    finally:
        gc.enable()
