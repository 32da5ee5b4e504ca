"""This package lets a Transformers processor decide the placeholders and tensors of media.

processor.py loads and calls the processor. modalities.py asks it what stands for an item, and decodes items for it.
group.py learns from probes how it must be called, and has it make a micro-batch's tensors. fast_paths.py replaces the
common image processors with native code, and rope.py gets the positions from the model.
"""
