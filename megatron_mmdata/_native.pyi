"""This is the C++ and CUDA extension, which is built from csrc/. Its long calls release the GIL.

A segment is the part of one document that lies in one row. A slot is one position in a batch's tensors, which holds a
token or padding. A document's number within its source is `shard << 32 | document`.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

simd: str
"""The vector instructions in use: baseline, avx2 or avx512."""
has_cuda: bool
"""Whether this build has the CUDA kernels."""
SPAN_WORDS: int
"""The number of 32-bit words that describe one segment in a compact micro-batch."""
CONTINUED: int
"""This flag says that the document's next token is the label of the segment's last slot."""
OPENED: int
"""This flag says that the segment's first slot holds the document's first token (CLS)."""
CLOSED: int
"""This flag says that the segment's last slot holds the document's last token, if that is special (SEP)."""

def is_open(path: bytes) -> bool:
    """Returns whether an array of `map_file`, or a Shard or Block that was made of one, still refers to the file."""

def map_file(path: bytes) -> NDArray[np.uint8]:
    """Returns a file's bytes as a read-only array.

    A Shard that is made of such arrays does not keep their files mapped, and raises DataError once they change.
    """

def expect_random_reads(mapped: NDArray[np.uint8]) -> None:
    """Stops the kernel from reading ahead in this part of a mapped file."""

def encode_codons(
    text: NDArray[np.uint8], offsets: NDArray[np.int64], rna: bool
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the codon ids of all the strings, one after another, and the number of ids for each string."""

def hash_texts(text: NDArray[np.uint8], offsets: NDArray[np.int64], max_bytes: int = ...) -> NDArray[np.uint32]:
    """Returns a hash of the first `max_bytes` of each string, as csrc/content_hash.h describes."""

def hash_ids(ids: NDArray[np.integer], offsets: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Returns a hash of each sequence of unsigned ids, which does not depend on their type."""

_SampleColumns = tuple[list[str], NDArray[np.int64], list[str], NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]

class SampleScanner:
    """A SampleScanner groups a tar's members into WebDataset samples. It is fed the pieces that it asks for."""

    position: int
    """The offset at which the next piece must start."""
    wanted: int
    """The minimum length of the next piece."""
    ended: bool
    """Whether the archive's end marker has been seen."""
    last: tuple[str, int, int]
    """The name, offset and size of the last regular file."""
    place: tuple[int, int]
    """The offsets of the latest sample's first header, and of the archive that it is in."""
    is_past_end: bool
    """Whether a sample beyond the selected range has begun."""
    def __init__(self, head_bytes: int, batch_bytes: int, batch_samples: int) -> None: ...
    def select(self, start: int, end: int, place: tuple[int, int]) -> None:
        """Keeps only the samples whose first header lies in this range, and scans from an earlier `place`."""

    def skip_bodies(self, suffixes: Sequence[str], min_size: int, head_bytes: int) -> None:
        """Keeps only `head_bytes` of a member of at least `min_size` bytes whose field has one of the suffixes."""

    def scan(self, piece: bytes) -> list[_SampleColumns]:
        """Returns the batches that this piece completes. csrc/parse/samples.h describes their columns."""

    def scan_file(
        self, file: int, file_bytes: int, distance: int, min_read: int, max_read: int
    ) -> list[_SampleColumns]:
        """Reads on in an open file, until a batch is complete or it has come `distance` bytes further."""

    def finish(self) -> None:
        """Checks the end of the file. Raises ValueError if it has more zeros than a tar writes."""
    def take(self) -> _SampleColumns:
        """Returns the last batch, once the archive has ended."""

class FastaScanner:
    """A FastaScanner parses a FASTA file from pieces that may end anywhere."""

    def __init__(self, max_bytes: int, keep_case: bool = False) -> None: ...
    def scan(self, piece: bytes) -> list[tuple[str, bytes]]:
        """Returns the header and sequence of each record that this piece completes. An empty piece ends the file."""

def json_strings(lines: bytes, field: bytes) -> tuple[NDArray[np.uint8], NDArray[np.int64], list[str]] | None:
    """Returns one string field of JSON Lines as UTF-8 with offsets, and the names of the lines' fields.

    It returns None if any line is unusual, and the caller must then parse them itself.
    """

class MegatronIndex:
    """A MegatronIndex is a checked view of a Megatron .idx file. It raises ValueError if the file is wrong."""

    token_bytes: int
    documents: int
    def __init__(self, idx: NDArray[np.uint8], bin_size: int) -> None: ...
    def lengths(self, first: int, count: int) -> NDArray[np.int64]:
        """Returns the number of tokens in each of some consecutive documents."""

    def start_of(self, document: int) -> int:
        """Returns the byte of the .bin at which a document starts."""

    def documents_before(self, byte: int) -> int:
        """Returns how many documents start before a byte of the .bin."""

def image_header(head: bytes) -> tuple[int, int, int]:
    """Returns the stored height and width of a JPEG or PNG, or zeros, and its EXIF orientation."""

def image_headers(heads: NDArray[np.uint8], starts: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Returns those three numbers for each picture, whose first bytes lie between two of `starts`."""

def derive(key: int, counter: int) -> int:
    """Returns a new, independent random key for each value of `counter`."""

def draws(key: int, first: int, count: int, bound: int) -> NDArray[np.uint32]:
    """Returns the random numbers in [0, bound) for the counters first, ..., first + count - 1."""

def shuffled(size: int, key: int) -> list[int]:
    """Returns a permutation of range(size) that depends only on the key."""

def stratified(sizes: Sequence[int], key: int) -> list[int]:
    """Returns an order of items in which any run takes the same share of the size of every stretch of them."""

def interleaved(sizes: Sequence[int], middle: int, key: int) -> list[int]:
    """Returns an order that evenly merges the items before `middle` with the rest. Each side keeps its order."""

def permutation(size: int, key: int, first: int, count: int) -> NDArray[np.uint64]:
    """Returns a slice of the permutation that shuffles a block, without computing the rest."""

class Overlong(enum.Enum):
    """Overlong says what happens to a document that is longer than a row."""

    split = 0
    truncate = 1
    drop = 2
    crop = 3

class Siblings(enum.Enum):
    """Siblings says how the documents that come from one record are treated."""

    pack = 0
    pair = 1
    one_of = 2
    chunks = 3

class Packing(enum.Enum):
    """Packing says how segments are put into rows."""

    best_fit = 0
    concat = 1
    none = 2

class Shard:
    """A Shard is a view of the tokens and documents of one indexed file."""

    def __init__(
        self,
        tokens: NDArray[Any],
        offsets: NDArray[np.int64],
        number: int = 0,
        split_key: int = 0,
        has_cls_sep: bool = False,
        path: str = "",
        limits: NDArray[np.uint32] | None = None,
        records: NDArray[np.uint32] | None = None,
        siblings: Siblings = ...,
        items: NDArray[np.int64] | None = None,
        media: NDArray[np.uint32] | None = None,
        draws: NDArray[np.uint32] | None = None,
        first_drawn: int = 0,
    ) -> None:
        """Makes the view, without copying any array.

        `limits` says how many tokens of each document to keep, and 0 leaves it out. `items` has the start and end of
        each range of `tokens` that must not be cut. `media` is the bytes of the index's table of media.
        """

def in_split(
    shard: Shard, draws: tuple[int, int], documents: tuple[int, int] | None, by_content: bool, mark: int | None
) -> NDArray[np.uint8]:
    """Returns 1 for each of a shard's documents that lies in a split, and 0 for the others."""

class Fim:
    """A Fim has the settings of fill-in-the-middle. Its rates are out of 2 ** 32, and an id of -1 means none."""

    def __init__(
        self,
        rate: int,
        spm: int,
        prefix: int,
        middle: int,
        suffix: int,
        bos: int,
        eos: int,
        cuts_characters: bool,
        spare: int,
        key: int,
    ) -> None:
        """The rates are out of 2 ** 32, and an id of -1 is none."""

class Rest:
    """A Rest says which documents of a block have been begun, and which parts of those are still unread."""

class Window:
    """A Window is the rows that were packed from one range of a block's shuffle."""

    def taken(self, rows: int) -> tuple[bytes, dict[int, int]]:
        """Returns which of the window's segments its first rows hold, as the `Taken` of csrc/plan/rest.h."""

    def __len__(self) -> int: ...
    def segments(self, row: int) -> list[tuple[int, int, int, int]]:
        """Returns the shard's number, the document, the first token and the length of each segment of a row."""

    def flags(self, first: int, count: int) -> list[int]:
        """Returns the flags CONTINUED, OPENED and CLOSED of each segment of these rows."""

    def work(self, first: int, count: int, align: int, window: int) -> NDArray[np.int64]:
        """Returns the five fields of csrc/plan/work.h for each row. `window` is a sliding window's size."""

    def segment_count(self, first: int, count: int) -> int:
        """Returns the number of segments in these rows."""

    def successor(self, row: int) -> int | None:
        """Returns the number of the document that follows a row, or None unless the row ends a document."""

    def tokens(self, rows: int) -> int:
        """Returns the number of tokens in the first `rows` rows."""

    def find(self, documents: NDArray[np.uint64], first: int, count: int) -> list[tuple[int, int, int]]:
        """Looks for some documents, whose numbers must be sorted, in these rows.

        Returns the row and the segment of each match, both counted from the row `first`, and the document.
        """

class Block:
    """A Block numbers the segments that some shards give in one split. They are shuffled together."""

    def __init__(
        self,
        shards: Sequence[Shard],
        draws: tuple[int, int],
        seq_length: int,
        overlong: Overlong,
        mlm: bool,
        fim: Fim | None = None,
        rest: Rest | None = None,
        key: int = 0,
        documents: Sequence[tuple[int, int]] = (),
        by_content: bool = False,
        mark: int | None = None,
    ) -> None:
        """Counts the segments. `key` draws crops and siblings, and `documents` limits each shard to a range."""

    def __len__(self) -> int: ...
    def window(
        self,
        first: int,
        count: int,
        packing: Packing,
        align: int,
        key: int,
        mask_key: int,
        max_documents: int | None = None,
        mixes_lengths: bool = False,
    ) -> Window:
        """Packs `count` segments from `first` on, of the shuffle that `key` gives."""

    def counts(self) -> list[int]:
        """Returns how many segments each shard has, and then how many leftovers of begun documents each has."""

    def rest(
        self,
        earlier: Rest | None,
        gaps: Sequence[tuple[int, int]],
        key: int,
        first: int,
        end: int,
        bits: bytes,
        cuts: dict[int, int],
    ) -> Rest:
        """Returns what is left after the shuffle up to `first`, and after what `bits` marks of the next window."""

    def in_order(self, mask_key: int) -> Window:
        """Returns a window with one segment in each row, unshuffled."""

class Blend:
    """A Blend decides which source each row of the stream comes from, in proportion to integer weights."""

    def __init__(self, weights: Sequence[int]) -> None: ...
    def ranges(self, first: int, count: int) -> list[tuple[int, int, int]]:
        """Returns these rows of the stream as runs of (source, first row in that source, count)."""

    def sources(self, first: int, count: int) -> NDArray[np.int32]:
        """Returns the source of each of these rows."""

    def counts(self, rows: int) -> list[int]:
        """Returns how many of the stream's first `rows` rows each source gives."""

MAX_COST: int
"""The largest cost that `deal` takes."""

def deal(costs: NDArray[np.int64], groups: int) -> NDArray[np.int64]:
    """Assigns items to so many groups of equal size and similar cost, and returns the items of each group in turn.

    `costs` has the cost of the text and the cost of the media for each item.
    """

class Objective(enum.Enum):
    causal = 0
    mlm = 1

class Masking:
    """A Masking has the settings of MLM. csrc/batch/mask.h explains the thresholds."""

    def __init__(
        self, thresholds: Sequence[int], mask_id: int, unknown_id: int, vocab_size: int, special_ids: Sequence[int]
    ) -> None: ...

class Layout:
    """A Layout says how the rows of a micro-batch are arranged and padded. csrc/batch/gather.h has its fields."""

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
    ) -> None: ...

class Speller:
    """A Speller turns tokens into their bytes, and text into tokens, for cuts between characters."""

    def __init__(self, spellings: Sequence[bytes], encode: Callable[[list[str]], list[list[int]]]) -> None: ...

class PadRule:
    """A PadRule says which tokens are padding in a shard that is read in place."""

    def __init__(self, id: int, is_never_a_token: bool, may_be_delimiter: bool) -> None: ...

def gather(
    layout: Layout,
    ranges: Sequence[tuple[Window, int, int]],
    fillers: int,
    speller: Speller | None = None,
    pad_rule: PadRule | None = None,
) -> tuple[Any, int, int, int, int, int, bool, list[int], list[int]]:
    """Copies some rows into a compact micro-batch, followed by `fillers` empty rows.

    Returns the buffer as a DLPack capsule; the numbers of segments, tokens and slots; the width of a row; the longest
    segment; whether any has padding; the segments of unused slots; and the documents with an invalid id.
    """

class SegmentTable:
    """A SegmentTable reads and edits a compact micro-batch in place.

    Its numbers of documents do not count the segments of unused slots.
    """

    def __init__(self, words: NDArray[np.int32], segments: int) -> None: ...
    def first_slot(self, document: int) -> int:
        """Returns the slot of a document's first token."""

    def key(self, document: int) -> int:
        """Returns a random key that differs by document and by epoch."""

    def ends(self) -> list[int]:
        """Returns the slot at which each segment ends, including the segments of unused slots."""

    def tokens(self, document: int) -> NDArray[np.uint32]:
        """Returns a writable view of a document's tokens. The top bit marks a token that is never a label."""

    def set_next(self, document: int, token: int) -> None:
        """Sets the label of a document's last token."""

    def number_placeholders(self, stretches: Sequence[tuple[int, int, int]], id: int) -> NDArray[np.int32]:
        """Numbers the tokens with this id within some items, and returns -1 for every other slot.

        Each of `stretches` is one item's document, position and length.
        """

    def positions_after(self, id: int, width: int) -> NDArray[np.int32]:
        """Returns each slot's position, which starts at 0 in each row and after each token with this id."""

    def mask_loss_after(self, id: int) -> None:
        """Removes the label of each token that has this id."""

    def mask_loss(self, document: int, replacement: int | None = None) -> None:
        """Removes all the labels of a document. If `replacement` is given, it replaces each of its ids too."""

class Expander:
    """An Expander expands compact micro-batches into tensors for one cp rank. `words` is a buffer's address."""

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
    ) -> None:
        """Queues the expansion on a GPU. `out` has the address of each output, by its name in a batch."""

    def on_host(self, words: int, segments: int, slots: int, width: int, has_tokens: bool) -> dict[str, Any]:
        """Expands on the CPU, and returns each output as a DLPack capsule, by its name in a batch."""

def cuda_obstacle(device: int) -> str:
    """Returns the reason why the kernels cannot run on a device, or an empty string if they can."""

# The next two functions take tensors by their addresses. `queue` is (device, stream) on a GPU, and None on the CPU.
def running_sum(lengths: int, wide: bool, count: int, sums: int, queue: tuple[int, int] | None) -> None:
    """Writes 0 and the running sums of `lengths`, which are int64 if `wide` and otherwise int32, to `sums`."""

def mask_ids(
    masking: Masking, key: int, ids: int, count: int, masked: int, labels: int, queue: tuple[int, int] | None
) -> None:
    """Masks int64 ids for MLM, and writes the masked ids and their labels."""

MAX_PIXELS: int
"""A picture with more pixels than this is refused, as Pillow refuses it."""

class Resize(enum.Enum):
    """Resize says how a picture is fitted to a size of another ratio."""

    crop = 0
    pad = 1
    stretch = 2

class Filter(enum.Enum):
    bilinear = 0
    bicubic = 1
    lanczos = 2

class Like(enum.Enum):
    """Like chooses whose pixels a resize reproduces. They differ in their rounding."""

    pillow = 0
    torch = 1

class Fitting:
    """A Fitting resizes pictures. A size is a height and a width, and `stored` is what `image_header` returns."""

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
        """Resizes a picture to `resized`, crops or pads that to `size`, and writes it to `out` patch by patch."""
    def fit(
        self, pixels: NDArray[np.uint8], stored: tuple[int, int, int], shrink: int, size: tuple[int, int]
    ) -> NDArray[np.uint8]:
        """Returns upright pixels at `size`. They were shrunk by `shrink` while they were decoded."""
    def max_shrink(self, stored: tuple[int, int, int], size: tuple[int, int]) -> int:
        """Returns the largest factor by which a JPEG can be shrunk in decoding, without being enlarged later."""

class Decoders:
    """Decoders has the libjpeg-turbo, the libdeflate and the libwebp that three shared objects have or link to."""

    has_jpeg: bool
    has_png: bool
    has_webp: bool
    def __init__(self, jpeg: bytes, png: bytes, webp: bytes) -> None: ...
    def decode(self, data: bytes, shrink: int) -> tuple[NDArray[np.uint8], int]:
        """Returns [height, width, 3] as stored, and its orientation. Raises ValueError if Pillow must decode it."""
    def webp_header(self, head: bytes, size: int) -> tuple[int, int, int]:
        """Does as `image_header` for a WebP of `size` bytes. Only a plain one is known from less than all of them."""

class PictureBatch:
    """A PictureBatch reads, decodes and resizes the ordinary JPEGs, PNGs and WebPs of a micro-batch into `out`."""

    left_over: list[int]
    """The indices of the pictures that it could not write."""
    def __init__(
        self,
        decoders: Decoders,
        fitting: Fitting,
        fast: bool,
        sources: tuple[bytes | tuple[bytes, int, int, object], ...],
        layouts: Sequence[tuple[tuple[int, int], Sequence[tuple[tuple[int, int], tuple[int, int]]]]],
        patches: tuple[int, int],
        out: NDArray[np.uint8],
    ) -> None:
        """Each source is bytes or a FileRange. `patches` is the side of a patch, or 0, and the merge size."""
    def work(self, seconds: float) -> bool:
        """Works for about this long, and returns whether all the pictures are done."""
    def reading(self) -> tuple[int, float] | None:
        """Returns the picture whose file is being read, and for how many seconds it has been."""

class Alphabet:
    """An Alphabet holds the traits of the characters that the fast tokenizing engine has met."""

    def set(self, codes: NDArray[np.uint32], traits: NDArray[np.uint64]) -> None: ...
    def untested(self, text: NDArray[np.uint8]) -> NDArray[np.uint32]:
        """Returns the code points outside ASCII that lack the trait TESTED, each once."""

class BpeModel:
    """A BpeModel is made of the BpeTables of tokenize/rules.py. It has a cache of words for each thread."""

    def __init__(
        self,
        spellings: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        merges: NDArray[np.uint32],
        byte_ids: NDArray[np.uint32],
        is_byte_level: bool,
        ignores_merges: bool,
    ) -> None: ...

class TextRules:
    """TextRules are the SoughtTokens and the Steps of tokenize/rules.py, in the order in which they apply."""

    def __init__(
        self,
        raw_tokens: Sequence[object],
        normalizer: Sequence[object],
        normalized_tokens: Sequence[object],
        pre_tokenizer: Sequence[object],
    ) -> None: ...
    def encode(
        self,
        text: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        alphabet: Alphabet,
        model: BpeModel | None,
        normalize: Callable[[list[str]], list[str]] | None,
    ) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Returns the ids of the texts and how many each has, which is -1 for a text that it declines.

        With no `model`, the ids are those of a witness in tokenize/evidence.py. It releases the GIL.
        """

def packed(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Returns a contiguous copy of [height, width, 3], whose rows and pixels may have any strides."""

def recycled_bytes(count: int) -> NDArray[np.uint8]:
    """Returns uninitialised bytes from a pool, which spares the page faults of fresh memory."""

def normalise(
    rgb: NDArray[np.uint8],
    repeats: int,
    centre: Sequence[float],
    scale: Sequence[float],
    divide: bool = False,
    counts: Sequence[int] = (),
) -> NDArray[np.float32]:
    """Turns [pictures, pixels, 3] into [pictures, 3, repeats, pixels] of (level - centre) * scale, or / scale.

    If `counts` is given, the pictures come in groups of those sizes, and zeros pad each group to the largest.
    """

def grid_positions(ends: Sequence[int], grids: Sequence[tuple[int, int, int, int, float]]) -> NDArray[np.int32]:
    """Returns Qwen2-VL's positions as [3, slots]. They start again from 0 after each of `ends`.

    A grid is its first slot, its tokens in time, height and width, and the step between its time positions.
    """
