"""Chosen frames equal those of a plain decode of the whole file, for each kind of video."""

import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from media_support import IMAGE, write_tar
from support import one_pass, recipe_for
from video_support import RATE, filmed, plain_decode

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Bad, Blob
from megatron_mmdata.media import frames, lanes, packets
from megatron_mmdata.media.blobs import Stretch, with_stretch
from megatron_mmdata.media.clips import decode_frames, timeline_of, with_timeline
from megatron_mmdata.runtime import process

av = pytest.importorskip("av")

KINDS = [
    ("h264", "mp4", "even"),
    ("h264", "faststart", "trimmed"),
    ("h264", "dash", "variable"),
    ("h264", "mpegts", "even"),
    ("h264 open GOP", "mp4", "trimmed"),
    ("h264 open GOP", "matroska", "variable"),
    ("h264 without B-frames", "fragmented", "even"),
    ("h264 interlaced", "mpegts", "even"),
    ("h264 intra refresh", "mp4", "even"),
    ("hevc open GOP", "mp4", "variable"),
    ("hevc layers", "matroska", "even"),
    ("vp9", "webm", "variable"),
    ("av1", "mp4", "even"),
    ("mpeg4", "avi", "even"),
    ("mpeg4", "mpegts", "even"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


def on_screen(plain, seconds):
    return [pixels for shown_at, pixels, _ in plain if shown_at <= seconds + 0.0011][-1]


@pytest.mark.parametrize(("encoder", "container", "timing"), KINDS)
def test_chosen_frames_equal_those_of_a_plain_decode(folder, encoder, container, timing):
    data = filmed(folder, encoder, container, timing=timing).read_bytes()
    plain = plain_decode(data)
    rng = np.random.default_rng(0)
    delay = (container == "avi") / RATE  # Its clock starts one frame before the first is shown.
    for start, blob in ((0, Blob.of(data)), (1.2, with_stretch(Blob.of(data), Stretch(1.2 + delay, 2.2 + delay)))):
        clip = with_timeline(blob)
        timeline = timeline_of(clip)
        if timing != "variable":
            assert timeline.timing() == (64, 96, RATE if start else len(plain), RATE)
        for numbers in (range(timeline.frame_count), *rng.integers(0, timeline.frame_count, (3, 4)).tolist()):
            for number, pixels in zip(numbers, decode_frames(clip, numbers), strict=True):
                assert np.array_equal(pixels, on_screen(plain, start + timeline.seconds(number)))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[1] in ("mp4", "faststart", "fragmented", "dash")])
def test_an_mp4s_headers_give_the_timeline_of_its_packets(folder, kind, monkeypatch):
    encoder, container, timing = kind
    whole = filmed(folder, encoder, container, timing=timing).read_bytes()
    blobs = [Blob.of(whole), with_stretch(Blob.of(whole), Stretch(0.9, 1.7))]
    if container == "faststart":
        blobs.append(Blob.of(whole[: len(whole) * 4 // 5]))
    listed = [timeline_of(blob).to_bytes() for blob in blobs]
    monkeypatch.setattr(packets, "_listed_in_headers", lambda *_: None)
    assert listed == [timeline_of(blob).to_bytes() for blob in blobs]


@pytest.mark.parametrize("encoder", ["h264", "hevc open GOP"])
def test_frames_that_nothing_refers_to_are_not_decoded(folder, encoder, monkeypatch):
    clip = with_timeline(Blob.of(filmed(folder, encoder).read_bytes()))
    decoded = []
    decode_little = frames.Decoder._decode_little
    monkeypatch.setattr(frames.Decoder, "_decode_all", None)
    monkeypatch.setattr(
        frames.Decoder,
        "_decode_little",
        lambda *given: (decoded.append(each) or each for each in decode_little(*given)),
    )
    decode_frames(clip, [17])
    assert 0 < len(decoded) <= 12


def test_a_keyframe_that_the_timeline_has_wrong_is_passed_over(folder):
    data = filmed(folder, "mpeg4").read_bytes()
    clip = with_timeline(Blob.of(data))
    timeline = timeline_of(clip)
    keyframes = timeline.keyframes.copy()
    keyframes["time"][1] = timeline.frame_times[14]
    [pixels] = decode_frames(replace(clip, timeline=replace(timeline, keyframes=keyframes).to_bytes()), [15])
    assert np.array_equal(pixels, plain_decode(data)[15][1])


@pytest.mark.parametrize(("encoder", "container"), [("h264 open GOP", "mp4"), ("vp9", "webm")])
def test_keyframes_only_come_with_their_own_times(tmp_path, folder, encoder, container):
    data = filmed(folder, encoder, container).read_bytes()
    path = write_tar(tmp_path / "a.tar", [(f"a.{container}", data), ("a.txt", "Hi")])
    keys = {"image": IMAGE | {"size": [64, 96]}, "max_bad": 0}
    exact, keyed = (recipe_for(path, video={"frames": 6, "decode": each}, **keys) for each in ("exact", "keyframes"))
    [exact_batch], [batch] = one_pass(exact), one_pass(keyed)
    assert batch.input_ids.equal(exact_batch.input_ids)
    keyframes = [(seconds, pixels) for seconds, pixels, is_keyframe in plain_decode(data) if is_keyframe]
    taken = (batch.media["pixel_values_videos"][0] * 255).round().byte().permute(0, 2, 3, 1)
    times = zip(exact_batch.media["video_timestamp"].tolist(), batch.media["video_timestamp"].tolist(), strict=True)
    for (wanted, found), pixels in zip(times, taken, strict=True):
        seconds, expected = min(keyframes, key=lambda keyframe: round(abs(keyframe[0] - wanted), 3))
        assert found == pytest.approx(seconds) and np.array_equal(pixels, expected)

    with mm.Loader(exact, workers=0) as loader:
        next(loader)
        with pytest.raises(mm.RecipeError, match=r"video\.decode"):
            mm.Loader(keyed, workers=0, state=loader.state_dict())


def test_a_stretch_between_two_keyframes_keeps_its_frames(folder):
    clip = with_stretch(Blob.of(filmed(folder, "h264").read_bytes()), Stretch(0.9, 1.5))
    assert timeline_of(clip).nearest_keyframes([0, 5, 9]) == [0, 5, 9]


def test_one_clip_is_decoded_on_all_spare_cores(folder, monkeypatch):
    data = filmed(folder, "h264").read_bytes()
    monkeypatch.setattr(process, "cores", lambda: 4)
    all_at_once = threading.Barrier(4, timeout=20)

    def meet(pixels):
        all_at_once.wait()
        return pixels

    before = threading.active_count()
    numbers = [65, 3, 25, 47]
    plain = plain_decode(data)
    assert all(map(np.array_equal, decode_frames(data, numbers, meet), (plain[number][1] for number in numbers)))
    assert threading.active_count() <= before


def test_nested_work_stays_within_the_cores_and_raises_its_first_error(monkeypatch):
    monkeypatch.setattr(process, "cores", lambda: 3)
    running, most = set(), []

    def inner(number):
        running.add(number)
        most.append(len(running))
        time.sleep(0.005)
        running.remove(number)
        return -number

    nested = lanes.map_on_spare_cores(lambda first: lanes.map_on_spare_cores(inner, range(first, first + 6)), [0, 10])
    assert nested == [[-n for n in range(first, first + 6)] for first in (0, 10)] and 2 <= max(most) <= 4

    def fail(number):
        time.sleep(0.02 * (number == 1))
        raise Bad(str(number)) if number else KeyError(number)

    with pytest.raises(Bad, match="1"):
        lanes.map_on_spare_cores(fail, [1, 2, 0])
