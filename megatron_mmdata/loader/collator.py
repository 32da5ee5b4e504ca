"""Provides a `collate_fn` that reads and builds as the Loader does, for people who keep their own DataLoader."""

import array
import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _native
from ..batch.batch import Batch, map_tensors
from ..batch.builder import Builder, Compact
from ..batch.kept import KeptFields, KeptSegment
from ..batch.token_values import KeptRecord
from ..encode.documents import Documents
from ..encode.encoder import Encoder
from ..encode.tokenize import Delimiters, delimiters_of
from ..errors import DataError, RecipeError, shown
from ..examples.extras import TORCH_ITEM_BYTES, Payload, tensor_of
from ..examples.fields import FIELD_KEYS, USUAL_TEXT_FIELDS, Kind, Record, kind_of_value, kinds_in_records
from ..examples.shapes import Fields
from ..formats.records import Blob, ShardFile
from ..index.format import Summary
from ..index.overlong import Fit, kept_lengths
from ..index.writer import summary_of
from ..keys import key_of
from ..models.inputs import Collated
from ..recipe.recipe import Recipe
from ..recipe.schema import suggestion
from ..recipe.sections import MAX_SEQ_LENGTH, Source
from ..recipe.specs import IndexSpec
from ..recipe.topology import Topology, current_topology
from ..tokenize.load import load_tokenizer

RECIPE_KEYS = ("align", "bos", "eos", "chat_template", "chat_template_kwargs", "train_on")
SOURCE_KEYS = (
    *("text", "messages", "prompt", "completion", "chosen", "rejected", "prompt_format"),
    *("mask", "loss_weight", "keep", "keep_per", "special_strings", "untrained", "unused_fields"),
)
EVERY_DOCUMENT = (0, 2**32)
"""This range of a split's draws holds no document out."""
FILLER_ROW = -1
IN_MEMORY = ShardFile("the batch")

_Signature = tuple[tuple[str, Kind | None], ...] | Kind | None
"""A _Signature is the name and the kind of each field of a record, or the kind of a sample that is a bare value."""


class _Group(NamedTuple):
    """A _Group holds the samples of a batch that have the same fields. It takes the place of a shard."""

    sample_numbers: list[int]
    documents: Documents


class _Row(NamedTuple):
    """A _Row is one document of the batch."""

    sample_number: int
    number_in_block: int
    group: int
    sequence: int
    """The document's number within its group."""
    weight: float
    is_paired: bool


class Collator:
    """Pads samples to [documents, length] (`bshd`), or packs them to [1, T] (`thd`), as tightly as the topology allows.

    A sample is a string, a list of ids, or a record of any text shape that a Loader reads, and gets the same tokens,
    labels and weights. The arguments are the keys of a recipe or of a source, and the result has whole rows, which
    `get_batch` slices for cp.

    `seq_length` truncates a text. A chat keeps the whole answers that fit, and a sample that has none, or a pair that
    does not fit, is an error. With `overlong="truncate"` those are cut anywhere, and left out if no label remains.

    MLM masks differ by dp rank, worker, call and epoch. Call `set_epoch` before each epoch, as for a
    DistributedSampler. All ranks of a tp/pp/cp group get the same masks if they have the same number of workers.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Mapping[str, object],
        *,
        objective: str = "causal",
        layout: str = "thd",
        seq_length: int | None = None,
        overlong: str = "auto",
        pad: str = "tight",
        mlm: Mapping[str, float] | None = None,
        seed: int = 1234,
        topology: Topology | None = None,
        **keys: object,
    ) -> None:
        known = (*RECIPE_KEYS, *SOURCE_KEYS)
        for key in keys:
            if key not in known:
                raise RecipeError(
                    f"A Collator has no argument `{key}`.{suggestion(key, known)} It takes these further keys: "
                    f"{', '.join(known)}. For the others, use a Loader."
                )
        if overlong not in ("auto", "truncate"):
            raise RecipeError(
                f"A Collator's `overlong` is auto or truncate, not {shown(overlong)}. Use a Loader for that."
            )
        self._overlong = overlong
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
        self.set_epoch(0)
        self._builder  # noqa: B018 - so that a bad tokenizer fails here, not in a worker
        self._kept = KeptFields(self._recipe.sources[0].keep, self._encoder.tokenizer.vocabulary.special_ids)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch on which the MLM masks depend."""
        self._epoch = epoch
        self._calls = itertools.count()

    def __call__(self, samples: Sequence[object]) -> dict[str, Any]:
        if len(samples) == 0:
            raise DataError("The Collator got an empty list of samples. Check the sampler and the batch size.")
        return Collated.of(self._build(self._encoder.encode(samples)), self.topology.cp_size)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out what cannot be pickled for a worker, which makes it again."""
        return {name: value for name, value in vars(self).items() if name not in ("_encoder", "_builder", "_calls")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._calls = itertools.count()

    @cached_property
    def _encoder(self) -> "_SampleEncoder":
        return _SampleEncoder(self._recipe.index_spec(), self._recipe.sources[0])

    @cached_property
    def _builder(self) -> Builder:
        spec = self._recipe.batch_spec(self._align)
        return Builder(spec, self._encoder.tokenizer.vocabulary, self.topology, whole_rows=True)

    def _build(self, groups: list[_Group]) -> Batch:
        """Makes a row of each document, in the order of the samples."""
        fit = Fit(self._recipe.seq_length, self._align, self._overlong, self._recipe.objective == "causal")
        shards, records = zip(*(_as_shard(number, group, fit) for number, group in enumerate(groups)), strict=True)
        is_mlm = self._recipe.objective == "mlm"
        block = _native.Block(shards, EVERY_DOCUMENT, fit.seq_length, _native.Overlong.truncate, is_mlm)
        window = block.in_order(self._mask_key(groups))

        rows = []
        for number in range(len(block)):
            [(shard, document, _, _)] = window.segments(number)
            sample_numbers, documents = groups[shard]
            record = records[shard][document]
            weight = documents.weights[record] if documents.weights else 1.0
            rows.append(_Row(sample_numbers[record], number, shard, document, weight, documents.paired))
        rows.sort()

        # If no document is left, the batch is one filler row, as at the end of a Loader's pass.
        ranges = [(window, row.number_in_block, 1) for row in rows]
        compact, _ = self._builder.gather(ranges, range(len(rows)) if rows else [FILLER_ROW])
        if self._recipe.sources[0].loss_weight is not None:
            compact.extras["loss_weights"] = torch.tensor([row.weight for row in rows], dtype=torch.float32)
        if any(group.documents.paired for group in groups):
            answers = [place for place, row in enumerate(rows) if row.is_paired]
            compact.extras["pairs"] = torch.tensor(answers, dtype=torch.int64).view(-1, 2)
        if self._recipe.sources[0].keep:
            self._add_kept(compact, groups, rows, window)
        return replace(self._builder.expand(compact), _documents=[f"sample {row.sample_number}" for row in rows])

    def _add_kept(self, compact: Compact, groups: list[_Group], rows: list[_Row], window: _native.Window) -> None:
        """Adds the `keep` fields. The first batch that has a field settles whether it has a value for each token."""
        source = self._recipe.sources[0]
        of_groups = [_kept_records(group.documents, self._encoder.delimiters) for group in groups]
        records = dict.fromkeys(record for of_group in of_groups for record, _ in of_group if len(record.tokens))
        self._kept.learn(source, "The Collator's samples", list(records))

        table = _native.SegmentTable(compact.words.numpy(), compact.segments)
        segments = []
        for position, row in enumerate(rows):
            record, document = of_groups[row.group][row.sequence]
            [(_, _, start, length)] = window.segments(row.number_in_block)
            [flags] = window.flags(row.number_in_block, 1)
            segments.append(KeptSegment(source, record, document, start, length, flags, table.first_slot(position)))
        fields, masks, faults = self._kept.assemble(segments, compact.slots)
        for position, cause in faults.items():
            raise DataError(f"Sample {rows[position].sample_number} of the batch is unusable: {cause}. Filter it out.")
        compact.extras.update(fields=fields, field_masks=masks)

    def _mask_key(self, groups: list[_Group]) -> int:
        """Returns the key from which this call's MLM masks are drawn."""
        worker = torch.utils.data.get_worker_info()
        # A new worker counts its calls from 0. Torch's seed for it would tell epochs apart, but differs between
        # the ranks of a group. The batch's content does not, and changes with each shuffle.
        documents = groups[0].documents
        content = key_of(int(documents.tokens.sum(dtype=np.uint64)), *documents.lengths[:64].tolist())
        place = (self.topology.dp_rank, worker.id if worker else -1, self._epoch, next(self._calls))
        return key_of("collator", self._recipe.seed, *place, content)


def _as_shard(number: int, group: _Group, fit: Fit) -> tuple[_native.Shard, list[int]]:
    """Returns a group's documents, split and truncated as in an index, and the record that each is from."""
    documents = group.documents
    sequences = documents.split_at_breaks()
    offsets = np.concatenate([[0], np.cumsum(sequences.lengths)])
    summary = Summary(
        longest=int(documents.lengths.max()),
        has_cls_sep=documents.has_cls_sep,
        all_trained=documents.all_trained,
        is_splittable=documents.is_splittable,
        paired=documents.paired,
    )
    kept = kept_lengths(summary, {"tokens": documents.tokens, "offsets": offsets}, fit)
    if kept is not None and fit.overlong == "auto":
        for sequence in np.flatnonzero((kept == 0) & (sequences.lengths > 0)).tolist():
            what = "its pair does not fit" if documents.paired else "no whole answer fits"
            raise DataError(
                f"Sample {group.sample_numbers[sequences.records[sequence]]} of the batch is unusable: {what} in "
                f"`seq_length` {fit.seq_length}. Raise that, filter the sample out, or pass `overlong='truncate'`."
            )
    opened = _native.Shard(documents.tokens, offsets, number=number, has_cls_sep=documents.has_cls_sep, limits=kept)
    return opened, sequences.records.tolist()


def _kept_records(documents: Documents, delimiters: Delimiters) -> list[tuple[KeptRecord, int]]:
    """Returns the record of each of a group's documents, and the document's number within it."""
    sequences = documents.split_at_breaks()
    summary = summary_of(documents, sequences.lengths)
    lengths = np.split(sequences.lengths, np.flatnonzero(np.diff(sequences.records)) + 1)
    tokens = np.split(documents.tokens, documents.lengths.cumsum()[:-1])
    found = []
    for number, (own_tokens, own_lengths) in enumerate(zip(tokens, lengths, strict=True)):
        kept = {name: _with_tensors(values[number]) for name, values in documents.kept.items()}
        record = KeptRecord(kept, own_tokens, [0, *own_lengths.cumsum().tolist()], summary, delimiters)
        found += [(record, document) for document in range(len(own_lengths))]
    return found


def _with_tensors(value: object) -> object:
    """Returns a kept value as an index would give it back."""
    if isinstance(value, Payload):
        data = value.blob.head(value.start + value.size)[value.start :]
        return tensor_of(data, value.dtype, value.shape, value.is_transposed)
    if isinstance(value, dict):
        return {key: _with_tensors(item) for key, item in value.items()}
    return [_with_tensors(item) for item in value] if isinstance(value, list) else value


class _SampleEncoder:
    """A _SampleEncoder reads samples that are already in memory, with the Encoder that reads files.

    A file's shape is decided by its first records. A batch is no file, so here each set of fields has a shape of its
    own, and how a sample is read never depends on its neighbours.
    """

    def __init__(self, spec: IndexSpec, source: Source) -> None:
        self.tokenizer = load_tokenizer(spec)
        self._encoder = Encoder(spec, source, self.tokenizer, ())
        self.delimiters = delimiters_of(spec, self.tokenizer)
        self._kept_names = source.keep
        self._guesses_fields = not any(getattr(source, key) for key in FIELD_KEYS)
        self._fields: dict[_Signature, Fields | None] = {}

    def encode(self, samples: Sequence[object]) -> list[_Group]:
        """Returns the documents of each group of samples, and raises DataError for a sample that is unusable."""
        rows = [self._as_row(sample) for sample in samples]
        numbers_by_signature: dict[_Signature, list[int]] = {}
        for number, row in enumerate(rows):
            signature = tuple(kinds_in_records([row]).items()) if isinstance(row, Mapping) else kind_of_value(row)
            numbers_by_signature.setdefault(signature, []).append(number)

        groups = []
        for signature, numbers in numbers_by_signature.items():
            own_rows = [rows[number] for number in numbers]
            if signature not in self._fields:
                self._fields[signature] = self._find_fields(own_rows, numbers[0])
            fields = self._fields[signature]
            group = _Group(numbers, self._encoder.encode_rows(IN_MEMORY, own_rows, fields))
            # A chat or an answer may be left out by its own marks.
            self._check(group, may_be_empty=fields is not None and not fields.shape.is_plain)
            groups.append(group)
        return groups

    def _as_row(self, sample: object) -> object:
        if not isinstance(sample, Mapping):
            return sample
        row = {
            name: map_tensors(value, _as_kept) if name in self._kept_names else _as_stored(value)
            for name, value in sample.items()
        }
        if self._guesses_fields and row.get("input_ids") is not None:
            # `datasets` keeps a text beside the ids that `map` made of it.
            return {name: value for name, value in row.items() if name == "input_ids" or name not in USUAL_TEXT_FIELDS}
        return row

    def _find_fields(self, rows: list[object], first_number: int) -> Fields | None:
        """Returns the fields of some samples that are alike, or None if they are bare values."""
        records: list[Record] = [row for row in rows if isinstance(row, Mapping)]
        try:
            # A file of one record may be a wrapper around others. A lone sample is not, so it is shown twice.
            return self._encoder.fields_of_rows(IN_MEMORY, records * 2)
        except RecipeError as error:
            raise DataError(
                f"Sample {first_number} of the batch, with the fields {shown(list(records[0]))}, cannot be read. Put "
                f"its text in `text` or its ids in `input_ids`, or give the Collator the keys that it needs. {error}"
            ) from None

    def _check(self, group: _Group, may_be_empty: bool) -> None:
        """Raises DataError for the first unusable sample."""
        documents = group.documents
        causes = dict(documents.bad)
        if not may_be_empty:
            for record in np.flatnonzero(documents.lengths == 0).tolist():
                causes.setdefault(record, "it is empty")
        if causes:
            first = min(causes)
            number = group.sample_numbers[first]
            raise DataError(f"Sample {number} of the batch is unusable: {causes[first]}. Filter it out.")


def _as_kept(tensor: torch.Tensor) -> object:
    """Returns a tensor of a `keep` field in a form that the Encoder reads, and in which it keeps its type."""
    tensor = tensor.detach().cpu().contiguous()
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in TORCH_ITEM_BYTES:
        return tensor.numpy()
    return Payload(dtype, tuple(tensor.shape), Blob.of(tensor.flatten().view(torch.uint8).numpy().tobytes()))


def _as_stored(value: object) -> object:
    """Returns a field's value in a form that the Encoder reads: a tensor becomes a number, a list or a NumPy array."""
    if isinstance(value, list) and value and type(value[0]) is int:
        # Unlike a list, an array is known for ids without a look at each item.
        with contextlib.suppress(TypeError, OverflowError):
            return np.asarray(array.array("q", value))
    if not hasattr(value, "__array__"):
        return value
    values = np.asarray(value)
    return values if values.ndim == 1 and values.dtype.kind in "biuf" else values.tolist()
