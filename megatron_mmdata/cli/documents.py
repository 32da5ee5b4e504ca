"""Goes through the documents that a stream takes from a source, unit by unit, for the commands that count or copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from ..index.shard import Shard
    from ..stream.stream import Stream


def documents_in_split(stream: Stream, source: str) -> Iterator[tuple[Shard, np.ndarray]]:
    """Yields each unit of a source with whether each of its documents has tokens, meets `where` and is in the split."""
    import numpy as np

    from ..stream.splits import in_split, selection_of

    shards = stream.shards[source]
    selection = selection_of(stream.recipe.plan_spec(stream.split, stream.align), stream.catalog, shards)
    for number, file in enumerate(shards.files):
        if file.leaves == 0:  # it is excluded from the start, and may be gone
            continue
        for unit in shards.units_of(number):
            shard = shards[unit]
            sections = shard.arrays()
            is_in = in_split(shard, selection) & (np.diff(sections["offsets"]) > 0)
            meets_where = shard.matching(sections)
            yield shard, is_in if meets_where is None else is_in & meets_where
