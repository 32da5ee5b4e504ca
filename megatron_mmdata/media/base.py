"""This module defines the interface between a kind of media and the rest of the package.

An item is one picture, video or sound. It passes through three steps:

1. Indexing calls `Modality.examine`, which says what stands for the item in its document.
2. A loader thread calls `ModalityGroup.load`, which decodes a micro-batch's items into compact tensors.
3. The trainer's thread calls `Modality.finish`, which turns those into the model's tensors on the device.

A process that only indexes text imports this module too, so it must not import torch or Pillow at the top.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..formats.records import Bad, Blob
from ..recipe.media import Bucket
from ..recipe.sections import Source
from ..runtime.threads import sleep_or_cancel
from ..storage.files import Status
from .blobs import MediaData
from .budget import Budget, budget_of

if TYPE_CHECKING:
    import PIL.Image
    import torch

    from .timeline import Timeline

Tensors = dict[str, "torch.Tensor"]
Previews = list["PIL.Image.Image"]
Decoded = TypeVar("Decoded")

SUFFIXES = {
    "image": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "avif"),
    "video": ("mp4", "mov", "mkv", "webm", "avi", "m4v"),
    "audio": ("flac", "wav", "mp3", "ogg", "opus", "m4a", "aac"),
}
USUAL_FIELDS = {
    "image": ("image", "images", "img", "image_path", "image_file"),
    "video": ("video", "videos", "video_path"),
    "audio": ("audio", "audios", "audio_path", "audio_filepath"),
}
WRAPPERS = {
    "<|image_pad|>": ("<|vision_start|>", "<|vision_end|>"),
    "<|video_pad|>": ("<|vision_start|>", "<|vision_end|>"),
    "<|audio_pad|>": ("<|audio_start|>", "<|audio_end|>"),
    "<|IMAGE|>": ("<|vision_bos|>", "<|vision_eos|>"),
    "<|VIDEO|>": ("<|vision_bos|>", "<|vision_eos|>"),
    "<|AUDIO|>": ("<|audio_bos|>", "<|audio_eos|>"),
}
"""Qwen's models expect these tokens around a mark. Their chat templates write them, but their processors do not."""

TIED = 2**31
"""This value of `Measure.bucket` says that an item's tokens depend on the other items of its document. Such items are
never separated."""


def is_named_like(kind: str, field: str) -> bool:
    """Returns whether the name of a record's field suggests that it holds this kind of media."""
    suffix = field.rpartition(".")[2]
    return field.lower() in USUAL_FIELDS[kind] or suffix.lower() in SUFFIXES[kind]


class Measure(NamedTuple):
    """A Measure is what the index stores about an item: its number of tokens, and the size at which it is loaded."""

    tokens: int
    height: int = 0
    width: int = 0
    frames: int = 1
    bucket: int = 0


class Pattern(NamedTuple):
    """A Pattern is what stands for one item in a document."""

    ids: NDArray[np.uint32]
    """The placeholders, with the special tokens around and among them. Truncation never cuts through these."""
    lead: str = ""
    """Text that comes before the ids. It is tokenized together with the document's own text."""
    trail: str = ""
    """Text that comes after the ids, and is tokenized in the same way."""


class View(NamedTuple):
    """A View says where a resized picture lies in what the model sees of it. All lengths are the model's pixels."""

    height: int
    width: int
    resized_height: int
    resized_width: int
    top: int = 0
    left: int = 0
    """These two are negative if the picture is cropped, and positive if it is padded."""

    @classmethod
    def centred(cls, resized: tuple[int, int], size: tuple[int, int]) -> "View":
        """Returns the view of a picture that is cropped or padded to `size`, equally at both ends."""
        top, left = (int((room - length) / 2) for room, length in zip(size, resized, strict=True))
        return cls(*size, *resized, top, left)


class FileRange(NamedTuple):
    """A FileRange says where an item's bytes lie in a local file, so that native code can read them."""

    path: bytes
    offset: int
    size: int
    status: Status | None
    """The status that the file had when it was indexed."""


class MediaItem(Protocol):
    """A MediaItem is one picture, video or sound of a micro-batch."""

    modality: "Modality"
    measure: Measure
    seed: int | None
    """The seed for augmentation, or None in a split that is not augmented."""
    document: int
    """The number of the item's document within the micro-batch."""
    position: int
    """The index of the item's first token within that document."""
    decode_seconds: float
    """Whoever decodes the item by itself notes the time here, so that a slow source can be named."""

    def read(self) -> MediaData:
        """Returns the item's data. It retries after a failure, and raises DataError if that does not help."""

    def timeline(self) -> "Timeline":
        """Returns a video's Timeline, which the index has."""

    def local_range(self) -> FileRange | None:
        """Returns where the item's bytes lie, or None unless that is a file on this machine."""

    def describe(self) -> str:
        """Returns the item's file and record, for a message."""

    def mark_bad(self, bad: Bad) -> None:
        """Reports that the item cannot be decoded, and masks the loss of its document."""


class StoredItem(NamedTuple):
    """A StoredItem is an item of a batch that has already been loaded, with a way to read its bytes again."""

    measure: Measure
    read: Callable[[], MediaData]


class TokenLayout(Protocol):
    """A TokenLayout says where the documents of a micro-batch lie. A slot is an index into its flattened tokens."""

    slots: int

    def segment_ends(self) -> Sequence[int]:
        """Returns the slots at which positions start again from zero."""

    def first_slot(self, document: int) -> int:
        """Returns the slot of a document's first token."""

    def ids(self, document: int) -> NDArray[np.uint32]:
        """Returns a document's token ids."""


class TokenGrid(NamedTuple):
    """A TokenGrid is the block of tokens of a picture or a video that has positions in time, height and width."""

    first_slot: int
    frames: int
    height: int
    width: int
    time_step: float = 1.0
    """The difference between the time positions of two consecutive frames."""


class Modality:
    """A Modality measures, decodes and finishes one kind of media.

    There is one for each kind that a recipe has. Any thread may call it.
    """

    name: ClassVar[str]
    """The kind: "image", "video" or "audio"."""
    values: ClassVar[str]
    """The name of the compact tensor that `finish` works on. It is called only for a micro-batch that has one."""
    usual_tokens: ClassVar[tuple[str, ...]] = ()
    """The special tokens that serve as the placeholder if the recipe names none, in order of preference."""

    group: "ModalityGroup"
    token_id: int
    """The id of the placeholder."""
    index_settings: dict[str, object]
    """Everything that `examine` depends on, as JSON. The names of index files and saved states depend on it."""
    decode_settings: dict[str, object]
    """Everything else that the tensors depend on, as JSON. Saved states depend on it."""
    corrections: Mapping[str, object] = {}
    """Whatever else names its index files, as JSON. A saved state goes on unless the documents differ."""
    carries: tuple[str, ...] = ()
    """The other kinds of media whose placeholders lie among an item's, as a video's sound does in an omni model."""

    has_plain_placeholders = True
    """Whether every item is a plain run of `token_id`, so that `measure` and `wrapper` alone say what stands for it."""
    wrapper: tuple[int, int] | None = None
    """The ids that go before and after the placeholders where no chat template writes them."""
    mark: str | None = None
    """The string that stands for an item in a processor's text."""
    wrapped_mark: str | None = None
    """The mark, with the tokens that a chat template writes around it."""
    buckets: tuple[Bucket, ...] = ()
    """The sizes that the recipe fixes. It is empty if each item gets a size of its own."""
    trusts_headers = True
    """Whether a sound's length is taken from its header where that is exact. Otherwise indexing decodes it."""
    has_one_shape = False
    """Whether every picture, frame or sound gives a tensor of the same shape."""
    frame_rate = 2.0
    """The frames per second of a video that a record gives as a list of pictures."""

    @property
    def adds_bos(self) -> bool:
        """Whether the model's processor puts BOS before a text."""
        return self.group.adds_bos

    def for_source(self, source: Source) -> "Modality":
        """Returns the modality that has a source's own `processor_kwargs`, or this one if they change nothing.

        The result has the same name, placeholder and group.
        """
        return self

    def examine(self, blob: Blob) -> tuple[Measure, Pattern | None]:
        """Returns an item's measure and its pattern, which is None for a plain run of placeholders. Raises Bad."""
        return self.measure(blob), None

    def measure(self, blob: Blob) -> Measure:
        """Returns an item's measure, from its header alone wherever that is exact. Raises Bad."""
        raise NotImplementedError

    def view(self, size: tuple[int, int], measure: Measure) -> View:
        """Returns what the model sees of a picture that has this upright height and width, and this measure."""
        return View(measure.height, measure.width, measure.height, measure.width)

    def wrapped(self, tokens: int) -> Pattern:
        """Returns the pattern of that many placeholders between the ids of `wrapper`."""
        assert self.wrapper
        ids = np.full(tokens + 2, self.token_id, np.uint32)
        ids[0], ids[-1] = self.wrapper
        return Pattern(ids)

    def synthetic_measures(self) -> list[Measure]:
        """Returns the measures for the items of a synthetic source, or none if this modality cannot load those."""
        return []

    def decode(self, data: MediaData, measure: Measure, seed: int | None) -> object:
        """Decodes one item into a form that only this modality and its group know. Raises Bad."""
        raise NotImplementedError

    def finish(self, tensors: Tensors) -> Tensors:
        """Returns `tensors` with this modality's compact ones replaced by the model's, on the device they are on."""
        raise NotImplementedError

    def previews(self, tensors: Tensors, items: Sequence[StoredItem]) -> list[Previews]:
        """Returns pictures that show a person each of its items in a batch, whose finished media are `tensors`."""
        raise NotImplementedError


class ModalityGroup:
    """A ModalityGroup holds the modalities whose items are loaded together and share one set of positions.

    The built-in modalities are one group. Those of a Transformers processor are another, since it takes all the media
    of a sample in one call.
    """

    adds_bos = False

    def measure_together(
        self, media: Sequence[tuple[Modality, Measure, Blob]], *, as_one: bool
    ) -> dict[int, tuple[Measure, Pattern]]:
        """Does the work of the function `measure_together` for the items that belong to this group."""
        return {}

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        """Returns the compact tensors of a micro-batch's items, which are given in the order of their slots."""
        raise NotImplementedError

    def check(self, items: Sequence[MediaItem]) -> None:
        """Marks as bad the items that `load` would. The last pipeline stage needs to know only that."""
        self.load(items)

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        """Returns what `load` does for no items, but with the grids of these. It reads only the index.

        A model that finds its own positions needs the grids on every pipeline stage.
        """
        raise NotImplementedError

    def token_tensors(self, items: Sequence[MediaItem], layout: TokenLayout) -> Tensors:
        """Returns the tensors that have an entry for each slot, such as positions. It reads only the index."""
        raise NotImplementedError


class BuiltInModality(Modality):
    """A BuiltInModality needs no Transformers, and loads its items without regard to those of other kinds."""

    has_grid = False
    """Whether its tokens have positions in time, height and width."""
    budget_keywords: tuple[str, ...] = ()
    """The keywords of a source's `processor_kwargs` that it takes."""

    def for_source(self, source: Source) -> Modality:
        budget = budget_of(source, self.name, self.budget_keywords)
        return self if budget == Budget() else self.with_budget(budget)

    def with_budget(self, budget: Budget) -> Modality:
        """Returns a copy that measures items within a budget. The recipe's own modality still loads them."""
        raise NotImplementedError

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        """Returns the compact tensors of its items in a micro-batch. They are empty if it has none."""
        raise NotImplementedError

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        """Returns those of the tensors of `load` that positions depend on. It reads only the index."""
        return {}

    def token_grids(self, items: Sequence[MediaItem], layout: TokenLayout) -> list[TokenGrid]:
        """Returns the grid of each item. It is called only if `has_grid` is true."""
        raise NotImplementedError


class BuiltInGroup(ModalityGroup):
    """The BuiltInGroup loads each built-in modality in turn, and gives their tokens Qwen2-VL's positions if needed."""

    def __init__(self, modalities: Sequence[BuiltInModality]) -> None:
        self.modalities = modalities
        for modality in modalities:
            modality.group = self

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        tensors: Tensors = {}
        for modality in self.modalities:
            tensors.update(modality.load(items_of(modality, items)))
        return tensors

    def outline(self, items: Sequence[MediaItem]) -> Tensors:
        tensors = self.load([])
        for modality in self.modalities:
            tensors.update(modality.outline(items_of(modality, items)))
        return tensors

    def token_tensors(self, items: Sequence[MediaItem], layout: TokenLayout) -> Tensors:
        with_grids = [modality for modality in self.modalities if modality.has_grid]
        if not with_grids:
            return {}
        grids = []
        for modality in with_grids:
            grids += modality.token_grids(items_of(modality, items), layout)
        return {"mrope_position_ids": grid_positions(layout, grids)}


def measure_together(
    media: Sequence[tuple[Modality, Measure, Blob]], *, as_one: bool
) -> dict[int, tuple[Measure, Pattern]]:
    """Returns a new measure and pattern, by index, for each item of a document that changes beside the others.

    `as_one` says that a processor gets the document as one sample, as it does a chat, and not item by item. Raises Bad
    if the items cannot share a document.
    """
    if len(media) < 2:
        return {}
    changes = {}
    for group in dict.fromkeys(modality.group for modality, _, _ in media):
        indices = [index for index, (modality, _, _) in enumerate(media) if modality.group is group]
        changed = group.measure_together([media[index] for index in indices], as_one=as_one)
        for index_in_group, change in changed.items():
            changes[indices[index_in_group]] = change
    return changes


def items_of(modality: Modality, items: Sequence[MediaItem]) -> list[MediaItem]:
    """Returns the items that are of one modality's kind. Each may have its own source's variant of it."""
    return [item for item in items if item.modality.name == modality.name]


def decode_or_blank(
    item: MediaItem,
    decode: Callable[[MediaData, Measure, int | None], Decoded],
    blank: Callable[[Measure], Decoded],
    data: MediaData | None = None,
) -> Decoded:
    """Decodes an item. If that fails, it marks the item as bad and returns a blank of the same size in its place.

    `data` is the item's bytes, if the caller has already read them.
    """
    sleep_or_cancel()  # The Loader may have been closed.
    try:
        if data is None:
            data = item.read()
        return timed_decode(item, decode, data)
    except Bad as bad:
        item.mark_bad(bad)
        return blank(item.measure)


def timed_decode(
    item: MediaItem, decode: Callable[[MediaData, Measure, int | None], Decoded], data: MediaData
) -> Decoded:
    began = time.perf_counter()
    decoded = decode(data, item.measure, item.seed)
    item.decode_seconds = time.perf_counter() - began
    return decoded


def item_ids(item: MediaItem, layout: TokenLayout) -> NDArray[np.uint32]:
    """Returns the ids that stand for an item in its document."""
    return layout.ids(item.document)[item.position : item.position + item.measure.tokens]


def first_placeholder_slot(item: MediaItem, layout: TokenLayout) -> int:
    """Returns the slot of an item's first placeholder, which follows any special tokens that open the item."""
    is_placeholder = item_ids(item, layout) == item.modality.token_id
    return layout.first_slot(item.document) + item.position + int(is_placeholder.argmax())


def grid_positions(layout: TokenLayout, grids: Sequence[TokenGrid]) -> "torch.Tensor":
    """Returns Qwen2-VL's positions, of shape [3, slots], for a micro-batch that has these grids among its text."""
    import torch

    return torch.from_numpy(_native.grid_positions(layout.segment_ends(), sorted(grids)))
