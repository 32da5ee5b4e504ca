"""The Collator."""
