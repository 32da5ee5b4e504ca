"""Which module reads which file. A new format is one module and one line here."""

from typing import NamedTuple

from ..errors import DataError
from . import parquet
from .records import Read


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic: bytes
    read: Read


FORMATS = (Format("Parquet", (".parquet", ".parq", ".pq"), b"PAR1", parquet.read),)
SUFFIXES = tuple(suffix for known in FORMATS for suffix in known.suffixes)


def format_of(path: str) -> Format:
    """By the file's first bytes, else by its name."""
    with open(path, "rb") as file:
        head = file.read(64)
    if not head:
        raise DataError(f"{path} is empty (0 bytes). Copy it again, or leave it out.")
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    matches = [known for known in FORMATS if head.startswith(known.magic)]
    matches += [known for known in FORMATS if path.lower().endswith(known.suffixes)]
    if not matches:
        names = ", ".join(known.name for known in FORMATS)
        raise DataError(f"{path} is in no format that can be read ({names}). Convert it, or leave it out.")
    return matches[0]
