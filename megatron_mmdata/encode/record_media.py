"""Finds the media of one record, in the order of its placeholders."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..chat.messages import Mark, Turn, split_at_marks
from ..formats.records import Bad
from ..media.base import Modality
from .attachments import Attachment, Frames, attach, is_picture
from .fields import Fields
from .values import MISSING, look_up, neighbours_hint

Parts = list[str | Attachment]
Found = list[tuple[Modality, Any]]


class MediaFinder:
    def __init__(self, fields: Fields, media: Sequence[Modality], bucketed: str | None, root: str | None) -> None:
        """`bucketed` is the kind of media that has buckets. `root` is the folder that file names start from."""
        self._fields, self._media, self._bucketed, self._root = fields, media, bucketed, root
        self._by_name = {modality.name: modality for modality in media}

    def of_caption(self, row: Mapping[str, Any]) -> list[Attachment]:
        names, expected = self._names(row), self._fields.media
        if not names and not expected:
            return []
        if not names:
            if any(look_up(row, name) == [] for _, name in expected):  # a page that has no pictures
                return []
            raise Bad(f"it has no {expected[0][0].name} ({expected[0][1]!r}){neighbours_hint(row)}")
        if len(names) > 1:
            self._fields.check_caption(names)
        return self._attached(self._values(row, names), wraps=True, as_one=True)

    def of_text(self, row: Mapping[str, Any], text: str, *, is_prompt: bool = False) -> Parts | None:
        """None unless marks place its media. In the caption of a lone picture they are text."""
        if not self._media or "<" not in text:
            return None
        names = self._names(row)
        if not is_prompt and len(names) < 2 and not any(isinstance(look_up(row, name), list) for _, name in names):
            return None
        parts = split_at_marks(text, {modality.name for modality, _ in names})
        if not (marks := [part for part in parts if isinstance(part, Mark)]):
            return None
        attached = iter(self._attached(self._placed(row, marks), wraps=True, as_one=is_prompt))
        return [part if isinstance(part, str) else next(attached) for part in parts]

    def of_page(self, row: Mapping[str, Any], parts: Sequence[str | Mark]) -> Parts:
        """Each mark holds its picture, or the name of a file or of another member of its sample."""
        if "image" not in self._by_name:
            return [part if isinstance(part, str) else "\n\n" for part in parts if part] if parts else []
        values = [part.inline for part in parts if isinstance(part, Mark)]
        found = [(self._by_name["image"], row.get(each, each) if isinstance(each, str) else each) for each in values]
        attached = iter(self._attached(found, wraps=True, as_one=False))
        return [part if isinstance(part, str) else next(attached) for part in parts]

    def of_conversation(self, row: Mapping[str, Any], turns: Sequence[Turn]) -> list[Attachment]:
        marks = [part for turn in turns for part in turn.parts if isinstance(part, Mark)]
        if lacking := {mark.kind for mark in marks} - self._by_name.keys():
            raise Bad(f"it has {min(lacking)} parts, and the recipe has no `{min(lacking)}`")
        return self._attached(self._placed(row, marks), wraps=False, as_one=True)

    def _placed(self, row: Mapping[str, Any], marks: Sequence[Mark]) -> Found:
        values, queues = self._values(row, self._names(row)), {}
        for modality in self._media:
            given = [value for kind, value in values if kind is modality]
            own = [mark for mark in marks if mark.kind == modality.name]
            if not given and all(mark.inline is not None for mark in own):
                given = [Frames(mark.inline) if _are_frames(modality, mark.inline) else mark.inline for mark in own]
            if len(own) != len(given):
                raise Bad(f"it has {len(own)} <{modality.name}> marks, but {len(given)} {modality.name} files")
            queues[modality.name] = iter([(modality, value) for value in given])
        return [next(queues[mark.kind]) for mark in marks]

    def _names(self, row: Mapping[str, Any]) -> list[tuple[Modality, str]]:
        return [(kind, name) for kind, name in self._fields.media_in(row) if _listed(look_up(row, name))]

    def _values(self, row: Mapping[str, Any], names: list[tuple[Modality, str]]) -> Found:
        found: Found = []
        for modality in self._media:
            values = [value for kind, name in names if kind is modality for value in _listed(look_up(row, name))]
            values = [values] if len(values) > 1 and _are_frames(modality, values) else values
            found += [(modality, Frames(each) if _are_frames(modality, each) else each) for each in values]
        return found

    def _attached(self, values: Found, *, wraps: bool, as_one: bool) -> list[Attachment]:
        """It `wraps` where no chat template does. Media that is `as_one` goes to a processor as one sample."""
        attached = [attach(value, modality, self._media.index(modality), self._root) for modality, value in values]
        if first := next((each for each in attached if self._media[each.kind].name == self._bucketed), None):
            attached = [self._in_bucket_of(first, each) for each in attached]
        if wraps:
            attached = [_wrapped(each, self._media[each.kind]) for each in attached]
        for processing in {self._media[each.kind].processing for each in attached if len(attached) > 1}:
            places = [place for place, each in enumerate(attached) if self._media[each.kind].processing is processing]
            own = [(self._media[attached[place].kind], attached[place].measure) for place in places]
            for number, (measure, pattern) in processing.together(own, as_one=as_one).items() if processing else ():
                attached[places[number]] = attached[places[number]]._replace(measure=measure, pattern=pattern)
        return attached

    def _in_bucket_of(self, first: Attachment, other: Attachment) -> Attachment:
        """A document lies in one bucket: that of its first picture, or video."""
        if other.kind == first.kind:
            return other._replace(measure=first.measure)
        # The index goes by a document's first media, and only a picture can come before a video.
        has_picture = self._bucketed == "video"
        return other._replace(measure=other.measure._replace(bucket=first.measure.bucket)) if has_picture else other


def _wrapped(attached: Attachment, modality: Modality) -> Attachment:
    if not modality.wrapper:
        return attached
    pattern = modality.wrapped(attached.measure.tokens)
    return attached._replace(measure=attached.measure._replace(tokens=len(pattern.ids)), pattern=pattern)


def _are_frames(modality: Modality, value: Any) -> bool:
    return modality.name == "video" and isinstance(value, list) and bool(value) and is_picture(value[0])


def _listed(value: Any) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    return [
        each for each in values if each is not None and each is not MISSING and not (isinstance(each, str) and not each)
    ]
