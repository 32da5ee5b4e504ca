"""Keeps a job and its stream in step: it checks a resume, checks each step's row, and records each checkpoint."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace

import torch.distributed as dist

from ..compat import Patch, wrap
from ..errors import DataError, MMDataError, RecipeError
from ..keys import digest_of
from ..plan.balance import BalanceSpec
from ..runtime import process
from ..stream.fingerprint import Fingerprint
from ..stream.resume import Resume
from ..stream.stream import Stream
from . import checkpoint
from .checkpoint import JobStart, Record
from .job import Job


class Tracker:
    """Follows one job's training stream, from the row at which the job started."""

    def __init__(
        self,
        job: Job,
        stream: Stream,
        resumed: Record | None,
        iteration: int,
        consumed: int,
        dealing: BalanceSpec | None,
    ) -> None:
        """`stream` has been opened with what `resume_of` gives for the `resumed` record."""
        if job.save:
            checkpoint.as_path(job.save)  # every rank refuses a URL that the first could not write to
        stream.check_start(consumed)
        stream.reach(consumed)  # any indexing up to that row comes now, while no rank is in a collective

        self.job = job
        self._stream = stream
        self._first_row = consumed
        self._dealing = dealing
        record = replace(resumed or Record(), per_token_loss=job.calculate_per_token_loss, consumed=None)
        self._record = record.with_job(JobStart(iteration, dealing, job.scheduler)) if dealing else record
        self._is_first_step = True
        self.next_row: Callable[[], int] | None = None
        """This gives the row at which the job's iterator stands, on the ranks that read every micro-batch."""
        self.before_save: Callable[[], None] = lambda: None
        """Every rank calls this before it saves a checkpoint."""

    def record_at(self, consumed: int) -> Record:
        """Returns the record for a checkpoint that has consumed so many rows. It needs no other rank."""
        record = self._record.with_stream(self._first_row, self._stream.fingerprint_at(consumed))
        return replace(record, consumed=consumed)

    def forget_checkpoint(self, iteration: int) -> None:
        """Removes the record that another branch of the run has saved there, so that it cannot outlive its weights."""
        if process.rank() == 0 and self.job.save:
            folder = checkpoint.iteration_folder(checkpoint.as_path(self.job.save), iteration)
            (folder / checkpoint.FILE).unlink(missing_ok=True)

    def record_checkpoint(self, iteration: int, consumed: int, run_folder: str, non_persistent: bool) -> None:
        """Writes the record of the checkpoint that is being saved in `run_folder`, and brings the run's up to date."""
        record = self.record_at(consumed)
        if non_persistent and self.job.non_persistent_ckpt_type == "local":
            checkpoint.write_local_record(self.job, iteration, record)
        else:
            checkpoint.write_record(checkpoint.iteration_folder(checkpoint.as_path(run_folder), iteration), record)
        if self.job.save:
            checkpoint.write_run_record(self.job, replace(record, consumed=None))

    def write_run_record(self, *, keep_current: bool) -> None:
        """Writes the job's record into `--save`. With `keep_current`, it is written again as shards are indexed."""
        write = functools.partial(_write_run_record, self.job, self._record, self._first_row)
        write(self._stream.fingerprint)
        if keep_current:
            self._stream.watch(write)

    def check_step(self, trainers_row: int) -> None:
        """Raises unless the trainer's count of consumed samples, at the start of a step, is the stream's next row."""
        if self._is_first_step:
            our_row = self._first_row
        elif self.next_row:
            our_row = self.next_row()
        elif self._dealing:  # Megatron's own sampler chooses the rows, but we have dealt them in steps
            our_row = self._dealing.steps.containing(max(trainers_row, self._first_row)).start
        else:
            return
        self._is_first_step = False
        if our_row != trainers_row:
            raise MMDataError(
                f"The trainer counts {trainers_row:,} consumed samples, but the stream is at row {our_row:,}, so rows "
                "would repeat or be lost. Take one micro-batch in each forward step, and count its rows as the "
                "samples. If the script does so, use a megatron-core that we have tested, and please report this one."
            )


def resume_of(job: Job, resumed: Record | None, iteration: int, consumed: int) -> Resume | None:
    """Returns how the training stream goes on from a checkpoint's record, or raises if that record cannot be used."""
    switch = f"{job.wording.verb.lower()} {job.flag('mmdata_allow_changed_stream')}"
    saved = resumed.stream_at(consumed - 1) if resumed else None
    if not (consumed and job.load) or job.mmdata_allow_changed_stream or job.skip_train:
        return Resume(saved, consumed) if saved else None
    if not resumed or not saved:
        raise RecipeError(
            f"The checkpoint of iteration {iteration} in {job.load} has no record of its stream ({checkpoint.FILE}), "
            f"so nothing shows that this job would go on with the same data. Restore that file, or {switch} to "
            f"go on from row {consumed:,} unchecked."
        )
    if resumed.consumed not in (None, consumed) and job.override_ckpt_iteration is None:
        raise RecipeError(
            f"The checkpoint of iteration {iteration} in {job.load} was saved at row {resumed.consumed:,}, but the "
            f"trainer resumes at row {consumed:,}. Restore the checkpoint's own {checkpoint.FILE}, or {switch}."
        )
    return Resume(saved, consumed, f"Undo the change, or {switch} to go on.")


def _write_run_record(job: Job, record: Record, first_row: int, fingerprint: Fingerprint) -> None:
    checkpoint.write_run_record(job, record.with_stream(first_row, fingerprint))


def check_that_ranks_agree(stream: Stream, consumed: int) -> None:
    """Raises if this rank has another stream than the others, as when nodes have different copies of the data.

    The job's store takes the place of a collective, in which the first rank to finish indexing would time out.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    store = dist.distributed_c10d._get_default_store()
    start = store.add(f"mmdata/starts/{dist.get_rank()}", 1)
    views: dict[str, object] = {
        "reached": stream.fingerprint_at(consumed),
        "on disk": sorted(stream.shards),
    }
    # Ranks may have come to the index at different times. Until it is whole, the other shards go by their sizes.
    if not any(shards.missing for shards in stream.shards.values()):
        views["whole"] = stream.fingerprint["sources"]
    for name, view in views.items():
        digest = digest_of(view)
        if store.compare_set(f"mmdata/{name}/{start}", "", digest).decode() != digest:
            raise DataError(
                f"Rank {dist.get_rank()} has another stream than the first rank to start. Give every node the same "
                "recipe, data and version of `tokenizers`, or one `index_dir` that all of them share."
            )


class _TrainerHooks:
    """Calls the running job's Tracker from Megatron's trainer."""

    tracker: Tracker
    consumed_samples: Callable[[], int]
    _saving: inspect.BoundArguments | None = None

    def check_step(self, update_num_microbatches: Callable[..., None], call: inspect.BoundArguments) -> None:
        # The trainer passes `consistency_check=False` once, at the top of each step.
        if call.arguments.get("consistency_check") is False:
            self.tracker.check_step(call.arguments["consumed_samples"])
        update_num_microbatches(*call.args, **call.kwargs)

    def save(self, save_checkpoint: Callable[..., object], call: inspect.BoundArguments) -> object:
        self.tracker.before_save()
        if not call.arguments.get("non_persistent_ckpt"):
            self.tracker.forget_checkpoint(call.arguments["iteration"])
        self._saving = call
        try:
            return save_checkpoint(*call.args, **call.kwargs)
        finally:
            self._saving = None

    def write_record(self, get_tracker_filename: Callable[..., str], call: inspect.BoundArguments) -> str:
        """Writes the record when the first rank is about to announce the checkpoint that it is saving."""
        if self._saving:
            saved = self._saving.arguments
            self.tracker.record_checkpoint(
                saved["iteration"],
                self.consumed_samples(),
                call.arguments["checkpoints_path"],
                non_persistent=bool(saved.get("non_persistent_ckpt")),
            )
        return get_tracker_filename(*call.args, **call.kwargs)


_hooks = _TrainerHooks()


def follow_trainer(tracker: Tracker, consumed_samples: Callable[[], int]) -> None:
    """Has Megatron's trainer check each step against `tracker`, and put its record into each checkpoint."""
    _hooks.tracker, _hooks.consumed_samples = tracker, consumed_samples
    wrap(Patch.CHECK_EACH_STEP, _hooks.check_step)
    wrap(Patch.NOTE_A_SAVE, _hooks.save)
    wrap(Patch.RECORD_IN_CHECKPOINT, _hooks.write_record)
