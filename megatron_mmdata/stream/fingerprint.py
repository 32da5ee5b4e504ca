"""Says what a stream is made of, item by item, so that a resume can tell what changed.

It holds no folder names or file times, and describes a shard by its documents, not its bytes. A shard that has
not been indexed yet has its name, and null in place of its digest.
"""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.shard import Shard
from ..index.shards import Shards
from ..keys import digest_of
from ..plan.blend import Blend, Blends, stated_shares
from ..plan.plan import Plan
from ..recipe.recipe import Recipe
from ..recipe.specs import PlanSpec
from .fim import fim_rule
from .migrations import migrate_fingerprint
from .subsets import overlong_of

VERSION = 1
PARTS = {"version", "settings", "sources", "phases", "exclude"}
DRAWS = ("reverse_complement", "transform")


def fingerprint_of(
    recipe: Recipe,
    spec: PlanSpec,
    once: bool,
    catalog: Catalog,
    sources: Mapping[str, Shards],
    blends: Blends,
    excluded: Mapping[str, int],
    only: Mapping[str, Collection[int]] | None = None,
) -> dict[str, Any]:
    """It has the digests of all shards that are known or, for the sources in `only`, of those."""
    settings = {
        "stream": f"{spec.split}, once" if once else spec.split,
        "seq_length": recipe.seq_length,
        "tokenizer": digest_of(catalog.tokenizer.vocabulary.stored())[:16],
        "seed": recipe.seed,
        "objective": recipe.objective,
        "layout": recipe.layout,
        "packing": recipe.settled_packing,
        "pad": recipe.pad,
        "align": spec.align,
        "split.valid": recipe.split.valid,
        "split.test": recipe.split.test,
        "split.by": recipe.split.by,
        "weights_in": recipe.weights_in,
        "max_documents": recipe.max_documents,
        "reset_position_ids": recipe.reset_position_ids,
        "eod_mask_loss": recipe.eod_mask_loss,
        "eod_id": recipe.eod_id,
    }
    if recipe.split.by == "range":
        settings["split.train"] = recipe.split.train_share
    if recipe.objective == "mlm":
        mlm = recipe.mlm
        settings |= {"mlm.probability": mlm.probability, "mlm.mask": mlm.mask, "mlm.random": mlm.random}
    for modality in catalog.modalities:
        settings |= {
            f"{modality.name}.{key}": value
            for key, value in (modality.index_settings | modality.decode_settings).items()
        }
    settings["image.bucket_run"] = recipe.bucket_run
    phases = [{"from_row": row, **_weights_in(blend)} for row, blend in blends]
    described = {
        source.name: _described(spec, catalog, sources[source.name], (only or {}).get(source.name))
        for source in recipe.sources
        if source.name in sources
    }
    settings = json.loads(json.dumps(settings))
    return {
        "version": VERSION,
        "settings": settings,
        "sources": described,
        "phases": phases,
        "exclude": dict(excluded),
        **({"seq_lengths": list(map(list, spec.seq_lengths.items()))[1:]} if len(spec.seq_lengths) > 1 else {}),
    }


def with_retired(
    describe: Callable[[Any], dict[str, Any]],
    plan: Plan,
    recalled: Mapping[str, Any],
    only: Mapping[str, Collection[int]] | None = None,
    rows: int | None = None,
) -> dict[str, Any]:
    """Adds what lets a resume do without the sources that are retired after so many rows, or as far as the plan has
    come. Those that are gone already keep their `recalled` descriptions."""
    found = describe(only)
    found["sources"] |= recalled["sources"]
    if rows is None:
        rows = plan.latest_change and plan.latest_change + 1
    retired = {name: record for name, record in plan.retired(rows).items() if record}
    return found | ({"retired": retired} if retired else {})


def _weights_in(blend: Blend) -> dict[str, Any]:
    weights = {name: share and float(share) for name, share in stated_shares(blend).items()}
    return {"weights": weights} | ({"groups": stored_groups(blend)} if any(each.members for each in blend) else {})


def stored_groups(blend: Blend) -> dict[str, Any]:
    return {name: [share and float(share), stored_groups(members)] for name, share, members in blend}


def _described(spec: PlanSpec, catalog: Catalog, shards: Shards, only: Collection[int] | None) -> dict[str, Any]:
    known = shards.known()
    digests = {shard.number: shard.summary.digest for shard in known if only is None or shard.number in only}
    fim = fim_rule(shards.source, catalog)
    later = {key: getattr(shards.source, key) for key in ("max_epochs", *DRAWS) if spec.split == "train"}
    return {key: value for key, value in {"fim": fim and list(fim), **later}.items() if value} | {
        "split": shards.source.split,
        "overlong": overlong_of(spec, known),
        "shards": [[name, digests.get(number)] for number, name in enumerate(shards.names)],
        **_library_of(known),
    }


def joined(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any] | None:
    """With the digests of both, if they differ in nothing but which shards and retired sources they know."""

    def filled(own: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
        sources = {}
        for name, source in own["sources"].items():
            digests = dict(more["sources"].get(name, source)["shards"])
            sources[name] = source | {"shards": [[key, mine or digests.get(key)] for key, mine in source["shards"]]}
        retired = more.get("retired", {}) | own.get("retired", {})
        return {**own, "sources": sources} | ({"retired": retired} if retired else {})

    return both if (both := filled(one, other)) == filled(other, one) else None


def _library_of(shards: list[Shard]) -> dict[str, int]:
    """It only explains a change: most text has the same ids under any version."""
    major = max(shard.summary.library_major for shard in shards)
    return {"tokenizers_major": major} if major else {}


def saved_fingerprint(state: Any) -> dict[str, Any]:
    """Return the fingerprint of a saved state in today's form, or raise if this version cannot read it."""
    saved = state.get("fingerprint") if isinstance(state, Mapping) and "consumed" in state else None
    if isinstance(saved, Mapping) and saved.get("version", VERSION) != VERSION:
        raise RecipeError(f"The saved state has version {saved['version']}, from a later megatron-mmdata. Upgrade.")
    if not isinstance(saved, Mapping) or not saved.keys() >= PARTS:
        raise RecipeError("The saved state is not a loader's. Pass what `Loader.state_dict()` returned.")
    return migrate_fingerprint(saved)
