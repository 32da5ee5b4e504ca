"""Defines the Example, which every record becomes before it is tokenized.

    {"text": "Hi"}                          [Text("Hi")]
    {"jpg": ..., "txt": "A cat"}            [Attachment(...), Text("A cat")]
    {"prompt": "1+1=", "completion": "2"}   [Text("1+1=", trained=False), Text("2")]
    {"input_ids": ..., "labels": ...}       [Ids(ids, trained=mask)]
    {"messages": [...]}                     [RenderedChat("user: Hi\\nassistant: Hello</s>", spans=[(20, 29)])]

These types are named tuples, since one is made for each record and a frozen dataclass is slower to make.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..chat.messages import Turn
from ..chat.sequences import RenderedChat
from ..formats.records import Blob
from ..media.base import Measure, Pattern

IdArray = NDArray[np.integer]
Mask = NDArray[np.bool_]


class Text(NamedTuple):
    """A Text is a part that is still to be tokenized."""

    text: str
    trained: bool = True


class Ids(NamedTuple):
    """An Ids is a part that was stored as token ids, all of which are in the vocabulary."""

    ids: IdArray
    trained: bool | Mask = True
    """This is one flag for all of the ids, or a flag for each."""


class Attachment(NamedTuple):
    """An Attachment is a part that is a picture, a video or a sound. It is measured, but not decoded."""

    kind: int
    """This is the number of its modality in the recipe's list."""
    token_id: int
    measure: Measure
    blob: Blob
    pattern: Pattern | None = None
    """An attachment that has no pattern becomes a plain run of placeholders."""
    trained: bool = False
    """This applies to the text that a processor writes around the placeholders, which are never trained on."""


Part = Text | Ids | Attachment | RenderedChat
"""A RenderedChat is the only part of its Example. A chat that has media is cut into Texts and Attachments."""


class Form(enum.Enum):
    """A Form says which tokens go around an Example. The rule for each is in encode/tokenize.py."""

    DOCUMENT = enum.auto()
    """A text or a caption gets BOS and EOS."""
    COMPLETION = enum.auto()
    """An untrained prompt and its answer are tokenized as one string, and get an untrained BOS and a trained EOS."""
    CHAT = enum.auto()
    """A rendered conversation has all that its template wrote, and gets only the BOS that a processor adds."""
    VERBATIM = enum.auto()
    """Segments, or a prompt and an answer that are ids, get nothing. They must have a token to train on."""
    STORED = enum.auto()
    """A stored list of ids gets nothing."""
    MEDIA_ONLY = enum.auto()
    """Media with no text gets BOS and EOS, neither of them trained."""
    EXTRAS_ONLY = enum.auto()
    """A record that has only `keep` fields gets the same, or else one pad token, so that it has a place in a row."""


class Grounded(NamedTuple):
    """A Grounded describes an Example whose boxes and points have been rewritten for the model."""

    recorded_texts: Sequence[str]
    """These are the texts as the record has them, which decide its split."""
    unit_of_objects: int | str | None
    """The values of the record's `objects` have been written in this unit, if it has any."""


class Example(NamedTuple):
    """An Example is one training sequence, as an ordered list of parts that are each trained on or not.

    Most records become one. A preference pair becomes two, and a pack or a `one_of` list becomes several.
    """

    parts: Sequence[Part]
    form: Form = Form.DOCUMENT
    is_interleaved: bool = False
    """If this is true, the parts are tokenized as one text, with a mark for each attachment. If it is false, the
    attachments come first, and the tokenizer never sees them."""
    has_special_tokens: bool = False
    """This says whether a string such as `</s>` in its text stands for that token."""
    is_splittable: bool = False
    """This says whether it is running text, which may be split across rows though it has media."""
    turns: list[Turn] | None = None
    """This is the conversation that was rendered, against which `mmdata check` holds the labels."""
    grounded: Grounded | None = None


@dataclass(frozen=True, kw_only=True)
class Extras:
    """Extras are the values that go to the loss function with the documents, one for each record of a batch."""

    kept: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """Each `keep` field's values are None, strings, numbers, Payloads, or lists or mappings of those."""
    weights: Sequence[float] | None = None


@dataclass(frozen=True, kw_only=True)
class ExampleBatch:
    """An ExampleBatch holds the Examples of consecutive records. A record that is empty or bad has none."""

    examples: Sequence[Example]
    records: Sequence[int]
    """This has the number of each Example's record, in rising order."""
    record_count: int
    extras: Extras = field(default_factory=Extras)
    bad: Mapping[int, str] = field(default_factory=dict)
    """This has the cause of each bad record, by the record's number."""
    missing_media: int = 0
    """So many of the bad records name a file that is missing."""
