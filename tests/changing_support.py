"""A corpus in which each token can be traced, and a run over it that can be stopped, changed and resumed."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from support import PAD, numbered, random_lengths

import megatron_mmdata as mm


@dataclass
class Corpus:
    """JSON Lines files of about 100 documents, each of several units. No id comes twice."""

    folder: Path
    next_id: int = 10

    def write(self, *paths, documents=100):
        """Writes the files, and returns the ids of each."""
        ids = []
        for path in paths:
            written = numbered(random_lengths(documents, 12, self.next_id), self.next_id)
            self.next_id = written[-1][-1] + 1
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            records = [{"id": f"doc-{document[0]}", "input_ids": document} for document in written]
            (self.folder / path).write_text("".join(json.dumps(record) + "\n" for record in records))
            ids.append([token for document in written for token in document])
        return ids

    def recipe(self, sources=("web",), **keys):
        sources = [{"path": each} if isinstance(each, str) else each for each in sources]
        settings = {
            "seq_length": 32,
            "tokenizer": {"vocab_size": 2**20},
            "index_dir": "index",
            "sources": [{"unit_bytes": 1500, **source} for source in sources],
        }
        return mm.Recipe.from_dict(settings | keys, folder=self.folder)

    def move_to_a_new_node(self):
        shutil.rmtree(self.folder / "index")


def tokens_of(batch):
    return [token for token in batch.input_ids.flatten().tolist() if token != PAD]


def run(recipe, state=None, *, rows=None, tokens=None):
    """Trains for so many rows, or until so many tokens have come. Returns the tokens, and the state as it is stored."""
    seen = []
    with mm.Loader(
        mm.Stream(recipe, indexing="on_demand") if state is None else recipe, state=state, workers=0
    ) as loader:
        end = None if rows is None else loader.consumed + rows
        while loader.consumed != end and (tokens is None or len(seen) < tokens):
            seen += tokens_of(next(loader))
        return seen, json.loads(json.dumps(loader.state_dict()))


def joined(lists):
    return sorted(token for each in lists for token in each)
