"""This module judges whether an indexed source is fit to train on, and reports what it leaves out."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import DataError, RecipeError, shown
from ..runtime import process
from ..sources.files import Contents
from ..tokenize.base import Tokenizer
from .shard import Shard
from .shards import Shards

log = logging.getLogger("megatron_mmdata")

MAX_FILES_NAMED = 200
MIN_SHARDS_JUDGED = 16
"""A whole source is judged to be bad from a sample of at least so many shards."""
TOLERATED_BAD = 10
"""So many bad samples never stop a run, unless `max_bad` is 0."""
WATCH_SECONDS = 1.0
MAX_WATCHED_DOCUMENTS = 32


class _Totals(NamedTuple):
    """_Totals are the counts of several shards together."""

    records: int
    documents: int
    bad: int
    filtered: int

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> "_Totals":
        summaries = [shard.summary for shard in shards]
        return cls(
            records=sum(summary.records for summary in summaries),
            documents=sum(summary.documents for summary in summaries),
            bad=sum(summary.bad for summary in summaries),
            filtered=sum(summary.filtered for summary in summaries),
        )

    @property
    def empty(self) -> int:
        return self.records - self.documents - self.bad - self.filtered


def too_many_bad(bad: int, samples: int, max_bad: float) -> bool:
    allowed = max(TOLERATED_BAD, max_bad * samples) if max_bad else 0
    return bad > allowed


def unused_in(shards: Iterable[Shard]) -> Counter[str]:
    """Returns what the shards' records hold that is not used, and in how many."""
    unused: Counter[str] = Counter()
    for shard in shards:
        if shard.summary.unused:
            unused.update(shard.summary.unused)
    return unused


def passed_over(contents: Contents, shards: Iterable[Shard]) -> dict[str, str]:
    """Returns why each of a source's files that gives no record does not, by its path."""
    empty = {shard.path: "it is empty" for shard in shards if not shard.summary.records}
    return {**contents.passed_over, **empty}


def report_contents(name: str, contents: Contents, shards: Sequence[Shard]) -> None:
    """Warns of the files of a source that are passed over, and of what else the user may not have meant."""
    if process.rank() != 0:
        return
    files = passed_over(contents, shards)
    if files:
        lines = [f"\n  {path}: {why}" for path, why in itertools.islice(files.items(), MAX_FILES_NAMED)]
        if len(files) > MAX_FILES_NAMED:
            lines.append("\n  ... `mmdata info` lists them all.")
        log.warning("Source %r: these files are passed over. To read one, add it to `path`.%s", name, "".join(lines))
    for remark in contents.remarks:
        log.warning("Source %r: %s", name, remark)


def check_shards(
    source: Shards, new: list[Shard], *, tokenizer: Tokenizer, max_bad: float, reports_files: bool
) -> None:
    """Raises if the known shards and the `new` ones together are unfit to train on.

    Otherwise it warns of what is left out of the new shards or, if there are none, of the known ones.
    """
    shards = [*source.known(), *new]
    where = f"Source {source.source.name!r}"
    _check_guessed_fields(where, shards)
    refusal = _why_unusable(where, source, shards, new, max_bad)
    if refusal:
        message = refusal + _list_bad_samples(shards)
        _forget_missing_media(shards)
        raise DataError(message)
    _check_unknown_tokens(where, shards, tokenizer)
    if process.rank() != 0:
        return
    if new and reports_files:
        report_contents(source.source.name, Contents(), new)
    _report_left_out(where, new or shards, len(source))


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


def _why_unusable(where: str, source: Shards, shards: list[Shard], new: list[Shard], max_bad: float) -> str | None:
    """Returns the message for a source with too many bad samples or with no document, or else None."""
    totals = _Totals.of(shards)
    is_whole = len(shards) == len(source)
    # The shards so far are a random sample, but a few of them may hold all that is bad. So the bad samples are held
    # against the whole source, unless most shards of a large sample are bad.
    bad_shards = sum(shard.summary.bad > 2 * max_bad * shard.summary.records for shard in shards)
    is_bad_throughout = len(shards) >= MIN_SHARDS_JUDGED and bad_shards > 0.75 * len(shards)
    samples = totals.records if is_whole or is_bad_throughout else source.expected_records(new)
    samples -= samples * totals.filtered // max(1, totals.records)
    if too_many_bad(totals.bad, samples, max_bad):
        return (
            f"{where}: {totals.bad} of {_name_samples(totals.records, is_whole)} are bad, more than `max_bad` "
            f"({max_bad:g}) allows. Mend them, or raise `max_bad` to leave them out."
        )
    if totals.documents or not is_whole:
        return None
    if totals.filtered:
        return (
            f"{where} has no usable document: {totals.filtered} of its {totals.records} samples do not meet `where`. "
            "Loosen it."
        )
    return (
        f"{where} ({shards[0].path}) has no usable document: of its {totals.records} samples {totals.empty} are empty "
        f"and {totals.bad} bad. Check `path` and `text`."
    )


def _forget_missing_media(shards: Sequence[Shard]) -> None:
    """Deletes the indexes that lack a media file, since restoring a picture does not change the shard that names it."""
    for shard in shards:
        if shard.summary.missing_media and shard.summary.bad and shard.index:
            with contextlib.suppress(OSError):
                shard.index.unlink()


def _check_unknown_tokens(where: str, shards: Sequence[Shard], tokenizer: Tokenizer) -> None:
    unknown = sum(shard.summary.unknown_tokens for shard in shards)
    tokens = sum(shard.summary.text_tokens for shard in shards)
    if 2 * unknown <= tokens:
        return
    worst = max(shards, key=lambda shard: shard.summary.unknown_tokens)
    sample = worst.summary.unknown_sample
    raise DataError(
        f"{where}: {unknown / tokens:.0%} of its tokens are unknown (UNK) to the tokenizer {tokenizer.name!r}, "
        f"as in {shown(sample)} of {worst.path}. {tokenizer.advice(sample)}"
    )


def _report_left_out(where: str, shards: Sequence[Shard], shards_in_source: int) -> None:
    totals = _Totals.of(shards)
    is_whole = len(shards) == shards_in_source
    unused = unused_in(shards)
    if unused:
        among = _name_samples(totals.records, is_whole)
        lines = "".join(f"\n  {what}, in {count} of {among}" for what, count in unused.most_common())
        log.warning("%s: these are not used. If that is meant, remove them with `map`.%s", where, lines)
    if totals.bad or totals.empty:
        scope = "" if is_whole else f" in {len(shards)} of its {shards_in_source} shards"
        message = "%s: left out %d empty and %d bad of %d samples%s.%s"
        log.warning(message, where, totals.empty, totals.bad, totals.records, scope, _list_bad_samples(shards))


def _name_samples(count: int, are_all: bool) -> str:
    return f"its {count} samples" if are_all else f"{count} samples that have been indexed"


def _list_bad_samples(shards: Sequence[Shard]) -> str:
    """Returns the first few bad samples, each on a new line."""
    lines = (f"\n  {shard.path}, {key}: {cause}" for shard in shards for key, cause in shard.bad_samples())
    listing = "".join(itertools.islice(lines, TOLERATED_BAD))
    if sum(shard.summary.bad for shard in shards) > TOLERATED_BAD:
        listing += "\n  ..."
    return listing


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
