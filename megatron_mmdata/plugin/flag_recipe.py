"""The recipe of a run: the file that `--mmdata-recipe` names, or else what Megatron's own flags describe."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..compat import trainer_tokenizer
from ..errors import RecipeError, shown
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..tokenize.vocab_files import from_vocab_files
from .job import Job
from .megatron import tokenizer_size

MOCK_SPLIT = "1,1,1"
"""Megatron uses this for `--mock-data`, whatever `--split` says."""

Settings = Mapping[str, Any]
"""The settings that a checkpoint has recorded, by their keys in a recipe."""


def recipe_of(job: Job, *, provisional: bool = False, saved: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe that the job names, or else the one that its flags describe.

    A `provisional` recipe has no real tokenizer, since Megatron may not have built its own yet. `saved` is the
    fingerprint of the checkpoint that the job resumes, as `saved_fingerprint` returns it.
    """
    if job.mmdata_recipe:
        return Recipe.load(job.mmdata_recipe)
    recorded = saved["settings"] if saved else None
    if job.image_seq_length and job.total_seq_length:
        return _checked(_from_mimo_flags(job, provisional, recorded))
    bert = job.mmdata_style == "bert" or "bert" in job.script
    packed = not bert and (job.takes_packed_rows or job.mmdata_style == "batch")
    sources = [source | {"fim": _fim(job)} for source in _sources(job)]
    split = MOCK_SPLIT if job.mock_data else job.split  # the trainer has filled in its default by now
    is_divided = all("split" in source for source in sources)
    values = {
        "seq_length": job.seq_length,
        "seed": job.seed,
        "tokenizer": "bytes" if provisional else _tokenizer(job, bert),
        "sources": sources,
        "eos": _fim_end(job),
        "split": _split(job, _shares(None if is_divided else split), "range", recorded),
        "objective": "mlm" if bert else "causal",
        "mlm": {"probability": job.mask_prob},
        "layout": "thd" if packed else "bshd",
        # With no flag for packing, rows are filled as GPTDataset fills them.
        "packing": "auto" if bert or packed else "concat",
        "index_dir": job.data_cache_path,
        "chat_template": job.chat_template,
    }
    return _checked(values if bert else values | _document_boundaries(job, packed, recorded))


def _from_mimo_flags(job: Job, provisional: bool, recorded: Settings | None) -> dict[str, Any]:
    has_data = job.data_path or job.data_args_path or job.train_data_path
    ids = {"vocab_size": tokenizer_size(job) or job.image_token_id, "pad_id": job.pad_token_id}
    return {
        "seq_length": job.total_seq_length,
        "seed": job.seed,
        "tokenizer": _tokenizer(job, bert=False) if has_data and not provisional else ids,
        "sources": _sources(job) if has_data else "synthetic:image",
        # These scripts have no GPTDataset to agree with, so the recipe's default chooses the documents.
        "split": _split(job, _shares(job.split or (None if has_data else "8,1,1")), None, recorded),
        "layout": "thd" if job.mmdata_style == "batch" else "bshd",
        "image": {"size": job.image_size, "tokens": job.image_seq_length, "token_id": job.image_token_id},
        "index_dir": job.data_cache_path,
    }


def _fim(job: Job) -> dict[str, Any] | None:
    tokens = {"prefix": job.fim_prefix_token, "middle": job.fim_middle_token, "suffix": job.fim_suffix_token}
    return {"rate": job.fim_rate, "spm": job.fim_spm_rate, **tokens} if job.fim_data else None


def _fim_end(job: Job) -> str | None:
    """By default it is the tokenizer's own, as in the data that Megatron has prepared."""
    return job.fim_eod_token if job.fim_data and job.fim_eod_token != Job.fim_eod_token else None


def _checked(values: dict[str, Any]) -> Recipe:
    try:
        return Recipe.from_dict(values)
    except RecipeError as error:
        raise RecipeError(f"The recipe made from Megatron's flags: {error}") from None


def _sources(job: Job) -> list[dict[str, Any]]:
    if job.mock_data:
        return [{"path": "synthetic:text"}]
    if words := Path(job.data_args_path).read_text("utf-8-sig") if job.data_args_path else job.data_path:
        return _blend(words)
    by_split = {split: getattr(job, f"{split}_data_path") for split in SPLITS}
    if job.per_split_data_args_path:
        by_split = json.loads(Path(job.per_split_data_args_path).read_bytes())
    sources = [source | {"split": split} for split in SPLITS for source in _blend(by_split.get(split) or [])]
    if not sources:
        raise RecipeError("Nothing says what to train on. Pass `--mmdata-recipe FILE`, or `--data-path`.")
    return sources


def _blend(words: str | Sequence[str]) -> list[dict[str, Any]]:
    """`path path ...` or `weight path weight path ...`"""
    words = words.split() if isinstance(words, str) else [str(word).strip() for word in words]
    numbers = [bool(re.fullmatch(r"[\d.]+(e[-+]?\d+)?", word, re.I)) and not os.path.exists(word) for word in words]
    if not any(numbers):
        return [{"path": word} for word in words]
    if len(words) % 2 or any(numbers[1::2]):
        raise RecipeError(f"`--data-path` is {shown(words)}. Put one weight before each path, or none.")
    return [{"weight": weight, "path": path} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _shares(text: str | None) -> dict[str, float]:
    """Return each split's share, with the same rounding as in Megatron."""
    if not text:
        return {"train": 1.0, "valid": 0.0, "test": 0.0}
    parts = [float(part) for part in re.findall(r"\d*\.?\d+", text)]
    if not 0 < len(parts) <= 3 or not sum(parts):
        raise RecipeError(f"`--split` is {shown(text)}. Give the train, valid and test shares, such as 98,1,1.")
    weights = np.pad(parts, (0, 3 - len(parts)))
    return dict(zip(SPLITS, (weights / weights.sum()).tolist(), strict=True))


def _split(job: Job, shares: Mapping[str, float], by: str | None, recorded: Settings | None) -> dict[str, Any]:
    """Return the recipe's `split`. A resumed run goes on holding out the documents that it has held out."""
    if recorded is None:
        return {**shares, "by": by}
    kept = {split: recorded[f"split.{split}"] for split in SPLITS if f"split.{split}" in recorded}
    is_default = job.mock_data or not job.split
    if is_default or all(math.isclose(shares[split], kept[split]) for split in ("valid", "test")):
        return {**kept, "by": recorded["split.by"]}
    return {**shares, "by": recorded["split.by"] if kept["valid"] or kept["test"] else by}


def _document_boundaries(job: Job, packed: bool, recorded: Settings | None) -> dict[str, Any]:
    """Return the recipe's keys for positions and labels at the end of a document."""
    asked = {"reset_position_ids": packed or job.reset_position_ids, "eod_mask_loss": job.eod_mask_loss}
    # Values that were recorded with an `eod_id` came from flags. Others may have come from a default, and they hold
    # unless a flag asks for more.
    if recorded and recorded["eod_id"] is None and all(recorded[key] for key in asked if asked[key]):
        return {key: recorded[key] for key in asked}
    reads_eod = job.eod_mask_loss or (not packed and (job.reset_position_ids or job.reset_attention_mask))
    # Megatron's mock documents end with its id, and ours need not.
    return asked | {"eod_id": _megatrons_eod() if reads_eod and not job.mock_data else None}


def _megatrons_eod() -> int | None:
    """Return the id that ends a document for Megatron's tokenizer, if the trainer has built one that has such an id."""
    try:
        eod = getattr(trainer_tokenizer(), "eod", None)
    except NotImplementedError:
        return None
    return None if eod is None else int(eod)


def _tokenizer(job: Job, bert: bool) -> str | dict[str, Any]:
    kind = job.tokenizer_type or ""
    if kind in ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer") and job.tokenizer_model:
        return str(job.tokenizer_model)
    if job.vocab_file and (kind.startswith("BertWordPiece") or (kind == "GPT2BPETokenizer" and job.merge_file)):
        return from_vocab_files(kind, job.vocab_file, job.merge_file)
    size = tokenizer_size(job)
    if size is None or bert:
        unknown = "which ids are MASK and PAD" if bert else "how many ids there are"
        raise RecipeError(
            f"`--tokenizer-type {kind}` does not say {unknown}. "
            "Use `--tokenizer-type HuggingFaceTokenizer`, or name the `tokenizer` in a `--mmdata-recipe`."
        )
    return {"vocab_size": size}  # the data must be ids already
