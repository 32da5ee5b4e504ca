"""Videos of many kinds, in which no two frames are alike, and what a plain decode of every frame makes of them."""

import functools
import io
from fractions import Fraction

import numpy as np

RATE = 25
X264 = "keyint=20:min-keyint=20:scenecut=0:bframes=3:b-adapt=0:threads=1"
X265 = "keyint=20:min-keyint=20:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"
ENCODERS = {
    "h264": ("libx264", {"preset": "veryfast", "x264-params": X264}),
    "h264 without B-frames": ("libx264", {"preset": "veryfast", "x264-params": f"{X264}:bframes=0"}),
    "h264 open GOP": ("libx264", {"preset": "veryfast", "x264-params": f"{X264}:open-gop=1:keyint=22:min-keyint=22"}),
    "h264 interlaced": ("libx264", {"preset": "veryfast", "x264-params": f"{X264}:interlaced=1"}),
    "h264 intra refresh": ("libx264", {"preset": "veryfast", "x264-params": f"{X264}:intra-refresh=1:ref=1"}),
    "h264 large": ("libx264", {"preset": "ultrafast", "x264-params": f"{X264}:qp=2"}),
    "hevc": ("libx265", {"preset": "ultrafast", "x265-params": f"{X265}:open-gop=0"}),
    "hevc open GOP": ("libx265", {"preset": "ultrafast", "x265-params": f"{X265}:keyint=22:min-keyint=22"}),
    "hevc layers": ("libx265", {"preset": "ultrafast", "x265-params": f"{X265}:temporal-layers=3"}),
    "vp9": ("libvpx-vp9", {"g": "20", "cpu-used": "8", "auto-alt-ref": "1", "lag-in-frames": "16"}),
    "av1": ("libsvtav1", {"g": "20", "preset": "12", "svtav1-params": "lp=1"}),
    "mpeg4": ("mpeg4", {"g": "20", "bf": "2", "sc_threshold": "1000000000"}),
    "mpeg2": ("mpeg2video", {"g": "20", "bf": "2", "sc_threshold": "1000000000"}),
}
CONTAINERS = {
    "faststart": ("mp4", {"movflags": "+faststart"}),
    "fragmented": ("mp4", {"movflags": "+frag_keyframe+empty_moov"}),
    "dash": ("mp4", {"movflags": "+frag_keyframe+dash+global_sidx"}),
}


@functools.cache
def filmed(folder, encoder, container="mp4", frames=70, size=(96, 64), timing="even", grain=0, sound=False):
    """Returns a video's path. Its `timing` may be "variable", or "trimmed" for an edit list that hides seven frames."""
    import av

    path = folder / "-".join(map(str, (encoder, container, frames, *size, timing, grain, sound))).replace(" ", "_")
    kind, container_options = CONTAINERS.get(container, (container, {}))
    codec, options = ENCODERS[encoder]
    if codec == "libsvtav1" and codec not in av.codecs_available:  # The oldest PyAV has another encoder.
        codec, options = "libaom-av1", {"g": "20", "cpu-used": "8"}
    rng = np.random.default_rng(0)
    texture = rng.integers(0, 200, (size[1] // 4, size[0] // 4, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    gaps = rng.choice([1, 1, 2, 5], frames) if timing == "variable" else np.ones(frames, int)
    times = gaps.cumsum() - gaps[0] - (7 if timing == "trimmed" else 0)
    with av.open(str(path), "w", kind, options=container_options) as output:
        stream = output.add_stream(codec, RATE, options=options)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.thread_count = 1
        audio = output.add_stream("aac", 16_000, layout="mono") if sound else None
        for number, time in enumerate(times.tolist()):
            pixels = np.roll(texture, number, 1) + rng.integers(0, grain + 1, texture.shape, np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, RATE)
            output.mux(stream.encode(frame))
            if audio:
                samples = av.AudioFrame.from_ndarray(rng.random((1, 16_000 // RATE), np.float32) / 4, "fltp", "mono")
                samples.sample_rate, samples.pts = 16_000, number * samples.samples
                output.mux(audio.encode(samples))
        output.mux([*stream.encode(), *(audio.encode() if audio else ())])
    return path


def plain_decode(data):
    """Returns the time in seconds from the first frame, the pixels and whether it is a keyframe, for every frame."""
    import av

    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
        return [(frame.time - frames[0].time, frame.to_ndarray(format="rgb24"), frame.key_frame) for frame in frames]
