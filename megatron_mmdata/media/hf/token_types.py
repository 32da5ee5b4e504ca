"""This module gives a micro-batch the type ids by which a processor tells the tokens of media from text."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..base import MediaItem, TokenLayout, item_ids
from .processor import Output, Processor, Unsupported

MAX_CACHED_ITEMS = 1024


class TokenTypes:
    """TokenTypes makes one of a processor's tensors of type ids."""

    def __init__(self, processor: Processor, name: str) -> None:
        self._name = name
        self._of_text = 0
        self._of_ids: dict[str, dict[int, int]] = {}
        """The type of each id in the probes' patterns, by kind. GLM's videos have the ids of its pictures."""
        self._create = getattr(processor.inner, f"create_{name}", None)
        """The processor's own function also knows the ids that no probe has, such as those of a tenth row of tiles."""
        self._of_item = functools.lru_cache(MAX_CACHED_ITEMS)(self._find_types)

    def learn(self, kind: str, probe: Output, pattern_ids: NDArray[np.uint32]) -> None:
        """Notes the types of a probe's tokens. Raises Unsupported unless they follow from its item's ids alone."""
        ids = probe.features["input_ids"][0].numpy()
        types = probe.features[self._name][0].numpy()
        start = ids.astype(np.uint32).tobytes().index(pattern_ids.tobytes()) // pattern_ids.itemsize
        of_item = slice(start, start + len(pattern_ids))
        self._of_text = int(types[-1])
        self._of_ids.setdefault(kind, {}).update(zip(ids[of_item].tolist(), types[of_item].tolist(), strict=True))

        ours = np.full(len(ids), self._of_text)
        ours[of_item] = self._find_types(kind, pattern_ids.tobytes())
        if not np.array_equal(ours, types):
            raise Unsupported(f"its `{self._name}` do not follow from the tokens of an item")

    def _find_types(self, kind: str, id_bytes: bytes) -> NDArray[np.int8]:
        ids = np.frombuffer(id_bytes, np.uint32).tolist()
        if self._create:
            return np.array(self._create([ids])[0], np.int8)
        known = self._of_ids.get(kind, {})
        return np.array([known.get(token, self._of_text) for token in ids], np.int8)

    def tensor(self, items: Sequence[MediaItem], layout: TokenLayout) -> torch.Tensor:
        """Returns the type of each slot of a micro-batch."""
        values = np.full(layout.slots, self._of_text, np.int8)
        for item in items:
            types = self._of_item(item.modality.name, item_ids(item, layout).tobytes())
            start = layout.first_slot(item.document) + item.position
            values[start : start + len(types)] = types
        return torch.from_numpy(values)
