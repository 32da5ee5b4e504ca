"""This module lets ranks, threads and jobs share the making of files, with no process group.

A claim is a lock that the kernel drops when its holder dies, and that others pass over when its holder falls silent.
It only saves work: a file is written under a temporary name and appears by a rename, so two writers still leave it
whole.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..runtime.threads import patience

CHECKSUM_BYTES = 4


class Claim:
    """A Claim is true if its holder may make the file."""

    def __init__(self, is_mine: bool, lock: int | None = None) -> None:
        self._is_mine = is_mine
        self._lock = lock

    def __bool__(self) -> bool:
        return self._is_mine

    def renew(self) -> None:
        """Shows the others that the work is going forward."""
        if self._lock is not None:
            with contextlib.suppress(OSError):
                os.utime(self._lock)


@contextlib.contextmanager
def claim(target: Path, *, yields: bool = False) -> Iterator[Claim]:
    """Gives a Claim on `target`, and holds it for the block. It never waits.

    A claim that has not been renewed for `patience()` is taken over, by a lock with the next number. Each further
    takeover takes twice as long, so that work which is merely slow is not begun by everyone.

    A claim that `yields` is for work of low priority. It holds only against other such claims.
    """
    if not has_locks(target.parent):
        yield Claim(True)
        return
    for takeovers in itertools.count():
        path = target.with_suffix(f".{takeovers}.lock" if takeovers else ".lock")
        try:
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:  # The lock is another user's, or the disk is full, which the work itself will report.
            yield Claim(True)
            return
        try:
            if try_lock(lock):
                with _holding(path, lock, yields):
                    yield Claim(True, lock)
                return
            if _is_respected(os.fstat(lock), takeovers, yields):
                yield Claim(False)
                return
        finally:
            os.close(lock)


@contextlib.contextmanager
def _holding(path: Path, lock: int, yields: bool) -> Iterator[None]:
    """Marks a lock file with the time and the kind of its claim, and removes it at the end."""
    with contextlib.suppress(OSError):
        os.ftruncate(lock, 1 if yields else 0)
        os.utime(lock)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(lock), os.stat(path)):
                path.unlink()
        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if a forked child has the file open.


def _is_respected(held: os.stat_result, takeovers: int, yields: bool) -> bool:
    holder_yields = held.st_size > 0
    if holder_yields and not yields:
        return False
    return abs(time.time() - held.st_mtime) < patience() * 2.0**takeovers  # The server's clock may be ahead.


def try_lock(descriptor: int) -> bool:
    """Locks an open file and returns True, unless someone else has locked it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@functools.cache
def has_locks(folder: Path) -> bool:
    """Returns whether the folder's file system has locks. Lustre and NFS may not."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            return try_lock(probe.fileno())
    except OSError:
        return False


@contextlib.contextmanager
def publish(target: Path, *, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Gives a file to write, which appears whole as `target` when the block ends without an error.

    The file has the permissions `mode`, less the umask, from its first byte on.
    """
    partial = target.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def sealed(data: bytes) -> bytes:
    """Returns the data with a checksum, for a file that is published without waiting for the disk."""
    return data + zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little")


def unsealed(stored: bytes) -> bytes | None:
    """Returns the data that `sealed` was given, or None if it is damaged."""
    data = stored[:-CHECKSUM_BYTES]
    checksum = zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little")
    return data if checksum == stored[-CHECKSUM_BYTES:] else None
