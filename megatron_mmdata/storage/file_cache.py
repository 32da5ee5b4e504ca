"""Keeps whole files of a remote store on this node's disk, for all of the node's ranks.

    FOLDER/files/KEY        the cached files, of which the longest unused go when there are too many
    FOLDER/users/ID/KEY     a hard link to each file that one process is using
    FOLDER/work/            claims, and files that are being written

A process reads a file only by its own link, so nobody can take the file from under it, and a file with a second link
is known to be in use. The process holds a lock on its folder of links, which shows when it has died. Making or removing
a link sets a file's ctime, which is thus the time of its last use.
"""

import atexit
import contextlib
import fcntl
import os
import random
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from .. import _native
from ..runtime.threads import sleep_or_cancel
from .atomic import Claim, claim
from .cache import node_cache_bytes, node_folder

POLL_SECONDS = 0.01
TIDY_SHARE = 1 / 32
"""The cache is looked through at least each time that this share of it is new. Looking reads every file's status."""
UNLINK_SHARE = 1 / 8
"""A process looks for links that it no longer uses each time that this share of them is new."""
ABANDONED_SECONDS = 3600

Download = Callable[[], Iterable[bytes] | None]
"""A Download returns the pieces of a file, or None if there is no such file."""

_lock = threading.Lock()
"""This guards the links of this process."""
_random = random.SystemRandom()  # A training script seeds `random` alike on every rank.


@dataclass(frozen=True, eq=False)
class LocalFile:
    """A LocalFile is a stored file on this node.

    Its path stays valid while this object lives, and while the extension has the file open through `map_file`.
    """

    path: Path


class _Links:
    """_Links are one folder of hard links to the files that this process is using."""

    def __init__(self, users: Path) -> None:
        while True:
            self.folder = users / uuid.uuid4().hex
            self.folder.mkdir(parents=True)
            # Until the folder is locked, another process may take it for that of a dead one, and remove it.
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(self.folder, os.O_RDONLY)
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                if self.folder.exists():
                    break
                os.close(descriptor)
        self._descriptor = descriptor
        self.keys: set[str] = set()
        self.files: weakref.WeakValueDictionary[str, LocalFile] = weakref.WeakValueDictionary()

    def unlock(self) -> None:
        """Lets others remove the folder, once each side of a fork has called this or ended."""
        os.close(self._descriptor)

    def is_used(self, key: str) -> bool:
        return key in self.files or _native.is_open(os.fsencode(self.folder / key))


class FileCache:
    """A FileCache is this process's handle on the node's cache of files. Its methods may raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work_folder = folder / "work"
        self._files = folder / "files"
        self._users = folder / "users"
        self._links: _Links | None = None
        self._links_set_aside: list[_Links] = []
        self._bytes_until_tidy = 0.0
        self._links_until_unlinking = 0.0

    def make_folders(self) -> None:
        for folder in (self.folder, self._files, self.work_folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def get(self, key: str) -> LocalFile | None:
        """Returns a file if the node has it."""
        with _lock:
            return self._link(key, self._files / key)

    def get_or_download(self, key: str, download: Download) -> LocalFile | None:
        """Returns a file, which one rank of the node downloads, or None if there is no such file."""
        while (found := self.get(key)) is None:
            self.make_folders()
            with claim(self.work_folder / f"{key}.download") as mine:
                if mine:
                    return self.get(key) or self._download(key, download, mine)
            sleep_or_cancel(POLL_SECONDS)
        return found

    def add(self, key: str, file: Path) -> LocalFile | None:
        """Takes in a finished file of the work folder, unless the node has that key already."""
        with _lock:
            found = self._link(key, self._files / key) or self._link(key, file)
            with contextlib.suppress(FileExistsError):
                os.link(file, self._files / key)
            return found

    def remove(self, key: str) -> None:
        """Forgets a file, so that it is downloaded again."""
        with _lock:
            (self._files / key).unlink(missing_ok=True)
            if self._links and key in self._links.keys:
                self._links.keys.remove(key)
                self._links.files.pop(key, None)
                (self._links.folder / key).unlink(missing_ok=True)

    def cached_bytes(self) -> int:
        return sum(status.st_size for _, status in _statuses(self._files))

    def leave(self) -> None:
        """Lets go of all that this process holds, and brings the cache back within its bound."""
        with _lock:
            self.set_links_aside()
            if self._links_set_aside:
                while self._links_set_aside:
                    self._links_set_aside.pop().unlock()
                self._tidy()

    def set_links_aside(self) -> None:
        """Keeps the links so far until none is used, since after a fork the other process may be using any of them."""
        if self._links:
            self._links_set_aside.append(self._links)
        self._links = None

    def _download(self, key: str, download: Download, mine: Claim) -> LocalFile | None:
        pieces = download()
        if pieces is None:
            return None
        partial = self.work_folder / f"{key}.{uuid.uuid4().hex}.partial"
        try:
            with open_private(partial) as file:
                for piece in pieces:
                    sleep_or_cancel()
                    mine.renew()
                    file.write(piece)
            return self.add(key, partial)
        finally:
            partial.unlink(missing_ok=True)

    def _link(self, key: str, file: Path) -> LocalFile | None:
        """Returns this process's own link to a file, or None if it has none and the file is missing."""
        if self._links is None or not self._links.folder.exists():
            self.make_folders()
            self.set_links_aside()
            self._links = _Links(self._users)
        links = self._links
        path = links.folder / key
        is_new = key not in links.keys
        if is_new:
            try:
                os.link(file, path)
            except FileNotFoundError:
                return None
            links.keys.add(key)
        found = links.files.setdefault(key, LocalFile(path))
        if is_new:
            self._bytes_until_tidy -= path.stat().st_size
            self._links_until_unlinking -= 1
            if self._bytes_until_tidy < 0 or self._links_until_unlinking < 0:
                self._unlink_unused()
            if self._bytes_until_tidy < 0:
                self._tidy()
        return found

    def _tidy(self) -> None:
        """Removes the longest unused files until the cache is within its bound."""
        self._remove_what_the_dead_left()
        files = _statuses(self._files)
        total = sum(status.st_size for _, status in files)
        limit = node_cache_bytes()
        for path, status in sorted(files, key=lambda file: file[1].st_ctime_ns):
            if total <= limit * (1 - 2 * TIDY_SHARE):  # This leaves room for what comes until the next look.
                break
            if status.st_nlink == 1:
                path.unlink(missing_ok=True)
                total -= status.st_size
        # Processes that fill the cache at the same pace must not all look at the same time.
        self._bytes_until_tidy = _random.uniform(0, TIDY_SHARE * max(limit, total))

    def _unlink_unused(self) -> None:
        for links in list(self._links_set_aside):
            if not any(map(links.is_used, links.keys)):
                self._links_set_aside.remove(links)
                links.unlock()
        if self._links:
            for key in [key for key in self._links.keys if not self._links.is_used(key)]:
                self._links.keys.remove(key)
                (self._links.folder / key).unlink(missing_ok=True)
            self._links_until_unlinking = UNLINK_SHARE * len(self._links.keys)

    def _remove_what_the_dead_left(self) -> None:
        for folder, _ in _statuses(self._users):
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(descriptor)
        for path, status in _statuses(self.work_folder):
            if path.suffix == ".partial" and time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink(missing_ok=True)


def _statuses(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Returns what is in a folder that others are changing."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.append((path, path.stat()))
    return found


def open_private(path: Path) -> IO[bytes]:
    """Creates a file that only this user can open."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


_caches: dict[Path, FileCache] = {}


def file_cache() -> FileCache:
    """Returns the cache in the folder that the environment names."""
    folder = node_folder() / f"index-{os.getuid()}"
    return _caches.get(folder) or _caches.setdefault(folder, FileCache(folder))


def _share_with_fork() -> None:
    with _lock:
        for cache in list(_caches.values()):
            cache.set_links_aside()


def _reset_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _share_with_fork()


@atexit.register
def _leave() -> None:
    for cache in list(_caches.values()):
        with contextlib.suppress(OSError):
            cache.leave()


os.register_at_fork(after_in_parent=_share_with_fork, after_in_child=_reset_in_child)
