"""The stream of rows, which joins the catalog of shards, the plan and the reader.

`stream.py` has the Stream, and opens it in this order: `sources.py` finds its sources, `splits.py` says which of their
documents are in the split, and `subsets.py` gives them to the plan.

To read rows, `reader.py` gathers their tokens and takes them, as the Documents of `documents.py`, through the stages of
`stages.py` and `media.py`.

`fingerprint.py` describes a stream for a saved state and compares two descriptions. `migrations.py` turns what an
earlier release has saved into today's form.
"""
