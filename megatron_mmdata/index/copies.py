"""Lets the copy of a shard use the index of the original. Reading a file costs far less than tokenizing it.

An index is named after its shard's time, which a copy does not keep. So it has a receipt, which is named without
the time, and holds the name of the index and a hash of the whole shard.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from ..encode.encoder import Encoder
from ..formats.records import ShardFile
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import publish, sealed, unsealed
from ..storage.files import open_file, pieces, status_of
from ..storage.urls import is_url
from .file import is_intact, read_footer, read_summary
from .location import receipt_names
from .scan import Entry

ALWAYS_HASHED = 1 << 26
MOST_BYTES_READ = 64
"""For each byte of index. A larger shard is mostly pictures, and is indexed sooner than it is read."""


def write_receipt(entry: Entry, encoder: Encoder, content: str | None = None) -> None:
    """For a shard that has its index, and this hash if that is known. It only saves work, so it may fail."""
    index, shard = Path(entry.folder, entry.name), entry.shard
    if is_url(shard.path) or not entry.summary or not (footer := read_footer(index)) or footer.summary.in_place:
        return
    with contextlib.suppress(OSError):
        if entry.status.size > max(ALWAYS_HASHED, MOST_BYTES_READ * index.stat().st_size):
            return
        receipt = index.with_name(receipt_names(shard, entry.status, encoder.digests)[footer.text_only])
        if index_of(receipt) == index or not os.access(index.parent, os.W_OK):
            return
        content = content or _hash(shard)
        if status_of(shard.path) == entry.status:
            with publish(receipt) as file:
                file.write(sealed(json.dumps([index.name, content]).encode()))


def originals(entry: Entry, folders: Sequence[Path], encoder: Encoder) -> Iterator[tuple[Path, str]]:
    """The index of each shard that this one may be a copy of, and that shard's hash."""
    if not is_url(entry.shard.path):
        own, of_text = receipt_names(entry.shard, entry.status, encoder.digests)
        for receipt in (folder / name for name in dict.fromkeys((own, of_text)) for folder in folders):
            if (found := _read(receipt)) and read_summary(found[0], text_only=receipt.name != own):
                yield found


def adopt(entry: Entry, original: Path, content: str, folder: Path) -> None:
    """Gives the index `original` the name that this shard looks for, if the shard has that `content`."""
    if _hash(entry.shard) != content or status_of(entry.shard.path) != entry.status or not is_intact(original):
        return
    footer = read_footer(original)
    target = folder / (entry.text_name if footer and footer.text_only else entry.name)
    try:
        os.link(original, target)  # the original may be in use
    except OSError:
        with publish(target, keep=is_intact) as file, open(original, "rb") as source:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())


def index_of(receipt: Path) -> Path | None:
    return found[0] if (found := _read(receipt)) else None


def _read(receipt: Path) -> tuple[Path, str] | None:
    try:
        name, content = json.loads(unsealed(receipt.read_bytes()) or b"")
        return receipt.with_name(name), content
    except (OSError, ValueError):
        return None


def _hash(shard: ShardFile) -> str:
    content = xxhash.xxh3_128()
    for path in dict.fromkeys((shard.path, *(path for _, path in shard.companions))):
        with open_file(path) as file:
            for piece in pieces(file, 1 << 20):
                sleep_or_cancel()
                content.update(piece)
    return content.hexdigest()
