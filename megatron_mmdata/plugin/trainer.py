"""Reads the state of Megatron's trainer, and mends what it cannot do. Versions are told apart by their features."""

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
    """Imports and returns `megatron.training`."""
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
    """Skips the `make` with which the trainer starts, if a wheel has built its helpers and has no Makefile."""
    if "megatron.core" in sys.modules:
        wrap(Patch.START_FROM_A_WHEEL, _compile_if_possible)


def _compile_if_possible(compile_helpers: Callable[[], None], _: inspect.BoundArguments) -> None:
    if not Path(inspect.getfile(compile_helpers)).with_name("Makefile").exists():
        with contextlib.suppress(ImportError):
            importlib.import_module("megatron.core.datasets.helpers_cpp")
            return
    compile_helpers()


def skip_iterations_on_every_rank() -> None:
    """Has `--iterations-to-skip` advance the iterators of all ranks, for a job in which all of them read."""
    wrap(Patch.SKIP_ON_EVERY_RANK, _skip_step)


def _skip_step(_: Callable[..., None], call: inspect.BoundArguments) -> None:
    from megatron.core.num_microbatches_calculator import get_num_microbatches
    from megatron.core.rerun_state_machine import get_rerun_state_machine

    data = call.arguments["data_iterator"]
    stages = data if isinstance(data, list) else [data]
    step_is_one_item = Job.from_args(training().get_args()).hybrid_context_parallel
    while get_rerun_state_machine().should_run_forward_backward(data):
        for _item in range(1 if step_is_one_item else get_num_microbatches()):
            for stage in filter(None, stages):
                next(stage)


def let_mimo_train() -> None:
    """Gives MimoModel the `pg_collection` for which the trainer of 0.19 asks every model."""
    from megatron.core.models.mimo import MimoModel

    if "pg_collection" not in inspect.getsource(MimoModel.__init__):
        replace(Patch.MIMO_PROCESS_GROUPS, None)  # it then takes the global ones


def let_full_validation_run(args: Namespace) -> None:
    """Has Megatron take the one validation set for a list of sets, without which its full validation fails."""
    args.multiple_validation_sets = args.mmdata_one_validation_set = True
    if config := trainer_config():
        config.validation.multiple_validation_sets = True


def let_virtual_stages_validate() -> None:
    """Keeps Megatron from taking the virtual stages' lists of validation sets for the sets themselves."""
    wrap(Patch.VALIDATION_SETS_BY_STAGE, _by_set)
    wrap(Patch.VALIDATION_LENGTH_BY_STAGE, _with_one_count)


def _with_one_count(build: Callable[..., object], call: inspect.BoundArguments) -> object:
    """Resets the list that the last virtual stage has left in `eval_iters`, which this stage would compute with."""
    config = trainer_config()
    owners = [training().get_args(), config.validation] if config else [training().get_args()]
    for owner in owners:
        if isinstance(owner.eval_iters, list):
            owner.eval_iters = 0
    return build(*call.args, **call.kwargs)


def _by_set(evaluate: Callable[..., object], call: inspect.BoundArguments) -> object:
    data = call.arguments["data_iterator"]
    if isinstance(data, list) and all(isinstance(stage, list) for stage in data):
        call.arguments["data_iterator"] = list(map(list, zip(*data, strict=True)))
    return evaluate(*call.args, **call.kwargs)


def consumed_samples(args: Namespace, split: str) -> int:
    """Returns the trainer's count of a split's samples. It is restored before the provider is called."""
    return int(getattr(_progress(args), f"consumed_{split}_samples", 0) or 0)


def iteration(args: Namespace) -> int:
    return int(getattr(_progress(args), "iteration", 0) or 0)


def _progress(args: Namespace) -> object:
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
    """Returns the global batch size at row `consumed`, and at each later row from which a ramp-up changes it.

    It looks at least `steps` ahead, and up to row `rows`. The result is empty if the sizes are not known.
    """
    module: Any = sys.modules.get("megatron.core.num_microbatches_calculator")
    calculator = copy.copy(getattr(module, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None))
    if not calculator:
        has_ramp_up = job.rampup_batch_size or job.step_batch_size_schedule
        return {consumed: job.global_batch_size} if job.global_batch_size and not has_ramp_up else {}
    if isinstance(calculator, module.ConstantNumMicroBatchesCalculator):
        steps = rows = 0
    sizes: dict[int, int] = {}
    previous_size = 0
    while not sizes or steps > 0 or consumed < rows:
        calculator.update(consumed, False)
        size = max(1, calculator.get_current_running_global_batch_size())
        if size != previous_size:
            sizes[consumed] = size
        previous_size = size
        consumed += size
        steps -= 1
    return sizes


def tokenizer_size(job: Job) -> int | None:
    """Returns the size of Megatron's tokenizer. In some versions the NullTokenizer adds an id to `--vocab-size`."""
    tokenizer = trainer_tokenizer()
    return job.vocab_size if tokenizer is None else int(tokenizer.vocab_size)


def model_vocab_size(job: Job) -> int | None:
    config = trainer_config()
    return job.padded_vocab_size or (config and config.tokenizer.padded_vocab_size)


def split_tag(split: str) -> object:
    """Returns the tag by which Megatron gives a dataset the sampler and the batch size of evaluation."""
    from megatron.core.datasets.utils import Split

    return Split[split]
