"""Turns records into Examples: finds the shape of a shard's records, and reads each record by that shape."""
