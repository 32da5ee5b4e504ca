"""What becomes of each data, tokenizer and validation flag of Megatron: it is honoured, warned of, or refused."""

import argparse
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ..recipe.recipe import Recipe
from .job import dashed

GROUPS = re.compile(r"data|tokenizer|validation|^sft$", re.IGNORECASE)
"""The titles of the parser's groups that hold such flags."""


class Rule(NamedTuple):
    """For a flag that has another value than Megatron's `default`."""

    default: Any
    verdict: Literal["warn", "warn beside a recipe", "refuse"]
    remedy: str
    flag: str | None = None
    """The flag, if it is not its name with dashes."""


HONOURED = {
    # By the trainer or by Megatron's DataLoader, whatever the provider
    *("eval_iters", "eval_interval", "start_eval_at_iter", "eval_global_batch_size", "eval_micro_batch_size"),
    *("skip_train", "test_mode", "eval_empty_cuda_cache", "sft_loss_log_mode", "pin_memory", "persistent_workers"),
    # By Megatron's own tokenizer, which sizes the model's embedding
    *("tokenizer_type", "vocab_size", "padded_vocab_size", "pad_vocab_size", "vocab_extra_ids", "trust_remote_code"),
    # By us. checks.py refuses the values that do not suit the recipe.
    *("seq_length", "encoder_seq_length", "dataloader_type", "num_workers", "phase_transition_iterations", "sft"),
    *("dataloader_inter_document_masking", "create_attention_mask_in_dataloader", "reset_attention_mask"),
    *("reset_position_ids", "eod_mask_loss"),
    *("full_validation", "multiple_validation_sets", "validation_set_names"),
}


def _in_recipe(key: str, default: Any = None) -> Rule:
    return Rule(default, "warn beside a recipe", f"The recipe's `{key}` decides.")


def _warn(default: Any, remedy: str, flag: str | None = None) -> Rule:
    return Rule(default, "warn", remedy, flag)


_NO_CACHE = "It is for the index of `GPTDataset`, which is not built."
_SIZE_ONLY = "Megatron's tokenizer only sizes the model. Text is tokenized as the tokenizer's own files say."
_NO_FRAGMENTS = "Fill-in-the-middle takes a whole document. Remove it, and make each fragment a record of its own."
_NO_PAD = "Every id in the data is trained on, and padding is known by its place."
_MOCK = "For made-up data, use `--mock-data` or the source `synthetic:text`."

RULES = {
    **dict.fromkeys(("data_path", "data_args_path", "per_split_data_args_path"), _in_recipe("sources")),
    **dict.fromkeys(("train_data_path", "valid_data_path", "test_data_path"), _in_recipe("sources")),
    **dict.fromkeys(("tokenizer_model", "vocab_file", "merge_file"), _in_recipe("tokenizer")),
    "mock_data": _in_recipe("sources", False),
    "split": _in_recipe("split"),
    "data_cache_path": _in_recipe("index_dir"),
    "mask_prob": _in_recipe("mlm.probability", 0.15),
    "chat_template": _in_recipe("chat_template"),
    "per_dataset_sequences_path": _warn(None, _NO_CACHE),
    "dataloader_fast_cache_load": _warn(False, _NO_CACHE),
    "dataloader_defer_npy_index_mmap": _warn(False, _NO_CACHE),
    "mid_level_dataset_surplus": _warn(0.005, _NO_CACHE),
    "num_dataset_builder_threads": _warn(1, "Indexing uses this rank's share of the node's cores."),
    "object_storage_cache_path": _warn(None, "The index goes to the recipe's `index_dir`, or `--data-cache-path`."),
    "mmap_bin_files": _warn(True, "A `.bin` file is always mapped.", "--no-mmap-bin-files"),
    "data_sharding": _warn(True, "The shuffle never depends on the ranks.", "--no-data-sharding"),
    "decoder_seq_length": _warn(None, "The rows have no separate decoder input."),
    "sample_rate": _warn(1.0, "To use less of a source, lower its `weight`."),
    "short_seq_prob": _warn(0.1, "Documents are never shortened at random."),
    "packing_buffer_size": _warn(None, "The recipe's `packing` decides, and needs no buffer."),
    "metadata_path": _warn(None, _SIZE_ONLY, "--tokenizer-metadata"),
    "special_tokens": _warn(None, _SIZE_ONLY, "--tokenizer-special-tokens"),
    "tiktoken_pattern": _warn(None, _SIZE_ONLY),
    "tiktoken_num_special_tokens": _warn(1000, _SIZE_ONLY),
    "tokenizer_sentencepiece_legacy": _warn(False, _SIZE_ONLY),
    "tokenizer_sentencepiece_ignore_extra_whitespaces": _warn(
        True, _SIZE_ONLY, "--no-tokenizer-sentencepiece-ignore-extra-whitespaces"
    ),
    "tokenizer_hf_no_use_fast": _warn(False, _SIZE_ONLY),
    "use_gigatoken": _warn(False, _SIZE_ONLY),
    "tokenizer_hf_no_include_special_tokens": _warn(False, "A recipe's `bos` and `eos` say what text gets."),
    "null_tokenizer_eod_id": _in_recipe("eod_id"),
    "null_tokenizer_pad_id": _warn(-1, _NO_PAD),
    "allow_ambiguous_pad_tokens": _warn(False, _NO_PAD),
    "sft_tokenizer_prompt_format": _warn("nemotron-h-aligned", "Chats are rendered by the recipe's `chat_template`."),
    "sft_mock_dataset_config_json": _warn(None, _MOCK),
    "varlen_mock_dataset_config_json": _warn(None, _MOCK),
    "varlen_sbhd_validation": _warn(False, "For padded rows, use `layout: bshd`."),
    "use_varlen_dataset": Rule(False, "refuse", "It names another dataset. Remove it: the rows are packed already."),
    "fim_data": _in_recipe("fim", False),
    "fim_rate": _in_recipe("fim.rate", 0.5),
    "fim_spm_rate": _in_recipe("fim.spm", 0.5),
    **{f"fim_{part}_token": _in_recipe(f"fim.{part}", f"<fim_{part}>") for part in ("prefix", "middle", "suffix")},
    "fim_eod_token": _in_recipe("eos", "<|endoftext|>"),
    "fim_pad_token": _warn("<fim_pad>", "Rearranged documents are packed like any others, and need no padding."),
    **dict.fromkeys(("fim_split_sample", "fim_fragment_rate"), Rule(None, "refuse", _NO_FRAGMENTS)),
    "fim_no_prefix": Rule(None, "refuse", "Remove it, and put those documents in a source that has no `fim`."),
}


def unclassified(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The defaults of the data flags that this page does not know, such as those of a later Megatron."""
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


def contradicted_flags(args: argparse.Namespace, recipe: Recipe, *, is_resumed: bool) -> Iterator[str]:
    """Yield a message for each flag that asks the model to learn something else than these rows would teach it."""
    if getattr(args, "mmdata_recipe", None):
        for name in ("reset_position_ids", "eod_mask_loss"):
            if getattr(args, name, False) and not getattr(recipe, name):
                yield f"{dashed(name)} is given, but the recipe has `{name}: false`. Remove one."
    elif not is_resumed:  # a run that has started goes on with its rows, and is warned
        yield from _beyond_the_flags_recipe(args, recipe)


def _beyond_the_flags_recipe(args: argparse.Namespace, recipe: Recipe) -> Iterator[str]:
    """Yield a message for each flag that changes the samples of Megatron's own dataset in a way that ours cannot."""
    given = dict(_given(args))
    for name in ("null_tokenizer_pad_id", "allow_ambiguous_pad_tokens"):
        if name in given and recipe.objective == "causal":
            yield (
                f"{dashed(name)} leaves pad ids in the data out of the loss, but here every id is trained on. Remove "
                "the flag, and any padding from the data."
            )
    if "short_seq_prob" in given and args.short_seq_prob > 0 and recipe.objective == "mlm":
        yield "`--short-seq-prob` shortens documents at random, but here they stay whole. Remove it."
    if getattr(args, "sft", False) and getattr(args, "tokenizer_type", None) == "SFTTokenizer":
        yield (
            "`--tokenizer-type SFTTokenizer` renders and labels chats by its prompt format, which is not used here. "
            "Pass `--tokenizer-type HuggingFaceTokenizer` to train on the assistant's turns in the tokenizer's own "
            "template, or write `chat_template` and `train_on` in a recipe."
        )


def ignored_flags(args: argparse.Namespace, recipe: Recipe) -> Iterator[str]:
    has_recipe = bool(getattr(args, "mmdata_recipe", None))
    agreeing: dict[str, object] = {"tokenizer_model": recipe.tokenizer, "mask_prob": recipe.mlm.probability}
    agreeing["null_tokenizer_eod_id"] = recipe.eod_id
    for name, rule in _given(args):
        overruled = rule.verdict == "warn beside a recipe" and has_recipe and getattr(args, name) != agreeing.get(name)
        if overruled or rule.verdict == "warn":
            yield f"{_flag(name, rule)} has no effect on the data. {rule.remedy}"
        elif name.startswith("fim_") and not has_recipe and not getattr(args, "fim_data", False):
            yield f"{_flag(name, rule)} has no effect on the data. Pass `--fim-data` too."


def _given(args: argparse.Namespace) -> Iterator[tuple[str, Rule]]:
    unknown = getattr(args, "mmdata_unclassified", {})
    rules = RULES | {name: _warn(default, "megatron-mmdata does not know it.") for name, default in unknown.items()}
    return ((name, rule) for name, rule in rules.items() if getattr(args, name, None) not in (None, rule.default))


def _flag(name: str, rule: Rule) -> str:
    return f"`{rule.flag or '--' + name.replace('_', '-')}`"
