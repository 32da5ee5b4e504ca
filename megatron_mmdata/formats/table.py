"""The table of formats, and the functions that read a shard in whichever format it has."""

import json
import re
from collections.abc import Callable, Iterator

import xxhash

from ..errors import DataError
from ..keys import digest_of
from ..runtime.threads import sleep_or_cancel
from ..storage.compression import has_compressed_name, unpacked
from ..storage.files import open_file
from .arrow import Arrow
from .base import Counts, Format, faults_of
from .csv import Csv
from .dolma import DolmaTokens
from .fasta import Fasta
from .json import Json
from .mds import Mds
from .megatron_bin import MegatronBin
from .parquet import Parquet
from .records import ChooseColumns, Part, Records, ShardFile, all_columns, suffix_of
from .tar import Tar
from .text import PlainText

DEFAULT_FORMAT = PlainText()
"""This reads an empty file, and takes the source's keys for files whose suffix says nothing."""
FORMATS: tuple[Format, ...] = (
    Tar(),
    Parquet(),
    Arrow(),
    Fasta(),
    Json(),
    Csv(),
    DEFAULT_FORMAT,
    Mds(),
    MegatronBin(),
    DolmaTokens(),
)
"""Where several signatures match a file, the first one wins."""

FORMAT_BY_SUFFIX = {suffix: known for known in FORMATS for suffix in known.suffixes}
FORMAT_BY_OPTION = {known.option: known for known in FORMATS if known.option}
SUFFIXES = tuple(FORMAT_BY_SUFFIX)
HEAD_BYTES = 512
ERROR_PAGE = re.compile(
    rb"\s*(<!doctype html|<html[ >]|<\?xml |(entry|repository) not found$|40[134]: |invalid username or password)",
    re.IGNORECASE,
)
"""A download that was refused saves the server's answer under the data's name."""


def read_records(shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
    """Yields the records of a shard, or those that start in any range of its bytes."""
    shard_format = format_of(shard)
    with faults_of(shard.path, shard_format.name):
        for readable in _readable_parts(shard_format, shard, part):
            yield from shard_format.read(shard, choose, readable)


def count_parts(shard: ShardFile, file_bytes: int, part_bytes: int) -> int:
    """Returns into how many parts of about `part_bytes` to cut a shard. It opens no file, so some may be empty."""
    expected = format_by_name(shard.path) or DEFAULT_FORMAT
    if has_compressed_name(shard.path) or not expected.has_parts(shard):
        return 1
    scaled_bytes = expected.part_scale * part_bytes
    return max(1, (file_bytes + scaled_bytes // 2) // scaled_bytes)


def count_part(shard: ShardFile, part: Part) -> Counts:
    """Returns how many records and lines start in a range of a shard. Text and tar must be read for that."""
    shard_format = format_of(shard)
    with faults_of(shard.path, shard_format.name):
        counts = [shard_format.count(shard, readable) for readable in _readable_parts(shard_format, shard, part)]
    return counts[0] if counts else Counts(0)


def content_hash(
    shard: ShardFile,
    part: Part | None = None,
    choose: ChooseColumns = all_columns,
    on_piece: Callable[[], object] = sleep_or_cancel,
) -> str:
    """Returns a hash that is equal for parts that give the same records, wherever their files lie.

    With `all_columns`, it covers every byte of them. Otherwise it covers the chosen columns of a table, the size and
    the head of a picture in a tar, and a sample of tokens that are used in place.
    """
    shard_format = format_of(shard)
    companion_fields = [field for field, _ in shard.companions]
    content = xxhash.xxh3_128(digest_of(shard_format.name, shard.options, shard.excluded, companion_fields).encode())
    with faults_of(shard.path, shard_format.name):
        for readable in _readable_parts(shard_format, shard, part):
            for piece in shard_format.content(shard, choose, readable):
                on_piece()
                content.update(piece)
    return content.hexdigest()


def _readable_parts(shard_format: Format, shard: ShardFile, part: Part | None) -> list[Part | None]:
    """Returns what to ask of the format for a range: that range, the whole shard as None, or nothing."""
    if part is None or shard_format.is_divisible(shard):
        return [part]
    return [] if part.start else [None]


def outline_of(shard: ShardFile) -> str:
    """Returns a digest that is equal for shards whose records look alike.

    It is empty if the file seems damaged. Reading the file then tells how.
    """
    try:
        shard_format = format_of(shard)
        with faults_of(shard.path, shard_format.name):
            description = shard_format.probe(shard)
    except DataError:
        return ""
    if description is None:
        return ""
    companion_fields = [field for field, _ in shard.companions]
    return digest_of(shard_format.name, description, shard.options, companion_fields)[:12]


def is_prose(shard: ShardFile) -> bool:
    """Returns whether the shard is plain text, and nothing says what a document is."""
    if shard.options or not is_named_as_prose(shard.path):
        return False
    return format_of(shard).is_prose


def is_named_as_prose(path: str) -> bool:
    """Returns whether the file has a suffix of plain text, without opening it."""
    named = format_by_name(path)
    return named is not None and named.is_prose


def is_evidently_data(path: str) -> bool:
    """Returns whether a file's first bytes have a signature that prose never has."""
    try:
        head = _head_of(path)
    except DataError:
        return False
    return any(known.matches([head], strictly=True) for known in FORMATS)


def has_only_strings(shard: ShardFile) -> bool:
    """Returns whether the shard is named as a format that stores numbers and booleans as strings."""
    named = format_by_name(shard.path)
    return named is not None and named.has_only_strings


def format_by_name(path: str) -> Format | None:
    """Returns the format that a file's suffix stands for."""
    return FORMAT_BY_SUFFIX.get(suffix_of(path))


def format_of(shard: ShardFile) -> Format:
    """Returns a shard's format: by the source's keys, else by the file's first bytes, else by its name."""
    named = format_by_name(shard.path)
    if named and shard.companions:
        return named

    head = _head_of(shard.path)
    if not head:
        if named and not named.may_be_empty:
            raise DataError(f"{shard.path} is empty (0 bytes). Copy it again, or leave it out.")
        return DEFAULT_FORMAT
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{shard.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if head.startswith(b"/annex/objects/"):
        raise DataError(f"{shard.path} is a git-annex pointer, not the data. Run `git annex get`.")
    if named and not named.is_prose and not shard.option("sample_by") and ERROR_PAGE.match(head):
        raise DataError(f"{shard.path} is a server's page, not {named.name}, so its download failed. Fetch it again.")

    for key, _ in shard.options:
        selected = FORMAT_BY_OPTION.get(key)
        if selected and (named is None or named is selected or named.is_free_text):
            return selected

    found = _format_by_content(head, named)
    if found is None:
        names = ", ".join(known.name for known in FORMATS)
        raise DataError(
            f"{shard.path} is in no format that can be read ({names}). Convert it, leave it out or, if it is plain "
            "text, give `sample_by`."
        )
    return found


def _head_of(path: str) -> bytes:
    with faults_of(path, "readable"), open_file(path) as file:
        return unpacked(file).read(HEAD_BYTES)


def _format_by_content(head: bytes, named: Format | None) -> Format | None:
    """Returns the format whose signature the first bytes have, or else the one that the suffix names."""
    heads = [head, head.decode(json.detect_encoding(head), "ignore").encode()]  # text may be in UTF-16 or UTF-32
    if named is not None and _fits_suffix(heads, named):
        return named
    for known in FORMATS:
        if known.matches(heads):
            return known
    return named


def _fits_suffix(heads: list[bytes], named: Format) -> bool:
    """Returns whether a file's first bytes give no reason to doubt the format that its suffix names."""
    if named.signature is not None:
        return named.matches(heads)
    if named.is_free_text:  # prose too may start with a bracket or a `>`
        return not any(known.matches(heads, strictly=True) for known in FORMATS)
    return not named.has_generic_suffix
