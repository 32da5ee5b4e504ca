"""This module finds the files in some stores that none of the given sources uses."""

import re
import time
from collections.abc import Iterable

from ..errors import Unreachable
from ..storage.files import exists
from ..storage.retry import impatient
from ..storage.store import Store, StoredFile
from ..storage.urls import is_url
from .manifest import Manifest, parse_manifest
from .shards import FileShards, Shards
from .units import Units

EARLIER_SUFFIXES = "receipt|files|shards|parts/[-\\d]+\\.part"
OUR_FILE_NAME = re.compile(
    rf"[0-9a-f]{{32}}[-.\w]*\.(index|filter|ids|entry|manifest|names|listing|hub|rows|lock|partial|{EARLIER_SUFFIXES})"
)
"""Only such files are ever pruned, since `index_dir` may hold other things too."""
UNFINISHED_SUFFIXES = (".lock", ".partial", ".part")
ABANDONED_SECONDS = 3600


class _Used:
    """_Used collects what is needed of a store."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.manifests: set[str] = set()
        self.prefixes: set[str] = set()
        """The side files of a unit, and the row counts of a source, start with one of these and a dash."""

    def add_source(self, units: Units) -> None:
        self.manifests.update(units.stored_names())
        self.names.update(units.entries.index_names())
        for manifest in units.manifests():  # A resume may need a shard that `exclude` names, and that is gone.
            for number in range(len(manifest.contents.shards), len(manifest.units.files)):
                self._add_file(manifest, number)
        if units.encoder.source.where or units.id_fields:
            self.names.update(name for number in range(len(units.list)) for name in units.side_files(number))

    def add_manifest(self, name: str, manifest: Manifest) -> None:
        self.manifests.add(name)
        for number in range(len(manifest.units.files)):
            self._add_file(manifest, number)

    def _add_file(self, manifest: Manifest, file_number: int) -> None:
        for part, number in enumerate(manifest.units.units_of(file_number)):
            if entry := manifest.entries.get(number):
                self.names.add(entry.index_name)
                self.prefixes.add(manifest.units.files[file_number].unit_key(part))

    def has(self, file: StoredFile) -> bool:
        if file.name.endswith(UNFINISHED_SUFFIXES):  # Another job may be at work on it.
            return time.time() - file.modified < ABANDONED_SECONDS
        if file.name.endswith(".names"):
            return any(name.startswith(file.name.partition("-")[0]) for name in self.manifests)
        if file.name.endswith(".entry"):  # The manifests hold them all.
            return False
        return file.name in self.names or file.name in self.manifests or file.name.partition("-")[0] in self.prefixes


def unused_files(sources: Iterable[Shards]) -> list[tuple[Store, StoredFile]]:
    """Returns our files in the sources' stores that none of the sources uses, each with its store.

    The sources must have been indexed whole. Whatever is the only copy of some other corpus is kept too.
    """
    used = _Used()
    stores: dict[str, Store] = {}
    for shards in sources:
        used.prefixes.add(shards.key)
        if isinstance(shards, FileShards):
            used.add_source(shards.units)
            # Of a store's places, the user's cache also serves all other recipes, so it counts only if it is written.
            store = shards.store
            if store.is_writable():
                place = store.places[0] if store.is_remote else str(store.work_folder())
                stores[place] = Store([place])

    files = [
        (store, file)
        for _, store in sorted(stores.items())
        for file in sorted(store.files())
        if OUR_FILE_NAME.fullmatch(file.name)
    ]
    for store, file in files:
        manifest = parse_manifest(store.read(file.name)) if file.name.endswith(".manifest") else None
        if manifest and manifest.stands_alone and _has_lost_its_files(manifest):
            used.add_manifest(file.name, manifest)
    return [(store, file) for store, file in files if not used.has(file)]


def _has_lost_its_files(manifest: Manifest) -> bool:
    """Returns whether this machine can find none of the files that a manifest lists."""
    paths = [shard.path for shard in manifest.contents.shards]
    if any(map(is_url, paths)):
        paths = [paths[0], paths[-1]]
    try:
        with impatient():
            return not any(map(exists, paths))
    except Unreachable:
        return True
