"""Lists the files that a path names, and tells the data among them from what only describes it."""

import contextlib
import glob
import itertools
import mimetypes
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import DataError, MMDataError, RecipeError
from ..formats.base import Format
from ..formats.records import ShardFile, suffix_of
from ..formats.table import DEFAULT_FORMAT, FORMAT_BY_SUFFIX, FORMATS, read_records
from ..recipe.sections import Split
from ..storage.files import exists, list_url
from ..storage.urls import file_name, is_url, scrub

MAX_EXPANDED_NAMES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 28
MAX_MEDIA_LISTED = 20
MEDIA_KINDS = ("image", "video", "audio")

NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff))?|_success|thumbs\.db|desktop\.ini"
    r"|(dataset_infos?|dataset_dict|config)\.json|.*\.(crc|lock)",
    re.IGNORECASE,
)
"""Tools and people leave these files beside data. They are skipped without a word."""
HIDDEN = re.compile(r"(^|/)(\.|_|cache-)[^/=]*(/|$)")
HIDDEN_FROM_DATASETS = re.compile(r"(^|/)(\.|__[^/]*/)")
SPARK_PART = re.compile(r"part-(r-|m-)?\d+(\.\w+)?")
BOUNDS_BY_TOKENS_SUFFIX = {known.suffixes[0]: known.companion_suffix for known in FORMATS if known.companion_suffix}
FORMAT_BY_COMPANION_SUFFIX = {suffix: known for known in FORMATS for suffix in known.companion_suffixes}


@dataclass
class Contents:
    """Contents are what a source's paths hold: its shards with their splits, and the files that are not read."""

    shards: list[ShardFile] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """The reason why each other file is not read, by its path."""
    remarks: list[str] = field(default_factory=list)
    """Sentences about what the user may not have meant."""
    is_divided: bool = False
    """Whether a manifest gives all the splits, so that the recipe holds nothing else out."""

    def add(self, other: "Contents") -> None:
        self.shards += other.shards
        self.passed_over.update(other.passed_over)
        self.remarks += other.remarks
        self.is_divided = self.is_divided or other.is_divided

    def pass_over(self, paths: Collection[str], reason: str) -> None:
        for path in paths:
            self.passed_over[path] = reason

    def own_splits(self) -> set[str]:
        """Returns the held-out splits that have files of their own."""
        return {shard.split for shard in self.shards if shard.split and shard.split != "train"}

    def shares(self, asked: Split) -> Split:
        """Returns those of the recipe's shares that are held out of the training files."""
        return Split() if self.is_divided else asked.without(self.own_splits())

    def has_split(self, split: str, asked: Split) -> bool:
        """Returns whether the split has files of its own, or a share of the training files."""
        if split in self.own_splits():
            return True
        if not any(shard.split in (None, "train") for shard in self.shards):
            return False
        return split == "train" or getattr(self.shares(asked), split) > 0

    def splits_read(self, split: str) -> tuple[str | None, ...]:
        """Returns the values of `ShardFile.split` that a stream of this split reads."""
        return (split,) if split in self.own_splits() else (None, "train")

    def stored(self) -> list[object]:
        """Returns a list that JSON can store."""
        return [self.shards, self.passed_over, self.remarks, self.is_divided]

    @classmethod
    def from_stored(cls, stored: Sequence[Any]) -> "Contents":
        shards, passed_over, remarks, is_divided = stored
        return cls([ShardFile.from_stored(shard) for shard in shards], passed_over, remarks, is_divided)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns whatever a malformed manifest or dataset card causes into an error that names it."""
    try:
        yield
    except (RecipeError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{what} does not describe a set of shards ({type(error).__name__}: {error}). Mend it."
        ) from None


# Listing


def expand_braces(pattern: str) -> list[str]:
    """Returns the names that a pattern such as `{000..127}.tar` or `{a,b}.jsonl` stands for."""
    if "{" not in pattern:
        return [pattern]
    from braceexpand import braceexpand

    too_many = DataError(
        f"{scrub(pattern)[:200]} names more than the limit of {MAX_EXPANDED_NAMES:,} files. Check its ranges."
    )
    for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern):
        if abs(int(last) - int(first)) > MAX_EXPANDED_NAMES:
            raise too_many
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_EXPANDED_NAMES + 1))
    except ValueError:  # a brace has no partner
        return [pattern]
    if len(names) > MAX_EXPANDED_NAMES:
        raise too_many
    return names


class Matches(NamedTuple):
    """Matches are the paths that a glob matches."""

    files: list[str]
    folders: list[str]


def matches_of(pattern: str) -> Matches:
    """Returns what a glob matches. The part of it that exists is taken literally, so a folder may have brackets."""
    if is_url(pattern):
        return Matches(list_url(pattern, is_pattern=True), [])
    root = pattern
    while not os.path.lexists(root):
        root = os.path.dirname(root)
    rest = pattern[len(root) :].lstrip("/")
    names = [""]
    if rest:
        # Brackets are a character class only if nothing matches them as they stand.
        names = glob.glob(rest.replace("[", "[[]"), root_dir=root, recursive=True)
        if not names:
            names = glob.glob(rest, root_dir=root, recursive=True)
    matches = Matches([], [])
    for name in names:
        path = os.path.join(root, name).rstrip("/")
        if os.path.isdir(path):
            matches.folders.append(path)
        else:
            matches.files.append(path)
    return matches


def files_below(folder: str) -> list[str]:
    """Returns all the files below a folder. A hidden folder is not entered, but is listed with a slash at its end."""
    if is_url(folder):
        below = (path[len(folder) :] for path in list_url(folder, is_pattern=False))
        cut_at_hidden = (re.sub(r"(/\.[^/=]*/).*", r"\1", name) for name in below)
        return [folder + name for name in dict.fromkeys(cut_at_hidden)]

    def fail(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed ({error.strerror}). Check the path and its permissions.")

    visited = set()
    paths = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:  # a link leads in a circle
            folders.clear()
            continue
        visited.add(real_parent)
        hidden = {name for name in folders if name.startswith(".") and "=" not in name}  # `=` marks a partition
        folders[:] = sorted(set(folders) - hidden)
        paths += [f"{parent}/{name}" for name in names]
        paths += [f"{parent}/{name}/" for name in hidden]
    return paths


def shards_of(files: list[str]) -> list[ShardFile]:
    """Returns the shards of these files in sorted order, with each token file joined to its bounds."""
    present = set(files)
    shards = {}
    for path in sorted(files):
        shard = _pair_of(path, present) or ShardFile(path)
        shards[shard.path] = shard
    return list(shards.values())


def _pair_of(path: str, present: Collection[str]) -> ShardFile | None:
    """Returns the shard of which a file is one half, if it is the tokens or the bounds of a token file."""
    for tokens_suffix, bounds_suffix in BOUNDS_BY_TOKENS_SUFFIX.items():
        if not path.endswith((tokens_suffix, bounds_suffix)):
            continue
        is_tokens = path.endswith(tokens_suffix)
        stem = path.removesuffix(tokens_suffix if is_tokens else bounds_suffix)
        partner = stem + (bounds_suffix if is_tokens else tokens_suffix)
        needs_partner = is_tokens or bounds_suffix == ".idx"  # a .csv.gz is usually a table of its own
        if partner in present or (needs_partner and exists(partner)):
            return ShardFile(stem + tokens_suffix, ((bounds_suffix.split(".")[1], stem + bounds_suffix),))
        if needs_partner and not is_tokens:
            raise DataError(f"{partner}, the tokens of {path}, is missing. Restore it.")
    return None


# Telling data from other files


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
        if _format_in_folder(path) is None or (name.endswith(".npy") and path[:-4] + ".csv.gz" not in present):
            if not name.startswith("."):
                selection.passed_over[path] = "it is in no format that can be read"
        elif hidden.search(path[len(folder) :]):
            selection.passed_over[path] = "its name marks it as hidden or temporary"
        else:
            selection.data.append(path)
    return selection


def select_data(folder: str, files: list[str], *, as_datasets: bool = False) -> Selection:
    """Selects a folder's data, without notes, side files and copies. `as_datasets` keeps a single format."""
    candidates, passed_over = select_by_name(folder, files, as_datasets)
    formats = {path: known for path in candidates if (known := _format_in_folder(path))}

    def drop(paths: Collection[str], reason: str | None) -> None:
        for path in paths:
            del formats[path]
            if reason:
                passed_over[path] = reason

    for present in dict.fromkeys(formats.values()):
        own = [path for path, known in formats.items() if known is present]
        others = [path for path, known in formats.items() if known is not present]
        for path, reason in present.side_files(own, others).items():
            drop([path], reason)
    copies = [path for path in formats if path.endswith((".xz", ".bz2")) and path.rpartition(".")[0] in formats]
    drop(copies, "its unpacked copy lies beside it")
    drop(_notes_among(formats, as_datasets), "it lies beside data of another kind")
    usual = _format_for_datasets(formats) if as_datasets else None
    if usual:
        drop([path for path in formats if formats[path] is not usual], f"the dataset's other files are {usual.name}")
    return Selection(list(formats), passed_over)


def _format_in_folder(path: str) -> Format | None:
    """Returns the format that a file's name puts it in, as a shard or as a companion."""
    suffix = suffix_of(path)
    if not suffix and SPARK_PART.fullmatch(file_name(path)):
        return DEFAULT_FORMAT
    return FORMAT_BY_SUFFIX.get(suffix) or FORMAT_BY_COMPANION_SUFFIX.get(suffix)


def _notes_among(formats: dict[str, Format], as_datasets: bool) -> list[str]:
    """Returns the files that rank behind the best, as notes and statistics do.

    Such a file is data after all if it has the format and at least half of the fields of the best ones.
    """
    ranks = {path: known.rank(path, as_datasets) for path, known in formats.items()}
    best_rank = min(ranks.values(), default=0)
    best = [path for path in formats if ranks[path] == best_rank]
    behind = [path for path in formats if ranks[path] > best_rank]
    usual_fields = {
        known: _first_fields([path for path in best if formats[path] is known])
        for known in {formats[path] for path in behind}
    }
    notes = []
    for path in behind:
        usual = usual_fields[formats[path]]
        if not usual or 2 * len(_first_fields([path]) & usual) < len(usual):
            notes.append(path)
    return notes


def _first_fields(paths: list[str]) -> set[str]:
    """Returns the fields of the first record, from the first of these files that begins with one."""
    for path in paths:
        # A damaged file is reported anyway, either as passed over or when it is indexed.
        with contextlib.suppress(MMDataError):
            for records in itertools.islice(read_records(ShardFile(path), lambda _: None), 1):
                for row in records.iter_rows():
                    if isinstance(row, dict) and row:
                        return set(row)
    return set()


def _format_for_datasets(formats: dict[str, Format]) -> Format | None:
    """Returns the one format that `datasets` would read of these files, or None if it could not read them."""
    present = list(dict.fromkeys(formats.values()))
    if not present or any(known.datasets_priority is None for known in present):
        return None
    counts = Counter(known for path, known in formats.items() if not file_name(path).startswith("metadata."))
    return max(present, key=lambda known: (counts[known], known.datasets_priority))


def summarize_media(contents: Contents, read_kinds: Collection[str]) -> None:
    """Shortens the list of files that were passed over, since records may name media files by the million.

    Media of a kind that the recipe reads is not listed at all, and many files of another kind become one pattern.
    """
    by_suffix = defaultdict(list)
    for path in contents.passed_over:
        by_suffix[suffix_of(path)].append(path)
    for suffix, paths in by_suffix.items():
        kind = _media_kind(suffix)
        is_read = kind in read_kinds
        if is_read or (kind in MEDIA_KINDS and len(paths) > MAX_MEDIA_LISTED):
            for path in paths:
                del contents.passed_over[path]
            if not is_read:
                folder = posixpath.commonprefix(paths).rpartition("/")[0]
                reason = f"the recipe has no `{kind}` section for these {len(paths):,} files"
                contents.passed_over[f"{folder}/**/*{suffix}"] = reason


def _media_kind(suffix: str) -> str:
    """Returns the first word of a suffix's MIME type."""
    if suffix == ".webp":  # older versions of Python do not know it
        return "image"
    mime_type, _ = mimetypes.guess_type(f"a{suffix}")
    return (mime_type or "").partition("/")[0]
