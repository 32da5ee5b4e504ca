"""Takes a sample of a large source's documents, from which `mmdata info` estimates the rest. It writes no index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..encode.documents import Documents
from ..encode.encoder import Encoder
from ..encode.where import matches
from ..formats.records import ShardFile
from ..index.format import BadSample, Sections
from ..index.overlong import Fit
from ..index.shard import MemoryShard, Shard
from ..index.shards import Shards
from ..index.writer import summary_of
from ..recipe.recipe import Recipe
from .tally import trained_lengths

MIN_TOKENS_OF_A_FILE = 150_000
"""Readers run ahead of their first batches, so how far one has come says little before so many tokens."""
MAX_PLACES = 32
"""A sample comes from at most so many files or units."""


class Sample(NamedTuple):
    """A Sample is some of a source's documents. The whole source has `scale` times as much."""

    shards: list[Shard]
    scale: float


@dataclass(frozen=True, kw_only=True, eq=False)
class _Batch(MemoryShard):
    """A _Batch is a batch of a file's first records."""

    is_wanted: NDArray[np.bool_]
    bad: list[BadSample]

    def matching(self, sections: Sections) -> NDArray[np.bool_]:
        return self.is_wanted

    def bad_samples(self) -> list[BadSample]:
        return self.bad


def sample_of(shards: Shards, encoder: Encoder, tokens: int) -> Sample:
    """Returns some units of a source's index if that is complete, or else about so many `tokens` from its files."""
    if not shards.missing:
        units = [shards[number] for number in _spread([count or 0 for count in shards.documents], MAX_PLACES)]
        return Sample(units, shards.total.records / max(1, sum(unit.summary.records for unit in units)))

    files = [file for file in shards.files if not file.is_gone]
    chosen = _spread([file.size for file in files], min(MAX_PLACES, max(4, tokens // MIN_TOKENS_OF_A_FILE)))
    batches: list[Shard] = []
    bytes_read = 0.0
    for number in chosen:
        wanted_tokens = max(MIN_TOKENS_OF_A_FILE, tokens // len(chosen))
        share_read = 1.0
        for batch, tokens_read, done in _first_batches(encoder, files[number].file):
            batches.append(batch)
            if tokens_read >= wanted_tokens:
                share_read = done or 1.0
                break
        bytes_read += share_read * files[number].size
    return Sample(batches, sum(file.size for file in files) / max(1.0, bytes_read))


def _spread(sizes: Sequence[int], count: int) -> list[int]:
    """Returns the numbers of the things that lie at `count` evenly spaced places, once all are laid end to end."""
    if len(sizes) <= count:
        return list(range(len(sizes)))
    ends = np.cumsum(sizes)
    places = (np.arange(count) + 0.5) * ends[-1] / count
    return sorted(set(np.searchsorted(ends, places).tolist()))


def _first_batches(encoder: Encoder, file: ShardFile) -> Iterator[tuple[Shard, int, float]]:
    """Yields a file's batches, each with the tokens so far and the share of the file that has been read."""
    verdicts = (each for is_met, _ in matches(encoder.source, file) for each in is_met.tolist())
    records_before = 0
    tokens = 0
    for documents, records in encoder.documents(file):
        count = len(documents.lengths)
        is_met = np.fromiter(verdicts, bool, count) if encoder.source.where else np.ones(count, bool)
        keys = records.keys or [f"row {records_before + number}" for number in range(count)]
        records_before += count
        tokens += int(documents.lengths.sum())
        yield _batch_of(documents, file, keys, is_met), tokens, records.done


def _batch_of(documents: Documents, file: ShardFile, keys: Sequence[str], is_met: NDArray[np.bool_]) -> _Batch:
    lengths, records, media = documents.split_at_breaks()
    is_wanted = is_met[records]
    bad = [BadSample(keys[record], cause) for record, cause in sorted(documents.bad.items()) if is_met[record]]
    with_tokens = int(np.count_nonzero(documents.lengths[is_met]))
    summary = summary_of(documents, lengths)._replace(
        filtered=int(np.count_nonzero(~is_met)),
        documents=with_tokens,
        breaks=int(np.count_nonzero(lengths[is_wanted])) - with_tokens,
        bad=len(bad),
        tokens=int(lengths[is_wanted].sum()),
    )
    offsets = np.concatenate([[0], lengths.cumsum()])
    sections = {"tokens": documents.tokens, "offsets": offsets, "media": media.rows}
    return _Batch(number=0, file=file, summary=summary, sections=sections, is_wanted=is_wanted, bad=bad)


class Packed(NamedTuple):
    """Packed says how many rows some documents fill, and with how many tokens."""

    rows: float
    tokens: float


def estimate_packing(sample: Sample, recipe: Recipe, fit: Fit) -> Packed:
    """Estimates one epoch of a whole source. Packing wastes hardly a slot, unless segments are too long to share."""
    lengths = np.concatenate([np.empty(0, np.int64), *(_kept(shard, fit) for shard in sample.shards)])
    full_rows, rests = np.divmod(lengths, fit.seq_length)
    rests = -(-rests[rests > 0] // fit.align) * fit.align
    if recipe.settled_packing == "none":
        rows_of_rests: float = len(rests)
    else:
        bounds = [rests.sum() / fit.seq_length, len(rests) / (recipe.max_documents or np.inf)]
        if recipe.settled_packing == "best_fit":
            bounds.append(np.count_nonzero(2 * rests > fit.seq_length))
        rows_of_rests = max(bounds)
    return Packed(float(full_rows.sum() + rows_of_rests) * sample.scale, float(lengths.sum()) * sample.scale)


def _kept(shard: Shard, fit: Fit) -> NDArray[np.int64]:
    """Returns the trained length of each document that meets the source's `where`."""
    sections = shard.arrays()
    lengths = trained_lengths(shard, sections, fit)
    is_wanted = shard.matching(sections)
    return lengths if is_wanted is None else lengths[is_wanted]
