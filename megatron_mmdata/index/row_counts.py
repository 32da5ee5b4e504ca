"""Keeps how many rows each planned window has, so that a resume need not pack all that came before."""

import contextlib
import json
from pathlib import Path

from .. import launch
from ..keys import digest_of
from ..storage.claim import publish

Counts = tuple[list[int], list[int]]


class RowCounts:
    """Only ever a short cut: what is missing, damaged or cannot be written is counted again."""

    def __init__(self, folder: Path, plan_digest: str) -> None:
        self._folder, self._digest = folder, plan_digest

    def load(self, epoch: int) -> Counts | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            block_ends, ends, checksum = json.loads(self._path(epoch).read_bytes())
            if checksum == digest_of(self._digest, epoch, block_ends, ends):
                return block_ends, ends
        return None

    def save(self, epoch: int, counts: Counts) -> None:
        if launch.rank() == 0:  # all ranks count alike
            with contextlib.suppress(OSError), publish(self._path(epoch)) as file:
                file.write(json.dumps([*counts, digest_of(self._digest, epoch, *counts)]).encode())

    def _path(self, epoch: int) -> Path:
        return self._folder / f"{self._digest}-{epoch}.rows"
