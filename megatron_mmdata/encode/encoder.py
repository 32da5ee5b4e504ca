"""Reads a source's shards as documents: maps each record, finds its fields and encodes them."""

import contextlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..chat.renderer import chat_settings, template_source
from ..errors import DataError, MMDataError, RecipeError, shown
from ..formats.arrow import Restorer, has_json, restored_rows, stored_rows
from ..formats.base import damaged
from ..formats.json import Lines
from ..formats.records import Bad, ChooseColumns, InPlace, Part, Records, Samples, ShardFile
from ..formats.table import read_records
from ..formats.zeros import Zeros
from ..keys import digest_of
from ..media.base import Modality
from ..recipe.sections import NO_MASK, Source
from ..recipe.specs import IndexSpec
from ..tokenize.base import Tokenizer
from .captions import CaptionEncoder
from .chat import ChatEncoder
from .examples import ExampleEncoder
from .extras import take_extras
from .fields import Fields, FirstRows
from .frames import frame_of
from .kinds import USUAL_TEXT_FIELDS, Kinds, kinds_in_rows, kinds_in_schema
from .marked import MarkedText
from .masks import says_nothing
from .payloads import arrays_in
from .plain import PlainEncoder
from .record_map import RecordMap, TransientError
from .record_media import MediaFinder
from .shapes import TURN_FIELDS
from .siblings import cut_chunks, join_members, members_of
from .text import Documents, TextEncoder
from .values import last_part, look_up, opened

GUESS_FROM_ROWS = 64
LATER_KEYS = (
    *("prompt", "completion", "chosen", "rejected", "prompt_format"),
    *("mask", "loss_weight", "keep", "special_strings"),
    *("one_of", "untrained", "chunk_length", "caption_prompt"),
)
"""They enter a digest only if they are set, so that index files from before them keep their names."""


class Unencoded(NamedTuple):
    records: Records
    fields: Fields | None
    """None as long as all of the shard's records are empty or bad."""
    rows: Sequence[Any] | None
    """What `map` made of the records, if that was needed to find the fields."""


class Encoder:
    def __init__(self, spec: IndexSpec, source: Source, tokenizer: Tokenizer, media: Sequence[Modality]) -> None:
        self.spec, self.source, self._media = spec, source, media
        self.tokenizer, self._frame = tokenizer, frame_of(spec, tokenizer)
        self._placeholders = {modality.name: modality.token_id for modality in media}
        self._text = self._text_encoder(source.special_strings == "tokens")
        self._captions = CaptionEncoder(self._text, media)
        self._map = RecordMap(source.map, spec.folder, source.map_args) if source.map else None
        self.is_portable = not self._map or self._map.is_portable
        """Whether another process would make the same documents."""
        self.digests = self._digests()
        """Of all that shapes the documents, the shard aside. The second is for a shard that is `text_only`."""

    def documents(self, shard: ShardFile) -> Iterator[tuple[Documents, Records]]:
        """A shard's documents in order, each batch with the records that it was made of."""
        return ((self.encode(shard, batch), batch.records) for batch in self.read(shard))

    def read(self, shard: ShardFile, part: Part | None = None, fields: Fields | None = None) -> Iterator[Unencoded]:
        """A part is read with the `fields` of its whole shard."""

        def choose(schema: pa.Schema) -> list[str] | None:
            nonlocal fields
            if self._map:
                return None
            fields = fields or self._fields_in_schema(shard, schema)
            return fields.columns(schema)

        with _faults_of(shard):
            for records in self._records(shard, choose, part):
                if isinstance(records.data, Samples) and not self._map:
                    fields = fields or self.fields_in_rows(shard, records.data[:GUESS_FROM_ROWS])
                elif isinstance(records.data, Lines) and not self._map:
                    fields = fields or self.fields_in_rows(shard, records.data)
                rows = None if fields else self._rows(records.data)
                fields = fields or self.fields_in_rows(shard, rows or ())
                yield Unencoded(records, fields, rows)

    def encode(self, shard: ShardFile, batch: Unencoded) -> Documents:
        """Threads may encode a shard's batches side by side."""
        records, fields, rows = batch
        with _faults_of(shard):
            documents = self._encode_columns(records.data, fields) if fields and not self._map else None
            if documents is None:
                root = None if records.archived and not self.source.media_root else self.media_root(shard.path)
                documents = self._encode_rows(self._rows(records.data) if rows is None else rows, fields, root)
        if self.source.chunk_length:
            if (
                documents.media
                or documents.breaks
                or documents.in_place is not None
                or (fields and not fields.shape.text)
            ):
                raise RecipeError(
                    f"Source {self.source.name!r} has `chunk_length`, which is for plain sequences, but {shard.path} "
                    "is a .bin or has chats, packs or media. Remove the key."
                )
            cut_chunks(documents, self.source.chunk_length)
        if isinstance(self.source.loss_weight, float):
            documents.weights = [self.source.loss_weight] * len(documents.lengths)
        if fields:
            documents.guessed = fields.guessed
            documents.text_only &= not fields.names_media
            documents.unused.update(dict.fromkeys(fields.shape.unused, len(documents.lengths)))
        return documents

    def fields_of(self, shard: ShardFile) -> Fields | None:
        """None if it has no usable record."""
        with _faults_of(shard):
            return self._first_fields(shard)[0]

    def reads_as_released(self, shard: ShardFile, has_media: bool = False) -> str | None:
        """Its `Fields.guessed`, if version 0.1 surely made the same documents of it: if it is plain text, captions, or
        a table of bare ids. Without a schema, any record of ids may have a mask."""
        try:
            fields, has_schema = self._first_fields(shard)
        except (MMDataError, TransientError, Zeros):
            return None
        if fields is None:
            return ""
        if fields.shape.is_page or (has_media and self._places_media(shard, fields)):
            return None
        is_plain = fields.shape.text is not None and not fields.has_masks and (has_schema or fields.is_string)
        return fields.guessed if is_plain else None

    def _places_media(self, shard: ShardFile, fields: Fields) -> bool:
        """Whether its media may be wrapped, or placed by marks."""
        names = [name for _, name in fields.media]
        if len(names) != 1 or last_part(names[0]).endswith("s") or any(each.wrapper for each in self._media):
            return True
        first = next(self._records(shard, lambda schema: None if self._map else fields.columns(schema))).data
        rows = self._rows(first[:GUESS_FROM_ROWS])  # type: ignore[index]
        return any(isinstance(look_up(row, names[0]), list) for row in rows if isinstance(row, Mapping))

    def media_root(self, shard: str) -> str:
        """The folder that the names of media files start from."""
        root = self.source.media_root
        return self.spec.locate(root).rstrip("/") if root else posixpath.dirname(shard)

    def _records(self, shard: ShardFile, choose: ChooseColumns, part: Part | None = None) -> Iterator[Records]:
        return read_records(shard.with_options({"case": "kept"} if self.tokenizer.reads_case else {}), choose, part)

    def _digests(self) -> tuple[str, str]:
        source, tokenizer, spec = self.source, self.tokenizer, self.spec
        parts = (
            tokenizer.content(),
            tokenizer.vocabulary.stored(),
            self._frame[:2],
            [source.text, source.messages, source.image, source.video, source.audio, source.media_root],
            self._map and self._map.digest,
            template_source(spec, tokenizer),
        )

        def digest(media: Mapping[str, Any], later: Mapping[str, Any]) -> str:
            return digest_of(*parts, media, later) if later else digest_of(*parts, media)

        later = {key: value for key in LATER_KEYS if (value := getattr(source, key)) not in (None, ())}
        later |= {"map_args": dict(source.map_args)} if source.map_args else {}
        media = {modality.name: modality.index_settings for modality in self._media}
        if spec.video and spec.video.frame_rate and "video" in media:  # it decides how long a list of frames is
            media["video"] = {"frame_rate": spec.video.frame_rate} | media["video"]
        in_text = any(map(self._text_may_have, self._placeholders.values()))
        return digest(media, later | chat_settings(spec)), digest(media if in_text else {}, later)

    def _text_may_have(self, token: int) -> bool:
        vocabulary = self.tokenizer.vocabulary
        is_hidden = token in vocabulary.special_ids and token != vocabulary.unknown_id
        return token < vocabulary.size and (not is_hidden or self.source.special_strings == "tokens")

    def _text_encoder(self, special_tokens: bool) -> TextEncoder:
        reserved = tuple(self._placeholders.values())
        return TextEncoder(self.tokenizer, self._frame, reserved, special_tokens, self.source.untrained)

    @cached_property
    def _rendered_text(self) -> TextEncoder:
        return self._text_encoder(special_tokens=True)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.spec, self.tokenizer, self._media)

    @cached_property
    def _marked(self) -> MarkedText:
        try:
            return MarkedText(self.tokenizer, self._media)
        except TypeError:
            raise RecipeError(
                f"Source {self.source.name!r} has media among its text, which `tokenizer` {self.tokenizer.name!r} "
                "cannot place. Use one for text."
            ) from None

    def _fields(self, shard: ShardFile, kinds: Kinds, first: FirstRows) -> Fields:
        return Fields(self.source, shard.path, kinds, first, self.tokenizer.reads_text, self._media)

    def _fields_in_schema(self, shard: ShardFile, schema: pa.Schema) -> Fields:
        def first(names: list[str]) -> list[Mapping[str, Any]]:
            columns = [name if name in schema.names else name.partition(".")[0] for name in names]
            for records in read_records(shard, lambda _: columns) if columns else ():
                rows = restored_rows(records.data[:GUESS_FROM_ROWS])  # type: ignore[index]
                return [row for row in rows if isinstance(row, Mapping)]
            return []

        return self._fields(shard, _kinds_in(schema, first), first)

    def _first_fields(self, shard: ShardFile) -> tuple[Fields | None, bool]:
        """As `documents` finds them, or None if it has no record; and whether they are from a schema."""

        def choose(schema: pa.Schema) -> list[str] | None:
            if self._map:
                return None
            raise _Found(self._fields_in_schema(shard, schema))

        try:
            for records in self._records(shard, choose):
                data: Any = records.data
                starts = range(0, len(data), GUESS_FROM_ROWS)
                rows = (row for start in starts for row in self._rows(data[start : start + GUESS_FROM_ROWS]))
                if fields := self.fields_in_rows(shard, rows):
                    return fields, False
        except _Found as found:
            return found.fields, True
        return None, False

    def fields_in_rows(self, shard: ShardFile, rows: Iterable[Any]) -> Fields | None:
        """Return the fields that the first usable rows have, or None if no row is usable."""
        usable = list(itertools.islice((row for row in rows if isinstance(row, Mapping)), GUESS_FROM_ROWS))
        return self._fields(shard, kinds_in_rows(usable), lambda _: usable) if usable else None

    def _rows(self, data: Any) -> Sequence[Any]:
        if not isinstance(data, pa.RecordBatch):
            return [self._mapped(row) for row in data] if self._map else list(data)
        if not self._map:
            kept = {name: arrays_in(data[name]) for name in self.source.keep if name in data.schema.names}
            arrays = {name: cells for name, cells in kept.items() if cells is not None}
            rest = data.select([name for name in data.schema.names if name not in arrays]) if arrays else data
            found = restored_rows(rest) if rest.num_columns else [{} for _ in range(len(data))]
            for name, cells in arrays.items():
                found = [
                    {**row, name: cell} if isinstance(row, dict) else row
                    for row, cell in zip(found, cells, strict=True)
                ]
            return found
        restorer, rows = Restorer(data.schema), []
        for stored in stored_rows(data):
            row = self._mapped(stored)
            rows.append(
                restorer.restore_unchanged(row, stored)
                if isinstance(stored, dict) and isinstance(row, Mapping)
                else row
            )
        return rows

    def _mapped(self, row: Any) -> Any:
        if self._map is None or not isinstance(row, Mapping):
            return row
        try:
            mapped = self._map.on_record(lambda: {name: opened(name, value) for name, value in row.items()})
        except Bad as bad:
            return bad
        if mapped is not None and not isinstance(mapped, Mapping):
            raise RecipeError(f"`map` {self.source.map} returned {shown(mapped)}. Return a dict, or None to skip.")
        return mapped

    def _encode_columns(self, data: Any, fields: Fields) -> Documents | None:
        """With no Python for each record. None if the records need that."""
        if isinstance(data, InPlace):
            if self.source.extra_fields() or self.source.one_of or self.source.mask not in (None, NO_MASK):
                raise RecipeError(
                    f"Source {self.source.name!r} is a .bin, which has no fields. Remove `keep`, `one_of` and `mask`, "
                    "and give `loss_weight` a number."
                )
            return Documents(np.empty(0, f"u{data.token_bytes}"), data.lengths, in_place=data.sample)
        if self.source.extra_fields() or self.source.mask or self.source.one_of or self.source.caption_prompt:
            return None
        if isinstance(data, Samples):
            return self._captions.encode(data, fields)
        name = None if fields.shape.is_page else fields.shape.text
        if isinstance(data, Lines) and name and self.tokenizer.reads_text and not fields.media:
            found = data.strings(name)
            return self._text.encode_column(found[0]) if found and not fields.media_in(found[1]) else None
        if isinstance(data, pa.RecordBatch) and name and name in data.schema.names and says_nothing(data, name):
            return None if has_json(data.schema.field(name)) else self._text.encode_column(data[name])
        return None

    def _encode_rows(self, rows: Sequence[Any], fields: Fields | None, root: str | None) -> Documents:
        kept, weights = dict[str, list[Any]](), None
        if self.source.extra_fields():
            rows, kept, weights = take_extras(self.source, rows, root)
        if fields:
            encoder, finder = self._row_encoder(fields), MediaFinder(fields, self._media, self.spec.bucketed, root)
            if self.source.one_of:
                members, owners = members_of(rows, self.source.one_of)
                documents = join_members(encoder.encode(members, finder), owners, len(rows))
            else:
                documents = encoder.encode(rows, finder)
        else:  # all are empty or bad
            documents = self._text.encode_values(rows)
        documents.kept, documents.weights = kept, weights
        return documents

    def _row_encoder(self, fields: Fields) -> PlainEncoder | ExampleEncoder:
        source, shape, causal = self.source, fields.shape, self.spec.objective == "causal"
        if shape.is_plain:
            return PlainEncoder(source, shape, causal, self._text, lambda: self._marked, self._media)
        if source.caption_prompt:
            raise RecipeError(
                f"Source {source.name!r} has `caption_prompt`, but its records are no captions. Remove it."
            )
        if not causal:
            raise RecipeError(
                f"Source {source.name!r} has conversations or answers ({shown(shape.names[0])}), which need "
                "`objective: causal`. Change the recipe, or name the `text`."
            )
        # Segments spell out their own special tokens.
        text = self._rendered_text if shape.segments and not source.special_strings else self._text
        return ExampleEncoder(source, shape, text, lambda: self._chat, lambda: self._marked, self._media)


@contextlib.contextmanager
def _faults_of(shard: ShardFile) -> Iterator[None]:
    try:
        yield
    except Zeros as zeros:
        raise damaged(shard.path, "whole", zeros) from None
    except TransientError as error:
        raise DataError(f"{shard.path} was not indexed: {error}. Start again once that has passed.") from error
    except MemoryError:
        raise DataError(f"{shard.path} was not indexed: the memory ran out. Free some, and start again.") from None


def _kinds_in(schema: pa.Schema, first: FirstRows) -> Kinds:
    """The type of a column of JSON says nothing, so its first values are read."""
    kinds = kinds_in_schema(schema)
    found = kinds_in_rows(first([field.name for field in schema if has_json(field)]))
    if any(last_part(name) in USUAL_TEXT_FIELDS for name, kind in kinds.items() if kind):
        # Metadata is no rival to a text, though it may hold strings, or authors with roles.
        found = {name: kind for name, kind in found.items() if last_part(name) in TURN_FIELDS}
    return kinds | found


class _Found(Exception):
    """Ends the reading of a shard whose schema was all that was needed."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
