"""How ranks, threads and jobs share the making of files, with no process group.

A claim is a lock that the kernel drops when its holder dies. It only saves work: a file is written under a name
of its own and appears by rename, so two makers that cannot see each other's locks still leave it whole.
"""

import contextlib
import fcntl
import glob
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def claim(target: Path) -> Iterator[bool]:
    """Gives whether the caller may make `target`. It never waits."""
    lock = target.with_suffix(".lock")
    descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o666)
    held = True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            held = False
        except OSError:
            pass  # Lustre without `flock`: the work may be done twice
        yield held
    finally:
        if held:
            with contextlib.suppress(OSError):
                lock.unlink()
        os.close(descriptor)


@contextlib.contextmanager
def publish(target: Path) -> Iterator[IO[bytes]]:
    """A file that appears as `target`, whole, when the block ends without an error."""
    partial = target.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        try:
            os.replace(partial, target)
        except FileNotFoundError:  # another maker finished first and swept
            if not target.exists():
                raise
    finally:
        partial.unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Removes what killed makers left of files that now exist."""
    for name in glob.glob("*.*.partial", root_dir=folder):
        if (folder / f"{name.partition('.')[0]}.index").exists():
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def sealed(data: bytes) -> bytes:
    """With a checksum, for a file that is published without waiting for the disk."""
    return data + zlib.crc32(data).to_bytes(4, "little")


def unsealed(stored: bytes) -> bytes | None:
    return data if zlib.crc32(data := stored[:-4]).to_bytes(4, "little") == stored[-4:] else None
