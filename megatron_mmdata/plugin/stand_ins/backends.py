"""Which of Transformer Engine's attention backends can take a micro-batch. A test holds this against its source."""

GPUS = {"a100": (8, 0), "l40s": (8, 9), "h100": (9, 0), "b200": (10, 0)}
"""Their compute capabilities."""


def usable_backends(capability: tuple[int, int], *, packed: bool, has_gaps: bool, cp: bool, mask_type: str) -> set[str]:
    """For 16-bit values, with cuDNN and flash-attn 2 installed, as in NVIDIA's containers."""
    backends = {"flash", "fused", "unfused"}
    if packed and capability < (9, 0):
        backends.discard("fused")
    if packed and has_gaps:
        backends -= {"flash", "unfused"}
    if cp:
        backends.discard("unfused")
    if mask_type == "arbitrary":
        backends -= {"flash", "fused"}
    return backends
