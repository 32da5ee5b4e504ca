"""From rows to tensors: the Stream, the Batch and the Loader."""
