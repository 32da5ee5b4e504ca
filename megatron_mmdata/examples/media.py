"""Finds a record's media: where its bytes are, which stretch of it is meant, and where it stands in the text."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..chat.messages import Mark, Turn, split_at_marks
from ..errors import shown
from ..formats.records import Bad, Blob
from ..media.base import Modality, is_named_like, measure_together
from ..media.blobs import WHOLE, with_stretch
from ..media.sound import wav_of_array
from ..tokenize.base import Tokenizer
from .example import Attachment
from .fields import MISSING, Record, look_up, neighbours_hint
from .media_fields import MediaField, MediaFields, media_in
from .named_files import WHOLE_FILE, NamedFiles, content_of_cell
from .stretches import Role, Times, stretch_in, times_in

NEMO_FIELD = "audio_filepath"
RATE_KEYS = ("sample_fps", "fps")
"""A list of frames may give its own rate under one of these keys."""
SIZING_KEYS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("nframes", "min_frames", "max_frames", "fps"),
)
"""Qwen's tools read these keys of a part of a turn. Here the recipe or the source says how media is sized."""


@dataclass(frozen=True)
class _FrameList:
    """A _FrameList is one video that is given as a list of pictures."""

    pictures: Sequence[object]


class _Found(NamedTuple):
    """A _Found is one picture, video or sound as its record gives it: bytes, a file's name or a list of frames."""

    modality: Modality
    value: object
    part: Mapping[str, object] | None = None
    """This is the part of a turn that stands for it."""


def marks_of(tokenizer: Tokenizer, modalities: Sequence[Modality]) -> dict[str, str]:
    """Returns the string that stands for each modality in a text that is about to be tokenized."""
    special = tokenizer.special_tokens()
    return {each.name: each.mark or special.get(each.token_id, f"<{each.name}>") for each in modalities}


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
            return self._attach_all(record, self._values(record, fields), wraps=True, as_one=True)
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
        attachments = self._attach_all(record, self._for_marks(record, marks), wraps=True, as_one=is_prompt)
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
        return _with_attachments(pieces, self._attach_all(record, found, wraps=True, as_one=False))

    def of_conversation(self, record: Record, turns: Sequence[Turn]) -> list[Attachment]:
        """Returns an attachment for each mark in the turns."""
        marks = [part for turn in turns for part in turn.parts if isinstance(part, Mark)]
        if not marks and not self._fields.guesser.among(record):
            self._refuse_unread(record)
            return []
        lacking = {mark.kind for mark in marks} - self._by_name.keys()
        if lacking:
            raise Bad(f"it has {min(lacking)} parts, and the recipe has no `{min(lacking)}`")
        self._refuse_unread(record)
        return self._attach_all(record, self._for_marks(record, marks), wraps=False, as_one=True)

    def counts(self, record: Record) -> dict[str, int]:
        """Returns how many items of each kind a record's fields hold. It opens no file."""
        found = self._values(record, self._filled_fields(record))
        return dict(collections.Counter(each.modality.name for each in found))

    def _refuse_unread(self, record: Record) -> None:
        """Refuses a conversation whose media the recipe does not take, if the shard's first records had none."""
        for name, kind in self._fields.guesser.unread_among(record):
            if media_in(record[name], kind):
                raise Bad(
                    f"it has {name!r}, and the recipe has no `{kind}` (add that, or `{kind}: none` to the source)"
                )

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
                    values += _items_in(record, field)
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
            queues[modality.name] = iter(
                each._replace(part=mark.part) if mark.part else each
                for each, mark in zip(given, own_marks, strict=True)
            )
        return [next(queues[mark.kind]) for mark in marks]

    def _attach_all(self, record: Record, found: Sequence[_Found], *, wraps: bool, as_one: bool) -> list[Attachment]:
        """Measures a document's media.

        `wraps` adds the start and end markers that a chat template would otherwise write. Media that is `as_one`
        goes to a processor as one sample.
        """
        attachments = [self._attach(record, found, number) for number in range(len(found))]
        if self._bucketed:
            attachments = self._in_one_bucket(attachments)
        if wraps and self._has_wrappers:
            attachments = [self._wrapped(attachment) for attachment in attachments]
        if len(attachments) > 1:
            measured = [(self._modalities[each.kind], each.measure, each.blob) for each in attachments]
            for number, (measure, pattern) in measure_together(measured, as_one=as_one).items():
                attachments[number] = attachments[number]._replace(measure=measure, pattern=pattern)
        return attachments

    def _attach(self, record: Record, found: Sequence[_Found], number: int) -> Attachment:
        modality, value, part = found[number]
        if part:
            self._refuse_sizing(part, is_frame_list=isinstance(value, _FrameList))
        if modality.name == "image":
            blob = self._files.blob_of(value, modality.name)
        elif isinstance(value, _FrameList):
            blob = self._frame_list(value, part or {}, modality.frame_rate)
        else:
            is_array = isinstance(value, Mapping) and value.get("array") is not None and modality.name == "audio"
            if isinstance(value, Mapping) and is_array:
                blob = wav_of_array(value["array"], value.get("sampling_rate") or value.get("sample_rate"))
            else:
                blob = self._files.blob_of(value, modality.name)
            times = _times_of(record, found, number)
            stretch = stretch_in(blob, modality.name, times, is_nemo=NEMO_FIELD in record)
            if stretch != WHOLE:
                blob = with_stretch(blob, stretch)
        if modality.name == "video":
            from ..media.clips import with_timeline

            blob = with_timeline(blob)
        measure, pattern = modality.examine(blob)
        return Attachment(self._modalities.index(modality), modality.token_id, measure, blob, pattern)

    def _refuse_sizing(self, part: Mapping[str, object], is_frame_list: bool) -> None:
        if self._fields.guesser.source.unused_fields == "ignore":
            return
        for key in SIZING_KEYS:
            if part.get(key) is not None and not (is_frame_list and key in RATE_KEYS):
                raise Bad(
                    f"one of its media has its own {key!r}, which would not be used (give the source a budget in "
                    "`processor_kwargs`, and `unused_fields: ignore`)"
                )

    def _frame_list(self, video: _FrameList, part: Mapping[str, object], usual_rate: float) -> Blob:
        """Packs a list of frames. Only its own part of a turn can cut it, since it has no times of its own."""
        from ..media.clips import frame_list

        rate = next((part[key] for key in RATE_KEYS if part.get(key) is not None), usual_rate)
        if not isinstance(rate, int | float) or not 1e-6 <= rate <= 1e6:
            raise Bad(f"its list of frames has the rate {shown(rate)}, which is not a rate")
        times = times_in(part, "video")
        start = times[Role.START].seconds(rate) if Role.START in times else WHOLE.start
        end = times[Role.END].seconds(rate) if Role.END in times else WHOLE.end
        pictures = [picture for number, picture in enumerate(video.pictures) if start <= number / rate < end]
        if not pictures:
            raise Bad(f"its list of frames has none from second {start:g} to {end:g}, at {rate:g} in a second")
        # The frames are copied into the index, which therefore depends on all their bytes.
        return frame_list([self._files.blob_of(each, "frame", WHOLE_FILE) for each in pictures], rate)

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


def _times_of(record: Record, found: Sequence[_Found], number: int) -> Times:
    """Returns the times of an item's stretch: its own, or else those of its record."""
    modality, value, part = found[number]
    # A part may keep its file and times one level down, as in {"type": "audio_url", "audio_url": {"url": ...}}.
    inner = [each for each in (part or {}).values() if isinstance(each, Mapping)]
    for own in (part, *inner, value):
        times = times_in(own, modality.name) if isinstance(own, Mapping) else {}
        if times.keys() - {Role.DURATION}:
            return times
    siblings = [index for index, each in enumerate(found) if each.modality is modality]
    metadata = look_up(record, "json") if "__key__" in record else None
    fields = {**metadata, **record} if isinstance(metadata, Mapping) else record
    return times_in(fields, modality.name, siblings.index(number), len(siblings))


def _items_in(record: Record, field: MediaField) -> list[object]:
    """Returns the items of a record's media field. Bare samples get the rate that lies beside them."""
    value = look_up(record, field.name)
    if field.modality.name == "audio" and _are_samples(value):
        return [{"array": value, "sampling_rate": record.get("sampling_rate") or record.get("sample_rate")}]
    return _items_of(value)


def _are_samples(value: object) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) in (int, float))


def _items_of(value: object) -> list[object]:
    """Returns the items of a media field, which holds one or a list, without the nulls and the empty names."""
    if isinstance(value, list):
        return [item for item in value if _is_given(item)]
    return [value] if _is_given(value) else []


def _is_given(item: object) -> bool:
    if isinstance(item, str):
        return item != ""
    if isinstance(item, dict):  # Some writers store a null cell as a cell of nulls.
        return any(value is not None for value in item.values())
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
