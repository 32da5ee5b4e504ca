"""JPEGs to normalised 224x224 batches: the Loader beside its peers, with more threads, and beside a step."""

import io
import statistics
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import image_peers as peers
import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from image_peers import BATCH, SIZE, Batches
from measure import busy, compare, rates, real_data, table

import megatron_mmdata as mm

PICTURES, SAMPLES, PLACEHOLDERS = 32, 256, 196
EXACT, FAST = "Loader", "Loader, `decode: fast`"
PEERS = {
    "webdataset with Pillow": peers.webdataset_pillow,
    "Energon with Pillow": peers.energon_pillow,
    "SPDL": peers.spdl,
    "DALI on the CPU": peers.dali,
    "webdataset with simplejpeg and torch's resize": peers.webdataset_simplejpeg,
}
SHRINKING_PEER = "webdataset with simplejpeg, shrinking, and torch's resize"


def jpeg_of(picture: PIL.Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def generated(seed: int) -> PIL.Image.Image:
    """Noise at every scale, so that it compresses about as a photo does."""
    draw, levels = np.random.default_rng(seed), np.full((480, 640, 3), 128.0)
    for step in (2, 5, 16, 40, 160):
        coarse = PIL.Image.fromarray(draw.integers(0, 256, (480 // step, 640 // step, 3), np.uint8))
        levels += (np.asarray(coarse.resize((640, 480))) - 128.0) * step**0.4 / 12
    return PIL.Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def mosaic(photos: Sequence[PIL.Image.Image], first: int) -> PIL.Image.Image:
    """Nine photos side by side. One that is enlarged would have too little detail, and be too easy."""
    whole = PIL.Image.new("RGB", (1600, 1200))
    for tile in range(9):
        whole.paste(
            PIL.ImageOps.fit(photos[(first + tile) % len(photos)], (534, 400)), (tile % 3 * 534, tile // 3 * 400)
        )
    return whole


def photo_files() -> tuple[str, list[bytes]]:
    """Returns CC12M's JPEGs, or else generated ones, after a name for them."""
    path = real_data("cc12m.tar")
    if not path:
        return "generated pictures", [jpeg_of(generated(seed)) for seed in range(PICTURES)]
    with tarfile.open(path) as archive:
        files = [archive.extractfile(member).read() for member in archive if member.name.endswith(".jpg")]
    return "photos", files[:PICTURES]


def collections() -> dict[str, list[bytes]]:
    """640x480 pictures, then 1600x1200, then any real files."""
    kind, files = photo_files()
    photos = [PIL.Image.open(io.BytesIO(data)).convert("RGB") for data in files]
    return {
        f"640x480 {kind}": [jpeg_of(PIL.ImageOps.fit(photo, (640, 480))) for photo in photos],
        f"1600x1200 {kind}": [jpeg_of(mosaic(photos, first)) for first in range(len(photos))],
    } | ({"CC12M's own files": files} if kind == "photos" else {})


def write_tar(path: Path, files: Sequence[bytes], samples: int = SAMPLES, kind: str = "jpg") -> Path:
    """A sample's caption is its picture's place in `files`."""
    path.parent.mkdir()
    with tarfile.open(path, "w") as archive:
        for sample in range(samples):
            for suffix, data in ((kind, files[sample % len(files)]), ("txt", b"%d" % (sample % len(files)))):
                member = tarfile.TarInfo(f"{sample:05}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def open_loader(tar: Path, workers: int, decode: str = "exact") -> mm.Loader:
    image = {"size": SIZE, "tokens": PLACEHOLDERS, "decode": decode}
    settings = {"seq_length": 256, "tokenizer": "bytes", "layout": "bshd", "sources": str(tar), "image": image}
    return mm.Loader(mm.Recipe.from_dict(settings), micro_batch_size=BATCH, workers=workers)


def ours(tar: Path, decode: str) -> Batches:
    """With no threads, which would go on working in a rival's turn."""
    for batch in open_loader(tar, 0, decode):
        texts = batch.input_ids[:, PLACEHOLDERS : PLACEHOLDERS + 4].tolist()
        yield [bytes(token for token in text if token < 256) for text in texts], batch.media["pixel_values"]


def decibels(batches: Batches, expected: Sequence[np.ndarray]) -> list[float]:
    """The PSNR of each picture, in whole levels."""
    found: dict[int, float] = {}
    while len(found) < len(expected):
        captions, values = next(batches)
        pictures = (values * peers.SPREAD + peers.CENTRE).round().permute(0, 2, 3, 1)
        for number, picture in zip(map(int, captions), pictures, strict=True):
            found[number] = float(10 * torch.log10(255**2 / (picture - torch.tensor(expected[number])).square().mean()))
    return list(found.values())


def race(name: str, tar: Path, jpegs: Sequence[bytes], *, compare_fast: bool) -> list[list[str]]:
    """Returns a row for each loader. With `compare_fast`, `decode: fast` is compared with the peers too."""
    loaders = {EXACT: ours(tar, "exact"), FAST: ours(tar, "fast")} | {peer: run(tar) for peer, run in PEERS.items()}
    if compare_fast:
        loaders[SHRINKING_PEER] = peers.webdataset_simplejpeg(tar, SIZE)
    expected = [peers.with_pillow(PIL.Image.open(io.BytesIO(data)).convert("RGB")) for data in jpegs]
    quality = {loader: decibels(batches, expected) for loader, batches in loaders.items()}
    assert min(quality[EXACT]) > 50, "the Loader's pixels are not Pillow's"
    for loader, found in quality.items():
        assert statistics.median(found) > 25, f"{loader} gives other pictures"

    speed = rates({loader: lambda each=each: len(next(each)[1]) for loader, each in loaders.items()}, seconds=0.3)
    work, unit = f"{name} to {SIZE}x{SIZE}", "pictures/CPU-s"
    for peer in PEERS:
        compare(work, unit, speed[EXACT], peer, speed[peer])
    if compare_fast:
        for peer in ("webdataset with Pillow", "Energon with Pillow", SHRINKING_PEER):
            compare(f"{work}, `decode: fast`", unit, speed[FAST], peer, speed[peer])

    def shown(value: float) -> str:
        return "identical" if value == float("inf") else f"{value:.1f}"

    return [
        [name, loader, f"{speed[loader]:.0f}", shown(statistics.median(found)), shown(min(found))]
        for loader, found in quality.items()
    ]


def pictures_a_second(tar: Path, workers: int, count: int = 40) -> float:
    """From the start, so that nothing has been read ahead."""
    with open_loader(tar, workers) as loader:
        began = time.perf_counter()
        for _ in range(count):
            next(loader)
        return count * BATCH / (time.perf_counter() - began)


def wait_beside(tar: Path, step: Callable[[float], None], seconds: float, count: int = 50) -> float:
    """The mean of the seconds in `next`."""
    with open_loader(tar, workers=2) as loader:
        waits = []
        for _ in range(5 + count):
            began = time.perf_counter()
            batch = next(loader)
            waits.append(time.perf_counter() - began)
            step(seconds)
            del batch
    return statistics.mean(waits[5:])


def threads(name: str, tar: Path) -> None:
    rounds = [[pictures_a_second(tar, workers) for workers in (1, 2)] for _ in range(5)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    compare(f"{name}, two worker threads", "pictures/s", two, "one thread", one)
    seconds, rows = 1.25 * BATCH / one, []
    for kind, step in (("waits, as for a GPU", time.sleep), ("is busy in Python", busy)):
        wait = wait_beside(tar, step, seconds)
        rows.append([kind, f"{1e3 * seconds:.0f}", f"{1e3 * wait:.3f}", f"{wait / seconds:.2%}"])
    title = f"`next(loader)` for {BATCH} {name}, beside a step a quarter longer than one thread takes to load them"
    table(title, ["the step", "step, ms", "`next`, ms", "share"], rows)


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, jpegs) in enumerate(collections().items()):
            tar = write_tar(Path(folder, str(number), "pictures.tar"), jpegs)
            if number == 0:
                threads(name, tar)
            rows += race(name, tar, jpegs, compare_fast=number == 1)
    header = ["pictures", "loader", "a CPU-second", "median PSNR, dB", "worst PSNR, dB"]
    table("Pictures, and how near they are to Pillow's bicubic", header, rows)


if __name__ == "__main__":
    main()
