"""The function that Megatron calls for its train, valid and test data."""

import functools
import inspect
import weakref
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from ..compat import Patch, wrap
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology, current_topology
from .checkpoint import as_path, find_record, read_record, resumed_iteration
from .job import Job
from .job_data import Data, JobData, Progress
from .loss import count_tokens_exactly
from .metering import start_metering
from .reporting import Reporter
from .resume import follow_trainer
from .rows import give_models_the_padding, needs_padding_mask
from .schedulers import let_hybrid_cp_train
from .trainer import (
    consumed_samples,
    iteration,
    let_mimo_train,
    let_virtual_stages_validate,
    skip_iterations_on_every_rank,
    training,
    warn_if_untested,
)


def provider(
    train_val_test_num_samples: Sequence[int | None],
    vp_stage: int | None = None,
    *,
    args: Namespace | None = None,
    topology: Topology | None = None,
    **_: object,
) -> tuple[Any, ...]:
    """Returns the train, valid and test datasets or, with `--dataloader-type external`, iterators.

    A split that is not needed is None, and several validation sets are a list. A training loop that does not use
    `megatron.training` gives its flags as `args`, and a `topology` unless Megatron's `parallel_state` has it.
    """
    global _latest
    under_trainer = args is None
    args = args or training().get_args()
    run = _latest() if _latest else None
    # The trainer calls once for each virtual stage, and those calls share their streams.
    if run is None or vp_stage is None or vp_stage in run.stages or run.args is not args:
        if under_trainer:
            warn_if_untested()
        progress = _progress_of(args, under_trainer)
        topology = topology or current_topology()
        run = JobData(args, train_val_test_num_samples, progress, topology, under_trainer=under_trainer)
        _latest = weakref.ref(run)
    run.stages.add(vp_stage)
    train, valid, test = (run.data(split) for split in SPLITS)
    if under_trainer and len(run.stages) == 1:
        _prepare_trainer(run, train, has_virtual_stages=vp_stage is not None)
    if run.job.scheduler and run.topology.tp_rank:  # it insists that they have no iterator
        return None, [None] * len(valid) if isinstance(valid, list) else None, None
    return train, valid, test


# Every rank builds its data, so that all of them share the indexing and none waits in a collective meanwhile.
provider.is_distributed = True  # type: ignore[attr-defined]
train_valid_test_datasets_provider = provider


def _progress_of(args: Namespace, under_trainer: bool) -> Progress:
    job, done = Job.from_args(args), iteration(args)
    consumed = {split: consumed_samples(args, split) for split in SPLITS}
    record = None
    if consumed["train"] and job.load:
        record = find_record(job, resumed_iteration(job) if job.override_ckpt_iteration is not None else done)
        if record is None and not under_trainer:
            record = read_record(as_path(job.load))
    return Progress(done, consumed, record)


def _prepare_trainer(run: JobData, train: Data | None, *, has_virtual_stages: bool) -> None:
    """Applies the patches that this job needs."""
    global _reporter
    job, style = run.job, run.job.style(run.recipe)
    consumed_rows = functools.partial(consumed_samples, run.args, "train")
    if run.tracker:
        follow_trainer(run.tracker, consumed_rows)
    if job.calculate_per_token_loss:
        count_tokens_exactly(run.recipe, style, job.wording)
    every_rank_reads = style == "batch" or bool(job.scheduler)
    if needs_padding_mask(job, run.recipe, style):
        give_models_the_padding()
        every_rank_reads = True
    if job.iterations_to_skip and every_rank_reads:
        skip_iterations_on_every_rank()
    if style == "mimo":
        let_mimo_train()
    if job.hybrid_context_parallel:
        let_hybrid_cp_train()
    if job.full_validation and has_virtual_stages:
        let_virtual_stages_validate()
    if train is not None and (job.has_writers or job.save):
        meter = start_metering(run, train.stream, run.topology, consumed_rows)
        _reporter = Reporter(job, run.topology, train, run.dealing, meter)
        wrap(Patch.LOG_STATISTICS, _then_report)


def _then_report(training_log: Callable[..., object], call: inspect.BoundArguments) -> object:
    result = training_log(*call.args, **call.kwargs)
    if _reporter:
        trainer = training()
        consumed = consumed_samples(trainer.get_args(), "train")
        _reporter.report(
            call.arguments["iteration"], consumed, trainer.get_tensorboard_writer(), trainer.get_wandb_writer()
        )
    return result


_reporter: Reporter | None = None
_latest: "weakref.ref[JobData] | None" = None
