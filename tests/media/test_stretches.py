"""What a record, or a file's own metadata, says about a sound or a video."""

import io
import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_support import IMAGE, TEMPLATE, flat, movie, write_tar
from record_support import read
from support import one_pass, recipe_for

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Blob
from megatron_mmdata.media.blobs import Stretch, data_of, with_stretch
from megatron_mmdata.media.clips import decode_frames, timeline_of
from megatron_mmdata.media.sound import decode_sound, sound_of_video, wav_of_array
from megatron_mmdata.storage.files import range_reader

av = pytest.importorskip("av")

RATE = 16_000
SIGNAL = (np.sin(np.arange(6 * RATE) ** 2 / 3e5) * 0.5).astype(np.float32)
"""This is a rising tone, so no two of its stretches are alike."""
WAV = wav_of_array(SIGNAL, RATE).read()
VIDEO = {"frames": 2, "token_id": 301}


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def stretch(data, start, end):
    return with_stretch(Blob.of(data), Stretch(start, end))


def add_sound(container, codec, rate, first_sample=0):
    stream = container.add_stream(codec, rate, layout="mono")

    def write():
        frame = av.AudioFrame.from_ndarray(SIGNAL[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, first_sample
        container.mux([*stream.encode(frame), *stream.encode()])

    return write


def encoded(kind, codec, rate):
    buffer = io.BytesIO()
    with av.open(buffer, "w", kind) as container:
        add_sound(container, codec, rate)()
    return buffer.getvalue()


def film(milliseconds, kind="mp4", prepare=None, sound_from=None):
    """Frame n is shown at the given time and has the grey 4 * n, but for a white block at its top left."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", kind) as container:
        stream = container.add_stream("mpeg4", 30, options={"g": "12", "qmax": "2"})
        stream.width, stream.height, stream.codec_context.time_base = 64, 48, Fraction(1, 1000)
        if prepare:
            prepare(stream)
        write_sound = add_sound(container, "pcm_f32le", RATE, sound_from) if sound_from is not None else None
        for number, time in enumerate(milliseconds):
            pixels = np.full((48, 64, 3), 4 * number, np.uint8)
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if write_sound:
            write_sound()
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("kind", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 44100),
        ("flac", "flac", RATE),
        ("mp3", "mp3", 44100),
        ("ogg", "libopus", 48000),
        ("mp4", "aac", 44100),
    ],
)
def test_a_stretch_is_the_same_samples_as_in_the_whole_sound(kind, codec, rate):
    data = encoded(kind, codec, rate)
    whole = decode_sound(data, rate)
    for start, end in ((0, 1), (0.25, 1), (0.52, 2), (3.21, 4.5), (5, np.inf)):
        expected = whole[round(start * rate) : round(min(end, 7) * rate)]
        found = decode_sound(stretch(data, start, end), rate)
        assert len(found) == len(expected) and np.abs(found - expected).mean() < 0.002, start


def test_only_a_stretch_is_read_of_a_long_file(tmp_path):
    path = tmp_path / "long.wav"
    path.write_bytes(wav_of_array(np.tile(SIGNAL, 50), RATE).read())

    def bytes_read():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    blob = with_stretch(Blob.by_ranges(path.stat().st_size, range_reader(str(path))), Stretch(200, 201))
    decode_sound(blob, RATE)
    before = bytes_read()
    assert np.array_equal(decode_sound(blob, RATE), SIGNAL[2 * RATE : 3 * RATE])
    assert bytes_read() - before < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("record", "seconds"),
    [
        ({"audio_filepath": "a.wav", "offset": 2, "duration": 1}, (2, 3)),
        ({"audio_filepath": "a.wav", "offset": 2}, (2, 6)),
        ({"audio_filepath": "a.wav", "duration": 1.5}, (0, 1.5)),
        ({"audio_filepath": "a.wav", "offset": 0, "duration": 5.97}, (0, 6)),
        ({"audio_filepath": "a-sub1.wav", "offset": 2, "duration": 1, "shard_id": 0}, (2, 3)),
        ({"audio": "a.wav", "duration": 1}, (0, 6)),
        ({"audio": "a.wav", "start": "1.5", "end": "00:00:02,500"}, (1.5, 2.5)),
        ({"audio": "a.wav", "start_time": 5, "end_time": 6.3}, (5, 6)),
        ({"audio": "a.wav", "begin_time": 120.5, "end_time": 126.5}, (0, 6)),
        ({"audio": "a.wav", "begin_time": 2, "end_time": 8}, (0, 6)),
        ({"audio": "a.wav", "start_time": "2020-01-01", "video_start": 3}, (0, 6)),
        ({"audio": [{"path": "a.wav", "start_ms": 500, "end_ms": 1000}], "start": 4}, (0.5, 1)),
        ({"file_name": "a.wav", "start_sample": 8000, "end_sample": 16000}, (0.5, 1)),
        ({"audio": {"array": SIGNAL[:800].tolist(), "sampling_rate": RATE, "path": "gone.wav"}}, (0, 0.05)),
        ({"audio": SIGNAL[:800].tolist(), "sampling_rate": RATE}, (0, 0.05)),
    ],
)
def test_a_record_gives_the_sound_that_it_means(tmp_path, record, seconds):
    write_tar(tmp_path / "audio_0.tar", [("a.wav", WAV)])
    documents = read(write_lines(tmp_path / "a.jsonl", record | {"text": "Hi"}), audio={})
    assert not documents.bad
    [blob] = documents.media.blobs
    assert np.array_equal(
        decode_sound(data_of(blob), RATE), SIGNAL[round(seconds[0] * RATE) : round(seconds[1] * RATE)]
    )


@pytest.mark.parametrize(
    "times",
    [
        {"start": 7, "end": 8},
        {"start": 1000, "end": 3000},
        {"start": 3, "end": 2},
        {"offset": -1},
        {"offset": 4, "duration": 5},
    ],
)
def test_times_that_do_not_fit_make_a_record_bad(tmp_path, times):
    (tmp_path / "a.wav").write_bytes(WAV)
    assert list(read(write_lines(tmp_path / "a.jsonl", {"audio": "a.wav", "text": "Hi"} | times), audio={}).bad) == [0]


def test_a_batch_has_the_features_of_the_stretch(tmp_path):
    (tmp_path / "a.wav").write_bytes(WAV)
    (tmp_path / "cut.wav").write_bytes(wav_of_array(SIGNAL[2 * RATE : 3 * RATE], RATE).read())
    times = {"offset": 2.0, "duration": 1.0, "text": "Hi"}
    pq.write_table(pa.Table.from_pylist([{"audio": {"bytes": WAV, "path": None}} | times]), tmp_path / "a.parquet")
    write_tar(tmp_path / "a.tar", [("a.wav", WAV), ("a.txt", "Hi"), ("a.json", '{"start": 2, "end": 3}')])
    write_lines(tmp_path / "a.jsonl", {"audio_filepath": "a.wav"} | times)
    write_lines(tmp_path / "cut.jsonl", {"audio_filepath": "cut.wav", "text": "Hi"})
    [expected], *others = (
        one_pass(recipe_for(tmp_path / name, audio={"max_seconds": 2}, max_bad=0))
        for name in ("cut.jsonl", "a.jsonl", "a.parquet", "a.tar")
    )
    for [batch] in others:
        assert batch.input_ids.equal(expected.input_ids)
        assert batch.media["input_features"].equal(expected.media["input_features"])


@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts"])
def test_a_stretch_of_a_video_has_its_frames(kind):
    data = movie(100, kind)
    for start, end, numbers in ((0, 1, range(10)), (3.7, 6.2, range(37, 62)), (9.05, np.inf, range(91, 100))):
        clip = stretch(data, start, end)
        timeline = timeline_of(clip)
        greys = [frame.mean() for frame in decode_frames(clip, range(timeline.frame_count))]
        assert greys == pytest.approx([2 * number for number in numbers], abs=1.6) and timeline.rate == 10


def test_a_part_of_a_turn_names_its_stretch(tmp_path):
    (tmp_path / "a.mp4").write_bytes(movie(100))

    def greys_of(**part):
        asked = {"role": "user", "content": [{"type": "video", "video": "a.mp4", **part}]}
        path = write_lines(tmp_path / "a.jsonl", {"messages": [asked, {"role": "assistant", "content": "A"}]})
        [batch] = one_pass(recipe_for(path, image=IMAGE, video=VIDEO, chat_template=TEMPLATE, max_bad=0))
        return (batch.media["pixel_values_videos"].mean((2, 3, 4)) * 255).tolist()[0]

    assert greys_of(video_start=4, video_end=6) == pytest.approx([80, 100], abs=1.6)
    with pytest.raises(mm.DataError, match="its own 'nframes'"):
        greys_of(nframes=8)


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_frames_go_by_time_when_the_rate_varies(tmp_path, kind):
    data = film([*(number * 1000 // 30 for number in range(30)), *range(1000, 10_000, 1000), 9967], kind)
    path = write_tar(tmp_path / "a.tar", [("a.mp4", data), ("a.txt", "Hi")])
    [batch] = one_pass(recipe_for(path, image=IMAGE, video={"fps": 1}))
    assert batch.media["video_timestamp"].tolist() == pytest.approx(range(10), abs=0.04)
    greys = batch.media["pixel_values_videos"][..., -1, -1].mean(-1) * 255
    assert greys.tolist() == pytest.approx([0, *range(120, 156, 4)], abs=1.9)
    clip = stretch(data, 2.5, 4.5)
    timeline = timeline_of(clip)
    shown = [frame[-1, -1].mean() for frame in decode_frames(clip, [0, timeline.frame_count - 1])]
    assert shown[0] == pytest.approx(124, abs=1.9) and timeline.frame_count / timeline.rate == pytest.approx(2)


@pytest.mark.parametrize(
    ("degrees", "mirror"), [(0, False), (90, False), (-90, False), (180, False), (0, True), (90, True)]
)
def test_a_video_is_seen_as_a_player_shows_it(degrees, mirror):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees, hflip=mirror)

    if not hasattr(av.video.stream.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    expected = np.zeros((48, 128), bool)
    expected[:16, :32] = True
    expected = np.rot90(expected, degrees // 90)[:, :: -1 if mirror else 1]
    clip = film([0, 100], prepare=prepare)
    [frame] = decode_frames(clip, [0])
    assert timeline_of(clip).timing()[:2] == expected.shape and np.array_equal(frame[..., 0] > 128, expected)


def test_a_videos_sound_starts_with_its_frames():
    data = film(range(0, 5000, 100), "matroska", sound_from=RATE // 2)
    late = np.concatenate([np.zeros(RATE // 2, np.float32), SIGNAL])
    assert np.array_equal(sound_of_video(data, RATE), late)
    assert np.array_equal(sound_of_video(stretch(data, 0.75, 2), RATE), late[12_000:32_000])
    assert sound_of_video(movie(3), RATE) is None


def test_a_source_has_its_own_budget(tmp_path):
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 16, "max_pixels": 256}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    write_tar(tmp_path / "a.tar", [("a.mp4", movie(100, size=(32, 32))), ("a.txt", "Hi")])
    write_tar(tmp_path / "b.tar", [("a.png", flat(9, (32, 32))), ("a.txt", "Hi")])

    def grids(name, **budget):
        keys = {"image": {"processor": str(tmp_path)}, "video": {"fps": 1}, "seq_length": 512}
        [batch] = one_pass(recipe_for(tmp_path / name, source={"processor_kwargs": budget}, **keys))
        return batch.media["video_grid_thw"].tolist() + batch.media["image_grid_thw"].tolist()

    assert grids("a.tar") == [[5, 8, 8]] and grids("b.tar") == [[1, 8, 8]]
    assert grids("a.tar", videos_kwargs={"max_frames": 4, "max_pixels": 64}) == [[2, 4, 4]]
    assert grids("b.tar", max_pixels=64) == [[1, 4, 4]]
    with pytest.raises(mm.RecipeError, match=r"`processor_kwargs\.max_patches` has no effect"):
        grids("b.tar", max_patches=3)


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"image": IMAGE | {"bucket_run": 2}}, "image.bucket_run"),
        ({"image": IMAGE, "video": {"frames": 8, "max_frames": 4}}, "video.max_frames"),
    ],
)
def test_a_key_with_no_effect_is_refused(tmp_path, sections, key):
    with pytest.raises(mm.RecipeError, match=f"`{key}` has no effect"):
        mm.Stream(recipe_for(write_lines(tmp_path / "a.jsonl", {"text": "Hi"}), **sections))
