"""Sources that need no files. Their tokens are made on demand, and depend on the source's name alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.tokenize import delimiters_of
from ..errors import RecipeError
from ..keys import digest_of, key_of
from ..media.base import Modality
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..tokenize.base import UNTRAINED, Tokenizer
from ..tokenize.builtin import Codons
from .file import MEDIA, Arrays, Summary
from .shard import Shard

PREFIX = "synthetic:"
DOCUMENTS = {"codon": 100_000, "text": 20_000, "image": 10_000}


@dataclass(frozen=True, kw_only=True, eq=False)
class SyntheticShard(Shard):
    ordinary: NDArray[Any]
    """The ids to draw from."""
    skewed: bool
    frame: tuple[int | None, int | None]
    offsets: NDArray[np.int64]
    media: NDArray[Any]
    placeholder: int

    def arrays(self) -> Arrays:
        tokens, ordinary = np.empty(self.summary.tokens, self.ordinary.dtype), self.ordinary
        for first in range(0, len(tokens), step := 1 << 18):
            count = min(step, len(tokens) - first)
            picks = _native.draws(key_of(self.name, "ids"), first, count, len(ordinary))
            if self.skewed:  # a few ids are common, as words are, so a model has something to learn
                picks >>= _native.draws(key_of(self.name, "skew"), first, count, len(ordinary).bit_length())
            tokens[first : first + count] = ordinary.take(picks)
        for token, places in zip(self.frame, (self.offsets[:-1], self.offsets[1:] - 1), strict=True):
            if token is not None:
                tokens[places] = token
        for start, count in zip(self.offsets.tolist(), self.media["tokens"].tolist(), strict=False):
            tokens[start : start + count] = self.placeholder | UNTRAINED
        return {"tokens": tokens, "offsets": self.offsets, "media": self.media}

    def read_media(self, arrays: Arrays, number: int, section: str = "media") -> bytes:
        """Noise, as a PPM file."""
        height, width = int(self.media["height"][number]), int(self.media["width"][number])
        noise = _native.draws(key_of(self.name, "pixels", number), 0, 3 * height * width, 256)
        return b"P6 %d %d 255\n" % (width, height) + noise.astype(np.uint8).tobytes()


def is_synthetic(source: Source) -> bool:
    return any(path.startswith(PREFIX) for path in source.path)


def synthetic_shard(spec: IndexSpec, source: Source, tokenizer: Tokenizer, media: Sequence[Modality]) -> Shard:
    kind, vocabulary = source.path[0].removeprefix(PREFIX), tokenizer.vocabulary
    if kind not in DOCUMENTS or len(source.path) > 1:
        known = ", ".join(PREFIX + name for name in DOCUMENTS)
        raise RecipeError(f"Source {source.name!r}: its `path` must be one of {known}, alone.")
    if source.keep or source.where or source.loss_weight is not None:
        raise RecipeError(
            f"Source {source.name!r} is synthetic, and has no fields. Remove `keep` and `loss_weight`, and any `where`."
        )
    if kind == "codon" and not isinstance(tokenizer, Codons):
        raise RecipeError(f"Source {source.name!r} is synthetic:codon. Use `tokenizer: codon` or `codon-rna`.")
    if kind == "image" and (spec.image is None or media[0].processing):
        raise RecipeError(
            f"Source {source.name!r} is synthetic:image. Write `image: {{size: 224, tokens: 196}}`, with no processor."
        )
    taken = [*vocabulary.special_ids, *(modality.token_id for modality in media)]
    if not len(ordinary := np.setdiff1d(np.arange(min(vocabulary.size, 1 << 20)), taken)):
        raise RecipeError(f"Source {source.name!r} needs an id that is not special. Raise `tokenizer.vocab_size`.")

    def draws(purpose: str, bound: int) -> NDArray[np.int64]:
        return _native.draws(key_of(source.name, purpose), 0, DOCUMENTS[kind], bound).astype(np.int64)

    whole = delimiters_of(spec, tokenizer)
    frame, pictures = (whole.head, whole.tail), np.empty(0, MEDIA)
    if kind == "image":  # as MIMO's mock set: a picture's placeholders, then random ids to the end of the row
        frame, pictures = (None, None), _pictures(media[0], max(64, min(DOCUMENTS[kind], 2**22 // spec.seq_length)))
        lengths = np.full(len(pictures), spec.seq_length)
    else:  # text has 16 to 1,023 tokens, about evenly in the logarithm
        lengths = 30 + draws("length", 171) if kind == "codon" else (512 + draws("length", 512)) >> draws("scale", 6)
        lengths += sum(token is not None for token in frame)
    summary = Summary(
        records=len(lengths),
        documents=len(lengths),
        tokens=int(lengths.sum()),
        longest=int(lengths.max()),
        media=len(pictures),
        framed=whole.are_cls_sep and kind != "image",
        plain=kind != "image",
        digest=digest_of(kind, frame)[:16],
    )
    return SyntheticShard(
        number=0,
        name=source.name,
        path=source.path[0],
        summary=summary,
        ordinary=ordinary.astype(np.uint32 if kind == "image" else vocabulary.dtype),
        skewed=kind != "codon",
        frame=frame,
        offsets=np.concatenate([[0], np.cumsum(lengths)]),
        media=pictures,
        placeholder=media[0].token_id if media else 0,
    )


def _pictures(images: Any, count: int) -> NDArray[Any]:
    sizes = [bucket.size for bucket in images.geometry.buckets] or [(224, 224)]
    measures = [images.geometry.measure(*size) for size in sizes]
    return np.array([(number, 0, 0, *measures[number % len(measures)], 0, 0) for number in range(count)], MEDIA)
