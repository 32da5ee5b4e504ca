"""Lists the files besides its shard on which an index depends, and finds out later whether they have changed.

These are the media and arrays that records name, and the files that `map` opens while it runs. A file that was looked
for and not found is listed too. The list has a line of JSON for each file, and holds no time and no path that the data
does not hold itself, so it is the same on every machine.
"""

import enum
import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..examples.named_files import ABSENT, FileState, NamedFiles, read_start
from ..keys import digest_of
from ..runtime.threads import sleep_or_cancel
from ..runtime.user_files import MAX_CHECKED_BYTES, version_of
from .record_map import MAX_SHARED_FILES

SAMPLE_OF_SOURCE = 8192
MIN_SAMPLE = 16
REMOTE_SAMPLE_OF_SOURCE = 64
MIN_REMOTE_SAMPLE = 2
"""Every rank checks, so a source of millions of files is checked by a sample. Training checks the rest."""


class Opener(enum.IntEnum):
    """An Opener says from where the name of an input starts."""

    RECORD = 0
    """A record names the file, relative to the source's media root."""
    MAP = 1
    """The user's `map` opens the file, and its name is relative to the recipe's folder."""


class Input(NamedTuple):
    """An Input is one line of the list."""

    opener: Opener
    name: str
    checked_bytes: int
    size: int
    checksum: int


def list_inputs(named: NamedFiles, opened_by_map: Iterable[str], folder: str) -> bytes:
    """Returns the list for one batch of records. `folder` is the recipe's."""
    inputs = [Input(Opener.RECORD, name, count, *state) for (name, count), state in named.seen.items()]
    for path in sorted(opened_by_map):
        name = path.removeprefix(folder.rstrip("/") + "/")
        inputs.append(Input(Opener.MAP, name, MAX_CHECKED_BYTES, *_state_for_map(path)))
    return "".join([json.dumps(each) + "\n" for each in inputs]).encode()


def sample_size(units_in_source: int, is_remote: bool) -> int:
    """Returns how many of one unit's files every process may look at before it uses the unit."""
    if is_remote:
        return max(MIN_REMOTE_SAMPLE, REMOTE_SAMPLE_OF_SOURCE // units_in_source)
    return max(MIN_SAMPLE, SAMPLE_OF_SOURCE // units_in_source)


def find_change(listed: bytes, named: NamedFiles, folder: str, max_files: int | None) -> str:
    """Returns a digest of the listed files that are now different, or an empty string if none is.

    It looks at no more than `max_files` of those that were there, and as many of those that were not.
    """
    lines = list(dict.fromkeys(listed.splitlines()))
    if max_files is not None:
        lines = _sample_of(lines, max_files)
    changed = []
    for line in lines:
        sleep_or_cancel()
        each = Input(*json.loads(line))
        if each.opener == Opener.RECORD:
            state = named.state_of(each.name, each.checked_bytes)
        else:
            state = _state_for_map(os.path.join(folder, each.name))
        if state != (each.size, each.checksum):
            changed.append((each.name, state))
    return digest_of(changed) if changed else ""


def _sample_of(lines: list[bytes], count: int) -> list[bytes]:
    """Returns evenly spaced lines of each kind, so that a few files of one kind are not lost among many of another."""
    lines_by_kind = defaultdict(list)
    for line in lines:
        opener, *_, size, _ = line.split(b",")  # this is several times as fast as parsing the line
        lines_by_kind[opener, int(size) < 0].append(line)
    sample = []
    for own in lines_by_kind.values():
        is_of_map = Input(*json.loads(own[0])).opener == Opener.MAP
        sample += own[:: math.ceil(len(own) / max(count, MAX_SHARED_FILES if is_of_map else 0))]
    return sample


def _state_for_map(path: str) -> FileState:
    version = version_of(path)
    return ABSENT if version is None else _state_of_version(path, version)


@functools.lru_cache(maxsize=1024)
def _state_of_version(path: str, version: object) -> FileState:
    """Reads a file once for each version of it, since every batch lists a blocklist or a model that `map` uses."""
    return read_start(path, MAX_CHECKED_BYTES)[0]
