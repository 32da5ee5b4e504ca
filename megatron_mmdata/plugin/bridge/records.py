"""Finds the run's record in the checkpoint that Bridge loads.

The files are those of `plugin/checkpoint.py`, so a checkpoint can move between Bridge and Megatron-LM. Only the choice
of the checkpoint differs: Bridge may be given one iteration's folder, and also looks under `save`.
"""

import os
from pathlib import Path

import yaml
from megatron.bridge.training.utils.checkpoint_utils import is_checkpoint_iteration_directory

from .. import checkpoint
from ..checkpoint import Record, as_path, iteration_folder, read_record
from ..job import Job
from .flags import Config


def find_record(settings: Config, step: int) -> Record | None:
    """Returns the record of the checkpoint that Bridge has loaded at this step. `settings` is `config.checkpoint`."""
    # An older run has one record for all of its checkpoints. It is read first, since rank 0 may be moving it.
    run_folder = settings.load or settings.save
    if is_checkpoint_iteration_directory(settings.load):
        run_folder = os.path.dirname(settings.load.rstrip("/")) or "."
    of_run = checkpoint.find_record(Job(load=run_folder), step)
    if of_run is None and settings.non_persistent_ckpt_type:
        of_run = checkpoint.find_record(Job(load=settings.save), step)

    folder = _resumed_folder(settings, step)
    record = (read_record(folder) if folder else None) or of_run
    if record is None and settings.custom_manager_class and run_folder:  # which may save without Bridge's function
        return read_record(as_path(run_folder))
    return record


def had_per_token_loss(config: Config) -> bool | None:
    """Returns whether the run that Bridge is about to resume had the per-token loss, or None if the run is new."""
    if config.checkpoint.finetune and config.peft is None:  # under PEFT, Bridge resumes in spite of `finetune`
        return None
    folder = _resumed_folder(config.checkpoint)
    if folder is None:
        return None
    record = read_record(folder)
    if record and record.per_token_loss is not None:
        return record.per_token_loss
    saved_config = folder / "run_config.yaml"
    if not saved_config.exists():
        return False
    model = yaml.safe_load(saved_config.read_text())["model"]
    return bool(model.get("transformer", model).get("calculate_per_token_loss"))


def _resumed_folder(settings: Config, step: int | None = None) -> Path | None:
    """Returns the checkpoint that Bridge has loaded at `step` or, with no step, the one that it will load."""
    if is_checkpoint_iteration_directory(settings.load):
        return as_path(settings.load)
    if settings.ckpt_step is not None:
        return iteration_folder(as_path(settings.load), settings.ckpt_step)
    candidates = _non_persistent_folders(settings) + ([settings.load] if settings.load else [])
    if step is None:
        step = max((checkpoint.tracked_iteration(as_path(folder)) for folder in candidates), default=0)
    for folder in candidates if step else ():
        # The nodes may have lost the latest local checkpoint, and Bridge then loads an earlier one.
        is_local = settings.non_persistent_ckpt_type == "local" and folder != settings.load
        is_eligible = is_local or folder == settings.load or checkpoint.tracked_iteration(as_path(folder)) == step
        if is_eligible and iteration_folder(as_path(folder), step).exists():
            return iteration_folder(as_path(folder), step)
    return None


def _non_persistent_folders(settings: Config) -> list[str]:
    """Returns the folders in the order in which Bridge prefers them."""
    if settings.non_persistent_ckpt_type is None:
        return []
    if settings.non_persistent_ckpt_type == "global" and settings.non_persistent_global_ckpt_dir:
        return [settings.non_persistent_global_ckpt_dir]
    name = checkpoint.LOCAL_RECORDS if settings.non_persistent_ckpt_type == "local" else "non_persistent"
    return [os.path.join(folder, name) for folder in (settings.save, settings.load) if folder]
