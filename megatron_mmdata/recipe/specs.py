"""What each part of the package needs of a recipe. `Recipe` makes these, and nothing below the stream sees more."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..storage.urls import is_url, public
from .media import Audio, Image, Video
from .schema import Keywords
from .sections import Ids, Mlm, Split


@dataclass(frozen=True, kw_only=True)
class IndexSpec:
    """How files become documents, and where those are kept."""

    tokenizer: str | Ids
    objective: str
    folder: str
    """What relative paths start from."""
    seq_length: int
    """No index file depends on it. A picture must fit in it, and a synthetic one fills it."""
    bos: bool | str | int | None = None
    eos: bool | str | int | None = None
    chat_template: str | None = None
    chat_template_kwargs: Keywords = field(default_factory=Keywords)
    train_on: str = "assistant"
    processor: str | None = None
    processor_kwargs: Keywords = field(default_factory=Keywords)
    processor_adds_bos: bool = False
    """The catalog finds this out."""
    image: Image | None = None
    video: Video | None = None
    audio: Audio | None = None
    index_dir: str | None = None
    max_bad: float = 0.0

    @property
    def bucketed(self) -> str | None:
        """The kind of media that has buckets."""
        return "image" if self.image and self.image.buckets else "video" if self.video and self.video.buckets else None

    def locate(self, path: str) -> str:
        """The absolute form of a path in the recipe."""
        return public(path) if is_url(path) else os.path.join(self.folder, os.path.expanduser(path))


@dataclass(frozen=True, kw_only=True)
class PlanSpec:
    """How the documents of one split become rows."""

    split: str
    held_out: Split
    seed: int
    seq_length: int
    seq_lengths: Mapping[int, int]
    """By the row from which each holds. The first is `seq_length`."""
    align: int
    layout: str
    packing: str
    overlong: str
    max_documents: int | None
    weights_in: str
    objective: str
    buckets: int
    bucket_run: int
    """So many rows at a time come from one bucket."""


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """How rows become tensors."""

    seq_length: int
    align: int
    layout: str
    pad: str
    objective: str
    mlm: Mlm
    positions_by_row: bool = False
    """Whether positions run on through a row."""
    links_documents: bool = False
    """Whether the label of a document's last token is the next document's first."""
