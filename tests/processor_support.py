"""Records with media for a recipe that has a processor, and what the processor itself makes of them."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import PIL.Image
from support import one_pass
from transformers.video_utils import VideoMetadata

import megatron_mmdata as mm

MOVIE_RATE = 4


def opened(data):
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


def recipe_of(folder, model, records, source=None, **keys):
    """Each record's `files` become files, and are listed by their kind."""
    lines = []
    for number, record in enumerate(records):
        line = {key: value for key, value in record.items() if key != "files"}
        for place, (kind, data) in enumerate(record.get("files", ())):
            (folder / f"{number}-{place}").write_bytes(data)
            line.setdefault(f"{kind}s", []).append(f"{number}-{place}")
        lines.append(json.dumps(line))
    (folder / "data.jsonl").write_text("\n".join(lines))
    named = {} if any("processor" in keys.get(kind, ()) for kind in ("image", "audio")) else {"processor": str(model)}
    settings = {"seq_length": 1024, "sources": [{"path": "data.jsonl", **(source or {})}], "max_bad": 0}
    return mm.Recipe.from_dict(settings | named | keys, folder=folder)


def chat(*files, answer="Noise."):
    content = [part for kind, _ in files for part in ({"type": kind}, {"type": "text", "text": "What is it?"})]
    turns = [
        ("user", content or [{"type": "text", "text": "And these?"}]),
        ("assistant", [{"type": "text", "text": answer}]),
    ]
    return {"messages": [{"role": role, "content": parts} for role, parts in turns], "files": files}


def alone(recipe):
    """Each record's batch, in their order."""
    batches = one_pass(mm.Recipe(**vars(recipe) | {"packing": "none", "pad": "tight"}))
    return sorted(batches, key=lambda batch: int(batch.documents[0].rpartition(" ")[2]))


def inputs_of(batch):
    return mm.get_batch(style="hf", external_batch=batch, device="cpu")[0]


def noisy_movie(frames, size, sound=None):
    """Returns a lossless video of noise. `sound` is int16 samples at 16 kHz."""
    buffer = io.BytesIO()
    rng = np.random.default_rng(frames)
    with av.open(buffer, "w", "matroska") as container:
        video = container.add_stream("ffv1", MOVIE_RATE)
        video.codec_context.width, video.codec_context.height = size
        if sound is not None:
            audio = container.add_stream("pcm_s16le", 16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
            frame.sample_rate, frame.pts, frame.time_base = 16_000, 0, Fraction(1, 16_000)
            container.mux([*audio.encode(frame), *audio.encode()])
        for _ in range(frames):
            pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(video.encode())
    return buffer.getvalue()


def decoded_movie(data):
    """Returns all the frames of a `noisy_movie`, and its metadata."""
    with av.open(io.BytesIO(data)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    count, height, width, _ = frames.shape
    sizes = {"width": width, "height": height, "duration": count / MOVIE_RATE}
    return frames, VideoMetadata(count, fps=float(MOVIE_RATE), frames_indices=list(range(count)), **sizes)


def samples_of(wav):
    return np.frombuffer(wav[44:], np.int16).astype(np.float32) / 32768


def processor_output(processor, records, keywords=None):
    """Returns what one call of a processor makes of some `chat` records, given their files as a user would."""
    given = dict(keywords or {})
    for record in records:
        pictures = [opened(data) for kind, data in record["files"] if kind == "image"]
        if pictures:
            given.setdefault("images", []).append(pictures)
        for kind, data in record["files"]:
            if kind == "audio":
                given.setdefault("audio", []).append(samples_of(data))
            elif kind == "video":
                frames, metadata = decoded_movie(data)
                given.setdefault("videos", []).append(frames)
                given.setdefault("video_metadata", []).append(metadata)
    if type(processor).__name__ == "GotOcr2Processor":  # To it, a list for a sample is the pages of a document.
        given["images"] = [picture for pictures in given["images"] for picture in pictures]
    if "videos" in given:
        given["return_metadata"] = True  # Some processors read it themselves.
    texts = [processor.apply_chat_template(each["messages"], chat_template=processor.chat_template) for each in records]
    if len(records) > 1:
        given["text_kwargs"] = {"padding": True}
    made = dict(processor(text=texts, **given, return_tensors="pt"))
    made.pop("video_metadata", None)
    return made
