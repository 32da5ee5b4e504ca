"""Megatron's .bin/.idx pairs. The .bin is the shard, and its one companion is the .idx."""

import bisect
import functools
import os
import struct

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..storage.files import read_file, read_range, status_of
from ..storage.urls import is_url
from . import zeros
from .base import FileVersion, faults_of
from .records import ShardFile
from .token_files import Bounds, TokenFile

MAX_REMOTE_IDX_BYTES = 1 << 33
MAX_REMEMBERED_REMOTE_IDX = 2

IDX_HEADER = struct.Struct("<18xQQ")
"""The header of an .idx ends with the number of its sequences, and that of its documents' boundaries."""
IDX_SEQUENCE_BYTES = 12
IDX_BOUNDARY = struct.Struct("<q")


class MegatronBin(TokenFile):
    """MegatronBin reads what Megatron's `preprocess_data.py` writes."""

    name = "a Megatron .bin/.idx pair"
    suffixes = (".bin",)
    companion_suffix = ".idx"

    def bounds_of(self, shard: ShardFile, file_bytes: int) -> Bounds:
        if not shard.companions:
            raise ValueError("it has no .idx beside it")
        path = _idx_path(shard)
        content = _remote_idx(FileVersion.of(path)) if is_url(path) else _native.map_file(os.fsencode(path))
        return _native.MegatronIndex(content, file_bytes)

    def probe(self, shard: ShardFile) -> str | None:
        """Checks a local .idx against the size of its .bin. All pairs hold the same kind of record."""
        if not shard.companions:
            return None
        if not is_url(shard.path):
            self.bounds_of(shard, status_of(shard.path).size)
        return "ids"


def has_idx(shard: ShardFile) -> bool:
    """Returns whether the shard is the .bin of a pair."""
    return any(path.lower().partition("?")[0].endswith(".idx") for _, path in shard.companions)


def _idx_path(shard: ShardFile) -> str:
    _, path = shard.companions[0]
    return path


@functools.lru_cache(MAX_REMEMBERED_REMOTE_IDX)
def _remote_idx(version: FileVersion) -> NDArray[np.uint8]:
    return np.frombuffer(read_file(version.path, MAX_REMOTE_IDX_BYTES), np.uint8)


def check_stored_tokens(path: str, ids: NDArray[np.integer], offsets: NDArray[np.integer], first: int) -> None:
    """Raises DataError if these tokens of a .bin, which start at its token `first`, are damaged by zeros."""
    with faults_of(path, MegatronBin.name):
        zeros.check_documents(ids, offsets, first, may_be_blank=False)


class Sequences:
    """Sequences tell which document of a .bin holds a sequence, from a few words of the .idx, which may be remote."""

    def __init__(self, shard: ShardFile) -> None:
        self._path = _idx_path(shard)
        self.count, self._boundary_count = self._read(IDX_HEADER, 0)

    def document_of(self, sequence: int) -> int:
        """Returns the number of the document that holds this sequence."""
        ended_documents = self._boundary_count - 1
        first_unended = self._first_sequence(ended_documents)
        if sequence >= first_unended:  # each sequence after the last boundary is a document of its own
            return ended_documents + sequence - first_unended
        return bisect.bisect_right(range(ended_documents), sequence, key=self._first_sequence) - 1

    def _first_sequence(self, document: int) -> int:
        boundaries_start = IDX_HEADER.size + IDX_SEQUENCE_BYTES * self.count
        return self._read(IDX_BOUNDARY, boundaries_start + IDX_BOUNDARY.size * document)[0]

    def _read(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack(read_range(self._path, offset, layout.size, None, self._path))
