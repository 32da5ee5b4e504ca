"""The plan says which documents are in each row of a stream. It computes with integers, and opens no file.

Each source is turned into an endless sequence of rows, which depends on no other source:

    source ─▶ epoch ─▶ block ─▶ window ─▶ row

- An epoch is one pass over the source, with its shards in an order of its own.
- A block is a run of consecutive shards in that order. Its documents are cut into segments, each of which fits in a
  row, and the segments of a block are shuffled together.
- A window is a run of consecutive segments in that shuffle. They are packed together into rows.

`windows.py` makes the window at a given (epoch, block, window). Only packing shows how many rows a window has, so
`counts.py` keeps running totals, with which `source.py` finds the window that holds a source's n-th row.

`blend.py` says which source gives each row of the stream, and `plan.py` joins the two answers. `balance.py` then
assigns the rows of a training step to the data-parallel ranks, by the costs that `cost.py` estimates.
"""
