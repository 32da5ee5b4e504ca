"""The share of slots that hold real tokens, for 10,000 documents of log-normal length."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import megatron_mmdata as mm


def main() -> None:
    lengths = np.random.default_rng(0).lognormal(6.0, 1.0, 10_000).astype(np.int32) + 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    with tempfile.TemporaryDirectory() as folder:
        documents = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
        pq.write_table(pa.table({"ids": documents}), f"{folder}/ids.parquet")
        print(f"Fill, for lengths with a median of {np.median(lengths):.0f} and a maximum of {lengths.max()}")
        for seq_length in (2048, 4096, 8192):
            fills = []
            for packing in ("best_fit", "concat", "none"):
                settings = {"seq_length": seq_length, "packing": packing, "sources": "ids.parquet"}
                recipe = mm.Recipe.from_dict(settings | {"tokenizer": {"vocab_size": 2}}, folder=folder)
                rows = [int(row.input_ids.sum()) for row in mm.Stream(recipe, once=True)]
                assert sum(rows) == offsets[-1], "tokens were lost"
                fills.append(f"{packing} {sum(rows) / len(rows) / seq_length:7.2%}")
            print(f"  seq_length {seq_length}:  " + "   ".join(fills))


if __name__ == "__main__":
    main()
