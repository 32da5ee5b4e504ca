"""Guesses which fields hold the text or the answers, for the shapes that a source need not name."""

import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from typing import NamedTuple

from ..errors import RecipeError, shown
from ..recipe.sections import Source
from .answers import CHOSEN_OF_REJECTED, COMPLETIONS_OF_PROMPT, AnswerFields
from .fields import (
    USUAL_CHAT_FIELDS,
    USUAL_TEXT_FIELDS,
    Kind,
    Kinds,
    Schema,
    is_list_of_texts,
    kind_of_value,
    last_part,
    several_fields,
)
from .masks import BESIDE_IDS, LOSS_MASKS
from .questions import QUESTION_FIELDS

ID_FIELDS = ("input_ids", "tokens", "token_ids")
LIKE_A_MASK = re.compile(r"(?!special_tokens)(\w*_)?(masks?|loss_weights|loss_scale)")
LIKE_A_PROMPTS_END = re.compile(r"(prompt|context|prefix)_len(gth)?s?|(answer|response|completion)_start(_idx|_index)?")
LIKELY_QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "input", "inputs")
LIKELY_ANSWERS = ("completion", "response", "output", "solution", "answer", "target", "targets")
"""A recipe does not guess at all these names, but `mmdata init` suggests them to a person."""
CAPTION_FIELDS = ("transcription", "transcript", "sentence", "normalized_text", "raw_text", "description", "alt_text")
"""Beside media, the first of these is its text, unless a field has a usual name."""
CAPTION_LISTS = ("caption", "captions", "sentences", "sentences_raw")
"""COCO and Flickr30k have several captions of a picture in such a field."""
LIKE_IDS = re.compile(r"(\w*_)?(tokens?|tokenized|(input|token|text)_ids|codes)")
LIKE_OTHER_NUMBERS = re.compile(
    r"(\w*_)?(rating|score|vote|label|tag|rank|count|length|size|shape|b?box|point|span|offset|index|year)(s|es)?"
)
MIN_GUESSED_IDS = 8
"""Lists of integers with no telling name are taken for ids only if they are so long on average."""


class TextField(NamedTuple):
    """A TextField names the field to train on."""

    name: str
    is_guessed: bool
    """This is true if nothing but its content says that it is the text."""


def guess_text(schema: Schema) -> TextField:
    """Chooses the text among the fields, and raises RecipeError if that is not clear."""
    kinds = schema.kinds
    readable = _readable_fields(schema)
    usual = [name for name in readable if last_part(name) in USUAL_TEXT_FIELDS]
    outermost = [name for name in usual if not schema.parent_of(name)]
    if not outermost:
        _refuse_wrapper(schema)
    if not readable:
        raise RecipeError(f"{schema.where} has no field that is {_what_is_readable(schema)}. {schema.listed}")

    candidates = outermost or usual or readable
    ids = [name for name in candidates if kinds[name] is Kind.IDS]
    if len(ids) == 1 and (schema.source.mask or usual_masks_beside(schema, ids[0])):
        return TextField(ids[0], is_guessed=False)  # any text beside them is what they were made of
    if len(candidates) > 1:
        remedy = "`text`, or two with `prompt` and `completion`"
        raise several_fields(schema.where, schema.listed, candidates, "the text", remedy)

    [name] = candidates
    is_guessed = not usual and not schema.source.map
    if kinds[name] is Kind.TEXT and is_guessed:
        _refuse_unless_plain(schema, name)
    elif is_guessed and not _may_be_ids(schema, name):
        raise RecipeError(
            f"{schema.where} has no field with a usual name for text, and the numbers in {name!r} are not plainly "
            f"token ids. {schema.listed} Name the field to train on with `text` or `messages`, or make one with `map`."
        )
    elif kinds[name] is Kind.TEXT and last_part(name) in ID_FIELDS:
        _refuse_ids_as_bytes(schema, name)
    return TextField(name, is_guessed)


def _is_readable(schema: Schema, kind: Kind | None) -> bool:
    return kind is Kind.IDS or (kind is Kind.TEXT and schema.reads_text)


def _what_is_readable(schema: Schema) -> str:
    return "a string or a list of ids" if schema.reads_text else "a list of ids, as `tokenizer` asks"


def _readable_fields(schema: Schema) -> list[str]:
    """Returns the fields that the tokenizer can read. Masks and extras count only if there is nothing else."""
    source = schema.source
    readable = [name for name, kind in schema.kinds.items() if _is_readable(schema, kind)]
    taken = [name for name in source.extra_fields() if last_part(name) not in USUAL_TEXT_FIELDS]
    free = [name for name in readable if last_part(name) not in BESIDE_IDS and name not in (*taken, source.mask)]
    return free or readable


def has_usual_text(schema: Schema) -> bool:
    """Returns whether a field that the tokenizer can read has a usual name for text."""
    return any(last_part(name) in USUAL_TEXT_FIELDS for name in _readable_fields(schema))


def named_text(schema: Schema, name: str) -> str:
    """Returns the name that the source gives as `text`, unless the tokenizer cannot read that field."""
    if name in schema.kinds and not _is_readable(schema, schema.kinds[name]) and not schema.source.map:
        raise RecipeError(
            f"{schema.where}: the field {name!r} is not {_what_is_readable(schema)}. Change `text`, or use `map`."
        )
    return name


def _refuse_ids_as_bytes(schema: Schema, name: str) -> None:
    if any(isinstance(value, bytes) and 0 in value for value in schema.first_values(name)):
        raise RecipeError(
            f"{schema.where}: {name!r} holds ids as bytes, which do not tell their type. Give the source a `map` "
            f"that returns them as an array, such as `np.frombuffer(record[{name!r}], np.int64)`."
        )


def _may_be_ids(schema: Schema, name: str) -> bool:
    """Returns whether lists of integers with no usual name are token ids, and not ratings, boxes or the like."""
    if not schema.reads_text or schema.source.mask or LIKE_IDS.fullmatch(last_part(name)):
        return True
    if schema.has_media or LIKE_OTHER_NUMBERS.fullmatch(last_part(name)):
        return False
    lengths = [len(value) for value in schema.first_values(name) if isinstance(value, Sized)]
    return len(schema.kinds) == 1 or sum(lengths) >= MIN_GUESSED_IDS * len(lengths)


def _is_question(schema: Schema, name: str) -> bool:
    """Returns whether a field asks something about the record's media, and so is no caption of it."""
    return schema.has_media and last_part(name) in (*QUESTION_FIELDS, "instruction")


def _refuse_unless_plain(schema: Schema, name: str) -> None:
    if _is_question(schema, name):
        raise RecipeError(
            f"{schema.where} has a question ({name!r}), but no field with a usual name for its answer. {schema.listed} "
            "Name them with `prompt` and `completion`."
        )
    if not schema.holds_plain_text(name):
        values = schema.first_values(name)
        example = f", such as {shown(values[0])}," if values else ""
        raise RecipeError(
            f"{schema.where} has no field with a usual name for text, and what {name!r} holds{example} is not "
            f"plainly prose or a sequence. {schema.listed} If it is no data, leave it out of "
            "`path`. Otherwise name the field with `text`."
        )


def _refuse_wrapper(schema: Schema) -> None:
    """Refuses a JSON file that is one object, if that looks like a wrapper around the real records."""
    records = schema.first_records([])
    if len(records) != 1 or schema.source.map or "__key__" in records[0]:
        return
    [record] = records

    if record and all(map(_is_keyed_by_row_numbers, record.values())):
        raise RecipeError(
            f"{schema.where} holds a table column by column, as pandas saves it by default. Save it as Parquet, "
            'or with `to_json(orient="records", lines=True)`.'
        )

    values = dict(record)
    for name, value in record.items():
        if isinstance(value, Mapping):
            values.update({f"{name}.{key}": inner for key, inner in value.items()})
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], Mapping) and not schema.kinds.get(name):
            raise RecipeError(
                f"{schema.where} is a single record, with a list of {len(value):,} others in {shown(name)}. If "
                f"those are the data, write `records: {name}`. Otherwise name the field to train on with `text`."
            )

    sized = [name for name in schema.kinds if isinstance(record.get(name), str | list)]
    if sized:
        largest = max(sized, key=lambda name: len(str(record[name])))
        if not schema.kinds[largest]:
            raise RecipeError(
                f"{schema.where} is a single record, most of which is the list {shown(largest)}. Write one record on "
                f"each line or, if that list holds the texts, write `records: {largest}`."
            )


def _is_keyed_by_row_numbers(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(str.isdigit, value))


def usual_masks_beside(schema: Schema, ids: str) -> list[str]:
    """Returns the masks that are applied to these ids without being named. A `labels` may be a class instead."""
    return [
        name
        for key, name in schema.fields_beside(ids).items()
        if key in LOSS_MASKS and (key != "labels" or schema.kinds[name] is Kind.IDS)
    ]


def unusual_masks_beside(schema: Schema, ids: str) -> list[str]:
    """Returns the fields that are called like a mask, but by no usual name."""
    beside = schema.fields_beside(ids)
    return [name for key, name in beside.items() if LIKE_A_MASK.fullmatch(key) and key not in BESIDE_IDS]


def unread_masks(schema: Schema, text: str) -> list[str]:
    """Returns a phrase for each field that seems to say which parts of a text are trained on, and is not applied."""
    if schema.source.mask:
        return []
    beside = schema.fields_beside(text)
    phrases = []
    if schema.kinds.get(text) is Kind.IDS:
        for name in unusual_masks_beside(schema, text):
            phrases.append(f"`{name}`, which looks like a mask (name it as `mask`)")
        if not usual_masks_beside(schema, text):
            for key, name in beside.items():
                if LIKE_A_PROMPTS_END.fullmatch(key) and key not in BESIDE_IDS:
                    phrases.append(f"`{name}`, which looks like a prompt's end (name it as `mask`)")
    elif "input_ids" in beside:
        for name in usual_masks_beside(schema, beside["input_ids"]):
            phrases.append(f"the mask `{name}` (name `{beside['input_ids']}` as `text`)")
    return phrases


def unread_answers(schema: Schema, text: str) -> list[str]:
    """Returns a phrase for a conversation, a prompt or a pair that lies beside the text.

    A text that the source names is what the user wants, unless it is a bare answer.
    """
    other = _AnswerFinder(replace(schema, source=Source(path=("any",))), schema.parent_of(text)).find()
    if not other or other.segments or usual_masks_beside(schema, text):
        return []
    is_named = schema.source.text or schema.source.mask
    is_bare_answer = other.prompt and text in other.answers
    if is_named and not is_bare_answer:
        return []
    if other.messages:
        keys = "`messages`"
    elif other.rejected:
        keys = "`chosen` and `rejected`"
    else:
        keys = "`prompt` and `completion`"
    listed = " and ".join(f"`{name}`" for name in other.names if name != text)
    return [f"{listed} beside the text `{text}` (name {keys})"]


def guess_answers(schema: Schema) -> AnswerFields | None:
    """Completes the source's keys with the usual names. The fields must lie side by side, within one parent."""
    source = schema.source
    named = source.completion or source.chosen or source.rejected or source.prompt or source.messages
    parents = dict.fromkeys(schema.parent_of(name) for name in ([named] if named else schema.kinds))
    # OpenAI's `input.messages` is only the prompt of the pair that lies beside `input`, so it is tried last.
    for parent in sorted(parents, key=lambda parent: parent == "input"):
        if schema.kinds.get(parent) is not Kind.TURN:
            fields = _AnswerFinder(schema, parent).find()
            if fields:
                return fields
    return None


def names_answers(source: Source) -> bool:
    """Returns whether a source has a key that only a conversation, a completion or a pair can have."""
    keys = (source.messages, source.prompt, source.completion, source.chosen, source.rejected, source.prompt_format)
    return any(keys)


def chat_fields(kinds: Kinds) -> list[str]:
    """Returns the fields that may hold a conversation. One with a usual name may hold it as a string of JSON."""
    usual = [name for name in kinds if last_part(name) in USUAL_CHAT_FIELDS and kinds[name] in (Kind.CHAT, Kind.TEXT)]
    return usual or [name for name, kind in kinds.items() if kind is Kind.CHAT]


class _AnswerFinder:
    """An _AnswerFinder looks for a pair, a completion, a conversation or segments among the fields of one parent."""

    def __init__(self, schema: Schema, parent: str) -> None:
        self._source = schema.source
        self._kinds = schema.kinds
        self._present = schema.fields_within(parent)
        self._chats = [
            name
            for name in chat_fields(schema.kinds)
            if name in self._present.values() and last_part(name) in USUAL_CHAT_FIELDS
        ]
        self._messages = self._source.messages
        if not self._messages and len(self._chats) == 1:
            self._messages = self._chats[0]

    def find(self) -> AnswerFields | None:
        source = self._source
        if source.completion:
            return self._completion(self._prompt_of_turns(), source.completion)
        pair = self._pair()
        if pair or source.chosen or source.rejected:
            return pair
        if source.prompt:
            usual = COMPLETIONS_OF_PROMPT.get(last_part(source.prompt), COMPLETIONS_OF_PROMPT["prompt"])
            return self._completion(source.prompt, self._first(usual))
        if self._messages:
            return AnswerFields(messages=self._messages)
        if self._chats:
            return None
        for prompt, completions in COMPLETIONS_OF_PROMPT.items():
            found = self._completion(self._first([prompt]), self._first(completions))
            if found:
                return found
        segments = self._first(["segments"])
        if segments and self._kinds[segments] is Kind.SEGMENTS:
            return AnswerFields(segments=segments)
        return None

    def _first(self, usual_names: Iterable[str]) -> str | None:
        for name in usual_names:
            if name in self._present:
                return self._present[name]
        return None

    def _prompt_of_turns(self) -> str | None:
        """Returns the prompt for an answer that is named or is a conversation. A usual prompt wins over `messages`."""
        within_input = "input.messages" if "input.messages" in self._kinds else None
        named = self._source.prompt or self._source.messages
        return named or self._first(COMPLETIONS_OF_PROMPT) or self._messages or within_input

    def _completion(self, prompt: str | None, completion: str | None) -> AnswerFields | None:
        if not prompt or not completion:
            return None
        return AnswerFields(prompt=prompt, completion=completion, strings_are_turns=self._are_turns(prompt, completion))

    def _pair(self) -> AnswerFields | None:
        source = self._source
        rejected = source.rejected or self._first(CHOSEN_OF_REJECTED)
        if not rejected:
            return None
        chosen = source.chosen or self._first(CHOSEN_OF_REJECTED.get(last_part(rejected), ["chosen"]))
        # ShareGPT's conversation lacks its answer. Any other is whole, and to name only it is to ask for it alone.
        is_whole = not chosen or chosen == source.messages or self._kinds.get(chosen) is Kind.CHAT
        if is_whole and source.messages and not (source.chosen or source.rejected):
            return None
        chosen = chosen or source.messages
        if not chosen:
            return None

        if chosen == self._messages or chosen in self._chats:
            prompt = source.prompt
        elif self._kinds.get(chosen) is Kind.CHAT:
            prompt = self._prompt_of_turns()
        else:
            prompt = source.prompt or self._messages or self._first(COMPLETIONS_OF_PROMPT)
        if not source.prompt and prompt in (chosen, rejected):  # a named answer may have the usual name of a prompt
            prompt = None
        others = [name for name in self._present.values() if name not in (chosen, rejected, *source.keep)]
        return AnswerFields(
            prompt=prompt,
            chosen=chosen,
            rejected=rejected,
            strings_are_turns=self._are_turns(prompt, chosen),
            possible_prompts=() if prompt else tuple(others),
        )

    def _are_turns(self, prompt: str | None, answer: str) -> bool:
        """Returns whether a prompt and its answer go through the chat template.

        TRL joins a `prompt` to its answer as they are. The tools that use the other names apply a template.
        """
        for name in filter(None, (prompt, answer)):
            if name == self._messages or self._kinds.get(name) in (Kind.CHAT, Kind.TURN):
                return True
        if self._source.prompt_format:
            return self._source.prompt_format == "chat"
        if not prompt or self._kinds.get(prompt) is Kind.IDS:
            return False
        return last_part(prompt) == "instruction" or (not self._source.prompt and last_part(prompt) != "prompt")


def first_called(schema: Schema, usual_names: Iterable[str]) -> str | None:
    """Returns the field that has a kind and the earliest of these names."""
    for usual in usual_names:
        for name, kind in schema.kinds.items():
            if kind and last_part(name) == usual:
                return name
    return None


def likeliest_keys(schema: Schema) -> dict[str, str]:
    """Returns the key for the first conversation, or else for the longest field that is plainly text, or no key."""
    if first_called(schema, ["completions"]):
        return {}
    for name, kind in schema.kinds.items():
        if kind is Kind.CHAT:
            return {"messages": name}
    if schema.has_media:
        for name in schema.kinds:
            if last_part(name) in CAPTION_LISTS and any(map(is_list_of_texts, schema.first_values(name))):
                return {"one_of": name}
    if first_called(schema, [*QUESTION_FIELDS, "instruction"]) and not has_usual_text(schema):  # its answer is unknown
        return {}

    # A file that is one JSON object may hold its records in any shape.
    records = schema.first_records([])
    if len(records) == 1 and any(isinstance(value, list | dict) for value in records[0].values()):
        return {}
    lengths = {}
    for name, kind in schema.kinds.items():
        is_text = kind is Kind.TEXT and (last_part(name) in USUAL_TEXT_FIELDS or schema.holds_plain_text(name))
        if is_text or (kind is Kind.IDS and (last_part(name) in USUAL_TEXT_FIELDS or _may_be_ids(schema, name))):
            values = [value for value in schema.first_values(name) if kind_of_value(value)]
            lengths[name] = sum(len(value) for value in values if isinstance(value, Sized))
    if schema.has_media and len(lengths) > 1:  # the longest need not be about the media
        usual = [name for name in lengths if last_part(name) in USUAL_TEXT_FIELDS]
        lengths = {name: lengths[name] for name in usual}
    return {"text": max(lengths, key=lambda name: lengths[name])} if lengths else {}
