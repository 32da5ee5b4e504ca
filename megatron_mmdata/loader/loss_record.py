"""The record of a run's losses, which lies beside its checkpoints: each source's loss, and each step's worst documents.

It is one file of JSON lines. A line is appended for each step, so a crash loses at most the line that was being
written. The file stays bounded: the older steps are merged into stretches, and only those that stand out most from the
steps before them are also kept whole.
"""

import functools
import itertools
import json
import logging
import math
import os
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError
from ..storage.atomic import publish

log = logging.getLogger("megatron_mmdata")

FILE = "mmdata_losses.jsonl"
VERSION = 1
RECENT_STEPS = 2000
"""At least so many of the latest steps are kept whole."""
MAX_OLD_STEPS = 1000
MAX_STRETCHES = 1000
COMPARED_STEPS = 100
SPIKE = 6.0
"""A step whose `rise` is at least this counts as a spike."""
UPLOAD_SECONDS = 60
"""An object in a bucket cannot be appended to, so it is written anew this often."""


class MeanLoss(NamedTuple):
    """A MeanLoss is the mean loss of some trained tokens. Each token counts with its `loss_weight`."""

    loss: float
    tokens: float


def mean_of(parts: Iterable[MeanLoss]) -> MeanLoss:
    """Returns the mean over the tokens of all the parts, of which there must be some."""
    total = tokens = 0.0
    for part in parts:
        total += part.loss * part.tokens
        tokens += part.tokens
    return MeanLoss(total / tokens, tokens)


class WorstDocument(NamedTuple):
    """A WorstDocument is a document with a high loss, or the part of one that lay in a row."""

    name: str
    """The name that `exclude` takes, if the document `is_named`. Otherwise it is what `provisional_name` gives."""
    source: str
    row: int
    position: int
    """The document's place in the row, as in `stream[row].documents`."""
    loss: float
    tokens: float
    is_named: bool = True


def provisional_name(source: str, shard: str, document: int) -> str:
    """Stands in for the name of a document whose line could be found only by reading a large file up to it."""
    return f"{source}/{shard}, document {document} of a unit"


class StepLosses(NamedTuple):
    """StepLosses are the losses of one step, over all ranks."""

    step: int
    loss: float
    sources: Mapping[str, MeanLoss]
    """The sources that had trained tokens in this step."""
    worst: Sequence[WorstDocument]
    """The worst document comes first."""
    excess: float
    """How far the loss is above what the same mix of sources would have had in the steps before."""
    rise: float
    """The excess, in multiples of its usual change from step to step."""

    @property
    def is_spike(self) -> bool:
        return self.rise >= SPIKE


class Stretch(NamedTuple):
    """A Stretch has each source's loss over the steps from `first` to `last`."""

    first: int
    last: int
    sources: Mapping[str, MeanLoss]


@dataclass
class LossRecord:
    """A LossRecord is what is known of a run's losses. Both lists are in the order of the steps."""

    stretches: list[Stretch] = field(default_factory=list)
    """These cover the older steps."""
    steps: list[StepLosses] = field(default_factory=list)
    """These are the older steps that rose most, and then all the steps after the last stretch."""
    recipe: str | None = None
    """The absolute path of the latest job's recipe, if that was a file."""
    align: int | None = None
    """The latest job's `align`, without which its rows cannot be found again."""

    def step(self, number: int) -> StepLosses | None:
        """Returns a step, or None if it is not kept whole."""
        return next((each for each in self.steps if each.step == number), None)

    def spikes(self) -> list[StepLosses]:
        return [each for each in self.steps if each.is_spike]

    def curve(self) -> list[Stretch]:
        """Returns each source's loss over the whole run. Each recent step is a Stretch of its own."""
        return [*self.stretches, *(Stretch(each.step, each.step, each.sources) for each in self.recent_steps())]

    def recent_steps(self) -> list[StepLosses]:
        """Returns the steps that no stretch covers."""
        return [each for each in self.steps if not self.stretches or each.step > self.stretches[-1].last]


def read_losses(folder: Path) -> LossRecord | None:
    """Returns the record in a run's folder, or None if it has none."""
    path = folder / FILE
    try:
        if not path.exists():
            return None
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error}). Check its permissions.") from error
    record = LossRecord()
    for line in lines:
        try:
            stored = json.loads(line)
            if "version" in stored:
                if stored["version"] > VERSION:
                    raise DataError(f"{path} is from a later megatron-mmdata. Upgrade, or move the file away.")
                record.recipe, record.align = stored["recipe"], stored.get("align")
                continue
            stored["sources"] = {name: MeanLoss(*each) for name, each in stored["sources"].items()}
            if "step" in stored:
                stored["worst"] = [WorstDocument(*each) for each in stored["worst"]]
                record.steps.append(StepLosses(**stored))
            else:
                record.stretches.append(Stretch(**stored))
        except (ValueError, KeyError, TypeError):  # a crash has cut the line short
            continue
    return record


class LossWriter:
    """A LossWriter adds steps to the record in a folder. Only one process of a job may add any.

    A job that resumes `after_step`, from the checkpoints of an `earlier` folder, goes on with that folder's record.
    The steps of the branch that it leaves stay readable until it adds its first.
    """

    def __init__(
        self, folder: Path, *, recipe: str | None = None, after_step: int | None = None, earlier: Path | None = None
    ) -> None:
        self._folder = folder
        self._recipe = recipe and os.path.abspath(os.path.expanduser(recipe))
        self._earlier = earlier
        self._after_step = after_step
        self._may_append = False  # the file may end in half a line
        self._is_written = True
        self._written_at = -math.inf
        self._has_failed = False

    @functools.cached_property
    def _record(self) -> LossRecord:
        """This is read at the first step, so that a rank which never adds one does not touch the file."""
        return (read_losses(self._earlier) if self._earlier else None) or read_losses(self._folder) or LossRecord()

    def add(self, step: int, sources: Mapping[str, MeanLoss], worst: Sequence[WorstDocument], align: int = 1) -> None:
        """Records a step of a stream with this `align`. It replaces whatever is recorded from that step on."""
        record = self._record
        if record.align != align:
            record.align, self._may_append = align, False
        last_kept = step - 1 if self._after_step is None else min(step - 1, self._after_step)
        self._after_step = None
        if record.steps and record.steps[-1].step > last_kept:
            record.stretches = [each for each in record.stretches if each.last <= last_kept]
            record.steps = [each for each in record.steps if each.step <= last_kept]
            self._may_append = False

        loss = mean_of(sources.values()).loss
        before = LossRecord(record.stretches, record.steps[-COMPARED_STEPS:]).recent_steps()  # older ones are spikes
        excess = _excess(sources, before)
        record.steps.append(StepLosses(step, loss, sources, worst, excess, _rise(loss, excess, before)))
        if len(record.steps) >= MAX_OLD_STEPS + 2 * RECENT_STEPS:
            self._merge_older_steps()
        self._is_written = False
        if isinstance(self._folder, Path) or time.monotonic() - self._written_at > UPLOAD_SECONDS:
            self.write()

    def write(self) -> None:
        """Brings the file up to date. A failure does not stop the training, and the next call tries again."""
        if self._is_written:
            return
        path, record = self._folder / FILE, self._record
        self._written_at = time.monotonic()
        try:
            if self._may_append:
                with open(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as appended:  # it must still exist
                    appended.write(_line(record.steps[-1]))
            else:
                head = json.dumps({"version": VERSION, "recipe": self._recipe, "align": record.align}) + "\n"
                _write_whole(path, "".join([head, *map(_line, record.stretches), *map(_line, record.steps)]))
        except OSError as error:
            self._may_append = False
            if not self._has_failed:
                log.warning("megatron-mmdata: %s cannot be written (%s). Training goes on.", path, error)
            self._has_failed = True
        else:
            self._is_written = True
            self._may_append = isinstance(path, Path)

    def _merge_older_steps(self) -> None:
        record = self._record
        older, recent = record.steps[:-RECENT_STEPS], record.steps[-RECENT_STEPS:]
        record.stretches = _merged(record.curve()[:-RECENT_STEPS])
        highest = sorted(older, key=lambda each: each.rise, reverse=True)[:MAX_OLD_STEPS]
        record.steps = [*sorted(highest, key=lambda each: each.step), *recent]
        self._may_append = False


def _write_whole(path: Path, text: str) -> None:
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with publish(path) as file:
            file.write(text.encode())
    else:  # a path of the Multi-Storage Client, whose objects appear whole in any case
        path.write_text(text)


def _line(entry: StepLosses | Stretch) -> str:
    return json.dumps(entry._asdict(), separators=(",", ":")) + "\n"


def _excess(sources: Mapping[str, MeanLoss], before: Sequence[StepLosses]) -> float:
    """Compares each source with itself, so that the mix of a step does not matter. A new one is compared with all."""
    before = [each for each in before if math.isfinite(each.loss)]
    if not before:
        return 0.0
    excesses = []
    for name, mean in sources.items():
        losses = [each.sources[name].loss for each in before if name in each.sources] or [each.loss for each in before]
        # The few latest steps follow a loss that falls fast, and all of them outlast a spike of several steps.
        usual = min(statistics.median(losses[-3:]), statistics.median(losses))
        excesses.append(MeanLoss(mean.loss - usual, mean.tokens))
    return mean_of(excesses).loss


def _rise(loss: float, excess: float, before: Sequence[StepLosses]) -> float:
    if not math.isfinite(loss):  # only the first such step is of interest
        return math.inf if not before or math.isfinite(before[-1].loss) else 0.0
    excesses = [each.excess for each in before if math.isfinite(each.loss)]
    if len(excesses) < 3:
        return 0.0
    change = statistics.median(abs(later - earlier) for earlier, later in itertools.pairwise(excesses))
    return excess / max(change, 0.005 * abs(loss - excess), 1e-9)


def _merged(stretches: Sequence[Stretch]) -> list[Stretch]:
    """Merges neighbours into at most MAX_STRETCHES, whose width is a power of two."""
    width = 1
    while (stretches[-1].last - 1) // width - (stretches[0].first - 1) // width >= MAX_STRETCHES:
        width *= 2
    merged = []
    for _, neighbours in itertools.groupby(stretches, lambda each: (each.first - 1) // width):
        group = list(neighbours)
        names = dict.fromkeys(name for each in group for name in each.sources)
        sources = {name: mean_of(each.sources[name] for each in group if name in each.sources) for name in names}
        merged.append(Stretch(group[0].first, group[-1].last, sources))
    return merged
