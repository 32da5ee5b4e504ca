"""Makes documents of records that hold one text, one list of ids or neither, with any masks and media."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..formats.records import Bad
from ..media.base import Modality
from ..recipe.sections import NO_MASK, Source
from ..tokenize.base import UNTRAINED
from .attachments import Attachment, Media
from .interleaved import parts_of_page
from .kinds import kind_of_value
from .marked import MarkedText
from .masks import MaskedIds, masked_ids
from .placeholders import insert_placeholders
from .record_media import MediaFinder, Parts
from .sequences import Tokenized, needs_context, tokenize_parts
from .shapes import Shape
from .text import Documents, TextEncoder
from .values import is_empty, required


class PlainEncoder:
    """Of one shard."""

    def __init__(
        self,
        source: Source,
        shape: Shape,
        causal: bool,
        text: TextEncoder,
        marked: Callable[[], MarkedText],
        media: Sequence[Modality],
    ) -> None:
        """`marked` is called only if a record needs it."""
        self._name, self._is_page, self._mask, self._causal = shape.text or "", shape.is_page, source.mask, causal
        self._text, self._marked, self._media = text, marked, media
        self._prompt = source.caption_prompt
        self._hides = source.special_strings != "tokens"

    def encode(self, rows: Sequence[Any], finder: MediaFinder) -> Documents:
        contents, media, masks = list(rows), dict[int, list[Attachment]](), dict[int, MaskedIds]()
        marked, is_divisible = dict[int, tuple[Parts, int]](), self._is_page
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                continue
            contents[number] = None
            try:
                if not self._name:
                    marked[number] = [*finder.of_caption(row)], 0
                elif self._is_page:
                    parts = finder.of_page(row, parts_of_page(row, self._name))
                    if all(isinstance(part, str) for part in parts):
                        contents[number] = "".join(map(str, parts)).strip()
                    else:
                        marked[number] = parts, 0
                elif is_empty(content := required(row, self._name)):
                    continue
                elif self._prompt:
                    prompt = finder.of_text(row, self._prompt, is_prompt=True) or [
                        *finder.of_caption(row),
                        self._prompt,
                    ]
                    marked[number] = [*prompt, self._text.string_of(content)], len(prompt)
                elif isinstance(content, str) and (placed := finder.of_text(row, content)):
                    marked[number], is_divisible = (placed, 0), True
                elif (
                    needs_context(attached := finder.of_caption(row), self._media) and kind_of_value(content) == "text"
                ):
                    marked[number] = [*attached, self._text.string_of(content)], 0
                else:
                    media |= {number: attached} if attached else {}
                    if (self._mask or not isinstance(content, str)) and (masked := self._masked(row, content)):
                        content, masks[number] = masked.ids, masked
                    contents[number] = content
            except Bad as bad:
                contents[number] = bad
        documents = self._text.encode_values(contents)
        if masks:
            _apply(documents, {number: each for number, each in masks.items() if documents.lengths[number]}, media)
        # A caption follows its placeholders, which follow CLS or BOS if there is one.
        places = [(n, int(documents.opened), each) for n in media if documents.lengths[n] for each in media[n]]
        if marked:
            places = sorted([*places, *self._add_marked(documents, marked)], key=lambda each: each[0])
        documents.divisible |= is_divisible
        return insert_placeholders(documents, Media.of(places), self._media) if media or marked else documents

    def _add_marked(
        self, documents: Documents, records: Mapping[int, tuple[Parts, int]]
    ) -> list[tuple[int, int, Attachment]]:
        """Each record is its parts, and the first that is trained on. Gives each attachment with its place."""
        head, tail = ([] if each is None else [each] for each in (self._text.head, self._text.tail))
        documents.framed = self._text.is_framed and (documents.framed or not documents.lengths.any())
        tokens, places = np.split(documents.tokens.astype(np.uint32), documents.lengths.cumsum()[:-1]), []
        for number, found in zip(records, self._tokenized(list(records.values())), strict=True):
            if isinstance(found, Bad):
                documents.bad[number] = found.cause
                continue
            tokens[number] = np.concatenate([head, found.tokens, tail]).astype(np.uint32)
            if not self._name:  # it takes a slot all the same, so that it is in a row
                pad = [] if len(tokens[number]) or found.media else [self._text.tokenizer.vocabulary.pad_id]
                tokens[number] = np.append(tokens[number], pad).astype(np.uint32) | np.uint32(UNTRAINED)
            documents.lengths[number], documents.text_only = len(tokens[number]), False
            documents.text_tokens += len(found.tokens)
            places += [(number, len(head) + place, each) for place, each in found.media]
        documents.tokens = np.concatenate(tokens)
        return places

    def _tokenized(self, records: Sequence[tuple[Parts, int]]) -> list[Tokenized | Bad]:
        media = [[part for part in parts if not isinstance(part, str)] for parts, _ in records]
        if not self._name and not any(needs_context(each, self._media) for each in media):
            return [Tokenized(np.empty(0, np.uint32), [(0, each) for each in own]) for own in media]
        return tokenize_parts(self._marked(), records, self._hides)

    def _masked(self, row: Mapping[str, Any], content: Any) -> MaskedIds | None:
        if kind_of_value(content) == "ids":
            return masked_ids(row, self._name, content, self._mask, self._causal)
        if self._mask not in (None, NO_MASK):
            raise Bad(f"a `mask` lines up with ids, but its {self._name!r} is not a list of ids")
        return None


def _apply(documents: Documents, masks: Mapping[int, MaskedIds], media: Mapping[int, list[Attachment]]) -> None:
    if any(each.trained is not None or each.breaks for each in masks.values()):
        documents.tokens, documents.plain = documents.tokens.astype(np.uint32), False
    starts = documents.lengths.cumsum() - documents.lengths
    for number, (ids, trained, breaks, unused) in masks.items():
        if trained is not None:
            documents.tokens[starts[number] :][: len(ids)][~trained] |= UNTRAINED
        placeholders = sum(each.measure.tokens for each in media.get(number, ()))
        documents.breaks += [(number, placeholders + place) for place in breaks]
        documents.unused.update(unused)
