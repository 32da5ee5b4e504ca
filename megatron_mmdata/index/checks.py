"""This module judges whether an indexed source is fit to train on, and reports what it leaves out."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from ..errors import DataError, RecipeError, shown
from ..runtime import process
from ..sources.files import Contents
from .format import Summary
from .shard import Shard
from .shards import Shards

log = logging.getLogger("megatron_mmdata")

MAX_FILES_NAMED = 200
TOLERATED_BAD = 10
TOLERATED_SHARE = 0.1
"""A small source may have TOLERATED_BAD bad samples if they are no more than this share of it, and always one."""
MAX_EMPTY_SHARE = 0.5
"""An empty string holds nothing that could be lost, and a third of WikiText's rows are empty. But if most are, the
data is likely to be in another field."""
MIN_UNITS_JUDGED = 8
STANDARD_ERRORS = 4
"""A sample of units condemns its source if its share of bad samples is so many standard errors above the limit."""
WATCH_SECONDS = 1.0
MAX_WATCHED_DOCUMENTS = 32


def allowed_bad(samples: int, max_bad: float) -> float:
    """Returns how many of so many samples may be bad. One broken line never stops a run, unless `max_bad` is 0."""
    if not max_bad:
        return 0
    return max(1, min(TOLERATED_BAD, TOLERATED_SHARE * samples), max_bad * samples)


def too_many_bad(bad: int, samples: int, max_bad: float) -> bool:
    return bad > allowed_bad(samples, max_bad)


def passed_over(contents: Contents, shards: Iterable[Shard]) -> dict[str, str]:
    """Returns why each of a source's files that gives no record does not, by its path. `shards` are all its units."""
    has_records: dict[str, bool] = {}
    for shard in shards:
        has_records[shard.path] = has_records.get(shard.path, False) or shard.summary.records > 0
    return {**contents.passed_over, **{path: "it is empty" for path, has in has_records.items() if not has}}


def report_contents(name: str, contents: Contents) -> None:
    """Logs the files of a source that are no data, such as notes, and those that its manifest leaves out."""
    files = contents.passed_over
    if process.rank() != 0 or not files:
        return
    lines = [f"\n  {path}: {why}" for path, why in itertools.islice(files.items(), MAX_FILES_NAMED)]
    if len(files) > MAX_FILES_NAMED:
        lines.append("\n  ... `mmdata info` lists them all.")
    log.info("Source %r: these files are passed over. To read one, add it to `path`.%s", name, "".join(lines))


class _Sample:
    """A _Sample is the units of a source that are known, together with some `new` ones."""

    def __init__(self, source: Shards, new: Sequence[Shard]) -> None:
        self.source = source
        self.new = new
        self.units = len(source) - source.missing + len(new)
        self.is_whole = self.units == len(source)
        self.total = _sum_of([source.total, *(shard.summary for shard in new)])
        self.samples = self.total.records - self.total.filtered
        """This counts the records that meet the source's `where`."""

    def having(self, count: str) -> Iterator[Shard]:
        """Yields the units in which one of the Summary's counts is not 0."""
        yield from self.source.having(count)
        yield from (shard for shard in self.new if getattr(shard.summary, count))

    def samples_of_source(self) -> int:
        """Estimates how many records of the whole source meet its `where`."""
        if self.is_whole:
            return self.samples
        return self.source.expected_records(self.new) * self.samples // max(1, self.total.records)

    def shows_more_than(self, share: float, count: str) -> bool:
        """Returns whether the units show beyond chance that more than this share of the source is `bad` or `empty`.

        A few units may hold all that is wrong, so the error is estimated from how much the units differ.
        """
        found = getattr(self.total, count)
        if self.units < MIN_UNITS_JUDGED or found <= max(TOLERATED_BAD, share * self.samples):
            return False
        rate = found / self.samples
        summaries = [shard.summary for shard in self.having("records")]
        squares = sum((getattr(each, count) - rate * (each.records - each.filtered)) ** 2 for each in summaries)
        # Units that agree exactly do so by chance, so the error is at least that of independent samples.
        error = math.sqrt(max(squares * self.units / (self.units - 1), found)) / self.samples
        return bool(rate - STANDARD_ERRORS * error > share)

    def __str__(self) -> str:
        return f"its {self.samples} samples" if self.is_whole else f"{self.samples} samples that have been indexed"


def _sum_of(summaries: Sequence[Summary]) -> Summary:
    """Returns a summary that has only the sums of the counts of records."""
    return Summary(
        records=sum(summary.records for summary in summaries),
        documents=sum(summary.documents for summary in summaries),
        bad=sum(summary.bad for summary in summaries),
        filtered=sum(summary.filtered for summary in summaries),
        dropped=sum(summary.dropped for summary in summaries),
    )


def check_shards(source: Shards, new: list[Shard], *, max_bad: float) -> None:
    """Raises if the known shards and the `new` ones together are unfit to train on.

    Otherwise it warns of what is left out of the new shards or, if there are none, of the known ones.
    """
    sample = _Sample(source, new)
    where = f"Source {source.source.name!r}"
    _check_guessed_fields(where, [*source.examples(), *new])
    refusal = _why_unusable(where, sample, max_bad)
    if refusal:
        message = refusal + _list_bad_samples(sample.having("bad"), sample.total.bad)
        # What stops a run is tried again at the next start, unless it is plainly the records' own fault.
        for shard in sample.having("missing_media"):
            shard.discard_index()
        raise DataError(message)
    if process.rank() == 0:
        _report_left_out(where, sample)


def _check_guessed_fields(where: str, shards: Sequence[Shard]) -> None:
    """Raises unless all shards agree. Content alone says which field is the text only if it says so of every shard."""
    first_with_guess: dict[str, Shard] = {}
    for shard in shards:
        if shard.summary.records:
            first_with_guess.setdefault(shard.summary.guessed, shard)
    if len(first_with_guess) <= 1:
        return
    # A shard that needed no guess has the empty name, which sorts first.
    other_field, field = sorted(first_with_guess)[-2:]
    other_has = f"has it in {shown(other_field)}" if other_field else "has one"
    raise RecipeError(
        f"{where}: {first_with_guess[field].path} has no field with a usual name for text, only {shown(field)}, while "
        f"{first_with_guess[other_field].path} {other_has}. If it is no data, leave it out of `path`. Otherwise name "
        f"both fields, as in `text: {other_field or 'text'};{field}`."
    )


def _why_unusable(where: str, sample: _Sample, max_bad: float) -> str | None:
    """Returns the message for a source with too many bad or empty samples, or with no document, or else None."""
    total = sample.total
    samples = sample.samples_of_source()
    if too_many_bad(total.bad, samples, max_bad) or sample.shows_more_than(max_bad, "bad"):
        return (
            f"{where}: {total.bad} of {sample} are bad, more than `max_bad` ({max_bad:g}) allows. Mend them, or raise "
            "`max_bad` to leave them out."
        )
    if sample.is_whole and not total.documents:
        return _why_no_document(where, sample)
    max_empty = max(MAX_EMPTY_SHARE, max_bad)
    if total.empty > max(TOLERATED_BAD, max_empty * samples) or sample.shows_more_than(max_empty, "empty"):
        return (
            f"{where}: {total.empty} of {sample} are empty, more than half and more than `max_bad` ({max_bad:g}) "
            "allows. Check `text`, or raise `max_bad` to leave them out."
        )
    return None


def _why_no_document(where: str, sample: _Sample) -> str:
    total = sample.total
    if total.filtered:
        return (
            f"{where} has no usable document: {total.filtered} of its {total.records} samples do not meet `where`. "
            "Loosen it."
        )
    dropped = f", and {total.dropped} are left out by `map` or by their labels" if total.dropped else ""
    return (
        f"{where} ({sample.source.files[0].file.path}) has no usable document: of its {total.records} samples "
        f"{total.empty} are empty and {total.bad} bad{dropped}. Check `path` and `text`."
    )


def _report_left_out(where: str, sample: _Sample) -> None:
    total = _sum_of([shard.summary for shard in sample.new]) if sample.new else sample.total
    units = len(sample.new) or sample.units
    scope = "" if units == len(sample.source) else f" in {units} of its {len(sample.source)} units"
    if total.bad or total.empty:
        listing = _list_bad_samples(sample.new or sample.having("bad"), total.bad)
        message = "%s: left out %d empty and %d bad of %d samples%s.%s"
        log.warning(message, where, total.empty, total.bad, total.records, scope, listing)
    if total.dropped:
        message = "%s: `map` or their own labels leave out %d of %d samples%s."
        log.info(message, where, total.dropped, total.records, scope)


def _list_bad_samples(shards: Iterable[Shard], count: int) -> str:
    """Returns the first few of so many bad samples, each on a new line."""
    lines = (f"\n  {shard.path}, {key}: {cause}" for shard in shards for key, cause in shard.bad_samples())
    return "".join(itertools.islice(lines, TOLERATED_BAD)) + ("\n  ..." if count > TOLERATED_BAD else "")


class ShardWatch:
    """A ShardWatch warns of a shard that has changed since its tokens were copied into the index.

    The rows are still right, so the run goes on. A file that the run reads from is checked where it is read, and a
    change to that stops the run.
    """

    def __init__(self) -> None:
        self.due = time.monotonic() + WATCH_SECONDS
        """The caller should call `look_at` again from this time on."""
        self._reported: set[str] = set()

    def look_at(self, shards: Iterable[Shard]) -> None:
        """Checks the shards of the first few documents of a micro-batch."""
        self.due = time.monotonic() + WATCH_SECONDS
        for shard in set(itertools.islice(shards, MAX_WATCHED_DOCUMENTS)):
            if shard.path not in self._reported and shard.has_changed():
                self._reported.add(shard.path)
                log.warning(
                    "%s has changed or gone since it was indexed. This run goes on with the documents that it had, "
                    "but a resume needs the file as it was.",
                    shard.path,
                )
