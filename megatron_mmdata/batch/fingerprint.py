"""Says what a stream is made of, item by item, so that a resume can tell what changed.

It holds no folder names or file times, and describes a shard by its documents, not its bytes.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..encode.tokenizer import Tokenizer
from ..errors import RecipeError
from ..index.shard import Shard
from ..keys import digest_of
from ..media.modality import Modality
from ..plan.mixture import shares
from ..recipe import Recipe
from .lanes import overlong_of

VERSION = 1
MOST_SHOWN = 12


def fingerprint_of(
    recipe: Recipe,
    stream: str,
    align: int,
    tokenizer: Tokenizer,
    media: Sequence[Modality],
    sources: Mapping[str, list[Shard]],
) -> dict[str, Any]:
    settings = {
        "stream": stream,
        "seq_length": recipe.seq_length,
        "tokenizer": digest_of(asdict(tokenizer.vocabulary))[:16],
        "seed": recipe.seed,
        "objective": recipe.objective,
        "layout": recipe.layout,
        "packing": recipe.settled_packing,
        "pad": recipe.pad,
        "align": align,
        **{f"split.{key}": value for key, value in asdict(recipe.split).items()},
        **{f"mlm.{key}": value for key, value in asdict(recipe.mlm).items() if recipe.objective == "mlm"},
    }
    for modality in media:
        settings |= {f"{modality.name}.{key}": value for key, value in (modality.shaping | modality.rendering).items()}
    if recipe.image and recipe.image.buckets:
        settings["image.bucket_run"] = recipe.image.bucket_run
    used = [source for source in recipe.sources if source.name in sources]
    weights = [source.weight for source in used if source.weight is not None]
    weighted = len(weights) == len(used) > 1 and not stream.endswith("once")
    described = {
        source.name: {
            "weight": float(share) if weighted else None,
            "split": source.split,
            "overlong": overlong_of(recipe, sources[source.name]),
            "shards": [[shard.name, shard.summary.digest] for shard in sources[source.name]],
        }
        for source, share in zip(used, shares(weights if weighted else [1] * len(used)), strict=True)
    }
    return {"version": VERSION, "settings": json.loads(json.dumps(settings)), "sources": described}


def saved_fingerprint(state: Any) -> Any:
    """The fingerprint in a saved state, if this version can read it."""
    saved = state.get("fingerprint") if isinstance(state, Mapping) and "consumed" in state else None
    if isinstance(saved, Mapping) and saved.get("version", VERSION) != VERSION:
        raise RecipeError(f"The saved state has version {saved['version']}, from a later megatron-mmdata. Upgrade.")
    if not isinstance(saved, Mapping) or not {"version", "settings", "sources"} <= saved.keys():
        raise RecipeError("The saved state is not a loader's. Pass what `Loader.state_dict()` returned.")
    return saved


def check_resume(saved: Mapping[str, Any], now: Mapping[str, Any], remedy: str) -> None:
    if changes := list(_changes(saved, now)):
        more = [f"and {len(changes) - MOST_SHOWN} more"] * (len(changes) > MOST_SHOWN)
        listing = "".join(f"\n  {change}" for change in changes[:MOST_SHOWN] + more)
        raise RecipeError(
            f"The stream has changed since it was saved, so data would repeat or be lost:{listing}\n{remedy}"
        )


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in now["settings"].items():
        if (before := saved["settings"].get(key, value)) != value:
            yield (
                "`tokenizer` has another vocabulary" if key == "tokenizer" else f"`{key}` was {before}, and is {value}"
            )
    for name in saved["sources"].keys() - now["sources"].keys():
        yield f"source {name!r} is gone (if its path was renamed, give it `name: {name}`)"
    for name, source in now["sources"].items():
        if name not in saved["sources"]:
            yield f"source {name!r} is new"
        else:
            yield from (f"source {name!r}: {change}" for change in _source_changes(saved["sources"][name], source))


def _source_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in ("weight", "split", "overlong"):
        if saved[key] != now[key]:
            yield f"`{key}` was {saved[key]}, and is {now[key]}"
    before, after = dict(saved["shards"]), dict(now["shards"])
    yield from (f"shard {name} is gone" for name in before if name not in after)
    for name, digest in after.items():
        if name not in before:
            yield f"shard {name} is new"
        elif before[name] != digest:
            yield f"shard {name} gives other documents (the file, `text`, `map` or `tokenizer` changed)"
    if before.keys() == after.keys() and list(before) != list(after):
        yield "its shards are in another order"
