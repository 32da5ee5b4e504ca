"""The recipe of a run: the file that `--mmdata-recipe` names, or else what Megatron's own flags describe."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.recipe import Recipe
from ..config.sections import SPLITS
from ..encode.vocab_files import from_vocab_files
from ..errors import RecipeError, shown
from .job import Job
from .megatron import tokenizer_size


def recipe_of(job: Job, *, provisional: bool = False, saved: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe that the job names, or else the one that its flags describe.

    A `provisional` recipe has no real tokenizer, since Megatron may not have built its own yet. `saved` is the
    fingerprint of the checkpoint that the job resumes, as `saved_fingerprint` returns it.
    """
    if job.mmdata_recipe:
        return Recipe.load(job.mmdata_recipe)
    if job.image_seq_length and job.total_seq_length:
        return _checked(_from_mimo_flags(job, provisional))
    bert = job.mmdata_style == "bert" or "bert" in job.script
    packed = not bert and (job.takes_packed_rows or job.mmdata_style == "batch")
    sources = [source | {"fim": _fim(job)} for source in _sources(job)]
    values = {
        "seq_length": job.seq_length,
        "seed": job.seed,
        "tokenizer": "bytes" if provisional else _tokenizer(job, bert),
        "sources": sources,
        "eos": _fim_end(job),
        "split": _split(job.split) if any("split" not in source for source in sources) else None,
        "objective": "mlm" if bert else "causal",
        "mlm": {"probability": job.mask_prob},
        "layout": "thd" if packed else "bshd",
        # With no flag for packing, rows are filled as GPTDataset fills them.
        "packing": "auto" if bert or packed else "concat",
        "index_dir": job.data_cache_path,
        "chat_template": job.chat_template,
    }
    return _checked(values)


def _from_mimo_flags(job: Job, provisional: bool) -> dict[str, Any]:
    has_data = job.data_path or job.data_args_path or job.train_data_path
    ids = {"vocab_size": tokenizer_size(job) or job.image_token_id, "pad_id": job.pad_token_id}
    return {
        "seq_length": job.total_seq_length,
        "seed": job.seed,
        "tokenizer": _tokenizer(job, bert=False) if has_data and not provisional else ids,
        "sources": _sources(job) if has_data else "synthetic:image",
        "split": _split(job.split) or (None if has_data else {"valid": 0.1, "test": 0.1}),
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


def _split(text: str | None) -> dict[str, float] | None:
    if not text:
        return None
    parts = [float(part) for part in re.findall(r"\d*\.?\d+", text)]
    if not 0 < len(parts) <= 3 or not sum(parts):
        raise RecipeError(f"`--split` is {shown(text)}. Give the train, valid and test shares, such as 98,1,1.")
    return {split: part / sum(parts) for split, part in zip(SPLITS[1:], parts[1:], strict=False)}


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
