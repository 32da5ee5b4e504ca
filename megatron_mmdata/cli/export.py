"""`mmdata export` writes each source's documents as the .bin and .idx that Megatron's IndexedDataset reads."""

from __future__ import annotations

import re
import struct
import tempfile
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ..errors import DataError, RecipeError
from ..storage.urls import is_url
from .base import Line, add_json, add_recipe, counted, print_report, stdout_to_stderr
from .documents import documents_in_split

if TYPE_CHECKING:
    import numpy as np

    from ..index.shards import Shards
    from ..recipe.recipe import Recipe
    from ..stream.stream import Stream

SUMMARY = "write each source's documents as Megatron's .bin and .idx"
EXAMPLES = """
    mmdata export recipe.yaml tokenized
    mmdata export recipe.yaml tokenized --source web --source code
"""
IDX_HEADER = struct.Struct("<9sQBQQ")
"""An .idx starts with its magic, its version, the code of its ids' type, and its numbers of sequences and bounds."""
IDX_MAGIC = b"MMIDIDX\0\0"
TYPE_CODES = {"int32": 4, "uint16": 8}
MAX_UINT16_VOCABULARY = 65_499
"""Megatron chooses the type of the ids by this."""
CHUNK = 1 << 20
"""Ids and lengths are copied so many at a time."""


@dataclass(frozen=True, kw_only=True)
class Exported:
    """An Exported is one source's documents of one split. Megatron names the two files by their `prefix`."""

    source: str
    split: str
    prefix: str
    documents: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    """An ExportReport is what `mmdata export` prints."""

    files: list[Exported]


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("folder", metavar="FOLDER", help="a local folder, which is made if need be")
    parser.add_argument("--source", action="append", metavar="NAME", help="a source to write (default: all)")
    add_json(parser)


def run(options: Namespace) -> int:
    from ..recipe.recipe import Recipe

    if is_url(options.folder):
        options.parser.error("FOLDER must be local. Export to a disk, and upload the files from there")
    with stdout_to_stderr():
        report = _export(Recipe.load(options.recipe), Path(options.folder).expanduser(), options.source)
    print_report(report, _lines(report), as_json=options.json)
    return 0


def _export(recipe: Recipe, folder: Path, chosen: list[str] | None) -> ExportReport:
    """Checks all that is to be written before it writes anything."""
    from ..recipe.sections import SPLITS
    from ..stream.splits import sources_in
    from ..stream.stream import Stream
    from ..stream.subsets import EmptySplit

    known = [source.name for source in recipe.sources]
    for name in set(chosen or ()) - set(known):
        raise RecipeError(f"`--source` is {name!r}, which the recipe lacks. Use one of: {', '.join(known)}.")

    jobs = []
    for split in SPLITS:
        for source in sources_in(recipe, split):
            if chosen and source.name not in chosen:
                continue
            try:
                stream = Stream(recipe, split, once=True, indexing="all", source=source.name)
            except EmptySplit:
                if split == "train":
                    raise
                continue  # a small source may have nothing held out
            _check_is_plain(stream.shards[source.name])
            jobs.append((folder / _stem(source.name, split), stream))

    for prefix, count in Counter(prefix for prefix, _ in jobs).items():
        if count > 1:
            raise RecipeError(f"{count} sources would be written to {prefix}.bin. Give one of them another `name`.")
        for path in (Path(f"{prefix}.bin"), Path(f"{prefix}.idx")):
            if path.exists():
                raise DataError(f"{path} exists, and may be in use. Remove it, or export to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    return ExportReport(files=[_write_pair(prefix, stream) for prefix, stream in jobs])


def _stem(source: str, split: str) -> str:
    """Returns the name of a pair of files. A held-out split is marked, so that a glob does not train on it."""
    stem = re.sub(r"[^\w-]+", "_", source)
    return stem if split == "train" else f"{stem}-{split}"


def _check_is_plain(shards: Shards) -> None:
    """Raises if a source's documents hold more than ids, since Megatron would train on every id alike."""
    total = shards.total
    extras = {
        "media": total.media > 0,
        "preference pairs": total.paired,
        "tokens that are not trained on, such as prompts": not total.all_trained,
        "`loss_weight`": shards.source.loss_weight is not None,
        "`one_of`": bool(shards.source.one_of),
    }
    for extra, is_present in extras.items():
        if is_present:
            raise RecipeError(
                f"Source {shards.source.name!r} has {extra}, which a .bin cannot hold. Name the others with `--source`."
            )


def _write_pair(prefix: Path, stream: Stream) -> Exported:
    """Writes the stream's one source. The .idx comes last, so a pair that has one is complete."""
    import numpy as np

    from ..storage.atomic import publish

    [shards] = stream.shards.values()
    dtype = np.dtype(np.uint16 if stream.tokenizer.vocabulary.size <= MAX_UINT16_VOCABULARY else np.int32)
    documents = 0
    tokens = 0
    with tempfile.TemporaryFile(dir=prefix.parent) as all_lengths:
        with publish(Path(f"{prefix}.bin"), mode=0o600) as file:
            shards.permissions.apply_to(file.fileno())
            for lengths in _copy_documents(stream, shards, file, dtype):
                all_lengths.write(lengths.astype("<i4").tobytes())
                documents += len(lengths)
                tokens += int(lengths.sum())
        with publish(Path(f"{prefix}.idx"), mode=0o600) as file:
            shards.permissions.apply_to(file.fileno())
            _write_idx(file, all_lengths, documents, dtype)
    return Exported(
        source=shards.source.name, split=stream.split, prefix=str(prefix), documents=documents, tokens=tokens
    )


def _copy_documents(stream: Stream, shards: Shards, file: IO[bytes], dtype: np.dtype) -> Iterator[np.ndarray]:
    """Writes the ids of the split's documents in the order of their files, and yields their lengths unit by unit."""
    import numpy as np

    from ..runtime.progress import Progress

    vocabulary_size = stream.tokenizer.vocabulary.size
    with Progress("exporting", len(shards), " units") as progress:
        for shard, is_wanted in documents_in_split(stream, shards.source.name):
            progress.update()
            sections = shard.arrays()
            offsets = sections["offsets"]
            is_wanted[list(stream.exclusions.starts(shards.source.name, shard.number))] = False
            # Consecutive documents lie side by side, so each run of them is one range of ids.
            edges = np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))
            for start, end in offsets[edges].reshape(-1, 2).tolist():
                for first in range(start, end, CHUNK):
                    ids = sections["tokens"][first : min(end, first + CHUNK)]
                    if ids.max() >= vocabulary_size:
                        raise DataError(f"{shard.path} has an id outside the vocabulary. `mmdata check` lists them.")
                    file.write(ids.astype(dtype.newbyteorder("<")).tobytes())
            yield np.diff(offsets)[is_wanted]


def _write_idx(file: IO[bytes], all_lengths: IO[bytes], documents: int, dtype: np.dtype) -> None:
    """Writes an .idx in which each document is one sequence."""
    import numpy as np

    def chunks_of_lengths() -> Iterator[np.ndarray]:
        all_lengths.seek(0)
        while data := all_lengths.read(4 * CHUNK):
            yield np.frombuffer(data, "<i4")

    file.write(IDX_HEADER.pack(IDX_MAGIC, 1, TYPE_CODES[dtype.name], documents, documents + 1))
    for lengths in chunks_of_lengths():
        file.write(lengths.tobytes())
    bytes_before = 0
    for lengths in chunks_of_lengths():
        sizes = lengths.astype("<i8") * dtype.itemsize
        file.write((bytes_before + sizes.cumsum() - sizes).tobytes())
        bytes_before += int(sizes.sum())
    for first in range(0, documents + 1, CHUNK):
        file.write(np.arange(first, min(documents + 1, first + CHUNK), dtype="<i8").tobytes())


def _lines(report: ExportReport) -> Iterator[Line]:
    for each in report.files:
        yield f"{each.prefix}.bin and .idx: {counted(each.documents, 'document')}, {counted(each.tokens, 'token')}"
