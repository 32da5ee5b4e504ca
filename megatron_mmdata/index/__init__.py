"""This package encodes each unit of a source once, keeps its documents in a store, and maps them into memory.

format, writer, shard   one unit's index file, how it is written, and how it is read
manifest                the stored entries and manifests, which say what index each unit has
locate                  a source's store, and its files as they now are
task                    indexing one unit
workers, worklist       the threads and processes that run tasks, and who takes which
crew, ray_workers       indexing while the caller waits, here or on Ray
ahead, background       indexing and fetching the next block beside training
room                    whether the disk can hold the index
units, shards           what is known of one source's units, and those units as the plan sees them
synthetic               sources that are made up
overlong                what is kept of a document that is longer than a row
lookup, values          finding a document by its name, or by the value of a field
checks                  judging whether a source is fit to train on
catalog, prune          the way in, which opens a recipe's sources, and the removal of what none of them uses
"""
