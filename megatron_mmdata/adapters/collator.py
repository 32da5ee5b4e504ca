"""A `collate_fn` on the Loader's own reading and building, for people who keep their own DataLoader."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .. import _native
from ..batch.batch import Batch
from ..batch.builder import Builder
from ..encode.samples import EncodedSamples, SampleEncoder
from ..errors import DataError, RecipeError
from ..index.file import Summary
from ..index.shard import Shard
from ..index.truncation import Fit, limits
from ..index.writer import split_at_breaks
from ..keys import key_of
from ..models.inputs import Collated
from ..recipe.recipe import Recipe
from ..recipe.schema import suggestion
from ..recipe.sections import MAX_SEQ_LENGTH
from ..recipe.topology import Topology, current_topology

RECIPE_KEYS = ("align", "bos", "eos", "chat_template", "chat_template_kwargs", "train_on")
SOURCE_KEYS = (
    "text",
    "messages",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "prompt_format",
    "mask",
    "loss_weight",
    "special_strings",
    "untrained",
)
EVERY_DOCUMENT = (0, 2**32)
"""This range of a split's draws holds no document out."""


class Collator:
    """Pads samples to [documents, length] (`bshd`), or packs them to [1, T] (`thd`), as tightly as the topology allows.

    A sample is a string, a list of ids, or a record of any text shape that a Loader reads, and gets the same tokens,
    labels and weights. The arguments are the keys of a recipe or of a source, and `seq_length` truncates. The result
    has whole rows, which `get_batch` slices for cp.

    MLM masks differ by dp rank, worker, call and epoch. Call `set_epoch` before each epoch, as for a
    DistributedSampler. All ranks of a tp/pp/cp group get the same masks if they have the same number of workers.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Mapping[str, Any],
        *,
        objective: str = "causal",
        layout: str = "thd",
        seq_length: int | None = None,
        pad: str = "tight",
        mlm: Mapping[str, float] | None = None,
        seed: int = 1234,
        topology: Topology | None = None,
        **keys: Any,
    ) -> None:
        for key in keys:
            if key not in (known := (*RECIPE_KEYS, *SOURCE_KEYS)):
                raise RecipeError(
                    f"A Collator has no argument `{key}`.{suggestion(key, known)} It takes these further keys: "
                    f"{', '.join(known)}. For the others, use a Loader."
                )
        pad = Recipe.read_key("pad", pad)
        if pad == "fixed" and seq_length is None:
            raise RecipeError("`pad` is fixed, but there is no `seq_length`. Give one.")
        self.topology = topology or current_topology(pad)
        if seq_length is None:
            align = Recipe.read_key("align", keys.get("align"))
            multiple = align if isinstance(align, int) else self.topology.cp_chunks
            seq_length = MAX_SEQ_LENGTH - MAX_SEQ_LENGTH % multiple

        source = {key: keys[key] for key in SOURCE_KEYS if key in keys}
        self._recipe = Recipe.from_dict(
            {
                "tokenizer": tokenizer,
                "objective": objective,
                "layout": layout,
                "seq_length": seq_length,
                "pad": pad,
                "mlm": mlm,
                "seed": seed,
                "sources": [{"path": "samples", **source}],
                **{key: keys[key] for key in RECIPE_KEYS if key in keys},
            }
        )
        self._align = self.topology.settle_align(self._recipe)
        self._epoch, self._calls = 0, itertools.count()
        self._builder  # noqa: B018 - so that a bad tokenizer fails here, not in a worker

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._calls = epoch, itertools.count()

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        if len(samples) == 0:
            raise DataError("The Collator got an empty list of samples. Check the sampler and the batch size.")
        return Collated.of(self._build(self._encoder.encode(samples)), self.topology.cp_size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_encoder", "_builder", "_calls")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=itertools.count())

    @cached_property
    def _encoder(self) -> SampleEncoder:
        return SampleEncoder(self._recipe.index_spec(), self._recipe.sources[0])

    @cached_property
    def _builder(self) -> Builder:
        spec = self._recipe.batch_spec(self._align)
        return Builder(spec, self._encoder.tokenizer.vocabulary, self.topology, whole_rows=True)

    def _build(self, groups: list[EncodedSamples]) -> Batch:
        """Make a row of each document, in the order of the samples. A group takes the place of a shard."""
        fit = Fit(self._recipe.seq_length, self._align, "truncate")
        shards, records = zip(*(_as_shard(number, group, fit) for number, group in enumerate(groups)), strict=True)
        is_mlm = self._recipe.objective == "mlm"
        block = _native.Block(shards, EVERY_DOCUMENT, fit.seq_length, _native.Overlong.truncate, is_mlm)
        window = block.in_order(self._mask_key(groups))

        places = []
        for row in range(len(block)):
            [(shard, document, _, _)] = window.segments(row)
            group, record = groups[shard], records[shard][document]
            weight = group.documents.weights[record] if group.documents.weights else 1.0
            places.append((group.numbers[record], row, weight, group.documents.paired))
        places.sort()

        ranges = [(window, row, 1) for _, row, _, _ in places]
        # If no document is left, the batch is one filler row, as at the end of a Loader's pass.
        compact, _ = self._builder.gather(ranges, range(len(places)) or [-1])
        if self._recipe.sources[0].loss_weight is not None:
            compact.extras["loss_weights"] = torch.tensor([weight for _, _, weight, _ in places], dtype=torch.float32)
        if any(group.documents.paired for group in groups):
            answers = [place for place, (_, _, _, is_paired) in enumerate(places) if is_paired]
            compact.extras["pairs"] = torch.tensor(answers, dtype=torch.int64).view(-1, 2)
        return replace(self._builder.expand(compact), _documents=[f"sample {sample}" for sample, _, _, _ in places])

    def _mask_key(self, groups: list[EncodedSamples]) -> int:
        worker = torch.utils.data.get_worker_info()
        # A new worker counts its calls from 0. Torch's seed for it would tell epochs apart, but differs between
        # the ranks of a group. The batch's content does not, and changes with each shuffle.
        documents = groups[0].documents
        content = key_of(int(documents.tokens.sum(dtype=np.uint64)), *documents.lengths[:64].tolist())
        place = (self.topology.dp_rank, worker.id if worker else -1, self._epoch, next(self._calls))
        return key_of("collator", self._recipe.seed, *place, content)


def _as_shard(number: int, group: EncodedSamples, fit: Fit) -> tuple[_native.Shard, list[int]]:
    """Return a group's documents, split and truncated as in an index, and the record that each is from."""
    documents = group.documents
    lengths, records, _ = split_at_breaks(documents)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    summary = Summary(
        longest=int(documents.lengths.max()), framed=documents.framed, plain=documents.plain, paired=documents.paired
    )
    shard = Shard(number=number, name="", path="", summary=summary)
    kept = limits(shard, {"tokens": documents.tokens, "offsets": offsets}, fit)
    opened = _native.Shard(documents.tokens, offsets, number=number, framed=documents.framed, limits=kept)
    return opened, records.tolist()
