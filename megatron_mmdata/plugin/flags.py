"""What Megatron's data, tokenizer and validation flags mean here.

Each is honoured or refused, or only warned of if it does not bear on what the model learns. In a job that names no
recipe, the honoured ones make the recipe.
"""

import argparse
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..compat import trainer_tokenizer
from ..errors import RecipeError, shown
from ..keys import digest_of
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS, Ids
from ..storage.files import exists
from ..tokenize.load import tokenizer_of_ids
from ..tokenize.vocab_files import from_vocab_files
from .job import Job, Wording
from .trainer import tokenizer_size

GROUPS = re.compile(r"data|tokenizer|validation|^sft$", re.IGNORECASE)
"""This matches the titles of the parser's groups that hold data, tokenizer and validation flags."""
SENTENCEPIECE_TYPES = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")


class Rule(NamedTuple):
    """A Rule says what happens if a flag is given another value than Megatron's `default`."""

    default: object
    verdict: Literal["harmless", "in the recipe", "not honoured", "refuse"]
    """A flag that is not honoured, or that the recipe contradicts, stops a new run. A resumed run keeps its rows."""
    remedy: str
    flag: str | None = None
    """The flag's spelling, if that is not its name with dashes."""


HONOURED = {
    # By the trainer or by Megatron's DataLoader, whatever the provider
    *("eval_iters", "eval_interval", "start_eval_at_iter", "eval_global_batch_size", "eval_micro_batch_size"),
    *("skip_train", "test_mode", "eval_empty_cuda_cache", "sft_loss_log_mode", "pin_memory", "persistent_workers"),
    # By Megatron's own tokenizer, which sizes the model's embedding
    *("tokenizer_type", "vocab_size", "padded_vocab_size", "pad_vocab_size", "vocab_extra_ids", "trust_remote_code"),
    # By us. checks.py refuses the values that do not suit the recipe.
    *("tokenizer_model", "vocab_file", "merge_file", "data_cache_path"),
    *("seq_length", "encoder_seq_length", "dataloader_type", "num_workers", "phase_transition_iterations", "sft"),
    *("dataloader_inter_document_masking", "create_attention_mask_in_dataloader", "reset_attention_mask"),
    *("reset_position_ids", "eod_mask_loss"),
    *("full_validation", "multiple_validation_sets", "validation_set_names"),
}


def _in_recipe(key: str, default: object = None) -> Rule:
    return Rule(default, "in the recipe", f"Remove it, and let the recipe's `{key}` say that.")


def _harmless(default: object, remedy: str, flag: str | None = None) -> Rule:
    return Rule(default, "harmless", remedy, flag)


_NO_CACHE = "It is for the index of `GPTDataset`, which is not built."
_SIZE_ONLY = "Megatron's tokenizer only sizes the model. Text is tokenized as the tokenizer's own files say."
_NO_FRAGMENTS = "Fill-in-the-middle takes a whole document. Remove it, and make each fragment a record of its own."
_MOCK = "For made-up data, use `--mock-data` or the source `synthetic:text`."

RULES = {
    **dict.fromkeys(("data_path", "data_args_path", "per_split_data_args_path"), _in_recipe("sources")),
    **dict.fromkeys(("train_data_path", "valid_data_path", "test_data_path"), _in_recipe("sources")),
    "mock_data": _in_recipe("sources", False),
    "split": _in_recipe("split"),
    "mask_prob": _in_recipe("mlm.probability", 0.15),
    "chat_template": _in_recipe("chat_template"),
    "per_dataset_sequences_path": _harmless(None, _NO_CACHE),
    "dataloader_fast_cache_load": _harmless(False, _NO_CACHE),
    "dataloader_defer_npy_index_mmap": _harmless(False, _NO_CACHE),
    "mid_level_dataset_surplus": _harmless(0.005, _NO_CACHE),
    "num_dataset_builder_threads": _harmless(1, "Indexing uses this rank's share of the node's cores."),
    "object_storage_cache_path": _harmless(None, "The index goes to the recipe's `index_dir`, or `--data-cache-path`."),
    "mmap_bin_files": _harmless(True, "A `.bin` file is always mapped.", "--no-mmap-bin-files"),
    "data_sharding": _harmless(True, "The shuffle never depends on the ranks.", "--no-data-sharding"),
    "decoder_seq_length": _harmless(None, "The rows have no separate decoder input."),
    "sample_rate": Rule(1.0, "not honoured", "Remove it. To use less of a source, lower its `weight`."),
    "short_seq_prob": _harmless(0.1, "Documents are never shortened at random."),
    "packing_buffer_size": _harmless(None, "The recipe's `packing` decides, and needs no buffer."),
    "metadata_path": _harmless(None, _SIZE_ONLY, "--tokenizer-metadata"),
    "special_tokens": _harmless(None, _SIZE_ONLY, "--tokenizer-special-tokens"),
    "tiktoken_pattern": _harmless(None, _SIZE_ONLY),
    "tiktoken_num_special_tokens": _harmless(1000, _SIZE_ONLY),
    "tokenizer_sentencepiece_legacy": _harmless(False, _SIZE_ONLY),
    "tokenizer_sentencepiece_ignore_extra_whitespaces": _harmless(
        True, _SIZE_ONLY, "--no-tokenizer-sentencepiece-ignore-extra-whitespaces"
    ),
    "tokenizer_hf_no_use_fast": _harmless(False, _SIZE_ONLY),
    "use_gigatoken": _harmless(False, _SIZE_ONLY),
    "tokenizer_hf_no_include_special_tokens": _in_recipe("bos: false", False),
    "null_tokenizer_eod_id": _in_recipe("eod_id"),
    "null_tokenizer_pad_id": _in_recipe("tokenizer.pad_id", -1),
    "allow_ambiguous_pad_tokens": Rule(False, "not honoured", "Remove it: the end of a document is always trained on."),
    "sft_tokenizer_prompt_format": Rule(
        "nemotron-h-aligned", "not honoured", "Remove it, and write `chat_template` in a recipe."
    ),
    "sft_mock_dataset_config_json": _harmless(None, _MOCK),
    "varlen_mock_dataset_config_json": _harmless(None, _MOCK),
    "varlen_sbhd_validation": _harmless(False, "For padded rows, use `layout: bshd`."),
    "use_varlen_dataset": Rule(False, "refuse", "It names another dataset. Remove it: the rows are packed already."),
    "fim_data": _in_recipe("fim", False),
    "fim_rate": _in_recipe("fim.rate", 0.5),
    "fim_spm_rate": _in_recipe("fim.spm", 0.5),
    **{f"fim_{part}_token": _in_recipe(f"fim.{part}", f"<fim_{part}>") for part in ("prefix", "middle", "suffix")},
    "fim_eod_token": _in_recipe("eos", "<|endoftext|>"),
    "fim_pad_token": _harmless("<fim_pad>", "Rearranged documents are packed like any others, and need no padding."),
    **dict.fromkeys(("fim_split_sample", "fim_fragment_rate"), Rule(None, "refuse", _NO_FRAGMENTS)),
    "fim_no_prefix": Rule(None, "refuse", "Remove it, and put those documents in a source that has no `fim`."),
}


def unclassified(parser: argparse.ArgumentParser) -> dict[str, object]:
    """Returns the defaults of the data flags that these tables lack, such as those of a later Megatron."""
    return {
        action.dest: action.default
        for group in parser._action_groups
        if GROUPS.search(group.title or "")
        for action in group._group_actions
        if action.dest not in HONOURED and action.dest not in RULES
    }


def refused_flags(args: argparse.Namespace) -> Iterator[str]:
    for name, rule in _given(args):
        if rule.verdict == "refuse":
            yield f"{_flag(name, rule)} cannot be honoured. {rule.remedy}"


def contradicted_flags(args: argparse.Namespace, recipe: Recipe) -> Iterator[str]:
    """Yields a message for each flag that asks the model to learn something else than these rows would teach it."""
    given = dict(_given(args))
    for name, rule in given.items():
        if rule.verdict == "not honoured":
            yield f"{_flag(name, rule)} would have no effect on the data. {rule.remedy}"
    if getattr(args, "mmdata_recipe", None):
        yield from _overruled_by_the_recipe(args, recipe, given)
    elif not getattr(args, "fim_data", False):
        for name, rule in given.items():
            if name.startswith("fim_") and rule.verdict == "in the recipe":
                yield f"{_flag(name, rule)} would have no effect on the data. Pass `--fim-data` too, or remove it."

    if "short_seq_prob" in given and args.short_seq_prob > 0 and recipe.objective == "mlm":
        yield "`--short-seq-prob` shortens documents at random, but here they stay whole. Remove it."
    if getattr(args, "sft", False) and getattr(args, "tokenizer_type", None) == "SFTTokenizer":
        yield (
            "`--tokenizer-type SFTTokenizer` renders and labels chats by its prompt format, which is not used here. "
            "Pass `--tokenizer-type HuggingFaceTokenizer` to train on the assistant's turns in the tokenizer's own "
            "template, or write `chat_template` and `train_on` in a recipe."
        )


def _overruled_by_the_recipe(args: argparse.Namespace, recipe: Recipe, given: Mapping[str, Rule]) -> Iterator[str]:
    """Yields a message for each flag that says one thing where the recipe says another."""
    for name in ("reset_position_ids", "eod_mask_loss"):
        if getattr(args, name, False) and not getattr(recipe, name):
            yield f"{Wording().setting(name)} is given, but the recipe has `{name}: false`. Remove one."
    for name, rule in given.items():
        if rule.verdict == "in the recipe" and not _agrees(name, args, recipe):
            yield f"{_flag(name, rule)} would have no effect beside a recipe. {rule.remedy}"


def _agrees(name: str, args: argparse.Namespace, recipe: Recipe) -> bool:
    """Returns whether the recipe says the same as a flag that it takes the place of."""
    value = getattr(args, name)
    if name == "split":
        shares = _shares(value)
        is_filled_in = bool(getattr(args, "data_path", None))  # by the trainer, and `--data-path` is reported anyway
        return is_filled_in or all(math.isclose(shares[key], getattr(recipe.split, key)) for key in ("valid", "test"))
    fims = [source.fim for source in recipe.sources if source.fim]
    values_in_recipe: dict[str, list[object]] = {
        "mask_prob": [recipe.mlm.probability if recipe.objective == "mlm" else value],
        "chat_template": [recipe.chat_template],
        "null_tokenizer_eod_id": [recipe.eod_id, recipe.eos],
        "null_tokenizer_pad_id": [getattr(recipe.tokenizer, "pad_id", None)],
        "tokenizer_hf_no_include_special_tokens": [recipe.bos is False],
        "fim_data": [bool(fims)],
        "fim_rate": [fim.rate for fim in fims],
        "fim_spm_rate": [fim.spm for fim in fims],
        "fim_prefix_token": [fim.prefix for fim in fims],
        "fim_middle_token": [fim.middle for fim in fims],
        "fim_suffix_token": [fim.suffix for fim in fims],
        "fim_eod_token": [recipe.eos],
    }
    return value in values_in_recipe.get(name, ())


def ignored_flags(args: argparse.Namespace) -> Iterator[str]:
    """Yields a message for each given flag that has no effect, and would not change what the model learns."""
    for name, rule in _given(args):
        if rule.verdict == "harmless":
            yield f"{_flag(name, rule)} has no effect on the data. {rule.remedy}"
    if getattr(args, "mmdata_recipe", None) and getattr(args, "data_cache_path", None):
        yield "`--data-cache-path` has no effect beside a recipe. The recipe's `index_dir` decides."


def _given(args: argparse.Namespace) -> Iterator[tuple[str, Rule]]:
    """Yields the flags that have a rule, and another value than their default."""
    rules = dict(RULES)
    for name, default in getattr(args, "mmdata_unclassified", {}).items():
        rules[name] = Rule(default, "not honoured", "megatron-mmdata does not know it. Remove it.")
    for name, rule in rules.items():
        if getattr(args, name, None) not in (None, rule.default):
            yield name, rule


def _flag(name: str, rule: Rule) -> str:
    return f"`{rule.flag}`" if rule.flag else Wording().setting(name)


# The recipe that the flags describe.

MOCK_SPLIT = "1,1,1"
"""Megatron uses this for `--mock-data`, whatever `--split` says."""

Keys = dict[str, object]
"""Some keys of a recipe, as YAML would give them."""
Settings = Mapping[str, Any]
"""The settings that a checkpoint has recorded, by their keys in a recipe."""


def recipe_of(job: Job, *, provisional: bool = False, saved: Mapping[str, Any] | None = None) -> Recipe:
    """Returns the recipe that the job names, or else the one that its flags describe.

    A `provisional` recipe has no real tokenizer, since Megatron may not have built its own yet. `saved` is the
    fingerprint of the checkpoint that the job resumes, as `saved_fingerprint` returns it.
    """
    if job.mmdata_recipe:
        return Recipe.load(job.mmdata_recipe)
    recorded = saved["settings"] if saved else None
    if job.image_seq_length and job.total_seq_length:
        return _to_recipe(_from_mimo_flags(job, provisional, recorded))
    bert = job.mmdata_style == "bert" or "bert" in job.script
    packed = not bert and (job.takes_packed_rows or job.mmdata_style == "batch")
    sources = [source | {"fim": _fim(job)} for source in _sources(job)]
    split = MOCK_SPLIT if job.mock_data else job.split  # the trainer has filled in its default by now
    is_divided = all("split" in source for source in sources)
    values: Keys = {
        "seq_length": job.seq_length,
        "seed": job.seed,
        "tokenizer": "bytes" if provisional else _tokenizer(job, bert, recorded),
        "sources": sources,
        "bos": False if job.tokenizer_hf_no_include_special_tokens else None,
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
    return _to_recipe(values if bert else values | _document_boundaries(job, packed, recorded))


def _from_mimo_flags(job: Job, provisional: bool, recorded: Settings | None) -> Keys:
    has_data = job.data_path or job.data_args_path or job.train_data_path
    ids = {"vocab_size": tokenizer_size(job) or job.image_token_id, "pad_id": job.pad_token_id}
    return {
        "seq_length": job.total_seq_length,
        "seed": job.seed,
        "tokenizer": _tokenizer(job, False, recorded) if has_data and not provisional else ids,
        "sources": _sources(job) if has_data else "synthetic:image",
        # These scripts have no GPTDataset to agree with, so the recipe's default chooses the documents.
        "split": _split(job, _shares(job.split or (None if has_data else "8,1,1")), None, recorded),
        "layout": "thd" if job.mmdata_style == "batch" else "bshd",
        "image": {"size": job.image_size, "tokens": job.image_seq_length, "token_id": job.image_token_id},
        "index_dir": job.data_cache_path,
    }


def _fim(job: Job) -> Keys | None:
    tokens = {"prefix": job.fim_prefix_token, "middle": job.fim_middle_token, "suffix": job.fim_suffix_token}
    return {"rate": job.fim_rate, "spm": job.fim_spm_rate, **tokens} if job.fim_data else None


def _fim_end(job: Job) -> str | None:
    """Returns the end token, or None for the tokenizer's own, which the data that Megatron has prepared has."""
    return job.fim_eod_token if job.fim_data and job.fim_eod_token != Job.fim_eod_token else None


def _to_recipe(values: Keys) -> Recipe:
    try:
        return Recipe.from_dict(values)
    except RecipeError as error:
        raise RecipeError(f"The recipe made from Megatron's flags: {error}") from None


def _sources(job: Job) -> list[Keys]:
    if job.mock_data:
        return [{"path": "synthetic:text"}]
    words = Path(job.data_args_path).read_text("utf-8-sig") if job.data_args_path else job.data_path
    if words:
        return _blend(words)
    by_split = {split: getattr(job, f"{split}_data_path") for split in SPLITS}
    if job.per_split_data_args_path:
        by_split = json.loads(Path(job.per_split_data_args_path).read_bytes())
    sources = [source | {"split": split} for split in SPLITS for source in _blend(by_split.get(split) or [])]
    if not sources:
        raise RecipeError("Nothing says what to train on. Pass `--mmdata-recipe FILE`, or `--data-path`.")
    return sources


def _blend(words: str | Sequence[str]) -> list[Keys]:
    """Returns the sources of `path path ...` or of `weight path weight path ...`."""
    words = words.split() if isinstance(words, str) else [str(word).strip() for word in words]
    numbers = [bool(re.fullmatch(r"[\d.]+(e[-+]?\d+)?", word, re.I)) and not os.path.exists(word) for word in words]
    if not any(numbers):
        return [{"path": word} for word in words]
    if len(words) % 2 or any(numbers[1::2]):
        raise RecipeError(f"`--data-path` is {shown(words)}. Put one weight before each path, or none.")
    return [{"weight": weight, "path": path} for weight, path in zip(words[::2], words[1::2], strict=True)]


def _shares(text: str | None) -> dict[str, float]:
    """Returns each split's share, with the same rounding as in Megatron."""
    if not text:
        return {"train": 1.0, "valid": 0.0, "test": 0.0}
    parts = [float(part) for part in re.findall(r"\d*\.?\d+", text)]
    if not 0 < len(parts) <= 3 or not sum(parts):
        raise RecipeError(f"`--split` is {shown(text)}. Give the train, valid and test shares, such as 98,1,1.")
    weights = np.pad(parts, (0, 3 - len(parts)))
    return dict(zip(SPLITS, (weights / weights.sum()).tolist(), strict=True))


def _split(job: Job, shares: Mapping[str, float], by: str | None, recorded: Settings | None) -> Keys:
    """Returns the recipe's `split`. A resumed run goes on holding out the documents that it has held out."""
    if recorded is None:
        return {**shares, "by": by}
    kept = {split: recorded[f"split.{split}"] for split in SPLITS if f"split.{split}" in recorded}
    is_default = job.mock_data or not job.split
    if is_default or all(math.isclose(shares[split], kept[split]) for split in ("valid", "test")):
        return {**kept, "by": recorded["split.by"]}
    return {**shares, "by": recorded["split.by"] if kept["valid"] or kept["test"] else by}


def _document_boundaries(job: Job, packed: bool, recorded: Settings | None) -> Keys:
    """Returns the recipe's keys for positions and labels at the end of a document."""
    asked = {"reset_position_ids": packed or job.reset_position_ids, "eod_mask_loss": job.eod_mask_loss}
    # Values that were recorded with an `eod_id` came from flags. Others may have come from a default, and they hold
    # unless a flag asks for more.
    if recorded and recorded["eod_id"] is None and all(recorded[key] for key in asked if asked[key]):
        return {key: recorded[key] for key in asked}
    reads_eod = job.eod_mask_loss or (not packed and (job.reset_position_ids or job.reset_attention_mask))
    # Megatron's mock documents end with its id, and ours need not.
    return asked | {"eod_id": _megatrons_eod() if reads_eod and not job.mock_data else None}


def _megatrons_eod() -> int | None:
    """Returns the id that ends a document for the trainer's tokenizer, if there is one and it has such an id."""
    try:
        eod = getattr(trainer_tokenizer(), "eod", None)
    except NotImplementedError:
        return None
    return None if eod is None else int(eod)


def _tokenizer(job: Job, bert: bool, recorded: Settings | None) -> str | Keys:
    kind = job.tokenizer_type or ""
    if kind in ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer") and job.tokenizer_model:
        return str(job.tokenizer_model)
    if job.vocab_file and (kind.startswith("BertWordPiece") or (kind == "GPT2BPETokenizer" and job.merge_file)):
        return from_vocab_files(kind, job.vocab_file, job.merge_file)
    size = tokenizer_size(job)
    pad_id = job.null_tokenizer_pad_id if job.null_tokenizer_pad_id >= 0 else None
    if kind in SENTENCEPIECE_TYPES and job.tokenizer_model:
        if size is None or bert or not _needs_only_ids(job, Ids(vocab_size=size, pad_id=pad_id), recorded):
            return str(job.tokenizer_model)
    elif size is None or bert:
        unknown = "which ids are MASK and PAD" if bert else "how many ids there are"
        raise RecipeError(
            f"`--tokenizer-type {kind}` does not say {unknown}. "
            "Use `--tokenizer-type HuggingFaceTokenizer`, or name the `tokenizer` in a `--mmdata-recipe`."
        )
    return {"vocab_size": size, "pad_id": pad_id}  # the data must be ids already


def _needs_only_ids(job: Job, ids: Ids, recorded: Settings | None) -> bool:
    """Returns whether the data is Megatron's own, whose ids are all trained on, or a resumed run has read it so."""
    if recorded:
        return recorded["tokenizer"] == digest_of(tokenizer_of_ids(ids).vocabulary.stored())[:16]
    paths = [str(source["path"]) for source in _sources(job)]
    are_prepared = all(path.endswith((".bin", ".idx")) or exists(f"{path}.idx") for path in paths if not job.mock_data)
    return are_prepared and not job.fim_data
