"""Tells the files that only serve a folder's records from the records themselves.

Nemotron-VLM, LLaVA-Video and NeMo put their media in tars beside the tables that name it. Such a tar is no shard.
"""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from ..errors import DataError
from ..formats.records import suffix_of
from ..formats.table import format_by_name
from ..formats.tar import Tar
from .selection import (
    MAX_JUDGED_FILES,
    MEDIA_KINDS,
    SAMPLED_RECORDS,
    first_records,
    media_kind,
    select_by_name,
    stem_of,
)

ONLY_MEDIA = "it holds only media, which records name"
NEMO_MANIFEST = "tarred_audio_manifest.json"
NEMO_COPIES = "sharded_manifests"
"""NeMo writes the records of its manifest into this folder once more, with a file for each tar."""


def files_beside_records(folder: str, files: list[str]) -> dict[str, str | None]:
    """Returns those of the files below a folder that hold no records of their own, each with a reason to report."""
    tars = [path for path in files if suffix_of(path) in Tar.suffixes]
    if not tars or len(tars) == len(files):
        return {}
    tables = [path for path in select_by_name(folder, files, as_datasets=False).data if _is_table(path)]
    archives = _media_archives(tars) if tables else []
    if not archives or not any(_names_media(first_records(path)) for path in _some_of_each_kind(tables)):
        return {}

    found: dict[str, str | None] = dict.fromkeys(archives, ONLY_MEDIA)
    indexes = {f"{path}.idx" for path in archives}
    # Energon's description of a folder of media would list the tars as shards.
    descriptions = tuple({f"{posixpath.dirname(path)}/.nv-meta/" for path in archives})
    copies = tuple(
        path.removesuffix(NEMO_MANIFEST) + f"{NEMO_COPIES}/" for path in tables if path.endswith(NEMO_MANIFEST)
    )
    for path in files:
        if path in indexes or path.startswith(descriptions):
            found[path] = None
        elif path.startswith(copies):
            found[path] = f"its records are in {NEMO_MANIFEST} too"
    return found


def refuse_loose_caption(path: str, kinds: Collection[str], remedy: str) -> None:
    """Refuses a local file such as a.txt beside a.jpg, whose words would be trained on without their media."""
    for namesake in sorted(glob.glob(f"{glob.escape(stem_of(path))}.*")) if kinds else ():
        kind = media_kind(suffix_of(namesake))
        if kind in kinds:
            raise DataError(
                f"{path} seems to be the caption of {namesake}, and loose files are not paired. Put them in a tar "
                f"(`tar --sort=name -cf data.tar FOLDER`) or, to train on the text alone, {remedy.format(kind)}."
            )


def _is_table(path: str) -> bool:
    known = format_by_name(path)
    return known is not None and not isinstance(known, Tar) and not known.is_prose


def _by_kind(paths: Collection[str]) -> list[list[str]]:
    """Returns the paths in groups that differ only in their numbers."""
    groups = defaultdict(list)
    for path in sorted(paths):
        groups[re.sub(r"\d+", "0", path)].append(path)
    return list(groups.values())


def _some_of_each_kind(paths: Collection[str]) -> list[str]:
    return [group[0] for group in _by_kind(paths)]


def _media_archives(tars: list[str]) -> list[str]:
    """Returns the tars whose samples have nothing but media. A few of each group speak for it."""
    found = []
    for group in _by_kind(tars):
        if all(map(_has_only_media, group[:: max(1, len(group) // MAX_JUDGED_FILES)])):
            found += group
    return found


def _has_only_media(path: str) -> bool:
    samples = first_records(path) or []
    # A file with no namesake, such as a licence among the pictures, is no sample of a WebDataset.
    kinds = [
        {media_kind(suffix_of(f".{field}")) in MEDIA_KINDS for field in sample if field != "__key__"}
        for sample in samples
    ]
    return {True} in kinds and {True, False} not in kinds


def _names_media(value: object) -> bool:
    """Returns whether any string within some records is the name of a media file."""
    if isinstance(value, str):
        return media_kind(suffix_of(value[-16:])) in MEDIA_KINDS
    if isinstance(value, Mapping):
        return any(map(_names_media, value.values()))
    return isinstance(value, list) and any(map(_names_media, value[:SAMPLED_RECORDS]))
