"""Makes the Examples of a record, from the values that its shape picks out of it."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..chat.messages import Mark, Tool, Turn, as_number, split_at_marks, turns_of
from ..chat.renderer import ChatRenderer
from ..chat.sequences import RenderedChat
from ..errors import RecipeError, shown
from ..formats.records import Bad, not_utf8
from ..media.base import Modality
from ..recipe.sections import NO_MASK, Source
from ..recipe.specs import IndexSpec
from ..tokenize.base import Tokenizer
from ..tokenize.offsets import any_of
from .example import Attachment, Example, ExampleBatch, Form, Grounded, IdArray, Ids, Part, Text
from .extras import read_extras
from .fields import Kind, Record, is_empty, kind_of_value, last_part
from .grounding import Grounding
from .marks import with_marks
from .masks import MaskedIds, read_masks
from .media import MediaFinder, marks_of
from .media_fields import MediaFields
from .named_files import MissingFile, NamedFiles

ReadRecord = Callable[[Record, "ExampleReader"], list[Example]]
"""A ReadRecord is the `read` method of a shape."""


class ExampleReader:
    """An ExampleReader makes the Examples of one batch of records, in one thread.

    A shape's `read` picks the values out of a record, and calls one of `text`, `page`, `without_text`, `completions`,
    `segments`, `conversation` and `chats`. Each finds the record's media too, and raises Bad if the record is unusable.
    """

    def __init__(
        self,
        spec: IndexSpec,
        source: Source,
        tokenizer: Tokenizer,
        modalities: Sequence[Modality],
        media_fields: MediaFields,
        files: NamedFiles,
        renderer: Callable[[], ChatRenderer],
        grounding: Grounding,
    ) -> None:
        """`renderer` is called only if a record is a conversation, since other data needs no chat template."""
        self.source = source
        self.media_kinds = [modality.name for modality in modalities]
        self.unused: set[str] = set()
        """A phrase is added here for each thing that the current record holds and that is not used.

        The record would mean something else without it, so it is bad unless the source says `unused_fields: ignore`.
        """
        self.extra_names = {last_part(name) for name in source.extra_fields()}
        """The source keeps these fields, or takes its weights from them."""
        self.dropped = 0
        """This counts the records that their own labels leave out."""
        self._tokenizer = tokenizer
        self._modalities = modalities
        self._kinds_with_marks = {kind for kind, modality in enumerate(modalities) if modality.mark}
        self._files = files
        self._finder = MediaFinder(media_fields, modalities, spec.bucketed, files)
        self._renderer = renderer
        self._grounding = grounding
        self._is_causal = spec.objective == "causal"
        self._has_special_tokens = source.special_strings == "tokens"

    def read_batch(self, rows: Sequence[object], read_record: ReadRecord) -> ExampleBatch:
        """Returns the Examples of some rows. A row is a record, None, Bad or, for the Collator, a bare text or ids."""
        extras, faults = read_extras(self.source, rows, self._files)
        examples: list[Example] = []
        records: list[int] = []
        for number, row in enumerate(rows):
            if row is None or number in faults:
                continue
            try:
                own_examples = self._read_row(row, read_record)
                if self.unused and own_examples and self.source.unused_fields != "ignore":
                    raise Bad(unused_cause(self.unused))
                for example in own_examples:
                    examples.append(example)
                    records.append(number)
            except Bad as bad:
                faults[number] = bad.with_traceback(None)  # its frames would keep the whole batch alive
            self.unused.clear()
        return ExampleBatch(
            examples=examples,
            records=records,
            record_count=len(rows),
            extras=extras,
            bad={number: fault.cause for number, fault in sorted(faults.items())},
            missing_media=len([fault for fault in faults.values() if isinstance(fault, MissingFile)]),
        )

    def _read_row(self, row: object, read_record: ReadRecord) -> list[Example]:
        if type(row) is dict or isinstance(row, Mapping):
            is_skipped = row.get("_skipme") and "audio_filepath" in row  # NeMo's tools mark faulty speech so
            return self.left_out() if is_skipped else read_record(row, self)
        if isinstance(row, Bad):
            raise row
        if kind_of_value(row) is Kind.IDS:
            return self._stored(MaskedIds(_as_id_array(row)), [])
        text = self._checked_text(row)
        return [Example([Text(text)], has_special_tokens=self._has_special_tokens)] if text else []

    def left_out(self) -> list[Example]:
        """Returns no Example, for a record that its own labels leave out of training."""
        self.dropped += 1
        return []

    def text(self, record: Record, name: str, content: object) -> list[Example]:
        """Returns the Examples of a text, a caption or a list of ids, which is the `content` of the field `name`."""
        if is_empty(content):
            return []
        if self.source.caption_prompt and self.source.prompt_format == "chat":
            return self._caption_as_chat(record, self.source.caption_prompt, content)
        if self.source.caption_prompt:
            return [
                self._grounding.example(record, self._prompted_caption(record, self.source.caption_prompt, content))
            ]
        if isinstance(content, str):
            pieces = self._finder.in_text(record, content)
            if pieces:
                return [self._running_text(record, pieces)]

        media = self._finder.of_caption(record)
        kind = kind_of_value(content)
        if kind is Kind.IDS:
            masked = read_masks(record, name, _as_id_array(content), self.source.mask, self._is_causal)
            return self._stored(masked, media)
        if kind is Kind.TEXT and self._is_tokenized_with_text(media):
            return [self._grounding.example(record, self._interleaved([*media, Text(self._checked_text(content))]))]
        if self.source.mask not in (None, NO_MASK):
            raise Bad(f"a `mask` lines up with ids, but its {name!r} is not a list of ids")
        example = Example([*media, Text(self._checked_text(content))], has_special_tokens=self._has_special_tokens)
        return [self._grounding.example(record, example) if media else example]

    def page(self, record: Record, pieces: Sequence[str | Mark]) -> list[Example]:
        """Returns the Example of a web page, in which each mark holds a picture."""
        found = self._finder.in_page(record, pieces)
        texts = [piece for piece in found if isinstance(piece, str)]
        if len(texts) < len(found):
            return [self._running_text(record, found)]
        text = self._checked_text("".join(texts).strip())
        if not text:
            return []
        return [Example([Text(text)], has_special_tokens=self._has_special_tokens, is_splittable=True)]

    def without_text(self, record: Record) -> list[Example]:
        """Returns the Example of a record that has only media or `keep` fields."""
        media = self._finder.of_caption(record)
        if not media:
            return [Example([], Form.EXTRAS_ONLY)]
        return [Example(media, Form.MEDIA_ONLY, is_interleaved=self._is_tokenized_with_text(media))]

    def completions(self, record: Record, prompt: str, answers: Sequence[str]) -> list[Example]:
        """Returns an Example for each answer, joined to the prompt as it is, with no chat template."""
        pieces = self._finder.in_text(record, prompt, is_prompt=True)
        if pieces:
            opening = _as_parts(pieces, trained=False)
            is_interleaved = True
        else:
            media = self._finder.of_caption(record)
            opening = [*media, Text(self._checked_text(prompt), trained=False)]
            is_interleaved = self._is_tokenized_with_text(media)
        examples = [
            Example(
                [*opening, Text(self._checked_text(answer))],
                Form.COMPLETION,
                is_interleaved=is_interleaved,
                has_special_tokens=self._has_special_tokens,
            )
            for answer in answers
        ]
        return [self._grounding.example(record, example) for example in examples]

    def completions_of_ids(self, record: Record, prompt: IdArray, answers: Sequence[IdArray]) -> list[Example]:
        """Returns an Example for each answer to a prompt, all of which have come from `checked_ids`."""
        media = self._finder.of_caption(record)
        return [Example([*media, Ids(prompt, trained=False), Ids(answer)], Form.VERBATIM) for answer in answers]

    def segments(self, record: Record, segments: Any) -> list[Example]:
        """Returns the Example of Axolotl's template-free form, whose texts are tokenized one by one."""
        try:
            texts = [segment["text"] for segment in segments]
            labels = [as_number(segment["label"]) for segment in segments]
            is_valid = set(labels) <= {0, 1} and all(isinstance(text, str) for text in texts)
        except (KeyError, TypeError):
            is_valid = False
        if not is_valid:
            raise Bad(f"its segments {shown(segments)} do not each have a `text`, and a `label` that is true or false")
        parts: list[Part] = [*self._finder.of_caption(record)]
        parts += [Text(self._checked_text(text), bool(label)) for text, label in zip(texts, labels, strict=True)]
        return [Example(parts, Form.VERBATIM, has_special_tokens=True)]  # segments spell out their own

    def conversation(self, record: Record, messages: object) -> list[Example]:
        """Returns the Example of a list of messages, in any form that chat/messages.py reads."""
        if is_empty(messages):
            return []
        return self.chats(record, [turns_of(messages, self.media_kinds, self.unused)])

    def chats(
        self,
        record: Record,
        conversations: Sequence[list[Turn]],
        tools: list[Tool] | None = None,
        template_kwargs: Mapping[str, object] | None = None,
    ) -> list[Example]:
        """Renders each conversation with the chat template. There is no Example if the data leaves one of them out."""
        if self._has_special_tokens or self.source.prompt_format == "text":
            key = "special_strings: tokens" if self._has_special_tokens else "prompt_format: text"
            raise RecipeError(f"Source {self.source.name!r} has conversations, but `{key}` is for strings. Remove it.")
        counts = self._finder.counts(record) if self._modalities else {}
        if counts and [[turn.role for turn in turns] for turns in conversations] == [["assistant"]]:
            return self.text(record, "messages", conversations[0][0].text)  # ms-swift's form for pretraining
        renderer = self._renderer()
        # `ignore` may leave out only tools that are never called.
        needs_tools = self.source.unused_fields != "ignore" or any(
            "tool_calls" in turn.extras for turns in conversations for turn in turns
        )
        examples = []
        sides = ("chosen", "rejected") if len(conversations) == 2 else (None,)
        for given_turns, side in zip(conversations, sides, strict=True):
            turns = with_marks(given_turns, counts)
            media = self._finder.of_conversation(record, turns)
            if _is_left_out(turns):
                return self.left_out()
            turns, grounded = self._grounding.conversation(record, turns, media)
            for rendered in renderer.sequences(turns, tools, template_kwargs, self.unused, side, needs_tools):
                own_media = media[: rendered.media_count]
                marks = (
                    list(zip(self._find_marks(rendered.text, own_media), own_media, strict=True)) if own_media else ()
                )
                example = chat_example(rendered, rendered.turns, marks)
                examples.append(example._replace(grounded=grounded) if grounded else example)
        return examples

    def checked_ids(self, value: object) -> IdArray:
        """Returns a list of ids as an array, and raises Bad if one is outside the vocabulary."""
        ids = _as_id_array(value)
        vocabulary = self._tokenizer.vocabulary
        if len(ids) and (ids.min() < 0 or ids.max() >= vocabulary.size):
            outside = [number for number in ids.tolist() if not 0 <= number < vocabulary.size]
            raise Bad(outside_vocabulary(outside[0], vocabulary.size))
        return ids.astype(vocabulary.dtype)

    def _checked_text(self, value: object) -> str:
        """Returns a value as a string that the tokenizer can take, or raises Bad."""
        if not isinstance(value, str | bytes):
            raise Bad(f"{shown(value)} is neither a string nor a list of ids")
        if not self._tokenizer.reads_text:
            raise Bad("it is text, but `tokenizer` describes ids")
        try:
            if isinstance(value, bytes):
                return value.decode()
            if not value.isascii():
                value.encode()
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise not_utf8(error) from None
        return value

    def _prompted_caption(self, record: Record, prompt: str, caption: object) -> Example:
        pieces = self._finder.in_text(record, prompt, is_prompt=True)
        if not pieces:
            pieces = [*self._finder.of_caption(record), prompt]
        if kind_of_value(caption) is Kind.IDS:
            raise Bad("its text is ids, which cannot be tokenized together with a prompt")
        return self._interleaved([*_as_parts(pieces, trained=False), Text(self._checked_text(caption))])

    def _caption_as_chat(self, record: Record, prompt: str, caption: object) -> list[Example]:
        """Returns the Example of a chat in which the user gives the media and the prompt, and the caption answers."""
        if kind_of_value(caption) is Kind.IDS:
            raise Bad("its text is ids, which cannot go through a chat template")
        if not self._finder.counts(record):
            self._finder.of_caption(record)  # it raises Bad if the shard's other records have media
        text = self._checked_text(caption)
        examples = self.chats(
            record, [[Turn("user", split_at_marks(prompt, self.media_kinds)), Turn("assistant", [text])]]
        )
        # The prompt is the recipe's, and must not move the record to another split.
        return [
            each._replace(grounded=Grounded([text], each.grounded.unit_of_objects if each.grounded else None))
            for each in examples
        ]

    def _running_text(self, record: Record, pieces: Sequence[str | Attachment]) -> Example:
        return self._grounding.example(record, self._interleaved(_as_parts(pieces, trained=True), is_splittable=True))

    def _interleaved(self, parts: Sequence[Part], is_splittable: bool = False) -> Example:
        return Example(
            parts, is_interleaved=True, has_special_tokens=self._has_special_tokens, is_splittable=is_splittable
        )

    def _stored(self, masked: MaskedIds, media: Sequence[Attachment]) -> list[Example]:
        """Returns an Example for each sequence of some stored ids. Any media goes before the first."""
        ids = self.checked_ids(masked.ids)
        if not len(ids):
            return []
        self.unused.update(masked.unused)
        if masked.trained is None and not masked.breaks:
            return [Example([*media, Ids(ids)], Form.STORED)]

        # Even a pack that is all trained gets a mask, which keeps its sequences from being taken for running text.
        trained = np.ones(len(ids), bool) if masked.trained is None else masked.trained
        examples = []
        for start, end in itertools.pairwise([0, *masked.breaks, len(ids)]):
            own_media = media if start == 0 else ()
            examples.append(Example([*own_media, Ids(ids[start:end], trained[start:end])], Form.STORED))
        return examples

    def _is_tokenized_with_text(self, media: Sequence[Attachment]) -> bool:
        """Returns whether some of the media is a processor's.

        A processor tokenizes a text together with its marks, and many tokenizers treat the start of a text apart.
        """
        return bool(self._kinds_with_marks) and any(attachment.kind in self._kinds_with_marks for attachment in media)

    def _find_marks(self, text: str, media: Sequence[Attachment]) -> list[re.Match[str]]:
        """Returns what the chat template wrote for each of a conversation's media."""
        marks = list(marks_of(self._tokenizer, self._modalities).values())
        if any(attachment.pattern for attachment in media):
            # A processor's pattern replaces the mark, and also any tokens that the template wrote around it.
            wrapped_marks = [modality.wrapped_mark or "" for modality in self._modalities]
            found = list(any_of([*marks, *wrapped_marks]).finditer(text))
            is_placed = len(found) == len(media)
        else:
            wanted = [marks[attachment.kind] for attachment in media]
            found = list(any_of(set(wanted)).finditer(text))
            is_placed = [match[0] for match in found] == wanted
        if not is_placed:
            raise Bad("the chat template does not place each of its media once, and in order")
        return found


def chat_example(
    rendered: RenderedChat, turns: list[Turn], media: Sequence[tuple[re.Match[str], Attachment]] = ()
) -> Example:
    """Returns a rendered conversation as an Example, with each attachment in the place of the mark that matched."""
    parts = _parts_around(rendered, media) if media else [rendered]
    # The renderer has escaped the special strings in the record's own words, so those that remain are the template's.
    return Example(parts, Form.CHAT, is_interleaved=True, has_special_tokens=True, turns=turns)


def _parts_around(rendered: RenderedChat, media: Sequence[tuple[re.Match[str], Attachment]]) -> list[Part]:
    parts: list[Part] = []
    start = 0
    for mark, attachment in media:
        parts += _texts_between(rendered, start, mark.start())
        is_trained = any(first <= mark.start() < end for first, end in rendered.spans)
        parts.append(attachment._replace(trained=is_trained))
        start = mark.end()
    return [*parts, *_texts_between(rendered, start, len(rendered.text))]


def _texts_between(rendered: RenderedChat, start: int, end: int) -> Iterator[Text]:
    """Yields a stretch of a rendered conversation, cut where its trained spans start and end."""
    for span_start, span_end in rendered.spans:
        trained_start = max(start, span_start)
        trained_end = min(end, span_end)
        if trained_start < trained_end:
            yield Text(rendered.text[start:trained_start], trained=False)
            yield Text(rendered.text[trained_start:trained_end])
            start = trained_end
    yield Text(rendered.text[start:end], trained=False)


def _is_left_out(turns: Sequence[Turn]) -> bool:
    """Returns whether a conversation ends with an answer, and the data marks every answer as not trained."""
    if turns[-1].role != "assistant" or turns[-1].trained is None:
        return False
    return {turn.trained for turn in turns if turn.role == "assistant" or turn.trained} == {False}


def _as_parts(pieces: Sequence[str | Attachment], trained: bool) -> list[Part]:
    return [Text(piece, trained) if isinstance(piece, str) else piece for piece in pieces]


def _as_id_array(value: object) -> IdArray:
    """Returns a list of integers as an array. Any that no NumPy type holds stay as they are, to be refused later."""
    ids = np.asarray(value)
    return ids if ids.dtype.kind in "iu" else np.asarray(value, object)


def unused_cause(phrases: Iterable[str]) -> str:
    """Returns the cause for a record that holds these things, none of which would be used."""
    return f"it would be trained without {'; '.join(sorted(phrases))}. To allow that, write `unused_fields: ignore`"


def outside_vocabulary(token: int, vocabulary_size: int) -> str:
    """Returns the cause for a record that has this id."""
    return f"id {token} is outside the vocabulary (0 to {vocabulary_size - 1})"


def shared_start(one: NDArray[np.generic], other: NDArray[np.generic]) -> int:
    """Returns how many items two arrays have in common at their start."""
    count = min(len(one), len(other))
    differing = np.flatnonzero(one[:count] != other[:count])
    return int(differing[0]) if len(differing) else count
