"""Turns a source's shards into Documents: reads and maps the records, finds their shape, and tokenizes them."""

import contextlib
import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..chat.renderer import ChatRenderer, chat_settings, template_source
from ..errors import DataError, RecipeError, shown
from ..examples.coordinates import convention_of
from ..examples.extras import arrays_in, read_extras
from ..examples.fields import (
    FIELD_KEYS,
    USUAL_TEXT_FIELDS,
    Kinds,
    Record,
    Schema,
    is_null,
    kind_of_type,
    kinds_in_records,
    kinds_in_schema,
    last_part,
)
from ..examples.grounding import Grounding
from ..examples.masks import masks_say_nothing
from ..examples.media import marks_of
from ..examples.media_fields import MediaFields, MediaGuesser
from ..examples.media_root import MediaRoot, folder_of
from ..examples.named_files import NamedFiles, foreign_top
from ..examples.read import ExampleReader, unused_cause
from ..examples.shapes import TURN_FIELDS, Fields, NoText, Shape, find_fields
from ..examples.split_fields import (
    Mark,
    Marks,
    marks_of_classes,
    marks_of_column,
    marks_of_keys,
    marks_of_rows,
    split_fields,
)
from ..formats.arrow import has_json, restored_rows
from ..formats.base import damaged
from ..formats.class_labels import ClassNames, class_names
from ..formats.records import ChooseColumns, InPlace, Part, Records, ShardFile
from ..formats.table import read_records
from ..formats.zeros import Zeros
from ..keys import digest_of
from ..media.base import Modality
from ..recipe.sections import NO_MASK, Source
from ..recipe.specs import IndexSpec
from ..storage.urls import is_url
from ..tokenize.base import Tokenizer, as_array, string_buffers
from .captions import CaptionEncoder
from .documents import Documents, Statistics
from .draws import Encoded, content_of_column, content_of_examples, content_of_rows, draws_of
from .inputs import find_change, list_inputs, sample_size
from .kept import with_padding_noted
from .map_copy import MapCopy
from .modalities import modalities_for, picture_family
from .record_map import Mapped, RecordMap, TransientError
from .review import LabelReview
from .tokenize import ExampleTokenizer

GUESS_FROM_RECORDS = 64
NEMO_MANIFESTS = "/sharded_manifests"
"""The manifests of a tarred NeMo dataset may lie in this folder beside its tars."""
DOCUMENT_KEYS = (
    *FIELD_KEYS,
    *("image", "video", "audio", "media_root", "prompt_format", "caption_prompt", "special_strings"),
    *("loss_weight", "keep", "untrained", "chunk_length", "unused_fields", "coordinates", "sound_length"),
)
"""These keys of a source shape its documents, as do `map` and `map_args`."""


class Unencoded(NamedTuple):
    """An Unencoded is a batch of records, with all that a thread needs to encode it."""

    records: Records
    fields: Fields | None
    """This is None as long as all of the shard's records are empty or bad."""
    mapped: Mapped | None = None
    """This is what `map` made of the records, if that was needed to find the fields."""


class EncoderDigests(NamedTuple):
    """EncoderDigests cover all that shapes a source's documents, apart from the shard itself."""

    full: str
    text_only: str
    """This one leaves out what plain text does not depend on, so that a corpus keeps its index when that changes."""


class Encoder:
    """An Encoder makes the Documents of one source. Threads may encode a shard's batches side by side."""

    def __init__(
        self,
        spec: IndexSpec,
        source: Source,
        tokenizer: Tokenizer,
        media: Sequence[Modality],
        map_copy: MapCopy | None = None,
    ) -> None:
        self.spec = spec
        self.source = source
        self.tokenizer = tokenizer
        media = modalities_for(source, media)
        self.modalities = media
        """These have the source's own `processor_kwargs`."""
        self._example_tokenizer = ExampleTokenizer(spec, source, tokenizer, media)
        self._captions = CaptionEncoder(self._example_tokenizer, media)
        self.label_review: LabelReview | None = LabelReview(tokenizer, media, spec.train_on)
        """This is None for a caller that reviews every chat itself."""
        self.record_map = RecordMap(source.map, spec.folder, source.map_args, map_copy) if source.map else None
        self._foreign_top = functools.lru_cache(maxsize=64)(foreign_top)
        self.grounding = Grounding(source, convention_of(picture_family(spec), tokenizer), media)
        self.digests = self._digests()

    @property
    def is_portable(self) -> bool:
        """Returns whether another process can be asked for the same documents. A copied `map` must have run first."""
        copier = self.record_map.copier if self.record_map else None
        return copier is None or copier.is_ready()

    def map_obstacle(self) -> str:
        """Returns why the source's `map` can run only in this process, or an empty string."""
        copier = self.record_map.copier if self.record_map else None
        return copier.obstacle() if copier else ""

    def documents(self, shard: ShardFile) -> Iterator[tuple[Documents, Records]]:
        """Yields a shard's documents in order, each batch with the records that it was made of."""
        for batch in self.read(shard):
            yield self.encode(shard, batch), batch.records

    def read(
        self,
        shard: ShardFile,
        part: Part | None = None,
        fields: Fields | None = None,
        map_batch: Callable[[Records], Mapped] | None = None,
    ) -> Iterator[Unencoded]:
        """Yields the batches of a shard. A `part` is read with the `fields` of its whole shard.

        `map_batch` stands in for `map_records`, which is needed to find the fields.
        """
        fields = fields.for_another_part() if fields else None

        def choose_columns(schema: pa.Schema) -> list[str] | None:
            nonlocal fields
            if self.record_map:
                return None
            fields = fields or self._fields_of_table(shard, schema)
            return fields.columns(self.source, schema)

        with _reporting_faults(shard):
            for records in self._read_records(shard, choose_columns, part):
                mapped = None
                if fields is None and self.record_map:
                    # This is kept, so that `map` sees each record once.
                    mapped = map_batch(records) if map_batch else self.record_map.apply(records)
                    fields = self.fields_of_rows(shard, mapped.rows)
                elif fields is None:
                    fields = self.fields_of_rows(shard, records.iter_rows())
                yield Unencoded(records, fields, mapped)

    def map_records(self, shard: ShardFile, records: Records) -> Mapped:
        """Returns what the source's `map` makes of some records."""
        assert self.record_map is not None
        with _reporting_faults(shard):
            return self.record_map.apply(records)

    def holds_gil(self, batch: Unencoded) -> bool:
        """Returns whether encoding a batch will probably run Python for each of its records."""
        fields = batch.fields
        if fields is None or batch.records.stored_tokens() is not None:
            return False
        source = self.source
        has_more_than_text = fields.media.expected or source.extra_fields() or source.mask or source.caption_prompt
        return bool(self.record_map or has_more_than_text or fields.shape.text_column is None)

    def encode(self, shard: ShardFile, batch: Unencoded) -> Documents:
        """Returns a document for each record of a batch, with all that an index stores beside them."""
        records, fields, mapped = batch
        files = self._named_files(shard, records.archived)
        with _reporting_faults(shard):
            if self.record_map and mapped is None:
                mapped = self.record_map.apply(records)
            by_columns = self._encode_columns(records, fields) if fields and not mapped else None
            if by_columns:
                encoded, marks = by_columns
            else:
                rows = mapped.rows if mapped else self._rows(records)
                encoded = self._encode_rows(rows, fields, files)
                marks = mapped.marks if mapped else marks_of_rows(rows, fields.splits if fields else ())

            of_folders = marks_of_keys(records.keys) if records.archived and records.keys else None
            table = records.table()
            of_classes = marks_of_classes(table) if table is not None else None
            for more in (of_folders, of_classes):
                if more is not None:
                    marks = more if marks is None else np.maximum(marks, more)

            documents = self._finish(encoded.documents, fields, shard)
            statistics = _with_marks(documents, marks)
            return replace(
                documents,
                draws=draws_of(documents, encoded.content(), marks) if encoded.content else None,
                inputs=list_inputs(files, mapped.files if mapped else (), self.spec.folder),
                statistics=replace(statistics, dropped=statistics.dropped + (mapped.dropped if mapped else 0)),
            )

    def encode_rows(self, shard: ShardFile, rows: Sequence[object], fields: Fields | None) -> Documents:
        """Returns the documents of rows that are already in memory. They may be bare strings or lists of ids."""
        encoded = self._encode_rows(rows, fields, NamedFiles(self.media_root(shard.path)))
        return self._finish(encoded.documents, fields, shard)

    def changed_input(self, shard: ShardFile, inputs: bytes, units_in_source: int, thorough: bool = False) -> str:
        """Returns an empty string if the files in a unit's `Documents.inputs` are as they were, or else a digest.

        Unless it is `thorough`, it looks at a sample of a large source's files.
        """
        max_files = None if thorough else sample_size(units_in_source, is_url(self.media_root(shard.path)))
        return find_change(inputs, self._named_files(shard, is_archive=False), self.spec.folder, max_files)

    def fields_of(self, shard: ShardFile) -> Fields | None:
        """Returns the fields that `read` would find, or None if the shard has no usable record."""

        def choose_columns(schema: pa.Schema) -> None:
            if not self.record_map:
                raise _FieldsFound(self._fields_of_table(shard, schema))

        with _reporting_faults(shard):
            try:
                for records in self._read_records(shard, choose_columns):
                    rows = self.record_map.iter_rows(records) if self.record_map else records.iter_rows()
                    fields = self.fields_of_rows(shard, rows)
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
            return folder_of(self._given_root(self.source.media_root))
        folder = posixpath.dirname(shard_path)
        return folder.removesuffix(NEMO_MANIFESTS)

    def _given_root(self, media_root: str) -> str:
        return self.spec.locate(media_root).rstrip("/")

    def _digests(self) -> EncoderDigests:
        source = self.source
        tokenizer = self.tokenizer
        of_text = (
            tokenizer.content(),
            tokenizer.vocabulary.stored(),
            self._example_tokenizer.delimiters,
            # Keys that are not set are left out, so that adding one orphans no stored index.
            {key: value for key in DOCUMENT_KEYS if (value := getattr(source, key)) not in (None, ())},
            self.record_map.digest if self.record_map else None,
            dict(source.map_args),
        )
        of_chats = (template_source(self.spec, tokenizer), chat_settings(self.spec))
        of_media = {modality.name: modality.index_settings for modality in self.modalities}
        frame_rate = self.spec.video.frame_rate if self.spec.video else None  # it decides how long a list of frames is

        # A text that has a placeholder's id is bad, so even plain text may depend on the media sections.
        text_sees_media = any(self._text_may_have(modality.token_id) for modality in self.modalities)
        corrections = [dict(modality.corrections) for modality in self.modalities if modality.corrections]
        of_grounding = [*self.grounding.settings(), *sorted(self._example_tokenizer.markers.values())]
        return EncoderDigests(
            full=digest_of(of_text, of_chats, of_media, frame_rate, *corrections, *of_grounding),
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
        self,
        shard: ShardFile,
        kinds: Kinds,
        first_records: Callable[[list[str]], Sequence[Record]],
        classes: ClassNames | None = None,
    ) -> Fields:
        schema = Schema(
            source=replace(self.source, **shard.field_keys()),  # type: ignore[arg-type]
            path=shard.path,
            all_kinds=kinds,
            reads_text=self.tokenizer.reads_text,
            first_records=first_records,
            class_names=classes or {},
        )
        fields = find_fields(schema, self.modalities)
        if fields.shape.unused and self.source.unused_fields != "ignore":
            raise RecipeError(f"{schema.where}: {unused_cause(fields.shape.unused)}.")
        return fields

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
        return self._find_fields(shard, kinds, first_records, class_names(schema))

    def _named_files(self, shard: ShardFile, is_archive: bool) -> NamedFiles:
        """Returns the opener of the files that a shard's records name. Only a user's own records may name any."""
        if is_archive and not self.source.media_root:
            return NamedFiles(None)
        root = self.media_root(shard.path)
        bounds = self._foreign_top(shard.path)
        given = self._given_root(self.source.media_root) if self.source.media_root else None
        return NamedFiles(root, root if bounds and given else bounds, MediaRoot(root, shard.path, given))

    def _rows(self, records: Records) -> Sequence[object]:
        table = records.table()
        if table is not None and self.source.keep:
            return _rows_with_arrays(table, self.source.keep)
        return records.rows()

    def _encode_columns(self, records: Records, fields: Fields) -> tuple[Encoded, Marks | None] | None:
        """Encodes a batch with no Python for each record, or returns None if its records need that."""
        source = self.source
        stored = records.stored_tokens()
        if stored is not None:
            return Encoded(self._documents_in_place(stored), None), None
        name = fields.shape.text_column
        if name is None or source.extra_fields() or source.mask or source.caption_prompt:
            return None

        samples = records.samples()
        if samples is not None:
            encoded = self._captions.encode(samples, name, fields.media) if self.tokenizer.reads_text else None
            return (encoded, _marks_in(records, [*fields.splits, *split_fields(samples.fields)])) if encoded else None

        table = records.table()
        if table is not None:
            # A column that was read only for its split is no rival to the text.
            split_columns = {field.partition(".")[0] for field in fields.splits} - {name}
            table = table.select([column for column in table.schema.names if column not in split_columns])
            if not _is_plain_column(table, name):
                return None
            column = table[name]
            nulls = np.flatnonzero(column.is_null()).tolist() if column.null_count else []
            return self._encode_column(name, column, nulls), _marks_in(records, fields.splits)

        if fields.media.expected or not self.tokenizer.reads_text:
            return None
        found = records.string_column(name)
        if found is None or fields.media.guesser.among(found.fields):
            return None
        empty = np.flatnonzero(np.diff(string_buffers(found.strings)[1]) == 0).tolist()
        nulls = [number for number in empty if _is_null_in(records, number, name)]
        marks = _marks_in(records, [*fields.splits, *split_fields(found.fields)])
        return self._encode_column(name, found.strings, nulls), marks

    def _encode_column(self, name: str, column: pa.Array, nulls: Sequence[int]) -> Encoded:
        documents = self._example_tokenizer.tokenize_column(column)
        if nulls:
            documents = replace(documents, bad={**documents.bad, **dict.fromkeys(nulls, is_null(name).cause)})
        return Encoded(documents, lambda: content_of_column(column))

    def _documents_in_place(self, stored: InPlace) -> Documents:
        source = self.source
        if source.extra_fields() or source.one_of or source.mask not in (None, NO_MASK):
            raise RecipeError(
                f"Source {source.name!r} is a .bin, which has no fields. Remove `keep`, `one_of` and `mask`, "
                "and give `loss_weight` a number."
            )
        return Documents(tokens=np.empty(0, f"u{stored.token_bytes}"), lengths=stored.lengths, in_place=stored.sample)

    def _encode_rows(self, rows: Sequence[object], fields: Fields | None, files: NamedFiles) -> Encoded:
        encoded = self._encode_string_rows(rows, fields, files) if fields else None
        if encoded:
            return encoded
        reader, shape = self._reader(fields, files)
        examples = reader.read_batch(rows, shape.read)
        documents = with_padding_noted(self._example_tokenizer.tokenize(examples), rows, shape.text_column)
        if reader.dropped:
            documents = replace(documents, statistics=replace(documents.statistics, dropped=reader.dropped))
        return Encoded(documents, lambda: content_of_examples(examples))

    def _encode_string_rows(self, rows: Sequence[object], fields: Fields, files: NamedFiles) -> Encoded | None:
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
        extras, faults = read_extras(source, records, files)
        if faults:
            return None
        documents = replace(self._example_tokenizer.tokenize_column(column), kept=extras.kept, weights=extras.weights)
        return Encoded(documents, lambda: content_of_rows(column, extras))

    def _reader(self, fields: Fields | None, files: NamedFiles) -> tuple[ExampleReader, Shape]:
        source = self.source
        if fields is None:  # no row is a record, so any shape will do
            fields = Fields(NoText(), MediaFields(guesser=MediaGuesser(source, ()), expected=[], where="", listed=""))
        shape = fields.shape
        if not shape.is_plain and source.caption_prompt:
            raise RecipeError(
                f"Source {source.name!r} has `caption_prompt`, but its records are no captions. Remove it."
            )
        if (not shape.is_plain or source.prompt_format == "chat") and self.spec.objective != "causal":
            raise RecipeError(
                f"Source {source.name!r} has conversations or answers ({shown(shape.names[0])}), which need "
                "`objective: causal`. Change the recipe, or name the `text`."
            )
        reader = ExampleReader(
            self.spec,
            source,
            self.tokenizer,
            self.modalities,
            fields.media,
            files,
            lambda: self._renderer,
            self.grounding,
        )
        return reader, shape

    @functools.cached_property
    def _renderer(self) -> ChatRenderer:
        marks = marks_of(self.tokenizer, self.modalities)
        return ChatRenderer(self.spec, self.tokenizer, marks, self._example_tokenizer.markers.values())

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
        # This holds even for a batch in which every record is empty or bad.
        if not shape.is_plain or source.prompt_format == "chat":
            documents = replace(documents, has_cls_sep=False, all_trained=False, is_text_only=False)
        if self.label_review:
            self.label_review.check(documents, shard.path)
        return replace(
            documents,
            paired=shape.is_paired,
            siblings="one_of" if source.one_of else documents.siblings,
            is_text_only=documents.is_text_only and not fields.media.guesser.has_seen_media,
            statistics=replace(documents.statistics, guessed=shape.guessed),
        )

    def _check_chunks(self, documents: Documents, fields: Fields | None, shard: ShardFile) -> None:
        has_text = fields is None or (fields.shape.is_plain and bool(fields.shape.names))
        if documents.media or documents.breaks or documents.in_place is not None or not has_text:
            raise RecipeError(
                f"Source {self.source.name!r} has `chunk_length`, which is for plain sequences, but {shard.path} "
                "is a .bin or has chats, packs or media. Remove the key."
            )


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


def _marks_in(records: Records, names: Sequence[str]) -> Marks | None:
    """Returns the marks in some split fields of a batch that is encoded by columns."""
    if not names:
        return None
    table = records.table()
    found = []
    for name in dict.fromkeys(names):
        if table is not None:
            is_flat = name in table.schema.names and not pa.types.is_nested(table[name].type)
            column = table[name] if is_flat and not has_json(table.schema.field(name)) else None
        else:
            strings = records.string_column(name)
            column = strings.strings if strings else None
        if column is None:
            return marks_of_rows(records.rows(), names)
        found.append(marks_of_column(name, column))
    return np.maximum.reduce(found)


def _with_marks(documents: Documents, marks: Marks | None) -> Statistics:
    """Returns the documents' statistics, with the numbers of those that their records hold out."""
    if marks is None:
        return documents.statistics
    counts = np.bincount(marks[documents.lengths > 0], minlength=len(Mark)).tolist()
    return replace(
        documents.statistics, has_split_field=True, marked_valid=counts[Mark.valid], marked_test=counts[Mark.test]
    )


def _is_null_in(records: Records, number: int, name: str) -> bool:
    [row] = records.rows(number, number + 1)
    return isinstance(row, Mapping) and row.get(name) is None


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
