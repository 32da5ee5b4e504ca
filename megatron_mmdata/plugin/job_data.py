"""Opens and checks the streams of a training job, and makes its datasets or iterators."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..config.sections import SPLITS
from ..config.topology import Topology
from ..errors import RecipeError
from ..loader.loader import Loader
from ..runtime import launcher
from ..stream.splits import sources_in
from ..stream.stream import Stream
from .balance import dealing_of, described
from .checks import check_encoder_use, check_flags, check_loss_inputs, style_of
from .dataset import RowDataset
from .flag_recipe import recipe_of
from .history import FILE, Start, check_that_ranks_agree, extend, read_history, record, record_start, stream_at
from .iterator import BatchIterator, PassIterator, SharedLoader
from .job import Job
from .lengths import check_length, next_change, rows_of_run
from .megatron import let_full_validation_run, model_vocab_size
from .schedulers import ScheduledRows, settle_align
from .stock_rows import Convert, StockRows
from .validation import open_sets
from .vision_scripts import check_media

log = logging.getLogger("megatron_mmdata")


class Progress(NamedTuple):
    """As restored from a checkpoint."""

    iteration: int
    consumed: Mapping[str, int]
    """By split."""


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
        self.recipe = recipe_of(job)
        self.topology = self._reading = replace(
            topology, sequence_parallel=job.sequence_parallel, token_multiple=job.token_multiple
        )
        check_flags(args, self.recipe, self.topology)
        style = style_of(job, self.recipe)
        self._stock: Convert | None = None if style == "batch" else convert or StockRows(style, job)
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
            self.dealing = dealing_of(job, model or vars(args), self.topology, style, *done, rows)
        self._streams = self._open_streams(under_trainer)
        if under_trainer and self.dealing and self.topology.dp_size > 1 and launcher.rank() == 0:
            print(f"megatron-mmdata: {described(job, style)}", flush=True)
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

    def _open_streams(self, under_trainer: bool) -> dict[str, list[Stream]]:
        job, recipe, consumed = self.job, self.recipe, self._consumed["train"]
        history = read_history(job.load) if consumed else []
        saved = stream_at(history, consumed - 1)
        align = self._settle_align(saved)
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
        if "train" in streams and not job.skip_train:
            [train] = streams["train"]
            if train.modalities:
                check_encoder_use(job, (shard for shards in train.shards.values() for shard in shards.known()))
            if saved and not job.mmdata_allow_changed_stream:
                train.check_resume(
                    saved, consumed, "Undo the change, or pass `--mmdata-allow-changed-stream` to go on."
                )
            train.check_start(consumed)
            train.fingerprint_at(consumed)  # any indexing up to that row comes now, while no rank is in a collective
            _check_end(train, self._counts["train"])
            if under_trainer:
                check_that_ranks_agree(train, consumed)
            if consumed and not saved and job.load and launcher.rank() == 0:
                log.warning("megatron-mmdata: %s has no %s, so this resume is unchecked.", job.load, FILE)
            if job.save and launcher.rank() == 0:
                record(job.save, history, consumed, train.fingerprint)
                if self.dealing:
                    record_start(job.save, job.load, Start(self._iteration, self.dealing, job.scheduler))
                train.watch(functools.partial(extend, job.save))
        for stream in streams.get("valid", ()):
            stream.plan.prepare()
        return streams

    def _open(self, split: str, align: int, once: bool) -> list[Stream]:
        job, recipe = self.job, self.recipe
        if split != "train":  # its rows are as long as this job's
            lengths = [job.total_seq_length, job.seq_length, recipe.seq_length_at(self._consumed["train"])]
            recipe = recipe.with_seq_length(next(n for n in lengths if n and n in recipe.seq_lengths.values()))
        opened = functools.partial(Stream, recipe, split, align=align, once=once)
        if split == "valid" and job.has_validation_sets:
            return open_sets(job, recipe, lambda name: opened(source=name))
        return [opened()]

    def _settle_align(self, saved: dict[str, Any] | None) -> int:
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
            workers=job.mmdata_workers,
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
