"""Makes the plan's blocks and windows small, so that a few documents fill several."""

from megatron_mmdata.plan import blocks, windows


def shrink_blocks(monkeypatch, first_units=2, window_segments=8):
    """Blocks then have `first_units` units under `shuffle: shards`. Under `corpus` they double from there, twice."""
    sizes = {"FIRST_BLOCK_UNITS": first_units, "GROWN_BLOCK_UNITS": 4 * first_units, "BLOCK_SHARDS": first_units}
    for name, value in {**sizes, "ENOUGH_UNITS": first_units}.items():
        monkeypatch.setattr(blocks, name, value)
    monkeypatch.setattr(windows, "WINDOW_SEGMENTS", window_segments)
