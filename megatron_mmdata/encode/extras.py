"""Reads the values that go to the loss function with a document: its `keep` fields and its `loss_weight`."""

import datetime
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import shown
from ..formats.records import Bad, Blob
from ..recipe.sections import Source
from .attachments import blob_of
from .payloads import ARRAY_SUFFIXES, Payload, payloads_in
from .values import MISSING, last_part, look_up, required


def take_extras(
    source: Source, rows: Sequence[Any], root: str | None
) -> tuple[list[Any], dict[str, list[Any]], list[float] | None]:
    """The rows, with Bad for each whose values cannot be read; the `keep` fields; and the weights in a field."""
    rows, weight = list(rows), source.loss_weight
    kept: dict[str, list[Any]] = {name: [None] * len(rows) for name in source.keep}
    weights = [1.0] * len(rows)
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            continue
        try:
            values = [_kept(row, name, root) for name in kept]
            if isinstance(weight, str):
                weights[number] = _weight(weight, required(row, weight))
        except Bad as bad:
            rows[number] = bad
            continue
        for column, value in zip(kept.values(), values, strict=True):
            column[number] = value
    return rows, kept, weights if isinstance(weight, str) else None


def _weight(name: str, value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= float(np.finfo(np.float32).max):
        raise Bad(f"its `loss_weight` {name!r} is {shown(value)}, which is not a number, 0 or more")
    return weight


def _kept(row: Mapping[str, Any], name: str, root: str | None) -> Any:
    """A name such as `safetensors.latent` reaches one array of several."""
    outer, inner = name, None
    while (value := look_up(row, outer)) is MISSING and "." in outer:
        outer = outer.rpartition(".")[0]
        inner = name[len(outer) + 1 :]
    if isinstance(value, str) and "." in value and last_part(value) in ARRAY_SUFFIXES and root is not None:
        outer, value = value, blob_of(value, f"`keep` field {outer!r}", root)
    elif isinstance(value, Blob):  # its whole name says what it is
        outer = next((str(key) for key, each in row.items() if each is value), outer)
    if inner is None:
        return _plain(outer, value)
    if not isinstance(value, Blob | bytes):
        return None
    if not isinstance(arrays := _plain(outer, value), dict) or inner not in arrays:
        raise Bad(
            f"its {outer!r} has no array {inner!r}"
            + (f", only {shown(list(arrays))}" if isinstance(arrays, dict) else "")
        )
    return arrays[inner]


def _plain(name: str, value: Any) -> Any:
    if value is None or value is MISSING:
        return None
    if isinstance(value, Blob | bytes):
        return payloads_in(name, value if isinstance(value, Blob) else Blob.of(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufcU":
        return Payload.of(array) if array.ndim and array.dtype.kind != "U" else array.tolist()
    if isinstance(value, str | bool | int):
        return value
    if isinstance(value, numbers.Real | decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise Bad(f"its `keep` field {name!r} has {shown(value)}, which is not text, a number or a list of such")
