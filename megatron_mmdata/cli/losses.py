"""Describes the worst documents of a step for `mmdata show`, from the record of losses that the run has kept."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import yaml

from ..loader.loss_record import LossRecord, StepLosses, WorstDocument, provisional_name
from ..stream.stream import Stream
from .rows import RowReader, ShownDocument

DEFAULT_TOKENS = 200
"""So many tokens of each document are shown, unless `--max-tokens` says otherwise."""
MAX_LISTED_SPIKES = 10


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    """A RankedDocument is one of a step's worst. Its `loss` is the mean over its trained tokens in this row."""

    id: str
    source: str
    row: int
    loss: float | None
    """This is None if the loss was NaN or infinite, which JSON cannot hold."""
    document: ShownDocument | None
    """This is None if the recipe no longer gives the row that the run had."""


@dataclass(frozen=True, kw_only=True)
class ShownLosses:
    """ShownLosses are the loss of one step, that of each source in it, and its worst documents, the worst first."""

    loss: float | None
    is_spike: bool
    sources: dict[str, float | None]
    worst: list[RankedDocument]
    exclude: list[str]
    """These lines of a recipe exclude the worst documents."""

    def caption(self) -> str:
        spike = ", which is a spike" if self.is_spike else ""
        return f"The step's loss was {loss_text(self.loss)}{spike}."

    def caption_of(self, ranked: RankedDocument) -> str:
        usual = loss_text(self.sources.get(ranked.source))
        return f"loss {loss_text(ranked.loss)}, against {usual} for its source; row {ranked.row}"


def describe_losses(
    step: StepLosses, stream: Stream, open_unblanked: Callable[[], Stream], max_tokens: int | None
) -> ShownLosses:
    """Returns a step's losses, with the text of its worst documents.

    A document that the recipe has come to exclude is blank in `stream`, and is read from `open_unblanked` instead.
    """
    open_unblanked = functools.cache(open_unblanked)
    max_tokens = DEFAULT_TOKENS if max_tokens is None else max_tokens
    worst = []
    for recorded in step.worst:
        document = _find(stream, recorded, max_tokens)
        if document and document.excluded:
            document = _find(open_unblanked(), recorded, max_tokens) or document
        worst.append(
            RankedDocument(
                id=document.id if document else recorded.name,
                source=recorded.source,
                row=recorded.row,
                loss=_finite(recorded.loss),
                document=document,
            )
        )
    excludable = [
        ranked for ranked, recorded in zip(worst, step.worst, strict=True) if ranked.document or recorded.is_named
    ]
    return ShownLosses(
        loss=_finite(step.loss),
        is_spike=step.is_spike,
        sources={name: _finite(mean.loss) for name, mean in step.sources.items()},
        worst=worst,
        exclude=list(_exclude_lines(excludable)),
    )


def _find(stream: Stream, recorded: WorstDocument, max_tokens: int) -> ShownDocument | None:
    """Returns a document from where the run had it, or None if another is there now."""
    segments = stream.reader.segments([recorded.row])
    if recorded.position >= len(segments):
        return None
    segment = segments[recorded.position]
    if recorded.name not in (segment.name(), provisional_name(segment.source, segment.shard.name, segment.document)):
        return None
    return RowReader(stream, max_tokens).describe(stream[recorded.row], None).documents[recorded.position]


def _exclude_lines(worst: Sequence[RankedDocument]) -> Iterator[str]:
    yield "exclude:"
    listed = set()
    for ranked in worst:
        if ranked.id not in listed:  # A long document may be among the worst with several of its parts.
            listed.add(ranked.id)
            # In double quotes YAML escapes whatever else a name holds, so it stays one name on one line.
            quoted = yaml.safe_dump(ranked.id, default_style='"', allow_unicode=True, width=math.inf).strip()
            yield f"  - {quoted}  # loss {loss_text(ranked.loss)}"


def spikes_remark(record: LossRecord) -> str:
    """Returns a sentence that names the steps at which the loss rose most."""
    spikes = record.spikes()
    if not spikes:
        return "The run's loss has no spike."
    highest = sorted(spikes, key=lambda step: step.rise, reverse=True)[:MAX_LISTED_SPIKES]
    steps = ", ".join(map(str, sorted(step.step for step in highest)))
    others = f", and at {len(spikes) - len(highest):,} more" if len(spikes) > len(highest) else ""
    return f"The run's loss has {'a spike at step' if len(spikes) == 1 else 'spikes at steps'} {steps}{others}."


def loss_text(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.3f}"


def _finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None
