"""The document stages but those for media and `keep`. Each changes a micro-batch's documents, or adds fields."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from ..encode.tokenize import delimiters_of
from ..errors import DataError, RecipeError, shown
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..recipe.recipe import Recipe
from ..recipe.sections import Source
from ..runtime.user_code import import_function
from ..tokenize.base import UNTRAINED, Vocabulary
from ..tokenize.builtin import NO_COMPLEMENT, complements_of
from .documents import BadSamples, Documents, Segment
from .timesheet import Activity

Tokens = NDArray[np.uint32]
"""Tokens are ids as the index stores them, where the top bit says that a token is never a label."""
Transform = Callable[[NDArray[np.int64], np.random.Generator], Any]

UNTRAINED_BIT = np.uint32(UNTRAINED)
ID_BITS = np.uint32(UNTRAINED - 1)

# These counters shape the stream, and must never change. MLM and media count from 0 with the same key.
STRAND_COUNTER = 2**40
TRANSFORM_COUNTER = 2**40 + 1


class _Augmentation(NamedTuple):
    """An _Augmentation is how one source's ids are changed."""

    reverse_rate: int
    """The chance of the reverse complement, out of 2 ** 32."""
    transform: Transform | None


class AugmentStage:
    """Changes ids anew in each epoch: first by `reverse_complement`, and then by `transform`.

    The segments of a split document share their key, so they are parts of one changed document.
    """

    def __init__(self, catalog: Catalog, sources: Sequence[Source]) -> None:
        self._augmentations = {}
        for source in sources:
            transform = None
            if source.transform:
                transform = import_function("transform", source.transform, catalog.spec.folder).call
            self._augmentations[source.name] = _Augmentation(round(source.reverse_complement * 2**32), transform)
        self._vocabulary = catalog.tokenizer.vocabulary
        self._delimiters = delimiters_of(catalog.spec, catalog.tokenizer)
        self._placeholders = [modality.token_id for modality in catalog.modalities]
        if any(augmentation.reverse_rate for augmentation in self._augmentations.values()):
            self._complements = complements_of(catalog.tokenizer)

    def __call__(self, documents: Documents) -> None:
        invalid = set(documents.invalid)
        for position, (segment, flags) in enumerate(zip(documents.segments, documents.flags, strict=True)):
            augmentation = self._augmentations.get(segment.source)
            if augmentation is None:
                continue
            key = documents.table.key(position)
            is_reversed = _native.derive(key, STRAND_COUNTER) >> 32 < augmentation.reverse_rate
            if not is_reversed and not augmentation.transform:
                continue
            # The segment now has other tokens of its document, so it is valid or not by those.
            with documents.timesheet.timing(Activity.TRANSFORM, [segment.source]):
                is_valid = self._augment(documents, position, flags, is_reversed, augmentation.transform)
            if is_valid:
                invalid.discard(position)
            else:
                invalid.add(position)
        documents.invalid = sorted(invalid)

    def _augment(
        self, documents: Documents, position: int, flags: int, is_reversed: bool, transform: Transform | None
    ) -> bool:
        """Replaces a segment's tokens. Returns False, and leaves them, if it meets an id outside the vocabulary."""
        segment = documents.segments[position]
        arrays = segment.shard.held_arrays()
        offsets = arrays["offsets"]
        stored = arrays["tokens"][offsets[segment.document] : offsets[segment.document + 1]]
        is_continued = bool(flags & _native.CONTINUED)
        end = segment.start + segment.length
        if is_continued:
            end += 1  # the next token is the segment's last label

        if transform:
            whole = self._read(segment, stored, 0, len(stored), is_reversed)
            if whole is None:
                return False
            rng = np.random.default_rng(_native.derive(documents.table.key(position), TRANSFORM_COUNTER))
            tokens = self._transform(segment, whole, transform, rng)[segment.start : end]
        else:  # a chromosome is not turned around whole for each of its segments
            part = self._read(segment, stored, segment.start, end, is_reversed)
            if part is None:
                return False
            tokens = part

        # A special token that opens or closes a segment was put there in place of one of the document's, and stays.
        special_ids = self._vocabulary.special_ids
        first, stop = 0, segment.length
        if flags & _native.OPENED and (segment.shard.summary.has_cls_sep or int(stored[0]) in special_ids):
            first += 1
        if flags & _native.CLOSED and int(stored[-1]) in special_ids:
            stop -= 1
        documents.table.tokens(position)[first:stop] = tokens[first:stop]
        if is_continued:
            documents.table.set_next(position, int(tokens[-1]))
        return True

    def _read(
        self, segment: Segment, stored: NDArray[np.integer], first: int, end: int, is_reversed: bool
    ) -> Tokens | None:
        """Returns a stretch of a document, or of its reverse complement, in which the delimiters stay at their ends.

        It returns None if the stretch has an id outside the vocabulary, as only a .bin can.
        """
        body_start = 1 if int(stored[0]) == self._delimiters.head else 0
        body_end = len(stored) - 1 if int(stored[-1]) == self._delimiters.tail else len(stored)
        low = max(first, body_start)
        high = min(end, body_end)
        has_reversed_bases = is_reversed and low < high

        stretch = stored[first:end].copy()
        if has_reversed_bases:
            mirror = body_start + body_end
            stretch[low - first : high - first] = stored[mirror - high : mirror - low][::-1]
        if segment.shard.summary.in_place and stretch.max() >= self._vocabulary.size:
            return None
        tokens = stretch.astype(np.uint32, copy=False)
        if has_reversed_bases:
            self._complement(segment, tokens[low - first : high - first])
        return tokens

    def _complement(self, segment: Segment, bases: Tokens) -> None:
        """Replaces each base by its complement, in place."""
        complements = self._complements[bases & ID_BITS]
        has_none = complements == NO_COMPLEMENT
        if has_none.any():
            raise DataError(
                f"{segment.name()} has the id {int(bases[has_none][0] & ID_BITS)}, which is no "
                "base, so `reverse_complement` cannot turn it around. Remove it with `map`, or use `transform`."
            )
        bases[:] = complements | (bases & UNTRAINED_BIT)

    def _transform(self, segment: Segment, tokens: Tokens, transform: Transform, rng: np.random.Generator) -> Tokens:
        """Returns a whole document as the user's function changes it. What was no label does not become one."""
        ids = tokens & ID_BITS
        try:
            result = transform(ids.astype(np.int64), rng)
        except Exception as error:
            raise RecipeError(f"`transform` raised {type(error).__name__} for {segment.name()}: {error}") from error
        has_mask = isinstance(result, tuple) and len(result) == 2 and np.ndim(result[0]) == 1
        new_ids = np.asarray(result[0] if has_mask else result)
        mask = np.asarray(result[1]) if has_mask else np.ones(len(ids), bool)

        is_placeholder = np.isin(ids, self._placeholders)
        if new_ids.shape != ids.shape or new_ids.dtype.kind not in "iu":
            fault = f"{shown(result)}. Return {len(ids)} ids, as many as it got, or those and a mask"
        elif mask.shape != ids.shape or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
            fault = f"the mask {shown(result[1])}. Return {len(ids)} values that are true or false"
        elif self._placeholders and (new_ids != ids)[is_placeholder | np.isin(new_ids, self._placeholders)].any():
            fault = "other placeholders than it got. Leave those of media as they are"
        elif ((new_ids < 0) | (new_ids >= self._vocabulary.size))[~is_placeholder].any():
            fault = f"an id outside the vocabulary. Use ids from 0 to {self._vocabulary.size - 1}"
        else:
            untrained = np.where(mask == 0, UNTRAINED_BIT, tokens & UNTRAINED_BIT)
            return new_ids.astype(np.uint32) | untrained
        raise RecipeError(f"For {segment.name()}, `transform` returned {fault}.")


class InvalidIdsStage:
    """Replaces each document that has an id outside the vocabulary by padding, and counts it as a bad sample."""

    def __init__(self, vocabulary: Vocabulary, bad_samples: BadSamples) -> None:
        self._vocabulary = vocabulary
        self._bad_samples = bad_samples

    def __call__(self, documents: Documents) -> None:
        for position in sorted(set(documents.invalid) - documents.blanked):
            segment = documents.segments[position]
            # Only tokens that are read in place, from a .bin, were not checked when they were indexed.
            if not segment.shard.summary.in_place:
                index = segment.shard.stored_in()
                raise DataError(f"The index file {index} is damaged. `mmdata index` builds it again.")
            cause = f"it has an id outside the vocabulary (0 to {self._vocabulary.size - 1})"
            self._bad_samples.add(segment, f"document {segment.document}", cause, documents.readers)
            documents.table.mask_loss(position, self._vocabulary.pad_id)


class EodStage:
    """Restarts the positions after each token with the recipe's `eod_id`, and takes its label, as `GPTDataset` does.

    It must be the last stage that changes tokens.
    """

    def __init__(self, eod_id: int, recipe: Recipe) -> None:
        self._eod_id = eod_id
        self._masks_loss = recipe.eod_mask_loss
        # Under `thd`, positions follow `cu_seqlens`, as with Megatron's `--dataloader-inter-document-masking`.
        self._resets_positions = recipe.reset_position_ids and recipe.layout == "bshd"

    def __call__(self, documents: Documents) -> None:
        if self._masks_loss:
            documents.table.mask_loss_after(self._eod_id)
        if self._resets_positions:
            positions = documents.table.positions_after(self._eod_id, documents.compact.width)
            documents.compact.extras["position_ids"] = torch.from_numpy(positions)


class LossInputsStage:
    """Adds what a loss function needs of each document: pairs and weights.

    Every micro-batch of a stream gets the same fields, whichever sources its rows are from.
    """

    def __init__(self, sources: Mapping[str, Shards]) -> None:
        summaries = [shard.summary for shards in sources.values() for shard in shards.examples()]
        self._has_pairs = any(summary.paired for summary in summaries)
        self._has_weights = any(summary.weighted for summary in summaries)
        self.is_needed = self._has_pairs or self._has_weights

    def __call__(self, documents: Documents) -> None:
        extras = documents.compact.extras
        if self._has_pairs:
            extras["pairs"] = torch.tensor(documents.pairs, dtype=torch.int64).view(-1, 2)
        if self._has_weights:
            weights = [shard.weight(shard.held_arrays(), document) for _, shard, document, _, _ in documents.segments]
            extras["loss_weights"] = torch.tensor(weights, dtype=torch.float32)
