"""From records to documents: tokenizers, and what is put around their tokens."""
