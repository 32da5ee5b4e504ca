"""Tells a folder's data from the notes, side files and copies that lie beside it.

A file that may be data is never left out on a guess: it is read, or the start stops and says how to settle it.
"""

import contextlib
import functools
import itertools
import mimetypes
import os
import posixpath
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, NoReturn

from ..errors import DataError, MMDataError, RecipeError
from ..formats.base import Format
from ..formats.dolma import BOUNDS_SUFFIX, DolmaTokens
from ..formats.records import Blob, Record, ShardFile, all_columns, suffix_of
from ..formats.table import FORMAT_BY_SUFFIX, FORMATS, is_evidently_data, read_records
from ..storage.compression import SUFFIXES as COMPRESSION_SUFFIXES
from ..storage.files import open_file
from ..storage.urls import file_name
from .downloads import UNFINISHED
from .files import Contents

MAX_MEDIA_LISTED = 20
MEDIA_KINDS = ("image", "video", "audio")
SAMPLED_RECORDS = 16
MAX_JUDGED_FILES = 8
"""If a folder's most likely data is more files than this, those are no statistics or settings."""

NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)([-_]([a-z]{2,4}|apache|model|dataset)([-_][a-z]{2})?[-\d.]*)?"
    r"(\.(md|txt|rst|cff))?|_success|thumbs\.db|desktop\.ini"
    r"|(dataset_infos?|dataset_dict|config)\.json|.*\.(crc|lock)|[0-9a-f]{32}-\w+Dataset-[-\w]+\.(txt|npy)",
    re.IGNORECASE,
)
"""Tools and people leave these files beside data, the last being Megatron's cache. They are skipped without a word."""
NOTES = re.compile(
    r"(notes?|todo|about|info|description|(data|dataset|model)[-_]?(card|sheet)|contributing|authors|copying|terms"
    r"|attribution|credits|sources|urls|links|files|filelist|manifest|checksums?|(md5|sha\d*)(sums?)?|requirements"
    r"|logs?|stats|statistics|summary|version|vocab|merges|labels|classes|meta(data)?|makefile|dockerfile)(\.\w+)?",
    re.IGNORECASE,
)
"""Beside data of another kind, text files of these names are notes. A table of such a name is looked into."""
HIDDEN = re.compile(r"(^|/)((\.|_temporary|_started_|_committed_)[^/=]*(/|$)|__[^/=]*/|cache-[0-9a-f]+(_\w+)?\.arrow$)")
HIDDEN_FROM_DATASETS = re.compile(r"(^|/)(\.|__[^/]*/)")
HIDDEN_FROM_SPARK = re.compile(r"(^|/)_[^/=]*(/|$)")
SPARK_PART = re.compile(r"part-(r-|m-)?\d+(\.\w+)?")
BACKUP = re.compile(r".*(~|\.(bak|old|orig|swp))", re.IGNORECASE)
UNREAD_DATA = re.compile(
    r"(?P<stem>.+)(\.(orc|avro|xlsx?|ods|tfrecords?|warc|wet)(\.gz)?|\.(jsonl?|csv|tsv|txt|tar)\.(lz4|br|snappy|7z|zip))",
    re.IGNORECASE,
)
"""These files hold records, in a format or a compression that is not read."""
PIECE = re.compile(r".+\.(jsonl?|csv|tsv|txt|tar|tgz|parquet)(\.(gz|zst|xz|bz2))?\.(\d+|a[a-z]|part[-_]?\w+)", re.I)
"""`split` and others name the pieces of a file so."""
ZIPPED_DATA_SUFFIXES = (".jsonl", ".parquet", ".csv", ".tsv", ".arrow", ".tar")
PREPROCESSED = re.compile(r"(?P<stem>.+)_[a-z]+_(document|sentence)\.bin")
"""Megatron's `preprocess_data.py` names its output so."""
DATA_FIELDS = {"text", "content", "sequence", "input_ids", "tokens", "messages", "conversations", "prompt", "chosen"}
DESCRIBING_VALUE = re.compile(r"[\W\d_]*|\S*[/\\]\S*|\S+\.[a-z]\w{1,7}|[0-9a-f-]{8,}|\d[\d:.TZ+ -]*|true|false", re.I)
"""This matches a number, a path, a file's name, a hash or a time, which is all that statistics and lists have."""
FORMAT_BY_COMPANION_SUFFIX = {known.companion_suffix: known for known in FORMATS if known.companion_suffix}
NO_FORMAT = "it is in no format that can be read"


class Selection(NamedTuple):
    """A Selection is the files that count as data, and why each other file that is worth a word does not."""

    data: list[str]
    passed_over: dict[str, str]


def select_by_name(folder: str, files: list[str], as_datasets: bool) -> Selection:
    """Selects the files that have the name of data. `as_datasets` hides only what that library hides."""
    selection = Selection([], {})
    present = set(files)
    hidden = HIDDEN_FROM_DATASETS if as_datasets else HIDDEN
    for path in files:
        name = file_name(path)
        if not name or NOT_DATA.fullmatch(name) or name.startswith("._"):
            continue
        if _format_in_folder(path, present) is None:
            if not name.startswith("."):
                selection.passed_over[path] = NO_FORMAT
        elif hidden.search(path[len(folder) :]):
            selection.passed_over[path] = "its name marks it as hidden or temporary"
        else:
            selection.data.append(path)
    return selection


def select_as_datasets(folder: str, files: list[str]) -> Selection:
    """Selects what `datasets` reads of a dataset from the Hub, which is its files of one format."""
    files_by_format = _Files(folder, files, as_datasets=True)
    usual = _format_for_datasets(files_by_format.formats)
    if usual:
        others = [path for path, known in files_by_format.formats.items() if known is not usual]
        files_by_format.drop(others, f"the dataset's other files are {usual.name}")
    files_by_format.drop_notes()
    return files_by_format.selection()


def select_data(folder: str, files: list[str]) -> Selection:
    """Selects all the data of a folder that no card describes, and raises if it cannot tell of some file."""
    files_by_format = _Files(folder, files, as_datasets=False)
    files_by_format.add_oddly_named()
    files_by_format.drop_notes()
    files_by_format.check_nothing_is_lost()
    return files_by_format.selection()


class _Files:
    """_Files are a folder's files while they are being judged. Those in `formats` count as data so far."""

    def __init__(self, folder: str, files: list[str], as_datasets: bool) -> None:
        self._folder = folder
        self._all = set(files)
        candidates, self._passed_over = select_by_name(folder, files, as_datasets)
        self.formats = {path: known for path in candidates if (known := _format_in_folder(path, self._all))}
        for present in dict.fromkeys(self.formats.values()):
            own = [path for path, known in self.formats.items() if known is present]
            others = [path for path, known in self.formats.items() if known is not present]
            for path, reason in present.side_files(own, others).items():
                self.drop([path], reason)

    def selection(self) -> Selection:
        return Selection(list(self.formats), self._passed_over)

    def drop(self, paths: Collection[str], reason: str | None) -> None:
        for path in paths:
            del self.formats[path]
            if reason:
                self._passed_over[path] = reason

    def add_oddly_named(self) -> None:
        """Adds files such as `shard_0001` or `a.jsonl.1`, which only their first bytes show to be data."""
        by_suffix = defaultdict(list)
        for path in self._unknown_files():
            if suffix_of(path) != ".npy" and not BACKUP.fullmatch(path) and not UNFINISHED.search(path):
                by_suffix[re.sub(r"\d+", "0", suffix_of(path))].append(path)
        for paths in by_suffix.values():
            tried = paths if len(paths) <= MAX_JUDGED_FILES else paths[:: len(paths) // MAX_JUDGED_FILES]
            found = [path for path in tried if is_evidently_data(path) and not _only_describes(first_records(path))]
            for path in paths if found and len(paths) > MAX_JUDGED_FILES else found:
                del self._passed_over[path]
                self.formats[path] = _ODD_NAME

    def drop_notes(self) -> None:
        """Drops the statistics, settings and notes that lie beside data of a likelier kind."""
        named_as_notes = [path for path in self.formats if NOTES.fullmatch(file_name(path))]
        if len(named_as_notes) < len(self.formats):
            tables = [
                path for path in named_as_notes if self.formats[path].rank(path) and not self.formats[path].is_prose
            ]
            self.drop(list(filter(self._is_description, tables)), "it only describes the data")

        ranks = {path: known.rank(path) for path, known in self.formats.items()}
        if len(set(ranks.values())) <= 1:
            return
        best_rank = min(ranks.values())
        best = [path for path in ranks if ranks[path] == best_rank]
        if best_rank > 0 and len(best) <= MAX_JUDGED_FILES:
            descriptions = [path for path in best if self._is_description(path)]
            if descriptions:
                self.drop(descriptions, "it only describes the data")
                self.drop_notes()
                return

        behind = [path for path in ranks if ranks[path] > best_rank]
        usual_fields = next((set(found[0]) for found in map(first_records, best) if found), set())
        for path in behind:
            if self._is_description(path, usual_fields):
                self.drop([path], "it only describes the data")
            elif self.formats[path].is_prose or not _has_data_fields(first_records(path), usual_fields):
                self._stop_at(path, f"is of another kind than {best[0]}")

    def check_nothing_is_lost(self) -> None:
        """Raises for a file that is data but cannot be read, or that tools disagree about."""
        for path in self.formats:
            if HIDDEN_FROM_SPARK.search(path[len(self._folder) :]):
                self._stop_at(path, "has a name that Spark hides and `datasets` does not")
        unknown = self._unknown_files() if self.formats else []
        stems = {stem_of(path) for path in self.formats} if unknown else set()
        is_all_prose = all(known.is_prose for known in self.formats.values())
        for path in unknown:
            if not suffix_of(path) and os.path.islink(path) and not os.path.exists(path):
                raise DataError(f"{path} is a link that leads nowhere. Mend it, or delete it.")
            if PIECE.fullmatch(path) or (is_all_prose and not suffix_of(path) and not NOTES.fullmatch(file_name(path))):
                self._stop_at(path, "its name does not say in what format")
            match = UNREAD_DATA.fullmatch(path)
            if (match and match["stem"] not in stems) or self._is_unopened_zip(path):
                raise DataError(
                    f"{path} seems to be data, but {NO_FORMAT}. Unpack or convert it or, to go on without it, name the "
                    "other files with a glob."
                )
            if path.endswith(".npy") and any(isinstance(known, DolmaTokens) for known in self.formats.values()):
                raise DataError(
                    f"{path} lies among token files, but has no {BOUNDS_SUFFIX} with the bounds of its documents. "
                    "Fetch that or, if the file is not needed, name the others with a glob."
                )
        for path in self._passed_over:
            output, is_temporary, _ = path.partition("/_temporary/")
            if is_temporary and f"{output}/_SUCCESS" not in self._all:
                raise DataError(
                    f"{output} is the output of a job that did not finish, since it has {path}. Run it again."
                )

    def _is_unopened_zip(self, path: str) -> bool:
        """Returns whether a file is a zip with tables that are not among the folder's files."""
        if not path.lower().endswith(".zip"):
            return False
        with contextlib.suppress(zipfile.BadZipFile), open_file(path) as file, zipfile.ZipFile(file) as archive:
            tables = {file_name(name) for name in archive.namelist() if suffix_of(name) in ZIPPED_DATA_SUFFIXES}
            return bool(tables) and tables.isdisjoint(map(file_name, self._all))
        return False

    def _unknown_files(self) -> list[str]:
        """Returns the files in no format that are neither media nor hidden."""
        unknown = (path for path, reason in self._passed_over.items() if reason == NO_FORMAT)
        not_media = (path for path in unknown if media_kind(suffix_of(path)) not in MEDIA_KINDS)
        return sorted(path for path in not_media if not HIDDEN.search(path[len(self._folder) :]))

    def _is_description(self, path: str, usual_fields: Collection[str] = ()) -> bool:
        if self.formats[path].is_prose:
            return NOTES.fullmatch(file_name(path)) is not None
        records = first_records(path)
        return not _has_data_fields(records, usual_fields) and _only_describes(records)

    def _stop_at(self, path: str, cause: str) -> NoReturn:
        example = next(other for other in self.formats if other != path) if len(self.formats) > 1 else path
        raise RecipeError(
            f"{path} may be data, but {cause}. Name what to read with globs, as in "
            f'`path: "{self._folder}/**/*{example[len(stem_of(example)) :]}"`, and list that file too if it is data.'
        )


_ODD_NAME = FORMAT_BY_SUFFIX[".jsonl"]
"""A file that is known only by its content is ranked as this format."""


def _format_in_folder(path: str, present: Collection[str]) -> Format | None:
    """Returns the format that a file's name puts it in, as a shard or as a companion."""
    suffix = suffix_of(path)
    if not suffix and SPARK_PART.fullmatch(file_name(path)):
        return _ODD_NAME
    if suffix in (".npy", ".csv"):  # arrays are data only as Dolma's pairs
        stem = stem_of(path)
        is_paired = f"{stem}.npy" in present and stem + BOUNDS_SUFFIX in present
        if is_paired or suffix == ".npy":
            return FORMAT_BY_SUFFIX[".npy"] if is_paired else None
    return FORMAT_BY_SUFFIX.get(suffix) or FORMAT_BY_COMPANION_SUFFIX.get(suffix)


def stem_of(path: str) -> str:
    """Returns a path without the suffixes of its format and its compression."""
    suffix = suffix_of(path)
    return path[: path.lower().rfind(suffix)] if suffix else path


def _format_for_datasets(formats: dict[str, Format]) -> Format | None:
    """Returns the one format that `datasets` would read of these files, or None if it could not read them."""
    present = list(dict.fromkeys(formats.values()))
    if not present or any(known.datasets_priority is None for known in present):
        return None
    counts = Counter(known for path, known in formats.items() if not file_name(path).startswith("metadata."))
    return max(present, key=lambda known: (counts[known], known.datasets_priority))


# What a file's first records show


def first_records(path: str) -> list[Record] | None:
    """Returns a few of a file's first records, or None if it cannot be read."""
    with contextlib.suppress(MMDataError):
        for records in read_records(ShardFile(path), all_columns):
            rows = itertools.islice(records.iter_rows(), SAMPLED_RECORDS)
            return [row for row in rows if isinstance(row, dict) and row] or None
        return []
    return None


def _has_data_fields(records: list[Record] | None, usual_fields: Collection[str]) -> bool:
    """Returns whether records have a usual field to train on, or at least half of the fields of the other files."""
    if not records:
        return False
    record = records[0]
    has_usual_name = any(
        name.strip().lower() in DATA_FIELDS and isinstance(value, str | list) and not _describes(value)
        for each in records
        for name, value in each.items()
    )
    shares_fields = bool(usual_fields) and 2 * len(record.keys() & usual_fields) >= len(usual_fields)
    return has_usual_name or (shares_fields and not _only_describes(records))


def _only_describes(records: list[Record] | None) -> bool:
    """Returns whether records hold nothing to train on. One object alone may have any text, but no list of records."""
    if records is None:
        return False
    if len(records) == 1 and not records[0].keys() & DATA_FIELDS:
        lists = [value for value in records[0].values() if isinstance(value, list)]
        return all(_describes(item) for items in lists for item in items[:SAMPLED_RECORDS] if isinstance(item, Mapping))
    return all(map(_describes, records))


def _describes(value: object) -> bool:
    if isinstance(value, str):
        return DESCRIBING_VALUE.fullmatch(value[:1000].strip()) is not None
    if isinstance(value, Mapping):
        return all(map(_describes, value.values()))
    if isinstance(value, list):  # a list of numbers may be ids
        return not any(isinstance(item, int) for item in value[:1]) and all(map(_describes, value[:SAMPLED_RECORDS]))
    return not isinstance(value, bytes | Blob)


# Copies


def drop_copies(contents: Contents) -> None:
    """Passes over a compressed file beside its unpacked copy, and raises for one file in two formats."""
    has_pairs = any(shard.companions for shard in contents.shards)
    stems = {stem_of(shard.path): shard.path for shard in contents.shards if has_pairs and not shard.companions}
    for shard in contents.shards if stems else ():
        if (preprocessed := PREPROCESSED.fullmatch(shard.path)) and preprocessed["stem"] in stems:
            raise RecipeError(
                f"{shard.path} seems to be the tokens of {stems[preprocessed['stem']]}, which would be trained on "
                "twice. Name one kind with a glob, such as *.bin."
            )

    are_copies: dict[tuple[str, str], bool] = {}  # by the two suffixes, so that only the first such pair is opened
    dropped = set()
    for first, other in _namesakes(contents.shards):
        stem = stem_of(first)
        suffixes = (first[len(stem) :], other[len(stem) :])
        if suffixes not in are_copies:
            are_copies[suffixes] = _begin_alike(first, other)
        if not are_copies[suffixes]:
            continue
        if suffix_of(first) != suffix_of(other) or not other.lower().endswith(COMPRESSION_SUFFIXES):
            raise RecipeError(
                f"{first} and {other} begin with the same records, which would be trained on twice. Name one kind with "
                f"a glob, such as *{suffixes[0]}."
            )
        dropped.add(other)
    contents.pass_over(dropped, "a copy of it lies beside it")
    contents.shards = [shard for shard in contents.shards if shard.path not in dropped]


def _namesakes(shards: list[ShardFile]) -> Iterator[tuple[str, str]]:
    """Yields the pairs of files whose names differ only in their format or their compression."""
    first_by_stem: dict[str, str] = {}
    for path in sorted({shard.path for shard in shards if not shard.companions}):
        first = first_by_stem.setdefault(stem_of(path), path)
        if first != path:
            yield first, path


def _begin_alike(one: str, other: str) -> bool:
    def values_of(path: str) -> list[list[str]]:
        return [
            sorted(str(value.size if isinstance(value, Blob) else value) for value in record.values())
            for record in first_records(path) or []
        ]

    values = values_of(one)
    return bool(values) and values == values_of(other)


# Media


def summarize_media(contents: Contents, read_kinds: Collection[str]) -> None:
    """Shortens the list of files that were passed over, since records may name media files by the million.

    Media of a kind that the recipe reads is not listed at all, and many files of another kind become one pattern.
    """
    by_suffix = defaultdict(list)
    for path in contents.passed_over:
        by_suffix[suffix_of(path)].append(path)
    for suffix, paths in by_suffix.items():
        kind = media_kind(suffix)
        is_read = kind in read_kinds
        if is_read or (kind in MEDIA_KINDS and len(paths) > MAX_MEDIA_LISTED):
            for path in paths:
                del contents.passed_over[path]
            if not is_read:
                folder = posixpath.commonprefix(paths).rpartition("/")[0]
                reason = f"the recipe has no `{kind}` section for these {len(paths):,} files"
                contents.passed_over[f"{folder}/**/*{suffix}"] = reason


@functools.cache
def media_kind(suffix: str) -> str:
    """Returns the first word of a suffix's MIME type."""
    if suffix == ".webp":  # older versions of Python do not know it
        return "image"
    if suffix == ".orc":  # some systems take it for a score of Csound
        return "application"
    mime_type, _ = mimetypes.guess_type(f"a{suffix}")
    return (mime_type or "").partition("/")[0]
