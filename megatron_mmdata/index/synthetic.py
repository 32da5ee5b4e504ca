"""Sources that need no files. Their tokens are made on demand, and depend on the source's name alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.builtin import Codons
from ..encode.tokenizer import Tokenizer, Vocabulary
from ..errors import RecipeError
from ..keys import digest_of, key_of
from ..recipe import Recipe, Source
from .file import Summary
from .shard import Shard

PREFIX = "synthetic:"
DOCUMENTS = {"codon": 100_000, "text": 20_000}


@dataclass(frozen=True, kw_only=True)
class SyntheticShard(Shard):
    kind: str
    vocabulary: Vocabulary
    frame: tuple[int | None, int | None]
    offsets: NDArray[np.int64]

    def arrays(self) -> dict[str, NDArray[Any]]:
        ordinary = np.setdiff1d(np.arange(min(self.vocabulary.size, 1 << 20)), self.vocabulary.special_ids)
        ordinary = ordinary.astype(self.vocabulary.dtype)
        tokens = np.empty(self.summary.tokens, self.vocabulary.dtype)
        for first in range(0, len(tokens), step := 1 << 18):
            count = min(step, len(tokens) - first)
            picks = _native.draws(key_of(self.name, "ids"), first, count, len(ordinary))
            if self.kind == "text":  # a few ids are common, as words are, so a model has something to learn
                picks >>= _native.draws(key_of(self.name, "skew"), first, count, len(ordinary).bit_length())
            tokens[first : first + count] = ordinary.take(picks)
        for token, places in zip(self.frame, (self.offsets[:-1], self.offsets[1:] - 1), strict=True):
            if token is not None:
                tokens[places] = token
        return {"tokens": tokens, "offsets": self.offsets}


def is_synthetic(source: Source) -> bool:
    return any(path.startswith(PREFIX) for path in source.path)


def synthetic_shard(recipe: Recipe, source: Source, tokenizer: Tokenizer) -> Shard:
    kind = source.path[0].removeprefix(PREFIX)
    if kind not in DOCUMENTS or len(source.path) > 1:
        known = ", ".join(PREFIX + name for name in DOCUMENTS)
        raise RecipeError(f"Source {source.name!r}: `path` is {', '.join(source.path)}. Use one of {known}, alone.")
    if kind == "codon" and not isinstance(tokenizer, Codons):
        raise RecipeError(f"Source {source.name!r} is synthetic:codon. Use `tokenizer: codon` or `codon-rna`.")
    if tokenizer.vocabulary.size <= len(tokenizer.vocabulary.special_ids):
        raise RecipeError(f"Source {source.name!r} needs an id that is not special. Raise `tokenizer.vocab_size`.")

    def draws(purpose: str, bound: int) -> NDArray[np.int64]:
        return _native.draws(key_of(source.name, purpose), 0, DOCUMENTS[kind], bound).astype(np.int64)

    # Text has 16 to 1,023 tokens, about evenly in the logarithm.
    lengths = 30 + draws("length", 171) if kind == "codon" else (512 + draws("length", 512)) >> draws("scale", 6)
    frame = tokenizer.frame(recipe.objective)
    lengths += sum(token is not None for token in frame)
    summary = Summary(
        records=len(lengths),
        documents=len(lengths),
        tokens=int(lengths.sum()),
        longest=int(lengths.max()),
        framed=frame[0] is not None,
        digest=digest_of(kind, frame)[:16],
    )
    return SyntheticShard(
        number=0,
        name=source.name,
        path=source.path[0],
        summary=summary,
        kind=kind,
        vocabulary=tokenizer.vocabulary,
        frame=frame,
        offsets=np.concatenate([[0], np.cumsum(lengths)]),
    )
