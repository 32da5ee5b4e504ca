"""The stream of rows, which joins the catalog of shards, the plan and the reader.

`stream.py` has the Stream, and opens it in this order: `sources.py` finds its sources, `splits.py` says which of their
documents are in the split, and `subsets.py` gives them to the plan.

To read rows, `reader.py` gathers their tokens and takes them, as the Documents of `documents.py`, through the stages of
`stages.py` and `media.py`.

`files.py` says which files a source has from which row. `exclude_lists.py` reads the recipe's `exclude`,
`exclusions.py` finds and blanks the documents that it names, and `exclude_checks.py` refuses what matches nothing.

`fingerprint.py` describes a stream for a saved state, with the help of `defaults.py` and `digests.py`, and `changes.py`
compares two descriptions. `resume.py` opens a stream as a saved run or an `earlier_stage.py` has left it, and
`held_out.py` has its held-out splits follow. `migrations.py` turns what an earlier release has saved into today's form.
"""
