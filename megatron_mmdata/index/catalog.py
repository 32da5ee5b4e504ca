"""This module opens a recipe's sources, and finds the files in their index folders that none of them uses."""

import functools
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..encode.encoder import Encoder
from ..encode.modalities import load_modalities
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..sources.files import Contents
from ..tokenize.load import load_tokenizer
from .build import build_missing
from .checks import check_shards, report_contents
from .locate import index_folders, list_files, look_up_shards, read_receipt, writable_folder
from .shards import FileShards, Shards, check_one_major, index_now
from .synthetic import is_synthetic, synthetic_shard
from .task import Task

OUR_FILE_NAME = re.compile(r"[0-9a-f]{32}[-.\w]*\.(index|filter|receipt|rows|files|shards|lock|partial|parts)")
"""Only such files are ever pruned, since `index_dir` may hold other things too."""
UNFINISHED_SUFFIXES = (".lock", ".partial", ".parts")
ABANDONED_SECONDS = 3600


def list_source(spec: IndexSpec, source: Source) -> Contents:
    """Returns the files of a source. A synthetic source has none."""
    return Contents() if is_synthetic(source) else list_files(spec, source)


class Catalog:
    """A Catalog holds a recipe's tokenizer and modalities, and gives the shards of each of its sources."""

    def __init__(self, spec: IndexSpec) -> None:
        self.tokenizer = load_tokenizer(spec)
        self.modalities = load_modalities(spec, self.tokenizer)
        self.spec = replace(spec, processor_adds_bos=any(modality.adds_bos for modality in self.modalities))
        self._contents: dict[Source, Contents] = {}

    def contents(self, source: Source) -> Contents:
        """Returns the files of a source, which are listed only once."""
        if source not in self._contents:
            self._contents[source] = list_source(self.spec, source)
        return self._contents[source]

    def encoder(self, source: Source) -> Encoder:
        return Encoder(self.spec, source, self.tokenizer, self.modalities)

    def find(self, source: Source, split: str | None) -> Shards:
        """Returns a source's shards in one split, or in all if `split` is None. It indexes nothing."""
        if is_synthetic(source):
            shard = synthetic_shard(self.spec, source, self.tokenizer, self.modalities)
            return Shards(source, [shard], [shard.name], sizes=[1], folders=index_folders(self.spec, []))
        return FileShards(self.contents(source), self.encoder(source), split)

    def check(self, shards: Shards, split: str | None) -> None:
        """Checks the shards that are known now, and from now on each that is indexed."""
        source = shards.source
        # The splits of a source share its files, and a job should hear of those once.
        reports_files = split in (None, "train") or bool(source.split)
        if reports_files:
            report_contents(source.name, self.contents(source), shards.known())
        check = functools.partial(
            check_shards, tokenizer=self.tokenizer, max_bad=self.spec.max_bad, reports_files=reports_files
        )
        check(shards, [])
        shards.checks.append(check)

    def open(self, sources: Sequence[Source]) -> dict[str, Shards]:
        """Returns each source's shards in all splits. It indexes and checks everything, however long that takes."""
        opened = {source.name: self.find(source, None) for source in sources}
        index_now([(shards, range(len(shards))) for shards in opened.values()], budgeted=False)
        for shards in opened.values():
            self.check(shards, None)
        return opened

    def build_part(self, sources: Sequence[Source], number: int, count: int) -> None:
        """Builds one of `count` shares of the index, and waits for no other.

        The shards are assigned to the shares in turn, so a share does not depend on what the others have done by now.
        """
        tasks = []
        shards_before = 0
        for source in sources:
            files = self.contents(source).shards
            if not files:
                continue
            used = [file for file in files if not source.split or file.split in (None, source.split)]
            share = [file for place, file in enumerate(used, shards_before) if place % count == number]
            shards_before += len(used)
            encoder = self.encoder(source)
            folders = index_folders(self.spec, [file.path for file in files])
            entries = look_up_shards(share, folders, encoder, earlier=None)
            check_one_major(encoder, entries, about_to_index=entries)
            for entry in entries:
                if entry.found is None:
                    tasks.append(Task(entry, folders, writable_folder(folders), encoder))
        build_missing(tasks, budgeted=False)


def unused_files(sources: Iterable[Shards]) -> list[Path]:
    """Returns our files in the sources' index folders that none of the sources uses.

    The sources must have been indexed whole, and be given once for each split.
    """
    used_names: set[str] = set()
    source_keys: set[str] = set()
    folders: set[Path] = set()
    for shards in sources:
        source_keys.add(shards.key)
        used_names.update(shards.side_files())
        for shard in shards.known():
            if shard.index:
                used_names.add(shard.index.name)
                folders.add(shard.index.parent)
    unused = []
    for folder in sorted({folder.resolve() for folder in folders}):
        for path in sorted(folder.iterdir()):
            if OUR_FILE_NAME.fullmatch(path.name) and not _is_used(path, used_names, source_keys):
                unused.append(path)
    return unused


def _is_used(path: Path, used_names: set[str], source_keys: set[str]) -> bool:
    if path.suffix == ".receipt":
        receipt = read_receipt(path)
        return receipt is not None and receipt.index_path.name in used_names
    if path.suffix == ".rows":
        return path.name.partition("-")[0] in source_keys
    if path.suffix in UNFINISHED_SUFFIXES:  # Another job may be at work on it.
        try:
            return time.time() - path.stat().st_mtime < ABANDONED_SECONDS
        except FileNotFoundError:
            return True
    return path.name in used_names


def bytes_freed(paths: Iterable[Path]) -> int:
    """Returns the space that removing these frees. A copy's index is a hard link, and frees nothing by itself."""
    links_removed: Counter[tuple[int, int]] = Counter()
    freed = 0
    for path in paths:
        for file in path.iterdir() if path.is_dir() else [path]:
            stat = file.stat()
            inode = (stat.st_dev, stat.st_ino)
            links_removed[inode] += 1
            if links_removed[inode] == stat.st_nlink:
                freed += stat.st_size
    return freed


def remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
