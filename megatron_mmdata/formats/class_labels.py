"""Reads the names of the classes that `datasets` stores as integers, from the metadata of a table's schema."""

import functools
import json
from collections.abc import Iterator, Mapping

import pyarrow as pa

ClassNames = Mapping[str, tuple[str, ...]]
"""ClassNames have the names of each ClassLabel field, in the order of their numbers. An inner field is `meta.split`."""

METADATA_KEY = b"huggingface"


def class_names(schema: pa.Schema) -> ClassNames:
    """Returns the class names of a table. There are none unless `datasets` wrote it."""
    metadata = (schema.metadata or {}).get(METADATA_KEY, b"")
    return _parse(metadata) if b"ClassLabel" in metadata else {}


def class_names_content(schema: pa.Schema) -> Iterator[bytes]:
    """Yields the class names for a hash of the table's content, since they say what its integers mean."""
    names = class_names(schema)
    if names:
        yield json.dumps(names, sort_keys=True).encode()


@functools.lru_cache(maxsize=16)
def _parse(metadata: bytes) -> ClassNames:
    try:
        return dict(_class_fields(json.loads(metadata)["info"]["features"], ""))
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"the `huggingface` metadata of its schema is malformed: {error}") from None


def _class_fields(feature: object, name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the ClassLabel fields within a feature. A list of labels has the name of the list."""
    if isinstance(feature, list):
        for item in feature:
            yield from _class_fields(item, name)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "ClassLabel":
        yield name, tuple(map(str, feature.get("names") or ()))
    elif isinstance(feature.get("_type"), str):
        yield from _class_fields(feature.get("feature"), name)
    else:
        for key, inner in feature.items():
            yield from _class_fields(inner, f"{name}.{key}" if name else key)
