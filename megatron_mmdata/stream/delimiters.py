"""Refuses a recipe whose `bos` and `eos` do not agree with the stored ids that it reads, to which nothing is added."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..encode.tokenize import delimiters_of
from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.shard import Shard
from ..index.shards import Shards

SAMPLE_DOCUMENTS = 64
"""The first and last ids of this many documents show how a source of stored ids delimits them."""
MIN_SAMPLE_DOCUMENTS = 9
"""Fewer documents than this may begin or end alike by chance."""


def check_stored_delimiters(catalog: Catalog, sources: Mapping[str, Shards]) -> None:
    """Raises if `bos` or `eos` asks in vain for a token, or if `fim` would move one that they do not name."""
    spec = catalog.spec
    tokenizer = catalog.tokenizer
    # The keys may be meant for training text that a stream of held-out sources does not see.
    if spec.objective != "causal" or all(shards.source.split in ("valid", "test") for shards in sources.values()):
        return
    examples = {
        name: [each for each in shards.examples() if each.summary.documents] for name, shards in sources.items()
    }
    has_text = any(shard.summary.text_tokens for shards in examples.values() for shard in shards)
    given = delimiters_of(spec, tokenizer)
    # `eos: true` and the tokenizer's own tokens ask for nothing that the tokenizer's users would not have.
    usual = delimiters_of(replace(spec, bos=None, eos=None), tokenizer)
    unusual = {
        "bos": None if given.head == usual.head else given.head,
        "eos": None if given.tail in (usual.tail, tokenizer.vocabulary.eod_id) else given.tail,
    }
    for name, shards in examples.items():
        stored = next((shard for shard in shards if shard.holds_ids), None)
        if stored is None:
            continue
        if sources[name].source.fim:
            unset = [key for key in ("bos", "eos") if getattr(spec, key) is None and not tokenizer.reads_text]
            for key in unset:
                _check_not_moved(name, key, _ids_at(stored, key), tokenizer.vocabulary.special_ids)
        elif not has_text:
            for key, token in unusual.items():
                if token is not None and not _has_id(stored, token):
                    raise RecipeError(
                        f"`{key}` asks for the id {token}, but source {name!r} is ids already, to which nothing is "
                        f"added, and its documents lack it. Add it with `map`, or remove `{key}`."
                    )


def _check_not_moved(source: str, key: str, ids: list[int], special_ids: tuple[int, ...]) -> None:
    if len(ids) >= MIN_SAMPLE_DOCUMENTS and len(set(ids)) == 1 and ids[0] not in special_ids:
        raise RecipeError(
            f"Source {source!r}: each document has the id {ids[0]} at one end, and `fim` would move it. Write "
            f"`{key}: {ids[0]}` to keep it there, or `{key}: false` if it is text."
        )


def _has_id(shard: Shard, token: int) -> bool:
    """Returns whether the first documents have an id anywhere, since padding may follow it in a .bin."""
    arrays = shard.arrays()
    offsets = np.unique(arrays["offsets"])[: SAMPLE_DOCUMENTS + 1]
    return token in arrays["tokens"][offsets[0] : offsets[-1]]


def _ids_at(shard: Shard, key: str) -> list[int]:
    """Returns the first ids of some documents for `bos`, or their last ids for `eos`."""
    arrays = shard.arrays()
    offsets = np.unique(arrays["offsets"][: SAMPLE_DOCUMENTS + 1])  # this skips the empty documents
    return arrays["tokens"][offsets[:-1] if key == "bos" else offsets[1:] - 1].tolist()
