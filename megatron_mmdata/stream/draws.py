"""The document stage that changes ids anew in each epoch: `reverse_complement`, and then `transform`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..encode.tokenize import delimiters_of
from ..errors import DataError, RecipeError, shown
from ..index.catalog import Catalog
from ..index.lookup import document_id
from ..recipe.sections import Source
from ..runtime.user_code import import_function
from ..tokenize.base import UNTRAINED
from ..tokenize.builtin import NO_COMPLEMENT, complements_of
from .documents import Documents, Segment

Ids = NDArray[np.uint32]
ID_BITS = np.uint32(UNTRAINED - 1)
# These shape the stream. MLM and media count from 0 with the same key.
STRAND, TRANSFORM = 2**40, 2**40 + 1


class _Draws(NamedTuple):
    reverse: int
    """Out of 2 ** 32."""
    transform: Callable[..., Any] | None


class DrawsStage:
    """The parts of a split document share their key, so they are parts of one changed document."""

    def __init__(self, catalog: Catalog, sources: Iterable[Source]) -> None:
        self._draws = {
            source.name: _Draws(
                round(source.reverse_complement * 2**32),
                import_function("transform", source.transform, catalog.spec.folder).call if source.transform else None,
            )
            for source in sources
            if source.reverse_complement or source.transform
        }
        self.is_needed = bool(self._draws)
        self._vocabulary, self._frame = catalog.tokenizer.vocabulary, delimiters_of(catalog.spec, catalog.tokenizer)
        self._placeholders = [modality.token_id for modality in catalog.modalities]
        if any(each.reverse for each in self._draws.values()):
            self._complements = complements_of(catalog.tokenizer)

    def __call__(self, documents: Documents) -> None:
        flags = [flag for _, _, (window, first, count) in documents.located for flag in window.flags(first, count)]
        invalid = set(documents.invalid)
        for place, (segment, flag) in enumerate(zip(documents.segments, flags, strict=True)):
            if not (draws := self._draws.get(segment.source)):
                continue
            key = documents.table.key(place)
            is_reversed = _native.derive(key, STRAND) >> 32 < draws.reverse
            if not is_reversed and not draws.transform:
                continue
            arrays = segment.shard.held_arrays()
            stored = arrays["tokens"][slice(*arrays["offsets"][segment.document :][:2])]
            end = segment.start + segment.length + bool(flag & _native.CONTINUED)
            # A chromosome is not turned around whole for each of its parts.
            first, last = (0, len(stored)) if draws.transform else (segment.start, end)
            ids = self._stretch(segment, stored, first, last, is_reversed)
            if ids is None:
                invalid.add(place)
                continue
            invalid.discard(place)
            if draws.transform:
                rng = np.random.default_rng(_native.derive(key, TRANSFORM))
                ids = self._transformed(segment, ids, draws.transform, rng)[segment.start : end]
            slots = documents.table.tokens(place)
            # What opens or closes a part was put there in place of a token.
            opened = bool(flag & _native.OPENED) and (segment.shard.summary.framed or self._is_special(stored[0]))
            closed = bool(flag & _native.CLOSED) and self._is_special(stored[-1])
            slots[opened : segment.length - closed] = ids[opened : segment.length - closed]
            if flag & _native.CONTINUED:
                documents.table.set_next(place, int(ids[-1]))
        documents.invalid = sorted(invalid)

    def _is_special(self, token: Any) -> bool:
        return int(token) in self._vocabulary.special_ids

    def _stretch(self, segment: Segment, stored: NDArray[Any], first: int, end: int, is_reversed: bool) -> Ids | None:
        """None if it has an id outside the vocabulary, as only a .bin can."""
        head, tail = int(int(stored[0]) == self._frame.head), int(int(stored[-1]) == self._frame.tail)
        low, high = max(first, head), min(end, len(stored) - tail)
        mirror = len(stored) - tail + head
        ids = stored[first:end].copy()
        if is_reversed and low < high:
            ids[low - first : high - first] = stored[mirror - high : mirror - low][::-1]
        if segment.shard.summary.in_place and ids.max() >= self._vocabulary.size:
            return None
        ids = ids.astype(np.uint32, copy=False)
        if is_reversed and low < high:
            bases = ids[low - first : high - first]
            others = self._complements[bases & ID_BITS]
            if (others == NO_COMPLEMENT).any():
                raise DataError(
                    f"{_name(segment)} has the id {int(bases[others == NO_COMPLEMENT][0] & ID_BITS)}, which is no "
                    "base, so `reverse_complement` cannot turn it around. Remove it with `map`, or use `transform`."
                )
            bases[:] = others | bases & np.uint32(UNTRAINED)
        return ids

    def _transformed(self, segment: Segment, stored: Ids, transform: Callable[..., Any], rng: Any) -> Ids:
        before = stored & ID_BITS
        try:
            result = transform(before.astype(np.int64), rng)
        except Exception as error:
            raise RecipeError(f"`transform` raised {type(error).__name__} for {_name(segment)}: {error}") from error
        has_mask = isinstance(result, tuple) and len(result) == 2 and np.ndim(result[0]) == 1
        ids, mask = map(np.asarray, result if has_mask else (result, np.ones(len(stored), bool)))
        is_placeholder = np.isin(before, self._placeholders)
        if ids.shape != stored.shape or ids.dtype.kind not in "iu":
            fault = f"{shown(result)}. Return {len(stored)} ids, as many as it got, or those and a mask"
        elif mask.shape != stored.shape or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
            fault = f"the mask {shown(result[1])}. Return {len(stored)} values that are true or false"
        elif self._placeholders and (ids != before)[is_placeholder | np.isin(ids, self._placeholders)].any():
            fault = "other placeholders than it got. Leave those of media as they are"
        elif ((ids < 0) | (ids >= self._vocabulary.size))[~is_placeholder].any():
            fault = f"an id outside the vocabulary. Use ids from 0 to {self._vocabulary.size - 1}"
        else:
            return ids.astype(np.uint32) | stored & np.uint32(UNTRAINED) | np.uint32(UNTRAINED) * (mask == 0)
        raise RecipeError(f"For {_name(segment)}, `transform` returned {fault}.")


def _name(segment: Segment) -> str:
    return document_id(segment.source, segment.shard, segment.shard.key(segment.shard.held_arrays(), segment.document))
