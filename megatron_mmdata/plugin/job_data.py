"""Opens and checks the streams of a training job, and makes its datasets or iterators."""

import functools
import logging
import math
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..errors import DataError
from ..index.room import check_room_for_run
from ..loader.batcher import StageOnly
from ..loader.loader import Loader
from ..recipe.recipe import Recipe
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology
from ..runtime import process
from ..sources.discover import NoFiles
from ..storage import hub_data
from ..stream.defaults import as_resumed
from ..stream.fingerprint import Fingerprint
from ..stream.splits import sources_in
from ..stream.stream import Stream
from ..stream.subsets import EmptySplit
from .checkpoint import Record
from .checks import check_encoder_use, check_flags, check_streams, validation_set_names
from .dataset import RowDataset
from .flags import recipe_of
from .iterator import BatchIterator, PassIterator, SharedLoader
from .job import Job
from .loss import check_loss
from .resume import Tracker, check_that_ranks_agree, resume_of
from .rows import Convert, ScriptRows
from .schedulers import ScheduledRows, settle_align
from .steps import check_length, dealing_of, describe_dealing, next_length_change, rows_of_run
from .trainer import let_full_validation_run, model_vocab_size

log = logging.getLogger("megatron_mmdata")

Data = RowDataset | BatchIterator
"""What the trainer reads a split from, under `single` and under `external`."""


class Progress(NamedTuple):
    """How far a run has come, as restored from its checkpoint."""

    iteration: int
    consumed: Mapping[str, int]
    """The rows of each split."""
    record: Record | None = None


class JobData:
    """JobData holds the open streams of one rank, which its virtual pipeline stages share.

    Args:
        counts: The numbers of train, valid and test samples that the trainer asks for. None asks for one pass.
        under_trainer: Whether the caller is Megatron's or Bridge's trainer, and not a loop of the user's own.
        model: The model's shape, if that is not among the flags.
        convert: Turns a Batch of whole rows into what the forward step reads, if that is none of Megatron's scripts.
    """

    def __init__(
        self,
        args: Namespace,
        counts: Sequence[int | None],
        progress: Progress,
        topology: Topology,
        *,
        under_trainer: bool,
        model: Mapping[str, Any] | None = None,
        convert: Convert | None = None,
    ) -> None:
        self.args = args
        self.job = job = Job.from_args(args)
        self.topology = replace(topology, sequence_parallel=job.sequence_parallel, token_multiple=job.token_multiple)
        self.iteration = progress.iteration
        self.stages: set[int | None] = set()
        """The virtual stages that have asked for their data. It holds None in a job that has no virtual stages."""

        first_row = progress.consumed["train"]
        resumed = progress.record if first_row else None
        saved = resumed.stream_at(first_row - 1) if resumed else None
        self.recipe = recipe_of(job, saved=saved)
        if saved:
            self.recipe = as_resumed(self.recipe, saved["defaults"])
        check_flags(args, self.recipe, self.topology, is_resumed=saved is not None)
        self._choose_form(convert)
        self._settle_counts(counts, progress, under_trainer)

        run_rows = self._counts["train"]
        check_length(job, self.recipe, first_row, progress.iteration, run_rows)
        self.dealing = None
        if run_rows and not job.skip_train:
            self.dealing = dealing_of(job, model or vars(args), self.topology, first_row, progress.iteration, run_rows)

        self._resume = resume_of(job, resumed, progress.iteration, first_row) if run_rows != 0 else None
        with hub_data.pinned(saved.get("commits", {}) if saved else {}):
            self._streams = self._open_streams(self._settle_align(saved))
        self._loaders: dict[Stream, SharedLoader] = {}
        self.tracker = None
        """This follows the training stream, unless the job does not train."""
        if "train" in self._streams and not job.skip_train:
            self.tracker = self._start_training(resumed, progress.iteration, under_trainer)
        for stream in self._streams.get("valid", ()):
            stream.plan.prepare()
        if under_trainer and self.dealing and self.topology.dp_size > 1 and process.rank() == 0:
            print(f"megatron-mmdata: {describe_dealing(job)}", flush=True)

    def data(self, split: str) -> Any:
        """Returns a split's Data. It is None if the split is not needed, and a list for several validation sets."""
        found = [self._data_of(split, stream) for stream in self._streams.get(split, ())]
        if len(found) > 1:
            return found
        return found[0] if found else None

    def _choose_form(self, convert: Convert | None) -> None:
        """Decides which part of a micro-batch this rank reads, and what the script is given."""
        job = self.job
        style = job.style(self.recipe)
        # A model with media may slice for itself, and `get_batch` does it for one that does not.
        self._whole_rows = style != "batch" or self.recipe.has_media
        # MTP and other styles may want tokens and grids on a middle stage, but never pixels.
        self._stage_only: StageOnly = True if style == "batch" and not job.mtp_num_layers else "media"
        if style == "llava":  # its script broadcasts the pictures on every stage, and fails on an empty tensor
            self._stage_only = False
        self._reading_topology = self.topology
        self._convert: Convert | None = None
        if job.scheduler:  # it slices, and chooses what each stage gets
            self._convert = ScheduledRows(job, self.topology)
            self._reading_topology = Topology(dp_rank=self.topology.dp_rank, dp_size=self.topology.dp_size)
        elif style != "batch":
            self._convert = convert or ScriptRows(style, job, self.recipe)

    def _settle_counts(self, counts: Sequence[int | None], progress: Progress, under_trainer: bool) -> None:
        """Decides at which row each split starts, and how many rows it needs."""
        job = self.job
        self._counts = dict(zip(SPLITS, counts, strict=True))
        self._counts["train"] = rows_of_run(job, progress.consumed["train"], progress.iteration, self._counts["train"])
        if job.full_validation and under_trainer and not job.multiple_validation_sets:
            let_full_validation_run(self.args)
        if job.full_validation and (under_trainer or job.multiple_validation_sets) and sources_in(self.recipe, "test"):
            message = "megatron-mmdata: Megatron cannot score a test split under %s. It is skipped."
            log.warning(message, job.flag("full_validation"))
            self._counts["test"] = 0
        self._consumed = dict(progress.consumed)
        if job.skip_train or self._counts["valid"] is None:
            self._consumed["valid"] = 0

    def _settle_align(self, saved: Fingerprint | None) -> int:
        job = self.job
        recorded = saved["settings"]["align"] if saved else None
        if recorded and job.mmdata_allow_changed_stream and recorded % self.topology.cp_chunks:
            recorded = None
        recipe = self.recipe if job.mmdata_align is None else self.recipe.with_align(job.mmdata_align)
        if job.scheduler:
            return settle_align(job, self.topology, recipe, recorded)
        return self.topology.settle_align(recipe, recorded)

    def _open_streams(self, align: int) -> dict[str, list[Stream]]:
        streams = {}
        for split, count in self._counts.items():
            must_exist = split == "train" and not self.job.skip_train  # opening it then says why it has no source
            if count != 0 and (sources_in(self.recipe, split) or must_exist):
                streams[split] = self._open_split(split, align, once=count is None)
        all_streams = [stream for each in streams.values() for stream in each]
        check_streams(self.job, self.recipe, all_streams, model_vocab_size(self.job))
        return streams

    def _open_split(self, split: str, align: int, once: bool) -> list[Stream]:
        if split == "train":
            return [Stream(self.recipe, align=align, once=once, resume=self._resume)]
        recipe = self.recipe.with_seq_length(self._seq_length())
        if self._resume:  # the checkpoint has the defaults of the earlier stage, whose folder may be gone
            recipe = replace(recipe, start_after=None)
        open_stream = functools.partial(Stream, recipe, split, align=align, once=once)
        if split == "valid" and self.job.has_validation_sets:
            return _open_validation_sets(self.job, recipe, lambda name: open_stream(source=name))
        return [open_stream()]

    def _seq_length(self) -> int:
        """Returns which of the recipe's lengths this job's model is set up for."""
        for given in (self.job.total_seq_length, self.job.seq_length):
            if given and given in self.recipe.seq_lengths.values():
                return given
        return self.recipe.seq_length_at(self._consumed["train"])

    def _start_training(self, resumed: Record | None, iteration: int, under_trainer: bool) -> Tracker:
        """Checks that the job can train from its first row, and records its start."""
        job = self.job
        [train] = self._streams["train"]
        first_row = self._consumed["train"]
        if train.modalities:
            check_encoder_use(job, (shard for shards in train.shards.values() for shard in shards.examples()))
        check_loss(job, train, may_keep_mean=resumed is not None and not resumed.per_token_loss)
        tracker = Tracker(job, train, resumed, iteration, first_row, self.dealing)
        run_rows = self._counts["train"]
        _check_end(train, run_rows)
        tokens = (run_rows - first_row) * self.recipe.seq_length_at(first_row) if run_rows else None
        check_room_for_run(train.shards.values(), tokens)
        if under_trainer:
            check_that_ranks_agree(train, first_row)
        if job.save and process.rank() == 0:
            tracker.write_run_record(keep_current=not under_trainer)
        return tracker

    def _data_of(self, split: str, stream: Stream) -> Data:
        is_external = self.job.dataloader_type == "external"
        data = self._iterator(split, stream) if is_external else self._dataset(split, stream)
        if None not in self.stages:
            vars(data)["run"] = self  # keeps this alive for the next virtual stage
        return data

    def _iterator(self, split: str, stream: Stream) -> BatchIterator:
        if stream not in self._loaders:
            open_loader = self._loader_opener(split, stream)
            self._loaders[stream] = SharedLoader(open_loader, self._max_stage_lag(), consumed=self._consumed[split])
        kind = PassIterator if stream.once else BatchIterator
        iterator = kind(self._loaders[stream], self._convert)
        # Other ranks and virtual stages may not read at all: that is for the script to decide.
        reads_always = self.topology.tp_rank == self.topology.cp_rank == self.topology.pp_rank == 0
        if split == "train" and self.tracker and reads_always and len(self.stages) <= 1:
            self.tracker.next_row = iterator.consumed
        return iterator

    def _loader_opener(self, split: str, stream: Stream) -> Callable[..., Loader]:
        job = self.job
        open_loader = functools.partial(
            Loader,
            stream,
            micro_batch_size=job.rows_in_micro_batch(split),
            topology=self._reading_topology,
            workers=job.mmdata_workers,
            device="cuda" if torch.cuda.is_available() and not job.scheduler else "cpu",
            whole_rows=self._whole_rows,
            broadcast="pp" if job.mmdata_broadcast == "pp" else bool(job.mmdata_broadcast),
            stage_only=self._stage_only,
        )
        dealing = self.dealing
        if split != "train" or not dealing or dealing.moves == "nothing":
            return open_loader
        return functools.partial(
            open_loader,
            global_batch_size=dealing.steps.sizes,
            cost=dealing.cost,
            whole_micro_batches=dealing.moves == "micro_batches",
        )

    def _max_stage_lag(self) -> int:
        """Returns how many micro-batches one virtual stage can be behind another."""
        if None in self.stages:
            return 0
        return 2 * max(self.topology.pp_size, self.job.microbatch_group_size_per_vp_stage)

    def _dataset(self, split: str, stream: Stream) -> RowDataset:
        consumed = self._consumed[split]
        micro_batch_size = self.job.rows_in_micro_batch(split)
        stream.plan.check_micro_batches(consumed, micro_batch_size)
        if stream.once:  # filled up, so that every rank makes the same number of steps
            stride = self.topology.dp_size * micro_batch_size
            length = math.ceil(len(stream) / stride) * stride
        else:  # Megatron's count assumes that the batch size has never changed, so the consumed rows are added
            length = (self._counts[split] or 0) + consumed
            length = min(length, next_length_change(stream.recipe, consumed) or length)
        dealing = self.dealing if split == "train" else None
        return RowDataset(
            stream, length, self._reading_topology, self._convert, self._whole_rows, self._stage_only, dealing
        )


def _check_end(train: Stream, run_rows: int | None) -> None:
    """Raises now if the stream will end before the run does, as far as that can be told with no more indexing."""
    sources = [shards.source for shards in train.shards.values()]
    may_end = any(each.max_epochs for each in sources) and all(map(train.recipe.retires, sources))
    if run_rows and may_end and not any(shards.missing for shards in train.shards.values()):
        train.plan.retired(run_rows)


def _open_validation_sets(job: Job, recipe: Recipe, open_set: Callable[[str], Stream]) -> list[Stream]:
    """Returns the streams of `--multiple-validation-sets`. A set that the user has not named may have no documents."""
    streams = []
    empty: dict[str, DataError] = {}
    for name in validation_set_names(job, recipe):
        try:
            streams.append(open_set(name))
        except EmptySplit as error:
            if job.validation_set_names:
                raise
            empty[name] = error
        except NoFiles as error:  # the files of a source that is no longer trained on may have been deleted
            members = [source for source in recipe.sources if name in dict(source.lineage())]
            if job.validation_set_names or not all(map(recipe.retires, members)):
                raise
            empty[name] = error
    if not streams:
        raise next(iter(empty.values()))
    if process.rank() == 0:
        for name, cause in empty.items():
            log.warning("megatron-mmdata: %r gets no validation loss. %s", name, cause)
        labels = job.validation_set_names or range(len(streams))
        listing = ", ".join(f"validation-{label} is {each.source}" for label, each in zip(labels, streams, strict=True))
        print(f"megatron-mmdata: {listing}", flush=True)
    return streams
