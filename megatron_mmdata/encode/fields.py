"""Which of a shard's fields are its text, its conversation and its media."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..errors import RecipeError, shown
from ..formats.records import Bad
from ..media.base import SUFFIXES, Modality, is_named_like
from ..recipe.schema import suggestion
from ..recipe.sections import NO_MASK, NO_TEXT, Source
from .content import is_plain
from .conversations import BESIDE_CONVERSATIONS
from .interleaved import PICTURES_OF, page_field, pictures_beside
from .kinds import USUAL_CHAT_FIELDS, USUAL_TEXT_FIELDS, Kinds
from .masks import BESIDE_IDS
from .shapes import Shape, chat_fields, masks_beside, text_shape, usual_shape
from .values import MISSING, last_part, look_up

FIELD_KEYS = ("text", "one_of", "messages", "prompt", "completion", "chosen", "rejected", "mask")
ID_FIELDS = ("input_ids", "tokens", "token_ids")

FirstRows = Callable[[list[str]], Sequence[Mapping[str, Any]]]
"""A shard's first records, with at least these of their fields."""


class Fields:
    """Of one shard."""

    def __init__(
        self, source: Source, path: str, kinds: Kinds, first: FirstRows, reads_text: bool, media: Sequence[Modality]
    ) -> None:
        self._source, self._media, self._reads_text, self._first = source, media, reads_text, first
        self.guessed = ""
        """The field with the text, if nothing but its content says so."""
        self._where, self._present = f"Source {source.name!r}: {path}", ", ".join(map(shown, kinds))
        self._guesses: dict[tuple[str, ...], list[tuple[Modality, str]]] = {}
        self.names_media = bool(source.image or source.video or source.audio)
        """Whether some record so far has a field that a media section would read."""
        has_text = any(last_part(name) in (*USUAL_TEXT_FIELDS, *USUAL_CHAT_FIELDS) for name in kinds if kinds[name])
        is_free = not has_text and not any(getattr(source, key) for key in FIELD_KEYS)
        page = page_field(kinds, first) if is_free or last_part(source.text or "") in PICTURES_OF else None
        self.media = [] if page else self.media_in(kinds)
        """What its first records have."""
        taken = tuple(name for _, name in self.media)
        for name in taken:
            self._require(name, kinds, "image")
        for name in self._source.extra_fields():
            self._require(name, kinds, "keep")
        kinds = {
            name: kind for name, kind in kinds.items() if name not in taken and name.partition(".")[0] not in taken
        }
        named = {key: name for key in FIELD_KEYS if (name := getattr(source, key)) and name != NO_MASK}
        for key, name in named.items():
            self._require(name, kinds, key)
        self.shape = Shape(text=page, is_page=True) if page else self._shape_or_none(kinds)
        self.names_media |= bool(page)
        self.is_string = any(kind == "text" and _is_called(name, self.shape.text or "") for name, kind in kinds.items())
        self.has_masks = not self.is_string and any(last_part(name) in BESIDE_IDS for name in kinds)
        """Whether something beside its ids may say how to train on them."""
        self._check_unread_media(kinds)
        del self._first  # which may hold a long record

    def media_in(self, names: Iterable[str]) -> list[tuple[Modality, str]]:
        """Guessed record by record: a set may have JPEGs and PNGs, or pictures in only some of its chats."""
        if (key := tuple(names)) not in self._guesses:
            self.names_media |= any(is_named_like(kind, str(name)) for kind in SUFFIXES for name in key)
            found = []
            for modality in self._media:
                guessed = [name for name in key if is_named_like(modality.name, str(name))]
                guessed.sort(key=lambda name: [part.zfill(9) for part in re.split(r"(\d+)", name)])
                found += [(modality, name) for name in getattr(self._source, modality.name) or guessed]
            if len(self._guesses) > 1024:
                self._guesses.clear()
            self._guesses[key] = found
        return self._guesses[key]

    def check_caption(self, found: list[tuple[Modality, str]]) -> None:
        """A caption beside a picture and its mask is of one of them."""
        for modality in self._media:
            if not getattr(self._source, modality.name):
                names = [name for kind, name in found if kind is modality]
                self._only(names or [""], modality.name, f"the {modality.name}")

    def columns(self, schema: pa.Schema) -> list[str]:
        wanted = [*self.shape.names, *(name for _, name in self.media), *self._source.extra_fields()]
        if self.shape.text and self.shape.is_page:
            wanted.append(pictures_beside(self.shape.text))
        elif not self.shape.is_plain:
            wanted += BESIDE_CONVERSATIONS
        elif self._source.mask not in (None, NO_MASK):
            wanted += [str(self._source.mask), *BESIDE_IDS]
        elif not self.is_string:
            wanted += BESIDE_IDS
        return [column for column in schema.names if any(_reaches(name, column) for name in wanted)]

    def _shape_or_none(self, kinds: Kinds) -> Shape:
        """A sample that has media or `keep` fields needs no text."""
        source = self._source
        if source.text == NO_TEXT and NO_TEXT not in kinds:
            if not source.keep and not self.media:
                raise RecipeError(f"{self._where} has `text: none`, and nothing else. Name some fields with `keep`.")
            return Shape()
        if any(getattr(source, key) for key in FIELD_KEYS) or not (source.keep or self.media):
            return self._shape(kinds)
        kept = [name for name in kinds if any(_is_within(name, each) for each in source.keep)]
        texts = [
            name for name, kind in kinds.items() if kind and (name not in kept or last_part(name) in USUAL_TEXT_FIELDS)
        ]
        if not texts:
            return Shape()
        try:
            return self._shape(kinds)
        except RecipeError as error:
            if source.keep and not any(last_part(name) in USUAL_TEXT_FIELDS or kinds[name] == "chat" for name in texts):
                return Shape(
                    unused=(f"{', '.join(f'`{name}`' for name in texts)} (name the `text`, or write `text: none`)",)
                )
            raise RecipeError(f"{error} If its samples need no text, write `text: none`.") from None

    def _shape(self, kinds: Kinds) -> Shape:
        source = self._source
        if source.one_of:
            return Shape(text=source.one_of)
        if source.text and not source.messages:
            return text_shape(self._text(kinds), kinds, source.mask, named=True)
        # A usual name for text wins over strings that could be a prompt and an answer, and ids need no template.
        has_text = any(last_part(name) in USUAL_TEXT_FIELDS for name in self._usable(kinds))
        has_turns = self._reads_text and not {"chat", "turn"}.isdisjoint(kinds.values())
        chats = chat_fields(kinds)
        names_shape = any(getattr(source, key) for key in FIELD_KEYS if key != "mask") or source.prompt_format
        if not names_shape and (source.mask or (has_text and not (self._reads_text and chats))):
            shape = usual_shape(source, kinds) if has_turns and not source.mask else None
            return shape or text_shape(self._text(kinds), kinds, source.mask, named=bool(source.mask))
        if shape := usual_shape(source, kinds):
            return shape
        if names_shape:
            raise RecipeError(
                f"{self._where}: its keys name only a part of a sample. Its fields are {self._present}. "
                "Name `prompt` and `completion`, or `chosen` and `rejected`."
            )
        if chats:
            return Shape(messages=self._only(chats, "messages", "the conversation"))
        if stepwise := [name for name in kinds if last_part(name) == "completions"]:
            raise RecipeError(
                f"{self._where} has several completions in each record ({shown(stepwise[0])}). "
                "Choose or join them with `map`, or name the `text`."
            )
        return text_shape(self._text(kinds), kinds, None, named=False)

    def _check_unread_media(self, kinds: Kinds) -> None:
        """Captions may be wanted as text alone. Answers about a picture that the model never sees are not."""
        for kind in SUFFIXES.keys() - {modality.name for modality in self._media}:
            names = [name for name in kinds if is_named_like(kind, name) and name != "file_name"]
            if names and not self.shape.is_plain:
                raise RecipeError(
                    f"{self._where} has conversations with {names[0]!r}, but the recipe has no `{kind}` section. "
                    "Add one, or leave the field out with `map`."
                )

    def _usable(self, kinds: Kinds) -> list[str]:
        usable = [name for name, kind in kinds.items() if kind == "ids" or (kind == "text" and self._reads_text)]
        named = [name for name in self._source.extra_fields() if last_part(name) not in USUAL_TEXT_FIELDS]
        named.append(self._source.mask or "")
        return [name for name in usable if last_part(name) not in BESIDE_IDS and name not in named] or usable

    def _text(self, kinds: Kinds) -> str:
        usable = self._usable(kinds)
        wanted = "a string or a list of ids" if self._reads_text else "a list of ids, as `tokenizer` asks"
        if named := self._source.text:
            readable = kinds.get(named) == "ids" or (kinds.get(named) == "text" and self._reads_text)
            if named in kinds and not readable and not self._source.map:
                raise RecipeError(f"{self._where}: the field {named!r} is not {wanted}. Change `text`, or use `map`.")
            return named
        usual = [name for name in usable if last_part(name) in USUAL_TEXT_FIELDS]
        outer = [name for name in usual if name.rpartition(".")[0] not in kinds]
        if not outer:
            self._check_understood(kinds)
        if not usable:
            raise RecipeError(f"{self._where} has no field that is {wanted}. Its fields are {self._present}.")
        candidates = outer or usual or usable
        ids = [name for name in candidates if kinds[name] == "ids"]
        if len(ids) == 1 and (self._source.mask or masks_beside(ids[0], kinds)):  # the text is what they were made of
            return ids[0]
        name = self._only(candidates, "text", "the text", ", or two with `prompt` and `completion`")
        if not usual and not self._source.map:
            self.guessed = name
        if kinds[name] == "text" and (self.guessed or last_part(name) in ID_FIELDS):
            self._check_content(name)
        return name

    def _check_content(self, name: str) -> None:
        values = []
        for row in self._first([name]):
            with contextlib.suppress(Bad):
                values += [value for value in [look_up(row, name)] if value is not MISSING and value is not None]
        if not self.guessed and any(isinstance(value, bytes) and 0 in value for value in values):
            raise RecipeError(
                f"{self._where}: {name!r} holds ids as bytes, which do not tell their type. Give the source a `map` "
                f"that returns them as an array, such as `np.frombuffer(record[{name!r}], np.int64)`."
            )
        if self.guessed and not is_plain(name, values):
            example = "".join(f", such as {shown(value)}," for value in values[:1])
            raise RecipeError(
                f"{self._where} has no field with a usual name for text, and what {name!r} holds{example} is not "
                f"plainly prose or a sequence. Its fields are {self._present}. If it is no data, leave it out of "
                "`path`. Otherwise name the field with `text`."
            )

    def _check_understood(self, kinds: Kinds) -> None:
        """A JSON file that is one object may be a wrapper around the records."""
        if len(rows := self._first([])) != 1 or self._source.map or "__key__" in rows[0]:
            return
        if rows[0] and all(_items(value) and all(map(str.isdigit, value)) for value in rows[0].values()):
            raise RecipeError(
                f"{self._where} holds a table column by column, as pandas saves it by default. Save it as Parquet, "
                'or with `to_json(orient="records", lines=True)`.'
            )
        inner = [(f"{name}.{key}", each) for name, value in rows[0].items() for key, each in _items(value)]
        for name, value in (*rows[0].items(), *inner):
            if isinstance(value, list) and value and isinstance(value[0], Mapping) and not kinds.get(name):
                raise RecipeError(
                    f"{self._where} is a single record, with a list of {len(value):,} others in {shown(name)}. If "
                    f"those are the data, write `records: {name}`. Otherwise name the field to train on with `text`."
                )
        sizes = {name: len(str(rows[0][name])) for name in kinds if isinstance(rows[0].get(name), str | list)}
        if sizes and not kinds.get(largest := max(sizes, key=sizes.__getitem__)):
            raise RecipeError(
                f"{self._where} is a single record, most of which is the list {shown(largest)}. Write one record on "
                f"each line or, if that list holds the texts, write `records: {largest}`."
            )

    def _only(self, candidates: list[str], key: str, role: str, more: str = "") -> str:
        if len(candidates) > 1:
            raise RecipeError(
                f"{self._where} has several fields that could be {role} ({', '.join(map(shown, candidates))}). "
                f"Its fields are {self._present}. Name one with `{key}`{more}."
            )
        return candidates[0]

    def _require(self, name: str, kinds: Mapping[str, Any], key: str) -> str:
        # A chat's media may be missing from the first records, but text never is.
        if not any(_reaches(name, present) for present in kinds) and not (key == "image" and "chat" in kinds.values()):
            near = suggestion(name, kinds)
            raise RecipeError(f"{self._where} has no field {name!r}.{near} Its fields are {self._present}. Name one.")
        return name


def _items(value: Any) -> Iterable[tuple[str, Any]]:
    return value.items() if isinstance(value, Mapping) else ()


def _reaches(name: str, field: str) -> bool:
    field = field.strip().lower()
    options = [option.strip().lower() for option in (name, *name.split(";"))]
    return any(option == field or option.partition(".")[0] == field.partition(".")[0] for option in options)


def _is_within(field: str, name: str) -> bool:
    return (
        _is_called(field, name)
        or field.lower().startswith(f"{name.lower()}.")
        or _is_called(field.partition(".")[0], name)
    )


def _is_called(field: str, name: str) -> bool:
    return field.strip().lower() in [option.strip().lower() for option in (name, *name.split(";"))]
