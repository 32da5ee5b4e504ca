"""Lets ranks, threads and jobs share the making of files, with no process group.

A claim is a lock that the kernel drops when its holder dies. It only saves work: a file is written under a temporary
name and appears by a rename, so two writers that cannot see each other's locks still leave it whole.
"""

import contextlib
import fcntl
import functools
import os
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import filelock

CHECKSUM_BYTES = 4


@contextlib.contextmanager
def claim(target: Path) -> Iterator[bool]:
    """Gives whether the caller may make `target`, and holds that claim for the block. It never waits."""
    lock = filelock.FileLock(target.with_suffix(".lock"), timeout=0)
    is_mine = True
    if _supports_flock(target.parent):
        try:
            lock.acquire()
        except filelock.Timeout:
            is_mine = False
    try:
        yield is_mine
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)  # filelock would leave it behind
            lock.release()


@functools.cache
def _supports_flock(folder: Path) -> bool:
    """Returns whether the folder's file system has locks. Lustre and NFS may not, and work is then done twice.

    Left to filelock, the work might never be done: old versions take the error for a held lock, and new ones turn to a
    soft lock that can outlive its holder.
    """
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextlib.contextmanager
def publish(
    target: Path, final_name: Callable[[], Path] | None = None, keep: Callable[[Path], bool] | None = None
) -> Iterator[IO[bytes]]:
    """Gives a file to write, which appears whole as `target` when the block ends without an error.

    Args:
        target: The name of the finished file. The temporary one lies beside it.
        final_name: Returns another name at the end, if the name depends on what was written.
        keep: Says whether a file that has the name by then is to stay. Others may have mapped that file, and on NFS a
            rename would leave them with a stale handle.
    """
    partial = target.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        _move_into_place(partial, final_name() if final_name else target, keep)
    finally:
        partial.unlink(missing_ok=True)


def _move_into_place(partial: Path, target: Path, keep: Callable[[Path], bool] | None) -> None:
    try:
        if keep is not None and (_link_if_free(partial, target) or keep(target)):
            return
        os.replace(partial, target)
    except FileNotFoundError:  # another writer may have finished first, and swept our file away
        if not target.exists():
            raise


def _link_if_free(file: Path, name: Path) -> bool:
    """Gives a file a second name. It returns False if the name is taken, or the file system has no hard links."""
    try:
        os.link(file, name)
    except OSError:
        return False
    return True


def sealed(data: bytes) -> bytes:
    """Returns the data with a checksum, for a file that is published without waiting for the disk."""
    return data + zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little")


def unsealed(stored: bytes) -> bytes | None:
    """Returns the data that `sealed` was given, or None if it is damaged."""
    data = stored[:-CHECKSUM_BYTES]
    checksum = zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little")
    return data if checksum == stored[-CHECKSUM_BYTES:] else None
