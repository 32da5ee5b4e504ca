"""The tokens that a tokenizer's folder declares outside its tokenizer.json, read as Transformers reads them."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import RecipeError
from ..storage.hub import ModelFiles
from .engines import Engine

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Entry = dict[str, Any]
"""An item of a tokenizer.json's `added_tokens`."""


def named_tokens(files: ModelFiles) -> dict[str, Any]:
    """Such as `eos_token`, in the order in which new ones get their ids. Each is a string or an entry."""
    settings = _settings(files)
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(ROLES) | {key: token for key, token in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {key: token for key, token in named.items() if isinstance(token, str | dict) and string_of(token)}


def string_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def changes(files: ModelFiles, engine: Engine) -> list[Entry]:
    """The declared tokens that the engine lacks, or has with other flags."""
    present = {token.content: _entry_of(token) for token in engine.added_tokens().values()}
    try:
        declared = _declared(files, present)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RecipeError(
            f"`tokenizer`: the added or special tokens of {files.name!r} cannot be read ({error!r}). "
            "Save it again with `AutoTokenizer.from_pretrained(...).save_pretrained(...)`."
        ) from error
    changed = [entry for string, entry in declared.items() if entry != present.get(string)]
    size = engine.size if changed else 0
    for entry in changed:
        if (number := engine.token_to_id(entry["content"])) is None:
            number, size = size, size + 1
        entry["id"] = number
    return changed


def with_changes(definition: str, changed: list[Entry]) -> str:
    settings = json.loads(definition)
    entries = {entry["content"]: entry for entry in [*(settings.get("added_tokens") or []), *changed]}
    return json.dumps(settings | {"added_tokens": sorted(entries.values(), key=lambda entry: entry["id"])})


def _settings(files: ModelFiles) -> dict[str, Any]:
    settings = files.settings("tokenizer_config.json")
    return settings if "added_tokens_decoder" in settings else settings | files.settings("special_tokens_map.json")


def _declared(files: ModelFiles, present: Mapping[str, Entry]) -> dict[str, Entry]:
    settings, named = _settings(files), list(named_tokens(files).values())
    extra = settings.get("extra_special_tokens")
    listed = extra if extra and isinstance(extra, list) else settings.get("additional_special_tokens") or []
    if "added_tokens_decoder" in settings:
        numbered = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    else:
        special = {*map(string_of, [*named, *listed])}
        numbered = {
            int(number): {"content": string, "special": string in special}
            for string, number in files.settings("added_tokens.json").items()
            if string not in present
        }
    declared = {token["content"]: _entry(token) for _, token in sorted(numbered.items())}
    for string in {*map(string_of, named)} & declared.keys():
        declared[string]["special"] = True
    for token in [*named, *listed]:
        if (string := string_of(token)) not in present:
            declared.setdefault(string, _entry((token if isinstance(token, dict) else {"content": token}), True))
    return declared


def _entry(token: Mapping[str, Any], special: bool = False) -> Entry:
    special = special or bool(token.get("special"))
    flags = {flag: bool(token.get(flag, flag == "normalized" and not special)) for flag in FLAGS}
    return {"content": token["content"], **flags, "special": special}


def _entry_of(token: Any) -> Entry:
    return {"content": token.content, **{flag: getattr(token, flag) for flag in FLAGS}}
