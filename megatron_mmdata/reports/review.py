"""Reads a source again for `mmdata check`: a few samples to show, wrong labels, and what goes unused."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..encode.encoder import Encoder
from ..encode.text import Documents
from ..encode.where import all_matches
from ..formats.records import ShardFile
from ..index.catalog import Catalog
from ..index.checks import unused_in
from ..index.shard import Shard
from ..index.synthetic import is_synthetic
from ..recipe.sections import Source
from ..runtime.progress import Progress
from ..tokenize.base import UNTRAINED
from . import Report
from .detokenize import Detokenizer, detokenizer_of
from .labels import Stretch, looks_rendered, sequences_of, stretches_of, wrong_labels

SHOWN = 3
"""So many samples of a source are shown, and as many sequences of each."""
MOST_TOKENS = 1 << 13
"""Of a text that is only shown."""
MOST_TEXTS = 64
MOST_LISTED = 20


@dataclass(kw_only=True)
class Reviewer:
    """Of one source. Unless it is `thorough`, only the first records are read."""

    catalog: Catalog
    source: Source
    thorough: bool
    _shown: list[Report] = field(default_factory=list)
    _wrong: list[Report] = field(default_factory=list)
    _wrong_count: int = 0
    _unused: Counter[str] = field(default_factory=Counter)
    _spells_tokens: bool = False

    def report(self, shards: Sequence[Shard]) -> Report:
        """`shards` are those of its index."""
        readable = [shard for shard in shards if shard.summary.documents and not shard.summary.in_place]
        # Plain text has no labels to get wrong, but version 0.1 did not search it for damage.
        wanted = {shard.path for shard in readable[:1]}
        if self.thorough:
            wanted |= {each.path for each in readable if not each.summary.plain}
        found = self.catalog.contents(self.source).shards if wanted and not is_synthetic(self.source) else []
        files = [file for file in found if file.path in wanted]
        with Progress("reading labels", len(files), " shards") as bar:
            for file in files:
                self._read(file)
                bar.update()
        return {
            "shown": self._shown,
            "wrong_labels": self._wrong_count,
            "wrong": self._wrong,
            "unused": dict(self._unused | unused_in(shards)),  # an index from version 0.1 lists nothing
            "spells_tokens": self._spells_tokens,
        }

    @cached_property
    def _encoder(self) -> Encoder:
        return self.catalog.encoder(self.source)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return detokenizer_of(self.catalog.tokenizer)

    def _read(self, file: ShardFile) -> None:
        first, met = 0, all_matches(self.source, file)
        for documents, records in self._encoder.documents(file):
            count = len(documents.lengths)
            keys = records.keys or [f"row {first + number}" for number in range(count)]
            own = np.ones(count, bool) if met is None else met[first : first + count]
            first += count
            self._unused.update(documents.unused)
            if not self._shown and not documents.turns and self.source.special_strings is None:
                self._spells_tokens = self._looks_rendered(documents)
            self._review(documents, file.path, keys, own)
            if documents.lengths[own].any() and not (self.thorough and documents.turns):
                return

    def _review(self, documents: Documents, path: str, keys: Sequence[str], met: NDArray[np.bool_]) -> None:
        names = {modality.token_id: f"<{modality.name}>" for modality in self.catalog.modalities}
        for record, sequences in sequences_of(documents):
            conversations = documents.turns.get(record, [])
            if not met[record] or (len(self._shown) == SHOWN and not conversations):
                continue
            most = None if conversations else MOST_TOKENS
            decoded = [stretches_of(tokens[:most], self._detokenizer, names) for tokens in sequences[:SHOWN]]
            place = {"file": path, "key": keys[record]}
            if len(self._shown) < SHOWN:
                described = {
                    "paired": documents.paired,
                    "sequences": len(sequences),
                    "text": list(map(_listed, decoded)),
                }
                self._shown.append(place | described)
            train_on = self.catalog.spec.train_on
            causes = (wrong_labels(*both, train_on) for both in zip(decoded, conversations, strict=False))
            if cause := next(filter(None, causes), None):
                self._wrong_count += 1
                if len(self._wrong) < MOST_LISTED:
                    self._wrong.append(place | {"cause": cause})

    def _looks_rendered(self, documents: Documents) -> bool:
        vocabulary, texts = self.catalog.tokenizer.vocabulary, []
        if not self.catalog.tokenizer.reads_text:
            return False
        for _, (tokens, *_) in itertools.islice(sequences_of(documents), MOST_TEXTS):
            ids = tokens[:MOST_TOKENS].astype(np.int64) & (UNTRAINED - 1)
            ordinary = ids[(ids < vocabulary.size) & ~np.isin(ids, vocabulary.special_ids)]
            texts.append(self._detokenizer.text(ordinary.tolist()))
        return looks_rendered(self.catalog.tokenizer, texts)


def _listed(stretches: list[Stretch]) -> list[Report]:
    return [stretch._asdict() for stretch in stretches]
