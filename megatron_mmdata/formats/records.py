"""What every format gives: a shard's records, a bounded number at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

BATCH_BYTES = 1 << 20
"""About how much of a shard is held at once."""


@dataclass(frozen=True)
class Bad:
    """Stands in the place of a record or value that is unusable."""

    cause: str


@dataclass(frozen=True)
class Records:
    data: pa.RecordBatch | Sequence[dict[str, Any] | Bad | None]
    """Columns, or rows. None is an empty row."""
    done: float
    """The share of the shard that has been read."""


ChooseColumns = Callable[[pa.Schema], list[str] | None]
"""Tells a columnar format which columns to read; None means all."""

Read = Callable[[str, ChooseColumns], Iterator[Records]]
