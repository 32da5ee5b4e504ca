"""Mosaic's MDS. A shard has a count of samples, their offsets, its columns as JSON, and then the samples.

`mosaicml-streaming` is not used to read it, since it holds NumPy and Transformers back, and would unpickle.
"""

import bisect
import io
import json
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from ..errors import PastLimit
from ..storage.compression import unpacked
from ..storage.files import open_file, status_of
from . import zeros
from .base import Content, Counts, Format, byte_range, is_compressed
from .json import parse
from .records import MAX_MEDIA_BYTES, Bad, Blob, ChooseColumns, KeyedRow, Part, Record, Records, ShardFile, in_batches

DTYPE_BY_CODE = {
    8: "<u1",
    9: "<i1",
    16: "<u2",
    17: "<i2",
    18: "<f2",
    32: "<u4",
    33: "<i4",
    34: "<f4",
    64: "<u8",
    65: "<i8",
    66: "<f8",
}
"""An array whose column has no fixed type starts with one of these bytes."""
DTYPE_BY_NAME = {"int": "<i8", **{np.dtype(dtype).name: dtype for dtype in DTYPE_BY_CODE.values()}}
RAW_PICTURE_HEADER = struct.Struct("<3I")


class Mds(Format):
    """Mds reads the shards that `MDSWriter` writes. Pictures stay in a shard that is not compressed."""

    name = "an MDS shard"
    suffixes = (".mds",)
    datasets_priority = None

    def read(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        extent = part or Part(0, status_of(shard.path).size)
        with open_file(shard.path) as file:
            stream = unpacked(file)
            rows = _rows(stream, shard.path if stream is file else None, part)
            yield from in_batches(rows, lambda: min(1.0, (file.tell() - extent.start) / (extent.end - extent.start)))

    def has_parts(self, shard: ShardFile) -> bool:
        return True

    def is_divisible(self, shard: ShardFile) -> bool:
        return not is_compressed(shard.path)

    def content(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Content]:
        if part is None:
            yield from super().content(shard, choose)
            return
        with open_file(shard.path) as file:
            offsets, columns = _read_header(file)
            numbers = _seek_part(file, offsets, part)
            yield repr((columns, numbers, offsets[numbers.start : numbers.stop + 1])).encode()
            yield from byte_range(file, offsets[numbers.start], offsets[numbers.stop])

    def count(self, shard: ShardFile, part: Part | None = None) -> Counts:
        with open_file(shard.path) as file:
            offsets, _ = _read_header(unpacked(file))
            return Counts(len(_seek_part(file, offsets, part)) if part else len(offsets) - 1)


class _Column(NamedTuple):
    name: str
    encoding: str
    size: int | None
    """The bytes of each value, unless they vary. A sample starts with the sizes that vary."""


def _rows(stream: IO[bytes], blob_path: str | None, part: Part | None) -> Iterator[KeyedRow]:
    offsets, columns = _read_header(stream)
    numbers = _seek_part(stream, offsets, part) if part else range(len(offsets) - 1)
    varying_count = len([column for column in columns if not column.size])
    varying_sizes = struct.Struct(f"<{varying_count}I")
    for number in numbers:
        start = offsets[number]
        data = _read_exactly(stream, offsets[number + 1] - start)
        try:
            record = _decode_sample(data, columns, varying_sizes, blob_path, start)
        except (ValueError, TypeError, LookupError, struct.error) as error:
            raise ValueError(f"row {number}: {error}") from None
        yield f"row {number}", record, len(data)
    if not part and stream.read(1):
        raise ValueError("it goes on after its last sample")


def _seek_part(file: IO[bytes], offsets: list[int], part: Part) -> range:
    """Returns the numbers of the samples that start within a part, and moves the file to the first."""
    file_bytes = file.seek(0, io.SEEK_END)
    if file_bytes != offsets[-1]:
        raise ValueError("it ends too soon" if file_bytes < offsets[-1] else "it goes on after its last sample")
    count = len(offsets) - 1
    first = bisect.bisect_left(offsets, part.start, hi=count)
    end = count if part.end >= file_bytes else bisect.bisect_left(offsets, part.end, hi=count)
    file.seek(offsets[first])
    return range(first, end)


def _read_header(stream: IO[bytes]) -> tuple[list[int], list[_Column]]:
    """Returns the offsets at which the samples start and end, and the columns."""
    count = int.from_bytes(_read_exactly(stream, 4), "little")
    offsets = np.frombuffer(_read_exactly(stream, 4 * (count + 1)), "<u4").astype(np.int64)
    offsets_end = 4 + 4 * (count + 1)
    if (np.diff(offsets, prepend=offsets_end) < 0).any():
        raise ValueError("its offsets are out of order")
    try:
        header = json.loads(_read_exactly(stream, offsets.item(0) - offsets_end))
        described = zip(header["column_names"], header["column_encodings"], header["column_sizes"], strict=True)
        columns = [_Column(*column) for column in described]
    except (KeyError, TypeError) as error:
        raise ValueError(f"its header lacks {error}") from None
    return offsets.tolist(), columns


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size > MAX_MEDIA_BYTES:
        raise PastLimit(f"a sample is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("it ends too soon")
    return data


def _decode_sample(
    data: bytes, columns: list[_Column], varying_sizes: struct.Struct, blob_path: str | None, offset: int
) -> Record:
    """Returns the record of the sample that lies at `offset` of the shard."""
    varying = iter(varying_sizes.unpack_from(data))
    sizes = [column.size or next(varying) for column in columns]
    start = varying_sizes.size
    if start + sum(sizes) != len(data):
        raise ValueError("its fields do not add up")
    record = {}
    for column, size in zip(columns, sizes, strict=True):
        record[column.name] = _decode_value(column.encoding, data[start : start + size], blob_path, offset + start)
        start += size
    return record


def _decode_value(encoding: str, data: bytes, blob_path: str | None, offset: int) -> object:
    """Returns one field's value, or a Bad for an encoding such as `pkl`, which is not read."""
    kind, *settings = encoding.split(":")
    if kind in ("str", "json"):
        zeros.check_text(data, "its text")
        text = data.decode(errors="surrogateescape")
        return text if kind == "str" else parse(text)
    if kind == "bytes":
        return data
    if kind in DTYPE_BY_NAME:
        return np.frombuffer(data, DTYPE_BY_NAME[kind]).item()
    if kind == "str_int":
        return int(data)
    if kind in ("str_float", "str_decimal"):
        return float(data)
    if kind == "ndarray":
        return _decode_array(data, *settings)
    if kind in ("jpeg", "png"):
        return Blob.of(data, blob_path, offset)
    if kind == "pil":
        return _decode_raw_picture(data)
    if kind in ("jpeg_array", "jpegarray"):
        return _decode_list("jpeg", data, blob_path, offset)
    if kind in ("list[jpeg]", "list[png]", "list[pil]"):
        item_encoding = kind.removeprefix("list[").removesuffix("]")
        return _decode_list(item_encoding, data[4:], blob_path, offset + 4)  # these start with an unused word
    return Bad(f"its field has the encoding {encoding!r}, which is not read")


def _decode_list(item_encoding: str, data: bytes, blob_path: str | None, offset: int) -> list[object]:
    """Decodes a count, so many sizes, and then the items."""
    count = int.from_bytes(data[:4], "little")
    start = 4 + 4 * count
    items = []
    for size in np.frombuffer(data, "<u4", count, 4).tolist():
        items.append(_decode_value(item_encoding, data[start : start + size], blob_path, offset + start))
        start += size
    return items


def _decode_array(data: bytes, dtype_name: str = "", fixed_shape: str = "") -> np.ndarray:
    """Decodes an array, which starts with its type and its shape unless its column fixes them."""
    if dtype_name:
        dtype = DTYPE_BY_NAME[dtype_name]
        start = 0
    else:
        dtype = DTYPE_BY_CODE[data[0]]
        start = 1
    if fixed_shape:
        shape = [int(side) for side in fixed_shape.split(",")]
    else:  # one byte gives the number of dimensions, and the width of each of their sizes
        dimensions = data[start] >> 2
        width = 1 << (data[start] & 3)
        shape = np.frombuffer(data, f"<u{width}", dimensions, start + 1).tolist()
        start += 1 + dimensions * width
    return np.frombuffer(data[start:], dtype).reshape(shape)


def _decode_raw_picture(data: bytes) -> Blob:
    """Turns Pillow's raw pixels into a lossless picture file, which is what the media decoders take."""
    from PIL import Image

    width, height, mode_bytes = RAW_PICTURE_HEADER.unpack_from(data)
    pixels_start = RAW_PICTURE_HEADER.size + mode_bytes
    mode = data[RAW_PICTURE_HEADER.size : pixels_start].decode()
    picture = Image.frombytes(mode, (width, height), data[pixels_start:])
    file = io.BytesIO()
    picture.save(file, "PNG" if picture.mode in ("L", "RGB", "RGBA") else "TIFF", compress_level=1)
    return Blob.of(file.getvalue())
