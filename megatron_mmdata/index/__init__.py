"""This package encodes each shard's documents once, keeps them on disk, and maps them into memory.

format, writer, shard   one shard's index file, how it is written, and how it is read
locate                  what the file is called, and where it lies
task, build             the units of work that make it, and the workers that take them
ahead                   indexing the next block while training reads this one
shards, synthetic       the shards of one source, from files or made up
lookup, checks          finding a document by its name, and judging whether a source is fit to train on
catalog                 the way in, which opens a recipe's sources
"""
