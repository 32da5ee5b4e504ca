"""What a list of a million names or ids under `exclude` adds to a start, to a state and to each batch."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import in_new_process, table

import megatron_mmdata as mm

SHARDS = 40
DOCUMENTS = 50_000
"""Each shard has so many documents, and the lists name every other one."""
TOKENS = 64
BATCHES = 500


def write_corpus(folder: Path) -> None:
    (folder / "web").mkdir()
    documents = pa.FixedSizeListArray.from_arrays(np.ones(DOCUMENTS * TOKENS, np.int32), TOKENS)
    with open(folder / "names.txt", "w") as names, open(folder / "ids.txt", "w") as ids:
        for shard in range(SHARDS):
            own_ids = [f"<urn:uuid:{shard:08}-0000-0000-0000-{row:012}>" for row in range(DOCUMENTS)]
            pq.write_table(pa.table({"id": own_ids, "input_ids": documents}), folder / "web" / f"{shard:04}.parquet")
            names.writelines(f"web/{shard:04}.parquet:{row}\n" for row in range(0, DOCUMENTS, 2))
            ids.writelines(f"{value}\n" for value in own_ids[::2])


def measure(folder: str, exclude: list[dict[str, str]]) -> list[str]:
    """Returns the CPU time until the first batch, that of a later batch, and the size of the state."""
    settings = {"seq_length": 4096, "tokenizer": {"vocab_size": 2}, "sources": "web", "index_dir": "index"}
    recipe = mm.Recipe.from_dict(settings | {"exclude": exclude}, folder=folder)
    mm.Loader  # noqa: B018  (this imports the package, which is not part of a start)
    began = time.process_time()
    with mm.Loader(recipe, workers=0) as loader:
        next(loader)
        start = time.process_time() - began
        kept = sum(int(next(loader).input_ids.sum()) for _ in range(BATCHES)) / (BATCHES * 4096)
        batch = (time.process_time() - began - start) / BATCHES
        assert abs(kept - (0.5 if exclude else 1)) < 0.02, "the list has not matched"
        return [f"{start:.2f} s", f"{batch * 1e6:.0f} µs", f"{len(json.dumps(loader.state_dict())):,} bytes"]


def main() -> None:
    lists = {"none": [], "names": [{"file": "names.txt"}], "ids": [{"file": "ids.txt", "field": "id"}]}
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder))
        rows = []
        for name, exclude in lists.items():
            in_new_process(measure, folder, exclude)  # this makes the index
            rows.append([name, *in_new_process(measure, folder, exclude)])
    table("A list of 1,000,000 exclusions", ["list", "first batch", "later batch", "state"], rows)


if __name__ == "__main__":
    main()
