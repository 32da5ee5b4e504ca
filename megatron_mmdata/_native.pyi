"""The C++ and CUDA extension, built from csrc/. Its long calls release the GIL."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

simd: str
"""The vector instructions in use: baseline, avx2 or avx512."""
has_cuda: bool
SPAN_WORDS: int
CONTINUED: int
OPENED: int
CLOSED: int

def map_file(path: bytes) -> NDArray[np.uint8]:
    """A Shard that is made of such arrays does not keep them mapped, and raises DataError once their files change."""

def expect_random_reads(mapped: NDArray[np.uint8]) -> None:
    """Stops the kernel from reading ahead in this part of a mapped file."""

def encode_codons(
    text: NDArray[np.uint8], offsets: NDArray[np.int64], rna: bool
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The ids of all strings one after another, and each string's count."""

class SampleScanner:
    """Reads a tar from pieces of it. A batch is the members of SampleColumns, which csrc/parse/samples.h describes."""

    position: int
    """Where the next piece must start."""
    wanted: int
    """How long it must be at least."""
    ended: bool
    last: tuple[str, int, int]
    """The name, offset and size of the last regular file."""
    def __init__(self, head_bytes: int, batch_bytes: int, batch_samples: int) -> None: ...
    def scan(self, piece: bytes) -> list[tuple[Any, ...]]:
        """The batches that are now full."""

    def finish(self) -> None:
        """At the end of the file. Raises ValueError if it ends in more zeros than a tar writes."""
    def take(self) -> tuple[Any, ...]:
        """The last batch, once the archive has ended."""

class FastaScanner:
    def __init__(self, most_bytes: int, keep_case: bool = False) -> None: ...
    def scan(self, piece: bytes) -> list[tuple[str, bytes]]:
        """The header and sequence of each record that is now complete. An empty piece ends the file."""

def json_strings(lines: bytes, field: bytes) -> tuple[NDArray[np.uint8], NDArray[np.int64], list[str]] | None:
    """The text of one field of JSON Lines, its offsets, and the names beside it. None if any line is unusual."""

class MegatronIndex:
    token_bytes: int
    documents: int
    def __init__(self, idx: NDArray[np.uint8], bin_size: int) -> None: ...
    def lengths(self, first: int, count: int) -> NDArray[np.int64]: ...

def image_header(head: bytes) -> tuple[int, int, int]:
    """The stored height and width of a JPEG or PNG, or zeros, and its EXIF orientation."""

def image_headers(heads: NDArray[np.uint8], starts: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Those three numbers for each stretch between two of `starts`."""

def derive(key: int, counter: int) -> int: ...
def draws(key: int, first: int, count: int, bound: int) -> NDArray[np.uint32]:
    """The random numbers in [0, bound) for the counters first, ..., first + count - 1."""

def shuffled(size: int, key: int) -> list[int]: ...
def permutation(size: int, key: int, first: int, count: int) -> NDArray[np.uint64]:
    """A slice of the keyed bijection that shuffles a block."""

class Overlong(enum.Enum):
    split = 0
    truncate = 1
    drop = 2
    crop = 3

class Siblings(enum.Enum):
    """What the documents of one record are to each other."""

    pack = 0
    pair = 1
    one_of = 2
    chunks = 3

class Packing(enum.Enum):
    best_fit = 0
    concat = 1
    none = 2

class Shard:
    def __init__(
        self,
        tokens: NDArray[Any],
        offsets: NDArray[np.int64],
        number: int = 0,
        split_key: int = 0,
        framed: bool = False,
        path: str = "",
        limits: NDArray[np.uint32] | None = None,
        records: NDArray[np.uint32] | None = None,
        siblings: Siblings = ...,
        items: NDArray[np.int64] | None = None,
        media: NDArray[np.uint32] | None = None,
    ) -> None:
        """`limits` is how many tokens of each document to keep; 0 leaves it out. `items` are where each stretch of
        `tokens` that is never cut begins and ends. `media` is the bytes of the MEDIA records."""

class Fim:
    def __init__(
        self, rate: int, spm: int, prefix: int, middle: int, suffix: int, bos: int, eos: int, key: int
    ) -> None:
        """The rates are out of 2 ** 32, and an id of -1 is none."""

class Rest:
    """Which documents of a block have been begun, and what is still to come of those."""

class Window:
    """Packed rows."""

    def rest(self, rows: int) -> Rest:
        """Of its block, after the windows before it and its own first rows."""

    def __len__(self) -> int: ...
    def segments(self, row: int) -> list[tuple[int, int, int, int]]:
        """(shard number, document, first token, length) of each segment of a row."""

    def flags(self, first: int, count: int) -> list[int]:
        """CONTINUED, OPENED and CLOSED, for each segment of these rows."""

    def work(self, first: int, count: int, align: int, reach: int) -> NDArray[np.int64]:
        """For each row, the five fields of plan/cost.py's `Work`. `reach` is the keys in a sliding window."""

    def segment_count(self, first: int, count: int) -> int: ...
    def successor(self, row: int) -> int | None:
        """Return the document (`shard << 32 | number`) that follows a row, if the row ends where a document does."""

    def tokens(self, rows: int) -> int:
        """In its first rows."""

    def find(self, documents: NDArray[np.uint64], first: int, count: int) -> list[tuple[int, int, int]]:
        """Where `documents` (each `shard << 32 | number`, sorted) are in these rows: the row and the segment, both
        counted from row `first`, and the document."""

class Block:
    """The segments of some shards that lie in one split."""

    def __init__(
        self,
        shards: Sequence[Shard],
        split: tuple[int, int],
        seq_length: int,
        overlong: Overlong,
        mlm: bool,
        fim: Fim | None = None,
        rest: Rest | None = None,
        key: int = 0,
        documents: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`key` draws crops, and one of several siblings. `documents` limits each shard to a range of its own."""

    def __len__(self) -> int: ...
    def window(
        self,
        first: int,
        count: int,
        packing: Packing,
        align: int,
        key: int,
        mask_key: int,
        most_documents: int | None = None,
    ) -> Window:
        """Packs a stretch of the shuffle that `key` gives."""

    def in_order(self, mask_key: int) -> Window:
        """One segment a row, unshuffled."""

class Blend:
    def __init__(self, weights: Sequence[int]) -> None: ...
    def ranges(self, first: int, count: int) -> list[tuple[int, int, int]]:
        """These rows of the stream, as (source, its first row, count)."""

    def sources(self, first: int, count: int) -> NDArray[np.int32]: ...
    def counts(self, rows: int) -> list[int]: ...

MOST_COST: int

def deal(costs: NDArray[np.int64], hands: int) -> NDArray[np.int64]:
    """`costs` has that of the text and that of the media for each item. Gives the items of each hand in turn."""

class Objective(enum.Enum):
    causal = 0
    mlm = 1

class Masking:
    def __init__(
        self, thresholds: Sequence[int], mask_id: int, unknown_id: int, vocab_size: int, special_ids: Sequence[int]
    ) -> None: ...

class Layout:
    def __init__(
        self,
        seq_length: int,
        align: int,
        multiple: int,
        flat: bool,
        tight: bool,
        id_limit: int,
        closers: Sequence[int],
        links_documents: bool = False,
    ) -> None:
        """`links_documents` makes the first token of the next document the label of each document's last token."""

def gather(
    layout: Layout, ranges: Sequence[tuple[Window, int, int]], fillers: int
) -> tuple[Any, int, int, int, int, int, bool, list[int], list[int]]:
    """A Compact's words (a DLPack capsule), sizes and fillers, then the documents with an id outside the vocabulary."""

class SegmentTable:
    """Reads and edits gathered words in place. Documents are numbered without the segments that cover unused slots."""

    def __init__(self, words: NDArray[np.int32], segments: int) -> None: ...
    def first_slot(self, document: int) -> int: ...
    def key(self, document: int) -> int:
        """It differs by document and by epoch."""

    def ends(self) -> list[int]:
        """Of all segments, in slots."""

    def tokens(self, document: int) -> NDArray[np.uint32]: ...
    def set_next(self, document: int, token: int) -> None:
        """The label of its last token."""

    def number_placeholders(self, stretches: Sequence[tuple[int, int, int]], id: int) -> NDArray[np.int32]:
        """For each slot: its number among those with `id` in a stretch (document, first, length), or -1."""

    def positions_after(self, id: int, width: int) -> NDArray[np.int32]:
        """Return each slot's position, which starts at 0 in each row and after each token with this id."""

    def mask_loss_after(self, id: int) -> None:
        """Take the label from each token that has this id."""

    def mask_loss(self, document: int, replacement: int | None = None) -> None:
        """Leaves it no label. With a `replacement`, that is all its ids."""

class Expander:
    """`words` and `out` are addresses. The outputs are those of batch.fields.BUILT, by name."""

    def __init__(
        self,
        objective: Objective,
        masking: Masking | None,
        pad_id: int,
        cp_rank: int,
        cp_size: int,
        positions_by_row: bool = False,
    ) -> None: ...
    def on_device(
        self,
        words: int,
        segments: int,
        slots: int,
        width: int,
        out: dict[str, int],
        queue: tuple[int, int],
    ) -> None: ...
    def on_host(self, words: int, segments: int, slots: int, width: int, has_tokens: bool) -> dict[str, Any]:
        """DLPack capsules."""

def cuda_obstacle(device: int) -> str:
    """Why the kernels cannot run on this device; empty if they can."""

# These take addresses. `queue` is (device, stream) if they are a GPU's, and None if they are the host's.
def running_sum(lengths: int, wide: bool, count: int, sums: int, queue: tuple[int, int] | None) -> None: ...
def mask_ids(
    masking: Masking, key: int, ids: int, count: int, masked: int, labels: int, queue: tuple[int, int] | None
) -> None: ...

MOST_PIXELS: int

class Resize(enum.Enum):
    crop = 0
    pad = 1
    stretch = 2

class Filter(enum.Enum):
    bilinear = 0
    bicubic = 1
    lanczos = 2

class Like(enum.Enum):
    """Whose rounding a resize has."""

    pillow = 0
    torch = 1

class Fitting:
    """`stored` is as from `image_header`, and a size is a height and a width."""

    def __init__(
        self, resize: Resize, short_side: int, filter: Filter, padding: Sequence[int], like: Like = ...
    ) -> None: ...
    def paint(
        self,
        pixels: NDArray[np.uint8],
        resized: tuple[int, int],
        size: tuple[int, int],
        patches: tuple[int, int],
        out: NDArray[np.uint8],
    ) -> None:
        """Resizes them to `resized`, crops or pads that to `size`, and writes it to `out` patch by patch."""
    def fit(
        self, pixels: NDArray[np.uint8], stored: tuple[int, int, int], shrink: int, size: tuple[int, int]
    ) -> NDArray[np.uint8]:
        """`pixels` are upright, and were shrunk by `shrink` while they were decoded."""
    def most_shrink(self, stored: tuple[int, int, int], size: tuple[int, int]) -> int: ...

class Libjpeg:
    def decode(self, data: bytes, stored: tuple[int, int, int], shrink: int) -> NDArray[np.uint8]:
        """[height, width, 3], as stored. Raises ValueError with the library's first error or warning."""

def find_libjpeg(path: bytes) -> Libjpeg | None:
    """The libjpeg-turbo that a shared object links to."""

class JpegBatch:
    left_over: list[int]
    """The pictures that it has not written."""
    def __init__(
        self,
        library: Libjpeg,
        fitting: Fitting,
        fast: bool,
        sources: tuple[bytes | tuple[bytes, int, int, Any], ...],
        sizes: Sequence[tuple[int, int]],
        patches: tuple[int, int],
        out: NDArray[np.uint8],
    ) -> None:
        """A source is bytes or a FileRange. `patches` is their size, or 0, and how many merge along a side."""
    def work(self, seconds: float) -> bool:
        """Whether all is done."""
    def reading(self) -> tuple[int, float] | None:
        """The picture whose file is being read, and for how many seconds it has been."""

def recycled_bytes(count: int) -> NDArray[np.uint8]: ...
def normalise(
    rgb: NDArray[np.uint8],
    repeats: int,
    centre: Sequence[float],
    scale: Sequence[float],
    divide: bool = False,
    counts: Sequence[int] = (),
) -> NDArray[np.float32]:
    """From [pictures, pixels, 3] to [pictures, 3, repeats, pixels]. With `counts`, the pictures are in groups of so
    many, and zeros fill each group up to the largest."""

def grid_positions(ends: Sequence[int], grids: Sequence[tuple[int, int, int, int, float]]) -> NDArray[np.int32]:
    """A grid is its first slot, its tokens in time, height and width, and how far its steps in time are apart."""
