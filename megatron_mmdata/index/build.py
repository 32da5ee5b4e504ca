"""This module has tasks done."""

import functools
from collections.abc import Iterable

from ..errors import MMDataError
from ..runtime.process import Background, BackgroundThread, ReportStatus, WorkStatus
from ..runtime.threads import sleep_or_cancel
from ..storage.atomic import claim
from .task import LoneWorker, Task, unfinished


def build_missing(tasks: Iterable[Task], *, budgeted: bool = False) -> None:
    """Works on the tasks, and returns when every one is done, by whomever."""
    left = unfinished(list(tasks))
    while left:
        for task in left:
            with claim(task.store.work_folder() / f"{task.key}.lock") as is_mine:
                if is_mine and not task.is_done():
                    task.run(LoneWorker())
        left = unfinished(left)
        sleep_or_cancel(0.2 if left else 0)


def build_ahead(tasks: Iterable[Task]) -> Background:
    """Starts work on one source's tasks in the background."""
    return BackgroundThread(functools.partial(_work_and_report, list(tasks)), "mmdata-ahead")


def _work_and_report(tasks: list[Task], report: ReportStatus) -> None:
    try:
        build_missing(tasks)
    except MMDataError as error:
        report(WorkStatus(error=str(error)))
