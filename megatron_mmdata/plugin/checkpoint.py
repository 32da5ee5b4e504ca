"""Reads and writes a run's record in Megatron's checkpoint folders.

    SAVE/iter_0000500/mmdata_stream.json   is that checkpoint's own record, against which a resume is checked.
    SAVE/mmdata_stream.json                describes the job that started last, for `mmdata show`.

A training loop that does not use Megatron's trainer never tells us when it saves, so it has only the second file.
"""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from ..errors import DataError, RecipeError
from ..storage.atomic import publish
from ..storage.urls import is_url
from ..stream.migrations import migrate_record
from .job import Job
from .record import Record

FILE = "mmdata_stream.json"
STEPS_FILE_OF_VERSION_1 = "mmdata_steps.json"
TRACKER = "latest_checkpointed_iteration.txt"
LOCAL_RECORDS = "mmdata_local"
"""A local checkpoint is spread over the nodes' own disks, so its record lies in this folder of `--save`."""
MAX_LOCAL_RECORDS = 3
"""The newest local checkpoints may be unfinished, or lost with a node."""


def as_path(folder: str | Path) -> Path:
    """Returns a Path or, for a URL, the Multi-Storage Client's path with the same methods."""
    if not isinstance(folder, str) or not is_url(folder):
        return Path(folder)
    from megatron.core.msc_utils import MultiStorageClientFeature

    if not MultiStorageClientFeature.is_enabled():
        raise RecipeError(
            f"The checkpoint folder {folder} is a URL, which Megatron would take for the name of a local folder. "
            "Install multi-storage-client, and pass `--enable-msc`."
        )
    return MultiStorageClientFeature.import_package().Path(folder)


def iteration_folder(run_folder: Path, iteration: int) -> Path:
    return run_folder / f"iter_{iteration:07d}"


def read_record(folder: Path) -> Record | None:
    """Returns the record in a checkpoint's or a run's folder, or None if it has none."""
    stored = _read_json(folder / FILE)
    return None if stored is None else _parse(stored, folder)


def write_record(folder: Path, record: Record) -> None:
    """Writes a record so that it appears whole or not at all."""
    _write_file(folder, FILE, json.dumps(record.to_json()))


def write_run_record(job: Job, record: Record) -> None:
    """Writes the record of the job that started last into `--save`."""
    assert job.save
    folder = as_path(job.save)
    if shared := _read_version_1(folder):
        _give_checkpoints_their_own(job, shared)
    write_record(folder, record)


def write_local_record(job: Job, iteration: int, record: Record) -> None:
    """Writes the record of a local checkpoint, and removes those of checkpoints that Megatron has deleted."""
    assert job.save
    folder = as_path(job.save) / LOCAL_RECORDS
    write_record(iteration_folder(folder, iteration), record)
    _write_file(folder, TRACKER, str(iteration))
    if isinstance(folder, Path):
        earlier = [each for each in folder.glob("iter_*") if each.name <= iteration_folder(folder, iteration).name]
        for outdated in sorted(earlier)[:-MAX_LOCAL_RECORDS]:
            shutil.rmtree(outdated)


def resumed_iteration(job: Job) -> int:
    """Returns the iteration of the checkpoint that Megatron will choose to resume, or 0 if it will start afresh."""
    if not job.load or job.finetune:
        return 0
    persistent = job.ckpt_step or tracked_iteration(as_path(job.load))
    non_persistent = _non_persistent_folder(job, job.load)
    return max(persistent, tracked_iteration(non_persistent) if non_persistent else 0)


def find_record(job: Job, iteration: int) -> Record | None:
    """Returns the record of the checkpoint that Megatron's trainer loads at this iteration, or None if it has none."""
    if not job.load or not iteration:
        return None
    run_folder = as_path(job.load)
    # This is read first, since the first rank may be moving it into the checkpoints' folders at this moment.
    shared = _read_version_1(run_folder)
    non_persistent = _non_persistent_folder(job, job.load)
    if non_persistent and job.non_persistent_ckpt_type == "local":
        if record := read_record(iteration_folder(non_persistent, iteration)):
            return record
    elif non_persistent and tracked_iteration(non_persistent) == iteration:
        run_folder = non_persistent
    return read_record(iteration_folder(run_folder, iteration)) or shared


def _non_persistent_folder(job: Job, run_folder: str) -> Path | None:
    if job.non_persistent_ckpt_type == "local":
        return as_path(run_folder) / LOCAL_RECORDS
    if job.non_persistent_ckpt_type == "global":
        own = job.non_persistent_global_ckpt_dir
        return as_path(own) if own else as_path(run_folder) / "non_persistent"
    return None


def tracked_iteration(folder: Path) -> int:
    """Returns the iteration that Megatron's tracker file names. A release checkpoint counts as 0, as it does there."""
    tracker = folder / TRACKER
    text = tracker.read_text().strip() if tracker.exists() else ""
    return int(text) if text.isdigit() else 0


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error


def _parse(stored: Any, folder: Path) -> Record:
    try:
        return Record.from_json(stored if "version" in stored else _from_version_1(stored, folder))
    except (KeyError, TypeError, ValueError) as error:
        raise _unreadable(folder / FILE, error) from error


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(
        f"{path} cannot be read ({error}). Restore it, or delete it and resume with `--mmdata-allow-changed-stream`."
    )


def _write_file(folder: Path, name: str, text: str) -> None:
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
            with publish(folder / name) as file:
                file.write(text.encode())
        else:  # an object appears whole in any case
            (folder / name).write_text(text)
    except OSError as error:
        raise DataError(
            f"{folder / name} cannot be written ({error}), and no resume could be checked without it. "
            "Give `--save` a folder that this job can write to."
        ) from error


# Version 1 kept one record for all checkpoints of a run, in two files of the `--save` folder.


def _read_version_1(run_folder: Path) -> Record | None:
    stored = _read_json(run_folder / FILE)
    return _parse(stored, run_folder) if isinstance(stored, dict) and "version" not in stored else None


def _from_version_1(stored: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    jobs = []
    with contextlib.suppress(DataError):  # no resume needs the second file
        jobs = (_read_json(run_folder / STEPS_FILE_OF_VERSION_1) or {}).get("starts", [])
    return migrate_record(stored, jobs)


def _give_checkpoints_their_own(job: Job, shared: Record) -> None:
    assert job.save
    for run_folder in filter(None, [as_path(job.save), _non_persistent_folder(job, job.save)]):
        for checkpoint in run_folder.glob("iter_*"):
            if checkpoint.is_dir() and not (checkpoint / FILE).exists():
                write_record(checkpoint, shared)
