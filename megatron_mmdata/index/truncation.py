"""What is kept of documents that are too long for a row, where the lengths alone do not say."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..media.base import TIED
from ..tokenize.base import UNTRAINED
from .file import MEDIA, Arrays, media_range

if TYPE_CHECKING:
    from .shard import Shard


class Fit(NamedTuple):
    """How documents are made to fit a row."""

    seq_length: int
    align: int
    overlong: str


def may_be_too_long(shard: "Shard", fit: Fit) -> bool:
    padding = 2 * (fit.align - 1) if shard.summary.paired else 0
    return shard.summary.longest + padding > fit.seq_length


def too_long(shard: "Shard", arrays: Arrays, fit: Fit) -> NDArray[np.bool_]:
    """For each document. The two of a pair share a row, and so this."""
    lengths = np.diff(arrays["offsets"])
    if shard.summary.paired:
        pairs = _pairs(lengths)
        lengths[pairs] = _aligned(lengths[pairs], fit.align).sum(1, keepdims=True)
    met = shard.matching(arrays)
    return (lengths > fit.seq_length) & (True if met is None else met)


def limits(shard: "Shard", arrays: Arrays, fit: Fit) -> NDArray[np.uint32] | None:
    """How much of each document to keep: never part of a picture, and nothing if no label would be left."""
    needed = shard.summary.paired or (fit.overlong == "truncate" and not shard.summary.plain)
    if not needed or not may_be_too_long(shard, fit):
        return None
    lengths = np.diff(arrays["offsets"])
    kept = np.minimum(lengths, fit.seq_length)
    if shard.summary.paired:
        pairs = _pairs(lengths)
        kept[pairs] = _shares(lengths[pairs], fit)
    for document in np.flatnonzero(kept < lengths).tolist():
        cut = fit.overlong == "truncate"
        kept[document] = _cut(arrays, document, int(kept[document]), shard.summary.framed) if cut else 0
    if shard.summary.paired:
        kept[pairs[(kept[pairs] == 0).any(1)]] = 0
    return kept.astype(np.uint32)


def uncut(arrays: Arrays, records: slice = slice(None)) -> NDArray[np.int64]:
    """[stretches, 2]: where in the shard's tokens each begins and ends that stands for media, and is never cut."""
    media = arrays.get("media", np.empty(0, MEDIA))[records]
    begins = arrays["offsets"][media["document"]] + media["position"]
    stretches = np.column_stack([begins, begins + media["tokens"]])
    if len(tied := np.unique(media["document"][media["bucket"] == TIED])):
        goes_on = np.isin(media["document"], tied) & (np.diff(media["document"].astype(np.int64), prepend=-1) == 0)
        return np.column_stack([stretches[~goes_on, 0], stretches[~np.roll(goes_on, -1), 1]])
    return stretches


def _pairs(lengths: NDArray[Any]) -> NDArray[Any]:
    return np.flatnonzero(lengths).reshape(-1, 2)


def _aligned(lengths: NDArray[Any], align: int) -> NDArray[Any]:
    return -(-lengths // align) * align


def _shares(lengths: NDArray[Any], fit: Fit) -> NDArray[Any]:
    """Each has a right to half of the row, and to what the other leaves."""
    half = fit.seq_length // fit.align // 2 * fit.align
    return np.minimum(lengths, np.maximum(half, fit.seq_length - _aligned(lengths[:, ::-1], fit.align)))


def _cut(arrays: Arrays, document: int, room: int, framed: bool) -> int:
    closing = int(framed)  # SEP takes the last slot
    cut = room - closing
    for begin, end in uncut(arrays, media_range(arrays, document)) - arrays["offsets"][document]:
        if begin < cut < end:
            cut = int(begin)
    tokens = arrays["tokens"][arrays["offsets"][document] :][1:cut]
    return cut + closing if (tokens.astype(np.uint32) < UNTRAINED).any() else 0
