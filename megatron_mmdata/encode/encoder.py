"""Turns a source's shards into Documents: reads and maps the records, finds their shape, and tokenizes them."""

import contextlib
import functools
import itertools
import logging
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..chat.renderer import ChatRenderer, chat_settings, template_source
from ..errors import DataError, RecipeError, shown
from ..examples.example import ExampleBatch
from ..examples.extras import arrays_in, read_extras
from ..examples.fields import (
    FIELD_KEYS,
    TEXT_SUFFIXES,
    USUAL_TEXT_FIELDS,
    Kinds,
    Record,
    Schema,
    kind_of_type,
    kinds_in_records,
    kinds_in_schema,
    last_part,
    look_up,
    opened,
)
from ..examples.masks import masks_say_nothing
from ..examples.media import MediaFields, MediaGuesser, marks_of
from ..examples.read import ExampleReader
from ..examples.shapes import TURN_FIELDS, Fields, NoText, find_fields
from ..formats.arrow import has_json, restored_rows
from ..formats.base import damaged
from ..formats.records import Bad, ChooseColumns, InPlace, Part, Records, Samples, ShardFile
from ..formats.table import read_records
from ..formats.zeros import Zeros
from ..keys import digest_of
from ..media.base import Measure, Modality
from ..recipe.sections import NO_MASK, Source
from ..recipe.specs import IndexSpec
from ..runtime.threads import sleep_or_cancel
from ..runtime.user_code import import_function
from ..storage.retry import is_transient
from ..storage.urls import scrub
from ..tokenize.base import Tokenizer, as_array, string_buffers
from .documents import MEDIA_ROW, Documents, MediaTable
from .tokenize import ExampleTokenizer

log = logging.getLogger("megatron_mmdata")

RETRY_SECONDS = (0.1, 0.5, 2)
"""A `map` function that meets a fault of the machine is tried again after each of these waits."""
GUESS_FROM_RECORDS = 64
MAX_REMEMBERED_MEASURES = 1 << 16
MAX_PICTURE_SIDE = 1 << 24
"""A picture with a longer side is measured on its own, since its header does not fit in one key."""
DOCUMENT_KEYS = (
    *FIELD_KEYS,
    *("image", "video", "audio", "media_root", "prompt_format", "caption_prompt", "special_strings"),
    *("loss_weight", "keep", "untrained", "chunk_length"),
)
"""These keys of a source shape its documents, as do `map` and `map_args`."""


class Unencoded(NamedTuple):
    """An Unencoded is a batch of records, with all that a thread needs to encode it."""

    records: Records
    fields: Fields | None
    """This is None as long as all of the shard's records are empty or bad."""
    rows: Sequence[object] | None = None
    """This is what `map` made of the records, if that was needed to find the fields."""

    @property
    def is_serial(self) -> bool:
        """Returns whether the reader's own thread should encode it.

        An archive's members are read from the file, which must still be open, and a chat template holds the GIL.
        """
        return self.records.archived or (self.fields is not None and self.fields.shape.is_chat)


class EncoderDigests(NamedTuple):
    """EncoderDigests cover all that shapes a source's documents, apart from the shard itself."""

    full: str
    text_only: str
    """This one leaves out what plain text does not depend on, so that a corpus keeps its index when that changes."""


class Encoder:
    """An Encoder makes the Documents of one source. Threads may encode a shard's batches side by side."""

    def __init__(self, spec: IndexSpec, source: Source, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        self.spec = spec
        self.source = source
        self.tokenizer = tokenizer
        self._modalities = media
        self._example_tokenizer = ExampleTokenizer(spec, source, tokenizer, media)
        self._captions = CaptionEncoder(self._example_tokenizer, media)
        self._map = RecordMap(source.map, spec.folder, source.map_args) if source.map else None
        self.is_portable = self._map is None or self._map.is_portable
        """This says whether another process would make the same documents."""
        self.digests = self._digests()

    def documents(self, shard: ShardFile) -> Iterator[tuple[Documents, Records]]:
        """Yields a shard's documents in order, each batch with the records that it was made of."""
        for batch in self.read(shard):
            yield self.encode(shard, batch), batch.records

    def read(self, shard: ShardFile, part: Part | None = None, fields: Fields | None = None) -> Iterator[Unencoded]:
        """Yields the batches of a shard. A `part` is read with the `fields` of its whole shard."""

        def choose_columns(schema: pa.Schema) -> list[str] | None:
            nonlocal fields
            if self._map:
                return None
            fields = fields or self._fields_of_table(shard, schema)
            return fields.columns(self.source, schema)

        with _reporting_faults(shard):
            for records in self._read_records(shard, choose_columns, part):
                rows = None
                if fields is None and self._map:
                    rows = self._rows(records)  # they are kept, so that `map` sees each record once
                    fields = self.fields_of_rows(shard, rows)
                elif fields is None:
                    fields = self.fields_of_rows(shard, records.iter_rows())
                yield Unencoded(records, fields, rows)

    def encode(self, shard: ShardFile, batch: Unencoded) -> Documents:
        """Returns a document for each record of a batch."""
        records, fields, rows = batch
        with _reporting_faults(shard):
            documents = self._encode_columns(records, fields) if fields and not self._map else None
            if documents is None:
                root = None if records.archived and not self.source.media_root else self.media_root(shard.path)
                documents = self._encode_rows(self._rows(records) if rows is None else rows, fields, root)
        return self._finish(documents, fields, shard)

    def encode_rows(self, shard: ShardFile, rows: Sequence[object], fields: Fields | None) -> Documents:
        """Returns the documents of rows that are already in memory. They may be bare strings or lists of ids."""
        return self._finish(self._encode_rows(rows, fields, self.media_root(shard.path)), fields, shard)

    def fields_of(self, shard: ShardFile) -> Fields | None:
        """Returns the fields that `read` would find, or None if the shard has no usable record."""

        def choose_columns(schema: pa.Schema) -> None:
            if not self._map:
                raise _FieldsFound(self._fields_of_table(shard, schema))

        with _reporting_faults(shard):
            try:
                for records in self._read_records(shard, choose_columns):
                    fields = self.fields_of_rows(shard, self._rows(records) if self._map else records.iter_rows())
                    if fields:
                        return fields
            except _FieldsFound as found:
                return found.fields
        return None

    def fields_of_rows(self, shard: ShardFile, rows: Iterable[object]) -> Fields | None:
        """Returns the fields that the first usable rows have, or None if no row is usable."""
        usable = list(itertools.islice((row for row in rows if isinstance(row, Mapping)), GUESS_FROM_RECORDS))
        if not usable:
            return None
        return self._find_fields(shard, kinds_in_records(usable), lambda _: usable)

    def media_root(self, shard_path: str) -> str:
        """Returns the folder that the names of media files start from."""
        if self.source.media_root:
            return self.spec.locate(self.source.media_root).rstrip("/")
        return posixpath.dirname(shard_path)

    def _digests(self) -> EncoderDigests:
        source = self.source
        tokenizer = self.tokenizer
        of_text = (
            tokenizer.content(),
            tokenizer.vocabulary.stored(),
            self._example_tokenizer.delimiters,
            {key: getattr(source, key) for key in DOCUMENT_KEYS},
            self._map.digest if self._map else None,
            dict(source.map_args),
        )
        of_chats = (template_source(self.spec, tokenizer), chat_settings(self.spec))
        of_media = {modality.name: modality.index_settings for modality in self._modalities}
        frame_rate = self.spec.video.frame_rate if self.spec.video else None  # it decides how long a list of frames is

        # A text that has a placeholder's id is bad, so even plain text may depend on the media sections.
        text_sees_media = any(self._text_may_have(modality.token_id) for modality in self._modalities)
        return EncoderDigests(
            full=digest_of(of_text, of_chats, of_media, frame_rate),
            text_only=digest_of(of_text, of_media if text_sees_media else {}),
        )

    def _text_may_have(self, token: int) -> bool:
        vocabulary = self.tokenizer.vocabulary
        if token >= vocabulary.size:
            return False
        is_special = token in vocabulary.special_ids and token != vocabulary.unknown_id
        return not is_special or self.source.special_strings == "tokens"

    def _read_records(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        if self.tokenizer.reads_case:
            shard = shard.with_options({"case": "kept"})
        return read_records(shard, choose, part)

    def _find_fields(
        self, shard: ShardFile, kinds: Kinds, first_records: Callable[[list[str]], Sequence[Record]]
    ) -> Fields:
        schema = Schema(
            source=self.source,
            path=shard.path,
            all_kinds=kinds,
            reads_text=self.tokenizer.reads_text,
            first_records=first_records,
        )
        return find_fields(schema, self._modalities)

    def _fields_of_table(self, shard: ShardFile, schema: pa.Schema) -> Fields:
        """Finds a table's fields by its schema, and reads its first records only where that does not tell."""

        def first_records(names: list[str]) -> list[Record]:
            if not names:
                return []
            columns = [name if name in schema.names else name.partition(".")[0] for name in names]
            for records in read_records(shard, lambda _: columns):
                return [row for row in records.rows(0, GUESS_FROM_RECORDS) if isinstance(row, Mapping)]
            return []

        kinds = kinds_in_schema(schema)
        has_usual_text = any(kind and last_part(name) in USUAL_TEXT_FIELDS for name, kind in kinds.items())
        # The type of a column of JSON says nothing.
        json_columns = [field.name for field in schema if has_json(field)]
        for name, kind in kinds_in_records(first_records(json_columns)).items():
            # Metadata is no rival to a text, though it may hold strings, or authors with roles.
            if not has_usual_text or last_part(name) in TURN_FIELDS:
                kinds[name] = kind
        return self._find_fields(shard, kinds, first_records)

    def _rows(self, records: Records) -> Sequence[object]:
        if self._map:
            return records.mapped_rows(self._mapped)
        table = records.table()
        if table is not None and self.source.keep:
            return _rows_with_arrays(table, self.source.keep)
        return records.rows()

    def _mapped(self, row: object) -> object:
        if self._map is None or not isinstance(row, Mapping):
            return row
        try:
            mapped = self._map.on_record(lambda: {name: opened(name, value) for name, value in row.items()})
        except Bad as bad:
            return bad
        if mapped is not None and not isinstance(mapped, Mapping):
            raise RecipeError(f"`map` {self.source.map} returned {shown(mapped)}. Return a dict, or None to skip.")
        return mapped

    def _encode_columns(self, records: Records, fields: Fields) -> Documents | None:
        """Encodes a batch with no Python for each record, or returns None if its records need that."""
        source = self.source
        stored = records.stored_tokens()
        if stored is not None:
            return self._documents_in_place(stored)
        name = fields.shape.text_column
        if name is None or source.extra_fields() or source.mask or source.caption_prompt:
            return None

        samples = records.samples()
        if samples is not None:
            return self._captions.encode(samples, name, fields.media) if self.tokenizer.reads_text else None

        table = records.table()
        if table is not None:
            return self._example_tokenizer.tokenize_column(table[name]) if _is_plain_column(table, name) else None

        if fields.media.expected or not self.tokenizer.reads_text:
            return None
        column = records.string_column(name)
        if column is None or fields.media.guesser.among(column.fields):
            return None
        return self._example_tokenizer.tokenize_column(column.strings)

    def _documents_in_place(self, stored: InPlace) -> Documents:
        source = self.source
        if source.extra_fields() or source.one_of or source.mask not in (None, NO_MASK):
            raise RecipeError(
                f"Source {source.name!r} is a .bin, which has no fields. Remove `keep`, `one_of` and `mask`, "
                "and give `loss_weight` a number."
            )
        return Documents(tokens=np.empty(0, f"u{stored.token_bytes}"), lengths=stored.lengths, in_place=stored.sample)

    def _encode_rows(self, rows: Sequence[object], fields: Fields | None, root: str | None) -> Documents:
        documents = self._encode_string_rows(rows, fields, root) if fields else None
        if documents is None:
            documents = self._example_tokenizer.tokenize(self._read_examples(rows, fields, root))
        return documents

    def _encode_string_rows(self, rows: Sequence[object], fields: Fields, root: str | None) -> Documents | None:
        """Gathers the rows' texts in a column, or returns None unless each row has a string and no media.

        For short texts, making an Example of each would take half as long again.
        """
        source = self.source
        name = fields.shape.text_column
        if name is None or source.mask or source.caption_prompt or fields.media.expected:
            return None
        records = [row for row in rows if isinstance(row, dict) and isinstance(row.get(name), str)]
        if len(records) < len(rows) or not self.tokenizer.reads_text:
            return None
        if any(fields.media.guesser.among(names) for names in set(map(tuple, records))):
            return None
        try:
            column = as_array([record[name] for record in records])
        except UnicodeEncodeError:
            return None
        extras, faults = read_extras(source, records, root)
        if faults:
            return None
        return replace(self._example_tokenizer.tokenize_column(column), kept=extras.kept, weights=extras.weights)

    def _read_examples(self, rows: Sequence[object], fields: Fields | None, root: str | None) -> ExampleBatch:
        source = self.source
        if fields is None:  # no row is a record, so any shape will do
            fields = Fields(NoText(), MediaFields(guesser=MediaGuesser(source, ()), expected=[], where="", listed=""))
        shape = fields.shape
        if not shape.is_plain and source.caption_prompt:
            raise RecipeError(
                f"Source {source.name!r} has `caption_prompt`, but its records are no captions. Remove it."
            )
        if not shape.is_plain and self.spec.objective != "causal":
            raise RecipeError(
                f"Source {source.name!r} has conversations or answers ({shown(shape.names[0])}), which need "
                "`objective: causal`. Change the recipe, or name the `text`."
            )
        reader = ExampleReader(
            self.spec, source, self.tokenizer, self._modalities, fields.media, root, lambda: self._renderer
        )
        return reader.read_batch(rows, shape.read)

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.spec, self.tokenizer, marks_of(self.tokenizer, self._modalities))

    def _finish(self, documents: Documents, fields: Fields | None, shard: ShardFile) -> Documents:
        """Applies what holds for the whole source or shard, however the batch was tokenized."""
        source = self.source
        count = len(documents.lengths)
        if source.chunk_length:
            self._check_chunks(documents, fields, shard)
            documents = documents.in_chunks(source.chunk_length)
        if isinstance(source.loss_weight, float):
            documents = replace(documents, weights=[source.loss_weight] * count)
        if fields is None:
            return documents

        shape = fields.shape
        if not shape.is_plain:  # this holds even for a batch in which every record is empty or bad
            documents = replace(documents, has_cls_sep=False, all_trained=False, is_text_only=False)
        unused = documents.statistics.unused + Counter(dict.fromkeys(shape.unused, count))
        return replace(
            documents,
            paired=shape.is_paired,
            siblings="one_of" if source.one_of else documents.siblings,
            is_text_only=documents.is_text_only and not fields.media.guesser.has_seen_media,
            statistics=replace(documents.statistics, unused=unused, guessed=shape.guessed),
        )

    def _check_chunks(self, documents: Documents, fields: Fields | None, shard: ShardFile) -> None:
        has_text = fields is None or (fields.shape.is_plain and bool(fields.shape.names))
        if documents.media or documents.breaks or documents.in_place is not None or not has_text:
            raise RecipeError(
                f"Source {self.source.name!r} has `chunk_length`, which is for plain sequences, but {shard.path} "
                "is a .bin or has chats, packs or media. Remove the key."
            )


class TransientError(Exception):
    """A TransientError is a fault of the machine or the network, which an index must not store as a record's."""


class RecordMap:
    """A RecordMap is a source's `map` function."""

    def __init__(self, name: str, folder: str, keywords: Mapping[str, object] | None) -> None:
        function = import_function("map", name, folder, keywords)
        self._call = function.call
        self.digest = function.digest
        self.is_portable = function.is_portable

    def on_record(self, make_record: Callable[[], Mapping[str, object]]) -> object:
        """Returns what the function makes of a record, and raises Bad only if the record is to blame.

        Each attempt gets a fresh copy, since the function may have changed the last one.
        """
        sleep_or_cancel()  # With a slow function, one batch of records takes minutes.
        waits = list(RETRY_SECONDS)
        while True:
            record = make_record()
            try:
                return self._call(record)
            except (Bad, DataError):
                raise
            except Exception as error:
                cause = f"`map` raised {type(error).__name__}: {scrub(error)}"
                if not isinstance(error, ImportError) and not is_transient(error):
                    raise Bad(cause) from None
                if not waits or isinstance(error, ImportError | MemoryError):
                    raise TransientError(cause) from error
                log.warning("%s. Trying again.", cause)
            sleep_or_cancel(waits.pop(0))


class _FieldsFound(Exception):
    """_FieldsFound ends the reading of a shard whose schema was all that was needed."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields


@contextlib.contextmanager
def _reporting_faults(shard: ShardFile) -> Iterator[None]:
    """Turns the faults that spoil a whole shard, and not one record, into errors that name it."""
    try:
        yield
    except Zeros as zeros:
        raise damaged(shard.path, "whole", zeros) from None
    except TransientError as error:
        raise DataError(f"{shard.path} was not indexed: {error}. Start again once that has passed.") from error
    except MemoryError:
        raise DataError(f"{shard.path} was not indexed: the memory ran out. Free some, and start again.") from None


def _is_plain_column(table: pa.RecordBatch, name: str) -> bool:
    """Returns whether a table has a column of texts or ids by this name, and nothing that changes their meaning."""
    if name not in table.schema.names or has_json(table.schema.field(name)):
        return False
    return kind_of_type(table[name].type) is not None and masks_say_nothing(table, name)


def _rows_with_arrays(table: pa.RecordBatch, kept_names: Sequence[str]) -> list[object]:
    """Returns the rows of a table, in which the kept columns of numbers are arrays of their own types."""
    arrays = {}
    for name in kept_names:
        cells = arrays_in(table[name]) if name in table.schema.names else None
        if cells is not None:
            arrays[name] = cells
    others = [name for name in table.schema.names if name not in arrays]
    rows: list[object] = [*restored_rows(table.select(others))] if others else [{} for _ in range(len(table))]
    for number, row in enumerate(rows):
        if isinstance(row, dict):
            row.update({name: cells[number] for name, cells in arrays.items()})
    return rows


class CaptionEncoder:
    """A CaptionEncoder is the fast path for the usual samples of a tar: a text, or a text and one picture.

    It works by columns, so no Python runs for each sample. It gives the documents that the general path gives, and
    leaves a batch to that path if any sample is unusual.
    """

    def __init__(self, tokenizer: ExampleTokenizer, modalities: Sequence[Modality]) -> None:
        self._tokenizer = tokenizer
        self._modalities = modalities
        self._measures: dict[int, Measure] = {}

    def encode(self, samples: Samples, text_name: str, media: MediaFields) -> Documents | None:
        """Returns the documents, or None if any sample is unusual."""
        media_fields = media.guesser.among(["__key__", *samples.fields])
        if len(media_fields) > 1 or (media.expected and not media_fields):
            return None
        caption_field = _field_called(text_name, samples)
        if caption_field is None or last_part(caption_field) not in TEXT_SUFFIXES:
            return None
        try:
            captions = _as_plain_text(samples.contents(samples.members(caption_field)))
            if captions is None:
                return None
            if not media_fields:
                return self._tokenizer.tokenize_column(captions)
            [(images, picture_name)] = media_fields
            return self._encode_with_pictures(samples, captions, images, picture_name)
        except Bad:
            return None

    def _encode_with_pictures(
        self, samples: Samples, captions: pa.LargeStringArray, images: Modality, picture_name: str
    ) -> Documents | None:
        if images.name != "image" or not images.has_plain_placeholders:
            return None
        picture_field = _field_called(picture_name, samples)
        if picture_field is None or last_part(picture_field) in (*TEXT_SUFFIXES, "json"):
            return None
        members = samples.members(picture_field)
        measures = self._measure(images, samples, members)
        documents = self._tokenizer.tokenize_column(captions)

        numbers = np.flatnonzero(documents.lengths)  # a sample whose caption is empty or bad loses its picture
        members = members[numbers]
        rows = np.empty(len(numbers), MEDIA_ROW)
        rows["document"] = numbers
        rows["position"] = 0 if self._tokenizer.delimiters.head is None else 1
        rows["kind"] = self._modalities.index(images)
        for name, column in zip(Measure._fields, measures[numbers].T, strict=True):
            rows[name] = column
        rows["size"] = samples.sizes[members]
        rows["offset"] = samples.offsets[members]

        patterns = []
        if images.wrapper:
            patterns = list(map(functools.cache(images.wrapped), rows["tokens"].tolist()))
            rows["tokens"] += 2  # start and end markers
        blobs = None if samples.path else [samples.blob(member) for member in members.tolist()]
        return documents.with_placeholders(MediaTable(rows, blobs), patterns, self._modalities)

    def _measure(self, images: Modality, samples: Samples, members: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns a row of Measure's fields for each picture. Pictures with the same header are measured once."""
        height, width, orientation = samples.image_headers(members).astype(np.int64).T
        has_header = (np.minimum(height, width) > 0) & (np.maximum(height, width) < MAX_PICTURE_SIDE)
        # A picture whose header does not tell its size gets a negative key of its own.
        keys = np.where(has_header, height << 28 | width << 4 | orientation, -1 - members)
        distinct_keys, firsts, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
        measures = []
        for key, member in zip(distinct_keys.tolist(), members[firsts].tolist(), strict=True):
            measure = self._measures.get(key) or images.measure(samples.blob(member))
            if key > 0 and len(self._measures) < MAX_REMEMBERED_MEASURES:
                self._measures[key] = measure
            measures.append(measure)
        table = np.fromiter(itertools.chain.from_iterable(measures), np.int64).reshape(len(measures), -1)
        return table[key_numbers]


def _field_called(name: str, samples: Samples) -> str | None:
    """Returns the field of these samples that a name means, or None if only each sample's content can tell."""
    if name in samples.fields:
        return name
    if "." in name:  # it may reach into a field
        return None
    found = look_up({field: field for field in ("__key__", *samples.fields)}, name)
    return str(found) if found in samples.fields else None


def _as_plain_text(contents: pa.LargeBinaryArray) -> pa.LargeStringArray | None:
    """Returns the contents as strings, or None unless all are UTF-8 with no byte order mark and some are not empty."""
    try:
        strings = contents.cast(pa.large_string())
    except pa.ArrowInvalid:
        return None
    text, offsets = string_buffers(strings)
    if not len(text) or not text.all():  # zeros may be UTF-16's
        return None
    starts = offsets[:-1][np.diff(offsets) > 0]
    suspects = starts[text[starts] == 0xEF]
    has_byte_order_mark = ((text[suspects + 1] == 0xBB) & (text[suspects + 2] == 0xBF)).any()
    return None if has_byte_order_mark else strings
