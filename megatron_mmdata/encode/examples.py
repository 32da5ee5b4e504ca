"""Makes documents of post-training records: conversations, prompts with their completions, and preference pairs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..chat.messages import Turn, as_number
from ..errors import RecipeError, shown
from ..formats.records import Bad
from ..media.base import Modality
from ..recipe.sections import Source
from ..tokenize.base import UNTRAINED
from .attachments import Attachment, Media
from .chat import ChatEncoder
from .conversations import (
    FOR_TEMPLATES,
    LABELS,
    OF_REJECTED,
    WEIGHTS,
    ConversationReader,
    Conversations,
    holds_turns,
    prompt_text,
)
from .kinds import kind_of_value
from .marked import MarkedText, Rendered
from .masks import LOSS_MASKS
from .placeholders import insert_placeholders
from .record_media import MediaFinder, Parts
from .sequences import (
    Joined,
    Segments,
    Tokenized,
    needs_context,
    tokenize_parts,
    without_marks,
)
from .shapes import PAIRS, Shape
from .text import Documents, TextEncoder
from .values import Siblings, is_empty, last_part, required


class _Chat(NamedTuple):
    turns: list[Turn]
    rendered: Rendered
    media: list[Attachment]


class _Strings(NamedTuple):
    content: Joined | Segments
    media: list[Attachment]


class _Marked(NamedTuple):
    prompt: Parts
    answers: Sequence[str]


class ExampleEncoder:
    """Of one shard."""

    def __init__(
        self,
        source: Source,
        shape: Shape,
        text: TextEncoder,
        chat: Callable[[], ChatEncoder],
        marked: Callable[[], MarkedText],
        media: Sequence[Modality],
    ) -> None:
        """`chat` and `marked` are called only if a record needs them."""
        self._marked = marked
        self._source, self._shape, self._text, self._chat, self._media = source, shape, text, chat, media
        self._kinds = [modality.name for modality in media]
        self._kept = set(map(last_part, source.extra_fields()))
        self._used = self._kept | {last_part(part) for name in shape.names for part in name.split(".")}

    def encode(self, rows: Sequence[Any], finder: MediaFinder) -> Documents:
        documents = Documents(np.empty(0, np.uint32), np.zeros(len(rows), np.int64), paired=bool(self._shape.rejected))
        chats, strings, marked = dict[int, list[_Chat]](), dict[int, _Strings](), dict[int, _Marked]()
        for number, row in enumerate(rows):
            unused: set[str] = set()
            try:
                read = self._read(row, finder, unused) if isinstance(row, Mapping) else row
            except Bad as bad:
                read = bad
            if isinstance(read, Bad):
                documents.bad[number] = read.cause
            elif isinstance(read, _Strings):
                strings[number] = read
            elif isinstance(read, _Marked):
                marked[number] = read
            elif read:
                chats[number], documents.turns[number] = read, [chat.turns for chat in read]
            documents.unused.update(sorted(unused))
        documents = self._assemble(
            documents, self._tokenize_chats(chats) | self._tokenize_strings(strings) | self._tokenize_marked(marked)
        )
        texts = [n for n, (each, _) in strings.items() if isinstance(each, Joined) and isinstance(each.prompt, str)]
        documents.text_tokens = int(documents.lengths[[*texts, *marked]].sum())  # those that `bos` and `eos` frame
        return documents

    def _read(
        self, row: Mapping[str, Any], finder: MediaFinder, unused: set[str]
    ) -> list[_Chat] | _Strings | _Marked | None:
        """None for a record that is empty, or that the data itself leaves out."""
        shape = self._shape
        answers = [required(row, name) for name in shape.answers]
        siblings = Siblings(row, shape.answers[0], shape.prompt)
        prompt = prompt_text(shape, required(row, shape.prompt), siblings) if shape.prompt else None
        if all(map(is_empty, answers)):
            return None
        if any(answer is None for answer in answers):
            raise Bad("it has only one of a chosen and a rejected answer")
        label = None if shape.rejected else self._label(siblings, unused)
        if label is False and self._kept.isdisjoint(LABELS):
            return None
        self._note_unread(siblings, unused)
        if shape.segments:
            return _Strings(Segments.of(answers[0]), finder.of_caption(row))
        if shape.messages or shape.is_chat or any(map(holds_turns, [prompt, *answers])):
            reader = ConversationReader(shape, siblings, self._kinds, unused)
            return self._render(row, reader.read(prompt, answers, last_only=label is not None), finder, unused)
        values = [*answers, *([] if prompt is None else [prompt])]
        if not all(isinstance(value, str) for value in values) and set(map(kind_of_value, values)) != {"ids"}:
            raise Bad(f"its prompt and answer {shown([prompt, *answers])} are not all strings, turns or ids")
        for name in FOR_TEMPLATES:
            if name not in self._used and siblings.get(name) is not None:
                unused.add(f"`{name}`, which only a chat template can place (add `prompt_format: chat`)")
        joined = Joined.of(prompt, answers)
        if is_empty(joined.prompt):
            unused.update(shape.possible_prompts)
        if isinstance(joined.prompt, str) and (parts := finder.of_text(row, joined.prompt, is_prompt=True)):
            return _Marked(parts, joined.answers)
        if needs_context(media := finder.of_caption(row), self._media) and isinstance(joined.prompt, str):
            return _Marked([*media, joined.prompt], joined.answers)
        return _Strings(joined, media)

    def _label(self, siblings: Siblings, unused: set[str]) -> bool | None:
        """KTO's, which says whether the answer is a good one."""
        value = siblings.first(*LABELS)
        if (number := as_number(value)) is None:
            return None
        # A number beside a whole conversation is a class in ms-swift.
        if isinstance(value, bool | np.bool_ | str) or (number in (0, 1) and self._shape.completion):
            return bool(number)
        if self._kept.isdisjoint(LABELS):
            unused.add("`label`, which is a number (make it true or false with `map`, or `keep` it)")
        return None

    def _note_unread(self, siblings: Siblings, unused: set[str]) -> None:
        def present(names: Sequence[str]) -> list[str]:
            return [name for name in names if name not in self._used and siblings.get(name) is not None]

        # To name the chosen answers is to ask for them alone.
        if not self._shape.rejected and not any(name.startswith(("chosen", "preferred")) for name in self._used):
            unused.update(f"the rejected answer `{name}` (name `chosen` and `rejected`)" for name in present([*PAIRS]))
        unused.update(f"`{name}`, since both answers get the same" for name in present(OF_REJECTED))
        if self._shape.completion and last_part(self._shape.prompt or "") != "instruction":
            unused.update(f"`{name}` (add it to the prompt with `map`)" for name in present(["input", "instruction"]))
        if not isinstance(self._source.loss_weight, str):
            weights = [name for name in present(WEIGHTS) if as_number(siblings.get(name)) not in (None, 1)]
            unused.update(f"`{name}` (name it as `loss_weight`)" for name in weights)
        if siblings.get("input_ids") is not None:
            unused.update(f"the mask `{name}` (name `input_ids` as `text`)" for name in present(LOSS_MASKS))

    def _render(
        self, row: Mapping[str, Any], conversations: Conversations, finder: MediaFinder, unused: set[str]
    ) -> list[_Chat] | None:
        if self._source.special_strings == "tokens" or self._source.prompt_format == "text":
            key = "special_strings: tokens" if self._source.special_strings == "tokens" else "prompt_format: text"
            raise RecipeError(f"Source {self._source.name!r} has conversations, but `{key}` is for strings. Remove it.")
        encoder, chats = self._chat(), []
        for turns in conversations.each:
            media = finder.of_conversation(row, turns)
            if self._is_left_out(turns):
                return None
            rendered = encoder.render(turns, conversations.tools, conversations.template_kwargs)
            unused.update(rendered.unused)
            marked = encoder.marked.with_patterns(Rendered(rendered.text, rendered.spans), media)
            chats.append(_Chat(turns, marked, media))
        return chats

    def _is_left_out(self, turns: list[Turn]) -> bool:
        """Whether it ends with an answer, and the data marks every answer as not trained."""
        said = [turn.trained for turn in turns if turn.role == "assistant" or turn.trained]
        return turns[-1].role == "assistant" and set(said) == {False}

    def _tokenize_chats(self, records: Mapping[int, list[_Chat]]) -> dict[int, list[Tokenized] | Bad]:
        rendered = [chat.rendered for chats in records.values() for chat in chats]
        encoded = iter(self._chat().encode(rendered) if rendered else ())
        results: dict[int, list[Tokenized] | Bad] = {}
        for number, chats in records.items():
            own = list(itertools.islice(encoded, len(chats)))
            try:
                results[number] = [without_marks(_good(ids), chat.media) for ids, chat in zip(own, chats, strict=True)]
            except Bad as bad:
                results[number] = bad
        return results

    def _tokenize_strings(self, records: Mapping[int, _Strings]) -> dict[int, list[Tokenized] | Bad]:
        pieces = [record.content.pieces() for record in records.values()]
        encoded = iter(self._text.unframed(list(itertools.chain(*pieces))))
        results: dict[int, list[Tokenized] | Bad] = {}
        for (number, (content, media)), own in zip(records.items(), pieces, strict=True):
            ids = list(itertools.islice(encoded, len(own)))
            try:
                sequences = list(content.tokens(list(map(_good, ids)), self._text))
                if not all((tokens[0 if media else 1 :] < UNTRAINED).any() for tokens in sequences):
                    raise Bad("it has no token to train on")
                bos = None if self._text.tokenizer.always_adds_cls_sep else self._text.head
                place = int(bool(media) and sequences[0][0] & (UNTRAINED - 1) == bos)
                results[number] = [Tokenized(tokens, [(place, each) for each in media]) for tokens in sequences]
            except Bad as bad:
                results[number] = bad
        return results

    def _tokenize_marked(self, records: Mapping[int, _Marked]) -> dict[int, list[Tokenized] | Bad]:
        whole = [([*prompt, answer], len(prompt)) for prompt, answers in records.values() for answer in answers]
        hides = self._source.special_strings != "tokens"
        encoded = iter(tokenize_parts(self._marked(), whole, hides) if whole else ())
        results: dict[int, list[Tokenized] | Bad] = {}
        for number, record in records.items():
            own = list(itertools.islice(encoded, len(record.answers)))
            try:
                results[number] = [self._framed(_good(each)) for each in own]
            except Bad as bad:
                results[number] = bad
        return results

    def _framed(self, sequence: Tokenized) -> Tokenized:
        text, ids = self._text, sequence.tokens & (UNTRAINED - 1)
        head = [] if text.head is None or text.has_start(ids) else [text.head | UNTRAINED]
        tail = [] if text.tail is None or text.has_end(ids) else [text.tail]
        tokens = np.concatenate([head, sequence.tokens, tail]).astype(np.uint32)
        if not (tokens < UNTRAINED).any():
            raise Bad("it has no token to train on")
        return Tokenized(tokens, [(len(head) + place, each) for place, each in sequence.media])

    def _assemble(self, documents: Documents, records: Mapping[int, list[Tokenized] | Bad]) -> Documents:
        parts, attached = [documents.tokens], []
        for number in sorted(records):
            if isinstance(sequences := records[number], Bad):
                documents.bad[number] = sequences.cause
                continue
            length = placeholders = 0
            for tokens, media in sequences:
                if length:
                    documents.breaks.append((number, length + placeholders))
                attached += [(number, length + place, each) for place, each in media]
                parts.append(tokens)
                length += len(tokens)
                placeholders += sum(each.measure.tokens for _, each in media)
            documents.lengths[number] = length
        documents.tokens = np.concatenate(parts)
        return insert_placeholders(documents, Media.of(attached), self._media)


def _good(ids: Any) -> Any:
    if isinstance(ids, Bad):
        raise ids
    return ids
