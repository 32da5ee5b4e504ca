"""Where a shard's index lies, and what it is called."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError
from ..formats.records import ShardFile
from ..keys import digest_of
from ..recipe.specs import IndexSpec
from ..storage.cache import cache_folder
from ..storage.files import Status, read_range, status_of
from ..storage.urls import file_name, is_url, object_name
from .file import VERSION

SAMPLE_BYTES = 1 << 16


def _identity(path: str, status: Status, timed: bool) -> list[str | int]:
    """Changes when a shard is replaced, but not when it is moved. Reading it all would cost as much as indexing."""
    if is_url(path):
        return [object_name(path), status.size, status.version]
    size = min(SAMPLE_BYTES, status.size)
    ends = b"".join(read_range(path, offset, size, status, path) for offset in {0: 0, status.size - size: 0})
    return [file_name(path), status.size, status.version if timed else 0, hashlib.sha256(ends).hexdigest()]


def index_names(shard: ShardFile, status: Status, encoder_digests: Sequence[str]) -> list[str]:
    """One for each digest."""
    return [f"{name}.index" for name in _names(shard, status, encoder_digests, timed=True)]


def receipt_names(shard: ShardFile, status: Status, encoder_digests: Sequence[str]) -> list[str]:
    """One for each digest. A copy of the shard has the same."""
    return [f"{name}.receipt" for name in _names(shard, status, encoder_digests, timed=False)]


def _names(shard: ShardFile, status: Status, encoder_digests: Sequence[str], timed: bool) -> list[str]:
    own = _identity(shard.path, status, timed)
    others = [(field, _identity(path, status_of(path), timed)) for field, path in shard.companions]
    options = [shard.options] if shard.options else []
    return [digest_of(VERSION, own, others, shard.excluded, digest, *options) for digest in encoder_digests]


def index_folders(spec: IndexSpec, shards: list[str]) -> list[Path]:
    """Where a source's index is looked for. What is missing goes to the first that can be written."""
    if spec.index_dir:
        return [Path(spec.locate(spec.index_dir))]
    if chosen := os.environ.get("MMDATA_INDEX_DIR"):
        return [Path(chosen).expanduser().absolute()]
    if not shards or any(map(is_url, shards)):
        return [cache_folder()]
    data = os.path.commonpath([os.path.dirname(shard) for shard in shards])
    # Shards far apart have no folder of their own in common, and the index belongs beside data.
    near = any(os.path.dirname(shard) == data for shard in shards) or all("=" in s[len(data) :] for s in shards)
    return [Path(data if near else os.path.dirname(shards[0]), ".mmdata"), cache_folder()]


def writable_folder(folders: list[Path]) -> Path:
    cause = ""
    for folder in folders:
        existing = next(parent for parent in (folder, *folder.parents) if os.path.exists(parent))
        # Root may write anywhere, but a folder with no write bit is meant to stay as it is.
        if not os.access(existing, os.W_OK) or not existing.stat().st_mode & 0o222:
            cause = "it is read-only"
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        except OSError as error:
            cause = str(error.strerror)
    raise DataError(f"The index cannot be written to {folders[-1]} ({cause}). Set `index_dir` to a writable folder.")
