"""This module says what is kept of each of a shard's documents that are longer than a row.

Under `overlong: auto`, running text is split, which loses nothing. Any other document has a prompt or media that its
labels depend on, so it is cut short if that keeps its meaning, and is otherwise left out.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..media.base import TIED
from ..tokenize.base import UNTRAINED
from .format import MEDIA, Sections, Summary, media_range

MIN_SHARE_OF_CAPTION = 0.5
"""Under `auto`, a caption that is cut short must keep this share of its tokens."""


class Fit(NamedTuple):
    """A Fit says how documents are made to fit a row."""

    seq_length: int
    align: int
    overlong: str
    is_causal: bool = True

    def splits_around_media(self, summary: Summary) -> bool:
        """Returns whether the plan needs a shard's `media_spans`, which it must not cut."""
        return summary.media > 0 and self.overlong in ("split", "auto") and self.is_causal


def may_be_too_long(summary: Summary, fit: Fit) -> bool:
    """Returns whether any document or pair may be longer than a row, as far as the summary tells."""
    max_padding = 2 * (fit.align - 1) if summary.paired else 0
    return summary.longest + max_padding > fit.seq_length


def needed_lengths(summary: Summary, sections: Sections, align: int) -> NDArray[np.int64]:
    """Returns the length of the row that each document needs. The two of a pair share a row, and so the answer."""
    lengths = np.diff(sections["offsets"])
    if summary.paired:
        pairs = _pairs_of(lengths)
        lengths[pairs] = _round_up(lengths[pairs], align).sum(axis=1, keepdims=True)
    return lengths


def too_long(summary: Summary, sections: Sections, fit: Fit) -> NDArray[np.bool_]:
    """Returns whether each document is longer than a row. It does not apply the source's `where`."""
    return needed_lengths(summary, sections, fit.align) > fit.seq_length


def depends_on_tokens(summary: Summary, fit: Fit) -> bool:
    """Returns whether the plan may be unable to tell from the lengths alone what is kept of a shard's documents."""
    if not may_be_too_long(summary, fit):
        return False
    if summary.paired:
        return True
    if fit.overlong == "auto":
        return summary.media > 0 or not (summary.all_trained or summary.is_splittable)
    return fit.overlong == "truncate" and not summary.all_trained


def kept_lengths(summary: Summary, sections: Sections, fit: Fit) -> NDArray[np.uint32] | None:
    """Returns how many tokens to keep of each document, or None if the plan can tell from the lengths alone.

    A cut never falls inside a media item. A document that keeps more than a row is split by the plan.
    """
    if not depends_on_tokens(summary, fit):
        return None
    kept = _kept_by_meaning(summary, sections, fit) if fit.overlong == "auto" else _kept_by_room(summary, sections, fit)
    return kept.astype(np.uint32)


def media_spans(sections: Sections, entries: slice = slice(None)) -> NDArray[np.int64]:
    """Returns the start and the end, in the shard's tokens, of each span that stands for media and is never cut.

    Each MEDIA entry has a span, except that the entries of a document with a TIED one have a single span together.
    """
    media = sections.get("media", np.empty(0, MEDIA))[entries]
    starts = sections["offsets"][media["document"]] + media["position"]
    ends = starts + media["tokens"]
    tied_documents = np.unique(media["document"][media["bucket"] == TIED])
    if len(tied_documents):
        has_same_document = np.diff(media["document"].astype(np.int64), prepend=-1) == 0
        joins_previous = has_same_document & np.isin(media["document"], tied_documents)
        joins_next = np.roll(joins_previous, -1)
        starts = starts[~joins_previous]
        ends = ends[~joins_next]
    return np.column_stack([starts, ends])


def _kept_by_meaning(summary: Summary, sections: Sections, fit: Fit) -> NDArray[np.int64]:
    """Returns the lengths under `auto`. A pair is kept whole or not at all, since a cut would change its preference."""
    kept = np.diff(sections["offsets"])
    for document in np.flatnonzero(too_long(summary, sections, fit)).tolist():
        kept[document] = 0 if summary.paired else _meaningful_length(summary, sections, document, fit)
    return kept


def _meaningful_length(summary: Summary, sections: Sections, document: int, fit: Fit) -> int:
    """Returns how much of an over-long document can be trained on with its meaning unchanged, which may be nothing."""
    is_label = _labels_of(sections, document)
    spans = _media_spans_within(sections, document)
    if not len(spans) and (summary.is_splittable or not fit.is_causal or is_label[1:].all()):
        return len(is_label)
    if summary.is_splittable and fit.is_causal:
        return len(is_label) if (np.diff(spans) <= fit.seq_length).all() else 0

    sep_slots = 1 if summary.has_cls_sep else 0
    cut = _before_media(fit.seq_length - sep_slots, spans)
    # The start of a caption still describes its picture, but half an answer would teach the model not to finish.
    has_prompt = np.count_nonzero(~is_label[1:]) > np.diff(spans).sum()
    if has_prompt and fit.is_causal:
        return _end_of_last_answer(is_label, cut)
    kept_labels = np.count_nonzero(is_label[:cut])
    is_enough = kept_labels > 0 and kept_labels >= MIN_SHARE_OF_CAPTION * np.count_nonzero(is_label)
    return cut + sep_slots if is_enough else 0


def _end_of_last_answer(is_label: NDArray[np.bool_], limit: int) -> int:
    """Returns where the last run of labels ends that lies wholly within the first `limit` tokens, or else 0."""
    ends = np.flatnonzero(is_label[:limit] & ~is_label[1 : limit + 1]) + 1
    return int(ends[-1]) if len(ends) else 0


def _kept_by_room(summary: Summary, sections: Sections, fit: Fit) -> NDArray[np.int64]:
    """Returns the lengths under `truncate` or `drop`. A document that would have no label left is dropped."""
    lengths = np.diff(sections["offsets"])
    kept = np.minimum(lengths, fit.seq_length)
    if summary.paired:
        pairs = _pairs_of(lengths)
        kept[pairs] = _share_a_row(lengths[pairs], fit)
    truncates = fit.overlong == "truncate"
    for document in np.flatnonzero(kept < lengths).tolist():
        room = int(kept[document])
        kept[document] = _truncated_length(sections, document, room, summary.has_cls_sep) if truncates else 0
    if summary.paired:
        has_lost_one = (kept[pairs] == 0).any(axis=1)
        kept[pairs[has_lost_one]] = 0
    return kept


def _truncated_length(sections: Sections, document: int, room: int, has_cls_sep: bool) -> int:
    """Returns the length to which a document is cut to fit its room, or 0 if that leaves nothing to train on."""
    sep_slots = 1 if has_cls_sep else 0
    cut = _before_media(room - sep_slots, _media_spans_within(sections, document))
    return cut + sep_slots if _labels_of(sections, document)[:cut].any() else 0


def _labels_of(sections: Sections, document: int) -> NDArray[np.bool_]:
    """Returns whether each token of a document is a label. The first never is."""
    start, end = sections["offsets"][document : document + 2]
    is_label = sections["tokens"][start:end].astype(np.uint32, copy=False) < UNTRAINED
    is_label[0] = False
    return is_label


def _media_spans_within(sections: Sections, document: int) -> NDArray[np.int64]:
    """Returns a document's media spans, counted from its first token."""
    if "media" not in sections:
        return np.empty((0, 2), np.int64)
    return media_spans(sections, media_range(sections, document)) - sections["offsets"][document]


def _before_media(cut: int, spans: NDArray[np.int64]) -> int:
    """Returns a cut, moved to the start of any media item that it falls inside."""
    for start, end in spans.tolist():
        if start < cut < end:
            return int(start)
    return cut


def _pairs_of(lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns the numbers of each chosen document and its rejected one. A record that is left out has no tokens."""
    return np.flatnonzero(lengths).reshape(-1, 2)


def _round_up(lengths: NDArray[np.int64], align: int) -> NDArray[np.int64]:
    return (lengths + align - 1) // align * align


def _share_a_row(pair_lengths: NDArray[np.int64], fit: Fit) -> NDArray[np.int64]:
    """Returns the room of each document of each pair. It may take half of the row, or all that the other leaves."""
    half = fit.seq_length // fit.align // 2 * fit.align
    left_by_other = fit.seq_length - _round_up(pair_lengths[:, ::-1], fit.align)
    return np.minimum(pair_lengths, np.maximum(half, left_by_other))
