"""Keeps a source from mixing the ids of two major versions of `tokenizers`, which differ on a few rare characters."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..tokenize.base import Tokenizer
from .file import Summary


class Indexed(NamedTuple):
    shard: str
    folder: str | Path
    summary: Summary


def check_one_major(source: str, tokenizer: Tokenizer, indexed: Sequence[Indexed], missing: Sequence[str] = ()) -> None:
    """`missing` are the shards that are about to be indexed. A complete index is used whichever is installed."""
    if (installed := tokenizer.library_major) is None:
        return
    by_major = {each.summary.library_major: each for each in reversed(indexed) if _was_tokenized(each.summary)}
    why = "The two give different ids for a few rare characters, so a source must not mix them."
    if len(by_major) > 1:
        (one, first), (other, second) = sorted(by_major.items())[:2]
        raise DataError(
            f"Source {source!r}: {first.shard} was indexed with tokenizers {one}.x, and {second.shard} with {other}.x. "
            f"{why} Install one version on all nodes, then {_anew(second)}."
        )
    for major, example in by_major.items():
        if missing and major != installed:
            raise DataError(
                f"Source {source!r}: {example.shard} was indexed with tokenizers {major}.x, but {missing[0]} has no "
                f"index yet and {installed}.x is installed. {why} Index the rest after "
                f"`pip install 'tokenizers=={major}.*'`, or {_anew(example)}."
            )


def _was_tokenized(summary: Summary) -> bool:
    """Not a shard of ids, nor an empty one. The tokens of conversations are not counted as text."""
    return summary.text_tokens > 0 or not summary.plain


def _anew(example: Indexed) -> str:
    return (
        f"index the whole source again: set `index_dir` to a new folder, or delete {example.folder} while no job runs"
    )
