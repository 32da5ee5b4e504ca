"""Finds the shards of a source, and their splits. `discover.find_shards` is the way in."""
