"""A recipe as the `dataset` of a Bridge configuration.

Bridge tells a dataset neither its configuration nor its progress, so we listen where its trainer passes them on.
"""

import functools
import inspect
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from megatron.bridge.data.base import DatasetBuildContext, DatasetProvider
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from ...compat import Patch, wrap
from ...config.recipe import Recipe
from ...config.sections import SPLITS
from ...config.topology import Topology
from ...errors import RecipeError
from ...runtime import launcher
from ...stream.splits import sources_in
from ..job_data import JobData, Progress
from ..megatron import let_the_wheel_start
from ..reporting import Reporter
from .flags import flags_of, in_its_words, shape_of, transformer_of

log = logging.getLogger("megatron_mmdata")


@dataclass(kw_only=True)
class RecipeDataset(DatasetProvider):
    recipe: str
    align: int | None = None
    balance: bool = True
    media_cost: float | None = None
    allow_changed_stream: bool = False
    dataloader_type: str = "single"

    # Bridge reads these.
    skip_getting_attention_mask_from_dataset = False  # or a middle pipeline stage would get no `cu_seqlens`
    enable_in_batch_packing = enable_global_batch_packing = yields_unpacked_samples = False

    def build_datasets(self, context: DatasetBuildContext) -> tuple[Any, Any, Any]:
        if not _run or _run.state.cfg.dataset is not self:
            raise RecipeError("This dataset needs the progress of a run. Give it to Bridge's `pretrain` or `finetune`.")
        config, done = _run.state.cfg, _run.state.train_state
        progress = Progress(
            done.step, {"train": done.consumed_train_samples, "valid": done.consumed_valid_samples, "test": 0}
        )
        counts = context.train_samples, context.valid_samples, context.test_samples
        topology = Topology.from_megatron(context.pg_collection)
        topology = replace(topology, cp_size=math.lcm(topology.cp_size, config.dist.eval_context_parallel_size or 1))
        with in_its_words(config):
            flags = flags_of(config, _run.forward_step)
            job = JobData(flags, counts, progress, topology, under_trainer=True, model=shape_of(config))
            train, valid, test = map(job.data, SPLITS)
        for dataset in filter(None, (train, valid, test)):
            dataset.collate_fn = list if job.job.scheduler else _micro_batch
        if train is not None and (config.logger.tensorboard_dir or config.logger.wandb_project):
            _run.reporter = Reporter(job.job, job.topology, train, job.dealing)
        return train, valid, test

    def prepare(self, config: Any) -> None:
        """Before Bridge checks the configuration."""
        recipe, model = Recipe.load(self.recipe), transformer_of(config)
        if self.dataloader_type != "single":
            raise RecipeError(
                f"`dataset.dataloader_type` is {self.dataloader_type!r}. Use 'single', the only one that keeps the "
                "stream's order and resumes on any number of ranks."
            )
        if getattr(getattr(config.model, "dist_train", None), "use_dist_train", False):
            raise RecipeError("Under `use_dist_train`, the encoder's ranks would be dealt other rows. Turn it off.")
        if config.validation.eval_iters and not sources_in(recipe, "valid"):
            config.validation.eval_iters = 0
            if launcher.rank() == 0:
                log.warning("megatron-mmdata: %s has no valid split, so nothing is evaluated.", self.recipe)
        if getattr(model, "sequence_packing_scheduler", None) or getattr(model, "dynamic_context_parallel", False):
            self.enable_global_batch_packing = self.yields_unpacked_samples = True
            return
        rows = max(config.train.micro_batch_size, config.validation.eval_micro_batch_size or 0)
        self.enable_in_batch_packing = recipe.layout == "thd" and config.train.micro_batch_size > 1
        if recipe.pad == "tight" or (recipe.layout == "thd" and rows > 1):
            model._enable_in_batch_packing = True  # pipeline stages then tell each other their shapes


class VisualInputs(GenericVisualInputs):
    """Also with what Bridge has no field for. Its step leaves out what the model does not take."""

    @classmethod
    def of(cls, tensors: dict[str, Any]) -> "VisualInputs":
        inputs = cls()
        for name, value in tensors.items():
            setattr(inputs, name, value)
        return inputs

    def as_model_kwargs(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def pin_memory(self) -> "VisualInputs":
        return self.of({name: value.pin_memory() for name, value in self.as_model_kwargs().items()})


def _micro_batch(items: list[dict[str, Any]]) -> dict[str, Any]:
    [rows] = items
    return rows | {"visual_inputs": VisualInputs.of(rows["visual_inputs"])} if "visual_inputs" in rows else rows


@dataclass
class _Run:
    state: Any
    forward_step: str
    """The name of its module."""
    reporter: Reporter | None = None


_run: _Run | None = None


def _with_our_settings(update: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    if isinstance((config := call.args[0]).dataset, RecipeDataset):
        config.dataset.prepare(config)
    return update(*call.args, **call.kwargs)


def _noting_the_run(train: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    global _run
    step = call.arguments["forward_step_func"]
    step = step.func if isinstance(step, functools.partial) else step
    _run = _Run(call.arguments["state"], step.__module__.rpartition(".")[2])
    try:
        return train(*call.args, **call.kwargs)
    finally:
        _run = None


def _then_report(training_log: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    result = training_log(*call.args, **call.kwargs)
    if _run and _run.reporter:
        state, done = _run.state, _run.state.train_state
        _run.reporter.report(done.step, done.consumed_train_samples, state.tensorboard_logger, state.wandb_logger)
    return result


let_the_wheel_start()
wrap(Patch.BRIDGE_SETTINGS, _with_our_settings)
wrap(Patch.BRIDGE_RUN, _noting_the_run)
wrap(Patch.BRIDGE_STATISTICS, _then_report)
register_allowed_target_prefix(f"{__name__}.")  # so that a saved configuration can be read again
