"""Finds what lies in the index folders of some sources, and serves none of them."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from .copies import index_of
from .scan import manifest_names
from .shards import FileShards, Shards

OURS = re.compile(r"[0-9a-f]{32}[-.\w]*\.(index|filter|receipt|rows|files|shards|lock|partial|parts)")
"""`index_dir` may hold other things too."""
UNFINISHED = (".lock", ".partial", ".parts")
ABANDONED_SECONDS = 3600


def unused_files(sources: Iterable[Shards]) -> list[Path]:
    """The sources must have been indexed whole, and be given once for each split."""
    folders, names, plans = set[Path](), set[str](), set[str]()
    for shards in sources:
        plans.add(shards.key)
        if isinstance(shards, FileShards):
            names.update(manifest_names(shards.encoder))
            for entry in shards.entries:
                folders.add(Path(entry.folder).resolve())
                names.add(entry.name)
                names.add(Path(entry.filter or "").name)

    def is_used(path: Path) -> bool:
        if path.suffix == ".receipt":
            return (index := index_of(path)) is not None and index.name in names
        if path.suffix in UNFINISHED:
            with contextlib.suppress(FileNotFoundError):
                return time.time() - path.stat().st_mtime < ABANDONED_SECONDS
            return True
        return path.name in names or (path.suffix == ".rows" and path.name.partition("-")[0] in plans)

    found = (path for folder in sorted(folders) for path in sorted(folder.iterdir()))
    return [path for path in found if OURS.fullmatch(path.name) and not is_used(path)]


def bytes_freed(paths: list[Path]) -> int:
    """The index of a copy is a second name of the original's, and frees nothing while either stays."""
    names: dict[tuple[int, int, int, int], int] = {}
    for found in (file.stat() for path in paths for file in _files_in(path)):
        key = (found.st_dev, found.st_ino, found.st_nlink, found.st_size)
        names[key] = names.get(key, 0) + 1
    return sum(size for (_, _, links, size), count in names.items() if count == links)


def remove(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _files_in(path: Path) -> Iterator[Path]:
    return path.iterdir() if path.is_dir() else iter([path])
