"""Gives each source's shards to the plan, as one subset or as one for each bucket.

It settles the rules by which a source is cut into rows, and refuses documents that those rules would spoil.
"""

import logging
from collections.abc import Callable, Mapping, Sequence

from .. import _native
from ..errors import DataError
from ..index.ahead import Ahead
from ..index.catalog import Catalog
from ..index.overlong import Fit
from ..index.shard import Shard
from ..index.shards import RowCounts, Shards
from ..keys import key_of
from ..plan.blend import StatedShares
from ..plan.blocks import Blocks, Shuffle
from ..plan.plan import NO_MEDIA_BUCKET
from ..plan.position import Position, SubsetPosition, UnitRanges
from ..plan.rows import SourcePlan, Terms
from ..plan.source import OpenSubset, Subset
from ..plan.supply import Gate
from ..plan.windows import SourceRules, Windows
from ..recipe.sections import Source
from ..recipe.specs import PlanSpec
from ..runtime import process
from .fim import fim_rule
from .overlong import OverlongCheck, check_cuts, fit_of
from .splits import open_for, selection_of

log = logging.getLogger("megatron_mmdata")

SLOW_TRANSFORM_ROWS = 256
"""A `transform` may be slow for a document that fills more rows than this."""


class EmptySplit(DataError):
    """A source has no document in a split that is needed."""


def key_of_source(spec: PlanSpec, name: str, bucket: int | None = None) -> int:
    """Returns the key from which all random choices of a source, or of one of its buckets, are derived."""
    if bucket is None:
        return key_of("source", spec.seed, name, spec.split)
    return key_of("source", spec.seed, name, spec.split, bucket)


def first_blocks(spec: PlanSpec, shards: Shards) -> Blocks:
    """Returns the blocks with which a source starts, for asking what they lack."""
    return _blocks_of(spec, shards, _units_by_row(shards, has_phases=True)[0], bucket=None, indexes_ahead=lambda: False)


def open_subsets(
    spec: PlanSpec,
    catalog: Catalog,
    sources: Mapping[str, Shards],
    shares: StatedShares | None,
    indexes_ahead: Callable[[], bool],
    position: Position | None = None,
    after: Position | None = None,
) -> list[Subset]:
    """Returns the subsets that have rows, or raises if a source that is needed has none.

    Without `shares` the stream is one pass. `indexes_ahead` says whether the process that calls it is to do that.
    `position` is where the stream will be resumed, and `after` is where an earlier stage of training stopped.
    """
    # Looking for a row of a source that is known to have some would open its first block.
    entries = [entry for each in (after, position) if each for entry in each["subsets"]]
    has_been_read = {(entry["source"], entry["bucket"]) for entry in entries if entry["standing"]}
    origins = {(entry["source"], entry["bucket"]): _origin_of(entry) for entry in after["subsets"]} if after else {}

    subsets: list[Subset] = []
    empty: dict[str, int | None] = {}  # the length at which each of these has no row, or None for every length
    for name in sorted(sources):
        lengths = _lengths_of(name, spec, shares) if shares else sorted(set(spec.seq_lengths.values()))
        units = _units_by_row(sources[name], has_phases=bool(shares) and spec.split == "train")
        if shares:
            _check_units_are_left(name, units, shares)
        has_rows = False
        for subset in _subsets_of(spec, catalog, sources[name], units, lengths[0], indexes_ahead, origins):
            empty_at = []
            if (name, subset.bucket) not in has_been_read:
                empty_at = [length for length in lengths if _is_empty_at(subset, length, units)]
            if not empty_at:
                subsets.append(subset)
                has_rows = True
            elif len(empty_at) < len(lengths):
                empty[name] = empty_at[0]
        if not has_rows:
            empty.setdefault(name, None)
    # A small source may have nothing held out. One that has nothing to train on is a mistake.
    if empty and (spec.split == "train" or not subsets):
        name = min(empty)
        raise _empty_split_error(spec, sources[name], empty[name])
    return subsets


def _origin_of(entry: SubsetPosition) -> SubsetPosition:
    """Returns where a source starts that goes on from an earlier stage. Only its epochs count on."""
    return SubsetPosition(rows=0, tokens=0, standing=entry["standing"], is_changed=entry["is_changed"], answers={})


def _units_by_row(shards: Shards, has_phases: bool) -> dict[int, UnitRanges]:
    """Returns a source's units from row 0 on, and from each row at which they change.

    A stream without phases has neither the files that a phase adds nor those that one excludes.
    """
    changes = {row for file in shards.files for row in (file.joins, file.leaves) if row and has_phases}
    units_by_row: dict[int, UnitRanges] = {}
    previous = None
    for row in sorted({0, *changes}):
        units: UnitRanges = []
        first = 0
        for file in shards.files:
            end = first + file.parts
            if file.joins <= row and (file.leaves is None or (has_phases and row < file.leaves)):
                if units and units[-1][1] == first:
                    units[-1][1] = end
                else:
                    units.append([first, end])
            first = end
        if units != previous:
            units_by_row[row] = previous = units
    return units_by_row


def _check_units_are_left(name: str, units: Mapping[int, UnitRanges], shares: StatedShares) -> None:
    """Raises if the blend would take rows from a source while all its shards are excluded."""
    if all(units.values()):
        return
    current_units = units[0]
    current_shares = shares[0]
    for row in sorted({*units, *shares}):
        current_units = units.get(row, current_units)
        current_shares = shares.get(row, current_shares)
        if name in current_shares and not current_units:
            raise EmptySplit(
                f"Source {name!r} has no shard from row {row:,} on, since `exclude` names them all. Give it the "
                "weight 0 there."
            )


def _lengths_of(name: str, spec: PlanSpec, shares: StatedShares) -> list[int]:
    """Returns the sequence lengths at which a source is read. A source that is blended by size needs the first too."""
    lengths = set()
    length = spec.seq_length
    current = shares[0]
    for row in sorted({*spec.seq_lengths, *shares}):
        length = spec.seq_lengths.get(row, length)
        current = shares.get(row, current)
        if name in current:
            lengths.add(length)
            if current[name] is None and len(current) > 1:
                lengths.add(spec.seq_length)
    return sorted(lengths)


def _is_empty_at(subset: Subset, seq_length: int, units: Mapping[int, UnitRanges]) -> bool:
    terms = Terms(seq_length, next((each for each in units.values() if each), []))
    plan = subset.plan if terms == subset.plan.terms else subset.plan.starting_with(terms)
    return plan.is_empty()


def _empty_split_error(spec: PlanSpec, shards: Shards, seq_length: int | None) -> EmptySplit:
    when = "" if seq_length is None else f" at `seq_length` {seq_length}"
    cause = "none falls in that share"
    if (shards.source.overlong or spec.overlong) == "drop":
        cause += ", or all are longer than `seq_length` and `overlong` is drop"
    elif not shards.total.all_trained:
        cause += ", or `seq_length` leaves none a token to train on"
    remedy = "Change the recipe, or add data."
    if spec.split != "train" and shards.total.longest > 4 * spec.seq_length:
        remedy = "To hold out parts of a long sequence, such as a chromosome, give the source a `chunk_length`."
    name = shards.source.name
    return EmptySplit(f"Source {name!r} has no document in the {spec.split} split{when}: {cause}. {remedy}")


class _Opener:
    """Opens a source's units for the plan. With a bucket, they have only that bucket's documents."""

    def __init__(self, shards: Shards, check: OverlongCheck, bucket: int | None) -> None:
        self.source = shards.source.name
        self._shards = shards
        self._check = check
        self._bucket = bucket

    def open(self, number: int, rules: SourceRules) -> _native.Shard:
        shard = self._shards[number]
        self._check.add(shard, rules.seq_length)
        fit = Fit(rules.seq_length, rules.align, rules.overlong, is_causal=not rules.is_mlm)
        return open_for(rules.selection, shard, fit, self._bucket)

    def identity(self, number: int) -> object:
        shard = self._shards[number]
        return shard.name, shard.summary.digest, shard.summary.draws_digest, shard.summary.has_cls_sep


def _blocks_of(
    spec: PlanSpec, shards: Shards, units: UnitRanges, bucket: int | None, indexes_ahead: Callable[[], bool]
) -> Blocks:
    gate = Gate(Ahead(shards, indexes_ahead))
    name = shards.source.name
    if spec.shuffle == "shards":
        return Blocks(gate, Shuffle.of_shards(), key_of_source(spec, name, bucket), units)
    # All splits and buckets go through the units in one order, so that they share what is indexed and fetched.
    return Blocks(gate, Shuffle.of_corpus(shards.unit_bytes or 0), key_of("units", spec.seed, name), units)


def _subsets_of(
    spec: PlanSpec,
    catalog: Catalog,
    shards: Shards,
    units: Mapping[int, UnitRanges],
    shortest_length: int,
    indexes_ahead: Callable[[], bool],
    origins: Mapping[tuple[str, int | None], SubsetPosition],
) -> list[Subset]:
    """Checks a source against the recipe, and returns its subsets. Some of those may have no row."""
    source = shards.source
    fit = fit_of(spec, source, catalog.tokenizer, shortest_length)
    for shard in shards.examples():
        check_cuts(spec, source, shard, fit)
    check = OverlongCheck(shards, fit, catalog.spec.max_bad)
    if source.transform and spec.split == "train":
        _report_slow_transform(source, shards.total.longest, fit.seq_length)
    shards.checks.append(_LaterShardsCheck(spec, shards.examples(), fit))

    buckets: Sequence[int | None] = [None]
    if spec.buckets and shards.total.media:
        buckets = [NO_MEDIA_BUCKET, *range(spec.buckets)]
    selection = selection_of(spec, catalog, shards)
    max_epochs = source.max_epochs if spec.split == "train" else None
    subsets: list[Subset] = []
    for bucket in buckets:
        rules = SourceRules(
            seq_length=spec.seq_length,
            align=spec.align,
            packing=spec.packing,
            overlong=fit.overlong,
            is_mlm=spec.objective == "mlm",
            selection=selection,
            key=key_of_source(spec, source.name, bucket),
            reshuffles=spec.split == "train",
            max_documents=spec.max_documents,
            fim=fim_rule(source, catalog),
            one_of=bool(source.one_of),
        )
        blocks = _blocks_of(spec, shards, units[0], bucket, indexes_ahead)
        windows = Windows(blocks, _Opener(shards, check, bucket), rules)
        plan = SourcePlan(windows, lambda counted: RowCounts(shards, counted.digest))
        subsets.append(OpenSubset(source.name, plan, bucket, max_epochs, units, origins.get((source.name, bucket))))
    return subsets


class _LaterShardsCheck:
    """Checks the shards that are indexed after the start, when the first ones have stood for the whole source."""

    def __init__(self, spec: PlanSpec, first_shards: Sequence[Shard], fit: Fit) -> None:
        self._spec = spec
        self._fit = fit
        self._has_pairs = any(shard.summary.paired for shard in first_shards)

    def __call__(self, shards: Shards, new: list[Shard]) -> None:
        for shard in new:
            if shard.summary.paired and not self._has_pairs:
                raise DataError(
                    f"Source {shards.source.name!r} had no preference pairs so far, but {shard.path} has. Start again, "
                    "now that the index shows them, or move that shard to a source of its own."
                )
            check_cuts(self._spec, shards.source, shard, self._fit)


def _report_slow_transform(source: Source, longest: int, seq_length: int) -> None:
    if longest > SLOW_TRANSFORM_ROWS * seq_length and process.rank() == 0:
        log.warning(
            "Source %r: `transform` gets a whole document for each row that has a part of it, and one has %d tokens. "
            "If that is slow, give the source a `chunk_length`.",
            source.name,
            longest,
        )
