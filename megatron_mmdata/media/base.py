"""What the rest of the package needs of a kind of media."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..formats.records import Bad, Blob
from ..recipe.media import Bucket
from ..runtime.threads import sleep_or_cancel
from ..storage.files import Status

if TYPE_CHECKING:  # a process that only indexes text must not wait seconds for it
    import torch

    from .processing import Processing


class Measure(NamedTuple):
    """What is settled when a sample is indexed. The sizes are those that it will be given."""

    tokens: int
    height: int = 0
    width: int = 0
    frames: int = 1
    bucket: int = 0


TIED = 2**31
"""As a `bucket`, it says that an item's tokens depend on the others of its document, so that they are never parted."""


class Pattern(NamedTuple):
    """What stands for one item in a document."""

    ids: NDArray[np.uint32]
    """Its placeholders, and the special tokens around and among them. They are never cut."""
    lead: str = ""
    trail: str = ""
    """Text before and after those, which is tokenized with the text beside it."""


_VISION, _OF_OMNI = ("<|vision_start|>", "<|vision_end|>"), ("<|vision_bos|>", "<|vision_eos|>")
WRAPPERS = {
    **dict.fromkeys(("<|image_pad|>", "<|video_pad|>"), _VISION),
    **dict.fromkeys(("<|IMAGE|>", "<|VIDEO|>"), _OF_OMNI),
    "<|AUDIO|>": ("<|audio_bos|>", "<|audio_eos|>"),
    "<|audio_pad|>": ("<|audio_start|>", "<|audio_end|>"),
}
"""What Qwen's models expect around a mark. Their chat templates write it, and their processors do not."""

Tensors = dict[str, "torch.Tensor"]


class FileRange(NamedTuple):
    path: bytes
    offset: int
    size: int
    status: Status | None
    """The file's, when it was indexed."""


class MediaItem(Protocol):
    """A picture, video or sound of a micro-batch."""

    measure: Measure
    seed: int | None

    def read(self) -> bytes:
        """It tries again, and raises DataError in the end."""

    def local_range(self) -> FileRange | None:
        """Where its bytes lie, if that is a file of this machine."""

    def describe(self) -> str:
        """Its file and its sample."""

    def mark_bad(self, bad: Bad) -> None:
        """Its document is not trained on."""


SUFFIXES = {
    "image": ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "avif"),
    "video": ("mp4", "mov", "mkv", "webm", "avi", "m4v"),
    "audio": ("flac", "wav", "mp3", "ogg", "opus", "m4a", "aac"),
}
USUAL_FIELDS = {
    "image": ("image", "images", "img", "image_path", "image_file", "file_name"),
    "video": ("video", "videos", "video_path"),
    "audio": ("audio", "audios", "audio_path", "audio_filepath"),
}


def is_named_like(kind: str, field: str) -> bool:
    return field.lower() in USUAL_FIELDS[kind] or field.rpartition(".")[2].lower() in SUFFIXES[kind]


class Modality:
    name: ClassVar[str]
    usual_tokens: ClassVar[tuple[str, ...]]
    values: ClassVar[str]
    """The name of its main tensor in a batch."""
    token_id: int
    index_settings: Any
    """All that `measure` depends on, as JSON."""
    decode_settings: Any
    """All else that the tensors depend on, as JSON."""
    processing: "Processing | None" = None
    """If it has one, that loads its items, together with those of other kinds."""
    mark: str | None = None
    wrapped_mark: str | None = None
    """What stands for an item in a processor's text, alone and with the tokens around it."""
    wrapper: tuple[int, int] | None = None
    """The ids around its placeholders, where no chat template writes them."""
    tokens_per_second: float | None = None
    """If positions count a video's time, which is known only once it is loaded."""
    frame_rate = 2.0
    """Of a video that is a list of pictures."""

    has_plain_placeholders = True
    has_one_shape = False
    buckets: "tuple[Bucket, ...]" = ()

    @property
    def adds_bos(self) -> bool:
        return self.processing is not None and self.processing.adds_bos

    def synthetic_measures(self) -> list[Measure]:
        return []

    def measure(self, blob: Blob) -> Measure:
        """From its header. Raises Bad."""
        raise NotImplementedError

    def examine(self, blob: Blob) -> tuple[Measure, Pattern | None]:
        """With no pattern, it is as many placeholders as it has tokens."""
        return self.measure(blob), None

    def wrapped(self, tokens: int) -> Pattern:
        ids = np.full(tokens + 2, self.token_id, np.uint32)
        assert self.wrapper
        ids[0], ids[-1] = self.wrapper
        return Pattern(ids)

    def decode(self, data: bytes, measure: Measure, seed: int | None) -> Any:
        """`seed` is for augmentation, and None where there is none. Raises Bad."""
        raise NotImplementedError

    def load(self, items: Sequence[MediaItem]) -> Tensors:
        """The compact form, which travels."""
        return self.join([self.decode_or_blank(item) for item in items], [item.measure for item in items])

    def decode_or_blank(self, item: MediaItem, data: bytes | None = None) -> Any:
        """`data` is its bytes, if they have been read."""
        sleep_or_cancel()  # the Loader may have been closed
        try:
            return self.decode(item.read() if data is None else data, item.measure, item.seed)
        except Bad as bad:
            item.mark_bad(bad)
            return self.blank(item.measure)

    def blank(self, measure: Measure) -> Any:
        """Takes the place of one that failed to decode."""
        raise NotImplementedError

    def join(self, decoded: Sequence[Any], measures: Sequence[Measure]) -> Tensors:
        """The compact form of what is decoded."""
        raise NotImplementedError

    def finish(self, joined: Tensors) -> Tensors:
        """What models take, on the device that `joined` is on."""
        raise NotImplementedError

    def grid(self, measure: Measure) -> tuple[int, int, int] | None:
        """Its tokens in time, height and width, if they have three-axis positions."""
        return None

    @property
    def has_grid(self) -> bool:
        return False


def measure_together(media: Sequence[tuple[Modality, Measure]], *, as_one: bool) -> dict[int, tuple[Measure, Pattern]]:
    """Returns the new measure and pattern of each of a document's items that changes beside the others."""
    changes = {}
    for processing in dict.fromkeys(modality.processing for modality, _ in media):
        if processing and len(media) > 1:
            places = [place for place, (modality, _) in enumerate(media) if modality.processing is processing]
            for number, change in processing.together([media[place] for place in places], as_one=as_one).items():
                changes[places[number]] = change
    return changes
