"""Works out who may read a file, so that what is made from it can be kept from everyone else."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .urls import is_url, is_web, real

ACCESS_LIST = "system.posix_acl_access"


class Permissions(NamedTuple):
    """Permissions are the mode and the group for a new file. The umask narrows the mode, as for any file."""

    mode: int
    group: int | None = None
    """The mode's group bits are for this group alone. With None, any group will do."""

    def within(self, other: "Permissions") -> "Permissions":
        """Returns the permissions that give nobody more than either of the two does."""
        if other == PUBLIC:
            return self
        if self in (PUBLIC, other):
            return other
        return PRIVATE

    def apply_to(self, descriptor: int) -> None:
        """Gives them to an open file. If it cannot have their group, it gets no group bits."""
        mode = self.mode & ~_umask()
        if self.group is not None and os.fstat(descriptor).st_gid != self.group:
            try:
                os.fchown(descriptor, -1, self.group)
            except OSError:
                mode &= ~stat.S_IRWXG
        if self.group is not None:  # A list that it has from its folder would give the group's bits to others too.
            with contextlib.suppress(OSError, AttributeError):
                os.removexattr(descriptor, ACCESS_LIST)
        try:
            os.fchmod(descriptor, mode)
        except PermissionError:  # A mount of SMB or of a bucket gives all its files one mode.
            return

    def make_folder(self, folder: Path) -> None:
        """Creates a folder that only those who may read such a file can enter, unless it exists."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.mkdir(0o777 if self == PUBLIC else 0o700)
        except FileExistsError:
            if folder.is_dir():
                return
            raise
        if self.group is not None:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                Permissions(0o2770, self.group).apply_to(descriptor)
            finally:
                os.close(descriptor)


PUBLIC = Permissions(0o644)
PRIVATE = Permissions(0o600)


def permissions_of(paths: Iterable[str]) -> Permissions:
    """Returns the permissions for a file that holds the content of these files or URLs.

    Only those who can read them all may read it. The folders above a file count too, and a URL is private unless
    anyone can fetch it.
    """
    return functools.reduce(Permissions.within, map(_permissions_of_one, paths), PUBLIC)


def _permissions_of_one(path: str) -> Permissions:
    if is_url(path):
        return PUBLIC if is_web(path) and real(path) == path else PRIVATE
    file = Path(os.path.realpath(path))
    permissions = _granted(file, stat.S_IRGRP, stat.S_IROTH)
    for folder in file.parents:
        permissions = permissions.within(_granted(folder, stat.S_IXGRP, stat.S_IXOTH))
    return permissions


def _granted(path: Path, group_bit: int, others_bit: int) -> Permissions:
    """Returns the permissions for those who have one right on one file or folder."""
    try:
        status = path.stat()
    except OSError:
        return PRIVATE
    if not status.st_mode & group_bit:
        return PRIVATE
    if status.st_mode & others_bit:
        return PUBLIC
    # Under an access control list, the group bits are only a mask, and the group itself may have no rights.
    return PRIVATE if _has_access_list(path) else Permissions(0o640, status.st_gid)


def _has_access_list(path: Path) -> bool:
    try:
        return ACCESS_LIST in os.listxattr(path)
    except (OSError, AttributeError):  # The file system, or macOS, has none.
        return False


def _umask() -> int:
    """Returns the umask. `os.umask` tells it only by changing it, under the feet of other threads."""
    try:
        match = re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes())
    except OSError:
        match = None
    return int(match[1], 8) if match else _UMASK_AT_IMPORT


_UMASK_AT_IMPORT = os.umask(0o077)
os.umask(_UMASK_AT_IMPORT)
