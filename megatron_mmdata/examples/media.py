"""Finds a record's media: which fields hold it, where its bytes are, and where it stands in the text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..chat.messages import Mark, Turn, split_at_marks
from ..formats.records import Bad, Blob
from ..media.base import SUFFIXES, Modality, is_named_like, measure_together
from ..recipe.sections import Source
from ..tokenize.base import Tokenizer
from .example import Attachment
from .fields import MISSING, Record, look_up, neighbours_hint, several_fields
from .named_files import WHOLE_FILE, NamedFiles, content_of_cell

MAX_REMEMBERED_GUESSES = 1024


class MediaField(NamedTuple):
    """A MediaField is a field that holds media of one modality."""

    modality: Modality
    name: str


@dataclass(frozen=True)
class _FrameList:
    """A _FrameList is one video that is given as a list of pictures."""

    pictures: Sequence[object]


class _Found(NamedTuple):
    """A _Found is one picture, video or sound as its record gives it: bytes, a file's name or a list of frames."""

    modality: Modality
    value: object


def marks_of(tokenizer: Tokenizer, modalities: Sequence[Modality]) -> dict[str, str]:
    """Returns the string that stands for each modality in a text that is about to be tokenized."""
    special = tokenizer.special_tokens()
    return {each.name: each.mark or special.get(each.token_id, f"<{each.name}>") for each in modalities}


def fields_named_like(kind: str, names: Iterable[str]) -> list[str]:
    """Returns the fields whose names say that they hold this kind of media."""
    return [name for name in names if is_named_like(kind, str(name))]


class MediaGuesser:
    """A MediaGuesser says which fields of a shard's records hold media.

    It guesses record by record, since a set may have JPEGs and PNGs, or pictures in only some of its chats.
    """

    def __init__(self, source: Source, modalities: Sequence[Modality]) -> None:
        self._source = source
        self._modalities = modalities
        self._guesses: dict[tuple[str, ...], list[MediaField]] = {}
        self.has_seen_media = bool(source.image or source.video or source.audio)
        """This says whether some record so far has a field that a media section of a recipe would read."""

    def among(self, field_names: Iterable[str]) -> list[MediaField]:
        """Returns the media fields of a record that has these fields. Those that the source names win."""
        names = tuple(field_names)
        found = self._guesses.get(names)
        if found is not None:
            return found

        if any(fields_named_like(kind, names) for kind in SUFFIXES):
            self.has_seen_media = True
        found = []
        for modality in self._modalities:
            guessed = sorted(fields_named_like(modality.name, names), key=_in_numeric_order)
            found += [MediaField(modality, name) for name in getattr(self._source, modality.name) or guessed]
        if len(self._guesses) > MAX_REMEMBERED_GUESSES:
            self._guesses.clear()
        self._guesses[names] = found
        return found

    def copy(self) -> "MediaGuesser":
        guesser = MediaGuesser(self._source, self._modalities)
        guesser.has_seen_media = self.has_seen_media
        return guesser

    def is_guessed(self, modality: Modality) -> bool:
        return not getattr(self._source, modality.name)


def _in_numeric_order(name: str) -> list[str]:
    """Returns a sort key by which `2.jpg` comes before `10.jpg`."""
    return [piece.zfill(9) for piece in re.split(r"(\d+)", name)]


@dataclass(frozen=True, kw_only=True)
class MediaFields:
    """MediaFields holds what is known of the media in one shard."""

    guesser: MediaGuesser
    expected: list[MediaField]
    """The shard's first records have these fields."""
    where: str
    listed: str
    """These two are the Schema's, for error messages."""

    def check_caption(self, found: Sequence[MediaField]) -> None:
        """Refuses to guess which picture a caption is of, if it lies beside several, such as a picture and its mask."""
        for modality in dict.fromkeys(field.modality for field in found):
            names = [field.name for field in found if field.modality is modality]
            if len(names) > 1 and self.guesser.is_guessed(modality):
                raise several_fields(self.where, self.listed, names, f"the {modality.name}", f"`{modality.name}`")


class MediaFinder:
    """A MediaFinder returns the media of a record as Attachments, in the order of their placeholders."""

    def __init__(
        self, fields: MediaFields, modalities: Sequence[Modality], bucketed: str | None, files: NamedFiles
    ) -> None:
        """`bucketed` is the kind of media that has buckets."""
        self._fields = fields
        self._modalities = modalities
        self._by_name = {modality.name: modality for modality in modalities}
        self._has_wrappers = any(modality.wrapper for modality in modalities)
        self._bucketed = bucketed
        self._files = files

    def of_caption(self, record: Record) -> list[Attachment]:
        """Returns the media that goes before a text which has no marks."""
        fields = self._filled_fields(record)
        expected = self._fields.expected
        if fields:
            if len(fields) > 1:
                self._fields.check_caption(fields)
            return self._attach_all(self._values(record, fields), wraps=True, as_one=True)
        # An empty list is a page that has no pictures.
        if expected and not any(look_up(record, field.name) == [] for field in expected):
            modality, name = expected[0]
            raise Bad(f"it has no {modality.name} ({name!r}){neighbours_hint(record)}")
        return []

    def in_text(self, record: Record, text: str, *, is_prompt: bool = False) -> list[str | Attachment] | None:
        """Returns the pieces of a text with media in the place of marks such as `<image>`, or None if it has none.

        In the caption of a lone picture, such a mark is text.
        """
        if not self._modalities or "<" not in text:
            return None
        fields = self._filled_fields(record)
        has_list = any(isinstance(look_up(record, field.name), list) for field in fields)
        if not is_prompt and len(fields) < 2 and not has_list:
            return None
        pieces = split_at_marks(text, {field.modality.name for field in fields})
        marks = [piece for piece in pieces if isinstance(piece, Mark)]
        if not marks:
            return None
        attachments = self._attach_all(self._for_marks(record, marks), wraps=True, as_one=is_prompt)
        return _with_attachments(pieces, attachments)

    def in_page(self, record: Record, pieces: Sequence[str | Mark]) -> list[str | Attachment]:
        """Returns the pieces of a page with its pictures attached, or with blank lines if the recipe has no `image`.

        Each mark holds its picture, or the name of a file or of another member of its sample.
        """
        if "image" not in self._by_name:
            return [piece if isinstance(piece, str) else "\n\n" for piece in pieces]
        found = []
        for piece in pieces:
            if isinstance(piece, Mark):
                value = record.get(piece.inline, piece.inline) if isinstance(piece.inline, str) else piece.inline
                found.append(_Found(self._by_name["image"], value))
        return _with_attachments(pieces, self._attach_all(found, wraps=True, as_one=False))

    def of_conversation(self, record: Record, turns: Sequence[Turn]) -> list[Attachment]:
        """Returns an attachment for each mark in the turns."""
        marks = [part for turn in turns for part in turn.parts if isinstance(part, Mark)]
        lacking = {mark.kind for mark in marks} - self._by_name.keys()
        if lacking:
            raise Bad(f"it has {min(lacking)} parts, and the recipe has no `{min(lacking)}`")
        return self._attach_all(self._for_marks(record, marks), wraps=False, as_one=True)

    def _filled_fields(self, record: Record) -> list[MediaField]:
        filled = []
        for field in self._fields.guesser.among(record):
            if _items_of(look_up(record, field.name)):
                filled.append(field)
        return filled

    def _values(self, record: Record, fields: Sequence[MediaField]) -> list[_Found]:
        """Returns each picture, video or sound in these fields, modality by modality."""
        found = []
        for modality in self._modalities:
            values = []
            for field in fields:
                if field.modality is modality:
                    values += _items_of(look_up(record, field.name))
            if len(values) > 1 and _are_frames(modality, values):
                values = [values]
            found += [_found(modality, value) for value in values]
        return found

    def _for_marks(self, record: Record, marks: Sequence[Mark]) -> list[_Found]:
        """Returns the media of each mark: from the record's fields in their order, or else from the mark itself."""
        in_fields = self._values(record, self._filled_fields(record))
        queues = {}
        for modality in self._modalities:
            given = [each for each in in_fields if each.modality is modality]
            own_marks = [mark for mark in marks if mark.kind == modality.name]
            if not given and all(mark.inline is not None for mark in own_marks):
                given = [_found(modality, mark.inline) for mark in own_marks]
            if len(own_marks) != len(given):
                raise Bad(f"it has {len(own_marks)} <{modality.name}> marks, but {len(given)} {modality.name} files")
            queues[modality.name] = iter(given)
        return [next(queues[mark.kind]) for mark in marks]

    def _attach_all(self, found: Sequence[_Found], *, wraps: bool, as_one: bool) -> list[Attachment]:
        """Measures a document's media.

        `wraps` adds the start and end markers that a chat template would otherwise write. Media that is `as_one`
        goes to a processor as one sample.
        """
        attachments = [self._attach(each) for each in found]
        if self._bucketed:
            attachments = self._in_one_bucket(attachments)
        if wraps and self._has_wrappers:
            attachments = [self._wrapped(attachment) for attachment in attachments]
        if len(attachments) > 1:
            measured = [(self._modalities[each.kind], each.measure, each.blob) for each in attachments]
            for number, (measure, pattern) in measure_together(measured, as_one=as_one).items():
                attachments[number] = attachments[number]._replace(measure=measure, pattern=pattern)
        return attachments

    def _attach(self, found: _Found) -> Attachment:
        modality, value = found
        if isinstance(value, _FrameList):
            from ..media.clips import frame_list

            frames = [self._files.blob_of(each, "frame", WHOLE_FILE) for each in value.pictures]  # they are copied
            blob = frame_list(frames, modality.frame_rate)
        else:
            blob = self._files.blob_of(value, modality.name)
        measure, pattern = modality.examine(blob)
        return Attachment(self._modalities.index(modality), modality.token_id, measure, blob, pattern)

    def _in_one_bucket(self, attachments: list[Attachment]) -> list[Attachment]:
        """Moves all of a document's media to the bucket of its first picture, or video."""
        bucketed = [each for each in attachments if self._modalities[each.kind].name == self._bucketed]
        if not bucketed:
            return attachments
        first = bucketed[0]
        moved = []
        for attachment in attachments:
            measure = attachment.measure
            if attachment.kind == first.kind:
                measure = first.measure
            elif self._bucketed == "video":
                # The index goes by a document's first media, and only a picture can come before a video.
                measure = measure._replace(bucket=first.measure.bucket)
            moved.append(attachment._replace(measure=measure))
        return moved

    def _wrapped(self, attachment: Attachment) -> Attachment:
        modality = self._modalities[attachment.kind]
        if not modality.wrapper:
            return attachment
        pattern = modality.wrapped(attachment.measure.tokens)
        return attachment._replace(measure=attachment.measure._replace(tokens=len(pattern.ids)), pattern=pattern)


def _with_attachments(pieces: Sequence[str | Mark], attachments: Sequence[Attachment]) -> list[str | Attachment]:
    remaining = iter(attachments)
    return [piece if isinstance(piece, str) else next(remaining) for piece in pieces]


def _items_of(value: object) -> list[object]:
    """Returns the items of a media field, which holds one or a list, without the nulls and the empty names."""
    if isinstance(value, list):
        return [item for item in value if _is_given(item)]
    return [value] if _is_given(value) else []


def _is_given(item: object) -> bool:
    if isinstance(item, str):
        return item != ""
    return item is not None and item is not MISSING


def _found(modality: Modality, value: object) -> _Found:
    if isinstance(value, list) and _are_frames(modality, value):
        return _Found(modality, _FrameList(value))
    return _Found(modality, value)


def _are_frames(modality: Modality, values: Sequence[object]) -> bool:
    return modality.name == "video" and len(values) > 0 and _is_picture(values[0])


def _is_picture(value: object) -> bool:
    """Returns whether a value is a still picture, by its name or its first bytes. A GIF may be a whole video."""
    value = content_of_cell(value)
    if isinstance(value, str):
        if value.lower().endswith(".gif"):
            return False
        return value.startswith("data:image/") or is_named_like("image", value)
    if isinstance(value, Blob):
        value = value.head(12)
    return isinstance(value, bytes) and (value.startswith((b"\xff\xd8", b"\x89PNG")) or value[8:12] == b"WEBP")
