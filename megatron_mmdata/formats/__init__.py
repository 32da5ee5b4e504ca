"""File formats turn a shard into records. Each is a subclass of `base.Format`, with a line in `table.FORMATS`."""
