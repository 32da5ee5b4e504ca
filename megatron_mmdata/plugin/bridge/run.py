"""Follows one call of Bridge's `pretrain`: it builds the datasets, checks each step and records each checkpoint."""

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.training.callbacks import Callback, CallbackContext, CallbackManager
from megatron.bridge.training.utils.train_utils import prepare_forward_step_func
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

from ...compat import Patch, wrap, wrap_if_imported
from ...errors import MMDataError, RecipeError
from ...recipe.recipe import Recipe
from ...recipe.sections import SPLITS
from ...recipe.topology import Topology
from ...runtime import process
from ..dataset import torch_lets_dicts_pin_themselves
from ..job import Job
from ..job_data import JobData, Progress
from ..loss import count_tokens_exactly, stop_counting_tokens
from ..metering import start_metering, stop_metering
from ..reporting import Reporter
from ..resume import Tracker
from ..trainer import warn_if_untested
from . import records
from .flags import ConfigWording, flags_of, has_scheduler, shape_of, transformer_of
from .model import Model, give_thinkers_our_positions
from .rows import Converter
from .steps import ForwardStep, kinds_in
from .watch import WatchedStep

log = logging.getLogger("megatron_mmdata")


class Run:
    """Connects Bridge's state with the job's data."""

    _converter: Converter

    def __init__(self, state: Any, step: ForwardStep, *, packed: bool) -> None:
        self.config = state.cfg
        self.tracker: Tracker | None = None
        self._state = state
        self._step = step
        self._packed = packed
        self._reporter: Reporter | None = None

    def note_model(self, chunks: Sequence[Any]) -> None:
        """Fits the rows to the model, which Bridge builds before the datasets."""
        transformer = transformer_of(self.config)
        model = Model.of(chunks[0])
        model.check_rows(self._step, packed=self._packed, cp_size=transformer.context_parallel_size)
        give_thinkers_our_positions(chunks)
        wrap_if_imported(Patch.BRIDGE_OMNI_SOUNDS, _keep_sounds_whole)
        self._converter = Converter(transformer, model, self._step)

    def build_datasets(self, context: DatasetBuildContext) -> tuple[object, ...]:
        config, done = self.config, self._state.train_state
        consumed = {"train": done.consumed_train_samples, "valid": done.consumed_valid_samples, "test": 0}
        in_training = Topology.from_megatron(context.pg_collection)
        topology = replace(
            in_training, cp_size=math.lcm(in_training.cp_size, config.dist.eval_context_parallel_size or 1)
        )
        flags = flags_of(config)
        if consumed["train"] and not flags.calculate_per_token_loss:  # the run has had the mean, and keeps it
            flags.mmdata_mean_loss = True
        record = records.find_record(config.checkpoint, done.step) if consumed["train"] else None
        data = JobData(
            flags,
            (context.train_samples, context.valid_samples, context.test_samples),
            Progress(done.step, consumed, record),
            topology,
            under_trainer=True,
            model=shape_of(config),
            convert=self._converter,
        )
        train, valid, test = map(data.data, SPLITS)
        for dataset in filter(None, (train, valid, test)):
            self._step.check_stream(dataset.stream)
        if train is not None:
            _check_both_encoders_run(data.job, kinds_in(train.stream))
        self.tracker = data.tracker
        if train is not None and (data.job.has_writers or data.job.save):
            meter = start_metering(data, train.stream, in_training, self._consumed_rows)
            self._reporter = Reporter(data.job, data.topology, train, data.dealing, meter)
        return train, valid, test

    def _consumed_rows(self) -> int:
        return int(self._state.train_state.consumed_train_samples)

    def begin_step(self) -> None:
        self._converter.first_rows = ()
        if self.tracker:
            self.tracker.check_step(self._consumed_rows())

    def end_step(self) -> None:
        state, done = self._state, self._state.train_state  # Bridge has not yet counted the step that has ended
        first = done.consumed_train_samples
        end = first + get_current_running_global_batch_size()
        strays = [row for row in self._converter.first_rows if not first <= row < end]
        # An older torch has micro-batches converted when they arrive, which may be ahead of their step.
        if strays and not self.config.dataset.trust_step and torch_lets_dicts_pin_themselves():
            raise MMDataError(
                f"Bridge counts step {done.step + 1} as the rows {first:,} to {end - 1:,}, but it began with row "
                f"{strays[0]:,}, so a resume would repeat or lose rows. Take one micro-batch in each forward step."
            )
        if self._reporter:
            self._reporter.report(done.step + 1, end, state.tensorboard_logger, state.wandb_logger)


def _check_both_encoders_run(job: Job, kinds: set[str]) -> None:
    """Refuses the settings under which a rank that has only pictures would wait for one that has only sound."""
    name = job.first_given("overlap_grad_reduce", "use_megatron_fsdp", "use_torch_fsdp2")
    if name and "audio" in kinds and len(kinds) > 1:
        raise RecipeError(
            f"Some micro-batches may lack sound or pictures, and {job.flag(name)} hangs if a rank skips a trained "
            "encoder. Turn it off."
        )


def _keep_sounds_whole(get_audio_features: Callable[..., object], call: inspect.BoundArguments) -> object:
    if _run:  # our rows never cut a sound, so there is nothing to trim
        call.arguments["expected_audio_token_counts"] = None
    return get_audio_features(*call.args, **call.kwargs)


_run: Run | None = None


def current_run() -> Run | None:
    return _run


def pretrain_with_our_data(pretrain: Callable[..., object], call: inspect.BoundArguments) -> object:
    """Checks the forward step before the model is built, adds our callbacks, and calls Bridge's `_pretrain`."""
    global _run
    state, given = call.arguments["state"], call.arguments["forward_step_func"]
    config = state.cfg
    warn_if_untested()
    recipe = Recipe.load(config.dataset.recipe)
    packed = recipe.layout == "thd"
    step = ForwardStep(given)
    if packed and (twin := step.twin_for_packed_rows()):
        asked = step
        given = call.arguments["forward_step_func"] = twin
        step = ForwardStep(twin)
        if process.rank() == 0:
            log.warning("megatron-mmdata: `%s` takes no packed rows, so `%s` runs in its place.", asked.name, step.name)
    step.check_recipe(recipe, config)
    if packed and step.packs_for_itself:
        # Bridge's check of the configuration, which is over, allows this only with several rows in a micro-batch.
        config.dataset.enable_in_batch_packing = True
    if not config.dataset.trust_step:
        bound = prepare_forward_step_func(given, state)
        watched = WatchedStep(bound, step, packed=packed, scheduled=has_scheduler(config))
        call.arguments["forward_step_func"] = watched

    manager = call.arguments.get("callback_manager") or CallbackManager()
    if _hooks.on_train_start not in manager.list_callbacks("on_train_start"):  # a restart comes with the same manager
        manager.add(_hooks)
    call.arguments["callback_manager"] = manager
    wrap(Patch.BRIDGE_NOTE_A_SAVE, _hooks.save)
    wrap(Patch.BRIDGE_RECORD_IN_CHECKPOINT, _hooks.write_record)

    _run = Run(state, step, packed=packed)
    if transformer_of(config).calculate_per_token_loss:
        count_tokens_exactly(recipe, "bridge", ConfigWording(config))
    try:
        return pretrain(*call.args, **call.kwargs)
    finally:
        _run = None
        stop_counting_tokens()
        stop_metering()


class _Hooks(Callback):
    """Passes Bridge's events on to the current run. It does nothing during a run on other data."""

    _saving: inspect.BoundArguments | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        if _run:
            _run.note_model(context.model)

    def on_train_start(self, context: CallbackContext) -> None:
        if _run:  # Bridge does not announce the first step if that is among `iterations_to_skip`
            _run.begin_step()

    def on_train_step_start(self, context: CallbackContext) -> None:
        if _run:
            _run.begin_step()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if _run:
            _run.end_step()

    def save(self, save_checkpoint: Callable[..., object], call: inspect.BoundArguments) -> object:
        state = call.arguments["state"]
        if not _run or state.cfg is not _run.config:
            return save_checkpoint(*call.args, **call.kwargs)
        if _run.tracker:
            _run.tracker.before_save()
        if _run.tracker and not call.arguments.get("non_persistent_ckpt"):
            _run.tracker.forget_checkpoint(state.train_state.step)
        self._saving = call
        try:
            return save_checkpoint(*call.args, **call.kwargs)
        finally:
            self._saving = None

    def write_record(self, get_tracker_filename: Callable[..., str], call: inspect.BoundArguments) -> str:
        """Writes the record when the first rank is about to announce the checkpoint that it is saving."""
        if self._saving and _run and _run.tracker:
            saved = self._saving.arguments
            done = saved["state"].train_state
            _run.tracker.record_checkpoint(
                done.step,
                done.consumed_train_samples,
                call.arguments["checkpoints_path"],
                non_persistent=bool(saved.get("non_persistent_ckpt")),
            )
        return get_tracker_filename(*call.args, **call.kwargs)


_hooks = _Hooks()
