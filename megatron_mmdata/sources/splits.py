"""Sorts a folder's files into splits as its maker meant: by its dataset card, or by its files' names.

The rules are those of `datasets`, and hold for a dataset from the Hub. `split_names` has those for any other folder.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError, RecipeError
from ..formats.records import ShardFile, suffix_of
from ..formats.table import is_named_as_prose
from ..recipe.schema import parse_yaml, suggestion
from ..recipe.sections import Source
from ..storage.files import read_file
from .files import MAX_MANIFEST_BYTES, Contents, NoFiles, parsing, shards_of
from .selection import select_as_datasets, select_by_name, select_data
from .split_names import has_held_out_word, has_training_split, plain_split

Splits = dict[str, list[str]]
"""Splits are lists of paths within a folder, by the name that the dataset gives each split."""
UNNAMED = ""
"""This is the name of the only split of a folder that names none."""


class NoDefaultPart(RecipeError):
    """A dataset has several configs or splits, and does not say which to train on."""

    def __init__(self, message: str, configs: Sequence[str] = (), paths: Sequence[str] = ()) -> None:
        """A source with these `configs`, or else with these `paths`, would read all the parts that are there."""
        super().__init__(message)
        self.configs = configs
        self.paths = paths


# Splits by the names of files

SPLIT_WORDS = {"train": "train|training", "valid": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
SHARDED_NAME = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
"""`push_to_hub` names files in this way."""
_SEPARATOR = "[-._ 0-9]"
_IN_FOLDER_NAME = {
    split: re.compile(f"(^|/|{_SEPARATOR})({words})({_SEPARATOR}[^/]*)?/") for split, words in SPLIT_WORDS.items()
}
_IN_FILE_NAME = {
    split: re.compile(f"(^|/|{_SEPARATOR})({words}){_SEPARATOR}[^/]*$") for split, words in SPLIT_WORDS.items()
}
_ANY_SPLIT_WORD = re.compile("train|val|dev|test")


def split_called(name: str) -> str | None:
    """Returns train, valid or test for a dataset's own name of a split, such as `dev`."""
    for split, words in SPLIT_WORDS.items():
        if re.fullmatch(words, name):
            return split
    return None


def sharded_splits(names: list[str]) -> Splits:
    """Returns the splits of the files that are named as `data/SPLIT-00000-of-00008.parquet`."""
    splits: Splits = {}
    for name in names:
        if match := SHARDED_NAME.fullmatch(name):
            splits.setdefault(match[1], []).append(name)
    return splits


def named_splits(names: list[str]) -> Splits:
    """Returns the splits that the names of folders give or, if those give none, the names of files."""
    candidates = list(filter(_ANY_SPLIT_WORD.search, names))  # one quick search spares most names the six others
    for patterns in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        splits = {split: list(filter(pattern.search, candidates)) for split, pattern in patterns.items()}
        if any(splits.values()):
            return {split: found for split, found in splits.items() if found}
    return {}


# The dataset card

Card = Mapping[str, Any]
"""A Card is the YAML at the top of a Hugging Face dataset's README, or one config within it."""
OPTION_BY_CARD_KEY = {"sep": "delimiter", "delimiter": "delimiter", "field": "records", "sample_by": "sample_by"}
UNSUPPORTED_CARD_KEYS = (
    *("filters", "columns", "header", "names", "column_names", "usecols", "skiprows", "skipfooter", "nrows"),
    *("quoting", "quotechar", "escapechar", "comment", "keep_linebreaks", "encoding"),
)
"""These keys change the rows, so a card that sets one to other than a default is refused."""
DEFAULT_CARD_VALUES = ("infer", "utf-8", "utf8", '"')


@dataclass(frozen=True)
class DatasetConfig:
    """A DatasetConfig is one of a card's `configs`, which says what files a dataset has and how to read them."""

    name: str = ""
    folder: str = ""
    """The folder within the dataset's, with a slash at its end unless it is empty."""
    patterns: dict[str, list[str]] = field(default_factory=dict)
    """The globs of each split. If there are none, the files' names decide."""
    options: dict[str, str] = field(default_factory=dict)

    def listed_splits(self, names: list[str]) -> Splits:
        """Returns those of the names that each split's globs match."""
        return {
            split: sorted({name for pattern in patterns for name in self.matches(pattern, names)})
            for split, patterns in self.patterns.items()
        }

    def matches(self, pattern: str, names: list[str]) -> list[str]:
        from fsspec.utils import glob_translate

        with parsing(f"The `data_files` of the config {self.name!r}"):
            return list(filter(re.compile(glob_translate(posixpath.normpath(self.folder + pattern))).match, names))

    def splits_by_rule(self, rule: Callable[[list[str]], Splits], names: list[str]) -> Splits:
        """Applies a rule to names inside the config's folder, so that the folder's own name plays no part."""
        splits = rule([name[len(self.folder) :] for name in names])
        return {split: [self.folder + name for name in found] for split, found in splits.items()}


def _read_card(folder: str, files: Collection[str]) -> Card | None:
    """Returns a folder's dataset card, or None if it has none."""
    card = None
    readme = f"{folder}/README.md"
    if readme in files:
        text = read_file(readme, MAX_MANIFEST_BYTES).decode("utf-8-sig", "replace")
        if header := re.match(r"\s*---\r?\n(.*?)^---", text, re.DOTALL | re.MULTILINE):
            card = {}
            if re.search("(?m)^configs:", header[1]):
                with parsing(readme):
                    card = dict(parse_yaml(header[1].encode()))
    standalone = f"{folder}/.huggingface.yaml"
    if standalone in files:
        with parsing(standalone):
            overrides = dict(parse_yaml(read_file(standalone, MAX_MANIFEST_BYTES)) or {})
        card = {**(card or {}), **overrides}
    return card


def _chosen_configs(folder: str, card: Card, wanted: tuple[str, ...], names: list[str]) -> list[DatasetConfig]:
    """Returns the configs that the source names, or else the default one, or the only one whose files are there."""
    with parsing(f"{folder}/README.md"):
        listed = {str(config["config_name"]): config for config in card.get("configs") or []}
    known = ", ".join(listed)
    for name in wanted:
        if name not in listed:
            remedy = f"{suggestion(name, listed)} It has: {known}." if listed else " Remove `config`."
            raise RecipeError(f"{folder} has no config {name!r} in its README.md.{remedy}")
    chosen = list(wanted)
    if listed and not wanted:
        chosen = [name for name in listed if len(listed) == 1 or name == "default" or listed[name].get("default")]
        if len(chosen) != 1:
            chosen = [name for name in listed if _is_fetched(folder, name, listed[name], names)]
        if len(chosen) != 1:
            message = f"{folder} has several configs, and no default. Name one or more with `config`: {known}."
            raise NoDefaultPart(message, configs=chosen)
    return [_parse_config(folder, name, listed[name]) for name in chosen]


def _is_fetched(folder: str, name: str, settings: Card, names: list[str]) -> bool:
    """Returns whether any of these names is a file of a config. Most people fetch only a part of a large dataset."""
    config = _parse_config(folder, name, {key: settings.get(key) for key in ("data_files", "data_dir")})
    if config.patterns:
        return any(config.listed_splits(names).values())
    return any(each.startswith(config.folder) for each in names)


def _parse_config(folder: str, name: str, settings: Card) -> DatasetConfig:
    for key in UNSUPPORTED_CARD_KEYS:
        if settings.get(key) and str(settings[key]).lower() not in DEFAULT_CARD_VALUES:
            raise DataError(
                f"{folder}/README.md sets `{key}` for the config {name!r}, which is not followed here. Save the rows "
                "with `load_dataset(...).save_to_disk(...)`, or name the files with a glob to read them as they are."
            )
    with parsing(f"{folder}/README.md"):
        # `data_files` may be a glob, a list of globs, a list of {split, path}, or a mapping from split to globs.
        data_files = settings.get("data_files") or {}
        if isinstance(data_files, list) and isinstance(data_files[0], Mapping):
            data_files = {entry["split"]: entry["path"] for entry in data_files}
        if not isinstance(data_files, Mapping):
            data_files = {"train": data_files}
        patterns = {
            str(split): [globs] if isinstance(globs, str) else list(globs) for split, globs in data_files.items()
        }

        options = {option: str(settings[key]) for key, option in OPTION_BY_CARD_KEY.items() if settings.get(key)}
        if options.get("sample_by") == "document":
            options["sample_by"] = "file"
        data_dir = posixpath.normpath(settings.get("data_dir") or ".")
        return DatasetConfig(name, "" if data_dir == "." else f"{data_dir}/", patterns, options)


# A whole folder


def sort_into_splits(
    folder: str,
    all_files: list[str],
    other_files: list[str],
    described: Contents,
    source: Source,
    *,
    may_be_from_hub: bool,
    gone: Collection[str],
) -> Contents:
    """Returns a folder's shards, each with the split that a manifest, a card or the rules of the Hub give it, if any.

    `described` is what manifests in subfolders list, and `other_files` are those of `all_files` that no manifest
    covers. `gone` are the names of shards that may be missing.
    """
    return _Folder(folder, set(all_files), other_files, described, source, may_be_from_hub, gone).sort()


class _Folder:
    """A _Folder holds the state of `sort_into_splits`. A name here is a path within the folder."""

    def __init__(
        self,
        path: str,
        all_files: set[str],
        other_files: list[str],
        described: Contents,
        source: Source,
        may_be_from_hub: bool,
        gone: Collection[str],
    ) -> None:
        self._path = path
        self._source = source
        self._other_files = other_files
        self._gone = gone
        self._described = {self._name_of(shard.path): shard for shard in described.shards if not shard.split}
        self._contents = Contents(
            [shard for shard in described.shards if shard.split], dict(described.passed_over), described.is_divided
        )

        card = _read_card(path, all_files)
        candidates, self._unread = select_by_name(path, other_files, as_datasets=True)
        self._file_names = [self._name_of(file) for file in candidates]
        self._names = [*self._file_names, *self._described]
        is_pushed = bool(self._names) and all(map(SHARDED_NAME.fullmatch, self._names))
        self._is_hub_dataset = may_be_from_hub and (card is not None or is_pushed or _is_hub_snapshot(path, all_files))
        self._configs = _chosen_configs(path, card or {}, source.config, self._names)

    def sort(self) -> Contents:
        if self._is_hub_dataset or self._configs:
            self._contents.passed_over.update(self._unread)
            for config in self._configs or [DatasetConfig()]:
                for split, names in self._as_our_splits(self._dataset_splits(config)).items():
                    self._add_shards(names, split, config)
        else:
            data, passed_over = select_data(self._path, self._other_files)
            self._contents.passed_over.update(passed_over)
            self._add_shards([*map(self._name_of, data), *self._described], None, DatasetConfig())
        self._contents.shards.sort(key=lambda shard: shard.path)
        return self._contents

    def _name_of(self, path: str) -> str:
        return path[len(self._path) + 1 :]

    def _paths_of(self, names: Collection[str]) -> list[str]:
        return [f"{self._path}/{name}" for name in names]

    def _dataset_splits(self, config: DatasetConfig) -> Splits:
        """Returns a config's data by the dataset's own names for its splits, and passes over the other files."""
        inside = [name for name in self._names if name.startswith(config.folder)]
        self._check_listed_files(config)
        splits = config.listed_splits(self._names) or config.splits_by_rule(sharded_splits, inside)
        if splits:
            data = set(self._data_among(_names_in(splits)))
            return {split: [name for name in names if name in data] for split, names in splits.items()}

        data_names = self._data_among(set(inside))
        splits = config.splits_by_rule(named_splits, data_names)
        in_a_split = _names_in(splits)
        # To `datasets`, `dog-training.jsonl` is a training split that pushes all other files out. That is not followed.
        own_names = [name[len(config.folder) :] for name in data_names]
        is_all_held_out = bool(splits) and all(plain_split(name) in ("valid", "test") for name in own_names)
        if not is_all_held_out and not ("train" in splits and has_training_split(own_names)):
            return {UNNAMED: data_names}
        left_out = [name for name in data_names if name not in in_a_split]
        self._contents.pass_over(self._paths_of(left_out), "its name puts it in none of the folder's splits")
        return splits

    def _check_listed_files(self, config: DatasetConfig) -> None:
        """Raises if a glob of the card for the split that is read matches nothing, as in half a download."""
        for split, patterns in config.patterns.items():
            if split_called(split) != (self._source.split or "train"):
                continue
            for pattern in patterns:
                if not config.matches(pattern, self._names) and not self._is_gone(config, pattern):
                    has_some = any(config.matches(other, self._names) for other in patterns)
                    raise (DataError if has_some else NoFiles)(
                        f"{self._path} lacks {config.folder}{pattern}, which its README.md lists for the split "
                        f"{split!r}. Fetch the rest or, to read only what is there, name the files with a glob."
                    )

    def _is_gone(self, config: DatasetConfig, pattern: str) -> bool:
        return posixpath.basename(pattern) in self._gone or bool(config.matches(pattern, list(self._gone)))

    def _data_among(self, listed: set[str]) -> list[str]:
        """Returns the sorted names of the data among those listed, and passes over all other files."""
        if self._configs:
            config_names = " or ".join(config.name for config in self._configs)
            reason = f"the dataset's card does not list it for the config {config_names}"
        else:
            reason = "it is not among the dataset's numbered files in data/"
        self._contents.pass_over(self._paths_of([name for name in self._names if name not in listed]), reason)

        files = self._paths_of([name for name in self._file_names if name in listed])
        data, passed_over = select_as_datasets(self._path, files)
        self._contents.passed_over.update(passed_over)
        return sorted([*map(self._name_of, data), *(name for name in self._described if name in listed)])

    def _as_our_splits(self, splits: Splits) -> dict[str | None, list[str]]:
        """Maps the dataset's splits to train, valid and test.

        None stands for files that nothing here gives a split, or that are of one kind and the source's to assign.
        """
        splits = {name: files for name, files in splits.items() if files}
        if not splits or UNNAMED in splits or (len(splits) == 1 and self._source.split):
            return {None: sorted(_names_in(splits))}
        if len(splits) == 1 and split_called(min(splits)) is None:
            return {"train": splits[min(splits)]}

        ours: dict[str | None, list[str]] = defaultdict(list)
        for name, files in splits.items():
            split = split_called(name)
            if split:
                ours[split] += files
            else:
                self._contents.pass_over(self._paths_of(files), f"it is in the split {name!r}")
        wanted = self._source.split or "train"
        if wanted not in ours and not all(map(split_called, splits)):
            first_files, *_ = splits.values()
            example = re.sub(r"-?\d{5}-of-.*", "-*", first_files[0])
            raise NoDefaultPart(
                f"{self._path} has the splits {', '.join(splits)}, and none is called {wanted}. Name the files of one "
                f"as `path`, such as {self._path}/{example}.",
                paths=self._paths_of_topics(),
            )
        return ours

    def _paths_of_topics(self) -> list[str]:
        """Returns the files and globs of all splits if those are topics, such as `math`, and none is held out."""
        paths: set[str] = set()
        for config in self._configs or [DatasetConfig()]:
            for split, names in self._dataset_splits(config).items():
                if has_held_out_word(split):
                    return []
                paths.update(re.sub(r"-\d{5}-of-[^/]*$", f"-?????-of-*{suffix_of(name)}", name) for name in names)
        return self._paths_of(sorted(paths))

    def _add_shards(self, names: list[str], split: str | None, config: DatasetConfig) -> None:
        shards: list[ShardFile] = [self._described[name] for name in names if name in self._described]
        shards += shards_of(self._paths_of([name for name in names if name not in self._described]))
        for shard in shards:
            options = config.options
            if self._is_hub_dataset and is_named_as_prose(shard.path):
                options = {"sample_by": "line", **options}  # the default of `datasets`
            self._contents.shards.append(shard.with_options(options)._replace(split=split))


def _names_in(splits: Splits) -> set[str]:
    return {name for names in splits.values() for name in names}


def _is_hub_snapshot(folder: str, files: set[str]) -> bool:
    """Returns whether the folder is on the Hub, in the Hub's cache, or was downloaded by `huggingface_hub`."""
    if re.search(r"^hf://|/datasets--[^/]*/snapshots/", folder):
        return True
    return f"{folder}/.cache/" in files and os.path.isdir(f"{folder}/.cache/huggingface")
