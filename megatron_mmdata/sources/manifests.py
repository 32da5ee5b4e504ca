"""Folders that another tool describes, such as a saved dataset, a Delta table, or a set of Energon, MDS or Cosmos.

A kind of manifest is one function that returns a folder's shards, and one line of MANIFESTS at the end of this file.
"""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

import pyarrow.parquet as pq

from ..errors import DataError, shown
from ..formats.parquet import NAMES_BY_ID
from ..formats.records import FIELD_OPTION, ShardFile, suffix_of
from ..recipe.schema import parse_yaml
from ..storage.files import exists, open_file, read_file
from ..storage.urls import file_name, is_url
from .downloads import IsGone
from .files import MAX_MANIFEST_BYTES, Contents, NoFiles, expand_braces, files_below, parsing
from .selection import select_by_name
from .splits import split_called

MAX_TABLE_LOG_BYTES = 1 << 30
MAX_ENERGON_NAMES = 1 << 22
KNOWN_DELTA_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "deletionVectors", "columnMapping", "variantType"}
"""These features either change nothing for us, or are refused where a table really uses them."""
MANIFESTS_BY_SHARD_SUFFIX = {
    ".parquet": (f"_delta_log/{0:020}.json", "_delta_log/_last_checkpoint"),
    ".arrow": ("state.json",),
    ".tar": (".nv-meta/split.yaml",),
}
"""A folder with one of these manifests may hold outdated or held-out shards, which a glob would match."""
KEY_BY_ENERGON_FIELD = {
    **{kind: kind for kind in ("image", "video", "audio")},
    **dict.fromkeys(["caption", "text", "label_name"], "text"),
    "context": "prompt",
    "answers": "completion",
}
ENERGON_FIELDS_NOT_TRAINED = re.compile(r"label|answer_weights|(block|lines|words|chars)_\w+")
UNKNOWN_FIELDS = "unknown_fields"
"""This option of a shard says what in its manifest chooses the fields in a way that cannot be followed."""

Document = dict[str, Any]
"""A Document is another tool's JSON or YAML. It is read inside `parsing`, which reports any that is malformed."""
ListShards = Callable[[str, list[str]], list[ShardFile] | None]
"""Given a folder and all the files below it, it returns the shards, or None if the folder is not of its kind."""


class Manifest(NamedTuple):
    """A Manifest is one kind of description of a folder."""

    marker: str
    """A regular expression, with no groups, for a path within the folder that shows it to be of this kind."""
    name: str
    """What messages call the manifest. It completes "... does not list it"."""
    list_shards: ListShards


class Described(NamedTuple):
    """Described is what the manifests in a folder and below it say."""

    contents: Contents
    other_files: list[str]
    """The files that lie outside the described folders."""
    is_whole: bool
    """Whether the folder itself has a manifest, which then covers everything in it."""


# Following manifests


def described_folders(folder: str, files: list[str], is_gone: IsGone) -> Described:
    """Follows the manifests in a folder and below it. `files` are all the files there."""
    marked = _marked_folders(folder, files)
    files_by_folder: dict[str, list[str]] = {parent: [] for parent, _ in marked}
    if marked:
        for path in files:
            for parent in _parents(path, folder):
                if parent in files_by_folder:
                    files_by_folder[parent].append(path)

    contents = Contents()
    covered: set[str] = set()
    for parent, manifest in marked:
        own_files = files_by_folder[parent]
        if own_files[0] in covered:
            continue
        found = _follow(manifest, parent, own_files, is_gone)
        if found is None:
            continue
        if parent == folder:
            return Described(found, [], is_whole=True)
        contents.add(found)
        covered.update(own_files)
    return Described(contents, [path for path in files if path not in covered], is_whole=False)


def described_file(path: str, media_root: str | None, is_gone: IsGone) -> list[ShardFile] | None:
    """Returns the shards that a path lists if it is itself a manifest, and else None."""
    if not file_name(path).lower().endswith(".json") or "*" in path or not _is_wdinfo(path):
        return None
    with parsing(path):
        return [shard for shard in wdinfo_shards(path, media_root) if not is_gone(shard.path) or exists(shard.path)]


def follow_manifest_above(folder: str, contents: Contents, *, is_glob: bool) -> None:
    """Applies a manifest to the shards of a glob or of a partition, which are only some of those that it describes.

    The files that a Delta table or a saved dataset no longer lists are passed over, and Energon's tars get their
    splits, exclusions and fields. `folder` is the partition, or the fixed start of the glob, which may be the table.
    """
    table = re.sub(r"(/[^/]*=[^/]*)+$", "", folder)
    if not contents.shards or (table == folder and not is_glob):
        return
    manifests = MANIFESTS_BY_SHARD_SUFFIX.get(suffix_of(contents.shards[0].path), ())
    if not any(exists(f"{table}/{name}") for name in manifests):
        return
    described = described_folders(table, files_below(table), is_gone=lambda _: True)
    if not described.is_whole:
        return
    listed = {shard.path: shard for shard in described.contents.shards}
    outdated = {} if described.contents.is_divided else described.contents.passed_over
    kept = []
    for shard in contents.shards:
        if shard.path in outdated and shard.path not in listed:
            contents.passed_over[shard.path] = outdated[shard.path]
        elif not shard.path.startswith(f"{table}/_delta_log/"):  # Delta's checkpoints are Parquet too
            kept.append(listed.get(shard.path, shard))
    contents.shards = kept


def _marked_folders(top: str, files: list[str]) -> list[tuple[str, Manifest]]:
    """Returns each folder that has a marker, before the folders in it, and with its manifests in the table's order."""
    marked = set()
    for path in files:
        match = _ANY_MARKER.fullmatch(path)
        if match and match.lastindex and len(match["folder"]) >= len(top):
            marked.add((match["folder"], match.lastindex - _FIRST_MARKER_GROUP))
    return [(folder, MANIFESTS[number]) for folder, number in sorted(marked)]


def _parents(path: str, top: str) -> Iterator[str]:
    """Yields the folders above a path, up to and including `top`."""
    parent = path.rpartition("/")[0]
    while parent and len(parent) >= len(top):
        yield parent
        parent = parent.rpartition("/")[0]


def _follow(manifest: Manifest, folder: str, files: list[str], is_gone: IsGone) -> Contents | None:
    """Returns the shards that a manifest lists, and passes over the files that look like data but are not listed."""
    with parsing(f"{folder}: {manifest.name}"):
        shards = manifest.list_shards(folder, files)
    if shards is None:
        return None
    is_divided = any(shard.split for shard in shards)
    shards = _present_shards(shards, f"{folder}: {manifest.name}", folder, set(files), is_gone)
    used = {path for shard in shards for path in shard.all_paths()}
    used_suffixes = {suffix_of(path) for path in used}
    used_stems = {path.partition(".mds")[0] for path in used}  # MDS keeps a shard both compressed and not
    ordinary = [path for path in files if not _ANY_MARKER.fullmatch(path) and "/_delta_log/" not in path]

    unused_data = select_by_name(folder, [path for path in ordinary if path not in used], as_datasets=False).data
    unlisted = [path for path in unused_data if suffix_of(path) != ".json" and not path.endswith(".tar.idx")]
    unlisted += [path for path in ordinary if suffix_of(path) in used_suffixes]
    unlisted = [path for path in unlisted if path.partition(".mds")[0] not in used_stems]

    contents = Contents(shards, is_divided=is_divided)
    contents.pass_over(unlisted, f"{manifest.name} does not list it")
    return contents


def _present_shards(
    shards: list[ShardFile], what: str, folder: str, files: set[str], is_gone: IsGone
) -> list[ShardFile]:
    """Checks that the shards which a manifest lists lie in its folder, and are all there unless they are excluded."""
    present = []
    lost = []
    for shard in shards:
        _check_inside(folder, shard.all_paths(), what)
        missing = [path for path in shard.all_paths() if path not in files and not _is_unlisted(path)]
        if not missing:
            present.append(shard)
        elif not is_gone(shard.path):
            lost.append(missing[0])
    if lost:  # if none is left, the index may stand in for them
        error = DataError if present else NoFiles
        raise error(f"{what} lists {lost[0]}, which is missing. Fetch it, or add it to `exclude`.")
    return present


def _is_unlisted(path: str) -> bool:
    """Returns whether a file is there although a listing lacks it, as one in a hidden folder does."""
    return ("/." in path or not is_url(path)) and exists(path)


def _is_inside(folder: str, path: str) -> bool:
    """Returns whether a path stays below a folder, even if a server decodes it. The folder's own links are followed."""
    below = unquote(path.removeprefix(f"{folder}/")).replace("\\", "/")
    return (
        path.startswith(f"{folder}/")
        and not below.startswith("/")
        and not is_url(below)
        and ".." not in below.split("/")
    )


def _check_inside(folder: str, paths: list[str], what: str) -> None:
    for path in paths:
        if not _is_inside(folder, path):
            raise DataError(
                f"{what} names {shown(path.removeprefix(f'{folder}/'))}, which is outside its folder. If you trust it, "
                "name those files in `path` yourself."
            )


def _load(path: str) -> Document:
    content = read_file(path, MAX_MANIFEST_BYTES)
    return json.loads(content) if path.lower().endswith(".json") else parse_yaml(content)


def _load_if_it_has(path: str, key: str) -> Document | None:
    """Loads a JSON file only if it starts with this key, since a file with so common a name may as well be data."""
    with open_file(path) as file:
        head = file.read(512)
    if re.match(rb'[^\[]{0,200}"%s"\s*:' % key.encode(), head):
        return _load(path)
    return None


def _refuse(folder: str, what: str) -> NoReturn:
    raise DataError(
        f"{folder} is {what}, so its files are not simply its rows. Write the rows out as Parquet or, if none was "
        "ever deleted or replaced, name its files with a glob."
    )


def _unsupported(what: str) -> ListShards:
    """Returns the function for a kind of folder that is recognised only to be refused."""
    return lambda folder, files: _refuse(folder, what)


# Hugging Face's `save_to_disk`


def _saved_dataset(folder: str, files: list[str]) -> list[ShardFile] | None:
    """Lists the Arrow files of a saved `Dataset`."""
    state = _load_if_it_has(f"{folder}/state.json", "_data_files")
    if state is None:
        return None
    return [ShardFile(f"{folder}/{entry['filename']}") for entry in state["_data_files"]]


def _dataset_dict(folder: str, files: list[str]) -> list[ShardFile]:
    """Lists a saved `DatasetDict`, which has a saved dataset for each split."""
    splits = {name: split_called(name) for name in _load(f"{folder}/dataset_dict.json")["splits"]}
    unknown = [name for name, split in splits.items() if split is None]
    if unknown and "train" not in splits.values():
        raise DataError(
            f"{folder} has the splits {', '.join(splits)}, and none is called train. Name the folder of one as `path`, "
            f"such as {folder}/{unknown[0]}."
        )
    shards = []
    for name, split in splits.items():
        if split:
            shards += [shard._replace(split=split) for shard in _saved_dataset(f"{folder}/{name}", files) or []]
    return shards


# Mosaic, Energon and Cosmos


def _mds(folder: str, files: list[str]) -> list[ShardFile] | None:
    """Lists the shards of an MDS index.json, each in its uncompressed form if that is there."""
    path = f"{folder}/index.json"
    index = _load_if_it_has(path, "shards") or _load_if_it_has(path, "chunks")
    if not index:
        return None
    if "chunks" in index:
        raise DataError(f"{folder} is a LitData set, which cannot be read. Write its rows out as Parquet.")
    if not all(isinstance(entry, dict) and "format" in entry for entry in index["shards"]):
        return None
    present = set(files)
    shards = []
    for entry in index["shards"]:
        forms = [f"{folder}/{entry[key]['basename']}" for key in ("raw_data", "zip_data") if entry.get(key)]
        shard_path = forms[0] if forms[0] in present else forms[-1]
        if entry["format"] != "mds" or suffix_of(shard_path) != ".mds":
            raise DataError(
                f"{shard_path} cannot be read. Write the set again with `MDSWriter`, compressed with zstd, gz, "
                "bz2 or not at all. If its shards are JSON or CSV, name them with a glob."
            )
        shards.append(ShardFile(shard_path))
    return shards


def _energon(folder: str, files: list[str]) -> list[ShardFile] | None:
    """Lists the tars of Energon's split.yaml with their splits, and without what it excludes."""
    path = f"{folder}/.nv-meta/split.yaml"
    if not exists(path):
        return None
    description = _load(path)
    names_by_split = {}
    for part, patterns in description["split_parts"].items():
        if split := split_called(part):
            names_by_split[split] = _expand_all(patterns)

    excluded = set(_expand_all(description.get("exclude")))  # each is a shard, or a shard and a sample's key
    excluded_keys = defaultdict(list)
    for entry in sorted(excluded):
        stem, has_key, key = entry.partition(".tar/")
        if has_key:
            excluded_keys[f"{stem}.tar"].append(key)
    options = _energon_fields(folder)
    return [
        ShardFile(f"{folder}/{name}", excluded=tuple(excluded_keys[name]), split=split).with_options(options)
        for split, names in names_by_split.items()
        for name in names
        if name not in excluded
    ]


def _energon_fields(folder: str) -> dict[str, str]:
    """Returns the options that say which members of a sample Energon's dataset.yaml takes for what."""
    path = f"{folder}/.nv-meta/dataset.yaml"
    description = (_load(path) if exists(path) else None) or {}
    if description.get("sample_loader"):
        return {UNKNOWN_FIELDS: f"the `sample_loader` of {path}"}
    field_map = description.get("field_map") or {}
    options = {}
    for field, members in field_map.items():
        if field in KEY_BY_ENERGON_FIELD:
            # Energon writes `json[caption],txt` where a recipe has `json.caption;txt`.
            name = members.replace(",", ";").replace("[", ".").replace("]", "")
            options[FIELD_OPTION + KEY_BY_ENERGON_FIELD[field]] = name
        elif not ENERGON_FIELDS_NOT_TRAINED.fullmatch(field):
            options[UNKNOWN_FIELDS] = f"{shown(field)} in the `field_map` of {path}"
    if "context" in field_map and "answers" not in field_map:
        options[UNKNOWN_FIELDS] = f"the `field_map` of {path}, which has no `answers`,"
    return options


def _expand_all(patterns: list[str] | None) -> list[str]:
    names: list[str] = []
    for pattern in patterns or []:
        names += expand_braces(pattern)
        if len(names) > MAX_ENERGON_NAMES:
            raise ValueError(f"it has more than the limit of {MAX_ENERGON_NAMES:,} names in one list")
    return names


def _cosmos(folder: str, files: list[str]) -> list[ShardFile]:
    return wdinfo_shards(f"{folder}/wdinfo.json")


def wdinfo_shards(path: str, trusted_root: str | None = None) -> list[ShardFile]:
    """Lists the shards of Cosmos's wdinfo.json.

    Each of its `data_keys` is a folder below `root`, with one tar for each name in `data_list`. That root must lie in
    the file's own folder, unless the user has given another.
    """
    description = _load(path)
    fields = description.get("data_keys") or []
    names = description["data_list"]
    first_tar = posixpath.join(*fields[:1], names[0])
    root = trusted_root or _wdinfo_root(path, description.get("root") or ".", first_tar)
    shards = []
    for name in names:
        tars = tuple((field, f"{root}/{field}/{name}") for field in fields)
        shards.append(ShardFile(tars[0][1] if tars else f"{root}/{name}", tars))
        _check_inside(root, shards[-1].all_paths(), path)
    return shards


def _wdinfo_root(path: str, written_root: str, first_tar: str) -> str:
    """Returns the folder that holds the tars. The set may have been moved since it was described."""
    folder = posixpath.dirname(path) or "."
    bucket = "/".join(folder.split("/")[:3]) if is_url(folder) else ""
    relative = posixpath.normpath(written_root)
    written = [folder if relative == "." else f"{folder}/{relative}", f"{bucket}/{relative.lstrip('/')}"]
    if is_url(written_root):
        written = [written_root.rstrip("/")]
    inside = [root for root in written if root == folder or _is_inside(folder, root)]
    for root in [*inside, folder]:
        _check_inside(root, [f"{root}/{first_tar}"], path)
        if exists(f"{root}/{first_tar}"):
            return root
    raise DataError(
        f"{path} has the root {shown(written_root)}, and its folder lacks {shown(first_tar)}. If the tars lie "
        "elsewhere, name this file as `path`, and their root as `media_root`."
    )


def _is_wdinfo(path: str) -> bool:
    """Returns whether a .json file is one object with a `data_list`, and not JSON Lines that have such a field."""
    if not is_url(path) and not os.path.isfile(path):
        return False
    with open_file(path) as file:
        head = file.read(1 << 16).lstrip(b"\xef\xbb\xbf \r\n\t")
    return head.startswith(b"{") and b'"data_list"' in head and b'\n{"' not in head


# Tables whose folders keep the files of deleted and replaced rows, so that only the log says which files count


def _delta(folder: str, files: list[str]) -> list[ShardFile]:
    """Replays the log of a Delta table, and lists the files that are left."""
    has_deletion_vector: dict[str, bool] = {}  # of each live file, by its name
    log = [path for path in files if posixpath.dirname(path).endswith("/_delta_log")]
    for action in _delta_actions(folder, log):
        if added := action.get("add"):
            has_deletion_vector[unquote(added["path"])] = bool(added.get("deletionVector"))
        if removed := action.get("remove"):
            # A commit that changes a file's deletion vector adds and removes that file, in either order.
            name = unquote(removed["path"])
            if has_deletion_vector.get(name) == bool(removed.get("deletionVector")):
                del has_deletion_vector[name]
        _check_delta_features(folder, action)
    if any(has_deletion_vector.values()):
        _refuse_delta(folder, "deletion vectors")
    names = sorted(has_deletion_vector)
    if any("://" in name or name.startswith("/") for name in names):
        _refuse_delta(folder, "files in other folders")
    return [ShardFile(f"{folder}/{name}") for name in names]


def _check_delta_features(folder: str, action: Document) -> None:
    protocol = action.get("protocol") or {}
    unknown = set(protocol.get("readerFeatures") or ()) - KNOWN_DELTA_FEATURES
    if unknown:
        _refuse_delta(folder, min(unknown))
    metadata = action.get("metaData") or {}
    settings = dict(metadata.get("configuration") or {})  # a checkpoint has it as a list of pairs
    if settings.get("delta.columnMapping.mode", "none") != "none":
        _refuse_delta(folder, "column mapping")


def _refuse_delta(folder: str, feature: str) -> NoReturn:
    raise DataError(f"{folder} is a Delta table with {feature}, which cannot be followed. Write it out as Parquet.")


def _delta_actions(folder: str, log: list[str]) -> Iterator[Document]:
    """Yields the actions of the last complete checkpoint, and of each commit after it."""
    checkpoint_version, checkpoint_files = _last_delta_checkpoint(log)
    for path in checkpoint_files:
        with open_file(path) as file:
            for batch in pq.ParquetFile(file).iter_batches(1024, columns=["add", "metaData", "protocol"]):
                yield from batch.to_pylist()

    commits = {}
    for path in log:
        if match := re.search(r"/(\d{20})\.json$", path):
            commits[int(match[1])] = path
    for version in range(checkpoint_version + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise DataError(f"The log of the Delta table {folder} lacks version {version}. Copy all of _delta_log.")
        for line in read_file(commits[version], MAX_TABLE_LOG_BYTES).splitlines():
            if line.strip():
                yield json.loads(line)


def _last_delta_checkpoint(log: list[str]) -> tuple[int, list[str]]:
    """Returns the version and the files of the last checkpoint whose parts are all there, or -1 and no files."""
    checkpoints = defaultdict(list)
    for path in log:
        if match := re.search(r"/(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet$", path):
            version = int(match[1])
            part_count = int(match[2] or 1)
            checkpoints[version, part_count].append(path)
    for (version, part_count), paths in sorted(checkpoints.items(), reverse=True):
        if len(paths) == part_count:
            return version, paths
    return -1, []


def _iceberg(folder: str, files: list[str]) -> list[ShardFile]:
    """Lists an Iceberg table's files if all of them count.

    Its lists of files are in Avro, which is not read. The totals of its current snapshot are enough to tell.
    """
    versions = [path for path in files if path.endswith(".metadata.json")]
    newest = max(versions, key=lambda path: int(re.findall(r"\d+", posixpath.basename(path))[0]))
    table = json.loads(read_file(newest, MAX_TABLE_LOG_BYTES))
    current = [each for each in table.get("snapshots", ()) if each["snapshot-id"] == table["current-snapshot-id"]]
    totals = current[0]["summary"] if current else {}
    data = sorted(path for path in files if path.endswith(".parquet"))
    if int(totals.get("total-delete-files", 0)) or int(totals.get("total-data-files", -1)) != len(data):
        _refuse(folder, "an Iceberg table in which rows have been deleted or rewritten")
    options = _iceberg_names(folder, table)
    return [ShardFile(path).with_options(options) for path in data]


def _iceberg_names(folder: str, table: Document) -> dict[str, str]:
    """Returns the option with the columns' present names. Iceberg knows a column by its id, and rewrites no file."""
    schemas = table.get("schemas") or [table.get("schema")]
    current = next((each for each in schemas if each and each.get("schema-id") == table.get("current-schema-id")), None)
    current = current or schemas[-1]
    if not current:
        return {}
    inner_names = dict(_inner_names(current["fields"]))
    for schema in schemas:
        if any(inner_names.get(number, name) != name for number, name in _inner_names(schema["fields"])):
            _refuse(folder, "an Iceberg table in which a field within a column has been renamed")
    return {NAMES_BY_ID: json.dumps({field["id"]: field["name"] for field in current["fields"]})}


def _inner_names(part: object, depth: int = 0) -> Iterator[tuple[int, str]]:
    """Yields the id and the name of each field that lies within a column."""
    if isinstance(part, list):
        for item in part:
            yield from _inner_names(item, depth)
    elif isinstance(part, dict):
        if depth and "name" in part:
            yield part["id"], part["name"]
        yield from _inner_names(list(part.values()), depth + 1)


MANIFESTS = (
    Manifest(r"\.nv-meta/", "Energon's split.yaml", _energon),
    Manifest(r"dataset_dict\.json", "its dataset_dict.json", _dataset_dict),
    Manifest(r"wdinfo\.json", "its wdinfo.json", _cosmos),
    Manifest(r"state\.json", "its state.json", _saved_dataset),
    Manifest(r"index\.json", "its index.json", _mds),
    Manifest(r"_delta_log/[^/]+", "the Delta table's log", _delta),
    Manifest(r"metadata/[^/]+\.metadata\.json", "the Iceberg table", _iceberg),
    Manifest(r"\.hoodie/", "the Hudi table", _unsupported("a Hudi table")),
    Manifest(r"_spark_metadata/[^/]+", "Spark's log", _unsupported("the output of a Spark stream, with a log")),
    Manifest(r"_versions/[^/]+\.manifest", "the Lance table", _unsupported("a Lance table")),
)
"""The first of these that a folder has is followed."""

# One expression tests a path against all the markers, since a folder may have millions of files.
_MARKER_GROUPS = "|".join(f"({manifest.marker})" for manifest in MANIFESTS)
_ANY_MARKER = re.compile(f"(?P<folder>.*)/(?:{_MARKER_GROUPS})", re.DOTALL)
_FIRST_MARKER_GROUP = 2
