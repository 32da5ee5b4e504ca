"""Finds the signs of a download or a copy that did not finish."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from ..errors import DataError
from ..formats.records import suffix_of
from ..formats.table import FORMAT_BY_SUFFIX
from ..formats.text import open_text
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..storage.files import Status, status_of
from ..storage.urls import file_name, is_url

RANDOM_TAG = r"(?=\d*[a-f])[0-9a-f]{8}"  # eight digits are more likely a date
UNFINISHED = re.compile(
    rf"(\.[0-9a-f]{{8}})?\.(incomplete|part|partial|filepart|crdownload|download|aria2|tmp|gstmp|{RANDOM_TAG})$",
    re.IGNORECASE,
)
"""Browsers and the clients of stores add these to the name of a file until it is whole."""
NUMBERED = re.compile(r"(?P<start>.*?)(?P<number>\d+)(?P<of_total>[-_]of[-_](?P<total>\d+))(?P<end>.*)")
MAX_NUMBERED_FILES = 1 << 20
MAX_REMEMBERED_LISTS = 8

IsGone = Callable[[str], bool]
"""An IsGone says whether the recipe excludes the shard at a path, which then need not be there."""


class ExcludedShards(Collection[str]):
    """ExcludedShards are the names in `exclude` that may be whole shards of a source. No list is read until then."""

    def __init__(self, spec: IndexSpec, source: Source) -> None:
        self._spec = spec
        self._source = source

    @functools.cached_property
    def _names(self) -> set[str]:
        names: set[str] = set()
        for entry in self._spec.exclude:
            if isinstance(entry, str):
                names.add(entry)
            elif not entry.field:
                path = self._spec.locate(entry.file)
                names |= _shards_listed_in(path, status_of(path))
        return {name.removeprefix(f"{self._source.name}/") for name in names}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@functools.lru_cache(MAX_REMEMBERED_LISTS)
def _shards_listed_in(path: str, status: Status) -> frozenset[str]:
    with open_text(path) as (text, _):
        return frozenset(line.strip() for line in text if ":" not in line)  # a colon comes before a document's key


def check_finished(other_files: Iterable[str]) -> None:
    """Raises if one of these files is a shard that is still being fetched, or never was to its end."""
    for path in other_files:
        match = UNFINISHED.search(path)
        if match is None:
            continue
        target = path[: match.start()].removesuffix("_")  # gsutil adds that too
        is_data = suffix_of(target) in FORMAT_BY_SUFFIX or file_name(target).startswith("Unconfirmed ")
        if is_data and (path.endswith(".aria2") or not _has_content(target)):  # aria2 writes to the final name
            raise _unfinished(path)


def check_hub_download(folder: str) -> None:
    """Raises if `huggingface_hub` has left a part of a file, in a folder of its own or in its cache."""
    repository, is_cached, _ = folder.partition("/snapshots/")
    kept_in = f"{repository}/blobs" if is_cached and "/datasets--" in repository else f"{folder}/.cache/huggingface"
    for parent, _, names in os.walk(kept_in):
        for name in names:
            if name.endswith(".incomplete"):
                raise _unfinished(f"{parent}/{name}")


def _has_content(path: str) -> bool:
    return not is_url(path) and os.path.isfile(path) and os.path.getsize(path) > 0


def _unfinished(path: str) -> DataError:
    return DataError(f"{path} is a download that did not finish. Finish it or, to go on without it, delete it.")


class _Series(NamedTuple):
    """A _Series is the files whose names differ only in their number, as in `train-00003-of-00008.parquet`."""

    folder: str
    start: str
    total: int


def check_numbering(paths: Collection[str], is_wanted: Callable[[str], bool], gone: Collection[str]) -> None:
    """Raises if numbered files are missing, or are from two saves.

    A missing file matters only if its path `is_wanted`, and is not among the names of the shards that are `gone`.
    """
    files_by_series: dict[_Series, dict[int, re.Match[str]]] = defaultdict(dict)
    for path in paths:
        if match := _numbered(path):
            series = _Series(path.rpartition("/")[0], match["start"], int(match["total"]))
            files_by_series[series][int(match["number"])] = match

    totals: dict[tuple[str, str], int] = {}
    numbers_anywhere: dict[tuple[str, int], list[int]] = defaultdict(list)
    for series, files in files_by_series.items():
        other_total = totals.setdefault((series.folder, series.start), series.total)
        if other_total != series.total:
            raise DataError(
                f"{series.folder}/{series.start}* are from two saves, of {min(other_total, series.total)} and of "
                f"{max(other_total, series.total)} files. Delete the older, or narrow `path`."
            )
        numbers_anywhere[series.start, series.total] += files

    for series, files in sorted(files_by_series.items()):
        everywhere = numbers_anywhere[series.start, series.total]
        is_spread_over_folders = len(set(everywhere)) == len(everywhere) >= series.total
        if len(files) >= series.total or is_spread_over_folders:
            continue
        excused = {(match["start"], int(match["number"])) for match in map(_numbered, gone) if match}
        example = files[min(files)]
        counts_from_one = series.total in files or (series.start, series.total) in excused
        for number in range(counts_from_one, series.total + counts_from_one):
            if number in files or (series.start, number) in excused:
                continue
            name = f"{series.start}{number:0{len(example['number'])}}{example['of_total']}{example['end']}"
            if is_wanted(f"{series.folder}/{name}"):
                pattern = f"{series.folder}/{series.start}*{example['of_total']}"
                span = f"{{{example['number']}..{files[max(files)]['number']}}}"
                raise DataError(
                    f"Only {len(files)} of the {series.total} files {pattern} are there, and {name} is not. Fetch the "
                    f"rest or, to train on these alone, name them with a range such as {span} in `path`."
                )


def _numbered(path: str) -> re.Match[str] | None:
    match = NUMBERED.fullmatch(file_name(path)) if "of" in path else None
    return match if match and int(match["number"]) <= int(match["total"]) <= MAX_NUMBERED_FILES else None
