"""Generates small files with something in them to learn."""

import io
import random
import tarfile
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import pyarrow as pa
import pyarrow.parquet as pq

ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "bee": "hums", "cow": "moos", "lion": "roars"}
PLACES = ("by the river", "in the barn", "under the oak", "on the hill")

TEXT_RECIPE = """\
seq_length: 256
tokenizer: bytes
sources:
  - {path: "stories/*.parquet", weight: 0.7}
  - {path: counting.parquet, weight: 0.3}
"""


def write_text(folder: Path) -> Path:
    """Writes Parquet files of stories and of counting, and returns the path of their recipe."""
    rng = random.Random(0)

    def story() -> str:
        animals = rng.choices(list(ANIMALS), k=rng.randint(1, 6))
        return " ".join(f"The {animal} {ANIMALS[animal]} {rng.choice(PLACES)}." for animal in animals)

    def counting() -> str:
        first = rng.randrange(10)
        return " ".join(str((first + step) % 10) for step in range(rng.randint(5, 40)))

    (folder / "stories").mkdir(exist_ok=True)
    for name, make in {"stories/0.parquet": story, "stories/1.parquet": story, "counting.parquet": counting}.items():
        pq.write_table(pa.table({"text": [make() for _ in range(1000)]}), folder / name)
    (folder / "recipe.yaml").write_text(TEXT_RECIPE)
    return folder / "recipe.yaml"


COLOURS = ("red", "green", "blue", "yellow", "white", "purple")
SHAPES_RECIPE = """\
seq_length: 128
tokenizer: bytes
sources: [{path: shapes.tar}]
image: {size: 32, tokens: 4}
"""


def write_shapes(folder: Path) -> Path:
    """Writes a tar whose captions can be told only from the pixels, and returns the path of its recipe."""
    rng = random.Random(0)
    with tarfile.open(folder / "shapes.tar", "w") as archive:
        for number in range(2000):
            colour = rng.choice(COLOURS)
            shape = rng.choice(("box", "bar"))
            _add_member(archive, f"{number:04}.png", _draw(colour, shape, margin=rng.randint(0, 6)))
            _add_member(archive, f"{number:04}.txt", f"{colour} {shape}".encode())
    (folder / "recipe.yaml").write_text(SHAPES_RECIPE)
    return folder / "recipe.yaml"


def _draw(colour: str, shape: str, margin: int) -> bytes:
    """Returns a PNG of 32x32 pixels. A box reaches the bottom, and a bar only the middle."""
    picture = PIL.Image.new("RGB", (32, 32))
    bottom = 31 if shape == "box" else 15
    PIL.ImageDraw.Draw(picture).rectangle((margin, margin, 31 - margin, bottom), colour)
    png = io.BytesIO()
    picture.save(png, "PNG")
    return png.getvalue()


def _add_member(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))
