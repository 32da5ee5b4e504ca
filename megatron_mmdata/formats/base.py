"""The interface of a file format, and the errors that name a file whose reader has failed."""

import abc
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import pyarrow as pa

from ..errors import DataError, MMDataError, PastLimit, scrub
from ..storage.compression import MAGIC_BYTES, codec_of
from ..storage.files import open_file, pieces, status_of
from ..storage.retry import is_transient
from ..storage.urls import is_url
from .records import BATCH_BYTES, ChooseColumns, Part, Records, ShardFile, all_columns

FREE_RECORDS = 1 << 22
MAX_RECORDS_PER_BYTE = 8
"""Past FREE_RECORDS, a file may have only so many for each of its bytes. Real data has far fewer than one."""

Content = bytes | memoryview
"""Content is a piece of what a hash covers."""


class Counts(NamedTuple):
    """Counts say how much a stretch of a file holds."""

    records: int
    lines: int = 0


class Format(abc.ABC):
    """A Format recognises one kind of data file, and reads its records.

    A new format needs a `name`, its `suffixes` and `read`. All else has a default. A method raises ValueError if the
    file is damaged and PastLimit if a record is too large, and its caller turns those into errors that name the file.
    """

    name: str
    """What messages call the format. It completes "This file is not ..."."""
    suffixes: tuple[str, ...]
    """The suffixes of its files, in lower case and with the dot. That of a compression may follow."""
    companion_suffix: str | None = None
    """A shard needs a second file, whose name has this in the place of the shard's own suffix."""
    signature: bytes | None = None
    """A regular expression for a file's first bytes, by which a file with a wrong suffix or none is recognised."""
    strict_signature: bytes | None = None
    """A pattern that prose never matches, if `signature` is so loose that prose may."""
    has_generic_suffix = False
    """Whether files of any kind have this suffix. Otherwise a format with no signature is known by its suffix alone."""
    may_be_empty = False
    """Whether a file of no bytes is a sound file with no records."""
    is_free_text = False
    """Whether any text passes for this format. Its suffix then gives way to a source's key or a strict signature."""
    is_prose = False
    """Whether nothing in a file says where a document ends, so that `sample_by` should."""
    has_only_strings = False
    """Whether numbers and booleans are stored as strings."""
    option: str | None = None
    """The key of a source that configures this format. Giving that key also selects the format."""
    datasets_priority: int | None = 2
    """`datasets` reads a folder's most common format, or at a tie the higher of these. None is one that it lacks."""
    part_scale = 1
    """A part of this format is so many times the usual size, since its bytes cost so much less to index."""

    @abc.abstractmethod
    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        """Yields the records of the shard, or of a part, in order. An unusable record is a Bad in its place.

        Only a columnar format uses `choose`, and only a shard that `is_divisible` is given a part.
        """

    def has_parts(self, shard: ShardFile) -> bool:
        """Returns whether a shard of this name and these options is worth cutting into parts. It opens no file."""
        return False

    def is_divisible(self, shard: ShardFile) -> bool:
        """Returns whether `read` takes any range of this shard's bytes. If not, all its records start at byte 0."""
        return self.has_parts(shard)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        """Yields all that decides what `read` gives for these arguments, without making records of it."""
        for path in dict.fromkeys(shard.all_paths()):
            with open_file(path) as file:
                yield from pieces(file, BATCH_BYTES)

    def count(self, shard: ShardFile, part: Part | None = None) -> Counts:
        """Returns how much `read` would give. A format that stores its counts need not read the records."""
        counted = part and Part(part.start, part.end)
        records = sum(batch.count for batch in self.read(shard, all_columns, counted))
        return Counts(records, counted.lines if counted else 0)

    def probe(self, shard: ShardFile) -> str | None:
        """Describes the shard's records from its first and last bytes, or returns None if the file seems damaged.

        Shards with equal descriptions are taken to hold one kind of record, so a start reads only one of them. It is
        called for every shard of a source, and should take well under a millisecond.
        """
        return self.name

    def matches(self, heads: Sequence[bytes], strictly: bool = False) -> bool:
        """Returns whether a file's first bytes, in any of these encodings, have the format's signature."""
        pattern = self.strict_signature if strictly and self.strict_signature else self.signature
        if pattern is None:
            return False
        return any(re.match(pattern, head, re.DOTALL) for head in heads)

    def takes_option(self, key: str) -> bool:
        """Returns whether this key of a source applies to files that have one of the format's suffixes."""
        return key == self.option

    def rank(self, path: str) -> int:
        """Returns how likely a file is to be notes. A folder's files of the lowest rank are data without question."""
        return 0

    def side_files(self, shards: Sequence[str], others: Sequence[str]) -> dict[str, str | None]:
        """Returns those of a folder's other files that only describe these shards, each with a reason to report."""
        return {}


def byte_range(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """Yields a range of a file in pieces. Nothing else may move the file meanwhile."""
    file.seek(start)
    for position in range(start, end, BATCH_BYTES):
        size = min(BATCH_BYTES, end - position)
        piece = file.read(size)
        if len(piece) < size:
            raise ValueError("it ends too soon")
        yield piece


def check_record_count(records: int, file_bytes: int) -> None:
    """Raises PastLimit if a file counts far more records than its bytes could tell apart."""
    if records > FREE_RECORDS + MAX_RECORDS_PER_BYTE * file_bytes:
        raise PastLimit(
            f"it has more than the limit of {MAX_RECORDS_PER_BYTE} lines or rows for each of its bytes, so they are "
            "blank or all alike",
            "Check that it is data. If so, write it with no compression.",
        )


class FileVersion(NamedTuple):
    """A FileVersion names a file as it is now, for a reader that remembers what it has found out about one."""

    path: str
    size: int
    stamp: object

    @classmethod
    def of(cls, path: str) -> "FileVersion":
        status = status_of(path)
        # Unlike the time of the last write, the time of the last change cannot be set back.
        return cls(path, status.size, status.version if is_url(path) else os.stat(path).st_ctime_ns)


def is_compressed(path: str) -> bool:
    """Returns whether a file's first bytes are those of a compressed stream."""
    with open_file(path) as file:
        return codec_of(file.read(MAGIC_BYTES)) is not None


def damaged(path: str, kind: str, cause: object) -> DataError:
    """Returns the error for a file that cannot be read as `kind`."""
    return DataError(
        f"{path} is damaged, cut short or not {kind} ({str(cause).strip()}). Copy it again, or leave it out."
    )


@contextlib.contextmanager
def faults_of(path: str, kind: str) -> Iterator[None]:
    """Turns what a reader raises into an error that names the file."""
    try:
        yield
    except MMDataError:
        raise
    except PastLimit as error:
        cause, *remedies = error.args
        remedy = "".join(remedies) or "Split that record, or leave the file out."
        raise DataError(f"{path}: {cause}. {remedy}") from None
    except (pa.ArrowException, OSError, EOFError, ValueError, MemoryError) as error:
        if is_transient(error):
            cause = scrub(error) or type(error).__name__
            raise DataError(f"{path} could not be read ({cause}). Check the machine, and start again.") from error
        raise damaged(path, kind, error) from error
