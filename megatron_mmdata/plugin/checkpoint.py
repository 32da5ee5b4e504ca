"""The record of a run that each checkpoint carries: which stream its rows came from, and how its steps were dealt.

    SAVE/iter_0000500/mmdata_stream.json   is that checkpoint's own record, against which a resume is checked.
    SAVE/mmdata_stream.json                describes the job that started last, for `mmdata show`.

A training loop that does not use Megatron's trainer never tells us when it saves, so it has only the second file.
"""

import contextlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError, RecipeError
from ..plan.balance import BalanceSpec, Steps
from ..plan.cost import Cost
from ..storage.atomic import publish
from ..storage.urls import is_url
from ..stream.earlier_stage import RECORD_FILE, TRACKER_FILE
from ..stream.fingerprint import Fingerprint, merge_fingerprints, saved_fingerprint
from ..stream.migrations import migrate_record
from .job import Job

FILE = RECORD_FILE
STEPS_FILE_OF_VERSION_1 = "mmdata_steps.json"
TRACKER = TRACKER_FILE
LOCAL_RECORDS = "mmdata_local"
"""A local checkpoint is spread over the nodes' own disks, so its record lies in this folder of `--save`."""
MAX_LOCAL_RECORDS = 3
"""The newest local checkpoints may be unfinished, or lost with a node."""
VERSION = 2


class StreamStart(NamedTuple):
    """The run took its rows from this stream, from row `consumed` until the next StreamStart."""

    consumed: int
    fingerprint: Fingerprint


class JobStart(NamedTuple):
    """A job began after this iteration, and dealt its steps in this way. Only `mmdata show` needs to know."""

    iteration: int
    dealing: BalanceSpec
    scheduler: str | None

    def to_json(self) -> dict[str, Any]:
        steps, cost = self.dealing.steps, self.dealing.cost
        assert isinstance(cost, Cost)
        numbers = {"steps": [steps.first, list(steps.sizes.items())], "cost": asdict(cost)}
        return self._asdict() | {"dealing": vars(self.dealing) | numbers}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "JobStart":
        first, sizes = stored["dealing"]["steps"]
        numbers = {"steps": Steps(first, dict(sizes)), "cost": Cost(**stored["dealing"]["cost"])}
        return cls(int(stored["iteration"]), BalanceSpec(**stored["dealing"] | numbers), stored["scheduler"])


@dataclass(frozen=True)
class Record:
    """What a run has trained on, from its first job to the one that made this record."""

    streams: Sequence[StreamStart] = ()
    jobs: Sequence[JobStart] = ()
    per_token_loss: bool | None = None
    """Whether the run has `--calculate-per-token-loss`, if that is known."""
    consumed: int | None = None
    """The rows that the checkpoint has consumed, if the record was made for one checkpoint."""

    def stream_at(self, row: int) -> Fingerprint | None:
        """Returns the fingerprint of the stream that gave this row, or None if the record begins later."""
        for start in reversed(self.streams):
            if start.consumed <= row:
                return start.fingerprint
        return None

    def with_stream(self, consumed: int, fingerprint: Fingerprint) -> "Record":
        """Returns the record of a run that goes on from row `consumed` with this stream.

        Whatever was recorded from that row on belongs to another branch of the run, and is left out.
        """
        streams = [start for start in self.streams if start.consumed < consumed]
        merged = merge_fingerprints(streams[-1].fingerprint, fingerprint) if streams else None
        if merged:  # the same stream, of which each side may have indexed other shards
            streams[-1] = streams[-1]._replace(fingerprint=merged)
        else:
            streams.append(StreamStart(consumed, fingerprint))
        return replace(self, streams=streams)

    def with_job(self, job: JobStart) -> "Record":
        """Returns the record of a run that goes on with this job."""
        earlier = [each for each in self.jobs if each.dealing.steps.first < job.dealing.steps.first]
        return replace(self, jobs=[*earlier, job])

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "consumed": self.consumed,
            "per_token_loss": self.per_token_loss,
            "starts": [start._asdict() for start in self.streams],
            "jobs": [job.to_json() for job in self.jobs],
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Record":
        """Reads what `to_json` gave. Other values raise KeyError, TypeError or ValueError."""
        if stored["version"] > VERSION:
            raise RecipeError(f"it has version {stored['version']}, from a later megatron-mmdata. Upgrade")
        return cls(
            streams=[StreamStart(int(start["consumed"]), saved_fingerprint(start)) for start in stored["starts"]],
            jobs=[JobStart.from_json(job) for job in stored["jobs"]],
            per_token_loss=stored["per_token_loss"],
            consumed=stored["consumed"],
        )


def as_path(folder: str | Path) -> Path:
    """Returns a Path or, for a URL, the Multi-Storage Client's path with the same methods."""
    if not isinstance(folder, str) or not is_url(folder):
        return Path(folder)
    from megatron.core.msc_utils import MultiStorageClientFeature

    if not MultiStorageClientFeature.is_enabled():
        raise RecipeError(
            f"The checkpoint folder {folder} is a URL, which Megatron would take for the name of a local folder. "
            "Install multi-storage-client, and pass `--enable-msc` or call `MultiStorageClientFeature.enable()`."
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
        f"{path} cannot be read ({error}). Restore it. If you delete it, the next start says how to go on unchecked."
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
            "Save the checkpoints in a folder that this job can write to."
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
