"""A spec is what one part of the package needs of a recipe. Nothing below the stream sees the Recipe itself."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..storage.urls import is_url, public
from .media import Audio, Image, Video
from .schema import Keywords
from .sections import ExcludeFile, Ids, Mlm, Source, Split


@dataclass(frozen=True, kw_only=True)
class IndexSpec:
    """An IndexSpec says how files become documents, and where those are kept."""

    tokenizer: str | Ids
    objective: str
    folder: str
    """Relative paths start from this folder."""
    seq_length: int
    """No index file depends on this. A picture must fit in a row, and a synthetic source fills rows."""
    bos: bool | str | int | None = None
    eos: bool | str | int | None = None
    chat_template: str | None = None
    chat_template_kwargs: Keywords = field(default_factory=Keywords)
    train_on: str = "assistant"
    processor: str | None = None
    processor_kwargs: Keywords = field(default_factory=Keywords)
    processor_adds_bos: bool = False
    """This is no key of a recipe: the catalog asks the processor."""
    image: Image | None = None
    video: Video | None = None
    audio: Audio | None = None
    index_dir: str | None = None
    max_bad: float = 0.0
    shuffle: str = "corpus"
    """Under `shards`, a unit is a whole file."""
    sample_by: str = "auto"
    """This says what a document is in plain text files whose source does not say."""
    allows_idle_keys: bool = False
    """A key of a media section that has no effect is accepted, since every source has `unused_fields: ignore`."""
    held_out_sources: tuple[Source, ...] = ()
    """These have `split: valid` or `split: test`, and their files leave all other sources."""
    exclude: tuple[str | ExcludeFile, ...] = field(default=(), repr=False, compare=False)
    """These are the entries of the recipe and of all its phases. A file that they name may be missing."""

    @property
    def id_fields(self) -> tuple[str, ...]:
        """The fields of the records by whose values `exclude` names documents."""
        return tuple(sorted({entry.field for entry in self.exclude if isinstance(entry, ExcludeFile) and entry.field}))

    @property
    def bucketed(self) -> str | None:
        """The kind of media that has buckets, if any has."""
        if self.image and self.image.buckets:
            return "image"
        if self.video and self.video.buckets:
            return "video"
        return None

    def locate(self, path: str) -> str:
        """Returns the absolute form of a path in the recipe, or a URL without its credentials."""
        if is_url(path):
            return public(path)
        return os.path.join(self.folder, os.path.expanduser(path))


@dataclass(frozen=True, kw_only=True)
class PlanSpec:
    """A PlanSpec says how the documents of one split become rows."""

    split: str
    held_out: Split
    shuffle: str
    seed: int
    seq_length: int
    seq_lengths: Mapping[int, int]
    """This maps a row to the length that rows have from there on. Row 0 has `seq_length`."""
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
    """A BatchSpec says how rows become tensors."""

    seq_length: int
    align: int
    layout: str
    pad: str
    objective: str
    mlm: Mlm
    positions_by_row: bool = False
    """If this is set, positions run on through a row, and do not start again with each document."""
    links_documents: bool = False
    """If this is set, the label of a document's last token is the next document's first token."""

    @property
    def seq_lengths(self) -> dict[int, int]:
        """The one length, in the form that a Recipe gives its lengths in."""
        return {0: self.seq_length}
