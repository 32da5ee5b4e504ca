"""The demo's generated data, its tiny Megatron-Core models, and its training loop."""
