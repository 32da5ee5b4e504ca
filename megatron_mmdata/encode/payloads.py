"""Finds the arrays in a `keep` field by their headers. Their bytes are read when they are trained on."""

import io
import json
import math
import zipfile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..formats.records import MAX_RECORD_BYTES, Bad, Blob
from .values import last_part

ARRAY_SUFFIXES = ("npy", "npz", "safetensors")
PICKLE_SUFFIXES = ("pickle", "pkl", "pyd", "pt", "pth")
OF_SAFETENSORS = {"BOOL": "|b1", "U8": "|u1", "I8": "|i1", "C64": "<c8"}
OF_SAFETENSORS |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "UIF" for size in (2, 4, 8)}
OF_TORCH = {"BF16": ("bfloat16", 2), "F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1)}
"""NumPy lacks these."""
OF_TORCH_BYTES = dict(OF_TORCH.values())


class Payload(NamedTuple):
    """An array, as a stretch of a blob."""

    dtype: str
    """NumPy's string for it, or else torch's name."""
    shape: tuple[int, ...]
    blob: Blob
    start: int = 0
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (OF_TORCH_BYTES.get(self.dtype) or np.dtype(self.dtype).itemsize)

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Payload":
        return cls(array.dtype.str, array.shape, Blob.of(array.tobytes()))


def payloads_in(name: str, blob: Blob) -> Any:
    """A Payload, or a mapping of names to them. Bytes in no format that we know are an array of uint8."""
    head, suffix = blob.head(16), last_part(name)
    try:
        if head.startswith(np.lib.format.MAGIC_PREFIX) or suffix == "npy":
            return _npy(blob)
        if suffix == "safetensors" or (head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < blob.size):
            return _safetensors(blob)
        if head.startswith(b"PK") and suffix not in PICKLE_SUFFIXES and (arrays := _npz(blob)):
            return arrays
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise Bad(f"its `keep` field {name!r} is not a whole array ({type(error).__name__}: {error})") from None
    is_pickle = head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5") and suffix == "bin"
    if is_pickle or suffix in PICKLE_SUFFIXES:
        raise Bad(f"its `keep` field {name!r} is a pickle, which is never opened (save it as .npy or .safetensors)")
    return Payload("|u1", (blob.size,), blob)


def _checked(payload: Payload) -> Payload:
    if min(payload.shape, default=0) < 0 or payload.start + payload.size > payload.blob.size:
        raise ValueError(f"it has {payload.blob.size:,} bytes, too few for the shape {list(payload.shape)}")
    return payload


def _npy(blob: Blob) -> Any:
    head = blob.head(12)
    file = io.BytesIO(
        blob.head(12 + min(1 << 16, int.from_bytes(head[8 : 10 if head[6:7] == b"\1" else 12], "little")))
    )
    is_first = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, is_transposed, dtype = read_header(file)
    if dtype.kind == "U":
        return np.load(io.BytesIO(blob.read(MAX_RECORD_BYTES))).tolist()
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise ValueError("it holds objects, which would have to be unpickled" if dtype.hasobject else f"it is {dtype}")
    return _checked(Payload(dtype.str, shape, blob, file.tell(), is_transposed))


def _safetensors(blob: Blob) -> dict[str, Payload]:
    start = 8 + int.from_bytes(blob.head(8), "little")
    header = json.loads(blob.head(min(start, MAX_RECORD_BYTES))[8:])
    return {
        name: _checked(Payload(_dtype(each["dtype"]), tuple(each["shape"]), blob, start + each["data_offsets"][0]))
        for name, each in header.items()
        if name != "__metadata__"
    }


def _dtype(name: str) -> str:
    return OF_TORCH[name][0] if name in OF_TORCH else OF_SAFETENSORS[name]


def _npz(blob: Blob) -> dict[str, Any] | None:
    with zipfile.ZipFile(io.BytesIO(blob.read())) as archive:
        if not all(each.filename.endswith(".npy") for each in archive.infolist()):
            return None
        if sum(each.file_size for each in archive.infolist()) > MAX_RECORD_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        return {name.removesuffix(".npy"): _npy(Blob.of(archive.read(name))) for name in archive.namelist()}


def arrays_in(column: pa.Array) -> list[Any] | None:
    """Each cell as an array of the column's own type, if it holds lists of numbers. As Python's lists they would take
    thirty times the memory, and lose that type."""
    if isinstance(column.type, pa.FixedShapeTensorType):
        return [cell.to_numpy() if cell.is_valid else None for cell in column]
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    kind = column.type
    while hasattr(kind, "value_field"):
        kind = kind.value_type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return list(map(_array, column)) if is_number and kind != column.type else None


def _array(cell: pa.Scalar) -> Any:
    if not cell.is_valid:
        return None
    values, shape = cell.values, [len(cell.values)]
    while hasattr(values.type, "value_field") and not values.null_count:
        if len(lengths := pc.unique(pc.list_value_length(values))) > 1:
            return cell.as_py()
        values, shape = values.flatten(), [*shape, lengths[0].as_py() if len(lengths) else 0]
    return cell.as_py() if values.null_count else values.to_numpy(zero_copy_only=False).reshape(shape)
