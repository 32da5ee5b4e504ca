"""Tiny real Megatron-Core models, and what lets them run on a CPU."""
