"""Keeps the samples that were fetched from URLs on this node's disk, for its other ranks and for the next epoch.

The cache is one file, since making a file for each sample costs as much as decoding it. That file has a header with the
ring's next free offset, a hash table, and a ring of samples in which the newest overwrite the oldest. A slot of the
table has a sample's offset and a checksum of its key and its bytes, so whatever was overwritten or half written is only
a miss.
"""

import contextlib
import errno
import fcntl
import os
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import xxhash

from ..runtime.threads import env_number, read_timeout, sleep_or_cancel

HEADER = struct.Struct("<Q")
SLOT = struct.Struct("<QQ")
CACHE_BYTES_PER_SLOT = 2048
MAX_SAMPLE_SHARE = 1 / 64
"""A sample that is larger than this share of the cache is not kept."""
RESERVED_SAMPLES = 16
"""A process takes room for about so many samples at a time, so that ranks rarely wait for each other."""
POLL_SECONDS = 0.005

FetchKeys = Callable[[list[str]], Mapping[str, bytes]]


def cache_folder() -> Path:
    """Returns the user's folder for what is derived from their files and has no better place, such as an index."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron-mmdata")


def node_folder() -> Path:
    """Returns the folder of this node's caches, which it creates. Others cannot look into the default one."""
    chosen = os.environ.get("MMDATA_CACHE_DIR")
    folder = Path(chosen or f"{tempfile.gettempdir()}/megatron-mmdata-{os.getuid()}").expanduser().absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not chosen and folder.lstat().st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
    return folder


def node_cache_bytes() -> int:
    """Returns the bound on each of this node's two caches, that of samples and that of index files."""
    return int(min(env_number("MMDATA_CACHE_GB", 8) * 1e9, 2**60))


def cached(sizes: Mapping[str, int], fetch: FetchKeys) -> dict[str, bytes]:
    """Returns the samples of these keys, given their sizes. `fetch` is called for those that no other rank has.

    If the cache cannot be used, everything is fetched.
    """
    found: dict[str, bytes] = {}
    ring = _current_ring()
    if ring and max(sizes.values()) <= ring.max_sample_bytes:
        deadline = time.monotonic() + read_timeout()
        with contextlib.suppress(OSError):
            _collect_unclaimed(ring, sizes, fetch, found)
            while len(found) < len(sizes) and time.monotonic() < deadline:
                sleep_or_cancel(POLL_SECONDS)  # another rank of this node is fetching the rest
                _collect_unclaimed(ring, sizes, fetch, found)
    missing = [key for key in sizes if key not in found]
    if missing:
        found.update(fetch(missing))
    return found


def _collect_unclaimed(ring: "_Ring", sizes: Mapping[str, int], fetch: FetchKeys, found: dict[str, bytes]) -> None:
    """Adds to `found` the samples that nobody else is working on. No claim is left, so none is held while waiting."""
    claimed = []
    try:
        for key, size in sizes.items():
            if key not in found and ring.claim(key):
                claimed.append(key)
                data = ring.read(key, size)
                if data is not None:
                    found[key] = data
        missing = [key for key in claimed if key not in found]
        if missing:
            found.update(fetch(missing))
            for key in missing:
                ring.write(key, found[key])
    finally:
        for key in claimed:
            ring.release(key)


class _Ring:
    """A _Ring is this process's handle on the cache file."""

    def __init__(self, path: Path, file_bytes: int) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        # Threads may still be using a ring that has been replaced, so it is closed only when it is collected.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.max_sample_bytes = int(MAX_SAMPLE_SHARE * file_bytes)
        self._slot_count = file_bytes // CACHE_BYTES_PER_SLOT
        self._ring_start = HEADER.size + self._slot_count * SLOT.size
        self._ring_end = file_bytes
        self._claims: dict[int, object] = {}
        self._lock = threading.Lock()
        self._reserved_start = 0
        self._reserved_bytes = 0

    def is_deleted(self) -> bool:
        try:
            return os.fstat(self._descriptor).st_nlink == 0
        except OSError:
            return True

    def claim(self, key: str) -> bool:
        """Returns whether the caller now has the key to itself. It never waits.

        `_claims` keeps other threads out. The kernel's lock keeps other processes out, and ends if this one dies.
        """
        lock_byte = _hash(key)
        token = object()
        if self._claims.setdefault(lock_byte, token) is not token:
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, lock_byte)
        except OSError as error:
            # Any other error means that there are no locks here, and work may then be done twice.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                del self._claims[lock_byte]
                return False
        return True

    def release(self, key: str) -> None:
        lock_byte = _hash(key)
        with contextlib.suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, lock_byte)
        del self._claims[lock_byte]

    def read(self, key: str, size: int) -> bytes | None:
        """Returns a sample, or None if it is not there whole."""
        slot = os.pread(self._descriptor, SLOT.size, self._slot_offset(key))
        offset, checksum = SLOT.unpack(slot.ljust(SLOT.size, b"\0"))  # a new file is still short
        if not self._ring_start <= offset <= self._ring_end - size:
            return None
        data = os.pread(self._descriptor, size, offset)
        return data if _checksum(key, data) == checksum else None

    def write(self, key: str, data: bytes) -> None:
        with self._lock:
            if self._reserved_bytes < len(data) or not self._reserved_start:
                self._reserve(min(RESERVED_SAMPLES * len(data), self.max_sample_bytes))
            offset = self._reserved_start
            self._reserved_start += len(data)
            self._reserved_bytes -= len(data)
        os.pwrite(self._descriptor, data, offset)
        os.pwrite(self._descriptor, SLOT.pack(offset, _checksum(key, data)), self._slot_offset(key))

    def _reserve(self, size: int) -> None:
        """Takes the ring's next `size` bytes for this process."""
        with self._header_locked():
            start = self._ring_start + int.from_bytes(os.pread(self._descriptor, HEADER.size, 0), "little")
            if start == self._reserved_start + self._reserved_bytes:
                start = self._reserved_start  # nobody has come between, so what was left over is not lost
            if start + size > self._ring_end:
                start = self._ring_start
            os.pwrite(self._descriptor, HEADER.pack(start + size - self._ring_start), 0)
            self._reserved_start = start
            self._reserved_bytes = size

    @contextlib.contextmanager
    def _header_locked(self) -> Iterator[None]:
        """Holds the lock of byte 0, where the file system has locks."""
        with contextlib.suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, 0)

    def _slot_offset(self, key: str) -> int:
        return HEADER.size + _hash(key) % self._slot_count * SLOT.size


def _hash(key: str) -> int:
    """Returns the number that chooses a key's slot, and the byte whose lock is its claim.

    A lock may lie past a file's end. The number is never 0, which is the header's lock.
    """
    return 1 + (xxhash.xxh3_64_intdigest(key.encode()) >> 2)


def _checksum(key: str, data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(key.encode()))


_rings: dict[tuple[str | None, int], _Ring] = {}
"""This holds the one ring that is in use, by its folder and its size."""
_opening_lock = threading.Lock()


def _current_ring() -> _Ring | None:
    """Returns the cache that the environment asks for, or None if it is switched off or cannot be opened."""
    file_bytes = node_cache_bytes()
    if file_bytes < CACHE_BYTES_PER_SLOT:
        return None
    key = (os.environ.get("MMDATA_CACHE_DIR"), file_bytes)
    ring = _rings.get(key)
    if ring and not ring.is_deleted():
        return ring

    with _opening_lock, contextlib.suppress(OSError):
        if _rings.get(key) is ring:  # or else another thread has just opened it
            path = node_folder() / f"ring-{os.getuid()}-{file_bytes}.sample"
            opened = _Ring(path, file_bytes)
            _rings.clear()
            _rings[key] = opened
            if ring is None:  # only the first time, or two jobs with different sizes would keep removing each other's
                for other in set(path.parent.glob("ring-*.sample")) - {path}:
                    if other.stat().st_uid == os.getuid():
                        other.unlink()
    return _rings.get(key)


def _reset_in_child() -> None:
    """Makes a forked child open the file anew, since it must not write to the room that its parent has reserved."""
    global _opening_lock
    _opening_lock = threading.Lock()
    _rings.clear()


os.register_at_fork(after_in_child=_reset_in_child)
