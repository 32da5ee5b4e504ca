"""Holds the table of known record shapes, and finds the shape of a shard's records by it.

To add a shape, write a subclass of Shape in this file and list its `find` in SHAPES. Recipes, the Collator and
`mmdata init` all go by that table. docs/contributing.md has an example.
"""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ..chat.messages import Mark, parsed
from ..errors import RecipeError, shown
from ..formats.records import Bad
from ..media.base import Modality
from ..recipe.sections import NO_MASK, NO_TEXT, Source
from .answers import (
    BESIDE_ANSWERS,
    CHOSEN_OF_REJECTED,
    TEMPLATE_FIELDS,
    AnswerFields,
    AnswerReader,
    holds_turns,
)
from .example import Example
from .fields import (
    FIELD_KEYS,
    MISSING,
    USUAL_CHAT_FIELDS,
    USUAL_TEXT_FIELDS,
    FieldsBeside,
    Kind,
    Record,
    Schema,
    is_called,
    is_empty,
    kind_of_value,
    last_part,
    look_up,
    may_reach,
    required,
    several_fields,
)
from .guess import (
    CAPTION_FIELDS,
    LIKELY_ANSWERS,
    LIKELY_QUESTIONS,
    chat_fields,
    first_called,
    guess_answers,
    guess_text,
    has_usual_text,
    likeliest_keys,
    named_text,
    names_answers,
    unread_answers,
    unread_masks,
    unusual_masks_beside,
    usual_masks_beside,
)
from .masks import BESIDE_IDS
from .media_fields import MediaFields, MediaGuesser, media_fields_in, refuse_unread_media
from .points import has_points, pointing_chat
from .questions import QuestionFields, as_calls, exchanges_in, find_exchanges, find_question
from .read import ExampleReader
from .split_fields import split_fields

TURN_FIELDS = (
    *(*USUAL_CHAT_FIELDS, "prompt", "completion"),
    *("chosen", "chosen_messages", "preferred_output", *CHOSEN_OF_REJECTED),
)
"""These fields may hold turns."""
PICTURES_OF_TEXTS = {"texts": "images", "text_list": "image_info"}
"""Each usual name of a page's texts has that of its pictures."""


class Shape(abc.ABC):
    """A Shape knows which fields of a shard's records are trained on, and how they become Examples.

    The defaults suit a conversation that no key of a source can name.
    """

    is_plain: ClassVar[bool] = False
    """A plain shape has one text or none. Any other has answers, and needs `objective: causal`."""
    finds_own_media: ClassVar[bool] = False
    """Such a shape's records have their media where the shape says, and not in fields with the usual names."""

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """Returns the fields that it reads, the one that is trained on first."""

    @abc.abstractmethod
    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        """Returns the Examples of a record, or raises Bad."""

    @property
    def optional_names(self) -> Sequence[str]:
        """Returns the fields that it also looks at if they are there."""
        return ()

    @property
    def text_column(self) -> str | None:
        """Returns the field that alone makes each record's Example, so that a whole column can be tokenized at once."""
        return None

    @property
    def is_paired(self) -> bool:
        """Returns whether each record gives a chosen and a rejected Example."""
        return False

    @property
    def is_chat(self) -> bool:
        """Returns whether every record goes through the chat template."""
        return not self.is_plain

    @property
    def guessed(self) -> str:
        """Returns the field with the text if nothing but its content says so, or else an empty string."""
        return ""

    @property
    def unused(self) -> Sequence[str]:
        """Returns a phrase for each field that changes the meaning of the records, and that is never read."""
        return ()

    def needs_template(self, schema: Schema) -> bool:
        """Returns whether `mmdata init` should give the recipe a chat template."""
        return self.is_chat

    def source_keys(self, schema: Schema) -> dict[str, str]:
        """Returns the keys that `mmdata init` writes to name this shape. Without any, a recipe finds it again."""
        return {}


@dataclass(frozen=True)
class Page(Shape):
    """A Page is a list of texts with pictures among them, as OBELICS and MMC4 store a web page."""

    is_plain = True
    finds_own_media = True
    texts: str

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        kinds = schema.all_kinds
        usual_names = (*USUAL_TEXT_FIELDS, *USUAL_CHAT_FIELDS)
        has_text = any(kind and last_part(name) in usual_names for name, kind in kinds.items())
        is_named = last_part(schema.source.text or "") in PICTURES_OF_TEXTS
        if (has_text or schema.names_fields) and not is_named:
            return None
        for name in kinds:
            if last_part(name) in PICTURES_OF_TEXTS and cls(name).pictures in kinds:
                lists = [value for value in schema.first_values(name) if isinstance(value, list)]
                if lists and all(map(_are_texts, lists)):
                    return cls(name)
        return None

    @property
    def pictures(self) -> str:
        own_name = last_part(self.texts)
        return self.texts[: -len(own_name)] + PICTURES_OF_TEXTS[own_name]

    @property
    def names(self) -> list[str]:
        return [self.texts, self.pictures]

    def source_keys(self, schema: Schema) -> dict[str, str]:
        return {"text": self.texts}

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        texts = required(record, self.texts)
        if is_empty(texts):
            return []
        if not isinstance(texts, list) or not _are_texts(texts):
            raise Bad(f"its {self.texts!r} is {shown(texts)}, which is not a list of texts")
        stored = look_up(record, self.pictures)
        pictures = [] if stored is None or stored is MISSING else parsed(stored, f"its {self.pictures!r}")
        if not isinstance(pictures, list):
            raise Bad(f"its {self.pictures!r} is {shown(pictures)}, which is not a list")
        if last_part(self.texts) == "texts":
            return reader.page(record, _obelics_pieces(texts, pictures))
        return reader.page(record, _mmc4_pieces(texts, pictures))


def _are_texts(values: Iterable[object]) -> bool:
    return all(value is None or isinstance(value, str) for value in values)


def _obelics_pieces(texts: Sequence[str | None], pictures: Sequence[object]) -> list[str | Mark]:
    """Merges two lists in which each place has a text or a picture. Texts that follow each other are paragraphs."""
    if len(pictures) != len(texts):
        raise Bad(f"it has {len(texts)} places in `texts` and {len(pictures)} in `images`, so they do not line up")
    pieces: list[str | Mark] = []
    for text, picture in zip(texts, pictures, strict=True):
        if not is_empty(picture):
            pieces.append(Mark("image", picture))
        if text:
            follows_text = bool(pieces) and isinstance(pieces[-1], str)
            pieces.append(f"\n\n{text}" if follows_text else text)
    return pieces


def _mmc4_pieces(sentences: Sequence[str | None], pictures: Sequence[object]) -> list[str | Mark]:
    """Puts each picture before the sentence that it is matched with."""
    marks_before: dict[int, list[Mark]] = {}
    for picture in pictures:
        info = picture if isinstance(picture, Mapping) else {}
        number = info.get("matched_text_index")
        if not isinstance(number, int) or not 0 <= number < len(sentences):
            raise Bad(f"one of its pictures has the `matched_text_index` {shown(number)}, which is no sentence's")
        encoded = info.get("image_base64")
        mark = Mark("image", f"data:,{encoded}" if encoded else info.get("image_name"))
        marks_before.setdefault(number, []).append(mark)
    pieces: list[str | Mark] = []
    for number, sentence in enumerate(sentences):
        if number > 0:
            pieces.append(" ")
        pieces += marks_before.get(number, ())
        pieces.append(sentence or "")
    return pieces


@dataclass(frozen=True)
class NoText(Shape):
    """A NoText record has only media or `keep` fields, such as a latent with its label."""

    is_plain = True
    unread_texts: tuple[str, ...] = ()

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        if schema.source.text == NO_TEXT and NO_TEXT not in schema.kinds:
            if not schema.source.keep and not schema.media_fields:
                raise RecipeError(f"{schema.where} has `text: none`, and nothing else. Name some fields with `keep`.")
            return cls()
        return None

    @classmethod
    def find_unnamed(cls, schema: Schema) -> Shape | None:
        """Takes records in which no field but the media and the `keep` fields could be trained on."""
        return cls() if _may_need_no_text(schema) and not _fields_not_kept(schema) else None

    @classmethod
    def in_place_of(cls, schema: Schema, error: RecipeError) -> Shape:
        """Returns this shape for records with `keep` fields whose other fields were refused, unless one is usual."""
        texts = _fields_not_kept(schema)
        is_usual = any(last_part(name) in USUAL_TEXT_FIELDS or schema.kinds[name] is Kind.CHAT for name in texts)
        if is_usual or not schema.source.keep:
            raise RecipeError(f"{error} If its samples need no text, write `text: none`.") from None
        return cls(tuple(filter(schema.holds_plain_text, texts)))

    @property
    def names(self) -> list[str]:
        return []

    @property
    def unused(self) -> Sequence[str]:
        if not self.unread_texts:
            return ()
        listed = ", ".join(f"`{name}`" for name in self.unread_texts)
        return [f"{listed} (name the `text`, or write `text: none`)"]

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        return reader.without_text(record)


def _may_need_no_text(schema: Schema) -> bool:
    return not schema.names_fields and bool(schema.source.keep or schema.media_fields)


def _fields_not_kept(schema: Schema) -> list[str]:
    """Returns the fields that could be trained on. One that is kept counts only if it has a usual name for text."""
    found = []
    for field, kind in schema.kinds.items():
        is_kept = any(_lies_within(field, name) for name in schema.source.keep)
        if kind and (not is_kept or last_part(field) in USUAL_TEXT_FIELDS):
            found.append(field)
    return found


def _lies_within(field: str, name: str) -> bool:
    column = field.partition(".")[0]
    return is_called(field, name) or is_called(column, name) or field.lower().startswith(f"{name.lower()}.")


@dataclass(frozen=True)
class OneOf(Shape):
    """A OneOf record has a list of texts or of lists of ids, of which each epoch trains on one."""

    is_plain = True
    field: str

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        return cls(schema.source.one_of) if schema.source.one_of else None

    @property
    def names(self) -> list[str]:
        return [self.field]

    @property
    def optional_names(self) -> Sequence[str]:
        return BESIDE_IDS

    def source_keys(self, schema: Schema) -> dict[str, str]:
        return {"one_of": self.field}

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        members = required(record, self.field)
        if is_empty(members) or kind_of_value(members):  # it is a lone text, or one list of ids
            members = [members]
        if not isinstance(members, list | tuple | np.ndarray):
            raise Bad(f"its `one_of` field {self.field!r} is {shown(members)}, which is not a list of texts")
        examples = []
        for member in members:
            examples += reader.text(record, self.field, member)
        return examples


@dataclass(frozen=True, kw_only=True)
class PlainText(Shape):
    """A PlainText record has one text, caption or list of ids."""

    is_plain = True
    field: str
    mask_fields: tuple[str, ...]
    is_guessed: bool
    unread: tuple[str, ...]

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        """Finds a text that the source names, or one with a usual name.

        A usual name wins over strings that could be a prompt and an answer. It wins over a conversation only if the
        tokenizer reads no text, or the source names a `mask`, since ids need no template.
        """
        source = schema.source
        if source.text and not source.messages:
            return cls._of(schema, named_text(schema, source.text))
        if source.caption_prompt:
            return cls.find_caption(schema) or cls.guess(schema)
        if names_answers(source):
            return None
        if source.mask:
            return cls.guess(schema)
        if not has_usual_text(schema):
            return None
        if schema.reads_text and chat_fields(schema.kinds):
            return None
        if schema.reads_text and Kind.TURN in schema.kinds.values() and guess_answers(schema):
            return None
        return cls.guess(schema)

    @classmethod
    def find_caption(cls, schema: Schema) -> Shape | None:
        """Finds the words of a picture or a sound by a name such as `transcription`, if no field has a usual one."""
        name = first_called(schema, CAPTION_FIELDS)
        if schema.has_media and name and schema.kinds[name] is Kind.TEXT and not has_usual_text(schema):
            return cls._of(schema, name)
        return None

    @classmethod
    def find_any(cls, schema: Schema) -> Shape:
        """Takes the only field that could be a text, when no other shape fits."""
        for name in schema.kinds:
            if last_part(name) == "completions":
                raise RecipeError(
                    f"{schema.where} has several completions in each record ({shown(name)}). "
                    "Choose or join them with `map`, or name the `text`."
                )
        return cls.guess(schema)

    @classmethod
    def guess(cls, schema: Schema) -> Shape:
        return cls._of(schema, *guess_text(schema))

    @classmethod
    def _of(cls, schema: Schema, field: str, is_guessed: bool = False) -> Shape:
        mask = schema.source.mask
        holds_strings = any(kind is Kind.TEXT and is_called(name, field) for name, kind in schema.kinds.items())
        mask_fields: tuple[str, ...] = () if holds_strings else BESIDE_IDS
        if mask and mask != NO_MASK:
            mask_fields = (mask, *BESIDE_IDS)
        unread = (*unread_masks(schema, field), *unread_answers(schema, field))
        return cls(field=field, mask_fields=mask_fields, is_guessed=is_guessed, unread=unread)

    @property
    def names(self) -> list[str]:
        return [self.field]

    @property
    def optional_names(self) -> Sequence[str]:
        return self.mask_fields

    @property
    def text_column(self) -> str:
        return self.field

    @property
    def guessed(self) -> str:
        return self.field if self.is_guessed else ""

    @property
    def unused(self) -> Sequence[str]:
        return self.unread

    def source_keys(self, schema: Schema) -> dict[str, str]:
        keys = {"text": self.field}
        if schema.kinds.get(self.field) is Kind.IDS:
            masks = usual_masks_beside(schema, self.field) or unusual_masks_beside(schema, self.field)
            if len(masks) == 1:
                keys["mask"] = masks[0]
        return keys

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        return reader.text(record, self.field, required(record, self.field))


@dataclass(frozen=True)
class Answers(Shape):
    """An Answers record is a conversation, a prompt with its completion, a preference pair, or segments.

    They are one shape because one file may mix them: a `prompt` may be a string in one record and turns in the next.
    """

    fields: AnswerFields

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        """Finds answers by their usual names, or else the only field that holds a conversation."""
        fields = guess_answers(schema)
        if fields:
            return cls(fields)
        if names_answers(schema.source):
            raise RecipeError(
                f"{schema.where}: its keys name only a part of a sample. {schema.listed} "
                "Name `prompt` and `completion`, or `chosen` and `rejected`."
            )
        chats = chat_fields(schema.kinds)
        if len(chats) > 1:
            raise several_fields(schema.where, schema.listed, chats, "the conversation", "`messages`")
        if not chats:
            return None
        # Llama-Nemotron has the turns up to the last question in `input`, and the answer in `output`.
        answer = first_called(schema, LIKELY_ANSWERS)
        is_prompt = last_part(chats[0]) in LIKELY_QUESTIONS and all(
            map(_ends_unanswered, schema.first_values(chats[0]))
        )
        if answer and is_prompt:
            return cls(AnswerFields(prompt=chats[0], completion=answer, strings_are_turns=True))
        return cls(AnswerFields(messages=chats[0]))

    @property
    def names(self) -> list[str]:
        return self.fields.names

    @property
    def optional_names(self) -> Sequence[str]:
        return BESIDE_ANSWERS

    @property
    def is_paired(self) -> bool:
        return bool(self.fields.rejected)

    @property
    def is_chat(self) -> bool:
        return bool(self.fields.messages) or self.fields.strings_are_turns

    def needs_template(self, schema: Schema) -> bool:
        fields = self.fields
        if fields.segments:
            return False
        if schema.has_media and schema.names_fields and schema.kinds.get(fields.prompt or "") is Kind.TEXT:
            return True
        if self.is_chat or any(holds_turns(value) for name in self.names for value in schema.first_values(name)):
            return True
        for record in schema.first_records([*self.names, *TEMPLATE_FIELDS]):
            if FieldsBeside(record, fields.answers[0], fields.prompt).first(*TEMPLATE_FIELDS) is not None:
                return True
        return False

    def source_keys(self, schema: Schema) -> dict[str, str]:
        keys = {key: getattr(self.fields, key) for key in FIELD_KEYS if getattr(self.fields, key, None)}
        are_strings = not self.fields.messages and all(schema.kinds.get(name) is Kind.TEXT for name in self.names)
        if are_strings and self.needs_template(schema):
            keys["prompt_format"] = "chat"
        return keys

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        return AnswerReader(self.fields, record, reader).read()


def _ends_unanswered(turns: object) -> bool:
    last = turns[-1] if isinstance(turns, list) and turns else None
    return not isinstance(last, Mapping) or (last.get("role") or last.get("from")) not in ("assistant", "gpt")


@dataclass(frozen=True)
class Question(Shape):
    """A Question record has one question and its answer, which may be a number, a list, or one of some choices."""

    fields: QuestionFields
    is_joined: bool = False
    """This says whether the source asks for no chat template."""

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        """Finds a question and its answer by their usual names, unless the record has something likelier."""
        if not _is_left_to_guess(schema):
            return None
        fields = find_question(schema)
        if not fields or any(name in schema.source.keep for name in (fields.question, fields.answer)):
            return None
        return cls(fields, is_joined=schema.source.prompt_format == "text")

    @classmethod
    def find_named(cls, schema: Schema) -> Shape | None:
        """Takes the source's `prompt` and `completion`, if the completion is not a string, turns or ids."""
        source = schema.source
        if not source.prompt or not source.completion or not schema.reads_text:
            return None
        if schema.kinds.get(source.completion, Kind.TEXT) is not None:
            return None
        fields = find_question(schema)
        return cls(fields, is_joined=source.prompt_format == "text") if fields else None

    @property
    def names(self) -> list[str]:
        return self.fields.names

    @property
    def optional_names(self) -> Sequence[str]:
        return BESIDE_ANSWERS

    @property
    def is_chat(self) -> bool:
        return not self.is_joined

    def source_keys(self, schema: Schema) -> dict[str, str]:
        """Names the fields only if they are two strings, since named strings are read as they are."""
        fields = self.fields
        are_strings = all(isinstance(value, str) for value in schema.first_values(fields.answer))
        if len(fields.names) > 2 or not are_strings or "tools" in schema.kinds:
            return {}
        return {"prompt": fields.question, "completion": fields.answer, "prompt_format": "chat"}

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        fields = self.fields
        question, answer = fields.words(record)
        worded = {**record, fields.question: question, fields.answer: as_calls(answer, record) or answer}
        as_answers = AnswerFields(prompt=fields.question, completion=fields.answer, strings_are_turns=self.is_chat)
        return AnswerReader(as_answers, worded, reader).read()


def _is_left_to_guess(schema: Schema) -> bool:
    """Returns whether the source names no field, and none is a text, a conversation or a completion by its name."""
    if schema.names_fields or schema.source.caption_prompt or not schema.reads_text:
        return False
    return not has_usual_text(schema) and not chat_fields(schema.kinds) and guess_answers(schema) is None


@dataclass(frozen=True)
class Exchanges(Shape):
    """An Exchanges record has several questions with their answers, which become one conversation."""

    fields: tuple[str, ...]

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        fields = find_exchanges(schema) if _is_left_to_guess(schema) else ()
        return cls(fields) if fields and fields[0] not in schema.source.keep else None

    @property
    def names(self) -> list[str]:
        return list(self.fields)

    @property
    def optional_names(self) -> Sequence[str]:
        return BESIDE_ANSWERS

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        name = self.fields[0]
        worded = {**record, name: exchanges_in(record, self.fields)}
        return AnswerReader(AnswerFields(messages=name), worded, reader).read()


@dataclass(frozen=True)
class Points(Shape):
    """A Points record has a picture, a label, and the points at which the picture shows that, as in PixMo."""

    @classmethod
    def find(cls, schema: Schema) -> Shape | None:
        is_found = "points" not in schema.source.keep and _is_left_to_guess(schema) and has_points(schema)
        return cls() if is_found else None

    @property
    def names(self) -> list[str]:
        return ["points", "label"]

    def read(self, record: Record, reader: ExampleReader) -> list[Example]:
        messages, objects = pointing_chat(record)
        return reader.conversation({**record, "objects": objects}, messages)


SHAPES: tuple[Callable[[Schema], Shape | None], ...] = (
    Page.find,
    NoText.find,
    OneOf.find,
    Points.find,
    Exchanges.find,
    Question.find,
    Question.find_named,
    NoText.find_unnamed,
    PlainText.find,
    Answers.find,
    PlainText.find_caption,
    PlainText.find_any,
)
"""These are tried in order, and the first shape that is found wins. Each may also refuse a shard with a RecipeError.

A new shape that is known by the names of its fields goes first.
"""


def find_shape(schema: Schema) -> Shape:
    """Returns the shape of a shard's records, and raises RecipeError if that is not clear."""
    try:
        for find in SHAPES:
            shape = find(schema)
            if shape:
                return shape
    except RecipeError as error:
        if not _may_need_no_text(schema):
            raise
        return NoText.in_place_of(schema, error)
    raise AssertionError("the last of SHAPES finds a shape or refuses the shard")


def suggest_shape(schema: Schema) -> Shape:
    """Returns the shape that `mmdata init` suggests. It is bolder than `find_shape`, since a person reviews it.

    It names more fields where a recipe would leave a mask or a prompt unused, or would refuse to choose.
    """
    if schema.names_fields:
        return find_shape(schema)
    ids = first_called(schema, ["input_ids"])
    if ids and usual_masks_beside(schema, ids):
        return find_shape(schema.with_keys(text=ids))

    question = first_called(schema, LIKELY_QUESTIONS)
    answer = first_called(schema, LIKELY_ANSWERS)
    try:
        shape = find_shape(schema)
    except RecipeError:
        keys = {"prompt": question, "completion": answer} if question and answer else likeliest_keys(schema)
        if not keys:
            raise
        return find_shape(schema.with_keys(**keys))
    if isinstance(shape, PlainText) and not shape.unused and schema.has_media and (asked := find_question(schema)):
        raise RecipeError(
            f"{schema.where} has both a text ({shape.field!r}) and a question with its answer. Choose with `--text "
            f"{shape.field}`, or with `--prompt {asked.question} --completion {asked.answer}`."
        )
    if isinstance(shape, NoText):
        keys = likeliest_keys(schema)
        if keys:
            return find_shape(schema.with_keys(**keys))
        raise RecipeError(
            f"{schema.where} has media, but no field that is plainly its text. {schema.listed} Name one with `--text`, "
            "or two with `--prompt` and `--completion`."
        )
    if question and answer and shape.source_keys(schema).get("messages") in (question, answer):
        return find_shape(schema.with_keys(prompt=question, completion=answer))
    answers = guess_answers(schema) if shape.unused else None
    return Answers(answers) if answers else shape


@dataclass(frozen=True)
class Fields:
    """Fields holds all that was found out about one shard's fields: their shape, and which of them are media."""

    shape: Shape
    media: MediaFields
    splits: Sequence[str] = ()
    """These fields of the shard's first records may name a record's split."""

    def for_another_part(self) -> "Fields":
        """Returns a copy that remembers nothing of the parts that were read with it, so each gets the same index."""
        return replace(self, media=replace(self.media, guesser=self.media.guesser.copy()))

    def columns(self, source: Source, schema: pa.Schema) -> list[str]:
        """Returns the columns of a table that must be read."""
        media_names = self.media.names_to_read()
        wanted = [*self.shape.names, *self.shape.optional_names, *media_names, *source.extra_fields(), *self.splits]
        return [column for column in schema.names if any(may_reach(name, column) for name in wanted)]


def find_fields(schema: Schema, modalities: Sequence[Modality]) -> Fields:
    """Finds a shard's media fields, and then the shape of the others. Each field that the source names must exist."""
    source = schema.source
    found = media_fields_in(schema)
    guesser = MediaGuesser(source, modalities, found)
    media = guesser.among(schema.all_kinds)
    named = [name for key in FIELD_KEYS if (name := getattr(source, key))]
    unread = [field for field in found if not any(may_reach(name, field) for name in named)]
    schema = replace(schema, media_fields=[field.name for field in media], unread_media=unread)

    if Kind.CHAT not in schema.all_kinds.values():  # a chat's media may be missing from the first records
        for name in schema.media_fields:
            schema.require(name, schema.all_kinds)
    for name in source.extra_fields():
        schema.require(name, schema.all_kinds)
    for key in FIELD_KEYS:
        if getattr(source, key) not in (None, NO_MASK, NO_TEXT):
            schema.require(getattr(source, key), schema.kinds)

    shape = find_shape(schema)
    if shape.finds_own_media:
        media = []
        guesser.has_seen_media = True
    else:
        refuse_unread_media(schema, modalities, found, is_plain=shape.is_plain and source.prompt_format != "chat")
    media_fields = MediaFields(guesser=guesser, expected=media, where=schema.where, listed=schema.listed)
    return Fields(shape, media_fields, [name for name in split_fields(schema.all_kinds) if name not in shape.names])
