"""The share of slots that hold real tokens, for 10,000 documents of log-normal length."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from corpus import web_lengths
from measure import table

import megatron_mmdata as mm


def main() -> None:
    lengths = web_lengths(10_000)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    with tempfile.TemporaryDirectory() as folder:
        documents = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
        pq.write_table(pa.table({"ids": documents}), f"{folder}/ids.parquet")
        found = []
        for seq_length in (2048, 4096, 8192):
            fills = []
            for packing in ("best_fit", "concat", "none"):
                settings = {"seq_length": seq_length, "packing": packing, "sources": "ids.parquet"}
                recipe = mm.Recipe.from_dict(settings | {"tokenizer": {"vocab_size": 2}}, folder=folder)
                rows = [int(row.input_ids.sum()) for row in mm.Stream(recipe, once=True)]
                assert sum(rows) == offsets[-1], "tokens were lost"
                fills.append(f"{sum(rows) / len(rows) / seq_length:.2%}")
            found.append([f"{seq_length:,}", *fills])
    table("Fill", ["`seq_length`", "`best_fit`", "`concat`", "`none`"], found)


if __name__ == "__main__":
    main()
