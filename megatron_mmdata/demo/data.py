"""Small files with something in them to learn."""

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

RECIPE = """\
seq_length: 256
tokenizer: bytes
sources:
  - {path: "stories/*.parquet", weight: 0.7}
  - {path: counting.parquet, weight: 0.3}
"""


def write_text(folder: Path) -> Path:
    """Returns the recipe."""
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
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


COLOURS = ("red", "green", "blue", "yellow", "white", "purple")
SHAPES_RECIPE = """\
seq_length: 128
tokenizer: bytes
sources: [{path: shapes.tar}]
image: {size: 32, tokens: 4}
"""


def write_shapes(folder: Path) -> Path:
    """A WebDataset shard whose captions can be told only from the pixels. Returns the recipe."""
    rng = random.Random(0)
    with tarfile.open(folder / "shapes.tar", "w") as archive:
        for number in range(2000):
            colour, shape, margin = rng.choice(COLOURS), rng.choice(("box", "bar")), rng.randint(0, 6)
            picture, png = PIL.Image.new("RGB", (32, 32)), io.BytesIO()
            PIL.ImageDraw.Draw(picture).rectangle((margin, margin, 31 - margin, 31 if shape == "box" else 15), colour)
            picture.save(png, "PNG")
            for suffix, data in {"png": png.getvalue(), "txt": f"{colour} {shape}".encode()}.items():
                member = tarfile.TarInfo(f"{number:04}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (folder / "recipe.yaml").write_text(SHAPES_RECIPE)
    return folder / "recipe.yaml"
