"""Reads a source's shards as documents: maps each record, finds its fields and encodes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from ..errors import RecipeError, shown
from ..formats.records import Bad
from ..formats.table import format_of
from ..keys import digest_of
from ..recipe import Recipe, Source
from ..schema import suggestion
from .text import Documents, TextEncoder, kind_of_type, kind_of_value
from .tokenizer import Tokenizer
from .user_code import import_function

USUAL_TEXT_FIELDS = ("text", "content", "sequence", "seq", "input_ids", "tokens", "token_ids", "ids", "txt", "caption")


class Encoder:
    def __init__(self, recipe: Recipe, source: Source, tokenizer: Tokenizer) -> None:
        self._source = source
        self.tokenizer = tokenizer
        self._text = TextEncoder(tokenizer, recipe.objective)
        self._map = import_function("map", source.map, recipe.folder) if source.map else None
        self.digest = digest_of(
            tokenizer.content(),
            asdict(tokenizer.vocabulary),
            tokenizer.frame(recipe.objective),
            source.text,
            self._map and self._map.digest,
        )
        """Of all that shapes the documents, the shard aside."""

    def documents(self, path: str) -> Iterator[tuple[Documents, float]]:
        """A shard's documents in order, each batch with the share of the shard that is done."""
        field: str | None = None

        def choose(schema: pa.Schema) -> list[str] | None:
            nonlocal field
            if self._map:
                return None
            field = self._text_field(path, {column.name: kind_of_type(column.type) for column in schema})
            return [field]

        for records in format_of(path).read(path, choose):
            if isinstance(records.data, pa.RecordBatch) and field:
                yield self._text.encode_column(records.data.column(field)), records.done
                continue
            rows = [self._mapped(row) for row in _rows(records.data)]
            if field is None and (first := next((row for row in rows if isinstance(row, Mapping)), None)) is not None:
                field = self._text_field(path, {name: kind_of_value(value) for name, value in first.items()})
            missing = Bad(f"it has no field {field!r}")
            values = [row.get(field, missing) if isinstance(row, Mapping) else row for row in rows]
            yield self._text.encode_values(values), records.done

    def _mapped(self, row: Any) -> Any:
        if self._map is None or not isinstance(row, Mapping):
            return row
        try:
            mapped = self._map.call(row)
        except Exception as error:
            return Bad(f"`map` raised {type(error).__name__}: {error}")
        if mapped is not None and not isinstance(mapped, Mapping):
            raise RecipeError(f"`map` {self._source.map} returned {shown(mapped)}. Return a dict, or None to skip.")
        return mapped

    def _text_field(self, path: str, kinds: Mapping[str, str | None]) -> str:
        usable = [name for name, kind in kinds.items() if kind == "ids" or (kind and self.tokenizer.reads_text)]
        wanted = "a string or a list of ids" if self.tokenizer.reads_text else "a list of ids, as `tokenizer` asks"
        where, present = f"Source {self._source.name!r}: {path}", ", ".join(map(shown, kinds))
        named = self._source.text
        if named is None:
            usual = [name for name in usable if name.strip().lower() in USUAL_TEXT_FIELDS]
            if len(candidates := usual or usable) == 1:
                return candidates[0]
            cause = f"several fields that could be the text ({', '.join(map(shown, candidates))})"
            cause = cause if candidates else f"no field that is {wanted}"
            raise RecipeError(f"{where} has {cause}. Its fields are {present}. Name one with `text`.")
        if named not in kinds:
            raise RecipeError(
                f"{where} has no field {named!r}.{suggestion(named, kinds)} Set `text` to one of {present}."
            )
        if named not in usable and not self._map:
            raise RecipeError(f"{where}: the field {named!r} is not {wanted}. Change `text`, or reshape it with `map`.")
        return named


def _rows(data: Any) -> Sequence[Any]:
    if not isinstance(data, pa.RecordBatch):
        return data
    try:
        return data.to_pylist()
    except UnicodeDecodeError:
        if data.num_rows == 1:
            return [Bad("it is not valid UTF-8")]
        return [row for number in range(data.num_rows) for row in _rows(data.slice(number, 1))]
