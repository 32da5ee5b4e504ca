"""This package encodes each unit of a source once, keeps its documents in a store, and maps them into memory.

format, writer, shard   one unit's index file, how it is written, and how it is read
manifest                the stored entries and manifests, which say what index each unit has
locate                  a source's store, and its files as they now are
task, build             indexing one unit, and having many indexed
ahead                   indexing and fetching the next block while training reads this one
units, shards           what is known of one source's units, and those units as the plan sees them
synthetic               sources that are made up
overlong                what is kept of a document that is longer than a row
lookup, values          finding a document by its name, or by the value of a field
checks                  judging whether a source is fit to train on
catalog, prune          the way in, which opens a recipe's sources, and the removal of what none of them uses
"""
