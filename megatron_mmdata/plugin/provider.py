"""The function that Megatron calls for its train, valid and test data."""

import functools
import logging
import weakref
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import launch
from ..batch.loader import Loader
from ..batch.stream import Stream
from ..errors import RecipeError
from ..index.sources import sources_in
from ..parallel.get_batch import current_topology
from ..recipe import SPLITS
from .checks import check_encoder_use, check_flags, style_of
from .dataset import RowDataset
from .flag_recipe import recipe_of
from .iterator import BatchIterator, PassIterator, SharedLoader
from .ledger import FILE, read_ledger, record, stream_at
from .megatron import Flags, consumed_samples, current_flags, model_vocab_size
from .reporting import report
from .stock_rows import StockRows

log = logging.getLogger("megatron_mmdata")


def provider(
    train_val_test_num_samples: Sequence[int | None],
    vp_stage: int | None = None,
    *,
    args: Namespace | None = None,
    **_: Any,
) -> tuple[Any, Any, Any]:
    """Datasets or, with `--dataloader-type external`, iterators. A split that is not needed is None.

    `args` stands in for Megatron's parsed flags, for a training loop that does not use `megatron.training`.
    """
    global _latest
    flags = current_flags() if args is None else Flags(args)
    run = _latest() if _latest else None
    if run is None or vp_stage is None or vp_stage in run.stages or run.flags.args is not flags.args:
        run = _Run(flags, train_val_test_num_samples)
        _latest = weakref.ref(run)
    run.stages.add(vp_stage)
    train, valid, test = (run.data(split) for split in SPLITS)
    if train is not None and args is None and len(run.stages) == 1 and (flags.tensorboard_dir or flags.wandb_project):
        report(flags, run.topology, train)
    return train, valid, test


# Every rank builds its data, so that all of them share the indexing and none waits in a collective meanwhile.
provider.is_distributed = True  # type: ignore[attr-defined]
train_valid_test_datasets_provider = provider


class _Run:
    """What the virtual pipeline stages of one rank share."""

    def __init__(self, flags: Flags, counts: Sequence[int | None]) -> None:
        self.flags, self.stages = flags, set[int | None]()
        self._recipe = recipe_of(flags)
        check_flags(flags, self._recipe)
        style = style_of(flags, self._recipe)
        self._stock = None if style == "batch" else StockRows(style, flags)
        # A model with media may slice for itself, and `get_batch` does it for one that does not.
        self._whole_rows = style != "batch" or bool(self._recipe.image or self._recipe.audio)
        self._stage_only = style == "batch" and not flags.mtp_num_layers  # MTP may want tokens on a middle stage
        self.topology = replace(current_topology(), sequence_parallel=bool(flags.sequence_parallel))
        self._counts = dict(zip(SPLITS, counts, strict=True))
        if flags.full_validation and flags.multiple_validation_sets and sources_in(self._recipe, "test"):
            log.warning("megatron-mmdata: Megatron cannot score a test split under `--full-validation`. It is skipped.")
            self._counts["test"] = 0
        self._consumed = {split: consumed_samples(flags, split) for split in SPLITS}
        if flags.skip_train or self._counts["valid"] is None:
            self._consumed["valid"] = 0
        self._streams = self._open_streams()
        self._loaders: dict[str, SharedLoader] = {}

    def data(self, split: str) -> Any:
        if (stream := self._streams.get(split)) is None:
            return None
        if self.flags.dataloader_type == "external":
            if split not in self._loaders:
                self._loaders[split] = SharedLoader(self._opener(split, stream), self._consumed[split], self._lag())
            data: Any = (PassIterator if stream.once else BatchIterator)(self._loaders[split], self._stock)
        else:
            data = RowDataset(
                stream, self._length(split, stream), self.topology, self._stock, self._whole_rows, self._stage_only
            )
        if None not in self.stages:
            data.run = self  # keeps this alive for the next virtual stage
        return data

    def _open_streams(self) -> dict[str, Stream]:
        flags, recipe, consumed = self.flags, self._recipe, self._consumed["train"]
        ledger = read_ledger(flags.load) if consumed else []
        saved = stream_at(ledger, consumed - 1)
        align = self._settle_align(saved)
        streams = {
            split: Stream(recipe, split, align=align, once=count is None)
            for split, count in self._counts.items()
            if count != 0 and (sources_in(recipe, split) or (split == "train" and not flags.skip_train))
        }
        size = max((stream.tokenizer.vocabulary.size for stream in streams.values()), default=0)
        if size > (room := model_vocab_size(flags) or size):
            raise RecipeError(
                f"The recipe has {size} ids, but the model only {room}. Give Megatron the same "
                f"tokenizer, or `--tokenizer-type NullTokenizer --vocab-size {size}`."
            )
        if "train" in streams and not flags.skip_train:
            fingerprint = streams["train"].fingerprint
            if streams["train"].modalities:
                check_encoder_use(flags, (shard for shards in streams["train"].shards.values() for shard in shards))
            if saved and not flags.mmdata_allow_changed_stream:
                streams["train"].check_resume(
                    saved, consumed, "Undo the change, or pass `--mmdata-allow-changed-stream` to go on."
                )
            if consumed and not saved and flags.load and launch.rank() == 0:
                log.warning("megatron-mmdata: %s has no %s, so this resume is unchecked.", flags.load, FILE)
            if flags.save and launch.rank() == 0:
                record(flags.save, ledger, consumed, fingerprint)
        return streams

    def _settle_align(self, saved: dict[str, Any] | None) -> int:
        kept = saved["settings"]["align"] if saved else None
        if kept and self.flags.mmdata_allow_changed_stream and kept % self.topology.cp_chunks:
            kept = None
        recipe = self._recipe if self.flags.mmdata_align is None else self._recipe.with_align(self.flags.mmdata_align)
        return self.topology.settle_align(recipe, kept)

    def _micro_batch_size(self, split: str) -> int:
        return (split != "train" and self.flags.eval_micro_batch_size) or self.flags.micro_batch_size or 1

    def _length(self, split: str, stream: Stream) -> int:
        if stream.once:  # filled up, so that every rank makes the same number of steps
            stride = self.topology.dp_size * self._micro_batch_size(split)
            return -(-len(stream) // stride) * stride
        # Megatron's count assumes that the batch size has never changed.
        return (self._counts[split] or 0) + self._consumed[split]

    def _opener(self, split: str, stream: Stream) -> Callable[..., Loader]:
        flags = self.flags
        return functools.partial(
            Loader,
            stream,
            micro_batch_size=self._micro_batch_size(split),
            topology=self.topology,
            workers=2 if flags.mmdata_workers is None else flags.mmdata_workers,
            device="cuda" if torch.cuda.is_available() else "cpu",
            whole_rows=self._whole_rows,
            broadcast="pp" if flags.mmdata_broadcast == "pp" else bool(flags.mmdata_broadcast),
            stage_only=self._stage_only,
        )

    def _lag(self) -> int:
        """How far one virtual stage can be behind another."""
        if None in self.stages:
            return 0
        return 2 * max(self.topology.pp_size, self.flags.microbatch_group_size_per_vp_stage or 0)


_latest: "weakref.ref[_Run] | None" = None
