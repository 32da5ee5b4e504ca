"""Tells which fields of a shard hold media, and refuses media that the recipe would leave out of its samples."""

import collections
import enum
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import RecipeError
from ..formats.records import Blob
from ..media.base import SUFFIXES, Modality, is_named_like
from ..recipe.sections import NO_MEDIA, Source
from ..storage.urls import is_url
from .fields import FIELD_KEYS, Kind, Schema, is_called, several_fields
from .named_files import read_start
from .stretches import STRETCH_FIELDS

MAX_REMEMBERED_GUESSES = 1024
MAX_NAME_CHARACTERS = 1024

KIND_WORDS = {
    "video": {"video", "videos", "frames"},
    "audio": {"audio", "audios", "sound", "sounds", "speech", "wav", "wavs", "voice", "recording"},
    "image": {"image", "images", "img", "imgs", "picture", "pictures", "photo", "photos", "screenshot"},
}
"""A field whose name has one of these words is media if its values are."""
FOLDER_FIELD = re.compile(r"(.*_)?file_names?")
"""The metadata of a Hugging Face folder names its files in such a field, whatever their kind."""
FILE_FIELDS = ("path", "file", "filename", "filepath", "file_path", "media", "media_path")
BARE_NAME = re.compile(r"[\w-]{1,200}(/[\w-]{1,200}){0,8}")
NUMBERED_FIELD = re.compile(r"(image|img|video|audio)[_ ]?\d+")
RARER_SUFFIXES = {
    "image": ("jfif", "jpe", "pgm", "pnm", "jp2", "jxl", "heic", "heif", "dcm"),
    "video": ("mpg", "mpeg", "flv", "ogv", "3gp", "m2ts", "wmv"),
    "audio": ("aif", "aiff", "oga", "w64", "mka", "sph", "wma", "amr"),
}
"""A name with one of these is media too. If it cannot be decoded, its record is bad, and is not taken for text."""
SIGNATURE_BYTES = 16
SIGNATURES = {
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftypavif",
    "audio": rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe0-\xfb]|....ftypM4A",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
}


class Held(enum.Enum):
    """Held says how a field holds its media."""

    CONTENT = enum.auto()
    NAME = enum.auto()
    URL = enum.auto()


class Media(NamedTuple):
    """Media describes what a value, or a field, holds."""

    kind: str
    held: Held


def media_in(value: object, likely_kind: str | None = None) -> Media | None:
    """Returns what a value holds, by its first bytes or by the suffix of its name, or None if that is no media.

    `likely_kind` is what the field's name suggests. It settles what a URL, a GIF or a list of pictures stands for.
    """
    if isinstance(value, list):
        return media_in(next((item for item in value if item is not None), None), likely_kind)
    if isinstance(value, Mapping):
        if value.get("array") is not None and "sampling_rate" in value:
            return Media("audio", Held.CONTENT)
        return media_in(value.get("bytes") or value.get("path"), likely_kind)
    if isinstance(value, Blob):
        value = value.head(SIGNATURE_BYTES)

    if isinstance(value, bytes):
        held = Held.CONTENT
        kind = next((kind for kind, start in SIGNATURES.items() if re.match(start, value, re.DOTALL)), None)
    elif not isinstance(value, str):
        return None
    elif value.startswith("data:"):
        held = Held.CONTENT
        kind = next((kind for kind in SUFFIXES if value.startswith(f"data:{kind}/")), None)
    elif len(value) > MAX_NAME_CHARACTERS or "\n" in value.strip():
        return None
    elif is_url(value) and not value.startswith("file:"):
        return Media(likely_kind, Held.URL) if likely_kind and " " not in value.strip() else None
    else:
        held = Held.NAME
        suffix = value.strip().rpartition(".")[2].lower() if "." in value else ""
        kind = next((kind for kind in SUFFIXES if suffix in (*SUFFIXES[kind], *RARER_SUFFIXES[kind])), None)
    if (likely_kind, kind) in (("video", "image"), ("audio", "video")):
        kind = likely_kind
    return Media(kind, held) if kind else None


def _likely_kind(name: str) -> str | None:
    """Returns the kind of media that a field's name speaks of."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    # The last such word counts, as in `video_cover_image`.
    return next((kind for word in reversed(words) for kind, own in KIND_WORDS.items() if word in own), None)


def _usual_kind(name: str) -> str | None:
    return next((kind for kind in SUFFIXES if is_named_like(kind, name)), None)


def _is_numbered(name: str) -> bool:
    return NUMBERED_FIELD.fullmatch(name.lower()) is not None


def _media_of_field(schema: Schema, name: str) -> Media | None:
    """Returns what most of a field's first values hold."""
    likely_kind = _usual_kind(name) or _likely_kind(name)
    values = [value for value in schema.first_values(name) if not isinstance(value, str | list) or value]
    if not values:
        return Media(likely_kind, Held.CONTENT) if likely_kind and f"{name}.bytes" in schema.all_kinds else None
    counts = collections.Counter(media_in(value, likely_kind) for value in values)
    if 2 * counts.pop(None, 0) < len(values):
        return counts.most_common(1)[0][0]
    if isinstance(values[0], str) and FOLDER_FIELD.fullmatch(name) and BARE_NAME.fullmatch(values[0]):
        return _media_of_bare_name(schema, values[0])
    return None


def _media_of_bare_name(schema: Schema, name: str) -> Media | None:
    """Returns what a file without a suffix holds. A source that has a `media_root` is taken to name pictures."""
    if schema.source.media_root:
        return Media("image", Held.NAME)
    media = media_in(read_start(posixpath.join(posixpath.dirname(schema.path), name), SIGNATURE_BYTES)[1])
    return media._replace(held=Held.NAME) if media else None


def _unusual_fields(schema: Schema) -> dict[str, Media]:
    """Returns the fields that have no usual name for media, and whose values show that they hold some."""
    source = schema.source
    kinds = schema.all_kinds
    taken = [*source.extra_fields(), *filter(None, (getattr(source, key) for key in FIELD_KEYS))]
    found = {}
    for name, kind in kinds.items():
        if kind is Kind.CHAT or name.rpartition(".")[0] in kinds or _usual_kind(name):
            continue
        is_cell = f"{name}.bytes" in kinds or f"{name}.sampling_rate" in kinds
        names_files = name.lower() in FILE_FIELDS or FOLDER_FIELD.fullmatch(name.lower())
        if (is_cell or names_files or _likely_kind(name)) and not any(is_called(name, each) for each in taken):
            media = _media_of_field(schema, name)
            if media:
                found[name] = media
    return found


def media_fields_in(schema: Schema) -> dict[str, str]:
    """Returns the kind of each field that holds media, whatever sections the recipe has.

    A field that only has URLs is left out, as is one that names the file whose content is in another.
    """
    found = {name: kind for name in schema.all_kinds if (kind := _usual_kind(name))}
    unusual = {name: media for name, media in _unusual_fields(schema).items() if media.held is not Held.URL}
    for kind in SUFFIXES:
        own = [name for name, media in unusual.items() if media.kind == kind]
        usual = [name for name in found if found[name] == kind]
        contents = [name for name in own if unusual[name].held is Held.CONTENT]
        if any(map(_is_numbered, own)):  # MMMU has `image_1` to `image_7`, of which the last are nearly always null.
            own = [name for name in schema.all_kinds if _is_numbered(name) and _likely_kind(name) == kind]
        elif usual and contents == [f"decoded_{usual[0]}"]:  # MathVista has a file's name in `image`.
            del found[usual[0]]
            own = contents
        elif usual or contents:
            own = [name for name in own if name in contents or name.lower().endswith(("_file_name", "_file_names"))]
        else:
            own = [name for name in own if FOLDER_FIELD.fullmatch(name.lower())] or _naming_other_files(schema, own)
        found.update(dict.fromkeys(own, kind))
    return found


def _naming_other_files(schema: Schema, names: Sequence[str]) -> list[str]:
    """Returns the fields without those that repeat the end of another, as `image_name` does that of `image_paths`."""
    firsts = {name: str(next(iter(schema.first_values(name)), "")) for name in names}
    kept: list[str] = []
    for name in sorted(names, key=lambda name: -len(firsts[name])):
        if not any(firsts[other].endswith(firsts[name]) for other in kept):
            kept.append(name)
    return kept


def refuse_unread_media(
    schema: Schema, modalities: Sequence[Modality], found: Mapping[str, str], *, is_plain: bool
) -> None:
    """Refuses a shard whose text would be trained on without some of its media.

    `found` is what `media_fields_in` returned. A recipe that has no media at all reads a picture's caption as text.
    """
    source = schema.source
    has_section = {modality.name for modality in modalities}
    for kind in SUFFIXES:
        if getattr(source, kind):
            continue
        names = [name for name in found if found[name] == kind and not _is_kept(source, name)]
        if kind in has_section:
            if len(names) > 1 and not all(_usual_kind(name) or _is_numbered(name) for name in names):
                raise several_fields(schema.where, schema.listed, names, f"the {kind}", f"`{kind}`")
            continue
        if is_plain and not modalities:
            names = [name for name in names if kind != "image" and name.lower() not in FILE_FIELDS]
        if is_plain:  # A text may have a field such as `video` for an id.
            names = [name for name in names if _holds_files(schema, name)]
        if names:
            raise RecipeError(
                f"{schema.where} has {'texts' if is_plain else 'conversations'} with {names[0]!r}, but the recipe has "
                f"no `{kind}` section, and no processor that takes {kind}. Add one, or give the source `{kind}: none` "
                "to train without it."
            )

    if found or (is_plain and not modalities):
        return
    for name, (kind, _) in _unusual_fields(schema).items():
        if not getattr(source, kind) and (kind in has_section or not is_plain):
            raise RecipeError(
                f"{schema.where} has only a URL for each {kind} ({name!r}), and records cannot have a URL fetched. "
                f"Download the files and name them with `map`, or give the source `{kind}: none` to train without them."
            )


def _is_kept(source: Source, name: str) -> bool:
    return any(is_called(name, kept) or is_called(name.partition(".")[0], kept) for kept in source.extra_fields())


def _holds_files(schema: Schema, name: str) -> bool:
    if name.rpartition(".")[2].lower() in SUFFIXES[_usual_kind(name) or "image"]:  # It is a member of a tar.
        return True
    media = _media_of_field(schema, name)
    return media is not None and media.held is not Held.URL


class MediaField(NamedTuple):
    """A MediaField is a field that holds media of one modality."""

    modality: Modality
    name: str


class MediaGuesser:
    """A MediaGuesser says which fields of a shard's records hold media.

    It guesses record by record, since a set may have JPEGs and PNGs, or pictures in only some of its chats.
    """

    def __init__(self, source: Source, modalities: Sequence[Modality], found: Mapping[str, str] | None = None) -> None:
        """`found` is what `media_fields_in` has found in the shard's first records."""
        self.source = source
        self._modalities = modalities
        self._found = found or {}
        self._guesses: dict[tuple[str, ...], list[MediaField]] = {}
        self._unread: dict[tuple[str, ...], list[tuple[str, str]]] = {}
        self.has_seen_media = bool(source.image or source.video or source.audio or found)
        """This says whether some record so far has a field that a media section of a recipe would read."""

    def among(self, field_names: Iterable[str]) -> list[MediaField]:
        """Returns the media fields of a record that has these fields. Those that the source names win."""
        names = tuple(field_names)
        found = self._guesses.get(names)
        if found is not None:
            return found

        if any(_usual_kind(name) or ("url" in name.lower() and _likely_kind(name)) for name in map(str, names)):
            self.has_seen_media = True
        found = []
        for modality in self._modalities:
            named = getattr(self.source, modality.name)
            if named != NO_MEDIA:
                guessed = sorted((name for name in names if self._holds(modality.name, name)), key=_in_numeric_order)
                found += [MediaField(modality, name) for name in named or guessed]
        if len(self._guesses) > MAX_REMEMBERED_GUESSES:
            self._guesses.clear()
        self._guesses[names] = found
        return found

    def _holds(self, kind: str, name: object) -> bool:
        name = str(name)
        if name in self._found:
            return self._found[name] == kind
        if _is_numbered(name):
            return _likely_kind(name) == kind and any(map(_is_numbered, self._found))
        return is_named_like(kind, name) and f"decoded_{name}" not in self._found

    def unread_among(self, field_names: Iterable[str]) -> list[tuple[str, str]]:
        """Returns the name and the kind of each field with a usual name for media that the recipe does not take."""
        names = tuple(field_names)
        unread = self._unread.get(names)
        if unread is None:
            taken = {modality.name for modality in self._modalities}
            kinds = [kind for kind in SUFFIXES if kind not in taken and not getattr(self.source, kind)]
            unkept = [name for name in map(str, names) if not _is_kept(self.source, name)]
            unread = [(name, kind) for name in unkept for kind in kinds if is_named_like(kind, name)]
            if len(self._unread) < MAX_REMEMBERED_GUESSES:
                self._unread[names] = unread
        return unread

    def copy(self) -> "MediaGuesser":
        guesser = MediaGuesser(self.source, self._modalities, self._found)
        guesser.has_seen_media = self.has_seen_media
        return guesser

    def is_guessed(self, modality: Modality) -> bool:
        return not getattr(self.source, modality.name)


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

    def names_to_read(self) -> list[str]:
        """Returns the fields that hold the media, and those that may say which stretch of it is meant."""
        names = [field.name for field in self.expected]
        if any(field.modality.name != "image" for field in self.expected):
            names += [*STRETCH_FIELDS, "sampling_rate", "sample_rate"]
        return names

    def check_caption(self, found: Sequence[MediaField]) -> None:
        """Refuses to guess which picture a caption is of, if it lies beside several, such as a picture and its mask."""
        for modality in dict.fromkeys(field.modality for field in found):
            names = [field.name for field in found if field.modality is modality]
            if len(names) > 1 and self.guesser.is_guessed(modality):
                raise several_fields(self.where, self.listed, names, f"the {modality.name}", f"`{modality.name}`")
