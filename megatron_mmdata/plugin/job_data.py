"""Opens and checks the streams of a training job, and makes its datasets or iterators."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..errors import RecipeError
from ..loader.loader import Loader
from ..recipe.sections import SPLITS
from ..recipe.topology import Topology
from ..runtime import process
from ..stream.splits import sources_in
from ..stream.stream import Stream
from .balance import dealing_of, described
from .checks import check_encoder_use, check_flags, check_loss_inputs, style_of
from .dataset import RowDataset
from .flag_recipe import recipe_of
from .iterator import BatchIterator, PassIterator, SharedLoader
from .job import Job
from .lengths import check_length, next_change, rows_of_run
from .loss import check_loss
from .megatron import let_full_validation_run, model_vocab_size
from .record import Fingerprint, Record
from .resume import Tracker, check_that_ranks_agree
from .rows import Convert, ScriptRows
from .schedulers import ScheduledRows, settle_align
from .validation import open_sets
from .vision_scripts import check_media

log = logging.getLogger("megatron_mmdata")


class Progress(NamedTuple):
    """How far a run has come, as restored from its checkpoint."""

    iteration: int
    consumed: Mapping[str, int]
    """The rows of each split."""
    record: Record | None = None


class JobData:
    """What the virtual pipeline stages of one rank share."""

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
        """`model` has the model's shape, if that is not among the flags. `convert` turns a Batch of whole rows into
        what the forward step reads, if that is none of Megatron's scripts."""
        self.args, self.stages = args, set[int | None]()
        self.job = job = Job.from_args(args)
        self._resumed = progress.record if progress.consumed["train"] else None
        self._saved = self._resumed.stream_at(progress.consumed["train"] - 1) if self._resumed else None
        self.recipe = recipe_of(job, saved=self._saved)
        self.topology = self._reading = replace(
            topology, sequence_parallel=job.sequence_parallel, token_multiple=job.token_multiple
        )
        check_flags(args, self.recipe, self.topology, is_resumed=self._saved is not None)
        style = style_of(job, self.recipe)
        self._stock: Convert | None = None if style == "batch" else convert or ScriptRows(style, job, self.recipe)
        # A model with media may slice for itself, and `get_batch` does it for one that does not.
        self._whole_rows = style != "batch" or self.recipe.has_media
        self._stage_only = style == "batch" and not job.mtp_num_layers  # MTP may want tokens on a middle stage
        if job.scheduler:  # it slices, and chooses what each stage gets
            self._stock = ScheduledRows(job, self.topology)
            self._reading = Topology(dp_rank=self.topology.dp_rank, dp_size=self.topology.dp_size)
        self._counts = dict(zip(SPLITS, counts, strict=True))
        if job.full_validation and under_trainer and not job.multiple_validation_sets:
            let_full_validation_run(args)
        if job.full_validation and (under_trainer or job.multiple_validation_sets) and sources_in(self.recipe, "test"):
            log.warning("megatron-mmdata: Megatron cannot score a test split under `--full-validation`. It is skipped.")
            self._counts["test"] = 0
        self._consumed, self._iteration = dict(progress.consumed), progress.iteration
        if job.skip_train or self._counts["valid"] is None:
            self._consumed["valid"] = 0
        done = self._consumed["train"], self._iteration
        self._counts["train"] = rows = rows_of_run(job, *done, self._counts["train"])
        check_length(job, self.recipe, *done, rows)
        self.dealing = None
        if rows and not job.skip_train:
            self.dealing = dealing_of(job, model or vars(args), self.topology, *done, rows)
        self._streams = self._open_streams()
        self.tracker = None
        """This follows the training stream, unless the job does not train."""
        if "train" in self._streams and not job.skip_train:
            self.tracker = self._start_training(self._streams["train"][0], under_trainer)
        for stream in self._streams.get("valid", ()):
            stream.plan.prepare()
        if under_trainer and self.dealing and self.topology.dp_size > 1 and process.rank() == 0:
            print(f"megatron-mmdata: {described(job)}", flush=True)
        self._loaders: dict[Stream, SharedLoader] = {}

    def data(self, split: str) -> Any:
        found = [self._data_of(split, stream) for stream in self._streams.get(split, ())]
        return found if found[1:] else found[0] if found else None

    def _data_of(self, split: str, stream: Stream) -> Any:
        if self.job.dataloader_type == "external":
            if stream not in self._loaders:
                self._loaders[stream] = SharedLoader(
                    self._opener(split, stream), self._lag(), consumed=self._consumed[split]
                )
            data: Any = (PassIterator if stream.once else BatchIterator)(self._loaders[stream], self._stock)
            # Other ranks and virtual stages may not read at all: that is for the script to decide.
            reads_always = self.topology.tp_rank == self.topology.cp_rank == self.topology.pp_rank == 0
            if split == "train" and self.tracker and reads_always and len(self.stages) <= 1:
                self.tracker.next_row = data.consumed
        else:
            stream.plan.check_micro_batches(self._consumed[split], self.job.rows_in_micro_batch(split))
            data = RowDataset(
                stream,
                self._length(split, stream),
                self._reading,
                self._stock,
                self._whole_rows,
                self._stage_only,
                self.dealing if split == "train" else None,
            )
        if None not in self.stages:
            data.run = self  # keeps this alive for the next virtual stage
        return data

    def _open_streams(self) -> dict[str, list[Stream]]:
        job, recipe = self.job, self.recipe
        align = self._settle_align(self._saved)
        streams = {
            split: self._open(split, align, once=count is None)
            for split, count in self._counts.items()
            if count != 0 and (sources_in(recipe, split) or (split == "train" and not job.skip_train))
        }
        opened = [stream for each in streams.values() for stream in each]
        check_loss_inputs(job, recipe, {name: s.known() for each in opened for name, s in each.shards.items()})
        size = max((stream.tokenizer.vocabulary.size for stream in opened), default=0)
        if size > (room := model_vocab_size(job) or size):
            raise RecipeError(
                f"The recipe has {size} ids, but the model only {room}. Give Megatron the same "
                f"tokenizer, or `--tokenizer-type NullTokenizer --vocab-size {size}`."
            )
        for stream in opened:
            check_media(job, style_of(job, recipe), stream)
        return streams

    def _start_training(self, train: Stream, under_trainer: bool) -> Tracker:
        """Checks that the job can train on this stream from its first row, and records its start."""
        job, consumed = self.job, self._consumed["train"]
        if train.modalities:
            check_encoder_use(job, (shard for shards in train.shards.values() for shard in shards.known()))
        check_loss(job, train, may_keep_mean=self._resumed is not None and not self._resumed.per_token_loss)
        tracker = Tracker(job, train, self._resumed, self._iteration, consumed, self.dealing)
        _check_end(train, self._counts["train"])
        if under_trainer:
            check_that_ranks_agree(train, consumed)
        if job.save and process.rank() == 0:
            tracker.write_run_record(keep_current=not under_trainer)
        return tracker

    def _open(self, split: str, align: int, once: bool) -> list[Stream]:
        job, recipe = self.job, self.recipe
        if split != "train":  # its rows are as long as this job's
            lengths = [job.total_seq_length, job.seq_length, recipe.seq_length_at(self._consumed["train"])]
            recipe = recipe.with_seq_length(next(n for n in lengths if n and n in recipe.seq_lengths.values()))
        opened = functools.partial(Stream, recipe, split, align=align, once=once)
        if split == "valid" and job.has_validation_sets:
            return open_sets(job, recipe, lambda name: opened(source=name))
        return [opened()]

    def _settle_align(self, saved: Fingerprint | None) -> int:
        kept = saved["settings"]["align"] if saved else None
        if kept and self.job.mmdata_allow_changed_stream and kept % self.topology.cp_chunks:
            kept = None
        recipe = self.recipe if self.job.mmdata_align is None else self.recipe.with_align(self.job.mmdata_align)
        if self.job.scheduler:
            return settle_align(self.job, self.topology, recipe, kept)
        return self.topology.settle_align(recipe, kept)

    def _length(self, split: str, stream: Stream) -> int:
        if stream.once:  # filled up, so that every rank makes the same number of steps
            stride = self.topology.dp_size * self.job.rows_in_micro_batch(split)
            return -(-len(stream) // stride) * stride
        # Megatron's count assumes that the batch size has never changed.
        length = (self._counts[split] or 0) + self._consumed[split]
        return min(length, next_change(stream.recipe, self._consumed[split]) or length)

    def _opener(self, split: str, stream: Stream) -> Callable[..., Loader]:
        job, dealt = self.job, dict[str, Any]()
        if split == "train" and (dealing := self.dealing) and dealing.moves != "nothing":
            whole = dealing.moves == "micro_batches"
            dealt = {"global_batch_size": dealing.steps.sizes, "cost": dealing.cost, "whole_micro_batches": whole}
        return functools.partial(
            Loader,
            stream,
            **dealt,
            micro_batch_size=self.job.rows_in_micro_batch(split),
            topology=self._reading,
            workers=process.default_workers() if job.mmdata_workers is None else job.mmdata_workers,
            device="cuda" if torch.cuda.is_available() and not job.scheduler else "cpu",
            whole_rows=self._whole_rows,
            broadcast="pp" if job.mmdata_broadcast == "pp" else bool(job.mmdata_broadcast),
            stage_only=self._stage_only,
        )

    def _lag(self) -> int:
        """How far one virtual stage can be behind another."""
        if None in self.stages:
            return 0
        return 2 * max(self.topology.pp_size, self.job.microbatch_group_size_per_vp_stage)


def _check_end(train: Stream, rows: int | None) -> None:
    """A stream that may end before the run does is planned that far, if that needs no more indexing."""
    sources = [shards.source for shards in train.shards.values()]
    may_end = any(each.max_epochs for each in sources) and all(map(train.recipe.retires, sources))
    if rows and may_end and not any(shards.missing for shards in train.shards.values()):
        train.plan.retired(rows)
