"""The function that Megatron calls for its train, valid and test data."""

import inspect
import weakref
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from ..adapters.get_batch import current_topology
from ..compat import Patch, wrap
from ..config.sections import SPLITS
from .checks import style_of
from .hybrid_cp import let_hybrid_cp_train
from .job_data import JobData, Progress
from .megatron import (
    consumed_samples,
    iteration,
    let_mimo_train,
    let_virtual_stages_validate,
    skip_iterations_on_every_rank,
    training,
)
from .reporting import Reporter


def provider(
    train_val_test_num_samples: Sequence[int | None],
    vp_stage: int | None = None,
    *,
    args: Namespace | None = None,
    **_: Any,
) -> tuple[Any, Any, Any]:
    """Datasets or, with `--dataloader-type external`, iterators. A split that is not needed is None, and several
    validation sets are a list.

    `args` stands in for Megatron's parsed flags, for a training loop that does not use `megatron.training`.
    """
    global _latest, _reporter
    under_trainer, args = args is None, args or training().get_args()
    run = _latest() if _latest else None
    if run is None or vp_stage is None or vp_stage in run.stages or run.args is not args:
        progress = Progress(iteration(args), {split: consumed_samples(args, split) for split in SPLITS})
        run = JobData(args, train_val_test_num_samples, progress, current_topology(), under_trainer=under_trainer)
        _latest = weakref.ref(run)
    run.stages.add(vp_stage)
    train, valid, test = (run.data(split) for split in SPLITS)
    if under_trainer and len(run.stages) == 1:
        job = run.job
        if style_of(job, run.recipe) == "mimo":
            let_mimo_train()
        if job.hybrid_context_parallel:
            let_hybrid_cp_train()
        if job.iterations_to_skip and (job.mmdata_style == "batch" or job.scheduler):
            skip_iterations_on_every_rank()
        if job.full_validation and vp_stage is not None:
            let_virtual_stages_validate()
        if train is not None and (job.tensorboard_dir or job.wandb_project):
            _reporter = Reporter(job, run.topology, train, run.dealing)
            wrap(Patch.LOG_STATISTICS, _then_report)
    if run.job.scheduler and run.topology.tp_rank:  # it insists that they have no iterator
        return None, [None] * len(valid) if isinstance(valid, list) else None, None
    return train, valid, test


# Every rank builds its data, so that all of them share the indexing and none waits in a collective meanwhile.
provider.is_distributed = True  # type: ignore[attr-defined]
train_valid_test_datasets_provider = provider


def _then_report(training_log: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    result, trainer = training_log(*call.args, **call.kwargs), training()
    if _reporter:
        consumed = consumed_samples(trainer.get_args(), "train")
        _reporter.report(
            call.arguments["iteration"], consumed, trainer.get_tensorboard_writer(), trainer.get_wandb_writer()
        )
    return result


_reporter: Reporter | None = None
_latest: "weakref.ref[JobData] | None" = None
