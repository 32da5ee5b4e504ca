"""Small Parquet files with something in them to learn."""

import random
from pathlib import Path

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
