"""How each path uses cores: its share under the GIL in one process, and its speed on two cores over that on one.

A process whose share is s can keep 1 / s cores busy. Loading runs in the threads of one process. Indexing starts helper
processes if the GIL holds its threads up, so its share does not limit it, and its time includes their start. Each run
is a new process that is bound to its cores. The speeds are by the wall clock, and need a quiet machine.

Arguments choose the paths whose names hold them.
"""

import contextlib
import gzip
import hashlib
import io
import itertools
import json
import logging
import os
import random
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
from measure import gil_share, in_new_process, real_data, table
from web_text import endless, sample

import megatron_mmdata as mm

sys.path.append(str(Path(__file__).parents[1] / "tests"))

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
INDEXED_BYTES = int(float(os.environ.get("MMDATA_BENCH_MEGABYTES", 160)) * 1e6)
LOADING_SECONDS = 1.5
MAP = """
import re


def clean(record):
    return {"text": " ".join(word for word in record["text"].split() if not re.match("https?:", word))}


def shuffled(ids, rng):
    return rng.permutation(ids)
"""

Settings = dict[str, Any]
ONE_SAMPLE_A_ROW: Settings = {"seq_length": 4096, "tokenizer": "bytes", "packing": "none", "pad": "tight"}


class Run(NamedTuple):
    speed: float
    share_under_gil: float
    digest: str = ""


def write_lines(path: Path, records: Iterable[Settings], size: int) -> str:
    """Repeats a few megabytes of the records, each time with another field, so that no two units are the same."""
    lines = [json.dumps(record).removesuffix("}") for record in itertools.islice(records, 1000)]
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        for number in range(max(1, size // sum(map(len, lines)))):
            file.writelines(f'{line}, "copy": {number}}}\n' for line in lines)
    return str(path)


def text(folder: Path, size: int = 2 * INDEXED_BYTES) -> Settings:
    return {"path": write_lines(folder / "text.jsonl", ({"text": page} for page in endless(sample()[0])), size)}


def mapped(folder: Path) -> Settings:
    (folder / "prep.py").write_text(MAP)
    return text(folder, INDEXED_BYTES // 3) | {"map": "prep:clean"}


def chats(folder: Path, name: str = "chats.jsonl") -> Settings:
    words = (word for page in endless(sample()[0]) for word in page.split(" "))

    def chat() -> Settings:
        turns = [("user", 30), ("assistant", 120)] * 2
        return {"messages": [{"role": role, "content": " ".join(itertools.islice(words, n))} for role, n in turns]}

    return {"path": write_lines(folder / name, iter(chat, None), INDEXED_BYTES)}


INDEXING: dict[str, Callable[[Path], Settings]] = {
    "plain text": text,
    "a `map`": mapped,
    "chats": chats,
    "chats in one compressed file": lambda folder: chats(folder, "chats.jsonl.gz"),
}


def index(source: Settings, folder: Path, cores: Sequence[int]) -> Run:
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as index_dir, contextlib.redirect_stderr(io.StringIO()):
        settings = {"seq_length": 2**17, "tokenizer": TOKENIZER, "index_dir": index_dir, "sources": source}
        recipe = mm.Recipe.from_dict(settings, folder=folder)
        (folder / "first.txt").write_text("The tokenizer is loaded for this, and then shared.")
        held = mm.Stream(mm.Recipe.from_dict(settings | {"sources": "first.txt"}, folder=folder))
        began = time.perf_counter()
        share = gil_share(lambda: mm.Stream(recipe, indexing="all"), seconds=0)
        seconds = time.perf_counter() - began
        del held
        files = sorted(Path(index_dir).glob("*.index"))
        return Run(1 / seconds, share, str([hashlib.sha256(path.read_bytes()).hexdigest() for path in files]))


def in_tar(folder: Path, files: Sequence[bytes], suffix: str) -> Settings:
    from images import write_tar

    tar = write_tar(folder / "data" / "media.tar", files, 64, suffix)
    return ONE_SAMPLE_A_ROW | {"sources": str(tar)}


def pictures(folder: Path, suffix: str) -> Settings:
    from images import photo_files

    files = photo_files()[1][:16]
    for number, data in enumerate(files if suffix != "jpg" else ()):
        PIL.Image.open(io.BytesIO(data)).convert("RGB").save(converted := io.BytesIO(), suffix)
        files[number] = converted.getvalue()
    return in_tar(folder, files, suffix) | {"image": {"size": 224, "tokens": 16}}


def video(folder: Path) -> Settings:
    from video import SHORT_SECONDS, clip_of

    (folder / "clips.jsonl").write_text(json.dumps({"video": str(clip_of(SHORT_SECONDS).absolute()), "text": "A pan."}))
    return ONE_SAMPLE_A_ROW | {"sources": str(folder / "clips.jsonl"), "video": {"frames": 8, "size": 224, "tokens": 1}}


def sound(folder: Path) -> Settings:
    if path := real_data("test_audio.flac"):
        return in_tar(folder, [path.read_bytes()], "flac") | {"audio": {}}
    with wave.open(file := io.BytesIO(), "wb") as noise:
        noise.setparams((2, 2, 44100, 0, "NONE", ""))
        noise.writeframes(random.Random(0).randbytes(4 * 44100 * 12))
    return in_tar(folder, [file.getvalue()], "wav") | {"audio": {}}


def processor(folder: Path) -> Settings:
    from families import saved_family

    settings = pictures(folder, "jpg")
    del settings["image"], settings["tokenizer"]
    return settings | {"seq_length": 12288, "processor": str(saved_family("qwen3_vl", folder, full=True)[0])}


def processor_of_video(folder: Path) -> Settings:
    from processor_video import saved_processor, settings_for
    from video import SHORT_SECONDS, clip_of

    records = [{"video": str(clip_of(SHORT_SECONDS).absolute())}] * 8
    return settings_for(saved_processor("qwen3_vl", folder)[0], records, folder / "clips.jsonl")


def transformed(folder: Path) -> Settings:
    (folder / "prep.py").write_text(MAP)
    source = text(folder, 1) | {"transform": "prep:shuffled"}
    return {"seq_length": 4096, "tokenizer": TOKENIZER, "sources": source}


LOADING: dict[str, tuple[Callable[[Path], Settings], int]] = {
    "JPEG": (lambda folder: pictures(folder, "jpg"), 16),
    "PNG": (lambda folder: pictures(folder, "png"), 16),
    "video": (video, 1),
    "sound": (sound, 4),
    "Qwen3-VL's processor": (processor, 4),
    "Qwen3-VL's processor, video": (processor_of_video, 1),
    "text with a `transform`": (transformed, 8),
}
"""Each has its recipe and the size of a micro-batch."""


def load(settings: Settings, folder: Path, micro_batch_size: int, cores: Sequence[int]) -> Run:
    """The Loader has a thread for each core, and no training step runs beside it."""
    os.sched_setaffinity(0, cores)
    logging.disable(logging.WARNING)  # It would say that steps are waiting for data.
    with contextlib.redirect_stderr(io.StringIO()):
        loader = mm.Loader(
            mm.Recipe.from_dict(settings, folder=folder), micro_batch_size=micro_batch_size, workers=len(cores)
        )
    with loader:
        for _ in range(2 * len(cores)):
            next(loader)
        times = [time.perf_counter()]

        def take_some() -> None:
            for _ in cores:
                next(loader)
            times.append(time.perf_counter())

        share = gil_share(take_some, LOADING_SECONDS * len(cores))
        return Run(len(cores) * (len(times) - 1) / (times[-1] - times[0]), share)


def row_of(name: str, work: Callable[..., Run], *arguments: object) -> list[str]:
    cores = sorted(os.sched_getaffinity(0))
    one, two = (in_new_process(work, *arguments, cores[:count]) for count in (1, 2))
    assert one.digest == two.digest, f"{name}: two cores give another index than one"
    share = one.share_under_gil
    print(f"{name}: {share:.1%} under the GIL, {two.speed / one.speed:.2f}x on two cores", flush=True)
    return [name, f"{share:.1%}", f"{1 / share:.1f}" if share > 0.01 else "over 100", f"{two.speed / one.speed:.2f}"]


def is_chosen(name: str) -> bool:
    return not sys.argv[1:] or any(word in name for word in sys.argv[1:])


def main() -> None:
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two cores.")
    rows = []
    for name in filter(is_chosen, INDEXING):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row_of(f"indexing {name}", index, INDEXING[name](Path(folder)), Path(folder)))
    for name in filter(is_chosen, LOADING):
        make_recipe, micro_batch_size = LOADING[name]
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row_of(f"loading {name}", load, make_recipe(Path(folder)), Path(folder), micro_batch_size))
    header = ["path", "share under the GIL", "cores that one process can use", "two cores over one"]
    table("How each path uses cores", header, rows)


if __name__ == "__main__":
    main()
