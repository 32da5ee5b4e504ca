"""This module makes up sources that need no files. Their tokens are made on demand from the source's name alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.tokenize import delimiters_of
from ..errors import RecipeError
from ..formats.records import ShardFile
from ..keys import digest_of, key_of
from ..media.base import Modality
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..tokenize.base import UNTRAINED, Tokenizer
from .format import MEDIA, Sections, Summary
from .shard import Shard

PREFIX = "synthetic:"
DOCUMENTS = {"codon": 100_000, "text": 20_000, "image": 10_000}
MAX_DRAWN_ID = 1 << 20
MAX_IMAGE_TOKENS = 1 << 22
"""This is roughly the most tokens that synthetic:image has. It gets fewer documents when rows are long."""
MIN_IMAGE_DOCUMENTS = 64
TOKENS_AT_ONCE = 1 << 18


@dataclass(frozen=True, kw_only=True, eq=False)
class SyntheticShard(Shard):
    """A SyntheticShard draws its tokens and its pictures at random, and the same each time."""

    ordinary_ids: np.ndarray
    is_skewed: bool
    """A few ids are common, as words are, so that a model has something to learn."""
    first_id: int | None
    last_id: int | None
    """Every document begins and ends with these, unless they are None."""
    offsets: NDArray[np.int64]
    media: np.ndarray
    placeholder_id: int

    def arrays(self) -> Sections:
        ids = self.ordinary_ids
        tokens = np.empty(self.summary.tokens, ids.dtype)
        for first in range(0, len(tokens), TOKENS_AT_ONCE):
            count = min(TOKENS_AT_ONCE, len(tokens) - first)
            picks = _native.draws(key_of(self.name, "ids"), first, count, len(ids))
            if self.is_skewed:
                picks >>= _native.draws(key_of(self.name, "skew"), first, count, len(ids).bit_length())
            tokens[first : first + count] = ids.take(picks)
        if self.first_id is not None:
            tokens[self.offsets[:-1]] = self.first_id
        if self.last_id is not None:
            tokens[self.offsets[1:] - 1] = self.last_id
        for start, count in zip(self.offsets.tolist(), self.media["tokens"].tolist(), strict=False):
            tokens[start : start + count] = self.placeholder_id | UNTRAINED
        return {"tokens": tokens, "offsets": self.offsets, "media": self.media}

    def read_bytes(self, sections: Sections, number: int, section: str = "media") -> bytes:
        """Returns a picture of noise, as a PPM file."""
        height = int(self.media["height"][number])
        width = int(self.media["width"][number])
        noise = _native.draws(key_of(self.name, "pixels", number), 0, 3 * height * width, 256)
        return b"P6 %d %d 255\n" % (width, height) + noise.astype(np.uint8).tobytes()


def is_synthetic(source: Source) -> bool:
    return any(path.startswith(PREFIX) for path in source.path)


def synthetic_shard(spec: IndexSpec, source: Source, tokenizer: Tokenizer, modalities: Sequence[Modality]) -> Shard:
    """Returns the only shard of a synthetic source."""
    kind = source.path[0].removeprefix(PREFIX)
    _check_source(kind, spec, source, tokenizer, modalities)
    vocabulary = tokenizer.vocabulary
    reserved_ids = [*vocabulary.special_ids, *(modality.token_id for modality in modalities)]
    ordinary_ids = np.setdiff1d(np.arange(min(vocabulary.size, MAX_DRAWN_ID)), reserved_ids)
    if not len(ordinary_ids):
        raise RecipeError(f"Source {source.name!r} needs an id that is not special. Raise `tokenizer.vocab_size`.")

    frame = delimiters_of(spec, tokenizer)
    has_pictures = kind == "image"
    if has_pictures:  # As in MIMO's mock data, a picture's placeholders are followed by random ids to the row's end.
        end_ids: tuple[int | None, int | None] = (None, None)
        count = max(MIN_IMAGE_DOCUMENTS, min(DOCUMENTS[kind], MAX_IMAGE_TOKENS // spec.seq_length))
        pictures = _one_picture_each(modalities[0], count)
        lengths = np.full(count, spec.seq_length)
    else:
        end_ids = (frame.head, frame.tail)
        pictures = np.empty(0, MEDIA)
        lengths = _draw_lengths(kind, source.name) + len([each for each in end_ids if each is not None])
    summary = Summary(
        records=len(lengths),
        documents=len(lengths),
        tokens=int(lengths.sum()),
        longest=int(lengths.max()),
        media=len(pictures),
        has_cls_sep=frame.are_cls_sep and not has_pictures,
        all_trained=not has_pictures,
        digest=digest_of(kind, end_ids)[:16],
    )
    return SyntheticShard(
        number=0,
        name=source.name,
        file=ShardFile(source.path[0]),
        summary=summary,
        ordinary_ids=ordinary_ids.astype(np.uint32 if has_pictures else vocabulary.dtype),
        is_skewed=kind != "codon",
        first_id=end_ids[0],
        last_id=end_ids[1],
        offsets=np.concatenate([[0], np.cumsum(lengths)]),
        media=pictures,
        placeholder_id=modalities[0].token_id if modalities else 0,
    )


def _check_source(
    kind: str, spec: IndexSpec, source: Source, tokenizer: Tokenizer, modalities: Sequence[Modality]
) -> None:
    if kind not in DOCUMENTS or len(source.path) > 1:
        known = ", ".join(PREFIX + name for name in DOCUMENTS)
        raise RecipeError(f"Source {source.name!r}: its `path` must be one of {known}, alone.")
    if source.keep or source.where or source.loss_weight is not None:
        raise RecipeError(
            f"Source {source.name!r} is synthetic, and has no fields. Remove `keep` and `loss_weight`, and any `where`."
        )
    if kind == "codon" and not tokenizer.reads_codons:
        raise RecipeError(f"Source {source.name!r} is synthetic:codon. Use `tokenizer: codon` or `codon-rna`.")
    if kind == "image" and (spec.image is None or not modalities[0].synthetic_measures()):
        raise RecipeError(
            f"Source {source.name!r} is synthetic:image. Write `image: {{size: 224, tokens: 196}}`, with no processor."
        )


def _draw_lengths(kind: str, name: str) -> NDArray[np.int64]:
    """Returns the length of each document, without the special tokens at its ends."""

    def draws_below(bound: int, purpose: str) -> NDArray[np.int64]:
        return _native.draws(key_of(name, purpose), 0, DOCUMENTS[kind], bound).astype(np.int64)

    if kind == "codon":
        return 30 + draws_below(171, "length")
    # A text has 16 to 1,023 tokens, spread about evenly in the logarithm.
    return (512 + draws_below(512, "length")) >> draws_below(6, "scale")


def _one_picture_each(images: Modality, count: int) -> np.ndarray:
    """Returns a MEDIA entry at the start of each document. The pictures take the recipe's sizes in turn."""
    measures = images.synthetic_measures()
    pictures = np.zeros(count, MEDIA)
    pictures["document"] = np.arange(count)
    for number, measure in enumerate(measures):
        for column, value in measure._asdict().items():
            pictures[column][number :: len(measures)] = value
    return pictures
