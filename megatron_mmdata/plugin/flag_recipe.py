"""The recipe of a run: the file that `--mmdata-recipe` names, or else what Megatron's own flags describe."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..errors import RecipeError, shown
from ..index.location import cache_folder
from ..keys import digest_of
from ..recipe import SPLITS, Recipe
from ..storage.claim import publish
from .megatron import Flags, script_name, tokenizer_size


def recipe_of(flags: Flags, *, provisional: bool = False) -> Recipe:
    """A `provisional` one has no real tokenizer, since Megatron may not have built its own yet."""
    if flags.mmdata_recipe:
        return Recipe.load(flags.mmdata_recipe)
    if flags.image_seq_length and flags.total_seq_length:
        return _checked(_from_mimo_flags(flags, provisional))
    bert = flags.mmdata_style == "bert" or "bert" in script_name()
    packed = not bert and (flags.sft or flags.dataloader_inter_document_masking or flags.mmdata_style == "batch")
    sources = _sources(flags)
    values = {
        "seq_length": flags.seq_length,
        "seed": flags.seed,
        "tokenizer": "bytes" if provisional else _tokenizer(flags, bert),
        "sources": sources,
        "split": _split(flags.split) if any("split" not in source for source in sources) else None,
        "objective": "mlm" if bert else "causal",
        "mlm": {"probability": flags.mask_prob},
        "layout": "thd" if packed else "bshd",
        # With no flag for packing, rows are filled as GPTDataset fills them.
        "packing": "auto" if bert or packed else "concat",
        "index_dir": flags.data_cache_path,
    }
    return _checked(values)


def _from_mimo_flags(flags: Flags, provisional: bool) -> dict[str, Any]:
    has_data = flags.data_path or flags.data_args_path or flags.train_data_path
    ids = {"vocab_size": tokenizer_size(flags) or flags.image_token_id, "pad_id": flags.pad_token_id}
    return {
        "seq_length": flags.total_seq_length,
        "seed": flags.seed,
        "tokenizer": _tokenizer(flags, bert=False) if has_data and not provisional else ids,
        "sources": _sources(flags) if has_data else "synthetic:image",
        "split": _split(flags.split) or (None if has_data else {"valid": 0.1, "test": 0.1}),
        "layout": "thd" if flags.mmdata_style == "batch" else "bshd",
        "image": {"size": flags.image_size, "tokens": flags.image_seq_length, "token_id": flags.image_token_id},
        "index_dir": flags.data_cache_path,
    }


def _checked(values: dict[str, Any]) -> Recipe:
    try:
        return Recipe.from_dict(values)
    except RecipeError as error:
        raise RecipeError(f"The recipe made from Megatron's flags: {error}") from None


def _sources(flags: Flags) -> list[dict[str, Any]]:
    if flags.mock_data:
        return [{"path": "synthetic:text"}]
    if words := Path(flags.data_args_path).read_text("utf-8-sig") if flags.data_args_path else flags.data_path:
        return _blend(words)
    by_split = {split: getattr(flags, f"{split}_data_path") for split in SPLITS}
    if flags.per_split_data_args_path:
        by_split = json.loads(Path(flags.per_split_data_args_path).read_bytes())
    sources = [source | {"split": split} for split in SPLITS for source in _blend(by_split.get(split) or [])]
    if not sources:
        raise RecipeError("Nothing says what to train on. Pass `--mmdata-recipe FILE`, or `--data-path`.")
    return sources


def _blend(words: str | list[str]) -> list[dict[str, Any]]:
    """`path path ...` or `weight path weight path ...`"""
    words = words.split() if isinstance(words, str) else [str(word).strip() for word in words]
    numbers = [bool(re.fullmatch(r"[\d.]+(e[-+]?\d+)?", word, re.I)) and not os.path.exists(word) for word in words]
    if not any(numbers):
        return [{"path": word} for word in words]
    if len(words) % 2 or any(numbers[1::2]):
        raise RecipeError(f"`--data-path` is {shown(words)}. Put one weight before each path, or none.")
    return [{"weight": weight, "path": path} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _split(text: str | None) -> dict[str, float] | None:
    if not text:
        return None
    parts = [float(part) for part in re.findall(r"\d*\.?\d+", text)]
    if not 0 < len(parts) <= 3 or not sum(parts):
        raise RecipeError(f"`--split` is {shown(text)}. Give the train, valid and test shares, such as 98,1,1.")
    return {split: part / sum(parts) for split, part in zip(SPLITS[1:], parts[1:], strict=False)}


def _tokenizer(flags: Flags, bert: bool) -> str | dict[str, Any]:
    kind = flags.tokenizer_type or ""
    if kind in ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer") and flags.tokenizer_model:
        return str(flags.tokenizer_model)
    if flags.vocab_file and (kind.startswith("BertWordPiece") or (kind == "GPT2BPETokenizer" and flags.merge_file)):
        return _from_vocab_file(flags)
    size = tokenizer_size(flags)
    if size is None or bert:
        unknown = "which ids are MASK and PAD" if bert else "how many ids there are"
        raise RecipeError(
            f"`--tokenizer-type {kind}` does not say {unknown}. "
            "Use `--tokenizer-type HuggingFaceTokenizer`, or name the `tokenizer` in a `--mmdata-recipe`."
        )
    return {"vocab_size": size}  # the data must be ids already


def _from_vocab_file(flags: Flags) -> str:
    """Writes the tokenizer.json that these files amount to, in the user's cache."""
    from tokenizers import implementations

    if flags.tokenizer_type == "GPT2BPETokenizer":
        tokenizer = implementations.ByteLevelBPETokenizer(flags.vocab_file, flags.merge_file)
    else:
        lowercase = flags.tokenizer_type == "BertWordPieceLowerCase"
        tokenizer = implementations.BertWordPieceTokenizer(flags.vocab_file, lowercase=lowercase)
    definition = tokenizer.to_str()
    target = cache_folder() / "tokenizers" / digest_of(definition) / "tokenizer.json"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with publish(target) as file:
            file.write(definition.encode())
    return str(target)
