"""Warns at a start if documents may not begin and end as the user expects."""

import logging
from collections.abc import Mapping

import numpy as np

from ..encode.tokenize import delimiters_of
from ..index.catalog import Catalog
from ..index.shard import Shard
from ..index.shards import FileShards, Shards

log = logging.getLogger("megatron_mmdata")

SAMPLE_DOCUMENTS = 64


def report_frames(catalog: Catalog, sources: Mapping[str, Shards]) -> None:
    spec, tokenizer, has_text = catalog.spec, catalog.tokenizer, False
    for shards in sources.values() if spec.objective == "causal" else ():
        shard = next((each for each in shards.known() if each.summary.documents), None)
        if shard and shard.summary.text_tokens:
            has_text = True
        elif shard and shard.summary.plain and isinstance(shards, FileShards):
            _report_ids(catalog, shards, shard)
    if has_text and spec.bos is None and not spec.processor_adds_bos and (bos := tokenizer.added_bos()) is not None:
        log.warning(
            "`tokenizer` %r puts a BOS (id %d) before every text, in Transformers and in preprocess_data.py. "
            "These documents get none. Write `bos: true` to add it or, to go on as before, `bos: false`.",
            tokenizer.name,
            bos,
        )
    if has_text and spec.eos is None and (other := tokenizer.end_of_text()):
        log.warning(
            'Plain text ends in %s, which ends a turn of a chat for `tokenizer` %r. Write `eos: "%s"` to end it as '
            "a document or, to go on as before, `eos: true`.",
            tokenizer.named_tokens()["eos_token"],
            tokenizer.name,
            other,
        )


def _report_ids(catalog: Catalog, shards: Shards, shard: Shard) -> None:
    """Nothing is added to ids. To them, `bos` and `eos` only say what `fim` leaves in its place."""
    spec, source, special = catalog.spec, shards.source, catalog.tokenizer.vocabulary.special_ids
    if spec.bos is None and spec.eos is None and not source.fim:
        return
    arrays, (head, tail, _) = shard.arrays(), delimiters_of(spec, catalog.tokenizer)
    offsets = np.unique(arrays["offsets"][: SAMPLE_DOCUMENTS + 1])
    ends = {
        "bos": (spec.bos, head, arrays["tokens"][offsets[:-1]]),
        "eos": (spec.eos, tail, arrays["tokens"][offsets[1:] - 1]),
    }
    for key, (given, wanted, ids) in ends.items():
        if given is not None and wanted is not None and len(ids) and wanted not in ids:
            message = "Source %r is ids already, so `%s` adds nothing to it, and its documents lack the id %d."
            log.warning(message, source.name, key, wanted)
        elif (
            source.fim and given is None and len(ids) > 8 and ids[0] not in (wanted, *special) and (ids == ids[0]).all()
        ):
            message = "Source %r: each document has the id %d at one end, and `fim` moves it. Write `%s: %d`."
            log.warning(message, source.name, ids[0], key, ids[0])
