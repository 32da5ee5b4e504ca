"""This module carries a call to a process that has nothing else, on this machine or on another, and its result back.

A call refers to an Encoder, which each process loads once from its recipe and keeps for all later calls.
"""

import functools
import hashlib
import io
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from ..encode.documents import Statistics
from ..encode.encoder import Encoder
from ..encode.map_copy import MapCopy
from ..encode.modalities import load_modalities
from ..errors import MMDataError
from ..examples.extras import Payload
from ..formats.records import Blob
from ..media.base import Modality
from ..media.blobs import plain_path
from ..runtime.tuning import rare_collections
from ..storage.access import Access, access, grant
from ..tokenize.base import Tokenizer
from ..tokenize.load import load_tokenizer
from .writer import MAX_BYTES_SKIPPED, MIN_BYTES_BY_RANGE


class _EncoderRecipe(NamedTuple):
    """An _EncoderRecipe is all that another process needs to make an Encoder. The spec and the source are pickles."""

    spec: bytes
    source: bytes
    map_copy: MapCopy | None
    encoding: str


_made_recipes: "weakref.WeakKeyDictionary[Encoder, tuple[bytes, _EncoderRecipe]]" = weakref.WeakKeyDictionary()
_received_recipes: dict[bytes, _EncoderRecipe] = {}


class Errand(NamedTuple):
    """An Errand is a call for another process, with the rights to storage that this one has."""

    pickled_call: bytes
    granted: Access
    recipe_key: bytes
    recipe: _EncoderRecipe | None

    @classmethod
    def of(cls, call: Callable[[], object], encoder: Encoder, sent_keys: set[bytes]) -> "Errand":
        """`sent_keys` says which recipes the process has already, since a copied `map` can be large."""
        if encoder not in _made_recipes:
            copier = encoder.record_map and encoder.record_map.copier
            map_copy = copier.copy() if copier and not copier.obstacle() else None
            made = _EncoderRecipe(
                pickle.dumps(encoder.spec), pickle.dumps(encoder.source), map_copy, _encoding(encoder)
            )
            _made_recipes[encoder] = hashlib.sha256(pickle.dumps(made)).digest(), made
        key, recipe = _made_recipes[encoder]
        pickled = io.BytesIO()
        _CallPickler(pickled, encoder, key).dump(call)
        is_new = key not in sent_keys
        sent_keys.add(key)
        return cls(pickled.getvalue(), access(), key, recipe if is_new else None)

    def __call__(self) -> object:
        grant(self.granted)
        if self.recipe:
            _received_recipes[self.recipe_key] = self.recipe
        _load_encoder(self.recipe_key)
        with rare_collections():
            return pickle.loads(self.pickled_call)()


class _CallPickler(pickle.Pickler):
    """A _CallPickler writes an Encoder and its modalities as references to those that the other process has loaded."""

    def __init__(self, file: io.BytesIO, encoder: Encoder, key: bytes) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._encoder = encoder
        self._key = key

    def reducer_override(self, value: object) -> Any:
        if value is self._encoder:
            return _load_encoder, (self._key,)
        if isinstance(value, Modality):
            return _modality, (self._encoder, [each.name for each in self._encoder.modalities].index(value.name))
        if isinstance(value, pa.RecordBatch):  # The pickle of a slice would hold all that it is a slice of.
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, value.schema) as writer:
                writer.write_batch(value)
            return _record_batch, (stream.getvalue(),)
        return NotImplemented


def _modality(encoder: Encoder, number: int) -> Modality:
    return encoder.modalities[number]


def _record_batch(stream: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(stream).read_next_batch()


def _encoding(encoder: Encoder) -> str:
    """Returns what is equal in two processes only if they make the same documents of a source."""
    return f"{encoder.digests} {encoder.tokenizer.library_major}"


@functools.cache
def _load_encoder(key: bytes) -> Encoder:
    recipe = _received_recipes[key]
    spec, source = pickle.loads(recipe.spec), pickle.loads(recipe.source)
    encoder = Encoder(spec, source, *_load_tokenizer(recipe.spec), map_copy=recipe.map_copy)
    if _encoding(encoder) != recipe.encoding:
        raise MMDataError(
            "A worker has another tokenizer, chat template or module of `map` than the program had at its start. Give "
            "every machine the same files and packages, and do not edit them meanwhile."
        )
    return encoder


@functools.cache
def _load_tokenizer(pickled_spec: bytes) -> tuple[Tokenizer, Sequence[Modality]]:
    spec = pickle.loads(pickled_spec)
    tokenizer = load_tokenizer(spec)
    return tokenizer, load_modalities(spec, tokenizer)


def pickled_result(call: Callable[[], object]) -> bytes:
    """Makes a call in a helper, and returns its result for a Writer in another process."""
    pickled = io.BytesIO()
    _ResultPickler(pickled, pickle.HIGHEST_PROTOCOL).dump(call())
    return pickled.getvalue()


class _ResultPickler(pickle.Pickler):
    """A _ResultPickler writes of media and arrays only the bytes that a Writer copies, and of chats only the tokens."""

    def reducer_override(self, value: object) -> Any:
        sent: object
        if isinstance(value, Payload):
            is_cheap_to_copy = value.size < MIN_BYTES_BY_RANGE and value.start < MAX_BYTES_SKIPPED
            is_copied = is_cheap_to_copy or plain_path(value.blob) is None
            data = value.blob.head(value.start + value.size) if is_copied else b""
            sent = value._replace(blob=replace(value.blob, head=_SentBytes(data), read_ranges=None))
        elif isinstance(value, Blob) and not isinstance(value.head, _SentBytes):
            sent = replace(value, head=_SentBytes(value.read() if value.path is None else b""), read_ranges=None)
        elif isinstance(value, Statistics):
            sent = replace(value, turns={})
        else:
            return NotImplemented
        return sent.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class _SentBytes:
    """_SentBytes are the start of a Blob that another process has opened."""

    data: bytes

    def __call__(self, count: int) -> bytes:
        assert count <= len(self.data), "the Writer reads bytes that the helper has not sent"
        return self.data[:count]
