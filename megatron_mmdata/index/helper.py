"""Hands index tasks to another process."""

import functools
import time
from pathlib import Path
from typing import NamedTuple

from ..encode.encoder import Encoder
from ..encode.modalities import load_modalities
from ..errors import MMDataError
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..runtime.process import BackgroundProcess as Process
from ..runtime.process import ReportStatus as Tell
from ..runtime.process import WorkStatus
from ..storage.urls import Access, access, grant
from ..tokenize.load import load_tokenizer
from .build import Build, Place
from .scan import Entry
from .task import Task

TELL_SECONDS = 0.25


class _Order(NamedTuple):
    """A task, without what cannot be pickled."""

    source: Source
    entry: Entry
    folders: list[Path]
    folder: Path
    encoding: tuple[object, ...]


def start_helper(tasks: list[Task], place: Place, *, ahead: bool = False) -> Process:
    """One that works `ahead` of training has the lowest priority, and stays until all is done, by whomever.

    Its news are the share that is `done`, and any `error`.
    """
    orders = [_Order(t.encoder.source, t.entry, t.folders, t.folder, _encoding(t.encoder)) for t in tasks]
    work = functools.partial(_serve, tasks[0].encoder.spec, access(), orders, place, ahead)
    return Process(work, idle=ahead, threads=max(1, place.cores // place.own))


def work_on(tasks: list[Task], place: Place, waits: bool, tell: Tell) -> None:
    total, told = max(1, sum(task.entry.status.size for task in tasks)), 0.0

    def report(done: int) -> None:
        nonlocal told
        if time.monotonic() - told > TELL_SECONDS:
            told = time.monotonic()
            tell(WorkStatus(done / total))

    try:
        Build(tasks, place, report).complete(waits=waits)
    except MMDataError as error:
        tell(WorkStatus(error=str(error)))


def _encoding(encoder: Encoder) -> tuple[object, ...]:
    return encoder.digests, encoder.tokenizer.library_major


def _serve(spec: IndexSpec, granted: Access, orders: list[_Order], place: Place, waits: bool, tell: Tell) -> None:
    grant(granted)
    try:
        tokenizer = load_tokenizer(spec)
        media = load_modalities(spec, tokenizer)
        encoders = {source: Encoder(spec, source, tokenizer, media) for source in {order.source for order in orders}}
    except MMDataError as error:
        return tell(WorkStatus(error=str(error)))
    if any(_encoding(encoders[order.source]) != order.encoding for order in orders):
        return tell(
            WorkStatus(0, "The tokenizer, the chat template or the module of `map` has changed since the start.")
        )
    work_on([Task(each.entry, each.folders, each.folder, encoders[each.source]) for each in orders], place, waits, tell)
