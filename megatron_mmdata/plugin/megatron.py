"""All that differs between versions of Megatron's trainer. It detects features, not version numbers."""

import contextlib
import copy
import importlib
import inspect
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..compat import TESTED_MEGATRON, Patch, replace, trainer_config, trainer_state, trainer_tokenizer, wrap
from ..errors import RecipeError
from ..runtime import process
from .job import Job

log = logging.getLogger("megatron_mmdata")


def training() -> Any:
    try:
        return importlib.import_module("megatron.training")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        raise RecipeError(
            "This Megatron has no `megatron.training`. Use megatron-core 0.19 or later (Python 3.12), put a "
            "Megatron-LM checkout on PYTHONPATH, or call the provider with `args=`."
        ) from None


def let_the_wheel_start() -> None:
    """The trainer starts by running `make` for its dataset helpers. A wheel has them built, and has no Makefile."""
    if "megatron.core" in sys.modules:
        wrap(Patch.START_FROM_A_WHEEL, _compile_if_possible)


def _compile_if_possible(compile_helpers: Callable[[], None], _: inspect.BoundArguments) -> None:
    if not Path(inspect.getfile(compile_helpers)).with_name("Makefile").exists():
        with contextlib.suppress(ImportError):
            importlib.import_module("megatron.core.datasets.helpers_cpp")
            return
    compile_helpers()


def skip_iterations_on_every_rank() -> None:
    """For `--iterations-to-skip`. Megatron's own way advances tp rank 0 alone, and wants the rows of its scripts."""
    wrap(Patch.SKIP_ON_EVERY_RANK, _skip_step)


def _skip_step(_: Callable[..., None], call: inspect.BoundArguments) -> None:
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    data = call.arguments["data_iterator"]
    while get_rerun_state_machine().should_run_forward_backward(data):
        is_one_item = Job.from_args(training().get_args()).hybrid_context_parallel
        for _micro_batch in range(1 if is_one_item else get_num_microbatches()):
            for stage in filter(None, data if isinstance(data, list) else [data]):
                next(stage)


def let_mimo_train() -> None:
    """The trainer of 0.19 asks every model for its process groups, and MimoModel has none."""
    from megatron.core.models.mimo import MimoModel

    if "pg_collection" not in inspect.getsource(MimoModel.__init__):
        replace(Patch.MIMO_PROCESS_GROUPS, None)  # it then takes the global ones


def let_full_validation_run(args: Namespace) -> None:
    """Megatron fails at the first full validation unless it takes the one set for a list of several."""
    args.multiple_validation_sets = args.mmdata_one_validation_set = True
    if config := trainer_config():
        config.validation.multiple_validation_sets = True


def let_virtual_stages_validate() -> None:
    """Megatron keeps each virtual stage's list of validation sets, and then takes the stages for the sets."""
    wrap(Patch.VALIDATION_SETS_BY_STAGE, _by_set)
    wrap(Patch.VALIDATION_LENGTH_BY_STAGE, _with_one_count)


def _with_one_count(build: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    """The stage before has left a list in `eval_iters`. This stage computes with it, and then makes the list again."""
    config = trainer_config()
    for owner in (training().get_args(), *([config.validation] if config else [])):
        owner.eval_iters = 0 if isinstance(owner.eval_iters, list) else owner.eval_iters
    return build(*call.args, **call.kwargs)


def _by_set(evaluate: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    data = call.arguments["data_iterator"]
    if isinstance(data, list) and all(isinstance(stage, list) for stage in data):
        call.arguments["data_iterator"] = list(map(list, zip(*data, strict=True)))
    return evaluate(*call.args, **call.kwargs)


def consumed_samples(args: Namespace, split: str) -> int:
    """Returns the trainer's count of a split's samples. It is restored before the provider is called."""
    return int(getattr(_progress(args), f"consumed_{split}_samples", 0) or 0)


def iteration(args: Namespace) -> int:
    return int(getattr(_progress(args), "iteration", 0) or 0)


def _progress(args: Namespace) -> Any:
    """Returns the object into which the trainer restores its counts.

    0.20 has a train state already, but restores only `args`. So the train state counts only where `args` has none.
    """
    return args if hasattr(args, "consumed_train_samples") else trainer_state() or args


def flags_in_checkpoint(args: Namespace) -> Namespace | None:
    """Returns the flags that Megatron has stored in the checkpoint that it will load, if it finds them."""
    from megatron.training.checkpointing import load_args_from_checkpoint

    loaded = load_args_from_checkpoint(copy.copy(args))  # which overwrites some of the flags that it is given
    return loaded[1] if isinstance(loaded, tuple) else None


def warn_if_untested() -> None:
    from megatron.core import __version__ as version

    if version.partition("+")[0] not in TESTED_MEGATRON and process.rank() == 0:
        log.warning(
            "megatron-mmdata: megatron-core %s has not been tested with this package, which is tested with %s. Each "
            "step's row is checked against the trainer's count, but try a short run and a resume first.",
            version,
            ", ".join(TESTED_MEGATRON),
        )


def batch_sizes(job: Job, consumed: int, steps: int, rows: int) -> dict[int, int]:
    """The global batch size at `consumed`, and from each later row at which a ramp-up changes it, for at least so many
    steps and up to so many rows. Nothing if that is not known."""
    module: Any = sys.modules.get("megatron.core.num_microbatches_calculator")
    if not (calculator := copy.copy(getattr(module, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None))):
        is_constant = job.global_batch_size and not (job.rampup_batch_size or job.step_batch_size_schedule)
        return {consumed: job.global_batch_size or 0} if is_constant else {}
    if isinstance(calculator, module.ConstantNumMicroBatchesCalculator):
        steps = rows = 0
    sizes, size = dict[int, int](), 0
    while not sizes or steps > 0 or consumed < rows:
        calculator.update(consumed, False)
        if size != (size := max(1, calculator.get_current_running_global_batch_size())):
            sizes[consumed] = size
        consumed, steps = consumed + size, steps - 1
    return sizes


def tokenizer_size(job: Job) -> int | None:
    """Whether the NullTokenizer adds an id to `--vocab-size` depends on the version, so ask it once it is built."""
    tokenizer = trainer_tokenizer()
    return job.vocab_size if tokenizer is None else int(tokenizer.vocab_size)


def model_vocab_size(job: Job) -> int | None:
    config = trainer_config()
    return job.padded_vocab_size or (config and config.tokenizer.padded_vocab_size)


def split_tag(split: str) -> Any:
    """By this, Megatron gives a dataset the sampler and the batch size of evaluation."""
    from megatron.core.datasets.utils import Split

    return Split[split]
