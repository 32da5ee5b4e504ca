"""What a row holds: its documents, their text, and which tokens are trained on. It is read from the Batch itself."""

import itertools
from collections.abc import Iterator

from ..batch.batch import Batch
from ..batch.fields import NO_LABEL
from ..index.file import Arrays
from ..index.lookup import document_id
from ..plan.source import document_number
from ..stream.documents import Segment
from ..stream.fim import fim_rule
from ..stream.media import kept_records
from ..stream.stream import Stream
from . import Report
from .detokenize import detokenizer_of


class RowReader:
    def __init__(self, stream: Stream, most_tokens: int | None = None) -> None:
        """Only the first `most_tokens` of a document's text are decoded."""
        self._stream, self._most_tokens = stream, most_tokens
        self._detokenizer = detokenizer_of(stream.tokenizer)
        self._fim = {name: fim_rule(shards.source, stream.catalog) for name, shards in stream.shards.items()}
        self._mlm = stream.recipe.objective == "mlm"

    def describe(self, batch: Batch) -> Report:
        """`batch` is one row of the stream."""
        [row] = batch.rows
        ids, labels = batch.input_ids[0].tolist(), batch.labels[0].tolist()
        documents = []
        for segment, slot in zip(self._stream.reader.segments([row]), batch.cu_seqlens_padded.tolist(), strict=False):
            span = slice(slot, slot + segment.length)
            documents.append(self._document(segment, row, ids[span], labels[span]) | {"slot": slot})
        recipe = self._stream.recipe
        length = recipe.seq_length_at(row if self._stream.split == "train" else 0)
        trained = sum(document["trained_tokens"] for document in documents)
        return {"row": row, "slots": length, "tokens": batch.tokens, "trained_tokens": trained, "documents": documents}

    def _document(self, segment: Segment, row: int, ids: list[int], labels: list[int]) -> Report:
        shard, arrays = segment.shard, segment.shard.held_arrays()
        media = list(self._media(segment, arrays))
        exclusions, number = self._stream.reader.exclusions, document_number(shard.number, segment.document)
        key, fim = shard.key(arrays, segment.document), self._fim[segment.source]
        return {
            "id": document_id(segment.source, shard, key),
            "source": segment.source,
            "file": shard.path,
            "key": key,
            "start": segment.start,
            "tokens": segment.length,
            "sentinels": 3 if fim and {fim.prefix, fim.middle, fim.suffix} <= {*ids} else 0,
            "document_tokens": int(arrays["offsets"][segment.document + 1] - arrays["offsets"][segment.document]),
            "trained_tokens": sum(label != NO_LABEL for label in labels),
            "excluded": bool(exclusions and exclusions.holds(segment.source, number, row)),
            "bad": self._stream.reader.bad_samples.cause_of(segment),
            "media": media,
            "pieces": list(self._pieces(ids, labels, media)),
            "input_ids": ids,
            "labels": labels,
        }

    def _media(self, segment: Segment, arrays: Arrays) -> Iterator[Report]:
        for _, position, kind, measure in kept_records(segment, arrays):
            sizes = {name: getattr(measure, name) for name in ("tokens", "height", "width", "frames")}
            yield {"kind": self._stream.modalities[kind].name, "position": position, **sizes}

    def _pieces(self, ids: list[int], labels: list[int], media: list[Report]) -> Iterator[Report]:
        originals, kinds = self._roles(ids, labels)
        budget = len(kinds) if self._most_tokens is None else self._most_tokens
        start = 0
        for medium in [*media, None]:
            end = len(kinds) if medium is None else medium["position"]
            stop = min(end, start + budget)
            yield from self._text(ids[start:stop], originals[start:stop], kinds[start:stop])
            if stop < end:
                if omitted := len(ids) - stop:
                    yield {"kind": "omitted", "tokens": omitted}
                return
            if medium:
                yield {"kind": medium["kind"], "tokens": medium["tokens"]}
                budget, start = budget - (end - start), end + medium["tokens"]

    def _roles(self, ids: list[int], labels: list[int]) -> tuple[list[int], list[str]]:
        """The document's own tokens, and what each is to the loss."""
        if not self._mlm:
            kinds = ["context" if label == NO_LABEL else "trained" for label in [NO_LABEL, *labels[:-1]]]
            # The last label of a document that goes on elsewhere is no input of this row.
            return (ids, kinds) if labels[-1] == NO_LABEL else ([*ids, labels[-1]], [*kinds, "next"])
        mask_id, originals, kinds = self._stream.tokenizer.vocabulary.mask_id, [], []
        for token, label in zip(ids, labels, strict=True):
            originals.append(token if label == NO_LABEL else label)
            kinds.append({mask_id: "masked", label: "trained"}.get(token, "replaced") if label >= 0 else "context")
        return originals, kinds

    def _text(self, ids: list[int], originals: list[int], kinds: list[str]) -> Iterator[Report]:
        chosen = [self._mlm and kind != "context" for kind in kinds]  # each of these is a piece by itself
        ends = [n + 1 for n, kind in enumerate(kinds) if chosen[n] or kinds[n + 1 : n + 2] != [kind]]
        texts = self._detokenizer.stretches(originals, ends)
        for (start, end), text in zip(itertools.pairwise([0, *ends]), texts, strict=True):
            piece = {"kind": kinds[start], "tokens": end - start, "text": text}
            yield piece | ({"input": self._detokenizer.name(ids[start])} if chosen[start] else {})
