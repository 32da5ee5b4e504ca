"""Tells from the names of files and folders which of them are held out, where no card or manifest says so.

A name is plain if it has nothing but a split's word, numbers and filler, as `test-00001.jsonl` and `split=test` have.
Among other words, `test` may be a split or a topic, and then the neighbouring names decide, or else the user must.
"""

import fnmatch
import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import RecipeError
from ..formats.records import ShardFile, suffix_of
from ..formats.table import FORMAT_BY_SUFFIX
from ..recipe.sections import Source

SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "heldout"], "valid"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "devtest"], "test"),
}
TOPIC_WORDS = {"training", "dev", "testing", "evaluation"}
"""Among other words these are usually a topic, as in `web-dev` and `dog-training`."""
FILLER_WORDS = {"data", "dataset", "set", "split", "subset", "part", "shard", "chunk", "of", "text", "document"}
MIN_TOPICS = 3
"""Beside so many other names, even a lone `dev` or `testing` may be one more topic."""
MAX_REMEMBERED_NAMES = 1024

_MAY_HAVE_WORD = re.compile("train|val|dev|test|h[eo]ld", re.IGNORECASE)
_NUMBERING = re.compile(r"-\d+-of-\d+.*")
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_JOINED_FILLER = re.compile(f"(?<![a-z])({'|'.join(SPLIT_BY_WORD)})(set|data)(?![a-z])")
_HELD_OUT = re.compile(r"h[eo]ld[-_ ]?out")


class _Mark(NamedTuple):
    """A _Mark is a split's word in the name of one file or folder."""

    word: str
    folder: str
    """The folder that the file or folder lies in."""
    other_words: tuple[str, ...]
    is_dotted: bool
    """Whether the word stands between dots, as in `wiki.test.txt`."""

    @property
    def split(self) -> str:
        return SPLIT_BY_WORD[self.word]

    @property
    def is_plain(self) -> bool:
        return not self.other_words or (self.is_dotted and self.word not in TOPIC_WORDS)


def plain_split(name: str) -> str | None:
    """Returns the split that a path plainly names, whatever lies beside it."""
    return next((mark.split for mark in _marks_of(name) if mark.is_plain), None)


def has_held_out_word(path: str) -> bool:
    """Returns whether a path or a glob has a word of a held-out split, as `*/test-*.parquet` has."""
    return any(SPLIT_BY_WORD.get(word, "train") != "train" for word in _words_of(path))


def has_training_split(names: list[str]) -> bool:
    """Returns whether any of these names stands for a training split, and not for a topic such as `dog-training`."""
    return "train" in _Names(names).splits.values()


def with_named_splits(root: str, shards: list[ShardFile], source: Source, pattern: str = "") -> list[ShardFile]:
    """Gives the shards that have no split the one that their names below `root` stand for.

    A source's own `split` overrules the names, unless they give both a training split and a held-out one. A glob
    overrules the names that its `pattern` spells out.
    """
    name_by_path = {shard.path: shard.path[len(root) + 1 :] for shard in shards if _may_be_marked(shard)}
    names = _Names(list(name_by_path.values()), asked_for=list(filter(has_held_out_word, pattern.split("/"))))
    held_out = {name for name, split in names.splits.items() if split != "train"}
    start = f"Source {source.name!r}: {root}"
    if source.split:
        if not held_out or len(held_out) == len(names.splits):
            return shards
    elif names.doubtful:
        raise RecipeError(
            f"{start}/{min(names.doubtful)} may be held-out data, by its name. If it is, name it in a source with "
            "`split: valid` or `split: test`. If it is not, give this source `split: train`."
        )
    elif len(held_out) == len(shards) > 0:
        split = names.splits[min(held_out)]
        raise RecipeError(
            f"{start} has only held-out files, such as {min(held_out)}. Give the source `split: {split}` or, to train "
            "on them, `split: train`."
        )
    elif strays := names.beside_splits():
        raise RecipeError(
            f"{start}/{min(strays)} lies beside a training split and a held-out one, and may hold the rows of both. "
            "Leave it out of `path` or, to train on it too, give the source `split: train`."
        )
    if not held_out:
        return shards
    return [
        shard if shard.split else shard._replace(split=names.splits.get(name_by_path.get(shard.path, ""), "train"))
        for shard in shards
    ]


def splits_of_paths(folder: str, paths: list[str]) -> dict[str, str]:
    """Returns the split of each of some files and folders, by their names below `folder`, as a glob would give it."""
    name_by_path = {path: path[len(folder) + 1 :] + ("/data" if os.path.isdir(path) else "") for path in paths}
    names = _Names([name for name in name_by_path.values() if _may_be_marked(ShardFile(name))])
    for path, name in name_by_path.items():
        if name in names.doubtful and suffix_of(name):
            raise RecipeError(
                f"{path} may be held-out data, by its name. Leave it out here, and then give it a source of its own, "
                "with `split: train`, `valid` or `test`."
            )
    return {path: names.splits.get(name, "train") for path, name in name_by_path.items()}


def _may_be_marked(shard: ShardFile) -> bool:
    """In a tree of source code or of Markdown, a folder `test` is no split."""
    suffix = suffix_of(shard.path)
    return not shard.split and suffix != ".md" and (not suffix or suffix in FORMAT_BY_SUFFIX)


class _Names:
    """_Names are the paths of a folder's data, judged together."""

    def __init__(self, names: list[str], asked_for: Sequence[str] = ()) -> None:
        self.splits: dict[str, str] = {}
        self.doubtful: list[str] = []
        self._names = names
        self._folders_by_split: dict[str, set[str]] = defaultdict(set)

        candidates = filter(_MAY_HAVE_WORD.search, names)
        marks_by_name = {name: marks for name in candidates if (marks := _marks_of(name, asked_for))}
        all_marks = {mark for marks in marks_by_name.values() for mark in marks}
        training = [mark for mark in all_marks if mark.split == "train"]
        self._trained_twins = {(mark.folder, mark.other_words) for mark in training}
        self._held_out_twins = {(mark.folder, mark.other_words) for mark in all_marks if mark.split != "train"}
        self._training_folders = {mark.folder for mark in training if self._is_certain(mark)}
        self._words_in = _words_by_folder(names) if self._held_out_twins else {}
        for name, marks in marks_by_name.items():
            self._judge(name, marks)

    def beside_splits(self) -> list[str]:
        """Returns the names with no split that lie in a folder which has a training split and a held-out one."""
        held_out = self._folders_by_split["valid"] | self._folders_by_split["test"]
        divided = self._folders_by_split["train"] & held_out
        if not divided:
            return []
        unmarked = (name for name in self._names if name not in self.splits)
        return [name for name in unmarked if any(folder in divided for folder, _ in _components(name))]

    def _judge(self, name: str, marks: list[_Mark]) -> None:
        certain = [mark for mark in marks if self._is_certain(mark)]
        is_trained = {mark.split == "train" for mark in certain}
        if len(is_trained) > 1:  # as in train/test.jsonl
            self.doubtful.append(name)
        elif certain:
            self.splits[name] = certain[0].split
            self._folders_by_split[certain[0].split].add(certain[0].folder)
        elif any(map(self._is_doubtful, marks)):
            self.doubtful.append(name)

    def _is_certain(self, mark: _Mark) -> bool:
        twin = (mark.folder, mark.other_words)
        is_topic_word = mark.word in TOPIC_WORDS
        if mark.split == "train":
            is_beside_held_out = any(folder == mark.folder for folder, _ in self._held_out_twins)
            return mark.is_plain or twin in self._held_out_twins or (not is_topic_word and is_beside_held_out)
        if twin in self._trained_twins:
            return True
        has_training = mark.folder in self._training_folders
        if is_topic_word:
            return mark.is_plain and (has_training or len(self._words_in[mark.folder]) <= MIN_TOPICS)
        return mark.is_plain or has_training or mark.other_words in self._words_in[mark.folder]

    def _is_doubtful(self, mark: _Mark) -> bool:
        if mark.split == "train":
            return False
        if mark.word not in TOPIC_WORDS or mark.is_plain or mark.is_dotted:
            return True
        return mark.folder in self._training_folders or mark.other_words in self._words_in[mark.folder]


def _components(name: str) -> list[tuple[str, str]]:
    """Returns each part of a path with the folder that it lies in. A part loses its suffixes, and its numbers are 0."""
    parts = name.split("/")
    if suffix := suffix_of(parts[-1]):
        parts[-1] = parts[-1][: parts[-1].lower().rfind(suffix)]
    return [("/".join(parts[:depth]), _DIGITS.sub("0", _NUMBERING.sub("", part))) for depth, part in enumerate(parts)]


def _words_of(text: str) -> list[str]:
    """Returns the words of a name in lower case, without numbers and filler."""
    spaced = _CAMEL_HUMP.sub(" ", text).lower()
    spaced = _JOINED_FILLER.sub(r"\1", _HELD_OUT.sub("heldout", spaced))
    return [word for word in _WORD.findall(spaced) if word not in FILLER_WORDS]


def _marks_of(name: str, asked_for: Sequence[str] = ()) -> list[_Mark]:
    """Returns the splits' words in a path, the outermost first, but none in a part that matches one of these globs."""
    marks: list[_Mark] = []
    written_parts = name.split("/")
    for depth, (folder, part) in enumerate(_components(name)):
        own = _marks_in(folder, part)
        if not own or any(fnmatch.fnmatchcase(written_parts[depth], pattern) for pattern in asked_for):
            continue
        is_folder_of_splits = depth < len(written_parts) - 1 and len({mark.split == "train" for mark in own}) > 1
        if not is_folder_of_splits:  # as train_test_split is
            marks += own
    return marks


@functools.lru_cache(MAX_REMEMBERED_NAMES)
def _marks_in(folder: str, part: str) -> tuple[_Mark, ...]:
    words = _words_of(part)
    dotted = [_words_of(piece) for piece in part.split(".")]
    return tuple(
        _Mark(word, folder, (*words[:number], *words[number + 1 :]), [word] in dotted)
        for number, word in enumerate(words)
        if word in SPLIT_BY_WORD
    )


def _words_by_folder(names: list[str]) -> dict[str, set[tuple[str, ...]]]:
    """Returns the words of each name that each folder has."""
    words = defaultdict(set)
    for folder, part in {component for name in names for component in _components(name)}:
        words[folder].add(tuple(_words_of(part)))
    return words
