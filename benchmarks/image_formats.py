"""PNG, WebP and JPEG to normalised 224x224 batches: the Loader beside Pillow, under the GIL, and on two cores."""

import io
import random
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import image_peers as peers
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch
from image_peers import BATCH, SIZE
from images import decibels, ours, photo_files, pictures_a_second, write_tar
from measure import compare, gil_share, rates, table

PHOTOS, SCREENSHOTS, SAMPLES = 16, 4, 64
FORMATS = {
    "PNG": ("png", {}),
    "lossy WebP": ("webp", {"quality": 80}),
    "lossless WebP": ("webp", {"lossless": True}),
}


def screenshot(photo: PIL.Image.Image, seed: int) -> PIL.Image.Image:
    """Returns a page of text with bars and a photo. It has an opaque alpha channel, as most screenshots do."""
    draw = random.Random(seed)
    page = PIL.Image.new("RGBA", (1280, 800), "white")
    pen = PIL.ImageDraw.Draw(page)
    pen.rectangle((0, 0, 1280, 60), fill=(30, 60, 120))
    pen.rectangle((0, 60, 200, 800), fill=(235, 235, 240))
    font = PIL.ImageFont.load_default(15)
    for top in range(80, 780, 22):
        words = ["".join(draw.choices("etaoinshrdlucmfwyp", k=draw.randint(2, 9))) for _ in range(15)]
        pen.text((220, top), " ".join(words), font=font, fill=(20, 20, 20))
    page.paste(photo.resize((280, 200)), (980, 90))
    return page


def collections() -> Iterator[tuple[str, str, list[bytes]]]:
    """Yields the name, the suffix and the files of each collection."""
    kind, jpegs = photo_files()
    yield f"JPEG {kind}", "jpg", jpegs
    photos = [PIL.Image.open(io.BytesIO(data)).convert("RGB") for data in jpegs[:PHOTOS]]
    pages = [screenshot(photo, seed) for seed, photo in enumerate(photos[:SCREENSHOTS])]
    for subject, pictures in ((kind, photos), ("screenshots", pages)):
        for name, (suffix, options) in FORMATS.items():
            files = []
            for picture in pictures:
                picture.save(buffer := io.BytesIO(), suffix, **options)
                files.append(buffer.getvalue())
            yield f"{name} {subject}", suffix, files


def race(name: str, tar: Path, suffix: str, files: Sequence[bytes]) -> list[str]:
    """Compares the Loader with Pillow, and returns a row that says how well it uses more cores."""

    def with_pillow() -> list[object]:
        return [peers.with_pillow(PIL.Image.open(io.BytesIO(data)).convert("RGB")) for data in files]

    loader = ours(tar, "exact")
    assert min(decibels(loader, with_pillow())) == float("inf"), f"the Loader's pixels are not Pillow's for {name}"
    webdataset = peers.webdataset_pillow(tar, suffix)
    work = {
        "Loader": lambda: len(next(loader)[1]),
        "webdataset with Pillow": lambda: len(next(webdataset)[1]),
        "Pillow alone, which neither reads nor normalises": lambda: len(with_pillow()),
    }
    speed = rates(work, rounds=3, seconds=0.15)
    for peer in list(work)[1:]:
        compare(f"{name} to {SIZE}x{SIZE}", "pictures/CPU-s", speed["Loader"], peer, speed[peer])

    share = gil_share(work["Loader"], seconds=0.7)
    count = 2 * max(2, round(0.25 * speed["Loader"] / BATCH))
    gains = [pictures_a_second(tar, 2, count) / pictures_a_second(tar, 1, count) for _ in range(3)]
    return [name, f"{sum(map(len, files)) // len(files) // 1000}", f"{share:.1%}", f"{statistics.median(gains):.2f}"]


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, suffix, files) in enumerate(collections()):
            tar = write_tar(Path(folder, str(number), "pictures.tar"), files, SAMPLES, suffix)
            rows.append(race(name, tar, suffix, files))
    header = ["pictures", "mean size, kB", "share under the GIL", "two threads over one"]
    table("How loading pictures uses more cores", header, rows)


if __name__ == "__main__":
    main()
