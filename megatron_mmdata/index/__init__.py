"""The documents of each shard, encoded once, cached on disk and mapped into memory."""
