"""Whether an indexed source is fit to train on."""

import contextlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable

from ..errors import DataError, RecipeError, shown
from ..examples.media import MISSING_FILE
from ..runtime import process
from ..sources.files import Contents
from ..tokenize.base import Tokenizer
from .shard import Shard
from .shards import Shards

log = logging.getLogger("megatron_mmdata")

MOST_FILES_NAMED = 200
LEAST_SAMPLE = 16
"""Of shards, from which a whole source is judged."""
TOLERATED_BAD = 10
"""So many bad samples never stop a run, unless `max_bad` is 0."""


def too_many_bad(bad: int, samples: int, max_bad: float) -> bool:
    return bad > (max(TOLERATED_BAD, max_bad * samples) if max_bad else 0)


def unused_in(shards: Iterable[Shard]) -> Counter[str]:
    unused: Counter[str] = Counter()
    for shard in shards:
        if shard.summary.unused:
            unused.update(shard.summary.unused)
    return unused


def passed_over(contents: Contents, shards: Iterable[Shard]) -> dict[str, str]:
    """Why each file gives nothing, by its path."""
    return contents.passed_over | {shard.path: "it is empty" for shard in shards if not shard.summary.records}


def report_contents(name: str, contents: Contents, shards: list[Shard]) -> None:
    if process.rank():
        return
    if files := passed_over(contents, shards):
        lines = [f"\n  {path}: {why}" for path, why in itertools.islice(files.items(), MOST_FILES_NAMED)]
        lines += ["\n  ... `mmdata info` lists them all."] if len(files) > len(lines) else []
        log.warning("Source %r: these files are passed over. To read one, add it to `path`.%s", name, "".join(lines))
    for remark in contents.remarks:
        log.warning("Source %r: %s", name, remark)


def _check_guesses(where: str, shards: list[Shard]) -> None:
    """Content alone says which field is the text only if it says the same of every shard."""
    by_guess = {shard.summary.guessed: shard for shard in reversed(shards) if shard.summary.records}
    if len(by_guess) > 1:
        *_, (other_field, other), (field, odd) = sorted(by_guess.items())
        has = f"has it in {shown(other_field)}" if other_field else "has one"
        raise RecipeError(
            f"{where}: {odd.path} has no field with a usual name for text, only {shown(field)}, while {other.path} "
            f"{has}. If it is no data, leave it out of `path`. Otherwise name both fields, as in "
            f"`text: {other_field or 'text'};{field}`."
        )


def check_shards(source: Shards, new: list[Shard], *, tokenizer: Tokenizer, max_bad: float, reports: bool) -> None:
    """Judges all that are known, and the `new`. It tells of the new or, if there are none, of the known."""
    shards, where = [*source.known(), *new], f"Source {source.source.name!r}"
    told, is_whole = new or shards, len(shards) == len(source)
    records, bad, empty = (_total(shards, field) for field in ("records", "bad", "empty"))
    _check_guesses(where, shards)
    # The shards so far are a random sample, but a few of them may hold all that is bad.
    mostly_bad = sum(each.summary.bad > 2 * max_bad * each.summary.records for each in shards) > 0.75 * len(shards)
    samples = records if is_whole or (mostly_bad and len(shards) >= LEAST_SAMPLE) else source.expected("records", new)
    samples -= samples * _total(shards, "filtered") // max(1, records)
    if (is_too_bad := too_many_bad(bad, samples, max_bad)) or (is_whole and not _total(shards, "documents")):
        message = (
            f"{where}: {bad} of {_samples(records, is_whole)} are bad, more than `max_bad` ({max_bad:g}) allows. "
            "Mend them, or raise `max_bad` to leave them out."
            if is_too_bad
            else f"{where} ({shards[0].path}) has no usable document: of its {records} samples {empty} are empty "
            f"and {bad} bad. Check `path` and `text`."
            if not (filtered := _total(shards, "filtered"))
            else f"{where} has no usable document: {filtered} of its {records} samples do not meet `where`. Loosen it."
        ) + _listing(shards)
        for shard in shards:  # restoring a picture does not change the shard that names it, so look again next time
            if any(MISSING_FILE in cause for _, cause in shard.bad_samples()):
                with contextlib.suppress(OSError):
                    os.unlink(shard.stored_in())
        raise DataError(message)
    if 2 * (unknown := _total(shards, "unknown_tokens")) > (tokens := _total(shards, "text_tokens")):
        worst = max(shards, key=lambda shard: shard.summary.unknown_tokens)
        raise DataError(
            f"{where}: {unknown / tokens:.0%} of its tokens are unknown (UNK) to the "
            f"tokenizer {tokenizer.name!r}, as in {shown(worst.summary.unknown_sample)} of {worst.path}. "
            + tokenizer.advice(worst.summary.unknown_sample)
        )
    if process.rank():
        return
    if new and reports:
        report_contents(source.source.name, Contents(), new)
    records, bad, empty = (_total(told, field) for field in ("records", "bad", "empty"))
    if unused := unused_in(told):
        among = _samples(records, len(told) == len(source))
        lines = "".join(f"\n  {what}, in {count} of {among}" for what, count in unused.most_common())
        log.warning("%s: these are not used. If that is meant, remove them with `map`.%s", where, lines)
    if bad or empty:
        scope = "" if len(told) == len(source) else f" in {len(told)} of its {len(source)} shards"
        log.warning(
            "%s: left out %d empty and %d bad of %d samples%s.%s", where, empty, bad, records, scope, _listing(told)
        )


def _total(shards: list[Shard], field: str) -> int:
    return sum(getattr(shard.summary, field) for shard in shards)


def _samples(count: int, are_all: bool) -> str:
    return f"its {count} samples" if are_all else f"{count} samples that have been indexed"


def _listing(shards: list[Shard]) -> str:
    lines = (f"\n  {shard.path}, {key}: {cause}" for shard in shards for key, cause in shard.bad_samples())
    return "".join(itertools.islice(lines, TOLERATED_BAD)) + (
        "\n  ..." if _total(shards, "bad") > TOLERATED_BAD else ""
    )
