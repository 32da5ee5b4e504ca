"""Generated documents, as Megatron's .bin/.idx pairs."""

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

VOCAB_SIZE = 50_257


def web_lengths(count: int, seed: int = 0) -> NDArray[np.int32]:
    """Log-normal with a median of 400 tokens, much as web pages are."""
    return np.random.default_rng(seed).lognormal(6.0, 1.0, count).astype(np.int32) + 1


def write_pair(prefix: Path, lengths: NDArray[np.int32], *, hollow: bool = False) -> None:
    """A `hollow` .bin is all zeros, and takes no disk."""
    ends = lengths.cumsum(dtype=np.int64)
    with open(f"{prefix}.idx", "wb") as idx:
        idx.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1))  # 8 says uint16
        for column in (lengths, 2 * (ends - lengths), np.arange(len(lengths) + 1)):
            column.tofile(idx)
    with open(f"{prefix}.bin", "wb") as tokens:
        if hollow:
            tokens.truncate(2 * int(ends[-1]))
        else:
            np.random.default_rng(1).integers(1, VOCAB_SIZE - 1, ends[-1], np.uint16).tofile(tokens)
