"""Runs an unmodified pretrain script with the provider that its flags name."""

import inspect
import runpy
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from ..compat import Patch, wrap
from ..recipe.recipe import Recipe
from ..runtime import process
from ..stream.splits import sources_in
from ..tokenize.load import load_tokenizer
from .arguments import add_arguments, resolve_provider
from .checkpoint import Record, find_record, resumed_iteration
from .checks import shapes_vary_between_stages
from .flags import recipe_of
from .job import Job
from .loss import loss_flags, use_per_token_loss_in_every_config
from .provider import provider
from .trainer import flags_in_checkpoint, training

NULL_TOKENIZER = "NullTokenizer"


def run_script(script: str, arguments: list[str]) -> None:
    """Runs a script whose folder is on `sys.path` already, since a Megatron-LM checkout brings its own `megatron`."""
    sys.argv = [script, *arguments]
    training()
    wrap(Patch.USE_OUR_PROVIDER, _with_provider)
    wrap(Patch.ADD_OUR_FLAGS, _with_our_flags)
    wrap(Patch.SET_NEEDED_FLAGS, _with_needed_flags)
    runpy.run_path(script, run_name="__main__")


def needed_flags(args: Namespace, recipe: Recipe) -> dict[str, object]:
    """Returns the flags that must change for the script to read the recipe's rows."""
    job = Job.from_args(args)
    style = job.style(recipe)
    wanted: dict[str, object] = {}
    if job.seq_length is None and job.encoder_seq_length is None:
        wanted["seq_length"] = recipe.seq_length
    if job.max_position_embeddings is None:
        wanted["max_position_embeddings"] = max(recipe.seq_lengths.values())
    if style == "gpt":
        if recipe.layout == "thd" and not job.sft and not job.scheduler:
            wanted["dataloader_inter_document_masking"] = False
            wanted[job.packing_flag] = True
        if recipe.layout == "thd" or not job.reset_attention_mask:
            wanted["create_attention_mask_in_dataloader"] = False
    if style == "bert":
        wanted["bert_binary_head"] = False
    if not job.full_validation and not sources_in(recipe, "valid"):
        wanted["eval_iters"] = 0
    length = job.train_iters or job.train_samples
    if job.eval_interval is None and length:
        wanted["eval_interval"] = length + 1  # never: the trainer divides by it
    varying = shapes_vary_between_stages(job, recipe)
    if varying and job.moe_token_dispatcher_type == "allgather":
        wanted["moe_token_dispatcher_type"] = "alltoall"  # even with no experts, varying lengths rule the other out
    changes = {name: value for name, value in wanted.items() if getattr(args, name, value) != value}
    if varying:
        changes["variable_seq_lengths"] = True  # which is no flag of the parser's, so `args` may lack it
    return changes


def _tokenizer_flags(job: Job) -> dict[str, object]:
    """Returns the flags of a NullTokenizer of the recipe's size, unless Megatron is given a tokenizer of its own."""
    if (
        not job.mmdata_recipe
        or job.tokenizer_model
        or job.vocab_file
        or job.tokenizer_type not in (None, NULL_TOKENIZER)
    ):
        return {}
    flags: dict[str, object] = {} if job.tokenizer_type else {"tokenizer_type": NULL_TOKENIZER}
    if job.vocab_size is None:
        flags["vocab_size"] = load_tokenizer(Recipe.load(job.mmdata_recipe).index_spec()).vocabulary.size
    return flags


def _loader_flags(args: Namespace) -> dict[str, object]:
    """Returns the loader type and the number of workers, where the command line leaves them open."""
    job = Job.from_args(args)
    is_single_required = job.has_dynamic_cp  # Megatron asserts it
    flags: dict[str, object] = {}
    if args.dataloader_type is None:
        flags["dataloader_type"] = "single" if is_single_required else "external"
    given = [count for count in (job.mmdata_workers, args.num_workers) if count is not None]
    workers = given[0] if given else process.default_workers()
    return flags | {name: workers for name in ("mmdata_workers", "num_workers") if getattr(args, name) is None}


def _had_per_token_loss(args: Namespace, record: Record | None) -> bool | None:
    """Returns whether the run that this job resumes had the per-token loss, or None if it resumes none."""
    if record and record.per_token_loss is not None:
        return record.per_token_loss
    stored = flags_in_checkpoint(args) if resumed_iteration(Job.from_args(args)) else None
    return getattr(stored, "calculate_per_token_loss", None)


def _with_our_flags(parse_args: Callable[..., object], call: inspect.BoundArguments) -> object:
    add_their_arguments = call.arguments.get("extra_args_provider") or (lambda parser: parser)

    def add_all_arguments(parser: ArgumentParser) -> ArgumentParser:
        parser = add_arguments(add_their_arguments(parser))
        # Only None tells a flag that was left out from one that was given its usual value.
        parser.set_defaults(mmdata_usual_num_workers=parser.get_default("num_workers"), num_workers=None)
        return parser

    call.arguments["extra_args_provider"] = add_all_arguments
    return parse_args(*call.args, **call.kwargs)


def _with_needed_flags(validate_args: Callable[..., object], call: inspect.BoundArguments) -> object:
    args = call.args[0]
    if resolve_provider(args, default=validate_args) is not provider:
        if args.num_workers is None:
            args.num_workers = args.mmdata_usual_num_workers
        return validate_args(*call.args, **call.kwargs)

    changed: dict[str, object] = {}

    def change(flags: dict[str, object]) -> None:
        new = {name: value for name, value in flags.items() if getattr(args, name, None) != value}
        vars(args).update(new)
        changed.update(new)

    change(_tokenizer_flags(Job.from_args(args)))
    for name, value in call.arguments.get("defaults", {}).items():  # as it is about to: the recipe may need them
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    change(_loader_flags(args))
    job = Job.from_args(args)
    record = find_record(job, resumed_iteration(job))
    saved = record.streams[-1].fingerprint if record and record.streams else None
    if not (job.calculate_per_token_loss or job.mmdata_mean_loss):
        change(loss_flags(job, _had_per_token_loss(args, record)))
    if args.calculate_per_token_loss:
        use_per_token_loss_in_every_config()

    before = needed_flags(args, recipe_of(Job.from_args(args), provisional=True, saved=saved))
    before.pop("eval_iters", None)  # validation may yet give `--split` a default
    change(before)
    validated = validate_args(*call.args, **call.kwargs)
    # Once more, since validation also resets `variable_seq_lengths`.
    change(needed_flags(args, recipe_of(Job.from_args(args), provisional=True, saved=saved)))
    if changed and process.rank() == 0:
        listing = ", ".join(f"{name}={value}" for name, value in changed.items())
        print(f"megatron-mmdata: set {listing}, as these rows need", flush=True)
    return validated


def _with_provider(pretrain: Callable[..., object], call: inspect.BoundArguments) -> object:
    own = call.arguments["train_valid_test_dataset_provider"]
    call.arguments["train_valid_test_dataset_provider"] = _ChosenProvider(own)
    return pretrain(*call.args, **call.kwargs)


class _ChosenProvider:
    """Stands for the provider that the flags name, which older scripts parse only inside `pretrain`."""

    def __init__(self, own: Callable[..., object]) -> None:
        self._own = own

    @property
    def is_distributed(self) -> bool:
        return bool(getattr(self._resolve(), "is_distributed", False))

    def __call__(self, counts: object, vp_stage: int | None = None) -> object:
        return self._resolve()(counts, **({} if vp_stage is None else {"vp_stage": vp_stage}))

    def _resolve(self) -> Callable[..., object]:
        return resolve_provider(training().get_args(), default=self._own)
