"""How an index file holds a record's `keep` fields: as JSON, with a note in the place of each array."""

import bisect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..examples.extras import TORCH_ITEM_BYTES, Payload
from .file import Arrays, string_at

if TYPE_CHECKING:
    import torch

NOTE = "\0array"
"""Its value is the array's type, its shape, and whether it is stored transposed."""


def stored_kept(values: Sequence[Any], found: list[Payload]) -> str:
    """It adds their arrays to `found`, in order."""

    def noted(value: Any) -> Any:
        if isinstance(value, Payload):
            found.append(value)
            return {NOTE: [value.dtype, value.shape, value.is_transposed]}
        if isinstance(value, dict):
            return {key: noted(item) for key, item in value.items()}
        return list(map(noted, value)) if isinstance(value, list) else value

    return json.dumps(list(map(noted, values)))


def payloads_of(arrays: Arrays, record: int) -> range:
    """Which PAYLOAD records are a record's."""
    if "payloads" not in arrays:
        return range(0)
    records = arrays["payloads"]["record"]
    return range(bisect.bisect_left(records, record), bisect.bisect_right(records, record))


def read_kept(arrays: Arrays, record: int, read: Callable[[int], bytes]) -> list[Any]:
    """`read` gives the bytes of a PAYLOAD record."""
    numbers: Iterator[int] = iter(payloads_of(arrays, record))

    def restore(value: dict[str, Any]) -> Any:
        return _tensor(read(next(numbers)), *value[NOTE]) if NOTE in value else value

    return list(json.loads(string_at(arrays, "kept", record) or "[]", object_hook=restore))


def _tensor(data: bytes, dtype: str, shape: list[int], is_transposed: bool) -> "torch.Tensor":
    import torch

    stored = np.dtype(f"<i{TORCH_ITEM_BYTES[dtype]}" if dtype in TORCH_ITEM_BYTES else dtype)
    array = np.frombuffer(data, stored).reshape(shape, order="F" if is_transposed else "C")
    tensor = torch.from_numpy(array.astype(stored.newbyteorder("="), order="C"))
    return tensor.view(getattr(torch, dtype)) if dtype in TORCH_ITEM_BYTES else tensor
