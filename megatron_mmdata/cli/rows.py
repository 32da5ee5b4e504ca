"""Describes a row for `mmdata show`: its documents, their text, and which tokens are trained on.

The ids and labels come from the Batch itself, so what is shown is what the model gets. The captions serve the terminal
and the page alike.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from ..index.format import Sections
from ..index.lookup import document_id
from ..plan.source import document_number
from ..plugin.checkpoint import JobStart
from ..stream.documents import Segment
from ..stream.fim import fim_rule
from ..stream.media import kept_records
from ..stream.stream import Stream
from .base import INLINE, counted

FIM_SENTINELS = 3


@dataclass(frozen=True, kw_only=True)
class ShownMedia:
    """A picture, video or sound, whose `tokens` placeholders start at `position` in its document."""

    kind: str
    position: int
    tokens: int
    height: int
    width: int
    frames: int

    def caption(self) -> str:
        size = "" if self.kind == "audio" else f" {self.width}x{self.height}"
        frames = "" if self.kind == "image" else f", {counted(self.frames, 'frame')}"
        return f"{self.kind}{size}{frames}"


@dataclass(frozen=True, kw_only=True)
class ShownPiece:
    """A run of a document's tokens that are all the same to the loss.

    The `kind` of a piece with `text` is context, trained, next, masked or replaced. A piece without text has a media
    item's placeholders, or the tokens that are omitted. A token that MLM chose has the `input` that the model sees.
    """

    kind: str
    tokens: int
    text: str | None = None
    input: str | None = None

    def split_leading_space(self) -> tuple[str, str]:
        """Returns the space before a word that MLM chose, which reads better outside the mark, and the rest."""
        text = self.text or ""
        if self.input is not None and text.startswith(" ") and text.strip():
            return " ", text[1:]
        return "", text


@dataclass(frozen=True, kw_only=True)
class ShownDocument:
    """The part of a document that is in a row: `tokens` of its `document_tokens`, from `start` on, at `slot`."""

    id: str
    source: str
    file: str
    key: str
    start: int
    tokens: int
    sentinels: int
    """So many of `tokens` were added by fill-in-the-middle."""
    document_tokens: int
    trained_tokens: int
    excluded: bool
    bad: str | None
    media: list[ShownMedia]
    pieces: list[ShownPiece]
    input_ids: list[int]
    labels: list[int]
    slot: int

    def caption(self) -> str:
        own_tokens = self.tokens - self.sentinels
        if own_tokens == self.document_tokens:
            size = counted(own_tokens, "token")
        else:
            size = f"tokens {self.start:,} to {self.start + own_tokens - 1:,} of {self.document_tokens:,}"
        if self.sentinels:
            size += " and the sentinels of FIM"
        return f"{size}, {self.trained_tokens:,} trained"

    def alarm(self) -> str:
        """Returns why the document has lost its labels, or an empty string if it has not."""
        if self.excluded:
            return "excluded by the recipe"
        return f"bad: {self.bad}" if self.bad else ""


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a run trained on a row. The rank and micro-batch are None if Megatron's scheduler dealt its documents."""

    step: int
    dp_rank: int | None
    micro_batch: int | None


@dataclass(frozen=True, kw_only=True)
class ShownRow:
    """A row of the stream, of whose `slots` so many hold `tokens`."""

    row: int
    slots: int
    tokens: int
    trained_tokens: int
    documents: list[ShownDocument]
    placement: Placement | None = field(default=None, metadata=INLINE)

    def caption(self) -> str:
        documents = counted(len(self.documents), "document")
        held = f"{documents}, {self.tokens:,} of {self.slots:,} slots filled, {self.trained_tokens:,} trained"
        place = self.placement
        if place is None:
            return held
        if place.dp_rank is None:
            return f"{held}; step {place.step}, dealt by the scheduler"
        return f"{held}; step {place.step}, dp rank {place.dp_rank}, micro-batch {place.micro_batch}"


def placements_of(stream: Stream, starts: Sequence[JobStart], rows: range) -> Iterator[Placement | None]:
    """Yields the placement of each row in the run whose jobs had these starts, or None for a row before the first."""
    position_in_step: dict[int, int] = {}
    for row in rows:
        earlier = [start for start in starts if start.dealing.steps.first <= row]
        if not earlier:
            yield None
            continue
        start = earlier[-1]
        dealing = start.dealing
        step = start.iteration + dealing.steps.number_of(row) + 1
        if start.scheduler:
            yield Placement(step=step, dp_rank=None, micro_batch=None)
            continue
        if row not in position_in_step or row == dealing.steps.first:
            dealt = stream.balancer(dealing).rows(dealing.steps.containing(row))
            position_in_step = {each: position for position, each in enumerate(dealt)}
        micro_batch, dp_rank = divmod(position_in_step[row] // dealing.micro_batch_size, dealing.dp_size)
        yield Placement(step=step, dp_rank=dp_rank, micro_batch=micro_batch)


class _Token(NamedTuple):
    """A document's `original` token, the `input` that stands for it, and its kind as a ShownPiece has it."""

    original: int
    input: int
    kind: str


class RowReader:
    """Describes the rows of a stream. Only the first `max_tokens` of each document's text are decoded."""

    def __init__(self, stream: Stream, max_tokens: int | None = None) -> None:
        self._stream = stream
        self._max_tokens = max_tokens
        self._fim_rules = {name: fim_rule(shards.source, stream.catalog) for name, shards in stream.shards.items()}
        self._is_mlm = stream.recipe.objective == "mlm"

    def describe(self, batch: Batch, placement: Placement | None) -> ShownRow:
        """Describes a batch that is one row of the stream."""
        [row] = batch.rows
        ids = batch.input_ids[0].tolist()
        labels = batch.labels[0].tolist()
        documents = []
        slots = batch.cu_seqlens_padded.tolist()
        lengths = batch.cu_seqlens.diff().tolist()  # under FIM, a segment may not need all the slots that it was given
        for segment, slot, length in zip(self._stream.reader.segments([row]), slots, lengths, strict=False):
            end = slot + length
            documents.append(self._document(segment, row, slot, ids[slot:end], labels[slot:end]))
        return ShownRow(
            row=row,
            slots=self._stream.recipe.seq_length_at(row if self._stream.split == "train" else 0),
            tokens=batch.tokens,
            trained_tokens=sum(document.trained_tokens for document in documents),
            documents=documents,
            placement=placement,
        )

    def _document(self, segment: Segment, row: int, slot: int, ids: list[int], labels: list[int]) -> ShownDocument:
        shard = segment.shard
        arrays = shard.held_arrays()
        key = shard.key(arrays, segment.document)
        media = self._media(segment, arrays)
        fim = self._fim_rules[segment.source]
        is_rearranged = fim is not None and {fim.prefix, fim.middle, fim.suffix} <= set(ids)
        exclusions = self._stream.reader.exclusions
        number = document_number(shard.number, segment.document)
        return ShownDocument(
            id=document_id(segment.source, shard, key),
            source=segment.source,
            file=shard.path,
            key=key,
            start=segment.start,
            tokens=len(ids),
            sentinels=FIM_SENTINELS if is_rearranged else 0,
            document_tokens=int(arrays["offsets"][segment.document + 1] - arrays["offsets"][segment.document]),
            trained_tokens=len(labels) - labels.count(NO_LABEL),
            excluded=bool(exclusions and exclusions.holds(segment.source, number, row)),
            bad=self._stream.reader.bad_samples.cause_of(segment),
            media=media,
            pieces=list(self._pieces(ids, labels, media)),
            input_ids=ids,
            labels=labels,
            slot=slot,
        )

    def _media(self, segment: Segment, arrays: Sections) -> list[ShownMedia]:
        return [
            ShownMedia(
                kind=self._stream.modalities[kind].name,
                position=position,
                tokens=measure.tokens,
                height=measure.height,
                width=measure.width,
                frames=measure.frames,
            )
            for _, position, kind, measure in kept_records(segment, arrays)
        ]

    def _pieces(self, ids: list[int], labels: list[int], media: list[ShownMedia]) -> Iterator[ShownPiece]:
        """Yields the text before each media item and that item, and then the text after the last."""
        tokens = self._mlm_tokens(ids, labels) if self._is_mlm else _causal_tokens(ids, labels)
        budget = len(tokens) if self._max_tokens is None else self._max_tokens
        start = 0
        for item in [*media, None]:
            end = len(tokens) if item is None else item.position
            stop = min(end, start + budget)
            yield from self._text_pieces(tokens[start:stop])
            if stop < end:
                if stop < len(ids):
                    yield ShownPiece(kind="omitted", tokens=len(ids) - stop)
                return
            if item is not None:
                yield ShownPiece(kind=item.kind, tokens=item.tokens)
                budget -= end - start
                start = end + item.tokens

    def _mlm_tokens(self, ids: list[int], labels: list[int]) -> list[_Token]:
        mask_id = self._stream.tokenizer.vocabulary.mask_id
        tokens = []
        for token, label in zip(ids, labels, strict=True):
            if label == NO_LABEL:
                tokens.append(_Token(token, token, "context"))
            elif token == label:
                tokens.append(_Token(label, token, "trained"))
            elif token == mask_id:
                tokens.append(_Token(label, token, "masked"))
            else:
                tokens.append(_Token(label, token, "replaced"))
        return tokens

    def _text_pieces(self, tokens: list[_Token]) -> Iterator[ShownPiece]:
        """Yields a piece for each run of tokens of one kind. Each token that MLM chose is a piece by itself."""
        tokenizer = self._stream.tokenizer
        ends = []
        for end, token in enumerate(tokens, 1):
            if end == len(tokens) or tokens[end].kind != token.kind or self._is_chosen(token):
                ends.append(end)
        texts = tokenizer.decode_pieces([token.original for token in tokens], ends)
        for (start, end), text in zip(itertools.pairwise([0, *ends]), texts, strict=True):
            first = tokens[start]
            seen = tokenizer.decode_token(first.input) if self._is_chosen(first) else None
            yield ShownPiece(kind=first.kind, tokens=end - start, text=text, input=seen)

    def _is_chosen(self, token: _Token) -> bool:
        return self._is_mlm and token.kind != "context"


def _causal_tokens(ids: list[int], labels: list[int]) -> list[_Token]:
    """Returns a document's tokens, each of which is trained on if it is the label of the slot before it."""
    tokens = [
        _Token(token, token, "context" if label == NO_LABEL else "trained")
        for token, label in zip(ids, [NO_LABEL, *labels[:-1]], strict=True)
    ]
    # The last slot has a label if the document goes on in another row, or if it is trained to predict the next one.
    if labels[-1] != NO_LABEL:
        tokens.append(_Token(labels[-1], labels[-1], "next"))
    return tokens
