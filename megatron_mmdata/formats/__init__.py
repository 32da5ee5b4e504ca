"""File formats: one module each, which turns a shard into records."""
