"""Records what a recipe's unset keys have resolved to, and writes those values into the recipe of a resumed run.

A run therefore keeps its rows when a later release has a better default. A key that the recipe sets is never replaced.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

from ..encode.tokenize import delimiters_of
from ..index.catalog import Catalog
from ..index.shards import Shards
from ..recipe.recipe import Recipe
from ..recipe.sections import Source
from ..tokenize.load import load_tokenizer
from .fim import cut_of

PLAIN_KEYS = ("shuffle", "sample_by", "exclude_keeps_inputs", "max_bad")
PLAIN_KEYS_OF_SOURCE = ("unit_bytes", "special_strings", "unused_fields", "sound_length")
"""These keys take the saved value as it is."""

Values = dict[str, Any]
"""Values are what a recipe could write for some keys, by dotted key."""


class Defaults(TypedDict):
    """Defaults are the values that a run has used for the keys that a recipe may leave unset."""

    recipe: Values
    sources: dict[str, Values]
    held_out: Values
    """These apply to the sources with `split: valid` or `split: test` that have no entry in `sources`."""


def defaults_of(recipe: Recipe, catalog: Catalog, opened: Mapping[str, Shards]) -> Defaults:
    """Returns the values that apply to a stream which has `opened` these sources, and to its held-out sources."""
    values: Values = {
        "shuffle": recipe.settled_shuffle,
        "split.by": recipe.split.settled_by,
        "sample_by": catalog.spec.sample_by,
        "exclude_keeps_inputs": bool(recipe.exclude_keeps_inputs),
        "max_bad": catalog.spec.max_bad,
    }
    if recipe.objective == "causal":
        delimiters = delimiters_of(catalog.spec, catalog.tokenizer)
        values["bos"] = False if delimiters.head is None else delimiters.head
        if delimiters.tail == delimiters.answer_tail:  # no value but `auto` gives two different ones
            values["eos"] = False if delimiters.tail is None else delimiters.tail

    sources: dict[str, Values] = {}
    for source in recipe.sources:
        if source.name in opened or _is_held_out(source):
            sources[source.name] = {"overlong": source.overlong or recipe.overlong}
            written = {key: getattr(source, key) for key in PLAIN_KEYS_OF_SOURCE}
            sources[source.name].update((key, value) for key, value in written.items() if value is not None)
            if source.name in opened and opened[source.name].unit_bytes:
                sources[source.name]["unit_bytes"] = opened[source.name].unit_bytes
            if source.fim:
                sources[source.name]["fim.cut"] = cut_of(source, catalog.tokenizer)
    return Defaults(recipe=values, sources=sources, held_out={})


def as_resumed(recipe: Recipe, defaults: Defaults) -> Recipe:
    """Returns the recipe with each key that it leaves unset as a saved run has had it."""
    values = defaults["recipe"]
    keys: Values = {key: values.get(key) for key in PLAIN_KEYS if getattr(recipe, key) is None}
    sources = []
    for source in recipe.sources:
        fallback = defaults["held_out"] if _is_held_out(source) else {}
        sources.append(_resumed_source(source, defaults["sources"].get(source.name, fallback), recipe))
    return replace(
        recipe,
        sources=tuple(sources),
        split=replace(recipe.split, by=recipe.split.by or values["split.by"]),
        **keys,
        **_resumed_delimiters(recipe, values),
    )


def _is_held_out(source: Source) -> bool:
    return source.split in ("valid", "test")


def _resumed_source(source: Source, values: Values, recipe: Recipe) -> Source:
    keys: Values = {key: values.get(key) for key in PLAIN_KEYS_OF_SOURCE if getattr(source, key) is None}
    if source.overlong is None and recipe.overlong == "auto":
        keys["overlong"] = values.get("overlong")
    if source.fim and source.fim.cut is None:
        keys["fim"] = replace(source.fim, cut=values.get("fim.cut"))
    return replace(source, **keys)


def _resumed_delimiters(recipe: Recipe, values: Values) -> Values:
    """Returns the `bos` and `eos` to write, apart from those that the tokenizer or the processor has decided."""
    keys = {key: values[key] for key in ("bos", "eos") if key in values and getattr(recipe, key) is None}
    if recipe.objective != "causal" or not keys:
        return {}
    spec = recipe.index_spec()
    tokenizer = load_tokenizer(spec)
    if tokenizer.always_adds_cls_sep:
        return {}
    if keys.get("eos") is True and tokenizer.vocabulary.eod_id is None:
        keys["eos"] = False
    if keys.get("bos") is False and recipe.has_media and Catalog(spec).spec.processor_adds_bos:
        del keys["bos"]
    # An id of another vocabulary may not exist in this one. The resume then stops, and names the tokenizer.
    return {key: value for key, value in keys.items() if value < tokenizer.vocabulary.size}
