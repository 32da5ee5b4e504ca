"""Reads the values that go to the loss function with a document: its `keep` fields and its `loss_weight`.

An array in a `keep` field is found by its header alone. Its bytes are read when it is trained on.
"""

import datetime
import decimal
import io
import json
import math
import numbers
import zipfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import MMDataError, shown
from ..formats.records import MAX_RECORD_BYTES, Bad, Blob
from ..recipe.sections import Source
from ..storage.retry import is_transient
from .example import Extras
from .fields import MISSING, Record, last_part, look_up, required
from .named_files import WHOLE_FILE, NamedFiles

if TYPE_CHECKING:
    import torch

ARRAY_SUFFIXES = ("npy", "npz", "safetensors")
PICKLE_SUFFIXES = ("pickle", "pkl", "pyd", "pt", "pth")
PICKLE_STARTS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
MAX_WEIGHT = float(np.finfo(np.float32).max)
MAX_NPY_HEADER_BYTES = 1 << 16
NPY_VERSIONS = ((1, 0), (2, 0), (3, 0))
MAX_DIMENSIONS = 32
CHECKED_ARRAY_BYTES = 1 << 17
TORCH_ITEM_BYTES = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
"""NumPy lacks these types."""
SAFETENSORS_DTYPES = {
    "BOOL": "|b1",
    "U8": "|u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
    "I8": "|i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class _Unusable(Exception):
    """An _Unusable says what is wrong with an array's file, in words that quote none of it."""


class Payload(NamedTuple):
    """A Payload is an array that lies in a blob, from the byte `start` on."""

    dtype: str
    """This is NumPy's string for the type, or else torch's name."""
    shape: tuple[int, ...]
    blob: Blob
    start: int = 0
    is_transposed: bool = False

    @property
    def size(self) -> int:
        """Returns its size in bytes."""
        item_bytes = TORCH_ITEM_BYTES.get(self.dtype) or np.dtype(self.dtype).itemsize
        return math.prod(self.shape) * item_bytes

    @classmethod
    def of(cls, array: NDArray[np.generic]) -> "Payload":
        return cls(array.dtype.str, array.shape, Blob.of(array.tobytes()))


def tensor_of(data: bytes | None, dtype: str, shape: Sequence[int], is_transposed: bool) -> "torch.Tensor":
    """Returns the bytes of a Payload as a tensor. Without them it returns zeros, which take no memory."""
    import torch

    is_torch_type = dtype in TORCH_ITEM_BYTES  # such a type is read as integers of the same size
    stored_type = np.dtype(f"<i{TORCH_ITEM_BYTES[dtype]}" if is_torch_type else dtype)
    if data is None:
        return tensor_of(bytes(stored_type.itemsize), dtype, (), False).expand(tuple(shape))
    array = np.frombuffer(data, stored_type).reshape(shape, order="F" if is_transposed else "C")
    tensor = torch.from_numpy(array.astype(stored_type.newbyteorder("="), order="C"))
    return tensor.view(getattr(torch, dtype)) if is_torch_type else tensor


def read_extras(source: Source, rows: Sequence[object], files: NamedFiles) -> tuple[Extras, dict[int, Bad]]:
    """Returns the extras of some rows, and the fault of each row whose values cannot be read."""
    if not source.extra_fields():
        return Extras(), {}
    kept: dict[str, list[object]] = {name: [None] * len(rows) for name in source.keep}
    weight_field = source.loss_weight if isinstance(source.loss_weight, str) else None
    weights = [1.0] * len(rows)
    faults = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            continue
        try:
            values = {name: _read_kept(row, name, files) for name in kept}
            if weight_field:
                weights[number] = _read_weight(row, weight_field)
        except Bad as bad:
            faults[number] = bad.with_traceback(None)
            continue
        for name, value in values.items():
            kept[name][number] = value
    return Extras(kept=kept, weights=weights if weight_field else None), faults


def _read_weight(record: Record, name: str) -> float:
    value = required(record, name)
    try:
        weight = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= MAX_WEIGHT:
        raise Bad(f"its `loss_weight` {name!r} is {shown(value)}, which is not a number, 0 or more")
    return weight


def _read_kept(record: Record, name: str, files: NamedFiles) -> object:
    """Returns the value of a `keep` field. A name such as `safetensors.latent` reaches one array of several."""
    field = name
    array_name = None
    value = look_up(record, field)
    while value is MISSING and "." in field:
        field = field.rpartition(".")[0]
        array_name = name.removeprefix(f"{field}.")
        value = look_up(record, field)

    # The suffix of the file, or of the tar member, says which format it has.
    file_name = field
    if isinstance(value, str) and "." in value and last_part(value) in ARRAY_SUFFIXES and files.root is not None:
        file_name = value
        # The index copies all the arrays of a .npz, and any small array near the start of another file.
        checked_bytes = WHOLE_FILE if last_part(value) == "npz" else CHECKED_ARRAY_BYTES
        value = files.blob_of(value, f"`keep` field {field!r}", checked_bytes)
    elif isinstance(value, Blob):
        member_names = [str(key) for key, member in record.items() if member is value]
        file_name = member_names[0] if member_names else field

    if array_name is None:
        return _storable(file_name, value)
    if not isinstance(value, Blob | bytes):
        return None
    arrays = _storable(file_name, value)
    if not isinstance(arrays, dict):
        raise Bad(f"its {file_name!r} has no array {array_name!r}")
    if array_name not in arrays:
        raise Bad(f"its {file_name!r} has no array {array_name!r}, only {shown(list(arrays))}")
    return arrays[array_name]


def _storable(name: str, value: object) -> object:
    """Returns a value as what JSON can hold, with a Payload for each array."""
    if value is None or value is MISSING:
        return None
    if isinstance(value, Payload):
        return value
    if isinstance(value, Blob):
        return _payloads_in(name, value)
    if isinstance(value, bytes):
        return _payloads_in(name, Blob.of(value))
    if isinstance(value, Mapping):
        return {str(key): _storable(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(name, item) for item in value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and array.ndim and not _is_extended(array.dtype):
            return Payload.of(array)
        if array.dtype.kind in "biufU" and not _is_extended(array.dtype):
            return array.tolist()
    if isinstance(value, str | bool | int):
        return value
    if isinstance(value, numbers.Real | decimal.Decimal):
        return float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise Bad(f"its `keep` field {name!r} has {shown(value)}, which is not text, a number or a list of such")


def _payloads_in(name: str, blob: Blob) -> object:
    """Returns a Payload, or a mapping of names to them. Bytes in no format that we know are an array of uint8."""
    head = blob.head(16)
    suffix = last_part(name)
    looks_like_safetensors = head[8:10] == b'{"' and int.from_bytes(head[:8], "little") < blob.size
    try:
        if suffix == "npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_npy(blob)
        if suffix == "safetensors" or looks_like_safetensors:
            return _read_safetensors(blob)
        if head.startswith(b"PK") and suffix not in PICKLE_SUFFIXES:
            arrays = _read_npz(blob)
            if arrays:
                return arrays
    except _Unusable as fault:
        raise Bad(f"its `keep` field {name!r} is not a whole array ({fault})") from None
    except (Bad, MMDataError, MemoryError):
        raise
    except Exception as error:  # Each parser has errors of its own, and they quote the file, which may be any file.
        if is_transient(error):
            raise
        raise Bad(f"its `keep` field {name!r} is not a whole array (it is damaged, or of another format)") from None
    if suffix in PICKLE_SUFFIXES or (suffix == "bin" and head.startswith(PICKLE_STARTS)):
        raise Bad(f"its `keep` field {name!r} is a pickle, which is never opened (save it as .npy or .safetensors)")
    return Payload("|u1", (blob.size,), blob)


def _read_npy(blob: Blob) -> object:
    """Returns the Payload of a .npy file or, if it holds strings, those."""
    start = blob.head(12)
    is_version_1 = start[6:7] == b"\1"
    header_bytes = int.from_bytes(start[8:10] if is_version_1 else start[8:12], "little")
    file = io.BytesIO(blob.head(12 + min(header_bytes, MAX_NPY_HEADER_BYTES)))
    version = np.lib.format.read_magic(file)
    if version not in NPY_VERSIONS:
        raise _Unusable("its version is unknown")
    if version == (1, 0):
        shape, is_transposed, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_transposed, dtype = np.lib.format.read_array_header_2_0(file)

    if dtype.kind == "U":
        _checked(Payload(dtype.str, shape, blob, file.tell()))  # NumPy would allocate whatever the header says
        return np.load(io.BytesIO(blob.read(MAX_RECORD_BYTES))).tolist()
    if dtype.hasobject:
        raise _Unusable("it holds objects, which would have to be unpickled")
    if dtype.kind not in "biufc" or _is_extended(dtype):
        raise _Unusable(f"its type is {dtype.name}")
    return _checked(Payload(dtype.str, shape, blob, file.tell(), is_transposed))


def _read_safetensors(blob: Blob) -> dict[str, Payload]:
    data_start = 8 + int.from_bytes(blob.head(8), "little")
    header = json.loads(blob.head(min(data_start, MAX_RECORD_BYTES))[8:])
    payloads = {}
    ranges = []
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        start, end = (data_start + offset for offset in entry["data_offsets"])
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise _Unusable("one of its types is unknown")
        payloads[name] = _checked(Payload(SAFETENSORS_DTYPES[entry["dtype"]], tuple(entry["shape"]), blob, start))
        if payloads[name].size != end - start:
            raise _Unusable(f"an array's offsets span {end - start:,} bytes, and its shape {payloads[name].size:,}")
        ranges.append((start, end))
    # The format allows no gap and no overlap, so the arrays tile the rest of the file.
    ranges.sort()
    if [data_start, *(end for _, end in ranges)] != [*(start for start, _ in ranges), blob.size]:
        raise _Unusable("its arrays overlap, or do not fill it")
    return payloads


def _read_npz(blob: Blob) -> dict[str, object] | None:
    """Returns the arrays of a .npz file, or None if it is some other zip file."""
    with zipfile.ZipFile(io.BytesIO(blob.read())) as archive:
        if not all(name.endswith(".npy") for name in archive.namelist()):
            return None
        if sum(member.file_size for member in archive.infolist()) > MAX_RECORD_BYTES:
            raise _Unusable(f"it unpacks to more than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        return {name.removesuffix(".npy"): _read_npy(Blob.of(archive.read(name))) for name in archive.namelist()}


def _is_extended(dtype: np.dtype[np.generic]) -> bool:
    """Returns whether a type is a long double, which torch lacks."""
    return dtype.kind in "fc" and dtype.itemsize > (16 if dtype.kind == "c" else 8)


def _checked(payload: Payload) -> Payload:
    sizes = (*payload.shape, payload.start)
    is_valid = all(type(number) is int and 0 <= number < 2**62 for number in sizes)
    # An array with no items may still have sides whose product no library can hold.
    if not is_valid or len(payload.shape) > MAX_DIMENSIONS or math.prod(filter(None, payload.shape)) >= 2**48:
        raise _Unusable("its shape or its offset is impossible")
    if payload.start + payload.size > payload.blob.size:
        raise _Unusable(f"it has {payload.blob.size:,} bytes, too few for the shape {list(payload.shape)}")
    return payload


def arrays_in(column: pa.Array) -> list[object] | None:
    """Returns each cell as an array of the column's own type, or None unless the column holds lists of numbers.

    As Python's lists they would take thirty times the memory, and lose that type.
    """
    if isinstance(column.type, pa.FixedShapeTensorType):
        return [cell.to_numpy() if cell.is_valid else None for cell in column]
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if not hasattr(column.type, "value_field"):
        return None
    item_type = column.type
    while hasattr(item_type, "value_field"):
        item_type = item_type.value_type
    if pa.types.is_integer(item_type) or pa.types.is_floating(item_type) or pa.types.is_boolean(item_type):
        return [_array_of(cell) for cell in column]
    return None


def _array_of(cell: pa.Scalar) -> object:
    """Returns a cell of nested lists as an array or, if it is ragged or has nulls, as lists."""
    if not cell.is_valid:
        return None
    values = cell.values
    shape = [len(values)]
    while hasattr(values.type, "value_field") and not values.null_count:
        lengths = pc.unique(pc.list_value_length(values))
        if len(lengths) > 1:
            return cell.as_py()
        shape.append(lengths[0].as_py() if len(lengths) else 0)
        values = values.flatten()
    if values.null_count:
        return cell.as_py()
    return values.to_numpy(zero_copy_only=False).reshape(shape)
