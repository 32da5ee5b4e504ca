"""Shuffling, packing and blending, on integers alone: no torch and no files."""
