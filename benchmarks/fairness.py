"""How far a training step is from its source's mix of topics and of document lengths, beside a global shuffle.

The sources are hollow .bin files. Each has 16 topics of unequal sizes, and each topic is one run of shards. The script
fails if the default misses a target.
"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from corpus import VOCAB_SIZE, web_lengths, write_pair
from measure import table
from numpy.typing import NDArray

import megatron_mmdata as mm

TOPICS = 16
SEQ_LENGTH = 8192
STEP_ROWS = 1024
VALID_ROWS = 256
UNIT_BYTES = 150_000
"""Small units give a source of 750,000 documents the blocks of a large one."""
LENGTH_STEP_ROWS = 32
MAX_DISTANCE = 0.1
MAX_RATIO = 1.5
MIN_FILL = 0.999


class Corpus(NamedTuple):
    """A Corpus is a folder of shards, with the topic of each and the lengths of its documents."""

    folder: Path
    topics: NDArray[np.intp]
    lengths: list[NDArray[np.int32]]

    @property
    def mix(self) -> NDArray[np.float64]:
        tokens = np.bincount(self.topics, [lengths.sum() for lengths in self.lengths], TOPICS)
        return tokens / tokens.sum()

    def stream(self, split: str = "train", /, **keys: Any) -> mm.Stream:
        source = {"path": "*.bin", "name": "data", "unit_bytes": UNIT_BYTES}
        settings = {"seq_length": SEQ_LENGTH, "tokenizer": {"vocab_size": VOCAB_SIZE}, "sources": [source], **keys}
        return mm.Stream(mm.Recipe.from_dict(settings, folder=self.folder), split, indexing="all")


def write_corpus(folder: Path, documents: Sequence[int]) -> Corpus:
    """Writes one shard for each number of documents."""
    folder.mkdir()
    shares = np.random.default_rng(0).dirichlet(np.full(TOPICS, 4))
    topics = np.searchsorted(shares.cumsum() * len(documents), np.arange(len(documents)) + 0.5)
    lengths = [web_lengths(count, seed) for seed, count in enumerate(documents)]
    for number, own in enumerate(lengths):
        write_pair(folder / f"{number:05}", own, hollow=True)
    return Corpus(folder, topics, lengths)


def distance(topics: NDArray[np.intp], lengths: NDArray[np.integer], corpus: Corpus) -> float:
    """Returns the total variation between the tokens of some documents and those of the corpus."""
    return float(np.abs(np.bincount(topics, lengths, TOPICS) / lengths.sum() - corpus.mix).sum() / 2)


def distance_of_rows(stream: mm.Stream, rows: range, corpus: Corpus) -> float:
    segments = [
        segment
        for _, _, (window, first, count) in stream.plan.locate(rows)
        for row in range(first, first + count)
        for segment in window.segments(row)
    ]
    units, _, _, lengths = np.array(segments).T
    return distance(corpus.topics[np.array(stream.shards["data"].file_numbers)[units]], lengths, corpus)


def global_shuffle(corpus: Corpus, seq_length: int) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Returns the topic and the length of each segment of the corpus, in a random order."""
    lengths = np.concatenate(corpus.lengths).astype(np.int64)
    topics = np.repeat(corpus.topics, [len(own) for own in corpus.lengths])
    whole_rows, rests = np.divmod(lengths, seq_length)
    topics = np.concatenate([np.repeat(topics, whole_rows), topics[rests > 0]])
    lengths = np.concatenate([np.full(whole_rows.sum(), seq_length), rests[rests > 0]])
    order = np.random.default_rng(1).permutation(len(lengths))
    return topics[order], lengths[order]


def global_distance(corpus: Corpus, step_rows: int) -> float:
    topics, lengths = global_shuffle(corpus, SEQ_LENGTH)
    ends = np.flatnonzero(np.diff(lengths.cumsum() // (step_rows * SEQ_LENGTH)))
    steps = zip(np.split(topics, ends)[:-1], np.split(lengths, ends)[:-1], strict=True)
    return float(np.mean([distance(*step, corpus) for step in steps]))


def steps_of(stream: mm.Stream, step_rows: int) -> Iterator[range]:
    """Yields the rows of each step of the first epoch."""
    for first in range(0, stream.plan.subsets[0].epoch_rows() - step_rows, step_rows):
        yield range(first, first + step_rows)


def measure_topics(corpora: dict[str, Corpus], missed: list[str]) -> None:
    rows = []
    for name, corpus in corpora.items():
        by_chance = global_distance(corpus, STEP_ROWS)
        row = [name, f"{by_chance:.3f}"]
        for shuffle in ("corpus", "shards"):
            stream = corpus.stream(shuffle=shuffle)
            distances = [distance_of_rows(stream, step, corpus) for step in steps_of(stream, STEP_ROWS)]
            grown = float(np.mean(distances[len(distances) // 2 :]))
            row += [f"{max(distances):.3f}", f"{grown:.3f} ({grown / by_chance:.2f}x)"]
            if shuffle == "corpus" and (max(distances) > MAX_DISTANCE or grown > MAX_RATIO * by_chance):
                missed.append(f"the topics of {name}")
        rows.append(row)
    header = ["source", "global shuffle", "worst step", "second half", "`shards`: worst step", "second half"]
    table(f"Distance from the mix of topics, in steps of {STEP_ROWS:,} rows of {SEQ_LENGTH:,}", header, rows)


def measure_validation(corpus: Corpus, missed: list[str]) -> None:
    rows = []
    for share in (0.05, 0.005):
        row = [f"{share:.1%}", f"{global_distance(corpus, VALID_ROWS):.3f}"]
        for shuffle in ("corpus", "shards"):
            stream = corpus.stream("valid", shuffle=shuffle, split={"valid": share})
            found = distance_of_rows(stream, range(VALID_ROWS), corpus)
            row.append(f"{found:.3f}")
            if shuffle == "corpus" and found > MAX_DISTANCE:
                missed.append(f"validation on {share:.1%}")
        rows.append(row)
    table(
        f"Distance of the first {VALID_ROWS} rows of validation",
        ["held out", "global shuffle", "ours", "`shards`"],
        rows,
    )


def measure_lengths(corpus: Corpus, missed: list[str]) -> None:
    rows = []
    for seq_length in (32_768, 131_072):
        _, lengths = global_shuffle(corpus, seq_length)
        for step_rows in (LENGTH_STEP_ROWS, 4):  # a blend may take only a few rows of a source for each step
            by_chance = np.bincount(lengths.cumsum() // (step_rows * seq_length))[:-1].std()
            row = [f"{seq_length:,}", str(step_rows), f"{by_chance:.0f}"]
            for shuffle in ("corpus", "shards"):
                stream = corpus.stream(shuffle=shuffle, seq_length=seq_length)
                steps = list(steps_of(stream, step_rows))
                located = (stream.plan.locate(step) for step in steps)
                counts = [sum(window.segment_count(*rest) for _, _, (window, *rest) in step) for step in located]
                fill = stream.plan.progress(steps[-1].stop)["data"]["tokens"] / (steps[-1].stop * seq_length)
                row += [f"{np.std(counts):.0f} ({np.std(counts) / by_chance:.2f}x)", f"{fill:.2%}"]
                if shuffle == "corpus" and (np.std(counts) > MAX_RATIO * by_chance or fill < MIN_FILL):
                    missed.append(f"the lengths in {step_rows} rows of {seq_length:,}")
            rows.append(row)
    header = ["`seq_length`", "rows", "global shuffle", "ours", "fill", "`shards`", "fill"]
    table("Standard deviation of the documents in a step, under `best_fit`", header, rows)


def main() -> int:
    uneven = np.random.default_rng(2).lognormal(5.6, 1.5, 800).astype(int) + 1
    shapes = {
        "256 large shards": [2800] * 256,
        "1,500 small shards": [500] * 1500,
        "800 uneven shards": uneven.tolist(),
    }
    missed: list[str] = []
    with tempfile.TemporaryDirectory() as folder:
        corpora = {name: write_corpus(Path(folder, str(len(shape))), shape) for name, shape in shapes.items()}
        measure_topics(corpora, missed)
        measure_validation(corpora["1,500 small shards"], missed)
        measure_lengths(corpora["256 large shards"], missed)
    if missed:
        print(f"These miss their targets: {'; '.join(missed)}.", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
