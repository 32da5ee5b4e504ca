"""Frames of 720p H.264: beside torchcodec, decord and Energon, on one core and on two, and from a server."""

import argparse
import functools
import io
import json
import os
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import torch
from measure import compare, gil_share, table
from remote import serving

import megatron_mmdata as mm
from megatron_mmdata.formats.records import Blob
from megatron_mmdata.media.clips import decode_frames, timeline_of, with_timeline
from megatron_mmdata.storage.files import range_reader

CACHE = Path(__file__).parent.parent / "build" / "benchmarks" / "video"
HEIGHT, WIDTH, RATE = 720, 1280, 30
SHORT_SECONDS, KEYFRAME_SECONDS = 10, 5
CASES = {"8 frames of 10 s": (10, 8, 5), "64 frames of 2 min": (120, 64, 1)}
"""Each has the seconds of its clip, the frames that are taken, and the rounds that are measured."""
EXACT, KEYFRAMES = "ours", "ours, `decode: keyframes`"
MAX_MEAN_ERROR = 2
"""The peers' builds of FFmpeg convert colours a little differently. A neighbouring frame differs by far more."""

Frames = Sequence[np.ndarray]


def scenery(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Returns noise at every scale, which compresses about as a photo does."""
    levels = np.full((height, width, 3), 128.0)
    for step in (3, 8, 24, 64, 160):
        coarse = PIL.Image.fromarray(rng.integers(0, 256, (height // step, width // step, 3), np.uint8))
        levels += (np.asarray(coarse.resize((width, height))) - 128.0) * step**0.4 / 12
    return levels.clip(0, 255).astype(np.uint8)


def film(path: Path) -> None:
    """Writes a pan across a scene, in front of which something moves, with x264's default settings."""
    rng = np.random.default_rng(0)
    scene, thing = PIL.Image.fromarray(scenery(rng, 1200, 2400)), scenery(rng, 320, 320)
    interval = KEYFRAME_SECONDS * RATE
    with av.open(str(path), "w", "mp4") as output:
        stream = output.add_stream("libx264", RATE, options={"x264-params": f"keyint={interval}:scenecut=0"})
        stream.codec_context.width, stream.codec_context.height = WIDTH, HEIGHT
        for number in range(SHORT_SECONDS * RATE):
            left, top, zoom = 2.7 * number, 0.6 * number, 1 + number / 1500
            box = (left, top, left + zoom * WIDTH, top + zoom * HEIGHT)
            pixels = np.array(scene.resize((WIDTH, HEIGHT), PIL.Image.Resampling.BILINEAR, box))
            pixels[200:520, 3 * number : 3 * number + 320] = thing
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())


def repeat(short: Path, path: Path, times: int) -> None:
    with av.open(str(path), "w", "mp4") as output:
        for turn in range(times):
            with av.open(str(short)) as source:
                given = source.streams.video[0]
                stream = output.streams[0] if turn else output.add_stream_from_template(given)
                shift = int(Fraction(turn * SHORT_SECONDS) / given.time_base)
                for packet in source.demux(given):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


def clip_of(seconds: int) -> Path:
    path = CACHE / f"{seconds}.mp4"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        if seconds == SHORT_SECONDS:
            film(draft)
        else:
            repeat(clip_of(SHORT_SECONDS), draft, seconds // SHORT_SECONDS)
        draft.rename(path)
    return path


def with_torchcodec(path: Path, numbers: list[int], seek_mode: str) -> Frames:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode=seek_mode)
    return decoder.get_frames_at(numbers).data.numpy()


def with_decord(path: Path, numbers: list[int]) -> Frames:
    import decord

    return decord.VideoReader(str(path), num_threads=1).get_batch(numbers).asnumpy()


def with_energon(path: Path, numbers: list[int]) -> Frames:
    from megatron.energon.av import AVDecoder

    clips, _ = AVDecoder(io.BytesIO(path.read_bytes())).get_video_clips([(each, each) for each in numbers], "frames")
    return [clip[0].permute(1, 2, 0).numpy() for clip in clips]


PEERS: Mapping[str, Callable[[Path, list[int]], Frames]] = {
    "torchcodec": functools.partial(with_torchcodec, seek_mode="exact"),
    "torchcodec, approximate seeks": functools.partial(with_torchcodec, seek_mode="approximate"),
    "decord": with_decord,
    "Energon": with_energon,
}


def mean_error(ours: Frames, theirs: Frames) -> float:
    """Returns the difference in levels of the two frames that differ most."""
    return max(np.abs(a[::4].astype(np.int16) - b[::4]).mean() for a, b in zip(ours, theirs, strict=True))


def race(name: str) -> list[list[str]]:
    """Compares the CPU time of each decoder, from a file's path to RGB frames. Ours has the timeline from the index."""
    seconds, count, rounds = CASES[name]
    path = clip_of(seconds)
    numbers = [index * seconds * RATE // count for index in range(count)]
    indexed = with_timeline(Blob.by_ranges(path.stat().st_size, range_reader(str(path))))
    keyframes = timeline_of(indexed).nearest_keyframes(numbers)
    rivals = {
        EXACT: lambda: decode_frames(indexed, numbers),
        KEYFRAMES: lambda: decode_frames(indexed, timeline_of(indexed).nearest_keyframes(numbers)),
        **{peer: functools.partial(decode, path, numbers) for peer, decode in PEERS.items()},
    }
    for decode in PEERS.values():  # This loads their libraries.
        decode(path, [0])
    exact = rivals[EXACT]()
    spent: dict[str, list[float]] = {rival: [] for rival in rivals}
    errors = {}
    for _ in range(rounds):
        for rival, decode in rivals.items():
            began = time.process_time()
            frames = decode()
            spent[rival].append(time.process_time() - began)
            if rival not in errors:
                expected = with_torchcodec(path, keyframes, "exact") if rival == KEYFRAMES else exact
                errors[rival] = mean_error(expected, frames)
                assert errors[rival] < MAX_MEAN_ERROR, f"{rival} gives other frames"
            del frames
    assert mean_error(exact[:1], decode_frames(indexed, [1])) > MAX_MEAN_ERROR, "a wrong frame would go unnoticed"

    cpu = {rival: statistics.median(times) for rival, times in spent.items()}
    for peer in PEERS:
        compare(name, "frames/CPU-s", count / cpu[EXACT], peer, count / cpu[peer])
    compare(f"{name}, keyframes only", "frames/CPU-s", count / cpu[KEYFRAMES], "torchcodec", count / cpu["torchcodec"])
    return [[name, rival, f"{1e3 * cpu[rival]:.0f}", f"{errors[rival]:.2f}"] for rival in rivals]


def recipe_for(shard: object, frames: int, decode: str, **keys: object) -> mm.Recipe:
    """Returns a recipe in which each row is one clip."""
    video = {"frames": frames, "size": 224, "tokens": 1, "decode": decode}
    return mm.Recipe.from_dict(
        {"seq_length": 128, "tokenizer": "bytes", "layout": "bshd", "sources": str(shard), "video": video, **keys}
    )


def recipe_of(folder: str, name: str, decode: str) -> mm.Recipe:
    seconds, count, _ = CASES[name]
    records = Path(folder, f"{seconds}.jsonl")
    records.write_text(json.dumps({"video": str(clip_of(seconds).absolute()), "text": "A pan."}))
    return recipe_for(records, count, decode)


def clips_a_second(recipe: mm.Recipe, cores: Sequence[int], clips: int) -> float:
    """The Loader has no threads that work ahead, so each micro-batch has to use the cores by itself."""
    os.sched_setaffinity(0, cores)
    with mm.Loader(recipe, micro_batch_size=1, workers=0) as loader:
        began = time.perf_counter()
        for _ in range(clips):
            next(loader)
        return clips / (time.perf_counter() - began)


def scaling(cores: Sequence[int]) -> None:
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (seconds, _, rounds) in CASES.items():
            recipe = recipe_of(folder, name, "exact")
            clips = 2 if seconds == SHORT_SECONDS else 1
            speeds = [[clips_a_second(recipe, cores[:count], clips) for count in (1, 2)] for _ in range(rounds)]
            one, two = map(statistics.median, zip(*speeds, strict=True))
            compare(f"the Loader on two cores, one clip at a time, {name}", "clips/s", two, "one core", one)
            for decode in ("exact", "keyframes"):
                with mm.Loader(recipe_of(folder, name, decode), micro_batch_size=1, workers=0) as loader:
                    shares.append([name, decode, f"{gil_share(loader.__next__):.1%}"])
    table("The Loader's share under the GIL, with video", ["work", "`decode`", "share"], shares)


def fetching() -> None:
    """Counts what is asked of a server for a tar of clips of 2 min, with the node's cache switched off."""
    os.environ["MMDATA_CACHE_GB"] = "0"
    clip, clips, rows = clip_of(120), 4, []
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as (urls, counts):
        Path(folder, "data").mkdir()
        Path(folder, "caption").write_text("A pan.")
        with tarfile.open(Path(folder, "data", "clips.tar"), "w") as archive:
            for key in range(clips):
                archive.add(clip, f"{key}.mp4")
                archive.add(Path(folder, "caption"), f"{key}.txt")

        def note(protocol: str, work: str, clips: int) -> None:
            _, requests, sent = counts
            rows.append([protocol, work, f"{requests / clips:.1f}", f"{sent / clips / clip.stat().st_size:.1%}"])
            counts[1] = counts[2] = 0

        for protocol, url in urls.items():
            for frames, decode in ((8, "exact"), (64, "keyframes")):
                recipe = recipe_for(f"{url}/clips.tar", frames, decode, index_dir=f"{folder}/{protocol}-{frames}")
                stream = mm.Stream(recipe)
                note(protocol, f"indexing for {frames} frames", clips)
                stream[0]
                note(protocol, f"{frames} frames, `decode: {decode}`", 1)
    table("Fetching a clip of 2 min from a tar", ["protocol", "work", "requests", "share of its bytes"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["peers", "cores", "fetching"])
    only = parser.parse_args().only
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    clip_of(SHORT_SECONDS)
    if only in (None, "fetching"):
        fetching()
    if only in (None, "peers"):
        os.sched_setaffinity(0, cores[:1])  # Each decoder then works as it does when all of a rank's cores are busy.
        rows = [row for name in CASES for row in race(name)]
        table("Decoding 720p H.264", ["work", "decoder", "CPU time, ms", "worst frame's mean error"], rows)
    if only in (None, "cores"):
        scaling(cores)


if __name__ == "__main__":
    main()
