"""How the CPU time of a resume, and the size of a state, grow with the sources, the phases and the units."""

import json
import tempfile
import time
from pathlib import Path

from corpus import VOCAB_SIZE, web_lengths, write_pair
from measure import table

import megatron_mmdata as mm

ROWS_PER_SOURCE = 20


def measure(recipe: mm.Recipe, rows: int) -> list[str]:
    """Returns the CPU time of a resume up to its first batch, that of saving a state, and the state's size."""
    with mm.Loader(mm.Stream(recipe, indexing="on_demand"), consumed=rows, workers=0) as loader:
        state = json.dumps(loader.state_dict())
        expected = next(loader)
    began = time.process_time()
    with mm.Loader(recipe, state=json.loads(state), workers=0) as loader:
        assert next(loader).input_ids.equal(expected.input_ids)
        resumed = time.process_time()
        loader.state_dict()
        saved = time.process_time()
    return [f"{resumed - began:.2f} s", f"{saved - resumed:.2f} s", f"{len(state) / 1e3:,.0f} kB"]


def blend(folder: Path, sources: int, phases: int) -> list[str]:
    """Measures sources that each have `max_epochs`, after all of the phases."""
    rows = sources * ROWS_PER_SOURCE
    settings = {
        "sources": [{"name": f"s{n}", "path": "small.bin", "weight": 1, "max_epochs": 4} for n in range(sources)],
        "phases": [{"from_row": 1 + n * rows // phases, "weights": {f"s{n % sources}": 2}} for n in range(phases)],
    }
    return [f"{sources} sources, {phases} phases", *measure(recipe_of(folder, settings), rows)]


def large_source(folder: Path, unit_bytes: int) -> list[str]:
    recipe = recipe_of(folder, {"sources": [{"path": "large-*.bin", "unit_bytes": unit_bytes}]})
    [shards] = mm.Stream(recipe, indexing="on_demand").shards.values()
    return [f"{len(shards):,} units in {len(shards.files)} files", *measure(recipe, ROWS_PER_SOURCE)]


def recipe_of(folder: Path, settings: dict[str, object]) -> mm.Recipe:
    shared = {"seq_length": 4096, "tokenizer": {"vocab_size": VOCAB_SIZE}, "index_dir": "index"}
    return mm.Recipe.from_dict(shared | settings, folder=folder)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pair(folder / "small", web_lengths(500), hollow=True)
        for number in range(20):
            write_pair(folder / f"large-{number:02}", web_lengths(100_000, number), hollow=True)
        rows = [blend(folder, sources, phases) for sources, phases in ((100, 1), (400, 1), (100, 100), (100, 400))]
        rows += [large_source(folder, unit_bytes) for unit_bytes in (1 << 18, 1 << 12)]
    table("Resuming", ["run", "resume", "saving a state", "state"], rows)


if __name__ == "__main__":
    main()
